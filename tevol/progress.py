"""Report the progress of long operations on stderr, and cancel them cooperatively.

Commands and public functions run inside `track_operation`. A lazy result is computed after its
function has returned, so its Dask tasks are wrapped in `TrackedTask`.

A *stage* is one count or Dask computation of an operation. The number of stages is not known in
advance, so only the first has a percentage, and the others are numbered.
"""

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from dask.callbacks import Callback
from dask.task_spec import Task
from rich.console import Console
from rich.progress import Progress, TextColumn
from rich.segment import Segment
from rich.table import Column

from tevol.blas import limit_blas_threads
from tevol.cancellation import (
    CancellationToken,
    get_current_token,
    get_or_create_token,
    raise_if_cancelled,
    use_token,
)
from tevol.terminal import escape_control_characters, escape_warnings

INITIAL_DELAY_SECONDS = 3
LOG_INTERVAL_SECONDS = 10
_REFRESH_INTERVAL_SECONDS = 0.2
# Tasks that start within this time of the previous one count as the same computation.
_MAX_TASK_GAP_SECONDS = 1
# A count is stalled if it is unchanged for this time, and for most of its duration.
_MIN_STALL_SECONDS = 5


class EscapingConsole(Console):
    """A Rich console that escapes the control characters in the text that it renders."""

    def render(self, *args: Any, **kwargs: Any) -> Iterable[Segment]:
        for segment in super().render(*args, **kwargs):
            text, style, control = segment
            yield segment if control else Segment(escape_control_characters(text), style)


# Users' text is never interpreted as markup, or as the ANSI styles that Rich would decode.
STDERR = EscapingConsole(
    stderr=True,
    force_jupyter=False,
    color_system=None,
    markup=False,
    emoji=False,
    highlight=False,
    soft_wrap=True,
)

wait_reasons: dict[str, str] = {}  # why work is blocked, by source, such as "storage"
# The IDs of the plugins that relay this Dask worker's wait reasons. Its driver then prints them.
active_relays: set[str] = set()


type _StageFormatter = Callable[[bool], str]  # its argument is whether a percentage is allowed


class _Count:
    """A count of completed items, which runs from `initial_count` to `total_count` `unit`."""

    def __init__(self, total_count: int, initial_count: int, unit: str) -> None:
        self._total_count = total_count
        self._initial_count = self._completed_count = initial_count
        self._unit = unit
        self._start_time = self._last_increment_time = time.monotonic()

    def increment_count(self, increment: int) -> None:
        self._completed_count += increment
        self._last_increment_time = time.monotonic()

    def format_count(self, is_first_stage: bool) -> str:
        """Describe the count. A stalled one has no percentage or time, as both would mislead."""
        text = f"{self._completed_count:,} of {self._total_count:,} {self._unit}"
        now = time.monotonic()
        elapsed_seconds = now - self._start_time
        stalled_seconds = now - self._last_increment_time
        if stalled_seconds > max(_MIN_STALL_SECONDS, elapsed_seconds / 2):
            return text
        if is_first_stage:
            text = f"{100 * self._completed_count // max(self._total_count, 1)}%: {text}"
        if not self._initial_count < self._completed_count < self._total_count:
            return text
        seconds_per_item = elapsed_seconds / (self._completed_count - self._initial_count)
        remaining_seconds = seconds_per_item * (self._total_count - self._completed_count)
        if stalled_seconds > remaining_seconds:
            return text
        return f"{text}, about {timedelta(seconds=round(remaining_seconds))} to go"


class _TaskCount(_Count):
    """The count of a local Dask computation of `graph`, whose scheduler has the dict `state`.

    If the graph has any `TrackedTask`, only those are counted, because the others are trivial.
    """

    def __init__(self, graph: Mapping[Any, Any], state: dict[str, Any]) -> None:
        self._keys = {*state["ready"], *state["waiting"]}
        super().__init__(len(self._keys), 0, "tasks")
        self._graph: Mapping[Any, Any] | None = graph
        self._finished_keys: set[Any] = state["finished"]

    def record_task(self, key: Any) -> None:
        """Record that the task `key` has finished."""
        if key in self._keys:
            self._last_increment_time = time.monotonic()

    def format_count(self, is_first_stage: bool) -> str:
        if (graph := self._graph) is not None:  # a short computation is spared this search
            self._graph = None
            self._keys = {key for key in self._keys if _has_tracked_task(graph[key])} or self._keys
            self._total_count = len(self._keys)
        self._completed_count = len(self._keys & self._finished_keys)
        return super().format_count(is_first_stage)


@dataclass
class _Activity:
    """An operation, or the computation of a lazy result, that is being reported."""

    name: str
    is_quiet: bool = False
    start_time: float = field(default_factory=time.monotonic)
    next_log_time: float = 0.0
    finished_task_count: int = 0  # of a lazy result, whose total is unknown
    stage_number: int = 0  # only the stages that were displayed are numbered
    stage_formatter: _StageFormatter | None = None  # of the stage that was displayed last

    def __post_init__(self) -> None:
        self.is_quiet |= os.environ.get("TEVOL_PROGRESS") == "off" or bool(active_relays)


