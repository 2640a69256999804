"""These SIMD intrinsics operate on 20 float32 values per chain, one for each amino acid.

`lookup_rows` returns `TABLE_ROWS`, whose layout depends on the CPU. AVX-512 fills one vector per
amino acid with a single permute instruction. Other CPUs have no such instruction, and store each
chain's table row in memory order. `transpose_rows` converts either layout to `AMINO_ACID_VECTORS`,
and is called only once, after the rows have been multiplied.
"""

import functools
import itertools
import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numpy.typing import NDArray

from tevol.alphabet import ALPHABET_SIZE
from tevol.kernels import simd
from tevol.kernels.simd import (
    FLOAT_VECTOR,
    HAS_AVX512,
    LANE_COUNT,
    LLVM_FLOAT_VECTOR,
    LLVM_INT32,
    LLVM_WORD_VECTOR,
    WORD_VECTOR,
    define_intrinsic,
)

PADDED_ALPHABET_SIZE = 32  # a padded row fills two AVX-512 registers
_VECTORS_PER_TABLE_ROW = 3  # without AVX-512, where a vector has 8 lanes
# Each step of an 8 x 8 transpose shuffles pairs of rows. A step lists the distance between the two
# rows, and the shuffle masks that produce the lower row and the upper row.
_TRANSPOSE_STEPS = [
    (1, [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]),
    (2, [0, 1, 8, 9, 4, 5, 12, 13], [2, 3, 10, 11, 6, 7, 14, 15]),
    (4, [0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]),
]

TABLE_ROWS = simd.VectorArrayType(
    "rows", LLVM_FLOAT_VECTOR, ALPHABET_SIZE if HAS_AVX512 else LANE_COUNT * _VECTORS_PER_TABLE_ROW
)
AMINO_ACID_VECTORS = simd.VectorArrayType("letters", LLVM_FLOAT_VECTOR, ALPHABET_SIZE)
simd.define_operator(operator.mul, TABLE_ROWS, "fmul")
simd.define_operator(operator.add, TABLE_ROWS, "fadd")
simd.define_operator(operator.mul, AMINO_ACID_VECTORS, "fmul")
simd.define_operator(operator.add, AMINO_ACID_VECTORS, "fadd")


def pad_table_rows(rows: NDArray[Any]) -> NDArray[np.float32]:
    """Return an aligned float32 copy of `rows`, with the last axis zero-padded from 20 to 32."""
    table = np.zeros((*rows.shape[:-1], PADDED_ALPHABET_SIZE), np.float32)
    table[..., :ALPHABET_SIZE] = rows
    return simd.copy_aligned(table)


def build_lookup_table(matrices: NDArray[Any]) -> NDArray[np.float32]:
    """Convert `matrices` (..., 20, 20) to the layout that `lookup_rows` reads on this CPU."""
    return pad_table_rows(matrices.swapaxes(-1, -2) if HAS_AVX512 else matrices)


