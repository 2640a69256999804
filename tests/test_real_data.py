"""Test tevol on deposited structures, and against the results of other programs.

The data are read from the directory TEVOL_DATA. docs/developing.md lists its contents.
"""

import os
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers.peptides import read_structure_file
from helpers.planted_terms import (
    PLANTED_TERMS,
    build_true_potential,
    compute_r_and_slope,
    plant_sequences,
)

import tevol
from tevol.io.alignment import read_alignment
from tevol.model.conformation_files import read_competitors
from tevol.model.phylogeny import build_tree, load_tree_text
from tevol.papers.evolution.sections import JACQUIN_SETTINGS, S_A_MOVES
from tevol.potentials.loading import PAPER_POTENTIAL_SETTINGS
from tevol.structures import dssp
from tevol.structures.contacts import ATOM_SELECTIONS, ContactRule, find_contacts

DATA_DIRECTORY = Path(os.environ.get("TEVOL_DATA", "absent"))
pytestmark = pytest.mark.skipif(
    not (DATA_DIRECTORY / "corpus").is_dir(),
    reason="the real structures are absent; set TEVOL_DATA",
)
# The published energy of each structure under the potential CA60.
TABLE_4_ENERGIES = {
    "7rsa.pdb.gz": -61.38,
    "1od3.pdb.gz": -67.11,
    "1j98.pdb.gz": -25.05,
    "1lyd_openmm.pdb.gz": -49.73,
    "5tim.pdb.gz:A": -120.02,
}
JACQUIN_FOLDS_PATH = DATA_DIRECTORY / "lattice/coord10000.dat.gz"
JACQUIN_ALIGNMENT_PATH = DATA_DIRECTORY / "lattice/S_A_alignment.fasta.gz"


def test_score_reproduces_energies_of_jha_2010_table_4():
    paths = [DATA_DIRECTORY / "table4" / file_name for file_name in TABLE_4_ENERGIES]
    assert tevol.score(paths[0], "MJ96").energy[0] == pytest.approx(-816.02)
    np.testing.assert_allclose(
        tevol.score(paths, "CA60").energy, list(TABLE_4_ENERGIES.values()), rtol=0.15
    )


def expand_residue_ranges(text):
    """Expand a list of residue labels and ranges, such as "1..3,3A", to ["1", "2", "3", "3A"]."""
    labels = []
    for residue_range in text.split(","):
        first_label, _, last_label = residue_range.partition("..")
        if last_label:
            labels += map(str, range(int(first_label), int(last_label) + 1))
        else:
            labels.append(first_label)
    return labels


@pytest.mark.slow
def test_three_state_secondary_structure_agrees_with_mkdssp():
    to_three_states = str.maketrans("GIBTS", "HH---")
    is_match = []
    for row in pd.read_csv(DATA_DIRECTORY / "dssp/mkdssp_4.2.2.tsv", sep="\t").itertuples():
        protein = read_structure_file(DATA_DIRECTORY / row.file).protein
        residues = zip(
            protein.chain,
            protein.number,
            protein.insertion,
            dssp.assign_secondary_structure(protein),
            strict=True,
        )
        state_by_label = {
            f"{number}{insertion_code}": dssp.DSSP_STATES[state]
            for chain, number, insertion_code, state in residues
            if chain == row.chain
        }
        labels = expand_residue_ranges(row.residue_numbers)
        computed_states = "".join(state_by_label.get(label, "?") for label in labels)
        state_pairs = zip(
            computed_states.translate(to_three_states),
            row.dssp8.translate(to_three_states),
            strict=True,
        )
        is_match += [computed == expected for computed, expected in state_pairs]
    assert len(is_match) > 20_000
    assert np.mean(is_match) >= 0.99


def test_cyclotide_energies_are_independent_of_the_first_residue():
    directory = DATA_DIRECTORY / "faults/cyclic-peptide"
    paths = [directory / "a.pdb.gz", directory / "a_from_15.pdb.gz"]
    scores = tevol.score(paths, ["oriented", "design", "fold", "CA300", "MJ96"])
    np.testing.assert_allclose(*scores["energy"].to_numpy().reshape(2, -1), atol=1e-9)
    # G1 in the first file and G16 in the second are the same residue.
    delta_E = tevol.mutate(paths[0], "G1K")["delta_E"].item()
    permuted_delta_E = tevol.mutate(paths[1], "G16K")["delta_E"].item()
    assert delta_E == pytest.approx(permuted_delta_E)
    assert delta_E == pytest.approx(1.75, abs=0.25)


def test_rank_skips_a_model_with_interpenetrating_subunits():
    with pytest.warns(UserWarning, match=r"through\.pdb\.gz: the structure has steric clashes"):
        ranking = tevol.rank(DATA_DIRECTORY / "faults/chains-through-each-other/a", "MJ96")
    assert set(ranking.targets["models"]) == {2}


