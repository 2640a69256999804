"""Shortcuts for callers of `compute_fold_scores` that need only some of its scores.

They classify every sequence exactly as `compute_fold_scores` does, and call it where they do not
apply, as for a long chain.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import ALPHABET_SIZE, Floats
from tevol.blas import limit_blas_threads
from tevol.cancellation import raise_if_cancelled
from tevol.kernels import threading
from tevol.kernels.portable_math import LN2
from tevol.kernels.simd import copy_aligned
from tevol.kernels.threading import THREADING_BATCH_SIZE, PackedFolds
from tevol.model.competitors import Competitors
from tevol.model.threading import (
    FoldScores,
    compute_fold_scores,
    compute_native_energies,
    get_tie_tolerance,
    quantize_energies,
)

_SEQUENCE_BATCH_SIZE = 16 * THREADING_BATCH_SIZE  # limits the size of arrays (pair, sequence)
# Up to this length, a chain has at most 1,024 possible contacts, so the kernels see a single band.
_MAX_SCREENED_LENGTH = 64
_Z_TOLERANCE = 0.01  # far exceeds the rounding error of z in `compute_fold_scores`
# The sum of 2^20 weights within 2^±105 stays in the normal range of float32.
_MAX_LOG2_WEIGHT = 105
_LOG2_WEIGHT_TOLERANCE = 1e-4  # exceeds the rounding error of a product of float32 weights


def compute_foldable_mask(
    sequences: NDArray[np.uint8], matrices: Floats, competitors: Competitors
) -> NDArray[np.bool_]:
    """Return whether each sequence folds under each matrix, as an array (matrix, sequence).

    `sequences` (sequence, site) holds residue codes without gaps, and `matrices` (matrix, amino
    acid, amino acid) holds contact energies.

    Each test sees only the sequences that the cheaper ones left undecided: first the folds nearest
    to the native, then z, then all folds with 16-bit energies, and last with 32-bit energies.
    """
    if _can_screen(competitors):
        return _classify_sequences(sequences, matrices, competitors)
    is_foldable = np.ones((len(matrices), len(sequences)), bool)
    for mask, matrix in zip(is_foldable, matrices, strict=True):
        if (near_native := competitors.near_native_competitors) is not None:
            mask[:] = compute_fold_scores(sequences, matrix, near_native).rank == 1
        mask[mask.copy()] = compute_fold_scores(sequences[mask], matrix, competitors).folds == 1
    return is_foldable


def _can_screen(competitors: Competitors) -> bool:
    return competitors.compact_folds is not None and competitors.length <= _MAX_SCREENED_LENGTH


def _classify_sequences(
    sequences: NDArray[np.uint8],
    matrices: Floats,
    competitors: Competitors,
    z: Floats | None = None,
) -> NDArray[np.bool_]:
    """Compute `compute_foldable_mask`, given any known z-scores `z` (matrix, sequence)."""
    screen = _GapScreen(sequences, matrices, competitors)
    is_foldable = np.zeros((len(matrices), len(sequences)), bool)
    is_foldable.flat[screen.select_below_nearest_folds(np.arange(is_foldable.size))] = True
    if z is None:
        z = np.full(is_foldable.shape, np.inf)
        if not competitors.is_complete:  # otherwise any z is sufficient
            for z_row, mask, epsilon in zip(z, is_foldable, matrices, strict=True):
                z_row[mask] = _compute_z_scores(sequences[mask], epsilon, competitors)
    z_excess = z - competitors.min_z_score
    trials = np.flatnonzero(is_foldable & ~(z_excess < -_Z_TOLERANCE))
    is_foldable[:] = False
    is_foldable.flat[screen.select_below_main_group(trials)] = True
    is_borderline = is_foldable & (z_excess <= _Z_TOLERANCE)
    for index in np.flatnonzero(is_borderline.any(axis=1)):
        scores = compute_fold_scores(sequences[is_borderline[index]], matrices[index], competitors)
        is_foldable[index, is_borderline[index]] = scores.folds == 1
    return is_foldable


class _GapScreen:
    """The energy gaps of trials. A trial is a flat index into an array (matrix, sequence)."""

    def __init__(
        self, sequences: NDArray[np.uint8], matrices: Floats, competitors: Competitors
    ) -> None:
        self._sequences = sequences
        self._competitors = competitors
        contact_count = competitors.max_contact_count
        energies = np.array([quantize_energies(matrix, contact_count)[0] for matrix in matrices])
        # All folds have `contact_count` contacts, so a shift does not change the gaps.
        energies -= energies.min(axis=(1, 2), keepdims=True)
        # This range includes the zero energy of the padding code, so that one coarse unit is at
        # least 2^13 fine units, which exceeds the tie tolerance.
        max_energies = energies.max(axis=(1, 2), keepdims=True).clip(1)
        energies = energies[:, :ALPHABET_SIZE, :ALPHABET_SIZE]
        self._fine_energies = energies.astype(np.uint32)
        max_coarse_energy = np.iinfo(np.uint16).max // contact_count
        self._coarse_energies = np.rint(energies / max_energies * max_coarse_energy).astype(
            np.uint16
        )

    def select_below_nearest_folds(self, trials: NDArray[np.intp]) -> NDArray[np.intp]:
        """Return those of `trials` in which the native is below all of `nearest_fold_groups`."""
        tie_tolerance = get_tie_tolerance(self._competitors)
        for folds in self._competitors.nearest_fold_groups:
            trials = trials[self._compute_gaps(trials, self._fine_energies, folds) >= tie_tolerance]
        return trials

    def select_below_main_group(self, trials: NDArray[np.intp]) -> NDArray[np.intp]:
        """Return those of `trials` in which the native is below all folds of `fold_groups[0]`."""
        competitors = self._competitors
        tie_tolerance = get_tie_tolerance(competitors)
        folds = competitors.fold_groups[0]
        coarse_gaps = self._compute_gaps(trials, self._coarse_energies, folds)
        # Rounding changes a gap by at most one coarse unit per contact.
        max_error = competitors.max_contact_count + 1
        close_trials = trials[np.abs(coarse_gaps) <= max_error]
        fine_gaps = self._compute_gaps(close_trials, self._fine_energies, folds)
        return np.append(trials[coarse_gaps > max_error], close_trials[fine_gaps >= tie_tolerance])

    def _compute_gaps(
        self, trials: NDArray[np.intp], energies: NDArray[Any], folds: PackedFolds
    ) -> NDArray[np.int64]:
        """Compute the minimum energy over `folds` minus the native energy, for each of `trials`.

        `energies` (matrix, amino acid, amino acid) has the dtype uint16 or uint32.
        """
        contact_count = self._competitors.max_contact_count
        partial_sums = copy_aligned(np.zeros((contact_count + 1, THREADING_BATCH_SIZE), np.uint32))
        pairs = np.vstack([self._competitors.native_contacts.T, folds.pairs])
        gaps = np.empty(len(trials), np.int64)
        for batch in _iter_batch_slices(len(trials)):
            matrix_indices, sequence_indices = np.divmod(trials[batch], len(self._sequences))
            pair_indices = _compute_pair_indices(self._sequences[sequence_indices], pairs)
            native_energies, pair_energies = np.split(
                energies.take(pair_indices + matrix_indices * ALPHABET_SIZE**2), [contact_count]
            )
            tables = _split_into_tables(pair_energies).view(np.uint32)
            min_energies = np.full((len(tables), THREADING_BATCH_SIZE), 2**32 - 1, np.uint32)
            for table, table_minima in zip(tables, min_energies, strict=True):
                raise_if_cancelled()
                threading.compute_min_energies(
                    folds, table, partial_sums, energies.dtype == np.uint16, table_minima
                )
            gaps[batch] = min_energies.view(energies.dtype).ravel()[: len(matrix_indices)]
            gaps[batch] -= native_energies.sum(axis=0, dtype=np.int64)
        return gaps


def compute_summary_scores(
    sequences: NDArray[np.uint8], epsilon: Floats, competitors: Competitors, T_fold: float
) -> FoldScores:
    """Compute the scores of `compute_fold_scores`, except that `rank` and `gap` may be NaN.

    `z` and `P_nat` agree with that function to its float32 rounding error.
    """
    has_gaps = (sequences >= ALPHABET_SIZE).any()
    if (
        has_gaps
        or not _can_screen(competitors)
        or (T_fold < np.inf and not competitors.is_complete)
    ):
        return compute_fold_scores(sequences, epsilon, competitors, T_fold)
    if T_fold == np.inf:
        z = _compute_z_scores(sequences, epsilon, competitors)
        [is_foldable] = _classify_sequences(sequences, epsilon[None], competitors, z[None])
        P_nat = np.full(len(sequences), 1 / (1 + len(competitors)))
        native_energies = compute_native_energies(sequences, epsilon, competitors)
        return _create_summary_scores(native_energies, z, P_nat, is_foldable)
    scores = np.empty((len(FoldScores._fields), len(sequences)))
    for batch in _iter_batch_slices(len(sequences)):
        scores[:, batch] = _compute_scores_from_weights(
            sequences[batch], epsilon, competitors, T_fold
        )
    return FoldScores(*scores)


def _compute_scores_from_weights(
    sequences: NDArray[np.uint8], epsilon: Floats, competitors: Competitors, T_fold: float
) -> Floats:
    """Compute `compute_summary_scores` as an array (score, sequence), against all compact folds.

    A fold's Boltzmann weight is the product of its contacts' weights, so no exponential is needed
    per fold. A sequence whose weights could overflow float32 is passed to `compute_fold_scores`.
    """
    [folds] = competitors.fold_groups
    contact_count = competitors.max_contact_count
    pair_indices = _compute_pair_indices(sequences, folds.pairs)
    pair_energies = epsilon.take(pair_indices)  # (pair, sequence)
    beta = 1 / (T_fold * LN2)
    # A fold's energy lies between the sums of the lowest and of the highest pair energies.
    sorted_energies = np.sort(pair_energies.T).T
    lowest, highest = sorted_energies[:contact_count], sorted_energies[-contact_count:]
    midrange = (lowest + highest).mean(axis=0) / 2
    max_deviations = np.clip([midrange - lowest, highest - midrange], 0, None).sum(axis=1)
    is_in_range = max_deviations.max(axis=0) * beta < _MAX_LOG2_WEIGHT
    log2_weights = (midrange - pair_energies) * beta

    scores = np.full((len(FoldScores._fields), len(sequences)), np.nan)
    if not is_in_range.all():
        scores[:, ~is_in_range] = compute_fold_scores(
            sequences[~is_in_range], epsilon, competitors, T_fold
        )
    if not is_in_range.any():
        return scores
    sequences = sequences[is_in_range]
    native_energies = compute_native_energies(sequences, epsilon, competitors)
    native_log2_weights = (contact_count * midrange[is_in_range] - native_energies) * beta
    log2_sums, log2_maxima = (
        _compute_log2_weight_statistics(log2_weights[:, is_in_range], competitors)
        - native_log2_weights
    )
    tie_energy = _compute_tie_energy(epsilon, competitors)
    is_foldable = log2_maxima < 0
    is_close = np.abs(log2_maxima) <= _LOG2_WEIGHT_TOLERANCE + 2 * tie_energy * beta
    if is_close.any():
        [is_foldable[is_close]] = compute_foldable_mask(
            sequences[is_close], epsilon[None], competitors
        )

    z = _compute_z_scores(sequences, epsilon, competitors)
    P_nat = np.exp2(-np.logaddexp2(0, log2_sums))
    scores[:, is_in_range] = _create_summary_scores(native_energies, z, P_nat, is_foldable)
    return scores


def _create_summary_scores(
    energy: Floats, z: Floats, P_nat: Floats, is_foldable: NDArray[np.bool_]
) -> FoldScores:
    """Create `FoldScores` from arrays (sequence), with NaN for `rank` and `gap`."""
    rank, gap = np.full((2, len(energy)), np.nan)
    return FoldScores(energy, rank, gap, z, P_nat, is_foldable.astype(float))


def _compute_log2_weight_statistics(log2_weights: Floats, competitors: Competitors) -> Floats:
    """Compute log2 of the sum and of the maximum of the competitors' weights, as (2, sequence).

    `log2_weights` (pair, sequence) holds log2 of the Boltzmann weight of each possible contact.
    """
    [folds] = competitors.fold_groups
    tables = _split_into_tables(np.exp2(log2_weights).astype(np.float32))
    partial_products = copy_aligned(
        np.ones((competitors.max_contact_count + 1, THREADING_BATCH_SIZE), np.float32)
    )
    statistics = np.zeros((len(tables), 2, THREADING_BATCH_SIZE), np.float32)
    for table, table_statistics in zip(tables, statistics, strict=True):
        raise_if_cancelled()
        threading.accumulate_fold_weights(folds, table, partial_products, table_statistics)
    sequence_statistics = statistics.swapaxes(0, 1).reshape(2, -1)[:, : log2_weights.shape[1]]
    return np.asarray(np.log2(sequence_statistics, dtype=float))


@limit_blas_threads()
def _compute_z_scores(
    sequences: NDArray[np.uint8], epsilon: Floats, competitors: Competitors
) -> Floats:
    """Compute z for each of `sequences` from the contact moments, without threading."""
    assert competitors.compact_folds is not None
    pairs, frequencies, covariance = competitors.compact_folds.contact_moments
    mean, variance = np.empty((2, len(sequences)))
    for batch in _iter_batch_slices(len(sequences)):
        pair_energies = epsilon.astype(float).take(_compute_pair_indices(sequences[batch], pairs))
        mean[batch] = frequencies @ pair_energies
        # All folds have equally many contacts, so centering only limits the cancellation error.
        pair_energies -= mean[batch] / competitors.max_contact_count
        variance[batch] = np.einsum("ps,ps->s", covariance @ pair_energies, pair_energies)
    mean_gap = mean - compute_native_energies(sequences, epsilon, competitors)
    fold_count = len(competitors.contact_codes[0])
    if fold_count < len(competitors.compact_folds.contact_maps):  # remove the native's contribution
        variance = (variance - mean_gap**2 / fold_count) * (1 + 1 / fold_count)
        mean_gap *= 1 + 1 / fold_count
    sd = np.sqrt(variance.clip(0))
    return mean_gap / np.where(sd >= _compute_tie_energy(epsilon, competitors), sd, np.nan)


def _compute_tie_energy(epsilon: Floats, competitors: Competitors) -> float:
    """Compute the energy difference below which `compute_fold_scores` treats folds as tied."""
    _, energy_resolution = quantize_energies(epsilon, competitors.max_contact_count)
    return get_tie_tolerance(competitors) * energy_resolution


def _compute_pair_indices(sequences: NDArray[np.uint8], pairs: NDArray[Any]) -> NDArray[np.uint16]:
    """Compute flat indices (pair, sequence) into a contact matrix, for site `pairs` (pair, 2)."""
    residue_codes = sequences.T.astype(np.uint16, order="C")
    return np.asarray(residue_codes[pairs[:, 0]] * ALPHABET_SIZE + residue_codes[pairs[:, 1]])


def _split_into_tables(pair_values: NDArray[Any]) -> NDArray[Any]:
    """Split `pair_values` (pair, sequence) into aligned kernel inputs (table, pair, lane).

    A row has THREADING_BATCH_SIZE 32-bit words, and the last table is padded with zeros.
    """
    lane_count = THREADING_BATCH_SIZE * 4 // pair_values.itemsize
    padded_values = np.pad(pair_values, [(0, 0), (0, -pair_values.shape[1] % lane_count)])
    return copy_aligned(padded_values.reshape(len(pair_values), -1, lane_count).swapaxes(0, 1))


def _iter_batch_slices(item_count: int) -> Iterator[slice]:
    """Yield the slices that split `item_count` items into batches of _SEQUENCE_BATCH_SIZE."""
    for start in range(0, item_count, _SEQUENCE_BATCH_SIZE):
        yield slice(start, start + _SEQUENCE_BATCH_SIZE)
