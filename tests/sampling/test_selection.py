"""Test sampling under selection on P_nat, against sums over all sequences of a 6-mer."""

import functools
import itertools
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers.exact_reference import compute_max_z_score, group_families_by_chain
from hypothesis import given
from hypothesis import strategies as st

import tevol
from tevol.alphabet import AMINO_ACIDS
from tevol.model.conformation import (
    compute_contact_codes,
    create_lattice_conformation,
    format_moves,
    parse_moves,
)
from tevol.model.conformation_files import read_competitors
from tevol.sampling import tuning
from tevol.sampling.mcmc import create_dispersed_state
from tevol.sampling.selection import SelectionChains, Surrogate
from tevol.sweep.grid import Grid

NATIVE_MOVES = "RULUR"  # a 6-mer with the contacts 0-3 and 2-5
COMPETITOR_MOVES = ["RRULL", "RULLL", "RRRUL", "RRULU", "RRRRR", "URDDL"]  # other contacts, or none


@pytest.fixture
def hexamer_options(tmp_path, monkeypatch):
    """Write the 6-mer's input files, and return the options of `tevol.sample` that use them.

    The files are in the working directory. composition.csv specifies the residues AACKEW.
    """
    monkeypatch.chdir(tmp_path)
    Path("native.txt").write_text(NATIVE_MOVES)
    Path("competitors.txt").write_text("\n".join([*COMPETITOR_MOVES, NATIVE_MOVES]))
    zero_count_rows = "".join(f"{amino_acid},0\n" for amino_acid in "DFGHILMNPQRSTVY")
    Path("composition.csv").write_text("A,2\nC,1\nK,1\nE,1\nW,1\n" + zero_count_rows)
    return {"matrix": "gaussian:1", "conformation": "native.txt", "competitors": "competitors.txt"}


@pytest.fixture
def single_competitor_surrogate(monkeypatch):
    """Limit the surrogate to one competitor, so that correctness depends on the acceptance step."""
    monkeypatch.setattr(tuning, "MIN_SURROGATE_COMPETITOR_COUNT", 1)
    monkeypatch.setattr(tuning, "TARGET_WALK_ACCEPTANCE_RATE", 0)


def find_contacts(moves):
    """Return the contacts (i, j) of the lattice fold with the move string `moves`."""
    xyz = parse_moves([moves])[0]
    site_pairs = itertools.combinations(range(len(moves) + 1), 2)
    return [(i, j) for i, j in site_pairs if j > i + 1 and abs(xyz[i] - xyz[j]).sum() == 1]


@functools.cache
def compute_exact_counts(T_evol, selection, T_fold, fixed_residues=None):
    """Compute the mean native contact counts of one 6-mer, (20, 20), by enumeration.

    The sum is over the permutations of the string `fixed_residues`, or else all 20^6 sequences.
    """
    epsilon = tevol.sample("gaussian:1", length=8, T_evol=30, N_seq=1).epsilon_true.values
    folds = {tuple(find_contacts(moves)) for moves in [NATIVE_MOVES, *COMPETITOR_MOVES]}
    native_contacts = find_contacts(NATIVE_MOVES)
    boltzmann_factors = np.exp(-epsilon / T_fold).astype(np.float32)

    def compute_fold_weights(codes, contacts):
        """Return the Boltzmann weight at T_fold of each sequence in the fold with `contacts`."""
        return math.prod(boltzmann_factors[codes[i], codes[j]] for i, j in contacts)

    # A batch has one array of residue codes per site, and the arrays broadcast together.
    if fixed_residues:
        permutations = set(itertools.permutations(map(AMINO_ACIDS.index, fixed_residues)))
        batches = [np.array(sorted(permutations)).T]
    else:
        batches = (np.ix_([first_code], *[range(20)] * 5) for first_code in range(20))
    counts = np.zeros((20, 20))
    for codes in batches:
        partition_function = sum(compute_fold_weights(codes, contacts) for contacts in folds)
        native_weights = compute_fold_weights(codes, native_contacts)
        P_nat = native_weights / partition_function
        weights = P_nat**selection * native_weights ** (T_fold / T_evol)
        for i, j in native_contacts:
            if fixed_residues:
                np.add.at(counts, (codes[i], codes[j]), weights)
            else:
                summed_axes = tuple(site for site in range(6) if site not in (i, j))
                pair_weights = weights.sum(summed_axes, float)
                counts[np.ix_(codes[i].ravel(), codes[j].ravel())] += pair_weights
    return (counts + counts.T - np.diag(counts.diagonal())) * len(native_contacts) / counts.sum()


