"""This module samples and summarizes a cell's stream of sequences.

The stream consists of blocks at fixed positions. Each block has a separate seed, so segments of the
stream can be sampled independently.

A cell (`Cell`) is one point of the parameter grid, and determines its stream.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import ALPHABET_SIZE
from tevol.cancellation import raise_if_cancelled
from tevol.kernels.observables import count_pairs
from tevol.model.cell import Cell
from tevol.sampling.base import BLOCK_SIZE, Sampler
from tevol.sampling.diagnostics import (
    MAX_RHAT,
    MOMENTS_SHAPE,
    compute_block_moments,
    compute_mixing_diagnostics,
    compute_sequence_energies,
)
from tevol.sampling.factory import create_sampler
from tevol.sampling.mcmc import CHAIN_COUNT, DRAWS_PER_BLOCK
from tevol.sampling.phylogenetic import compute_family_and_leaf_labels


@dataclass(frozen=True)
class StreamSegment:
    """A segment holds consecutive sequences of a stream, and their contribution to the results.

    The field names are also the names of stored Zarr arrays.
    """

    sequences: NDArray[np.uint8]  # (sequence, site)
    energy: NDArray[np.float64]  # (sequence)
    counts: NDArray[np.int64]  # (N_seq, aa_i, aa_j): contacts at stream positions below each N_seq
    moments: NDArray[np.float64]  # (block, *MOMENTS_SHAPE); 0 for a block without diagnostics


def sample_ensemble(
    cell: Cell, N_seq: Sequence[int], stored_sequences: NDArray[np.uint8] | None = None
) -> dict[str, Any]:
    """Sample max(`N_seq`) sequences of `cell`, and return the results by dataset variable name.

    `stored_sequences` is a prefix of the stream from an earlier run, which is reused.
    """
    sampler = create_sampler(cell)
    sequence_count = max(N_seq)
    segment = sample_segment(cell, sampler, range(sequence_count), N_seq, stored_sequences)
    samples = {"sequences": segment.sequences, "energy": segment.energy, "counts": segment.counts}
    return (
        samples
        | compute_family_and_leaf_labels(cell, range(sequence_count))
        | compute_stream_diagnostics(sampler, segment.moments, sequence_count)
    )


def sample_segment(
    cell: Cell,
    sampler: Sampler,
    positions: range,
    N_seq: Sequence[int],
    stored_sequences: NDArray[np.uint8] | None = None,
) -> StreamSegment:
    """Sample the sequences at `positions`, which must start at a multiple of BLOCK_SIZE.

    `stored_sequences` is a prefix of this segment from an earlier run. Its complete blocks are
    reused instead of being sampled again.
    """
    block_starts = positions[::BLOCK_SIZE]
    stored_block_count = 0 if stored_sequences is None else len(stored_sequences) // BLOCK_SIZE
    new_blocks = sampler.iter_blocks(cell, positions[stored_block_count * BLOCK_SIZE :])
    sequences = np.empty((len(positions), cell.graph.length), np.uint8)
    energies = np.empty(len(positions))
    block_moments = np.zeros((len(block_starts), *MOMENTS_SHAPE))
    for block_index, block_start in enumerate(block_starts):
        raise_if_cancelled()
        block_slice = slice(block_index * BLOCK_SIZE, (block_index + 1) * BLOCK_SIZE)
        remaining_count = positions.stop - block_start
        block = (
            stored_sequences[block_slice]
            if stored_sequences is not None and block_index < stored_block_count
            else next(new_blocks)
        )
        block_energies = compute_sequence_energies(cell, block)
        # The diagnostics use the complete block, even if only part of it is in `positions`.
        if sampler.has_chains and len(block) == BLOCK_SIZE:
            block_moments[block_index] = compute_block_moments(
                cell, block.reshape(DRAWS_PER_BLOCK, CHAIN_COUNT, -1), block_energies
            )
        sequences[block_slice] = block[:remaining_count]
        energies[block_slice] = block_energies[:remaining_count]
    prefix_lengths = [max(sample_size - positions.start, 0) for sample_size in N_seq]
    return StreamSegment(
        sequences, energies, compute_prefix_counts(cell, sequences, prefix_lengths), block_moments
    )


def compute_prefix_counts(
    cell: Cell, sequences: NDArray[np.uint8], prefix_lengths: Sequence[int]
) -> NDArray[np.int64]:
    """Count the contacts in `sequences[:n]` for each n in `prefix_lengths`, in one pass.

    The result has the dimensions (prefix, aa_i, aa_j), and is symmetric in the last two.
    """
    counts = np.empty((len(prefix_lengths), ALPHABET_SIZE, ALPHABET_SIZE), np.int64)
    ordered_counts = np.zeros((ALPHABET_SIZE, ALPHABET_SIZE), np.int64)
    counted_length = 0
    for index in np.argsort(prefix_lengths):
        count_pairs(
            sequences[counted_length : prefix_lengths[index]], cell.graph.contacts, ordered_counts
        )
        counts[index] = ordered_counts + ordered_counts.T - np.diag(ordered_counts.diagonal())
        counted_length = prefix_lengths[index]
    return counts


def compute_stream_diagnostics(
    sampler: Sampler, block_moments: NDArray[np.float64], sequence_count: int
) -> dict[str, Any]:
    """Return the diagnostics of a stream of `sequence_count` sequences, by dataset variable name.

    If all `block_moments` are zero, R-hat and tau are the values that `sampler` predicts.
    """
    nonzero_moments = block_moments[block_moments.any(axis=(1, 2))]
    rhat, tau = (
        compute_mixing_diagnostics(nonzero_moments)
        if len(nonzero_moments)
        else sampler.get_diagnostics(sequence_count)
    )
    return {
        "exact": sampler.is_exact,
        "equilibrated": sampler.is_converged and rhat < MAX_RHAT,
        "rhat": rhat,
        "ess": sequence_count / tau,
        **sampler.settings,
    }
