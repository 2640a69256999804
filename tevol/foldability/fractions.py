"""Compute the fraction of each ensemble's sequences that fold to the native conformation."""

import numbers
import os
from typing import Any

import numpy as np
import xarray as xr

from tevol.alphabet import AMINO_ACIDS, Floats
from tevol.analysis.assumptions import compute_effective_count
from tevol.errors import InputError
from tevol.foldability.native_ranks import (
    CONDITION_DESCRIPTIONS,
    build_folding_dataset,
    get_threading_matrices,
    prepare_threading_dataset,
    thread_prepared_dataset,
)
from tevol.model.conformation import MIN_COMPACT_LENGTH
from tevol.model.random_energy import estimate_energy_spectrum
from tevol.model.screening import compute_summary_scores
from tevol.progress import TrackedTask, report_progress
from tevol.storage.schema import CELL_DIMS, PAIR_DIMS

_FOLDING_DESCRIPTIONS = CONDITION_DESCRIPTIONS | {
    "folders": "fraction of the sequences that fold",
    "folders_stderr": "standard error of folders",
    "tested": "number of sequences that were threaded",
    "P_nat": "mean P_nat, if exact or among the folds of a file",
    "z": "mean z",
    "E_c": "threshold of the random energy model",
    "under_E_c": "fraction of the sequences with a native energy below E_c",
}


@report_progress
def folding(
    dataset: xr.Dataset,
    *,
    sequences: int = 10_000,
    T_fold: float | None = None,
    sample: int | None = None,
    competitors: str | os.PathLike[str] | None = None,
    allow_unequilibrated: bool = False,
) -> xr.Dataset:
    """Compute the fraction of each cell's sequences that fold.

    A sequence folds if its native has a lower energy than any other compact fold, as in `thread`.

    Parameters
    ----------
    dataset
        Cells from `open` or `sample`, or from `from_sequences` with a matrix.
    sequences
        The maximum number of sequences to test in each cell, starting from the first.
    T_fold
        The temperature of `P_nat`, in the units of the matrix. The default is the sweep's T_fold,
        or else the sd of the matrix.
    sample
        The number of competing folds to draw, at least 100. By default all compact folds compete up
        to 27 residues, or 36 in a plane, and 10,000 are drawn for a longer chain.
    competitors
        Instead of `sample`, the path of a file with the moves or the coordinates of one competing
        fold on each line. If both are None and the sweep used such a file, its folds compete.
    allow_unequilibrated
        Return values for a cell that is not equilibrated. By default its values are NaN.

    Returns
    -------
    xarray.Dataset
        The result is lazy for a store. These variables have the cell dimensions:

        - `folders`, `folders_stderr`: the fraction that fold, and its binomial standard error.
        - `tested`: the number of sequences tested.
        - `z`, `P_nat`: the means of these variables of `thread`. `P_nat` is NaN if the competitors
          are a sample of the folds.
        - `E_c`, `under_E_c`: the estimate from `threshold`, in the units of the matrix, and the
          fraction of the sequences whose native energy is below it.
        - `T_fold`, `exact`, `planar`, `equilibrated` and `threshold`, as in `thread`.

    See Also
    --------
    refolding : Test whether the sequences also fold under an estimated matrix.
    plot.folding : Plot the fractions against T_evol.

    Examples
    --------
    >>> cell = tevol.sample("MJ", length=18, T_evol=20, N_seq=200)
    >>> result = tevol.folding(cell)
    >>> print(f"{result.folders:.2f} ± {result.folders_stderr:.2f}")
    0.34 ± 0.03
    """
    dataset = prepare_threading_dataset(
        dataset, sample, competitors, "sequences", "residues", "ess", "N_seq"
    )
    validate_sequence_count(sequences)
    scores = thread_prepared_dataset(
        dataset.isel(sequence=slice(sequences)), None, T_fold, sample, compute_summary_scores
    )
    scores = scores.reset_coords("planar")
    conditions = {
        variable_name: scores[variable_name]
        for variable_name in CONDITION_DESCRIPTIONS
        if variable_name in scores
    }
    E_c = xr.apply_ufunc(
        TrackedTask(_compute_cell_threshold),
        get_threading_matrices(dataset),
        dataset["residues"].sel(aa_i=list(AMINO_ACIDS)),
        dataset["length"].where(dataset["xyz"].notnull().any(["site", "axis"])),
        conditions["planar"],
        input_core_dims=[PAIR_DIMS, ["aa_i"], (), ()],
        vectorize=True,
        dask="parallelized",
        output_dtypes=[float],
    )
    tested_count = scores.sizes["sequence"]
    has_scores = scores["energy"].notnull().all("sequence")
    is_usable = has_scores & ((dataset["equilibrated"] == 1) | allow_unequilibrated)
    foldable_fraction = scores["folds"].mean("sequence", skipna=False)
    statistics = {
        "folders": foldable_fraction,
        "folders_stderr": compute_fraction_stderr(dataset, foldable_fraction, tested_count),
        "P_nat": scores["P_nat"]
        .mean("sequence", skipna=False)
        .where(scores["exact"] | (dataset["competitors"] != "")),
        "z": scores["z"].sum("sequence")
        / scores["z"].count("sequence").where(lambda score_count: score_count > 0),
        "under_E_c": (scores["energy"] < E_c).mean("sequence").where(E_c.notnull()),
    }
    variables = {
        variable_name: statistic.where(is_usable) for variable_name, statistic in statistics.items()
    }
    variables |= {"tested": is_usable * tested_count, "E_c": E_c}
    return build_folding_dataset(variables | conditions, _FOLDING_DESCRIPTIONS).transpose(
        *CELL_DIMS, missing_dims="ignore"
    )


def compute_fraction_stderr(
    dataset: xr.Dataset, fraction: xr.DataArray, sequence_count: int | xr.DataArray
) -> xr.DataArray:
    """Compute the binomial standard error of a `fraction` of `sequence_count` sequences.

    The sample size is reduced according to each cell's `ess` in `dataset`, unless that is NaN.
    """
    effective_count = compute_effective_count(sequence_count, dataset)
    # The pseudocounts give a fraction of 0 or 1 a nonzero error.
    p = (fraction * effective_count + 1) / (effective_count + 2)
    return (p * (1 - p) / effective_count) ** 0.5


def validate_sequence_count(sequences: Any) -> None:
    """Raise InputError unless `sequences` is a positive integer."""
    if not (isinstance(sequences, numbers.Integral) and int(sequences) > 0):
        raise InputError(f"sequences must be a positive integer, got {sequences!r}.")


def _compute_cell_threshold(
    epsilon: Floats, residue_counts: Floats, length: float, planar: bool
) -> float:
    """Estimate E_c, the lowest competitor energy expected by chance, for one cell of a sweep.

    `epsilon` (amino acid, amino acid) holds the contact energies. `residue_counts` (amino acid) is
    the fixed composition, or NaN for a free one. `planar` selects the square lattice. The result is
    NaN if the chain `length` is NaN or less than MIN_COMPACT_LENGTH.
    """
    if not length >= MIN_COMPACT_LENGTH:
        return np.nan
    fixed_counts = None if np.isnan(residue_counts).any() else residue_counts.astype(np.int64)
    return estimate_energy_spectrum(epsilon, int(length), fixed_counts, bool(planar)).E_c
