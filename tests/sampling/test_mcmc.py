"""Test the MCMC sampler against exact sums over all sequences."""

import dataclasses
import threading

import numpy as np
import pytest
from helpers.exact_reference import MAX_Z_SCORE, compute_cell_z_score
from helpers.support import CASES_DIRECTORY, create_cell, force_mcmc_sampler

import tevol
from tevol.model.cell import Cell
from tevol.model.contact_graph import ContactGraph
from tevol.model.ensembles import FreeEnsemble
from tevol.sampling.base import BLOCK_SIZE
from tevol.sampling.factory import create_sampler
from tevol.sampling.mcmc import CHAIN_COUNT, DRAWS_PER_BLOCK, MarkovChains
from tevol.sampling.phases import find_phases
from tevol.sampling.stream import sample_ensemble, sample_segment

N_SEQ = 5 * BLOCK_SIZE


@pytest.fixture(autouse=True)
def _use_mcmc_sampler():
    with force_mcmc_sampler():
        yield


@pytest.mark.slow
@pytest.mark.parametrize("T_evol", [30, 80])
@pytest.mark.parametrize("length", [27, 36])
@pytest.mark.parametrize("matrix", ["MJ2", "gaussian:0", "gaussian:1", "gaussian:2"])
def test_mcmc_matches_exact_counts(matrix, length, T_evol):
    cell = create_cell(matrix, T_evol, length=length)
    results = sample_ensemble(cell, [N_SEQ])
    assert results["equilibrated"]
    assert not results["exact"]
    assert compute_cell_z_score(cell, results["sequences"]) < MAX_Z_SCORE


@pytest.mark.parametrize("T_evol", [30, 80])
@pytest.mark.parametrize("length", [27, 36])
def test_count_z_score_detects_a_four_percent_error_in_T_evol(length, T_evol):
    cell = create_cell("gaussian:1", T_evol, length=length)
    biased_results = sample_ensemble(dataclasses.replace(cell, T_evol=1.04 * T_evol), [N_SEQ])
    assert biased_results["equilibrated"]
    assert compute_cell_z_score(cell, biased_results["sequences"]) > MAX_Z_SCORE


def test_phase_jumps_match_exact_counts_with_an_inaccurate_proposal():
    cell = create_cell("gaussian:3", 22, length=27)
    tuned_sampler = create_sampler(cell)
    # The proposal uses the phases of another temperature, with distorted prior probabilities.
    mismatched_phases = find_phases(
        dataclasses.replace(cell, T_evol=26), tuned_sampler.initial_state[:, 0]
    )
    distorted_phases = [
        dataclasses.replace(phases, prior=phases.prior * np.linspace(1, 3, len(phases.prior)))
        for phases in mismatched_phases
    ]
    sampler = dataclasses.replace(tuned_sampler, phases=distorted_phases, thinning=16)
    assert max(len(phases.prior) for phases in distorted_phases) > 1
    sequences = sample_segment(cell, sampler, range(N_SEQ), [N_SEQ]).sequences
    assert compute_cell_z_score(cell, sequences) < MAX_Z_SCORE


@pytest.mark.slow
def test_high_degree_site_has_its_exact_conditional_distribution_at_low_temperature():
    """A direct product of the 40 float32 weights would underflow to 0 for every amino acid."""
    raw_epsilon = create_cell("gaussian:0", 30, length=8).epsilon
    epsilon = raw_epsilon - 0.99 * (raw_epsilon.mean(axis=0) + raw_epsilon.mean(axis=1)[:, None])
    neighbor_codes = np.arange(40) % 20
    star_graph = ContactGraph(41, np.array([(0, leaf) for leaf in range(1, 41)], np.uint32))
    # Override the cached property, so that a sweep updates only the central site.
    vars(star_graph)["sweep_order"] = star_graph.sweep_order._replace(
        sites=np.zeros(1, np.uint32),
        offsets=np.array([0, 40], np.uint32),
        neighbors=np.arange(1, 41, dtype=np.uint32),
    )
    initial_state = np.tile(np.r_[0, neighbor_codes].astype(np.uint8), (64, 1, 1))
    chains = MarkovChains(Cell(epsilon, 2.0, star_graph, FreeEnsemble()))
    result = chains.sample_draws(initial_state, 1, "test", burn_in_count=0, draw_count=2000)
    central_codes = result.sequences[..., 0].ravel()

    energies = epsilon[neighbor_codes].sum(axis=0)
    weights = np.exp((energies.min() - energies) / 2.0)
    expected_counts = weights * (len(central_codes) / weights.sum())
    observed_counts = np.bincount(central_codes, minlength=20)
    assert (expected_counts > 100).sum() > 3
    assert np.abs((observed_counts - expected_counts) / np.sqrt(expected_counts + 1)).max() < 4


