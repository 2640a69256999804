"""Parse PDB, mmCIF and BinaryCIF content. Importing this module requires gemmi.

PDB atom records are parsed here, in the file's order, and gemmi reads only the header: it would
merge residues of equal number, and cannot represent four-letter residue names or segment ids.
"""

import contextlib
import functools
import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import gemmi
import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import THREE_LETTER_CODES
from tevol.structures.binary_cif import decode_blocks
from tevol.structures.entry import AtomBlock, StructureEntry, Table, find_row_changes, select_rows

TRUNCATED_FILE_MESSAGE = "the file is truncated within its atom records, as by a failed download"

# The dtype and offset of each field of a PDB line. The element and charge columns are ignored,
# because decoy sets and old entries store other text there.
_RECORD_FIELDS: Any = {
    "record": ("S4", 0),
    "atom": ("S4", 12),
    "altloc": ("u1", 16),
    "name": ("S3", 17),
    "long_name": ("S4", 17),
    "long_chain": ("S2", 20),
    "chain": ("S1", 21),
    "number": ("S4", 22),
    "insertion": ("u1", 26),
    "xyz": ("3S8", 30),
    "segment": ("S4", 72),
    "text": ("S80", 0),
}
_RECORD_DTYPE = np.dtype(_RECORD_FIELDS)
_END_OF_COORDINATES = 54
_END_OF_ELEMENT = 78
_ATOM_RECORDS = (b"ATOM", b"HETATM", b"ANISOU")
_HEADER_RECORDS = (b"REMA", b"SEQR", b"MODR", b"CRYS")
_STANDARD_RESIDUE_NAMES = np.array(THREE_LETTER_CODES, bytes)
# No force field has a four-letter name for a protonation state of these residues.
_NON_TITRATABLE_RESIDUES = b"ALA PHE GLY ILE LEU MET PRO VAL TRP SER THR".split()
# Bit masks over the eight characters of a %8.3f field: the valid patterns of digits, and all
# characters except the decimal point.
_DIGIT_MASKS = (0b00010111, 0b00110111, 0b01110111, 0b11110111)
_NON_POINT_MASK = 0b11110111
_DIGIT_WEIGHTS = np.array([1e6, 1e5, 1e4, 1e3, 0, 100, 10, 1])  # in units of 0.001 Å

_UNOBSERVED_CATEGORY = "pdbx_unobs_or_zero_occ_residues"
# Other mmCIF categories are discarded, so that errors in them, such as an inconsistent SIFTS table,
# do not prevent reading.
_USED_CATEGORIES = {
    *("atom_site", "entity", "entity_poly", "entity_poly_seq", "struct_asym", "cell", "symmetry"),
    *("refine", "em_3d_reconstruction", "pdbx_struct_mod_residue", _UNOBSERVED_CATEGORY),
}
_REQUIRED_COLUMNS = ("Cartn_x", "Cartn_y", "Cartn_z", "atom_id", "comp_id", "seq_id")
_COLUMN_DEFAULTS = {"id": "0", "type_symbol": "X", "label_alt_id": ".", "label_asym_id": "."}


def parse_pdb(content: bytes) -> StructureEntry:
    """Parse the content of a PDB file."""
    header, blocks = parse_pdb_records(content)
    sequences = {entity.name.encode(): entity.full_sequence for entity in header.entities}
    # REMARK 465 lists the unobserved residues. A header with REMARK 3 (refinement) is taken to be
    # unabridged, so there the absence of REMARK 465 means a count of 0.
    unobserved_count = len(re.findall(rb"\nREMARK 465 [ \d]{3} [ \w]{3} [ \w] *-?\d", content))
    has_complete_header = unobserved_count or b"\nREMARK   3" in content
    return _create_entry(
        header, blocks, sequences, unobserved_count if has_complete_header else None
    )


