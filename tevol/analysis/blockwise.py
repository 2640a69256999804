"""Apply a function to blocks of cells, with a task graph that is proportional to the work.

A *block* is a rectangular range of cells that one task computes in about a second. A chunk of the
result consists of one or more blocks.
"""

import functools
import itertools
import math
import uuid
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import xarray as xr
from dask.array.core import normalize_chunks
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, List, Task, TaskRef
from numpy.typing import DTypeLike, NDArray

from tevol.alphabet import Floats
from tevol.analysis.regions import ChunkGrid, Overlap, assemble_region
from tevol.analysis.selectable import Origin, SelectableArray, Selection, select_outer
from tevol.progress import TrackedTask
from tevol.storage.schema import PAIR_DIMS

TASK_SECONDS = 1.0
# A short computation has shorter tasks, so that it can still use many cores.
_MIN_TASK_COUNT = 32
_MIN_TASK_SECONDS = 0.1
_UNSPLIT_DIM = "N_seq"  # a cell's values of N_seq share work, so they are in one block
_MAX_CACHED_SELECTIONS = 16

type BlockFunction = Callable[..., Mapping[str, Any]]
type ChunkSizes = Mapping[Hashable, int | tuple[int, ...]]
type _Block = tuple[range, ...]


class Output(NamedTuple):
    """The dtype of a variable that a block function returns, and its trailing dimensions."""

    dtype: DTypeLike = float
    core_dims: tuple[str, ...] = ()


def map_blocks(
    function: BlockFunction,
    inputs: Mapping[str, xr.DataArray],
    outputs: Mapping[str, Output],
    *,
    name: str,
    core_dims: Sequence[str] = PAIR_DIMS,
    chunks: ChunkSizes,
    seconds: xr.DataArray | float = 0.0,
) -> xr.Dataset:
    """Apply `function` to blocks of `inputs`, lazily if any of them is lazy.

    Parameters
    ----------
    function
        It gets one block of each input as a keyword argument, and returns the `outputs` by name.
        Each argument is a read-only array with the block's shape, followed by the input's
        `core_dims`. The result at one index must not depend on the other indices of the block.
    name
        The name of the Dask tasks.
    core_dims
        The dimensions that are never split. The result has the other dimensions of `inputs`, in
        the order of their first occurrence.
    chunks
        The chunk sizes of the result. A dimension that is absent here has one chunk.
    seconds
        The approximate CPU time for each index, which determines the blocks.
    """
    arrays = xr.align(*inputs.values(), join="exact", copy=False)
    sizes = {dim: size for array in arrays for dim, size in array.sizes.items()}
    loop_sizes = {dim: size for dim, size in sizes.items() if dim not in core_dims}
    dim_order = *loop_sizes, *core_dims
    computation = _Computation(
        name,
        _BlockCall(function, outputs),
        {
            input_name: array.variable.transpose(*dim_order, missing_dims="ignore")
            for input_name, array in zip(inputs, arrays, strict=True)
        },
        xr.DataArray(seconds).variable.set_dims(loop_sizes),  # type: ignore[no-untyped-call]
        {dim: normalize_chunks((chunks.get(dim, -1),), (size,))[0] for dim, size in sizes.items()},
    )
    is_lazy = any(array.chunks is not None for array in arrays)
    results = computation.build_arrays() if is_lazy else computation.compute_arrays()
    result = xr.Dataset(
        {
            output_name: ((*loop_sizes, *output.core_dims), results[output_name])
            for output_name, output in outputs.items()
        }
    )
    for array in arrays:
        unused_names = [
            coord_name
            for coord_name, coord in array.coords.items()
            if coord_name in result.variables or not set(coord.dims) <= set(result.dims)
        ]
        result = result.assign_coords(array.drop_vars(unused_names).coords)
    return result


