"""Track the state of each cell of a sweep, and report failed and unequilibrated cells.

A *tile* is a rectangular range of cells that are stored in the same chunks. A *hole* is a grid
position with no cell, because its length has fewer conformation files than another length.
"""

import contextlib
import enum
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Self

import dask.threaded
import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from tevol.dashboard.outcomes import OUTCOME_DTYPE, Outcomes
from tevol.errors import StorageError
from tevol.progress import report_progress
from tevol.storage import reader
from tevol.storage.axes import get_cell_dims
from tevol.storage.layout import Index, Tile, is_in_bounds, iter_cell_indices
from tevol.storage.location import Location, StorePath
from tevol.storage.root import encode_group_metadata, read_group_attrs
from tevol.sweep.remaining_time import (
    CostTotals,
    SlidingRate,
    describe_remaining_time,
    is_representative,
)

MAX_LISTED_CELL_COUNT = 20
_PUBLISH_INTERVAL_SECONDS = 1
# The attributes of this group map each failure cause of the latest run to its cell indices. It is
# an empty group, so that any Zarr reader accepts it.
_FAILURES_KEY = "failures/zarr.json"


@report_progress
def status(store: StorePath) -> "pd.Series[Any]":
    """Report the progress of a sweep, and which of its cells failed or are not equilibrated.

    It reads only the store, so the sweep may be running.

    Parameters
    ----------
    store
        The directory of the sweep, or its URL in object storage.

    Returns
    -------
    pandas.Series
        It has these entries:

        - `cells`, `done`: the number of cells in total, and of finished cells.
        - `sequences`, `sequences_stored`: the number of sequences in total, and of stored ones.
        - `unequilibrated`: the finished cells that failed their diagnostics, with their `rhat`
          and `ess`.
        - `failed`: the cells that raised an error in the latest run, with its `cause`.

        The last two are lists, which `pandas.DataFrame` converts to tables. Each cell is a dict
        that includes its label on each axis.

    See Also
    --------
    run : Run a sweep, or resume it.
    verify : Check the integrity of a store.

    Examples
    --------
    >>> spec = tevol.Spec(grid={"matrix": "MJ2", "T_evol": [50, 80], "length": 27, "N_seq": 100})
    >>> ds = tevol.run(spec, "two.zarr", progress=False)
    >>> summary = tevol.status("two.zarr")
    >>> summary.done, summary.cells, summary.sequences_stored
    (2, 2, 200)
    >>> summary.unequilibrated
    []
    """
    sweep_status = SweepStatus.from_store(store)
    totals = {
        "cells": sweep_status.cell_count,
        "done": sweep_status.done_count,
        "sequences": sweep_status.sequence_count,
        "sequences_stored": sweep_status.stored_sequence_count,
    }
    cell_lists = {
        "unequilibrated": _find_unequilibrated_cells(reader.open(store, partial=True)),
        "failed": sweep_status.list_cells(CellState.failed),
    }
    return pd.Series(totals | cell_lists)


class CellState(enum.IntEnum):
    """The states are ordered by display priority: a group of cells shows its maximum state."""

    hole = 0  # the grid has no conformation at this position
    done = 1
    waiting = 2
    running = 3
    unequilibrated = 4
    failed = 5


