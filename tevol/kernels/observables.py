"""These kernels compute counts, energies and convergence observables from sequences."""

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import ALPHABET_SIZE
from tevol.kernels.jit import kernel

OBSERVABLE_COUNT = 1 + 2 * ALPHABET_SIZE  # the energy, and the 40 of `add_chain_observables`
_SEQUENCE_BATCH_SIZE = 128  # a batch stays in the CPU cache during the loop over contacts


@kernel
def count_pairs(
    sequences: NDArray[np.uint8], contacts: NDArray[np.uint32], pair_counts: NDArray[np.int64]
) -> None:
    """Increment `pair_counts[sequence[i], sequence[j]]` for each sequence and contact (i, j).

    `sequences` has the dimensions (sequence, site), and `pair_counts` has (amino acid, amino acid).
    """
    for start in range(0, len(sequences), _SEQUENCE_BATCH_SIZE):
        batch = sequences[start : start + _SEQUENCE_BATCH_SIZE]
        for i, j in contacts:
            for k in range(len(batch)):
                pair_counts[batch[k, i], batch[k, j]] += 1


@kernel
def compute_native_energies(
    sequences: NDArray[np.uint8],
    contacts: NDArray[np.uint32],
    epsilon: NDArray[np.float64],
    energies: NDArray[np.float64],
) -> None:
    """Fill `energies` with the sum of `epsilon` over `contacts`, for each row of `sequences`."""
    for start in range(0, len(sequences), _SEQUENCE_BATCH_SIZE):
        batch = sequences[start : start + _SEQUENCE_BATCH_SIZE]
        batch_energies = energies[start : start + _SEQUENCE_BATCH_SIZE]
        batch_energies[:] = 0
        for i, j in contacts:
            for k in range(len(batch)):
                batch_energies[k] += epsilon[batch[k, i], batch[k, j]]


@kernel
def add_chain_observables(
    sequences: NDArray[np.uint8],
    degree: NDArray[np.uint32],
    sublattice: NDArray[np.uint32],
    contact_counts: NDArray[np.int64],
    moment_sums: NDArray[np.int64],
) -> None:
    """Add 40 observables and their squares to `moment_sums` (chain, 2, 40), for every draw.

    The first 20 observables count the contacts of each amino acid. The other 20 are the differences
    in those counts between the two sublattices. `sequences` has the dimensions (draw, chain, site).
    `contact_counts` is a scratch array of shape (2, 20), which must start at zero.

    `degree` (site) holds each site's number of contacts, and `sublattice` (site) holds 0 or 1.
    """
    for draw in sequences:
        for chain, sequence in enumerate(draw):
            for site in range(len(sequence)):
                contact_counts[sublattice[site], sequence[site]] += degree[site]
            for amino_acid in range(ALPHABET_SIZE):
                total = contact_counts[0, amino_acid] + contact_counts[1, amino_acid]
                difference = contact_counts[0, amino_acid] - contact_counts[1, amino_acid]
                contact_counts[0, amino_acid] = contact_counts[1, amino_acid] = 0
                moment_sums[chain, 0, amino_acid] += total
                moment_sums[chain, 1, amino_acid] += total * total
                moment_sums[chain, 0, ALPHABET_SIZE + amino_acid] += difference
                moment_sums[chain, 1, ALPHABET_SIZE + amino_acid] += difference * difference


@kernel
def add_pair_counts(
    sequences: NDArray[np.uint8],
    weights: NDArray[np.float64],
    group_labels: NDArray[np.int64],
    contacts: NDArray[np.uint32],
    pair_index: NDArray[np.uint8],
    counts: NDArray[np.float64],
) -> None:
    """Add each sequence's weight to `counts[group, pair_index[a, b]]` for each ungapped contact.

    `weights` and `group_labels` have one entry per row of `sequences` (sequence, site). `contacts`
    (contact, 2) holds site pairs, and `pair_index` maps their amino acids a and b to a column of
    `counts`.
    """
    for sequence_index, sequence in enumerate(sequences):
        for k in range(len(contacts)):
            a, b = sequence[contacts[k, 0]], sequence[contacts[k, 1]]
            if a < ALPHABET_SIZE and b < ALPHABET_SIZE:
                counts[group_labels[sequence_index], pair_index[a, b]] += weights[sequence_index]


@kernel
def add_amino_acid_counts(
    sequences: NDArray[np.uint8], weights: NDArray[np.float64], counts: NDArray[np.float64]
) -> None:
    """Add each sequence's weight to `counts[site, amino_acid]` for each site that is not a gap.

    `weights` has one entry per row of `sequences` (sequence, site).
    """
    for sequence_index, sequence in enumerate(sequences):
        for site, amino_acid in enumerate(sequence):
            if amino_acid < ALPHABET_SIZE:
                counts[site, amino_acid] += weights[sequence_index]
