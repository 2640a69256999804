"""Test that the shortcuts of `tevol.model.screening` agree with threading on every competitor."""

import dataclasses
import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tevol
from tevol.foldability.refolding import _HELD_OUT_INDICES, _sample_foldable_sequences
from tevol.model.cell import Cell
from tevol.model.compact import build_compact_walk, create_compact_conformation
from tevol.model.competitors import Competitors, create_competitors
from tevol.model.contact_graph import ContactGraph
from tevol.model.ensembles import create_ensemble
from tevol.model.matrices import load_matrix
from tevol.model.screening import compute_foldable_mask, compute_summary_scores
from tevol.model.threading import compute_fold_scores
from tevol.sampling.factory import create_sampler

NATIVES = {
    "enumerated": (create_compact_conformation(18, 1).coordinates, None),
    "planar": (build_compact_walk(16, planar=True), None),
    "sample that has the native": (create_compact_conformation(12, 0).coordinates, 1000),
    "sample": (create_compact_conformation(20, 0).coordinates, 300),
    "not compact": (np.array([(x if y else 4 - x, y, 0) for y in (0, 1) for x in range(5)]), None),
}


def create_cell(length, T_evol, residue_counts=np.nan):
    graph = ContactGraph.from_padded(
        length, create_compact_conformation(length, 1).contacts.astype(np.int32)
    )
    ensemble = create_ensemble(np.full(20, residue_counts))
    return Cell(np.array(load_matrix("MJ")), T_evol, graph, ensemble, 0, 0)


def design_sequences(epsilon, competitors, amino_acid_count, rng):
    """Return 150 sequences, of which many fold, from a greedy search for a high z."""
    sequences = rng.integers(amino_acid_count, size=(150, competitors.length), dtype=np.uint8)
    z = np.full(len(sequences), -np.inf)
    for step in range(50):
        mutants = sequences.copy()
        mutants[:, step % competitors.length] = rng.integers(amino_acid_count, size=len(mutants))
        mutant_z = compute_fold_scores(mutants, epsilon, competitors).z
        is_improved = mutant_z > z
        sequences[is_improved] = mutants[is_improved]
        z[is_improved] = mutant_z[is_improved]
    return sequences


@functools.cache
def create_test_case(native_name, matrix_type):
    """Return sequences, a matrix and competitors. An integer matrix makes ties common."""
    rng = np.random.default_rng(0)
    competitors = create_competitors(*NATIVES[native_name])
    epsilon = (
        rng.integers(-2, 3, (20, 20)) / 10
        if matrix_type == "integer"
        else rng.normal(size=(20, 20))
    )
    epsilon = epsilon + epsilon.T + (1e4 if matrix_type == "offset" else 0)
    amino_acid_count = 6 if matrix_type == "integer" else 20
    sequences = design_sequences(epsilon, competitors, amino_acid_count, rng)
    sequences[-1] = 3  # all compact folds of a homopolymer tie
    return sequences, epsilon, competitors


@pytest.mark.parametrize("native_name", NATIVES)
@settings(max_examples=12)
@given(st.sampled_from(["normal", "integer", "offset"]), st.integers(0, 100))
def test_foldable_mask_matches_threading_for_each_matrix(native_name, matrix_type, seed):
    """The small perturbations break ties by less than the resolution of 16-bit energies."""
    sequences, epsilon, competitors = create_test_case(native_name, matrix_type)
    noise = np.random.default_rng(seed).normal(size=(20, 20))
    matrices = np.array([epsilon + sd * (noise + noise.T) for sd in (0, 1e-8, 1e-5, 1e-3, 0.3)])
    expected = [compute_fold_scores(sequences, matrix, competitors).folds for matrix in matrices]
    np.testing.assert_array_equal(compute_foldable_mask(sequences, matrices, competitors), expected)


@pytest.mark.parametrize("native_name", NATIVES)
@pytest.mark.parametrize("matrix_type", ["normal", "integer"])
def test_summary_scores_match_threading(native_name, matrix_type):
    """At the lower values of T_fold, the weights of some or all sequences exceed float32."""
    sequences, epsilon, competitors = create_test_case(native_name, matrix_type)
    for T_fold in np.array([0.01, 0.3, 1, 1e6, np.inf]) * epsilon.std():
        expected = compute_fold_scores(sequences, epsilon, competitors, T_fold)
        scores = compute_summary_scores(sequences, epsilon, competitors, T_fold)
        assert 0 < expected.folds.mean() < 1
        np.testing.assert_array_equal(scores.folds, expected.folds)
        np.testing.assert_array_equal(scores.energy, expected.energy)
        np.testing.assert_allclose(scores.z, expected.z, atol=1e-4)
        np.testing.assert_allclose(scores.P_nat, expected.P_nat, rtol=1e-4)


def test_summary_scores_are_nan_for_a_sequence_with_a_gap():
    sequences, epsilon, competitors = create_test_case("enumerated", "normal")
    sequences = sequences[:2].copy()
    sequences[0, 5] = 20
    scores = compute_summary_scores(sequences, epsilon, competitors, 1.0)
    assert np.isnan(scores.folds).tolist() == np.isnan(scores.z).tolist() == [True, False]


def test_foldable_mask_applies_the_z_threshold_exactly(monkeypatch):
    sequences, epsilon, competitors = create_test_case("sample", "normal")
    scores = compute_fold_scores(sequences, epsilon, competitors)
    for threshold in scores.z[scores.rank == 1][:8]:
        monkeypatch.setattr(Competitors, "min_z_score", threshold)
        [is_foldable] = compute_foldable_mask(sequences, epsilon[None], competitors)
        np.testing.assert_array_equal(is_foldable, (scores.rank == 1) & (scores.z > threshold))


def test_selected_folds_do_not_use_the_moments_of_all_folds():
    sequences, epsilon, competitors = create_test_case("enumerated", "normal")
    subset = dataclasses.replace(competitors.select_folds(np.arange(50)), is_user_defined=True)
    np.testing.assert_allclose(
        compute_summary_scores(sequences, epsilon, subset, np.inf).z,
        compute_fold_scores(sequences, epsilon, subset).z,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("length", "T_evol", "residue_counts", "max_count"),
    [(18, 30.0, np.nan, 100), (18, 100.0, np.nan, 1000), (20, 50.0, 1.0, 150)],
)
def test_refolding_tests_the_first_foldable_held_out_sequences(
    length, T_evol, residue_counts, max_count
):
    """Drawing the candidates on demand gives the same sequences as drawing all of them."""
    cell = create_cell(length, T_evol, residue_counts)
    competitors = create_competitors(create_compact_conformation(length, 1).coordinates, 500)
    candidates = create_sampler(cell).sample_sequences(cell, _HELD_OUT_INDICES)
    expected = candidates[compute_fold_scores(candidates, cell.epsilon, competitors).folds == 1]
    assert len(expected) > 10
    np.testing.assert_array_equal(
        _sample_foldable_sequences(cell, competitors, max_count), expected[:max_count]
    )


@pytest.mark.slow
def test_foldable_mask_of_a_long_chain_matches_threading():
    cell = tevol.sample("gaussian:1", length=80, T_evol=28, N_seq=300)
    sequences, epsilon = cell.sequences.values, cell.epsilon_true.values
    competitors = create_competitors(cell.xyz.values.astype(int), 300)
    expected = compute_fold_scores(sequences, epsilon, competitors).folds
    assert 0 < expected.mean() < 1
    [is_foldable] = compute_foldable_mask(sequences, epsilon[None], competitors)
    np.testing.assert_array_equal(is_foldable, expected)