@dataclass
class SweepStatus:
    """This holds the state of each cell of a sweep, and its progress in sequences."""

    labels: dict[str, list[Any]]  # by cell dimension
    states: NDArray[np.uint8]  # `CellState` values, with the grid's shape
    failure_causes: dict[Index, str]  # the error message of each failed cell
    sequence_count: int
    stored_sequence_count: int
    # How long each slow cell has run, in seconds. Only the driver of a run has these.
    slow_cell_seconds: dict[Index, float] = field(default_factory=dict)

    @classmethod
    def from_store(cls, store: StorePath) -> Self:
        """Read the status of `store`. An unfinished cell with stored parts counts as running."""
        location = Location.from_path(store)
        dataset = reader.open(store, partial=True)
        pending_work = reader.PendingWork.from_store(location, dataset)
        flags = dataset[["done", "equilibrated"]].compute(scheduler=dask.threaded.get)
        states = np.where(flags["equilibrated"], CellState.done, CellState.unequilibrated).astype(
            np.uint8
        )
        states[~flags["done"].to_numpy()] = CellState.hole
        states[pending_work.cell_mask] = CellState.waiting
        failure_causes = {
            index: cause
            for cause, cell_indices in read_group_attrs(location, _FAILURES_KEY).items()
            for index in map(tuple, cell_indices)
            if is_in_bounds(index, states.shape) and pending_work.cell_mask[index]
        }
        for index in pending_work.stored_parts | failure_causes:
            states[index] = CellState.failed if index in failure_causes else CellState.running
        sequence_count = np.count_nonzero(states) * dataset.sizes["sequence"]
        stored_sequence_count = sequence_count - pending_work.sequence_count
        labels = {dim: dataset[dim].to_numpy().tolist() for dim in get_cell_dims(dataset.dims)}
        return cls(labels, states, failure_causes, int(sequence_count), int(stored_sequence_count))

    @property
    def cell_count(self) -> int:
        """The number of cells, excluding holes."""
        return int(np.count_nonzero(self.states))

    @property
    def done_count(self) -> int:
        """The number of finished cells, whether or not they are equilibrated."""
        return self.count_cells(CellState.done) + self.count_cells(CellState.unequilibrated)

    @property
    def unfinished_mask(self) -> NDArray[np.bool_]:
        """A mask of the cells that are waiting or running."""
        return np.asarray((self.states == CellState.waiting) | (self.states == CellState.running))

    def describe_slow_cells(self) -> list[str]:
        """Return a sentence that names the slowest running cell, or no sentence if none is slow."""
        if not self.slow_cell_seconds:
            return []
        index, seconds = max(self.slow_cell_seconds.items(), key=lambda item: item[1])
        slow_count = len(self.slow_cell_seconds)
        subject = "A slow cell" if slow_count == 1 else f"The slowest of {slow_count:,} slow cells"
        [label] = format_cell_list([self.get_cell_labels(index)], 1)
        return [f"{subject} has run for {timedelta(seconds=round(seconds))}: {label}"]

    def count_cells(self, state: CellState) -> int:
        """Return the number of grid positions whose state is `state`."""
        return int(np.count_nonzero(self.states == state))

    def get_cell_labels(self, index: Index) -> dict[str, Any]:
        """Return the axis labels of the cell at the grid position `index`, by dimension."""
        return {dim: self.labels[dim][i] for dim, i in zip(self.labels, index, strict=True)}

    def list_cells(self, state: CellState, max_count: int | None = None) -> list[dict[str, Any]]:
        """Return the labels of up to `max_count` cells in `state`, with the `cause` of failures."""
        return [
            self.get_cell_labels(index)
            | ({"cause": self.failure_causes[index]} if index in self.failure_causes else {})
            for index in map(tuple, np.argwhere(self.states == state)[:max_count].tolist())
        ]

    def format_cells(self, state: CellState) -> list[str]:
        """Format up to `MAX_LISTED_CELL_COUNT` cells in `state`, one per line."""
        return format_cell_list(
            self.list_cells(state, MAX_LISTED_CELL_COUNT), self.count_cells(state)
        )

    def downsample_states(
        self, max_row_count: int, max_column_count: int
    ) -> tuple[NDArray[np.uint8], list[str]]:
        """Return the states as a 2D array, and a label for each row.

        Up to `max_row_count` rows span (matrix, T_evol), and up to `max_column_count` columns span
        the other dimensions. Each element is the maximum state of the cells that it covers, and a
        row is labelled by its first cell.
        """
        matrix_labels = self.labels["matrix"]
        temperatures = self.labels["T_evol"]
        state_table = self.states.reshape(len(matrix_labels) * len(temperatures), -1)
        row_starts, column_starts = (
            np.arange(0, size, math.ceil(size / max_size))
            for size, max_size in zip(
                state_table.shape, (max_row_count, max_column_count), strict=True
            )
        )
        label_indices = (divmod(start, len(temperatures)) for start in row_starts)
        row_labels = [
            f"{matrix_labels[matrix_index]}, T = {temperatures[temperature_index]:g}"
            for matrix_index, temperature_index in label_indices
        ]
        row_maxima = np.maximum.reduceat(state_table, row_starts)
        return np.maximum.reduceat(row_maxima, column_starts, axis=1), row_labels


