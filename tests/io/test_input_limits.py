"""Test that the file readers reject oversized or incomplete input, in bounded time and memory."""

import gzip
import tracemalloc

import numpy as np
import pytest
from helpers.resource_limits import create_sparse_file

import tevol
from tevol.execution.config import ClusterConfig
from tevol.io.alignment import read_alignment
from tevol.io.amino_acid_table import load_scale
from tevol.io.toml import read_toml
from tevol.model.composition import load_frequencies
from tevol.model.matrices import load_matrix
from tevol.structures.conformation import load_conformation

PROTEIN_SEQUENCE = b"ACDEFGHIKLMNPQRSTVWY"


def measure_peak_bytes_until_error(read, error_pattern):
    """Return the peak memory of `read()`, which must raise an InputError with `error_pattern`."""
    tracemalloc.start()
    try:
        with pytest.raises(tevol.InputError, match=error_pattern):
            read()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("prefix", "repeated_bytes", "message"),
    [
        (b">a\n", PROTEIN_SEQUENCE, "line 1: the record is over the limit"),
        (b">", PROTEIN_SEQUENCE, "line 1: the record is over the limit"),
        (
            b">a\nACDEFGHI\n>b\n",
            PROTEIN_SEQUENCE * 3 + b"\n",
            "line 3: the record is over the limit",
        ),
        (b"", PROTEIN_SEQUENCE * 3 + b"\n", "line 1 has 60 aligned positions"),
        (b">chr1\n", b"ACGT" * 15 + b"\n", "DNA or RNA"),
        (b"", b"\xff\xfe\xfd", "not text"),
        (b"", b">a\n" + PROTEIN_SEQUENCE * 45_000 + b"\n", "has 900,000 aligned positions"),
    ],
    ids=["sequence", "title", "wrapped", "untitled", "genome", "binary", "many-records"],
)
def test_gzipped_alignment_of_3_GB_is_rejected_using_under_50_MB_of_memory(
    tmp_path, prefix, repeated_bytes, message
):
    compressed_megabyte = gzip.compress(repeated_bytes * (10**6 // len(repeated_bytes)))
    path = tmp_path / "big.fa.gz"
    path.write_bytes(gzip.compress(prefix) + compressed_megabyte * 3000)
    assert measure_peak_bytes_until_error(lambda: read_alignment(path, 8), message) < 50e6


def test_read_alignment_accepts_a_file_larger_than_the_per_record_limit(tmp_path):
    path = tmp_path / "wide.a2m"
    path.write_text(f">a\nACDE{'.' * 900_000}FGHI\n" * 15)
    assert read_alignment(path, 8).sequences.tolist() == [[*range(8)]] * 15


@pytest.mark.parametrize(
    "read",
    [
        load_matrix,
        load_frequencies,
        load_conformation,
        tevol.load_potential,
        tevol.Spec.from_toml,
        ClusterConfig.from_toml,
    ],
)
def test_small_file_readers_reject_a_3_GB_file_using_under_50_MB_of_memory(tmp_path, read):
    path = str(create_sparse_file(tmp_path / "big.csv"))
    assert measure_peak_bytes_until_error(lambda: read(path), "over the limit") < 50e6


@pytest.mark.slow
def test_table_reader_does_not_pad_every_row_to_the_longest_line(tmp_path):
    path = tmp_path / "wide.csv"
    path.write_text("A,C" + "," * 5000 + "\n" + "1\n" * 1500)
    peak_bytes = measure_peak_bytes_until_error(
        lambda: load_frequencies(str(path)), "needs one number"
    )
    assert peak_bytes < 10e6


def test_potential_file_with_a_long_comment_loads(tmp_path):
    """A regular expression that backtracks over the comment would not terminate."""
    builtin_potential = tevol.load_potential("CA20")
    path = tmp_path / "p.csv"
    path.write_text(builtin_potential.format_text() + "#" + " " * 100_000 + "x\n")
    loaded_potential = tevol.load_potential(str(path))
    np.testing.assert_array_equal(loaded_potential.epsilon, builtin_potential.epsilon)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a = " + "[" * 50_000 + "]" * 50_000, "line 1: .*limit of 32 levels"),
        ("\na = " + "{b = " * 50_000, "line 2: .*limit of 32 levels"),
        ("'a' . " * 500 + "b = 1", "limit of 32 levels"),
        ("seed = " + "1" * 5000, "limit of 1,000 characters"),
    ],
    ids=["arrays", "tables", "keys", "digits"],
)
def test_toml_over_the_nesting_or_token_limit_is_rejected(tmp_path, text, message):
    path = tmp_path / "a.toml"
    path.write_text(text)
    with pytest.raises(tevol.InputError, match=message):
        tevol.Spec.from_toml(path)


def test_toml_limits_ignore_strings_and_comments(tmp_path):
    value = "[.{" * 50
    quotes = ['"', "'", '"""', "'''"]
    lines = [f"key{index} = {quote}{value}{quote} # {value}" for index, quote in enumerate(quotes)]
    path = tmp_path / "a.toml"
    path.write_text("\n".join([*lines, f"floats = {[0.5] * 50}"]))
    assert list(read_toml(path, "a.toml").values()) == [value] * 4 + [[0.5] * 50]


def test_aaindex_scale_with_missing_values_is_rejected():
    with pytest.raises(tevol.InputError, match="ROSM880104 has no value for P, R"):
        load_scale("ROSM880104")
    assert load_scale("KYTJ820101")[0] == 1.8
