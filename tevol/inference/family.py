"""Load a family: an alignment, mapped to the sites of the conformation of its sequences."""

import math
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tevol.alphabet import ALPHABET_SIZE, GAP, Floats
from tevol.errors import InputError
from tevol.inference.column_mapping import MIN_MATCH_Z_SCORE, match_columns
from tevol.inference.similarity import MIN_PROFILE_IDENTITY, compute_excess_identity
from tevol.io.alignment import UNKNOWN_RESIDUE, Alignment, build_alignment, read_alignment
from tevol.io.sequence_arrays import (
    to_strings_or_residue_codes,
    validate_residue_codes,
    validate_sequence_length,
)
from tevol.model.compact import create_compact_conformation
from tevol.model.conformation import Conformation
from tevol.model.conformation_files import read_conformation
from tevol.model.contact_graph import ContactGraph
from tevol.model.random_energy import validate_compact_length
from tevol.structures.conformation import read_protein
from tevol.structures.contacts import ContactRule, find_contacts
from tevol.structures.protein import RESIDUE_SYMBOLS, Protein
from tevol.structures.sources import is_structure_name

# The alignment column of each residue of a conformation, or -1 for a residue without one.
ColumnIndices = NDArray[np.int64]
# The fraction of the shorter of the structure and the median sequence that must be aligned.
MIN_MAPPED_FRACTION = 0.5
_MIN_PROFILE_DEPTH = 20  # the number of sequences that a reliable profile needs
_MIN_LONG_RANGE_SEPARATION = 6
_MAX_COVARIATION_SAMPLE_SIZE = 2000  # sequences


@dataclass(frozen=True, eq=False)
class Family:
    """Aligned sequences on the sites of one conformation.

    The sites are the residues that are mapped to a column, and the residues in contact with those.
    """

    name: str  # identifies the alignment in messages
    sequences: NDArray[np.uint8]  # (sequence, site); GAP at a site that has no column
    conformation: Conformation
    # Indexed by mapped site, with the columns "column", "chain", "residue_number" and "amino_acid".
    column_map: pd.DataFrame
    column_count: int  # in the alignment, including unmapped columns
    native_sequence: str = ""  # the structure's sequence, if it is a member of the family
    header_tags: dict[str, str] = field(default_factory=dict)  # from the alignment's record titles
    structure_warnings: dict[str, int] = field(default_factory=dict)  # from reading the structure
    mapping_warning: str = ""

    @property
    def graph(self) -> ContactGraph:
        return ContactGraph(self.conformation.length, self.conformation.contacts)


def load_family(
    alignment: Any,
    conformation: str | os.PathLike[str] | int,
    rule: ContactRule | None = None,
    *,
    align: bool = True,
    base_directory: Path = Path(),
) -> Family:
    """Load `alignment` and `conformation`, as `infer` accepts them, and map columns to sites.

    Relative paths are resolved against `base_directory`. `rule` and `align` apply only to a protein
    structure, and a `rule` for a lattice conformation is an error.
    """
    if not isinstance(conformation, str | os.PathLike | int | np.integer):
        raise InputError(
            "`conformation` must be a file path or the integer index of a compact fold, got a "
            f"value of type {type(conformation).__name__}."
        )
    source = os.fspath(conformation) if isinstance(conformation, os.PathLike) else conformation
    if isinstance(source, str) and is_structure_name(source):
        protein, warning_counts = read_protein(source, base_directory, rule or ContactRule())
        alignment_name, parsed_alignment = _load_alignment(
            alignment, len(protein), base_directory, require_length=not align
        )
        family = _map_alignment_to_structure(
            alignment_name, parsed_alignment, protein, rule or ContactRule(), align=align
        )
        return replace(family, structure_warnings=warning_counts)
    if rule is not None:
        raise InputError(
            f"conformation={source!r} is a lattice conformation, which takes no contact rule; "
            "omit `atoms`, `cutoff` and `separation`."
        )
    if isinstance(source, str) and (not source.isdecimal() or (base_directory / source).exists()):
        fold = read_conformation(source, base_directory)
        alignment_name, parsed_alignment = _load_alignment(
            alignment, fold.length, base_directory, require_length=True
        )
    elif int(source) >= 0:
        alignment_name, parsed_alignment = _load_alignment(
            alignment, 0, base_directory, require_length=False
        )
        fold = create_compact_conformation(
            validate_compact_length(parsed_alignment.sequences.shape[1]), int(source)
        )
    else:
        raise InputError(f"`conformation` must be a non-negative compact fold index, got {source}.")
    residue_table = pd.DataFrame({"chain": "", "residue_number": np.arange(fold.length) + 1})
    columns = _map_columns_sequentially(parsed_alignment, fold.length)
    return _build_family(
        alignment_name, parsed_alignment, fold, columns, residue_table.assign(amino_acid="")
    )


