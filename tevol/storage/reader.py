"""Open sweep stores for reading, and find the work that remains in them.

A *split* cell spans several chunks along `sequence`, and each of those chunks is a *part*.

Dask's threaded scheduler is passed as a function, because its name would import `distributed`.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Self

import dask.threaded
import numpy as np
import xarray as xr
import zarr
from numpy.typing import NDArray

from tevol.errors import InputError
from tevol.progress import report_progress
from tevol.storage.axes import get_cell_dims
from tevol.storage.concatenation import assign_position_coords, combine_sweeps
from tevol.storage.integrity import VerifyingStore, list_chunk_indices
from tevol.storage.layout import Index, Layout, is_in_bounds
from tevol.storage.location import Location, StorePath
from tevol.storage.root import RootMetadata
from tevol.storage.schema import (
    ADDED_AFTER_FIRST_RELEASE,
    DATA_VARIABLES,
    PART_SUMMARY_VARIABLES,
    REQUIRED_CELL_DIMS,
    build_schema,
)

# These are small, and every analysis function reads them before it builds its lazy result.
_EAGER_VARIABLES = "threshold", "T_fold", "competitors", "leaves"


@report_progress
def open(store: StorePath | Iterable[StorePath], *, partial: bool = False) -> xr.Dataset:  # noqa: A001
    """Open a sweep's results as a lazy, labelled dataset.

    Parameters
    ----------
    store
        The path or URL that `run` wrote to, or a list of them. The specs of several stores must
        differ along exactly one axis, such as `length`; they are concatenated into one sweep.
    partial
        Whether to allow an unfinished store. The variable `done` marks the finished cells.

    Returns
    -------
    xarray.Dataset
        A *cell* has the dimensions `matrix`, `T_evol`, `composition`, `length`, `conformation` and
        `replica`, and then `selection` and `phylogeny` if the spec sets them. `aa_i` and `aa_j`
        are labelled ACDEFGHIKLMNPQRSTVWY. Energies are in the units of the matrix, after any
        scaling. The attribute `long_name` describes each variable. The main variables are:

        - `counts` (cell, N_seq, aa_i, aa_j): the number of contacts between two amino acids in
          the first N_seq sequences. It is symmetric.
        - `sequences` (cell, sequence, site): indices into `aa_i`, padded with 255.
        - `energy` (cell, sequence): the native energy.
        - `epsilon_true` (matrix, aa_i, aa_j): the matrix that was used for sampling.
        - `contacts` (length, conformation, contact, end): pairs of zero-based site indices,
          padded with -1.
        - `xyz` (length, conformation, site, axis): positions, in lattice units or Å.
        - `done`, `exact`, `equilibrated` (cell): whether the cell is stored, was sampled exactly,
          and passed its diagnostics, `rhat` and `ess`.

    Raises
    ------
    InputError
        If `store` is not a sweep or is unfinished, or if several stores are incompatible.

    See Also
    --------
    analyze : Recover each cell's matrix.
    status : Report the progress of a sweep.

    Examples
    --------
    >>> ds = tevol.open("sweep.zarr")
    >>> ds.T_evol.values
    array([30., 50., 80.])
    >>> ds.counts.sel(matrix="MJ2", T_evol=30, length=27, N_seq=100).dims
    ('composition', 'conformation', 'replica', 'aa_i', 'aa_j')
    """
    if isinstance(store, Iterable) and not isinstance(store, str):
        return combine_sweeps([(str(path), open(path, partial=partial)) for path in store])
    location = Location.from_path(store)
    root = RootMetadata.from_location(location)
    if root.arrays is None:
        raise InputError(
            f"{store}: the store is not initialized (it has no array metadata); run the "
            "sweep again to resume it."
        )
    dataset: xr.Dataset = xr.open_zarr(
        _open_verifying_store(location, root), consolidated=True, zarr_format=3
    )
    schema = build_schema(get_cell_dims([*REQUIRED_CELL_DIMS, *dataset.dims]), is_split=False)
    for variable_name in ADDED_AFTER_FIRST_RELEASE:
        variable = schema[variable_name]
        if variable_name not in dataset and set(variable.dims) <= set(dataset.dims):
            shape = [dataset.sizes[dim] for dim in variable.dims]
            dataset[variable_name] = (
                variable.dims,
                np.full(shape, variable.fill_value),
                variable.attrs,
            )
    schema_names = [variable_name for variable_name in DATA_VARIABLES if variable_name in schema]
    invalid_names = [
        variable_name
        for variable_name in schema_names
        if variable_name not in dataset or dataset[variable_name].dims != schema[variable_name].dims
    ]
    if invalid_names:
        raise InputError(
            f"{store}: the store is not a complete sweep, because these variables are missing or "
            f"have unexpected dimensions: {', '.join(invalid_names)}. Open the store with "
            "xarray.open_zarr instead."
        )
    if not partial:
        unfinished_mask = compute_unfinished_mask(dataset)
        if unfinished_mask.any():
            is_first_sampler = root.attrs.get("sampler_version") == 1
            version_hint = " with tevol 0.1.0 (commit a2f279f)" if is_first_sampler else ""
            raise InputError(
                f"{store}: {unfinished_mask.sum():,} cells are unfinished. Run the sweep "
                f"again{version_hint} to resume it, or open the finished cells with --partial "
                "(in Python, partial=True)."
            )

    eager_names = [
        variable_name for variable_name in _EAGER_VARIABLES if variable_name in schema_names
    ]
    eager_dataset = dataset[eager_names].compute(scheduler=dask.threaded.get)
    for variable_name in map(str, eager_dataset):
        dataset[variable_name] = eager_dataset[variable_name]
    for variable_name in schema_names:
        if DATA_VARIABLES[variable_name].is_long_text:
            # Dask cannot choose chunk sizes for the object dtype.
            dataset[variable_name] = dataset[variable_name].astype(object).chunk(-1)
    return assign_position_coords(
        convert_to_fixed_width_strings(dataset, dataset.dims)[schema_names]
    )


def _open_verifying_store(location: Location, root: RootMetadata) -> VerifyingStore:
    """Open the sweep at `location` as a read-only Zarr store that verifies every chunk read."""
    return VerifyingStore(location, root.store_id, root.sampled_variables, len(root.cell_dims))


def open_arrays(location: Location, root: RootMetadata) -> Any:
    """Open a sweep as a read-only Zarr group that verifies chunks, without xarray or Dask."""
    store = _open_verifying_store(location, root)
    return zarr.open_group(store, mode="r", zarr_format=3, use_consolidated=True)


def convert_to_fixed_width_strings(dataset: xr.Dataset, dims: Iterable[Hashable]) -> xr.Dataset:
    """Load as fixed-width strings the string variables whose dimensions are all in `dims`.

    xarray cannot mask NumPy's variable-width strings, which `where` and `idxmin` require.
    """
    string_variables = {
        variable_name: (variable.dims, _load_fixed_width_strings(variable), variable.attrs)
        for variable_name, variable in dataset.variables.items()
        if variable.dtype.kind == "T" and set(variable.dims) <= set(dims)
    }
    return dataset.assign(string_variables)


def _load_fixed_width_strings(string_variable: xr.Variable[Any, Any]) -> NDArray[np.str_]:
    """Load the variable-width strings in `string_variable` as a fixed-width NumPy array."""
    return np.array(
        string_variable.to_base_variable().compute(scheduler=dask.threaded.get).values.tolist(), str
    )


def compute_unfinished_mask(dataset: xr.Dataset) -> NDArray[np.bool_]:
    """Return a mask, with the grid's shape, of the cells that exist and are not done."""
    flags = dataset[["done", "exists"]].compute(scheduler=dask.threaded.get)
    return np.asarray((~flags.done & flags.exists).transpose(*get_cell_dims(dataset.dims)))


