"""Test the enumeration and sampling of compact folds, threading, E_c, folding and refolding.

A sequence folds if its energy on its native fold is lower than on every competitor fold. The
variable `folders` of `tevol.folding` is the fraction of a cell's sequences that fold.
"""

import itertools
import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers.support import write_spec
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from scipy.special import logsumexp
from scipy.stats import chisquare, norm

import tevol
from tevol.alphabet import AMINO_ACIDS
from tevol.model.compact import (
    LatticeShape,
    build_compact_walk,
    build_serpentine_box,
    create_compact_conformation,
)
from tevol.model.competitors import create_competitors
from tevol.model.conformation import create_lattice_conformation, find_lattice_neighbors
from tevol.model.conformation_files import read_conformation
from tevol.model.matrices import load_matrix
from tevol.model.threading import compute_fold_scores
from tevol.reporting.folding import (
    FOLDING_METRIC_NAMES,
    FoldingOnset,
    build_folding_table,
    build_onset_table,
    compute_folding_medians,
)

HAIRPIN_XYZ = np.array([(x if y else 4 - x, y, 0) for y in (0, 1) for x in range(5)])
BENT_HAIRPIN_XYZ = np.array([*HAIRPIN_XYZ[:-1], (3, 1, 1)])  # the last residue leaves the plane
RECTANGLE_XYZ = np.array(build_serpentine_box(5, 4, 1))
SPIRAL_MOVES = "RRRRUUUULLLLDDDRRRUULLDR"  # fills a 5x5 square


@pytest.fixture(scope="module")
def cube_folds():
    return tevol.enumerate_folds("3x3x3")


@pytest.fixture(scope="module")
def sweep_store(client, tmp_path_factory):
    """Return the path of a store of 27-mers, at five values of T_evol around the folding onset."""
    grid = {"matrix": "MJ", "composition": "uniform", "T_evol": [20, 25, 30, 35, 60]}
    spec = tevol.Spec(grid=grid | {"length": 27, "N_seq": [10, 3000]})
    store_path = tmp_path_factory.mktemp("folding") / "sweep.zarr"
    tevol.run(spec, store_path, client=client)
    return store_path


@pytest.fixture(scope="module")
def spiral_cell(tmp_path_factory):
    """Return a cell whose native fold is planar."""
    fold_path = tmp_path_factory.mktemp("spiral") / "spiral.txt"
    fold_path.write_text(SPIRAL_MOVES)
    return tevol.sample("MJ", fold_path, T_evol=20, composition="uniform", N_seq=200)


def enumerate_directed_walks(sites):
    """List every directed Hamiltonian walk on `sites` (site, xyz), as a tuple of site indices."""
    neighbors = find_lattice_neighbors(sites).tolist()
    walks = [(start_site,) for start_site in range(len(sites))]
    for _ in range(len(sites) - 1):
        walks = [
            (*walk, site)
            for walk in walks
            for site in neighbors[walk[-1]]
            if site >= 0 and site not in walk
        ]
    return walks


def enumerate_contact_maps(sites):
    """Return the set of contact maps of all walks on `sites`, each as a tuple of pairs (i, j)."""
    return {
        tuple(map(tuple, create_lattice_conformation("", sites[list(walk)]).contacts.tolist()))
        for walk in enumerate_directed_walks(sites)
    }


def compute_reference_scores(sequence, epsilon, native_contacts, competitor_energies, T_fold):
    """Compute the variables of `tevol.thread` for one `sequence`, directly in NumPy."""
    native_energy = epsilon[*sequence[native_contacts.T]].sum()
    log_partition_function = logsumexp(-np.append(competitor_energies, native_energy) / T_fold)
    return {
        "energy": native_energy,
        "rank": 1 + (competitor_energies <= native_energy + 1e-9).sum(),
        "gap": competitor_energies.min() - native_energy,
        "z": (competitor_energies.mean() - native_energy) / competitor_energies.std(),
        "P_nat": np.exp(-native_energy / T_fold - log_partition_function),
    }


