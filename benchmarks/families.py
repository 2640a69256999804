"""Measure the accuracy and speed of `infer` on planted and real protein families.

Usage: python benchmarks/families.py accuracy|speed DATA
       python benchmarks/families.py coverage|joint

docs/developing.md describes the directory DATA. docs/methods/families.md and
docs/methods/performance.md have the results.
"""

import contextlib
import itertools
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from distributed import Client
from system import CASES_DIRECTORY, TEVOL_COMMAND

import tevol
from tevol.alphabet import AMINO_ACIDS
from tevol.estimators.base import double_centre_matrices
from tevol.papers.evolution.sections import S_A_MOVES

sys.path.append(str(CASES_DIRECTORY.parent))
from helpers.planted import sample_family, sample_with_fields

LABEL_BY_PHYLOGENY = {
    "none": "independent",
    "star:50:0.7": "40 families",
    "star:50:0.33": "40 families",
    "star:50:0.085": "40 families",
    "binary:2048:0.3": "one tree",
    "binary:2048:0.07": "one tree",
}


def iter_real_families(data_directory):
    """Yield the directory, the alignment path and the structure name of each real family."""
    index_table = pd.read_csv(data_directory / "families/index.tsv", sep="\t")
    for row in index_table.itertuples():
        directory = data_directory / "families" / row.family
        chain_suffix = "" if row.chain == "-" else f":{row.chain}"
        alignment_path = str(directory / row.alignment)
        yield directory, alignment_path, f"{directory / row.structure}{chain_suffix}"


