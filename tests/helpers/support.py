"""These utilities create cells and spec files, poll for conditions, and start tevol commands."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import tevol
from tevol.sampling import envelope
from tevol.sweep.grid import Grid
from tevol.sweep.status import SweepStatus

CASES_DIRECTORY = Path(__file__).parents[1] / "cases"
DEPLOY_DIRECTORY = Path(__file__).parents[2] / "deploy"
TEVOL_COMMAND = [sys.executable, "-m", "tevol"]


def create_cell(matrix, T_evol, *, standardize=True, **axes):
    """Create the `Cell` of a grid that has one value on each axis, without sampling it."""
    grid = {"matrix": matrix, "T_evol": T_evol, "N_seq": 1, **axes}
    return Grid(tevol.Spec(grid=grid, standardize=standardize)).create_cell((0,) * 6)


@contextlib.contextmanager
def force_mcmc_sampler():
    """Disable the exact sampler in this process, so that every cell uses Markov chains.

    Tests can then check MCMC on short sequences, for which exact sums can be computed. By default,
    a short sequence has a contact graph that is simple enough for the exact sampler.
    """
    envelope._fit_envelope_cached.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(envelope, "MAX_TABLE_ROW_COUNT", 0)
        try:
            yield
        finally:
            envelope._fit_envelope_cached.cache_clear()


def write_spec(path, seed=0, **grid):
    """Write a TOML spec with `seed` and the axes in `grid` to `path`, and return `path`."""
    grid_lines = "".join(f"{axis} = {json.dumps(value)}\n" for axis, value in grid.items())
    Path(path).write_text(f"seed = {seed}\n[grid]\n{grid_lines}")
    return path


def read_directory_contents(directory):
    """Return the bytes of every file in `directory` and its subdirectories, keyed by path."""
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def wait_until(condition, timeout_seconds=120):
    """Poll `condition()` until its result is truthy, and return that result."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, (
            f"Timed out after {timeout_seconds} s waiting for {condition!r} to return a true value."
        )
        time.sleep(0.1)
    return result


def count_stored_sequences(store):
    """Return the number of sequences in `store`, or 0 if it cannot be opened yet."""
    with contextlib.suppress(tevol.InputError):
        return SweepStatus.from_store(store).stored_sequence_count
    return 0


@contextlib.contextmanager
def start_command(*arguments, prefix=(), **options):
    """Start tevol with `arguments` in a new process group, and yield the `psutil.Popen`.

    `prefix` is a wrapper command, and `options` are passed to Popen. The group is killed on exit.
    """
    pipe_options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [*prefix, *TEVOL_COMMAND, *map(str, arguments)]
    with psutil.Popen(command, start_new_session=True, **pipe_options, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
