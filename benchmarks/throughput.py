"""Measure independent sequences per CPU second for tevol and graph-tool, in the same run.

graph-tool is not on PyPI. Install it in a separate environment, and pass that interpreter:

    micromamba create -y -p benchmarks/.env -c conda-forge graph-tool-base
    python benchmarks/throughput.py benchmarks/.env/bin/python

docs/methods/performance.md has the method and the results.
"""

import argparse
import multiprocessing
import os
import resource
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray
from system import FOLD_PATH, MATRIX_PATH, T_EVOL, TEVOL_COMMAND, write_spec
from tabulate import tabulate

import tevol

AVX2_ENVIRONMENT = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": ""}
RECORDED_SWEEP_COUNT = 400_000

# Modules that import numba are imported inside functions, so that a pool's process can set its
# environment first.


def create_cell(matrix: str) -> Any:
    """Create the `Cell` of the benchmark system under `matrix`."""
    from tevol.sweep.grid import Grid

    grid = {"matrix": matrix, "conformation": FOLD_PATH, "T_evol": T_EVOL, "N_seq": 1}
    return Grid(tevol.Spec(grid=grid)).create_cell((0,) * 6)


def estimate_max_autocorrelation_time(cell: Any, chains: NDArray[np.uint8]) -> float:
    """Estimate the maximum integrated autocorrelation time, in draws, over 21 observables.

    The observables are the energy and each amino acid's contact count. `chains` has the dimensions
    (draw, chain, site). Every sampler is measured with this estimator, which uses Sokal's window.
    """
    sites_i, sites_j = cell.graph.contacts.T
    energy = sum(
        cell.epsilon[chains[..., i], chains[..., j]] for i, j in zip(sites_i, sites_j, strict=True)
    )
    degree = cell.graph.degree.astype(np.float32)
    taus = [1.0]
    for series in [energy, *((chains == residue_code) @ degree for residue_code in range(20))]:
        draw_count = len(series)
        spectrum = np.fft.rfft(series - series.mean(dtype=float), 2 * draw_count, axis=0)
        power = np.abs(spectrum) ** 2
        covariance = np.fft.irfft(power.mean(axis=1))[:draw_count] / np.arange(draw_count, 0, -1)
        if covariance[0] > 0:
            tau_by_window = 2 * np.cumsum(covariance / covariance[0]) - 1
            valid_windows = np.flatnonzero(np.arange(draw_count) >= 5 * tau_by_window)
            taus.append(tau_by_window[valid_windows[0] if len(valid_windows) else draw_count // 2])
    return float(max(taus))


def estimate_independent_fraction(cell: Any, sequences: NDArray[np.uint8]) -> float:
    """Estimate 1 / tau from the first 40 blocks of tevol's stream `sequences`."""
    from tevol.sampling.mcmc import CHAIN_COUNT, DRAWS_PER_BLOCK

    blocks = sequences[: 40 * DRAWS_PER_BLOCK * CHAIN_COUNT].reshape(
        40, DRAWS_PER_BLOCK, CHAIN_COUNT, -1
    )
    return 1 / estimate_max_autocorrelation_time(cell, np.concatenate(blocks, axis=1))


def run_graph_tool(interpreter: str, cell: Any, recorded_sweep_count: int) -> dict[str, Any]:
    """Run graph_tool_peer.py on `cell` with `interpreter`, and return the arrays that it saves."""
    with tempfile.TemporaryDirectory() as directory:
        system_path = Path(directory, "system.npz")
        result_path = Path(directory, "result.npz")
        graph = {"length": cell.graph.length, "contacts": cell.graph.contacts}
        np.savez(system_path, epsilon=cell.epsilon, T_evol=cell.T_evol, **graph)
        script_path = Path(__file__).with_name("graph_tool_peer.py")
        subprocess.run(
            [interpreter, script_path, system_path, result_path, str(recorded_sweep_count)],
            check=True,
        )
        return dict(np.load(result_path))


def measure_sample_rate(matrix: str, seed: int) -> float:
    """Return the independent sequences per CPU second of `tevol.sample`, or 0 if unequilibrated."""
    tevol.sample(matrix, FOLD_PATH, T_evol=T_EVOL, N_seq=1, seed=seed)  # compiles the kernels
    start_time = time.process_time()
    dataset = tevol.sample(matrix, FOLD_PATH, T_evol=T_EVOL, N_seq=10**6, seed=seed)
    seconds = time.process_time() - start_time
    if not dataset.equilibrated:
        return 0
    fraction = estimate_independent_fraction(create_cell(matrix), dataset.sequences.values)
    return 10**6 * fraction / seconds


def measure_run_rate(matrix: str, seed: int) -> float:
    """Return the independent sequences per CPU second of the command `tevol run`.

    The CPU time is that of all its processes, from start-up to the printed table.
    """
    with tempfile.TemporaryDirectory() as directory:
        spec_path = write_spec(Path(directory), 10**7, matrix, seed)
        store_path = Path(directory, "store.zarr")
        start_time = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run(
            [*TEVOL_COMMAND, "run", spec_path, store_path], check=True, capture_output=True
        )
        seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_time
        sequences = tevol.open(store_path).sequences.squeeze()[: 10**6].values
    return 10**7 * estimate_independent_fraction(create_cell(matrix), sequences) / seconds


def create_process_pool(environment: dict[str, str]) -> ProcessPoolExecutor:
    """Create a pool of one process with `environment`, which can set numba's target CPU."""
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, _set_environment, (environment,))


def _set_environment(environment: dict[str, str]) -> None:
    os.environ.update(environment)


def compare_with_graph_tool(
    interpreter: str, matrix: str, cases: dict[str, Any], repeat_count: int
) -> dict[str, Any]:
    """Return the median rate, and the median ratio to graph-tool's rate, by case name.

    `cases` maps a name to a process pool and a function that measures a rate. graph-tool is timed
    before and after each measurement, because the machine's load drifts.
    """
    cell = create_cell(matrix)
    recorded_run = run_graph_tool(interpreter, cell, RECORDED_SWEEP_COUNT)
    tau = estimate_max_autocorrelation_time(cell, recorded_run["sequences"][:, None])
    baseline_rates = [recorded_run["sweeps_per_second"] / tau]
    rates_and_ratios: dict[str, list[tuple[float, float]]] = {name: [] for name in cases}
    for seed in range(repeat_count):
        for name, (pool, measure_rate) in cases.items():
            rate = pool.submit(measure_rate, matrix, seed).result()
            baseline_rates.append(run_graph_tool(interpreter, cell, 0)["sweeps_per_second"] / tau)
            rates_and_ratios[name].append((rate, rate / np.mean(baseline_rates[-2:])))
    medians = {name: np.median(pairs, axis=0) for name, pairs in rates_and_ratios.items()}
    return {f"graph-tool {recorded_run['version']}": (median(baseline_rates), 1), **medians}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("graph_tool_python")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--matrices", type=int, default=10, help="number of Gaussian matrices")
    arguments = parser.parse_args()

    from tevol.kernels.simd import HAS_AVX512

    with create_process_pool({}) as native_pool, create_process_pool(AVX2_ENVIRONMENT) as avx2_pool:
        pools = (
            {"AVX-512": native_pool, "AVX2": avx2_pool} if HAS_AVX512 else {"this CPU": native_pool}
        )
        sample_cases = {
            f"sample, 10^6, {cpu}": (pool, measure_sample_rate) for cpu, pool in pools.items()
        }
        run_cases = {f"run, 10^7, {cpu}": (pool, measure_run_rate) for cpu, pool in pools.items()}
        system_results = compare_with_graph_tool(
            arguments.graph_tool_python, MATRIX_PATH, sample_cases | run_cases, arguments.repeats
        )
        gaussian_results = [
            compare_with_graph_tool(
                arguments.graph_tool_python, f"gaussian:{seed}", sample_cases, 1
            )
            for seed in range(arguments.matrices)
        ]
    rows = []
    for name, rate_and_ratio in system_results.items():
        row = [name, *rate_and_ratio]
        gaussian_pairs = [results[name] for results in gaussian_results if name in results]
        if gaussian_pairs:
            row += list(np.median(gaussian_pairs, axis=0))
        rows.append(row)
    headers = ["", "independent/s", "ratio", "Gaussian median", "median ratio"]
    print(tabulate(rows, headers[: len(rows[0])], floatfmt=",.0f"))


if __name__ == "__main__":
    main()
