"""Read one model and one conformer of a structure file as a `Protein`, and count what is omitted.

The reader groups the atoms into residues, selects the protein chains, and compares them with the
sequences that the header declares. It adds these columns to the parser's table of atoms:

- `residue_index`: the atom's row in the table of residues.
- `backbone_index`: its index in `BACKBONE_ATOMS`, or -1.
- `radius`: in Å; 0 for a hydrogen or a dummy atom.
- `is_unbuilt`: it is at a placeholder position, or too far from its CA.
- `is_built`: it is a heavy atom that the protein retains.

The table of residues has the columns of each residue's first atom, and these:

- `residue_code`: the parent amino acid, as a float; NaN if the name is not recognized.
- `backbone`: (residue, backbone atom, xyz).
- `is_renamed`, `is_modified`: the name is not standard; nor is it a force field's alias.
- `has_CA`, `has_OXT`, and `is_missing_CA` for a polymer's amino acid without a CA.
- `is_moved`, `is_placeholder`: an atom was unwrapped; the CA was never built.
- `in_chain`, `chain_name`, and `is_split_chain` if that name differs from the file's chain id.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import GAP, THREE_LETTER_CODES
from tevol.errors import InputError
from tevol.structures import chain_order, chemistry, coordinates, formats
from tevol.structures.assemblies import group_blocks_into_models
from tevol.structures.entry import AtomBlock, StructureEntry, Table, find_row_changes, select_rows
from tevol.structures.protein import (
    BACKBONE_ATOMS,
    RESIDUE_SYMBOLS,
    Protein,
    argsort_atoms_by_residue,
)
from tevol.structures.rings import find_rings
from tevol.structures.sources import StructureSource
from tevol.structures.warning_counts import READ_WARNING_DESCRIPTIONS

_CA_INDEX = BACKBONE_ATOMS.index("CA")
_TERMINAL_OXYGEN_NAMES = (b"OXT", b"OT2", b"OC2")
# The fraction of a chain that may be missing at its end, if the header has no list of unobserved
# residues.
_MAX_UNOBSERVED_TAIL_FRACTION = 0.1
_TAIL_MATCH_LENGTH = 8  # residues that locate the end of a chain in its declared sequence


class LoadedStructure(NamedTuple):
    """A protein, with the metadata of its file."""

    protein: Protein
    warning_counts: dict[str, int]  # keyed as READ_WARNING_DESCRIPTIONS
    resolution: float  # Å, or NaN
    r_factor: float


def read_structure(source: StructureSource) -> LoadedStructure:
    """Read the chains and the model that `source` selects; by default all chains of model 1."""
    entry = formats.read_structure_entry(source.path, source.name)
    models = group_blocks_into_models(entry.blocks, source.path.name)
    if source.model is not None and not 0 < source.model <= len(models):
        raise InputError(
            f"{source.name}: the file has no model {source.model}; its models are numbered from 1 "
            f"to {len(models):,}."
        )
    structure = _load_model(entry, models[(source.model or 1) - 1], source)
    structure.warning_counts["other_models"] = 0 if source.model else len(models) - 1
    return structure


def iter_model_readers(
    source: StructureSource,
) -> Iterator[tuple[StructureSource, Callable[[], LoadedStructure]]]:
    """Yield the source of each model in `source`, with a function that reads that model.

    Reading is deferred, so that an error in one model does not affect the other models.
    """
    if source.model is not None:
        yield source, functools.partial(read_structure, source)
        return
    entry = formats.read_structure_entry(source.path, source.name)
    models = group_blocks_into_models(entry.blocks, source.path.name)
    for model_number, model in enumerate(models, start=1):
        model_source = source.select_model(model_number) if len(models) > 1 else source
        yield model_source, functools.partial(_load_model, entry, model, model_source)


def _load_model(
    entry: StructureEntry, model: AtomBlock, source: StructureSource
) -> LoadedStructure:
    """Build and validate the protein of the chains of `model` that `source` selects."""
    atoms, residues = _build_atom_and_residue_tables(entry, model, source.name)
    protein_indices = _find_chain_residues(residues, source.name)
    residues["in_chain"] = _create_residue_mask(protein_indices, residues)
    residues["chain_name"] = residues["chain"].astype("S16")
    residues["chain_name"][protein_indices] = chain_order.assign_chain_names(
        select_rows(residues, protein_indices)
    )
    residues["is_split_chain"] = residues["chain_name"] != residues["chain"]

    selected_indices = _select_requested_chains(residues, protein_indices, source)
    protein = _build_protein(source.name, residues, atoms, selected_indices)
    coordinates.validate_coordinates(
        protein,
        residues["is_placeholder"][selected_indices],
        residues["is_split_chain"][selected_indices],
    )

    declared_sequences = build_declared_sequences(entry)
    is_observed = ~np.isnan(residues["residue_code"]) & (
        residues["in_chain"] | residues["is_missing_CA"]
    )
    unobserved_counts = count_unobserved_residues(
        declared_sequences, residues["chain"][is_observed]
    )
    if model.is_unterminated and protein_indices[-1] in selected_indices:
        last_chain = protein.select_residues(
            protein.chain == protein.chain[selected_indices == protein_indices[-1]]
        )
        ends_before_CA = bool(residues["is_missing_CA"][-1])
        ends_in_chain = model.is_chain_unterminated and (ends_before_CA or residues["in_chain"][-1])
        validate_not_truncated(
            last_chain,
            declared_sequences,
            unobserved_counts,
            entry.unobserved_count,
            ends_in_chain=ends_in_chain,
            ends_before_CA=ends_before_CA,
        )

    # Omitted atoms and residues are counted only in the requested chains.
    chain_ids = residues["chain"]
    requested_ids = (
        {*unobserved_counts, *chain_ids.tolist()}
        if source.chain is None
        else set(chain_ids[selected_indices].tolist())
    )
    raw_counts = _count_warnings(
        protein, model, atoms, residues, selected_indices, list(requested_ids)
    )
    raw_counts["without_atoms"] = sum(
        unobserved_counts.get(chain_id, 0) for chain_id in requested_ids
    )
    warning_counts = {
        warning_key: int(raw_counts.get(warning_key, 0))
        for warning_key in READ_WARNING_DESCRIPTIONS
    }
    return LoadedStructure(protein, warning_counts, entry.resolution, entry.r_factor)


def _build_atom_and_residue_tables(
    entry: StructureEntry, model: AtomBlock, source_name: str
) -> tuple[Table, Table]:
    """Return the atoms and the residues of the first conformer of `model`, after unwrapping."""
    atoms = select_first_conformers(model.atoms, source_name)
    atoms["backbone_index"], atoms["radius"] = _classify_atoms(atoms)
    residues = _build_residue_table(atoms, entry.parent_residues)
    residue_indices = atoms["residue_index"]
    is_unbuilt, is_moved = coordinates.unwrap_chains(
        atoms, residues, model.box, source_name, is_simulation_frame=entry.is_simulation_frame
    )
    is_CA = atoms["backbone_index"] == _CA_INDEX
    atoms["is_unbuilt"] = is_unbuilt
    atoms["is_built"] = (atoms["radius"] > 0) & (~is_unbuilt | is_CA)
    backbone_indices = np.where(atoms["is_built"], atoms["backbone_index"], -1)
    return atoms, residues | {
        "backbone": coordinates.build_backbone(
            atoms["xyz"], residue_indices, backbone_indices, residue_indices[-1] + 1
        ),
        "is_moved": np.bincount(residue_indices, is_moved) > 0,
        "is_placeholder": np.bincount(residue_indices, is_unbuilt & is_CA) > 0,
        "is_missing_CA": (
            ~np.isnan(residues["residue_code"]) & residues["in_polymer"] & ~residues["has_CA"]
        ),
    }


def select_first_conformers(atoms: Table, source_name: str) -> Table:
    """Return the first conformer of each residue, sorted by the new column `residue_index`.

    `source_name` identifies the structure in error messages.
    """
    # Two residue names with one number form one residue only if they are alternate locations.
    is_alternate = (atoms["altloc"][1:] | atoms["altloc"][:-1]) > 0
    is_new_label = find_row_changes(atoms, "chain", "fragment_index", "number", "insertion")
    is_run_start = np.r_[True, is_new_label | (find_row_changes(atoms, "residue") & ~is_alternate)]
    run_indices = np.cumsum(is_run_start) - 1
    residue_indices = _find_main_runs(atoms, np.flatnonzero(is_run_start), run_indices)[run_indices]
    if (residue_indices != run_indices).any():
        atom_order = residue_indices.argsort(kind="stable")
        atoms = select_rows(atoms, atom_order)
        residue_indices = np.unique(residue_indices[atom_order], return_inverse=True)[1]

    # Among the atoms with a residue's first residue name, keep the first with each atom name.
    residue_starts = np.flatnonzero(np.diff(residue_indices, prepend=-1))
    candidates = np.flatnonzero(
        atoms["residue"] == atoms["residue"][residue_starts][residue_indices]
    )
    atom_name_indices = np.unique(atoms["atom"][candidates].view(np.uint64), return_inverse=True)[1]
    atom_keys = residue_indices[candidates] * len(candidates) + atom_name_indices
    is_first = np.zeros(len(residue_indices), bool)
    is_first[candidates[np.unique(atom_keys, return_index=True)[1]]] = True

    is_duplicate_CA = ~is_first & (atoms["altloc"] == 0) & (atoms["atom"] == b"CA")
    is_duplicate_CA &= atoms["residue"] != b"CA"  # a calcium ion
    if is_duplicate_CA.any():
        residue_name, number = (
            atoms[column_name][is_duplicate_CA][0] for column_name in ("residue", "number")
        )
        raise InputError(
            f"{source_name}: residue {residue_name.decode(errors='replace')} {number} has two CA "
            "atoms. Each residue must have a unique number, and each model a MODEL record."
        )
    return select_rows(atoms | {"residue_index": residue_indices}, is_first)


def _find_main_runs(
    atoms: Table, run_starts: NDArray[np.intp], run_indices: NDArray[np.intp]
) -> NDArray[np.intp]:
    """Return, for each run of atoms, the index of the run that contains its residue's CA.

    A run is a series of consecutive atoms of one residue. A residue can have several runs, because
    some programs list side chains, hydrogens or second conformers after the rest of the chain.
    `run_starts` has the first atom of each run, and `run_indices` the run of each atom.
    """
    label_columns = (
        atoms[column_name][run_starts].tolist() for column_name in ("chain", "number", "insertion")
    )
    labels = list(zip(*label_columns, strict=True))
    residue_names = atoms["residue"][run_starts].tolist()
    if len(set(labels)) == len(labels):
        return np.arange(len(run_starts))
    # The atoms are reversed, so that the dictionary retains the first CA of each run.
    CA_atoms = np.flatnonzero(atoms["atom"] == b"CA")[::-1]
    CA_by_run = dict(zip(run_indices[CA_atoms].tolist(), CA_atoms.tolist(), strict=True))
    main_runs = np.arange(len(run_starts))
    altlocs = atoms["altloc"]
    xyz = atoms["xyz"]

    def find_nearest_run(run: int, candidates: list[int]) -> int:
        """Return the run in `candidates` whose CA is nearest to the first atom of `run`.

        Distance decides, because several chains without ids can have the same residue label.
        """
        offsets = xyz[[CA_by_run[candidate] for candidate in candidates]] - xyz[run_starts[run]]
        return candidates[int(np.linalg.norm(offsets, axis=1).argmin())]

    main_runs_by_label: dict[tuple[bytes, int, int], list[int]] = defaultdict(list)
    for run in reversed(CA_by_run):
        earlier_runs = main_runs_by_label[labels[run]]
        # A run is a second conformer if its CA has a nonblank altloc that no earlier one has.
        if earlier_runs and all(
            0 < altlocs[CA_by_run[earlier_run]] != altlocs[CA_by_run[run]] > 0
            for earlier_run in earlier_runs
        ):
            main_runs[run] = find_nearest_run(run, earlier_runs)
        else:
            earlier_runs.append(run)
    for run, label in enumerate(labels):
        if run not in CA_by_run and label in main_runs_by_label:
            matching_runs = [
                candidate
                for candidate in main_runs_by_label[label]
                if residue_names[candidate] == residue_names[run]
            ]
            main_runs[run] = find_nearest_run(run, matching_runs) if matching_runs else run
    return main_runs


def _classify_atoms(atoms: Table) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """Return each atom's backbone index and radius, classifying each distinct atom type once."""
    # Hash the two 8-byte names to one integer; the multiplier 2**32 + 15 is prime.
    type_hashes = atoms["residue"].view(np.uint64) * np.uint64(2**32 + 15) + atoms["atom"].view(
        np.uint64
    )
    _, first_atoms, type_indices = np.unique(type_hashes, return_index=True, return_inverse=True)
    name_pairs = zip(
        atoms["residue"][first_atoms].tolist(), atoms["atom"][first_atoms].tolist(), strict=True
    )
    indices_and_radii = np.array([chemistry.classify_atom(*name_pair) for name_pair in name_pairs])[
        type_indices
    ]
    return indices_and_radii[:, 0].astype(np.int64), indices_and_radii[:, 1]


