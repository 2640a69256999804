"""Test MCMC at low T_evol, where chains need phase jumps or replica exchange to equilibrate."""

import dataclasses

import numpy as np
import pytest
from helpers.exact_reference import (
    MAX_Z_SCORE,
    compute_cell_z_score,
    compute_expected_counts,
    compute_max_z_score,
)
from helpers.support import CASES_DIRECTORY, create_cell, force_mcmc_sampler

import tevol
from tevol.sampling import tuning
from tevol.sampling.base import BLOCK_SIZE
from tevol.sampling.mcmc import CHAIN_COUNT
from tevol.sampling.stream import sample_ensemble, sample_segment

# These are the exact mean energies of the matrix frustrated.csv on fold48.csv.
EXACT_ENERGY_BY_T_EVOL = {10: -5091.29, 15: -4970.02, 20: -4710.40, 30: -3772.06, 80: -788.59}


@pytest.fixture(autouse=True)
def _use_mcmc_sampler():
    with force_mcmc_sampler():
        yield


@pytest.mark.slow
@pytest.mark.parametrize("T_evol", EXACT_ENERGY_BY_T_EVOL)
def test_mcmc_matches_exact_energy_and_counts_for_a_frustrated_matrix(T_evol):
    dataset = tevol.sample(
        CASES_DIRECTORY / "frustrated.csv",
        CASES_DIRECTORY / "fold48.csv",
        T_evol=T_evol,
        N_seq=2 * BLOCK_SIZE,
    )
    assert dataset.equilibrated
    uses_replica_exchange = dataset.rungs > 1
    assert uses_replica_exchange == (T_evol <= 20)
    standard_error = dataset.energy.std() / np.sqrt(dataset.ess)
    assert abs(dataset.energy.mean() - EXACT_ENERGY_BY_T_EVOL[T_evol]) < 4 * standard_error
    contacts = dataset.contacts.values
    expected_counts = compute_expected_counts(dataset.epsilon_true.values, T_evol, contacts)
    assert compute_max_z_score(dataset.sequences.values, contacts, expected_counts) < MAX_Z_SCORE


@pytest.mark.very_slow
@pytest.mark.parametrize(
    ("seed", "length", "T_evol"), [(1, 36, 10), (2, 36, 15), (5, 27, 15), (6, 27, 20), (8, 27, 1)]
)
def test_mcmc_matches_exact_counts_for_gaussian_matrices_at_low_temperature(seed, length, T_evol):
    conformation = seed if length == 27 else 0
    cell = create_cell(f"gaussian:{seed}", T_evol, length=length, conformation=conformation)
    results = sample_ensemble(cell, [4 * BLOCK_SIZE])
    assert results["equilibrated"]
    assert compute_cell_z_score(cell, results["sequences"]) < MAX_Z_SCORE


def test_replica_exchange_matches_exact_counts_without_phase_jumps():
    """Phase jumps are disabled, because they could mask an error in the exchange move."""
    cell = create_cell("gaussian:2", 18, length=27)
    beta_ratio = (1.0, 0.85, 0.7, 0.55, 0.4)
    initial_state = np.zeros((CHAIN_COUNT, len(beta_ratio), 27), np.uint8)
    exchange_sampler = tuning.MCMCSampler(
        initial_state,
        thinning=8,
        is_converged=True,
        pilot_diagnostics=None,
        phases=None,
        beta_ratio=beta_ratio,
        warm_up_moves=2000,
    )

    def compute_sampler_z_score(sampler):
        sequences = sample_segment(cell, sampler, range(2 * BLOCK_SIZE), [1]).sequences
        return compute_cell_z_score(cell, sequences)

    assert compute_sampler_z_score(exchange_sampler) < MAX_Z_SCORE
    # As a negative control, one replica at a 4% higher temperature must fail the same test.
    biased_sampler = dataclasses.replace(
        exchange_sampler, initial_state=initial_state[:, :1], beta_ratio=(0.96,)
    )
    assert compute_sampler_z_score(biased_sampler) > MAX_Z_SCORE


@pytest.mark.very_slow
@pytest.mark.parametrize("matrix", ["MJ2", "gaussian:2", "gaussian:8"])
def test_replicas_of_a_low_temperature_80_mer_agree_within_standard_errors(matrix):
    replicas = [
        tevol.sample(matrix, length=80, T_evol=15, N_seq=BLOCK_SIZE, replica=replica)
        for replica in (0, 1)
    ]
    means = []
    variances = []
    for dataset in replicas:
        amino_acid_counts = (dataset.sequences.values[..., None] == np.arange(20)).sum(axis=1)
        observables = np.column_stack([dataset.energy, amino_acid_counts])
        means.append(observables.mean(axis=0))
        variances.append(observables.var(axis=0) / dataset.ess.item())
    assert all(dataset.equilibrated for dataset in replicas)
    assert (np.abs(means[0] - means[1]) <= 4 * np.sqrt(sum(variances))).all()


def test_sample_warns_and_invert_returns_nan_when_tuning_exceeds_the_move_limit(monkeypatch):
    monkeypatch.setattr(tuning, "MAX_TEMPERED_ESCAPE_MOVES", 16)
    with pytest.warns(RuntimeWarning, match="not equilibrated"):
        dataset = tevol.sample(
            CASES_DIRECTORY / "frustrated.csv", CASES_DIRECTORY / "fold48.csv", T_evol=15, N_seq=100
        )
    assert tevol.invert(dataset).epsilon.isnull().all()
