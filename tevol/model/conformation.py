"""Define a chain's conformation, and operations on self-avoiding walks of the cubic lattice."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tevol.errors import InputError

MIN_COMPACT_LENGTH = 8
MAX_LENGTH = 1000
MOVE_VECTORS = {
    **{"R": (1, 0, 0), "U": (0, 1, 0), "F": (0, 0, 1)},
    **{"L": (-1, 0, 0), "D": (0, -1, 0), "B": (0, 0, -1)},
}
_SITE_KEY_STRIDES = np.array([2**22, 2**11, 1])  # a walk spans less than 2^11 along each axis


@dataclass(frozen=True, eq=False)
class Conformation:
    """The coordinates and contacts of a chain, which has at least one contact."""

    name: str
    coordinates: NDArray[Any]  # (site, xyz)
    contacts: NDArray[np.uint32]  # (contact, end): sorted pairs i < j

    def __post_init__(self) -> None:
        _validate_chain_length(self.name, self.length)
        if not len(self.contacts):
            raise InputError(
                f"{self.name}: the conformation has no contacts among its {self.length:,} "
                "residues, so every sequence has the same energy; expected at least one contact."
            )

    @property
    def length(self) -> int:
        return len(self.coordinates)

    @property
    def gamma(self) -> float:
        """The coordination number Γ; see `compute_coordination_number`."""
        return compute_coordination_number(np.bincount(self.contacts.ravel()))


def compute_coordination_number(degree: NDArray[np.integer]) -> float:
    """Compute Γ = Σd²/Σd of Eq. 4, where d is each residue's `degree`, or number of contacts.

    Γ is the mean degree of the residue at one end of a contact.
    """
    return float(np.square(degree, dtype=float).sum() / degree.sum())


def create_lattice_conformation(
    conformation_name: str, coordinates: NDArray[np.int64]
) -> Conformation:
    """Create a conformation from `coordinates` (site, xyz), which must be a self-avoiding walk.

    Two residues are in contact if they are adjacent on the lattice but not along the chain.
    """
    _validate_chain_length(conformation_name, len(coordinates))
    # Error messages number residues from 1, like the rows of a file.
    points = [tuple(point) for point in coordinates.tolist()]
    bond_lengths = np.abs(np.diff(coordinates, axis=0)).sum(axis=1)
    if (bond_lengths > 1).any():
        site = np.argmax(bond_lengths > 1)
        raise InputError(
            f"{conformation_name}: the walk breaks between residue {site + 1} at {points[site]} "
            f"and residue {site + 2} at {points[site + 1]}; each step must be one lattice unit."
        )
    residue_number_by_point: dict[tuple[int, ...], int] = {}
    for residue_number, point in enumerate(points, start=1):
        if residue_number_by_point.setdefault(point, residue_number) != residue_number:
            raise InputError(
                f"{conformation_name}: the walk crosses itself: residues "
                f"{residue_number_by_point[point]} and {residue_number} are both at {point}."
            )
    neighbors = find_lattice_neighbors(coordinates)
    site_indices, directions = np.nonzero(neighbors > np.arange(len(points))[:, None] + 1)
    contacts = sorted(zip(site_indices, neighbors[site_indices, directions], strict=True))
    return Conformation(
        conformation_name, coordinates, np.array(contacts, dtype=np.uint32).reshape(-1, 2)
    )


def _validate_chain_length(conformation_name: str, length: int) -> None:
    if length > MAX_LENGTH:
        raise InputError(
            f"{conformation_name}: the chain has {length:,} residues; the limit is {MAX_LENGTH:,}."
        )


def find_lattice_neighbors(points: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the indices (point, direction) of the adjacent `points`, or -1 where there is none.

    The six directions are in the order of `MOVE_VECTORS`.
    """
    index_by_point = {tuple(point): i for i, point in enumerate(points.tolist())}
    adjacent_points = points[:, None] + np.array(list(MOVE_VECTORS.values()))
    return np.array(
        [
            [index_by_point.get(tuple(point), -1) for point in row]
            for row in adjacent_points.tolist()
        ]
    )


