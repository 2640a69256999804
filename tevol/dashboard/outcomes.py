"""Compute the diagnostics and recovery metrics that a worker returns for the dashboard.

The estimators are closed-form, and use the contact counts that are still in memory. The results are
not stored.
"""

import enum
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import Floats
from tevol.estimators.base import mask_unobserved_pairs
from tevol.estimators.data import ContactData
from tevol.estimators.metrics import METRICS, compute_metrics, compute_pair_metrics
from tevol.estimators.registry import ESTIMATORS
from tevol.model.cell import Cell
from tevol.storage.layout import Index, Tile, get_tile_shape

# Both are among the defaults of `analyze`, so its table has the same values as the dashboard.
FREE_COMPOSITION_ESTIMATOR = ESTIMATORS["neighbors"]
FIXED_COMPOSITION_ESTIMATOR = ESTIMATORS["quasichemical"]
DASHBOARD_METRICS = tuple(name for name, metric in METRICS.items() if metric.in_dashboard)
DIAGNOSTIC_NAMES = ("exact", "equilibrated", "rhat", "ess")

# The time budget for estimates, relative to a task's sampling time. The first batch always runs.
MAX_ESTIMATION_TIME_FRACTION = 0.015
ESTIMATION_BATCH_SIZE = 32  # cells; a batch takes about twice as long as a single cell


class RecoveryStatus(enum.IntEnum):
    """Whether a cell has recovery metrics, or the reason why it has none."""

    unknown = 0  # the cell has not finished in this run
    measured = 1
    skipped = 2  # the time budget was exhausted
    unequilibrated = 3
    unconverged = 4
    failed = 5


OUTCOME_DTYPE = np.dtype(
    [
        ("recovery", "u1"),
        ("exact", "?"),
        ("equilibrated", "?"),
        *((name, "<f4") for name in ("rhat", "ess", *DASHBOARD_METRICS)),
    ]
)
type Outcomes = NDArray[np.void]  # one record of OUTCOME_DTYPE per cell


@dataclass(frozen=True)
class FinishedCell:
    """A sampled cell, with its index in the grid and its results."""

    index: Index
    cell: Cell
    results: Mapping[str, Any]  # by dataset variable name
    T_fold: float


def compute_outcomes(
    tile: Tile, cells: Sequence[FinishedCell], N_seq: Sequence[int], sampling_seconds: float
) -> Outcomes:
    """Compute the outcomes of `cells` at the largest `N_seq`, as an array shaped like `tile`.

    An outcome is a record of diagnostics and recovery metrics, and `tile` has one slice per axis of
    the sweep's grid. `sampling_seconds`, the CPU time spent sampling `cells`, sets the time budget.
    If the budget is too small for every cell, a random subset is measured, to avoid biased medians.
    """
    deadline = time.thread_time() + MAX_ESTIMATION_TIME_FRACTION * sampling_seconds
    cell_outcomes = np.zeros(len(cells), OUTCOME_DTYPE)
    for name in DIAGNOSTIC_NAMES:
        cell_outcomes[name] = [finished_cell.results[name] for finished_cell in cells]
    cell_outcomes["recovery"] = np.where(
        cell_outcomes["equilibrated"], RecoveryStatus.skipped, RecoveryStatus.unequilibrated
    )

    equilibrated_indices = np.flatnonzero(cell_outcomes["equilibrated"])
    shuffled_indices = np.random.default_rng(cells[0].index).permutation(equilibrated_indices)
    for batch_start in range(0, len(shuffled_indices), ESTIMATION_BATCH_SIZE):
        start_time = time.thread_time()
        batch_indices = shuffled_indices[batch_start : batch_start + ESTIMATION_BATCH_SIZE]
        try:
            converged, metric_values = _compute_recovery_metrics(
                [cells[k] for k in batch_indices], int(np.argmax(N_seq))
            )
        except Exception:  # noqa: BLE001 - the cells are stored, and the page reports the failure
            cell_outcomes["recovery"][batch_indices] = RecoveryStatus.failed
        else:
            cell_outcomes["recovery"][batch_indices] = np.where(
                converged, RecoveryStatus.measured, RecoveryStatus.unconverged
            )
            for name in DASHBOARD_METRICS:
                cell_outcomes[name][batch_indices] = metric_values[name]
        end_time = time.thread_time()
        if end_time + (end_time - start_time) > deadline:  # another batch would exceed the budget
            break

    tile_outcomes = np.zeros(get_tile_shape(tile), OUTCOME_DTYPE)
    tile_origin = [axis_slice.start for axis_slice in tile]
    indices_in_tile = np.array([finished_cell.index for finished_cell in cells]) - tile_origin
    tile_outcomes[tuple(indices_in_tile.T)] = cell_outcomes
    return tile_outcomes


def _compute_recovery_metrics(
    cells: Sequence[FinishedCell], N_seq_index: int
) -> tuple[NDArray[np.bool_], dict[str, Floats]]:
    """Return whether each cell's estimate converged, and the metrics (cell) by name.

    This is the computation of `tevol.analyze`, on unlabelled arrays. `N_seq_index` selects the
    sample size whose contact counts are used.
    """
    counts = np.array(
        [finished_cell.results["counts"][N_seq_index] for finished_cell in cells], float
    )
    gamma = np.array([finished_cell.cell.graph.gamma for finished_cell in cells])
    compositions = [finished_cell.cell.ensemble.composition for finished_cell in cells]
    epsilon = np.empty_like(counts)
    converged = np.empty(len(cells), bool)
    free_indices = [k for k, composition in enumerate(compositions) if composition is None]
    if free_indices:
        estimate = FREE_COMPOSITION_ESTIMATOR(
            ContactData(counts[free_indices], gamma[free_indices])
        )
        epsilon[free_indices] = estimate.epsilon
        converged[free_indices] = estimate.converged
    for k, composition in enumerate(compositions):
        if composition is not None:
            estimate = FIXED_COMPOSITION_ESTIMATOR(
                ContactData(counts[k], gamma[k], composition / composition.sum())
            )
            epsilon[k] = estimate.epsilon
            converged[k] = estimate.converged
    temperatures = [
        finished_cell.T_fold if math.isinf(finished_cell.cell.T_evol) else finished_cell.cell.T_evol
        for finished_cell in cells
    ]
    masked_epsilon = mask_unobserved_pairs(epsilon, counts, converged)
    estimated_energies = masked_epsilon * np.reshape(temperatures, (-1, 1, 1))
    true_energies = np.array([finished_cell.cell.epsilon for finished_cell in cells])
    metrics = compute_metrics(estimated_energies, true_energies)
    if any(METRICS[name].is_double_centred for name in DASHBOARD_METRICS):
        metrics |= compute_pair_metrics(estimated_energies, true_energies)
    return converged, metrics
