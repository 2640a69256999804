"""These kernels compute geometric features of protein structures.

The features are the coordinates of a residue's neighbors in the local frame of its backbone, and
the point counts for solvent-accessible surface areas by the Shrake-Rupley method.
"""

import math

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import Floats
from tevol.kernels.jit import inline_kernel, kernel

SitePairs = NDArray[np.int32]
Float32Array = NDArray[np.float32]
Int32Array = NDArray[np.int32]


@inline_kernel
def _compute_distance(point_a: Floats, point_b: Floats) -> float:
    """Return the Euclidean distance between the 3D points `point_a` and `point_b`."""
    return math.sqrt(
        (point_b[0] - point_a[0]) ** 2
        + (point_b[1] - point_a[1]) ** 2
        + (point_b[2] - point_a[2]) ** 2
    )


@inline_kernel
def _compute_spherical_angles(origin: Floats, axes: Floats, point: Floats) -> tuple[float, float]:
    """Return the polar angle and azimuth of `point` in degrees, in the frame `origin`, `axes`.

    The rows of `axes` (3, 3) are the frame's x, y and z unit vectors.
    """
    dx, dy, dz = point[0] - origin[0], point[1] - origin[1], point[2] - origin[2]
    x = axes[0, 0] * dx + axes[0, 1] * dy + axes[0, 2] * dz
    y = axes[1, 0] * dx + axes[1, 1] * dy + axes[1, 2] * dz
    z = axes[2, 0] * dx + axes[2, 1] * dy + axes[2, 2] * dz
    return math.degrees(math.atan2(math.sqrt(x * x + y * y), z)), math.degrees(math.atan2(y, x))


@kernel
def compute_pair_coordinates(
    CB: Floats,
    axes: Floats,
    chain_positions: NDArray[np.int64],
    pairs: SitePairs,
    pair_coordinates: Floats,
) -> None:
    """Fill `pair_coordinates` (6, 2 x pair) for each (i, j) in `pairs`, and then for each (j, i).

    For a pair (i, j), row 0 is the sequence separation from `chain_positions` (site), and row 1 is
    the CB distance. Rows 2 and 3 are the polar angle and azimuth of j in the frame of i, and rows 4
    and 5 are those of i in the frame of j. `CB` (site, xyz) holds the beta-carbon positions, and
    `axes` (site, axis, xyz) holds the local frames.
    """
    for k in range(len(pairs)):
        i, j = pairs[k, 0], pairs[k, 1]
        reverse_index = len(pairs) + k
        pair_coordinates[0, k] = chain_positions[j] - chain_positions[i]
        pair_coordinates[0, reverse_index] = chain_positions[i] - chain_positions[j]
        pair_coordinates[1, k] = pair_coordinates[1, reverse_index] = _compute_distance(
            CB[i], CB[j]
        )
        pair_coordinates[2, k], pair_coordinates[3, k] = _compute_spherical_angles(
            CB[i], axes[i], CB[j]
        )
        pair_coordinates[4, k], pair_coordinates[5, k] = _compute_spherical_angles(
            CB[j], axes[j], CB[i]
        )
        pair_coordinates[2, reverse_index], pair_coordinates[3, reverse_index] = (
            pair_coordinates[4, k],
            pair_coordinates[5, k],
        )
        pair_coordinates[4, reverse_index], pair_coordinates[5, reverse_index] = (
            pair_coordinates[2, k],
            pair_coordinates[3, k],
        )


@kernel
def compute_atom_coordinates(
    CB: Floats,
    axes: Floats,
    atoms: Floats,
    pairs: SitePairs,
    separations: Floats,
    max_distance: float,
    min_separation: int,
    item_sites: SitePairs,
    atom_coordinates: Floats,
) -> int:
    """List the atoms of j within `max_distance` of `CB[i]`, for each (i, j) in `pairs`.

    `CB` (site, xyz) holds the beta-carbon positions, `axes` (site, axis, xyz) the local frames, and
    `atoms` (site, atom type, xyz) the atom positions. A pair is skipped if the absolute value of
    its sequence separation in `separations` (pair) is below `min_separation`.

    Each listed atom gets (i, j) in a row of `item_sites`, and a column of `atom_coordinates` whose
    rows 0 to 4 are its separation, atom type, distance, polar angle and azimuth. Returns the number
    of listed atoms.
    """
    atom_count = 0
    for k in range(len(pairs)):
        i, j = pairs[k, 0], pairs[k, 1]
        if abs(separations[k]) < min_separation:
            continue
        for atom_type in range(atoms.shape[1]):
            distance = _compute_distance(CB[i], atoms[j, atom_type])
            if distance < max_distance:
                item_sites[atom_count, 0], item_sites[atom_count, 1] = i, j
                atom_coordinates[0, atom_count] = separations[k]
                atom_coordinates[1, atom_count] = atom_type
                atom_coordinates[2, atom_count] = distance
                atom_coordinates[3, atom_count], atom_coordinates[4, atom_count] = (
                    _compute_spherical_angles(CB[i], axes[i], atoms[j, atom_type])
                )
                atom_count += 1
    return atom_count


@kernel
def count_exposed_points(
    atom_centers: Float32Array,
    radii: Float32Array,
    neighbor_offsets: Int32Array,
    neighbors: Int32Array,
    directions: Float32Array,
    points: Float32Array,
    is_exposed: Int32Array,
    exposed_counts: Int32Array,
) -> None:
    """Fill `exposed_counts` (atom) with the number of sphere points outside all other spheres.

    `atom_centers` (atom, xyz) and `radii` (atom) define the spheres, and `neighbor_offsets` and
    `neighbors` are their CSR adjacency matrix. `directions` (xyz, point) holds unit vectors.
    `points` (xyz, point) and `is_exposed` (point) are scratch arrays. The loops over points have no
    early exit, so that they vectorize.
    """
    point_count = directions.shape[1]
    for i in range(len(atom_centers)):
        for axis in range(3):
            for k in range(point_count):
                points[axis, k] = directions[axis, k] * radii[i] + atom_centers[i, axis]
        for k in range(point_count):
            is_exposed[k] = 1
        for j in neighbors[neighbor_offsets[i] : neighbor_offsets[i + 1]]:
            x, y, z = atom_centers[j, 0], atom_centers[j, 1], atom_centers[j, 2]
            squared_radius = radii[j] * radii[j]
            for k in range(point_count):
                dx, dy, dz = points[0, k] - x, points[1, k] - y, points[2, k] - z
                is_exposed[k] &= dx * dx + dy * dy + dz * dz >= squared_radius
        exposed_counts[i] = is_exposed.sum()
