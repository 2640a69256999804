"""Assign secondary structure from hydrogen bonds: Kabsch and Sander, Biopolymers 22, 2577 (1983).

As in DSSP 4, a pi helix takes precedence over an alpha helix. Polyproline helices are not assigned.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from tevol.errors import InputError
from tevol.structures.contacts import find_pairs_within, normalize_vectors
from tevol.structures.protein import RESIDUE_SYMBOLS, Protein
from tevol.structures.rings import compute_separations, find_canonical_start

DSSP_STATES = "-HGIEBTS"
COIL, ALPHA, THREE_TEN, PI, STRAND, BRIDGE, TURN, BEND = range(len(DSSP_STATES))
Indices = NDArray[np.int64]

_COUPLING_CONSTANT = 0.42 * 0.20 * 332  # the two partial charges times 332, in kcal Å/mol
_MAX_HYDROGEN_BOND_ENERGY = -0.5  # kcal/mol
_HYDROGEN_BOND_CA_CUTOFF = 9.0  # Å between CA atoms
_RING_PADDING = 16  # residues; no state depends on residues farther along the chain
_MAX_BEND_COSINE = np.cos(np.radians(70))


def _unroll_rings(protein: Protein) -> tuple[Indices, Indices]:
    """Extend each cyclic chain of `protein` periodically at both ends, to form a linear chain.

    Each end gains `_RING_PADDING` residues. Returns the residue index at each position of this
    unrolled chain, and for each residue the position of its copy outside the padding.
    """
    residue_indices = np.arange(len(protein))
    unrolled_indices = residue_indices.copy()
    for ring in reversed(protein.rings):
        span = ring.get_slice(protein.position)
        if ring_size := span.stop - span.start:
            # Ladders depend slightly on the order of their strands, so the start is canonical.
            start = find_canonical_start(protein.letters[span])
            padded_indices = (
                span.start
                + (start + np.arange(-_RING_PADDING, ring_size + _RING_PADDING)) % ring_size
            )
            residue_indices = np.r_[
                residue_indices[: span.start], padded_indices, residue_indices[span.stop :]
            ]
            unrolled_indices[span] = (
                span.start + _RING_PADDING + (np.arange(ring_size) - start) % ring_size
            )
            unrolled_indices[span.stop :] += 2 * _RING_PADDING
    return residue_indices, unrolled_indices


class _Backbone:
    """The hydrogen bonds and chain breaks of the unrolled chain `residue_indices` of `protein`.

    The attributes `acceptors` and `donors`, and all method arguments, index the unrolled chain.
    """

    def __init__(self, protein: Protein, residue_indices: Indices) -> None:
        self.length = len(residue_indices)
        self.max_copy_count = int(np.bincount(residue_indices).max())
        self._protein = protein
        self._residue_indices = residue_indices
        N, CA, C, O = (protein.get_coordinates(atom) for atom in ("N", "CA", "C", "O"))  # noqa: E741
        is_complete = ~protein.is_missing_atoms("N", "C", "O")
        predecessors, _ = protein.find_bonded_neighbors()
        has_peptide = (predecessors >= 0) & is_complete & is_complete[predecessors]
        is_linked = has_peptide[residue_indices[1:]] & (
            predecessors[residue_indices[1:]] == residue_indices[:-1]
        )
        self._segment_ids = np.cumsum(np.r_[True, ~is_linked])

        H = N + normalize_vectors(C - O)[predecessors]
        is_donor = has_peptide & (protein.letters != RESIDUE_SYMBOLS.index("P"))
        close_pairs = find_pairs_within(CA, _HYDROGEN_BOND_CA_CUTOFF)
        acceptors, donors = np.concatenate([close_pairs, close_pairs[:, ::-1]]).T
        is_candidate = (
            is_donor[donors] & is_complete[acceptors] & (predecessors[donors] != acceptors)
        )
        acceptors, donors = acceptors[is_candidate], donors[is_candidate]

        def compute_inverse_distances(
            acceptor_xyz: NDArray[np.float64], donor_xyz: NDArray[np.float64]
        ) -> NDArray[np.float64]:
            """Return 1/r in 1/Å for each acceptor-donor pair, with r clipped to at least 0.5 Å."""
            offsets = acceptor_xyz.take(acceptors, axis=0) - donor_xyz.take(donors, axis=0)
            return np.asarray(1 / np.sqrt(np.einsum("ij,ij->i", offsets, offsets).clip(0.25)))

        energies = _COUPLING_CONSTANT * (
            compute_inverse_distances(O, N)
            + compute_inverse_distances(C, H)
            - compute_inverse_distances(O, H)
            - compute_inverse_distances(C, N)
        )
        bond_indices = np.flatnonzero(energies.round(3) < _MAX_HYDROGEN_BOND_ENERGY)
        bond_indices = bond_indices[np.lexsort((energies[bond_indices], donors[bond_indices]))]
        # Each N-H keeps its two bonds of lowest energy.
        ranks = np.arange(len(bond_indices)) - np.searchsorted(
            donors[bond_indices], donors[bond_indices]
        )
        bond_indices, ranks = bond_indices[ranks < 2], ranks[ranks < 2]
        self.acceptors, self.donors = acceptors[bond_indices], donors[bond_indices]
        self._acceptors_by_donor = np.full((2, len(protein)), -1)
        self._acceptors_by_donor[ranks, self.donors] = self.acceptors
        if protein.rings:  # every copy of a residue has its hydrogen bonds
            bond_entries = np.ones(len(bond_indices)), (self.acceptors, self.donors)
            bond_matrix = csr_array(bond_entries, shape=(len(protein), len(protein)))
            self.acceptors, self.donors = np.array(
                bond_matrix[residue_indices][:, residue_indices].nonzero(), np.int64
            )

    def has_hydrogen_bond(self, i: Indices, j: Indices) -> NDArray[np.bool_]:
        """Return whether the C=O of residue `i` is hydrogen-bonded to the N-H of residue `j`."""
        acceptors = self._acceptors_by_donor[:, self._residue_indices[j]]
        return np.asarray((acceptors == self._residue_indices[i]).any(axis=0))

    def get_separations(self, i: Indices, j: Indices) -> NDArray[np.integer]:
        """Return the number of bonds between `i` and `j`, along the shorter arc of a ring."""
        return np.abs(
            compute_separations(
                self._protein.position,
                self._protein.rings,
                self._residue_indices[i],
                self._residue_indices[j],
            )
        )

    def is_same_segment(self, i: Indices, j: Indices) -> NDArray[np.bool_]:
        """Return whether `i` and `j` are both in range, with no chain break between them."""
        is_in_range = (np.minimum(i, j) >= 0) & (np.maximum(i, j) < self.length)
        return np.asarray(
            is_in_range
            & (self._segment_ids.take(i, mode="clip") == self._segment_ids.take(j, mode="clip"))
        )

    def find_turns(self, n: int) -> Indices:
        """Return the sorted starts i of the n-turns, which have a hydrogen bond from i to i + n."""
        starts = np.sort(self.acceptors[self.donors == self.acceptors + n])
        return np.asarray(starts[self.is_same_segment(starts, starts + n)])


def attach_secondary_structure(protein: Protein) -> Protein:
    """Return `protein` with `secondary` set, or unchanged if too many backbone atoms are missing.

    An unchanged structure remains usable by potentials that need no secondary structure.
    """
    try:
        return replace(protein, secondary=assign_secondary_structure(protein))
    except InputError:
        return protein


def assign_secondary_structure(protein: Protein) -> NDArray[np.uint8]:
    """Return the DSSP state of each residue of `protein`, as an index into `DSSP_STATES`."""
    if protein.secondary is not None:
        return protein.secondary
    protein.validate_backbone("the secondary structure", ("N", "C", "O"))
    residue_indices, unrolled_indices = _unroll_rings(protein)
    backbone = _Backbone(protein, residue_indices)
    states = np.full(len(residue_indices), COIL, np.uint8)
    _assign_sheet_states(backbone, states)
    turn_starts = {n: backbone.find_turns(n) for n in (3, 4, 5)}
    for n, helix_state, replaceable_states in (
        (4, ALPHA, [COIL, STRAND, BRIDGE]),
        (3, THREE_TEN, [COIL]),
        (5, PI, [COIL, ALPHA]),
    ):
        # Two consecutive n-turns form a minimal helix of n residues.
        helices = turn_starts[n][1:][np.diff(turn_starts[n]) == 1, None] + np.arange(n)
        states[helices[np.isin(states[helices], replaceable_states).all(axis=1)]] = helix_state

    for n, starts in turn_starts.items():
        turn_indices = (starts[:, None] + np.arange(1, n)).ravel()
        states[turn_indices[states[turn_indices] == COIL]] = TURN

    i = np.arange(2, len(residue_indices) - 2)
    CA = protein.get_coordinates("CA")[residue_indices]
    incoming_directions = normalize_vectors(CA[i] - CA[i - 2])
    outgoing_directions = normalize_vectors(CA[i + 2] - CA[i])
    is_bent = (incoming_directions * outgoing_directions).sum(axis=1) < _MAX_BEND_COSINE
    states[i[is_bent & backbone.is_same_segment(i - 2, i + 2) & (states[i] == COIL)]] = BEND
    return states[unrolled_indices]


def _assign_sheet_states(backbone: _Backbone, states: NDArray[np.uint8]) -> None:
    """Set `states` to BRIDGE or STRAND, in place, for the residues in beta bridges and ladders.

    Two bridges that are adjacent, or separated by a bulge, form a ladder of two strands.
    """
    strand_ranges = []
    for direction, (i, j) in _find_bridges(backbone).items():
        states[i] = states[j] = BRIDGE
        # A residue has at most two bridges, and a bulge spans at most five residues.
        for offset in range(1, 10 * backbone.max_copy_count + 1):
            first_i, second_i = i[:-offset], i[offset:]
            first_j, second_j = j[:-offset], j[offset:]
            # Rows 0 and 1 are the offsets between two bridges along strands i and j. DSSP requires
            # both to be below 6, and one to be below 3.
            gaps = np.array([second_i - first_i, direction * (second_j - first_j)])
            is_ladder = (
                (gaps[0] > 0) & (gaps[1] >= 0) & (gaps.max(axis=0) < 6) & (gaps.min(axis=0) < 3)
            )
            if is_ladder.any():
                is_ladder &= backbone.is_same_segment(first_i, second_i)
                is_ladder &= backbone.is_same_segment(first_j, second_j)
                strand_ranges += [
                    np.sort([first_i, second_i], axis=0)[:, is_ladder],
                    np.sort([first_j, second_j], axis=0)[:, is_ladder],
                ]
    if strand_ranges:
        first_indices, last_indices = np.concatenate(strand_ranges, axis=1)
        # Each range has at most 6 residues.
        states[np.minimum(first_indices[:, None] + np.arange(6), last_indices[:, None])] = STRAND


def _find_bridges(backbone: _Backbone) -> dict[int, tuple[Indices, Indices]]:
    """Return the sorted bridges i < j by direction: 1 for parallel, and -1 for antiparallel."""
    acceptors, donors = backbone.acceptors, backbone.donors
    has_bond = backbone.has_hydrogen_bond
    # Every bridge is at one of three offsets from one of its hydrogen bonds.
    i, j = np.sort(
        [np.r_[acceptors, acceptors + 1, acceptors + 1], np.r_[donors, donors, donors - 1]], axis=0
    )
    # Sort and deduplicate the pairs through one integer key for each.
    i, j = np.divmod(np.unique(i * (backbone.length + 1) + j), backbone.length + 1)
    is_candidate = (
        (j - i >= 3)
        & backbone.is_same_segment(i - 1, i + 1)
        & backbone.is_same_segment(j - 1, j + 1)
    )
    i, j = i[is_candidate], j[is_candidate]
    is_separated = backbone.get_separations(i, j) >= 3  # `j - i` overstates this in a ring
    i, j = i[is_separated], j[is_separated]
    is_parallel = (has_bond(i - 1, j) & has_bond(j, i + 1)) | (
        has_bond(j - 1, i) & has_bond(i, j + 1)
    )
    is_antiparallel = (
        (has_bond(i, j) & has_bond(j, i)) | (has_bond(i - 1, j + 1) & has_bond(j - 1, i + 1))
    ) & ~is_parallel
    return {1: (i[is_parallel], j[is_parallel]), -1: (i[is_antiparallel], j[is_antiparallel])}