def _build_residue_table(atoms: Table, parent_residues: dict[str, str]) -> Table:
    """Return one row for each residue of `atoms`.

    `parent_residues` maps each modified residue name to the standard name that the header states.
    """
    residue_indices = atoms["residue_index"]
    residues = select_rows(atoms, np.flatnonzero(np.diff(residue_indices, prepend=-1)))
    raw_names, name_indices = np.unique(residues["residue"], return_inverse=True)
    residue_names = [raw_name.decode(errors="replace").upper() for raw_name in raw_names.tolist()]
    residue_codes = [
        chemistry.get_parent_residue_code(residue_name, parent_residues.get(residue_name, ""))
        for residue_name in residue_names
    ]
    return residues | {
        "residue_code": np.array(residue_codes, float)[name_indices],  # None becomes NaN
        "is_renamed": np.array(
            [residue_name not in THREE_LETTER_CODES for residue_name in residue_names]
        )[name_indices],
        "is_modified": np.array(
            [chemistry.is_modified(residue_name) for residue_name in residue_names]
        )[name_indices],
        "has_CA": np.bincount(residue_indices, atoms["backbone_index"] == _CA_INDEX) > 0,
        "has_OXT": np.bincount(residue_indices, np.isin(atoms["atom"], _TERMINAL_OXYGEN_NAMES)) > 0,
    }


