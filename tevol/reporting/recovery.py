"""Build the recovery table, which shows how well each estimator recovers the true matrix.

A `recovery_table` argument is a DataFrame from `build_recovery_table`. The second half of this
module formats it as plain text that fits a terminal.
"""

import itertools
import math
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from tevol.alphabet import PAIR_COUNT
from tevol.analysis.user_metrics import get_user_metric_names
from tevol.estimators.covariance import describe_undetermined
from tevol.estimators.metrics import DEFAULT_FORMAT, METRICS, TableColumn
from tevol.storage.axes import REPEAT_DIMS
from tevol.storage.schema import CELL_DIMS, PAIR_DIMS

RECOVERY_KEY_COLUMNS = (*CELL_DIMS, "N_seq", "estimator")
MEDIANS_CAPTION = (
    "Each row is the median over its cells: the conformations and replicas with an estimate."
)
_DETAIL_COLUMNS = (
    *("status", "converged", "equilibrated", "uses_truth"),
    *("undetermined", "undetermined_one_body", "pairs_covered", "rhat", "ess"),
    *("conformation_name", "threshold"),
)
_AXIS_FORMATS = dict.fromkeys(["T_evol", "selection"], ".6g")
_BOUND_FOOTNOTE = (
    "bound is the least error that an unbiased estimator can expect; excess is error / bound."
)
_DOUBLE_CENTRED_FOOTNOTE = (
    "Site fields leave the one-body part x(a) + x(b) undetermined, so {} is measured without it. "
    "To compare it with other estimators, use pair_error and pair_r."
)
_UNOBSERVED_WARNING_THRESHOLD = 20  # a fit with more unobserved pairs triggers a footnote

# The layout of the plain-text table.
MAX_LINE_WIDTH = 100
MAX_TABLE_ROW_COUNT = 200  # a longer table is replaced with a summary
_MAX_BLOCK_ROW_COUNT = 24  # a longer table is split into blocks
_MAX_SUMMARY_VALUE_COUNT = 12  # the summary lists at most this many values of each axis
_COLUMN_SEPARATOR = "  "
_LEFT_ALIGNED_COLUMNS = {"matrix", "composition", "phylogeny", "estimator", "note"}
_LOW_PRIORITY_BLOCK_KEYS = ["T_evol", "N_seq"]  # the last axes to move into block headings


def build_recovery_table(result: xr.Dataset) -> pd.DataFrame:
    """Convert a `result` of `analyze` to a row for each finished cell or pool, N_seq and estimator.

    `attrs["user_metrics"]` names the columns that hold user metrics, if there are any.
    """
    scalar_results = result.drop_dims(PAIR_DIMS).compute()
    table = scalar_results.to_dataframe(
        [dim for dim in RECOVERY_KEY_COLUMNS if dim in scalar_results.dims]
    ).reset_index()
    user_metric_names = get_user_metric_names(scalar_results)
    column_order = dict.fromkeys(
        [*RECOVERY_KEY_COLUMNS, *METRICS, *user_metric_names, *_DETAIL_COLUMNS, *table]
    )
    table = table[[column_name for column_name in column_order if column_name in table]]
    if "threshold" in table and table["threshold"].isna().all():
        del table["threshold"]
    table = table[table.pop("done")].astype({"unseen": "Int64"})
    if user_metric_names:
        table.attrs["user_metrics"] = user_metric_names
    return table


def get_metric_columns(recovery_table: pd.DataFrame) -> list[str]:
    """Return the names of the columns of `recovery_table` that a table of medians shows."""
    built_in_names = [
        metric_name
        for metric_name, metric in METRICS.items()
        if metric.table_column != TableColumn.NEVER
    ]
    return [
        metric_name
        for metric_name in [*built_in_names, *recovery_table.attrs.get("user_metrics", [])]
        if metric_name in recovery_table
    ]


def compute_recovery_medians(recovery_table: pd.DataFrame) -> pd.DataFrame:
    """Compute the median of each metric over conformations and replicas.

    The column `cells` is the number of cells with an estimate over the total number, as in "2/3".
    If any assumption is unmet, the column `note` holds the markers of `iter_assumption_footnotes`.
    """
    key_columns = [
        key for key in RECOVERY_KEY_COLUMNS if key in recovery_table and key not in REPEAT_DIMS
    ]
    groups = recovery_table.assign(note=assign_footnote_markers(recovery_table)).groupby(
        key_columns, sort=False
    )
    medians = groups[get_metric_columns(recovery_table)].median().astype(float)
    medians["cells"] = groups["error"].count().astype(str) + "/" + groups.size().astype(str)
    markers = groups["note"].first()
    if markers.notna().any():
        medians["note"] = markers.fillna("")
    return medians.reset_index()