class RateEstimator:
    """This estimates the rate at which sequences are stored, and the remaining time."""

    def __init__(self) -> None:
        self._sequence_rate = SlidingRate()
        self._cost_rate = SlidingRate()
        self._pending_mask: NDArray[np.bool_] | None = None  # at the first call
        self.remaining_text = ""  # the time or else the number of cells, as of the latest call

    def describe_rate(
        self,
        status: SweepStatus,
        costs: CostTotals | None = None,
        tuned_mask: NDArray[np.bool_] | bool = False,
    ) -> str:
        """Record the progress in `status`, and describe the recent rate and the remaining time.

        Without `costs`, all sequences have equal weight. `tuned_mask` selects the unfinished cells
        whose cost is known from their pilot.
        """
        unfinished_mask = status.unfinished_mask
        if self._pending_mask is None:
            self._pending_mask = unfinished_mask
        stored_count = status.stored_sequence_count
        remaining_count = status.sequence_count - stored_count
        self._sequence_rate.add_sample(stored_count)
        self._cost_rate.add_sample(costs.completed_cost if costs else stored_count)
        time_text = describe_remaining_time(
            self._cost_rate,
            costs.remaining_cost if costs else remaining_count,
            max(status.slow_cell_seconds.values(), default=0),
        )
        measured_mask = self._pending_mask & (~unfinished_mask | tuned_mask)
        if remaining_count <= 0:
            self.remaining_text = "all are stored"
        elif time_text and is_representative(measured_mask, self._pending_mask, status.labels):
            self.remaining_text = time_text
        else:
            cell_count = np.count_nonzero(unfinished_mask)
            self.remaining_text = f"{cell_count:,} {'cell' if cell_count == 1 else 'cells'} to go"
        if rate := self._sequence_rate.rate:
            return f"{rate:,.0f} sequences a second, {self.remaining_text}"
        if remaining_count <= 0:
            return self.remaining_text
        return f"no sequences stored lately, {self.remaining_text}"


class RunTracker:
    """This tracker updates `status` during a run, and records failures in the store.

    `get_slow_cells` returns how long each slow cell has run, in seconds by grid index.
    `publish_callback` receives the status, the outcomes of all cells and a description of the rate.
    """

    def __init__(
        self,
        location: Location,
        status: SweepStatus,
        get_slow_cells: Callable[[], dict[Index, float]],
        publish_callback: Callable[[SweepStatus, Outcomes, str], None],
    ) -> None:
        self._location = location.without_retries
        self._status = status
        self._get_slow_cells = get_slow_cells
        self._publish_callback = publish_callback
        self._costs = CostTotals(status.sequence_count - status.stored_sequence_count)
        self._tuned_mask = np.zeros(status.states.shape, bool)
        self._rate_estimator = RateEstimator()
        self._last_publish_time = -float("inf")
        self._are_failures_written = False
        self.failures: dict[str, list[Index]] = defaultdict(list)  # cell indices by cause
        self._outcomes = np.zeros(status.states.shape, OUTCOME_DTYPE)
        # This run retries the cells that an earlier run left failed or incomplete.
        status.failure_causes.clear()
        retry_mask = np.isin(status.states, [CellState.failed, CellState.running])
        status.states[retry_mask] = CellState.waiting

    def record_scheduled_work(
        self, tile: Tile, sequence_count: int, cost: float, *, is_tuned: bool
    ) -> None:
        """Record the `cost` of `sequence_count` sequences of `tile`; from a pilot if `is_tuned`."""
        self._costs.add_scheduled_work(sequence_count, cost)
        self._tuned_mask[tile] |= is_tuned

    def record_sequences(self, sequence_count: int, cost: float) -> None:
        """Record that `sequence_count` more sequences, with the total `cost`, are stored."""
        self._status.stored_sequence_count += sequence_count
        self._costs.completed_cost += cost

    def describe_progress(self) -> str:
        """Describe the stored sequences, the remaining time and any slow cell, in one line.

        There is no percentage, because the fraction of sequences is not the fraction of the work.
        """
        self._update_slow_cells()  # the driver publishes nothing while it starts processes
        status = self._status
        count_text = f"{status.stored_sequence_count:,} of {status.sequence_count:,} sequences"
        summary = ", ".join(filter(None, [count_text, self._rate_estimator.remaining_text]))
        return ". ".join([summary, *status.describe_slow_cells()])

    def record_success(self, tile: Tile, outcomes: Outcomes) -> None:
        """Mark each cell of `tile` as done or unequilibrated, according to `outcomes`."""
        self._outcomes[tile] = outcomes
        self.set_tile_state(tile, CellState.done)
        states = self._status.states[tile]
        states[(states == CellState.done) & ~outcomes["equilibrated"]] = CellState.unequilibrated

    def record_failure(self, tile: Tile, cause: str) -> None:
        """Mark all cells of `tile` as failed, with the error message `cause`."""
        self.set_tile_state(tile, CellState.failed)
        cell_indices = [
            index
            for index in iter_cell_indices(tile)
            if self._status.states[index] != CellState.hole
        ]
        self._status.failure_causes |= dict.fromkeys(cell_indices, cause)
        self.failures[cause] += cell_indices
        self._are_failures_written = False

    def set_tile_state(self, tile: Tile, state: CellState) -> None:
        """Set all cells of `tile`, except holes, to `state`."""
        states = self._status.states[tile]
        states[states != CellState.hole] = state

    def _update_slow_cells(self) -> None:
        # A worker that died sends no message, so a cell's state takes precedence.
        self._status.slow_cell_seconds = {
            index: seconds
            for index, seconds in self._get_slow_cells().items()
            if self._status.states[index] == CellState.running
        }

    def publish_status(self, *, force: bool = False) -> None:
        """Publish the status and write new failures. Calls are rate-limited unless `force`."""
        if not force and time.monotonic() - self._last_publish_time < _PUBLISH_INTERVAL_SECONDS:
            return
        self._update_slow_cells()
        rate_text = self._rate_estimator.describe_rate(self._status, self._costs, self._tuned_mask)
        self._publish_callback(self._status, self._outcomes, rate_text)
        if not self._are_failures_written:
            with contextlib.suppress(StorageError):  # the same error may have failed the cells
                if self.failures:
                    self._location.write_key(_FAILURES_KEY, encode_group_metadata(self.failures))
                elif self._location.read_key(_FAILURES_KEY) is not None:
                    self._location.delete_key(_FAILURES_KEY)
        self._last_publish_time = time.monotonic()
        self._are_failures_written = True

    def describe_failures(self) -> str:
        """Return a message that lists the failed cells, grouped by cause."""
        status = self._status
        lines = [
            f"{status.count_cells(CellState.failed):,} cells failed, and {status.done_count:,} of "
            f"{status.cell_count:,} are stored. Running again retries the rest."
        ]
        for cause, indices in list(self.failures.items())[:MAX_LISTED_CELL_COUNT]:
            cell_lines = format_cell_list(map(status.get_cell_labels, indices), len(indices))
            lines.append("\n  ".join([cause, *cell_lines]))
        return "\n".join(lines)


