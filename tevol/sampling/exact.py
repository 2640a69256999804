"""This module draws exact, independent samples at a free composition, and estimates ln Z.

It uses rejection sampling: a proposal from the envelope is accepted with a probability equal to its
Boltzmann weight divided by the envelope's upper bound on that weight.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tevol.alphabet import ResidueCodes
from tevol.cancellation import raise_if_cancelled
from tevol.kernels import elimination
from tevol.kernels.elimination import EliminationTables
from tevol.kernels.portable_math import LN2
from tevol.model.cell import Cell
from tevol.sampling.base import BLOCK_SIZE, Sampler
from tevol.sampling.diagnostics import MixingDiagnostics, compute_sequence_energies
from tevol.sampling.envelope import LOW_ACCEPTANCE_RATE, PROPOSAL_BATCH_SIZE, Envelope, fit_envelope
from tevol.sampling.rejection import ThresholdFilter

# These are the numbers of sites in a bucket's scope. Wide tables are 20 times as large.
NARROW_SCOPE_SIZE = 2
WIDE_SCOPE_SIZE = 3
MIN_ENVELOPE_ACCEPTANCE_RATE = 1e-3
TARGET_LOG_Z_STDERR = 0.005
MAX_LOG_Z_BATCH_COUNT = 256


@dataclass(frozen=True)
class ExactSampler(Sampler):
    """This sampler draws independent sequences by rejection sampling from `envelope`."""

    envelope: Envelope
    # With a filter, `envelope` is fitted at `threshold_filter.T_proposal` instead of T_evol.
    threshold_filter: ThresholdFilter | None = None
    is_exact = True
    has_chains = False
    is_converged = True

    @classmethod
    def create_narrow(cls, cell: Cell) -> ExactSampler:
        """Create a sampler for `cell` whose envelope has scopes of NARROW_SCOPE_SIZE sites.

        A scope is the set of sites that index one elimination table.
        """
        return cls(fit_envelope(cell.graph, cell.epsilon, cell.T_evol, NARROW_SCOPE_SIZE))

    def widen_envelope(self, cell: Cell) -> ExactSampler | None:
        """Return a sampler for `cell` that uses a tighter envelope, if `self.envelope` is loose.

        Below LOW_ACCEPTANCE_RATE, an envelope with scopes of WIDE_SCOPE_SIZE sites is fitted, and
        the envelope with the higher acceptance rate is used. Returns None if the best acceptance
        rate is below MIN_ENVELOPE_ACCEPTANCE_RATE.
        """
        best_envelope = self.envelope
        if best_envelope.acceptance_rate < LOW_ACCEPTANCE_RATE:
            wide_envelope = fit_envelope(cell.graph, cell.epsilon, cell.T_evol, WIDE_SCOPE_SIZE)
            if wide_envelope.acceptance_rate > best_envelope.acceptance_rate:
                best_envelope = wide_envelope
        if best_envelope.acceptance_rate >= MIN_ENVELOPE_ACCEPTANCE_RATE:
            return ExactSampler(best_envelope)
        return None

    @property
    def cost_per_sequence(self) -> float:
        """The cost in sweeps. A proposal counts as 0.3, since most rejections occur early."""
        filter_acceptance_rate = (
            1 if self.threshold_filter is None else self.threshold_filter.acceptance_rate
        )
        return (1 + 0.3 / max(self.envelope.acceptance_rate, 1e-9)) / filter_acceptance_rate

    @property
    def settings(self) -> dict[str, int]:
        """The MCMC parameters, with trivial values. "rungs" is the number of temperatures."""
        return {"burn_in": 0, "thinning": 0, "phases": 0, "rungs": 1}

    def get_diagnostics(self, sequence_count: int) -> MixingDiagnostics:
        """Return R-hat = 1 and tau = 1 for any `sequence_count`, because draws are independent."""
        return MixingDiagnostics(1.0, 1.0)

    def iter_blocks(self, cell: Cell, positions: range) -> Iterator[ResidueCodes]:
        """Yield the blocks (sequence, site) at `positions`, applying `threshold_filter` if set."""
        tables = self.envelope.build_tables()
        for position in positions[::BLOCK_SIZE]:
            requested_count = min(BLOCK_SIZE, positions.stop - position)
            stream_name = f"block {position}"
            if self.threshold_filter is None:
                yield self._draw_sequences(cell, tables, stream_name, requested_count)
                continue
            accepted_batches: list[ResidueCodes] = []
            while sum(map(len, accepted_batches)) < requested_count:
                batch_stream_name = f"{stream_name} {len(accepted_batches)}"
                candidates = self._draw_sequences(cell, tables, batch_stream_name, BLOCK_SIZE)
                is_accepted = self.threshold_filter.sample_acceptance_mask(
                    cell, batch_stream_name, compute_sequence_energies(cell, candidates)
                )
                accepted_batches.append(candidates[is_accepted])
            yield np.concatenate(accepted_batches)[:requested_count]

    def sample_trial_block(self, cell: Cell) -> ResidueCodes:
        return self._draw_sequences(cell, self.envelope.build_tables(), "trial", BLOCK_SIZE)

    def _draw_sequences(
        self, cell: Cell, tables: EliminationTables, stream_name: str, sequence_count: int
    ) -> ResidueCodes:
        """Return the first `sequence_count` accepted proposals of the stream `stream_name`."""
        buckets = self.envelope.buckets
        batch = self.envelope.allocate_batch()
        seed = _derive_stream_seed(cell, stream_name)
        sequences = np.empty((sequence_count, cell.graph.length), np.uint8)
        accepted_count = 0
        for batch_index in itertools.count():
            raise_if_cancelled()
            if accepted_count == sequence_count:
                break
            proposal_count = elimination.sample_proposals(
                buckets, tables, seed, batch_index, batch, use_rejection=True
            )
            accepted_count += elimination.collect_accepted(
                batch, proposal_count, sequences[accepted_count:]
            )
        return sequences


def estimate_log_partition_function(cell: Cell) -> tuple[float, float]:
    """Estimate ln Z over all sequences, and its standard error, by importance sampling.

    Z is the envelope's sum times the mean importance weight of its proposals. The weights are at
    most 1, so a rare proposal that was not sampled cannot change their mean by much. Both results
    are NaN if no envelope reaches MIN_ENVELOPE_ACCEPTANCE_RATE.
    """
    sampler = ExactSampler.create_narrow(cell).widen_envelope(cell)
    if sampler is None:
        return math.nan, math.nan
    envelope = sampler.envelope
    seed = _derive_stream_seed(cell, "log Z")
    tables = envelope.build_tables()
    batch = envelope.allocate_batch()
    log_bound = LN2 * envelope.compute_log2_bound(tables)
    if not envelope.is_split:
        return log_bound, 0.0
    # The sample size is fixed in advance, since adaptive stopping would underestimate the error.
    required_count = (1 / envelope.acceptance_rate - 1) / TARGET_LOG_Z_STDERR**2
    batch_count = min(
        max(math.ceil(required_count / PROPOSAL_BATCH_SIZE), 1), MAX_LOG_Z_BATCH_COUNT
    )
    weights = np.empty((batch_count, PROPOSAL_BATCH_SIZE))
    for batch_index in range(len(weights)):
        raise_if_cancelled()
        elimination.sample_proposals(
            envelope.buckets, tables, seed, batch_index, batch, use_rejection=False
        )
        weights[batch_index] = batch.weights
    # The second term allows for one unobserved extreme weight, in case all weights are equal.
    standard_error = math.sqrt(weights.var() / weights.size + weights.size**-2)
    return log_bound + math.log(weights.mean()), standard_error / weights.mean()


def _derive_stream_seed(cell: Cell, stream_name: str) -> np.uint64:
    """Derive a 64-bit seed from the random stream `stream_name` of `cell`."""
    low_word, high_word = cell.generate_random_words(stream_name, (2,)).tolist()
    return np.uint64(high_word << 32 | low_word)
