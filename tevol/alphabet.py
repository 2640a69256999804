"""Define the 20 amino acids, in the order that every array in tevol uses.

A residue code is the index of an amino acid in `AMINO_ACIDS`.
"""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
ResidueCodes = NDArray[np.uint8]

AMINO_ACIDS = "ACDEFGHIKLMNPQRSTVWY"
ALPHABET_SIZE = len(AMINO_ACIDS)
THREE_LETTER_CODES = (
    *("ALA", "CYS", "ASP", "GLU", "PHE", "GLY", "HIS", "ILE", "LYS", "LEU"),
    *("MET", "ASN", "PRO", "GLN", "ARG", "SER", "THR", "VAL", "TRP", "TYR"),
)
DISTINCT_PAIRS = np.triu_indices(ALPHABET_SIZE)
PAIR_COUNT = len(DISTINCT_PAIRS[0])
# `values[PAIR_INDEX]` expands one value per distinct pair into a symmetric matrix.
PAIR_INDEX = np.zeros((ALPHABET_SIZE, ALPHABET_SIZE), np.uint8)
PAIR_INDEX[DISTINCT_PAIRS] = PAIR_INDEX.T[DISTINCT_PAIRS] = np.arange(PAIR_COUNT)
# `ONE_BODY_BASIS @ x` is x(a) + x(b) for each distinct pair (a, b).
ONE_BODY_BASIS: Floats = np.add(*np.eye(ALPHABET_SIZE)[np.array(DISTINCT_PAIRS)])
GAP = ALPHABET_SIZE  # the code of a gap or an unknown residue
PADDING = 255  # the code that a store has past the end of a sequence

RESIDUE_CODE_BY_NAME = {
    name: code for names in (AMINO_ACIDS, THREE_LETTER_CODES) for code, name in enumerate(names)
}


def get_residue_code(name: str) -> int | None:
    """Return the residue code of a one- or three-letter `name`, ignoring case, or None."""
    return RESIDUE_CODE_BY_NAME.get(name.upper())


def is_nucleotide_sequence(text: str) -> bool:
    """Return whether `text` is DNA or RNA: at least 95% bases or N, with each base over 2%.

    A, C, G and T are also amino acids, but a protein does not consist of only those four.
    """
    symbol_counts = Counter(text.upper().replace("U", "T"))
    residue_count = sum(count for symbol, count in symbol_counts.items() if symbol.isalpha())
    base_counts = [symbol_counts[base] for base in "ACGT"]
    return (
        sum(base_counts) + symbol_counts["N"] >= 0.95 * residue_count
        and min(base_counts) > 0.02 * residue_count
    )
