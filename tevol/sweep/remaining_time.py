"""Estimate the remaining time of a sweep whose cells differ in cost by orders of magnitude.

The driver starts tiles in random order, so the finished work is a sample of the remaining work.
A *class* is a set of cells that differ only in conformation and replica, and have similar costs.
"""

import time
from collections import deque
from collections.abc import Iterable
from datetime import timedelta

import numpy as np
from numpy.typing import NDArray

from tevol.sweep import slow_cells

WITHIN_CLASS_DIMS = ("conformation", "replica")
MIN_MEASURED_CLASS_COUNT = 10  # to extrapolate to the classes that have not been measured
_MIN_WINDOW_SECONDS = 120


class SlidingRate:
    """The rate of a growing total, over the last two minutes or the last half of its history."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, float]] = deque()  # (time, total)
        self._start_time = self._last_increase_time = 0.0
        self.elapsed_seconds = 0.0  # since the first sample
        self.stalled_seconds = 0.0  # since the total last increased
        self.rate = 0.0  # per second

    def add_sample(self, total: float) -> None:
        """Record the current `total`, and update the attributes."""
        now = time.monotonic()
        if not self._samples:
            self._start_time = now
        if not self._samples or total > self._samples[-1][1]:
            self._last_increase_time = now
        self._samples.append((now, total))
        self.elapsed_seconds = now - self._start_time
        self.stalled_seconds = now - self._last_increase_time
        # One sample from before the window is retained, as the baseline of the rate.
        window_seconds = max(_MIN_WINDOW_SECONDS, self.elapsed_seconds / 2)
        while len(self._samples) > 2 and now - self._samples[1][0] > window_seconds:
            self._samples.popleft()
        baseline_time, baseline_total = self._samples[0]
        self.rate = (
            (total - baseline_total) / (now - baseline_time) if total > baseline_total else 0
        )


class CostTotals:
    """The cost of a run's `sequence_count` pending sequences, in the units of `Task.cost`."""

    def __init__(self, sequence_count: int) -> None:
        self._sequence_count = sequence_count
        self._scheduled_sequence_count = 0
        self._scheduled_cost = 0.0
        self.completed_cost = 0.0

    def add_scheduled_work(self, sequence_count: int, cost: float) -> None:
        """Record that `sequence_count` of the sequences have the total `cost`."""
        self._scheduled_sequence_count += sequence_count
        self._scheduled_cost += cost

    @property
    def remaining_cost(self) -> float:
        """The cost of the unfinished sequences. An unscheduled one has the mean cost."""
        mean_cost = self._scheduled_cost / max(self._scheduled_sequence_count, 1)
        return mean_cost * self._sequence_count - self.completed_cost


def is_representative(
    measured_mask: NDArray[np.bool_], pending_mask: NDArray[np.bool_], dims: Iterable[str]
) -> bool:
    """Return whether the cells of `measured_mask` have enough classes to predict `pending_mask`.

    Both masks have the dimensions `dims`, and `pending_mask` includes the measured cells.
    """
    axes = tuple(axis for axis, dim in enumerate(dims) if dim in WITHIN_CLASS_DIMS)
    class_count = int(np.count_nonzero(pending_mask.any(axis=axes)))
    measured_class_count = np.count_nonzero(measured_mask.any(axis=axes))
    return bool(
        class_count == 1 or measured_class_count >= min(class_count, MIN_MEASURED_CLASS_COUNT)
    )


def describe_remaining_time(
    progress: SlidingRate, remaining_cost: float, slowest_cell_seconds: float
) -> str:
    """Describe the time for `remaining_cost` at the rate of `progress`, or return "" if unknown.

    `slowest_cell_seconds` is how long the slowest unfinished cell has run, or 0 if none is slow.
    """
    # Until a slow cell can be detected, only quick cells have contributed to the rate.
    if not progress.rate or progress.elapsed_seconds < slow_cells.SLOW_CELL_SECONDS:
        return ""
    remaining_seconds = max(remaining_cost, 0) / progress.rate
    wait_seconds = max(slowest_cell_seconds, progress.stalled_seconds)
    if wait_seconds > remaining_seconds:
        return ""  # the end depends on the slow cells, whose costs are unknown
    # The rate is too high if the first slow cells have not finished yet.
    qualifier = " or more" if wait_seconds > progress.elapsed_seconds / 2 else ""
    return f"about {timedelta(seconds=round(remaining_seconds))}{qualifier} to go"
