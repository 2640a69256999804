"""This module caches compiled kernels on disk. Any error with a cache file causes a recompilation.

numba's built-in cache does not detect an edit to a callee, loads corrupt files, and has an index
file on which two processes can race. Here, a file's name is a hash of everything that its code
depends on, and its content starts with a checksum.
"""

import contextlib
import hashlib
import os
import pickle
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult

MAX_CACHED_VERSIONS = 8
_CHECKSUM_BYTES = 64


def _compute_digest(*key_parts: object) -> str:
    """Return the SHA-256 hex digest of `repr(key_parts)`."""
    return hashlib.sha256(repr(key_parts).encode()).hexdigest()


def _compute_version_digest() -> str:
    """Hash this package's source files and the versions of Python and the compiler libraries."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("[!.]*.py"))]
    return _compute_digest(
        sources, sys.version, numba.__version__, llvmlite.__version__, np.__version__
    )


_IMPORTED_VERSION_DIGEST = _compute_version_digest()


def _create_cache_directory() -> Path:
    """Create and return the cache directory of the imported version.

    Raises OSError if TEVOL_CACHE is "off", or if the directory is unavailable or not private.
    """
    cache_setting = os.environ.get("TEVOL_CACHE")
    if cache_setting == "off":
        raise FileNotFoundError("The kernel cache is disabled by TEVOL_CACHE=off.")
    cache_root = cache_setting or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tevol")
    directory = Path(cache_root).expanduser() / f"kernels-{_IMPORTED_VERSION_DIGEST[:16]}"
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    _validate_permissions(directory.lstat())
    with contextlib.suppress(OSError):  # kernels can still be loaded from a read-only cache
        os.utime(directory)
    return directory


def _validate_permissions(file_status: os.stat_result) -> None:
    """Raise PermissionError if `file_status` describes a file that another user could write.

    Loading a cache file executes the code in that file.
    """
    # 0o022 selects the write permissions of the group and of other users.
    if file_status.st_uid != os.getuid() or file_status.st_mode & 0o022:
        raise PermissionError(
            f"A kernel cache entry must be owned by uid {os.getuid()} and writable only by its "
            f"owner, got uid {file_status.st_uid} and mode {file_status.st_mode & 0o777:o}."
        )


def _evict_old_versions(cache_root: Path) -> None:
    """Delete all but the MAX_CACHED_VERSIONS most recently used directories in `cache_root`."""
    directories = sorted(cache_root.glob("kernels-" + "[0-9a-f]" * 16), key=os.path.getmtime)
    for directory in directories[:-MAX_CACHED_VERSIONS]:
        shutil.rmtree(directory, ignore_errors=True)


def _iter_frozen_constants(function: Any, visited_functions: set[Any]) -> Iterator[object]:
    """Yield the globals that numba freezes into `function` and its callees, from any module.

    `visited_functions` is updated in place, so that each callee is traversed once.
    """
    visited_functions.add(function)
    for global_name in function.__code__.co_names:
        global_value = function.__globals__.get(global_name)
        if isinstance(global_value, np.ndarray):
            yield global_value.dtype, global_value.shape, global_value.tobytes()
        elif isinstance(global_value, int | float | str | tuple | np.generic):
            yield global_value
        elif hasattr(global_value, "py_func") and global_value.py_func not in visited_functions:
            yield global_value.py_func.__module__, global_value.py_func.__qualname__
            yield from _iter_frozen_constants(global_value.py_func, visited_functions)


def _get_type_key(numba_type: Any) -> object:
    """Return a cache key for `numba_type`, whose name alone omits the fields of a named tuple."""
    return (
        str(numba_type),
        getattr(numba_type, "fields", ()),
        [*map(_get_type_key, getattr(numba_type, "types", ()))],
    )


class DiskCache(NullCache):
    """This cache stores one kernel's compiled code, in one file per signature and CPU."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def _get_cache_path(self, signature: Any, target_context: Any) -> Path:
        """Return the cache file's path for `signature` and the CPU of `target_context`.

        The cache directory is created if it is missing.
        """
        kernel_name = f"{self._function.__module__}.{self._function.__qualname__}"
        cache_key = _compute_digest(
            _IMPORTED_VERSION_DIGEST,
            [*_iter_frozen_constants(self._function, set())],
            [*map(_get_type_key, signature)],
            target_context.codegen().magic_tuple(),
            sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_")),
        )
        return _create_cache_directory() / f"{kernel_name}-{cache_key[:32]}"

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Return the cached compile result for the signature `sig`, or None if none is valid."""
        with contextlib.suppress(Exception):
            cache_path = self._get_cache_path(sig, target_context)
            with cache_path.open("rb") as file:
                _validate_permissions(os.fstat(file.fileno()))
                checksum = file.read(_CHECKSUM_BYTES)
                payload = file.read()
            if checksum == _compute_checksum(cache_path, payload):
                # numba's loader would first initialize the compiler, which takes far longer.
                return CompileResult._rebuild(target_context, *pickle.loads(payload))
        return None

    def save_overload(self, sig: Any, cres: Any) -> None:
        """Write the compile result `cres` atomically, and ignore any failure."""
        with contextlib.suppress(Exception):
            # Dynamic globals are addresses that are valid only in this process, and the source
            # files may have been edited since they were imported.
            if (
                cres.library.has_dynamic_globals
                or _compute_version_digest() != _IMPORTED_VERSION_DIGEST
            ):
                return
            cache_path = self._get_cache_path(sig, cres.target_context)
            payload = serialize.dumps(cres._reduce())
            with tempfile.TemporaryDirectory(dir=cache_path.parent) as temporary_directory:
                temporary_path = Path(temporary_directory, cache_path.name)
                temporary_path.touch(mode=0o600)
                temporary_path.write_bytes(_compute_checksum(cache_path, payload) + payload)
                temporary_path.replace(cache_path)
            _evict_old_versions(cache_path.parent.parent)


def _compute_checksum(cache_path: Path, payload: bytes) -> bytes:
    """Hash `payload` with the file name, so that a file copied from another kernel is rejected."""
    return hashlib.sha512(cache_path.name.encode() + payload).digest()
