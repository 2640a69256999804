"""Test the alignment readers, their size limits, and the conversion of string arrays."""

import gzip
import io
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from Bio import AlignIO
from hypothesis import given
from hypothesis import strategies as st

import tevol
from tevol.alphabet import AMINO_ACIDS
from tevol.io import alignment_lines
from tevol.io.alignment import read_alignment
from tevol.io.sequence_arrays import to_strings_or_residue_codes

SEQUENCES = ["ACDEFGHI", "KL-XPQHI"]
STOCKHOLM = "# STOCKHOLM 1.0\n"
NEXUS = "#NEXUS\nbegin data;\ndimensions ntax=2 nchar=8;\n"


def read_strings(path, length=0):
    """Read the alignment at `path` as strings, for a conformation of `length` residues."""
    symbols = np.array([*AMINO_ACIDS, "-", "X"])
    alignment = read_alignment(path, length, require_length_match=False)
    return ["".join(symbols[residue_codes]) for residue_codes in alignment.sequences]


def write_text(path, text):
    path.write_text(text)
    return path


@pytest.mark.parametrize(
    "text",
    [
        "2 8\na ACDEFGHI\nb KL-XPQHI\n",
        " 2 8 I\r\na  AC DE\r\nb  KL -X\r\n\r\n   FGHI\r\n   PQHI\r\n",
        "2 8\na ACDE\nFGHI\nb KL-X\nPQHI\n",
        "2 8\nBos taurusACDE\nMus m.    KL-X\n\nFGHI\nPQHI\n",
        "2 8\nfirst_long_name\nACDEFGHI\nsecond_long_name\nKL-XPQHI\n",
        "2 8\na ACDE\nb KL-X\n\na FGHI\nb PQHI\n",
        NEXUS + "matrix\na ACDE\nFGHI b KL-?PQHI;\nend;",
        NEXUS + "format interleave;\nMATRIX\n'a; [1]' AC DE [4]\nb KL-X\n'a; [1]' FGHI\nb PQHI\n;",
        NEXUS + "format gap = ~ matchchar=.;matrix [it's [a]\nnote]\na ACDEFGHI\nb KL~{D E}PQ..;",
        "#nexus\nbegin taxa; dimensions ntax=2; taxlabels matrix b; end;\nbegin characters;\n"
        "dimensions nchar=8; format interleave=no; matrix matrix ACDEFGHI b KL-XPQHI; end;\n"
        "begin trees; tree t = (matrix,b); end;",
        STOCKHOLM + "a AC--DE\nb KLw--X\n#=GC RF xx..xx\n\na FGHI-\nb PQHIW\n#=GC RF xxxx.\n//",
        STOCKHOLM + "a ACDE-FGHI\nb KL.XwPQHI\n//",
        STOCKHOLM + "a acdefghi\nb kl.xpqhi\n//",
    ],
)
def test_phylip_nexus_and_stockholm_layouts_parse_to_the_same_sequences(tmp_path, text):
    assert read_strings(write_text(tmp_path / "a.txt", text)) == SEQUENCES


@pytest.mark.parametrize(
    "file_format",
    ["phylip", "phylip-sequential", "phylip-relaxed", "nexus", "stockholm", "clustal"],
)
@given(st.integers(2, 5), st.sampled_from([20, 50, 51, 110, 1001]), st.integers(0, 99))
def test_read_alignment_recovers_sequences_written_by_biopython(
    tmp_path_factory, file_format, row_count, column_count, seed
):
    symbols = np.random.default_rng(seed).choice([*AMINO_ACIDS, "-"], (row_count, column_count))
    expected = ["".join(row) for row in symbols]
    fasta = io.StringIO("".join(f">protein_{k}\n{text}\n" for k, text in enumerate(expected)))
    path = tmp_path_factory.getbasetemp() / "round_trip.txt"
    AlignIO.convert(fasta, "fasta", path, file_format, "protein")
    assert read_strings(path) == expected


@pytest.mark.parametrize(
    "text", [STOCKHOLM + "a AC.DEFGHI\nb KLMNP.QRS\n//", ">a\nAC.DEFGHI\n>b\nKLMNP.QRS\n"]
)
def test_dots_are_gaps_if_all_rows_have_the_same_dot_count(tmp_path, text):
    assert read_strings(write_text(tmp_path / "a.txt", text), 8) == ["AC-DEFGHI", "KLMNP-QRS"]


def test_stockholm_reference_line_sets_match_columns_regardless_of_conformation_length(tmp_path):
    path = write_text(tmp_path / "a.sto", STOCKHOLM + "a ACwDE\nb KL-MN\n#=GC RF xx.xx\n//")
    alignment = read_alignment(path, 5)
    assert alignment.sequences.shape == (2, 4)
    assert alignment.query_columns.tolist() == [0, 1, -1, 2, 3]


