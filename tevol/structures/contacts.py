"""Define contact rules for real proteins, and find the residue pairs that satisfy one."""

import functools
import numbers
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from tevol.errors import InputError, format_suggestion
from tevol.structures.protein import RESIDUE_SYMBOLS, Points, Protein
from tevol.structures.rings import compute_separations

Pairs = NDArray[np.integer]  # (pair, 2)
# The points that can be in contact, and the residue index of each; None if each residue has one.
ContactSites = tuple[Points, NDArray[np.int32] | None]

MIN_CUTOFF = 2  # Å
MAX_SEPARATION = 1000
_CA_CB_BOND_LENGTH = 1.53  # Å
_CB_BOND_ANGLE = np.radians(110.5)  # both N-CA-CB and C-CA-CB


def find_pairs_within(points: Points, distance: float) -> NDArray[np.intp]:
    """Return the index pairs i < j of the `points` within `distance`, in arbitrary order."""
    return KDTree(points, balanced_tree=False).query_pairs(distance, output_type="ndarray")


def select_segment_pairs(pairs: Pairs, span: slice) -> Pairs:
    """Return the `pairs` i < j that lie inside `span`, with indices relative to its start."""
    is_inside = (pairs[:, 0] >= span.start) & (pairs[:, 1] < span.stop)
    return np.asarray(pairs.compress(is_inside, axis=0) - span.start)


@functools.lru_cache(maxsize=1)  # contacts, burial and frames all use it, in succession
def build_CB_coordinates(protein: Protein) -> Points:
    """Return the ideal L-amino acid CB of each residue, including glycine, from N, CA and C.

    A residue that is missing N or C gets the coordinates of its CA. Callers must not modify the
    result, which is cached.
    """
    protein.validate_backbone("CB positions")
    CA = protein.get_coordinates("CA")
    to_N, to_C = (normalize_vectors(protein.get_coordinates(atom) - CA) for atom in "NC")
    bisector = normalize_vectors(to_N + to_C)
    cos_half_angle = (bisector * to_N).sum(axis=1, keepdims=True)
    bisector_component = (np.cos(_CB_BOND_ANGLE) / cos_half_angle).clip(-1, 1)
    CB = CA + _CA_CB_BOND_LENGTH * (
        bisector_component * bisector
        + np.sqrt(1 - bisector_component**2) * normalize_vectors(compute_cross_products(to_N, to_C))
    )
    return np.where(np.isnan(CB), CA, CB)


def normalize_vectors(vectors: Points) -> Points:
    """Scale `vectors` to unit length along the last axis. A zero vector becomes NaN."""
    lengths = np.sqrt((vectors * vectors).sum(axis=-1, keepdims=True))
    return np.asarray(vectors / np.where(lengths > 0, lengths, np.nan))


def compute_cross_products(a: Points, b: Points) -> Points:
    """Return `np.cross(a, b)` for two arrays (..., xyz) of equal shape, in half its time."""
    products = np.empty(a.shape)
    for i, j, k in (0, 1, 2), (1, 2, 0), (2, 0, 1):
        products[..., i] = a[..., j] * b[..., k] - a[..., k] * b[..., j]
    return products


def _get_CB_sites(protein: Protein) -> ContactSites:
    """Return each residue's CB: the CA for glycine, and a built CB where the atom is missing."""
    is_glycine = protein.letters == RESIDUE_SYMBOLS.index("G")
    points = np.where(
        is_glycine[:, None], protein.get_coordinates("CA"), protein.get_coordinates("CB")
    )
    if np.isnan(points).any():
        points = np.where(np.isnan(points), build_CB_coordinates(protein), points)
    return points, None


def _get_heavy_atom_sites(protein: Protein) -> ContactSites:
    """Return the coordinates (atom, xyz) and the residue index of each heavy atom."""
    protein.validate_side_chains("contacts by heavy atoms")
    return protein.atom_xyz.astype(np.float64), protein.atom_residue


class AtomSelection(NamedTuple):
    """One value of `ContactRule.atoms`: how to get its points, and its defaults and limits."""

    get_sites: Callable[[Protein], ContactSites]
    default_cutoff: float  # Å
    default_separation: int = 2
    max_cutoff: float = 20  # Å
    depends_on_side_chains: bool = False  # whether the contacts reveal the native sequence


# "CA" and "heavy" are the two rules of Jha, Vishveshwara and Banavar (2010).
ATOM_SELECTIONS = {
    "CA": AtomSelection(lambda protein: (protein.get_coordinates("CA"), None), 6.5),
    "CB": AtomSelection(_get_CB_sites, 8.0, depends_on_side_chains=True),
    "built-CB": AtomSelection(lambda protein: (build_CB_coordinates(protein), None), 8.0),
    "heavy": AtomSelection(
        _get_heavy_atom_sites, 4.5, default_separation=3, max_cutoff=10, depends_on_side_chains=True
    ),
}


