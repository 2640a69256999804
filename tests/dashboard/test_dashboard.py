"""Test the data that the scheduler serves to a sweep's dashboard page.

tests/services/test_browser.py tests the page itself.
"""

import base64
import json
import math
import urllib.request
import warnings
from dataclasses import replace

import numpy as np
import pytest
from helpers.support import create_cell

import tevol
from tevol.dashboard import outcomes
from tevol.dashboard.outcomes import DASHBOARD_METRICS, FinishedCell, RecoveryStatus
from tevol.dashboard.server import CELL_UPDATE_DTYPE, DashboardPlugin
from tevol.sampling.stream import sample_ensemble
from tevol.sweep import publisher
from tevol.sweep.status import CellState

BASE_GRID = {"matrix": "MJ2", "T_evol": [50, 80], "length": 12, "N_seq": 100}


def fetch_json(client, path):
    """Request `path` from the HTTP server of the scheduler of `client`, without a proxy."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"{client.dashboard_link.removesuffix('/status')}/{path}") as response:
        return json.load(response)


def fetch_run_state(client, store, since_version=0):
    """Return the grid description of the run on `store`, and its cell fields by name.

    Each field is an array over the cells that changed after `since_version`.
    """
    run_id = fetch_json(client, "tevol.json")[str(store)]["run"]
    encoded_fields = fetch_json(client, f"tevol/{run_id}/since/{since_version}.json")["cells"]
    cell_fields = {
        name: np.frombuffer(base64.b64decode(encoded_values), CELL_UPDATE_DTYPE[name])
        for name, encoded_values in encoded_fields.items()
    }
    return fetch_json(client, f"tevol/{run_id}/grid.json"), cell_fields


def assert_dashboard_matches_analyze(client, store):
    """Compare each cell's metrics, diagnostics and unmet assumptions with `tevol.analyze`."""
    grid, cell_fields = fetch_run_state(client, store)
    dataset = tevol.open(store)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        analysis = tevol.analyze(
            dataset.sel(N_seq=[grid["N_seq"]]), sorted(set(grid["estimators"]))
        )
    metrics = analysis[[*DASHBOARD_METRICS, "unmet_assumption"]].squeeze("N_seq")
    expected = metrics.merge(dataset[["exact", "rhat", "ess"]]).compute(scheduler="threads")
    assert cell_fields["index"].tolist() == list(range(dataset.done.size))
    assert set(cell_fields["recovery"]) == {RecoveryStatus.measured}
    assert grid["N_seq"] == dataset.N_seq.max()

    for flat_index, cell_index in enumerate(np.ndindex(dataset.done.shape)):
        index_by_dim = {axis["name"]: i for axis, i in zip(grid["axes"], cell_index, strict=True)}
        estimator_name = grid["estimators"][index_by_dim["composition"]]
        expected_cell = expected.isel(index_by_dim).sel(estimator=estimator_name)
        for name in (*DASHBOARD_METRICS, "exact", "rhat", "ess"):
            np.testing.assert_allclose(
                cell_fields[name][flat_index], float(expected_cell[name]), rtol=1e-6, err_msg=name
            )
        axis_assumptions = [
            axis["unmet"][index_by_dim[axis["name"]]] for axis in grid["axes"] if "unmet" in axis
        ]
        expected_assumptions = expected_cell.unmet_assumption.item().split(" and ")
        # An empty string means that no assumption is unmet, so both sets include it.
        assert {*grid["unmet"], *axis_assumptions, ""} == {*expected_assumptions, ""}


def test_dashboard_metrics_match_analyze(client, small_store):
    assert_dashboard_matches_analyze(client, small_store)


@pytest.mark.very_slow
@pytest.mark.parametrize(
    ("grid_overrides", "settings"),
    [
        ({"length": 27, "composition": ["natural", "free"], "N_seq": [300, 20]}, {}),
        ({"T_evol": [50, math.inf], "selection": [0, 2], "phylogeny": ["none", "star:4:1"]}, {}),
        ({"matrix": ["MJ", "MJ2"], "T_evol": math.inf, "replica": range(3)}, {}),
        ({"matrix": ["MJ", "MJ2"], "T_evol": math.inf, "N_seq": [10, 500_000]}, {}),
        ({}, {"E_c": -50}),
    ],
    ids=["fixed composition", "selection and trees", "infinite T_evol", "split cells", "threshold"],
)
def test_dashboard_metrics_match_analyze_for_each_ensemble(
    client, tmp_path, grid_overrides, settings
):
    store = tmp_path / "a.zarr"
    tevol.run(tevol.Spec(grid=BASE_GRID | grid_overrides, **settings), store, client=client)
    assert_dashboard_matches_analyze(client, store)


