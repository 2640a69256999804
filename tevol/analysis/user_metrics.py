"""User-defined metrics: load and validate them, call them, and find them in a result."""

import functools
import inspect
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from tevol.alphabet import Floats
from tevol.analysis.estimation import VARIABLE_DESCRIPTIONS
from tevol.errors import InputError
from tevol.estimators.metrics import METRICS, Metric, PairStatistics
from tevol.estimators.user_defined import UserFunction, describe_exception, load_user_object
from tevol.storage.schema import COORDINATE_VARIABLES, DATA_VARIABLES

# This attribute marks a user metric's variable, also in a result that was saved and reopened.
USER_METRIC_ATTRIBUTE = "tevol_user_metric"
_RESERVED_NAMES = {
    *COORDINATE_VARIABLES,
    *DATA_VARIABLES,
    *VARIABLE_DESCRIPTIONS,
    "estimator",
    "pairs_covered",
    "cells",  # this and "note" are columns of the table of medians
    "note",
}


@dataclass(frozen=True)
class UserMetric:
    """A user's function `f(estimate, truth) -> float`, which can be sent to Dask workers."""

    name: str
    description: str
    function: UserFunction

    def compute_values(
        self, estimate: Floats, truth: Floats, is_double_centred: ArrayLike
    ) -> Floats:
        """Evaluate the metric on matrices (..., a, b); NaN where too few pairs are compared."""
        statistics = PairStatistics(estimate, truth, is_double_centred)
        metric_values = np.full(statistics.offset.shape, np.nan)
        for index, offset in np.ndenumerate(statistics.offset):
            if not np.isnan(offset):
                # Both arguments are new arrays, so the function may modify them.
                aligned_estimate = statistics.estimate[index] - offset
                metric_values[index] = self._compute_value(
                    aligned_estimate, statistics.truth[index].copy()
                )
        return metric_values

    def _compute_value(self, estimate: Floats, truth: Floats) -> float:
        """Call the user's function on one pair of matrices, and validate its scalar result."""
        try:
            result = self.function.call_function(estimate, truth)
        except (Exception, SystemExit) as error:
            raise InputError(
                f"The metric {self.name}, called with (estimate, truth), raised "
                + describe_exception(error)
            ) from error
        shape = getattr(result, "shape", ())
        is_scalar = shape == () and not isinstance(result, list | tuple)
        if not is_scalar or np.asarray(result).dtype.kind not in "biuf":
            actual = f"an array of shape {shape}" if shape else f"{result!r:.40}"
            raise InputError(f"The metric {self.name} must return one real number, got {actual}.")
        return np.nan if np.ma.is_masked(result) else float(result)


def load_user_metrics(metrics: Any, dataset: xr.Dataset) -> list[UserMetric]:
    """Load the `metrics` argument, and check that no name is in use in a result for `dataset`."""
    if metrics is None:
        return []
    if isinstance(metrics, str | dict) or not isinstance(metrics, Iterable):
        metrics = [metrics]
    user_metrics = [_load_user_metric(source) for source in metrics]
    dataset_names = {*dataset.variables, *dataset.dims} - {*get_user_metric_names(dataset)}
    _validate_metric_names([metric.name for metric in user_metrics], dataset_names)
    return user_metrics


def get_user_metric_names(result: xr.Dataset) -> list[str]:
    """Return the names of the variables of `result` that hold user metrics."""
    variables = result.variables.items()
    return [str(name) for name, variable in variables if USER_METRIC_ATTRIBUTE in variable.attrs]


def get_user_metrics(result: xr.Dataset) -> list[Metric]:
    """Return the name and the description of each user metric in `result`."""
    return [Metric(name, result[name].attrs["long_name"]) for name in get_user_metric_names(result)]


def _load_user_metric(source: Any) -> UserMetric:
    """Create a `UserMetric` from `source`, which is a callable, FILE.py:NAME or MODULE:NAME."""
    if isinstance(source, UserMetric):
        return source
    is_reference = isinstance(source, str) and ":" in source
    function = load_user_object(source, "metric") if is_reference else source
    if isinstance(function, type) or not callable(function):
        is_built_in = isinstance(source, str) and source in METRICS
        raise InputError(
            "A metric must be a function f(estimate, truth), FILE.py:NAME or MODULE:NAME, got "
            f"{source!r:.60}."
            + (" The built-in metrics are always computed." if is_built_in else "")
        )
    unwrapped_function = function.func if isinstance(function, functools.partial) else function
    if is_reference:
        metric_name = source.rpartition(":")[2]
    else:
        metric_name = getattr(unwrapped_function, "__name__", type(unwrapped_function).__name__)
    if metric_name == "<lambda>":
        raise InputError(
            "metrics must contain named functions, got a lambda. Define the function with def; "
            "its name becomes the name of the result variable."
        )
    first_paragraph = (inspect.getdoc(unwrapped_function) or metric_name).split("\n\n")[0]
    return UserMetric(metric_name, " ".join(first_paragraph.split()), UserFunction(function))


def _validate_metric_names(metric_names: list[str], dataset_names: Collection[Any]) -> None:
    """Raise `InputError` unless `metric_names` are unique identifiers that are not in use.

    Built-in metrics, reserved names and `dataset_names` (variables and dimensions) are in use.
    """
    for metric_name in metric_names:
        if not metric_name.isidentifier():
            raise InputError(f"A metric's name must be a Python identifier, got {metric_name!r}.")
        if metric_name in METRICS or metric_name in _RESERVED_NAMES or metric_name in dataset_names:
            raise InputError(
                f"The metric name {metric_name!r} is in use for a built-in metric, dataset "
                "variable or result column; metric names must be unique. Rename the function."
            )
        if metric_names.count(metric_name) > 1:
            raise InputError(
                f"metrics has the duplicate name {metric_name!r}. Rename or remove one."
            )
