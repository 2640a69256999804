"""Thread sequences through a native's competitors, and score how well they fold to the native."""

import math
import numbers
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logsumexp

from tevol.alphabet import ALPHABET_SIZE, DISTINCT_PAIRS, Floats
from tevol.cancellation import raise_if_cancelled
from tevol.errors import InputError
from tevol.kernels import threading
from tevol.kernels.portable_math import LN2
from tevol.kernels.simd import LANE_COUNT, copy_aligned
from tevol.kernels.threading import (
    FOLD_BATCH_SIZE,
    PAIRS_PER_BAND,
    THREADING_BATCH_SIZE,
    VECTORS_PER_BATCH,
    PackedFolds,
)
from tevol.model.competitors import Competitors

_MAX_QUANTIZED_ENERGY = 2**29  # so that a difference of two energy differences fits in int32


class FoldScores(NamedTuple):
    """The scores of sequences, each an array (sequence) that is NaN for a sequence with a gap."""

    energy: Floats  # in the native conformation
    rank: Floats  # of the native among its competitors; 1 if none has a lower energy
    gap: Floats  # the lowest competitor's energy minus the native's
    z: Floats  # the number of sd by which the native lies below the competitors' mean
    P_nat: Floats  # the Boltzmann probability of the native at T_fold
    folds: Floats  # 1 if `rank` is 1 and `z` is NaN or exceeds `min_z_score`, or else 0


def validate_T_fold(T_fold: Any) -> None:
    """Raise `InputError` unless `T_fold` is None or a finite positive number."""
    if T_fold is not None and not (isinstance(T_fold, numbers.Real) and 0 < float(T_fold) < np.inf):
        raise InputError(f"T_fold must be a finite positive number, got {T_fold}.")


def compute_default_T_fold(epsilon: Floats) -> float:
    """Compute the sd of `epsilon`, which approximates a random sequence's freezing temperature.

    NaN entries are ignored. The result is 1 for a constant matrix, and NaN if all entries are NaN.
    """
    energies = epsilon[DISTINCT_PAIRS][~np.isnan(epsilon[DISTINCT_PAIRS])]
    if not len(energies):
        return math.nan
    # T_fold determines the random stream under selection, so use exact sums and drop the last bits.
    deviations = energies - math.fsum(energies) / len(energies)
    sd = math.sqrt(math.fsum(deviations * deviations) / len(energies))
    return float(f"{sd:.12g}") or 1.0


def quantize_energies(epsilon: Floats, contact_count: int) -> tuple[NDArray[np.int32], float]:
    """Round `epsilon` to integers whose sum over `contact_count` contacts is at most about 2^29.

    Return the integer matrix and the energy of one unit. The matrix has an extra row and column,
    which give the padding code, ALPHABET_SIZE, zero energy.
    """
    max_energy = float(np.abs(epsilon).max()) * contact_count
    energy_resolution = max_energy / _MAX_QUANTIZED_ENERGY or 1.0
    quantized_epsilon = np.zeros((ALPHABET_SIZE + 1, ALPHABET_SIZE + 1), np.int32)
    quantized_epsilon[:-1, :-1] = np.rint(epsilon / energy_resolution)
    return quantized_epsilon, energy_resolution


def get_tie_tolerance(competitors: Competitors) -> int:
    """Return the difference of quantized energies below which two folds are tied.

    Quantization may separate two equal energies by up to one unit per contact.
    """
    return competitors.max_contact_count + 1


