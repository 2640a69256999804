"""Test `invert`, `compare` and `analyze`: formulas, selections, laziness and input validation.

Equations, tables and figures are numbered as in the lattice paper: Tiana, Colombo, Provasi and
Broglia, J. Phys.: Condens. Matter 16, 2551 (2004).
"""

import shutil
from collections import Counter

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import tevol
from tevol.alphabet import AMINO_ACIDS, DISTINCT_PAIRS
from tevol.estimators.base import apply_gauge
from tevol.estimators.registry import ESTIMATORS
from tevol.model.matrices import load_matrix
from tevol.storage.integrity import VerifyingStore

FREE_COMPOSITION_ESTIMATORS = ["boltzmann", "neighbors", "loops"]
CELL_LABELS = {"matrix": "MJ2", "T_evol": 80, "length": 27, "conformation": 2, "replica": 2}


@pytest.fixture(scope="module")
def cell():
    return tevol.sample("gaussian:1", length=27, T_evol=50, N_seq=[500, 2000])


def compute_pair_weights(estimator_name, W, gamma):
    """Compute the unnormalized p(a, b) of Eq. 1, 4 or 5 from the Boltzmann factors `W`."""
    SS = np.outer(W.sum(axis=0), W.sum(axis=0))
    weights_by_estimator = {
        "boltzmann": W,
        "neighbors": W * SS ** (gamma - 1),
        "loops": W * SS * (W @ W @ W),
    }
    return weights_by_estimator[estimator_name]


def estimate_from_sequences(data):
    """Apply Eq. 1 as a user-defined estimator that reads the sequences instead of the counts."""
    counts = np.zeros((20, 20))
    for batch in data.batches():
        np.add.at(counts, tuple(batch.sequences.T[batch.contacts.T]), batch.weights)
    return -np.log(counts + counts.T)


def count_contacts(cell, sequence_indices):
    """Return the symmetric 20 x 20 contact counts of `cell`'s sequences at `sequence_indices`."""
    counts = np.zeros((20, 20))
    np.add.at(counts, tuple(cell.sequences.values[sequence_indices].T[cell.contacts.values.T]), 1)
    return counts + counts.T - np.diag(counts.diagonal())


@pytest.mark.parametrize("estimator_name", FREE_COMPOSITION_ESTIMATORS)
@given(seed=st.integers(0, 10**6), T_evol=st.floats(12, 200), gamma=st.floats(1, 6))
def test_free_composition_estimator_recovers_matrix_from_exact_counts(
    estimator_name, seed, T_evol, gamma
):
    epsilon = load_matrix(f"gaussian:{seed}")
    W = np.exp(-epsilon / T_evol)
    counts = compute_pair_weights(estimator_name, W, gamma) * (2 - np.eye(20))
    counts *= 100 / counts.min()
    estimate = ESTIMATORS[estimator_name](tevol.ContactData(counts, gamma))
    assert estimate.converged
    np.testing.assert_allclose(T_evol * apply_gauge(estimate.epsilon, counts), epsilon, atol=1e-4)


@pytest.mark.very_slow
@pytest.mark.parametrize(
    ("T_evol", "boltzmann_slope", "boltzmann_rmsd", "neighbors_rmsd"),
    [(30, 2.3, 9.9, 6.4), (50, 2.7, 10.4, 5.1), (80, 2.9, 11.5, 3.8)],
)
def test_slope_and_rmsd_match_table_2_of_lattice_paper(
    T_evol, boltzmann_slope, boltzmann_rmsd, neighbors_rmsd
):
    """Compare medians, because the paper's fold is unknown and one sample's RMSD varies by 6%."""
    samples = [
        tevol.sample("MJ2", conformation, length=80, T_evol=T_evol, N_seq=10_000)
        for conformation in range(5)
    ]
    sample_metrics = [
        tevol.compare(tevol.invert(sample, FREE_COMPOSITION_ESTIMATORS), sample.epsilon_true)
        for sample in samples
    ]
    medians = xr.concat(sample_metrics, "conformation").median("conformation")
    boltzmann_medians = medians.sel(estimator="boltzmann")
    assert boltzmann_medians.slope.item() == pytest.approx(boltzmann_slope, abs=0.15)
    assert boltzmann_medians.rmsd.item() == pytest.approx(boltzmann_rmsd, rel=0.15)
    assert medians.rmsd.sel(estimator="neighbors") < 1.15 * neighbors_rmsd


@pytest.mark.very_slow
def test_unobserved_pairs_are_nan_in_invert_and_counted_by_compare():
    dataset = tevol.sample("gaussian:1", length=27, T_evol=30, N_seq=20)
    fit = tevol.invert(dataset, [*FREE_COMPOSITION_ESTIMATORS, "pseudolikelihood"])
    assert (fit.epsilon.isnull() == (dataset.counts == 0)).all()
    assert not np.isinf(fit.epsilon).any()
    unobserved_count = (dataset.counts.values[0][DISTINCT_PAIRS] == 0).sum()
    assert unobserved_count > 0
    assert (tevol.compare(fit, dataset.epsilon_true).unseen == unobserved_count).all()


