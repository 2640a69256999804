"""Test the mixing diagnostics of Markov chains: R-hat and the autocorrelation time tau."""

import numpy as np
import pytest
from helpers.support import CASES_DIRECTORY, create_cell

from tevol.sampling.diagnostics import (
    MAX_RHAT,
    compute_block_moments,
    compute_mixing_diagnostics,
    compute_sequence_energies,
)
from tevol.sampling.mcmc import CHAIN_COUNT, DRAWS_PER_BLOCK, MarkovChains


def diagnose_blocks(cell, blocks):
    """Compute the mixing diagnostics of `blocks`, each with the dimensions (draw, chain, site)."""
    block_moments = [
        compute_block_moments(cell, block, compute_sequence_energies(cell, block))
        for block in blocks
    ]
    return compute_mixing_diagnostics(np.array(block_moments))


@pytest.mark.parametrize("repeat_count", [1, 4])
def test_tau_equals_the_repeat_count_of_independent_draws(repeat_count):
    shape = (20, DRAWS_PER_BLOCK // repeat_count, CHAIN_COUNT, 27)
    independent_draws = np.random.default_rng(0).integers(20, size=shape, dtype=np.uint8)
    blocks = independent_draws.repeat(repeat_count, axis=1)
    relative_error = np.sqrt(2 / (20 * 2 * CHAIN_COUNT))
    tau = diagnose_blocks(create_cell("MJ2", 30, length=27), blocks).tau
    assert tau == pytest.approx(repeat_count, rel=4 * relative_error)


def test_rhat_is_infinite_for_distinct_constant_chains_with_equal_energies():
    cell = create_cell("MJ2", 30, length=27)
    block = np.empty((DRAWS_PER_BLOCK, CHAIN_COUNT, 27), np.uint8)
    block[:, ::2] = cell.graph.sublattice
    block[:, 1::2] = 1 - cell.graph.sublattice
    assert np.ptp(compute_sequence_energies(cell, block)) == 0
    assert diagnose_blocks(cell, [block]).rhat == np.inf


def test_rhat_detects_that_heat_bath_chains_do_not_mix_on_the_frustrated_cell():
    cell = create_cell(
        CASES_DIRECTORY / "frustrated.csv", 15, conformation=CASES_DIRECTORY / "fold48.csv"
    )
    initial_state = np.random.default_rng(0).integers(20, size=(CHAIN_COUNT, 1, 48), dtype=np.uint8)
    block = MarkovChains(cell).sample_block(initial_state, 32, "plain").sequences
    assert diagnose_blocks(cell, [block]).rhat > MAX_RHAT
