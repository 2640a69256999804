"""These intrinsics treat a row of 20 float64 values, one per amino acid, as a single SIMD value.

The row stays in vector registers. numba compiles such a short loop to scalar code, which is several
times slower.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from tevol.alphabet import ALPHABET_SIZE
from tevol.kernels.simd import (
    LLVM_INT32,
    VectorArrayType,
    define_intrinsic,
    define_operator,
    define_row_accessors,
)

_DOUBLES_PER_VECTOR = 4
_VECTORS_PER_ROW = ALPHABET_SIZE // _DOUBLES_PER_VECTOR
_LLVM_DOUBLE_VECTOR = ir.VectorType(ir.DoubleType(), _DOUBLES_PER_VECTOR)
FLOAT64_ROW = VectorArrayType("row", _LLVM_DOUBLE_VECTOR, _VECTORS_PER_ROW)
define_operator(operator.add, FLOAT64_ROW, "fadd")
define_operator(operator.sub, FLOAT64_ROW, "fsub")
define_operator(operator.mul, FLOAT64_ROW, "fmul")


def _define_typed_intrinsic(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that turns `emit(builder, argument)` into an intrinsic of `signature`."""

    def create_intrinsic(emit: Callable[..., Any]) -> Any:
        def codegen(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            return emit(builder, *arguments)

        return intrinsic(lambda _, argument_type: (signature, codegen))

    return create_intrinsic


@_define_typed_intrinsic(FLOAT64_ROW(types.float64))
def broadcast_row(builder: Any, scalar: Any) -> Any:
    """Return a row that holds `scalar` for every amino acid."""
    scalar_in_lane_0 = builder.insert_element(_LLVM_DOUBLE_VECTOR(None), scalar, LLVM_INT32(0))
    vector = builder.shuffle_vector(
        scalar_in_lane_0, scalar_in_lane_0, ir.VectorType(LLVM_INT32, _DOUBLES_PER_VECTOR)(None)
    )
    return cgutils.pack_array(builder, [vector] * _VECTORS_PER_ROW)


@_define_typed_intrinsic(types.float64(FLOAT64_ROW))
def sum_row(builder: Any, row: Any) -> Any:
    """Sum the 20 elements of `row`."""
    lane_sums = functools.reduce(builder.fadd, cgutils.unpack_tuple(builder, row, _VECTORS_PER_ROW))
    sum_0, sum_1, sum_2, sum_3 = (
        builder.extract_element(lane_sums, LLVM_INT32(lane)) for lane in range(_DOUBLES_PER_VECTOR)
    )
    return builder.fadd(builder.fadd(sum_0, sum_2), builder.fadd(sum_1, sum_3))


# These access one row of a C-ordered float64 array with 20 columns.
load_row, store_row = define_row_accessors(FLOAT64_ROW, alignment_bytes=8)


@define_intrinsic(FLOAT64_ROW)
def compute_row_minimum(builder: Any, left: Any, right: Any) -> Any:
    """Return the elementwise minimum of two rows. Where either is NaN, the result is `right`."""
    vector_pairs = zip(left, right, strict=True)
    return [builder.select(builder.fcmp_ordered("<", a, b), a, b) for a, b in vector_pairs]
