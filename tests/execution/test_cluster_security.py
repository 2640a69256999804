"""Test authentication, HTTP routes and the TLS workaround, on real sockets and a local cluster."""

import asyncio
import json
import re
import ssl
import stat
import subprocess
import sys
import urllib.request
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
from bokeh.client import pull_session
from distributed import Client, Security
from distributed.core import rpc
from distributed.dashboard.scheduler import applications
from helpers.cluster_checks import assert_cluster_is_set_up, get_http_status

import tevol
from tevol.execution import credentials, tls_workaround
from tevol.execution.credentials import create_security, find_local_security, generate_credentials
from tevol.storage.location import redact_credentials
from tevol.sweep import tasks

# This runs in a new process, because the workaround cannot be uninstalled.
TWO_CONNECTIONS_SCRIPT = """
import contextlib, runpy, socket, ssl, sys

workaround_file, pem_file = sys.argv[1:]
if workaround_file:
    runpy.run_path(workaround_file)["install_tls_workaround"]()
server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
server_context.load_cert_chain(pem_file)
client_context = ssl.create_default_context(cafile=pem_file)
client_context.check_hostname = False

def connect_socket_pair():
    tls_sockets = []
    for raw_socket, context in zip(socket.socketpair(), (server_context, client_context)):
        raw_socket.setblocking(False)
        is_server = context is server_context
        tls_socket = context.wrap_socket(raw_socket, is_server, do_handshake_on_connect=False)
        tls_sockets.append(tls_socket)
    for tls_socket in tls_sockets * 4:
        with contextlib.suppress(ssl.SSLWantReadError):
            tls_socket.do_handshake()
    return tls_sockets

broken_socket, broken_peer = connect_socket_pair()
healthy_socket, healthy_peer = connect_socket_pair()
broken_peer.close()
with contextlib.suppress(OSError):
    broken_socket.send(b"x")
try:
    healthy_socket.recv(1)
except OSError as error:
    print(type(error).__name__)
"""

CALLER_STATE_SCRIPT = """
import os, warnings
from tevol.execution.local import open_local_client

def get_process_state():
    return dict(os.environ), warnings.formatwarning

def get_worker_settings():
    return os.environ["OMP_NUM_THREADS"], os.environ["PYTHONHASHSEED"]

os.environ.pop("OMP_NUM_THREADS", None)
os.environ["PYTHONHASHSEED"] = "0"
original_state = get_process_state()
with open_local_client(2) as client:
    assert get_process_state() == original_state
    client.restart()
    assert list(client.run(get_worker_settings).values()) == [("1", "6640")] * 2
assert get_process_state() == original_state
"""


def read_after_other_connection_fails(directory, workaround_file):
    """Return the name of the exception from a read of a healthy TLS socket that has no data.

    `workaround_file` is the path of the workaround's module, or "" to run without it.
    """
    pem_file = directory / "test.pem"
    pem_file.write_text("".join(generate_credentials()))
    command = [sys.executable, "-c", TWO_CONNECTIONS_SCRIPT, workaround_file, pem_file]
    return subprocess.check_output(command, text=True).strip()


def test_tls_workaround_isolates_a_healthy_socket_from_another_sockets_error(tmp_path):
    exception_name = read_after_other_connection_fails(tmp_path, tls_workaround.__file__)
    assert exception_name == "SSLWantReadError"


def test_healthy_tls_socket_raises_broken_pipe_without_the_workaround(tmp_path):
    exception_name = read_after_other_connection_fails(tmp_path, "")
    if exception_name == "SSLWantReadError":
        pytest.skip(f"CPython issue 148594 does not occur with {ssl.OPENSSL_VERSION} here")
    assert exception_name == "BrokenPipeError"


def test_local_cluster_has_tls_workaround_and_route_allowlist(client):
    assert_cluster_is_set_up(client)


def create_client_context(has_wrong_key):
    """Create a TLS context that accepts any server, so that only the server can reject it.

    The context has a newly generated key if `has_wrong_key` is true, and otherwise no key.
    """
    if has_wrong_key:
        security = create_security(*generate_credentials())
        context = security.get_connection_args("client")["ssl_context"]
    else:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context


async def request_identity(address, **connection_args):
    """Call the `identity` RPC of the Dask server at `address`."""
    async with rpc(address, connection_args=connection_args, timeout=0.5) as server:
        return await server.identity()


@pytest.mark.parametrize("role", ["scheduler", "worker", "nanny"])
def test_local_cluster_rejects_peers_without_its_key(client, role):
    nanny = next(iter(client.cluster.workers.values()))
    tls_address = {
        "scheduler": client.scheduler.address,
        "worker": nanny.worker_address,
        "nanny": nanny.address,
    }[role]
    for address, ssl_context in [
        (tls_address.replace("tls://", "tcp://"), None),
        (tls_address, create_client_context(has_wrong_key=False)),
        (tls_address, create_client_context(has_wrong_key=True)),
    ]:
        with pytest.raises(OSError, match="identity"):
            asyncio.run(request_identity(address, ssl_context=ssl_context))

    connection_args = client.security.get_connection_args("client")
    identity = asyncio.run(request_identity(tls_address, **connection_args))
    assert identity["type"].casefold().endswith(role)


