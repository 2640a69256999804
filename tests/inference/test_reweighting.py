"""Test the weights and error bars of `infer`, on sequences simulated along known phylogenies."""

import numpy as np
import pytest
import xarray as xr
from helpers.planted import sample_family

import tevol
from tevol.alphabet import AMINO_ACIDS, DISTINCT_PAIRS, GAP
from tevol.estimators.base import double_centre_matrices
from tevol.inference import similarity

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def sample_cell_and_infer_matrix(
    phylogeny, seed=0, N_seq=2048, T_evol=60, composition="free", **options
):
    """Return a sampled cell of length 27, and the result of `infer` on it with `options`."""
    axes = {"T_evol": T_evol, "N_seq": N_seq, "phylogeny": phylogeny, "composition": composition}
    cell = tevol.sample(f"gaussian:{seed}", 0, length=27, seed=seed, **axes)
    return cell, tevol.infer(cell.sequences, 0, T_evol=T_evol, **options)


def sample_alignment_with_strong_fields(phylogeny, seed, sequence_count=2000):
    """Return the double-centred ε/T and an alignment whose site fields have an sd of 1.5."""
    rng = np.random.default_rng(seed)
    cell = tevol.sample(f"gaussian:{seed}", 0, length=27, T_evol=50, N_seq=1)
    theta = cell.epsilon_true.values / 50
    fields = rng.normal(0, 1.5, (27, 20))
    sequences = sample_family(
        theta, fields, cell.contacts.values, phylogeny, sequence_count, rng, heat_bath=True
    )
    return double_centre_matrices(theta), sequences


def compute_coverage(result, truth):
    """Return the fraction of the 210 distinct pairs whose 95% interval contains `truth`."""
    is_covered = abs(result.epsilon.values - truth) < 1.96 * result.stderr.values
    return is_covered[DISTINCT_PAIRS].mean()


@pytest.mark.very_slow
@pytest.mark.parametrize(
    ("phylogeny", "options"),
    [
        ("star:50:0.6", {}),
        ("star:50:0.085", {}),
        ("binary:2048:0.3", {}),
        ("binary:2048:0.07", {}),
        ("star:2048:0.6", {}),
        ("star:50:0.33", {"fields": "site"}),
        ("star:50:0.33", {"composition": "uniform"}),
    ],
)
def test_intervals_have_nominal_coverage_for_related_sequences(phylogeny, options):
    """The coverage of one alignment has an sd of about 0.025."""
    fits = [sample_cell_and_infer_matrix(phylogeny, seed, **options) for seed in range(4)]
    coverages = [tevol.compare(result, cell.epsilon_true).coverage for cell, result in fits]
    assert np.mean(coverages) == pytest.approx(0.95, abs=3 * 0.025 / 2)


@pytest.mark.very_slow
def test_intervals_have_nominal_coverage_on_a_star_phylogeny_unless_independent_is_true():
    """The mean coverage of three alignments has an sd of about 0.015."""
    families = [sample_alignment_with_strong_fields("star:2000:0.7", seed) for seed in range(3)]

    def compute_mean_coverage(independent):
        coverages = [
            compute_coverage(tevol.infer(sequences, 0, independent=independent), truth)
            for truth, sequences in families
        ]
        return np.mean(coverages)

    min_coverage = 0.95 - 3 * 0.015
    assert compute_mean_coverage(independent=False) > min_coverage
    assert compute_mean_coverage(independent=True) < min_coverage


def test_independent_option_increases_effective_sequences_and_leaves_epsilon_unchanged(cli):
    truth, sequences = sample_alignment_with_strong_fields("none", 0, 1000)
    default_result = tevol.infer(sequences, 0, independent=False)
    independent_result = tevol.infer(sequences, 0, independent=True)
    np.testing.assert_allclose(independent_result.epsilon, default_result.epsilon, atol=0.01)
    assert compute_coverage(independent_result, truth) == pytest.approx(0.95, abs=3 * 0.025)
    assert independent_result.effective_sequences == 1000
    assert default_result.effective_sequences < 800
    assert "--independent" in default_result.notes
    np.savetxt("a.aln", np.array([*AMINO_ACIDS])[sequences], "%s", delimiter="")
    stdout = cli("infer", "a.aln", "--conformation", 0, "--independent", "-o", "m.csv").out
    assert "Effective sequences: 1,000" in stdout


