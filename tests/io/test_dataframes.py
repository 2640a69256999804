"""Test CSV output, the dtypes of returned tables, and the parsing of delimited rows."""

import csv
import io
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import tevol
from tevol.io.dataframes import format_csv, format_csv_fields, to_numpy_dtypes
from tevol.io.delimited import SEPARATORS, iter_candidate_tables
from tevol.io.family_table import read_family_table
from tevol.io.output_files import write_table

FORMULA_PREFIXES = tuple("=+-@\t\r")
CELL_TEXTS = st.text("=+-@\t\r\n\",' a", max_size=5)


def parse_cells(text):
    """Return the cells of the CSV `text` as a flat list, in row order."""
    return [cell for row in csv.reader(io.StringIO(text, newline="")) for cell in row]


@given(CELL_TEXTS, CELL_TEXTS, CELL_TEXTS, CELL_TEXTS, st.sampled_from(["str", "category", object]))
def test_format_csv_escapes_formulas_in_labels_and_cells(heading, index_name, label, value, dtype):
    table = pd.DataFrame({heading: [value]}, pd.Index([label], name=index_name), dtype=dtype)
    cells = parse_cells(format_csv(table, index=True))
    assert not any(cell.startswith(FORMULA_PREFIXES) for cell in cells)
    assert [cell.lstrip("'") for cell in cells] == [
        text.lstrip("'") for text in (index_name, heading, label, value)
    ]


@given(
    arrays(st.sampled_from([bool, np.uint8, np.int64, np.float32, np.float64]), 5)
    | arrays(np.float64, 5, elements=st.sampled_from([0.0, -0.0, 47.0, np.nan]))
    | arrays(st.sampled_from([object, "U5", np.dtypes.StringDType()]), 5, elements=CELL_TEXTS)
    | arrays(object, 5, elements=CELL_TEXTS | st.none())
)
def test_format_csv_fields_returns_the_fields_of_format_csv(values):
    expected = format_csv(pd.DataFrame({"value": values, "empty": ""}), header=False)
    assert "".join(format_csv_fields(values, ",\n")) == expected


def test_csv_output_escapes_text_but_not_negative_numbers(tmp_path):
    table = pd.DataFrame({"=3+3": [-1.5, 2], "mixed": ["@a", -1], "number": [-47, np.nan]})
    write_table(table, tmp_path / "table.csv")
    assert (tmp_path / "table.csv").read_text() == "'=3+3,mixed,number\n-1.5,'@a,-47\n2.0,-1,\n"
    text = format_csv(table.assign(other="+b").set_index(["mixed", "other"]), index=True)
    assert text.splitlines()[1] == "'@a,'+b,-1.5,-47"


def test_potential_metadata_is_escaped_in_csv_and_round_trips(tmp_path):
    metadata = {"source": 'a,=3+3;@b,"+c",d', "note": "first\n=3+3"}
    path = tmp_path / "potential.csv"
    replace(tevol.load_potential("CA20"), about=metadata).to_csv(path)
    for separator in ",;":
        rows = csv.reader(path.read_text().splitlines(), delimiter=separator)
        assert not any(cell.startswith(tuple("=+@")) for row in rows for cell in row)
    assert tevol.load_potential(path).about == metadata | {"note": "first =3+3"}


def test_to_numpy_dtypes_makes_nullable_columns_round_trip_through_netcdf(tmp_path):
    columns = {"a": [1, 2], "b": [1, None], "c": [True, False], "d": [True, None], "e": [0.5, None]}
    table = to_numpy_dtypes(pd.DataFrame(columns).convert_dtypes())
    assert table.dtypes.tolist() == [np.int64, np.float64, bool, object, np.float64]
    table.to_xarray().to_netcdf(tmp_path / "table.nc")
    loaded = xr.load_dataset(tmp_path / "table.nc").to_dataframe()
    np.testing.assert_array_equal(loaded.to_numpy(float), pd.DataFrame(columns).to_numpy(float))


@pytest.mark.parametrize("separator", "\t;,")
@given(rows=st.lists(st.lists(st.text('a1#,;\t "\n', max_size=6), max_size=3), max_size=4))
def test_rows_from_csv_writer_round_trip_for_each_separator(separator, rows):
    written_rows = [["id", *row] for row in rows]
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator).writerows(written_rows)
    parsed_rows = list(iter_candidate_tables(buffer.getvalue()))[SEPARATORS.index(separator)]
    expected = [[cell.replace("\n", " ").strip() for cell in row] for row in written_rows]
    assert [row.cells for row in parsed_rows] == expected


def test_family_table_accepts_a_line_break_in_a_quoted_cell(tmp_path):
    path = tmp_path / "families.csv"
    path.write_text('alignment,note,conformation\na.sto,"one\ntwo",a.pdb\nb.sto,,b.pdb\n')
    assert [tuple(row) for row in read_family_table(path, "table")] == [
        ("table, line 2", "a.sto", "a.pdb"),
        ("table, line 4", "b.sto", "b.pdb"),
    ]
