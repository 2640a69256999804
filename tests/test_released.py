"""Test that the files written by each release still open, and that its documented examples work.

Each archive in tests/released/ has the files of one release. Its expected.json has the values that
the release read from them.
"""

import itertools
import json
import shlex
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from helpers.peptides import PII_TORSIONS, build_helix, build_peptide, write_pdb_or_skip
from helpers.support import read_directory_contents
from matplotlib import pyplot
from released.freeze import (
    SAVED_ESTIMATORS,
    compute_digests,
    fit_other_ensembles,
    open_fitted_cell,
)
from scipy import sparse
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

import tevol
from tevol.alphabet import AMINO_ACIDS
from tevol.io.amino_acid_table import load_scale

FORMAT_1_RELEASE = "0.1.0-a2f279f"
FORMAT_2_RELEASE = "0.1.0-cfc5263"


def restrict_to_release(release):
    """Return a marker that runs a test on the archive of `release` only."""
    return pytest.mark.parametrize("release", [release])


@pytest.fixture(params=[FORMAT_1_RELEASE, FORMAT_2_RELEASE])
def release(request):
    return request.param


@pytest.fixture
def expected(release, tmp_path, monkeypatch):
    """Extract the archive of `release` into the working directory, and return its expected.json."""
    with tarfile.open(Path(__file__).parent / f"released/{release}.tar.xz") as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def assert_digests_match(dataset, expected_digests):
    """Assert that `dataset` has the variables of `expected_digests`. It may have newer ones too."""
    digests = compute_digests(dataset)
    assert {name: digests.get(name) for name in expected_digests} == expected_digests


@pytest.mark.slow
@pytest.mark.parametrize(
    ("release", "sweep_name"),
    [
        *itertools.product([FORMAT_1_RELEASE, FORMAT_2_RELEASE], ["sweep", "split"]),
        (FORMAT_2_RELEASE, "evolved"),
    ],
)
def test_finished_store_opens_verifies_and_is_unchanged_by_run(release, expected, cli, sweep_name):
    store = f"{sweep_name}.zarr"
    original_contents = read_directory_contents(store)
    assert_digests_match(tevol.open(store), expected[sweep_name])
    assert_digests_match(tevol.run(f"{sweep_name}.toml", store), expected[sweep_name])
    status, _, stderr = cli("verify", store)
    assert status == 0
    assert ("has no chunk tags" in stderr) == (release == FORMAT_1_RELEASE)
    assert read_directory_contents(store) == original_contents


@pytest.mark.very_slow
@restrict_to_release(FORMAT_2_RELEASE)
def test_unfinished_store_is_reused_and_resumed_to_the_released_values(expected, client):
    assert_digests_match(tevol.open("unfinished.zarr", partial=True), expected["unfinished"])
    reused = tevol.run("unfinished.toml", "new.zarr", reuse="unfinished.zarr", client=client)
    assert_digests_match(reused, expected["resumed"])
    resumed = tevol.run("unfinished.toml", "unfinished.zarr", client=client)
    assert_digests_match(resumed, expected["resumed"])


@pytest.mark.very_slow
@restrict_to_release(FORMAT_2_RELEASE)
def test_sweep_with_selection_and_phylogenies_reproduces_the_released_values(expected, client):
    assert_digests_match(tevol.run("evolved.toml", "new.zarr", client=client), expected["evolved"])


@pytest.mark.slow
@restrict_to_release(FORMAT_1_RELEASE)
def test_unfinished_store_of_an_older_sampler_opens_but_is_not_resumed_or_reused(expected, cli):
    assert_digests_match(tevol.open("unfinished.zarr", partial=True), expected["unfinished"])
    assert "Cells done: 3 of 4" in cli("status", "unfinished.zarr").out
    assert cli("verify", "unfinished.zarr").status == 0
    original_contents = read_directory_contents("unfinished.zarr")

    resume_result = cli("run", "unfinished.toml", "unfinished.zarr")
    assert resume_result.status == 2
    assert "into a new store, or finish this one with tevol 0.1.0" in resume_result.err
    reuse_result = cli("run", "unfinished.toml", "new.zarr", "--reuse", "unfinished.zarr")
    assert reuse_result.status == 2
    assert "Omit --reuse" in reuse_result.err
    assert read_directory_contents("unfinished.zarr") == original_contents
    assert not Path("new.zarr").exists()