@pytest.mark.parametrize("T_evol", [0.5, 3, 8])
def test_mcmc_matches_exact_counts_at_very_low_temperature(T_evol):
    cell = create_cell("MJ96", T_evol, length=27)
    results = sample_ensemble(cell, [N_SEQ])
    assert results["equilibrated"]
    assert compute_cell_z_score(cell, results["sequences"]) < MAX_Z_SCORE


def test_every_chain_visits_both_sublattice_orderings_equally():
    """Without phase jumps, an ordering persists for 10^4 sweeps, although the energy mixes in 4."""
    dataset = tevol.sample(
        CASES_DIRECTORY / "warm.csv", CASES_DIRECTORY / "fold80.csv", T_evol=30, N_seq=BLOCK_SIZE
    )
    sequences = dataset.sequences.values
    is_modal_residue = sequences == np.bincount(sequences.ravel()).argmax()
    is_even_ordering = is_modal_residue[:, ::2].sum(axis=1) > is_modal_residue[:, 1::2].sum(axis=1)
    even_fraction_by_chain = is_even_ordering.reshape(-1, CHAIN_COUNT).mean(axis=0)
    assert dataset.equilibrated
    assert np.abs(even_fraction_by_chain - 0.5).max() < 5 * 0.5 * np.sqrt(1.6 / DRAWS_PER_BLOCK)


def test_counts_and_energies_match_the_sampled_sequences():
    dataset = tevol.sample("MJ", 1, length=30, T_evol=40, N_seq=[BLOCK_SIZE + 7, 1, 300])
    codes_i, codes_j = (dataset.sequences.values[:, sites] for sites in dataset.contacts.values.T)
    expected_energies = dataset.epsilon_true.values[codes_i, codes_j].sum(axis=1)
    np.testing.assert_allclose(dataset.energy, expected_energies)
    min_codes = np.minimum(codes_i, codes_j)
    max_codes = np.maximum(codes_i, codes_j)
    for N_seq in dataset.N_seq.values:
        upper_counts = np.zeros((20, 20), int)
        np.add.at(upper_counts, (min_codes[:N_seq], max_codes[:N_seq]), 1)
        expected_counts = upper_counts + np.triu(upper_counts, 1).T
        np.testing.assert_array_equal(dataset.counts.sel(N_seq=N_seq), expected_counts)


def test_site_without_contacts_has_a_uniform_amino_acid_distribution(tmp_path):
    (tmp_path / "tail.txt").write_text("RULUUU")
    dataset = tevol.sample("MJ2", tmp_path / "tail.txt", T_evol=15, N_seq=20_000)
    amino_acid_counts = np.bincount(dataset.sequences.values[:, -1], minlength=20)
    assert np.abs(amino_acid_counts - 1000).max() < 4 * np.sqrt(950)


def test_mcmc_kernel_releases_the_gil():
    chains = MarkovChains(create_cell("MJ2", 50, length=80))
    initial_state = np.zeros((1, 1, 80), np.uint8)
    chains.sample_draws(initial_state, 1, "compile")
    thread = threading.Thread(target=chains.sample_draws, args=(initial_state, 100_000, "long"))
    thread.start()
    poll_count = 0
    while thread.is_alive():
        thread.join(1e-4)
        poll_count += 1
    assert poll_count > 30
