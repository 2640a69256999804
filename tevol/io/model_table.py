"""Parse a table with one row per structure model, from a spreadsheet, R, pandas or Rosetta."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from tevol.errors import InputError
from tevol.io.delimited import SEPARATORS, Row, iter_candidate_tables, split_lines
from tevol.io.numbers import is_number

FILE_COLUMN = "file"
# The accepted headings of the column of file names, by preference. Rosetta uses "description".
_FILE_HEADINGS = (
    *(FILE_COLUMN, "filename", "file_name", "file name", "path"),
    *("model", "decoy", "name", "description"),
)
_ROSETTA_PREFIX = "SCORE:"
_MODEL_HEADER_SEARCH_ROWS = 50
_DETECTION_ROW_COUNT = 100


class ModelTable(NamedTuple):
    """The unparsed fields of a model table, and the detected separator."""

    # By line number, then by case-folded heading. File names are always under FILE_COLUMN.
    records: dict[int, dict[str, str]]
    separator: str


def parse_model_table(text: str, source_name: str) -> ModelTable:
    """Parse the rows of `text` that name a file. Error messages call the table `source_name`."""
    lines = split_lines(text)
    if any(line.startswith(f"{_ROSETTA_PREFIX} ") for line in lines):
        lines = [
            line[len(_ROSETTA_PREFIX) :] if line.startswith(_ROSETTA_PREFIX) else ""
            for line in lines
        ]
    layout = _detect_table_layout(lines) or _detect_table_layout(
        list(map(_uncomment_header, lines))
    )
    if layout is None:
        raise InputError(
            f"{source_name}: no header names a column `file`, or the table has no score column; "
            "expected a header row with a `file` column and at least one score column."
        )
    separator, rows = layout
    header, *body = rows
    has_row_names = _has_row_names(header, body, separator)
    headings = _parse_headings(header, has_row_names, source_name)
    file_heading = _find_file_heading(header)
    records = {}
    for row in body:
        # Concatenated tables repeat the header, possibly with different columns.
        if file_heading and _find_file_heading(row) == file_heading and not _has_number(row):
            headings = _parse_headings(row, has_row_names, source_name)
        elif _has_number(row):
            records[row.line_number] = _parse_model_record(headings, row, separator, source_name)
        elif len(row.cells) == len(headings):
            records[row.line_number] = {
                heading: field_text
                for heading, field_text in zip(headings, row.cells, strict=True)
                if heading
            }
    return ModelTable(
        {line_number: record for line_number, record in records.items() if record.get(FILE_COLUMN)},
        separator,
    )


def _uncomment_header(line: str) -> str:
    """Remove the `#` that `np.savetxt` puts before a header. Other lines stay commented out."""
    uncommented_line = line.lstrip("# ")
    row = Row(0, re.split(r'[\s,;|"]+', uncommented_line))
    return uncommented_line if _find_file_heading(row) and not _has_number(row) else line


def _has_number(row: Row) -> bool:
    return any(map(is_number, row.cells))


def _find_file_heading(row: Row) -> str | None:
    """Return the first of `_FILE_HEADINGS` that is a field of `row`, ignoring case, or None."""
    fields = [field_text.casefold() for field_text in row.cells]
    return next((heading for heading in _FILE_HEADINGS if heading in fields), None)


def _detect_table_layout(lines: list[str]) -> tuple[str, list[Row]] | None:
    """Return the separator and the rows from the header onward, or None if there is no header.

    A title may resemble a header, so each candidate is scored by the data rows of equal width.
    """
    best_score = (False, False, 0)  # (has a file heading, has data rows, matching row count)
    best_layout = None
    for separator, rows in zip(SEPARATORS, iter_candidate_tables("\n".join(lines)), strict=True):
        # In reverse order, so that a header takes precedence over a title with an equal score.
        for index in reversed(list(_iter_header_candidates(rows))):
            column_count = len(rows[index].cells)
            has_file_heading = _find_file_heading(rows[index]) is not None
            data_rows = [row for row in rows[index + 1 : _DETECTION_ROW_COUNT] if _has_number(row)]
            # A data row has one extra field if it starts with an unlabelled row name.
            matching_row_count = sum(len(row.cells) - column_count in (0, 1) for row in data_rows)
            score = (has_file_heading, bool(data_rows), matching_row_count)
            if score > best_score:
                best_score = score
                best_layout = (separator, rows[index:])
    return best_layout


def _iter_header_candidates(rows: list[Row]) -> Iterator[int]:
    """Yield the indices of the leading `rows` that could be the header."""
    confirmed_headings = set()
    for index, row in enumerate(rows[:_MODEL_HEADER_SEARCH_ROWS]):
        if _has_number(row):
            continue
        if heading := _find_file_heading(row):
            # A title has fewer or different headings. Once data has followed a header, a later row
            # with the same file heading is a repetition of that header.
            is_followed_by_data = index + 1 < len(rows) and _has_number(rows[index + 1])
            if sum(map(bool, row.cells)) > 1 and heading not in confirmed_headings:
                yield index
            if is_followed_by_data:
                confirmed_headings.add(heading)
        elif index == 0 and len(rows) > 1:
            # R and pandas write no heading for the column of row names.
            data_fields = rows[1].cells
            is_heading_missing = not row.cells[0] or len(data_fields) == len(row.cells) + 1
            if is_heading_missing and data_fields[0] and not is_number(data_fields[0]):
                yield index


def _has_row_names(header: Row, body: list[Row], separator: str) -> bool:
    """Return whether `body` has an unlabelled first column of unique names, as R writes."""
    body = [row for row in body if row.cells != header.cells]
    if not all(len(row.cells) == len(header.cells) + 1 and row.cells[-1] for row in body):
        return False
    if len({row.cells[0] for row in body}) < len(body):
        return False
    # A decimal comma also produces an extra field. That is ruled out if the second field is text.
    return separator != "," or not any(is_number(row.cells[1]) for row in body)


def _parse_headings(header: Row, has_row_names: bool, source_name: str) -> list[str]:
    """Return the case-folded headings, with `FILE_COLUMN` for the column of file names."""
    headings = [field_text.casefold() for field_text in header.cells]
    if has_row_names:
        headings.insert(0, "")
    duplicates = [heading for heading in headings if heading and headings.count(heading) > 1]
    if duplicates:
        raise InputError(
            f"{source_name}, line {header.line_number}: two columns have the heading "
            f"{duplicates[0]}; column names must be unique, ignoring case."
        )
    if file_heading := _find_file_heading(header):
        headings[headings.index(file_heading)] = FILE_COLUMN
    elif not headings[0]:
        headings[0] = FILE_COLUMN
    return headings


def _parse_model_record(
    headings: list[str], row: Row, separator: str, source_name: str
) -> dict[str, str]:
    """Return the fields of `row` by heading, or raise `InputError` on a column count mismatch."""
    # The first column may be a row number, which needs no heading.
    unlabelled_fields = [
        field_text
        for k, field_text in enumerate(row.cells)
        if k >= len(headings) or (k and not headings[k])
    ]
    if any(map(is_number, unlabelled_fields)) or any(row.cells[len(headings) :]):
        raise InputError(
            f"{source_name}, line {row.line_number}: there are more values than headings. The row "
            f"has {len(row.cells)} cells and the header names {sum(map(bool, headings))} columns. "
            "Give every column a heading, and put quotes around any name or number that contains a "
            "comma or a space."
        )
    if separator == " " and len(row.cells) < len(headings):
        raise InputError(
            f"{source_name}, line {row.line_number}: there are fewer values than headings "
            f"({len(row.cells)} versus {len(headings)}), which is ambiguous in a space-separated "
            "table. Write NA for a missing value, and put quotes around a heading with a space."
        )
    return {
        heading: field_text
        for heading, field_text in zip(headings, row.cells, strict=False)
        if heading
    }
