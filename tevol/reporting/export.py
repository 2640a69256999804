"""Write selected cells of a sweep, or their analysis, as FASTA, CSV, NetCDF or Zarr."""

import gzip
import itertools
import json
import os
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from dask.callbacks import Callback

from tevol.alphabet import AMINO_ACIDS
from tevol.analysis.cells import recount_selected_sequences
from tevol.analysis.comparison import compare
from tevol.analysis.estimation import invert
from tevol.analysis.user_metrics import load_user_metrics
from tevol.analysis.validation import get_draw_indices, prepare_dataset
from tevol.errors import InputError, StorageError, emit_warning, format_suggestion
from tevol.estimators.metrics import METRICS
from tevol.io.alignment import format_title_tags
from tevol.io.atomic import append_zeros, atomic_write, write_text_files
from tevol.io.dataframes import format_csv, format_csv_fields
from tevol.io.output_files import validate_disk_space, validate_output_path
from tevol.model.phylogeny import NO_TREE, build_tree
from tevol.progress import report_progress
from tevol.reporting.datasets import (
    DatasetLike,
    Selectors,
    get_dataset_warnings,
    get_equilibration_warnings,
    open_selection,
    restore_grid_dimensions,
)
from tevol.reporting.recovery import iter_uses_truth_warnings
from tevol.storage.schema import CELL_DIMS, DATA_VARIABLES, PAIR_DIMS
from tevol.structures.sources import is_structure_name

_FASTA_SUFFIXES = tuple(
    suffix + gzip_suffix for suffix in (".fasta", ".fa", ".faa") for gzip_suffix in ("", ".gz")
)
# This attribute marks an exported Zarr result. A directory without it is never overwritten.
_RESULT_MARKER_ATTRIBUTE = "tevol_result"
_ROW_BATCH_SIZE = 200_000
_FASTA_RECORD_FORMAT = b">%b energy=%.8g%b\n%b\n"  # title, energy, tags, sequence


