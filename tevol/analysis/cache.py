"""Cache each cell's fit or bound in a file, whose name is a digest of all of its inputs.

Users keep these files across releases, so the digested values and their order must not change.
"""

import contextlib
import hashlib
import os
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tevol.alphabet import DISTINCT_PAIRS
from tevol.errors import InputError
from tevol.estimators.data import ContactData
from tevol.io.atomic import atomic_write, validate_writable

# Increment a version if saved results would be worse than new ones, but not if only their sampling
# noise differs.
FIT_CACHE_VERSION = (1, 1)
FIXED_COMPOSITION_VERSION = 2
RELATED_SEQUENCES_VERSION = 2
BOUND_VERSION = 2
USER_CACHE_KEY = "own"  # the file name prefix for users' estimators, as `Estimator.cache_key`


def create_cache_directory(save: str | os.PathLike[str] | None) -> Path | None:
    """Create the local directory `save` if needed, and return its absolute path, or None."""
    if save is None:
        return None
    if ":/" in str(save)[2:]:  # a URL, but not a Windows drive
        raise InputError(f"save must be a local directory, got {str(save)!r}.")
    directory = Path(save).expanduser().absolute()
    if os.path.exists(directory / "zarr.json"):
        raise InputError(
            f"save={str(save)!r} is a Zarr store (it contains zarr.json); use a separate directory "
            "for the fits."
        )
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot create the directory save={str(save)!r}: {error.strerror}."
        ) from None
    return directory


def load_or_compute(
    cache_directory: Path | None,
    cache_key: str,
    data: ContactData,
    compute: Callable[[], Sequence[Any]],
    *extra_inputs: Any,
) -> Sequence[Any]:
    """Return the arrays saved for `data` and `extra_inputs`, or else call `compute` and save them.

    `cache_key` is the prefix of the file name. If `cache_directory` is None, nothing is cached. An
    unreadable file is recomputed.
    """
    if cache_directory is None:
        return compute()
    alignments = data.alignments
    digest_inputs = [FIT_CACHE_VERSION, data.counts[DISTINCT_PAIRS]]
    digest_inputs += [data.has_sequences, data.tau, *extra_inputs]
    for alignment in alignments:
        digest_inputs += [alignment.graph.length, alignment.graph.contacts, alignment.total_weight]
        digest_inputs.append(-1 if alignment.composition is None else alignment.composition)
    digest_inputs += [alignment.beta_ratio for alignment in alignments if alignment.beta_ratio != 1]
    digest_inputs += [alignment.family_count for alignment in alignments if alignment.family_count]
    if cache_key != USER_CACHE_KEY:
        if any(alignment.composition is not None for alignment in alignments):
            digest_inputs.append(FIXED_COMPOSITION_VERSION)
        if any(alignment.family_count for alignment in alignments):
            digest_inputs.append(RELATED_SEQUENCES_VERSION)
    digest = hashlib.sha256(b"".join(np.asarray(value, "<f8").tobytes() for value in digest_inputs))
    path = cache_directory / f"{cache_key}-{digest.hexdigest()[:32]}.npz"
    read_errors = OSError, EOFError, ValueError, zipfile.BadZipFile
    with contextlib.suppress(*read_errors), np.load(path) as saved_arrays:
        return list(saved_arrays.values())
    validate_writable(path)  # only on a cache miss, so that a read-only cache is usable
    result = compute()
    with atomic_write(path) as temporary_path:
        np.savez(temporary_path, *result)
    return result