class _Reporter:
    """Display the current activity from a background thread, which exits when there is none."""

    def __init__(self) -> None:
        self.operation: _Activity | None = None
        self.stage_formatters: list[_StageFormatter] = []  # only the first is displayed
        self._computation = _Activity("tevol")
        self._running_task_count = 0
        self._last_task_end_time = -float("inf")
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._terminal_display: Progress | None = None
        self._warning_escaping = contextlib.ExitStack()

    @contextlib.contextmanager
    def report_operation(self, operation: _Activity) -> Iterator[None]:
        """Display `operation` during this block, unless another operation is being displayed."""
        try:
            with self._lock:
                if self.operation is None:
                    self._start_reporting_activity(operation)
                    self.operation = operation
            is_displayed = self.operation is operation and not operation.is_quiet
            with _count_dask_tasks() if is_displayed else contextlib.nullcontext():
                yield
        finally:
            with self._lock:
                if self.operation is operation:
                    self.operation = None
                    self._stop_reporting_if_idle()

    @contextlib.contextmanager
    def report_task(self) -> Iterator[None]:
        """Count this block as a running task of a lazy result."""
        with self._lock:
            gap_seconds = time.monotonic() - self._last_task_end_time
            if not self._running_task_count and gap_seconds > _MAX_TASK_GAP_SECONDS:
                self._computation = _Activity("tevol")
            self._start_reporting_activity(self._computation)
            self._running_task_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._running_task_count -= 1
                self._computation.finished_task_count += 1
                self._last_task_end_time = time.monotonic()
                self._stop_reporting_if_idle()

    def _get_activity(self) -> _Activity | None:
        return self.operation or (self._computation if self._running_task_count else None)

    def _start_reporting_activity(self, activity: _Activity) -> None:
        """Start escaping warnings, and start the display thread unless `activity` is quiet."""
        if self._get_activity() is None:
            self._warning_escaping.enter_context(escape_warnings())
        if not activity.is_quiet and self._thread is None:
            self._thread = threading.Thread(target=self._refresh_display_until_idle, daemon=True)
            self._thread.start()

    def _stop_reporting_if_idle(self) -> None:
        """If no activity remains, erase the progress line before the caller prints anything."""
        if self._get_activity() is not None:
            return
        self._warning_escaping.close()
        if (display := self._terminal_display) is not None:
            self._terminal_display = None
            with contextlib.suppress(OSError):
                display.stop()

    def _refresh_display_until_idle(self) -> None:
        while True:
            time.sleep(_REFRESH_INTERVAL_SECONDS)
            with self._lock:
                if (activity := self._get_activity()) is None:
                    self._thread = None
                    return
                with contextlib.suppress(OSError):  # the reader of stderr has exited
                    self._display_activity(activity)

    def _display_activity(self, activity: _Activity) -> None:
        """Show the status of `activity`: redrawn on a terminal, or else logged at intervals."""
        now = time.monotonic()
        elapsed_seconds = now - activity.start_time
        if activity.is_quiet or elapsed_seconds < INITIAL_DELAY_SECONDS:
            return
        # Rich alone would detect a notebook as a terminal, because ipykernel sets FORCE_COLOR.
        is_terminal = STDERR.is_interactive and STDERR.file.isatty()
        if not is_terminal and now < activity.next_log_time:
            return
        status = f"{activity.name}: working for {timedelta(seconds=round(elapsed_seconds))}"
        if count_text := self._describe_stage(activity):
            status += f", {count_text}"
        line = ". ".join([status, *get_wait_reasons()])
        if is_terminal:
            self._update_terminal(line)
        else:
            activity.next_log_time = now + LOG_INTERVAL_SECONDS
            sys.stderr.write(f"{escape_control_characters(line)}\n")

    def _describe_stage(self, activity: _Activity) -> str:
        """Describe the outermost running stage of `activity`, or return "" if it has no count."""
        for format_stage in self.stage_formatters[:1]:
            if format_stage != activity.stage_formatter:
                activity.stage_formatter = format_stage
                activity.stage_number += 1
            if activity.stage_number == 1:
                return format_stage(True)
            return f"stage {activity.stage_number}: {format_stage(False)}"
        task_count = activity.finished_task_count
        return f"tasks finished: {task_count:,}" if task_count else ""

    def _update_terminal(self, line: str) -> None:
        if (display := self._terminal_display) is None:
            display = self._terminal_display = Progress(
                TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=False)),
                console=STDERR,
                auto_refresh=False,
                transient=True,
                redirect_stdout=sys.stdout.isatty(),  # results are then printed above the line
            )
            display.add_task(line)
            display.start()
        display.update(display.task_ids[0], description=line, refresh=True)


_REPORTER = _Reporter()


@contextlib.contextmanager
def track_operation(name: str, *, quiet: bool = False) -> Iterator[None]:
    """Report this block's progress as `name`, and cancel its threads if the block raises.

    Reporting starts after `INITIAL_DELAY_SECONDS`, unless `quiet` is set. If operations are nested,
    only the outermost is reported. BLAS is limited to one thread.
    """
    parent_token = get_current_token()
    token = CancellationToken(parent_token)
    with contextlib.ExitStack() as stack:
        if parent_token is None:
            stack.enter_context(_REPORTER.report_operation(_Activity(name, quiet)))
        stack.enter_context(use_token(token))
        stack.enter_context(limit_blas_threads())
        try:
            yield
        except BaseException:
            token.cancel()
            raise


