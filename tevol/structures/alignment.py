"""Match the residues of two structures, and score the homology of two sequences."""

import functools
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from Bio.Align import PairwiseAligner, substitution_matrices
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from tevol.structures.protein import RESIDUE_SYMBOLS, Points, Protein

Pairing = NDArray[np.int64]  # (2, pair): residue indices in the first and the second structure
RigidTransform = Callable[[Points], Points]

_MIN_SHARED_FRACTION = 0.9  # of the largest number of residues that could be paired
_UNMATCHED_COST = 1e9  # Å
_KMER_LENGTH = 4
# Two chains are aligned only if their common k-mers reach this fraction of the maximum count.
_MIN_SHARED_KMER_FRACTION = 0.25
_MAX_ANCHOR_COUNT = 12
# Above this product of lengths, complete structures are not aligned if their chains can be paired.
_MAX_ALIGNMENT_CELLS = 10**7
_WILDCARD = "?"  # represents a residue that the numbering skips
_MAX_WILDCARD_RUN = 50
_OPEN_GAP_SCORE = -3

# BLAST's default scores, and its statistical parameters for those scores (blast_stat.c).
_HOMOLOGY_ALIGNER = PairwiseAligner(
    mode="local",
    substitution_matrix=substitution_matrices.load("BLOSUM62"),
    open_gap_score=-12,
    extend_gap_score=-1,
)
_BLAST_LAMBDA = 0.267
_BLAST_K = 0.041
_BLAST_ALPHA = 1.9
_BLAST_BETA = -30


def find_shared_residues(first_protein: Protein, second_protein: Protein) -> Pairing:
    """Return the indices (2, pair) of the residues common to two structures.

    The pairs are in the order of `first_protein`. Residue numbers, chain names and chain order may
    differ. Among copies of a chain, those that superpose best are paired. A cyclic chain may be
    listed from any residue.
    """
    if not (first_protein.rings and second_protein.rings):
        return _pair_residues(first_protein, second_protein)
    # `number` records each residue's index before the rotation.
    first_rotated, second_rotated = (
        replace(protein, number=np.arange(len(protein), dtype=np.int32)).rotate_rings()
        for protein in (first_protein, second_protein)
    )
    i, j = _pair_residues(first_rotated, second_rotated)
    pairing = np.array([first_rotated.number[i], second_rotated.number[j]], np.int64)
    return pairing[:, pairing[0].argsort()]


def _pair_residues(first_protein: Protein, second_protein: Protein) -> Pairing:
    """Pair the residues of two structures, and return their indices as (2, pair).

    Among the candidate pairings of nearly maximal size, the one of lowest CA RMSD is chosen.
    """
    pairings = []
    if any(
        (protein.chain != protein.chain[0]).any() for protein in (first_protein, second_protein)
    ):
        matcher = _ChainMatcher(first_protein, second_protein)
        pairings = [matcher.pair_by_distance(anchor) for anchor in matcher.find_anchor_transforms()]
        if len(first_protein) * len(second_protein) > _MAX_ALIGNMENT_CELLS:
            pairings.insert(0, matcher.pair_by_file_order())
    elif np.array_equal(first_protein.letters, second_protein.letters):
        return np.tile(np.arange(len(first_protein)), (2, 1))
    # Aligning the complete sequences handles split or joined chains, but takes quadratic time.
    are_chains_paired = any(
        pairing.shape[1] >= _MIN_SHARED_FRACTION * min(len(first_protein), len(second_protein))
        for pairing in pairings
    )
    if (
        len(first_protein) * len(second_protein) <= _MAX_ALIGNMENT_CELLS
        or first_protein.sequence == second_protein.sequence
        or not are_chains_paired
    ):
        sequences = [
            insert_wildcards(protein.letters, protein.position)
            for protein in (first_protein, second_protein)
        ]
        pairings.insert(0, _align_gapped_sequences(*sequences))
    max_pair_count = max(pairing.shape[1] for pairing in pairings)
    if len(pairings) == 1 or not max_pair_count:
        return pairings[0]
    first_CA = first_protein.get_coordinates("CA")
    second_CA = second_protein.get_coordinates("CA")

    def compute_sort_key(pairing: Pairing) -> tuple[float, int]:
        """Order pairings by CA RMSD, rounded to 0.01 Å, and then by decreasing pair count."""
        rmsd = compute_superposed_rmsd(first_CA[pairing[0]], second_CA[pairing[1]])
        return round(rmsd, 2), -pairing.shape[1]

    min_pair_count = _MIN_SHARED_FRACTION * max_pair_count
    candidates = (pairing for pairing in pairings if pairing.shape[1] >= min_pair_count)
    return min(candidates, key=compute_sort_key)


