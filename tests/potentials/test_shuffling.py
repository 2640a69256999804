"""Tests of the shuffle z score for potentials whose contacts or classes depend on the sequence."""

from dataclasses import replace

import numpy as np
import pytest
from helpers.peptides import (
    build_peptide,
    build_random_peptide,
    read_structure_file,
    write_pdb_or_skip,
)

import tevol
from tevol.alphabet import AMINO_ACIDS
from tevol.potentials.contact_potential import ContactPotential, label_by_class, label_by_flavor
from tevol.potentials.energy import EnergyFunction, compute_z_score, generate_shuffles
from tevol.potentials.scoring import score_shuffles
from tevol.potentials.terms.view import ProteinView
from tevol.structures.contacts import ContactRule
from tevol.structures.residue_classes import build_class_labels


def create_random_potential(atoms, schemes, has_fields):
    """Return a contact potential whose classes affect its fields if `has_fields`, or its matrix."""
    rng = np.random.default_rng(0)
    class_count = len(build_class_labels(schemes))
    flavor_count = 20 if has_fields else 20 * class_count
    matrix = rng.normal(size=(flavor_count, flavor_count))
    fields = label_by_class(rng.normal(size=(class_count, 20)), schemes) if has_fields else None
    epsilon = label_by_flavor(matrix + matrix.T, schemes)
    return ContactPotential("random", ContactRule.of(atoms), schemes, epsilon, fields)


@pytest.mark.parametrize("has_fields", [False, True])
@pytest.mark.parametrize("schemes", [(), ("torsion",), ("degree",)])
def test_CB_contacts_are_recomputed_for_each_shuffle(tmp_path, schemes, has_fields):
    atoms = [
        atom._replace(residue="UNK") if atom.number == 9 else atom
        for atom in build_random_peptide(3, 60)
    ]
    protein = read_structure_file(write_pdb_or_skip(tmp_path / "a.pdb", atoms)).protein
    potential = create_random_potential("CB", schemes, has_fields)
    [shuffles] = generate_shuffles(protein.letters, protein.chain, 10, seed=0)
    shuffled_proteins = [replace(protein, letters=sequence.copy()) for sequence in shuffles.T]
    expected_energies = [
        EnergyFunction(potential, ProteinView(shuffled_protein)).native_energy
        for shuffled_protein in shuffled_proteins
    ]
    energy_function = EnergyFunction(potential, ProteinView(protein))
    energies = score_shuffles(potential, protein, energy_function, 10, seed=0)
    np.testing.assert_allclose(energies, expected_energies)
    assert not np.allclose(energy_function.compute_energies(shuffles), expected_energies)


@pytest.mark.very_slow
def test_score_mean_z_is_zero_for_sequences_unrelated_to_backbone(tmp_path):
    rng = np.random.default_rng(0)
    sample_count = 60
    torsions = [(-60, -45)] * 40
    paths = [
        write_pdb_or_skip(
            tmp_path / f"{index}.pdb", build_peptide(rng.choice(list("GAAL"), 40), torsions)
        )
        for index in range(sample_count)
    ]
    is_glycine = np.array(list(AMINO_ACIDS)) == "G"
    epsilon = label_by_flavor(-1.0 * is_glycine[:, None] - is_glycine, ())
    potential = tevol.load_potential(epsilon, atoms="CB", cutoff=7)
    tolerance = 4 / np.sqrt(sample_count)
    assert abs(tevol.score(paths, potential, shuffles=100).z.mean()) < tolerance

    # Negative control: shuffles that reuse the contacts of the native sequence fail the same test.
    energy_functions = [
        EnergyFunction(potential, ProteinView(read_structure_file(path).protein)) for path in paths
    ]
    biased_z_scores = [
        compute_z_score(function.native_energy, function.compute_shuffle_energies(100, seed=0))
        for function in energy_functions
    ]
    assert abs(np.mean(biased_z_scores)) > tolerance


@pytest.mark.parametrize(
    ("atoms", "schemes", "cause"), [("heavy", (), "heavy atoms"), ("CA", ("surface",), "surface")]
)
def test_score_returns_nan_z_for_side_chain_potentials(peptide_files, atoms, schemes, cause):
    potential = create_random_potential(atoms, schemes, has_fields=False)
    message_pattern = f"random: z and best_shuffled are NaN.*{cause}.* measured on side chains"
    with pytest.warns(UserWarning, match=message_pattern):
        scores = tevol.score(peptide_files / "p20.pdb", [potential, "MJ96"], shuffles=10)
    assert scores.energy.notna().all()
    assert scores.z.isna().tolist() == [True, False]
    assert scores.best_shuffled.isna().tolist() == [True, False]


@pytest.mark.parametrize(
    ("atoms", "classes"), [("heavy", "none"), ("CB", "none"), ("CA", "surface")]
)
def test_threading_estimator_rejects_side_chain_features(atoms, classes):
    with pytest.raises(tevol.InputError, match=f"atoms='{atoms}' with classes='{classes}'"):
        tevol.derive("unread.zarr", estimator="threading", atoms=atoms, classes=classes)


@pytest.mark.very_slow
def test_choose_returns_nan_z_for_side_chain_candidates(peptide_corpus, client):
    options = {"classes": "none", "estimators": "quasichemical", "terms": "contacts", "folds": 2}
    with pytest.warns(UserWarning, match="Candidates whose z are NaN: 2"):
        choice = tevol.choose(
            peptide_corpus, rules=["heavy", "CA"], **options, client=client, progress=False
        )
    candidates = choice.candidates
    for column in candidates.filter(like="z_"):
        assert candidates[column].isna().tolist() == (candidates.atoms == "heavy").tolist()
