"""Test that without gemmi, reading a structure raises a one-line error, and imports succeed."""

import subprocess
import sys

import pytest
from helpers.peptides import build_random_peptide, write_pdb

import tevol
from tevol.potentials.survey import StructureFilters, SurveyBatch, read_survey_batch
from tevol.structures.sources import StructureSource

EXPECTED_MESSAGE = "requires the package gemmi"
POTENTIAL_LABELS = ("design:", "oriented:")
SPEC_TEXT = """
[grid]
matrix = ["MJ2"]
conformation = ["models/native.pdb"]
T_evol = [50]
N_seq = [100]
"""


@pytest.fixture(autouse=True)
def hide_gemmi(monkeypatch, tmp_path):
    """Make `import gemmi` fail, and write the commands' input files to the working directory."""
    monkeypatch.setitem(sys.modules, "gemmi", None)
    monkeypatch.chdir(tmp_path)
    for name in ("native.pdb", "a.cif", "b.bcif.gz"):
        write_pdb(tmp_path / "models" / name, build_random_peptide(0, 5))
    write_pdb(tmp_path / "a.fasta", ">a\nACDEF\n>b\nACDEG\n")
    write_pdb(tmp_path / "families.csv", "alignment,conformation\na.fasta,models/native.pdb\n")
    write_pdb(tmp_path / "spec.toml", SPEC_TEXT)


@pytest.mark.parametrize(
    "command",
    [
        "survey models -o corpus.zarr",
        "score models",
        "score models/b.bcif.gz",
        "rank models",
        "mutate models/a.cif A1G",
        "infer a.fasta --conformation models/native.pdb -o fit.csv",
        "infer --families families.csv -o fit.csv",
        "run spec.toml sweep.zarr",
    ],
)
def test_command_without_gemmi_prints_one_error_line_before_starting_workers(
    cli, monkeypatch, command
):
    monkeypatch.setattr(
        "tevol.execution.client.ClientSource.open_client",
        lambda *_: pytest.fail("a client was opened"),
    )
    result = cli(*command.split())
    assert result.status == 2
    # Scoring commands first describe their potential.
    [error_line] = [
        line for line in result.err.splitlines() if not line.startswith(POTENTIAL_LABELS)
    ]
    assert EXPECTED_MESSAGE in error_line


def test_worker_without_gemmi_raises_instead_of_skipping_the_structure():
    source = StructureSource.from_name("models/a.cif")
    batch = SurveyBatch([(source, set())], StructureFilters(), include_surface=True)
    with pytest.raises(tevol.InputError, match=EXPECTED_MESSAGE):
        read_survey_batch(batch)


@pytest.mark.very_slow
def test_only_the_parsers_import_gemmi():
    program = """
import importlib, pkgutil, sys
sys.modules["gemmi"] = None
import tevol
for module in pkgutil.walk_packages(tevol.__path__, "tevol."):
    try:
        if module.name != "tevol.__main__":
            importlib.import_module(module.name)
    except ModuleNotFoundError as error:
        if error.name == "gemmi":
            print(module.name)
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.split() == ["tevol.structures.parsers"]