@pytest.mark.very_slow
def test_enumerate_folds_finds_103346_distinct_folds_of_the_3x3x3_cube(cube_folds):
    assert cube_folds.sizes == {"fold": 103_346, "site": 27, "axis": 3, "contact": 28, "end": 2}
    assert cube_folds.sizes["fold"] * cube_folds.symmetries == 4_960_608
    assert len(np.unique(cube_folds.contacts.values.reshape(103_346, -1), axis=0)) == 103_346


@pytest.mark.parametrize("length", [8, 9, 11, 12, 13])
def test_symmetry_images_of_enumerated_walks_include_each_walk_exactly_once(length):
    shape = LatticeShape(build_compact_walk(length))
    images = shape.symmetries[:, shape.enumerate_walks()].reshape(-1, length)
    assert sorted(map(tuple, images.tolist())) == sorted(enumerate_directed_walks(shape.sites))


def test_enumerate_folds_samples_uniformly_and_reproducibly():
    all_maps = tevol.enumerate_folds("2x2x3").contacts.values.reshape(73, -1)
    sample = tevol.enumerate_folds((2, 2, 3), sample=7300)
    sampled_maps = sample.contacts.values.reshape(7300, 1, -1)
    observed_counts = (sampled_maps == all_maps).all(axis=-1).sum(axis=0)
    # The multiplicity of a fold is the number of folds that have its contact map.
    multiplicities = (all_maps[:, None] == all_maps).all(axis=-1).sum(axis=0)
    chi2 = ((observed_counts - 100 * multiplicities) ** 2 / (100 * multiplicities**2)).sum()
    assert chi2 < 72 + 5 * 12  # the mean plus 5 sd, for 72 degrees of freedom
    xr.testing.assert_identical(tevol.enumerate_folds("2x2x3", sample=50), sample.head(fold=50))


def test_estimated_walk_count_matches_published_counts_for_cubes():
    published_counts = {27: 4_960_608 / 48, 64: 55_493_434_415_544_000 / 48}  # OEIS A193346
    for length, walk_count in published_counts.items():
        log_walk_count = LatticeShape(build_compact_walk(length)).estimate_log_walk_count()
        assert log_walk_count == pytest.approx(np.log(walk_count), abs=0.3)


def test_enumerate_command_writes_readable_conformations_and_rejects_invalid_boxes(cli):
    summary = json.loads(cli("enumerate", "2 X 3 x 2", "-o", "folds.txt", "--json").out)
    assert summary["folds"] == 73
    Path("fold40.txt").write_text(Path("folds.txt").read_text().splitlines()[40])
    expected_contacts = tevol.enumerate_folds("2x3x2").contacts[40].values.tolist()
    assert read_conformation("fold40.txt").contacts.tolist() == sorted(expected_contacts)

    status, _, stderr = cli("enumerate", "3x3x4")
    assert status == 2
    assert "limit is 27 sites" in stderr
    assert "--sample" in stderr
    for box in ("3", "3x0x3", "3x3x2.5", "cube", "11x11x11"):
        assert cli("enumerate", box, "--sample", "5").status == 2


@pytest.mark.slow
@pytest.mark.parametrize("T_fold", [3, 30, 1e4])
def test_thread_matches_numpy_reference_on_all_cube_folds(cube_folds, T_fold):
    cell = tevol.sample("MJ", length=27, T_evol=35, composition="uniform", N_seq=70)
    scores = tevol.thread(cell, T_fold=T_fold)
    epsilon = cell.epsilon_true.values
    native_contacts = cell.contacts.values
    i, j = np.moveaxis(cube_folds.contacts.values, -1, 0)
    native_codes = 27 * native_contacts[:, 0] + native_contacts[:, 1]
    competitor_mask = (np.sort(27 * i + j) != native_codes).any(axis=1)
    assert competitor_mask.sum() == 103_345
    for sequence_index in range(0, 70, 7):
        sequence = cell.sequences.values[sequence_index]
        competitor_energies = epsilon[sequence[i], sequence[j]].sum(axis=1)[competitor_mask]
        expected = compute_reference_scores(
            sequence, epsilon, native_contacts, competitor_energies, T_fold
        )
        for name, value in expected.items():
            absolute_tolerance = 1e-3 if name == "gap" else 0
            actual = scores[name][sequence_index]
            assert actual == pytest.approx(value, rel=1e-4, abs=absolute_tolerance), name
    np.testing.assert_array_equal(scores.folds, scores["rank"] == 1)
    assert 0 < scores.folds.mean() < 1


