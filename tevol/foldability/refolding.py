"""Test whether sequences that fold under the true matrix also fold under an estimated matrix."""

import os
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from tevol.alphabet import AMINO_ACIDS, Floats
from tevol.analysis.assumptions import get_axis_labels
from tevol.analysis.estimation import invert
from tevol.analysis.pipeline import select_default_estimators
from tevol.analysis.validation import get_spec_dict, prepare_dataset
from tevol.errors import InputError
from tevol.foldability.fractions import compute_fraction_stderr, validate_sequence_count
from tevol.foldability.native_ranks import (
    CONDITION_DESCRIPTIONS,
    build_folding_dataset,
    get_threading_conditions,
    get_threading_matrices,
    prepare_threading_dataset,
)
from tevol.kernels.threading import THREADING_BATCH_SIZE
from tevol.model.cell import Cell
from tevol.model.competitors import Competitors, create_competitors
from tevol.model.conformation import strip_coordinate_padding
from tevol.model.contact_graph import ContactGraph
from tevol.model.ensembles import create_ensemble
from tevol.model.matrices import MatrixLike, fill_unobserved_pairs
from tevol.model.screening import compute_foldable_mask
from tevol.progress import TrackedTask, report_progress
from tevol.sampling.base import BLOCK_SIZE
from tevol.sampling.factory import create_sampler
from tevol.storage.schema import CELL_DIMS, PAIR_DIMS

MIN_TEST_SEQUENCE_COUNT = 10
# The indices of the test sequences in a cell's stream. They are beyond the end of any store.
_HELD_OUT_INDICES = range(2**20 * BLOCK_SIZE, (2**20 + 1) * BLOCK_SIZE)
_DRAW_SURPLUS_FACTOR = 4
_REFOLDING_DESCRIPTIONS = CONDITION_DESCRIPTIONS | {
    "refolded": "fraction of the foldable sequences that also fold under the estimate",
    "refolded_stderr": "standard error of refolded, for that estimate",
    "tested": "number of foldable sequences that were tested",
}


