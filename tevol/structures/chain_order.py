"""Group residues into chains, order them, and compute their positions along each chain."""

from collections import Counter, defaultdict

import numpy as np
from numpy.typing import NDArray

from tevol.structures.entry import Table, find_row_changes, select_rows

CA_SPACING = 3.8  # Å between bonded CA atoms
MAX_DISTORTED_CA_SPACING = 4.8  # Å in a low-quality model; across a missing residue it exceeds 5
_MAX_CA_SPACING = 4.3  # Å
_MAX_PEPTIDE_BOND_LENGTH = 2.5  # Å from C to N, as in DSSP
_INTERCHAIN_SEPARATION = 1000  # also the upper limit of the separation across a break


def is_bonded(backbone: NDArray[np.float32], number_steps: NDArray[np.int32]) -> NDArray[np.bool_]:
    """Return whether each residue is bonded to the next.

    `backbone` is (residue, backbone atom, xyz). `number_steps`, the differences of consecutive
    residue numbers, decide only where the geometry is ambiguous.
    """
    # Backbone atoms 0, 1 and 2 are N, CA and C.
    peptide_lengths = np.linalg.norm(backbone[1:, 0] - backbone[:-1, 2], axis=1)
    CA_distances = np.linalg.norm(np.diff(backbone[:, 1], axis=0), axis=1)
    is_close = np.where(
        np.isnan(peptide_lengths),
        CA_distances <= _MAX_CA_SPACING,
        peptide_lengths <= _MAX_PEPTIDE_BOND_LENGTH,
    )
    return np.asarray(is_close | ((number_steps == 1) & (CA_distances <= MAX_DISTORTED_CA_SPACING)))


def _is_bonded_in_chain(residues: Table) -> NDArray[np.bool_]:
    """Return whether each residue is bonded to the next and has the same chain id."""
    has_bond = is_bonded(residues["backbone"], np.diff(residues["number"]))
    return has_bond & ~find_row_changes(residues, "chain")


def compute_bonded_order(residues: Table) -> NDArray[np.intp]:
    """Return the permutation that lists `residues` in the order of their peptide bonds.

    This is the file's order, except for residues that are listed out of sequence, as MSE can be.
    """
    # A fragment is a run of bonded residues, identified by the index of its first residue.
    starts = np.flatnonzero(np.r_[True, ~_is_bonded_in_chain(residues)]).tolist()
    stop_by_start = dict(zip(starts, [*starts[1:], len(residues["number"])], strict=True))
    chain_ids = residues["chain"].tolist()
    residue_numbers = residues["number"].tolist()
    starts_by_label = defaultdict(list)
    for start in starts:
        starts_by_label[chain_ids[start], residue_numbers[start]].append(start)

    predecessors: dict[int, int] = {}
    for start, stop in stop_by_start.items():
        last_index = stop - 1
        for candidate_start in (
            starts_by_label[chain_ids[last_index], residue_numbers[last_index]]
            + starts_by_label[chain_ids[last_index], residue_numbers[last_index] + 1]
        ):
            is_available = candidate_start != start and candidate_start not in predecessors
            if (
                is_available
                and _is_bonded_in_chain(
                    select_rows(residues, np.array([last_index, candidate_start]))
                ).item()
            ):
                predecessors[candidate_start] = start
                break
    successors = {predecessor: fragment for fragment, predecessor in predecessors.items()}

    ordered_starts: dict[int, None] = {}  # an ordered set
    for start in starts:
        current_start: int | None = start
        while current_start in predecessors and predecessors[current_start] != start:
            current_start = predecessors[current_start]
        while current_start is not None and current_start not in ordered_starts:
            ordered_starts[current_start] = None
            current_start = successors.get(current_start)
    return np.concatenate([np.arange(start, stop_by_start[start]) for start in ordered_starts])


def assign_chain_names(residues: Table) -> NDArray[np.bytes_]:
    """Return a chain name for each residue, which by default is the file's chain id.

    Chains with the same id are named by their segment ids, or else A-1 and A-2, or 1 and 2 if the
    id is blank.
    """
    chain_ids = residues["chain"]
    number_steps = np.diff(residues["number"])
    has_bond = _is_bonded_in_chain(residues)
    # Without N atoms, the numbering must agree, because two CA atoms can be close by chance.
    has_bond &= (
        np.isfinite(residues["backbone"][1:, 0, 0]) | (number_steps == 1) | (number_steps == 0)
    )
    is_new_chain = (chain_ids[1:] == b"") & (
        find_row_changes(residues, "fragment_index") | residues["has_OXT"][:-1]
    )
    is_new_segment = find_row_changes(residues, "segment")
    # If the segment columns change across a peptide bond, they contain unrelated text.
    has_segment_ids = not (is_new_segment & has_bond).any()
    if has_segment_ids:
        is_new_chain |= is_new_segment

    residue_labels = list(
        zip(residues["number"].tolist(), residues["insertion"].tolist(), strict=True)
    )
    starts = np.flatnonzero(np.r_[True, ~has_bond]).tolist()
    used_labels: dict[bytes, set[tuple[int, int]]] = {}  # in the latest chain with each id
    chain_counts = Counter[bytes]()
    copy_numbers = np.zeros(len(chain_ids), int)
    for start, stop in zip(starts, [*starts[1:], len(chain_ids)], strict=True):
        chain_id = chain_ids[start]
        # A fragment starts a new chain if over half of its residue labels are already in use.
        fragment_labels = set(residue_labels[start:stop])
        if (
            chain_id not in used_labels
            or is_new_chain[start - 1]
            or 2 * len(fragment_labels & used_labels[chain_id]) > len(fragment_labels)
        ):
            used_labels[chain_id] = set()
            chain_counts[chain_id] += 1
        used_labels[chain_id] |= fragment_labels
        copy_numbers[start:stop] = chain_counts[chain_id]

    chain_names = chain_ids.astype("S16")
    for chain_id, chain_count in chain_counts.items():
        if chain_count == 1:
            continue
        has_id = chain_ids == chain_id
        segment_ids = residues["segment"][has_id]
        available_names = set(segment_ids.tolist()) - {b"", *chain_names.tolist()}
        if has_segment_ids and len(available_names) == chain_count:
            chain_names[has_id] = segment_ids
        else:
            prefix = chain_id + b"-" if chain_id else b""
            chain_names[has_id] = np.strings.add(prefix, copy_numbers[has_id].astype(bytes))
    return chain_names


def compute_chain_positions(
    backbone: NDArray[np.float32], chain_names: NDArray[np.str_], residue_numbers: NDArray[np.int32]
) -> NDArray[np.int32]:
    """Return each residue's position along the chain, which increases by 1 only at a peptide bond.

    `backbone` is (residue, backbone atom, xyz); `chain_names` and `residue_numbers` are (residue).
    A chain break spans as many residues as `residue_numbers` skip or as its CA distance requires,
    whichever is more, and at least one.
    """
    number_steps = np.where(chain_names[1:] == chain_names[:-1], np.diff(residue_numbers), -1)
    CA_distances = np.linalg.norm(np.diff(backbone[:, 1], axis=0), axis=1)  # atom 1 is CA
    break_steps = np.maximum(number_steps, np.ceil(CA_distances / CA_SPACING)).clip(
        2, _INTERCHAIN_SEPARATION
    )
    position_steps = np.select(
        [is_bonded(backbone, number_steps), number_steps < 0],
        [1, _INTERCHAIN_SEPARATION],
        break_steps,
    )
    return np.cumsum([0, *position_steps], dtype=np.int32)
