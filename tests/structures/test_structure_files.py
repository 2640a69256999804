"""Test the structure reader on the file variants that other programs write.

Each variant must parse to the same protein as the canonical file, or an error that names the cause.
"""

import numpy as np
import pytest
from helpers.peptides import (
    PII_TORSIONS,
    RESIDUE_NAMES,
    build_helix,
    build_peptide,
    encode_binary_cif,
    format_pdb,
    read_structure_file,
    write_pdb_or_skip,
)
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import tevol
from tevol import InputError
from tevol.structures.contacts import ATOM_SELECTIONS, ContactRule, find_contacts

gemmi = pytest.importorskip("gemmi")

SEQUENCE_A = "MKHLCEKLWRAMGDVIYNQF"
SEQUENCE_B = "KSTYNQFDHCWPRVIV"
CONTACT_SHIFT = np.array([0, 7, 5])  # Å; translates a helix to a position in contact with CHAIN_A
CHAIN_A = build_helix(SEQUENCE_A)
CHAIN_B = build_helix(SEQUENCE_B, chain="B", shift=CONTACT_SHIFT)
DIMER = CHAIN_A + CHAIN_B
DIMER_CA_TRACE = [atom for atom in DIMER if atom.name == "CA"]


@pytest.fixture(scope="module")
def load_atoms(tmp_path_factory):
    """Return a function that writes atoms or text to a file, and reads it as a LoadedStructure.

    Its `selector` is appended to the path, as in ":A" for a chain or "#2" for a model.
    """
    directory = tmp_path_factory.mktemp("files")

    def write_and_read_structure(atoms, selector="", file_name="a.pdb"):
        path = write_pdb_or_skip(directory / file_name, atoms)
        return read_structure_file(f"{path}{selector}")

    return write_and_read_structure


def summarize_structure(structure):
    """Return the sequence, the chain boundaries, and the contacts for each atom selection."""
    protein = structure.protein
    contacts = [find_contacts(protein, ContactRule.of(atoms)).tolist() for atoms in ATOM_SELECTIONS]
    chain_indices = np.unique(protein.chain, return_inverse=True)[1]
    return protein.sequence, np.flatnonzero(np.diff(chain_indices)).tolist(), contacts


def get_nonzero_warning_counts(structure):
    return {name: count for name, count in structure.warning_counts.items() if count}


def replace_fields(atoms, predicate=lambda _: True, **changes):
    """Return `atoms`, with the field values `changes` in those that satisfy `predicate`."""
    return [atom._replace(**changes) if predicate(atom) else atom for atom in atoms]


def translate_atoms(atoms, shift):
    """Round the coordinates of `atoms` to the precision of a PDB file, and add `shift` in Å."""
    return [atom._replace(xyz=atom.xyz.round(3) + shift) for atom in atoms]


def renumber_residues(atoms, offset, **changes):
    """Add `offset` to the residue numbers of `atoms`, and apply the field values `changes`."""
    return [atom._replace(number=atom.number + offset, **changes) for atom in atoms]


def rename_residues(atoms, names_by_number, **changes):
    """Rename the residues in `names_by_number`, and apply the field values `changes` to them."""
    return [
        atom._replace(residue=names_by_number[atom.number], **changes)
        if atom.number in names_by_number
        else atom
        for atom in atoms
    ]


def format_models(*models, model_numbers=range(1, 99)):
    """Format each list of atoms in `models` as a MODEL block of one PDB file."""
    return "".join(
        f"MODEL {model_number:8}\n{format_pdb(atoms)}ENDMDL\n"
        for model_number, atoms in zip(model_numbers, models, strict=False)
    )


def format_seqres(sequence, chain="A"):
    """Format the one-letter `sequence` as the SEQRES records of `chain`."""
    rows = [
        " ".join(RESIDUE_NAMES[amino_acid] for amino_acid in sequence[start : start + 13])
        for start in range(0, len(sequence), 13)
    ]
    return "".join(
        f"SEQRES {serial:3} {chain} {len(sequence):4}  {row}\n"
        for serial, row in enumerate(rows, 1)
    )