@report_progress
def export(
    dataset: DatasetLike,
    output: str | os.PathLike[str],
    variable: str | Sequence[str] | None = None,
    *,
    estimator: Any = None,
    metrics: Any = None,
    select: Selectors = None,
    gamma: float | None = None,
    scale_mu: bool = False,
    save: str | os.PathLike[str] | None = None,
    force: bool = False,
    partial: bool = False,
    allow_unequilibrated: bool = False,
) -> list[Path]:
    """Write cells, or their analysis, to a file that other programs read, as `tevol export` does.

    The file is written atomically, so a failed export leaves no partial file.

    Parameters
    ----------
    dataset
        Cells from `open` or `sample`, the path of a store, or the result of `analyze`. Only the
        sequences among the first N_seq of their stream are written.
    output
        The path of the file. Its suffix selects the format: .fasta or .fasta.gz for one cell's
        sequences, .csv, .nc for NetCDF, or .zarr for the result of `analyze`.
    variable
        One or more names: a variable of the dataset, "epsilon" or "stderr" for an estimate, or a
        metric of `compare`. CSV requires at least one, NetCDF and Zarr include all variables by
        default, and FASTA accepts none.
    estimator
        The estimator, in any form that `invert` accepts; "pseudolikelihood" by default.
    metrics
        Your own metrics: functions ``f(estimate, truth) -> float``, or "FILE.py:NAME", as in
        `compare`. Each is written as if `variable` named it.
    select
        One selector such as "T_evol=30", or a list of them. By default, all cells are selected.
    gamma, scale_mu, save
        Options of the estimate, as in `invert`: the coordination number Γ, whether Eq. 7 uses Γμ
        instead of μ, and a directory in which fits are cached.
    force
        Whether to overwrite an existing file, or the directory of an earlier result. No other
        directory is ever overwritten.
    partial
        Whether to use the finished cells of an unfinished store.
    allow_unequilibrated
        Whether to write the FASTA file or the estimate of a cell that is not equilibrated.

    Returns
    -------
    list of pathlib.Path
        The paths that were written. A FASTA file is accompanied by files of its contacts, its fold
        and any trees.

    Warns
    -----
    UserWarning
        If the cells have a threshold E_c, are duplicates or are not equilibrated, or if an
        estimator used the true matrix.

    Examples
    --------
    >>> cell = tevol.sample("MJ2", length=27, T_evol=50, N_seq=100)
    >>> [file.name for file in tevol.export(cell, "cell.fasta")]
    ['cell.fasta', 'cell.contacts.csv', 'cell.fold.csv']
    >>> [file.name for file in tevol.export(cell, "matrix.csv", "epsilon", estimator="loops")]
    ['matrix.csv']
    """
    output_path = Path(output).expanduser()
    requested_names = [variable] if isinstance(variable, str) else variable
    file_name = output_path.name.casefold()
    if not file_name.endswith((*_FASTA_SUFFIXES, *_WRITER_BY_SUFFIX)):
        raise InputError(
            f"{output_path}: unsupported output format; the file name must end with .fasta, "
            ".fasta.gz, .csv, .nc or .zarr."
        )
    cells = open_selection(dataset, select, partial)
    if {"counts", "sequences", "equilibrated"} <= set(cells) and "sequence" in cells.dims:
        cells = recount_selected_sequences(prepare_dataset(cells))
    is_analysis = "epsilon" in cells
    variable_names = [] if requested_names is None else list(requested_names)
    user_metrics = load_user_metrics(metrics, cells)
    if user_metrics and is_analysis:
        raise InputError(
            f"metrics={[metric.name for metric in user_metrics]} cannot be added when dataset is a "
            "result of `tevol.analyze`; pass metrics= to tevol.analyze instead."
        )
    user_metric_names = [metric.name for metric in user_metrics]
    variable_names = list(dict.fromkeys([*variable_names, *user_metric_names]))
    has_metrics = bool(user_metrics or METRICS.keys() & variable_names)
    if is_analysis and (estimator is not None or gamma is not None or scale_mu):
        raise InputError(
            "estimator, gamma and scale_mu do not apply when dataset is a result of "
            f"`tevol.analyze`, which already contains estimates; got estimator={estimator!r:.100}, "
            f"gamma={gamma!r}, scale_mu={scale_mu!r}. Omit all three, and use "
            "dataset.sel(estimator=...)."
        )
    if estimator is not None and not (has_metrics or {"epsilon", "stderr"} & set(variable_names)):
        raise InputError(
            "--estimator requires --variable epsilon, --variable stderr or a metric; the requested "
            f"variables are {variable_names}."
        )
    if file_name.endswith(".zarr") and not is_analysis:
        raise InputError(
            f"{output_path}: only the result of analyze (`tevol.analyze`) can be exported as "
            "Zarr, but dataset is missing the variable 'epsilon'; use the suffix .nc to export the "
            "cells of a sweep."
        )
    if file_name.endswith(_FASTA_SUFFIXES) and variable_names:
        raise InputError(
            f"{output_path}: a FASTA file holds only sequences, but the variables {variable_names} "
            "were requested; omit --variable and --metric."
        )

    warning_messages = get_dataset_warnings(cells)
    written_paths = [output_path]
    if file_name.endswith(_FASTA_SUFFIXES):
        written_paths = write_fasta(
            cells, output_path, force=force, allow_unequilibrated=allow_unequilibrated
        )
    else:
        if not is_analysis and not set(variable_names) <= set(cells):
            invert_options: dict[str, Any] = {"gamma": gamma, "scale_mu": scale_mu, "save": save}
            if estimator is not None:
                invert_options["estimator"] = estimator
            fit = invert(cells, **invert_options, allow_unequilibrated=allow_unequilibrated)
            if has_metrics:
                truth = prepare_dataset(cells, "epsilon_true")["epsilon_true"]
                fit = fit.assign(compare(fit, truth, metrics=user_metrics))
            warning_messages = get_equilibration_warnings(cells)  # `invert` emitted the others
            cells = fit.assign(cells.drop_vars(list(fit), errors="ignore"))
        if "uses_truth" in cells:
            warning_messages += iter_uses_truth_warnings(
                np.extract(cells["uses_truth"], cells["estimator"]).tolist()
            )
        if "stderr" in variable_names:
            warning_messages += _get_stderr_warnings(cells)
        if variable_names or file_name.endswith(".csv"):
            cells = _select_variables(cells, variable_names)
        write_file = _WRITER_BY_SUFFIX[file_name[file_name.rindex(".") :]]
        write_file(cells, output_path, force=force)
    for message in warning_messages:
        emit_warning(message)
    return written_paths


