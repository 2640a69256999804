"""Tests of homologue detection, and of its use in standard errors and cross-validation."""

from dataclasses import replace

import numpy as np
import pytest

import tevol
from tevol.estimators.corpus_data import StructureData
from tevol.estimators.corpus_fit import fit_structures
from tevol.estimators.registry import ESTIMATORS
from tevol.potentials import cross_validation, derivation
from tevol.potentials.corpus import iter_proteins
from tevol.potentials.homology import (
    compute_family_labels,
    get_main_chain_sequences,
    split_folds_by_family,
)
from tevol.potentials.terms.gapless_threading import iter_gapless_threadings
from tevol.potentials.terms.view import ProteinView
from tevol.structures.alignment import compute_e_value, compute_local_alignment_score
from tevol.structures.contacts import ContactRule
from tevol.structures.environment import ResidueClassifier, compute_environment

# The amino acid composition of Robinson and Robinson, per 1,000 residues. BLAST's parameters K and
# lambda are valid for this composition.
BACKGROUND_COUNTS = np.array(
    [78, 19, 54, 63, 39, 74, 22, 51, 57, 90, 22, 45, 52, 43, 51, 71, 58, 64, 13, 32]
)


def sample_sequence(rng, length):
    frequencies = BACKGROUND_COUNTS / BACKGROUND_COUNTS.sum()
    return "".join(rng.choice(list("ACDEFGHIKLMNPQRSTVWY"), length, p=frequencies))


def mutate_sequence(rng, sequence, probability):
    """Resample each residue of `sequence` from the background with `probability`."""
    replacements = sample_sequence(rng, len(sequence))
    return "".join(
        replacement if rng.rand() < probability else original
        for original, replacement in zip(sequence, replacements, strict=True)
    )


@pytest.mark.slow
def test_e_value_predicts_hit_count_of_random_sequences():
    rng = np.random.RandomState(0)
    length = 80
    database_size = 100
    hit_count = 0
    expected_count = 0
    uncorrected_count = 0  # the E-value without the finite-length correction
    for _ in range(60):
        query = sample_sequence(rng, length)
        scores = [
            compute_local_alignment_score(query, sample_sequence(rng, length))
            for _ in range(database_size)
        ]
        hit_count += sum(score >= 34 for score in scores)
        expected_count += compute_e_value(34, length, database_size * length, database_size)
        uncorrected_count += 0.041 * length * database_size * length * np.exp(-0.267 * 34)
    assert abs(hit_count - expected_count) < 4 * np.sqrt(expected_count)
    assert abs(hit_count - uncorrected_count) > 4 * np.sqrt(uncorrected_count)


def test_family_labels_link_mutants_fragments_and_complexes_but_not_shared_tags():
    rng = np.random.RandomState(0)
    his_tag = "MGSSHHHHHHSSGLVPRGSH"
    chain_a, chain_b, chain_c, chain_d = (sample_sequence(rng, 150) for _ in range(4))
    sequences_by_structure = [
        [his_tag + chain_a],
        [his_tag + chain_b],
        [mutate_sequence(rng, chain_a, 0.3)],
        [chain_b[40:110]],
        [chain_c],
        [chain_d, chain_c],
        [chain_d],
        ["GG"],
        ["GG"],
    ]
    assert compute_family_labels(sequences_by_structure).tolist() == [0, 1, 0, 1, 2, 2, 2, 3, 3]


@pytest.fixture(scope="module")
def proteins(peptide_corpus):
    return list(iter_proteins(tevol.open_corpus(peptide_corpus)))


def add_point_mutants(proteins, mutants_per_protein):
    """Return `proteins`, followed by `mutants_per_protein` random point mutants of each."""
    rng = np.random.RandomState(0)
    mutants = []
    for protein in proteins * mutants_per_protein:
        residue_codes = protein.letters.copy()
        residue_codes[rng.randint(len(residue_codes))] = rng.randint(20)
        mutants.append(replace(protein, letters=residue_codes))
    return proteins + mutants


def test_homology_sequences_exclude_short_chains(proteins):
    protein = proteins[-1]
    chain_by_site = np.where(np.arange(len(protein)) < 20, "P", "A")
    sequences = get_main_chain_sequences(replace(protein, chain=chain_by_site))
    assert sequences == [protein.sequence[20:]]


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ["quasichemical", "pseudolikelihood"])
def test_adding_homologues_to_corpus_does_not_reduce_derived_stderr(
    peptide_corpus, proteins, monkeypatch, estimator
):
    """Treating three variants of each protein as independent would scale the stderr by 0.58."""
    options = {"estimator": estimator, "cutoff": 10}
    baseline = tevol.derive(peptide_corpus, **options)
    monkeypatch.setattr(derivation, "iter_proteins", lambda _: add_point_mutants(proteins, 2))
    redundant = tevol.derive(peptide_corpus, **options)
    assert "families" not in baseline.about
    assert redundant.about["structures"] == "180"
    assert redundant.about["families"] == "60"
    assert np.median(redundant.stderr / baseline.stderr) == pytest.approx(1, abs=0.15)


