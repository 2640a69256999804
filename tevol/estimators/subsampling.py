"""Estimate the covariance of the gradient over many sequences from a subsample of them.

A subsample can miss a rare pair altogether. Along such directions in θ, the Hessian of all
sequences replaces the measured covariance. The two are equal for a pair whose own count determines
its energy, because that count has a Poisson distribution. The subsample is enlarged until it
measures the other directions.
"""

import math

import numpy as np

from tevol.alphabet import DISTINCT_PAIRS, Floats
from tevol.estimators.base import compute_gauge_mask
from tevol.estimators.cholesky import invert_symmetric
from tevol.estimators.data import Alignment, ContactData

_MIN_SAMPLE_FRACTION = 0.1
_MIN_SAMPLE_SIZE = 30_000  # sequences, in all alignments together
_SAMPLE_SIZE_MULTIPLE = 2560  # 64 chains x 40 draws, so that the sample consists of complete groups
# With this many contacts in the subsample, a direction is halfway between Hessian and measurement.
_PRIOR_CONTACT_COUNT = 30
# The limit on the fraction of a pair's variance that is neither measured nor from its own count.
_MAX_UNMEASURED_FRACTION = 0.1


def choose_sample_size(data: ContactData, curvature: Floats, prior_precision: Floats) -> int | None:
    """Return how many sequences of each alignment give the gradient's covariance; None for all.

    `curvature` (pair, pair) is the Hessian of the fit to `data`, without `prior_precision`.
    """
    alignments = data.alignments
    sequence_count = alignments[0].total_weight
    min_size = max(_MIN_SAMPLE_SIZE / len(alignments), _MIN_SAMPLE_FRACTION * sequence_count)
    sample_size = _SAMPLE_SIZE_MULTIPLE * math.ceil(min_size / _SAMPLE_SIZE_MULTIPLE)
    if sample_size >= sequence_count or not _are_equal_streams(alignments):
        return None

    covariance = invert_symmetric(curvature + prior_precision)
    gauge_mask = compute_gauge_mask(data.counts)
    gauge_covariance = covariance[gauge_mask].mean(axis=0)
    variances = covariance.diagonal() - 2 * gauge_covariance + gauge_covariance[gauge_mask].mean()
    pair_counts = data.counts[DISTINCT_PAIRS]
    variances = variances[pair_counts > 0]
    poisson_fractions = 1 / np.maximum(variances * pair_counts[pair_counts > 0], 1)
    while sample_size < sequence_count:
        reliability = 1 / (1 + _get_prior_curvature(sample_size / sequence_count) * variances)
        if ((1 - poisson_fractions) * (1 - reliability**2)).max() <= _MAX_UNMEASURED_FRACTION:
            return sample_size
        sample_size *= 2
    return None


def _are_equal_streams(alignments: list[Alignment]) -> bool:
    """Return whether `alignments` have equally many unrelated sequences, in the order drawn."""
    return all(
        alignment.is_stream_prefix
        and not alignment.family_count
        and alignment.total_weight == alignments[0].total_weight
        for alignment in alignments
    )


def extrapolate_covariance(
    sample_covariance: Floats, sample_fraction: float, curvature: Floats
) -> Floats:
    """Estimate the gradient's covariance on all sequences from that on `sample_fraction` of them.

    `curvature` is the Hessian on all sequences. Along a direction with many contacts in the
    subsample, the result is `sample_covariance` / `sample_fraction`. Along one with few, it is
    `curvature`, times any excess variance of the former, which is due to autocorrelation.
    """
    identity = np.eye(len(curvature))
    prior_curvature = _get_prior_curvature(sample_fraction)
    inverse = invert_symmetric(curvature + prior_curvature * identity)
    measured_covariance = sample_covariance / sample_fraction
    mean_ratio = np.vdot(inverse, measured_covariance) / np.vdot(inverse, curvature)
    model_covariance = np.fmax(mean_ratio, 1) * curvature
    reliability = identity - prior_curvature * inverse  # its eigenvalues are between 0 and 1
    deviation = reliability @ (measured_covariance - model_covariance) @ reliability
    return np.asarray(model_covariance + deviation)


def _get_prior_curvature(sample_fraction: float) -> float:
    """Return the curvature on all sequences at which a subsample's reliability is one half."""
    return _PRIOR_CONTACT_COUNT * (1 - sample_fraction) / sample_fraction
