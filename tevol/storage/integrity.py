"""Tag chunks when they are written, and verify them when they are read.

A *chunk tag* binds a chunk to its store and its key. It is a digest of the store id and the key,
in a skippable zstd frame (RFC 8878, section 3.1.2) between the compressed data and the CRC-32C
checksum. Any Zarr reader can therefore decode a tagged chunk, and it is stored in a single write.
Stores of format 1 have no id and no tags; their `store_id` is None.
"""

import hashlib
import re
import struct
from typing import Any

import google_crc32c
from zarr.core.buffer import Buffer, BufferPrototype, cpu
from zarr.storage import WrapperStore

from tevol.errors import DamagedStoreError
from tevol.storage.layout import Index
from tevol.storage.location import Location

# Every sweep and corpus has this small chunk, so its tag identifies the store at a location.
SENTINEL_KEY = "axis/c.0"

_DIGEST_BYTES = 16
_CHECKSUM_BYTES = 4
# The header holds zstd's magic number for a skippable frame, and the size of the frame's content.
_SKIPPABLE_FRAME_HEADER = struct.pack("<II", 0x184D2A50, _DIGEST_BYTES)
_CHUNK_TAG_BYTES = len(_SKIPPABLE_FRAME_HEADER) + _DIGEST_BYTES
_CHUNK_KEY_PATTERN = re.compile(r"(.*/)?c(\.\d+)+")
_CHUNK_ERROR_DESCRIPTIONS = {
    "foreign": "from another store, chunk key or program (chunk tag mismatch)"
}


def _compute_chunk_tag(store_id: str, key: str) -> bytes:
    """Return a skippable zstd frame that contains a digest of `store_id` and the chunk `key`."""
    digest = hashlib.sha256(f"{store_id}\n{key}".encode()).digest()[:_DIGEST_BYTES]
    return _SKIPPABLE_FRAME_HEADER + digest


def add_chunk_tag(chunk: bytes, store_id: str | None, key: str) -> bytes:
    """Insert the tag into `chunk`, the output of Zarr's codecs, and update its checksum."""
    if store_id is None:
        return chunk
    payload, checksum = memoryview(chunk)[:-_CHECKSUM_BYTES], chunk[-_CHECKSUM_BYTES:]
    tag = _compute_chunk_tag(store_id, key)
    extended_checksum = google_crc32c.extend(int.from_bytes(checksum, "little"), tag)
    return b"".join([payload, tag, extended_checksum.to_bytes(_CHECKSUM_BYTES, "little")])


def find_chunk_error(chunk: bytes | None, store_id: str | None, key: str) -> str | None:
    """Return "missing", "damaged" or "foreign" for an invalid `chunk`, and None for a valid one.

    A foreign chunk has a correct checksum, but was not tagged for this `store_id` and `key`.
    """
    if chunk is None:
        return "missing"
    payload, checksum = chunk[:-_CHECKSUM_BYTES], chunk[-_CHECKSUM_BYTES:]
    if not payload or google_crc32c.value(payload) != int.from_bytes(checksum, "little"):
        return "damaged"
    stored_tag = payload[-_CHUNK_TAG_BYTES:]
    if store_id is None:
        return "foreign" if stored_tag.startswith(_SKIPPABLE_FRAME_HEADER) else None
    return None if stored_tag == _compute_chunk_tag(store_id, key) else "foreign"


def format_chunk_key(variable_name: str, chunk_index: Index) -> str:
    """Return the store key of a chunk, such as "energy/c.0.2"."""
    return f"{variable_name}/c." + ".".join(map(str, chunk_index))


def parse_chunk_index(chunk_name: str) -> Index:
    """Return the chunk index in `chunk_name`, such as (0, 2) for "c.0.2"."""
    return tuple(map(int, chunk_name.split(".")[1:]))


