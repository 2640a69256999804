"""Tests of the output of `tevol.infer` as a potential for `mutate`, `score` and `rank`."""

import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers.peptides import (
    RESIDUE_NAMES,
    build_random_peptide,
    read_structure_file,
    write_pdb_or_skip,
)
from helpers.planted import sample_with_fields

import tevol
from tevol.alphabet import AMINO_ACIDS
from tevol.reporting.inference import write_single_fit
from tevol.structures.contacts import ContactRule, find_contacts

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

NATIVE_ATOMS = build_random_peptide(3, 44)
ALIGNED_SITES = slice(3, 41)  # the site indices that have a column in the alignment
DATA_DIRECTORY = Path(os.environ.get("TEVOL_DATA", "absent"))


@pytest.fixture(scope="module")
def native_path(tmp_path_factory):
    return write_pdb_or_skip(tmp_path_factory.mktemp("family") / "native.pdb", NATIVE_ATOMS)


@pytest.fixture(scope="module")
def sequences(native_path):
    """Sample an alignment of 400 sequences, with site fields that favour the native sequence."""
    protein = read_structure_file(native_path).protein
    rng = np.random.default_rng(0)
    fields = rng.normal(0, 0.5, (len(protein), 20)) - 3 * np.eye(20)[protein.letters]
    theta = rng.normal(0, 0.2, (20, 20))
    contacts = find_contacts(protein, ContactRule())
    full_sequences = sample_with_fields(theta + theta.T, fields, contacts, 400, rng, sweep_count=5)
    return full_sequences[:, ALIGNED_SITES]


@pytest.fixture(scope="module")
def fit(sequences, native_path):
    return tevol.infer(sequences, native_path, fields="site", T_evol=2)


@pytest.fixture
def matrix_path(fit, tmp_path):
    """Write the files of `fit`, as `tevol infer` does, and return the path of the matrix."""
    return write_single_fit(fit, tmp_path / "matrix.csv")[0]


def convert_to_legacy_format(matrix_path):
    """Clear the corner cell of the matrix, as tevol 0.1.0 wrote it for the default contact rule."""
    pd.read_csv(matrix_path, index_col=0).rename_axis(index=None).to_csv(matrix_path)


def compute_reference_energy(fit, structure_path, rule, sequence=None):
    """Sum the site fields of `fit` over its columns, and its energies over their contacts.

    `sequence` defaults to the sequence of the structure.
    """
    protein = read_structure_file(structure_path).protein
    sequence = sequence or protein.sequence
    sites = (fit.residue_number.values - 1).tolist()
    fields = fit.fields.to_pandas()
    epsilon = fit.epsilon_filled.to_pandas()
    field_energy = sum(fields[sequence[site]].iloc[column] for column, site in enumerate(sites))
    contact_energy = sum(
        epsilon.loc[sequence[i], sequence[j]]
        for i, j in find_contacts(protein, rule).tolist()
        if i in sites and j in sites
    )
    return field_energy + contact_energy


@pytest.mark.parametrize("source_type", ["dataset", "file", "legacy file", "spreadsheet"])
def test_score_and_mutate_include_site_fields(fit, matrix_path, native_path, source_type):
    if source_type == "legacy file":
        convert_to_legacy_format(matrix_path)
    if source_type == "spreadsheet":
        for path in matrix_path.parent.glob("*.csv"):
            reversed_table = pd.read_csv(path)[::-1]
            reversed_table.to_csv(path, sep=";", decimal=",", float_format="%.8g", index=False)
    potential = fit if source_type == "dataset" else matrix_path
    native_energy = compute_reference_energy(fit, native_path, ContactRule())
    assert tevol.score(native_path, potential).energy[0] == pytest.approx(native_energy)

    # The first mutant has one substitution, and the second has both.
    sequence = list(read_structure_file(native_path).protein.sequence)
    substitutions = [f"{sequence[site]}{site + 1}W" for site in (3, 6)]
    table = tevol.mutate(native_path, [substitutions[0], "+".join(substitutions)], potential)
    for site, delta_E in zip((3, 6), table.delta_E, strict=True):
        sequence[site] = "W"
        mutant_energy = compute_reference_energy(fit, native_path, ContactRule(), sequence)
        assert delta_E == pytest.approx(mutant_energy - native_energy)


def test_inferred_potential_preserves_contact_rule(sequences, native_path, matrix_path, tmp_path):
    CB_fit = tevol.infer(sequences, native_path, fields="site", atoms="CB")
    expected_energy = compute_reference_energy(CB_fit, native_path, ContactRule.of("CB"))
    for potential in CB_fit, write_single_fit(CB_fit, tmp_path / "CB.csv")[0]:
        scores = tevol.score(native_path, potential, shuffles=20)
        assert scores.energy[0] == pytest.approx(expected_energy)
        assert scores.z[0] > 3
    convert_to_legacy_format(matrix_path)
    for potential in CB_fit, matrix_path:
        with pytest.raises(tevol.InputError, match="another rule"):
            tevol.load_potential(potential, cutoff=7)


