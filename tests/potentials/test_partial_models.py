"""Tests of `tevol.rank` on models that are missing atoms or residues."""

import gzip
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers.peptides import build_random_peptide, read_structure_file, write_pdb_or_skip
from hypothesis import given
from hypothesis import strategies as st

import tevol
from tevol.potentials.contact_potential import ContactPotential, label_by_class, label_by_flavor
from tevol.potentials.loading import BUILT_IN_POTENTIAL_NAMES
from tevol.structures.alignment import intersect_atoms
from tevol.structures.contacts import ATOM_SELECTIONS, ContactRule
from tevol.structures.residue_classes import SCHEME_LABELS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DATA_DIRECTORY = os.environ.get("TEVOL_DATA")
NATIVE_LENGTH = 60
NATIVE_ATOMS = build_random_peptide(3, NATIVE_LENGTH)
# Each predicate is true for the atoms to remove.
REMOVAL_PREDICATES = {
    "N": lambda atom: atom.name == "N" and atom.number % 10 == 0,
    "C": lambda atom: atom.name == "C" and atom.number % 9 == 0,
    "O": lambda atom: atom.name == "O" and atom.number % 7 == 0,
    "CB": lambda atom: atom.name == "CB" and atom.number % 4 == 0,
    "side_chain": lambda atom: atom.name == "CG" and atom.number % 5 == 0,
    "residue": lambda atom: atom.number % 8 == 0 or atom.number < 6,
}


def remove_native_atoms(removal_name):
    """Return NATIVE_ATOMS without the atoms that match REMOVAL_PREDICATES[removal_name]."""
    return [atom for atom in NATIVE_ATOMS if not REMOVAL_PREDICATES[removal_name](atom)]


@pytest.fixture(scope="module")
def potentials():
    """Return the built-in potentials, and a random one for each atom selection and class scheme."""
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(20, 20))
    epsilon = label_by_flavor(matrix + matrix.T, ())
    random_potentials = [
        ContactPotential(
            f"{atoms} {scheme}",
            ContactRule.of(atoms),
            (scheme,),
            epsilon,
            label_by_class(rng.normal(size=(len(class_labels), 20)), (scheme,)),
        )
        for atoms in ATOM_SELECTIONS
        for scheme, class_labels in SCHEME_LABELS.items()
    ]
    return [*map(tevol.load_potential, BUILT_IN_POTENTIAL_NAMES), *random_potentials]


@pytest.mark.slow
@pytest.mark.parametrize("removal_name", REMOVAL_PREDICATES)
def test_rank_reports_zero_energy_gap_for_native_copy_with_atoms_removed(
    tmp_path, potentials, removal_name
):
    complete_path = write_pdb_or_skip(tmp_path / "complete.pdb", NATIVE_ATOMS)
    partial_path = write_pdb_or_skip(tmp_path / "partial.pdb", remove_native_atoms(removal_name))
    for native_path, model_path in ((complete_path, partial_path), (partial_path, complete_path)):
        rows = tevol.rank(model_path, potentials, native=native_path).models
        assert len(rows) == len(potentials) + 1  # the extra row is the contact count baseline
        np.testing.assert_array_equal(rows.gap, 0)


@pytest.fixture(scope="module")
def protein(tmp_path_factory):
    """Return a protein whose side chains have three atoms of equal radius beyond CB."""
    atoms = []
    for atom in NATIVE_ATOMS[:120]:
        atoms.append(atom)
        if atom.name == "CG":
            atoms.append(atom._replace(name="CD", xyz=atom.xyz + np.array([1.5, 0, 0])))
            atoms.append(atom._replace(name="CE", xyz=atom.xyz + np.array([0, 1.5, 0])))
    path = write_pdb_or_skip(tmp_path_factory.mktemp("atoms") / "a.pdb", atoms)
    return read_structure_file(path).protein


@given(seed=st.integers(0, 1000))
def test_intersect_atoms_reduces_both_proteins_to_their_common_atoms(protein, seed):
    is_backbone = np.isin(protein.atom_xyz, protein.backbone).all(axis=1)
    is_retained = is_backbone | (np.random.default_rng(seed).random(len(is_backbone)) < 0.6)
    atom_fields = ("atom_residue", "atom_xyz", "atom_radius")
    partial_protein = replace(
        protein, **{field: getattr(protein, field)[is_retained] for field in atom_fields}
    )
    for reduced_protein in (
        *intersect_atoms(protein, partial_protein),
        *intersect_atoms(partial_protein, protein),
    ):
        np.testing.assert_array_equal(reduced_protein.atom_xyz, partial_protein.atom_xyz)


