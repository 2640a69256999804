"""Compute the coordinates of the items that a term sums over: residues, residue pairs and atoms.

Distances are in Å from a residue's built CB, and angles are in degrees. A polar angle of 0 is the
direction of the side chain (CA to CB), and an azimuth of 0 is on the side of N.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import Floats
from tevol.kernels.geometry import compute_atom_coordinates, compute_pair_coordinates
from tevol.potentials.terms.view import FRAME_ATOM_NAMES, ProteinView, ResidueFrames
from tevol.structures.contacts import find_pairs_within
from tevol.structures.rings import compute_separations

# The keys are the item types, which are also the names of the properties of `Geometry`.
COORDINATE_NAMES = {
    "residues": ("phi", "psi", "neighbours", "ahead"),
    "pairs": ("separation", "distance", "polar", "azimuth", "partner_polar", "partner_azimuth"),
    "atoms": ("separation", "atom", "distance", "polar", "azimuth"),
}
MAX_DISTANCES = {"pairs": 12.0, "atoms": 7.0}  # Å
POLAR_COORDINATES = ("polar", "partner_polar")
PERIODIC_COORDINATES = ("phi", "psi", "azimuth", "partner_azimuth")
# The smallest sequence separation of a "far" pair. Only far pairs contribute atom items.
MIN_FAR_SEPARATION = 5
# The distance in Å over which a neighbour's weight falls to 0, so that energies are continuous.
_TAPER_WIDTH = 4.0
# A neighbour contributes to the coordinate "ahead" if the cosine of its polar angle exceeds this.
_MIN_FORWARD_COSINE = -0.3


class GeometryItems(NamedTuple):
    """All items of one type, with the two residues and the coordinates of each item."""

    site_pairs: NDArray[np.int32]  # (item, 2): the indices of the site and of its partner
    coordinates: Floats  # (coordinate, item), in the order of COORDINATE_NAMES


def _compute_ring_separations(
    frames: ResidueFrames, i: NDArray[np.int32], j: NDArray[np.int32]
) -> NDArray[np.integer]:
    """Return the signed separations from residues `i` to `j`, invariant to the rotation of rings.

    Opposite residues of a ring are equally far apart along both arcs. In that case, the residue
    whose C is nearer to the other's N is defined to come first.
    """
    separations = compute_separations(frames.position, frames.rings, i, j)
    N, C = (frames.atoms[:, FRAME_ATOM_NAMES.index(atom)] for atom in ("N", "C"))
    is_forward = np.linalg.norm(C[i] - N[j], axis=1) <= np.linalg.norm(C[j] - N[i], axis=1)
    for ring in frames.rings:
        is_in_ring = (frames.position >= ring.first) & (frames.position <= ring.last)
        is_opposite = is_in_ring[i] & is_in_ring[j] & (2 * np.abs(separations) == ring.size)
        separations[is_opposite] = np.where(is_forward[is_opposite], 1, -1) * (ring.size // 2)
    return separations


class Geometry:
    """The items of one `ProteinView`, computed lazily and shared by all terms.

    The arrays are too large to retain for a complete corpus, so the view does not cache them.
    """

    def __init__(self, view: ProteinView) -> None:
        self.view = view

    @cached_property
    def _frames(self) -> ResidueFrames:
        return self.view.frames

    @cached_property
    def pairs(self) -> GeometryItems:
        """The residue pairs within MAX_DISTANCES["pairs"], each as both (i, j) and (j, i)."""
        CB, axes, position, *_ = self._frames
        complete_sites = np.flatnonzero(self._frames.is_complete).astype(np.int32)
        pairs = complete_sites.take(find_pairs_within(CB[complete_sites], MAX_DISTANCES["pairs"]))
        coordinates = np.empty((len(COORDINATE_NAMES["pairs"]), 2 * len(pairs)))
        compute_pair_coordinates(CB, axes, position, pairs, coordinates)
        if self._frames.rings:
            separations = _compute_ring_separations(self._frames, *pairs.T)
            # Row 0 is the coordinate "separation", whose sign is reversed for (j, i).
            coordinates[0] = np.concatenate([separations, -separations])
        return GeometryItems(np.concatenate([pairs, pairs.take([1, 0], axis=1)]), coordinates)

    @cached_property
    def atoms(self) -> GeometryItems:
        """The backbone atoms within MAX_DISTANCES["atoms"] of each residue."""
        CB, axes, _, backbone_atoms, *_ = self._frames
        residue_pairs = self.pairs.site_pairs
        max_item_count = len(FRAME_ATOM_NAMES) * len(residue_pairs)
        site_pairs = np.empty((max_item_count, 2), np.int32)
        coordinates = np.empty((len(COORDINATE_NAMES["atoms"]), max_item_count))
        separations = self.pairs.coordinates[0]  # Row 0 is the coordinate "separation".
        item_count = compute_atom_coordinates(
            CB,
            axes,
            backbone_atoms,
            residue_pairs,
            separations,
            MAX_DISTANCES["atoms"],
            MIN_FAR_SEPARATION,
            site_pairs,
            coordinates,
        )
        return GeometryItems(site_pairs[:item_count], coordinates[:, :item_count].copy())

    @cached_property
    def residues(self) -> GeometryItems:
        """The residues that have a frame, with their torsion angles and weighted neighbour counts.

        "neighbours" counts in all directions, and "ahead" in the direction of the side chain.
        """
        sites = self.pairs.site_pairs[:, 0]
        _, distance, polar, *_ = self.pairs.coordinates
        distance_weights = np.minimum((MAX_DISTANCES["pairs"] - distance) / _TAPER_WIDTH, 1)
        direction_weights = np.maximum(np.cos(np.radians(polar)) - _MIN_FORWARD_COSINE, 0) / (
            1 - _MIN_FORWARD_COSINE
        )
        neighbor_counts = [
            np.bincount(sites, weights, len(self.view))
            for weights in (distance_weights, distance_weights * direction_weights**2)
        ]
        complete_sites = np.flatnonzero(self._frames.is_complete).astype(np.int32)
        coordinates = np.vstack([self._frames.torsions.T, *neighbor_counts]).take(
            complete_sites, axis=1
        )
        return GeometryItems(np.column_stack([complete_sites, complete_sites]), coordinates)
