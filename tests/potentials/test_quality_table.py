"""Tests of the model quality table of `tevol.rank`: its formats, and the match of rows to files."""

import math
from pathlib import Path

import pytest
from helpers.peptides import PII_TORSIONS, build_helix, build_peptide, write_pdb_or_skip

import tevol
from tevol.potentials.quality_table import QualityTable

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

MODEL_FILES = ["t/m0.pdb", "t/m1.pdb", "t/m2.pdb"]
SAME_NAME_FILES = ["run1/pred/m0.pdb", "run2/pred/m0.pdb"]


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load_table(text, model_files=MODEL_FILES):
    """Write `text` to a file, and read it as the QualityTable of `model_files`."""
    table_path = write_pdb_or_skip(Path("q.txt"), text)
    return QualityTable(table_path, [Path(file).absolute() for file in model_files])


def read_q_values(text, model_files=MODEL_FILES):
    """Return the column q of the table `text` for each of `model_files`, with None for NaN."""
    table = load_table(text, model_files)
    values = (table.get_metrics(Path(file).absolute())["q"] for file in model_files)
    return [None if math.isnan(value) else value for value in values]


def format_table(separator="\t", **cells_by_heading):
    """Return the text of a table with a row for each of MODEL_FILES and a column per keyword."""
    metric_columns = ([heading, *cells] for heading, cells in cells_by_heading.items())
    rows = zip(["file", *MODEL_FILES], *metric_columns, strict=True)
    return "\n".join(separator.join(row) for row in rows)


@pytest.mark.parametrize(
    ("cells", "adjacent_cell", "expected"),
    [
        (["90%", "7,5 %", "0"], "1", [0.9, 0.075, 0]),
        (["-1,400.5", "-980", "1,000,000"], "1", [-1400.5, -980, 1e6]),
        (["-1.400,5", "-980", "1.250"], "1", [-1400.5, -980, 1250]),
        (["1\N{NO-BREAK SPACE}250", "1'300.5", "\N{MINUS SIGN}2e1"], "1", [1250, 1300.5, -20]),
        (["1,250", "980", "720"], "0.9", [1250, 980, 720]),
        (["1.250", "980", "720"], "0,9", [1250, 980, 720]),
        (["1,250", "2,375", "3"], "0,9", [1.25, 2.375, 3]),
        (["1,250", "0,375", "980"], "0.9", [1.25, 0.375, 980]),
        (["1.250", "2.375", "0"], "1", [1.25, 2.375, 0]),
        (["NA", "#DIV/0!", "2"], "1", [None, None, 2]),
    ],
)
def test_quality_table_detects_number_format_per_column(cells, adjacent_cell, expected):
    assert read_q_values(format_table(q=cells, other=[adjacent_cell] * 3)) == expected


@pytest.mark.parametrize(
    ("text", "message_pattern"),
    [
        (
            format_table(q=["1,250", "980", "720"]),
            "line 2: 1,250 in the column q could have decimals",
        ),
        (format_table(q=["-955", "-1.104", "-870"]), "line 3: -1.104 in the column q could have"),
        (format_table(q=["1,250", "1,300", "2,100"]), "decimals or thousands"),
        (format_table(q=["0,5", "0.6", "1"]), "has 0,5 on line 2 but 0.6 on line 3"),
        (format_table(q=["90%", "0.8", "70%"]), "with a % or none"),
        ("file,q\nm0,0,9\nm1,1,8", "line 2: there are more values than headings"),
        ("q,file\n1,9,m0\n2,8,m1", "line 2: there are more values than headings"),
        ("file,q,,\nm0,1,250,\nm1,980,,", "line 2: there are more values than headings"),
        ("file p q\nm0 1 2\nm1 2", "line 3: there are fewer values than headings"),
        ("file,q,Q\nm0,1,2", "two columns have the heading q"),
        ("file,q\nm0,1\nt/m0,2", "lines 2 and 3 are two different rows"),
        ("file,q\nm0.pdb,1\nm0,2", "lines 2 and 3 are two different rows"),
        ("file,q\nm0,1\nt/m0.pdb,2", "lines 2 and 3 are two different rows"),
        ("# scores\nm0 1\nm1 2", "no header names a column"),
        ("file,q\nm0,<1\nm1,2", "no column other than the file names has numbers.*'<1' on line 2"),
    ],
)
def test_quality_table_rejects_ambiguous_or_malformed_file(text, message_pattern):
    with pytest.raises(tevol.InputError, match=message_pattern):
        load_table(text)


@pytest.mark.parametrize("separator", ",;\t")
def test_quality_table_parses_quoted_cell_that_spans_lines(separator):
    multiline_cells = ['"see\nm1.pdb,7,x"', '"a\r\n\r\n# b"', "c\u2028d"]
    text = format_table(separator, q=["1", "2", "3"], note=multiline_cells)
    with pytest.warns(UserWarning, match="column note"):
        assert read_q_values(text) == [1, 2, 3]


def test_quality_table_ignores_non_numeric_column_with_warning():
    text = format_table(q=["1", "2", "3"], method=["af2"] * 3, lddt=["0.9", "about 0.8", "0.7"])
    with pytest.warns(UserWarning, match="method is ignored.*lddt is ignored: 'about 0.8' on"):
        assert load_table(text).columns == ["q"]


