"""The Cramér-Rao bound: the minimum expected error of an unbiased estimator."""

import numbers
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from tevol.alphabet import DISTINCT_PAIRS, Floats
from tevol.analysis.assumptions import collect_input_warnings, is_boltzmann
from tevol.analysis.blockwise import Output, map_blocks
from tevol.analysis.cache import BOUND_VERSION, create_cache_directory, load_or_compute
from tevol.analysis.cells import CellReader, CellSource, recount_selected_sequences, validate_counts
from tevol.analysis.comparison import compute_comparison_mask, validate_seen_at_least
from tevol.analysis.costs import choose_cell_chunks, estimate_bound_seconds
from tevol.analysis.validation import (
    has_all_counted_sequences,
    match_matrices_to_cells,
    prepare_dataset,
    sort_by_alphabet,
)
from tevol.errors import InputError, emit_warning
from tevol.estimators.bound import compute_cell_bounds
from tevol.estimators.metrics import METRICS
from tevol.progress import report_progress
from tevol.storage.schema import PAIR_DIMS


def has_bound(dataset: xr.Dataset) -> xr.DataArray:
    """Test whether the bound applies to each cell: a Boltzmann ensemble at a finite T_evol.

    At an infinite T_evol, the sequences carry no information about the matrix.
    """
    return is_boltzmann(dataset) & (dataset["T_evol"] < np.inf)


@report_progress
def bound(
    dataset: xr.Dataset,
    *,
    error: float | None = None,
    attractive: bool = False,
    seen_at_least: int = 1,
    save: str | os.PathLike[str] | None = None,
    allow_unequilibrated: bool = False,
) -> xr.Dataset:
    """Compute the minimum expected error of an unbiased estimator on each cell's sequences.

    This is the Cramér-Rao bound on the `error` of `compare`, for N_seq independent sequences and
    over the same pairs.

    Parameters
    ----------
    dataset
        Cells from `open`, `sample` or `pool`, or from `from_sequences` with a matrix.
    error
        A target error, in the units of the matrix. If given, also return the number of independent
        sequences that reach it.
    attractive
        Include only the pairs whose true energy is negative.
    seen_at_least
        Include only the pairs that were observed in contact at least this many times.
    save
        A local directory that caches the results, for reuse by later calls.
    allow_unequilibrated
        Return values for cells that are not equilibrated, or for which the bound's own sample is
        not. By default they are NaN.

    Returns
    -------
    xarray.Dataset
        The result is lazy for a store. It is NaN for a cell whose sequences are selected, related,
        sampled under a threshold E_c, or sampled at an infinite T_evol.

        - `bound` (cell, N_seq): the minimum rms error, in the units of the matrix.
        - `N_seq_needed` (cell): given an `error`, the number of sequences that reach it.
        - `pairs_covered` (cell): the number of distinct pairs to which `N_seq_needed` applies. They
          are the pairs with an expected count of at least 1 in 10,000 sequences.

    Raises
    ------
    InputError
        If the bound applies to none of the cells.

    See Also
    --------
    analyze : Return the bound together with each estimator's error.

    Notes
    -----
    The Fisher information about ε/T is the covariance of a sequence's contact counts under the true
    matrix. The error of a single sample fluctuates about the bound. If most pairs are observed at
    most once, a biased estimator can have a smaller error.

    Examples
    --------
    >>> cell = tevol.sample("MJ2", length=27, T_evol=80, N_seq=[1000, 10_000])
    >>> tevol.bound(cell).bound.values.round(1)
    array([10.1,  3.2])
    """
    dataset = prepare_dataset(dataset, "counts", "T_evol", "epsilon_true", "N_seq")
    applicable_mask = has_bound(dataset)
    if not applicable_mask.any():
        raise InputError(
            "The bound requires unrelated sequences from a Boltzmann ensemble at a finite T_evol, "
            "but every cell has a threshold E_c, selection, a phylogeny or T_evol=inf."
        )
    if error is not None and not (isinstance(error, numbers.Real) and 0 < error < np.inf):
        raise InputError(f"The target error must be a positive finite number, got error={error!r}.")
    if "N_seq" not in dataset.dims:
        dataset = dataset.assign(counts=dataset["counts"].expand_dims("N_seq"))
        options: dict[str, Any] = {"attractive": attractive, "seen_at_least": seen_at_least}
        options |= {"error": error, "save": save, "allow_unequilibrated": allow_unequilibrated}
        return bound(dataset, **options).squeeze("N_seq")
    for message in collect_input_warnings(dataset):
        emit_warning(message)
    validate_seen_at_least(seen_at_least)
    has_all_sequences = has_all_counted_sequences(dataset)
    dataset = recount_selected_sequences(dataset)
    core_dims = "N_seq", *PAIR_DIMS
    source = CellSource(dataset, core_dims)
    calculator = _BoundCalculator(
        source,
        dataset["N_seq"].to_numpy(),
        create_cache_directory(save),
        error,
        attractive,
        seen_at_least,
        has_all_sequences,
        allow_unequilibrated,
    )
    descriptions = {"bound": METRICS["bound"].description}
    if error is not None:
        descriptions["N_seq_needed"] = f"for an error of {error:g}"
        descriptions["pairs_covered"] = "distinct pairs that N_seq_needed is for"
    result = map_blocks(
        calculator.compute_block,
        {
            "counts": sort_by_alphabet(dataset["counts"]),
            "cell_numbers": source.create_cell_numbers(),
            "truth": match_matrices_to_cells(dataset, dataset["epsilon_true"]),
            "T_evol": dataset["T_evol"],
            "is_applicable": applicable_mask,
            "equilibrated": dataset["equilibrated"],
        },
        {name: Output(float, ("N_seq",) if name == "bound" else ()) for name in descriptions},
        name="bound",
        core_dims=core_dims,
        chunks=choose_cell_chunks(dataset),
        seconds=estimate_bound_seconds(dataset),
    )
    for variable_name, description in descriptions.items():
        result[variable_name].attrs = {"long_name": description}
    return result


