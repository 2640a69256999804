"""Map residue names to amino acids, and atom names to backbone indices and radii."""

import functools

from Bio.Data.PDBData import protein_letters_3to1_extended

from tevol.alphabet import GAP, THREE_LETTER_CODES, get_residue_code
from tevol.structures.protein import BACKBONE_ATOMS

# Names from Amber, CHARMM and GROMACS. The PDB uses some of them for much rarer residues.
_PROTONATION_STATE_NAMES = {
    "H": "HSD HSE HSP HID HIE HIP",
    "C": "CYX CYM CY2",
    "D": "ASH AS4",
    "E": "GLH GL4",
    "K": "LYN LSN LYP",
    "Q": "QLN",
    "R": "ARN",
    "Y": "TYM",
}
# MCPB.py names a metal's ligand by its first and last letters and a digit: HID becomes HD1.
# TR can be THR or TYR, so it has no parent amino acid.
_METAL_LIGAND_NAMES = "HID HIE HIP HIS CYM CYS CYX ASP ASH GLU GLH ASN GLN MET SER LYS LYN TYM GLY"
FORCE_FIELD_NAMES = {
    name: amino_acid
    for amino_acid, names in _PROTONATION_STATE_NAMES.items()
    for name in names.split()
}
FORCE_FIELD_NAMES |= {
    ligand_name: FORCE_FIELD_NAMES.get(name) or protein_letters_3to1_extended[name]
    for name in _METAL_LIGAND_NAMES.split()
    for ligand_name in (f"{name[0]}{name[2]}{digit}" for digit in range(1, 10))
    if ligand_name not in protein_letters_3to1_extended
}
_PARENT_AMINO_ACIDS = (
    protein_letters_3to1_extended | {"SEC": "C", "PYL": "K", "UNK": "X"} | FORCE_FIELD_NAMES
)
_UNMODIFIED_RESIDUE_NAMES = {*THREE_LETTER_CODES, *FORCE_FIELD_NAMES}
_TERMINAL_OXYGEN_ALIASES = {"OT1": "O", "OC1": "O", "O1": "O"}  # at the C terminus
# Rosetta's centroid and virtual N, and the side-chain beads of CABS and Martini.
_PSEUDO_ATOMS = {"CEN", "NV", "SC", "SC1", "SC2", "SC3", "SC4", "SC5"}

# Chothia's radii in Å, as NACCESS uses them. They include the bonded hydrogens.
_RADIUS_BY_ELEMENT = {"C": 1.87, "N": 1.65, "O": 1.40, "S": 1.85, "P": 1.90}
_TRIGONAL_CARBON_RADIUS = 1.76
_LYSINE_NZ_RADIUS = 1.50
_DEFAULT_RADIUS = 1.80
# Prefixes of atom names, by amino acid.
_TRIGONAL_SIDE_CHAIN_CARBONS = {
    **dict.fromkeys("FHWY", ("CG", "CD", "CE", "CZ", "CH")),
    **{"R": ("CZ",), "D": ("CG",), "N": ("CG",), "E": ("CD",), "Q": ("CD",)},
}


def normalize_residue_name(residue_name: str) -> str:
    """Remove the character that force fields add for a state (LYSH, CYS2) or a terminus (NLYS)."""
    # A suffix denotes a protonation or bonding state, and a prefix a variant such as a terminus.
    if len(residue_name) == 4 and residue_name[:3] in _UNMODIFIED_RESIDUE_NAMES:
        return residue_name[:3]
    if residue_name[:1] in "NCDP" and residue_name[1:] in _UNMODIFIED_RESIDUE_NAMES:
        return residue_name[1:]
    return residue_name


def is_modified(residue_name: str) -> bool:
    """Return whether `residue_name` is neither a standard amino acid nor a force field's alias."""
    return normalize_residue_name(residue_name) not in _UNMODIFIED_RESIDUE_NAMES


@functools.lru_cache(maxsize=10_000)
def get_parent_residue_code(residue_name: str, declared_parent: str = "") -> int | None:
    """Return the code of the standard amino acid that `residue_name` is or derives from.

    `declared_parent` is the three-letter parent that the file's header states, if any. The result
    is `GAP` for an amino acid with no standard parent, and None for an unrecognized name.
    """
    residue_name = normalize_residue_name(residue_name)
    if declared_parent in THREE_LETTER_CODES and (
        residue_name in FORCE_FIELD_NAMES or residue_name not in _PARENT_AMINO_ACIDS
    ):
        return get_residue_code(declared_parent)
    if residue_name not in _PARENT_AMINO_ACIDS:
        return None
    residue_code = get_residue_code(_PARENT_AMINO_ACIDS[residue_name])
    return GAP if residue_code is None else residue_code


@functools.lru_cache(maxsize=10_000)
def classify_atom(raw_residue_name: bytes, raw_atom_name: bytes) -> tuple[int, float]:
    """Return an atom's index in `BACKBONE_ATOMS` (-1 if it has none) and its radius in Å.

    The radius is 0 for a hydrogen or a dummy atom. The element is inferred from the atom name,
    because the element column is often empty, and a left-aligned CA would be read as calcium.
    """
    residue_name = raw_residue_name.decode(errors="replace").upper()
    atom_name = raw_atom_name.decode(errors="replace").upper()
    element = atom_name.lstrip("0123456789")[:1]
    amino_acid = _PARENT_AMINO_ACIDS.get(normalize_residue_name(residue_name), "X")
    canonical_name = (
        atom_name
        if is_modified(residue_name)
        else _TERMINAL_OXYGEN_ALIASES.get(atom_name, atom_name)
    )
    backbone_index = (
        BACKBONE_ATOMS.index(canonical_name) if canonical_name in BACKBONE_ATOMS else -1
    )
    # H and D are hydrogen isotopes; M, L and Q begin the names of virtual sites and pseudoatoms.
    if element in "HDMLQ" or atom_name in _PSEUDO_ATOMS:
        return backbone_index, 0.0
    if atom_name == "C" or atom_name.startswith(_TRIGONAL_SIDE_CHAIN_CARBONS.get(amino_acid, ())):
        return backbone_index, _TRIGONAL_CARBON_RADIUS
    if (amino_acid, atom_name) == ("K", "NZ"):
        return backbone_index, _LYSINE_NZ_RADIUS
    return backbone_index, _RADIUS_BY_ELEMENT.get(element, _DEFAULT_RADIUS)
