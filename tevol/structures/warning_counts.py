"""Describe and report the counts of what the structure reader omits, renames or repairs."""

from collections.abc import Mapping
from typing import Any

from tevol.errors import emit_warning

# The keys are stored as corpus variables, and are column names of score tables.
READ_WARNING_DESCRIPTIONS = {
    "other_models": "models after the first, left out",
    "alternate_atoms": "atoms of alternate locations after the first, left out",
    "hydrogens": "hydrogens and dummy atoms, left out",
    "other_residues": "waters, ions, ligands and nucleotides, left out",
    "without_CA": "amino acids with no CA atom, left out",
    "unbuilt_atoms": "atoms at a placeholder position or far from their residue, left out",
    "without_atoms": "residues that the header declares, and that have no atoms",
    "renamed": "modified or renamed residues, read as their parent amino acids",
    "unknown": "amino acids with no known parent, whose contacts have no energy",
    "without_backbone": "residues that lack N, C or O",
    "without_side_chain": "residues that lack their side chain",
    "breaks": "chain breaks",
    "joined_blocks": "blocks after an END or a MODEL, read as further chains",
    "parted_chains": "chains that have no id of their own, and were given one",
    "unwrapped": "residues moved across the periodic box, to make the structure whole",
}
WARNING_DESCRIPTIONS = READ_WARNING_DESCRIPTIONS | {
    "filtered_chains": "chains that are too short or excluded, left out"
}


class StructureRemark(UserWarning):
    """A warning that counts what was omitted from structure files, or was repaired in them.

    Waters, hydrogens and alternate locations are examples. Most real files contain some, so this
    warning has a separate category, which you can ignore without hiding other warnings.

    Examples
    --------
    >>> import warnings
    >>> with warnings.catch_warnings(action="ignore", category=tevol.StructureRemark):
    ...     scores = tevol.score("7rsa.pdb")
    """


def format_warning_counts(warning_counts: Mapping[Any, Any]) -> list[str]:
    """Return a line of the form "Description: count" for each nonzero entry of `warning_counts`."""
    return [
        f"{description[0].upper()}{description[1:]}: {int(warning_counts[warning_key]):,}"
        for warning_key, description in WARNING_DESCRIPTIONS.items()
        if warning_counts.get(warning_key)
    ]


def emit_structure_warning(warning_counts: Mapping[Any, Any], prefix: str = "") -> None:
    """Emit one `StructureRemark` for the nonzero `warning_counts`, with `prefix` on each line."""
    if lines := format_warning_counts(warning_counts):
        emit_warning("\n".join(prefix + line for line in lines), StructureRemark)
