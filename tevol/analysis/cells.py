"""Read the sequences of a dataset's cells or pools on demand, from inside a task."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from tevol.alphabet import AMINO_ACIDS, DISTINCT_PAIRS, PAIR_COUNT, PAIR_INDEX, Floats
from tevol.analysis.blockwise import Output, map_blocks
from tevol.analysis.costs import choose_cell_chunks, estimate_counting_seconds
from tevol.analysis.regions import RegionReader
from tevol.analysis.validation import (
    get_draw_indices,
    get_stream_length,
    has_all_counted_sequences,
    prepare_dataset,
)
from tevol.cancellation import raise_if_cancelled
from tevol.errors import InputError
from tevol.estimators.data import (
    Alignment,
    ContactData,
    CountedPrefix,
    SequenceBatch,
    count_statistic,
    create_segment_labels,
)
from tevol.model.contact_graph import ContactGraph
from tevol.model.ensembles import create_ensemble
from tevol.sampling.base import BLOCK_SIZE
from tevol.sampling.groups import compute_group_labels
from tevol.storage.schema import CELL_DIMS, PAIR_DIMS, POOLED_PREFIX, select_pooled_dims

_MAX_BLOCKS_PER_BATCH = 10
_MAX_CACHED_BYTES = 2**23  # sequences up to this size stay in memory between the steps of a fit
_SOURCE_NAMES = (
    *("sequences", "contacts", "residues", "leaves", "ess", "is_copy"),
    *("length", POOLED_PREFIX + "length", "T_evol", POOLED_PREFIX + "T_evol"),
)
_TRAILING_DIMS = "sequence", "site", "contact", "end", "aa_i"

type _Indexers = dict[Hashable, Any]


class CellSource:
    """The variables of a dataset that describe sequences, which Dask does not see as dependencies.

    Each task then reads only the sequences that it needs, one chunk at a time.
    """

    def __init__(self, dataset: xr.Dataset, core_dims: Sequence[str] = PAIR_DIMS) -> None:
        """Retain the variables of `dataset`. The cells span its counts, except for `core_dims`."""
        if dataset.indexes["aa_i"].tolist() != list(AMINO_ACIDS):
            dataset = dataset.sel(aa_i=list(AMINO_ACIDS))
        sizes = dataset["counts"].sizes
        self.sizes = {dim: size for dim, size in sizes.items() if dim not in core_dims}
        self.pooled_sizes = {dim: dataset.sizes[dim] for dim in select_pooled_dims(dataset.sizes)}
        self.variables = {
            name: dataset.variables[name]
            .to_base_variable()
            .transpose(..., *_TRAILING_DIMS, missing_dims="ignore")
            for name in _SOURCE_NAMES
            if name in dataset.variables
        }
        self.labels = {
            dim: dataset.variables[dim].to_base_variable()
            for dim in (*CELL_DIMS, "N_seq")
            if dim in dataset.coords
        }
        self.draw_indices = get_draw_indices(dataset)
        self.stream_length = get_stream_length(dataset)

    def create_cell_numbers(self) -> xr.DataArray:
        """Number the cells in row-major order. This input identifies the cells of a block."""
        shape = tuple(self.sizes.values())
        return xr.DataArray(np.arange(math.prod(shape)).reshape(shape), dims=list(self.sizes))

    def map_cells(
        self,
        function: Callable[..., Mapping[str, Any]],
        results: Mapping[str, NDArray[Any]],
        cell_numbers: NDArray[np.int64],
        *arrays: NDArray[Any],
    ) -> None:
        """Call `function(cell, *values)` for each cell of a block, and store what it returns.

        `values` are the cell's elements of `arrays`. The function returns values by name, which are
        written to the cell's elements of `results`.
        """
        reader = _SourceReader(self)
        for index, cell_number in np.ndenumerate(cell_numbers):
            raise_if_cancelled()
            cell_index = map(int, np.unravel_index(cell_number, tuple(self.sizes.values())))
            cell = CellReader(reader, dict(zip(self.sizes, cell_index, strict=True)))
            for name, value in function(cell, *(array[index] for array in arrays)).items():
                results[name][index] = value


class _SourceReader:
    """The state that the cells of one block share: recent chunks, and the previous statistics."""

    def __init__(self, source: CellSource) -> None:
        self.source = source
        self._readers = {name: RegionReader(values) for name, values in source.variables.items()}
        self.dims = {dim for values in source.variables.values() for dim in values.dims}
        # The indices along `dims`, the N_seq and the statistics of the latest `ContactData`.
        self.previous_cell: tuple[list[int], int, dict[Any, Any]] = [], 0, {}

    def read_values(self, name: str, indexers: _Indexers, default: Any = None) -> Any:
        """Read the variable `name` at `indexers`, or return `default` if it is missing."""
        return self._readers[name].read_region(indexers) if name in self._readers else default


@dataclass(frozen=True)
class CellReader:
    """A lazy reader of one cell or pool. Its str() identifies the cell in error messages."""

    reader: _SourceReader
    indexers: _Indexers

    def __str__(self) -> str:
        labels = {
            dim: labels.isel(self.indexers, missing_dims="ignore")
            for dim, labels in self.reader.source.labels.items()
        }
        return "the cell " + " ".join(
            f"{dim}={str(label.to_numpy().item()).removesuffix('.0')}"
            for dim, label in labels.items()
            if not label.ndim
        )

    def create_data(
        self, counts: Floats, N_seq: int, gamma: float = np.nan, composition: Floats | None = None
    ) -> ContactData:
        """Create the estimators' input for the first `N_seq` sequences, without reading them.

        It extends the statistics of the previous input, if that was a prefix of the same cell.
        """
        cell_index = [index for dim, index in self.indexers.items() if dim in self.reader.dims]
        previous_index, previous_N_seq, statistics = self.reader.previous_cell
        prefix = None
        if previous_index == cell_index and previous_N_seq < N_seq:
            prefix = CountedPrefix(statistics, partial(self.read_alignments, N_seq, previous_N_seq))
        data = ContactData(
            counts.astype(float),
            float(gamma),
            None if composition is None else composition.copy(),
            partial(self.read_alignments, N_seq),
            origin=self,
            prefix=prefix,
        )
        self.reader.previous_cell = cell_index, N_seq, data.statistics
        return data

    def read_alignments(self, N_seq: int, first_draw: int = 0) -> list[Alignment]:
        """Return an alignment for the cell, or for each cell of the pool.

        It has the selected sequences among the draws from `first_draw` up to `N_seq`.
        """
        source, read_values = self.reader.source, self.reader.read_values
        if missing_names := {"contacts", "residues", "ess"} - set(source.variables):
            raise InputError(
                f"The dataset is missing the variable {min(missing_names)!r}, which is required to "
                "read the sequences of a cell. Select cells without dropping variables."
            )
        length_name = "length" if "length" in source.variables else POOLED_PREFIX + "length"
        if length_name not in source.variables:
            raise InputError("The dataset has no length coordinate; select without drop=True.")
        members = []
        for member_index in np.ndindex(*source.pooled_sizes.values()):
            indexers = self.indexers | dict(zip(source.pooled_sizes, member_index, strict=True))
            contacts = read_values("contacts", indexers)
            has_contacts = contacts.max() >= 0  # False for a nonexistent cell
            if has_contacts and not read_values("is_copy", indexers, False):
                length = int(read_values(length_name, indexers))
                members.append((indexers, ContactGraph.from_padded(length, contacts)))
        ess = float(read_values("ess", self.indexers))
        is_sampled = not math.isnan(ess)  # otherwise the user supplied the sequences, in any order
        autocorrelation_time = (
            max(len(members) * source.stream_length / ess, 1) if is_sampled else 1.0
        )
        T_pool = float(read_values("T_evol", self.indexers))
        selected_rows = _Rows.from_draws(source.draw_indices, first_draw, N_seq)
        row_count = len(selected_rows.indices)
        is_stream_prefix = is_sampled and selected_rows.draws.equals(pd.RangeIndex(row_count))

        alignments = []
        for indexers, graph in members:
            leaf_count = int(read_values("leaves", indexers, 1))
            # The rows of a family, or the copies of a draw, must be adjacent to share a batch.
            is_grouped = leaf_count > 1 or not selected_rows.draws.is_unique
            rows = selected_rows.sort_by_draw() if is_grouped else selected_rows
            batch_reader = None
            if "sequences" in source.variables:
                is_cached = len(members) * row_count * graph.length <= _MAX_CACHED_BYTES
                batch_reader = _BatchReader(
                    self.reader, indexers, rows, graph, leaf_count, is_sampled, is_cached
                )
            T_cell = float(read_values(POOLED_PREFIX + "T_evol", indexers, T_pool))
            alignments.append(
                Alignment(
                    graph,
                    create_ensemble(read_values("residues", indexers)).composition,
                    row_count,
                    batch_reader,
                    autocorrelation_time,
                    1.0 if T_cell == T_pool else T_pool / T_cell,  # both may be infinite
                    (rows.draws // leaf_count).nunique() if leaf_count > 1 else None,
                    is_stream_prefix=is_stream_prefix,
                )
            )
        return alignments


@dataclass(frozen=True)
class _Rows:
    """A selection of sequences: their indices along `sequence`, and in their cell's stream."""

    indices: range | NDArray[np.int64]
    draws: pd.Index[int]

    @classmethod
    def from_draws(cls, draws: pd.Index[int], start: int, stop: int) -> _Rows:
        """Select the rows whose value in `draws` is at least `start`, and below `stop`."""
        if draws.is_monotonic_increasing:
            row_slice = draws.slice_indexer(start, stop - 1)
            return cls(range(len(draws))[row_slice], draws[row_slice])
        indices = np.flatnonzero((draws >= start) & (draws < stop))
        return cls(indices, draws[indices])

    def sort_by_draw(self) -> _Rows:
        if self.draws.is_monotonic_increasing:
            return self
        order = self.draws.argsort()
        return _Rows(np.asarray(self.indices)[order], self.draws[order])


