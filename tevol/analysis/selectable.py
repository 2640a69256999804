"""A Dask array that applies a selection to the inputs of its computation, and not to its chunks.

Dask computes whole chunks. With this array a chunk can hold hundreds of cells, which keeps the task
graph small, and selecting one cell still computes only that cell. Any operation other than
indexing, transposing and copying returns an ordinary Dask array.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
import numpy as np
from dask.base import is_dask_collection
from numpy.typing import NDArray

type Selection = Mapping[Hashable, NDArray[np.int64]]  # the indices along each dimension


@dataclass(frozen=True)
class Origin:
    """This describes an array as a selection from the complete result of a computation."""

    # This builds the graph of a selection, as an array with the dimensions of `selection`.
    build_array: Callable[[Selection], da.Array]
    selection: Selection
    dims: tuple[Hashable, ...]  # of the array; the other dimensions were indexed with an integer
    core_dims: tuple[str, ...]  # a selection along these saves no work


class SelectableArray(da.Array):
    """A Dask array whose graph is rebuilt for a selection that splits its chunks."""

    _origin: Origin
    _origin_name: str

    @classmethod
    def from_array(cls, array: da.Array, origin: Origin) -> SelectableArray:
        """Wrap `array`, which must hold the values that `origin` describes."""
        result: SelectableArray = _convert_array(array, cls)
        result._origin, result._origin_name = origin, array.name
        return result

    @property
    def has_origin(self) -> bool:
        """Whether the origin is still valid. An in-place operation renames the array."""
        return bool(self.name == self._origin_name)

    def __getitem__(self, index: Any) -> Any:
        indexers = index if isinstance(index, tuple) else (index,)
        if self.has_origin and _is_outer_index(indexers, self.ndim):
            return self.select_outer(indexers)
        return _convert_array(self, da.Array)[index]

    def select_outer(self, indexers: Sequence[Any]) -> SelectableArray:
        """Index the leading axes independently, each by an integer, a slice or an index array."""
        selection = dict(self._origin.selection)
        indices_by_dim = {}
        has_whole_chunks = True
        for dim, chunk_sizes, indexer in zip(
            self._origin.dims, self.chunks, indexers, strict=False
        ):
            indices = indices_by_dim[dim] = np.arange(sum(chunk_sizes))[indexer]
            selection[dim] = selection[dim][indices.ravel()]
            if dim not in self._origin.core_dims:
                has_whole_chunks &= _covers_whole_chunks(indices, chunk_sizes)
        dims = [dim for dim in self._origin.dims if np.ndim(indices_by_dim.get(dim, [])) > 0]
        origin = replace(self._origin, selection=selection, dims=tuple(dims))
        # Whole chunks are sliced as usual, so that they share their tasks with this array.
        if has_whole_chunks and all(map(len, selection.values())):
            array = select_outer(_convert_array(self, da.Array), list(indices_by_dim.values()))
            return self.from_array(array, origin)
        array = origin.build_array(selection)
        array = array[tuple(slice(None) if dim in dims else 0 for dim in selection)]
        array_dims = [dim for dim in selection if dim in dims]
        if array_dims != dims:
            array = array.transpose([array_dims.index(dim) for dim in dims])
        return self.from_array(array, origin)

    def transpose(self, *axes: Any) -> Any:
        result = _convert_array(self, da.Array).transpose(*axes)
        if not self.has_origin:
            return result
        # NumPy parses `axes`: the size of each axis of this empty array is its original number.
        axis_order = np.empty(range(self.ndim)).transpose(*axes).shape
        dims = tuple(self._origin.dims[axis] for axis in axis_order)
        return self.from_array(result, replace(self._origin, dims=dims))

    def copy(self) -> Any:
        return self[()]


def _convert_array(array: da.Array, array_type: Any) -> Any:
    """Return an instance of `array_type` with the graph of `array`."""
    return array_type(array.dask, array.name, array.chunks, array.dtype)


def _is_outer_index(indexers: tuple[Any, ...], dim_count: int) -> bool:
    """Test whether `indexers` are integers and slices, with at most one list of indices."""
    lists = [item for item in indexers if not isinstance(item, int | np.integer | slice)]
    return (
        len(indexers) <= dim_count
        and len(lists) <= 1
        and all(not is_dask_collection(item) and np.ndim(item) == 1 for item in lists)
    )


def _covers_whole_chunks(indices: Any, chunk_sizes: tuple[int, ...]) -> bool:
    """Test whether `indices` include every element of each chunk that they intersect."""
    chunk_numbers = np.searchsorted(np.cumsum(chunk_sizes), np.unique(indices), "right")
    return len(chunk_numbers) == sum(chunk_sizes[number] for number in set(chunk_numbers))


def select_outer(array: Any, axis_indices: Sequence[Any]) -> Any:
    """Index the leading axes of a NumPy or Dask `array` independently.

    Each of `axis_indices` is a nonnegative integer, which drops its axis, or an array of them.
    """
    if isinstance(array, SelectableArray) and array.has_origin:
        return array.select_outer(axis_indices)
    # Consecutive indices become slices, which Dask applies in one layer.
    basic_index: list[int | slice] = []
    for axis, indices in enumerate(axis_indices):
        if not np.ndim(indices):
            basic_index.append(int(indices))
        elif len(indices) and (np.diff(indices) == 1).all():
            basic_index.append(slice(int(indices[0]), int(indices[-1]) + 1))
        else:
            array = array[(*[slice(None)] * axis, indices)]
            basic_index.append(slice(None))
    return array[tuple(basic_index)] if basic_index else array
