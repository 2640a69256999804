"""Detect cells that are not independent draws from a Boltzmann ensemble, and warn about them."""

import numpy as np
import xarray as xr

from tevol.analysis.validation import get_spec_dict, get_stream_length
from tevol.errors import emit_warning
from tevol.estimators.base import Assumption
from tevol.estimators.covariance import MIN_FAMILY_COUNT
from tevol.model.composition import FREE_COMPOSITION
from tevol.model.phylogeny import NO_TREE
from tevol.storage.axes import POOLABLE_DIMS
from tevol.storage.provenance import Provenance
from tevol.storage.schema import POOLED_PREFIX, select_pooled_dims


def get_axis_labels(dataset: xr.Dataset, dim: str, default: object) -> xr.DataArray:
    """Return the labels of the optional axis `dim`, pooled or not, or `default` if it is absent."""
    for coordinate_name in (dim, POOLED_PREFIX + dim):
        if coordinate_name in dataset.coords:
            return dataset[coordinate_name].reset_coords(drop=True)
    return xr.DataArray(default)


def has_free_composition(dataset: xr.Dataset) -> xr.DataArray:
    """Test whether each cell's composition is free; True if `dataset` has no `composition`."""
    return xr.DataArray(
        dataset.coords.get("composition", xr.DataArray(FREE_COMPOSITION)) == FREE_COMPOSITION
    )


def find_assumption_violations(dataset: xr.Dataset) -> dict[Assumption, xr.DataArray]:
    """Return a mask of violating cells per assumption. A pool is marked if any of its cells is."""
    default_threshold = np.nan if get_spec_dict(dataset).get("E_c") is None else 0
    threshold = dataset.get("threshold", xr.DataArray(default_threshold))
    violation_masks = {
        Assumption.NO_THRESHOLD: threshold.notnull(),
        Assumption.NO_SELECTION: get_axis_labels(dataset, "selection", 0) > 0,
        Assumption.UNRELATED: get_axis_labels(dataset, "phylogeny", NO_TREE) != NO_TREE,
    }
    return {
        assumption: mask.any(select_pooled_dims(mask.dims))
        for assumption, mask in violation_masks.items()
    }


def is_boltzmann(dataset: xr.Dataset) -> xr.DataArray:
    """Test whether each cell's sequences are unrelated and have the weight exp(-E/T_evol)."""
    has_threshold, has_selection, has_phylogeny = find_assumption_violations(dataset).values()
    return ~(has_threshold | has_selection | has_phylogeny)


def get_unit_temperature(dataset: xr.Dataset) -> xr.DataArray:
    """Return the factor that converts ε/T to energies: T_evol, or T_fold where T_evol is inf."""
    T_evol = dataset["T_evol"]
    if np.isfinite(T_evol).all():
        return T_evol
    return T_evol.where(np.isfinite(T_evol), dataset.get("T_fold", np.nan))


def compute_effective_count(
    sequence_count: int | xr.DataArray, dataset: xr.Dataset
) -> xr.DataArray:
    """Convert `sequence_count` to an effective number of independent sequences, using `ess`.

    `ess` is the effective sample size in `dataset`; where it is NaN, the sequences are assumed
    independent. For related sequences, a result below `MIN_FAMILY_COUNT` is replaced by NaN.
    """
    autocorrelation_time = (get_stream_length(dataset) / dataset["ess"]).fillna(1).clip(1)
    effective_count = sequence_count / autocorrelation_time
    return effective_count.where(
        (effective_count > MIN_FAMILY_COUNT - 0.5) | (dataset.get("leaves", 1) == 1)
    )


def warn_if_phylogenetic(dataset: xr.Dataset) -> None:
    """Warn that averages over a cell's sequences are noisy, if any cell has a phylogeny."""
    if (get_axis_labels(dataset, "phylogeny", NO_TREE) != NO_TREE).any():
        emit_warning(
            "Related sequences (phylogeny != 'none' in dataset) have a small effective sample "
            "size, so an average over a few families may differ from the ensemble average. Select "
            "phylogeny='none' to estimate the ensemble average."
        )


def collect_input_warnings(dataset: xr.Dataset) -> list[str]:
    """Return warnings about an energy threshold or duplicate cells in `dataset`."""
    messages = [describe_threshold(dataset)]
    if "fingerprints" in dataset.attrs:
        pooled_dims = tuple(dim for dim in POOLABLE_DIMS if POOLED_PREFIX + dim in dataset.dims)
        messages += Provenance.from_attrs(dataset.attrs).iter_duplicate_warnings(pooled_dims)
    if "is_copy" in dataset:
        messages.append(
            f"{dataset['is_copy'].mean():.0%} of the pooled cells are copies of other cells, and "
            "are excluded from the pool; the variable `is_copy` marks them."
        )
    return [message for message in messages if message]


def collect_estimate_warnings(dataset: xr.Dataset) -> list[str]:
    """Return warnings about properties of `dataset` that affect estimates of the matrix."""
    messages = []
    if (get_axis_labels(dataset, "selection", 0) > 0).any():
        messages.append(
            "Selected sequences have no Boltzmann distribution, so no estimate need have a slope "
            "of 1, and there is no bound for them."
        )
    if (get_axis_labels(dataset, "phylogeny", NO_TREE) != NO_TREE).any():
        messages.append(
            "Related sequences have no bound. The standard error of each energy takes whole "
            f"families as independent, and needs {MIN_FAMILY_COUNT} of them in a cell."
        )
    if "T_evol" in dataset.coords and np.isinf(dataset["T_evol"]).any():
        messages.append("Where T_evol is inf, an estimate is ε/T times T_fold.")
        if not (describe_threshold(dataset) or get_axis_labels(dataset, "selection", 0).all()):
            messages.append(
                "With T_evol=inf and no selection, the sequences carry no information about the "
                "matrix."
            )
    return messages


def describe_threshold(dataset: xr.Dataset) -> str:
    """Return a warning if any cell was sampled under a threshold E_c, and otherwise ""."""
    if "threshold" in dataset:
        thresholds = dataset["threshold"].compute(scheduler="threads")
        if thresholds.isnull().all():
            return ""
        minimum, maximum = thresholds.min().item(), thresholds.max().item()
        value_text = f"of {minimum:g} to {maximum:g}" if maximum > minimum else f"of {minimum:g}"
    elif get_spec_dict(dataset).get("E_c") is not None:
        value_text = "E_c"
    else:
        return ""
    return (
        f"The sequences were sampled under a threshold {value_text}, which makes an ensemble "
        "colder than its T_evol."
    )
