"""Build a phylogeny: a star, a balanced binary tree, or a tree from a Newick file."""

import functools
import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import Floats
from tevol.errors import InputError, emit_warning
from tevol.io.delimited import parse_finite_number, read_text
from tevol.io.newick import normalize_legacy_newick, normalize_newick, parse_newick, validate_newick

NO_TREE = "none"
MAX_LEAVES = 200_000
MAX_TOTAL_LENGTH = 10**6  # substitutions per site, summed over the branches
_MAX_TREE_FILE_BYTES = 30 * 10**6
_BUILT_IN_TREE_PATTERN = re.compile(r"\s*(star|binary)\s*:(.*)", re.IGNORECASE | re.DOTALL)
_NEWICK_START = re.compile(r"""^[ \t"]*+(?:\[[^\[\]]*+\]\s*+)?(?=\()""", re.MULTILINE)


@dataclass(frozen=True, eq=False)
class Tree:
    """A rooted tree whose nodes are indexed in breadth-first order, so that the root is node 0."""

    parent_indices: NDArray[np.int64]  # -1 for the root
    branch_lengths: Floats  # from each node to its parent, in expected substitutions per site
    names: list[str] | None = None  # the leaf names, in the order of `leaf_indices`

    @functools.cached_property
    def leaf_indices(self) -> NDArray[np.int64]:
        """The indices of the nodes that have no children."""
        child_counts = np.bincount(self.parent_indices[1:], minlength=len(self.parent_indices))
        return np.flatnonzero(child_counts == 0)

    @functools.cached_property
    def level_slices(self) -> list[slice]:
        """The slice of node indices at each depth below the root."""
        levels = [slice(0, 1)]
        while (start := levels[-1].stop) < len(self.parent_indices):
            levels.append(slice(start, int(self.parent_indices.searchsorted(start))))
        return levels[1:]

    @functools.cached_property
    def digest(self) -> str:
        """The SHA-256 hash of the topology and the branch lengths, in hexadecimal."""
        return hashlib.sha256(
            np.array([self.parent_indices, self.branch_lengths], "<f8").tobytes()
        ).hexdigest()

    def get_leaf_names(self) -> list[str]:
        """Return `names`, or leaf1, leaf2 and so on if the leaves are unnamed."""
        return self.names or [f"leaf{k + 1}" for k in range(len(self.leaf_indices))]

    def format_newick(self, name_by_leaf: dict[int, str]) -> str:
        """Format the tree as Newick, pruned to the leaves in `name_by_leaf`.

        The keys of `name_by_leaf` are positions in `leaf_indices`. Pruning preserves distances.
        """
        clades_by_node: dict[int, list[tuple[str, float]]] = {
            int(self.leaf_indices[k]): [(leaf_name, 0.0)] for k, leaf_name in name_by_leaf.items()
        }
        parent_indices = self.parent_indices.tolist()
        branch_lengths = self.branch_lengths.tolist()
        for node in range(len(parent_indices) - 1, 0, -1):
            if clades := clades_by_node.pop(node, None):
                clade_text, clade_length = (
                    clades[0] if len(clades) == 1 else (_format_clades(clades), 0)
                )
                sibling_clades = clades_by_node.setdefault(parent_indices[node], [])
                sibling_clades.append((clade_text, clade_length + branch_lengths[node]))
        return f"{_format_clades(clades_by_node[0])};"


def _format_clades(clades: list[tuple[str, float]]) -> str:
    """Join sibling `clades`, each (Newick text, branch length), in reverse order."""
    return f"({','.join(f'{text}:{length:.10g}' for text, length in reversed(clades))})"


def normalize_tree_name(tree_name: str) -> str:
    """Validate and return the canonical spelling of "none" or of a built-in `tree_name`.

    A file name is returned unchanged.
    """
    if tree_name.strip().casefold() == NO_TREE:
        return NO_TREE
    match = _BUILT_IN_TREE_PATTERN.fullmatch(tree_name)
    if not match:
        return tree_name
    topology = match[1].casefold()
    # The parameters are [leaf count, branch length].
    tree_parameters = [parse_finite_number(text.strip()) for text in match[2].split(":")]
    if (
        len(tree_parameters) != 2
        or tree_parameters[0] is None
        or tree_parameters[1] is None
        or not tree_parameters[0].is_integer()
    ):
        raise InputError(
            f"{tree_name}: invalid phylogeny; write {topology}:LEAVES:BRANCH_LENGTH, as in "
            f"{topology}:16:0.1."
        )
    leaf_count = int(tree_parameters[0])
    branch_length = tree_parameters[1] + 0.0  # adding zero converts -0.0 to 0.0
    if branch_length < 0:
        raise InputError(
            f"{tree_name}: the branch length cannot be negative, got {branch_length:g}."
        )
    branch_count = leaf_count if topology == "star" else 2 * leaf_count - 2
    _validate_tree_size(f"{tree_name}: the tree", leaf_count, branch_length * branch_count)
    if topology == "binary" and leaf_count.bit_count() > 1:
        lower_power = 2 ** (leaf_count.bit_length() - 1)
        raise InputError(
            f"{tree_name}: the leaf count of a binary tree must be a power of two, such as "
            f"{lower_power} or {2 * lower_power}; got {leaf_count}."
        )
    return f"{topology}:{leaf_count}:{branch_length}".removesuffix(".0")


