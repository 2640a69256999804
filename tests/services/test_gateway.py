"""Test sweeps on a local Dask Gateway, in the environment that deploy/Dockerfile builds.

The gateway uses its default commands, dask-scheduler and dask-worker, from that environment.
"""

import contextlib
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import xarray as xr
from helpers.cluster_checks import assert_cluster_is_set_up
from helpers.support import DEPLOY_DIRECTORY, wait_until, write_spec
from uv import find_uv_bin

import tevol
from tevol.execution.client import ClientSource

GATEWAY_URL = "http://127.0.0.1:18000"
GATEWAY_CONFIG_TEMPLATE = """
from dask_gateway_server.options import Options, String

c.DaskGateway.address = "127.0.0.1:18001"
c.Proxy.address = "127.0.0.1:18000"
c.DaskGateway.backend_class = "dask_gateway_server.backends.local.UnsafeLocalBackend"
c.LocalBackend.clusters_directory = {directory!r}
c.LocalBackend.inherited_environment = ["TEVOL_CACHE", *{variable_names!r}]
c.LocalBackend.worker_status_period = c.LocalBackend.cluster_status_period = 0.5
c.Backend.cluster_options = Options(String("worker_memory", "2G"))
"""
# These shell functions override the commands of the Dockerfile's RUN instructions. uv installs the
# same packages as pip in less time, and useradd must not create a user on the host.
COMMAND_OVERRIDES = """
pip() { "$UV" pip "${@/--no-cache-dir/--quiet}" --python env/bin/python; }
useradd() { :; }
"""


@pytest.fixture(scope="module")
def image_environment(tmp_path_factory):
    """Execute the Dockerfile's instructions, and return the image's environment variables.

    A temporary directory replaces the image's root, and a virtual environment of the current
    interpreter replaces its Python.
    """
    root = tmp_path_factory.mktemp("image")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", root / "env"], check=True)
    build_environment = os.environ | {"UV": find_uv_bin()}
    environment = {"PATH": f"{root}/env/bin:{os.defpath}"}
    for line in (DEPLOY_DIRECTORY / "Dockerfile").read_text().splitlines():
        instruction, _, arguments = line.partition(" ")
        arguments = arguments.replace("/src", f"{root}/src")
        if instruction == "COPY":
            *source_names, destination = shlex.split(arguments)
            Path(destination).mkdir(parents=True, exist_ok=True)
            for source in (DEPLOY_DIRECTORY.parent / name for name in source_names):
                if source.is_dir():
                    shutil.copytree(source, destination, dirs_exist_ok=True)
                else:
                    shutil.copy(source, destination)
        elif instruction == "RUN":
            assert arguments.startswith(("pip ", "useradd ")), (
                f"COMMAND_OVERRIDES does not cover {line!r}, which would run on the host."
            )
            subprocess.run(
                ["bash", "-ec", COMMAND_OVERRIDES + arguments],
                env=build_environment,
                cwd=root,
                check=True,
            )
        elif instruction == "ENV":
            environment |= dict(assignment.split("=", 1) for assignment in shlex.split(arguments))
        elif instruction == "CMD":
            subprocess.run(
                json.loads(arguments), env=environment, cwd=root, check=True, capture_output=True
            )
        else:
            assert instruction in ("", "#", "ARG", "FROM", "USER", "WORKDIR")
    return environment


@pytest.fixture(scope="module")
def gateway(image_environment, tmp_path_factory):
    """Start a gateway server at `GATEWAY_URL`, and yield its process."""
    directory = tmp_path_factory.mktemp("gateway")
    (directory / "config.py").write_text(
        GATEWAY_CONFIG_TEMPLATE.format(
            directory=str(directory), variable_names=list(image_environment)
        )
    )
    command = [sys.executable, "-m", "dask_gateway_server", "--config", "config.py"]
    with psutil.Popen(command, cwd=directory, env=os.environ | image_environment) as server:
        try:
            health_check = ["curl", "-sf", "--noproxy", "*", f"{GATEWAY_URL}/api/health"]
            wait_until(lambda: not subprocess.run(health_check, capture_output=True).returncode, 60)
            yield server
        finally:
            server.terminate()


