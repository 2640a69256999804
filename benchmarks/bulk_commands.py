"""Measure the CPU time of `run --reuse`, `mutate --list` and `rank` on large inputs.

Usage: python benchmarks/bulk_commands.py [OLDER_CHECKOUT] [--size FRACTION] [--only COMMAND]

At size 1, the inputs are 2,000 small cells, three cells of 10^6 sequences, 10^6 mutations and 6,000
models. Each command also runs in OLDER_CHECKOUT, and its output must be the same. Times include
start-up, and the recovery table that `run` prints for a few cells.
The structure is a synthetic bundle of three helices.
"""

import argparse
import itertools
import json
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from footprint import CHECKOUT_DIRECTORY, time_python_process
from system import GAUSSIAN_MATRICES

import tevol

sys.path.append(str(CHECKOUT_DIRECTORY / "tests"))
from helpers.peptides import build_helix, write_pdb_or_skip

Case = tuple[str, list[str | Path]]  # a label, and the arguments before the output path
HELIX_ATOMS = build_helix("MKELAEKLWRAMGDFNQSTVIYH")
HELIX_SHIFTS = [(0, 0, 0), (0, 0, 10), (0, 0, 20)]  # Å


def write_bundle(path: Path, rng: np.random.Generator) -> Path:
    """Write one chain of three helices to `path`, each displaced randomly by about 0.5 Å."""
    atoms = [
        atom._replace(number=atom.number + 30 * index, xyz=atom.xyz + shift)
        for index, shift in enumerate(rng.normal(HELIX_SHIFTS, 0.3))
        for atom in HELIX_ATOMS
    ]
    return write_pdb_or_skip(path, atoms)


def iter_reuse_cases(directory: Path, size: float) -> Iterator[Case]:
    """Yield runs that add a temperature to a finished sweep, or raise its N_seq by a tenth."""
    conformations = list(range(max(round(50 * size), 1)))
    grids = {
        f"{40 * len(conformations):,} small cells": {
            "matrix": GAUSSIAN_MATRICES,
            "T_evol": [50, 60, 70, 80],
            "length": 27,
            "conformation": conformations,
            "N_seq": 100,
        },
        "3 large cells": {
            "matrix": "MJ2",
            "T_evol": [30, 50, 80],
            "length": 80,
            "N_seq": round(10**6 * size),
        },
    }
    for label, grid in grids.items():
        source_path = directory / f"{label}.zarr"
        tevol.run(tevol.Spec(grid=grid), source_path, progress=False)
        for axis, values in (
            ("T_evol", [*grid["T_evol"], 90]),
            ("N_seq", grid["N_seq"] * 11 // 10),
        ):
            spec_path = directory / "spec.toml"
            lines = [
                f"{key} = {json.dumps(value)}" for key, value in (grid | {axis: values}).items()
            ]
            spec_path.write_text("\n".join(["[grid]", *lines]))
            yield f"{label}, extended in {axis}", ["run", "--reuse", source_path, spec_path]


def iter_mutate_cases(directory: Path, size: float) -> Iterator[Case]:
    """Yield a list of single mutants, a table of them, and a list of double mutants."""
    rng = np.random.default_rng(0)
    structure_path = write_bundle(directory / "bundle.pdb", rng)
    scan = tevol.mutate(structure_path)
    rows = scan.sample(round(10**6 * size), replace=True, random_state=rng)
    lines_by_label = {
        "single mutants": rows.mutation.tolist(),
        "table rows": ["mutation,score", *(f"{row.mutation},0.5" for row in rows.itertuples())],
        "double mutants": [
            f"{first.mutation}+{second.mutation}"
            for first, second in itertools.pairwise(rows.itertuples())
            if first.site != second.site
        ],
    }
    for label, lines in lines_by_label.items():
        list_path = directory / "mutations.txt"
        list_path.write_text("\n".join(lines))
        yield f"{len(lines):,} {label}", ["mutate", structure_path, "--list", list_path, "--csv"]


def iter_rank_cases(directory: Path, size: float) -> Iterator[Case]:
    """Yield the ranking of one target under two potentials."""
    rng = np.random.default_rng(0)
    model_count = round(6000 * size)
    for stem in ["native", *range(model_count)]:
        write_bundle(directory / f"{stem}.pdb", rng)
    yield f"{model_count:,} models", ["rank", directory, "-p", "oriented", "-p", "design", "--csv"]


def pop_output(path: Path) -> bytes:
    """Delete the output at `path`, and return the CSV file's content or the store's sequences."""
    if path.is_dir():
        content = tevol.open(path).sequences.to_numpy().tobytes()
        shutil.rmtree(path)
    else:
        content = path.read_bytes()
        path.unlink()
    return content


def benchmark_case(case: Case, checkout_directories: list[Path], output_path: Path) -> None:
    """Print the CPU time of `case` in the first checkout, and its ratio to that in any other."""
    label, arguments = case
    cpu_seconds = []
    outputs = set()
    for checkout_directory in checkout_directories:
        command = ["-m", "tevol", *map(str, arguments), str(output_path)]
        cpu_seconds.append(time_python_process(checkout_directory, *command)[1])
        outputs.add(pop_output(output_path))
    if len(outputs) > 1:
        raise SystemExit(f"{arguments[0]}, {label}: the outputs of the checkouts differ.")
    seconds, *baselines = cpu_seconds
    comparison = "".join(
        f", {seconds / baseline:.2f} of the older's {baseline:.1f} s" for baseline in baselines
    )
    print(f"{arguments[0]}, {label}: {seconds:.1f} s{comparison}", flush=True)


def main() -> None:
    generators = {"run": iter_reuse_cases, "mutate": iter_mutate_cases, "rank": iter_rank_cases}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("older_checkout", nargs="?", type=Path)
    parser.add_argument("--size", type=float, default=1.0, help="a factor on each input's size")
    parser.add_argument("--only", choices=generators, help="the command to time")
    options = parser.parse_args()
    checkouts = [path.resolve() for path in (CHECKOUT_DIRECTORY, options.older_checkout) if path]
    for command_name in [options.only] if options.only else generators:
        # A small first case, which is not reported, fills each checkout's kernel cache.
        with tempfile.TemporaryDirectory() as directory_name:
            _, arguments = next(generators[command_name](Path(directory_name), 0.001))
            for checkout in checkouts:
                time_python_process(checkout, "-m", "tevol", *map(str, arguments), "output")
        with tempfile.TemporaryDirectory() as directory_name:
            directory = Path(directory_name)
            for case in generators[command_name](directory, options.size):
                benchmark_case(case, checkouts, directory / "output")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()