def intersect_atoms(first_protein: Protein, second_protein: Protein) -> tuple[Protein, Protein]:
    """Reduce two structures with the same residues to the atoms that both have.

    A structure that loses no atom is returned as the same object.
    """
    is_missing = np.isnan(first_protein.backbone[..., 0]) | np.isnan(
        second_protein.backbone[..., 0]
    )
    atom_masks, side_chain_atoms, radius_sums = [], [], []
    for protein in (first_protein, second_protein):
        residue_indices = protein.atom_residue
        is_backbone = (protein.backbone[residue_indices] == protein.atom_xyz[:, None]).all(axis=2)
        atom_masks.append(~(is_backbone & is_missing[residue_indices]).any(axis=1))
        atom_indices = np.flatnonzero(~is_backbone.any(axis=1))
        side_chain_atoms.append(atom_indices)
        radius_sums.append(
            np.bincount(
                residue_indices[atom_indices], protein.atom_radius[atom_indices], len(protein)
            )
        )
    # A residue's side chains have different atoms if the sums of their atomic radii differ.
    is_different = ~np.isclose(radius_sums[0], radius_sums[1])
    for protein, atom_mask, atom_indices in zip(
        (first_protein, second_protein), atom_masks, side_chain_atoms, strict=True
    ):
        atom_mask[atom_indices[is_different[protein.atom_residue[atom_indices]]]] = False
    for residue_index in np.flatnonzero(is_different & (np.minimum(*radius_sums) > 0)):
        first_atoms, second_atoms = (
            atom_indices[
                slice(
                    *protein.atom_residue[atom_indices].searchsorted(
                        [residue_index, residue_index + 1]
                    )
                )
            ]
            for protein, atom_indices in zip(
                (first_protein, second_protein), side_chain_atoms, strict=True
            )
        )
        # A Protein has no atom names. An atom is identified by its radius, which depends on its
        # element, and by its distances from the residue's backbone atoms.
        costs = cdist(
            cdist(
                first_protein.atom_xyz[first_atoms],
                first_protein.backbone[residue_index, ~is_missing[residue_index]],
            ),
            cdist(
                second_protein.atom_xyz[second_atoms],
                second_protein.backbone[residue_index, ~is_missing[residue_index]],
            ),
        )
        is_same_type = (
            first_protein.atom_radius[first_atoms, None] == second_protein.atom_radius[second_atoms]
        )
        rows, columns = linear_sum_assignment(np.where(is_same_type, costs, _UNMATCHED_COST))
        atom_masks[0][first_atoms[rows]] = atom_masks[1][second_atoms[columns]] = is_same_type[
            rows, columns
        ]
    return _select_atoms(first_protein, atom_masks[0], is_missing), _select_atoms(
        second_protein, atom_masks[1], is_missing
    )


def _select_atoms(
    protein: Protein, atom_mask: NDArray[np.bool_], is_missing: NDArray[np.bool_]
) -> Protein:
    """Return `protein` with only the heavy atoms in `atom_mask`.

    `is_missing`, a mask (residue, backbone atom), marks the backbone coordinates to set to NaN.
    """
    if atom_mask.all() and np.isnan(protein.backbone[is_missing]).all():
        return protein
    return replace(
        protein,
        backbone=np.where(is_missing[..., None], np.float32(np.nan), protein.backbone),
        atom_residue=protein.atom_residue[atom_mask],
        atom_xyz=protein.atom_xyz[atom_mask],
        atom_radius=protein.atom_radius[atom_mask],
        secondary=None,
        surface=None,
    )


def insert_wildcards(residue_codes: NDArray[np.integer], positions: NDArray[np.integer]) -> str:
    """Return the one-letter sequence, with a wildcard for each skipped position.

    The wildcards anchor an alignment's gaps, even inside a repeat.

    Parameters
    ----------
    residue_codes
        The index in `RESIDUE_SYMBOLS` of each residue.
    positions
        The position of each residue in its chain.
    """
    offsets = np.cumsum(np.r_[0, np.diff(positions).clip(1, _MAX_WILDCARD_RUN)])
    characters = np.full(offsets[-1] + 1, ord(_WILDCARD), np.uint8)
    characters[offsets] = np.frombuffer(RESIDUE_SYMBOLS.encode(), np.uint8)[residue_codes]
    return characters.tobytes().decode()


