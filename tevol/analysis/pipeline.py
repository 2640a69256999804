"""Run the complete analysis of a sweep: its estimates, metrics and bound, in one dataset."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from tevol.alphabet import Floats
from tevol.analysis import cramer_rao, pooling
from tevol.analysis.assumptions import has_free_composition
from tevol.analysis.blockwise import Output, map_blocks, rechunk_cells
from tevol.analysis.comparison import compare, get_site_fields_mask
from tevol.analysis.estimation import find_missing_requirements, invert
from tevol.analysis.user_metrics import load_user_metrics
from tevol.analysis.validation import prepare_dataset
from tevol.errors import emit_warning
from tevol.estimators.metrics import METRICS
from tevol.estimators.registry import DEFAULT_ESTIMATOR, ESTIMATORS, resolve_estimators
from tevol.progress import report_progress
from tevol.storage import reader
from tevol.storage.location import StorePath

if TYPE_CHECKING:
    from distributed import Client


def select_default_estimators(dataset: xr.Dataset, *, closed_form_only: bool = False) -> list[str]:
    """Return the names of the default estimators, skipping with a warning any that cannot run.

    The defaults are "boltzmann", "neighbors" and "loops"; "quasichemical" if any composition is
    fixed; and `DEFAULT_ESTIMATOR` unless `closed_form_only`.
    """
    estimator_names = ["boltzmann", "neighbors", "loops"]
    missing_reasons = find_missing_requirements(dataset)
    if not has_free_composition(dataset).all():
        estimator_names.append("quasichemical")
    if not closed_form_only:
        estimator_names.append(DEFAULT_ESTIMATOR)
    usable_names = []
    for estimator_name in estimator_names:
        reasons = [
            missing_reasons[requirement]
            for requirement in ESTIMATORS[estimator_name].requirements
            if requirement in missing_reasons
        ]
        if reasons:
            emit_warning(
                f"The default estimator {estimator_name} is skipped, because {reasons[0]}."
            )
        else:
            usable_names.append(estimator_name)
    return usable_names


@report_progress
def analyze(
    dataset: xr.Dataset | StorePath,
    estimator: Any = None,
    *,
    metrics: Any = None,
    pool: str | Sequence[str] | None = None,
    attractive: bool = False,
    seen_at_least: int = 1,
    bound: bool | None = None,
    target_error: float | None = None,
    gamma: float | None = None,
    reference: Any = None,
    scale_mu: bool = False,
    save: str | os.PathLike[str] | None = None,
    allow_unequilibrated: bool = False,
    client: "Client | str | None" = None,
    workers: int | None = None,
    cluster: str | os.PathLike[str] | None = None,
) -> xr.Dataset:
    """Recover each cell's matrix, and compare it with the truth and with the best possible error.

    This is `pool`, `invert`, `compare` and `bound` in one call.

    Parameters
    ----------
    dataset
        Cells from `open`, `sample` or `from_sequences`, or the path of a store.
    estimator
        The name of a built-in estimator, a function of a `ContactData`, a list of these, or a dict
        from labels to them; `invert` lists the built-ins. The default is "boltzmann", "neighbors",
        "loops" and "pseudolikelihood", with "quasichemical" if a composition is fixed.
    metrics
        User-defined metrics: functions ``f(estimate, truth) -> float``, or "FILE.py:NAME", as in
        `compare`. Each adds a variable with the name of the function.
    pool
        One or more dimensions, such as "conformation", whose cells are first merged into one
        database.
    attractive
        Compare only the pairs whose true energy is negative.
    seen_at_least
        Compare only the pairs that were observed in contact at least this many times.
    bound
        Whether to add the Cramér-Rao bound. By default it is added, wherever it applies, for the
        two likelihoods and for user-defined estimators.
    target_error
        Also return `N_seq_needed`, the number of independent sequences that reach this `error`.
    gamma, reference, scale_mu
        Options of the formulas, as in `invert`: the coordination number Γ, the matrix that gives
        the chemical potentials μ, and whether Eq. 7 uses Γμ instead of μ.
    save
        A local directory that caches the slow fits and the bound, for reuse by later calls.
    allow_unequilibrated
        Return values for cells that are not equilibrated. By default they are NaN.
    client, workers, cluster
        Compute the result now, on one of these: a Dask client or a scheduler's address, a number of
        local processes, or the cluster of a TOML file. With none, the result for a store is lazy.

    Returns
    -------
    xarray.Dataset
        Its dimensions are `estimator`, those of the cells, and `N_seq`. Energies and errors are in
        the units of the matrix. With no true matrix, there are only the estimates.

        - `epsilon` and `stderr`, also by `aa_i` and `aa_j`, and the other variables of `invert`.
        - `error`, `r`, `slope` and the other metrics of `compare`.
        - `bound`, which is the same for all estimators, and `excess`, which is `error` / `bound`.
          An estimator with site fields has no `excess`.
        - The cells' `epsilon_true`, `rhat`, `ess` and `done`.

    See Also
    --------
    plot.trend : Plot a metric against an axis of the sweep.
    write_report : Write the tables and plots to one HTML page.

    Examples
    --------
    >>> cell = tevol.sample("MJ2", length=27, T_evol=50, N_seq=[100, 1000])
    >>> result = tevol.analyze(cell, ["loops", "pseudolikelihood"])
    >>> result.error.to_pandas().round(1)
    N_seq             100   1000
    estimator
    loops             26.5  13.5
    pseudolikelihood  23.7  10.3
    """
    if isinstance(dataset, str | os.PathLike):
        dataset = reader.open(dataset)
    dataset = pooling.pool(dataset, pool) if pool else prepare_dataset(dataset, "counts")
    user_metrics = load_user_metrics(metrics, dataset)
    if user_metrics:
        prepare_dataset(dataset, "epsilon_true")
    fit_options: dict[str, Any] = {"save": save, "allow_unequilibrated": allow_unequilibrated}
    pair_options: dict[str, Any] = {"attractive": attractive, "seen_at_least": seen_at_least}
    estimators = resolve_estimators(
        select_default_estimators(dataset) if estimator is None else estimator
    )
    formula_options: dict[str, Any] = {"gamma": gamma, "reference": reference, "scale_mu": scale_mu}
    fit = invert(dataset, estimators, **formula_options, **fit_options)
    result = fit
    chunks = fit["epsilon"].variable.chunksizes
    has_truth = "epsilon_true" in dataset
    if has_truth:
        result = fit.assign(
            compare(fit, dataset["epsilon_true"], metrics=user_metrics, **pair_options)
        )
    if bound is None:
        is_bound_relevant = any(
            resolved_estimator.has_stderr and not resolved_estimator.has_site_fields
            for resolved_estimator in estimators
        )
        bound = has_truth and is_bound_relevant and bool(cramer_rao.has_bound(dataset).any())
    if bound or target_error is not None:
        bounds = cramer_rao.bound(dataset, error=target_error, **pair_options, **fit_options)
        result = result.assign(bounds)
        result["excess"] = map_blocks(
            _compute_excess,
            {
                "error": result["error"],
                "bound": result["bound"],
                "has_fields": get_site_fields_mask(fit),
            },
            {"excess": Output()},
            name="excess",
            chunks=chunks,
        )["excess"].assign_attrs(long_name=METRICS["excess"].description)
    metadata_names = "epsilon_true", "rhat", "ess", "done", "conformation_name", "threshold"
    metadata = {
        variable_name: rechunk_cells(dataset[variable_name], chunks)
        for variable_name in metadata_names
        if variable_name in dataset and {*dataset[variable_name].dims} <= {*fit.dims}
    }
    result = result.assign(metadata).assign_attrs(dataset.attrs)
    if (client, workers, cluster) == (None, None, None):
        return result
    from tevol.execution.client import ClientSource  # slow to import

    with ClientSource.from_options(workers, client, cluster).open_client(
        fit["converged"].size
    ) as dask_client:
        return result.compute(scheduler=dask_client)


def _compute_excess(error: Floats, bound: Floats, has_fields: Any) -> dict[str, Floats]:
    """Divide `error` by `bound`, except with site fields, where it omits the one-body part."""
    return {"excess": np.where(has_fields, np.nan, error / bound)}