def _find_chain_residues(residues: Table, source_name: str) -> NDArray[np.intp]:
    """Return the indices of the residues that belong to protein chains, in bonded order.

    Names alone cannot decide: a ligand can be an amino acid, and a residue of a chain can have an
    unrecognized name.
    """
    residue_indices = np.flatnonzero(residues["has_CA"])
    if len(residue_indices):
        residue_indices = residue_indices[
            chain_order.compute_bonded_order(select_rows(residues, residue_indices))
        ]
        candidates = select_rows(residues, residue_indices)
        backbone = candidates["backbone"]
        number_steps = np.diff(candidates["number"])
        # A peptide bond joins a residue's C (backbone atom 2) to the next N (atom 0) within 2 Å.
        is_peptide_bond = np.linalg.norm(backbone[1:, 0] - backbone[:-1, 2], axis=1) < 2
        is_consecutive = chain_order.is_bonded(backbone, number_steps) & (number_steps == 1)
        in_peptide, in_trace = (
            np.r_[has_bond, False] | np.r_[False, has_bond]
            for has_bond in (is_peptide_bond, is_consecutive)
        )
        is_amino_acid = ~np.isnan(candidates["residue_code"])
        residue_indices = residue_indices[
            in_peptide | (is_amino_acid & (candidates["in_polymer"] | in_trace))
        ]
    if not len(residue_indices):
        if residues["is_missing_CA"].any():
            raise InputError(
                f"{source_name}: no amino acid in a protein chain has a CA atom, which is "
                "required. Convert a coarse-grained model to atoms, or rename its backbone beads "
                "to CA."
            )
        name_counts = Counter(np.strings.decode(residues["residue"], errors="replace"))
        summary = ", ".join(
            f"{residue_name} ({count:,})" for residue_name, count in name_counts.most_common(5)
        )
        raise InputError(
            f"{source_name}: the file contains no protein, only {summary} (most frequent residue "
            "names, with counts); expected at least one amino acid chain."
        )
    return residue_indices


