"""Represent a conformation's contacts as a graph, in the layouts that the samplers need."""

from collections.abc import Sequence, Sized
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tevol.errors import InputError
from tevol.kernels.gibbs import NeighborList
from tevol.model.conformation import compute_coordination_number

MAX_DEGREE = 48  # keeps a product of mantissas, each at most 2, well within the range of float32


@dataclass(frozen=True, eq=False)
class ContactGraph:
    """An undirected graph with one node per site and one edge per contact."""

    length: int
    contacts: NDArray[np.uint32]  # (contact, end)

    def __post_init__(self) -> None:
        max_degree = self.degree.max()
        if max_degree > MAX_DEGREE:
            raise InputError(
                f"Residue {self.degree.argmax() + 1} of the conformation has {max_degree} "
                f"contacts; the limit is {MAX_DEGREE} per residue."
            )

    def __hash__(self) -> int:
        return hash((self.length, self.contacts.tobytes()))

    def __eq__(self, other: object) -> bool:
        """Compare by value, so that all cells of a conformation share its cached results."""
        if not isinstance(other, ContactGraph):
            return NotImplemented
        return self.length == other.length and np.array_equal(self.contacts, other.contacts)

    @classmethod
    def from_padded(cls, length: int, contacts: NDArray[np.int32]) -> Self:
        """Create a graph from a dataset's `contacts` (contact, end), which are padded with -1."""
        return cls(length, contacts[contacts[:, 0] >= 0].astype(np.uint32))

    @cached_property
    def degree(self) -> NDArray[np.uint32]:
        """The number of contacts of each site."""
        return np.bincount(self.contacts.ravel(), minlength=self.length).astype(np.uint32)

    @property
    def gamma(self) -> float:
        """The coordination number Γ; see `compute_coordination_number`."""
        return compute_coordination_number(self.degree)

    @cached_property
    def neighbors(self) -> list[list[int]]:
        """The adjacency list of each site."""
        adjacency_lists: list[list[int]] = [[] for _ in range(self.length)]
        for i, j in self.contacts.tolist():
            adjacency_lists[i].append(j)
            adjacency_lists[j].append(i)
        return adjacency_lists

    @cached_property
    def components(self) -> list[dict[int, int]]:
        """The connected components that have a contact, each as {site: depth}, breadth first."""
        components: list[dict[int, int]] = []
        for root in np.argsort(-self.degree.astype(int), kind="stable").tolist():
            if self.degree[root] and not any(root in component for component in components):
                depth_by_site = {root: 0}
                queue = [root]
                for site in queue:
                    unvisited = [j for j in self.neighbors[site] if j not in depth_by_site]
                    depth_by_site |= dict.fromkeys(unvisited, depth_by_site[site] + 1)
                    queue += unvisited
                components.append(depth_by_site)
        return components

    @cached_property
    def sublattice(self) -> NDArray[np.uint32]:
        """The parity of each site's depth. On the cubic lattice, every contact joins a 0 to a 1."""
        depth_by_site = {
            site: depth for component in self.components for site, depth in component.items()
        }
        return np.array([depth_by_site.get(site, 0) % 2 for site in range(self.length)], np.uint32)

    @cached_property
    def sweep_order(self) -> NeighborList:
        """The sites and their neighbors, sorted by degree to help the CPU's branch predictor."""
        sites = np.lexsort((self.sublattice, self.degree)).tolist()
        return _build_neighbor_list(sites, [self.neighbors[site] for site in sites])

    @cached_property
    def directed_edges(self) -> NDArray[np.uint32]:
        """The array (end, edge) of every contact in both directions, in `sweep_order`."""
        sites, offsets, neighbors = self.sweep_order
        return np.array([sites.repeat(np.diff(offsets)), neighbors])

    @cached_property
    def growth_order(self) -> NeighborList:
        """The sites in the order of `components`, each with only the neighbors that precede it."""
        ordered_sites = [site for component in self.components for site in component]
        position_by_site = {site: position for position, site in enumerate(ordered_sites)}
        preceding_neighbors = [
            [j for j in self.neighbors[i] if position_by_site[j] < position_by_site[i]]
            for i in ordered_sites
        ]
        return _build_neighbor_list(ordered_sites, preceding_neighbors)


def compute_csr_offsets(groups: Sequence[Sized]) -> NDArray[np.uint32]:
    """Compute each group's start offset in the concatenated `groups`, then the total length."""
    return np.cumsum([0, *map(len, groups)]).astype(np.uint32)


def to_csr_arrays(groups: Sequence[Sequence[int]]) -> tuple[NDArray[np.uint32], NDArray[np.uint32]]:
    """Convert `groups` to compressed sparse row form: offsets, and the concatenated members."""
    members = np.array([member for group in groups for member in group], np.uint32)
    return compute_csr_offsets(groups), members


def _build_neighbor_list(sites: list[int], neighbors: list[list[int]]) -> NeighborList:
    """Pack `sites`, and the list of `neighbors` of each, into compressed sparse row arrays."""
    return NeighborList(np.array(sites, np.uint32), *to_csr_arrays(neighbors))
