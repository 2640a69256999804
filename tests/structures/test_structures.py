"""Test the structure reader, and the contacts and residue classes computed from its result."""

import gzip

import numpy as np
import pytest
from helpers.peptides import (
    HELIX_TORSIONS,
    LEFT_HELIX_TORSIONS,
    PII_TORSIONS,
    STRAND_TORSIONS,
    Atom,
    build_ca_trace,
    build_helix,
    build_peptide,
    build_random_peptide,
    encode_binary_cif,
    format_pdb,
    read_structure_file,
    write_pdb_or_skip,
)
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from tevol import InputError
from tevol.structures import dssp
from tevol.structures.contacts import (
    ATOM_SELECTIONS,
    ContactRule,
    build_CB_coordinates,
    find_contacts,
)
from tevol.structures.environment import compute_environment
from tevol.structures.residue_classes import SCHEME_LABELS, compute_surface_areas

gemmi = pytest.importorskip("gemmi")

HELIX = build_helix()
NO_CONTACT_SHIFT = np.array([30.0, 0, 0])  # Å; translates atoms out of contact with HELIX
OVERLAP_MESSAGE = "residues overlap other residues"


@pytest.fixture(scope="module")
def load_atoms(tmp_path_factory):
    """Return a function that writes atoms or text to a file, and reads it as a LoadedStructure.

    Its `selector` is appended to the path, as in ":A" for a chain.
    """
    path = tmp_path_factory.mktemp("structures") / "a.pdb"

    def write_and_read_structure(atoms, selector=""):
        return read_structure_file(f"{write_pdb_or_skip(path, atoms)}{selector}")

    return write_and_read_structure


def summarize_protein(protein):
    """Return the sequence of `protein`, and its contacts for each atom selection."""
    contacts = [find_contacts(protein, ContactRule.of(atoms)).tolist() for atoms in ATOM_SELECTIONS]
    return protein.sequence, contacts


def modify_residue(atoms, residue_number, **changes):
    """Return `atoms`, with the field values `changes` in the residue `residue_number`."""
    return [atom._replace(**changes) if atom.number == residue_number else atom for atom in atoms]


def build_helix_with_alternate(residue_name):
    """Return HELIX with a second conformer of residue 4, whose type is `residue_name`."""
    helix_atoms = modify_residue(HELIX, 4, altloc="A")
    alternate_atoms = [
        atom._replace(altloc="B", residue=residue_name, xyz=atom.xyz + 1)
        for atom in HELIX
        if atom.number == 4
    ]
    return sorted(helix_atoms + alternate_atoms, key=lambda atom: atom.number)


def create_hetero_atom(atom_name, residue_name, xyz=HELIX[20].xyz + 1):
    """Return a HETATM atom of residue 99, which by default is adjacent to an atom of HELIX."""
    return Atom(atom_name, residue_name, 99, xyz, record="HETATM")


def test_pdb_mmcif_binary_cif_and_their_gzipped_files_parse_to_the_same_protein(tmp_path):
    pdb_path = write_pdb_or_skip(tmp_path / "a.pdb", build_random_peptide(0, 40))
    structure = gemmi.read_structure(str(pdb_path))
    structure.setup_entities()
    structure.make_mmcif_document().write_file(str(tmp_path / "a.cif"))
    (tmp_path / "a.bcif").write_bytes(encode_binary_cif(structure.make_mmcif_document()))
    expected = read_structure_file(pdb_path).protein
    for file_name in ("a.pdb", "a.cif", "a.bcif"):
        gzip_path = tmp_path / f"{file_name}.gz"
        gzip_path.write_bytes(gzip.compress((tmp_path / file_name).read_bytes()))
        for path in (tmp_path / file_name, gzip_path):
            protein = read_structure_file(path).protein
            assert summarize_protein(protein) == summarize_protein(expected)
            np.testing.assert_array_equal(protein.atom_xyz, expected.atom_xyz)


