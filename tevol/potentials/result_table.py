"""Build the tables of `score` and `rank`, and record the structures that they skip."""

import contextlib
from collections.abc import Iterator
from typing import Any

import pandas as pd

from tevol.errors import InputError, emit_warning
from tevol.potentials.potential import Potential
from tevol.structures.formats import MissingPackageError


@contextlib.contextmanager
def record_input_errors(
    skip_messages: list[str], potential: Potential | None = None
) -> Iterator[None]:
    """Suppress an InputError, and append its message to `skip_messages`.

    The message also names `potential`, if one is given. MissingPackageError is not suppressed.
    """
    try:
        yield
    except MissingPackageError:
        raise
    except InputError as error:
        skip_messages.append(f"{error} (Potential: {potential.name}.)" if potential else str(error))


def build_result_table(rows: list[dict[str, Any]], skip_messages: list[str]) -> pd.DataFrame:
    """Build a DataFrame of `rows`, and report `skip_messages` as warnings and in its `attrs`.

    If there are no rows, raise the messages as an InputError instead.
    """
    if not rows:
        raise InputError("\n".join(skip_messages[:20]))
    for message in skip_messages:
        emit_warning(f"Skipped {message}")
    table = pd.DataFrame(rows)
    table.attrs["skipped"] = skip_messages
    return table