CHAIN_WITH_FOUR_LETTER_NAMES = rename_residues(
    CHAIN_A, {1: "NMET", 2: "LYSH", 3: "HISE", 5: "CYS2", 7: "LYSH", 20: "CPHE"}
)
CHAIN_WITH_HETATM = rename_residues(CHAIN_A, {1: "MSE", 12: "MSE", 16: "IIL"}, record="HETATM")
UNNAMED_CHAIN_A = replace_fields(CHAIN_A, chain="")
UNNAMED_CHAIN_B = replace_fields(CHAIN_B, chain="")
SECOND_CONFORMER = translate_atoms(
    replace_fields([atom for atom in CHAIN_A if atom.number in (4, 5)], altloc="B"), 1
)
# Each variant has the atoms or text of a file equivalent to DIMER, and its nonzero warning counts.
DIMER_VARIANTS = {
    "four-letter names": (CHAIN_WITH_FOUR_LETTER_NAMES + CHAIN_B, {"renamed": 6}),
    "constant pH and metal sites": (
        rename_residues(CHAIN_A, {3: "HD1", 5: "CM2", 6: "GL4", 14: "AS4", 19: "QLN"})
        + rename_residues(CHAIN_B, {8: "AP1", 9: "HE1", 10: "CX1"}),
        {"renamed": 8},
    ),
    "two-letter chain ids": (format_pdb(CHAIN_A) + format_pdb(CHAIN_B).replace(" B ", "AB "), {}),
    "lines that end after z": (format_pdb(DIMER).replace("  1.00  0.00", "").rstrip(), {}),
    "HETATM after its chain": (
        sorted(CHAIN_WITH_HETATM, key=lambda atom: atom.record) + CHAIN_B,
        {"renamed": 3},
    ),
    "HETATM after all chains": (
        format_pdb([atom for atom in CHAIN_WITH_HETATM + CHAIN_B if atom.record == "ATOM"])
        + "TER\n"
        + format_pdb([atom for atom in CHAIN_WITH_HETATM if atom.record == "HETATM"]),
        {"renamed": 3},
    ),
    "side chains listed last": (sorted(DIMER, key=lambda atom: atom.name in ("CB", "CG")), {}),
    "atoms sorted by name": (sorted(DIMER, key=lambda atom: atom.name), {}),
    "second conformer listed last": (
        replace_fields(CHAIN_A, lambda atom: atom.number in (4, 5), altloc="A")
        + CHAIN_B
        + SECOND_CONFORMER,
        {"alternate_atoms": 12},
    ),
    "concatenated files": (
        f"{format_pdb(CHAIN_A)}END\n{format_pdb(CHAIN_B)}END\n",
        {"joined_blocks": 1},
    ),
    "concatenated files with a MODEL each": (
        format_models(CHAIN_A, CHAIN_B, model_numbers=[1, 1]),
        {"joined_blocks": 1},
    ),
    "concatenated ensembles": (
        format_models(
            CHAIN_A,
            translate_atoms(CHAIN_A, 1),
            CHAIN_B,
            translate_atoms(CHAIN_B, 1),
            model_numbers=[1, 2, 1, 2],
        ),
        {"joined_blocks": 1, "other_models": 1},
    ),
    "concatenated files with the same chain id": (
        f"{format_pdb(CHAIN_A)}END\n{format_pdb(replace_fields(CHAIN_B, chain='A'))}END\n",
        {"joined_blocks": 1, "parted_chains": 2},
    ),
    "chains delimited by TER": (
        format_pdb(UNNAMED_CHAIN_A) + "TER\n" + format_pdb(renumber_residues(UNNAMED_CHAIN_B, 20)),
        {"parted_chains": 2},
    ),
    "chains delimited by residue numbers": (
        UNNAMED_CHAIN_A + UNNAMED_CHAIN_B,
        {"parted_chains": 2},
    ),
    "chains delimited by segment id": (
        replace_fields(CHAIN_A, chain="P", segment="PROA")
        + renumber_residues(CHAIN_B, 20, chain="P", segment="PROB"),
        {"parted_chains": 2},
    ),
}


