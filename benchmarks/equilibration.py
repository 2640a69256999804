"""Time the sampling of 10,000 sequences on one core, and count exact and equilibrated cells.

Usage: python benchmarks/equilibration.py [STRUCTURE:CHAIN ...]
"""

import itertools
import sys
import tempfile
import time
import warnings
from statistics import median

from system import FOLD_PATH, GAUSSIAN_MATRICES, MATRIX_PATH
from tabulate import tabulate

import tevol

REPEAT_COUNT = 9
type Measurement = tuple[float, bool, bool]  # CPU seconds, is exact, is equilibrated


def measure_sampling(matrix: str, *conformation: str, **options: object) -> Measurement:
    """Sample 10,000 sequences under `matrix`, on the default fold if `conformation` is omitted."""
    start_time = time.process_time()
    cell = tevol.sample(matrix, *conformation, N_seq=10_000, **options)
    return time.process_time() - start_time, bool(cell.exact), bool(cell.equilibrated)


def summarize_measurements(label: str, measurements: list[Measurement]) -> list[object]:
    """Reduce `measurements` to one row of the table that `main` prints."""
    seconds, exact_flags, equilibrated_flags = zip(*measurements, strict=True)
    return [
        label,
        len(measurements),
        median(seconds),
        max(seconds),
        sum(exact_flags),
        sum(equilibrated_flags),
    ]


def print_exact_fractions() -> None:
    """Print the fraction of lattice cells that are sampled exactly, by length and T_evol."""
    grid = {"matrix": [*GAUSSIAN_MATRICES, "MJ", "MJ2"], "conformation": range(10), "N_seq": 100}
    grid |= {"length": [27, 36, 48, 80], "T_evol": [5, 10, 15, 20, 25, 30, 35, 40, 50, 60, 80]}
    with tempfile.TemporaryDirectory() as directory:
        dataset = tevol.run(tevol.Spec(grid=grid), f"{directory}/all.zarr", progress=False)
        cells = dataset[["exact", "equilibrated"]].to_dataframe().astype(float)
    print(f"Fractions of {len(cells):,} cells that are exact\n")
    print(cells.pivot_table("exact", "length", "T_evol").round(3).to_string())
    print(f"Not equilibrated: {(cells.equilibrated < 1).sum()}\n", flush=True)


def main(structures: list[str]) -> None:
    rows = []
    for T_evol, composition in ((30, "free"), (15, "free"), (30, "uniform")):
        # This call compiles the kernels.
        measure_sampling(MATRIX_PATH, FOLD_PATH, T_evol=T_evol + 1, composition=composition)
        # Each repeat has a different temperature, so that it cannot reuse cached tables.
        measurements = [
            measure_sampling(
                MATRIX_PATH, FOLD_PATH, T_evol=T_evol + repeat_index / 1000, composition=composition
            )
            for repeat_index in range(REPEAT_COUNT)
        ]
        label = f"benchmark system, T = {T_evol}, {composition}"
        rows.append(summarize_measurements(label, measurements))
    for length, T_evol in ((80, 15), (80, 5), (300, 15), (300, 40)):
        measurements = [
            measure_sampling(matrix, length=length, T_evol=T_evol) for matrix in GAUSSIAN_MATRICES
        ]
        label = f"ten Gaussians, {length}-mer, T = {T_evol}"
        rows.append(summarize_measurements(label, measurements))
    for matrices, T_evol in itertools.product((["MJ", "MJ2"], GAUSSIAN_MATRICES[:3]), (80, 50, 30)):
        measurements = [
            measure_sampling(matrix, structure, T_evol=T_evol)
            for matrix in matrices
            for structure in structures
        ]
        if measurements:
            label = f"{', '.join(matrices)}, real, T = {T_evol}"
            rows.append(summarize_measurements(label, measurements))
    headers = ["", "cells", "median s", "worst s", "exact", "equilibrated"]
    print(tabulate(rows, headers, floatfmt=".3f"), flush=True)
    print_exact_fractions()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(sys.argv[1:])
