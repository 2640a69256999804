"""Test that behaviour depends on an `Estimator`'s fields, not on its name or its function's."""

from dataclasses import replace

import pytest
import xarray as xr

import tevol
from tevol.errors import InputError
from tevol.estimators.registry import ESTIMATORS


@pytest.fixture(scope="module")
def cell():
    return tevol.sample("MJ2", 0, length=12, T_evol=120, N_seq=1000)


def test_cache_keys_match_released_file_names():
    cache_keys = {
        name: estimator.cache_key for name, estimator in ESTIMATORS.items() if estimator.cache_key
    }
    assert cache_keys == {
        "pseudolikelihood": "pseudolikelihood",
        "likelihood": "likelihood",
        "pseudolikelihood-fields": "pseudolikelihood_with_fields",
    }


def test_saved_fit_is_reused_after_its_function_is_renamed(cell, tmp_path):
    def fail_if_called(data):
        pytest.fail("The saved fit was not reused.")

    expected = tevol.invert(cell, "pseudolikelihood", save=tmp_path)
    estimator = replace(ESTIMATORS["pseudolikelihood"], function=fail_if_called)
    xr.testing.assert_identical(tevol.invert(cell, estimator, save=tmp_path), expected)


@pytest.mark.slow
def test_infer_fits_site_fields_only_if_estimator_has_optional_fields(cell):
    relabelled = replace(ESTIMATORS["pseudolikelihood"], name="relabelled")
    assert tevol.infer(cell.sequences, 0, estimator=relabelled, fields="site").site_fields
    without_fields = replace(relabelled, has_optional_fields=False)
    with pytest.raises(InputError, match=r"relabelled.*fields"):
        tevol.infer(cell.sequences, 0, estimator=without_fields, fields="site")
