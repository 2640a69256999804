"""Print results to stdout, and messages and warnings to stderr."""

import contextlib
import json
import sys
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tevol.terminal import escape_control_characters

if TYPE_CHECKING:
    import pandas as pd

    from tevol.potentials.potential import Potential

# The warnings that the current command has printed. `print_messages` does not repeat them.
printed_warnings: set[str] = set()


def print_messages(*messages: str) -> None:
    """Print `messages` to stderr, except those that are empty or were printed as warnings."""
    for message in messages:
        if message and message not in printed_warnings:
            print(message, file=sys.stderr)


@contextlib.contextmanager
def print_warnings_as_messages() -> Iterator[None]:
    """Print each distinct warning once, without its category or source location."""

    def print_warning(message: Warning | str, *_: Any, **__: Any) -> None:
        print_messages(str(message))
        printed_warnings.add(str(message))

    with warnings.catch_warnings(action="always", category=UserWarning):
        warnings.showwarning = print_warning
        yield


def print_table(table: "pd.DataFrame", *, use_json: bool = False, decimals: int = 2) -> None:
    """Print `table` in aligned columns, or as a list of JSON records if `use_json` is true."""
    from tevol.reporting.formatting import format_table_values

    if use_json:
        return print_json(table.to_dict("records"))
    columns = [
        _align_column(str(heading), cells.tolist(), align_right=dtype.kind in "iuf")
        for (heading, cells), dtype in zip(
            format_table_values(table, decimals).items(), table.dtypes, strict=True
        )
    ]
    return print("\n".join(map(str.rstrip, map("  ".join, zip(*columns, strict=True)))))


def _align_column(heading: str, cells: list[str], *, align_right: bool) -> list[str]:
    """Return `heading`, a horizontal rule and `cells`, padded to the same terminal width."""
    from rich.cells import cell_len

    # Control characters are escaped before measuring, and each distinct text is processed once.
    escaped_texts = {
        text: escape_control_characters(text).strip().replace("\n", r"\n")
        for text in dict.fromkeys([heading, *cells])
    }
    lengths = [len(text) if text.isascii() else cell_len(text) for text in escaped_texts.values()]
    width = max(lengths[0] + 2, *lengths)
    justify = str.rjust if align_right else str.ljust
    padded_texts = {
        text: justify(escaped_text, width + len(escaped_text) - length)
        for (text, escaped_text), length in zip(escaped_texts.items(), lengths, strict=True)
    }
    return [padded_texts[heading], "-" * width, *map(padded_texts.__getitem__, cells)]


def print_terms(potential: "Potential", *, use_json: bool) -> None:
    """Print the metadata of `potential` and a table of its terms."""
    from tevol.reporting.summaries import build_term_table

    term_table = build_term_table(potential)
    if use_json:
        return print_json(potential.about | {"terms": term_table.to_dict("records")})
    print(*(f"{key.capitalize()}: {value}" for key, value in potential.about.items()), "", sep="\n")
    return print_table(term_table)


def print_json(value: Any) -> None:
    """Print `value` as strict JSON.

    NaN and infinity become null, except that an infinite T_evol becomes the string "inf".
    """
    text = json.dumps(value).replace('"T_evol": Infinity', '"T_evol": "inf"')
    print(json.dumps(json.loads(text, parse_constant=lambda _: None), indent=2))


def print_plan(costs: dict[str, Any]) -> None:
    """Print the estimated `costs` of a sweep, from `tevol.plan(spec).to_dict()`."""
    from dask.utils import format_bytes, format_time

    qualifier = "at least" if costs["times_are_lower_bounds"] else "about"
    lines = {
        "Cells": f"{costs['cells']:,}",
        "Sequences": f"{costs['sequences']:,}",
        "Tasks": f"about {costs['tasks']:,}",
        "Store": f"up to {format_bytes(costs['bytes'])} in {costs['files']:,} files",
        "Memory": f"up to {format_bytes(costs['worker_memory'])} for each worker",
        "CPU time": f"{qualifier} {format_time(costs['cpu_seconds'])} of sampling on this machine",
    }
    if costs["times_are_lower_bounds"]:
        lines[""] = "A cell was too slow to time, so it may be far more, and the analysis too."
    else:
        lines[""] = f"and about {format_time(costs['analysis_cpu_seconds'])} for `tevol analyze`"
    for label, text in lines.items():
        print(f"{label:<11}{text}")


def print_recovery(
    table: "pd.DataFrame", *, include_T_eff: bool = False, full: bool = False
) -> None:
    """Print `table`, which compares estimated matrices with the true ones, and its footnotes.

    A long table is summarized unless `full` is true. `include_T_eff` adds the effective
    temperature.
    """
    from tevol.reporting.recovery import (
        format_recovery_report,
        iter_assumption_footnotes,
        iter_recovery_footnotes,
    )

    print(format_recovery_report(table, with_T_eff=include_T_eff, full=full), flush=True)
    print_messages(*iter_assumption_footnotes(table), *iter_recovery_footnotes(table))
