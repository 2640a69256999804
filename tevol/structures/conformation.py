"""Load a sweep's conformation by name, from either a lattice walk or a structure file."""

from pathlib import Path

import numpy as np

from tevol.model.conformation import Conformation
from tevol.model.conformation_files import read_conformation
from tevol.structures.contacts import ContactRule, find_contacts
from tevol.structures.protein import Protein
from tevol.structures.reader import read_structure
from tevol.structures.sources import StructureSource, is_structure_name
from tevol.structures.warning_counts import emit_structure_warning

_MISSING_ATOM_WARNINGS = {"unbuilt_atoms", "without_backbone", "without_side_chain"}
# These warnings do not affect a graph of CA contacts.
_WARNINGS_IGNORED_FOR_CA = {
    "alternate_atoms",
    "hydrogens",
    "other_residues",
    "renamed",
    "unknown",
    *_MISSING_ATOM_WARNINGS,
}


def load_conformation(conformation_name: str, base_directory: Path = Path()) -> Conformation:
    """Load `conformation_name`, resolving a relative path against `base_directory`.

    A structure has one site for each residue in its file, and CA contacts within 6.5 Å.
    """
    if not is_structure_name(conformation_name):
        return read_conformation(conformation_name, base_directory)
    protein, warning_counts = read_protein(conformation_name, base_directory, ContactRule())
    emit_structure_warning(warning_counts, f"{conformation_name}: ")
    contacts = find_contacts(protein, ContactRule()).astype(np.uint32)
    return Conformation(conformation_name, protein.get_coordinates("CA").round(3), contacts)


def read_protein(
    source_name: str, base_directory: Path, rule: ContactRule
) -> tuple[Protein, dict[str, int]]:
    """Read the structure `source_name`, with the warning counts that affect contacts by `rule`."""
    protein, warning_counts, *_ = read_structure(
        StructureSource.from_name(source_name, base_directory)
    )
    ignored_keys = (
        _WARNINGS_IGNORED_FOR_CA
        if rule.atoms == "CA"
        else _WARNINGS_IGNORED_FOR_CA - _MISSING_ATOM_WARNINGS
    )
    return protein, {key: count for key, count in warning_counts.items() if key not in ignored_keys}
