"""Test object storage on a real S3 server, behind a proxy that injects errors, and on Azurite."""

import base64
import functools
import http.client
import http.server
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import xarray as xr
from azure.storage.blob import BlobServiceClient
from helpers.support import count_stored_sequences, start_command, wait_until, write_spec

import tevol
from tevol.storage.location import Location

SMALL_GRID = {"matrix": "MJ2", "T_evol": [50, 60], "length": 27, "N_seq": 100}
LARGE_GRID = SMALL_GRID | {"T_evol": [50, 60, 70, 80], "length": 80, "N_seq": 2_000_000}


class ProxyHandler(http.server.BaseHTTPRequestHandler):
    """This forwards requests to the S3 server, and lets a test override the HTTP status.

    `server.override_status(request, upstream_status)` returns the status to send, or a false value
    for no override. It is first called with `upstream_status=None`. If that call returns a status,
    the request is not forwarded; otherwise it is called again with the S3 server's status.
    """

    protocol_version = "HTTP/1.1"

    def forward_request(self):
        request_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status = self.server.override_status(self, None)
        if status:
            response_headers = [("Content-Length", 0)]
            response_body = b""
        else:
            upstream = http.client.HTTPConnection("127.0.0.1", 18333)
            upstream.request(self.command, self.path, request_body, dict(self.headers))
            response = upstream.getresponse()
            response_headers = response.getheaders()
            response_body = response.read()
            status = self.server.override_status(self, response.status) or response.status
            upstream.close()
        self.send_response_only(status)
        for name, value in response_headers:
            if name.lower() not in ("transfer-encoding", "content-length"):
                self.send_header(name, value)
        # The response to a HEAD request has a Content-Length but no body.
        content_length = len(response_body) or dict(response_headers).get("Content-Length", 0)
        self.send_header("Content-Length", content_length)
        self.end_headers()
        self.wfile.write(response_body)

    do_GET = do_PUT = do_HEAD = do_DELETE = do_POST = forward_request