def _load_alignment(
    source: Any, length: int, base_directory: Path, *, require_length: bool
) -> tuple[str, Alignment]:
    """Load `source`, a path, strings or an array, and return its display name and the alignment.

    If `require_length` is true, the alignment must match a conformation of `length` residues.
    """
    if isinstance(source, str | os.PathLike):
        alignment_name = os.fspath(source)
        path = base_directory / Path(source).expanduser()
        alignment = read_alignment(path, length, require_length_match=require_length)
    else:
        alignment_name = "the alignment"
        sequences = to_strings_or_residue_codes(source)
        if isinstance(sequences, list):
            records = (
                (f"Sequence {sequence_number}", "", sequence)
                for sequence_number, sequence in enumerate(sequences, start=1)
            )
            alignment = build_alignment(
                records, alignment_name, length, require_length_match=require_length, is_a2m=None
            )
        else:
            if require_length:
                validate_sequence_length(sequences, length)
            validate_residue_codes(
                sequences,
                UNKNOWN_RESIDUE + 1,
                f"A gap is {GAP}, and an unknown residue is {UNKNOWN_RESIDUE}.",
            )
            alignment = Alignment(
                sequences.astype(np.uint8), np.flatnonzero(sequences[0] != GAP), [], {}
            )
    if len(alignment.sequences) == 1:
        raise InputError(
            f"There is one sequence in {alignment_name}, but inference requires at least 2 "
            "sequences. For one sequence on each of many structures, use `tevol derive`."
        )
    return alignment_name, alignment


def _map_columns_sequentially(alignment: Alignment, length: int) -> ColumnIndices:
    """Return the column index in `alignment` of each of `length` residues, assigned in order.

    If `alignment` does not have exactly `length` columns, its `query_columns` (the columns of the
    first sequence's residues) are returned.
    """
    return np.arange(length) if alignment.sequences.shape[1] == length else alignment.query_columns


def _map_alignment_to_structure(
    alignment_name: str, alignment: Alignment, protein: Protein, rule: ContactRule, *, align: bool
) -> Family:
    """Map the columns of `alignment` to the residues of `protein`, with contacts under `rule`.

    If `align` is true, columns are mapped by profile alignment. They are mapped in order if `align`
    is false, or if the profile does not match but the sequences appear to be simulated.
    """
    contacts = find_contacts(protein, rule).astype(np.uint32)
    columns = _map_columns_sequentially(alignment, len(protein))
    is_family_member = False
    mapping_warning = ""
    if align:
        sequences = alignment.sequences
        column_count = alignment.sequences.shape[1]
        match = match_columns(sequences, protein.letters, protein.chain)
        mapped_count = np.count_nonzero(match.columns >= 0)
        mapped_chains_length = np.isin(protein.chain, protein.chain[match.columns >= 0]).sum()
        shorter_length = min(
            mapped_chains_length or len(protein), np.median((sequences < GAP).sum(axis=1))
        )
        is_family_member = match.z_score >= MIN_MATCH_Z_SCORE and bool(
            mapped_count >= MIN_MAPPED_FRACTION * shorter_length
        )
        if is_family_member:
            columns = match.columns
            mapping_warning = _describe_unmapped_columns(protein, match.columns, sequences)
        elif column_count == len(protein) and _is_consistent_with_contacts(sequences, contacts):
            mapping_warning = (
                f"The sequences do not resemble that of {protein.name}, but have the same length. "
                "Their columns were mapped to its residues, in order."
            )
        else:
            message = (
                f"{protein.name} does not match {alignment_name}; is it another protein? Of the "
                f"structure's {len(protein):,} residues, {mapped_count:,} align with the "
                f"{column_count:,} alignment columns, at a z-score of {match.z_score:.1f}. A match "
                f"requires a z-score of at least {MIN_MATCH_Z_SCORE:g} and at least 50% coverage "
                "of the shorter sequence."
            )
            if len(sequences) < _MIN_PROFILE_DEPTH:
                message += f" {len(sequences)} sequences may be too few to detect a match."
            if column_count == len(protein):
                message += (
                    " If the columns correspond one-to-one to the structure's residues, pass "
                    "--no-align (align=False)."
                )
            raise InputError(message)
    numbers_with_insertions = np.strings.add(protein.number.astype(str), protein.insertion)
    residue_table = pd.DataFrame(
        {
            "chain": protein.chain,
            "residue_number": numbers_with_insertions if any(protein.insertion) else protein.number,
            "amino_acid": [RESIDUE_SYMBOLS[code] for code in protein.letters],
        }
    )
    if not (columns[contacts] >= 0).all(axis=1).any():
        raise InputError(
            f"The residues of {protein.name} that are mapped to {alignment_name} have no contacts "
            f"under the contact rule ({rule}); at least 1 contact is required."
        )
    contacts = contacts[(columns[contacts] >= 0).any(axis=1)]
    sites = np.union1d(contacts, np.flatnonzero(columns >= 0))
    conformation = Conformation(
        protein.name,
        protein.get_coordinates("CA")[sites],
        sites.searchsorted(contacts).astype(np.uint32),
    )
    residue_table = residue_table.iloc[sites].reset_index(drop=True)
    native_sequence = "".join(residue_table["amino_acid"]) if is_family_member else ""
    return _build_family(
        alignment_name,
        alignment,
        conformation,
        columns[sites],
        residue_table,
        native_sequence=native_sequence,
        mapping_warning=mapping_warning,
    )


