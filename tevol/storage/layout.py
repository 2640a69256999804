"""Describe how the arrays of a sweep are divided into chunks.

A *tile* is a rectangular range of cells that are stored in the same chunks. A *split* cell has
more sequences than one chunk holds. It is the only cell of its tile, and each of its chunks along
`sequence` is a *part*.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from tevol.storage.axes import get_cell_dims
from tevol.storage.schema import Variable, build_schema

Index = tuple[int, ...]
Tile = tuple[slice, ...]  # one slice per cell dimension


@dataclass(frozen=True)
class Layout:
    """A layout holds the dimension sizes and chunk sizes of one store."""

    sizes: dict[str, int]
    chunk_sizes: dict[str, int]  # a dimension that is absent here has a single chunk

    @property
    def variables(self) -> dict[str, Variable]:
        """The declarations of the store's arrays, by name."""
        return build_schema(get_cell_dims(self.sizes), is_split=self.part_count > 1)

    def get_shape(self, variable: Variable) -> tuple[int, ...]:
        """Return the shape of the array that stores `variable`."""
        return tuple(self.sizes[dim] for dim in variable.dims)

    def get_chunk_shape(self, variable: Variable) -> tuple[int, ...]:
        # Strings and coordinates are always read in full, so they have a single chunk.
        """Return the shape of one chunk of the array that stores `variable`."""
        if variable.dtype is str or len(variable.dims) == 1:
            return self.get_shape(variable)
        return tuple(self.chunk_sizes.get(dim, self.sizes[dim]) for dim in variable.dims)

    def count_chunks(self, variable: Variable) -> int:
        """Return the total number of chunks in the array of `variable`."""
        size_pairs = zip(self.get_shape(variable), self.get_chunk_shape(variable), strict=True)
        return math.prod(math.ceil(size / chunk_size) for size, chunk_size in size_pairs)

    @property
    def part_count(self) -> int:
        """The number of chunks along `sequence`, which exceeds 1 if the cells are split."""
        return math.ceil(self.sizes["sequence"] / self.chunk_sizes["sequence"])

    def get_part_range(self, part_index: int) -> range:
        """Return the indices along `sequence` that the part `part_index` covers."""
        part_size = self.chunk_sizes["sequence"]
        return range(self.sizes["sequence"])[part_index * part_size : (part_index + 1) * part_size]

    def iter_tiles(self) -> Iterator[Tile]:
        """Iterate over the tiles of the grid in row-major order."""
        slices_by_dim = []
        for dim in get_cell_dims(self.sizes):
            size, step = self.sizes[dim], self.chunk_sizes[dim]
            slices_by_dim.append(
                [slice(start, min(start + step, size)) for start in range(0, size, step)]
            )
        return itertools.product(*slices_by_dim)


def is_in_bounds(index: Index, shape: Index) -> bool:
    """Return whether `index` is within `shape`, along the leading dimensions that both have."""
    return all(i < size for i, size in zip(index, shape, strict=False))


def iter_cell_indices(tile: Tile) -> Iterator[Index]:
    """Iterate over the grid indices of the cells of `tile`, in row-major order."""
    return itertools.product(*(range(dim_slice.start, dim_slice.stop) for dim_slice in tile))


def get_tile_shape(tile: Tile) -> Index:
    """Return the number of cells in `tile` along each cell dimension."""
    return tuple(dim_slice.stop - dim_slice.start for dim_slice in tile)


def to_tile_index(tile: Tile, grid_index: Index) -> Index:
    """Convert a cell's `grid_index` to its index within `tile`."""
    return tuple(i - dim_slice.start for i, dim_slice in zip(grid_index, tile, strict=True))
