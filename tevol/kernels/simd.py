"""This module defines SIMD vector types for numba, with one Monte Carlo chain in each lane.

`FLOAT_VECTOR` holds one float32 per lane, and `WORD_VECTOR` holds one 32-bit integer per lane.
Every operation acts on each lane independently and is exactly rounded, so a chain's results do not
depend on `LANE_COUNT`.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, overload, register_model
from numpy.typing import NDArray

from tevol.kernels.jit import inline_kernel

HAS_AVX512: bool = "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")
LANE_COUNT = 16 if HAS_AVX512 else 8

LLVM_INT32 = ir.IntType(32)
LLVM_FLOAT_VECTOR = ir.VectorType(ir.FloatType(), LANE_COUNT)
LLVM_WORD_VECTOR = ir.VectorType(LLVM_INT32, LANE_COUNT)


class VectorArrayType(types.Type):
    """This numba type holds `vector_count` LLVM vectors. An intrinsic receives them as a list."""

    def __init__(self, name: str, vector_type: Any, vector_count: int) -> None:
        super().__init__(name)
        self.llvm_type = ir.ArrayType(vector_type, vector_count)


register_model(VectorArrayType)(
    lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, numba_type.llvm_type)
)
FLOAT_VECTOR = VectorArrayType("floats", LLVM_FLOAT_VECTOR, 1)
WORD_VECTOR = VectorArrayType("words", LLVM_WORD_VECTOR, 1)
FLOAT32_ONE_BITS = 0x3F800000  # the bit pattern of 1.0
FLOAT32_FRACTION_MASK = 0x007FFFFF


def copy_aligned(array: NDArray[Any]) -> NDArray[Any]:
    """Return a copy of `array` that is aligned to a 64-byte cache line.

    A SIMD load that spans two cache lines costs twice as much as an aligned load.
    """
    buffer = np.empty(array.nbytes + 64, np.uint8)
    offset = -buffer.ctypes.data % 64
    aligned_array = buffer[offset : offset + array.nbytes].view(array.dtype).reshape(array.shape)
    aligned_array[...] = array
    return aligned_array


def define_intrinsic(return_type: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that turns `emit(builder, *arguments)` into an intrinsic for kernels.

    Kernels call the intrinsic without `builder`. `emit` receives an array as its data pointer, a
    vector value as a list of LLVM vectors, and a scalar as a list of one vector that has the scalar
    in every lane. It returns the list of vectors that make up `return_type`.
    """

    def unpack_argument(context: Any, builder: Any, numba_type: Any, value: Any) -> Any:
        """Convert the LLVM `value` of `numba_type` to a data pointer or a list of vectors."""
        if isinstance(numba_type, VectorArrayType):
            return cgutils.unpack_tuple(builder, value, numba_type.llvm_type.count)
        if isinstance(numba_type, types.Array):
            return context.make_array(numba_type)(context, builder, value).data
        scalar_type, vector_type = (
            (types.float32, LLVM_FLOAT_VECTOR)
            if isinstance(numba_type, types.Float)
            else (types.uint32, LLVM_WORD_VECTOR)
        )
        scalar = context.cast(builder, value, numba_type, scalar_type)
        scalar_in_lane_0 = builder.insert_element(vector_type(None), scalar, LLVM_INT32(0))
        return [builder.shuffle_vector(scalar_in_lane_0, scalar_in_lane_0, LLVM_WORD_VECTOR(None))]

    def create_intrinsic(emit: Callable[..., Any]) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            typed_arguments = zip(signature.args, arguments, strict=True)
            vectors = emit(
                builder, *(unpack_argument(context, builder, *pair) for pair in typed_arguments)
            )
            return cgutils.pack_array(builder, vectors) if vectors else context.get_dummy_value()

        return intrinsic(
            functools.wraps(emit)(
                lambda _, *argument_types: (return_type(*argument_types), codegen)
            )
        )

    return create_intrinsic


def define_operator(python_operator: Any, operand_type: VectorArrayType, instruction: str) -> None:
    """Overload the binary `python_operator` for `operand_type` with an LLVM `instruction`."""

    @define_intrinsic(operand_type)
    def apply_instruction(builder: Any, left: Any, right: Any) -> Any:
        return [getattr(builder, instruction)(*pair) for pair in zip(left, right, strict=True)]

    # The outer lambda receives the operands' types, and returns an implementation if they match.
    overload(python_operator, inline="always")(
        lambda left, right: (
            (lambda left, right: apply_instruction(left, right)) if left == operand_type else None
        )
    )


define_operator(operator.add, FLOAT_VECTOR, "fadd")
define_operator(operator.sub, FLOAT_VECTOR, "fsub")
define_operator(operator.mul, FLOAT_VECTOR, "fmul")
define_operator(operator.truediv, FLOAT_VECTOR, "fdiv")
define_operator(operator.mul, WORD_VECTOR, "mul")
define_operator(operator.add, WORD_VECTOR, "add")
define_operator(operator.sub, WORD_VECTOR, "sub")
define_operator(operator.and_, WORD_VECTOR, "and_")
define_operator(operator.or_, WORD_VECTOR, "or_")
define_operator(operator.xor, WORD_VECTOR, "xor")
define_operator(operator.lshift, WORD_VECTOR, "shl")
define_operator(operator.rshift, WORD_VECTOR, "lshr")


