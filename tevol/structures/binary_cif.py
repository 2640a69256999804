"""Decode BinaryCIF: Sehnal et al., PLoS Comput. Biol. 16, e1008247 (2020).

A file is MessagePack. Each column is a byte string with the list of encodings applied to it.
"""

import itertools
from collections.abc import Container
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

Category = dict[str, list[str]]  # values by column name, as they would appear in mmCIF

# Run-length encoding lets a small file declare any size. 500 MB of mmCIF has about 6 million rows.
MAX_ROW_COUNT = 10**7
_DTYPES = {1: "<i1", 2: "<i2", 3: "<i4", 4: "<u1", 5: "<u2", 6: "<u4", 32: "<f4", 33: "<f8"}
_MASK_SYMBOLS = {1: ".", 2: "?"}


def decode_blocks(content: bytes, category_names: Container[str]) -> list[dict[str, Category]]:
    """Decode the categories in `category_names` (lower case, no underscore) of each data block."""
    try:
        return [
            {
                category_name: _decode_category(category)
                for category in block["categories"]
                if (category_name := category["name"].removeprefix("_").casefold())
                in category_names
            }
            for block in msgpack.unpackb(content)["dataBlocks"]
        ]
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        raise ValueError(f"invalid BinaryCIF: {type(error).__name__}: {error}") from error


def _decode_category(category: dict[str, Any]) -> Category:
    """Decode each column of `category` to the strings that mmCIF would contain."""
    columns = {}
    for column in category["columns"]:
        values = _decode_array(column["data"]["data"], column["data"]["encoding"])
        if len(values) != category["rowCount"]:
            raise ValueError(
                f"{category['name']}.{column['name']} has {len(values):,} values, but rowCount is "
                f"{category['rowCount']:,}"
            )
        # Formatting dominates the cost, and most columns have few distinct values.
        if values.dtype != object:
            distinct_values, indices = np.unique(values, return_inverse=True)
            values = distinct_values.astype(str).astype(object)[indices]
        if column.get("mask"):
            mask = _decode_array(column["mask"]["data"], column["mask"]["encoding"])
            for code, symbol in _MASK_SYMBOLS.items():
                values[mask == code] = symbol
        columns[column["name"]] = values.tolist()
    return columns


def _decode_array(column_data: Any, encodings: list[dict[str, Any]]) -> NDArray[Any]:
    """Decode the bytes `column_data` to an array, inverting `encodings` from last to first."""
    with np.errstate(all="raise"):
        for encoding in reversed(encodings):
            column_data = _invert_encoding(column_data, encoding)
    return np.asarray(column_data)


def _invert_encoding(column_data: Any, encoding: dict[str, Any]) -> Any:
    """Return `column_data`, bytes or an array, with the one step `encoding` reversed."""
    match encoding["kind"]:
        case "ByteArray":
            return np.frombuffer(column_data, _DTYPES[encoding["type"]])
        case "FixedPoint":
            return column_data / encoding["factor"]
        case "IntervalQuantization":
            step = (encoding["max"] - encoding["min"]) / (encoding["numSteps"] - 1)
            return encoding["min"] + step * column_data
        case "RunLength":
            # The elements alternate between a value and its repeat count.
            row_count = column_data[1::2].sum(dtype=np.int64)
            if row_count > MAX_ROW_COUNT:
                raise ValueError(
                    f"a RunLength column has {row_count:,} rows; the limit is {MAX_ROW_COUNT:,}"
                )
            return np.repeat(column_data[::2], column_data[1::2])
        case "Delta":
            # The encoder's differences wrap around in `srcType`.
            values = encoding["origin"] + np.cumsum(column_data, dtype=np.int64)
            return values.astype(_DTYPES[encoding["srcType"]])
        case "IntegerPacking":
            # An element at a limit of its type is continued by the next element.
            limits = np.iinfo(column_data.dtype)
            is_final = (column_data != limits.max) & (
                (column_data != limits.min) | encoding["isUnsigned"]
            )
            return np.diff(np.cumsum(column_data, dtype=np.int64)[is_final], prepend=0)
        case "StringArray":
            offsets = _decode_array(encoding["offsets"], encoding["offsetEncoding"]).tolist()
            strings = [
                encoding["stringData"][start:stop] for start, stop in itertools.pairwise(offsets)
            ]
            # Index -1 marks a missing value.
            return np.array([*strings, ""], object)[
                _decode_array(column_data, encoding["dataEncoding"])
            ]
    raise ValueError(f"a column has the unknown encoding {encoding['kind']!r}")