@dataclass(frozen=True)
class PendingWork:
    """Pending work is the set of cells, and parts of split cells, that a store is missing."""

    layout: Layout  # the stored layout, which a resumed run must use
    cell_mask: NDArray[np.bool_]  # True for each unfinished cell
    stored_parts: dict[Index, set[int]]  # the stored part indices of each unfinished split cell

    @classmethod
    def from_store(cls, location: Location, dataset: xr.Dataset) -> Self:
        """Find the pending work of the store at `location`, which is open as `dataset`."""
        layout = get_layout(dataset)
        cell_mask = compute_unfinished_mask(dataset)
        stored_parts = list_stored_parts(location, layout) if cell_mask.any() else {}
        return cls(
            layout,
            cell_mask,
            {index: parts for index, parts in stored_parts.items() if cell_mask[index]},
        )

    @property
    def sequence_count(self) -> int:
        """The number of sequences that remain to be stored."""
        stored_part_indices = (index for parts in self.stored_parts.values() for index in parts)
        required_count = int(self.cell_mask.sum()) * self.layout.sizes["sequence"]
        return required_count - sum(
            len(self.layout.get_part_range(index)) for index in stored_part_indices
        )


def get_layout(dataset: xr.Dataset) -> Layout:
    """Return the dimension sizes and chunk sizes of the store that `dataset` was opened from."""
    sequences = dataset.sequences
    chunk_sizes = dict(zip(map(str, sequences.dims), sequences.encoding["chunks"], strict=True))
    return Layout({str(dim): size for dim, size in dataset.sizes.items()}, chunk_sizes)


def list_stored_parts(location: Location, layout: Layout) -> dict[Index, set[int]]:
    """Map the index of each split cell to the indices of its completely stored parts.

    Parts outside the grid are ignored. They remain if a store was copied over a larger one.
    """
    stored_parts: dict[Index, set[int]] = {}
    if layout.part_count > 1:
        shape = (*(layout.sizes[dim] for dim in get_cell_dims(layout.sizes)), layout.part_count)
        indices_by_variable = (
            {
                chunk_index[: len(shape)]
                for chunk_index in list_chunk_indices(location, variable_name)
            }
            for variable_name in PART_SUMMARY_VARIABLES
        )
        for index in set.intersection(*indices_by_variable):  # (*cell index, part index)
            if is_in_bounds(index, shape):
                stored_parts.setdefault(index[:-1], set()).add(index[-1])
    return stored_parts