def validate_result_path(path: Path, *, force: bool) -> None:
    """Raise InputError unless the result of `analyze` may be written to `path`.

    Only the path is inspected, so callers can validate `path` before the analysis runs.
    """
    is_zarr = path.suffix.casefold() == ".zarr"
    if not (is_zarr or path.suffix.casefold() == ".nc"):
        raise InputError(
            f"{path}: the output path of `tevol analyze` must end with .zarr or .nc; use --csv to "
            "write the recovery table as CSV."
        )
    if is_zarr and os.path.lexists(path) and not _is_result_directory(path):
        raise InputError(
            f"{path}: the output path exists, and is not a directory that contains only a result "
            "of `tevol analyze`, so even --force does not overwrite it; use a new path."
        )
    validate_output_path(path, force=force, allow_directory=is_zarr)


def _is_result_directory(directory: Path) -> bool:
    """Return whether `directory` contains a result from `write_zarr`, and nothing else."""
    try:
        root_metadata = json.loads((directory / "zarr.json").read_bytes())
        expected_entries = {"zarr.json", *root_metadata["consolidated_metadata"]["metadata"]}
        return (
            _RESULT_MARKER_ATTRIBUTE in root_metadata["attributes"]
            and set(os.listdir(directory)) <= expected_entries
        )
    except OSError, ValueError, LookupError, TypeError:
        return False


def _get_stderr_warnings(fit: xr.Dataset) -> list[str]:
    """Return a list with one warning that names the estimators of `fit` whose stderr is all NaN.

    The list is empty if every estimator has a stderr. Raise InputError if no estimator has one.
    """
    estimator_names = (
        np.ravel(fit["estimator"]).tolist() if "estimator" in fit.coords else ["the estimator"]
    )
    names_without_stderr = estimator_names
    if "stderr" in fit:
        valid_mask = fit["stderr"].notnull().any(PAIR_DIMS)
        estimator_masks = (
            [*valid_mask.transpose("estimator", ...)]
            if "estimator" in valid_mask.dims
            else [valid_mask]
        )
        # Test the last cell first. That usually suffices, and avoids fitting every cell twice.
        stderr_flags = (mask[(-1,) * mask.ndim] or mask.any() for mask in estimator_masks)
        names_without_stderr = [
            estimator_name
            for estimator_name, has_stderr in zip(estimator_names, stderr_flags, strict=True)
            if not has_stderr
        ]
    message = f"There is no stderr from {', '.join(names_without_stderr)} for these cells"
    if names_without_stderr == estimator_names:
        raise InputError(
            f"{message}. Standard errors require a successful fit by the estimator "
            "'pseudolikelihood' or 'likelihood', or by a user estimator that returns a "
            "tevol.Estimate."
        )
    return [f"{message}, so stderr is exported as NaN."] if names_without_stderr else []


def _select_variables(dataset: xr.Dataset, variable_names: list[str]) -> xr.Dataset:
    """Select `variable_names`; raise InputError if the list is empty or a name is unknown."""
    available_names = [str(variable_name) for variable_name in dataset]
    if not variable_names:
        other_names = [
            variable_name
            for variable_name in available_names
            if variable_name not in ("epsilon", "stderr")
        ]
        raise InputError(
            f"A CSV file requires --variable: epsilon, stderr, or one of {', '.join(other_names)}."
        )
    if unknown_names := [
        variable_name for variable_name in variable_names if variable_name not in available_names
    ]:
        raise InputError(
            f"There is no variable {unknown_names[0]} in dataset; --variable must be one of "
            f"{', '.join(available_names)}." + format_suggestion(unknown_names[0], available_names)
        )
    return dataset[variable_names]