def assign_footnote_markers(recovery_table: pd.DataFrame) -> pd.Series:
    """Return each row's footnote marker, or NaN if all of its estimator's assumptions hold.

    Each distinct value of `unmet_assumption` gets one marker: "[1]", "[2]" and so on.
    """
    assumptions = recovery_table["unmet_assumption"]
    distinct_assumptions = assumptions[assumptions != ""].unique()
    return assumptions.map(
        {text: f"[{number}]" for number, text in enumerate(distinct_assumptions, 1)}
    )


def iter_assumption_footnotes(recovery_table: pd.DataFrame) -> Iterator[str]:
    """Yield the footnote for each marker from `assign_footnote_markers`."""
    for marker, group in recovery_table.groupby(
        assign_footnote_markers(recovery_table), sort=False
    ):
        estimator_names = ", ".join(group["estimator"].unique())
        assumption = group["unmet_assumption"].iloc[0]
        yield f"{marker} Unmet assumption of {estimator_names}: {assumption}."


def format_recovery_values(table: pd.DataFrame, hidden_columns: Sequence[str] = ()) -> pd.DataFrame:
    """Convert the values of `table` to strings, and drop `hidden_columns`.

    The column `composition` is dropped too if all of its values are "free".
    """
    if "composition" in table and (table["composition"] == "free").all():
        hidden_columns = [*hidden_columns, "composition"]
    visible_columns = [
        str(column_name) for column_name in table if column_name not in hidden_columns
    ]
    return pd.DataFrame(
        {
            column_name: [format_column_value(column_name, value) for value in table[column_name]]
            for column_name in visible_columns
        }
    )


def format_column_value(column: str, value: Any) -> str:
    """Format `value` with the precision of the column named `column`, or as "-" if it is NaN."""
    if column in METRICS:
        format_spec = METRICS[column].format_spec
    elif column in _AXIS_FORMATS or isinstance(value, float):  # a float may be a user metric
        format_spec = _AXIS_FORMATS.get(column, DEFAULT_FORMAT)
    else:
        return str(value)
    return "-" if math.isnan(value) else format(value, format_spec).removesuffix(".")


def iter_recovery_footnotes(recovery_table: pd.DataFrame) -> Iterator[str]:
    """Yield the caveats that apply to `recovery_table`, other than unmet assumptions."""
    if (recovery_table["unseen"] > _UNOBSERVED_WARNING_THRESHOLD).any():
        yield "The measures leave out unseen pairs, so a row with many looks better than it is."
    has_estimate = recovery_table["error"].notna()
    for metric_name in recovery_table.attrs.get("user_metrics", []):
        if nan_count := recovery_table.loc[has_estimate, metric_name].isna().sum():
            yield (
                f"{metric_name} is NaN for {nan_count:,} of the {has_estimate.sum():,} estimates, "
                "and its medians omit those. Unobserved pairs are NaN in its input; "
                "np.nanmean skips them."
            )
    if "site_fields" in recovery_table:
        for estimator in recovery_table.loc[recovery_table["site_fields"], "estimator"].unique():
            yield _DOUBLE_CENTRED_FOOTNOTE.format(estimator)
    if "bound" in recovery_table:
        yield _BOUND_FOOTNOTE
    if "N_seq_needed" in recovery_table:
        min_pair_count = recovery_table["pairs_covered"].min()
        if min_pair_count < PAIR_COUNT:
            yield (
                f"N_seq_needed is for as few as {min_pair_count:.0f} of the 210 pairs; the rest "
                "are too rare to measure, impossible or filtered out."
            )
    if "undetermined" in recovery_table:
        is_undetermined = recovery_table["undetermined"] > 0
        if is_undetermined.any():
            worst_fit = recovery_table.nlargest(1, "undetermined").iloc[0]
            description = describe_undetermined(
                int(worst_fit["undetermined"]), int(worst_fit["undetermined_one_body"])
            )
            yield (
                f"{is_undetermined.sum():,} fits lean on the prior (--csv lists each). In the "
                f"worst: {description}"
            )
    yield from iter_uses_truth_warnings(
        recovery_table.loc[recovery_table["uses_truth"], "estimator"].unique().tolist()
    )
    if unconverged_count := (recovery_table["status"] == "not converged").sum():
        yield f"{unconverged_count:,} fits did not converge, and have no estimate."


