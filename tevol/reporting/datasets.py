"""Open and normalize the dataset for a report or an export, and collect its warnings."""

import os
from collections.abc import Sequence

import xarray as xr

from tevol.analysis import validation
from tevol.analysis.assumptions import collect_input_warnings
from tevol.errors import InputError
from tevol.storage import reader
from tevol.storage.axes import AXES
from tevol.storage.schema import (
    CELL_DIMS,
    DATA_VARIABLES,
    OPTIONAL_CELL_DIMS,
    POOLED_PREFIX,
    REQUIRED_CELL_DIMS,
)
from tevol.sweep.status import describe_unequilibrated_cells

DatasetLike = xr.Dataset | str | os.PathLike[str]
Selectors = str | Sequence[str] | None


def open_selection(dataset: DatasetLike, select: Selectors, partial: bool) -> xr.Dataset:
    """Open `dataset` if it is a store's path, and apply the selectors in `select`.

    A selector is a string such as "T_evol=30". With `partial`, the store may be unfinished.
    """
    if isinstance(dataset, str | os.PathLike):
        dataset = reader.open(dataset, partial=partial)
    if not isinstance(dataset, xr.Dataset):
        raise InputError(
            f"dataset must be an xarray Dataset or a store's path, got {type(dataset).__name__}."
        )
    if not select:
        return dataset
    return validation.select_cells(
        restore_grid_dimensions(dataset), [select] if isinstance(select, str) else select
    )


def restore_grid_dimensions(dataset: xr.Dataset) -> xr.Dataset:
    """Return `dataset` with the dimensions, in the same order, that its variables have in a store.

    An axis that a selection reduced to a scalar coordinate becomes a dimension of size 1. Raise
    InputError if an axis is missing, pooled or has duplicate labels, or if a variable has a
    dimension that DATA_VARIABLES does not declare for that variable.
    """
    dataset = validation.prepare_dataset(dataset, "exists", "done")
    if "matrix" not in dataset.coords:
        validation.prepare_dataset(dataset, "epsilon_true")  # called for its error message
    grid_dims = [
        dim
        for dim in AXES
        if dim not in OPTIONAL_CELL_DIMS or {dim, POOLED_PREFIX + dim} & {*dataset.coords}
    ]
    for dim in grid_dims:
        if dim not in dataset.coords or POOLED_PREFIX + dim in dataset.dims:
            raise InputError(
                f"dataset has no {dim} axis; pass cells of a sweep, from tevol.open or "
                "tevol.sample, not a pool from tevol.pool."
            )
        if dim in dataset.dims and not dataset.indexes[dim].is_unique:
            raise InputError(
                f"dataset has duplicate {dim} labels ({dataset.sizes[dim]:,} labels, of which "
                f"{len(dataset.indexes[dim].unique()):,} are distinct); each must be unique."
            )
    scalar_dims = [dim for dim in grid_dims if dim not in dataset.dims]
    variables = {}
    for variable_name in [
        variable_name for variable_name in DATA_VARIABLES if variable_name in dataset
    ]:
        data_array = dataset[variable_name]
        stored_dims = DATA_VARIABLES[variable_name].dims
        if extra_dims := [dim for dim in data_array.dims if dim not in stored_dims]:
            raise InputError(
                f"The dataset variable {variable_name!r} varies along {extra_dims[0]}, but may "
                f"have only the dimensions {stored_dims}. Select one {extra_dims[0]} label, or "
                "combine sweeps with tevol.open([...])."
            )
        data_array = data_array.expand_dims([dim for dim in stored_dims if dim in scalar_dims])
        variables[variable_name] = data_array.transpose(
            *stored_dims, missing_dims="ignore"
        ).variable
    expanded_coords = {dim: dataset[dim].expand_dims(dim).variable for dim in scalar_dims}
    return (
        dataset.drop_vars([*variables, *scalar_dims])
        .assign(variables)
        .assign_coords(expanded_coords)
    )


def get_dataset_warnings(dataset: xr.Dataset) -> list[str]:
    """Return warnings about an energy threshold, duplicated cells and unequilibrated cells."""
    return [*collect_input_warnings(dataset), *get_equilibration_warnings(dataset)]


def get_equilibration_warnings(dataset: xr.Dataset) -> list[str]:
    """Return one warning if `dataset` has unequilibrated cells, or else an empty list.

    `dataset` may hold cells, pools or the result of `analyze`.
    """
    diagnostic_names = ["done", "equilibrated", "rhat", "ess"]
    if not set(diagnostic_names) <= set(dataset):
        return []
    diagnostics = dataset[diagnostic_names].assign_coords(
        {dim: "all" for dim in REQUIRED_CELL_DIMS if dim not in dataset.coords}
    )
    scalar_dims = [
        dim for dim in CELL_DIMS if dim in diagnostics.coords and dim not in diagnostics.dims
    ]
    message = describe_unequilibrated_cells(diagnostics.expand_dims(scalar_dims))
    return [message] if message else []
