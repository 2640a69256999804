"""The pseudolikelihood with a field for each site and amino acid, in addition to the shared matrix.

A site's field appears only in that site's conditional. For any θ, the fields are therefore solved
site by site, and eliminated from the Hessian by a Schur complement, which leaves 210 unknowns.

The fit is parameterized by each site's total field: its field plus the mean field of its
neighbours. The total is nearly independent of θ, and the one-body part x(a) + x(b) of θ, which is
degenerate with the fields, then has no effect.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from tevol.alphabet import ALPHABET_SIZE, DISTINCT_PAIRS, PAIR_COUNT, PAIR_INDEX, Floats
from tevol.cancellation import raise_if_cancelled
from tevol.estimators.base import compute_gauge_mask, double_centre_matrices
from tevol.estimators.cholesky import invert_symmetric
from tevol.estimators.covariance import (
    ClusteredCovariance,
    add_weakening_error,
    compute_profile_identity,
    compute_sandwich_stderr,
    compute_weakening,
    count_undetermined,
)
from tevol.estimators.data import Alignment, ContactData, Dispersion, GroupLabels, SequenceBatch
from tevol.estimators.dispersion import measure_dispersion
from tevol.estimators.estimate import Estimate
from tevol.estimators.newton import (
    MAX_NEWTON_STEPS,
    NEWTON_TOLERANCE,
    Derivatives,
    NewtonSolution,
    solve_newton,
)
from tevol.estimators.scores import sum_to_distinct_pairs
from tevol.kernels.simd import copy_aligned
from tevol.kernels.site_fields import add_field_derivatives, fill_hessian_factors

# DOUBLE_CENTRING_MATRIX @ θ is θ without its one-body part.
DOUBLE_CENTRING_MATRIX = double_centre_matrices(np.eye(PAIR_COUNT)[:, PAIR_INDEX])[
    :, *DISTINCT_PAIRS
].T
_FIELD_PRIOR_PRECISION = 1 / 10**2  # it only keeps the field of an unobserved amino acid finite
_PROFILE_PSEUDOCOUNT = 0.1  # about the expected count of such an amino acid under that prior
# Thresholds on the squared length of a site's step, in standard errors. The fields have converged
# if its mean is below the first. Their Hessians are recomputed if its maximum reaches the second.
_FIELD_TOLERANCE = 1.0
_INVERSE_HESSIAN_REFRESH_THRESHOLD = 30.0
_MAX_FIELD_STEP_SIZE = 2.0
# The Hessian by θ is measured on a subsample with this many sites in total. The subsample is larger
# if it would have too few sequences, or too large a stride.
_HESSIAN_SAMPLE_SITE_COUNT = 60_000
_MIN_HESSIAN_SAMPLE_SIZE = 256
_MAX_HESSIAN_SAMPLE_STRIDE = 40
_CURVATURE_REUSE_DISTANCE = 0.3  # the Hessian is reused until an element of θ changes by more
_EMPTY_PRODUCTS = np.empty((0, ALPHABET_SIZE + 1, ALPHABET_SIZE))


def fit_pseudolikelihood_with_fields(data: ContactData) -> Estimate:
    """Fit one double-centred matrix to `data`, with separate site fields for each alignment."""
    models_by_alignment_id = {
        id(alignment): SiteFieldModel(alignment) for alignment in data.alignments
    }

    def compute_derivatives(theta: Floats) -> Derivatives:
        gradients, hessians = zip(
            *(model.compute_derivatives(theta) for model in models_by_alignment_id.values()),
            strict=True,
        )
        return np.sum(gradients, axis=0), np.sum(hessians, axis=0)

    solution, prior_sd = solve_with_adaptive_prior(
        compute_derivatives, np.zeros(PAIR_COUNT), data.counts
    )

    def compute_scores(alignment: Alignment, batch: SequenceBatch, groups: GroupLabels) -> Floats:
        return models_by_alignment_id[id(alignment)].compute_scores(solution.theta, batch, groups)

    score_covariance = ClusteredCovariance.from_alignments(data.alignments, compute_scores)
    estimate = build_double_centred_estimate(
        solution, prior_sd, score_covariance.compute_gradient_covariances(solution.curvature, data)
    )
    if estimate.stderr is None:
        return estimate
    attenuation = np.average(
        [_compute_cell_attenuation(alignment) for alignment in data.alignments],
        weights=[alignment.total_weight * alignment.beta_ratio**2 for alignment in data.alignments],
    )
    stderr = add_weakening_error(estimate.stderr, estimate.epsilon, float(attenuation))
    return replace(estimate, stderr=stderr)


def _compute_cell_attenuation(alignment: Alignment) -> float:
    """Return the relative bias toward zero that a common ancestor causes in the energies.

    The result is 0 if the sequences of `alignment` are unrelated.
    """
    if not alignment.family_count:
        return 0.0
    profile = alignment.compute_profile()  # all weights are 1, so they equal their squares
    return compute_weakening(compute_profile_identity(profile, profile.sum()))


def solve_with_adaptive_prior(
    compute_derivatives: Callable[[Floats], Derivatives],
    initial_theta: Floats,
    counts: Floats,
    tolerance: float = NEWTON_TOLERANCE,
) -> tuple[NewtonSolution, float]:
    """Fit θ with a prior whose sd adapts to the solution, and return the solution and that sd.

    `compute_derivatives`, `initial_theta` (pair) and `tolerance` are passed to `solve_newton`. The
    prior's sd is at least 1, and about twice the sd of θ over the pairs with reliable contact
    `counts` (a, b); the fit is repeated while that would increase it by 20% or more.

    Double-centring propagates the error of an unobserved pair to its two rows, so the prior has the
    smallest sd that leaves the observed pairs unbiased.
    """
    prior_sd = 1.0
    while True:
        solution = solve_newton(
            compute_derivatives, initial_theta, np.eye(PAIR_COUNT) / prior_sd**2, tolerance
        )
        centred_theta = DOUBLE_CENTRING_MATRIX @ solution.theta
        target_sd = 2 * float(centred_theta[compute_gauge_mask(counts)].std())
        if not solution.converged or target_sd < 1.2 * prior_sd:
            return solution, prior_sd
        initial_theta = solution.theta
        prior_sd = target_sd


def build_double_centred_estimate(
    solution: NewtonSolution, prior_sd: float, gradient_covariances: list[Floats]
) -> Estimate:
    """Double-centre `solution`, and add standard errors unless `gradient_covariances` is empty.

    `prior_sd` is the sd of the Gaussian prior in the fit. `gradient_covariances` has one matrix
    (pair, pair) per partition of the sequences into groups.
    """
    prior_precision = np.eye(PAIR_COUNT) / prior_sd**2
    response = DOUBLE_CENTRING_MATRIX @ invert_symmetric(solution.curvature + prior_precision)
    stderr = None
    if gradient_covariances:
        stderr = compute_sandwich_stderr(response, gradient_covariances, prior_precision)
    return Estimate.from_parameters(
        DOUBLE_CENTRING_MATRIX @ solution.theta,
        stderr,
        converged=solution.converged,
        undetermined=count_undetermined(response @ DOUBLE_CENTRING_MATRIX.T, prior_sd),
        undetermined_one_body=0,
    )


class _Curvature(NamedTuple):
    """The second derivatives of one alignment's pseudolikelihood, measured at `theta`."""

    theta: Floats
    hessian: Floats  # (pair, pair): by θ, with the fields eliminated
    response: Floats  # (site, amino acid, pair): maps the fields' gradient to a change in θ's


