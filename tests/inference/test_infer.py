"""Test `infer` on one alignment of sequences that were sampled on a lattice fold."""

import gzip
import json
import textwrap
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers.support import CASES_DIRECTORY

import tevol
from tevol.alphabet import AMINO_ACIDS, GAP
from tevol.io.alignment import UNKNOWN_RESIDUE, read_alignment
from tevol.reporting import export

FOLD_PATH = CASES_DIRECTORY / "fold48.csv"


def write_fasta(path, sequences):
    """Write the residue codes `sequences` (sequence, site) as FASTA, and return `path`."""
    characters = np.array([*AMINO_ACIDS, "-", "X"])
    records = (
        f">s{index}\n{''.join(characters[sequence])}\n" for index, sequence in enumerate(sequences)
    )
    Path(path).write_text("".join(records))
    return path


def compute_rms_z_score(result, truth):
    """Return the rms of the mean-centred `result.epsilon - truth`, divided by `result.stderr`.

    The value is about 1 if the standard errors are calibrated.
    """
    error = result.epsilon - truth
    return float((((error - error.mean()) / result.stderr) ** 2).mean() ** 0.5)


@pytest.fixture(scope="module")
def cell():
    return tevol.sample("gaussian:1", FOLD_PATH, T_evol=60, N_seq=2000)


@pytest.mark.slow
def test_infer_command_matches_invert_and_writes_a_matrix_that_sample_accepts(cli, cell):
    write_fasta("family.fasta", cell.sequences.values)
    command = ["infer", "family.fasta", "--conformation", FOLD_PATH, "-o", "m.csv"]
    status, stdout, _ = cli(*command, "--json")
    assert status == 0
    assert json.loads(stdout)["sequences"] == 2000

    # The files are in units of T_evol, which is 60.
    fit = tevol.invert(cell).squeeze()
    difference = abs(60 * pd.read_csv("m.csv", index_col=0).to_numpy() - fit.epsilon)
    assert (difference / fit.stderr).max() < 0.05
    stderr_ratio = 60 * pd.read_csv("m.stderr.csv", index_col=0) / fit.stderr.values
    assert np.median(stderr_ratio) == pytest.approx(1, abs=0.1)

    resampled_cell = tevol.sample("m.csv", FOLD_PATH, T_evol=1, N_seq=2000, standardize=False)
    expected_energy = cell.energy.values.mean()
    assert 60 * resampled_cell.energy.values.mean() == pytest.approx(expected_energy, rel=0.05)
    assert cli(*command).status == 2  # m.csv exists


def test_unobserved_pairs_are_nan_in_the_pair_table_and_filled_in_the_matrix(cli, cell):
    write_fasta("few.fa", cell.sequences.values[:5])
    result = cli("infer", "few.fa", "--conformation", FOLD_PATH, "-o", "m.csv")
    assert "never observed" in result.err
    pairs = pd.read_csv("m.pairs.csv")
    assert len(pairs) == 210
    assert (pairs.epsilon.isna() == (pairs.counts == 0)).all()
    assert pd.read_csv("m.csv").notna().all(axis=None)


def test_contacts_of_gaps_and_unknown_residues_are_dropped_and_counted(cell, tmp_path):
    sequences = cell.sequences.values.copy()
    sequences[:500, 3] = GAP
    sequences[500:600, 7] = UNKNOWN_RESIDUE
    fasta_path = write_fasta(tmp_path / "a.fa", sequences)
    with pytest.warns(UserWarning, match="500 gaps and 100 unknown residues dropped"):
        result = tevol.infer(fasta_path, FOLD_PATH, T_evol=60)
    degree = np.bincount(cell.contacts.values.ravel())
    assert result.gaps == 500
    assert result.unknown_letters == 100
    assert result.contacts_dropped == 500 * degree[3] + 100 * degree[7]
    assert compute_rms_z_score(result, cell.epsilon_true) == pytest.approx(1, abs=0.25)
    with pytest.raises(tevol.InputError, match="use pseudolikelihood"):
        tevol.infer(fasta_path, FOLD_PATH, estimator="likelihood")


@pytest.mark.slow
def test_near_duplicates_are_down_weighted_unless_reweight_is_false(cell, tmp_path):
    unique_sequences = cell.sequences.values[:1000]
    duplicates = unique_sequences[:100].repeat(20, 0)
    redundant_sequences = np.random.default_rng(0).permutation(np.r_[unique_sequences, duplicates])
    unique_path = write_fasta(tmp_path / "unique.fa", unique_sequences)
    redundant_path = write_fasta(tmp_path / "redundant.fa", redundant_sequences)
    reference = tevol.infer(unique_path, FOLD_PATH, T_evol=60)
    unweighted = tevol.infer(redundant_path, FOLD_PATH, T_evol=60, reweight=False)
    weighted = tevol.infer(redundant_path, FOLD_PATH, T_evol=60, reweight=None)
    assert not reference.reweighted
    assert not unweighted.reweighted
    assert unweighted.near_duplicate_share == 0.7
    assert weighted.weight.item() == pytest.approx(1000)
    assert (abs(weighted.epsilon - reference.epsilon) / reference.stderr).max() < 0.05
    for result in (unweighted, weighted):
        assert compute_rms_z_score(result, cell.epsilon_true) == pytest.approx(1, abs=0.25)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ["pseudolikelihood", "likelihood"])
