"""Read PHYLIP alignments: sequential or interleaved, with strict or relaxed names.

The file does not declare its layout, which Biopython requires as an argument. This module tries
each layout, and validates the result against the counts in the header.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from tevol.errors import InputError
from tevol.io.alignment_lines import (
    Line,
    Record,
    create_record,
    is_comment,
    validate_residue_count,
    validate_title_length,
)

PHYLIP_HEADER = re.compile(r"([1-9]\d{0,17})\s+([1-9]\d{0,17})(?:\s+[A-Za-z]\b)*\s*", re.ASCII)
_STRICT_NAME_WIDTH = 10
_PHYLIP_RESIDUES_PATTERN = re.compile(r"[A-Za-z?*.~-]*")

type _NamedSequence = tuple[str, str]  # (name, residues)
type _NameSplitter = Callable[[str], _NamedSequence]


def read_phylip(header: re.Match[str], lines: Iterable[Line], path: Path) -> list[Record]:
    """Read the records in the `lines` that follow `header`, a match of `PHYLIP_HEADER`."""
    sequence_count, column_count = map(int, header.groups())
    validate_residue_count(sequence_count * column_count, path)
    data_lines = []
    for line_number, line in lines:
        if PHYLIP_HEADER.fullmatch(line):
            raise InputError(
                f"{path}, line {line_number:,}: a second alignment starts; expected one PHYLIP "
                "header per file."
            )
        if not is_comment(line) and line.strip():
            words = line.split(maxsplit=1)
            if len(words) == 2:
                validate_title_length(words[0], path)
            data_lines.append(line)

    valid_parses: list[list[_NamedSequence]] = []
    longest_valid_prefix: list[_NamedSequence] = []
    for split_name, read_rows in itertools.product(
        (_split_relaxed_name, _split_strict_name), (_read_interleaved, _read_sequential)
    ):
        rows = list(read_rows(data_lines, split_name, sequence_count, column_count))
        valid_prefix = list(
            itertools.takewhile(lambda row: _is_valid_phylip_sequence(row[1], column_count), rows)
        )
        if len(valid_prefix) == len(rows) == sequence_count:
            valid_parses.append(rows)
        longest_valid_prefix = max(longest_valid_prefix, valid_prefix, key=len)
    if not valid_parses:
        raise InputError(
            f"{path}: the PHYLIP header declares {sequence_count:,} sequences of {column_count:,} "
            "columns, but neither the sequential nor the interleaved layout matches. In the "
            f"closest layout, the first {len(longest_valid_prefix):,} sequences have the declared "
            "length."
        )
    if len({tuple(sequence for _, sequence in rows) for rows in valid_parses}) > 1:
        raise InputError(
            f"{path}: this PHYLIP file is valid as both sequential and interleaved, with different "
            "sequences. Save it as FASTA."
        )
    rows = valid_parses[0]
    # rows[0][1] is the first sequence, in which a dot can only be a gap.
    if "." not in rows[0][1] and any("." in sequence for _, sequence in rows):
        raise InputError(
            f"{path}: the symbol '.' is ambiguous in PHYLIP: it denotes either a gap or the first "
            "sequence's residue. Write gaps as '-' and residues as amino acid codes."
        )
    return [
        create_record(record_number, *row, path) for record_number, row in enumerate(rows, start=1)
    ]


def _is_valid_phylip_sequence(sequence: str, column_count: int) -> bool:
    return len(sequence) == column_count and bool(_PHYLIP_RESIDUES_PATTERN.fullmatch(sequence))


def _split_relaxed_name(line: str) -> _NamedSequence:
    """Split `line` into a name that ends at whitespace, and the residues."""
    sequence_name, *words = line.split()
    return sequence_name, "".join(words)


def _split_strict_name(line: str) -> _NamedSequence:
    """Split `line` into a name of fixed width, and the residues."""
    return line[:_STRICT_NAME_WIDTH].strip(), "".join(line[_STRICT_NAME_WIDTH:].split())


def _read_sequential(
    lines: list[str], split_name: _NameSplitter, sequence_count: int, column_count: int
) -> Iterator[_NamedSequence]:
    """Yield sequences that each continue on consecutive lines up to `column_count` residues."""
    remaining_lines = iter(lines)
    for line in remaining_lines:
        sequence_name, sequence = split_name(line)
        while len(sequence) < column_count and (continuation := next(remaining_lines, None)):
            sequence += "".join(continuation.split())
        yield sequence_name, sequence


def _read_interleaved(
    lines: list[str], split_name: _NameSplitter, sequence_count: int, column_count: int
) -> Iterator[_NamedSequence]:
    """Yield sequences that each have one line in every block of `sequence_count` lines."""
    for index, line in enumerate(lines[:sequence_count]):
        sequence_name, first_block = split_name(line)
        continuations = lines[index + sequence_count :: sequence_count]
        sequence = first_block + "".join("".join(continuations).split())
        if len(sequence) > column_count:  # some programs repeat the names in every block
            blocks = map(split_name, continuations)
            sequence = first_block + "".join(
                text for label, text in blocks if label == sequence_name
            )
        yield sequence_name, sequence
