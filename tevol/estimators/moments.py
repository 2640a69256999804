"""Measure the mean and covariance of contact counts, on simulated sequences."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from tevol.alphabet import PAIR_COUNT, PAIR_INDEX, Floats
from tevol.cancellation import raise_if_cancelled
from tevol.estimators.covariance import (
    ClusteredCovariance,
    iter_group_sums,
)
from tevol.estimators.data import Alignment, SequenceBatch
from tevol.model.cell import Cell
from tevol.model.ensembles import create_ensemble
from tevol.sampling.base import BLOCK_SIZE
from tevol.sampling.factory import create_sampler
from tevol.sampling.groups import compute_group_labels
from tevol.sampling.stream import compute_stream_diagnostics, sample_segment

_MOMENT_BLOCK_SIZE = 512


class CountMoments:
    """The moments of an alignment's total pair counts, estimated from any number of sequences.

    Attributes
    ----------
    sample_count
        The number of sequences in `batches`.
    mean, covariance
        The moments of the counts (pair), which are weighted by the alignment's `beta_ratio`.
    mean_covariance
        The sampling covariance of `mean`.
    """

    def __init__(self, alignment: Alignment, batches: Iterable[SequenceBatch]) -> None:
        """Accumulate the moments of the pair counts in one pass over `batches`.

        The moments are rescaled to the `total_weight` and `beta_ratio` of `alignment`.
        """
        self.sample_count = 0
        count_sum = np.zeros(PAIR_COUNT)
        product_sum = np.zeros((PAIR_COUNT, PAIR_COUNT))

        def iter_and_accumulate_batches() -> Iterator[SequenceBatch]:
            """Yield each batch, after adding its per-sequence counts to the running sums."""
            nonlocal count_sum, product_sum
            for batch in batches:
                raise_if_cancelled()
                for start in range(0, len(batch.sequences), _MOMENT_BLOCK_SIZE):
                    block = batch._replace(
                        sequences=batch.sequences[start : start + _MOMENT_BLOCK_SIZE]
                    )
                    counts = block.count_pairs_by_group(np.arange(len(block.sequences)))
                    self.sample_count += len(counts)
                    count_sum = count_sum + counts.sum(axis=0)
                    product_sum = product_sum + counts.T @ counts
                yield batch

        clustered_covariance = ClusteredCovariance(
            [iter_group_sums(iter_and_accumulate_batches(), SequenceBatch.count_pairs_by_group)]
        )
        scatter_matrix = product_sum - np.outer(count_sum, count_sum) / self.sample_count
        scale = alignment.beta_ratio * alignment.total_weight / self.sample_count
        self.mean: Floats = count_sum * scale
        self.covariance: Floats = scatter_matrix * scale * alignment.beta_ratio
        self.mean_covariance: Floats = (
            clustered_covariance.compute_covariances(scatter_matrix)[0] * scale**2
        )


def simulate_moments(
    theta: Floats, model: Alignment, min_sample_count: float, seed: int
) -> tuple[CountMoments, bool]:
    """Estimate the count moments of `model` under `theta`, from `min_sample_count` new sequences.

    `theta` (pair) is ε/T, `model` supplies the contact graph, composition and `beta_ratio`, and
    `seed` selects the random stream. Return the moments, and whether the sampler equilibrated. If
    its tuning failed, only one block is drawn.
    """
    cell = create_model_cell(theta, model, seed)
    sampler = create_sampler(cell)
    chain_moments: list[Floats] = []

    def iter_batches() -> Iterator[SequenceBatch]:
        block_count = math.ceil(min_sample_count / BLOCK_SIZE) if sampler.is_converged else 1
        for block_index in range(block_count):
            raise_if_cancelled()
            span = range(block_index * BLOCK_SIZE, (block_index + 1) * BLOCK_SIZE)
            segment = sample_segment(cell, sampler, span, [])
            chain_moments.append(segment.moments)
            group_labels = compute_group_labels(np.arange(len(segment.sequences)))
            yield SequenceBatch.from_stream(segment.sequences, model.graph, group_labels)

    moments = CountMoments(model, iter_batches())
    diagnostics = compute_stream_diagnostics(sampler, np.concatenate(chain_moments), 1)
    return moments, diagnostics["equilibrated"]


def create_model_cell(theta: Floats, model: Alignment, seed: int) -> Cell:
    """Create the cell with the matrix `theta` (pair), and the graph and ensemble of `model`."""
    epsilon = quantize_theta(model.beta_ratio * theta)[PAIR_INDEX]
    return Cell(epsilon, 1.0, model.graph, create_ensemble(model.composition), seed)


def quantize_theta(theta: Floats) -> Floats:
    """Round `theta` to multiples of 2^-16, so that the fit is reproducible across machines.

    The sampler's stream depends on every bit of θ, and the lowest bits depend on the BLAS library.
    """
    return np.asarray(np.rint(theta * 2.0**16) / 2.0**16 + 0.0)  # adding 0 turns -0 into 0


def merge_equivalent_alignments(alignments: list[Alignment]) -> list[Alignment]:
    """Merge the alignments with the same graph, composition and temperature, for simulation."""
    alignments_by_ensemble: dict[tuple[object, ...], list[Alignment]] = {}
    for alignment in alignments:
        alignments_by_ensemble.setdefault(get_ensemble_key(alignment), []).append(alignment)
    return [
        replace(members[0], total_weight=sum(member.total_weight for member in members))
        for members in alignments_by_ensemble.values()
    ]


def get_ensemble_key(alignment: Alignment) -> tuple[object, ...]:
    """Return a hashable key that is equal for alignments sampled from the same ensemble."""
    composition = None if alignment.composition is None else alignment.composition.tobytes()
    return alignment.graph, composition, alignment.beta_ratio
