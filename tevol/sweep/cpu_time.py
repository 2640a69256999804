"""Estimate the CPU time of a sweep's run and analysis, within a fixed budget of CPU time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tevol.kernels.jit import measure_execution_time
from tevol.model.composition import FREE_COMPOSITION
from tevol.model.phylogeny import NO_TREE
from tevol.storage.layout import Index
from tevol.sweep.cell_timing import CellTimer, has_bound
from tevol.sweep.grid import Grid
from tevol.sweep.remaining_time import WITHIN_CLASS_DIMS
from tevol.sweep.strata import Cost, Level, Stratum

# These limits are in CPU seconds since the timing of the sampling, or of the analysis, began.
SAMPLING_SOFT_LIMIT_SECONDS = 4.0  # no cell starts after this time
SAMPLING_HARD_LIMIT_SECONDS = 6.0  # the current cell is cancelled at this time
ANALYSIS_SOFT_LIMIT_SECONDS = 0.7
ANALYSIS_HARD_LIMIT_SECONDS = 3.0
_MAX_CELL_SECONDS = 3.0  # if the grid has dissimilar cells, so that the others are timed too
_MIN_SAMPLING_PROBE_COUNT = 12
_MIN_ANALYSIS_PROBE_COUNT = 3
_MAX_WARM_UP_SECONDS = 0.05


def estimate_cpu_times(grid: Grid, storage_seconds: float) -> dict[str, Any]:
    """Estimate the CPU time of sampling and analysis, under the keys of `plan`'s result.

    `storage_seconds` is the time to write the store of `grid`.
    """
    cell_indices = np.argwhere(grid.cell_mask)
    levels = _build_levels(grid)
    rng = np.random.default_rng(0)
    sampling_stratum = Stratum(cell_indices, [*levels.values()], _MIN_SAMPLING_PROBE_COUNT, rng)
    analysis_levels = [levels["composition"], levels["length"]]
    analysis_stratum = Stratum(cell_indices, analysis_levels, _MIN_ANALYSIS_PROBE_COUNT, rng)
    sampling = _estimate_sampling_cost(grid, sampling_stratum)
    analysis, is_bound_simulated = _estimate_analysis_cost(grid, analysis_stratum)
    sampling_seconds, boltzmann_seconds = sampling.seconds * len(cell_indices)
    [analysis_seconds] = analysis.seconds * len(cell_indices)
    if is_bound_simulated:  # the bound repeats the pilot, once for all replicas of a cell
        analysis_seconds += boltzmann_seconds / grid.sizes["replica"]
    return {
        "cpu_seconds": float(sampling_seconds + storage_seconds),
        "analysis_cpu_seconds": float(analysis_seconds),
        "times_are_lower_bounds": sampling.is_lower_bound or analysis.is_lower_bound,
    }


def _build_levels(grid: Grid) -> dict[str, Level]:
    """Return the levels that stratify `grid` by dimension, starting with the most influential."""
    labels = grid.labels
    scales_by_dim: dict[str, Any] = {
        "selection": labels.get("selection"),
        "composition": [label != FREE_COMPOSITION for label in labels["composition"]],
        "phylogeny": [label != NO_TREE for label in labels.get("phylogeny", [])],
        "T_evol": np.negative(labels["T_evol"]),
        "length": labels["length"],
    }
    dims = list(grid.sizes)
    levels = {
        dim: Level(dims.index(dim), 6, np.array(scales, float), is_proportional=dim == "length")
        for dim, scales in scales_by_dim.items()
        if dim in dims
    }
    return levels | {"matrix": Level(dims.index("matrix"), 6)}


def _estimate_sampling_cost(grid: Grid, stratum: Stratum) -> Cost:
    """Return the mean seconds to sample a cell of `stratum`, and the part of those with a bound."""
    is_warm = False
    has_one_class = all(size == 1 or dim in WITHIN_CLASS_DIMS for dim, size in grid.sizes.items())
    max_cell_seconds = SAMPLING_HARD_LIMIT_SECONDS if has_one_class else _MAX_CELL_SECONDS

    def estimate_cell_cost(index: Index) -> Cost:
        nonlocal is_warm
        cell = grid.create_cell(index)
        timer = CellTimer(cell, grid.labels["N_seq"], clock)
        start_time = clock()
        with timer.stop_at(min(start_time + max_cell_seconds, SAMPLING_HARD_LIMIT_SECONDS)):
            timer.time_sampling()
        # The first call of a process can take many times as long as a small cell.
        needs_repeat = not is_warm and clock() < start_time + _MAX_WARM_UP_SECONDS
        is_warm = True
        if needs_repeat:
            return estimate_cell_cost(index)
        return Cost(timer.seconds * np.array([1, has_bound(cell)]), timer.is_lower_bound)

    with measure_execution_time() as clock:
        return _probe_stratum(stratum, estimate_cell_cost, clock, SAMPLING_SOFT_LIMIT_SECONDS)


def _estimate_analysis_cost(grid: Grid, stratum: Stratum) -> tuple[Cost, bool]:
    """Return the mean seconds to analyze a cell of `stratum`, and whether its bound samples."""
    timers: list[CellTimer] = []

    def estimate_cell_cost(index: Index) -> Cost:
        timer = CellTimer(grid.create_cell(index), grid.labels["N_seq"], clock)
        timers.append(timer)
        with timer.stop_at(ANALYSIS_HARD_LIMIT_SECONDS):
            timer.time_analysis(grid.sizes["replica"])
        return Cost(np.array([timer.seconds]), timer.is_lower_bound)

    with measure_execution_time() as clock:
        cost = _probe_stratum(
            stratum,
            estimate_cell_cost,
            clock,
            ANALYSIS_SOFT_LIMIT_SECONDS,
            min_probe_count=min(grid.sizes["composition"], 2),  # the two extreme labels
        )
    return cost, any(timer.is_bound_simulated for timer in timers)


def _probe_stratum(
    stratum: Stratum,
    estimate_cell_cost: Callable[[Index], Cost],
    clock: Callable[[], float],
    soft_limit_seconds: float,
    min_probe_count: int = 1,
) -> Cost:
    """Time `min_probe_count` cells of `stratum`, and more until `soft_limit_seconds` on `clock`."""
    probe_count = 0
    while not stratum.is_complete and (
        probe_count < min_probe_count or clock() < soft_limit_seconds
    ):
        stratum.probe_next_cell(estimate_cell_cost, clock)
        probe_count += 1
    return stratum.estimate_mean_cost()
