"""The registry of recovery metrics, and their computation on arrays.

To add a built-in metric, add a `Metric` to `METRICS`. Datasets, tables, plots, reports and exports
take their lists of metrics from there.
"""

import enum
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import numpy as np
from numpy.typing import ArrayLike

from tevol.alphabet import ALPHABET_SIZE, DISTINCT_PAIRS, Floats

ENERGY_UNITS = "(units of ε)"
DEFAULT_FORMAT = ".4g"
_MIN_DEGREES_OF_FREEDOM = 2  # with fewer, a line fits any estimate and r is ±1
_ROUND_OFF = 1e-10  # relative to the energies; a matrix that varies by less is constant
_RIDGE = 1e-13


class PairStatistics:
    """Statistics of two stacks of matrices, over the distinct pairs that are finite in both.

    Parameters
    ----------
    estimate, truth
        Symmetric matrices (..., a, b), with NaN for the excluded pairs.
    is_double_centred
        For each leading index, whether to remove the one-body part from both matrices first.

    Attributes
    ----------
    estimate, truth
        The matrices (..., a, b) as compared, with NaN for the same pairs in both.
    offset
        The mean of `estimate` minus the mean of `truth`. It is NaN if too few pairs are compared.
    x, y
        The true and estimated energies (..., pair) of the distinct pairs, minus their means.
    """

    def __init__(self, estimate: Floats, truth: Floats, is_double_centred: ArrayLike) -> None:
        centred_mask = np.asarray(is_double_centred, bool)
        estimate, truth, _ = np.broadcast_arrays(estimate, truth, centred_mask[..., None, None])
        centred_mask = np.broadcast_to(centred_mask, estimate.shape[:-2])
        valid_mask = np.isfinite(estimate) & np.isfinite(truth)
        # Along the first axis, index 0 is the estimate and index 1 is the truth.
        matrices = np.where(valid_mask, [estimate, truth], np.nan)
        tolerance = _ROUND_OFF * np.abs(matrices).max(axis=(0, -2, -1), where=valid_mask, initial=0)
        matrices[:, centred_mask] = remove_one_body(matrices[:, centred_mask])
        self.estimate, self.truth = matrices

        self._pair_mask = valid_mask[..., *DISTINCT_PAIRS]
        self.pair_count = self._pair_mask.sum(axis=-1)
        self.true_pair_count = np.isfinite(truth[..., *DISTINCT_PAIRS]).sum(axis=-1)
        # Double-centring removes one parameter per amino acid, and mean-centring only one.
        gauge_parameter_count = np.where(centred_mask, valid_mask.any(axis=-1).sum(axis=-1), 1)
        has_enough_pairs = self.pair_count - gauge_parameter_count >= _MIN_DEGREES_OF_FREEDOM
        self._divisor = np.where(has_enough_pairs, self.pair_count, np.nan)

        pair_energies = matrices[..., *DISTINCT_PAIRS]
        mean_energies = self.average_pairs(pair_energies)
        self.offset = np.asarray(mean_energies[0] - mean_energies[1])
        pair_energies = pair_energies - mean_energies[..., None]
        self.y, self.x = np.where(
            (self.average_pairs(pair_energies**2) <= tolerance**2)[..., None], 0, pair_energies
        )
        self.true_variance = self.average_pairs(self.x * self.x)
        self.estimate_variance = self.average_pairs(self.y * self.y)
        covariance = self.average_pairs(self.x * self.y)
        with np.errstate(divide="ignore", invalid="ignore"):  # 0 / 0, for a constant matrix
            self.slope = covariance / self.true_variance
            self.r = covariance / np.sqrt(self.true_variance * self.estimate_variance)

    def average_pairs(self, values: Floats) -> Floats:
        """Average `values` (..., pair) over the compared pairs; NaN if those are too few."""
        return np.asarray(sum_rows(np.where(self._pair_mask, values, 0)) / self._divisor)


class TableColumn(enum.Enum):
    """When the printed table of medians has a column for a metric. CSV files always have one."""

    ALWAYS = enum.auto()
    IF_WIDTH_ALLOWS = enum.auto()
    IF_SITE_FIELDS = enum.auto()
    IF_POOLED = enum.auto()
    NEVER = enum.auto()


@dataclass(frozen=True)
class Metric:
    """One metric of recovery: how it is computed, and how it is displayed."""

    name: str  # of the dataset variable and the table column
    description: str  # the variable's long_name
    # None if the metric needs more than the two matrices, so that `compare` or `analyze` adds it.
    compute: Callable[[PairStatistics], Floats] | None = None
    _: KW_ONLY
    is_double_centred: bool = False  # whether `compute` always gets double-centred matrices
    format_spec: str = DEFAULT_FORMAT
    table_column: TableColumn = TableColumn.ALWAYS
    axis_label: str = ""  # in Matplotlib's mathtext; by default, `name`
    report_label: str = ""  # by default, `name`
    report_caption: str = ""  # by default, `description`
    axis_includes: tuple[float, ...] = ()  # values that a linear y axis of the report always shows
    is_log_scale: bool = False  # the initial scale of that axis
    in_report_menu: bool = True
    in_dashboard: bool = False  # only for a metric that has `compute`


