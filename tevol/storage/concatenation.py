"""Concatenate sweeps into one dataset, and restore the schema of sweeps that xarray combined."""

import itertools
import json
from collections.abc import Iterable
from typing import Any

import dask.threaded
import numpy as np
import pandas as pd
import xarray as xr

from tevol.errors import InputError
from tevol.storage.provenance import Provenance
from tevol.storage.schema import (
    CELL_DIMS,
    DATA_VARIABLES,
    PAIR_DIMS,
    POOLED_PREFIX,
    REQUIRED_CELL_DIMS,
)

_CHAIN_DIMS = ("site", "contact")  # shorter chains are padded along these dimensions


def combine_sweeps(sweeps: list[tuple[str, xr.Dataset]]) -> xr.Dataset:
    """Concatenate `sweeps`, given as (store name, dataset), along the axis where they differ."""
    if not sweeps:
        raise InputError("The list of stores is empty; `store` must have at least one path or URL.")
    datasets = [dataset for _, dataset in sweeps]
    if len(datasets) == 1:
        return datasets[0]
    concat_axes = set()
    for (left_store_name, left_sweep), (right_store_name, right_sweep) in itertools.combinations(
        sweeps, 2
    ):
        try:
            concat_axes.add(_find_concat_axis(left_sweep, right_sweep))
        except InputError as error:
            raise InputError(
                f"Cannot combine {left_store_name} and {right_store_name}: {error}"
            ) from None
    [axis] = concat_axes  # with two axes, some pair would differ along both and have raised
    fill_values = {
        variable_name: np.nan if variable.is_masked else variable.fill_value
        for variable_name, variable in DATA_VARIABLES.items()
    }
    # A variable without the axis is equal in all stores, so it is not read for comparison.
    combined = xr.concat(
        datasets,
        axis,
        data_vars="minimal",
        coords="minimal",
        compat="override",
        fill_value=fill_values,
        join="outer",
    )
    combined.attrs = _combine_attrs([dataset.attrs for dataset in datasets])
    return assign_position_coords(_merge_chain_chunks(combined.drop_encoding()))


def _find_concat_axis(left_sweep: xr.Dataset, right_sweep: xr.Dataset) -> str:
    """Return the one axis along which `left_sweep` and `right_sweep` differ.

    Raise `InputError` unless their settings and same-named inputs are equal, and their grids differ
    along exactly one axis, on which they have no label in common.
    """
    left_provenance = Provenance.from_attrs(left_sweep.attrs)
    right_provenance = Provenance.from_attrs(right_sweep.attrs)
    left_settings = _get_sweep_settings(left_provenance)
    right_settings = _get_sweep_settings(right_provenance)
    for key in left_settings | right_settings:
        left_value, right_value = left_settings.get(key), right_settings.get(key)
        if left_value != right_value:
            raise InputError(
                f"{key} is {left_value} in one and {right_value} in the other store; the "
                f"setting {key!r} must be equal in both stores."
            )

    left_grid, right_grid = left_provenance.spec["grid"], right_provenance.spec["grid"]
    differing_axes = [
        axis
        for axis in left_grid
        if left_grid[axis] != right_grid[axis]
        or not left_sweep.indexes[axis].equals(right_sweep.indexes[axis])
    ]
    has_conformation_files = not left_grid["length"]
    if has_conformation_files and {"length", "conformation"} <= set(differing_axes):
        differing_axes.remove("conformation")  # different lengths imply different files

    # A composition's fingerprint covers its residue counts, which depend on the sweep's lengths.
    # The prefix "set" matches the fingerprints of competitors and of coordinates.
    compared_prefixes = tuple(
        prefix
        for prefix in (*CELL_DIMS, "set")
        if prefix != "composition" or "length" not in differing_axes
    )
    for input_name, fingerprint in left_provenance.fingerprints.items():
        if (
            input_name.startswith(compared_prefixes)
            and right_provenance.fingerprints.get(input_name, fingerprint) != fingerprint
        ):
            raise InputError(
                f"the input {input_name} has different content in the two stores (its fingerprints "
                "differ); inputs with the same name must be identical, so rename one version."
            )

    if not differing_axes:
        raise InputError(
            "both stores contain the same cells, which would count twice; their grids must "
            "differ along exactly one axis."
        )
    if len(differing_axes) > 1:
        raise InputError(
            f"the grids differ in {' and '.join(differing_axes)}; only one axis may differ, got "
            f"{len(differing_axes)}."
        )
    [axis] = differing_axes
    common_labels = left_sweep.indexes[axis].intersection(right_sweep.indexes[axis])
    if len(common_labels):
        explanation = "and those cells would count twice"
        if has_conformation_files and axis in ("length", "conformation"):
            explanation = (
                "as each store numbers its conformation files from 0; put all files of one "
                "length in one sweep"
            )
        raise InputError(f"both stores have {axis} {common_labels[0]}, {explanation}.")
    return str(axis)


