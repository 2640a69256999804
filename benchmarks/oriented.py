"""Measure the decoy ranking, stability prediction and speed of the potential `oriented`.

Usage: python benchmarks/oriented.py DATA [decoys] [partial] [mutations] [speed] [derive]

docs/developing.md describes the directory DATA. By default, all five benchmarks run.
"""

import gzip
import itertools
import sys
import tempfile
import time
import timeit
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from footprint import measure_peak_megabytes, time_command

import tevol
from tevol.potentials.energy import EnergyFunction
from tevol.potentials.terms.view import ProteinView
from tevol.structures.protein import Protein
from tevol.structures.reader import read_structure
from tevol.structures.sources import StructureSource

BUILT_IN_POTENTIALS = ["oriented", "fold", "design", "CA300", "MJ96"]
PUBLISHED_POTENTIALS = ["KORP", "GOAP", "VoroMQA", "DFIRE"]
RESAMPLE_COUNT = 10_000


def compute_target_metrics(models: pd.DataFrame) -> pd.DataFrame:
    """Compute for each target whether its native ranks first, its z, and r with GDT-TS.

    The column `gap` of `models` is each model's energy minus that of its native.
    """
    groups = models.groupby("target")
    r = groups.apply(lambda rows: rows.gap.corr(rows.gdt_ts), include_groups=False)
    gaps = groups.gap
    return pd.DataFrame(
        {"first": gaps.min() > 0, "z": gaps.mean() / gaps.std(), "r": r}, dtype=float
    )


def format_target_summary(target_metrics: pd.DataFrame) -> str:
    """Format the number of natives ranked first, the mean z and the mean r.

    Each has a 95% bootstrap interval from resampling the targets.
    """
    values = target_metrics.to_numpy() * [len(target_metrics), 1, 1]  # the first mean is a count
    rng = np.random.default_rng(0)
    resampled_indices = rng.integers(len(values), size=(RESAMPLE_COUNT, len(values)))
    lows, highs = np.percentile(values[resampled_indices].mean(axis=1), [2.5, 97.5], axis=0)
    columns = zip(values.mean(axis=0), lows, highs, (0, 2, 2), strict=True)
    return " | ".join(
        f"{mean:.{decimals}f} ({low:.{decimals}f} to {high:.{decimals}f})"
        for mean, low, high, decimals in columns
    )


def benchmark_decoys(data_directory: Path) -> None:
    """Compare the built-in and published potentials on the CASP12 decoys."""
    directory = data_directory / "decoys/casp12"
    models = tevol.rank(directory, BUILT_IN_POTENTIALS, quality=directory / "quality.tsv").models
    metrics_by_potential = {
        name: compute_target_metrics(rows) for name, rows in models.groupby("potential", sort=False)
    }
    published_scores = pd.read_csv(data_directory / "decoys/casp12_published_scores.tsv", sep="\t")
    published_scores["VoroMQA"] *= -1  # a higher VoroMQA score is better, unlike an energy
    is_native = published_scores.model == "native"
    for name in PUBLISHED_POTENTIALS:
        native_scores = published_scores[is_native].set_index("target")[name]
        gap = published_scores[name] - published_scores.target.map(native_scores)
        decoy_scores = published_scores.assign(gap=gap)[~is_native]
        metrics_by_potential[name] = compute_target_metrics(decoy_scores)
    print("CASP12 | natives first | mean z | mean r with GDT-TS")
    for name, target_metrics in metrics_by_potential.items():
        print(name, "|", format_target_summary(target_metrics))
    for name in PUBLISHED_POTENTIALS:
        differences = metrics_by_potential["oriented"] - metrics_by_potential[name]
        print(f"oriented less {name} |", format_target_summary(differences))
    print("Not first:", *metrics_by_potential["oriented"].query("first == 0").index)


def select_residues(
    length: int, pattern: str, percent: int, rng: np.random.Generator
) -> np.ndarray:
    """Return a random mask that retains `percent` of the `length` residues.

    `pattern` says which are deleted: "ends", "scattered", or "segments" of up to 8 residues.
    """
    mask = np.ones(length, bool)
    deletion_count = round(length * (1 - percent / 100))
    if pattern == "ends":
        start = rng.integers(deletion_count + 1)
        mask[:start] = mask[length - deletion_count + start :] = False
    elif pattern == "scattered":
        mask[rng.choice(length, deletion_count, replace=False)] = False
    else:
        while remaining_count := deletion_count - (~mask).sum():
            mask[(rng.integers(length) + np.arange(min(8, remaining_count))) % length] = False
    return mask


