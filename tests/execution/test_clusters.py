"""Test cluster files and task submission on a local Dask cluster.

tests/services has the tests that need a batch system, Kubernetes or another external service.
"""

import operator
import os
import time
from pathlib import Path

import pytest
from helpers.support import write_spec

import tevol
from tevol.errors import ClusterError
from tevol.execution.task_queue import TASKS_PER_THREAD, TaskWindow, map_in_order
from tevol.storage.location import Location
from tevol.sweep import driver, tasks


@pytest.mark.very_slow
def test_analyze_on_a_scheduler_matches_local_output(cli, client, small_store):
    arguments = ["analyze", small_store]
    for selector in ("N_seq=1000", "length=12", "T_evol=80", "replica=0", "conformation=0"):
        arguments += ["-s", selector]
    scheduler_result = cli(*arguments, "--scheduler", client.scheduler.address)
    assert scheduler_result.status == 0, scheduler_result.err
    local_result = cli(*arguments)
    assert local_result.status == 0, local_result.err
    assert "pseudolikelihood" in local_result.out
    assert scheduler_result.out == local_result.out


def test_worker_rejects_another_driver_version_or_a_missing_store(client, small_store, tmp_path):
    def run_worker_task(store, driver_version):
        location = Location.from_path(store)
        destination = tasks.Destination(location, None, (1,), driver_version, "test")
        client.submit(tasks.pilot_cell, destination, None, ()).result()

    with pytest.raises(ClusterError, match=r"and the driver has 0\.0\.1"):
        run_worker_task(small_store, "0.0.1")
    with pytest.raises(ClusterError, match="cannot reach the store"):
        run_worker_task(tmp_path / "missing.zarr", tasks.format_version())


@pytest.mark.parametrize(
    ("config_text", "expected_message"),
    [
        ('kind = "slrum"', "Did you mean slurm?"),
        ('kind = "slurm"\njobs = 0', "jobs is 0"),
        ('kind = "slurm"\njobs = 1\ncores = 2', "go under [options]"),
        ("kind: slurm", "not valid TOML"),
    ],
)
def test_run_rejects_invalid_cluster_file_before_creating_the_store(
    cli, config_text, expected_message
):
    Path("cluster.toml").write_text(config_text)
    spec_file = write_spec("spec.toml", matrix="MJ2", T_evol=50, length=8, N_seq=1)
    result = cli("run", spec_file, "out.zarr", "--cluster", "cluster.toml")
    assert result.status == 2
    assert expected_message in result.err
    assert not Path("out.zarr").exists()


@pytest.mark.parametrize("url", ["s3://key:hunter2@bucket/a", "az://box/a?sig=hunter2"])
def test_open_rejects_url_with_a_secret_without_printing_it(url, monkeypatch):
    # With no credentials and no metadata service, tevol sends no request even if `url` is accepted.
    for variable_name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_"))]:
        monkeypatch.delenv(variable_name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with pytest.raises(tevol.InputError, match=r"URL must not contain.*environment") as error_info:
        tevol.open(url)
    assert "hunter2" not in str(error_info.value)


@pytest.mark.very_slow
def test_bundled_tasks_produce_an_identical_store(
    client, small_spec, small_store, tmp_path, monkeypatch
):
    assert driver.compute_bundle_size(thread_count=2, task_count=10**5) == 1
    assert driver.compute_bundle_size(thread_count=1000, task_count=10**5) == 20
    assert driver.compute_bundle_size(thread_count=10**5, task_count=10**5) == 1
    monkeypatch.setattr(driver, "compute_bundle_size", lambda *_: 5)
    bundled_dataset = tevol.run(small_spec, tmp_path / "a.zarr", client=client)
    assert bundled_dataset.identical(tevol.open(small_store))


def test_map_in_order_preserves_order_and_limits_tasks_in_flight(client):
    items = iter(range(0, -40, -1))
    results = map_in_order(client, "abs", abs, items)
    assert next(results) == 0
    assert operator.length_hint(items) == 40 - 2 * TASKS_PER_THREAD  # the client has 2 threads
    assert list(results) == list(range(1, 40))


def test_task_errors_propagate_and_a_lost_scheduler_raises_cluster_error(client, tmp_path):
    with pytest.raises(FileNotFoundError):
        list(map_in_order(client, "read", Path.read_text, [tmp_path / "absent"]))

    window = TaskWindow(client, "The scheduler was lost.")
    # A client cancels its futures like this when it loses the scheduler.
    window.submit_task("wait", time.sleep, 1).cancel()
    with pytest.raises(ClusterError, match="The scheduler was lost"):
        window.pop_result()
