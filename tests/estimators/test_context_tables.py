"""Test the pseudolikelihood fit from context tables, and its subsampled standard errors."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from helpers.support import create_cell, force_mcmc_sampler
from hypothesis import given
from hypothesis import strategies as st

import tevol
from tevol.alphabet import DISTINCT_PAIRS, PAIR_INDEX
from tevol.estimators import pseudolikelihood, subsampling
from tevol.estimators.cholesky import create_symmetric_solver, invert_symmetric
from tevol.estimators.contexts import can_tabulate, tabulate_alignments
from tevol.estimators.data import (
    Alignment,
    ContactData,
    CountedPrefix,
    SequenceBatch,
)
from tevol.estimators.pseudolikelihood import _StreamFitter, _TableFitter, fit_pseudolikelihood
from tevol.model.contact_graph import ContactGraph
from tevol.sampling.groups import compute_group_labels
from tevol.sampling.stream import sample_ensemble


def create_alignment(graph, sequences, *, weights=None, groupings=None, **options):
    """Create an alignment whose reader yields a prefix of `sequences`, as that of a cell does."""
    weights = np.ones(len(sequences)) if weights is None else weights
    groupings = groupings or (compute_group_labels(np.arange(len(sequences))),)
    batch = SequenceBatch(sequences, graph.contacts, weights, groupings)
    options.setdefault("is_stream_prefix", True)
    return Alignment(
        graph, None, weights.sum(), lambda limit: iter([batch.select_rows(slice(limit))]), **options
    )


def create_data(*alignments, prefix=None):
    """Create an estimator's input from a pool of `alignments`."""
    counts = sum(alignment.count_pairs() for alignment in alignments)[PAIR_INDEX]
    return ContactData(counts, np.nan, alignment_loader=lambda: list(alignments), prefix=prefix)


def create_star_graph(degree):
    """Create a graph in which site 0 has `degree` contacts, and the last site has none."""
    return ContactGraph(degree + 2, np.uint32([(0, site + 1) for site in range(degree)]))


def sample_cell(matrix, T_evol, N_seq, length=27):
    """Return the contact graph of a cell, and its first `N_seq` sequences."""
    cell = create_cell(matrix, T_evol, length=length)
    return cell.graph, sample_ensemble(cell, [N_seq])["sequences"]


def fit_with_sample_size(data, monkeypatch):
    """Return the fit to `data`, and the size of the subsample that gave its standard errors."""
    sample_sizes = []

    def record_sample_size(*arguments):
        sample_sizes.append(subsampling.choose_sample_size(*arguments))
        return sample_sizes[-1]

    monkeypatch.setattr(pseudolikelihood, "choose_sample_size", record_sample_size)
    return fit_pseudolikelihood(data), sample_sizes[0]


@given(
    contacts=st.sets(
        st.tuples(st.integers(0, 5), st.integers(0, 5)).filter(lambda pair: pair[0] < pair[1]),
        min_size=1,
    ),
    sequence_count=st.integers(1, 300),
    codes=st.lists(st.sampled_from([*range(22), 255]), min_size=1, max_size=30),
    seed=st.integers(0, 100),
)
def test_table_matches_direct_count_of_gap_free_contexts(contacts, sequence_count, codes, seed):
    rng = np.random.default_rng(seed)
    graph = ContactGraph(7, np.uint32(sorted(contacts)))
    sequences = rng.choice(np.uint8(codes), (sequence_count, 7))
    weights = rng.integers(1, 9, sequence_count) / 8  # their sums are exact
    expected_counts = Counter()
    for sequence, weight in zip(sequences.tolist(), weights, strict=True):
        for site, neighbors in enumerate(graph.neighbors):
            neighbor_codes = sorted(sequence[neighbor] for neighbor in neighbors)
            if neighbors and max(*neighbor_codes, sequence[site]) < 20:
                expected_counts[*neighbor_codes, sequence[site]] += weight

    (table,) = tabulate_alignments(create_data(create_alignment(graph, sequences, weights=weights)))
    actual_counts = {
        (*np.arange(20).repeat(table.contexts[row]).tolist(), code): table.observed_counts[
            row, code
        ]
        for row, code in np.argwhere(table.observed_counts).tolist()
    }
    assert actual_counts == expected_counts


