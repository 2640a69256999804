"""These kernels implement the phase jump, a Metropolis-Hastings move that resamples all sites.

At low temperature a chain becomes ordered, with one amino acid on each sublattice. The heat bath
then almost never reaches another pair of amino acids, or the same pair on opposite sublattices.
A jump selects a phase and samples the sites one at a time, each conditional on its already sampled
neighbors and on a field that approximates the remaining neighbors. It is accepted with probability
min(1, w'/w), where w = exp(-E/T) / P(proposing this sequence) is the importance weight.

The fields affect only the acceptance rate: the distribution is exact for any positive fields. Each
connected component of the contact graph jumps independently.

A lane is one element of a SIMD vector, and holds one Markov chain.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from tevol.kernels.alphabet_simd import (
    argmax_over_alphabet,
    broadcast_to_rows,
    lookup_rows,
    sample_amino_acid,
    sum_over_alphabet,
    transpose_rows,
)
from tevol.kernels.gibbs import Float32Table, NeighborList, UInt32Array, compute_conditional_weights
from tevol.kernels.jit import inline_kernel, kernel
from tevol.kernels.rng import draw_uniform
from tevol.kernels.simd import (
    FLOAT32_FRACTION_MASK,
    FLOAT32_ONE_BITS,
    LANE_COUNT,
    broadcast_word,
    from_bits,
    gather_floats,
    load_vector,
    store_vector,
    to_bits,
)

# These are the rows of `scratch_vectors`. An importance weight occupies two rows: the float32
# bits of its mantissa in [1, 2), and its base-2 exponent.
OLD_WEIGHT_ROW = 0
NEW_WEIGHT_ROW = 2
UNIFORM_ROW = 4
PROPOSED_PHASE_ROW = 5
NEAREST_PHASE_ROW = 6
ACCEPTED_ROW = 7
JUMP_SCRATCH_ROW_COUNT = 8


class JumpProposal(NamedTuple):
    """A phase jump samples its proposed sequence from these tables."""

    neighbor_list: NeighborList  # each site, with only the neighbors that are sampled before it
    step_offsets: UInt32Array  # (component + 1): CSR offsets into `neighbor_list.sites`
    priors: Float32Table  # (component, identical rows, phase): the probability of each phase
    fields: Float32Table  # (step, phase, amino acid)
    # This is 1 / `fields`, also divided by the prior at a component's first step.
    inverse_fields: Float32Table
    probe_offsets: UInt32Array  # (component + 1): CSR offsets into `probe_sites`
    probe_sites: UInt32Array  # the sites that discriminate between phases
    phase_scores: Float32Table  # (probe, amino acid, phase)


@inline_kernel
def _find_nearest_phase(chains: UInt32Array, proposal: JumpProposal, component: int) -> Any:
    """Return each lane's phase with the highest score over the probe sites of `component`."""
    scores = broadcast_to_rows(0)
    for probe in range(proposal.probe_offsets[component], proposal.probe_offsets[component + 1]):
        scores = scores + lookup_rows(
            proposal.phase_scores[probe], load_vector(chains, proposal.probe_sites[probe])
        )
    return argmax_over_alphabet(transpose_rows(scores))


