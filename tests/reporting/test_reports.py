"""Test the files that `export`, `analyze -o` and `reproduce lattice` write."""

import gzip
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from dask.callbacks import Callback
from helpers.support import read_directory_contents

import tevol
from tevol.alphabet import AMINO_ACIDS
from tevol.model.conformation_files import read_conformation
from tevol.model.matrices import load_matrix
from tevol.papers.lattice import sections
from tevol.reporting import export

CELL_LABELS = {"matrix": "MJ2", "T_evol": 50, "length": 12, "conformation": 1, "replica": 2}
CELL_OPTIONS = [
    argument for dim, label in CELL_LABELS.items() for argument in ("--select", f"{dim}={label}")
]


@pytest.mark.very_slow
def test_reproduce_lattice_writes_all_sections_with_computed_values(cli, client, monkeypatch):
    axis_overrides = {"conformation": [0], "length": 27}
    reduced_grids = {
        name: grid | axis_overrides | ({"matrix": "gaussian:0"} if grid["matrix"] != "MJ2" else {})
        for name, grid in sections.GRIDS.items()
    }
    monkeypatch.setattr(sections, "GRIDS", reduced_grids)
    assert cli("reproduce", "lattice", "--scheduler", client.scheduler.address).status == 0
    html = Path("lattice.html").read_text()
    titles = re.findall(r"<h2.*?>(.*?):", html)
    assert titles == [
        "Table 1",
        "Table 2",
        *(f"Figure {number}" for number in range(1, 7)),
        "Section 5",
        "The premise",
        "Below T = 10",
        "Beyond the paper",
    ]

    cells = tevol.open("lattice-sweeps/MJ2.zarr").sel(T_evol=50)
    slope = tevol.compare(tevol.invert(cells, "boltzmann"), cells.epsilon_true).slope.values.item()
    assert f"T = 50, boltzmann</td><td>slope</td><td>2.7</td><td>{slope:.2f}</td>" in html
    in_range_count = html.count("<td>within</td>")
    published_count = html.count(" of 1</td>")
    assert f"Of {published_count} published values, {in_range_count} lie within" in html


def test_fasta_export_writes_contact_and_fold_files_consistent_with_its_energies(cli, small_store):
    result = cli("export", small_store, "-o", "cell.fasta.gz", *CELL_OPTIONS, "-s", "N_seq=100")
    assert result.status == 0
    cell = tevol.open(small_store).sel(CELL_LABELS).squeeze().compute()
    lines = gzip.decompress(Path("cell.fasta.gz").read_bytes()).decode().splitlines()
    sequences = np.array(
        [[AMINO_ACIDS.index(amino_acid) for amino_acid in line] for line in lines[1::2]]
    )
    np.testing.assert_array_equal(sequences, cell.sequences[:100, :12])

    i, j = pd.read_csv("cell.contacts.csv").to_numpy().T - 1
    title_energies = [float(title.split("=")[1]) for title in lines[::2]]
    expected_energies = cell.epsilon_true.values[sequences[:, i], sequences[:, j]].sum(1)
    assert title_energies == pytest.approx(expected_energies)
    np.testing.assert_array_equal(read_conformation("cell.fold.csv").contacts.T, [i, j])

    Path("cell.fold.csv").write_text("user data")
    result = cli("export", small_store, "-o", "cell.fasta", *CELL_OPTIONS)
    assert "cell.fold.csv: the file exists" in result.err
    assert not Path("cell.fasta").exists()


def test_exported_matrix_round_trips_through_load_matrix(cli, small_store):
    cli("export", small_store, "-o", "m.csv", "--variable", "epsilon_true", "-s", "matrix=mj2")
    np.testing.assert_array_equal(load_matrix("m.csv", standardize=False), load_matrix("MJ2"))