def test_effective_sequences_equals_N_seq_if_fields_are_fitted_without_site_preferences():
    _, result = sample_cell_and_infer_matrix("none", N_seq=1000, fields="site")
    assert result.effective_sequences == 1000


@pytest.mark.very_slow
@pytest.mark.parametrize("phylogeny", ["star:2000:0.7", "star:40:1.5"])
def test_effective_sequences_is_the_independent_count_with_the_same_stderr(phylogeny):
    """The reference has independent sequences of the same profile, so its stderr is ∝ 1/√N."""
    cell, result = sample_cell_and_infer_matrix(phylogeny, N_seq=2000)
    rng = np.random.default_rng(0)
    if result.site_fields:
        theta = result.epsilon_filled.values / 60
        fields = result.fields.values / 60
    else:
        theta = cell.epsilon_true.values / 60
        fields = np.zeros((27, 20))
    sequences = sample_family(theta, fields, cell.contacts.values, "none", 2000, rng)
    reference = tevol.infer(sequences, 0, T_evol=60, independent=True)
    expected = 2000 * (reference.stderr / result.stderr).median().item() ** 2
    assert expected < 1500
    assert result.effective_sequences.item() == pytest.approx(expected, rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ["pseudolikelihood", "pseudolikelihood-fields"])
def test_analyze_intervals_have_nominal_coverage_in_a_cell_of_ten_families(estimator):
    """The mean coverage of four cells has an sd of about 0.0125."""
    axes = {"length": 27, "T_evol": 60, "N_seq": 600, "phylogeny": "star:60:0.25"}
    cells = [tevol.sample(f"gaussian:{seed}", 0, seed=seed, **axes) for seed in range(10, 14)]
    coverages = [tevol.analyze(cell, estimator, bound=False).coverage.item() for cell in cells]
    assert np.mean(coverages) == pytest.approx(0.95, abs=3 * 0.0125)


def test_all_gap_rows_do_not_change_effective_sequences():
    cell, result = sample_cell_and_infer_matrix("star:20:0.2", N_seq=800)
    padded_result = tevol.infer(np.r_[cell.sequences.values, np.full((800, 27), GAP)], 0)
    ratio = padded_result.effective_sequences / result.effective_sequences
    assert ratio == pytest.approx(1, abs=0.1)


def test_duplicated_sequences_do_not_change_effective_sequences_or_stderr():
    cell, result = sample_cell_and_infer_matrix("none", N_seq=400)
    duplicated_sequences = cell.sequences.values.repeat(6, axis=0)
    duplicated_result = tevol.infer(duplicated_sequences, 0, T_evol=60, reweight=False)
    assert result.effective_sequences == 400
    assert duplicated_result.effective_sequences.item() == pytest.approx(400, rel=0.1)
    assert (duplicated_result.stderr / result.stderr).median() == pytest.approx(1, abs=0.1)
    assert not duplicated_result.site_fields


@pytest.mark.slow
def test_likelihood_stderr_matches_pseudolikelihood_for_related_sequences():
    cell, result = sample_cell_and_infer_matrix("star:20:0.3", N_seq=800)
    likelihood_result = tevol.infer(cell.sequences, 0, T_evol=60, estimator="likelihood")
    assert (likelihood_result.stderr / result.stderr).median() == pytest.approx(1, abs=0.15)


def test_infer_result_is_independent_of_the_sequence_order():
    cell, result = sample_cell_and_infer_matrix("star:20:0.1", N_seq=800)
    shuffled_sequences = np.random.default_rng(0).permutation(cell.sequences.values)
    xr.testing.assert_identical(tevol.infer(shuffled_sequences, 0, T_evol=60), result)