def rechunk_cells(array: xr.DataArray, chunks: ChunkSizes) -> xr.DataArray:
    """Give a lazy `array` the `chunks` of a result; a selected cell still reads only its own."""
    if array.chunks is None:
        return array
    core_dims = tuple(dim for dim in PAIR_DIMS if dim in array.dims)
    outputs = {"values": Output(array.dtype, core_dims)}
    result = map_blocks(dict, {"values": array}, outputs, name="merge", chunks=chunks)
    return array.copy(deep=False, data=result["values"].transpose(*array.dims).data)


@dataclass(frozen=True)
class _BlockCall:
    """A block function and its outputs. It is sent to each worker once, and not with each task."""

    function: BlockFunction
    outputs: Mapping[str, Output]

    def compute_block(self, shapes: Mapping[str, Any], *arrays: Any) -> dict[str, NDArray[Any]]:
        """Call the function on `arrays`. `shapes` has their names, with two shapes for each.

        The first shape inserts the array's missing dimensions, and the second broadcasts them.
        """
        arguments = {
            input_name: np.broadcast_to(np.reshape(array, expanded_shape), shape)
            for (input_name, (expanded_shape, shape)), array in zip(
                shapes.items(), arrays, strict=True
            )
        }
        results = self.function(**arguments)
        return {name: np.asarray(results[name]) for name in self.outputs}