@pytest.mark.parametrize("variant", DIMER_VARIANTS)
def test_pdb_variant_parses_to_the_same_protein_as_the_canonical_file(load_atoms, variant):
    atoms, expected_warning_counts = DIMER_VARIANTS[variant]
    structure = load_atoms(atoms)
    assert summarize_structure(structure) == summarize_structure(load_atoms(DIMER))
    assert get_nonzero_warning_counts(structure) == expected_warning_counts


def test_chain_without_a_unique_id_is_selected_by_its_assigned_id(load_atoms):
    for variant, chain_id in (
        ("chains delimited by segment id", "PROB"),
        ("chains delimited by TER", "2"),
        ("concatenated files with the same chain id", "A-2"),
    ):
        atoms, _ = DIMER_VARIANTS[variant]
        assert load_atoms(atoms, f":{chain_id}").protein.sequence == SEQUENCE_B
    assert load_atoms(CHAIN_WITH_FOUR_LETTER_NAMES, ":A").protein.sequence == SEQUENCE_A


def test_TER_at_a_chain_break_or_serials_in_the_segment_column_do_not_split_a_chain(load_atoms):
    broken_chain = [atom for atom in CHAIN_A if atom.number != 9]
    text_with_TER = (
        format_pdb([atom for atom in CHAIN_A if atom.number < 9])
        + "TER\n"
        + format_pdb([atom for atom in CHAIN_A if atom.number > 9])
    )
    atoms_with_serials = [
        atom._replace(segment=str(index)) for index, atom in enumerate(broken_chain)
    ]
    expected = summarize_structure(load_atoms(broken_chain))
    for atoms in (text_with_TER, atoms_with_serials):
        assert summarize_structure(load_atoms(atoms)) == expected


@pytest.mark.parametrize("placeholder", [(0, 0, 0), (999, 999, 999), "CA", "random"])
def test_atoms_with_placeholder_coordinates_are_omitted(load_atoms, placeholder):
    atoms = translate_atoms(CHAIN_A, 4)
    rng = np.random.default_rng(0)
    CA_by_number = {atom.number: atom.xyz for atom in atoms if atom.name == "CA"}

    def is_unbuilt(atom):
        return atom.name in ("CB", "CG") and atom.number in (2, 7, 10)

    def move_to_placeholder(atom):
        if placeholder == "random":
            return atom._replace(xyz=rng.uniform(100, 200, 3))
        return atom._replace(xyz=CA_by_number[atom.number] if placeholder == "CA" else placeholder)

    structure = load_atoms(
        [move_to_placeholder(atom) if is_unbuilt(atom) else atom for atom in atoms]
    )
    expected = load_atoms([atom for atom in atoms if not is_unbuilt(atom)])
    assert summarize_structure(structure) == summarize_structure(expected)
    assert get_nonzero_warning_counts(structure) == {"unbuilt_atoms": 6, "without_side_chain": 3}


def format_wrapped_frame(atoms, gamma, get_anchor):
    """Format `atoms` wrapped into a 60 x 65 x 70 Å box with the angle `gamma`, after its CRYST1.

    Each atom gets the box translation that moves the point `get_anchor(atom)` into the box.
    """
    unit_cell = gemmi.UnitCell(60, 65, 70, 90, 90, gamma)
    box = np.array(unit_cell.orth.mat.tolist()).T.round(3)
    wrapped_atoms = [
        atom._replace(xyz=atom.xyz - np.floor(get_anchor(atom) @ np.linalg.inv(box)) @ box)
        for atom in atoms
    ]
    cryst1 = f"CRYST1   60.000   65.000   70.000  90.00  90.00{gamma:7.2f} P 1\n"
    return cryst1 + format_pdb(wrapped_atoms)


