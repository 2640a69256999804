"""Build the interactive HTML report of a sweep, for `tevol report` and `tevol.write_report`.

The page embeds the data of every cell, so that any cell can be opened offline.
"""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from tevol.alphabet import ALPHABET_SIZE, DISTINCT_PAIRS, Floats
from tevol.analysis import validation
from tevol.analysis.assumptions import collect_estimate_warnings
from tevol.analysis.comparison import get_site_fields_mask
from tevol.analysis.pipeline import analyze
from tevol.analysis.thermodynamics import thermodynamics
from tevol.analysis.user_metrics import get_user_metric_names, get_user_metrics
from tevol.analysis.validation import sort_by_alphabet
from tevol.errors import InputError, emit_warning
from tevol.estimators.metrics import METRICS, remove_one_body
from tevol.foldability import fractions
from tevol.foldability.refolding import refolding
from tevol.progress import report_progress
from tevol.reporting import folding, recovery, views
from tevol.reporting.datasets import (
    DatasetLike,
    Selectors,
    get_dataset_warnings,
    get_equilibration_warnings,
    open_selection,
    restore_grid_dimensions,
)
from tevol.reporting.page import Page, validate_page_path
from tevol.reporting.views import PackedGrid, ViewBuilder
from tevol.storage.axes import AXES, REPEAT_DIMS
from tevol.storage.schema import CELL_DIMS, PAIR_DIMS

MAX_MATRIX_COUNT = 40_000  # each estimated matrix adds about 1 kB to the page
# The maximum numbers of sequences of each cell that are counted, threaded and refolded.
COMPOSITION_SAMPLE_SIZE = 10_000
THREADED_SEQUENCE_COUNT = 1000
REFOLDED_SEQUENCE_COUNT = 200
# Refolding skips cells under this fraction, in which finding sequences that fold is slow.
MIN_FOLDABLE_FRACTION = 0.01
_CELL_METADATA_LABELS = {
    "equilibrated": "equilibrated",
    "exact": "sampled exactly",
    "rhat": "split R-hat",
    "ess": "effective sample size",
    "burn_in": "burn-in",
    "thinning": "thinning",
    "rungs": "rungs",
    "threshold": "held under E_c",
}


@report_progress
def write_report(
    dataset: DatasetLike,
    output: str | os.PathLike[str] = "report.html",
    estimator: Any = None,
    *,
    metrics: Any = None,
    select: Selectors = None,
    bound: bool | None = None,
    gamma: float | None = None,
    scale_mu: bool = False,
    folding: bool = True,
    save: str | os.PathLike[str] | None = None,
    force: bool = False,
    partial: bool = False,
) -> None:
    """Write an interactive HTML page for exploring a sweep, as `tevol report` does.

    The page works offline. It can plot any metric against any axis, and open any cell. A warning
    is emitted for a threshold E_c, for duplicated or unequilibrated cells, and for a grid with
    more estimated matrices than the page can embed.

    Parameters
    ----------
    dataset
        Cells from `open` or `sample`, or the path of a store.
    output
        The path of the file to write.
    estimator
        The name of a built-in estimator, your own function, or a list of these. The default is
        the same as in `analyze`.
    metrics
        Your own metrics: functions ``f(estimate, truth) -> float``, or "FILE.py:NAME", as in
        `compare`. Each is added to the plots and the tables.
    select
        One selector such as "T_evol=30", or a list of them. By default the page has every cell.
    bound
        Whether to add the Cramér-Rao bound. By default it is added wherever `analyze` adds it.
    gamma
        A coordination number Γ that overrides the value computed for each conformation.
    scale_mu
        Whether grand-neighbors uses Γμ instead of μ.
    folding
        Whether to test that the sequences of each cell fold, which is the slowest step.
    save
        A directory in which the results of the likelihood estimators and of your own are cached.
    force
        Whether to overwrite any existing file. An earlier page is overwritten even without it.
    partial
        Whether to use the finished cells of an unfinished store.

    Examples
    --------
    >>> cell = tevol.sample("MJ2", length=27, T_evol=50, N_seq=[100, 1000])
    >>> tevol.write_report(cell, "cell.html", ["boltzmann", "loops"], folding=False)
    """
    title = "A sweep" if isinstance(dataset, xr.Dataset) else Path(str(dataset)).absolute().name
    cells = restore_grid_dimensions(open_selection(dataset, select, partial))
    output_path = Path(output).expanduser()
    cells = validation.prepare_dataset(
        cells, "epsilon_true", "sequences", "rhat", "ess", "thinning"
    )
    cells = validation.prepare_dataset(cells, "xyz", "contacts", "conformation_name")
    validate_page_path(output_path, force=force)
    if _has_cells_outside_spec(cells):
        cells = cells.drop_attrs(deep=False)
    result = analyze(
        cells, estimator, metrics=metrics, bound=bound, gamma=gamma, scale_mu=scale_mu, save=save
    )
    cells = _load_cell_metadata(cells)
    _build_sweep_page(title, cells, result.compute(), folding).write_html(output_path)
    for message in get_equilibration_warnings(cells):  # `analyze` emitted the other warnings
        emit_warning(message)


