"""Test the sampling of sequence families on trees, and the parsing and export of those trees."""

import gzip
import io
import itertools
import math
from pathlib import Path

import numpy as np
import pytest
from Bio import Phylo, SeqIO
from helpers.exact_reference import (
    compute_expected_counts,
    compute_max_z_score,
    group_families_by_chain,
)
from hypothesis import given
from hypothesis import strategies as st

import tevol
from tevol.alphabet import AMINO_ACIDS
from tevol.model.phylogeny import build_tree, load_tree_text, normalize_tree_name

CELL_PARAMETERS = {"matrix": "gaussian:1", "length": 27, "T_evol": 40}
NEWICK = "((a:0.1,b:0.02)0.95:0.05,c:0.3,(d:0,e:0.01)100/98:0.2);"


def group_sequences_by_leaf(dataset):
    """Return the sequences of `dataset` with the dimensions (leaf, family, site)."""
    order = np.lexsort((dataset.leaf, dataset.family))
    shape = (-1, int(dataset.leaves), dataset.sizes["site"])
    return dataset.sequences.values[order].reshape(shape).swapaxes(0, 1)


@pytest.mark.very_slow
@pytest.mark.parametrize(("T_evol", "phylogeny"), [(40, "binary:8:1"), (20, "star:4:3")])
def test_leaf_sequences_match_exact_counts(T_evol, phylogeny):
    dataset = tevol.sample(
        **CELL_PARAMETERS | {"T_evol": T_evol}, N_seq=40_960, phylogeny=phylogeny
    )
    sequences = group_families_by_chain(dataset.sequences.values)
    epsilon = dataset.epsilon_true.values
    contacts = dataset.contacts.values
    expected_counts = compute_expected_counts(epsilon, T_evol, contacts)
    assert compute_max_z_score(sequences, contacts, expected_counts) < 4.5
    # As a negative control, the counts at a 5% higher temperature must be rejected.
    incorrect_counts = compute_expected_counts(epsilon, 1.05 * T_evol, contacts)
    assert compute_max_z_score(sequences, contacts, incorrect_counts) > 6


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides", [{"composition": "natural"}, {"T_evol": math.inf, "E_c": -300}]
)
def test_leaves_satisfy_the_composition_and_threshold_constraints(overrides):
    roots = tevol.sample(**CELL_PARAMETERS | overrides, N_seq=10_000)
    leaves = tevol.sample(**CELL_PARAMETERS | overrides, N_seq=10_000, phylogeny="star:2:2")
    standard_error = roots.energy.std() * (3 / 10_000) ** 0.5
    assert abs(leaves.energy.mean() - roots.energy.mean()) < 4 * standard_error
    if "E_c" in overrides:
        assert leaves.energy.max() < -300
    else:
        assert (np.sort(leaves.sequences) == np.sort(roots.sequences[0])).all()


@pytest.mark.very_slow
@pytest.mark.parametrize(
    "overrides",
    [{}, {"composition": "natural"}, {"length": 12, "T_evol": math.inf, "selection": 5}],
)
def test_substitutions_per_site_match_the_branch_length(overrides, tmp_path):
    """The branches are so short that under 2% of substitutions occur at an already changed site."""
    tree_path = tmp_path / "tree.nwk"
    tree_path.write_text("(root:0,(a:0.002,b:0.004):0.006);")
    dataset = tevol.sample(**CELL_PARAMETERS | overrides, N_seq=150_000, phylogeny=tree_path)
    root, leaf_a, leaf_b = group_sequences_by_leaf(dataset)
    for first_leaf, second_leaf, distance in (
        (root, leaf_a, 0.008),
        (root, leaf_b, 0.01),
        (leaf_a, leaf_b, 0.006),
    ):
        divergences = (first_leaf != second_leaf).mean(axis=1)
        standard_error = math.hypot(divergences.std() / len(first_leaf) ** 0.5, 0.01 * distance)
        assert abs(divergences.mean() - 0.99 * distance) < 4 * standard_error


