"""Represent a sequence on a structure, which is the input of every term.

Derived arrays that are small but slow to compute are cached.
"""

import copy
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import Floats, ResidueCodes
from tevol.structures.contacts import (
    ContactRule,
    build_CB_coordinates,
    compute_cross_products,
    normalize_vectors,
)
from tevol.structures.environment import Environment, ResidueClassifier
from tevol.structures.protein import Protein
from tevol.structures.residue_classes import ClassSchemes, compute_torsion_angles
from tevol.structures.rings import Ring, Rings, iter_closing_bonds

FRAME_ATOM_NAMES = ("N", "CA", "C", "O")
# The sequence separation that is assigned across a chain break, and between two chains.
CHAIN_BREAK_SEPARATION = 1000
_CARBONYL_BOND_LENGTH = 1.23  # Å


class ResidueFrames(NamedTuple):
    """The local coordinate frame and the backbone geometry of each residue.

    All values derive from N, CA and C alone, so they carry no information about side chains. They
    are NaN where one of these atoms is missing.
    """

    CB: Floats  # (residue, xyz): the built CB, which is the origin of the frame
    axes: Floats  # (residue, axis, xyz): z points from CA to CB, and x toward the side of N
    position: NDArray[np.int64]  # along the chain, from the bonds and not from residue numbers
    atoms: Floats  # (residue, atom, xyz), in the order of FRAME_ATOM_NAMES
    torsions: Floats  # (residue, 2): φ and ψ, in degrees
    rings: Rings = ()  # ranges of `position`

    @classmethod
    def from_protein(cls, protein: Protein) -> Self:
        """Compute the frames of `protein`, with CB and O built from its backbone."""
        protein.validate_backbone("the frames of its residues")
        N, CA, C = (protein.get_coordinates(atom) for atom in ("N", "CA", "C"))
        CB = build_CB_coordinates(protein)
        z = normalize_vectors(CB - CA)
        y = normalize_vectors(compute_cross_products(z, N - CA))
        is_bonded = np.diff(protein.position) == 1
        position = np.cumsum([0, *np.where(is_bonded, 1, CHAIN_BREAK_SEPARATION).tolist()])
        rings = tuple(
            Ring(int(position[first_index]), int(position[last_index]))
            for first_index, last_index in iter_closing_bonds(protein.position, protein.rings)
        )
        _, successors = protein.find_bonded_neighbors()
        oxygen = C + _CARBONYL_BOND_LENGTH * normalize_vectors(
            normalize_vectors(C - CA) + normalize_vectors(C - N[successors])
        )
        oxygen[successors < 0] = np.nan
        axes = np.stack([compute_cross_products(y, z), y, z], 1)
        atoms = np.stack([N, CA, C, oxygen], 1)
        return cls(CB, axes, position, atoms, compute_torsion_angles(protein).T.copy(), rings)

    @property
    def is_complete(self) -> NDArray[np.bool_]:
        """The mask of the residues that have all of N, CA and C."""
        # The x axis depends on all three atoms, so it is NaN if any of them is missing.
        return np.asarray(np.isfinite(self.axes[:, 0, 0]))

    def select_segment(self, segment: slice) -> Self:
        """Return the frames of the residues in `segment`, treated as an isolated chain.

        At the resulting termini, the values that depend on a bonded neighbour become NaN: φ at an
        N-terminus, and ψ and O at a C-terminus.
        """
        atoms = self.atoms[segment].copy()
        torsions = self.torsions[segment].copy()
        position = self.position[segment]
        n_termini, c_termini = {0}, {len(position) - 1}
        intact_rings = []
        for ring in self.rings:
            ring_slice = ring.get_slice(position)
            if position[0] <= ring.first and ring.last <= position[-1]:
                intact_rings.append(ring)
                n_termini.discard(ring_slice.start)
                c_termini.discard(ring_slice.stop - 1)
            elif ring_slice.stop > ring_slice.start:  # `segment` contains only part of the ring
                n_termini.add(ring_slice.start)
                c_termini.add(ring_slice.stop - 1)
        for index in n_termini:
            torsions[index, 0] = np.nan  # φ
        for index in c_termini:
            atoms[index, -1] = torsions[index, 1] = np.nan  # O and ψ
        return type(self)(
            self.CB[segment], self.axes[segment], position, atoms, torsions, tuple(intact_rings)
        )


class _StructureCache:
    """The classifiers and frames of a complete structure, shared by all views of its segments."""

    def __init__(self, protein: Protein) -> None:
        self.protein = protein
        self._classifiers: dict[ContactRule, ResidueClassifier] = {}

    def get_classifier(self, rule: ContactRule) -> ResidueClassifier:
        """Return the cached `ResidueClassifier` of the protein for the contact rule `rule`."""
        if rule not in self._classifiers:
            self._classifiers[rule] = ResidueClassifier(self.protein, rule)
        return self._classifiers[rule]

    @cached_property
    def frames(self) -> ResidueFrames:
        return ResidueFrames.from_protein(self.protein)


class ProteinView:
    """A protein with its native sequence, or an isolated segment of it with a threaded sequence."""

    def __init__(self, protein: Protein) -> None:
        self.residue_codes = protein.letters
        self.chain = protein.chain
        self._structure_cache = _StructureCache(protein)
        self._segment = slice(0, len(protein))
        self._contacts: dict[ContactRule, NDArray[np.integer]] = {}
        self._classes: dict[tuple[ContactRule, ClassSchemes], NDArray[np.uint8]] = {}

    def __len__(self) -> int:
        return len(self.residue_codes)

    @property
    def protein(self) -> Protein:
        """The complete structure with its native sequence, even if the view is threaded."""
        return self._structure_cache.protein

    def thread_sequence(self, residue_codes: ResidueCodes, start: int) -> Self:
        """Return a view of `residue_codes` on the segment that begins at the index `start`.

        The segment retains the secondary structure that it has in the complete protein.
        """
        view = copy.copy(self)
        segment = slice(start, start + len(residue_codes))
        view.residue_codes = residue_codes
        view.chain = self.chain[segment]
        view._segment = segment
        view._contacts = {}
        view._classes = {}
        return view

    def get_environment(self, rule: ContactRule, schemes: ClassSchemes) -> Environment:
        """Return the cached contacts under `rule`, and residue classes under `schemes`."""
        if rule not in self._contacts:
            classifier = self._structure_cache.get_classifier(rule)
            self._contacts[rule] = classifier.select_contacts(self._segment)
        if (rule, schemes) not in self._classes:
            classifier = self._structure_cache.get_classifier(rule)
            self._classes[rule, schemes] = classifier.classify_segment(schemes, self._segment)
        return Environment(self.residue_codes, self._contacts[rule], self._classes[rule, schemes])

    @property
    def frames(self) -> ResidueFrames:
        return self._structure_cache.frames.select_segment(self._segment)
