"""Measure the CPU time to write and read a store with chunk tags, relative to one without them.

Usage: python benchmarks/chunk_tags.py
"""

import json
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import tevol
from tevol.sampling.stream import sample_ensemble
from tevol.storage import root
from tevol.storage.layout import iter_cell_indices
from tevol.storage.location import Location
from tevol.storage.writer import SweepWriter, initialize_store
from tevol.sweep.grid import Grid
from tevol.sweep.planning import choose_layout

ROUND_COUNT = 9
UNTAGGED_FORMAT = 1
TAGGED_FORMAT = 2
GRIDS: dict[str, dict[str, Any]] = {
    "Small chunks": {"length": 27, "N_seq": 100, "replica": range(32)},
    "Large chunks": {"length": 80, "N_seq": 80_000, "replica": range(12)},
}


def time_write_and_read(
    grid: Grid, cell_results: dict[str, Any], format_version: int
) -> tuple[float, float]:
    """Return the CPU seconds to create a store with `cell_results` in each cell, and to read it."""
    layout = choose_layout(grid)
    inputs = grid.get_inputs()
    attrs = grid.provenance.to_attrs() | {"chunks": json.dumps(layout.chunk_sizes)}
    with tempfile.TemporaryDirectory() as directory:
        location = Location.from_path(Path(directory, "store.zarr"))
        # The writer uses the format version of an existing root.
        location.write_key(
            root.METADATA_KEY,
            root.encode_group_metadata(attrs | {"tevol_format_version": format_version}),
        )
        start_time = time.process_time()
        initialize_store(location, grid.provenance, layout, inputs)
        writer = SweepWriter(location, root.RootMetadata.from_location(location))
        for tile in layout.iter_tiles():
            writer.commit_tile(tile, dict.fromkeys(iter_cell_indices(tile), cell_results))
        write_end_time = time.process_time()
        tevol.open(location).compute(scheduler="threads")
        return write_end_time - start_time, time.process_time() - write_end_time


def main() -> None:
    # The order alternates between rounds, so that neither format always runs first.
    format_orders = (UNTAGGED_FORMAT, TAGGED_FORMAT), (TAGGED_FORMAT, UNTAGGED_FORMAT)
    for grid_name, axes in GRIDS.items():
        grid = Grid(tevol.Spec(grid={"matrix": "MJ2", "T_evol": 80, **axes}))
        cell_results = sample_ensemble(grid.create_cell((0,) * 6), [axes["N_seq"]])
        timings = [
            {
                format_version: time_write_and_read(grid, cell_results, format_version)
                for format_version in format_orders[round_index % 2]
            }
            for round_index in range(ROUND_COUNT)
        ]
        write_ratio, read_ratio = (
            median(
                seconds[TAGGED_FORMAT][operation_index] / seconds[UNTAGGED_FORMAT][operation_index]
                for seconds in timings
            )
            for operation_index in range(2)
        )
        print(
            f"{grid_name}: writing {write_ratio:.2f}, reading {read_ratio:.2f} times as long as "
            "without chunk tags"
        )


if __name__ == "__main__":
    main()