class SiteFieldModel:
    """One alignment's term of the pseudolikelihood, with site fields refitted for each θ."""

    def __init__(
        self,
        alignment: Alignment,
        initial_total_fields: Floats | None = None,
        *,
        coarse_hessian: bool = False,
    ) -> None:
        """Start from the `initial_total_fields` of an earlier fit, or else from the profile.

        `coarse_hessian` measures the Hessian on fewer sequences, which suffices in a sum over many
        alignments.
        """
        self.alignment = alignment
        profile = alignment.compute_profile()
        self._site_frequencies = profile / profile.sum(axis=1, keepdims=True).clip(1e-300)
        if initial_total_fields is None:
            initial_total_fields = -np.log(profile + _PROFILE_PSEUDOCOUNT)
        self.total_fields = initial_total_fields - initial_total_fields.mean(axis=1, keepdims=True)
        # (site, amino acid): the mean number of the site's neighbours that have each amino acid
        self._neighbor_counts = np.zeros_like(self._site_frequencies)
        sites, neighbors = alignment.graph.directed_edges
        np.add.at(self._neighbor_counts, sites, self._site_frequencies[neighbors])
        self._hessian_sample = _subsample_alignment(
            alignment, 0 if coarse_hessian else _HESSIAN_SAMPLE_SITE_COUNT
        )
        self._curvature: _Curvature | None = None
        self._inverse_hessians: Floats | None = None  # (site, a, b): by each site's field

    def compute_fields(self, theta: Floats) -> Floats:
        """Return the fields (site, amino acid): `total_fields` minus the mean field of `theta`."""
        return np.asarray(
            self.total_fields - self._neighbor_counts @ self._compute_scaled_matrix(theta)
        )

    def compute_derivatives(self, theta: Floats) -> Derivatives:
        """Refit the fields to `theta`, and return the gradient and the Hessian by θ."""
        for _ in range(MAX_NEWTON_STEPS):
            raise_if_cancelled()
            theta_gradient, field_gradient, inverse_hessians = self._compute_full_gradient(theta)
            field_step = -np.einsum("iab,ib->ia", inverse_hessians, field_gradient)
            damping = (np.abs(field_step).max(axis=1, keepdims=True) / _MAX_FIELD_STEP_SIZE).clip(1)
            self.total_fields += field_step / damping
            newton_decrements = -(field_gradient * field_step).sum(axis=1)
            self._inverse_hessians = (
                inverse_hessians
                if newton_decrements.max() < _INVERSE_HESSIAN_REFRESH_THRESHOLD
                else None
            )
            if newton_decrements.mean() < _FIELD_TOLERANCE:
                break
        if (
            self._curvature is None
            or np.abs(theta - self._curvature.theta).max() > _CURVATURE_REUSE_DISTANCE
        ):
            self._curvature = self._measure_curvature(theta)
        return self._eliminate_fields(theta_gradient, field_gradient), self._curvature.hessian

    def compute_scores(self, theta: Floats, batch: SequenceBatch, groups: GroupLabels) -> Floats:
        """Compute the gradient (group, pair) of `batch`, minus the part that the fields absorb."""
        gradients = self._allocate_gradients(int(groups.max()) + 1)
        self._accumulate_gradients(theta, batch, groups, 0, gradients)
        return self._eliminate_fields(*self._split_gradients(gradients))

    def compute_dispersion(self, theta: Floats) -> Dispersion:
        """Measure the dispersion of the alignment about the model with `theta` and its fields."""
        return measure_dispersion(self.alignment, partial(self._accumulate_gradients, theta))

    def _compute_scaled_matrix(self, theta: Floats) -> Floats:
        """Expand `theta` (pair) to the matrix ε/T (a, b) at this alignment's temperature."""
        return np.asarray(self.alignment.beta_ratio * theta[PAIR_INDEX])

    def _compute_boltzmann_factors(self, theta: Floats) -> Floats:
        """Compute the kernel's table (row, amino acid) of Boltzmann factors.

        It has a row for each amino acid of a neighbour, then for a gap at each site, which acts as
        that site's mean residue, and then for each site's field.
        """
        matrix = self._compute_scaled_matrix(theta)
        energies = np.vstack([matrix, self._site_frequencies @ matrix, self.compute_fields(theta)])
        return copy_aligned(np.exp(-energies))

    def _allocate_gradients(self, group_count: int) -> Floats:
        """Allocate zeros (group, row, amino acid), with the rows of the Boltzmann factors."""
        return copy_aligned(
            np.zeros((group_count, ALPHABET_SIZE + 2 * len(self.total_fields), ALPHABET_SIZE))
        )

    def _accumulate_gradients(
        self,
        theta: Floats,
        batch: SequenceBatch,
        groups: GroupLabels,
        stride: int,
        gradients: Floats,
        probability_products: Floats = _EMPTY_PRODUCTS,
    ) -> None:
        """Add the gradient of `batch` at `theta` to `gradients` (group, row, amino acid).

        `groups` holds the group index of each sequence. If `stride` is 0, the rows are those of the
        Boltzmann factors; otherwise, each directed edge has `stride` rows. Unless it is empty,
        `probability_products` (site, amino acid + 1, amino acid) accumulates the outer product of
        each site's conditional probabilities.
        """
        sweep_order = self.alignment.graph.sweep_order
        boltzmann_factors = self._compute_boltzmann_factors(theta)
        for rows in batch.iter_slices():
            raise_if_cancelled()
            batch_args = batch.sequences[rows], batch.weights[rows], groups[rows]
            add_field_derivatives(
                *batch_args, sweep_order, boltzmann_factors, stride, gradients, probability_products
            )

    def _split_gradients(self, gradients: Floats) -> tuple[Floats, Floats]:
        """Convert the kernel's `gradients` to the gradients by θ and by the total fields.

        `gradients` (..., row, amino acid) has the rows of the Boltzmann factors. The results have
        the dimensions (..., pair) and (..., site, amino acid).
        """
        boundaries = [ALPHABET_SIZE, ALPHABET_SIZE + len(self.total_fields)]
        pair_rows, gap_rows, field_rows = np.split(gradients, boundaries, axis=-2)
        theta_gradient = sum_to_distinct_pairs(
            pair_rows + self._site_frequencies.T @ gap_rows - self._neighbor_counts.T @ field_rows
        )
        return self.alignment.beta_ratio * theta_gradient, field_rows

    def _compute_full_gradient(self, theta: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the gradient by θ, the gradient by the fields, and the fields' inverse Hessians.

        Their dimensions are (pair), (site, amino acid) and (site, a, b). The last two include the
        fields' prior. Cached inverse Hessians are reused if available.
        """
        gradients = self._allocate_gradients(1)
        inverse_hessians = self._inverse_hessians
        site_count = len(self.total_fields) if inverse_hessians is None else 0
        probability_products = copy_aligned(
            np.zeros((site_count, ALPHABET_SIZE + 1, ALPHABET_SIZE))
        )
        for batch in self.alignment.iter_batches():
            raise_if_cancelled()
            single_group = np.zeros(len(batch.weights), np.int64)
            self._accumulate_gradients(
                theta, batch, single_group, 0, gradients, probability_products
            )
        if inverse_hessians is None:
            hessian_diagonal = (
                probability_products[:, :ALPHABET_SIZE].sum(axis=2, keepdims=True)
                + _FIELD_PRIOR_PRECISION
            )
            inverse_hessians = np.linalg.inv(
                hessian_diagonal * np.eye(ALPHABET_SIZE) - probability_products[:, :ALPHABET_SIZE]
            )
        theta_gradient, field_gradient = self._split_gradients(gradients[0])
        prior_gradient = _FIELD_PRIOR_PRECISION * self.total_fields
        return theta_gradient, field_gradient + prior_gradient, inverse_hessians

    def _eliminate_fields(self, theta_gradient: Floats, field_gradient: Floats) -> Floats:
        """Return the gradient by θ that remains, to first order, once the fields are refitted.

        `theta_gradient` is (..., pair), and `field_gradient` is (..., site, amino acid).
        """
        assert self._curvature is not None
        return np.asarray(
            theta_gradient - np.tensordot(field_gradient, self._curvature.response, 2)
        )

    def _measure_curvature(self, theta: Floats) -> _Curvature:
        """Measure the second derivatives at `theta`, on the subsample of the alignment.

        The Hessian is a sum over sites of context x context x the covariance of the site's residue,
        where the context holds the deviations of the neighbours' counts from their means.
        """
        sequences, _, weights, _ = self._hessian_sample
        sweep_order = self.alignment.graph.sweep_order
        model_args = self._compute_boltzmann_factors(theta), self._site_frequencies
        # The columns are a constant 1, the context x(a), and x(a) x(b) for each distinct pair.
        contexts = np.empty((len(weights), 1 + ALPHABET_SIZE + PAIR_COUNT), np.float32)
        covariances = np.empty((len(weights), PAIR_COUNT), np.float32)
        # The two rows hold one site's context and its conditional probabilities.
        kernel_workspace = np.empty((2, ALPHABET_SIZE))
        quadratic_sums = np.zeros((PAIR_COUNT, PAIR_COUNT))
        site_sums = np.zeros((len(self.total_fields), 1 + ALPHABET_SIZE, PAIR_COUNT))
        for step, site in enumerate(sweep_order.sites):
            row_count = fill_hessian_factors(
                sequences,
                weights,
                sweep_order,
                step,
                *model_args,
                kernel_workspace,
                contexts,
                covariances,
            )
            moment_sums = contexts[:row_count].T @ covariances[:row_count]
            site_sums[site] = moment_sums[: 1 + ALPHABET_SIZE]
            quadratic_sums += moment_sums[1 + ALPHABET_SIZE :]
        # Index 0 is the constant column of `contexts`, and the others are linear in the context.
        field_hessians = site_sums[:, 0]
        linear_sums = site_sums[:, 1:]
        ordered_hessian = quadratic_sums[PAIR_INDEX[:, None, :, None], PAIR_INDEX[None, :, None, :]]
        hessian = sum_to_distinct_pairs(np.moveaxis(sum_to_distinct_pairs(ordered_hessian), -1, 0))
        cross_hessian = sum_to_distinct_pairs(np.moveaxis(linear_sums[..., PAIR_INDEX], -1, 1))
        prior_precision = _FIELD_PRIOR_PRECISION * np.eye(ALPHABET_SIZE)
        response = np.linalg.inv(field_hessians[:, PAIR_INDEX] + prior_precision) @ cross_hessian
        # The Schur complement eliminates the fields.
        hessian -= cross_hessian.reshape(-1, PAIR_COUNT).T @ response.reshape(-1, PAIR_COUNT)
        beta = self.alignment.beta_ratio
        return _Curvature(theta, beta**2 * hessian, beta * response)


def _subsample_alignment(alignment: Alignment, site_count: int) -> SequenceBatch:
    """Select evenly spaced sequences, with about `site_count` sites in total or more.

    Their weights are rescaled to the total weight of `alignment`.
    """
    sequence_count = sum(len(batch.weights) for batch in alignment.iter_batches())
    sample_size = max(
        site_count / alignment.graph.length,
        _MIN_HESSIAN_SAMPLE_SIZE,
        sequence_count / _MAX_HESSIAN_SAMPLE_STRIDE,
    )
    stride = math.ceil(sequence_count / sample_size)
    batches = [batch.select_rows(slice(None, None, stride)) for batch in alignment.iter_batches()]
    sequences = np.concatenate([batch.sequences for batch in batches])
    weights = np.concatenate([batch.weights for batch in batches])
    return SequenceBatch(
        sequences, batches[0].contacts, weights * alignment.total_weight / weights.sum()
    )
