"""Test the number parser that all table readers use."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tevol.errors import InputError
from tevol.io.delimited import parse_finite_number
from tevol.io.numbers import parse_number, validate_decimal_commas


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.floats(allow_nan=False, allow_infinity=False), st.sampled_from(".,"))
def test_number_parsers_round_trip_floats_with_either_decimal_mark(value, decimal_mark):
    assert parse_finite_number(repr(value).replace(".", decimal_mark)) == value
    grouped_text = f"{value:,}"
    if decimal_mark == ",":
        grouped_text = grouped_text.translate(str.maketrans(".,", ",."))
    assert parse_number(grouped_text, decimal_mark, allow_thousands=True) == value


@pytest.mark.parametrize("cell", ["1 250", "1,250.5", "1.250,5", "1,250,000", "5%", "1e999", "nan"])
def test_parse_finite_number_returns_none_for_grouped_percent_or_nonfinite_text(cell):
    assert parse_finite_number(cell) is None


@pytest.mark.parametrize("cells", [["1,250", "3"], ["\N{MINUS SIGN}1,250"], ["0,5", "0.5"]])
def test_validate_decimal_commas_rejects_a_possible_thousands_separator(cells):
    with pytest.raises(InputError, match=f"table.csv.*{cells[0]}"):
        validate_decimal_commas(cells, "table.csv")
