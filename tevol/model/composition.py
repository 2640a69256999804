"""Load, round and detect fixed compositions: the count of each amino acid in a chain."""

import math
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import ALPHABET_SIZE, AMINO_ACIDS, Floats
from tevol.errors import InputError, emit_warning, format_suggestion
from tevol.io.amino_acid_table import read_frequencies
from tevol.kernels.observables import add_amino_acid_counts

FREE_COMPOSITION = "free"
FIXED_COMPOSITION = "fixed"
# From Table VIII of Jha, Vishveshwara and Banavar, Protein Science 19, 603 (2010).
_NATURAL_RESIDUE_COUNTS = {
    **{"L": 58290, "F": 25214, "I": 36132, "M": 11260, "V": 45703, "W": 9280, "C": 8224},
    **{"Y": 22236, "H": 14854, "A": 53204, "T": 34323, "G": 47105, "P": 29246, "R": 32583},
    **{"Q": 23739, "S": 36842, "N": 27019, "E": 43366, "D": 37157, "K": 36119},
}
BUILT_IN_COMPOSITIONS = {
    "uniform": [1] * ALPHABET_SIZE,
    "natural": [_NATURAL_RESIDUE_COUNTS[amino_acid] for amino_acid in AMINO_ACIDS],
}


def load_frequencies(composition_name: str, base_directory: Path = Path()) -> Sequence[float]:
    """Load the unnormalized frequencies of a built-in composition, or of a file.

    If `composition_name` is a relative path, it is resolved against `base_directory`.
    """
    if composition_name in BUILT_IN_COMPOSITIONS:
        return BUILT_IN_COMPOSITIONS[composition_name]
    path = base_directory / Path(composition_name).expanduser()
    if not path.exists():
        raise InputError(
            f"composition {composition_name}: there is no file {path}, and it is not free, uniform "
            "or natural."
            + format_suggestion(composition_name, [FREE_COMPOSITION, *BUILT_IN_COMPOSITIONS])
        )
    return read_frequencies(path, composition_name)


def round_to_residue_counts(
    frequencies: Sequence[float], length: int, composition_name: str
) -> NDArray[np.int64]:
    """Round `frequencies` to counts that sum to `length`, by the largest remainder method.

    Each amino acid with a nonzero frequency gets at least one residue. Ties favour the amino acid
    that is first in alphabet order. Error messages call the composition `composition_name`.
    """
    exact_frequencies = [Fraction(str(frequency)) for frequency in frequencies]
    quotas = [length * frequency / sum(exact_frequencies) for frequency in exact_frequencies]
    counts = [max(math.floor(quota), 1) if quota else 0 for quota in quotas]
    distinct_count = np.count_nonzero(counts)
    if distinct_count > length:
        raise InputError(
            f"composition {composition_name} has {distinct_count} distinct amino acids, which do "
            f"not fit in a chain of {length} residues; use a longer chain, or a file with fewer "
            "amino acids."
        )

    def compute_remainder(code: int) -> Fraction:
        return quotas[code] - counts[code]

    while sum(counts) < length:
        counts[max(range(ALPHABET_SIZE), key=compute_remainder)] += 1
    while sum(counts) > length:
        reducible_codes = [code for code in reversed(range(ALPHABET_SIZE)) if counts[code] > 1]
        counts[min(reducible_codes, key=compute_remainder)] -= 1
    return np.array(counts)


def validate_composition_mode(composition: str) -> None:
    if composition not in ("auto", FREE_COMPOSITION, FIXED_COMPOSITION):
        raise InputError(f"composition must be auto, free or fixed, got {composition!r}.")


def detect_fixed_composition(
    sequences: NDArray[np.uint8], composition: str
) -> tuple[NDArray[np.int64] | None, NDArray[np.bool_]]:
    """Decide whether `sequences`, which may have gaps, are modelled with a fixed composition.

    `composition` is "auto", "free" or "fixed". Return the 90th percentile of each amino acid's
    count, or None for a free composition, and a mask of the sequences that exceed one of these
    counts. The counts sum to the chain length only if the sequences have the same composition. A
    few gaps or outliers do not change the counts.
    """
    validate_composition_mode(composition)
    if composition == FREE_COMPOSITION:
        return None, np.zeros(len(sequences), bool)
    codes_by_site = sequences.T.copy()  # NumPy sums long rows much faster than many short ones
    counts_by_sequence = np.array(  # (amino acid, sequence)
        [(codes_by_site == code).sum(axis=0, dtype=np.int16) for code in range(ALPHABET_SIZE)]
    )
    residue_counts = np.quantile(counts_by_sequence, 0.9, axis=1, method="higher").astype(np.int64)
    is_fixed = composition == FIXED_COMPOSITION or (
        residue_counts.sum() == sequences.shape[1]
        and has_diverse_sequences(find_first_occurrences(sequences))
    )
    outlier_mask = (residue_counts < counts_by_sequence.T).any(axis=1)
    return residue_counts if is_fixed else None, outlier_mask


def resolve_fixed_composition(
    sequences: NDArray[np.uint8], composition: str
) -> NDArray[np.int64] | None:
    """Return the amino acid counts that every sequence has, or None for a free `composition`."""
    residue_counts, outlier_mask = detect_fixed_composition(sequences, composition)
    if residue_counts is None:
        return None
    if residue_counts.sum() != sequences.shape[1]:
        sorted_residues = np.sort(sequences, axis=1)
        differing_index = (sorted_residues != sorted_residues[0]).any(axis=1).argmax()
        raise InputError(
            f"composition={composition!r} requires the same amino acid counts in every sequence, "
            f"but the composition differs in sequences 1 and {differing_index + 1}."
        )
    if not outlier_mask.any():
        return residue_counts
    message = f"The composition of sequence {outlier_mask.argmax() + 1} differs from the majority"
    if composition == FIXED_COMPOSITION:
        raise InputError(
            f"{message}, but composition={composition!r} requires the same amino acid counts in "
            "every sequence."
        )
    emit_warning(
        f"{message}, so composition='free' is used, although 90% of sequences have "
        "identical amino acid counts."
    )
    return None


def count_amino_acids_by_site(sequences: NDArray[np.uint8], weights: Floats) -> Floats:
    """Return the weighted counts (site, amino acid) of the residues in `sequences`.

    `sequences` (sequence, site) holds residue codes, and `weights` has one value per sequence.
    """
    counts = np.zeros((sequences.shape[1], ALPHABET_SIZE))
    add_amino_acid_counts(sequences, weights, counts)
    return counts


def find_first_occurrences(sequences: NDArray[np.uint8]) -> NDArray[np.int64]:
    """Return, for each of `sequences`, the index of the first sequence that equals it."""
    # View each row as one byte string, so that `np.unique` compares complete sequences.
    rows = sequences.view(f"V{sequences.shape[1]}").ravel()
    _, first_indices, inverse_indices = np.unique(rows, return_index=True, return_inverse=True)
    return first_indices[inverse_indices]


def has_diverse_sequences(first_occurrences: NDArray[np.int64]) -> bool:
    """Return whether the effective number of distinct sequences (inverse Simpson) is at least 10.

    Duplicates then cannot explain an identical composition. `first_occurrences` is the result of
    `find_first_occurrences`.
    """
    copy_counts = np.bincount(first_occurrences)
    return bool(copy_counts.sum() ** 2 >= 10 * (copy_counts @ copy_counts))