def load_tree_text(tree_name: str, base_directory: Path = Path()) -> str:
    """Return the text that defines the phylogeny `tree_name`, which `build_tree` accepts.

    `tree_name` is a result of `normalize_tree_name`. "none" and built-in trees are unchanged.
    For a path relative to `base_directory`, the result is the file's validated Newick text.
    """
    if tree_name == NO_TREE or _BUILT_IN_TREE_PATTERN.fullmatch(tree_name):
        return tree_name
    path = base_directory / Path(tree_name).expanduser()
    if not path.exists() and not path.suffix:
        raise InputError(
            f"{tree_name}: a phylogeny is none, star:N:d, binary:N:d or a Newick file path (N is "
            f"the leaf count and d the branch length). The file {path} does not exist."
        )
    text = read_text(path, tree_name, _MAX_TREE_FILE_BYTES)
    if text.lstrip().upper().startswith("#NEXUS"):
        raise InputError(
            f"{tree_name}: the file is NEXUS, which is unsupported for a phylogeny; save the tree "
            "as plain Newick."
        )
    start_match = _NEWICK_START.search(text)
    if not start_match:
        raise InputError(
            f"{tree_name}: the file contains no tree in Newick format; expected a line that starts "
            "with '('."
        )
    newick = text[start_match.end() :].rstrip(' \t\r\n",')
    try:
        normalized_newick = normalize_newick(newick)
        validate_newick(normalized_newick)
        # Stores identify a tree by this text. It must differ from what tevol 0.1.0 stored exactly
        # when the tree does, so that a resumed or reused store never mixes two trees.
        if normalize_legacy_newick(newick) is not None:
            newick = normalized_newick
        build_tree(newick)
    except InputError as error:
        raise InputError(f"{tree_name}: {error}") from None
    return newick


@functools.lru_cache(maxsize=32)
def build_tree(text: str) -> Tree:
    """Build a tree from `text`: "none", star:N:LENGTH, binary:N:LENGTH or Newick."""
    if text == NO_TREE:
        return Tree(np.array([-1]), np.zeros(1))
    if not _BUILT_IN_TREE_PATTERN.fullmatch(text):
        return _build_newick_tree(text)
    topology, leaf_count, branch_length = text.split(":")
    is_star = topology == "star"
    branch_indices = np.arange(int(leaf_count) if is_star else 2 * int(leaf_count) - 2)
    parent_indices = np.r_[-1, np.zeros_like(branch_indices) if is_star else branch_indices // 2]
    return Tree(parent_indices, np.r_[0, np.full(len(branch_indices), float(branch_length))])


def _build_newick_tree(text: str) -> Tree:
    """Parse Newick `text`. If tevol 0.1.0 misparsed it, warn and return that release's tree."""
    legacy_text = normalize_legacy_newick(text)
    parent_indices, branch_lengths, leaf_names = parse_newick(legacy_text or normalize_newick(text))
    _validate_tree_size("the tree", len(leaf_names), branch_lengths.sum())
    if legacy_text:
        emit_warning(
            "tevol 0.1.0 misread the quotation marks or brackets in this store's Newick file, and "
            f"sampled a different tree, with {len(leaf_names):,} leaves. That tree is used here. "
            "Run the sweep into a new store to sample the tree in the file."
        )
    return Tree(parent_indices, branch_lengths, leaf_names)


def _validate_tree_size(tree_description: str, leaf_count: int, total_length: float) -> None:
    """Raise `InputError` if `leaf_count` or the summed branch length is out of range."""
    if not 2 <= leaf_count <= MAX_LEAVES:
        raise InputError(
            f"{tree_description} has a leaf count of {leaf_count:,}; it must be from 2 to "
            f"{MAX_LEAVES:,}."
        )
    if total_length > MAX_TOTAL_LENGTH:
        raise InputError(
            f"{tree_description} has a total length of {total_length:,.3g} substitutions per site; "
            f"the limit is {MAX_TOTAL_LENGTH:,}."
        )
