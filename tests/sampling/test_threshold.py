"""Test the sampling of sequences whose energy is below a threshold E_c."""

import contextlib
import dataclasses
import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import xarray as xr
from helpers.exact_reference import MAX_Z_SCORE, compute_max_z_score
from helpers.support import create_cell, force_mcmc_sampler, write_spec

import tevol
from tevol.model.ensembles import Ensemble, ThresholdEnsemble, create_ensemble
from tevol.sampling.base import BLOCK_SIZE
from tevol.sampling.factory import create_sampler
from tevol.sampling.stream import sample_ensemble
from tevol.sweep.grid import Grid


class ExactDistribution(NamedTuple):
    """This is a cell's Boltzmann distribution over enumerated sequences, truncated at any E_c."""

    mean_counts: np.ndarray  # (20, 20): the contact counts of one sequence
    fraction_below_threshold: float  # the probability of E < E_c before truncation
    energies: np.ndarray  # (sequence)
    probabilities: np.ndarray  # (sequence)


def compute_exact_distribution(cell, all_sequences):
    """Compute the distribution of `cell` by summing over `all_sequences` (sequence, site)."""
    codes_i, codes_j = (all_sequences[:, sites] for sites in cell.graph.contacts.T)
    energies = cell.epsilon[codes_i, codes_j].sum(axis=1)
    weights = np.exp((energies.min() - energies) / cell.T_evol)
    truncated_weights = weights * (energies < cell.ensemble.E_c)
    total_weight = truncated_weights.sum()
    pair_indices = 20 * np.minimum(codes_i, codes_j).astype(int) + np.maximum(codes_i, codes_j)
    pair_weights = sum(np.bincount(column, truncated_weights, 400) for column in pair_indices.T)
    upper_counts = pair_weights.reshape(20, 20) / total_weight
    return ExactDistribution(
        mean_counts=upper_counts + np.triu(upper_counts, 1).T,
        fraction_below_threshold=total_weight / weights.sum(),
        energies=energies,
        probabilities=truncated_weights / total_weight,
    )


def add_threshold_at_quantile(cell, all_sequences, quantile):
    """Return a copy of `cell` with E_c just above `quantile` of the energies of `all_sequences`."""
    E_c = np.quantile(compute_exact_distribution(cell, all_sequences).energies, quantile) + 1e-3
    return dataclasses.replace(cell, ensemble=ThresholdEnsemble(cell.ensemble, E_c))


def assert_matches_distribution(cell, results, distribution):
    """Assert that the `sample_ensemble` `results` for `cell` follow the exact `distribution`."""
    assert results["equilibrated"]
    assert results["energy"].max() < cell.ensemble.E_c
    max_z_score = compute_max_z_score(
        results["sequences"], cell.graph.contacts, distribution.mean_counts
    )
    assert max_z_score < MAX_Z_SCORE
    # The empirical distribution function of the energy must match the exact one at each quartile.
    for quartile in np.quantile(results["energy"], [0.25, 0.5, 0.75]) + 1e-6:
        expected_fraction = distribution.probabilities[distribution.energies < quartile].sum()
        standard_error = np.sqrt(expected_fraction * (1 - expected_fraction) / results["ess"])
        assert (results["energy"] < quartile).mean() == pytest.approx(
            expected_fraction, abs=4 * standard_error + 1e-9
        )


@pytest.fixture(scope="module")
def permutations():
    """Return all 9! sequences that contain each of the first nine amino acids once."""
    return np.array(list(itertools.permutations(range(9))), np.uint8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("T_evol", "quantile"), [(30, 0.3), (30, 1e-3), (1000, 1e-2), (1000, 2e-4)]
)
def test_fixed_composition_matches_the_exact_truncated_distribution(
    tmp_path, permutations, T_evol, quantile
):
    composition_path = tmp_path / "composition.txt"
    composition_path.write_text("ACDEFGHIK")
    base_cell = create_cell("gaussian:4", T_evol, length=9, composition=composition_path)
    cell = add_threshold_at_quantile(base_cell, permutations, quantile)
    distribution = compute_exact_distribution(cell, permutations)
    results = sample_ensemble(cell, [4 * BLOCK_SIZE])
    assert_matches_distribution(cell, results, distribution)
    if distribution.fraction_below_threshold < 0.01:
        # As a negative control, truncating the draws at T_proposal without reweighting them by
        # rejection must give a detectably different distribution.
        T_proposal = create_sampler(cell).threshold_filter.T_proposal
        proposal_cell = dataclasses.replace(cell, T_evol=T_proposal)
        incorrect_counts = compute_exact_distribution(proposal_cell, permutations).mean_counts
        z_score = compute_max_z_score(results["sequences"], cell.graph.contacts, incorrect_counts)
        assert z_score > MAX_Z_SCORE