@dataclass(slots=True)
class _BatchReader:
    """The `Alignment.batch_reader` of the `rows` of the cell at `indexers`.

    A family consists of `leaf_count` consecutive draws, and is never split. Unless tevol drew the
    sequences (`is_sampled`), adjacent rows may be correlated, so each batch also labels segments of
    consecutive rows, as a second partition (`SequenceBatch.groupings`) for standard errors. If
    `is_cached`, all rows are read on the first call, and stay in memory.
    """

    reader: _SourceReader
    indexers: _Indexers
    rows: _Rows
    graph: ContactGraph
    leaf_count: int
    is_sampled: bool
    is_cached: bool
    _sequences: NDArray[np.uint8] | None = None

    def __call__(self, max_sequence_count: int | None) -> Iterator[SequenceBatch]:
        draws = self.rows.draws
        row_count = len(draws[:max_sequence_count])
        chunk_sizes = self.reader.source.variables["sequences"].chunksizes.get("sequence")
        chunk_size = len(draws) if self.is_cached or not chunk_sizes else max(chunk_sizes)
        block_count = min(max(math.ceil(chunk_size / BLOCK_SIZE), 1), _MAX_BLOCKS_PER_BATCH)
        batch_starts = np.arange(0, row_count, BLOCK_SIZE * block_count)
        if self.leaf_count > 1:
            family_starts = draws[batch_starts] // self.leaf_count * self.leaf_count
            batch_starts = np.unique(draws.searchsorted(family_starts))
        if self.is_cached and self._sequences is None:
            self._sequences = self._read_sequences(slice(None))
        for rows in itertools.starmap(slice, itertools.pairwise([*batch_starts, row_count])):
            raise_if_cancelled()
            codes = self._read_sequences(rows) if self._sequences is None else self._sequences[rows]
            group_labels = compute_group_labels(draws[rows].to_numpy(), self.leaf_count)
            batch = SequenceBatch.from_stream(codes, self.graph, group_labels)
            if not self.is_sampled:
                segment_labels = create_segment_labels(len(codes))
                batch = batch._replace(groupings=(*batch.groupings, segment_labels))
            yield batch

    def _read_sequences(self, rows: slice) -> NDArray[np.uint8]:
        region: _Indexers = {"sequence": self.rows.indices[rows], "site": range(self.graph.length)}
        return np.asarray(self.reader.read_values("sequences", self.indexers | region))