def compute_dataset_z_score(dataset, fixed_residues=None):
    """Return the largest |z| of the contact counts in `dataset`, against the exact counts."""
    expected_counts = compute_exact_counts(
        float(dataset.T_evol), float(dataset.selection), float(dataset.T_fold), fixed_residues
    )
    return compute_max_z_score(dataset.sequences.values, dataset.contacts.values, expected_counts)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("T_evol", "T_fold", "fixed_residues"),
    [(math.inf, 30, None), (60, 8, None), (60, 30, "AACKEW")],
    ids=["heat bath", "Metropolis at low T_fold", "swaps"],
)
def test_selection_matches_exact_counts_only_with_the_acceptance_step(
    hexamer_options, single_competitor_surrogate, monkeypatch, T_evol, T_fold, fixed_residues
):
    options = hexamer_options | {
        "T_evol": T_evol,
        "T_fold": T_fold,
        "selection": 3,
        "N_seq": 20_480,
        "composition": "composition.csv" if fixed_residues else "free",
    }
    dataset = tevol.sample(**options)
    assert dataset.equilibrated
    assert not dataset.exact
    assert compute_dataset_z_score(dataset, fixed_residues) < 4.5

    run_surrogate_walk = SelectionChains.run_surrogate_walk

    def run_always_accepted_walk(self, state, *arguments):
        """Report the true change in log2 P_nat as the surrogate's, for an acceptance ratio of 1."""
        final_state, _ = run_surrogate_walk(self, state, *arguments)
        return final_state, self.compute_log2_P_nat(final_state) - self.compute_log2_P_nat(state)

    monkeypatch.setattr(SelectionChains, "run_surrogate_walk", run_always_accepted_walk)
    assert compute_dataset_z_score(tevol.sample(**options), fixed_residues) > 8


@pytest.mark.slow
def test_selection_with_replica_exchange_matches_exact_counts(hexamer_options, monkeypatch):
    monkeypatch.setattr(tuning, "TOP_REPLICA_SELECTION", 0.3)
    extrapolate_thinning = tuning._extrapolate_thinning

    def require_replica_exchange(chains, *arguments):
        """Tune `chains`, and report convergence if and only if they use replica exchange."""
        sampler = extrapolate_thinning(chains, *arguments)
        return replace(sampler, is_converged=len(chains.beta_ratio) > 1)

    monkeypatch.setattr(tuning, "_extrapolate_thinning", require_replica_exchange)
    dataset = tevol.sample(**hexamer_options, T_evol=math.inf, T_fold=30, selection=3, N_seq=20_480)
    assert dataset.rungs > 1
    assert compute_dataset_z_score(dataset) < 4.5


@pytest.mark.slow
@pytest.mark.parametrize("fixed_residues", [None, "AACKEW"])
def test_leaves_of_a_phylogeny_match_exact_counts_under_selection(
    hexamer_options, single_competitor_surrogate, fixed_residues
):
    dataset = tevol.sample(
        **hexamer_options,
        T_evol=60 if fixed_residues else math.inf,
        T_fold=30,
        selection=3,
        composition="composition.csv" if fixed_residues else "free",
        N_seq=20_480,
        phylogeny="binary:4:2",
    )
    grouped_sequences = group_families_by_chain(dataset.sequences.values)
    dataset["sequences"] = dataset.sequences.copy(data=grouped_sequences)
    assert compute_dataset_z_score(dataset, fixed_residues) < 4.5


