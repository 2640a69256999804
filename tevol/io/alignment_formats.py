"""Detect an alignment's format, and read FASTA, Stockholm, Clustal or one sequence per line.

Stockholm rows are converted to A2M. NEXUS and PHYLIP have their own modules.
"""

import contextlib
import itertools
import re
import statistics
import string
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tevol.errors import InputError
from tevol.io.alignment_lines import (
    MAX_RECORD_CHARACTERS,
    Line,
    Record,
    create_binary_file_error,
    create_record,
    is_comment,
    open_file,
    read_lines,
    validate_residue_count,
    validate_title_length,
)
from tevol.io.nexus import read_nexus
from tevol.io.phylip import PHYLIP_HEADER, read_phylip

_HH_ANNOTATION = re.compile(r"(?:ss|sa|aa)_(?:pred|conf|dssp)(?: |$)")  # HH-suite's record names
_SEQUENCE_LINE = re.compile(r"(?=.*[A-Za-z])[A-Za-z.-]{20,}")
_REFERENCE_LINE = re.compile(r"#=GC\s+RF\s+(\S+)")
_MAX_HEADER_LINES = 5

_GAP_CHARACTERS = ".-_~"
_BATCH_CHARACTERS = 10**6
_ALL_BYTES = bytes(range(256))
# Lookup tables from a Stockholm byte to its A2M byte, in a match column and in an insertion column.
_MATCH_CODES = np.frombuffer(_ALL_BYTES.upper().translate(bytes.maketrans(b"._", b"--")), np.uint8)
_INSERTION_CODES = np.array(
    [code if chr(code) in string.ascii_lowercase else ord(".") for code in _ALL_BYTES.lower()],
    np.uint8,
)

type _SplitLine = tuple[int, list[str]]  # (line number, words)


@contextlib.contextmanager
def open_records(path: Path) -> Iterator[tuple[Iterable[Record], bool]]:
    """Yield the records of `path`, and whether its format is A2M (lower case is an insertion)."""
    try:
        with open_file(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            records, is_a2m = _read_records(read_lines(file, path), path)
            yield _reject_binary_data(records, path), is_a2m
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path}: cannot read it as an alignment file: {cause}.") from None


def _read_records(lines: Iterator[Line], path: Path) -> tuple[Iterable[Record], bool]:
    """Return the records in `lines`, and whether the suffix or an annotation declares A2M.

    The parser is selected from the leading lines, and not from the suffix of `path`.
    """
    is_a2m = not {".a2m", ".a3m"}.isdisjoint(suffix.casefold() for suffix in path.suffixes)
    leading_lines = _read_leading_lines(lines)
    if leading_lines and leading_lines[-1][1].startswith(">"):
        _validate_preamble(leading_lines[:-1], path)
        return _read_fasta(leading_lines, lines, path, is_a2m=is_a2m), is_a2m
    for index, (line_number, line) in enumerate(leading_lines[:_MAX_HEADER_LINES]):
        body = itertools.chain(leading_lines[index + 1 :], lines)
        if line.upper().startswith("# STOCKHOLM"):
            records, has_reference = _read_stockholm(body, path)
            return records, is_a2m or has_reference
        if line.upper().startswith("#NEXUS"):
            # line[6:] is the text after "#NEXUS".
            return read_nexus(itertools.chain([(line_number, line[6:])], body), path), is_a2m
        if header := PHYLIP_HEADER.fullmatch(line):
            return read_phylip(header, body, path), is_a2m
    return _read_untitled_records(leading_lines, lines, path), is_a2m


def _reject_binary_data(records: Iterable[Record], path: Path) -> Iterator[Record]:
    """Yield `records`, and raise `InputError` at a sequence with over two undecodable bytes."""
    for record in records:
        if record[2].count("\ufffd") > 2:  # record[2] is the sequence
            raise create_binary_file_error(path)
        yield record


def _read_leading_lines(lines: Iterator[Line]) -> list[Line]:
    """Read up to the first line that starts with `>`, or about `MAX_RECORD_CHARACTERS`."""
    leading_lines = []
    character_count = 0
    for line_number, line in lines:
        leading_lines.append((line_number, line))
        character_count += len(line) + 10  # the overhead of 10 bounds the number of short lines
        if line.startswith(">") or character_count > MAX_RECORD_CHARACTERS:
            break
    return leading_lines


def _validate_preamble(lines: list[Line], path: Path) -> None:
    """Raise `InputError` if the `lines` above the first FASTA title contain NUL or a sequence."""
    for line_number, line in lines:
        if "\0" in line.rstrip("\0\n"):
            raise InputError(
                f"{path}: the file is not UTF-8 text (line {line_number:,} contains a NUL byte); "
                "save it as UTF-8."
            )
        if _SEQUENCE_LINE.fullmatch(line.strip()):
            raise InputError(
                f"{path}, line {line_number:,}: this sequence has no title line starting with >. "
                "Every FASTA record must begin with a title line."
            )


