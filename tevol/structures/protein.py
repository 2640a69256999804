"""Represent the residues and heavy atoms of one structure."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import AMINO_ACIDS
from tevol.errors import InputError
from tevol.structures.rings import Rings, find_canonical_start, iter_closing_bonds

Points = NDArray[np.float64]

BACKBONE_ATOMS = ("N", "CA", "C", "O", "CB")
RESIDUE_SYMBOLS = AMINO_ACIDS + "X"
# A chain is rejected if more than this fraction of its residues is missing required atoms.
_MAX_MISSING_FRACTION = 0.2


def argsort_atoms_by_residue(residue_indices: NDArray[np.int32]) -> NDArray[np.intp]:
    """Return the atom indices sorted by `residue_indices`, omitting atoms whose residue is -1."""
    return residue_indices.argsort(kind="stable")[(residue_indices < 0).sum() :]


@dataclass(frozen=True, eq=False)
class Protein:
    """The protein chains of one model, as arrays. Field names are stored as corpus variables."""

    name: str
    # For each residue:
    letters: NDArray[np.uint8]  # residue codes; 20 for an amino acid with no standard parent
    chain: NDArray[np.str_]
    number: NDArray[np.int32]
    insertion: NDArray[np.str_]
    position: NDArray[np.int32]  # along the chain; increases by 1 at a peptide bond, and only there
    backbone: NDArray[np.float32]  # (residue, BACKBONE_ATOMS, xyz) in Å; NaN for a missing atom
    # For each heavy atom, sorted by residue:
    atom_residue: NDArray[np.int32]
    atom_xyz: NDArray[np.float32]
    atom_radius: NDArray[np.float32]
    # For each residue, if already computed:
    secondary: NDArray[np.uint8] | None = None  # DSSP states
    surface: NDArray[np.float32] | None = None  # accessible areas in Å²
    rings: Rings = ()  # in terms of `position`, so replace the two together

    def __len__(self) -> int:
        return len(self.letters)

    @property
    def sequence(self) -> str:
        return "".join(RESIDUE_SYMBOLS[residue_code] for residue_code in self.letters.tolist())

    def get_coordinates(self, atom_name: str) -> Points:
        """Return the coordinates (residue, xyz) of one of `BACKBONE_ATOMS`; NaN where missing."""
        return self.backbone[:, BACKBONE_ATOMS.index(atom_name)].astype(np.float64)

    def select_residues(self, selection: NDArray[np.bool_] | NDArray[np.int64]) -> Self:
        """Return the residues in `selection`, a mask or ordered indices, as a separate protein.

        `secondary` and `surface` are cleared, because they depend on the omitted residues.
        """
        new_indices = np.full(len(self), -1, np.int32)
        new_indices[selection] = np.arange(len(new_indices[selection]))
        atom_residue = new_indices[self.atom_residue]
        atom_order = argsort_atoms_by_residue(atom_residue)
        residue_fields = ("letters", "chain", "number", "insertion", "position", "backbone")
        return replace(
            self,
            **{field_name: getattr(self, field_name)[selection] for field_name in residue_fields},
            atom_residue=atom_residue[atom_order],
            atom_xyz=self.atom_xyz[atom_order],
            atom_radius=self.atom_radius[atom_order],
            secondary=None,
            surface=None,
        )

    def find_bonded_neighbors(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """Return the indices of each residue's bonded predecessor and successor; -1 if absent."""
        predecessors, successors = np.full((2, len(self)), -1, np.intp)
        bond_starts = np.flatnonzero(np.diff(self.position) == 1)
        successors[bond_starts] = bond_starts + 1
        predecessors[bond_starts + 1] = bond_starts
        for first_index, last_index in iter_closing_bonds(self.position, self.rings):
            successors[last_index] = first_index
            predecessors[first_index] = last_index
        return predecessors, successors

    def rotate_rings(self) -> Self:
        """Return the protein with each cyclic chain rotated to start at its canonical residue.

        That residue begins the lexicographically smallest rotation of the chain's sequence.
        """
        if not self.rings:
            return self
        order = np.arange(len(self))
        position = self.position.copy()
        for ring in self.rings:
            span = ring.get_slice(self.position)
            if span.stop > span.start:
                order[span] = np.roll(order[span], -find_canonical_start(self.letters[span]))
                rotated_positions = self.position[order[span]]
                position[span] = ring.first + (rotated_positions - rotated_positions[0]) % ring.size
        return replace(
            self.select_residues(order),
            position=position,
            secondary=None if self.secondary is None else self.secondary[order],
            surface=None if self.surface is None else self.surface[order],
        )

    def is_missing_atoms(self, *atom_names: str) -> NDArray[np.bool_]:
        """Return whether each residue is missing any of the backbone atoms `atom_names`."""
        backbone_indices = [BACKBONE_ATOMS.index(atom_name) for atom_name in atom_names]
        return np.asarray(np.isnan(self.backbone[:, backbone_indices, 0]).any(axis=1))

    @property
    def is_missing_side_chain(self) -> NDArray[np.bool_]:
        """A mask of the residues that should have atoms beyond CB, and have none."""
        atom_counts = np.bincount(self.atom_residue, minlength=len(self))
        backbone_atom_counts = np.isfinite(self.backbone[..., 0]).sum(axis=1)
        is_exempt = np.isin(self.letters, [RESIDUE_SYMBOLS.index(symbol) for symbol in "GAX"])
        return np.asarray((atom_counts == backbone_atom_counts) & ~is_exempt)

    def validate_backbone(self, quantity: str, atom_names: tuple[str, ...] = ("N", "C")) -> None:
        """Raise InputError if too many residues are missing `atom_names` to compute `quantity`."""
        self._validate_missing_fraction(
            self.is_missing_atoms(*atom_names), _MAX_MISSING_FRACTION, "complete backbone", quantity
        )

    def validate_side_chains(self, quantity: str) -> None:
        """Raise InputError if too many side chains are missing to compute `quantity`."""
        # Glycine and alanine never count as missing, and crystal structures omit many surface
        # side chains.
        self._validate_missing_fraction(
            self.is_missing_side_chain, 2 * _MAX_MISSING_FRACTION, "side chain", quantity
        )

    def _validate_missing_fraction(
        self, is_missing: NDArray[np.bool_], max_fraction: float, atom_group: str, quantity: str
    ) -> None:
        """Raise InputError if too many residues of any chain are missing `atom_group`.

        `is_missing` marks those residues. The limit is `max_fraction` of the chain, and at least
        one residue. `quantity` names the computation that requires the atoms.
        """
        for chain_name in sorted(set(self.chain[is_missing].tolist())):
            is_missing_in_chain = is_missing[self.chain == chain_name]
            missing_count = is_missing_in_chain.sum()
            chain_length = len(is_missing_in_chain)
            if missing_count > max(max_fraction * chain_length, 1):
                location = f" in chain {chain_name}" if chain_name else ""
                raise InputError(
                    f"{self.name}: {missing_count:,} of {chain_length:,} residues{location} have "
                    f"no {atom_group}, so {quantity} cannot be computed (the limit is "
                    f"{max(int(max_fraction * chain_length), 1):,} per chain). atoms='CA', "
                    "classes='degree' and the potentials MJ96 and CA20 need only CA atoms."
                )