@pytest.mark.slow
@pytest.mark.parametrize("composition", ["free", "natural"])
@pytest.mark.parametrize("T_fold", [30, 3])
def test_surrogate_walk_with_all_competitors_returns_the_true_change_in_log_P_nat(
    composition, T_fold
):
    axes = {"matrix": "MJ", "T_evol": 50, "length": 20, "composition": composition, "N_seq": 1}
    cell = Grid(tevol.Spec(T_fold=T_fold, grid=axes | {"selection": 20})).create_cell((0,) * 7)
    chains = SelectionChains(cell, Surrogate(cell.ensemble.competitors, 4))
    initial_state = create_dispersed_state(cell)
    final_state, reported_change = chains.run_surrogate_walk(initial_state, 4, "test")
    assert (final_state != initial_state).mean() > 0.3
    true_change = chains.compute_log2_P_nat(final_state) - chains.compute_log2_P_nat(initial_state)
    np.testing.assert_allclose(reported_change, true_change, atol=1e-4)


@pytest.mark.slow
def test_thread_and_folding_use_the_dataset_competitors_unless_a_file_is_specified(
    hexamer_options, cli
):
    dataset = tevol.sample(**hexamer_options, T_evol=math.inf, T_fold=20, selection=30, N_seq=200)
    default_result = tevol.thread(dataset)
    assert default_result.T_fold == 20
    assert not default_result.exact
    assert default_result.P_nat.mean() > 0.9

    tevol.export(dataset, "selected.fasta")
    assert " selection=30" in Path("selected.fasta").read_text()
    fasta_result = tevol.thread_fasta(
        "selected.fasta", "native.txt", "gaussian:1", T_fold=20, competitors="competitors.txt"
    )
    np.testing.assert_allclose(fasta_result.P_nat, default_result.P_nat)
    command = ["thread", "selected.fasta", "--conformation", "native.txt", "--matrix", "gaussian:1"]
    stderr = cli(*command, "--competitors", "competitors.txt").err
    assert "the 6 other folds of competitors.txt" in stderr
    with pytest.warns(UserWarning, match="assumes no selection"):
        tevol.infer("selected.fasta", "native.txt")

    # The only competitor has no contacts and zero energy, so P_nat is a logistic function of E.
    Path("straight.txt").write_text("RRRRR")
    two_state_P_nat = tevol.thread(dataset, competitors="straight.txt").P_nat
    np.testing.assert_allclose(two_state_P_nat, 1 / (1 + np.exp(dataset.energy / 20)), rtol=1e-5)
    mean_P_nat = tevol.folding(dataset, competitors="straight.txt").P_nat
    assert mean_P_nat == pytest.approx(two_state_P_nat.mean())
    with pytest.raises(tevol.InputError, match=r"not both.*competitors\.txt.*sample=100"):
        tevol.thread(dataset, sample=100, competitors="competitors.txt")


def test_short_stream_under_selection_is_a_prefix_of_a_longer_stream(hexamer_options):
    short_stream = tevol.sample(**hexamer_options, T_evol=50, selection=2, N_seq=70)
    long_stream = tevol.sample(**hexamer_options, T_evol=50, selection=2, N_seq=300)
    np.testing.assert_array_equal(short_stream.sequences, long_stream.sequences[:70])


def test_zero_selection_and_no_phylogeny_are_equivalent_to_the_defaults():
    options = {"matrix": "MJ", "length": 12, "T_evol": 50, "N_seq": 50}
    default_dataset = tevol.sample(**options)
    explicit_dataset = tevol.sample(**options, selection=0, phylogeny="None")
    np.testing.assert_array_equal(default_dataset.sequences, explicit_dataset.sequences)
    assert explicit_dataset.exact
    assert not {"selection", "phylogeny", "family"} & set(default_dataset.variables)


