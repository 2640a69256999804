"""Measure the run time of short jobs, and a worker's peak memory as a function of N_seq.

Usage: python benchmarks/footprint.py [OLDER_CHECKOUT]

The short jobs also run in OLDER_CHECKOUT, so they may use only tevol's public names.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from system import FOLD_PATH, MATRIX_PATH, TEVOL_COMMAND, write_small_cells_spec, write_spec

CHECKOUT_DIRECTORY = Path(__file__).parent.parent
# These programs print each timing with the prefix "!", which `time_python_process` parses.
FIRST_CALLS_PROGRAM = """
from time import process_time
from tevol import invert, sample
import_end = process_time()
cell = sample("MJ2", length=80, T_evol=30, N_seq=10_000)
sample_end = process_time()
invert(cell).compute()
print(f"!{import_end} !{sample_end - import_end} !{process_time() - sample_end}")
"""
SAMPLE_CASES = [(15, 10**4), (30, 10**4), (30, 10**6), (50, 10**6), (80, 10**6)]  # (T_evol, N_seq)
WARM_CALLS_PROGRAM = f"""
from time import process_time
from tevol import sample
for T_evol, N_seq in {SAMPLE_CASES}:
    sample({MATRIX_PATH!r}, {FOLD_PATH!r}, T_evol=T_evol + 0.01, N_seq=1)  # compiles the kernels
    start_time = process_time()
    sample({MATRIX_PATH!r}, {FOLD_PATH!r}, T_evol=T_evol, N_seq=N_seq)
    print(f"!{{process_time() - start_time}}")
"""


def measure_peak_megabytes(*arguments: str | Path) -> tuple[float, float]:
    """Run a tevol command, and return the peak RSS of the driver and of its largest worker."""
    command = [*TEVOL_COMMAND, *arguments]
    driver = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    peak_rss_by_pid: dict[int, int] = {}
    while driver.poll() is None:
        with contextlib.suppress(psutil.Error):
            for process in [driver, *driver.children(recursive=True)]:
                peak_rss_by_pid[process.pid] = max(
                    peak_rss_by_pid.get(process.pid, 0), process.memory_info().rss
                )
        time.sleep(0.05)
    if driver.returncode:
        raise SystemExit(f"tevol {arguments[0]} failed with exit status {driver.returncode}.")
    return peak_rss_by_pid.pop(driver.pid) / 1e6, max(peak_rss_by_pid.values(), default=0) / 1e6


def time_command(*arguments: str | Path) -> float:
    """Run a tevol command, and return its wall-clock time in seconds."""
    start_time = time.perf_counter()
    subprocess.run([*TEVOL_COMMAND, *arguments], check=True, capture_output=True)
    return time.perf_counter() - start_time


def time_python_process(checkout_directory: Path, *arguments: str) -> list[float]:
    """Run Python with `arguments`, importing tevol from `checkout_directory`.

    Return the wall-clock seconds, the CPU seconds including those of child processes, and then
    each number that the process printed with the prefix "!".
    """
    with tempfile.TemporaryDirectory() as working_directory:
        overrides = {"PYTHONPATH": str(checkout_directory), "OPENBLAS_NUM_THREADS": "1"}
        environment = os.environ | overrides
        start_times = os.times()
        command = [sys.executable, *arguments]
        process = subprocess.run(
            command, cwd=working_directory, env=environment, check=True, capture_output=True
        )
        end_times = os.times()
    cpu_seconds = sum(end_times[2:4]) - sum(start_times[2:4])  # the children's user and system time
    printed_seconds = [
        float(token[1:]) for token in process.stdout.split() if token.startswith(b"!")
    ]
    return [end_times.elapsed - start_times.elapsed, cpu_seconds, *printed_seconds]


def benchmark_short_jobs(checkout_directories: list[Path], scratch_directory: Path) -> None:
    """Print each job's median time in the first checkout, and its ratio to that in any other.

    The checkouts alternate within each round. The first round fills the kernel cache, and is
    discarded.
    """
    example_path = scratch_directory / "example.toml"
    example_path.write_bytes(subprocess.check_output([*TEVOL_COMMAND, "example"]))
    run_arguments = ["-m", "tevol", "run"]
    small_cells_path = write_small_cells_spec(scratch_directory, 10_000)
    # Each job has Python's arguments, and a label for each timing that it prints.
    jobs = {
        "tevol --help": (["-m", "tevol", "--help"], []),
        "tevol run, the example": ([*run_arguments, str(example_path), "store.zarr"], []),
        "first sample and invert": (["-c", FIRST_CALLS_PROGRAM], ["imports", "sample", "invert"]),
        "samples": (
            ["-c", WARM_CALLS_PROGRAM],
            [f"{N_seq:,} 80-mers at T = {T_evol}" for T_evol, N_seq in SAMPLE_CASES],
        ),
        "tevol run, 10,000 cells": ([*run_arguments, str(small_cells_path), "store.zarr"], []),
    }
    for job_name, (arguments, step_labels) in jobs.items():
        labels = ["wall", "CPU", *(f"CPU of {step_label}" for step_label in step_labels)]
        timings = [  # (round, checkout, label)
            [time_python_process(directory, *arguments) for directory in checkout_directories]
            for _ in range(4)
        ]
        medians = np.median(timings[1:], axis=0).T
        for label, (seconds, *baselines) in zip(labels, medians, strict=True):
            comparison = "".join(
                f", {seconds / baseline:.2f} of the older's {baseline:.2f} s"
                for baseline in baselines
            )
            print(f"{job_name}, {label}: {seconds:.3f} s{comparison}", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as directory_name:
        scratch_directory = Path(directory_name)
        checkouts = [Path(path).resolve() for path in (CHECKOUT_DIRECTORY, *sys.argv[1:2])]
        benchmark_short_jobs(checkouts, scratch_directory)
        for exponent in (6, 7):
            spec_path = write_spec(scratch_directory, 10**exponent)
            store_path = scratch_directory / f"{exponent}.zarr"
            driver_mb, worker_mb = measure_peak_megabytes(
                "run", spec_path, store_path, "--workers", "2"
            )
            print(f"N_seq = 10^{exponent}: worker {worker_mb:.0f} MB, driver {driver_mb:.0f} MB")


if __name__ == "__main__":
    main()
