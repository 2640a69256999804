"""Classify residues by secondary structure, torsion angles, degree, burial or surface area.

Each of these is a *scheme*, and an amino acid in a class is a *flavor*. Solvent-accessible surface
areas follow Shrake and Rupley, J. Mol. Biol. 79, 351 (1973).
"""

import functools
import itertools
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from tevol.alphabet import AMINO_ACIDS
from tevol.errors import InputError, format_suggestion
from tevol.kernels.geometry import count_exposed_points
from tevol.structures import dssp
from tevol.structures.contacts import (
    Pairs,
    build_CB_coordinates,
    compute_cross_products,
    find_pairs_within,
    normalize_vectors,
    select_segment_pairs,
)
from tevol.structures.protein import Points, Protein

ClassSchemes = tuple[str, ...]  # keys of CLASSIFIERS; a residue has one class under each scheme
ClassIndices = NDArray[np.int64]

PROBE_RADIUS = 1.4  # Å
POINT_COUNT = 500  # on each atom's sphere
MAX_CLASS_COUNT = 75


def _create_fibonacci_sphere(point_count: int) -> NDArray[np.float32]:
    """Return nearly uniform unit vectors, with the shape (xyz, point)."""
    azimuth = np.pi * (3 - np.sqrt(5)) * np.arange(point_count)
    z = np.linspace(1 - 1 / point_count, 1 / point_count - 1, point_count)
    radius = np.sqrt(1 - z * z)
    return np.array([radius * np.cos(azimuth), radius * np.sin(azimuth), z], np.float32)


_DIRECTIONS = _create_fibonacci_sphere(POINT_COUNT)


def compute_atom_areas(
    xyz: NDArray[np.float32], atom_radii: NDArray[np.float32]
) -> NDArray[np.float32]:
    """Return the solvent-accessible area of each atom in Å².

    `xyz` (atom, xyz) and `atom_radii` (atom) are in Å. The area is estimated from POINT_COUNT
    points on the sphere of each atom, whose radius is increased by PROBE_RADIUS.
    """
    radii = atom_radii + np.float32(PROBE_RADIUS)
    i, j = find_pairs_within(xyz.astype(np.float64), 2 * float(radii.max())).T
    adjacency = csr_array(
        (np.ones(2 * len(i), bool), (np.r_[i, j], np.r_[j, i])), shape=(len(xyz), len(xyz))
    )
    exposed_point_counts = np.empty(len(xyz), np.int32)
    count_exposed_points(
        np.array(xyz, np.float32, order="C"),
        radii,
        adjacency.indptr.astype(np.int32),
        adjacency.indices.astype(np.int32),
        _DIRECTIONS,
        np.empty_like(_DIRECTIONS),  # this array and the next are work buffers
        np.empty(POINT_COUNT, np.int32),
        exposed_point_counts,
    )
    solid_angles = np.float32(4 * np.pi / POINT_COUNT) * exposed_point_counts.astype(np.float32)
    return np.asarray(solid_angles * (radii * radii))


def compute_surface_areas(protein: Protein) -> NDArray[np.float32]:
    """Return each residue's accessible area in Å². Ligands and unread chains do not occlude it."""
    if protein.surface is not None:
        return protein.surface
    protein.validate_side_chains("surface areas")
    atom_areas = compute_atom_areas(protein.atom_xyz, protein.atom_radius)
    return np.bincount(protein.atom_residue, atom_areas, len(protein)).astype(np.float32)


def compute_dihedral(a: Points, b: Points, c: Points, d: Points) -> NDArray[np.float64]:
    """Return the dihedral angles a-b-c-d in degrees, from -180 to 180.

    `a`, `b`, `c` and `d` are the coordinates (..., xyz) of four consecutive atoms.
    """
    axis = normalize_vectors(c - b)
    first_normal = compute_cross_products(b - a, axis)
    second_normal = compute_cross_products(axis, d - c)
    sine = (compute_cross_products(first_normal, second_normal) * axis).sum(axis=-1)
    cosine = (first_normal * second_normal).sum(axis=-1)
    return np.asarray(np.degrees(np.arctan2(sine, cosine)))


