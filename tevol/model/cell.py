"""Define the parameters of one cell of a sweep, and derive its random seeds from them."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tevol.model.contact_graph import ContactGraph
from tevol.model.ensembles import Ensemble

# The limit on the matrix's range divided by T_evol. It keeps the kernels' powers of two exact.
MAX_SPAN_OVER_T = 1e4


@dataclass(frozen=True, eq=False)
class Cell:
    """One point of a sweep's grid: all the parameters that determine its random sequences."""

    epsilon: NDArray[np.float64]
    T_evol: float
    graph: ContactGraph
    ensemble: Ensemble
    seed: int = 0
    replica: int = 0

    @cached_property
    def _seed_digest(self) -> bytes:
        """The SHA-256 hash of the parameters, which is independent of the CPU's byte order."""
        scalars = self.seed, self.replica, float(self.T_evol).hex(), self.graph.length
        scalar_text = " ".join(map(str, (*scalars, *self.ensemble.seed_key)))
        array_bytes = (
            self.epsilon.astype("<f8").tobytes() + self.graph.contacts.astype("<u4").tobytes()
        )
        return hashlib.sha256(scalar_text.encode() + b"\n" + array_bytes).digest()

    def generate_random_words(self, purpose: str, shape: tuple[int, ...]) -> NDArray[np.uint32]:
        """Generate an array of random 32-bit words that depend only on the cell and `purpose`."""
        random_bytes = hashlib.shake_128(self._seed_digest + purpose.encode()).digest(
            4 * int(np.prod(shape))
        )
        return np.frombuffer(random_bytes, "<u4").astype(np.uint32).reshape(shape)
