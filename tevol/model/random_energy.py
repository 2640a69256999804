"""Estimate E_c, the expected energy of a random sequence's lowest compact fold.

The matrix is decomposed as ε(a, b) = mean + h(a) + h(b) + J(a, b), where h and J average to zero
over the composition. The energy varies between folds through J, because their contacts differ, and
through h, because each residue's number of contacts differs. The random energy model treats the
energies of the M folds as independent normal variables with that variance.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri_exp

from tevol.errors import InputError
from tevol.model.compact import (
    LatticeShape,
    build_compact_walk,
    compute_compact_contact_codes,
    is_enumerable,
)
from tevol.model.conformation import MAX_LENGTH, MIN_COMPACT_LENGTH
from tevol.model.matrices import Matrix

_FOLD_SAMPLE_SIZE = 1000


class CompactFoldStatistics(NamedTuple):
    """The statistics of the M compact folds of one length, which do not depend on the matrix."""

    log_count: float  # ln M
    contact_count: int  # per fold
    contact_variance: float  # Σ p (1 - p) over residue pairs, where p is the contact frequency
    degree_variance: float  # Σ over residues of the variance of their number of contacts

    @property
    def z_c(self) -> float:
        """The number of sd below the mean at which one of M folds is expected; about √(2 ln M)."""
        return float(-ndtri_exp(-self.log_count))


class EnergySpectrum(NamedTuple):
    """The normal distribution of a random sequence's energy over the compact folds."""

    mean: float
    sd: float
    z_c: float

    @property
    def E_c(self) -> float:
        """The threshold, `mean` - `z_c` x `sd`, in the units of the matrix."""
        # E_c can determine a cell's random stream, so drop the digits that depend on the CPU.
        return float(f"{self.mean - self.z_c * self.sd:.5g}")


def validate_compact_length(length: Any) -> int:
    """Return `length` as an int, or raise `InputError` if no compact fold has that length."""
    if np.shape(length) or np.asarray(length).dtype.kind not in "iuf":
        raise InputError(f"length must be a single integer, got {length!r}.")
    if np.asarray(length).item() not in range(MIN_COMPACT_LENGTH, MAX_LENGTH + 1):
        raise InputError(
            f"length is {length}; expected an integer, as compact folds have from "
            f"{MIN_COMPACT_LENGTH} to {MAX_LENGTH:,} residues."
        )
    return int(length)


@functools.lru_cache(maxsize=2 * MAX_LENGTH)
def compute_compact_fold_statistics(length: int, planar: bool) -> CompactFoldStatistics:
    """Compute the contact statistics of the compact folds of `length` residues.

    The folds are enumerated if there are few enough, and sampled otherwise. `planar` selects the
    square lattice instead of the cubic lattice.
    """
    length = validate_compact_length(length)
    shape = LatticeShape(build_compact_walk(length, planar))
    is_enumerated = is_enumerable(length, planar)
    contact_codes = compute_compact_contact_codes(
        length, planar, None if is_enumerated else _FOLD_SAMPLE_SIZE
    )
    contact_frequencies = np.bincount(contact_codes.ravel()) / len(contact_codes)
    # Both ends of every contact, as flat indices into an array (fold, residue).
    endpoints = (
        np.hstack(np.divmod(contact_codes, length))
        + length * np.arange(len(contact_codes))[:, None]
    )
    degrees = np.bincount(endpoints.ravel(), minlength=len(contact_codes) * length).reshape(
        -1, length
    )
    log_count = math.log(len(contact_codes)) if is_enumerated else shape.estimate_log_walk_count()
    contact_variance = (contact_frequencies * (1 - contact_frequencies)).sum()
    degree_variance = degrees.var(axis=0).sum()
    return CompactFoldStatistics(
        log_count, contact_codes.shape[1], contact_variance, degree_variance
    )


def estimate_energy_spectrum(
    epsilon: Matrix, length: int, residue_counts: NDArray[np.int64] | None, planar: bool
) -> EnergySpectrum:
    """Estimate the distribution of a random sequence's energy over the compact folds.

    Parameters
    ----------
    epsilon
        The contact energies (amino acid, amino acid).
    length
        The number of residues in the chain.
    residue_counts
        The count of each amino acid, or None for a free composition with uniform frequencies.
    planar
        Whether the folds are on the square lattice, instead of the cubic lattice.

    Returns
    -------
    EnergySpectrum
        The distribution, in the units of `epsilon`.
    """
    statistics = compute_compact_fold_statistics(length, planar)
    if residue_counts is None:
        frequencies = np.full(len(epsilon), 1 / len(epsilon))
    else:
        frequencies = residue_counts / length
    # Decompose epsilon(a, b) = mean + h(a) + h(b) + J(a, b) into fields h and couplings J.
    mean = frequencies @ epsilon @ frequencies
    h = epsilon @ frequencies - mean
    J = epsilon - mean - h - h[:, None]
    variance = statistics.contact_variance * (
        frequencies @ J**2 @ frequencies
    ) + statistics.degree_variance * (frequencies @ h**2)
    if residue_counts is not None:  # a residue has no contact with itself
        mean = (length * mean - frequencies @ epsilon.diagonal()) / (length - 1)
    return EnergySpectrum(
        float(statistics.contact_count * mean), math.sqrt(variance), statistics.z_c
    )
