"""These kernels compute derivatives of the negative log pseudolikelihood with respect to θ = ε/T.

A *move* replaces the amino acid at a site, which removes some contact pairs and creates others. The
gradient is the count of removed pairs minus created pairs, summed over all moves and weighted by
their rates. The rates satisfy detailed balance, so the gradient has mean zero at the true θ.

A site is excluded if it or any neighbor is a gap. Otherwise, the fit would attribute the effect of
the missing neighbor to the remaining neighbors.

`gradients` has the dimensions (group, row, amino acid of the site). The row is the neighbor's amino
acid plus `stride` times that neighbor's index in `neighbor_list.neighbors`. A stride of 0 therefore
sums over contacts, and a stride of 21 separates the contacts, each with a last row for gaps.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import ALPHABET_SIZE, Floats, ResidueCodes
from tevol.kernels.gibbs import NeighborList
from tevol.kernels.jit import inline_kernel, kernel
from tevol.kernels.row_simd import broadcast_row, compute_row_minimum, load_row, store_row, sum_row

SITES_PER_CONTACT = 2  # each contact is counted from both of its sites
# With swaps, this is the ratio of the gradient's variance to the curvature, per candidate partner
# site. The ratio is 2 for weak energies, and falls below 1 for strong ones.
SWAP_OVERCOUNT_FACTOR = 1.5
ONE_HOT = np.eye(ALPHABET_SIZE)
_GOLDEN_RATIO_CONJUGATE = (math.sqrt(5) - 1) / 2  # its multiples modulo 1 are quasirandom
# The sampling interval grows by this factor after each sampled move, which bounds the running time
# if `MoveSample.sampling_probability` is far too high.
_SAMPLING_INTERVAL_GROWTH = 1 + 4e-6


class MoveSample(NamedTuple):
    """This state estimates the Hessian, which is a sum over moves, by systematic sampling.

    A move's sampling mass is its rate times the sum of `sampling_probability` over the pairs that
    it removes or creates. All pairs are therefore estimated with equal precision, at a cost that
    does not grow with the number of sequences.
    """

    sampling_probability: Floats  # (amino acid, amino acid)
    pair_index: ResidueCodes  # (amino acid, amino acid): the index of the pair in θ
    # The three entries are the sampling mass that remains until the next sampled move, the sampling
    # interval (the mass between two sampled moves), and the last quasirandom variate.
    sampler_state: Floats
    changed_pairs: ResidueCodes  # scratch, (contact, 2): the removed pair and the created pair
    probabilities: Floats  # scratch, (1, amino acid)
    move_rate: Floats  # (pair): the total rate of the moves that remove or create the pair
    half_hessian: Floats  # (pair, pair): the Hessian is this matrix plus its transpose


class SwapWorkspace(NamedTuple):
    """The workspace holds the parameters and the scratch memory of `add_swap_derivatives`."""

    frequencies: Floats  # (1, amino acid): the composition
    # (1, amino acid): the square root of the fugacity with which a chain of free composition would
    # have approximately these frequencies
    fugacity: Floats
    # The remaining fields are scratch arrays for one sequence.
    affinity: Floats  # (site, amino acid)
    # (site, amino acid): the site's factor in the rate of a swap to that amino acid
    rate_factors: Floats
    # (2, amino acid, amino acid): `rate_factors` summed over the sites that hold each amino acid,
    # and the transpose of that matrix
    rate_factor_sums: Floats
    # (amino acid, 1 + site): the number of sites that hold the amino acid, and then their steps
    steps_by_amino_acid: NDArray[np.int64]


@inline_kernel
def get_neighbor_range(neighbor_list: NeighborList, step: int) -> range:
    """Return the indices in `neighbor_list.neighbors` for the site that `step` visits."""
    return range(neighbor_list.offsets[step], neighbor_list.offsets[step + 1])


@inline_kernel
def _contains_gap(sequence: ResidueCodes) -> bool:
    """Return whether any site of `sequence` is a gap."""
    max_code = np.uint8(0)
    for site in range(len(sequence)):
        max_code = max(max_code, sequence[site])
    return bool(max_code >= ALPHABET_SIZE)


@inline_kernel
def _is_neighborhood_observed(
    sequence: ResidueCodes, neighbor_list: NeighborList, step: int
) -> bool:
    """Return whether neither the site at `step` nor any of its neighbors is a gap."""
    max_code = sequence[neighbor_list.sites[step]]
    for k in get_neighbor_range(neighbor_list, step):
        max_code = max(max_code, sequence[neighbor_list.neighbors[k]])
    return bool(max_code < ALPHABET_SIZE)


@inline_kernel
def _add_moves_to_gradient(
    gradient: Floats,
    stride: int,
    sequence: ResidueCodes,
    neighbor_list: NeighborList,
    step: int,
    rates: Any,
    total_rate: float,
) -> None:
    """Add the moves of the site at `step` to `gradient`, given their `rates` by new amino acid.

    A move replaces the site's amino acid in `sequence`, and `total_rate` is the sum of `rates`.
    Neighbor k of `neighbor_list` contributes to row k x `stride` + its amino acid, in `gradient`
    (row, amino acid of the site).
    """
    removed_minus_created = (
        load_row(ONE_HOT, sequence[neighbor_list.sites[step]]) * broadcast_row(total_rate) - rates
    )
    for k in get_neighbor_range(neighbor_list, step):
        row = k * stride + sequence[neighbor_list.neighbors[k]]
        store_row(gradient, row, load_row(gradient, row) + removed_minus_created)


@inline_kernel
def _draw_quasirandom_uniform(sample: MoveSample) -> float:
    """Advance the golden-ratio sequence of `sample` modulo 1, and return its value.

    The current value is stored in `sample.sampler_state[2]`.
    """
    sample.sampler_state[2] += _GOLDEN_RATIO_CONJUGATE - (
        sample.sampler_state[2] + _GOLDEN_RATIO_CONJUGATE >= 1
    )
    return float(sample.sampler_state[2])


@inline_kernel
def _search_cumulative_sum(weights: Floats, target: float) -> int:
    """Return the first amino acid at which the cumulative sum of `weights` exceeds `target`."""
    amino_acid = 0
    for a in range(ALPHABET_SIZE - 1):
        target -= weights[a]
        amino_acid += target >= 0
    return amino_acid


@inline_kernel
def _append_changed_pairs(
    sample: MoveSample,
    contact_count: int,
    sequence: ResidueCodes,
    neighbor_list: NeighborList,
    step: int,
    old_code: int,
    new_code: int,
) -> tuple[int, float]:
    """Record the pairs that change when `new_code` replaces `old_code` at the site of `step`.

    The pairs are written after the first `contact_count` rows of `sample.changed_pairs`. Returns
    the new row count, and the sum of `sample.sampling_probability` over the appended pairs.
    """
    sampling_probability = 0.0
    for k in get_neighbor_range(neighbor_list, step):
        neighbor_code = sequence[neighbor_list.neighbors[k]]
        sample.changed_pairs[contact_count, 0] = sample.pair_index[neighbor_code, old_code]
        sample.changed_pairs[contact_count, 1] = sample.pair_index[neighbor_code, new_code]
        contact_count = contact_count + 1
        sampling_probability = (
            sampling_probability
            + sample.sampling_probability[neighbor_code, old_code]
            + sample.sampling_probability[neighbor_code, new_code]
        )
    return contact_count, sampling_probability


@inline_kernel
def _add_move_to_hessian(
    sample: MoveSample, contact_count: int, sampling_probability: float, curvature_fraction: float
) -> None:
    """Add the move in `sample.changed_pairs[:contact_count]` to the Hessian and the move rates.

    The move represents all moves in one sampling interval, `sample.sampler_state[1]`. Their total
    rate is that interval divided by `sampling_probability`, and `curvature_fraction` of it
    contributes to the Hessian.
    """
    sample.sampler_state[1] *= _SAMPLING_INTERVAL_GROWTH
    rate = sample.sampler_state[1] / sampling_probability
    changed_pairs = sample.changed_pairs
    half_hessian = sample.half_hessian
    for k in range(contact_count):
        removed_pair, created_pair = changed_pairs[k, 0], changed_pairs[k, 1]
        sample.move_rate[removed_pair] += rate
        sample.move_rate[created_pair] += rate
        for n in range(k + 1):
            curvature = curvature_fraction * rate * (0.5 if n == k else 1.0)
            half_hessian[removed_pair, changed_pairs[n, 0]] += curvature
            half_hessian[removed_pair, changed_pairs[n, 1]] -= curvature
            half_hessian[created_pair, changed_pairs[n, 0]] -= curvature
            half_hessian[created_pair, changed_pairs[n, 1]] += curvature


@kernel
def add_site_derivatives(
    sequences: ResidueCodes,
    weights: Floats,
    group_labels: NDArray[np.int64],
    neighbor_list: NeighborList,
    boltzmann_factors: Floats,
    sample: MoveSample,
    stride: int,
    gradients: Floats,
) -> None:
    """Add the derivatives for a free composition to `gradients` and to the Hessian in `sample`.

    The rate of a move is the probability p of the new amino acid, conditional on the site's
    neighbors. `boltzmann_factors` is exp(-θ). `weights` and `group_labels` have one entry per
    sequence.

    `sequences` has the dimensions (sequence, site). `stride` is 0 to sum the rows of `gradients`
    (group, row, amino acid) over contacts, or 21 to separate the contacts. Entries 0 and 1 of
    `sample.sampler_state` are the remaining sampling mass and the sampling interval.
    """
    remaining_mass = sample.sampler_state[0]
    needs_hessian = sample.sampling_probability[0, 0] > 0  # all entries are positive, or none
    for sequence_index in range(len(sequences)):
        sequence = sequences[sequence_index]  # unlike iteration, indexing keeps the unit stride
        gradient = gradients[group_labels[sequence_index]]
        weight = weights[sequence_index] / SITES_PER_CONTACT
        has_gaps = _contains_gap(sequence)
        for step in range(len(neighbor_list.sites)):
            if has_gaps and not _is_neighborhood_observed(sequence, neighbor_list, step):
                continue
            factors = broadcast_row(1)
            for k in get_neighbor_range(neighbor_list, step):
                neighbor_code = sequence[neighbor_list.neighbors[k]]
                factors = factors * load_row(boltzmann_factors, neighbor_code)
            normalization = 1 / sum_row(factors)
            rates = factors * broadcast_row(weight * normalization)
            _add_moves_to_gradient(gradient, stride, sequence, neighbor_list, step, rates, weight)
            if not needs_hessian:
                continue

            # The Hessian is a covariance under p, which is a sum over the moves a -> b between two
            # draws from p.
            p = factors * broadcast_row(normalization)
            sampling_probabilities = broadcast_row(0)
            for k in get_neighbor_range(neighbor_list, step):
                sampling_probabilities = sampling_probabilities + load_row(
                    sample.sampling_probability, sequence[neighbor_list.neighbors[k]]
                )
            sampling_masses = rates * (broadcast_row(1) - p) * sampling_probabilities
            remaining_mass -= sum_row(sampling_masses)
            while remaining_mass < 0:
                store_row(sample.probabilities, 0, sampling_masses)
                a = _search_cumulative_sum(sample.probabilities[0], -remaining_mass)
                p_excluding_a = p - p * load_row(ONE_HOT, a)
                store_row(sample.probabilities, 0, p_excluding_a)
                b = _search_cumulative_sum(
                    sample.probabilities[0],
                    _draw_quasirandom_uniform(sample) * sum_row(p_excluding_a),
                )
                contact_count, move_probability = _append_changed_pairs(
                    sample, 0, sequence, neighbor_list, step, a, b
                )
                _add_move_to_hessian(sample, contact_count, move_probability, 1.0)
                remaining_mass += sample.sampler_state[1]
    sample.sampler_state[0] = remaining_mass


@kernel
def add_swap_derivatives(
    sequences: ResidueCodes,
    weights: Floats,
    group_labels: NDArray[np.int64],
    neighbor_list: NeighborList,
    sqrt_factors: Floats,
    workspace: SwapWorkspace,
    sample: MoveSample,
    stride: int,
    gradients: Floats,
) -> None:
    """Add the derivatives for a fixed composition to `gradients` and to the Hessian in `sample`.

    A move swaps the amino acids of two sites that are not in contact. Its rate is the product of
    one rate factor from each site, so the sum over partners needs only a 20 x 20 table, and no loop
    over pairs of sites. `sqrt_factors` is exp(-θ/2).

    `weights` and `group_labels` have one entry per row of `sequences` (sequence, site). `stride` is
    0 to sum the rows of `gradients` (group, row, amino acid) over contacts, or 21 to separate the
    contacts. Entries 0 and 1 of `sample.sampler_state` are the remaining sampling mass and the
    sampling interval.
    """
    remaining_mass = sample.sampler_state[0]
    for sequence_index in range(len(sequences)):
        sequence = sequences[sequence_index]
        has_gaps = _contains_gap(sequence)
        observed_count = _compute_swap_rate_factors(
            sequence, has_gaps, neighbor_list, sqrt_factors, workspace
        )
        gradient = gradients[group_labels[sequence_index]]
        weight = broadcast_row(weights[sequence_index] / SWAP_OVERCOUNT_FACTOR / observed_count)
        for step, site in enumerate(neighbor_list.sites):
            if has_gaps and not _is_neighborhood_observed(sequence, neighbor_list, step):
                continue
            a = sequence[site]
            site_factors = weight * load_row(workspace.rate_factors, site)
            partner_factors = load_row(workspace.rate_factor_sums[1], a)
            neighbor_factors = broadcast_row(0)
            created_probabilities = broadcast_row(0)
            removed_probability = 0.0
            for k in get_neighbor_range(neighbor_list, step):
                neighbor_code = sequence[neighbor_list.neighbors[k]]
                neighbor_factors = neighbor_factors + load_row(
                    ONE_HOT, neighbor_code
                ) * broadcast_row(workspace.rate_factors[neighbor_list.neighbors[k], a])
                created_probabilities = created_probabilities + load_row(
                    sample.sampling_probability, neighbor_code
                )
                removed_probability = (
                    removed_probability + sample.sampling_probability[neighbor_code, a]
                )
            # A site cannot swap with its neighbors, so their factors are subtracted.
            rates = site_factors * (partner_factors - neighbor_factors)
            _add_moves_to_gradient(
                gradient, stride, sequence, neighbor_list, step, rates, sum_row(rates)
            )

            sampling_masses = (
                site_factors
                * partner_factors
                * (created_probabilities + broadcast_row(removed_probability))
            )
            remaining_mass -= sum_row(sampling_masses)
            while remaining_mass < 0:
                store_row(sample.probabilities, 0, sampling_masses)
                b = _search_cumulative_sum(sample.probabilities[0], -remaining_mass)
                _sample_swap(sequence, neighbor_list, step, b, workspace, sample)
                remaining_mass += sample.sampler_state[1]
    sample.sampler_state[0] = remaining_mass


@inline_kernel
def _compute_swap_rate_factors(
    sequence: ResidueCodes,
    has_gaps: bool,
    neighbor_list: NeighborList,
    sqrt_factors: Floats,
    workspace: SwapWorkspace,
) -> int:
    """Fill the scratch arrays of `workspace` for `sequence`, and return its observed site count.

    A site's affinity s(b) is the square root of the Boltzmann factor of b at that site, divided by
    its mean over the composition. A site that holds a has the rate factor s(b) min(1, s(b)/s(a)).
    This is the Metropolis rule, with less weight on amino acids that are rare at that site.
    """
    observed_count = 0
    factor_sums = workspace.rate_factor_sums[0]
    for a in range(ALPHABET_SIZE):
        store_row(factor_sums, a, broadcast_row(0))
        workspace.steps_by_amino_acid[a, 0] = 0
    for step, site in enumerate(neighbor_list.sites):
        if has_gaps and not _is_neighborhood_observed(sequence, neighbor_list, step):
            store_row(workspace.rate_factors, site, broadcast_row(0))
            continue
        a = sequence[site]
        affinity = load_row(workspace.fugacity, 0)
        for k in get_neighbor_range(neighbor_list, step):
            affinity = affinity * load_row(sqrt_factors, sequence[neighbor_list.neighbors[k]])
        affinity = affinity * broadcast_row(
            1 / sum_row(affinity * load_row(workspace.frequencies, 0))
        )
        store_row(workspace.affinity, site, affinity)
        site_factors = compute_row_minimum(
            affinity * affinity * broadcast_row(1 / workspace.affinity[site, a]), affinity
        )
        site_factors = site_factors - site_factors * load_row(ONE_HOT, a)
        store_row(workspace.rate_factors, site, site_factors)
        store_row(factor_sums, a, load_row(factor_sums, a) + site_factors)
        # Column 0 of `steps_by_amino_acid` counts the steps that are stored after it.
        observed_count += 1
        workspace.steps_by_amino_acid[a, 0] += 1
        workspace.steps_by_amino_acid[a, workspace.steps_by_amino_acid[a, 0]] = step
    for a in range(ALPHABET_SIZE):
        for b in range(ALPHABET_SIZE):
            workspace.rate_factor_sums[1, a, b] = factor_sums[b, a]
    return observed_count


@inline_kernel
def _sample_swap(
    sequence: ResidueCodes,
    neighbor_list: NeighborList,
    step: int,
    b: int,
    workspace: SwapWorkspace,
    sample: MoveSample,
) -> None:
    """Sample a swap partner for the site at `step`, and add that swap to the Hessian in `sample`.

    The partner is one of the sites that hold the amino acid `b`, weighted by its rate factor.
    The site at `step` is i and holds the amino acid a, and the partner is site j.
    """
    i = neighbor_list.sites[step]
    partner_step = step
    a = sequence[i]
    remaining_weight = _draw_quasirandom_uniform(sample) * workspace.rate_factor_sums[0, b, a]
    # Column 0 of `steps_by_amino_acid` counts the steps that are stored after it.
    for partner_step in workspace.steps_by_amino_acid[
        b, 1 : 1 + workspace.steps_by_amino_acid[b, 0]
    ]:
        remaining_weight -= workspace.rate_factors[neighbor_list.sites[partner_step], a]
        if remaining_weight < 0:
            break
    j = neighbor_list.sites[partner_step]
    contact_count, probability_i = _append_changed_pairs(
        sample, 0, sequence, neighbor_list, step, a, b
    )
    contact_count, probability_j = _append_changed_pairs(
        sample, contact_count, sequence, neighbor_list, partner_step, b, a
    )
    affinity = workspace.affinity
    # Barker's rule divides the curvature between a swap and its reverse. The direction that raises
    # the energy gets the larger fraction.
    curvature_fraction = 1 / (
        1 + (affinity[i, b] * affinity[j, a] / (affinity[i, a] * affinity[j, b])) ** 2
    )
    for k in get_neighbor_range(neighbor_list, step):
        if neighbor_list.neighbors[k] == j:
            # Neighbors cannot swap. The move still counts in `sample.move_rate`, because otherwise
            # its sampling probability would increase without bound.
            curvature_fraction = 0.0
    _add_move_to_hessian(sample, contact_count, probability_i + probability_j, curvature_fraction)
