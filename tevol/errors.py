"""Define tevol's exception types, and helpers for warnings and error messages."""

import difflib
import os
import warnings
from collections.abc import Iterable

from tevol.terminal import escape_control_characters

_PACKAGE_PREFIX = os.path.dirname(__file__) + os.sep


class InputError(ValueError):
    """An input is invalid. The message names the parameter or file, the value and the fix.

    It is a `ValueError`. The `tevol` command prints its message with no traceback.

    Examples
    --------
    >>> try:
    ...     tevol.sample("MJ2", length=27, T_evol=-5, N_seq=100)
    ... except tevol.InputError as error:
    ...     print(error)
    grid.T_evol has -5; temperatures must be positive.
    """

    def __str__(self) -> str:
        return escape_control_characters(super().__str__())


class DamagedStoreError(InputError):
    """A chunk of a store is missing, fails its checksum, or belongs to another location.

    It is an `InputError`. A lazy dataset raises it only when that chunk is read. `verify` lists
    every such chunk, and can mark them for the next run to restore.
    """


class StorageError(InputError):
    """The file system or storage service rejected a request, or was unreachable.

    It is an `InputError`. Examples are a full disk and insufficient permissions.
    """


class SweepError(RuntimeError):
    """A sweep did not complete. Its finished cells are stored.

    It is a `RuntimeError`. `status` lists the cells that failed, and `run` resumes the sweep.
    """

    def __str__(self) -> str:
        return escape_control_characters(super().__str__())


class ClusterError(SweepError):
    """The cluster cannot run any of the tasks, so the operation is aborted.

    It is a `SweepError`. An example is a cluster whose workers have another version of tevol.
    """


class OutageError(StorageError, ClusterError):
    """Storage requests failed until the retry timeout. The same command may succeed later.

    It is both a `StorageError` and a `ClusterError`, although the input is valid.
    """


def emit_warning(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that is attributed to the innermost caller outside tevol."""
    warnings.warn(message, category, skip_file_prefixes=(_PACKAGE_PREFIX,))


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean X?" if one of `choices` is similar to `word`, or else ""."""
    choice_by_casefold = {choice.casefold(): choice for choice in choices}
    matches = difflib.get_close_matches(word.casefold(), choice_by_casefold, n=1)
    return f" Did you mean {choice_by_casefold[matches[0]]}?" if matches else ""