@dataclass(frozen=True)
class _BoundCalculator:
    """The block function of `bound`, with that function's options."""

    source: CellSource
    N_seq: NDArray[np.int64]
    cache_directory: Path | None
    target_error: float | None
    attractive: bool
    seen_at_least: int
    has_all_sequences: bool
    allow_unequilibrated: bool

    def compute_block(
        self,
        *,
        counts: Floats,
        cell_numbers: NDArray[np.int64],
        truth: Floats,
        T_evol: Floats,
        is_applicable: NDArray[np.bool_],
        equilibrated: NDArray[Any],
    ) -> dict[str, Floats]:
        """Return the variables of `bound` for a block. `counts` is (..., N_seq, a, b)."""
        is_usable = is_applicable & ((equilibrated == 1) | self.allow_unequilibrated)
        is_usable &= counts.sum(axis=(-3, -2, -1)) > 0
        results = {
            "bound": np.full(counts.shape[:-2], np.nan),
            "N_seq_needed": np.full(is_usable.shape, np.nan),
            "pairs_covered": np.full(is_usable.shape, np.nan),
        }
        arguments = cell_numbers, is_usable, counts, truth, T_evol
        self.source.map_cells(self._compute_cell, results, *arguments)
        return results

    def _compute_cell(
        self, cell: CellReader, is_usable: bool, counts: Floats, truth: Floats, T_evol: float
    ) -> dict[str, Any]:
        """Compute the variables of `bound` for one cell, or load its saved bounds."""
        if not is_usable:
            return {}
        N_seq = self.N_seq
        data = cell.create_data(counts[N_seq.argmax()], int(N_seq.max()))
        theta = truth[DISTINCT_PAIRS] / T_evol
        if not self.has_all_sequences:  # the bound is for as many sequences as were selected
            N_seq = np.array([cell.read_alignments(size)[0].total_weight for size in N_seq])
        matrix_masks = compute_comparison_mask(counts, truth, self.attractive, self.seen_at_least)
        pair_masks = matrix_masks[:, *DISTINCT_PAIRS]

        def compute_bounds() -> tuple[Any, ...]:
            validate_counts(data)
            return compute_cell_bounds(
                data,
                theta,
                N_seq,
                pair_masks,
                attractive=self.attractive,
                # A saved bound must also serve a later call that has a target error.
                include_single_sequence_bound=bool(self.target_error or self.cache_directory),
            )

        cache_inputs = BOUND_VERSION, theta, N_seq, pair_masks, self.attractive
        rms_bounds, single_sequence_bound, covered_pair_count, is_equilibrated = load_or_compute(
            self.cache_directory, "bound", data, compute_bounds, *cache_inputs
        )
        if not (is_equilibrated or self.allow_unequilibrated):
            return {}
        results = {"bound": rms_bounds * T_evol, "pairs_covered": covered_pair_count}
        if self.target_error is not None:
            sequence_count = (single_sequence_bound * T_evol / self.target_error) ** 2
            results["N_seq_needed"] = np.maximum(sequence_count, 1)
        return results
