"""Start worker processes on this machine, bound to loopback and authenticated by mutual TLS."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
import types
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

import dask
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster, Security
from distributed.system import MEMORY_LIMIT

from tevol.errors import InputError
from tevol.execution.config import WORKER_MEMORY_BYTES
from tevol.execution.credentials import (
    create_security,
    generate_credentials,
    get_key_file_name,
    write_private_file,
)
from tevol.execution.plugins import ClusterSetup
from tevol.execution.process_state import (
    EnvironmentPreservingNanny,
    create_scratch_directory,
    preserve_warning_format,
)

ANY_LOOPBACK_PORT = "127.0.0.1:0"
_STOP_TIMEOUT_SECONDS = 0.3


def get_max_worker_count() -> int:
    """Return the number of workers that fit in this machine's memory, and at least 1."""
    return int(max(MEMORY_LIMIT // WORKER_MEMORY_BYTES, 1))


def validate_worker_count(worker_count: int) -> None:
    """Raise InputError unless `worker_count` is an integer from 1 to `get_max_worker_count()`."""
    max_worker_count = get_max_worker_count()
    if not isinstance(worker_count, int) or not 1 <= worker_count <= max_worker_count:
        raise InputError(
            f"`workers` must be an integer from 1 to {max_worker_count} (the maximum that fits in "
            f"this machine's memory), got {worker_count!r}."
        )


def get_default_worker_count(task_count: int) -> int:
    """Return one worker for each core, limited by `task_count` and by 3/4 of the memory."""
    return int(max(min(CPU_COUNT, get_max_worker_count() * 3 // 4, task_count), 1))


@contextlib.contextmanager
def open_local_client(worker_count: int) -> Iterator[Client]:
    """Start a local cluster of `worker_count` processes, and yield a client connected to it."""
    # A cluster cannot be closed until it has started. If Ctrl-C arrives earlier, the startup thread
    # closes it.
    stack = contextlib.ExitStack()
    startup_executor = ThreadPoolExecutor(1)
    cluster_future = startup_executor.submit(
        stack.enter_context, _start_local_cluster(worker_count)
    )
    try:
        with Client(cluster_future.result(), set_as_default=False) as client:
            yield client
    finally:
        cluster_future.add_done_callback(lambda _: stack.close())
        startup_executor.shutdown(wait=False)


class _NonBlockingLocalCluster(LocalCluster):
    """A cluster that Dask does not close when the interpreter exits.

    Dask would wait for workers that are still starting, only to stop them.
    """

    shutdown_on_close: Any = property(lambda _: False, lambda *_: None)


@contextlib.contextmanager
def _start_local_cluster(worker_count: int) -> Iterator[LocalCluster]:
    """Start a cluster with new credentials. This blocks SIGINT in the calling thread."""
    # A terminal sends SIGINT to the process group, but only the driver should handle it. Workers
    # inherit this thread's signal mask.
    if os.name == "posix":
        # An early Ctrl-C leaks semaphores. The resource tracker removes them, and need not warn.
        sys.warnoptions.append("ignore:resource_tracker")
        resource_tracker.ensure_running()  # if it started later, it would unblock SIGINT
        sys.warnoptions.pop()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    certificate, key = generate_credentials()
    with (
        _hide_main_module(),
        create_scratch_directory() as scratch_directory,
        _create_cluster(
            worker_count, create_security(certificate, key), scratch_directory
        ) as cluster,
    ):
        # This user's other commands read the key file when given the address as --scheduler.
        key_file = scratch_directory / str(get_key_file_name(cluster.scheduler_address))
        write_private_file(key_file, certificate + key)
        yield cluster
        cluster.sync(_stop_workers, cluster)


def _create_cluster(worker_count: int, security: Security, scratch_directory: Path) -> LocalCluster:
    """Create a loopback cluster of `worker_count` single-threaded workers that require TLS."""
    with (
        preserve_warning_format(),
        # Dask's default makes malloc remap every large array, which can double a task's time.
        dask.config.set({"distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None}),
    ):
        return _NonBlockingLocalCluster(  # type: ignore[no-untyped-call]
            n_workers=worker_count,
            threads_per_worker=1,
            host="127.0.0.1",
            security=security,  # every user of the host can connect to loopback
            worker_class=EnvironmentPreservingNanny,
            local_directory=str(scratch_directory),
            scheduler_kwargs={
                "plugins": [ClusterSetup()],
                "local_directory": str(scratch_directory),
            },
            # The default is every interface. With no address, a worker's HTTP server uses `host`.
            dashboard_address=ANY_LOOPBACK_PORT,
            memory_limit=0,
            # Dask's profiler costs a few percent, and cannot sample inside a kernel.
            config={"distributed.worker.profile.enabled": False},
            silence_logs=logging.CRITICAL,
        )


async def _stop_workers(cluster: LocalCluster) -> None:
    """Stop the workers without Dask's four-second grace period. A task is safe to kill any time."""
    close_calls = (nanny.close(timeout=_STOP_TIMEOUT_SECONDS) for nanny in cluster.workers.values())
    await asyncio.gather(*close_calls, return_exceptions=True)


@contextlib.contextmanager
def _hide_main_module() -> Iterator[None]:
    """Replace `__main__` by an empty module, so spawned workers do not rerun the user's script."""
    main_module = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main_module
