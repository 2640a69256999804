"""Run tasks on threads, and switch to worker processes only when the run proves to be long.

Processes take seconds to start, and the cost of a cell cannot be predicted before it runs.
"""

import contextlib
import statistics
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from distributed import Client

from tevol.cancellation import CancellationToken, get_current_token, use_token
from tevol.execution import local
from tevol.execution.monitoring import relay_worker_messages

# More threads would contend for the GIL, and work that could use more cores moves to processes.
POOL_THREAD_COUNT = 2
# Processes start when the estimated remaining time or the elapsed time exceeds its limit.
MAX_REMAINING_SECONDS = 10
MAX_ELAPSED_SECONDS = 15
# The first few tasks can be slow only because they compile kernels.
_MIN_TIMED_TASK_COUNT = 4
_COMPILATION_SECONDS = 5
_CANCEL_TIMEOUT_SECONDS = 0.5


class LocalPool(contextlib.ExitStack):
    """An executor that runs about `task_count` tasks on threads, and adds processes if needed.

    Once `client`, the Dask client of those processes, is set, callers submit new tasks to it.
    """

    def __init__(self, task_count: int) -> None:
        super().__init__()
        self.client: Client | None = None
        self._task_count = task_count
        self._start_time = time.monotonic()
        self._task_durations: list[float] = []  # in seconds, for each finished task
        self._thread_pool = ThreadPoolExecutor(POOL_THREAD_COUNT)
        self._token = CancellationToken(get_current_token())
        self._pending_futures: set[Future[Any]] = set()
        self.callback(self._cancel_tasks)

    def submit(self, function: Callable[[Any], Any], item: Any) -> Future[Any]:
        """Schedule `function(item)` on a thread, like `Executor.submit`."""
        future = self._thread_pool.submit(self._run_timed_task, function, item)
        self._pending_futures.add(future)
        future.add_done_callback(self._pending_futures.discard)
        return future

    def _run_timed_task(self, function: Callable[[Any], Any], item: Any) -> Any:
        """Return `function(item)`, run under the pool's cancellation token; record its duration."""
        start_time = time.monotonic()
        with use_token(self._token):
            result = function(item)
        self._task_durations.append(time.monotonic() - start_time)
        return result

    def _cancel_tasks(self) -> None:
        """Cancel the threads' tasks, without waiting for one that is in a long kernel call."""
        self._token.cancel()
        self._thread_pool.shutdown(wait=False, cancel_futures=True)
        wait(self._pending_futures.copy(), timeout=_CANCEL_TIMEOUT_SECONDS)

    def start_processes_if_needed(self) -> None:
        """Start worker processes if a time limit is exceeded. The threads finish their tasks."""
        if self.client is not None:
            return
        remaining_count = self._task_count - len(self._task_durations)
        elapsed_seconds = time.monotonic() - self._start_time
        if len(self._task_durations) >= _MIN_TIMED_TASK_COUNT:
            task_seconds = statistics.median_low(self._task_durations)
        else:
            task_seconds = (elapsed_seconds - _COMPILATION_SECONDS) / (
                len(self._task_durations) + 1
            )
        remaining_seconds = remaining_count * task_seconds / POOL_THREAD_COUNT
        if remaining_seconds > MAX_REMAINING_SECONDS or elapsed_seconds > MAX_ELAPSED_SECONDS:
            self.client = self.enter_context(
                local.open_local_client(local.get_default_worker_count(remaining_count))
            )
            self.enter_context(relay_worker_messages(self.client))


def get_dask_client(executor: Client | LocalPool) -> Client | None:
    """Return the Dask client of `executor`, or None for a pool that has only threads so far."""
    return executor.client if isinstance(executor, LocalPool) else executor
