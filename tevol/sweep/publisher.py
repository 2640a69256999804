"""Post a sweep's status changes from the driver to its page on the Dask dashboard."""

import json
import math
import time
import uuid
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any

import numpy as np
from distributed import Client

from tevol.dashboard.outcomes import (
    DASHBOARD_METRICS,
    FIXED_COMPOSITION_ESTIMATOR,
    FREE_COMPOSITION_ESTIMATOR,
    OUTCOME_DTYPE,
    Outcomes,
)
from tevol.dashboard.server import CELL_UPDATE_DTYPE, DashboardPlugin
from tevol.errors import emit_warning
from tevol.estimators.base import Assumption
from tevol.estimators.metrics import METRICS
from tevol.execution.local_pool import LocalPool, get_dask_client
from tevol.model.composition import FREE_COMPOSITION
from tevol.model.phylogeny import NO_TREE
from tevol.progress import get_wait_reasons
from tevol.storage.axes import AXES
from tevol.storage.location import redact_credentials
from tevol.sweep.grid import Grid
from tevol.sweep.status import CellState, SweepStatus

_FINAL_POLL_SECONDS = 2
# By axis: the assumption that both dashboard estimators make, and its predicate on an axis value.
_AXIS_ASSUMPTIONS: dict[str, tuple[Assumption, Callable[[Any], bool]]] = {
    "selection": (Assumption.NO_SELECTION, lambda selection: selection == 0),
    "phylogeny": (Assumption.UNRELATED, lambda tree: tree == NO_TREE),
    "T_evol": (Assumption.FINITE_TEMPERATURE, math.isfinite),
}


class DashboardConnection:
    """A connection to the scheduler's `DashboardPlugin`, which the first update registers.

    A `LocalPool` has no scheduler until it starts its processes, so earlier updates are dropped.
    """

    def __init__(self, executor: Client | LocalPool, on_url: Callable[[str], None]) -> None:
        """Create the connection. `on_url` is called once with the page's URL, when it exists."""
        self._executor = executor
        self._on_url = on_url
        self._is_registered = False
        self._is_disabled = False
        self._has_viewer = False

    @property
    def client(self) -> Client | None:
        """The Dask client, or None if there is none yet or an error disabled the dashboard."""
        return None if self._is_disabled else get_dask_client(self._executor)

    def post_update(self, run_id: str, update: dict[str, Any], cell_updates: bytes) -> bool:
        """Send an update to `DashboardPlugin.receive_update`, and return whether it succeeded.

        `update` is the JSON-serializable status of the run `run_id`, and `cell_updates` is an
        encoded array of `CELL_UPDATE_DTYPE`. A failed request raises no exception, so that the
        sweep continues.
        """
        client = self.client
        if client is None:
            return False
        try:
            if not self._is_registered:
                client.register_plugin(DashboardPlugin())
            scheduler: Any = client.scheduler
            self._has_viewer = client.sync(
                scheduler.tevol_post,
                run_id=run_id,
                update_json=json.dumps(update),
                cell_updates=cell_updates,
            )
        except CancelledError, OSError:  # the driver reports a lost scheduler
            return False
        except Exception as error:  # noqa: BLE001 - a dashboard error must not abort the sweep
            if client.status == "running":
                emit_warning(
                    f"Posting a status update to the dashboard failed with {error!r}. The sweep "
                    "continues with the dashboard disabled."
                )
                self._is_disabled = True
            return False
        if not self._is_registered:
            self._on_url(f"{client.dashboard_link.removesuffix('/status')}/tevol")
            self._is_registered = True
        return True

    def wait_for_final_poll(self) -> None:
        """Sleep for `_FINAL_POLL_SECONDS` if a page is open, so that it polls the final state.

        Otherwise, a scheduler that shuts down with the run would appear to have crashed.
        """
        if self._has_viewer:
            time.sleep(_FINAL_POLL_SECONDS)