def test_table_derivatives_match_streamed_gradient_in_pool_with_gaps_and_weights():
    rng = np.random.default_rng(0)
    graphs = [create_star_graph(5), create_star_graph(2), create_cell("MJ", 50, length=27).graph]
    alignments = [
        create_alignment(
            graph,
            rng.integers(22, size=(200, graph.length), dtype=np.uint8),
            weights=rng.random(200),
            beta_ratio=beta_ratio,
        )
        for graph, beta_ratio in zip(graphs, [1.5, 0.7, 1.5], strict=True)
    ]
    theta, direction = rng.normal(size=(2, 210))

    def compute_streamed_gradient(theta):
        return _StreamFitter(alignments).compute_derivatives(theta)[0]

    gradient, hessian = _TableFitter(create_data(*alignments)).compute_derivatives(theta)
    np.testing.assert_allclose(gradient, compute_streamed_gradient(theta), atol=1e-10)
    step = 1e-5 * direction
    difference = compute_streamed_gradient(theta + step) - compute_streamed_gradient(theta - step)
    np.testing.assert_allclose(hessian @ direction, difference / 2e-5, atol=1e-6)


@pytest.mark.parametrize(("T_evol", "N_seq"), [(50, 100), (12, 2000)])
def test_table_fit_matches_streamed_fit(T_evol, N_seq, monkeypatch):
    data = create_data(create_alignment(*sample_cell("gaussian:3", T_evol, N_seq)))
    table_fit = fit_pseudolikelihood(data)
    monkeypatch.setattr(pseudolikelihood, "can_tabulate", lambda _: False)
    streamed_fit = fit_pseudolikelihood(data)
    assert table_fit.converged
    assert 0 < (abs(table_fit.epsilon - streamed_fit.epsilon) / table_fit.stderr).max() < 0.05
    # The streamed fit's sampled Hessian has a noise of 4% in each stderr.
    log_ratios = np.log(table_fit.stderr / streamed_fit.stderr)
    assert np.sqrt(np.mean(log_ratios**2)) < 0.06


def test_table_is_not_used_for_fixed_composition_high_degree_or_many_temperatures():
    def create_star_alignment(degree):
        return create_alignment(create_star_graph(degree), np.zeros((1, degree + 2), np.uint8))

    alignment = create_star_alignment(5)
    assert can_tabulate([alignment] * 100)
    assert not can_tabulate([alignment, create_star_alignment(6)])
    assert not can_tabulate([alignment, replace(alignment, composition=np.ones(20, int))])
    assert not can_tabulate([replace(alignment, beta_ratio=1 + k) for k in range(100)])


