"""Prepare the interactive views of a report, which the scripts in scripts/ draw in the browser.

`MetricDisplay` describes a quantity that a view can plot. `PackedGrid` compresses labelled arrays
into JSON, which scripts/grid.js decodes. `ViewBuilder` adds the views and their data to a page.
"""

import base64
import math
import zlib
from collections.abc import Iterable, Sequence
from importlib import resources
from typing import Any, NamedTuple

import matplotlib
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.colors import to_hex
from numpy.typing import NDArray

from tevol.alphabet import AMINO_ACIDS
from tevol.estimators.metrics import Metric
from tevol.plotting.palette import PALETTE, get_estimator_colours, get_sequential_colours
from tevol.reporting.page import Page
from tevol.storage.axes import AXES, REPEAT_DIMS

_MAX_QUANTIZED_VALUE = 32767
_QUANTIZED_NAN = -32768  # must equal QUANTIZED_NAN in scripts/grid.js
_FRACTION_RANGE = (0, 1)
# The scripts are concatenated, in this order, into one JavaScript module.
_SCRIPT_NAMES = ("grid", "controls", "plots", "curves", "cell", "table", "main")
_BOKEH_BUNDLES = ("bokeh", "bokeh-api")
_COLORMAP_SIZE = 101
_BOUND_CAPTION = " The dashed line is the least error that an unbiased estimator can expect."


class MetricDisplay(NamedTuple):
    """The display settings of one quantity. The field names are JSON keys in scripts/curves.js."""

    name: str  # the name of the dataset variable
    label: str  # the y-axis label
    meaning: str  # the description in the caption
    includes: tuple[float, ...] = ()  # values that a linear y axis always includes
    is_log: bool = False  # whether the y axis is initially logarithmic


def create_recovery_measures(metrics: Iterable[Metric]) -> list[MetricDisplay]:
    """Create a `MetricDisplay` for each of `metrics` that the report's recovery menu lists."""
    return [
        MetricDisplay(
            metric.name,
            metric.report_label or metric.name,
            metric.report_caption or metric.description,
            metric.axis_includes,
            metric.is_log_scale,
        )
        for metric in metrics
        if metric.in_report_menu
    ]


FOLDING_METRICS = (
    MetricDisplay(
        "folders", "share that fold", "The share of the sequences that fold.", _FRACTION_RANGE
    ),
    MetricDisplay(
        "P_nat",
        "mean P_nat",
        "P_nat is the Boltzmann probability of the native fold at T_fold. It is known only where "
        "every competitor is tried.",
        _FRACTION_RANGE,
    ),
    MetricDisplay(
        "under_E_c",
        "share under E_c",
        "The share of the sequences whose native energy is under the threshold E_c.",
        _FRACTION_RANGE,
    ),
    MetricDisplay(
        "z",
        "mean z",
        "z is the gap between the native and its competitors' mean energy, in units of their sd.",
    ),
)

REFOLDING_METRICS = (
    MetricDisplay(
        "refolded",
        "share that still fold",
        "The share of the true matrix's folders that also fold under the estimate.",
        _FRACTION_RANGE,
    ),
)

THERMODYNAMIC_METRICS = (
    MetricDisplay(
        "mean_energy", "mean energy", "The mean energy of the sequences on their native fold."
    ),
    MetricDisplay("heat_capacity", "heat capacity", "The heat capacity is var(E) / T_evol².", (0,)),
    MetricDisplay("log_Z", "ln Z", "Z is the sum of exp(-E/T_evol) over all sequences."),
    MetricDisplay("entropy", "entropy", "The entropy is ln Z + mean energy / T_evol."),
)

DIAGNOSTIC_METRICS = (
    MetricDisplay(
        "rhat",
        "split R-hat",
        "R-hat compares chains, for a cell's worst observable. It is near 1 in equilibrium.",
        (1,),
    ),
    MetricDisplay(
        "ess",
        "effective sample size",
        "The number of independent sequences that a cell is worth, for its worst observable.",
        (0,),
    ),
    MetricDisplay(
        "thinning",
        "thinning",
        "Thinning is the number of sweeps between sequences. An exact cell has none.",
        (0,),
    ),
    MetricDisplay("rungs", "rungs", "The temperatures in replica exchange, or 1 without it.", (0,)),
)


