"""Test user-defined metrics, and the registry from which every list of metrics is derived."""

import functools
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import tevol
from tevol.alphabet import DISTINCT_PAIRS
from tevol.errors import InputError
from tevol.estimators.metrics import METRICS, Metric
from tevol.reporting.recovery import (
    build_recovery_table,
    format_recovery_report,
    iter_recovery_footnotes,
)

ESTIMATOR_NAMES = ["boltzmann", "loops"]
METRIC_SOURCE = """
import numpy as np

def rms(estimate, truth):
    return np.sqrt(np.nanmean((estimate - truth)[np.triu_indices(20)] ** 2))
"""


# A metric is named with a noun, because its function's name becomes the name of its variable.
def rms(estimate, truth):
    return np.sqrt(np.nanmean((estimate - truth)[DISTINCT_PAIRS] ** 2))


def create_metric(name, function):
    """Wrap `function` in a metric whose `__name__` is `name`."""

    def compute_metric(estimate, truth):
        return function(estimate, truth)

    compute_metric.__name__ = name
    return compute_metric


def read_page_data(path):
    """Parse the JSON that is embedded in the HTML report at `path`."""
    return json.loads(re.search('id="data">(.*?)</script>', path.read_text())[1])


@pytest.fixture(scope="module")
def cell():
    return tevol.sample("MJ2", length=27, T_evol=50, N_seq=[100, 1000])


@pytest.mark.parametrize("options", [{}, {"attractive": True}, {"double_centred": True}])
def test_user_metric_receives_same_matrices_as_built_in_error_metric(cell, options):
    def count_nan(estimate, truth):
        np.testing.assert_array_equal(np.isnan(estimate), np.isnan(truth))
        return np.isnan(estimate[DISTINCT_PAIRS]).sum()

    truth = cell.epsilon_true + 7
    fit = tevol.invert(cell, ESTIMATOR_NAMES)
    quality = tevol.compare(fit, truth, metrics=[rms, count_nan], **options)
    xr.testing.assert_allclose(quality.rms, quality.error)
    assert quality.count_nan.max() > 0
    excluded_count = (truth.values[DISTINCT_PAIRS] >= 0).sum() if "attractive" in options else 0
    xr.testing.assert_equal(quality.count_nan, quality.unseen + excluded_count)


def test_user_metric_is_nan_and_not_called_without_an_estimate(cell):
    fit = tevol.invert(cell, "loops")
    fit["epsilon"] = fit.epsilon.where(fit.N_seq == 1000)
    quality = tevol.compare(fit, cell.epsilon_true, metrics=create_metric("one", lambda *_: 1))
    np.testing.assert_array_equal(quality.one.squeeze(), [np.nan, 1])


def test_user_metric_cannot_modify_shared_arrays(cell):
    def overwrite_arrays(estimate, truth):
        estimate[:] = 0
        truth[:] = 0
        return 0

    expected = tevol.analyze(cell.copy(deep=True), ESTIMATOR_NAMES, metrics=[rms])
    result = tevol.analyze(cell, ESTIMATOR_NAMES, metrics=[overwrite_arrays, rms])
    xr.testing.assert_identical(result.drop_vars("overwrite_arrays"), expected)


@pytest.mark.parametrize(
    ("metrics", "pattern"),
    [
        *(
            ([create_metric(name, rms)], repr(name))
            for name in ("error", "bound", "stderr", "T_evol", "estimator", "done", "note", "a/b")
        ),
        ([lambda estimate, truth: 0], "lambda"),
        ([rms, functools.partial(rms)], "duplicate.*'rms'"),
        (["rmsd"], "function.*'rmsd'"),
        (["missing.py:rms"], "metric missing.py:rms"),
        ([create_metric("difference", np.subtract)], r"difference.*\(20, 20\)"),
        ([create_metric("nothing", lambda *_: None)], "nothing.*None"),
        ([create_metric("text", lambda *_: "1")], "text.*'1'"),
        ([create_metric("ragged", lambda *_: [1, [2]])], r"ragged.*\[1, \[2\]\]"),
        ([create_metric("failing", lambda *_: 1 / 0)], "failing.*ZeroDivisionError.*line"),
    ],
)
def test_invalid_user_metric_raises_input_error(cell, metrics, pattern):
    with pytest.raises(InputError, match=pattern):
        tevol.analyze(cell, "loops", metrics=metrics)


def test_user_metric_requires_a_true_matrix(cell):
    dataset = tevol.from_sequences(cell.sequences.values, 0, T_evol=50)
    with pytest.raises(InputError, match="epsilon_true"):
        tevol.analyze(dataset, "loops", metrics=[rms])


