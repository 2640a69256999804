"""Measure the overdispersion of an alignment about a fit, relative to independent sequences.

At the true θ, the gradient from each contact has mean zero. For independent sequences, the expected
square of its sum then equals the sum of its squares. Related sequences have correlated deviations,
which increase the former. There are enough contacts to measure this ratio accurately, without a
tree and in linear time. The ratio also includes any contact-specific preference that the shared
matrix does not model.
"""

from collections.abc import Callable

import numpy as np

from tevol.alphabet import ALPHABET_SIZE, GAP, Floats
from tevol.cancellation import raise_if_cancelled
from tevol.estimators.data import Alignment, Dispersion, GroupLabels, SequenceBatch
from tevol.kernels.simd import copy_aligned

_PARTITION_COUNT = 16
_GRADIENT_STRIDE = ALPHABET_SIZE + 1
# The variance that one count contributes. A pair or an amino acid with less gets a lower weight.
_SINGLE_COUNT_VARIANCE = 0.25
_PROFILE_PRIOR_VARIANCE = 20 * _SINGLE_COUNT_VARIANCE
_MAX_CONTACT_LEVERAGE = 0.75


def measure_dispersion(
    alignment: Alignment,
    accumulate_gradients: Callable[[SequenceBatch, GroupLabels, int, Floats], None],
) -> Dispersion:
    """Measure the gradient's variance on `alignment`, relative to that of independent sequences.

    `alignment` must be one batch, in random order.
    `accumulate_gradients(batch, groups, stride, gradients)` adds the model's gradient to
    `gradients` (group, directed edge x stride, amino acid). The reference variance is measured
    between random partitions of the batch, which removes the correlation between related sequences.
    """
    (batch,) = alignment.iter_batches()
    partition_count = min(_PARTITION_COUNT, len(batch.weights))
    edge_count = alignment.graph.directed_edges.shape[1]
    gradient = copy_aligned(np.zeros((edge_count, _GRADIENT_STRIDE, ALPHABET_SIZE)))
    gradient_sum, square_sum = np.zeros((2, *gradient.shape))
    for offset in range(partition_count):
        raise_if_cancelled()
        partition = batch.select_rows(slice(offset, None, partition_count))
        gradient[:] = 0
        single_group = np.zeros(len(partition.weights), np.int64)
        accumulate_gradients(
            partition, single_group, _GRADIENT_STRIDE, gradient.reshape(1, -1, ALPHABET_SIZE)
        )
        # The last row holds the site's gradient, summed over the neighbour's amino acids.
        gradient[:, GAP] = gradient[:, :GAP].sum(axis=1)
        gradient_sum += gradient
        square_sum += np.square(gradient, out=gradient)
    variance = (partition_count * square_sum - gradient_sum**2) / (partition_count - 1)
    variance = variance.clip(1e-12)
    neighbor_profile = alignment.compute_profile()[alignment.graph.directed_edges[1], :, None]
    neighbor_profile /= neighbor_profile.sum(axis=1, keepdims=True).clip(1e-300)
    return Dispersion(
        _compute_site_dispersion(gradient_sum[:, GAP], variance[:, GAP]),
        _compute_contact_dispersion(gradient_sum[:, :GAP], variance[:, :GAP], neighbor_profile),
    )


def _compute_site_dispersion(gradient: Floats, variance: Floats) -> float:
    """Compute the overdispersion factor of the amino acid counts at single sites.

    `gradient` (directed edge, amino acid) is summed over all sequences, and `variance` is its
    variance for independent sequences, with the same shape.
    """
    return _compute_dispersion_ratio(gradient**2 - variance, variance, variance.sum(axis=0))


def _compute_contact_dispersion(
    gradient: Floats, variance: Floats, neighbor_profile: Floats
) -> float:
    """Compute the dispersion of the pairs at contacts, after removing that of single sites.

    `gradient` (directed edge, neighbour's amino acid, site's amino acid) is summed over all
    sequences, and `variance` is its variance for independent sequences. `neighbor_profile`
    (directed edge, neighbour's amino acid, 1) holds the neighbour's amino acid frequencies.

    The gradient of each amino acid at a site is distributed over the neighbour's amino acids in
    proportion to `variance`. These proportions are noisy for a rare amino acid, so they are shrunk
    toward `neighbor_profile`.
    """
    site_variance = variance.sum(axis=1, keepdims=True)
    neighbor_fraction = (variance + _PROFILE_PRIOR_VARIANCE * neighbor_profile) / (
        site_variance + _PROFILE_PRIOR_VARIANCE
    )
    residual = gradient - neighbor_fraction * gradient.sum(axis=1, keepdims=True)
    residual_variance = (
        variance * (1 - neighbor_fraction) ** 2 + (site_variance - variance) * neighbor_fraction**2
    )
    pair_variance = residual_variance.sum(axis=0)
    # If one contact dominates a pair's variance, the fitted θ has absorbed much of its residual.
    leverage = residual_variance / pair_variance * (1 + np.eye(ALPHABET_SIZE))
    leverage = leverage.clip(max=_MAX_CONTACT_LEVERAGE)
    # Weighting by `pair_variance` itself would favour the pairs absent from large families.
    expected_variance = (
        np.outer(pair_variance.sum(axis=1), pair_variance.sum(axis=0)) / pair_variance.sum()
    )
    excess_variance = (residual**2 - residual_variance) / (1 - leverage)
    return _compute_dispersion_ratio(excess_variance, residual_variance, expected_variance)


def _compute_dispersion_ratio(
    excess_variance: Floats, variance: Floats, expected_variance: Floats
) -> float:
    """Compute 1 + Σ `excess_variance` / Σ `variance`, clipped to at least 1.

    `excess_variance` (directed edge, ...) is the squared gradient minus `variance`, its expectation
    for independent sequences. The sums are weighted so that each amino acid or pair contributes
    equally, unless its `expected_variance` (...), a total over all edges, is very small.
    """
    weights = 1 / (expected_variance + _SINGLE_COUNT_VARIANCE)
    relative_excess = (weights * excess_variance.sum(axis=0)).sum() / (
        weights * variance.sum(axis=0)
    ).sum()
    return max(1 + float(relative_excess), 1)