def test_client_without_key_cannot_run_a_task(client, tmp_path):
    marker_file = tmp_path / "marker"
    address = client.scheduler.address.replace("tls://", "tcp://")
    with (
        pytest.raises(OSError, match=str(urlsplit(address).port)),
        Client(address, security=Security(), timeout=1, set_as_default=False) as keyless_client,
    ):
        keyless_client.submit(marker_file.touch).result()
    assert not marker_file.exists()
    client.submit(marker_file.touch).result()
    assert marker_file.exists()


def test_local_key_is_not_readable_by_other_users(client):
    key_file = Path(find_local_security(client.scheduler.address).tls_client_key)
    assert stat.S_IMODE(key_file.stat().st_mode) == 0o600
    assert stat.S_IMODE(key_file.parent.stat().st_mode) == 0o700
    key_line = client.security.tls_client_key.splitlines()[2]
    for nanny in client.cluster.workers.values():
        worker_process = psutil.Process(nanny.pid)
        assert key_line not in str([worker_process.cmdline(), worker_process.environ()])
        assert Path(nanny.worker_dir).is_relative_to(key_file.parent)


def test_key_lookup_requires_matching_port_and_private_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(credentials.tempfile, "tempdir", str(tmp_path))
    key_directory = tmp_path / f"{credentials.SCRATCH_PREFIX}test"
    key_directory.mkdir(mode=0o700)
    (key_directory / "1234.pem").touch()
    assert find_local_security("tls://127.0.0.1:1234") is not None
    assert find_local_security("tls://127.0.0.1:123") is None

    key_directory.chmod(0o777)
    assert find_local_security("tls://127.0.0.1:1234") is None

    # The directory is private again, but appears to belong to another user.
    key_directory.chmod(0o700)
    monkeypatch.setattr(credentials.os, "getuid", lambda: key_directory.stat().st_uid + 1)
    assert find_local_security("tls://127.0.0.1:1234") is None


def test_dashboard_returns_403_except_for_the_allowlisted_bokeh_applications(client):
    port = urlsplit(client.dashboard_link).port
    status_by_path = {path: get_http_status(port, path) for path in applications}
    served_paths = {path for path, status in status_by_path.items() if status != 403}
    assert served_paths == {"/status", "/workers", "/tasks", "/system"}
    assert {status_by_path[path] for path in served_paths} == {200}
    assert get_http_status(port, "/status", "POST") == 403


@pytest.mark.very_slow
def test_served_bokeh_applications_load_and_show_no_task_data(client):
    def raise_with_password(password):
        raise ValueError(password)

    future = client.submit(raise_with_password, "made-up-password")
    assert isinstance(future.exception(), ValueError)
    base_url = client.dashboard_link.removesuffix("/status")
    for application_name in ("status", "workers", "tasks", "system"):
        with pull_session(url=f"{base_url}/{application_name}") as session:
            assert session.document.roots
            assert "made-up-password" not in str(session.document.to_json())

    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(client.dashboard_link) as response:
        asset_paths = re.findall(r'(?:src|href)="/?(statics?/[^"]+)"', response.read().decode())
    assert {get_http_status(urlsplit(base_url).port, f"/{path}") for path in asset_paths} == {200}


def test_dashboard_redacts_credentials_in_failure_causes(client, tmp_path, monkeypatch):
    def sample_cells(*_):
        raise tevol.SweepError("made-up-secret at https://host/blob?sig=made-up-signature")

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "made-up-secret")
    monkeypatch.setattr(tasks, "sample_cells", sample_cells)
    spec = tevol.Spec(grid={"matrix": "MJ2", "T_evol": 50, "length": 8, "N_seq": 1})
    with pytest.raises(tevol.SweepError):
        tevol.run(spec, tmp_path / "a.zarr", client=client)
    *_, latest_snapshot = client.cluster.scheduler.plugins["tevol"].snapshots.values()
    served_text = json.dumps([latest_snapshot.get_changes_since(0), latest_snapshot.summary])
    assert "<AWS_SECRET_ACCESS_KEY> at https://host/blob?<query>" in served_text
    assert "made-up" not in served_text


def test_redact_credentials_removes_url_user_and_password():
    assert redact_credentials("via http://me:pass@proxy:3128/") == "via http://<user>@proxy:3128/"


@pytest.mark.very_slow
def test_local_cluster_preserves_caller_environment_and_warning_format():
    subprocess.run([sys.executable, "-c", CALLER_STATE_SCRIPT], check=True)
