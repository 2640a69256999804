"""Find head-to-tail cyclic chains, whose energy must not depend on their first residue."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# A peptide bond is 1.33 Å. The free ends of a linear chain are over 3 Å apart.
_MAX_CLOSING_BOND_LENGTH = 2.0  # Å from C to N


class Ring(NamedTuple):
    """A range of positions along a chain, of which `last` is bonded to `first`."""

    first: int
    last: int

    @property
    def size(self) -> int:
        return self.last - self.first + 1

    def get_slice(self, position: NDArray[np.integer]) -> slice:
        """Return the indices of the ring's residues, given every residue's sorted `position`."""
        return slice(*position.searchsorted([self.first, self.last + 1]).tolist())


Rings = tuple[Ring, ...]


def find_rings(
    backbone: NDArray[np.float32], chain: NDArray[np.str_], position: NDArray[np.int32]
) -> Rings:
    """Return the position range of each head-to-tail cyclic chain or bonded segment.

    A segment is cyclic if its last C atom is bonded to its first N. `backbone` is (residue,
    backbone atom, xyz); `chain` and `position` have each residue's chain name and position.
    """
    rings: list[Ring] = []
    for is_boundary in (np.diff(position) != 1, chain[1:] != chain[:-1]):
        starts = np.flatnonzero(np.concatenate([[True], is_boundary]))
        ends = np.append(starts[1:], len(position)) - 1
        # Backbone atoms 0 and 2 are N and C.
        bond_lengths = np.linalg.norm(backbone[starts, 0] - backbone[ends, 2], axis=1)
        for index in np.flatnonzero((bond_lengths < _MAX_CLOSING_BOND_LENGTH) & (ends > starts)):
            ring = Ring(int(position[starts[index]]), int(position[ends[index]]))
            if all(
                other_ring.last < ring.first or other_ring.first > ring.last for other_ring in rings
            ):
                rings.append(ring)
    return tuple(sorted(rings))


def iter_closing_bonds(position: NDArray[np.integer], rings: Rings) -> Iterator[tuple[int, int]]:
    """Yield the first and last residue index of each cyclic chain whose ends are both present."""
    for ring in rings:
        span = ring.get_slice(position)
        if ring.first in position[span] and ring.last in position[span]:
            yield span.start, span.stop - 1


def compute_separations(
    position: NDArray[np.integer], rings: Rings, i: NDArray[np.integer], j: NDArray[np.integer]
) -> NDArray[np.integer]:
    """Return the signed number of bonds from residues `i` to `j`, along a ring's shorter arc.

    `i` and `j` index `position`, which has each residue's position along the chain. `rings` holds
    the position ranges of the cyclic chains.
    """
    position_i, position_j = position[i], position[j]
    separations = position_j - position_i
    for ring in rings:
        in_ring = (np.minimum(position_i, position_j) >= ring.first) & (
            np.maximum(position_i, position_j) <= ring.last
        )
        crosses_closing_bond = in_ring & (2 * np.abs(separations) > ring.size)
        separations[crosses_closing_bond] -= np.sign(separations[crosses_closing_bond]) * ring.size
    return np.asarray(separations)


def find_canonical_start(residue_codes: NDArray[np.uint8]) -> int:
    """Return the start of the lexicographically smallest rotation of a cyclic sequence."""
    sequence = residue_codes.tobytes()
    return min(range(len(sequence)), key=lambda start: sequence[start:] + sequence[:start])
