"""Compare the CPU time that `plan` predicts with that of the run, on 20 varied specs.

Usage: python benchmarks/planning.py

Each run stays on threads, so that its time excludes the start-up of worker processes. Both times
exclude compilation.
"""

import math
import tempfile
import warnings
from pathlib import Path
from typing import Any
from unittest import mock

import tevol
from tevol.execution import local_pool
from tevol.kernels.jit import measure_execution_time

GAUSSIAN_MATRICES = [f"gaussian:{seed}" for seed in range(20, 30)]
BASE_GRID = {"matrix": "MJ2", "T_evol": 50, "length": 27, "N_seq": 10_000}
MIXED_MATRICES = ["MJ2", GAUSSIAN_MATRICES[0]]
# By name: the axes that differ from `BASE_GRID`, and optionally the threshold `E_c`.
SPECS: dict[str, dict[str, Any]] = {
    "a first sweep": {
        "matrix": MIXED_MATRICES,
        "T_evol": [30, 50, 80],
        "length": [27, 48, 80],
        "conformation": range(2),
        "N_seq": [1000, 100_000],
    },
    "1,600 small cells": {
        "matrix": GAUSSIAN_MATRICES,
        "T_evol": [40, 60, 80, 100],
        "conformation": range(20),
        "replica": range(2),
        "N_seq": 100,
    },
    "300 small fixed cells": {
        "composition": "natural",
        "T_evol": [40, 60, 80],
        "conformation": range(100),
        "N_seq": 50,
    },
    "one large cell": {"length": 64, "N_seq": 3 * 10**6},
    "four large cells": {
        "matrix": MIXED_MATRICES,
        "T_evol": [25, 70],
        "length": 48,
        "N_seq": 10**6,
    },
    "a large fixed cell": {"composition": "uniform", "T_evol": 35, "length": 60, "N_seq": 10**6},
    "cold and free": {
        "matrix": GAUSSIAN_MATRICES,
        "T_evol": [3, 8, 15],
        "length": [36, 80],
        "conformation": range(2),
    },
    "natural at T_evol = 20": {
        "matrix": MIXED_MATRICES,
        "composition": ["free", "natural"],
        "T_evol": [20, 50, 80],
        "length": [27, 48],
        "conformation": range(2),
    },
    "one cold fixed cell": {
        "matrix": GAUSSIAN_MATRICES[1],
        "composition": "natural",
        "T_evol": 18,
        "N_seq": 30_000,
    },
    "three compositions": {
        "matrix": GAUSSIAN_MATRICES[2:4],
        "composition": ["free", "natural", "uniform"],
        "T_evol": [30, 60],
        "length": 40,
        "N_seq": 50_000,
    },
    "a scan of T_evol": {
        "matrix": GAUSSIAN_MATRICES[4],
        "composition": "uniform",
        "T_evol": list(range(20, 100, 4)),
        "replica": range(3),
    },
    "long chains": {
        "T_evol": [40, 80],
        "length": [200, 400],
        "conformation": range(2),
        "N_seq": 20_000,
    },
    "long Gaussian chains": {"matrix": GAUSSIAN_MATRICES[5:8], "T_evol": [20, 45], "length": 180},
    "a long fixed chain": {
        "composition": "natural",
        "T_evol": [30, 60],
        "length": 500,
        "N_seq": 50_000,
    },
    "a threshold": {
        "E_c": "estimated",
        "T_evol": [40, 80, math.inf],
        "length": [27, 48],
        "conformation": range(2),
    },
    "a threshold, fixed": {
        "E_c": "estimated",
        "composition": "natural",
        "T_evol": [40, math.inf],
        "conformation": range(2),
        "N_seq": 5000,
    },
    "selection, 12-mers": {
        "selection": [0, 3, 10],
        "length": 12,
        "conformation": range(2),
        "N_seq": 2000,
    },
    "selection, 16-mers": {"selection": 6, "length": 16, "N_seq": 3000},
    "trees": {
        "phylogeny": ["none", "binary:256:0.1", "star:100:1"],
        "T_evol": [40, 80],
        "length": [27, 64],
        "N_seq": 30_000,
    },
    "trees, fixed": {
        "phylogeny": "binary:1024:0.2",
        "composition": "natural",
        "T_evol": [40, 70],
        "length": 48,
        "replica": range(3),
        "N_seq": 20_000,
    },
}


def compare_plan_with_run(name: str, axes: dict[str, Any]) -> bool:
    """Print one row for the spec of `axes`, and return whether `plan` is within a factor of 2."""
    grid = BASE_GRID | axes
    spec = tevol.Spec(E_c=grid.pop("E_c", None), grid=grid)
    with measure_execution_time() as clock:
        costs = tevol.plan(spec)
        plan_seconds = clock()
    with tempfile.TemporaryDirectory() as directory, measure_execution_time() as clock:
        tevol.run(spec, Path(directory, "sweep.zarr"), progress=False)
        run_seconds = clock()
    ratio = costs.cpu_seconds / run_seconds
    qualifier = "at least" if costs.times_are_lower_bounds else "about"
    print(
        f"{name:<24}{qualifier:>9}{costs.cpu_seconds:7.1f} s, run {run_seconds:6.1f} s, "
        f"ratio {ratio:5.2f}; plan took {plan_seconds:.1f} s",
        flush=True,
    )
    return bool(0.5 <= ratio <= 2)


def compare_specs(specs: dict[str, dict[str, Any]]) -> None:
    """Print the comparison for each of `specs`, and how many are within a factor of 2."""
    warnings.simplefilter("ignore", UserWarning)
    with mock.patch.object(local_pool.LocalPool, "start_processes_if_needed"):
        accurate_count = sum(compare_plan_with_run(name, axes) for name, axes in specs.items())
    print(f"Within a factor of 2: {accurate_count} of {len(specs)}")


if __name__ == "__main__":
    compare_specs(SPECS)
