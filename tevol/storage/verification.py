"""Find missing, damaged and foreign chunks, and mark the affected work as unfinished.

A *foreign* chunk has a valid checksum, but its tag identifies another store or key.
A *tile* is a rectangular range of cells that are stored in the same chunks. A *split* cell
spans several chunks along `sequence`, and each of those chunks is a *part*.
"""

import contextlib
import itertools
import json
import math
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from tevol.errors import DamagedStoreError, InputError
from tevol.storage import root
from tevol.storage.integrity import (
    find_chunk_error,
    format_chunk_key,
    is_chunk_key,
    list_chunk_indices,
    parse_chunk_index,
)
from tevol.storage.layout import Index, is_in_bounds
from tevol.storage.location import Location
from tevol.storage.schema import SUMMARY_VARIABLES

_KEY_BATCH_SIZE = 1000
_STALE_FILE_AGE_SECONDS = 600
_PART_MARKER_VARIABLE = "parts/moments"  # written last, so it marks a part as complete


@dataclass
class VerificationResult:
    """This records how many files of a store were checked, and which of them are invalid."""

    checked_file_count: int = 0
    valid_chunk_count: int = 0
    has_chunk_tags: bool = True
    # Each error is "missing", "damaged", "foreign" or, for recomputed values, "inconsistent".
    errors_by_key: dict[str, str] = field(default_factory=dict)


def verify_files(
    location: Location, store_id: str | None, metadata_by_array: dict[str, Any], keys: Iterator[str]
) -> VerificationResult:
    """Verify the files at `keys`.

    A chunk must have a valid checksum and the tag of `store_id`. An array's metadata file must
    equal its entry in `metadata_by_array`, the root's consolidated copy.
    """

    def find_file_error(key: str) -> str | None:
        """Return "missing", "damaged" or "foreign" for the file at `key`, or None if valid."""
        content = location.read_key(key)
        if content is None or is_chunk_key(key):
            return find_chunk_error(content, store_id, key)
        with contextlib.suppress(ValueError):
            if json.loads(content) == metadata_by_array[key.rpartition("/")[0]]:
                return None
        return "damaged"

    result = VerificationResult(has_chunk_tags=store_id is not None)
    with ThreadPoolExecutor(8) as pool:
        while key_batch := list(itertools.islice(keys, _KEY_BATCH_SIZE)):
            result.checked_file_count += len(key_batch)
            error_types = pool.map(find_file_error, key_batch)
            for key, error_type in zip(key_batch, error_types, strict=True):
                if error_type:
                    result.errors_by_key[key] = error_type
                elif is_chunk_key(key):
                    result.valid_chunk_count += 1
    return result


def iter_array_keys(
    location: Location,
    array_name: str,
    array_metadata: dict[str, Any],
    index_prefixes: Iterable[Index] = ((),),
) -> Iterator[str]:
    """Yield the keys of `array_name`: its metadata, and its expected and stored chunks.

    A chunk is expected if its index starts with one of `index_prefixes`. By default, all are.
    """
    yield f"{array_name}/{root.METADATA_KEY}"
    if root.is_saved_by_xarray(array_metadata):
        return
    chunk_grid_shape = _get_chunk_grid_shape(array_metadata)
    expected_indices = {
        prefix + suffix
        for prefix in index_prefixes
        if is_in_bounds(prefix, chunk_grid_shape)
        for suffix in itertools.product(*map(range, chunk_grid_shape[len(prefix) :]))
    }
    for chunk_index in sorted(expected_indices | list_chunk_indices(location, array_name)):
        yield format_chunk_key(array_name, chunk_index)


def _get_chunk_grid_shape(array_metadata: dict[str, Any]) -> Index:
    """Return the number of chunks along each dimension of an array."""
    chunk_shape = array_metadata["chunk_grid"]["configuration"]["chunk_shape"]
    return tuple(
        math.ceil(size / chunk_size)
        for size, chunk_size in zip(array_metadata["shape"], chunk_shape, strict=True)
    )


def read_or_default_on_shape_error(read: Callable[[], Any], default: Any) -> Any:
    """Return `read()`, or `default` if Zarr cannot decode a chunk because of its shape.

    That happens to an untagged chunk that was copied from an array with another chunk shape.
    """
    try:
        return read()
    except ValueError as error:
        # Zarr's message differs between versions, so the traceback identifies the error.
        frames = traceback.walk_tb(error.__traceback__)
        module_names = (frame.f_globals.get("__name__") for frame, _ in frames)
        if isinstance(error, InputError) or "zarr.core.codec_pipeline" not in module_names:
            raise
        return default


