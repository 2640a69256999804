"""Convert the dtypes of the DataFrames that tevol returns, and format them as CSV."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

# A spreadsheet evaluates a field that starts with one of these characters, unless ' precedes it.
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_FORMULA_IN_COMMENT = re.compile(r'(?<=[,;\t"])(?=[=+\-@])')
_ESCAPE_IN_COMMENT = re.compile(r"""(?<=[,;\t"])'(?=[=+\-@])""")
_MAX_EXACT_INTEGER = 2**53
# This matches a row of a one-column CSV table. A quoted field can contain line breaks.
_SINGLE_FIELD_ROW = re.compile(r'(?:"[^"]*")+|.+')


def to_numpy_dtypes(table: pd.DataFrame) -> pd.DataFrame:
    """Replace nullable dtypes, which xarray cannot write, with the dtypes of `pandas.read_csv`.

    A missing value becomes NaN, so an incomplete column is float64, or object if it is Boolean.
    """
    table = table.copy(deep=False)
    for column_name, column in table.items():
        if isinstance(column.array, pd.arrays.IntegerArray | pd.arrays.FloatingArray):
            table[column_name] = column.to_numpy()
        elif isinstance(column.array, pd.arrays.BooleanArray):
            is_complete = not column.hasnans
            table[column_name] = (
                column.to_numpy(bool) if is_complete else column.to_numpy(object, na_value=np.nan)
            )
    return table


def restore_integers(table: pd.DataFrame) -> pd.DataFrame:
    """Convert each float column of integers and NaN to Int64, so that 47 is not shown as 47.0."""
    table = table.copy(deep=False)
    for column_index, (_, column) in enumerate(table.items()):
        if column.dtype == np.float64 and column.hasnans:
            present_values = column.dropna()
            if ((present_values % 1 == 0) & (present_values.abs() < _MAX_EXACT_INTEGER)).all():
                table.isetitem(column_index, column.astype("Int64").array)
    return table


def format_csv(
    table: pd.DataFrame,
    *,
    index: bool = False,
    header: bool = True,
    comments: Iterable[str] = (),
    float_format: str | None = None,
) -> str:
    """Format `table` as CSV, escaping spreadsheet formulas in fields, labels and comments.

    Each of `comments` becomes one line, after "# ", above the header. `index`, `header` and
    `float_format` are passed to `DataFrame.to_csv`.
    """
    table = restore_integers(table)
    for column_index, (_, column) in enumerate(table.items()):
        if column.dtype.kind in "OU":
            replacements = {text: f"'{text}" for text in column.unique() if _is_formula(text)}
            if replacements:
                table.isetitem(column_index, column.astype(object).replace(replacements).array)
    table.columns = _escape_labels(table.columns)
    if index:
        table.index = _escape_labels(table.index)
    comment_lines = (_FORMULA_IN_COMMENT.sub("'", " ".join(text.splitlines())) for text in comments)
    return "".join(f"# {line}\n" for line in comment_lines) + table.to_csv(
        index=index, header=header, float_format=float_format, lineterminator="\n"
    )


def format_csv_fields(values: NDArray[Any], terminator: str) -> NDArray[np.object_]:
    """Return the field that `format_csv` writes for each of `values`, followed by `terminator`.

    The result has the shape of `values`. Each distinct value is formatted only once.
    """
    flat_values = values.ravel()
    # Floats are compared by their bits, which distinguishes -0.0 from 0.0.
    is_float = values.dtype.kind == "f"
    keys = flat_values.view(f"u{values.itemsize}") if is_float else flat_values
    codes, distinct_keys = pd.factorize(keys, use_na_sentinel=False)
    distinct_values = distinct_keys.view(values.dtype) if is_float else distinct_keys
    text = format_csv(pd.DataFrame(distinct_values), header=False)
    # An empty field is quoted only because it is alone in its row.
    fields = [
        terminator if row == '""' else row + terminator for row in _SINGLE_FIELD_ROW.findall(text)
    ]
    return np.array(fields, object)[codes].reshape(values.shape)


def unescape_comment(comment: str) -> str:
    """Remove the apostrophes that `format_csv` inserted into `comment`."""
    return _ESCAPE_IN_COMMENT.sub("", comment)


def _is_formula(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(_FORMULA_PREFIXES)


def _escape_label(label: Any) -> Any:
    """Prefix `label`, or each level of a tuple, with ' if a spreadsheet would evaluate it."""
    if isinstance(label, tuple):
        return tuple(map(_escape_label, label))
    return f"'{label}" if _is_formula(label) else label


def _escape_labels(labels: pd.Index) -> pd.Index:
    """Escape spreadsheet formulas in the values and the level names of the index `labels`."""
    return labels.map(_escape_label).set_names(
        [_escape_label(level_name) for level_name in labels.names]
    )
