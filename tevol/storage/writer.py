"""Create and write a sweep's store, safely even if runs are killed or are concurrent.

A *tile* is a rectangular range of cells that are stored in the same chunks. A *split* cell
spans several chunks along `sequence`, and each of those chunks is a *part*.
"""

import json
import warnings
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray
from zarr.codecs import Crc32cCodec, ZstdCodec

from tevol.errors import ClusterError, InputError, SweepError
from tevol.storage import reader
from tevol.storage.integrity import (
    SENTINEL_KEY,
    TaggingStore,
    add_chunk_tag,
    find_chunk_error,
    is_chunk_key,
)
from tevol.storage.layout import Index, Layout, Tile, get_tile_shape, to_tile_index
from tevol.storage.location import Location
from tevol.storage.provenance import Provenance
from tevol.storage.root import (
    BACKUP_METADATA_KEY,
    METADATA_KEY,
    RootMetadata,
    encode_group_metadata,
)
from tevol.storage.schema import (
    ADDED_AFTER_FIRST_RELEASE,
    PART_SUMMARY_VARIABLES,
    SAMPLE_VARIABLES,
    SUMMARY_VARIABLES,
    Variable,
)

VariableValues = Mapping[str, Any]
_PART_BATCH_SIZE = 100


def initialize_store(
    location: Location, provenance: Provenance, layout: Layout, inputs: VariableValues
) -> None:
    """Create the store at `location`, or complete an interrupted initialization.

    `inputs` are the values of the coordinates and input variables. Raise `InputError` if an
    existing store does not match `provenance`, or is unfinished and has another sampler version.
    """
    if location.is_empty():
        attrs = provenance.to_attrs() | {"chunks": json.dumps(layout.chunk_sizes)}
        # If two runs start concurrently, one write succeeds and the other run is validated below.
        location.write_key(METADATA_KEY, encode_group_metadata(attrs), if_not_exists=True)
    root = RootMetadata.from_location(location)
    stored_provenance = Provenance.from_attrs(root.attrs)
    if difference := stored_provenance.describe_difference(provenance):
        raise InputError(
            f"{location}: the store contains a different sweep: {difference}. A store's grid "
            "never changes; run into a new store, with --reuse to copy the matching cells."
        )
    if root.arrays is None:
        # `contacts` has the dimensions (length, conformation, contact, end).
        layout = Layout(layout.sizes | {"contact": inputs["contacts"].shape[-2]}, root.chunk_sizes)
        array_specs = {
            variable_name: (variable, layout.get_shape(variable), layout.get_chunk_shape(variable))
            for variable_name, variable in layout.variables.items()
            if variable_name not in ADDED_AFTER_FIRST_RELEASE
            or stored_provenance.sampler_version > 1
        }
        files = build_group_files(root.attrs, array_specs, inputs)
        for key in filter(is_chunk_key, files):
            files[key] = add_chunk_tag(files[key], root.store_id, key)
        # The consolidated root is written last, so it marks the store as initialized.
        consolidated_root = files.pop(METADATA_KEY)
        files[BACKUP_METADATA_KEY] = encode_group_metadata(root.attrs)
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(location.write_key, files, files.values()))
        location.write_key(METADATA_KEY, consolidated_root)
    mismatch = stored_provenance.describe_sampler_mismatch(provenance.sampler_version)
    if mismatch and reader.compute_unfinished_mask(reader.open(location, partial=True)).any():
        stored_tevol_version = json.loads(root.attrs["versions"])["tevol"]
        raise InputError(
            f"{location}: cannot resume the sweep: {mismatch}. Run the sweep into a new "
            f"store, or finish this one with tevol {stored_tevol_version}. "
            "Its finished cells still open, with --partial (in Python, partial=True)."
        )


def build_group_files(
    attrs: dict[str, Any],
    array_specs: Mapping[str, tuple[Variable, Index, Index]],
    values_by_array: VariableValues,
) -> dict[str, bytes]:
    """Build a consolidated Zarr group in memory, and return the content of its files by key.

    `array_specs` maps each array's name to its variable, shape and chunk shape. Chunks are written
    only for the arrays in `values_by_array`, and are not tagged.
    """
    buffers: dict[str, Any] = {}
    memory_store = zarr.storage.MemoryStore(buffers)
    group = zarr.open_group(memory_store, mode="a", zarr_format=3, attributes=attrs)
    for array_name, array_spec in array_specs.items():
        array = create_array(group, array_name, *array_spec)
        if array_name in values_by_array:
            array[...] = values_by_array[array_name]
    # Consolidated metadata cannot become stale, because shapes never change. Zarr warns that it is
    # not yet in the v3 specification, but other readers ignore it.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Consolidated metadata")
        zarr.consolidate_metadata(memory_store)
    return {key: buffer.to_bytes() for key, buffer in buffers.items()}


def create_array(
    group: zarr.Group, array_name: str, variable: Variable, shape: Index, chunk_shape: Index
) -> Any:
    """Create or overwrite `array_name` in `group`, with tevol's codecs and chunk keys."""
    return group.create_array(
        array_name,
        shape=shape,
        chunks=chunk_shape,
        dtype=variable.dtype,
        fill_value=variable.fill_value,
        dimension_names=variable.dims,
        attributes=variable.attrs,
        compressors=[ZstdCodec(level=1), Crc32cCodec()],
        chunk_key_encoding={"name": "default", "separator": "."},
        config={"write_empty_chunks": True},
        overwrite=True,
    )


