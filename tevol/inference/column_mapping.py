"""Map the residues of a structure to the columns of an alignment, by profile alignment."""

from typing import NamedTuple, Self

import numpy as np
from Bio.Align import PairwiseAligner, substitution_matrices
from numpy.typing import NDArray

from tevol.alphabet import ALPHABET_SIZE, AMINO_ACIDS, GAP, Floats, ResidueCodes
from tevol.model.composition import BUILT_IN_COMPOSITIONS, count_amino_acids_by_site

_BACKGROUND_FREQUENCIES = np.divide(
    BUILT_IN_COMPOSITIONS["natural"], sum(BUILT_IN_COMPOSITIONS["natural"])
)
# BLOSUM62 scores are log-odds in half bits.
_BLOSUM62_ODDS = 2 ** (np.array(substitution_matrices.load("BLOSUM62").select(AMINO_ACIDS)) / 2)
# The minimum fraction of a column's frequencies that is redistributed to similar amino acids. The
# pseudocount increases the fraction for a column with few residues.
_MIN_SUBSTITUTION_WEIGHT = 0.3
_PSEUDOCOUNT = 5
_GAP_OPEN_SCORE, _GAP_EXTEND_SCORE = -4.0, -0.3  # nats
MIN_MATCH_Z_SCORE = 8.0  # for a sequence to be accepted as a match to the profile
_SHUFFLE_COUNT = 60  # the number of shuffled sequences from which a z-score is estimated
_FIRST_SYMBOL_CODE_POINT = 0x100


class ColumnMatch(NamedTuple):
    """The alignment of a structure's sequence to the columns of a family."""

    columns: NDArray[np.int64]  # (residue): the column index, or -1 for an unaligned residue
    z_score: float  # of the alignment score, relative to shuffles of the same residues


def match_columns(
    sequences: ResidueCodes, residue_codes: ResidueCodes, chain_ids: NDArray[np.str_]
) -> ColumnMatch:
    """Align a structure's `residue_codes` to the columns of `sequences` (sequence, column).

    `chain_ids` has the chain of each residue. A first alignment, to the profile of `sequences`,
    identifies the most similar sequence. The final alignment is to the mean of that sequence and
    the profile, which positions the gaps more accurately.
    """
    profile = _Profile.from_sequences(sequences)
    aligner = _ProfileAligner(profile)
    z_score = aligner.compute_z_score(residue_codes)

    columns = np.full(len(residue_codes), -1)
    residue_indices = _find_matching_chain_residues(
        aligner, residue_codes, np.unique(chain_ids, return_inverse=True)[1]
    )
    query = residue_codes[residue_indices]
    initial_columns = aligner.align_to_columns(query)
    is_aligned = initial_columns >= 0
    identical_counts = np.count_nonzero(
        sequences[:, initial_columns[is_aligned]] == query[is_aligned], axis=1
    )
    closest_profile = _Profile.from_sequences(sequences[[identical_counts.argmax()]])
    mean_profile = _Profile(
        (profile.odds + closest_profile.odds) / 2,
        (profile.occupancy + closest_profile.occupancy) / 2,
    )
    columns[residue_indices] = _ProfileAligner(mean_profile).align_to_columns(query)
    return ColumnMatch(columns, z_score)


def _find_matching_chain_residues(
    aligner: _ProfileAligner, residue_codes: ResidueCodes, chain_indices: NDArray[np.int64]
) -> NDArray[np.int64]:
    """Return the indices of the residues of the chains that match the profile of `aligner`.

    `residue_codes` and `chain_indices` have the amino acid and the chain of each residue.
    Without this filter, unused columns would be aligned to residues of the adjacent chains. The
    chain with the highest z-score is always retained.
    """
    retained_indices = np.arange(len(residue_codes))
    while not aligner.is_identity_alignment(residue_codes[retained_indices]):
        aligned_indices = retained_indices[
            aligner.align_to_columns(residue_codes[retained_indices]) >= 0
        ]
        aligned_chains = np.unique(chain_indices[aligned_indices]).tolist()
        z_scores = {}
        if len(aligned_chains) > 1:
            for chain_index in aligned_chains:
                chain_residues = aligned_indices[chain_indices[aligned_indices] == chain_index]
                z_scores[chain_index] = aligner.compute_z_score(residue_codes[chain_residues])
        rejected_chains = [
            chain_index
            for chain_index in sorted(z_scores, key=z_scores.__getitem__)[:-1]
            if z_scores[chain_index] < MIN_MATCH_Z_SCORE
        ]
        if not rejected_chains:
            if not aligned_chains:
                return retained_indices
            return retained_indices[np.isin(chain_indices[retained_indices], aligned_chains)]
        retained_indices = retained_indices[
            ~np.isin(chain_indices[retained_indices], rejected_chains)
        ]
    return retained_indices


