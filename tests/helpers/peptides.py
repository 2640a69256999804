"""Build small protein structures from torsion angles or coordinates, and write them as files."""

from typing import NamedTuple

import msgpack
import numpy as np
import pytest

from tevol.alphabet import AMINO_ACIDS, THREE_LETTER_CODES
from tevol.structures.reader import read_structure
from tevol.structures.sources import StructureSource

# These are backbone torsion angles (phi, psi), in degrees.
HELIX_TORSIONS = (-60, -45)
STRAND_TORSIONS = (-135, 135)
PII_TORSIONS = (-70, 145)  # polyproline II
LEFT_HELIX_TORSIONS = (60, 35)

RESIDUE_NAMES = dict(zip(AMINO_ACIDS, THREE_LETTER_CODES, strict=True))


class Atom(NamedTuple):
    """An atom holds the fields of one ATOM or HETATM record of a PDB file."""

    name: str
    residue: str  # the three-letter residue name
    number: int  # the residue number
    xyz: np.ndarray  # in Å
    chain: str = "A"
    insertion: str = ""
    altloc: str = ""
    record: str = "ATOM"
    segment: str = ""


def compute_atom_position(a, b, c, length, angle, torsion):
    """Compute the position d of an atom that is bonded to `c`, from its internal coordinates.

    `length` is the distance c-d in Å. `angle` (b-c-d) and `torsion` (a-b-c-d) are in degrees.
    """
    axis = (c - b) / np.linalg.norm(c - b)
    normal = np.cross(b - a, axis)
    normal /= np.linalg.norm(normal)
    angle_radians, torsion_radians = np.radians([angle, torsion])
    radial = np.cos(torsion_radians) * np.cross(normal, axis) + np.sin(torsion_radians) * normal
    return c + length * (np.sin(angle_radians) * radial - np.cos(angle_radians) * axis)


def build_peptide(sequence, torsions, chain="A", shift=(0, 0, 0)):
    """Build the atoms of `sequence` with ideal geometry, and with side chains truncated at CG.

    `torsions` has one (phi, psi) per residue, in degrees. `shift` is a translation in Å.
    """
    C, N, CA = np.array([[-0.7, 1.13, 0], [0, 0, 0], [1.46, 0, 0]]) + shift
    atoms = []
    residues = zip(sequence, torsions, strict=True)
    for residue_number, (amino_acid, (phi, psi)) in enumerate(residues, start=1):
        C = compute_atom_position(C, N, CA, 1.52, 111, phi)
        positions = {
            "N": N,
            "CA": CA,
            "C": C,
            "O": compute_atom_position(N, CA, C, 1.23, 120.5, psi + 180),
        }
        if amino_acid != "G":
            positions["CB"] = compute_atom_position(C, N, CA, 1.53, 110.5, -122.5)
        if amino_acid not in "GA":
            positions["CG"] = compute_atom_position(N, CA, positions["CB"], 1.52, 114, -60)
        atoms += [
            Atom(atom_name, RESIDUE_NAMES[amino_acid], residue_number, xyz, chain)
            for atom_name, xyz in positions.items()
        ]
        N = compute_atom_position(N, CA, C, 1.33, 116, psi)
        CA = compute_atom_position(CA, C, N, 1.46, 122, 180)
    return atoms


def build_helix(sequence="MKELAEKLWRAMG", **options):
    """Build the atoms of an ideal alpha helix. `options` are passed to `build_peptide`."""
    return build_peptide(sequence, [HELIX_TORSIONS] * len(sequence), **options)


def build_random_peptide(seed, length):
    """Build `length` residues from random helix, strand and turn segments.

    Each segment type has its preferred amino acids. The chain may intersect itself.
    """
    rng = np.random.RandomState(seed)
    segment_types = [
        (HELIX_TORSIONS, "AELMKQR", 8),
        (STRAND_TORSIONS, "VIYFTWC", 4),
        (PII_TORSIONS, "PSDH", 2),
        (LEFT_HELIX_TORSIONS, "GN", 1),
    ]
    sequence = []
    torsions = []
    while len(sequence) < length:
        type_index = rng.randint(len(segment_types))
        mean_torsions, preferred_amino_acids, segment_length = segment_types[type_index]
        sequence += list(rng.choice(list(preferred_amino_acids * 3 + AMINO_ACIDS), segment_length))
        torsions += list(mean_torsions + rng.normal(0, 6, (segment_length, 2)))
    return build_peptide(sequence[:length], torsions[:length])


def build_ca_trace(residue_codes, xyz):
    """Build a chain that has only CA atoms, at the coordinates `xyz` (site, 3)."""
    return [
        Atom("CA", THREE_LETTER_CODES[code], site + 1, xyz[site])
        for site, code in enumerate(residue_codes)
    ]


def format_pdb(atoms):
    """Format `atoms` as the coordinate records of a PDB file."""
    lines = []
    for serial, atom in enumerate(atoms, start=1):
        x, y, z = atom.xyz
        segment_field = f"{atom.segment:>10}" if atom.segment else ""
        lines.append(
            f"{atom.record:6}{serial:5}  {atom.name:3}{atom.altloc:1}{atom.residue.rjust(3):4}"
            f"{atom.chain:1}{atom.number:4}{atom.insertion:1}   "
            f"{x:8.3f}{y:8.3f}{z:8.3f}  1.00  0.00{segment_field}\n"
        )
    return "".join(lines)


def encode_binary_cif(document):
    """Encode a gemmi CIF `document` as BinaryCIF bytes, with every column as a StringArray."""
    int32_encoding = [{"kind": "ByteArray", "type": 3}]

    def encode_column(name, values):
        """Encode the CIF column `name` as a StringArray, with None as `?` and False as `.`."""
        strings = [{None: "?", False: "."}.get(value, value) for value in values]
        encoding = {
            "kind": "StringArray",
            "stringData": "".join(strings),
            "offsets": np.cumsum([0, *map(len, strings)]).astype("<i4").tobytes(),
            "offsetEncoding": int32_encoding,
            "dataEncoding": int32_encoding,
        }
        indices = np.arange(len(strings), dtype="<i4").tobytes()
        return {"name": name, "data": {"data": indices, "encoding": [encoding]}}

    def encode_category(block, name):
        columns = block.get_mmcif_category(name)
        return {
            "name": name.rstrip("."),
            "rowCount": len(next(iter(columns.values()))),
            "columns": [encode_column(*column) for column in columns.items()],
        }

    blocks = [
        {"categories": [encode_category(block, name) for name in block.get_mmcif_category_names()]}
        for block in document
    ]
    return msgpack.packb({"dataBlocks": blocks})


def write_pdb_or_skip(path, atoms):
    """Write `atoms` to the PDB file `path`, or skip the test if its reader, gemmi, is missing."""
    pytest.importorskip("gemmi")
    return write_pdb(path, atoms)


def write_pdb(path, atoms):
    """Write `atoms`, which are `Atom` records or the file's text, to `path`. Return `path`."""
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_text(atoms if isinstance(atoms, str) else format_pdb(atoms))
    return path


def read_structure_file(path):
    """Read the structure at `path` with tevol's reader."""
    return read_structure(StructureSource.from_name(path))
