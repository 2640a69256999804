"""Line styles, axis labels and legend placement for all plots."""

import re
import textwrap
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import xarray as xr
from matplotlib import pyplot
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import ScaledTranslation

from tevol.analysis.user_metrics import USER_METRIC_ATTRIBUTE
from tevol.estimators.metrics import ENERGY_UNITS, METRICS

LINE_STYLES: tuple[Any, ...] = (
    "-",
    (0, (4, 1.5)),
    (0, (1, 1)),
    (0, (4, 1, 1, 1)),
    (0, (9, 2)),
    (0, (1, 3)),
    (0, (4, 1, 1, 1, 1, 1)),
    (0, (3, 4)),
)

_SYMBOLS = {"T_evol": r"$T_\mathrm{evol}$", "N_seq": r"$N_\mathrm{seq}$"}
_AXIS_LABELS = {
    "T_evol": f"temperature {_SYMBOLS['T_evol']} {ENERGY_UNITS}",
    "N_seq": f"number of sequences {_SYMBOLS['N_seq']}",
    "length": "chain length (residues)",
    "selection": r"selection (power of $P_\mathrm{nat}$)",
    "epsilon": "estimated contact energy ε",
    "epsilon_true": "true contact energy ε",
    "stderr": f"standard error {ENERGY_UNITS}",
    "counts": "contacts counted",
    "mean_energy": f"mean energy {ENERGY_UNITS}",
    "heat_capacity": r"heat capacity ($k_\mathrm{B}$)",
    "entropy": r"entropy ($k_\mathrm{B}$)",
    "log_Z": "ln $Z$",
    "correlation_length": "correlation length",
    "folders": "share that fold",
    "refolded": "share that still fold",
    "rhat": r"split $\hat{R}$",
    "ess": "effective sample size",
    "thinning": "sweeps between sequences",
    "rungs": "temperatures in replica exchange",
}
_LEGEND_GID = "tevol-legend"  # identifies a legend that `_add_legend_below` created


def escape_label(text: str) -> str:
    """Escape `text` so that Matplotlib displays it literally.

    Matplotlib parses a formula between dollar signs, and hides a legend label that starts with "_".
    """
    if text.startswith("_"):
        text = "\N{ZERO WIDTH SPACE}" + text
    return text.replace("$", r"\$")


def format_axis_label(values: xr.DataArray) -> str:
    """Return the axis label for `values`.

    An array with a `units` attribute is labelled from its attributes. Otherwise a built-in quantity
    gets its standard label, and any other array its name.
    """
    variable_name = "" if values.name is None else str(values.name)
    if "units" in values.attrs:
        return escape_label(
            f"{values.attrs.get('long_name', variable_name)} ({values.attrs['units']})"
        )
    if USER_METRIC_ATTRIBUTE in values.attrs:
        return escape_label(variable_name)
    if variable_name in METRICS:
        return METRICS[variable_name].axis_label or variable_name
    return _AXIS_LABELS.get(variable_name, escape_label(variable_name))


def format_value_label(dim: str, value: Any) -> str:
    """Format one `value` of the dimension `dim` for a legend or a title, as in "length = 27"."""
    if dim == "estimator":
        return escape_label(str(value))
    text = f"{value:g}".replace("inf", "∞") if isinstance(value, float) else str(value)
    if dim == "N_seq" and isinstance(value, int):
        text = f"{value:,}"
    return f"{_SYMBOLS.get(dim, escape_label(dim))} = {escape_label(text)}"


def create_figure(width: float, height: float) -> Figure:
    """Create a pyplot figure of `width` by `height` inches, with constrained layout."""
    return pyplot.figure(figsize=(width, height), layout="constrained")


def get_or_create_axes(
    ax: Axes | None, figure_size: tuple[float, float] = (4.4, 3.4), **subplot_options: Any
) -> Axes:
    """Return `ax`, or if it is None, the axes of a new figure of `figure_size` inches."""
    return create_figure(*figure_size).add_subplot(**subplot_options) if ax is None else ax


