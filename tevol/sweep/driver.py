"""Divide a sweep's pending work into tasks, and submit them to a Dask client or a local pool.

A *tile* is a rectangular range of cells that are stored in the same chunks. A *split* cell
spans several chunks along `sequence`, and each of those chunks is a *part*.
"""

import itertools
import queue
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import cloudpickle
import numpy as np
from distributed import Client, KilledWorker

from tevol.errors import ClusterError, SweepError
from tevol.execution.local_pool import LocalPool, get_dask_client
from tevol.execution.task_queue import TASKS_PER_THREAD, AnyFuture, TaskWindow
from tevol.storage.layout import Tile, iter_cell_indices
from tevol.storage.reader import PendingWork
from tevol.sweep import tasks
from tevol.sweep.grid import Grid
from tevol.sweep.planning import compute_parts_per_task
from tevol.sweep.reuse import ReusableCells
from tevol.sweep.slow_cells import SlowCellMonitor
from tevol.sweep.status import CellState, RunTracker

THREADS_PER_BUNDLED_TASK = 50
MAX_CONSECUTIVE_FAILURES = 100  # this many indicate a systemic error, which stops the run
# This text is written to the store, as the failure cause of the affected cells.
_WORKER_KILLED_MESSAGE = (
    "Several workers died while running the tasks of these cells (KilledWorker), possibly because "
    "they ran out of memory."
)
_SCHEDULER_LOST_MESSAGE = (
    "The scheduler was lost: the Dask client connection closed during the sweep. Finished cells "
    "are stored; run the same command to resume."
)


@dataclass(frozen=True)
class Task:
    """A task is one call to a function of `tevol.sweep.tasks`, to be run by a worker."""

    call: partial[Any]
    sequence_count: int = 0  # the number of sequences that the call stores
    site_updates_per_sequence: float | None = None  # known only from the pilot of a split cell

    @property
    def cost(self) -> float:
        """The cost in site updates for a split cell, and otherwise in sequences."""
        return self.sequence_count * (self.site_updates_per_sequence or 1)


StageGenerator = Generator[list[Task], list[Any]]


@dataclass
class TileJob:
    """A job tracks the tasks that complete one tile.

    `stages` yields lists of tasks that can run concurrently, and is sent each list's results. The
    last stage is a single task, whose result is the tile's `Outcomes`.
    """

    tile: Tile
    stages: StageGenerator
    results: list[Any] = field(default_factory=list)  # of the current stage, in completion order
    pending_task_count: int = 0
    has_failed: bool = False


def iter_tile_jobs(
    grid: Grid,
    pending_work: PendingWork,
    destination: tasks.Destination,
    reusable_cells: ReusableCells,
) -> Iterator[TileJob]:
    """Yield a job for each tile of `grid` that has an unfinished cell in `pending_work`.

    The tasks write to `destination`, and copy the sequences of any match in `reusable_cells`. The
    order is random, so that the rate of the first tiles predicts the time of the others.
    """
    layout = pending_work.layout
    T_fold = grid.get_inputs()["T_fold"]  # indexed by matrix, the first cell dimension

    def iter_unsplit_stages(tile: Tile) -> StageGenerator:
        """Yield one task that samples all cells of `tile`."""
        stored_cells = reusable_cells.find_in_tile(tile)
        sequence_count = int(grid.cell_mask[tile].sum()) * max(destination.N_seq)
        tile_inputs = grid.get_tile_inputs(tile)
        call = partial(tasks.sample_cells, destination, tile_inputs, stored_cells, T_fold[tile[0]])
        yield [Task(call, sequence_count)]

    def iter_split_stages(tile: Tile) -> StageGenerator:
        """Yield the stages of a split cell: tune its sampler, sample missing parts, and reduce."""
        [index] = iter_cell_indices(tile)
        cell = grid.create_cell(index)
        [sampler] = yield [Task(partial(tasks.pilot_cell, destination, cell, index))]
        missing_parts = sorted(
            set(range(layout.part_count)) - pending_work.stored_parts.get(index, set())
        )
        parts_per_task = compute_parts_per_task(
            layout, cell.graph.length, sampler.cost_per_sequence
        )
        spans_by_task = [
            {part_index: layout.get_part_range(part_index) for part_index in part_indices}
            for part_indices in itertools.batched(missing_parts, parts_per_task, strict=False)
        ]
        stored_cell = reusable_cells.find_in_tile(tile).get(index)
        sample_spans = partial(tasks.sample_parts, destination, index, cell, stored_cell, sampler)
        site_updates = cell.graph.length * sampler.cost_per_sequence
        if spans_by_task:
            yield [
                Task(partial(sample_spans, spans), sum(map(len, spans.values())), site_updates)
                for spans in spans_by_task
            ]
        call = partial(tasks.finish_cell, destination, tile, index, cell, sampler, T_fold[index[0]])
        yield [Task(call)]

    iter_stages = iter_split_stages if layout.part_count > 1 else iter_unsplit_stages
    tiles = list(layout.iter_tiles())
    np.random.default_rng(0).shuffle(tiles)
    for tile in tiles:
        if pending_work.cell_mask[tile].any():
            yield TileJob(tile, iter_stages(tile))


