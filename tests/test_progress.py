"""Test progress reporting, cancellation by Ctrl-C, and the switch from threads to processes."""

import errno
import inspect
import os
import pickle
import pty
import re
import signal
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import dask
import dask.array as da
import dask.threaded
import numpy as np
import psutil
import pytest
from dask.callbacks import Callback
from helpers.support import TEVOL_COMMAND, start_command, wait_until, write_spec
from zarr.storage import LocalStore

import tevol
from tevol import progress
from tevol.cancellation import CancellationToken, OperationCancelled, raise_if_cancelled, use_token
from tevol.execution import local_pool
from tevol.execution.monitoring import relay_worker_messages
from tevol.execution.task_queue import map_in_order
from tevol.storage.location import Location

PROGRESS_ENABLED_ENV = os.environ | {"TEVOL_PROGRESS": ""}  # conftest.py sets it to "off"
SLOW_GRID = {"matrix": "MJ2", "T_evol": 50, "length": 80, "composition": "natural"}
SHOW_CURSOR_SEQUENCE = b"\x1b[?25h"
# Both endless estimators rewrite the file "heartbeat" for as long as they run.
ENDLESS_ESTIMATOR_MODULE = """
import pathlib, time

def loop_forever(data):
    while True:
        pathlib.Path("heartbeat").write_text(str(time.time()))
        time.sleep(0.02)
"""
# Like a notebook, the interactive interpreter continues after an unhandled KeyboardInterrupt.
INTERACTIVE_SCRIPT = """
import code, os, pathlib, time, tevol

def read_forever(data):
    while True:
        list(data.batches())
        pathlib.Path("heartbeat").write_text(str(time.time()))
        time.sleep(0.02)

fit = tevol.invert(tevol.open({store!r}), read_forever)
for _ in range(2):
    code.InteractiveInterpreter(globals()).runsource("fit.compute()")
    time.sleep(1)
    os.remove("heartbeat")
    time.sleep(1)
    print("computing" if os.path.exists("heartbeat") else "stopped", flush=True)
"""
NONINTERACTIVE_SCRIPT = """
import tevol
from endless import loop_forever

tevol.invert(tevol.open({store!r}), loop_forever).compute()
"""


def loop_until_cancelled(started_event):
    """Set `started_event`, and then poll for cancellation for up to about 30 seconds."""
    started_event.set()
    for _ in range(3000):
        raise_if_cancelled()
        time.sleep(0.01)


def wait_for_heartbeat():
    wait_until(lambda: os.path.exists("heartbeat"))


def read_until_match(stream, pattern):
    """Consume `stream` through the first line that matches the regular expression `pattern`."""
    assert any(re.search(pattern, line) for line in stream), f"No line matches {pattern!r}."


def interrupt_and_assert_clean_exit(process):
    """Send SIGINT to the process group, as Ctrl-C does, and check the exit status and output."""
    os.killpg(process.pid, signal.SIGINT)
    stdout, stderr = process.communicate(timeout=30)
    assert process.returncode == 130
    assert stdout == ""
    assert not re.search("Traceback|Warning", stderr)


