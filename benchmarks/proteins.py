"""Time surveys and shuffles of real structures, and recover a matrix planted on their contacts.

Usage: python benchmarks/proteins.py DIRECTORY

DIRECTORY contains the structure files.
"""

import gzip
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import gemmi
from footprint import measure_peak_megabytes

import tevol


def time_survey(label: str, structure_directory: Path, corpus_path: Path, *options: str) -> float:
    """Run `tevol survey` on two workers, print its peak memory, and return its wall-clock time."""
    start_time = time.perf_counter()
    driver_mb, worker_mb = measure_peak_megabytes(
        "survey", structure_directory, "-o", corpus_path, "--workers", "2", *options
    )
    seconds = time.perf_counter() - start_time
    structure_count = tevol.open_corpus(corpus_path).sizes["structure"]
    print(
        f"{label}: {structure_count:,} in {seconds:.1f} s; "
        f"worker {worker_mb:.0f} MB, driver {driver_mb:.0f} MB"
    )
    return seconds


def write_ten_copies(structure_directory: Path, output_directory: Path) -> Path:
    """Write ten copies of each structure to `output_directory`, and return that directory.

    Each copy is translated by a further 1 Å, because a survey skips duplicate coordinates.
    """
    output_directory.mkdir()
    translation = gemmi.Transform(gemmi.Mat33(), gemmi.Vec3(1, 0, 0))
    for path in structure_directory.iterdir():
        structure = gemmi.read_structure(str(path))
        for copy_index in range(10):
            structure[0].transform_pos_and_adp(translation)
            compressed_pdb = gzip.compress(structure.make_pdb_string().encode(), compresslevel=1)
            (output_directory / f"{copy_index}-{path.stem}.pdb.gz").write_bytes(compressed_pdb)
    return output_directory


def benchmark_shuffles(chain_name: str) -> None:
    """Print the minimum time to score 10,000 shuffles of `chain_name` under three potentials."""
    for name in ("MJ96", "CA300", "design"):
        potential = tevol.load_potential(name)
        score_shuffles = partial(tevol.score, chain_name, potential, shuffles=10_000)
        seconds = timeit.repeat(score_shuffles, number=1)
        print(f"10,000 shuffles under {name}, with reading the file: {min(seconds):.3f} s")


def benchmark_planted_recovery(chain_names: list[str], store_path: Path) -> None:
    """Sample sequences on the contacts of `chain_names`, and print the pooled fits' metrics."""
    grid = {
        "matrix": ["MJ2", "gaussian:1"],
        "T_evol": 100,
        "conformation": chain_names,
        "N_seq": 1000,
    }
    dataset = tevol.run(tevol.Spec(grid=grid), store_path, progress=False)
    pooled = tevol.pool(dataset, ["length", "conformation"])
    fit = tevol.invert(pooled, ["neighbors", "pseudolikelihood"])
    metrics = tevol.compare(fit, dataset.epsilon_true)[["r", "slope", "error"]]
    print(metrics.squeeze(drop=True).to_dataframe().round(4))


def main() -> None:
    structure_directory = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as directory_name:
        scratch_directory = Path(directory_name)
        corpus_path = scratch_directory / "once.zarr"
        baseline_seconds = time_survey("The corpus", structure_directory, corpus_path)
        surface_path = scratch_directory / "surface.zarr"
        time_survey("With surface areas", structure_directory, surface_path, "--surface")
        copies_directory = write_ten_copies(structure_directory, scratch_directory / "ten")
        tenfold_seconds = time_survey("Ten times", copies_directory, scratch_directory / "ten.zarr")
        print(f"Ten times the corpus takes {tenfold_seconds / baseline_seconds:.1f} times as long.")
        lengths = tevol.open_corpus(corpus_path).n_residues.to_series()
        benchmark_shuffles((lengths - 250).abs().idxmin())
        benchmark_planted_recovery(lengths.index[:10].tolist(), scratch_directory / "planted.zarr")


if __name__ == "__main__":
    main()