def test_unequilibrated_cell_has_no_estimate_unless_allow_unequilibrated():
    dataset = tevol.sample("MJ2", length=27, T_evol=50, N_seq=100).assign(equilibrated=False)
    assert tevol.invert(dataset).epsilon.isnull().all()
    assert (tevol.invert(dataset).status == "not equilibrated").all()
    assert tevol.invert(dataset, allow_unequilibrated=True).epsilon.notnull().any()


@pytest.mark.very_slow
def test_lazy_analysis_reads_only_required_chunks_on_compute(small_store, monkeypatch):
    dataset = tevol.open(small_store)
    read_counts = Counter()  # by variable name
    original_get = VerifyingStore.get

    async def get_and_count(self, key, *arguments, **options):
        read_counts[key.rpartition("/")[0]] += 1
        return await original_get(self, key, *arguments, **options)

    monkeypatch.setattr(VerifyingStore, "get", get_and_count)
    estimators = {
        "loops": "loops",
        "fit": "pseudolikelihood",
        "counts": lambda data: -np.log(data.frequencies),
        "sequences": estimate_from_sequences,
    }
    result = tevol.analyze(dataset, estimators)
    tevol.invert(dataset.isel(sequence=[5, 3]), "neighbors")
    tevol.correlations(dataset)
    assert not read_counts

    cell_error = result.error.sel(CELL_LABELS | {"N_seq": 1000})
    cell_error.sel(estimator=["loops", "counts"]).compute(scheduler="threads")
    assert read_counts["counts"] == 1
    assert read_counts["sequences"] == 0
    cell_error.sel(estimator="sequences").compute(scheduler="threads")
    assert read_counts["sequences"] == 1


@pytest.mark.very_slow
@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("selection_type", ["mask", "prefix", "suffix", "bootstrap"])
def test_estimators_use_only_the_selected_sequences(cell, selection_type, is_lazy):
    sequence_indices = {
        "mask": np.flatnonzero(cell.energy < cell.energy.median()),
        "prefix": np.arange(300),
        "suffix": np.arange(700, 2000),
        "bootstrap": np.random.default_rng(0).integers(2000, size=2000),
    }[selection_type]
    selection = (cell.chunk(sequence=900) if is_lazy else cell).isel(sequence=sequence_indices)
    built_in_names = ["neighbors", "quasichemical", "pseudolikelihood"]
    fit = tevol.invert(selection, [*built_in_names, estimate_from_sequences]).compute()
    for N_seq in (500, 2000):
        expected_counts = count_contacts(cell, sequence_indices[sequence_indices < N_seq])
        np.testing.assert_array_equal(fit.counts.sel(N_seq=N_seq), expected_counts)
        expected_status = "ok" if expected_counts.any() else "no data"
        assert (fit.status.sel(N_seq=N_seq) == expected_status).all()
    rebuilt_cell = tevol.from_sequences(cell.sequences.values[sequence_indices], 0, T_evol=50)
    expected = tevol.invert(rebuilt_cell, [*built_in_names, "boltzmann"])
    np.testing.assert_allclose(fit.epsilon.sel(N_seq=2000), expected.epsilon.squeeze(), atol=1e-3)


@pytest.mark.slow
def test_bound_and_pool_use_only_the_selected_sequences(cell, small_store):
    subsample_bound = tevol.bound(cell.isel(sequence=slice(None, None, 4)).sel(N_seq=2000)).bound
    prefix_bound = tevol.bound(cell.sel(N_seq=500)).bound
    assert subsample_bound.item() == pytest.approx(prefix_bound.item(), rel=0.1)

    dataset = tevol.open(small_store).sel(matrix="MJ2", T_evol=50, length=12, conformation=0)
    selected_then_pooled = tevol.pool(dataset.isel(sequence=slice(100)), "replica")
    pooled_then_selected = tevol.pool(dataset, "replica").isel(sequence=slice(100))
    expected_counts = dataset.counts.sel(N_seq=100).sum("replica")
    for counts in (selected_then_pooled.counts, tevol.invert(pooled_then_selected, "loops").counts):
        np.testing.assert_array_equal(counts.sel(N_seq=1000), expected_counts)


@pytest.mark.parametrize(
    "indexers",
    [
        {"site": slice(20)},
        {"site": slice(None, None, -1)},
        {"site": 3},
        {"contact": slice(9)},
        {"contact": [0] * 28},
        {"end": 0},
    ],
)
@pytest.mark.parametrize(
    "function_name", ["invert", "bound", "analyze", "thread", "folding", "correlations"]
)
def test_analysis_functions_reject_partial_chains(cell, function_name, indexers):
    [dim] = indexers
    with pytest.raises(tevol.InputError, match=f"selected along {dim}"):
        getattr(tevol, function_name)(cell.isel(indexers))