def _select_requested_chains(
    residues: Table, protein_indices: NDArray[np.intp], source: StructureSource
) -> NDArray[np.intp]:
    """Return the `protein_indices` of the chains that `source` names, in the order named."""
    if source.chain is None:
        return protein_indices
    chain_names = residues["chain_name"][protein_indices]
    chain_ids = residues["chain"][protein_indices]
    indices_by_chain = []
    for requested_name in source.chain.split(","):
        is_requested = (chain_names == requested_name.encode()) | (
            chain_ids == requested_name.encode()
        )
        if not is_requested.any():
            available_names = ", ".join(
                chain_name.decode(errors="replace") or "(blank chain id)"
                for chain_name in dict.fromkeys(chain_names.tolist())
            )
            raise InputError(
                f"{source.name}: there is no protein chain {requested_name}; the file has "
                f"{available_names} as protein chain ids."
            )
        indices_by_chain.append(protein_indices[is_requested])
    selected_indices = np.concatenate(indices_by_chain)
    if len(np.unique(selected_indices)) < len(selected_indices):
        raise InputError(
            f"{source.name}: a chain is named twice in {source.chain!r}; select each chain once."
        )
    return selected_indices


def _build_protein(
    source_name: str, residues: Table, atoms: Table, selected_indices: NDArray[np.intp]
) -> Protein:
    """Return the protein of the residues at `selected_indices`, with their built heavy atoms."""
    selected_residues = select_rows(residues, selected_indices)
    new_indices = np.full(len(residues["chain_name"]), -1, np.int32)
    new_indices[selected_indices] = np.arange(len(selected_indices))
    atom_residue = np.where(atoms["is_built"], new_indices[atoms["residue_index"]], -1)
    atom_order = argsort_atoms_by_residue(atom_residue)
    raw_names, name_indices = np.unique(selected_residues["chain_name"], return_inverse=True)
    unique_names = np.array([raw_name.decode(errors="replace") for raw_name in raw_names.tolist()])
    chain_names = unique_names[name_indices]
    positions = chain_order.compute_chain_positions(
        selected_residues["backbone"], chain_names, selected_residues["number"]
    )
    return Protein(
        source_name,
        letters=np.nan_to_num(selected_residues["residue_code"], nan=GAP).astype(np.uint8),
        chain=chain_names,
        number=selected_residues["number"],
        insertion=np.strings.strip(selected_residues["insertion"].astype(np.uint32).view("U1")),
        position=positions,
        backbone=selected_residues["backbone"],
        atom_residue=atom_residue[atom_order],
        atom_xyz=atoms["xyz"][atom_order],
        atom_radius=atoms["radius"][atom_order].astype(np.float32),
        rings=find_rings(selected_residues["backbone"], chain_names, positions),
    )