def test_poll_returns_only_cells_changed_since_its_version(client, small_store):
    summary = fetch_json(client, "tevol.json")[str(small_store)]
    assert summary["counts"]["done"] == 72
    _, initial_fields = fetch_run_state(client, small_store)
    assert initial_fields["state"].tolist() == [CellState.done] * 72
    _, changed_fields = fetch_run_state(client, small_store, summary["version"])
    assert changed_fields["index"].size == 0


def test_run_continues_after_a_dashboard_error(client, tmp_path, monkeypatch):
    # The scheduler's plugin raises an exception on an empty grid description.
    monkeypatch.setattr(publisher, "serialize_grid", lambda _: {})
    with pytest.warns(UserWarning, match="KeyError.* dashboard disabled"):
        dataset = tevol.run(tevol.Spec(grid=BASE_GRID), tmp_path / "a.zarr", client=client)
    assert dataset.done.all()


def test_plugin_evicts_the_oldest_run_and_earlier_runs_on_the_same_store():
    plugin = DashboardPlugin()
    for run_index, store in enumerate("abcdc"):  # the plugin retains three grids of this size
        update = {"store": store, "grid": {"size": 10**6}, "summary": {}, "causes": []}
        plugin.receive_update(str(run_index), json.dumps(update), b"")
    store_by_run_id = {run_id: snapshot.store for run_id, snapshot in plugin.snapshots.items()}
    assert store_by_run_id == {"1": "b", "3": "d", "4": "c"}


@pytest.fixture(scope="module")
def finished_cells():
    """Return 200 copies of one sampled cell, indexed as a one-dimensional tile."""
    cell = create_cell("MJ2", 50, length=12)
    results = sample_ensemble(cell, [100])
    return [FinishedCell((index,), cell, results, math.nan) for index in range(200)]


def compute_recovery_statuses(cells, sampling_seconds):
    """Return the `RecoveryStatus` of each cell. `sampling_seconds` sets the estimation budget."""
    tile = (slice(0, len(cells)),)
    return outcomes.compute_outcomes(tile, cells, [100], sampling_seconds)["recovery"]


def test_time_budget_limits_estimation_to_a_random_subset_of_cells(finished_cells):
    large_budget_statuses = compute_recovery_statuses(finished_cells, sampling_seconds=1e4)
    assert set(large_budget_statuses) == {RecoveryStatus.measured}

    zero_budget_statuses = compute_recovery_statuses(finished_cells, sampling_seconds=0)
    assert set(zero_budget_statuses) == {RecoveryStatus.measured, RecoveryStatus.skipped}
    measured_indices = np.flatnonzero(zero_budget_statuses == RecoveryStatus.measured)
    assert len(measured_indices) == outcomes.ESTIMATION_BATCH_SIZE
    assert np.ptp(measured_indices) > 100  # the subset spans more than half of the tile


def test_compute_outcomes_skips_metrics_for_an_unequilibrated_cell(finished_cells):
    unequilibrated_cell = replace(
        finished_cells[1], results=finished_cells[1].results | {"equilibrated": False}
    )
    cells = [finished_cells[0], unequilibrated_cell]
    statuses = compute_recovery_statuses(cells, sampling_seconds=1)
    assert statuses.tolist() == [RecoveryStatus.measured, RecoveryStatus.unequilibrated]


def test_metric_error_sets_failed_status_and_leaves_the_store_unchanged(
    finished_cells, tmp_path, monkeypatch
):
    spec = tevol.Spec(grid=BASE_GRID)
    expected = tevol.run(spec, tmp_path / "a.zarr")
    monkeypatch.setattr(outcomes, "compute_metrics", lambda *_: 1 / 0)
    statuses = compute_recovery_statuses(finished_cells, sampling_seconds=1e4)
    assert set(statuses) == {RecoveryStatus.failed}
    assert tevol.run(spec, tmp_path / "b.zarr").equals(expected)