def test_rank_reads_casp_models_without_a_file_extension():
    target = tevol.rank(DATA_DIRECTORY / "faults/casp-names-without-ending/a").targets.iloc[0]
    assert target["models"] == 2
    assert target["rank"] == 1


def test_irregular_pdb_entries_parse_to_the_same_protein_in_each_file_format():
    proteins_by_entry = defaultdict(list)
    for path in (DATA_DIRECTORY / "awkward").iterdir():
        proteins_by_entry[path.name.split(".")[0]].append(read_structure_file(path).protein)
    expected_lengths = {"adk_open": 214, "4lzt_NoNO3": 129, "1A8O": 70, "1GBT": 223}
    for entry_name, expected_length in expected_lengths.items():
        assert len(proteins_by_entry[entry_name][0]) == expected_length, entry_name
    for reference, *other_proteins in proteins_by_entry.values():
        for protein in other_proteins:
            assert protein.sequence == reference.sequence
            for rule in map(ContactRule.of, ATOM_SELECTIONS):
                np.testing.assert_array_equal(
                    find_contacts(protein, rule), find_contacts(reference, rule)
                )


@pytest.mark.very_slow
def test_rank_reads_all_nonclashing_decoys_and_reproduces_published_rmsd():
    directory = DATA_DIRECTORY / "decoys"
    with pytest.warns(UserWarning, match="T0861D1_s321m5.* clashes"):
        models = tevol.rank(directory, "MJ96").models.query("potential == 'MJ96'")
    # Each file is a ranked model, the native of a target, or the single clashing model.
    assert len(models) + models.target.nunique() + 1 == len(list(directory.rglob("*.gz")))
    quality_table = pd.read_csv(directory / "4state_reduced/quality.tsv", sep="\t")
    published_rmsd = quality_table.set_index("file").ca_rmsd
    target_models = models.query("target == '1ctf'")
    file_names = [Path(file).name for file in target_models.file]
    np.testing.assert_allclose(target_models.rmsd, published_rmsd[file_names], atol=0.02)


@pytest.mark.very_slow
def test_derive_reproduces_the_built_in_potentials_from_the_corpus(client, tmp_path):
    corpus = tevol.survey(
        DATA_DIRECTORY / "corpus", tmp_path / "c.zarr", client=client, progress=False
    )
    corpus_index = pd.read_csv(DATA_DIRECTORY / "corpus_index.tsv", sep="\t").sort_values("file")
    np.testing.assert_array_equal(corpus.n_residues, corpus_index.residues_with_ca)
    for name in ("CA300", "heavy60"):
        rule, schemes = PAPER_POTENTIAL_SETTINGS[name]
        derived = tevol.derive(corpus, classes=schemes, atoms=rule.atoms)
        np.testing.assert_allclose(derived.epsilon, tevol.load_potential(name).epsilon, atol=1e-4)


def compute_centred_distance_table(potential):
    """Return the distance term of `potential` at 5, 6 and 8 Å, with zero row and column means."""
    table = potential.tables["distance"].interp(distance=[5, 6, 8])
    return table - table.mean("letter") - table.mean("partner") + table.mean(["letter", "partner"])


@pytest.mark.very_slow
def test_derive_recovers_the_true_terms_from_sequences_simulated_on_real_backbones(
    client, tmp_path
):
    paths = sorted((DATA_DIRECTORY / "corpus").iterdir())[:400]
    corpus = tevol.survey(paths, tmp_path / "c.zarr", client=client, progress=False)
    true_potential = build_true_potential(0.6)
    planted_corpus = plant_sequences(
        true_potential, corpus.isel(structure=corpus.n_residues.to_numpy() < 300)
    )
    training_set = planted_corpus.isel(structure=slice(20, None))
    test_set = planted_corpus.isel(structure=slice(20))
    derived_potential = tevol.derive(
        training_set, terms=PLANTED_TERMS, smoothing=2, folds=2, client=client, progress=False
    )
    r, slope = compute_r_and_slope(true_potential, derived_potential, test_set)
    true_table = compute_centred_distance_table(true_potential)
    derived_table = compute_centred_distance_table(derived_potential)
    table_r = float(xr.corr(true_table, derived_table))
    # docs/methods/oriented.md quotes these figures.
    residue_count = int(training_set.n_residues.sum())
    print(f"{residue_count}: r {r:.3f}, slope {slope:.3f}, table {table_r:.3f}")
    assert r > 0.8
    assert table_r > 0.8
    assert slope == pytest.approx(1, abs=0.1)


