"""Test the exact sampler, ln Z and `tevol.thermodynamics` against sums over all sequences."""

import dataclasses
import pickle

import numpy as np
import pytest
import xarray as xr
from helpers.exact_reference import (
    MAX_Z_SCORE,
    compute_cell_z_score,
    compute_exact_log_Z,
    compute_expected_counts,
    compute_max_z_score,
)
from helpers.support import CASES_DIRECTORY, create_cell
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.special import logsumexp

import tevol
from tevol.kernels import elimination
from tevol.model.cell import Cell
from tevol.model.contact_graph import ContactGraph
from tevol.model.ensembles import FreeEnsemble
from tevol.sampling.base import BLOCK_SIZE
from tevol.sampling.diagnostics import compute_sequence_energies, compute_temperature_z_score
from tevol.sampling.envelope import fit_envelope
from tevol.sampling.exact import ExactSampler, estimate_log_partition_function
from tevol.sampling.factory import create_sampler
from tevol.sampling.stream import sample_ensemble, sample_segment

N_SEQ = 10 * BLOCK_SIZE
FRUSTRATED_CASE = {
    "matrix": CASES_DIRECTORY / "frustrated.csv",
    "conformation": CASES_DIRECTORY / "fold48.csv",
}


def fit_split_envelope(cell, max_scope_size):
    """Fit an envelope for `cell` that has split buckets, and so needs the rejection step."""
    envelope = fit_envelope(cell.graph, cell.epsilon, cell.T_evol, max_scope_size)
    assert envelope.is_split
    return envelope


@pytest.mark.parametrize("T_evol", [0.5, 5, 15, 30, 80])
@pytest.mark.parametrize(("matrix", "length"), [("MJ2", 27), ("gaussian:1", 36)])
def test_exact_sampler_matches_exact_counts(matrix, length, T_evol):
    cell = create_cell(matrix, T_evol, length=length)
    results = sample_ensemble(cell, [N_SEQ])
    assert results["exact"]
    assert results["equilibrated"]
    assert results["ess"] == N_SEQ
    assert compute_cell_z_score(cell, results["sequences"]) < MAX_Z_SCORE


@pytest.mark.slow
@pytest.mark.parametrize("T_evol", [5, 10, 20, 30, 80])
def test_split_envelope_matches_exact_counts_only_with_rejection(T_evol, monkeypatch):
    cell = create_cell(T_evol=T_evol, **FRUSTRATED_CASE)
    expected_counts = compute_expected_counts(cell.epsilon, T_evol, cell.graph.contacts)

    def compute_envelope_z_score(envelope):
        sequences = sample_segment(cell, ExactSampler(envelope), range(N_SEQ), []).sequences
        return compute_max_z_score(sequences, cell.graph.contacts, expected_counts)

    for max_scope_size in (1, 2):
        assert compute_envelope_z_score(fit_split_envelope(cell, max_scope_size)) < MAX_Z_SCORE

    # Any cost shifts that sum to 0 over a site's buckets define a valid bound. Perturbing the
    # shifts loosens the bound, so that many proposals are rejected even at a low temperature.
    fitted_envelope = fit_split_envelope(cell, 2)
    bucket_offsets = fitted_envelope.buckets.bucket_offsets
    last_split_step = np.flatnonzero(np.diff(bucket_offsets) > 1)[-1]
    bucket_index = bucket_offsets[last_split_step]
    perturbation = np.random.default_rng(0).normal(0, 1, 20)
    cost_shifts = fitted_envelope.cost_shifts.copy()
    cost_shifts[bucket_index : bucket_index + 2] += [perturbation, -perturbation]
    loose_envelope = dataclasses.replace(fitted_envelope, cost_shifts=cost_shifts)
    assert compute_envelope_z_score(loose_envelope) < MAX_Z_SCORE

    if T_evol == 5:  # every proposal is near a ground state, so the bias would be undetectable
        return
    sample_proposals = elimination.sample_proposals

    def sample_without_rejection(*arguments, use_rejection):
        return sample_proposals(*arguments, False)

    monkeypatch.setattr(elimination, "sample_proposals", sample_without_rejection)
    assert compute_envelope_z_score(loose_envelope) > MAX_Z_SCORE


