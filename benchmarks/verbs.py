"""Time each public function and command on a small input, and on one ten times as large.

Usage: python benchmarks/verbs.py [--check] [DIRECTORY] [NAME ...]

The output is a Markdown table of CPU times. A NAME is a command or function in it; by default,
all are timed except `reproduce`, which takes minutes. DIRECTORY must contain at least 300 structure
files. Without it, the cases for real proteins are skipped. A function is timed after a warm-up
call, and a command including its start-up. --check runs each case only once, on the small input.
"""

import compileall
import contextlib
import inspect
import io
import itertools
import os
import random
import re
import subprocess
import sys
import tempfile
import time
import warnings
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import gemmi
import matplotlib.pyplot as plt
import numpy as np
import typer
from system import TEVOL_COMMAND

import tevol
from tevol.cli.app import app

WARM_UP_SCALE = 2  # differs from the timed scales, so that no timed call returns a cached result
SMALL_SCALE = 1
LARGE_SCALE = 10
NAME_COUNTER = itertools.count()
COLUMN_TITLES = ["Name", "Small input", "Python", "Python, tenfold", "Command", "Command, tenfold"]


class Inputs:
    """An instance holds the inputs of all cases, `scale` times as large as the smallest.

    Each file is created in the working directory when its property is first accessed.
    """

    def __init__(self, scale: int, structure_paths: list[Path]) -> None:
        self.scale = scale
        self.length = 70 * scale
        self.fold_count = 1000 * scale
        self._structure_paths = structure_paths

    @property
    def new_stem(self) -> str:
        """An unused file stem, which is different at each access."""
        return f"new{next(NAME_COUNTER)}"

    @cached_property
    def spec_path(self) -> Path:
        """A spec of 4 * `scale` cells, each with two values of N_seq."""
        matrices = [f"gaussian:{100 * self.scale + index}" for index in range(self.scale)]
        grid = f"matrix = {matrices}\nT_evol = [33, 55]\nlength = [24, 45]\nN_seq = [300, 3000]\n"
        path = Path(f"{self.new_stem}.toml")
        path.write_text(f"[grid]\n{grid}conformation = 7\n")
        return path

    @cached_property
    def store_path(self) -> str:
        """The finished sweep of `spec_path`."""
        path = f"{self.new_stem}.zarr"
        tevol.run(self.spec_path, path, progress=False)
        return path

    @property
    def dataset(self):
        return tevol.open(self.store_path)

    @cached_property
    def fit(self):
        return tevol.invert(self.dataset, "loops").compute()

    @cached_property
    def large_cell_path(self) -> str:
        """A store of one cell with 20,000 * `scale` sequences."""
        return self.create_single_cell_store(45, 20_000 * self.scale)

    @cached_property
    def long_chain_path(self) -> str:
        """A store of one cell with 70 * `scale` residues."""
        return self.create_single_cell_store(self.length, 300)

    def create_single_cell_store(self, length: int, N_seq: int) -> str:
        grid = {"matrix": "MJ", "T_evol": 70, "length": length, "conformation": 7, "N_seq": N_seq}
        path = f"{self.new_stem}.zarr"
        tevol.run(tevol.Spec(grid=grid), path, progress=False)
        return path

    @cached_property
    def family_stem(self) -> str:
        """The common stem of a FASTA file of 3,000 * `scale` sequences and of its fold file."""
        cell = tevol.sample("MJ", 7, length=45, T_evol=45, N_seq=3000 * self.scale)
        stem = self.new_stem
        tevol.export(cell, f"{stem}.fasta")
        return stem

    @cached_property
    def family_table_path(self) -> Path:
        """A table of 2 * `scale` families, each with 300 sequences on its own fold."""
        rows = ["alignment,conformation\n"]
        for fold_index in range(2 * self.scale):
            cell = tevol.sample("MJ", fold_index, length=27, T_evol=60, N_seq=300, seed=self.scale)
            fasta_path, *_ = tevol.export(cell, f"{self.new_stem}.fasta")
            rows.append(f"{fasta_path},{fold_index}\n")
        path = Path(f"{self.new_stem}.csv")
        path.write_text("".join(rows))
        return path

    @cached_property
    def sequences(self) -> np.ndarray:
        """Random residue codes, with the dimensions (sequence, site)."""
        return np.random.default_rng(0).integers(20, size=(20_000 * self.scale, 45))

    @cached_property
    def structure_directory(self) -> Path:
        """A directory of symbolic links to 30 * `scale` structure files."""
        directory = Path(self.new_stem)
        directory.mkdir()
        for path in self._structure_paths[: 30 * self.scale]:
            (directory / path.name).symlink_to(path)
        return directory

    @cached_property
    def corpus_path(self) -> str:
        """The survey of `structure_directory`."""
        path = f"{self.new_stem}.zarr"
        tevol.survey(self.structure_directory, path, progress=False)
        return path

    @property
    def structure_path(self) -> Path:
        return self._structure_paths[0]

    @cached_property
    def mutation_list_path(self) -> Path:
        """A list of 10,000 * `scale` random substitutions in `structure_path`."""
        mutations = tevol.mutate(self.structure_path, potential="MJ96")["mutation"].tolist()
        path = Path(f"{self.new_stem}.txt")
        path.write_text("\n".join(random.Random(0).choices(mutations, k=10_000 * self.scale)))
        return path

    @cached_property
    def decoy_directory(self) -> Path:
        return self.write_target(model_count=20 * self.scale, chain_count=1)

    @cached_property
    def assembly_directory(self) -> Path:
        return self.write_target(model_count=2, chain_count=8 * self.scale)

    def write_target(self, model_count: int, chain_count: int) -> Path:
        """Write a native and `model_count` models for `rank`, and return their directory.

        Each has `chain_count` copies of one chain, 80 Å apart along x. Each file lists the copies
        in a random order, and displaces them by about 1 Å.
        """
        directory = Path(self.new_stem)
        directory.mkdir()
        chain = gemmi.read_structure(str(self.structure_path))[0][0]
        rng = np.random.default_rng(0)
        for model_name in ["native", *range(model_count)]:
            structure = gemmi.Structure()
            model = gemmi.Model(1)
            for chain_index, position_index in enumerate(rng.permutation(chain_count)):
                chain_copy = chain.clone()
                chain_copy.name = f"C{chain_index}"
                shift = gemmi.Vec3(*rng.normal([80 * position_index, 0, 0]))
                chain_copy.whole().transform_pos_and_adp(gemmi.Transform(gemmi.Mat33(), shift))
                model.add_chain(chain_copy)
            structure.add_model(model)
            structure.setup_entities()
            structure.make_mmcif_document().write_file(str(directory / f"{model_name}.cif"))
        return directory