@pytest.mark.parametrize(
    "text",
    [
        "RULUR\r\n\r\nrrull\r\n",
        'Folds of 2027\n"R,U,L,U,R"\nR R U L L',
        "#\n0 0 0 1 0 0 1 1 0 0 1 0 0 2 0 1 2 0\n5;5;5;6;5;5;7;5;5;7;6;5;6;6;5;5.0;6.00e+00;5;;",
        ">first\nRULUR\n>second\n0,0,0,1,0,0,2,0,0,2,1,0,1,1,0,0,1,0",
    ],
)
def test_read_competitors_accepts_common_format_variants(tmp_path, text):
    (tmp_path / "folds.txt").write_text(text)
    assert sorted(read_competitors("folds.txt", 6, tmp_path).split()) == ["RRULL", "RULUR"]


@pytest.mark.parametrize(
    ("text", "message_pattern"),
    [
        ("RULUR\nRULU", "line 2: this competitor has 5 residues, and the native has 6"),
        ("0 0 0\n1 0 0", "has 3 numbers, for 1 residues"),
        ("RULUR\nRULDR", "line 2: the walk crosses itself"),
        ("0 0 0 1 0 0 1 1 0 0 1 0 0 2 0 1 3 0", "line 1: the walk breaks"),
        ("RULUX\nRULUR", "line 1: 'RULUX' is not a fold"),
        ("0.5 0 0 1.5 0 0 1 1 0 0 1 0 0 2 0 1 2 0", "line 1: lattice coordinates must be integers"),
        ("RULUR\n#DIV/0!,0,0", "line 2"),
        ("RULUR\nthe end", "line 2"),
        ("# nothing", "no line of moves"),
    ],
)
def test_read_competitors_error_names_the_line_and_cause(tmp_path, text, message_pattern):
    (tmp_path / "folds.txt").write_text(text)
    with pytest.raises(tevol.InputError, match=message_pattern):
        read_competitors("folds.txt", 6, tmp_path)


@given(st.integers(8, 60), st.integers(0, 50))
def test_batched_contact_codes_match_the_contacts_of_each_fold(length, conformation):
    dataset = tevol.sample("MJ", conformation, length=length, T_evol=math.inf, N_seq=1)
    compact_xyz = dataset.xyz.values.astype(int)
    straight_xyz = np.outer(range(length), [1, 0, 0])
    walks = parse_moves(format_moves(np.array([compact_xyz, straight_xyz])))
    compact_codes, straight_codes = compute_contact_codes(walks)
    assert not straight_codes.any()
    expected_contacts = set(map(tuple, create_lattice_conformation("", compact_xyz).contacts))
    assert {(code % length, code // length) for code in compact_codes} == expected_contacts


@pytest.mark.parametrize(
    ("overrides", "message_pattern"),
    [
        ({"selection": -1}, "from 0 to 100,000"),
        ({"selection": math.inf}, "from 0 to 100,000"),
        ({"T_fold": 0}, "T_fold has 0; temperatures must be positive"),
        ({"T_evol": "inf"}, "inf with no quotes"),
        ({"E_c": -10}, "E_c and selection"),
        ({"competitors": None}, "has 6 residues; compact folds have at least 8"),
        ({"conformation": 0, "length": 27}, "has 6 residues, and the native has 27"),
        ({"competitors": "native.txt"}, "all have the native's contact map"),
    ],
)
def test_invalid_selection_options_are_rejected(hexamer_options, overrides, message_pattern):
    options = hexamer_options | {"T_evol": 50, "selection": 2, "N_seq": 1} | overrides
    with pytest.raises(tevol.InputError, match=message_pattern):
        tevol.sample(**options)


def test_selection_on_an_off_lattice_structure_is_rejected(peptide_files):
    with pytest.raises(tevol.InputError, match=r"selection cannot apply.*not on the lattice"):
        tevol.sample("MJ", peptide_files / "p00.pdb", T_evol=50, selection=1, N_seq=1)