def _read_fasta(
    leading_lines: list[Line], lines: Iterable[Line], path: Path, *, is_a2m: bool
) -> Iterator[Record]:
    """Yield the FASTA records, except for HH-suite's annotations and consensus.

    `leading_lines` ends with the first title, and `lines` continues after it.
    """
    # Bio.SeqIO imports all of its formats, and most commands that import this module read no FASTA.
    from Bio.SeqIO.FastaIO import SimpleFastaParser

    fasta_lines = (
        line for _, line in itertools.chain(leading_lines[-1:], lines) if not is_comment(line)
    )
    entries = enumerate(SimpleFastaParser(fasta_lines), start=1)
    # HH-suite's annotations and consensus are among the first 10 records.
    leading_entries = list(itertools.islice(entries, 10))
    titles = [title for _, (title, _) in leading_entries]
    consensus_number = _find_hh_consensus(titles, leading_lines[:-1], is_a2m=is_a2m)
    for record_number, (title, text) in itertools.chain(leading_entries, entries):
        if record_number != consensus_number and not _HH_ANNOTATION.match(title):
            yield create_record(record_number, title, "".join(text.replace("\0", "").split()), path)


def _find_hh_consensus(titles: list[str], preamble: list[Line], *, is_a2m: bool) -> int | None:
    """Return the 1-based number of the consensus record that HH-suite added, if there is one.

    The consensus is the first sequence, named NAME_consensus after the `#NAME` line or after the
    query that follows it. The suffix alone is insufficient, as a user's sequence may have it.
    """
    record_names = [title.partition(" ")[0] for title in titles]
    index = next((k for k, title in enumerate(titles) if not _HH_ANNOTATION.match(title)), None)
    if index is None or not record_names[index].endswith("_consensus"):
        return None
    base_name = record_names[index].removesuffix("_consensus")
    next_name = "".join(record_names[index + 1 : index + 2])
    is_from_hh_suite = (
        any(line.split()[:1] == [f"#{base_name}"] for _, line in preamble)
        or (next_name == base_name and (is_a2m or index > 0))
        or _HH_ANNOTATION.match(next_name)
    )
    return index + 1 if is_from_hh_suite else None


def _read_untitled_records(
    leading_lines: list[Line], lines: Iterator[Line], path: Path
) -> Iterator[Record]:
    """Yield records from lines that each have a sequence, or a name and a block of its sequence."""
    leading_rows = list(_split_words(leading_lines))
    if not leading_rows:
        return
    # The most common length of the last word in the first 20 rows, each (line number, words).
    block_width = statistics.mode(len(words[-1]) for _, words in leading_rows[:20])
    rows = itertools.dropwhile(  # skips a title, such as Clustal's
        lambda row: len(row[1]) > 1 and len(row[1][-1]) != block_width,
        itertools.chain(leading_rows, _split_words(lines)),
    )
    if statistics.mode(len(words) for _, words in leading_rows) == 2:
        yield from _read_blocks(rows, path, is_stockholm=False)
    else:
        yield from (
            (f"{path}: line {line_number:,}", "", "".join(words)) for line_number, words in rows
        )


def _split_words(lines: Iterable[Line]) -> Iterator[_SplitLine]:
    """Split `lines`, skipping comments and Clustal's conservation marks and residue counts."""
    for line_number, line in lines:
        if not is_comment(line) and line.strip("*:. \t\n\0"):
            words = line.split()
            yield line_number, words[:2] if len(words) == 3 and words[2].isdigit() else words


def _read_blocks(rows: Iterator[_SplitLine], path: Path, *, is_stockholm: bool) -> Iterator[Record]:
    """Yield one record per name in `rows`, with the blocks of its sequence concatenated.

    The words of a row are a sequence name and a block. `is_stockholm` requires a final `//` row.
    """
    blocks_by_name: dict[str, list[str]] = defaultdict(list)
    residue_count = 0
    for line_number, words in rows:
        if words == ["//"]:
            if next_row := next(rows, None):
                raise InputError(
                    f"{path}, line {next_row[0]:,}: a second alignment starts after the terminator "
                    "'//'; expected one alignment per file."
                )
            break
        if len(words) != 2:
            raise InputError(
                f"{path}, line {line_number:,}: expected a name and then a sequence, got "
                f"{len(words):,} fields."
            )
        validate_title_length(words[0], path)
        blocks_by_name[words[0]].append(words[1])
        residue_count += len(words[1])
        validate_residue_count(residue_count, path)
    else:
        if is_stockholm:
            raise InputError(
                f"{path}: the file is truncated; the Stockholm terminator line '//' is missing."
            )
    block_count = min(map(len, blocks_by_name.values()), default=0)
    for record_number, (sequence_name, blocks) in enumerate(blocks_by_name.items(), start=1):
        if len(blocks) != block_count:
            raise InputError(
                f"{path}: {sequence_name[:40]} is on {len(blocks)} lines, but another sequence "
                f"name is on {block_count}; expected one line per sequence in each alignment "
                "block. Check for a duplicate name or a missing line."
            )
        yield create_record(record_number, sequence_name, "".join(blocks), path)