@pytest.mark.slow
@given(
    st.tuples(*[st.integers(-15, 15)] * 3),
    st.sampled_from([90, 60]),
    st.sampled_from(["atom", "residue", "chain"]),
)
def test_reader_restores_the_coordinates_of_a_frame_wrapped_in_a_periodic_box(
    load_atoms, shift, gamma, wrap_unit
):
    atoms = translate_atoms([atom for atom in DIMER if atom.number != 9], np.array(shift))
    CA_by_residue = {(atom.chain, atom.number): atom.xyz for atom in atoms if atom.name == "CA"}

    def get_anchor(atom):
        if wrap_unit == "atom":
            return atom.xyz
        return CA_by_residue[atom.chain, atom.number if wrap_unit == "residue" else 1]

    unwrapped_xyz = load_atoms(format_wrapped_frame(atoms, gamma, get_anchor)).protein.atom_xyz
    expected_xyz = load_atoms(atoms).protein.atom_xyz
    np.testing.assert_allclose(
        unwrapped_xyz - unwrapped_xyz[0], expected_xyz - expected_xyz[0], atol=0.005
    )


def test_wrapped_frame_without_a_box_is_rejected(load_atoms):
    centred_atoms = translate_atoms(CHAIN_A, -CHAIN_A[len(CHAIN_A) // 2].xyz)
    text = format_wrapped_frame(centred_atoms, 90, lambda atom: atom.xyz)
    text_without_cryst1 = text.partition("\n")[2]
    with pytest.raises(InputError, match="declares no such box"):
        load_atoms(text_without_cryst1)


def test_wrapped_frame_with_contacts_in_several_periodic_images_is_rejected(load_atoms):
    narrow_cryst1 = "CRYST1   17.000   65.000   70.000  90.00  90.00  90.00 P 1\n"
    chain_along_x = [
        atom._replace(xyz=(3.8 * atom.number % 17, 0, 0)) for atom in CHAIN_A if atom.name == "CA"
    ][:7]
    chain_along_z = [
        atom._replace(xyz=(2, 4, 3.8 * atom.number - 8)) for atom in CHAIN_B if atom.name == "CA"
    ]
    with pytest.raises(InputError, match="more than one image"):
        load_atoms(narrow_cryst1 + format_pdb(chain_along_x + chain_along_z))


def format_cubic_cryst1(edge, space_group="P 1"):
    """Format the CRYST1 record of a cubic box whose edge is `edge` Å."""
    return f"CRYST1{edge:9.3f}{edge:9.3f}{edge:9.3f}  90.00  90.00  90.00 {space_group}\n"


def format_frame_at_corner(atoms, edge, noise_sd=0.0, seed=0):
    """Format `atoms` centred on a corner of a cubic box and wrapped into it, with no CRYST1.

    `edge` is the box edge, and `noise_sd` the sd of Gaussian noise on each coordinate, both in Å.
    """
    coordinates = np.array([atom.xyz for atom in atoms])
    noise = np.random.default_rng(seed).normal(0, noise_sd, coordinates.shape)
    coordinates += noise - coordinates.mean(axis=0)
    return format_pdb(
        [atom._replace(xyz=xyz % edge) for atom, xyz in zip(atoms, coordinates, strict=True)]
    )


@pytest.mark.parametrize("atoms", [DIMER, DIMER_CA_TRACE], ids=["backbone", "trace"])
@pytest.mark.parametrize(("edge", "noise_sd"), [(70.2, 0), (69.8, 0), (70.5, 0.02), (72, 0.02)])
def test_frame_wrapped_in_a_box_other_than_its_cryst1_is_rejected(
    load_atoms, atoms, edge, noise_sd
):
    with pytest.raises(InputError, match="other than the declared box, 70 x 70 x 70 Å"):
        load_atoms(format_cubic_cryst1(70) + format_frame_at_corner(atoms, edge, noise_sd))


@pytest.mark.parametrize("atoms", [DIMER, DIMER_CA_TRACE], ids=["backbone", "trace"])
def test_noisy_frame_with_the_correct_box_is_unwrapped(load_atoms, atoms):
    for seed in range(30):
        text = format_cubic_cryst1(70) + format_frame_at_corner(atoms, 70, 0.05, seed)
        assert "unwrapped" in get_nonzero_warning_counts(load_atoms(text))


def test_reader_unwraps_a_cis_peptide_that_crosses_a_box_face(load_atoms):
    # The CA atoms of a cis peptide are 2.9 Å apart. That bond crosses the face at x = 0.
    x_coordinates = np.cumsum([3.8] * 5 + [2.9] + [3.8] * 5) - 20
    linear_chain = [
        atom._replace(xyz=(x % 70, 1, 1))
        for atom, x in zip(DIMER_CA_TRACE, x_coordinates, strict=False)
    ]
    protein = load_atoms(format_cubic_cryst1(70) + format_pdb(linear_chain)).protein
    expected_range = np.ptp([*(x_coordinates + 70), 1])
    assert np.ptp(protein.get_coordinates("CA")) == pytest.approx(expected_range, abs=0.01)


def test_frame_split_at_a_missing_loop_is_unwrapped_only_with_a_matching_box(load_atoms):
    n_terminal_atoms = [atom for atom in CHAIN_A if atom.number < 9]
    c_terminal_atoms = [atom for atom in CHAIN_A if atom.number > 11]
    split_text = format_pdb(n_terminal_atoms + translate_atoms(c_terminal_atoms, [90, 0, 0]))
    with pytest.raises(InputError, match=r"3 missing residues spans \d+ Å.*no such box"):
        load_atoms(split_text)

    expected = summarize_structure(load_atoms(n_terminal_atoms + c_terminal_atoms))
    for space_group in ("P 1", "P 21 21 21"):
        structure = load_atoms(format_cubic_cryst1(90, space_group) + split_text)
        assert summarize_structure(structure) == expected
    structure_in_larger_box = load_atoms(format_cubic_cryst1(200, "P 21 21 21") + split_text)
    assert "unwrapped" not in get_nonzero_warning_counts(structure_in_larger_box)

    # The same distance is valid between two chains, or across a longer missing loop.
    for fragment in (
        replace_fields(c_terminal_atoms, chain="B"),
        renumber_residues(c_terminal_atoms, 40),
    ):
        protein = load_atoms(n_terminal_atoms + translate_atoms(fragment, [90, 0, 0])).protein
        assert len(protein) == 17


def test_jump_between_consecutive_residues_is_rejected_unless_the_fragments_touch(load_atoms):
    with pytest.raises(InputError, match="no such box"):
        load_atoms(DIMER_CA_TRACE[:15] + translate_atoms(DIMER_CA_TRACE[15:20], [90, 0, 0]))
    touching_fragment = renumber_residues(CHAIN_B, len(SEQUENCE_A), chain="A")
    assert len(load_atoms(CHAIN_A + touching_fragment).protein) == len(SEQUENCE_A + SEQUENCE_B)


def test_heavy_atom_contacts_reject_side_chains_of_only_centroid_pseudoatoms(load_atoms):
    atoms = replace_fields(CHAIN_A, lambda atom: atom.name == "CG", name="CEN")
    protein = load_atoms(atoms).protein
    with pytest.raises(InputError, match="have no side chain"):
        find_contacts(protein, ContactRule.of("heavy"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            format_pdb(replace_fields(DIMER_CA_TRACE, name="BB")),
            "no amino acid in a protein chain has a CA atom",
        ),
        (format_pdb(translate_atoms(CHAIN_A, -1100)), "overflow their columns"),
        (format_pdb(translate_atoms(CHAIN_A, [0, 20_000, 0])), "overflow their columns"),
        (format_pdb(CHAIN_A).replace("   1.460", "********"), "overflow their columns"),
        (format_pdb(translate_atoms(CHAIN_A, np.nan)), "coordinates are not numbers"),
    ],
    ids=["beads", "negative", "positive", "asterisks", "NaN"],
)
def test_invalid_atom_records_raise_input_error(load_atoms, text, message):
    with pytest.raises(InputError, match=message):
        load_atoms(text)


def create_symmetry_copy(atoms):
    """Return a rigid copy of `atoms`, rotated by 0.05 rad and translated by `CONTACT_SHIFT`."""
    rotation = Rotation.from_rotvec([0.05, 0, 0])
    return [atom._replace(xyz=rotation.apply(atom.xyz) + CONTACT_SHIFT) for atom in atoms]


def test_assembly_copies_in_model_blocks_are_read_as_chains(load_atoms):
    symmetry_copy = create_symmetry_copy(CHAIN_A)
    assembly_text = format_models(CHAIN_A, symmetry_copy)
    structure = load_atoms(assembly_text)
    expected = load_atoms(CHAIN_A + replace_fields(symmetry_copy, chain="B"))
    assert summarize_structure(structure) == summarize_structure(expected)
    assert set(structure.protein.chain) == {"A", "A-2"}
    assert get_nonzero_warning_counts(structure) == {"joined_blocks": 1}
    assert len(load_atoms(assembly_text, ":A-2").protein) == len(SEQUENCE_A)

    # The extension .pdb1 marks an assembly, even if its copies are not in contact.
    distant_copies_text = format_models(CHAIN_A, translate_atoms(CHAIN_A, 90))
    assert load_atoms(distant_copies_text, file_name="1abc.pdb1").protein.sequence == 2 * SEQUENCE_A


@pytest.mark.parametrize("file_name", ["a.pdb", "1abc.pdb1"])
def test_ensemble_models_are_not_read_as_chains(load_atoms, file_name):
    text = format_models(CHAIN_A, translate_atoms(CHAIN_A, 0.5), create_symmetry_copy(CHAIN_A))
    assert get_nonzero_warning_counts(load_atoms(text, file_name=file_name)) == {"other_models": 2}


def test_clashing_rigid_copies_are_read_as_models_except_in_an_assembly_file(load_atoms):
    # The poses are end to end, so too few CA atoms are close for them to count as overlapping.
    pose = translate_atoms(CHAIN_A, CHAIN_A[-1].xyz - CHAIN_A[0].xyz + [1, 0, 0])
    text = format_models(CHAIN_A, pose)
    assert get_nonzero_warning_counts(load_atoms(text)) == {"other_models": 1}
    assembly = load_atoms(text, file_name="1abc.pdb1")
    assert get_nonzero_warning_counts(assembly) == {"joined_blocks": 1}


def test_assembly_copies_with_a_coincident_water_are_read_as_chains(load_atoms):
    water = replace_fields(CHAIN_A[:1], name="O", residue="HOH", number=99, xyz=(30, 30, 30))
    text = format_models(CHAIN_A + water, create_symmetry_copy(CHAIN_A) + water)
    assert load_atoms(text).protein.sequence == 2 * SEQUENCE_A


def test_trajectory_frames_are_read_as_models_and_not_as_chains(load_atoms):
    extended_chain = build_peptide(
        SEQUENCE_A, [PII_TORSIONS] * len(SEQUENCE_A), shift=CONTACT_SHIFT
    )
    for second_frame in (
        extended_chain,
        translate_atoms(CHAIN_A, 90),
        replace_fields(translate_atoms(extended_chain, 90), chain=""),
    ):
        structure = load_atoms(f"{format_pdb(CHAIN_A)}END\n{format_pdb(second_frame)}END\n")
        assert get_nonzero_warning_counts(structure) == {"other_models": 1}

    two_model_text = format_models(CHAIN_A, extended_chain)
    second_model = load_atoms(two_model_text, "#2:A")
    assert summarize_structure(second_model) == summarize_structure(load_atoms(extended_chain))
    with pytest.raises(InputError, match=r"no model 3.*numbered from 1 to 2"):
        load_atoms(two_model_text, "#3")
    with pytest.raises(InputError, match="write a MODEL record for each frame"):
        load_atoms(CHAIN_A + translate_atoms(CHAIN_A, 1.2))


def test_rank_scores_models_in_one_file_like_separate_files(cli, tmp_path):
    decoys = [
        build_peptide(SEQUENCE_A, [(-60, -45)] * (20 - tail_length) + [PII_TORSIONS] * tail_length)
        for tail_length in (4, 8, 12)
    ]
    native_text = format_models(CHAIN_A, translate_atoms(CHAIN_A, 0.5))
    for directory_name in ("separate", "single_file"):
        write_pdb_or_skip(tmp_path / directory_name / "native.pdb", native_text)
    for index, decoy in enumerate(decoys):
        write_pdb_or_skip(tmp_path / f"separate/m{index}.pdb", decoy)
    # Model 4 has a different sequence, so it is skipped.
    write_pdb_or_skip(
        tmp_path / "single_file/m.pdb", format_models(*decoys, build_helix(SEQUENCE_B))
    )
    with pytest.warns(
        UserWarning, match="natives. Models after the first|m.pdb#4: it has only"
    ) as caught_warnings:
        targets, models = tevol.rank(tmp_path, "MJ96")
    assert len(caught_warnings) == 2
    separate_row, single_file_row = (
        targets.query("potential == 'MJ96'").drop(columns="target").to_dict("records")
    )
    assert separate_row == single_file_row
    assert single_file_row["models"] == 3
    assert models.file.iloc[-1].endswith("m.pdb#3")
    assert "Models after the first, left out: 1" in cli("score", "single_file/native.pdb").err


@pytest.mark.slow
def test_score_and_sample_warn_of_omitted_models_and_chain_breaks(tmp_path):
    broken_chain = [atom for atom in CHAIN_A if atom.number != 9]
    path = write_pdb_or_skip(tmp_path / "a.pdb", format_models(broken_chain, CHAIN_A))
    message = "(?s)after the first.*breaks: 1"
    with pytest.warns(tevol.StructureRemark, match=message):
        tevol.score(path, "MJ96")
    with pytest.warns(tevol.StructureRemark, match=message):
        tevol.sample("MJ96", str(path), T_evol=1, N_seq=10)


ENTRY_HEADER = "REMARK   3 REFINEMENT.\n" + format_seqres(SEQUENCE_A)
UNOBSERVED_RESIDUE_REMARK = "REMARK 465   M RES C SSSEQI\nREMARK 465     PHE A    20\n"
TRUNCATION_MESSAGE = "truncated within its atom records"


def test_file_without_END_is_rejected_only_if_missing_residues_are_unexplained(load_atoms):
    all_records = format_pdb(CHAIN_A)
    shortened_records = format_pdb([atom for atom in CHAIN_A if atom.number < 20])
    water_record = format_pdb(
        [CHAIN_A[0]._replace(name="O", residue="HOH", xyz=(50, 0, 0), record="HETATM")]
    )
    two_chain_header = ENTRY_HEADER + format_seqres(SEQUENCE_B, "B")
    for text, expected_warning_counts in (
        (ENTRY_HEADER + all_records, {}),
        (UNOBSERVED_RESIDUE_REMARK + ENTRY_HEADER + shortened_records, {"without_atoms": 1}),
        (
            ENTRY_HEADER + shortened_records + water_record,
            {"without_atoms": 1, "other_residues": 1},
        ),
        (ENTRY_HEADER + shortened_records + "END\n", {"without_atoms": 1}),
        (two_chain_header + all_records + "END\n", {"without_atoms": 16}),
    ):
        assert get_nonzero_warning_counts(load_atoms(text)) == expected_warning_counts
    with pytest.raises(InputError, match=f"{TRUNCATION_MESSAGE}.*missing chain B"):
        load_atoms(two_chain_header + all_records + "TER\n")


@given(st.integers(1, len(format_pdb(CHAIN_A)) - 2))
def test_pdb_file_truncated_at_any_byte_of_its_atom_records_is_rejected(load_atoms, byte_count):
    with pytest.raises(InputError, match=f"{TRUNCATION_MESSAGE}|contains no protein"):
        load_atoms(ENTRY_HEADER + format_pdb(CHAIN_A)[:byte_count])


def create_mmcif_document(atoms, pdb_header=""):
    """Convert `atoms`, a list of atoms or PDB text, and `pdb_header` to a gemmi CIF document."""
    atom_records = atoms if isinstance(atoms, str) else format_pdb(atoms)
    structure = gemmi.read_pdb_string(pdb_header + atom_records)
    structure.setup_entities()
    structure.assign_label_seq_id()
    return structure.make_mmcif_document()


@pytest.mark.parametrize("column", ["label_alt_id", "type_symbol", "id", "occupancy", "Cartn_y"])
def test_missing_mmCIF_column_is_an_error_only_if_required(load_atoms, column):
    document = create_mmcif_document(DIMER)
    document[0].find_mmcif_category("_atom_site.").loop.remove_column(f"_atom_site.{column}")
    if column == "Cartn_y":
        with pytest.raises(InputError, match=r"no column _atom_site\.Cartn_y"):
            load_atoms(document.as_string(), file_name="a.cif")
    else:
        structure = load_atoms(document.as_string(), file_name="a.cif")
        assert summarize_structure(structure) == summarize_structure(load_atoms(DIMER))


def test_mmCIF_with_a_global_block_a_partial_model_and_a_sifts_table_is_read(load_atoms):
    document = create_mmcif_document(
        format_models(CHAIN_A, CHAIN_A[:60]), format_seqres(SEQUENCE_A + "HHH")
    )
    sifts_columns = {
        "entity_id": ["A"],
        "asym_id": ["Axp"],
        "seq_id_ordinal": ["1"],
        "seq_id": ["99"],
        "observed": ["y"],
        "unp_res": ["E"],
        "unp_num": ["7"],
        "unp_acc": ["P00001"],
    }
    document[0].set_mmcif_category("_pdbx_sifts_xref_db", sifts_columns)
    structure = load_atoms("data_global\n_a.b 1\n" + document.as_string(), file_name="a.cif")
    assert summarize_structure(structure) == summarize_structure(load_atoms(CHAIN_A))
    assert get_nonzero_warning_counts(structure) == {"other_models": 1, "without_atoms": 3}


def test_truncated_mmCIF_is_rejected(load_atoms):
    text = create_mmcif_document(CHAIN_A, format_seqres(SEQUENCE_A)).as_string()
    newline_index = text.index("\nATOM 60 ")
    for end_index in (newline_index + 1, newline_index + 3, newline_index + 20):
        with pytest.raises(InputError, match=TRUNCATION_MESSAGE):
            load_atoms(text[:end_index], file_name="a.cif")


def test_cryo_EM_resolution_is_read_from_mmCIF_and_BinaryCIF(tmp_path):
    document = create_mmcif_document(CHAIN_A)
    document[0].set_mmcif_category("_em_3d_reconstruction", {"id": ["1"], "resolution": ["3.2"]})
    write_pdb_or_skip(tmp_path / "a.cif", document.as_string())
    (tmp_path / "a.bcif").write_bytes(encode_binary_cif(document))
    assert read_structure_file(tmp_path / "a.cif").resolution == 3.2
    assert read_structure_file(tmp_path / "a.bcif").resolution == 3.2