def parse_pdb_records(content: bytes) -> tuple[gemmi.Structure, list[AtomBlock]]:
    """Return the header of a PDB file, as a structure with no atoms, and the file's atom blocks."""
    lines = np.array([*filter(bytes.strip, content.splitlines())], "S80").view(_RECORD_DTYPE)
    # Four bytes sort faster as an integer than as a string.
    unique_types, type_indices = np.unique(lines["record"].view(np.uint32), return_inverse=True)
    normalized_types = np.strings.upper(np.strings.strip(unique_types.view("S4")))
    record_types: NDArray[Any] = normalized_types[type_indices]
    is_atom = (record_types == b"ATOM") | (record_types == b"HETA")
    if not is_atom.any():
        return gemmi.Structure(), []
    _validate_complete_lines(lines["text"], is_atom, content.endswith((b"\n", b"\r")))
    # Concatenated files repeat their headers, so duplicate lines are dropped.
    header_lines = dict.fromkeys(lines["text"][np.isin(record_types, _HEADER_RECORDS)].tolist())
    # Columns after 72 are dropped, because old entries store an id and a line number there.
    header = gemmi.read_pdb_string(b"\n".join(line[:72] for line in header_lines) + b"\n")
    return header, list(_iter_atom_blocks(lines, record_types, is_atom))


def _validate_complete_lines(
    lines: NDArray[np.bytes_], is_atom: NDArray[np.bool_], has_final_newline: bool
) -> None:
    """Raise ValueError if the last line is truncated, or an atom record has no z coordinate."""
    atom_line_lengths = np.strings.str_len(lines[is_atom])
    last_line = lines[-1].upper()
    if any(record_type.startswith(last_line) for record_type in _ATOM_RECORDS):
        raise ValueError(TRUNCATED_FILE_MESSAGE)
    expected_length = (
        _END_OF_COORDINATES
        if has_final_newline
        else atom_line_lengths[:-1].min(initial=_END_OF_ELEMENT)
    )
    if is_atom[-1] and atom_line_lengths[-1] < expected_length:
        raise ValueError(TRUNCATED_FILE_MESSAGE)
    if atom_line_lengths.min() < _END_OF_COORDINATES:
        shortest_line = lines[is_atom][atom_line_lengths.argmin()].decode(errors="replace")
        raise ValueError(
            f"an atom record ends before column 54, the end of its z coordinate: {shortest_line}"
        )


def _iter_atom_blocks(
    lines: NDArray[np.void], record_types: NDArray[np.bytes_], is_atom: NDArray[np.bool_]
) -> Iterator[AtomBlock]:
    """Yield a block for each run of atom records between MODEL, ENDMDL or END records."""
    is_block_boundary = np.isin(record_types, (b"MODE", b"ENDM", b"END"))
    is_TER = np.strings.startswith(record_types, b"TER")
    # Indexing the "text" field copies each line once, instead of field by field.
    atom_lines = lines["text"][is_atom].view(_RECORD_DTYPE)
    atoms = _parse_atom_records(
        atom_lines, np.cumsum(is_block_boundary | is_TER, dtype=np.int64)[is_atom]
    )
    atoms["in_polymer"] = _find_polymer_atoms(
        atoms, record_types[is_atom], np.r_[is_TER[1:], False][is_atom]
    )
    ends_in_atoms = record_types[-1] in (b"ATOM", b"HETA", b"ANIS") or is_TER[-1]

    atom_line_indices = np.flatnonzero(is_atom)
    starts = np.flatnonzero(np.diff(np.cumsum(is_block_boundary)[is_atom], prepend=-1))
    model_line_indices = np.flatnonzero(record_types == b"MODE")
    box_line_indices = np.flatnonzero(record_types == b"CRYS")
    for start, stop in zip(starts, [*starts[1:], len(atom_line_indices)], strict=True):
        # A block uses the last MODEL record and the last CRYST1 record before it, if any.
        first_line_index = atom_line_indices[start]
        model_line = b"".join(
            lines["text"][model_line_indices[model_line_indices < first_line_index][-1:]]
        )
        box_line = b"".join(
            lines["text"][box_line_indices[box_line_indices < first_line_index][-1:]]
        )
        number_match = re.search(rb"\d+", model_line)
        is_unterminated = bool(
            ends_in_atoms
            and stop == len(atom_line_indices)
            and not is_block_boundary[atom_line_indices[-1] :].any()
        )
        yield AtomBlock(
            model_number=int(number_match[0]) if number_match else 1,
            atoms=select_rows(atoms, slice(start, stop)),
            box=_parse_box_record(box_line),
            is_unterminated=is_unterminated,
            is_chain_unterminated=is_unterminated and not is_TER[-1],
        )


