"""Test that an export to a full disk raises a clear error, and preserves the existing files."""

import os
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from helpers.resource_limits import call_with_file_size_limit
from helpers.support import read_directory_contents

import tevol
from tevol.reporting import export
from tevol.reporting.inference import write_single_fit

CELL_LABELS = {"matrix": "MJ2", "T_evol": 80, "length": 27, "conformation": 1, "replica": 2}


@pytest.fixture(autouse=True)
def use_empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_constant_fit(value):
    """Return a minimal result of `infer`, with `value` in every entry of its matrices."""
    matrix = ("aa_i", "aa_j"), np.full((20, 20), value)
    variables = dict.fromkeys(["epsilon", "epsilon_filled", "stderr", "counts"], matrix)
    coordinates = dict.fromkeys(
        ["column", "chain", "residue_number", "amino_acid"], ("column", [1])
    )
    return xr.Dataset(variables, coordinates, {"contact_rule": ""})


@pytest.mark.very_slow
@pytest.mark.parametrize("output_name", ["old.zarr", "old.nc"])
def test_export_preserves_the_existing_output_if_the_disk_fills(small_store, output_name):
    result = tevol.analyze(tevol.open(small_store), "loops").compute()
    tevol.export(result.sel(CELL_LABELS), output_name)
    original_contents = read_directory_contents(".")
    with pytest.raises(tevol.InputError, match="cannot write it: File too large"):
        call_with_file_size_limit(50_000, tevol.export, result, output_name, force=True)
    assert os.listdir() == [output_name]
    assert read_directory_contents(".") == original_contents


@pytest.mark.parametrize("write", [export.write_csv, export.write_netcdf])
def test_export_larger_than_the_free_space_is_rejected_before_writing(write):
    dataset = xr.Dataset({"counts": (("a", "b"), np.broadcast_to(0, (10**8, 10**8)))})
    with pytest.raises(tevol.InputError, match=r"needs at least .* PiB, but the disk has"):
        call_with_file_size_limit(10**6, write, dataset, Path("out"), force=False)


def test_write_single_fit_replaces_no_file_if_any_write_fails():
    matrix_path = Path("m.csv")
    write_single_fit(create_constant_fit(1.0), matrix_path)
    original_contents = read_directory_contents(".")
    matrix_bytes = len(original_contents[matrix_path])  # m.pairs.csv is larger than this
    new_fit = create_constant_fit(2.0)
    with pytest.raises(tevol.InputError, match=r"m\.pairs\.csv: cannot write it"):
        call_with_file_size_limit(matrix_bytes, write_single_fit, new_fit, matrix_path)
    assert read_directory_contents(".") == original_contents
