"""Test the HTML file from `write_report`, and the data that is embedded in it.

tests/services/test_report_browser.py tests the rendered page in a browser.
"""

import base64
import json
import re
import shutil
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers.support import CASES_DIRECTORY, write_spec

import tevol
from tevol.reporting import sweep_report

CELL_LABELS = {"matrix": "MJ2", "T_evol": 50, "length": 12, "conformation": 1, "replica": 2}


def read_page_data(page_path):
    """Read the JSON that is embedded in the report at `page_path`."""
    return json.loads(re.search('id="data">(.*?)</script>', Path(page_path).read_text())[1])


def decode_variable(page_data, name):
    """Decode the variable `name` of `page_data`, with each cell's values along the dim `row`."""

    def decompress_array(encoded_array):
        raw_bytes = zlib.decompress(base64.b64decode(encoded_array["bytes"]))
        return np.frombuffer(raw_bytes, encoded_array["type"])

    variable = page_data["variables"][name]
    axis_sizes = {axis["name"]: len(axis["labels"]) for axis in page_data["axes"]}
    rows = decompress_array(variable["values"]).reshape(-1, variable["width"])
    if "steps" in variable:  # quantized to int16, with the minimum value for NaN
        rows = np.where(rows == -32768, np.nan, rows * decompress_array(variable["steps"])[:, None])
    shape = [axis_sizes[dim] for dim in variable["dims"]]
    return xr.DataArray(rows.reshape(*shape, -1), dims=[*variable["dims"], "row"])


def assert_close_after_transpose(actual, expected, rtol=1e-6):
    np.testing.assert_allclose(actual.transpose(*expected.dims), expected, rtol=rtol)


@pytest.mark.very_slow
def test_report_has_no_external_links_and_escapes_user_labels(cli, client):
    matrix_name = "=<img src=x>$\\a$&.csv"
    shutil.copy(CASES_DIRECTORY / "warm.csv", matrix_name)
    spec_path = write_spec(
        "spec.toml", matrix=matrix_name, T_evol=[50, 80], length=27, N_seq=[1, 100]
    )
    tevol.run(spec_path, "out.zarr", client=client)
    assert cli("report", "out.zarr", "-o", "page.html").status == 0
    html = Path("page.html").read_text()
    assert "<img src=x>" not in html
    assert "&lt;img src=x&gt;" in html
    assert read_page_data("page.html")["axes"][0]["labels"] == [matrix_name]
    html_without_scripts = re.sub("<script(.*?)>.*?</script>", r"\1", html, flags=re.DOTALL)
    links = re.findall(r'(?:src|href)="([^"]*)"', html_without_scripts)
    assert all(link.startswith(("data:", "#")) for link in links)

    assert cli("report", "out.zarr", "-o", "spec.toml").status == 2
    assert cli("export", "out.zarr", "-o", "rhat.csv", "--variable", "rhat").status == 0
    assert set(pd.read_csv("rhat.csv").matrix) == {"'" + matrix_name}


@pytest.mark.very_slow
def test_report_shows_the_spec_only_if_it_covers_all_cells(small_store, client, tmp_path):
    selection = {dim: [label] for dim, label in CELL_LABELS.items()}
    grid = selection | {"length": 16, "N_seq": [100, 1000]}
    new_sweep = tevol.run(tevol.Spec(seed=7, grid=grid), tmp_path / "other.zarr", client=client)
    stored_cell = tevol.open(small_store).sel(selection)
    concatenated = xr.concat([new_sweep, stored_cell], "length", data_vars="minimal", join="outer")
    page_path = tmp_path / "page.html"
    for dataset, shows_seed in (
        (new_sweep, True),
        (new_sweep.drop_attrs(), False),
        (concatenated, False),
    ):
        tevol.write_report(dataset, page_path, "loops", folding=dataset is concatenated)
        assert ("<td>seed</td><td>7<" in page_path.read_text()) == shows_seed
    for invalid_dataset, message in (
        (
            xr.concat([stored_cell, stored_cell], "replica", data_vars="minimal"),
            "duplicate replica",
        ),
        (tevol.pool(stored_cell, "replica"), "not a pool"),
    ):
        with pytest.raises(tevol.InputError, match=message):
            tevol.write_report(invalid_dataset, page_path)


@pytest.mark.very_slow
def test_report_embeds_every_cell_and_warns_if_matrices_exceed_the_limit(
    small_store, tmp_path, monkeypatch
):
    dataset = tevol.open(small_store).compute()
    page_path = tmp_path / "page.html"
    estimators = ["boltzmann", "neighbors", "loops"]
    dataset.done.loc[CELL_LABELS] = dataset.equilibrated.loc[CELL_LABELS] = False
    expected_error = tevol.analyze(dataset, estimators).error
    tevol.write_report(dataset, page_path, estimators, folding=False)
    page_data = read_page_data(page_path)
    assert "71 of 72 cells" in page_path.read_text()
    assert "folding" not in page_data["views"]
    assert_close_after_transpose(
        decode_variable(page_data, "entropy")[..., 0], tevol.thermodynamics(dataset).entropy
    )
    rms_residual = (decode_variable(page_data, "residual") ** 2).mean("row") ** 0.5
    assert_close_after_transpose(rms_residual, expected_error, rtol=1e-4)

    for max_matrix_count, subset in ((72, "only those at replica = 0, N_seq = 1000"), (23, "none")):
        monkeypatch.setattr(sweep_report, "MAX_MATRIX_COUNT", max_matrix_count)
        with pytest.warns(UserWarning, match=f"432 estimated matrices.* holds {subset}\\."):
            tevol.write_report(dataset, page_path, estimators, folding=False)
        page_data = read_page_data(page_path)
        assert f"holds {subset}." in page_path.read_text()
        assert ("residual" in page_data["variables"]) == (subset != "none")
        assert_close_after_transpose(decode_variable(page_data, "error")[..., 0], expected_error)


@pytest.mark.very_slow
def test_report_residuals_reproduce_analyze_metrics_for_site_field_estimator(tmp_path):
    cell = tevol.sample("MJ2", length=27, T_evol=50, N_seq=[100, 1000])
    estimators = ["loops", "pseudolikelihood-fields"]
    tevol.write_report(cell, tmp_path / "page.html", estimators, folding=False)
    page_data = read_page_data(tmp_path / "page.html")
    residual = decode_variable(page_data, "residual")
    centred_truth = decode_variable(page_data, "centred_truth")
    result = tevol.analyze(cell, estimators)
    assert result.unseen.max() > 0
    rms_residual = (residual**2).mean("row").squeeze() ** 0.5
    assert_close_after_transpose(rms_residual, result.error, rtol=1e-4)
    assert centred_truth.isel(estimator=0).isnull().all()  # loops determines the one-body part
    truth = centred_truth.fillna(decode_variable(page_data, "truth"))
    correlation = xr.corr(truth, truth + residual, "row").squeeze()
    assert_close_after_transpose(correlation, result.r, rtol=1e-4)
