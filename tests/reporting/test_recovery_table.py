"""Test the recovery table, and the plain-text report of it that `tevol analyze` prints."""

import re

import numpy as np
import pandas as pd
import pytest

import tevol
from tevol.reporting import recovery
from tevol.reporting.recovery import format_recovery_report

CELL_LABELS = {"matrix": "MJ2", "T_evol": 50, "length": 12, "conformation": 1, "replica": 2}


def test_recovery_table_adds_a_footnote_to_rows_with_an_unmet_assumption(small_store):
    cell = tevol.open(small_store).sel(CELL_LABELS)
    result = tevol.analyze(cell, ["boltzmann", "neighbors", "loops"])
    assumptions = ["a free composition", "", "no threshold E_c"]
    table = recovery.build_recovery_table(
        result.assign(unmet_assumption=("estimator", assumptions))
    )
    assert table.unmet_assumption.tolist() == assumptions * 2
    assert recovery.compute_recovery_medians(table).note.tolist() == ["[1]", "", "[2]"] * 2
    assert list(recovery.iter_assumption_footnotes(table)) == [
        "[1] Unmet assumption of boltzmann: a free composition.",
        "[2] Unmet assumption of loops: no threshold E_c.",
    ]
    assert "note" not in recovery.compute_recovery_medians(table.assign(unmet_assumption=""))


def create_recovery_table(**axis_overrides):
    """Create a recovery table whose error is T_evol + length + 0, 1 or 5, by conformation."""
    cell_axes = {"matrix": ["MJ2"], "T_evol": [30.0], "length": [27], "conformation": [0, 1, 2]}
    fit_axes = {"N_seq": [10000], "estimator": ["loops", "pseudolikelihood"]}
    axes = cell_axes | fit_axes | axis_overrides
    table = pd.MultiIndex.from_product(axes.values(), names=axes).to_frame(index=False)
    error = table.T_evol + table.length + table.conformation.map({0: 0, 1: 1, 2: 5})
    constant_metrics = {"bound": 0.0123, "excess": 12.3, "r": -0.5, "slope": 2.0, "unseen": 0}
    return table.assign(rmsd=error / 1000, error=error, **constant_metrics, unmet_assumption="")


def test_report_shows_and_captions_the_error_range_over_repeats():
    lines = format_recovery_report(create_recovery_table()).splitlines()
    assert lines[0] == "All have matrix=MJ2, T_evol=30, length=27, N_seq=10000."
    assert lines[1].startswith("Medians over 3 conformations. A range is from the least")
    assert lines[3].split()[:5] == ["estimator", "error", "range", "bound", "excess"]
    assert lines[4].split()[:5] == ["loops", "58.0", "57.0-62.0", "0.0123", "12.30"]

    single_cell_report = format_recovery_report(create_recovery_table(conformation=[0]))
    assert "range" not in single_cell_report
    assert "no spread" in single_cell_report

    partial_table = create_recovery_table()
    partial_table.loc[partial_table.conformation == 2, "error"] = np.nan
    assert re.search(r"loops .* 57.5 +57.0-58.0 .* 2/3", format_recovery_report(partial_table))
    assert format_recovery_report(partial_table[:0]) == "No cell has finished."


def test_report_summarizes_a_long_table_unless_full_is_set():
    axes = {"matrix": [f"gaussian:{seed}" for seed in range(50)], "T_evol": [30.0, 50.0, 80.0]}
    table = create_recovery_table(**axes, length=[27, 80], N_seq=[100, 10000])
    summary = format_recovery_report(table)
    full_report = format_recovery_report(table, full=True)
    assert max(map(len, (summary + "\n" + full_report).splitlines())) <= 100
    assert len(summary.splitlines()) < 50
    for expected_text in ("1,200 rows", "--full", "12 of its 50 values", "57.0-165"):
        assert expected_text in summary
    assert re.search(r"\n +80 +136 +136\n", summary)

    assert full_report.count("pseudolikelihood") == 600
    for block in full_report.split("\n\n")[1:]:
        heading, _, *lines = block.splitlines()
        labels = dict(pair.split("=") for pair in heading.split(", "))
        expected_errors = [
            T_evol + int(labels["length"]) + 1 for T_evol in (30, 50, 80) for _ in range(4)
        ]
        assert [float(line.split()[-8]) for line in lines] == expected_errors
        # A row omits its T_evol if the previous row has the same, and so starts with N_seq.
        leading_labels = [line.split()[0] for line in lines[::2]]
        assert leading_labels == ["30", "10000", "50", "10000", "80", "10000"]


@pytest.mark.very_slow
def test_analyze_command_prints_every_row_with_full_option(cli, small_store, monkeypatch):
    monkeypatch.setattr("tevol.reporting.recovery.MAX_TABLE_ROW_COUNT", 3)
    command = ["analyze", small_store, "--estimator", "loops", "-s", "length=12"]
    assert "has 8 rows, so this is a summary" in cli(*command).out
    assert cli(*command, "--full").out.count("loops") == 8
