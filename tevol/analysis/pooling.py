"""Treat the sequences of several cells as one database (Section 5 of the lattice paper)."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd
import xarray as xr

from tevol.analysis.cells import recount_selected_sequences
from tevol.analysis.validation import prepare_dataset
from tevol.errors import InputError, format_suggestion
from tevol.model.phylogeny import build_tree
from tevol.progress import report_progress
from tevol.storage.axes import POOLABLE_DIMS, UNPOOLABLE_REASONS
from tevol.storage.schema import OPTIONAL_CELL_DIMS, PAIR_DIMS, POOLED_PREFIX


@report_progress
def pool(dataset: xr.Dataset, over: str | Sequence[str]) -> xr.Dataset:
    """Treat the sequences of several cells as one database, for `invert` or `analyze`.

    This is Section 5 of the lattice paper. Use it instead of `.sum()`, which would skip unfinished
    cells and also sum `gamma`. Cells with the same contacts and tree have the same sequences, and
    are counted once.

    Parameters
    ----------
    dataset
        Cells from `open`. They must all be finished.
    over
        One or more of "conformation", "length", "replica", "T_evol", "selection" and "phylogeny".
        T_evol must be finite.

    Returns
    -------
    xarray.Dataset
        A lazy dataset with pools instead of cells. `N_seq` is the number of sequences from each
        cell.

        - `counts`, `n_contacts` and `ess` are summed over the cells.
        - `gamma` is that of all the contact graphs together.
        - `T_evol` is the mean temperature, if it is pooled.
        - `equilibrated` and `rhat` are those of the worst cell.
        - Per-cell variables, such as `sequences` and `contacts`, keep the pooled dimensions, which
          are renamed to `pooled_length` and so on.
        - `is_copy` marks the cells that were excluded as copies, if there are any.

    Examples
    --------
    >>> pooled = tevol.pool(tevol.open("sweep.zarr"), over=["conformation", "length"])
    >>> pooled.counts.dims
    ('matrix', 'T_evol', 'composition', 'replica', 'N_seq', 'aa_i', 'aa_j')
    >>> int(pooled.n_contacts)  # two folds with 28 contacts, and two with 105
    266
    """
    required_names = "counts", "done", "exists", "n_contacts", "gamma", "rhat", "ess"
    dataset = recount_selected_sequences(prepare_dataset(dataset, *required_names))
    dims = _resolve_pooled_dims(dataset, over)
    flags = dataset[["done", "exists"]].compute(scheduler="threads")
    unfinished_count = int(((flags["exists"] == 1) & (flags["done"] != 1)).sum())
    if unfinished_count:
        raise InputError(
            f"{unfinished_count:,} of the cells to pool are unfinished or masked (exists=True, but "
            "`done` is not True). Resume the sweep with `tevol run`, or select only finished cells."
        )

    included_mask = dataset["exists"]
    copy_mask = _find_duplicate_cells(dataset, dims)
    if copy_mask.any():
        included_mask = included_mask & ~copy_mask
        dataset = dataset.assign(is_copy=copy_mask | dataset.get("is_copy", False))
        dataset["is_copy"].attrs = {"long_name": "the cell repeats another in its pool"}

    def sum_cells(values: xr.DataArray) -> xr.DataArray:
        """Sum `values` over the included cells. A broadcast value counts once per cell."""
        included_values = values.where(included_mask, 0)
        missing_indexes = {
            dim: dataset.indexes[dim] for dim in dims if dim not in included_values.dims
        }
        return included_values.expand_dims(missing_indexes).sum(dims, skipna=False)

    n_contacts = sum_cells(dataset["n_contacts"])
    exists = n_contacts > 0
    pooled_variables = {
        "counts": sum_cells(dataset["counts"]).where(exists),
        "n_contacts": n_contacts,
        "gamma": sum_cells(dataset["gamma"] * dataset["n_contacts"]) / n_contacts.where(exists),
        "exists": exists,
        "done": sum_cells(dataset["done"]) > 0,
        "equilibrated": (sum_cells(~dataset["equilibrated"]) == 0) & exists,
        "rhat": dataset["rhat"].fillna(1).max(dims).where(exists),
        "ess": sum_cells(dataset["ess"]).where(exists),
    }
    result = dataset.drop_vars(pooled_variables).rename({dim: POOLED_PREFIX + dim for dim in dims})
    for variable_name, values in pooled_variables.items():
        result[variable_name] = values.drop_attrs(deep=False).assign_attrs(
            dataset[variable_name].attrs
        )
    for dim in dims:
        result[POOLED_PREFIX + dim].attrs = dataset[dim].attrs | {"stored": dataset.sizes[dim]}
    if "T_evol" in dims:
        result = result.assign_coords(T_evol=dataset["T_evol"].mean(keep_attrs=True))
    return result


def _find_duplicate_cells(dataset: xr.Dataset, dims: Sequence[str]) -> xr.DataArray:
    """Mark each cell whose sequences repeat those of an earlier cell along `dims`.

    A stream is seeded by content, so two conformations or trees with equal content give equal
    sequences. The counts confirm each match, as the cells may come from different seeds.
    """
    content_ids = _get_content_ids(dataset, dims)
    if not content_ids:
        return xr.DataArray(False)
    if "conformation" in content_ids and POOLED_PREFIX + "length" in dataset.dims:
        raise InputError(
            "Cannot pool over conformation after length: dataset is already pooled over 'length', "
            "and conformations with identical contacts would be counted twice. Pass "
            "over=['length', 'conformation'] in one call."
        )
    # Integer weights keep the sum exact, whatever its order.
    shape = [dataset.sizes[dim] for dim in PAIR_DIMS]
    checksum_weights = xr.DataArray(
        np.random.default_rng(0).integers(2**16, size=shape), dims=PAIR_DIMS
    )
    weighted_counts = dataset["counts"] * checksum_weights
    checksum = weighted_counts.sum({"N_seq", *PAIR_DIMS} & set(weighted_counts.dims), skipna=False)
    checksum = checksum.compute(scheduler="threads")
    index_arrays = {
        dim: xr.DataArray(np.arange(dim_size), dims=[dim])
        for dim, dim_size in checksum.sizes.items()
    }
    checksum = checksum.drop_vars(checksum.coords)
    keys = xr.broadcast(checksum, *(index_arrays | content_ids).values())
    is_repeated = pd.MultiIndex.from_arrays([key.to_numpy().ravel() for key in keys]).duplicated()
    copy_mask = checksum.copy(data=is_repeated.reshape(checksum.shape)) & checksum.notnull()
    constant_dims = [dim for dim in copy_mask.dims if (copy_mask == copy_mask[{dim: 0}]).all()]
    return copy_mask.isel(dict.fromkeys(constant_dims, 0))


def _get_content_ids(dataset: xr.Dataset, dims: Sequence[str]) -> dict[Hashable, xr.DataArray]:
    """Return integer IDs that are equal for cells with the same contact map or tree.

    The keys are "conformation" and "phylogeny", each only if it is in `dims` and has a duplicate.
    """
    content_ids: dict[Hashable, xr.DataArray] = {}
    if "conformation" in dims and "contacts" in dataset:
        contacts = dataset["contacts"].compute(scheduler="threads")
        contacts = contacts.transpose(..., "conformation", "contact", "end")
        contact_maps = contacts.to_numpy().reshape(-1, contacts.sizes["contact"] * 2)
        ids = pd.factorize(np.array([row.tobytes() for row in contact_maps], object))[0]
        # Nonexistent cells have no contacts, and must not match each other.
        ids = np.where(contact_maps[:, 0] >= 0, ids, -1 - np.arange(len(ids)))
        content_ids["conformation"] = xr.DataArray(
            ids.reshape(contacts.shape[:-2]), dims=contacts.dims[:-2]
        )
    if "phylogeny" in dims and "tree" in dataset:
        trees = dataset["tree"].compute(scheduler="threads")
        digests = np.array([build_tree(str(tree)).digest for tree in trees.to_numpy().ravel()])
        content_ids["phylogeny"] = xr.DataArray(
            pd.factorize(digests)[0].reshape(trees.shape), dims=trees.dims
        )
    return {dim: ids for dim, ids in content_ids.items() if (np.diff(np.sort(ids)) == 0).any()}


def _resolve_pooled_dims(dataset: xr.Dataset, over: str | Sequence[str]) -> list[str]:
    """Return the distinct dimensions in `over`, or raise `InputError` if one cannot be pooled."""
    dims = list(dict.fromkeys([over] if isinstance(over, str) else over))
    for dim in dims or ["nothing"]:
        if dim not in POOLABLE_DIMS:
            reason = UNPOOLABLE_REASONS.get(dim, f"the choices are {', '.join(POOLABLE_DIMS)}")
            raise InputError(
                f"Cannot pool over {dim}: {reason}." + format_suggestion(dim, POOLABLE_DIMS)
            )
        if dim not in dataset.coords and dim in OPTIONAL_CELL_DIMS:
            raise InputError(
                f"Cannot pool over {dim}: the sweep has no such axis, because the spec's grid does "
                f"not set {dim!r}."
            )
        if dim not in dataset.dims:
            raise InputError(
                f"Cannot pool over {dim}: {dim} is not a dimension of dataset, because one value "
                f"has already been selected. Pool before selecting along {dim}."
            )
        if dim == "T_evol" and np.isinf(dataset[dim]).any():
            raise InputError(
                "Cannot pool over T_evol: the coordinate includes inf. Select the finite values."
            )
        if not dataset.indexes[dim].is_unique:
            labels = dataset.indexes[dim]
            raise InputError(
                f"Cannot pool over {dim}: the label {labels[labels.duplicated()][0]} is repeated "
                "in dataset, so the cells with that label would count twice. Select each label "
                "once."
            )
    return dims
