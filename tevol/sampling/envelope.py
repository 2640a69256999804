"""This module builds the envelope for exact rejection sampling.

The envelope is an upper bound on every sequence's Boltzmann weight that can be summed and sampled
exactly. It comes from weighted mini-bucket elimination (Liu and Ihler, 2011).

`plan_buckets` chooses the order in which the sites are summed out, and splits a site into several
buckets where one table would be too large. `fit_envelope` then tunes the buckets' Hölder weights
and cost shifts. By Hölder's inequality the bound holds for any values of these, so tuning changes
only the acceptance rate.
"""

import functools
import math
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np

from tevol.alphabet import ALPHABET_SIZE, Floats
from tevol.cancellation import raise_if_cancelled
from tevol.kernels import elimination, portable_math
from tevol.kernels.elimination import CONTACT_FACTOR_SIZE, Buckets, EliminationTables, ProposalBatch
from tevol.model.contact_graph import ContactGraph, compute_csr_offsets

MAX_SCOPE_SIZE = 3
# This fraction of a contact's coupling variance remains after one of its sites is summed out.
COUPLING_ATTENUATION = 0.1
SPLIT_LOSS_WEIGHT = 3

# With a power of two, all rows of a batch would map to the same sets of the CPU cache.
PROPOSAL_BATCH_SIZE = 2080
MAX_TABLE_ROW_COUNT = 600_000  # 100 MB of tables
MAX_TUNING_ITERATIONS = 12
TUNING_BATCH_SIZE = 288
TARGET_ACCEPTANCE_RATE = 0.85
LOW_ACCEPTANCE_RATE = 0.05
NEGLIGIBLE_ACCEPTANCE_RATE = 1e-6
MIN_BOUND_IMPROVEMENT = 0.1  # tuning stops when log2 of the bound decreases by less than this
DAMPING = 0.7
MIN_HOLDER_WEIGHT = 0.02
ACCEPTANCE_TEST_BATCH_COUNT = 16


@dataclass(eq=False)
class _Factor:
    """A factor is either a contact or the outgoing message of a bucket."""

    # by site: the approximate variance of the factor's effect on that site; 1 for a contact
    coupling_variances: dict[int, float]
    source_factors: list[_Factor]  # the factors in a message's bucket; empty for a contact


MiniBucketPartition = list[tuple[set[int], list[_Factor]]]  # the scope and factors of each bucket


@functools.lru_cache(maxsize=256)
def plan_buckets(graph: ContactGraph, max_scope_size: int) -> tuple[Buckets, Floats]:
    """Choose an elimination order greedily, with at most `max_scope_size` sites in each scope.

    Returns the buckets and their initial Hölder weights.

    A bucket is a group of factors from which one site is summed out, and its scope is the set of
    the other sites in those factors.
    """
    site_factors: dict[int, list[_Factor]] = {site: [] for site in range(graph.length)}
    for i, j in graph.contacts.tolist():
        contact = _Factor({i: 1.0, j: 1.0}, [])
        site_factors[i].append(contact)
        site_factors[j].append(contact)
    adjacency = {site: set(neighbors) for site, neighbors in enumerate(graph.neighbors)}

    def compute_elimination_cost(site: int) -> tuple[bool, float]:
        """Return whether `site` must be split, and a heuristic cost of eliminating it next."""
        if len(adjacency[site]) <= 1:
            return False, 0
        partition = _partition_factors(site, site_factors[site], max_scope_size)
        fill_edge_count = sum(
            j not in adjacency[i] for scope, _ in partition for i, j in combinations(scope, 2)
        )
        split_loss = sum(
            a * b for a, b in combinations(_compute_coupling_strengths(site, partition), 2)
        )
        return (
            len(partition) > 1,
            SPLIT_LOSS_WEIGHT * split_loss + fill_edge_count + len(adjacency[site]) / 2,
        )

    costs = {site: compute_elimination_cost(site) for site in site_factors}
    site_messages = {}
    holder_weights = []
    while costs:
        raise_if_cancelled()
        site = min(costs, key=costs.__getitem__)
        del costs[site]
        partition = _partition_factors(site, site_factors.pop(site), max_scope_size)
        strengths = _compute_coupling_strengths(site, partition)
        holder_weights += [strength / math.fsum(strengths) for strength in strengths]
        site_messages[site] = [_create_message(scope, factors) for scope, factors in partition]
        for neighbor in adjacency[site]:
            site_factors[neighbor] = [
                factor for factor in site_factors[neighbor] if site not in factor.coupling_variances
            ]
            site_factors[neighbor] += [
                message for message in site_messages[site] if neighbor in message.coupling_variances
            ]
            adjacency[neighbor] = {
                coupled_site
                for factor in site_factors[neighbor]
                for coupled_site in factor.coupling_variances
            } - {neighbor}
        for neighbor in adjacency[site]:
            costs[neighbor] = compute_elimination_cost(neighbor)
    return _pack_buckets(site_messages, graph.length), np.array(holder_weights)


