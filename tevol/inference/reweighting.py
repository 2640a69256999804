"""Select the model of a family from the overdispersion of its sequences.

The dispersion is the variance of sums over the alignment, divided by that of independent sequences.
It determines the sequence weights, whether site fields are needed, and the effective sample size.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import DISTINCT_PAIRS, GAP, PAIR_COUNT, PAIR_INDEX, Floats
from tevol.estimators.covariance import ClusteredCovariance, add_weakening_error, compute_weakening
from tevol.estimators.data import (
    UNIT_DISPERSION,
    Alignment,
    ContactData,
    Dispersion,
    SequenceBatch,
    create_segment_labels,
)
from tevol.estimators.estimate import Estimate
from tevol.estimators.newton import (
    COARSE_NEWTON_TOLERANCE,
    NEWTON_TOLERANCE,
    Derivatives,
    NewtonSolution,
)
from tevol.estimators.pseudolikelihood import measure_dispersion_without_fields
from tevol.estimators.registry import DEFAULT_ESTIMATOR, ESTIMATORS
from tevol.estimators.site_fields import (
    DOUBLE_CENTRING_MATRIX,
    SiteFieldModel,
    build_double_centred_estimate,
    solve_with_adaptive_prior,
)
from tevol.inference.similarity import MIN_PROFILE_IDENTITY, compute_excess_identity
from tevol.model.contact_graph import ContactGraph

# Independent sequences do not exceed this dispersion by chance.
_MAX_NULL_DISPERSION = Dispersion(sites=1.5, contacts=1.15)
# With fewer lineages, ancestral residues cannot be distinguished from site preferences.
_MIN_LINEAGES_WITHOUT_FIELDS = 30
# Common descent alone makes the excess dispersion of sites at most this multiple of the contacts'.
_MAX_PHYLOGENETIC_EXCESS_RATIO = 60
# By default, reweighting must multiply the effective sample size by more than this factor.
_MIN_REWEIGHTING_GAIN = 1.2
_GAP_SAMPLE_SIZE = 1000  # sequences
# The limit on the number of sequence groups times the number of sites. More groups give more stable
# standard errors, but each group stores a gradient for every site.
_MAX_GROUP_SITE_COUNT = 100_000
# Outside these three limits, standard errors are unreliable and are not reported.
MIN_EFFECTIVE_SEQUENCE_COUNT = 20
MIN_LINEAGE_COUNT = 10
MAX_EXCESS_IDENTITY = 0.5


def compute_shuffle_order(sequences: NDArray[np.uint8]) -> NDArray[np.int64]:
    """Return a pseudorandom permutation of the row indices of `sequences` (sequence, site).

    The permuted array is the same for any order of the input rows.
    """
    row_bytes = np.ascontiguousarray(sequences).view(f"V{sequences.shape[1]}").ravel()
    return np.random.default_rng(0).permutation(row_bytes.argsort())


@dataclass(frozen=True, eq=False)
class WeightedSequences:
    """The sequences of a family in random order, with one weight for each sequence."""

    sequences: NDArray[np.uint8]  # (sequence, site)
    weights: Floats  # (sequence)
    graph: ContactGraph
    composition: NDArray[np.int64] | None = None  # the amino acid counts, if they are fixed
    name: str = "the alignment"  # for messages

    @cached_property
    def kish_sample_size(self) -> float:
        """The number of sequences of equal weight and length that would give the same precision."""
        contributions = self.weights * np.count_nonzero(self.sequences < GAP, axis=1) ** 2
        return float(contributions.sum() ** 2 / (contributions @ contributions))

    def to_alignment(self, dispersion: Dispersion = UNIT_DISPERSION) -> Alignment:
        """Convert to the estimators' `Alignment`, whose standard errors allow for `dispersion`."""
        group_labels = create_segment_labels(
            len(self.weights), _MAX_GROUP_SITE_COUNT // self.graph.length
        )
        batch = SequenceBatch(self.sequences, self.graph.contacts, self.weights, (group_labels,))
        total_weight = float(self.weights.sum())
        tau = float(self.weights @ self.weights) / total_weight  # Σw² / Σw; 1 for unit weights
        return Alignment(
            self.graph,
            self.composition,
            total_weight,
            batch.iter_subsample,
            tau,
            dispersion=dispersion,
        )

    def to_contact_data(self, dispersion: Dispersion = UNIT_DISPERSION) -> ContactData:
        """Convert to the input of an estimator, whose standard errors allow for `dispersion`."""
        alignment = self.to_alignment(dispersion)
        return ContactData(
            self.counts, self.graph.gamma, alignment_loader=lambda: [alignment], origin=self.name
        )

    @cached_property
    def counts(self) -> Floats:
        """The weighted contact counts (amino acid, amino acid)."""
        return self.to_alignment().count_pairs()[PAIR_INDEX]


