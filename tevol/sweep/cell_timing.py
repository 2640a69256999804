"""Estimate the CPU time of sampling or analyzing one cell, from a small part of that work."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tevol.alphabet import DISTINCT_PAIRS, PAIR_COUNT, PAIR_INDEX, ResidueCodes
from tevol.cancellation import (
    CancellationToken,
    OperationCancelled,
    get_current_token,
    raise_if_cancelled,
    use_token,
)
from tevol.estimators.bound import compute_cell_bounds
from tevol.estimators.data import Alignment, ContactData, SequenceBatch
from tevol.estimators.pseudolikelihood import fit_pseudolikelihood
from tevol.model.cell import Cell
from tevol.model.ensembles import FixedCompositionEnsemble
from tevol.sampling import tuning
from tevol.sampling.base import BLOCK_SIZE, Sampler
from tevol.sampling.diagnostics import MAX_INDEPENDENT_TAU, diagnose_block
from tevol.sampling.factory import create_sampler
from tevol.sampling.groups import compute_group_labels
from tevol.sampling.mcmc import (
    CHAIN_COUNT,
    DRAWS_PER_BLOCK,
    ChainState,
    MarkovChains,
    create_dispersed_state,
)
from tevol.sampling.stream import sample_segment

# A forecast measures the autocorrelation time at these thinnings, instead of completing the pilot.
_FORECAST_THINNINGS = (2, 8)
_MIN_FORECAST_THINNING = 16  # the real pilot of a cell with less thinning is quick
_PILOT_BLOCK_COUNT = 1.7  # a pilot costs about this many blocks at its final thinning
_SHORT_DRAW_COUNT = 4  # of each chain, for a sampler that is too slow to time on a block
_QUICK_SEGMENT_SECONDS = 0.05  # a quicker segment is timed again with more blocks
_MAX_TIMED_BLOCK_COUNT = 4
_FITTED_SITE_COUNTS = (100_000, 400_000, 1_600_000, 6_400_000)  # sequences x length
_QUICK_FIT_SECONDS = 0.15  # a quicker fit is timed again at the next size
_WEAK_THETA_SD = 0.5


class _DeadlineToken(CancellationToken):
    """A token that is cancelled with the current token, or when `clock` passes `deadline`."""

    def __init__(self, clock: Callable[[], float], deadline: float) -> None:
        super().__init__(get_current_token())
        self._clock = clock
        self._deadline = deadline

    def is_cancelled(self) -> bool:
        return self._clock() > self._deadline or super().is_cancelled()


class CellTimer:
    """This accumulates the estimated time of `cell` at the sample sizes `N_seq`.

    `clock` returns CPU seconds.
    """

    def __init__(self, cell: Cell, N_seq: Sequence[int], clock: Callable[[], float]) -> None:
        self._cell = cell
        self._N_seq = N_seq
        self._clock = clock
        self.seconds = 0.0
        self.is_lower_bound = False
        self.is_bound_simulated = False  # whether the bound tunes a sampler, to draw new sequences

    @contextlib.contextmanager
    def stop_at(self, deadline: float) -> Iterator[None]:
        """Cancel this block when the clock passes `deadline`, and then set `is_lower_bound`."""
        try:
            with use_token(_DeadlineToken(self._clock, deadline)):
                yield
        except OperationCancelled:
            raise_if_cancelled()
            self.is_lower_bound = True

    @contextlib.contextmanager
    def _add_time(self, scale: float = 1) -> Iterator[None]:
        """Add `scale` times the duration of this block to `seconds`, even if it is cancelled."""
        start_time = self._clock()
        try:
            yield
        finally:
            self.seconds += scale * (self._clock() - start_time)

    def time_sampling(self) -> None:
        """Add the time to tune the cell's sampler, and to draw its sequences."""
        if isinstance(self._cell.ensemble, FixedCompositionEnsemble):
            if self._forecast_swap_sampling():
                return
            self.seconds = 0
        with self._add_time():
            sampler = create_sampler(self._cell)
        is_slow = sampler.surrogate or sampler.cost_per_sequence >= _MIN_FORECAST_THINNING
        if sampler.has_chains and is_slow:
            self._time_short_draws(sampler)
        else:
            self._time_segment(sampler)

    def _time_short_draws(self, sampler: Sampler) -> None:
        """Time a few draws of each chain, and scale by the moves that the tuned `sampler` needs."""
        burn_in = sampler.settings["burn_in"]
        thinning = sampler.settings["thinning"]
        block_count = math.ceil(max(self._N_seq) / BLOCK_SIZE)
        # The last block is completed for the diagnostics, except under selection.
        sequence_count = max(self._N_seq) if sampler.surrogate else block_count * BLOCK_SIZE
        move_count = block_count * burn_in + math.ceil(sequence_count / CHAIN_COUNT) * thinning
        with self._add_time(move_count / (burn_in + _SHORT_DRAW_COUNT * thinning)):
            sampler.sample_sequences(self._cell, range(_SHORT_DRAW_COUNT * CHAIN_COUNT))

    def _time_segment(self, sampler: Sampler) -> None:
        """Time the first sequences of the stream of `sampler`, and scale to all of them."""
        sequence_count = max(self._N_seq)
        if sampler.has_chains:
            sequence_count += -sequence_count % BLOCK_SIZE
        # A subset of a tree's leaves costs more per leaf, so a complete family is timed.
        unit_size = max(len(self._cell.ensemble.tree.leaf_indices), BLOCK_SIZE)
        tuning_seconds = self.seconds
        for unit_count in (1, _MAX_TIMED_BLOCK_COUNT):  # the second amortizes the setup
            sample_size = min(unit_count * unit_size, sequence_count)
            start_time = self._clock()
            self.seconds = tuning_seconds
            with self._add_time(sequence_count / sample_size):
                sample_segment(self._cell, sampler, range(sample_size), self._N_seq)
            if sample_size == sequence_count or self._clock() > start_time + _QUICK_SEGMENT_SECONDS:
                return

    def _forecast_swap_sampling(self) -> bool:
        """Forecast a fixed composition's time from short trials, or return False if it is quick.

        The pilot of a cold cell can take a minute. Its last trials take most of that time, and
        their thinning follows from the autocorrelation time of its first trials.
        """
        chains = MarkovChains(self._cell)
        tau, move_seconds, state = self._run_trials(chains, create_dispersed_state(self._cell))
        if tau < _MIN_FORECAST_THINNING:
            return False
        max_thinning = tuning.MAX_SWAP_THINNING
        if tau > MAX_INDEPENDENT_TAU * max_thinning:
            with self._add_time():
                beta_ratio = tuning.choose_temperature_ladder(self._cell)
            chains = MarkovChains(self._cell, beta_ratio=beta_ratio)
            tau, move_seconds, _ = self._run_trials(chains, state.repeat(len(beta_ratio), axis=1))
            max_thinning = tuning.MAX_TEMPERED_THINNING
            if tau > MAX_INDEPENDENT_TAU * max_thinning:
                self.is_lower_bound = True  # the pilot may give up early, or reach its limit
                return True
        block_count = _PILOT_BLOCK_COUNT + math.ceil(max(self._N_seq) / BLOCK_SIZE)
        self.seconds += block_count * min(tau, max_thinning) * move_seconds
        return True

    def _run_trials(
        self, chains: MarkovChains, state: ChainState
    ) -> tuple[float, float, ChainState]:
        """Return the autocorrelation time in moves, a block's seconds per thinning, and the state.

        The trials of `chains` start from `state`.
        """
        for thinning in _FORECAST_THINNINGS:
            start_time = self._clock()
            with self._add_time():
                sequences, state, _ = chains.sample_block(state, thinning, f"forecast {thinning}")
            move_seconds = (self._clock() - start_time) / thinning
            # The diagnostics' tau saturates at the length of a half chain, but R-hat does not.
            rhat = diagnose_block(self._cell, sequences).rhat
            tau = thinning * (DRAWS_PER_BLOCK / 2 * (rhat**2 - 1) + 1)
            if tau < _MIN_FORECAST_THINNING:
                break
        return tau, move_seconds, state

    def time_analysis(self, replica_count: int) -> None:
        """Add the time of the fits and the bound, whose results `replica_count` cells may share."""
        cell = self._cell
        # The time hardly depends on whether the sequences are at equilibrium.
        draws = MarkovChains(cell).sample_block(create_dispersed_state(cell), 1, "timing").sequences
        sequences = draws.reshape(BLOCK_SIZE, -1)
        # The cost is not proportional to N_seq, so it is interpolated between measured sizes.
        max_size = max(self._N_seq)
        sizes = [math.ceil(site_count / cell.graph.length) for site_count in _FITTED_SITE_COUNTS]
        first_size = min(*self._N_seq, sizes[0])
        sample_sizes = sorted({first_size, *(min(size, max_size) for size in sizes[1:])})
        fit_seconds: list[float] = []
        for sample_size in sample_sizes:
            batch = _build_batch(cell, sequences, sample_size)
            data = _build_contact_data(cell, batch, batch.iter_subsample)
            self.seconds = 0
            with self._add_time():
                fit_pseudolikelihood(data)
            fit_seconds.append(self.seconds)
            if len(fit_seconds) > 1 and self.seconds > _QUICK_FIT_SECONDS:
                break
        sample_sizes = sample_sizes[: len(fit_seconds)]
        if sample_sizes[-1] < max_size:  # extend the last segment
            slope = max(np.diff(fit_seconds)[-1], 0) / np.diff(sample_sizes)[-1]
            fit_seconds.append(fit_seconds[-1] + slope * (max_size - sample_sizes[-1]))
            sample_sizes.append(max_size)
        self.seconds = np.interp(self._N_seq, sample_sizes, fit_seconds).sum()
        if has_bound(cell):
            self._time_bound(
                _build_batch(cell, sequences, min(max_size, BLOCK_SIZE)), replica_count
            )

    def _time_bound(self, batch: SequenceBatch, replica_count: int) -> None:
        """Add the time of the bound on `batch`, without the pilot for any new sequences."""
        self.is_bound_simulated = True

        def read_batches(max_sequence_count: int | None) -> Iterator[SequenceBatch]:
            self.is_bound_simulated = False
            return batch.iter_subsample(max_sequence_count)

        data = _build_contact_data(self._cell, batch, read_batches)
        # A weak θ keeps that pilot short. Its real time is part of the estimate for sampling.
        theta = self._cell.epsilon[DISTINCT_PAIRS] / self._cell.T_evol
        theta *= _WEAK_THETA_SD / max(theta.std(), _WEAK_THETA_SD)
        N_seq = np.array(self._N_seq)
        pair_masks = np.ones((len(N_seq), PAIR_COUNT), bool)
        # A second call measures how much of the first call's work the other replicas reuse.
        for fraction in filter(None, [1 / replica_count, 1 - 1 / replica_count]):
            with self._add_time(fraction):
                compute_cell_bounds(data, theta, N_seq, pair_masks, attractive=False)


def has_bound(cell: Cell) -> bool:
    """Return whether `analyze` computes the Cramér-Rao bound of `cell`."""
    return cell.ensemble.is_boltzmann and math.isfinite(cell.T_evol)


def _build_batch(cell: Cell, sequences: ResidueCodes, sequence_count: int) -> SequenceBatch:
    """Build a batch of `sequence_count` sequences of `cell`, repeating `sequences` if needed."""
    repeated_sequences = np.resize(sequences, (sequence_count, cell.graph.length))
    group_labels = compute_group_labels(np.arange(sequence_count))
    return SequenceBatch.from_stream(repeated_sequences, cell.graph, group_labels)


def _build_contact_data(
    cell: Cell, batch: SequenceBatch, batch_reader: Callable[[int | None], Iterator[SequenceBatch]]
) -> ContactData:
    """Build an estimator's input from `batch`, which the estimator reads with `batch_reader`."""
    alignment = Alignment(
        cell.graph,
        cell.ensemble.composition,
        len(batch.weights),
        batch_reader,
        is_stream_prefix=True,
    )
    return ContactData(
        batch.count_pairs()[PAIR_INDEX], np.nan, alignment_loader=lambda: [alignment]
    )
