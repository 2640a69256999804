"""Tests of `tevol.score` and `tevol.rank`, and of their commands."""

import itertools
import json
import string
from pathlib import Path

import numpy as np
import pytest
from aaindex import aaindex3
from helpers.peptides import (
    PII_TORSIONS,
    build_helix,
    build_peptide,
    build_random_peptide,
    read_structure_file,
    write_pdb_or_skip,
)
from scipy.spatial.transform import Rotation

import tevol
from tevol.model.matrices import UNUSABLE_ACCESSIONS
from tevol.potentials.loading import BUILT_IN_POTENTIAL_NAMES
from tevol.structures import alignment
from tevol.structures.environment import compute_environment
from tevol.structures.residue_classes import build_class_labels

NATIVE_SEQUENCE = "MKLLLLEAWRDIVGSTYNQF"


def compute_reference_energy(potential, protein, sequence):
    """Sum the contact energies and fields of `sequence` on `protein`, looked up by label."""
    _, contacts, classes = compute_environment(protein, potential.rule, potential.classes)
    class_labels = [build_class_labels(potential.classes)[class_index] for class_index in classes]
    residues = list(zip(sequence, class_labels, strict=True))
    has_class_flavors = len(potential.epsilon) > 20
    flavors = [
        f"{amino_acid}.{class_label}" if has_class_flavors else amino_acid
        for amino_acid, class_label in residues
    ]
    energy = sum(potential.epsilon.at[flavors[i], flavors[j]] for i, j in contacts)
    if potential.fields is not None:
        energy += sum(
            potential.fields.at[class_label, amino_acid] for amino_acid, class_label in residues
        )
    return energy


@pytest.mark.slow
@pytest.mark.parametrize("potential_name", [*BUILT_IN_POTENTIAL_NAMES[1:], "MJ96"])
def test_energy_is_sum_over_contacts_and_fields(peptide_files, potential_name):
    path = peptide_files / "p20.pdb"
    potential = tevol.load_potential(potential_name)
    protein = read_structure_file(path).protein
    expected_energy = compute_reference_energy(potential, protein, protein.sequence)
    assert tevol.score(path, potential_name).energy[0] == pytest.approx(expected_energy)


@pytest.mark.slow
@pytest.mark.parametrize("potential_name", ["MJ96", "design"])
def test_shuffle_statistics_match_enumeration_of_permutations(cli, tmp_path, potential_name):
    path = write_pdb_or_skip(tmp_path / "a.pdb", build_helix("LKDCWG"))
    potential = tevol.load_potential(potential_name)
    shuffle_count = 20_000
    protein = read_structure_file(path).protein
    # The first permutation is the native sequence.
    energies = np.array(
        [
            compute_reference_energy(potential, protein, sequence)
            for sequence in itertools.permutations("LKDCWG")
        ]
    )
    result = cli(
        "score", "a.pdb", "--potential", potential_name, "--shuffles", shuffle_count, "--json"
    )
    [row] = json.loads(result.out)
    assert row["file"] == "a.pdb"
    assert row["residues"] == 6
    exact_z = (energies.mean() - energies[0]) / energies.std()
    z_stderr = np.sqrt((1 + exact_z**2 / 2) / shuffle_count)
    assert row["z"] == pytest.approx(exact_z, abs=4 * z_stderr)
    assert row["best_shuffled"] == pytest.approx(energies.min())


def test_shuffles_preserve_composition_of_each_chain(tmp_path):
    atoms = build_helix("L" * 9) + build_helix("K" * 6, chain="B", shift=(40, 0, 0))
    path = write_pdb_or_skip(tmp_path / "a.pdb", atoms)
    [row] = tevol.score(path, "MJ96", shuffles=100).itertuples()
    assert row.best_shuffled == pytest.approx(row.energy)
    assert np.isnan(row.z)


def test_score_accepts_every_usable_aaindex3_matrix(peptide_files):
    accessions = [
        accession for accession in aaindex3.record_codes() if accession not in UNUSABLE_ACCESSIONS
    ]
    with pytest.warns(UserWarning, match="no values for G|not symmetric"):
        scores = tevol.score(peptide_files / "p00.pdb", accessions, shuffles=10)
    assert np.isfinite(scores.z).sum() == len(accessions)
    assert "negated" in tevol.load_potential("MOOG990101").about["source"]