FREE_GLUTAMATE = [
    create_hetero_atom(atom.name, "GLU", atom.xyz + NO_CONTACT_SHIFT) for atom in build_helix("E")
]
# Each variant has the atoms or text of a file equivalent to HELIX, and its nonzero warning counts.
HELIX_VARIANTS = {
    "alternate locations": (build_helix_with_alternate("LEU"), {"alternate_atoms": 6}),
    "microheterogeneity": (build_helix_with_alternate("SER"), {"alternate_atoms": 6}),
    "insertion codes": (
        modify_residue(
            modify_residue(HELIX, 5, number=4, insertion="A"), 6, number=4, insertion="B"
        ),
        {},
    ),
    "gap in residue numbers": (
        [atom._replace(number=atom.number + (47 if atom.number > 5 else -3)) for atom in HELIX],
        {},
    ),
    "second model": (
        f"MODEL        1\n{format_pdb(HELIX)}ENDMDL\n"
        f"MODEL        2\n{format_pdb(build_helix('AAA'))}ENDMDL\n",
        {"other_models": 1},
    ),
    "calcium": ([*HELIX, create_hetero_atom("CA", "CA")], {"other_residues": 1}),
    "free amino acid": (
        format_pdb(HELIX) + "TER\n" + format_pdb(FREE_GLUTAMATE),
        {"other_residues": 1},
    ),
    "MSE": (modify_residue(HELIX, 12, residue="MSE", record="HETATM"), {"renamed": 1}),
    "force-field names": (
        modify_residue(modify_residue(HELIX, 3, residue="GLH"), 7, residue="LYN"),
        {"renamed": 2},
    ),
    "hydrogens": (
        sorted([*HELIX, Atom("HG1", "LEU", 4, HELIX[-1].xyz)], key=lambda atom: atom.number),
        {"hydrogens": 1},
    ),
    "text in the last columns": (format_pdb(HELIX).replace("\n", "      T0898D2s359m2\r\n"), {}),
    "left-aligned names": (format_pdb(HELIX).replace("  CA  ", " CA   "), {}),
    "byte-order mark": ("\ufeff" + format_pdb(HELIX), {}),
}


@pytest.mark.parametrize("variant", HELIX_VARIANTS)
def test_pdb_variant_has_the_sequence_and_contacts_of_the_canonical_file(load_atoms, variant):
    atoms, expected_warning_counts = HELIX_VARIANTS[variant]
    structure = load_atoms(atoms)
    assert summarize_protein(structure.protein) == summarize_protein(load_atoms(HELIX).protein)
    nonzero_counts = {name: count for name, count in structure.warning_counts.items() if count}
    assert nonzero_counts == expected_warning_counts


@pytest.mark.parametrize("is_renumbered", [False, True])
def test_residues_across_a_chain_break_are_not_treated_as_bonded(load_atoms, is_renumbered):
    intact_contacts = find_contacts(load_atoms(HELIX).protein, ContactRule()).tolist()
    atoms = [atom for atom in HELIX if atom.number != 6]
    if is_renumbered:
        atoms = [
            atom._replace(number=atom.number - 1) if atom.number > 6 else atom for atom in atoms
        ]
    structure = load_atoms(atoms)
    # The deleted residue had index 5, so each later index decreases by 1.
    expected = [
        [index - 1 if index > 5 else index for index in pair]
        for pair in intact_contacts
        if 5 not in pair
    ]
    assert [4, 5] in expected
    assert find_contacts(structure.protein, ContactRule()).tolist() == expected
    assert structure.warning_counts["breaks"] == 1


def test_all_chains_and_interchain_contacts_are_read_by_default(load_atoms):
    atoms = HELIX + build_helix(chain="B", shift=(0, 7, 5))
    dimer = load_atoms(atoms).protein
    monomer = load_atoms(atoms, ":B").protein
    assert len(dimer) == 26
    assert len(monomer) == 13
    assert len(find_contacts(dimer, ContactRule())) > 2 * len(find_contacts(monomer, ContactRule()))
    dimer_without_chain_ids = load_atoms([atom._replace(chain="") for atom in atoms]).protein
    assert summarize_protein(dimer_without_chain_ids) == summarize_protein(dimer)
    with pytest.raises(InputError, match="no protein chain C; the file has A, B"):
        load_atoms(atoms, ":C")


def test_unrecognized_residue_name_is_read_as_X_without_a_chain_break(load_atoms):
    structure = load_atoms(modify_residue(HELIX, 4, residue="ZZ9", record="HETATM"))
    assert structure.protein.sequence[2:5] == "EXA"
    assert structure.warning_counts["unknown"] == 1
    assert structure.warning_counts["breaks"] == 0