@pytest.mark.slow
@restrict_to_release(FORMAT_1_RELEASE)
def test_repair_and_run_restore_a_damaged_input_chunk(expected, cli):
    Path("sweep.zarr/epsilon_true/c.0.0.0").write_bytes(b"")
    assert cli("verify", "sweep.zarr", "--repair").status == 0
    restored = tevol.run("sweep.toml", "sweep.zarr")
    assert_digests_match(restored, expected["sweep"])
    assert not restored.exact.any()
    assert cli("verify", "sweep.zarr").status == 0


@pytest.mark.slow
@restrict_to_release(FORMAT_1_RELEASE)
def test_verify_detects_swapped_cells_and_repair_marks_them_unfinished(expected, cli):
    """Each swapped cell is self-consistent, but was sampled at the other cell's T_evol."""
    for cold_path in list(Path("sweep.zarr").glob("*/c.0.0.0.0.0.0*")):
        warm_path = cold_path.with_name(cold_path.name.replace("c.0.0", "c.0.1", 1))
        cold_chunk = cold_path.read_bytes()
        cold_path.write_bytes(warm_path.read_bytes())
        warm_path.write_bytes(cold_chunk)
    status, stdout, _ = cli("verify", "sweep.zarr")
    assert status == 1
    assert stdout.count("inconsistent: counts") == 2
    assert cli("verify", "sweep.zarr", "--repair").status == 0
    assert (~tevol.open("sweep.zarr", partial=True).done).sum() == 2


@pytest.mark.slow
@pytest.mark.parametrize("variable_name", ["letters", "backbone", "n_residues"])
@restrict_to_release(FORMAT_1_RELEASE)
def test_verify_detects_inconsistent_corpus_variables(expected, cli, variable_name):
    assert cli("verify", "corpus.zarr").status == 0
    array = zarr.open_array("corpus.zarr", path=variable_name, mode="r+")
    array[:] = array[:][::-1]
    assert "inconsistent" in cli("verify", "corpus.zarr").out


@pytest.mark.slow
def test_corpus_and_contact_potentials_reproduce_the_released_energies(expected):
    pytest.importorskip("gemmi")
    assert_digests_match(tevol.open_corpus("corpus.zarr"), expected["corpus"])
    for structures in ("corpus.zarr", "structures"):
        scores = tevol.score(structures, ["flavors.csv", "fields.csv"])
        np.testing.assert_allclose(scores.energy, expected["energies"], rtol=1e-12)
    epsilon = tevol.derive("corpus.zarr", flavors=60).epsilon
    np.testing.assert_allclose(epsilon, tevol.load_potential("flavors.csv").epsilon, atol=1e-4)


@pytest.mark.slow
def test_saved_fits_are_loaded_and_not_recomputed(expected):
    original_contents = read_directory_contents("fits")
    fit = tevol.invert(open_fitted_cell(), SAVED_ESTIMATORS, save="fits").compute()
    for name in ("epsilon", "stderr"):
        np.testing.assert_allclose(np.ravel(fit[name]), expected[name], rtol=1e-12)
    assert read_directory_contents("fits") == original_contents


@pytest.mark.slow
def test_saved_bound_is_recomputed_and_its_file_is_kept(expected):
    """The bounds that the releases saved had too much sampling error for rare pairs."""
    original_contents = read_directory_contents("fits")
    bound = tevol.bound(open_fitted_cell(), save="fits").bound.compute()
    xr.testing.assert_allclose(bound, tevol.bound(open_fitted_cell()).bound.compute())
    np.testing.assert_allclose(np.ravel(bound), expected["bound"], rtol=0.1)
    assert original_contents.items() < read_directory_contents("fits").items()