def test_infer_detects_a_fixed_composition(tmp_path, estimator):
    dataset = tevol.sample("MJ2", FOLD_PATH, T_evol=40, N_seq=2000, composition="uniform")
    fasta_path = write_fasta(tmp_path / "a.fa", dataset.sequences.values)
    result = tevol.infer(fasta_path, FOLD_PATH, T_evol=40, estimator=estimator)
    assert result.fixed_composition
    assert compute_rms_z_score(result, dataset.epsilon_true) == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("a.fa", ">a\nACDEF\nGHI\n>b\nKL-XP\nQRS"),
        ("a.fa", "\ufeffMy alignment\r\n\r\n>a x\r\nacdef ghi*\r\n\r\n>b\r\nkl.xpqrs*\r\n"),
        ("a.fa", ">a\rACDEFGHI\r>b\rKL-XpqRS\r"),
        ("a.a3m", ">ss_conf\n99999999\n>a\nACDEFGHI\n>b\nKL-XPQRS\n\0"),
        ("a.fa.gz", ">a\nACDEFGHI\n>b\nKL-XPQRS\n"),
        ("a.fa", ">a\nACD..EFGHI\n>b\nKL-wwXPQRS\n"),
        ("a.A2M.gz", "#A2M\n>a\nACDEFGHI\n>b\nmKL-wwXPQRS\n"),
        ("a.a3m", ">f_consensus\nAAAAAAAA\n>aa_dssp\nAAAAAAAA\n>a\nACDEFGHI\n>b\nKL-XPQRS\n"),
        ("a.fa", ">a\nACDE/FGHI\n>b\nKL-X/PQRS\n"),
        ("a.aln", "ACDEFGHI\nKL-XPQRS"),
        ("a.txt", "My own family\r\n\r\nacdefghi\r\nkl-xpqrs\r\n"),
        (
            "a.sto",
            "# STOCKHOLM 1.0\na/1-8 ACD.\nb KL-w\n#=GC RF xxx.\n\na/1-8 EFGHI\nb XPQRS\n//\n",
        ),
        ("a.sto", "# STOCKHOLM 1.0\n#=GS a AC X\na ACDEFGHI\nb KL.XPQRS\n//"),
        ("a.aln", "CLUSTAL W (1.83)\n\na ACDE 4\nb KL-X 3\n   :*\n\na FGHI 8\nb PQRS 7\n"),
    ],
)
def test_read_alignment_parses_each_format_and_dialect_to_the_same_sequences(
    tmp_path, file_name, text
):
    content = text.encode()
    path = tmp_path / file_name
    path.write_bytes(gzip.compress(content) if file_name.endswith("gz") else content)
    expected = [[*range(8)], [8, 9, GAP, UNKNOWN_RESIDUE, 12, 13, 14, 15]]
    assert read_alignment(path, 8).sequences.tolist() == expected


@pytest.mark.parametrize(
    ("file_name", "text", "message"),
    [
        (
            "a.fa",
            f">a\n{'L' * 48}\n>b x\n{'L' * 47}\n",
            "record 2 (b x) has 47 aligned positions, but the preceding records have 48",
        ),
        ("a.fa", ">a\nLLL\n", "record 1 (a) has 3 aligned positions, but the conformation has 48"),
        ("a.a2m", f">a\n{'L' * 40}{'k' * 7}\n", "record 1 (a) has 40 aligned positions"),
        ("a.fa", "", "there are no sequences"),
        ("a.fa", ">a\n>b\n", "record 1 (a) has 0 aligned"),
        (
            "a.fa",
            ">gene\n" + textwrap.fill("ATGGCGTAC" * 16, 60),
            "record 1 (gene) and the following records are DNA",
        ),
        ("a.fa", f">a\n{'L' * 47}1\n", "record 1 (a) has '1' at position 48"),
        ("a.fa", f">a\n{'-' * 48}\n" * 2, "every contact involves a gap"),
        ("a.fa.gz", ">a\nLLL\n", "cannot read it"),
        ("a.fa", f">a\n{'L' * 48}\n", "There is one sequence in a.fa"),
        ("a.fa", f"a\n{'L' * 48}\n>b\n{'L' * 48}\n", "line 2: this sequence has no title"),
        ("a.fa", "??" + "\0".join(f">a\n{'L' * 48}\n" * 3), "not UTF-8"),
        ("a.aln", f"a {'L' * 48}\nb {'L' * 48}\nb {'L' * 48}\n", "b is on 2 lines"),
        ("a.aln", f"{'L' * 48}\n{'L' * 47}\n", "line 2 has 47 aligned positions"),
        ("a.sto", f"# STOCKHOLM 1.0\na {'L' * 48}\nb {'L' * 48}\n", "the file is truncated"),
        ("a.sto", f"# STOCKHOLM 1.0\na {'L' * 48}\n//\n" * 2, "line 5: a second alignment"),
    ],
    ids=range(16),
)
def test_invalid_alignment_is_rejected_with_its_location_and_cause(cli, file_name, text, message):
    Path(file_name).write_text(text)
    status, _, stderr = cli("infer", file_name, "--conformation", FOLD_PATH, "-o", "m.csv")
    assert status == 2
    assert stderr.count("\n") == 1
    assert message in stderr
    assert not Path("m.csv").exists()


