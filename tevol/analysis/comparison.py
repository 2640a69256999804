"""Compare estimated contact energies with the true ones.

An estimate that is a file or a potential is first converted to a dataset like that of `invert`.
"""

import numbers
import os
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from tevol.alphabet import Floats
from tevol.analysis.assumptions import get_unit_temperature
from tevol.analysis.blockwise import Output, map_blocks
from tevol.analysis.costs import FORMULA_SECONDS
from tevol.analysis.user_metrics import USER_METRIC_ATTRIBUTE, UserMetric, load_user_metrics
from tevol.analysis.validation import match_matrices_to_cells, sort_by_alphabet
from tevol.errors import InputError
from tevol.estimators.base import MIN_RELIABLE_PAIR_COUNT
from tevol.estimators.metrics import (
    METRICS,
    compute_coverage,
    compute_metrics,
    compute_pair_metrics,
    get_metric_functions,
)
from tevol.io.delimited import parse_finite_number, parse_named_columns, read_text
from tevol.io.matrix import get_sibling_path
from tevol.model.matrices import MatrixLike, PotentialLike, is_double_centred, resolve_matrix
from tevol.progress import report_progress
from tevol.storage.schema import PAIR_DIMS

_PAIR_VARIABLES = ["stderr", "counts"]
_COUNT_PATTERN = re.compile(r"\d+([.,]00?)?")
_FIT_DIAGNOSTIC_VARIABLES = [
    "status",
    "converged",
    "equilibrated",
    "uses_truth",
    "undetermined",
    "undetermined_one_body",
    "unmet_assumption",
    "site_fields",
]


def load_estimate(estimate: Any) -> xr.Dataset:
    """Load a matrix file, a potential or a result of `infer_families`.

    The dataset has `epsilon` and `site_fields`, and `stderr` and `counts` if available.
    """
    if isinstance(estimate, str | os.PathLike):
        epsilon = resolve_matrix(estimate, standardize=False)
        pair_table = _read_pair_table(get_pairs_path(estimate))
    elif (potential := get_potential(estimate)) is not None:
        epsilon = resolve_matrix(_get_matrix_source(potential), standardize=False)
        pair_table = None if potential.counts is None else potential.pairs()
    else:
        raise InputError(
            "The argument fit must be a result of `tevol.invert`, `tevol.infer` or "
            "`tevol.infer_families`, a matrix file or a contact potential, got a "
            f"{type(estimate).__name__}."
        )
    fit = xr.Dataset({"epsilon": epsilon, "site_fields": is_double_centred(epsilon.to_numpy())})
    if pair_table is not None:
        for variable_name in _PAIR_VARIABLES:
            triangular_matrix = (
                pair_table[variable_name].unstack().reindex(index=fit.aa_i, columns=fit.aa_j)
            )
            fit[variable_name] = (
                PAIR_DIMS,
                np.fmax(triangular_matrix.to_numpy(float), triangular_matrix.to_numpy(float).T),
            )
        fit["epsilon"] = fit["epsilon"].where(fit["counts"] > 0)
    return fit


def get_pairs_path(matrix_path: str | os.PathLike[str]) -> Path:
    """Return the path of the table of pairs that tevol writes next to an estimated matrix."""
    return get_sibling_path(Path(matrix_path).expanduser(), "pairs")


def get_potential(value: Any) -> Any:
    """Return the contact potential that `value` is or holds, or None."""
    if isinstance(value, xr.Dataset | xr.DataArray | pd.DataFrame):
        return None
    potential = getattr(value, "potential", value)
    return potential if isinstance(getattr(potential, "epsilon", None), pd.DataFrame) else None


def _get_matrix_source(potential: Any) -> Any:
    """Return `potential.epsilon` if `potential` has site fields, and otherwise `potential`.

    The result is the input of `resolve_matrix`, which rejects a potential with any other fields.
    """
    return potential.epsilon if potential.has_site_fields else potential


def _read_pair_table(path: Path) -> pd.DataFrame | None:
    """Read the `stderr` and `counts` of each pair from `path`, or return None if it is missing.

    The matrix file itself does not record which pairs were unobserved.
    """
    if not path.is_file():
        return None
    text = read_text(path, str(path))
    is_potential = "flavor_i" in text.casefold()
    label_columns = ["flavor_i", "flavor_j"] if is_potential else list(PAIR_DIMS)
    table = parse_named_columns(text, [*label_columns, *_PAIR_VARIABLES], str(path))
    table = table.drop_duplicates(label_columns)
    if table.empty:
        raise InputError(
            f"{path}: the table has no rows; expected stderr and counts for each amino acid pair."
        )
    for line_number, count_text in table["counts"].items():
        if not _COUNT_PATTERN.fullmatch(count_text):
            raise InputError(
                f"{path}, line {line_number}: counts must be an integer with no thousands "
                f"separator, got {count_text[:40]!r}."
            )
    return table.set_index(label_columns).map(parse_finite_number).astype(float)


