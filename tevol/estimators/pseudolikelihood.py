"""Maximize the product of the conditional probabilities of the sites, with one shared matrix.

At a free composition and low degrees, the fit runs on tables of contexts. Otherwise, each of its
steps streams the sequences.

At a fixed composition, the other sites determine each site's residue. The conditionals are then
over pairs of sites: whether their two residues are swapped. This is valid under any constraint on
the composition, or none. These terms have weights that depend on θ, so the fit finds a zero of the
gradient and has no loss function.

The composition of a real protein depends on much besides its contacts. On real structures, a field
for each amino acid in each class is therefore fitted too.
"""

import math
from functools import partial

import numpy as np

from tevol.alphabet import ALPHABET_SIZE, DISTINCT_PAIRS, PAIR_COUNT, PAIR_INDEX, Floats
from tevol.estimators.contexts import (
    can_tabulate,
    compute_table_gradients,
    tabulate_alignments,
    tabulate_structure,
)
from tevol.estimators.corpus_data import StructureData
from tevol.estimators.covariance import (
    ClusteredCovariance,
    build_estimate,
    build_prior_precision,
    select_prior_precision,
    sum_by_family,
)
from tevol.estimators.data import Alignment, ContactData, Dispersion, GroupLabels, SequenceBatch
from tevol.estimators.dispersion import measure_dispersion
from tevol.estimators.estimate import Estimate
from tevol.estimators.newton import (
    COARSE_NEWTON_TOLERANCE,
    NEWTON_TOLERANCE,
    Derivatives,
    NewtonSolution,
    solve_newton,
)
from tevol.estimators.scores import accumulate_gradients, compute_group_scores, create_move_sample
from tevol.estimators.subsampling import choose_sample_size
from tevol.kernels.pseudolikelihood import MoveSample

STRUCTURES_TOLERANCE = 1e-6
# Without a table, the Hessian is estimated from a sample of moves; these are moves per pair.
# The coarse Hessian only guides the steps. The final one gives the standard errors, and its sample
# grows with the data, so that its noise in stderr stays below the noise from the data.
COARSE_HESSIAN_MOVES = 30
MIN_HESSIAN_MOVES = 250
MAX_HESSIAN_MOVES = 10_000
_SEQUENCES_PER_MOVE = 20
_HESSIAN_REUSE_DISTANCE = 0.1  # the Hessian is reused until an element of θ changes by this much
_TABLE_HESSIAN_REUSE_DISTANCES = (0.5, 0.02)  # the same, for the two stages of a fit to tables
_MIN_SITES_TO_SUBSAMPLE = 100_000  # a larger fit is initialized from a tenth of the sequences


def fit_pseudolikelihood(data: ContactData) -> Estimate:
    """Fit the matrix to the alignments of `data`, or the matrix and fields to its structures."""
    fitter: _StructureFitter | _TableFitter | _StreamFitter
    if data.structures:
        fitter = _StructureFitter(data.structures)
    elif can_tabulate(data.alignments):
        fitter = _TableFitter(data)
    else:
        fitter = _StreamFitter(data.alignments)
    theta, curvature, converged = fitter.solve_theta()
    gradient_covariances = []
    if data.structures is None or data.structures.needs_stderr:
        score_covariance = fitter.compute_score_covariance(theta)
        gradient_covariances = score_covariance.compute_gradient_covariances(curvature, data)
    return build_estimate(
        theta - fitter.baseline_theta, data, curvature, gradient_covariances, converged=converged
    )


def fit_coarse_pseudolikelihood(alignments: list[Alignment], max_sequence_count: int) -> Floats:
    """Return an approximate θ (pair) from at most `max_sequence_count` sequences per alignment."""
    return _StreamFitter(alignments).solve_coarse_theta(max_sequence_count)


def measure_dispersion_without_fields(theta: Floats, alignment: Alignment) -> Dispersion:
    """Measure the dispersion of `alignment` about the model with `theta` and no site fields."""
    empty_sample = create_move_sample(np.zeros(PAIR_COUNT))  # the Hessian is not needed
    return measure_dispersion(
        alignment, partial(accumulate_gradients, theta, alignment, empty_sample)
    )


