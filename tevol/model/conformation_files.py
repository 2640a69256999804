"""Read lattice conformations and competing folds from text files.

A conformation file has a table of two or three coordinates, or a string of moves. A competitors
file has one fold per line: a string of moves, or x y z for each residue in turn.
"""

import itertools
import re
import statistics
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tevol.errors import InputError
from tevol.io.delimited import (
    COMMENT_PATTERN,
    Row,
    iter_candidate_tables,
    parse_finite_number,
    read_text,
)
from tevol.model.conformation import (
    MOVE_VECTORS,
    Conformation,
    compute_site_keys,
    create_lattice_conformation,
    format_moves,
    parse_moves,
)

_AXIS_NAMES = ("x", "y", "z")
_MAX_COORDINATE = 10**9

MAX_COMPETITOR_RESIDUES = 5 * 10**6  # summed over the folds of a file
_MAX_COMPETITOR_FILE_BYTES = 10**8
_FOLD_SEPARATOR_PATTERN = re.compile(r"""[\s,;|"'()\[\]]+""")
_MOVES_PATTERN = re.compile(f"[{''.join(MOVE_VECTORS)}]+")
_COORDINATES_PATTERN = re.compile(r"(?:[+-]?\d{1,9}(?:\.\d*)?(?:E[+-]?0?\d)? )+", re.ASCII)


def read_conformation(file_name: str, base_directory: Path = Path()) -> Conformation:
    """Read the lattice conformation in the file `file_name`, relative to `base_directory`."""
    text = read_text(base_directory / Path(file_name).expanduser(), file_name)
    table = _find_coordinate_table(text)
    coordinates = (
        _parse_coordinate_table(*table, file_name) if table else _parse_move_text(text, file_name)
    )
    return create_lattice_conformation(file_name, coordinates)


def _find_coordinate_table(text: str) -> tuple[list[Row], dict[str, int] | None] | None:
    """Return the coordinate rows and each axis's column index, or None if `text` is not a table.

    The column indices are None if no header names the axes.
    """
    if table := _find_rows_with_axis_header(text, 3):
        return table
    table = _find_rows_with_axis_header(text, 2)
    if table and _is_complete_planar_table(*table):
        return table
    candidates = [
        list(itertools.dropwhile(_is_title_row, rows)) for rows in iter_candidate_tables(text)
    ]
    if not any(candidates):
        return None
    return max(candidates, key=lambda rows: sum(map(_count_numeric_fields, rows))), None


def _find_rows_with_axis_header(
    text: str, axis_count: int
) -> tuple[list[Row], dict[str, int]] | None:
    """Return the rows below the first header with `axis_count` axes, and each axis's column."""
    for rows in iter_candidate_tables(text):
        for header_index, header in enumerate(rows):
            headings = [field_text.casefold() for field_text in header.cells]
            axes = [axis for axis in _AXIS_NAMES if axis in headings]
            if len(axes) == axis_count:
                body = rows[header_index + 1 :]
                # R writes no heading for the column of row names.
                has_row_names = all(
                    len(row.cells) == len(headings) + 1 and row.cells[-1] for row in body
                )
                column_offset = 1 if has_row_names else 0
                return body, {axis: headings.index(axis) + column_offset for axis in axes}
    return None


def _is_complete_planar_table(rows: list[Row], column_by_axis: dict[str, int]) -> bool:
    """Return whether the two columns of `column_by_axis` describe the complete walk.

    That is false if the apparent header is a title, or if a third axis has another heading.
    """
    if not rows or len(rows[0].cells) <= max(column_by_axis.values()):
        return False
    points = [[row.cells[k : k + 1] for k in column_by_axis.values()] for row in rows]
    return all(point != next_point for point, next_point in itertools.pairwise(points))


def _is_title_row(row: Row) -> bool:
    """Return whether `row` has at most one number. A row with two may be a mistyped residue."""
    return _count_numeric_fields(row) <= 1


def _count_numeric_fields(row: Row) -> int:
    return sum(parse_finite_number(field_text) is not None for field_text in row.cells)


def _parse_coordinate_table(
    rows: list[Row], column_by_axis: dict[str, int] | None, file_name: str
) -> NDArray[np.int64]:
    """Parse `rows` into coordinates (site, xyz). The missing axis of a planar table is 0."""
    if not rows:
        raise InputError(
            f"{file_name}: there are no coordinates under the header; expected one row per residue."
        )
    if column_by_axis is None:
        column_count = statistics.mode(
            len([field_text for field_text in row.cells if field_text]) for row in rows
        )
        axes = list(_AXIS_NAMES[:2] if column_count == 2 else _AXIS_NAMES)
    else:
        axes = list(column_by_axis)
    points = []
    for row in rows:
        location = f"{file_name}, line {row.line_number}"
        if column_by_axis is None:
            fields = [field_text for field_text in row.cells if field_text]
        else:
            fields = [row.cells[k] for k in column_by_axis.values() if k < len(row.cells)]
        if len(fields) != len(axes):
            axis_list = f"{', '.join(axes[:-1])} and {axes[-1]}"
            raise InputError(
                f"{location}: expected {axis_list} but found {len(fields)} values. A table with "
                f"other columns needs a header that names {axis_list} (with no #)."
            )
        points.append([_parse_lattice_coordinate(field_text, location) for field_text in fields])
    coordinates = np.zeros((len(points), len(_AXIS_NAMES)), np.int64)
    coordinates[:, [_AXIS_NAMES.index(axis) for axis in axes]] = points
    return coordinates


