"""Parse the numbers in users' tables, and reject those with an ambiguous decimal mark.

Spreadsheet formats are accepted, such as 90%, 1,400.5 and 1.400,5.
"""

import math
import re

from tevol.errors import InputError

ColumnCells = dict[int, str]  # the fields of one column, by 1-based line number

_GROUP_SEPARATOR_TO_SPACE = str.maketrans(
    dict.fromkeys("\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}", " ")
    | dict.fromkeys("'\N{RIGHT SINGLE QUOTATION MARK}", " ")
)
_THOUSANDS_MARKS = {".": ",", ",": "."}  # by decimal mark; a space may also separate thousands
_NUMBER_PATTERN_BY_DECIMAL_MARK = {
    decimal: re.compile(
        r"[+-]?(?:"
        rf"(?:\d+|(?P<grouped>[1-9]\d{{0,2}}(?:[{thousands} ]\d{{3}})+))(?:[{decimal}]\d*)?"
        rf"|[{decimal}]\d+"
        r")(?:[eE][+-]?\d+)?",
        re.ASCII,
    )
    for decimal, thousands in _THOUSANDS_MARKS.items()
}
_AMBIGUOUS_MAGNITUDE = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_NUMBER_FORMAT_HINT = "write every number with a decimal point and no thousands separator."


def parse_number(text: str, decimal_mark: str, *, allow_thousands: bool = False) -> float | None:
    """Parse a decimal number, or return None if `text` is not one.

    Parameters
    ----------
    text
        The number, without surrounding whitespace. An exponent that overflows gives infinity.
    decimal_mark
        "." or ",".
    allow_thousands
        Whether the other mark, or a space, may separate thousands.
    """
    if not text.isascii():
        text = text.replace("\N{MINUS SIGN}", "-").replace("\N{EN DASH}", "-")
    match = _NUMBER_PATTERN_BY_DECIMAL_MARK[decimal_mark].fullmatch(text)
    if match is None:
        return None
    if match.lastgroup == "grouped":
        if not allow_thousands:
            return None
        text = text.replace(_THOUSANDS_MARKS[decimal_mark], "").replace(" ", "")
    return float(text.replace(",", "."))


def _parse_formatted_number(field_text: str, decimal_mark: str) -> float | None:
    """Parse a field that may have thousands separators and a percent sign. 90% is 0.9."""
    text = (
        field_text.translate(_GROUP_SEPARATOR_TO_SPACE)
        if "'" in field_text or not field_text.isascii()
        else field_text
    )
    value = parse_number(text.removesuffix("%").strip(), decimal_mark, allow_thousands=True)
    return value / 100 if value is not None and field_text.endswith("%") else value


def is_number(field_text: str) -> bool:
    """Return whether `field_text` is a number with either decimal mark."""
    return any(
        _parse_formatted_number(field_text, mark) is not None
        for mark in _NUMBER_PATTERN_BY_DECIMAL_MARK
    )


def validate_decimal_commas(fields: list[str], source_name: str) -> None:
    """Raise `InputError` if the commas in `fields` could be thousands separators."""
    comma_fields = [
        field_text
        for field_text in fields
        if "," in field_text
        and (value := parse_number(field_text, ",")) is not None
        and math.isfinite(value)
    ]
    # pos=1 skips a sign.
    is_ambiguous = any("." in field_text for field_text in fields) or all(
        _AMBIGUOUS_MAGNITUDE.fullmatch(field_text, pos=0 if field_text[0].isdigit() else 1)
        for field_text in comma_fields
    )
    if comma_fields and is_ambiguous:
        raise InputError(
            f"{source_name}: the comma in {comma_fields[0]} could mark decimals or thousands; "
            f"{_NUMBER_FORMAT_HINT}"
        )


def validate_decimal_points(fields: list[str], source_name: str) -> None:
    """Raise `InputError` if `fields` could be counts with points as thousands separators."""
    point_fields = [field_text for field_text in fields if "." in field_text]
    has_counts = any(field_text.isdigit() and len(field_text) >= 2 for field_text in fields)
    if point_fields and has_counts and all(map(_AMBIGUOUS_MAGNITUDE.fullmatch, point_fields)):
        raise InputError(
            f"{source_name}: the point in {point_fields[0]} could mark decimals or thousands; "
            "write every number with a decimal point, or write integers without thousands "
            "separators."
        )