class FoldThreader:
    """The inputs and scratch buffers of the threading kernel. An instance is not thread-safe.

    The kernel uses integer energies: `quantized_epsilon` is `epsilon` in units of
    `energy_resolution`, and a quantized energy E has the Boltzmann weight 2^(-`beta` E).
    """

    def __init__(self, epsilon: Floats, competitors: Competitors, T_fold: float) -> None:
        self.competitors = competitors
        self.quantized_epsilon, self.energy_resolution = quantize_energies(
            epsilon, competitors.max_contact_count
        )
        self.beta = min(self.energy_resolution / (T_fold * LN2), 1e3)
        multiband_fold_counts = [
            len(folds.shared_contact_counts.T)
            for folds in competitors.fold_groups
            if len(folds.shared_contact_counts) > 1
        ]
        # The buffers are for pair energies, prefix sums and fold energies, in that order.
        buffer_row_counts = (
            PAIRS_PER_BAND,
            competitors.max_contact_count + 1,
            max([FOLD_BATCH_SIZE, *multiband_fold_counts]),
        )
        self._scratch_buffers = [
            copy_aligned(np.empty((row_count, THREADING_BATCH_SIZE), np.int32))
            for row_count in buffer_row_counts
        ]

    def compute_totals(
        self, sequences: NDArray[np.uint8], tie_tolerance: int = 0
    ) -> NDArray[np.int32]:
        """Compute the kernel's statistics (fold group, row, sequence) of the competitors' energies.

        `sequences` (sequence, site) holds residue codes.
        The `*_ROW` constants of `tevol.kernels.threading` index the rows. Energies are quantized,
        and relative to the native's energy plus `tie_tolerance`.
        """
        sequence_count, length = sequences.shape
        padded_count = sequence_count + -sequence_count % THREADING_BATCH_SIZE
        padded_sequences = np.full((padded_count, length + 1), ALPHABET_SIZE, np.uint8)
        padded_sequences[:sequence_count, :length] = sequences
        batches = np.ascontiguousarray(
            padded_sequences.reshape(-1, THREADING_BATCH_SIZE, length + 1).swapaxes(1, 2)
        )
        fold_groups = self.competitors.fold_groups
        i, j = self.competitors.native_contacts
        row_count = threading.BOLTZMANN_SUM_ROW + 1
        statistics_shape = (
            len(fold_groups),
            len(batches),
            VECTORS_PER_BATCH,
            row_count,
            LANE_COUNT,
        )
        energy_statistics = copy_aligned(np.zeros(statistics_shape, np.int32))
        pair_energies, prefix_sums, fold_energies = self._scratch_buffers
        for batch_index, batch in enumerate(batches):
            energy_offset = -self.quantized_epsilon[batch[i], batch[j]].sum(axis=0) - tie_tolerance
            for folds, group_statistics in zip(
                fold_groups, energy_statistics[:, batch_index], strict=True
            ):
                raise_if_cancelled()
                prefix_sums[0] = energy_offset
                threading.thread_batch(
                    batch,
                    self.quantized_epsilon,
                    folds,
                    self.beta,
                    pair_energies,
                    prefix_sums,
                    _slice_energy_buffer(folds, fold_energies),
                    group_statistics,
                )
        padded_statistics = energy_statistics.transpose(0, 3, 1, 2, 4).reshape(
            len(fold_groups), row_count, -1
        )
        return padded_statistics[..., :sequence_count]

    def compute_log2_P_nat(self, sequences: NDArray[np.uint8]) -> Floats:
        """Compute log2(P_nat) for each of `sequences`, with identical bits on every CPU."""
        energy_statistics = self.compute_totals(sequences)
        log2_P_nat = np.empty(len(sequences))
        min_energies = energy_statistics[:, threading.MIN_ENERGY_ROW].copy()
        boltzmann_sums = energy_statistics[:, threading.BOLTZMANN_SUM_ROW].copy().view(np.float32)
        threading.compute_log2_P_nat(min_energies, boltzmann_sums, self.beta, log2_P_nat)
        return log2_P_nat

    def compute_competitor_weights(self, sequences: NDArray[np.uint8]) -> Floats:
        """Compute each competitor's relative contribution to 1 - P_nat, summed over `sequences`.

        `sequences` (sequence, site) holds residue codes. The result has one integer per competitor,
        accurate to a factor of two.
        """
        incidence_matrix, pair_codes = self.competitors.incidence
        residues_i, residues_j = sequences.T[
            np.array(np.divmod(pair_codes, self.competitors.length))
        ]
        energies = incidence_matrix @ self.quantized_epsilon[residues_i, residues_j]
        # Fixed-point weights (competitor, sequence): the lowest energy has weight 2^40, and the
        # weights of each sequence are then normalized to sum to about 2^30.
        negative_log2_weights = (
            ((energies - energies.min(axis=0)) * self.beta).clip(max=40).astype(np.int64)
        )
        weights = 2**40 >> negative_log2_weights
        return np.asarray((weights // (weights.sum(axis=0) >> 30)).sum(axis=1))


def _slice_energy_buffer(folds: PackedFolds, fold_energies: NDArray[np.int32]) -> NDArray[np.int32]:
    """Return the buffer rows that `folds` needs: one batch for a single band, or else all folds."""
    band_count, fold_count = folds.shared_contact_counts.shape
    return fold_energies[: FOLD_BATCH_SIZE if band_count == 1 else fold_count]


def compute_native_energies(
    sequences: NDArray[np.uint8], epsilon: Floats, competitors: Competitors
) -> Floats:
    """Compute the energy of each of the ungapped `sequences` (sequence, site) on the native."""
    native_energies = np.zeros(len(sequences))
    residue_codes = sequences.T.astype(np.uint16, order="C")
    for i, j in competitors.native_contacts.T.tolist():
        native_energies += epsilon.take(residue_codes[i] * ALPHABET_SIZE + residue_codes[j])
    return native_energies


def compute_fold_scores(
    sequences: NDArray[np.uint8], epsilon: Floats, competitors: Competitors, T_fold: float = np.inf
) -> FoldScores:
    """Score the native against its `competitors` for each of `sequences` (sequence, site).

    `epsilon` holds the contact energies (amino acid, amino acid), and `T_fold` is the temperature
    at which P_nat is computed.
    """
    is_ungapped = (sequences < ALPHABET_SIZE).all(axis=1)
    ungapped_sequences = sequences[is_ungapped]
    threader = FoldThreader(epsilon, competitors, T_fold)
    native_energy = compute_native_energies(ungapped_sequences, epsilon, competitors)

    tie_tolerance = get_tie_tolerance(competitors)
    energy_statistics = np.ascontiguousarray(  # (row, fold group, sequence)
        threader.compute_totals(ungapped_sequences, tie_tolerance).swapaxes(0, 1)
    )
    reference_energies = energy_statistics[threading.REFERENCE_ENERGY_ROW] + float(tie_tolerance)
    min_energies = energy_statistics[threading.MIN_ENERGY_ROW] + float(tie_tolerance)
    energy_sums, square_sums, boltzmann_sums = (
        energy_statistics[threading.SUM_ROW :].view(np.float32).astype(float)
    )
    group_gaps = np.where(
        np.abs(min_energies) < tie_tolerance, 0, min_energies * threader.energy_resolution
    )
    rank = 1 + energy_statistics[threading.LOWER_ENERGY_COUNT_ROW].sum(axis=0)
    P_nat = (
        expit(-logsumexp(np.log(boltzmann_sums) - group_gaps / T_fold, axis=0))
        if threader.beta
        else 1 / (1 + len(competitors))
    )
    # z uses only the first group, because the near-native folds are a biased sample.
    fold_count = len(competitors.contact_codes[0])
    mean = energy_sums[0] / fold_count
    mean_square = square_sums[0] / fold_count
    sd = np.sqrt((mean_square - mean**2).clip(0))
    z = (reference_energies[0] + mean) / np.where(sd >= tie_tolerance, sd, np.nan)
    gap = group_gaps.min(axis=0)
    is_folded = (rank == 1) & ~(z <= competitors.min_z_score)

    scores = np.full((len(FoldScores._fields), len(sequences)), np.nan)
    for score_row, score_values in zip(
        scores, (native_energy, rank, gap, z, P_nat, is_folded), strict=True
    ):
        score_row[is_ungapped] = score_values
    return FoldScores(*scores)