def align_with_wildcards(
    first_sequence: str, second_sequence: str, open_gap_score: float
) -> tuple[Pairing, NDArray[np.bool_]]:
    """Align two copies of a sequence globally, with free end gaps.

    Parameters
    ----------
    first_sequence, second_sequence
        Sequences from `insert_wildcards`.
    open_gap_score
        The score of opening a gap. A match scores 2, a mismatch -3 and a wildcard 0.

    Returns
    -------
    pairing
        (2, pair): the indices of the aligned residues in each sequence, not counting wildcards.
    is_identical
        (pair,): whether the two residues are the same amino acid.
    """
    i, j = (
        _create_wildcard_aligner(open_gap_score).align(first_sequence, second_sequence)[0].indices
    )
    first_codes, second_codes = (
        np.frombuffer(text.encode(), np.uint8) for text in (first_sequence, second_sequence)
    )
    is_first_residue = first_codes != ord(_WILDCARD)
    is_second_residue = second_codes != ord(_WILDCARD)
    is_pair = (i >= 0) & (j >= 0) & is_first_residue[i] & is_second_residue[j]
    i = i[is_pair]
    j = j[is_pair]
    pairing = np.array([is_first_residue.cumsum()[i], is_second_residue.cumsum()[j]]) - 1
    return pairing, first_codes[i] == second_codes[j]


@functools.cache
def _create_wildcard_aligner(open_gap_score: float) -> PairwiseAligner:
    """Return a global aligner with free end gaps, in which `_WILDCARD` scores 0."""
    return PairwiseAligner(
        match_score=2,
        mismatch_score=-3,
        open_gap_score=open_gap_score,
        extend_gap_score=-0.1,
        end_gap_score=0,
        wildcard=_WILDCARD,
    )


def _align_gapped_sequences(first_sequence: str, second_sequence: str) -> Pairing:
    """Pair the identical residues of two sequences from `insert_wildcards`."""
    first_ungapped = first_sequence.replace(_WILDCARD, "")
    if first_ungapped == second_sequence.replace(_WILDCARD, ""):
        return np.tile(np.arange(len(first_ungapped)), (2, 1))
    pairing, is_identical = align_with_wildcards(first_sequence, second_sequence, _OPEN_GAP_SCORE)
    return pairing[:, is_identical]


class _ChainIndex:
    """The residue indices, centroid and gapped sequence of each chain, in order of chain name."""

    def __init__(self, protein: Protein) -> None:
        chain_indices = np.unique(protein.chain, return_inverse=True)[1]
        self.residue_indices = np.split(
            chain_indices.argsort(kind="stable"), np.bincount(chain_indices).cumsum()[:-1]
        )
        self.CA = protein.get_coordinates("CA")
        self.centroids = np.array(
            [self.CA[indices].mean(axis=0) for indices in self.residue_indices]
        )
        self.sequences = [
            insert_wildcards(protein.letters[indices], protein.position[indices])
            for indices in self.residue_indices
        ]
        self.chains_by_sequence: dict[str, list[int]] = defaultdict(list)
        for chain_index, sequence in enumerate(self.sequences):
            self.chains_by_sequence[sequence].append(chain_index)