def _compute_error(statistics: PairStatistics) -> Floats:
    """Compute the rms difference between the mean-centred estimate and truth."""
    return np.sqrt(statistics.average_pairs((statistics.y - statistics.x) ** 2))


def _compute_scaled_error(statistics: PairStatistics) -> Floats:
    """Compute the rms error after the best non-negative rescaling of the estimate."""
    explained_fraction = np.nan_to_num(statistics.r).clip(0, 1) ** 2
    return np.asarray(np.sqrt(statistics.true_variance * (1 - explained_fraction)))


def _compute_rmsd(statistics: PairStatistics) -> Floats:
    """Compute the rms residual about the regression line; NaN for a constant estimate."""
    residuals = statistics.y - statistics.slope[..., None] * statistics.x
    rmsd = np.sqrt(statistics.average_pairs(residuals**2))
    return np.where(statistics.estimate_variance > 0, rmsd, np.nan)


def _count_unobserved_pairs(statistics: PairStatistics) -> Floats:
    """Count the pairs that have a true energy but no estimate; NaN if no pair is compared."""
    unobserved_count = statistics.true_pair_count - statistics.pair_count
    return np.where(statistics.pair_count > 0, unobserved_count, np.nan)


# In the order of the table's columns and of the report's menu.
_BUILT_IN_METRICS = (
    Metric(
        "error",
        "rms error, after removing the constant",
        _compute_error,
        format_spec="#.3g",
        axis_label=f"rms error {ENERGY_UNITS}",
        report_caption="The error is the root mean square of estimate less truth, once their "
        "means agree.",
        axis_includes=(0,),
        is_log_scale=True,
        in_dashboard=True,
    ),
    Metric(
        "bound",
        "minimum rms error, after removing the constant",
        format_spec="#.3g",
        axis_label=f"Cramér-Rao bound {ENERGY_UNITS}",
        in_report_menu=False,  # it is drawn with `error`
    ),
    Metric(
        "excess",
        "error / bound",
        format_spec=".2f",
        axis_label="rms error / Cramér-Rao bound",
        report_label="error / bound",
        report_caption="At 1, an unbiased estimator could do no better on average; one cell may "
        "fall below.",
        axis_includes=(1,),
    ),
    Metric(
        "scaled_error",
        "rms error after the best rescaling of the estimate",
        _compute_scaled_error,
        format_spec="#.3g",
        table_column=TableColumn.IF_WIDTH_ALLOWS,
        axis_label=f"rms error after rescaling {ENERGY_UNITS}",
        report_label="scaled error",
        report_caption="The scaled error is the error after the best rescaling of the estimate.",
        axis_includes=(0,),
    ),
    Metric(
        "rmsd",
        "sd of the residuals about the linear fit",
        _compute_rmsd,
        format_spec="#.3g",
        axis_label=f"RMSD {ENERGY_UNITS}",
        report_label="RMSD",
        report_caption="RMSD is the scatter of the estimates about their best line against the "
        "truth, so it forgives a wrong scale.",
        axis_includes=(0,),
        in_dashboard=True,
    ),
    Metric(
        "r",
        "correlation coefficient",
        lambda statistics: statistics.r,
        format_spec=".3f",
        axis_label="correlation $r$ with the truth",
        report_label="correlation r",
        report_caption="r is the correlation of the estimate with the truth.",
        axis_includes=(1,),
    ),
    Metric(
        "slope",
        "slope of estimate on truth",
        lambda statistics: statistics.slope,
        format_spec=".2f",
        axis_label="slope of estimate on truth",
        report_caption="The slope of the estimate on the truth is 1 if unbiased.",
        axis_includes=(1,),
        in_dashboard=True,
    ),
    Metric(
        "pair_error",
        "rms error, with both matrices double-centred",
        _compute_error,
        is_double_centred=True,
        format_spec="#.3g",
        table_column=TableColumn.IF_SITE_FIELDS,
        axis_label=f"rms error of the pair part {ENERGY_UNITS}",
        report_label="pair error",
        report_caption="The pair error is the error with both matrices double-centred.",
        axis_includes=(0,),
        is_log_scale=True,
    ),
    Metric(
        "pair_r",
        "correlation coefficient, with both matrices double-centred",
        lambda statistics: statistics.r,
        is_double_centred=True,
        format_spec=".3f",
        table_column=TableColumn.IF_SITE_FIELDS,
        axis_label="correlation $r$ of the pair part",
        report_label="pair r",
        report_caption="The pair r is r with both matrices double-centred.",
        axis_includes=(1,),
    ),
    Metric(
        "T_eff",
        "effective temperature, T_evol / slope",
        format_spec="#.3g",
        table_column=TableColumn.IF_POOLED,
        axis_label=rf"$T_\mathrm{{eff}}$ {ENERGY_UNITS}",
        report_caption="The effective temperature is T_evol / slope.",
    ),
    Metric(
        "unseen",
        "distinct pairs excluded as unobserved or too rare",
        _count_unobserved_pairs,
        format_spec="g",
        axis_label="pairs never seen",
        report_label="pairs never seen",
        report_caption="Of the 210 pairs, those never seen in contact have no estimate, and the "
        "other measures leave them out.",
        axis_includes=(0, 1),
        in_dashboard=True,
    ),
    Metric(
        "N_seq_needed",
        "independent sequences needed for a target error",
        format_spec=".2g",
        axis_label="sequences needed",
        in_report_menu=False,
    ),
    Metric(
        "coverage",
        "fraction of 95% intervals that contain the truth, among pairs observed ten times or more",
        table_column=TableColumn.NEVER,
        axis_label="coverage of 95% intervals",
        report_caption="Coverage is the share of the 95% intervals that hold the truth, among "
        "pairs seen at least ten times.",
        axis_includes=(0, 1),
    ),
)
METRICS = {metric.name: metric for metric in _BUILT_IN_METRICS}


