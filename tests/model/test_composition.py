"""Test composition files, their rounding to residue counts, and fixed-composition sampling."""

import dataclasses
import itertools

import numpy as np
import pytest
from helpers.exact_reference import MAX_Z_SCORE, compute_max_z_score
from helpers.support import create_cell
from hypothesis import assume, given
from hypothesis import strategies as st

import tevol
from tevol.alphabet import AMINO_ACIDS
from tevol.model.composition import load_frequencies, round_to_residue_counts
from tevol.sampling.base import BLOCK_SIZE
from tevol.sampling.stream import sample_ensemble


def load_frequencies_from_text(directory, text):
    """Write `text` to mix.txt in `directory`, and load it as amino acid frequencies."""
    (directory / "mix.txt").write_text(text)
    return load_frequencies("mix.txt", directory)


def compute_exact_contact_counts(cell):
    """Return the Boltzmann mean contact counts (20, 20) over all permutations of the residues."""
    residue_codes = np.repeat(np.arange(20), cell.ensemble.residues).tolist()
    sequences = np.array(list(set(itertools.permutations(residue_codes))))
    codes_i, codes_j = (sequences[:, sites] for sites in cell.graph.contacts.T)
    energies = cell.epsilon[codes_i, codes_j].sum(axis=1)
    weights = np.exp((energies.min() - energies) / cell.T_evol)
    upper_triangle = np.zeros((20, 20))
    pair_indices = (np.minimum(codes_i, codes_j), np.maximum(codes_i, codes_j))
    np.add.at(upper_triangle, pair_indices, weights[:, None])
    return (upper_triangle + np.triu(upper_triangle, 1).T) / weights.sum()


@pytest.mark.slow
@pytest.mark.parametrize("sequence", ["ACDEFGHIK", "AACCCDEEF"])
@pytest.mark.parametrize("T_evol", [2, 15, 30, 1000])
def test_swap_sampler_matches_exact_enumeration(tmp_path, sequence, T_evol):
    (tmp_path / "mix.txt").write_text(sequence)
    cell = create_cell("gaussian:4", T_evol, length=9, composition=tmp_path / "mix.txt")
    results = sample_ensemble(cell, [4 * BLOCK_SIZE])
    assert results["equilibrated"]
    # Only the lowest T_evol needs parallel tempering.
    assert (results["rungs"] > 1) == (T_evol == 2)

    sequences = results["sequences"]
    expected_codes = [AMINO_ACIDS.index(amino_acid) for amino_acid in sequence]
    assert (np.sort(sequences) == expected_codes).all()
    expected_counts = compute_exact_contact_counts(cell)
    assert compute_max_z_score(sequences, cell.graph.contacts, expected_counts) < MAX_Z_SCORE
    if T_evol == 30:
        # Negative control: the same statistic rejects a slightly wrong temperature.
        wrong_counts = compute_exact_contact_counts(dataclasses.replace(cell, T_evol=32))
        assert compute_max_z_score(sequences, cell.graph.contacts, wrong_counts) > MAX_Z_SCORE


@given(st.lists(st.integers(0, 1000), min_size=20, max_size=20), st.integers(20, 1000))
def test_rounded_counts_sum_to_length_and_retain_every_amino_acid(frequencies, length):
    assume(any(frequencies))
    residue_counts = round_to_residue_counts(frequencies, length, "mix")
    quotas = length * np.array(frequencies) / sum(frequencies)
    assert residue_counts.sum() == length
    assert ((residue_counts > 0) == (quotas > 0)).all()
    # Unless a quota below 1 must be raised to 1, the largest remainders are rounded up.
    if not ((quotas > 0) & (quotas < 1)).any():
        assert np.abs(residue_counts - quotas).max() < 1
        is_rounded_up = residue_counts > quotas
        remainders = quotas % 1
        max_rounded_down = remainders[~is_rounded_up].max(initial=0)
        assert remainders[is_rounded_up].min(initial=1) >= max_rounded_down - 1e-9


