"""Measure the time and memory of analysis, beside an older release.

Usage: python benchmarks/analysis.py DIRECTORY [--older CHECKOUT] [--cluster TOML] [JOB ...]

The stores are created in DIRECTORY, and reused. Each JOB runs in a new process, first in this
checkout and then in CHECKOUT, after a warm-up that compiles the kernels. By default all jobs run.
With --cluster, the job `cluster` analyzes 10,000 cells on that cluster.
"""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xarray as xr
from footprint import CHECKOUT_DIRECTORY, time_python_process

import tevol
from tevol.execution.client import ClientSource

SMALL_CELL = {"matrix": "MJ2", "length": 27, "N_seq": 100}
MIXED_CELLS = {"matrix": ["gaussian:1", "MJ2"], "conformation": list(range(4))}
GRIDS = {
    "warm-up": SMALL_CELL | {"T_evol": 40, "conformation": [0, 1], "N_seq": [100, 20_000]},
    "small-warm-up": SMALL_CELL | {"T_evol": 40, "conformation": [0, 1]},
    "grid": MIXED_CELLS
    | {"T_evol": [30, 50, 80], "length": [27, 48, 80], "N_seq": [1000, 10_000, 100_000]},
    "report-32": MIXED_CELLS | {"T_evol": [30, 60], "length": [27, 80], "N_seq": [1000, 10_000]},
    "report-240": MIXED_CELLS
    | {"T_evol": list(range(30, 80, 5)), "length": [27, 48, 80], "N_seq": [1000, 10_000]},
}
for cell_count, fold_count in ((100, 10), (10_000, 100), (100_000, 100)):
    GRIDS[f"cells-{cell_count}"] = SMALL_CELL | {
        "T_evol": np.linspace(50, 80, cell_count // fold_count).tolist(),
        "conformation": list(range(fold_count)),
    }
for fold_count in (1000, 10_000):
    GRIDS[f"folds-{fold_count}"] = SMALL_CELL | {
        "T_evol": 60,
        "length": 48,
        "conformation": list(range(fold_count)),
    }

# This program prints the CPU seconds of `statement`, the peak RSS in MB, and any further numbers.
PROGRAM = """
import os, resource, sys, time, tevol
from tevol import analyze, invert, sample
def run_command(*arguments):
    pid = os.spawnv(os.P_NOWAIT, sys.executable, [sys.executable, "-m", "tevol", *arguments])
    _, status, usage = os.wait4(pid, 0)
    assert status == 0
    print(f"!{{usage.ru_utime + usage.ru_stime}} !{{usage.ru_maxrss / 1e3}}")
    sys.exit()
store, output, numbers = {store!r}, {output!r}, []
{setup}
start_time = time.process_time()
{statement}
seconds, usage = time.process_time() - start_time, resource.getrusage(resource.RUSAGE_SELF)
print(*(f"!{{number}}" for number in (seconds, usage.ru_maxrss / 1e3, *numbers)))
"""


class Job(NamedTuple):
    grid_name: str
    statement: str
    setup: str = ""
    runs_in_older: bool = True  # False if the older release takes too long, or too much memory


def create_graph_job(cell_count: int, *, runs_in_older: bool) -> Job:
    """Create a job that builds the graph of `analyze`, and prints its tasks per cell."""
    statement = f"numbers = [len(analyze(dataset).__dask_graph__()) / {cell_count}]"
    return Job(f"cells-{cell_count}", statement, "dataset = tevol.open(store)", runs_in_older)


POOL_STATEMENT = (
    "run_command('analyze', store, '--pool', 'conformation', '--bound', '--estimator', 'loops')"
)
REPORT_STATEMENT = "run_command('report', store)"
JOBS = {
    "grid": Job("grid", "run_command('analyze', store, '-o', output, '--force')"),
    "invert": Job(
        "warm-up",
        "invert(cell).compute()",
        "invert(sample('MJ2', length=48, T_evol=50, N_seq=20_000))\n"
        "cell = sample('gaussian:2', length=80, T_evol=50, N_seq=10**6)",
    ),
    "cells": Job("cells-100", "analyze(tevol.open(store)).compute()"),
    "graph-10000": create_graph_job(10_000, runs_in_older=True),
    "graph-100000": create_graph_job(100_000, runs_in_older=False),
    "pool-1000": Job("folds-1000", POOL_STATEMENT),
    "pool-10000": Job("folds-10000", POOL_STATEMENT, runs_in_older=False),
    "report-32": Job("report-32", REPORT_STATEMENT),
    "report-240": Job("report-240", REPORT_STATEMENT),
}


def create_store(directory: Path, grid_name: str) -> Path:
    """Run the sweep `GRIDS[grid_name]` in `directory`, unless it is finished."""
    store_path = directory / f"{grid_name}.zarr"
    tevol.run(tevol.Spec(grid=GRIDS[grid_name]), store_path, progress=False)
    return store_path


def run_job(job: Job, checkout: Path, directory: Path, output_path: Path) -> list[float]:
    """Return the CPU seconds and the peak RSS in MB of `job`, and any numbers that it prints."""
    store_path = create_store(directory, job.grid_name)
    program = PROGRAM.format(store=str(store_path), output=str(output_path), **job._asdict())
    return time_python_process(checkout, "-c", program)[2:]


def print_accuracy(result_paths: list[Path]) -> None:
    """Print the coverage of the first result, and the distance of its estimates from the second."""
    result, *baselines = (
        xr.open_dataset(path).sel(estimator="pseudolikelihood") for path in result_paths
    )
    coverage = result.coverage.mean(set(result.coverage.dims) - {"N_seq"})
    print(f"  coverage by N_seq: {json.dumps(coverage.to_series().round(3).to_dict())}")
    for baseline in baselines:
        shift = abs(result.epsilon - baseline.epsilon) / baseline.stderr
        print(
            f"  estimates moved by {(shift**2).mean() ** 0.5:.4f} standard errors (rms); 99.9% by "
            f"under {shift.quantile(0.999):.4f}, and all by under {shift.max():.4f}"
        )
        quantiles = (result.stderr / baseline.stderr).quantile([0.001, 0.05, 0.5, 0.95, 0.999])
        print(
            f"  ratio of standard errors, by quantile: {quantiles.to_series().round(3).to_dict()}"
        )


def measure_scheduler_share(directory: Path, cluster_path: Path) -> None:
    """Analyze 10,000 cells on a cluster, and print the scheduler's share of the CPU time."""
    dataset = tevol.open(create_store(directory, "cells-10000"))
    with ClientSource.from_options(None, None, cluster_path).open_client(10_000) as client:

        def get_cpu_seconds() -> np.ndarray:
            """Return the CPU time of the driver, which hosts the scheduler, and of the workers."""
            return np.array([time.process_time(), sum(client.run(time.process_time).values())])

        client.wait_for_workers(2)
        start_seconds = get_cpu_seconds()
        tevol.analyze(dataset, client=client)
        driver_seconds, worker_seconds = get_cpu_seconds() - start_seconds
    share = driver_seconds / (driver_seconds + worker_seconds)
    print(f"cluster: workers {worker_seconds:.0f} s, driver and scheduler {share:.1%} of the total")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--older", type=Path)
    parser.add_argument("--cluster", type=Path)
    parser.add_argument("jobs", nargs="*", choices=[*JOBS, "cluster"])
    options = parser.parse_intermixed_args()
    directory = options.directory.resolve()
    directory.mkdir(parents=True, exist_ok=True)
    checkouts = [CHECKOUT_DIRECTORY, *([options.older.resolve()] if options.older else [])]
    for job_name in options.jobs or [*JOBS, *(["cluster"] if options.cluster else [])]:
        if job_name == "cluster":
            measure_scheduler_share(directory, options.cluster)
            continue
        job = JOBS[job_name]
        output_paths, measurements = [], []
        for index, checkout in enumerate(checkouts if job.runs_in_older else checkouts[:1]):
            output_paths.append(directory / f"{job_name}-{index}.nc")
            warm_up_name = "small-warm-up" if GRIDS[job.grid_name]["N_seq"] == 100 else "warm-up"
            run_job(job._replace(grid_name=warm_up_name), checkout, directory, output_paths[-1])
            measurements.append(run_job(job, checkout, directory, output_paths[-1]))
        texts = [
            f"{seconds:.2f} s, {megabytes:.0f} MB"
            + "".join(f", {n:.2f} tasks a cell" for n in rest)
            for seconds, megabytes, *rest in measurements
        ]
        ratios = [f"ratio {measurements[0][0] / older[0]:.3f}" for older in measurements[1:]]
        print(f"{job_name}: " + "; ".join([texts[0], *(f"older {t}" for t in texts[1:]), *ratios]))
        if job_name == "grid":
            print_accuracy(output_paths)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
