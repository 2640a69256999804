"""Test each BinaryCIF encoding against values calculated from its definition."""

import msgpack
import numpy as np
import pytest
from helpers.peptides import read_structure_file

from tevol import InputError
from tevol.structures.binary_cif import decode_blocks

TYPE_CODES = {"i1": 1, "i2": 2, "i4": 3, "u1": 4, "u2": 5, "u4": 6, "f4": 32, "f8": 33}
RUN_LENGTH = {"kind": "RunLength"}


def encode_array(values, dtype, *encodings):
    """Return BinaryCIF data that stores `values` as `dtype` and declares `encodings`."""
    byte_array = {"kind": "ByteArray", "type": TYPE_CODES[dtype]}
    return {"data": np.array(values, f"<{dtype}").tobytes(), "encoding": [*encodings, byte_array]}


def encode_file(data, row_count, mask=None):
    """Return a BinaryCIF file whose only column, _atom_site.x, has `data` and `mask`."""
    column = {"name": "x", "data": data, "mask": mask}
    category = {"name": "_atom_site", "rowCount": row_count, "columns": [column]}
    return msgpack.packb({"dataBlocks": [{"categories": [category]}]})


def create_packing_encoding(is_unsigned):
    return {"kind": "IntegerPacking", "isUnsigned": is_unsigned}


def create_delta_encoding(origin, dtype="i4"):
    return {"kind": "Delta", "origin": origin, "srcType": TYPE_CODES[dtype]}


STRING_ARRAY = {
    "kind": "StringArray",
    "stringData": "CAO5'",
    "offsets": bytes([0, 2, 5]),
    "offsetEncoding": [{"kind": "ByteArray", "type": 4}],
    "dataEncoding": [{"kind": "ByteArray", "type": 1}],
}
QUANTIZATION = {"kind": "IntervalQuantization", "min": 1, "max": 2, "numSteps": 5}
# Each case has the encoded data, and the expected values separated by spaces.
ENCODING_CASES = {
    "float32": (encode_array([1.25, -0.1], "f4"), "1.25 -0.1"),
    "uint32": (encode_array([2**32 - 1], "u4"), "4294967295"),
    "fixed point": (
        encode_array([-1234, 50], "i2", {"kind": "FixedPoint", "factor": 1000}),
        "-1.234 0.05",
    ),
    "quantization": (encode_array([0, 3, 4], "u1", QUANTIZATION), "1.0 1.75 2.0"),
    "run length": (encode_array([7, 2, -1, 3], "i4", RUN_LENGTH), "7 7 -1 -1 -1"),
    "delta": (encode_array([0, 100, 100, -5], "i1", create_delta_encoding(9)), "9 109 209 204"),
    "delta overflow": (encode_array([0, 255], "u1", create_delta_encoding(3, "u1")), "3 2"),
    "signed packing": (
        encode_array([127, 0, -128, -128, -4, 5], "i1", create_packing_encoding(False)),
        "127 -260 5",
    ),
    "unsigned packing": (
        encode_array([0, 255, 255, 1, 0], "u1", create_packing_encoding(True)),
        "0 511 0",
    ),
    "chained": (
        encode_array(
            [1, 3], "u2", create_delta_encoding(0), RUN_LENGTH, create_packing_encoding(True)
        ),
        "1 2 3",
    ),
    "strings": ({"data": bytes([1, 0, 255]), "encoding": [STRING_ARRAY]}, "O5' CA "),
}


@pytest.mark.parametrize(("data", "expected"), ENCODING_CASES.values(), ids=ENCODING_CASES)
def test_decode_blocks_inverts_each_encoding(data, expected):
    expected_values = expected.split(" ")
    blocks = decode_blocks(encode_file(data, len(expected_values)), {"atom_site"})
    assert blocks == [{"atom_site": {"x": expected_values}}]


def test_decode_blocks_replaces_masked_values_with_cif_null_symbols():
    content = encode_file(encode_array([5, 5, 5], "i4"), 3, encode_array([0, 1, 2], "u1"))
    assert decode_blocks(content, {"atom_site"})[0]["atom_site"]["x"] == ["5", ".", "?"]


INVALID_FILES_BY_MESSAGE = {
    "invalid BinaryCIF": encode_file(encode_array([1], "i4"), 1)[:-5],
    "rowCount is 3": encode_file(encode_array([1, 2], "i4"), 3),
    "limit is 10,000,000": encode_file(encode_array([0, 2**31 - 1], "i4", RUN_LENGTH), 1),
    "unknown encoding 'Zip'": encode_file(encode_array([1], "i4", {"kind": "Zip"}), 1),
}


@pytest.mark.parametrize(
    ("message", "content"), INVALID_FILES_BY_MESSAGE.items(), ids=INVALID_FILES_BY_MESSAGE
)
def test_invalid_binary_cif_raises_input_error(tmp_path, message, content):
    pytest.importorskip("gemmi")
    (tmp_path / "a.bcif").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_structure_file(tmp_path / "a.bcif")
