"""Validate output paths, and write results without overwriting existing files by accident."""

import os
import re
import shutil
from pathlib import Path
from typing import Any

import pandas as pd
from dask.utils import format_bytes

from tevol.errors import InputError, StorageError
from tevol.io.atomic import atomic_write, validate_writable, write_text_files
from tevol.io.dataframes import format_csv


def validate_output_path(
    path: Path | None, *, force: bool = False, allow_directory: bool = False
) -> None:
    """Raise `InputError` unless `path` is None or a writable local path.

    An existing path requires `force`, and must be a regular file unless `allow_directory` is set.
    """
    if path is None:
        return
    if re.match(r"\w{2,}:/", str(path)):
        # The URL is not included in the message, because it may contain credentials.
        raise InputError(
            "The output must be a local file path, got a URL; only Zarr stores can be written to "
            "object storage."
        )
    if not os.path.isdir(path.absolute().parent):
        raise InputError(f"{path}: there is no directory {path.parent} to write the output to.")
    if os.path.lexists(path):
        if not (allow_directory or path.is_file()):
            raise InputError(f"{path}: the output path exists and is not a file; give a file path.")
        if not force:
            raise InputError(
                f"{path}: the file exists; give another path, or replace it with --force."
            )
    validate_writable(path)


def validate_disk_space(path: Path, required_bytes: int) -> None:
    """Raise `StorageError` if the disk of `path` has fewer than `required_bytes` free."""
    free_bytes = shutil.disk_usage(path.resolve().parent).free
    if required_bytes > free_bytes:
        raise StorageError(
            f"{path}: the output needs at least {format_bytes(required_bytes)}, but the disk has "
            f"{format_bytes(free_bytes)} free."
        )


def validate_output_is_not_input(output_path: Path | None, *input_paths: str) -> None:
    """Raise `InputError` if `output_path` resolves to one of `input_paths`."""
    if output_path and output_path.resolve() in (
        Path(input_path).expanduser().resolve() for input_path in input_paths
    ):
        raise InputError(
            f"The output path {output_path} is also an input file; specify a different output path."
        )


def validate_matrix_output_paths(output_paths: list[Path], *input_paths: str, force: bool) -> None:
    """Raise `InputError` unless all `output_paths` are writable and none is in `input_paths`.

    The first output path is the matrix, and must end with .csv. `force` allows overwriting.
    """
    if output_paths[0].suffix.casefold() != ".csv":
        raise InputError(f"{output_paths[0]}: the output path must end with .csv.")
    for output_path in output_paths:
        validate_output_is_not_input(output_path, *input_paths)
        validate_output_path(output_path, force=force)


def create_directory(path: Path) -> None:
    """Create the directory `path` unless it exists. Its parent must exist."""
    try:
        path.mkdir(exist_ok=True)
    except OSError as error:
        raise InputError(f"{path}: cannot create the directory: {error.strerror}.") from None


def write_table(table: pd.DataFrame, path: Path | None) -> None:
    """Write `table` atomically as CSV, unless `path` is None."""
    if path is not None:
        with atomic_write(path) as temporary_path:
            temporary_path.write_text(format_csv(table), encoding="utf-8", newline="")


def write_text(text: str, path: Path) -> None:
    """Write `text` atomically as UTF-8."""
    write_text_files({path: text})


def write_figure(figure: Any, path: Path) -> None:
    """Write a Matplotlib `figure` atomically at 200 dpi, in the format of the suffix of `path`."""
    with atomic_write(path) as temporary_path:
        figure.savefig(temporary_path, dpi=200)
