"""Read the sequences of a sweep's finished cells, without xarray or Dask.

A *tile* is a rectangular range of cells that are stored in the same chunks.
"""

from typing import Any

import numpy as np
import zarr
from numpy.typing import NDArray

from tevol.storage.integrity import VerifyingStore
from tevol.storage.layout import Index, to_tile_index
from tevol.storage.location import Location


def open_sequence_array(location: Location, store_id: str | None) -> Any:
    """Open `sequences` as a picklable Zarr array whose chunks are verified against `store_id`.

    A missing chunk raises `DamagedStoreError`, even if its tile is no longer marked `done`.
    """
    store = VerifyingStore(location, store_id)
    return zarr.open_group(store, mode="r", zarr_format=3, use_consolidated=True)["sequences"]


class SequenceReader:
    """This reads cells from the Zarr array `sequences`, and caches the last tile that it read."""

    def __init__(self, sequences: zarr.Array[Any]) -> None:
        self._sequences = sequences
        self._cached_region: tuple[slice, ...] = ()
        self._cached_values = np.empty(0, np.uint8)

    def read_cell(self, index: Index, span: slice, chain_length: int) -> NDArray[np.uint8]:
        """Return the sequences (sequence, site) in `span` of the cell at `index`, unpadded."""
        tile = tuple(
            slice(i - i % chunk_size, i - i % chunk_size + chunk_size)
            for i, chunk_size in zip(index, self._sequences.chunks, strict=False)
        )
        if (region := (*tile, span)) != self._cached_region:
            self._cached_values = np.asarray(self._sequences[region])
            self._cached_region = region
        cell_values: NDArray[np.uint8] = self._cached_values[to_tile_index(tile, index)]
        return np.array(cell_values[:, :chain_length], order="C")  # a view would retain the tile