@report_progress
def refolding(
    dataset: xr.Dataset,
    fit: MatrixLike | None = None,
    *,
    sequences: int = 1000,
    sample: int | None = None,
    competitors: str | os.PathLike[str] | None = None,
    estimator: Any = None,
    save: str | os.PathLike[str] | None = None,
    allow_unequilibrated: bool = False,
) -> xr.Dataset:
    """Compute the fraction of the foldable sequences that also fold under an estimated matrix.

    The test sequences are held out from every fit. They are the sequences that fold under the true
    matrix, among 10,240 new draws from each cell's ensemble.

    Parameters
    ----------
    dataset
        Cells from `open` or `sample`, or from `from_sequences` with a matrix.
    fit
        A result of `invert`, for these cells or for a pool of them, or any matrix that `thread`
        accepts. By default, `invert` is called on `dataset`.
    sequences
        The maximum number of sequences to test in each cell.
    sample
        The number of competing folds to draw, at least 100. By default all compact folds compete up
        to 27 residues, or 36 in a plane, and 10,000 are drawn for a longer chain.
    competitors
        Instead of `sample`, the path of a file with the moves or the coordinates of one competing
        fold on each line. If both are None and the sweep used such a file, its folds compete.
    estimator
        If `fit` is None, the estimators to use, in any form that `invert` accepts. The default is
        the same as in `analyze`.
    save, allow_unequilibrated
        If `fit` is None, a directory in which to cache the fits, and whether to fit a cell that is
        not equilibrated.

    Returns
    -------
    xarray.Dataset
        The result is lazy for a store.

        - `refolded` (estimator, cell, N_seq): the fraction that fold under the estimate. It is NaN
          if there is no estimate, or if fewer than ten sequences fold under the true matrix.
        - `refolded_stderr`: its standard error due to the sampling of test sequences alone.
        - `tested` (cell): the number of sequences tested.
        - `exact`, `planar`, `equilibrated` and `threshold`, as in `thread`.

    See Also
    --------
    folding : Compute the fraction that fold under the true matrix.

    Examples
    --------
    >>> cell = tevol.sample("MJ", length=18, T_evol=30, N_seq=[100, 1000])
    >>> result = tevol.refolding(cell, estimator=["boltzmann", "pseudolikelihood"], sequences=100)
    >>> result.refolded.to_pandas().round(1)
    N_seq             100   1000
    estimator
    boltzmann          0.6   0.8
    pseudolikelihood   0.7   0.9
    """
    required_variables = "done", "contacts", "residues", "threshold", "T_evol", "replica", "ess"
    cells = prepare_threading_dataset(dataset, sample, competitors, *required_variables)
    validate_sequence_count(sequences)
    selection = get_axis_labels(cells, "selection", 0)
    if selection.any():
        prepare_dataset(dataset, "T_fold", "competitors")  # raises if either variable is missing
    epsilon_true = get_threading_matrices(cells)
    if fit is None:
        estimator = estimator or select_default_estimators(dataset)
        fit = invert(dataset, estimator, save=save, allow_unequilibrated=allow_unequilibrated)
    elif estimator or save or allow_unequilibrated:
        raise InputError(
            "Pass either fit or the fitting options (estimator, save and allow_unequilibrated), "
            f"not both; got fit with estimator={estimator!r:.100}, "
            f"save={'a path' if save else None} and "
            f"allow_unequilibrated={allow_unequilibrated}."
        )
    epsilon = get_threading_matrices(cells, fit)
    # These dimensions, such as estimator and N_seq, index the estimates of one cell.
    estimate_dims = [str(dim) for dim in epsilon.dims if dim not in (*CELL_DIMS, *PAIR_DIMS)]
    seed = get_spec_dict(dataset).get("seed", 0)
    done = cells["done"]
    if done.chunks or epsilon.chunks:
        done = done.chunk(dict.fromkeys(done.dims, 1))
        epsilon = epsilon.chunk({dim: 1 if dim in CELL_DIMS else -1 for dim in epsilon.dims})

    def refold_cell(
        is_done: bool,
        estimates: Floats,
        true_matrix: Floats,
        xyz: Floats,
        contacts: NDArray[np.int32],
        residue_counts: Floats,
        threshold: float,
        T_evol: float,
        replica: int,
        test_competitor_moves: str,
        selection: float,
        T_fold: float,
        selection_competitor_moves: str,
    ) -> tuple[Floats, float]:
        """Return the fraction of test sequences that fold under each matrix of `estimates`.

        `estimates` is (..., aa_i, aa_j), and the other arguments describe one cell of the sweep.
        `xyz` (site, axis) and `contacts` (contact, end) are its padded native conformation.
        `selection_competitor_moves` holds the folds that compete during sampling, and
        `test_competitor_moves` those that compete in the test.

        The second value is the number of test sequences, which all fold under `true_matrix`. Both
        values are NaN if the cell is unfinished, or has no estimate or no conformation.
        """
        fractions = np.full(estimates.shape[:-2], np.nan)
        if not is_done or np.isnan(estimates).all() or np.isnan(xyz).all():
            return fractions, np.nan
        walk = strip_coordinate_padding(xyz)
        graph = ContactGraph.from_padded(len(walk), contacts)
        # The phylogeny is omitted, so that the test sequences are unrelated.
        selection_options: Any = {
            "selection": selection,
            "T_fold": T_fold,
            "competitors": selection_competitor_moves,
        }
        ensemble = create_ensemble(residue_counts, threshold, xyz=xyz, **selection_options)
        cell = Cell(np.array(true_matrix), float(T_evol), graph, ensemble, seed, int(replica))
        test_competitors = create_competitors(walk, sample, str(test_competitor_moves))
        test_sequences = _sample_foldable_sequences(cell, test_competitors, sequences)
        if len(test_sequences) >= min(MIN_TEST_SEQUENCE_COUNT, sequences):
            has_estimate = ~np.isnan(estimates).all(axis=(-2, -1))
            # Use the additive constant of the true matrix. It matters only between folds with
            # different numbers of contacts.
            matrices = [
                fill_unobserved_pairs(
                    estimate - (estimate - true_matrix)[~np.isnan(estimate)].mean()
                )
                for estimate in estimates[has_estimate]
            ]
            is_foldable = compute_foldable_mask(
                test_sequences, np.array(matrices), test_competitors
            )
            fractions[has_estimate] = is_foldable.mean(axis=1)
        return fractions, len(test_sequences)

    conformation_dims = ["site", "axis"], ["contact", "end"]
    refolded_fraction, tested_count = xr.apply_ufunc(
        TrackedTask(refold_cell),
        done,
        epsilon,
        epsilon_true,
        cells["xyz"],
        cells["contacts"],
        cells["residues"].sel(aa_i=list(AMINO_ACIDS)),
        *(
            cells[variable_name]
            for variable_name in ("threshold", "T_evol", "replica", "competitors")
        ),
        selection,
        cells.get("T_fold", np.nan),
        dataset.get("competitors", ""),
        input_core_dims=[
            (),
            [*estimate_dims, *PAIR_DIMS],
            PAIR_DIMS,
            *conformation_dims,
            ["aa_i"],
            *[()] * 7,  # the scalar arguments of `refold_cell`, from `threshold` on
        ],
        output_core_dims=[estimate_dims, ()],
        vectorize=True,
        dask="parallelized",
        output_dtypes=[float, float],
    )
    if "leaves" in cells:
        # The test sequences are unrelated, so the `ess` of a cell with a phylogeny does not apply.
        cells = cells.assign(ess=cells["ess"].where(cells["leaves"] == 1)).drop_vars("leaves")
    stderr = compute_fraction_stderr(cells, refolded_fraction, tested_count.clip(1))
    variables = {"refolded": refolded_fraction, "refolded_stderr": stderr, "tested": tested_count}
    result = build_folding_dataset(
        variables | get_threading_conditions(cells, sample), _REFOLDING_DESCRIPTIONS
    )
    return result.transpose("estimator", *CELL_DIMS, ..., missing_dims="ignore")