def strip_coordinate_padding(xyz: NDArray[np.float64]) -> NDArray[np.float64]:
    """Remove from `xyz` (site, xyz) the rows of NaN with which a dataset pads a short chain."""
    return np.asarray(xyz[~np.isnan(xyz[:, 0])])


def format_moves(walks: NDArray[Any]) -> NDArray[np.str_]:
    """Format each of `walks` (walk, site, xyz) as a string of the keys of `MOVE_VECTORS`."""
    symbol_by_vector = np.zeros((3, 3, 3), "S1")  # indexed by (dx, dy, dz), each -1, 0 or 1
    symbol_by_vector[*np.transpose(list(MOVE_VECTORS.values()))] = list(MOVE_VECTORS)
    symbols = symbol_by_vector[*np.moveaxis(np.diff(walks, axis=1), -1, 0)]
    return np.ascontiguousarray(symbols).view(f"S{symbols.shape[1]}")[:, 0].astype(str)


def parse_moves(move_strings: Sequence[str]) -> NDArray[np.int16]:
    """Convert `move_strings` of equal length to coordinates (walk, site, xyz) from the origin."""
    vector_by_symbol = np.zeros((128, 3), np.int16)  # (ASCII code, xyz)
    vector_by_symbol[list(map(ord, MOVE_VECTORS))] = list(MOVE_VECTORS.values())
    # The space before each string is a zero vector, which gives the first site.
    symbols = np.frombuffer(f" {' '.join(move_strings)}".encode(), np.uint8)
    return vector_by_symbol[symbols.reshape(len(move_strings), -1)].cumsum(axis=1, dtype=np.int16)


def compute_site_keys(walks: NDArray[Any]) -> NDArray[np.int64]:
    """Compute an integer key (walk, site) for each point of `walks` (walk, site, xyz).

    Keys are equal only for the same point of the same walk. The low 33 bits hold the three
    coordinates, and the higher bits hold the walk index.
    """
    points = (walks - walks[:, :1]).astype(np.int64) + MAX_LENGTH
    return np.asarray(points @ _SITE_KEY_STRIDES + np.arange(len(walks))[:, None] * 2**33)


def compute_contact_codes(walks: NDArray[Any]) -> NDArray[np.int32]:
    """Compute the contact codes (walk, contact) of `walks` (walk, site, xyz).

    The code of residues i < j in contact is j * length + i. Rows are sorted and left-padded with 0.
    """
    keys = compute_site_keys(walks)
    length = walks.shape[1]
    key_order = keys.argsort(axis=None)
    sorted_keys = keys.ravel()[key_order]
    i = np.arange(length)
    codes = np.zeros((3, *keys.shape), np.int32)  # (axis, walk, site)
    for axis_codes, stride in zip(codes, _SITE_KEY_STRIDES, strict=True):
        flat_indices = key_order[sorted_keys.searchsorted(keys + stride).clip(max=keys.size - 1)]
        j = flat_indices % length
        is_contact = (keys.ravel()[flat_indices] == keys + stride) & (abs(j - i) > 1)
        axis_codes[:] = is_contact * (np.maximum(i, j) * length + np.minimum(i, j))
    padded_codes = np.sort(np.hstack(list(codes)), axis=1)
    return padded_codes[:, padded_codes.any(axis=0)]


def is_planar(coordinates: NDArray[Any]) -> bool:
    """Return whether lattice sites all lie in one plane, and therefore on the square lattice.

    Parameters
    ----------
    coordinates
        An array (site, xyz) with at least one site.

    Returns
    -------
    bool
        True if x, y or z is the same for all sites.
    """
    return bool((np.ptp(coordinates, axis=0) == 0).any())


def is_lattice_walk(coordinates: NDArray[Any]) -> bool:
    """Return whether every step is one lattice unit. The steps of a real chain are 3.8 Å."""
    return bool((np.abs(np.diff(coordinates, axis=0)).sum(axis=1) == 1).all())
