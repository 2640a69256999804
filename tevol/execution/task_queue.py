"""Submit tasks through a bounded window, so that neither tasks nor results accumulate."""

import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from concurrent.futures import CancelledError
from typing import Any

from distributed import Client, Future, KilledWorker

from tevol.errors import ClusterError
from tevol.execution.local_pool import POOL_THREAD_COUNT, LocalPool, get_dask_client

TASKS_PER_THREAD = 3
_THREAD_COUNT_REFRESH_SECONDS = 5
type AnyFuture = Future[Any] | futures.Future[Any]


class TaskWindow:
    """The tasks in flight, limited to `TASKS_PER_THREAD` for each current thread of the cluster.

    If the scheduler is lost, the methods raise ClusterError with `scheduler_lost_message`.
    """

    def __init__(self, executor: Client | LocalPool, scheduler_lost_message: str) -> None:
        self._executor = executor
        self._scheduler_lost_message = scheduler_lost_message
        self.in_flight: dict[AnyFuture, Any] = {}  # each task's `context`, oldest first
        self.thread_count = POOL_THREAD_COUNT
        self._last_refresh_time = -float("inf")

    def has_capacity(self) -> bool:
        """Return whether the number of tasks in flight is below the limit.

        This call can start the worker processes of a `LocalPool`.
        """
        if isinstance(self._executor, LocalPool):
            self._executor.start_processes_if_needed()
        client = get_dask_client(self._executor)
        if client is None:
            # No task is queued for the threads, because processes may still replace them.
            return len(self.in_flight) < POOL_THREAD_COUNT
        if time.monotonic() - self._last_refresh_time > _THREAD_COUNT_REFRESH_SECONDS:
            try:
                self.thread_count = max(sum(client.nthreads().values()), 2)
            except (CancelledError, OSError) as error:
                raise ClusterError(self._scheduler_lost_message) from error
            self._last_refresh_time = time.monotonic()
        return len(self.in_flight) < TASKS_PER_THREAD * self.thread_count

    def submit_task(
        self, task_name: str, function: Any, item: Any, context: Any = None
    ) -> AnyFuture:
        """Submit `function(item)`, and store `context` with it. The dashboard shows `task_name`."""
        future: AnyFuture
        if client := get_dask_client(self._executor):
            future = client.submit(function, item, key=f"{task_name}-{uuid.uuid4().hex}")
        else:
            future = self._executor.submit(function, item)
        self.in_flight[future] = context
        return future

    def pop_result(self, future: AnyFuture | None = None) -> Any:
        """Remove `future`, by default the oldest task, from the window, and wait for its result."""
        future = future or next(iter(self.in_flight))
        del self.in_flight[future]
        if not isinstance(future, Future):
            return future.result()
        try:
            return future.result()
        except (CancelledError, OSError) as error:
            if future.status == "error":  # the task itself raised the exception
                raise
            raise ClusterError(self._scheduler_lost_message) from error
        finally:
            future.release()  # Dask reruns an unreleased task if its worker dies

    def is_oldest_task_pending(self) -> bool:
        """Return whether the oldest task is on a local thread, and is unfinished after 0.2 s."""
        oldest_future = next(iter(self.in_flight))
        return (
            not isinstance(oldest_future, Future)
            and not futures.wait([oldest_future], timeout=0.2).done
        )

    def close(self) -> None:
        """Release the Dask futures that are still in flight."""
        for future in self.in_flight:
            if isinstance(future, Future):
                future.release()


def map_in_order[Item, Result](
    executor: Client | LocalPool,
    task_name: str,
    function: Callable[[Item], Result],
    items: Iterable[Item],
) -> Iterator[Result]:
    """Yield `function(item)` for each of `items`, in order. The dashboard shows `task_name`."""
    window = TaskWindow(
        executor,
        f"The scheduler was lost (connection closed) during the {task_name!r} tasks; rerun the "
        "command.",
    )
    try:
        for item in items:
            window.submit_task(task_name, function, item)
            while not window.has_capacity():
                if not window.is_oldest_task_pending():
                    yield window.pop_result()
        while window.in_flight:
            yield window.pop_result()
    except KilledWorker:
        raise ClusterError(
            f"Several workers died while running the same {task_name!r} task (KilledWorker), "
            "exceeding Dask's distributed.scheduler.allowed-failures limit. The workers may have "
            "run out of memory."
        ) from None
    finally:
        window.close()