class _ChainMatcher:
    """Pairs the chains of one structure with their copies in another.

    Each pair of distinct sequences is aligned at most once.
    """

    def __init__(self, first_protein: Protein, second_protein: Protein) -> None:
        self._first_chains = _ChainIndex(first_protein)
        self._second_chains = _ChainIndex(second_protein)
        self._align_cached = functools.cache(_align_chains)
        # (first chain, second chain): the number of shared residues, or 0 if they are not copies.
        self._shared_counts = np.zeros(
            (len(self._first_chains.residue_indices), len(self._second_chains.residue_indices)), int
        )
        self._similar_sequence_pairs: list[tuple[str, str]] = []

        first_kmers = {
            sequence: _collect_kmers(sequence) for sequence in self._first_chains.chains_by_sequence
        }
        for second_sequence, columns in self._second_chains.chains_by_sequence.items():
            second_kmers = _collect_kmers(second_sequence)
            kmer_counts = {
                sequence: len(second_kmers & kmers) for sequence, kmers in first_kmers.items()
            }
            min_kmer_count = int(_MIN_SHARED_KMER_FRACTION * max(kmer_counts.values()))
            pair_counts = {
                sequence: self._align_cached(sequence, second_sequence).shape[1]
                for sequence, kmer_count in kmer_counts.items()
                if kmer_count >= min_kmer_count
            }
            min_pair_count = max(_MIN_SHARED_FRACTION * max(pair_counts.values()), 1)
            for first_sequence, pair_count in pair_counts.items():
                if pair_count >= min_pair_count:
                    self._similar_sequence_pairs.append((first_sequence, second_sequence))
                    rows = self._first_chains.chains_by_sequence[first_sequence]
                    self._shared_counts[np.ix_(rows, columns)] = pair_count

    def find_anchor_transforms(self) -> list[RigidTransform]:
        """Return transforms that superpose the second structure's anchor chain on its copies.

        The anchor is the chain that shares the most residues with a chain of the first structure.
        At most `_MAX_ANCHOR_COUNT` transforms are returned: those of lowest centroid RMSD.
        """
        anchor_chain = self._shared_counts.max(axis=0).argmax()
        pairings = (
            self._pair_chain_residues([(first_chain, anchor_chain)])
            for first_chain in np.flatnonzero(self._shared_counts[:, anchor_chain])
        )
        transforms = [
            _fit_rigid_transform(self._first_chains.CA[i], self._second_chains.CA[j])
            for i, j in pairings
        ]
        if len(transforms) <= _MAX_ANCHOR_COUNT:
            return transforms
        rmsds = [self._compute_centroid_rmsd(transform) for transform in transforms]
        best_indices = np.argsort(rmsds, kind="stable")[:_MAX_ANCHOR_COUNT]
        return [transforms[index] for index in sorted(best_indices)]

    def _compute_centroid_rmsd(self, transform: RigidTransform) -> float:
        """Return the RMSD of chain centroids, each paired with its nearest copy by `transform`."""
        has_copy = self._shared_counts.any(axis=0)
        first_centroids = self._first_chains.centroids
        second_centroids = self._second_chains.centroids[has_copy]
        distances = np.where(
            self._shared_counts[:, has_copy],
            cdist(first_centroids, transform(second_centroids)),
            _UNMATCHED_COST,
        )
        nearest_centroids = first_centroids[distances.argmin(axis=0)]
        return round(compute_superposed_rmsd(nearest_centroids, second_centroids), 2)

    def pair_by_distance(self, transform: RigidTransform) -> Pairing:
        """Pair the chains so as to minimize their mean CA distances after `transform`."""
        first_chains = self._first_chains
        second_chains = self._second_chains
        transformed_CA = transform(second_chains.CA).T
        mean_distances = np.full(self._shared_counts.shape, _UNMATCHED_COST)
        for first_sequence, second_sequence in self._similar_sequence_pairs:
            i, j = self._align_cached(first_sequence, second_sequence)
            columns = second_chains.chains_by_sequence[second_sequence]
            # (xyz, copy, residue)
            copies_CA = transformed_CA.take(
                [second_chains.residue_indices[column][j] for column in columns], axis=1
            )
            for row in first_chains.chains_by_sequence[first_sequence]:
                offsets = (
                    copies_CA
                    - first_chains.CA[first_chains.residue_indices[row][i]].T[:, None].copy()
                )
                distances = np.sqrt(np.einsum("xcr,xcr->cr", offsets, offsets))
                mean_distances[row, columns] = distances.mean(axis=1)
        assignment = zip(*linear_sum_assignment(mean_distances), strict=True)
        return self._pair_chain_residues(
            chain_pair for chain_pair in assignment if self._shared_counts[chain_pair]
        )

    def pair_by_file_order(self) -> Pairing:
        """Pair the chains of the two structures in the order in which their files list them."""
        chain_orders = (
            np.argsort([indices[0] for indices in chains.residue_indices])
            for chains in (self._first_chains, self._second_chains)
        )
        return self._pair_chain_residues(zip(*chain_orders, strict=False))

    def _pair_chain_residues(self, chain_pairs: Iterable[tuple[Any, ...]]) -> Pairing:
        """Return the aligned residues of all `chain_pairs`, in the first structure's order."""
        first_chains = self._first_chains
        second_chains = self._second_chains
        chain_pairings = [np.empty((2, 0), np.int64)]
        for first_chain, second_chain in chain_pairs:
            i, j = self._align_cached(
                first_chains.sequences[first_chain], second_chains.sequences[second_chain]
            )
            chain_pairings.append(
                np.array(
                    [
                        first_chains.residue_indices[first_chain][i],
                        second_chains.residue_indices[second_chain][j],
                    ]
                )
            )
        pairing = np.hstack(chain_pairings)
        return pairing[:, pairing[0].argsort()]


