"""Test sweeps that have `selection` and `phylogeny` axes, through the API and the commands."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import tevol
from tevol.papers.evolution import sections

SPEC_TEXT = """
T_fold = 25
competitors = "folds.txt"

[grid]
matrix = "MJ"
T_evol = [40, inf]
length = 12
selection = [0, 3]
phylogeny = ["none", "star:5:0.2", "t.nwk"]
N_seq = [100, 600]
"""
NEWICK_TREE = "((a:0.1,b:0.2):0.1,c:0.3);"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def sweep_directory(client, tmp_path_factory):
    """Return a directory with the spec s.toml, its input files, and its finished store s.zarr."""
    directory = tmp_path_factory.mktemp("evolution")
    (directory / "s.toml").write_text(SPEC_TEXT)
    (directory / "t.nwk").write_text(NEWICK_TREE)
    (directory / "folds.txt").write_text("\n".join(tevol.enumerate_folds("2x2x3").moves.values))
    tevol.run(directory / "s.toml", directory / "s.zarr", client=client)
    return directory


@pytest.fixture
def dataset(sweep_directory, tmp_path, monkeypatch):
    """Make a copy of `sweep_directory` the working directory, and open its store."""
    shutil.copytree(sweep_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tevol.open("s.zarr")


@pytest.mark.very_slow
def test_stored_cell_with_selection_and_phylogeny_equals_the_result_of_sample(dataset):
    assert dataset.done.dims[-3:] == ("replica", "selection", "phylogeny")
    labels = {"T_evol": math.inf, "selection": 3, "phylogeny": "t.nwk"}
    expected_cell = tevol.sample(
        "MJ", length=12, N_seq=[100, 600], T_fold=25, competitors="folds.txt", **labels
    )
    xr.testing.assert_equal(dataset.sel(labels).squeeze().compute(), expected_cell)
    assert dataset.where(dataset.equilibrated).compute().tree.notnull().all()
    assert xr.open_zarr("s.zarr").family.max() == 599


@pytest.mark.very_slow
def test_analyses_report_unmet_assumptions_under_selection_and_phylogeny(dataset):
    estimator_names = [
        "boltzmann",
        "grand-neighbors",
        "quasichemical",
        "pseudolikelihood",
        "likelihood",
    ]
    cells = dataset.sel(N_seq=600, phylogeny=["none", "t.nwk"])
    result = tevol.analyze(cells, estimator_names).squeeze().compute()
    assert (result.status == "ok").all()
    assert result.unmet_assumption.sel(estimator="likelihood", T_evol=40).values.tolist() == [
        ["", "unrelated sequences"],
        ["no selection on P_nat", "no selection on P_nat and unrelated sequences"],
    ]
    assert result.unmet_assumption.sel(T_evol=math.inf).str.contains("a finite T_evol").all()

    # Only the cell that meets every assumption has a bound.
    assert result.bound.notnull().sum() == 1
    assert result.bound.sel(T_evol=40, selection=0, phylogeny="none").count() == 1

    # At T_evol=inf, the sequences depend on the matrix only through selection.
    infinite_temperature_result = result.sel(
        estimator="pseudolikelihood", T_evol=math.inf, phylogeny="none"
    )
    neutral_slope, selected_slope = infinite_temperature_result.slope
    assert abs(neutral_slope) < 0.1
    assert selected_slope > 0.1
    assert infinite_temperature_result.T_eff[1] == pytest.approx(25 / selected_slope)

    with pytest.raises(tevol.InputError, match="no selection coordinate"):
        tevol.bound(dataset.sel(selection=3, drop=True))
    with pytest.raises(tevol.InputError, match="unrelated sequences from a Boltzmann"):
        tevol.bound(dataset.sel(selection=3))
    log_Z = tevol.thermodynamics(dataset).log_Z.sel(T_evol=math.inf).squeeze()
    np.testing.assert_allclose(log_Z, [[12 * math.log(20)] * 3, [np.nan] * 3])


def test_pool_accepts_selection_and_phylogeny_but_not_infinite_T_evol(dataset):
    pool = tevol.pool(dataset.sel(T_evol=40), ["selection", "phylogeny"])
    result = tevol.analyze(pool, "pseudolikelihood").squeeze().compute()
    assert result.unmet_assumption == "no selection on P_nat and unrelated sequences"
    assert result.stderr.notnull().any()
    assert "bound" not in result
    with pytest.raises(tevol.InputError, match=r"T_evol.* includes inf"):
        tevol.pool(dataset, "T_evol")


def test_invert_standard_error_with_phylogeny_is_independent_of_order_and_batch_size(
    dataset, monkeypatch
):
    # Batches of 9 blocks of 7 sequences do not align with the families of 5.
    monkeypatch.setattr("tevol.analysis.cells.BLOCK_SIZE", 7)
    monkeypatch.setattr("tevol.analysis.cells._MAX_BLOCKS_PER_BATCH", 9)
    labels = {"T_evol": 40, "selection": 0, "phylogeny": "star:5:0.2", "N_seq": 600}
    cell = dataset.sel(labels).squeeze().compute()
    expected_stderr = tevol.invert(cell).stderr
    shuffled_cell = cell.isel(sequence=np.random.default_rng(0).permutation(600))
    np.testing.assert_allclose(tevol.invert(shuffled_cell).stderr, expected_stderr)
    monkeypatch.undo()
    np.testing.assert_allclose(tevol.invert(cell).stderr, expected_stderr, rtol=1e-6)


@pytest.mark.very_slow
def test_reuse_matches_inputs_by_content_and_resume_rejects_edited_input_files(
    dataset, client, cli
):
    expected = dataset.compute()
    for variable_name in ("done", "leaf"):
        next(Path("s.zarr", variable_name).glob("c.*1.2*")).unlink()
    assert cli("verify", "s.zarr", "--repair").status == 0
    xr.testing.assert_identical(tevol.run("s.toml", "s.zarr", client=client), expected)

    def count_reused_cells(spec_text, output_store):
        """Run `spec_text` with --reuse, and return the cell count that the command reports."""
        Path("new.toml").write_text(spec_text)
        options = ["--reuse", "s.zarr", "--scheduler", client.scheduler.address]
        stderr = cli("run", "new.toml", output_store, *options).err
        return int(stderr.split("Cells with work to reuse: ")[1].split(".")[0])

    shutil.copy("t.nwk", "renamed.nwk")
    assert count_reused_cells(SPEC_TEXT.replace("t.nwk", "renamed.nwk"), "same.zarr") == 12
    for variable_name in ("sequences", "leaf", "ess"):
        np.testing.assert_array_equal(
            tevol.open("same.zarr")[variable_name], expected[variable_name]
        )

    # Changing T_fold invalidates the cell with selection, but not the cell without it.
    two_cell_spec_text = SPEC_TEXT.replace(', "star:5:0.2", "t.nwk"', "").replace("40, ", "")
    assert count_reused_cells(two_cell_spec_text.replace("= 25", "= 26"), "warmer.zarr") == 1

    # A spec without the two axes matches the cells with selection=0 and phylogeny="none".
    six_axis_spec_text = "\n".join(
        line for line in SPEC_TEXT.split("\n") if not line.startswith(("selection", "phylogeny"))
    )
    assert count_reused_cells(six_axis_spec_text, "six.zarr") == 2

    for input_file, edited_text, spec_key in (
        (Path("t.nwk"), "(a:1,b:1);", "phylogeny"),
        (Path("folds.txt"), "R" * 11, "competitors"),
    ):
        original_text = input_file.read_text()
        input_file.write_text(edited_text)
        with pytest.raises(tevol.InputError, match=f"content of .*{spec_key}"):
            tevol.run("s.toml", "s.zarr")
        input_file.write_text(original_text)


@pytest.mark.very_slow
def test_open_combines_sweeps_along_phylogeny(dataset, client):
    spec_text = SPEC_TEXT.replace('"none", "star:5:0.2", "t.nwk"', '"binary:2:1"')
    Path("more.toml").write_text(spec_text)
    tevol.run("more.toml", "more.zarr", client=client)
    combined = tevol.open(["s.zarr", "more.zarr"])
    assert combined.leaves.values.tolist() == [1, 5, 3, 2]
    assert tevol.invert(combined, "loops").epsilon.notnull().any()


def test_run_equals_sample_when_sequence_families_span_chunk_boundaries(
    client, tmp_path, monkeypatch
):
    monkeypatch.setattr("tevol.sweep.planning.CHUNK_BYTES", 1)
    grid = {
        "matrix": "MJ",
        "T_evol": 50,
        "length": 12,
        "phylogeny": "star:7000:0.1",
        "N_seq": 25_000,
    }
    stored_cell = tevol.run(tevol.Spec(grid=grid), tmp_path / "s.zarr", client=client).squeeze()
    assert stored_cell.sequences.chunks[0] == (10_240, 10_240, 4520)
    xr.testing.assert_equal(stored_cell.compute(), tevol.sample(**grid).squeeze())


@pytest.mark.very_slow
def test_commands_support_selection_and_phylogeny_axes(dataset, cli):
    assert json.loads(cli("plan", "s.toml", "--json").out)["cpu_seconds"] > 0
    assert "12 of 12" in cli("status", "s.zarr").out

    analyze_result = cli("analyze", "s.zarr", "-s", "T_evol=inf", "-s", "phylogeny=none", "--json")
    assert analyze_result.status == 0
    assert {row["T_evol"] for row in json.loads(analyze_result.out)} == {"inf"}
    assert "times T_fold" in analyze_result.err

    folding_result = cli("folding", "s.zarr")
    assert folding_result.status == 0
    assert "selection" in folding_result.out
    assert "every other fold of folds.txt" in folding_result.err
    assert cli("folding", "s.zarr", "-s", "phylogeny=t.nwk", "--estimator", "loops").status == 0

    assert "--select selection=0" in cli("export", "s.zarr", "-o", "a.fa").err
    cell_selectors = ["-s", "T_evol=40", "-s", "selection=3", "-s", "phylogeny=star:5:0.2"]
    assert cli("export", "s.zarr", "-o", "a.fa", *cell_selectors).status == 0
    assert len(Path("a.nwk").read_text().splitlines()) == 120  # one tree for each family of 5
    assert cli("export", "s.zarr", "-o", "all.nc").status == 0
    assert xr.open_dataset("all.nc").tree.values[-1] == NEWICK_TREE

    assert cli("report", "s.zarr", "-s", "selection=3", "-s", "phylogeny=t.nwk").status == 0
    assert "<td>3</td><td>t.nwk</td>" in Path("report.html").read_text()


@pytest.mark.very_slow
def test_reproduce_evolution_writes_its_page_from_reduced_grids(cli, client, monkeypatch):
    grid_overrides = {
        "selection": {"selection": [0, 1, 3], "N_seq": 300},
        "descent": {"matrix": "gaussian:0", "N_seq": [64, 2048]},
        "both": {"selection": 1, "N_seq": 2048},
        "S_A": {"selection": 3, "N_seq": 300},
    }
    reduced_grids = {name: grid | grid_overrides[name] for name, grid in sections.GRIDS.items()}
    monkeypatch.setattr(sections, "GRIDS", reduced_grids)
    monkeypatch.setattr(sections, "COMPETITOR_COUNT", 200)

    # Missing input files are reported before any sweep starts.
    assert cli("reproduce", "evolution", "--jacquin", "nowhere").status == 2
    assert cli("reproduce", "evolution", "--families", "nothing.csv").status == 2
    assert not Path("evolution-sweeps").exists()

    assert cli("reproduce", "evolution", "--scheduler", client.scheduler.address).status == 0
    P_nat = tevol.folding(tevol.open("evolution-sweeps/S_A.zarr")).P_nat.values.item()
    page_html = Path("evolution.html").read_text()
    assert f"<td>{P_nat:.5f}</td><td>0.99491</td>" in page_html
    assert "pairs differ from it by over 3 standard errors" in page_html