def _compute_bethe_estimate(pair_counts: Floats, alignment: Alignment) -> Floats:
    """Estimate θ from `pair_counts` (pair), as if `alignment` were on a tree of uniform degree."""
    # A pseudocount of 0.5 keeps the energies of unobserved pairs finite.
    ordered_counts = (pair_counts + 0.5)[PAIR_INDEX] * (1 + np.eye(ALPHABET_SIZE))
    marginal_exponent = 1 - 1 / alignment.graph.gamma if alignment.composition is None else 1
    marginals = ordered_counts.sum(axis=0) ** marginal_exponent
    theta = np.log(np.outer(marginals, marginals) / ordered_counts)[DISTINCT_PAIRS]
    return np.asarray(theta - theta.mean())


class _TableFitter:
    """A fit of θ (pair) to the context tables of alignments with a free composition.

    The sequences are read once to count their contexts, and once more for the standard errors.
    """

    baseline_theta = 0.0

    def __init__(self, data: ContactData) -> None:
        self._data = data
        self._tables = tabulate_alignments(data)
        self._prior_precision = select_prior_precision(data.alignments)
        self._curvature_theta = np.full(PAIR_COUNT, np.inf)
        self._curvature = np.empty((PAIR_COUNT, PAIR_COUNT))

    def solve_theta(self) -> NewtonSolution:
        """Approach the solution with few Hessians, and then finish with an up-to-date one."""
        theta = _compute_bethe_estimate(self._data.counts[DISTINCT_PAIRS], self._data.alignments[0])
        tolerance = NEWTON_TOLERANCE / 10  # a step on a table is inexpensive
        for reuse_distance in _TABLE_HESSIAN_REUSE_DISTANCES:
            compute_derivatives = partial(self.compute_derivatives, reuse_distance=reuse_distance)
            solution = solve_newton(compute_derivatives, theta, self._prior_precision, tolerance)
            theta = solution.theta
        return solution

    def compute_derivatives(self, theta: Floats, reuse_distance: float = 0) -> Derivatives:
        """Compute the gradient at `theta`, and the exact Hessian within `reuse_distance` of it."""
        new_hessian = None
        if np.abs(theta - self._curvature_theta).max() >= reuse_distance:
            self._curvature_theta = theta
            self._curvature = new_hessian = np.empty((PAIR_COUNT, PAIR_COUNT))
        gradients = compute_table_gradients(self._tables, theta, new_hessian)
        return gradients.sum(axis=0), self._curvature

    def compute_score_covariance(self, theta: Floats) -> ClusteredCovariance:
        """Measure the covariance of the gradient at `theta`, on a subsample of large data."""
        empty_sample = create_move_sample(np.zeros(PAIR_COUNT))  # the Hessian is not needed

        def compute_scores(
            alignment: Alignment, batch: SequenceBatch, groups: GroupLabels
        ) -> Floats:
            return compute_group_scores(theta, alignment, empty_sample, batch, groups)

        sample_size = choose_sample_size(self._data, self._curvature, self._prior_precision)
        return ClusteredCovariance.from_alignments(
            self._data.alignments, compute_scores, sample_size
        )


