"""The threading estimator: maximize the Z-score of native structures against their threadings.

An energy is θ·x, where x counts the pairs in contact and the amino acids in each class. If the
native x is m below the mean of its threadings, whose covariance is C, then Σθ·m / √(Σθ·Cθ) is
largest at θ = (ΣC)⁻¹ Σm (Goldstein, Luthey-Schulten and Wolynes, PNAS 89, 4918, 1992). There is no
arbitrary constant: a constant per contact favours compact structures, and a constant per class
favours that class.
"""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import ALPHABET_SIZE, PAIR_COUNT, PAIR_INDEX, Floats
from tevol.cancellation import raise_if_cancelled
from tevol.errors import InputError
from tevol.estimators.covariance import (
    ClusteredCovariance,
    build_prior_precision,
    compute_sandwich_stderr,
    sum_by_family,
)
from tevol.estimators.data import ContactData
from tevol.estimators.estimate import Estimate
from tevol.structures.environment import Environment

FeatureCounts = NDArray[np.integer]
_NATIVE_BATCH_SIZE = 32
# A pair with an unknown residue has the index PAIR_COUNT.
_PADDED_PAIR_INDEX = np.pad(PAIR_INDEX, (0, 1), constant_values=PAIR_COUNT)


def fit_threading(data: ContactData) -> Estimate:
    """Fit the matrix and the class fields to those of `data.structures` that have threadings."""
    structures = data.structures
    assert structures is not None
    class_count = structures.class_count
    parameter_count = PAIR_COUNT + ALPHABET_SIZE * class_count
    natives_with_threadings = zip(structures.natives, structures.iter_threadings(), strict=True)
    features_by_native = {
        index: _count_threading_features([native, *threadings], class_count)
        for index, (native, threadings) in enumerate(natives_with_threadings)
        if threadings
    }
    if not features_by_native:
        raise InputError(
            "Threading needs structures of several lengths; survey more structures. None of the "
            f"{len(structures.natives)} native sequences has a threading on another structure."
        )
    # A feature gap is m: the mean features of a native's threadings, minus those of the native.
    feature_gap_sum = np.zeros(parameter_count)
    covariance = np.zeros((parameter_count, parameter_count))
    moments = map(_compute_threading_moments, features_by_native.values())
    for batch in itertools.batched(moments, _NATIVE_BATCH_SIZE, strict=False):
        raise_if_cancelled()
        feature_gaps, deviations = map(np.vstack, zip(*batch, strict=True))
        feature_gap_sum = feature_gap_sum + feature_gaps.sum(axis=0)
        covariance = covariance + deviations.T @ deviations
    prior_precision = build_prior_precision(parameter_count)
    theta = np.linalg.solve(covariance + prior_precision, feature_gap_sum).astype(float)
    if not structures.needs_stderr:
        return Estimate.from_parameters(theta, None)
    gradients = [
        deviations.T @ (deviations @ theta) - feature_gaps
        for feature_gaps, deviations in map(_compute_threading_moments, features_by_native.values())
    ]
    family_labels = structures.family_labels[list(features_by_native)]
    family_sums = sum_by_family(np.array(gradients), family_labels)
    gradient_covariances = ClusteredCovariance([family_sums]).compute_covariances(None)
    # Threading conserves the composition, so an amino acid's fields are determined only relative to
    # their mean over the classes.
    gauge = np.eye(parameter_count)
    gauge[PAIR_COUNT:, PAIR_COUNT:] -= (
        np.tile(np.eye(ALPHABET_SIZE), [class_count] * 2) / class_count
    )
    response = gauge @ np.linalg.inv(covariance + prior_precision)
    stderr = None
    if gradient_covariances:
        stderr = compute_sandwich_stderr(response, gradient_covariances, prior_precision)
    return Estimate.from_parameters(theta, stderr)


def _compute_threading_moments(feature_counts: FeatureCounts) -> tuple[Floats, Floats]:
    """Return m, the threadings' mean features minus the native's, and scaled deviations D.

    Row 0 of `feature_counts` (environment, parameter) is the native, and the other rows are its
    threadings. D is (threading, parameter), and DᵀD is the threadings' sample covariance.
    """
    threading_mean = feature_counts[1:].mean(axis=0)
    return threading_mean - feature_counts[0], (feature_counts[1:] - threading_mean) / np.sqrt(
        len(feature_counts) - 2
    )


def _count_threading_features(
    environments: Sequence[Environment], class_count: int
) -> FeatureCounts:
    """Count the features (environment, parameter) of `environments`, all with the same sequence.

    The features are the contact counts of the distinct pairs, followed by the count of each amino
    acid in each of the `class_count` classes. Unknown residues are excluded.
    """
    residue_codes, _, _ = environments[0]
    parameter_count = PAIR_COUNT + ALPHABET_SIZE * class_count
    environment_indices = np.arange(len(environments))
    contacts = np.concatenate([environment.contacts for environment in environments])
    residue_codes_i, residue_codes_j = residue_codes.take(contacts).T
    pair_indices = _PADDED_PAIR_INDEX.take(
        residue_codes_i.astype(np.intp) * (ALPHABET_SIZE + 1) + residue_codes_j
    )
    contact_environment_indices = environment_indices.repeat(
        [len(environment.contacts) for environment in environments]
    )
    classes = np.array([environment.classes for environment in environments], np.intp)
    flavors = classes * ALPHABET_SIZE + residue_codes
    valid_mask = residue_codes < ALPHABET_SIZE
    flat_indices = (
        (contact_environment_indices * parameter_count + pair_indices)[pair_indices < PAIR_COUNT],
        (environment_indices[:, None] * parameter_count + PAIR_COUNT + flavors)[
            :, valid_mask
        ].ravel(),
    )
    flat_counts = np.bincount(
        np.concatenate(flat_indices), minlength=len(environment_indices) * parameter_count
    )
    feature_counts = flat_counts.reshape(-1, parameter_count)
    return feature_counts.astype(
        np.min_scalar_type(feature_counts.max())
    )  # all natives' features stay in memory
