"""Report why a run on a cluster is waiting: pending jobs or pods, or a worker's storage errors."""

import contextlib
import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from typing import Any

from distributed import Client, WorkerPlugin
from tornado.ioloop import PeriodicCallback

from tevol.errors import ClusterError
from tevol.progress import set_wait_reason

_POLL_INTERVAL_SECONDS = 10
_STARTUP_POLL_INTERVAL_SECONDS = 2  # until the first worker connects
_MAX_STARTUP_POLL_COUNT = 30  # so that a long wait in a queue does not load the batch server


@contextlib.contextmanager
def monitor_cluster(client: Client, poll_cluster: Callable[[], str]) -> Iterator[None]:
    """Call `poll_cluster` periodically in a background thread, and show its result to the user.

    `poll_cluster` returns why jobs or pods are pending, or "". If it raises ClusterError, `client`
    is closed, and the error is raised again when the context exits.
    """
    stop_event = threading.Event()
    errors = []

    def poll_until_stopped() -> None:
        poll_count = 0
        try:
            while not stop_event.is_set():
                set_wait_reason("cluster", poll_cluster())
                poll_count += 1
                is_starting = poll_count < _MAX_STARTUP_POLL_COUNT and not _has_workers(client)
                stop_event.wait(
                    _STARTUP_POLL_INTERVAL_SECONDS if is_starting else _POLL_INTERVAL_SECONDS
                )
        except ClusterError as error:
            errors.append(error)
            client.close()  # unblocks any thread that is waiting for results

    thread = threading.Thread(target=poll_until_stopped, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
        set_wait_reason("cluster", "")
        if errors:
            raise errors[0] from None


def _has_workers(client: Client) -> bool:
    """Return whether any worker is connected to the scheduler of `client`."""
    try:
        return bool(client.nthreads())
    except CancelledError, OSError, AttributeError, RuntimeError:
        return False  # the scheduler is lost, which the driver reports


@contextlib.contextmanager
def relay_worker_messages(client: Client) -> Iterator[None]:
    """Show in this process why a worker of `client` is waiting for storage."""
    topic = f"tevol-{uuid.uuid4().hex}"

    # A nested class is pickled by value, so it also loads where tevol is not installed.
    class RelayPlugin(WorkerPlugin):
        def setup(self, worker: Any) -> None:
            self.cleanup = contextlib.ExitStack()
            try:
                from tevol.progress import active_relays, wait_reasons
            except ImportError as error:
                # Raising would kill a new worker before its first task reports the wrong version.
                wait_reasons = {"storage": f"A worker cannot import tevol: {error}"}
            else:
                active_relays.add(topic)
                self.cleanup.callback(active_relays.discard, topic)
            last_reason = ""

            def relay_wait_reason() -> None:
                """Publish the worker's storage wait reason to `topic` if the reason has changed."""
                nonlocal last_reason
                reason = wait_reasons.get("storage", "")
                if reason != last_reason:
                    last_reason = reason
                    worker.log_event(topic, reason)

            timer = PeriodicCallback(relay_wait_reason, 1000)
            timer.start()
            self.cleanup.callback(timer.stop)

        def teardown(self, worker: Any) -> None:
            self.cleanup.close()

    client.subscribe_topic(topic, lambda event: set_wait_reason("workers", event[1]))
    client.register_plugin(RelayPlugin(), name=topic)
    try:
        yield
    finally:
        set_wait_reason("workers", "")
        if client.status == "running":
            with contextlib.suppress(CancelledError, OSError, ValueError):
                client.unsubscribe_topic(topic)
                client.unregister_worker_plugin(topic)
