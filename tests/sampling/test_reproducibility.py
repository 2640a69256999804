"""Test that a cell's results depend, bit for bit, on only the seed and the cell's parameters."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from helpers import streams
from helpers.support import (
    CASES_DIRECTORY,
    count_stored_sequences,
    start_command,
    wait_until,
    write_spec,
)
from numpy._core._multiarray_umath import __cpu_dispatch__

import tevol
from tevol.kernels.simd import HAS_AVX512
from tevol.sampling import SAMPLER_VERSION

# A change that alters any of these digests must increment SAMPLER_VERSION.
PINNED_DIGESTS_BY_VERSION = {
    2: {
        "selected": "21b9094a02dac66b",
        "selected, swaps": "b7877cecb8453929",
        "selected, on a tree": "e1d20e683317cac0",
        "on a tree": "92155d06022ecc08",
        "exact": "8f6dce53573a22de",
        "exact, split": "65e1e3741e97cf0d",
        "exact, wide": "6cf62b969feb2443",
        "exact, under E_c": "fa46f9de659a0001",
        "plain": "46b1455f45c90636",
        "jumps": "6998450f334e196d",
        "split exponents": "54e22bf49d2185d2",
        "replica exchange": "f9dfc17f8f42b879",
        "swaps": "f24ce9f6262444fe",
        "under E_c": "1cd999669b818b92",
        "threading": "74dc17cd63946f89",
    }
}
# These environment variables restrict numba and NumPy to an older instruction set.
ENVIRONMENT_BY_CPU_TARGET = {
    "generic": {
        "NUMBA_CPU_NAME": "generic",
        "NPY_DISABLE_CPU_FEATURES": " ".join(__cpu_dispatch__),
    }
}
if HAS_AVX512:
    ENVIRONMENT_BY_CPU_TARGET["AVX2"] = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": ""}


@pytest.mark.very_slow
def test_stream_digests_match_the_pinned_sampler_version():
    assert streams.compute_stream_digests() == PINNED_DIGESTS_BY_VERSION[SAMPLER_VERSION]


@pytest.mark.very_slow
@pytest.mark.parametrize("cpu_target", ENVIRONMENT_BY_CPU_TARGET)
def test_stream_digests_are_identical_on_other_cpu_targets(cpu_target):
    environment = os.environ | ENVIRONMENT_BY_CPU_TARGET[cpu_target]
    output = subprocess.check_output(
        [sys.executable, "-m", streams.__name__], env=environment, cwd=Path(__file__).parents[1]
    )
    assert json.loads(output) == PINNED_DIGESTS_BY_VERSION[SAMPLER_VERSION]


@pytest.mark.slow
def test_stream_is_independent_of_grid_size_N_seq_and_chunking(small_store, client, tmp_path):
    labels = {"matrix": "MJ2", "T_evol": 80, "length": 12, "conformation": 1, "replica": 2}
    grid_cell = tevol.open(small_store).sel(labels).squeeze("composition").isel(site=slice(12))
    single_cell = tevol.sample(**labels, N_seq=[100, 1000], seed=1)
    long_spec = tevol.Spec(seed=1, grid=labels | {"N_seq": [100, 1000, 900_000]})
    chunked_cell = tevol.run(long_spec, tmp_path / "long.zarr", client=client).squeeze()
    assert len(chunked_cell.chunks["sequence"]) > 1
    for dataset in (single_cell, chunked_cell.isel(sequence=slice(1000), N_seq=slice(2))):
        for name in ("sequences", "energy", "counts", "thinning"):
            np.testing.assert_array_equal(dataset[name], grid_cell[name])

    in_memory_cell = tevol.sample(**long_spec.grid.model_dump(exclude={"composition"}), seed=1)
    for name in ("sequences", "counts", "rhat", "ess"):
        np.testing.assert_array_equal(in_memory_cell[name], chunked_cell[name])


def test_stream_depends_on_seed_and_replica_but_not_on_matrix_file_name(tmp_path):
    (tmp_path / "copy.csv").write_bytes((CASES_DIRECTORY / "warm.csv").read_bytes())

    def sample_sequences(matrix=CASES_DIRECTORY / "warm.csv", T_evol=80, **options):
        dataset = tevol.sample(matrix, length=20, T_evol=T_evol, N_seq=50, **options)
        return dataset.sequences.variable

    assert sample_sequences().equals(sample_sequences(tmp_path / "copy.csv", 80.0))
    assert not sample_sequences().equals(sample_sequences(seed=1))
    assert not sample_sequences().equals(sample_sequences(replica=1))
    assert not sample_sequences(seed=1).equals(sample_sequences(replica=1))


def interrupt_run(spec_path, store_path, signal_number):
    """Start `tevol run`, and send `signal_number` to its process group after it stores sequences.

    Returns the command's stderr, its exit status, and the sockets that its processes had open.
    """
    initial_count = count_stored_sequences(store_path)
    with start_command("run", spec_path, store_path, "--workers", "1") as command:
        wait_until(lambda: count_stored_sequences(store_path) > initial_count)
        processes = [command, *command.children(recursive=True)]
        sockets = [socket for process in processes for socket in process.net_connections()]
        os.killpg(command.pid, signal_number)
        return command.communicate()[1], command.returncode, sockets


@pytest.mark.very_slow
def test_run_resumes_to_identical_results_after_sigkill_and_sigint(client, tmp_path):
    grid = {"matrix": "MJ2", "T_evol": [50, 60, 70, 80], "length": 80, "N_seq": [10, 500_000]}
    spec_path = write_spec(tmp_path / "spec.toml", **grid)
    store_path = tmp_path / "stopped.zarr"

    _, exit_status, sockets = interrupt_run(spec_path, store_path, signal.SIGKILL)
    assert exit_status == -signal.SIGKILL
    assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}
    stderr, exit_status, _ = interrupt_run(spec_path, store_path, signal.SIGINT)
    assert exit_status == 130
    assert "Dashboard: http://127.0.0.1:" in stderr
    assert "run the same command to resume" in stderr
    assert "Traceback" not in stderr
    with pytest.raises(tevol.InputError, match="unfinished"):
        tevol.open(store_path)

    # A chunk of parts/moments marks a finished segment, whose sequences must not be rewritten.
    finished_chunk_paths = [
        store_path / f"sequences/{'.'.join(moments_path.name.split('.')[:8])}.0"
        for moments_path in store_path.glob("parts/moments/c.*[0-9]")
    ]
    modification_times = [path.stat().st_mtime_ns for path in finished_chunk_paths]
    resumed_dataset = tevol.run(spec_path, store_path, client=client)
    assert finished_chunk_paths
    assert [path.stat().st_mtime_ns for path in finished_chunk_paths] == modification_times
    uninterrupted_dataset = tevol.run(spec_path, tmp_path / "uninterrupted.zarr", client=client)
    xr.testing.assert_identical(resumed_dataset, uninterrupted_dataset)