def add_legend(
    axes: Sequence[Axes],
    caption: str = "",
    handles: Sequence[Artist] | None = None,
    *,
    owns_figure: bool,
) -> None:
    """Add a legend and a `caption` outside `axes`, so that neither covers any data.

    `handles` defaults to the labelled artists of the first axes. `owns_figure` is true if tevol
    created the figure, which is then enlarged to fit the legend and the caption. Otherwise both
    are placed below the first axes.
    """
    if handles is None:
        handles = axes[0].get_legend_handles_labels()[0]
    if not owns_figure:
        _add_legend_below(axes[0], handles, caption)
        return
    figure = cast(Figure, axes[0].figure)
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    if handles:
        legend_options: dict[str, Any] = {"handles": handles, "frameon": False, "handlelength": 2.6}
        if len(axes) == 1:
            legend = axes[0].legend(loc="center left", bbox_to_anchor=(1, 0.5), **legend_options)
        else:
            legend = figure.legend(loc="outside right center", **legend_options)
        legend_width, legend_height = np.divide(legend.get_window_extent().size, figure.dpi)
        figure.set_figwidth(figure.get_figwidth() + legend_width)
        figure.set_figheight(max(figure.get_figheight(), legend_height + 0.8))
    if caption:
        caption_artist = figure.supxlabel(
            _wrap_caption(caption, figure.get_figwidth()), fontsize="small"
        )
        figure.set_figheight(
            figure.get_figheight() + caption_artist.get_window_extent().height / figure.dpi
        )


def _add_legend_below(ax: Axes, handles: Sequence[Artist], caption: str) -> None:
    """Add a legend below the x label, in as many columns as fit, with `caption` as its title.

    If an earlier plot on `ax` added such a legend, it is replaced and the captions are joined.
    Lengths are in pixels unless their names say otherwise.
    """
    figure = cast(Figure, ax.get_figure(root=True))
    previous_legend = ax.get_legend()
    reserved_height = 0.0
    if previous_legend is not None and previous_legend.get_gid() == _LEGEND_GID:
        reserved_height = previous_legend.get_window_extent().height
        previous_caption = " ".join(previous_legend.get_title().get_text().split())
        if caption in previous_caption:
            caption = previous_caption
        elif previous_caption:
            caption = f"{previous_caption} Then: {caption}"
    if not handles and not caption:
        return
    x_axis_box = ax.xaxis.get_tightbbox()
    offset_inches = 0 if x_axis_box is None else max(ax.bbox.y0 - x_axis_box.y0, 0) / figure.dpi
    legend_options: dict[str, Any] = {
        "handles": handles,
        "loc": "upper center",
        "bbox_to_anchor": (0.5, 0),
        "bbox_transform": (
            ax.transAxes + ScaledTranslation(0, -offset_inches, figure.dpi_scale_trans)
        ),
        "frameon": False,
        "fontsize": "small",
        "title_fontsize": "small",
        "handlelength": 2.4,
        "handletextpad": 0.4,
        "columnspacing": 0.8,
        "labelspacing": 0.3,
        "borderaxespad": 0.2,
    }
    max_width = 1.2 * ax.bbox.width
    column_width = ax.legend(**legend_options).get_window_extent().width
    column_count = max(1, min(len(handles), int(max_width / max(column_width, 1))))
    legend = ax.legend(
        ncols=column_count, title=_wrap_caption(caption, max_width / figure.dpi), **legend_options
    )
    legend.get_title().set_multialignment("center")
    legend.set_gid(_LEGEND_GID)
    # Without a layout engine, the axes must be shrunk to keep the legend inside the figure.
    if figure.get_layout_engine() is None:
        axes_box = ax.get_position()  # in fractions of the figure, as is `shift`
        legend_box = legend.get_window_extent()
        required_height = max(legend_box.height - reserved_height, -legend_box.y0)
        shift = axes_box.height * min(required_height / ax.bbox.height, 0.6)
        ax.set_position((axes_box.x0, axes_box.y0 + shift, axes_box.width, axes_box.height - shift))
        ax.set_in_layout(True)  # `set_position` disabled this


def _wrap_caption(caption: str, width_inches: float) -> str:
    """Wrap `caption` to `width_inches`. In a multi-line caption, each sentence starts a line."""
    points_per_character = 0.5 * pyplot.rcParams["font.size"]  # at the font size "small"
    max_line_length = max(20, int(72 * width_inches / points_per_character))
    sentences = [caption] if len(caption) <= max_line_length else re.split(r"(?<=\.) ", caption)
    return "\n".join(textwrap.fill(sentence, max_line_length) for sentence in sentences)