@pytest.mark.slow
def test_duplicate_structures_do_not_reduce_threading_stderr(proteins):
    """The duplicates share their threadings, because new threadings would reduce the true error."""
    natives = [compute_environment(protein, ContactRule(), ()) for protein in proteins]
    threadings_by_native = [
        [view.get_environment(ContactRule(), ()) for view in threaded_views]
        for threaded_views in iter_gapless_threadings([*map(ProteinView, proteins)])
    ]

    def compute_stderr(copy_count):
        data = StructureData(
            natives * copy_count,
            class_count=1,
            needs_stderr=True,
            iter_threadings=(threadings_by_native * copy_count).__iter__,
            explicit_family_labels=np.tile(range(60), copy_count),
        )
        return fit_structures(data, ESTIMATORS["threading"]).stderr

    assert np.median(compute_stderr(3) / compute_stderr(1)) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("atoms", ["CA", "built-CB", "heavy"])
@pytest.mark.parametrize("scheme", ["secondary", "torsion", "degree", "burial"])
def test_classifier_contacts_and_classes_of_span_match_extracted_segment(proteins, atoms, scheme):
    protein = max(proteins, key=len)
    rule = ContactRule.of(atoms)
    classifier = ResidueClassifier(protein, rule)
    for span in (slice(0, 25), slice(7, 31), slice(11, len(protein))):
        segment = replace(
            protein.select_residues(np.arange(len(protein))[span]),
            secondary=protein.secondary[span],
        )
        expected = compute_environment(segment, rule, (scheme,))
        np.testing.assert_array_equal(classifier.select_contacts(span), expected.contacts)
        np.testing.assert_array_equal(
            classifier.classify_segment((scheme,), span), expected.classes
        )


def test_bootstrap_samples_complete_families_uniformly():
    # Family 0 has 91 structures, and each of the other nine families has one.
    family_labels = np.r_[np.zeros(90, int), np.arange(10)]
    data = StructureData([None] * 100, 1, needs_stderr=True, explicit_family_labels=family_labels)
    weights = np.array(list(data.iter_bootstrap_weights()))
    assert (weights[:, :90] == weights[:, [90]]).all()
    assert (weights[:, 90:].sum(axis=1) == 10).all()
    assert weights[:, 90:].mean(axis=0) == pytest.approx(1, abs=4 * np.sqrt(0.9 / len(weights)))


def test_derive_warns_for_composition_estimator_and_for_too_few_families(
    peptide_corpus, proteins, monkeypatch
):
    with pytest.warns(UserWarning, match="composition departs from the lattice paper"):
        tevol.derive(peptide_corpus, estimator="composition", cutoff=20)
    monkeypatch.setattr(derivation, "iter_proteins", lambda _: add_point_mutants(proteins[:4], 5))
    with pytest.warns(UserWarning, match="no error bars.*the corpus has 4"):
        assert tevol.derive(peptide_corpus).stderr is None


def test_cross_validation_holds_out_homologues_together(proteins, monkeypatch):
    """Shuffled sequences have no signal, so z can rise only if a homologue leaks into training."""
    rng = np.random.RandomState(0)
    shuffled_proteins = [
        replace(protein, letters=rng.permutation(protein.letters)) for protein in proteins[:20]
    ]
    monkeypatch.setattr(cross_validation, "iter_gapless_threadings", lambda fold: [[]] * len(fold))

    def cross_validate(corpus_proteins):
        monkeypatch.setattr(cross_validation, "iter_proteins", lambda _: corpus_proteins)
        family_labels = compute_family_labels(list(map(get_main_chain_sequences, corpus_proteins)))
        folds = split_folds_by_family(family_labels, 2)
        estimators = [ESTIMATORS["quasichemical"]]
        task = cross_validation.CrossValidationTask(None, ContactRule(), [()], estimators, folds)
        [(_, z_scores)] = cross_validation.score_contact_candidates(task)
        return cross_validation._summarize_z_scores(z_scores, family_labels[np.concatenate(folds)])

    baseline = cross_validate(shuffled_proteins)
    redundant = cross_validate(shuffled_proteins * 4)
    baseline_stderr = baseline["z_shuffles_stderr"]
    assert redundant["z_shuffles"] == pytest.approx(baseline["z_shuffles"], abs=baseline_stderr)
    assert redundant["z_shuffles_stderr"] == pytest.approx(baseline_stderr, rel=0.2)