def _get_sweep_settings(provenance: Provenance) -> dict[str, Any]:
    """Return the settings of `provenance` that must be equal in combined sweeps.

    Each key is the phrase that identifies the setting in an error message.
    """
    spec = provenance.spec
    return {key: value for key, value in spec.items() if key != "grid"} | {
        "N_seq": spec["grid"]["N_seq"],
        "the sampler version": provenance.sampler_version,
        "a conformation": "a number" if spec["grid"]["length"] else "a file",
        "the set of axes": sorted(spec["grid"]),
    }


def _combine_attrs(store_attrs: list[dict[str, Any]]) -> dict[str, Any]:
    """Merge `store_attrs`, the dataset attributes of each combined store.

    The merged spec has the union of their labels. Where fingerprints or package versions differ,
    all distinct values are listed.
    """
    specs = [json.loads(attrs["spec"]) for attrs in store_attrs]
    grid = {
        axis: list(dict.fromkeys(label for spec in specs for label in spec["grid"][axis]))
        for axis in specs[0]["grid"]
    }
    combined_attrs = {"sampler_version": store_attrs[0]["sampler_version"]}
    combined_attrs["spec"] = json.dumps(specs[0] | {"grid": grid})
    for attribute_name in ("fingerprints", "versions"):
        mappings = [json.loads(attrs[attribute_name]) for attrs in store_attrs]
        entry_names = dict.fromkeys(entry_name for mapping in mappings for entry_name in mapping)
        distinct_values = {
            entry_name: dict.fromkeys(
                mapping[entry_name] for mapping in mappings if entry_name in mapping
            )
            for entry_name in entry_names
        }
        combined_attrs[attribute_name] = json.dumps(
            {entry_name: " and ".join(distinct_values[entry_name]) for entry_name in entry_names}
        )
    return combined_attrs


def restore_store_schema(dataset: xr.Dataset) -> xr.Dataset:
    """Lazily restore the dtypes and dimensions that xarray changes when it combines sweeps.

    xarray pads with NaN, which promotes integers and booleans to floats. It also broadcasts every
    variable along the concatenation dimension. Only the small input variables are read, to test
    whether they vary along that dimension.

    Parameters
    ----------
    dataset
        Any dataset, typically from `xarray.concat`, `merge` or `combine_by_coords`.

    Returns
    -------
    xarray.Dataset
        The dataset with a store's dtypes, fill values and, where the values allow, dimensions. It
        is unchanged if it already has them. It is also unchanged if it was masked, summed or
        averaged, so that it cannot be mistaken for complete cells.
    """
    variables = {
        variable_name: dataset.variables[variable_name]
        for variable_name in DATA_VARIABLES
        if variable_name in dataset.variables
    }
    altered_names = [
        variable_name
        for variable_name, variable in variables.items()
        if _has_promoted_dtype(variable_name, variable)
        or _find_added_dims(variable_name, variable, CELL_DIMS + _CHAIN_DIMS)
    ]
    if not altered_names or _was_masked_or_reduced(dataset):
        return dataset
    return _merge_chain_chunks(
        dataset.assign(
            {
                variable_name: _restore_variable(variable_name, variables[variable_name])
                for variable_name in altered_names
            }
        )
    )