def write_partial_models(
    model_path: Path, output_directory: Path, rng: np.random.Generator
) -> None:
    """Write the complete model, and a partial copy for each deletion pattern and percentage."""
    with gzip.open(model_path, "rt") as stream:
        atom_lines = np.array([line for line in stream if line.startswith("ATOM")])
    residue_numbers, residue_indices = np.unique(
        [int(line[22:26]) for line in atom_lines], return_inverse=True
    )
    cases = itertools.product(("ends", "segments", "scattered"), (90, 75, 55))
    for pattern, percent in [("ends", 100), *cases]:
        mask = select_residues(len(residue_numbers), pattern, percent, rng)
        (output_directory / f"{model_path.name}@{pattern}@{percent}.pdb").write_text(
            "".join(atom_lines[mask[residue_indices]])
        )


def benchmark_partial_models(data_directory: Path) -> None:
    """Compare the gaps of truncated decoys with those of the same decoys when complete."""
    rng = np.random.default_rng(0)
    tables = []
    for target in ("4state_reduced/1ctf", "nepre_example/target", "rosetta_loophash/1aaj"):
        model_paths = sorted((data_directory / "decoys" / target).glob("*.gz"))
        [native_path] = [path for path in model_paths if "native" in path.name]
        model_paths.remove(native_path)
        with tempfile.TemporaryDirectory() as directory:
            for index in rng.choice(len(model_paths), 20, replace=False):
                write_partial_models(model_paths[index], Path(directory), rng)
            tables.append(tevol.rank(directory, BUILT_IN_POTENTIALS, native=native_path).models)
    models = pd.concat(tables, ignore_index=True)
    models[["model", "pattern", "percent"]] = models.file.str.extract(r"(.*)@(\w+)@(\d+)")
    complete_gaps = models.query("percent == '100'").set_index(["model", "potential"]).gap
    partial_models = models.query("percent != '100'").join(
        complete_gaps.rename("complete"), ["model", "potential"]
    )
    sums = (
        partial_models.eval(
            "product = gap * complete\nsquare = complete**2\nerror = (gap - complete)**2"
        )
        .groupby(["potential", "pattern", "percent"])
        .sum(numeric_only=True)
    )
    statistics = {
        "Mean partial gap / mean complete gap": sums.gap / sums.complete,
        "Slope of partial on complete gap, through the origin": sums["product"] / sums.square,
        "RMS error / RMS complete gap": np.sqrt(sums.error / sums.square),
    }
    for title, values in statistics.items():
        print(title, values.unstack(["pattern", "percent"]).round(2).to_string(), sep="\n")


def benchmark_mutations(data_directory: Path) -> None:
    """Print each predictor's correlation with the measured stability changes of Ssym."""
    directory = data_directory / "mutations/ssym_direct"
    table = pd.read_csv(directory / "mutations.tsv.gz", sep="\t")
    term_tables = tevol.load_potential("oriented").tables
    potential_sources = {name: name for name in ("oriented", "fold", "design")}
    potential_sources["oriented less unfolded"] = {
        term_name: values for term_name, values in term_tables.items() if term_name != "unfolded"
    }
    for name, source in potential_sources.items():
        potential = tevol.load_potential(source)
        for (pdb_id, chain), rows in table.groupby(["pdb", "chain"]):
            mutations = rows.wild_type + rows.position.astype(str) + rows.mutant
            structure_name = f"{directory}/structures/{pdb_id}.pdb.gz:{chain}"
            result = tevol.mutate(structure_name, mutations, potential)
            # The measurements have the opposite sign convention to delta_E.
            table.loc[rows.index, name] = -result.delta_E.to_numpy()
    predictor_names = [*potential_sources, "KORPM", "PoPMuSiCsym", "DDGun3D", "FoldX", "Cartddg"]
    row_indices_by_protein = list(table.groupby("pdb").indices.values())
    protein_count = len(row_indices_by_protein)
    ddg_columns = table[["ddg", *predictor_names]].to_numpy()
    rng = np.random.default_rng(0)
    resampled_r = []
    for protein_indices in rng.integers(protein_count, size=(RESAMPLE_COUNT, protein_count)):
        row_indices = np.concatenate([row_indices_by_protein[index] for index in protein_indices])
        resampled_r.append(np.corrcoef(ddg_columns[row_indices].T)[0, 1:])
    lows, highs = np.percentile(resampled_r, [2.5, 97.5], axis=0)
    print("Ssym | r with experiment, and its 95% interval from resampling the proteins")
    for name, low, high in zip(predictor_names, lows, highs, strict=True):
        print(f"{name} | {table.ddg.corr(table[name]):.2f} ({low:.2f} to {high:.2f})")