def iter_uses_truth_warnings(estimator_names: Sequence[str]) -> Iterator[str]:
    """Yield one warning that `estimator_names` used the true matrix; nothing for an empty list."""
    if estimator_names:
        yield (
            f"{' and '.join(estimator_names)} took the chemical potentials from the true matrix: "
            "part of the answer was given."
        )


def format_recovery_report(
    recovery_table: pd.DataFrame, *, with_T_eff: bool = False, full: bool = False
) -> str:
    """Format `recovery_table` as a plain-text table of medians over conformations and replicas.

    Axes that have one value are stated once, in a heading. A table with more than
    MAX_TABLE_ROW_COUNT rows is replaced with a summary, unless `full` is true. `with_T_eff`
    includes the metrics that are shown only for pools.
    """
    if recovery_table.empty:
        return "No cell has finished."
    if not with_T_eff:
        recovery_table = _drop_metric_columns(recovery_table, TableColumn.IF_POOLED)
    if "site_fields" not in recovery_table:
        recovery_table = _drop_metric_columns(recovery_table, TableColumn.IF_SITE_FIELDS)
    recovery_table = recovery_table.assign(note=assign_footnote_markers(recovery_table))
    axis_keys = [
        key
        for key in RECOVERY_KEY_COLUMNS
        if key in recovery_table and key not in (*REPEAT_DIMS, "estimator")
    ]
    varying_keys = [key for key in axis_keys if recovery_table[key].nunique() > 1]
    constant_keys = [key for key in axis_keys if key not in varying_keys]
    fixed_axes = format_recovery_values(recovery_table[constant_keys].head(1))
    heading_lines = []
    if not fixed_axes.empty:
        heading_lines = _wrap_to_line_width(
            f"All have {_format_key_values(list(fixed_axes.columns), list(fixed_axes.iloc[0]))}."
        )
    row_count = recovery_table.groupby([*varying_keys, "estimator"]).ngroups
    if row_count > MAX_TABLE_ROW_COUNT and varying_keys and not full:
        body_lines = _format_summary_tables(recovery_table, varying_keys, row_count)
    else:
        body_lines = _format_full_table(recovery_table, varying_keys)
    return "\n".join([*heading_lines, *body_lines])


def _drop_metric_columns(table: pd.DataFrame, condition: TableColumn) -> pd.DataFrame:
    """Drop the columns of the metrics whose `table_column` is `condition`."""
    dropped_columns = [
        metric_name for metric_name, metric in METRICS.items() if metric.table_column == condition
    ]
    return table.drop(columns=dropped_columns, errors="ignore")


def _format_full_table(recovery_table: pd.DataFrame, varying_keys: list[str]) -> Iterator[str]:
    """Yield a caption, and a row for each combination of the axes `varying_keys` and estimator.

    To fit MAX_LINE_WIDTH, axes are moved into block headings, and then optional metrics dropped.
    """
    text_table = _build_median_text_table(recovery_table, [*varying_keys, "estimator"])
    if "error range" not in text_table:
        yield "Each row is one cell, or one pool, so there is no spread."
    else:
        repeat_names = [
            f"{dim}s"
            for dim in REPEAT_DIMS
            if dim in recovery_table and recovery_table[dim].nunique() > 1
        ]
        repeat_description = f"the {' and '.join(repeat_names)} with an estimate"
        if "cells" not in text_table:
            repeat_count = len(recovery_table) // len(text_table)
            repeat_description = f"{repeat_count:,} " + (
                repeat_names[0]
                if len(repeat_names) == 1
                else f"cells ({' and '.join(repeat_names)})"
            )
        yield from _wrap_to_line_width(
            f"Medians over {repeat_description}. A range is from the least to the greatest."
        )

    block_keys = _choose_block_keys(text_table, varying_keys)
    if _compute_table_width(text_table.drop(columns=block_keys)) > MAX_LINE_WIDTH:
        text_table = _drop_metric_columns(text_table, TableColumn.IF_WIDTH_ALLOWS)
        block_keys = _choose_block_keys(text_table, varying_keys)
    if _compute_table_width(text_table.drop(columns=block_keys)) > MAX_LINE_WIDTH:
        block_keys = _sort_block_keys(varying_keys)
    yield from _format_table_blocks(text_table, block_keys, len(varying_keys) - len(block_keys))


