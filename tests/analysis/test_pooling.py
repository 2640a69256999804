"""Test `pool`, which treats the sequences of several cells as one database."""

import numpy as np
import pytest
import xarray as xr
from helpers.support import CASES_DIRECTORY

import tevol

POOLED_DIMS = ["T_evol", "length", "conformation", "replica"]


@pytest.mark.slow
def test_pool_sums_counts_and_averages_gamma_and_T_evol(small_store):
    dataset = tevol.open(small_store)
    pooled = tevol.pool(dataset, POOLED_DIMS)
    assert pooled.counts.chunks
    xr.testing.assert_equal(pooled.counts.drop_vars("T_evol"), dataset.counts.sum(POOLED_DIMS))
    total_counts = pooled.counts.where(dataset.aa_i <= dataset.aa_j).sum(["aa_i", "aa_j"])
    assert (total_counts == pooled.N_seq * pooled.n_contacts).all()

    contact_sites_by_fold = dataset.contacts.values.reshape(6, -1)  # padded with negative values
    degrees = np.concatenate([np.bincount(sites[sites >= 0]) for sites in contact_sites_by_fold])
    assert pooled.gamma.values == pytest.approx((degrees**2).sum() / degrees.sum())
    np.testing.assert_array_equal(pooled.contacts, dataset.contacts)
    assert pooled.sequences.sizes["pooled_length"] == 2

    quality = tevol.compare(tevol.invert(pooled, "neighbors"), pooled.epsilon_true).compute()
    assert pooled.T_evol == 65
    np.testing.assert_allclose(quality.T_eff, 65 / quality.slope)


@pytest.mark.slow
def test_pooling_in_two_steps_matches_pooling_in_one(small_store):
    dataset = tevol.open(small_store).compute()
    stepwise = tevol.pool(tevol.pool(dataset, ["replica", "length"]), ["T_evol", "conformation"])
    xr.testing.assert_allclose(stepwise, tevol.pool(dataset, POOLED_DIMS))


@pytest.mark.slow
def test_unequilibrated_cell_invalidates_only_its_own_pool(small_store):
    dataset = tevol.open(small_store).sel(matrix="MJ2", T_evol=50, replica=0).compute()
    dataset.equilibrated.loc[{"length": 12, "conformation": 1}] = False
    fit = tevol.invert(tevol.pool(dataset, "conformation"))
    assert fit.epsilon.sel(length=12).isnull().all()
    assert (fit.status.sel(length=27) == "ok").all()


@pytest.mark.slow
def test_pool_and_correlations_skip_nonexistent_cells(client, tmp_path):
    """Each conformation file has one length, so the grid has no cell for it at the other."""
    for filename, moves in {"a.txt": "RULFRDL", "b.txt": "RULFDRU"}.items():
        (tmp_path / filename).write_text(moves)
    fold_paths = [tmp_path / "a.txt", tmp_path / "b.txt", CASES_DIRECTORY / "fold48.csv"]
    grid = {"matrix": "MJ2", "T_evol": 80, "conformation": fold_paths, "N_seq": 100}
    dataset = tevol.run(tevol.Spec(grid=grid), tmp_path / "out.zarr", client=client)
    pooled = tevol.pool(dataset, ["length", "conformation"]).compute()
    assert pooled.n_contacts == 5 + 5 + 57
    assert np.triu(pooled.counts.squeeze()).sum() == 6700
    assert tevol.invert(pooled).converged.all()
    assert (tevol.correlations(dataset).G[..., 0, 0].notnull() == dataset.exists).all()


