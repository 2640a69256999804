"""Test sweeps on a real single-node Grid Engine."""

import os
import subprocess

import pytest
import xarray as xr
from helpers.batch import write_cluster_config
from helpers.support import start_command, wait_until, write_spec

import tevol

GRID = {"matrix": "MJ2", "T_evol": [50, 60], "length": 27, "N_seq": 100}


def run_on_node(node_prefix, *command):
    """Run `command` in the namespaces of the Grid Engine node, and return its stdout."""
    return subprocess.run([*node_prefix, *command], capture_output=True, text=True).stdout


def test_sweep_matches_local_run_and_qstat_shows_no_credential(grid_engine, client, tmp_path):
    prologue = [f"echo $AWS_SECRET_ACCESS_KEY > {tmp_path}/received_key", "sleep 2"]
    options = {"job_extra_directives": ["-V"], "job_script_prologue": prologue}
    cluster_file = write_cluster_config(tmp_path, 1, "sge", walltime="0-12:00:00", **options)
    spec = write_spec(tmp_path / "spec.toml", **GRID)
    store = tmp_path / "a.zarr"
    environment = os.environ | {"AWS_SECRET_ACCESS_KEY": "made up;$(key)", "PLAIN": "visible"}
    with start_command(
        "run", spec, store, "--cluster", cluster_file, prefix=grid_engine, env=environment
    ) as process:
        job_details = wait_until(lambda: run_on_node(grid_engine, "qstat", "-j", "*"))
        _, stderr = process.communicate(timeout=120)
    assert process.returncode == 0, stderr
    assert "PLAIN=visible" in job_details
    assert "made up" not in job_details
    assert (tmp_path / "received_key").read_text() == "made up;$(key)\n"
    assert not list(tmp_path.glob("jobs-*"))
    expected = tevol.run(spec, tmp_path / "local.zarr", client=client)
    xr.testing.assert_identical(tevol.open(store), expected)
    wait_until(lambda: not run_on_node(grid_engine, "qstat"), 30)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"walltime": "2-00:00:00"}, "(-l h_rt=172800) cannot run in queue"),
        ({"job_extra_directives": ["-wd /no/where"], "job_directives_skip": ["-cwd"]}, "state Eqw"),
    ],
)
def test_unschedulable_job_aborts_run_with_its_reason(grid_engine, tmp_path, options, reason):
    spec = write_spec(tmp_path / "spec.toml", **GRID)
    cluster_file = write_cluster_config(tmp_path, 1, "sge", **options)
    with start_command(
        "run", spec, tmp_path / "a.zarr", "--cluster", cluster_file, prefix=grid_engine
    ) as process:
        _, stderr = process.communicate(timeout=60)
    assert process.returncode == 1
    assert f"can never start. The batch system says: {reason}" in stderr
    assert not run_on_node(grid_engine, "qstat")