class _StreamFitter:
    """A fit of θ (pair) to alignments with a fixed composition, or with too many contexts.

    Every Newton step is a pass over the sequences, so the first steps use a subsample. In all
    methods, `max_sequence_count` is the limit for each alignment, and None means all sequences.
    """

    baseline_theta = 0.0

    def __init__(self, alignments: list[Alignment]) -> None:
        self._alignments = alignments
        self._prior_precision = select_prior_precision(alignments)
        # The rate of moves that involve each pair, per contact. Each pass updates it for the next.
        self._move_rate = np.full(PAIR_COUNT, 1 / PAIR_COUNT)
        self._score_covariance = ClusteredCovariance([])
        self._curvature_theta = np.full(PAIR_COUNT, np.inf)
        self._curvature = np.zeros((PAIR_COUNT, PAIR_COUNT))

    def solve_theta(self) -> NewtonSolution:
        """Fit θ to all sequences, and refit while the solution requires a wider prior."""
        if self._choose_subsample_size(None) is None:
            initial_theta = self.solve_coarse_theta(None)
        else:
            initial_theta = self._compute_initial_guess(None)
        solution = solve_newton(
            self.compute_derivatives, initial_theta, self._prior_precision, NEWTON_TOLERANCE
        )
        new_precision = select_prior_precision(self._alignments, solution.theta)
        while new_precision.trace() < self._prior_precision.trace():
            self._prior_precision = new_precision
            solution = solve_newton(
                self.compute_derivatives, solution.theta, new_precision, NEWTON_TOLERANCE
            )
            new_precision = select_prior_precision(self._alignments, solution.theta)
        return solution

    def solve_coarse_theta(self, max_sequence_count: int | None) -> Floats:
        """Fit θ to `COARSE_NEWTON_TOLERANCE`, with the coarse Hessian."""
        compute_derivatives = partial(self._compute_coarse_derivatives, max_sequence_count)
        return solve_newton(
            compute_derivatives,
            self._compute_initial_guess(max_sequence_count),
            self._prior_precision,
            COARSE_NEWTON_TOLERANCE,
        ).theta

    def _compute_initial_guess(self, max_sequence_count: int | None) -> Floats:
        """Return an initial θ (pair) from the Bethe (tree) approximation.

        For large data, add the difference between a coarse fit and the Bethe estimate on a
        subsample, to correct the bias of the approximation.
        """
        subsample_size = self._choose_subsample_size(max_sequence_count)
        if subsample_size == max_sequence_count:
            return self._estimate_from_counts(max_sequence_count)
        return (
            self._estimate_from_counts(max_sequence_count)
            + self.solve_coarse_theta(subsample_size)
            - self._estimate_from_counts(subsample_size)
        )

    def compute_derivatives(self, theta: Floats) -> Derivatives:
        """Compute the gradient and Hessian on all sequences, and record the scores' covariance."""
        move_count = np.clip(
            self._get_sample_sizes(None).sum() / _SEQUENCES_PER_MOVE,
            MIN_HESSIAN_MOVES,
            MAX_HESSIAN_MOVES,
        )
        can_reuse_hessian = np.abs(theta - self._curvature_theta).max() < _HESSIAN_REUSE_DISTANCE
        gradient = np.zeros(PAIR_COUNT)
        hessian_sample = self._create_hessian_sample(None, 0 if can_reuse_hessian else move_count)

        def compute_scores(
            alignment: Alignment, batch: SequenceBatch, groups: GroupLabels
        ) -> Floats:
            """Return the gradient (group, pair) of `batch`, and accumulate the derivatives."""
            # Only a batch's first grouping adds to the gradient and the Hessian.
            if groups is not batch.groupings[0]:
                return compute_group_scores(
                    theta, alignment, self._create_hessian_sample(None, 0), batch, groups
                )
            scores = compute_group_scores(theta, alignment, hessian_sample, batch, groups)
            gradient[:] += scores.sum(axis=0)
            return scores

        self._score_covariance = ClusteredCovariance.from_alignments(
            self._alignments, compute_scores
        )
        if not can_reuse_hessian:
            self._curvature_theta = theta
            self._curvature = self._finalize_hessian(None, hessian_sample)
        return gradient, self._curvature

    def compute_score_covariance(self, theta: Floats) -> ClusteredCovariance:
        """Return the covariance from the last pass, whose θ differs negligibly from `theta`."""
        return self._score_covariance

    def _compute_coarse_derivatives(
        self, max_sequence_count: int | None, theta: Floats
    ) -> Derivatives:
        """Compute the gradient and the coarse Hessian at `theta`, on a subsample if limited."""
        gradient = np.zeros(PAIR_COUNT)
        hessian_sample = self._create_hessian_sample(max_sequence_count, COARSE_HESSIAN_MOVES)
        for alignment in self._alignments:
            for batch in alignment.iter_batches(max_sequence_count):
                single_group = np.zeros(len(batch.weights), np.int64)
                gradient += compute_group_scores(
                    theta, alignment, hessian_sample, batch, single_group
                )[0]
        return gradient, self._finalize_hessian(max_sequence_count, hessian_sample)

    def _estimate_from_counts(self, max_sequence_count: int | None) -> Floats:
        """Return the Bethe estimate of θ from the pair counts of the sequences."""
        batches = (
            batch
            for alignment in self._alignments
            for batch in alignment.iter_batches(max_sequence_count)
        )
        pair_counts = np.sum([batch.count_pairs() for batch in batches], axis=0)
        return _compute_bethe_estimate(pair_counts, self._alignments[0])

    def _get_sample_sizes(self, max_sequence_count: int | None) -> Floats:
        """Return the total weight of each alignment, limited to `max_sequence_count`."""
        limit = max_sequence_count or math.inf
        return np.array([min(alignment.total_weight, limit) for alignment in self._alignments])

    def _choose_subsample_size(self, max_sequence_count: int | None) -> int | None:
        """Return a tenth of the largest sample size, or `max_sequence_count` for small data."""
        sample_sizes = self._get_sample_sizes(max_sequence_count)
        site_count = sample_sizes @ [alignment.graph.length for alignment in self._alignments]
        if site_count < _MIN_SITES_TO_SUBSAMPLE or sample_sizes.max() <= 1:
            return max_sequence_count
        return math.ceil(sample_sizes.max() / 10)

    def _count_contacts(self, max_sequence_count: int | None) -> float:
        """Count the contacts in up to `max_sequence_count` sequences of each alignment."""
        contact_counts = [len(alignment.graph.contacts) for alignment in self._alignments]
        return float(self._get_sample_sizes(max_sequence_count) @ contact_counts)

    def _create_hessian_sample(
        self, max_sequence_count: int | None, move_count: float
    ) -> MoveSample:
        """Create an accumulator that samples about `move_count` moves for each pair."""
        total_rate = self._count_contacts(max_sequence_count) * self._move_rate
        return create_move_sample(move_count / (total_rate + build_prior_precision().diagonal()))

    def _finalize_hessian(self, max_sequence_count: int | None, sample: MoveSample) -> Floats:
        """Return the Hessian accumulated in `sample`, and update the move rates from it."""
        pseudocount = 1 / sample.sampling_probability[DISTINCT_PAIRS]  # one sampled move
        total_rate = sample.move_rate + pseudocount
        self._move_rate = total_rate / self._count_contacts(max_sequence_count)
        return sample.half_hessian + sample.half_hessian.T


