"""Test built-in contact matrices, matrix files, and the objects that are accepted as a matrix."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from aaindex import aaindex3
from hypothesis import given
from hypothesis import strategies as st

import tevol
from tevol import InputError
from tevol.alphabet import AMINO_ACIDS, DISTINCT_PAIRS, THREE_LETTER_CODES
from tevol.model import matrices
from tevol.model.matrices import (
    UNUSABLE_ACCESSIONS,
    describe_published_matrix,
    load_matrix,
    load_published_matrix,
    resolve_matrix,
)

MJ96 = load_matrix("MJ96", standardize=False)


def format_matrix(order=range(20), labels=AMINO_ACIDS, layout="full", separator=",", values=MJ96):
    """Format `values` as a labelled table, with the amino acid indices in `order` on both axes.

    `layout` is "full", or "lower" or "upper" to leave the cells outside that triangle empty.
    """
    lines = [separator.join(["", *(labels[b] for b in order)])]
    for row_index, a in enumerate(order):
        filled_columns = {
            "full": range(20),
            "lower": range(row_index + 1),
            "upper": range(row_index, 20),
        }[layout]
        cells = [
            str(values[a, b]) if column_index in filled_columns else ""
            for column_index, b in enumerate(order)
        ]
        lines.append(separator.join([labels[a], *cells]))
    return "\n".join(lines) + "\n"


def format_modified_matrix(value, *entry_indices):
    """Format MJ96 as a table, with `value` at each (row, column) in `entry_indices`."""
    values = MJ96.astype(object)
    for entry_index in entry_indices:
        values[entry_index] = value
    return format_matrix(values=values)


def load_matrix_from_text(directory, text, encoding="utf-8"):
    """Write `text` to matrix.csv in `directory`, and load it without standardization."""
    (directory / "matrix.csv").write_bytes(text.encode(encoding))
    return load_matrix("matrix.csv", directory, standardize=False)


def compute_mean_energy(matrix, amino_acids):
    """Return the mean of `matrix` over all ordered pairs of `amino_acids`."""
    indices = [AMINO_ACIDS.index(amino_acid) for amino_acid in amino_acids]
    return matrix[np.ix_(indices, indices)].mean()


@pytest.mark.parametrize("name", ["gaussian", "gaussian:7", "MJ", "mj2", "MJ96", "BETM990101"])
def test_built_in_matrix_is_symmetric_and_standardized(name):
    matrix = load_matrix(name)
    np.testing.assert_array_equal(matrix, matrix.T)
    assert matrix[DISTINCT_PAIRS].mean() == pytest.approx(0, abs=1e-12)
    assert matrix[DISTINCT_PAIRS].std() == pytest.approx(30)


def test_published_energies_are_indexed_in_alphabet_order():
    expected_energies = {"CC": -5.44, "LL": -7.37, "FM": -6.56, "KK": -0.12}
    for (a, b), expected in expected_energies.items():
        assert MJ96[AMINO_ACIDS.index(a), AMINO_ACIDS.index(b)] == expected, f"{a}-{b}"


def test_gaussian_matrix_depends_on_its_seed_which_defaults_to_zero():
    np.testing.assert_array_equal(load_matrix("gaussian"), load_matrix("gaussian:0"))
    assert np.abs(load_matrix("gaussian:0") - load_matrix("gaussian:1")).mean() > 20


def test_every_aaindex_record_loads_or_raises_the_expected_error():
    error_messages = {}
    for accession in aaindex3.record_codes():
        try:
            assert np.isfinite(load_matrix(accession)).all()
        except InputError as error:
            error_messages[accession] = str(error)
    accessions_by_cause = {
        "numbers of contacts": ["MIYS960103", "TANS760102"],
        "distances between side chains": ["BONM030104", "BONM030105", "BONM030106"],
        "-49.00": ["ZHAC000102"],
        "not symmetric": ["ZHAC000103", "ZHAC000105"],
        "incomplete": ["GODA950101", "PARB960101", "PARB960102", "ROBB790102"],
    }
    for cause, expected_accessions in accessions_by_cause.items():
        accessions = [accession for accession, text in error_messages.items() if cause in text]
        assert sorted(accessions) == expected_accessions, cause
    assert len(error_messages) == sum(map(len, accessions_by_cause.values()))


@pytest.mark.parametrize("accession", sorted({*aaindex3.record_codes()} - {*UNUSABLE_ACCESSIONS}))
def test_usable_aaindex_record_has_lower_energy_for_favourable_pairs(accession):
    """A record of counts, distances or scores would rank hydrophobic pairs above like charges."""
    matrix = load_published_matrix(accession)
    hydrophobic_energy = compute_mean_energy(matrix, "FILV")
    like_charge_energies = [compute_mean_energy(matrix, group) for group in ("DE", "KR")]
    salt_bridge_energy = matrix[AMINO_ACIDS.index("K"), AMINO_ACIDS.index("E")]
    assert np.nanmin(matrix) < 0
    assert min(hydrophobic_energy, salt_bridge_energy) < np.mean(like_charge_energies)


def test_load_potential_negates_an_aaindex_record_of_scores():
    energies = tevol.load_potential("moog990101").epsilon
    assert energies.loc["F", "I"] == -0.59
    assert energies.loc["K", "K"] == 0.78
    assert "negated" in describe_published_matrix("moog990101")


def test_load_potential_rejects_an_aaindex_record_of_contact_counts():
    with pytest.raises(InputError, match="numbers of contacts, not energies; MIYS960101"):
        tevol.load_potential("MIYS960103")


def test_normalized_aaindex_matrix_loads_with_unit_norm_and_describes_its_outlier():
    matrix = load_matrix("MICC010101", standardize=False)
    assert (matrix[DISTINCT_PAIRS] ** 2).sum() == pytest.approx(1, abs=0.002)
    assert "M-W at 0.98" in describe_published_matrix("MICC010101")


@pytest.mark.very_slow
def test_legacy_store_with_raw_aaindex_matrices_opens_and_verifies(cli, client, monkeypatch):
    grid = {"matrix": ["MOOG990101", "TANS760102"], "T_evol": 80, "length": 12, "N_seq": 100}
    # Write the store as an earlier version did, with the records exactly as in AAindex3.
    with monkeypatch.context() as patch:
        patch.setattr(matrices, "UNUSABLE_ACCESSIONS", {})
        patch.setattr(matrices, "_NEGATED_ACCESSIONS", set())
        tevol.run(tevol.Spec(seed=1, grid=grid), "old.zarr", client=client, progress=False)
    stored_matrix = tevol.open("old.zarr").epsilon_true.sel(matrix="MOOG990101")
    np.testing.assert_allclose(stored_matrix, -load_matrix("MOOG990101"))
    assert cli("verify", "old.zarr").status == 0


@given(
    order=st.permutations(range(20)),
    labels=st.sampled_from([AMINO_ACIDS, THREE_LETTER_CODES]),
    convert_case=st.sampled_from([str.upper, str.lower, str.title]),
    layout=st.sampled_from(["full", "lower", "upper"]),
    separator=st.sampled_from([",", ";", "\t", "  ", ", "]),
    title=st.sampled_from(["", "My matrix, version 2\n\n", "# from a paper\n"]),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_matrix_file_formats_give_the_same_matrix(
    tmp_path_factory, order, labels, convert_case, layout, separator, title, newline, encoding
):
    table_text = convert_case(format_matrix(order, labels, layout, separator))
    text = (title + table_text).replace("\n", newline)
    matrix = load_matrix_from_text(tmp_path_factory.getbasetemp(), text, encoding)
    np.testing.assert_array_equal(matrix, MJ96)


def test_matrix_file_accepts_reversed_rows_and_decimal_commas(tmp_path):
    header, *rows = format_matrix(separator=";").replace(".", ",").splitlines()
    text = "\n".join([header, *rows[::-1]])
    np.testing.assert_array_equal(load_matrix_from_text(tmp_path, text), MJ96)


def test_matrix_file_accepts_labels_in_the_last_column(tmp_path):
    rows = (line.split(",") for line in format_matrix().splitlines())
    text = "\n".join(",".join(row[::-1]) for row in rows)
    np.testing.assert_array_equal(load_matrix_from_text(tmp_path, text), MJ96)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (format_modified_matrix(0.12, (0, 1)), "not symmetric: A-C is 0.12 but C-A is -3.57"),
        (format_modified_matrix("", (0, 1), (1, 0)), "incomplete.*no value for A-C"),
        (format_modified_matrix("inf", (2, 2)), "line 4: D-D is 'inf'.*not a number"),
        (format_matrix(range(19)), "no column for Y"),
        (format_matrix() + format_matrix().splitlines()[1], "lines 2 and 22 are both rows for A"),
        (format_matrix().replace(".", ","), "decimal commas"),
        ("1,2\n3,4\n", "no line names the amino acids"),
        ("\n", "file is empty"),
        ("1" * 1_000_001, "over the limit of 1 MB"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_matrix_file_raises_input_error(tmp_path, text, message):
    with pytest.raises(InputError, match=f"^matrix.csv.*{message}"):
        load_matrix_from_text(tmp_path, text)


def test_error_for_misspelled_matrix_name_has_a_suggestion():
    with pytest.raises(InputError, match="Did you mean gaussian"):
        load_matrix("gausian")


@pytest.fixture(scope="module")
def cell():
    return tevol.sample("MJ2", length=12, T_evol=60, N_seq=30)


@pytest.fixture(scope="module")
def matrix_inputs(tmp_path_factory):
    """Return MJ2, in its published units, as each type of input that is accepted as a matrix."""
    frame = pd.DataFrame(
        load_matrix("MJ2", standardize=False), list(AMINO_ACIDS), list(AMINO_ACIDS)
    )
    path = tmp_path_factory.mktemp("matrix_inputs") / "matrix.csv"
    frame.to_csv(path)
    array = xr.DataArray(frame, dims=["aa_i", "aa_j"])
    three_letter_codes = dict(zip(AMINO_ACIDS, THREE_LETTER_CODES, strict=True))
    upper_mask = np.triu(np.ones((20, 20), bool))
    return {
        "name": "MJ2",
        "file": path,
        "frame": frame.iloc[::-1],
        "three-letter codes": frame.rename(index=three_letter_codes, columns=three_letter_codes),
        "triangular frame": frame.where(upper_mask),
        "array": array.isel(aa_j=slice(None, None, -1)),
        "triangular array": array.where(upper_mask),
        "renamed dimensions": array.rename(aa_i="a", aa_j="b"),
        "lazy fit": xr.Dataset({"epsilon": array.expand_dims(estimator=["custom"])}).chunk(),
        "potential": tevol.load_potential("MJ2"),
    }


@pytest.mark.very_slow
def test_threshold_sample_and_thread_fasta_standardize_every_input_type(
    matrix_inputs, cell, tmp_path
):
    fasta_path = tmp_path / "one.fasta"
    fasta_path.write_text(">one\nACDEFGHIKLMN\n")
    # The sequence is in alphabet order, so each site index is also its residue code.
    sites_i, sites_j = cell.contacts.values.T
    expected_energy = cell.epsilon_true.values[sites_i, sites_j].sum()
    expected_unscaled_E_c = tevol.threshold("MJ2", 27, standardize=False).E_c
    assert expected_unscaled_E_c > -150
    for input_type, matrix in matrix_inputs.items():
        assert tevol.threshold(matrix, 27).E_c == pytest.approx(-374, abs=0.5), input_type
        unscaled_E_c = tevol.threshold(matrix, 27, standardize=False).E_c
        assert unscaled_E_c == expected_unscaled_E_c, input_type
        resampled_cell = tevol.sample(matrix, length=12, T_evol=60, N_seq=30)
        np.testing.assert_array_equal(resampled_cell.sequences, cell.sequences, input_type)
        energy = tevol.thread_fasta(fasta_path, 0, matrix, length=12).energy.item()
        assert energy == pytest.approx(expected_energy), input_type


@pytest.mark.parametrize("standardize", [True, False])
def test_thread_standardizes_only_a_matrix_name_or_file(matrix_inputs, standardize):
    cell = tevol.sample("MJ2", length=12, T_evol=60, N_seq=30, standardize=standardize)
    pair_codes = cell.sequences.values[:, cell.contacts.values]
    unscaled_matrix = load_matrix("MJ2", standardize=False)
    unscaled_energies = unscaled_matrix[pair_codes[..., 0], pair_codes[..., 1]].sum(axis=1)
    for input_type, matrix in matrix_inputs.items():
        expected = cell.energy if input_type in ("name", "file") else unscaled_energies
        np.testing.assert_allclose(
            tevol.thread(cell, matrix).energy.squeeze(), expected, err_msg=input_type
        )
    with pytest.raises(InputError, match=r"whether to standardize MJ2.*`spec`"):
        tevol.thread(cell.drop_attrs(), "MJ2")


def test_unobserved_pairs_are_rejected_by_sample_and_filled_by_thread_fasta(cell, tmp_path):
    fit = tevol.invert(cell, "boltzmann")
    epsilon = fit.epsilon.squeeze()
    assert epsilon.isnull().any()
    with pytest.raises(InputError, match=r"no value for .* `epsilon.fillna"):
        tevol.sample(fit, length=12, T_evol=60, N_seq=1)
    filled_epsilon = epsilon.fillna(epsilon.max(None))
    np.testing.assert_array_equal(
        resolve_matrix(fit, fill_missing=True), resolve_matrix(filled_epsilon)
    )

    # If W is never observed, its entire row and column are NaN.
    epsilon_without_W = epsilon.where((epsilon.aa_i != "W") & (epsilon.aa_j != "W"))
    fasta_path = tmp_path / "one.fasta"
    fasta_path.write_text(f">one\n{'W' * 12}\n")
    result = tevol.thread_fasta(
        fasta_path, 0, epsilon_without_W.to_pandas(), length=12, standardize=False
    )
    expected_energy = cell.n_contacts.item() * epsilon_without_W.max().item()
    assert result.energy.item() == pytest.approx(expected_energy)


@pytest.mark.very_slow
def test_sample_accepts_results_of_infer_and_derive_as_matrices(peptide_corpus, tmp_path):
    fold_path = tmp_path / "fold.txt"
    fold_path.write_text("RRULLFRRDLL")
    sequences = tevol.sample("MJ", fold_path, T_evol=90, N_seq=3000).sequences.values
    fasta_path = tmp_path / "all.fasta"
    fasta_path.write_text(
        "".join(f">s\n{''.join(AMINO_ACIDS[code] for code in row)}\n" for row in sequences)
    )
    for result in (tevol.infer(fasta_path, fold_path), tevol.derive(peptide_corpus)):
        sampled_cell = tevol.sample(result, fold_path, T_evol=90, N_seq=1)
        input_energies = np.asarray(result.epsilon)[DISTINCT_PAIRS]
        expected = 30 * (input_energies - input_energies.mean()) / input_energies.std()
        np.testing.assert_allclose(
            sampled_cell.epsilon_true.values[DISTINCT_PAIRS], expected, atol=1e-9
        )


def test_input_that_is_not_a_single_contact_matrix_raises_input_error(cell, matrix_inputs):
    asymmetric_array = matrix_inputs["array"] + matrix_inputs["array"].isel(aa_j=0, drop=True)
    invalid_inputs_by_message = {
        "unlabelled ndarray": MJ96,
        "CA60 has classes.* 60 flavors": tevol.load_potential("CA60"),
        "design has fields": tevol.load_potential("design"),
        "has no epsilon": cell,
        "not symmetric": asymmetric_array,
        "no line names the amino acids": pd.DataFrame(MJ96),
    }
    for message, matrix in invalid_inputs_by_message.items():
        with pytest.raises(InputError, match=message):
            tevol.threshold(matrix, 27)
        with pytest.raises(InputError, match=message):
            tevol.thread(cell, matrix)
    with pytest.raises(InputError, match=r"Expected one matrix.*'estimator': 2"):
        tevol.threshold(tevol.invert(cell, ["boltzmann", "loops"]), 27)
    with pytest.raises(InputError, match=r"has no values.*`status`"):
        tevol.threshold(tevol.invert(cell.assign(equilibrated=False), "loops"), 27)
