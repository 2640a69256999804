"""Escape the control characters in users' text before it reaches a terminal."""

import contextlib
import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any, TextIO

# Matches C0 except tab and newline, DEL, C1 (also as surrogate escapes) and bidirectional controls.
_CONTROL_CHARACTER = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\udc80-\udc9f\u202a-\u202e\u2066-\u2069]"
)


def escape_control_characters(text: str) -> str:
    """Replace each control character with its escape sequence, as `repr` writes it."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


class _EscapingStream:
    """A text stream that escapes control characters, and delegates other attributes."""

    def __init__(self, stream: TextIO) -> None:
        # Rich writes to this attribute directly, which lets it move the cursor.
        self.rich_proxied_file = stream

    def write(self, text: str) -> int:
        self.rich_proxied_file.write(escape_control_characters(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.rich_proxied_file, name)


@contextlib.contextmanager
def escape_standard_streams() -> Iterator[None]:
    """Escape control characters on stdout and stderr during this block, except in Rich's output."""
    original_streams = sys.stdout, sys.stderr
    sys.stdout, sys.stderr = (stream and _EscapingStream(stream) for stream in original_streams)
    try:
        yield
    finally:
        sys.stdout, sys.stderr = original_streams


@contextlib.contextmanager
def escape_warnings() -> Iterator[None]:
    """Escape control characters in the warnings that Python prints during this block."""
    format_warning = warnings.formatwarning

    def format_escaped_warning(*args: Any, **kwargs: Any) -> str:
        return escape_control_characters(format_warning(*args, **kwargs))

    warnings.formatwarning = format_escaped_warning
    try:
        yield
    finally:
        warnings.formatwarning = format_warning