@pytest.mark.slow
@restrict_to_release(FORMAT_2_RELEASE)
@pytest.mark.parametrize(
    ("potential_path", "expected_key"),
    [("surface.csv", "surface_energies"), ("terms.nc", "term_energies")],
)
def test_surface_and_term_potentials_reproduce_the_released_energies(
    expected, potential_path, expected_key
):
    pytest.importorskip("gemmi")
    for structures in ("corpus.zarr", "structures"):
        scores = tevol.score(structures, potential_path)
        np.testing.assert_allclose(scores.energy, expected[expected_key], rtol=1e-6)


@pytest.mark.very_slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@restrict_to_release(FORMAT_2_RELEASE)
def test_saved_fits_are_reused_except_for_related_sequences(expected):
    """The standard errors that the release saved for related sequences were too small."""
    original_contents = read_directory_contents("fits")
    for name, values in fit_other_ensembles().items():
        # A new fit stops elsewhere within its tolerance, which is widest for a rare pair.
        np.testing.assert_allclose(values, expected[name], rtol=0.005, atol=0.01)
    new_contents = read_directory_contents("fits")
    assert original_contents.items() <= new_contents.items()
    new_fit_count = len(new_contents) - len(original_contents)
    assert new_fit_count == 2 * 2 * 2  # estimators x selections x trees


@pytest.mark.slow
@restrict_to_release(FORMAT_2_RELEASE)
def test_compare_reproduces_the_metrics_of_a_saved_analysis(expected):
    result = xr.load_dataset("result.nc")
    assert_digests_match(result, expected["result"])
    metric_names = ["error", "rmsd", "r", "slope", "unseen", "coverage"]
    metrics = tevol.compare(result, result.epsilon_true)
    xr.testing.assert_allclose(metrics[metric_names], result[metric_names])


@pytest.mark.slow
@restrict_to_release(FORMAT_2_RELEASE)
def test_mutation_energies_from_saved_family_potential_match_a_new_fit(expected):
    pytest.importorskip("gemmi")
    result = tevol.infer("planted.fasta", "planted.pdb:A")
    saved_scores = tevol.mutate("planted.pdb:A", potential="inferred.csv")
    new_scores = tevol.mutate("planted.pdb:A", potential=result)
    np.testing.assert_allclose(saved_scores.delta_E, new_scores.delta_E, atol=0.01)


# The remaining tests run the programs and commands in the documentation of the first release. They
# compare the results with the archive, or with the reference computations below.

TARGET_MODEL_PATHS = {count: Path(f"target1/m{count}.pdb") for count in (4, 8, 12)}
T_FOLD = 30  # the default, which is the sd of a standardized matrix


def load_stored_cell(T_evol=30, N_seq=100):
    """Load a cell of length 27 from sweep.zarr, with its first `N_seq` sequences and no padding.

    The default is the cell that `documented_files` exports as family.fasta.
    """
    cell = tevol.open("sweep.zarr").sel(T_evol=T_evol, length=27, N_seq=N_seq).squeeze()
    return cell.isel(sequence=slice(N_seq), site=slice(27), contact=slice(28)).compute()


def compute_energies(sequences, contacts, epsilon):
    """Return the sum of `epsilon` over `contacts` (contact, end) for each row of `sequences`."""
    sequences = np.asarray(sequences)
    i, j = np.transpose(contacts)
    return np.asarray(epsilon)[sequences[:, i], sequences[:, j]].sum(axis=1)


