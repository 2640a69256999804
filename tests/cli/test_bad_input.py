"""Test the commands on oversized files, full disks, signals, repeated options and biased cells."""

import gzip
import os
import resource
import shutil
import signal
import subprocess
import time
import warnings
from pathlib import Path

import pandas as pd
import pytest
from helpers.resource_limits import call_with_file_size_limit, create_sparse_file
from helpers.support import CASES_DIRECTORY, TEVOL_COMMAND, read_directory_contents, start_command

import tevol
from tevol.io.alignment import read_alignment

FOLD_PATH = CASES_DIRECTORY / "fold48.csv"
# These options select one cell of the fixture `small_store`.
CELL_LABELS = {"matrix": "MJ2", "T_evol": 80, "length": 27, "conformation": 1, "replica": 2}
SELECT_OPTIONS = [
    argument for dim, label in CELL_LABELS.items() for argument in ("--select", f"{dim}={label}")
]


def run_with_resource_limit(resource_type, max_bytes, *arguments):
    """Run tevol in a subprocess, with `resource_type` (an RLIMIT_ constant) set to `max_bytes`."""
    return subprocess.run(
        [*TEVOL_COMMAND, *map(str, arguments)],
        preexec_fn=lambda: resource.setrlimit(resource_type, (max_bytes, max_bytes)),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},  # Python would keep a truncated .pyc
        capture_output=True,
        text=True,
    )


@pytest.mark.very_slow
def test_infer_rejects_a_3_GB_fasta_line_under_a_1_GB_memory_limit(tmp_path):
    path = create_sparse_file(tmp_path / "big.fa", b">a\nACDEF")
    arguments = ["infer", path, "--conformation", FOLD_PATH, "-o", tmp_path / "m.csv"]
    process = run_with_resource_limit(resource.RLIMIT_AS, 10**9, *arguments)
    assert process.returncode == 2
    assert process.stderr.count("\n") == 1
    assert "line 1: the record is over the limit" in process.stderr
    assert "zero bytes" in process.stderr


@pytest.mark.very_slow
def test_infer_rejects_gzipped_fasta_over_the_residue_limit_using_under_1_GB_of_memory(tmp_path):
    record = b">a\n" + b"ACDEFGHIKLMNPQRSTVWY" * 50 + b"\n"
    compressed_megabyte = gzip.compress(record * 1000)
    path = tmp_path / "big.fa.gz"
    path.write_bytes(compressed_megabyte * 1001)
    arguments = ["infer", path, "--conformation", 0, "-o", tmp_path / "m.csv"]
    process = run_with_resource_limit(resource.RLIMIT_AS, 10**9, *arguments)
    assert process.returncode == 2
    assert "limit of 1,000,000,000 residues" in process.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "infer absent.fa --conformation absent.csv -o out.csv",
        "thread absent.fa --conformation absent.csv --matrix MJ2 --csv out.csv",
        "derive absent.zarr -o out.csv",
        "census absent.zarr --csv out.csv",
        "score absent.pdb --csv out.csv",
        "rank absent --csv out.csv",
        "enumerate absent -o out.csv",
        "reproduce proteins absent.zarr -o out.csv",
        "reproduce lattice --workers 0 -o out.csv",
        "analyze STORE --estimator absent --csv out.csv",
        "analyze STORE --estimator absent -o out.nc",
        "report STORE --estimator absent -o out.csv",
        "folding STORE --estimator absent --csv out.csv",
    ],
)
def test_full_disk_is_reported_before_the_computation_starts(cli, small_store, command):
    """Each command has an invalid input, so its computation would fail with another message."""
    arguments = [small_store if argument == "STORE" else argument for argument in command.split()]
    status, stdout, stderr = call_with_file_size_limit(1000, cli, *arguments)
    assert status == 2
    assert stdout == ""
    assert stderr.splitlines()[-1] == f"{arguments[-1]}: cannot write it: File too large."
    assert os.listdir() == []


@pytest.mark.slow
@pytest.mark.parametrize("output_name", ["old.fasta", "old.fasta.gz", "old.csv"])
def test_export_command_preserves_the_existing_file_if_the_disk_fills(
    cli, small_store, output_name
):
    Path(output_name).write_text("original")
    arguments = ["export", small_store, "-o", output_name, "--force", *SELECT_OPTIONS]
    if output_name == "old.csv":
        arguments += ["--variable", "sequences"]
    status, stdout, stderr = call_with_file_size_limit(8000, cli, *arguments)
    assert status == 2
    assert stdout == ""
    assert stderr == f"{output_name}: cannot write it: File too large.\n"
    assert os.listdir() == [output_name]
    assert Path(output_name).read_text() == "original"


@pytest.mark.very_slow
def test_netcdf_export_to_a_full_disk_reports_the_os_error_and_leaves_no_file(
    small_store, tmp_path
):
    output_path = tmp_path / "all.nc"
    arguments = ["export", small_store, "-o", output_path, *SELECT_OPTIONS[:6]]
    process = run_with_resource_limit(resource.RLIMIT_FSIZE, 100_000, *arguments)
    assert process.returncode == 2
    assert process.stderr == f"{output_path}: cannot write it: File too large.\n"
    assert os.listdir(tmp_path) == []