def _sort_block_keys(keys: list[str]) -> list[str]:
    """Move the _LOW_PRIORITY_BLOCK_KEYS to the end of `keys`, and otherwise keep the order."""
    return sorted(keys, key=lambda key: key in _LOW_PRIORITY_BLOCK_KEYS)


def _choose_block_keys(text_table: pd.DataFrame, varying_keys: list[str]) -> list[str]:
    """Choose the axes to move from the columns into block headings, so that `text_table` fits.

    A block is a sub-table for one combination of these axes. The limits are MAX_LINE_WIDTH
    characters and _MAX_BLOCK_ROW_COUNT rows for an unsplit table. At least one of `varying_keys`
    remains a column.
    """
    candidate_keys = _sort_block_keys(varying_keys)[:-1]
    block_keys = []
    if len(text_table) > _MAX_BLOCK_ROW_COUNT:
        block_keys = [key for key in candidate_keys if key not in _LOW_PRIORITY_BLOCK_KEYS]
    while (
        _compute_table_width(text_table.drop(columns=block_keys)) > MAX_LINE_WIDTH
        and block_keys != candidate_keys
    ):
        block_keys = candidate_keys[: len(block_keys) + 1]
    return block_keys


def _format_table_blocks(
    text_table: pd.DataFrame, block_keys: list[str], label_column_count: int
) -> Iterator[str]:
    """Yield the lines of a sub-table and its heading, for each combination of `block_keys`.

    The first `label_column_count` remaining columns hold axis labels. A label is printed only if
    it, or a label to its left, differs from the previous row's.
    """
    first_occurrence_ranks = [text_table[key].factorize()[0] for key in reversed(block_keys)]
    text_table = text_table.iloc[np.lexsort([np.arange(len(text_table)), *first_occurrence_ranks])]
    body = text_table.drop(columns=block_keys)
    header, format_row = _create_row_formatter(body)
    labelled_rows = zip(
        text_table[block_keys].to_numpy().tolist(), body.to_numpy().tolist(), strict=True
    )
    for block_labels, block in itertools.groupby(labelled_rows, key=lambda pair: pair[0]):
        yield from ["", *_wrap_to_line_width(_format_key_values(block_keys, block_labels)), header]
        previous_row: list[str] = []
        for _, row in block:
            repeated_count = sum(
                row[: index + 1] == previous_row[: index + 1] for index in range(label_column_count)
            )
            yield format_row([""] * repeated_count + row[repeated_count:])
            previous_row = row


def _format_summary_tables(
    recovery_table: pd.DataFrame, varying_keys: list[str], row_count: int
) -> Iterator[str]:
    """Yield the summary that replaces a table of `row_count` rows.

    The summary has each estimator's medians over the grid, then its median error along each of the
    axes `varying_keys`.
    """
    yield from _wrap_to_line_width(
        f"The table has {row_count:,} rows, so this is a summary. `tevol analyze --full` prints "
        "every row, --select picks some, and --csv writes every cell."
    )
    yield ""
    yield "Medians over the whole grid. A range is from the least of any cell to the greatest."
    if recovery_table["note"].notna().any():
        yield "A note applies to some of the cells, or to all."
    # Not every cell has a bound, so its median would not be comparable with the median error.
    overall_table = _build_median_text_table(
        recovery_table.drop(columns="bound", errors="ignore"), ["estimator"]
    )
    if _compute_table_width(overall_table) > MAX_LINE_WIDTH:
        overall_table = _drop_metric_columns(overall_table, TableColumn.IF_WIDTH_ALLOWS)
    yield from _format_table_lines(overall_table)
    for key in varying_keys:
        errors = recovery_table.groupby([key, "estimator"], sort=False)["error"].median().unstack()
        errors = errors.reindex(
            index=recovery_table[key].unique(), columns=recovery_table["estimator"].unique()
        )
        row_indices = (
            np.linspace(0, len(errors) - 1, min(len(errors), _MAX_SUMMARY_VALUE_COUNT))
            .round()
            .astype(int)
        )
        subset_suffix = ""
        if len(row_indices) < len(errors):
            subset_suffix = f" ({len(row_indices)} of its {len(errors):,} values)"
        yield ""
        yield f"Median error at each {key}{subset_suffix}, over all other axes"
        text_table = errors.iloc[row_indices].map(lambda error: format_column_value("error", error))
        labels = pd.Index([format_column_value(key, value) for value in text_table.index], name=key)
        yield from _format_estimator_columns(text_table.set_axis(labels))


