"""Read a user's TOML file, within limits that keep `tomllib` from exhausting stack or memory."""

import re
import tomllib
from pathlib import Path
from typing import Any

from tevol.errors import InputError
from tevol.io.delimited import read_text

MAX_NESTING_DEPTH = 32
MAX_TOKEN_CHARACTERS = 1000  # Python cannot print an integer of over 4,300 digits

# An unterminated string also matches, which keeps the scan linear. `tomllib` then reports it.
_TOML_TOKEN = re.compile(
    r'''
    \# .*
    | """ (?: [^"\\]++ | \\[\s\S] | "(?!"") )*+ "{0,5}
    | \'\'\' (?: [^']++ | '(?!'') )*+ '{0,5}
    | " (?: [^"\\\n]++ | \\. )*+ "?
    | ' [^'\n]*+ '?
    | (?P<bare> \w++ )
    | [][{}.,=\n]
    ''',
    re.VERBOSE,
)


def read_toml(path: Path, source_name: str, *, hint: str = "") -> dict[str, Any]:
    """Parse the TOML file at `path`.

    Error messages call the file `source_name`. `hint` is appended to a syntax error's message.
    """
    text = read_text(path, source_name)
    _validate_toml_limits(text, source_name)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{source_name}: not valid TOML: {error}.{hint}") from None


def _validate_toml_limits(text: str, source_name: str) -> None:
    """Raise `InputError` if `text` exceeds `MAX_NESTING_DEPTH` or `MAX_TOKEN_CHARACTERS`."""
    bracket_depth = dot_count = 0
    for match in _TOML_TOKEN.finditer(text):
        token = match[0]
        if token in "[{":
            bracket_depth += 1
        elif token in "]}":
            bracket_depth -= 1
        if token in "[]{},=\n":
            dot_count = 0
        elif token == ".":
            dot_count += 1
        if max(bracket_depth, dot_count) > MAX_NESTING_DEPTH:
            problem = f"brackets or dotted keys nest over the limit of {MAX_NESTING_DEPTH} levels"
        elif match["bare"] and len(token) > MAX_TOKEN_CHARACTERS:
            problem = f"a key or number is over the limit of {MAX_TOKEN_CHARACTERS:,} characters"
        else:
            continue
        line_number = text.count("\n", 0, match.start()) + 1
        raise InputError(f"{source_name}, line {line_number:,}: {problem}.")