@pytest.mark.parametrize(
    ("atoms", "message"),
    [
        ([create_hetero_atom("O", "HOH"), create_hetero_atom("CA", "CA")], "no protein, only HOH"),
        ("Dear Ada,\n", "contains no protein"),
        ("data_x\nloop_\n_a.b\n_a.c\n1\n", "cannot read it"),
        ([atom._replace(xyz=atom.xyz / 10) for atom in HELIX], r"CA atoms is 0\.38"),
        (format_pdb(HELIX) * 2, OVERLAP_MESSAGE),
        (modify_residue(HELIX, 5, number=4, residue="LEU"), "LEU 4 has two CA atoms"),
    ],
)
def test_invalid_structure_file_raises_input_error(load_atoms, atoms, message):
    with pytest.raises(InputError, match=message):
        load_atoms(atoms)


def test_CA_trace_supports_only_CA_contacts_and_degree_classes(load_atoms):
    trace = load_atoms([atom for atom in HELIX if atom.name == "CA"]).protein
    environment = compute_environment(trace, ContactRule(), ("degree",))
    expected = compute_environment(load_atoms(HELIX).protein, ContactRule(), ("degree",))
    np.testing.assert_equal(environment, expected)
    for atom_selection in ("CB", "built-CB", "heavy"):
        with pytest.raises(InputError, match="need only CA atoms"):
            find_contacts(trace, ContactRule.of(atom_selection))
    for scheme in SCHEME_LABELS.keys() - {"degree"}:
        with pytest.raises(InputError, match="need only CA atoms"):
            compute_environment(trace, ContactRule(), (scheme,))


@given(
    st.integers(0, 99), st.sampled_from(["CA", "CB", "heavy"]), st.floats(3, 10), st.integers(1, 6)
)
def test_find_contacts_matches_a_brute_force_search(
    load_atoms, seed, atom_selection, cutoff, separation
):
    atoms = build_random_peptide(seed, 20)

    def is_selected(atom):
        if atom_selection == "heavy":
            return True
        return atom.name == ("CA" if atom.residue == "GLY" else atom_selection)

    selected_atoms = [atom for atom in atoms if is_selected(atom)]
    xyz = [atom.xyz.round(3) for atom in selected_atoms]
    residue_indices = np.array([atom.number - 1 for atom in selected_atoms])
    close_pairs = residue_indices[np.argwhere(cdist(xyz, xyz) <= cutoff)]
    expected = sorted({(i, j) for i, j in close_pairs.tolist() if j - i >= separation})
    rule = ContactRule(atom_selection, cutoff, separation)
    contacts = find_contacts(load_atoms(atoms).protein, rule)
    assert list(map(tuple, contacts.tolist())) == expected


def test_built_CB_matches_the_real_CB_and_is_independent_of_the_sequence(load_atoms):
    atoms = build_random_peptide(1, 50)
    protein = load_atoms(atoms).protein
    CB_offsets = build_CB_coordinates(protein) - protein.get_coordinates("CB")
    assert np.nanmax(np.linalg.norm(CB_offsets, axis=1)) < 0.05

    polyglycine = load_atoms(
        [atom._replace(residue="GLY") for atom in atoms if atom.name not in ("CB", "CG")]
    ).protein
    rule = ContactRule.of("built-CB")
    environment = compute_environment(protein, rule, ("torsion", "burial"))
    polyglycine_environment = compute_environment(polyglycine, rule, ("torsion", "burial"))
    np.testing.assert_equal(environment.contacts, polyglycine_environment.contacts)
    np.testing.assert_equal(environment.classes, polyglycine_environment.classes)


@pytest.mark.parametrize(
    ("torsions", "expected"),
    [
        ([HELIX_TORSIONS] * 10, "-HHHHHHHH-"),
        ([(-49, -26)] * 8, "-GGGGGG-"),
        ([(-57, -70)] * 9, "-IIIIIII-"),
        ([PII_TORSIONS] * 8, "--------"),
        ([STRAND_TORSIONS] * 5 + [(60, -120), (-80, 0)] + [STRAND_TORSIONS] * 5, "-EEEETTEEEE-"),
    ],
)
def test_dssp_assigns_the_expected_states_to_ideal_backbones(load_atoms, torsions, expected):
    protein = load_atoms(build_peptide("A" * len(torsions), torsions)).protein
    states = dssp.assign_secondary_structure(protein)
    assert "".join(dssp.DSSP_STATES[state] for state in states) == expected


