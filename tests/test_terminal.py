"""Test that control characters in users' text are escaped before they reach a terminal."""

import io
import sys
import warnings
from pathlib import Path

import pytest
from rich.console import Console

import tevol
from tevol.progress import EscapingConsole, track_operation
from tevol.terminal import escape_standard_streams

# The title has two control sequences, a right-to-left override and a printable non-ASCII symbol.
RAW_TITLE = "a\x1b]0;x\x07\x9b2J\u202eé"
ESCAPED_TITLE = r"a\x1b]0;x\x07\x9b2J\u202eé"


@pytest.mark.slow
def test_thread_escapes_control_characters_of_fasta_titles_in_tables_and_errors(cli):
    Path("a.fa").write_text(f">{RAW_TITLE}\nACDEFGHI\n")
    arguments = ["thread", "a.fa", "--conformation", 0, "--length", 8, "--matrix", "MJ"]
    table_result = cli(*arguments)
    assert table_result.status == 0
    assert ESCAPED_TITLE in table_result.out
    assert "\x1b" not in table_result.out
    assert tevol.thread_fasta("a.fa", 0, "MJ", length=8)["name"].tolist() == [ESCAPED_TITLE]

    Path("a.fa").write_text(f">{RAW_TITLE}\nACDE\n")  # shorter than the conformation
    error_result = cli(*arguments)
    assert error_result.status == 2
    assert ESCAPED_TITLE in error_result.err
    with pytest.raises(tevol.InputError) as exception_info:
        tevol.thread_fasta("a.fa", 0, "MJ", length=8)
    assert ESCAPED_TITLE in str(exception_info.value)


def test_cli_usage_error_escapes_control_characters(cli):
    result = cli("example", "quick", "a\x07b")
    assert result.status == 2
    assert r"a\x07b" in result.err


def test_escape_standard_streams_escapes_control_characters_and_restores_stdout(capsys):
    original_stdout = sys.stdout
    with escape_standard_streams():
        print(RAW_TITLE, "\t")
        print(RAW_TITLE, file=sys.stderr)
    captured = capsys.readouterr()
    assert captured.out == f"{ESCAPED_TITLE} \t\n"
    assert captured.err == f"{ESCAPED_TITLE}\n"
    assert sys.stdout is original_stdout


def test_rich_cursor_control_is_not_escaped(capsys):
    with escape_standard_streams():
        Console(force_terminal=True, _environ={}).show_cursor(False)
    assert capsys.readouterr().out == "\x1b[?25l"


def test_escaping_console_escapes_control_characters():
    console = EscapingConsole(file=io.StringIO(), markup=False)
    console.print("a\x1b[2J")
    assert console.file.getvalue() == "a\\x1b[2J\n"


def test_control_characters_in_warnings_are_escaped_only_during_an_operation():
    original_formatwarning = warnings.formatwarning
    with track_operation("test"):
        assert ESCAPED_TITLE in warnings.formatwarning(RAW_TITLE, UserWarning, "a.py", 1)
    assert warnings.formatwarning is original_formatwarning
