"""Read small delimited text tables, written manually or exported from a spreadsheet."""

import contextlib
import csv
import gzip
import math
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pandas as pd

from tevol.errors import InputError
from tevol.io.numbers import parse_number

MAX_FILE_BYTES = 1_000_000
MAX_ROW_LINES = 100
SEPARATORS = ("\t", ";", ",", "|", " ")
COMMENT_PATTERN = re.compile(r'[ "]*#(?!N/A|[A-Z/0]+[!?])')  # excludes #N/A, #DIV/0! and the like


@dataclass(frozen=True)
class Row:
    """The fields of one table row, and the 1-based number of the line on which it starts."""

    line_number: int
    cells: list[str]


def read_text(path: Path, source_name: str, max_bytes: int = MAX_FILE_BYTES) -> str:
    """Read the UTF-8 file at `path`, which may be gzipped, and must not exceed `max_bytes`.

    Error messages call the file `source_name`.
    """
    open_file = gzip.open if path.suffix.casefold() == ".gz" else open
    try:
        with open_file(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            text: str = file.read(max_bytes + 1)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{source_name}: cannot read {path}: {cause}.") from None
    if len(text) > max_bytes:
        raise InputError(
            f"{source_name}: the file size is over the limit of {max_bytes // 10**6} MB; check "
            f"that {path} is the intended file."
        )
    if "\0" in text:
        raise InputError(
            f"{source_name}: the file is not UTF-8 text (NUL byte found); save it as 'CSV UTF-8'."
        )
    if not text.strip():
        raise InputError(f"{source_name}: the file is empty.")
    return text


def split_lines(text: str) -> list[str]:
    """Split `text` at CR and LF only. `str.splitlines` also splits at valid field characters."""
    return text.replace("\r\n", "\n").replace("\r", "\n").split("\n")


def iter_candidate_tables(text: str) -> Iterator[list[Row]]:
    """Yield the rows of `text` once for each of `SEPARATORS`, without empty rows or # comments.

    A quoted field may span lines, and its line breaks become spaces.
    """
    lines = split_lines(text)
    for separator in SEPARATORS:
        yield list(iter_rows(lines, separator))


def iter_rows(lines: list[str], separator: str) -> Iterator[Row]:
    """Lazily yield the rows of `lines` for one `separator`, without empty rows or # comments."""
    for row in _parse_rows(lines, separator):
        if any(row.cells) and not COMMENT_PATTERN.match(lines[row.line_number - 1]):
            yield row


def read_named_columns(
    path: Path, headings: list[str], max_bytes: int = MAX_FILE_BYTES
) -> pd.DataFrame:
    """Read the columns named in `headings` as text, indexed by line number."""
    return parse_named_columns(read_text(path, str(path), max_bytes), headings, str(path))


def parse_named_columns(text: str, headings: list[str], source_name: str) -> pd.DataFrame:
    """Return the columns of `text` named in `headings` as strings, indexed by line number.

    The header must be in the first 100 rows. Error messages call the table `source_name`.
    """
    for rows in iter_candidate_tables(text):
        for header_index, header in enumerate(rows[:100]):
            header_fields = [field_text.casefold() for field_text in header.cells]
            if all(heading.casefold() in header_fields for heading in headings):
                column_indices = [header_fields.index(heading.casefold()) for heading in headings]
                records = {
                    row.line_number: ["".join(row.cells[k : k + 1]) for k in column_indices]
                    for row in rows[header_index + 1 :]
                }
                return pd.DataFrame(list(records.values()), list(records), headings)
    raise InputError(
        f"{source_name}: expected a header row with the columns {', '.join(map(repr, headings))}."
    )


def _parse_rows(lines: list[str], separator: str) -> Iterator[Row]:
    """Yield the rows of `lines`. If `separator` is a space, any run of whitespace separates."""
    if separator == " ":
        lines = [" ".join(line.split()) for line in lines]
    index = 0
    while index < len(lines):
        line = lines[index]
        if '"' not in line or line.lstrip().startswith("#"):
            fields = line.split(separator)
            line_count = 1
        else:
            fields, line_count = _parse_quoted_row(lines[index : index + MAX_ROW_LINES], separator)
        yield Row(index + 1, [field_text.strip().strip("'") for field_text in fields])
        index += line_count


def _parse_quoted_row(lines: list[str], separator: str) -> tuple[list[str], int]:
    """Return the fields of the first row in `lines`, and the number of lines that it spans.

    A row spans several lines only if it is valid CSV, so an unmatched quote consumes no other rows.
    """
    create_reader = partial(csv.reader, delimiter=separator, skipinitialspace=True)
    with contextlib.suppress(csv.Error):
        reader = create_reader((f"{line}\n" for line in lines), strict=True)
        return [field_text.replace("\n", " ") for field_text in next(reader)], reader.line_num
    with contextlib.suppress(csv.Error):  # raised for a field over csv.field_size_limit()
        return next(create_reader(lines[:1])), 1
    return lines[0].split(separator), 1


def parse_finite_number(field_text: str) -> float | None:
    """Return the finite number in `field_text`, or None. The decimal mark is `.` or `,`."""
    value = parse_number(field_text, "," if "," in field_text else ".")
    return value if value is not None and math.isfinite(value) else None
