"""These kernels enumerate or sample the Hamiltonian walks on a set of cubic lattice sites.

A shape is such a set of sites, and a Hamiltonian walk visits each site of the shape exactly once.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tevol.kernels.jit import kernel


class LatticeSites(NamedTuple):
    """Each array has one entry per lattice site. A mask has one bit per site or per symmetry."""

    neighbors: NDArray[np.int64]  # (site, direction); -1 outside the shape
    neighbor_masks: NDArray[np.int64]  # the adjacent sites
    stabilizer_masks: NDArray[np.int64]  # the symmetries that map the site to itself
    lowering_masks: NDArray[np.int64]  # the symmetries that map the site to a lower index


@kernel
def _has_multiple_dead_ends(
    neighbor_masks: NDArray[np.int64], visited_mask: int, head_site: int
) -> bool:
    """Return whether several unvisited sites have at most one neighbor that is still available.

    Each such site would have to be the last of the walk, so the walk cannot be completed.

    `neighbor_masks[site]` and `visited_mask` have one bit per site. A site is available if it is
    unvisited or is `head_site`, the current end of the walk.
    """
    dead_end_count = 0
    available_mask = ~visited_mask | 1 << head_site
    for site in range(len(neighbor_masks)):
        entry_mask = neighbor_masks[site] & available_mask
        dead_end_count += (entry_mask & (entry_mask - 1) == 0) & (visited_mask >> site & 1 == 0)
    return dead_end_count > 1


@kernel
def enumerate_hamiltonian_walks(
    sites: LatticeSites,
    walk: NDArray[np.int64],
    symmetry_masks: NDArray[np.int64],
    output_walks: NDArray[np.int16],
) -> int:
    """Count the walks that start at `walk[0]`, and store as many as fit in `output_walks`.

    The search is depth-first. `symmetry_masks[k]` holds the symmetries that preserve the first
    k + 1 sites of `walk`. Among next sites that are equivalent under those symmetries, only the one
    with the lowest index is tried.
    """
    walk_count = 0
    depth = 0
    visited_mask = 1 << walk[0]
    direction = 0
    while True:
        if direction < 6:  # a cubic lattice site has 6 neighbors
            site = sites.neighbors[walk[depth], direction]
            direction += 1
            if (
                site < 0
                or visited_mask >> site & 1
                or symmetry_masks[depth] & sites.lowering_masks[site]
            ):
                continue
            if _has_multiple_dead_ends(sites.neighbor_masks, visited_mask | 1 << site, site):
                continue
            depth = depth + 1
            visited_mask = visited_mask | 1 << site
            direction = 0
            walk[depth] = site
            symmetry_masks[depth] = symmetry_masks[depth - 1] & sites.stabilizer_masks[site]
            if depth == len(walk) - 1:
                if walk_count < len(output_walks):
                    for step in range(len(walk)):
                        output_walks[walk_count, step] = walk[step]
                walk_count += 1
        elif depth == 0:
            return walk_count
        else:
            # Backtrack, and resume with the direction after the one that led to the removed site.
            visited_mask = visited_mask ^ 1 << walk[depth]
            depth = depth - 1
            direction = 1
            while sites.neighbors[walk[depth], direction - 1] != walk[depth + 1]:
                direction += 1


@kernel
def apply_backbite_moves(
    residue_at_site: NDArray[np.int16],
    neighbors: NDArray[np.int64],
    random_words: NDArray[np.uint64],
    remaining_visits: int,
) -> bool:
    """Apply one backbite move per entry of `random_words` to the walk in `residue_at_site`.

    A move bonds one end of the walk to an adjacent site, and removes the bond that opens the
    resulting loop. Each random word selects the end and the direction. A move and its reverse are
    equally probable, so the stationary distribution is uniform over the reachable walks.
    `neighbors[site, direction]` is negative outside the shape.

    If `remaining_visits` is positive, the function stops and returns True once that many moves have
    started with an end on site 0. In all other cases it returns False.
    """
    last_residue = len(residue_at_site) - 1
    head_site = 0
    tail_site = 0
    for site in range(len(residue_at_site)):
        head_site = site if residue_at_site[site] == 0 else head_site
        tail_site = site if residue_at_site[site] == last_residue else tail_site
    for random_word in random_words:
        if remaining_visits and (head_site == 0 or tail_site == 0):
            remaining_visits -= 1
            if not remaining_visits:
                return True
        # There are 12 moves: 6 lattice directions for the head, and then 6 for the tail.
        move = np.int64(random_word % np.uint64(12))
        is_head_move = move < 6
        target_site = neighbors[head_site if is_head_move else tail_site, move % 6]
        if target_site < 0:
            continue
        # The move reverses the residues from `segment_start` to `segment_end`, inclusive.
        segment_start, segment_end = (
            (0, residue_at_site[target_site] - 1)
            if is_head_move
            else (residue_at_site[target_site] + 1, last_residue)
        )
        if segment_start == segment_end:
            continue
        for site in neighbors[target_site]:
            if site >= 0 and residue_at_site[site] == (
                segment_end if is_head_move else segment_start
            ):
                head_site, tail_site = (site, tail_site) if is_head_move else (head_site, site)
        # One int16 SIMD pass over all sites is faster than visiting only the reversed segment.
        min_residue, max_residue = np.int16(segment_start), np.int16(segment_end)
        endpoint_sum = np.int16(segment_start + segment_end)
        for site in range(len(residue_at_site)):
            residue = residue_at_site[site]
            residue_at_site[site] = (
                np.int16(endpoint_sum - residue)
                if (residue >= min_residue) & (residue <= max_residue)
                else residue
            )
    return False
