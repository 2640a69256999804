"""Restore the global state that a scheduler or a nanny changes in the driver's process."""

import contextlib
import os
import signal
import tempfile
import threading
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from distributed import Nanny
from distributed.core import Status

from tevol.execution.credentials import SCRATCH_PREFIX


@contextlib.contextmanager
def preserve_warning_format() -> Iterator[None]:
    """Restore `warnings.formatwarning`, which Bokeh replaces when a scheduler imports it."""
    format_warning = warnings.formatwarning
    try:
        yield
    finally:
        warnings.formatwarning = format_warning


@contextlib.contextmanager
def create_scratch_directory() -> Iterator[Path]:
    """Create a private directory for Dask's scratch space, which Dask adds to `sys.path`.

    Its default, /tmp/dask-scratch-space, can belong to another user, who could put modules there.
    """
    with tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, ignore_cleanup_errors=True) as path:
        yield Path(path)


class _EnvironmentGuard:
    """Restores environment variables when the last of several overlapping users exits."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._user_count = 0
        self._original_values: dict[str, str | None] = {}

    @contextlib.contextmanager
    def preserve_variables(self, names: Iterable[str]) -> Iterator[None]:
        """Restore the environment variables `names` when the last overlapping context exits."""
        with self._lock:
            self._user_count += 1
            for name in names:
                self._original_values.setdefault(name, os.environ.get(name))
        try:
            yield
        finally:
            with self._lock:
                self._user_count -= 1
                while not self._user_count and self._original_values:
                    name, value = self._original_values.popitem()
                    if value is None:
                        os.environ.pop(name, None)
                    else:
                        os.environ[name] = value


_ENVIRONMENT_GUARD = _EnvironmentGuard()


class EnvironmentPreservingNanny(Nanny):
    """A nanny that restores `os.environ`, through which Dask configures each worker it spawns."""

    async def instantiate(self) -> Status:
        with _ENVIRONMENT_GUARD.preserve_variables([*self.pre_spawn_env, "__DASK_PARENT_PID"]):
            return await super().instantiate()


@contextlib.contextmanager
def preserve_sigint_handler() -> Iterator[None]:
    """Keep the SIGINT handler unchanged across a block that installs its own."""
    if threading.current_thread() is threading.main_thread():
        handler = signal.getsignal(signal.SIGINT)
        try:
            yield
        finally:
            if handler is not None:  # None is a handler that Python did not install
                signal.signal(signal.SIGINT, handler)
        return

    # Off the main thread signal.signal raises ValueError, so those calls are skipped.
    install_handler = signal.signal

    def install_handler_on_main_thread(signalnum: int, handler: Any) -> Any:
        if threading.current_thread() is threading.main_thread():
            return install_handler(signalnum, handler)
        return signal.getsignal(signalnum)

    signal.signal = install_handler_on_main_thread
    try:
        yield
    finally:
        signal.signal = install_handler
