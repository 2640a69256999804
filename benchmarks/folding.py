"""Time fold enumeration and threading, and validate the approximations used for long chains.

Usage: python benchmarks/folding.py

Threading is compared with a SciPy implementation. The threshold E_c and the sampled competitors
are compared with the exact enumeration.
"""

import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse
import xarray as xr

import tevol
from tevol.model.compact import LatticeShape, build_serpentine_box

T_FOLD = 30
SCIPY_BATCH_SIZES = (4, 16, 64)


def benchmark_enumeration() -> xr.Dataset:
    """Print the wall-clock time of `tevol enumerate 3x3x3`, and return those folds."""
    start_time = time.perf_counter()
    subprocess.run([sys.executable, "-m", "tevol", "enumerate", "3x3x3"], check=True)
    print(f"The command, with starting and compiling: {time.perf_counter() - start_time:.1f} s")
    return tevol.enumerate_folds("3x3x3")


def thread_with_scipy(
    contact_maps: scipy.sparse.csr_array, site_pairs: np.ndarray, cell: xr.Dataset, batch_size: int
) -> np.ndarray:
    """Return P_nat for each sequence of `cell`, from a sparse matrix product.

    `contact_maps` has the dimensions (fold, pair), with the native fold first, and `site_pairs` has
    (end, pair). The rank and z are also computed, so that the work equals that of tevol's kernel.
    """
    epsilon = cell.epsilon_true.to_numpy().astype(np.float32)
    batch_results = []
    batch_count = cell.sizes["sequence"] // batch_size
    for residue_codes in np.split(cell.sequences.to_numpy().T, batch_count, axis=1):
        pair_energies = epsilon[residue_codes[site_pairs[0]], residue_codes[site_pairs[1]]]
        energies = contact_maps @ pair_energies
        native_energy, competitor_energies = energies[0], energies[1:]
        min_energy = competitor_energies.min(axis=0)
        rank = (competitor_energies <= native_energy).sum(axis=0)
        z = (competitor_energies.mean(axis=0) - native_energy) / competitor_energies.std(axis=0)
        weight_sum = np.exp((min_energy - competitor_energies) / T_FOLD).sum(axis=0, dtype=float)
        P_nat = 1 / (1 + weight_sum * np.exp((native_energy - min_energy) / T_FOLD))
        batch_results.append([rank, z, P_nat])
    return np.hstack(batch_results)[2]


def benchmark_threading(folds: xr.Dataset) -> None:
    """Print the rates at which tevol and SciPy thread 27-mers on `folds`, and their agreement."""
    cell = tevol.sample("MJ", length=27, T_evol=30, composition="uniform", N_seq=32_768)
    # The code of a contact between the sites i and j is 27 i + j.
    fold_codes = np.sort(folds.contacts.to_numpy() @ [27, 1])
    native_codes = cell.contacts.to_numpy() @ [27, 1]
    codes = np.vstack([native_codes, fold_codes[(fold_codes != native_codes).any(axis=1)]])
    unique_codes, column_indices = np.unique(codes, return_inverse=True)
    row_offsets = np.arange(0, codes.size + 1, codes.shape[1])
    contact_maps = scipy.sparse.csr_array(
        (np.ones(codes.size, np.float32), column_indices.ravel(), row_offsets)
    )
    subset = cell.head(sequence=1024)
    rates_by_round = []
    tevol.thread(subset)  # compiles the kernels
    for _ in range(3):
        rates = {}
        for batch_size in SCIPY_BATCH_SIZES:
            start_time = time.process_time()
            scipy_P_nat = thread_with_scipy(
                contact_maps, np.divmod(unique_codes, 27), subset, batch_size
            )
            seconds = time.process_time() - start_time
            rates[f"SciPy by {batch_size}"] = subset.sizes["sequence"] / seconds
        start_time = time.process_time()
        tevol_P_nat = tevol.thread(cell, T_fold=T_FOLD).P_nat.to_numpy()
        rates["tevol"] = cell.sizes["sequence"] / (time.process_time() - start_time)
        rates_by_round.append(rates)
    medians = pd.DataFrame(rates_by_round).median()
    print(f"Sequences a CPU second:\n{medians.round().to_string()}")
    print(f"tevol is {medians['tevol'] / medians.drop('tevol').max():.1f} times SciPy's best.")
    max_relative_error = np.abs(tevol_P_nat[: len(scipy_P_nat)] / scipy_P_nat - 1).max()
    print(f"P_nat differs by at most {max_relative_error:.1e} of itself.")