def verify_sweep(location: Location) -> VerificationResult:
    """Verify a sweep's metadata, its stored chunks, and the chunks that finished work requires."""
    try:
        metadata = root.RootMetadata.from_location(location)
    except DamagedStoreError:
        return VerificationResult(1, errors_by_key={root.METADATA_KEY: "damaged"})
    if metadata.arrays is None:
        raise InputError(
            f"{location}: the store is not initialized (it has no array metadata); run the "
            "sweep again to resume it."
        )
    if metadata.is_xarray_copy:
        raise InputError(
            f"{location}: this is a copy saved by xarray, which cannot be verified or reused; "
            "specify the store that `tevol run` wrote."
        )
    result = verify_files(
        location, metadata.store_id, metadata.arrays, _iter_sweep_keys(location, metadata)
    )
    backup_attrs = root.read_backup_attrs(location)
    if backup_attrs is None:
        result.errors_by_key[root.BACKUP_METADATA_KEY] = "damaged"
    elif root.compute_store_id(backup_attrs) != root.compute_store_id(metadata.attrs):
        if not result.valid_chunk_count:  # no chunk matches the root, so the backup is correct
            return VerificationResult(
                result.checked_file_count, errors_by_key={root.METADATA_KEY: "foreign"}
            )
        result.errors_by_key[root.BACKUP_METADATA_KEY] = "foreign"
    return result


def _iter_sweep_keys(location: Location, metadata: root.RootMetadata) -> Iterator[str]:
    """Yield the keys to verify. Sampled chunks are expected only for finished tiles and parts."""
    cell_dim_count = len(metadata.cell_dims)
    finished_tiles = list_chunk_indices(location, "done")
    part_marker_indices = (
        list_chunk_indices(location, _PART_MARKER_VARIABLE)
        if _PART_MARKER_VARIABLE in metadata.sampled_variables
        else set()
    )
    finished_parts = {
        chunk_index[: cell_dim_count + 1]
        for chunk_index in part_marker_indices
        if chunk_index[:cell_dim_count] not in finished_tiles
    }
    for array_name, array_metadata in (metadata.arrays or {}).items():
        if array_name not in metadata.sampled_variables:
            yield from iter_array_keys(location, array_name, array_metadata)
        elif _is_split_into_parts(array_metadata):
            yield from iter_array_keys(
                location, array_name, array_metadata, finished_tiles | finished_parts
            )
        else:
            yield from iter_array_keys(location, array_name, array_metadata, finished_tiles)


def _is_split_into_parts(array_metadata: dict[str, Any]) -> bool:
    """Return whether an array has one chunk per part, and not one per tile."""
    return bool({"sequence", "part"} & set(array_metadata["dimension_names"]))


def repair_sweep(location: Location, result: VerificationResult) -> None:
    """Delete the invalid chunks in `result` and their completion markers.

    The next run then repeats only that work. If metadata or an input variable is invalid, the root
    is reset to its uninitialized state, so that the next run rewrites them.
    """
    if root.METADATA_KEY in result.errors_by_key:
        location.write_key(
            root.METADATA_KEY, root.encode_group_metadata(root.read_backup_attrs(location) or {})
        )
        return
    metadata = root.RootMetadata.from_location(location)
    should_reinitialize = False
    metadata_by_array = metadata.arrays or {}
    cell_dim_count = len(metadata.cell_dims)
    for key in result.errors_by_key:
        array_name, _, chunk_name = key.rpartition("/")
        if not is_chunk_key(key):
            should_reinitialize = True
            continue
        chunk_index = parse_chunk_index(chunk_name)
        # An out-of-bounds chunk remains from a larger store, and only needs to be deleted.
        if is_in_bounds(chunk_index, _get_chunk_grid_shape(metadata_by_array[array_name])):
            if array_name in metadata.sampled_variables:
                _delete_completion_markers(
                    location,
                    metadata_by_array,
                    array_name,
                    chunk_index[:cell_dim_count],
                    chunk_index[cell_dim_count:],
                )
            else:
                should_reinitialize = True
        location.delete_key(key)
    if should_reinitialize:
        location.write_key(root.METADATA_KEY, root.encode_group_metadata(metadata.attrs))
    if location.local_directory is None:
        return
    for temporary_path in location.local_directory.rglob("*.partial"):
        with contextlib.suppress(FileNotFoundError):  # a concurrent run has renamed the file
            if time.time() - temporary_path.stat().st_mtime > _STALE_FILE_AGE_SECONDS:
                temporary_path.unlink()


def _delete_completion_markers(
    location: Location,
    metadata_by_array: dict[str, Any],
    array_name: str,
    tile_index: Index,
    trailing_index: Index,
) -> None:
    """Mark as unfinished the tile, and the part if any, of one chunk of `array_name`.

    The chunk's index is `tile_index + trailing_index`. `done` is deleted first. The summaries are
    deleted too, because a dataset opened with `partial=True` would still show them.
    """
    for summary_name in filter(metadata_by_array.__contains__, ("done", *SUMMARY_VARIABLES)):
        index_padding = (0,) * (len(metadata_by_array[summary_name]["shape"]) - len(tile_index))
        location.delete_key(format_chunk_key(summary_name, tile_index + index_padding))
    if _PART_MARKER_VARIABLE in metadata_by_array and _is_split_into_parts(
        metadata_by_array[array_name]
    ):
        # `trailing_index[0]` is the part index. The zeros index (block, moment, observable).
        location.delete_key(
            format_chunk_key(_PART_MARKER_VARIABLE, (*tile_index, trailing_index[0], 0, 0, 0))
        )