class Case(NamedTuple):
    """One row of the table: a command, a function of tevol, or one of each that do the same work.

    The templates are format strings in which `inputs` is an `Inputs`, or None if there is no such
    command or function.
    """

    verb: str
    input_label: str  # describes the small input; empty if there is no large input
    argument_template: str | None
    call_template: str | None

    @property
    def names(self) -> list[str]:
        """The distinct names of the command and of the function."""
        function_names = re.findall(r"^\w+", self.call_template or "")
        return list(dict.fromkeys([self.verb, *function_names]))


SWEEP_LABEL = "8 cells"
CELL_LABEL = "20,000 sequences"
FAMILY_LABEL = "3,000 sequences"
CORPUS_LABEL = "30 structures"
FASTA_TEMPLATE = "{inputs.family_stem}.fasta"
FOLD_TEMPLATE = "{inputs.family_stem}.fold.csv"

# Each item holds the fields of a `Case`.
LATTICE_CASES = [
    ("example", "", "", None),
    ("plan", SWEEP_LABEL, "{inputs.spec_path}", "plan('{inputs.spec_path}')"),
    (
        "run",
        SWEEP_LABEL,
        "{inputs.spec_path} {inputs.new_stem}.zarr",
        "run('{inputs.spec_path}', '{inputs.new_stem}.zarr')",
    ),
    (
        "sample",
        CELL_LABEL,
        None,
        "sample('MJ', 7, length=45, T_evol=45, N_seq=20_000 * inputs.scale)",
    ),
    ("status", SWEEP_LABEL, "{inputs.store_path}", "status('{inputs.store_path}')"),
    ("verify", SWEEP_LABEL, "{inputs.store_path}", "verify('{inputs.store_path}')"),
    ("open", SWEEP_LABEL, None, "open('{inputs.store_path}').counts"),
    (
        "from_sequences",
        CELL_LABEL,
        None,
        "from_sequences(inputs.sequences, 7, length=45, T_evol=45)",
    ),
    ("analyze", SWEEP_LABEL, "{inputs.store_path}", "analyze(inputs.dataset)"),
    ("invert", SWEEP_LABEL, None, "invert(inputs.dataset)"),
    ("compare", SWEEP_LABEL, None, "compare(inputs.fit, inputs.dataset.epsilon_true)"),
    ("bound", SWEEP_LABEL, None, "bound(inputs.dataset)"),
    ("pool", SWEEP_LABEL, None, "pool(inputs.dataset, 'length').counts"),
    ("correlations", SWEEP_LABEL, None, "correlations(inputs.dataset)"),
    ("thermodynamics", SWEEP_LABEL, None, "thermodynamics(inputs.dataset)"),
    ("plot", f"{SWEEP_LABEL}' R-hat", None, "plot.diagnostics(inputs.dataset)"),
    ("report", SWEEP_LABEL, "{inputs.store_path}", "write_report('{inputs.store_path}')"),
    (
        "export",
        f"{CELL_LABEL}, FASTA",
        "{inputs.large_cell_path} -o {inputs.new_stem}.fa",
        "export('{inputs.large_cell_path}', '{inputs.new_stem}.fa')",
    ),
    (
        "export",
        f"{SWEEP_LABEL}, NetCDF",
        "{inputs.store_path} -o {inputs.new_stem}.nc",
        "export(inputs.dataset, '{inputs.new_stem}.nc')",
    ),
    (
        "export",
        f"{SWEEP_LABEL}' energies, CSV",
        "{inputs.store_path} -o {inputs.new_stem}.csv --variable energy",
        "export(inputs.dataset, '{inputs.new_stem}.csv', 'energy')",
    ),
    (
        "export",
        f"{SWEEP_LABEL}' estimates, Zarr",
        None,
        "export(inputs.fit, '{inputs.new_stem}.zarr')",
    ),
    (
        "infer",
        FAMILY_LABEL,
        f"{FASTA_TEMPLATE} --conformation {FOLD_TEMPLATE} -o {{inputs.new_stem}}.csv",
        f"infer('{FASTA_TEMPLATE}', '{FOLD_TEMPLATE}')",
    ),
    (
        "infer",
        "2 families",
        "--families {inputs.family_table_path} -o {inputs.new_stem}.csv",
        "infer_families('{inputs.family_table_path}')",
    ),
    ("folding", SWEEP_LABEL, "{inputs.store_path}", "folding(inputs.dataset)"),
    (
        "folding",
        "a 70-mer",
        "{inputs.long_chain_path}",
        "folding(tevol.open('{inputs.long_chain_path}'))",
    ),
    (
        "folding",
        f"{SWEEP_LABEL}, refolded",
        "{inputs.store_path} --refold",
        "refolding(inputs.dataset)",
    ),
    ("thread", SWEEP_LABEL, None, "thread(inputs.dataset)"),
    (
        "thread",
        FAMILY_LABEL,
        f"{FASTA_TEMPLATE} --conformation {FOLD_TEMPLATE} --matrix MJ",
        f"thread_fasta('{FASTA_TEMPLATE}', '{FOLD_TEMPLATE}', 'MJ')",
    ),
    ("threshold", "a 70-mer", "MJ --length {inputs.length}", "threshold('MJ', inputs.length + 1)"),
    (
        "enumerate",
        "1,000 draws",
        "4x4x5 --sample {inputs.fold_count}",
        "enumerate_folds('4x4x5', sample=inputs.fold_count)",
    ),
    ("reproduce", "", "lattice", None),
    ("reproduce", "", "evolution", None),
]
PROTEIN_CASES = [
    (
        "survey",
        CORPUS_LABEL,
        "{inputs.structure_directory} -o {inputs.new_stem}.zarr",
        "survey('{inputs.structure_directory}', '{inputs.new_stem}.zarr')",
    ),
    ("open_corpus", CORPUS_LABEL, None, "open_corpus('{inputs.corpus_path}').n_residues"),
    (
        "derive",
        CORPUS_LABEL,
        "{inputs.corpus_path} -o {inputs.new_stem}.csv",
        "derive('{inputs.corpus_path}')",
    ),
    (
        "derive",
        f"{CORPUS_LABEL}, threading",
        "{inputs.corpus_path} -o {inputs.new_stem}.csv --estimator threading",
        "derive('{inputs.corpus_path}', estimator='threading')",
    ),
    (
        "without_homologues",
        CORPUS_LABEL,
        None,
        "without_homologues('{inputs.corpus_path}', inputs.structure_path)",
    ),
    (
        "choose",
        f"{CORPUS_LABEL}, 3 candidates",
        "{inputs.corpus_path} -o {inputs.new_stem} --rule CA:7 --classes degree",
        "choose('{inputs.corpus_path}', rules='CA:7', classes='degree')",
    ),
    ("census", CORPUS_LABEL, "{inputs.corpus_path}", "census('{inputs.corpus_path}')"),
    ("hydrophobicity", CORPUS_LABEL, None, "hydrophobicity(tevol.census('{inputs.corpus_path}'))"),
    (
        "score",
        f"{CORPUS_LABEL}, 100 shuffles",
        "{inputs.structure_directory} --shuffles 100",
        "score(inputs.structure_directory, shuffles=100)",
    ),
    ("rank", "20 models", "{inputs.decoy_directory}", "rank('{inputs.decoy_directory}')"),
    (
        "rank",
        "2 models of 8 chains",
        "{inputs.assembly_directory}",
        "rank('{inputs.assembly_directory}')",
    ),
    ("mutate", "", "{inputs.structure_path}", "mutate(inputs.structure_path)"),
    (
        "mutate",
        "a list of 10,000",
        "{inputs.structure_path} --list {inputs.mutation_list_path}",
        "mutate(inputs.structure_path, inputs.mutation_list_path)",
    ),
    ("potentials", "", "design", "load_potential('design')"),
    ("cluster", "", None, "cluster('CA300')"),
    ("reproduce", CORPUS_LABEL, "proteins {inputs.corpus_path} -o {inputs.new_stem}.html", None),
]


