"""Test helpers/exact_reference.py against enumeration, and against independently summed values."""

import numpy as np
import pytest
from helpers.exact_reference import compute_expected_counts
from helpers.support import CASES_DIRECTORY, create_cell


def test_expected_counts_match_enumeration_of_all_sequences():
    epsilon = create_cell("MJ", 30, length=8).epsilon
    contacts = [(0, 1), (1, 2), (2, 3), (0, 3), (0, 2)]
    residue_codes = np.indices((20,) * 4).reshape(4, -1)  # (site, sequence)
    weights = np.exp(-sum(epsilon[residue_codes[i], residue_codes[j]] for i, j in contacts) / 25)
    enumerated_counts = np.zeros((20, 20))
    for contact in contacts:
        sorted_pairs = np.sort(residue_codes[list(contact)], axis=0)
        np.add.at(enumerated_counts, tuple(sorted_pairs), weights / weights.sum())
    np.testing.assert_allclose(
        np.triu(compute_expected_counts(epsilon, 25, contacts)), enumerated_counts, rtol=1e-9
    )


@pytest.mark.parametrize(
    ("T_evol", "expected_energy"), [(10, -5091.29), (30, -3772.06), (80, -788.59)]
)
def test_expected_counts_reproduce_the_reference_mean_energies(T_evol, expected_energy):
    cell = create_cell(
        CASES_DIRECTORY / "frustrated.csv", T_evol, conformation=CASES_DIRECTORY / "fold48.csv"
    )
    counts = compute_expected_counts(cell.epsilon, T_evol, cell.graph.contacts)
    assert np.triu(counts * cell.epsilon).sum() == pytest.approx(expected_energy, abs=0.011)
