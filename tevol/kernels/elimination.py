"""These kernels sum out the sites one at a time, and then sample them in the reverse order.

This is weighted mini-bucket elimination. A bucket holds factors that depend on the eliminated site
and on up to three other sites, its scope. The bucket has one table row for each assignment of amino
acids to its scope. Factors are stored as log2, so they stay in range at any temperature.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from tevol.alphabet import ALPHABET_SIZE, Floats, ResidueCodes
from tevol.kernels.jit import inline_kernel, kernel
from tevol.kernels.portable_math import exp2, log2
from tevol.kernels.rng import generate_splitmix64

UInt32Indices = NDArray[np.uint32]

RANDOM_INTEGER_RANGE = 2.0**31  # the exclusive upper bound of the random integers
# `EliminationTables.log_factors` starts with the factor of a contact, which has this many entries.
CONTACT_FACTOR_SIZE = ALPHABET_SIZE**2


class Buckets(NamedTuple):
    """An elimination plan lists the order of the sites and the factors in each bucket.

    Step k sums out `sites[k]`, in the buckets from `bucket_offsets[k]` to `bucket_offsets[k + 1]`.
    """

    sites: UInt32Indices
    bucket_offsets: UInt32Indices
    scope: UInt32Indices  # (bucket, 3); an unused entry holds the sequence length
    row_offsets: UInt32Indices  # (bucket + 1): the first table row of each bucket
    factor_offsets: UInt32Indices  # (bucket + 1): the first row of `factors` for each bucket
    # (factor, 4): the offset in `EliminationTables.log_factors`, and one stride per site of the
    # scope. The stride of the eliminated site is 1.
    factors: UInt32Indices


class EliminationTables(NamedTuple):
    """The tables hold the parameters of the bound, and the results of `eliminate_sites`."""

    holder_weights: Floats  # (bucket): Hölder weights, which sum to 1 over a site's buckets
    cost_shifts: Floats  # (bucket, amino acid); they sum to 0 over a site's buckets
    log_factors: Floats  # the factor of a contact, followed by the outgoing message of each row
    # (row, amino acid + 1): the conditional CDF. It starts with -1, followed by the largest random
    # integer that selects each amino acid.
    cdf_thresholds: NDArray[np.int32]
    # (amino acid, row): the conditional probability, to the power of the Hölder weight
    powered_conditionals: NDArray[np.float32]


@kernel
def eliminate_sites(buckets: Buckets, tables: EliminationTables, scratch_tables: Floats) -> None:
    """Fill the messages, CDF thresholds and powered conditionals of `tables`.

    A row's message is (Σ t^(1/w))^w, where t is the product of the factors, w is the Hölder weight,
    and the sum is over the site's amino acids. The inner loops run over rows so that they
    vectorize. `scratch_tables` has the shape (2, amino acid + 1, rows of the largest bucket).
    """
    log_products = scratch_tables[0]
    cumulative_sums = scratch_tables[1]
    for bucket, holder_weight in enumerate(tables.holder_weights):
        first_row = buckets.row_offsets[bucket]
        row_count = _count_bucket_rows(buckets, bucket)
        messages = tables.log_factors[CONTACT_FACTOR_SIZE + first_row :]
        inverse_weight = 1 / holder_weight
        _multiply_factors(buckets, tables, bucket, log_products)
        # Each message starts as the maximum of its row, which is the offset of a log-sum-exp.
        for row in range(row_count):
            messages[row] = log_products[0, row]
            cumulative_sums[0, row] = 0.0
        for amino_acid in range(ALPHABET_SIZE):
            for row in range(row_count):
                messages[row] = max(messages[row], log_products[amino_acid, row])
        for amino_acid in range(ALPHABET_SIZE):
            log_terms = log_products[amino_acid]
            previous_sums = cumulative_sums[amino_acid]
            next_sums = cumulative_sums[amino_acid + 1]
            for row in range(row_count):
                next_sums[row] = previous_sums[row] + exp2(
                    (log_terms[row] - messages[row]) * inverse_weight
                )
        for row in range(row_count):
            messages[row] += holder_weight * log2(cumulative_sums[ALPHABET_SIZE, row])
        for row in range(row_count):
            scale = RANDOM_INTEGER_RANGE / cumulative_sums[ALPHABET_SIZE, row]
            thresholds = tables.cdf_thresholds[first_row + row]
            for amino_acid in range(ALPHABET_SIZE + 1):
                thresholds[amino_acid] = (
                    np.int64(cumulative_sums[amino_acid, row] * scale + 0.5) - 1
                )
        # Only a site that is split over several buckets needs the powered conditionals.
        for amino_acid in range(ALPHABET_SIZE if holder_weight < 1 else 0):
            log_terms = log_products[amino_acid]
            powers = tables.powered_conditionals[amino_acid, first_row:]
            for row in range(row_count):
                powers[row] = exp2(max(log_terms[row] - messages[row], -100.0))


@inline_kernel
def _count_bucket_rows(buckets: Buckets, bucket: int) -> int:
    """Return the number of table rows of `bucket`, one per amino acid assignment to its scope."""
    return int(buckets.row_offsets[bucket + 1]) - int(buckets.row_offsets[bucket])


@inline_kernel
def _multiply_factors(
    buckets: Buckets, tables: EliminationTables, bucket: int, log_products: Floats
) -> None:
    """Set `log_products` (amino acid, row) to the cost shift plus the log factors of `bucket`."""
    row_count = _count_bucket_rows(buckets, bucket)
    for amino_acid in range(ALPHABET_SIZE):
        cost_shift = tables.cost_shifts[bucket, amino_acid]
        for row in range(row_count):
            log_products[amino_acid, row] = cost_shift
    for k in range(buckets.factor_offsets[bucket], buckets.factor_offsets[bucket + 1]):
        offset, stride_a, stride_b, stride_c = buckets.factors[k]
        for row in range(row_count):
            # The amino acids at the three sites of the scope are the base-20 digits of the row.
            a = row % ALPHABET_SIZE
            b = row // ALPHABET_SIZE % ALPHABET_SIZE
            c = row // ALPHABET_SIZE**2
            log_factor = tables.log_factors[
                np.uint32(offset + a * stride_a + b * stride_b + c * stride_c) :
            ]
            for amino_acid in range(ALPHABET_SIZE):
                log_products[amino_acid, row] += log_factor[amino_acid]


@inline_kernel
def _fill_random_integers(
    seed: Any, rng_counter: int, integer_count: int, random_bits: NDArray[np.uint64]
) -> None:
    """Write `integer_count` random 31-bit integers to `random_bits`, two per 64-bit word.

    The words come from the SplitMix64 stream `seed`, starting at position `rng_counter`.
    """
    for k in range((integer_count + 1) // 2):
        random_bits[k] = generate_splitmix64(seed, np.uint64(rng_counter + k)) & np.uint64(
            0x7FFFFFFF7FFFFFFF
        )


@intrinsic
def _search_cdf_thresholds(_: Any, thresholds: Any, row: Any, random_integer: Any) -> Any:
    """Count the entries of `thresholds[row, 1:]` below `random_integer`, in one SIMD comparison."""

    # The enclosing function receives numba types, and this one receives LLVM values.
    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, row_index, target = arguments
        vector_type = ir.VectorType(target.type, ALPHABET_SIZE)
        offset = builder.add(
            builder.mul(row_index, row_index.type(ALPHABET_SIZE + 1)), row_index.type(1)
        )
        address = builder.gep(
            context.make_array(thresholds)(context, builder, array).data, [offset]
        )
        row_thresholds = builder.load(builder.bitcast(address, vector_type.as_pointer()), align=4)
        target_in_lane_0 = builder.insert_element(vector_type(None), target, target.type(0))
        is_below_target = builder.icmp_signed(
            "<",
            row_thresholds,
            builder.shuffle_vector(target_in_lane_0, target_in_lane_0, vector_type(None)),
        )
        return builder.ctpop(
            builder.zext(
                builder.bitcast(is_below_target, ir.IntType(ALPHABET_SIZE)), row_index.type
            )
        )

    return types.uint64(thresholds, types.uint64, types.int32), codegen


@inline_kernel
def _find_bucket_rows(
    buckets: Buckets,
    bucket: int,
    residue_codes: ResidueCodes,
    proposal_count: int,
    row_indices: UInt32Indices,
) -> None:
    """Fill `row_indices` with the row of `bucket` that matches each proposal's `residue_codes`.

    `residue_codes` has the dimensions (site + 1, proposal), and its first `proposal_count` columns
    are read. The amino acids at the three sites of the bucket's scope are the base-20 digits of the
    row offset.
    """
    scope = buckets.scope[bucket]
    first_row = buckets.row_offsets[bucket]
    codes_a, codes_b, codes_c = (
        residue_codes[scope[0]],
        residue_codes[scope[1]],
        residue_codes[scope[2]],
    )
    for k in range(proposal_count):
        row_indices[k] = (
            first_row + codes_a[k] + ALPHABET_SIZE * codes_b[k] + ALPHABET_SIZE**2 * codes_c[k]
        )


class ProposalBatch(NamedTuple):
    """A batch holds proposed sequences and their importance weights.

    A batch is sampled one site at a time, so that each table stays in the CPU cache.
    """

    residue_codes: ResidueCodes  # (site + 1, proposal); the last row stays 0
    weights: Floats  # (proposal): importance weights
    acceptance_thresholds: Floats  # (proposal): the minimum final weight for acceptance
    # The remaining fields are scratch arrays.
    mixture_probabilities: Floats
    random_bits: NDArray[np.uint64]
    row_indices: UInt32Indices  # (bucket of a site + 1, proposal)


@kernel
def sample_proposals(
    buckets: Buckets,
    tables: EliminationTables,
    seed: Any,
    batch_index: int,
    batch: ProposalBatch,
    use_rejection: bool,
) -> int:
    """Fill `batch` with the proposals of batch `batch_index` in the random stream `seed`.

    A proposal's importance weight is exp(-E/T) / Z_upper divided by its sampling probability, and
    is at most 1. With `use_rejection`, rejected proposals may be dropped before they are complete.
    Returns the number of remaining proposals, which are at the start of `batch`.
    """
    residue_codes, weights, acceptance_thresholds, _, random_bits, row_indices = batch
    proposal_count = len(weights)
    step_count = len(buckets.sites)
    rng_counter = batch_index * (step_count + 1) * proposal_count
    random_integers = random_bits.view(np.int32)
    _fill_random_integers(seed, rng_counter, proposal_count, random_bits)
    for k in range(proposal_count):
        weights[k] = 1.0
        acceptance_thresholds[k] = (
            (random_integers[k] + 0.5) / RANDOM_INTEGER_RANGE if use_rejection else 0.0
        )
    for step in range(step_count - 1, -1, -1):
        rng_counter += len(weights)
        first_bucket = buckets.bucket_offsets[step]
        bucket_count = int(buckets.bucket_offsets[step + 1]) - int(buckets.bucket_offsets[step])
        # A split site needs a second random integer per proposal, to choose one of its buckets.
        _fill_random_integers(
            seed,
            rng_counter,
            proposal_count if bucket_count == 1 else 2 * proposal_count,
            random_bits,
        )
        site_codes = residue_codes[buckets.sites[step]]
        selected_rows = row_indices[0]
        # An unsplit site writes to `selected_rows`, and a split site writes to `row_indices[1:]`.
        for bucket_offset in range(bucket_count):
            _find_bucket_rows(
                buckets,
                first_bucket + bucket_offset,
                residue_codes,
                proposal_count,
                row_indices[bucket_offset + (bucket_count > 1)],
            )
        if bucket_count > 1:
            _choose_bucket_rows(
                tables.holder_weights[first_bucket : first_bucket + bucket_count],
                random_integers[proposal_count:],
                proposal_count,
                row_indices,
            )
        for k in range(proposal_count):
            site_codes[k] = _search_cdf_thresholds(  # type: ignore[call-arg]
                tables.cdf_thresholds, selected_rows[k], random_integers[k]
            )
        if bucket_count > 1:
            rejected_count = _update_importance_weights(
                tables,
                tables.holder_weights[first_bucket : first_bucket + bucket_count],
                site_codes,
                proposal_count,
                batch,
            )
            # Compact the batch only when more than a quarter of its proposals are rejected.
            if 4 * rejected_count > proposal_count:
                proposal_count = _drop_rejected_proposals(
                    buckets.sites[step:], proposal_count, batch
                )
    return proposal_count


@inline_kernel
def _choose_bucket_rows(
    holder_weights: Floats,
    random_integers: NDArray[np.int32],
    proposal_count: int,
    row_indices: UInt32Indices,
) -> None:
    """Copy `row_indices[m + 1, k]` to `row_indices[0, k]`, with probability `holder_weights[m]`.

    This samples one bucket m of a split site for each proposal k below `proposal_count`, using the
    uniform 31-bit integer `random_integers[k]`.
    """
    selected_rows = row_indices[0]
    cumulative_weight = 0.0
    for m, holder_weight in enumerate(holder_weights):
        bucket_rows = row_indices[m + 1]
        threshold = np.int32(cumulative_weight * RANDOM_INTEGER_RANGE)
        for k in range(proposal_count):
            selected_rows[k] = (
                bucket_rows[k] if random_integers[k] >= threshold else selected_rows[k]
            )
        cumulative_weight += holder_weight


@inline_kernel
def _update_importance_weights(
    tables: EliminationTables,
    holder_weights: Floats,
    site_codes: ResidueCodes,
    proposal_count: int,
    batch: ProposalBatch,
) -> int:
    """Update `batch.weights` for the amino acids `site_codes` that were sampled at a split site.

    The factor is the geometric mean of the buckets' conditional probabilities, divided by their
    arithmetic mean. Returns the number of proposals that are below their acceptance threshold.
    """
    _, weights, acceptance_thresholds, mixture_probabilities, _, row_indices = batch
    for k in range(proposal_count):
        mixture_probabilities[k] = 0.0
    for m, holder_weight in enumerate(holder_weights):
        for k in range(proposal_count):
            row = row_indices[m + 1, k]
            amino_acid = site_codes[k]
            weights[k] *= tables.powered_conditionals[amino_acid, row]
            thresholds = tables.cdf_thresholds[row]
            mixture_probabilities[k] += holder_weight * (
                np.int64(thresholds[np.uint8(amino_acid + 1)]) - thresholds[amino_acid]
            )
    rejected_count = 0
    for k in range(proposal_count):
        weights[k] *= RANDOM_INTEGER_RANGE / mixture_probabilities[k]
        rejected_count += weights[k] < acceptance_thresholds[k]
    return rejected_count


@inline_kernel
def _drop_rejected_proposals(
    sampled_sites: UInt32Indices, proposal_count: int, batch: ProposalBatch
) -> int:
    """Remove the rejected proposals from `batch`, and return the number that remain.

    Weights never increase, so a proposal that is below its threshold need not be completed.

    The first `proposal_count` proposals are compacted in place. Only the residue codes at
    `sampled_sites` are moved, because the other sites have not been sampled yet.
    """
    residue_codes, weights, acceptance_thresholds, _, _, row_indices = batch
    source_indices = row_indices[0]
    retained_count = np.uint32(0)
    for k in range(proposal_count):
        weight = weights[k]
        threshold = acceptance_thresholds[k]
        source_indices[retained_count] = k
        weights[retained_count] = weight
        acceptance_thresholds[retained_count] = threshold
        retained_count = np.uint32(retained_count + (weight >= threshold))
    for site in sampled_sites:
        site_codes = residue_codes[site]
        for k in range(retained_count):
            site_codes[k] = site_codes[source_indices[k]]
    return int(retained_count)


@kernel
def collect_accepted(batch: ProposalBatch, proposal_count: int, sequences: ResidueCodes) -> int:
    """Copy the accepted proposals among the first `proposal_count` of `batch` to `sequences`.

    Returns the number of proposals copied, which is at most `len(sequences)`.
    """
    copied_count = 0
    for k in range(proposal_count):
        if batch.weights[k] >= batch.acceptance_thresholds[k] and copied_count < len(sequences):
            for site in range(sequences.shape[1]):
                sequences[copied_count, site] = batch.residue_codes[site, k]
            copied_count += 1
    return copied_count


@kernel
def add_conditional_moments(
    buckets: Buckets, tables: EliminationTables, batch: ProposalBatch, moment_sums: Floats
) -> None:
    """Sum the conditional probabilities and their squares over `batch`, for each split bucket.

    The sums are added to `moment_sums` (2, bucket, amino acid).
    """
    row_indices = batch.row_indices[0]
    for bucket, holder_weight in enumerate(tables.holder_weights):
        if holder_weight < 1:
            _find_bucket_rows(buckets, bucket, batch.residue_codes, len(row_indices), row_indices)
            sums, square_sums = moment_sums[0, bucket], moment_sums[1, bucket]
            for row in row_indices:
                thresholds = tables.cdf_thresholds[row]
                for amino_acid in range(len(sums)):
                    probability = (
                        np.float64(thresholds[amino_acid + 1]) - thresholds[amino_acid]
                    ) / RANDOM_INTEGER_RANGE
                    sums[amino_acid] += probability
                    square_sums[amino_acid] += probability * probability
