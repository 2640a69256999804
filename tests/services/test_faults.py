"""Inject faults into sweeps: no finished work is lost, and a resumed run is bit-identical."""

import random
import subprocess
import time
from pathlib import Path

import cloudpickle
import pytest
import xarray as xr
from helpers.support import count_stored_sequences, start_command, wait_until, write_spec

import tevol
from tevol.execution.local import open_local_client
from tevol.storage.location import Location

# Each cell of this grid is split among several tasks.
SPLIT_GRID = {"matrix": "MJ2", "T_evol": [50, 60, 70, 80], "length": 80, "N_seq": [10, 1_500_000]}
# Each task of this grid samples several cells.
BATCHED_GRID = {
    "matrix": "MJ2",
    "T_evol": [50, 80],
    "length": 27,
    "composition": "natural",  # the exact sampler would finish before a fault is injected
    "replica": [*range(100)],
    "N_seq": 100,
}


@pytest.fixture(scope="module", params=[SPLIT_GRID, BATCHED_GRID], ids=["split", "batched"])
def reference_sweep(request, client, tmp_path_factory):
    """Return the path of a spec, and the dataset from a run of it without faults."""
    directory = tmp_path_factory.mktemp("sweep")
    spec = write_spec(directory / "spec.toml", **request.param)
    return spec, tevol.run(spec, directory / "reference.zarr", client=client).compute()


def assert_resumed_run_matches(spec, store, expected):
    """Resume the sweep in `store`, and assert that it finishes with the dataset `expected`."""
    with start_command("run", spec, store) as process:
        _, stderr = process.communicate()
    assert process.returncode == 0, stderr
    xr.testing.assert_identical(tevol.open(store), expected)


def test_run_completes_after_a_worker_is_killed(reference_sweep, tmp_path):
    spec, expected = reference_sweep
    store = tmp_path / "a.zarr"
    with start_command("run", spec, store, "--workers", "2") as process:
        wait_until(lambda: count_stored_sequences(store))
        worker = max(process.children(recursive=True), key=lambda child: child.cpu_times().user)
        worker.kill()
        _, stderr = process.communicate()
    assert process.returncode == 0, stderr
    xr.testing.assert_identical(tevol.open(store), expected)


def test_sweep_resumes_after_driver_is_killed_twenty_times(reference_sweep, client, tmp_path):
    """The workers outlive each killed driver, and continue to write while the next run starts."""
    spec, expected = reference_sweep
    store = tmp_path / "a.zarr"
    rng = random.Random(0)
    previous_count = 0
    observed_counts = set()
    for attempt in range(20):
        # Leaving this block kills the driver.
        with start_command("run", spec, store, "--scheduler", client.scheduler.address) as process:
            if attempt < 6:  # kill it while it initializes the store
                wait_until(store.exists)
                jitter_seconds = rng.uniform(0, 0.05)
                startup_seconds = rng.uniform(0.8, 1.6)
                # After the first attempt, the store exists before the driver has started.
                time.sleep(jitter_seconds + (startup_seconds if attempt > 0 else 0))
            elif attempt < 10:  # kill it just after a write, regardless of the machine's speed
                wait_until(
                    lambda initial_count=previous_count: (
                        count_stored_sequences(store) > initial_count or process.poll() is not None
                    )
                )
            else:  # kill it as it starts to sample
                next(line for line in process.stderr if "Cells to sample" in line)
                time.sleep(rng.uniform(0, 0.25))
        stored_count = count_stored_sequences(store)
        assert stored_count >= previous_count
        previous_count = stored_count
        observed_counts.add(stored_count)
    assert len(observed_counts) > 2, "The kills did not occur at different stages of the sweep."
    assert_resumed_run_matches(spec, store, expected)


def test_full_disk_aborts_run_and_sweep_resumes(reference_sweep, client, tmp_path):
    """The disk shrinks to half of the complete store's size after the run's free-space check."""
    spec, expected = reference_sweep
    store = tmp_path / "a.zarr"
    reference_files = filter(Path.is_file, spec.with_name("reference.zarr").rglob("*"))
    required_bytes = sum(path.stat().st_blocks * 512 for path in reference_files)

    def resize_disk(disk_size):
        subprocess.run(["mount", "-o", f"remount,size={disk_size}", tmp_path], check=True)

    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=600m", "tmpfs", tmp_path], check=True)
    try:
        with start_command("run", spec, store, "--scheduler", client.scheduler.address) as process:
            next(line for line in process.stderr if "Cells to sample" in line)
            process.suspend()
            resize_disk(required_bytes // 2)
            process.resume()
            _, stderr = process.communicate()
        assert process.returncode == 1
        assert "No space left on device" in stderr
        assert "Traceback" not in stderr
        assert count_stored_sequences(store) > 0
        resize_disk("600m")
        assert_resumed_run_matches(spec, store, expected)
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_concurrent_runs_on_one_store_both_succeed(reference_sweep, tmp_path):
    spec, expected = reference_sweep
    store = tmp_path / "a.zarr"
    arguments = ["run", spec, store, "--workers", "1"]
    with start_command(*arguments) as first_process, start_command(*arguments) as second_process:
        _, first_stderr = first_process.communicate()
        _, second_stderr = second_process.communicate()
    assert first_process.returncode == 0, first_stderr
    assert second_process.returncode == 0, second_stderr
    xr.testing.assert_identical(tevol.open(store), expected)


def test_lost_scheduler_is_reported_without_traceback(tmp_path):
    spec = write_spec(tmp_path / "spec.toml", **SPLIT_GRID)
    store = tmp_path / "a.zarr"
    with (
        open_local_client(1) as client,
        start_command("run", spec, store, "--scheduler", client.scheduler.address) as process,
    ):
        wait_until(lambda: count_stored_sequences(store))
        client.cluster.close()
        _, stderr = process.communicate(timeout=120)
    assert process.returncode == 1
    assert "The scheduler was lost" in stderr
    assert "Traceback" not in stderr


def test_store_commands_work_on_s3_without_leaking_credentials(
    s3, cli, small_store, small_spec, monkeypatch
):
    store = "s3://bucket/small sweep.zarr"
    dataset = tevol.run(small_spec, store, reuse=small_store)
    xr.testing.assert_identical(dataset, tevol.open(small_store))
    pickled_results = cloudpickle.dumps((dataset, tevol.invert(dataset)))
    assert b"testsecret" not in pickled_results
    assert b"testkey" not in pickled_results
    assert b"testsecret" not in Location.from_path(store).read_key("zarr.json")

    selectors = ["replica=0", "conformation=0", "matrix=MJ2", "T_evol=50", "length=12"]
    select_options = [argument for selector in selectors for argument in ("-s", selector)]
    s3_table = cli("analyze", store, *select_options).out
    assert s3_table == cli("analyze", small_store, *select_options).out
    assert "72 of 72" in cli("status", store).out
    assert cli("report", store, *select_options).status == 0
    assert cli("export", store, "-o", "a.fasta", *select_options).status == 0

    Location.from_path(store).delete_key("energy/c.0.0.0.0.0.0.0")
    assert cli("verify", store).status == 1
    assert cli("verify", store, "--repair").status == 0
    xr.testing.assert_identical(tevol.run(small_spec, store, workers=1), dataset)

    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "wrong-key")
    exit_status, _, stderr = cli("status", store)
    assert exit_status == 2
    assert stderr.count("\n") == 1
    assert "wrong-key" not in stderr
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert "no credentials" in cli("status", store).err