def _parse_lattice_coordinate(field_text: str, source_location: str) -> int:
    value = parse_finite_number(field_text)
    if value is None or not value.is_integer() or abs(value) > _MAX_COORDINATE:
        raise InputError(
            f"{source_location}: {field_text!r} is not a lattice coordinate; use integers of up to "
            "9 digits."
        )
    return int(value)


def _parse_move_text(text: str, file_name: str) -> NDArray[np.int64]:
    """Parse one string of moves, which may span lines, into coordinates (site, xyz)."""
    steps = [(0, 0, 0)]  # the first residue is at the origin
    for line_number, line in enumerate(text.splitlines(), start=1):
        if line.lstrip().startswith(">") and len(steps) > 1:
            raise InputError(
                f"{file_name}, line {line_number}: a second conformation starts; expected one "
                "conformation per file."
            )
        if line.lstrip().startswith(("#", ">")):
            continue
        for move in re.sub(r"""[\s,;"']""", "", line):
            if move.upper() not in MOVE_VECTORS:
                raise InputError(
                    f"{file_name}, line {line_number}: {move!r} is not a move. A conformation is a "
                    "string of U, D, L, R, F and B, or a table of coordinates; start a title "
                    "with #."
                )
            steps.append(MOVE_VECTORS[move.upper()])
    return np.cumsum(steps, axis=0)


def read_competitors(file_name: str, length: int, base_directory: Path = Path()) -> str:
    """Read the folds in the file `file_name`, and return their move strings, one per line.

    Every fold must be a self-avoiding walk of `length` residues.
    """
    text = read_text(
        base_directory / Path(file_name).expanduser(), file_name, _MAX_COMPETITOR_FILE_BYTES
    )
    moves_by_line: dict[int, str] = {}
    coordinates_by_line: dict[int, str] = {}
    for line_number, line in enumerate(text.upper().splitlines(), start=1):
        fold_text = _FOLD_SEPARATOR_PATTERN.sub(" ", line).strip()
        if not fold_text or fold_text.startswith(">") or COMMENT_PATTERN.match(fold_text):
            continue
        location = f"{file_name}, line {line_number}"
        moves = fold_text.replace(" ", "")
        if _MOVES_PATTERN.fullmatch(moves):
            moves_by_line[line_number] = moves
            length_text = f"{len(moves) + 1:,}"
            has_expected_length = len(moves) + 1 == length
        elif _COORDINATES_PATTERN.fullmatch(f"{fold_text} "):
            coordinates_by_line[line_number] = fold_text
            value_count = fold_text.count(" ") + 1
            length_text = f"{value_count:,} numbers, for {value_count / 3:,.4g}"
            has_expected_length = value_count == 3 * length
        elif moves_by_line or coordinates_by_line or _is_malformed_fold(fold_text, length):
            raise InputError(
                f"{location}: {line[:40]!r} is not a fold. Give one fold per line, as moves (U, D, "
                "L, R, F and B) or as integer x y z for each residue, and start any title with #."
            )
        else:
            continue  # a title
        if not has_expected_length:
            raise InputError(
                f"{location}: this competitor has {length_text} residues, and the native has "
                f"{length:,}. Give one fold per line, as moves or as x y z for each residue."
            )
        if (len(moves_by_line) + len(coordinates_by_line)) * length > MAX_COMPETITOR_RESIDUES:
            max_fold_count = MAX_COMPETITOR_RESIDUES // length
            raise InputError(
                f"{file_name}: at a length of {length}, the limit is {max_fold_count:,} "
                f"competitors; line {line_number} exceeds that limit."
            )
    if not (moves_by_line or coordinates_by_line):
        raise InputError(
            f"{file_name}: there is no line of moves or of coordinates; expected one fold per line."
        )

    walk_arrays: list[Any] = []
    if coordinates_by_line:
        walk_arrays.append(np.loadtxt(coordinates_by_line.values()).reshape(-1, length, 3))
    if moves_by_line:
        walk_arrays.append(parse_moves(list(moves_by_line.values())))
    walks = np.concatenate(walk_arrays).astype(np.int64)
    line_numbers = [*coordinates_by_line, *moves_by_line]
    has_non_integer = (walks != np.concatenate(walk_arrays)).any(axis=(1, 2))
    if has_non_integer.any():
        raise InputError(
            f"{file_name}, line {line_numbers[has_non_integer.argmax()]}: lattice coordinates must "
            "be integers, got "
            f"{np.concatenate(walk_arrays)[walks != np.concatenate(walk_arrays)][0]}."
        )
    has_break = (np.abs(np.diff(walks, axis=1)).sum(axis=2) != 1).any(axis=1)
    has_overlap = (np.diff(np.sort(compute_site_keys(walks), axis=1), axis=1) == 0).any(axis=1)
    for index in np.flatnonzero(has_break | has_overlap):
        # This raises an InputError that names the residues.
        create_lattice_conformation(f"{file_name}, line {line_numbers[index]}", walks[index])
    return "\n".join(format_moves(walks))


def _is_malformed_fold(fold_text: str, length: int) -> bool:
    """Return whether `fold_text` has enough moves or numbers to be a mistyped fold, not a title."""
    move_count = sum(map(fold_text.count, MOVE_VECTORS))
    value_count = sum(map(str.isdigit, fold_text.split()))
    character_count = len(fold_text.replace(" ", ""))
    # A fold has at least `length` integers, or moves for 70% of its bonds and of its characters.
    return value_count >= length or move_count >= 0.7 * max(length - 1, character_count)
