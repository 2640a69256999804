"""Test the mapping of alignment columns to structures, and the joint fit of many families."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers.peptides import build_ca_trace, read_structure_file, write_pdb_or_skip
from helpers.planted import sample_family, sample_with_fields
from helpers.support import read_directory_contents

import tevol
from tevol.alphabet import AMINO_ACIDS, GAP
from tevol.estimators.base import double_centre_matrices
from tevol.inference.family import load_family
from tevol.inference.joint_fit import sample_distant_pairs
from tevol.io.family_table import read_family_table
from tevol.model.matrices import load_matrix

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

THETA = load_matrix("gaussian:1") / 60  # the true ε/T
LENGTH = 48
# At a lattice spacing of 3.8 Å, this rule finds only the 57 contacts between lattice neighbours.
LATTICE_RULE = {"cutoff": 4.5}


def write_family(directory, seed, sequence_count=300, field_sd=2.0):
    """Write SEED.aln and SEED.pdb in `directory`, and return the alignment (sequence, site).

    The structure is the CA trace of a lattice fold. Its sequence is one more sample from the model
    of the alignment.
    """
    rng = np.random.default_rng(seed)
    cell = tevol.sample("MJ", seed, length=LENGTH, T_evol=80, N_seq=1)
    fields = rng.normal(0, field_sd, (LENGTH, 20))
    sequences = sample_with_fields(
        THETA, fields, cell.contacts.values, sequence_count + 1, rng, sweep_count=10
    )
    atoms = build_ca_trace(sequences[0], 3.8 * cell.xyz.values)
    write_pdb_or_skip(directory / f"{seed}.pdb", atoms)
    write_alignment(directory / f"{seed}.aln", sequences[1:])
    return sequences[1:]


def write_alignment(path, sequences):
    """Write the residue codes `sequences` (sequence, site) as text, one sequence on each line."""
    path.write_text("\n".join(map("".join, np.array([*AMINO_ACIDS, "-"])[sequences])))


@pytest.fixture(scope="module")
def family_directory(tmp_path_factory):
    """Return a directory with the families 0 to 11, and the table all.csv that lists them."""
    directory = tmp_path_factory.mktemp("families")
    for seed in range(12):
        write_family(directory, seed)
    rows = "".join(f"{seed}.aln,{seed}.pdb:A\n" for seed in range(12))
    (directory / "all.csv").write_text(f"alignment,conformation\n{rows}")
    return directory


def test_columns_are_mapped_across_overhangs_insertions_and_deletions(cli, tmp_path):
    sequences = write_family(tmp_path, 0)
    overhang = np.full((300, 2), 5)
    insertion = np.where(np.arange(300)[:, None] % 10, GAP, [[1, 2, 3]])  # in every tenth sequence
    edited_sequences = np.c_[
        overhang, sequences[:, :15], insertion, sequences[:, 15:30], sequences[:, 33:44]
    ]
    write_alignment(Path("edited.aln"), edited_sequences)
    status, stdout, _ = cli(
        "infer", "edited.aln", "--conformation", "0.pdb", "--cutoff", 4.5, "-o", "m.csv"
    )
    assert status == 0
    assert "Columns on the conformation: 41 of 46" in stdout
    column_map = pd.read_csv("m.columns.csv")
    assert list(column_map) == ["column", "chain", "residue_number", "amino_acid"]
    assert column_map.column.tolist() == [*range(3, 18), *range(21, 47)]
    assert column_map.residue_number.tolist() == [*range(1, 31), *range(34, 45)]
    assert pd.read_csv("m.fields.csv").column.tolist() == column_map.column.tolist()

    # A fit with no site fields removes the fields file of the fit that it replaces.
    options = ["--conformation", "0.pdb", "--fields", "none", "-o", "m.csv", "--force"]
    assert cli("infer", "0.aln", *options).status == 0
    assert not Path("m.fields.csv").exists()


def test_shifted_columns_are_aligned_even_if_their_count_equals_the_residue_count(tmp_path):
    sequences = write_family(tmp_path, 0)
    shifted_sequences = np.c_[sequences[:, 3:], sequences[:, :3]]
    result = tevol.infer(shifted_sequences, tmp_path / "0.pdb", **LATTICE_RULE)
    assert result.residue_number.values.tolist() == [*range(4, 49)]


def test_infer_rejects_unrelated_structure_of_equal_length_unless_no_align_is_passed(
    cli, family_directory
):
    alignment_path = family_directory / "0.aln"
    structure_path = family_directory / "1.pdb"
    arguments = ["infer", alignment_path, "--conformation", structure_path, "-o", "m.csv"]
    status, _, stderr = cli(*arguments)
    assert status == 2
    assert "is it another protein?" in stderr
    assert read_directory_contents(Path()) == {}
    assert cli(*arguments, "--no-align").status == 0


@pytest.mark.parametrize("field_sd", [0, 1.3])
def test_weakly_conserved_columns_map_in_order_to_a_structure_of_equal_length(tmp_path, field_sd):
    """Sequences that were simulated on a structure need not resemble its native sequence."""
    sequences = write_family(tmp_path, 0, sequence_count=1500, field_sd=field_sd)
    cell = tevol.sample("MJ", 0, length=LENGTH, T_evol=80, N_seq=1)
    atoms = build_ca_trace(np.arange(LENGTH) % 20, 3.8 * cell.xyz.values)
    write_pdb_or_skip(tmp_path / "other.pdb", atoms)
    result = tevol.infer(sequences, tmp_path / "other.pdb", **LATTICE_RULE)
    assert "mapped to its residues, in order" in result.notes
    assert result.column.values.tolist() == result.residue_number.values.tolist()


def test_all_columns_are_mapped_when_most_sequences_are_fragments(tmp_path):
    sequences = write_family(tmp_path, 0)
    fragments = np.where(np.arange(LENGTH) < 10, sequences, GAP).repeat(4, axis=0)
    assert tevol.infer(np.r_[sequences, fragments], tmp_path / "0.pdb").columns_mapped == LENGTH


def test_columns_are_mapped_only_to_matching_chains(tmp_path, family_directory):
    atoms = []
    for seed, chain in enumerate("ABC"):
        protein = read_structure_file(family_directory / f"{seed}.pdb").protein
        trace = build_ca_trace(protein.letters, protein.get_coordinates("CA") + 50 * seed)
        atoms += [atom._replace(chain=chain) for atom in trace]
    write_pdb_or_skip(tmp_path / "abc.pdb", atoms)
    alignments = [(family_directory / f"{seed}.aln").read_text().split() for seed in range(5)]

    def infer_concatenated_alignments(seeds, chain_suffix):
        """Run `infer` on the concatenated alignments of `seeds`, for the chains `chain_suffix`."""
        sequences = map("".join, zip(*(alignments[seed] for seed in seeds), strict=True))
        return tevol.infer(list(sequences), f"{tmp_path}/abc.pdb{chain_suffix}", **LATTICE_RULE)

    assert set(infer_concatenated_alignments([3, 1, 4], "").chain.values) == {"B"}
    assert infer_concatenated_alignments([1, 0], ":B,A").columns_mapped == 2 * LENGTH
    assert "list them in the same order" in infer_concatenated_alignments([1, 0], ":A,B").notes


def test_score_uses_the_contact_rule_of_the_inferred_matrix(cli, family_directory):
    alignment_path = family_directory / "0.aln"
    structure_path = family_directory / "0.pdb"
    cli("infer", alignment_path, "--conformation", structure_path, "--cutoff", 4.5, "-o", "m.csv")
    assert pd.read_csv("m.csv", index_col=0).shape == (20, 20)
    assert tevol.score(structure_path, "m.csv").contacts.item() == 57
    assert cli("score", structure_path, "-p", "m.csv", "--cutoff", 8).status == 2


def test_infer_counts_fewer_contacts_with_a_shorter_cutoff(family_directory):
    paths = family_directory / "0.aln", family_directory / "0.pdb"
    lattice_result = tevol.infer(*paths, **LATTICE_RULE)
    default_result = tevol.infer(*paths)
    assert np.triu(lattice_result.counts).sum() == 300 * 57
    assert default_result.counts.sum() > 2 * lattice_result.counts.sum()


def test_control_pairs_are_distant_and_as_numerous_as_the_contacts(family_directory):
    rule = tevol.load_potential("MJ", **LATTICE_RULE).rule
    family = load_family(family_directory / "0.aln", family_directory / "0.pdb", rule)
    pairs = sample_distant_pairs(family).contacts
    xyz = family.conformation.coordinates
    assert len(np.unique(pairs, axis=0)) == len(family.conformation.contacts)
    assert np.linalg.norm(xyz[pairs[:, 0]] - xyz[pairs[:, 1]], axis=1).min() > 7.59


@pytest.mark.very_slow
def test_joint_fit_recovers_the_true_matrix_and_zero_energies_for_distant_pairs(
    family_directory, client
):
    table_path = family_directory / "all.csv"
    fit = tevol.infer_families(table_path, independent=True, client=client, **LATTICE_RULE)
    pairs = np.triu_indices(20)
    for potential, truth in ((fit.potential, double_centre_matrices(THETA)), (fit.control, 0)):
        z_scores = ((potential.epsilon - truth) / potential.stderr).to_numpy()[pairs]
        assert z_scores.std() == pytest.approx(1, abs=0.2)
    assert fit.potential.counts.to_numpy()[pairs].sum() == 12 * 300 * 57
    threaded_fit = tevol.infer_families(table_path, independent=True, **LATTICE_RULE)
    np.testing.assert_allclose(threaded_fit.potential.epsilon, fit.potential.epsilon, atol=1e-5)


@pytest.mark.very_slow
def test_joint_fit_intervals_cover_the_true_matrix_despite_star_phylogeny_bias(tmp_path, client):
    """A jackknife over the families cannot detect a bias toward zero that all of them have."""
    rng = np.random.default_rng(0)
    for fold_index in range(10):
        contacts = tevol.sample("MJ", fold_index, length=27, T_evol=80, N_seq=1).contacts.values
        fields = rng.normal(0, 1, (27, 20))
        sequences = sample_family(THETA, fields, contacts, "star:600:0.7", 600, rng)
        write_alignment(tmp_path / f"{fold_index}.aln", sequences)
    rows = "".join(f"{fold_index}.aln,{fold_index}\n" for fold_index in range(10))
    (tmp_path / "table.csv").write_text(f"alignment,conformation\n{rows}")
    fit = tevol.infer_families(tmp_path / "table.csv", client=client)

    epsilon = fit.potential.epsilon.to_numpy()
    stderr = fit.potential.stderr.to_numpy()
    weakening = float(fit.potential.about["weakening"])
    jackknife_stderr = np.sqrt(stderr**2 - (weakening * epsilon) ** 2)
    error = abs(epsilon - double_centre_matrices(THETA))
    min_coverage = 0.95 - 3 * 0.025
    assert np.mean(error < 1.96 * jackknife_stderr) < min_coverage
    assert np.mean(error < 1.96 * stderr) > min_coverage
    assert (fit.families.effective_sequences < 450).all()
    assert fit.control.about["weakening"] == "0"


@pytest.mark.very_slow
def test_joint_fit_skips_a_mismatched_family_and_writes_a_usable_potential(cli, family_directory):
    rows = [
        f"{family_directory}/{alignment_seed}.aln\t{family_directory}/{structure_seed}.pdb"
        for alignment_seed, structure_seed in ((0, 0), (1, 5), (2, 2))
    ]
    Path("t.tsv").write_text("\n".join(["alignment\tconformation", *rows]))
    status, stdout, stderr = cli(
        "infer", "--families", "t.tsv", "--cutoff", 4.5, "-o", "p.csv", "--json"
    )
    assert status == 1
    assert json.loads(stdout)["families"] == 2
    assert "t.tsv, line 3 was skipped" in stderr
    assert "resampling needs 10 families" in stderr
    assert pd.read_csv("p.families.csv").skipped.notna().tolist() == [False, True, False]
    assert tevol.load_potential("p.csv").rule.cutoff == 4.5
    assert cli("score", family_directory / "0.pdb", "-p", "p.csv").status == 0
    cell = tevol.sample("p.csv", 0, length=12, T_evol=1, N_seq=10, standardize=False)
    np.testing.assert_allclose(cell.epsilon_true, tevol.load_potential("p.csv").epsilon)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["0.aln,0.pdb", "nothing.aln,1.pdb"], "line 3: there is no file"),
        (["0.aln,nothing.pdb:A"], "line 2: there is no file"),
        (["0.aln,0.pdb", "./0.aln,0.pdb"], "line 3 repeats"),
        (["0.aln,"], "line 2: give an alignment and a conformation"),
        (["0.aln,0.pdb:A,B"], "more cells than headings"),
        (["0.aln,1.pdb"], "No family can be used"),
        ([], "there is no family"),
    ],
)
def test_invalid_family_table_is_rejected_with_no_output(cli, family_directory, rows, message):
    table_path = family_directory / "invalid.csv"
    table_path.write_text("\n".join(["alignment,conformation", *rows]))
    status, _, stderr = cli("infer", "--families", table_path, "-o", "p.csv")
    assert status == 2
    assert message in stderr
    assert read_directory_contents(Path()) == {}


def test_joint_fit_rejects_conformations_with_no_distant_pairs(tmp_path):
    write_alignment(tmp_path / "a.aln", np.random.default_rng(0).integers(20, size=(50, 8)))
    (tmp_path / "t.csv").write_text("alignment,conformation\na.aln,0\n")
    with pytest.raises(tevol.InputError, match="too small to have distant pairs"):
        tevol.infer_families(tmp_path / "t.csv")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffMy families\r\n\r\nConformation;Note;ALIGNMENT\r\nb.pdb:A;x;a.sto\r\n;;\r\n",
        "One alignment and conformation in a row\nalignment conformation\na.sto   b.pdb:A\n",
        "alignment\tconformation\tchain\na.sto\tb.pdb\tA\n",
        '# kinases\n"","alignment","conformation"\n"1","a.sto","b.pdb:A"\n',
    ],
)
def test_read_family_table_parses_each_dialect_to_the_same_entry(tmp_path, text):
    (tmp_path / "t").write_bytes(text.encode())
    [entry] = read_family_table(tmp_path / "t", "t")
    assert entry.alignment == "a.sto"
    assert entry.conformation == "b.pdb:A"
