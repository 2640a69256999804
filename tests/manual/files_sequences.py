"""This module registers small alignments and their folds, for the pages on folding and `infer`."""

from pathlib import Path

import numpy as np
from example_files import register_example
from helpers.peptides import build_ca_trace, build_random_peptide, write_pdb_or_skip
from helpers.planted import sample_with_fields
from scipy.spatial.distance import cdist

import tevol
from tevol.alphabet import AMINO_ACIDS
from tevol.model.matrices import load_matrix

FAMILY_COUNT = 10  # the minimum for which a joint fit has error bars


def decode_sequences(sequences):
    """Convert the residue codes `sequences` (sequence, site) to a list of strings."""
    return ["".join(row) for row in np.array(list(AMINO_ACIDS))[sequences]]


def format_fasta(sequences, title_prefix):
    """Format residue codes as FASTA, with titles of `title_prefix` and a number from 1."""
    return "".join(
        f">{title_prefix}{number}\n{sequence}\n"
        for number, sequence in enumerate(decode_sequences(sequences), start=1)
    )


def create_planted_family(seed, sequence_count, length=50):
    """Return sequences sampled with site fields, and a CA trace that has the first of them."""
    xyz = np.array([atom.xyz for atom in build_random_peptide(seed, length) if atom.name == "CA"])
    contacts = np.argwhere(np.triu(cdist(xyz, xyz) < 6.5, 2))
    rng = np.random.default_rng(seed)
    fields = rng.normal(0, 2, (length, 20))
    sequences = sample_with_fields(
        load_matrix("MJ") / 90, fields, contacts, sequence_count, rng, sweep_count=10
    )
    return sequences, build_ca_trace(sequences[0], xyz)


def sample_lattice_cell():
    return tevol.sample("MJ", 0, length=27, T_evol=30, composition="uniform", N_seq=5)


@register_example("family.sto")
def write_family_alignment():
    sequences, _ = create_planted_family(0, 1000)
    records = "".join(
        f"seq{number:<6}{sequence}\n"
        for number, sequence in enumerate(decode_sequences(sequences), start=1)
    )
    Path("family.sto").write_text(f"# STOCKHOLM 1.0\n{records}//\n")


@register_example("1abc.pdb")
def write_family_structure():
    """Write the structure that belongs to family.sto."""
    _, atoms = create_planted_family(0, 1000)
    write_pdb_or_skip(Path("1abc.pdb"), atoms)


@register_example("families")
def write_families():
    for seed in range(1, FAMILY_COUNT + 1):
        sequences, atoms = create_planted_family(seed, 200)
        write_pdb_or_skip(Path(f"families/family{seed}.pdb"), atoms)
        Path(f"families/family{seed}.fasta").write_text(format_fasta(sequences, "seq"))


@register_example("table.csv")
def write_family_table():
    """Write the table of the files in the example `families`, which a page must also request."""
    stems = [f"families/family{seed}" for seed in range(1, FAMILY_COUNT + 1)]
    rows = "".join(f"{stem}.fasta,{stem}.pdb:A\n" for stem in stems)
    Path("table.csv").write_text(f"alignment,conformation\n{rows}")


@register_example("fold.csv")
def write_lattice_fold():
    np.savetxt("fold.csv", sample_lattice_cell().xyz, "%d", ",", header="x,y,z", comments="")


@register_example("designs.fasta")
def write_designs():
    """Write sequences that were sampled on the fold in fold.csv."""
    Path("designs.fasta").write_text(format_fasta(sample_lattice_cell().sequences, "design"))