class _Profile(NamedTuple):
    """The amino acid preferences and the occupancy of each column of an alignment."""

    odds: Floats  # (column, amino acid), relative to the background frequencies
    # (column): among the sequences that span the column, the fraction that have a residue in it
    occupancy: Floats

    @classmethod
    def from_sequences(cls, sequences: ResidueCodes) -> Self:
        """Compute the profile of `sequences` (sequence, column), smoothed with BLOSUM62."""
        counts = count_amino_acids_by_site(sequences, np.ones(len(sequences)))
        is_residue = sequences < GAP
        depth = counts.sum(axis=1, keepdims=True)
        frequencies = np.where(depth > 0, counts / depth.clip(1), _BACKGROUND_FREQUENCIES)
        substitution_weight = _MIN_SUBSTITUTION_WEIGHT + (
            (1 - _MIN_SUBSTITUTION_WEIGHT) * _PSEUDOCOUNT / (_PSEUDOCOUNT + depth)
        )
        observed_odds = (1 - substitution_weight) * frequencies / _BACKGROUND_FREQUENCIES
        odds = observed_odds + substitution_weight * frequencies @ _BLOSUM62_ODDS
        # A sequence spans the columns from its first residue to its last.
        is_at_or_after_start = np.logical_or.accumulate(is_residue, axis=1)
        is_at_or_before_end = np.logical_or.accumulate(is_residue[:, ::-1], axis=1)[:, ::-1]
        spanning_counts = np.count_nonzero(is_at_or_after_start & is_at_or_before_end, axis=0)
        return cls(odds, np.where(spanning_counts, depth[:, 0] / spanning_counts.clip(1), 1))


class _ProfileAligner:
    """A sequence-to-profile aligner that is built on Biopython's `PairwiseAligner`.

    Each column is encoded as a distinct symbol, whose row of the substitution matrix holds the
    column's log-odds for the amino acids.
    """

    def __init__(self, profile: _Profile) -> None:
        # An unknown residue has odds of 1 in every column. A column of low occupancy is penalized.
        odds = np.c_[profile.odds, np.ones(len(profile.odds))]
        # Clipping the occupancy at 0.02 keeps the score of an empty column finite.
        self._scores = np.log(odds * profile.occupancy.clip(0.02)[:, None])
        symbols = _encode_symbols(np.arange(ALPHABET_SIZE + 1 + len(odds)))
        substitution_matrix = substitution_matrices.Array(symbols, dims=2)
        np.asarray(substitution_matrix)[GAP + 1 :, : GAP + 1] = self._scores
        self._column_symbols = symbols[GAP + 1 :]
        self._aligner = PairwiseAligner(
            substitution_matrix=substitution_matrix,
            open_gap_score=_GAP_OPEN_SCORE,
            extend_gap_score=_GAP_EXTEND_SCORE,
            end_gap_score=0,
        )

    def compute_score(self, residue_codes: ResidueCodes) -> float:
        """Compute the score of the optimal alignment of `residue_codes`, in nats."""
        return float(self._aligner.score(self._column_symbols, _encode_symbols(residue_codes)))

    def compute_z_score(self, residue_codes: ResidueCodes) -> float:
        """Return the z-score of the alignment score of `residue_codes`, relative to shuffles."""
        shuffles = np.random.default_rng(0).permuted(
            np.tile(residue_codes, (_SHUFFLE_COUNT, 1)), axis=1
        )
        null_scores = np.array([*map(self.compute_score, shuffles)])
        return float(
            (self.compute_score(residue_codes) - null_scores.mean()) / max(null_scores.std(), 1)
        )

    def is_identity_alignment(self, residue_codes: ResidueCodes) -> bool:
        """Test whether residue k of `residue_codes` should be mapped to column k, for all k.

        This requires equal lengths. The optimal alignment is then preferred only if it scores
        higher by at least the cost of opening two gaps.
        """
        if len(residue_codes) != len(self._column_symbols):
            return False
        identity_score = self._scores[np.arange(len(residue_codes)), residue_codes].sum()
        return bool(identity_score > self.compute_score(residue_codes) + 2 * _GAP_OPEN_SCORE)

    def align_to_columns(self, residue_codes: ResidueCodes) -> NDArray[np.int64]:
        """Return the column index of each of `residue_codes`, or -1 if it is unaligned."""
        if self.is_identity_alignment(residue_codes):
            return np.arange(len(residue_codes))
        alignment = self._aligner.align(self._column_symbols, _encode_symbols(residue_codes))[0]
        column_indices, residue_indices = alignment.indices
        return np.asarray(column_indices[residue_indices >= 0])


def _encode_symbols(codes: NDArray[np.integer]) -> str:
    """Encode each of the integer `codes` as one character, for `PairwiseAligner`."""
    return "".join(chr(_FIRST_SYMBOL_CODE_POINT + code) for code in codes.tolist())