@define_intrinsic(TABLE_ROWS)
def lookup_rows(builder: Any, table: Any, row_index: Any) -> Any:
    """Load, for each lane, row `row_index` of a `table` from `build_lookup_table`."""
    # Empty inline assembly makes the address opaque, which stops LLVM from copying the entire table
    # to the stack before the loop.
    table = builder.asm(ir.FunctionType(table.type, [table.type]), "", "=r,0", [table], True)
    table = builder.bitcast(table, LLVM_FLOAT_VECTOR.as_pointer())

    def emit_vector_load(vector_index: Any) -> Any:
        return builder.load(builder.gep(table, [vector_index]), align=4)

    if HAS_AVX512:
        signature = ir.FunctionType(
            LLVM_FLOAT_VECTOR, [LLVM_FLOAT_VECTOR, LLVM_WORD_VECTOR, LLVM_FLOAT_VECTOR]
        )
        intrinsic_name = "llvm.x86.avx512.vpermi2var.ps.512"
        permute = cgutils.get_or_insert_function(builder.module, signature, intrinsic_name)
        return [
            builder.call(
                permute,
                [
                    emit_vector_load(LLVM_INT32(2 * amino_acid)),
                    row_index[0],
                    emit_vector_load(LLVM_INT32(2 * amino_acid + 1)),
                ],
            )
            for amino_acid in range(ALPHABET_SIZE)
        ]
    vectors = []
    for lane in range(LANE_COUNT):
        row = simd.extract_lane_index(builder, row_index[0], lane)
        row_start = builder.mul(row, row.type(PADDED_ALPHABET_SIZE // LANE_COUNT))
        vectors += [
            emit_vector_load(builder.add(row_start, row_start.type(offset)))
            for offset in range(_VECTORS_PER_TABLE_ROW)
        ]
    return vectors


@define_intrinsic(TABLE_ROWS)
def broadcast_to_rows(builder: Any, integer: Any) -> Any:
    """Return `TABLE_ROWS` in which every element is the constant `integer`, as a float32."""
    return [builder.sitofp(integer[0], LLVM_FLOAT_VECTOR)] * TABLE_ROWS.llvm_type.count


@define_intrinsic(AMINO_ACID_VECTORS)
def transpose_rows(builder: Any, rows: Any) -> Any:
    """Convert `rows` from the layout of `lookup_rows` to one vector per amino acid."""
    if HAS_AVX512:
        return rows
    columns = []
    for block_index in range(_VECTORS_PER_TABLE_ROW):
        block = rows[block_index::_VECTORS_PER_TABLE_ROW]
        for distance, lower_mask, upper_mask in _TRANSPOSE_STEPS:
            masks = [
                LLVM_WORD_VECTOR(upper_mask if i & distance else lower_mask)
                for i in range(LANE_COUNT)
            ]
            block = [
                builder.shuffle_vector(block[i & ~distance], block[i | distance], mask)
                for i, mask in enumerate(masks)
            ]
        # The shuffles leave columns 1 and 2 in swapped order, and likewise columns 5 and 6.
        columns += [block[i] for i in (0, 2, 1, 3, 4, 6, 5, 7)]
    return columns[:ALPHABET_SIZE]


@define_intrinsic(AMINO_ACID_VECTORS)
def broadcast_to_alphabet(builder: Any, vector: Any) -> Any:
    """Repeat the vector `vector` for every amino acid."""
    return vector * ALPHABET_SIZE


# These access one row of an array with dimensions (row, amino acid, lane).
load_amino_acid_vectors, store_amino_acid_vectors = simd.define_row_accessors(AMINO_ACID_VECTORS)


def _emit_cumulative_sums(builder: Any, weights: Any) -> tuple[list[list[Any]], list[Any]]:
    """Emit cumulative sums of `weights` within five groups of four, and over the group totals.

    Summing in two levels shortens the chain of dependent additions.
    """
    groups = [weights[start : start + 4] for start in range(0, ALPHABET_SIZE, 4)]
    group_sums = [list(itertools.accumulate(group, builder.fadd)) for group in groups]
    return group_sums, list(
        itertools.accumulate((partial_sums[-1] for partial_sums in group_sums), builder.fadd)
    )


@define_intrinsic(FLOAT_VECTOR)
def sum_over_alphabet(builder: Any, weights: Any) -> Any:
    """Sum `weights` over the amino acids, in each lane."""
    return _emit_cumulative_sums(builder, weights)[1][-1:]


@define_intrinsic(WORD_VECTOR)
def sample_amino_acid(builder: Any, weights: Any, uniform: Any) -> Any:
    """Return the first amino acid whose cumulative weight reaches `uniform` x the total weight.

    `weights` holds one vector of unnormalized probabilities per amino acid, and `uniform` holds one
    variate in (0, 1] per lane.
    """
    group_sums, group_ends = _emit_cumulative_sums(builder, weights)
    target = builder.fmul(uniform[0], group_ends.pop())
    # Select the group of four that contains the target, and then search within that group.
    # `selected` holds the group's first amino acid, the total weight of the preceding groups, and
    # the first three cumulative sums within the group.
    selected = [LLVM_WORD_VECTOR(0), LLVM_FLOAT_VECTOR(0.0), *group_sums[0][:3]]
    for group_index, previous_end in enumerate(group_ends, start=1):
        is_reached = builder.fcmp_ordered("<", previous_end, target)
        candidate = [LLVM_WORD_VECTOR(4 * group_index), previous_end, *group_sums[group_index][:3]]
        selected = [
            builder.select(is_reached, *pair) for pair in zip(candidate, selected, strict=True)
        ]
    first_amino_acid, preceding_weight, *partial_sums = selected
    is_below_target = [
        builder.fcmp_ordered("<", builder.fadd(preceding_weight, partial_sum), target)
        for partial_sum in partial_sums
    ]
    return [
        functools.reduce(
            builder.add,
            (builder.zext(bit, LLVM_WORD_VECTOR) for bit in is_below_target),
            first_amino_acid,
        )
    ]


def _emit_maximum(builder: Any, left: Any, right: Any) -> Any:
    """Emit LLVM code for the maximum of the float vectors `left` and `right`, in each lane."""
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


@define_intrinsic(WORD_VECTOR)
def max_over_alphabet(builder: Any, values: Any) -> Any:
    """Return the maximum over the amino acids of integer-valued float `values`, as an integer."""
    return [
        builder.fptosi(
            functools.reduce(functools.partial(_emit_maximum, builder), values), LLVM_WORD_VECTOR
        )
    ]


@define_intrinsic(WORD_VECTOR)
def argmax_over_alphabet(builder: Any, values: Any) -> Any:
    """Return the index of the first maximum of `values` over the amino acids, in each lane."""
    max_value = values[0]
    max_index = LLVM_WORD_VECTOR(0)
    for index, value in enumerate(values[1:], start=1):
        max_index = builder.select(
            builder.fcmp_ordered(">", value, max_value), LLVM_WORD_VECTOR(index), max_index
        )
        max_value = _emit_maximum(builder, value, max_value)
    return [max_index]


@define_intrinsic(AMINO_ACID_VECTORS)
def apply_exponents(builder: Any, mantissas: Any, exponents: Any, max_exponent: Any) -> Any:
    """Compute `mantissas` x 2^max(`exponents` - `max_exponent`, -100), which cannot underflow.

    `mantissas` and `exponents` (base 2) hold one float vector per amino acid. `max_exponent` is an
    integer vector with the maximum of `exponents` in each lane.
    """
    weights = []
    for mantissa, exponent in zip(mantissas, exponents, strict=True):
        relative_exponent = builder.fsub(
            exponent, builder.sitofp(max_exponent[0], LLVM_FLOAT_VECTOR)
        )
        clipped_exponent = builder.fptosi(
            _emit_maximum(builder, relative_exponent, LLVM_FLOAT_VECTOR(-100.0)), LLVM_WORD_VECTOR
        )
        # The exponent field of a float32 starts at bit 23.
        bits = builder.add(
            builder.bitcast(mantissa, LLVM_WORD_VECTOR),
            builder.shl(clipped_exponent, LLVM_WORD_VECTOR(23)),
        )
        weights.append(builder.bitcast(bits, LLVM_FLOAT_VECTOR))
    return weights
