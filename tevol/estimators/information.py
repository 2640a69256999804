"""Estimate the Fisher information of a cell or pool, from a sample of constant size.

The information about θ is the covariance of the pair counts. Equilibrium sequences measure it for
the common pairs, and mutants of them for the rare pairs. Multiple importance sampling combines the
two into one weighted sample, so the estimate is positive semidefinite.
"""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tevol.alphabet import PAIR_COUNT, Floats, ResidueCodes
from tevol.cancellation import raise_if_cancelled
from tevol.estimators.data import Alignment, SequenceBatch
from tevol.estimators.moments import create_model_cell, merge_equivalent_alignments
from tevol.estimators.rare_pairs import Mutants, sample_mutants
from tevol.kernels.information import add_weighted_moments
from tevol.model.contact_graph import ContactGraph
from tevol.sampling.factory import create_sampler
from tevol.sampling.mcmc import CHAIN_COUNT

SAMPLE_SIZE = 4096  # equilibrium sequences, over all cells of a pool
MAX_MEMBER_COUNT = 256  # a larger pool is represented by a stratified sample of its cells
MUTANT_EQUIVALENT_COUNT = 64  # a pair's mutants have the weight of this many sampled contacts
_MIN_EXPECTED_COUNT = 1e-100  # keeps the importance weights finite
_ROUNDING_MARGIN = 1e-12  # keeps the covariance positive semidefinite despite rounding errors


class FisherInformation(NamedTuple):
    """The moments of the pair counts, for one sequence from each alignment."""

    matrix: Floats  # (pair, pair)
    half_matrices: Floats  # (2, pair, pair): the estimates from each half of the sample
    expected_counts: Floats  # (pair)
    is_equilibrated: bool = True  # False if the sampler of new sequences did not converge


class _HalfSample(NamedTuple):
    """Half of the equilibrium sequences of one alignment."""

    alignment: Alignment
    sequences: ResidueCodes
    sequence_weight: float  # the number of the pool's alignments that each sequence represents


def estimate_fisher_information(alignments: list[Alignment], theta: Floats) -> FisherInformation:
    """Estimate the information about `theta` (pair) in one sequence from each of `alignments`.

    If the alignments are long enough prefixes of their streams, their first sequences are the
    sample. Otherwise, new ones are drawn with a fixed seed. The returned arrays may be cached, and
    must not be modified.
    """
    N_seq = alignments[0].total_weight
    has_streams = all(
        alignment.is_stream_prefix and alignment.batch_reader for alignment in alignments
    )
    if has_streams and N_seq >= _get_member_sample_size(len(alignments)):
        return _estimate_from_alignments(alignments, theta, N_seq)
    models = merge_equivalent_alignments(alignments)
    if len(alignments) == 1 and models[0].beta_ratio == 1:
        composition = models[0].composition
        composition_key = None if composition is None else tuple(composition.tolist())
        return _estimate_for_cell(models[0].graph, composition_key, theta.astype(float).tobytes())
    return _estimate_from_alignments(
        [replace(model, batch_reader=None) for model in models], theta, N_seq
    )


@functools.lru_cache(maxsize=8)
def _estimate_for_cell(
    graph: ContactGraph, composition_key: tuple[int, ...] | None, theta_bytes: bytes
) -> FisherInformation:
    """Estimate a cell's information from new sequences. The cache serves the cell's replicas."""
    composition = None if composition_key is None else np.array(composition_key)
    model = Alignment(graph, composition, 1, None)
    return _estimate_from_alignments([model], np.frombuffer(theta_bytes), 1)


def _get_member_sample_size(alignment_count: int) -> int:
    """Return the even number of sequences that are used from each of a pool's alignments."""
    return max(2 * math.ceil(SAMPLE_SIZE / 2 / alignment_count), CHAIN_COUNT)