def measure_phylogeny_coverage():
    """Print the coverage of `infer` on tevol's samples for each of `LABEL_BY_PHYLOGENY`.

    Each row has 20 alignments, which span ten matrices, two temperatures and two lengths.
    """
    for phylogeny, label in LABEL_BY_PHYLOGENY.items():
        rows = []
        for seed in range(20):
            cell = tevol.sample(
                f"gaussian:{seed // 2}",
                0,
                length=(27, 64)[seed % 2],
                T_evol=(60, 40)[seed // 10],
                N_seq=2048 if "binary" in phylogeny else 2000,
                phylogeny=phylogeny,
                seed=seed,
            )
            sequences = cell.sequences.to_numpy()
            result = tevol.infer(sequences, 0, T_evol=cell.T_evol.item())
            row = tevol.compare(result, cell.epsilon_true)[["coverage", "site_fields"]]
            row["effective"] = result.effective_sequences
            row["identity"] = (sequences[::2] == sequences[1::2]).mean()
            rows.append({key: float(value) for key, value in row.items()})
        table = pd.DataFrame(rows)
        coverage_range = f"{table.coverage.min():.3f} to {table.coverage.max():.3f}"
        print(label, phylogeny, table.mean().round(3).to_dict(), coverage_range, flush=True)


def create_model(length, field_sd, seed, rng, conformation=0):
    """Return a planted matrix theta = ε/T, random site fields and the contacts."""
    cell = tevol.sample(f"gaussian:{seed}", conformation, length=length, T_evol=60, N_seq=1)
    fields = rng.normal(0, field_sd, (length, 20))
    return cell.epsilon_true.to_numpy() / 60, fields, cell.contacts.to_numpy()


def measure_coverage():
    """Print the coverage of `infer` for each phylogeny and field sd, over four alignments."""
    phylogenies = ["none", "star:2048:0.6", "star:2048:1.2", "star:2048:2"]
    phylogenies += ["binary:2048:0.07", "binary:2048:0.3"]
    for case_index, (phylogeny, field_sd) in enumerate(itertools.product(phylogenies, (0, 1.8))):
        rows = []
        for replicate in range(4):
            seed = 1000 + 4 * case_index + replicate
            rng = np.random.default_rng(seed)
            theta, fields, contacts = create_model((32, 48)[replicate // 2], field_sd, seed, rng)
            sequences = sample_family(
                theta, fields, contacts, phylogeny, 2048, rng, heat_bath=replicate % 2
            )
            truth = pd.DataFrame(theta, [*AMINO_ACIDS], [*AMINO_ACIDS])
            result = tevol.infer(sequences, 0)
            row = {"effective": result.effective_sequences, "stderr": result.stderr.median()}
            row["coverage"] = tevol.compare(result, truth).coverage
            if phylogeny == "none" and field_sd:
                independent_result = tevol.infer(sequences, 0, independent=True)
                row["independent stderr"] = independent_result.stderr.median()
                row["independent coverage"] = tevol.compare(independent_result, truth).coverage
            rows.append({key: float(value) for key, value in row.items()})
        table = pd.DataFrame(rows)
        coverages = table.coverage.round(3).tolist()
        print(phylogeny, field_sd, table.mean().round(3).to_dict(), coverages, flush=True)


def measure_joint_fit(scratch_directory, client):
    """Print the error and coverage of `infer_families` on twelve families with site fields."""
    phylogenies_by_design = {
        "stars": ["star:1024:0.7"] * 12,
        "mixed": ["star:2048:0.6", "binary:512:0.3", "none"] * 4,
    }
    for seed, (design_name, phylogenies) in enumerate(phylogenies_by_design.items(), start=2000):
        rng = np.random.default_rng(seed)
        for conformation, phylogeny in enumerate(phylogenies):
            # theta depends only on `seed`, so all families of a design share it.
            theta, fields, contacts = create_model(27, 1.3, seed, rng, conformation)
            sequence_count = 512 if phylogeny == "none" else int(phylogeny.split(":")[1])
            sequences = sample_family(theta, fields, contacts, phylogeny, sequence_count, rng)
            amino_acids = np.array([*AMINO_ACIDS])[sequences]
            np.savetxt(scratch_directory / f"{conformation}.aln", amino_acids, "%s", delimiter="")
        csv_rows = "".join(f"{index}.aln,{index}\n" for index in range(len(phylogenies)))
        table_path = scratch_directory / "table.csv"
        table_path.write_text(f"alignment,conformation\n{csv_rows}")
        potential = tevol.infer_families(table_path, client=client).potential
        pair_indices = np.triu_indices(20)
        error = (potential.epsilon.to_numpy() - double_centre_matrices(theta))[pair_indices]
        coverage = np.mean(np.abs(error) < 1.96 * potential.stderr.to_numpy()[pair_indices])
        print(f"{design_name}: error {error.std():.3f}, coverage {coverage:.2f}", flush=True)


def measure_reweighting(data_directory):
    """Print the mean error on a real tree, without reweighting and with the default."""
    tree_path = str(data_directory / "trees/1atzA_rootname.tree.gz")
    errors = []
    for seed in range(5):
        cell = tevol.sample(
            f"gaussian:{seed}", 0, length=48, T_evol=60, N_seq=3068, phylogeny=tree_path
        )
        fits = (
            tevol.infer(cell.sequences, 0, T_evol=60, reweight=reweight)
            for reweight in (False, None)
        )
        errors.append(
            [tevol.compare(fit, cell.epsilon_true, double_centred=True).error for fit in fits]
        )
    print("error on a real tree, unweighted and by default:", np.mean(errors, axis=0).round(1))


def sample_planted_sequences(length, sequence_count, rng):
    """Return a cell with the true matrix and fold, and independent sequences with site fields."""
    cell = tevol.sample("gaussian:1", 0, length=length, T_evol=60, N_seq=1)
    fields = rng.normal(0, 1.3, (length, 20))
    theta = cell.epsilon_true.to_numpy() / 60
    return cell, sample_with_fields(
        theta, fields, cell.contacts.to_numpy(), sequence_count, rng, sweep_count=15
    )


def benchmark_accuracy(data_directory, scratch_directory):
    """Print the recovery of known matrices, and the accuracy of real families' column mappings."""
    fold_path = scratch_directory / "S_A.txt"
    fold_path.write_text(S_A_MOVES)
    for fields in ("auto", "none"):
        result = tevol.infer(
            data_directory / "lattice/S_A_alignment.fasta.gz", fold_path, fields=fields
        )
        r = tevol.compare(result, tevol.load_potential("MJ96"), double_centred=True).r
        print(f"S_A, fields {fields}: r = {r.item():.4f}")
    cell, sequences = sample_planted_sequences(80, 8000, np.random.default_rng(0))
    for fields in ("auto", "none"):
        result = tevol.infer(sequences, 0, fields=fields)
        r = tevol.compare(result, cell.epsilon_true, double_centred=True).r
        print(f"planted, fields {fields}: r = {r.item():.4f}")
    measure_phylogeny_coverage()
    measure_reweighting(data_directory)

    agreements = []
    families_without_stderr = []
    for directory, alignment_path, structure_name in iter_real_families(data_directory):
        result = tevol.infer(alignment_path, structure_name)
        reference = pd.read_csv(directory / "columns.tsv", sep="\t")
        computed_numbers = result.residue_number.to_series().astype(str).reindex(reference.column)
        expected_numbers = reference.residue_number.astype(str)
        agreements.append(np.mean(computed_numbers.to_numpy() == expected_numbers.to_numpy()))
        if result.stderr.isnull().all():
            families_without_stderr.append(directory.name)
    print(f"maps: median {np.median(agreements):.2f}, lowest", np.sort(agreements)[:3].round(2))
    print("no error bars:", *families_without_stderr)


def measure_infer_command(*arguments, cpu_list=None):
    """Run `tevol infer`, and format its wall-clock time and its processes' peak total RSS.

    `cpu_list` pins the processes to those cores, in the syntax of taskset.
    """
    taskset_prefix = [] if cpu_list is None else ["taskset", "--cpu-list", cpu_list]
    start_time = time.monotonic()
    driver = psutil.Popen(
        [*taskset_prefix, *TEVOL_COMMAND, "infer", *map(str, arguments), "--force"],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    peak_rss = 0
    while driver.poll() is None:
        with contextlib.suppress(psutil.Error):
            processes = [driver, *driver.children(recursive=True)]
            peak_rss = max(peak_rss, sum(process.memory_info().rss for process in processes))
        time.sleep(0.05)
    assert driver.returncode == 0, arguments
    return f"{time.monotonic() - start_time:.1f} s, {peak_rss / 1e6:.0f} MB"


def benchmark_speed(data_directory, scratch_directory):
    """Print the time and memory of `tevol infer` on planted alignments and all real families."""
    rng = np.random.default_rng(0)
    output_path = scratch_directory / "matrix.csv"
    cell, ancestors = sample_planted_sequences(200, 20_000, rng)
    fold_path = scratch_directory / "fold.txt"
    np.savetxt(fold_path, cell.xyz, "%d")
    for sequence_count in (1000, 10_000, 100_000):
        # Each ancestor has five near-duplicate descendants, which share gaps in 10% of the columns.
        sequences = ancestors[: sequence_count // 5].repeat(5, axis=0)
        is_mutated = rng.random(sequences.shape) < 0.04
        sequences = np.where(is_mutated, rng.permutation(sequences), sequences)
        sequences[(rng.random((sequence_count // 5, 200)) < 0.1).repeat(5, axis=0)] = 20
        ascii_rows = np.frombuffer(b"ACDEFGHIKLMNPQRSTVWY-", np.uint8)[sequences]
        fasta_path = scratch_directory / "a.fasta"
        fasta_path.write_bytes(b"".join(b">s\n%b\n" % bytes(row) for row in ascii_rows))
        arguments = fasta_path, "--conformation", fold_path, "-o", output_path
        if sequence_count == 1000:
            measure_infer_command(*arguments)  # compiles the kernels
        measurements = (
            measure_infer_command(*arguments, *options, cpu_list="0")
            for options in ([], ["--reweight"])
        )
        label = f"{sequence_count:,} x 200, by default and reweighted:"
        print(label, *measurements, sep="   ", flush=True)
    table = pd.DataFrame([inputs for _, *inputs in iter_real_families(data_directory)])
    table_path = scratch_directory / "all.csv"
    table.to_csv(table_path, header=["alignment", "conformation"], index=False)
    print(
        "all families:",
        measure_infer_command("--families", table_path, "-o", output_path, cpu_list="0,1"),
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    with tempfile.TemporaryDirectory() as directory_name:
        if sys.argv[1] == "coverage":
            measure_coverage()
        elif sys.argv[1] == "joint":
            with Client(processes=False, threads_per_worker=1, dashboard_address=None) as client:
                measure_joint_fit(Path(directory_name), client)
        else:
            run_benchmark = {"accuracy": benchmark_accuracy, "speed": benchmark_speed}[sys.argv[1]]
            run_benchmark(Path(sys.argv[2]).absolute(), Path(directory_name))