def test_divergence_at_infinite_T_evol_matches_jukes_cantor():
    dataset = tevol.sample(
        **CELL_PARAMETERS | {"T_evol": math.inf}, N_seq=8000, phylogeny="binary:4:0.3"
    )
    reference_leaf, sister_leaf, distant_leaf, _ = group_sequences_by_leaf(dataset)
    tolerance = 4 * 0.5 / reference_leaf.size**0.5
    for leaf, distance in ((sister_leaf, 0.6), (distant_leaf, 1.2)):
        expected_divergence = 19 / 20 * (1 - math.exp(-20 / 19 * distance))
        assert (reference_leaf != leaf).mean() == pytest.approx(expected_divergence, abs=tolerance)


@pytest.mark.parametrize("overrides", [{}, {"composition": "natural"}])
def test_N_seq_selects_a_prefix_of_families_with_shuffled_leaves(overrides):
    short_stream, long_stream = (
        tevol.sample(**CELL_PARAMETERS | overrides, N_seq=N_seq, phylogeny="star:3000:0.1")
        for N_seq in (10, 12_500)
    )
    np.testing.assert_array_equal(short_stream.sequences, long_stream.sequences[:10])
    np.testing.assert_array_equal(long_stream.family, np.arange(12_500) // 3000)
    assert sorted(long_stream.leaf.values[9000:12_000]) == list(range(3000))
    assert list(long_stream.leaf.values[:3000]) != list(range(3000))
    assert long_stream.ess.item() == pytest.approx(12_500 / 3000)
    assert not long_stream.exact


def test_different_trees_have_independent_root_sequences():
    # With branches of length 0, every leaf is a copy of its root.
    first_sequences, second_sequences = (
        tevol.sample(**CELL_PARAMETERS, N_seq=2, phylogeny=f"star:{leaf_count}:0").sequences
        for leaf_count in (2, 3)
    )
    assert (first_sequences[0] == first_sequences[1]).all()
    assert (first_sequences != second_sequences).mean() > 0.5


@pytest.mark.slow
@pytest.mark.parametrize("estimator", ["pseudolikelihood", "likelihood"])
def test_standard_errors_treat_families_as_the_independent_units(estimator):
    dataset = tevol.sample(
        **CELL_PARAMETERS | {"T_evol": 60}, N_seq=[150, 12_000], phylogeny="star:30:0.05"
    )
    with pytest.warns(UserWarning, match=r"families.*needs 10"):
        result = tevol.analyze(dataset, estimator).squeeze("estimator")
    assert "bound" not in result
    assert result.unmet_assumption == "unrelated sequences"
    assert result.stderr[0].isnull().all()  # N_seq=150 has only 5 families
    assert result.coverage[1] == pytest.approx(0.95, abs=4 * np.sqrt(0.05 * 0.95 / 105))

    # Without the family labels, the standard errors are too small.
    shuffled_sequences = np.random.default_rng(0).permutation(dataset.sequences)
    unlabeled_dataset = tevol.from_sequences(shuffled_sequences, 0, T_evol=60)
    unlabeled_fit = tevol.invert(unlabeled_dataset, estimator)
    assert tevol.compare(unlabeled_fit, dataset.epsilon_true).coverage < 0.7


@pytest.mark.very_slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("estimator", ["pseudolikelihood", "likelihood"])
def test_pooled_stderr_is_nan_for_one_large_family_and_calibrated_for_60_families(
    client, tmp_path, estimator
):
    grid = CELL_PARAMETERS | {
        "T_evol": 60,
        "N_seq": 500,
        "replica": range(30),
        "conformation": [0, 1],
        "phylogeny": ["none", "star:500:0.2"],
    }
    dataset = tevol.run(tevol.Spec(grid=grid), tmp_path / "sweep.zarr", client=client)
    # This pool has one family of 500 sequences, and 500 unrelated sequences.
    mixed_pool = tevol.pool(dataset.sel(replica=0, conformation=0), "phylogeny")
    assert tevol.invert(mixed_pool, estimator).stderr.isnull().all()
    # This pool has one family in each of its 60 cells.
    family_pool = tevol.pool(dataset.sel(phylogeny="star:500:0.2"), ["replica", "conformation"])
    coverage = tevol.analyze(family_pool, estimator).coverage.values.item()
    assert 0.95 - 4 * np.sqrt(0.05 * 0.95 / 105) < coverage < 1


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family_count", [3, 12])
def test_heat_capacity_and_folding_stderr_are_nan_with_fewer_than_ten_families(family_count):
    dataset = tevol.sample(
        **CELL_PARAMETERS | {"length": 12}, N_seq=50 * family_count, phylogeny="star:50:0.1"
    )
    assert tevol.thermodynamics(dataset).heat_capacity.isnull() == (family_count < 10)
    assert tevol.folding(dataset).folders_stderr.isnull() == (family_count < 10)


@pytest.mark.parametrize("function_name", ["thermodynamics", "correlations"])
def test_thermodynamics_and_correlations_warn_about_the_ess_of_related_sequences(function_name):
    dataset = tevol.sample("MJ2", length=12, T_evol=60, N_seq=16, phylogeny="star:16:0.1")
    with pytest.warns(UserWarning, match=r"Related sequences.*small effective sample size"):
        getattr(tevol, function_name)(dataset)


def test_substitution_rate_below_the_minimum_is_rejected(monkeypatch):
    monkeypatch.setattr("tevol.sampling.phylogenetic.MIN_SUBSTITUTION_RATE", 0.01)
    with pytest.raises(tevol.InputError, match="frozen at T_evol=2 "):
        tevol.sample(**CELL_PARAMETERS | {"T_evol": 2}, N_seq=2, phylogeny="star:2:1")


@pytest.mark.parametrize("N_seq", [1, 4, 5, 13])
def test_export_writes_trees_whose_leaves_are_the_fasta_records(tmp_path, N_seq):
    (tmp_path / "in.nwk").write_text(NEWICK)
    dataset = tevol.sample(**CELL_PARAMETERS, N_seq=N_seq, phylogeny=tmp_path / "in.nwk")
    assert tmp_path / "out.nwk" in tevol.export(dataset, tmp_path / "out.fasta")
    records = SeqIO.to_dict(SeqIO.parse(tmp_path / "out.fasta", "fasta"))
    assert [str(record.seq) for record in records.values()] == [
        "".join(AMINO_ACIDS[code] for code in sequence) for sequence in dataset.sequences.values
    ]
    exported_trees = list(Phylo.parse(tmp_path / "out.nwk", "newick"))
    exported_names = [leaf.name for tree in exported_trees for leaf in tree.get_terminals()]
    assert sorted(exported_names) == sorted(records)

    # The last character of a record's name is the name of its leaf in the input tree.
    input_names = build_tree(NEWICK).names
    assert [name[-1] for name in records] == [input_names[index] for index in dataset.leaf.values]
    input_tree = Phylo.read(io.StringIO(NEWICK), "newick")
    for tree in exported_trees:
        for first_leaf, second_leaf in itertools.combinations(tree.get_terminals(), 2):
            expected_distance = input_tree.distance(first_leaf.name[-1], second_leaf.name[-1])
            assert tree.distance(first_leaf, second_leaf) == pytest.approx(expected_distance)


@pytest.mark.parametrize(
    "text",
    [
        NEWICK.replace(",", ",\r\n  ") + "\r\n\r\n",
        "\ufeffMy tree, 2027\n" + NEWICK,
        "[&R] " + NEWICK.replace(":0.05", ":[&r=1]5E-2[&support=1,x:y]").replace(");", "):0.0;"),
        NEWICK.removesuffix(";").replace("a:", "'a':").replace(":0.3", ": .3"),
        f'"{NEWICK}"',
    ],
)
def test_newick_format_variants_parse_to_the_same_tree(tmp_path, text):
    (tmp_path / "tree.tre.gz").write_bytes(gzip.compress(text.encode()))
    tree = build_tree(load_tree_text("tree.tre.gz", tmp_path))
    expected_tree = build_tree(NEWICK)
    assert tree.digest == expected_tree.digest
    assert tree.names == expected_tree.names


def test_build_tree_sanitizes_and_deduplicates_leaf_names():
    assert build_tree("('H. sapiens (x)':1,b:1);").names == ["H._sapiens__x_", "b"]
    assert build_tree("(a:1,a:1,:1);").names == ["a.1", "a.2", "leaf"]


def test_tree_deeper_than_the_recursion_limit_can_be_parsed_and_formatted():
    text = "(" * 5000 + "x:0.01" + "".join(f",y{k}:0.01):0.01" for k in range(5000)) + ";"
    tree = build_tree(text)
    assert len(build_tree(tree.format_newick(dict(enumerate(tree.names)))).level_slices) == 5000


@given(
    st.recursive(
        st.just("x"), lambda subtrees: st.lists(subtrees, min_size=2, max_size=4), max_leaves=20
    ).filter(lambda node: node != "x")
)
def test_format_newick_round_trips_any_tree(root):
    def format_node(node):
        """Format `node`, which is the leaf "x" or a list of child nodes, as Newick."""
        if node == "x":
            return node
        clades = [f"{format_node(child)}:{index}.5" for index, child in enumerate(node)]
        return f"({','.join(clades)})"

    tree = build_tree(format_node(root) + ";")
    assert build_tree(tree.format_newick(dict(enumerate(tree.names)))).digest == tree.digest


@pytest.mark.parametrize(
    ("text", "message_pattern"),
    [
        ("((a,b),c);", "4 of its 4 branches have no length"),
        ("((a:1,b:1),c:1);", "no length.*branch to an inner node"),
        ("(a:1,b:-0.01);", r"negative length.*branch to b \(-0\.01\)"),
        (f"{NEWICK}\n{NEWICK}", "there are 2 trees"),
        (NEWICK * 3, "there are 3 trees"),
        ("(a:1.e,b:1);", "':1.e' is not a branch length"),
        ("(a:nan,b:1);", "not a branch length"),
        ("(a:0,1,b:0,2);", "no length"),
        ("((a:1,b:1):1,c:1", "not valid Newick"),
        ("(a:1,b:1);\nlog likelihood -12", "text follows"),
        ("(a:1);", "leaf count of 1;"),
        ("(a:1e7,b:1);", "total length"),
        ("#NEXUS\nbegin trees;", "NEXUS"),
        (">a\nMKV", "no tree in Newick"),
    ],
)
def test_invalid_tree_file_error_names_the_file_and_cause(tmp_path, text, message_pattern):
    (tmp_path / "tree.nwk").write_text(text)
    with pytest.raises(tevol.InputError, match=rf"tree\.nwk: .*{message_pattern}"):
        load_tree_text("tree.nwk", tmp_path)


@pytest.mark.parametrize(
    ("phylogeny", "message_pattern"),
    [
        ("binary:100:0.1", "power of two, such as 64 or 128"),
        ("star:1:0.1", "from 2 to 200,000"),
        ("star:1000000:0.1", "from 2 to 200,000"),
        ("star:4:-1", "negative"),
        ("star:4", "write star:LEAVES:BRANCH_LENGTH"),
        ("binary:1024:1000", "total length"),
        ("stars", "a phylogeny is none, star"),
    ],
)
def test_invalid_phylogeny_name_is_rejected(phylogeny, message_pattern):
    with pytest.raises(tevol.InputError, match=message_pattern):
        tevol.sample(**CELL_PARAMETERS, N_seq=1, phylogeny=phylogeny)


def test_normalize_tree_name_canonicalizes_built_in_trees_but_not_paths():
    for spelling in ("Star:20:0.50", " star: 20 :.5", "STAR:2e1:0,5"):
        assert normalize_tree_name(spelling) == "star:20:0.5"
    assert normalize_tree_name(str(Path("star") / "x.nwk")) == "star/x.nwk"