@pytest.mark.slow
@pytest.mark.parametrize("is_exact", [True, False])
@pytest.mark.parametrize("T_evol", [20, 300])
def test_free_composition_matches_the_exact_truncated_distribution(tmp_path, T_evol, is_exact):
    """The fold has three contacts among five sites, so all 20^5 assignments can be enumerated."""
    (tmp_path / "short.txt").write_text("RULBDR")
    base_cell = create_cell("gaussian:2", T_evol, conformation=tmp_path / "short.txt")
    sites = np.unique(base_cell.graph.contacts)
    all_sequences = np.zeros((20 ** len(sites), base_cell.graph.length), np.uint8)
    all_sequences[:, sites] = np.indices([20] * len(sites)).reshape(len(sites), -1).T
    cell = add_threshold_at_quantile(base_cell, all_sequences, 0.005)
    with contextlib.nullcontext() if is_exact else force_mcmc_sampler():
        results = sample_ensemble(cell, [4 * BLOCK_SIZE])
    assert_matches_distribution(cell, results, compute_exact_distribution(cell, all_sequences))
    assert results["exact"] == is_exact


@pytest.mark.parametrize("E_c", [None, -100])
@pytest.mark.parametrize("composition", ["free", "natural"])
def test_create_ensemble_reconstructs_the_ensemble_of_a_dataset(composition, E_c):
    axes = {"length": 27, "composition": composition}
    dataset = tevol.sample("MJ", T_evol=80, N_seq=50, E_c=E_c, **axes)
    ensemble = create_ensemble(dataset.residues.values, dataset.threshold.item())
    assert ensemble.is_boltzmann == (E_c is None)
    cell = dataclasses.replace(create_cell("MJ", 80, **axes), ensemble=ensemble)
    sequences = dataset.sequences.values
    energies = dataset.energy.values
    np.testing.assert_array_equal(sample_ensemble(cell, [50])["sequences"], sequences)
    assert ensemble.is_consistent_with(sequences, energies)
    assert ensemble.is_consistent_with(sequences, np.zeros(50)) == (E_c is None)
    homopolymers = np.zeros_like(sequences)
    assert ensemble.is_consistent_with(homopolymers, energies) == (composition == "free")


def test_ensemble_subclass_must_define_is_boltzmann():
    class IncompleteEnsemble(Ensemble):
        seed_key = base_ensemble = is_consistent_with = None

    with pytest.raises(TypeError, match="is_boltzmann"):
        IncompleteEnsemble()


def create_spec(E_c, **axis_overrides):
    """Create a spec of two small cells with the energy threshold `E_c`.

    `axis_overrides` replace the values of its grid axes.
    """
    grid = {"matrix": "MJ", "T_evol": 80, "length": [12, 27], "N_seq": 300} | axis_overrides
    return tevol.Spec(E_c=E_c, grid=grid)


@pytest.mark.very_slow
def test_run_reuses_and_resumes_only_cells_with_the_same_threshold(client, tmp_path, capsys):
    def run_sweep(store_name, E_c, **options):
        """Return the dataset and the stderr of a sweep into `tmp_path` / `store_name`."""
        dataset = tevol.run(create_spec(E_c), tmp_path / store_name, client=client, **options)
        return dataset.compute(), capsys.readouterr().err

    unrestricted, _ = run_sweep("unrestricted", None)
    restricted, stderr = run_sweep("restricted", "estimated", reuse=tmp_path / "unrestricted")
    assert "reuse: 0." in stderr
    assert unrestricted.threshold.isnull().all()
    assert restricted.threshold.sel(length=27) == tevol.threshold("MJ", 27).E_c
    assert (restricted.energy < restricted.threshold).all()
    assert not (unrestricted.energy < restricted.threshold).all()

    resampled, stderr = run_sweep("resampled", None, reuse=tmp_path / "restricted")
    assert "reuse: 0." in stderr
    xr.testing.assert_equal(resampled, unrestricted)

    # This explicit E_c equals the estimated E_c of only one of the two cells.
    E_c = restricted.threshold.sel(length=12).item()
    explicit, stderr = run_sweep("explicit", E_c, reuse=tmp_path / "restricted")
    assert "reuse: 1." in stderr
    single_cell = tevol.sample("MJ", length=27, T_evol=80, N_seq=300, E_c=E_c)
    np.testing.assert_array_equal(
        explicit.sequences.sel(length=27).squeeze(), single_cell.sequences
    )
    with pytest.raises(tevol.InputError, match='E_c is "estimated" in the store but null'):
        run_sweep("restricted", None)


