"""Reduce repeats, such as conformations and replicas, to a centre, a spread and a caption."""

import math
import warnings
from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np
import xarray as xr

from tevol.errors import InputError, format_suggestion
from tevol.plotting.style import escape_label
from tevol.storage.schema import CELL_DIMS

SpreadType = Literal["range", "sd", "stderr"]
_PLURAL_BY_DIM = {dim: f"{dim}s" for dim in CELL_DIMS} | {
    "matrix": "matrices",
    "phylogeny": "phylogenies",
    "T_evol": "temperatures",
}


class RepeatSummary(NamedTuple):
    """The points of a plot, the ends of their bands or error bars, and their caption."""

    centre: xr.DataArray  # the median or the mean
    low: xr.DataArray  # NaN where there is no spread, such as for a single repeat
    high: xr.DataArray
    caption: str  # empty if no point has more than one repeat


def summarize_repeats(
    values: xr.DataArray, repeats: Sequence[str], spread: SpreadType | None
) -> RepeatSummary:
    """Reduce `values` along the dimensions `repeats`, ignoring NaN.

    The centre is the mean if `spread` is "sd" or "stderr", and the median if it is "range" or None.
    """
    spread_types = get_args(SpreadType)
    if spread is not None and spread not in spread_types:
        raise InputError(
            f"spread must be {', '.join(map(repr, spread_types))} or None, got {spread!r}."
            + format_suggestion(str(spread), spread_types)
        )
    values = values.astype(float)
    repeat_dims = [str(dim) for dim in values.dims if dim in repeats]
    varying_dims = [
        dim for dim in repeat_dims if _count_max_valid_labels(values, dim, repeat_dims) > 1
    ]
    # NumPy emits a RuntimeWarning for a point that has too few repeats.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        if spread == "stderr" and varying_dims:
            return _compute_mean_and_stderr(values, repeat_dims, varying_dims)
        repeat_counts = values.count(repeat_dims)
        count_text = _format_repeat_count(repeat_counts, varying_dims)
        if spread == "sd":
            centre = values.mean(repeat_dims)
            sd = values.std(repeat_dims, ddof=1)
            low, high = centre - sd, centre + sd
            caption = f"Points: mean of {count_text}. Bars: ±1 standard deviation."
        else:
            centre = values.median(repeat_dims)
            low, high = values.min(repeat_dims), values.max(repeat_dims)
            caption = f"Points: median of {count_text}." + (
                " Bands: their range." if spread else ""
            )
    has_spread = (repeat_counts > 1) & (spread is not None)
    return RepeatSummary(
        centre, low.where(has_spread), high.where(has_spread), caption if varying_dims else ""
    )


def _compute_mean_and_stderr(
    values: xr.DataArray, repeat_dims: list[str], varying_dims: list[str]
) -> RepeatSummary:
    """Compute the mean ± one standard error over the outermost of `varying_dims`.

    `values` is first averaged over the other `repeat_dims`, because replicas of one conformation
    are not independent. Outermost means first in CELL_DIMS, or not a cell dimension.
    """
    outer_dim, *inner_dims = sorted(
        varying_dims, key=lambda dim: CELL_DIMS.index(dim) if dim in CELL_DIMS else -1
    )
    group_means = values.mean([dim for dim in repeat_dims if dim != outer_dim])
    group_counts = group_means.count(outer_dim)
    mean = group_means.mean(outer_dim)
    stderr = (group_means.std(outer_dim, ddof=1) / np.sqrt(group_counts)).where(group_counts > 1)
    averaging_suffix = (
        f", each averaged over its {_format_dim_plurals(inner_dims)}" if inner_dims else ""
    )
    caption = (
        f"Points: mean of {_format_repeat_count(group_counts, [outer_dim])}{averaging_suffix}. "
        "Bars: ±1 standard error."
    )
    return RepeatSummary(mean, mean - stderr, mean + stderr, caption)


def _count_max_valid_labels(values: xr.DataArray, dim: str, repeat_dims: list[str]) -> int:
    """Return the maximum, over plotted points, of the number of `dim` labels with non-NaN `values`.

    A point is one combination of labels along the dimensions that are not in `repeat_dims`.
    """
    has_value = values.notnull().any([other_dim for other_dim in repeat_dims if other_dim != dim])
    return int(has_value.sum(dim).to_numpy().max(initial=0))


def _format_repeat_count(repeat_counts: xr.DataArray, dims: list[str]) -> str:
    """Format the range of the nonzero `repeat_counts`, as in "2 to 3 conformations"."""
    nonzero_counts = repeat_counts.to_numpy()[repeat_counts.to_numpy() > 0]
    min_count, max_count = (
        (nonzero_counts.min(), nonzero_counts.max())
        if nonzero_counts.size
        else (math.nan, math.nan)
    )
    count_text = f"{max_count:,}" if min_count == max_count else f"{min_count:,} to {max_count:,}"
    return (
        f"{count_text} {_format_dim_plurals(dims)}"
        if len(dims) == 1
        else f"{count_text} repeats ({_format_dim_plurals(dims)})"
    )


def _format_dim_plurals(dims: list[str]) -> str:
    """Join the plural names of `dims`, as in "matrices, conformations and replicas"."""
    plural_names = [_PLURAL_BY_DIM.get(dim, f"values of {escape_label(dim)}") for dim in dims]
    return (
        " and ".join([", ".join(plural_names[:-1]), plural_names[-1]])
        if len(plural_names) > 1
        else "".join(plural_names)
    )
