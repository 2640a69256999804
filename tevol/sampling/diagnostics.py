"""This module computes split R-hat and the autocorrelation time, as maxima over 41 observables.

The observables are the energy, the contact count of each amino acid, and the difference in that
count between the two sublattices. Frozen chains often agree on the energy but not on the
composition, and chains with the same composition can be frozen in opposite sublattice orderings.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import ALPHABET_SIZE
from tevol.kernels.observables import (
    OBSERVABLE_COUNT,
    add_chain_observables,
    compute_native_energies,
)
from tevol.model.cell import Cell
from tevol.sampling.mcmc import CHAIN_COUNT, DRAWS_PER_BLOCK

MOMENTS_SHAPE = (3, OBSERVABLE_COUNT)
# Noise alone gives tau near 1.3, since it is the maximum of 41 estimates from 128 half chains.
MAX_INDEPENDENT_TAU = 1.9
# With half chains of 80 draws, a limit of 1.01 would correspond to tau = 2.6, which one rare
# excursion can cause.
MAX_RHAT = 1.05
_HALF_CHAIN_LENGTH = DRAWS_PER_BLOCK // 2
# These limit the cost of `compute_temperature_z_score`.
_MAX_TESTED_SEQUENCE_COUNT = 2000
_TEST_SWAP_COUNT = 32


class MixingDiagnostics(NamedTuple):
    """This result holds split R-hat and the autocorrelation time, maximized over observables."""

    rhat: float
    tau: float  # in draws; 1 for independent draws


def compute_sequence_energies(cell: Cell, sequences: NDArray[np.uint8]) -> NDArray[np.float64]:
    """Compute the native energy of each sequence in `sequences` (..., site)."""
    energies = np.empty(sequences.shape[:-1])
    flat_sequences = sequences.reshape(-1, cell.graph.length)
    compute_native_energies(flat_sequences, cell.graph.contacts, cell.epsilon, energies.reshape(-1))
    return energies


def compute_block_moments(
    cell: Cell, sequences: NDArray[np.uint8], energies: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Compute the moments of each observable over the half chains of one block.

    `sequences` has the dimensions (draw, chain, site), and `energies` holds their native energies
    in the same order. The three rows of the result are the overall mean, the variance of the half
    chains' means, and the mean of their variances.
    """
    # The dimensions are (half block, chain, sum or sum of squares, observable except the energy).
    moment_sums = np.zeros((2, CHAIN_COUNT, 2, OBSERVABLE_COUNT - 1), np.int64)
    contact_count_buffer = np.zeros((2, ALPHABET_SIZE), np.int64)
    for half_block, half_sums in zip(np.split(sequences, 2), moment_sums, strict=True):
        add_chain_observables(
            half_block, cell.graph.degree, cell.graph.sublattice, contact_count_buffer, half_sums
        )
    linear_sums, square_sums = moment_sums.reshape(2 * CHAIN_COUNT, 2, -1).swapaxes(0, 1)
    # Quantizing the energies prevents rounding errors from appearing as a slowly mixing variable.
    energy_resolution = np.abs(cell.epsilon).max() * 2.0**-20 or 1.0
    quantized_energies = np.rint(energies / energy_resolution).reshape(
        2, _HALF_CHAIN_LENGTH, CHAIN_COUNT
    )

    means = np.column_stack(
        [quantized_energies.mean(axis=1).ravel(), linear_sums / _HALF_CHAIN_LENGTH]
    )
    count_variances = (_HALF_CHAIN_LENGTH * square_sums - linear_sums * linear_sums) / (
        _HALF_CHAIN_LENGTH * (_HALF_CHAIN_LENGTH - 1)
    )
    variances = np.column_stack([quantized_energies.var(axis=1, ddof=1).ravel(), count_variances])
    return np.array([means.mean(axis=0), means.var(axis=0), variances.mean(axis=0)])


def compute_mixing_diagnostics(block_moments: NDArray[np.float64]) -> MixingDiagnostics:
    """Compute R-hat and tau from the stacked results of `compute_block_moments`.

    `block_moments` has the dimensions (block, 3, observable). Its three moments are the mean, and
    the variances between and within half chains.
    """
    means, between_by_block, within_by_block = block_moments.swapaxes(0, 1)
    half_chain_count = 2 * CHAIN_COUNT * len(block_moments)
    between_variance = (
        (between_by_block.mean(axis=0) + means.var(axis=0))
        * half_chain_count
        / (half_chain_count - 1)
    )
    within_variance = within_by_block.mean(axis=0)
    variance = within_variance * (_HALF_CHAIN_LENGTH - 1) / _HALF_CHAIN_LENGTH + between_variance
    is_varying = variance > 0
    with np.errstate(divide="ignore"):  # constant chains that differ have R-hat = inf
        rhat = np.sqrt(variance[is_varying] / within_variance[is_varying])
    tau = _HALF_CHAIN_LENGTH * between_variance[is_varying] / variance[is_varying]
    return MixingDiagnostics(float(rhat.max(initial=1.0)), float(tau.max(initial=1.0)))


def compute_temperature_z_score(cell: Cell, sequences: NDArray[np.uint8]) -> float:
    """Compute a conservative z-score for whether independent `sequences` match `cell.T_evol`.

    Swapping two residues changes the energy by ΔE. At any composition, detailed balance implies
    that ΔE / (1 + exp(ΔE/T)) has mean zero. The score is positive if the sequences were sampled at
    a lower temperature than T_evol, and negative if at a higher one.
    """
    sequences = sequences[:_MAX_TESTED_SEQUENCE_COUNT]
    length = cell.graph.length
    energies = compute_sequence_energies(cell, sequences)
    sequence_indices = np.arange(len(sequences))
    scores = np.zeros(len(sequences))
    expected_variance = 0.0
    for i, j in cell.generate_random_words("swaps", (_TEST_SWAP_COUNT, 2, len(sequences))) % length:
        swapped_sequences = sequences.copy()
        swapped_sequences[sequence_indices, i], swapped_sequences[sequence_indices, j] = (
            sequences[sequence_indices, j],
            sequences[sequence_indices, i],
        )
        reduced_energy_change = (
            compute_sequence_energies(cell, swapped_sequences) - energies
        ) / cell.T_evol
        swap_probability = (1 - np.tanh(reduced_energy_change / 2)) / 2
        scores += reduced_energy_change * swap_probability
        expected_variance += reduced_energy_change**2 @ (swap_probability * (1 - swap_probability))
    # Both variances are included: the expected variance omits the correlation between swaps, and
    # the observed variance omits rare events.
    return float(scores.sum() / np.sqrt(scores @ scores + expected_variance + 1))


def diagnose_block(cell: Cell, sequences: NDArray[np.uint8]) -> MixingDiagnostics:
    """Compute R-hat and tau for one block of `sequences` (draw, chain, site)."""
    return compute_mixing_diagnostics(
        compute_block_moments(cell, sequences, compute_sequence_energies(cell, sequences))[None]
    )
