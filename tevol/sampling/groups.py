"""Partition a cell's stream into nearly independent groups, for clustered standard errors."""

import numpy as np
from numpy.typing import NDArray

from tevol.sampling.mcmc import CHAIN_COUNT

_DRAWS_PER_GROUP = 40  # far longer than the autocorrelation time of a chain


def compute_group_labels(draw_indices: NDArray[np.int64], leaf_count: int = 1) -> NDArray[np.int64]:
    """Return the group, numbered from 0, of the sequence at each of `draw_indices` in a stream.

    If `leaf_count` > 1, the stream consists of families of that size, and each family is a group.
    Otherwise, a group is a run of consecutive draws from one Markov chain.
    """
    if leaf_count > 1:
        group_ids = draw_indices // leaf_count
    else:
        step_indices, chain_indices = np.divmod(draw_indices, CHAIN_COUNT)
        group_ids = step_indices // _DRAWS_PER_GROUP * CHAIN_COUNT + chain_indices
    return np.unique(group_ids, return_inverse=True)[1]