@pytest.mark.slow
@pytest.mark.parametrize("T_evol", [5, 12])
def test_exact_sampler_matches_expected_counts_of_rare_amino_acid_pairs(T_evol):
    """Pairs with a mean count of 1e-6 to 1e-3 per sequence are tested individually.

    Rarer pairs are pooled into one count.
    """
    cell = create_cell("gaussian:5", T_evol, length=36)
    sequence_count = 200 * BLOCK_SIZE
    sampler = ExactSampler(fit_split_envelope(cell, 1))
    segment = sample_segment(cell, sampler, range(sequence_count), [sequence_count])
    upper_triangle = np.triu_indices(20)
    observed = segment.counts[0][upper_triangle]
    mean_counts = compute_expected_counts(cell.epsilon, T_evol, cell.graph.contacts)
    expected = sequence_count * mean_counts[upper_triangle]
    is_rare = (expected > 2) & (expected < 2000)
    is_very_rare = expected <= 2
    assert is_rare.sum() >= 5
    # One excited site adds up to five contacts of the same pair, hence the factors of 5.
    assert (np.abs(observed - expected)[is_rare] < 4 * np.sqrt(5 * expected[is_rare])).all()
    assert observed[is_rare].sum() == pytest.approx(
        expected[is_rare].sum(), abs=4 * np.sqrt(5 * expected[is_rare].sum())
    )
    assert observed[is_very_rare].sum() <= 5 * stats.poisson.isf(1e-4, expected[is_very_rare].sum())


@settings(deadline=None, derandomize=True, max_examples=25)
@given(
    st.sets(st.sampled_from([(i, j) for i in range(4) for j in range(i)])),
    st.integers(1, 3),
    st.floats(0.05, 100),
    st.integers(0, 99),
)
def test_mean_proposal_weight_equals_Z_over_its_upper_bound(contacts, max_scope_size, T_evol, seed):
    """The identity holds at any T_evol on any 4-site graph, even with cycles or isolated sites."""
    asymmetric_matrix = np.random.default_rng(seed).normal(0, 20, (20, 20))
    graph = ContactGraph(4, np.array(sorted(contacts), np.uint32).reshape(-1, 2))
    cell = Cell(asymmetric_matrix + asymmetric_matrix.T, T_evol, graph, FreeEnsemble())
    all_sequences = np.indices([20] * 4, np.uint8).reshape(4, -1).T.copy()
    log_Z = logsumexp(-compute_sequence_energies(cell, all_sequences) / T_evol)

    envelope = fit_envelope(graph, cell.epsilon, T_evol, max_scope_size)
    tables = envelope.build_tables()
    batch = envelope.allocate_batch()
    elimination.sample_proposals(
        envelope.buckets, tables, np.uint64(seed), 0, batch, use_rejection=False
    )
    acceptance_rate = np.exp(log_Z - np.log(2) * envelope.compute_log2_bound(tables))
    assert acceptance_rate < 1 + 1e-9
    assert batch.weights.max() < 1 + 1e-5
    batch_size = len(batch.weights)
    max_variance = max(acceptance_rate * (1 - acceptance_rate), 0)
    standard_error = np.sqrt(max_variance / batch_size) + 1 / batch_size
    assert abs(batch.weights.mean() - acceptance_rate) < 5 * standard_error


