"""Test the pseudolikelihood and likelihood fits, their standard errors and the Cramér-Rao bound."""

import itertools
import json
import tracemalloc

import numpy as np
import pytest
import xarray as xr
from helpers.exact_reference import compute_expected_counts
from helpers.support import create_cell
from scipy.special import softmax

import tevol
from tevol.alphabet import DISTINCT_PAIRS, PAIR_INDEX
from tevol.estimators import likelihood, pseudolikelihood
from tevol.estimators.covariance import PRIOR_SD
from tevol.estimators.data import Alignment, ContactData, SequenceBatch
from tevol.estimators.pseudolikelihood import _StreamFitter
from tevol.estimators.registry import ESTIMATORS
from tevol.model.cell import Cell
from tevol.model.contact_graph import ContactGraph
from tevol.model.ensembles import create_ensemble
from tevol.sampling.groups import compute_group_labels
from tevol.sampling.stream import sample_ensemble

LIKELIHOOD_ESTIMATORS = ["pseudolikelihood", "likelihood"]


def create_batch(sequences, graph):
    """Create a batch of `sequences` (sequence, site), grouped as consecutive draws of a stream."""
    group_labels = compute_group_labels(np.arange(len(sequences)))
    return SequenceBatch.from_stream(sequences, graph, group_labels)


def create_contact_data(cell, sequences, beta_ratio=1.0):
    """Create an estimator's input from `sequences`, with the graph and composition of `cell`."""
    batch = create_batch(sequences, cell.graph)
    alignment = Alignment(
        cell.graph,
        composition=getattr(cell.ensemble, "residues", None),
        total_weight=len(sequences),
        batch_reader=lambda _: iter([batch]),
        tau=1,
        beta_ratio=beta_ratio,
    )
    counts = batch.count_pairs()[PAIR_INDEX]
    return ContactData(counts, np.nan, alignment_loader=lambda: [alignment])


def assert_stderr_calibrated(fit, truth):
    """Assert that the rms of (estimate - truth) / stderr is 1, within four standard errors."""
    for estimator_name in fit.estimator.values:
        estimate = fit.sel(estimator=estimator_name)
        residuals = (estimate.epsilon - truth).where(estimate.counts >= 10)
        distinct_mask = estimate.aa_i <= estimate.aa_j
        offset = residuals.where(distinct_mask).mean(["aa_i", "aa_j"])
        z = ((residuals - offset) / estimate.stderr).where(distinct_mask)
        # Pairs with a common amino acid have correlated errors, which about halves their effective
        # number.
        assert np.sqrt((z**2).mean()) == pytest.approx(1, abs=4 / np.sqrt(z.count().item()))


def test_pseudolikelihood_gradient_matches_explicit_sum_over_gap_free_sites():
    cell = create_cell("MJ", 50, length=27)
    rng = np.random.default_rng(1)
    sequences = rng.integers(22, size=(30, 27), dtype=np.uint8)  # codes 20 and 21 act as gaps
    theta, direction = rng.normal(size=(2, 210))

    def compute_loss(theta):
        total_loss = 0
        for sequence in sequences:
            for site, neighbors in enumerate(cell.graph.neighbors):
                neighbor_codes = sequence[neighbors]
                if neighbors and max(*neighbor_codes, sequence[site]) < 20:
                    energies = 0.7 * theta[PAIR_INDEX][neighbor_codes].sum(axis=0)
                    total_loss += energies[sequence[site]] + np.log(np.exp(-energies).sum())
        return total_loss / 2

    fitter = _StreamFitter(create_contact_data(cell, sequences, beta_ratio=0.7).alignments)
    gradient, _ = fitter.compute_derivatives(theta)
    step = 1e-5 * direction
    finite_difference = (compute_loss(theta + step) - compute_loss(theta - step)) / 2e-5
    assert gradient @ direction == pytest.approx(finite_difference, rel=1e-6)


