"""Read and validate the root metadata (zarr.json) that identifies a store as a tevol sweep."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from tevol.errors import DamagedStoreError, InputError
from tevol.storage.location import Location
from tevol.storage.retry import ROOT_KEY
from tevol.storage.schema import FORMAT_VERSION

METADATA_KEY = ROOT_KEY
# This group has a copy of the root attributes, from which a damaged root is restored.
BACKUP_METADATA_KEY = "provenance/zarr.json"
CORPUS_FORMAT_ATTRIBUTE = "tevol_corpus_format"  # identifies a corpus of structures
# These attributes determine every chunk, so two runs of one sweep write identical chunks.
_STORE_ID_FIELDS = ("tevol_format_version", "sampler_version", "spec", "fingerprints", "chunks")


@dataclass(frozen=True)
class RootMetadata:
    """This holds a sweep's root attributes and the consolidated metadata of its arrays."""

    attrs: dict[str, Any]
    arrays: dict[str, Any] | None  # Zarr metadata by array name; None until initialization ends

    @classmethod
    def from_location(cls, location: Location) -> Self:
        """Read the root at `location`, and raise `InputError` unless it is a supported sweep."""
        if location.is_empty():
            raise InputError(
                f"{location}: there is no such store (the path is missing or empty); create a "
                "store with `tevol run`."
            )
        root_bytes = location.read_key(METADATA_KEY)
        try:
            root_document = json.loads(root_bytes or b"")
            format_version = root_document["attributes"]["tevol_format_version"]
        except ValueError, LookupError, TypeError, RecursionError:
            if CORPUS_FORMAT_ATTRIBUTE.encode() in (root_bytes or b""):
                raise InputError(
                    f"{location}: this is a corpus of structures, not a sweep. Read it with "
                    "`tevol derive` or tevol.open_corpus."
                ) from None
            if read_backup_attrs(location) is not None:
                raise DamagedStoreError(
                    f"{location}: {METADATA_KEY} is damaged. Run `tevol verify --repair`, and then "
                    "run the sweep again to restore the store."
                ) from None
            raise InputError(
                f"{location}: the path is not a tevol store: expected a {METADATA_KEY} file with "
                "the attribute 'tevol_format_version'. No file was modified. Specify an existing "
                "store, or a new directory to create one."
            ) from None
        if format_version not in range(1, FORMAT_VERSION + 1):
            raise InputError(
                f"{location}: the store has format {format_version!r}, but the installed tevol "
                f"supports format versions 1 to {FORMAT_VERSION}; upgrade tevol."
            )
        nodes = (root_document.get("consolidated_metadata") or {}).get("metadata")
        arrays = nodes and {node_name: node for node_name, node in nodes.items() if "shape" in node}
        return cls(root_document["attributes"], arrays)

    @property
    def chunk_sizes(self) -> dict[str, int]:
        """The chunk size of each chunked dimension."""
        return dict(json.loads(self.attrs["chunks"]))

    @cached_property
    def store_id(self) -> str | None:
        """The id in the store's chunk tags, or None for format 1, which has no tags."""
        return None if self.attrs["tevol_format_version"] == 1 else compute_store_id(self.attrs)

    @property
    def cell_dims(self) -> list[str]:
        """The names of the cell dimensions, which are the dimensions of the array `done`."""
        return list((self.arrays or {}).get("done", {}).get("dimension_names", []))

    @property
    def is_xarray_copy(self) -> bool:
        """Whether the store was written by `Dataset.to_zarr`, and so has no chunk tags."""
        return all(map(is_saved_by_xarray, (self.arrays or {}).values()))

    @cached_property
    def sampled_variables(self) -> tuple[str, ...]:
        """The names of the arrays that workers write, which start with the cell dimensions."""
        cell_dims = self.cell_dims
        dims_by_array = {
            array_name: array_metadata.get("dimension_names", [])
            for array_name, array_metadata in (self.arrays or {}).items()
        }
        return tuple(
            array_name
            for array_name, dims in dims_by_array.items()
            if dims[: len(cell_dims)] == cell_dims
        )


def is_saved_by_xarray(array_metadata: dict[str, Any]) -> bool:
    """Return whether an array's chunk keys have a separator other than tevol's, which is "."."""
    separator = array_metadata["chunk_key_encoding"].get("configuration", {}).get("separator")
    return bool(separator != ".")


def compute_store_id(attrs: dict[str, Any]) -> str:
    """Compute a sweep's store id, as a digest of the root `attrs` that determine its chunks."""
    return hashlib.sha256(
        json.dumps([attrs.get(key) for key in _STORE_ID_FIELDS]).encode()
    ).hexdigest()


def read_group_attrs(location: Location, key: str = METADATA_KEY) -> dict[str, Any]:
    """Read the attributes in the group metadata at `key`, or {} if it is missing or damaged."""
    try:
        return dict(json.loads(location.read_key(key) or b"")["attributes"])
    except json.JSONDecodeError, UnicodeError, LookupError, TypeError:
        return {}


def read_backup_attrs(location: Location) -> dict[str, Any] | None:
    """Read the backup of the root attributes, or return None if it is missing or damaged."""
    attrs = read_group_attrs(location, BACKUP_METADATA_KEY)
    return attrs if "tevol_format_version" in attrs else None


def encode_group_metadata(attrs: dict[str, Any]) -> bytes:
    """Encode the zarr.json of a group that has `attrs` and no consolidated metadata."""
    return json.dumps({"zarr_format": 3, "node_type": "group", "attributes": attrs}).encode()