def get_cpu_seconds() -> float:
    """Return the CPU time of this process and of its finished child processes."""
    return time.process_time() + sum(os.times()[2:4])


def time_function(call_template: str, inputs: Inputs) -> float:
    """Return the CPU seconds to evaluate `call_template` and compute any lazy result."""
    for attribute_name in dir(inputs):
        if f"inputs.{attribute_name}" in call_template:
            getattr(inputs, attribute_name)  # creates the input before the timer starts
    expression = f"tevol.{call_template.format(inputs=inputs)}"
    start_time = get_cpu_seconds()
    with contextlib.redirect_stderr(io.StringIO()):
        result = eval(expression, {"tevol": tevol, "inputs": inputs})
        if hasattr(result, "compute"):
            result.compute()
    elapsed_seconds = get_cpu_seconds() - start_time
    plt.close("all")
    return elapsed_seconds


def time_case(case: Case, timed_inputs: list[Inputs], warm_up_inputs: Inputs | None) -> str:
    """Time `case` on each of `timed_inputs`, the small and the large, and return its table row."""
    function_times = ["", ""]
    command_times = ["", ""]
    if case.call_template is not None and warm_up_inputs is not None:
        time_function(case.call_template, warm_up_inputs)
    for index, inputs in enumerate(timed_inputs if case.input_label else timed_inputs[:1]):
        if case.call_template is not None:
            function_times[index] = f"{time_function(case.call_template, inputs):.2f} s"
        if case.argument_template is not None:
            arguments = case.argument_template.format(inputs=inputs).split()
            start_time = get_cpu_seconds()
            subprocess.run([*TEVOL_COMMAND, case.verb, *arguments], check=True, capture_output=True)
            command_times[index] = f"{get_cpu_seconds() - start_time:.1f} s"
    name_text = ", ".join(f"`{name}`" for name in case.names)
    if case.verb == "reproduce":
        name_text = f"`reproduce {arguments[0]}`"
    return format_row([name_text, case.input_label, *function_times, *command_times])