def test_score_command_skips_and_reports_invalid_files(cli, tmp_path):
    write_pdb_or_skip(tmp_path / "a.pdb", build_helix())
    write_pdb_or_skip(tmp_path / "trace.pdb", [atom for atom in build_helix() if atom.name == "CA"])
    result = cli("score", "a.pdb", "missing.pdb", "trace.pdb", "-p", "MJ96", "-p", "CA60", "--json")
    assert result.status == 1
    assert [(row["file"], row["potential"]) for row in json.loads(result.out)] == [
        ("a.pdb", "MJ96"),
        ("a.pdb", "CA60"),
        ("trace.pdb", "MJ96"),
    ]
    assert "Skipped missing.pdb" in result.err
    assert "secondary structure cannot be computed" in result.err
    assert cli("score", "missing.pdb").status == 2
    assert "Did you mean design" in cli("score", "a.pdb", "-p", "desing").err


@pytest.fixture
def target_directory(tmp_path):
    """Write a native helix, and models m4 to m16 with that many C-terminal residues unfolded."""
    write_pdb_or_skip(tmp_path / "t1/native.pdb", build_helix(NATIVE_SEQUENCE))
    for unfolded_count in (4, 8, 12, 16):
        torsions = [(-60, -45)] * (20 - unfolded_count) + [PII_TORSIONS] * unfolded_count
        atoms = build_peptide(NATIVE_SEQUENCE, torsions)
        write_pdb_or_skip(tmp_path / f"t1/m{unfolded_count}.pdb", atoms)
    return tmp_path / "t1"


def test_rank_reports_native_rank_z_and_quality_correlation(cli, target_directory):
    quality_rows = "".join(
        f"M{unfolded_count}.pdb;0,{99 - 5 * unfolded_count}\n" for unfolded_count in (4, 8, 12, 16)
    )
    Path("q.csv").write_text("Scores\nFile;GDT\n" + quality_rows)
    result = cli("rank", "t1", "-p", "MJ96", "--quality", "q.csv", "--json")
    potential_row, baseline_row = json.loads(result.out)
    paths = [target_directory / f"{stem}.pdb" for stem in ("native", "m4", "m8", "m12", "m16")]
    scores = tevol.score(paths, "MJ96")
    for row, energies in ((potential_row, scores.energy), (baseline_row, -scores.contacts)):
        native_energy, *model_energies = energies
        assert row["target"] == "t1"
        assert row["models"] == 4
        assert row["rank"] == 1
        expected_z = (np.mean(model_energies) - native_energy) / np.std(model_energies, ddof=1)
        assert row["z"] == pytest.approx(expected_z)
        assert row["r_gdt"] == pytest.approx(np.corrcoef(model_energies, [4, 3, 2, 1])[0, 1])
    ranking = tevol.rank(target_directory, "MJ96", native=target_directory / "m8.pdb")
    assert ranking.targets["rank"].tolist() == [3, 3]


@pytest.mark.slow
@pytest.mark.parametrize("is_renumbered", [False, True])
def test_rank_reports_zero_gap_and_rmsd_for_rotated_native_with_missing_residues(
    target_directory, is_renumbered
):
    rotation = Rotation.from_rotvec([0, 0, np.pi / 2])
    missing_numbers = (1, 4, 12, 13)  # residue 4 is in a run of leucines, which is hard to align
    atoms = [
        atom._replace(xyz=rotation.apply(atom.xyz) + 5)
        for atom in build_helix(NATIVE_SEQUENCE)
        if atom.number not in missing_numbers
    ]
    if is_renumbered:  # consecutively, from 101
        atoms = [
            atom._replace(
                number=100 + atom.number - sum(number < atom.number for number in missing_numbers)
            )
            for atom in atoms
        ]
    write_pdb_or_skip(target_directory / "partial.pdb", atoms)
    for native_stem, model_stem in (("native", "partial"), ("partial", "native")):
        rows = tevol.rank(
            target_directory / f"{model_stem}.pdb",
            ["MJ96", "CA300", "fold"],
            native=target_directory / f"{native_stem}.pdb",
        ).models
        np.testing.assert_allclose(rows[["gap", "rmsd"]], 0, atol=2e-3)
        assert set(rows.coverage) == {0.8 if native_stem == "native" else 1}


def test_rank_command_reports_unrelated_model_and_missing_native(cli, target_directory):
    write_pdb_or_skip(target_directory / "other.pdb", build_random_peptide(0, 20))
    result = cli("rank", target_directory)
    assert result.status == 1
    assert "other.pdb: it has only" in result.err
    (target_directory / "native.pdb").unlink()
    assert "--native" in cli("rank", target_directory).err


def build_complex(chains):
    """Return the atoms of parallel helices, one for each (sequence, chain name, shift in Å)."""
    return [
        atom
        for sequence, chain_name, shift in chains
        for atom in build_helix(sequence, chain=chain_name, shift=shift)
    ]