@pytest.fixture
def proxy(s3, monkeypatch):
    """Route S3 requests through a `ProxyHandler`, and yield its server."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), ProxyHandler) as server:
        server.override_status = lambda *_: None
        server.block_on_close = False
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def reference_dataset(client, tmp_path_factory):
    """Return the result of `SMALL_GRID` in a local store."""
    store = tmp_path_factory.mktemp("local") / "a"
    return tevol.run(tevol.Spec(grid=SMALL_GRID), store, client=client)


def test_driver_retries_http_503_from_its_first_request(proxy, cli, reference_dataset):
    get_first_request_time = functools.cache(time.monotonic)
    proxy.override_status = lambda *_: (
        503 if time.monotonic() < get_first_request_time() + 3 else None
    )
    store = "s3://bucket/busy"
    exit_status, _, stderr = cli("run", write_spec("spec.toml", **SMALL_GRID), store)
    assert exit_status == 0
    assert f"Waiting up to 180 s for {store}: HTTP 503 Service Unavailable." in stderr
    xr.testing.assert_identical(tevol.open(store), reference_dataset)


def test_outage_beyond_timeout_exits_with_status_1_and_retains_stored_work(proxy, tmp_path):
    spec = write_spec(tmp_path / "spec.toml", **LARGE_GRID)
    store = "s3://bucket/outage"
    environment = os.environ | {"TEVOL_STORAGE_SECONDS": "4"}
    with start_command("run", spec, store, "--workers", 1, env=environment) as process:
        count_before_outage = wait_until(lambda: count_stored_sequences(store))
        proxy.override_status = lambda *_: 500
        _, stderr = process.communicate(timeout=40)
    assert process.returncode == 1
    assert "Waiting up to 4 s" in stderr
    assert stderr.endswith("again once the storage is available (TEVOL_STORAGE_SECONDS=4).\n")
    with start_command("run", spec, store, env=environment) as second_process:
        assert second_process.wait() == 1
    proxy.override_status = lambda *_: None
    assert count_stored_sequences(store) >= count_before_outage


def test_unresponsive_server_is_reported_and_sigint_interrupts_the_wait(proxy):
    store = "s3://bucket/hung"
    tevol.run(tevol.Spec(grid=SMALL_GRID), store)
    unblock_event = threading.Event()
    proxy.override_status = lambda request, _: (
        "/sequences/" in request.path and not unblock_event.wait(60)
    )
    with start_command("analyze", store) as process:
        next(line for line in process.stderr if "no response" in line)
        process.send_signal(signal.SIGINT)
        _, stderr = process.communicate(timeout=10)
    unblock_event.set()
    assert process.returncode == 130
    assert "Traceback" not in stderr


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("AWS_ENDPOINT_URL", "127.0.0.1:18333"),
        ("AWS_ACCESS_KEY_ID", "testkey\r"),
        ("TEVOL_STORAGE_SECONDS", "3m"),
    ],
)
def test_invalid_environment_variable_is_named_in_error(s3, cli, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    exit_status, _, stderr = cli("status", "s3://bucket/mistyped")
    assert exit_status == 2
    assert stderr.startswith(name)


@pytest.mark.parametrize(
    ("store", "secret_key", "cause"),
    [
        ("s3://bucket/a", "wrong", "SignatureDoesNotMatch"),
        ("s3://none/a", "testsecret", "s3://none/a"),
    ],
)
def test_permanent_storage_error_is_not_retried(s3, cli, monkeypatch, store, secret_key, cause):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret_key)
    exit_status, _, stderr = cli("status", store)
    assert exit_status == 2
    assert stderr.count("\n") == 1
    assert cause in stderr


def test_run_succeeds_on_provider_without_conditional_writes(proxy, reference_dataset):
    proxy.override_status = lambda request, _: 501 if "If-None-Match" in request.headers else None
    dataset = tevol.run(tevol.Spec(grid=SMALL_GRID), "s3://bucket/unconditional")
    xr.testing.assert_identical(dataset, reference_dataset)


def test_partial_store_opens_without_list_permission(proxy):
    store = "s3://bucket/served"
    tevol.run(tevol.Spec(grid=SMALL_GRID), store)
    Location.from_path(store).delete_key("done/c.0.0.0.0.0.0")
    expected = tevol.open(store, partial=True).compute()
    # Without list permission, S3 also reports a missing key as HTTP 403.
    proxy.override_status = lambda request, upstream_status: (
        403 if "list-type" in request.path or upstream_status == 404 else None
    )
    xr.testing.assert_identical(tevol.open(store, partial=True), expected)


def test_list_directory_returns_all_pages_of_a_paginated_listing(proxy):
    location = Location.from_path("s3://bucket/many")
    key_names = {f"c.{index}" for index in range(1100)}
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda name: location.write_key(f"a/{name}", b"x"), key_names))
    request_paths = []
    proxy.override_status = lambda request, _: request_paths.append(request.path)
    assert sorted(location.list_directory("a")) == sorted(key_names)
    assert any("continuation-token" in path for path in request_paths)


@pytest.mark.parametrize("store", ["s3://bucket/a", "gs://bucket/a", "az://box/a"])
def test_missing_credentials_raise_if_metadata_service_is_disabled(store, monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("AWS", "AZURE", "GOOGLE"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with pytest.raises(tevol.InputError, match="no credentials"):
        Location.from_path(store).open_store()  # sends no request, even if it succeeds


@pytest.fixture
def azurite(tmp_path, monkeypatch):
    """Start Microsoft's Azure Storage emulator, with a dummy account and the container "box"."""
    account_key = base64.b64encode(b"made up").decode()
    endpoint = "http://127.0.0.1:18400/test"
    options = ["--blobHost=127.0.0.1", "--blobPort=18400", "--inMemoryPersistence", "--silent"]
    options += ["--disableTelemetry", "--skipApiVersionCheck"]
    environment = os.environ | {"AZURITE_ACCOUNTS": f"test:{account_key}"}
    with subprocess.Popen(
        ["azurite-blob", *options], env=environment, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            next(line for line in server.stdout if "listens" in line)
            monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "test")
            monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", account_key)
            monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", endpoint)
            monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
            credential = {"account_name": "test", "account_key": account_key}
            BlobServiceClient(endpoint, credential).create_container("box")
            yield
        finally:
            server.kill()


def test_azure_sweep_matches_local_run_and_errors_omit_the_key(
    azurite, cli, reference_dataset, monkeypatch
):
    spec = write_spec("spec.toml", **SMALL_GRID)
    store = "az://box/a sweep"
    assert cli("run", spec, store).status == 0
    assert cli("verify", store).status == 0
    xr.testing.assert_identical(tevol.open(store), reference_dataset)
    assert cli("run", spec, "az://none/a").status == 2

    wrong_key = base64.b64encode(b"wrong").decode()
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", wrong_key)
    exit_status, _, stderr = cli("status", store)
    assert exit_status == 2
    assert wrong_key not in stderr
