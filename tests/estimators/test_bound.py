"""Test the Cramér-Rao bound against the exact Fisher information."""

import itertools
import tracemalloc
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
from helpers.exact_reference import compute_expected_counts
from hypothesis import given, settings
from hypothesis import strategies as st

import tevol
from tevol.alphabet import DISTINCT_PAIRS, PAIR_COUNT, PAIR_INDEX
from tevol.estimators import information, rare_pairs
from tevol.estimators.bound import REFERENCE_N_SEQ, compute_cell_bounds
from tevol.estimators.covariance import select_prior_precision
from tevol.estimators.data import Alignment, ContactData
from tevol.model.contact_graph import ContactGraph

# The bound's relative sampling error has a standard deviation of about 1% in these cold cells.
TOLERANCE = 0.03


def create_graph(contacts, length=None):
    return ContactGraph(length or int(np.max(contacts)) + 1, np.array(contacts, np.uint32))


def create_theta(standard_deviation, seed=0):
    return np.random.default_rng(seed).normal(0, standard_deviation, PAIR_COUNT)


def compute_exact_moments(theta, contacts):
    """Return the mean and covariance of the counts, the latter as -d(mean)/dθ."""

    def compute_mean(parameters):
        return compute_expected_counts(parameters[PAIR_INDEX], 1, contacts)[DISTINCT_PAIRS]

    mean = compute_mean(theta)
    covariance = np.array([mean - compute_mean(theta + step) for step in 1e-6 * np.eye(PAIR_COUNT)])
    return mean, (covariance + covariance.T) / 2e-6


def enumerate_moments(theta, graph, sequences):
    """Return the mean and covariance of the counts over the Boltzmann ensemble of `sequences`."""
    counts = np.zeros((len(sequences), PAIR_COUNT))
    for i, j in graph.contacts:
        counts[np.arange(len(counts)), PAIR_INDEX[sequences[:, i], sequences[:, j]]] += 1
    energies = counts @ theta
    probabilities = np.exp(energies.min() - energies)
    probabilities /= probabilities.sum()
    mean = probabilities @ counts
    counts -= mean
    return mean, (counts.T * probabilities) @ counts


@cache
def enumerate_free_sequences(length):
    return np.array(list(itertools.product(range(20), repeat=length)))


def compute_exact_bound(covariance, N_seq, pair_mask, prior_precision=None):
    if prior_precision is None:
        prior_precision = select_prior_precision([])
    inverse = np.linalg.inv(N_seq * covariance + prior_precision)[np.ix_(pair_mask, pair_mask)]
    return np.sqrt(inverse.diagonal().mean() - inverse.mean())


def compute_bounds(alignments, theta, N_seq, pair_masks, attractive=False):
    data = ContactData(np.zeros((20, 20)), np.nan, alignment_loader=lambda: alignments)
    return compute_cell_bounds(data, theta, np.array(N_seq), pair_masks, attractive=attractive)[:3]


def compute_bound_ratios(alignments, theta, mean, covariance, N_seq=(100, 10**4, 10**6)):
    """Return computed / exact bounds, over the pairs that each `N_seq` has a chance to contain."""
    pair_masks = np.outer(N_seq, mean) > 0.1
    prior_precision = select_prior_precision(alignments, theta)
    return compute_bounds(alignments, theta, N_seq, pair_masks)[0] / [
        compute_exact_bound(covariance, sequence_count, pair_mask, prior_precision)
        for sequence_count, pair_mask in zip(N_seq, pair_masks, strict=True)
    ]


@pytest.mark.very_slow
def test_bound_of_a_cold_cell_is_exact_for_any_selection_of_N_seq():
    cell = tevol.sample("MJ2", length=27, T_evol=20, N_seq=[1000, 10_000, 100_000])
    theta = cell.epsilon_true.values[DISTINCT_PAIRS] / 20
    _, covariance = compute_exact_moments(theta, cell.contacts.values)
    for selected_N_seq in ([1000], [1000, 10_000], [1000, 100_000]):
        selection = cell.sel(N_seq=selected_N_seq).isel(sequence=slice(selected_N_seq[-1]))
        expected = [
            20 * compute_exact_bound(covariance, N_seq, counts[DISTINCT_PAIRS] > 0)
            for N_seq, counts in zip(selected_N_seq, selection.counts.values, strict=True)
        ]
        np.testing.assert_allclose(tevol.bound(selection).bound, expected, rtol=TOLERANCE)


