"""Work around CPython issue 148594. Delete this module when every supported Python has the fix.

After a socket error on one TLS connection, `_ssl` leaves the error in the thread's OpenSSL error
queue. The next read of any other TLS socket on that thread raises it, and Dask closes that healthy
connection. See https://github.com/python/cpython/issues/148594.

This module is pickled by value, so it must not import tevol.
"""

import contextlib
import functools
import ssl
from collections.abc import Callable
from typing import Any

_PATCH_MARKER = "clears_openssl_error_queue"


def install_tls_workaround() -> None:
    """Make every failed `ssl.SSLSocket` call in this process clear the error queue. Idempotent."""
    for method_name in ("send", "write", "read", "do_handshake"):
        method = getattr(ssl.SSLSocket, method_name)
        if not hasattr(method, _PATCH_MARKER):
            setattr(ssl.SSLSocket, method_name, _wrap_socket_method(method))
    _clear_error_queue()


def _wrap_socket_method(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap an `SSLSocket` method so that it clears OpenSSL's error queue after an OSError."""

    @functools.wraps(method)
    def call_socket_method(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except ssl.SSLWantReadError, ssl.SSLWantWriteError:  # frequent, and they queue no error
            raise
        except OSError:
            _clear_error_queue()
            raise

    setattr(call_socket_method, _PATCH_MARKER, True)
    return call_socket_method


def _clear_error_queue() -> None:
    """Call `ERR_clear_error`, which `ssl` does not expose, through a failing `set_ciphers`."""
    with contextlib.suppress(ssl.SSLError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("no-such-cipher")