@pytest.fixture(
    scope="module", params=[(HAIRPIN_XYZ, True), (BENT_HAIRPIN_XYZ, False)], ids=["planar", "bent"]
)
def noncompact_native(request):
    """Return a native that does not fill the most compact shape, and all candidate contact maps.

    The contact maps cover all walks on the native's lattice sites and on the most compact sites.
    """
    xyz, planar = request.param
    return xyz, enumerate_contact_maps(xyz) | enumerate_contact_maps(build_compact_walk(10, planar))


@given(st.lists(st.integers(0, 3), min_size=10, max_size=10), st.integers(0, 5))
def test_tied_competitors_outrank_a_noncompact_native(noncompact_native, residue_codes, seed):
    """Four amino acids make ties common. The bent native has fewer contacts than compact folds."""
    xyz, contact_maps = noncompact_native
    native_contacts = create_lattice_conformation("native", xyz).contacts
    sequence = np.array(residue_codes, np.uint8)
    competitor_maps = contact_maps - {tuple(map(tuple, native_contacts.tolist()))}
    epsilon = np.random.default_rng(seed).integers(-9, 3, (20, 20)) / 10
    epsilon += epsilon.T
    competitor_energies = np.array(
        [epsilon[*sequence[np.transpose(contacts)]].sum() for contacts in competitor_maps]
    )
    scores = compute_fold_scores(sequence[None], epsilon, create_competitors(xyz), 0.5)
    with np.errstate(all="ignore"):
        expected = compute_reference_scores(
            sequence, epsilon, native_contacts, competitor_energies, 0.5
        )
    assert scores.rank[0] == expected["rank"]
    assert scores.P_nat[0] == pytest.approx(expected["P_nat"], rel=1e-4)


def test_homopolymer_has_equal_energy_on_every_fold():
    competitors = create_competitors(create_compact_conformation(27, 0).coordinates)
    scores = compute_fold_scores(np.full((1, 27), 4, np.uint8), load_matrix("MJ2"), competitors, 30)
    assert scores.rank[0] == 103_346
    assert scores.gap[0] == 0
    assert scores.folds[0] == 0
    assert scores.P_nat[0] == pytest.approx(1 / 103_346, rel=1e-4)
    assert np.isnan(scores.z[0])


@pytest.mark.parametrize("matrix", ["gaussian:1", "MJ", "MJ2"])
def test_E_c_approximates_lowest_competitor_energy_of_random_sequences(matrix):
    random_cell = tevol.sample(matrix, length=27, T_evol=1e9, composition="natural", N_seq=1000)
    scores = tevol.thread(random_cell)
    threshold = tevol.threshold(matrix, 27, "natural")
    lowest_energies = scores.energy + scores.gap
    assert abs(scores.energy.mean() - threshold.mean) < 4 * scores.energy.std() / 1000**0.5
    # This tolerance is the accuracy of the random energy model, not a sampling error.
    assert abs(threshold.E_c - lowest_energies.mean()) < 0.5 * threshold.sd


@pytest.mark.slow
def test_P_nat_among_sampled_competitors_is_nan_unless_sample_is_passed(tmp_path):
    cell = tevol.sample("MJ", 0, length=30, T_evol=30, N_seq=3)
    fasta_path = tmp_path / "designs.fasta"
    tevol.export(cell, fasta_path)
    default_scores = tevol.thread(cell)
    explicit_sample_scores = tevol.thread(cell, sample=10_000)
    np.testing.assert_array_equal(default_scores.gap, explicit_sample_scores.gap)
    assert default_scores.P_nat.isnull().all()
    assert (explicit_sample_scores.P_nat > 0).all()
    assert tevol.thread_fasta(fasta_path, 0, "MJ", length=30).P_nat.isna().all()


