"""Match the cells of a new sweep to finished cells of existing stores, by their inputs' content.

Cells with equal inputs and an equal seed have the same *stream* of sequences.
A *tile* is a rectangular range of cells that are stored in the same chunks.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tevol.errors import DamagedStoreError, InputError
from tevol.model.cell import Cell
from tevol.sampling import SAMPLER_VERSION
from tevol.sampling.base import BLOCK_SIZE
from tevol.storage import reader
from tevol.storage.axes import AXES, get_cell_dims
from tevol.storage.layout import Index, Tile, iter_cell_indices
from tevol.storage.location import Location
from tevol.storage.provenance import Provenance
from tevol.storage.root import RootMetadata
from tevol.storage.schema import OPTIONAL_CELL_DIMS, SUMMARY_VARIABLES
from tevol.storage.sequence_reader import SequenceReader, open_sequence_array
from tevol.sweep.grid import (
    SELECTION_INPUT_NAMES,
    STREAM_INPUT_DIMS,
    ArraysByName,
    Grid,
    broadcast_to_grid,
    read_stored_inputs,
    to_canonical_bytes,
)

_DIAGNOSTIC_VARIABLES = [name for name in SUMMARY_VARIABLES if name != "counts"]


@dataclass(frozen=True)
class StoredCell:
    """This refers to a finished cell of an existing store, whose sequences can be reused."""

    sequence_reader: SequenceReader  # shared by the cells of one task
    index: Index  # in the grid of the existing store
    sequence_count: int
    diagnostics: dict[str, Any]

    def read_sequences(self, cell: Cell, span: range) -> NDArray[np.uint8] | None:
        """Read the stored sequences (sequence, site) of `span`, extended to a block boundary.

        The result is shorter if the stored cell ends earlier. It is None if the cell has no
        sequences in `span` or a chunk is damaged, and the caller then samples them.
        """
        stop = min(math.ceil(span.stop / BLOCK_SIZE) * BLOCK_SIZE, self.sequence_count)
        if span.start < stop:
            with contextlib.suppress(DamagedStoreError):
                stored_span = slice(span.start, stop)
                return self.sequence_reader.read_cell(self.index, stored_span, cell.graph.length)
        return None


class ReusableCells:
    """This maps each cell of `grid` to its preferred match among the stores at `locations`."""

    def __init__(self, locations: Sequence[Location], grid: Grid) -> None:
        requested_count = max(grid.labels["N_seq"])
        # The preferred store is last. One with exactly the requested sequence count is best,
        # because its diagnostics also apply, so that no sampler has to be tuned.
        self.stores = sorted(
            (_SourceStore(location, grid) for location in dict.fromkeys(locations)),
            key=lambda source: (source.sequence_count == requested_count, source.sequence_count),
        )
        self.reused_sequence_counts = np.zeros(grid.shape, np.int64)
        for source in self.stores:
            block_aligned_count = source.sequence_count - source.sequence_count % BLOCK_SIZE
            self.reused_sequence_counts[source.match_mask] = (
                requested_count if source.sequence_count >= requested_count else block_aligned_count
            )

    def find_in_tile(self, tile: Tile) -> dict[Index, StoredCell]:
        """Return the best stored match of each cell of `tile` that has one, by grid index."""
        return {
            index: stored_cell
            for source in self.stores  # a later, preferred store overwrites an earlier entry
            for index, stored_cell in source.iter_stored_cells(tile)
        }


class _SourceStore:
    """This matches the cells of `grid` to the finished cells of the store at `location`."""

    def __init__(self, location: Location, grid: Grid) -> None:
        dataset = reader.open(location, partial=True)
        provenance = Provenance.from_attrs(dataset.attrs)
        if mismatch := provenance.describe_sampler_mismatch(SAMPLER_VERSION):
            raise InputError(f"--reuse {location}: {mismatch}. Omit --reuse to sample every cell.")
        root = RootMetadata.from_location(location)
        if root.is_xarray_copy:
            raise InputError(
                f"--reuse {location}: the store is a copy saved by xarray, whose chunks cannot be "
                "verified; specify the store that `tevol run` wrote."
            )
        # The tasks receive the open array, because parsing the root is slower than reading a chunk.
        self._sequences = open_sequence_array(location, root.store_id)
        self.sequence_count = dataset.sizes["sequence"]
        summaries = dataset[[*_DIAGNOSTIC_VARIABLES, "done"]].compute(scheduler="threads")
        self._diagnostics = {
            variable_name: summaries[variable_name].to_numpy()
            for variable_name in _DIAGNOSTIC_VARIABLES
        }

        content_ids: dict[bytes, int] = {}
        stored_keys = _compute_stream_keys(read_stored_inputs(dataset), content_ids)
        finished_indices = np.flatnonzero(summaries["done"].to_numpy())
        unique_indices = finished_indices[~stored_keys[finished_indices].duplicated()]
        requested_keys = _compute_stream_keys(grid.get_inputs(), content_ids)
        match_indices = stored_keys[unique_indices].get_indexer(requested_keys)
        # Flat indices into the stored grid. No match gives -1, which selects the appended -1.
        self._source_indices = np.append(unique_indices, -1)[match_indices].reshape(grid.shape)
        self._shape = summaries["done"].shape
        self.match_mask = (self._source_indices >= 0) & (provenance.spec["seed"] == grid.spec.seed)

    def iter_stored_cells(self, tile: Tile) -> Iterator[tuple[Index, StoredCell]]:
        """Yield the index in the new grid, and the match, of each matched cell of `tile`."""
        sequence_reader = SequenceReader(self._sequences)
        for index in filter(self.match_mask.__getitem__, iter_cell_indices(tile)):
            flat_index = self._source_indices[index]
            source_index = tuple(map(int, np.unravel_index(flat_index, self._shape)))
            diagnostics = {
                variable_name: diagnostic_array[source_index]
                for variable_name, diagnostic_array in self._diagnostics.items()
            }
            stored_cell = StoredCell(
                sequence_reader, source_index, self.sequence_count, diagnostics
            )
            yield index, stored_cell


def _compute_stream_keys(inputs: ArraysByName, content_ids: dict[bytes, int]) -> pd.MultiIndex:
    """Return a key for each cell in row-major order, with one integer id per stream input.

    `content_ids` maps the bytes of an input to its id, and is extended in place. Keys are
    comparable between grids that use the same `content_ids`.
    """
    sizes = {dim: len(inputs[dim]) for dim in get_cell_dims(inputs)}
    # An optional axis that a sweep omits is equivalent to its default value.
    defaults = {
        AXES[dim].content_variable or dim: np.array(AXES[dim].default_values, object)
        for dim in OPTIONAL_CELL_DIMS
    }
    inputs = defaults | dict(inputs)
    id_columns = {}
    for input_name, dims in STREAM_INPUT_DIMS.items():
        input_ids = np.empty(inputs[input_name].shape[: len(dims)], int)
        for index in np.ndindex(input_ids.shape):
            content = inputs[input_name][index]
            # Remove the padding, which depends on the other conformations of the grid.
            if input_name == "contacts":
                content = content[content >= 0]
            elif input_name == "xyz":
                content = content[~np.isnan(content)]
            input_ids[index] = content_ids.setdefault(to_canonical_bytes(content), len(content_ids))
        id_columns[input_name] = broadcast_to_grid(input_ids, dims, sizes).ravel()
    has_selection = broadcast_to_grid(inputs["selection"] > 0, ("selection",), sizes).ravel()
    id_columns |= {
        input_name: np.where(has_selection, id_columns[input_name], -1)
        for input_name in SELECTION_INPUT_NAMES
    }
    return pd.MultiIndex.from_arrays(list(id_columns.values()))
