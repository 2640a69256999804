"""Tests of `tevol.mutate`, its heat map and the `mutate` command."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers.peptides import RESIDUE_NAMES, build_helix, write_pdb_or_skip
from matplotlib import pyplot

import tevol
from tevol.potentials.mutations import _MUTANT_BATCH_SIZE

HELIX_SEQUENCE = "MKELAEKLWRAMG"  # the default sequence of build_helix


@pytest.fixture
def dimer_path(tmp_path):
    atoms = build_helix() + build_helix(chain="B", shift=(0, 0, 9))
    return write_pdb_or_skip(tmp_path / "dimer.pdb", atoms)


def substitute_residues(atoms, amino_acid_by_number):
    """Change the residue names in `atoms`, and keep all coordinates."""
    return [
        atom._replace(residue=RESIDUE_NAMES[amino_acid_by_number[atom.number]])
        if atom.number in amino_acid_by_number
        else atom
        for atom in atoms
    ]


@pytest.mark.parametrize("potential", ["oriented", "fold", "CA300", "heavy20", "MJ96"])
def test_delta_E_is_mutant_energy_minus_wild_type_energy(tmp_path, potential):
    atoms = substitute_residues(build_helix(HELIX_SEQUENCE * 2), {12: "A", 15: "L", 16: "K"})
    substitutions_by_mutation = {
        "L15D": {15: "D"},
        "M1W": {1: "W"},
        "A12A": {},
        "A12V+K16E": {12: "V", 16: "E"},
    }
    paths = [
        write_pdb_or_skip(tmp_path / f"{index}.pdb", substitute_residues(atoms, substitutions))
        for index, substitutions in enumerate([{}, *substitutions_by_mutation.values()])
    ]
    wild_type_energy, *mutant_energies = tevol.score(paths, potential).energy
    table = tevol.mutate(paths[0], list(substitutions_by_mutation), potential)
    assert table.mutation.tolist() == list(substitutions_by_mutation)
    expected_delta_E = np.array(mutant_energies) - wild_type_energy
    np.testing.assert_allclose(table.delta_E, expected_delta_E, atol=1e-9)
    assert abs(table.delta_E[0]) > 0.01
    reverse_delta_E = tevol.mutate(paths[1], "D15L", potential).delta_E[0]
    assert reverse_delta_E == pytest.approx(-table.delta_E[0])


def test_scan_covers_every_substitution_and_its_labels_round_trip(dimer_path):
    scan = tevol.mutate(dimer_path)
    assert len(scan) == scan.mutation.nunique() == 2 * 13 * 19
    assert scan.mutation[0] == "A:M1A"
    reversed_scan = tevol.mutate(dimer_path, scan.mutation[::-1])
    pd.testing.assert_frame_equal(reversed_scan[::-1].reset_index(drop=True), scan)
    monomer_scan = tevol.mutate(f"{dimer_path}:A")
    assert monomer_scan.mutation[0] == "M1A"
    assert np.abs(monomer_scan.delta_E - scan.delta_E[: len(monomer_scan)]).max() > 0.1


def test_delta_E_of_multiple_mutant_is_bit_identical_in_any_batch(dimer_path):
    labels = tevol.mutate(dimer_path).mutation.tolist()
    double_labels = [f"{a}+{b}" for a, b in zip(labels, reversed(labels), strict=True)]
    table = tevol.mutate(dimer_path, [*double_labels, "A:M1M+B:K2K"])
    assert len(table) > _MUTANT_BATCH_SIZE
    assert table.delta_E.iloc[-1] == 0
    for row in (0, 100, _MUTANT_BATCH_SIZE - 1, _MUTANT_BATCH_SIZE, 400):
        assert table.delta_E[row] == tevol.mutate(dimer_path, double_labels[row]).delta_E[0]


def test_mutate_predicts_that_proline_and_glycine_destabilize_helix(dimer_path):
    table = tevol.mutate(f"{dimer_path}:A", ["A5P", "A5G", "A5L"])
    proline_delta_E, glycine_delta_E, leucine_delta_E = table.delta_E
    assert proline_delta_E > glycine_delta_E > max(leucine_delta_E, 0)


def test_mutate_returns_same_delta_E_for_equivalent_notations(tmp_path):
    # The new (residue number, insertion code) of the three mutated residues.
    residue_ids = {4: (-3, ""), 5: (52, ""), 6: (52, "A")}
    renumbered_atoms = []
    for atom in build_helix():
        number, insertion_code = residue_ids.get(atom.number, (atom.number + 100, ""))
        renumbered_atoms.append(atom._replace(number=number, insertion=insertion_code))
    sequential_path = write_pdb_or_skip(tmp_path / "sequential.pdb", build_helix())
    expected_delta_E = tevol.mutate(sequential_path, "L4G, A5G E6G").delta_E
    renumbered_path = write_pdb_or_skip(tmp_path / "renumbered.pdb", renumbered_atoms)
    for mutations in (["L-3G", "A52G", "E52AG"], " leu-3gly;p.Ala52Gly\na:GLU52aGLY"):
        table = tevol.mutate(renumbered_path, mutations)
        np.testing.assert_allclose(table.delta_E, expected_delta_E)


@pytest.mark.parametrize(
    ("mutations", "message_pattern"),
    [
        ("A:G4A", r"residue 4 of .* is Leu \(L\), not G"),
        ("L4A", "the chain is ambiguous.*each of A, B. Write CHAIN:L4A"),
        ("C:L4A", "no chain C; it has A, B"),
        ("A:L40A", "no residue 40 .* from 1 to 13"),
        ("A:L4X", "X is not one of the twenty"),
        ("L4GA5", "not a substitution"),
        ("A:p.(Leu4Ala", "not a substitution"),
        (["A:L4A", ""], "'' is not a substitution"),
        ("A:L4", "not a substitution"),
        ("A:L4A+A:L4G", "one residue twice"),
        ("A:G4A A:G5A", "(?s)Leu.*Ala"),
        ("list.csv", "in a Path"),
        ([], "mutations is empty"),
    ],
)
def test_mutate_rejects_invalid_mutations(dimer_path, mutations, message_pattern):
    with pytest.raises(tevol.InputError, match=message_pattern):
        tevol.mutate(dimer_path, mutations)


def test_mutate_excludes_unknown_residue_and_residue_without_frame(tmp_path):
    atoms = [
        atom._replace(residue="UNK") if atom.number == 2 else atom
        for atom in build_helix(HELIX_SEQUENCE * 2)
        if (atom.number, atom.name) != (4, "N")
    ]
    path = write_pdb_or_skip(tmp_path / "p.pdb", atoms)
    with pytest.warns(tevol.StructureRemark), pytest.warns(UserWarning, match="scanned: 2, .* X2"):
        scan = tevol.mutate(path)
    assert set(range(1, 27)) - set(scan.number) == {2, 4}
    with pytest.raises(tevol.InputError, match="not one of the twenty"):
        tevol.mutate(path, "K2A")
    with pytest.warns(tevol.StructureRemark), pytest.raises(tevol.InputError, match="no frame"):
        tevol.mutate(path, "L4A")


@pytest.mark.parametrize("mutations", [None, ["A:L4A", "A:A5G+B:E6K"]])
def test_mutate_table_round_trips_residue_numbers_through_netcdf(dimer_path, tmp_path, mutations):
    table = tevol.mutate(dimer_path, mutations)
    table.set_index("mutation").to_xarray().to_netcdf(tmp_path / "table.nc")
    np.testing.assert_array_equal(xr.load_dataset(tmp_path / "table.nc").number, table.number)
    assert table.number.dtype == (np.float64 if mutations else np.int64)


def test_list_element_is_one_mutant_but_cli_argument_splits_at_commas(cli, dimer_path):
    table = tevol.mutate(f"{dimer_path}:A", pd.Series(["L4A", "A5G E6K", "A5G,E6K"]))
    assert table.mutation.tolist() == ["L4A", "A5G+E6K", "A5G+E6K"]
    rows = json.loads(cli("mutate", f"{dimer_path}:A", "L4A", "A5G,E6K", "--json").out)
    assert [row["mutation"] for row in rows] == ["L4A", "A5G", "E6K"]


def test_substitutions_to_cysteine_are_destabilizing_on_average(dimer_path):
    scan = tevol.mutate(dimer_path)
    assert scan.query("mutant == 'C'").delta_E.mean() > 0


def test_plot_mutations_heat_map_values_equal_scan_delta_E(dimer_path):
    scan = tevol.mutate(dimer_path).sample(frac=1, random_state=0)
    ax = tevol.plot.mutations(scan)
    column_index = [label.get_text() for label in ax.get_xticklabels()].index("B:A11")
    amino_acids = [label.get_text() for label in ax.get_yticklabels()]
    image = ax.images[0].get_array()
    expected_delta_E = scan.set_index("mutation").delta_E["B:A11W"]
    assert image[amino_acids.index("W"), column_index] == expected_delta_E
    assert image[amino_acids.index("A"), column_index] == 0
    pyplot.close("all")


def test_mutate_command_matches_python_api_and_validates_output_paths(cli, dimer_path):
    assert cli("mutate", dimer_path, "--csv", "scan.csv", "--plot", "scan.png").status == 0
    assert Path("scan.png").read_bytes().startswith(b"\x89PNG")
    scan = tevol.mutate(dimer_path)
    np.testing.assert_allclose(pd.read_csv("scan.csv").delta_E, scan.delta_E)

    list_result = cli("mutate", dimer_path, "--list", "scan.csv", "--json")
    list_table = pd.DataFrame(json.loads(list_result.out))
    assert list_table.mutation.tolist() == scan.mutation.tolist()
    assert list_table.delta_E.tolist() == scan.delta_E.tolist()

    assert "scan.png: the file exists" in cli("mutate", dimer_path, "--plot", "scan.png").err
    in_place_result = cli(
        "mutate", dimer_path, "--list", "scan.csv", "--csv", "scan.csv", "--force"
    )
    assert "scan.csv is also an input" in in_place_result.err

    [double_mutant_row] = json.loads(cli("mutate", dimer_path, "A:L4A+B:L4A", "--json").out)
    assert double_mutant_row["number"] is None
    pyplot.close("all")