def _partition_factors(
    site: int, factors: list[_Factor], max_scope_size: int
) -> MiniBucketPartition:
    """Assign the `factors` of `site` to buckets by first fit, in descending order of coupling.

    This groups the strongest couplings, because a split loosens the bound little if one of its
    buckets is weakly coupled.
    """
    partition: MiniBucketPartition = [(set(), [])]
    for factor in sorted(
        factors,
        key=lambda factor: (-factor.coupling_variances[site], -len(factor.coupling_variances)),
    ):
        coupled_sites = factor.coupling_variances.keys() - {site}
        for scope, bucket_factors in partition:
            if len(scope | coupled_sites) <= max_scope_size:
                scope |= coupled_sites
                bucket_factors.append(factor)
                break
        else:
            partition.append((coupled_sites, [factor]))
    return partition


def _compute_coupling_strengths(site: int, partition: MiniBucketPartition) -> list[float]:
    """Return the standard deviation of each bucket's effect on `site`, with 0 replaced by 1."""
    return [
        math.sqrt(math.fsum(factor.coupling_variances[site] for factor in factors)) or 1.0
        for _, factors in partition
    ]


def _create_message(scope: set[int], factors: list[_Factor]) -> _Factor:
    """Create the factor over `scope` that results from summing a site out of `factors`."""
    coupling_variances = dict.fromkeys(scope, 0.0)
    for factor in factors:
        attenuation = (
            math.sqrt(COUPLING_ATTENUATION) if factor.source_factors else COUPLING_ATTENUATION
        )
        for site in scope & factor.coupling_variances.keys():
            coupling_variances[site] += attenuation * factor.coupling_variances[site]
    return _Factor(coupling_variances, factors)


def _pack_buckets(site_messages: dict[int, list[_Factor]], length: int) -> Buckets:
    """Convert `site_messages`, whose keys are in elimination order, to the kernel's arrays.

    In each table, sites that are eliminated earlier have smaller strides, so reads are contiguous.

    `site_messages` maps each site to the outgoing messages of its buckets. `length` is the sequence
    length, which pads the unused entries of a scope.
    """
    elimination_steps = {site: step for step, site in enumerate(site_messages)}
    messages = [message for outgoing in site_messages.values() for message in outgoing]
    row_offsets = np.cumsum(
        [0, *(ALPHABET_SIZE ** len(message.coupling_variances) for message in messages)]
    )
    message_offsets = dict(
        zip(messages, (CONTACT_FACTOR_SIZE + row_offsets).tolist(), strict=False)
    )

    scopes = []
    factor_layouts = []
    for message in messages:
        scope = [
            *sorted(message.coupling_variances, key=elimination_steps.__getitem__),
            *[length] * MAX_SCOPE_SIZE,
        ][:MAX_SCOPE_SIZE]
        scopes.append(scope)
        for factor in message.source_factors:
            factor_sites = sorted(factor.coupling_variances, key=elimination_steps.__getitem__)
            strides = {site: ALPHABET_SIZE**k for k, site in enumerate(factor_sites)}
            factor_layouts.append(
                [message_offsets.get(factor, 0), *(strides.get(site, 0) for site in scope)]
            )
    # These are the fields of `Buckets`, in order. A factor layout is an offset and three strides.
    field_values: list[Any] = [
        list(site_messages),
        compute_csr_offsets(list(site_messages.values())),
        scopes,
        row_offsets,
        compute_csr_offsets([message.source_factors for message in messages]),
        np.reshape(factor_layouts, (-1, 4)),
    ]
    return Buckets(*(np.array(field_value, np.uint32) for field_value in field_values))