@pytest.mark.very_slow
def test_invert_accepts_trimmed_padding_and_rejects_masked_sequences(small_store, cell):
    padded = tevol.open(small_store).sel(CELL_LABELS | {"length": 12})
    trimmed = padded.isel(site=slice(12), contact=slice(int(padded.n_contacts)))
    xr.testing.assert_identical(tevol.invert(trimmed), tevol.invert(padded))
    with pytest.raises(tevol.InputError, match=r"isel\(sequence=mask"):
        tevol.invert(cell.where(cell.energy < 0))


def test_compare_ignores_estimates_of_unobserved_pairs():
    dataset = tevol.sample("gaussian:1", length=27, T_evol=30, N_seq=20)
    fit = tevol.invert(dataset, "boltzmann")
    expected = tevol.compare(fit, dataset.epsilon_true)
    assert expected.unseen > 0
    finite_fit = fit.assign(epsilon=fit.epsilon.fillna(500))
    infinite_fit = fit.assign(epsilon=fit.epsilon.fillna(np.inf)).drop_vars("counts")
    for filled_fit in (finite_fit, infinite_fit):
        xr.testing.assert_allclose(tevol.compare(filled_fit, dataset.epsilon_true), expected)


@pytest.mark.very_slow
def test_quasichemical_is_a_default_estimator_only_at_fixed_composition(cell):
    dataset = tevol.sample("MJ", length=40, T_evol=200, N_seq=5000, composition="natural")
    result = tevol.analyze(dataset, bound=False).squeeze("N_seq")
    frequencies = dataset.residues.values / 40
    counts = dataset.counts.values[0]
    expected_counts = np.triu(counts).sum() * np.outer(frequencies, frequencies) * (2 - np.eye(20))
    expected_epsilon = -200 * np.log((counts + 1) / (expected_counts + 1))
    assert np.nanstd(result.epsilon.sel(estimator="quasichemical") - expected_epsilon) < 1e-9
    assert result.unmet_assumption.to_series().to_dict() == {
        **dict.fromkeys(FREE_COMPOSITION_ESTIMATORS, "a free composition"),
        **dict.fromkeys(["quasichemical", "pseudolikelihood"], ""),
    }

    # The composition of `cell` is free.
    assert "quasichemical" not in tevol.analyze(cell, bound=False).estimator
    assert tevol.invert(cell, "quasichemical").unmet_assumption == "a fixed composition"
    with pytest.raises(tevol.InputError, match="threading needs threadings"):
        tevol.invert(cell, "threading")


@pytest.mark.slow
def test_computing_one_cell_does_not_read_corrupt_chunks_of_other_cells(small_store, tmp_path):
    corrupt_store = shutil.copytree(small_store, tmp_path / "copy.zarr")
    other_cells_chunk_paths = sorted(corrupt_store.glob("counts/c.*"))[:-1]
    for chunk_path in [*other_cells_chunk_paths, *corrupt_store.glob("sequences/c.*")]:
        chunk_path.write_bytes(b"unreadable")

    def create_lazy_rmsd(store_path):
        dataset = tevol.open(store_path)
        fit = tevol.invert(dataset, FREE_COMPOSITION_ESTIMATORS)
        return tevol.compare(fit, dataset.epsilon_true).rmsd

    xr.testing.assert_identical(
        create_lazy_rmsd(corrupt_store).sel(CELL_LABELS),
        create_lazy_rmsd(small_store).sel(CELL_LABELS),
    )
    with pytest.raises(tevol.InputError, match="damaged"):
        create_lazy_rmsd(corrupt_store).compute()


@pytest.mark.slow
@pytest.mark.parametrize(
    "selection",
    [
        CELL_LABELS,
        {"matrix": ["MJ2", "gaussian:1"], "N_seq": 100},
        {"aa_i": [*"YWVTSRQPNMLKIHGFEDCA"]},
    ],
)
def test_selection_commutes_with_invert_and_compare(small_store, selection):
    dataset = tevol.open(small_store).drop_vars("sequences").compute()
    truth = dataset.epsilon_true
    result = tevol.compare(tevol.invert(dataset.sel(selection), FREE_COMPOSITION_ESTIMATORS), truth)
    full_result = tevol.compare(tevol.invert(dataset, FREE_COMPOSITION_ESTIMATORS), truth)
    result_selection = {dim: labels for dim, labels in selection.items() if dim in full_result}
    xr.testing.assert_allclose(result, full_result.sel(result_selection))