@pytest.mark.parametrize(
    "text",
    [
        "SEQUENCE: \nSCORE: q rms description\nSCORE: 1 9 m0\nSCORE: 2 9 m1\nSCORE: 3 9 m2",
        "SCORE: q p description\nSCORE: 1 9 m0\nSCORE: p q description\nSCORE: 9 2 m1\n"
        "REMARK 7 silent\nSCORE: 9 3 m2",
        '"file" "q"\n"7" "m0.pdb" 1\n"2" "m1.pdb" 2\n"3" "m2.pdb" 3',
        '"q"\t"file"\n"1"\t1\t"m0.pdb"\n"3"\t2\t"m1.pdb"\n"2"\t3\t"m2.pdb"',
        '"p" "q"\n"m0.pdb" 9 1\n"m1.pdb" 9 2\n"m2.pdb" 9 3',
        '"","file","q"\n"1","m0",1\n"2","m1",2\n"3","m2",3',
        "# file q\nm0 1\n# m0 7\nm1 2\nm2 3",
        "# Model scores\n#file,q\n# ----\nm0,1\nm1,2\nm2,3",
        "#  Model  q  RMS\n1  m0.pdb  1  9\n2  m1.pdb  2  9\n3  m2.pdb  3  9",
        "# file q p\nm0 1 9\n# file p q\nm1 9 2\nm2 9 3",
        "# file p\nfile q\nm0 1\nm0.pdb 1\nm1 2\nm2 3",
        ",q\nm0,1\nm1,2\nm2,3",
        "Model scores\n\nName q\nm0 1\nm1 2\nm2 3\nm2 3",
        "model;file;q\n7;m0;1\n8;m1;2\n9;m2;3",
    ],
)
def test_quality_table_reads_same_values_from_formats_of_other_programs(text):
    assert read_q_values(text) == [1, 2, 3]


@pytest.mark.parametrize(
    ("row_path", "model_files", "expected"),
    [
        ("run1/pred/m0.pdb", SAME_NAME_FILES, [1, None]),
        ("run1/pred/m0.pdb", SAME_NAME_FILES[1:], [None]),
        (".\\RUN2\\pred\\m0", SAME_NAME_FILES, [None, 1]),
        ("un1/pred/m0.pdb", SAME_NAME_FILES, [None, None]),
        ("/no/such/cluster/run1/pred/m0.pdb", SAME_NAME_FILES, [1, None]),
        ("/no/such/cluster/run1/pred/m0.pdb", SAME_NAME_FILES[1:], [None]),
        ("C:\\data\\run2\\pred\\m0.pdb", SAME_NAME_FILES, [None, 1]),
        ("/no/such/cluster/m0.pdb", ["m0.pdb"], [1]),
        ("m0.pdb", ["m0.cif", "m0.pdb.gz"], [None, 1]),
        ("m0.pdb", ["m0.cif", "native.pdb"], [1, None]),
        ("m0.pdb", ["M0.pdb", "m0.pdb"], [None, 1]),
    ],
)
def test_quality_table_matches_row_to_model_file_by_path_suffix(row_path, model_files, expected):
    assert read_q_values(f"file,q\n{row_path},1", model_files) == expected


def test_quality_row_with_existing_absolute_path_matches_only_that_file():
    unrelated_path = write_pdb_or_skip(Path("old/t/m0.pdb").absolute(), "")
    model_path = write_pdb_or_skip(Path("t/m1.pdb").absolute(), "")
    assert read_q_values(f"file,q\n{unrelated_path},1\n{model_path},2") == [None, 2, None]


def test_quality_row_matching_several_files_is_rejected_unless_target_column_selects_one():
    for row_path, model_files in (
        ("m0.pdb", SAME_NAME_FILES),
        ("pred/m0.pdb", SAME_NAME_FILES),
        ("m0", ["m0.pdb", "m0.cif"]),
    ):
        with pytest.raises(tevol.InputError, match=f"line 2: {row_path} matches both"):
            load_table(f"file,q\n{row_path},1", model_files)
    assert read_q_values("target,file,q\nb,m0,1\nc,m0,2", ["a/m0.pdb", "b/m0.pdb"]) == [None, 1]
    assert read_q_values("target,file,q\nrun2,pred/m0,1", SAME_NAME_FILES) == [None, 1]
    assert read_q_values("file,q\nm0.pdb,1\nm0.cif,2", ["m0.cif"]) == [2]


def test_quality_table_matches_rows_to_multi_model_file_by_model_number():
    path = Path("decoys.pdb").absolute()
    table = load_table("file,q\ndecoys.pdb,7\ndecoys.pdb#2,2\ndecoys#3,3", [path])
    values = [table.get_metrics(path, model_number)["q"] for model_number in (None, 1, 2, 3)]
    assert values == pytest.approx([7, math.nan, 2, 3], nan_ok=True)


def test_quality_table_rejects_conflicting_rows_with_and_without_model_number():
    with pytest.raises(tevol.InputError, match="lines 2 and 3 are two different rows"):
        read_q_values("file,q\nm0.pdb,1\nm0.pdb#1,2")


def test_rank_warns_about_unmatched_model_and_prefixes_reserved_column_names():
    sequence = "MKLLLLEAWRDIVGSTYNQF"
    model_atoms = build_peptide(sequence, [(-60, -45)] * 12 + [PII_TORSIONS] * 8)
    for model_file in SAME_NAME_FILES:
        write_pdb_or_skip(Path(model_file), model_atoms)
    write_pdb_or_skip(Path("q.csv"), f"file,breaks,coverage\n{SAME_NAME_FILES[0]},5,50%")
    native_path = write_pdb_or_skip(Path("native.pdb"), build_helix(sequence))
    with pytest.warns(UserWarning, match="missing a value for 1 of the models, such as run2"):
        models = tevol.rank(SAME_NAME_FILES, "MJ96", native=native_path, quality="q.csv").models
    matched_row = models.iloc[0]
    assert matched_row.given_breaks == 5
    assert matched_row.given_coverage == 0.5
    assert matched_row.coverage == 1