def _load_cell_metadata(dataset: xr.Dataset) -> xr.Dataset:
    """Load the small variables of `dataset` once, because every section of the page reads them.

    `done` keeps its chunks, so that the computations for each cell still run in parallel.
    """
    small_names = [
        name for name, values in dataset.items() if not {"sequence", "N_seq"} & {*values.dims}
    ]
    metadata = dataset[small_names].compute()
    if dataset["done"].chunks:
        metadata["done"] = metadata["done"].chunk(dataset["done"].chunksizes)
    return dataset.assign(metadata)


def _has_cells_outside_spec(dataset: xr.Dataset) -> bool:
    """Return whether a dimension of `dataset` has more labels than the spec in its attributes.

    This happens when xarray combines sweeps, because only the first sweep's attributes are copied.
    """
    grid = validation.get_spec_dict(dataset).get("grid", {})
    return any(dataset.sizes[dim] > len(grid[dim]) for dim in CELL_DIMS if grid.get(dim))


def _build_sweep_page(
    title: str, dataset: xr.Dataset, result: xr.Dataset, include_folding: bool
) -> Page:
    """Build the report from the cells in `dataset` and their computed `result` from `analyze`."""
    recovery_table = recovery.build_recovery_table(result)
    if recovery_table.empty:
        raise InputError(
            f"Cannot build the report {title!r}: no cell of dataset is finished yet; run or resume "
            "the sweep with `tevol run`."
        )
    page = Page(title)
    builder = ViewBuilder(page, result)
    _add_sweep_summary(page, dataset)
    page.add_warnings(*get_dataset_warnings(dataset), *collect_estimate_warnings(dataset))

    page.add_heading("Recovery")
    metrics = list(METRICS.values())
    for metric in get_user_metrics(result):
        # The suffix avoids a collision with another view's variable, such as "z" or "entropy".
        variable_name = f"{metric.name} (custom)"
        result = result.rename_vars({metric.name: variable_name})
        metrics.append(replace(metric, name=variable_name, report_label=metric.name))
    builder.add_curves("recovery", result, views.create_recovery_measures(metrics))
    page.add_paragraphs(*recovery.iter_recovery_footnotes(recovery_table))

    page.add_heading("One cell")
    add_cell_view(builder, dataset, result)
    if include_folding:
        with page.capture_warnings():
            _add_folding_section(builder, dataset, result)
    _add_thermodynamics_section(builder, dataset)

    page.add_heading("Diagnostics")
    diagnostic_names = [
        metric.name for metric in views.DIAGNOSTIC_METRICS if metric.name in dataset
    ]
    diagnostics = dataset[diagnostic_names].where(dataset["done"]).compute()
    builder.add_curves(
        "diagnostics", diagnostics, views.DIAGNOSTIC_METRICS, mark_unequilibrated=True
    )

    page.add_heading("Recovery table")
    page.add_paragraphs(f"{recovery.MEDIANS_CAPTION} Click a heading to sort by it.")
    median_table = _add_error_range_columns(
        recovery.format_recovery_values(recovery.compute_recovery_medians(recovery_table)),
        recovery_table,
    )
    builder.add_view("table", "table")
    page.add_table(
        median_table, highlight_mask=[bool(marker) for marker in median_table.get("note", [])]
    )
    page.add_paragraphs(*recovery.iter_assumption_footnotes(recovery_table))

    sample_size = min(dataset.sizes["sequence"], COMPOSITION_SAMPLE_SIZE)
    caption = f"Of the cell's first {sample_size:,} sequences, whichever N_seq is chosen."
    builder.embed_data_and_scripts(_select_default_fit(recovery_table), composition_note=caption)
    return page


