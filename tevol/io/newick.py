"""Parse the Newick format.

Biopython's tokenizer drops the text between two apostrophes and before a space, so it is not used.
"""

import itertools
import re
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import Floats
from tevol.errors import InputError

MAX_NODES = 1_000_000
_ROUNDING_TOLERANCE = 1e-9  # relative to the longest branch

# A quotation mark is syntax only if it encloses a complete label.
_COMMENT_OR_QUOTED_LABEL = re.compile(
    r"""
    \[ [^\]]*+ \]
    | (?<=[(),\]]) \s*+
      (?: ' (?P<single> (?: [^'\\]++ | '' | \\'(?!\s*+[,):;]) | \\ )*+ ) '
        | " (?P<double> [^"]*+ ) " )
      (?= \s*+ (?: [,):;\[] | \Z ) )
    """,
    re.VERBOSE,
)
_LEGACY_COMMENT = re.compile(r"('[^']*+')|\[[^\]]*+\]")  # group 1 is quoted text, to be retained
_LEGACY_COMMENT_OR_QUOTE = re.compile(r"\[[^\]]*+\]|'((?:[^'\\]++|\\.)*+)'")
_RESERVED_CHARACTER = re.compile(r"[\s()\[\]':;,>\x00-\x1f\x7f-\x9f]")
_BRANCH_LENGTH = re.compile(r"\s*+[+-]?(?:\d++\.?\d*+|\.\d++)(?:[eE][+-]?\d++)?\s*+", re.ASCII)
_STRUCTURE_TOKEN = re.compile(r"[(),;]|:[^(),;]*+")


def normalize_newick(text: str) -> str:
    """Remove comments, quoting and line breaks, so that every remaining `(),:;` is syntax."""
    label_counter = itertools.count(1)

    def replace_comment_or_label(match: re.Match[str]) -> str:
        """Return "" for a comment, or a quoted label with `_` for each reserved character."""
        if match.lastgroup is None:
            return ""
        if next(label_counter) > MAX_NODES:
            raise InputError(f"the Newick tree exceeds the maximum of {MAX_NODES:,} nodes.")
        return _RESERVED_CHARACTER.sub("_", match[match.lastgroup].replace("''", "'"))

    unquoted_text = _COMMENT_OR_QUOTED_LABEL.sub(replace_comment_or_label, _join_lines(text))
    return unquoted_text.replace("'", "_").replace('"', "")


def _join_lines(text: str) -> str:
    """Remove line breaks from `text`. An unclosed `[` is part of a label, and becomes `_`."""
    closed_text, bracket, trailing_text = text.replace("\n", "").rpartition("]")
    return closed_text + bracket + trailing_text.replace("[", "_")


def validate_newick(normalized_text: str) -> None:
    """Raise `InputError` for too many nodes, several trees or a missing comma in `normalized_text`.

    `normalized_text` is a result of `normalize_newick`. No memory is allocated for its nodes.
    """
    node_count = normalized_text.count("(") + normalized_text.count(",") + 1
    if node_count > MAX_NODES:
        raise InputError(f"the Newick tree has {node_count:,} nodes; the limit is {MAX_NODES:,}.")
    tree_count = len(re.findall(r";\s*+\(", normalized_text)) + 1
    if tree_count > 1:
        raise InputError(
            f"there are {tree_count:,} trees in the Newick text; put each in a separate file."
        )
    if match := re.search(r"[^(,\s]\s*+\(", normalized_text):
        context = normalized_text[max(match.end() - 20, 0) : match.end()]
        raise InputError(
            f"the tree is not valid Newick: no comma precedes the last '(' of {context!r}. Quote "
            "any name that has parentheses."
        )


def normalize_legacy_newick(text: str) -> str | None:
    """Return `text` normalized as tevol 0.1.0 parsed it, or None if that gives the correct tree.

    That release paired apostrophes anywhere, and retained only the last word of a label.
    """
    if not re.search(r"""['"\[]""", text):
        return None
    unquoted_text = _LEGACY_COMMENT_OR_QUOTE.sub(
        lambda match: f" {_RESERVED_CHARACTER.sub('_', match[1])} " if match[1] else "",
        _LEGACY_COMMENT.sub(r"\1", _join_lines(text)),
    )
    legacy_text = re.sub(r"['\[\]]", " ", unquoted_text)
    try:
        is_same_tree = _strip_newick_labels(legacy_text) == _strip_newick_labels(
            normalize_newick(text)
        )
    except InputError:
        is_same_tree = False
    return None if is_same_tree else re.sub(r"[^(),:;\s]++\s++(?=[^(),:;])", "", legacy_text)