def extract_lane_index(builder: Any, vector: Any, lane: int) -> Any:
    """Emit code that extracts `vector[lane]` as a 64-bit array index."""
    return builder.zext(builder.extract_element(vector, LLVM_INT32(lane)), ir.IntType(64))


def define_row_accessors(row_type: VectorArrayType, alignment_bytes: int = 4) -> tuple[Any, Any]:
    """Create intrinsics that load and store one `row_type` row of a C-ordered array.

    They are called as `load_row(array, row)` and `store_row(array, row, values)`.
    """

    def emit_vector_pointers(builder: Any, array: Any, row: Any) -> list[Any]:
        """Emit LLVM code for a pointer to each vector of `array[row]`."""
        rows_pointer = builder.bitcast(array, row_type.llvm_type.as_pointer())
        row_index = extract_lane_index(builder, row[0], 0)
        return [
            builder.gep(rows_pointer, [row_index, LLVM_INT32(k)])
            for k in range(row_type.llvm_type.count)
        ]

    @define_intrinsic(row_type)
    def load_row(builder: Any, array: Any, row: Any) -> Any:
        return [
            builder.load(pointer, align=alignment_bytes)
            for pointer in emit_vector_pointers(builder, array, row)
        ]

    @define_intrinsic(types.void)
    def store_row(builder: Any, array: Any, row: Any, values: Any) -> None:
        for value, pointer in zip(values, emit_vector_pointers(builder, array, row), strict=True):
            builder.store(value, pointer, align=alignment_bytes)

    return load_row, store_row


def _get_row_pointer(builder: Any, array: Any, row: Any) -> Any:
    """Emit LLVM code for a pointer to `array[row]`, reading the row index from lane 0 of `row`."""
    return builder.gep(
        builder.bitcast(array, LLVM_WORD_VECTOR.as_pointer()),
        [extract_lane_index(builder, row[0], 0)],
    )


@define_intrinsic(WORD_VECTOR)
def load_vector(builder: Any, array: Any, row: Any) -> Any:
    """Load `array[row]` from a C-ordered array of 32-bit words with LANE_COUNT columns."""
    return [builder.load(_get_row_pointer(builder, array, row), align=4)]


@define_intrinsic(types.void)
def store_vector(builder: Any, array: Any, row: Any, value: Any) -> None:
    """Store `value` in `array[row]`, in a C-ordered array of words with LANE_COUNT columns."""
    builder.store(value[0], _get_row_pointer(builder, array, row), align=4)


@define_intrinsic(FLOAT_VECTOR)
def gather_floats(builder: Any, array: Any, index: Any) -> Any:
    """Load `array.flat[index]` in each lane, from a float32 `array`."""
    gathered_vector = LLVM_FLOAT_VECTOR(None)
    for lane in range(LANE_COUNT):
        element = builder.load(builder.gep(array, [extract_lane_index(builder, index[0], lane)]))
        gathered_vector = builder.insert_element(gathered_vector, element, LLVM_INT32(lane))
    return [gathered_vector]


@define_intrinsic(WORD_VECTOR)
def broadcast_word(builder: Any, integer: Any) -> Any:
    """Return a vector with `integer` in every lane. `define_intrinsic` does the broadcasting."""
    return integer


@define_intrinsic(WORD_VECTOR)
def to_bits(builder: Any, value: Any) -> Any:
    """Reinterpret a vector of float32 as 32-bit words."""
    return [builder.bitcast(value[0], LLVM_WORD_VECTOR)]


@define_intrinsic(FLOAT_VECTOR)
def from_bits(builder: Any, value: Any) -> Any:
    """Reinterpret a vector of 32-bit words as float32."""
    return [builder.bitcast(value[0], LLVM_FLOAT_VECTOR)]


@define_intrinsic(FLOAT_VECTOR)
def to_float(builder: Any, value: Any) -> Any:
    """Convert a vector of signed 32-bit integers to float32."""
    return [builder.sitofp(value[0], LLVM_FLOAT_VECTOR)]


@define_intrinsic(WORD_VECTOR)
def is_less_equal(builder: Any, left: Any, right: Any) -> Any:
    """Return a mask that has all bits set in the lanes where the floats `left` <= `right`."""
    return [builder.sext(builder.fcmp_ordered("<=", left[0], right[0]), LLVM_WORD_VECTOR)]


@inline_kernel
def vector_log2(value: Any) -> Any:
    """Compute log2 of the positive floats `value` from the atanh series, portably across CPUs."""
    bits = to_bits(value)
    mantissa = from_bits((bits & FLOAT32_FRACTION_MASK) | FLOAT32_ONE_BITS)
    z = (mantissa - 1.0) / (mantissa + 1.0)
    series = z * z * (1 / 13) + 1 / 11
    for order in (9, 7, 5, 3, 1):
        series = series * (z * z) + 1 / order
    # The float32 exponent field starts at bit 23, and has a bias of 127.
    return to_float((bits >> 23) - 127) + z * series * 2.8853900817779268  # 2 / ln 2


@inline_kernel
def select_by_mask(mask: Any, if_true: Any, if_false: Any) -> Any:
    """Return the words `if_true` in the lanes where `mask` is set, and `if_false` elsewhere."""
    return if_false ^ ((if_false ^ if_true) & mask)