def _describe_unmapped_columns(
    protein: Protein, columns: ColumnIndices, sequences: NDArray[np.uint8]
) -> str:
    """Return a warning if over 25% of the columns with occupancy above 50% are unmapped, or "".

    The occupancy of a column is the fraction of `sequences` (sequence, column) that have a residue
    in it. `columns` has the column index of each residue of `protein`, or -1.
    """
    has_high_occupancy = np.count_nonzero(sequences < GAP, axis=0) > len(sequences) / 2
    is_unmapped = has_high_occupancy.copy()
    is_unmapped[columns[columns >= 0]] = False
    if is_unmapped.sum() <= has_high_occupancy.sum() / 4:
        return ""
    message = f"{is_unmapped.sum():,} well-filled columns have no residue in {protein.name}."
    if unmapped_chains := sorted(set(protein.chain) - set(protein.chain[columns >= 0])):
        message += (
            f" No column is mapped to chain {', '.join(unmapped_chains[:10])}. If the alignment "
            "concatenates chains, list them in the same order, as in FILE:B,A."
        )
    return message


def _build_family(
    alignment_name: str,
    alignment: Alignment,
    conformation: Conformation,
    columns: ColumnIndices,
    residue_table: pd.DataFrame,
    **family_fields: Any,
) -> Family:
    """Build a `Family` from the `columns` of `alignment`, one for each site of `conformation`.

    `residue_table` has one row for each site. The 1-based "column" is inserted into it in place.
    """
    sequences = alignment.sequences.take(columns, axis=1)
    sequences[:, columns < 0] = GAP
    residue_table.insert(0, "column", columns + 1)
    column_count = alignment.sequences.shape[1]
    return Family(
        alignment_name,
        sequences,
        conformation,
        residue_table[columns >= 0],
        column_count,
        header_tags=alignment.title_tags,
        **family_fields,
    )


def _is_consistent_with_contacts(
    sequences: NDArray[np.uint8], contacts: NDArray[np.uint32]
) -> bool:
    """Test whether `sequences` could have been simulated on a structure with these `contacts`.

    Simulated sequences need not resemble the native sequence. However, either all their columns
    have the same amino acid frequencies, unlike any real family, or they covary at the contacts.
    """
    if compute_excess_identity(sequences, np.ones(len(sequences))) < MIN_PROFILE_IDENTITY:
        return True
    long_range_contacts = contacts[contacts[:, 1] - contacts[:, 0] >= _MIN_LONG_RANGE_SEPARATION]
    contact_count = len(long_range_contacts)
    if not contact_count:
        return False
    # The control pairs have the same sites, with the partners permuted between contacts.
    control_pairs = np.c_[
        long_range_contacts[:, 0], np.random.default_rng(0).permutation(long_range_contacts[:, 1])
    ]
    subsample = sequences[:: math.ceil(len(sequences) / _MAX_COVARIATION_SAMPLE_SIZE)]
    exceedance_count = np.count_nonzero(
        _compute_covariation(subsample, long_range_contacts)
        > _compute_covariation(subsample, control_pairs)
    )
    # This is a one-sided sign test at 3.5 standard deviations.
    return bool(exceedance_count > (contact_count + 3.5 * contact_count**0.5) / 2)


def _compute_covariation(sequences: NDArray[np.uint8], site_pairs: NDArray[np.uint32]) -> Floats:
    """Compute Pearson's χ² of the amino acids at each of `site_pairs`, minus its null mean.

    `sequences` (sequence, site) holds residue codes, and `site_pairs` (pair, 2) site indices. Gaps
    and unknown residues are excluded. A pseudocount of 1 is added to each denominator.
    """
    chi_squared_values = []
    for i, j in site_pairs:
        observed_counts = np.zeros((UNKNOWN_RESIDUE + 1, UNKNOWN_RESIDUE + 1))
        np.add.at(observed_counts, (sequences[:, i], sequences[:, j]), 1)
        observed_counts = observed_counts[:ALPHABET_SIZE, :ALPHABET_SIZE]
        expected_counts = np.outer(observed_counts.sum(axis=1), observed_counts.sum(axis=0)) / max(
            observed_counts.sum(), 1
        )
        chi_squared_values.append(
            (
                ((observed_counts - expected_counts) ** 2 - expected_counts) / (expected_counts + 1)
            ).sum()
        )
    return np.array(chi_squared_values)