class _Computation:
    """A block function with its inputs, which builds the task graph of any selection.

    `seconds` has the *loop dimensions*, along which blocks are split. `chunks` has all dimensions.
    """

    def __init__(
        self,
        name: str,
        call: _BlockCall,
        inputs: Mapping[str, xr.Variable[Any, Any]],
        seconds: xr.Variable[Any, Any],
        chunks: Mapping[Hashable, tuple[int, ...]],
    ) -> None:
        self._name = name
        self._call = call
        self._call_key = f"{name}_function-{uuid.uuid4().hex}"
        self._inputs = inputs
        self._loop_dims = seconds.dims
        self._seconds = seconds.to_numpy()
        self._chunks = chunks
        # The variables of a dataset are selected one after another, and share one graph.
        self._build_graph = functools.lru_cache(_MAX_CACHED_SELECTIONS)(self._build_graph_uncached)

    def compute_arrays(self) -> dict[str, NDArray[Any]]:
        """Compute every output from inputs that are in memory."""
        results = {
            output_name: np.empty(self._seconds.shape + self._get_core_shape(output), output.dtype)
            for output_name, output in self._call.outputs.items()
        }
        inputs = {
            name: _Input(variable, self._loop_dims) for name, variable in self._inputs.items()
        }
        for chunk in _iter_chunks([self._chunks[dim] for dim in self._loop_dims]):
            for block in _split_block(chunk, self._seconds, self._loop_dims, TASK_SECONDS):
                block_results = self._call.compute_block(*_get_block_arguments(inputs, block))
                for output_name, values in block_results.items():
                    results[output_name][_to_slices(block)] = values
        return results

    def build_arrays(self) -> dict[str, SelectableArray]:
        """Build the lazy array of every output."""
        arrays = {}
        for output_name, output in self._call.outputs.items():
            dims = *self._loop_dims, *output.core_dims
            selection = {dim: np.arange(sum(self._chunks[dim])) for dim in dims}
            build_array = functools.partial(self._build_array, output_name)
            origin = Origin(build_array, selection, dims, output.core_dims)
            arrays[output_name] = SelectableArray.from_array(build_array(selection), origin)
        return arrays

    def _get_core_shape(self, output: Output) -> tuple[int, ...]:
        return tuple(sum(self._chunks[dim]) for dim in output.core_dims)

    def _build_array(self, output_name: str, selection: Selection) -> da.Array:
        """Build the lazy array of one output, for a `selection` along all of its dimensions."""
        loop_indices = tuple(tuple(selection[dim].tolist()) for dim in self._loop_dims)
        array = self._build_graph(loop_indices)[output_name]
        core_indices = [selection[dim] for dim in self._call.outputs[output_name].core_dims]
        all_indices = [np.arange(len(indices)) for indices in loop_indices]
        result: da.Array = select_outer(array, all_indices + core_indices)
        return result

    def _build_graph_uncached(self, loop_indices: tuple[tuple[int, ...], ...]) -> dict[str, Any]:
        """Build a Dask array for each output, at `loop_indices` along each loop dimension."""
        index_arrays = [np.array(indices, np.int64) for indices in loop_indices]
        selection = dict(zip(self._loop_dims, index_arrays, strict=True))
        inputs = {
            input_name: _Input(_select_variable(variable, selection), self._loop_dims)
            for input_name, variable in self._inputs.items()
        }
        chunks = [_select_chunk_sizes(self._chunks[dim], selection[dim]) for dim in selection]
        seconds = select_outer(self._seconds, index_arrays)
        task_seconds = np.clip(seconds.sum() / _MIN_TASK_COUNT, _MIN_TASK_SECONDS, TASK_SECONDS)
        token = tokenize(self._call_key, index_arrays)

        compute_block = TrackedTask(_BlockCall.compute_block)
        block_layer = f"{self._name}-{token}"
        block_tasks: dict[Any, Any] = {}
        blocks_by_chunk = []
        for chunk in _iter_chunks(chunks):
            overlaps, references = [], []
            for block in _split_block(chunk, seconds, self._loop_dims, task_seconds):
                key = (block_layer, len(block_tasks))
                arguments = _get_block_arguments(inputs, block)
                block_tasks[key] = Task(key, compute_block, TaskRef(self._call_key), *arguments)
                overlaps.append(Overlap((), (), _to_slices(block, chunk)))
                references.append(TaskRef(key))
            blocks_by_chunk.append((tuple(map(len, chunk)), overlaps, references))

        call_graph = HighLevelGraph.from_collections(
            self._call_key, {self._call_key: DataNode(self._call_key, self._call)}
        )
        input_arrays = [item.array for item in inputs.values() if isinstance(item.array, da.Array)]
        graph = HighLevelGraph.merge(
            call_graph, HighLevelGraph.from_collections(block_layer, block_tasks, input_arrays)
        )
        dependencies = {**graph.dependencies}
        dependencies[block_layer] = {*dependencies[block_layer], self._call_key}

        arrays = {}
        for output_name, output in self._call.outputs.items():
            layer = f"{output_name}_of_{self._name}-{token}"
            core_shape = self._get_core_shape(output)
            output_chunks = [*chunks, *((size,) for size in core_shape)]
            keys = itertools.product([layer], *(range(len(sizes)) for sizes in output_chunks))
            tasks: dict[Any, Task] = {
                key: Task(
                    key, _join_blocks, output_name, shape + core_shape, output, overlaps, *blocks
                )
                for key, (shape, overlaps, blocks) in zip(keys, blocks_by_chunk, strict=True)
            }
            output_graph = HighLevelGraph(
                {**graph.layers, layer: tasks}, dependencies | {layer: {block_layer}}
            )
            arrays[output_name] = da.Array(output_graph, layer, output_chunks, output.dtype)
        return arrays