def _create_residue_mask(indices: NDArray[np.intp], residues: Table) -> NDArray[np.bool_]:
    """Return a mask over the rows of `residues` that is true at `indices`."""
    return np.bincount(indices, minlength=len(residues["chain"])) > 0


def _count_warnings(
    protein: Protein,
    model: AtomBlock,
    atoms: Table,
    residues: Table,
    selected_indices: NDArray[np.intp],
    chain_ids: list[bytes],
) -> dict[str, int]:
    """Count the omitted or modified atoms, residues and chains of `chain_ids`, by category.

    The keys are those of `READ_WARNING_DESCRIPTIONS`.
    """
    is_selected_atom = _create_residue_mask(selected_indices, residues)[atoms["residue_index"]]
    is_requested = np.isin(residues["chain"], chain_ids)
    is_omitted = is_requested & ~residues["in_chain"]
    is_break = (protein.chain[1:] == protein.chain[:-1]) & (np.diff(protein.position) > 1)
    file_atom_count = np.isin(model.atoms["chain"], chain_ids).sum()  # in all conformers
    is_renamed = residues["is_renamed"] & (residues["residue_code"] < GAP)
    is_split_chain = residues["is_split_chain"][selected_indices]
    return {
        "alternate_atoms": file_atom_count - is_requested[atoms["residue_index"]].sum(),
        "hydrogens": (is_selected_atom & (atoms["radius"] == 0)).sum(),
        "other_residues": (is_omitted & ~residues["is_missing_CA"]).sum(),
        "without_CA": (is_omitted & residues["is_missing_CA"]).sum(),
        "unbuilt_atoms": (is_selected_atom & atoms["is_unbuilt"]).sum(),
        "renamed": is_renamed[selected_indices].sum(),
        "unknown": (protein.letters == GAP).sum(),
        "without_backbone": protein.is_missing_atoms("N", "C", "O").sum(),
        "without_side_chain": protein.is_missing_side_chain.sum(),
        "breaks": is_break.sum(),
        "joined_blocks": model.joined_block_count,
        "parted_chains": len(set(protein.chain[is_split_chain].tolist())),
        "unwrapped": residues["is_moved"][selected_indices].sum(),
    }


def build_declared_sequences(entry: StructureEntry) -> dict[bytes, str]:
    """Return the one-letter sequence that the header declares for each protein chain id."""

    @functools.cache
    def get_residue_symbol(residue_names: str) -> str:
        # A position with microheterogeneity lists several names, separated by commas.
        first_name = residue_names.partition(",")[0]
        residue_code = chemistry.get_parent_residue_code(
            first_name, entry.parent_residues.get(first_name, "")
        )
        return "" if residue_code is None else RESIDUE_SYMBOLS[residue_code]

    sequences = {
        chain_id: "".join(map(get_residue_symbol, declared_names))
        for chain_id, declared_names in entry.declared_sequences.items()
    }
    return {chain_id: sequence for chain_id, sequence in sequences.items() if sequence}