class FamilyModel:
    """The fit of one family, with or without site fields, and the dispersion around that fit.

    `fields` specifies whether to fit site fields; if None, the data decide. `initial_theta` is the
    starting point of a fit with fields. `independent` declares that the sequences have no common
    ancestor.
    """

    def __init__(
        self,
        weighted_sequences: WeightedSequences,
        fields: bool | None,
        initial_theta: Floats,
        *,
        independent: bool = False,
    ) -> None:
        self.weighted_sequences = weighted_sequences
        self.theta = initial_theta
        self.is_independent = independent
        self.has_fields = self.needs_fields if fields is None else fields
        measured_dispersion = (
            self._dispersion_with_fields if self.has_fields else self._baseline_dispersion
        )
        self.dispersion = self._reset_insignificant_dispersion(measured_dispersion)

    @cached_property
    def baseline_estimate(self) -> Estimate:
        """The estimate without fields, with standard errors that assume independent sequences."""
        return ESTIMATORS[DEFAULT_ESTIMATOR](self.weighted_sequences.to_contact_data())

    @cached_property
    def _baseline_dispersion(self) -> Dispersion:
        """The dispersion of sites and contacts around `baseline_estimate`."""
        theta = np.nan_to_num(self.baseline_estimate.epsilon[DISTINCT_PAIRS])
        return measure_dispersion_without_fields(theta, self.weighted_sequences.to_alignment())

    @cached_property
    def field_model(self) -> SiteFieldModel:
        """The model of `weighted_sequences` with one field for each site and amino acid."""
        return SiteFieldModel(self.weighted_sequences.to_alignment())

    @cached_property
    def _dispersion_with_fields(self) -> Dispersion:
        """The dispersion around a coarse fit with site fields. The fit updates `theta`."""
        # The fit assumes a dispersion of 1. Its last return value is the measured dispersion.
        return self._fit_matrix_with_fields(1.0, COARSE_NEWTON_TOLERANCE)[-1]

    @cached_property
    def _gap_free_fraction(self) -> float:
        """The fraction of residues that have no gap among their contact partners.

        A fit without site fields uses only these residues.
        """
        is_gap = self.weighted_sequences.sequences[:_GAP_SAMPLE_SIZE].T >= GAP
        sites, neighbors = self.weighted_sequences.graph.directed_edges
        is_excluded = is_gap.copy()
        np.logical_or.at(is_excluded, sites, is_gap[neighbors])
        return float((~is_excluded[sites]).sum() / max((~is_gap[sites]).sum(), 1))

    @property
    def _lineage_count(self) -> float:
        """The number of independent lineages, assuming that there are no site preferences."""
        return (
            self._gap_free_fraction
            * self.weighted_sequences.kish_sample_size
            / self._baseline_dispersion.sites
        )

    @cached_property
    def needs_fields(self) -> bool:
        """Whether the data indicate, or cannot exclude, site-specific amino acid preferences."""
        if self._gap_free_fraction < 0.5 and self._excess_identity > MIN_PROFILE_IDENTITY:
            return True  # too few residues remain to test a fit without fields
        site_dispersion, contact_dispersion = self._baseline_dispersion
        if site_dispersion <= _MAX_NULL_DISPERSION.sites:
            return False
        if self.is_independent or self._lineage_count < _MIN_LINEAGES_WITHOUT_FIELDS:
            return True
        if self.weighted_sequences.composition is None:
            # Omitted fields also inflate the dispersion of contacts, so measure it with fields.
            contact_dispersion = self._dispersion_with_fields.contacts
        return site_dispersion - 1 > _MAX_PHYLOGENETIC_EXCESS_RATIO * (contact_dispersion - 1)

    @cached_property
    def _excess_identity(self) -> float:
        """The mean pairwise sequence identity in excess of chance, from 0 to 1."""
        return compute_excess_identity(
            self.weighted_sequences.sequences, self.weighted_sequences.weights
        )

    def _reset_insignificant_dispersion(self, dispersion: Dispersion) -> Dispersion:
        """Return `dispersion` with each component up to _MAX_NULL_DISPERSION reset to 1.

        If any sequence weight differs from 1, `dispersion` is returned unchanged.
        """
        if (self.weighted_sequences.weights != 1).any():
            return dispersion
        return Dispersion(
            *np.where(np.greater(dispersion, _MAX_NULL_DISPERSION), dispersion, 1.0).tolist()
        )

    def _fit_matrix_with_fields(
        self, assumed_dispersion: float, tolerance: float
    ) -> tuple[NewtonSolution, float, Dispersion]:
        """Fit with site fields, and update `theta`.

        The weight of the data relative to the prior is divided by `assumed_dispersion`. Return the
        solution, the sd of the prior, and the dispersion measured at the solution.
        """

        def compute_derivatives(theta: Floats) -> Derivatives:
            gradient, hessian = self.field_model.compute_derivatives(theta)
            return gradient / assumed_dispersion, hessian / assumed_dispersion

        solution, prior_sd = solve_with_adaptive_prior(
            compute_derivatives, self.theta, self.weighted_sequences.counts, tolerance
        )
        self.theta = solution.theta
        measured_dispersion = self.field_model.compute_dispersion(self.theta)._replace(sites=1.0)
        return solution, prior_sd, measured_dispersion

    @property
    def is_related(self) -> bool:
        """Whether the contacts are significantly overdispersed, which indicates common descent."""
        return self.dispersion.contacts > _MAX_NULL_DISPERSION.contacts

    @property
    def contact_sample_size(self) -> float:
        """The number of independent sequences with the same sampling error of the contacts."""
        return self.weighted_sequences.kish_sample_size / self.dispersion.contacts

    @property
    def _sample_size(self) -> float:
        """The effective number of sequences, from the dispersion of the contacts alone."""
        if self._may_be_one_lineage:
            return 1 / self._excess_identity
        total_weight = float(
            self.weighted_sequences.weights @ (self.weighted_sequences.sequences < GAP).any(axis=1)
        )
        if not self.is_related:
            return total_weight
        return max(min(self.contact_sample_size, total_weight), 1)

    @property
    def effective_sequence_count(self) -> float:
        """The number of independent sequences that gives the median pair the same stderr."""
        if self.has_fields:
            if not self.weakening or self._may_be_one_lineage:
                return self._sample_size
            return max(self._sample_size / self.weakening_variance_ratio, 1)
        if self.dispersion.sites <= self.dispersion.contacts:
            return self._sample_size
        variance_ratio = _compute_variance_ratio(
            self.estimate_without_fields, self.baseline_estimate
        )
        return max(
            min(self._sample_size, self.weighted_sequences.kish_sample_size / variance_ratio), 1
        )

    @property
    def weakening_variance_ratio(self) -> float:
        """The factor by which the attenuation (`weakening`) inflates the median pair's variance."""
        if not self.weakening:
            return 1.0
        return _compute_variance_ratio(self.estimate_with_fields, self._raw_estimate_with_fields)

    @property
    def _may_be_one_lineage(self) -> bool:
        """Whether the sequences are similar enough to all descend from one recent ancestor."""
        return (
            not self.is_independent
            and self._excess_identity > MAX_EXCESS_IDENTITY
            and self.needs_fields
        )

    @cached_property
    def estimate_without_fields(self) -> Estimate:
        """The estimate without fields, with a stderr that includes `dispersion`."""
        if self.dispersion == UNIT_DISPERSION:
            return self.baseline_estimate
        return ESTIMATORS[DEFAULT_ESTIMATOR](
            self.weighted_sequences.to_contact_data(self.dispersion)
        )

    @cached_property
    def estimate_with_fields(self) -> Estimate:
        """The estimate with fields, with a stderr that includes the attenuation (`weakening`)."""
        estimate = self._raw_estimate_with_fields
        assert estimate.stderr is not None
        stderr = add_weakening_error(estimate.stderr, estimate.epsilon, self.weakening)
        return replace(estimate, stderr=stderr)

    @cached_property
    def _raw_estimate_with_fields(self) -> Estimate:
        """The estimate with fields, with a stderr that is the sampling error alone.

        The first access updates `theta` and `dispersion`.
        """
        assumed_dispersion = self.dispersion.contacts
        solution, prior_sd, measured_dispersion = self._fit_matrix_with_fields(
            assumed_dispersion, NEWTON_TOLERANCE
        )
        self.dispersion = self._reset_insignificant_dispersion(measured_dispersion)
        clustered_covariance = ClusteredCovariance.from_alignments(
            [self.field_model.alignment],
            lambda _, *batch_args: self.field_model.compute_scores(self.theta, *batch_args),
        )
        (score_covariance,) = clustered_covariance.compute_covariances(
            solution.curvature * assumed_dispersion * self.field_model.alignment.tau
        )
        estimate = build_double_centred_estimate(
            solution,
            prior_sd,
            [score_covariance * self.dispersion.contacts / assumed_dispersion**2],
        )
        fields = self.field_model.compute_fields(DOUBLE_CENTRING_MATRIX @ self.theta)
        return replace(estimate, fields=fields - fields.mean(axis=1, keepdims=True))

    @property
    def weakening(self) -> float:
        """The relative attenuation of the energies if the site fields absorb ancestral residues.

        Sequences on a star phylogeny are not overdispersed, so the attenuation applies whenever
        `needs_fields` is true, even if `is_related` is false.
        """
        if self.is_independent or not self.has_fields or not (self.is_related or self.needs_fields):
            return 0.0
        return compute_weakening(self._excess_identity)

    def describe_unreliable_stderr(self) -> str:
        """Return the reason why standard errors are unreliable, or "" if they are reliable."""
        if self._may_be_one_lineage:
            return (
                "the sequences are so similar that they may be one lineage, whose ancestor would "
                "bias the energies toward zero"
            )
        if self.is_related and self._sample_size < MIN_EFFECTIVE_SEQUENCE_COUNT:
            return (
                f"the sequences are related, and equivalent to {self.effective_sequence_count:.0f} "
                f"independent ones, but at least {MIN_EFFECTIVE_SEQUENCE_COUNT} are required"
            )
        if not self.has_fields and self.needs_fields and self._lineage_count < MIN_LINEAGE_COUNT:
            return (
                "there are site-specific preferences, or fewer than "
                f"{MIN_LINEAGE_COUNT} independent lineages; either case requires site fields"
            )
        return ""