def format_row(fields: list[str]) -> str:
    """Format `fields` as a row of a Markdown table."""
    return "|" + "".join(f" {field} |" if field else " |" for field in fields)


def get_public_names() -> set[str]:
    """Return the names of tevol's commands and public functions."""
    function_names = {name for name in tevol.__all__ if inspect.isfunction(getattr(tevol, name))}
    return {*function_names, *typer.main.get_group(app).commands}


def main(arguments: list[str]) -> None:
    """Print the table for the command-line `arguments`."""
    case_names = {name for fields in LATTICE_CASES + PROTEIN_CASES for name in Case(*fields).names}
    if missing_names := get_public_names() - case_names:
        raise SystemExit(f"There is no case for {', '.join(sorted(missing_names))}.")
    selected_names = case_names.intersection(arguments) or case_names - {"reproduce"}
    structure_paths = sorted(
        path
        for argument in set(arguments) - case_names - {"--check"}
        for path in Path(argument).absolute().iterdir()
    )
    random.Random(0).shuffle(structure_paths)
    timed_inputs = [Inputs(SMALL_SCALE, structure_paths)]
    warm_up_inputs = None
    if "--check" not in arguments:
        timed_inputs.append(Inputs(LARGE_SCALE, structure_paths))
        warm_up_inputs = Inputs(WARM_UP_SCALE, structure_paths)
    # An installed package has bytecode, which a checkout lacks under PYTHONDONTWRITEBYTECODE.
    compileall.compile_dir(Path(tevol.__file__).parent, quiet=1)
    print(format_row(COLUMN_TITLES), format_row(["---"] * len(COLUMN_TITLES)), sep="\n")
    cases = LATTICE_CASES + PROTEIN_CASES if structure_paths else LATTICE_CASES
    with tempfile.TemporaryDirectory() as scratch_directory, contextlib.chdir(scratch_directory):
        for case in itertools.starmap(Case, cases):
            if selected_names.intersection(case.names):
                print(time_case(case, timed_inputs, warm_up_inputs), flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(sys.argv[1:])
