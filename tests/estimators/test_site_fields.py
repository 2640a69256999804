"""Test the detection and fitting of site fields, which are one-body energies at each site."""

import numpy as np
import pytest
from helpers.planted import sample_with_fields
from scipy.special import softmax

import tevol
from tevol.alphabet import DISTINCT_PAIRS, GAP
from tevol.estimators.base import double_centre_matrices
from tevol.estimators.metrics import remove_one_body
from tevol.estimators.site_fields import DOUBLE_CENTRING_MATRIX, SiteFieldModel
from tevol.inference.reweighting import WeightedSequences
from tevol.model.contact_graph import ContactGraph

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
FIELDS_ESTIMATOR = "pseudolikelihood-fields"
# The tolerance is four binomial standard errors, for the 190 free parameters of a double-centred
# matrix.
EXPECTED_COVERAGE = pytest.approx(0.95, abs=4 * np.sqrt(0.05 * 0.95 / 190))


@pytest.fixture(scope="module")
def cell():
    return tevol.sample("gaussian:1", 0, length=36, T_evol=60, N_seq=3000)


@pytest.fixture(scope="module")
def planted_family(cell):
    """Return random fields (site, amino acid), and 3,000 sequences of `cell` sampled with them."""
    rng = np.random.default_rng(0)
    fields = rng.normal(0, 1.3, (36, 20))
    theta = cell.epsilon_true.values / 60
    sequences = sample_with_fields(theta, fields, cell.contacts.values, 3000, rng, sweep_count=15)
    return fields, sequences


@pytest.mark.very_slow
def test_infer_detects_site_fields_and_recovers_matrix_and_fields(cell, planted_family):
    fields, sequences = planted_family
    result = tevol.infer(sequences, 0, T_evol=60, independent=True)
    assert result.site_fields
    assert result.effective_sequences == 3000
    assert "one-body part" in result.notes
    np.testing.assert_allclose(result.epsilon_filled.mean("aa_i"), 0, atol=1e-9)
    quality = tevol.compare(result, cell.epsilon_true)
    assert quality.r > 0.97
    assert quality.coverage == EXPECTED_COVERAGE
    # The fitted fields absorb the one-body part of the true matrix.
    degree = np.bincount(cell.contacts.values.ravel())[:, None]
    expected_fields = 60 * fields + degree * cell.epsilon_true.values.mean(axis=1)
    expected_fields -= expected_fields.mean(axis=1, keepdims=True)
    assert np.corrcoef(result.fields.values.ravel(), expected_fields.ravel())[0, 1] > 0.97


@pytest.mark.very_slow
def test_infer_detects_weak_site_fields_in_deep_alignment(cell):
    rng = np.random.default_rng(0)
    theta = cell.epsilon_true.values / 60
    fields = rng.normal(0, 0.15, (36, 20))
    sequences = sample_with_fields(theta, fields, cell.contacts.values, 5000, rng, sweep_count=10)
    assert tevol.infer(sequences, 0).site_fields


def test_infer_with_fields_none_warns_and_omits_stderr_if_data_have_site_fields(planted_family):
    _, sequences = planted_family
    result = tevol.infer(sequences, 0, fields="none")
    assert not result.site_fields
    assert "site-specific preferences, which the matrix absorbs" in result.notes
    assert result.stderr.isnull().all()


def test_infer_matches_invert_if_data_have_no_site_fields(cell):
    result = tevol.infer(cell.sequences, 0, T_evol=60)
    expected = tevol.invert(cell).squeeze()
    assert not result.site_fields
    assert "fields" not in result
    assert (abs(result.epsilon - expected.epsilon) / expected.stderr).max() < 0.05


def test_infer_stderr_scales_as_inverse_sqrt_of_gap_free_contact_fraction(cell, planted_family):
    _, sequences = planted_family
    gapped_sequences = np.where(np.random.default_rng(1).random((3000, 36)) < 0.4, GAP, sequences)
    ungapped_fit = tevol.infer(sequences, 0, T_evol=60, independent=True)
    gapped_fit = tevol.infer(gapped_sequences, 0, T_evol=60, independent=True)
    # A fraction 0.6² of the contacts has no gap, and stderr scales as the inverse square root.
    assert (gapped_fit.stderr / ungapped_fit.stderr).median() == pytest.approx(1 / 0.6, rel=0.1)
    assert tevol.compare(gapped_fit, cell.epsilon_true).coverage == EXPECTED_COVERAGE


def test_numpy_reference_gradient_is_zero_at_fitted_matrix_and_fields(cell, planted_family):
    _, ungapped_sequences = planted_family
    sequences = np.where(np.random.default_rng(2).random((3000, 36)) < 0.1, GAP, ungapped_sequences)
    result = tevol.infer(sequences, 0)
    theta = result.epsilon_filled.values

    residue_mask = (sequences < GAP)[..., None]
    one_hot = np.eye(21, 20)[sequences]  # (sequence, site, amino acid); all zeros at a gap
    site_frequencies = one_hot.sum(axis=0) / residue_mask.sum(axis=0)
    imputed_one_hot = np.where(residue_mask, one_hot, site_frequencies)
    contacts = cell.contacts.values
    adjacency = np.zeros((36, 36))
    adjacency[*contacts.T] = adjacency[*contacts.T[::-1]] = 1
    neighbor_counts = adjacency @ imputed_one_hot
    probabilities = residue_mask * softmax(-result.fields.values - neighbor_counts @ theta, axis=2)
    residuals = one_hot - probabilities

    centred_neighbor_counts = neighbor_counts - neighbor_counts.mean(axis=0)
    pair_gradient = np.einsum("nia,nib->ab", residuals, centred_neighbor_counts)
    variance = np.einsum("nia,nib->ab", probabilities, neighbor_counts)
    assert abs((pair_gradient + pair_gradient.T) / np.sqrt(variance + variance.T + 400)).max() < 0.2
    field_gradient = residuals.sum(axis=0)
    assert abs(field_gradient / np.sqrt(probabilities.sum(axis=0) + 1)).max() < 0.2


