"""Test the verification and repair of a sweep's store, and concurrent runs into one store."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import xarray as xr
from helpers.support import read_directory_contents

import tevol

# Both cells of this spec are large enough to be split into parts.
SPLIT_SPEC = tevol.Spec(grid={"matrix": "MJ2", "T_evol": [70, 80], "length": 27, "N_seq": 300_000})


@pytest.fixture(scope="module")
def split_store(client, tmp_path_factory):
    """Return the finished store of `SPLIT_SPEC`. Tests must modify only copies of it."""
    store = tmp_path_factory.mktemp("split") / "split.zarr"
    tevol.run(SPLIT_SPEC, store, client=client)
    return store


def flip_bit(path):
    """Flip a bit in the middle of a chunk, or in the first byte of JSON, to make it invalid."""
    content = bytearray(path.read_bytes())
    byte_index = 0 if path.suffix == ".json" else len(content) // 2
    content[byte_index] ^= 1
    path.write_bytes(content)


@pytest.mark.very_slow
@pytest.mark.parametrize(
    ("key", "error_type"),
    [
        ("sequences/c.0.1.0.0.0.0.1.0", "damaged"),
        ("energy/c.0.0.0.0.0.0.0", "missing"),
        ("counts/c.0.1.0.0.0.0.0.0.0", "missing"),
        ("done/c.0.0.0.0.0.0", "damaged"),
        ("parts/counts/c.0.0.0.0.0.0.1.0.0.0", "damaged"),
        ("epsilon_true/c.0.0.0", "missing"),
        ("T_evol/c.0", "damaged"),
        ("rhat/zarr.json", "missing"),
        ("zarr.json", "damaged"),
    ],
)
def test_verify_finds_an_invalid_file_and_resume_rewrites_at_most_one_sequence_chunk(
    split_store, cli, client, tmp_path, key, error_type
):
    store = shutil.copytree(split_store, tmp_path / "copy.zarr")
    assert cli("verify", store).status == 0
    if error_type == "missing":
        (store / key).unlink()
    else:
        flip_bit(store / key)
    damaged_contents = read_directory_contents(store)
    verify_result = cli("verify", store, "--json")
    assert verify_result.status == 1
    assert json.loads(verify_result.out)["faults"] == {key: error_type}
    assert read_directory_contents(store) == damaged_contents

    mtime_by_path = {path: path.stat().st_mtime_ns for path in store.glob("sequences/c.*")}
    assert cli("verify", store, "--repair").status == 0
    with pytest.raises(tevol.InputError, match="again to resume"):
        tevol.open(store)
    resumed_dataset = tevol.run(SPLIT_SPEC, store, client=client)
    xr.testing.assert_identical(resumed_dataset, tevol.open(split_store))
    assert cli("verify", store).status == 0
    rewritten_count = sum(path.stat().st_mtime_ns != mtime for path, mtime in mtime_by_path.items())
    assert rewritten_count <= 1


@pytest.mark.very_slow
def test_resume_restores_a_missing_chunk_of_several_cells(
    small_store, small_spec, cli, client, tmp_path
):
    store = shutil.copytree(small_store, tmp_path / "copy.zarr")
    min(store.glob("counts/c.*")).unlink()
    assert "tevol verify --repair" in cli("analyze", store, "--estimator", "loops").err
    cli("verify", store, "--repair")
    assert "Cells done: 70 of 72" in cli("status", store).out
    resumed_dataset = tevol.run(small_spec, store, client=client)
    xr.testing.assert_identical(resumed_dataset, tevol.open(small_store))


@pytest.mark.very_slow
def test_verify_and_status_match_cli_json_and_verify_warns_of_missing_work(
    small_store, cli, tmp_path
):
    store = shutil.copytree(small_store, tmp_path / "copy.zarr")
    deleted_chunk = min(store.glob("counts/c.*"))
    deleted_chunk.unlink()
    command_output = json.loads(cli("verify", store, "--json").out)
    with pytest.warns(UserWarning, match="If copying the store was interrupted"):
        assert tevol.verify(store).to_dict() == command_output
    expected_errors = {f"counts/{deleted_chunk.name}": "missing"}
    with pytest.warns(UserWarning, match="Run the sweep again"):
        assert tevol.verify(store, repair=True).faults == expected_errors
    with pytest.warns(UserWarning, match="unfinished: 70 of 72"):
        assert not tevol.verify(store).faults

    status = tevol.status(store)
    assert status.done == 70
    assert status.cells == 72
    assert status.sequences_stored == 70_000
    assert status.failed == []
    assert status.to_dict() == json.loads(cli("status", store, "--json").out)


@pytest.mark.very_slow
def test_concurrent_runs_into_one_store_both_succeed_only_if_their_specs_match(
    client, tmp_path, split_store
):
    def run_sweep_or_return_error(spec, store_name):
        """Return the dataset of the run, or the `InputError` that it raised."""
        try:
            return tevol.run(spec, tmp_path / store_name, client=client)
        except tevol.InputError as error:
            return error

    with ThreadPoolExecutor(2) as executor:
        for dataset in list(
            executor.map(run_sweep_or_return_error, [SPLIT_SPEC] * 2, ["same.zarr"] * 2)
        ):
            xr.testing.assert_identical(dataset, tevol.open(split_store))
        conflicting_specs = [
            tevol.Spec(seed=seed, grid={"matrix": "MJ", "T_evol": 80, "length": 8, "N_seq": 9})
            for seed in (1, 2)
        ]
        results = list(
            executor.map(run_sweep_or_return_error, conflicting_specs, ["conflict.zarr"] * 2)
        )
    [error] = [result for result in results if isinstance(result, tevol.InputError)]
    assert "contains a different sweep" in str(error)