class RunPublisher:
    """The publisher of one run's status. It posts a cell only when the cell's state changes."""

    def __init__(self, dashboard: DashboardConnection, store: str, grid: Grid) -> None:
        self._dashboard = dashboard
        self._store = store
        self._grid = grid
        self._reset_run()

    def _reset_run(self) -> None:
        """Assign a new run ID, so that the next update posts the complete state."""
        self._run_id = uuid.uuid4().hex
        self._is_grid_posted = False
        self._posted_states = np.full(self._grid.shape, CellState.waiting, np.uint8)
        self._cause_ids: dict[str, int] = {}  # a failure message is posted once, then only its ID

    def publish_status(self, status: SweepStatus, outcomes: Outcomes, rate_text: str) -> None:
        """Post the summary of `status` with `rate_text`, and the `outcomes` of changed cells."""
        if self._dashboard.client is None:
            return
        posted_cause_count = len(self._cause_ids)
        cell_updates = self._encode_cell_updates(status, outcomes)
        new_causes = [
            redact_credentials(cause) for cause in list(self._cause_ids)[posted_cause_count:]
        ]
        update = {"summary": _build_status_summary(status, rate_text), "causes": new_causes}
        if not self._is_grid_posted:
            update |= {"store": self._store, "grid": serialize_grid(self._grid)}
        if self._dashboard.post_update(self._run_id, update, cell_updates):
            self._posted_states = status.states.copy()
            self._is_grid_posted = True
        else:  # it is unknown how much of the update the scheduler applied
            self._reset_run()

    def _encode_cell_updates(self, status: SweepStatus, outcomes: Outcomes) -> bytes:
        """Encode the changed cells as `CELL_UPDATE_DTYPE`, and assign IDs to new failure causes."""
        changed_indices = np.flatnonzero(status.states != self._posted_states)
        changed_cells = np.zeros(len(changed_indices), CELL_UPDATE_DTYPE)
        changed_cells["index"] = changed_indices
        changed_cells["state"] = status.states.flat[changed_indices]
        changed_cells[list(OUTCOME_DTYPE.names or ())] = outcomes.ravel()[changed_indices]
        has_failed = changed_cells["state"] == CellState.failed
        failed_indices = np.transpose(
            np.unravel_index(changed_indices[has_failed], self._grid.shape)
        ).tolist()
        # Cause IDs start at 1, because a cell without a failure has 0.
        changed_cells["cause"][has_failed] = [
            self._cause_ids.setdefault(
                status.failure_causes[tuple(index)], len(self._cause_ids) + 1
            )
            for index in failed_indices
        ]
        return changed_cells.tobytes()


def serialize_grid(grid: Grid) -> dict[str, Any]:
    """Build the page's grid.json: the description of a sweep that is constant during a run."""
    has_conformation_files = any(isinstance(label, str) for label in grid.spec.axes["conformation"])
    return {
        "size": math.prod(grid.shape),
        "axes": [_serialize_axis(dim, grid.labels[dim]) for dim in grid.sizes],
        "files": grid.get_inputs()["conformation_name"].tolist()
        if has_conformation_files
        else None,
        "N_seq": max(grid.labels["N_seq"]),
        "estimators": [
            (
                FREE_COMPOSITION_ESTIMATOR
                if composition == FREE_COMPOSITION
                else FIXED_COMPOSITION_ESTIMATOR
            ).name
            for composition in grid.labels["composition"]
        ],
        "unmet": [] if grid.spec.E_c is None else [Assumption.NO_THRESHOLD],
        "metric_captions": {
            metric_name: METRICS[metric_name].report_caption
            or f"{metric_name}: {METRICS[metric_name].description}."
            for metric_name in DASHBOARD_METRICS
        },
    }


def _serialize_axis(dim: str, labels: list[Any]) -> dict[str, Any]:
    """Describe the axis `dim` for the page, with the assumption that each of `labels` violates."""
    is_text = AXES[dim].dtype is str
    axis = {
        "name": dim,
        "labels": [str(label) if is_text else str(label).removesuffix(".0") for label in labels],
        "is_text": is_text,
        "is_repeat": AXES[dim].is_repeat,
    }
    if dim in _AXIS_ASSUMPTIONS:
        assumption, is_satisfied = _AXIS_ASSUMPTIONS[dim]
        axis["unmet"] = ["" if is_satisfied(label) else assumption for label in labels]
    return axis


def _build_status_summary(status: SweepStatus, rate_text: str) -> dict[str, Any]:
    """Build the JSON summary that the page shows above the grid, with credentials redacted."""
    return {
        "counts": {state.name: status.count_cells(state) for state in CellState},
        "progress": f"{status.stored_sequence_count:,} of {status.sequence_count:,} sequences",
        "pace": rate_text,
        "reasons": [
            redact_credentials(reason)
            for reason in get_wait_reasons() + status.describe_slow_cells()
        ],
        "failed": [redact_credentials(entry) for entry in status.format_cells(CellState.failed)],
        "unequilibrated": status.format_cells(CellState.unequilibrated),
    }