@pytest.mark.slow
@settings(max_examples=5, deadline=None, derandomize=True)
@given(
    st.sampled_from([[(0, 1)], [(0, 1), (1, 2)], [(0, 1), (1, 2), (0, 2)]]),
    st.floats(0.5, 1.5),
    st.integers(0, 1000),
)
def test_bound_matches_enumeration_at_a_free_composition(contacts, standard_deviation, seed):
    theta = create_theta(standard_deviation, seed)
    graph = create_graph(contacts, 3)
    moments = enumerate_moments(theta, graph, enumerate_free_sequences(3))
    ratios = compute_bound_ratios([Alignment(graph, None, 1, None)], theta, *moments)
    np.testing.assert_allclose(ratios, 1, atol=TOLERANCE)


def test_bound_is_wrong_without_the_mutants(monkeypatch):
    monkeypatch.setattr(rare_pairs, "RARE_PAIR_COUNT", 0)
    theta = create_theta(2.5)
    graph = create_graph([(0, 1), (1, 2)])
    mean, covariance = enumerate_moments(theta, graph, enumerate_free_sequences(3))
    # Two alignments bypass the cache of single cells.
    alignments = 2 * [Alignment(graph, None, 1, None)]
    assert compute_bound_ratios(alignments, theta, 2 * mean, 2 * covariance)[-1] > 2


@pytest.mark.slow
@pytest.mark.parametrize("standard_deviation", [0.5, 2])
def test_bound_matches_enumeration_at_a_fixed_composition(standard_deviation):
    residue_codes = [0, 0, 1, 2, 3, 4, 5, 6]
    graph = create_graph([(0, 1), (1, 2), (2, 3), (0, 3), (3, 4), (4, 5), (2, 5), (5, 6)], 8)
    theta = create_theta(standard_deviation)
    sequences = np.array(sorted(set(itertools.permutations(residue_codes))))
    alignment = Alignment(graph, np.bincount(residue_codes, minlength=20), 1, None)
    ratios = compute_bound_ratios([alignment], theta, *enumerate_moments(theta, graph, sequences))
    np.testing.assert_allclose(ratios, 1, atol=TOLERANCE)


def test_single_sequence_bound_covers_the_pairs_expected_at_the_reference_N_seq():
    # No expected count is near 1, where the sampling error would decide.
    theta = np.where(np.arange(PAIR_COUNT) % 7 == 0, 12, create_theta(0.5))
    graph = create_graph([(0, 1), (1, 2)])
    mean, covariance = enumerate_moments(theta, graph, enumerate_free_sequences(3))
    for attractive in (False, True):
        expected_mask = (REFERENCE_N_SEQ * mean >= 1) & ((theta < 0) | (not attractive))
        _, bound, pair_count = compute_bounds(
            [Alignment(graph, None, 1, None)], theta, [], [], attractive
        )
        assert pair_count == expected_mask.sum() <= 180
        expected = compute_exact_bound(covariance, REFERENCE_N_SEQ, expected_mask)
        assert bound == pytest.approx(expected * REFERENCE_N_SEQ**0.5, rel=TOLERANCE)


def test_bound_of_a_cell_is_identical_with_and_without_the_cache():
    alignments = [Alignment(create_graph([(0, 1), (1, 2)]), None, 10, None)]
    arguments = alignments, create_theta(1), [10], np.ones((1, PAIR_COUNT), bool)
    information._estimate_for_cell.cache_clear()
    np.testing.assert_equal(compute_bounds(*arguments), compute_bounds(*arguments))
    assert information._estimate_for_cell.cache_info().hits == 1


