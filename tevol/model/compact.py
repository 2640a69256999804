"""Build compact lattice shapes, and enumerate or sample the walks that fill a shape.

A shape is a set of lattice sites. A walk fills it if it visits every site exactly once.
"""

import itertools
import math
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from tevol.cancellation import raise_if_cancelled
from tevol.errors import InputError
from tevol.kernels.walks import LatticeSites, apply_backbite_moves, enumerate_hamiltonian_walks
from tevol.model.conformation import (
    Conformation,
    create_lattice_conformation,
    find_lattice_neighbors,
    is_planar,
)

Walks = NDArray[np.int16]  # (walk, residue): the index of the site that the residue occupies

MAX_ENUMERATED_SITES = 27  # the next box, 3x3x4, has about 10^8 walks
MAX_ENUMERATED_PLANAR_SITES = 36  # the next square, 7x7, has 3 million walks
MAX_SAMPLED_RESIDUES = 2 * 10**7  # summed over the walks of a sample
MOVES_PER_RESIDUE = 500  # backbite moves of burn-in
MOVES_BETWEEN_SAMPLES = 10  # backbite moves per residue
REARRANGED_SEGMENT_LENGTH = 16  # the residues that may move in a near-native walk
# An excursion from a dead end is complete when this many moves have found a chain end at its exit.
_DEAD_END_VISIT_COUNT = 100
_MAX_EXCURSION_MOVES_PER_RESIDUE = 50
_INITIAL_WALK_CAPACITY = 2**17  # for one start site; with more walks, the search is repeated
_RESIDUE_BATCH_SIZE = 2**16  # small enough for the CPU cache
_CUBIC_SYMMETRY_MATRICES = [
    np.eye(3, dtype=np.int64)[list(axes)] * signs
    for axes in itertools.permutations(range(3))
    for signs in itertools.product((1, -1), repeat=3)
]


