"""This kernel counts the near-duplicates of each sequence, by locality-sensitive hashing."""

import numpy as np
from numpy.typing import NDArray

from tevol.kernels.jit import inline_kernel, kernel


@inline_kernel
def _count_matches(left: NDArray[np.integer], right: NDArray[np.integer]) -> np.int32:
    """Return the number of indices at which `left` and `right` are equal."""
    match_count = np.int32(0)
    for k in range(len(left)):
        match_count = np.int32(match_count + (left[k] == right[k]))
    return match_count


@kernel
def add_similarity_counts(
    query_codes: NDArray[np.uint8],
    target_codes: NDArray[np.uint8],
    min_match_counts: NDArray[np.int32],
    hash_keys: NDArray[np.uint32],
    sorted_indices: NDArray[np.int64],
    bucket_offsets: NDArray[np.int64],
    partner_count: int,
    similar_counts: NDArray[np.float64],
) -> None:
    """Add the similar pairs that one round of hashing finds to `similar_counts` (sequence).

    `bucket_offsets` divides `sorted_indices` into this round's buckets. Sequences i and j are
    similar if the number of sites where `query_codes[i]` equals `target_codes[j]` reaches the
    `min_match_counts` of both. A pair contributes a total of 1 over all the rounds in which its
    `hash_keys` (sequence, round) are equal. In a large bucket, each sequence is compared with only
    the next `partner_count` members, cyclically, and the result is scaled to the entire bucket.
    """
    for bucket in range(len(bucket_offsets) - 1):
        members = sorted_indices[bucket_offsets[bucket] : bucket_offsets[bucket + 1]]
        bucket_size = len(members)
        is_sampled = bucket_size - 1 > 2 * partner_count
        scale = (bucket_size - 1) / (2 * partner_count) if is_sampled else 1.0
        for member_index, i in enumerate(members):
            for k in range(
                member_index + 1, member_index + 1 + partner_count if is_sampled else bucket_size
            ):
                j = members[k if k < bucket_size else k - bucket_size]
                if _count_matches(query_codes[i], target_codes[j]) >= max(
                    min_match_counts[i], min_match_counts[j]
                ):
                    pair_weight = scale / _count_matches(hash_keys[i], hash_keys[j])
                    similar_counts[i] += pair_weight
                    similar_counts[j] += pair_weight
