"""Tests of contact potentials derived from structures: estimates, standard errors and files.

Equation numbers refer to Jha, Vishveshwara and Banavar (2010).
"""

import json
import math
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers.exact_reference import MAX_Z_SCORE, compute_expected_counts, compute_max_z_score
from helpers.peptides import build_ca_trace, build_helix, build_random_peptide, write_pdb_or_skip
from helpers.support import write_spec

import tevol
from tevol.alphabet import AMINO_ACIDS, DISTINCT_PAIRS
from tevol.estimators.corpus_data import StructureData
from tevol.estimators.corpus_fit import fit_structures
from tevol.estimators.registry import ESTIMATORS
from tevol.potentials.corpus import iter_proteins
from tevol.structures.contacts import ContactRule
from tevol.structures.environment import Environment, compute_environment
from tevol.structures.residue_classes import SCHEMES_BY_FLAVOR_COUNT, build_class_labels


@pytest.mark.slow
@pytest.mark.parametrize("flavor_count", SCHEMES_BY_FLAVOR_COUNT)
def test_derived_matrix_matches_equations_4_to_7(peptide_corpus, flavor_count):
    schemes = SCHEMES_BY_FLAVOR_COUNT[flavor_count]
    flavor_pair_counts = Counter()
    class_pair_counts = Counter()
    residue_counts = Counter()
    for protein in iter_proteins(tevol.open_corpus(peptide_corpus)):
        _, contacts, classes = compute_environment(protein, ContactRule(), schemes)
        residue_counts.update(protein.sequence)
        for contact in contacts:
            flavor_pair = frozenset((protein.sequence[site], classes[site]) for site in contact)
            flavor_pair_counts[flavor_pair] += 1
            class_pair_counts[frozenset(classes[contact])] += 1
    flavors = [(A, x) for x in range(flavor_count // 20) for A in AMINO_ACIDS]

    def compute_pair_score(A, x, B, y):
        """Return the paper's S for amino acid `A` in class `x` and amino acid `B` in class `y`."""
        degeneracy = 2 if A != B and x == y else 1
        expected_count = (
            degeneracy
            * class_pair_counts[frozenset([x, y])]
            * residue_counts[A]
            * residue_counts[B]
            / residue_counts.total() ** 2
        )
        observed_count = flavor_pair_counts[frozenset([(A, x), (B, y)])]
        return -math.log((observed_count + 1) / (expected_count + 1))

    epsilon = tevol.derive(peptide_corpus, flavors=flavor_count).epsilon
    expected = [[compute_pair_score(*row, *column) for column in flavors] for row in flavors]
    np.testing.assert_allclose(epsilon, expected, atol=1e-12)


@pytest.fixture(scope="module")
def ensemble():
    return tevol.sample("gaussian:1", length=48, T_evol=60, N_seq=4000)


def build_natives(ensemble, sequences):
    """Return an Environment for each sequence, with the contacts of `ensemble` and one class."""
    return [
        Environment(sequence, ensemble.contacts.values, np.zeros(48, np.uint8))
        for sequence in sequences
    ]


@pytest.mark.slow
def test_derive_on_lattice_structures_matches_invert(client, tmp_path):
    dataset = tevol.sample("gaussian:1", length=80, T_evol=150, N_seq=100)
    for index, sequence in enumerate(dataset.sequences.values):
        atoms = build_ca_trace(sequence, 3.8 * dataset.xyz.values)
        write_pdb_or_skip(tmp_path / f"in/{index}.pdb", atoms)
    corpus = tevol.survey(tmp_path / "in", tmp_path / "c.zarr", client=client, progress=False)
    for estimator in ("boltzmann", "neighbors", "loops"):
        epsilon = tevol.derive(corpus, estimator=estimator, cutoff=4).epsilon
        expected = tevol.invert(dataset, estimator).epsilon.squeeze()
        np.testing.assert_allclose(150 * epsilon, expected, atol=1e-6)


@pytest.mark.very_slow
def test_pseudolikelihood_recovers_matrix_within_stderr(ensemble):
    data = StructureData(build_natives(ensemble, ensemble.sequences.values), 1, needs_stderr=True)
    estimate = fit_structures(data, ESTIMATORS["pseudolikelihood"])
    frequencies = data.residue_counts.mean(axis=0) / 48
    true_theta = ensemble.epsilon_true.values / 60
    expected = true_theta - frequencies @ true_theta @ frequencies
    z_scores = ((estimate.epsilon - expected) / estimate.stderr)[DISTINCT_PAIRS]
    assert np.abs(z_scores).max() < MAX_Z_SCORE
    # The tolerance is wide because the 210 pair energies share 20 one-body components.
    assert z_scores.std() == pytest.approx(1, abs=0.25)
    assert estimate.stderr.max() < true_theta.std() / 3


@pytest.mark.slow
def test_pseudolikelihood_recovers_class_fields(ensemble):
    rng = np.random.RandomState(0)
    classes = np.arange(48, dtype=np.uint8) % 2
    true_fields = rng.normal(0, 0.7, (2, 20))
    gumbel_noise = rng.gumbel(size=(2000, 48, 20))
    sequences = (gumbel_noise - true_fields[classes]).argmax(axis=-1).astype(np.uint8)
    natives = [native._replace(classes=classes) for native in build_natives(ensemble, sequences)]
    data = StructureData(natives, 2, needs_stderr=True)
    estimate = fit_structures(data, ESTIMATORS["pseudolikelihood"])
    frequencies = data.residue_counts.mean(axis=0) / 48
    relative_fields = true_fields + np.log(frequencies)
    expected_fields = relative_fields - (relative_fields @ frequencies)[:, None]
    assert np.abs((estimate.fields - expected_fields) / estimate.fields_stderr).max() < MAX_Z_SCORE
    assert np.abs(estimate.epsilon / estimate.stderr).max() < MAX_Z_SCORE
    assert np.median(estimate.fields_stderr) < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ["quasichemical", "neighbors"])
def test_stderr_matches_variance_between_independent_corpora(ensemble, estimator):
    corpora = [
        build_natives(ensemble, sequences) for sequences in np.split(ensemble.sequences.values, 5)
    ]
    estimates = [
        fit_structures(StructureData(natives, 1, needs_stderr=True), ESTIMATORS[estimator])
        for natives in corpora
    ]
    observed_variance = np.var([estimate.epsilon for estimate in estimates], axis=0, ddof=1)
    reported_variance = np.mean([estimate.stderr**2 for estimate in estimates], axis=0)
    variance_ratio = observed_variance / reported_variance
    assert variance_ratio[DISTINCT_PAIRS].mean() == pytest.approx(1, abs=4 * np.sqrt(2 / 4 / 210))


@pytest.mark.very_slow
def test_stderr_is_unchanged_by_duplicating_chains_within_each_structure(ensemble):
    """Nine copies of a chain in each structure would divide a Poisson standard error by 3."""
    monomers = build_natives(ensemble, ensemble.sequences.values[:1000])
    oligomer_contacts = np.concatenate(
        [monomers[0].contacts + 48 * chain_index for chain_index in range(9)]
    )
    oligomers = [
        Environment(
            np.tile(monomer.residue_codes, 9), oligomer_contacts, np.tile(monomer.classes, 9)
        )
        for monomer in monomers
    ]
    for estimator in ("quasichemical", "pseudolikelihood"):
        monomer_stderr, oligomer_stderr = (
            fit_structures(
                StructureData(natives, 1, needs_stderr=True), ESTIMATORS[estimator]
            ).stderr
            for natives in (monomers, oligomers)
        )
        assert np.median(oligomer_stderr / monomer_stderr) == pytest.approx(1, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [["--flavors", 60], ["--classes", "torsion", "--estimator", "threading"]]
)
def test_potential_file_preserves_contact_rule_and_score_rejects_mismatched_or_corrupt_file(
    cli, peptide_corpus, peptide_files, options
):
    rule_options = ["--atoms", "built-cb", "--cutoff", 7.5]
    assert cli("derive", peptide_corpus, "-o", "p.csv", *rule_options, *options).status == 0
    potential = tevol.load_potential("p.csv")
    text = Path("p.csv").read_text()
    assert potential.rule == ContactRule("built-CB", 7.5, 2)
    assert pd.read_csv("p.pairs.csv").stderr.gt(0).all()

    # A spreadsheet export: a title, semicolons, padded rows, CRLF, decimal commas and a BOM.
    lines = ["My potential", "", *text.replace(",", ";").splitlines()]
    padded_lines = [line if ";" in line else f"{line};;;" for line in lines]
    exported_text = "".join(f"{line}\r\n" for line in padded_lines).upper()
    Path("q.csv").write_text(exported_text.replace("0.", "0,").replace("7.5", "7,5"), "utf-8-sig")
    scores = tevol.score(peptide_files / "p00.pdb", ["p.csv", "q.csv"])
    assert scores.energy[0] == scores.energy[1]

    Path("no_header.csv").write_text(text[text.index("\n,") :])
    Path("wrong_classes.csv").write_text(
        text.replace(f"classes: {potential.classes[0]}", "classes: degree")
    )
    Path("truncated.csv").write_text(text[:-300])
    for arguments, message_fragment in (
        (["p.csv", "--cutoff", 8], "is for built-CB atoms within 7.5 Å"),
        (["p.csv", "--atoms", "CA"], "cannot be scored under another rule"),
        (["p.stderr.csv"], "contains standard errors"),
        (["no_header.csv"], "is missing"),
        (["wrong_classes.csv"], "classes in the file's header"),
        (["truncated.csv"], "truncated.csv"),
    ):
        result = cli("score", peptide_files, "--potential", *arguments)
        assert result.status == 2, result.err
        assert message_fragment in result.err


@pytest.mark.parametrize(
    ("options", "message_pattern"),
    [
        ({"flavors": 50}, "flavors must be 20, 60, 100 or 300, got 50"),
        ({"classes": "secondry"}, "Did you mean secondary"),
        ({"flavors": 60, "estimator": "neighbors"}, "estimator='neighbors' supports no classes"),
        ({"estimator": "grand-neighbors"}, "try composition"),
        ({"estimator": "neighbors", "separation": 30}, "never in contact"),
        ({"classes": "torsion+degree"}, "700 flavors"),
        ({"cutoff": 65}, "cutoff must be from 2 to 20 .*got 65"),
        ({"separation": 500}, "no contacts"),
    ],
)
def test_derive_rejects_invalid_options(peptide_corpus, options, message_pattern):
    with pytest.raises(tevol.InputError, match=message_pattern):
        tevol.derive(peptide_corpus, **options)


def test_derive_skips_structure_without_required_atoms_and_warns(client, tmp_path):
    write_pdb_or_skip(tmp_path / "in/complete.pdb", build_helix())
    CA_atoms = [atom for atom in build_random_peptide(0, 30) if atom.name == "CA"]
    write_pdb_or_skip(tmp_path / "in/trace.pdb", CA_atoms)
    corpus = tevol.survey(tmp_path / "in", tmp_path / "c.zarr", client=client, progress=False)
    # 100 flavors use degree classes, which need only CA. 60 flavors use secondary structure.
    assert tevol.derive(corpus, flavors=100).about["structures"] == "2"
    with pytest.warns(UserWarning, match=r"trace\.pdb: 30 of 30 residues"):
        assert tevol.derive(corpus, flavors=60).about["structures"] == "1"


def test_hydrophobicity_matches_equations_1_and_2(cli, peptide_corpus):
    census = tevol.census(peptide_corpus, "surface")
    counts = census.residues.to_pandas()
    assert counts.sum(axis=None) == sum(range(40, 100))
    # F is the excess frequency of class II among leucines, relative to all residues.
    F = counts.loc["L", "II"] / counts.loc["L"].sum() - counts["II"].sum() / counts.sum(axis=None)
    H = tevol.hydrophobicity(census, "KYTJ820101").H
    assert H.sel(aa="L", environment="II") == pytest.approx(3.8 * (1 + F))

    scale_rows = "".join(f"{amino_acid.lower()};-2,5\n" for amino_acid in AMINO_ACIDS)
    Path("h.csv").write_text("My scale\n" + scale_rows)
    result = cli("census", peptide_corpus, "--classes", "surface", "--scale", "h.csv", "--json")
    assert json.loads(result.out)[AMINO_ACIDS.index("L")]["II"] == pytest.approx(-2.5 * (1 + F))
    assert census.contacts.sum() == 2 * int(tevol.derive(peptide_corpus).about["contacts"])


def test_cluster_recovers_planted_groups(peptide_corpus):
    potential = tevol.derive(peptide_corpus, flavors=60)
    rng = np.random.RandomState(0)
    true_labels = rng.randint(4, size=60)
    noise = rng.normal(0, 0.05, (60, 60))
    potential.epsilon.iloc[:] = np.eye(4)[true_labels][:, true_labels] + noise + noise.T
    labels = tevol.cluster(potential, 4).groups.to_numpy()
    np.testing.assert_array_equal(labels[:, None] == labels, true_labels[:, None] == true_labels)


@pytest.mark.very_slow
def test_choose_scores_candidates_on_held_out_structures(cli, peptide_corpus, client, tmp_path):
    options = ["--rule", "built-CB:7", "--rule", "CB:7"]
    options += ["--classes", "none", "--classes", "torsion"]
    options += ["--folds", 3, "--scheduler", client.scheduler.address]
    result = cli("choose", peptide_corpus, "-o", "out", *options, "--json")
    candidates = pd.DataFrame(json.loads(result.out))
    assert len(candidates) == 12
    assert candidates.shows_sequence.tolist() == (candidates.atoms == "CB").tolist()
    for name, criterion in (("design", "z_shuffles"), ("fold", "z_threading")):
        potential = tevol.load_potential(f"out/{name}.csv")
        best_candidate = candidates.loc[candidates[criterion][:6].idxmax()]  # the built-CB rows
        assert potential.rule.atoms == "built-CB"
        assert potential.classes == ("torsion",)
        assert potential.about["estimator"] == best_candidate.estimator

    # Random sequences have no signal. 300 flavors overfit them, so only the training z is large.
    rng = np.random.RandomState(0)
    for seed in range(40):
        residue_names = rng.choice(["ALA", "LEU", "SER", "GLU", "VAL"], 99)
        atoms = [
            atom._replace(residue=residue_names[atom.number])
            for atom in build_random_peptide(seed, 40 + seed)
        ]
        write_pdb_or_skip(tmp_path / f"noise/{seed}.pdb", atoms)
    noise_corpus = tevol.survey("noise", "noise.zarr", client=client, progress=False)
    choice = tevol.choose(
        noise_corpus,
        rules="CA",
        classes="secondary+degree",
        estimators="quasichemical",
        client=client,
        progress=False,
    )
    [row] = choice.candidates.itertuples()
    assert abs(row.z_shuffles) < 4 * row.z_shuffles_stderr
    assert tevol.score("noise", choice.design, shuffles=100).z.mean() > 4 * row.z_shuffles_stderr


def test_without_homologues_removes_only_the_homologue(peptide_corpus, tmp_path):
    # This is the corpus's peptide p30, with every third residue replaced by alanine.
    homologue_atoms = [
        atom._replace(residue="ALA") if atom.number % 3 == 0 else atom
        for atom in build_random_peptide(30, 70)
    ]
    target_path = write_pdb_or_skip(tmp_path / "target.pdb", homologue_atoms)
    filtered_corpus = tevol.without_homologues(peptide_corpus, target_path)
    expected_stems = [f"p{index:02}" for index in range(60) if index != 30]
    assert [Path(name).stem for name in filtered_corpus.structure.values] == expected_stems


def test_sample_on_real_chain_matches_exact_contact_counts(tmp_path):
    """The contact graph of a helix has triangles, which cannot occur on the cubic lattice."""
    helix_path = write_pdb_or_skip(tmp_path / "a.pdb", build_helix("A" * 10))
    dataset = tevol.sample("gaussian:2", helix_path, T_evol=70, N_seq=20_480)
    sequences = dataset.sequences.values
    contacts = dataset.contacts.values
    epsilon = dataset.epsilon_true.values
    assert {(0, 2), (2, 4), (0, 4)} <= set(map(tuple, contacts.tolist()))
    expected_counts = compute_expected_counts(epsilon, 70, contacts)
    assert compute_max_z_score(sequences, contacts, expected_counts) < MAX_Z_SCORE
    # The same statistic detects an error of 10% in T_evol.
    wrong_counts = compute_expected_counts(epsilon, 77, contacts)
    assert compute_max_z_score(sequences, contacts, wrong_counts) > MAX_Z_SCORE


@pytest.mark.very_slow
def test_invert_recovers_matrix_planted_on_real_chains(cli, client, peptide_files):
    chains = [f"{peptide_files}/p00.pdb:A", f"{peptide_files}/p05.pdb"]
    spec = write_spec("s.toml", matrix="gaussian:1", T_evol=150, conformation=chains, N_seq=5000)
    sweep = tevol.run(spec, "s.zarr", client=client, progress=False)
    metrics = tevol.compare(tevol.invert(tevol.pool(sweep, "length")), sweep.epsilon_true).compute()
    assert metrics.r.item() > 0.99
    assert metrics.coverage.item() == pytest.approx(0.95, abs=4 * np.sqrt(0.05 * 0.95 / 210))

    assert cli("export", "s.zarr", "-o", "a.fasta", "-s", "length=40").status == 0
    assert not Path("a.fold.csv").exists()
    inferred_epsilon = tevol.infer("a.fasta", chains[0], T_evol=150).epsilon
    reference = tevol.invert(sweep.sel(length=40)).squeeze()
    assert (abs(inferred_epsilon - reference.epsilon) / reference.stderr).max() < 0.05


@pytest.mark.very_slow
def test_reproduce_proteins_page_contains_computed_and_published_values(
    cli, peptide_corpus, tmp_path
):
    write_pdb_or_skip(tmp_path / "table4/7rsa.pdb", build_random_peptide(100, 124))
    native_atoms = build_random_peptide(101, 30)
    write_pdb_or_skip(tmp_path / "decoys/native.pdb", native_atoms)
    for seed in range(3):
        displacements = np.random.RandomState(seed).normal(0, 0.2, (len(native_atoms), 3))
        decoy_atoms = [
            atom._replace(xyz=atom.xyz + displacement)
            for atom, displacement in zip(native_atoms, displacements, strict=True)
        ]
        write_pdb_or_skip(tmp_path / f"decoys/{seed}.pdb", decoy_atoms)
    result = cli(
        "reproduce", "proteins", peptide_corpus, "--table4", "table4", "--decoys", "decoys"
    )
    assert result.status == 0, result.err
    page_html = Path("proteins.html").read_text()
    computed_energy = tevol.score("table4", "MJ96").energy[0]
    for expected_text in (
        f"{computed_energy:.2f} (-816.02)",
        "for 1OD3, 1J98",
        "contact count",
        "Table VII",
        *build_class_labels(("secondary",)),
    ):
        assert expected_text in page_html


@pytest.mark.slow
def test_to_csv_never_leaves_stderr_file_of_previous_potential(peptide_corpus, tmp_path):
    tevol.derive(peptide_corpus).to_csv(tmp_path / "p.csv")
    replacement = tevol.derive(peptide_corpus, flavors=60, estimator="threading")
    replacement.to_csv(tmp_path / "p.csv")
    assert "field.helix" in (tmp_path / "p.stderr.csv").read_text()
    assert not tevol.derive(peptide_corpus, estimator="threading").fields_stderr.any(axis=None)
    with pytest.raises(tevol.InputError, match="belongs to another potential"):
        tevol.load_potential("CA20").to_csv(tmp_path / "p.csv")