@pytest.mark.very_slow
def test_foldable_fraction_from_sampled_competitors_matches_enumeration(sweep_store):
    dataset = tevol.open(sweep_store)
    exact_result = tevol.folding(dataset, sequences=1000, sample=None).compute()
    sampled_result = tevol.folding(dataset, sequences=1000, sample=1000).compute()
    np.testing.assert_allclose(sampled_result.folders, exact_result.folders, atol=0.05)
    assert sampled_result.P_nat.isnull().all()
    # The rank within the sample, without the criterion on z, would overestimate the fraction.
    sampled_ranks = tevol.thread(dataset.head(sequence=1000), sample=1000)["rank"]
    first_rank_fraction = (sampled_ranks == 1).mean("sequence")
    assert (first_rank_fraction - exact_result.folders).max() > 0.15


@pytest.mark.very_slow
def test_thread_on_store_is_lazy_and_uses_the_matrix_and_native_of_each_cell(small_store):
    dataset = tevol.open(small_store).sel(N_seq=100, replica=[0, 2], conformation=[1, 2])
    dataset = dataset.head(sequence=9)
    lazy_scores = tevol.thread(dataset)
    assert lazy_scores.P_nat.chunks
    np.testing.assert_allclose(lazy_scores.energy, dataset.energy, atol=1e-9)
    scores = lazy_scores.compute()
    for matrix, length, conformation in itertools.product(dataset.matrix.values, (12, 27), (1, 2)):
        labels = {"matrix": matrix, "length": length, "conformation": conformation, "T_evol": 80}
        cell = tevol.sample(**labels, replica=2, seed=1, N_seq=9)
        np.testing.assert_array_equal(
            scores.P_nat.sel(labels).sel(replica=2).squeeze(), tevol.thread(cell).P_nat
        )
    P_nat_under_MJ2 = tevol.thread(dataset.sel(length=12), "MJ2").P_nat.compute()
    np.testing.assert_array_equal(
        P_nat_under_MJ2.sel(matrix="MJ2"), scores.P_nat.sel(matrix="MJ2", length=12)
    )
    with pytest.raises(tevol.InputError, match="dataset is pooled"):
        tevol.thread(tevol.pool(dataset, "replica"))


@pytest.mark.very_slow
def test_thread_command_scores_exported_fasta_and_skips_gapped_sequences(cli, sweep_store):
    cli("export", sweep_store, "-o", "cell.fasta", "-s", "T_evol=30", "-s", "N_seq=10")
    with open("cell.fasta", "a") as file:
        file.write(f">=gapped\n-{AMINO_ACIDS}AAAAAA\n")
    command = "thread", "cell.fasta", "--conformation", "cell.fold.csv", "--matrix", "MJ"
    status, stdout, stderr = cli(*command, "--json", "--csv", "rows.csv")
    table = pd.DataFrame(json.loads(stdout))
    expected = tevol.thread(tevol.open(sweep_store).sel(T_evol=30, N_seq=10)).squeeze()
    assert status == 0
    np.testing.assert_allclose(table.P_nat[:10], expected.P_nat)
    assert table.iloc[10].drop("name").isna().all()
    assert "1 of the 11 sequences in cell.fasta were not scored" in stderr
    assert "such as '=gapped'" in stderr
    assert pd.read_csv("rows.csv").name[10] == "'=gapped"  # escaped, or it would be a formula
    assert cli(*command, "--T-fold", "0").status == 2
    assert "is also an input" in cli(*command, "--csv", "cell.fasta", "--force").err


@pytest.mark.slow
def test_refolded_fraction_increases_with_N_seq_and_is_1_for_true_matrix(sweep_store):
    dataset = tevol.open(sweep_store).sel(T_evol=[30])
    fit = tevol.invert(dataset, "pseudolikelihood")
    result = tevol.refolding(dataset, fit, sequences=300).squeeze().compute()
    assert result.tested == 300
    assert result.refolded.sel(N_seq=10) < 0.5
    assert result.refolded.sel(N_seq=3000) > 0.85
    for scale, expected_fraction in ((2, 1), (-1, 0)):
        scaled_truth = xr.Dataset({"epsilon": scale * dataset.epsilon_true + 7})
        refolded_fraction = tevol.refolding(dataset, scaled_truth, sequences=300).refolded
        assert refolded_fraction.values.item() == expected_fraction


