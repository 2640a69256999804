"""Convert and validate in-memory sequences: strings, or arrays of characters or residue codes."""

from typing import Any

import numpy as np
import pandas as pd
import psutil
import xarray as xr
from dask.utils import format_bytes
from numpy.typing import NDArray

from tevol.alphabet import AMINO_ACIDS, PADDING
from tevol.errors import InputError


def to_strings_or_residue_codes(sequences: Any) -> list[str] | NDArray[Any]:
    """Convert `sequences` to a list of strings if they are text, or else to residue codes.

    Residue codes are an array (sequence, site) without trailing padding. Their range is not
    validated.
    """
    if isinstance(sequences, xr.Dataset) or not np.iterable(sequences):
        raise InputError(
            "sequences must be a list of strings, or an array such as cell.sequences, got "
            f"{type(sequences).__name__}."
        )
    if isinstance(sequences, xr.DataArray):
        validate_available_memory(sequences.nbytes)
        if {"sequence", "site"} <= set(sequences.dims):
            extra_dims = [dim for dim in sequences.dims if dim not in ("sequence", "site")]
            varying_dims = [dim for dim in extra_dims if sequences.sizes[dim] > 1]
            if varying_dims:
                raise InputError(
                    f"sequences must belong to one cell; select one {varying_dims[0]}. The "
                    f"dimension {varying_dims[0]!r} has size {sequences.sizes[varying_dims[0]]}, "
                    "expected 1."
                )
            sequences = sequences.squeeze(extra_dims).transpose("sequence", "site")
        sequences = sequences.to_numpy()  # outside the `try` below, as storage raises ValueErrors
    elif not isinstance(sequences, np.ndarray | pd.DataFrame):
        sequences = list(sequences)
    # NumPy would convert a NaN among strings to "nan", which is a valid sequence.
    has_strings = isinstance(sequences, list) and any(map(_is_string, sequences))
    try:
        array = np.asarray(sequences, object if has_strings else None)
    except ValueError:
        raise InputError(
            f"The sequences differ in length; all {len(sequences):,} rows of `sequences` must have "
            "the same number of sites."
        ) from None
    dtype_kind = array.dtype.kind  # S, U, T: strings; O: objects; i, u, f: numbers
    if array.size and (
        dtype_kind in "SUT" or (dtype_kind == "O" and any(map(_is_string, array.flat)))
    ):
        return _join_string_rows(array)
    if array.ndim != 2 or not array.size or dtype_kind not in "iuf":
        raise InputError(
            "sequences must be strings, or integers with dimensions (sequence, site), got an "
            f"array of {array.dtype} with the shape {array.shape}."
        )
    # A store pads with PADDING, and xarray with NaN.
    unpadded_sites = np.flatnonzero(((array != PADDING) & ~np.isnan(array)).any(axis=0))
    if not len(unpadded_sites):
        raise InputError(
            "The sequences are all padding, as in an unfinished cell. Every value of the "
            f"{array.shape} array is {PADDING} or NaN; expected residue codes."
        )
    return array[:, : unpadded_sites[-1] + 1]


def _is_string(value: object) -> bool:
    return isinstance(value, str | bytes)


def _join_string_rows(strings: NDArray[Any]) -> list[str]:
    """Return one string per row of `strings`, whose elements are sequences or single residues."""
    if strings.ndim > 2:
        raise InputError(
            f"sequences has the shape {strings.shape}; expected an array of strings with 1 or 2 "
            "dimensions."
        )
    if strings.size == len(strings) and {*map(type, strings.flat)} <= {str, np.str_}:
        return [*strings.ravel().tolist()]
    texts = []
    for index, row in enumerate(strings.reshape(len(strings), -1).tolist()):
        for value in row:
            if not _is_string(value):
                raise InputError(
                    f"sequences[{index}] has {value!r}, which is not a string; drop missing values."
                )
        texts.append(
            "".join(value.decode("latin-1") if isinstance(value, bytes) else value for value in row)
        )
    return texts


def validate_residue_codes(sequences: NDArray[Any], code_count: int, gap_hint: str) -> None:
    """Raise `InputError` unless each code in `sequences` (sequence, site) is in range(code_count).

    The message ends with `gap_hint`, which tells the user how to handle gaps.
    """
    is_invalid = (sequences < 0) | (sequences >= code_count)
    if sequences.dtype.kind == "f":
        is_invalid |= sequences != sequences.round()  # which is also true of NaN
    if is_invalid.any():
        row, site = np.unravel_index(is_invalid.argmax(), sequences.shape)
        raise InputError(
            f"sequences[{row}, {site}] is {sequences[row, site]}, but an amino acid is an index "
            f"from 0 to 19 into {AMINO_ACIDS}. {gap_hint}"
        )


def validate_sequence_length(sequences: NDArray[Any], length: int) -> None:
    """Raise `InputError` unless `sequences` (sequence, site) has `length` sites."""
    sequence_count, site_count = sequences.shape
    if site_count != length:
        is_transposed = sequence_count == length
        hint = " The array seems to be (site, sequence); transpose it." if is_transposed else ""
        raise InputError(
            f"The sequences have {site_count:,} residues, but the conformation has "
            f"{length:,}.{hint}"
        )


def validate_available_memory(required_bytes: int) -> None:
    """Raise `InputError` if sequences of `required_bytes` do not fit in the available memory."""
    available_bytes = psutil.virtual_memory().available
    if required_bytes > available_bytes:
        raise InputError(
            f"The sequences need {format_bytes(required_bytes)} of memory, but only "
            f"{format_bytes(available_bytes)} is available; use fewer sequences, or write them to "
            "a store with `tevol.run`."
        )
