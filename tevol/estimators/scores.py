"""Compute the scores of sequences: the gradients of their negative log pseudolikelihood.

The same pass can estimate the Hessian from a sample of moves, which are mutations at a free
composition and swaps at a fixed one.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import ALPHABET_SIZE, DISTINCT_PAIRS, PAIR_COUNT, PAIR_INDEX, Floats
from tevol.cancellation import raise_if_cancelled
from tevol.estimators.data import Alignment, GroupLabels, SequenceBatch
from tevol.kernels import pseudolikelihood
from tevol.kernels.pseudolikelihood import MoveSample, SwapWorkspace
from tevol.kernels.simd import copy_aligned
from tevol.model.contact_graph import MAX_DEGREE, ContactGraph


def create_move_sample(sampling_probability: Floats) -> MoveSample:
    """Create an empty Hessian accumulator, with a `sampling_probability` for each distinct pair."""
    # These are the fields `changed_pairs` and `probabilities`, which the kernel overwrites.
    scratch_arrays = np.empty((2 * MAX_DEGREE, 2), np.uint8), np.empty((1, ALPHABET_SIZE))
    # The state of systematic sampling: the mass until the next sampled move, the sampling interval,
    # and the last quasirandom variate.
    sampler_state = np.array([0.5, 1, 0])
    # These are the fields `move_rate` and `half_hessian`.
    accumulators = np.zeros(PAIR_COUNT), np.zeros((PAIR_COUNT, PAIR_COUNT))
    return MoveSample(
        copy_aligned(sampling_probability[PAIR_INDEX]),
        PAIR_INDEX,
        sampler_state,
        *scratch_arrays,
        *accumulators,
    )


def compute_group_scores(
    theta: Floats,
    alignment: Alignment,
    sample: MoveSample,
    batch: SequenceBatch,
    groups: GroupLabels,
) -> Floats:
    """Compute the gradient (group, pair) of `batch`, and add its Hessian to `sample`.

    `theta` (pair) is ε/T, `alignment` supplies the contact graph and the ensemble, and `groups`
    holds the group index of each sequence.
    """
    group_count = int(groups.max()) + 1
    gradients = copy_aligned(np.broadcast_to(0.0, (group_count, ALPHABET_SIZE, ALPHABET_SIZE)))
    # A stride of 0 sums the gradient over all directed edges.
    accumulate_gradients(theta, alignment, sample, batch, groups, 0, gradients)
    return sum_to_distinct_pairs(gradients) / alignment.beta_ratio


def accumulate_gradients(
    theta: Floats,
    alignment: Alignment,
    sample: MoveSample,
    batch: SequenceBatch,
    groups: GroupLabels,
    stride: int,
    gradients: Floats,
) -> None:
    """Add the derivatives of `batch` to `gradients` (group, row, amino acid) and to `sample`.

    `theta` (pair) is ε/T, `groups` holds the group index of each sequence, and `sample` accumulates
    the Hessian. If `stride` is 0, `gradients` has one row for each amino acid of the neighbour.
    Otherwise, it has `stride` separate rows for each directed edge of `alignment.graph`.
    """
    beta = alignment.beta_ratio  # in a pool over temperatures, it scales θ
    graph = alignment.graph
    boltzmann_factors = copy_aligned(np.exp(-beta * theta[PAIR_INDEX]))
    add_derivatives: Callable[..., None] = pseudolikelihood.add_site_derivatives
    model_args: tuple[Any, ...] = (boltzmann_factors,)
    if alignment.composition is not None:
        add_derivatives = pseudolikelihood.add_swap_derivatives
        model_args = (
            copy_aligned(boltzmann_factors**0.5),
            _create_swap_workspace(graph, alignment.composition, boltzmann_factors),
        )
    for rows in batch.iter_slices():
        raise_if_cancelled()
        batch_args = batch.sequences[rows], beta**2 * batch.weights[rows], groups[rows]
        add_derivatives(*batch_args, graph.sweep_order, *model_args, sample, stride, gradients)


def sum_to_distinct_pairs(derivatives: Floats) -> Floats:
    """Convert `derivatives` by ordered pair (..., a, b) to derivatives by θ (..., pair)."""
    a, b = DISTINCT_PAIRS
    flat_derivatives = derivatives.reshape(*derivatives.shape[:-2], ALPHABET_SIZE**2)
    pair_derivatives = flat_derivatives.take(a * ALPHABET_SIZE + b, axis=-1)
    pair_derivatives += (a != b) * flat_derivatives.take(b * ALPHABET_SIZE + a, axis=-1)
    return pair_derivatives


def _create_swap_workspace(
    graph: ContactGraph, composition: NDArray[np.int64], boltzmann_factors: Floats
) -> SwapWorkspace:
    """Create the parameters and scratch arrays of the fixed-composition kernel.

    `composition` holds the count of each amino acid, and `boltzmann_factors` (a, b) is exp(-ε/T).
    The fit is unbiased for any frequencies and fugacities; the mean-field values for `graph`, with
    a pseudocount of 0.5, reduce its variance.
    """
    frequencies = np.atleast_2d((composition + 0.5) / (composition + 0.5).sum())
    fugacity = (frequencies @ boltzmann_factors) ** (-graph.degree.mean() / 2)
    affinity, rate_factors = copy_aligned(np.zeros((2, graph.length, ALPHABET_SIZE)))
    rate_factor_sums = copy_aligned(np.zeros((2, ALPHABET_SIZE, ALPHABET_SIZE)))
    # Column 0 is the number of sites with the amino acid, followed by their steps in the sweep.
    steps_by_amino_acid = np.empty((ALPHABET_SIZE, 1 + graph.length), np.int64)
    return SwapWorkspace(
        frequencies, fugacity, affinity, rate_factors, rate_factor_sums, steps_by_amino_acid
    )