def _add_sweep_summary(page: Page, dataset: xr.Dataset) -> None:
    """Add a table of the sweep's axes, settings, finished cell count and software versions."""
    summary = {
        dim: _format_label_list(dataset[dim].to_numpy().tolist())
        for dim in AXES
        if dim in dataset.dims
    }
    if spec := validation.get_spec_dict(dataset):
        summary["seed"] = str(spec["seed"])
        summary["energies"] = "mean 0 and sd 30" if spec["standardize"] else "as given"
        option_keys = [key for key in ("E_c", "T_fold", "competitors") if spec.get(key) is not None]
        summary |= {key: _format_label_list([spec[key]]) for key in option_keys}
    else:
        summary["seed and energies"] = (
            "not known: the dataset has no spec that covers all its cells"
        )
    cell_count = int(dataset["exists"].broadcast_like(dataset["done"]).sum())
    summary["finished"] = f"{int(dataset['done'].sum()):,} of {cell_count:,} cells"
    if "exact" in dataset:
        summary["sampled exactly"] = f"{int(dataset['exact'].sum()):,} cells"
    if versions := json.loads(dataset.attrs.get("versions", "{}")):
        summary["sampled with"] = ", ".join(
            f"{package} {version}" for package, version in versions.items()
        )
    page.add_table(pd.DataFrame(summary.items(), columns=["Sweep", ""]))


def _format_label_list(labels: list[Any]) -> str:
    """Join the first 20 `labels` with commas, and append the number of omitted labels."""
    text = ", ".join(
        f"{label:g}" if isinstance(label, float) else str(label) for label in labels[:20]
    )
    return f"{text} and {len(labels) - 20:,} more" if len(labels) > 20 else text


def _add_error_range_columns(
    median_table: pd.DataFrame, recovery_table: pd.DataFrame
) -> pd.DataFrame:
    """Insert the minimum and maximum error of each row's cells after its median error.

    `median_table` is modified in place and returned. No column is added if every row summarizes
    only one cell of `recovery_table`.
    """
    key_columns = [
        column
        for column in recovery.RECOVERY_KEY_COLUMNS
        if column in recovery_table and column not in REPEAT_DIMS
    ]
    errors = recovery_table.groupby(key_columns, sort=False)["error"]
    if errors.size().max() > 1:
        for column, extreme_errors in (
            ("greatest error", errors.max()),
            ("least error", errors.min()),
        ):
            formatted_values = [
                recovery.format_column_value("error", value) for value in extreme_errors
            ]
            median_table.insert(list(median_table).index("error") + 1, column, formatted_values)
    return median_table


def _select_default_fit(recovery_table: pd.DataFrame) -> dict[Any, Any]:
    """Return the row of `recovery_table` that the views initially select.

    This is the lowest-error estimate of a cell with the longest chain, the largest N_seq and a
    T_evol in the middle of the grid.
    """
    temperature_rank = recovery_table["T_evol"].rank(method="dense")
    cell_columns = [dim for dim in CELL_DIMS if dim in recovery_table]
    sort_keys = {  # in order of priority; the smallest value is preferred
        "has_no_estimate": recovery_table["error"].isna(),
        "has_infinite_T_evol": np.isinf(recovery_table["T_evol"]),
        "negated_length": -recovery_table["length"],
        "negated_N_seq": -recovery_table["N_seq"],
        # The middle rank is (max + 1) / 2. Using 1.5 breaks a tie towards the higher T_evol.
        "distance_from_middle_rank": (temperature_rank - (temperature_rank.max() + 1.5) / 2).abs(),
        "cell_index": recovery_table.groupby(cell_columns, sort=False).ngroup(),
        "error": recovery_table["error"],
    }
    best_index = pd.DataFrame(sort_keys).sort_values(list(sort_keys)).index[0]
    return recovery_table.loc[[best_index]].to_dict("records")[0]