def test_expected_swap_gradient_is_zero_only_at_the_true_matrix():
    graph = ContactGraph(6, np.uint32([[0, 3], [0, 5], [1, 4], [2, 5]]))
    residue_codes = [0, 0, 3, 7, 7, 12]
    theta = np.random.default_rng(2).normal(size=210)
    sequences = np.uint8(sorted(set(itertools.permutations(residue_codes))))
    energies = theta[PAIR_INDEX][tuple(sequences[:, graph.contacts.T].swapaxes(0, 1))].sum(axis=1)
    batch = create_batch(sequences, graph)._replace(weights=softmax(-energies))
    composition = np.bincount(residue_codes, minlength=20)
    exact_ensemble = Alignment(graph, composition, 1, batch.iter_subsample)

    gradient_at_truth, _ = _StreamFitter([exact_ensemble]).compute_derivatives(theta)
    assert np.abs(gradient_at_truth).max() < 1e-12
    gradient_off_truth, _ = _StreamFitter([exact_ensemble]).compute_derivatives(1.1 * theta)
    assert np.abs(gradient_off_truth).max() > 1e-3


@pytest.mark.parametrize("composition", ["free", "natural"])
def test_sampled_hessian_matches_finite_difference_of_gradient(composition, monkeypatch):
    monkeypatch.setattr(pseudolikelihood, "MIN_HESSIAN_MOVES", 10_000)
    cell = create_cell("gaussian:1", 70, length=27, composition=composition)
    data = create_contact_data(cell, sample_ensemble(cell, [20_000])["sequences"], beta_ratio=0.7)
    theta = cell.epsilon[DISTINCT_PAIRS] / 70 / 0.7
    direction = np.random.default_rng(0).normal(size=210)
    step = 1e-5 * direction
    _, hessian = _StreamFitter(data.alignments).compute_derivatives(theta)
    forward_gradient, _ = _StreamFitter(data.alignments).compute_derivatives(theta + step)
    backward_gradient, _ = _StreamFitter(data.alignments).compute_derivatives(theta - step)
    expected = (forward_gradient - backward_gradient) / 2e-5
    # About 1,500 moves are sampled for each pair. With swaps, the two agree only in expectation.
    assert np.linalg.norm(hessian @ direction - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize("T_evol", [10, 50])
def test_newton_convergence_error_is_far_below_stderr(T_evol, monkeypatch):
    dataset = tevol.sample("gaussian:3", length=48, T_evol=T_evol, N_seq=2000)
    default_fit = tevol.invert(dataset)
    monkeypatch.setattr(pseudolikelihood, "NEWTON_TOLERANCE", 1e-9)
    precise_fit = tevol.invert(dataset)
    assert 0 < (abs(precise_fit.epsilon - default_fit.epsilon) / default_fit.stderr).max() < 0.05


@pytest.mark.very_slow
@pytest.mark.parametrize(
    ("matrix", "T_evol", "composition"),
    [
        ("gaussian:1", 80, "free"),
        ("gaussian:0", 30, "free"),
        ("gaussian:7", 15, "free"),
        ("MJ2", 30, "uniform"),
        ("gaussian:2", 50, "natural"),
    ],
)
def test_likelihood_fits_have_calibrated_stderr_and_error_near_bound(matrix, T_evol, composition):
    dataset = tevol.sample(matrix, length=40, T_evol=T_evol, N_seq=10_000, composition=composition)
    truth = dataset.epsilon_true
    fit = tevol.invert(dataset.drop_vars("epsilon_true"), LIKELIHOOD_ESTIMATORS)
    assert fit.converged.all()
    assert (fit.stderr.isnull() == (dataset.counts == 0)).all()
    assert_stderr_calibrated(fit, truth)
    error = tevol.compare(fit, truth, seen_at_least=100).error
    assert (abs(np.log(error / tevol.bound(dataset, seen_at_least=100).bound)) < 0.35).all()
    loops_error = tevol.compare(tevol.invert(dataset, "loops"), truth, seen_at_least=100).error
    assert (error < loops_error.item()).all()


@pytest.mark.slow
@pytest.mark.parametrize(("T_evol", "N_seq"), [(12, 100), (6, 1000)])
def test_prior_does_not_shrink_estimate_at_low_T_evol_and_fixed_composition(T_evol, N_seq):
    dataset = tevol.sample("MJ2", length=27, T_evol=T_evol, N_seq=N_seq, composition="uniform")
    assert_stderr_calibrated(tevol.invert(dataset, ["pseudolikelihood"]), dataset.epsilon_true)


@pytest.mark.very_slow
def test_likelihood_recovers_matrix_from_exact_counts_without_sequences():
    dataset = tevol.sample("gaussian:1", length=27, T_evol=40, N_seq=5000).drop_vars("sequences")
    truth = dataset.epsilon_true
    exact_counts = 5000 * compute_expected_counts(truth.values, 40, dataset.contacts.values)
    dataset["counts"] = dataset.counts.copy(data=[exact_counts])
    fit = tevol.invert(dataset, "likelihood")
    # The only error is the fit's Monte Carlo noise, from 12 simulated sequences per observed one.
    assert tevol.compare(fit, truth).error < 1.5 * tevol.bound(dataset).bound / np.sqrt(12)
    xr.testing.assert_identical(fit, tevol.invert(dataset, "likelihood"))
    with pytest.raises(tevol.InputError, match="pseudolikelihood needs the sequences"):
        tevol.invert(dataset, "pseudolikelihood")


def test_likelihood_returns_nan_and_not_converged_at_step_limit(monkeypatch):
    monkeypatch.setattr(likelihood, "MAX_LIKELIHOOD_STEPS", 1)
    fit = tevol.invert(tevol.sample("MJ2", length=27, T_evol=50, N_seq=5000), "likelihood")
    assert (fit.status == "not converged").all()
    assert fit.epsilon.isnull().all()


@pytest.mark.slow
@pytest.mark.parametrize("estimator_name", LIKELIHOOD_ESTIMATORS)
def test_repeated_draws_do_not_reduce_stderr(estimator_name):
    cell = create_cell("gaussian:1", 80, length=27)
    sequences = sample_ensemble(cell, [2560])["sequences"]
    # Each of the 64 interleaved chains repeats every draw four times.
    repeated_sequences = sequences.reshape(-1, 64, 27).repeat(4, axis=0).reshape(-1, 27)
    estimator = ESTIMATORS[estimator_name]
    original_stderr = estimator(create_contact_data(cell, sequences)).stderr
    repeated_stderr = estimator(create_contact_data(cell, repeated_sequences)).stderr
    assert np.median(repeated_stderr / original_stderr) == pytest.approx(1, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("estimator_name", LIKELIHOOD_ESTIMATORS)
def test_one_body_part_is_undetermined_on_regular_graph_at_fixed_composition(estimator_name):
    ring = np.sort([(k, (k + 1) % 40) for k in range(40)]).astype(np.uint32)
    ring_with_chords = np.r_[ring, ring[:20:2] + np.uint32([0, 6])]
    epsilon = create_cell("MJ2", 50, length=8).epsilon
    for contacts, undetermined_count in ((ring, 19), (ring_with_chords, 0)):
        cell = Cell(epsilon, 50, ContactGraph(40, contacts), create_ensemble(np.full(20, 2)))
        data = create_contact_data(cell, sample_ensemble(cell, [2000])["sequences"])
        estimate = ESTIMATORS[estimator_name](data)
        assert estimate.undetermined == undetermined_count
        assert estimate.undetermined_one_body == undetermined_count
        assert (estimate.stderr.min() > PRIOR_SD / 4) == bool(undetermined_count)


@pytest.mark.very_slow
def test_bound_for_one_contact_matches_multinomial_counting_error(tmp_path):
    fold_path = tmp_path / "square.txt"
    fold_path.write_text("RUL")
    dataset = tevol.sample("gaussian:1", fold_path, T_evol=100, N_seq=[10**5, 10**6])
    probabilities = compute_expected_counts(
        dataset.epsilon_true.values, 100, dataset.contacts.values
    )[DISTINCT_PAIRS]
    one_sequence_error = 100 * np.sqrt((1 / probabilities).mean() * (1 - 1 / 210))
    expected_N_seq = (one_sequence_error / 0.5) ** 2

    result = tevol.bound(dataset, error=0.5)
    np.testing.assert_allclose(result.bound, one_sequence_error / np.sqrt(dataset.N_seq), rtol=0.01)
    assert result.N_seq_needed.item() == pytest.approx(expected_N_seq, rel=0.02)

    small_dataset = tevol.sample("gaussian:1", fold_path, T_evol=100, N_seq=10)
    small_result = tevol.bound(small_dataset, error=0.5)
    assert small_result.N_seq_needed.item() == pytest.approx(expected_N_seq, rel=0.1)


@pytest.mark.very_slow
def test_pool_over_lengths_is_fitted_on_the_contact_graph_of_each_cell(small_store, client):
    dataset = tevol.open(small_store).sel(matrix="gaussian:1", N_seq=1000)
    pooled = tevol.pool(dataset.sel(T_evol=50), ["length", "conformation", "replica"])
    with client.as_current():
        fit = tevol.invert(pooled, LIKELIHOOD_ESTIMATORS).compute(scheduler=client)
    assert_stderr_calibrated(fit, dataset.epsilon_true.compute())


@pytest.mark.very_slow
@pytest.mark.parametrize("composition", ["free", "uniform"])
def test_pool_over_T_evol_is_fitted_at_the_temperature_of_each_cell(composition):
    cells = [
        tevol.sample("gaussian:1", length=40, T_evol=T_evol, N_seq=3000, composition=composition)
        for T_evol in (40, 160)
    ]
    dataset = xr.concat(
        cells,
        "T_evol",
        data_vars=["sequences", "energy", "counts", "rhat", "ess"],
        compat="equals",
    )
    pooled = tevol.pool(dataset, "T_evol")
    result = tevol.analyze(pooled, [*LIKELIHOOD_ESTIMATORS, "loops"]).squeeze("N_seq")
    assert_stderr_calibrated(result.sel(estimator=LIKELIHOOD_ESTIMATORS), dataset.epsilon_true)
    assert (abs(np.log(result.excess.sel(estimator=LIKELIHOOD_ESTIMATORS))) < 0.35).all()
    assert "one temperature" in result.unmet_assumption.sel(estimator="loops").item()
    # If both cells are labelled with the same T_evol, the fitted slope is far from 1.
    mislabelled_pool = tevol.pool(dataset.assign_coords(T_evol=[100, 100.001]), "T_evol")
    assert tevol.analyze(mislabelled_pool, "pseudolikelihood", bound=False).slope > 1.2


@pytest.mark.very_slow
def test_peak_memory_of_fit_does_not_grow_with_N_seq(client, tmp_path):
    spec = tevol.Spec(
        grid={"matrix": "MJ2", "T_evol": 80, "length": 80, "N_seq": [200_000, 800_000]}
    )
    dataset = tevol.run(spec, tmp_path / "out.zarr", client=client)
    tevol.invert(dataset.isel(N_seq=0)).compute()  # compile the kernels before measuring
    peak_bytes = []
    errors = []
    for N_seq in dataset.N_seq.values:
        tracemalloc.start()
        fit = tevol.invert(dataset.sel(N_seq=N_seq))
        errors.append(tevol.compare(fit, dataset.epsilon_true).error.values.item())
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    additional_sequence_bytes = 600_000 * 80
    assert peak_bytes[1] - peak_bytes[0] < additional_sequence_bytes / 4
    assert errors[0] / errors[1] == pytest.approx(2, rel=0.3)


@pytest.mark.very_slow
def test_analyze_command_reuses_saved_fits(cli, small_store, monkeypatch):
    command = ["analyze", small_store, "-s", "length=27", "-s", "conformation=0", "-s", "replica=0"]
    command += ["-s", "N_seq=1000", "--save", "fits", "--target-error", "1", "--json"]
    first_run = cli(*command)
    row = next(row for row in json.loads(first_run.out) if row["estimator"] == "pseudolikelihood")
    assert row["excess"] == pytest.approx(row["error"] / row["bound"])
    assert row["N_seq_needed"] == pytest.approx(1000 * row["bound"] ** 2, rel=0.1)

    # From here on, any fit that is not loaded from its file raises ZeroDivisionError.
    monkeypatch.setattr(pseudolikelihood, "solve_newton", lambda *_: 1 / 0)
    assert cli(*command) == first_run
    with pytest.raises(ZeroDivisionError):
        cli(*command, "-s", "N_seq=100")


def test_invert_rejects_counts_that_do_not_match_sequences_and_saves_nothing(tmp_path):
    dataset = tevol.sample("MJ2", length=27, T_evol=80, N_seq=100)
    with pytest.raises(tevol.InputError, match="counts do not match its sequences"):
        tevol.invert(dataset.assign(sequences=dataset.sequences // 2), save=tmp_path)
    assert not list(tmp_path.iterdir())
