"""Locate a region of a chunked array in its chunks, and assemble the region from them."""

import bisect
import functools
import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import dask.array as da
import dask.core
import numpy as np
import xarray as xr
from numpy.typing import DTypeLike, NDArray

type AxisIndices = range | NDArray[np.int64]  # a range must have a step of 1
type ArrayIndex = tuple[Any, ...]

_MAX_CACHED_BYTES = 2**24
_MAX_CACHED_CHUNKS = 32


class Overlap(NamedTuple):
    """The intersection of a region with one chunk, as `region[target] = chunk[source]`."""

    chunk_index: tuple[int, ...]
    source: ArrayIndex
    target: ArrayIndex


class ChunkGrid:
    """The chunk boundaries of an array, given its Dask `chunks`."""

    def __init__(self, chunks: Sequence[Sequence[int]]) -> None:
        self._boundaries = [list(itertools.accumulate(sizes, initial=0)) for sizes in chunks]

    def find_overlaps(self, region: Sequence[AxisIndices]) -> list[Overlap]:
        """Return the overlaps of `region`, which may have an index array on at most one axis."""
        axis_overlaps = map(_find_axis_overlaps, self._boundaries, region, strict=True)
        return [
            Overlap(*(zip(*overlaps, strict=True) if overlaps else ((), (), ())))
            for overlaps in itertools.product(*axis_overlaps)
        ]


def _find_axis_overlaps(boundaries: list[int], indices: AxisIndices) -> list[tuple[int, Any, Any]]:
    """Return (chunk number, index in the chunk, index in `indices`) for each chunk of one axis."""
    overlaps: list[tuple[int, Any, Any]] = []
    if isinstance(indices, range):
        first_number = bisect.bisect_right(boundaries, indices.start) - 1
        for number in range(first_number, bisect.bisect_left(boundaries, indices.stop)):
            offset = boundaries[number]
            start, stop = max(offset, indices.start), min(boundaries[number + 1], indices.stop)
            target = slice(start - indices.start, stop - indices.start)
            overlaps.append((number, slice(start - offset, stop - offset), target))
    else:
        chunk_numbers = np.searchsorted(boundaries, indices, "right") - 1
        for number in np.unique(chunk_numbers).tolist():
            is_in_chunk = chunk_numbers == number
            overlaps.append((number, indices[is_in_chunk] - boundaries[number], is_in_chunk))
    return overlaps


def assemble_region(
    shape: Sequence[int], dtype: DTypeLike, overlaps: Sequence[Overlap], chunks: Any
) -> NDArray[Any]:
    """Assemble a region of `shape` from an iterable of `chunks`, one for each of `overlaps`."""
    region = np.empty(shape, dtype)
    for overlap, chunk in zip(overlaps, chunks, strict=True):
        region[overlap.target] = np.asarray(chunk)[overlap.source]
    return region


class RegionReader:
    """A reader of regions of a variable, which computes any Dask chunks in the calling thread.

    It caches the latest chunks, because reading one costs more than a small fit, and neighboring
    cells are read consecutively.
    """

    def __init__(self, variable: xr.Variable[Any, Any]) -> None:
        self._sizes = dict(variable.sizes)
        self._array = variable.data
        self._grid = ChunkGrid(variable.chunks or [[size] for size in variable.shape])
        chunk_bytes = math.prod(map(max, variable.chunks or ())) * variable.dtype.itemsize
        chunk_count = min(max(_MAX_CACHED_BYTES // max(chunk_bytes, 1), 1), _MAX_CACHED_CHUNKS)
        self._load_chunk = functools.lru_cache(chunk_count)(
            functools.partial(_load_chunk, self._array)
        )

    def read_region(self, indexers: Mapping[Hashable, int | AxisIndices]) -> NDArray[Any]:
        """Return a copy of the values at `indexers`, ignoring dimensions that the variable lacks.

        A dimension with an integer indexer is dropped, and one with no indexer is read in full.
        """
        axis_indexers = [indexers.get(dim, range(size)) for dim, size in self._sizes.items()]
        region = [
            range(index, index + 1) if isinstance(index, int) else index for index in axis_indexers
        ]
        overlaps = self._grid.find_overlaps(region)
        chunks = (self._load_chunk(overlap.chunk_index) for overlap in overlaps)
        values = assemble_region(list(map(len, region)), self._array.dtype, overlaps, chunks)
        return values.reshape([len(index) for index in axis_indexers if not isinstance(index, int)])


def _load_chunk(array: Any, chunk_index: tuple[int, ...]) -> Any:
    """Compute one chunk of a Dask `array`. A NumPy array is its own only chunk."""
    if not isinstance(array, da.Array):
        return array
    key = (array.name, *chunk_index)
    return dask.core.get(array.dask.cull({key}).to_dict(), [key])[0]
