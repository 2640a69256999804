"""Read the lines of an alignment file, and enforce the limits on its size."""

import gzip
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from tevol.alphabet import is_nucleotide_sequence
from tevol.errors import InputError

MAX_RESIDUES = 10**9
MAX_FILE_CHARACTERS = 3 * 10**9  # after decompression, including titles and annotations
MAX_RECORD_CHARACTERS = 10**6  # including the title and any A2M insertions
MAX_TITLE_CHARACTERS = 10**4
_SCAN_THRESHOLD_BYTES = 2 * 10**7  # the memory use at which the file's total size is validated
_LINE_OVERHEAD_BYTES = 50  # the memory overhead of a Python string
_SCAN_CHUNK_BYTES = 2**18

type Line = tuple[int, str]  # (1-based line number, text)
type Record = tuple[str, str, str]  # (source location for messages, title, sequence)


def open_file(path: Path, mode: str, **options: Any) -> Any:
    """Open `path`, through gzip if its name ends in .gz."""
    return (gzip.open if path.suffix.casefold() == ".gz" else open)(path, mode, **options)


def read_lines(file: IO[str], path: Path) -> Iterator[Line]:
    """Yield the non-empty lines of `file`, which was opened from `path`.

    Raise `InputError` as soon as a line or a FASTA record exceeds `MAX_RECORD_CHARACTERS`, or the
    file exceeds `MAX_FILE_CHARACTERS`.
    """
    record_line_number = record_size = file_size = 0
    record_prefix = ""  # about 1,000 leading characters, to diagnose an oversized record
    is_fasta = False
    needs_scan = path.is_file()  # a pipe cannot be read twice
    for line_number in itertools.count(1):
        raw_line = file.readline(MAX_RECORD_CHARACTERS + 1)
        if not raw_line:
            return
        line = raw_line.lstrip("\0 \t\n")
        if line.startswith(">"):
            file_size += record_size
            record_line_number = line_number
            record_size = 0
            record_prefix = ""
            is_fasta = True
        elif line and not is_fasta:
            file_size += record_size
            record_line_number = line_number
            record_size = 0
            record_prefix = line[:1000]
        elif len(record_prefix) < 1000:
            record_prefix += line[:1000]
        record_size += len(raw_line)
        if record_size > MAX_RECORD_CHARACTERS:
            raise _create_record_limit_error(
                path, record_line_number or 1, record_prefix, is_padded=raw_line.endswith("\0")
            )
        if file_size > MAX_FILE_CHARACTERS:
            raise _create_file_limit_error(path)
        if needs_scan and file_size + _LINE_OVERHEAD_BYTES * line_number > _SCAN_THRESHOLD_BYTES:
            _validate_file_size(path)
            needs_scan = False
        if line:
            yield line_number, line


def _validate_file_size(path: Path) -> None:
    """Scan `path` in constant memory, to reject a file that exceeds a limit before it is loaded.

    Every character counts as a residue, unless its line is a title or a comment.
    """
    if path.suffix.casefold() != ".gz" and path.stat().st_size <= MAX_RESIDUES:
        return
    residue_count = byte_count = 0
    line_prefix = b""  # the first byte of the line that the previous chunk left unfinished
    with open_file(path, "rb") as file:
        while chunk := file.read(_SCAN_CHUNK_BYTES):
            chunk_bytes = np.frombuffer(line_prefix + chunk + b"\n", np.uint8)
            line_ends = np.flatnonzero((chunk_bytes == ord("\n")) | (chunk_bytes == ord("\r")))
            line_starts = np.r_[0, line_ends[:-1] + 1]
            line_lengths = line_ends - line_starts
            line_lengths[0] -= len(line_prefix)
            first_bytes = chunk_bytes[line_starts]
            is_sequence = (
                (first_bytes != ord(">")) & (first_bytes != ord("#")) & (first_bytes != ord(";"))
            )
            residue_count += int(line_lengths @ is_sequence)
            byte_count += len(chunk)
            line_prefix = chunk_bytes[line_starts[-1] : -1][:1].tobytes()
            validate_residue_count(residue_count, path)
            if byte_count > MAX_FILE_CHARACTERS:
                raise _create_file_limit_error(path)


def validate_residue_count(residue_count: int, source: object) -> None:
    """Raise `InputError` if `residue_count` exceeds `MAX_RESIDUES`."""
    if residue_count > MAX_RESIDUES:
        raise InputError(
            f"{source}: the alignment has at least {residue_count:,} residues, over the limit of "
            f"{MAX_RESIDUES:,} residues."
        )


def is_comment(line: str) -> bool:
    """Return whether `line` of an alignment file starts with `;` or `#`."""
    return line.startswith((";", "#"))


def validate_title_length(title: str, path: Path) -> None:
    """Raise `InputError` if `title` exceeds `MAX_TITLE_CHARACTERS`."""
    if len(title) > MAX_TITLE_CHARACTERS:
        raise InputError(
            f"{path}: the title {title[:20]!r}... has {len(title):,} characters; the limit is "
            f"{MAX_TITLE_CHARACTERS:,}."
        )


def create_record(record_number: int, title: str, sequence: str, path: Path) -> Record:
    """Create a record whose source location names `path` and the 1-based `record_number`."""
    validate_title_length(title, path)
    return f"{path}: record {record_number} ({title[:40]})", title, sequence


def create_binary_file_error(path: Path) -> InputError:
    """Create the error for an alignment file at `path` that cannot be decoded as UTF-8."""
    return InputError(
        f"{path}: the file is not text (invalid UTF-8 bytes); expected a plain-text alignment. If "
        "the file is gzip-compressed, its name must end with .gz."
    )


def _create_file_limit_error(path: Path) -> InputError:
    return InputError(
        f"{path}: with its titles and annotations, the alignment is over the limit of "
        f"{MAX_FILE_CHARACTERS:,} characters."
    )


def _create_record_limit_error(
    path: Path, line_number: int, record_prefix: str, *, is_padded: bool
) -> InputError:
    """Create the error for an oversized record, with the likely cause.

    `record_prefix` is the start of its sequence, and `is_padded` is whether it ends in NUL.
    """
    if record_prefix.count("\ufffd") > 2:  # U+FFFD replaces an undecodable byte
        return create_binary_file_error(path)
    if is_padded:
        cause = "It ends in zero bytes, which indicates an incomplete download or copy."
    elif is_nucleotide_sequence("".join(record_prefix.split())):
        cause = "This is DNA or RNA; give protein sequences."
    else:
        cause = "Give aligned proteins, each under a line that starts with >."
    return InputError(
        f"{path}, line {line_number:,}: the record is over the limit of {MAX_RECORD_CHARACTERS:,} "
        f"characters. {cause}"
    )