def compute_folding_scores(cell, epsilon):
    """Return the columns of `thread` for a cell of length 27, by brute force over all its folds."""
    contacts = tevol.enumerate_folds("3x3x3").contacts.values.astype(int)
    assert contacts.shape == (103_346, 28, 2)
    pair_indices = (27 * contacts[..., 0] + contacts[..., 1]).ravel()
    fold_indices = np.arange(len(contacts)).repeat(28)
    contact_maps = sparse.csr_array(
        (np.ones(len(pair_indices)), (fold_indices, pair_indices)), shape=(len(contacts), 27 * 27)
    )
    sequences = cell.sequences.values
    pair_energies = np.asarray(epsilon)[sequences[:, :, None], sequences[:, None, :]]
    fold_energies = contact_maps @ pair_energies.reshape(len(sequences), -1).T  # (fold, sequence)
    native_energies = compute_energies(sequences, cell.contacts.values, epsilon)
    return pd.DataFrame(
        {
            "energy": native_energies,
            "rank": (fold_energies <= native_energies + 1e-6).sum(axis=0),
            # The native is included in the mean and the sd, which changes z by less than 1e-3.
            "z": (fold_energies.mean(axis=0) - native_energies) / fold_energies.std(axis=0),
            "P_nat": np.exp(-native_energies / T_FOLD - logsumexp(-fold_energies / T_FOLD, axis=0)),
        }
    )


def compute_released_rmsd(expected):
    """Return the `rmsd` of the release's pseudolikelihood estimate at T_evol=30 and N_seq=10000."""
    cell = load_stored_cell(N_seq=10_000)
    is_compared = np.triu(cell.counts.values > 0)
    estimates = np.reshape(expected["epsilon"], (len(SAVED_ESTIMATORS), 20, 20))
    estimate = estimates[SAVED_ESTIMATORS.index("pseudolikelihood")][is_compared]
    truth = cell.epsilon_true.values[is_compared]
    return np.std(estimate - np.polyval(np.polyfit(truth, estimate, 1), truth))


def compute_mj96_scores(shuffle_count=10_000):
    """Return the MJ96 energy of the corpus's first structure, and its z-score among shuffles."""
    corpus = tevol.open_corpus("corpus.zarr")
    residue_count = int(corpus.n_residues.values[0])
    sequence = corpus.letters.values[:residue_count]
    xyz = corpus.backbone.sel(backbone_atom="CA").values[:residue_count]
    contacts = np.argwhere(np.triu(cdist(xyz, xyz) <= 6.5, 2))
    epsilon = tevol.load_potential("MJ96").epsilon
    shuffles = np.random.default_rng(0).permuted(np.tile(sequence, (shuffle_count, 1)), axis=1)
    [energy] = compute_energies([sequence], contacts, epsilon)
    shuffled_energies = compute_energies(shuffles, contacts, epsilon)
    return energy, (shuffled_energies.mean() - energy) / shuffled_energies.std()


# A z-score near 0 from 10,000 shuffles has an sd of 0.01. This is 4 sd of the difference of two.
SHUFFLE_Z_TOLERANCE = 4 * 0.01 * 2**0.5


@pytest.fixture
def documented_files(expected, cli):
    """Create the input files that the release's documentation names, from those of the archive."""
    selection = shlex.split("-s T_evol=30 -s length=27 -s N_seq=100")
    assert cli("export", "sweep.zarr", "-o", "family.fasta", *selection).status == 0
    shutil.copy("family.fasta", "family.a2m")
    shutil.copy("family.fold.csv", "fold.csv")
    shutil.copy("structures/p00.pdb", "7rsa.pdb")
    sequence = "MKLLLLEAWRDIVGSTYNQF"
    write_pdb_or_skip(Path("target1/native.pdb"), build_helix(sequence))
    for extended_count, model_path in TARGET_MODEL_PATHS.items():
        torsions = [(-60, -45)] * (20 - extended_count) + [PII_TORSIONS] * extended_count
        write_pdb_or_skip(model_path, build_peptide(sequence, torsions))


