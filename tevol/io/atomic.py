"""Write files atomically, and report a file system error as a `StorageError` with its cause."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from tevol.errors import StorageError

_BLOCK_BYTES = 4096


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block exits without an exception."""
    with _create_temporary_path(path) as temporary_path:
        yield temporary_path
        temporary_path.replace(os.path.realpath(path))


def write_text_files(text_by_path: Mapping[Path, str]) -> None:
    """Write each text to its path, and replace no file until every text is written.

    A failed write therefore cannot pair a new matrix with old standard errors.
    """
    with contextlib.ExitStack() as stack:
        for path, text in text_by_path.items():
            stack.enter_context(atomic_write(path)).write_text(text, encoding="utf-8")


def validate_writable(path: Path) -> None:
    """Raise `StorageError` if the disk of `path` is full or read-only, by writing a test file."""
    with _create_temporary_path(path) as temporary_path:
        append_zeros(temporary_path, _BLOCK_BYTES)


def append_zeros(path: Path, byte_count: int) -> None:
    """Append at least `byte_count` zeros to `path`, to obtain the `OSError` of a full disk."""
    with path.open("ab") as file:
        for _ in range(0, byte_count, _BLOCK_BYTES):
            file.write(bytes(_BLOCK_BYTES))


@contextlib.contextmanager
def _create_temporary_path(path: Path) -> Iterator[Path]:
    """Yield a path in a temporary directory beside `path`; convert `OSError` to `StorageError`."""
    target_path = Path(os.path.realpath(path))
    try:
        with tempfile.TemporaryDirectory(prefix=".tevol-", dir=target_path.parent) as directory:
            yield Path(directory, target_path.name)
    except OSError as error:
        raise StorageError(f"{path}: cannot write it: {error.strerror or error}.") from None
