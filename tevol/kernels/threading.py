"""These kernels thread a batch of sequences, one per SIMD lane, onto every competing fold.

Energies are quantized to integers, so their sums are exact in any order. Ties are therefore
preserved, and a fold can reuse the partial sum of its common contacts with the previous fold.
`beta` is -log2 of the Boltzmann factor of one quantized energy unit.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from tevol.kernels import portable_math, simd
from tevol.kernels.jit import inline_kernel, kernel
from tevol.kernels.simd import (
    LANE_COUNT,
    broadcast_word,
    from_bits,
    load_vector,
    store_vector,
    to_bits,
    to_float,
)

Int32Array = NDArray[np.int32]

VECTORS_PER_BATCH = 4  # amortizes the cost of each contact lookup and mispredicted branch
THREADING_BATCH_SIZE = VECTORS_PER_BATCH * LANE_COUNT
FOLD_BATCH_SIZE = 128  # the energies of this many folds stay in the CPU cache
# A band is a range of residue pairs that is small enough for its energies to stay in the CPU cache.
PAIRS_PER_BAND = 2**16 // THREADING_BATCH_SIZE
# In these rows of `energy_statistics`, the first three hold int32 and the others hold float32 bits.
(
    REFERENCE_ENERGY_ROW,
    MIN_ENERGY_ROW,
    LOWER_ENERGY_COUNT_ROW,
    SUM_ROW,
    SQUARE_SUM_ROW,
    BOLTZMANN_SUM_ROW,
) = range(6)

_BATCH_ROW = simd.VectorArrayType("batch", simd.LLVM_WORD_VECTOR, VECTORS_PER_BATCH)
simd.define_operator(operator.add, _BATCH_ROW, "add")
# Adding this to a float32 leaves the nearest integer in the low bits of the sum.
_ROUNDING_CONSTANT = 1.5 * 2**23


class PackedFolds(NamedTuple):
    """These arrays hold the contacts of a group of folds, ordered by band and then by fold.

    A band is a range of PAIRS_PER_BAND consecutive rows of `pairs`.
    """

    pairs: NDArray[np.uint32]  # (pair, 2): the sites of each contact that a fold can have
    # each fold's contacts after its common prefix with the previous fold, as indices in their band
    unshared_contacts: NDArray[np.uint16]
    # (band, fold): the number of leading contacts that are shared with the previous fold
    shared_contact_counts: NDArray[np.uint32]
    contact_counts: NDArray[np.uint32]  # (band, fold): the number of shared and unshared contacts


@kernel
def count_contact_codes(codes: Int32Array, code_counts: Int32Array) -> None:
    """Add to `code_counts` (code) the occurrences of each code in `codes` (fold, contact)."""
    for fold in range(len(codes)):
        for column in range(codes.shape[1]):
            code_counts[np.uint32(codes[fold, column])] += 1


@kernel
def pack_folds(
    codes: Int32Array, pair_by_code: Int32Array, read_columns: Int32Array, folds: PackedFolds
) -> int:
    """Fill the contacts and counts of `folds`, and return the length of `unshared_contacts` used.

    `codes` (fold, contact) holds distinct contact maps with ascending codes, and `pair_by_code`
    maps a code to its row of `folds.pairs`. `read_columns` (fold) is a scratch array of zeros.
    """
    band_count, fold_count = folds.contact_counts.shape
    write_index = np.uint64(0)
    for band in range(band_count):
        previous_start = previous_stop = 0
        for fold in range(fold_count):
            start = stop = read_columns[fold]
            if band == band_count - 1:
                stop = codes.shape[1]
            while stop < codes.shape[1] and (
                pair_by_code[codes[fold, stop]] < (band + 1) * PAIRS_PER_BAND
            ):
                stop += 1
            shared_count = 0
            while shared_count < min(stop - start, previous_stop - previous_start) and (
                codes[fold, start + shared_count] == codes[fold - 1, previous_start + shared_count]
            ):
                shared_count += 1
            for column in range(np.uint64(start + shared_count), np.uint64(stop)):
                pair = np.uint32(pair_by_code[np.uint32(codes[fold, column])])
                folds.unshared_contacts[write_index] = pair % np.uint32(PAIRS_PER_BAND)
                write_index += np.uint64(1)
            folds.shared_contact_counts[band, fold] = shared_count
            folds.contact_counts[band, fold] = stop - start
            read_columns[fold] = stop
            previous_start, previous_stop = start, stop
    return int(write_index)


_load_batch_row, _store_batch_row = simd.define_row_accessors(_BATCH_ROW)


@simd.define_intrinsic(simd.WORD_VECTOR)
def compute_signed_minimum(builder: Any, left: Any, right: Any) -> Any:
    """Return the minimum of `left` and `right` in each lane, as signed 32-bit integers."""
    return [builder.select(builder.icmp_signed("<", left[0], right[0]), left[0], right[0])]


def _define_row_operation(element_type: Any, emit: Callable[[Any, Any, Any], Any]) -> Any:
    """Create an intrinsic that combines two batch rows elementwise, read as `element_type`.

    `emit(builder, left, right)` emits the operation on two LLVM vectors.
    """
    element_count = LANE_COUNT * 32 // getattr(element_type, "width", 32)
    vector_type = ir.VectorType(element_type, element_count)

    @simd.define_intrinsic(_BATCH_ROW)
    def apply_operation(builder: Any, left_row: Any, right_row: Any) -> Any:
        return [
            builder.bitcast(
                emit(builder, *(builder.bitcast(vector, vector_type) for vector in operands)),
                simd.LLVM_WORD_VECTOR,
            )
            for operands in zip(left_row, right_row, strict=True)
        ]

    return apply_operation


def _emit_minimum(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.icmp_unsigned("<", left, right), left, right)


def _emit_maximum(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.icmp_unsigned(">", left, right), left, right)


_add_float32_rows = _define_row_operation(ir.FloatType(), ir.IRBuilder.fadd)
_multiply_float32_rows = _define_row_operation(ir.FloatType(), ir.IRBuilder.fmul)
_compute_uint16_minimum = _define_row_operation(ir.IntType(16), _emit_minimum)
_compute_uint32_minimum = _define_row_operation(ir.IntType(32), _emit_minimum)
_compute_uint32_maximum = _define_row_operation(ir.IntType(32), _emit_maximum)


@inline_kernel
def compute_negative_exp2(exponent: Any) -> Any:
    """Compute 2^-min(`exponent`, 100) for `exponent` >= 0, to a relative error of 3e-6."""
    # Positive floats have the same order as their bit patterns.
    x = from_bits(compute_signed_minimum(to_bits(exponent), to_bits(to_float(broadcast_word(100)))))
    rounded = x + _ROUNDING_CONSTANT
    remainder = (rounded - _ROUNDING_CONSTANT) - x
    series = remainder * 0.0013333558 + 0.0096181291  # the coefficients are (ln 2)^k / k!
    for coefficient in (0.0555041087, 0.2402265070, 0.6931471806, 1.0):
        series = series * remainder + coefficient
    # Subtract the integer part from the float32 exponent field, which starts at bit 23.
    return from_bits(to_bits(series) - (to_bits(rounded) << 23))


@inline_kernel
def compute_boltzmann_factor(relative_energy: Any, beta: float) -> Any:
    """Compute 2^(-`beta` x `relative_energy`) for a vector of nonnegative quantized energies."""
    return compute_negative_exp2(to_float(relative_energy) * beta)


@inline_kernel
def _accumulate_energy_statistics(
    energies: Int32Array,
    fold_count: int,
    vector_index: int,
    beta: float,
    energy_statistics: Int32Array,
) -> None:
    """Update `energy_statistics` (row, lane) with one batch of fold energies.

    `energies` (fold, sequence) holds quantized energies, of which the SIMD vector `vector_index` is
    read in each of the first `fold_count` rows. `beta` is -log2 of the Boltzmann factor of one
    energy unit, or 0 to skip the Boltzmann sum.
    """
    reference_energy = load_vector(energy_statistics, REFERENCE_ENERGY_ROW)
    previous_min_energy = load_vector(energy_statistics, MIN_ENERGY_ROW)
    min_energy = previous_min_energy
    negative_count = load_vector(energy_statistics, LOWER_ENERGY_COUNT_ROW)
    deviation_sum = square_sum = boltzmann_sum = to_float(broadcast_word(0))
    for fold in range(fold_count):
        energy = load_vector(energies, fold * VECTORS_PER_BATCH + vector_index)
        min_energy = compute_signed_minimum(min_energy, energy)
        negative_count = negative_count + (energy >> 31)  # the sign bit
        deviation = to_float(energy - reference_energy)
        deviation_sum = deviation_sum + deviation
        square_sum = square_sum + deviation * deviation
    for fold in range(fold_count if beta else 0):
        boltzmann_sum = boltzmann_sum + compute_boltzmann_factor(
            load_vector(energies, fold * VECTORS_PER_BATCH + vector_index) - min_energy, beta
        )
    # The sum over earlier folds is rescaled to the new minimum.
    boltzmann_sum = boltzmann_sum + from_bits(
        load_vector(energy_statistics, BOLTZMANN_SUM_ROW)
    ) * compute_boltzmann_factor(previous_min_energy - min_energy, beta)
    store_vector(energy_statistics, MIN_ENERGY_ROW, min_energy)
    store_vector(energy_statistics, LOWER_ENERGY_COUNT_ROW, negative_count)
    store_vector(
        energy_statistics,
        SUM_ROW,
        to_bits(from_bits(load_vector(energy_statistics, SUM_ROW)) + deviation_sum),
    )
    store_vector(
        energy_statistics,
        SQUARE_SUM_ROW,
        to_bits(from_bits(load_vector(energy_statistics, SQUARE_SUM_ROW)) + square_sum),
    )
    store_vector(energy_statistics, BOLTZMANN_SUM_ROW, to_bits(boltzmann_sum))


@inline_kernel
def _fill_pair_energies(
    residue_codes: NDArray[np.uint8],
    epsilon: Int32Array,
    pairs: NDArray[np.uint32],
    pair_energies: Int32Array,
) -> None:
    """Fill `pair_energies` (pair, sequence) with the contact energy of each of the site `pairs`.

    `residue_codes` has the dimensions (site, sequence), and `epsilon` (amino acid, amino acid)
    holds the quantized contact energies.
    """
    for pair in range(len(pairs)):
        codes_i, codes_j = residue_codes[pairs[pair, 0]], residue_codes[pairs[pair, 1]]
        for lane in range(THREADING_BATCH_SIZE):
            pair_energies[pair, lane] = epsilon[codes_i[lane], codes_j[lane]]


@inline_kernel
def _combine_contacts(
    folds: PackedFolds,
    band: int,
    fold: int,
    read_index: Any,
    pair_values: NDArray[Any],
    partial_results: NDArray[Any],
    is_product: bool,
) -> tuple[Any, Any]:
    """Combine `partial_results[0]` with the row of `pair_values` of each contact of a fold.

    The rows are added as integers, or multiplied as float32 if `is_product`. The folds of a `band`
    must be visited in order, because row k of `partial_results` keeps the result for the first k
    contacts. `read_index` is the fold's offset in `folds.unshared_contacts`. The return values are
    the combined row and the next fold's offset.
    """
    shared_counts = folds.shared_contact_counts[band]
    depth = np.uint64(shared_counts[np.uint64(fold)])
    # Only the prefix that the next fold shares is stored, because stores limit the speed.
    stored_depth = np.uint64(shared_counts[np.uint64(min(fold + 1, len(shared_counts) - 1))])
    stop_index = read_index + np.uint64(folds.contact_counts[band][np.uint64(fold)]) - depth
    result = _load_batch_row(partial_results, depth)
    while depth < stored_depth:
        row = _load_batch_row(pair_values, folds.unshared_contacts[read_index])
        result = _multiply_float32_rows(result, row) if is_product else result + row
        depth += np.uint64(1)
        read_index += np.uint64(1)
        _store_batch_row(partial_results, depth, result)
    while read_index < stop_index:
        row = _load_batch_row(pair_values, folds.unshared_contacts[read_index])
        result = _multiply_float32_rows(result, row) if is_product else result + row
        read_index += np.uint64(1)
    return result, read_index


@kernel
def compute_min_energies(
    folds: PackedFolds,
    pair_energies: NDArray[np.uint32],
    partial_sums: NDArray[np.uint32],
    is_uint16: bool,
    min_energies: NDArray[np.uint32],
) -> None:
    """Lower `min_energies` (word) to the minimum energy over `folds`, which has a single band.

    Each of the THREADING_BATCH_SIZE words in a row of `pair_energies` (pair, word) holds one
    unsigned energy, or two if `is_uint16`. A fold's energy must not overflow. `partial_sums` is a
    scratch array with a first row of zeros.
    """
    minimum = _load_batch_row(min_energies, 0)
    read_index = np.uint64(0)
    for fold in range(folds.contact_counts.shape[1]):
        energy, read_index = _combine_contacts(
            folds, 0, fold, read_index, pair_energies, partial_sums, False
        )
        if is_uint16:
            minimum = _compute_uint16_minimum(minimum, energy)
        else:
            minimum = _compute_uint32_minimum(minimum, energy)
    _store_batch_row(min_energies, 0, minimum)


@kernel
def accumulate_fold_weights(
    folds: PackedFolds,
    pair_weights: NDArray[np.float32],
    partial_products: NDArray[np.float32],
    weight_statistics: NDArray[np.float32],
) -> None:
    """Compute the sum and the maximum of the Boltzmann weights of `folds`, which has a single band.

    A fold's weight is the product of `pair_weights` (pair, THREADING_BATCH_SIZE) over its contacts.
    `partial_products` is a scratch array with a first row of ones. `weight_statistics` must start
    at zero, and receives the sum in row 0 and the maximum in row 1.
    """
    zero = max_weight = _load_batch_row(weight_statistics, 1)
    read_index = np.uint64(0)
    fold_count = folds.contact_counts.shape[1]
    # Summing in batches limits the rounding error.
    for batch_start in range(0, fold_count, FOLD_BATCH_SIZE):
        batch_sum = zero
        for fold in range(batch_start, min(batch_start + FOLD_BATCH_SIZE, fold_count)):
            weight, read_index = _combine_contacts(
                folds, 0, fold, read_index, pair_weights, partial_products, True
            )
            batch_sum = _add_float32_rows(batch_sum, weight)
            # Positive floats have the same order as their bit patterns.
            max_weight = _compute_uint32_maximum(max_weight, weight)
        _store_batch_row(
            weight_statistics,
            0,
            _add_float32_rows(_load_batch_row(weight_statistics, 0), batch_sum),
        )
    _store_batch_row(weight_statistics, 1, max_weight)


@kernel
def thread_batch(
    residue_codes: NDArray[np.uint8],
    epsilon: Int32Array,
    folds: PackedFolds,
    beta: float,
    pair_energies: Int32Array,
    partial_sums: Int32Array,
    energies: Int32Array,
    energy_statistics: Int32Array,
) -> None:
    """Compute energy statistics over `folds` for `residue_codes` (site, THREADING_BATCH_SIZE).

    The caller stores an offset in `partial_sums[0]`, which is added to every fold's energy.
    `energy_statistics` (vector, row, lane) must start at zero, and receives these rows:

    - REFERENCE_ENERGY_ROW: the energy of the first fold.
    - MIN_ENERGY_ROW: the minimum energy.
    - LOWER_ENERGY_COUNT_ROW: the number of negative energies.
    - SUM_ROW, SQUARE_SUM_ROW: the sums of the deviations from the reference, and of their squares.
    - BOLTZMANN_SUM_ROW: the sum of Boltzmann factors relative to the minimum, unless `beta` is 0.

    `pair_energies`, `partial_sums` and `energies` are scratch arrays. If `folds` has several bands,
    `energies` must have a row for every fold.

    `epsilon` (amino acid, amino acid) holds the quantized contact energies, and `beta` is -log2 of
    the Boltzmann factor of one energy unit.
    """
    band_count, fold_count = folds.shared_contact_counts.shape
    read_index = np.uint64(0)
    for first_fold in range(0, fold_count, len(energies)):
        chunk_size = min(len(energies), fold_count - first_fold)
        for band in range(band_count):
            if first_fold == 0:
                _fill_pair_energies(
                    residue_codes,
                    epsilon,
                    folds.pairs[band * PAIRS_PER_BAND : (band + 1) * PAIRS_PER_BAND],
                    pair_energies,
                )
            for fold in range(chunk_size):
                energy, read_index = _combine_contacts(
                    folds, band, first_fold + fold, read_index, pair_energies, partial_sums, False
                )
                _store_batch_row(
                    energies, fold, energy + _load_batch_row(energies, fold) if band else energy
                )
            if band_count > 1:
                partial_sums[0] = 0  # only the first band includes the offset
        for batch_start in range(0, chunk_size, FOLD_BATCH_SIZE):
            for vector_index in range(VECTORS_PER_BATCH):
                if first_fold + batch_start == 0:
                    store_vector(
                        energy_statistics[vector_index],
                        REFERENCE_ENERGY_ROW,
                        load_vector(energies, vector_index),
                    )
                    store_vector(
                        energy_statistics[vector_index],
                        MIN_ENERGY_ROW,
                        load_vector(energies, vector_index),
                    )
                batch_size = min(FOLD_BATCH_SIZE, chunk_size - batch_start)
                _accumulate_energy_statistics(
                    energies[batch_start:],
                    batch_size,
                    vector_index,
                    beta,
                    energy_statistics[vector_index],
                )


@kernel
def compute_log2_P_nat(
    min_energies: Int32Array,
    boltzmann_sums: NDArray[np.float32],
    beta: float,
    log2_P_nat: NDArray[np.float64],
) -> None:
    """Fill `log2_P_nat` (sequence) from the results of `thread_batch` for each group of folds.

    `min_energies`, which are relative to the native, and `boltzmann_sums` have the dimensions
    (group, sequence).

    P_nat is the Boltzmann probability of the native fold, and `beta` is -log2 of the Boltzmann
    factor of one quantized energy unit.
    """
    for k in range(len(log2_P_nat)):
        min_reduced_energy = 0.0
        for group in range(len(min_energies)):
            min_reduced_energy = min(min_reduced_energy, min_energies[group, k] * beta)
        partition_sum = portable_math.exp2(min_reduced_energy)
        for group in range(len(min_energies)):
            partition_sum += boltzmann_sums[group, k] * portable_math.exp2(
                min_reduced_energy - min_energies[group, k] * beta
            )
        log2_P_nat[k] = min(min_reduced_energy - portable_math.log2(partition_sum), 0.0)
