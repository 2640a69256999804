"""Test a sweep's local Zarr store: its schema, provenance, resumption and file system errors."""

import errno
import itertools
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import xarray as xr
from helpers.support import CASES_DIRECTORY, read_directory_contents, write_spec

import tevol
from tevol.storage.location import Location
from tevol.storage.schema import DATA_VARIABLES, REQUIRED_CELL_DIMS, build_schema


def test_open_returns_the_schema_dimensions_padding_and_contact_totals(small_store):
    dataset = tevol.open(small_store)
    schema = build_schema(REQUIRED_CELL_DIMS, is_split=False)
    expected_dims = {
        name: variable.dims for name, variable in schema.items() if name in DATA_VARIABLES
    }
    assert {name: dataset[name].dims for name in dataset} == expected_dims
    assert dataset.counts.chunks
    assert list(dataset.matrix.values) == ["gaussian:1", "MJ2"]
    assert "".join(dataset.aa_i.values) == "ACDEFGHIKLMNPQRSTVWY"
    assert dataset.sequences.dtype == np.uint8

    # Shorter chains are padded with 255 in `sequences`, and with -1 in `contacts`.
    short_chains = dataset.sel(length=12)
    assert (short_chains.sequences[..., 12:] == 255).all()
    assert (short_chains.sequences[..., :12] < 20).all()
    assert ((short_chains.contacts[..., 0] >= 0).sum("contact") == short_chains.n_contacts).all()

    upper_triangle_sums = dataset.counts.where(dataset.aa_i <= dataset.aa_j).sum(["aa_i", "aa_j"])
    assert (upper_triangle_sums == dataset.N_seq * dataset.n_contacts).all()
    assert dataset.equilibrated.all()


def test_store_records_spec_and_tevol_version(small_store, small_spec):
    attrs = tevol.open(small_store).attrs
    assert json.loads(attrs["spec"]) == small_spec.model_dump(mode="json")
    assert json.loads(attrs["versions"])["tevol"] == tevol.__version__


@pytest.mark.very_slow
def test_xarray_reads_store_without_importing_tevol(small_store):
    script = "import sys, xarray; print(int(xarray.open_zarr(sys.argv[1]).counts.sum()))"
    stdout = subprocess.check_output([sys.executable, "-W", "error", "-c", script, small_store])
    assert int(stdout) == tevol.open(small_store).counts.sum()


@pytest.mark.very_slow
def test_unwritten_counts_are_nan_until_the_run_resumes(small_store, small_spec, client, tmp_path):
    store = shutil.copytree(small_store, tmp_path / "copy.zarr")
    for chunk_file in store.glob("*/c.1.0.0.0.0.0*"):
        chunk_file.unlink()
    with pytest.raises(tevol.InputError, match="cells are unfinished"):
        tevol.open(store)

    dataset = tevol.open(store, partial=True).compute()
    unfinished_mask = ~dataset.done
    assert unfinished_mask.sum() > 1
    assert (dataset.counts.isnull() == unfinished_mask).all()
    epsilon = tevol.invert(dataset, "loops").epsilon
    assert (epsilon.isnull().all(["aa_i", "aa_j"]) == unfinished_mask).all()

    resumed_dataset = tevol.run(small_spec, store, client=client)
    xr.testing.assert_identical(resumed_dataset, tevol.open(small_store))