@functools.lru_cache(maxsize=1)  # torsion classes and frames both use it, in succession
def compute_torsion_angles(protein: Protein) -> NDArray[np.float64]:
    """Return φ and ψ in degrees as (2, residue), with NaN at a chain end or a break.

    Callers must not modify the result, which is cached.
    """
    protein.validate_backbone("the torsion angles")
    N, CA, C = (protein.get_coordinates(atom) for atom in ("N", "CA", "C"))
    predecessors, successors = neighbors = protein.find_bonded_neighbors()
    atoms = np.array([C[predecessors], N, CA, C, N[successors]])
    # φ is the dihedral of the first four of these atoms, and ψ that of the last four.
    angles = compute_dihedral(atoms[:2], atoms[1:3], atoms[2:4], atoms[3:])
    return np.where(np.array(neighbors) >= 0, angles, np.nan)


def _classify_secondary_structure(protein: Protein, _: Pairs) -> ClassIndices:
    """Map the DSSP states H, G and I to helix (0), E to sheet (1), and all others to loop (2)."""
    states = dssp.assign_secondary_structure(protein)
    is_helix = np.isin(states, [dssp.ALPHA, dssp.THREE_TEN, dssp.PI])
    return np.select([is_helix, states == dssp.STRAND], [0, 1], 2)


def _measure_torsion_basins(protein: Protein, _: Pairs) -> ClassIndices:
    """Return three rows: each residue's Ramachandran basin, predecessor and successor."""
    phi, psi = compute_torsion_angles(protein)
    # The conditions are on angles in degrees. The first match applies, and the default is PII.
    basins = {
        "end": np.isnan(phi + psi),
        "left": (phi > 0) & (np.abs(psi) < 90),
        "epsilon": phi > 0,
        "alpha": (psi > -100) & (psi < -20),
        "delta": (psi >= -20) & (psi < 60),
        "beta": phi < -100,
    }
    labels = SCHEME_LABELS["torsion"]
    classes = np.select(list(basins.values()), list(map(labels.index, basins)), labels.index("PII"))
    return np.vstack([classes, *protein.find_bonded_neighbors()])


def _classify_torsions(basins_and_neighbors: ClassIndices, span: slice) -> ClassIndices:
    """Return the basins in `span`, with "end" for a residue whose bonded neighbor is outside it.

    `basins_and_neighbors` is (3, residue). Row 0 holds the Ramachandran basins, and rows 1 and 2
    the indices of the predecessors and successors.
    """
    neighbors = basins_and_neighbors[1:, span]
    is_end = ((neighbors < span.start) | (neighbors >= span.stop)).any(axis=0)
    return np.where(is_end, SCHEME_LABELS["torsion"].index("end"), basins_and_neighbors[0, span])


def _classify_degree(contacts: Pairs, span: slice) -> ClassIndices:
    """Bin the residues of `span` by their number of contacts: 0-3, 4, 5, 6, and 7 or more."""
    return np.digitize(_count_partners(contacts, span), [4, 5, 6, 7])


def _count_partners(pairs: Pairs, span: slice) -> ClassIndices:
    """Count, for each residue of `span`, the `pairs` that join it to another residue of `span`."""
    return np.bincount(select_segment_pairs(pairs, span).ravel(), minlength=span.stop - span.start)


def _find_burial_pairs(protein: Protein, _: Pairs) -> Pairs:
    """Return the residue pairs whose built CB atoms are within 10 Å, whatever the contact rule."""
    return find_pairs_within(build_CB_coordinates(protein), 10).astype(np.int32)


def _classify_burial(burial_pairs: Pairs, span: slice) -> ClassIndices:
    """Bin the residues of `span` by their number of neighbors in `burial_pairs`.

    The bins are 0-10, 11-14, 15-18, 19-22, and 23 or more.
    """
    return np.digitize(_count_partners(burial_pairs, span), [11, 15, 19, 23])