def get_metric_functions(
    *, is_double_centred: bool
) -> dict[str, Callable[[PairStatistics], Floats]]:
    """Map metric names to `compute` functions, for the metrics that match `is_double_centred`."""
    return {
        name: metric.compute
        for name, metric in METRICS.items()
        if metric.compute is not None and metric.is_double_centred == is_double_centred
    }


def compute_metrics(
    estimate: Floats, truth: Floats, is_double_centred: ArrayLike = False
) -> dict[str, Floats]:
    """Compute the built-in metrics of `estimate` against `truth` (..., a, b), keyed by name.

    Where `is_double_centred`, the one-body part x(a) + x(b) is first removed from both matrices.
    Each value is an array (...), which is NaN where too few pairs are compared.
    """
    statistics = PairStatistics(estimate, truth, is_double_centred)
    functions = get_metric_functions(is_double_centred=False)
    return {name: compute(statistics) for name, compute in functions.items()}


def compute_pair_metrics(estimate: Floats, truth: Floats) -> dict[str, Floats]:
    """Compute the metrics that ignore the one-body part, for matrices (..., a, b)."""
    statistics = PairStatistics(estimate, truth, is_double_centred=True)
    functions = get_metric_functions(is_double_centred=True)
    return {name: compute(statistics) for name, compute in functions.items()}


def compute_coverage(estimate: Floats, truth: Floats, stderr: Floats) -> Floats:
    """Compute the fraction of 95% intervals that contain the truth, for matrices (..., a, b).

    An interval is `estimate` ± 1.96 `stderr`. Only pairs whose `stderr` and residual (`estimate` -
    `truth`) are finite are included, and their mean residual is subtracted first.
    """
    residuals = (estimate - truth)[..., *DISTINCT_PAIRS]
    stderr = stderr[..., *DISTINCT_PAIRS]
    valid_mask = np.isfinite(residuals + stderr)
    pair_count = valid_mask.sum(axis=-1)
    divisor = np.where(pair_count > _MIN_DEGREES_OF_FREEDOM, pair_count, np.nan)
    residuals = residuals - (np.where(valid_mask, residuals, 0).sum(axis=-1) / divisor)[..., None]
    return np.asarray((np.abs(residuals) <= 1.96 * stderr).sum(axis=-1) / divisor)


def remove_one_body(matrices: Floats) -> Floats:
    """Subtract from matrices (..., a, b) the x(a) + x(b) that gives each row a mean of zero.

    NaN entries are excluded from the means, and stay NaN.
    """
    valid_mask = np.isfinite(matrices)
    # Where the valid pairs do not determine x, the ridge picks one of the equivalent solutions.
    diagonal = valid_mask.sum(axis=-1, keepdims=True) + _RIDGE
    normal_matrix = valid_mask + diagonal * np.eye(ALPHABET_SIZE)
    one_body_terms = np.linalg.solve(
        normal_matrix, sum_rows(np.where(valid_mask, matrices, 0))[..., None]
    )
    return np.asarray(matrices - one_body_terms - one_body_terms.swapaxes(-2, -1))


def sum_rows(values: Floats) -> Floats:
    """Sum over the last axis in a fixed order, so that no bit depends on how cells are chunked."""
    return np.asarray(np.ascontiguousarray(values).sum(axis=-1))