def test_refolding_accepts_a_matrix_or_an_estimator_but_not_both():
    cell = tevol.sample("MJ", length=12, T_evol=25, N_seq=300)
    assert tevol.refolding(cell, "MJ").refolded.item() == 1
    assert tevol.refolding(cell, "gaussian").refolded.item() < 0.3
    expected = tevol.refolding(cell, tevol.invert(cell, "loops"))
    xr.testing.assert_identical(tevol.refolding(cell, estimator="loops"), expected)
    with pytest.raises(tevol.InputError, match=r"fit.*estimator.*not both"):
        tevol.refolding(cell, "MJ", estimator="loops")


@pytest.mark.very_slow
def test_refolding_uses_held_out_sequences_so_an_overfitted_matrix_scores_low():
    cell = tevol.sample("MJ", length=27, T_evol=20, composition="uniform", N_seq=1)
    fit = xr.Dataset({"epsilon": -cell.counts.clip(0, 1)})  # overfitted to the only sequence
    assert tevol.thread(cell, fit.epsilon).folds.item() == 1
    assert tevol.refolding(cell, fit, sequences=100).refolded.item() < 0.3


@pytest.mark.parametrize(
    ("fractions_by_T_evol", "expected_text", "expected_agreement"),
    [
        ({25: 0.7, 35: 0.3, 80: 0}, "30 (between 25 and 35)", "yes"),
        ({20: 0.9, 50: 0.1}, "35 (between 20 and 50)", "needs more temperatures"),
        ({10: 0.2, 40: 0.6, 50: 0.4}, "45 (between 40 and 50)", "no"),
        ({15: 0.3, 30: 0.1, 10: np.nan}, "none, down to 15", "no"),
        ({50: 0.1}, "none, down to 50", "needs more temperatures"),
        ({20: 0.8}, "above 20", "needs more temperatures"),
    ],
)
def test_folding_onset_reports_its_bounds_and_agreement_with_paper(
    fractions_by_T_evol, expected_text, expected_agreement
):
    onset = FoldingOnset.from_fractions(pd.Series(fractions_by_T_evol))
    assert str(onset) == expected_text
    assert onset.agreement_with_paper == expected_agreement


@pytest.mark.very_slow
def test_folding_and_report_commands_show_the_folding_onset(cli, sweep_store):
    status, stdout, stderr = cli(
        "folding", sweep_store, "--sequences", "1000", "--csv", "cells.csv"
    )
    table = pd.read_csv("cells.csv").set_index("T_evol")
    dataset = tevol.open(sweep_store).head(sequence=1000).squeeze()
    assert status == 0
    expected_under_E_c = (dataset.energy < table.E_c.iloc[0]).mean("sequence")
    np.testing.assert_allclose(table.under_E_c, expected_under_E_c)
    assert table.folders.is_monotonic_decreasing
    onset_text = str(FoldingOnset.from_fractions(table.folders))
    assert onset_text in stdout
    assert "holds for 1 of 1" in stderr

    assert cli("report", sweep_store, "--estimator", "loops").status == 0
    html = Path("report.html").read_text()
    assert f"<td>{onset_text}</td>" in html
    assert "Do the recovered matrices fold them too?" in html


def test_near_native_walks_are_all_walks_that_differ_in_one_cyclic_segment():
    shape = LatticeShape(create_compact_conformation(12, 1).coordinates)
    all_walks = np.array(enumerate_directed_walks(shape.sites))
    # A near-native walk keeps 6 cyclically consecutive residues on their native sites.
    native_site_mask = all_walks == np.arange(12)
    masks_by_shift = [
        np.roll(native_site_mask, shift, axis=1)[:, :6].all(axis=1) for shift in range(12)
    ]
    expected_walks = all_walks[np.any(masks_by_shift, axis=0)]
    assert shape.enumerate_near_native_walks().tolist() == sorted(expected_walks.tolist())


