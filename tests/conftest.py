"""Configure the test environment, and define the fixtures that all test directories share."""

import importlib.util
import os
import signal
import sys
from pathlib import Path
from typing import NamedTuple

import hypothesis
import pytest
from helpers.peptides import build_random_peptide, write_pdb_or_skip

import tevol
from tevol.cli.app import main
from tevol.execution.local import open_local_client

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")

# The tests and their subprocesses share a kernel cache, which is separate from the user's.
os.environ["TEVOL_CACHE"] = str(Path(__file__).parent / "__pycache__")
# Progress reports depend on timing, so they would make a command's output depend on the CPU load.
os.environ["TEVOL_PROGRESS"] = "off"
# Most of the real data are structure files, which require gemmi.
if importlib.util.find_spec("gemmi") is None:
    os.environ.pop("TEVOL_DATA", None)

# A shell's background job ignores SIGINT. The commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Add the marker `slow` to each test that is `very_slow` or uses the `client` fixture."""
    for item in items:
        # Dask workers take many seconds to start and to compile the kernels.
        if item.get_closest_marker("very_slow") or "client" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


class CommandResult(NamedTuple):
    """A finished command has an exit status, and captured stdout and stderr."""

    status: int
    out: str
    err: str


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Return a function that runs a tevol command in this process, and returns a `CommandResult`.

    The fixture also changes the working directory to the test's empty `tmp_path`.
    """
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        capsys.readouterr()  # discards earlier output
        monkeypatch.setattr(sys, "argv", ["tevol", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return CommandResult(exit_info.value.code, *capsys.readouterr())

    return run_command


@pytest.fixture(scope="session")
def client():
    """Yield a Dask client with two worker processes, shared so that they compile only once."""
    with open_local_client(2) as client:
        yield client


@pytest.fixture(scope="session")
def small_spec():
    """Return the spec of `small_store`, which has 72 cells."""
    grid = {
        "matrix": ["gaussian:1", "MJ2"],
        "T_evol": [50, 80],
        "length": [12, 27],
        "conformation": [0, 1, 2],
        "replica": [0, 1, 2],
        "N_seq": [100, 1000],
    }
    return tevol.Spec(seed=1, grid=grid)


@pytest.fixture(scope="session")
def small_store(client, small_spec, tmp_path_factory):
    """Return the path of a finished store of `small_spec`, with several cells per chunk.

    All tests share the store, so a test that modifies it must use a copy.
    """
    store_path = tmp_path_factory.mktemp("small") / "small.zarr"
    tevol.run(small_spec, store_path, client=client)
    return store_path


@pytest.fixture(scope="session")
def peptide_files(tmp_path_factory):
    """Return a directory of random peptides, p00.pdb to p59.pdb, with 40 to 99 residues."""
    directory = tmp_path_factory.mktemp("peptides")
    for seed in range(60):
        write_pdb_or_skip(directory / f"p{seed:02}.pdb", build_random_peptide(seed, 40 + seed))
    return directory


@pytest.fixture(scope="session")
def peptide_corpus(peptide_files, client, tmp_path_factory):
    """Return the path of a corpus of `peptide_files`, surveyed with `surface=True`."""
    corpus_path = tmp_path_factory.mktemp("corpus") / "peptides.zarr"
    tevol.survey(peptide_files, corpus_path, client=client, surface=True, progress=False)
    return corpus_path
