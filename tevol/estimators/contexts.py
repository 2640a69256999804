"""The sufficient statistics of the pseudolikelihood at a free composition, and its derivatives.

A site's conditional distribution depends only on its *context*: the multiset of its neighbours'
amino acids and, in a real structure, its class. A table of the amino acids observed in each context
therefore gives the gradient and the exact Hessian, at a cost that is independent of N_seq.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import ALPHABET_SIZE, GAP, PAIR_COUNT, PAIR_INDEX, Floats
from tevol.cancellation import raise_if_cancelled
from tevol.estimators.data import Alignment, ContactData, count_statistic
from tevol.kernels.contexts import (
    CODE_COUNT,
    SHIFT_COUNT,
    add_blocks_to_half_hessian,
    add_context_counts,
    add_context_derivatives,
)
from tevol.kernels.pseudolikelihood import SITES_PER_CONTACT
from tevol.kernels.simd import copy_aligned
from tevol.structures.environment import Environment

MAX_TABLE_DEGREE = 5  # the limit on the cubic lattice; it gives 53,130 contexts
_MAX_TABLE_BYTES = 2**26  # for all temperatures of a pool together
_GAP_CONTEXT_INDEX = 1
_COUNTING_BATCH_SIZE = 128  # this many sequences stay in the CPU cache during the loop over sites


class ContextTable(NamedTuple):
    """The amino acids that were observed in each of some contexts, at one temperature."""

    # (context, column): the neighbours' count of each amino acid, followed by any one-hot class
    contexts: NDArray[np.uint8]
    observed_counts: Floats  # (context, amino acid)
    beta_ratio: float = 1.0  # in a pool over temperatures, it scales θ


def can_tabulate(alignments: Sequence[Alignment]) -> bool:
    """Return whether `alignments` have a free composition and few enough possible contexts."""
    if any(alignment.composition is not None for alignment in alignments):
        return False
    max_degree = _get_max_degree(alignments)
    row_count = len(_get_beta_ratios(alignments)) * math.comb(
        ALPHABET_SIZE + max_degree, max_degree
    )
    table_bytes = row_count * CODE_COUNT * np.dtype(float).itemsize
    return max_degree <= MAX_TABLE_DEGREE and table_bytes <= _MAX_TABLE_BYTES


def tabulate_alignments(data: ContactData) -> list[ContextTable]:
    """Return a table of the observed contexts for each temperature in `data.alignments`."""
    contexts, _ = enumerate_contexts(_get_max_degree(data.alignments))
    tables = []
    for counts, beta_ratio in zip(
        count_statistic(data, count_contexts), _get_beta_ratios(data.alignments), strict=True
    ):
        # The product is several times faster than `any`. It omits the sites that are gaps.
        observed_mask = counts @ (np.arange(CODE_COUNT) < GAP) > 0
        observed_mask[: _GAP_CONTEXT_INDEX + 1] = False  # these sites have no neighbour, or a gap
        observed_counts = np.ascontiguousarray(counts[observed_mask, :GAP])
        tables.append(ContextTable(contexts[observed_mask], observed_counts, beta_ratio))
    return tables


def count_contexts(alignments: Sequence[Alignment]) -> Floats:
    """Return the weighted count (temperature, context, residue code) of the sites of `alignments`.

    The temperatures are in order of `beta_ratio`, and the contexts are as in `enumerate_contexts`.
    """
    beta_ratios = _get_beta_ratios(alignments)
    contexts, transitions = enumerate_contexts(_get_max_degree(alignments))
    counts = np.zeros((len(beta_ratios), len(contexts), CODE_COUNT))
    row_offsets = np.empty(_COUNTING_BATCH_SIZE, np.uint32)
    for alignment in alignments:
        codes_by_site = np.empty((alignment.graph.length, _COUNTING_BATCH_SIZE), np.uint8)
        for batch in alignment.iter_batches():
            for rows in batch.iter_slices():
                raise_if_cancelled()
                add_context_counts(
                    batch.sequences[rows],
                    batch.weights[rows],
                    alignment.graph.sweep_order,
                    transitions,
                    codes_by_site,
                    row_offsets,
                    counts[beta_ratios.index(alignment.beta_ratio)].ravel(),
                )
    return counts


@cache
def enumerate_contexts(max_degree: int) -> tuple[NDArray[np.uint8], NDArray[np.uint32]]:
    """Return all contexts (context, amino acid) of up to `max_degree` neighbours, and transitions.

    Context 0 is empty, and context 1 stands for all that include a gap. The transitions are those
    of `add_context_counts`, and exist for the contexts of fewer than `max_degree` neighbours.
    """
    one_hot = np.eye(ALPHABET_SIZE, dtype=np.uint8)
    # A context's key has its counts as digits, in base `max_degree` + 1.
    digit_values = (max_degree + 1) ** np.arange(ALPHABET_SIZE)
    keys = np.zeros(1, np.int64)
    parent_indices = np.zeros(1, np.int64)  # the contexts with the largest degree so far
    contexts = np.zeros((_GAP_CONTEXT_INDEX + 1, ALPHABET_SIZE), np.uint8)
    transitions = np.full((len(contexts), CODE_COUNT), _GAP_CONTEXT_INDEX, np.uint32)
    for _ in range(max_degree):
        keys, first_indices, key_indices = np.unique(
            keys[:, None] + digit_values, return_index=True, return_inverse=True
        )
        missing_count = len(contexts) - len(transitions)
        transitions = np.pad(
            transitions, [(0, missing_count), (0, 0)], constant_values=_GAP_CONTEXT_INDEX
        )
        transitions[parent_indices, :GAP] = len(contexts) + key_indices.reshape(-1, ALPHABET_SIZE)
        rows, added_codes = np.divmod(first_indices, ALPHABET_SIZE)
        children = contexts[parent_indices[rows]] + one_hot[added_codes]
        parent_indices = len(contexts) + np.arange(len(children))
        contexts = np.concatenate([contexts, children])
    return contexts, (transitions * np.uint32(CODE_COUNT)).ravel()


def _get_max_degree(alignments: Sequence[Alignment]) -> int:
    """Return the largest number of contacts of any site in `alignments`."""
    return max(int(alignment.graph.degree.max()) for alignment in alignments)


def _get_beta_ratios(alignments: Sequence[Alignment]) -> list[float]:
    """Return the distinct values of `beta_ratio` in `alignments`, in increasing order."""
    return sorted({alignment.beta_ratio for alignment in alignments})


def tabulate_structure(native: Environment, class_count: int) -> ContextTable:
    """Return one row for each site of `native`, except unknown residues and their neighbours."""
    residue_codes, contacts, classes = native
    length = len(residue_codes)
    sites, neighbors = np.concatenate([contacts, contacts[:, ::-1]]).T.astype(np.int64)
    flat_indices = sites * (GAP + 1) + residue_codes[neighbors]
    flat_counts = np.bincount(flat_indices, minlength=length * (GAP + 1))
    neighbor_counts = flat_counts.reshape(length, -1)
    valid_mask = (residue_codes < GAP) & (neighbor_counts[:, GAP] == 0)
    class_one_hot = np.eye(class_count)[classes[valid_mask]]
    contexts = np.hstack([neighbor_counts[valid_mask, :GAP], class_one_hot]).astype(np.uint8)
    return ContextTable(contexts, np.eye(ALPHABET_SIZE)[residue_codes[valid_mask]])


def compute_table_gradients(
    tables: Iterable[ContextTable], theta: Floats, hessian: Floats | None = None
) -> Floats:
    """Return the gradient (table, parameter) at `theta`, and fill `hessian` unless it is None.

    `theta` holds the distinct pairs, followed by 20 amino acids for each class with a field.
    `hessian` (parameter, parameter) receives the sum over all `tables`.
    """
    field_indices = np.arange(PAIR_COUNT, len(theta)).reshape(-1, ALPHABET_SIZE)
    # (context column, amino acid of the site)
    parameter_indices = np.concatenate([PAIR_INDEX, field_indices]).astype(np.uint32)
    column_count = len(parameter_indices)
    block_count = 0 if hessian is None else math.comb(column_count + 1, 2)
    hessian_blocks = copy_aligned(np.broadcast_to(0.0, (block_count, SHIFT_COUNT, ALPHABET_SIZE)))
    nonzero_columns = np.empty(column_count, np.uint32)
    scratch_rows = copy_aligned(np.zeros((2 + SHIFT_COUNT, ALPHABET_SIZE)))
    gradient, boltzmann_factors = copy_aligned(np.zeros((2, *parameter_indices.shape)))
    gradients = []
    for contexts, observed_counts, beta in tables:
        raise_if_cancelled()
        gradient[:] = 0
        boltzmann_factors[:] = np.exp(-beta * theta)[parameter_indices]
        add_context_derivatives(
            contexts,
            observed_counts,
            boltzmann_factors,
            beta**2 / SITES_PER_CONTACT,
            nonzero_columns,
            scratch_rows,
            gradient,
            hessian_blocks,
        )
        parameter_gradient = np.bincount(parameter_indices.ravel(), gradient.ravel())
        gradients.append(beta / SITES_PER_CONTACT * parameter_gradient)
    if hessian is not None:
        half_hessian = np.zeros(hessian.shape)
        add_blocks_to_half_hessian(hessian_blocks, parameter_indices, half_hessian)
        np.add(half_hessian, half_hessian.T, out=hessian)
    return np.array(gradients)