def test_pool_rejects_invalid_dimensions_cells_and_selections(small_store):
    dataset = tevol.open(small_store)
    with pytest.raises(tevol.InputError, match="over matrix: different matrices"):
        tevol.pool(dataset, "matrix")
    with pytest.raises(tevol.InputError, match=r"over lenght.*Did you mean length"):
        tevol.pool(dataset, "lenght")
    with pytest.raises(tevol.InputError, match=r"24 of the cells .* unfinished"):
        tevol.pool(dataset.assign(done=dataset.done & (dataset.replica != 1)), "replica")
    for indexer in (0, [0], [0, 0, 1]):
        with pytest.raises(tevol.InputError, match="selected along pooled_replica"):
            tevol.invert(tevol.pool(dataset, "replica").isel(pooled_replica=indexer), "loops")
    with pytest.raises(tevol.InputError, match=r"over replica.*would count twice"):
        tevol.pool(dataset.sel(replica=[0, 0]), "replica")


@pytest.fixture(scope="module")
def store_with_copies(client, tmp_path_factory):
    """Return the path of a store whose eight conformations repeat at length 8, but not at 12.

    A compact 8-mer has only three contact maps.
    """
    store_path = tmp_path_factory.mktemp("copies") / "copies.zarr"
    composition_path = store_path.with_name("composition.csv")
    composition_path.write_text("A,2\nD,1\nK,2\nL,3\nS,1\n")
    grid = {
        "matrix": "MJ",
        "T_evol": 60,
        "composition": ["free", composition_path],
        "length": [8, 12],
        "conformation": list(range(8)),
        "N_seq": 400,
    }
    tevol.run(tevol.Spec(grid=grid), store_path, client=client)
    return store_path


@pytest.mark.very_slow
def test_pool_counts_identical_cells_once(store_with_copies):
    cells = tevol.open(store_with_copies).sel(length=8).compute()
    _, distinct_indices = np.unique(cells.contacts, axis=0, return_index=True)
    assert len(distinct_indices) < 8
    pooled = tevol.pool(cells, "conformation")
    assert np.flatnonzero(~pooled.is_copy).tolist() == sorted(distinct_indices)

    estimator_names = ["neighbors", "quasichemical", "pseudolikelihood"]
    distinct_cells = cells.isel(conformation=sorted(distinct_indices))
    expected = tevol.analyze(distinct_cells, estimator_names, pool="conformation")
    with pytest.warns(UserWarning, match="of the pooled cells are copies"):
        xr.testing.assert_allclose(tevol.analyze(pooled, estimator_names), expected)


def test_pool_counts_duplicate_conformations_once_per_length(store_with_copies):
    cells = tevol.open(store_with_copies)
    distinct_counts = [
        len(np.unique(contact_maps, axis=0)) for contact_maps in cells.contacts.values
    ]
    expected = cells.n_contacts.isel(conformation=0).values @ distinct_counts
    assert tevol.pool(cells, ["length", "conformation"]).n_contacts == expected
    assert tevol.pool(tevol.pool(cells, "conformation"), "length").n_contacts == expected
    with pytest.raises(tevol.InputError, match="conformation after length"):
        tevol.pool(tevol.pool(cells, "length"), "conformation")


def test_pool_does_not_mark_equal_contacts_with_different_sequences_as_copies(store_with_copies):
    cells = tevol.open(store_with_copies).sel(length=12, conformation=[0, 1]).compute()
    cells.contacts[1] = cells.contacts[0]
    assert "is_copy" not in tevol.pool(cells, "conformation")


def test_pool_counts_trees_that_differ_only_in_leaf_names_once(client, tmp_path):
    tree_paths = [tmp_path / "a.nwk", tmp_path / "b.nwk"]
    tree_paths[0].write_text("((A:0.1,B:0.2):0.1,C:0.3);")
    tree_paths[1].write_text("((X:0.1,Y:0.2):0.1,Z:0.3);")
    phylogenies = ["none", *tree_paths]
    grid = {"matrix": "MJ", "T_evol": 60, "length": 12, "phylogeny": phylogenies, "N_seq": 30}
    cells = tevol.run(tevol.Spec(grid=grid), tmp_path / "trees.zarr", client=client)
    pooled = tevol.pool(cells, "phylogeny")
    assert pooled.is_copy.values.tolist() == [False, False, True]
    xr.testing.assert_equal(pooled.counts, cells.counts.isel(phylogeny=[0, 1]).sum("phylogeny"))