class _StructureFitter:
    """A fit of the matrix and the class fields to real structures, each with one sequence.

    Fields are reported relative to `baseline_theta`, which reproduces the background frequencies.
    """

    def __init__(self, structures: StructureData) -> None:
        self._structures = structures
        self._tables = [
            tabulate_structure(native, structures.class_count) for native in structures.natives
        ]
        fields = np.tile(-np.log(structures.background_frequencies), structures.class_count)
        self.baseline_theta = np.r_[np.zeros(PAIR_COUNT), fields]

    def solve_theta(self) -> NewtonSolution:
        """Fit θ, starting from the structures' `initial_estimate` if it has fields."""
        initial_theta = self.baseline_theta
        initial_estimate = self._structures.initial_estimate
        if initial_estimate is not None and initial_estimate.fields is not None:
            theta_offset = np.r_[
                initial_estimate.epsilon[DISTINCT_PAIRS], np.ravel(initial_estimate.fields)
            ]
            initial_theta = initial_theta + theta_offset
        return solve_newton(
            self.compute_derivatives,
            initial_theta,
            build_prior_precision(len(initial_theta)),
            STRUCTURES_TOLERANCE,
        )

    def compute_derivatives(self, theta: Floats) -> Derivatives:
        """Compute the gradient and the exact Hessian, summed over all structures."""
        hessian = np.empty((len(theta), len(theta)))
        return compute_table_gradients(self._tables, theta, hessian).sum(axis=0), hessian

    def compute_score_covariance(self, theta: Floats) -> ClusteredCovariance:
        """Estimate the covariance of the gradient from its variation between families."""
        gradients = compute_table_gradients(self._tables, theta)
        return ClusteredCovariance([sum_by_family(gradients, self._structures.family_labels)])
