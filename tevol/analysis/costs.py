"""Estimate the CPU time of analyzing each cell, to choose the sizes of tasks and chunks.

The estimates use only a dataset's coordinates. An error of a few times affects no result, and
hardly affects the speed.
"""

import math
from collections.abc import Hashable

import xarray as xr

from tevol.analysis.assumptions import get_axis_labels, has_free_composition
from tevol.estimators.base import Estimator
from tevol.storage.schema import PAIR_DIMS, select_pooled_dims

FORMULA_SECONDS = 2e-4  # for one matrix, in a vectorized estimator or in the metrics
_FIT_SECONDS = 0.015  # the fixed cost of a pseudolikelihood fit, or of a bound
_READ_SECONDS = 5e-4  # for each cell of a pool
_SECONDS_PER_SITE = 2e-9  # for one pass that counts
_FIXED_COMPOSITION_FACTOR = 20  # its fit makes several passes, and its sampler is slow
# The cost of a user's function is unknown, so a short grid gets a task for each call.
_MAX_UNBATCHED_CALL_COUNT = 200
# A chunk of a result has about 80 tasks besides its fits, which must be a small part of its cost.
_CHUNK_SECONDS = 8
_MIN_CHUNK_CELL_COUNT = 48
_MAX_CHUNK_CELL_COUNT = 256


def estimate_counting_seconds(dataset: xr.Dataset) -> xr.DataArray:
    """Estimate the time of one pass over the sequences of each cell or pool, by N_seq."""
    member_count = math.prod(dataset.sizes[dim] for dim in select_pooled_dims(dataset.dims))
    length = get_axis_labels(dataset, "length", 1)
    site_count = length.mean(select_pooled_dims(length.dims)) * get_axis_labels(dataset, "N_seq", 1)
    return member_count * (_READ_SECONDS + _SECONDS_PER_SITE * site_count)


def estimate_fit_seconds(dataset: xr.Dataset) -> xr.DataArray:
    """Estimate the time of the default fit to each cell or pool, by N_seq."""
    factor = 1 + _FIXED_COMPOSITION_FACTOR * ~has_free_composition(dataset)
    return _FIT_SECONDS + 2 * factor * estimate_counting_seconds(dataset)


def estimate_bound_seconds(dataset: xr.Dataset) -> xr.DataArray:
    """Estimate the time of the bound of each cell or pool, for all N_seq together."""
    factor = 1 + _FIXED_COMPOSITION_FACTOR * ~has_free_composition(dataset)
    return _FIT_SECONDS * factor + 2 * estimate_counting_seconds(dataset).max("N_seq")


def estimate_estimator_seconds(dataset: xr.Dataset, estimator: Estimator) -> xr.DataArray:
    """Estimate the time that `estimator` takes for each cell or pool, by N_seq."""
    if not estimator.is_per_cell:
        return xr.DataArray(FORMULA_SECONDS)
    seconds = estimator.relative_cost * estimate_fit_seconds(dataset).reset_coords(drop=True)
    if estimator.get_code_digest is None:
        return seconds
    call_count = math.prod(_get_cell_sizes(dataset).values())
    return seconds + _MAX_UNBATCHED_CALL_COUNT / max(call_count, 1)


def choose_cell_chunks(dataset: xr.Dataset) -> dict[Hashable, int]:
    """Choose the chunk sizes of a result for `dataset`, along the dimensions of its cells."""
    fit_seconds = estimate_fit_seconds(dataset)
    cell_seconds = float(fit_seconds.sum({"N_seq"} & set(fit_seconds.dims)).mean())
    capacity = int(
        max(_MIN_CHUNK_CELL_COUNT, min(_MAX_CHUNK_CELL_COUNT, _CHUNK_SECONDS / cell_seconds))
    )
    chunk_sizes: dict[Hashable, int] = {"estimator": 1}
    for dim, size in reversed(_get_cell_sizes(dataset).items()):
        chunk_sizes[dim] = math.ceil(size / math.ceil(size / capacity)) if size else 1
        capacity //= chunk_sizes[dim]
    return chunk_sizes


def _get_cell_sizes(dataset: xr.Dataset) -> dict[Hashable, int]:
    sizes = dataset["counts"].sizes
    return {dim: size for dim, size in sizes.items() if dim not in ("N_seq", *PAIR_DIMS)}