def _align_chains(first_sequence: str, second_sequence: str) -> Pairing:
    """Return the indices (2, pair) of the identical aligned residues of two chain sequences.

    The result is empty if fewer than half of the shorter sequence's residues are paired.
    """
    pairing = _align_gapped_sequences(first_sequence, second_sequence)
    min_length = min(
        len(sequence) - sequence.count(_WILDCARD) for sequence in (first_sequence, second_sequence)
    )
    return pairing if 2 * pairing.shape[1] >= min_length else pairing[:, :0]


def _collect_kmers(sequence: str) -> set[str]:
    """Return the substrings of length `_KMER_LENGTH` of `sequence`, with wildcards removed."""
    ungapped = sequence.replace(_WILDCARD, "")
    return {
        ungapped[start : start + _KMER_LENGTH] for start in range(len(ungapped) - _KMER_LENGTH + 1)
    }


def _fit_rigid_transform(fixed_xyz: Points, mobile_xyz: Points) -> RigidTransform:
    """Return the rotation and translation that best superpose `mobile_xyz` on `fixed_xyz`."""
    rotation = _fit_rotation(fixed_xyz, mobile_xyz)[0]
    mobile_centroid = mobile_xyz.mean(axis=0)
    fixed_centroid = fixed_xyz.mean(axis=0)
    return lambda xyz: rotation.apply(xyz - mobile_centroid) + fixed_centroid


def compute_superposed_rmsd(first_xyz: Points, second_xyz: Points) -> float:
    """Return the RMSD of two arrays (point, xyz) after their optimal superposition."""
    return float(_fit_rotation(first_xyz, second_xyz)[1]) / math.sqrt(len(first_xyz))


def _fit_rotation(fixed_xyz: Points, mobile_xyz: Points) -> tuple[Any, ...]:
    """Return the rotation of `mobile_xyz` onto `fixed_xyz`, and the root sum of squared distances.

    Both arrays (point, xyz) are centered first.
    """
    # SciPy warns that collinear points have no unique optimal rotation.
    with warnings.catch_warnings(action="ignore"):
        return tuple(
            Rotation.align_vectors(
                fixed_xyz - fixed_xyz.mean(axis=0), mobile_xyz - mobile_xyz.mean(axis=0)
            )
        )


def iter_chain_sequences(protein: Protein) -> Iterator[str]:
    """Yield the one-letter sequence of each chain, in order of chain name."""
    symbols = np.array(list(protein.sequence))
    return (
        "".join(symbols[protein.chain == chain_name].tolist())
        for chain_name in np.unique(protein.chain)
    )


def compute_local_alignment_score(first_sequence: str, second_sequence: str) -> float:
    """Return the score of the best Smith-Waterman alignment of two sequences."""
    return float(_HOMOLOGY_ALIGNER.score(first_sequence, second_sequence))


def compute_self_alignment_score(sequence: str) -> float:
    """Return the BLOSUM62 score of `sequence` aligned with itself."""
    scores = _HOMOLOGY_ALIGNER.substitution_matrix
    return float(sum(scores[symbol, symbol] * sequence.count(symbol) for symbol in set(sequence)))


def compute_e_value(
    score: float, query_length: int, residue_count: int, sequence_count: int
) -> float:
    """Return the expected number of chance local alignments that score at least `score`.

    The searched database has `residue_count` residues in `sequence_count` sequences.
    """
    return (
        _BLAST_K
        * _compute_search_space(query_length, residue_count, sequence_count)
        * math.exp(-_BLAST_LAMBDA * score)
    )


@functools.lru_cache(maxsize=4096)
def _compute_search_space(query_length: int, residue_count: int, sequence_count: int) -> int:
    """Return BLAST's effective search space.

    An alignment cannot start within its own length of the end of either sequence. That length
    adjustment is the largest integer l <= (alpha / lambda) ln(K space(l)) + beta for which
    K space(l) still exceeds both `query_length` and `residue_count`.
    """

    def compute_space(adjustment: int) -> int:
        """Return the search space after each sequence is shortened by `adjustment` residues."""
        return (query_length - adjustment) * max(residue_count - sequence_count * adjustment, 0)

    def is_valid_adjustment(adjustment: int) -> bool:
        """Return whether `adjustment` satisfies both bounds on the length adjustment l."""
        scaled_space = _BLAST_K * compute_space(adjustment)
        return (
            scaled_space > max(query_length, residue_count)
            and adjustment <= _BLAST_ALPHA / _BLAST_LAMBDA * math.log(scaled_space) + _BLAST_BETA
        )

    adjustment = 0
    while is_valid_adjustment(adjustment + 1):
        adjustment += 1
    return compute_space(adjustment)
