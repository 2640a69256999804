"""These kernels create sequences that contain rare pairs, and sum weighted moments of pair counts.

An environment is a location in an equilibrium sequence at which a local move can create a pair. It
has two rows of weights over the amino acids, one for each end of a contact. The expected number of
contacts (a, b) that the move creates is proportional to the product of the two weights.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import ALPHABET_SIZE, PAIR_COUNT, PAIR_INDEX, Floats, ResidueCodes
from tevol.kernels.gibbs import UInt32Array
from tevol.kernels.jit import inline_kernel, kernel
from tevol.kernels.row_simd import broadcast_row, load_row, store_row, sum_row

Int64Array = NDArray[np.int64]
# The CSR offsets (site + 1) and the concatenated neighbors of the sites, in site order.
type Adjacency = tuple[UInt32Array, UInt32Array]

ENVIRONMENTS_PER_SEGMENT = 32
_MIN_NORMALIZER = 1e-290  # a smaller sum of Boltzmann factors has lost precision to underflow
# The relative rate of the move that changes nothing, which reaches a sequence that no swap leaves.
_IDENTITY_MOVE_RATE = 0.25


@inline_kernel
def _multiply_neighbor_factors(
    sequence: ResidueCodes, adjacency: Adjacency, factors: Floats, site: int, omitted_site: int
) -> Any:
    """Return the row of Boltzmann weights at `site`, without its contact with `omitted_site`."""
    offsets, neighbors = adjacency
    weights = broadcast_row(1.0)
    for k in range(offsets[site], offsets[site + 1]):
        if neighbors[k] != omitted_site:
            weights = weights * load_row(factors, sequence[neighbors[k]])
    return weights


@kernel
def fill_contact_environments(
    sequences: ResidueCodes,
    adjacency: Adjacency,
    factors: Floats,
    contacts: UInt32Array,
    locations: Int64Array,
    end_weights: Floats,
) -> None:
    """Fill `end_weights` (end, environment, amino acid) for heat-bath moves of both ends.

    `locations` (2, environment) holds indices into `sequences` and `contacts`, and `factors` is
    exp(-θ). Given all other sites, the contact of environment k is (a, b) with the probability
    `end_weights[0, k, a] * factors[a, b] * end_weights[1, k, b]`.
    """
    first_weights = end_weights[0]
    second_weights = end_weights[1]
    for k in range(locations.shape[1]):
        sequence = sequences[locations[0, k]]
        i, j = contacts[locations[1, k], 0], contacts[locations[1, k], 1]
        store_row(first_weights, k, _multiply_neighbor_factors(sequence, adjacency, factors, i, j))
        weights = _multiply_neighbor_factors(sequence, adjacency, factors, j, i)
        message = broadcast_row(0.0)
        for a in range(ALPHABET_SIZE):
            message = message + broadcast_row(first_weights[k, a]) * load_row(factors, a)
        normalizer = sum_row(message * weights)
        scale = 1 / normalizer if normalizer > _MIN_NORMALIZER else 0.0
        store_row(second_weights, k, weights * broadcast_row(scale))


@inline_kernel
def _fill_substitution_ratios(
    sequence: ResidueCodes, adjacency: Adjacency, factors: Floats, ratios: Floats
) -> None:
    """Set `ratios` (site, amino acid) to the Boltzmann ratio of each single substitution."""
    for site in range(len(sequence)):
        weights = _multiply_neighbor_factors(sequence, adjacency, factors, site, site)
        store_row(ratios, site, weights)
        current_weight = ratios[site, sequence[site]]
        scale = 1 / current_weight if current_weight > _MIN_NORMALIZER else 0.0
        store_row(ratios, site, weights * broadcast_row(scale))


@inline_kernel
def _fill_swap_rates(
    sequence: ResidueCodes, adjacency: Adjacency, ratios: Floats, site: int, rates: Floats
) -> float:
    """Set `rates` (site) to the Metropolis rate of each swap with `site`, and return their sum.

    Swaps with a neighbor are excluded, because `ratios` does not apply to them.
    """
    offsets, neighbors = adjacency
    code = sequence[site]
    for partner in range(len(sequence)):
        ratio = ratios[site, sequence[partner]] * ratios[partner, code]
        rates[partner] = min(ratio, 1.0) * (sequence[partner] != code)
    for k in range(offsets[site], offsets[site + 1]):
        rates[neighbors[k]] = 0.0
    rates[site] = _IDENTITY_MOVE_RATE
    total_rate = 0.0
    for partner in range(len(sequence)):
        total_rate += rates[partner]
    return total_rate


@kernel
def fill_swap_environments(
    sequences: ResidueCodes,
    adjacency: Adjacency,
    factors: Floats,
    locations: Int64Array,
    end_weights: Floats,
    ratios: Floats,
    rates: Floats,
) -> None:
    """Fill `end_weights` (end, environment, amino acid) for the swaps of one site with any other.

    `locations` (2, environment) holds an index into `sequences` and a site. End 0 receives the rate
    at which swaps move each amino acid to the site, and end 1 counts the site's neighbors. `ratios`
    (site, amino acid) and `rates` (site) are scratch arrays.
    """
    offsets, neighbors = adjacency
    first_weights = end_weights[0]
    second_weights = end_weights[1]
    for k in range(locations.shape[1]):
        sequence = sequences[locations[0, k]]
        site = locations[1, k]
        if k == 0 or locations[0, k] != locations[0, k - 1]:
            _fill_substitution_ratios(sequence, adjacency, factors, ratios)
        _fill_swap_rates(sequence, adjacency, ratios, site, rates)
        store_row(first_weights, k, broadcast_row(0.0))
        store_row(second_weights, k, broadcast_row(0.0))
        for partner in range(len(sequence)):
            first_weights[k, sequence[partner]] += rates[partner]
        for edge in range(offsets[site], offsets[site + 1]):
            second_weights[k, sequence[neighbors[edge]]] += 1.0


@kernel
def select_environments(
    end_weights: Floats,
    pairs: Int64Array,
    uniforms: Floats,
    segment_sums: Floats,
    selections: Int64Array,
    total_weights: Floats,
) -> None:
    """Sample one environment for each of `pairs` (pair, 2), in proportion to its weight.

    `selections` (pair, 3) receives the environment and the amino acids at its two ends, and
    `total_weights` (pair) the sum over all environments. `uniforms` has one random number per pair.
    `segment_sums` (segment, amino acid, amino acid) is a scratch array.
    """
    first_weights = end_weights[0]
    second_weights = end_weights[1]
    environment_count = len(first_weights)
    for segment in range(len(segment_sums)):
        start = segment * ENVIRONMENTS_PER_SEGMENT
        stop = min(start + ENVIRONMENTS_PER_SEGMENT, environment_count)
        for a in range(ALPHABET_SIZE):
            row_sum = broadcast_row(0.0)
            for k in range(np.uint32(start), np.uint32(stop)):
                row_sum = row_sum + broadcast_row(first_weights[k, a]) * load_row(second_weights, k)
            store_row(segment_sums[segment], a, row_sum)
    for pair in range(len(pairs)):
        a, b = pairs[pair, 0], pairs[pair, 1]
        total_weight = 0.0
        for segment in range(len(segment_sums)):
            total_weight += segment_sums[segment, a, b] + segment_sums[segment, b, a]
        total_weights[pair] = total_weight / 2 if a == b else total_weight
        remainder = uniforms[pair] * total_weight
        segment = 0
        while segment < len(segment_sums) - 1:
            segment_weight = segment_sums[segment, a, b] + segment_sums[segment, b, a]
            if remainder < segment_weight:
                break
            remainder -= segment_weight
            segment += 1
        k = min(segment * ENVIRONMENTS_PER_SEGMENT, environment_count - 1)
        while k < environment_count - 1:
            forward_weight = first_weights[k, a] * second_weights[k, b]
            weight = forward_weight + first_weights[k, b] * second_weights[k, a]
            if remainder < weight:
                break
            remainder -= weight
            k += 1
        is_forward = remainder < first_weights[k, a] * second_weights[k, b]
        selections[pair, 0] = k
        selections[pair, 1] = a if is_forward else b
        selections[pair, 2] = b if is_forward else a


@kernel
def apply_swaps(
    sequences: ResidueCodes,
    adjacency: Adjacency,
    factors: Floats,
    moves: Int64Array,
    uniforms: Floats,
    weights: Floats,
    ratios: Floats,
    rates: Floats,
) -> None:
    """Create a contact (a, b) in each of `sequences` by one swap, and update its weight in place.

    A row of `moves` is a site, the amino acid a that moves there, and the amino acid b of a
    neighbor. `uniforms` (sequence, 2) selects the swap partner and the neighbor. By detailed
    balance, swaps create a contact at the rate at which they leave it, so `weights` is divided by
    that rate. `ratios` (site, amino acid) and `rates` (site) are scratch arrays.
    """
    offsets, neighbors = adjacency
    for k in range(len(sequences)):
        sequence = sequences[k]
        site, a, b = moves[k, 0], moves[k, 1], moves[k, 2]
        _fill_substitution_ratios(sequence, adjacency, factors, ratios)
        _fill_swap_rates(sequence, adjacency, ratios, site, rates)
        partner = _sample_matching_site(sequence, rates, a, uniforms[k, 0])
        rates[:] = 0.0
        for edge in range(offsets[site], offsets[site + 1]):
            rates[neighbors[edge]] = 1.0
        neighbor = _sample_matching_site(sequence, rates, b, uniforms[k, 1])
        sequence[site], sequence[partner] = sequence[partner], sequence[site]
        _fill_substitution_ratios(sequence, adjacency, factors, ratios)
        exit_rate = _fill_swap_rates(sequence, adjacency, ratios, site, rates)
        exit_rate += _fill_swap_rates(sequence, adjacency, ratios, neighbor, rates)
        weights[k] /= exit_rate


@inline_kernel
def _sample_matching_site(sequence: ResidueCodes, rates: Floats, code: int, uniform: float) -> int:
    """Sample a site that holds the amino acid `code`, in proportion to `rates` (site)."""
    total_rate = 0.0
    for site in range(len(sequence)):
        total_rate += rates[site] * (sequence[site] == code)
    remainder = uniform * total_rate
    for site in range(len(sequence)):
        remainder -= rates[site] * (sequence[site] == code)
        if remainder < 0:
            return site
    return 0


@kernel
def add_weighted_moments(
    sequences: ResidueCodes,
    contacts: UInt32Array,
    numerators: Floats,
    base_density: float,
    pair_densities: Floats,
    count_sums: Floats,
    product_sums: Floats,
    scratch_counts: Floats,
    scratch_pairs: UInt32Array,
) -> float:
    """Add the weighted pair counts n of `sequences` to `count_sums`, and return the total weight.

    The upper triangle of `product_sums` (pair, pair) accumulates the weighted products. A weight is
    `numerators[sequence] / (base_density + pair_densities @ n)`. `scratch_counts` (2, pair) must
    start at zero, and `scratch_pairs` has the shape (pair).
    """
    dense_counts = scratch_counts[0]
    sparse_counts = scratch_counts[1]
    total_weight = 0.0
    for sequence_index, sequence in enumerate(sequences):
        density = base_density
        for k in range(len(contacts)):
            pair = PAIR_INDEX[sequence[contacts[k, 0]], sequence[contacts[k, 1]]]
            dense_counts[pair] += 1.0
            density += pair_densities[pair]
        distinct_count = np.uint32(0)
        for pair in range(PAIR_COUNT):
            scratch_pairs[distinct_count] = pair
            distinct_count = np.uint32(distinct_count + (dense_counts[pair] != 0))
        for k in range(distinct_count):
            sparse_counts[k] = dense_counts[scratch_pairs[k]]
            dense_counts[scratch_pairs[k]] = 0.0
        weight = numerators[sequence_index] / density
        total_weight += weight
        for k in range(distinct_count):
            weighted_count = weight * sparse_counts[k]
            count_sums[scratch_pairs[k]] += weighted_count
            products = product_sums[scratch_pairs[k]]
            for m in range(np.uint64(k), np.uint64(distinct_count)):
                products[scratch_pairs[m]] += weighted_count * sparse_counts[m]
    return total_weight