def _count_pairs(alignments: list[Alignment]) -> Floats:
    """Count the contacts of each distinct pair in all `alignments`."""
    return sum((alignment.count_pairs() for alignment in alignments), np.zeros(PAIR_COUNT))


def validate_counts(data: ContactData) -> None:
    """Raise `InputError` unless `data.counts` matches the sequences and contacts.

    A user may have replaced one of the three variables without updating the others.
    """
    counts = data.counts[DISTINCT_PAIRS]
    alignments = data.alignments
    expected_total = sum(
        alignment.total_weight * len(alignment.graph.contacts) for alignment in alignments
    )
    expected_counts = count_statistic(data, _count_pairs) if data.has_sequences else counts
    if not (
        np.allclose(expected_counts, counts, rtol=1e-9) and np.isclose(counts.sum(), expected_total)
    ):
        raise InputError(
            "The dataset's counts do not match its sequences and contacts: expected the pair "
            f"counts of those sequences, with a total of {expected_total:g} contacts, got "
            f"different counts with a total of {counts.sum():g}. Use tevol.from_sequences to "
            "recompute counts."
        )


def recount_selected_sequences(dataset: xr.Dataset) -> xr.Dataset:
    """Recompute `counts` from the remaining sequences, after any selection along `sequence`."""
    if has_all_counted_sequences(dataset):
        return dataset
    prepare_dataset(dataset, "sequences")
    dataset = dataset.sel({dim: list(AMINO_ACIDS) for dim in PAIR_DIMS})
    source = CellSource(dataset)
    recounted = map_blocks(
        partial(_recount_block, source),
        {
            "counts": dataset["counts"],
            "cell_numbers": source.create_cell_numbers(),
            "N_seq": dataset["N_seq"],
        },
        {"counts": Output(float, PAIR_DIMS)},
        name="count",
        chunks=choose_cell_chunks(dataset),
        seconds=estimate_counting_seconds(dataset),
    )
    return dataset.assign(counts=recounted["counts"].assign_attrs(dataset["counts"].attrs))


def _recount_block(
    source: CellSource, counts: Floats, cell_numbers: NDArray[np.int64], N_seq: NDArray[np.int64]
) -> dict[str, Floats]:
    """Count the contacts of the selected sequences in each cell that has stored `counts`."""

    def recount_cell(cell: CellReader, stored_counts: Floats, N_seq: int) -> dict[str, Floats]:
        if np.isnan(stored_counts).any():  # a nonexistent or unfinished cell
            return {}
        data = cell.create_data(stored_counts, N_seq)
        return {"counts": count_statistic(data, _count_pairs)[PAIR_INDEX]}

    results = {"counts": counts.astype(float)}
    source.map_cells(recount_cell, results, cell_numbers, counts, N_seq)
    return results
