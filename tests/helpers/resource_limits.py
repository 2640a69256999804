"""These helpers create oversized inputs, and simulate a full disk."""

import resource

import pytest


def create_sparse_file(path, prefix=b""):
    """Create a sparse 3 GB file at `path` that starts with the bytes `prefix`. Return `path`."""
    with open(path, "wb") as file:
        file.write(prefix)
        file.truncate(3 * 10**9)
    return path


def call_with_file_size_limit(max_bytes, function, *arguments, **options):
    """Call `function` while no file that this process writes may exceed `max_bytes`."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.dont_write_bytecode", True)  # Python would cache a truncated .pyc
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, hard_limit))
        try:
            return function(*arguments, **options)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
