"""Test the lazy results of analysis: their values after a selection, and the work that they do."""

import copy
import pickle

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import tevol
from tevol.analysis.blockwise import Output, map_blocks
from tevol.analysis.regions import RegionReader
from tevol.estimators.data import Alignment

SIZES = {"x": 5, "y": 4, "N_seq": 3, "aa_i": 2}
VALUES = xr.DataArray(np.arange(120.0).reshape(5, 4, 3, 2), dims=list(SIZES))
OFFSETS = xr.DataArray([1000, 2000, 3000, 4000], dims="y")


def map_twice(values, computed_values):
    """Chain two block functions. The first appends the values that it gets to a list."""

    def add_offsets(values, offsets):
        computed_values.extend(values[..., 0].ravel())
        return {"sum": values + offsets[..., None], "first": values[..., 0]}

    def negate_values(values):
        return {"negated": -values}

    options = {"name": "test", "chunks": {"x": 3, "y": 2}, "seconds": 0.03}
    outputs = {"sum": Output(float, ("aa_i",)), "first": Output(int)}
    result = map_blocks(add_offsets, {"values": values, "offsets": OFFSETS}, outputs, **options)
    outputs = {"negated": Output(float, ("aa_i",))}
    return result.merge(map_blocks(negate_values, {"values": result["sum"]}, outputs, **options))


def create_indexer_strategy(size):
    if not size:
        return st.slices(1)
    index = st.integers(-size, size - 1)
    return index | st.slices(size) | st.lists(index, min_size=1, max_size=4)


@pytest.mark.slow
@settings(max_examples=25, phases=[Phase.generate])
@given(st.data())
def test_any_selection_has_the_right_values_and_computes_each_selected_cell_once(data):
    computed_values = []
    result = map_twice(VALUES.chunk(x=2, y=3), computed_values)
    expected = xr.Dataset({"sum": VALUES + OFFSETS, "first": VALUES[..., 0].astype(int)})
    expected["negated"] = -expected["sum"]
    for _ in range(2):
        indexers = data.draw(
            st.fixed_dictionaries(
                {}, optional={dim: create_indexer_strategy(n) for dim, n in expected.sizes.items()}
            )
        )
        dims = data.draw(st.permutations(list(expected.isel(indexers).dims)))
        result = copy.deepcopy(result.isel(indexers).transpose(*dims))
        expected = expected.isel(indexers).transpose(*dims)
    xr.testing.assert_identical(result.compute(scheduler="sync"), expected)
    if expected["sum"].size:
        assert set(computed_values) == set(expected["first"].values.ravel())
        # An index that is repeated in one chunk may be computed for each repetition.
        assert len(computed_values) <= expected["first"].size


def test_lazy_and_eager_results_are_identical():
    eager_result = map_twice(VALUES, [])
    assert not eager_result.chunks
    xr.testing.assert_identical(map_twice(VALUES.chunk(x=1), []).compute(), eager_result)


def test_selecting_whole_chunks_shares_tasks_with_the_complete_array():
    computed_values = []
    first = map_twice(VALUES.chunk(), computed_values)["first"]
    (first - first.isel(x=slice(3)).sum("x")).compute()
    assert len(computed_values) == first.size


def test_empty_selection_computes_nothing():
    computed_values = []
    result = map_twice(VALUES.chunk(), computed_values).isel(y=[]).compute()
    assert result["negated"].shape == (5, 0, 3, 2)
    assert not computed_values


def test_selection_after_an_assignment_has_the_assigned_values():
    first = map_twice(VALUES.chunk(), [])["first"]
    first[0] = -1
    for array in (first, first.copy(), first.transpose()):
        assert array.isel(x=0, y=0, N_seq=0).compute() == -1


@given(st.lists(st.integers(0, 4), max_size=8), st.integers(0, 3), st.integers(1, 5))
def test_region_reader_matches_numpy_indexing(rows, column, chunk_size):
    expected = VALUES.values[rows, column, 1:3]
    for variable in (VALUES.variable, VALUES.variable.chunk(chunk_size)):
        indexers = {"x": np.array(rows, int), "y": column, "N_seq": range(1, 3), "other": 9}
        np.testing.assert_array_equal(RegionReader(variable).read_region(indexers), expected)


def test_selecting_one_cell_of_an_analysis_runs_one_estimator_once(small_store, tmp_path):
    log_path = tmp_path / "calls.txt"

    def log_call(data):
        with log_path.open("a") as log_file:
            print(data.origin, file=log_file)
        return -np.log(data.frequencies)

    result = tevol.analyze(tevol.open(small_store), {"first": log_call, "second": log_call})
    labels = {"matrix": "MJ2", "T_evol": 80, "length": 27, "conformation": 1, "replica": 2}
    result.bound.sel(labels).compute()
    assert not log_path.exists()
    selection = result.squeeze().sel(labels).sel(estimator="second", N_seq=100).compute()
    [line] = log_path.read_text().splitlines()
    assert all(f"{dim}={label} " in line for dim, label in labels.items())
    expected = tevol.analyze(tevol.open(small_store).sel(labels), {"second": log_call}).compute()
    xr.testing.assert_identical(selection, expected.squeeze().sel(N_seq=100))


def test_graph_has_under_one_task_per_small_cell():
    cell = tevol.sample("MJ2", length=12, T_evol=80, N_seq=[100])
    cell_names = ["counts", "sequences", "equilibrated", "rhat", "ess", "done"]
    grid = cell.drop_vars([*cell_names, "replica"]).assign(
        cell[cell_names].drop_vars("replica").chunk().expand_dims(replica=range(5000))
    )
    result = tevol.analyze(grid.chunk(replica=100))
    assert isinstance(result.error.data, da.Array)
    assert len(result.__dask_graph__()) < grid.sizes["replica"]
    assert result.chunks["estimator"] == (1, 1, 1, 1)  # raises if the variables' chunks differ


def test_lazy_result_can_be_pickled(small_store):
    error = tevol.analyze(tevol.open(small_store), "loops").error
    xr.testing.assert_identical(pickle.loads(pickle.dumps(error)).compute(), error.compute())


@pytest.mark.parametrize("N_seq", [[100, 400, 1000], [1000, 100, 400]])
def test_prefixes_share_counting_and_give_the_same_fits_as_separate_calls(N_seq, monkeypatch):
    cell = tevol.sample("MJ2", length=12, T_evol=80, N_seq=sorted(N_seq)).sel(N_seq=N_seq)
    row_counts = []
    count_pairs = Alignment.count_pairs

    def record_row_count(alignment):
        row_counts.append(alignment.total_weight)
        return count_pairs(alignment)

    with monkeypatch.context() as patch:
        patch.setattr(Alignment, "count_pairs", record_row_count)
        fit = tevol.invert(cell)
    assert row_counts == ([100, 300, 600] if N_seq == sorted(N_seq) else [1000, 100, 300])
    for size in N_seq:
        xr.testing.assert_identical(fit.sel(N_seq=size), tevol.invert(cell.sel(N_seq=size)))