def add_cell_view(builder: ViewBuilder, dataset: xr.Dataset, result: xr.Dataset) -> None:
    """Add the view that shows one cell at a time, and pack the data of every cell for it."""
    grid = builder.grid
    metric_names = [
        variable_name
        for variable_name in (*METRICS, *get_user_metric_names(result))
        if variable_name in result
    ]
    for variable_name in [*metric_names, "status", "unmet_assumption"]:
        grid.add_variable(variable_name, result[variable_name])
    metadata_names = [
        variable_name for variable_name in _CELL_METADATA_LABELS if variable_name in dataset
    ]
    cell_data = dataset[
        [*metadata_names, "exists", "done", "conformation_name", "xyz", "contacts"]
    ].compute()
    cell_data["xyz"] = cell_data["xyz"].transpose(..., "site", "axis")
    for cell_variable in cell_data:
        grid.add_variable(str(cell_variable), cell_data[cell_variable])
    metadata_fields = [
        {
            "name": variable_name,
            "label": _CELL_METADATA_LABELS[variable_name],
            "is_flag": cell_data[variable_name].dtype == bool,
        }
        for variable_name in metadata_names
    ]
    grid.add_variable(
        "letter_shares", _compute_amino_acid_frequencies(dataset["sequences"]).compute(), "int16"
    )

    matrix_indexer = _select_matrix_subset(result)
    if matrix_indexer != {}:
        message = _describe_omitted_matrices(result, matrix_indexer)
        builder.page.add_warnings(message)
        emit_warning(message)
    if matrix_indexer is not None:
        _pack_pair_matrices(grid, result.isel(matrix_indexer))
    builder.add_view(
        "cell", "cell", measures=metric_names, facts=metadata_fields, matrices_at=matrix_indexer
    )


def _select_matrix_subset(result: xr.Dataset) -> dict[str, int] | None:
    """Return an `isel` indexer that reduces `result` to at most MAX_MATRIX_COUNT matrices.

    The indexer is empty if `result` is already within the limit. Return None if the limit is
    exceeded even with one replica, one N_seq and one conformation.
    """
    matrix_count = result["error"].size
    indexer = {}
    retained_indices = {
        "replica": 0,
        "N_seq": int(np.argmax(result["N_seq"].to_numpy())),
        "conformation": 0,
    }
    for dim, index in retained_indices.items():
        if matrix_count > MAX_MATRIX_COUNT and result.sizes[dim] > 1:
            indexer[dim] = index
            matrix_count //= result.sizes[dim]
    return indexer if matrix_count <= MAX_MATRIX_COUNT else None


def _describe_omitted_matrices(result: xr.Dataset, indexer: dict[str, int] | None) -> str:
    """Return the warning that the page has only the matrices at `indexer`, or none."""
    subset_description = "none"
    if indexer:
        labels = (f"{dim} = {result[dim].item(index)}" for dim, index in indexer.items())
        subset_description = f"only those at {', '.join(labels)}"
    return (
        f"The cells have {result['error'].size:,} estimated matrices, and the limit for a page "
        f"is {MAX_MATRIX_COUNT:,}, so the report holds {subset_description}. The curves and tables "
        "still cover every cell. To embed the other matrices, select fewer cells with --select, or "
        "pass fewer estimators."
    )


def _pack_pair_matrices(grid: PackedGrid, fit: xr.Dataset) -> None:
    """Pack the true energies, residuals, counts and standard errors of `fit` into `grid`.

    A residual is estimate - truth, with the same undetermined offsets removed as in `compare`, so
    the root mean square of the residuals equals the metric `error`. The page computes the estimate
    as truth + residual, because quantizing the estimate would lose a small residual's precision.
    """
    estimate = sort_by_alphabet(fit["epsilon"])
    truth = sort_by_alphabet(fit["epsilon_true"])
    grid.add_variable("truth", _select_distinct_pairs(truth))
    has_site_fields = get_site_fields_mask(fit)
    if has_site_fields.any():
        estimate, truth = (
            xr.apply_ufunc(
                remove_one_body, matrices, input_core_dims=[PAIR_DIMS], output_core_dims=[PAIR_DIMS]
            ).where(has_site_fields, matrices)
            for matrices in (estimate, truth.where(estimate.notnull()))
        )
        grid.add_variable(
            "centred_truth", _select_distinct_pairs(truth.where(has_site_fields)), "int16"
        )
    residual = _select_distinct_pairs(estimate) - _select_distinct_pairs(truth)
    mean_residual = residual.sum("pair") / residual.count("pair").clip(1)
    grid.add_variable("residual", residual - mean_residual, "int16")
    grid.add_variable("counts", _select_distinct_pairs(fit["counts"]), "float64")
    if "stderr" in fit:
        grid.add_variable("stderr", _select_distinct_pairs(fit["stderr"]), "int16")


def _select_distinct_pairs(matrices: xr.DataArray) -> xr.DataArray:
    """Replace the dimensions aa_i and aa_j with `pair`, which indexes the 210 distinct pairs."""
    pair_indexer = {
        dim: xr.Variable("pair", indices)
        for dim, indices in zip(PAIR_DIMS, DISTINCT_PAIRS, strict=True)
    }
    return sort_by_alphabet(matrices).drop_vars(PAIR_DIMS).isel(pair_indexer)