def _select_members(alignments: list[Alignment]) -> list[Alignment]:
    """Select about MAX_MEMBER_COUNT of `alignments` at most, reweighted to represent them all.

    Each combination of temperature, length and composition is a stratum, whose folds are sampled at
    equal intervals of `_compute_exposure`.
    """
    if len(alignments) <= MAX_MEMBER_COUNT:
        return alignments
    strata: dict[tuple[object, ...], list[Alignment]] = {}
    for alignment in alignments:
        composition = None if alignment.composition is None else alignment.composition.tobytes()
        key = alignment.beta_ratio, alignment.graph.length, composition
        strata.setdefault(key, []).append(alignment)
    members = []
    for stratum in strata.values():
        stratum.sort(key=lambda alignment: _compute_exposure(alignment.graph))
        count = math.ceil(MAX_MEMBER_COUNT * len(stratum) / len(alignments))
        selected = [stratum[(2 * k + 1) * len(stratum) // (2 * count)] for k in range(count)]
        scale = sum(member.total_weight for member in stratum) / sum(
            member.total_weight for member in selected
        )
        members += [
            replace(member, total_weight=scale * member.total_weight) for member in selected
        ]
    return members


def _compute_exposure(graph: ContactGraph) -> float:
    """Count the contacts, with most weight on those of low degree, where rare pairs occur."""
    return float((0.5 ** graph.degree[graph.contacts].sum(axis=1)).sum())


def _load_sequences(
    alignment: Alignment, theta: Floats, count: int, seed: int
) -> tuple[ResidueCodes, bool]:
    """Return `count` stored or else new sequences, and False if a new sampler did not converge."""
    raise_if_cancelled()
    if batches := list(alignment.iter_batches(count)):
        return np.concatenate([batch.sequences for batch in batches]), True
    cell = create_model_cell(theta, alignment, seed)
    sampler = create_sampler(cell)
    return sampler.sample_sequences(cell, range(count)), sampler.is_converged


def _estimate_from_alignments(
    alignments: list[Alignment], theta: Floats, N_seq: float
) -> FisherInformation:
    """Estimate the information of `alignments`, divided by `N_seq`."""
    members = _select_members(alignments)
    sample_size = _get_member_sample_size(len(alignments))
    samples = []
    is_equilibrated = True
    sampled_counts = np.zeros(PAIR_COUNT)
    for seed, member in enumerate(members):
        sequences, is_converged = _load_sequences(member, theta, sample_size, seed)
        is_equilibrated &= is_converged
        sampled_counts += SequenceBatch(
            sequences, member.graph.contacts, np.ones(len(sequences))
        ).count_pairs()
        # Even and odd positions of a stream belong to different Markov chains.
        sequence_weight = member.total_weight / N_seq / len(sequences)
        samples += [
            _HalfSample(member, sequences[half::2].copy(), sequence_weight) for half in (0, 1)
        ]

    rng = np.random.default_rng(0)
    sample_fraction = 1 / len(samples)
    all_mutants = [
        sample_mutants(
            sample.sequences, sample.alignment, theta, sampled_counts, rng, sample_fraction
        )
        for sample in samples
    ]
    return _combine_samples(samples, all_mutants)._replace(is_equilibrated=is_equilibrated)


def _combine_samples(samples: list[_HalfSample], all_mutants: list[Mutants]) -> FisherInformation:
    """Compute the weighted covariance of the counts within each alignment, and sum it.

    `samples` alternates between the two halves of each alignment. A sequence with the counts n can
    be drawn directly, or as a mutant for any of its rare pairs. Dividing by the total density of
    those sources, 1 / `sequence_weight` + `pair_densities` @ n, counts it once.
    """
    mutant_counts = np.zeros(PAIR_COUNT)
    for sample, mutants in zip(samples, all_mutants, strict=True):
        weights = sample.sequence_weight * mutants.weights
        mutant_counts += np.bincount(mutants.pair_indices, weights, PAIR_COUNT)
    pair_densities = (
        MUTANT_EQUIVALENT_COUNT * (mutant_counts > 0) / mutant_counts.clip(_MIN_EXPECTED_COUNT)
    )

    product_sums = np.zeros((2, PAIR_COUNT, PAIR_COUNT))
    count_sums = np.zeros((len(samples), PAIR_COUNT))
    total_weights = np.empty(len(samples))
    scratch_arrays = np.zeros((2, PAIR_COUNT)), np.empty(PAIR_COUNT, np.uint32)
    # The counts of an alignment at another temperature are multiplied by its `beta_ratio`.
    scales = np.array([sample.alignment.beta_ratio**2 for sample in samples])
    for index, (sample, mutants) in enumerate(zip(samples, all_mutants, strict=True)):
        raise_if_cancelled()
        mutant_numerators = (
            sample.sequence_weight * mutants.weights * pair_densities[mutants.pair_indices]
        )
        total_weights[index] = add_weighted_moments(
            np.concatenate([sample.sequences, mutants.sequences]),
            sample.alignment.graph.contacts,
            scales[index] * np.concatenate([np.ones(len(sample.sequences)), mutant_numerators]),
            1 / sample.sequence_weight,
            pair_densities,
            count_sums[index],
            product_sums[index % 2],
            *scratch_arrays,
        )
    for product_sum in product_sums:
        diagonal = product_sum.diagonal() * (1 + _ROUNDING_MARGIN)
        product_sum += product_sum.T
        np.fill_diagonal(product_sum, diagonal)

    def sum_mean_products(sums: Floats, weights: Floats) -> Floats:
        """Sum weight x mean x mean over the rows of `sums`, whose means are `sums / weights`."""
        return np.asarray((sums.T / weights) @ sums)

    matrix = product_sums.sum(axis=0) - sum_mean_products(
        count_sums[::2] + count_sums[1::2], total_weights[::2] + total_weights[1::2]
    )
    for half in (0, 1):
        product_sums[half] -= sum_mean_products(count_sums[half::2], total_weights[half::2])
    return FisherInformation(matrix, 2 * product_sums, (1 / scales) @ count_sums)
