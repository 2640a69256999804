"""Compare sampling under selection with a baseline Metropolis sampler, and time sampling on trees.

Usage: python benchmarks/evolution.py COORD10000 LARGE_NEWICK

COORD10000 is the file of 10,000 competing folds, and LARGE_NEWICK is a tree with 39,045 leaves.
docs/methods/performance.md has the method and the results.
"""

import math
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numba
import numpy as np
from throughput import estimate_max_autocorrelation_time

import tevol
from tevol.papers.evolution.sections import JACQUIN_SETTINGS, S_A_MOVES
from tevol.sampling import selection
from tevol.sampling.mcmc import CHAIN_COUNT, DRAWS_PER_BLOCK
from tevol.sweep.grid import Grid

SELECTION = 1000  # the exponent of P_nat in the comparison with the baseline


@numba.njit(fastmath=True)
def run_baseline_metropolis(sequence, epsilon, contacts, step_count):
    """Update `sequence` in place by Metropolis steps, threading each proposal on every fold.

    `contacts` has the dimensions (fold, contact, end), with the native fold first.
    """
    energies = np.empty(len(contacts))
    current_log_weight = -np.inf
    for _ in range(step_count):
        site = np.random.randint(len(sequence))
        previous_code = sequence[site]
        sequence[site] = (sequence[site] + np.random.randint(1, 20)) % 20
        for fold in range(len(contacts)):
            energy = 0.0
            for k in range(contacts.shape[1]):
                energy += epsilon[sequence[contacts[fold, k, 0]], sequence[contacts[fold, k, 1]]]
            energies[fold] = energy
        proposed_log_weight = -SELECTION * np.log(np.exp(energies[0] - energies).sum())
        if np.log(np.random.random()) < proposed_log_weight - current_log_weight:
            current_log_weight = proposed_log_weight
        else:
            sequence[site] = previous_code


def time_call(function, *args, **kwargs):
    """Call `function`, and return its result and the CPU seconds that it took."""
    start_time = time.process_time()
    result = function(*args, **kwargs)
    return result, time.process_time() - start_time


def measure_tevol_rate(cell, sample_options: dict, N_seq: int) -> tuple[float, np.ndarray]:
    """Return tevol's independent sequences per CPU second, including tuning, and the sequences.

    `sample_options` are the arguments with which `tevol.sample` samples `cell`.
    """
    dataset, seconds = time_call(tevol.sample, **sample_options, N_seq=N_seq)
    blocks = dataset.sequences.values.reshape(
        -1, min(DRAWS_PER_BLOCK, N_seq // CHAIN_COUNT), CHAIN_COUNT, 27
    )
    tau = estimate_max_autocorrelation_time(cell, np.concatenate(blocks, axis=1))
    P_nat = tevol.thread(dataset).P_nat.mean().item()
    print(
        f"{len(cell.ensemble.competitors) + 1:,} folds, selection {sample_options['selection']}: "
        f"{N_seq / tau / seconds:.1f} a second ({N_seq:,} in {seconds:.0f} s, tau {tau:.1f}, "
        f"{dataset.rungs.item()} rungs, equilibrated {dataset.equilibrated.item()}); "
        f"mean P_nat {P_nat:.5f}",
        flush=True,
    )
    return N_seq / tau / seconds, dataset.sequences.values


def measure_baseline_rate(cell, initial_sequences: np.ndarray) -> float:
    """Return the baseline sampler's independent sequences per CPU second.

    The baseline is too slow to estimate its autocorrelation time directly, so tevol's vectorized
    Metropolis kernel runs the same chain for that estimate.
    """
    competitors = cell.ensemble.competitors
    competitor_contacts = np.stack(np.divmod(competitors.contact_codes[0], 27), axis=-1)
    native_contacts = competitors.native_contacts.T[None]
    contacts = np.concatenate([native_contacts, competitor_contacts]).astype(np.uint8)
    # This call compiles the function.
    run_baseline_metropolis(initial_sequences[0].copy(), cell.epsilon, contacts, 1)
    step_count = 20_000
    _, seconds = time_call(
        run_baseline_metropolis, initial_sequences[0].copy(), cell.epsilon, contacts, step_count
    )
    step_seconds = seconds / step_count
    with mock.patch.object(selection, "MAX_LOG2_FACTOR", 0):  # disables the heat-bath kernel
        chains = selection.SelectionChains(cell, selection.Surrogate(competitors, 100))
    thinning = 100
    # The stream name "plain" seeds the random numbers.
    draws = chains.sample_draws(initial_sequences[:16, None], thinning, "plain", 0, 400).sequences
    tau_sweeps = thinning * estimate_max_autocorrelation_time(cell, draws)
    print(
        f"Plain Metropolis: {step_seconds * 1e6:.0f} µs a step, "
        f"and a tau of {tau_sweeps:,.0f} sweeps"
    )
    return 1 / (step_seconds * 27 * tau_sweeps)


def benchmark_selection(competitors_path: str, native_path: Path) -> None:
    """Compare tevol with the baseline on `competitors_path`, then time it on all compact folds."""

    def create_cell_and_options(exponent: int, competitors: str | None):
        """Return the cell with selection=`exponent`, and its arguments for `tevol.sample`."""
        axes = {
            "matrix": "MJ96",
            "conformation": native_path,
            "T_evol": math.inf,
            "selection": exponent,
        }
        spec = tevol.Spec(grid=axes | {"N_seq": 1}, competitors=competitors, **JACQUIN_SETTINGS)
        options = axes | JACQUIN_SETTINGS | {"competitors": competitors}
        return Grid(spec).create_cell((0,) * 7), options

    _, warm_up_options = create_cell_and_options(3, competitors_path)
    tevol.sample(**warm_up_options, N_seq=1)  # compiles the kernels
    cell, sample_options = create_cell_and_options(SELECTION, competitors_path)
    tevol_rate, sequences = measure_tevol_rate(cell, sample_options, 20_480)
    baseline_rate = measure_baseline_rate(cell, sequences[-CHAIN_COUNT:])
    print(f"tevol is {tevol_rate / baseline_rate:,.0f} times as fast", flush=True)
    for exponent in (10, 100, SELECTION):
        measure_tevol_rate(*create_cell_and_options(exponent, None), 5120)


def benchmark_trees(newick_path: str) -> None:
    """Time sampling on the tree in `newick_path`, and on binary trees of three total lengths."""
    options = {"matrix": "gaussian:1", "length": 80, "T_evol": 30}
    tevol.sample(**options, N_seq=2, phylogeny="star:2:1")  # compiles the kernels
    dataset, seconds = time_call(tevol.sample, **options, N_seq=39_045, phylogeny=newick_path)
    print(f"{dataset.leaves.item():,} leaves, with reading the file: {seconds:.2f} s")
    for branch_length in (0.1, 0.4, 1.6):
        phylogeny = f"binary:{2**15}:{branch_length}"
        _, seconds = time_call(tevol.sample, **options, N_seq=2**15, phylogeny=phylogeny)
        print(f"A total length of {branch_length * (2**16 - 2):,.0f}: {seconds:.2f} s", flush=True)


if __name__ == "__main__":
    benchmark_trees(sys.argv[2])
    with tempfile.TemporaryDirectory() as directory:
        fold_path = Path(directory, "S_A.txt")
        fold_path.write_text(S_A_MOVES)
        benchmark_selection(sys.argv[1], fold_path)