@pytest.mark.very_slow
@restrict_to_release(FORMAT_1_RELEASE)
class TestDocumentedPrograms:
    @pytest.fixture
    def run_program(self, documented_files, client):
        """Return a function that runs the program of a page, and returns its global variables."""

        def run_page_program(page_name):
            program = Path(f"programs/{page_name}.py").read_text()
            program = program.replace('"tcp://127.0.0.1:8786"', "address, security=security")
            namespace = {
                "tevol": tevol,
                "ds": tevol.open("sweep.zarr"),
                "address": client.scheduler.address,
                "security": client.security,
            }
            exec(program, namespace)
            pyplot.close("all")
            return namespace

        return run_page_program

    def test_readme_program_reproduces_the_released_rmsd(self, run_program, expected):
        variables = run_program("README")
        assert np.isfinite(variables["rmsd"]).all()
        rmsd = variables["quality"].rmsd.sel(
            estimator="pseudolikelihood", T_evol=30, length=27, N_seq=10_000
        )
        assert rmsd.values.item() == pytest.approx(compute_released_rmsd(expected), rel=1e-3)

    def test_dataset_program_prints_the_first_stored_sequence(self, run_program, capsys):
        energies = run_program("dataset")["cell"].energy
        cell = load_stored_cell(N_seq=10_000)
        first_sequence = "".join(AMINO_ACIDS[code] for code in cell.sequences.values[0])
        assert capsys.readouterr().out == f"{first_sequence}\n"
        expected_energies = compute_energies(
            cell.sequences, cell.contacts.values, cell.epsilon_true
        )
        np.testing.assert_allclose(energies, expected_energies)

    def test_folding_program_matches_brute_force_threading(self, run_program):
        table = run_program("folding")["table"]
        epsilon = tevol.sample("MJ", 0, length=27, T_evol=80, N_seq=1).epsilon_true
        reference = compute_folding_scores(load_stored_cell(), epsilon)
        np.testing.assert_allclose(table.energy.to_numpy(float), reference.energy)
        np.testing.assert_allclose(table.P_nat.to_numpy(float), reference.P_nat, rtol=1e-3)

    def test_infer_program_matches_the_stored_counts_and_invert(self, run_program):
        result = run_program("infer")["result"]
        assert np.isfinite(result.epsilon_filled).all()
        cell = load_stored_cell()
        np.testing.assert_array_equal(result.counts, cell.counts)
        fit = tevol.invert(tevol.open("sweep.zarr").sel(T_evol=30, length=27, N_seq=100)).squeeze()
        difference = abs(30 * result.epsilon - fit.epsilon)  # `infer` uses units of T_evol
        assert (difference / fit.stderr).max() < 0.05

    def test_documented_scoring_example_matches_released_and_reference_scores(
        self, run_program, expected
    ):
        scores = run_program("potentials")["scores"]
        assert np.isfinite(scores.z).all()
        derived_energy, mj96_energy = scores.energy
        # flavors.csv has the same potential, rounded to five digits.
        assert derived_energy == pytest.approx(expected["energies"][0], abs=0.01)
        reference_energy, reference_z = compute_mj96_scores()
        assert mj96_energy == pytest.approx(reference_energy)
        assert scores.z.iloc[1] == pytest.approx(reference_z, abs=SHUFFLE_Z_TOLERANCE)

    def test_reports_program_recovers_the_true_matrix(self, run_program):
        variables = run_program("reports")
        assert variables["fit"].converged.all()
        fit = variables["fit"].sel(estimator="pseudolikelihood").squeeze()
        cell = variables["cell"].squeeze()
        is_compared = np.triu(cell.counts.values >= 10)
        error = (fit.epsilon - cell.epsilon_true).values[is_compared]
        z_scores = (error - error.mean()) / fit.stderr.values[is_compared]
        assert np.sqrt(np.mean(z_scores**2)) == pytest.approx(1, abs=0.25)
        assert Path("recovery.pdf").read_bytes().startswith(b"%PDF")

    def test_running_docs_program_leaves_store_unchanged_and_energies_match_sequences(
        self, run_program, expected
    ):
        cell = run_program("running")["ds"]
        assert_digests_match(tevol.open("sweep.zarr"), expected["sweep"])
        assert cell.sequences.shape == (10_000, 48)
        expected_energies = compute_energies(
            cell.sequences, cell.contacts.values, cell.epsilon_true
        )
        np.testing.assert_allclose(cell.energy, expected_energies, atol=1e-9)

    def test_structures_program_counts_the_stored_residues_and_contacts(self, run_program):
        census = run_program("structures")["counted"]
        assert np.isfinite(census.residues).all()
        residue_codes = tevol.open_corpus("corpus.zarr").letters.values
        np.testing.assert_array_equal(
            census.residues.sum("environment"), np.bincount(residue_codes, minlength=20)
        )
        released_contact_count = int(tevol.load_potential("flavors.csv").about["contacts"])
        assert census.contacts.sum() == 2 * released_contact_count  # once for each residue