def test_torsion_scheme_classifies_each_ramachandran_region(load_atoms):
    torsions = [
        PII_TORSIONS,
        HELIX_TORSIONS,
        STRAND_TORSIONS,
        PII_TORSIONS,
        LEFT_HELIX_TORSIONS,
        (-90, 0),
        (90, 180),
        PII_TORSIONS,
    ]
    protein = load_atoms(build_peptide("A" * 8, torsions)).protein
    class_indices = compute_environment(protein, ContactRule(), ("torsion",)).classes
    labels = [SCHEME_LABELS["torsion"][class_index] for class_index in class_indices]
    assert labels == ["end", "alpha", "beta", "PII", "left", "delta", "epsilon", "end"]


def test_surface_areas_of_two_spheres_match_the_analytic_value(load_atoms):
    radius = 1.87 + 1.4  # Å; a CA atom plus the solvent probe
    distance = 3.8
    atoms = build_ca_trace([5, 5], np.array([[0, 0, 0], [distance, 0, 0]]))
    areas = compute_surface_areas(load_atoms(atoms).protein)
    np.testing.assert_allclose(areas, 2 * np.pi * radius * (radius + distance / 2), rtol=0.01)


def test_surface_areas_match_a_monte_carlo_estimate(load_atoms):
    protein = load_atoms(build_random_peptide(0, 20)).protein
    point_count = 4000
    directions = np.random.default_rng(0).normal(size=(point_count, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    radii = protein.atom_radius + 1.4
    expected = np.zeros(len(protein))
    for xyz, radius, residue in zip(protein.atom_xyz, radii, protein.atom_residue, strict=True):
        is_exposed = (cdist(xyz + radius * directions, protein.atom_xyz) > radii - 1e-4).all(axis=1)
        expected[residue] += 4 * np.pi * radius**2 * is_exposed.mean()
    # The estimate's standard error is up to 1 Å² for an atom, and about 1.5 Å² for a residue.
    np.testing.assert_allclose(compute_surface_areas(protein), expected, atol=6)


def test_repeated_frame_after_END_is_counted_as_another_model(load_atoms):
    text = format_pdb(HELIX)
    assert load_atoms(f"{text}END\n{text}END\n").warning_counts["other_models"] == 1


def test_truncated_file_and_overlapping_residues_are_rejected(load_atoms):
    text = format_pdb(HELIX)
    header = "SEQRES   1 A   13  MET LYS GLU LEU ALA GLU LYS LEU TRP ARG ALA MET GLY\n"
    assert len(load_atoms(f"{header}{text}END\n").protein) == 13
    atoms_with_tail_at_origin = [
        atom._replace(xyz=(0, 0, 0)) if atom.number > 11 else atom for atom in HELIX
    ]
    for invalid_content, message in (
        (header + format_pdb(HELIX[:40]), "truncated within its atom records"),
        (f"{text}TER\n{format_pdb(build_helix(shift=(0.3, 0, 0)))}", OVERLAP_MESSAGE),
        (atoms_with_tail_at_origin, OVERLAP_MESSAGE),
    ):
        with pytest.raises(InputError, match=message):
            load_atoms(invalid_content)


def test_chain_selector_reads_several_chains_in_the_requested_order(load_atoms):
    atoms = [
        atom
        for index, chain_id in enumerate("ABC")
        for atom in build_helix(chain=chain_id, shift=index * NO_CONTACT_SHIFT)
    ]
    protein = load_atoms(atoms, ":C,A").protein
    assert "".join(protein.chain) == "C" * 13 + "A" * 13
    expected = load_atoms(build_helix(chain="C", shift=2 * NO_CONTACT_SHIFT) + HELIX).protein
    assert summarize_protein(protein) == summarize_protein(expected)
    with pytest.raises(InputError, match="named twice in 'A,A'"):
        load_atoms(atoms, ":A,A")
    with pytest.raises(InputError, match="no protein chain D; the file has A, B, C"):
        load_atoms(atoms, ":A,D")