@dataclass(frozen=True)
class LatticeShape:
    """A set of lattice sites. Shapes are equal up to translation, rotation and reflection."""

    sites: NDArray[np.int64] = field(compare=False)  # (site, xyz), in the order of one walk
    _canonical_key: bytes = field(init=False)

    def __post_init__(self) -> None:
        canonical_key = min(
            image[np.lexsort(image.T)].tobytes() for image in self._compute_symmetry_images()
        )
        object.__setattr__(self, "_canonical_key", canonical_key)

    def __len__(self) -> int:
        return len(self.sites)

    def _compute_symmetry_images(self) -> list[NDArray[np.int64]]:
        """Transform `sites` by each of the 48 cubic symmetries, and translate it to the origin."""
        return [image - image.min(axis=0) for image in self.sites @ _CUBIC_SYMMETRY_MATRICES]

    @cached_property
    def symmetries(self) -> NDArray[np.int64]:
        """The permutations (symmetry, site) of the site indices that map the shape onto itself."""
        images = [list(map(tuple, image.tolist())) for image in self._compute_symmetry_images()]
        site_by_point = {point: site for site, point in enumerate(images[0])}
        invariant_images = (image for image in images if set(image) == site_by_point.keys())
        return np.unique(
            [[site_by_point[point] for point in image] for image in invariant_images], axis=0
        )

    @cached_property
    def _neighbors(self) -> NDArray[np.int64]:
        """The indices (site, direction) of the adjacent sites, or -1 outside the shape."""
        return find_lattice_neighbors(self.sites)

    @cached_property
    def edges(self) -> NDArray[np.int64]:
        """The index pairs (edge, end) of adjacent sites, with the lower index first."""
        site_indices, directions = np.nonzero(self._neighbors > np.arange(len(self))[:, None])
        return np.column_stack([site_indices, self._neighbors[site_indices, directions]])

    def enumerate_walks(self) -> Walks:
        """Enumerate the walks that fill the shape, up to symmetry.

        A walk and its reverse are distinct, because a chain has a direction.
        """
        validate_enumerable(len(self), is_planar(self.sites), f"A chain of {len(self)}")
        symmetry_bits = 1 << np.arange(len(self.symmetries))
        site_indices = np.arange(len(self))
        is_adjacent = (self._neighbors[:, :, None] == site_indices).any(axis=1)
        # Bit masks by site: its neighbors, the symmetries that map it to itself, and the symmetries
        # that map it to a lower index.
        neighbor_masks = is_adjacent @ (1 << site_indices)
        stabilizer_masks = symmetry_bits @ (self.symmetries == site_indices)
        lowering_masks = symmetry_bits @ (self.symmetries < site_indices)
        lattice = LatticeSites(self._neighbors, neighbor_masks, stabilizer_masks, lowering_masks)
        walk_batches = []
        for start_site in np.flatnonzero(lattice.lowering_masks == 0):
            raise_if_cancelled()
            search_state = (
                lattice,
                np.full(len(self), start_site),
                np.full(len(self), lattice.stabilizer_masks[start_site]),
            )
            walks = np.empty((_INITIAL_WALK_CAPACITY, len(self)), np.int16)
            walk_count = enumerate_hamiltonian_walks(*search_state, walks)
            if walk_count > len(walks):
                walks = np.empty((walk_count, len(self)), np.int16)
                enumerate_hamiltonian_walks(*search_state, walks)
            walk_batches.append(walks[:walk_count])
        return np.concatenate(walk_batches)

    def sample_walks(self, walk_count: int) -> Walks:
        """Sample `walk_count` walks by backbite moves, as site indices (walk, residue).

        A backbite move bonds one chain end to an adjacent site, and removes the bond that opens the
        resulting loop. The first n walks do not depend on `walk_count`.
        """
        length = len(self)
        max_walk_count = MAX_SAMPLED_RESIDUES // length
        if walk_count not in range(1, max_walk_count + 1):
            raise InputError(
                f"sample must be an integer from 1 to {max_walk_count:,} at a length of {length}, "
                f"got {walk_count}."
            )
        # Reverse the site order if necessary, so that the longer dead end starts at site 0.
        if self._count_dead_end_sites(-1) > self._count_dead_end_sites(1):
            return length - 1 - LatticeShape(self.sites[::-1]).sample_walks(walk_count)
        site_indices = np.arange(length, dtype=np.int16)
        dead_end_length = self._count_dead_end_sites(1)
        bit_generator = np.random.PCG64(length)
        walks = np.empty((int(walk_count), length), np.int16)
        residue_by_site = site_indices.copy()
        # The core is the shape without its dead end.
        core_neighbors = self._neighbors[dead_end_length:] - dead_end_length
        apply_backbite_moves(
            residue_by_site,
            self._neighbors,
            bit_generator.random_raw(MOVES_PER_RESIDUE * length),
            0,  # no early stop
        )
        for walk in walks:
            raise_if_cancelled()
            apply_backbite_moves(
                residue_by_site,
                self._neighbors,
                bit_generator.random_raw(MOVES_BETWEEN_SAMPLES * length),
                0,  # no early stop
            )
            # A dead end fixes one chain end, and moves of the other alone may reach few walks. So
            # both ends move within the core until one returns to the dead end. The reverse
            # excursion has the same probability and length, so rejecting those that exceed the move
            # limit introduces no bias.
            if dead_end_length:
                core_residues = (
                    residue_by_site[dead_end_length:] - residue_by_site[dead_end_length:].min()
                )
                has_returned = apply_backbite_moves(
                    core_residues,
                    core_neighbors,
                    bit_generator.random_raw(_MAX_EXCURSION_MOVES_PER_RESIDUE * length),
                    _DEAD_END_VISIT_COUNT,
                )
                if has_returned:
                    residue_by_site[:dead_end_length] = site_indices[:dead_end_length]
                    residue_by_site[dead_end_length:] = dead_end_length + abs(
                        core_residues - core_residues[0]
                    )
            is_reversed = bit_generator.random_raw() % 2
            walk[length - 1 - residue_by_site if is_reversed else residue_by_site] = site_indices
        return walks

    def _count_dead_end_sites(self, direction: int) -> int:
        """Count the sites of a dead end: an unbranched path, which can trap one end of a walk.

        `direction` is 1 to count from the first site, or -1 to count from the last.
        """
        neighbor_counts = (self._neighbors >= 0).sum(axis=1)[::direction]
        # A single protruding site on a large near-cube traps no walk, and E_c depends on the
        # samples of those shapes.
        if neighbor_counts[0] > 1 or (
            len(self) > MAX_ENUMERATED_SITES and self == LatticeShape(build_compact_walk(len(self)))
        ):
            return 0
        return int((neighbor_counts > 2).argmax())

    def enumerate_near_native_walks(self) -> Walks:
        """Enumerate the walks that differ from `sites` only in one segment, or only at the ends."""
        length = len(self)
        adjacency = np.zeros((length, length), bool)
        adjacency[*self.edges.T] = adjacency[*self.edges.T[::-1]] = True
        segment_length = min(REARRANGED_SEGMENT_LENGTH, length // 2)
        distinct_walks: set[tuple[int, ...]] = set()
        for segment_start in range(length):
            segment = [(segment_start + k) % length for k in range(segment_length)]
            # A bonded residue must be assigned first, so the chain's start is in reverse order.
            chain_start = segment[segment.index(0) :] if 0 in segment else []
            placement_order = segment[: segment_length - len(chain_start)] + chain_start[::-1]
            placements = _enumerate_segment_placements(placement_order, adjacency)
            walks = np.tile(np.arange(length), (len(placements), 1))
            walks[:, placement_order] = placements
            distinct_walks.update(map(tuple, walks.tolist()))
        return np.array(sorted(distinct_walks), np.int16)

    def compute_contact_codes(self, walks: Walks) -> NDArray[np.int32]:
        """Compute the sorted contact codes (walk, contact) of `walks`.

        `walks` (walk, residue) holds site indices. The code of residues i < j in contact is
        j * length + i.
        """
        length = len(self)
        batch_size = _RESIDUE_BATCH_SIZE // len(self)
        contact_codes = np.empty((len(walks), len(self.edges) - (length - 1)), np.int32)
        for start in range(0, len(walks), batch_size):
            batch = slice(start, start + batch_size)
            residue_by_site = np.argsort(walks[batch], axis=1, kind="stable").astype(np.int32)
            i, j = (residue_by_site.take(end_sites, axis=1) for end_sites in self.edges.T)
            edge_codes = np.maximum(i, j) * length + np.minimum(i, j)
            contact_codes[batch] = np.sort(
                edge_codes[np.abs(i - j) > 1].reshape(contact_codes[batch].shape)
            )
        return contact_codes

    def collect_contact_codes(self, sample_size: int | None) -> NDArray[np.int32]:
        """Compute the contact codes of `sample_size` sampled walks, or of all walks if None."""
        return self.compute_contact_codes(
            self.enumerate_walks() if sample_size is None else self.sample_walks(sample_size)
        )

    def estimate_log_walk_count(self) -> float:
        """Estimate ln(walk count up to symmetry): Flory's (z/e)^L, times L^1.5 for the ends.

        L is the number of sites, and z is the mean number of neighbors per site.
        """
        length = len(self)
        z = 2 * len(self.edges) / length
        return length * (math.log(z) - 1) + math.log(length**1.5 / len(self.symmetries))


def _enumerate_segment_placements(
    placement_order: list[int], adjacency: NDArray[np.bool_]
) -> NDArray[np.int64]:
    """Enumerate the permutations of a segment's sites that keep the chain connected.

    `placement_order` lists the segment's residues; residue k starts on site k. `adjacency` is a
    mask (site, site). The result (placement, residue) has the site of each of those residues.
    """
    segment_sites = np.array(placement_order)
    placements = np.empty((1, 0), np.int64)
    segment_adjacency = adjacency[:, segment_sites]
    for k, residue in enumerate(placement_order):
        is_allowed = (placements[:, :, None] != segment_sites).all(axis=1)
        for bonded_residue in (residue - 1, residue + 1):
            if bonded_residue in placement_order[:k]:
                is_allowed &= segment_adjacency[
                    placements[:, placement_order.index(bonded_residue)]
                ]
            elif bonded_residue not in placement_order and 0 <= bonded_residue < len(adjacency):
                is_allowed &= segment_adjacency[bonded_residue]
        placement_indices, site_indices = np.nonzero(is_allowed)
        placements = np.column_stack([placements[placement_indices], segment_sites[site_indices]])
    return placements


def is_enumerable(site_count: int, planar: bool) -> bool:
    """Return whether a shape is small enough to enumerate its walks, instead of sampling them.

    Parameters
    ----------
    site_count
        The number of sites in the shape.
    planar
        Whether the sites lie in one plane.

    Returns
    -------
    bool
    """
    return site_count <= (MAX_ENUMERATED_PLANAR_SITES if planar else MAX_ENUMERATED_SITES)


def validate_enumerable(site_count: int, planar: bool, shape_description: str) -> None:
    """Raise `InputError`, starting with `shape_description`, unless the shape `is_enumerable`."""
    if not is_enumerable(site_count, planar):
        raise InputError(
            f"{shape_description} has too many folds to enumerate: the limit is "
            f"{MAX_ENUMERATED_SITES} sites, as in 3x3x3, or {MAX_ENUMERATED_PLANAR_SITES} in a "
            f"plane, as in 6x6; got {site_count:,} sites. Sample the folds instead, with --sample "
            "N (in Python, sample=N)."
        )


@lru_cache(maxsize=4)
def compute_compact_contact_codes(
    length: int, planar: bool, sample_size: int | None
) -> NDArray[np.int32]:
    """Compute the contact codes (walk, contact) of walks on the most compact set of `length` sites.

    All walks are enumerated if `sample_size` is None. The result is cached and read-only.
    """
    codes = LatticeShape(build_compact_walk(length, planar)).collect_contact_codes(sample_size)
    codes.flags.writeable = False
    return codes


def create_compact_conformation(length: int, seed: int) -> Conformation:
    """Create a random conformation that fills the most compact shape of `length` sites.

    The result is determined by `length` and the random `seed`.
    """
    sites = build_compact_walk(length)
    residue_by_site = np.arange(length, dtype=np.int16)
    # NumPy guarantees the raw stream of a bit generator, but not that of `Generator`'s methods.
    bit_generator = np.random.PCG64([length, seed])
    apply_backbite_moves(
        residue_by_site,
        find_lattice_neighbors(sites),
        bit_generator.random_raw(MOVES_PER_RESIDUE * length),
        0,  # no early stop
    )
    # Backbite keeps each end on its sublattice, so it cannot reverse a walk of even length.
    direction = -1 if bit_generator.random_raw() % 2 else 1
    return create_lattice_conformation(
        f"compact:{length}:{seed}", sites[residue_by_site.argsort()[::direction]]
    )


def build_compact_walk(length: int, planar: bool = False) -> NDArray[np.int64]:
    """Build a serpentine walk through the most compact shape of `length` sites.

    The shape is the largest complete near-cube, plus a near-square on its largest face. No shape
    with the same number of sites has more contacts (Alonso and Cerf, 1996).

    Parameters
    ----------
    length
        The number of sites.
    planar
        Whether to restrict the walk to the plane z = 0, where the most compact shape is a
        near-square.

    Returns
    -------
    numpy.ndarray
        The coordinates (site, xyz), in the order of the walk.
    """
    if planar:
        width = _compute_square_side(length)
        # A single site in the last row would fix one end of every walk, and backbite would then
        # reach few walks. Moving the first corner next to that site preserves the contact count.
        moved_count = 1 if length % width == 1 else 0
        points = _build_serpentine_plane(length + moved_count, width)[moved_count:]
        return np.array([(x, y, 0) for x, y in points])
    box_sides = [1, 1, 1]  # the side lengths, in ascending order
    while math.prod(larger_sides := sorted([box_sides[0] + 1, *box_sides[1:]])) <= length:
        box_sides = larger_sides
    layer_count, row_count, column_count = box_sides
    sites = build_serpentine_box(column_count, row_count, layer_count)

    remaining_count = length - len(sites)
    if remaining_count:
        corner_x, corner_y, _ = sites[-1]
        top_layer = _build_serpentine_plane(remaining_count, _compute_square_side(remaining_count))
        sites += [(abs(corner_x - x), abs(corner_y - y), layer_count) for x, y in top_layer]
    return np.array(sites)


def build_serpentine_box(
    column_count: int, row_count: int, layer_count: int
) -> list[tuple[int, int, int]]:
    """Build the points (x, y, z) of a serpentine walk that fills a box, layer by layer."""
    layer = _build_serpentine_plane(row_count * column_count, column_count)
    return [(x, y, z) for z in range(layer_count) for x, y in (layer[::-1] if z % 2 else layer)]


def _compute_square_side(site_count: int) -> int:
    """Compute the side of the smallest square that has at least `site_count` sites."""
    return math.isqrt(site_count - 1) + 1


def _build_serpentine_plane(site_count: int, width: int) -> list[tuple[int, int]]:
    """Build `site_count` points (x, y), in rows of `width` that alternate in direction."""
    positions = (divmod(index, width) for index in range(site_count))
    return [(width - 1 - x if y % 2 else x, y) for y, x in positions]
