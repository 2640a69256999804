"""This kernel runs belief propagation (the Bethe approximation) on a contact graph."""

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import ALPHABET_SIZE
from tevol.kernels.jit import kernel

# This lower bound on messages prevents a product of messages from being zero for all amino acids.
MIN_MESSAGE_VALUE = 1e-100


@kernel
def propagate_beliefs(
    messages: NDArray[np.float64],
    edge_offsets: NDArray[np.int64],
    reverse_edges: NDArray[np.int64],
    boltzmann_factors: NDArray[np.float64],
    scratch_rows: NDArray[np.float64],
    max_iterations: int,
    tolerance: float,
) -> None:
    """Update `messages` (edge, amino acid) in place, until the max change is below `tolerance`.

    Site i receives `messages[edge_offsets[i] : edge_offsets[i + 1]]`, and `reverse_edges[k]` is the
    edge in the opposite direction to edge k. `boltzmann_factors` (20, 20) holds the Boltzmann
    factors of a contact, and `scratch_rows` has the shape (2, 20). The loop stops after
    `max_iterations` in any case.

    A cavity distribution is the normalized product of all but one of a site's incoming messages.
    """
    cavity_distribution = scratch_rows[0]
    outgoing_message = scratch_rows[1]
    for _ in range(max_iterations):
        max_change = 0.0
        for site in range(len(edge_offsets) - 1):
            for edge in range(edge_offsets[site], edge_offsets[site + 1]):
                for a in range(ALPHABET_SIZE):
                    cavity_distribution[a] = 1.0
                    outgoing_message[a] = MIN_MESSAGE_VALUE
                for k in range(edge_offsets[site], edge_offsets[site + 1]):
                    if k != edge:
                        norm = 0.0
                        for a in range(ALPHABET_SIZE):
                            cavity_distribution[a] *= messages[k, a]
                            norm += cavity_distribution[a]
                        for a in range(ALPHABET_SIZE):
                            cavity_distribution[a] = (
                                cavity_distribution[a] / norm + MIN_MESSAGE_VALUE
                            )
                for a in range(ALPHABET_SIZE):
                    probability = cavity_distribution[a]
                    for b in range(ALPHABET_SIZE):
                        outgoing_message[b] += probability * boltzmann_factors[a, b]
                norm = 0.0
                for b in range(ALPHABET_SIZE):
                    norm += outgoing_message[b]
                message = messages[reverse_edges[edge]]
                for b in range(ALPHABET_SIZE):
                    max_change = max(max_change, abs(outgoing_message[b] / norm - message[b]))
                    message[b] = outgoing_message[b] / norm
        if max_change < tolerance:
            return
