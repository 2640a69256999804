"""These kernels count the contexts of sites, and compute exact derivatives from such counts.

A site's *context* determines its conditional distribution. It is a row that counts the site's
neighbors of each amino acid. For a real structure, indicators of the residue class follow: a field
is treated as a contact with an additional neighbor type.

The Hessian is accumulated in `hessian_blocks` (block, shift, amino acid). The block of the context
columns c <= d has the index d (d + 1) / 2 + c. Its entry (shift, a) is the sum over sites of
context[c] context[d] p(a) p(b), where b = (a + shift + 1) mod 20.
"""

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import ALPHABET_SIZE, GAP, Floats, ResidueCodes
from tevol.kernels.gibbs import NeighborList
from tevol.kernels.jit import inline_kernel, kernel
from tevol.kernels.pseudolikelihood import get_neighbor_range
from tevol.kernels.row_simd import broadcast_row, load_row, store_row, sum_row

SHIFT_COUNT = ALPHABET_SIZE // 2  # these cyclic shifts cover all pairs of different amino acids
CODE_COUNT = GAP + 1  # the amino acids and the gap


@kernel
def add_context_counts(
    sequences: ResidueCodes,
    weights: Floats,
    neighbor_list: NeighborList,
    transitions: NDArray[np.uint32],
    codes_by_site: ResidueCodes,
    row_offsets: NDArray[np.uint32],
    counts: Floats,
) -> None:
    """Add each sequence's weight to `counts` (context x code), once for each of its sites.

    `weights` has one entry per row of `sequences` (sequence, site). `counts` and `transitions` are
    flattened, with `CODE_COUNT` columns. An entry of `transitions` is the offset of the row whose
    context has that code as an additional neighbor, and row 0 is the empty context.

    `codes_by_site` (site, sequence) and `row_offsets` (sequence) are scratch arrays for one batch.
    """
    for start in range(0, len(sequences), len(row_offsets)):
        batch = sequences[start : start + len(row_offsets)]
        batch_weights = weights[start : start + len(row_offsets)]
        for site in range(len(codes_by_site)):
            codes = codes_by_site[site]
            for n in range(len(batch)):
                codes[n] = batch[n, site]
            for n in range(len(batch)):  # as a separate loop, this is vectorized
                codes[n] = min(codes[n], np.uint8(GAP))
        # The sequences are the inner loop, so that consecutive lookups are independent.
        for step, site in enumerate(neighbor_list.sites):
            for n in range(len(batch)):
                row_offsets[n] = 0
            for k in get_neighbor_range(neighbor_list, step):
                codes = codes_by_site[neighbor_list.neighbors[k]]
                for n in range(len(batch)):
                    row_offsets[n] = transitions[np.uint32(row_offsets[n] + codes[n])]
            codes = codes_by_site[site]
            for n in range(len(batch)):
                counts[np.uint32(row_offsets[n] + codes[n])] += batch_weights[n]


@kernel
def add_context_derivatives(
    contexts: NDArray[np.uint8],
    observed_counts: Floats,
    boltzmann_factors: Floats,
    hessian_scale: float,
    nonzero_columns: NDArray[np.uint32],
    scratch_rows: Floats,
    gradient: Floats,
    hessian_blocks: Floats,
) -> None:
    """Add the derivatives of the negative log pseudolikelihood to `gradient` and `hessian_blocks`.

    `observed_counts` (context, amino acid) counts the amino acids observed in each row of
    `contexts` (context, column). `boltzmann_factors` is exp(-θ), and has the dimensions (column,
    amino acid), as does `gradient`. The Hessian is multiplied by `hessian_scale`, and is skipped if
    `hessian_blocks` is empty. `nonzero_columns` (column) and `scratch_rows` (2 + shift, amino acid)
    are scratch arrays.
    """
    for context_index in range(len(contexts)):
        context = contexts[context_index]
        nonzero_count = 0
        for column in range(len(context)):
            nonzero_columns[nonzero_count] = column
            nonzero_count += context[column] > 0
        columns = nonzero_columns[:nonzero_count]

        p = broadcast_row(1)
        for c in columns:
            for _ in range(context[c]):
                p = p * load_row(boltzmann_factors, c)
        p = p * broadcast_row(1 / sum_row(p))
        observed = load_row(observed_counts, context_index)
        expected = broadcast_row(sum_row(observed)) * p
        for c in columns:
            increment = broadcast_row(context[c]) * (observed - expected)
            store_row(gradient, c, load_row(gradient, c) + increment)

        if len(hessian_blocks):
            # With p stored twice in succession, a load at an offset is a cyclic shift.
            store_row(scratch_rows, 0, p)
            store_row(scratch_rows, 1, p)
            products = scratch_rows[2:]
            for shift in range(SHIFT_COUNT):
                store_row(products, shift, expected * load_row(scratch_rows[0, shift + 1 :], 0))
            _add_to_hessian_blocks(context, columns, products, hessian_scale, hessian_blocks)


@inline_kernel
def _add_to_hessian_blocks(
    context: NDArray[np.uint8],
    columns: NDArray[np.uint32],
    products: Floats,
    scale: float,
    hessian_blocks: Floats,
) -> None:
    """Add `scale` x `products` (shift, amino acid) to the blocks of the nonzero `columns`."""
    for position, d in enumerate(columns):
        for c in columns[: position + 1]:
            multiplier = broadcast_row(scale * context[c] * context[d])
            block = hessian_blocks[d * (d + 1) // 2 + c]
            for shift in range(SHIFT_COUNT):
                increment = multiplier * load_row(products, shift)
                store_row(block, shift, load_row(block, shift) + increment)


@kernel
def add_blocks_to_half_hessian(
    hessian_blocks: Floats, parameter_indices: NDArray[np.uint32], half_hessian: Floats
) -> None:
    """Add `hessian_blocks` to `half_hessian`, which with its transpose sums to the Hessian by θ.

    `parameter_indices` (column, amino acid) holds indices into θ. A covariance under p is the sum
    over pairs of amino acids (a, b) of p(a) p(b) times the outer product of their difference, so
    the Hessian is positive semidefinite without any cancellation.
    """
    for d, indices_d in enumerate(parameter_indices):
        for c, indices_c in enumerate(parameter_indices[: d + 1]):
            block = hessian_blocks[d * (d + 1) // 2 + c]
            for shift in range(SHIFT_COUNT):
                # The last shift has each pair twice, and a block with c == d is its own transpose.
                fraction = (0.5 if shift == SHIFT_COUNT - 1 else 1.0) * (0.5 if c == d else 1.0)
                for a in range(ALPHABET_SIZE):
                    b = a + shift + 1
                    b -= ALPHABET_SIZE * (b >= ALPHABET_SIZE)
                    curvature = fraction * block[shift, a]
                    half_hessian[indices_c[a], indices_d[a]] += curvature
                    half_hessian[indices_c[a], indices_d[b]] -= curvature
                    half_hessian[indices_c[b], indices_d[a]] -= curvature
                    half_hessian[indices_c[b], indices_d[b]] += curvature
