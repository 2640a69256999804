"""This module chooses a cell's sampling method, and tunes its Markov chains with pilot runs.

The methods are tried in order of increasing cost, each within a budget of sweeps. Chains under
selection are slow, so their thinning is extrapolated from a pilot run with less thinning.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import ResidueCodes
from tevol.cancellation import raise_if_cancelled
from tevol.kernels.portable_math import LN2
from tevol.model.cell import Cell
from tevol.model.threading import compute_default_T_fold
from tevol.sampling.base import BLOCK_SIZE, Sampler
from tevol.sampling.diagnostics import (
    MAX_INDEPENDENT_TAU,
    MAX_RHAT,
    MixingDiagnostics,
    compute_sequence_energies,
    diagnose_block,
)
from tevol.sampling.exact import ExactSampler
from tevol.sampling.mcmc import (
    BURN_IN_DRAW_COUNT,
    CHAIN_COUNT,
    ChainState,
    MarkovChains,
    create_dispersed_state,
)
from tevol.sampling.phases import ComponentPhases, find_phases
from tevol.sampling.rejection import (
    ThresholdChains,
    ThresholdFilter,
    compute_acceptance_probability,
    create_unreachable_threshold_error,
    find_proposal_temperature,
    update_proposal_temperature,
)
from tevol.sampling.selection import SelectionChains, Surrogate

# Each method may use this much thinning before the next method is tried.
MAX_HEAT_BATH_THINNING = 12
MAX_SWAP_THINNING = 256
MAX_JUMP_THINNING = 32
MAX_TEMPERED_THINNING = 256
MAX_FALLBACK_TAU = 3  # accepted when the last method reaches its limit; `ess` reports the loss
UNCONVERGED_THINNING = 4  # low, to limit the time spent on a cell that failed to converge

# An escape run continues until every quenched chain has regenerated, or until its move limit.
QUENCHED_CHAIN_COUNT = 512
MAX_ESCAPE_MOVES = 512
MAX_TEMPERED_ESCAPE_MOVES = 16384
MAX_ESCAPE_DRAWS = 256  # the thinning must fit the slowest escape into this many draws

TEMPERATURE_STEP_RATIO = 1.25
HIGH_TEMPERATURE_THINNING = 8  # the highest temperature must decorrelate within this many sweeps
# This is Δβ x sd(E) between adjacent temperatures, at which 44% of exchanges are accepted.
THERMODYNAMIC_STEP_LENGTH = 1.1
MAX_TEMPERATURE_COUNT = 48
LADDER_TRIAL_MOVE_COUNTS = (32, 64)

# These control the search for T_proposal under an energy threshold.
MAX_TEMPERATURE_TRIALS = 6
TARGET_THRESHOLD_ACCEPTANCE_RATE = 0.015
MIN_THRESHOLD_ACCEPTANCE_RATE = 0.001

# The remaining constants apply under selection.
MIN_SURROGATE_COMPETITOR_COUNT = 128
MAX_SURROGATE_SITE_COUNT = 2 * 10**6  # competitors x sequence length
TARGET_WALK_ACCEPTANCE_RATE = 0.5
MIN_SURROGATE_ITERATIONS = 6
SWEEPS_PER_ITERATION = 8
# These limit the walks between two draws of a pilot run.
MAX_HEAT_BATH_WALKS = 4  # at a free composition
MAX_SWAP_WALKS = 12  # at a fixed composition
MAX_TEMPERED_WALKS = 48  # with replica exchange
# The highest-temperature replica has at most this selection, and at least this T_evol.
TOP_REPLICA_SELECTION = 10
TOP_REPLICA_T_EVOL = 2  # in standard deviations of the matrix
# This is the overhead of one threading call, in folds. A fold costs about as much to thread as to
# update in one move of a walk.
_THREADING_CALL_COST = 3000


@dataclass(frozen=True)
class MCMCSampler(Sampler):
    """This sampler runs Markov chains with the parameters that a pilot run selected."""

    initial_state: ChainState  # the final state of the pilot run
    thinning: int  # moves between draws
    is_converged: bool
    pilot_diagnostics: MixingDiagnostics
    phases: list[ComponentPhases] | None = None
    beta_ratio: tuple[float, ...] = (1.0,)  # T_evol / T for each replica
    warm_up_moves: int = 0  # moves before the burn-in draws of each block
    threshold_filter: ThresholdFilter | None = None
    surrogate: Surrogate | None = None
    is_exact = False
    has_chains = True

    def create_chains(self, cell: Cell) -> MarkovChains:
        """Create the Markov chains for `cell`, with this sampler's surrogate or filter, if any."""
        if self.surrogate is not None:
            return SelectionChains(cell, self.surrogate, self.beta_ratio)
        if self.threshold_filter is None:
            return MarkovChains(cell, self.phases, self.beta_ratio)
        return ThresholdChains(cell, self.threshold_filter, self.phases, self.beta_ratio)

    @property
    def effective_thinning(self) -> int:
        """The number of moves between recorded draws, which is a mean under a threshold."""
        return round(
            self.thinning
            / (1 if self.threshold_filter is None else self.threshold_filter.acceptance_rate)
        )

    @property
    def cost_per_sequence(self) -> int:
        """The cost in sweeps. A jump costs two, and each surrogate competitor costs one half."""
        sweep_cost = 1 if self.surrogate is None else max(len(self.surrogate.competitors) // 2, 1)
        return self.effective_thinning * (
            len(self.beta_ratio) * sweep_cost + (0 if self.phases is None else 2)
        )

    @property
    def settings(self) -> dict[str, int]:
        return {
            "burn_in": self.warm_up_moves + BURN_IN_DRAW_COUNT * self.effective_thinning,
            "thinning": self.effective_thinning,
            "phases": max((len(component.prior) for component in self.phases or []), default=0),
            "rungs": len(self.beta_ratio),
        }

    def get_diagnostics(self, sequence_count: int) -> MixingDiagnostics:
        return self.pilot_diagnostics

    def iter_blocks(self, cell: Cell, positions: range) -> Iterator[ResidueCodes]:
        """Yield the blocks at `positions`, and complete the last block for the diagnostics.

        Under selection, the last block is not completed, because that would be too slow.
        """
        return self._iter_blocks(cell, positions, complete_last_block=self.surrogate is None)

    def sample_sequences(self, cell: Cell, positions: range) -> ResidueCodes:
        """Return exactly the sequences at `positions`, without completing the last block."""
        blocks = list(self._iter_blocks(cell, positions, complete_last_block=False))
        return np.concatenate(blocks)[: len(positions)]

    def _iter_blocks(
        self, cell: Cell, positions: range, *, complete_last_block: bool
    ) -> Iterator[ResidueCodes]:
        """Yield the blocks (sequence, site) at `positions`, each sampled from `initial_state`.

        If `complete_last_block` is false, the last block has only the draws that `positions` needs.
        """
        chains = self.create_chains(cell)
        # Without replica exchange, only sweeps enter and leave metastable states, so the warm-up
        # omits jumps to save time.
        warm_up_chains = (
            MarkovChains(chains.cell) if self.phases and len(self.beta_ratio) == 1 else chains
        )
        for position in positions[::BLOCK_SIZE]:
            state = warm_up_chains.sample_draws(
                self.initial_state, self.warm_up_moves, f"warm up {position}"
            ).final_state
            draw_count = math.ceil(
                (BLOCK_SIZE if complete_last_block else min(positions.stop - position, BLOCK_SIZE))
                / CHAIN_COUNT
            )
            result = chains.sample_block(state, self.thinning, f"block {position}", draw_count)
            yield result.sequences.reshape(-1, cell.graph.length)

    def sample_trial_block(self, cell: Cell) -> ResidueCodes:
        return (
            self.create_chains(cell)
            .sample_block(self.initial_state, self.thinning, "trial")
            .sequences
        )


def tune_free_sampler(cell: Cell) -> Sampler:
    """Create a sampler for a free composition.

    The result is an `ExactSampler`, unless heat-bath sweeps are faster or the acceptance rate of
    exact rejection sampling is too low. In those cases, the result is an `MCMCSampler`.
    """
    exact_sampler = ExactSampler.create_narrow(cell)
    # A heat-bath sequence costs `thinning` sweeps, plus one sweep for its diagnostics.
    max_thinning = min(math.ceil(exact_sampler.cost_per_sequence) - 2, MAX_HEAT_BATH_THINNING)
    if max_thinning < 1:
        return exact_sampler
    heat_bath_sampler = _tune_thinning(
        MarkovChains(cell), create_dispersed_state(cell), 1, max_thinning
    )
    if heat_bath_sampler.is_converged:
        return heat_bath_sampler
    return exact_sampler.widen_envelope(cell) or tune_jump_sampler(cell, heat_bath_sampler)


def tune_swap_sampler(cell: Cell) -> MCMCSampler:
    """Create a sampler for a fixed composition, with replica exchange if swaps do not converge."""
    swap_sampler = _tune_thinning(
        MarkovChains(cell), create_dispersed_state(cell), 1, MAX_SWAP_THINNING
    )
    if swap_sampler.is_converged:
        return swap_sampler
    return _tune_replica_exchange(cell, None, _create_quenched_state(cell))


def tune_threshold_sampler(
    cell: Cell, E_c: float, tune_source: Callable[[Cell], Sampler]
) -> Sampler:
    """Create a sampler at a proposal temperature where enough draws are accepted below `E_c`.

    `tune_source` creates the sampler without the threshold. The thinning of an `MCMCSampler` is
    tuned again on the accepted draws. Raises InputError if `E_c` is too low.
    """
    T_proposal = find_proposal_temperature(cell, E_c)
    trials: dict[float, tuple[Sampler, ThresholdFilter]] = {}
    while T_proposal not in trials and len(trials) < MAX_TEMPERATURE_TRIALS:
        proposal_cell = replace(cell, T_evol=T_proposal)
        trial_sampler = tune_source(proposal_cell)
        sequences = trial_sampler.sample_trial_block(proposal_cell)
        energies = compute_sequence_energies(cell, sequences)
        acceptance_rate = float(
            np.float32(compute_acceptance_probability(cell, E_c, T_proposal, energies).mean())
        )
        trials[T_proposal] = (
            trial_sampler,
            ThresholdFilter(E_c, T_proposal, acceptance_rate, trial_sampler.is_converged),
        )
        if acceptance_rate < TARGET_THRESHOLD_ACCEPTANCE_RATE:
            T_proposal = update_proposal_temperature(cell, E_c, T_proposal, energies)

    sampler, threshold_filter = max(trials.values(), key=lambda trial: trial[1].acceptance_rate)
    if threshold_filter.acceptance_rate < MIN_THRESHOLD_ACCEPTANCE_RATE:
        raise create_unreachable_threshold_error(
            E_c,
            f"rejection sampling has an acceptance rate of {threshold_filter.acceptance_rate:.2g} "
            f"at the best proposal temperature ({threshold_filter.T_proposal:g}), and requires at "
            f"least {MIN_THRESHOLD_ACCEPTANCE_RATE:g}",
        )
    if isinstance(sampler, ExactSampler):
        return replace(sampler, threshold_filter=threshold_filter)
    assert isinstance(sampler, MCMCSampler)
    sampler = replace(
        sampler,
        thinning=math.ceil(sampler.thinning * threshold_filter.acceptance_rate),
        threshold_filter=threshold_filter,
    )
    if not sampler.is_converged:
        return sampler
    retuned_sampler = _tune_thinning(
        sampler.create_chains(cell),
        sampler.initial_state,
        sampler.thinning,
        4 * sampler.thinning + 4,
    )
    return replace(
        retuned_sampler, warm_up_moves=sampler.warm_up_moves, threshold_filter=threshold_filter
    )


def tune_jump_sampler(cell: Cell, unconverged_sampler: MCMCSampler) -> MCMCSampler:
    """Create a sampler that jumps between the phases that trapped `unconverged_sampler`.

    Replica exchange is added if sweeps and jumps alone do not converge.
    """
    quenched_state = _create_quenched_state(cell)
    phases = find_phases(cell, unconverged_sampler.initial_state[:, 0])
    jump_sampler = _tune_warm_up_and_thinning(
        MarkovChains(cell, phases), quenched_state, MAX_ESCAPE_MOVES, MAX_JUMP_THINNING
    )
    if jump_sampler.is_converged:
        return jump_sampler
    return _tune_replica_exchange(cell, phases, quenched_state)


def _create_quenched_state(cell: Cell) -> ChainState:
    """Return the state of QUENCHED_CHAIN_COUNT overdispersed chains after four sweeps at T_evol.

    Quenching is an abrupt decrease in temperature, which traps chains in metastable states.
    """
    return (
        MarkovChains(cell)
        .sample_draws(create_dispersed_state(cell, QUENCHED_CHAIN_COUNT), 4, "quench")
        .final_state
    )


def _tune_replica_exchange(
    cell: Cell, phases: list[ComponentPhases] | None, quenched_state: ChainState
) -> MCMCSampler:
    """Create a replica exchange sampler whose replicas are initialized from `quenched_state`."""
    chains = MarkovChains(cell, phases, choose_temperature_ladder(cell))
    replicas = np.resize(quenched_state, (len(chains.beta_ratio), CHAIN_COUNT, cell.graph.length))
    return _tune_warm_up_and_thinning(
        chains, replicas.swapaxes(0, 1), MAX_TEMPERED_ESCAPE_MOVES, MAX_TEMPERED_THINNING
    )


def _tune_thinning(
    chains: MarkovChains, initial_state: ChainState, thinning: int, max_thinning: int
) -> MCMCSampler:
    """Increase `thinning`, up to `max_thinning`, until a block's draws are nearly independent.

    Every trial starts from `initial_state`, so a successful trial also validates its burn-in. If no
    trial succeeds, the result has `is_converged=False`.
    """
    while True:
        raise_if_cancelled()
        stream_name = f"pilot {chains.phases is not None} {len(chains.beta_ratio)} {thinning}"
        sequences, final_state, _ = chains.sample_block(initial_state, thinning, stream_name)
        diagnostics = diagnose_block(chains.cell, sequences)
        tau = diagnostics.tau
        is_final_fallback = len(chains.beta_ratio) > 1 and thinning >= max_thinning
        if tau <= (MAX_FALLBACK_TAU if is_final_fallback else MAX_INDEPENDENT_TAU):
            return MCMCSampler(
                final_state, thinning, True, diagnostics, chains.phases, chains.beta_ratio
            )
        # `thinning * tau` estimates the required thinning. Stop early if it far exceeds the limit.
        if thinning >= max_thinning or thinning * tau > 4 * max_thinning:
            return MCMCSampler(
                final_state,
                UNCONVERGED_THINNING,
                False,
                diagnostics,
                chains.phases,
                chains.beta_ratio,
            )
        # The growth factor is reduced because noise inflates tau, and capped because a large tau
        # may reflect only the initial transient.
        thinning = min(max(round(thinning * min(tau / 1.35, 6)), thinning + 1), max_thinning)


def _tune_warm_up_and_thinning(
    chains: MarkovChains, quenched_state: ChainState, max_move_count: int, max_thinning: int
) -> MCMCSampler:
    """Run until every chain has regenerated, within `max_move_count`, and then tune the thinning.

    A chain regenerates when it accepts a jump or visits the highest temperature. Jumps neither
    enter nor leave a state that they almost never propose, such as two domains separated by a
    domain wall. At equilibrium, such a state may be too rare for a pilot run to sample, and yet
    contribute most of the counts of a rare pair. Quenched chains often start in such states, so
    they measure the escape time.
    """
    state = quenched_state.copy()
    has_regenerated = np.zeros((*state.shape[:2], len(chains.cell.graph.components)), bool)
    completed_moves = 0
    while len(pending_chains := np.flatnonzero(~has_regenerated.all(axis=(1, 2)))):
        if completed_moves >= max_move_count:
            diagnostics = MixingDiagnostics(math.inf, math.inf)
            return MCMCSampler(
                state, UNCONVERGED_THINNING, False, diagnostics, chains.phases, chains.beta_ratio
            )
        # Each run extends the total by 1/8, which bounds the overshoot of the escape time.
        move_count = max(16, completed_moves // 8)
        result = chains.sample_draws(
            state[pending_chains],
            move_count,
            f"escape {completed_moves}",
            has_regenerated=has_regenerated[pending_chains],
        )
        state[pending_chains] = result.final_state
        has_regenerated[pending_chains] = result.has_regenerated
        completed_moves += move_count
    sampler = _tune_thinning(
        chains, state[:CHAIN_COUNT], math.ceil(completed_moves / MAX_ESCAPE_DRAWS), max_thinning
    )
    return replace(sampler, warm_up_moves=completed_moves // 2) if sampler.is_converged else sampler


def choose_temperature_ladder(cell: Cell) -> tuple[float, ...]:
    """Choose T_evol / T for each replica, in equal steps of thermodynamic length.

    The ratios decrease from 1 to a temperature at which the chains mix rapidly.
    """
    beta_ratio = _build_geometric_ladder(cell)
    for move_count in LADDER_TRIAL_MOVE_COUNTS:
        initial_state = create_dispersed_state(cell).repeat(len(beta_ratio), axis=1)
        final_state = (
            MarkovChains(cell, beta_ratio=tuple(beta_ratio))
            .sample_draws(initial_state, move_count, f"ladder {move_count}")
            .final_state
        )
        beta_ratio = respace_temperature_ladder(
            beta_ratio,
            np.median(compute_sequence_energies(cell, final_state), axis=0) / cell.T_evol,
        )
    return tuple(beta_ratio.tolist())


def _build_geometric_ladder(cell: Cell) -> NDArray[np.float64]:
    """Return a geometric series of T_evol / T, ending where sweeps alone give independent draws."""
    initial_state = create_dispersed_state(cell)
    beta_ratio = [1.0]
    while True:
        raise_if_cancelled()
        beta_ratio.append(beta_ratio[-1] / TEMPERATURE_STEP_RATIO)
        heated_cell = replace(cell, T_evol=cell.T_evol / beta_ratio[-1])
        sequences = (
            MarkovChains(heated_cell)
            .sample_block(initial_state, HIGH_TEMPERATURE_THINNING, "melt")
            .sequences
        )
        if diagnose_block(heated_cell, sequences).tau <= MAX_INDEPENDENT_TAU:
            return np.array(beta_ratio)


def respace_temperature_ladder(
    beta_ratio: NDArray[np.float64], reduced_energies: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Interpolate `beta_ratio` at equal steps of thermodynamic length, with fixed endpoints.

    `reduced_energies` is the typical E / T_evol at each ratio. Since dE/dβ = -var(E), the length of
    a step is Δβ x sd(E) = sqrt(-Δβ ΔE).
    """
    step_lengths = np.sqrt(np.maximum(-np.diff(beta_ratio) * np.diff(reduced_energies), 1e-6))
    cumulative_lengths = np.r_[0, np.cumsum(step_lengths)]
    temperature_count = min(
        math.ceil(cumulative_lengths[-1] / THERMODYNAMIC_STEP_LENGTH) + 1, MAX_TEMPERATURE_COUNT
    )
    respaced_ratio = np.interp(
        np.linspace(0, cumulative_lengths[-1], temperature_count), cumulative_lengths, beta_ratio
    )
    # Rounding to float32 removes the last bits, which a fused multiply-add in `interp` can change.
    return np.asarray(respaced_ratio.astype(np.float32), np.float64)


def tune_selection_sampler(cell: Cell) -> MCMCSampler:
    """Create a sampler under selection, with replica exchange if walks alone do not converge."""
    surrogate, initial_state = _fit_surrogate(cell)
    max_walk_count = MAX_HEAT_BATH_WALKS if cell.ensemble.composition is None else MAX_SWAP_WALKS
    min_beta_ratio = min(
        TOP_REPLICA_SELECTION / cell.ensemble.selection,
        cell.T_evol / (TOP_REPLICA_T_EVOL * compute_default_T_fold(cell.epsilon)),
    )
    if min_beta_ratio > 0.7:  # the temperature range is too narrow for replica exchange to help
        return _extrapolate_thinning(
            SelectionChains(cell, surrogate), initial_state, 8 * max_walk_count
        )
    untempered_sampler = _extrapolate_thinning(
        SelectionChains(cell, surrogate), initial_state, max_walk_count
    )
    if untempered_sampler.is_converged:
        return untempered_sampler
    # Exchanges occur only between walks, so shorter walks make them more frequent.
    surrogate = replace(surrogate, max_sweep_count=max(surrogate.max_sweep_count // 2, 2))
    beta_ratio, initial_state = _choose_selection_ladder(
        cell, surrogate, untempered_sampler.initial_state, min_beta_ratio
    )
    return _extrapolate_thinning(
        SelectionChains(cell, surrogate, beta_ratio), initial_state, MAX_TEMPERED_WALKS
    )


def _fit_surrogate(cell: Cell) -> tuple[Surrogate, ChainState]:
    """Select the competitors that contribute most to 1 - P_nat for the sequences that walks reach.

    The subset doubles until the walks reach TARGET_WALK_ACCEPTANCE_RATE or its size limit. The
    walks that rank the competitors skip the Metropolis test, which approaches equilibrium fastest.
    Returns the surrogate and the final state of the chains.

    A competitor is an alternative fold, and a walk is a run of sweeps against the subset alone.
    """
    threader = cell.ensemble.create_threading(cell.epsilon)
    length = cell.graph.length
    competitors = threader.competitors
    state = create_dispersed_state(cell)
    target_size = max(MIN_SURROGATE_COMPETITOR_COUNT, len(competitors) // 256)
    max_size = min(len(competitors), MAX_SURROGATE_SITE_COUNT // length)
    competitor_weights = threader.compute_competitor_weights(state[:, 0])
    for iteration in itertools.count():
        raise_if_cancelled()
        subset_size = min(target_size, max_size)
        # A walk of this many sweeps costs as much as threading on all competitors.
        break_even_sweep_count = (len(competitors) + _THREADING_CALL_COST) / (subset_size * length)
        subset = competitors.select_folds(
            np.argsort(-competitor_weights, kind="stable")[:subset_size]
        )
        chains = SelectionChains(
            cell, Surrogate(subset, min(2 * math.ceil(break_even_sweep_count), 16))
        )
        state = chains.run_surrogate_walk(state, SWEEPS_PER_ITERATION, f"learn {iteration}")[0]
        # Earlier iterations decay by a factor of 3/4, in an exponential moving sum.
        competitor_weights = competitor_weights * 3 // 4 + threader.compute_competitor_weights(
            state[:, 0]
        )
        if iteration >= MIN_SURROGATE_ITERATIONS:
            state = chains.sample_draws(
                state, chains.surrogate.max_sweep_count, f"settle {iteration}", 3
            ).final_state
            chains = SelectionChains(cell, chains.surrogate)  # resets the acceptance counters
            state = chains.sample_draws(
                state, chains.surrogate.max_sweep_count, f"accept {iteration}", 3
            ).final_state
            if (
                chains.accepted_count >= TARGET_WALK_ACCEPTANCE_RATE * chains.walk_count
                or target_size >= max_size
            ):
                break
            target_size *= 2
    return chains.surrogate, state


def _choose_selection_ladder(
    cell: Cell, surrogate: Surrogate, initial_state: ChainState, min_beta_ratio: float
) -> tuple[tuple[float, ...], ChainState]:
    """Choose beta ratios from 1 to `min_beta_ratio`, in equal steps of thermodynamic length.

    Returns the ratios, and a state in which each replica comes from the nearest trial ratio.
    """
    geometric_ratios = [1.0]
    while geometric_ratios[-1] > min_beta_ratio:
        geometric_ratios.append(max(geometric_ratios[-1] * 0.7, min_beta_ratio))
    beta_ratio = np.array(geometric_ratios)
    for move_count in LADDER_TRIAL_MOVE_COUNTS:
        chains = SelectionChains(cell, surrogate, tuple(beta_ratio.tolist()))
        final_state = chains.sample_draws(
            initial_state.repeat(len(beta_ratio), axis=1), move_count, f"ladder {move_count}"
        ).final_state
        negative_log_weights = -LN2 * chains.compute_log2_weights(
            final_state, chains.compute_log2_P_nat(final_state)
        )
        trial_ratio = beta_ratio
        beta_ratio = respace_temperature_ladder(
            trial_ratio, np.median(negative_log_weights, axis=0)
        )
    nearest_indices = np.abs(np.subtract.outer(beta_ratio, trial_ratio)).argmin(axis=1)
    return tuple(beta_ratio.tolist()), np.ascontiguousarray(final_state[:, nearest_indices])


def _extrapolate_thinning(
    chains: SelectionChains, state: ChainState, max_walk_count: int
) -> MCMCSampler:
    """Create a sampler whose thinning is extrapolated from the first trial with R-hat < MAX_RHAT.

    Each trial continues from the previous `state`, with at most `max_walk_count` walks per draw. If
    no trial succeeds, the result has `is_converged=False`.
    """
    # Start at half the maximum walk length. A walk needs an even number of sweeps.
    thinning = max(chains.surrogate.max_sweep_count // 4 * 2, 2)
    max_thinning = max_walk_count * chains.surrogate.max_sweep_count
    while True:
        raise_if_cancelled()
        stream_name = f"pilot {len(chains.beta_ratio)} {thinning}"
        sequences, state, _ = chains.sample_block(state, thinning, stream_name)
        rhat, tau = diagnostics = diagnose_block(chains.cell, sequences)
        sampler = MCMCSampler(
            state,
            thinning,
            True,
            diagnostics,
            beta_ratio=chains.beta_ratio,
            surrogate=chains.surrogate,
        )
        if tau <= MAX_INDEPENDENT_TAU:
            return sampler
        if rhat < MAX_RHAT:
            # Draws that are one autocorrelation time apart have a tau of about 1.3. The
            # divisor is 2 x 1.3, because the thinning is rounded up to an even number.
            predicted_diagnostics = diagnostics._replace(tau=MAX_INDEPENDENT_TAU)
            return replace(
                sampler,
                thinning=2 * math.ceil(thinning * tau / 2.6),
                pilot_diagnostics=predicted_diagnostics,
            )
        # `thinning * tau` estimates the required thinning. Stop early if it far exceeds the limit.
        if thinning >= max_thinning or thinning * tau > 12 * max_thinning:
            return replace(sampler, thinning=UNCONVERGED_THINNING, is_converged=False)
        thinning = min(2 * math.ceil(thinning * min(tau / 10, 3)), max_thinning)