@pytest.mark.parametrize(
    ("phylogeny", "cause"),
    [("star:200:0.085", "at least 20 are required"), ("star:1000:0.1", "one lineage")],
)
def test_stderr_is_nan_with_too_few_lineages(phylogeny, cause):
    _, result = sample_cell_and_infer_matrix(phylogeny, N_seq=1000)
    assert result.stderr.isnull().all()
    assert result.epsilon.notnull().any()
    assert result.effective_sequences < 20
    assert cause in result.notes


@pytest.mark.parametrize("T_evol", [10, 15, 30])
def test_independent_sequences_at_low_temperature_are_not_treated_as_related(T_evol):
    cell, result = sample_cell_and_infer_matrix("none", seed=2, T_evol=T_evol)
    assert not result.site_fields
    assert not result.reweighted
    assert result.effective_sequences == 2048
    stderr_ratio = result.stderr / tevol.invert(cell).stderr.squeeze()
    assert stderr_ratio.median() == pytest.approx(1, abs=0.1)


def test_default_reweighting_of_a_large_clade_at_least_halves_the_matrix_error():
    cell, _ = sample_cell_and_infer_matrix("none", N_seq=1000)
    clade_cell, _ = sample_cell_and_infer_matrix("star:300:0.03", N_seq=300)
    sequences = np.r_[cell.sequences.values, clade_cell.sequences.values]
    default_result = tevol.infer(sequences, 0, T_evol=60, reweight=None)
    unweighted_result = tevol.infer(sequences, 0, T_evol=60, reweight=False)
    default_error, unweighted_error = (
        tevol.compare(result, cell.epsilon_true, double_centred=True).error
        for result in (default_result, unweighted_result)
    )
    assert default_result.reweighted
    assert default_error < unweighted_error / 2


def sample_clustered_sequences(seed, sequence_count, length):
    """Return sequences in clusters of unequal sizes, with gaps and unknown residues.

    Each sequence is a copy of its cluster's founder, with up to about 20% of its sites redrawn.
    """
    rng = np.random.default_rng(seed)
    shape = sequence_count, length
    founders = rng.integers(21, size=(sequence_count // 4, length))
    sequences = founders[(len(founders) * rng.random(sequence_count) ** 3).astype(int)]
    is_mutated = rng.random(shape) < rng.uniform(0, 0.2, (sequence_count, 1))
    return np.where(is_mutated, rng.integers(22, size=shape), sequences).astype(np.uint8)


@pytest.mark.parametrize("identity", [0.5, 0.8, 1])
def test_similar_sequence_counts_match_a_brute_force_count(identity):
    sequences = sample_clustered_sequences(0, 300, 30)
    is_amino_acid = sequences < GAP
    residue_counts = is_amino_acid.sum(axis=1)
    match_counts = ((sequences[:, None] == sequences) & is_amino_acid).sum(axis=2)
    max_residue_counts = np.maximum.outer(residue_counts, residue_counts)
    expected = (match_counts >= identity * max_residue_counts - 1e-9).sum(axis=1)
    np.testing.assert_array_equal(similarity.count_similar_sequences(sequences, identity), expected)


@pytest.mark.parametrize("identity", [0.6, 0.8, 1])
def test_hashed_similar_sequence_counts_approximate_the_exact_counts(identity, monkeypatch):
    sequences = sample_clustered_sequences(1, 4000, 100)
    exact_counts = similarity.count_similar_sequences(sequences, identity)
    monkeypatch.setattr(similarity, "MAX_ALL_PAIRS_SEQUENCE_COUNT", 0)
    hashed_counts = similarity.count_similar_sequences(sequences, identity)
    assert (1 / hashed_counts).sum() == pytest.approx((1 / exact_counts).sum(), rel=0.015)
    assert np.std(hashed_counts / exact_counts) < 0.1


def test_shared_gaps_do_not_count_toward_sequence_identity():
    sequences = np.random.default_rng(0).integers(20, size=(12, 27))
    sequences[6:, 4:] = GAP
    assert tevol.infer(sequences, 0, reweight=True).weight == 12
