"""Read a table in which each row names the alignment and the conformation of one family."""

from pathlib import Path
from typing import NamedTuple

from tevol.errors import InputError
from tevol.io.delimited import Row, iter_candidate_tables, read_text

FAMILY_HEADINGS = ("alignment", "conformation")
_FAMILY_HEADER_SEARCH_ROWS = 50


class FamilyEntry(NamedTuple):
    """One row of a family table."""

    source_location: str  # the file and line, for error messages
    alignment: str
    conformation: str


def read_family_table(path: Path, source_name: str) -> list[FamilyEntry]:
    """Read the families in the table at `path`, which error messages call `source_name`.

    An optional column `chain` is appended to the conformation, as FILE:CHAIN. Other columns are
    ignored.
    """
    headings, body = _find_family_header(read_text(path, source_name), source_name)
    column_indices = [headings.index(heading) for heading in FAMILY_HEADINGS]
    entries = []
    for row in body:
        location = f"{source_name}, line {row.line_number}"
        # [alignment, conformation], with "" for a missing field
        fields = ["".join(row.cells[k : k + 1]) for k in column_indices]
        if tuple(map(str.casefold, fields)) == FAMILY_HEADINGS:  # concatenated tables repeat it
            continue
        if not all(fields):
            raise InputError(
                f"{location}: give an alignment and a conformation. The row has "
                f"alignment={fields[0][:40]!r} and conformation={fields[1][:40]!r}."
            )
        if any(row.cells[len(headings) :]):
            raise InputError(
                f"{location}: there are more cells than headings ({len(row.cells)} versus "
                f"{len(headings)}). Put quotes around a name that contains a comma or a space."
            )
        chain = dict(zip(headings, row.cells, strict=False)).get("chain", "").strip("-")
        if chain and not fields[1].endswith(f":{chain}"):
            fields[1] += f":{chain}"
        entries.append(FamilyEntry(location, *fields))
    if not entries:
        raise InputError(
            f"{source_name}: there is no family under the header; expected at least one row."
        )
    return entries


def _find_family_header(text: str, source_name: str) -> tuple[list[str], list[Row]]:
    """Return the case-folded headings of the table in `text`, and the rows below them."""
    candidates = []
    for rows in iter_candidate_tables(text):
        for index, row in enumerate(rows[:_FAMILY_HEADER_SEARCH_ROWS]):
            headings = [field_text.casefold() for field_text in row.cells]
            if all(headings.count(heading) == 1 for heading in FAMILY_HEADINGS):
                candidates.append((headings, rows[index + 1 :]))
    if not candidates:
        raise InputError(
            f"{source_name}: expected a header row that names the columns "
            f"{' and '.join(map(repr, FAMILY_HEADINGS))}, once each, within the first "
            f"{_FAMILY_HEADER_SEARCH_ROWS} rows."
        )
    # A title may contain both headings among other words, so select the row with fewest fields.
    return min(candidates, key=lambda candidate: len(candidate[0]))