@dataclass(frozen=True, eq=False)
class Envelope:
    """An envelope is an upper bound on each sequence's Boltzmann weight, for rejection sampling.

    An instance holds the parameters of the elimination tables, but not the tables themselves, so it
    is small enough to cache and to send to workers.
    """

    buckets: Buckets
    log_factors: Floats  # log2 exp(-ε/T) for each ordered pair of amino acids
    holder_weights: Floats  # (bucket)
    cost_shifts: Floats  # (bucket, amino acid)
    acceptance_rate: float

    @property
    def is_split(self) -> bool:
        """Whether any site is split over several buckets. Otherwise, the bound is exact."""
        return len(self.holder_weights) > len(self.buckets.sites)

    def build_tables(self) -> EliminationTables:
        """Sum out all sites, and return the tables from which proposals are sampled."""
        bucket_row_counts = np.diff(self.buckets.row_offsets)
        row_count = int(self.buckets.row_offsets[-1])
        log_factors = np.concatenate([self.log_factors.ravel(), np.empty(row_count)])
        cdf_thresholds = np.empty((row_count, ALPHABET_SIZE + 1), np.int32)
        powered_conditionals = np.empty((ALPHABET_SIZE, row_count), np.float32)
        tables = EliminationTables(
            self.holder_weights, self.cost_shifts, log_factors, cdf_thresholds, powered_conditionals
        )
        elimination.eliminate_sites(
            self.buckets, tables, np.empty((2, ALPHABET_SIZE + 1, bucket_row_counts.max()))
        )
        return tables

    def compute_log2_bound(self, tables: EliminationTables) -> float:
        """Compute log2 of the envelope's sum over all sequences, which is an upper bound on Z.

        That sum is the product of the messages whose scope is empty.
        """
        row_offsets = self.buckets.row_offsets
        return math.fsum(
            tables.log_factors[CONTACT_FACTOR_SIZE + row_offsets[:-1][np.diff(row_offsets) == 1]]
        )

    def allocate_batch(self, batch_size: int = PROPOSAL_BATCH_SIZE) -> ProposalBatch:
        """Allocate the buffers for `batch_size` proposals."""
        residue_codes = np.zeros((len(self.buckets.sites) + 1, batch_size), np.uint8)
        row_indices = np.empty(
            (np.diff(self.buckets.bucket_offsets).max() + 1, batch_size), np.uint32
        )
        weights, acceptance_thresholds, mixture_probabilities = np.empty((3, batch_size))
        return ProposalBatch(
            residue_codes,
            weights,
            acceptance_thresholds,
            mixture_probabilities,
            np.empty(batch_size, np.uint64),
            row_indices,
        )


def fit_envelope(
    graph: ContactGraph, epsilon: Floats, T_evol: float, max_scope_size: int
) -> Envelope:
    """Return the tightest envelope found with at most `max_scope_size` sites in each scope.

    The result is cached, and does not depend on any cell's seed or replica. Its acceptance rate is
    0 if its tables would exceed MAX_TABLE_ROW_COUNT rows.

    The envelope bounds exp(-E/`T_evol`), where E sums `epsilon` (20, 20) over the contacts of
    `graph`. A scope is the set of sites that index one elimination table.
    """
    return _fit_envelope_cached(
        graph, (-epsilon / (T_evol * portable_math.LN2)).tobytes(), max_scope_size
    )


@functools.lru_cache(maxsize=64)
def _fit_envelope_cached(
    graph: ContactGraph, log_factor_bytes: bytes, max_scope_size: int
) -> Envelope:
    """Implement `fit_envelope` with hashable arguments, so that the result can be cached.

    `log_factor_bytes` holds the 20 x 20 float64 values of log2 exp(-ε/T_evol).
    """
    buckets, holder_weights = plan_buckets(graph, max_scope_size)
    initial_envelope = Envelope(
        buckets,
        np.frombuffer(log_factor_bytes),
        holder_weights,
        np.zeros((len(holder_weights), ALPHABET_SIZE)),
        1.0,
    )
    if buckets.row_offsets[-1] > MAX_TABLE_ROW_COUNT:
        return replace(initial_envelope, acceptance_rate=0.0)
    if not initial_envelope.is_split:
        return initial_envelope
    envelope = _tighten_envelope(initial_envelope)
    if not NEGLIGIBLE_ACCEPTANCE_RATE < envelope.acceptance_rate < LOW_ACCEPTANCE_RATE:
        return envelope
    # A single proposal can dominate such a low estimate, so measure the rate on a larger sample.
    tables = envelope.build_tables()
    batch = envelope.allocate_batch()
    accepted_count = 0
    for batch_index in range(ACCEPTANCE_TEST_BATCH_COUNT):
        raise_if_cancelled()
        proposal_count = elimination.sample_proposals(
            buckets, tables, np.uint64(1), batch_index, batch, use_rejection=True
        )
        accepted_count += int(
            (batch.weights[:proposal_count] >= batch.acceptance_thresholds[:proposal_count]).sum()
        )
    return replace(
        envelope,
        acceptance_rate=accepted_count / (ACCEPTANCE_TEST_BATCH_COUNT * PROPOSAL_BATCH_SIZE),
    )