def test_bound_of_a_frozen_cell_is_that_of_the_prior():
    graph = create_graph([(i, (i + 1) % 40) for i in range(40)])
    theta = np.where(np.arange(PAIR_COUNT) == 0, -2000.0, 0)
    alignments = 3 * [Alignment(graph, None, 1, None)]
    bounds, _, pair_count = compute_bounds(alignments, theta, [10**8], np.ones((1, 210), bool))
    assert bounds[0] == pytest.approx(compute_exact_bound(0, 1, np.ones(210, bool)), rel=0.01)
    assert pair_count == 1


def create_pool(fold_count):
    """Return alignments on `fold_count` distinct graphs of 3 shapes, at 2 temperatures."""
    shapes = [[(0, 1)], [(0, 1), (1, 2)], [(0, 1), (1, 2), (0, 2)]]
    site_triples = itertools.permutations(range(16), 3)
    return [
        Alignment(
            create_graph(np.array(sites)[shapes[index % 3]], 16 + index % 2),
            None,
            1,
            None,
            beta_ratio=[0.7, 1.5][index // 6 % 2],
        )
        for index, sites in zip(range(fold_count), site_triples, strict=False)
    ], shapes


@pytest.mark.slow
@pytest.mark.parametrize("fold_count", [12, 600])
def test_bound_of_a_pool_matches_the_sum_of_exact_informations(fold_count):
    theta = create_theta(1.5)
    alignments, shapes = create_pool(fold_count)
    mean = covariance = 0
    for contacts, beta_ratio in itertools.product(shapes, [0.7, 1.5]):
        moments = enumerate_moments(
            beta_ratio * theta, create_graph(contacts, 3), enumerate_free_sequences(3)
        )
        mean += fold_count / 6 * moments[0]
        covariance += fold_count / 6 * beta_ratio**2 * moments[1]
    ratios = compute_bound_ratios(alignments, theta, mean, covariance, [1, 100, 10_000])
    np.testing.assert_allclose(ratios, 1, atol=TOLERANCE)


@pytest.mark.slow
def test_memory_of_a_pooled_bound_does_not_grow_with_its_folds(monkeypatch):
    monkeypatch.setattr(information, "MAX_MEMBER_COUNT", 16)
    peak_bytes = []
    for fold_count in (12, 120, 1200):  # the first call loads the kernels
        alignments, _ = create_pool(fold_count)
        tracemalloc.start()
        compute_bounds(alignments, create_theta(1), [1], np.ones((1, PAIR_COUNT), bool))
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    # This is less than one array of pair counts per fold.
    assert peak_bytes[2] - peak_bytes[1] < 1000 * (1200 - 120)


def test_bound_does_not_depend_on_the_order_of_a_users_sequences():
    cell = tevol.sample("MJ2", length=27, T_evol=50, N_seq=10_000)
    sorted_sequences = cell.sequences.values[cell.energy.values.argsort()]
    user_cell = tevol.from_sequences(sorted_sequences, 0, matrix="MJ2", T_evol=50)
    expected = tevol.bound(cell).bound.item()
    assert tevol.bound(user_cell).bound.item() == pytest.approx(expected, rel=TOLERANCE)


@pytest.mark.slow
def test_bound_is_nan_if_its_own_sampler_does_not_converge(monkeypatch, tmp_path):
    cell = tevol.sample("MJ2", length=8, T_evol=77, N_seq=100)
    create_sampler = information.create_sampler

    def create_unconverged_sampler(model_cell):
        sample_sequences = create_sampler(model_cell).sample_sequences
        return SimpleNamespace(sample_sequences=sample_sequences, is_converged=False)

    monkeypatch.setattr(information, "create_sampler", create_unconverged_sampler)
    assert tevol.bound(cell, save=tmp_path, allow_unequilibrated=True).bound.notnull().all()
    assert tevol.bound(cell, save=tmp_path).bound.isnull().all()
    information._estimate_for_cell.cache_clear()
