"""The prior, the gauge and the standard errors common to the fitted estimators.

The parameters of a fit are θ = ε/T: the 210 distinct pairs, followed by 20 amino acids for each
class of site that has a field. Standard errors come from the sandwich formula, in which the
covariance of the gradient is measured between nearly independent groups of sequences.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, stdtrit

from tevol.alphabet import (
    ALPHABET_SIZE,
    DISTINCT_PAIRS,
    ONE_BODY_BASIS,
    PAIR_COUNT,
    PAIR_INDEX,
    Floats,
)
from tevol.cancellation import raise_if_cancelled
from tevol.estimators.base import compute_gauge_mask
from tevol.estimators.cholesky import compute_cholesky_factor, invert_symmetric
from tevol.estimators.data import (
    UNIT_DISPERSION,
    Alignment,
    ContactData,
    Dispersion,
    GroupLabels,
    SequenceBatch,
)
from tevol.estimators.estimate import Estimate
from tevol.estimators.subsampling import extrapolate_covariance

PRIOR_SD = 4.0  # of each ε/T; the prior is wide, and only keeps unobserved pairs finite
_PRIOR_WIDENING_THRESHOLD = 2.5  # the sd of θ above which the prior's sd is tripled
_MAX_PRIOR_SCALE = 9  # the largest factor by which the prior's sd grows
# The weight of the model's covariance against the measured one. It matters if groups are few.
_MODEL_DEGREES_OF_FREEDOM = 4
_MAX_LEVERAGE = 0.75
MIN_FAMILY_COUNT = 10  # with fewer families, there are no standard errors
_ONE_BODY_PRIOR_PRECISION = (
    np.linalg.inv(np.eye(PAIR_COUNT) + ONE_BODY_BASIS @ ONE_BODY_BASIS.T).astype(float)
    / PRIOR_SD**2
)
# The pairs at an ancestor's contacts are attenuated most. This is the variance of that
# pair-specific error, relative to the mean square of the proportional error. It is calibrated on
# simulated star trees.
_PAIR_SPECIFIC_VARIANCE = 0.2

# One array (group, column) for each grouping of a batch. A row holds a statistic summed over the
# group's sequences, and then the group's total weight in the last column.
GroupSums = Sequence[Floats]


def build_prior_precision(parameter_count: int = PAIR_COUNT) -> Floats:
    """Build the precision matrix of the default prior: independent Gaussians of sd `PRIOR_SD`."""
    return np.eye(parameter_count) / PRIOR_SD**2


def select_prior_precision(alignments: Sequence[Alignment], theta: Floats | None = None) -> Floats:
    """Return the precision matrix (pair, pair) of the prior for a fit to `alignments`.

    At a fixed composition, the data barely constrain the one-body part x(a) + x(b), which can
    dominate a matrix. In that case each x also has the sd `PRIOR_SD`, and the prior is widened if
    the sd of `theta` is large.
    """
    if all(alignment.composition is None for alignment in alignments):
        return build_prior_precision()
    prior_sd_scale = 1
    while (
        theta is not None
        and theta.std() > _PRIOR_WIDENING_THRESHOLD * prior_sd_scale
        and prior_sd_scale < _MAX_PRIOR_SCALE
    ):
        prior_sd_scale *= 3
    return np.asarray(_ONE_BODY_PRIOR_PRECISION / prior_sd_scale**2)


def iter_group_sums(
    batches: Iterable[SequenceBatch], sum_by_group: Callable[[SequenceBatch, GroupLabels], Floats]
) -> Iterator[GroupSums]:
    """Yield, for each batch, one array (group, column) per partition in `batch.groupings`.

    A row holds the statistic `sum_by_group(batch, groups)`, followed by the group's total weight.
    """
    for batch in batches:
        raise_if_cancelled()
        yield [
            np.column_stack([sum_by_group(batch, groups), np.bincount(groups, batch.weights)])
            for groups in batch.groupings
        ]


def sum_by_family(structure_values: Floats, family_labels: GroupLabels) -> list[GroupSums]:
    """Sum `structure_values` (structure, parameter) by family, into one stratum of group sums.

    `family_labels` holds the family index of each structure. The result has one batch with one
    array (family, parameter + 1), whose last column is the number of structures in the family.
    """
    family_sums = np.zeros((family_labels.max() + 1, structure_values.shape[1] + 1))
    np.add.at(
        family_sums, family_labels, np.column_stack([structure_values, np.ones(len(family_labels))])
    )
    return [[family_sums]]


class ClusteredCovariance:
    """The covariance of a sum over sequences, estimated from its variation between groups."""

    def __init__(self, strata: Iterable[Iterable[GroupSums]]) -> None:
        """Accumulate `strata`, such as the cells of a pool, each centred on its own mean."""
        # Both are keyed by the index of the grouping.
        self._covariances: dict[int, Floats] = {}
        self._degrees_of_freedom: dict[int, float] = {}
        self._measured_weight = 0.0
        self._sample_fraction = 1.0  # of the total weight, if the strata are subsamples
        for stratum in strata:
            raise_if_cancelled()
            self._add_stratum(stratum)

    @classmethod
    def from_alignments(
        cls,
        alignments: Sequence[Alignment],
        sum_by_group: Callable[..., Floats],
        sample_size: int | None = None,
    ) -> Self:
        """Estimate the covariance of the statistic `sum_by_group(alignment, batch, groups)`.

        The statistic must have a mean of about 0 in every alignment. If `sample_size` is not None,
        only that many sequences of each alignment are read, and `compute_gradient_covariances`
        extrapolates to all of them.
        """
        strata = [
            iter_group_sums(alignment.iter_batches(sample_size), partial(sum_by_group, alignment))
            for alignment in alignments
        ]
        # A cell may be a single family, with no variance about its own mean, so merge the strata.
        has_families = any(alignment.family_count for alignment in alignments)
        covariance = cls([itertools.chain(*strata)] if has_families else strata)
        if sample_size is not None:
            total_weight = sum(alignment.total_weight for alignment in alignments)
            covariance._sample_fraction = covariance._measured_weight / total_weight
        return covariance

    def _add_stratum(self, stratum: Iterable[GroupSums]) -> None:
        """Add the between-group covariance of `stratum`, about its mean, to the running totals."""
        # With each group's weight in the last column, one matrix product gives all second moments.
        product_sums: dict[int, Floats] = {}
        column_sums: dict[int, Floats] = {}
        for group_sums in stratum:
            for grouping_index, group_rows in enumerate(group_sums):
                _accumulate_array(product_sums, grouping_index, group_rows.T @ group_rows)
                _accumulate_array(column_sums, grouping_index, group_rows.sum(axis=0))
        for grouping_index, product_sum in product_sums.items():
            statistic_sum = column_sums[grouping_index][:-1]
            total_weight = column_sums[grouping_index][-1]
            if grouping_index == 0:
                self._measured_weight += total_weight
            group_count = total_weight**2 / product_sum[-1, -1]  # effective, if the weights differ
            # A variance requires more than one group; the margin allows for rounding.
            if group_count > 1.01:
                mean = statistic_sum / total_weight
                cross_sums = product_sum[-1, :-1] - product_sum[-1, -1] * mean / 2
                # Centring subtracts the outer product of these two vectors, and its transpose.
                covariance = np.column_stack([mean, cross_sums]) @ np.stack([-cross_sums, -mean])
                covariance += product_sum[:-1, :-1]
                covariance *= group_count / (group_count - 1)
                _accumulate_array(self._covariances, grouping_index, covariance)
                self._degrees_of_freedom[grouping_index] = (
                    self._degrees_of_freedom.get(grouping_index, 0) + group_count - 1
                )

    def compute_covariances(self, model_covariance: Floats | None) -> list[Floats]:
        """Return one covariance matrix per grouping (partition of the sequences into groups).

        Unless `model_covariance` is None, each matrix is shrunk toward `model_covariance`, which is
        the covariance that the model predicts for independent sequences.
        """
        if model_covariance is None:
            return list(self._covariances.values())
        return [
            (
                degrees_of_freedom * self._covariances[grouping_index]
                + _MODEL_DEGREES_OF_FREEDOM * model_covariance
            )
            / (degrees_of_freedom + _MODEL_DEGREES_OF_FREEDOM)
            for grouping_index, degrees_of_freedom in self._degrees_of_freedom.items()
        ] or [model_covariance]

    def compute_gradient_covariances(self, curvature: Floats, data: ContactData) -> list[Floats]:
        """Return the gradient's covariance for each partition of the sequences into groups.

        Each matrix is shrunk toward a multiple of the Hessian `curvature`, the model's prediction.
        The list is empty if `data` consists of fewer than `MIN_FAMILY_COUNT` effective families.
        """
        if not any(alignment.family_count for alignment in data.alignments):
            dispersion = max(
                (alignment.dispersion for alignment in data.alignments), default=UNIT_DISPERSION
            )
            covariances = self.compute_covariances(self._sample_fraction * data.tau * curvature)
            if self._sample_fraction < 1:
                covariances = [
                    extrapolate_covariance(covariance, self._sample_fraction, curvature)
                    for covariance in covariances
                ]
            return [inflate_covariance(covariance, dispersion) for covariance in covariances]
        # Families of unequal size have an effective count below their actual count.
        # Grouping 0 is the partition into families.
        effective_family_count = self._degrees_of_freedom.get(0, 0) + 1
        if effective_family_count < MIN_FAMILY_COUNT - 0.5:
            return []
        # The correlation within families is available only from the measured covariance. One
        # inflation factor is estimated for all pairs.
        inflation = max(np.trace(self._covariances[0]) / np.trace(curvature), 1)
        # The fit absorbs part of each family's deviation. A jackknife would restore it by dividing
        # by 1 - leverage, whose mean is the number of parameters per independent contact.
        leverage = min(PAIR_COUNT * inflation / np.triu(data.counts).sum(), _MAX_LEVERAGE)
        degrees_of_freedom = self._degrees_of_freedom[0] + _MODEL_DEGREES_OF_FREEDOM
        scale = compute_student_factor(degrees_of_freedom) / (1 - leverage)
        return [
            scale**2 * covariance for covariance in self.compute_covariances(curvature * inflation)
        ]


def _accumulate_array(totals: dict[int, Floats], key: int, array: Floats) -> None:
    """Add `array` to `totals[key]` in place. For a new `key`, `array` itself becomes the total."""
    if key in totals:
        totals[key] += array
    else:
        totals[key] = array


def compute_student_factor(degrees_of_freedom: float) -> float:
    """Return the factor on an estimated stderr that makes ±1.96 stderr a 95% interval."""
    return float(stdtrit(degrees_of_freedom, 0.975) / ndtri(0.975))


def inflate_covariance(covariance: Floats, dispersion: Dispersion) -> Floats:
    """Scale the gradient's `covariance` for independent sequences by the measured `dispersion`.

    `covariance` is (pair, pair). Its one-body part x(a) + x(b) is scaled by the larger of
    `dispersion.sites` and `dispersion.contacts`, and the remainder by `dispersion.contacts`: in
    related sequences, single residues stay correlated for longer than pairs.
    """
    if dispersion.sites <= dispersion.contacts:
        return dispersion.contacts * covariance
    cross_covariance = covariance @ ONE_BODY_BASIS
    one_body_precision = np.linalg.pinv(ONE_BODY_BASIS.T @ cross_covariance, 1e-9, hermitian=True)
    one_body_covariance = cross_covariance @ one_body_precision @ cross_covariance.T
    return np.asarray(
        dispersion.contacts * (covariance - one_body_covariance)
        + dispersion.sites * one_body_covariance
    )


def compute_sandwich_stderr(
    response: Floats, gradient_covariances: list[Floats], prior_precision: Floats
) -> Floats:
    """Compute the standard errors of `response` @ gradient, as a maximum over the covariances.

    `response` (output, parameter) maps a gradient to a change in the estimate. Each of
    `gradient_covariances` (parameter, parameter) is for one partition of the sequences, and
    `prior_precision` is added to it. The result has one value per output.
    """
    variances = [
        np.vecdot(response @ (covariance + prior_precision), response)
        for covariance in gradient_covariances
    ]
    return np.asarray(np.sqrt(np.max(variances, axis=0).clip(0)))


def build_estimate(
    theta: Floats,
    data: ContactData,
    curvature: Floats,
    gradient_covariances: list[Floats],
    *,
    converged: bool,
) -> Estimate:
    """Fix the gauge of `theta`, and add standard errors unless `gradient_covariances` is empty.

    `theta` (parameter) is the solution of the fit to `data`, and `curvature` is its Hessian without
    the prior. `gradient_covariances` has one matrix (parameter, parameter) per partition of the
    sequences. For alignments, the result also counts the directions in θ that only the prior
    determines.
    """
    if data.structures:
        prior_precision = build_prior_precision(len(theta))
    else:
        prior_precision = select_prior_precision(data.alignments, theta)
    posterior_covariance = invert_symmetric(curvature + prior_precision)
    stderr = None
    if gradient_covariances:
        stderr = compute_sandwich_stderr(
            _fix_gauge(posterior_covariance, data), gradient_covariances, prior_precision
        )
    theta = _fix_gauge(theta, data)
    if data.structures is not None:
        return Estimate.from_parameters(theta, stderr, converged=converged)
    observed_mask = data.counts[DISTINCT_PAIRS] > 0
    observed_covariance = posterior_covariance[observed_mask][:, observed_mask]
    centred_covariance = _centre_columns(_centre_columns(observed_covariance).T)
    undetermined_count = count_undetermined(centred_covariance)
    one_body_count = 0
    if undetermined_count:  # it is an upper bound on the count in any subspace
        # Find an orthonormal basis of the centred vectors x(a) + x(b) over the observed pairs.
        directions, singular_values, _ = np.linalg.svd(
            _centre_columns(ONE_BODY_BASIS[observed_mask]), full_matrices=False
        )
        directions = directions[:, singular_values > 1e-8]
        one_body_count = count_undetermined(directions.T @ observed_covariance @ directions)
    return Estimate.from_parameters(
        theta,
        stderr,
        converged=converged,
        undetermined=undetermined_count,
        undetermined_one_body=one_body_count,
    )


def _fix_gauge(values: Floats, data: ContactData) -> Floats:
    """Subtract the mean from the pairs of `values` (parameter, ...), and from each class's field.

    For real structures, the mean is that of a random sequence with the background frequencies,
    whose expected energy is then zero on any structure.
    """
    if data.structures is None:
        return _centre_columns(values, compute_gauge_mask(data.counts))
    frequencies = data.structures.background_frequencies
    pair_weights = np.bincount(PAIR_INDEX.ravel(), np.outer(frequencies, frequencies).ravel())
    pair_values, *field_values = np.split(values, range(PAIR_COUNT, len(values), ALPHABET_SIZE))
    return np.concatenate(
        [
            _centre_columns(pair_values, pair_weights),
            *(_centre_columns(class_values, frequencies) for class_values in field_values),
        ]
    )


def _centre_columns(values: Floats, weights: NDArray[Any] | None = None) -> Floats:
    """Subtract from `values` their mean along axis 0, with equal weights if `weights` is None."""
    if weights is None:
        weights = np.ones(len(values))
    return np.asarray(values - (weights / weights.sum()) @ values)


def count_undetermined(covariance: Floats, prior_sd: float = PRIOR_SD) -> int:
    """Count the eigenvalues of the posterior `covariance` that exceed half of `prior_sd`²."""
    threshold = prior_sd**2 / 2
    # Either test shows that all eigenvalues are below `threshold`, far faster than computing them.
    if (
        np.linalg.norm(covariance) < threshold
        or compute_cholesky_factor(threshold * np.eye(len(covariance)) - covariance) is not None
    ):
        return 0
    return int((np.linalg.eigvalsh(covariance) > threshold).sum())


def describe_undetermined(undetermined_count: int, one_body_count: int) -> str:
    """Return the warning for a fit in which the prior determines some combinations of pairs."""
    return (
        f"The data cannot determine {undetermined_count} combinations of the observed pairs, "
        f"{one_body_count} of them of the one-body form x(a) + x(b). The prior sets their values, "
        "and stderr includes that uncertainty."
    )


def compute_profile_identity(profile: Floats, self_pair_weight: float) -> float:
    """Return the mean pairwise sequence identity in excess of chance, scaled from 0 to 1.

    `profile` (site, amino acid) is a sum of weights, and `self_pair_weight` is the sum of the
    squared weights over all residues.
    """
    pair_weight = np.square(profile.sum(axis=1)).sum() - self_pair_weight
    chance_identity = np.square(profile.sum(axis=0) / profile.sum()).sum() if profile.any() else 1
    if pair_weight <= 0 or chance_identity == 1:
        return float(pair_weight > 0)
    identity = (np.square(profile).sum() - self_pair_weight) / pair_weight
    return float(max(identity - chance_identity, 0) / (1 - chance_identity))


def compute_weakening(excess_identity: float) -> float:
    """Return the relative attenuation (bias toward zero) of energies fitted with site fields.

    `excess_identity` is the mean pairwise sequence identity above chance, from 0 to 1. The fields
    absorb the residues of a common ancestor, and with them part of the pair energies. An alignment
    does not show whether its profile is due to an ancestor or to site-specific preferences: the
    leaves of a star tree are independent given the root, so they are not overdispersed.

    On simulated trees, the energies are attenuated by a fraction of up to sqrt(`excess_identity`).
    The result is the root mean square of that fraction and of 0, which applies if the profile is
    due to site-specific preferences alone.
    """
    return float((excess_identity / 2) ** 0.5)


def add_weakening_error(stderr: Floats, epsilon: Floats, weakening: float) -> Floats:
    """Add to `stderr`, in quadrature, the error from attenuation by a common ancestor.

    `weakening` is the relative attenuation (bias toward zero) from `compute_weakening`. `epsilon`
    (a, b) is the double-centred estimate, and `stderr` has the same shape.
    """
    pair_specific_variance = _PAIR_SPECIFIC_VARIANCE * epsilon[DISTINCT_PAIRS].var()
    return np.asarray(np.sqrt(stderr**2 + weakening**2 * (epsilon**2 + pair_specific_variance)))