def count_unobserved_residues(
    declared_sequences: dict[bytes, str], chain_ids: NDArray[np.bytes_]
) -> dict[bytes, int]:
    """Return the number of declared residues that have no atoms, by chain id.

    `chain_ids` has the file's chain id for each amino acid that has atoms.
    """
    observed_counts = dict(zip(*np.unique(chain_ids, return_counts=True), strict=True))
    # A copy in an assembly, such as A-2, has the sequence of its original.
    copy_sequences = {
        chain_id: declared_sequences.get(chain_id.partition(b"-")[0], "")
        for chain_id in observed_counts
    }
    # If all chains were renamed after the header was written, they are matched by their order.
    has_no_declared_id = observed_counts.keys().isdisjoint(declared_sequences)
    if has_no_declared_id and len(observed_counts) == len(declared_sequences):
        declared_sequences = dict(
            zip(dict.fromkeys(chain_ids.tolist()), declared_sequences.values(), strict=True)
        )
    return {
        bytes(chain_id): max(len(sequence) - int(observed_counts.get(chain_id, 0)), 0)
        for chain_id, sequence in (copy_sequences | declared_sequences).items()
    }


def validate_not_truncated(
    last_chain: Protein,
    declared_sequences: dict[bytes, str],
    unobserved_counts: dict[bytes, int],
    header_unobserved_count: int | None,
    *,
    ends_in_chain: bool,
    ends_before_CA: bool,
) -> None:
    """Raise InputError if a file with no END record is missing residues that its header declares.

    Parameters
    ----------
    last_chain
        The last protein chain in the file.
    declared_sequences, unobserved_counts
        The results of `build_declared_sequences` and `count_unobserved_residues`.
    header_unobserved_count
        The number of residues that the header lists as unobserved, or None if it has no such list.
    ends_in_chain
        Whether the file ends within `last_chain`.
    ends_before_CA
        Whether the file ends in a residue, before its CA atom.
    """
    chain_id = str(last_chain.chain[-1]).encode()
    if chain_id not in declared_sequences:
        return
    declared_ids = list(declared_sequences)
    absent_ids = [
        later_id
        for later_id in declared_ids[declared_ids.index(chain_id) + 1 :]
        if unobserved_counts[later_id] == len(declared_sequences[later_id])
    ]
    unexplained_count = sum(unobserved_counts.values()) - (header_unobserved_count or 0)
    missing_description = None
    if absent_ids and unexplained_count > 0:
        missing_description = f"chain {absent_ids[0].decode(errors='replace')}"
    elif ends_in_chain:
        sequence = declared_sequences[chain_id]
        tail_length = min(
            _count_missing_tail_residues(last_chain, sequence),
            unobserved_counts[chain_id],
            unexplained_count,
        )
        max_tail_length = (
            _MAX_UNOBSERVED_TAIL_FRACTION * len(sequence) if header_unobserved_count is None else 0
        )
        if tail_length > max_tail_length:
            missing_description = f"the last {tail_length:,} residues of the final chain"
        elif ends_before_CA or _is_last_residue_truncated(last_chain):
            missing_description = "atoms of the last residue"
    if missing_description:
        raise InputError(
            f"{last_chain.name}: the file is truncated within its atom records, as by a failed "
            f"download, and is missing {missing_description}. If the file is complete, append an "
            "END record (in mmCIF, a # line)."
        )


def _is_last_residue_truncated(protein: Protein) -> bool:
    """Return whether the last residue is missing atoms that most comparable residues have."""
    atom_counts = np.bincount(protein.atom_residue)
    same_type_counts = atom_counts[protein.letters == protein.letters[-1]]
    missing_masks = protein.is_missing_atoms("N", "C", "O"), protein.is_missing_side_chain
    return atom_counts[-1] < np.median(same_type_counts) or any(
        is_missing[-1] and is_missing.mean() < 0.5 for is_missing in missing_masks
    )


def _count_missing_tail_residues(protein: Protein, declared_sequence: str) -> int:
    """Return the number of residues of `declared_sequence` after the last one of `protein`."""
    last_fragment_length = (
        protein.position[-1] - protein.position[::-1] == np.arange(len(protein))
    ).sum()
    observed_suffix = protein.sequence[-min(last_fragment_length, _TAIL_MATCH_LENGTH) :]
    return len(declared_sequence.rpartition(observed_suffix)[2])