@dataclass(frozen=True)
class ContactRule:
    """The criterion by which two residues of a real protein are in contact.

    A `ContactPotential` stores its rule as `rule`. Functions take a rule as the three keywords
    `atoms`, `cutoff` and `separation`, and `ContactRule.of` fills in their defaults.

    Attributes
    ----------
    atoms
        The atoms whose distance is measured:

        - "CA": the alpha carbons, by default within 6.5 Å.
        - "CB": the beta carbons, or CA for glycine, by default within 8 Å.
        - "built-CB": a beta carbon built from the backbone alone, for glycine too, so that it is
          independent of the sequence; by default within 8 Å.
        - "heavy": any two heavy atoms, by default within 4.5 Å.
    cutoff
        The maximum distance between those atoms, in Å.
    separation
        The minimum separation of the two residues along the chain. The default is 2, or 3 for
        heavy atoms. Residues of different chains always satisfy it.

    Notes
    -----
    "CA" and "heavy", with their defaults, are the two rules of Jha, Vishveshwara and Banavar,
    *Protein Science* 19, 603 (2010).

    Examples
    --------
    >>> tevol.load_potential("CA20").rule
    ContactRule(atoms='CA', cutoff=6.5, separation=2)
    """

    atoms: str = "CA"
    cutoff: float = ATOM_SELECTIONS["CA"].default_cutoff
    separation: int = ATOM_SELECTIONS["CA"].default_separation

    @classmethod
    def of(
        cls, atoms: str | None = None, cutoff: float | None = None, separation: int | None = None
    ) -> Self:
        """Validate a rule, and fill in the defaults for its `atoms`.

        Parameters
        ----------
        atoms
            "CA" (the default), "CB", "built-CB" or "heavy".
        cutoff
            The maximum distance in Å, from 2 to 20, or to 10 for heavy atoms.
        separation
            The minimum separation along the chain, from 1 to 1,000 residues.

        Returns
        -------
        ContactRule
            The complete rule.

        Examples
        --------
        >>> print(tevol.ContactRule.of("heavy"))
        heavy atoms within 4.5 Å, 3 or more apart
        """
        requested_name = "CA" if atoms is None else str(atoms)
        canonical_name = next(
            (
                selection_name
                for selection_name in ATOM_SELECTIONS
                if selection_name.casefold() == requested_name.casefold()
            ),
            None,
        )
        if canonical_name is None:
            raise InputError(
                f"atoms must be one of {', '.join(ATOM_SELECTIONS)}, got {requested_name!r}."
                + format_suggestion(requested_name, ATOM_SELECTIONS)
            )
        selection = ATOM_SELECTIONS[canonical_name]
        cutoff = selection.default_cutoff if cutoff is None else cutoff
        separation = selection.default_separation if separation is None else separation
        if not (isinstance(cutoff, numbers.Real) and MIN_CUTOFF <= cutoff <= selection.max_cutoff):
            raise InputError(
                f"cutoff must be from {MIN_CUTOFF} to {selection.max_cutoff} Å for "
                f"{canonical_name} atoms, got {cutoff}."
            )
        if separation not in range(1, MAX_SEPARATION + 1):
            raise InputError(
                f"separation must be an integer from 1 to {MAX_SEPARATION:,}, got {separation}."
            )
        return cls(canonical_name, float(cutoff), int(separation))

    @classmethod
    def from_options(
        cls, atoms: str | None, cutoff: float | None, separation: int | None
    ) -> Self | None:
        """Create a rule as `of` does, or return None if all three arguments are None."""
        is_specified = (atoms, cutoff, separation) != (None, None, None)
        return cls.of(atoms, cutoff, separation) if is_specified else None

    @classmethod
    def from_description(cls, text: str) -> Self | None:
        """Parse a rule in the format of `str(rule)` from `text`, or return None if it has none."""
        match = re.search(r"([\w-]+) atoms within (\d+\.?\d*) \S+ (\d+) or more apart", text[:1000])
        if match is None:
            return None
        return cls.of(match[1], float(match[2]), int(match[3]))

    def __str__(self) -> str:
        return f"{self.atoms} atoms within {self.cutoff:g} Å, {self.separation} or more apart"


def find_contacts(protein: Protein, rule: ContactRule) -> Pairs:
    """Return the sorted residue pairs i < j of `protein` that are in contact under `rule`."""
    points, residue_indices = ATOM_SELECTIONS[rule.atoms].get_sites(protein)
    point_pairs = find_pairs_within(points, rule.cutoff)
    residue_pairs = point_pairs if residue_indices is None else residue_indices[point_pairs]
    i, j = residue_pairs.T.astype(np.int64)
    is_separated = (
        np.abs(compute_separations(protein.position, protein.rings, i, j)) >= rule.separation
    )
    pair_keys = np.sort((i * len(protein) + j)[is_separated])
    unique_keys = pair_keys[np.diff(pair_keys, prepend=-1) > 0]
    # The dtype is small because a sweep over potentials holds millions of pairs in memory.
    dtype = np.int16 if len(protein) < 2**15 else np.int32
    return np.column_stack(np.divmod(unique_keys, len(protein))).astype(dtype)
