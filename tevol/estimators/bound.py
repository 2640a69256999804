"""Compute the Cramér-Rao bound of one cell or pool from its Fisher information."""

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cholesky, lapack

from tevol.alphabet import Floats
from tevol.estimators.covariance import select_prior_precision
from tevol.estimators.data import ContactData
from tevol.estimators.information import FisherInformation, estimate_fisher_information

# The bound for one sequence is scaled from this N_seq, over the pairs that are expected in it.
REFERENCE_N_SEQ = 10_000


def compute_cell_bounds(
    data: ContactData,
    theta: Floats,
    N_seq: NDArray[np.int64],
    pair_masks: NDArray[np.bool_],
    *,
    attractive: bool,
    include_single_sequence_bound: bool = True,
) -> tuple[Floats, float, int, bool]:
    """Return the bound on θ by `N_seq`, the bound for one sequence, and its number of pairs.

    Parameters
    ----------
    data
        The cell or pool, at the largest `N_seq`.
    theta
        The true ε/T (pair).
    N_seq
        The numbers of sequences in each cell.
    pair_masks
        The compared pairs (N_seq, pair).
    attractive
        Whether the bound for one sequence is only for pairs with a negative `theta`.
    include_single_sequence_bound
        If false, that bound is NaN, which saves as much time as one value of `N_seq` takes.

    Returns
    -------
    bounds : ndarray
        The rms error (N_seq) of the centred θ, or NaN for under 3 pairs.
    single_sequence_bound : float
        The bound at REFERENCE_N_SEQ, multiplied by the square root of REFERENCE_N_SEQ.
    covered_pair_count : int
        The number of pairs with an expected count of 1 or more at REFERENCE_N_SEQ, which are those
        of `single_sequence_bound`.
    is_equilibrated : bool
        False if the bounds are from new sequences, whose sampler did not converge.
    """
    information = estimate_fisher_information(data.alignments, theta)
    prior_precision = select_prior_precision(data.alignments, theta)
    bounds = [
        _compute_rms_bound(information, sequence_count, prior_precision, pair_mask)
        for sequence_count, pair_mask in zip(N_seq, pair_masks, strict=True)
    ]
    covered_mask = (REFERENCE_N_SEQ * information.expected_counts >= 1) & (
        (theta < 0) | (not attractive)
    )
    reference_bound = (
        _compute_rms_bound(information, REFERENCE_N_SEQ, prior_precision, covered_mask)
        if include_single_sequence_bound
        else np.nan
    )
    single_sequence_bound = reference_bound * REFERENCE_N_SEQ**0.5
    covered_pair_count = int(covered_mask.sum())
    return np.array(bounds), single_sequence_bound, covered_pair_count, information.is_equilibrated


def _compute_rms_bound(
    information: FisherInformation,
    N_seq: float,
    prior_precision: Floats,
    pair_mask: NDArray[np.bool_],
) -> float:
    """Return the rms standard error of the centred θ over `pair_mask`; NaN for under 3 pairs.

    The inverse of a sampled covariance is too large by a term in 1 / sample size. A jackknife over
    the two halves of the sample removes that term.
    """
    if pair_mask.sum() < 3:
        return np.nan
    variance, *half_variances = (
        _compute_mean_variance(N_seq * matrix + prior_precision, pair_mask)
        for matrix in (information.matrix, *information.half_matrices)
    )
    return float((2 / variance - 1 / np.mean(half_variances)) ** -0.5)


def _compute_mean_variance(precision: Floats, pair_mask: NDArray[np.bool_]) -> float:
    """Return the mean variance of the centred θ over `pair_mask`, and overwrite `precision`."""
    factor = cholesky(precision.T, lower=True, overwrite_a=True, check_finite=False)
    inverse_factor, _ = lapack.dtrtri(factor, lower=True, overwrite_c=True)
    # The covariance of two pairs is the dot product of their columns of `inverse_factor`.
    columns = inverse_factor.T[pair_mask]
    columns -= columns.mean(axis=0)
    return float(np.vdot(columns, columns)) / len(columns)