class PackedGrid:
    """The axes of a result of `analyze`, and compressed variables that are indexed by them."""

    def __init__(self, result: xr.Dataset) -> None:
        dims = [dim for dim in (*AXES, "estimator") if dim in result.dims]
        self.indexes = {dim: result.indexes[dim] for dim in dims}
        self.variables: dict[str, dict[str, Any]] = {}

    def add_variable(self, name: str, values: xr.DataArray, dtype: str = "float32") -> None:
        """Pack the numbers or strings in `values` as an array of `dtype`, under `name`.

        The array has one row for each grid point. Dimensions that are not grid axes are flattened
        into that row. Strings are stored as indices into a list of the distinct strings. With
        `dtype="int16"`, each row is quantized in steps of 1/32,767 of its largest magnitude.
        """
        dims = [dim for dim in self.indexes if dim in values.dims]
        is_text = values.dtype.kind in "OUT"
        values = values.reset_coords(drop=True).astype(object if is_text else float)
        values = values.reindex({dim: self.indexes[dim] for dim in dims}).transpose(*dims, ...)
        row_width = math.prod(values.shape[len(dims) :])
        row_count = math.prod(values.shape[: len(dims)])
        rows: NDArray[Any] = values.to_numpy().reshape(row_count, row_width)
        metadata: dict[str, Any] = {"dims": dims, "width": row_width}
        if is_text:
            rows, distinct_strings = pd.factorize(rows.ravel())
            metadata["texts"] = [str(string) for string in distinct_strings]
        elif dtype == "int16":
            finite_rows = np.where(np.isfinite(rows), rows, 0)
            step_sizes = np.abs(finite_rows).max(axis=1, keepdims=True) / _MAX_QUANTIZED_VALUE
            quantized_rows = np.rint(finite_rows / np.where(step_sizes > 0, step_sizes, 1))
            rows = np.where(np.isfinite(rows), quantized_rows, _QUANTIZED_NAN)
            metadata["steps"] = _compress_array(step_sizes, "float32")
        self.variables[name] = metadata | {"values": _compress_array(rows, dtype)}

    def to_dict(self) -> dict[str, Any]:
        """Return the axes and variables as a JSON-serializable dictionary."""
        axes = [_serialize_axis(dim, index.tolist()) for dim, index in self.indexes.items()]
        return {"axes": axes, "variables": self.variables}


def _serialize_axis(axis_name: str, labels: list[Any]) -> dict[str, Any]:
    """Return an axis for JSON, with its `labels` as strings and, if numeric, also as numbers."""
    numeric_labels = None
    if not any(isinstance(label, str) for label in labels):
        numeric_labels = [
            None if math.isinf(label) else label for label in labels
        ]  # JSON has no inf
    text_labels = [f"{label:.10g}" if isinstance(label, float) else str(label) for label in labels]
    return {
        "name": axis_name,
        "labels": text_labels,
        "numbers": numeric_labels,
        "is_repeat": axis_name in REPEAT_DIMS,
    }


def _compress_array(values: NDArray[Any], dtype: str) -> dict[str, str]:
    """Encode `values` as little-endian `dtype`, compressed with zlib, in base64."""
    raw_bytes = values.astype(np.dtype(dtype).newbyteorder("<")).tobytes()
    return {"type": dtype, "bytes": base64.b64encode(zlib.compress(raw_bytes, 4)).decode()}