def _parse_atom_records(lines: NDArray[np.void], fragment_indices: NDArray[np.int64]) -> Table:
    """Convert ATOM and HETATM lines to a table of atoms, with every column but `in_polymer`."""
    # Column 21 is either the end of a four-letter residue name or the start of a two-letter chain
    # id. It belongs to the id if the same id occurs with several non-titratable residue types.
    residue_names = lines["long_name"]
    chain_ids = lines["chain"]
    if not np.strings.endswith(residue_names, b" ").all():
        non_titratable_lines = lines[np.isin(lines["name"], _NON_TITRATABLE_RESIDUES)]
        type_counts = Counter(
            long_id for long_id, _ in set(non_titratable_lines[["long_chain", "name"]].tolist())
        )
        has_long_id = np.isin(
            lines["long_chain"], [long_id for long_id in type_counts if type_counts[long_id] > 1]
        )
        residue_names = np.where(has_long_id, lines["name"], residue_names)
        chain_ids = np.where(has_long_id, lines["long_chain"], chain_ids)
    number_fields, field_indices = np.unique(lines["number"].view(np.uint32), return_inverse=True)
    numbers = np.array([*map(_parse_residue_number, number_fields.view("S4").tolist())], np.int32)
    text_columns = {
        "chain": chain_ids,
        "segment": lines["segment"],
        "residue": residue_names,
        "atom": lines["atom"],
    }
    return {
        column_name: np.strings.strip(text).astype("S8")
        for column_name, text in text_columns.items()
    } | {
        "number": numbers[field_indices],
        "insertion": lines["insertion"].copy(),
        "altloc": np.where(lines["altloc"] == ord(" "), 0, lines["altloc"]),
        "fragment_index": fragment_indices,
        "xyz": _parse_coordinate_fields(lines["xyz"]).round(3).astype(np.float32),
    }


def _parse_coordinate_fields(fields: NDArray[np.bytes_]) -> NDArray[np.float64]:
    """Convert eight-character coordinate fields to numbers.

    Fields in the standard %8.3f format are summed from their digits, which is much faster.
    """
    characters = np.ascontiguousarray(fields).view(np.uint8).reshape(-1, 8)
    digits = characters - np.uint8(ord("0"))
    is_minus = characters == ord("-")
    is_digit = digits < 10
    is_sign = (characters == ord(" ")) | is_minus
    # np.packbits gives one byte for each field. In %8.3f, the decimal point is at index 4.
    is_standard = np.isin(np.packbits(is_digit), _DIGIT_MASKS) & (characters[:, 4] == ord("."))
    is_standard &= np.packbits(is_digit | is_sign) == _NON_POINT_MASK
    coordinates = (
        (digits * is_digit) @ _DIGIT_WEIGHTS / np.where(np.packbits(is_minus), -1000, 1000)
    )
    coordinates[~is_standard] = [
        *map(_parse_coordinate_text, fields.ravel()[~is_standard].tolist())
    ]
    return np.asarray(coordinates.reshape(fields.shape))


def _parse_coordinate_text(field_text: bytes) -> float:
    """Parse one coordinate. Fortran's overflow marker gives inf, and other invalid text NaN."""
    with contextlib.suppress(ValueError):
        return float(field_text)
    return np.inf if b"*" in field_text else np.nan


@functools.lru_cache(maxsize=20_000)
def _parse_residue_number(field_text: bytes) -> int:
    """Parse a decimal residue number, or a hybrid-36 one above 9999. Invalid text gives 0."""
    with contextlib.suppress(ValueError):
        return int(field_text)
    with contextlib.suppress(ValueError):
        return int(field_text, 36) - int("A000", 36) + 10_000
    return 0