def test_fit_from_counted_prefix_is_identical_and_counts_only_later_sequences():
    graph, sequences = sample_cell("MJ2", 50, 1000)
    prefix_data = create_data(create_alignment(graph, sequences[:300]))
    fit_pseudolikelihood(prefix_data)

    def fit_with_remainder(remainder):
        prefix = CountedPrefix(prefix_data.statistics, lambda: [create_alignment(graph, remainder)])
        return fit_pseudolikelihood(create_data(create_alignment(graph, sequences), prefix=prefix))

    expected = fit_pseudolikelihood(create_data(create_alignment(graph, sequences)))
    actual = fit_with_remainder(sequences[300:])
    np.testing.assert_array_equal(actual.epsilon, expected.epsilon)
    np.testing.assert_array_equal(actual.stderr, expected.stderr)
    assert not np.allclose(fit_with_remainder(sequences[301:]).epsilon, expected.epsilon)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("matrix", "T_evol", "repeat_count", "is_subsampled"),
    [("MJ2", 20, 1, True), ("gaussian:1", 80, 4, True), ("MJ", 15, 1, False)],
    ids=["rare pairs", "autocorrelated", "rare amino acids"],
)
def test_stderr_from_subsample_matches_stderr_from_all_sequences(
    matrix, T_evol, repeat_count, is_subsampled, monkeypatch
):
    graph, sequences = sample_cell(matrix, T_evol, 102_400 // repeat_count)
    # Each of the 64 interleaved chains repeats every draw.
    sequences = sequences.reshape(-1, 64, 27).repeat(repeat_count, axis=0).reshape(-1, 27)
    data = create_data(create_alignment(graph, sequences))
    fit, sample_size = fit_with_sample_size(data, monkeypatch)
    assert (sample_size is not None) == is_subsampled
    monkeypatch.setattr(pseudolikelihood, "choose_sample_size", lambda *_: None)
    log_ratios = np.log(fit.stderr / fit_pseudolikelihood(data).stderr)[data.counts > 0]
    noise = 1 / np.sqrt(2 * 30_720 / 40)  # of a standard deviation over the subsample's groups
    assert np.sqrt(np.mean(log_ratios**2)) < 1.5 * noise
    assert np.abs(log_ratios).max() < 5 * noise


@pytest.mark.slow
def test_only_unrelated_sequences_in_the_order_drawn_are_subsampled(monkeypatch):
    graph, sequences = sample_cell("MJ2", 80, 40_000)

    def get_sample_size(*alignments):
        return fit_with_sample_size(create_data(*alignments), monkeypatch)[1]

    stream = create_alignment(graph, sequences)
    assert get_sample_size(stream) == 30_720
    assert get_sample_size(stream, stream, stream) == 10_240
    assert get_sample_size(stream, create_alignment(graph, sequences[:100])) is None
    assert get_sample_size(replace(stream, family_count=1000)) is None
    assert get_sample_size(replace(stream, is_stream_prefix=False)) is None


@pytest.mark.slow
def test_repeating_every_sequence_leaves_stderr_unchanged():
    # The second copy would fill the end of the first batch, and the start of the next one.
    cell = tevol.sample("MJ2", length=12, T_evol=80, N_seq=70_000)
    repeated_cell = cell.isel(sequence=np.tile(np.arange(70_000), 2))
    ratios = tevol.invert(repeated_cell).stderr / tevol.invert(cell).stderr
    assert ratios.median() == pytest.approx(1, abs=0.03)


@pytest.mark.very_slow
@pytest.mark.parametrize(("T_evol", "N_seq"), [(30, 1024), (50, 40_960)])
def test_intervals_cover_the_true_matrix_of_markov_chains(T_evol, N_seq):
    cell = create_cell("gaussian:1", T_evol, length=27)
    with force_mcmc_sampler():
        sequences = sample_ensemble(cell, [10 * N_seq])["sequences"]
    is_covered = []
    for replicate in np.split(sequences, 10):
        data = create_data(create_alignment(cell.graph, replicate))
        fit = fit_pseudolikelihood(data)
        reliable_mask = data.counts[DISTINCT_PAIRS] >= 10
        errors = (fit.epsilon - cell.epsilon / T_evol)[DISTINCT_PAIRS][reliable_mask]
        stderr = fit.stderr[DISTINCT_PAIRS][reliable_mask]
        is_covered.extend(abs(errors - errors.mean()) < 1.96 * stderr)
    # Correlations between pairs about halve their effective number.
    assert np.mean(is_covered) == pytest.approx(0.95, abs=3 * np.sqrt(2 * 0.0475 / len(is_covered)))


@pytest.mark.parametrize("smallest_eigenvalue", [0.5, -0.5])
def test_symmetric_systems_are_solved_whether_definite_or_not(smallest_eigenvalue):
    basis, _ = np.linalg.qr(np.random.default_rng(0).normal(size=(4, 4)))
    matrix = basis * [smallest_eigenvalue, 1, 2, 3] @ basis.T
    np.testing.assert_allclose(invert_symmetric(matrix) @ matrix, np.eye(4), atol=1e-12)
    np.testing.assert_allclose(matrix @ create_symmetric_solver(matrix)(np.ones(4)), 1)
