"""Test sweeps and analyses on a real single-node Slurm cluster.

slurm_up.sh defines the partitions: "debug" is the default, "short" has a time limit of 5 minutes,
and "later" is down.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest
import xarray as xr
from helpers.batch import write_cluster_config
from helpers.cluster_checks import assert_cluster_is_set_up
from helpers.support import (
    DEPLOY_DIRECTORY,
    count_stored_sequences,
    start_command,
    wait_until,
    write_spec,
)
from helpers.user_estimators import USER_ESTIMATOR_SOURCE

import tevol
from tevol.execution import jobqueue
from tevol.execution.config import ClusterConfig

LARGE_GRID = {
    "matrix": "MJ2",
    "T_evol": [40, 50, 60, 70, 80],
    "length": 80,
    "N_seq": [10, 2_000_000],
}
LARGE_GRID_SEQUENCE_COUNT = 10**7
TINY_GRID = {"matrix": "MJ2", "T_evol": 50, "length": 8, "N_seq": 1}


def list_job_ids(*squeue_options):
    """Return the IDs of the unfinished jobs that match `squeue_options`."""
    return subprocess.check_output(["squeue", "-h", "-o", "%A", *squeue_options], text=True).split()


@pytest.fixture(scope="module")
def reference_dataset(client, tmp_path_factory):
    """Return the result of `LARGE_GRID` on local workers."""
    store = tmp_path_factory.mktemp("local") / "a.zarr"
    return tevol.run(tevol.Spec(grid=LARGE_GRID), store, client=client)


def test_sweep_completes_despite_one_minute_s3_outage_and_cancelled_job(
    slurm, s3, reference_dataset, tmp_path
):
    spec = write_spec(tmp_path / "spec.toml", **LARGE_GRID)
    store = "s3://bucket/slurm.zarr"
    with start_command("run", spec, store, "--cluster", write_cluster_config(tmp_path)) as process:
        stored_count = wait_until(
            lambda: len(list_job_ids("-t", "RUNNING")) == 2 and count_stored_sequences(store)
        )
        assert stored_count < LARGE_GRID_SEQUENCE_COUNT
        s3.stop()
        outage_end_time = time.monotonic() + 60
        cancelled_job_id, other_job_id = list_job_ids()
        job_script = subprocess.check_output(
            ["scontrol", "write", "batch_script", cancelled_job_id, "-"], text=True
        )
        subprocess.run(["scancel", cancelled_job_id], check=True)
        original_job_ids = {cancelled_job_id, other_job_id}
        wait_until(lambda: set(list_job_ids("-t", "RUNNING")) - original_job_ids, 40)
        time.sleep(outage_end_time - time.monotonic())
        assert process.poll() is None
        s3.start()
        _, stderr = process.communicate()
    assert process.returncode == 0, stderr
    assert f"Waiting up to 180 s for {store}" in stderr
    assert " tls://127.0.0.1:" in job_script
    assert "testsecret" not in job_script
    assert "testsecret" not in stderr
    assert "ssh -N -L 127.0.0.1:" in stderr
    xr.testing.assert_identical(tevol.open(store), reference_dataset)
    wait_until(lambda: not list_job_ids(), 20)


def test_walltime_above_partition_limit_aborts_run_with_reason(slurm, tmp_path):
    spec = write_spec(tmp_path / "spec.toml", **TINY_GRID)
    cluster_file = write_cluster_config(tmp_path, queue="short")
    # If tevol passed these default filters on, squeue and scancel would ignore its jobs.
    environment = os.environ | {"SQUEUE_PARTITION": "debug", "SCANCEL_PARTITION": "debug"}
    with start_command(
        "run", spec, tmp_path / "a.zarr", "--cluster", cluster_file, env=environment
    ) as process:
        _, stderr = process.communicate(timeout=30)
    assert process.returncode == 1
    assert "can never start. The batch system says: PartitionTimeLimit." in stderr
    assert not list_job_ids()


def test_pending_reason_is_reported_and_sighup_cancels_jobs(slurm, tmp_path):
    spec = write_spec(tmp_path / "spec.toml", **TINY_GRID)
    cluster_file = write_cluster_config(tmp_path, queue="later")
    environment = os.environ | {"TEVOL_PROGRESS": "on"}
    with start_command(
        "run", spec, tmp_path / "a.zarr", "--cluster", cluster_file, env=environment
    ) as process:
        dashboard_url = next(line for line in process.stderr if "Dashboard" in line).split()[-1]
        next(line for line in process.stderr if "working for" in line and "PartitionDown" in line)

        def fetch_dashboard_reasons():
            with urllib.request.urlopen(f"{dashboard_url}.json") as response:
                return [summary["reasons"] for summary in json.load(response).values()]

        wait_until(lambda: fetch_dashboard_reasons() == [["Jobs are pending: PartitionDown"]], 20)
        process.send_signal(signal.SIGHUP)
        process.communicate()
    assert process.returncode == 130
    assert list_job_ids() == []


def test_workers_retire_before_walltime_and_are_replaced(slurm, tmp_path):
    config = ClusterConfig.from_toml(
        write_cluster_config(tmp_path, jobs=1, walltime="00:01:00", cores=2)
    )
    with jobqueue.launch_cluster(config, task_count=10) as client:
        initial_workers = wait_until(lambda: len(client.nthreads()) == 2 and set(client.nthreads()))
        [job_id] = list_job_ids()
        assert_cluster_is_set_up(client)
        wait_until(lambda: set(client.nthreads()) - initial_workers)
    job_details = subprocess.check_output(["scontrol", "show", "job", job_id], text=True)
    assert "JobState=COMPLETED" in job_details


def create_mismatched_version_options(directory):
    """Copy tevol into `directory` as version 0.0.1, and return options that make workers use it."""
    package_copy = shutil.copytree(Path(tevol.__file__).parent, directory / "other" / "tevol")
    init_path = package_copy / "__init__.py"
    init_path.write_text(init_path.read_text().replace(tevol.__version__, "0.0.1"))
    return {"job_script_prologue": [f"cd {directory / 'other'}"]}


@pytest.mark.parametrize(
    ("create_options", "cause"),
    [
        (lambda _: {"queue": "nowhere"}, "invalid partition specified: nowhere"),
        (lambda _: {"python": "/no/python"}, "/no/python: No such file"),
        (
            lambda _: {"job_script_prologue": ["export AWS_SECRET_ACCESS_KEY=wrong"]},
            "cannot reach the store",
        ),
        (create_mismatched_version_options, "has tevol 0.0.1"),
    ],
)
def test_misconfigured_cluster_aborts_run_with_cause(
    slurm, s3, cli, tmp_path, create_options, cause
):
    spec = write_spec("spec.toml", **TINY_GRID)
    cluster_file = write_cluster_config(tmp_path, **create_options(tmp_path))
    with start_command("run", spec, "s3://bucket/never.zarr", "--cluster", cluster_file) as process:
        _, stderr = process.communicate(timeout=90)
    assert process.returncode == 1
    assert cause in stderr
    assert "Traceback" not in stderr
    wait_until(lambda: not list_job_ids(), 20)


def test_sweep_with_selection_and_phylogeny_matches_local_run(slurm, s3, client, tmp_path):
    grid = TINY_GRID | {"length": 12, "N_seq": 64}
    grid |= {"selection": [0, 3], "phylogeny": "binary:16:0.2"}
    spec = write_spec(tmp_path / "spec.toml", **grid)
    store = "s3://bucket/evolved.zarr"
    cluster_file = write_cluster_config(tmp_path, jobs=1)
    with start_command("run", spec, store, "--cluster", cluster_file) as process:
        _, stderr = process.communicate()
    assert process.returncode == 0, stderr
    expected = tevol.run(spec, tmp_path / "a.zarr", client=client)
    xr.testing.assert_identical(tevol.open(store), expected)


def test_driver_job_requeues_itself_and_resumes_sweep(slurm, reference_dataset, tmp_path):
    spec = write_spec(tmp_path / "spec.toml", **LARGE_GRID)
    store = tmp_path / "a store; $x.zarr"
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    command = [
        "sbatch",
        "--parsable",
        DEPLOY_DIRECTORY / "driver.sbatch",
        spec,
        store,
        "--cluster",
        write_cluster_config(tmp_path),
    ]
    job_id = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).strip()
    wait_until(lambda: count_stored_sequences(store))
    # Slurm sends this signal shortly before the job's time limit.
    subprocess.run(["scancel", "--batch", "--signal=USR1", job_id], check=True)
    wait_until(lambda: list_job_ids() == list_job_ids("-t", "PENDING") == [job_id])
    assert count_stored_sequences(store) < LARGE_GRID_SEQUENCE_COUNT
    time.sleep(1)
    subprocess.run(["scontrol", "update", f"JobId={job_id}", "StartTime=now"], check=True)
    wait_until(lambda: not list_job_ids(), 400)
    xr.testing.assert_identical(tevol.open(store), reference_dataset)
    assert (tmp_path / f"slurm-{job_id}.out").read_text().count("Cells to sample") == 2


def test_sigint_prints_message_cancels_jobs_and_deletes_keys(slurm, tmp_path):
    marker_file = tmp_path / "job_started"
    cluster_file = write_cluster_config(tmp_path, job_script_prologue=f"touch {marker_file}")
    spec = write_spec(tmp_path / "spec.toml", **LARGE_GRID)
    with start_command("run", spec, tmp_path / "a.zarr", "--cluster", cluster_file) as process:
        wait_until(marker_file.exists)
        process.send_signal(signal.SIGINT)
        _, stderr = process.communicate()
    assert "Stopped" in stderr
    assert process.returncode == 130
    assert not list(tmp_path.glob("jobs-*/*.pem"))
    wait_until(lambda: not list_job_ids(), 40)


def test_misspelled_option_is_rejected_before_store_is_created(cli, tmp_path):
    spec = write_spec("spec.toml", **TINY_GRID)
    cluster_file = write_cluster_config(tmp_path, wall_time="1")
    assert "Did you mean walltime?" in cli("run", spec, "a.zarr", "--cluster", cluster_file).err
    assert not Path("a.zarr").exists()


def test_user_estimators_run_on_workers_without_their_source_file(slurm, s3, cli, tmp_path):
    grid = TINY_GRID | {"T_evol": [50, 80], "length": 27, "N_seq": 1000}
    store = "s3://bucket/analyzed.zarr"
    tevol.run(tevol.Spec(grid=grid), store)
    arguments = ["analyze", store, "--json"]
    arguments += ["--estimator", "pseudolikelihood"]
    arguments += ["--estimator", "mine.py:eq1", "--estimator", "mine.py:recounted"]
    Path("mine.py").write_text(USER_ESTIMATOR_SOURCE)
    expected_rows = json.loads(cli(*arguments).out)
    with start_command(*arguments, "--cluster", write_cluster_config(tmp_path, jobs=1)) as process:
        wait_until(list_job_ids)
        Path("mine.py").unlink()
        stdout, stderr = process.communicate()
    assert process.returncode == 0, stderr
    assert {row["estimator"] for row in expected_rows} == {"eq1", "recounted", "pseudolikelihood"}
    expected_errors = [row["error"] for row in expected_rows]
    assert [row["error"] for row in json.loads(stdout)] == pytest.approx(expected_errors)
    wait_until(lambda: not list_job_ids(), 20)