def test_invert_and_compare_reject_invalid_arguments(small_store):
    dataset = tevol.open(small_store)
    with pytest.raises(tevol.InputError, match=r"'neighbours'.*Did you mean neighbors"):
        tevol.invert(dataset, "neighbours")
    with pytest.raises(tevol.InputError, match="all 20 amino acids"):
        tevol.invert(dataset.isel(aa_i=slice(5)))
    with pytest.raises(tevol.InputError, match=r"summed or averaged over replica.*tevol\.pool"):
        tevol.invert(dataset.sum("replica"))
    with pytest.raises(tevol.InputError, match=r"matrix MJ2.* not among those given"):
        tevol.compare(tevol.invert(dataset.sel(matrix="MJ2")), dataset.epsilon_true.isel(matrix=0))
    with pytest.raises(tevol.InputError, match=r"gamma must be .* got 0"):
        tevol.invert(dataset, gamma=0)


@pytest.mark.parametrize(
    ("estimator_name", "scale_mu"),
    [("grand-boltzmann", False), ("grand-neighbors", False), ("grand-neighbors", True)],
)
def test_grand_canonical_estimator_recovers_matrix_from_exact_counts(estimator_name, scale_mu):
    dataset = tevol.sample("MJ2", length=48, T_evol=40, N_seq=1, composition="natural")
    epsilon = dataset.epsilon_true.values
    frequencies = dataset.residues.values / 48
    gamma = dataset.gamma.item()
    mu_scale = gamma if scale_mu else 1
    W = np.exp(-epsilon / 40)
    fugacities = frequencies * np.exp(mu_scale * epsilon @ frequencies / 40)
    neighbor_exponent = gamma - 1 if estimator_name == "grand-neighbors" else 0
    site_weights = fugacities * (W @ fugacities) ** neighbor_exponent
    exact_counts = 1e12 * W * np.outer(site_weights, site_weights) * (2 - np.eye(20))
    dataset["counts"] = dataset.counts.copy(data=[exact_counts])

    fit = tevol.invert(dataset, estimator_name, scale_mu=scale_mu).squeeze()
    np.testing.assert_allclose(fit.epsilon, epsilon, atol=1e-6)
    assert fit.uses_truth

    halved_reference = dataset.epsilon_true.to_pandas() / 2
    biased_fit = tevol.invert(dataset, estimator_name, reference=halved_reference).squeeze()
    assert not biased_fit.uses_truth
    assert abs(biased_fit.epsilon - epsilon).mean() > 3


def test_boltzmann_r_and_slope_match_figure_5a_of_lattice_paper():
    dataset = tevol.sample("MJ2", length=80, T_evol=30, N_seq=10_000, composition="uniform")
    quality = tevol.compare(tevol.invert(dataset, "boltzmann"), dataset.epsilon_true)
    assert quality.r.item() == pytest.approx(0.66, rel=0.15)
    assert quality.slope.item() == pytest.approx(0.23, rel=0.15)


def test_T_eff_of_additive_matrix_is_T_evol_over_gamma_as_in_appendix_B():
    x = xr.DataArray(np.linspace(-1, 1, 20), {"aa_i": list(AMINO_ACIDS)})
    dataset = tevol.sample(x + x.rename(aa_i="aa_j"), length=80, T_evol=600, N_seq=200_000)
    quality = tevol.compare(tevol.invert(dataset, "boltzmann"), dataset.epsilon_true)
    gamma = dataset.gamma.item()
    # The residues are independent, and the slope is effectively the mean of x over all of them.
    relative_error = 1 / (gamma * dataset.epsilon_true.std().item() / 600 * np.sqrt(4e6))
    assert quality.T_eff.item() == pytest.approx(600 / gamma, rel=4 * relative_error)


def test_compare_with_attractive_uses_only_pairs_with_negative_true_energy():
    dataset = tevol.sample("MJ2", length=27, T_evol=50, N_seq=10)
    truth = dataset.epsilon_true
    fit = dataset[["T_evol"]].assign(epsilon=(2 * truth).where(truth < 0, 0).where(truth < 40))
    quality = tevol.compare(fit, truth, attractive=True)
    assert quality.slope.item() == pytest.approx(2)
    assert quality.rmsd.item() == pytest.approx(0)
    assert quality.unseen.item() == 0
    assert tevol.compare(fit, truth).unseen > 0


@pytest.mark.very_slow
def test_invert_returns_nan_only_for_masked_cells(small_store):
    dataset = tevol.open(small_store).sel(length=12, replica=0, conformation=0)
    masked_epsilon = tevol.invert(dataset.where(dataset.T_evol > 60)).epsilon.compute()
    assert masked_epsilon.sel(T_evol=50).isnull().all()
    expected = tevol.invert(dataset).epsilon.sel(T_evol=80)
    xr.testing.assert_allclose(masked_epsilon.sel(T_evol=80), expected)