class ViewBuilder:
    """A builder that adds interactive views to a page, and collects their data in `grid`."""

    def __init__(self, page: Page, result: xr.Dataset) -> None:
        self.page = page
        self.grid = PackedGrid(result)
        self._views: dict[str, dict[str, Any]] = {}

    def add_view(self, name: str, view_type: str, **options: Any) -> None:
        """Add a view with the element id `name`, and pass `options` to its script as JSON.

        `view_type` is a key of VIEW_INITIALIZERS in scripts/main.js.
        """
        self._views[name] = {"kind": view_type, **options}
        self.page.add_view_placeholder(name)

    def add_curves(
        self,
        name: str,
        dataset: xr.Dataset,
        metrics: Sequence[MetricDisplay],
        *,
        x_dim: str = "T_evol",
        initial_indices: dict[str, int] | None = None,
        mark_unequilibrated: bool = False,
    ) -> None:
        """Add a line plot, with a menu of the `metrics` that have non-NaN values in `dataset`.

        If no metric has values, the menu lists only `metrics[0]`.

        Standard errors and the Cramér-Rao bound are included if `dataset` has them. `x_dim` is
        the initial x axis. `initial_indices` maps dimensions to the indices that are initially
        selected, and overrides the page's default cell. With `mark_unequilibrated`, each
        unequilibrated cell is drawn as a cross.
        """
        plotted_metrics = [
            metric for metric in metrics if _has_non_nan_values(dataset, metric.name)
        ]
        menu_entries = []
        for metric in plotted_metrics or metrics[:1]:
            entry = metric._asdict() | {
                "title": metric.label,
                "marks_failures": mark_unequilibrated,
            }
            self.grid.add_variable(metric.name, dataset[metric.name])
            stderr_name = f"{metric.name}_stderr"
            if stderr_name in dataset:
                self.grid.add_variable(stderr_name, dataset[stderr_name])
                entry["stderr"] = stderr_name
            if metric.name == "error" and _has_non_nan_values(dataset, "bound"):
                self.grid.add_variable("bound", dataset["bound"])
                entry |= {"bound": "bound", "meaning": metric.meaning + _BOUND_CAPTION}
                entry["title"] = "error and its bound"
            menu_entries.append(entry)
        # Planar folds have different competitors, so they are not repeats of the 3D folds.
        has_planar_folds = "planar" in dataset.coords and bool(dataset["planar"].any())
        if has_planar_folds:
            self.grid.add_variable("planar", dataset["planar"])
        dims = [dim for dim in self.grid.indexes if dim in dataset[menu_entries[0]["name"]].dims]
        self.add_view(
            name,
            "curves",
            measures=menu_entries,
            opens_at=initial_indices or {},
            dims=dims,
            against=x_dim,
            planar_apart=has_planar_folds,
        )

    def embed_data_and_scripts(self, default_labels: dict[str, Any], **extra_data: Any) -> None:
        """Embed the grid, the view options, `extra_data` and all the JavaScript in the page.

        `default_labels` maps each grid dimension to the label that the views initially select.
        """
        indexes = self.grid.indexes
        colour_by_estimator = get_estimator_colours(indexes["estimator"].tolist())
        diverging_colours = matplotlib.colormaps["RdBu_r"](np.linspace(0, 1, _COLORMAP_SIZE))
        palettes = {
            "estimators": [colour_by_estimator[estimator] for estimator in indexes["estimator"]],
            "distinct": PALETTE,
            "ordered": get_sequential_colours(_COLORMAP_SIZE),
            "diverging": [to_hex(rgba) for rgba in diverging_colours],
        }
        default_indices = {
            dim: index.get_loc(default_labels[dim]) for dim, index in indexes.items()
        }
        view_data = {
            "views": self._views,
            "colours": palettes,
            "letters": AMINO_ACIDS,
            "first_cell": default_indices,
        }
        bokeh_directory = resources.files("bokeh") / "server" / "static" / "js"
        script_directory = resources.files(__package__) / "scripts"
        self.page.set_script(
            libraries=[
                (bokeh_directory / f"{script_name}.min.js").read_text("utf-8")
                for script_name in _BOKEH_BUNDLES
            ],
            script="\n".join(
                (script_directory / f"{script_name}.js").read_text("utf-8")
                for script_name in _SCRIPT_NAMES
            ),
            data=self.grid.to_dict() | view_data | extra_data,
        )


def _has_non_nan_values(dataset: xr.Dataset, variable_name: str) -> bool:
    """Return whether `dataset` has `variable_name`, with at least one value that is not NaN."""
    return variable_name in dataset and bool(dataset[variable_name].notnull().any())