def is_dask_process(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.name() in ("dask-scheduler", "dask-worker")


@pytest.fixture
def run_gateway_sweep(gateway, image_environment, tmp_path):
    """Return a function that runs s.toml on the gateway, and returns the completed process.

    `extra_options` is appended to the cluster file's [options]. The driver also uses the image's
    environment, as in deploy/kubernetes/driver.yaml. It must leave no scheduler or worker running.
    """
    write_spec(tmp_path / "s.toml", matrix="MJ2", T_evol=[50, 80], length=[12, 27], N_seq=1000)

    def run_sweep(extra_options=""):
        config_text = (
            (DEPLOY_DIRECTORY / "gateway.toml").read_text().replace("workers = 20", "workers = 2")
        )
        (tmp_path / "g.toml").write_text(
            f'{config_text}address = "{GATEWAY_URL}"\n{extra_options}\n'
        )
        result = subprocess.run(
            ["tevol", "run", "s.toml", "a.zarr", "--cluster", "g.toml"],
            env=image_environment | {"HOME": str(tmp_path)},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=180,
        )
        wait_until(lambda: not any(map(is_dask_process, gateway.children())), 60)
        assert "Traceback" not in result.stderr, result.stderr
        return result

    return run_sweep


def test_sweep_on_default_gateway_matches_local_run(run_gateway_sweep, image_environment, tmp_path):
    result = run_gateway_sweep()
    assert result.returncode == 0, result.stderr
    environment = image_environment | {"HOME": str(tmp_path)}
    subprocess.run(
        ["tevol", "run", "s.toml", "local.zarr"], env=environment, cwd=tmp_path, check=True
    )
    xr.testing.assert_identical(
        tevol.open(tmp_path / "a.zarr"), tevol.open(tmp_path / "local.zarr")
    )


def test_gateway_cluster_has_tls_workaround_and_http_allowlist(gateway, tmp_path):
    cluster_file = tmp_path / "gateway.toml"
    cluster_file.write_text(
        f'kind = "gateway"\nworkers = 1\n[options]\naddress = "{GATEWAY_URL}"\n'
    )
    with ClientSource.from_options(None, None, cluster_file).open_client(task_count=1) as client:
        client.wait_for_workers(1, timeout=120)
        assert_cluster_is_set_up(client)


def test_unknown_gateway_option_is_named_in_error(run_gateway_sweep):
    result = run_gateway_sweep("colour = 1")
    assert result.returncode == 1
    assert "did not start a cluster" in result.stderr
    assert "colour" in result.stderr


def test_insufficient_worker_memory_aborts_run(run_gateway_sweep, tmp_path):
    write_spec(tmp_path / "s.toml", matrix="MJ2", T_evol=50, length=64, N_seq=10**7)
    result = run_gateway_sweep('worker_memory = "400M"')
    assert result.returncode == 1
    assert "gives a worker 419 MB" in result.stderr


@pytest.mark.parametrize(
    ("command_name", "expected_message"),
    [("dask-scheduler", "failed to start"), ("dask-worker", "The gateway ended the cluster")],
)
def test_failing_scheduler_or_worker_command_aborts_run(
    run_gateway_sweep, image_environment, command_name, expected_message
):
    script_path = Path(shutil.which(command_name, path=image_environment["PATH"]))
    original_script = script_path.read_text()
    script_path.write_text("#!/bin/sh\nsleep 4; exit 1\n")
    try:
        result = run_gateway_sweep()
    finally:
        script_path.write_text(original_script)
    assert result.returncode == 1
    assert expected_message in result.stderr
    assert "deploy/gateway-commands" in result.stderr
    if command_name == "dask-worker":
        assert "The gateway has started 0 of 2 workers" in result.stderr
