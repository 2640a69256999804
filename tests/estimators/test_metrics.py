"""Test the built-in metrics that compare an estimated matrix with the true one."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import tevol
from tevol.alphabet import DISTINCT_PAIRS
from tevol.estimators.metrics import compute_metrics, compute_pair_metrics
from tevol.model.matrices import load_matrix

TRUTH = load_matrix("MJ2")
TRUE_SD = TRUTH[DISTINCT_PAIRS].std()
ONE_BODY_MATRIX = np.add.outer(*[np.arange(20) / 7] * 2)  # x(a) + x(b)
SEEDS = st.integers(0, 2**32)


def draw_estimate(seed, unobserved_fraction=0.0):
    """Draw a noisy linear function of `TRUTH`, NaN for `unobserved_fraction` of its pairs."""
    rng = np.random.default_rng(seed)
    noise = rng.normal(0, 10, (20, 20))
    unobserved_mask = np.triu(rng.random((20, 20)) < unobserved_fraction)
    estimate = 0.7 * TRUTH + noise + noise.T + 5
    return np.where(unobserved_mask | unobserved_mask.T, np.nan, estimate)


@given(SEEDS, st.floats(0, 0.8))
def test_metrics_match_scipy_linear_regression(seed, unobserved_fraction):
    estimate = draw_estimate(seed, unobserved_fraction)
    observed_mask = np.isfinite(estimate[DISTINCT_PAIRS])
    x = TRUTH[DISTINCT_PAIRS][observed_mask]
    y = estimate[DISTINCT_PAIRS][observed_mask]
    y_on_x = stats.linregress(x, y)
    x_on_y = stats.linregress(y, x)
    expected = {
        "error": np.std(y - x),
        "scaled_error": np.std(x - x_on_y.slope * y),
        "rmsd": np.std(y - y_on_x.slope * x),
        "r": y_on_x.rvalue,
        "slope": y_on_x.slope,
        "unseen": 210 - observed_mask.sum(),
    }
    assert compute_metrics(estimate, TRUTH) == pytest.approx(expected)


@pytest.mark.parametrize("constant", [0, 0.1, 1e6 / 3])
def test_constant_estimate_has_nan_rmsd_and_error_equal_to_true_sd(constant):
    round_off = np.diag(np.linspace(0, 1e-14, 20))
    metrics = compute_metrics(constant + round_off, TRUTH)
    assert np.isnan(metrics["rmsd"])
    assert np.isnan(metrics["r"])
    assert metrics["slope"] == 0
    assert metrics["error"] == pytest.approx(TRUE_SD)
    assert metrics["scaled_error"] == pytest.approx(TRUE_SD)


@given(SEEDS, st.floats(1e-4, 1e4))
def test_scaled_error_is_invariant_to_positive_scale_but_not_to_sign(seed, scale):
    estimate = draw_estimate(seed)
    expected = compute_metrics(estimate, TRUTH)["scaled_error"]
    assert compute_metrics(scale * estimate, TRUTH)["scaled_error"] == pytest.approx(expected)
    assert compute_metrics(-scale * estimate, TRUTH)["scaled_error"] == pytest.approx(TRUE_SD)


@given(SEEDS, st.floats(0, 0.7))
def test_pair_metrics_ignore_the_one_body_part(seed, unobserved_fraction):
    estimate = draw_estimate(seed, unobserved_fraction)
    expected = compute_pair_metrics(estimate, TRUTH)
    actual = compute_pair_metrics(estimate + 9 * ONE_BODY_MATRIX, TRUTH - ONE_BODY_MATRIX)
    assert actual == pytest.approx(expected)


def test_pair_metrics_match_explicit_double_centring():
    centring = np.eye(20) - 1 / 20
    estimate = draw_estimate(0)
    x, y = ((centring @ matrix @ centring)[DISTINCT_PAIRS] for matrix in (TRUTH, estimate))
    expected = {"pair_error": np.std(y - x), "pair_r": np.corrcoef(x, y)[0, 1]}
    assert compute_pair_metrics(estimate, TRUTH) == pytest.approx(expected)


def test_pair_r_is_nan_for_purely_one_body_estimate():
    assert np.isnan(compute_pair_metrics(ONE_BODY_MATRIX, TRUTH)["pair_r"])


def test_pair_error_is_nan_where_the_one_body_part_fits_every_observed_pair():
    estimate = np.full((20, 20), np.nan)
    estimate[0] = estimate[:, 0] = draw_estimate(0)[0]
    assert compute_metrics(estimate, TRUTH)["error"] > 0
    assert np.isnan(compute_pair_metrics(estimate, TRUTH)["pair_error"])


@pytest.mark.very_slow
def test_analyze_returns_same_metrics_for_estimator_alone_or_with_others():
    cell = tevol.sample("MJ2", length=27, T_evol=60, N_seq=[100, 500])
    estimator_names = ["neighbors", "pseudolikelihood", "pseudolikelihood-fields"]
    joint_result = tevol.analyze(cell, estimator_names)
    for name in estimator_names:
        single_result = tevol.analyze(cell, name, bound=True).drop_dims(["aa_i", "aa_j"])
        xr.testing.assert_allclose(
            joint_result[list(single_result)].sel(estimator=[name]), single_result
        )
    assert "bound" not in tevol.analyze(cell, ["neighbors", "pseudolikelihood-fields"])


@pytest.mark.very_slow
@pytest.mark.parametrize(
    "compute_result",
    [
        pytest.param(tevol.analyze, id="analyze"),
        pytest.param(lambda cells: tevol.analyze(cells, "loops", pool="replica"), id="pool"),
        pytest.param(tevol.thermodynamics, id="thermodynamics"),
        pytest.param(tevol.correlations, id="correlations"),
    ],
)
@pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:The data type")
def test_lazy_result_round_trips_through_to_zarr(small_store, tmp_path, compute_result):
    cells = tevol.open(small_store).isel(matrix=[1], T_evol=0, length=0, conformation=[1])
    result = compute_result(cells.isel(replica=[0, 2]))
    result.to_zarr(tmp_path / "result.zarr")
    xr.testing.assert_allclose(xr.load_dataset(tmp_path / "result.zarr"), result.compute())