def write_fasta(
    dataset: xr.Dataset, path: Path, *, force: bool, allow_unequilibrated: bool
) -> list[Path]:
    """Write the sequences of the only cell in `dataset` to `path`, and return all written paths.

    Sidecar files hold the contacts (with sites numbered from 1), the coordinates of a lattice fold
    and any trees. An existing sidecar file with identical content does not require `force`.
    """
    dataset = restore_grid_dimensions(
        prepare_dataset(dataset, "sequences", "energy", "contacts", "xyz")
    )
    if varying_dims := [dim for dim in CELL_DIMS if dataset.sizes.get(dim, 1) > 1]:
        example_selectors = " ".join(
            f"--select {dim}={dataset[dim].item(0)}" for dim in varying_dims
        )
        raise InputError(
            f"Cannot export {path}: the selection has multiple labels along "
            f"{', '.join(varying_dims)}, but a FASTA file holds one cell; select one, for example "
            f"with {example_selectors}"
        )
    cell = dataset.squeeze([dim for dim in CELL_DIMS if dim in dataset.dims])
    cell = cell.isel(site=slice(int(cell["length"])), contact=slice(int(cell["n_contacts"])))
    if not cell["done"]:
        raise InputError(
            f"Cannot export {path}: the selected cell is unfinished (done=False); resume the "
            "sweep with `tevol run`."
        )
    if not (cell["equilibrated"] or allow_unequilibrated):
        raise InputError(
            f"Cannot export {path}: the selected cell is not equilibrated; pass "
            "--allow-unequilibrated to export its sequences regardless."
        )
    is_gzipped = path.suffix.casefold() == ".gz"
    stem = Path(path.stem).stem if is_gzipped else path.stem
    contacts = pd.DataFrame(cell["contacts"].to_numpy().astype(int) + 1, columns=["i", "j"])
    sidecar_tables = {path.with_name(f"{stem}.contacts.csv"): contacts}
    # A protein structure already has a coordinate file.
    if not is_structure_name(cell["conformation_name"].item()):
        xyz = pd.DataFrame(cell["xyz"].to_numpy().astype(int), columns=[*"xyz"])
        sidecar_tables[path.with_name(f"{stem}.fold.csv")] = xyz
    sidecar_texts = {
        sidecar_path: format_csv(table) for sidecar_path, table in sidecar_tables.items()
    }
    leaf_titles = None
    tree_text = str(cell.get("tree", xr.DataArray(NO_TREE)).to_numpy())
    if tree_text != NO_TREE:
        leaf_titles, newick = _format_titles_and_newick(prepare_dataset(cell, "leaf"), tree_text)
        sidecar_texts[path.with_name(f"{stem}.nwk")] = newick
    validate_output_path(path, force=force)
    for sidecar_path, text in sidecar_texts.items():
        is_same_size = sidecar_path.is_file() and sidecar_path.stat().st_size == len(text.encode())
        validate_output_path(
            sidecar_path,
            force=force or (is_same_size and sidecar_path.read_bytes() == text.encode()),
        )

    threshold_and_selection = float(cell["threshold"]), float(cell.get("selection", 0))
    title_tags = format_title_tags(
        *threshold_and_selection, equilibrated=bool(cell["equilibrated"])
    ).encode()
    if not is_gzipped:
        shortest_record = _FASTA_RECORD_FORMAT % (b"1", 0, title_tags, bytes(cell.sizes["site"]))
        validate_disk_space(path, cell.sizes["sequence"] * len(shortest_record))

    ascii_by_residue_code = np.frombuffer(AMINO_ACIDS.encode(), np.uint8)
    draw_indices = get_draw_indices(cell)
    with atomic_write(path) as temporary_path:
        with (
            gzip.open(temporary_path, "wb", compresslevel=1)
            if is_gzipped
            else temporary_path.open("wb")
        ) as fasta_file:
            for chunk_slice in _iter_chunk_slices(cell["sequences"]):
                chunk = cell[["sequences", "energy"]].isel(sequence=chunk_slice).compute()
                sequences = ascii_by_residue_code[chunk["sequences"]]
                energies = chunk["energy"].to_numpy().tolist()
                titles = (
                    leaf_titles[chunk_slice]
                    if leaf_titles
                    else [b"%d" % number for number in (draw_indices[chunk_slice] + 1).tolist()]
                )
                records = zip(titles, energies, sequences, strict=True)
                fasta_file.write(
                    b"".join(
                        _FASTA_RECORD_FORMAT % (title, energy, title_tags, sequence.tobytes())
                        for title, energy, sequence in records
                    )
                )
        # Write the sidecar files before the FASTA file is renamed to `path`, so that the new
        # sequences never appear next to the files of a different fold.
        write_text_files(sidecar_texts)
    return [path, *sidecar_texts]


