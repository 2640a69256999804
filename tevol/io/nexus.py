"""Read the character matrix of a NEXUS file, sequential or interleaved.

Biopython's parser is not used: it takes the complete text, so it cannot stop at a size limit.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from tevol.errors import InputError
from tevol.io.alignment_lines import (
    Line,
    Record,
    create_record,
    validate_residue_count,
    validate_title_length,
)

_STATE_SET = re.compile(r"\{[A-Za-z ,]*+\}|\([A-Za-z ,]*+\)")  # an ambiguous residue
_NEXUS_TOKEN = re.compile(rf"'(?:[^'\n]++|'')*+'|[\[\];]|(?:{_STATE_SET.pattern}|[^\s\[\];])++")
_NEXUS_OPTION = re.compile(r"""(\w++)(?:\s*+=\s*+("[^"]*+"|\S++))?""")
_MAX_OPTION_TOKENS = 10_000


def read_nexus(lines: Iterable[Line], path: Path) -> list[Record]:
    """Read the single MATRIX of the DATA and CHARACTERS blocks in `lines`, which follow #NEXUS."""
    tokens = _iter_nexus_tokens(lines)
    options: dict[str, str] = {}
    records: list[Record] = []
    block_name = ""
    for line_number, token in tokens:
        command = token.lower()
        if command == ";":
            continue
        if command == "matrix" and block_name in ("data", "characters"):
            if records:
                raise InputError(
                    f"{path}, line {line_number:,}: a second alignment starts; expected one NEXUS "
                    "MATRIX command per file."
                )
            records = _read_nexus_matrix(tokens, options, path)
            continue
        arguments = _read_command_arguments(tokens)
        if command == "begin":
            block_name = arguments.lower()
        elif command in ("dimensions", "format") and block_name in ("taxa", "data", "characters"):
            options |= {
                option_name.lower(): value.strip("'\"")
                for option_name, value in _NEXUS_OPTION.findall(arguments)
            }
    if not records:
        raise InputError(f"{path}: this NEXUS file has no MATRIX in a DATA or CHARACTERS block.")
    return records


def _iter_nexus_tokens(lines: Iterable[Line]) -> Iterator[tuple[int, str]]:
    """Yield (line number, token) for each token outside comments."""
    comment_depth = 0
    for line_number, line in lines:
        for token in _NEXUS_TOKEN.findall(line):
            if token == "[":
                comment_depth += 1
            elif not comment_depth:
                yield line_number, token
            elif token == "]":
                comment_depth -= 1


def _read_command_arguments(tokens: Iterator[tuple[int, str]]) -> str:
    """Consume `tokens` up to a semicolon, and join the first `_MAX_OPTION_TOKENS` with spaces."""
    arguments: list[str] = []
    for _, token in tokens:
        if token == ";":
            break
        if len(arguments) < _MAX_OPTION_TOKENS:
            arguments.append(token)
    return " ".join(arguments)


def _read_nexus_matrix(
    tokens: Iterator[tuple[int, str]], options: dict[str, str], path: Path
) -> list[Record]:
    """Read the records of a MATRIX command, with the `options` of DIMENSIONS and FORMAT."""
    sequence_count, column_count = _validate_options(options, path)
    is_interleaved = options.get("interleave", "no").lower() != "no"
    sequence_names: list[str] = []
    sequences: list[bytearray] = []
    index = -1  # of the sequence that is being read
    name_line_number = 0
    for line_number, token in tokens:
        if token == ";":
            break
        if is_interleaved:
            is_name = line_number != name_line_number
        else:
            is_name = index < 0 or len(sequences[index]) >= column_count
        if not is_name:
            sequences[index] += _STATE_SET.sub("X", token).encode()
            if len(sequences[index]) > column_count:
                raise _create_length_error(
                    sequence_names[index], sequences[index], column_count, path
                )
            continue
        sequence_name = token[1:-1].replace("''", "'") if token.startswith("'") else token
        index = (index + 1) % sequence_count
        name_line_number = line_number
        if len(sequence_names) < sequence_count:
            validate_title_length(sequence_name, path)
            sequence_names.append(sequence_name)
            sequences.append(bytearray())
        elif not is_interleaved or sequence_name != sequence_names[index]:
            raise InputError(
                f"{path}, line {line_number:,}: {sequence_name[:40]!r} is unexpected in a NEXUS "
                f"matrix with NTAX={sequence_count} and NCHAR={column_count}. An interleaved "
                "matrix requires FORMAT INTERLEAVE and the same order of sequence names in every "
                "block."
            )
    else:
        raise InputError(
            f"{path}: the file is truncated; the NEXUS MATRIX command has no terminating ';'."
        )

    for sequence_name, sequence in zip(sequence_names, sequences, strict=True):
        if len(sequence) != column_count:
            raise _create_length_error(sequence_name, sequence, column_count, path)
    if len(sequence_names) != sequence_count:
        raise InputError(
            f"{path}: there are {len(sequence_names):,} sequences, but the NEXUS header has "
            f"NTAX={sequence_count}."
        )
    texts = [sequence.decode("latin-1") for sequence in sequences]
    rows = zip(sequence_names, _replace_symbols(texts, options), strict=True)
    return [
        create_record(record_number, *row, path) for record_number, row in enumerate(rows, start=1)
    ]


def _create_length_error(
    sequence_name: str, sequence: bytearray, column_count: int, path: Path
) -> InputError:
    """Create the error for a `sequence` whose length differs from NCHAR, `column_count`."""
    return InputError(
        f"{path}: {sequence_name[:40]} has {len(sequence):,} columns, but the NEXUS header has "
        f"NCHAR={column_count}. An interleaved matrix needs FORMAT INTERLEAVE."
    )


def _validate_options(options: dict[str, str], path: Path) -> tuple[int, int]:
    """Validate the `options` of DIMENSIONS and FORMAT, and return NTAX and NCHAR."""
    for option_name in ("ntax", "nchar"):
        if not re.fullmatch(r"[1-9][0-9]{0,17}", options.get(option_name, "")):
            raise InputError(
                f"{path}: the NEXUS header must set DIMENSIONS {option_name.upper()} to a positive "
                f"integer, got {options.get(option_name, '')[:40]!r}."
            )
    datatype = options.get("datatype", "protein")
    if datatype.lower() != "protein":
        raise InputError(
            f"{path}: the NEXUS matrix has DATATYPE={datatype}; expected DATATYPE=protein."
        )
    for option_name in ("transpose", "nolabels"):
        if options.get(option_name, "no").lower() != "no":
            raise InputError(
                f"{path}: the NEXUS option FORMAT {option_name.upper()} is unsupported; convert "
                "the alignment to FASTA."
            )
    sequence_count, column_count = int(options["ntax"]), int(options["nchar"])
    validate_residue_count(sequence_count * column_count, path)
    return sequence_count, column_count


def _replace_symbols(sequences: list[str], options: dict[str, str]) -> Iterator[str]:
    """Yield `sequences` with the GAP, MISSING and MATCHCHAR symbols of `options` replaced."""
    replacements = {options.get("missing", "?"): "X", options.get("gap", "-"): "-"}
    translation_table = {
        ord(symbol): replacement for symbol, replacement in replacements.items() if len(symbol) == 1
    }
    match_symbol = options.get("matchchar")
    for sequence in sequences:
        if match_symbol and match_symbol in sequence:
            symbol_pairs = zip(sequence, sequences[0], strict=True)
            sequence = "".join(
                reference_symbol if symbol == match_symbol else symbol
                for symbol, reference_symbol in symbol_pairs
            )
        yield sequence.translate(translation_table)