@pytest.mark.slow
def test_sweep_stores_the_residue_counts_of_each_composition(client, tmp_path):
    grid = {"matrix": "MJ2", "T_evol": 50, "length": [20, 27], "N_seq": 50}
    spec = tevol.Spec(grid=grid | {"composition": ["free", "Uniform", "natural"]})
    ds = tevol.run(spec, tmp_path / "out.zarr", client=client).compute().squeeze()
    assert ds.residues.sel(composition="free").isnull().all()
    assert ds.residues.sel(composition="uniform", length=27).values.tolist() == [2] * 7 + [1] * 13
    natural_cell = ds.sel(composition="natural", length=27)
    assert natural_cell.residues.sel(aa_i=["L", "W"]).values.tolist() == [2, 1]
    for sequence in natural_cell.sequences.values:
        np.testing.assert_array_equal(np.bincount(sequence), natural_cell.residues)
    fit = tevol.invert(ds.sel(composition="free"), ["neighbors", "grand-neighbors"])
    np.testing.assert_allclose(*fit.epsilon)


@pytest.mark.parametrize(
    "text",
    [
        "A,2\nC,1\nW,1\n",
        "My mix, 2nd try\n\naa;frequency\nala;0,5\nCYS;0,25\nTrp;0,25\ngly;0\ntotal;1\n",
        "W\t25%\n\nA\t50 %\nC\t25%\n",
        "A,C,W\n2,1,1\n",
        "name,A,C,W\nmine,0.5,0.25,0.25\n",
        "2 A\n1 C\n1 W\n",
        ">sp|P1 a protein 2\r\naa\r\nC-W*\r\n",
        "ACAW",
        "seq\nACAW\n",
        ">P1;x\nhelical\nACAW*\n",
        "AlaCys-ALA\nTRP\n",
        ",0\nA,0.5\nC,0.25\nW,0.25\n",
        "A: 2\nC: 1\nW: 1\n",
    ],
)
def test_composition_file_formats_give_the_same_residue_counts(tmp_path, text):
    residue_counts = round_to_residue_counts(load_frequencies_from_text(tmp_path, text), 8, "mix")
    nonzero_counts = {
        amino_acid: count
        for amino_acid, count in zip(AMINO_ACIDS, residue_counts, strict=True)
        if count
    }
    assert nonzero_counts == {"A": 4, "C": 2, "W": 2}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("A,1\nC,-1\n", "line 2: C has -1.*frequency cannot be negative"),
        ("A,0\nC,0\n", "composition is empty"),
        (">only a title\n", "composition is empty"),
        ("\n", "file is empty"),
        ("A,1\nX,1\n", "line 2: 'X' is not one of the 20"),
        ("B,1\nA,1\n", "line 1: 'B' is not one of the 20"),
        ("A,C,Z\n1,1,1\n", "'Z' is not one of the 20"),
        ("A,n/a\nC,1\n", "line 1: A needs one number"),
        ("Ala,n/a\nCys,1\n", "line 1: Ala needs one number"),
        ("A,1\nala,2\n", "A occurs twice"),
        ("A,0,5\nC,0,5\n", "A needs one number"),
        ("ACDXE", "line 1: 'X' is not one of the 20"),
        ('A,"1,650"\nC,274\n', "1,650 could mark decimals or thousands"),
        ("A;1.650\nC;274\n", r"1\.650 could mark decimals or thousands"),
        ("aa\nA\nC\n", "line 1: 'aa' appears to be words"),
        ("Alaa,8\nCys,1\n", "'Alaa' is not one of the 20"),
        (">gene\nATGGCGTACCTG", "DNA"),
        ("Helical peptide\nACDEFGHIK\n", "line 1.*start a title with >"),
    ],
)
def test_invalid_composition_file_raises_input_error(tmp_path, text, message):
    with pytest.raises(tevol.InputError, match=f"^mix.txt.*{message}"):
        load_frequencies_from_text(tmp_path, text)


def test_length_below_the_number_of_distinct_amino_acids_is_rejected():
    with pytest.raises(tevol.InputError, match=r"natural has 20 distinct amino acids.*chain of 19"):
        tevol.sample("MJ2", length=19, T_evol=30, N_seq=1, composition="natural")