def _strip_newick_labels(normalized_text: str) -> str:
    """Return only the topology and the branch lengths in `normalized_text`."""
    return "".join(_STRUCTURE_TOKEN.findall(normalized_text)).replace(" ", "")


def parse_newick(normalized_text: str) -> tuple[NDArray[np.int64], Floats, list[str]]:
    """Return each node's parent index and branch length, and each leaf's name, breadth first."""
    body, _, trailer = normalized_text.partition(";")
    if trailer.strip():
        raise InputError(f"the input is not valid Newick: text follows the tree: {trailer[:20]!r}.")
    depth_first_parents, depths, suffixes = _parse_nodes(body)
    breadth_first_order = np.argsort(depths, kind="stable")
    parent_indices = np.argsort(breadth_first_order)[
        np.array(depth_first_parents)[breadth_first_order]
    ]
    parent_indices[0] = -1

    labels = []
    parsed_lengths = []
    for node in breadth_first_order.tolist():
        label, colon, length_text = suffixes[node].partition(":")
        if colon and not _BRANCH_LENGTH.fullmatch(length_text):
            raise InputError(
                f"{colon + length_text[:20]!r} is not a branch length; expected a decimal number "
                "after the colon in the Newick tree, such as ':0.12'."
            )
        labels.append(label.strip())
        parsed_lengths.append(float(length_text) if colon else np.nan)

    is_leaf = np.bincount(parent_indices[1:], minlength=len(parent_indices)) == 0
    branch_lengths = np.array([0.0, *parsed_lengths[1:]])
    max_length = branch_lengths.max(where=np.isfinite(branch_lengths), initial=0)
    is_rounded_zero = (branch_lengths <= 0) & (branch_lengths >= -_ROUNDING_TOLERANCE * max_length)
    branch_lengths[is_rounded_zero] = 0
    for problem, is_invalid in (
        ("no", np.isnan(branch_lengths)),
        ("a negative", branch_lengths < 0),
    ):
        if is_invalid.any():
            index = is_invalid.argmax()
            node_name = (labels[index][:40] or "a leaf") if is_leaf[index] else "an inner node"
            value_text = f" ({branch_lengths[index]:g})" if branch_lengths[index] < 0 else ""
            raise InputError(
                f"the tree is invalid: {is_invalid.sum():,} of its {len(branch_lengths) - 1:,} "
                f"branches have {problem} length, such as the branch to {node_name}{value_text}. "
                "Every branch needs a length of 0 or more, in expected substitutions per site."
            )
    leaf_names = _make_unique_names(list(itertools.compress(labels, is_leaf)))
    return parent_indices, branch_lengths, leaf_names


def _parse_nodes(body: str, *, add_root: bool = True) -> tuple[list[int], list[int], list[str]]:
    """Return each node's parent index, depth and `label:length` text, in depth-first order.

    `body` is the Newick text before the `;`. With `add_root`, it may omit the outer parentheses.
    """
    open_count, close_count = body.count("("), body.count(")")
    if open_count != close_count:
        raise InputError(
            f"the tree is not valid Newick: it has {open_count:,} '(' and {close_count:,} ')'. "
            "Parentheses must be balanced."
        )
    parent_indices = [-1]  # node 0 is the root, which has no parent
    depths = [0]
    suffixes = [""]
    node = 0
    for match in re.finditer(r"([(),])([^(),]*)", body):
        delimiter, suffix = match.groups()
        if delimiter != "(":
            node = parent_indices[node]
        if node < 0 and delimiter == "," and add_root:  # the outermost parentheses are omitted
            return _parse_nodes(f"({body})", add_root=False)
        if node < 0:
            raise InputError(
                "the tree is not valid Newick: a ')' precedes its '(', near "
                f"{body[max(match.start() - 20, 0) : match.start() + 1]!r}."
            )
        if delimiter == ")":
            suffixes[node] = suffix
        else:
            parent_indices.append(node)
            depths.append(depths[node] + 1)
            suffixes.append(suffix)
            node = len(parent_indices) - 1
    return parent_indices, depths, suffixes


def _make_unique_names(labels: list[str]) -> list[str]:
    """Convert `labels` to distinct names that need no quoting in FASTA or Newick."""
    leaf_names = [_RESERVED_CHARACTER.sub("_", label or "leaf") for label in labels]
    while len(name_counts := Counter(leaf_names)) < len(leaf_names):
        leaf_names = [
            f"{leaf_name}.{leaf_number}" if name_counts[leaf_name] > 1 else leaf_name
            for leaf_number, leaf_name in enumerate(leaf_names, start=1)
        ]
    return leaf_names