@pytest.fixture
def nonterminating_estimator(tmp_path, monkeypatch):
    """Write endless.py in a new working directory, and return its value for --estimator."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "endless.py").write_text(ENDLESS_ESTIMATOR_MODULE)
    return "endless.py:loop_forever"


@pytest.mark.very_slow
def test_command_logs_progress_to_a_pipe_and_exits_on_ctrl_c(small_store, nonterminating_estimator):
    arguments = ["analyze", small_store, "--estimator", nonterminating_estimator]
    with start_command(*arguments, env=PROGRESS_ENABLED_ENV) as process:
        wait_for_heartbeat()
        read_until_match(
            process.stderr, r"^tevol analyze: working for 0:\d\d:\d\d, .*\d+ of \d+ tasks"
        )
        interrupt_and_assert_clean_exit(process)


@pytest.mark.slow
def test_terminal_progress_uses_one_line_and_restores_the_cursor(
    small_store, nonterminating_estimator
):
    controller_fd, terminal_fd = pty.openpty()
    command = [*TEVOL_COMMAND, "analyze", small_store, "--estimator", nonterminating_estimator]
    environment = PROGRESS_ENABLED_ENV | {"TERM": "xterm"}
    with subprocess.Popen(command, stderr=terminal_fd, env=environment) as process:
        terminal_output = b""
        while terminal_output.count(b"working for") < 3:
            terminal_output += os.read(controller_fd, 1000)
        process.send_signal(signal.SIGINT)
    assert b"\n" not in terminal_output
    assert SHOW_CURSOR_SEQUENCE in os.read(controller_fd, 10_000)


@pytest.mark.very_slow
def test_interactive_interrupt_stops_the_threads_of_a_lazy_result(
    small_store, nonterminating_estimator
):
    command = [sys.executable, "-c", INTERACTIVE_SCRIPT.format(store=str(small_store))]
    pipe_options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=PROGRESS_ENABLED_ENV, **pipe_options) as process:
        try:
            for _ in range(2):
                wait_for_heartbeat()
                read_until_match(process.stderr, "^tevol: working for")
                process.send_signal(signal.SIGINT)
                assert process.stdout.readline() == "stopped\n"
        finally:
            process.kill()


@pytest.mark.very_slow
def test_script_exits_after_ctrl_c_during_a_nonterminating_estimator(
    small_store, nonterminating_estimator
):
    command = [sys.executable, "-c", NONINTERACTIVE_SCRIPT.format(store=str(small_store))]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for_heartbeat()
            process.send_signal(signal.SIGINT)
            assert process.wait(timeout=30) == -signal.SIGINT
        finally:
            process.kill()


@pytest.mark.very_slow
def test_long_run_starts_workers_and_dashboard_and_stops_them_on_ctrl_c(tmp_path):
    spec_file = write_spec(tmp_path / "spec.toml", **SLOW_GRID, N_seq=3 * 10**7)
    with start_command("run", spec_file, tmp_path / "a.zarr", env=PROGRESS_ENABLED_ENV) as process:
        read_until_match(process.stderr, "^Dashboard: http://127.0.0.1:")
        read_until_match(process.stderr, "of 30,000,000 sequences")
        child_processes = process.children(recursive=True)
        assert child_processes
        interrupt_and_assert_clean_exit(process)
        _, running_processes = psutil.wait_procs(child_processes, timeout=30)
        assert not running_processes


@pytest.mark.slow
def test_run_exits_cleanly_on_ctrl_c_during_worker_startup(tmp_path):
    spec_file = write_spec(tmp_path / "spec.toml", **SLOW_GRID, N_seq=10**6)
    with start_command("run", spec_file, tmp_path / "a.zarr", "--workers", "1") as process:
        # The first child process is the resource tracker of multiprocessing, not a worker.
        wait_until(lambda: len(process.children()) > 1)
        interrupt_and_assert_clean_exit(process)


@pytest.mark.very_slow
def test_small_run_uses_only_threads_and_matches_a_cluster_run(
    small_store, small_spec, tmp_path, monkeypatch
):
    monkeypatch.setattr(local_pool, "local", None)  # makes any attempt to start processes fail
    # A busy machine could exceed the default limits.
    monkeypatch.setattr(local_pool, "MAX_ELAPSED_SECONDS", 1000)
    monkeypatch.setattr(local_pool, "MAX_REMAINING_SECONDS", 1000)
    assert tevol.run(small_spec, tmp_path / "a.zarr").identical(tevol.open(small_store))


@pytest.mark.slow
def test_results_stay_in_order_when_pool_switches_to_processes(monkeypatch):
    def pair_with_pid(item):
        time.sleep(0.05)
        return item, os.getpid()

    monkeypatch.setattr(local_pool, "MAX_REMAINING_SECONDS", 0.1)
    with local_pool.LocalPool(20) as pool:
        items, pids = zip(*map_in_order(pool, "pid", pair_with_pid, range(20)), strict=True)
    assert items == tuple(range(20))
    assert pids[0] == os.getpid()
    assert pids[-1] != os.getpid()


def test_closing_a_pool_cancels_its_threads():
    started_event = threading.Event()
    with local_pool.LocalPool(1) as pool:
        future = pool.submit(loop_until_cancelled, started_event)
        started_event.wait()
    assert isinstance(future.exception(), KeyboardInterrupt)


def test_interrupt_cancels_only_the_interrupted_operation():
    futures = []

    @progress.report_progress
    def submit_task_and_interrupt(executor):
        futures.append(executor.submit(loop_until_cancelled, threading.Event()))
        raise KeyboardInterrupt

    with dask.threaded.ContextAwareThreadPoolExecutor(1) as executor:
        with pytest.raises(KeyboardInterrupt):
            submit_task_and_interrupt(executor)
        assert isinstance(futures[0].exception(), OperationCancelled)
        with progress.track_operation("next"):
            assert executor.submit(raise_if_cancelled).exception() is None


def test_cancellation_stops_storage_retries(tmp_path, monkeypatch):
    token = CancellationToken()
    attempted_keys = []

    async def raise_stale_handle(_store, key, _value):
        attempted_keys.append(key)
        if len(attempted_keys) == 3:
            token.cancel()
        raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr(LocalStore, "set", raise_stale_handle)
    with use_token(token), pytest.raises(tevol.OutageError, match=r"a\.zarr"):
        Location.from_path(tmp_path / "a.zarr").write_key("key", b"value")
    assert len(attempted_keys) == 3
    assert not progress.get_wait_reasons()


def test_dask_callback_is_registered_only_during_an_operation(monkeypatch):
    monkeypatch.setenv("TEVOL_PROGRESS", "")
    with progress.track_operation("test"):
        assert len(Callback.active) == 1
    assert not Callback.active


def test_progress_is_printed_only_for_long_non_quiet_tevol_operations(monkeypatch, capsys):
    monkeypatch.setenv("TEVOL_PROGRESS", "")
    sleep_with_progress = progress.report_progress(
        lambda seconds, progress=True: time.sleep(seconds)
    )
    sleep_with_progress(0)
    monkeypatch.setattr(progress, "INITIAL_DELAY_SECONDS", 0.01)
    monkeypatch.setattr(progress, "_REFRESH_INTERVAL_SECONDS", 0.05)
    sleep_with_progress(0.3, progress=False)
    dask.delayed(time.sleep)(0.3).compute()
    # A worker receives its task pickled, and must not report progress for it.
    unpickled_task = pickle.loads(pickle.dumps(progress.TrackedTask(time.sleep)))
    unpickled_task(0.3)
    captured = capsys.readouterr()
    assert captured.out == ""
    assert captured.err == ""

    sleep_with_progress(1)
    assert re.fullmatch(r"tevol.<lambda>: working for 0:00:0\d\n", capsys.readouterr().err)


@pytest.fixture
def wait_for_line(monkeypatch, capsys):
    """Log progress at every refresh, and return a function that waits for a line's pattern."""
    monkeypatch.setenv("TEVOL_PROGRESS", "")
    monkeypatch.setattr(progress, "INITIAL_DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(progress, "_REFRESH_INTERVAL_SECONDS", 0.01)
    return lambda pattern: wait_until(lambda: re.search(pattern, capsys.readouterr().err))


def test_only_the_first_stage_has_a_percentage(wait_for_line):
    with progress.track_operation("test"):
        with progress.track_count(progress.STDERR, 4, 3, "items"):
            wait_for_line(r":\d\d, 75%: 3 of 4 items\n")
        dask.delayed(wait_for_line)(r":\d\d, stage 2: 0 of 1 tasks\n").compute()
        with progress.track_count(progress.STDERR, 10, 1, "items"):
            wait_for_line(r":\d\d, stage 3: 1 of 10 items\n")


def test_stalled_count_has_no_percentage_or_time(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(progress, "time", clock)
    count = progress._Count(100, 0, "items")
    clock.monotonic = lambda: 49
    count.increment_count(98)
    assert count.format_count(True) == "98%: 98 of 100 items, about 0:00:01 to go"
    clock.monotonic = lambda: 100
    assert count.format_count(True) == "98 of 100 items"


@pytest.mark.parametrize("optimize_graph", [True, False])
@pytest.mark.parametrize("is_vectorized", [True, False])
def test_only_tracked_tasks_are_counted(wait_for_line, optimize_graph, is_vectorized):
    def return_after_report(block):
        wait_for_line(r"\d of 3 tasks")
        return block

    task = progress.TrackedTask(return_after_report)
    function = np.vectorize(task, [float]) if is_vectorized else task
    blocks = da.ones(3, chunks=1).map_blocks(function, meta=np.empty(0))
    with progress.track_operation("test"):
        total = (blocks + 1).sum().compute(scheduler="sync", optimize_graph=optimize_graph)
    assert total == 6


def test_lazy_result_counts_its_finished_tasks(wait_for_line):
    first_result = dask.delayed(progress.TrackedTask(str))(r"tevol: .*, tasks finished: \d+\n")
    assert dask.delayed(progress.TrackedTask(wait_for_line))(first_result).compute()
    assert not Callback.active


def test_worker_wait_reason_reaches_the_driver(client):
    with relay_worker_messages(client):
        client.run(progress.set_wait_reason, "storage", "Waiting for bucket")
        try:
            assert wait_until(progress.get_wait_reasons) == ["Waiting for bucket"]
        finally:
            client.run(progress.set_wait_reason, "storage", "")


def test_every_public_function_reports_progress():
    # Every function that `report_progress` returns has the same code object.
    wrapper_code = progress.report_progress(print).__code__
    public_objects = [getattr(tevol, name) for name in tevol.__all__]
    functions = list(filter(inspect.isfunction, public_objects))
    assert tevol.sample in functions
    assert [function for function in functions if function.__code__ is not wrapper_code] == []


@pytest.mark.slow
def test_plot_module_is_imported_on_first_use():
    subprocess.run([sys.executable, "-c", "import tevol; tevol.plot.matrix"], check=True)


def test_report_progress_wrapper_pickles_and_attributes_warnings_to_its_caller():
    assert pickle.loads(pickle.dumps(tevol.sample)) is tevol.sample
    spec = tevol.Spec(grid={"matrix": "MJ2", "T_evol": 80, "length": 8, "N_seq": 1})
    with pytest.warns(UserWarning, match="scaled") as recorded_warnings:
        tevol.plan(spec)
    assert recorded_warnings[0].filename == __file__
