"""Store the updates that drivers post to the Dask scheduler, and serve them to browsers."""

import base64
import json
import math
import time
from importlib import resources
from typing import Any

import numpy as np
from distributed import Scheduler, SchedulerPlugin
from tornado.web import HTTPError, RequestHandler

from tevol.dashboard.outcomes import OUTCOME_DTYPE
from tevol.storage.axes import MAX_CELL_COUNT

# The wire format of one cell. `index` is its flat index in the grid. `cause` is the 1-based ID of
# its failure message, or 0 if it has not failed.
CELL_UPDATE_DTYPE = np.dtype(
    [("index", "<u4"), ("state", "u1"), ("cause", "<u4"), *OUTCOME_DTYPE.descr]
)
MAX_RETAINED_CELL_COUNT = 3 * MAX_CELL_COUNT  # a user's scheduler may outlive many sweeps
_VIEWER_TIMEOUT_SECONDS = 5  # since the last poll; an open page polls every second


class RunSnapshot:
    """The latest state of one run of a sweep. A cell with no posted update is waiting."""

    def __init__(self, store: str, grid: dict[str, Any]) -> None:
        self.store = store
        self.grid = grid
        self.cells = np.zeros(grid["size"], CELL_UPDATE_DTYPE)
        self.summary: dict[str, Any] = {}
        self.version = 0
        self._cell_versions = np.zeros(grid["size"], np.uint32)  # of each cell's last change
        self._causes: list[str] = []

    def apply_update(
        self, summary: dict[str, Any], new_causes: list[str], cell_updates: bytes
    ) -> None:
        """Replace the summary, append `new_causes`, and apply the records in `cell_updates`."""
        self.summary = summary
        self._causes += new_causes
        changed_cells = np.frombuffer(cell_updates, CELL_UPDATE_DTYPE)
        if len(changed_cells):
            self.version += 1
            self.cells[changed_cells["index"]] = changed_cells
            self._cell_versions[changed_cells["index"]] = self.version

    def get_changes_since(self, version: int) -> dict[str, Any]:
        """Return the cells changed after `version`, with each field as a base64 typed array."""
        changed_cells = self.cells[self._cell_versions > version]
        cause_ids = np.unique(changed_cells["cause"]).tolist()
        return {
            "version": self.version,
            "causes": {cause_id: self._causes[cause_id - 1] for cause_id in cause_ids if cause_id},
            "cells": {
                name: base64.b64encode(changed_cells[name].tobytes()).decode()
                for name in CELL_UPDATE_DTYPE.names or ()
            },
        }


class DashboardPlugin(SchedulerPlugin):
    """A scheduler plugin that adds the RPC handler `tevol_post` and the page's HTTP routes."""

    name = "tevol"
    idempotent = True

    def __init__(self) -> None:
        self.snapshots: dict[str, RunSnapshot] = {}  # by run ID, oldest first
        self.last_poll_time = -math.inf

    async def start(self, scheduler: Scheduler) -> None:
        scheduler.handlers["tevol_post"] = self.receive_update
        routes: Any = [
            (r"/tevol", _StaticFileHandler),
            (r"/tevol/(main|sweep|grid|plot|figure|elements)\.js", _StaticFileHandler),
            (r"/tevol/(bokeh|bokeh_api)\.js", _BokehBundleHandler),
            (r"/tevol\.json", _SummariesHandler, {"plugin": self}),
            (r"/tevol/(\w+)/grid\.json", _GridHandler, {"plugin": self}),
            (r"/tevol/(\w+)/since/(\d{1,9})\.json", _ChangesHandler, {"plugin": self}),
        ]
        scheduler.http_application.add_handlers(".*$", routes)

    def receive_update(self, run_id: str, update_json: str, cell_updates: bytes) -> bool:
        """Apply a driver's update to the run `run_id`, and return whether a page is open.

        `update_json` has the keys "summary" and "causes". A run's first update also has "store" and
        "grid", and evicts earlier runs on the same store. `cell_updates` has records of
        `CELL_UPDATE_DTYPE`. The driver passes all three arguments by keyword.
        """
        update = json.loads(update_json)
        if "grid" in update:
            snapshots = {
                other_run_id: snapshot
                for other_run_id, snapshot in self.snapshots.items()
                if snapshot.store != update["store"]
            }
            snapshots[run_id] = RunSnapshot(update["store"], update["grid"])
            while (
                sum(snapshot.cells.size for snapshot in snapshots.values())
                > MAX_RETAINED_CELL_COUNT
            ):
                del snapshots[next(iter(snapshots))]
            self.snapshots = snapshots
        if run_id in self.snapshots:
            self.snapshots[run_id].apply_update(update["summary"], update["causes"], cell_updates)
        return time.monotonic() - self.last_poll_time < _VIEWER_TIMEOUT_SECONDS


class _StaticFileHandler(RequestHandler):
    """Serve the page's HTML, or one of its scripts."""

    def get(self, script_name: str = "") -> None:
        if script_name:
            self.set_header("Content-Type", "text/javascript; charset=utf-8")
        file_name = f"{script_name}.js" if script_name else "index.html"
        self.write(resources.files(__package__).joinpath("page", file_name).read_bytes())


class _BokehBundleHandler(RequestHandler):
    """Serve BokehJS from the installed bokeh package, so that the page needs no CDN."""

    def get(self, bundle_name: str) -> None:
        file_name = f"{bundle_name.replace('_', '-')}.min.js"  # the route allowlist has no hyphens
        self.set_header("Content-Type", "text/javascript; charset=utf-8")
        self.write(resources.files("bokeh").joinpath("server/static/js", file_name).read_bytes())


class _JsonHandler(RequestHandler):
    """The base class of the handlers that serve the plugin's state as uncached JSON."""

    def initialize(self, plugin: DashboardPlugin) -> None:
        self.plugin = plugin
        self.set_header("Cache-Control", "no-store")

    def get_snapshot(self, run_id: str) -> RunSnapshot:
        """Return the snapshot of `run_id`, or respond with 404 if it is unknown or evicted."""
        if run_id not in self.plugin.snapshots:
            raise HTTPError(404)
        return self.plugin.snapshots[run_id]


class _SummariesHandler(_JsonHandler):
    """Serve the summary of each retained run, by store. An open page polls this route."""

    def get(self) -> None:
        self.plugin.last_poll_time = time.monotonic()
        self.write(
            {
                snapshot.store: snapshot.summary
                | {"run": run_id, "rank": rank, "version": snapshot.version}
                for rank, (run_id, snapshot) in enumerate(self.plugin.snapshots.items())
            }
        )


class _GridHandler(_JsonHandler):
    """Serve the description of a run's grid, which does not change during the run."""

    def get(self, run_id: str) -> None:
        self.write(self.get_snapshot(run_id).grid)


class _ChangesHandler(_JsonHandler):
    """Serve the cells of a run that changed after the version in the URL."""

    def get(self, run_id: str, version: str) -> None:
        self.write(self.get_snapshot(run_id).get_changes_since(int(version)))