def _classify_surface_area(protein: Protein, _: Pairs) -> ClassIndices:
    """Bin residues by accessible area, from over 50 Å² down to 2.5 Å² or less.

    The bins are those of Table III in Jha, Vishveshwara and Banavar (2010).
    """
    return np.digitize(compute_surface_areas(protein), [50, 30, 14, 2.5], right=True)


class Classifier(NamedTuple):
    """The class labels of one scheme, and the two steps that assign them."""

    labels: tuple[str, ...]
    # Measures the complete structure, given its contacts.
    measure: Callable[[Protein, Pairs], ClassIndices | Pairs]
    # Converts that measurement to an index into `labels` for each residue of an isolated segment.
    classify: Callable[[Any, slice], ClassIndices] = operator.getitem


_BURIAL_LEVEL_LABELS = ("I", "II", "III", "IV", "V")
CLASSIFIERS = {
    "secondary": Classifier(("helix", "sheet", "loop"), _classify_secondary_structure),
    "torsion": Classifier(
        ("alpha", "delta", "beta", "PII", "left", "epsilon", "end"),
        _measure_torsion_basins,
        _classify_torsions,
    ),
    "degree": Classifier(_BURIAL_LEVEL_LABELS, lambda _, contacts: contacts, _classify_degree),
    "burial": Classifier(_BURIAL_LEVEL_LABELS, _find_burial_pairs, _classify_burial),
    "surface": Classifier(_BURIAL_LEVEL_LABELS, _classify_surface_area),
}
SCHEME_LABELS = {scheme: classifier.labels for scheme, classifier in CLASSIFIERS.items()}
SCHEMES_BY_FLAVOR_COUNT: dict[int, ClassSchemes] = {
    20: (),
    60: ("secondary",),
    100: ("degree",),
    300: ("secondary", "degree"),
}


def parse_class_schemes(classes: str | Sequence[str]) -> ClassSchemes:
    """Parse text such as "secondary+degree" or "none" to schemes, in the order of `CLASSIFIERS`."""
    text = classes if isinstance(classes, str) else " ".join(map(str, classes))
    requested_schemes = set(re.split(r"[\s,+]+", text.casefold())) - {"", "none"}
    if unknown_schemes := sorted(requested_schemes - set(SCHEME_LABELS)):
        raise InputError(
            f"`classes` contains the unknown scheme {unknown_schemes[0]!r}; the valid schemes are "
            f"{', '.join(SCHEME_LABELS)}." + format_suggestion(unknown_schemes[0], SCHEME_LABELS)
        )
    schemes = tuple(scheme for scheme in SCHEME_LABELS if scheme in requested_schemes)
    class_count = len(build_class_labels(schemes))
    if class_count > MAX_CLASS_COUNT:
        raise InputError(
            f"classes={format_class_schemes(schemes)!r} defines {class_count} classes; the limit "
            f"is {MAX_CLASS_COUNT}."
        )
    return schemes


def format_class_schemes(schemes: ClassSchemes) -> str:
    """Return `schemes` as the text that `parse_class_schemes` reads."""
    return "+".join(schemes) or "none"


def build_class_labels(schemes: ClassSchemes) -> list[str]:
    """Return the label of each combined class, such as helix.IV. The last scheme varies fastest."""
    combinations = itertools.product(*(SCHEME_LABELS[scheme] for scheme in schemes))
    return [".".join(labels) or "all" for labels in combinations]


def build_flavor_labels(schemes: ClassSchemes) -> list[str]:
    """Return the label of each flavor, such as L.helix.IV, at index 20 * class + residue code."""
    return [
        f"{amino_acid}.{class_label}" if schemes else amino_acid
        for class_label in build_class_labels(schemes)
        for amino_acid in AMINO_ACIDS
    ]
