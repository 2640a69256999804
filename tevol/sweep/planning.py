"""Choose a sweep's chunk layout, and estimate its size and cost.

A *tile* is a rectangular range of cells that are stored in the same chunks. A *split* cell
spans several chunks along `sequence`, and each of those chunks is a *part*.
"""

import math
import os
import shutil
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from dask.utils import format_bytes

from tevol.alphabet import ALPHABET_SIZE
from tevol.errors import InputError, emit_warning
from tevol.execution.config import WORKER_MEMORY_BYTES
from tevol.progress import report_progress
from tevol.sampling.base import BLOCK_SIZE
from tevol.sampling.diagnostics import MOMENTS_SHAPE
from tevol.storage.axes import get_cell_dims
from tevol.storage.layout import Layout
from tevol.storage.location import Location
from tevol.sweep.cpu_time import estimate_cpu_times
from tevol.sweep.grid import Grid
from tevol.sweep.spec import Spec

CHUNK_BYTES = 8_000_000
MAX_FILE_COUNT = 10**7
SITE_UPDATES_PER_TASK = 10**9  # about five seconds of CPU time
MIN_TILE_COUNT = 32  # limits the batching of a small grid, so that workers are not idle
_NOMINAL_THINNING = 4
_STORED_BYTES_PER_RESIDUE = 0.57  # for compressed random sequences; less at low T_evol
_BYTES_PER_FILE = 4096
# These are the CPU seconds to write a store, measured on the machine of the documented benchmarks.
_SECONDS_PER_STORE = 0.5
_SECONDS_PER_FILE = 5e-3
_SECONDS_PER_STORED_BYTE = 1e-8


@report_progress
def plan(spec: Spec | str | os.PathLike[str]) -> "pd.Series[Any]":
    """Validate a spec and its files, and estimate the cost of its sweep.

    Nothing is written. A sample of cells is timed for about 5 CPU seconds at most, which includes
    the coldest and longest cells of each composition.

    Parameters
    ----------
    spec
        A `Spec`, or the path of its TOML file.

    Returns
    -------
    pandas.Series
        It has these entries:

        - `cells`, `sequences`, `tasks`, `files`: the number of each in the sweep.
        - `bytes`: an upper bound on the size of the store.
        - `worker_memory`: the memory that each worker needs, in bytes.
        - `cpu_seconds`, `analysis_cpu_seconds`: the time of `run` and of `analyze` on one core of
          this machine.
        - `times_are_lower_bounds`: True if some cells were too slow to time. The run may then take
          far longer.

    Warns
    -----
    UserWarning
        To report how the spec was interpreted, such as the scaling of matrices or the estimate of
        E_c.

    See Also
    --------
    run : Sample the sweep.

    Examples
    --------
    >>> spec = tevol.Spec(grid={"matrix": "MJ2", "T_evol": [50, 80], "length": 27, "N_seq": 1000})
    >>> tevol.plan(spec).sequences
    2000
    """
    grid = Grid(spec if isinstance(spec, Spec) else Spec.from_toml(spec))
    sizes = Plan.from_grid(grid, choose_layout(grid))
    for message in grid.iter_messages():
        emit_warning(message)
    grid.validate_thresholds()
    storage_seconds = (
        _SECONDS_PER_STORE
        + sizes.files * _SECONDS_PER_FILE
        + sizes.bytes * _SECONDS_PER_STORED_BYTE
    )
    return pd.Series(asdict(sizes) | estimate_cpu_times(grid, storage_seconds), dtype=object)


