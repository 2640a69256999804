"""Measure the sequence identity within an alignment."""

import math

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import GAP, Floats
from tevol.cancellation import raise_if_cancelled
from tevol.estimators.covariance import compute_profile_identity
from tevol.kernels.similarity import add_similarity_counts
from tevol.model.composition import count_amino_acids_by_site

DEFAULT_IDENTITY_THRESHOLD = 0.8  # the fraction of identical residues
MIN_PROFILE_IDENTITY = 0.04  # `compute_excess_identity` exceeds this for any real family
MAX_ALL_PAIRS_SEQUENCE_COUNT = 5000
_HASH_ROUND_COUNT = 40
# The probability that two sequences at the identity threshold have the same hash key in one round.
# Over all rounds, 1.5% of such pairs are never compared.
_HASH_COLLISION_PROBABILITY = 0.1
_BUCKET_SAMPLE_SIZE = 48


def count_similar_sequences(sequences: NDArray[np.uint8], identity_threshold: float) -> Floats:
    """Count the sequences at least `identity_threshold` identical to each one, including itself.

    `sequences` (sequence, site) must be in random order. Above MAX_ALL_PAIRS_SEQUENCE_COUNT,
    locality-sensitive hashing is used: only sequences that agree at a random subset of columns are
    compared, and only a sample of a large bucket. The run time is then linear, and the counts are
    estimates.
    """
    sequence_count = len(sequences)
    residue_codes = sequences.clip(max=GAP)
    if sequence_count <= MAX_ALL_PAIRS_SEQUENCE_COUNT:
        hash_keys = np.zeros((sequence_count, 1), np.uint32)
        partner_count = sequence_count
    else:
        hash_keys = _compute_hash_keys(residue_codes, identity_threshold)
        partner_count = _BUCKET_SAMPLE_SIZE
    # The second operand of each comparison has a different code for gaps, so that gaps never match.
    partner_codes = np.where(residue_codes < GAP, residue_codes, GAP + 1).astype(np.uint8)
    ungapped_lengths = (residue_codes < GAP).sum(axis=1)
    # Subtracting 1e-9 prevents a rounding error from raising the ceiling by 1.
    min_match_counts = (
        np.ceil(identity_threshold * ungapped_lengths - 1e-9).clip(1).astype(np.int32)
    )
    similar_counts = np.ones(sequence_count)
    rng = np.random.default_rng(0)
    for round_keys in hash_keys.T:
        raise_if_cancelled()
        tie_breakers = rng.integers(2**32, size=sequence_count, dtype=np.uint64)
        # Sort by hash key (the high 32 bits), and randomly within each bucket of equal keys.
        order = (round_keys.astype(np.uint64) << 32 | tie_breakers).argsort()
        bucket_offsets = np.r_[0, np.flatnonzero(np.diff(round_keys[order])) + 1, sequence_count]
        add_similarity_counts(
            residue_codes,
            partner_codes,
            min_match_counts,
            hash_keys,
            order,
            bucket_offsets,
            partner_count,
            similar_counts,
        )
    return similar_counts


def _compute_hash_keys(
    sequences: NDArray[np.uint8], identity_threshold: float
) -> NDArray[np.uint32]:
    """Return locality-sensitive hash keys (sequence, round) of `sequences` (sequence, site).

    Each round hashes a random subset of the columns, whose size depends on `identity_threshold`.
    """
    sequence_count, length = sequences.shape
    rng = np.random.default_rng(0)
    if identity_threshold == 1:
        hashed_column_count = length
    else:
        hashed_column_count = int(
            math.log(_HASH_COLLISION_PROBABILITY) / math.log(identity_threshold)
        )
    codes_by_column = sequences.T.copy()
    hash_keys = np.zeros((_HASH_ROUND_COUNT, sequence_count), np.uint32)
    for round_keys in hash_keys:
        raise_if_cancelled()
        for column in rng.integers(length, size=min(max(hashed_column_count, 1), length)):
            round_keys += rng.integers(2**32, size=GAP + 1, dtype=np.uint32)[
                codes_by_column[column]
            ]
    return hash_keys.T.copy()


def compute_excess_identity(sequences: NDArray[np.uint8], weights: Floats) -> float:
    """Compute the weighted mean identity of two different `sequences`, in excess of chance.

    `sequences` (sequence, site) holds residue codes, and `weights` has one weight for each
    sequence. The result is 0 at the identity expected by chance, and 1 if all sequences are
    identical.
    """
    self_pair_weight = count_amino_acids_by_site(sequences, weights**2).sum()
    return compute_profile_identity(count_amino_acids_by_site(sequences, weights), self_pair_weight)
