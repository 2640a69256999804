"""Run or resume the sweeps that a paper's page is computed from."""

import contextlib
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import xarray as xr

import tevol

# A function that takes a task count, and returns a context manager that opens a Dask client.
ClientFactory = Callable[[int], contextlib.AbstractContextManager[Any]]


def run_sweeps(
    specs: Mapping[str, tevol.Spec], store_directory: Path, open_client: ClientFactory
) -> dict[str, xr.Dataset]:
    """Run each of `specs` into NAME.zarr in `store_directory`, and return the datasets by name.

    All sweeps share one client, which is opened only if a store is missing or unfinished.
    """
    store_paths = {sweep_name: store_directory / f"{sweep_name}.zarr" for sweep_name in specs}
    cell_count = sum(
        math.prod(len(labels) or 1 for axis, labels in spec.axes.items() if axis != "N_seq")
        for spec in specs.values()
    )
    is_finished = all(map(_is_store_finished, store_paths.values()))
    with contextlib.nullcontext() if is_finished else open_client(cell_count) as client:
        return {
            sweep_name: tevol.run(spec, store_paths[sweep_name], client=client)
            for sweep_name, spec in specs.items()
        }


def _is_store_finished(store_path: Path) -> bool:
    """Return whether `store_path` is a valid store in which every cell is finished."""
    try:
        tevol.open(store_path)
    except tevol.InputError:
        return False
    return True
