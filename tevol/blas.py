"""Limit BLAS to one thread while tevol works, and restore the caller's limits afterwards.

tevol's matrices have a few hundred rows, and its tasks already occupy every core. Additional BLAS
threads only spin.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator

from threadpoolctl import OpenBLASController, ThreadpoolController


class _ProcessLimit:
    """A process-wide limit, which the first concurrent block applies and the last one removes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._block_count = 0
        self._restore_limits: Callable[[], None]

    @contextlib.contextmanager
    def limit_threads(self, libraries: ThreadpoolController) -> Iterator[None]:
        """Limit `libraries` to one thread during this block."""
        # threadpoolctl ignores other threads until the thread that set a limit gives up control,
        # and the first and last blocks may run on different threads.
        with self._lock:
            if not self._block_count:
                self._restore_limits = libraries.limit(limits=1).restore_original_limits
                OpenBLASController.clear_controlling_thread()
            self._block_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._block_count -= 1
                if not self._block_count:
                    self._restore_limits()
                    OpenBLASController.clear_controlling_thread()


_PROCESS_LIMIT = _ProcessLimit()


@functools.lru_cache(maxsize=1)
def _find_libraries(_module_count: int) -> tuple[ThreadpoolController, ThreadpoolController]:
    """Return the loaded BLAS libraries whose limit is per thread, and the others.

    The search takes milliseconds, so it is repeated only after an import.
    """
    libraries = ThreadpoolController().select(user_api="blas")
    thread_libraries = libraries.select(internal_api="mkl", threading_layer="openmp")
    other_paths = [
        info["filepath"] for info in libraries.info() if info not in thread_libraries.info()
    ]
    return thread_libraries, libraries.select(filepath=other_paths)


@contextlib.contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit every loaded BLAS library to one thread during this block, which may be nested."""
    thread_libraries, process_libraries = _find_libraries(len(sys.modules))
    with thread_libraries.limit(limits=1), _PROCESS_LIMIT.limit_threads(process_libraries):
        yield