class Driver:
    """The driver runs `jobs` on `executor`, with a bounded number of tasks in flight.

    It reports results to `tracker`. `task_count` is an estimate of the total over all jobs, and
    only affects how many tasks are bundled into one Dask task. `slow_cell_monitor` is subscribed
    to the workers of `executor` before they receive a task.
    """

    def __init__(
        self,
        executor: Client | LocalPool,
        jobs: Iterator[TileJob],
        tracker: RunTracker,
        task_count: int,
        slow_cell_monitor: SlowCellMonitor,
    ) -> None:
        self._slow_cell_monitor = slow_cell_monitor
        self._executor = executor
        self._pending_jobs = jobs
        self._tracker = tracker
        self._task_count = task_count
        self._window = TaskWindow(executor, _SCHEDULER_LOST_MESSAGE)
        self._ready_tasks: deque[tuple[TileJob, Task]] = deque()
        self._finished_futures: queue.SimpleQueue[AnyFuture] = queue.SimpleQueue()
        self._consecutive_failure_count = 0

    def run_jobs(self) -> None:
        """Run until all jobs have ended, or `MAX_CONSECUTIVE_FAILURES` tasks fail in a row."""
        try:
            while (
                self._fill_task_window()
                and self._consecutive_failure_count < MAX_CONSECUTIVE_FAILURES
            ):
                try:
                    self._collect_results(self._finished_futures.get(timeout=1))
                except queue.Empty:
                    client = get_dask_client(self._executor)
                    if client and client.status == "closed":
                        raise ClusterError(_SCHEDULER_LOST_MESSAGE) from None
                self._tracker.publish_status()
        finally:
            self._window.close()

    def _fill_task_window(self) -> bool:
        """Submit task bundles up to the in-flight limit; return whether any are in flight."""
        while self._window.has_capacity():
            self._slow_cell_monitor.subscribe_to_workers(get_dask_client(self._executor))
            bundle_size = compute_bundle_size(self._window.thread_count, self._task_count)
            bundle = list(itertools.islice(self._iter_runnable_tasks(), bundle_size))
            if not bundle:
                break
            calls = [task.call for _, task in bundle]
            task_name = calls[0].func.__name__.replace("_", "-")
            # The calls are pickled here, so that the scheduler forwards them as opaque bytes.
            future = self._window.submit_task(
                task_name, tasks.run_task_bundle, cloudpickle.dumps(calls), bundle
            )
            future.add_done_callback(self._finished_futures.put)
        return bool(self._window.in_flight)

    def _iter_runnable_tasks(self) -> Iterator[tuple[TileJob, Task]]:
        """Yield the ready tasks of jobs that have not failed, and start a job if none is ready."""
        while True:
            if not self._ready_tasks and (new_job := next(self._pending_jobs, None)):
                self._tracker.set_tile_state(new_job.tile, CellState.running)
                self._ready_tasks.extend(self._start_next_stage(new_job, None))
            if not self._ready_tasks:
                return
            job, task = self._ready_tasks.popleft()
            if not job.has_failed:
                yield job, task

    def _start_next_stage(self, job: TileJob, previous_results: Any) -> list[tuple[TileJob, Task]]:
        """Send `previous_results` to `job`, and return the tasks of its next stage, if any."""
        try:
            stage_tasks = job.stages.send(previous_results)
        except StopIteration:
            self._tracker.record_success(job.tile, outcomes=previous_results[0])
            stage_tasks = []
        for task in stage_tasks:
            is_tuned = task.site_updates_per_sequence is not None
            self._tracker.record_scheduled_work(
                job.tile, task.sequence_count, task.cost, is_tuned=is_tuned
            )
        job.results = []
        job.pending_task_count = len(stage_tasks)
        return [(job, task) for task in stage_tasks]

    def _collect_results(self, future: AnyFuture) -> None:
        """Record the result of each task in the bundle of the finished `future`."""
        bundle = self._window.in_flight[future]
        try:
            results = self._window.pop_result(future)
        except KilledWorker:
            results = [SweepError(_WORKER_KILLED_MESSAGE)] * len(bundle)
        except (ImportError, AttributeError, TypeError) as error:
            raise ClusterError(
                f"A worker cannot run the tasks of this version of tevol "
                f"({type(error).__name__}: {error}). Install the same version on every worker."
            ) from None
        for (job, task), result in zip(bundle, results, strict=True):
            self._record_task_result(job, task, result)

    def _record_task_result(self, job: TileJob, task: Task, result: Any) -> None:
        """Record the `result` of `task`, and queue the next stage of `job` if this one ended."""
        if isinstance(result, SweepError):
            if not job.has_failed:
                self._tracker.record_failure(job.tile, str(result))
            job.has_failed = True
            self._consecutive_failure_count += 1
            return
        job.results.append(result)
        self._tracker.record_sequences(task.sequence_count, task.cost)
        if task.sequence_count:
            self._consecutive_failure_count = 0
        job.pending_task_count -= 1
        if not job.pending_task_count:
            self._ready_tasks.extendleft(reversed(self._start_next_stage(job, job.results)))


def compute_bundle_size(thread_count: int, task_count: int) -> int:
    """Return how many tasks to bundle into one Dask task.

    Without bundling, the scheduler is the bottleneck of a cluster with a large `thread_count`. The
    size is capped so that `task_count` tasks still give each thread `TASKS_PER_THREAD` bundles.
    """
    preferred_size = thread_count // THREADS_PER_BUNDLED_TASK
    max_size = task_count // (TASKS_PER_THREAD * thread_count)
    return max(min(preferred_size, max_size), 1)
