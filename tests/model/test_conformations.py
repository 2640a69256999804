"""Test the generation of compact lattice conformations, and the reader of conformation files."""

import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tevol import InputError
from tevol.model import compact
from tevol.model.compact import build_compact_walk, create_compact_conformation
from tevol.model.conformation import create_lattice_conformation, find_lattice_neighbors
from tevol.model.conformation_files import read_conformation

CUBE_CSV = "0,0,0\n1,0,0\n1,1,0\n0,1,0\n0,1,1\n1,1,1\n1,0,1\n0,0,1\n"
PLANAR_CSV = "0,0\n1,0\n2,0\n2,1\n1,1\n0,1\n"


def read_conformation_from_text(directory, text):
    """Write `text` to fold.txt in `directory`, and read it as a conformation."""
    (directory / "fold.txt").write_text(text)
    return read_conformation("fold.txt", directory)


def prepend_index_column(csv_text):
    """Return `csv_text` with each row's index as a new first column."""
    return "".join(f"{index},{row}\n" for index, row in enumerate(csv_text.split()))


@pytest.mark.parametrize(("length", "expected_count"), [(27, 28), (36, 40), (48, 57), (80, 105)])
def test_conformation_that_fills_a_cuboid_has_the_expected_contact_count(length, expected_count):
    assert len(create_compact_conformation(length, 0).contacts) == expected_count


def test_compact_walk_is_self_avoiding_and_fits_the_smallest_cube():
    for length in range(8, 1001):
        sites = build_compact_walk(length)
        assert len({*map(tuple, sites.tolist())}) == length
        assert (np.abs(np.diff(sites, axis=0)).sum(axis=1) == 1).all()
        assert np.ptp(sites, axis=0).max() < math.ceil(length ** (1 / 3) - 1e-9)


def test_planar_compact_walk_has_the_maximum_edge_count():
    for length in range(8, 200):
        sites = build_compact_walk(length, planar=True)
        edge_count = len(create_lattice_conformation("flat", sites).contacts) + length - 1
        max_edge_count = 2 * length - math.ceil(2 * math.sqrt(length))
        assert not sites[:, 2].any()
        assert edge_count == max_edge_count
        assert (find_lattice_neighbors(sites) >= 0).sum(axis=1).min() == 2


@given(st.integers(8, 300), st.integers(0, 2**63 - 1))
def test_contacts_are_the_nonbonded_lattice_neighbours_and_are_reproducible(length, seed):
    conformation = create_compact_conformation(length, seed)
    distances = np.abs(conformation.coordinates[:, None] - conformation.coordinates).sum(axis=-1)
    np.testing.assert_array_equal(conformation.contacts, np.argwhere(np.triu(distances == 1, 2)))
    np.testing.assert_array_equal(
        conformation.contacts, create_compact_conformation(length, seed).contacts
    )


@pytest.mark.very_slow
@pytest.mark.parametrize("length", [8, 11, 12])
def test_compact_conformations_are_uniform_over_hamiltonian_paths(length):
    sites = build_compact_walk(length)
    neighbours = find_lattice_neighbors(sites).tolist()  # padded with -1
    walks = [(site,) for site in range(length)]
    for _ in range(length - 1):
        walks = [
            (*walk, site)
            for walk in walks
            for site in neighbours[walk[-1]]
            if site not in (*walk, -1)
        ]
    counts_by_coordinates = Counter(
        create_compact_conformation(length, seed).coordinates.tobytes() for seed in range(8000)
    )
    observed_counts = [counts_by_coordinates[sites[list(walk)].tobytes()] for walk in walks]
    assert stats.chisquare(observed_counts).pvalue > 1e-3