class _Input:
    """An input whose loop dimensions come first, in the order of `loop_dims`."""

    def __init__(self, variable: xr.Variable[Any, Any], loop_dims: Sequence[Hashable]) -> None:
        self.array = variable.data
        self._axis_flags = [dim in variable.dims for dim in loop_dims]
        self._core_shape = variable.shape[sum(self._axis_flags) :]
        self._grid = ChunkGrid(variable.chunks or ())
        self._get_region = functools.cache(self._get_region_uncached)

    def get_shapes(self, block: _Block) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the shape of `block` with size 1 for a missing dimension, and when broadcast."""
        shape = tuple(map(len, block))
        expanded_shape = tuple(
            size if has_axis else 1 for size, has_axis in zip(shape, self._axis_flags, strict=True)
        )
        return expanded_shape + self._core_shape, shape + self._core_shape

    def get_argument(self, block: _Block) -> Any:
        """Return the values of `block`, or an inline task that assembles them from Dask chunks."""
        return self._get_region(
            (*itertools.compress(block, self._axis_flags), *map(range, self._core_shape))
        )

    def _get_region_uncached(self, region: _Block) -> Any:
        if not isinstance(self.array, da.Array):
            return np.array(self.array[(*_to_slices(region), ...)])
        overlaps = self._grid.find_overlaps(region)
        chunks = List(*(TaskRef((self.array.name, *overlap.chunk_index)) for overlap in overlaps))
        shape = tuple(map(len, region))
        return Task(None, assemble_region, shape, self.array.dtype, overlaps, chunks)


def _get_block_arguments(inputs: Mapping[str, _Input], block: _Block) -> tuple[Any, ...]:
    """Return the arguments of `_BlockCall.compute_block` for `block`."""
    shapes = {input_name: item.get_shapes(block) for input_name, item in inputs.items()}
    return shapes, *(item.get_argument(block) for item in inputs.values())


def _join_blocks(
    output_name: str, shape: Sequence[int], output: Output, overlaps: list[Overlap], *blocks: Any
) -> NDArray[Any]:
    """Assemble one chunk of an output from the results of its `blocks`."""
    return assemble_region(shape, output.dtype, overlaps, (block[output_name] for block in blocks))


def _select_variable(
    variable: xr.Variable[Any, Any], selection: Selection
) -> xr.Variable[Any, Any]:
    """Apply `selection` to the leading dimensions of `variable`."""
    axis_indices = [selection[dim] for dim in variable.dims if dim in selection]
    return xr.Variable(variable.dims, select_outer(variable.data, axis_indices))


def _select_chunk_sizes(
    chunk_sizes: tuple[int, ...], indices: NDArray[np.int64]
) -> tuple[int, ...]:
    """Return the chunk sizes of a selection: one for each run of `indices` from the same chunk."""
    chunk_numbers = np.searchsorted(np.cumsum(chunk_sizes), indices, "right").tolist()
    return tuple(len(list(run)) for _, run in itertools.groupby(chunk_numbers)) or (0,)


def _iter_chunks(chunks: Sequence[tuple[int, ...]]) -> Iterator[_Block]:
    """Iterate in row-major order over the index ranges of the chunks with the sizes `chunks`."""
    boundaries = (itertools.accumulate(sizes, initial=0) for sizes in chunks)
    return itertools.product(*(itertools.starmap(range, itertools.pairwise(b)) for b in boundaries))


def _split_block(
    block: _Block, seconds: Floats, dims: Sequence[Hashable], max_seconds: float
) -> Iterator[_Block]:
    """Split `block` along its first dimensions, into blocks that take about `max_seconds`."""
    block_seconds = seconds[_to_slices(block)]
    if not block_seconds.size:
        return
    part_count = math.ceil(block_seconds.sum() / max_seconds - 0.25)
    axes = [axis for axis, dim in enumerate(dims) if len(block[axis]) > 1 and dim != _UNSPLIT_DIM]
    if part_count <= 1 or not axes:
        yield block
        return
    axis = axes[0]
    for part in np.array_split(block[axis], min(part_count, len(block[axis]))):
        part_block = *block[:axis], range(part[0], part[-1] + 1), *block[axis + 1 :]
        yield from _split_block(part_block, seconds, dims, max_seconds)


def _to_slices(block: _Block, chunk: _Block | None = None) -> tuple[slice, ...]:
    """Convert `block` to slices of the complete array, or of the `chunk` that contains it."""
    offsets = [indices.start for indices in chunk] if chunk else [0] * len(block)
    return tuple(
        slice(indices.start - offset, indices.stop - offset)
        for indices, offset in zip(block, offsets, strict=True)
    )