@pytest.mark.very_slow
def test_csv_and_netcdf_exports_equal_the_selected_cells(cli, small_store, monkeypatch):
    monkeypatch.setattr(export, "_ROW_BATCH_SIZE", 2000)
    cells = tevol.open(small_store).sel(T_evol=[80], replica=[0, 2])
    select_options = ["-s", "T_evol=80", "-s", "replica=0", "-s", "replica=2"]
    cli("export", small_store, "-o", "counts.csv", "--variable", "counts", *select_options)
    table = pd.read_csv("counts.csv", index_col=list(cells.counts.dims))
    assert table.counts.to_dict() == cells.counts.to_series().to_dict()

    assert cli("export", small_store, "-o", "selection.nc", *select_options).status == 0
    with xr.open_dataset("selection.nc") as exported:
        xr.testing.assert_equal(exported, cells)
        actual_estimate, expected_estimate = (
            tevol.invert(dataset.isel(matrix=0, replica=0, length=0)).epsilon
            for dataset in (exported, cells)
        )
        xr.testing.assert_allclose(actual_estimate, expected_estimate)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "all.fasta"], "one cell; select one, for example with --select matrix=gaussian:1"),
        (["-o", "x.txt"], "x.txt: unsupported output format; the file name must end with"),
        (["-o", "x.zarr"], "x.zarr: only the result of analyze"),
        (["-o", "x.csv", "--variable", "count"], "Did you mean counts?"),
        (["-o", "x.csv", "--variable", "stderr", "--estimator", "loops"], "no stderr from loops"),
        (["-o", "x.nc", "-s", "T_evol=51"], "T_evol=51: the store has only 50, 80"),
        (["-o", "x.nc", "-s", "lenght=12"], "Did you mean length?"),
    ],
)
def test_export_with_invalid_arguments_writes_no_file(cli, small_store, arguments, message):
    result = cli("export", small_store, *arguments)
    assert result.status == 2
    assert message in result.err
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_stderr_export_raises_or_warns_for_estimators_without_standard_errors(tmp_path):
    def estimate_matrix(data):
        return -np.log(data.frequencies)

    cell = tevol.sample("MJ", length=27, T_evol=80, N_seq=1000)
    output_path = tmp_path / "stderr.csv"
    result = tevol.analyze(cell, ["loops", "pseudolikelihood"], bound=False)
    with pytest.raises(tevol.InputError, match="no stderr from estimate_matrix"):
        tevol.export(cell, output_path, "stderr", estimator=estimate_matrix)
    with pytest.raises(tevol.InputError, match="no stderr from loops"):
        tevol.export(result.sel(estimator="loops"), output_path, "stderr")
    assert not output_path.exists()
    with pytest.warns(UserWarning, match="no stderr from loops for"):
        tevol.export(result, output_path, "stderr")
    assert pd.read_csv(output_path).dropna().estimator.unique().tolist() == ["pseudolikelihood"]


@pytest.mark.very_slow
@pytest.mark.parametrize("output_name", ["result.zarr", "result.nc"])
def test_analyze_output_round_trips_and_is_overwritten_only_with_force(
    cli, small_store, output_name
):
    command = ["analyze", small_store, *CELL_OPTIONS, "-o", output_name]
    result = cli(*command)
    assert result.status == 0
    assert result.out == cli(*command[:-2]).out  # -o does not change the printed table
    assert "Warning" not in result.err
    cell = tevol.open(small_store).sel({dim: [label] for dim, label in CELL_LABELS.items()})
    with xr.open_dataset(output_name) as saved_result:
        xr.testing.assert_equal(saved_result, tevol.analyze(cell))

    original_contents = read_directory_contents(".")
    assert f"{output_name}: the file exists" in cli(*command, "--estimator", "loops").err
    assert read_directory_contents(".") == original_contents
    assert cli(*command, "--estimator", "loops", "--force").status == 0
    with xr.open_dataset(output_name) as saved_result:
        assert saved_result.estimator.values.tolist() == ["loops"]
        assert "bound" not in saved_result
    assert [path.name for path in Path().iterdir()] == [output_name]
    assert "not a tevol store" in cli("status", output_name).err


