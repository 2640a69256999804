"""Repair and validate atomic coordinates.

`unwrap_chains` finds atoms that were never built, and reassembles chains that a simulation wrapped
into its periodic box. `validate_coordinates` rejects a structure that is not in Å, or whose chains
overlap or interpenetrate.
"""

import itertools

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from tevol.errors import InputError
from tevol.structures.assemblies import (
    CLASH_DISTANCE,
    MAX_CLASHING_FRACTION,
    PROXIMITY_DISTANCE,
    has_close_pair,
    has_overlap,
)
from tevol.structures.chain_order import CA_SPACING, MAX_DISTORTED_CA_SPACING
from tevol.structures.contacts import Pairs, find_pairs_within
from tevol.structures.entry import Table, find_row_changes, select_rows
from tevol.structures.protein import BACKBONE_ATOMS, Points, Protein
from tevol.structures.rings import compute_separations

_MAX_RESIDUE_RADIUS = 10.0  # Å from a CA; arginine's terminal atoms are within 7.5
_MAX_MODIFIED_RESIDUE_RADIUS = 30.0  # Å, for example in a lysine that carries a cofactor
_MIN_BOX_WIDTH = 20.0  # Å
_CIS_CA_SPACING_RANGE = (2.7, 3.2)  # Å
_MIN_BOND_STRAIN = 0.05  # Å, in the bonds that cross the faces of a box
_MAD_TO_SD = 1.4826  # converts a median absolute deviation to a normal standard deviation
_PERIODIC_IMAGE_OFFSETS = np.array(list(itertools.product((0, -1, 1), repeat=3)))

_OVERLAP_DISTANCE = 1.5  # Å between CA atoms
_MAX_OVERLAPPING_FRACTION = 0.2  # of the residues; a low-quality model has a few
_MIN_CLASH_SEPARATION = 3  # a cis peptide puts bonded CA atoms 2.9 Å apart
_REGION_RADIUS = 10.0  # Å; such a sphere holds about 20 residues of a packed core
_MAX_CLASHING_IN_REGION = 10
_MAX_CLASHING_IN_SHORT_CHAIN = 2