def parse_table_rows(stdout):
    """Return the fields of each row of the first table in `stdout`, without the header."""
    return [line.split() for line in stdout.split("\n\n")[0].splitlines()[2:]]


@pytest.mark.very_slow
@restrict_to_release(FORMAT_1_RELEASE)
class TestDocumentedCommands:
    @pytest.fixture
    def run_command(self, documented_files, cli):
        """Return a function that runs a command line, which must succeed, and returns stdout."""

        def run_successfully(command):
            status, stdout, stderr = cli(*shlex.split(command))
            assert status == 0, f"{command}: {stderr}"
            return stdout

        return run_successfully

    def test_status_counts_the_stored_cells_and_sequences(self, run_command):
        stdout = run_command("status sweep.zarr --watch")
        assert "40,000 of 40,000 sequences" in stdout
        assert " 4 done" in stdout

    def test_analyze_reproduces_the_released_rmsd_and_bound(self, run_command, expected):
        run_command("analyze sweep.zarr --csv recovery.csv --save fits")
        table = pd.read_csv("recovery.csv", index_col=["estimator", "T_evol", "length", "N_seq"])
        row = table.loc["pseudolikelihood", 30, 27, 10_000]
        assert row["rmsd"] == pytest.approx(compute_released_rmsd(expected))
        # The released bound had a sampling error of several percent, from its rare pairs.
        assert row["bound"] == pytest.approx(expected["bound"][0], rel=0.1)

    def test_folding_matches_brute_force_threading(self, run_command):
        stdout = run_command("folding sweep.zarr -s length=27 --sequences 100")
        header = stdout.splitlines()[0].split()
        table = pd.DataFrame(parse_table_rows(stdout), columns=header).set_index("T_evol")
        for T_evol in (20, 30):
            cell = load_stored_cell(T_evol)
            reference = compute_folding_scores(cell, cell.epsilon_true)
            row = table.loc[str(T_evol)]
            assert int(row["tested"]) == 100
            assert float(row["folders"]) == (reference["rank"] == 1).mean()
            assert float(row["z"]) == pytest.approx(reference.z.mean(), abs=2e-3)

    def test_report_tabulates_the_unobserved_pairs_of_the_stored_counts(self, run_command):
        run_command("report sweep.zarr -o sweep.html -s length=27 -s N_seq=100 --no-folding")
        html_lines = Path("sweep.html").read_text().splitlines()
        for T_evol in (20, 30):
            unobserved_count = np.triu(load_stored_cell(T_evol).counts.values == 0).sum()
            labels = f"<td>{T_evol}</td><td>27</td><td>100</td><td>pseudolikelihood</td>"
            [row] = [line for line in html_lines if labels in line]
            assert f"<td>{unobserved_count}</td>" in row

    def test_netcdf_export_matches_the_released_values(self, run_command, expected):
        run_command("export sweep.zarr -o mj2.nc --select matrix=MJ2")
        assert_digests_match(xr.load_dataset("mj2.nc"), expected["sweep"])

    def test_csv_export_matches_the_stored_diagnostics(self, run_command):
        run_command("export split.zarr -o diagnostics.csv --variable rhat --variable ess")
        table = pd.read_csv("diagnostics.csv")
        for name in ("rhat", "ess"):
            stored_values = zarr.open_array("split.zarr", path=name, mode="r")[...]
            np.testing.assert_allclose(table[name], stored_values.ravel(), rtol=1e-12)

    def test_infer_reproduces_the_stored_counts_and_thread_matches_brute_force(self, run_command):
        cell = load_stored_cell()
        run_command("infer family.fasta --conformation fold.csv -o matrix.csv")
        pair_counts = pd.read_csv("matrix.pairs.csv").counts
        np.testing.assert_array_equal(pair_counts, cell.counts.values[np.triu_indices(20)])

        stdout = run_command("thread family.fasta --conformation fold.csv --matrix matrix.csv")
        epsilon = pd.read_csv("matrix.csv", index_col=0).to_numpy()
        distinct_energies = epsilon[np.triu_indices(20)]
        standardized_epsilon = 30 * (epsilon - distinct_energies.mean()) / distinct_energies.std()
        reference = compute_folding_scores(cell, standardized_epsilon)
        columns = ["energy", "rank", "gap", "z", "P_nat"]
        table = pd.DataFrame([row[-6:-1] for row in parse_table_rows(stdout)], columns=columns)
        for name in ("energy", "z", "P_nat"):
            np.testing.assert_allclose(table[name].astype(float), reference[name], atol=2e-3)
        # `thread` quantizes the energies, so a fold within about 1e-4 of the native ties with it.
        np.testing.assert_allclose(table["rank"].astype(int), reference["rank"], atol=2)

    def test_census_prints_the_hydrophobicity_of_each_class(self, run_command):
        stdout = run_command("census corpus.zarr --classes degree --scale JOND750101")
        n = tevol.census("corpus.zarr", "degree").residues.values  # (aa, environment)
        F = n / n.sum(axis=1, keepdims=True) - n.sum(axis=0) / n.sum()
        h = np.asarray(load_scale("JOND750101"))[:, None]
        table = np.array([row[1:] for row in parse_table_rows(stdout)], dtype=float)
        np.testing.assert_allclose(table, np.c_[h * (1 + F), h], atol=1e-3)

    def test_derive_reproduces_the_released_potential(self, run_command):
        run_command("derive corpus.zarr --flavors 60 -o mine.csv")
        released_epsilon = tevol.load_potential("flavors.csv").epsilon
        epsilon = tevol.load_potential("mine.csv").epsilon
        np.testing.assert_allclose(epsilon, released_epsilon, atol=1e-4)

    def test_score_matches_released_and_reference_scores(self, run_command, expected):
        stdout = run_command("score 7rsa.pdb -p flavors.csv -p design -p MJ96 --shuffles 10000")
        header = stdout.splitlines()[0].split()
        table = pd.DataFrame(parse_table_rows(stdout), columns=header).set_index("potential")
        scores = table[["energy", "z"]].astype(float)
        assert scores.index.tolist() == ["flavors.csv", "design", "MJ96"]
        assert scores.energy["flavors.csv"] == pytest.approx(expected["energies"][0], abs=0.005)
        reference_energy, reference_z = compute_mj96_scores()
        assert scores.energy["MJ96"] == pytest.approx(reference_energy, abs=0.005)
        assert scores.z["MJ96"] == pytest.approx(reference_z, abs=SHUFFLE_Z_TOLERANCE)

    def test_rank_matches_the_energies_from_score(self, run_command):
        stdout = run_command("rank target1/ -p fields.csv -p fold")
        rows_by_potential = {row[2]: row for row in parse_table_rows(stdout)}
        for potential in ("fields.csv", "fold"):
            native_energy = tevol.score("target1/native.pdb", potential).energy.item()
            model_energies = tevol.score(list(TARGET_MODEL_PATHS.values()), potential).energy
            *_, rank, z, _ = rows_by_potential[potential]
            assert int(rank) == 1 + (model_energies <= native_energy).sum()
            expected_z = (model_energies.mean() - native_energy) / model_energies.std(ddof=1)
            assert float(z) == pytest.approx(expected_z, abs=0.005)