@pytest.mark.slow
@pytest.mark.parametrize("output_name", ["result.zarr", "result.nc"])
def test_export_computes_a_lazy_result_only_once(small_store, tmp_path, output_name):
    result = tevol.analyze(tevol.open(small_store).sel(CELL_LABELS), "loops")
    task_keys = []
    with Callback(pretask=lambda key, *_: task_keys.append(key)):
        result.compute()
        compute_task_count = len(task_keys)
        tevol.export(result, tmp_path / output_name)
    export_task_count = len(task_keys) - compute_task_count
    assert compute_task_count <= export_task_count < 1.5 * compute_task_count


@pytest.mark.very_slow
def test_force_does_not_overwrite_a_store_or_a_result_directory_with_extra_files(
    cli, small_store, peptide_corpus
):
    shutil.copytree(small_store, "sweep.zarr")
    shutil.copytree(peptide_corpus, "corpus.zarr")
    Path("link.zarr").symlink_to("sweep.zarr")
    command = ["analyze", "sweep.zarr", *CELL_OPTIONS, "--estimator", "loops", "--force", "-o"]
    assert cli(*command, "modified.zarr").status == 0
    Path("modified.zarr/notes.txt").write_text("user data")
    original_contents = read_directory_contents(".")
    for output_name in ("sweep.zarr", "corpus.zarr", "link.zarr", "modified.zarr"):
        assert "even --force does not overwrite" in cli(*command, output_name).err
    with pytest.raises(tevol.InputError, match="even --force does not overwrite"):
        tevol.export(tevol.analyze(tevol.open(small_store), "loops"), "sweep.zarr", force=True)
    assert read_directory_contents(".") == original_contents


@pytest.mark.slow
def test_export_labels_selected_sequences_with_their_draw_indices(small_store, tmp_path):
    cell = tevol.open(small_store).sel(CELL_LABELS).squeeze()
    subset = cell.sel(N_seq=100).isel(sequence=[7, 500, 3])  # draw 500 is beyond N_seq
    tevol.export(subset, tmp_path / "a.fasta")
    titles = (tmp_path / "a.fasta").read_text().splitlines()[::2]
    assert titles == [f">{index + 1} energy={cell.energy.values[index]:.8g}" for index in (7, 3)]
    tevol.export(subset, tmp_path / "a.csv", "energy")
    table = pd.read_csv(tmp_path / "a.csv")
    assert table.sequence.tolist() == [7, 3]
    assert table.energy.tolist() == pytest.approx(cell.energy.values[[7, 3]])
    tevol.export(subset, tmp_path / "counts.csv", "counts")
    assert np.triu(pd.read_csv(tmp_path / "counts.csv", index_col=0)).sum() == 2 * cell.n_contacts
    with pytest.raises(tevol.InputError, match="along site"):
        tevol.export(cell.isel(site=slice(2, None)), tmp_path / "b.fasta")


@pytest.mark.slow
def test_csv_export_has_only_the_dimension_and_variable_columns(cli, small_store):
    select_options = [*CELL_OPTIONS, "-s", "N_seq=100"]
    cli("export", small_store, "-o", "s.csv", "--variable", "sequences", *select_options)
    table = pd.read_csv("s.csv")
    assert list(table) == [*tevol.open(small_store).sequences.dims, "sequences"]
    assert table.sequence.max() == 99


@pytest.mark.slow
def test_export_and_write_report_warn_about_an_unequilibrated_cell(small_store, tmp_path):
    cell = tevol.open(small_store).sel(CELL_LABELS)
    cell = cell.assign(equilibrated=~cell.equilibrated)
    with pytest.warns(UserWarning, match="matrix=MJ2 T_evol=50 "):
        tevol.export(cell, tmp_path / "counts.csv", "counts")
    with pytest.warns(UserWarning, match="matrix=MJ2 T_evol=50 "):
        tevol.write_report(cell, tmp_path / "page.html", "loops", folding=False)
