"""Measure the driver's task throughput, the speedup of two workers, and grids of small cells.

Usage: python benchmarks/scaling.py
"""

import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median
from unittest import mock

import numpy as np
from footprint import measure_peak_megabytes, time_command
from system import FOLD_PATH, GAUSSIAN_MATRICES, MATRIX_PATH, T_EVOL, write_small_cells_spec

import tevol
from tevol.dashboard.outcomes import OUTCOME_DTYPE, Outcomes
from tevol.execution.local import open_local_client
from tevol.storage import reader
from tevol.storage.location import Location
from tevol.storage.root import RootMetadata
from tevol.storage.writer import initialize_store
from tevol.sweep import driver, tasks
from tevol.sweep.driver import Task, TileJob, iter_tile_jobs
from tevol.sweep.grid import Grid
from tevol.sweep.planning import choose_layout
from tevol.sweep.reuse import ReusableCells
from tevol.sweep.slow_cells import SlowCellMonitor
from tevol.sweep.status import RunTracker, SweepStatus


def benchmark_two_workers(directory: Path) -> None:
    """Print the speedup of two workers over one, excluding start-up and compilation."""
    axes = {"matrix": MATRIX_PATH, "conformation": FOLD_PATH, "T_evol": T_EVOL}
    warm_up_spec = tevol.Spec(grid=axes | {"replica": range(6), "N_seq": 10})
    spec = tevol.Spec(grid=axes | {"N_seq": 10**7})
    seconds = {}  # by worker count
    for worker_count in (1, 2):
        with open_local_client(worker_count) as client:
            warm_up_path = directory / f"warm{worker_count}"
            tevol.run(warm_up_spec, warm_up_path, client=client, progress=False)
            start_time = time.perf_counter()
            tevol.run(spec, directory / f"workers{worker_count}", client=client, progress=False)
            seconds[worker_count] = time.perf_counter() - start_time
    speedup = seconds[1] / seconds[2]
    print(f"One worker {seconds[1]:.1f} s, two {seconds[2]:.1f} s: {speedup:.2f} times")


def benchmark_small_cells(directory: Path, cell_count: int) -> None:
    """Print the time to run, open and analyze `cell_count` small cells, and the resources used."""
    spec_path = write_small_cells_spec(directory, cell_count)
    store_path = directory / f"{cell_count}.zarr"
    start_time = time.perf_counter()
    driver_mb, _ = measure_peak_megabytes("run", spec_path, store_path, "--workers", "2")
    run_seconds = time.perf_counter() - start_time
    file_count = sum(path.is_file() for path in store_path.rglob("*"))

    start_time = time.perf_counter()
    dataset = reader.open(store_path)
    open_seconds = time.perf_counter() - start_time
    analyze_seconds = time_command("analyze", store_path, "--estimator", "neighbors")
    print(
        f"{cell_count:,} cells: {run_seconds:.0f} s, {file_count:,} files, "
        f"driver {driver_mb:.0f} MB; opens in {open_seconds:.2f} s; "
        f"neighbors {analyze_seconds:.1f} s; {int(dataset.equilibrated.sum()):,} equilibrated"
    )


def run_stub_task(*_: object) -> Outcomes:
    """Ignore the arguments of a sampling task, and return outcomes that indicate success."""
    return np.ones((), OUTCOME_DTYPE)


def benchmark_driver_throughput(directory: Path, name: str, axes: dict[str, object]) -> None:
    """Print how many cores the driver can saturate on the grid `axes`.

    That is the duration of a task, measured on about five real tasks, times the number of tasks
    that the driver submits per CPU second. For that rate, all tasks are submitted with their real
    arguments but a stub function, in bundles sized for 1,000 threads. The scheduler runs in the
    driver's process, so its CPU time is included.
    """
    grid = Grid(tevol.Spec(grid=axes))
    layout = choose_layout(grid)
    location = Location.from_path(directory / name)
    initialize_store(location, grid.provenance, layout, grid.get_inputs())
    store_id = RootMetadata.from_location(location).store_id
    destination = tasks.Destination(
        location, store_id, grid.spec.grid.N_seq, tasks.format_version(), "benchmark"
    )
    tiles = list(layout.iter_tiles())
    task_seconds = []
    for tile in tiles[:: len(tiles) // 5]:
        start_time = time.process_time()
        tasks.sample_cells(
            destination, grid.get_tile_inputs(tile), {}, grid.get_inputs()["T_fold"][tile[0]]
        )
        task_seconds.append(time.process_time() - start_time)

    def create_stub_job(job: TileJob) -> TileJob:
        stages = ([Task(partial(run_stub_task, *task.call.args))] for [task] in job.stages)
        return TileJob(job.tile, stages)

    pending_work = reader.PendingWork(layout, grid.cell_mask, {})
    tracker = RunTracker(location, SweepStatus.from_store(location), dict, lambda *_: None)
    bundle_size = driver.compute_bundle_size(1000, len(tiles))
    # cloudpickle serializes a function by value if its module cannot be imported.
    run_stub_task.__module__ = "not an importable module"
    with (
        open_local_client(1) as client,
        mock.patch.object(driver, "compute_bundle_size", return_value=bundle_size),
    ):
        start_time = time.process_time()
        jobs = iter_tile_jobs(grid, pending_work, destination, ReusableCells([], grid))
        monitor = SlowCellMonitor(destination.run_id)
        driver.Driver(client, map(create_stub_job, jobs), tracker, 0, monitor).run_jobs()
        tasks_per_second = len(tiles) / (time.process_time() - start_time)
    print(
        f"{name}: {len(tiles):,} tasks of {median(task_seconds):.2f} s, in bundles of "
        f"{bundle_size}; the driver feeds {tasks_per_second:,.0f} a second, enough for "
        f"{median(task_seconds) * tasks_per_second:,.0f} cores"
    )


def main() -> None:
    axes = {"matrix": GAUSSIAN_MATRICES, "T_evol": [50, 60, 70, 80], "conformation": range(25)}
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        benchmark_driver_throughput(
            directory, "27-mers", axes | {"length": 27, "N_seq": 100, "replica": range(1000)}
        )
        benchmark_driver_throughput(
            directory, "80-mers", axes | {"length": 80, "N_seq": 10_000, "replica": range(600)}
        )
        benchmark_two_workers(directory)
        benchmark_small_cells(directory, 1000)
        benchmark_small_cells(directory, 10_000)


if __name__ == "__main__":
    main()