@pytest.mark.slow
@pytest.mark.parametrize("composition", ["free", "uniform"])
def test_gaps_and_an_outlier_sequence_do_not_bias_the_estimate(tmp_path, composition):
    dataset = tevol.sample("MJ2", FOLD_PATH, T_evol=50, N_seq=15_000, composition=composition)
    sequences = dataset.sequences.values.copy()
    sequences[0] = np.arange(48) % 7
    sequences[np.random.default_rng(0).random(sequences.shape) < 0.15] = GAP
    with pytest.warns(UserWarning, match="dropped"):
        result = tevol.infer(write_fasta(tmp_path / "a.fa", sequences), FOLD_PATH, T_evol=50)
    assert result.fixed_composition == (composition == "uniform")
    assert compute_rms_z_score(result, dataset.epsilon_true) == pytest.approx(1, abs=0.25)


def test_infer_function_and_command_emit_the_same_warnings(cli, cell):
    sequences = cell.sequences.values[:5].copy()
    sequences[0, 3] = GAP
    write_fasta("few.fa", sequences)
    with pytest.warns(UserWarning, match="dropped|never observed") as records:
        tevol.infer("few.fa", FOLD_PATH)
    stderr = cli("infer", "few.fa", "--conformation", FOLD_PATH, "-o", "m.csv").err
    printed_warnings = stderr.splitlines()[:-2]  # the last two lines describe the output files
    assert printed_warnings == [str(record.message) for record in records]
    assert len(printed_warnings) == 2
    assert {record.filename for record in records} == {__file__}


def test_infer_warns_of_sequences_exported_from_an_unequilibrated_cell(small_store, tmp_path):
    stored_cell = tevol.open(small_store).sel(
        matrix=["MJ2"], T_evol=[80], length=[27], conformation=[1], replica=[2]
    )
    flagged_cell = stored_cell.assign(equilibrated=~stored_cell.equilibrated)
    export.write_fasta(flagged_cell, tmp_path / "a.fa", force=False, allow_unequilibrated=True)
    with pytest.warns(UserWarning, match="not equilibrated"):
        tevol.infer(tmp_path / "a.fa", tmp_path / "a.fold.csv")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_infer_maps_a2m_columns_to_lattice_residues_using_the_first_record(tmp_path):
    (tmp_path / "fold.txt").write_text("RULFRDL")
    (tmp_path / "a.a2m").write_text(">a\nacD--EFgHI\n>b\nklMNPQR.ST\n")
    result = tevol.infer(tmp_path / "a.a2m", tmp_path / "fold.txt")
    assert result.column.values.tolist() == [1, 4, 5, 6, 7]
    assert result.residue_number.values.tolist() == [3, 4, 5, 7, 8]


def test_infer_returns_the_same_result_for_a_file_an_array_and_strings(cell, tmp_path):
    sequences = cell.sequences.values[:200].copy()
    sequences[:20, 5] = GAP
    fasta_path = write_fasta(tmp_path / "a.fa", sequences)
    strings = fasta_path.read_text().split()[1::2]
    with pytest.warns(UserWarning, match="dropped|never observed"):
        file_result, array_result, strings_result = (
            tevol.infer(alignment, FOLD_PATH) for alignment in (fasta_path, sequences, strings)
        )
    assert file_result.equals(array_result)
    assert file_result.equals(strings_result)
    with pytest.raises(tevol.InputError, match="transpose it"):
        tevol.infer(sequences.T, FOLD_PATH)
    with pytest.raises(tevol.InputError, match="A gap is 20"):
        tevol.infer(sequences + 5, FOLD_PATH)