def test_exact_stream_has_no_energy_autocorrelation():
    cell = create_cell("gaussian:2", 30, length=80)
    energies = sample_ensemble(cell, [N_SEQ])["energy"]
    power_spectrum = np.abs(np.fft.rfft(energies - energies.mean())) ** 2
    autocorrelation = np.fft.irfft(power_spectrum)[1 : N_SEQ // 2] / (N_SEQ * energies.var())
    assert np.abs(autocorrelation).max() < 5.5 / np.sqrt(N_SEQ)


def test_exact_sampler_draws_both_sublattice_orderings_equally():
    dataset = tevol.sample(
        CASES_DIRECTORY / "warm.csv", CASES_DIRECTORY / "fold80.csv", T_evol=15, N_seq=BLOCK_SIZE
    )
    sequences = dataset.sequences.values
    is_modal_residue = sequences == np.bincount(sequences.ravel()).argmax()
    is_even_ordering = is_modal_residue[:, ::2].sum(axis=1) > is_modal_residue[:, 1::2].sum(axis=1)
    assert dataset.exact
    assert abs(is_even_ordering.mean() - 0.5) < 4 * 0.5 / np.sqrt(BLOCK_SIZE)


@pytest.mark.parametrize("E_c", [None, -2500])
def test_short_exact_stream_is_a_prefix_of_a_longer_stream(E_c):
    parameters = {"matrix": "gaussian:2", "length": 80, "T_evol": 40, "E_c": E_c}
    short_stream = tevol.sample(**parameters, N_seq=7)
    long_stream = tevol.sample(**parameters, N_seq=BLOCK_SIZE + 9)
    assert short_stream.exact
    np.testing.assert_array_equal(short_stream.sequences, long_stream.sequences[:7])


def test_sampler_pickled_for_workers_is_under_50_kilobytes():
    assert len(pickle.dumps(create_sampler(create_cell("MJ", 30, length=80)))) < 50_000


@pytest.mark.slow
def test_create_sampler_selects_mcmc_when_exact_sampling_is_slower_or_impossible():
    def is_sampler_exact(T_evol, **axes):
        return create_sampler(create_cell("gaussian:1", T_evol, **axes)).is_exact

    assert is_sampler_exact(15, length=300)
    assert not is_sampler_exact(80, length=600)
    assert not is_sampler_exact(80, length=27, composition="uniform")


@pytest.mark.slow
@pytest.mark.parametrize("T_evol", [5, 20, 30, 80])
def test_thermodynamics_match_exact_values_within_standard_errors(T_evol):
    dataset = tevol.sample(**FRUSTRATED_CASE, T_evol=T_evol, N_seq=N_SEQ)
    # The mean energy and the heat capacity are finite differences of ln Z in beta.
    beta_step = 1e-3 / T_evol
    log_Z_below, log_Z, log_Z_above = (
        compute_exact_log_Z(dataset.epsilon_true.values, 1 / beta, dataset.contacts.values, 48)
        for beta in (1 / T_evol - beta_step, 1 / T_evol, 1 / T_evol + beta_step)
    )
    mean_energy = (log_Z_below - log_Z_above) / (2 * beta_step)
    exact_values = {
        "mean_energy": mean_energy,
        "heat_capacity": (log_Z_below + log_Z_above - 2 * log_Z) / (beta_step * T_evol) ** 2,
        "log_Z": log_Z,
        "entropy": log_Z + mean_energy / T_evol,
    }
    estimates = tevol.thermodynamics(dataset)
    for name, exact_value in exact_values.items():
        assert abs(estimates[name] - exact_value) < 4 * estimates[f"{name}_stderr"], name
    assert estimates.log_Z_stderr < 0.0125


@pytest.mark.slow
def test_thermodynamics_standard_errors_match_the_sd_between_replicas(client, tmp_path):
    grid = {"matrix": "gaussian:2", "T_evol": 35, "length": 60, "N_seq": 500, "replica": range(40)}
    dataset = tevol.run(tevol.Spec(grid=grid), tmp_path / "sweep.zarr", client=client)
    lazy_estimates = tevol.thermodynamics(dataset)
    assert lazy_estimates.log_Z.chunks
    estimates = lazy_estimates.compute().squeeze()
    for name in ("mean_energy", "heat_capacity", "log_Z", "entropy"):
        ratio = estimates[name].std(ddof=1) / estimates[f"{name}_stderr"].mean()
        assert abs(ratio - 1) < 3.5 / np.sqrt(2 * 39), name


@pytest.fixture(scope="module")
def small_sample():
    return tevol.sample("MJ", length=27, T_evol=30, N_seq=100)


def test_thermodynamics_of_a_biased_subset_have_log_Z_but_no_entropy(small_sample):
    is_low_energy = small_sample.energy < small_sample.energy.median()
    subset_estimates = tevol.thermodynamics(small_sample.isel(sequence=is_low_energy))
    assert np.isnan(subset_estimates.entropy)
    assert subset_estimates.log_Z == tevol.thermodynamics(small_sample).log_Z


def test_thermodynamics_log_Z_is_nan_under_an_energy_threshold():
    dataset = tevol.sample("MJ", length=27, T_evol=30, N_seq=100, E_c=-900)
    assert np.isnan(tevol.thermodynamics(dataset).log_Z)


def test_thermodynamics_at_fixed_composition_have_only_energy_and_heat_capacity():
    dataset = tevol.sample("MJ", length=27, T_evol=80, N_seq=100, composition="uniform")
    estimates = tevol.thermodynamics(dataset)
    assert {name for name, value in estimates.items() if value.notnull()} == {
        "mean_energy",
        "mean_energy_stderr",
        "heat_capacity",
        "heat_capacity_stderr",
    }


def test_thermodynamics_of_an_unequilibrated_cell_are_nan_unless_allowed(small_sample):
    unequilibrated_sample = small_sample.assign(equilibrated=False)
    assert np.isnan(tevol.thermodynamics(unequilibrated_sample).mean_energy)
    estimates = tevol.thermodynamics(unequilibrated_sample, allow_unequilibrated=True)
    xr.testing.assert_equal(estimates, tevol.thermodynamics(small_sample))


def test_log_Z_estimate_is_nan_for_a_600_mer():
    cell = create_cell("gaussian:1", 35, length=600)
    assert np.isnan(estimate_log_partition_function(cell)).all()


def test_thermodynamics_reject_a_single_sequence(small_sample):
    with pytest.raises(tevol.InputError, match=r"at least two sequences.*got 1"):
        tevol.thermodynamics(small_sample.isel(sequence=[0]))


@pytest.mark.parametrize("composition", ["free", "uniform"])
def test_temperature_z_score_detects_an_incorrect_T_evol(composition):
    cell = create_cell("gaussian:1", 50, length=27, composition=composition)
    sequences = sample_ensemble(cell, [2000])["sequences"]
    z_score_by_T_evol = {
        T_evol: compute_temperature_z_score(dataclasses.replace(cell, T_evol=T_evol), sequences)
        for T_evol in (44, 50, 57)
    }
    assert z_score_by_T_evol[44] < -6
    assert abs(z_score_by_T_evol[50]) < 4
    assert z_score_by_T_evol[57] > 6


def test_thermodynamics_stderr_covers_the_error_of_a_sample_with_only_ground_states():
    ground_state_sample = tevol.sample("gaussian:1", length=27, T_evol=1, N_seq=100)
    assert np.ptp(ground_state_sample.energy.values) < 1e-9
    estimates = tevol.thermodynamics(ground_state_sample)
    reference = tevol.thermodynamics(tevol.sample("gaussian:1", length=27, T_evol=1, N_seq=10**6))
    for name in ("mean_energy", "heat_capacity", "entropy"):
        assert 0 < abs(estimates[name] - reference[name]) < 2 * estimates[f"{name}_stderr"]


def test_entropy_is_nan_for_imported_sequences_that_may_not_match_T_evol():
    sequences = tevol.sample("MJ2", length=27, T_evol=100, N_seq=200).sequences
    estimates = tevol.thermodynamics(tevol.from_sequences(sequences, 0, T_evol=10, matrix="MJ2"))
    assert estimates.entropy.isnull()
    assert estimates.mean_energy.notnull()
