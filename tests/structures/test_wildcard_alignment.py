"""Test the alignment that pairs the residues of two copies of a chain."""

import numpy as np

from tevol.structures.alignment import align_with_wildcards, insert_wildcards
from tevol.structures.protein import RESIDUE_SYMBOLS


def test_align_with_wildcards_aligns_the_gap_in_a_repeat_at_the_skipped_position():
    residue_codes = np.array([RESIDUE_SYMBOLS.index(symbol) for symbol in "WAAAY"])
    gapped_sequence = insert_wildcards(residue_codes, np.array([1, 2, 4, 5, 6]))
    assert gapped_sequence == "WA?AAY"
    pairing, is_identical = align_with_wildcards(gapped_sequence, "WAAAAY", -3)
    assert pairing.tolist() == [[0, 1, 2, 3, 4], [0, 1, 3, 4, 5]]
    assert is_identical.all()


def test_align_with_wildcards_prefers_mismatches_to_gaps_at_a_lower_open_gap_score():
    # Two mismatches score -6. Two gaps and one match score 2 * open_gap_score + 2.
    sequences = ("MKLVDEACWYHRST", "MKLVDECGWYHRST")
    _, is_identical_with_gaps = align_with_wildcards(*sequences, -3)
    assert is_identical_with_gaps.tolist() == [True] * 13
    _, is_identical_without_gaps = align_with_wildcards(*sequences, -6)
    assert is_identical_without_gaps.tolist() == [True] * 6 + [False] * 2 + [True] * 6
