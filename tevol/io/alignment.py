"""Encode the match columns of an alignment as an array of residue codes."""

import itertools
import re
import string
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import AMINO_ACIDS, GAP, is_nucleotide_sequence
from tevol.errors import InputError
from tevol.io.alignment_formats import open_records
from tevol.io.alignment_lines import MAX_RECORD_CHARACTERS, Record, validate_residue_count

MAX_COLUMNS = 5000  # does not apply if there is one column per residue of the conformation
UNKNOWN_RESIDUE = GAP + 1
_INVALID_CODE = 255
_GAP_SYMBOLS = "-.~"
_CODE_BY_SYMBOL = {**dict.fromkeys(_GAP_SYMBOLS, GAP), **dict.fromkeys("XBZJUO?*", UNKNOWN_RESIDUE)}
_CODE_BY_SYMBOL |= {amino_acid: code for code, amino_acid in enumerate(AMINO_ACIDS)}
_ENCODING_TABLE = bytes(
    _CODE_BY_SYMBOL.get(chr(byte), _INVALID_CODE) for byte in bytes(range(256)).upper()
)
_INSERTION_REMOVAL_TABLE = str.maketrans("", "", string.ascii_lowercase + ".")
_DETECTION_RECORD_COUNT = 200
_TITLE_TAG_PATTERN = re.compile(r" (E_c|selection|equilibrated)=(\S+)")


class Alignment(NamedTuple):
    """The encoded match columns of an alignment, and the metadata of its records."""

    sequences: NDArray[np.uint8]  # (sequence, column): a residue code, GAP or UNKNOWN_RESIDUE
    # The column index of each residue of the first sequence, or -1 for an insertion.
    query_columns: NDArray[np.int64]
    titles: list[str]  # empty unless `keep_titles` is set
    title_tags: dict[str, str]  # the tags of `format_title_tags` that occur in any title


def format_title_tags(threshold: float, selection: float, *, equilibrated: bool) -> str:
    """Format the title suffix that marks an exported record as not a Boltzmann sample.

    `threshold` is the energy threshold E_c, and `selection` is the exponent of P_nat.
    The suffix is empty if `threshold` is NaN, `selection` is 0 and the cell is `equilibrated`.
    """
    tags = "" if np.isnan(threshold) else f" E_c={threshold:.8g}"
    tags += f" selection={selection:.8g}" if selection else ""
    return tags if equilibrated else f"{tags} equilibrated=no"


def read_alignment(
    path: Path, length: int, *, require_length_match: bool = True, keep_titles: bool = False
) -> Alignment:
    """Read the alignment at `path`, for a conformation of `length` residues.

    With `require_length_match`, `length` must equal the number of match columns or the number of
    residues in the first sequence. `keep_titles` retains the record titles in the result.
    """
    with open_records(path) as (records, is_a2m):
        return build_alignment(
            records,
            path,
            length,
            require_length_match=require_length_match,
            is_a2m=is_a2m or None,
            keep_titles=keep_titles,
        )


def build_alignment(
    raw_records: Iterable[Record],
    source: object,
    length: int,
    *,
    require_length_match: bool,
    is_a2m: bool | None,
    keep_titles: bool = False,
) -> Alignment:
    """Validate and encode `raw_records`, which error messages attribute to `source`.

    In A2M, lower case and dots are insertions; in FASTA they are residues and gaps. Unless `is_a2m`
    is True, the format is detected from the records. See `read_alignment` for `length` and
    `require_length_match`.
    """
    records = (
        (location, title, _strip_terminators(text, length)) for location, title, text in raw_records
    )
    leading_records = _read_leading_records(records)
    if not leading_records:
        raise InputError(
            f"{source}: there are no sequences in the alignment; expected at least one record."
        )
    # A record is (source location, title, sequence). Only sequence prefixes are tested for DNA.
    if is_nucleotide_sequence("".join(text[:10_000] for *_, text in leading_records)):
        raise InputError(
            f"{leading_records[0][0]} and the following records are DNA or RNA sequences; expected "
            "protein sequences."
        )
    is_a2m = is_a2m or _detect_a2m([text for *_, text in leading_records], length)
    column_count, query_columns = _map_record_columns(
        leading_records[0], length, require_length_match=require_length_match, is_a2m=bool(is_a2m)
    )
    residue_codes = bytearray()
    titles = []
    title_tags: dict[str, str] = {}
    for location, title, text in itertools.chain(leading_records, records):
        match_text = text if is_a2m is False else text.translate(_INSERTION_REMOVAL_TABLE)
        if is_a2m is None and match_text != text:
            is_a2m = bool(match_text) and len(text) != column_count
        text = match_text if is_a2m and match_text else text
        if len(text) != column_count:
            raise InputError(
                f"{location} has {len(text):,} aligned positions, but the preceding records have "
                f"{column_count:,}; align the sequences first."
            )
        encoded = text.encode("ascii", "backslashreplace").translate(_ENCODING_TABLE)
        if _INVALID_CODE in encoded:
            invalid_index = encoded.index(_INVALID_CODE)
            raise InputError(
                f"{location} has {text[invalid_index]!r} at position {invalid_index + 1}: not a "
                "residue. Expected a one-letter amino acid code or a gap symbol "
                f"({_GAP_SYMBOLS!r})."
            )
        residue_codes += encoded
        if keep_titles:
            titles.append(title)
        if "=" in title:
            title_tags.update(_TITLE_TAG_PATTERN.findall(title))
        validate_residue_count(len(residue_codes), source)
    sequences = np.frombuffer(residue_codes, np.uint8).reshape(-1, column_count)
    return Alignment(sequences, query_columns, titles, title_tags)