@pytest.mark.parametrize("length", [36, pytest.param(150, marks=pytest.mark.slow)])
def test_thread_matches_numpy_reference_on_sampled_and_near_native_folds(length):
    """The site pairs of a 150-mer span several of the kernel's bands of `PAIRS_PER_BAND`."""
    cell = tevol.sample("MJ", length=length, T_evol=60, N_seq=5)
    scores = tevol.thread(cell, T_fold=30, sample=200)
    epsilon = cell.epsilon_true.values
    native_shape = LatticeShape(cell.xyz.values.astype(int))
    compact_shape = LatticeShape(build_compact_walk(length))
    # The code of a contact (i, j) is length * i + j.
    [native_codes] = native_shape.compute_contact_codes(np.arange(length)[None])
    sampled_codes = compact_shape.compute_contact_codes(compact_shape.sample_walks(200))
    near_codes = native_shape.compute_contact_codes(native_shape.enumerate_near_native_walks())
    sampled_maps = set(map(tuple, sampled_codes))
    near_native_maps = set(map(tuple, near_codes)) - {tuple(native_codes)}
    for sequence_index, sequence in enumerate(cell.sequences.values):
        for names, contact_maps in (
            (["rank", "gap", "P_nat"], sampled_maps | near_native_maps),
            (["z"], sampled_maps),
        ):
            i, j = np.divmod(list(contact_maps), length)
            competitor_energies = epsilon[sequence[i], sequence[j]].sum(axis=1)
            expected = compute_reference_scores(
                sequence, epsilon, cell.contacts.values, competitor_energies, 30
            )
            for name in names:
                actual = scores[name][sequence_index]
                assert actual == pytest.approx(expected[name], rel=1e-4, abs=1e-9), name


@pytest.mark.slow
def test_folding_command_warns_of_off_lattice_short_and_noncompact_natives(
    cli, client, peptide_files
):
    moves_by_filename = {"short.txt": "RULF", "noncompact.txt": "RRRRULLLF", "cube.txt": "RULFRDL"}
    for filename, moves in moves_by_filename.items():
        Path(filename).write_text(moves)
    conformations = [*moves_by_filename, str(peptide_files / "p00.pdb")]
    spec_path = write_spec("s.toml", matrix="MJ", T_evol=300, conformation=conformations, N_seq=10)
    tevol.run(spec_path, "s.zarr", client=client)
    status, stdout, stderr = cli("folding", "s.zarr", "--json")
    assert status == 0
    rows = json.loads(stdout)
    assert [row["length"] for row in rows if row["folders"] is not None] == [8, 10]
    assert [row["length"] for row in rows if row["E_c"] is not None] == [8, 10]
    for cause in ("not on the lattice", "has 5 residues", "noncompact.txt has 3 contacts"):
        assert cause in stderr
    assert cli("folding", "s.zarr", "--estimator", "loops").status == 0
    assert cli("folding", "s.zarr", "-s", "length=40").status == 2  # only the off-lattice native


def test_enumerated_and_estimated_fold_counts_of_square_lattices_match_oeis():
    # Directed walks by side length, from OEIS A096969. A square has 8 symmetries.
    walk_counts = {3: 40, 4: 552, 5: 8648, 6: 458_696, 7: 27_070_560, 8: 6_046_626_568}
    for side in (3, 4, 5, 6):
        assert 8 * tevol.enumerate_folds((side, side)).sizes["fold"] == walk_counts[side]
    for side in (7, 8):
        estimate = LatticeShape(build_compact_walk(side**2, planar=True)).estimate_log_walk_count()
        assert estimate == pytest.approx(np.log(walk_counts[side] / 8), abs=0.15)
    with pytest.raises(tevol.InputError, match=r"6x7.*36 in a plane"):
        tevol.enumerate_folds("6x7")


@pytest.mark.parametrize("length", [13, 16, 21])
def test_sample_walks_is_uniform_over_the_folds_of_planar_lattice_shapes(length):
    """At lengths 13 and 21, the sampler would not be ergodic on a near-square filled row by row."""
    shape = LatticeShape(build_compact_walk(length, planar=True))
    fold_count = len(shape.enumerate_walks())
    sampled_codes = shape.compute_contact_codes(shape.sample_walks(20 * fold_count))
    _, observed_counts = np.unique(sampled_codes, axis=0, return_counts=True)
    assert len(observed_counts) == fold_count
    assert chisquare(observed_counts).pvalue > 1e-3