def _restore_variable(variable_name: str, variable: xr.Variable[Any, Any]) -> xr.Variable[Any, Any]:
    """Cast `variable` to the dtype that the schema declares for `variable_name`.

    Also drop each dimension that concatenation added, if `variable` is constant along it.
    """
    # combine_by_coords also concatenates along the chain dimensions, where index 0 is not padding.
    variable = variable.isel(
        dict.fromkeys(_find_added_dims(variable_name, variable, _CHAIN_DIMS), 0)
    )
    if _has_promoted_dtype(variable_name, variable):
        variable = (
            _load_values(variable) if DATA_VARIABLES[variable_name].dtype is str else variable
        )
        variable = variable.fillna(DATA_VARIABLES[variable_name].fill_value).astype(
            DATA_VARIABLES[variable_name].dtype
        )
    if added_dims := _find_added_dims(variable_name, variable, CELL_DIMS):
        loaded_variable = _load_values(variable)
        variable = variable.isel(
            {
                dim: 0
                for dim in added_dims
                if loaded_variable.broadcast_equals(loaded_variable[{dim: 0}])
            }
        )
    return variable


def _has_promoted_dtype(variable_name: str, variable: xr.Variable[Any, Any]) -> bool:
    """Return whether `variable` is float or object, unlike `variable_name` in the schema."""
    is_read_as_float = (
        DATA_VARIABLES[variable_name].is_masked or DATA_VARIABLES[variable_name].dtype == "float64"
    )
    return variable.dtype.kind in "fO" and not (
        is_read_as_float or DATA_VARIABLES[variable_name].is_long_text
    )


def _find_added_dims(
    variable_name: str, variable: xr.Variable[Any, Any], candidate_dims: Iterable[str]
) -> list[str]:
    """Return the `candidate_dims` that `variable` has but the schema of `variable_name` lacks."""
    return [
        dim
        for dim in candidate_dims
        if variable.sizes.get(dim) and dim not in DATA_VARIABLES[variable_name].dims
    ]


def _was_masked_or_reduced(dataset: xr.Dataset) -> bool:
    """Return whether the dtypes of `dataset` changed by masking or reduction, not by padding."""
    if "equilibrated" not in dataset or dataset["equilibrated"].dtype == bool:
        return False
    if any(not {dim, POOLED_PREFIX + dim} & set(dataset.coords) for dim in REQUIRED_CELL_DIMS):
        return True
    if not set(dataset["equilibrated"].dims) <= {*CELL_DIMS, *_CHAIN_DIMS}:
        return True
    if "epsilon_true" not in dataset:
        return False
    # A mask also sets `epsilon_true` to NaN. After padding alone, it is valid at the first site
    # of every cell, and at every site of at least one cell.
    matrix_entry = dataset["epsilon_true"].isel(dict.fromkeys(PAIR_DIMS, 0), missing_dims="ignore")
    valid_mask = _load_values(matrix_entry.notnull())
    first_site_mask = valid_mask.isel(dict.fromkeys(_CHAIN_DIMS, 0), missing_dims="ignore")
    return not (first_site_mask.all() and valid_mask.any({*CELL_DIMS} & {*valid_mask.dims}).all())


def _load_values(lazy_array: Any) -> Any:
    """Compute the xarray object `lazy_array` on local threads, even if a Dask client is active."""
    return lazy_array.compute(scheduler=dask.threaded.get)


def _merge_chain_chunks(dataset: xr.Dataset) -> xr.Dataset:
    """Rechunk `dataset` to a single chunk along `site` and `contact`.

    Padding adds separate chunks, but the analysis functions need each chain in one chunk.
    """
    rechunked_variables = {
        variable_name: variable.chunk({dim: -1 for dim in _CHAIN_DIMS if dim in variable.dims})
        for variable_name, variable in dataset.variables.items()
        if variable.chunks
    }
    return dataset.assign(rechunked_variables)


def assign_position_coords(dataset: xr.Dataset) -> xr.Dataset:
    """Add zero-based coordinates to `dataset` along `site`, `contact` and `sequence`.

    They show whether a dimension was later subset, and align sweeps of different chain lengths.
    `draw`, the coordinate along `sequence`, is not an xarray index and allocates no memory.
    """
    sizes = {dim: dataset.sizes[dim] for dim in ("site", "contact")}
    chain_coords = {dim: (dim, np.arange(size), {"stored": size}) for dim, size in sizes.items()}
    draw_attrs = {"long_name": "index in the cell's stream, from 0"}
    draw_coord = xr.Variable("sequence", pd.RangeIndex(dataset.sizes["sequence"]), draw_attrs)
    return dataset.assign_coords(chain_coords | {"draw": draw_coord})
