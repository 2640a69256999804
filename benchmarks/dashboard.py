"""Measure the dashboard's CPU overhead on a run, and the page's latency with 100,000 cells.

Usage: python benchmarks/dashboard.py [slowdown | page]

`page` requires Chromium, chromedriver and selenium.
"""

import contextlib
import json
import os
import shutil
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from statistics import mean, median, stdev
from unittest import mock

import numpy as np
from distributed import Client
from system import FOLD_PATH, GAUSSIAN_MATRICES, MATRIX_PATH

import tevol
from tevol.dashboard import outcomes
from tevol.execution.local import open_local_client
from tevol.storage.layout import get_tile_shape
from tevol.sweep import publisher, tasks

ROUND_COUNT = 14
SMALL_CELL_GRID = {
    "matrix": GAUSSIAN_MATRICES,
    "T_evol": [50, 60, 70, 80],
    "length": 27,
    "N_seq": 100,
    "conformation": range(25),
}
GRIDS = {
    "10,000 27-mers, N_seq = 100": SMALL_CELL_GRID | {"replica": range(10)},
    "8 80-mers, N_seq = 500,000": {
        "matrix": MATRIX_PATH,
        "conformation": FOLD_PATH,
        "T_evol": [30, 50],
        "replica": range(4),
        "N_seq": 500_000,
    },
}


def get_page_url(client: Client) -> str:
    return client.dashboard_link.removesuffix("/status") + "/tevol"


def time_sweep(grid: dict[str, object], client: Client) -> float:
    """Run `grid` into a temporary store, and return the CPU seconds of this process."""
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.process_time()
        tevol.run(tevol.Spec(grid=grid), f"{directory}/a.zarr", client=client, progress=False)
        return time.process_time() - start_time


@contextlib.contextmanager
def disable_dashboard() -> Iterator[None]:
    """Replace the workers' estimates and the driver's status updates with stubs."""

    def create_stub_outcomes(tile, *_, **__):
        return np.ones(get_tile_shape(tile), outcomes.OUTCOME_DTYPE)

    with (
        mock.patch.object(tasks, "compute_outcomes", create_stub_outcomes),
        mock.patch.object(publisher.RunPublisher, "publish_status"),
    ):
        yield


@contextlib.contextmanager
def poll_and_time_dashboard(page_url: str, call_seconds: list[float]) -> Iterator[None]:
    """Poll `page_url` once a second, as an open page does, and time the dashboard's functions.

    The CPU time of each call to `compute_outcomes` or `publish_status` is appended to
    `call_seconds`.
    """
    open_url = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    stop_event = threading.Event()
    version_by_run_id = {}

    def poll_changes() -> None:
        while not stop_event.wait(1):
            summaries = json.load(open_url(f"{page_url}.json")).values()
            run_id = max(summaries, key=lambda summary: summary["rank"])["run"]
            version = version_by_run_id.get(run_id, 0)
            response = open_url(f"{page_url}/{run_id}/since/{version}.json")
            version_by_run_id[run_id] = json.load(response)["version"]

    def wrap_with_timer(function):
        def wrapper(*args, **kwargs):
            start_time = time.thread_time()
            result = function(*args, **kwargs)
            call_seconds.append(time.thread_time() - start_time)
            return result

        return wrapper

    with (
        mock.patch.object(tasks, "compute_outcomes", wrap_with_timer(tasks.compute_outcomes)),
        mock.patch.object(
            publisher.RunPublisher,
            "publish_status",
            wrap_with_timer(publisher.RunPublisher.publish_status),
        ),
        ThreadPoolExecutor() as executor,
    ):
        polling_future = executor.submit(poll_changes)
        try:
            yield
        finally:
            stop_event.set()
        polling_future.result()


