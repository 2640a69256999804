"""These decorators compile every kernel with the same numba options.

`fastmath` is disabled, because fused multiply-adds would make the last bit depend on the CPU.
Kernels allocate no memory, so reference counting is disabled too.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, cast

import numba
from numba.core import event

from tevol.kernels.cache import DiskCache

_JIT_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Return a numba kernel that runs `function` without the GIL.

    The first call loads the compiled code from the disk cache, or else compiles `function`.
    """
    dispatcher: Any = numba.njit(nogil=True, **_JIT_OPTIONS)(function)
    # The cache key covers only this package's source, and a closure's name does not identify it.
    if function.__module__.startswith(f"{__package__}.") and "<" not in function.__qualname__:
        dispatcher._cache = DiskCache(function)
    return cast(F, dispatcher)


def inline_kernel[F: Callable[..., Any]](function: F) -> F:
    """Inline `function` into each kernel that calls it, so that vectors stay in registers."""
    options: dict[str, Any] = _JIT_OPTIONS | {"forceinline": True, "no_cpython_wrapper": True}
    return cast(F, numba.njit(**options)(function))


@contextlib.contextmanager
def measure_execution_time() -> Iterator[Callable[[], float]]:
    """Yield a function that returns this process's elapsed CPU seconds, excluding compilation."""
    timer = _ExecutionTimer()
    with event.install_listener("numba:compiler_lock", timer):
        yield timer


class _ExecutionTimer(event.Listener):
    """This CPU timer pauses while numba holds its compiler lock, which is reentrant."""

    def __init__(self) -> None:
        self._start_time = time.process_time()
        self._elapsed_at_pause = 0.0
        self._compilation_depth = 0

    def __call__(self) -> float:
        """Return the CPU seconds since this timer was created, excluding compilation."""
        if self._compilation_depth:
            return self._elapsed_at_pause
        return time.process_time() - self._start_time

    def on_start(self, _: object) -> None:
        """Pause the timer when numba acquires its compiler lock."""
        self._elapsed_at_pause = self()
        self._compilation_depth += 1

    def on_end(self, _: object) -> None:
        """Resume the timer when numba releases the outermost acquisition of its compiler lock."""
        self._start_time = time.process_time() - self._elapsed_at_pause
        self._compilation_depth -= 1