def _strip_terminators(text: str, chain_length: int) -> str:
    """Remove each chain separator `/`, and a final stop codon `*`, from the sequence `text`.

    The `*` is retained if `text` has `chain_length` characters including it.
    """
    text = text.replace("/", "")
    return text if len(text) == chain_length else text.removesuffix("*")


def _read_leading_records(records: Iterator[Record]) -> list[Record]:
    """Read enough records to distinguish protein from DNA and A2M from FASTA, in bounded memory."""
    leading_records = []
    character_count = 0
    for location, title, text in itertools.islice(records, _DETECTION_RECORD_COUNT):
        leading_records.append((location, title, text))
        character_count += len(title) + len(text)
        if character_count > 10 * MAX_RECORD_CHARACTERS:
            break
    return leading_records


def _detect_a2m(sequences: list[str], chain_length: int) -> bool | None:
    """Return whether `sequences` are A2M, or None if they contain no lower case and no dots.

    The format is the one in which all sequences have equal length. If that holds for both, it is
    A2M unless FASTA gives `chain_length` columns.
    """
    match_sequences = [text.translate(_INSERTION_REMOVAL_TABLE) for text in sequences]
    if match_sequences == sequences:
        return None
    fasta_widths = {*map(len, sequences)}
    a2m_widths = {*map(len, match_sequences)}
    if len(fasta_widths) == 1 and (len(a2m_widths) > 1 or _has_dots_as_gaps(sequences)):
        return False
    return bool(match_sequences[0]) and (len(fasta_widths) > 1 or fasta_widths != {chain_length})


def _has_dots_as_gaps(sequences: list[str]) -> bool:
    """Return whether a column of `sequences` has both a dot and upper case, which A2M forbids."""
    symbols = np.frombuffer("".join(sequences).encode("ascii", "replace"), "S1").reshape(
        len(sequences), -1
    )
    is_upper = (symbols >= b"A") & (symbols <= b"Z")
    return bool(((symbols == b".").any(axis=0) & is_upper.any(axis=0)).any())


def _map_record_columns(
    record: Record, chain_length: int, *, require_length_match: bool, is_a2m: bool
) -> tuple[int, NDArray[np.int64]]:
    """Return the number of match columns in `record`, and each residue's column index.

    An inserted residue has index -1. Raise `InputError` if the column count is 0, is over
    `MAX_COLUMNS`, or conflicts with the conformation's `chain_length`; see `read_alignment`.
    """
    location, _, text = record
    symbols = np.frombuffer(text.encode("ascii", "replace"), "S1")
    is_match_column = np.ones(len(text), bool)
    if is_a2m and text.translate(_INSERTION_REMOVAL_TABLE):
        is_match_column = ~np.strings.islower(symbols) & (symbols != b".")
    is_residue = ~np.isin(symbols, [gap.encode() for gap in _GAP_SYMBOLS])
    column_count = int(is_match_column.sum())
    column_indices = np.where(is_match_column, is_match_column.cumsum() - 1, -1)
    if not column_count or (
        require_length_match and chain_length not in (column_count, is_residue.sum())
    ):
        raise InputError(
            f"{location} has {column_count:,} aligned positions, but the conformation has "
            f"{chain_length:,} residues."
        )
    if column_count > MAX_COLUMNS and column_count != chain_length:
        raise InputError(
            f"{location} has {column_count:,} aligned positions; the limit is {MAX_COLUMNS:,}."
        )
    return column_count, column_indices[is_residue]
