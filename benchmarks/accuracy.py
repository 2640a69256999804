"""Measure the estimators' errors relative to the Cramér-Rao bound, and the time of a fit.

Usage: python benchmarks/accuracy.py DIRECTORY

The sweeps and the fits are cached in DIRECTORY. docs/methods/likelihood.md has the results.
"""

import itertools
import os
import sys
import time
from pathlib import Path
from statistics import median

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import xarray as xr
from system import FOLD_PATH, GAUSSIAN_MATRICES, MATRIX_PATH, T_EVOL

import tevol

LIKELIHOOD_ESTIMATORS = ["pseudolikelihood", "likelihood"]
ESTIMATORS = ["neighbors", "loops", *LIKELIHOOD_ESTIMATORS]


def run_sweep(directory: Path, name: str, **axis_overrides: object) -> xr.Dataset:
    """Run or resume the sweep `name` in `directory`, by default on ten Gaussian matrices."""
    default_grid = {"matrix": GAUSSIAN_MATRICES, "T_evol": 30, "length": 80, "N_seq": 10_000}
    spec = tevol.Spec(grid=default_grid | axis_overrides)
    return tevol.run(spec, directory / f"{name}.zarr", progress=False)


def print_accuracy(
    title: str, dataset: xr.Dataset, estimators: list[str], fit_directory: Path
) -> None:
    """Print each estimator's metrics on `dataset`, as medians over the matrices.

    The column `wins` counts the matrices on which it beats both neighbors and loops. The columns
    that end in `_100` cover only the pairs that were observed at least 100 times.
    """
    fit = tevol.invert(dataset, estimators, save=fit_directory).compute()
    truth = dataset.epsilon_true.compute()
    metrics = tevol.compare(fit, truth)
    frequent_pair_metrics = tevol.compare(fit, truth, seen_at_least=100)
    matrix_metrics = metrics[["error", "coverage"]].assign(
        excess=metrics.error / tevol.bound(dataset, save=fit_directory).bound.compute(),
        rmsd_100=frequent_pair_metrics.rmsd,
        slope_100=frequent_pair_metrics.slope,
    )
    baseline_error = metrics.error.sel(estimator=["neighbors", "loops"]).min("estimator")
    beats_baseline = metrics.error < baseline_error
    summary = matrix_metrics.median("matrix").assign(
        wins=beats_baseline.sum("matrix"), converged=fit.converged.sum("matrix")
    )
    table = summary.squeeze().reset_coords(drop=True).to_dataframe()
    print(
        f"\n{title}: medians over {dataset.sizes['matrix']} matrices\n{table.round(3).to_string()}",
        flush=True,
    )


def time_fit(estimator: str, composition: str, N_seq: int, seed: int) -> float:
    """Return the CPU seconds of one fit to `N_seq` sequences of the benchmark system."""
    options = {"T_evol": T_EVOL, "N_seq": N_seq, "composition": composition, "seed": seed}
    cell = tevol.sample(MATRIX_PATH, FOLD_PATH, **options)
    start_time = time.process_time()
    tevol.invert(cell, estimator)
    return time.process_time() - start_time


def main(directory: Path) -> None:
    timed_fits = [
        *itertools.product(LIKELIHOOD_ESTIMATORS, ("free", "natural"), [10_000]),
        ("pseudolikelihood", "free", 10**6),
    ]
    for estimator, composition, N_seq in timed_fits:
        # The first fit compiles the kernels, so its time is discarded.
        _, *fit_seconds = (time_fit(estimator, composition, N_seq, seed) for seed in range(4))
        print(f"{estimator}, {composition}, N_seq = {N_seq}: {median(fit_seconds):.2f} s")

    fit_directory = directory / "fits"
    temperature_sweep = run_sweep(directory, "T", T_evol=[15, 20, 30, 50, 80])
    print_accuracy("Temperature", temperature_sweep, ESTIMATORS, fit_directory)
    uniform_sweep = run_sweep(directory, "uniform", matrix="MJ2", composition="uniform")
    print_accuracy("MJ2, uniform", uniform_sweep, ESTIMATORS, fit_directory)
    natural_sweep = run_sweep(directory, "natural", composition="natural", T_evol=[30, 50, 80])
    print_accuracy("Natural", natural_sweep, ESTIMATORS[:-1], fit_directory)
    length_sweep = run_sweep(directory, "lengths", length=[27, 36, 48, 80])
    pooled_lengths = tevol.pool(length_sweep, "length")
    print_accuracy("Four lengths pooled", pooled_lengths, ESTIMATORS, fit_directory)
    N_seq_sweep = run_sweep(directory, "N", N_seq=[10**4, 10**5, 10**6])
    print_accuracy("N_seq", N_seq_sweep, ESTIMATORS[:-1], fit_directory)
    print_accuracy("N_seq", N_seq_sweep.isel(matrix=slice(3)), ESTIMATORS, fit_directory)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