@pytest.mark.parametrize(
    "sites",
    [
        build_compact_walk(13),
        [*RECTANGLE_XYZ, (0, 4, 0)],
        [(0, -3, 0), (0, -2, 0), (0, -1, 0), *RECTANGLE_XYZ],
    ],
    ids=["cubic", "planar", "long dead end"],
)
def test_sample_walks_is_uniform_on_lattice_shapes_with_a_single_neighbour_site(sites, monkeypatch):
    shape = LatticeShape(np.array(sites))
    all_maps = np.unique(shape.compute_contact_codes(shape.enumerate_walks()), axis=0)

    def sample_contact_maps():
        """Return the distinct contact maps of a sample of walks, and the count of each."""
        codes = shape.compute_contact_codes(shape.sample_walks(20 * len(all_maps)))
        return np.unique(codes, axis=0, return_counts=True)

    sampled_maps, observed_counts = sample_contact_maps()
    np.testing.assert_array_equal(sampled_maps, all_maps)
    assert chisquare(observed_counts).pvalue > 1e-3

    # Backbite moves alone, with no treatment of the dead end, miss many folds.
    monkeypatch.setattr(LatticeShape, "_count_dead_end_sites", lambda *_: 0)
    backbite_maps, _ = sample_contact_maps()
    assert len(backbite_maps) < 0.6 * len(all_maps)


@pytest.mark.parametrize("axes", [[0, 1, 2], [0, 2, 1], [2, 0, 1]], ids=["xy", "xz", "yz"])
def test_planar_native_competes_with_all_folds_of_its_square(spiral_cell, axes):
    transformed_xyz = spiral_cell.xyz.copy(data=spiral_cell.xyz.values[:, axes] + 3)
    cell = spiral_cell.assign(xyz=transformed_xyz)
    with warnings.catch_warnings(action="error"):  # the native is compact in its plane
        scores = tevol.thread(cell, T_fold=30)
        folding_result = tevol.folding(cell)
    epsilon = cell.epsilon_true.values
    native_contacts = cell.contacts.values
    i, j = np.moveaxis(tevol.enumerate_folds("5x5").contacts.values, -1, 0)
    native_codes = 25 * native_contacts[:, 0] + native_contacts[:, 1]
    competitor_mask = (np.sort(25 * i + j) != native_codes).any(axis=1)
    assert competitor_mask.sum() == 1080
    expected_rows = []
    for sequence in cell.sequences.values:
        competitor_energies = epsilon[sequence[i], sequence[j]].sum(axis=1)[competitor_mask]
        expected_rows.append(
            compute_reference_scores(sequence, epsilon, native_contacts, competitor_energies, 30)
        )
    expected = pd.DataFrame(expected_rows)
    for name, values in expected.items():
        np.testing.assert_allclose(scores[name], values, rtol=1e-4, atol=1e-3, err_msg=name)
    expected_fraction = (expected["rank"] == 1).mean()
    assert expected_fraction > 0.8
    assert folding_result.folders == expected_fraction
    assert folding_result.E_c == tevol.threshold("MJ", 25, "uniform", planar=True).E_c
    assert folding_result.exact
    assert folding_result.planar


def test_planar_native_above_36_residues_competes_with_sampled_planar_folds():
    xyz = tevol.enumerate_folds("4x10", sample=1).xyz.values[0].astype(int)
    competitors = create_competitors(xyz, 100)
    assert competitors.max_contact_count == 28  # as in the near-square; the near-cube has 45
    assert competitors.min_z_score == tevol.threshold("MJ", 40, planar=True).z_c
    rotated_competitors = create_competitors(xyz[:, [2, 0, 1]], 100)
    np.testing.assert_equal(rotated_competitors.contact_codes[0], competitors.contact_codes[0])
    assert not create_competitors(build_compact_walk(37, planar=True)).is_complete
    assert len(create_competitors(build_compact_walk(36, planar=True))) == 57_336