@pytest.mark.very_slow
def test_analyze_save_needs_disk_space_only_for_missing_fits(cli, small_store):
    command = ["analyze", small_store, *SELECT_OPTIONS, "--no-bound", "--save", "fits"]
    first_result = cli(*command, "-s", "N_seq=100")
    saved_fits = read_directory_contents("fits")
    assert first_result.status == 0
    assert len(saved_fits) == 1
    assert call_with_file_size_limit(0, cli, *command, "-s", "N_seq=100") == first_result
    for max_bytes in (0, 4096):  # both are less than the size of one fit
        status, stdout, stderr = call_with_file_size_limit(max_bytes, cli, *command)
        assert status == 2
        assert stdout == ""
        assert stderr.count("\n") == 1
        assert ".npz: cannot write it: File too large." in stderr
        assert read_directory_contents("fits") == saved_fits
        assert len(os.listdir("fits")) == 1


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_write_error_on_stdout_exits_2_with_a_one_line_message(unbuffered):
    env = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    with open("/dev/full", "w") as full_device:
        process = subprocess.run(
            [*TEVOL_COMMAND, "--version"], stdout=full_device, stderr=subprocess.PIPE, env=env
        )
    assert process.returncode == 2
    assert process.stderr == b"Cannot write the output: No space left on device.\n"


def has_export_started(temporary_path):
    """Test whether `temporary_path` is larger than the 4096 bytes of the disk space check."""
    try:
        return temporary_path.stat().st_size > 4096
    except OSError:
        return False


@pytest.mark.slow
@pytest.mark.parametrize(
    ("output_name", "options"), [("s.csv", ["--variable", "sequences"]), ("s.nc", [])]
)
def test_sigterm_during_export_exits_130_and_leaves_no_temporary_file(
    small_store, tmp_path, output_name, options
):
    with start_command("export", small_store, "-o", tmp_path / output_name, *options) as process:
        while not any(
            has_export_started(directory / output_name) for directory in tmp_path.iterdir()
        ):
            assert process.poll() is None
            time.sleep(0.002)
        process.send_signal(signal.SIGTERM)
        stdout, stderr = process.communicate(timeout=120)
        assert stdout == ""
        assert stderr == ""
        assert process.returncode == 130
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (
            "infer a.fa --conformation f -o m.csv -T 30 --T-evol=60",
            "--T-evol takes one value, got 30 and 60",
        ),
        ("export s -o a.nc -ob.nc", "--output takes one value, got a.nc and b.nc"),
        ("run s.toml s --workers 1 --workers 2 --workers 1", "--workers takes one value"),
        ("reproduce proteins c --table4 a --table4 b", "--table4 takes one value"),
        ("analyze s --bound --no-bound", "--bound and --no-bound are mutually exclusive"),
    ],
)
def test_option_repeated_with_different_values_is_rejected(cli, command, message):
    status, stdout, stderr = cli(*command.split())
    assert status == 2
    assert stdout == ""
    assert stderr.count("\n") == 1
    assert message in stderr


def test_option_repeated_with_the_same_value_is_accepted(cli):
    expected = cli("threshold", "MJ2", "--length", 27, "--json")
    assert expected.status == 0
    assert cli("threshold", "MJ2", "--length", 27, "--length=027", "--json", "--json") == expected


@pytest.fixture(scope="module")
def threshold_store(client, tmp_path_factory):
    """Return a store that has a threshold E_c, and the same matrix under two file names."""
    directory = tmp_path_factory.mktemp("threshold")
    matrix_paths = [
        str(shutil.copy(CASES_DIRECTORY / "warm.csv", directory / name))
        for name in ("a.csv", "b.csv")
    ]
    grid = {"matrix": matrix_paths, "T_evol": 80, "length": 27, "N_seq": 100}
    store_path = directory / "bounded.zarr"
    tevol.run(tevol.Spec(E_c=-200, grid=grid), store_path, client=client)
    return store_path


@pytest.mark.very_slow
def test_infer_warns_of_sequences_sampled_under_a_threshold(cli, threshold_store, small_store):
    matrix = tevol.open(threshold_store).matrix.item(0)
    assert cli("export", threshold_store, "-o", "bounded.fa", "-s", f"matrix={matrix}").status == 0
    assert cli("export", small_store, "-o", "free.fa", *SELECT_OPTIONS).status == 0
    Path("both.fa").write_text(Path("free.fa").read_text() + Path("bounded.fa").read_text())
    for fasta in ("bounded.fa", "both.fa"):
        result = cli("infer", fasta, "--conformation", "bounded.fold.csv", "-o", f"{fasta}.csv")
        assert result.status == 0
        assert f"assumes no threshold E_c, which is not true for {fasta}" in result.err
    free_result = cli("infer", "free.fa", "--conformation", "free.fold.csv", "-o", "m.csv")
    assert "E_c" not in free_result.err
    # The reader still returns these sequences, because `thread` may use them.
    assert len(read_alignment(Path("bounded.fa"), 27).sequences) == 100


@pytest.mark.very_slow
def test_analyze_and_export_commands_print_each_invert_warning_once(
    cli, threshold_store, small_store
):
    dataset = tevol.open(threshold_store)
    with pytest.warns(UserWarning, match="threshold of -200|copies, not repeats") as records:
        tevol.invert(dataset, "loops")
    messages = [str(record.message) for record in records]
    assert len(messages) == 2
    for command in (["analyze"], ["export", "-o", "e.csv", "--variable", "epsilon"]):
        status, _, stderr = cli(*command, threshold_store, "--estimator", "loops")
        assert status == 0
        assert [stderr.count(message) for message in messages] == [1, 1]
        assert set(messages) <= set(stderr.splitlines())
    assert pd.read_csv("e.csv").epsilon.notna().any()

    # Either the attributes or the variable `threshold` is sufficient for the warning.
    for stripped_dataset in (dataset.drop_attrs(), dataset.drop_vars("threshold")):
        with pytest.warns(UserWarning, match="threshold|copies") as records:
            tevol.invert(stripped_dataset, "loops")
        assert "under a threshold" in str(records[0].message)
    with warnings.catch_warnings(action="error", category=UserWarning):
        tevol.invert(tevol.open(small_store), "loops")