def test_oriented_potential_correlates_with_measured_ddg_better_than_korpm():
    directory = DATA_DIRECTORY / "mutations/ssym_direct"
    measurements = pd.read_csv(directory / "mutations.tsv.gz", sep="\t")
    for (pdb_id, chain), chain_rows in measurements.groupby(["pdb", "chain"]):
        mutations = chain_rows.wild_type + chain_rows.position.astype(str) + chain_rows.mutant
        predictions = tevol.mutate(f"{directory}/structures/{pdb_id}.pdb.gz:{chain}", mutations)
        measurements.loc[chain_rows.index, "delta_E"] = predictions.delta_E.to_numpy()
    assert measurements.delta_E.corr(-measurements.ddg) > measurements.KORPM.corr(measurements.ddg)


@pytest.mark.very_slow
def test_P_nat_matches_the_values_of_jacquin_et_al(tmp_path):
    move_strings = read_competitors(str(JACQUIN_FOLDS_PATH), 27).split()
    assert move_strings[624] == S_A_MOVES

    def compute_P_nat(fasta_path, fold_number):
        """Return each sequence's P_nat in the native fold `fold_number`, which counts from 1."""
        native_path = tmp_path / "native.txt"
        native_path.write_text(move_strings[fold_number - 1])
        return tevol.thread_fasta(
            fasta_path, native_path, "MJ96", competitors=JACQUIN_FOLDS_PATH, **JACQUIN_SETTINGS
        ).P_nat

    published_P_nat = np.loadtxt(DATA_DIRECTORY / "lattice/S_A_pnat.txt.gz")
    assert abs(compute_P_nat(JACQUIN_ALIGNMENT_PATH, 625) - published_P_nat).max() < 1e-6
    for row in pd.read_table(DATA_DIRECTORY / "lattice/pnat_reference_values.tsv").itertuples():
        (tmp_path / "one.fasta").write_text(f">one\n{row.sequence}\n")
        assert abs(compute_P_nat(tmp_path / "one.fasta", row.structure_index)[0] - row.p_nat) < 1e-6


def compute_site_frequencies(sequences):
    """Return the frequency of each amino acid at each site of `sequences`, as a flat array."""
    return (sequences[..., None] == range(20)).mean(axis=0).ravel()


@pytest.mark.very_slow
def test_sample_reproduces_the_ensemble_of_jacquin_et_al(tmp_path):
    (tmp_path / "native.txt").write_text(S_A_MOVES)
    settings = JACQUIN_SETTINGS | {"competitors": JACQUIN_FOLDS_PATH, "selection": 1000}
    ds = tevol.sample("MJ96", tmp_path / "native.txt", T_evol=np.inf, N_seq=10_240, **settings)
    assert tevol.thread(ds).P_nat.mean() == pytest.approx(0.9949, abs=0.0003)
    published_sequences = read_alignment(JACQUIN_ALIGNMENT_PATH, 27).sequences
    sampled_frequencies = compute_site_frequencies(ds.sequences.values)
    published_frequencies = compute_site_frequencies(published_sequences)
    assert np.corrcoef(sampled_frequencies, published_frequencies)[0, 1] >= 0.99


@pytest.mark.very_slow
def test_infer_recovers_MJ96_from_the_alignment_of_jacquin_et_al(tmp_path):
    (tmp_path / "native.txt").write_text(S_A_MOVES)
    result = tevol.infer(JACQUIN_ALIGNMENT_PATH, tmp_path / "native.txt")
    assert tevol.compare(result, tevol.load_potential("MJ96")).r >= 0.99


@pytest.mark.very_slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family_name", ["PF00013", "PF08171", "1a3aA", "16pkA"])
def test_infer_maps_a_real_family_to_its_structure_and_rejects_an_unrelated_one(family_name):
    directory = DATA_DIRECTORY / "families" / family_name
    family_index = pd.read_csv(DATA_DIRECTORY / "families/index.tsv", sep="\t", index_col=0)
    row = family_index.loc[family_name]
    result = tevol.infer(directory / row.alignment, directory / row.structure)
    assert result.sequences == row.sequences
    assert result.columns == row["columns"]
    assert result.site_fields.item() is True
    expected_numbers = pd.read_csv(directory / "columns.tsv", sep="\t", index_col=0).residue_number
    mapped_numbers = result.residue_number.to_series().reindex(expected_numbers.index)
    assert (mapped_numbers == expected_numbers).mean() >= 0.85
    with pytest.raises(tevol.InputError, match="another protein"):
        tevol.infer(directory / row.alignment, DATA_DIRECTORY / "families/PF00240/2BWF_A.pdb.gz")


def test_real_newick_trees_have_the_expected_leaf_counts():
    leaf_counts = sorted(
        len(build_tree(load_tree_text(str(path))).leaf_indices)
        for path in (DATA_DIRECTORY / "trees").glob("*.gz")
    )
    assert len(leaf_counts) == 18
    assert leaf_counts[0] == 44
    assert leaf_counts[-3:] == [3068, 4642, 39_045]
