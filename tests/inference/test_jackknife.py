"""Test the resampling of a joint fit on quadratic objectives, for which it has a closed form."""

from types import SimpleNamespace

import numpy as np
import pytest

from tevol.alphabet import PAIR_COUNT, PAIR_INDEX
from tevol.estimators.covariance import compute_student_factor
from tevol.estimators.site_fields import DOUBLE_CENTRING_MATRIX
from tevol.inference.joint_fit import JointFitMember, fit_joint_matrix


def test_jackknife_of_equally_weighted_families_is_the_standard_error_of_their_mean():
    family_count = 12
    rng = np.random.default_rng(0)
    minima = rng.normal(size=PAIR_COUNT) + rng.normal(size=(family_count, PAIR_COUNT))
    hessian = 1e8 * np.eye(PAIR_COUNT)  # large enough to make the prior negligible

    def map_derivatives(_, tasks):
        for (_, theta), minimum in zip(tasks, minima, strict=True):
            yield (hessian @ (theta - minimum), hessian), None

    member = JointFitMember(SimpleNamespace(counts=np.full((20, 20), 1e6)), 1.0)
    fit = fit_joint_matrix([member] * family_count, np.arange(family_count), map_derivatives)
    standard_error = (DOUBLE_CENTRING_MATRIX @ minima.T).std(axis=1, ddof=1) / family_count**0.5
    expected = standard_error * compute_student_factor(family_count - 1)
    np.testing.assert_allclose(fit.estimate.stderr, expected[PAIR_INDEX], rtol=1e-4)
    # The mean of each half has a signal variance of 1, and a noise variance of 2 / family_count.
    assert fit.split_half_r == pytest.approx(1 / (1 + 2 / family_count), abs=0.06)