def test_rank_skips_oriented_potential_if_too_few_model_residues_have_frames(tmp_path):
    write_pdb_or_skip(tmp_path / "native.pdb", NATIVE_ATOMS)
    # The model has 36 residues, of which the first 12 have no N and therefore no frame.
    model_atoms = [
        atom
        for atom in NATIVE_ATOMS
        if atom.number <= 36 and (atom.name != "N" or atom.number > 12)
    ]
    write_pdb_or_skip(tmp_path / "m.pdb", model_atoms)
    rows = tevol.rank(tmp_path, ["oriented", "MJ96"]).models
    assert rows.potential.tolist() == ["MJ96", "contact count"]
    [skip_message] = rows.attrs["skipped"]
    assert "24 of the 60 residues with a frame" in skip_message
    assert "oriented" in skip_message


def test_native_residues_without_frames_do_not_reduce_coverage(tmp_path):
    write_pdb_or_skip(tmp_path / "native.pdb", remove_native_atoms("N"))
    write_pdb_or_skip(tmp_path / "m.pdb", NATIVE_ATOMS)
    assert tevol.rank(tmp_path, "oriented").models.coverage.tolist() == [1, 1]


def test_rank_divides_energy_gap_of_partial_model_by_fraction_of_retained_contacts(tmp_path):
    native_subset = [atom for atom in NATIVE_ATOMS if atom.number % 3]
    model_subset = [atom._replace(xyz=atom.xyz * 1.08) for atom in native_subset]
    native_path = write_pdb_or_skip(tmp_path / "native.pdb", NATIVE_ATOMS)
    subset_path = write_pdb_or_skip(tmp_path / "n.pdb", native_subset)
    model_path = write_pdb_or_skip(tmp_path / "m.pdb", model_subset)
    contact_counts = tevol.score([native_path, subset_path, model_path], "MJ96").contacts
    complete_count, subset_count, model_count = contact_counts
    assert subset_count > model_count
    baseline_gap = tevol.rank(model_path, "MJ96", native=native_path).models.gap.iloc[-1]
    expected_gap = (subset_count - model_count) * complete_count / subset_count
    assert baseline_gap == pytest.approx(expected_gap)


@pytest.mark.skipif(DATA_DIRECTORY is None, reason="TEVOL_DATA is not set")
def test_rank_reports_zero_gap_and_full_coverage_for_renumbered_cyclic_peptide():
    directory = Path(DATA_DIRECTORY) / "faults/cyclic-peptide"
    rows = tevol.rank(
        directory / "a_from_15.pdb.gz", ["oriented", "CA300"], native=directory / "a.pdb.gz"
    ).models
    np.testing.assert_allclose(rows[["gap", "coverage"]], [[0, 1]] * 3, atol=1e-9)


def write_filtered_models(output_directory, predicate):
    """Copy the 1AAJ decoys to `output_directory`, and return the path of their native.

    A copy contains only the ATOM records for which `predicate(model_index, line)` is true.
    """
    source_directory = Path(DATA_DIRECTORY) / "decoys/rosetta_loophash/1aaj"
    for model_index, path in enumerate(sorted(source_directory.glob("empty_tag*"))):
        lines = gzip.decompress(path.read_bytes()).decode().splitlines(keepends=True)
        atom_lines = [line for line in lines if line[:4] == "ATOM" and predicate(model_index, line)]
        write_pdb_or_skip(output_directory / f"{model_index:02}.pdb", "".join(atom_lines))
    return source_directory / "native.pdb.gz"


@pytest.mark.very_slow
@pytest.mark.skipif(DATA_DIRECTORY is None, reason="TEVOL_DATA is not set")
def test_rank_energy_gaps_of_partial_decoys_match_complete_decoys_on_average(tmp_path):
    potential_names = ["oriented", "design", "fold"]
    is_present = np.random.default_rng(0).random((30, 200)) < 0.75  # (model, residue number)
    # In an ATOM record, line[12:16] is the atom name and line[22:26] is the residue number.
    predicate_by_variant = {
        "complete": lambda index, line: True,
        "scattered": lambda index, line: is_present[index, int(line[22:26])],
        "missing_N": lambda index, line: line[12:16] != " N  " or (int(line[22:26]) + index) % 10,
    }
    gaps_by_variant = {}
    for variant, predicate in predicate_by_variant.items():
        native_path = write_filtered_models(tmp_path / variant, predicate)
        rows = tevol.rank(tmp_path / variant, potential_names, native=native_path).models
        gaps_by_variant[variant] = rows.groupby("potential").gap.agg(list)
    for variant in ("scattered", "missing_N"):
        for name in potential_names:
            errors = np.subtract(gaps_by_variant[variant][name], gaps_by_variant["complete"][name])
            assert abs(errors.mean()) < 3.5 * errors.std(ddof=1) / np.sqrt(len(errors))
