"""Decide which atom blocks of a file are alternative models, and which form one structure."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree
from scipy.spatial.distance import pdist

from tevol.structures.entry import AtomBlock, Table, select_rows
from tevol.structures.protein import BACKBONE_ATOMS

Coordinates = NDArray[np.floating]  # (atom, xyz), in Å

CLASH_DISTANCE = 3.0  # Å between CA atoms
PROXIMITY_DISTANCE = 8.0  # Å between CA atoms
MAX_CLASHING_FRACTION = 0.1  # of the residues; half of them clash when two folds are superposed
_MIN_INTERMOLECULAR_DISTANCE = 2.0  # Å between backbone atoms of two molecules
_SHARED_KMER_LENGTH = 5  # unrelated chains rarely share a k-mer of this length
_ASSEMBLY_NAME_PATTERN = re.compile(r"\.pdb\d+(\.gz)?$|assembly", re.IGNORECASE)


def group_blocks_into_models(blocks: list[AtomBlock], file_name: str) -> list[AtomBlock]:
    """Return one block for each model. Concatenated files and assembly copies form one model."""
    if len(blocks) == 1:
        return blocks
    models: list[AtomBlock] = []
    last_index_by_number: dict[int, int] = {}
    for block in blocks:
        model_index = last_index_by_number.get(block.model_number)
        if model_index is not None and _is_model_continuation(
            _select_CA_trace(models[model_index]), _select_CA_trace(block)
        ):
            models[model_index] = _join_blocks([models[model_index], block])
        else:
            last_index_by_number[block.model_number] = len(models)
            models.append(block)
    has_assembly_name = bool(_ASSEMBLY_NAME_PATTERN.search(file_name))
    if len(models) > 1 and _is_assembly(models, has_assembly_name=has_assembly_name):
        return [_join_blocks(_assign_unique_chain_ids(models))]
    return models


def has_overlap(first_CA: Coordinates, second_CA: Coordinates) -> bool:
    """Return whether over `MAX_CLASHING_FRACTION` of the smaller CA set clashes with the other."""
    smaller_CA, larger_CA = sorted((first_CA, second_CA), key=len)
    return bool(
        len(smaller_CA)
        and _find_points_near_targets(smaller_CA, larger_CA, CLASH_DISTANCE).mean()
        > MAX_CLASHING_FRACTION
    )


def has_close_pair(
    first_xyz: Coordinates, second_xyz: Coordinates, distance: float = PROXIMITY_DISTANCE
) -> bool:
    """Return whether any point of `first_xyz` is within `distance` Å of one of `second_xyz`."""
    return bool(_find_points_near_targets(first_xyz, second_xyz, distance).any())


def _find_points_near_targets(
    points: Coordinates, targets: Coordinates, distance: float
) -> NDArray[np.bool_]:
    """Return, for each of `points`, whether one of `targets` is within `distance`."""
    return np.asarray(np.isfinite(KDTree(targets).query(points, distance_upper_bound=distance)[0]))


def _select_backbone_coordinates(block: AtomBlock, trace: Table) -> Coordinates:
    """Return the backbone and CB atoms of the residue types in `trace`, which excludes water."""
    atoms = select_rows(block.atoms, np.isin(block.atoms["atom"], np.array(BACKBONE_ATOMS, bytes)))
    xyz = atoms["xyz"][np.isin(atoms["residue"], trace["residue"])]
    return np.asarray(xyz[np.isfinite(xyz).all(axis=1)])


def _select_CA_trace(block: AtomBlock) -> Table:
    """Return the alpha carbons that have finite coordinates. The residue CA is a calcium ion."""
    atoms = block.atoms
    is_CA = (atoms["atom"] == b"CA") & (atoms["residue"] != b"CA")
    return select_rows(atoms, is_CA & np.isfinite(atoms["xyz"]).all(axis=1))


def _is_model_continuation(model_trace: Table, block_trace: Table) -> bool:
    """Return whether a block adds further chains to a model, instead of repeating its chains."""
    if not len(model_trace["xyz"]) or not len(block_trace["xyz"]):
        return True
    if _has_shared_sequence(model_trace, block_trace):
        model_chains = set(model_trace["chain"].tolist())
        block_chains = set(block_trace["chain"].tolist())
        if model_chains & block_chains or (
            b"" in model_chains | block_chains
            and not has_close_pair(model_trace["xyz"], block_trace["xyz"])
        ):
            return False
    return not has_overlap(model_trace["xyz"], block_trace["xyz"])


def _has_shared_sequence(*traces: Table) -> bool:
    """Return whether two CA `traces` share at least half of the k-mers of the one with fewer."""
    first_kmers, second_kmers = (
        {
            tuple(residue_names[start : start + _SHARED_KMER_LENGTH])
            for start in range(max(len(residue_names) - _SHARED_KMER_LENGTH, 0) + 1)
        }
        for residue_names in (trace["residue"].tolist() for trace in traces)
    )
    return 2 * len(first_kmers & second_kmers) >= min(len(first_kmers), len(second_kmers))


def _is_assembly(models: list[AtomBlock], *, has_assembly_name: bool) -> bool:
    """Return whether `models` are the copies in a biological assembly, and not an ensemble.

    The copies in an assembly do not overlap. Unless the file name marks an assembly, they must also
    be rigid copies that are in contact without clashing. The models of an ensemble are superposed,
    or differ in conformation.
    """
    traces: list[Table] = []
    for model in models:
        trace = _select_CA_trace(model)
        if not len(trace["xyz"]):
            return False
        if traces and has_overlap(
            np.vstack([earlier_trace["xyz"] for earlier_trace in traces]), trace["xyz"]
        ):
            return False
        copy_indices = [
            index
            for index, earlier_trace in enumerate(traces)
            if _has_shared_sequence(earlier_trace, trace)
        ]
        if copy_indices and not has_assembly_name:
            if not any(_is_rigid_copy(trace, traces[index]) for index in copy_indices):
                return False
            copies_xyz = np.vstack(
                [
                    _select_backbone_coordinates(models[index], traces[index])
                    for index in copy_indices
                ]
            )
            if has_close_pair(
                _select_backbone_coordinates(model, trace), copies_xyz, _MIN_INTERMOLECULAR_DISTANCE
            ):
                return False
        traces.append(trace)
    return has_assembly_name or all(
        any(
            has_close_pair(first_trace["xyz"], second_trace["xyz"])
            for second_trace in traces
            if second_trace is not first_trace
        )
        for first_trace in traces
    )


def _is_rigid_copy(first_trace: Table, second_trace: Table) -> bool:
    """Return whether two CA traces have equal internal distances, to within 0.05 Å.

    At most 100 evenly spaced atoms are compared.
    """
    stride = len(first_trace["xyz"]) // 100 + 1
    return len(first_trace["xyz"]) == len(second_trace["xyz"]) and np.allclose(
        pdist(first_trace["xyz"][::stride]), pdist(second_trace["xyz"][::stride]), atol=0.05
    )


def _assign_unique_chain_ids(copies: list[AtomBlock]) -> list[AtomBlock]:
    """Rename repeated chain ids to A, A-2, A-3, as in the PDB's mmCIF files of assemblies."""
    renamed_copies = []
    used_ids = set[bytes]()
    for copy_number, copy in enumerate(copies, start=1):
        original_ids = copy.atoms["chain"]
        unique_ids = np.where(
            np.isin(original_ids, list(used_ids)),
            np.strings.add(original_ids, b"-%d" % copy_number),
            original_ids,
        )
        renamed_copies.append(replace(copy, atoms=copy.atoms | {"chain": unique_ids}))
        used_ids |= set(original_ids.tolist()) - {b""}
    return renamed_copies


def _join_blocks(blocks: Sequence[AtomBlock]) -> AtomBlock:
    """Concatenate the atoms of `blocks` into one block.

    Its `joined_block_count` is the number of source blocks that contain protein, minus one.
    """
    atoms = {
        column: np.concatenate([block.atoms[column] for block in blocks])
        for column in blocks[0].atoms
    }
    atoms["fragment_index"] += np.repeat(
        np.arange(len(blocks)), [len(block.atoms["xyz"]) for block in blocks]
    )
    protein_block_count = sum(
        block.joined_block_count + bool(len(_select_CA_trace(block)["xyz"])) for block in blocks
    )
    return replace(
        blocks[-1],
        atoms=atoms,
        box=blocks[0].box,
        joined_block_count=max(protein_block_count - 1, 0),
    )