def format_cell_list(
    cell_records: Iterable[Mapping[str, Any]], total_count: int, hint: str = ""
) -> list[str]:
    """Format up to `MAX_LISTED_CELL_COUNT` of `cell_records`, one per line.

    A record has the axis labels of a cell, and optionally its failure `cause`, or its `rhat` and
    `ess`. If `total_count` exceeds the limit, a last line gives the number of omitted cells,
    followed by `hint`.
    """
    lines = []
    for cell_record in itertools.islice(cell_records, MAX_LISTED_CELL_COUNT):
        line = " ".join(
            f"{dim}={cell_record[dim]}".removesuffix(".0") for dim in get_cell_dims(cell_record)
        )
        if "cause" in cell_record:
            line += f": {cell_record['cause']}"
        if "rhat" in cell_record:
            line += f"  (rhat {cell_record['rhat']:.3f}, ess {cell_record['ess']:,.0f})"
        lines.append(line)
    if total_count > MAX_LISTED_CELL_COUNT:
        lines.append(f"and {total_count - MAX_LISTED_CELL_COUNT:,} more{hint}")
    return lines


def _find_unequilibrated_cells(dataset: xr.Dataset) -> list[dict[Any, Any]]:
    """Return the labels, `rhat` and `ess` of each finished cell that is not equilibrated."""
    diagnostics = dataset[["done", "equilibrated", "rhat", "ess"]].compute(
        scheduler=dask.threaded.get
    )
    table = diagnostics.to_dataframe(get_cell_dims(diagnostics.dims))
    unequilibrated_rows = table.loc[table["done"] & ~table["equilibrated"], ["rhat", "ess"]]
    return unequilibrated_rows.reset_index().to_dict("records")


def describe_unequilibrated_cells(dataset: xr.Dataset) -> str:
    """Return a warning that lists the unequilibrated cells of `dataset`, or "" if it has none."""
    return format_unequilibrated_warning(_find_unequilibrated_cells(dataset))


def format_unequilibrated_warning(cells: list[dict[str, Any]]) -> str:
    """Format a warning that lists the unequilibrated `cells`, or return "" if there are none."""
    if not cells:
        return ""
    heading = (
        "Not equilibrated within the sampler's budget, so their counts may be wrong and they give "
        f"no estimate by default ({len(cells):,}):"
    )
    return "\n  ".join(
        [heading, *format_cell_list(cells, len(cells), "; `tevol status --json` lists all.")]
    )