def unwrap_chains(
    atoms: Table,
    residues: Table,
    box: Points | None,
    source_name: str,
    *,
    is_simulation_frame: bool,
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Reassemble the chains that are split across the periodic `box`, modifying `atoms` in place.

    `box` (3, xyz) has the box vectors as rows, in Å. `source_name` identifies the structure in
    error messages. If `is_simulation_frame` is true, intact molecules may also be translated.

    Returns
    -------
    is_unbuilt
        (atom,): whether the atom is at a placeholder position, or too far from its CA.
    is_moved
        (atom,): whether the atom was translated to another periodic image.
    """
    is_unbuilt, is_moved = np.zeros((2, len(atoms["xyz"])), bool)
    is_N = atoms["backbone_index"] == BACKBONE_ATOMS.index("N")
    has_N = np.bincount(atoms["residue_index"], is_N) > 0
    is_amino_acid = residues["has_CA"] & (has_N | ~np.isnan(residues["residue_code"]))
    # The arrays below cover only the heavy atoms of amino acids.
    atom_indices = np.flatnonzero(is_amino_acid[atoms["residue_index"]] & (atoms["radius"] > 0))
    if not len(atom_indices):
        return is_unbuilt, is_moved
    xyz = atoms["xyz"][atom_indices]
    backbone_indices = atoms["backbone_index"][atom_indices]
    residue_indices = (np.cumsum(is_amino_acid) - 1)[atoms["residue_index"][atom_indices]]
    _validate_finite_coordinates(xyz, source_name)

    amino_acids = select_rows(residues, is_amino_acid)
    is_CA = backbone_indices == BACKBONE_ATOMS.index("CA")
    CA = np.zeros((residue_indices[-1] + 1, 3))
    CA[residue_indices[is_CA]] = xyz[is_CA]
    is_placeholder = _find_placeholder_atoms(xyz, residue_indices)
    max_radii = np.where(
        amino_acids["is_modified"], _MAX_MODIFIED_RESIDUE_RADIUS, _MAX_RESIDUE_RADIUS
    )
    atom_offsets = xyz - CA[residue_indices]
    is_distant = ~is_placeholder & (
        np.einsum("ij,ij->i", atom_offsets, atom_offsets) > max_radii[residue_indices] ** 2
    )

    if not is_placeholder[is_CA].any():
        bond_counts = _count_bonds_to_next_residue(amino_acids)
        residue_shifts, atom_shifts = _compute_unwrapping_shifts(
            CA,
            bond_counts,
            atom_offsets[is_distant],
            box,
            source_name,
            is_simulation_frame=is_simulation_frame,
        )
        if box is not None and (residue_shifts.any() or atom_shifts.any()):
            shifts = residue_shifts[residue_indices]
            shifts[is_distant] += atom_shifts
            is_distant[is_distant] = ~atom_shifts.any(axis=1)
            built_backbone_indices = np.where(is_placeholder | is_distant, -1, backbone_indices)
            wrapped_backbone, unwrapped_backbone = (
                build_backbone(points, residue_indices, built_backbone_indices, len(CA))
                for points in (xyz, xyz + shifts)
            )
            _validate_periodic_box(
                wrapped_backbone, unwrapped_backbone, bond_counts == 1, box, source_name
            )
            atoms["xyz"][atom_indices] = (xyz + shifts).round(3)
            is_moved[atom_indices] = shifts.any(axis=1)
    is_unbuilt[atom_indices] = is_placeholder | is_distant
    return is_unbuilt, is_moved


def build_backbone(
    xyz: NDArray[np.floating],
    residue_indices: NDArray[np.intp],
    backbone_indices: NDArray[np.int64],
    residue_count: int,
) -> NDArray[np.float32]:
    """Return an array (residue, backbone atom, xyz), with NaN for each missing atom.

    `xyz` (atom, xyz) holds the coordinates. `residue_indices` has each atom's residue, below
    `residue_count`. `backbone_indices` has each atom's index in `BACKBONE_ATOMS`, or -1 to omit the
    atom.
    """
    backbone = np.full((residue_count, len(BACKBONE_ATOMS), 3), np.nan, np.float32)
    atom_indices = np.flatnonzero(backbone_indices >= 0)
    backbone[residue_indices[atom_indices], backbone_indices[atom_indices]] = xyz[atom_indices]
    return backbone


def _validate_finite_coordinates(xyz: NDArray[np.float32], source_name: str) -> None:
    """Raise InputError if any coordinate in `xyz` (atom, xyz) is NaN or infinite."""
    if np.isfinite(xyz).all():
        return
    invalid_xyz = xyz[~np.isfinite(xyz).all(axis=1)]
    invalid_atoms = f"{len(invalid_xyz):,} of {len(xyz):,} heavy atoms"
    if (np.abs(invalid_xyz) >= 1000).any():
        raise InputError(
            f"{source_name}: for {invalid_atoms}, the coordinates overflow their columns in the "
            "PDB format (range -999.999 to 9999.999). Translate the structure to the origin, or "
            "use the mmCIF format."
        )
    raise InputError(
        f"{source_name}: for {invalid_atoms}, the coordinates are not numbers; x, y and z must be "
        "finite."
    )


def _count_bonds_to_next_residue(residues: Table) -> NDArray[np.float64]:
    """Count the peptide bonds to each next residue from the numbering; inf between chains."""
    number_steps = np.diff(residues["number"])
    has_TER = find_row_changes(residues, "fragment_index")
    is_consecutive = (number_steps == 1) & ~has_TER
    # A TER record can mark a missing loop, but it ends a chain that has no id.
    is_chain_end = residues["has_OXT"][:-1] | (has_TER & (residues["chain"][1:] == b""))
    in_polymer = residues["in_polymer"][1:] & residues["in_polymer"][:-1]
    is_missing_loop = (
        (number_steps > 1) & in_polymer & ~is_chain_end & ~find_row_changes(residues, "segment")
    )
    is_same_chain = (is_consecutive | is_missing_loop) & ~find_row_changes(residues, "chain")
    return np.where(is_same_chain, number_steps, np.inf)


def _find_placeholder_atoms(
    xyz: NDArray[np.float32], residue_indices: NDArray[np.intp]
) -> NDArray[np.bool_]:
    """Return a mask of the unmodeled atoms, which programs write at identical coordinates.

    If atoms of several residues coincide, all of those atoms are placeholders. If three or more
    atoms of a single residue coincide, all but the first are placeholders.
    """
    # Hashing rules out duplicates faster than np.unique on rows.
    coordinate_bits = xyz.view(np.uint32).astype(np.uint64)
    hashes = (coordinate_bits[:, 0] << 32 | coordinate_bits[:, 1]) * np.uint64(
        2**61 - 1
    ) + coordinate_bits[:, 2]
    if np.diff(np.sort(hashes)).all():
        return np.zeros(len(xyz), bool)
    _, first_atoms, point_indices, atom_counts = np.unique(
        xyz, axis=0, return_index=True, return_inverse=True, return_counts=True
    )
    is_in_other_residue = residue_indices != residue_indices[first_atoms][point_indices]
    is_shared_point = np.bincount(point_indices, is_in_other_residue) > 0
    is_duplicate = (atom_counts[point_indices] > 2) & (
        first_atoms[point_indices] != np.arange(len(xyz))
    )
    return np.asarray(is_shared_point[point_indices] | is_duplicate)


def _compute_unwrapping_shifts(
    CA: Points,
    bond_counts: Points,
    atom_offsets: Points,
    box: Points | None,
    source_name: str,
    *,
    is_simulation_frame: bool,
) -> tuple[Points, Points]:
    """Return the translations that unwrap each residue, and each distant atom within its residue.

    `CA` (residue, xyz) holds the CA coordinates, and `box` (3, xyz) the box vectors, in Å.
    `bond_counts` has the number of peptide bonds from each residue to the next, or inf between
    chains. `atom_offsets` (atom, xyz) has the vector from its CA to each atom that lies beyond the
    maximum residue radius. The results have the shapes of `CA` and `atom_offsets`.
    """
    CA_steps = np.diff(CA, axis=0)
    residue_shifts = np.zeros_like(CA)
    is_consecutive = bond_counts == 1
    step_lengths = np.linalg.norm(CA_steps, axis=1)
    max_lengths = np.where(is_consecutive, MAX_DISTORTED_CA_SPACING, CA_SPACING * bond_counts)
    is_too_long = step_lengths > max_lengths + _MIN_BOX_WIDTH
    is_jump = is_too_long | (is_consecutive & (step_lengths > _MAX_RESIDUE_RADIUS))
    step_shifts = np.zeros_like(CA_steps)
    atom_shifts = np.zeros_like(atom_offsets)
    if not (is_simulation_frame or is_jump.any() or len(atom_offsets)):
        return residue_shifts, atom_shifts

    if box is not None:
        step_shifts[is_jump] = _compute_minimum_image_shifts(
            CA_steps[is_jump], box, max_lengths[is_jump, None]
        )
        atom_shifts = _compute_minimum_image_shifts(atom_offsets, box, _MAX_RESIDUE_RADIUS)
        is_wrapped = bool(step_shifts.any() or atom_shifts.any())
        if is_wrapped or is_simulation_frame:
            residue_shifts[1:] = np.cumsum(step_shifts, axis=0)
            is_break = np.linalg.norm(CA_steps + step_shifts, axis=1) > MAX_DISTORTED_CA_SPACING
            fragments = np.split(CA + residue_shifts, np.flatnonzero(is_break) + 1)
            fragment_shifts = _compute_fragment_shifts(
                fragments, box, source_name, is_wrapped=is_wrapped
            )
            residue_shifts += np.repeat(
                fragment_shifts, [len(fragment) for fragment in fragments], axis=0
            )

    unresolved_steps = CA_steps[is_jump & is_consecutive & ~step_shifts.any(axis=1)]
    unresolved_offsets = atom_offsets[~atom_shifts.any(axis=1)]
    _validate_no_periodic_jumps(np.vstack((unresolved_steps, unresolved_offsets)), source_name)
    if box is None:
        for i in np.flatnonzero(is_too_long):
            # Renumbering can hide a missing loop or a chain end, but then the two parts touch.
            if not is_consecutive[i] or not has_close_pair(CA[: i + 1], CA[i + 1 :]):
                raise _create_split_frame_error(
                    source_name,
                    f"a break of {bond_counts[i] - 1:.0f} missing residues spans "
                    f"{step_lengths[i]:.0f} Å",
                    " If these are two chains, give each a chain id.",
                )
    return residue_shifts, atom_shifts


def _compute_minimum_image_shifts(
    vectors: Points, box: Points, max_length: float | Points
) -> Points:
    """Return the box translation that shortens each vector to `max_length`, or 0 if none does.

    `vectors` and the result are (vector, xyz). `box` (3, xyz) has the box vectors as rows.
    """
    shifts = -np.round(vectors @ np.linalg.inv(box)) @ box
    return np.where(
        np.linalg.norm(vectors + shifts, axis=1, keepdims=True) <= max_length, shifts, 0
    )


def _compute_fragment_shifts(
    fragments: list[Points], box: Points, source_name: str, *, is_wrapped: bool
) -> Points:
    """Return the translation of each fragment to the image that touches those already assembled.

    Each of `fragments` holds the CA coordinates (residue, xyz) of an unbroken chain segment. The
    result is (fragment, xyz). `is_wrapped` is whether any bond crosses a face of `box`.
    """
    shifts = np.zeros((len(fragments), 3))
    assembled_CA = fragments[0]
    pending_indices = list(range(1, len(fragments)))
    while pending_indices:
        tree = KDTree(assembled_CA)
        for fragment_index in pending_indices:
            centroid_offset = fragments[fragment_index].mean(axis=0) - assembled_CA.mean(axis=0)
            image_shifts = (
                _PERIODIC_IMAGE_OFFSETS - np.round(centroid_offset @ np.linalg.inv(box))
            ) @ box
            nearest_distances = tree.query(
                fragments[fragment_index] + image_shifts[:, None],
                distance_upper_bound=PROXIMITY_DISTANCE,
            )[0]
            contact_shifts = image_shifts[np.isfinite(nearest_distances).any(axis=1)]
            if len(contact_shifts):
                break
        else:
            # A fragment with no contacts can stay in any image.
            fragment_index = pending_indices[0]
            contact_shifts = np.zeros((1, 3))
        # An intact molecule is not moved if it is already in contact, or if its image is ambiguous.
        if not is_wrapped and (len(contact_shifts) > 1 or not contact_shifts.any(axis=1).all()):
            contact_shifts = np.zeros((1, 3))
        if len(contact_shifts) > 1:
            raise InputError(
                f"{source_name}: cannot unwrap the structure, because a chain fragment has "
                f"contacts in more than one image of the periodic box ({len(contact_shifts)} "
                "images). Unwrap the frame first, for example with `gmx trjconv -pbc cluster`."
            )
        shifts[fragment_index] = contact_shifts[0]
        assembled_CA = np.vstack([assembled_CA, fragments[fragment_index] + shifts[fragment_index]])
        pending_indices.remove(fragment_index)
    return shifts


def _validate_no_periodic_jumps(jumps: Points, source_name: str) -> None:
    """Raise InputError if two `jumps` have about the same length along one axis.

    `jumps` (vector, xyz) holds the displacements that are too long for bonded atoms. Equal lengths
    indicate an undeclared box, because every bond that crosses a face spans one box edge.
    """
    components = np.abs(jumps)
    for axis_components in components[(components > _MAX_RESIDUE_RADIUS / 2).sum(axis=1) == 1].T:
        widths = np.sort(axis_components[axis_components > _MIN_BOX_WIDTH])
        is_repeated = np.diff(widths) < MAX_DISTORTED_CA_SPACING
        if is_repeated.any():
            raise _create_split_frame_error(
                source_name, f"bonded atoms lie {widths[is_repeated.argmax()]:.0f} Å apart"
            )


def _create_split_frame_error(source_name: str, cause: str, hint: str = "") -> InputError:
    """Return the error for a structure that is wrapped into an undeclared periodic box."""
    return InputError(
        f"{source_name}: {cause}, as in a frame that is split across its periodic box, and the "
        "file declares no such box. Unwrap the frame first, for example with "
        f"`gmx trjconv -pbc mol`.{hint}"
    )


def _compute_bond_lengths(backbone: NDArray[np.float32]) -> Points:
    """Return lengths (4, residue) in Å: N-CA and CA-C, then C-N and CA-CA to the next residue."""
    N, CA, C = backbone[:, :3].swapaxes(0, 1)
    next_N, next_CA = np.roll([N, CA], -1, axis=1)
    return np.asarray(np.linalg.norm([CA - N, C - CA, next_N - C, next_CA - CA], axis=2))


def _validate_periodic_box(
    wrapped_backbone: NDArray[np.float32],
    unwrapped_backbone: NDArray[np.float32],
    is_consecutive: NDArray[np.bool_],
    box: Points,
    source_name: str,
) -> None:
    """Raise InputError if the bonds that crossed the faces of `box` are strained after unwrapping.

    That happens when `box` belongs to another frame of the trajectory. Both backbones are (residue,
    backbone atom, xyz). `is_consecutive` marks the residues that are numbered 1 below the next.
    """
    bond_lengths = _compute_bond_lengths(unwrapped_backbone)
    # A bond crossed a face if unwrapping changed its length by more than 1 Å.
    is_repaired = np.abs(bond_lengths - _compute_bond_lengths(wrapped_backbone)) > 1
    _, _, C_N, CA_CA = bond_lengths  # views, which are modified in place
    is_bonded = np.r_[is_consecutive, False] & (CA_CA <= MAX_DISTORTED_CA_SPACING)
    is_cis = np.digitize(CA_CA, _CIS_CA_SPACING_RANGE) == 1
    CA_CA[~is_bonded | is_cis | np.isfinite(C_N)] = np.nan  # CA-CA is used only in a CA trace
    C_N[~is_bonded] = np.nan

    repaired_deviations = []
    intact_deviations = []
    for lengths, crosses_face in zip(bond_lengths, is_repaired, strict=True):
        is_present = np.isfinite(lengths)
        intact_lengths = lengths[is_present & ~crosses_face]
        if len(intact_lengths):
            median_length = np.median(intact_lengths)
            repaired_deviations += list(lengths[is_present & crosses_face] - median_length)
            intact_deviations += list(intact_lengths - median_length)
    if not repaired_deviations:
        return
    repaired_rms = np.sqrt(np.mean(np.square(repaired_deviations)))
    intact_sd = _MAD_TO_SD * np.median(np.abs(intact_deviations))
    # In a long trajectory, a single bond deviates by 3 sd by chance.
    if repaired_rms > max(
        3 * intact_sd, 5 * intact_sd / np.sqrt(len(repaired_deviations)), _MIN_BOND_STRAIN
    ):
        box_size = " x ".join(f"{edge:g}" for edge in np.linalg.norm(box, axis=1).round(3))
        raise InputError(
            f"{source_name}: the structure is wrapped into a periodic box other than the declared "
            f"box, {box_size} Å: after unwrapping, the bonds that crossed a box face have an RMS "
            f"length error of {repaired_rms:.2f} Å. At constant pressure, write a CRYST1 record "
            "for each frame, or unwrap the frame first, for example with `gmx trjconv -pbc mol`."
        )


def validate_coordinates(
    protein: Protein, is_placeholder: NDArray[np.bool_], is_split_chain: NDArray[np.bool_]
) -> None:
    """Raise InputError if `protein` is not in Å, or if its residues overlap or interpenetrate.

    Both masks are (residue,). `is_placeholder` marks the residues whose CA was never built, and
    `is_split_chain` those whose chain has the same id in the file as another chain.
    """
    if is_placeholder.any():
        raise _create_overlap_error(protein, is_placeholder)
    CA = protein.get_coordinates("CA")
    CA_spacings = np.linalg.norm(np.diff(CA, axis=0), axis=1)
    if len(CA_spacings) > 2:
        median_spacing = np.median(CA_spacings)
        if not 3 < median_spacing < 5:
            raise InputError(
                f"{protein.name}: the median distance between consecutive CA atoms is "
                f"{median_spacing:.2g}, expected 3.8 (accepted range: 3 to 5). The file must "
                "contain protein coordinates in Å."
            )
    close_pairs = find_pairs_within(CA, CLASH_DISTANCE)
    distances = np.linalg.norm(CA[close_pairs[:, 0]] - CA[close_pairs[:, 1]], axis=1)
    overlapping_pairs = close_pairs[distances <= _OVERLAP_DISTANCE]
    is_overlapping = np.bincount(overlapping_pairs.ravel(), minlength=len(CA)) > 0
    is_coincident = (CA[overlapping_pairs[:, 0]] == CA[overlapping_pairs[:, 1]]).all(axis=1)
    if is_coincident.any() or is_overlapping.mean() > _MAX_OVERLAPPING_FRACTION:
        raise _create_overlap_error(protein, is_overlapping)
    # Chains that have the same id and interpenetrate are frames with no MODEL record between them.
    for chain_name in np.unique(protein.chain[is_split_chain]):
        in_chain = protein.chain == chain_name
        if has_overlap(CA[in_chain], CA[is_split_chain & ~in_chain]):
            raise _create_overlap_error(protein, in_chain)
    validate_no_clashes(protein, close_pairs)


def _create_overlap_error(protein: Protein, is_overlapping: NDArray[np.bool_]) -> InputError:
    """Return the error for the residues of `protein` in the mask `is_overlapping`."""
    first_index = is_overlapping.argmax()
    return InputError(
        f"{protein.name}: {is_overlapping.sum():,} residues overlap other residues, such as "
        f"{protein.chain[first_index]} {protein.number[first_index]} (chain id and residue "
        "number). Remove residues with placeholder coordinates, and write a MODEL record for each "
        "frame."
    )


def validate_no_clashes(protein: Protein, close_pairs: Pairs) -> None:
    """Raise InputError if chains of `protein`, or parts of one chain, interpenetrate.

    `close_pairs` are the residue pairs whose CA atoms are within `CLASH_DISTANCE`. Contact
    potentials have no repulsive term, so such a structure would outrank its native. Scattered
    clashes are accepted, because ordinary predicted models have them.
    """
    i, j = close_pairs.T
    separations = compute_separations(protein.position, protein.rings, i, j)
    clashing_pairs = close_pairs[np.abs(separations) >= _MIN_CLASH_SEPARATION]
    if not len(clashing_pairs):
        return
    clashing_residues = np.unique(clashing_pairs)
    CA = protein.get_coordinates("CA")[clashing_residues]
    region_counts = np.asarray(KDTree(CA).query_ball_point(CA, _REGION_RADIUS, return_length=True))
    if region_counts.max() > _MAX_CLASHING_IN_REGION:
        center_index = clashing_residues[region_counts.argmax()]
        label = f"{protein.chain[center_index]} {protein.number[center_index]}".strip()
        raise _create_clash_error(
            protein,
            f"{region_counts.max()} residues within {_REGION_RADIUS:g} Å of residue {label}",
            _MAX_CLASHING_IN_REGION,
        )
    # A short chain can lie inside another without filling a region.
    is_interchain = protein.chain[clashing_pairs[:, 0]] != protein.chain[clashing_pairs[:, 1]]
    chain_names = protein.chain[np.unique(clashing_pairs[is_interchain])]
    for chain_name, clash_count in zip(*np.unique(chain_names, return_counts=True), strict=True):
        chain_length = int((protein.chain == chain_name).sum())
        limit = max(int(MAX_CLASHING_FRACTION * chain_length), _MAX_CLASHING_IN_SHORT_CHAIN)
        if clash_count > limit:
            raise _create_clash_error(
                protein,
                f"{clash_count} of the {chain_length} residues of chain {chain_name}",
                limit,
            )


def _create_clash_error(protein: Protein, description: str, limit: int) -> InputError:
    """Return the error for the clashing residues in `description`, which exceed `limit`."""
    return InputError(
        f"{protein.name}: the structure has steric clashes: {description} have their CA within "
        f"{CLASH_DISTANCE:g} Å of a non-bonded CA; the limit is {limit} residues."
    )
