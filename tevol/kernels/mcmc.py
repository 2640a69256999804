"""These kernels run one SIMD vector of Markov chains, and record their sequences.

The moves are heat-bath sweeps, swap sweeps, replica exchanges and phase jumps. In replica exchange,
each temperature has one vector of chains, and a mask selects the lanes that are exchanged.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import ALPHABET_SIZE
from tevol.kernels.gibbs import Float32Table, NeighborList, UInt32Array, run_heat_bath_sweep
from tevol.kernels.jit import inline_kernel, kernel
from tevol.kernels.phase_jump import JumpProposal, attempt_phase_jumps
from tevol.kernels.rng import draw_uniform
from tevol.kernels.simd import (
    LANE_COUNT,
    broadcast_word,
    from_bits,
    gather_floats,
    is_less_equal,
    load_vector,
    store_vector,
    to_float,
    vector_log2,
)

_FIBONACCI_HASH_MULTIPLIER = 2654435769  # 2^32 / φ; its multiples are evenly spaced modulo 2^32
# Swaps are proposed in a fixed order, so a high-temperature chain that accepted all of them would
# only rotate its sequence. The acceptance probability is therefore capped below 1.
_LOG2_MAX_ACCEPTANCE = -0.125
# Consecutive jumps amortize the cost of computing the current sequence's importance weight. The
# sweeps between these groups let a chain leave a sequence from which every jump is rejected.
CONSECUTIVE_MOVE_COUNT = 4


@inline_kernel
def _compute_swap_log_ratio(
    chains: UInt32Array,
    neighbor_list: NeighborList,
    step: Any,
    partner_site: int,
    swap_log_ratios: Float32Table,
    row_offset: Any,
) -> Any:
    """Sum the row of `swap_log_ratios` at `row_offset` over the neighbors of the site at `step`.

    A contact with `partner_site` is omitted, because the swap does not change its energy.

    The result is that site's contribution to log2 of the swap's Metropolis ratio at T_evol.
    """
    log_ratio = to_float(broadcast_word(0))
    for k in range(neighbor_list.offsets[step], neighbor_list.offsets[step + 1]):
        if neighbor_list.neighbors[k] != partner_site:
            log_ratio = log_ratio + gather_floats(
                swap_log_ratios, row_offset + load_vector(chains, neighbor_list.neighbors[k])
            )
    return log_ratio


@kernel
def run_swap_sweep(
    chains: UInt32Array,
    rng_state: UInt32Array,
    neighbor_list: NeighborList,
    swap_log_ratios: Float32Table,
    beta_ratio: float,
    move_counter: int,
) -> None:
    """Propose a swap between each site and the site at an offset derived from `move_counter`.

    This is the move at fixed composition: two sites exchange amino acids, subject to a Metropolis
    test. `beta_ratio` x `swap_log_ratios[a, b, c]` is the change in log2 of the Boltzmann weight
    when b replaces a in a contact with c.

    `chains` (site, lane) and `rng_state` (4, lane) are updated in place. `beta_ratio` is T_evol /
    T, and `neighbor_list` gives the order of the sites and their contacts.
    """
    length = len(neighbor_list.sites)
    # Fibonacci hashing maps `move_counter` to an offset from 1 to length - 1.
    partner_offset = 1 + (
        ((move_counter * _FIBONACCI_HASH_MULTIPLIER) & 0xFFFFFFFF) * (length - 1) >> 32
    )
    for step in range(length):
        partner_step = np.uint32(
            step + partner_offset - (length if step + partner_offset >= length else 0)
        )
        i, j = neighbor_list.sites[step], neighbor_list.sites[partner_step]
        code_i, code_j = load_vector(chains, i), load_vector(chains, j)
        row_offset = (code_i * ALPHABET_SIZE + code_j) * ALPHABET_SIZE
        log_ratio = _compute_swap_log_ratio(
            chains, neighbor_list, step, j, swap_log_ratios, row_offset
        ) - _compute_swap_log_ratio(
            chains, neighbor_list, partner_step, i, swap_log_ratios, row_offset
        )
        log_threshold = vector_log2(draw_uniform(rng_state)) - _LOG2_MAX_ACCEPTANCE
        changed_bits = (
            (code_i ^ code_j)
            & is_less_equal(log_threshold, 0.0)
            & is_less_equal(log_threshold, log_ratio * beta_ratio)
        )
        store_vector(chains, i, code_i ^ changed_bits)
        store_vector(chains, j, code_j ^ changed_bits)


class TemperatureLadder(NamedTuple):
    """A ladder defines the temperatures and the energy function for replica exchange."""

    beta_ratio: NDArray[np.float64]  # (temperature): T_evol / T, decreasing from 1
    log_factors: NDArray[np.float64]  # (amino acid, amino acid): log2 exp(-ε / T_evol)
    contacts: UInt32Array  # (contact, 2)


@inline_kernel
def _swap_adjacent_replicas(replicas: UInt32Array, temperature_index: int, mask: Any) -> None:
    """Swap `replicas[temperature_index]` with the next replica, in the lanes of `mask`."""
    colder_replica, warmer_replica = replicas[temperature_index], replicas[temperature_index + 1]
    for row in range(len(colder_replica)):
        changed_bits = (load_vector(colder_replica, row) ^ load_vector(warmer_replica, row)) & mask
        store_vector(colder_replica, row, load_vector(colder_replica, row) ^ changed_bits)
        store_vector(warmer_replica, row, load_vector(warmer_replica, row) ^ changed_bits)


@kernel
def exchange_replicas(
    chains: UInt32Array,
    has_regenerated: UInt32Array,
    rng_state: UInt32Array,
    scratch_vectors: UInt32Array,
    ladder: TemperatureLadder,
    move_counter: int,
) -> None:
    """Propose exchanges between adjacent temperatures of `chains` (temperature, site, lane).

    The parity of `move_counter` selects the even or the odd pairs. This alternation moves a replica
    in a consistent direction. The flags `has_regenerated` (temperature, component, lane) move with
    their replicas, and are set at the highest temperature, where a chain decorrelates.

    `ladder` defines the temperatures and the energy. `rng_state` (4, lane) is advanced in place,
    and row 0 of `scratch_vectors` receives log2 of each lane's acceptance ratio.
    """
    log_ratios = scratch_vectors.view(np.float32)
    for temperature_index in range(move_counter & 1, len(chains) - 1, 2):
        colder_replica, warmer_replica = chains[temperature_index], chains[temperature_index + 1]
        for lane in range(LANE_COUNT):
            log_weight_difference = 0.0
            for k in range(len(ladder.contacts)):
                i, j = ladder.contacts[k, 0], ladder.contacts[k, 1]
                log_weight_difference += (
                    ladder.log_factors[warmer_replica[i, lane], warmer_replica[j, lane]]
                    - ladder.log_factors[colder_replica[i, lane], colder_replica[j, lane]]
                )
            log_ratios[0, lane] = log_weight_difference * (
                ladder.beta_ratio[temperature_index] - ladder.beta_ratio[temperature_index + 1]
            )
        is_accepted = is_less_equal(
            vector_log2(draw_uniform(rng_state)), from_bits(load_vector(scratch_vectors, 0))
        )
        _swap_adjacent_replicas(chains, temperature_index, is_accepted)
        _swap_adjacent_replicas(has_regenerated, temperature_index, is_accepted)
    for component in range(has_regenerated.shape[1]):
        store_vector(has_regenerated[-1], component, 0xFFFFFFFF)


@kernel
def run_chains(
    chains: UInt32Array,
    has_regenerated: UInt32Array,
    rng_state: UInt32Array,
    proposed_chains: UInt32Array,
    scratch_vectors: UInt32Array,
    neighbor_list: NeighborList,
    boltzmann_factors: Any,
    factor_exponents: Float32Table | None,
    swap_log_ratios: Float32Table | None,
    jump_proposal: JumpProposal | None,
    ladder: TemperatureLadder | None,
    move_counter: int,
    thinning: int,
    burn_in_count: int,
    first_chain: int,
    sequences: NDArray[np.uint8],
) -> None:
    """Advance `chains` (temperature, site, lane), and record draws at the lowest temperature.

    The draws go to `sequences` (draw, chain, site), in the LANE_COUNT chains from `first_chain`.
    They are `thinning` moves apart, and the first `burn_in_count` draws are discarded.

    A move consists of a sweep at every temperature (heat bath with `boltzmann_factors`, swaps with
    `swap_log_ratios`), replica exchanges with `ladder`, and a phase jump at the lowest temperature
    with `jump_proposal`. numba prunes each branch whose argument is None.

    `factor_exponents`, if given, holds base-2 exponents that scale `boltzmann_factors`.
    `has_regenerated` (temperature, component, lane) flags the replicas that have accepted a jump or
    visited the highest temperature. `move_counter` selects the swap offsets and the exchange
    parity. `rng_state` (4, lane) is advanced in place, and `proposed_chains` (site, lane) and
    `scratch_vectors` (row, lane) are overwritten.
    """
    coldest_chains = chains[0]
    for draw_index in range(-burn_in_count, len(sequences)):
        for completed_moves in range(0, thinning, CONSECUTIVE_MOVE_COUNT):
            move_count = min(CONSECUTIVE_MOVE_COUNT, thinning - completed_moves)
            for _ in range(move_count):
                move_counter += 1
                for temperature_index in range(len(chains)):
                    if boltzmann_factors is not None:
                        run_heat_bath_sweep(
                            chains[temperature_index],
                            rng_state,
                            neighbor_list,
                            boltzmann_factors,
                            factor_exponents,
                            temperature_index,
                        )
                    if swap_log_ratios is not None:
                        beta_ratio = 1.0 if ladder is None else ladder.beta_ratio[temperature_index]
                        run_swap_sweep(
                            chains[temperature_index],
                            rng_state,
                            neighbor_list,
                            swap_log_ratios,
                            beta_ratio,
                            move_counter,
                        )
                if ladder is not None:
                    exchange_replicas(
                        chains, has_regenerated, rng_state, scratch_vectors, ladder, move_counter
                    )
            if jump_proposal is not None:
                attempt_phase_jumps(
                    coldest_chains,
                    has_regenerated[0],
                    rng_state,
                    proposed_chains,
                    scratch_vectors,
                    jump_proposal,
                    boltzmann_factors,
                    factor_exponents,
                    move_count,
                )
        if draw_index >= 0:
            draw = sequences[draw_index]
            for site in range(len(coldest_chains)):
                for lane in range(LANE_COUNT):
                    draw[np.uint32(first_chain + lane), site] = coldest_chains[site, lane]
