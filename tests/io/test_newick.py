"""Test Newick labels, branch lengths and limits, and the trees that tevol 0.1.0 misread."""

import io

import numpy as np
import pytest
from Bio import Phylo
from hypothesis import given
from hypothesis import strategies as st

import tevol
from tevol.model.phylogeny import build_tree, load_tree_text
from tevol.sweep import grid

TREE_WITH_APOSTROPHES = "((Ta'izz:0.1,b:0.2):0.3,(c:0.4,L'Aquila:0.5):0.6,e:0.7);"


@pytest.fixture
def load_newick_text(tmp_path):
    """Return a function that writes Newick text to a file and returns what a sweep would store."""

    def write_and_load_tree(text):
        (tmp_path / "t.nwk").write_text(text)
        return load_tree_text("t.nwk", tmp_path)

    return write_and_load_tree


def test_apostrophes_in_unquoted_names_are_not_quotes(load_newick_text):
    tree = build_tree(load_newick_text(TREE_WITH_APOSTROPHES))
    assert tree.names == ["e", "Ta_izz", "b", "c", "L_Aquila"]
    assert tree.parent_indices.tolist() == [-1, 0, 0, 0, 1, 1, 2, 2]
    assert tree.branch_lengths.tolist() == [0, 0.3, 0.6, 0.7, 0.1, 0.2, 0.4, 0.5]


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("Bos taurus 2", "Bos_taurus_2"),
        (" Bos taurus ", "Bos_taurus"),
        ('"Bos taurus"', "Bos_taurus"),
        ('"Bos, (wild)"', "Bos___wild_"),
        ("'it''s: [x]'", "it_s___x_"),
        ("5'", "5_"),
        ("a[1", "a_1"),
        ("'t Hooft", "_t_Hooft"),
        ("[it's a comment]'a,b'[&x=1,2]", "a_b"),
        ("long\nname", "longname"),
        ("a\x1b", "a_"),
    ],
)
def test_leaf_labels_are_sanitized_without_truncation(load_newick_text, label, expected):
    tree = build_tree(load_newick_text(f"({label}:1,O'Neill:2,z:3);"))
    assert tree.names == [expected, "O_Neill", "z"]
    assert tree.branch_lengths.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("length_text", "expected"),
    [("1.", 1), ("1.e-3", 0.001), ("\t  0.5 ", 0.5), ("\n.5", 0.5), ("-2.2e-16", 0), ("-0.0", 0)],
)
def test_branch_lengths_parse_as_floats(load_newick_text, length_text, expected):
    tree = build_tree(load_newick_text(f"(a:{length_text},b:1);"))
    assert tree.digest == build_tree(f"(a:{expected},b:1);").digest
    assert tree.branch_lengths[1] == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(a:-1e-6,b:1);", r"negative length.*branch to a \(-1e-06\)"),
        ("(a:-1e-16,b:1e-16);", "negative length"),
        ("(a:1e999,b:1);", "total length"),
        ("(a:1:2,b:1);", "':1:2' is not a branch length"),
        ("(a (x):1,b:1);", "no comma precedes"),
        ("(a:1,b:1)),(c:1;", "precedes its"),
        ("(a:1,b:1[x);", "not a branch length"),
        pytest.param("(" * 10**6 + "a:1,b:1" + ")" * 10**6, "limit is 1,000,000", id="nodes"),
    ],
)
def test_invalid_newick_raises_input_error(load_newick_text, text, message):
    with pytest.raises(tevol.InputError, match=message):
        load_newick_text(text)


def format_clade(children):
    """Format `children`, a list of (Newick text, branch length), as one Newick clade."""
    return "(" + ",".join(f"{text}:{length}" for text, length in children) + ")"


def create_clade_strategy(child_strategy):
    """Return a strategy for Newick clades with 1 to 3 children drawn from `child_strategy`."""
    branches = st.tuples(child_strategy, st.floats(0, 9))
    return st.lists(branches, min_size=1, max_size=3).map(format_clade)


@given(st.recursive(st.sampled_from(["a", "'b, c'", "d[&x=1,y:2]"]), create_clade_strategy))
def test_build_tree_node_order_matches_biopython_level_order(subtree):
    text = f"({subtree}:1,z:2);"
    clades = list(Phylo.read(io.StringIO(text), "newick").find_clades(order="level"))
    tree = build_tree(text)
    assert tree.branch_lengths.tolist() == [0, *(clade.branch_length for clade in clades[1:])]
    assert tree.parent_indices[1:].tolist() == [
        parent_index for parent_index, clade in enumerate(clades) for _ in clade.clades
    ]


@pytest.mark.parametrize(
    "text",
    ["(Bos taurus:1,b:2);", "(O'Neill:1,b:2);", "('a,b'[c]:1,\"d\":2);", "(a:1,b:1):1,c:2;"],
)
def test_newick_text_is_unchanged_if_version_0_1_0_parsed_the_same_tree(load_newick_text, text):
    assert load_newick_text(text) == text


@pytest.mark.slow
def test_store_with_misread_tree_is_exported_but_not_resumed_or_reused(
    client, tmp_path, monkeypatch
):
    (tmp_path / "t.nwk").write_text(TREE_WITH_APOSTROPHES)
    axes = {"matrix": "MJ", "length": 12, "T_evol": 60, "N_seq": 10}
    spec = tevol.Spec(grid=axes | {"phylogeny": str(tmp_path / "t.nwk")})
    with monkeypatch.context() as patch:
        # Store the file's text unchanged, as tevol 0.1.0 did.
        patch.setattr(grid, "load_tree_text", lambda *_: TREE_WITH_APOSTROPHES)
        with pytest.warns(UserWarning, match="misread.* 2 leaves"):
            old_sweep = tevol.run(spec, tmp_path / "old.zarr", client=client)
    tevol.export(old_sweep.isel(sequence=slice(2)), tmp_path / "old.fasta")
    assert (tmp_path / "old.nwk").read_text().count(",") == 1

    with pytest.raises(tevol.InputError, match=r"t\.nwk has changed"):
        tevol.run(spec, tmp_path / "old.zarr", client=client)
    new_sweep = tevol.run(spec, tmp_path / "new.zarr", client=client, reuse=tmp_path / "old.zarr")
    expected = tevol.sample(**axes, phylogeny=tmp_path / "t.nwk")
    assert new_sweep.leaves.item() == 5
    np.testing.assert_array_equal(new_sweep.sequences.squeeze(), expected.sequences)