def compare_thresholds() -> None:
    """Print E_c, the enumerated minimum energy of random 27-mers, and the textbook REM value."""
    rows = {}
    for matrix in ("gaussian:0", "MJ", "MJ2"):
        for composition in ("uniform", "free"):
            cell = tevol.sample(
                matrix, length=27, T_evol=1e9, composition=composition, N_seq=10_000
            )
            threading_result = tevol.thread(cell)
            epsilon = cell.epsilon_true.to_numpy()
            min_competitor_energy = threading_result.energy + threading_result.gap
            residue_counts = cell.residues.fillna(1)  # NaN for a free composition
            frequencies = residue_counts.to_numpy() / residue_counts.sum().item()
            mean = frequencies @ epsilon @ frequencies
            variance = frequencies @ (epsilon - mean) ** 2 @ frequencies
            # A compact 27-mer has 28 contacts and 103,346 folds.
            textbook_E_c = 28 * mean - np.sqrt(2 * 28 * np.log(103_346) * variance)
            rows[matrix, composition] = {
                "E_c": tevol.threshold(matrix, 27, composition).E_c,
                "enumerated": min_competitor_energy.mean().item(),
                "its sd": min_competitor_energy.std().item(),
                "textbook": textbook_E_c,
            }
    print(pd.DataFrame(rows).T.round())


def compute_foldable_fractions(cell: xr.Dataset) -> tuple[float, float]:
    """Compute the foldable fraction of `cell` against all competitors, and against a sample."""
    exact_fraction = tevol.folding(cell, sample=None).folders.item()
    estimated_fraction = tevol.folding(cell, sample=1000).folders.item()
    return exact_fraction, estimated_fraction


def compare_sampled_competitors() -> None:
    """Print the error in the foldable fraction from sampling competitors, on six 27-mer folds."""
    rows = []
    for composition, T_evol in (("uniform", 20), ("uniform", 30), ("uniform", 40), ("free", 30)):
        for conformation in range(6):
            cell = tevol.sample(
                "MJ", conformation, length=27, T_evol=T_evol, composition=composition, N_seq=5000
            )
            exact_fraction, estimated_fraction = compute_foldable_fractions(cell)
            rows.append((composition, T_evol, exact_fraction, estimated_fraction - exact_fraction))
    table = pd.DataFrame(rows, columns=["composition", "T_evol", "exact", "error"])
    print(table.groupby(["composition", "T_evol"]).agg(["min", "median", "max"]).round(2))


def compare_sampled_planar_competitors(scratch_directory: Path) -> None:
    """Print the error in the foldable fraction from sampling competitors, on planar folds.

    The shapes are the 6 x 6 square, and a 6 x 5 rectangle with one more site.
    """
    rectangle = LatticeShape(np.array([*build_serpentine_box(6, 5, 1), (0, 5, 0)]))
    folds_by_shape = {
        "6 x 6": tevol.enumerate_folds("6x6", sample=6).xyz.to_numpy(),
        "6 x 5 + 1": rectangle.sites[rectangle.enumerate_walks()[[100, 3000, 6000]]],
    }
    fold_path = scratch_directory / "fold.txt"
    for shape_name, folds in folds_by_shape.items():
        errors = []
        for xyz, T_evol in itertools.product(folds, (20, 30, 40)):
            np.savetxt(fold_path, xyz, "%d")
            cell = tevol.sample("MJ", fold_path, T_evol=T_evol, composition="uniform", N_seq=2000)
            exact_fraction, estimated_fraction = compute_foldable_fractions(cell)
            errors.append(estimated_fraction - exact_fraction)
        print(f"{shape_name}: the error is from {min(errors):+.2f} to {max(errors):+.2f}")


if __name__ == "__main__":
    benchmark_threading(benchmark_enumeration())
    compare_thresholds()
    compare_sampled_competitors()
    with tempfile.TemporaryDirectory() as directory_name:
        compare_sampled_planar_competitors(Path(directory_name))