@pytest.mark.very_slow
@pytest.mark.parametrize("length", [80, 343, 1000])
def test_default_backbite_move_count_equilibrates_the_bend_fraction_of_long_chains(
    length, monkeypatch
):
    def compute_bend_fractions(seeds):
        walks = [create_compact_conformation(length, seed).coordinates for seed in seeds]
        return [np.diff(walk, 2, axis=0).any(axis=1).mean() for walk in walks]

    default_fractions = compute_bend_fractions(range(12))
    monkeypatch.setattr(compact, "MOVES_PER_RESIDUE", 4 * compact.MOVES_PER_RESIDUE)
    assert stats.ttest_ind(default_fractions, compute_bend_fractions(range(12, 24))).pvalue > 1e-3
    # Negative control: the same statistic detects too few moves.
    monkeypatch.setattr(compact, "MOVES_PER_RESIDUE", 1)
    assert stats.ttest_ind(default_fractions, compute_bend_fractions(range(12))).pvalue < 1e-3


@pytest.mark.parametrize(
    "text",
    [
        "x,y,z\n" + CUBE_CSV,
        "My cube\n\nX;Y;Z\n" + CUBE_CSV.replace(",", ";"),
        CUBE_CSV.replace(",", "\t").replace("1", "1.0"),
        CUBE_CSV.replace(",", "   ").replace("\n", "\r\n\r\n"),
        "residue,x,y,z\n" + prepend_index_column(CUBE_CSV),
        "x y z\n" + prepend_index_column(CUBE_CSV).replace(",", " "),
        "x,y,height\n" + CUBE_CSV,
        "seen along x and y\n" + CUBE_CSV.replace(",", " "),
        "RULFRDL",
        "# a cube\nr u l\nf,r,d,l\n",
    ],
)
def test_conformation_file_formats_give_the_same_contacts(tmp_path, text):
    conformation = read_conformation_from_text(tmp_path, text)
    assert conformation.contacts.tolist() == [[0, 3], [0, 7], [1, 6], [2, 5], [4, 7]]


@pytest.mark.parametrize(
    ("text", "missing_axis"),
    [
        (PLANAR_CSV, 2),
        (PLANAR_CSV.replace(",", " "), 2),
        ("X;Y\n" + PLANAR_CSV.replace(",", ";"), 2),
        ("x,z\n" + PLANAR_CSV, 1),
        ("residue,y,z\n" + prepend_index_column(PLANAR_CSV), 0),
    ],
)
def test_two_coordinate_columns_give_a_planar_conformation(tmp_path, text, missing_axis):
    planar_coordinates = np.loadtxt(PLANAR_CSV.split(), int, delimiter=",")
    expected = np.insert(planar_coordinates, missing_axis, 0, axis=1)
    np.testing.assert_array_equal(read_conformation_from_text(tmp_path, text).coordinates, expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CUBE_CSV.replace("1,1,1", "3,1,1"), "breaks between residue 5 .* and residue 6"),
        ("RULD", "crosses itself: residues 1 and 5"),
        ("RRRR", "has no contacts"),
        (">a\nRULFRDL\n>b\nFRULFRD", "line 3: a second conformation"),
        ("RULX", "'X' is not a move"),
        (CUBE_CSV.replace("1,1,1", "1,1.5,1"), "line 6: '1.5' is not a lattice coordinate"),
        (CUBE_CSV.replace("1,1,1", "1,1"), "line 6: expected x, y and z"),
        ("0,0" + CUBE_CSV[5:], "line 1: expected x, y and z"),
        (PLANAR_CSV.replace("2,1", "2,1,1"), "line 4: expected x and y"),
        ("x,y,z\n" + PLANAR_CSV, "line 2: expected x, y and z"),
        ("x,y,z\n#DIV/0!" + CUBE_CSV[1:], "line 2: '#DIV/0!' is not a lattice coordinate"),
        ("R" * 1000, "1,001 residues; the limit is 1,000"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_conformation_file_raises_input_error(tmp_path, text, message):
    with pytest.raises(InputError, match=f"^fold.txt.*{message}"):
        read_conformation_from_text(tmp_path, text)


def test_gamma_weights_each_residue_by_its_contact_count():
    cube = create_lattice_conformation("cube", np.loadtxt(CUBE_CSV.split(), int, delimiter=","))
    # The 2 terminal residues have 2 contacts each, and the other 6 have 1.
    assert cube.gamma == (2 * 2**2 + 6 * 1**2) / 10