def _sample_foldable_sequences(
    cell: Cell, competitors: Competitors, max_count: int
) -> NDArray[np.uint8]:
    """Draw held-out sequences from `cell`, and return up to `max_count` foldable ones.

    A sequence is foldable if its energy is lower on the native fold than on all `competitors`.
    """
    # Under selection, sampling is slow and most sequences fold, so fewer are drawn.
    indices = _HELD_OUT_INDICES[: 2 * max_count] if cell.ensemble.selection else _HELD_OUT_INDICES
    sampler = create_sampler(cell)
    candidates = foldable_sequences = np.empty((0, cell.graph.length), np.uint8)
    threaded_count = 0
    while len(foldable_sequences) < max_count and threaded_count < len(indices):
        # Estimate the number of candidates needed from the fraction that have folded so far.
        missing_count = max_count - len(foldable_sequences)
        batch_size = missing_count * (threaded_count + 1) // (len(foldable_sequences) + 1)
        batch_size += -batch_size % THREADING_BATCH_SIZE
        stop = min(threaded_count + batch_size, len(indices))
        if stop > len(candidates):
            # A longer prefix of the stream must be drawn from its start, so draw a surplus.
            candidates = sampler.sample_sequences(cell, indices[: _DRAW_SURPLUS_FACTOR * stop])
        batch = candidates[threaded_count:stop]
        [is_foldable] = compute_foldable_mask(batch, cell.epsilon[None], competitors)
        foldable_sequences = np.vstack([foldable_sequences, batch[is_foldable]])
        threaded_count = stop
    return foldable_sequences[:max_count]
