"""Parse a contact matrix from a labelled table, either full or triangular."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import ALPHABET_SIZE, AMINO_ACIDS, get_residue_code
from tevol.errors import InputError
from tevol.io.delimited import Row, iter_candidate_tables, parse_finite_number
from tevol.io.numbers import validate_decimal_commas

_MISSING_VALUE_TOKENS = {"", "-", "na", "n/a", "#n/a", "nan"}


def get_sibling_path(path: Path, suffix: str) -> Path:
    """Return the path STEM.SUFFIX.csv in the directory of `path`, such as matrix.fields.csv."""
    return path.with_name(f"{path.stem}.{suffix}.csv")


def get_estimate_paths(path: Path) -> list[Path]:
    """Return the paths of an estimate's matrix, its standard errors, and its table of pairs."""
    return [path, get_sibling_path(path, "stderr"), get_sibling_path(path, "pairs")]


def parse_matrix(text: str, source_name: str) -> NDArray[np.float64]:
    """Parse `text` into a 20 x 20 array in alphabet order, with NaN for missing values.

    The array is not symmetrized. Error messages call the table `source_name`.
    """
    header, body = _find_matrix_header(text, source_name)
    code_by_column = _map_header_columns(header, source_name)
    rows_by_code = _find_labelled_rows(body, source_name)
    _validate_all_amino_acids(
        set(code_by_column.values()),
        f"{source_name}: the header on line {header.line_number} has no column",
    )
    _validate_all_amino_acids(set(rows_by_code), f"{source_name}: the matrix has no row")

    field_by_pair = _map_pairs_to_fields(header, code_by_column, rows_by_code, source_name)
    validate_decimal_commas([field_text for _, field_text in field_by_pair.values()], source_name)
    energies = np.full((ALPHABET_SIZE, ALPHABET_SIZE), np.nan)
    for (a, b), (line_number, field_text) in field_by_pair.items():
        energy = parse_finite_number(field_text)
        if energy is None:
            pair_label = f"{AMINO_ACIDS[a]}-{AMINO_ACIDS[b]}"
            raise InputError(
                f"{source_name}, line {line_number}: {pair_label} is {field_text!r}, which is not "
                "a number."
            )
        energies[a, b] = energy
    return energies


def _find_matrix_header(text: str, source_name: str) -> tuple[Row, list[Row]]:
    """Return the first row of `text` with at least ten amino acid codes, and the rows below it."""
    for rows in iter_candidate_tables(text):
        for index, row in enumerate(rows):
            if (
                sum(get_residue_code(field_text) is not None for field_text in row.cells)
                >= ALPHABET_SIZE // 2
            ):
                return row, rows[index + 1 :]
    if "# tevol potential" in text[:100]:
        raise InputError(
            f"{source_name}: expected a 20 x 20 contact matrix, got a tevol potential file with "
            "residue classes."
        )
    if source_name.endswith(".pairs.csv"):
        raise InputError(
            f"{source_name} is a table with one row per amino acid pair; expected a 20 x 20 "
            "matrix. Use the matrix file in the same directory."
        )
    raise InputError(
        f"{source_name}: no line names the amino acids. Expected a 20 x 20 matrix with a header "
        "row and a first column of one- or three-letter amino acid codes."
    )


def _map_header_columns(header: Row, source_name: str) -> dict[int, int]:
    """Map the index of each column that `header` labels with an amino acid to its residue code."""
    code_by_column: dict[int, int] = {}
    for column_index, field_text in enumerate(header.cells):
        code = get_residue_code(field_text)
        if code is not None:
            if code_by_column.get(0) == code and len(header.cells) > ALPHABET_SIZE:
                del code_by_column[0]  # the corner field, such as "E" for energy
            if code in code_by_column.values():
                raise InputError(
                    f"{source_name}, line {header.line_number}: there are two columns for "
                    f"{field_text}; expected one column per amino acid."
                )
            code_by_column[column_index] = code
    return code_by_column


def _find_labelled_rows(body: list[Row], source_name: str) -> dict[int, tuple[Row, int]]:
    """Map each residue code to its row in `body` and the column index of that row's label.

    Other rows, such as notes and totals, are skipped.
    """
    rows_by_code: dict[int, tuple[Row, int]] = {}
    for row in body:
        if all(parse_finite_number(field_text) is None for field_text in row.cells):
            continue
        label_index = next(
            (
                k
                for k, field_text in enumerate(row.cells)
                if field_text and parse_finite_number(field_text) is None
            ),
            0,
        )
        code = get_residue_code(row.cells[label_index])
        if code is None:
            continue
        if code in rows_by_code:
            location = f"lines {rows_by_code[code][0].line_number} and {row.line_number}"
            raise InputError(
                f"{source_name}: {location} are both rows for {AMINO_ACIDS[code]}; expected one "
                "row per amino acid."
            )
        rows_by_code[code] = row, label_index
    return rows_by_code


def _validate_all_amino_acids(residue_codes: set[int], message_prefix: str) -> None:
    """Raise `InputError`, listing the missing amino acids, unless `residue_codes` has all 20."""
    missing_amino_acids = [
        amino_acid for code, amino_acid in enumerate(AMINO_ACIDS) if code not in residue_codes
    ]
    if missing_amino_acids:
        raise InputError(
            f"{message_prefix} for {', '.join(missing_amino_acids)}; all 20 amino acids are needed."
        )


def _map_pairs_to_fields(
    header: Row,
    code_by_column: dict[int, int],
    rows_by_code: dict[int, tuple[Row, int]],
    source_name: str,
) -> dict[tuple[int, int], tuple[int, str]]:
    """Map each pair of residue codes that has a value to the line number and text of its field.

    `code_by_column` is the result of `_map_header_columns`, and `rows_by_code` is the result of
    `_find_labelled_rows`. Error messages call the table `source_name`.
    """
    column_by_code = {code: column_index for column_index, code in code_by_column.items()}
    # A space-separated upper triangle has no empty fields, so each row starts at the diagonal.
    starts_at_diagonal = all(
        len(row.cells) - label_index - 1 == max(code_by_column) + 1 - column_by_code[code]
        for code, (row, label_index) in rows_by_code.items()
    )
    field_by_pair = {}
    for code, (row, label_index) in rows_by_code.items():
        if starts_at_diagonal:
            first_column = column_by_code[code]
        else:  # the header may have no field above the labels
            first_column = min(label_index + 1, min(code_by_column))
        indexed_fields = list(enumerate(row.cells[label_index + 1 :], start=first_column))
        if label_index > min(code_by_column) and label_index not in code_by_column:
            indexed_fields = list(enumerate(row.cells))  # the labels do not precede the values
        for column_index, field_text in indexed_fields:
            if field_text.casefold() in _MISSING_VALUE_TOKENS:
                continue
            if column_index in code_by_column:
                field_by_pair[code, code_by_column[column_index]] = row.line_number, field_text
                continue
            heading = "".join(header.cells[column_index : column_index + 1])
            if parse_finite_number(field_text) is not None and not heading:
                raise InputError(
                    f"{source_name}, line {row.line_number}: the value {field_text} is in a column "
                    "with no heading. If the numbers have decimal commas, separate the columns "
                    "with semicolons."
                )
    return field_by_pair