@kernel
def attempt_phase_jumps(
    chains: UInt32Array,
    has_jumped: UInt32Array,
    rng_state: UInt32Array,
    proposed_chains: UInt32Array,
    scratch_vectors: UInt32Array,
    proposal: JumpProposal,
    boltzmann_factors: Float32Table,
    factor_exponents: Float32Table | None,
    attempt_count: int,
) -> None:
    """Attempt `attempt_count` jumps for each component of `chains` (site, lane).

    A jump is a Metropolis-Hastings move that resamples a connected component from one of the
    ordered phases in `proposal`. The contact weight exp(-ε/T) is `boltzmann_factors`, multiplied by
    2^`factor_exponents` unless that is None.

    An accepted jump sets its flag in `has_jumped` (component, lane). `rng_state` (4, lane) is
    advanced in place, and `proposed_chains` (site, lane) and `scratch_vectors`
    (JUMP_SCRATCH_ROW_COUNT, lane) are overwritten.
    """
    neighbor_list = proposal.neighbor_list
    for component in range(len(proposal.priors)):
        steps = range(proposal.step_offsets[component], proposal.step_offsets[component + 1])
        # Attempt 0 samples nothing: it computes the importance weight of the current sequence.
        for attempt in range(attempt_count + 1):
            evaluated_chains = proposed_chains if attempt else chains
            if attempt:
                prior = transpose_rows(lookup_rows(proposal.priors[component], broadcast_word(0)))
                phase = sample_amino_acid(prior, draw_uniform(rng_state))
            else:
                phase = _find_nearest_phase(chains, proposal, component)

            weight_bits = broadcast_word(FLOAT32_ONE_BITS)
            weight_exponent = broadcast_word(0)
            for step in steps:
                field = lookup_rows(proposal.fields[step], phase)
                site_weights, site_exponent = compute_conditional_weights(
                    field,
                    evaluated_chains,
                    neighbor_list,
                    step,
                    boltzmann_factors,
                    factor_exponents,
                    0,
                )
                norm = sum_over_alphabet(site_weights)
                if attempt:
                    store_vector(
                        proposed_chains,
                        neighbor_list.sites[step],
                        sample_amino_acid(site_weights, draw_uniform(rng_state)),
                    )
                amino_acid = load_vector(evaluated_chains, neighbor_list.sites[step])
                # The Boltzmann factors cancel between exp(-E/T) and P, which leaves norm / field.
                # The row of each phase is padded to 2^5 entries.
                weight_factor = norm * gather_floats(
                    proposal.inverse_fields[step], (phase << 5) | amino_acid
                )
                weight_bits = to_bits(from_bits(weight_bits) * weight_factor)
                # Move the float32 exponent field (from bit 23) out of the product, to prevent
                # overflow. Its bias cancels between the old and the new weight.
                weight_exponent = weight_exponent + site_exponent + (weight_bits >> 23)
                weight_bits = (weight_bits & FLOAT32_FRACTION_MASK) | FLOAT32_ONE_BITS
            weight_row = NEW_WEIGHT_ROW if attempt else OLD_WEIGHT_ROW
            store_vector(scratch_vectors, weight_row, weight_bits)
            store_vector(scratch_vectors, weight_row + 1, weight_exponent)
            if not attempt:
                continue

            store_vector(scratch_vectors, UNIFORM_ROW, to_bits(draw_uniform(rng_state)))
            store_vector(scratch_vectors, PROPOSED_PHASE_ROW, phase)
            store_vector(
                scratch_vectors,
                NEAREST_PHASE_ROW,
                _find_nearest_phase(proposed_chains, proposal, component),
            )
            _apply_metropolis_test(scratch_vectors)
            is_accepted = load_vector(scratch_vectors, ACCEPTED_ROW)
            store_vector(has_jumped, component, load_vector(has_jumped, component) | is_accepted)
            for step in steps:
                old_codes = load_vector(chains, neighbor_list.sites[step])
                new_codes = load_vector(proposed_chains, neighbor_list.sites[step])
                store_vector(
                    chains,
                    neighbor_list.sites[step],
                    old_codes ^ ((old_codes ^ new_codes) & is_accepted),
                )


@inline_kernel
def _apply_metropolis_test(scratch_vectors: UInt32Array) -> None:
    """Apply the Metropolis-Hastings test in each lane, and store a mask in ACCEPTED_ROW.

    In accepted lanes, the new importance weight replaces the old one.
    """
    scratch_floats = scratch_vectors.view(np.float32)
    for lane in range(LANE_COUNT):
        exponent_difference = np.int32(
            scratch_vectors[NEW_WEIGHT_ROW + 1, lane] - scratch_vectors[OLD_WEIGHT_ROW + 1, lane]
        )
        new_weight = math.ldexp(
            np.float64(scratch_floats[NEW_WEIGHT_ROW, lane]), int(exponent_difference)
        )
        # The reverse move could not propose a sequence that is nearer to another phase.
        is_reversible = (
            scratch_vectors[PROPOSED_PHASE_ROW, lane] == scratch_vectors[NEAREST_PHASE_ROW, lane]
        )
        is_accepted = (
            is_reversible
            and scratch_floats[UNIFORM_ROW, lane] * scratch_floats[OLD_WEIGHT_ROW, lane]
            <= new_weight
        )
        scratch_vectors[ACCEPTED_ROW, lane] = 0xFFFFFFFF if is_accepted else 0
        if is_accepted:
            scratch_vectors[OLD_WEIGHT_ROW, lane] = scratch_vectors[NEW_WEIGHT_ROW, lane]
            scratch_vectors[OLD_WEIGHT_ROW + 1, lane] = scratch_vectors[NEW_WEIGHT_ROW + 1, lane]
