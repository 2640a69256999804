"""Read one number per amino acid: a scale such as hydrophobicity, or a composition.

A table has two columns or two rows. A composition may also be counted from sequences.
"""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
from aaindex import aaindex1
from numpy.typing import NDArray

from tevol.alphabet import (
    ALPHABET_SIZE,
    AMINO_ACIDS,
    THREE_LETTER_CODES,
    get_residue_code,
    is_nucleotide_sequence,
)
from tevol.errors import InputError
from tevol.io.delimited import Row, iter_candidate_tables, parse_finite_number, read_text
from tevol.io.numbers import validate_decimal_commas, validate_decimal_points

LabelledFields = tuple[int, str, list[str]]  # (line number, label, value fields)
ScaleLike = str | os.PathLike[str] | Mapping[str, float] | pd.Series


def load_scale(scale: ScaleLike) -> NDArray[np.float64]:
    """Return the 20 values of an AAindex1 accession, a file or a mapping, in alphabet order."""
    scale_name = os.fspath(scale) if isinstance(scale, str | os.PathLike) else "The scale"
    if not isinstance(scale, str | os.PathLike):
        value_by_code = parse_amino_acid_values(
            pd.Series(scale).to_csv(header=False), scale_name, "value"
        )
    elif scale_name.upper() in aaindex1.record_codes():
        record = aaindex1[scale_name.upper()]["values"]
        value_by_code = {
            code: record[amino_acid]
            for code, amino_acid in enumerate(AMINO_ACIDS)
            if record[amino_acid] is not None
        }
    elif (path := Path(scale_name).expanduser()).exists():
        value_by_code = parse_amino_acid_values(read_text(path, scale_name), scale_name, "value")
    else:
        raise InputError(
            f"scale {scale_name}: there is no such file, and it is not an AAindex1 accession such "
            "as KYTJ820101."
        )
    missing_amino_acids = [
        amino_acid for code, amino_acid in enumerate(AMINO_ACIDS) if code not in value_by_code
    ]
    if missing_amino_acids:
        raise InputError(
            f"{scale_name} has no value for {', '.join(missing_amino_acids)}; expected a value for "
            "each of the 20 amino acids."
        )
    return np.array([value_by_code[code] for code in range(len(AMINO_ACIDS))], float)


def read_frequencies(path: Path, source_name: str) -> list[float]:
    """Read unnormalized amino acid frequencies, in alphabet order, from a table or sequences.

    An omitted amino acid has frequency 0. Error messages call the file `source_name`.
    """
    text = read_text(path, source_name)
    is_fasta = text.lstrip().startswith(">")
    frequency_by_code = {} if is_fasta else parse_amino_acid_values(text, source_name, "frequency")
    if frequency_by_code:
        frequencies = [frequency_by_code.get(code, 0) for code in range(ALPHABET_SIZE)]
    else:
        frequencies = _count_sequence_residues(text, source_name)
    if not any(frequencies):
        raise InputError(
            f"{source_name}: the composition is empty; every frequency is zero. Expected a "
            "positive frequency for at least one amino acid."
        )
    return frequencies


def parse_amino_acid_values(text: str, source_name: str, quantity: str) -> dict[int, float]:
    """Parse `text` into values by residue code, or return {} if it is not an amino acid table.

    `quantity` is "frequency" for non-negative numbers, or "value" for numbers of either sign. Error
    messages call the table `source_name`.
    """
    candidates = [
        parse_layout(rows)
        for rows in iter_candidate_tables(text)
        for parse_layout in (_parse_vertical_layout, _parse_horizontal_layout)
    ]
    best_entries = max(candidates, key=lambda entries: sum(map(_is_amino_acid_entry, entries)))
    if not any(map(_is_amino_acid_entry, best_entries)):
        return {}
    return _convert_entries_to_values(best_entries, source_name, quantity)


def _parse_number_field(field_text: str) -> float | None:
    """Parse `field_text` as a finite number, ignoring a percent sign, or return None."""
    return parse_finite_number(field_text.removesuffix("%").strip())


def _is_amino_acid_entry(entry: LabelledFields) -> bool:
    """Return whether `entry` has an amino acid code as its label, and at least one number."""
    _, label, fields = entry
    return get_residue_code(label) is not None and any(
        _parse_number_field(field_text) is not None for field_text in fields
    )


def _parse_vertical_layout(rows: list[Row]) -> list[LabelledFields]:
    """Parse a table with one row per amino acid.

    Leading rows are skipped as titles, until one has an amino acid code or a label and a number.
    """
    entries: list[LabelledFields] = []
    for row in rows:
        fields = [field_text.removesuffix(":") for field_text in row.cells if field_text]
        label = next(
            (field_text for field_text in fields if _parse_number_field(field_text) is None), ""
        )
        entry = row.line_number, label, [field_text for field_text in fields if field_text != label]
        is_pair = len(fields) == 2 and any(
            _parse_number_field(field_text) is not None for field_text in fields
        )
        has_code_label = len(fields) <= 2 and get_residue_code(label) is not None
        if entries or _is_amino_acid_entry(entry) or (label and is_pair) or has_code_label:
            entries.append(entry)
    return entries