class SweepWriter:
    """This writer stores a worker's results in an initialized store.

    Every write covers complete chunks, so a repeated task is idempotent. Like the readers, the
    writer uses the root's consolidated metadata and not each array's own metadata file.
    """

    def __init__(self, location: Location, root: RootMetadata) -> None:
        self._location = location
        self._root = root
        store = TaggingStore(location, root.store_id)
        with location.translate_errors():
            group = zarr.open_group(store, mode="r+", zarr_format=3, use_consolidated=True)
        arrays: dict[str, Any] = {
            variable_name: group[variable_name] for variable_name in root.sampled_variables
        }
        # Chunks of only fill values are written too, so a missing chunk always means data loss.
        self._arrays = {
            variable_name: array.with_config({"write_empty_chunks": True})
            for variable_name, array in arrays.items()
        }

    def commit_tile(self, tile: Tile, results_by_cell: Mapping[Index, VariableValues]) -> None:
        """Write the results of all cells of `tile`, keyed by grid index, and then `done`."""
        self._validate_store_id()
        values_by_cell = {
            index: {**results, "done": True} for index, results in results_by_cell.items()
        }
        first_cell_values = next(iter(values_by_cell.values()))
        for variable_name in (*SAMPLE_VARIABLES, *SUMMARY_VARIABLES, "done"):
            if variable_name not in first_cell_values or variable_name not in self._arrays:
                continue
            array = self._arrays[variable_name]
            shape = get_tile_shape(tile) + array.shape[len(tile) :]
            tile_values = np.full(shape, array.fill_value, array.dtype)
            for index, cell_values in values_by_cell.items():
                region = to_tile_index(tile, index) + get_unpadded_slices(
                    cell_values[variable_name]
                )
                tile_values[region] = cell_values[variable_name]
            with self._location.translate_errors():
                array[tile] = tile_values

    def write_part(self, cell_index: Index, part_index: int, results: VariableValues) -> None:
        """Write part `part_index` of the split cell at `cell_index`.

        `results` has the unpadded values by variable name, without the prefix "parts/". The
        sequences are written first, and then the partial summaries, which mark the part as
        complete.
        """
        self._validate_store_id()
        for variable_name in filter(
            self._arrays.__contains__, (*SAMPLE_VARIABLES, *PART_SUMMARY_VARIABLES)
        ):
            array = self._arrays[variable_name]
            rows = results[variable_name.removeprefix("parts/")]
            if variable_name in PART_SUMMARY_VARIABLES:
                rows = rows[None]  # a partial summary is a single row along `part`
            start = part_index * array.chunks[len(cell_index)]
            row_shape = array.shape[len(cell_index) + 1 :]
            padded_rows = np.full((len(rows), *row_shape), array.fill_value, array.dtype)
            padded_rows[get_unpadded_slices(rows)] = rows
            with self._location.translate_errors():
                array[(*cell_index, slice(start, start + len(rows)))] = padded_rows

    def read_part_summaries(
        self, cell_index: Index
    ) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """Read and combine the partial summaries of a split cell.

        Return its total contact counts (N_seq, aa_i, aa_j), and the moments of its blocks in
        stream order (block, moment, observable). Raise `SweepError` if a part is missing.
        """
        arrays = reader.open_arrays(self._location, self._root)
        counts_array = arrays["parts/counts"]
        moments = arrays["parts/moments"][cell_index]
        block_mask = ~np.isnan(moments[..., 0, 0])  # (part, block); False for padding
        # The last three dimensions are (N_seq, aa_i, aa_j).
        total_counts = np.zeros(counts_array.shape[-3:], np.int64)
        # An unwritten part has the fill values: NaN moments, and counts of -1.
        is_complete = block_mask[:, 0].all()
        for start in range(0, len(moments), _PART_BATCH_SIZE):
            partial_counts = counts_array[(*cell_index, slice(start, start + _PART_BATCH_SIZE))]
            is_complete &= (partial_counts >= 0).all()
            total_counts += partial_counts.sum(axis=0)
        if not is_complete:
            raise SweepError(
                f"{self._location}: cannot combine the parts of a split cell, because at least one "
                f"of its {len(moments):,} parts is missing from 'parts/counts' or 'parts/moments'."
            )
        return total_counts, moments[block_mask]

    def _validate_store_id(self) -> None:
        """Raise `ClusterError` if the store was replaced, to avoid overwriting another sweep."""
        sentinel_chunk = self._location.read_key(SENTINEL_KEY)
        if find_chunk_error(sentinel_chunk, self._root.store_id, SENTINEL_KEY):
            raise ClusterError(
                f"{self._location}: cannot write results, because the store was deleted, replaced "
                f"or damaged during the run (the chunk {SENTINEL_KEY} failed verification)."
            )


def get_unpadded_slices(values: Any) -> tuple[slice, ...]:
    """Return the slices that `values` occupy in an array padded at the end of each dimension."""
    return tuple(slice(size) for size in np.shape(values))
