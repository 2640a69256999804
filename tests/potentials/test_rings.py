"""Tests that results for a cyclic peptide do not depend on which residue its file lists first."""

import functools

import numpy as np
import pytest
from helpers.peptides import (
    HELIX_TORSIONS,
    build_peptide,
    build_random_peptide,
    read_structure_file,
    write_pdb_or_skip,
)

import tevol
from tevol.potentials.corpus import iter_proteins
from tevol.potentials.energy import EnergyFunction
from tevol.potentials.terms.gapless_threading import iter_gapless_threadings
from tevol.potentials.terms.view import ProteinView
from tevol.structures.contacts import ContactRule, find_contacts
from tevol.structures.dssp import DSSP_STATES, assign_secondary_structure
from tevol.structures.environment import compute_environment
from tevol.structures.residue_classes import compute_torsion_angles
from tevol.structures.rings import Ring

SEQUENCE_BY_RING_LENGTH = {6: "VGNKGD", 10: "VKLGNTFEGD", 14: "VKLYIGNTFEWRGD"}
# Each half ring is a strand and a type II' turn, with (φ, ψ) fitted so that two repeats close the
# backbone.
HALF_RING_TORSIONS = {
    6: [(-124, 137), (56, -134), (-94, 0)],
    10: [(-127, 140), (-125, 141), (-124, 138), (57, -130), (-90, -2)],
    14: [(-127, 141), (-125, 139), (-126, 139), (-126, 140), (-124, 138), (58, -127), (-87, -3)],
}


@functools.cache
def build_ring(ring_length):
    return build_peptide(SEQUENCE_BY_RING_LENGTH[ring_length], HALF_RING_TORSIONS[ring_length] * 2)


def rotate_numbering(atoms, start_index):
    """Renumber and reorder a ring so that the residue at `start_index` becomes residue 1."""
    ring_length = atoms[-1].number
    renumbered_atoms = [
        atom._replace(number=(atom.number - 1 - start_index) % ring_length + 1) for atom in atoms
    ]
    return sorted(renumbered_atoms, key=lambda atom: atom.number)


@pytest.fixture
def load_protein(tmp_path):
    """Return a function that converts a list of atoms to a Protein, through a PDB file."""
    return lambda atoms: read_structure_file(write_pdb_or_skip(tmp_path / "a.pdb", atoms)).protein


@pytest.fixture(scope="module")
def potentials():
    built_ins = [tevol.load_potential(name) for name in ("oriented", "design", "fold")]
    return [*built_ins, tevol.load_potential("MJ96"), tevol.load_potential("MJ96", atoms="heavy")]


@pytest.mark.parametrize("ring_length", SEQUENCE_BY_RING_LENGTH)
def test_cyclic_peptide_energies_do_not_depend_on_first_residue(
    load_protein, potentials, ring_length
):
    # The five residues of this linear chain precede the ring in the file.
    linear_atoms = [
        atom._replace(chain="B", xyz=atom.xyz + 9)
        for atom in build_peptide("MKELA", [HELIX_TORSIONS] * 5)
    ]
    ring_atoms = build_ring(ring_length)
    views = [
        ProteinView(load_protein(linear_atoms + rotate_numbering(ring_atoms, start_index)))
        for start_index in range(ring_length)
    ]
    for potential in potentials:
        reference = EnergyFunction(potential, views[0])
        for start_index, view in enumerate(views):
            rotated = EnergyFunction(potential, view)
            assert rotated.native_energy == pytest.approx(reference.native_energy, abs=1e-9)
            np.testing.assert_allclose(
                np.roll(rotated.compute_substitution_deltas()[5:], start_index, axis=0),
                reference.compute_substitution_deltas()[5:],
                atol=1e-9,
            )


def test_cyclic_peptide_has_no_terminal_residues(load_protein):
    protein = load_protein(build_ring(10))
    assert protein.rings == (Ring(0, 9),)
    assert np.isfinite(compute_torsion_angles(protein)).all()
    assert np.isfinite(ProteinView(protein).frames.atoms).all()
    assert [0, 9] not in find_contacts(protein, ContactRule()).tolist()
    end_class_index = 6  # the torsion class "end"
    assert end_class_index not in compute_environment(protein, ContactRule(), ("torsion",)).classes


def test_cyclic_peptide_without_last_residue_is_read_as_linear(load_protein):
    protein = load_protein([atom for atom in build_ring(10) if atom.number < 10])
    assert protein.rings == ()
    assert np.isnan(compute_torsion_angles(protein)).sum() == 2


def test_secondary_structure_continues_across_closing_bond(load_protein):
    for start_index in range(10):
        protein = load_protein(rotate_numbering(build_ring(10), start_index))
        states = np.roll(assign_secondary_structure(protein), start_index)
        assert "".join(DSSP_STATES[state] for state in states) == "EEETTEEETT"


def test_cyclic_peptide_energy_with_missing_residue_does_not_depend_on_first_residue(
    load_protein, potentials
):
    atoms = [atom for atom in build_ring(10) if atom.number != 5]
    view = ProteinView(load_protein(rotate_numbering(atoms, 1)))
    rotated_view = ProteinView(load_protein(rotate_numbering(atoms, 7)))
    for potential in potentials:
        assert EnergyFunction(potential, view).native_energy == pytest.approx(
            EnergyFunction(potential, rotated_view).native_energy
        )


def test_threaded_ring_segment_has_two_terminal_residues(load_protein):
    protein = load_protein(build_ring(10))
    frames = ProteinView(protein).thread_sequence(protein.letters[:6], 0).frames
    assert frames.rings == ()
    assert np.argwhere(np.isnan(frames.torsions)).tolist() == [[0, 0], [5, 1]]


def test_threading_energies_do_not_depend_on_first_residue_of_cyclic_peptide(
    load_protein, potentials
):
    linear_proteins = [
        load_protein(build_random_peptide(seed, length))
        for seed, length in enumerate((5, 12, 13, 14))
    ]
    energies_by_rotation = []
    for start_index in (0, 4):
        ring_protein = load_protein(rotate_numbering(build_ring(10), start_index))
        native_views = list(map(ProteinView, [ring_protein, *linear_proteins]))
        energies_by_rotation.append(
            [
                EnergyFunction(potentials[0], view).native_energy
                for threaded_views in iter_gapless_threadings(native_views)
                for view in threaded_views
            ]
        )
    assert len(energies_by_rotation[0]) == 40
    np.testing.assert_allclose(*energies_by_rotation)


def test_corpus_round_trip_preserves_ring_of_cyclic_peptide(client, tmp_path):
    path = write_pdb_or_skip(tmp_path / "a.pdb", build_ring(10))
    corpus = tevol.survey(path, tmp_path / "c.zarr", client=client, progress=False)
    [protein] = iter_proteins(corpus)
    assert protein.rings == (Ring(0, 9),)