def _tighten_envelope(candidate: Envelope) -> Envelope:
    """Minimize the bound iteratively, starting from `candidate`, and return the best envelope.

    All sites are updated simultaneously, so a step can raise the bound. Such a step is halved.
    """
    best_envelope = candidate
    best_log2_bound = math.inf
    batch = candidate.allocate_batch(TUNING_BATCH_SIZE)
    for iteration in range(MAX_TUNING_ITERATIONS):
        raise_if_cancelled()
        tables = candidate.build_tables()
        improvement = best_log2_bound - candidate.compute_log2_bound(tables)
        if improvement <= 0:
            holder_weights = (best_envelope.holder_weights + candidate.holder_weights) / 2
            cost_shifts = (best_envelope.cost_shifts + candidate.cost_shifts) / 2
            candidate = replace(candidate, holder_weights=holder_weights, cost_shifts=cost_shifts)
            continue
        elimination.sample_proposals(
            candidate.buckets, tables, np.uint64(0), iteration, batch, use_rejection=False
        )
        best_envelope = replace(
            candidate, acceptance_rate=math.fsum(batch.weights) / TUNING_BATCH_SIZE
        )
        best_log2_bound = best_envelope.compute_log2_bound(tables)
        # Extrapolate the acceptance rate over three more improvements of the same size.
        is_projected_rate_negligible = (
            best_envelope.acceptance_rate * portable_math.exp2(min(3 * improvement, 100))
            < NEGLIGIBLE_ACCEPTANCE_RATE
        )
        if (
            best_envelope.acceptance_rate > TARGET_ACCEPTANCE_RATE
            or improvement < MIN_BOUND_IMPROVEMENT
            or is_projected_rate_negligible
        ):
            break
        candidate = _update_weights_and_shifts(best_envelope, tables, batch)
    return best_envelope


def _update_weights_and_shifts(
    envelope: Envelope, tables: EliminationTables, batch: ProposalBatch
) -> Envelope:
    """Take one optimization step on the parameters of `envelope`, using the proposals in `batch`.

    At the minimum of the bound, all buckets of a site have the same marginal distribution of amino
    acids, and the same mutual information between the site and their scope.
    """
    moment_sums = np.zeros((2, *envelope.cost_shifts.shape))
    elimination.add_conditional_moments(envelope.buckets, tables, batch, moment_sums)
    # `moment_sums` holds the sums of the conditional probabilities, and then of their squares. The
    # offset of 1e-9 keeps the logarithms finite.
    marginals = moment_sums[0] / TUNING_BATCH_SIZE + 1e-9
    mean_squares = moment_sums[1] / TUNING_BATCH_SIZE
    bucket_offsets = envelope.buckets.bucket_offsets.astype(int)

    def sum_buckets_by_site(bucket_values: Floats) -> Floats:
        """Replace each row of `bucket_values` with the sum over all buckets of the same site."""
        return np.add.reduceat(bucket_values, bucket_offsets[:-1]).repeat(
            np.diff(bucket_offsets), axis=0
        )

    # This is the Rényi mutual information between the site and the scope, plus a noise floor.
    mutual_information = portable_math.log2((mean_squares / marginals).sum(axis=1).clip(1)) + 0.03
    holder_weights = envelope.holder_weights * np.sqrt(mutual_information)
    holder_weights = (holder_weights / sum_buckets_by_site(holder_weights)).clip(MIN_HOLDER_WEIGHT)
    holder_weights /= sum_buckets_by_site(holder_weights)

    log_marginals = portable_math.log2(marginals)
    mean_log_marginals = sum_buckets_by_site(envelope.holder_weights[:, None] * log_marginals)
    # The second term holds a bucket's marginals constant when its Hölder weight changes.
    shift_update = (
        DAMPING * envelope.holder_weights[:, None] * (mean_log_marginals - log_marginals)
        + (holder_weights - envelope.holder_weights)[:, None] * mean_log_marginals
    )
    return replace(
        envelope, holder_weights=holder_weights, cost_shifts=envelope.cost_shifts + shift_update
    )