@report_progress
def compare(
    fit: xr.Dataset | PotentialLike | str | os.PathLike[str],
    truth: MatrixLike,
    *,
    attractive: bool = False,
    seen_at_least: int = 1,
    double_centred: bool | None = None,
    metrics: Any = None,
) -> xr.Dataset:
    """Measure how close estimated contact energies are to the true ones.

    The metrics are computed over the distinct pairs that were observed in contact, so that all
    estimators are compared on the same pairs.

    Parameters
    ----------
    fit
        The result of `invert`, `infer` or `infer_families`; the matrix file that `tevol infer`
        wrote; or a potential with no classes, from `derive` or `load_potential`.
    truth
        The true energies, such as the dataset's `epsilon_true`; each cell is compared with its own
        matrix. A table must be in the units of the fit. A name or a file is scaled like the sweep's
        matrices, except that it is not scaled for an inferred matrix in units of T_evol = 1.
    attractive
        Compare only the pairs whose true energy is negative.
    seen_at_least
        Compare only the pairs that were observed in contact at least this many times.
    double_centred
        Remove the one-body part x(a) + x(b) from both matrices, over the compared pairs. Site
        fields leave it undetermined, so by default it is removed if the estimate or an inferred
        truth has them.
    metrics
        User-defined metrics, one or a list: functions ``f(estimate, truth) -> float``, or
        "FILE.py:NAME". Each gets two 20 x 20 arrays, in the order ACDEFGHIKLMNPQRSTVWY, with NaN
        in both for the pairs not compared. They are the matrices that `error` compares: the
        estimate is shifted to the mean of the truth, and `double_centred` applies.

    Returns
    -------
    xarray.Dataset
        It has the fit's dimensions except `aa_i` and `aa_j`, and is lazy if the fit is. The errors,
        `rmsd` and `T_eff` are in the units of the matrix. No metric depends on the other
        estimators in the fit.

        - `error`: the rms difference between estimate and truth, after removing only the constant.
        - `scaled_error`: the same after the best rescaling of the estimate, for estimators with
          no scale. A constant estimate gets the sd of the truth.
        - `rmsd`: the sd of the residuals about the linear fit of estimate on truth. It is the
          lattice paper's metric, falls if an estimate is shrunk, and is NaN for a constant one.
        - `r`, `slope`: the correlation coefficient, and the slope of that fit.
        - `pair_error`, `pair_r`: `error` and `r` with both matrices double-centred, on which
          estimators with and without site fields can be compared.
        - `T_eff`: the effective temperature, T_evol / `slope`, if the slope is positive. A file or
          a potential has none.
        - `unseen`: the number of pairs that were excluded as unobserved or too rare.
        - `coverage`: given a `stderr`, the fraction of 95% intervals that contain the truth, among
          the pairs observed at least ten times.
        - One variable for each of `metrics`, with the name of the function.
        - The fit's `status` and its other diagnostics.

    See Also
    --------
    analyze : Invert and compare in one call.
    bound : The minimum expected `error` of an unbiased estimator.

    Examples
    --------
    >>> cell = tevol.sample("MJ2", length=27, T_evol=50, N_seq=1000)
    >>> fit = tevol.invert(cell, ["boltzmann", "pseudolikelihood"])
    >>> quality = tevol.compare(fit, cell.epsilon_true).sel(N_seq=1000, drop=True)
    >>> quality.slope.to_pandas().round(1).to_dict()
    {'boltzmann': 2.3, 'pseudolikelihood': 1.0}
    """
    if not isinstance(fit, xr.Dataset):
        fit = load_estimate(fit)
    elif not {"epsilon", "T_evol"} <= set(fit.variables):
        raise InputError(
            "`fit` must be a result of `tevol.invert`, with the variables 'epsilon' and 'T_evol'; "
            "got a Dataset without "
            f"{' and '.join(sorted({'epsilon', 'T_evol'} - set(fit.variables)))}."
        )
    user_metrics = load_user_metrics(metrics, fit)
    estimate = sort_by_alphabet(fit["epsilon"])
    has_fields = get_site_fields_mask(fit)
    centred_mask = has_fields
    truth_estimate = _load_truth_estimate(truth, fit)
    if truth_estimate is not None:
        centred_mask = centred_mask | get_site_fields_mask(truth_estimate).any()
        if not isinstance(truth, str | os.PathLike) or _is_inferred_in_kT(fit):
            truth = truth_estimate
    truth = match_matrices_to_cells(fit, truth)
    if seen_at_least != 1 and "counts" not in fit:
        raise InputError(
            f"seen_at_least={seen_at_least!r} requires the variable 'counts', which is missing "
            "from `fit`. Pass a result of `tevol.invert`, or use seen_at_least=1."
        )
    validate_seen_at_least(seen_at_least)
    if double_centred is not None:
        centred_mask = xr.DataArray(double_centred)
    inputs = {"estimate": estimate, "truth": truth, "is_centred": centred_mask}
    if "counts" in fit:
        inputs["counts"] = sort_by_alphabet(fit["counts"])
    metric_names = [
        *get_metric_functions(is_double_centred=False),
        *get_metric_functions(is_double_centred=True),
    ]
    extra_inputs = {}
    if "T_evol" in fit.variables:
        metric_names.append("T_eff")
        extra_inputs["unit_temperature"] = get_unit_temperature(fit)
    if "stderr" in fit and "counts" in fit:
        metric_names.append("coverage")
        extra_inputs["stderr"] = sort_by_alphabet(fit["stderr"])
        extra_inputs["gauged_truth"] = truth
        if has_fields.any():  # each estimate's stderr refers to its own gauge
            column_centred = truth - truth.mean("aa_i")
            centred_truth = column_centred - column_centred.mean("aa_j")
            extra_inputs["gauged_truth"] = centred_truth.where(has_fields, truth)
    comparison = _BlockComparison(attractive, seen_at_least)
    map_metrics = partial(
        map_blocks, name="compare", chunks=estimate.variable.chunksizes, seconds=FORMULA_SECONDS
    )
    quality = map_metrics(
        comparison.compute_metrics, inputs | extra_inputs, dict.fromkeys(metric_names, Output())
    )
    for variable_name in metric_names:
        quality[variable_name].attrs = {"long_name": METRICS[variable_name].description}
    for metric in user_metrics:
        compute_metric = partial(comparison.compute_user_metric, metric)
        metric_values = map_metrics(compute_metric, inputs, {"values": Output()})["values"]
        metric_values.attrs = {"long_name": metric.description, USER_METRIC_ATTRIBUTE: 1}
        quality[metric.name] = metric_values
    return quality.assign(
        {
            variable_name: fit[variable_name]
            for variable_name in _FIT_DIAGNOSTIC_VARIABLES
            if variable_name in fit
        }
    )


