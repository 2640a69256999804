"""Dask plugins that apply the TLS workaround and the route allowlist to every cluster process.

They are pickled by value. Importing tevol would add numba's memory to each nanny, and would fail
before the version check could report that tevol is missing.
"""

import contextlib
import sys
from typing import Any

import cloudpickle
from distributed import NannyPlugin, Scheduler, SchedulerPlugin, WorkerPlugin

from tevol.execution import http_routes, tls_workaround
from tevol.execution.http_routes import SCHEDULER_ROUTES, WORKER_ROUTES, restrict_routes
from tevol.execution.tls_workaround import install_tls_workaround

for _module in (http_routes, tls_workaround, sys.modules[__name__]):
    cloudpickle.register_pickle_by_value(_module)


class _NannySetup(NannyPlugin):
    def setup(self, nanny: Any) -> None:
        install_tls_workaround()  # a nanny has no HTTP server


class _WorkerSetup(WorkerPlugin):
    def __init__(self, restrict_http: bool) -> None:
        self._restrict_http = restrict_http

    def setup(self, worker: Any) -> None:
        install_tls_workaround()
        if self._restrict_http:
            restrict_routes(worker, WORKER_ROUTES)


class ClusterSetup(SchedulerPlugin):
    """Set up the scheduler, and all of its current and future nannies and workers.

    `restrict_http` is false for a cluster that tevol did not start, whose routes are its owner's.
    """

    name = "tevol-setup"
    idempotent = True

    def __init__(self, *, restrict_http: bool = True) -> None:
        self._restrict_http = restrict_http
        self._worker_plugin = cloudpickle.dumps(_WorkerSetup(restrict_http))
        self._nanny_plugin = cloudpickle.dumps(_NannySetup())

    async def start(self, scheduler: Scheduler) -> None:
        install_tls_workaround()
        if self._restrict_http:
            restrict_routes(scheduler, SCHEDULER_ROUTES)
        for register_plugin, plugin in (
            (scheduler.register_worker_plugin, self._worker_plugin),
            (scheduler.register_nanny_plugin, self._nanny_plugin),
        ):
            # The broadcast raises if one process has just died, but still reaches the others.
            with contextlib.suppress(OSError):
                await register_plugin(None, plugin, self.name, idempotent=True)