def test_reading_a_damaged_or_missing_chunk_raises(small_store, tmp_path):
    store = shutil.copytree(small_store, tmp_path / "copy.zarr")
    chunk_file = next(store.glob("sequences/c.*"))
    chunk_bytes = bytearray(chunk_file.read_bytes())
    chunk_bytes[len(chunk_bytes) // 2] ^= 1
    chunk_file.write_bytes(chunk_bytes)
    with pytest.raises(tevol.InputError, match=f"sequences/{chunk_file.name} is damaged"):
        tevol.open(store).sequences.compute()

    chunk_file.unlink()
    with pytest.raises(tevol.InputError, match=f"sequences/{chunk_file.name} is missing"):
        tevol.open(store).sequences.compute()


@pytest.mark.slow
def test_status_and_analyze_exclude_grid_positions_without_a_conformation(client, cli, tmp_path):
    """Two 8-residue files and one 48-residue file fill three cells of a 2 x 2 grid."""
    for file_name, moves in {"a.txt": "RULFRDL", "b.txt": "RULFDRU"}.items():
        (tmp_path / file_name).write_text(moves)
    long_fold_file = str(CASES_DIRECTORY / "fold48.csv")
    fold_files = ["a.txt", long_fold_file, "b.txt"]
    spec_file = write_spec("spec.toml", matrix="MJ2", T_evol=80, conformation=fold_files, N_seq=100)
    dataset = tevol.run(spec_file, "out.zarr", client=client)
    assert dataset.conformation_name.values.tolist() == [["a.txt", "b.txt"], [long_fold_file, ""]]
    assert (dataset.done == dataset.exists).all()
    assert "Cells done: 3 of 3" in cli("status", "out.zarr").out
    assert len(json.loads(cli("analyze", "out.zarr", "--estimator", "loops", "--json").out)) == 3


def test_run_does_not_modify_a_finished_store(small_store, small_spec):
    original_contents = read_directory_contents(small_store)
    assert tevol.run(small_spec, small_store).done.dims == REQUIRED_CELL_DIMS
    assert read_directory_contents(small_store) == original_contents


@pytest.mark.parametrize(
    ("overrides", "message_pattern"),
    [
        ({"seed": 2}, "seed is 1 in the store but 2 in the spec"),
        ({"T_evol": [50]}, r"grid.T_evol is \[50.0, 80.0\] in the store but \[50.0\] in the spec"),
    ],
)
def test_run_rejects_a_different_spec_and_names_the_difference(
    small_store, small_spec, overrides, message_pattern
):
    original_contents = read_directory_contents(small_store)
    spec_fields = small_spec.model_dump(exclude_defaults=True)
    if "seed" in overrides:
        spec_fields.update(overrides)
    else:
        spec_fields["grid"].update(overrides)
    with pytest.raises(tevol.InputError, match=message_pattern):
        tevol.run(tevol.Spec(**spec_fields), small_store)
    assert read_directory_contents(small_store) == original_contents


def test_resume_rejects_another_sampler_version_or_an_edited_matrix(client, tmp_path, monkeypatch):
    store = tmp_path / "out.zarr"
    matrix_file = tmp_path / "mine.csv"
    shutil.copy(CASES_DIRECTORY / "warm.csv", matrix_file)
    spec_file = write_spec(tmp_path / "spec.toml", matrix="mine.csv", T_evol=80, length=8, N_seq=10)
    tevol.run(spec_file, store, client=client)

    # The sampler version matters only if a cell remains to be sampled.
    with monkeypatch.context() as patch:
        patch.setattr("tevol.sweep.grid.SAMPLER_VERSION", 99)
        assert tevol.run(spec_file, store, client=client).done.all()
        (store / "done/c.0.0.0.0.0.0").unlink()
        with pytest.raises(tevol.InputError, match="sampler version"):
            tevol.run(spec_file, store, client=client)

    shutil.copy(CASES_DIRECTORY / "frustrated.csv", matrix_file)
    with pytest.raises(tevol.InputError, match=r"content of matrix mine\.csv has changed"):
        tevol.run(spec_file, store, client=client)


@pytest.mark.slow
def test_run_reports_failed_cells_and_stores_the_remaining_cells(
    small_store, small_spec, client, cli, tmp_path
):
    store = shutil.copytree(small_store, tmp_path / "copy.zarr")
    for chunk_file in store.glob("*/c.1.?.0.0.0.0*"):
        chunk_file.unlink()
    (store / "rhat" / "c.1.0.0.0.0.0").mkdir()  # makes the write of this chunk fail
    with pytest.raises(tevol.SweepError, match=r"(?s)2 cells failed.*matrix=MJ2 T_evol=50 "):
        tevol.run(small_spec, store, client=client)
    assert (~tevol.open(store, partial=True).done).sum() == 2

    [first_failure, _] = json.loads(cli("status", store, "--json").out)["failed"]
    assert first_failure["matrix"] == "MJ2"
    assert first_failure["T_evol"] == 50
    assert "Is a directory" in first_failure["cause"]

    watch_output = cli("status", store, "--watch").out
    assert "X 2 failed" in watch_output
    assert "MJ2, T = 50 XX################\n" in watch_output


def test_plan_predicts_cell_sequence_and_file_counts(small_spec, small_store):
    with pytest.warns(UserWarning, match="Each matrix is shifted and scaled"):
        costs = tevol.plan(small_spec)
    file_count = sum(path.is_file() for path in small_store.rglob("*"))
    assert costs.cells == 72
    assert costs.sequences == 72_000
    assert costs.files == file_count
    assert costs.cpu_seconds > 0


def test_conditional_write_preserves_the_first_value_without_hard_link_support(
    tmp_path, monkeypatch
):
    def raise_permission_error(*_args, **_kwargs):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr("os.link", raise_permission_error)
    location = Location.from_path(tmp_path / "a.zarr")
    for value in (b"first", b"second"):
        location.write_key("zarr.json", value, if_not_exists=True)
    assert location.read_key("zarr.json") == b"first"
    assert location.list_directory() == ("zarr.json",)


def test_write_is_retried_after_a_stale_file_handle(tmp_path, monkeypatch):
    pending_errnos = [errno.ESTALE] * 2
    original_replace = os.replace

    def replace_after_errors(*paths):
        if pending_errnos:
            raise OSError(pending_errnos.pop(), "Stale file handle")
        original_replace(*paths)

    monkeypatch.setattr("os.replace", replace_after_errors)
    location = Location.from_path(tmp_path / "a.zarr")
    location.write_key("a", b"x")
    assert location.read_key("a") == b"x"
    assert pending_errnos == []


@pytest.mark.parametrize("delay_call_count", [0, 1])
def test_location_is_empty_while_a_concurrent_run_creates_its_directory(
    tmp_path, monkeypatch, delay_call_count
):
    directory = tmp_path / "new.zarr"
    call_counter = itertools.count()

    def create_directory_before(path_test):
        def call_path_test(path):
            if next(call_counter) == delay_call_count:
                directory.mkdir()
            return path_test(path)

        return call_path_test

    location = Location.from_path(directory)
    for function_name in ("isdir", "lexists"):
        monkeypatch.setattr(
            os.path, function_name, create_directory_before(getattr(os.path, function_name))
        )
    assert location.is_empty()
