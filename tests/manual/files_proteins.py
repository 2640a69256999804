"""This module registers small synthetic structures under the names of the manual's real ones."""

from pathlib import Path

import numpy as np
from example_files import register_example
from helpers.peptides import RESIDUE_NAMES, build_random_peptide, write_pdb_or_skip

import tevol


def build_substituted_peptide(seed, length, amino_acid_by_number):
    """Build a random peptide with given amino acids at the residue numbers that examples mutate."""
    return [
        atom._replace(residue=RESIDUE_NAMES[amino_acid_by_number[atom.number]])
        if atom.number in amino_acid_by_number
        else atom
        for atom in build_random_peptide(seed, length)
    ]


RNASE_ATOMS = build_substituted_peptide(1, 60, {46: "F", 47: "V"})
MODEL_NUMBERS = range(1, 5)


@register_example("7rsa.pdb")
def write_7rsa():
    write_pdb_or_skip(Path("7rsa.pdb"), RNASE_ATOMS)


@register_example("1ctf.pdb")
def write_1ctf():
    write_pdb_or_skip(Path("1ctf.pdb"), build_substituted_peptide(2, 70, {63: "A", 68: "V"}))


def write_models(output_directory, native_atoms):
    """Write copies of `native_atoms` with coordinate noise that grows with the model number."""
    for number in MODEL_NUMBERS:
        offsets = np.random.default_rng(number).normal(0, 0.05 * number, (len(native_atoms), 3))
        model_atoms = [
            atom._replace(xyz=atom.xyz + offset)
            for atom, offset in zip(native_atoms, offsets, strict=True)
        ]
        write_pdb_or_skip(Path(output_directory, f"model{number}.pdb"), model_atoms)


@register_example("decoys")
def write_decoys():
    write_models("decoys", RNASE_ATOMS)


@register_example("1aaj")
def write_ranking_target():
    """Write a target for `rank`: a directory with a native structure and its models."""
    native_atoms = build_random_peptide(3, 50)
    write_pdb_or_skip(Path("1aaj/native.pdb"), native_atoms)
    write_models("1aaj", native_atoms)


@register_example("quality.tsv")
def write_quality_table():
    rows = [
        f"1aaj\tmodel{number}.pdb\t{1 - number / 20}\t{1 - number / 10}\n"
        for number in MODEL_NUMBERS
    ]
    Path("quality.tsv").write_text("target\tfile\ttm_score\tgdt_ts\n" + "".join(rows))


@register_example("structures")
def write_structures():
    for seed in range(30):
        write_pdb_or_skip(Path(f"structures/p{seed:02}.pdb"), build_random_peptide(seed, 40 + seed))


@register_example("corpus.zarr", dependencies=["structures"])
def write_corpus():
    tevol.survey("structures", "corpus.zarr", progress=False)
