"""Plot a metric along one dimension of a sweep.

Repeats are summarized. Every other dimension is mapped to colours, line styles or panels.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from tevol.errors import InputError, format_suggestion
from tevol.plotting import palette, style
from tevol.plotting.palette import SeriesStyle
from tevol.plotting.repeat_summary import RepeatSummary, SpreadType, summarize_repeats
from tevol.plotting.style import LINE_STYLES, escape_label, get_or_create_axes
from tevol.storage.axes import REPEAT_DIMS
from tevol.storage.schema import CELL_DIMS

_MAX_LINE_COUNT = len(LINE_STYLES)
_MAX_HUE_COUNT = 20
_MAX_PANEL_COUNT = 36
_MAX_COLUMN_COUNT = 4
_TREND_PANEL_INCHES = (2.9, 2.5)  # width and height
_MARGIN_INCHES = 0.5
_BOUND_LABEL = "Cramér-Rao bound"
Indexer = dict[str, int]  # maps dimension names to indices, as `isel` expects


class _TrendLayout(NamedTuple):
    """The visual encoding of each varying dimension that is neither the x axis nor a repeat."""

    hue_dims: list[str]  # at most one dimension, which sets the colour and the marker
    line_style_dims: list[str]
    panel_dims: list[str]  # panels are in row-major order, so the last dimension varies fastest
    column_count: int


def trend(
    values: xr.DataArray,
    against: str,
    ax: Axes | None = None,
    *,
    hue: str | None = None,
    row: str | None = None,
    col: str | None = None,
    col_wrap: int | None = None,
    spread: SpreadType | None = "range",
    bound: xr.DataArray | None = None,
    repeats: str | Sequence[str] = REPEAT_DIMS,
) -> Axes:
    """Draw a metric, such as the error, along one dimension of a sweep.

    Each point summarizes the `repeats`, and a caption states the statistic and the repeat count.
    No other dimension is ever averaged. A varying dimension that no argument names is drawn as
    separate lines, or as separate panels if a panel would have more than eight lines.

    Parameters
    ----------
    values
        One variable, such as `error` from `tevol.analyze`. Its name labels the y axis.
    against
        The dimension along the x axis.
    ax
        The axes to draw on, with the legend below them. By default, a new figure is created.
    hue
        The dimension whose values each get a colour and a marker. The default is `estimator`, if
        that varies. A numeric dimension, such as `T_evol`, is coloured from dark to light. Any
        further dimensions in the panel are distinguished by line style.
    row, col
        The dimensions whose values each get a row, or a column, of panels. They cannot be combined
        with `ax`.
    col_wrap
        The maximum number of panels in a row, if `row` is not given. The default is 4.
    spread
        "range" draws the median, in a band from the minimum to the maximum of the repeats. "sd"
        draws the mean ± one standard deviation, "stderr" the mean ± one standard error, and None
        only the median. Replicas of one conformation are not independent, so "stderr" averages
        them first, and counts only the outermost dimension of `repeats` that varies.
    bound
        The Cramér-Rao bound, which is drawn as thin lines for the same cells as `values`. It makes
        the y axis logarithmic.
    repeats
        All the dimensions to summarize; by default, conformation and replica. A dimension that is
        also `against`, `hue`, `row` or `col` is not summarized.

    Returns
    -------
    matplotlib.axes.Axes
        The axes of the first panel. All panels share their scales and their figure. Call
        `figure.savefig` on the axes to write a file.

    Examples
    --------
    >>> result = tevol.analyze("sweep.zarr", ["boltzmann", "loops"]).sel(length=80, N_seq=10000)
    >>> ax = tevol.plot.trend(result.error, "T_evol", hue="estimator", col="matrix")
    >>> ax.figure.get_supxlabel()
    'Points: median of 2 conformations. Bands: their range.'
    >>> ax.figure.savefig("error.pdf")
    """
    if not isinstance(values, xr.DataArray) or not isinstance(bound, xr.DataArray | None):
        raise InputError(
            "plot.trend: `values` and `bound` must each be one variable (a DataArray), such as "
            f"result.rmsd; got `values` of type {type(values).__name__} and `bound` of type "
            f"{type(bound).__name__}."
        )
    if against not in values.dims:
        raise InputError(
            f"against={against!r} must name a dimension of `values`, but "
            f"{values.name or 'the array'} has no dimension {against}; its dimensions are "
            f"{values.dims}."
        )
    if ax is not None and (row, col) != (None, None):
        raise InputError(
            "The arguments `row` and `col` create a new figure, so they cannot be combined with "
            f"ax; got row={row!r}, col={col!r}, and ax is not None."
        )
    values = _resolve_role_dims(values, {"against": against, "hue": hue, "row": row, "col": col})
    reduced_dims = [
        dim for dim in _resolve_repeat_dims(repeats, values) if dim not in (against, hue, row, col)
    ]
    ordered_dims = [
        dim for dim in values.dims if _is_ordered_coordinate(values[dim]) and dim != against
    ]
    values = values.sortby(
        ordered_dims if against == "phylogeny" else [*ordered_dims, against]
    ).compute()
    if "conformation" in reduced_dims:
        values = split_by_lattice(values)
    summary = summarize_repeats(values, reduced_dims, spread)
    bound_points = None
    if bound is not None:
        bound = _align_bound(bound, values, reduced_dims)
        if against not in bound.dims:
            raise InputError(
                f"against={against!r} must name a dimension of `bound`, but bound has no dimension "
                f"{against}; its dimensions are {bound.dims}."
            )
        bound_points = summarize_repeats(bound, reduced_dims, spread).centre

    points = summary.centre
    layout = _plan_trend_layout(points, against, hue, row, col, col_wrap, allow_panels=ax is None)
    panel_indexers = _list_indexers(points, layout.panel_dims)
    axes = (
        _create_panels(len(panel_indexers), layout.column_count)
        if layout.panel_dims
        else [get_or_create_axes(ax)]
    )
    styles = _assign_series_styles(points, layout)
    for panel_ax, panel_indexer in zip(axes, panel_indexers, strict=True):
        lines = _draw_panel_lines(panel_ax, summary, spread, panel_indexer, against, layout, styles)
        bound_lines = _draw_panel_bounds(
            panel_ax, bound_points, points, panel_indexer, against, layout, styles
        )
        _configure_x_axis(panel_ax, values[against])
        panel_ax.set_ylabel(style.format_axis_label(values))
        if panel_indexer:
            title = "\n".join(_format_indexer_labels(points, panel_indexer))
            panel_ax.set_title(title, fontsize="medium")
    if bound_points is not None and (points > 0).any():
        _set_log_y_axis(axes[0])
    if layout.panel_dims:
        _hide_inner_labels(axes, layout.column_count)
    handles = None
    if layout.line_style_dims:
        # The legend lists each colour and each line style once, instead of every combination.
        handles = [*_create_legend_handles(points, layout, styles), *bound_lines]
    elif layout.panel_dims:
        handles = [*lines, *bound_lines]
    style.add_legend(axes, summary.caption, _filter_labelled_lines(handles), owns_figure=ax is None)
    return axes[0]


def draw_summary(
    ax: Axes, summary: RepeatSummary, x_dim: str, spread: SpreadType | None, **line_options: Any
) -> Line2D:
    """Draw `summary` as one line along `x_dim`, and return that line.

    The spread is a band if `spread` is "range", and otherwise error bars. `line_options` are passed
    to `Axes.plot`, and must include `color`.
    """
    x_labels = summary.centre[x_dim].to_numpy().tolist()
    x_positions = assign_x_positions(ax, x_labels)
    centre, low, high = (array.to_numpy().ravel() for array in summary[:3])
    if x_labels and x_labels[-1] == math.inf:
        # The units differ at T_evol = inf, so a NaN disconnects that point from the line.
        x_positions = [*x_positions, x_positions[-1]]
        centre, low, high = (np.insert(array, -1, np.nan) for array in (centre, low, high))
    line_options = {"markersize": 4.5, "linewidth": 1.4} | line_options
    [line] = ax.plot(x_positions, centre, **line_options)
    has_spread = np.isfinite(high - low)
    colour = line_options["color"]
    if not has_spread.any():
        return line
    if spread != "range":
        bar_lengths = np.array([centre - low, high - centre])
        ax.errorbar(
            x_positions, centre, bar_lengths, fmt="none", ecolor=colour, elinewidth=1, capsize=2.5
        )
        return line
    ax.fill_between(x_positions, low, high, color=colour, alpha=0.2, linewidth=0)
    # The band of an isolated point has zero width, so draw a thick vertical line there.
    padded_mask = np.pad(has_spread, 1)
    is_isolated = has_spread & ~padded_mask[:-2] & ~padded_mask[2:]
    if is_isolated.any():
        isolated_x = np.array(x_positions)[is_isolated]
        ax.vlines(isolated_x, low[is_isolated], high[is_isolated], colour, alpha=0.2, linewidth=9)
    return line


def assign_x_positions(ax: Axes, labels: list[Any]) -> list[Any]:
    """Return the x position of each of the sorted `labels`.

    An infinite last label gets a finite position beyond the others, and a tick "∞" on `ax`.
    """
    x_positions: list[Any] = [
        escape_label(label) if isinstance(label, str) else label for label in labels
    ]
    if x_positions and x_positions[-1] == math.inf:
        x_positions[-1] = 1.25 * labels[-2] if len(x_positions) > 1 else 1
        ax.set_xticks(x_positions, [*(f"{label:g}" for label in labels[:-1]), "∞"])
    return x_positions


def _draw_panel_lines(
    ax: Axes,
    summary: RepeatSummary,
    spread: SpreadType | None,
    panel_indexer: Indexer,
    x_dim: str,
    layout: _TrendLayout,
    styles: xr.DataArray,
) -> list[Line2D]:
    """Draw and return the lines of one panel: one for each combination of line style and hue.

    `panel_indexer` selects the panel from `summary`, and `x_dim` is the dimension along the x axis.
    `styles` holds the `SeriesStyle` of each hue, from `_assign_series_styles`.
    """
    points = summary.centre
    lines = []
    for line_style, line_style_indexer in zip(
        LINE_STYLES, _list_indexers(points, layout.line_style_dims), strict=False
    ):
        for hue_indexer in _list_indexers(points, layout.hue_dims):
            indexer = panel_indexer | line_style_indexer | hue_indexer
            centre, low, high = (array.isel(indexer) for array in summary[:3])
            label_parts = _format_indexer_labels(points, hue_indexer | line_style_indexer)
            if _has_one_estimator(points):
                label_parts.insert(0, escape_label(str(points["estimator"].item())))
            series_style: SeriesStyle = styles.isel(indexer, missing_dims="ignore").item()
            line_options = {
                "color": series_style.colour,
                "marker": series_style.marker,
                "linestyle": line_style,
            }
            line_summary = RepeatSummary(centre, low, high, summary.caption)
            label = ", ".join(dict.fromkeys(label_parts)) or None
            lines.append(draw_summary(ax, line_summary, x_dim, spread, label=label, **line_options))
    if points.isel(panel_indexer).isnull().all():
        ax.text(0.5, 0.5, "no estimate", ha="center", transform=ax.transAxes)
    return lines


def _draw_panel_bounds(
    ax: Axes,
    bound_points: xr.DataArray | None,
    points: xr.DataArray,
    panel_indexer: Indexer,
    x_dim: str,
    layout: _TrendLayout,
    styles: xr.DataArray,
) -> list[Line2D]:
    """Draw and return the Cramér-Rao bounds of one panel.

    Each bound line has hollow markers, and the colour and line style of the corresponding metric
    lines. The list is empty if `bound_points` is None.

    `bound_points` and `points` hold the bound and the metric, each reduced over the repeats. The
    other parameters are as in `_draw_panel_lines`.
    """
    if bound_points is None:
        return []
    bound_dims = [dim for dim in bound_points.dims if dim != "estimator"]
    hue_dims = [dim for dim in layout.hue_dims if dim in bound_dims]
    line_style_dims = [dim for dim in layout.line_style_dims if dim in bound_dims]
    matches_line_styles = bool(line_style_dims) and line_style_dims == layout.line_style_dims
    lines = []
    for line_style, line_style_indexer in zip(
        LINE_STYLES, _list_indexers(points, line_style_dims), strict=False
    ):
        for hue_indexer in _list_indexers(points, hue_dims):
            if bound_points.isel(line_style_indexer | hue_indexer).isnull().all():
                continue  # the bound is NaN for cells with a phylogeny, for example
            series_style = (
                styles.isel(hue_indexer).item() if hue_indexer else SeriesStyle("black", "")
            )
            line_options = {
                "color": series_style.colour,
                "marker": series_style.marker,
                "markerfacecolor": "none",
                "linestyle": line_style if line_style_dims else "--",
                "linewidth": 0.9,
                "zorder": 3,
            }
            if (line_style_dims and not matches_line_styles) or points.sizes[x_dim] == 1:
                line_options["marker"] = series_style.marker or "_"
            indexer = {
                dim: index
                for dim, index in (panel_indexer | line_style_indexer | hue_indexer).items()
                if dim in bound_dims
            }
            centre = bound_points.isel(indexer)
            label = ", ".join(
                [_BOUND_LABEL, *_format_indexer_labels(points, hue_indexer | line_style_indexer)]
            )
            line_summary = RepeatSummary(centre, centre * np.nan, centre * np.nan, "")
            lines.append(draw_summary(ax, line_summary, x_dim, None, label=label, **line_options))
    return lines


def _create_legend_handles(
    points: xr.DataArray, layout: _TrendLayout, styles: xr.DataArray
) -> list[Line2D]:
    """Create one legend handle for each colour, and one for each line style."""
    handles = []
    if _has_one_estimator(points) and layout.hue_dims != ["estimator"]:
        handles.append(
            Line2D([], [], linestyle="", label=escape_label(str(points["estimator"].item())))
        )
    for hue_indexer in _list_indexers(points, layout.hue_dims):
        colour, marker = styles.isel(hue_indexer).item()
        label = ", ".join(_format_indexer_labels(points, hue_indexer))
        handles.append(Line2D([], [], color=colour, marker=marker, ms=4.5, label=label))
    for line_style, line_style_indexer in zip(
        LINE_STYLES, _list_indexers(points, layout.line_style_dims), strict=False
    ):
        label = ", ".join(_format_indexer_labels(points, line_style_indexer))
        handles.append(Line2D([], [], color="0.45", linestyle=line_style, label=label))
    return handles


def _filter_labelled_lines(lines: list[Line2D] | None) -> list[Line2D] | None:
    """Drop unlabelled lines, to which Matplotlib gives labels that start with an underscore."""
    if lines is None:
        return None
    return [line for line in lines if not str(line.get_label()).startswith("_")]


def _has_one_estimator(points: xr.DataArray) -> bool:
    """Return whether `points` has an `estimator` coordinate with exactly one label."""
    return "estimator" in points.coords and points["estimator"].size == 1


def _assign_series_styles(points: xr.DataArray, layout: _TrendLayout) -> xr.DataArray:
    """Return an array with a `SeriesStyle` for each value of the hue dimension.

    If there is no hue dimension, the array holds the style of each estimator, or one default style.
    """
    if layout.hue_dims and layout.hue_dims[0] != "estimator":
        hue_dim = layout.hue_dims[0]
        styles = palette.get_series_styles(
            points.sizes[hue_dim], is_ordered=_is_ordered_coordinate(points[hue_dim])
        )
        style_dims = [hue_dim]
    elif "estimator" in (*layout.hue_dims, *layout.panel_dims) or _has_one_estimator(points):
        estimator_names = np.ravel(points["estimator"]).tolist()
        style_by_estimator = palette.get_estimator_styles(estimator_names)
        styles = [style_by_estimator[estimator_name] for estimator_name in estimator_names]
        style_dims = ["estimator"] if len(estimator_names) > 1 else []
    else:
        styles = palette.get_series_styles(1)
        style_dims = []
    style_array = np.fromiter(styles, object, len(styles))
    return xr.DataArray(
        style_array if style_dims or layout.hue_dims else style_array.reshape(()),
        dims=style_dims or layout.hue_dims,
    )


def _is_ordered_coordinate(coordinate: xr.DataArray) -> bool:
    """Return whether `coordinate` is a numeric quantity, and not a conformation or replica ID."""
    return coordinate.dtype.kind in "iuf" and coordinate.name not in REPEAT_DIMS


def _resolve_role_dims(values: xr.DataArray, dim_by_role: dict[str, str | None]) -> xr.DataArray:
    """Validate the dimensions that were passed as `against`, `hue`, `row` and `col`.

    `dim_by_role` maps each of these parameter names to its argument. Return `values`, with each
    named scalar coordinate expanded to a dimension of size 1.
    """
    role_by_dim: dict[str, str] = {}
    for role, dim in dim_by_role.items():
        if dim is None:
            continue
        if not isinstance(dim, str):
            raise InputError(
                f"The argument {role} must be the name of one dimension, got {role}={dim!r}."
            )
        if dim in role_by_dim:
            raise InputError(
                f"Got {role_by_dim[dim]}={dim!r} and {role}={dim!r}, so the dimension {dim} is "
                f"both {role_by_dim[dim]} and {role}; pass each dimension to only one of "
                "`against`, `hue`, `row` and `col`."
            )
        if dim in values.coords and values[dim].ndim == 0:
            values = values.expand_dims(dim)
        if dim not in values.dims:
            available_dims = [str(available_dim) for available_dim in values.dims]
            raise InputError(
                f"The argument {role} is {dim}, but `values` (name={values.name!r}) has no "
                f"dimension {dim!r}; its dimensions are "
                f"{', '.join(available_dims)}.{format_suggestion(dim, available_dims)}"
            )
        role_by_dim[dim] = role
    return values


def _plan_trend_layout(
    points: xr.DataArray,
    x_dim: str,
    hue: str | None,
    row: str | None,
    col: str | None,
    col_wrap: int | None,
    *,
    allow_panels: bool,
) -> _TrendLayout:
    """Assign each varying dimension of `points` to the hue, the line styles or the panels.

    `hue`, `row`, `col` and `col_wrap` are the arguments of `trend`. If `allow_panels` is true,
    unassigned dimensions become panels until each panel has at most _MAX_LINE_COUNT lines.
    """
    if col_wrap is not None and (row or not isinstance(col_wrap, int) or col_wrap < 1):
        raise InputError(
            "col_wrap must be a positive integer, and cannot be combined with row; got "
            f"col_wrap={col_wrap!r}, row={row!r}."
        )
    varying_dims = [str(dim) for dim, size in points.sizes.items() if size > 1]
    unassigned_dims = [dim for dim in varying_dims if dim not in (x_dim, hue, row, col)]
    if hue is None and "estimator" in unassigned_dims:
        hue = unassigned_dims.pop(unassigned_dims.index("estimator"))
    hue_dims = [hue] if hue else []
    overflow_dims = []
    while (
        allow_panels
        and unassigned_dims
        and _count_label_combinations(points, [*hue_dims, *unassigned_dims]) > _MAX_LINE_COUNT
    ):
        overflow_dims.append(unassigned_dims.pop(0))
    row_dims = [row] if row else []
    column_dims = [col] if col else []
    if row and not col:
        column_dims = overflow_dims
    else:
        row_dims = [*overflow_dims, *row_dims]
    panel_dims = [*row_dims, *column_dims]
    _validate_combination_count(points, panel_dims, _MAX_PANEL_COUNT, "panels")
    _validate_combination_count(points, unassigned_dims, _MAX_LINE_COUNT, "lines")
    _validate_combination_count(
        points, [dim for dim in hue_dims if dim != "estimator"], _MAX_HUE_COUNT, "colours"
    )
    if not hue_dims and unassigned_dims:
        hue_dims = [unassigned_dims.pop(0)]

    panel_count = _count_label_combinations(points, panel_dims)
    if row:
        column_count = _count_label_combinations(points, column_dims)
    elif col_wrap:
        column_count = min(panel_count, col_wrap)
    elif len(panel_dims) > 1 and points.sizes[panel_dims[-1]] <= _MAX_COLUMN_COUNT:
        column_count = points.sizes[panel_dims[-1]]
    else:  # make the rows equally long, if possible
        column_count = math.ceil(panel_count / math.ceil(panel_count / _MAX_COLUMN_COUNT))
    return _TrendLayout(hue_dims, unassigned_dims, panel_dims, column_count)


def _count_label_combinations(values: xr.DataArray, dims: list[str]) -> int:
    """Return the number of label combinations of `values` along `dims`; 1 if `dims` is empty."""
    return math.prod(values.sizes[dim] for dim in dims)


def _validate_combination_count(
    values: xr.DataArray, dims: list[str], max_count: int, element_name: str
) -> None:
    """Raise InputError if `dims` require more than `max_count` plot elements, such as "panels"."""
    combination_count = _count_label_combinations(values, dims)
    if combination_count > max_count:
        raise InputError(
            f"`values` (name={values.name!r}) varies along {' and '.join(dims)}, which would take "
            f"{combination_count:,} {element_name}; the maximum is {max_count}. Select fewer "
            "labels with .sel, or list all the dimensions to summarize in `repeats`."
        )


def _create_panels(panel_count: int, column_count: int) -> list[Axes]:
    """Create a figure with a grid of `panel_count` axes that share their x and y scales."""
    row_count = math.ceil(panel_count / column_count)
    panel_width, panel_height = _TREND_PANEL_INCHES
    figure = style.create_figure(
        _MARGIN_INCHES + panel_width * column_count, _MARGIN_INCHES + panel_height * row_count
    )
    first_ax = figure.add_subplot(row_count, column_count, 1)
    other_axes = [
        figure.add_subplot(row_count, column_count, index + 1, sharex=first_ax, sharey=first_ax)
        for index in range(1, panel_count)
    ]
    return [first_ax, *other_axes]


def _hide_inner_labels(axes: list[Axes], column_count: int) -> None:
    """Hide labels like `Axes.label_outer`, but keep the x labels of a panel with none below it."""
    for index, ax in enumerate(axes):
        if index % column_count:
            ax.set_ylabel("")
            ax.tick_params("y", which="both", labelleft=False)
        if index + column_count < len(axes):
            ax.set_xlabel("")
            ax.tick_params("x", which="both", labelbottom=False)


def _configure_x_axis(ax: Axes, coordinate: xr.DataArray) -> None:
    """Set the label, scale and ticks of the x axis to suit the sorted `coordinate`."""
    x_values = coordinate.to_numpy()
    ax.set_xlabel(style.format_axis_label(coordinate))
    if coordinate.name == "selection":
        min_nonzero_selection = min((selection for selection in x_values if selection), default=1)
        ax.set_xscale("symlog", linthresh=min_nonzero_selection, linscale=0.5)
    elif coordinate.name == "N_seq":
        ax.set(xlim=(x_values[0] / 1.5, x_values[-1] * 1.5), xscale="log")
        if (
            x_values[-1] >= 5 * x_values[0]
        ):  # a power of ten is visible, and minor labels would overlap
            ax.tick_params("x", which="minor", labelbottom=False)
    elif x_values.dtype.kind in "iu":
        ax.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True, min_n_ticks=1))
    elif x_values.dtype.kind != "f":
        ax.tick_params("x", labelrotation=30)
        for label in ax.get_xticklabels():
            label.set(horizontalalignment="right", rotation_mode="anchor")


def _set_log_y_axis(ax: Axes) -> None:
    """Make the y axis logarithmic, with decimal tick labels because errors span few decades."""
    ax.set_yscale("log")
    y_min, y_max = ax.get_ylim()
    if y_max < 10 * y_min:
        ax.yaxis.set_major_locator(ticker.AutoLocator())
    elif y_max < 500 * y_min:
        ax.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    ax.yaxis.set_major_formatter("{x:g}")
    ax.yaxis.set_minor_formatter(ticker.NullFormatter())


def _align_bound(
    bound: xr.DataArray, values: xr.DataArray, reduced_dims: list[str]
) -> xr.DataArray:
    """Reindex `bound` to the labels of `values`, with NaN for missing labels, and compute it.

    Raise InputError if `bound` and `values` have no common label along a dimension, or if `bound`
    varies along `estimator` or along a dimension that is in neither `values` nor `reduced_dims`.
    """
    for dim in dict.fromkeys([*CELL_DIMS, "N_seq", *bound.dims]):
        if dim in bound.coords and dim in values.coords:
            labels = np.atleast_1d(values[dim])
            bound = bound if dim in bound.dims else bound.expand_dims(dim)
            if not np.isin(labels, bound[dim]).any():
                raise InputError(
                    f"The argument bound has none of the {dim} labels of `values`, such as "
                    f"{labels[0]}; compute `bound` for the same cells as `values`."
                )
            bound = bound.reindex({dim: labels})
    for bound_dim, size in bound.sizes.items():
        if (
            size > 1
            and bound_dim not in reduced_dims
            and (bound_dim not in values.dims or bound_dim == "estimator")
        ):
            raise InputError(
                f"The argument bound has {size:,} labels along {bound_dim}; select one label with "
                f"bound.sel({bound_dim}=...)."
            )
    return bound.compute()


def _resolve_repeat_dims(repeats: str | Sequence[str], values: xr.DataArray) -> list[str]:
    """Return `repeats` as a list; each must be a cell dimension or a dimension of `values`."""
    repeat_dims = [repeats] if isinstance(repeats, str) else list(repeats)
    valid_dims = [*CELL_DIMS, *map(str, values.dims)]
    for dim in repeat_dims:
        if dim not in valid_dims:
            raise InputError(
                f"`repeats` contains {dim!r}, which is neither a sweep axis nor a dimension of "
                f"`values` (dimensions: {values.dims}).{format_suggestion(dim, valid_dims)}"
            )
    return repeat_dims


def _list_indexers(values: xr.DataArray, dims: list[str]) -> list[Indexer]:
    """Return an `isel` indexer for each index combination along `dims`; [{}] if `dims` is []."""
    index_combinations = itertools.product(*(range(values.sizes[dim]) for dim in dims))
    return [dict(zip(dims, indices, strict=True)) for indices in index_combinations]


def _format_indexer_labels(values: xr.DataArray, indexer: Indexer) -> list[str]:
    """Format each coordinate value that `indexer` selects, for a legend or a title."""
    return [
        style.format_value_label(dim, values[dim].item(index)) for dim, index in indexer.items()
    ]


def split_by_lattice(values: xr.DataArray) -> xr.DataArray:
    """Separate planar folds from 3D folds, which have different competitors and are not repeats.

    Parameters
    ----------
    values
        A result of threading, which has the coordinate `planar`. Any other array is returned
        unchanged.

    Returns
    -------
    xarray.DataArray
        If any length has results on both lattices, `values` with a new dimension `folds`, labelled
        "3D" and "planar". The "3D" slice is NaN at planar conformations, and vice versa.
    """
    if "planar" not in values.coords or "conformation" not in values["planar"].dims:
        return values
    values_3d, planar_values = values.where(~values["planar"]), values.where(values["planar"])
    if not (
        values_3d.notnull().any("conformation") & planar_values.notnull().any("conformation")
    ).any():
        return values
    return xr.concat([values_3d, planar_values], pd.Index(["3D", "planar"], name="folds"))
