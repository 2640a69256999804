"""Test the covariance G of the residues' contact energies, and its correlation length."""

import dask
import numpy as np
import pytest

import tevol
from tevol.analysis.correlation import fit_correlation_length
from tevol.model.compact import create_compact_conformation


def test_correlations_is_lazy_and_G_is_the_covariance_of_residue_energies(small_store):
    dataset = tevol.open(small_store).chunk(sequence=300)
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("correlations computed eagerly.")):
        lazy_result = tevol.correlations(dataset)
    labels = {"matrix": "MJ2", "T_evol": 50, "length": 12, "conformation": 1, "replica": 2}
    cell = dataset.sel(labels).squeeze().compute()
    G = lazy_result.G.sel(labels).squeeze().values

    sequences = cell.sequences.values[:, :12]
    energies = np.zeros((1000, 12))  # (sequence, site)
    for i, j in cell.contacts.values[: cell.n_contacts.item()]:
        energies[:, [i, j]] += cell.epsilon_true.values[sequences[:, [i]], sequences[:, [j]]]
    np.testing.assert_allclose(G[:12, :12], np.cov(energies.T, ddof=0), atol=1e-7)
    assert np.isnan(G[12:]).all()  # the padding
    prefix_G = tevol.correlations(cell.sel(N_seq=100)).G.values
    np.testing.assert_allclose(prefix_G[:12, :12], np.cov(energies[:100].T, ddof=0), atol=1e-7)
    assert np.isnan(tevol.correlations(cell.assign(equilibrated=False)).correlation_length)


@pytest.mark.parametrize("decay_length", [0.2, 1, 7])
def test_fit_correlation_length_recovers_decay_length_of_exponential(decay_length):
    xyz = create_compact_conformation(80, 0).coordinates
    distances = np.linalg.norm(xyz[:, None] - xyz, axis=-1)
    G = 50 * np.exp(-distances / decay_length)
    assert fit_correlation_length(G, distances) == pytest.approx(decay_length, rel=1e-3)
    assert np.isnan(fit_correlation_length(-G, distances))
