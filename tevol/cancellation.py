"""Cancel work on other threads cooperatively, as Python delivers Ctrl-C only to the main thread.

Each operation has its own token, in a context variable that Dask's threads and Zarr's event loop
inherit. Long loops call `raise_if_cancelled`.
"""

import contextlib
import contextvars
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait

_POLL_INTERVAL_SECONDS = 0.1


class OperationCancelled(KeyboardInterrupt):
    """This thread's operation was cancelled. `except Exception` does not catch this type."""


class CancellationToken:
    """A flag that is set by `cancel`, or by the cancellation of `parent`."""

    def __init__(self, parent: CancellationToken | None = None) -> None:
        self._parent = parent
        self._is_cancelled = False

    def cancel(self) -> None:
        self._is_cancelled = True

    def is_cancelled(self) -> bool:
        return self._is_cancelled or (self._parent is not None and self._parent.is_cancelled())


class _UnhandledInterruptToken(CancellationToken):
    """A token that the next unhandled KeyboardInterrupt cancels.

    When a user computes a lazy result, no tevol code is on the main thread to catch Ctrl-C. Python
    and IPython store the unhandled exception in `sys.last_exc`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._previous_exception = getattr(sys, "last_exc", None)

    def is_cancelled(self) -> bool:
        exception = getattr(sys, "last_exc", None)
        if exception is not self._previous_exception and isinstance(exception, KeyboardInterrupt):
            self.cancel()
        return super().is_cancelled()


_current_token = contextvars.ContextVar[CancellationToken | None]("token", default=None)


def get_current_token() -> CancellationToken | None:
    """Return the token of the enclosing operation, or None outside any operation."""
    return _current_token.get()


def get_or_create_token() -> CancellationToken:
    """Return the current token or, outside any operation, one that an unhandled Ctrl-C cancels."""
    return _current_token.get() or _UnhandledInterruptToken()


@contextlib.contextmanager
def use_token(token: CancellationToken) -> Iterator[None]:
    """Make `token` the current token of this block."""
    with _current_token.set(token):
        yield


def raise_if_cancelled() -> None:
    """Raise `OperationCancelled` if the current token is cancelled."""
    if (token := _current_token.get()) is not None and token.is_cancelled():
        raise OperationCancelled


def call_abandoning_on_cancel[Result](function: Callable[[], Result]) -> Result:
    """Call a `function` that does not check for cancellation, and stop waiting if cancelled.

    `function` runs on a daemon thread, so it blocks neither Dask's thread pool nor process exit.
    """
    if get_current_token() is None or threading.current_thread() is threading.main_thread():
        return function()
    future: Future[Result] = Future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:  # noqa: BLE001 - raised again by future.result
            future.set_exception(error)

    threading.Thread(target=run_function, daemon=True, context=contextvars.copy_context()).start()
    while not wait([future], timeout=_POLL_INTERVAL_SECONDS).done:
        raise_if_cancelled()
    return future.result()
