"""Thread sequences onto the compact folds, and rank the native fold among them by energy."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from tevol.alphabet import Floats
from tevol.analysis.validation import (
    get_max_length,
    get_spec_dict,
    match_matrices_to_cells,
    prepare_dataset,
)
from tevol.cancellation import raise_if_cancelled
from tevol.errors import InputError, emit_warning
from tevol.model.compact import is_enumerable
from tevol.model.competitors import (
    Competitors,
    create_competitors,
    describe_unsupported_native,
    validate_competitor_options,
    warn_if_not_compact,
)
from tevol.model.conformation import is_planar, strip_coordinate_padding
from tevol.model.conformation_files import read_competitors
from tevol.model.matrices import MatrixLike, fill_unobserved_pairs
from tevol.model.threading import (
    FoldScores,
    compute_default_T_fold,
    compute_fold_scores,
    validate_T_fold,
)
from tevol.progress import TrackedTask, report_progress
from tevol.storage.provenance import Provenance
from tevol.storage.schema import CELL_DIMS, PAIR_DIMS, select_pooled_dims

type ScoreFunction = Callable[[NDArray[np.uint8], Floats, Competitors, float], FoldScores]

# The long_name of each variable that records the conditions under which a result was obtained.
CONDITION_DESCRIPTIONS = {
    "T_fold": "folding temperature",
    "exact": "the competitors are all the compact folds, and not a sample or a file",
    "planar": "the native and its competitors lie in a plane",
    "equilibrated": "the ensemble passed its diagnostics",
    "threshold": "E_c, if sampling was restricted to energies below it",
}
# The long_name of each field of `FoldScores`, in the order of the fields.
FOLD_SCORE_DESCRIPTIONS = {
    "energy": "native energy",
    "rank": "rank of the native, with tied competitors ranked before it",
    "gap": "lowest competitor energy minus native energy",
    "z": "mean competitor energy minus native energy, divided by the competitors' sd",
    "P_nat": "Boltzmann probability of the native at T_fold",
    "folds": "1 if the native is the unique ground state, else 0",
}


@report_progress
def thread(
    dataset: xr.Dataset,
    matrix: MatrixLike | None = None,
    *,
    T_fold: float | None = None,
    sample: int | None = None,
    competitors: str | os.PathLike[str] | None = None,
) -> xr.Dataset:
    """Rank each sequence's native fold among the compact folds, by its energy on each.

    This applies to lattice chains of at least 8 residues. A planar native competes only with planar
    folds.

    Parameters
    ----------
    dataset
        Cells from `open`, `sample` or `from_sequences`.
    matrix
        The contact energies; by default, each cell's true matrix. A name or a file is scaled like
        the sweep's matrices. A table, an estimate or a potential must already be in the dataset's
        units. A pair that is unobserved in an estimate gets the highest energy of any pair.
    T_fold
        The temperature of `P_nat`, in the units of the matrix. The default is the sweep's T_fold,
        or else the sd of the matrix.
    sample
        The number of competing folds to draw, at least 100. By default all compact folds compete up
        to 27 residues, or 36 in a plane, and 10,000 are drawn for a longer chain.
    competitors
        Instead of `sample`, the path of a file with the moves or the coordinates of one competing
        fold on each line. If both are None and the sweep used such a file, its folds compete.

    Returns
    -------
    xarray.Dataset
        The result is lazy for a store. These variables have the cell dimensions and `sequence`:

        - `energy`: the native energy, in the units of the matrix.
        - `rank`: 1 plus the number of competitors with an equal or lower energy.
        - `gap`: the lowest competitor energy minus the native energy.
        - `z`: the mean competitor energy minus the native energy, divided by the competitors' sd.
        - `P_nat`: the Boltzmann probability of the native at `T_fold`. It is NaN for a chain too
          long for all its folds to compete, unless you pass `sample` or `competitors`.
        - `folds`: 1 if the native is the unique ground state, and otherwise 0.

        `exact` states, by conformation, whether all compact folds competed. Where it is False,
        `rank` and `gap` refer to the folds that did; against a sample, `folds` allows for the
        unsampled folds. The result also has `T_fold`, the coordinate `planar`, and the cells'
        `equilibrated` and `threshold`.

    See Also
    --------
    folding : Summarize these scores for each cell.
    thread_fasta : Compute the same scores for the sequences of a file.

    Examples
    --------
    >>> cell = tevol.sample("MJ", length=18, T_evol=20, N_seq=5)
    >>> tevol.thread(cell)["rank"].values.tolist()
    [1.0, 2110.0, 3.0, 1.0, 221.0]
    """
    dataset = prepare_threading_dataset(dataset, sample, competitors, "sequences", "N_seq")
    return thread_prepared_dataset(dataset, matrix, T_fold, sample)


def thread_prepared_dataset(
    dataset: xr.Dataset,
    matrix: MatrixLike | None,
    T_fold: float | None,
    sample: int | None,
    score_function: ScoreFunction = compute_fold_scores,
) -> xr.Dataset:
    """Compute the result of `thread` for a `dataset` from `prepare_threading_dataset`.

    `score_function` scores the sequences of one cell, like `compute_fold_scores`.
    """
    validate_T_fold(T_fold)
    epsilon = get_threading_matrices(dataset, matrix)
    sequences = dataset["sequences"]
    cell_T_fold = xr.apply_ufunc(
        compute_default_T_fold if T_fold is None else lambda _: T_fold,
        epsilon,
        input_core_dims=[PAIR_DIMS],
        vectorize=True,
        dask="parallelized",
        output_dtypes=[float],
    )
    # A stored T_fold applies to another `matrix` only if the spec set it explicitly.
    use_stored_T_fold = matrix is None or get_spec_dict(dataset).get("T_fold")
    if T_fold is None and use_stored_T_fold and "T_fold" in dataset:
        cell_T_fold = cell_T_fold.where(dataset["T_fold"].isnull(), dataset["T_fold"])
    # The first argument of apply_ufunc sets the dimension order. Expand it to all cell dimensions,
    # so that `sequence` comes last.
    missing_dims = [
        dim for dim in sequences.dims if dim not in ("sequence", "site", *cell_T_fold.dims)
    ]
    scores = xr.apply_ufunc(
        TrackedTask(_thread_chunk),
        cell_T_fold.expand_dims({dim: sequences.sizes[dim] for dim in missing_dims}),
        sequences,
        epsilon,
        dataset["xyz"],
        dataset["competitors"],
        kwargs={"sample": sample, "score_function": score_function},
        input_core_dims=[(), ["site"], PAIR_DIMS, ["site", "axis"], ()],
        output_core_dims=[()] * len(FOLD_SCORE_DESCRIPTIONS),
        dask="parallelized",
        output_dtypes=[float] * len(FOLD_SCORE_DESCRIPTIONS),
    )
    variables = dict(zip(FOLD_SCORE_DESCRIPTIONS, scores, strict=True)) | {"T_fold": cell_T_fold}
    result = build_folding_dataset(
        variables | get_threading_conditions(dataset, sample),
        FOLD_SCORE_DESCRIPTIONS | CONDITION_DESCRIPTIONS,
    )
    return result.transpose("estimator", *CELL_DIMS, ..., missing_dims="ignore")


def get_threading_conditions(dataset: xr.Dataset, sample: int | None) -> dict[str, xr.DataArray]:
    """Return the variables that record the competitor set and sampling conditions of each cell.

    Parameters
    ----------
    dataset
        A result of `prepare_threading_dataset`.
    sample
        The requested number of competitors, if any.

    Returns
    -------
    dict
        `exact` and `planar`, which are False for a conformation with no competitors, and the
        dataset's `equilibrated` and `threshold`.
    """

    def classify_conformation(xyz: Floats, competitor_moves: str) -> tuple[bool, bool]:
        """Return whether all compact folds compete with `xyz`, and whether `xyz` is planar."""
        walk = strip_coordinate_padding(xyz)
        if not len(walk):
            return False, False
        planar = is_planar(walk)
        exact = not competitor_moves and sample is None and is_enumerable(len(walk), planar)
        return exact, planar

    exact, planar = xr.apply_ufunc(
        classify_conformation,
        dataset["xyz"],
        dataset["competitors"],
        input_core_dims=[["site", "axis"], ()],
        output_core_dims=[(), ()],
        vectorize=True,
    )
    sampling_conditions = {
        variable_name: dataset[variable_name]
        for variable_name in ("equilibrated", "threshold")
        if variable_name in dataset
    }
    return {"exact": exact, "planar": planar} | sampling_conditions


def build_folding_dataset(
    variables: dict[str, xr.DataArray], descriptions: dict[str, str]
) -> xr.Dataset:
    """Build a Dataset of `variables`, whose only attribute is a long_name from `descriptions`."""
    described_variables = {
        variable_name: variable.drop_attrs(deep=False).assign_attrs(
            long_name=descriptions[variable_name]
        )
        for variable_name, variable in variables.items()
    }
    # As a coordinate, `planar` stays attached to each variable, so plots can separate the lattices.
    return xr.Dataset(described_variables).set_coords("planar")


def prepare_threading_dataset(
    dataset: xr.Dataset,
    sample: int | None,
    competitors_path: str | os.PathLike[str] | None,
    *required_variables: str,
) -> xr.Dataset:
    """Validate `dataset` for threading, and return it with `competitors` and `xyz` updated.

    `dataset` must have `required_variables`. In the result, `competitors` holds the folds of
    `competitors_path`, or the sweep's folds if neither that nor `sample` is set, or else "". `xyz`
    is NaN for each conformation that cannot be threaded.
    """
    dataset = prepare_dataset(dataset, "xyz", "conformation_name", *required_variables)
    if select_pooled_dims(dataset.dims):
        raise InputError(
            f"dataset is pooled (pooled dimensions: {select_pooled_dims(dataset.dims)}), but "
            "threading requires one native fold per cell; pass the unpooled cells."
        )
    if dataset["equilibrated"].dtype != bool:
        raise InputError(
            f"dataset.equilibrated must have dtype bool, got {dataset['equilibrated'].dtype}, as "
            "after masking with .where(). Select cells with .sel(), and mask the result instead."
        )
    validate_competitor_options(sample, get_max_length(dataset), competitors_path)
    lengths = dataset["length"].variable
    has_override = competitors_path is not None or sample is not None
    if has_override or "competitors" not in dataset:
        if not has_override and get_spec_dict(dataset).get("competitors"):
            prepare_dataset(dataset, "competitors")  # raises, because the variable was dropped
        moves_by_length = [
            read_competitors(os.fspath(competitors_path), length) if competitors_path else ""
            for length in np.ravel(lengths)
        ]
        dataset = dataset.assign(
            competitors=(lengths.dims, np.array(moves_by_length).reshape(lengths.shape))
        )
    has_user_competitors = any(np.ravel(dataset["competitors"]))
    conformations: Any = dataset[["xyz", "conformation_name"]].compute(scheduler="threads")
    xyz = conformations.variables["xyz"]
    conformation_names = conformations.variables["conformation_name"]
    walks = (
        xyz.set_dims({**conformation_names.sizes, **xyz.sizes})
        .transpose(..., "site", "axis")
        .copy()
    )
    conformation_names = conformation_names.set_dims(walks[..., 0, 0].sizes)
    unsupported_reasons = []
    for index in np.ndindex(conformation_names.shape):
        walk = strip_coordinate_padding(walks.to_numpy()[index])
        if not len(walk):
            continue
        conformation_name = str(conformation_names.to_numpy()[index])
        if reason := describe_unsupported_native(
            walk, conformation_name, is_user_defined=has_user_competitors
        ):
            walks[index] = np.nan
            unsupported_reasons.append(reason)
        elif not has_user_competitors:
            warn_if_not_compact(walk, conformation_name)
    if walks.isnull().all():
        if unsupported_reasons:
            raise InputError(unsupported_reasons[0])
        raise InputError(
            "dataset has no conformation to thread: xyz is NaN in every cell. Select a combination "
            "of conformation and length that exists in the sweep's grid."
        )
    for reason in unsupported_reasons[:10]:
        emit_warning(
            "A conformation in dataset cannot be threaded, so the results for its cells are NaN: "
            f"{reason}"
        )
    if "fingerprints" in dataset.attrs:
        for message in Provenance.from_attrs(dataset.attrs).iter_duplicate_warnings():
            emit_warning(message)
    return dataset.assign(xyz=walks)


def get_threading_matrices(dataset: xr.Dataset, matrix: MatrixLike | None = None) -> xr.DataArray:
    """Return the contact matrix of each cell of `dataset`, from `matrix` or else `epsilon_true`.

    Along a cell dimension that is missing from `matrix`, the same matrix applies to all cells.
    """
    if matrix is None:
        if "epsilon_true" not in dataset:
            raise InputError(
                "The dataset has no epsilon_true variable (the contact matrix that determines "
                "which sequences fold). Select cells without dropping 'epsilon_true', or pass a "
                "`matrix` to tevol.from_sequences."
            )
        return match_matrices_to_cells(dataset, dataset["epsilon_true"])
    matrices = match_matrices_to_cells(dataset, matrix)
    shared_coords = {
        dim: dataset[dim] for dim in CELL_DIMS if dim in matrices.dims and dim in dataset.coords
    }
    try:
        matrices = matrices.sel({dim: labels.to_numpy() for dim, labels in shared_coords.items()})
    except KeyError:
        expected_labels = {dim: labels.to_numpy().tolist() for dim, labels in shared_coords.items()}
        raise InputError(
            "Some cells of dataset have no matrix: the supplied matrices must have all of the "
            f"dataset's labels, {str(expected_labels)[:200]}, but at least one is missing."
        ) from None
    return matrices.drop_vars(
        [dim for dim in CELL_DIMS if dim not in matrices.dims], errors="ignore"
    )


def _thread_chunk(
    T_fold: Floats,
    sequences: NDArray[np.uint8],
    epsilon: Floats,
    xyz: Floats,
    competitor_moves: Any,
    sample: int | None,
    score_function: ScoreFunction,
) -> tuple[Floats, ...]:
    """Compute the fields of `FoldScores` for one chunk, as arrays (*cell, sequence).

    The arrays broadcast over (*cell, sequence), followed by their core dimensions: (site) for the
    residue codes `sequences`, (aa_i, aa_j) for the contact energies `epsilon`, and (site, axis) for
    the native coordinates `xyz`. `competitor_moves` holds the user's competing folds as text, or
    "". `sample` is the number of competitors to draw, if any. The scores are NaN for a cell that
    has no conformation or no matrix.
    """
    loop_shapes = T_fold.shape, sequences.shape[:-1], epsilon.shape[:-2], xyz.shape[:-2]
    shape = np.broadcast_shapes(*loop_shapes)

    def select_cell_values(
        values: NDArray[Any], core_ndim: int, cell_index: tuple[int, ...]
    ) -> Any:
        """Broadcast `values` except its last `core_ndim` axes, and select `cell_index`."""
        return np.broadcast_to(values, shape + values.shape[values.ndim - core_ndim :])[cell_index]

    chunk_scores = np.full((len(FOLD_SCORE_DESCRIPTIONS), *shape), np.nan)
    if not chunk_scores.size:
        return tuple(chunk_scores)
    for cell_index in np.ndindex(shape[:-1]):
        raise_if_cancelled()
        # Only `sequences` varies along the sequence axis, so the other arrays are read at index 0.
        matrix = select_cell_values(epsilon, 2, cell_index)[0]
        walk = strip_coordinate_padding(select_cell_values(xyz, 2, cell_index)[0])
        if len(walk) and not np.isnan(matrix).all():
            cell_sequences = select_cell_values(sequences, 1, cell_index)[:, : len(walk)]
            cell_T_fold = select_cell_values(T_fold, 0, cell_index)[0]
            competitors = create_competitors(
                walk,
                sample,
                str(select_cell_values(np.asarray(competitor_moves), 0, cell_index)[0]),
            )
            if _is_P_nat_masked(competitors, sample):
                cell_T_fold = np.inf  # skips the Boltzmann sum
            scores = score_function(
                cell_sequences, fill_unobserved_pairs(matrix), competitors, cell_T_fold
            )
            chunk_scores[:, *cell_index] = mask_sampled_P_nat(scores, competitors, sample)
    return tuple(chunk_scores)


def mask_sampled_P_nat(
    scores: FoldScores, competitors: Competitors, sample: int | None
) -> FoldScores:
    """Return `scores` with P_nat set to NaN if `competitors` was sampled although `sample` is None.

    P_nat among a sample of the compact folds overestimates P_nat among all compact folds.
    """
    if not _is_P_nat_masked(competitors, sample):
        return scores
    return scores._replace(P_nat=np.full_like(scores.P_nat, np.nan))


def _is_P_nat_masked(competitors: Competitors, sample: int | None) -> bool:
    return not (competitors.is_complete or competitors.is_user_defined or sample is not None)
