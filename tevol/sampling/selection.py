"""This module samples sequences under selection, with weights exp(-E/T_evol) P_nat^selection.

It uses the surrogate transition method (Liu, 2001). A few hundred competitors account for most of
1 - P_nat, so a chain runs a *walk* of several sweeps against that subset alone. The walk's final
sequence is then threaded on all competitors, and a Metropolis test corrects for the omitted ones.
A walk applies its moves in forward and then reverse order, so it satisfies detailed balance, and
the distribution is exact for any subset.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import ALPHABET_SIZE, Floats
from tevol.cancellation import raise_if_cancelled
from tevol.kernels import portable_math, selection
from tevol.kernels.alphabet_simd import build_lookup_table
from tevol.kernels.selection import (
    MAX_LOG2_FACTOR,
    CompetitorIndex,
    WalkWorkspace,
    WeightParameters,
)
from tevol.kernels.simd import LANE_COUNT, copy_aligned
from tevol.model.cell import Cell
from tevol.model.competitors import Competitors
from tevol.model.contact_graph import compute_csr_offsets, to_csr_arrays
from tevol.sampling.diagnostics import compute_sequence_energies
from tevol.sampling.mcmc import (
    ChainResult,
    ChainState,
    MarkovChains,
    from_simd_layout,
    to_simd_layout,
)


@dataclass(frozen=True, eq=False)
class Surrogate:
    """A surrogate approximates P_nat during a walk, with a subset of the competitors.

    A competitor is an alternative fold, and P_nat is the probability of the native fold among the
    competitors. A walk is a run of sweeps that ends with one Metropolis test.
    """

    competitors: Competitors
    max_sweep_count: int  # per walk

    @cached_property
    def kernel_arrays(self) -> list[NDArray[np.uint32]]:
        """The arrays of `CompetitorIndex`, with contact counts instead of `placeholder_energy`."""
        length = self.competitors.length
        j, i = self.competitors.native_contacts
        native_codes = j * length + i
        [competitor_codes] = self.competitors.contact_codes
        fold_contacts = [codes[codes > 0] for codes in (native_codes, *competitor_codes)]
        # For each site, this maps (is a competitor, neighbor count, neighbors) to a list of folds.
        neighbor_sets: list[dict[Any, list[int]]] = [defaultdict(list) for _ in range(length)]
        for fold, contact_codes in enumerate(fold_contacts):
            site_neighbors: list[list[int]] = [[] for _ in range(length)]
            for code in contact_codes.tolist():
                site_neighbors[code // length].append(code % length)
                site_neighbors[code % length].append(code // length)
            for site, neighbors in enumerate(site_neighbors):
                neighbor_sets[site][fold > 0, len(neighbors), tuple(neighbors)].append(fold)
        # Sorting puts the native first, and groups sets of equal size for the branch predictor.
        members_and_folds = [
            (key[-1], site_sets[key]) for site_sets in neighbor_sets for key in sorted(site_sets)
        ]
        partners = [
            sorted({site for key in site_sets for site in key[-1]}) for site_sets in neighbor_sets
        ]
        set_members, set_folds = zip(*members_and_folds, strict=True)
        return [
            *to_csr_arrays(partners),
            compute_csr_offsets(neighbor_sets),
            *to_csr_arrays(set_members),
            *to_csr_arrays(set_folds),
            np.array([len(codes) for codes in fold_contacts], np.uint32),
        ]


class SelectionChains(MarkovChains):
    """The chains sample `cell` by walks against `surrogate`, and count the accepted walks.

    In replica exchange, each replica raises the entire weight, including the selection factor, to
    the power of its `beta_ratio`.
    """

    def __init__(
        self, cell: Cell, surrogate: Surrogate, beta_ratio: tuple[float, ...] = (1.0,)
    ) -> None:
        self.cell = cell
        self.phases = None
        self.beta_ratio = beta_ratio
        self.surrogate = surrogate
        self._selection = cell.ensemble.selection
        self._uses_swaps = cell.ensemble.composition is not None
        self._threader = threader = cell.ensemble.create_threading(cell.epsilon)
        quantized_epsilon = threader.quantized_epsilon[:ALPHABET_SIZE, :ALPHABET_SIZE]
        midrange_energy = (int(quantized_epsilon.min()) + int(quantized_epsilon.max())) // 2
        # The additional row and column are for the kernel's placeholder residue.
        padded_matrix = np.pad(quantized_epsilon, (0, 1), constant_values=midrange_energy).view(
            np.float32
        )
        beta_evol = threader.energy_resolution / (cell.T_evol * portable_math.LN2)
        beta_fold = threader.beta
        self._weight_parameters = [
            WeightParameters(padded_matrix, beta_fold, ratio * beta_evol, ratio * self._selection)
            for ratio in beta_ratio
        ]
        *csr_arrays, contact_counts = surrogate.kernel_arrays
        self._competitor_index = CompetitorIndex._make(
            [*csr_arrays, (contact_counts.astype(int) * midrange_energy).astype(np.uint32)]
        )
        length = cell.graph.length
        reduced_energies = (quantized_epsilon - midrange_energy) * beta_fold
        # These are the shapes of the fields of `WalkWorkspace`, in order, without the lane axis.
        shapes = (2, length), (2, len(contact_counts)), (length,), (length + 2, ALPHABET_SIZE)
        self._workspace = WalkWorkspace(
            *(copy_aligned(np.zeros((*shape, LANE_COUNT), np.uint32)) for shape in shapes)
        )
        self._kernel: Callable[..., None] = selection.run_metropolis_walk
        self._tables: tuple[Any, ...] = ()
        if not self._uses_swaps and reduced_energies.max() <= MAX_LOG2_FACTOR:
            self._kernel = selection.run_heat_bath_walk
            self._tables = (
                build_lookup_table(portable_math.exp2(-reduced_energies)),
                build_lookup_table(reduced_energies),
            )
        self.walk_count = self.accepted_count = 0

    def sample_draws(
        self,
        initial_state: ChainState,
        thinning: int,
        stream_name: str,
        burn_in_count: int = 0,
        draw_count: int = 1,
        has_regenerated: NDArray[np.bool_] | None = None,
    ) -> ChainResult:
        """Discard `burn_in_count` draws and then record `draw_count`, all `thinning` sweeps apart.

        The sweeps between two draws are divided equally among the minimum number of walks.
        `has_regenerated` is ignored, and is true everywhere in the result.
        """
        state = initial_state.copy()
        chain_count, temperature_count, length = initial_state.shape
        sequences = np.empty((burn_in_count + draw_count, chain_count, length), np.uint8)
        walks_per_draw = math.ceil(thinning / self.surrogate.max_sweep_count)
        log_P_nat = self.compute_log2_P_nat(state)
        for draw_index, draw in enumerate(sequences):
            for walk_index in range(walks_per_draw):
                raise_if_cancelled()
                walk_stream_name = f"{stream_name} {draw_index} {walk_index}"
                proposed_state, surrogate_change = self.run_surrogate_walk(
                    state, thinning / walks_per_draw, walk_stream_name
                )
                proposed_log_P_nat = self.compute_log2_P_nat(proposed_state)
                random_words = self.cell.generate_random_words(
                    f"{walk_stream_name} bars", (2, chain_count, temperature_count)
                )
                # Row 0 is for the Metropolis test of the walk, and row 1 is for replica exchange.
                log_uniforms = portable_math.log2((random_words + 0.5) * 2.0**-32)
                log_acceptance_ratio = (
                    self._selection
                    * np.array(self.beta_ratio)
                    * (proposed_log_P_nat - log_P_nat - surrogate_change)
                )
                is_accepted = log_uniforms[0] <= log_acceptance_ratio
                state[is_accepted] = proposed_state[is_accepted]
                log_P_nat[is_accepted] = proposed_log_P_nat[is_accepted]
                self.walk_count += is_accepted.size
                self.accepted_count += int(is_accepted.sum())
                if temperature_count > 1:
                    parity = (draw_index * walks_per_draw + walk_index) % 2
                    self._exchange_replicas(state, log_P_nat, parity, log_uniforms[1])
            draw[:] = state[:, 0]
        return ChainResult(
            sequences[burn_in_count:], state, np.ones((chain_count, temperature_count, 1), bool)
        )

    def compute_log2_P_nat(self, state: ChainState) -> Floats:
        """Compute log2 P_nat against all competitors, with the dimensions (chain, temperature)."""
        flat_sequences = state.reshape(-1, self.cell.graph.length)
        return self._threader.compute_log2_P_nat(flat_sequences).reshape(state.shape[:-1])

    def compute_log2_weights(self, state: ChainState, log_P_nat: Floats) -> Floats:
        """Compute log2 of exp(-E/T_evol) P_nat^selection, given the base-2 `log_P_nat`."""
        reduced_energies = compute_sequence_energies(self.cell, state) / (
            self.cell.T_evol * portable_math.LN2
        )
        return np.asarray(self._selection * log_P_nat - reduced_energies)

    def run_surrogate_walk(
        self, state: ChainState, sweep_count: float, stream_name: str
    ) -> tuple[ChainState, Floats]:
        """Run one walk from `state`, with `sweep_count` rounded up to an even integer.

        All chains visit the same sites in the same order. Returns the final state, and the change
        in the surrogate's log2 P_nat with the dimensions (chain, temperature).
        """
        chain_count, temperature_count, length = state.shape
        sites = partner_sites = (
            np.arange(math.ceil(sweep_count / 2) * length, dtype=np.uint32) % length
        )
        if self._uses_swaps:
            partner_offsets = self.cell.generate_random_words(
                f"{stream_name} swaps", sites.shape
            ) % (length - 1)
            partner_sites = (sites + 1 + partner_offsets) % length
        forward_moves = np.column_stack([sites, partner_sites])
        moves = np.concatenate([forward_moves, forward_moves[::-1]])
        chains = to_simd_layout(state)
        rng_states = to_simd_layout(self.cell.generate_random_words(stream_name, (chain_count, 4)))
        log_P_nat_bits = np.empty((len(chains), temperature_count, 2, LANE_COUNT), np.uint32)
        for vector_index, temperature_index in np.ndindex(chains.shape[:2]):
            raise_if_cancelled()
            self._kernel(
                chains[vector_index, temperature_index],
                rng_states[vector_index],
                moves,
                self._competitor_index,
                self._weight_parameters[temperature_index],
                self._workspace,
                log_P_nat_bits[vector_index, temperature_index],
                *self._tables,
            )
        final_state = np.ascontiguousarray(from_simd_layout(chains)[:chain_count], np.uint8)
        log_P_nat = from_simd_layout(log_P_nat_bits)[:chain_count].view(np.float32).astype(float)
        return final_state, np.diff(log_P_nat)[..., 0]

    def _exchange_replicas(
        self, state: ChainState, log_P_nat: Floats, parity: int, log_uniforms: Floats
    ) -> None:
        """Propose an exchange between temperatures k and k + 1 for each k with this `parity`.

        `state` (chain, temperature, site) and `log_P_nat` (chain, temperature) are updated in
        place. `log_uniforms` (chain, temperature) holds log2 of uniform variates for the Metropolis
        test.
        """
        log_ratios = -np.diff(self.beta_ratio) * np.diff(
            self.compute_log2_weights(state, log_P_nat)
        )
        chain_indices, k = np.nonzero(
            (log_uniforms[:, 1:] <= log_ratios) & (np.arange(log_ratios.shape[1]) % 2 == parity)
        )
        for replica_array in (state, log_P_nat):
            replica_array[chain_indices, k], replica_array[chain_indices, k + 1] = (
                replica_array[chain_indices, k + 1],
                replica_array[chain_indices, k],
            )
