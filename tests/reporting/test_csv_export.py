"""Test the long-format CSV files of `export` against pandas' conversion of the same dataset."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import tevol
from tevol.io.dataframes import format_csv
from tevol.reporting import export


@pytest.fixture
def dataset():
    return xr.Dataset(
        {
            "error": (("T_evol", "matrix"), [[0.1, np.nan, -0.0], [0.0, 1e-20, 0.1]]),
            "converged": (("matrix", "T_evol"), [[True, False], [False, False], [True, True]]),
            "gamma": ("matrix", [1, 2, 3]),
        },
        {"matrix": ["=1+1", 'a,"b"', "c\nd"], "T_evol": [30.0, np.inf], "length": 27},
    )


@pytest.mark.parametrize("batch_size", [1, 2, 4, 100])
def test_csv_equals_the_formatted_dataframe(dataset, batch_size, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_ROW_BATCH_SIZE", batch_size)
    export.write_csv(dataset, tmp_path / "table.csv", force=False)
    expected = dataset.to_dataframe(["T_evol", "matrix"]).reset_index()
    assert (tmp_path / "table.csv").read_text() == format_csv(expected)


def test_csv_has_a_column_for_each_level_of_a_stacked_dimension(dataset, tmp_path):
    stacked = dataset[["error"]].stack(cell=["T_evol", "matrix"])
    export.write_csv(stacked, tmp_path / "table.csv", force=False)
    table = pd.read_csv(tmp_path / "table.csv")
    assert table.columns.tolist() == ["T_evol", "matrix", "error", "length"]
    np.testing.assert_array_equal(table["error"], stacked["error"])


def test_scalar_variable_of_one_cell_is_exported_as_one_row(tmp_path):
    cell = tevol.sample("MJ", length=12, T_evol=80, N_seq=10)
    tevol.export(cell, tmp_path / "table.csv", "n_contacts")
    [row] = pd.read_csv(tmp_path / "table.csv").to_dict("records")
    assert (row["matrix"], row["T_evol"], row["n_contacts"]) == ("MJ", 80, 9)
