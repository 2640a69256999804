"""Test how writes handle HTTP 409 and 412 responses, with a mock S3 server on loopback."""

import http.server
import os
import threading

import pytest

from tevol.errors import OutageError
from tevol.storage.location import Location


class MockS3Handler(http.server.BaseHTTPRequestHandler):
    """Answer each PUT with the next of the server's `pending_errors`, or else accept its body."""

    def do_PUT(self):
        request_body = self.rfile.read(int(self.headers["Content-Length"]))
        pending_errors = self.server.pending_errors
        http_status, error_code = pending_errors.pop(0) if pending_errors else (200, "")
        if http_status == 200:
            self.server.stored_values.append(request_body)
        response_body = f"<Error><Code>{error_code}</Code><Message>No</Message></Error>".encode()
        self.send_response_only(http_status)
        self.send_header("ETag", '"1"')
        self.send_header("Content-Length", len(response_body))
        self.end_headers()
        self.wfile.write(response_body)


@pytest.fixture
def s3_server(monkeypatch):
    """Start the mock server, and make it the endpoint of s3:// URLs.

    A test sets `pending_errors` to a list of (HTTP status, S3 error code) pairs.
    """
    with http.server.HTTPServer(("127.0.0.1", 0), MockS3Handler) as server:
        server.stored_values = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        for variable_name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(variable_name)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "testkey")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "testsecret")
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        yield server
        server.shutdown()


@pytest.mark.parametrize("is_conditional", [False, True])
@pytest.mark.parametrize("error_code", ["ConditionalRequestConflict", "OperationAborted"])
def test_write_is_retried_after_a_conflict(s3_server, error_code, is_conditional):
    s3_server.pending_errors = [(409, error_code)]
    Location.from_path("s3://bucket/a").write_key("key", b"value", if_not_exists=is_conditional)
    assert s3_server.stored_values == [b"value"]


@pytest.mark.parametrize("error", [(412, "PreconditionFailed"), (409, "BlobAlreadyExists")])
def test_conditional_write_does_not_overwrite_an_existing_key(s3_server, error):
    s3_server.pending_errors = [error]
    Location.from_path("s3://bucket/a").write_key("key", b"value", if_not_exists=True)
    assert s3_server.pending_errors == []
    assert s3_server.stored_values == []


def test_write_times_out_on_a_persistent_conflict(s3_server, monkeypatch):
    monkeypatch.setenv("TEVOL_STORAGE_SECONDS", "0")
    s3_server.pending_errors = [(409, "OperationAborted")]
    with pytest.raises(OutageError, match="409 OperationAborted"):
        Location.from_path("s3://bucket/a").write_key("key", b"value", if_not_exists=True)
