"""Test `compare` on inferred matrices: results of `infer` and `infer_families`, and files."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers.planted import sample_with_fields

import tevol
from tevol.estimators.metrics import compute_metrics
from tevol.model.matrices import load_matrix
from tevol.reporting.inference import write_single_fit

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
METRIC_NAMES = ["error", "scaled_error", "r", "slope", "pair_r", "unseen"]


@pytest.fixture(scope="module")
def cell():
    return tevol.sample("MJ2", 0, length=27, T_evol=60, N_seq=100)


@pytest.fixture(scope="module")
def family_fit(cell):
    """Return a result of `infer` that has site fields and some unobserved pairs."""
    rng = np.random.default_rng(0)
    theta = cell.epsilon_true.values / 60
    fields = rng.normal(0, 2, (27, 20))
    sequences = sample_with_fields(theta, fields, cell.contacts.values, 150, rng, sweep_count=10)
    result = tevol.infer(sequences, 0)
    assert result.site_fields
    assert result.unseen > 0
    return result


def test_compare_double_centres_built_in_truth_without_standardizing(family_fit):
    truth = load_matrix("MJ96", standardize=False)
    expected = compute_metrics(family_fit.epsilon.values, truth, is_double_centred=True)
    quality = tevol.compare(family_fit, "MJ96")
    for name, value in expected.items():
        assert quality[name].item() == pytest.approx(value)


def test_built_in_truth_is_rejected_if_its_units_are_ambiguous(cell):
    with pytest.raises(tevol.InputError, match="whether to standardize MJ2"):
        tevol.compare(tevol.infer(cell.sequences, 0, T_evol=60), "MJ2")


def test_compare_returns_same_metrics_for_infer_result_and_its_csv(family_fit, tmp_path):
    write_single_fit(family_fit, tmp_path / "matrix.csv")
    metric_names = [*METRIC_NAMES, "coverage"]
    expected = tevol.compare(family_fit, "MJ96")[metric_names].reset_coords(drop=True)
    file_quality = tevol.compare(tmp_path / "matrix.csv", "MJ96")
    xr.testing.assert_allclose(file_quality[metric_names], expected)


def test_inferred_truth_is_compared_without_the_one_body_part(cell, family_fit, tmp_path):
    matrix_path = tmp_path / "matrix.csv"
    write_single_fit(family_fit, matrix_path)
    expected = tevol.compare(family_fit, "MJ96").r.item()
    for truth in (family_fit, matrix_path):
        quality = tevol.compare(tevol.invert(cell, "neighbors"), truth)
        xr.testing.assert_equal(quality.r, quality.pair_r)
        assert tevol.compare("MJ96", truth).r.item() == pytest.approx(expected)


def test_compare_returns_same_metrics_for_infer_families_result_and_its_csv(cell, tmp_path):
    tevol.export(cell, tmp_path / "a.fasta")
    table = pd.DataFrame({"alignment": ["a.fasta"], "conformation": [0]})
    table.to_csv(tmp_path / "families.csv", index=False)
    fit = tevol.infer_families(tmp_path / "families.csv")
    fit.potential.to_csv(tmp_path / "joint.csv")
    quality = tevol.compare(fit, "MJ96")
    assert quality.r == quality.pair_r
    file_quality = tevol.compare(tmp_path / "joint.csv", "MJ96")
    xr.testing.assert_allclose(file_quality[METRIC_NAMES], quality[METRIC_NAMES], atol=1e-3)


@pytest.mark.parametrize("count_text", ["1,250", "1.000", "1 250", ""])
def test_ambiguous_count_in_pairs_file_is_rejected(family_fit, tmp_path, count_text):
    write_single_fit(family_fit, tmp_path / "matrix.csv")
    (tmp_path / "matrix.pairs.csv").write_text(f"aa_i;aa_j;stderr;counts\nA;A;0.1;{count_text}\n")
    with pytest.raises(tevol.InputError, match=f"line 2: counts .* got '{count_text}'"):
        tevol.compare(tmp_path / "matrix.csv", "MJ96")


def test_compare_rejects_ndarray_as_fit():
    with pytest.raises(tevol.InputError, match=r"fit must be .* got a ndarray"):
        tevol.compare(np.zeros((20, 20)), "MJ96")