def report_progress[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Decorate a public function to run in `track_operation`, quietly if `progress=False`."""

    @functools.wraps(function)
    def call_tracked_function(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        with track_operation(f"tevol.{function.__name__}", quiet=not kwargs.get("progress", True)):
            return function(*args, **kwargs)

    return call_tracked_function


class TrackedTask:
    """A task function of a lazy result, which is reported and cancellable in this process."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.__name__ = getattr(function, "__name__", "task")  # Dask names tasks after it

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if get_current_token() is not None:  # the enclosing operation reports and cancels it
            raise_if_cancelled()
            return _call_with_one_thread(self._function, *args, **kwargs)
        with _REPORTER.report_task(), use_token(get_or_create_token()):
            result = _call_with_one_thread(self._function, *args, **kwargs)
            raise_if_cancelled()  # a vectorized task's next call would get a new token
            return result

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickle as the untracked function, because a Dask worker must not print progress."""
        return functools.partial, (_call_with_one_thread, self._function)


def _call_with_one_thread(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with limit_blas_threads():
        return function(*args, **kwargs)


def get_stderr_console(*, quiet: bool = False) -> Console:
    """Return the console for messages on stderr, or one that discards them if `quiet`."""
    return Console(quiet=True) if quiet else STDERR


@contextlib.contextmanager
def track_count(
    console: Console, total_count: int, initial_count: int, unit: str
) -> Iterator[Callable[[int], None]]:
    """Report the number of completed items, and yield a function that increments that number.

    The count runs from `initial_count` to `total_count`, and `unit` names the items. The progress
    line also estimates the remaining time. Nothing is displayed if `console` is quiet.
    """
    count = _Count(total_count, initial_count, unit)
    with contextlib.nullcontext() if console.quiet else _display_stage(count.format_count):
        yield count.increment_count


@contextlib.contextmanager
def track_stage(console: Console, describe_progress: Callable[[], str]) -> Iterator[None]:
    """Show the text of `describe_progress` on the progress line, unless `console` is quiet."""
    with (
        contextlib.nullcontext() if console.quiet else _display_stage(lambda _: describe_progress())
    ):
        yield


@contextlib.contextmanager
def _display_stage(format_stage: _StageFormatter) -> Iterator[None]:
    """Register `format_stage`, whose text follows the elapsed time, during this block."""
    _REPORTER.stage_formatters.append(format_stage)
    try:
        yield
    finally:
        _REPORTER.stage_formatters.remove(format_stage)


def _has_tracked_task(node: object) -> bool:
    """Return whether `node` of a Dask graph calls a `TrackedTask`, also if fused or wrapped."""
    match node:
        case Task() | functools.partial():
            return _has_tracked_task(node.func) or any(map(_has_tracked_task, node.args))
        case dict():  # the subgraph of a fused task
            return any(map(_has_tracked_task, node.values()))
        case _:  # `numpy.vectorize` stores its function in `pyfunc`
            return isinstance(node, TrackedTask) or (
                callable(node) and isinstance(getattr(node, "pyfunc", None), TrackedTask)
            )


@contextlib.contextmanager
def _count_dask_tasks() -> Iterator[None]:
    """Report the task counts of the local Dask computations that start during this block."""
    counts_by_state: dict[int, _TaskCount] = {}

    def add_count(graph: Mapping[Any, Any], state: dict[str, Any]) -> None:
        count = counts_by_state[id(state)] = _TaskCount(graph, state)
        _REPORTER.stage_formatters.append(count.format_count)

    def record_task(key: Any, _result: object, _graph: object, state: object, _id: object) -> None:
        counts_by_state[id(state)].record_task(key)

    def remove_count(_graph: object, state: dict[str, Any], _has_failed: bool) -> None:
        if count := counts_by_state.pop(id(state), None):
            _REPORTER.stage_formatters.remove(count.format_count)

    original_callbacks = Callback.active
    with Callback(start_state=add_count, posttask=record_task, finish=remove_count) as callback:
        try:
            yield
        finally:
            # A computation on another thread swaps this set out, and restores it when it ends.
            original_callbacks.discard(callback._callback)


def get_wait_reasons() -> list[str]:
    """Return the distinct reasons for which work is blocked now."""
    return [*dict.fromkeys(wait_reasons.copy().values())]


def set_wait_reason(source: str, reason: str) -> None:
    """Print the `reason` why `source` blocks work, and append it to the progress line.

    An empty `reason` clears the entry for `source`.
    """
    if not reason:
        wait_reasons.pop(source, None)
        return
    is_new = reason not in get_wait_reasons()
    wait_reasons[source] = reason
    if is_new and (_REPORTER.operation is not None or not active_relays):
        with contextlib.suppress(OSError):
            STDERR.print(f"{reason}.")