def _format_estimator_columns(text_table: pd.DataFrame) -> Iterator[str]:
    """Yield the lines of a table with a column for each estimator, split to fit MAX_LINE_WIDTH."""
    column_groups: list[list[str]] = [[]]
    for estimator_name in text_table.columns:
        if column_groups[-1]:
            widened_table = text_table[[*column_groups[-1], estimator_name]]
            width = _compute_table_width(widened_table.reset_index(allow_duplicates=True))
            if width > MAX_LINE_WIDTH:
                column_groups.append([])
        column_groups[-1].append(estimator_name)
    for column_group in column_groups:
        yield from _format_table_lines(text_table[column_group].reset_index(allow_duplicates=True))


def _build_median_text_table(recovery_table: pd.DataFrame, key_columns: list[str]) -> pd.DataFrame:
    """Group `recovery_table` by `key_columns`, and format the median of each metric as a string.

    The column "error range" is added if any group has several cells. "cells" is added if any group
    has fewer estimates than the largest group has cells, and "note" if any assumption is unmet.
    """
    groups = recovery_table.groupby(key_columns, sort=False)
    text_table = format_recovery_values(
        groups[get_metric_columns(recovery_table)].median().astype(float).reset_index()
    )
    estimate_counts = groups["error"].count().to_numpy()
    cell_counts = groups.size().to_numpy()
    if cell_counts.max() > 1:
        error_statistics = groups["error"].agg(["min", "max", "count"]).to_numpy()
        error_ranges = [
            f"{format_column_value('error', min_error)}-{format_column_value('error', max_error)}"
            if estimate_count > 1
            else "-"
            for min_error, max_error, estimate_count in error_statistics
        ]
        text_table.insert(list(text_table).index("error") + 1, "error range", error_ranges)
    if (estimate_counts < cell_counts.max()).any():
        text_table["cells"] = [
            f"{estimate_count}/{cell_count}"
            for estimate_count, cell_count in zip(estimate_counts, cell_counts, strict=True)
        ]
    if recovery_table["note"].notna().any():
        has_marker = pd.get_dummies(recovery_table["note"]).groupby(groups.ngroup()).any()
        text_table["note"] = [
            "".join(itertools.compress(has_marker.columns, marker_mask))
            for marker_mask in has_marker.to_numpy()
        ]
    return text_table


def _create_row_formatter(text_table: pd.DataFrame) -> tuple[str, Callable[[Sequence[str]], str]]:
    """Return the header line of `text_table`, and a function that aligns a row with it."""
    alignments = [
        "<" if column_name in _LEFT_ALIGNED_COLUMNS else ">" for column_name in text_table
    ]
    column_formats = zip(alignments, _compute_column_widths(text_table), strict=True)
    template = _COLUMN_SEPARATOR.join(
        f"{{:{alignment}{width}}}" for alignment, width in column_formats
    )

    def format_row(row: Sequence[str]) -> str:
        return template.format(*row).rstrip()

    return format_row(_get_column_headings(text_table)), format_row


def _format_table_lines(text_table: pd.DataFrame) -> list[str]:
    """Return the header and the rows of `text_table` as lines with aligned columns."""
    header, format_row = _create_row_formatter(text_table)
    return [header, *map(format_row, text_table.to_numpy().tolist())]


def _get_column_headings(text_table: pd.DataFrame) -> list[str]:
    """Return the column names, with "error range" shortened to "range" as it follows "error"."""
    return [
        "range" if str(column_name).endswith(" range") else str(column_name)
        for column_name in text_table
    ]


def _compute_column_widths(text_table: pd.DataFrame) -> list[int]:
    """Compute the width in characters of each column of `text_table`, including its heading."""
    columns = zip(_get_column_headings(text_table), text_table.to_numpy().T, strict=True)
    return [max(len(heading), *map(len, field_texts)) for heading, field_texts in columns]


def _compute_table_width(text_table: pd.DataFrame) -> int:
    """Compute the width of the formatted table in characters, including column separators."""
    return sum(_compute_column_widths(text_table)) + len(_COLUMN_SEPARATOR) * (
        text_table.shape[1] - 1
    )


def _format_key_values(keys: list[str], labels: list[str]) -> str:
    """Join `keys` and `labels` into text such as "matrix=MJ2, length=27"."""
    return ", ".join(f"{key}={label}" for key, label in zip(keys, labels, strict=True))


def _wrap_to_line_width(text: str) -> list[str]:
    return textwrap.wrap(text, MAX_LINE_WIDTH, break_long_words=False, break_on_hyphens=False)
