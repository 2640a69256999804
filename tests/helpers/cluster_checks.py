"""These assertions hold for every cluster that tevol starts. All requests go to 127.0.0.1."""

import http.client
import ssl
from urllib.parse import urlsplit

# These routes expose logs, exceptions, source code or addresses, or run, stop or forward work.
FORBIDDEN_PATHS = [
    "/api/v1/retire_workers",
    "/proxy/1/127.0.0.1/status",
    "/jupyter/lab",
    "/hardware",
    "/hardware/ws",
    "/exceptions",
    "/individual-exceptions/ws",
    "/events",
    "/eventstream",
    "/profile",
    "/info/main/logs.html",
    "/info/main/exceptions.html",
    "/json/identity.json",
    "/sitemap.json",
    "/metrics",
    "/status/../info/main/logs.html",
    "/statics/../info/main/logs.html",
]


def get_http_status(port, path, method="GET"):
    """Request `path` from 127.0.0.1:`port`, and return the HTTP status code."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        connection.request(method, path)
        return connection.getresponse().status
    finally:
        connection.close()


def assert_cluster_is_set_up(client):
    """Assert that the cluster of the Dask `client` has tevol's TLS patch and HTTP allowlist.

    Every process must have the patched `ssl.SSLSocket.send`, and the dashboard and the workers must
    respond to FORBIDDEN_PATHS with status 403.
    """

    def has_tls_workaround():
        return hasattr(ssl.SSLSocket.send, "clears_openssl_error_queue")

    assert has_tls_workaround()
    assert client.run_on_scheduler(has_tls_workaround)
    assert set(client.run(has_tls_workaround).values()) == {True}
    assert set(client.run(has_tls_workaround, nanny=True).values()) == {True}

    dashboard_url = urlsplit(client.dashboard_link)
    proxy_prefix = dashboard_url.path.removesuffix("/status")  # empty except with Dask Gateway
    assert get_http_status(dashboard_url.port, f"{proxy_prefix}/status") == 200
    worker_ports = client.run(lambda dask_worker: dask_worker.http_server.port).values()
    for path in FORBIDDEN_PATHS:
        if not (proxy_prefix and ".." in path):  # the proxy redirects paths that contain ".."
            assert get_http_status(dashboard_url.port, proxy_prefix + path) == 403, path
    for port in worker_ports:
        assert get_http_status(port, "/health") == 200
        for path in ("/status", *FORBIDDEN_PATHS):
            assert get_http_status(port, path) == 403, path