def write_spec_with_threshold(path, E_c_text):
    """Write a spec of one fixed-composition cell, with the TOML value `E_c_text` as its E_c."""
    write_spec(path, matrix="MJ2", T_evol=30, length=27, composition="uniform", N_seq=10)
    Path(path).write_text(f"E_c = {E_c_text}\n{Path(path).read_text()}")


def test_run_rejects_an_unreachable_threshold_before_creating_the_store(cli):
    write_spec_with_threshold("spec.toml", "-700")
    result = cli("run", "spec.toml", "out.zarr")
    assert result.status == 2
    assert "matrix MJ2" in result.err
    assert "E_c = -700 cannot be reached" in result.err
    assert not Path("out.zarr").exists()


@pytest.mark.parametrize("E_c_text", ['"low"', "nan", "true", "[-1, -2]"])
def test_plan_rejects_a_threshold_that_is_not_one_finite_number(cli, E_c_text):
    write_spec_with_threshold("spec.toml", E_c_text)
    result = cli("plan", "spec.toml")
    assert result.status == 2
    assert "E_c" in result.err
    assert "expected one finite number" in result.err


@pytest.mark.very_slow
def test_analyses_report_an_energy_threshold_as_an_unmet_assumption(cli, client):
    dataset = tevol.run(create_spec("estimated", length=27), "restricted.zarr", client=client)
    for variant in (
        dataset,
        dataset.drop_vars("threshold"),
        dataset.drop_attrs(),
        tevol.pool(dataset, "length"),
    ):
        with pytest.warns(UserWarning, match="under a threshold"):
            fit = tevol.invert(variant, ["pseudolikelihood", "likelihood"])
        assert (fit.unmet_assumption == "no threshold E_c").all()
    with pytest.raises(tevol.InputError, match="every cell has a threshold E_c"):
        tevol.bound(dataset)

    analysis = cli("analyze", "restricted.zarr")
    assert analysis.status == 0
    assert "pseudolikelihood" in analysis.out
    assert "bound" not in analysis.out
    assert cli("export", "restricted.zarr", "-o", "out.csv", "--variable", "threshold").status == 0
    assert cli("report", "restricted.zarr").status == 0
    report_html = Path("report.html").read_text()
    assert "does not test it" in report_html
    assert "sampled under a threshold of -572.58" in report_html


def test_estimated_threshold_depends_on_the_length_and_planarity_of_a_fold(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("flat.txt").write_text("FFFUBBBUFFF")
    Path("solid.txt").write_text("RRULLFRRDLL")
    Path("cube.txt").write_text("RULFRDL")

    def compute_thresholds(E_c, *conformations):
        grid = {"matrix": "MJ", "T_evol": 80, "conformation": conformations, "N_seq": 1}
        return Grid(tevol.Spec(E_c=E_c, grid=grid)).thresholds.ravel().tolist()

    planar_E_c = tevol.threshold("MJ", 12, planar=True).E_c
    nonplanar_E_c = tevol.threshold("MJ", 12, planar=False).E_c
    cube_E_c = tevol.threshold("MJ", 8).E_c
    assert planar_E_c > nonplanar_E_c
    assert compute_thresholds("estimated", "flat.txt", "cube.txt") == [cube_E_c, planar_E_c]
    assert compute_thresholds("estimated", "solid.txt") == [nonplanar_E_c]
    with pytest.raises(tevol.InputError, match=r"flat\.txt is planar and solid\.txt is not"):
        compute_thresholds("estimated", "solid.txt", "flat.txt")
    assert compute_thresholds(-50, "solid.txt", "flat.txt") == [-50]