def describe_non_numeric_column(fields: ColumnCells) -> str | None:
    """Return the reason why `fields` is not a numeric column, or None if it is one.

    A field without digits, such as NA, counts as a missing value.
    """
    if not any(map(is_number, fields.values())):
        example = next(filter(None, fields.values()), None)
        return f"it has text such as {example[:40]!r}" if example else "it is empty"
    for line_number, field_text in fields.items():
        if (
            re.search(r"\d", field_text)
            and not is_number(field_text)
            and not field_text.startswith("#")
        ):
            return f"{field_text[:40]!r} on line {line_number} is not a number"
    return None


def parse_numeric_columns(
    columns: dict[str, ColumnCells], source_name: str, separator: str
) -> dict[str, dict[int, float]]:
    """Return the finite numbers in `columns`, by heading and then by line number. 90% is 0.9.

    Each column has one decimal mark. If all its fields are valid with either mark, as 1,250 is, the
    mark is inferred from the other columns and from the table's `separator`.
    """
    numeric_columns = {
        heading: {
            line_number: field_text
            for line_number, field_text in fields.items()
            if is_number(field_text)
        }
        for heading, fields in columns.items()
    }
    detected_marks = {
        heading: _detect_decimal_mark(fields, f"{source_name}: the column {heading}")
        for heading, fields in numeric_columns.items()
    }
    parsed_columns = {}
    for heading, fields in numeric_columns.items():
        decimal_mark = detected_marks[heading] or _infer_ambiguous_decimal_mark(
            fields, set(filter(None, detected_marks.values())), separator
        )
        if decimal_mark is None:
            ambiguous_line = next(
                k for k, field_text in fields.items() if re.search("[.,]", field_text)
            )
            raise InputError(
                f"{source_name}, line {ambiguous_line}: {fields[ambiguous_line]} in the column "
                f"{heading} could have decimals or thousands after its separator; "
                f"{_NUMBER_FORMAT_HINT}"
            )
        value_by_line = {
            line_number: value
            for line_number, field_text in fields.items()
            if (value := _parse_formatted_number(field_text, decimal_mark)) is not None
        }
        # Zeros are ignored, because 0 and 0% are equal.
        line_by_is_percent = {
            field_text.endswith("%"): line_number
            for line_number, field_text in fields.items()
            if value_by_line[line_number]
        }
        if len(line_by_is_percent) > 1:
            conflict = _format_conflicting_fields(
                fields, line_by_is_percent[True], line_by_is_percent[False]
            )
            raise InputError(
                f"{source_name}: the column {heading} has {conflict}, mixing percentages and plain "
                "numbers; write either all of the values with a % or none."
            )
        parsed_columns[heading] = {
            line_number: value
            for line_number, value in value_by_line.items()
            if math.isfinite(value)
        }
    return parsed_columns


def _detect_decimal_mark(fields: ColumnCells, source_location: str) -> str | None:
    """Return the only decimal mark that is valid for all `fields`, or None if both are.

    Raise `InputError`, naming `source_location`, if neither is.
    """
    invalid_point_line, invalid_comma_line = (
        next(
            (
                k
                for k, field_text in fields.items()
                if _parse_formatted_number(field_text, mark) is None
            ),
            None,
        )
        for mark in _NUMBER_PATTERN_BY_DECIMAL_MARK
    )
    if invalid_point_line and invalid_comma_line:
        conflict = _format_conflicting_fields(fields, invalid_point_line, invalid_comma_line)
        raise InputError(f"{source_location} has {conflict}; {_NUMBER_FORMAT_HINT}")
    if invalid_point_line:
        return ","
    return "." if invalid_comma_line else None


def _format_conflicting_fields(
    fields: ColumnCells, first_line_number: int, second_line_number: int
) -> str:
    return (
        f"{fields[first_line_number]} on line {first_line_number} but {fields[second_line_number]} "
        f"on line {second_line_number}"
    )


def _infer_ambiguous_decimal_mark(
    fields: ColumnCells, table_marks: set[str], separator: str
) -> str | None:
    """Infer the decimal mark of a column in which three digits follow every point or comma.

    `table_marks` has the decimal marks detected in the other columns. Return None if the mark
    remains ambiguous.
    """
    column_marks = set("".join(fields.values())) & set(_NUMBER_PATTERN_BY_DECIMAL_MARK)
    if not column_marks:
        return "."
    if len(column_marks) > 1:
        return None
    # A fixed-precision column has 1.250 and 2.000. In one with 980, the mark may group thousands.
    has_nonzero_integer = any(
        _parse_formatted_number(field_text, ".")
        for field_text in fields.values()
        if not column_marks & set(field_text)
    )
    if table_marks == {","} and column_marks == {"."} and not has_nonzero_integer:
        return None
    if len(table_marks) == 1:
        return next(iter(table_marks))
    if has_nonzero_integer:
        return None
    if column_marks == {"."}:
        return "."
    return "," if separator == ";" else None
