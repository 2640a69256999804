"""Test the command line's help, its validation of specs, and the commands that run sweeps."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr
from helpers.support import CASES_DIRECTORY, read_directory_contents, write_spec

import tevol
from tevol.storage.integrity import TaggingStore
from tevol.storage.location import Location
from tevol.storage.root import RootMetadata

VALID_GRID = {"matrix": "MJ2", "T_evol": 50, "length": 27, "N_seq": 100}


def test_help_does_not_import_numpy_dask_or_pydantic():
    command = [sys.executable, "-X", "importtime", "-m", "tevol", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported_modules = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert "analyze" in process.stdout
    assert imported_modules & {"typer", "numpy", "dask", "pydantic"} == {"typer"}


@pytest.mark.parametrize("example_name", ["quick", "table2", "convergence"])
def test_example_command_prints_a_valid_spec(cli, example_name):
    Path("spec.toml").write_text(cli("example", example_name).out)
    assert tevol.Spec.from_toml("spec.toml").seed == 1


@pytest.mark.very_slow
def test_output_of_plan_run_status_and_analyze_matches_the_store_contents(cli, client):
    # A spreadsheet would evaluate this matrix name as a formula, unless the CSV escapes it.
    shutil.copy(CASES_DIRECTORY / "warm.csv", "=SUM(1).csv")
    grid = VALID_GRID | {"matrix": ["MJ2", "=SUM(1).csv"], "N_seq": 50_000}
    spec_path = write_spec("spec.toml", **grid)
    plan = json.loads(cli("plan", spec_path, "--json").out)
    run_result = cli("run", spec_path, "out.zarr", "--scheduler", client.scheduler.address)
    assert run_result.status == 0
    assert "sd 30" in run_result.err
    assert run_result.out == cli("analyze", "out.zarr", "--no-bound", "--csv", "table.csv").out

    store_contents = read_directory_contents("out.zarr")
    assert plan["cells"] == 2
    assert plan["files"] == len(store_contents)
    assert plan["bytes"] / 2 < sum(map(len, store_contents.values())) <= plan["bytes"]
    assert json.loads(cli("status", "out.zarr", "--json").out)["sequences_stored"] == 100_000

    dataset = tevol.open("out.zarr")
    table = pd.read_csv("table.csv")
    fit = tevol.invert(dataset, table.estimator.unique())
    metrics = tevol.compare(fit, dataset.epsilon_true).squeeze()
    assert table.rmsd.tolist() == pytest.approx(metrics.rmsd.values.T.ravel())
    assert set(table.matrix) == {"MJ2", "'=SUM(1).csv"}

    # An output must not overwrite an input of the sweep.
    assert cli("analyze", "out.zarr", "--no-bound", "--csv", "=SUM(1).csv").status == 2
    assert Path("=SUM(1).csv").read_bytes() == (CASES_DIRECTORY / "warm.csv").read_bytes()


@pytest.mark.very_slow
def test_run_analyze_and_status_name_only_the_unequilibrated_cell(cli, client):
    spec_path = write_spec("spec.toml", **VALID_GRID | {"T_evol": [50, 80]})
    tevol.run(spec_path, "out.zarr", client=client)
    location = Location.from_path("out.zarr")
    store = TaggingStore(location, RootMetadata.from_location(location).store_id)
    equilibrated = zarr.open_array(store, path="equilibrated").with_config(
        {"write_empty_chunks": True}
    )
    equilibrated[...] = np.reshape([False, True], equilibrated.shape)
    for command in (["run", spec_path], ["analyze"], ["status"]):
        _, stdout, stderr = cli(*command, "out.zarr")
        assert "matrix=MJ2 T_evol=50 " in stdout + stderr
        assert "T_evol=80" not in stdout + stderr


@pytest.mark.very_slow
def test_run_does_not_reexecute_a_script_without_a_main_guard(tmp_path):
    script = (
        "import tevol\n"
        f"print(tevol.run(tevol.Spec(grid={VALID_GRID}), 'out.zarr').done.values.all())"
    )
    (tmp_path / "analysis.py").write_text(script)
    assert subprocess.check_output([sys.executable, "analysis.py"], cwd=tmp_path) == b"True\n"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"T_evol": None, "T_evl": 30}, "grid.T_evl is not a known key. Did you mean T_evol?"),
        ({"T_evol": [30, -5]}, "spec.toml: grid.T_evol has -5; temperatures must be positive"),
        ({"T_evol": 0}, "temperatures must be positive"),
        ({"T_evol": 1e-9}, "T_evol has 1e-09; with MJ2 the minimum is"),
        ({"T_evol": [30, 30.0]}, "more than once"),
        ({"N_seq": None}, "grid.N_seq is missing"),
        ({"N_seq": 1.5}, "N_seq has 1.5; N_seq must be an integer"),
        ({"length": 1001}, "from 8 to 1,000"),
        ({"matrix": "ZHAC000103"}, "not symmetric"),
        ({"matrix": "absent.csv"}, "there is no file"),
        ({"conformation": "line.txt", "length": None}, "no contacts"),
        ({"conformation": "line.txt"}, "remove `length`"),
        ({"replica": [*range(1001)], "conformation": [*range(1000)]}, "the limit is 1,000,000"),
        ({"N_seq": 10**9, "replica": [*range(10_000)]}, "files; the limit is"),
        ({"N_seq": 10**9, "replica": [*range(15)], "length": 1000}, "but the disk has"),
    ],
)
def test_run_rejects_an_invalid_spec_in_one_line_and_creates_no_store(cli, overrides, message):
    """An override of None removes that key from the grid."""
    Path("line.txt").write_text("RRRRRRRR")
    grid = {key: value for key, value in (VALID_GRID | overrides).items() if value is not None}
    status, stdout, stderr = cli("run", write_spec("spec.toml", **grid), "out.zarr")
    assert status == 2
    assert stdout == ""
    assert stderr.count("\n") == 1
    assert message in stderr
    assert not Path("out.zarr").exists()


@pytest.mark.parametrize("command", [["run", "spec.toml"], ["status"], ["analyze"]])
def test_directory_that_is_not_a_store_is_rejected_and_unmodified(cli, command):
    write_spec("spec.toml", **VALID_GRID)
    original_contents = read_directory_contents(".")
    status, _, stderr = cli(*command, ".")
    assert status == 2
    assert "not a tevol store" in stderr
    assert read_directory_contents(".") == original_contents


@pytest.mark.very_slow
def test_user_estimator_and_unmet_assumption_appear_in_every_output_format(cli, client):
    Path("user.py").write_text("import numpy\n_custom = lambda data: -numpy.log(data.counts + 1)")
    grid = VALID_GRID | {"composition": ["free", "uniform"], "length": 20}
    tevol.run(write_spec("spec.toml", **grid), "out.zarr", client=client)
    arguments = ["out.zarr", "--estimator", "loops", "--estimator", "user.py:_custom"]

    status, stdout, stderr = cli("analyze", *arguments, "--csv", "table.csv", "-o", "result.zarr")
    footnoted_rows = [line.split() for line in stdout.splitlines() if line.endswith("[1]")]
    assert status == 0
    assert stdout.count("_custom") == 2
    assert len(footnoted_rows) == 1
    assert {"uniform", "loops"} <= set(footnoted_rows[0])
    footnote = "[1] Unmet assumption of loops: a free composition."
    assert footnote in stderr

    expected_assumptions = ["", "", "a free composition", ""]
    assert pd.read_csv("table.csv").unmet_assumption.fillna("").tolist() == expected_assumptions
    json_rows = json.loads(cli("analyze", *arguments, "--json").out)
    assert [row["unmet_assumption"] for row in json_rows] == expected_assumptions

    assert cli("report", *arguments, "--no-folding").status == 0
    html = Path("report.html").read_text()
    assert html.count('<tr class="marked">') == 1
    assert html.count("<td>_custom</td>") == 2
    assert footnote in html

    assert cli("export", *arguments, "--variable", "epsilon", "-o", "e.csv").status == 0
    assert set(pd.read_csv("e.csv").estimator) == {"loops", "_custom"}


@pytest.mark.parametrize("command", ["analyze", "report", "export", "infer"])
def test_help_describes_the_syntax_of_a_user_estimator(cli, command):
    assert "FILE.py:NAME or MODULE:NAME" in " ".join(cli(command, "--help").out.split())


@pytest.mark.very_slow
def test_analyze_prints_a_dashboard_tunnel_command_in_an_ssh_session(
    cli, client, small_store, monkeypatch
):
    monkeypatch.setenv("SSH_CONNECTION", "set by sshd")
    command = ["analyze", small_store, "--estimator", "loops", "-s", "length=12"]
    status, _, stderr = cli(*command, "--scheduler", client.scheduler.address)
    assert status == 0
    assert "From another machine, first: ssh -N -L 127.0.0.1:" in stderr
