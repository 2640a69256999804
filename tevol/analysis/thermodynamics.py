"""Compute the thermodynamic quantities of each cell's ensemble of sequences."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from tevol.alphabet import Floats
from tevol.analysis.assumptions import (
    compute_effective_count,
    get_axis_labels,
    warn_if_phylogenetic,
)
from tevol.analysis.validation import (
    get_draw_indices,
    get_spec_dict,
    match_matrices_to_cells,
    prepare_dataset,
    sort_by_alphabet,
)
from tevol.errors import InputError
from tevol.model.cell import Cell
from tevol.model.contact_graph import ContactGraph
from tevol.model.ensembles import FreeEnsemble
from tevol.progress import TrackedTask, report_progress
from tevol.sampling.exact import estimate_log_partition_function
from tevol.storage.schema import CELL_DIMS, PAIR_DIMS, select_pooled_dims

_THERMODYNAMICS_DESCRIPTIONS = {
    "mean_energy": "mean native energy",
    "heat_capacity": "var(E) / T_evol^2",
    "log_Z": "ln of the sum of exp(-E/T_evol) over all sequences",
    "entropy": "log_Z + mean_energy / T_evol",
}


@report_progress
def thermodynamics(dataset: xr.Dataset, *, allow_unequilibrated: bool = False) -> xr.Dataset:
    """Compute the mean energy, heat capacity, ln Z and entropy of each cell's sequence ensemble.

    The values are for the full chain, with Boltzmann's constant set to 1 and natural logarithms.

    Parameters
    ----------
    dataset
        Cells from `open` or `sample`, or from `from_sequences` with a matrix.
    allow_unequilibrated
        Return values for cells that are not equilibrated. By default they are NaN.

    Returns
    -------
    xarray.Dataset
        The result has the dimensions of the cells, and is lazy for a store. Each variable has a
        standard error, such as `entropy_stderr`.

        - `mean_energy`: the mean native energy E, in the units of the matrix.
        - `heat_capacity`: var(E) / T_evol².
        - `log_Z`: ln of the sum of exp(-E/T_evol) over all sequences.
        - `entropy`: `log_Z` + `mean_energy` / T_evol.

    Notes
    -----
    `log_Z` and `entropy` are NaN at a fixed composition, under E_c or selection, and where the cell
    has a contact graph too dense to be sampled exactly. `entropy` also requires sequences that
    tevol sampled, from the start of their cell's stream. For related sequences, `heat_capacity` and
    the standard errors require at least ten families.

    Examples
    --------
    >>> cell = tevol.sample("MJ2", length=27, T_evol=30, N_seq=1000)
    >>> round(tevol.thermodynamics(cell).entropy.item() / 27, 1)  # a random site has ln 20 = 3.0
    2.1
    """
    if isinstance(dataset, xr.Dataset) and select_pooled_dims(dataset.coords):
        raise InputError(
            f"dataset is a pool (pooled dimensions: {select_pooled_dims(dataset.coords)}), but "
            "`tevol.thermodynamics` requires individual cells; pass the unpooled cells."
        )
    variable_names = "energy", "epsilon_true", "contacts", "residues", "threshold", "done", "ess"
    dataset = prepare_dataset(dataset, *variable_names, "N_seq", "T_evol", "length", "replica")
    sequence_count = dataset.sizes.get("sequence", 1)
    if sequence_count < 2:
        raise InputError(
            f"thermodynamics needs at least two sequences per cell, got {sequence_count}."
        )
    warn_if_phylogenetic(dataset)
    is_usable = dataset["done"] & (dataset["equilibrated"] | allow_unequilibrated)
    mean_energy, variance, fourth_moment = (
        moment.where(is_usable) for moment in _compute_energy_moments(dataset["energy"])
    )
    effective_count = compute_effective_count(sequence_count, dataset)
    # A few families underestimate the variance of the ensemble.
    variance = variance.where(effective_count.notnull())
    T_evol = dataset["T_evol"]
    log_Z, log_Z_stderr = _compute_log_Z(dataset)

    # A state too rare to be sampled lies about T_evol ln(n) above the mean, up to `max_energy_gap`.
    # The standard errors include the effect of one such state.
    epsilon = dataset["epsilon_true"]
    max_energy_gap = 2 * (epsilon.max(PAIR_DIMS) - epsilon.min(PAIR_DIMS))
    rare_state_error = (
        np.minimum(T_evol * np.log(effective_count + 1), max_energy_gap) / effective_count
    )
    energy_stderr = np.hypot(np.sqrt(variance / effective_count), rare_state_error)
    variance_sampling_error = np.sqrt(
        (fourth_moment - variance**2 * (sequence_count - 3) / sequence_count).clip(0)
        / effective_count
    )
    variance_stderr = np.hypot(variance_sampling_error, rare_state_error**2 * effective_count)
    is_stream_prefix = dataset["ess"].notnull() & get_draw_indices(dataset).equals(
        pd.RangeIndex(sequence_count)
    )
    entropy = (log_Z + mean_energy / T_evol).where(is_stream_prefix)
    # Adding 0 * entropy propagates its NaN.
    entropy_stderr = np.hypot(log_Z_stderr, energy_stderr / T_evol) + 0 * entropy
    quantities: dict[str, tuple[Any, Any]] = {
        "mean_energy": (mean_energy, energy_stderr),
        "heat_capacity": (variance / T_evol**2, variance_stderr / T_evol**2),
        "log_Z": (log_Z, log_Z_stderr),
        "entropy": (entropy, entropy_stderr),
    }
    result = xr.Dataset()
    for quantity_name, (values, stderr) in quantities.items():
        result[quantity_name] = values.drop_attrs(deep=False).assign_attrs(
            long_name=_THERMODYNAMICS_DESCRIPTIONS[quantity_name]
        )
        result[f"{quantity_name}_stderr"] = stderr.drop_attrs(deep=False).assign_attrs(
            long_name=f"standard error of {quantity_name}"
        )
    return result.drop_vars("N_seq", errors="ignore").transpose(
        *CELL_DIMS, ..., missing_dims="ignore"
    )


def _compute_energy_moments(
    energy: xr.DataArray,
) -> tuple[xr.DataArray, xr.DataArray, xr.DataArray]:
    """Compute the mean, variance and fourth central moment of `energy` in one pass."""
    sequence_count = energy.sizes["sequence"]
    offset = energy.isel(sequence=0, drop=True)  # subtracting it limits cancellation
    shifted_energy = energy - offset
    squared_energy = shifted_energy * shifted_energy
    powers = (
        shifted_energy,
        squared_energy,
        squared_energy * shifted_energy,
        squared_energy * squared_energy,
    )
    # These are the raw moments of `shifted_energy`, of orders 1 to 4.
    m1, m2, m3, m4 = (power.mean("sequence", skipna=False) for power in powers)
    variance = (m2 - m1**2).clip(0) * sequence_count / (sequence_count - 1)
    return offset + m1, variance, m4 - 4 * m3 * m1 + 6 * m2 * m1**2 - 3 * m1**4


def _compute_log_Z(dataset: xr.Dataset) -> tuple[xr.DataArray, xr.DataArray]:
    """Estimate ln Z and its standard error from each cell's matrix and contact graph.

    The stored sequences are not used. Each replica has a separate random stream.
    """
    seed = get_spec_dict(dataset).get("seed", 0)

    def estimate_cell_log_Z(
        is_applicable: bool,
        epsilon: Floats,
        contacts: NDArray[np.int32],
        length: int,
        T_evol: float,
        replica: int,
    ) -> tuple[float, float]:
        if not is_applicable:
            return np.nan, np.nan
        graph = ContactGraph.from_padded(int(length), contacts)
        cell = Cell(np.array(epsilon), float(T_evol), graph, FreeEnsemble(), seed, int(replica))
        return estimate_log_partition_function(cell)

    # ln Z is available only with a free composition, no threshold E_c and no selection.
    is_unconstrained = dataset["residues"].isnull().all("aa_i") & ~(dataset["threshold"] < np.inf)
    is_unconstrained = is_unconstrained & (get_axis_labels(dataset, "selection", 0) == 0)
    log_Z_and_stderr: tuple[xr.DataArray, xr.DataArray] = xr.apply_ufunc(
        TrackedTask(estimate_cell_log_Z),
        dataset["done"] & is_unconstrained,
        sort_by_alphabet(match_matrices_to_cells(dataset, dataset["epsilon_true"])),
        *(dataset[name] for name in ("contacts", "length", "T_evol", "replica")),
        input_core_dims=[(), PAIR_DIMS, ["contact", "end"], (), (), ()],
        output_core_dims=[(), ()],
        vectorize=True,
        dask="parallelized",
        output_dtypes=[float, float],
        dask_gufunc_kwargs={"allow_rechunk": True},
    )
    return log_Z_and_stderr