def _compute_variance_ratio(estimate: Estimate, reference: Estimate) -> float:
    """Return the median over amino acid pairs of (`estimate.stderr` / `reference.stderr`)²."""
    assert estimate.stderr is not None
    assert reference.stderr is not None
    return float(np.nanmedian((estimate.stderr / reference.stderr)[DISTINCT_PAIRS]) ** 2)


def select_family_model(
    unweighted: WeightedSequences,
    similar_counts: Floats,
    *,
    fields: bool | None,
    reweight: float | bool | None,
    independent: bool = False,
) -> FamilyModel:
    """Fit the sequences `unweighted`, with sequence weights of 1 or of 1 / `similar_counts`.

    `similar_counts` is the number of near-duplicates of each sequence, including itself.
    `fields` and `independent` are passed to `FamilyModel`.

    If `reweight` is None, the sequences are reweighted only if they are overdispersed and if that
    increases the effective sample size. Similarity alone is not sufficient: independent sequences
    from a low-temperature ensemble are also similar, and reweighting would bias their estimate.
    """
    reweighted = replace(unweighted, weights=1 / similar_counts)
    if reweight:
        return FamilyModel(reweighted, fields, np.zeros(PAIR_COUNT), independent=independent)
    unweighted_model = FamilyModel(
        unweighted, fields, np.zeros(PAIR_COUNT), independent=independent
    )
    if (
        reweight is False
        or independent
        or not unweighted_model.is_related
        or reweighted.weights.mean() > 0.95  # too few near-duplicates for the weights to matter
    ):
        return unweighted_model
    reweighted_model = FamilyModel(reweighted, fields, unweighted_model.theta)
    required_sample_size = _MIN_REWEIGHTING_GAIN * unweighted_model.contact_sample_size
    if reweighted_model.contact_sample_size > required_sample_size:
        return reweighted_model
    return unweighted_model
