"""Tell the driver which cells have been running for a long time, on threads or on Dask workers.

Only the worker knows when a queued task starts, and which cell of its tile is being sampled. It
sends two messages for a slow cell, and none for a quick one.
"""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from tevol.storage.layout import Index

if TYPE_CHECKING:
    from distributed import Client

SLOW_CELL_SECONDS = 5.0
_POLL_INTERVAL_SECONDS = 0.5
_TOPIC_PREFIX = "tevol-slow-cells-"

_monitors_by_run_id: dict[str, SlowCellMonitor] = {}  # for the tasks on the driver's own threads


class SlowCellMonitor(contextlib.AbstractContextManager["SlowCellMonitor"]):
    """This receives the messages of `watch_cell` for the run `run_id`, while it is entered."""

    def __init__(self, run_id: str) -> None:
        self._run_id = run_id
        self._client: Client | None = None
        # The parts of a split cell run concurrently, so one cell can have several entries.
        self._entries: dict[str, tuple[Index, float]] = {}  # (cell index, start time) by watch ID

    def __enter__(self) -> SlowCellMonitor:
        _monitors_by_run_id[self._run_id] = self
        return self

    def __exit__(self, *_: object) -> None:
        del _monitors_by_run_id[self._run_id]
        if self._client is not None and self._client.status == "running":
            with contextlib.suppress(CancelledError, OSError, ValueError):
                self._client.unsubscribe_topic(_TOPIC_PREFIX + self._run_id)

    def subscribe_to_workers(self, client: "Client | None") -> None:
        """Receive messages from the workers of `client` too. Repeated calls have no effect."""
        if client is not None and self._client is None:
            self._client = client
            with contextlib.suppress(
                CancelledError, OSError
            ):  # the driver reports a lost scheduler
                client.subscribe_topic(
                    _TOPIC_PREFIX + self._run_id, lambda event: self.receive_message(event[1])
                )

    def receive_message(self, message: Sequence[Any]) -> None:
        """Apply a (watch ID, cell index, elapsed seconds) `message`; None seconds mean finished."""
        watch_id, index, elapsed_seconds = message
        if elapsed_seconds is None:
            self._entries.pop(watch_id, None)
        else:
            self._entries[watch_id] = tuple(index), time.monotonic() - elapsed_seconds

    def get_elapsed_seconds(self) -> dict[Index, float]:
        """Return how long each slow cell has run, by its grid index."""
        entries = sorted(self._entries.copy().values(), key=lambda entry: entry[1], reverse=True)
        return {index: time.monotonic() - start_time for index, start_time in entries}


@dataclass(eq=False)
class _Watch:
    index: Index
    send_message: Callable[[Any], None]
    start_time: float
    watch_id: str = ""  # set when the cell is reported as slow


class _Watchdog:
    """This reports slow cells from a background thread, which exits when no cell is running."""

    def __init__(self) -> None:
        self._watches: set[_Watch] = set()
        self._lock = threading.Lock()
        self._is_polling = False

    def add_watch(self, watch: _Watch) -> None:
        with self._lock:
            self._watches.add(watch)
            if not self._is_polling:
                self._is_polling = True
                threading.Thread(target=self._poll_until_idle, daemon=True).start()

    def remove_watch(self, watch: _Watch) -> None:
        with self._lock:
            self._watches.remove(watch)
            if watch.watch_id:
                watch.send_message((watch.watch_id, watch.index, None))

    def _poll_until_idle(self) -> None:
        while True:
            time.sleep(_POLL_INTERVAL_SECONDS)
            with self._lock:
                if not self._watches:
                    self._is_polling = False
                    return
                for watch in self._watches:
                    elapsed_seconds = time.monotonic() - watch.start_time
                    if elapsed_seconds > SLOW_CELL_SECONDS and not watch.watch_id:
                        watch.watch_id = uuid.uuid4().hex
                        watch.send_message((watch.watch_id, watch.index, elapsed_seconds))


_WATCHDOG = _Watchdog()


@contextlib.contextmanager
def watch_cell(run_id: str, index: Index) -> Iterator[None]:
    """Report the cell `index` to the run `run_id` if this block exceeds `SLOW_CELL_SECONDS`."""
    from distributed import get_worker  # slow to import, and `tevol status` does not need it

    send_message: Callable[[Any], None]
    try:
        send_message = partial(get_worker().log_event, _TOPIC_PREFIX + run_id)
    except ValueError:  # this thread is not a Dask worker's
        send_message = partial(_send_local_message, run_id)
    watch = _Watch(index, send_message, time.monotonic())
    _WATCHDOG.add_watch(watch)
    try:
        yield
    finally:
        _WATCHDOG.remove_watch(watch)


def _send_local_message(run_id: str, message: Sequence[Any]) -> None:
    if monitor := _monitors_by_run_id.get(run_id):
        monitor.receive_message(message)