def _compute_amino_acid_frequencies(sequences: xr.DataArray) -> xr.DataArray:
    """Compute each cell's amino acid frequencies in its first COMPOSITION_SAMPLE_SIZE sequences.

    The dimensions `sequence` and `site` are replaced with `amino_acid`. Padding is not counted.
    """

    def compute_cell_frequencies(residue_codes: NDArray[np.uint8]) -> Floats:
        counts = np.bincount(residue_codes.ravel(), minlength=ALPHABET_SIZE)[:ALPHABET_SIZE]
        return np.asarray(counts / max(int(counts.sum()), 1))

    gufunc_options: dict[str, Any] = {"output_sizes": {"amino_acid": ALPHABET_SIZE}}
    sample = sequences.isel(sequence=slice(COMPOSITION_SAMPLE_SIZE))
    frequencies: xr.DataArray = xr.apply_ufunc(
        compute_cell_frequencies,
        sample.chunk(sequence=-1, site=-1) if sample.chunks else sample,
        input_core_dims=[["sequence", "site"]],
        output_core_dims=[["amino_acid"]],
        vectorize=True,
        dask="parallelized",
        output_dtypes=[float],
        dask_gufunc_kwargs=gufunc_options,
    )
    return frequencies


def _add_folding_section(builder: ViewBuilder, dataset: xr.Dataset, fit: xr.Dataset) -> None:
    """Add the sections on folding under the true matrices and under the estimates in `fit`."""
    page = builder.page
    page.add_heading("Do the sequences fold?")
    try:
        folding_result = fractions.folding(dataset, sequences=THREADED_SEQUENCE_COUNT).compute()
    except InputError as error:
        page.add_paragraphs(str(error))
        return
    page.add_paragraphs(
        folding.describe_folding_criterion(dataset),
        f"This threads up to {THREADED_SEQUENCE_COUNT:,} sequences of every cell.",
    )
    builder.add_curves("folding", folding_result, views.FOLDING_METRICS)
    folding_table = folding.build_folding_table(folding_result, dataset)
    # E_c is NaN in a cell that has no competitors.
    folding.add_onset_table(page, folding_table[folding_table["E_c"].notna()], dataset)

    page.add_heading("Do the recovered matrices fold them too?")
    is_testable = folding_result["folders"].reset_coords(drop=True) >= MIN_FOLDABLE_FRACTION
    testable_cells = dataset.assign(done=dataset["done"] & is_testable)
    refolding_result = (
        refolding(testable_cells, fit, sequences=REFOLDED_SEQUENCE_COUNT).compute()
        if is_testable.any()
        else None
    )
    if refolding_result is None or refolding_result["refolded"].isnull().all():
        page.add_paragraphs("Too few sequences fold under the true matrix for this test.")
        return
    page.add_paragraphs(
        f"{folding.REFOLDING_DESCRIPTION} This tests up to {REFOLDED_SEQUENCE_COUNT} of them, in "
        f"every cell where at least {MIN_FOLDABLE_FRACTION:.0%} of the sequences fold."
    )
    # Initially select the T_evol that has the most values.
    valid_mask = refolding_result["refolded"].notnull()
    valid_counts = valid_mask.sum([dim for dim in valid_mask.dims if dim != "T_evol"])
    initial_indices = {"T_evol": int(np.argmax(valid_counts.to_numpy()))}
    builder.add_curves(
        "refolding",
        refolding_result,
        views.REFOLDING_METRICS,
        x_dim="N_seq",
        initial_indices=initial_indices,
    )


def _add_thermodynamics_section(builder: ViewBuilder, dataset: xr.Dataset) -> None:
    """Add thermodynamic curves, if `dataset` has a finite T_evol and energies of 2+ sequences."""
    is_finite = np.isfinite(dataset["T_evol"].to_numpy())
    sequence_count = dataset.sizes["sequence"]
    if not (is_finite.any() and sequence_count > 1 and "energy" in dataset):
        return
    builder.page.add_heading("Thermodynamics")
    builder.page.add_paragraphs(
        f"These are of the whole chain, from all {sequence_count:,} sequences of each cell at a "
        "finite T_evol. ln Z and the entropy are known only at a free composition, with no "
        "threshold or selection, and where a cell can be sampled exactly."
    )
    quantities = thermodynamics(dataset.isel(T_evol=is_finite)).compute()
    builder.add_curves("thermodynamics", quantities, views.THERMODYNAMIC_METRICS)
