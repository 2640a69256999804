"""These kernels compute derivatives of the negative log pseudolikelihood with a field per site.

Each row of `boltzmann_factors` holds exp(-energy) for the 20 amino acids of a site. There is one
row for a neighbor of each amino acid, then one for a gap at each site, and then one for the field
of each site. A gap has the mean effect of the residues at its site, so its neighbors are not
excluded.

A field is a site's energy for each amino acid, independent of the site's neighbors.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import ALPHABET_SIZE, Floats, ResidueCodes
from tevol.kernels.gibbs import NeighborList
from tevol.kernels.jit import inline_kernel, kernel
from tevol.kernels.pseudolikelihood import ONE_HOT, SITES_PER_CONTACT, get_neighbor_range
from tevol.kernels.row_simd import broadcast_row, load_row, store_row, sum_row

_FIELD_BATCH_SIZE = 128  # this many sequences stay in the CPU cache during the loop over sites


@inline_kernel
def _get_neighbor_row_index(sequence: ResidueCodes, site: int) -> np.int64:
    """Return the row of `boltzmann_factors` for a contact with `site`, which may be a gap."""
    return np.int64(sequence[site] if sequence[site] < ALPHABET_SIZE else ALPHABET_SIZE + site)


@inline_kernel
def _get_field_row_index(neighbor_list: NeighborList, step: int) -> np.int64:
    """Return the row of `boltzmann_factors` for the field of the site at `step`."""
    return np.int64(ALPHABET_SIZE + len(neighbor_list.sites) + neighbor_list.sites[step])


@inline_kernel
def _compute_site_probabilities(
    sequence: ResidueCodes, neighbor_list: NeighborList, step: int, boltzmann_factors: Floats
) -> Any:
    """Return the amino acid probabilities of the site at `step`, conditional on its neighbors."""
    p = load_row(boltzmann_factors, _get_field_row_index(neighbor_list, step))
    for k in get_neighbor_range(neighbor_list, step):
        p = p * load_row(
            boltzmann_factors, _get_neighbor_row_index(sequence, neighbor_list.neighbors[k])
        )
    return p * broadcast_row(1 / sum_row(p))


@kernel
def add_field_derivatives(
    sequences: ResidueCodes,
    weights: Floats,
    group_labels: NDArray[np.int64],
    neighbor_list: NeighborList,
    boltzmann_factors: Floats,
    stride: int,
    gradients: Floats,
    probability_products: Floats,
) -> None:
    """Add the gradient of each sequence to `gradients` (group, row, amino acid).

    With `stride` 0, the rows are those of `boltzmann_factors`. With `stride` 21, each entry of
    `neighbor_list.neighbors` has one row per amino acid of that neighbor, and a last row for gaps.

    Unless it is empty, `probability_products` (site, amino acid + 1, amino acid) accumulates the
    weighted outer products of the conditional probabilities, which give the Hessian with respect to
    the fields. The last row of each site is scratch.

    `weights` and `group_labels` have one entry per row of `sequences` (sequence, site).
    """
    for start in range(0, len(sequences), _FIELD_BATCH_SIZE):
        for step, site in enumerate(neighbor_list.sites):
            for sequence_index in range(start, min(start + _FIELD_BATCH_SIZE, len(sequences))):
                sequence = sequences[sequence_index]
                if sequence[site] >= ALPHABET_SIZE:
                    continue
                p = _compute_site_probabilities(sequence, neighbor_list, step, boltzmann_factors)
                gradient = gradients[group_labels[sequence_index]]
                weight = broadcast_row(weights[sequence_index] / SITES_PER_CONTACT)
                residual = weight * (load_row(ONE_HOT, sequence[site]) - p)
                for k in get_neighbor_range(neighbor_list, step):
                    j = neighbor_list.neighbors[k]
                    row = (
                        k * stride + min(sequence[j], ALPHABET_SIZE)
                        if stride
                        else _get_neighbor_row_index(sequence, j)
                    )
                    store_row(gradient, row, load_row(gradient, row) + residual)
                if not stride:
                    field_row = _get_field_row_index(neighbor_list, step)
                    store_row(gradient, field_row, load_row(gradient, field_row) + residual)
                if len(probability_products):
                    block = probability_products[site]
                    store_row(block, ALPHABET_SIZE, weight * p)
                    for a in range(ALPHABET_SIZE):
                        store_row(
                            block,
                            a,
                            load_row(block, a) + broadcast_row(block[ALPHABET_SIZE, a]) * p,
                        )


@kernel
def fill_hessian_factors(
    sequences: ResidueCodes,
    weights: Floats,
    neighbor_list: NeighborList,
    step: int,
    boltzmann_factors: Floats,
    site_frequencies: Floats,
    scratch_rows: Floats,
    contexts: NDArray[np.float32],
    covariances: NDArray[np.float32],
) -> int:
    """Fill one row of `contexts` and `covariances` per sequence with no gap at the site of `step`.

    The context x counts the site's neighbors of each amino acid, minus the counts expected from
    `site_frequencies`. A row of `contexts` holds 1, x, and x(a) x(b) for each distinct pair (a, b).
    A row of `covariances` holds the weighted covariance of the site's amino acid indicators, for
    each distinct pair. `scratch_rows` has the shape (2, 20). Returns the number of rows filled.

    `weights` has one entry per row of `sequences` (sequence, site). `boltzmann_factors` (row, amino
    acid) holds exp(-energy) of the contacts and the fields, and gives the conditional probabilities
    p.
    """
    row_count = 0
    x = scratch_rows[0]
    p = scratch_rows[1]
    for sequence_index, sequence in enumerate(sequences):
        if sequence[neighbor_list.sites[step]] >= ALPHABET_SIZE:
            continue
        excess_counts = broadcast_row(0)
        for k in get_neighbor_range(neighbor_list, step):
            j = neighbor_list.neighbors[k]
            if sequence[j] < ALPHABET_SIZE:
                excess_counts = (
                    excess_counts + load_row(ONE_HOT, sequence[j]) - load_row(site_frequencies, j)
                )
        store_row(scratch_rows, 0, excess_counts)
        store_row(
            scratch_rows,
            1,
            _compute_site_probabilities(sequence, neighbor_list, step, boltzmann_factors),
        )

        context = contexts[row_count]
        covariance = covariances[row_count]
        context[0] = 1
        pair_index = 0
        for a in range(ALPHABET_SIZE):
            context[1 + a] = x[a]
            weighted_probability = weights[sequence_index] / SITES_PER_CONTACT * p[a]
            for b in range(a, ALPHABET_SIZE):
                context[1 + ALPHABET_SIZE + pair_index] = x[a] * x[b]
                covariance[pair_index] = weighted_probability * ((a == b) - p[b])
                pair_index += 1
        row_count += 1
    return row_count
