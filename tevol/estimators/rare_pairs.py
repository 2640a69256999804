"""Create weighted sequences that contain rare pairs, by local moves from equilibrium sequences.

For any function f, the sum of weight x f(mutant) over the mutants of a pair estimates the sum of
n x f(sequence) over as many equilibrium sequences as there are parents, where n is the pair's
count. Its relative error stays small for a pair that occurs in no parent.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import (
    ALPHABET_SIZE,
    DISTINCT_PAIRS,
    ONE_BODY_BASIS,
    PAIR_INDEX,
    Floats,
    ResidueCodes,
)
from tevol.cancellation import raise_if_cancelled
from tevol.estimators.data import Alignment
from tevol.kernels import information
from tevol.model.contact_graph import to_csr_arrays


class _MutantSampleSize(NamedTuple):
    """The size of the sample of mutants, for a complete cell or pool."""

    mutants_per_pair: int
    environments_per_mutant: int  # the number of locations among which each move is selected


# A pair is rare, or very rare, if it has fewer contacts than this in the equilibrium sample.
RARE_PAIR_COUNT = 200
VERY_RARE_PAIR_COUNT = 32
_HEAT_BATH_SAMPLE_SIZE = _MutantSampleSize(16, 1024)
# If this many pairs are absent from the sample, few environments dominate each pair's weight.
_MANY_ABSENT_PAIRS = 40
_LARGE_HEAT_BATH_SAMPLE_SIZE = _MutantSampleSize(32, 2048)
# The weights of swaps vary more than those of heat-bath moves, most of all for a very rare pair.
_SWAP_SAMPLE_SIZE = _MutantSampleSize(32, 128)
_LARGE_SWAP_SAMPLE_SIZE = _MutantSampleSize(192, 384)


class Mutants(NamedTuple):
    """Sequences that each contain a requested pair, with their importance weights."""

    sequences: ResidueCodes  # (mutant, site)
    pair_indices: NDArray[np.int64]  # (mutant): the pair that the move created
    weights: Floats  # (mutant)


def sample_mutants(
    parents: ResidueCodes,
    model: Alignment,
    theta: Floats,
    sampled_counts: Floats,
    rng: np.random.Generator,
    sample_fraction: float,
) -> Mutants:
    """Sample mutants of `parents` for each rare pair that a move can create.

    At a fixed composition, a move swaps two residues. Otherwise, it resamples both ends of a
    contact.

    Parameters
    ----------
    parents
        Sequences (sequence, site) from the Boltzmann ensemble of `model`.
    theta
        The true ε/T (pair), which is multiplied by `model.beta_ratio`.
    sampled_counts
        The contact counts (pair) of the cell's or pool's complete sample.
    sample_fraction
        The fraction of that sample that is in `parents`. It scales the number of mutants.

    Returns
    -------
    Mutants
    """
    graph = model.graph
    is_composition_fixed = model.composition is not None
    is_rare = sampled_counts < RARE_PAIR_COUNT
    if model.composition is None:
        has_many_absent_pairs = (sampled_counts == 0).sum() >= _MANY_ABSENT_PAIRS
        sample_size = (
            _LARGE_HEAT_BATH_SAMPLE_SIZE if has_many_absent_pairs else _HEAT_BATH_SAMPLE_SIZE
        )
    else:
        is_rare &= (model.composition >= ONE_BODY_BASIS).all(axis=1)
        has_very_rare_pair = (sampled_counts[is_rare] < VERY_RARE_PAIR_COUNT).any()
        sample_size = _LARGE_SWAP_SAMPLE_SIZE if has_very_rare_pair else _SWAP_SAMPLE_SIZE
    pair_indices = np.flatnonzero(is_rare)
    if not (len(pair_indices) and len(graph.contacts)):
        return Mutants(parents[:0], pair_indices[:0], np.empty(0))
    mutants_per_pair = math.ceil(sample_fraction * sample_size.mutants_per_pair)
    factors = np.exp(model.beta_ratio * (theta.min() - theta))[PAIR_INDEX]
    adjacency = to_csr_arrays(graph.neighbors)
    pairs = np.column_stack(DISTINCT_PAIRS)[pair_indices]
    scratch_arrays = np.empty((graph.length, ALPHABET_SIZE)), np.empty(graph.length)

    # The locations are a systematic sample of all (parent, site) or (parent, contact). The stride
    # is coprime to `location_count`, so that it visits all sites or contacts equally often.
    location_count = graph.length if is_composition_fixed else len(graph.contacts)
    total_count = len(parents) * location_count
    stride = math.ceil(total_count / (mutants_per_pair * sample_size.environments_per_mutant))
    while math.gcd(stride, location_count) > 1:
        stride += 1
    flat_locations = np.arange(rng.integers(stride), total_count, stride)
    batches = np.array_split(flat_locations, min(mutants_per_pair, len(flat_locations)))

    selections = np.empty((len(batches), len(pairs), 3), np.int64)
    weights = np.empty((len(batches), len(pairs)))
    # One buffer serves all batches, because a large allocation costs page faults.
    weight_buffer = np.empty(2 * len(batches[0]) * ALPHABET_SIZE)
    segment_count = math.ceil(len(batches[0]) / information.ENVIRONMENTS_PER_SEGMENT)
    segment_sums = np.empty((segment_count, ALPHABET_SIZE, ALPHABET_SIZE))
    for batch, batch_selections, batch_weights in zip(batches, selections, weights, strict=True):
        raise_if_cancelled()
        locations = np.array(np.divmod(batch, location_count))
        end_weights = weight_buffer[: 2 * len(batch) * ALPHABET_SIZE].reshape(2, len(batch), -1)
        if is_composition_fixed:
            information.fill_swap_environments(
                parents, adjacency, factors, locations, end_weights, *scratch_arrays
            )
        else:
            information.fill_contact_environments(
                parents, adjacency, factors, graph.contacts, locations, end_weights
            )
        information.select_environments(
            end_weights,
            pairs,
            rng.random(len(pairs)),
            segment_sums,
            batch_selections,
            batch_weights,
        )
        batch_selections[:, 0] = batch[batch_selections[:, 0]]

    is_possible = weights > 0
    moves = selections[is_possible]
    parent_indices, moves[:, 0] = np.divmod(moves[:, 0], location_count)
    mutants = Mutants(
        parents[parent_indices],
        pair_indices[is_possible.nonzero()[1]],
        stride * weights[is_possible],
    )
    if is_composition_fixed:
        uniforms = rng.random((len(moves), 2))
        information.apply_swaps(
            mutants.sequences, adjacency, factors, moves, uniforms, mutants.weights, *scratch_arrays
        )
    else:
        np.put_along_axis(mutants.sequences, graph.contacts[moves[:, 0]], moves[:, 1:], axis=1)
        mutants.weights[:] *= factors[moves[:, 1], moves[:, 2]]
    return mutants