def test_chain_pairing_does_not_depend_on_chain_names_or_order(tmp_path):
    # The native has two copies of NATIVE_SEQUENCE, at 0 and at copy_shift, and one partner chain.
    sequence = NATIVE_SEQUENCE
    partner = "GSTYNQFDHCWPRVIE"
    copy_shift = (9, -6, 0)
    bound_shift = (0, 7, 5)
    unbound_shift = (0, 90, 0)
    chains_by_stem = {
        "native": [(sequence, "A", 0), (partner, "B", bound_shift), (sequence, "C", copy_shift)],
        "renamed": [(sequence, "A", copy_shift), (sequence, "X", 0), (partner, "C", bound_shift)],
        "unbound": [(sequence, "A", 0), (partner, "B", unbound_shift), (sequence, "C", copy_shift)],
        "unbound_reordered": [
            (partner, "B", unbound_shift),
            (sequence, "C", copy_shift),
            (sequence, "A", 0),
        ],
        "partial": [(partner, "A", bound_shift), (sequence, "B", copy_shift)],
    }
    for stem, chains in chains_by_stem.items():
        write_pdb_or_skip(tmp_path / f"{stem}.pdb", build_complex(chains))
    rows = tevol.rank(tmp_path, "MJ96").models.query("potential == 'MJ96'")
    stems = rows.file.map(lambda file: Path(file).stem)
    metrics = rows.set_index(stems)[["gap", "rmsd", "coverage"]]
    np.testing.assert_allclose(metrics.loc["renamed"], [0, 0, 1], atol=1e-3)
    np.testing.assert_allclose(metrics.loc["partial"], [0, 0, 36 / 56], atol=1e-3)
    np.testing.assert_allclose(metrics.loc["unbound_reordered"], metrics.loc["unbound"])
    assert metrics.gap["unbound"] > 0


@pytest.mark.parametrize("max_alignment_cells", [10**7, 0], ids=["below limit", "above limit"])
def test_homo_oligomer_chains_are_paired_with_one_alignment_per_sequence(
    tmp_path, monkeypatch, max_alignment_cells
):
    rng = np.random.RandomState(0)
    chain_names = string.ascii_letters[:40]
    native_shifts = 30 * rng.permutation(list(np.ndindex(4, 4, 4)))[:40] + rng.rand(40, 3)
    model_shifts = native_shifts[rng.permutation(40)] + 9

    def load_complex(sequences, shifts):
        atoms = build_complex(zip(sequences, chain_names, shifts, strict=True))
        return read_structure_file(write_pdb_or_skip(tmp_path / "x.pdb", atoms)).protein

    native = load_complex([NATIVE_SEQUENCE] * 40, native_shifts)
    model = load_complex([NATIVE_SEQUENCE, NATIVE_SEQUENCE[:-2]] * 20, model_shifts)
    alignment_calls = []
    align_sequences = alignment._align_gapped_sequences

    def record_alignment(*sequences):
        alignment_calls.append(sequences)
        return align_sequences(*sequences)

    monkeypatch.setattr(alignment, "_MAX_ALIGNMENT_CELLS", max_alignment_cells)
    monkeypatch.setattr(alignment, "_align_gapped_sequences", record_alignment)
    native_indices, model_indices = alignment.find_shared_residues(native, model)
    assert len(model_indices) == len(model)
    displacements = (
        model.get_coordinates("CA")[model_indices] - native.get_coordinates("CA")[native_indices]
    )
    np.testing.assert_allclose(displacements, 9, atol=0.01)
    # There is one alignment for each distinct chain pair and, below the limit, one of all chains.
    assert len(alignment_calls) == (3 if max_alignment_cells else 2)


def test_rank_identifies_native_by_name_and_skips_its_copy(cli, target_directory):
    expected_z = tevol.rank(target_directory, "MJ96").targets.z[0]
    # "alternative" contains "native", but not as a word.
    (target_directory / "m4.pdb").rename(target_directory / "alternative.pdb")
    write_pdb_or_skip(target_directory / "copy.pdb", build_helix(NATIVE_SEQUENCE))
    result = cli("rank", target_directory, "-p", "MJ96", "--json")
    assert result.status == 0
    row = json.loads(result.out)[0]
    assert row["native"] == "native.pdb"
    assert row["z"] == pytest.approx(expected_z)
    assert "copy.pdb is a copy of the native" in result.err


def test_score_accepts_corpus_as_structures_and_dataframe_as_potential(
    peptide_files, peptide_corpus
):
    expected_energies = tevol.score(peptide_files, "MJ96").energy
    reordered_epsilon = tevol.load_potential("MJ96").epsilon.iloc[::-1]
    corpus_energies = tevol.score(peptide_corpus, reordered_epsilon).energy
    np.testing.assert_allclose(corpus_energies, expected_energies)
    single_structure = tevol.open_corpus(peptide_corpus).isel(structure=7)
    assert tevol.score(single_structure, "MJ96").energy.tolist() == [expected_energies[7]]