@pytest.mark.slow
def test_user_metric_is_lazy_and_runs_on_workers_without_its_file(small_store, client, tmp_path):
    source_path = tmp_path / "scores.py"
    source_path.write_text(METRIC_SOURCE)
    failing_metric = create_metric("failing", lambda *_: 1 / 0)
    dataset = tevol.open(small_store).sel(length=27, replica=0)
    result = tevol.analyze(dataset, "loops", metrics=[f"{source_path}:rms", failing_metric])
    source_path.unlink()
    computed = result[["rms", "error"]].compute(scheduler=client)
    assert computed.rms.notnull().all()
    xr.testing.assert_allclose(computed.rms, computed.error)
    with pytest.raises(InputError, match=r"failing.*ZeroDivisionError"):
        result.failing.compute(scheduler=client)


@pytest.mark.slow
def test_metric_option_adds_a_column_to_tables_and_files(small_store, cli):
    Path("scores.py").write_text(METRIC_SOURCE)
    arguments = [small_store, "--estimator", "loops", "--metric", "scores.py:rms"]
    arguments += ["-s", "replica=0"]
    status, stdout, _ = cli("analyze", *arguments, "--csv", "rows.csv", "-o", "result.nc")
    assert status == 0
    assert re.search(r"unseen +rms\b", stdout)
    assert cli("export", *arguments, "--variable", "error", "-o", "export.csv").status == 0
    for filename in ("rows.csv", "export.csv"):
        table = pd.read_csv(filename)
        assert table["rms"].notna().any()
        np.testing.assert_allclose(table["rms"], table["error"])
    with xr.open_dataset("result.nc") as result:
        assert re.search(r"unseen +rms\b", format_recovery_report(build_recovery_table(result)))


@pytest.mark.slow
def test_report_escapes_user_metric_docstring_and_avoids_key_collision(cell, tmp_path):
    entropy = create_metric("entropy", rms)  # the thermodynamics view has this name too
    entropy.__doc__ = "</script><img src=x> & more"
    report_path = tmp_path / "report.html"
    tevol.write_report(cell, report_path, ESTIMATOR_NAMES, metrics=[entropy], folding=False)
    page_data = read_page_data(report_path)
    menu_entry = page_data["views"]["recovery"]["measures"][-1]
    assert menu_entry["label"] == "entropy"
    assert menu_entry["meaning"] == entropy.__doc__
    assert menu_entry["name"] in page_data["views"]["cell"]["measures"]
    assert "estimator" in page_data["variables"][menu_entry["name"]]["dims"]
    assert "estimator" not in page_data["variables"]["entropy"]["dims"]
    assert "<img src=x>" not in report_path.read_text()
    assert re.search("<th[^>]*>entropy</th>", report_path.read_text())

    result = tevol.analyze(cell, ESTIMATOR_NAMES, metrics=[entropy])
    assert tevol.plot.trend(result.entropy, "N_seq").get_ylabel() == "entropy"


@pytest.mark.slow
def test_registered_metric_appears_in_dataset_table_plot_and_report(cell, tmp_path, monkeypatch):
    metric = Metric(
        "mse",
        "mean squared error",
        lambda statistics: statistics.average_pairs((statistics.y - statistics.x) ** 2),
        format_spec=".5f",
        axis_label="squared error",
    )
    monkeypatch.setitem(METRICS, metric.name, metric)
    result = tevol.analyze(cell, "loops")
    xr.testing.assert_allclose(result.mse, result.error**2)
    assert result.mse.long_name == metric.description
    formatted_value = f"{result.mse.max().item():.5f}"
    assert formatted_value in format_recovery_report(build_recovery_table(result))
    assert tevol.plot.trend(result.mse, "N_seq").get_ylabel() == metric.axis_label

    report_path = tmp_path / "report.html"
    tevol.write_report(cell, report_path, "loops", folding=False)
    views = read_page_data(report_path)["views"]
    assert views["recovery"]["measures"][-1]["meaning"] == metric.description
    assert "mse" in views["cell"]["measures"]
    assert formatted_value in report_path.read_text()


def test_table_footnote_counts_estimates_whose_user_metric_is_nan():
    def naive_mean(estimate, truth):
        return np.mean(estimate - truth)

    warm_cell = tevol.sample("gaussian:1", length=27, T_evol=200, N_seq=[10, 5000])
    result = tevol.analyze(warm_cell, "boltzmann", metrics=[naive_mean, rms], bound=False)
    assert (result.unseen.values.ravel() > 0).tolist() == [True, False]
    footnotes = "\n".join(iter_recovery_footnotes(build_recovery_table(result)))
    assert "naive_mean is NaN for 1 of the 2 estimates" in footnotes
    assert "rms is NaN" not in footnotes