def benchmark_slowdown() -> None:
    """Print the CPU time of each of `GRIDS` with and without the dashboard.

    The driver, the scheduler and one worker all run in this process, so its CPU time is the total.
    """
    loopback_options = {"protocol": "tcp://", "host": "127.0.0.1"}
    loopback_options |= dict.fromkeys(
        ["dashboard_address", "worker_dashboard_address"], "127.0.0.1:0"
    )
    with Client(processes=False, n_workers=1, threads_per_worker=1, **loopback_options) as client:
        for grid_name, grid in GRIDS.items():
            time_sweep(grid, client)  # compiles the kernels and fills the caches
            enabled_seconds = []
            disabled_seconds = []
            call_seconds = []
            for run_index in range(2 * ROUND_COUNT):
                # The order on, off, off, on cancels a linear drift in the machine's speed.
                if run_index % 4 in (0, 3):
                    with poll_and_time_dashboard(get_page_url(client), call_seconds):
                        enabled_seconds.append(time_sweep(grid, client))
                else:
                    with disable_dashboard():
                        disabled_seconds.append(time_sweep(grid, client))
            overheads = [
                enabled / disabled - 1
                for enabled, disabled in zip(enabled_seconds, disabled_seconds, strict=True)
            ]
            print(
                f"{grid_name}: {mean(disabled_seconds):.2f} CPU s without the dashboard, and "
                f"{mean(overheads):+.1%} ± {stdev(overheads) / ROUND_COUNT**0.5:.1%} with it. "
                "Timed directly, estimating and posting take "
                f"{sum(call_seconds) / sum(enabled_seconds):.2%}.",
                f"Each pair: {' '.join(f'{overhead:+.0%}' for overhead in overheads)}",
                flush=True,
            )


# The page records a performance measure named "draw" for each render.
RECORD_RENDER_TIMES_SCRIPT = """
window.renderTimes = [];
new PerformanceObserver(list => renderTimes.push(...list.getEntries().map(entry => entry.duration)))
  .observe({type: "measure"});
"""
# This returns the size in bytes of each response whose URL contains the first argument.
TRANSFER_SIZES_SCRIPT = """
return performance.getEntriesByType("resource")
  .filter(entry => entry.name.includes(arguments[0])).map(entry => entry.transferSize);
"""
# This returns the milliseconds from the start of an action until its frame has been painted.
TIME_ACTION_SCRIPT = """
const [action, resolve] = arguments;
const startTime = performance.now();
new Function(action)();
requestAnimationFrame(() => setTimeout(() => resolve(performance.now() - startTime)));
"""
# The globals `grid`, `measure` and `zoom` are the page's elements with those IDs.
ACTION_SCRIPTS = {
    "point at a cell": """const box = document.querySelector("canvas").getBoundingClientRect();
        grid.onclick({clientX: box.left + Math.random() * box.width, clientY: box.top + 50})""",
    "redraw the plot": "measure.onchange()",
    "zoom in or out": "zoom.click()",
}


def benchmark_page() -> None:
    """Print the page's traffic and render times in Chromium, during a run and after a reload."""
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = ["headless", "disable-gpu", "disable-background-networking", "window-size=1280,900"]
    for flag in flags + (["no-sandbox"] if os.geteuid() == 0 else []):
        options.add_argument(f"--{flag}")
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    with open_local_client(2) as client, webdriver.Chrome(options, service) as browser:
        time_sweep(SMALL_CELL_GRID | {"conformation": 0}, client)  # registers the page's routes
        browser.get(get_page_url(client))
        browser.execute_script(
            f"{RECORD_RENDER_TIMES_SCRIPT} performance.setResourceTimingBufferSize(1e5);"
        )
        time_sweep(SMALL_CELL_GRID | {"replica": range(100)}, client)
        time.sleep(3)
        render_times = browser.execute_script("return renderTimes")
        summary_sizes = browser.execute_script(TRANSFER_SIZES_SCRIPT, "tevol.json")
        change_sizes = browser.execute_script(TRANSFER_SIZES_SCRIPT, "/since/")
        print(
            f"While it runs: {median(summary_sizes) + median(change_sizes):,.0f} bytes a poll, and "
            f"{median(render_times):.0f} ms to draw (the worst of {len(render_times)} took "
            f"{max(render_times):.0f}). A poll with no changes is {summary_sizes[-1]:,} bytes."
        )

        browser.refresh()
        while not (
            renders := browser.execute_script("return performance.getEntriesByName('draw')")
        ):
            time.sleep(0.2)
        byte_count = sum(browser.execute_script(TRANSFER_SIZES_SCRIPT, "/tevol"))
        render_end_time = renders[0]["startTime"] + renders[0]["duration"]
        print(f"Opened at the end: {byte_count:,} bytes, drawn after {render_end_time:.0f} ms.")
        print(browser.execute_script("return caveats.textContent"))
        for action_name, script in ACTION_SCRIPTS.items():
            latencies = [
                browser.execute_async_script(TIME_ACTION_SCRIPT, script) for _ in range(10)
            ]
            print(f"To {action_name}: {median(latencies):.0f} ms")


BENCHMARKS = {"slowdown": benchmark_slowdown, "page": benchmark_page}

if __name__ == "__main__":
    for benchmark_name in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[benchmark_name]()
