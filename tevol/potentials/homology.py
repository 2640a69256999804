"""Cluster a corpus into families, split it into folds, and remove homologues of test proteins."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from tevol.errors import InputError
from tevol.potentials.corpus import CorpusLike, iter_proteins, resolve_corpus
from tevol.progress import report_progress
from tevol.structures.alignment import (
    compute_e_value,
    compute_local_alignment_score,
    compute_self_alignment_score,
    iter_chain_sequences,
)
from tevol.structures.protein import Protein
from tevol.structures.reader import read_structure
from tevol.structures.sources import StructurePaths, find_sources

FamilyLabels = NDArray[np.int64]

_KMER_LENGTH = 5
_MIN_SHARED_KMER_COUNT = 4  # Chains with fewer k-mers in common are not aligned.
_MAX_ALIGNMENTS_PER_CHAIN = 3
# The minimum alignment score of close homologues, as a fraction of the shorter chain's score with
# itself. Pairs reach it from about 45% identity.
_MIN_SELF_SCORE_FRACTION = 0.3
# The E-value of the pair is also limited, because a short chain can reach that score by chance.
_MAX_CLOSE_HOMOLOGUE_E_VALUE = 1e-6
MAX_HOMOLOGUE_E_VALUE = 0.01
_MIN_FOLD_SIZE = 5


def get_main_chain_sequences(protein: Protein) -> list[str]:
    """Return the sequences of the chains that are at least half as long as the longest.

    Shorter chains are omitted, so that a shared peptide does not join two families.
    """
    sequences = list(iter_chain_sequences(protein))
    max_length = max(map(len, sequences))
    return [sequence for sequence in sequences if 2 * len(sequence) >= max_length]


def compute_family_labels(sequences_by_structure: Sequence[Sequence[str]]) -> FamilyLabels:
    """Return a family label for each structure, from the sequences of its chains.

    Structures with closely homologous chains are in one family. Families are numbered from 0, in
    order of first appearance.
    """
    centroid_by_sequence = _assign_centroids(
        sequence for sequences in sequences_by_structure for sequence in sequences
    )
    # An edge joins each structure to the first structure that has a chain with the same centroid.
    first_index_by_centroid: dict[str, int] = {}
    edges = [
        (index, first_index_by_centroid.setdefault(centroid_by_sequence[sequence], index))
        for index, sequences in enumerate(sequences_by_structure)
        for sequence in sequences
    ]
    graph = sparse.coo_array(
        (np.ones(len(edges)), tuple(np.transpose(edges))), shape=(len(sequences_by_structure),) * 2
    )
    return connected_components(graph, directed=False)[1].astype(np.int64)


def split_folds_by_family(family_labels: FamilyLabels, fold_count: int) -> list[list[int]]:
    """Return the structure indices of each of `fold_count` cross-validation folds.

    Complete families are assigned to the folds round-robin, in a random order with a fixed seed.
    """
    if fold_count not in range(2, len(family_labels) // _MIN_FOLD_SIZE + 1):
        raise InputError(
            f"Cannot split {len(family_labels):,} structures into folds={fold_count!r}: folds must "
            f"be an integer, 2 or more, with at least {_MIN_FOLD_SIZE} structures per fold."
        )
    fold_count = int(fold_count)
    indices_by_family = pd.Series(family_labels).groupby(family_labels).indices
    if len(indices_by_family) < fold_count:
        raise InputError(
            f"Cannot split {len(family_labels):,} structures into folds={fold_count}: close "
            f"homologues are held out together, and there are only {len(indices_by_family)} "
            "families; each fold requires at least one family."
        )
    shuffled_families = np.random.RandomState(0).permutation(len(indices_by_family))
    return [
        [
            int(index)
            for family in shuffled_families[fold_index::fold_count]
            for index in indices_by_family[family]
        ]
        for fold_index in range(fold_count)
    ]


def _assign_centroids(sequences: Iterable[str]) -> dict[str, str]:
    """Cluster `sequences` greedily, and map each one to the centroid of its cluster.

    In order of decreasing length, each sequence joins a closely homologous centroid or becomes one.
    Only centroids are searched, so a thousand mutants of one protein cost a thousand alignments.
    """
    centroid_by_sequence: dict[str, str] = {}
    centroids_by_kmer: dict[int, list[str]] = defaultdict(list)
    unique_sequences = sorted(dict.fromkeys(sequences), key=len, reverse=True)
    for sequence, kmers in zip(unique_sequences, _iter_shared_kmers(unique_sequences), strict=True):
        shared_counts = Counter(
            centroid
            for kmer in kmers
            if kmer in centroids_by_kmer
            for centroid in centroids_by_kmer[kmer]
        )
        candidates = (
            centroid
            for centroid, shared_count in shared_counts.most_common(_MAX_ALIGNMENTS_PER_CHAIN)
            if shared_count >= _MIN_SHARED_KMER_COUNT
        )
        centroid_by_sequence[sequence] = next(
            (centroid for centroid in candidates if _are_close_homologues(sequence, centroid)),
            sequence,
        )
        if centroid_by_sequence[sequence] == sequence:
            for kmer in kmers:
                centroids_by_kmer[kmer].append(sequence)
    return centroid_by_sequence


def _iter_shared_kmers(sequences: list[str]) -> Iterator[list[int]]:
    """Yield, for each sequence, its k-mers that also occur in another, as base-32 integers."""
    digit_weights = 32 ** np.arange(_KMER_LENGTH)
    kmers_by_sequence = []
    for sequence in sequences:
        # ASCII modulo 32 maps A to Z to the digits 1 to 26, and the padding space to 0.
        digits = np.frombuffer(sequence.ljust(_KMER_LENGTH).encode(), np.uint8) % 32
        kmers_by_sequence.append(np.unique(np.convolve(digits, digit_weights, "valid")))
    _, inverse_indices, sequence_counts = np.unique(
        np.concatenate(kmers_by_sequence), return_inverse=True, return_counts=True
    )
    shared_masks = np.split(
        sequence_counts[inverse_indices] > 1,
        np.cumsum([len(kmers) for kmers in kmers_by_sequence])[:-1],
    )
    return (
        kmers[is_shared].tolist()
        for kmers, is_shared in zip(kmers_by_sequence, shared_masks, strict=True)
    )


def _are_close_homologues(shorter_sequence: str, longer_sequence: str) -> bool:
    """Return whether the local alignment passes both the relative score and the E-value limit."""
    score = compute_local_alignment_score(shorter_sequence, longer_sequence)
    return (
        score >= _MIN_SELF_SCORE_FRACTION * compute_self_alignment_score(shorter_sequence)
        and compute_e_value(score, len(shorter_sequence), len(longer_sequence), 1)
        <= _MAX_CLOSE_HOMOLOGUE_E_VALUE
    )


@report_progress
def without_homologues(corpus: CorpusLike, structures: StructurePaths) -> xr.Dataset:
    """Remove from a corpus the homologues of the proteins that a potential will be tested on.

    Parameters
    ----------
    corpus
        The path of a corpus that `survey` wrote, or its dataset, optionally indexed along
        `structure`.
    structures
        The test proteins: a file, "FILE:CHAIN", a directory, or a list of these.

    Returns
    -------
    xarray.Dataset
        The corpus, without each structure that has a chain homologous to a chain of `structures`.
        Its attribute `homologues` is the number of structures removed.

    Notes
    -----
    Two chains are homologous if Smith-Waterman aligns them with an E-value of 0.01 or less, under
    BLOSUM62 and BLAST's gap costs.

    Examples
    --------
    >>> training_set = tevol.without_homologues("corpus.zarr", "structures/p20.pdb")
    >>> training_set.sizes["structure"], training_set.attrs["homologues"]
    (29, 1)
    """
    corpus = resolve_corpus(corpus)
    test_proteins = (read_structure(source).protein for source in find_sources(structures))
    queries = {sequence for protein in test_proteins for sequence in iter_chain_sequences(protein)}
    sequences_by_name = {
        protein.name: list(iter_chain_sequences(protein)) for protein in iter_proteins(corpus)
    }
    residue_count = int(corpus["n_residues"].sum())
    chain_count = sum(map(len, sequences_by_name.values()))
    homologue_names = [
        structure_name
        for structure_name, sequences in sequences_by_name.items()
        if any(
            compute_e_value(
                compute_local_alignment_score(query, sequence),
                len(query),
                residue_count,
                chain_count,
            )
            <= MAX_HOMOLOGUE_E_VALUE
            for sequence in sequences
            for query in queries
        )
    ]
    if len(homologue_names) == corpus.sizes["structure"]:
        raise InputError(
            f"All {len(homologue_names):,} structures in `corpus` are homologues of a protein in "
            f"`structures` (E-value <= {MAX_HOMOLOGUE_E_VALUE}), so the result would be empty."
        )
    filtered_corpus = corpus.isel(structure=~corpus["structure"].isin(homologue_names).to_numpy())
    return filtered_corpus.assign_attrs(
        homologues=corpus.attrs.get("homologues", 0) + len(homologue_names)
    )