def _find_polymer_atoms(
    atoms: Table, record_types: NDArray[np.bytes_], precedes_TER: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    """Return a mask of the atoms that belong to a polymer.

    `record_types` has the first four characters of each atom's record, and `precedes_TER` is
    whether a TER record follows it.

    A HETATM atom is included if its chain has ATOM records, a later ATOM or TER record is in that
    chain, and its residue is not a standard amino acid.
    """
    is_ATOM = record_types == b"ATOM"
    atom_indices = np.arange(len(record_types))
    is_run_start = np.r_[True, find_row_changes(atoms, "chain", "fragment_index")]
    run_starts = np.flatnonzero(is_run_start)
    run_indices = np.cumsum(is_run_start) - 1
    last_polymer_indices = np.maximum.reduceat(
        np.where(is_ATOM | precedes_TER, atom_indices, -1), run_starts
    )
    in_polymer = np.logical_or.reduceat(is_ATOM, run_starts)[run_indices] & (
        atom_indices <= last_polymer_indices[run_indices]
    )
    # A standard amino acid in HETATM records is a ligand.
    is_modified = ~np.isin(atoms["residue"][~is_ATOM], _STANDARD_RESIDUE_NAMES)
    in_polymer[~is_ATOM] &= is_modified
    return np.asarray(in_polymer)


@functools.lru_cache(maxsize=1)
def _parse_box_record(line: bytes) -> NDArray[np.float64] | None:
    """Return the box vectors of the CRYST1 record `line`, or None if it defines no box."""
    return get_box_vectors(gemmi.read_pdb_string(line + b"\n").cell)


def get_box_vectors(unit_cell: gemmi.UnitCell) -> NDArray[np.float64] | None:
    """Return the edges of `unit_cell` as rows in Å, or None for a dummy of at most 1,000 Å³."""
    return (
        np.array(unit_cell.orth.mat.tolist()).T
        if unit_cell.is_crystal() and unit_cell.volume > 1000
        else None
    )


def parse_mmcif(content: bytes) -> StructureEntry:
    """Parse the content of an mmCIF file."""
    text = "\n".join(content.decode(errors="replace").splitlines())
    ends_in_atoms = bool(re.match(r"AT?O?M?\b|HETATM", text.rstrip().rpartition("\n")[2]))
    try:
        document = gemmi.cif.read_string(text, check_level=0)
    except (ValueError, RuntimeError) as error:
        raise ValueError(TRUNCATED_FILE_MESSAGE if ends_in_atoms else str(error)) from None
    return _create_cif_entry(list(document), is_unterminated=ends_in_atoms)


def parse_binary_cif(content: bytes) -> StructureEntry:
    """Parse BinaryCIF, which gemmi cannot read, by copying its columns into gemmi's CIF blocks."""
    cif_blocks = []
    for categories in decode_blocks(content, _USED_CATEGORIES):
        cif_block = gemmi.cif.Block("binary")
        for category_name, columns in categories.items():
            quoted_columns = {
                column_name: _quote_values(values) for column_name, values in columns.items()
            }
            cif_block.set_mmcif_category(f"_{category_name}", quoted_columns, raw=True)
        cif_blocks.append(cif_block)
    return _create_cif_entry(cif_blocks, is_unterminated=False)


def _quote_values(values: list[str]) -> list[str]:
    """Quote `values` for CIF, leaving the markers of missing values unquoted."""
    quoted_by_value = {value: gemmi.cif.quote(value) for value in set(values)}
    quoted_by_value |= {".": ".", "?": "?", "": "?"}
    return [quoted_by_value[value] for value in values]


def _create_cif_entry(
    cif_blocks: list[gemmi.cif.Block], *, is_unterminated: bool
) -> StructureEntry:
    """Convert CIF data blocks to an entry. Each further block with atoms adds further models."""
    coordinate_blocks = [
        block for block in cif_blocks if "_atom_site." in block.get_mmcif_category_names()
    ]
    structures = [_build_gemmi_structure(block) for block in coordinate_blocks]
    if not any(len(structure) for structure in structures):
        return _create_entry(gemmi.Structure(), [], {}, None)
    models = [
        (atoms, get_box_vectors(structure.cell))
        for structure in structures
        for atoms in _iter_cif_models(structure)
    ]
    atom_blocks = [
        AtomBlock(model_number, *model) for model_number, model in enumerate(models, start=1)
    ]
    atom_blocks[-1] = replace(
        atom_blocks[-1], is_unterminated=is_unterminated, is_chain_unterminated=is_unterminated
    )
    header = structures[0]
    chain_id_by_label = {
        subchain.subchain_id(): chain.name for chain in header[0] for subchain in chain.subchains()
    }
    sequences = {
        chain_id_by_label.get(subchain_id, f"labelled {subchain_id}").encode(): entity.full_sequence
        for entity in header.entities
        for subchain_id in entity.subchains
        if entity.full_sequence
    }
    # The rows with occupancy_flag 1 are unobserved residues; only those of model 1 are counted.
    unobserved_rows = coordinate_blocks[0].find(
        f"_{_UNOBSERVED_CATEGORY}.", ["PDB_model_num", "occupancy_flag"]
    )
    unobserved_count = (
        sum(list(row) == ["1", "1"] for row in unobserved_rows) if unobserved_rows else None
    )
    return _create_entry(header, atom_blocks, sequences, unobserved_count)


def _build_gemmi_structure(block: gemmi.cif.Block) -> gemmi.Structure:
    """Build a structure from `block`, erasing unused categories and adding default columns."""
    for category in block.get_mmcif_category_names():
        if category.strip("_.").casefold() not in _USED_CATEGORIES:
            block.find_mmcif_category(category).erase()
    atoms = block.find_mmcif_category("_atom_site.")
    column_names = {tag.removeprefix("_atom_site.").casefold() for tag in atoms.tags}
    for column_name in _REQUIRED_COLUMNS:
        if not column_names & {
            column_name.casefold(),
            f"label_{column_name}",
            f"auth_{column_name}",
        }:
            missing_name = (
                column_name if column_name.startswith("Cartn") else f"label_{column_name}"
            )
            raise ValueError(
                f"the atom table has no column _atom_site.{missing_name}, which is required"
            )
    atoms.ensure_loop()
    for column_name, default_value in _COLUMN_DEFAULTS.items():
        if column_name not in column_names:
            atoms.loop.add_columns([f"_atom_site.{column_name}"], default_value)
    structure = gemmi.make_structure_from_block(block)
    structure.add_entity_types()
    return structure


def _iter_cif_models(structure: gemmi.Structure) -> Iterator[Table]:
    """Yield the table of atoms of each model in `structure`."""
    flat_structure: Any = gemmi.FlatStructure(structure)
    flat_structure.strings_as_numbers = False
    atoms = {
        "chain": flat_structure.chain_ids.copy(),
        "segment": np.zeros(len(flat_structure.pos), "S8"),
        "residue": flat_structure.residue_names.copy(),
        "atom": flat_structure.atom_names.copy(),
        "number": flat_structure.resnums.copy(),
        "insertion": flat_structure.icodes.astype(np.uint8),
        "altloc": flat_structure.altlocs.astype(np.uint8),
        "fragment_index": np.cumsum(
            np.r_[False, flat_structure.subchains[1:] != flat_structure.subchains[:-1]]
        ),
        "xyz": flat_structure.pos.round(3).astype(
            np.float32
        ),  # bit-identical for every file format
        "in_polymer": flat_structure.entity_type == gemmi.EntityType.Polymer.value,
    }
    boundaries = np.flatnonzero(np.diff(flat_structure.model_num)) + 1
    for start, stop in zip([0, *boundaries], [*boundaries, len(flat_structure.pos)], strict=True):
        model_atoms = select_rows(atoms, slice(start, stop))
        # gemmi merges the residues of a chain that have the same number. Sorting by serial number
        # separates them again.
        CA_atoms = select_rows(
            model_atoms, (model_atoms["atom"] == b"CA") & (model_atoms["altloc"] == 0)
        )
        if not find_row_changes(CA_atoms, "chain", "number", "insertion", "residue").all():
            model_atoms = select_rows(
                model_atoms, flat_structure.serials[start:stop].argsort(kind="stable")
            )
        yield model_atoms


def _create_entry(
    header: gemmi.Structure,
    blocks: list[AtomBlock],
    declared_sequences: dict[bytes, list[str]],
    unobserved_count: int | None,
) -> StructureEntry:
    """Combine `blocks` with the metadata that gemmi parsed into `header`."""
    r_factors = (
        r_factor
        for refinement in header.meta.refinement
        for r_factor in (refinement.r_work, refinement.r_all)
        if r_factor > 0
    )
    return StructureEntry(
        blocks,
        resolution=header.resolution or math.nan,
        r_factor=next(r_factors, math.nan),
        parent_residues={
            residue.res_id.name: residue.parent_comp_id for residue in header.mod_residues
        },
        declared_sequences=declared_sequences,
        unobserved_count=unobserved_count,
        is_simulation_frame=header.spacegroup_hm in ("P 1", "")
        and not (header.resolution or declared_sequences),
    )