def _read_stockholm(lines: Iterable[Line], path: Path) -> tuple[Iterable[Record], bool]:
    """Return the records as A2M, and whether a `#=GC RF` line marked the match columns.

    Biopython's parser is not used: it holds every annotation in memory, and converts dots to
    dashes.
    """
    reference_blocks: list[str] = []

    def collect_reference_blocks() -> Iterator[Line]:
        """Yield `lines`, and append each `#=GC RF` annotation to `reference_blocks`."""
        for line_number, line in lines:
            if match := _REFERENCE_LINE.match(line):
                reference_blocks.append(match[1])
            yield line_number, line

    records = list(_read_blocks(_split_words(collect_reference_blocks()), path, is_stockholm=True))
    if not records:
        return [], False
    reference = "".join(reference_blocks)
    if len(reference) != len(records[0][2]):  # the annotation does not describe these columns
        reference = ""
    return convert_to_a2m(records, reference, path), bool(reference)


def convert_to_a2m(records: list[Record], reference: str, path: Path) -> Iterator[Record]:
    """Yield `records` with upper case and `-` in match columns, and lower case and `.` elsewhere.

    `reference` is the `#=GC RF` annotation, which marks the match columns, or is empty.
    """
    column_count = len(records[0][2])  # the length of the first sequence
    for location, _, text in records:
        if len(text) != column_count:
            raise InputError(
                f"{location} has {len(text):,} aligned positions, but the preceding records have "
                f"{column_count:,}."
            )
        if not text.isascii():
            character = next(character for character in text if not character.isascii())
            raise InputError(
                f"{location} has {character!r}: not a residue. Expected an ASCII amino acid code "
                "or gap symbol."
            )
    if reference:
        is_match = np.array([character not in _GAP_CHARACTERS for character in reference])
        if not is_match.any():
            raise InputError(
                f"{path}: the '#=GC RF' annotation marks no match column among {column_count:,} "
                "columns; expected at least one non-gap character in the annotation."
            )
    else:
        is_match = _infer_match_columns(records, column_count)
    for batch, ascii_codes in _iter_record_batches(records, column_count):
        rows = np.where(is_match, _MATCH_CODES[ascii_codes], _INSERTION_CODES[ascii_codes])
        for (location, title, _), row in zip(batch, rows, strict=True):
            yield location, title, row.tobytes().decode()


def _infer_match_columns(records: list[Record], column_count: int) -> NDArray[np.bool_]:
    """Return a mask (column) of the match columns among the `column_count` columns of `records`.

    As in Pfam, an insertion column contains lower case letters and no upper case letters.
    """
    has_upper, has_lower, has_dot, has_non_dot = np.zeros((4, column_count), bool)
    for _, ascii_codes in _iter_record_batches(records, column_count):
        has_upper |= ((ascii_codes >= ord("A")) & (ascii_codes <= ord("Z"))).any(axis=0)
        has_lower |= ((ascii_codes >= ord("a")) & (ascii_codes <= ord("z"))).any(axis=0)
        has_dot |= (ascii_codes == ord(".")).any(axis=0)
        has_non_dot |= (ascii_codes != ord(".")).any(axis=0)
    if not has_upper.any():
        return np.ones(column_count, bool)
    is_insertion = has_lower & ~has_upper
    # A column of only dots is an insertion of a removed row, unless this file uses dots as gaps.
    if is_insertion.any() or not (has_dot & has_upper).any():
        is_insertion |= ~has_non_dot
    return ~is_insertion


def _iter_record_batches(
    records: list[Record], column_count: int
) -> Iterator[tuple[tuple[Record, ...], NDArray[np.uint8]]]:
    """Yield batches of `records`, each with the ASCII codes (record, column) of its sequences."""
    for batch in itertools.batched(records, _BATCH_CHARACTERS // column_count + 1, strict=False):
        text = "".join(sequence for _, _, sequence in batch)
        yield batch, np.frombuffer(text.encode(), np.uint8).reshape(-1, column_count)