def _parse_horizontal_layout(rows: list[Row]) -> list[LabelledFields]:
    """Parse a table with a header row of amino acids and their values below it."""
    for header_index, header in enumerate(rows):
        if sum(get_residue_code(field_text) is not None for field_text in header.cells) > 1:
            # Padding every row to the maximum width would take gigabytes if one line is long.
            fields_by_column = defaultdict(list)
            for row in rows[header_index + 1 :]:
                for column_index, field_text in enumerate(row.cells):
                    if field_text:
                        fields_by_column[column_index].append(field_text)
            labels = dict(enumerate(header.cells))
            columns = (
                (labels.get(k, ""), fields_by_column[k])
                for k in sorted({*labels, *fields_by_column})
            )
            return [
                (header.line_number, label, fields)
                for label, fields in columns
                if get_residue_code(label) is not None or any(map(_parse_number_field, fields))
            ]
    return []


def _convert_entries_to_values(
    entries: list[LabelledFields], source_name: str, quantity: str
) -> dict[int, float]:
    """Validate `entries`, and return their values by residue code. Totals are skipped.

    See `parse_amino_acid_values` for `source_name` and `quantity`.
    """
    value_fields = [field_text for _, _, fields in entries for field_text in fields]
    validate_decimal_commas(value_fields, source_name)
    validate_decimal_points(value_fields, source_name)
    value_by_code: dict[int, float] = {}
    for line_number, label, fields in entries:
        location = f"{source_name}, line {line_number}"
        values = [value for value in map(_parse_number_field, fields) if value is not None]
        code = get_residue_code(label)
        if code is None:
            if label.casefold() in {"total", "sum"} or not values:
                continue
            raise InputError(
                f"{location}: {label!r} is not one of the 20 amino acids, {AMINO_ACIDS}."
            )
        if len(values) != 1:
            field_summary = ", ".join(map(repr, fields[:5])) or "none"
            if len(fields) > 5:
                field_summary += f" and {len(fields) - 5:,} more"
            raise InputError(
                f"{location}: {label} needs one number (the amino acid's {quantity}), but has "
                f"{field_summary}."
            )
        if quantity == "frequency" and values[0] < 0:
            raise InputError(
                f"{location}: {label} has {values[0]:g}; a frequency cannot be negative."
            )
        if code in value_by_code:
            raise InputError(
                f"{location}: {AMINO_ACIDS[code]} occurs twice; expected one entry per amino acid."
            )
        value_by_code[code] = values[0]
    return value_by_code


def _count_sequence_residues(text: str, source_name: str) -> list[float]:
    """Count each amino acid over all sequences in `text`: FASTA, or one- or three-letter codes."""
    # Matches titles, the second title line of PIR, and the header of a one-column table.
    title_pattern = r"(?im)^ *(>P1;.*\n.*|[#>].*|seq(uence)?s? *$)"
    body = re.sub(title_pattern, lambda title: "\n" * title[0].count("\n"), text)
    residues = re.sub(r"[\s*.-]", "", body).upper()
    triplets = [residues[k : k + 3] for k in range(0, len(residues), 3)]
    if len(triplets) > 1 and set(triplets) <= set(THREE_LETTER_CODES):
        return [float(triplets.count(code)) for code in THREE_LETTER_CODES]
    if is_nucleotide_sequence(residues):
        raise InputError(
            f"{source_name}: the sequence is DNA or RNA; expected a protein sequence or a table of "
            "amino acid frequencies."
        )
    for line_number, line in enumerate(body.splitlines(), start=1):
        is_header = line.islower() and not body.islower()
        if ">" not in text and (
            is_header or re.search(r"[A-Z][a-z]+\b|[a-z]{2}[ ,;\t][a-z]", line)
        ):
            raise InputError(
                f"{source_name}, line {line_number}: {line[:40]!r} appears to be words, not a "
                "sequence. Give a table of amino-acid codes and frequencies, or a sequence, and "
                "start a title with >."
            )
        if invalid_match := re.search(rf"[^{AMINO_ACIDS}\s*.-]", line.upper()):
            raise InputError(
                f"{source_name}, line {line_number}: {invalid_match[0]!r} is not one of the 20 "
                f"amino acids, {AMINO_ACIDS}."
            )
    return [float(residues.count(amino_acid)) for amino_acid in AMINO_ACIDS]