def is_chunk_key(key: str) -> bool:
    """Return whether `key` is a chunk key as tevol writes it: with dots, where xarray uses "/"."""
    return _CHUNK_KEY_PATTERN.fullmatch(key) is not None


def list_chunk_indices(location: Location, variable_name: str) -> set[Index]:
    """Return the indices of the stored chunks of `variable_name`, from one directory listing."""
    return {
        parse_chunk_index(chunk_name)
        for chunk_name in location.list_directory(variable_name)
        if is_chunk_key(chunk_name)
    }


class TaggingStore(WrapperStore[Any]):
    """This Zarr store tags the chunks that it writes. Every write must cover complete chunks."""

    _supports_sync_io = False  # otherwise Zarr may bypass `get` and `set`

    def __init__(self, location: Location, store_id: str | None) -> None:
        super().__init__(location.open_store())
        self._store_id = store_id

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: Any = None
    ) -> Buffer | None:
        # Report chunks as absent, so that Zarr merges no old data, even padding, into a new chunk.
        return None if is_chunk_key(key) else await super().get(key, prototype, byte_range)

    async def set(self, key: str, value: Buffer) -> None:
        """Write `value` to `key`, and add the chunk tag if `key` is a chunk key."""
        if is_chunk_key(key):
            value = cpu.Buffer.from_bytes(add_chunk_tag(value.to_bytes(), self._store_id, key))
        await super().set(key, value)


class VerifyingStore(WrapperStore[Any]):
    """This read-only Zarr store raises `DamagedStoreError` for a missing, damaged or foreign chunk.

    A chunk of one of `sampled_variables` may be absent until its tile (the range of cells in that
    chunk) is marked `done`. The first `cell_dim_count` components of the chunk's index identify
    the tile.
    """

    _supports_sync_io = False  # otherwise Zarr may bypass `get`

    def __init__(
        self,
        location: Location,
        store_id: str | None,
        sampled_variables: tuple[str, ...] = (),
        cell_dim_count: int = 0,
    ) -> None:
        super().__init__(location.open_store(read_only=True))
        self._location = location
        self._store_id = store_id
        self._sampled_variables = sampled_variables
        self._cell_dim_count = cell_dim_count

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the wrapped store, which may hold credentials, for use in Dask tasks."""
        return VerifyingStore, (
            self._location,
            self._store_id,
            self._sampled_variables,
            self._cell_dim_count,
        )

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: Any = None
    ) -> Buffer | None:
        """Read `key`, and raise `DamagedStoreError` for a missing, damaged or foreign chunk.

        Return None for an unwritten chunk of an unfinished tile. Metadata, and reads with a
        `byte_range`, are not verified.
        """
        with self._location.translate_errors():
            value = await super().get(key, prototype, byte_range)
            if not is_chunk_key(key) or byte_range is not None:
                return value
            variable_name, _, chunk_name = key.rpartition("/")
            if value is None and variable_name in self._sampled_variables:
                tile_index = parse_chunk_index(chunk_name)[: self._cell_dim_count]
                done_key = format_chunk_key("done", tile_index)
                if variable_name == "done" or not await self.exists(done_key):
                    # The chunk is not yet written. This read raises if the store was deleted.
                    await self.get(SENTINEL_KEY, prototype)
                    return None
                # A concurrent run may have written the chunk and `done` since the first read.
                value = await super().get(key, prototype)
        chunk = None if value is None else value.to_bytes()
        if error_type := find_chunk_error(chunk, self._store_id, key):
            # If a task raises this error, its text is written to the store as a failure cause.
            raise DamagedStoreError(
                f"{self._location}: the chunk {key} is "
                f"{_CHUNK_ERROR_DESCRIPTIONS.get(error_type, error_type)}. If the store "
                "has been replaced since you opened it, open it again. Otherwise `tevol verify "
                "--repair` marks the invalid chunks as unfinished; then rerun `tevol run` or "
                "`tevol survey` to recompute them."
            )
        return value