def _load_truth_estimate(truth: MatrixLike, fit: xr.Dataset) -> xr.Dataset | None:
    """Load `truth` as an estimate dataset; return None for a table or a sweep's matrix name."""
    if isinstance(truth, xr.Dataset):
        return truth
    if isinstance(truth, str | os.PathLike):
        is_estimate = _is_inferred_in_kT(fit) or get_pairs_path(truth).is_file()
    else:
        is_estimate = get_potential(truth) is not None
    return load_estimate(truth) if is_estimate else None


def _is_inferred_in_kT(fit: xr.Dataset) -> bool:
    """Test whether `fit` is from a file, a potential, or `infer` with its default T_evol."""
    if "T_evol" not in fit.variables:
        return True
    return "contact_rule" in fit.attrs and bool((fit["T_evol"] == 1).all())


def get_site_fields_mask(fit: xr.Dataset) -> xr.DataArray:
    """Return whether each estimator of `fit` has site fields, and so a double-centred matrix."""
    return fit.get("site_fields", xr.DataArray(False)).reset_coords(drop=True).astype(bool)


def validate_seen_at_least(seen_at_least: int) -> None:
    """Raise `InputError` unless `seen_at_least` is a number of at least 1."""
    if not (isinstance(seen_at_least, numbers.Real) and seen_at_least >= 1):
        raise InputError(f"seen_at_least must be a number >= 1, got {seen_at_least!r}.")


def compute_comparison_mask(counts: Any, truth: Any, attractive: bool, seen_at_least: int) -> Any:
    """Return the mask `counts` >= `seen_at_least`, restricted to `truth` < 0 if `attractive`."""
    return (counts >= seen_at_least) & (truth < 0) if attractive else counts >= seen_at_least


@dataclass(frozen=True)
class _BlockComparison:
    """The block functions of `compare`, with that function's options for the compared pairs."""

    attractive: bool
    seen_at_least: int

    def compute_metrics(
        self, *, estimate: Floats, truth: Floats, is_centred: Any, **inputs: Floats
    ) -> dict[str, Floats]:
        """Compute the built-in metrics. `inputs` has the arrays that only some fits have."""
        matrices = self._mask_pairs(estimate, truth, inputs.get("counts"))
        metrics = compute_metrics(*matrices, is_centred) | compute_pair_metrics(*matrices)
        if "unit_temperature" in inputs:
            positive_slope = np.where(metrics["slope"] > 0, metrics["slope"], np.nan)
            metrics["T_eff"] = inputs["unit_temperature"] / positive_slope
        if "stderr" in inputs:
            stderr = np.where(inputs["counts"] >= MIN_RELIABLE_PAIR_COUNT, inputs["stderr"], np.nan)
            metrics["coverage"] = compute_coverage(estimate, inputs["gauged_truth"], stderr)
        return metrics

    def compute_user_metric(
        self,
        metric: UserMetric,
        *,
        estimate: Floats,
        truth: Floats,
        is_centred: Any,
        counts: Floats | None = None,
    ) -> dict[str, Floats]:
        return {
            "values": metric.compute_values(*self._mask_pairs(estimate, truth, counts), is_centred)
        }

    def _mask_pairs(
        self, estimate: Floats, truth: Floats, counts: Floats | None
    ) -> tuple[Floats, Floats]:
        """Return `estimate` and `truth`, with NaN for the pairs that the options exclude."""
        if counts is not None:
            pair_mask = compute_comparison_mask(counts, truth, self.attractive, self.seen_at_least)
            estimate = np.where(pair_mask, estimate, np.nan)
        return estimate, np.where(truth < 0, truth, np.nan) if self.attractive else truth
