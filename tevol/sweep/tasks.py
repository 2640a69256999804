"""Define the tasks that workers run. Sequences are written to the store, not sent to the driver.

The function names appear as task names on the Dask dashboard.

A *tile* is a rectangular range of cells that are stored in the same chunks. A *split* cell
spans several chunks along `sequence`, and each of those chunks is a *part*.
"""

import functools
import pickle
import socket
import time
from dataclasses import dataclass
from typing import Any

from tevol.alphabet import Floats
from tevol.cancellation import raise_if_cancelled
from tevol.dashboard.outcomes import FinishedCell, Outcomes, compute_outcomes
from tevol.errors import ClusterError, InputError, SweepError
from tevol.execution.client import format_version
from tevol.model.cell import Cell
from tevol.sampling.base import Sampler
from tevol.sampling.diagnostics import compute_sequence_energies
from tevol.sampling.factory import create_sampler
from tevol.sampling.phylogenetic import compute_family_and_leaf_labels
from tevol.sampling.stream import (
    compute_prefix_counts,
    compute_stream_diagnostics,
    sample_ensemble,
    sample_segment,
)
from tevol.storage.layout import Index, Tile
from tevol.storage.location import Location
from tevol.storage.root import RootMetadata
from tevol.storage.writer import SweepWriter
from tevol.sweep.grid import TileInputs
from tevol.sweep.reuse import StoredCell
from tevol.sweep.slow_cells import watch_cell


@dataclass(frozen=True)
class Destination:
    """A destination identifies the store that a run's tasks write to."""

    location: Location
    store_id: str | None
    N_seq: tuple[int, ...]
    driver_version: str
    run_id: str  # in the cache key of `_get_writer`, so that each run validates the store again


@functools.lru_cache(maxsize=8)
def _get_writer(destination: Destination) -> SweepWriter:
    """Return this worker's cached writer for `destination`.

    Raise `ClusterError`, before any sampling, if the worker's tevol version differs from the
    driver's, or if it cannot access the same store.
    """
    worker_description = f"The worker on {socket.gethostname()}"
    if destination.driver_version != format_version():
        raise ClusterError(
            f"{worker_description} has tevol {format_version()}, and the driver has "
            f"{destination.driver_version}. Install the same version on both."
        )
    try:
        root = RootMetadata.from_location(destination.location)
    except InputError as error:
        raise ClusterError(f"{worker_description} cannot reach the store. {error}") from None
    if root.arrays is None or root.store_id != destination.store_id:
        raise ClusterError(
            f"{worker_description} finds a different or uninitialized store at "
            f"{destination.location} (store_id={root.store_id!r}, expected "
            f"{destination.store_id!r}). The path must refer to the same store on the driver and "
            "on every worker."
        )
    return SweepWriter(destination.location, root)


def run_task_bundle(pickled_calls: bytes) -> list[Any]:
    """Run `pickled_calls`, and return each call's result, or a `SweepError` for a failed call.

    A `ClusterError` is raised instead, because it must stop the run.
    """
    results = []
    for call in pickle.loads(pickled_calls):
        raise_if_cancelled()
        try:
            results.append(call())
        except ClusterError:
            raise
        except Exception as error:  # noqa: BLE001 - reported with its cells when the run ends
            is_tevol_error = isinstance(error, InputError | SweepError)
            results.append(
                SweepError(str(error) if is_tevol_error else f"{type(error).__name__}: {error}")
            )
    return results


def sample_cells(
    destination: Destination,
    tile_inputs: TileInputs,
    stored_cells: dict[Index, StoredCell],
    T_fold: Floats,
) -> Outcomes:
    """Sample or reuse every cell of a tile, commit the tile, and return its dashboard outcomes.

    `stored_cells` has the reusable cells by grid index. `T_fold` has one value per matrix of the
    tile.
    """
    writer = _get_writer(destination)
    start_time = time.thread_time()
    finished_cells = []
    for index, cell in tile_inputs.iter_cells():
        raise_if_cancelled()
        with watch_cell(destination.run_id, index):
            results = _sample_or_reuse_cell(cell, stored_cells.get(index), destination.N_seq)
        # `matrix` is the first cell dimension.
        matrix_offset = index[0] - tile_inputs.tile[0].start
        finished_cells.append(FinishedCell(index, cell, results, T_fold[matrix_offset]))
    writer.commit_tile(
        tile_inputs.tile,
        {finished_cell.index: finished_cell.results for finished_cell in finished_cells},
    )
    return compute_outcomes(
        tile_inputs.tile, finished_cells, destination.N_seq, time.thread_time() - start_time
    )


def _sample_or_reuse_cell(
    cell: Cell, stored_cell: StoredCell | None, N_seq: tuple[int, ...]
) -> dict[str, Any]:
    """Return the sampled variables of `cell`, reusing the sequences of `stored_cell` if possible.

    The stored diagnostics are reused too, if the stored cell has exactly max(`N_seq`) sequences.
    """
    reused_sequences = (
        None if stored_cell is None else stored_cell.read_sequences(cell, range(max(N_seq)))
    )
    if stored_cell is None or reused_sequences is None or stored_cell.sequence_count != max(N_seq):
        return sample_ensemble(cell, N_seq, reused_sequences)
    return {
        "sequences": reused_sequences,
        "energy": compute_sequence_energies(cell, reused_sequences),
        "counts": compute_prefix_counts(cell, reused_sequences, N_seq),
        **compute_family_and_leaf_labels(cell, range(len(reused_sequences))),
        **stored_cell.diagnostics,
    }


def pilot_cell(destination: Destination, cell: Cell, cell_index: Index) -> Sampler:
    """Validate this worker's access to the store, and tune a sampler for a split `cell`."""
    _get_writer(destination)
    with watch_cell(destination.run_id, cell_index):
        return create_sampler(cell)


def sample_parts(
    destination: Destination,
    cell_index: Index,
    cell: Cell,
    stored_cell: StoredCell | None,
    sampler: Sampler,
    spans: dict[int, range],
) -> None:
    """Sample parts of the split `cell` with `sampler`, and write them at `cell_index`.

    `spans` maps each part index to its range of indices along `sequence`. The sequences of
    `stored_cell`, if there is one, are reused where they overlap a span.
    """
    writer = _get_writer(destination)
    for part_index, span in spans.items():
        reused_sequences = None if stored_cell is None else stored_cell.read_sequences(cell, span)
        with watch_cell(destination.run_id, cell_index):
            segment = sample_segment(cell, sampler, span, destination.N_seq, reused_sequences)
        writer.write_part(
            cell_index, part_index, vars(segment) | compute_family_and_leaf_labels(cell, span)
        )


def finish_cell(
    destination: Destination,
    tile: Tile,
    cell_index: Index,
    cell: Cell,
    sampler: Sampler,
    T_fold: float,
) -> Outcomes:
    """Reduce the partial summaries of a split `cell` in part order, and commit its `tile`.

    `cell_index` is the grid index of the cell, and `sampler` is the one that sampled its parts.
    Return the dashboard outcomes of the tile, for the folding temperature `T_fold`.
    """
    writer = _get_writer(destination)
    counts, moments = writer.read_part_summaries(cell_index)
    results = {
        "counts": counts,
        **compute_stream_diagnostics(sampler, moments, max(destination.N_seq)),
    }
    writer.commit_tile(tile, {cell_index: results})
    finished_cell = FinishedCell(cell_index, cell, results, T_fold)
    return compute_outcomes(tile, [finished_cell], destination.N_seq, sampling_seconds=0)