@pytest.mark.parametrize(
    ("file_name", "preamble", "titles", "expected"),
    [
        ("a.fa", "", "HIV1_consensus b c_consensus", "HIV1_consensus b c_consensus"),
        ("a.fa", "", "HIV1_consensus HIV1", "HIV1_consensus HIV1"),
        ("a.a3m", "", "ss_pred HIV1_consensus b", "HIV1_consensus b"),
        ("a.a3m", "", "ss_pred q_consensus q b_consensus", "q b_consensus"),
        ("a.a3m", "#family 1\n", "family_consensus a b", "a b"),
    ],
)
def test_read_alignment_skips_a_consensus_record_only_if_hh_suite_added_it(
    tmp_path, file_name, preamble, titles, expected
):
    text = preamble + "".join(f">{title}\nACDEFGHI\n" for title in titles.split())
    alignment = read_alignment(write_text(tmp_path / file_name, text), 8, keep_titles=True)
    assert alignment.titles == expected.split()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("3 8\na ACDEFGHI\nb KLMNPQRS\n", "PHYLIP header declares 3 sequences of 8"),
        ("2 8\na ACDEFGHI\nb KLMNPQRS\n" * 2, "line 4: a second alignment"),
        ("2 8\na ACDEFGHI\nb ..MNPQRS\n", "gap or the first sequence"),
        ("2 4\nA CD\nE F\nG H\nK LM\n", "both sequential and interleaved"),
        ("2000000 1000\na ACDEFGHI\n", "limit of 1,000,000,000 residues"),
        (NEXUS.replace("=2", "=200000000") + "matrix", "limit of 1,000,000,000 residues"),
        (NEXUS + "matrix a ACDEFGHI b KLMNPQRS", "truncated"),
        (NEXUS + "matrix a ACDEFGHI;", "NTAX=2"),
        (NEXUS + "matrix a ACDEFGHI b KLMNPQR;", "b has 7 columns.*NCHAR=8"),
        (NEXUS + "matrix\na ACDE\nb KLMN\na FGHI\nb PQRS\n;", "INTERLEAVE"),
        (NEXUS + "format datatype=dna; matrix", "DATATYPE=dna"),
        (NEXUS + "format transpose; matrix", "TRANSPOSE"),
        ("#NEXUS\nbegin trees; end;", "no MATRIX"),
        (STOCKHOLM + "a ACDE\nb KLMN\n#=GC RF ....\n//", "no match column"),
    ],
)
def test_invalid_alignment_raises_input_error(tmp_path, text, message):
    with pytest.raises(tevol.InputError, match=message):
        read_strings(write_text(tmp_path / "a.txt", text))


@pytest.mark.parametrize(
    "template",
    [">{}\nACDEFGHI\n", STOCKHOLM + "{} ACDE\n", "1 4\n{} ACDE\n", NEXUS + "matrix {} ACDE"],
)
def test_title_over_the_length_limit_is_rejected(tmp_path, template):
    with pytest.raises(tevol.InputError, match="100,000 characters; the limit is 10,000"):
        read_strings(write_text(tmp_path / "a.txt", template.format("t" * 10**5)))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_size_scan_rejects_an_alignment_over_the_residue_limit_before_parsing(
    tmp_path, monkeypatch, newline
):
    """The invalid residue in record 30 is reached only if the scan accepts the file."""
    text = ">a title\nACDE\nFGHI\n" * 29 + ">a title\nACDE\nFGH1\n"
    path = tmp_path / "a.fa.gz"
    path.write_bytes(gzip.compress(text.replace("\n", newline).encode()))
    monkeypatch.setattr(alignment_lines, "_SCAN_THRESHOLD_BYTES", 100)
    monkeypatch.setattr(alignment_lines, "_SCAN_CHUNK_BYTES", 7)
    for max_residues, message in [(240, "'1' at position 8"), (239, "limit of 239 residues")]:
        monkeypatch.setattr(alignment_lines, "MAX_RESIDUES", max_residues)
        with pytest.raises(tevol.InputError, match=message):
            read_strings(path)


@pytest.mark.skipif("TEVOL_DATA" not in os.environ, reason="needs TEVOL_DATA")
@pytest.mark.parametrize(
    ("file_name", "fasta_name"),
    [
        ("jackhmmer-stockholm/a.sto.gz", "a_match.fasta.gz"),
        ("jackhmmer-stockholm/b.sto.gz", "b_match.fasta.gz"),
        ("alignment-phylip-nexus/a.phy", "plain.fasta"),
        ("alignment-phylip-nexus/b.nex", "plain.fasta"),
    ],
)
def test_real_alignment_parses_to_the_same_sequences_as_its_fasta_version(file_name, fasta_name):
    path = Path(os.environ["TEVOL_DATA"], "faults", file_name)
    assert read_strings(path) == read_strings(path.with_name(fasta_name))


@pytest.mark.parametrize(
    "to_array",
    [
        lambda texts: np.array(texts, "T"),
        lambda texts: np.array([list(text) for text in texts], "T"),
        lambda texts: np.array(texts, "S"),
        lambda texts: xr.DataArray(np.array(texts, "T")),
        lambda texts: pd.array(texts, "string"),
        lambda texts: pd.Series(texts, [5, 3], "str"),
        lambda texts: pd.Series(texts, dtype="category"),
        lambda texts: pd.DataFrame({"sequence": texts}, dtype="string"),
    ],
)
def test_string_array_is_read_like_a_list_of_strings(to_array):
    texts = ["ACDEFGHI", "KLMNPQRS"]
    assert to_strings_or_residue_codes(to_array(texts)) == texts
    cell = tevol.from_sequences(to_array(texts), 0, T_evol=30)
    assert cell.sequences.values.ravel().tolist() == list(range(16))


@pytest.mark.parametrize(
    "sequences",
    [
        ["ACD", np.nan],
        pd.array(["ACD", None], "string"),
        pd.Series(["ACD", None], dtype="str"),
        np.array(["ACD", None], np.dtypes.StringDType(na_object=None)),
    ],
)
def test_missing_value_in_string_array_is_rejected(sequences):
    with pytest.raises(tevol.InputError, match=r"sequences\[1\] has .* not a string"):
        to_strings_or_residue_codes(sequences)