def test_hessian_matches_finite_difference_of_gradient_with_refitted_fields(
    cell, planted_family, monkeypatch
):
    monkeypatch.setattr("tevol.estimators.site_fields._FIELD_TOLERANCE", 1e-16)
    _, ungapped_sequences = planted_family
    rng = np.random.default_rng(3)
    gap_mask = rng.random((500, 36)) < 0.1
    sequences = np.where(gap_mask, GAP, ungapped_sequences[:500]).astype(np.uint8)
    weights = rng.uniform(0.2, 1, 500)
    graph = ContactGraph(36, cell.contacts.values.astype(np.uint32))
    model = SiteFieldModel(WeightedSequences(sequences, weights, graph).to_alignment())
    theta = cell.epsilon_true.values[DISTINCT_PAIRS] / 60
    step = rng.normal(0, 1e-4, 210)
    hessian = model.compute_derivatives(theta)[1]
    forward_gradient = model.compute_derivatives(theta + step)[0]
    backward_gradient = model.compute_derivatives(theta - step)[0]
    expected = (forward_gradient - backward_gradient) / 2
    np.testing.assert_allclose(hessian @ step, expected, atol=1e-3 * abs(expected).max())
    assert abs(hessian - hessian @ DOUBLE_CENTRING_MATRIX).max() < 1e-4 * abs(hessian).max()


@pytest.mark.parametrize("seed", range(5))
def test_remove_one_body_is_invariant_to_one_body_offsets(seed):
    rng = np.random.default_rng(seed)
    noise = rng.normal(size=(20, 20))
    x = rng.normal(size=20)  # the one-body part is x(a) + x(b)
    unobserved_mask = rng.random((20, 20)) < 0.2
    matrix = noise + noise.T
    np.testing.assert_allclose(remove_one_body(matrix), double_centre_matrices(matrix), atol=1e-12)
    matrix[unobserved_mask | unobserved_mask.T] = matrix[3] = matrix[:, 3] = np.nan
    centred = remove_one_body(matrix)
    np.testing.assert_allclose(remove_one_body(matrix + x + x[:, None]), centred, atol=1e-12)
    np.testing.assert_allclose(np.nansum(centred, axis=0), 0, atol=1e-12)


def test_analyze_removes_one_body_part_only_for_estimator_with_site_fields(cell):
    truth = cell.epsilon_true

    def add_one_body(data):
        return truth.values / 60 + np.add.outer(*[np.arange(20)] * 2)

    result = tevol.analyze(cell, [FIELDS_ESTIMATOR, add_one_body]).squeeze("N_seq").compute()
    assert result.site_fields.values.tolist() == [True, False]
    assert result.pair_error.sel(estimator="add_one_body") < 1e-9
    assert result.error.sel(estimator="add_one_body") > 100
    fields_result = result.sel(estimator=FIELDS_ESTIMATOR)
    assert fields_result.excess.isnull()
    assert fields_result.error == fields_result.pair_error
    assert fields_result.coverage == EXPECTED_COVERAGE
    assert fields_result.slope == pytest.approx(1, abs=0.04)
    np.testing.assert_allclose(fields_result.epsilon.mean("aa_j"), 0, atol=1e-9)
    plotted_points = tevol.plot.recovery(result, truth).lines[-1].get_xydata()
    np.testing.assert_allclose(*plotted_points.T, atol=1e-9)


@pytest.mark.very_slow
def test_fields_estimator_is_calibrated_on_pool_over_T_evol_and_length(cli, small_store):
    cells = tevol.open(small_store).sel(matrix="gaussian:1", N_seq=1000)
    pooled = tevol.pool(cells, ["T_evol", "length", "conformation", "replica"])
    quality = tevol.analyze(pooled, FIELDS_ESTIMATOR).squeeze().compute()
    assert quality.coverage == EXPECTED_COVERAGE
    assert quality.slope == pytest.approx(1, abs=0.02)

    # The command says that its metrics exclude the one-body part.
    command_result = cli("analyze", small_store, "--estimator", FIELDS_ESTIMATOR, "-s", "length=12")
    assert command_result.status == 0
    assert "measured without it" in command_result.err


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"fields": "yes"}, "fields must be auto, site or none.*'yes'"),
        ({"fields": "site", "estimator": "neighbors"}, "neighbors cannot fit site fields"),
        ({"fields": "none", "estimator": FIELDS_ESTIMATOR}, "always has fields"),
        ({"fields": "site", "composition": "fixed"}, "site fields require a free composition"),
        ({"cutoff": 8}, "takes no contact rule"),
    ],
)
def test_infer_rejects_invalid_or_conflicting_options(cell, options, pattern):
    with pytest.raises(tevol.InputError, match=pattern):
        tevol.infer(cell.sequences[:50], 0, **options)