def test_fit_without_fields_loads_as_matrix_with_contact_rule(sequences, native_path, matrix_path):
    fieldless_fit = tevol.infer(sequences, native_path, fields="none")
    fields_path = matrix_path.with_name("matrix.fields.csv")
    stale_fields_text = fields_path.read_text()
    write_single_fit(fieldless_fit, matrix_path)
    fields_path.write_text(stale_fields_text)
    convert_to_legacy_format(matrix_path)
    expected_scan = tevol.mutate(native_path, None, fieldless_fit.epsilon_filled.to_pandas())
    for potential in fieldless_fit, matrix_path:
        pd.testing.assert_frame_equal(tevol.mutate(native_path, None, potential), expected_scan)
        with pytest.raises(tevol.InputError, match="another rule"):
            tevol.load_potential(potential, atoms="CB")


def test_mutate_excludes_residues_without_alignment_column(fit, native_path):
    with pytest.warns(UserWarning, match="no column .*: 6"):
        assert set(tevol.mutate(native_path, None, fit).number) == set(range(4, 42))
    wild_type = read_structure_file(native_path).protein.sequence[0]
    with pytest.raises(tevol.InputError, match=r"1W.*no column"):
        tevol.mutate(native_path, f"{wild_type}1W", fit)


@pytest.mark.parametrize("number_offset", [1, 100])
def test_mutate_scan_with_inferred_potential_is_invariant_to_renumbering(
    fit, native_path, tmp_path, number_offset
):
    atoms = [atom._replace(number=atom.number + number_offset, chain="X") for atom in NATIVE_ATOMS]
    scan = tevol.mutate(write_pdb_or_skip(tmp_path / "copy.pdb", atoms), None, fit)
    np.testing.assert_allclose(scan.delta_E, tevol.mutate(native_path, None, fit).delta_E)


def test_score_difference_of_point_mutant_equals_mutate_delta_E(fit, native_path, tmp_path):
    atoms = [atom._replace(residue="TRP") if atom.number == 7 else atom for atom in NATIVE_ATOMS]
    mutant_path = write_pdb_or_skip(tmp_path / "mutant.pdb", atoms)
    native_energy, mutant_energy = tevol.score([native_path, mutant_path], fit).energy
    wild_type = read_structure_file(native_path).protein.sequence[6]
    delta_E = tevol.mutate(native_path, f"{wild_type}7W", fit).delta_E[0]
    assert mutant_energy - native_energy == pytest.approx(delta_E)
    assert abs(delta_E) > 1


def test_mutate_delta_E_is_unchanged_for_sites_not_in_contact_with_missing_residues(
    fit, native_path, tmp_path
):
    partial_atoms = [atom for atom in NATIVE_ATOMS if atom.number not in (20, 21)]
    partial_path = write_pdb_or_skip(tmp_path / "partial.pdb", partial_atoms)
    with pytest.warns(UserWarning, match="missing 2 of the residues"):
        partial_scan = tevol.mutate(partial_path, None, fit).set_index("mutation")
    # delta_E changes only for the residues that are in contact with a removed residue.
    contacts = find_contacts(read_structure_file(native_path).protein, ContactRule())
    affected_numbers = contacts[np.isin(contacts, (19, 20)).any(1)].ravel() + 1
    unaffected_rows = partial_scan[~partial_scan.number.isin(affected_numbers)]
    complete_scan = tevol.mutate(native_path, None, fit).set_index("mutation")
    assert unaffected_rows.number.nunique() > 10
    np.testing.assert_allclose(
        unaffected_rows.delta_E, complete_scan.delta_E[unaffected_rows.index]
    )


def test_rank_energy_and_gap_of_renumbered_model_match_reference(fit, native_path, tmp_path):
    """The model has the sequence of the native, so the site fields cancel in the gap."""
    scaled_atoms = [atom._replace(xyz=atom.xyz * 1.05) for atom in NATIVE_ATOMS]
    renumbered_atoms = [atom._replace(number=atom.number + 7) for atom in scaled_atoms]
    scaled_path = write_pdb_or_skip(tmp_path / "scaled.pdb", scaled_atoms)
    model_path = write_pdb_or_skip(tmp_path / "model.pdb", renumbered_atoms)
    native_energy = compute_reference_energy(fit, native_path, ContactRule())
    model_energy = compute_reference_energy(fit, scaled_path, ContactRule())
    row = tevol.rank(model_path, fit, native=native_path).models.iloc[0]
    assert row.energy == pytest.approx(model_energy)
    assert row.gap == pytest.approx(model_energy - native_energy)
    assert row.gap != pytest.approx(0)


