"""This module samples exactly below an energy threshold E_c, however rare such sequences are.

Sequences are proposed without a threshold, at an inverse temperature β' >= β where E_c is a typical
energy. A proposal with E < E_c is accepted with probability exp((β' - β)(E - E_c)), which reweights
exp(-β'E) to exp(-βE). The choice of β' = 1 / T_proposal affects only the acceptance rate.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import Floats
from tevol.cancellation import raise_if_cancelled
from tevol.errors import InputError
from tevol.kernels import portable_math
from tevol.model.cell import MAX_SPAN_OVER_T, Cell
from tevol.sampling.diagnostics import compute_sequence_energies
from tevol.sampling.mcmc import (
    BURN_IN_DRAW_COUNT,
    DRAWS_PER_BLOCK,
    ChainResult,
    ChainState,
    MarkovChains,
    create_dispersed_state,
)
from tevol.sampling.phases import ComponentPhases

TARGET_FRACTION_BELOW_THRESHOLD = 0.4  # annealing stops when this fraction of draws has E < E_c
MAX_DRAW_COUNT_FACTOR = 20  # a chain may use this multiple of the expected number of draws


@dataclass(frozen=True)
class ThresholdFilter:
    """This filter converts draws at `T_proposal` to draws at T_evol with energies below `E_c`."""

    E_c: float
    T_proposal: float
    acceptance_rate: float  # the estimated fraction of draws that are accepted
    is_source_converged: bool  # whether the sampler at `T_proposal` converged

    def sample_acceptance_mask(
        self, cell: Cell, stream_name: str, energies: Floats
    ) -> NDArray[np.bool_]:
        """Return a random boolean mask that is true for the accepted draws among `energies`."""
        probabilities = compute_acceptance_probability(cell, self.E_c, self.T_proposal, energies)
        return (
            cell.generate_random_words(f"{stream_name} keep", probabilities.shape)
            < probabilities * 2**32
        )


def compute_acceptance_probability(
    cell: Cell, E_c: float, T_proposal: float, energies: Floats
) -> Floats:
    """Compute exp((1/T_proposal - 1/T_evol)(E - E_c)) for `energies` below `E_c`, or else 0."""
    is_below_threshold = energies < E_c
    probabilities = np.zeros(energies.shape)
    log2_slope = (1 / T_proposal - 1 / cell.T_evol) / portable_math.LN2
    probabilities[is_below_threshold] = portable_math.exp2(
        log2_slope * (energies[is_below_threshold] - E_c)
    )
    return probabilities


def find_proposal_temperature(cell: Cell, E_c: float) -> float:
    """Find an initial T_proposal by simulated annealing, starting from `cell.T_evol`.

    Raises InputError if annealing finds no energy below `E_c`.
    """
    state = create_dispersed_state(cell)
    min_energy = math.inf
    # An infinite T_evol is replaced by 100 times the energy range, or by 1 if that range is 0.
    T = cell.T_evol if cell.T_evol < math.inf else 100 * float(np.ptp(cell.epsilon)) or 1.0
    best_fraction = 0.0
    best_T = T
    while best_fraction < TARGET_FRACTION_BELOW_THRESHOLD:
        chains = MarkovChains(replace(cell, T_evol=T))
        sequences, state, _ = chains.sample_draws(
            state, 2, "anneal", BURN_IN_DRAW_COUNT, draw_count=8
        )
        energies = compute_sequence_energies(cell, sequences)
        min_energy = min(min_energy, energies.min())
        fraction_below_threshold = (energies < E_c).mean()
        if fraction_below_threshold > best_fraction:
            best_fraction = fraction_below_threshold
            best_T = T
        if not energies.std() or _get_min_temperature(cell) >= T:
            break
        # Raise β by 0.3 / sd(E), limited to an increase of 2% to 100%.
        T = _clip_temperature(cell, T / (1 + np.clip(0.3 * T / energies.std(), 0.02, 1)))
    if not best_fraction:
        raise create_unreachable_threshold_error(
            E_c, f"the lowest energy that annealing finds is {min_energy:.6g}"
        )
    return best_T


def update_proposal_temperature(
    cell: Cell, E_c: float, T_proposal: float, energies: Floats
) -> float:
    """Take a clipped Newton step from `T_proposal` toward the temperature with mean energy `E_c`.

    The derivative dE/dβ = -var(E) is estimated from `energies`, which were sampled at `T_proposal`.
    """
    energy_sd = float(energies.std()) or math.inf
    # The energy error is clipped to 3 standard deviations, and the change in β to 30%.
    relative_step = np.clip((energies.mean() - E_c) / energy_sd, -3, 3) * T_proposal / energy_sd
    return _clip_temperature(cell, T_proposal / (1 + np.clip(relative_step, -0.3, 0.3)))


def _get_min_temperature(cell: Cell) -> float:
    """Return the lowest supported temperature, given the energy range of `cell.epsilon`."""
    return float(np.ptp(cell.epsilon)) / MAX_SPAN_OVER_T


def _clip_temperature(cell: Cell, T: float) -> float:
    """Round `T` to six significant digits, and clip it to [`_get_min_temperature`, T_evol]."""
    return min(max(float(f"{T:.6g}"), _get_min_temperature(cell)), cell.T_evol)


def create_unreachable_threshold_error(E_c: float, reason: str) -> InputError:
    """Create the InputError for an energy threshold `E_c` that is too low, with its `reason`."""
    return InputError(f"E_c = {E_c:g} cannot be reached: {reason}. Raise E_c.")


class ThresholdChains(MarkovChains):
    """The chains run at T_proposal, and record only the draws that `threshold_filter` accepts.

    The accepted draws also form a Markov chain, so the standard diagnostics apply to them.
    """

    def __init__(
        self,
        cell: Cell,
        threshold_filter: ThresholdFilter,
        phases: list[ComponentPhases] | None,
        beta_ratio: tuple[float, ...],
    ) -> None:
        super().__init__(replace(cell, T_evol=threshold_filter.T_proposal), phases, beta_ratio)
        self._target_cell = cell
        self._threshold_filter = threshold_filter

    def sample_block(
        self,
        initial_state: ChainState,
        thinning: int,
        stream_name: str,
        draw_count: int = DRAWS_PER_BLOCK,
    ) -> ChainResult:
        """Run each chain until it has a complete block of accepted draws, ignoring `draw_count`."""
        required_count = BURN_IN_DRAW_COUNT + DRAWS_PER_BLOCK
        state = initial_state.copy()
        accepted_draws = np.empty((required_count, len(state), self.cell.graph.length), np.uint8)
        accepted_counts = np.zeros(len(state), int)
        for round_index in range(
            math.ceil(MAX_DRAW_COUNT_FACTOR / self._threshold_filter.acceptance_rate)
        ):
            raise_if_cancelled()
            pending_chains = np.flatnonzero(accepted_counts < required_count)
            if not len(pending_chains):
                break
            result = self.sample_draws(
                state[pending_chains],
                thinning,
                f"{stream_name} {round_index}",
                draw_count=required_count,
            )
            energies = compute_sequence_energies(self.cell, result.sequences)
            is_accepted = self._threshold_filter.sample_acceptance_mask(
                self._target_cell, f"{stream_name} {round_index}", energies
            )
            output_indices = accepted_counts[pending_chains] + is_accepted.cumsum(axis=0) - 1
            draw_indices, chain_indices = np.nonzero(
                is_accepted & (output_indices < required_count)
            )
            accepted_draws[
                output_indices[draw_indices, chain_indices], pending_chains[chain_indices]
            ] = result.sequences[draw_indices, chain_indices]
            state[pending_chains] = result.final_state
            accepted_counts[pending_chains] = output_indices[-1] + 1
        if accepted_counts.min() < required_count:
            if self._threshold_filter.is_source_converged or not accepted_counts.any():
                raise create_unreachable_threshold_error(
                    self._threshold_filter.E_c,
                    f"{np.count_nonzero(accepted_counts < required_count)} of {len(state)} Markov "
                    f"chains produced fewer than the required {required_count} accepted draws with "
                    "an energy below E_c",
                )
            # The cell is already marked as not equilibrated, so fill the block by repeating the
            # accepted draws.
            accepted_draws = np.resize(
                accepted_draws[np.arange(required_count)[:, None] < accepted_counts],
                accepted_draws.shape,
            )
        return ChainResult(accepted_draws[BURN_IN_DRAW_COUNT:], state, result.has_regenerated)