@pytest.mark.parametrize("matrix", ["gaussian:1", "MJ2"])
def test_planar_E_c_approximates_lowest_competitor_energy_of_random_sequences(cli, matrix):
    Path("spiral.txt").write_text(SPIRAL_MOVES)
    random_cell = tevol.sample(matrix, "spiral.txt", T_evol=1e9, composition="natural", N_seq=1000)
    scores = tevol.thread(random_cell)
    command = "threshold", matrix, "--length", 25, "--composition", "natural", "--planar", "--json"
    threshold = json.loads(cli(*command).out)
    assert threshold["z_c"] == pytest.approx(norm.isf(1 / 1081))
    assert abs(scores.energy.mean() - threshold["mean"]) < 4 * scores.energy.std() / 1000**0.5
    assert abs(threshold["E_c"] - (scores.energy + scores.gap).mean()) < 0.5 * threshold["sd"]


@pytest.mark.very_slow
def test_folding_reports_planar_and_3d_natives_of_equal_length_separately(cli, client):
    Path("planar.txt").write_text("RRRRRULLLLLURRRRRULLLLLURRRRR")
    np.savetxt("cubic.txt", create_compact_conformation(30, 0).coordinates, "%d")
    axes = {"matrix": "MJ", "T_evol": 25, "composition": "uniform", "N_seq": 100}
    spec_path = write_spec("s.toml", conformation=["planar.txt", "cubic.txt"], **axes)
    dataset = tevol.run(spec_path, "s.zarr", client=client)
    result = tevol.folding(dataset).squeeze().compute()
    assert result.exact.values.tolist() == [True, False]
    assert result.planar.values.tolist() == [True, False]
    assert result.P_nat.notnull().values.tolist() == [True, False]
    E_c = [tevol.threshold("MJ", 30, "uniform", planar=planar).E_c for planar in (True, False)]
    assert result.E_c.values.tolist() == E_c
    refolding_result = tevol.refolding(dataset, xr.Dataset({"epsilon": dataset.epsilon_true}))
    assert refolding_result.exact.squeeze().values.tolist() == [True, False]

    foldable_fractions = result.folders.values.tolist()
    table = build_folding_table(tevol.folding(dataset), dataset)
    assert compute_folding_medians(table, FOLDING_METRIC_NAMES).E_c.tolist() == E_c
    assert build_onset_table(table, dataset)["most that fold"].tolist() == foldable_fractions
    ax = tevol.plot.folding(tevol.folding(dataset), Figure().add_subplot())
    y_by_label = {line.get_label(): line.get_ydata()[0] for line in ax.lines}
    assert [y_by_label["fold, planar"], y_by_label["fold, 3D"]] == foldable_fractions


def test_thread_folding_and_threshold_report_their_conditions_in_metadata_and_warnings(
    spiral_cell, tmp_path
):
    flagged_cell = spiral_cell.assign(equilibrated=False, threshold=-1.0)
    for result in (tevol.thread(flagged_cell, sample=100), tevol.folding(flagged_cell, sample=100)):
        assert not result.exact
        assert not result.equilibrated
        assert result.threshold == -1
    equal_fingerprints = json.dumps({"conformation a": "same", "conformation b": "same"})
    with pytest.warns(UserWarning, match="copies, not repeats"):
        tevol.folding(spiral_cell.assign_attrs(fingerprints=equal_fingerprints))

    fasta_path = tmp_path / "one.fasta"
    fasta_path.write_text(f">one\n{AMINO_ACIDS}KLMNP\n")
    table = tevol.thread_fasta(fasta_path, spiral_cell.conformation_name.item(), "MJ")
    expected_attrs = {"competitors": 1080, "exact": True, "planar": True, "standardized": True}
    assert table.attrs == expected_attrs | {"T_fold": pytest.approx(30)}
    unstandardized = tevol.threshold("MJ", 40, planar=True, standardize=False)
    assert unstandardized.attrs == {"standardized": False, "planar": True, "exact": False}