@pytest.mark.parametrize("scoring_function", [tevol.score, tevol.mutate])
def test_inferred_potential_rejects_homologue_and_unrelated_protein(
    fit, tmp_path, scoring_function
):
    homologue_atoms = [
        atom._replace(residue=RESIDUE_NAMES["W"]) if atom.number % 3 == 0 else atom
        for atom in NATIVE_ATOMS
    ]
    for atoms in homologue_atoms, build_random_peptide(4, 44):
        path = write_pdb_or_skip(tmp_path / "other.pdb", atoms)
        with pytest.raises(tevol.InputError, match=r"other\.pdb is not the protein"):
            scoring_function(path, potential=fit)


@pytest.mark.parametrize("is_legacy_format", [False, True])
@pytest.mark.parametrize("suffix", ["fields", "columns"])
def test_load_potential_error_names_truncated_or_missing_sibling_file(
    matrix_path, suffix, is_legacy_format
):
    if is_legacy_format:
        convert_to_legacy_format(matrix_path)
    sibling_path = matrix_path.with_name(f"matrix.{suffix}.csv")
    pd.read_csv(sibling_path)[:-1].to_csv(sibling_path, index=False)
    with pytest.raises(tevol.InputError, match=f"{sibling_path.name}.* different columns"):
        tevol.load_potential(matrix_path)
    sibling_path.unlink()
    with pytest.raises(tevol.InputError, match=f"{sibling_path.name}, which is missing"):
        tevol.load_potential(matrix_path)


@pytest.mark.parametrize("is_legacy_format", [False, True])
def test_load_potential_rejects_sibling_files_of_another_fit(fit, matrix_path, is_legacy_format):
    rescaled_fit = fit.assign(fields=fit.fields * 1.1, epsilon_filled=fit.epsilon_filled * 1.1)
    shutil.copy(write_single_fit(rescaled_fit, matrix_path.with_name("other.csv"))[0], matrix_path)
    if is_legacy_format:
        convert_to_legacy_format(matrix_path)
    with pytest.raises(tevol.InputError, match="another fit"):
        tevol.load_potential(matrix_path)


def test_matrix_moved_without_fields_file_is_rejected(matrix_path, native_path):
    moved_path = matrix_path.rename(matrix_path.with_name("moved.csv"))
    with pytest.raises(tevol.InputError, match=r"moved\.fields\.csv"):
        tevol.score(native_path, moved_path)
    convert_to_legacy_format(moved_path)
    with pytest.raises(tevol.InputError, match="double-centred"):
        tevol.mutate(native_path, None, moved_path)


def test_joint_fit_potential_is_accepted_by_score_but_not_mutate(
    sequences, native_path, tmp_path, client
):
    alignment_text = "\n".join(
        "".join(AMINO_ACIDS[residue_code] for residue_code in sequence) for sequence in sequences
    )
    write_pdb_or_skip(tmp_path / "a.txt", alignment_text)
    table_path = write_pdb_or_skip(
        tmp_path / "table.csv", f"alignment,conformation\na.txt,{native_path}\n"
    )
    joint_fit = tevol.infer_families(table_path, client=client)
    joint_fit.potential.to_csv(tmp_path / "joint.csv")
    for potential in joint_fit.potential, tmp_path / "joint.csv":
        assert np.isfinite(tevol.score(native_path, potential).energy[0])
        with pytest.raises(tevol.InputError, match="double-centred"):
            tevol.mutate(native_path, None, potential)


def test_invalid_fit_cannot_be_loaded_and_site_fields_cannot_be_saved(fit, tmp_path):
    for invalid_fit, message_pattern in (
        (fit.drop_vars("fields"), "missing 'fields'"),
        (fit.drop_attrs(), "contact_rule"),
        (fit.assign(converged=False), "converged=False"),
        (fit.assign_coords(amino_acid=("column", [""] * 38)), "lattice"),
    ):
        with pytest.raises(tevol.InputError, match=message_pattern):
            tevol.load_potential(invalid_fit)
    potential = tevol.load_potential(fit)
    for save_potential, file_name in (potential.to_csv, "a.csv"), (potential.to_netcdf, "a.nc"):
        with pytest.raises(tevol.InputError, match="site fields"):
            save_potential(tmp_path / file_name)


@pytest.mark.very_slow
@pytest.mark.skipif(not (DATA_DIRECTORY / "families").is_dir(), reason="TEVOL_DATA is not set")
def test_mutate_with_inferred_potential_reproduces_reference_delta_E_of_bpti_mutants(cli):
    directory = DATA_DIRECTORY / "families/PF00014"
    structure = f"{directory}/1BPI.pdb.gz:A"
    cli("infer", directory / "alignment.fasta.gz", "--conformation", structure, "-o", "m.csv")
    mutations = ["F22A", "Y23A", "Y35G", "N43G", "F45A"]
    assert cli("mutate", structure, *mutations, "-p", "m.csv", "--csv", "out.csv").status == 0
    expected_delta_E = [0.98, 5.45, 6.49, 6.34, 11.43]
    np.testing.assert_allclose(pd.read_csv("out.csv").delta_E, expected_delta_E, atol=0.01)