def choose_layout(grid: Grid) -> Layout:
    """Choose chunks of at most about `CHUNK_BYTES`, and tiles that take a few seconds to sample."""
    sizes = {dim: len(axis_labels) for dim, axis_labels in grid.labels.items()}
    max_length = max(grid.labels["length"])
    sequence_count = max(grid.labels["N_seq"])
    sequence_bytes = max_length + 8  # one byte per residue, and a float64 energy
    # Under selection, a single block of sequences takes seconds or minutes.
    has_selection = any(grid.labels.get("selection", []))
    blocks_per_part = 1 if has_selection else max(CHUNK_BYTES // (BLOCK_SIZE * sequence_bytes), 1)
    part_size = min(blocks_per_part * BLOCK_SIZE, sequence_count)

    # A cell stores its sequences, and one int64 (8-byte) count matrix per value of N_seq.
    cell_bytes = sequence_count * sequence_bytes + sizes["N_seq"] * ALPHABET_SIZE**2 * 8
    # The 3 extra blocks are an allowance for the fixed cost of a cell.
    site_updates_per_cell = (sequence_count + 3 * BLOCK_SIZE) * max_length * _NOMINAL_THINNING
    tile_capacity = min(  # in cells
        CHUNK_BYTES // cell_bytes if part_size == sequence_count else 1,
        SITE_UPDATES_PER_TASK // site_updates_per_cell,
        math.prod(grid.shape) // MIN_TILE_COUNT,
        1 if has_selection else MAX_FILE_COUNT,
    )
    chunk_sizes = {"sequence": part_size, "part": 1}
    for dim in reversed(grid.sizes):  # tiles extend along the last dimensions first
        chunk_count = math.ceil(sizes[dim] / max(tile_capacity, 1))
        chunk_sizes[dim] = math.ceil(sizes[dim] / chunk_count)
        tile_capacity //= chunk_sizes[dim]

    sizes |= {
        "sequence": sequence_count,
        "site": max_length,
        "aa_i": ALPHABET_SIZE,
        "aa_j": ALPHABET_SIZE,
    }
    # `contact` is a placeholder, which `initialize_store` replaces from the conformations.
    # `axis` is (x, y, z), and `end` indexes the two sites of a contact.
    sizes |= {"axis": 3, "end": 2, "contact": 1}
    sizes |= {"part": math.ceil(sequence_count / part_size), "block": blocks_per_part}
    sizes |= dict(zip(("moment", "observable"), MOMENTS_SHAPE, strict=True))
    return Layout(sizes, chunk_sizes)


def compute_parts_per_task(layout: Layout, chain_length: int, sweeps_per_sequence: float) -> int:
    """Return how many parts of a split cell one task samples, which is at least 1.

    `sweeps_per_sequence` is the cost of one sequence, in Monte Carlo sweeps over `chain_length`
    sites. The count is limited to `SITE_UPDATES_PER_TASK` per task, and so that the parts of
    `layout` give at least `MIN_TILE_COUNT` tasks.
    """
    site_updates_per_part = layout.chunk_sizes["sequence"] * chain_length * sweeps_per_sequence
    max_part_count = int(SITE_UPDATES_PER_TASK / site_updates_per_part)
    cell_count = math.prod(layout.sizes[dim] for dim in get_cell_dims(layout.sizes))
    return max(min(max_part_count, cell_count * layout.part_count // MIN_TILE_COUNT), 1)


@dataclass(frozen=True)
class Plan:
    """A plan holds the size estimates of a sweep. Its field names are keys of `plan`'s result."""

    cells: int
    sequences: int
    tasks: int
    files: int
    bytes: int
    worker_memory: int = WORKER_MEMORY_BYTES

    @classmethod
    def from_grid(cls, grid: Grid, layout: Layout) -> Self:
        """Estimate the size of the sweep of `grid`, when stored with the chunks of `layout`.

        Raise `InputError` if the store would have more than `MAX_FILE_COUNT` files.
        """
        # Each array has one metadata file, and the root has its metadata and a backup.
        file_count = (
            sum(layout.count_chunks(variable) + 1 for variable in layout.variables.values()) + 2
        )
        if file_count > MAX_FILE_COUNT:
            raise InputError(
                f"The store would have {file_count:,} files; the limit is {MAX_FILE_COUNT:,}. "
                "Lower N_seq or split the sweep."
            )
        cell_count = int(grid.cell_mask.sum())
        lengths = np.array(grid.labels["length"])[np.nonzero(grid.conformation_mask)[0]]
        sequence_count = cell_count * layout.sizes["sequence"]
        # Each sequence also has an 8-byte energy. A compressed contact count is taken as 3 bytes.
        total_bytes = sequence_count * (_STORED_BYTES_PER_RESIDUE * lengths.mean() + 8)
        total_bytes += (
            cell_count * layout.sizes["N_seq"] * ALPHABET_SIZE**2 * 3 + file_count * _BYTES_PER_FILE
        )
        task_count = layout.count_chunks(layout.variables["done"])
        if layout.part_count > 1:
            parts_per_task = compute_parts_per_task(
                layout, round(lengths.mean()), _NOMINAL_THINNING
            )
            # A split cell has two more tasks, to tune its sampler and to reduce its parts.
            task_count = cell_count * (math.ceil(layout.part_count / parts_per_task) + 2)
        return cls(cell_count, sequence_count, task_count, file_count, math.ceil(total_bytes))

    def validate_disk_space(self, location: Location, remaining_sequence_count: int) -> None:
        """Raise `InputError` if a local `location` has no space for the remaining sequences."""
        path = location.local_directory
        if path is None:
            return
        required_bytes = self.bytes * remaining_sequence_count // self.sequences
        nearest_existing_path = next(filter(os.path.exists, [path, *path.parents]))
        free_bytes = shutil.disk_usage(nearest_existing_path).free
        if required_bytes > free_bytes:
            raise InputError(
                f"{path}: the sweep needs up to {format_bytes(required_bytes)} but the disk has "
                f"{format_bytes(free_bytes)} free. Lower N_seq, or put the store on another disk."
            )
