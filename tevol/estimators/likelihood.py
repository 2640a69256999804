"""Maximum likelihood: find the θ whose expected counts on the contact graphs equal the observed.

The gradient is the difference between the two, and the curvature is the covariance of the counts.
Both are estimated by sampling, with a sample size that grows as the steps shrink. In a pool over
temperatures, each alignment's counts are weighted by its `beta_ratio`.
"""

from dataclasses import replace

import numpy as np

from tevol.alphabet import DISTINCT_PAIRS, PAIR_COUNT, Floats
from tevol.cancellation import raise_if_cancelled
from tevol.estimators import closed_form
from tevol.estimators.covariance import (
    ClusteredCovariance,
    build_estimate,
    select_prior_precision,
)
from tevol.estimators.data import Alignment, ContactData, GroupLabels, SequenceBatch
from tevol.estimators.estimate import Estimate
from tevol.estimators.moments import (
    get_ensemble_key,
    merge_equivalent_alignments,
    quantize_theta,
    simulate_moments,
)
from tevol.estimators.pseudolikelihood import fit_coarse_pseudolikelihood
from tevol.model.conformation import compute_coordination_number
from tevol.sampling.base import BLOCK_SIZE

SAMPLES_PER_SEQUENCE = 12  # simulated sequences for each observed one, in the last step
MAX_SAMPLE_COUNT = 2 * 10**7
SAMPLE_GROWTH_FACTOR = 4
MAX_LIKELIHOOD_STEPS = 60
MAX_EQUILIBRATION_FAILURES = 3
MAX_LOG_WEIGHT_CHANGE = 2.0  # the approximate limit for a typical sequence, in one step


def fit_likelihood(data: ContactData) -> Estimate:
    """Maximize the likelihood of `data` by Newton steps on simulated moments."""
    merged_alignments = merge_equivalent_alignments(data.alignments)
    observed_counts = data.counts[DISTINCT_PAIRS]
    if any(merged_alignment.beta_ratio != 1 for merged_alignment in merged_alignments):
        observed_counts = np.sum(
            [alignment.beta_ratio * alignment.count_pairs() for alignment in data.alignments],
            axis=0,
        )
    total_weight = sum(merged_alignment.total_weight for merged_alignment in merged_alignments)
    final_sample_count = min(max(SAMPLES_PER_SEQUENCE * total_weight, BLOCK_SIZE), MAX_SAMPLE_COUNT)
    theta = quantize_theta(_compute_initial_theta(data))
    sample_count = float(BLOCK_SIZE)
    prior_precision = select_prior_precision(merged_alignments)
    model_counts = np.empty((len(merged_alignments), PAIR_COUNT))
    previous_noise_covariance = None
    failure_count = 0
    converged = False
    for seed in range(MAX_LIKELIHOOD_STEPS):
        raise_if_cancelled()
        curvature = np.zeros((PAIR_COUNT, PAIR_COUNT))
        # The Monte Carlo covariance of `expected_counts`.
        noise_covariance = np.zeros((PAIR_COUNT, PAIR_COUNT))
        is_equilibrated = True
        for index, model in enumerate(merged_alignments):
            moments, is_model_equilibrated = simulate_moments(
                theta, model, sample_count * model.total_weight / total_weight, seed
            )
            model_counts[index] = moments.mean
            curvature += moments.covariance
            noise_covariance += moments.mean_covariance
            is_equilibrated = is_equilibrated and is_model_equilibrated
        expected_counts = model_counts.sum(axis=0)

        prior_precision = min(
            prior_precision, select_prior_precision(merged_alignments, theta), key=np.trace
        )
        gradient = observed_counts - expected_counts + prior_precision @ theta
        # A pair that is very rare in the model has almost no curvature, so damp its step.
        inverse_hessian = np.linalg.inv(
            curvature + np.diag((observed_counts - expected_counts).clip(0)) + prior_precision
        )
        step = -inverse_hessian @ gradient
        decrement = -gradient @ step  # the step's squared length, in standard errors
        theta = quantize_theta(
            theta + step / (1 + decrement / total_weight / MAX_LOG_WEIGHT_CHANGE)
        )

        combined_noise_covariance = noise_covariance + (
            noise_covariance if previous_noise_covariance is None else previous_noise_covariance
        )
        noise_decrement = (inverse_hessian * combined_noise_covariance).sum()
        previous_noise_covariance = noise_covariance
        if not is_equilibrated:
            failure_count += 1
            if failure_count >= MAX_EQUILIBRATION_FAILURES:
                break
        # The step is within the Monte Carlo noise, plus a squared length of 0.01 per pair: stop, or
        # increase the sample size.
        elif decrement < 2 * noise_decrement + 0.01 * PAIR_COUNT:
            converged = sample_count >= final_sample_count
            if converged:
                break
            if 2 * SAMPLE_GROWTH_FACTOR * sample_count > final_sample_count:
                sample_count = final_sample_count
            else:
                sample_count = SAMPLE_GROWTH_FACTOR * sample_count

    mean_per_sequence = {
        get_ensemble_key(model): counts / model.total_weight
        for model, counts in zip(merged_alignments, model_counts, strict=True)
    }

    def compute_excess_counts(
        alignment: Alignment, batch: SequenceBatch, groups: GroupLabels
    ) -> Floats:
        """Return the observed minus the expected pair counts (group, pair) of `batch`."""
        expected = np.outer(
            np.bincount(groups, batch.weights), mean_per_sequence[get_ensemble_key(alignment)]
        )
        return np.asarray(alignment.beta_ratio * batch.count_pairs_by_group(groups) - expected)

    score_covariance = ClusteredCovariance.from_alignments(data.alignments, compute_excess_counts)
    gradient_covariances = [
        covariance + noise_covariance
        for covariance in score_covariance.compute_gradient_covariances(curvature, data)
    ]
    return build_estimate(theta, data, curvature, gradient_covariances, converged=converged)


def _compute_initial_theta(data: ContactData) -> Floats:
    """Compute the initial θ (pair) of the fit to `data`, which affects only its running time."""
    if data.has_sequences:
        return fit_coarse_pseudolikelihood(data.alignments, 10 * BLOCK_SIZE)
    degrees = np.concatenate([alignment.graph.degree for alignment in data.alignments])
    # A pseudocount of 0.3 keeps the energies of unobserved pairs finite.
    smoothed_data = ContactData(data.counts + 0.3, compute_coordination_number(degrees))
    if data.alignments[0].composition is None:
        epsilon = closed_form.estimate_neighbors(smoothed_data).epsilon
    else:
        composition = smoothed_data.frequencies.sum(axis=0)
        epsilon = closed_form.estimate_composition_boltzmann(
            replace(smoothed_data, known_composition=composition)
        )
    theta: Floats = epsilon[DISTINCT_PAIRS]
    return theta - float(theta.mean())