def _format_titles_and_newick(cell: xr.Dataset, tree_text: str) -> tuple[list[bytes], str]:
    """Return the start of each sequence's FASTA title, and one line of Newick for each family.

    `tree_text` is the stored `tree` of `cell`. If there are several families, each leaf name is
    prefixed with its family number.
    """
    tree = build_tree(tree_text)
    tree_positions = cell[["family", "leaf"]].compute()
    leaf_names = tree.get_leaf_names()
    is_single_family = len(np.unique(tree_positions["family"])) == 1
    family_indices = tree_positions["family"].to_numpy().tolist()
    leaf_indices = tree_positions["leaf"].to_numpy().tolist()
    titles = []
    names_by_family = defaultdict[int, dict[int, str]](dict)
    for family_index, leaf_index in zip(family_indices, leaf_indices, strict=True):
        leaf_name = (
            leaf_names[leaf_index]
            if is_single_family
            else f"f{family_index + 1}_{leaf_names[leaf_index]}"
        )
        names_by_family[family_index][leaf_index] = leaf_name
        titles.append(f"{leaf_name} family={family_index + 1}".encode())
    return titles, "".join(
        f"{tree.format_newick(leaf_name_by_index)}\n"
        for leaf_name_by_index in names_by_family.values()
    )


def _iter_chunk_slices(sequences: xr.DataArray) -> Iterator[slice]:
    """Yield a slice for each Dask chunk along `sequence`, or one slice if there are no chunks."""
    chunk_sizes = sequences.chunksizes.get("sequence", [sequences.sizes["sequence"]])
    return itertools.starmap(slice, itertools.pairwise(np.cumsum([0, *chunk_sizes])))