def replicate_protein(protein: Protein, copy_count: int) -> Protein:
    """Return a structure with `copy_count` copies of `protein`, as separate, distant chains."""
    copies = protein.select_residues(np.tile(np.arange(len(protein)), copy_count))
    copy_indices = np.arange(copy_count).repeat(len(protein))
    backbone = copies.backbone + 100 * copy_indices[:, None, None].astype(np.float32)
    return replace(copies, backbone=backbone, position=copies.position + 10_000 * copy_indices)


def measure_median_milliseconds(function, *args, **kwargs) -> float:
    """Return the median wall-clock time of 21 calls to `function`."""
    seconds = timeit.repeat(lambda: function(*args, **kwargs), number=1, repeat=21)
    return 1000 * float(np.median(seconds))


def benchmark_speed(data_directory: Path) -> None:
    """Time the energy, mutation scan and shuffles of the corpus chain nearest to 250 residues."""
    index_table = pd.read_csv(data_directory / "corpus_index.tsv", sep="\t")
    file_name = index_table.file[(index_table.residues_with_ca - 250).abs().idxmin()]
    path = data_directory / "corpus" / file_name
    protein = read_structure(StructureSource.from_name(path)).protein
    potential = tevol.load_potential("oriented")

    for copy_count in (1, 4, 16, 64):
        energy_ms = measure_median_milliseconds(
            lambda copies: EnergyFunction(potential, ProteinView(copies)).native_energy,
            replicate_protein(protein, copy_count),
        )
        print(
            f"The energy of {copy_count} x {len(protein)} residues: "
            f"{energy_ms / copy_count:.2f} ms for each"
        )
    scan_ms = measure_median_milliseconds(tevol.mutate, path)
    print(f"A full scan, with reading the file: {scan_ms:.0f} ms")
    command_seconds = min(time_command("mutate", path) for _ in range(3))
    print(f"The command `tevol mutate`: {command_seconds:.2f} s")
    shuffle_ms = measure_median_milliseconds(tevol.score, path, "oriented", shuffles=10_000)
    print(f"10,000 shuffles: {shuffle_ms:.0f} ms")


def benchmark_derivation(data_directory: Path) -> None:
    """Print the time and peak memory of deriving `oriented` from the corpus, on two workers."""
    with tempfile.TemporaryDirectory() as directory:
        corpus_path = f"{directory}/corpus.zarr"
        output_path = f"{directory}/p.nc"
        tevol.survey(data_directory / "corpus", corpus_path, progress=False)
        start_time = time.perf_counter()
        driver_mb, worker_mb = measure_peak_megabytes(
            "derive", corpus_path, "--terms", "oriented", "--workers", "2", "-o", output_path
        )
    seconds = time.perf_counter() - start_time
    print(
        f"derive --terms oriented: {seconds:.0f} s; "
        f"worker {worker_mb:.0f} MB, driver {driver_mb:.0f} MB"
    )


BENCHMARKS = {
    "decoys": benchmark_decoys,
    "partial": benchmark_partial_models,
    "mutations": benchmark_mutations,
    "speed": benchmark_speed,
    "derive": benchmark_derivation,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    for benchmark_name, run_benchmark in BENCHMARKS.items():
        if benchmark_name in sys.argv[2:] or not sys.argv[2:]:
            run_benchmark(Path(sys.argv[1]))