def write_csv(dataset: xr.Dataset, path: Path, *, force: bool) -> None:
    """Write `dataset` to `path` in long format, with a row for each combination of labels.

    A single matrix is written instead as a labelled square table, which a spec can read.
    """
    dim_sets = {frozenset(variable.dims) for variable in dataset.values()}
    if not all(dim_set <= max(dim_sets, key=len) for dim_set in dim_sets):
        dims_text = "; ".join(
            f"{variable_name} has {data_array.dims}"
            for variable_name, data_array in dataset.items()
        )
        raise InputError(
            f"{path}: a CSV table requires one variable whose dimensions include those of all "
            f"other variables, but {dims_text}. Export the variables to separate files."
        )
    validate_output_path(path, force=force)
    validate_disk_space(path, max(variable.size for variable in dataset.values()))
    with (
        atomic_write(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as file,
    ):
        if len(dataset) == 1 and set(dataset.squeeze().dims) == set(PAIR_DIMS):
            [matrix] = dataset.squeeze().values()
            table = pd.DataFrame(matrix.transpose(*PAIR_DIMS).to_pandas()).rename_axis(index=None)
            file.write(format_csv(table, index=True))
            return
        if "sequence" in dataset.dims:
            dataset = dataset.assign_coords(sequence=get_draw_indices(dataset))
            dataset = dataset.drop_vars("draw", errors="ignore")
        dataset = dataset.assign_coords(
            {dim: dataset[dim] for dim in dataset.dims if dim not in dataset.coords}
        )
        dims = max((variable.dims for variable in dataset.values()), key=len)
        # A stacked dimension has a column for each of its levels, and none of its own.
        index_names = [name for dim in dims for name in dataset.get_index(dim).names]
        column_names = index_names + [
            name for name in dataset.variables if name not in (*dims, *index_names)
        ]
        file.write(format_csv(pd.DataFrame(columns=column_names)))
        for batch in _iter_row_batches(dataset, dims):
            file.write(_format_rows(batch.compute(), column_names, dims))


def _format_rows(
    dataset: xr.Dataset, column_names: list[Hashable], dims: Sequence[Hashable]
) -> str:
    """Format the variables `column_names` of `dataset` as CSV rows, in row-major order of `dims`.

    Each variable is formatted before it is broadcast, because a label repeats in many rows.
    """
    sizes = {dim: dataset.sizes[dim] for dim in dims}
    columns = []
    for name in column_names:
        variable = dataset.variables[name]
        fields = format_csv_fields(variable.to_numpy(), "\n" if name == column_names[-1] else ",")
        columns.append(xr.Variable(variable.dims, fields).set_dims(sizes).data)  # type: ignore[no-untyped-call]
    return "".join(np.stack(columns, axis=-1).ravel().tolist())


def _iter_row_batches(dataset: xr.Dataset, dims: Sequence[Hashable]) -> Iterator[xr.Dataset]:
    """Yield slices of `dataset` of at most _ROW_BATCH_SIZE rows, in row-major order of `dims`."""
    if not dims:
        yield dataset
        return
    outer_dim, *inner_dims = dims
    rows_per_label = int(np.prod([dataset.sizes[dim] for dim in inner_dims]))
    labels_per_batch = max(_ROW_BATCH_SIZE // rows_per_label, 1)
    for start in range(0, dataset.sizes[outer_dim], labels_per_batch):
        batch = dataset.isel({outer_dim: slice(start, start + labels_per_batch)})
        if rows_per_label <= _ROW_BATCH_SIZE:
            yield batch
        else:
            yield from _iter_row_batches(batch, inner_dims)


def write_netcdf(dataset: xr.Dataset, path: Path, *, force: bool) -> None:
    """Write `dataset` to `path` as NetCDF, compressing the per-sequence variables."""
    validate_output_path(path, force=force)
    text_variable_names = [
        variable_name
        for variable_name in dataset
        if variable_name in DATA_VARIABLES and DATA_VARIABLES[str(variable_name)].is_long_text
    ]
    dataset = dataset.assign(dataset[text_variable_names].compute(scheduler="threads"))
    dataset = dataset.drop_encoding()
    if any(variable.dtype == object and variable.chunks for variable in dataset.values()):
        # xarray would compute the string variables separately first, which runs each fit twice.
        dataset = dataset.compute()
    if "draw" in dataset.coords and dataset["draw"].ndim:
        # Without chunks, the entire coordinate would be materialized at once.
        dataset = dataset.assign_coords(draw=dataset["draw"].variable.chunk(_ROW_BATCH_SIZE))
    compression = {"zlib": True, "complevel": 1}
    encoding = {
        variable_name: compression
        | {"chunksizes": tuple(map(max, dataset[variable_name].chunks or ())) or None}
        for variable_name in ("sequences", "energy", "draw")
        if variable_name in dataset.variables
    }
    uncompressed_byte_count = sum(
        dataset[variable_name].nbytes for variable_name in dataset if variable_name not in encoding
    )
    validate_disk_space(path, uncompressed_byte_count)
    with atomic_write(path) as temporary_path:
        try:
            _run_cancellable_write(
                lambda: dataset.to_netcdf(temporary_path, engine="netcdf4", encoding=encoding)
            )
        except (OSError, RuntimeError) as error:
            # NetCDF reports a full disk as "HDF error" or "Permission denied", so extend the file
            # to get the operating system's error. The failed write may have been past the end of
            # the file, beyond the space reserved for other variables.
            append_zeros(temporary_path, uncompressed_byte_count + 2**20)
            raise StorageError(f"{path}: cannot write the NetCDF file: {error}.") from None


def write_zarr(result: xr.Dataset, path: Path, *, force: bool) -> None:
    """Compute `result`, from `analyze`, and write it to the directory `path` as Zarr."""
    validate_result_path(path, force=force)
    result = result.drop_encoding().compute().assign_attrs({_RESULT_MARKER_ATTRIBUTE: 1})
    result.attrs.pop("tevol_format_version", None)  # this attribute identifies a sweep's store
    # Zarr has no standard data type for NumPy's fixed-width strings.
    string_variables = {
        variable_name: variable.astype(object)
        for variable_name, variable in result.variables.items()
        if variable.dtype.kind == "U"
    }
    with atomic_write(path) as temporary_path, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Consolidated metadata")
        _run_cancellable_write(
            lambda: result.assign(string_variables).to_zarr(temporary_path, zarr_format=3)
        )
        validate_result_path(path, force=force)  # `path` may have changed during a long fit
        if path.exists():
            # Move the old result into the temporary directory, which `atomic_write` deletes.
            path.resolve().rename(f"{temporary_path}.replaced")


_WRITER_BY_SUFFIX = {".csv": write_csv, ".nc": write_netcdf, ".zarr": write_zarr}


def _run_cancellable_write(write: Callable[[], object]) -> None:
    """Call `write` on a worker thread, and on Ctrl-C cancel the write before its next Dask task.

    A worker thread receives no signals. If xarray were interrupted while it held its lock on a
    NetCDF file, it would deadlock when closing the file.
    """
    cancel_event = threading.Event()

    def raise_if_cancelled(*_: object) -> None:
        if cancel_event.is_set():
            raise CancelledError

    with Callback(pretask=raise_if_cancelled), ThreadPoolExecutor(1) as executor:
        try:
            executor.submit(write).result()
        finally:
            cancel_event.set()
