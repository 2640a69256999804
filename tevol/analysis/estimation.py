"""Estimate contact energies from contact statistics, lazily, over any selection of a dataset."""

import numbers
import os
from typing import Any

import numpy as np
import xarray as xr

from tevol.alphabet import AMINO_ACIDS
from tevol.analysis.assumptions import (
    collect_estimate_warnings,
    collect_input_warnings,
    find_assumption_violations,
    get_unit_temperature,
    has_free_composition,
)
from tevol.analysis.block_inverter import BlockInverter
from tevol.analysis.blockwise import map_blocks, rechunk_cells
from tevol.analysis.cache import create_cache_directory
from tevol.analysis.cells import CellSource, recount_selected_sequences
from tevol.analysis.costs import choose_cell_chunks, estimate_estimator_seconds
from tevol.analysis.validation import match_matrices_to_cells, prepare_dataset, sort_by_alphabet
from tevol.errors import InputError, emit_warning
from tevol.estimators.base import (
    Assumption,
    Estimator,
    Requirement,
)
from tevol.estimators.registry import DEFAULT_ESTIMATOR, resolve_estimators
from tevol.progress import report_progress
from tevol.storage.schema import PAIR_DIMS, POOLED_PREFIX, select_pooled_dims

MAX_GAMMA = 50
VARIABLE_DESCRIPTIONS = {
    "epsilon": "estimated contact energy",
    "stderr": "standard error of epsilon",
    "undetermined": "combinations of observed pairs that the prior determines",
    "undetermined_one_body": "undetermined combinations of the form x(a) + x(b)",
    "converged": "the estimator converged",
    "status": "ok, or why the estimate is missing or unreliable",
    "uses_truth": "the estimator was given the true matrix, for its chemical potentials",
    "site_fields": "the estimator fitted site fields, so its matrix is double-centred",
    "unmet_assumption": "assumptions of the estimator that the cell violates",
}


@report_progress
def invert(
    dataset: xr.Dataset,
    estimator: Any = DEFAULT_ESTIMATOR,
    *,
    gamma: float | None = None,
    reference: Any = None,
    scale_mu: bool = False,
    save: str | os.PathLike[str] | None = None,
    allow_unequilibrated: bool = False,
) -> xr.Dataset:
    """Estimate the contact energies of each cell or pool from its sequences' contacts.

    Parameters
    ----------
    dataset
        Cells from `open`, `sample`, `from_sequences` or `pool`. After a selection along `sequence`,
        each N_seq refers to the selected sequences among the first N_seq.
    estimator
        The name of a built-in estimator, as listed in the notes; a function of a `ContactData`; or
        "FILE.py:NAME". It may also be a list of these, or a dict from labels to them.
    gamma
        The coordination number Γ of Eqs. 4 and 7, from 1 to 50. By default it is Σd²/Σd for each
        conformation, where d is a residue's number of contacts.
    reference
        The matrix from which the grand estimators compute their chemical potentials μ, labelled by
        amino acid and in the units of T_evol. By default it is the true matrix, and `uses_truth` is
        then True.
    scale_mu
        Use Γμ instead of μ in Eq. 7. Only "grand-neighbors" has this option.
    save
        A local directory that caches the fits of the likelihoods and of user-defined estimators,
        for reuse by later calls.
    allow_unequilibrated
        Return values for cells that are not equilibrated. By default they are NaN.

    Returns
    -------
    xarray.Dataset
        Its dimensions are `estimator`, those of the cells, and `N_seq`. It is lazy for a store.

        - `epsilon` (..., aa_i, aa_j): the estimate, in the units of T_evol, or of T_fold if T_evol
          is infinite. It is NaN for an unobserved pair, and where there is no estimate.
        - `stderr` (..., aa_i, aa_j): its standard error, if an estimator has one.
        - `counts` (..., aa_i, aa_j): the contact counts that it is based on.
        - `status`: "ok", "not converged", "not equilibrated" or "no data".
        - `unmet_assumption`: the estimator's assumptions that the cell violates, if any.

    See Also
    --------
    compare : Compare the estimates with the truth.
    analyze : Invert and compare in one call, and add the bound.
    ContactData : The input of a user-defined estimator.

    Notes
    -----
    Energies are determined only up to a constant, so each estimate has mean zero over the distinct
    pairs observed at least ten times. With site fields, every row has mean zero instead.

    Equations are numbered as in Tiana, Colombo, Provasi and Broglia, *J. Phys.: Condens. Matter*
    16, 2551 (2004). p(a, b) is the probability of an ordered pair in a contact, W = exp(-ε/T), and
    S(a) is the sum of W(a, c) over c.

    "pseudolikelihood"
        Maximizes the probability of each residue given the others. It has standard errors.
    "pseudolikelihood-fields"
        The same, with a field for each site and amino acid.
    "likelihood"
        Maximizes the probability of the complete sequences, by simulation. It has standard errors.
    "boltzmann"
        Eq. 1: ε/T = -ln p(a, b).
    "neighbors"
        Eq. 4: ε/T = -ln p(a, b) + (Γ - 1) ln S(a) S(b).
    "loops"
        Eq. 5: ε/T = -ln p(a, b) + ln S(a) S(b) + ln W³(a, b), with a matrix power.
    "grand-boltzmann", "grand-neighbors"
        Eqs. 6 and 7, which are Eqs. 1 and 4 with chemical potentials, for a fixed composition.
    "composition", "composition-neighbors"
        Eqs. 6 and 7 with μ = 0, so that they need no reference.
    "quasichemical"
        ε/T = -ln(observed / expected), where the expected count comes from the composition alone.
        It adds a pseudocount of 1 to both.

    Examples
    --------
    >>> cell = tevol.sample("MJ2", length=27, T_evol=50, N_seq=1000)
    >>> fit = tevol.invert(cell).squeeze()
    >>> pair = {"aa_i": "L", "aa_j": "L"}
    >>> print(f"{fit.epsilon.sel(pair):.0f} ± {fit.stderr.sel(pair):.0f}")
    -57 ± 3
    >>> print(f"{cell.epsilon_true.sel(pair):.0f}")
    -59
    """
    estimators = [
        resolved_estimator.replace_options(scale_mu=scale_mu)
        for resolved_estimator in resolve_estimators(estimator)
    ]
    dataset = recount_selected_sequences(prepare_dataset(dataset, "counts", "T_evol"))
    needs_T_fold = np.isinf(dataset["T_evol"]).any()
    if needs_T_fold:
        prepare_dataset(dataset, "T_fold")
    if gamma is not None and not (isinstance(gamma, numbers.Real) and 1 <= gamma <= MAX_GAMMA):
        raise InputError(f"gamma must be a number from 1 to {MAX_GAMMA}, got {gamma!r}.")
    if scale_mu and not any(
        "scale_mu" in resolved_estimator.options for resolved_estimator in estimators
    ):
        raise InputError(
            f"scale_mu applies only to the estimator 'grand-neighbors', got scale_mu={scale_mu!r} "
            f"with estimator={[resolved_estimator.name for resolved_estimator in estimators]}."
        )
    missing_reasons = find_missing_requirements(dataset)
    for resolved_estimator in estimators:
        resolved_estimator.validate_requirements(missing_reasons)
    counts = sort_by_alphabet(dataset["counts"])
    inputs = _collect_inputs(dataset, estimators, gamma, reference)
    source = None
    if any(resolved_estimator.is_per_cell for resolved_estimator in estimators):
        source = CellSource(dataset)
        inputs["cell_numbers"] = source.create_cell_numbers()
    cache_directory = None if source is None else create_cache_directory(save)
    inverter = BlockInverter(estimators, source, cache_directory, allow_unequilibrated)
    estimator_names = np.array(
        [resolved_estimator.name for resolved_estimator in estimators], object
    )
    estimator_indices = xr.DataArray(np.arange(len(estimators)), {"estimator": estimator_names})
    seconds = [estimate_estimator_seconds(dataset, item) for item in estimators]
    chunks = choose_cell_chunks(dataset)
    fit = map_blocks(
        inverter.invert_block,
        {"estimator_indices": estimator_indices, "counts": counts, **inputs},
        inverter.outputs,
        name="invert",
        chunks=chunks,
        seconds=xr.concat(xr.broadcast(*seconds), "estimator"),
    )
    equilibrated = dataset["equilibrated"]  # float, after a selection with `where`
    fit["equilibrated"] = rechunk_cells(
        equilibrated if equilibrated.dtype == bool else equilibrated == 1, chunks
    )
    fit["counts"] = rechunk_cells(counts, chunks)
    if needs_T_fold:
        fit["T_fold"] = dataset["T_fold"]
    reference_is_truth = reference is None or getattr(reference, "name", None) == "epsilon_true"
    fit["uses_truth"] = (
        "estimator",
        [
            Requirement.REFERENCE in resolved_estimator.requirements and reference_is_truth
            for resolved_estimator in estimators
        ],
    )
    if any(resolved_estimator.has_site_fields for resolved_estimator in estimators):
        fit["site_fields"] = (
            "estimator",
            [resolved_estimator.has_site_fields for resolved_estimator in estimators],
        )
    fit["unmet_assumption"] = _describe_unmet_assumptions(estimators, dataset)
    for variable_name in VARIABLE_DESCRIPTIONS.keys() & set(fit):
        fit[variable_name].attrs = {"long_name": VARIABLE_DESCRIPTIONS[variable_name]}
    for message in collect_input_warnings(dataset) + collect_estimate_warnings(dataset):
        emit_warning(message)
    fit.attrs = {key: value for key, value in dataset.attrs.items() if key == "spec"}
    return fit.transpose(
        "estimator", *(dim for dim in counts.dims if dim not in PAIR_DIMS), *PAIR_DIMS
    )


def find_missing_requirements(dataset: xr.Dataset) -> dict[Requirement, str]:
    """Return the requirements that `dataset` does not meet, each mapped to its error text."""
    reasons = {Requirement.THREADINGS: "a sweep has none; use `tevol derive`"}
    if "sequences" not in dataset:
        reasons[Requirement.SEQUENCES] = (
            "the dataset has only contact counts, which suffice for the estimator likelihood"
        )
        if dataset.sizes.get(POOLED_PREFIX + "T_evol", 1) > 1:
            reasons[Requirement.MODEL] = "a pool over T_evol cannot be fitted without its sequences"
        if has_free_composition(dataset).any():
            reasons[Requirement.COMPOSITION] = "a free composition requires the sequences"
    return reasons


def _collect_inputs(
    dataset: xr.Dataset, estimators: list[Estimator], gamma: float | None, reference: Any
) -> dict[str, xr.DataArray]:
    """Return the arguments of `BlockInverter.invert_block` that come from `dataset`.

    `gamma` overrides the dataset's Γ. `reference` is the matrix for the chemical potentials, or
    None for the true matrix.
    """
    inputs = {
        "equilibrated": dataset["equilibrated"],
        "gamma": prepare_dataset(dataset, "gamma")["gamma"]
        if gamma is None
        else xr.DataArray(float(gamma)),
        "unit_temperature": get_unit_temperature(dataset),
    }
    if any(estimator.is_per_cell for estimator in estimators):
        inputs["N_seq"] = prepare_dataset(dataset, "residues", "N_seq")["N_seq"]
    if any(Requirement.REFERENCE in estimator.requirements for estimator in estimators):
        prepare_dataset(dataset, "residues", *(["epsilon_true"] if reference is None else []))
        matrix = match_matrices_to_cells(
            dataset, dataset["epsilon_true"] if reference is None else reference
        )
        if reference is not None and matrix.isnull().any():
            raise InputError(
                f"`reference` has missing entries ({int(matrix.isnull().sum()):,} of "
                f"{matrix.size:,} are NaN); expected an energy for every pair of amino acids. Fill "
                "the entries, for example with reference.fillna(0)."
            )
        inputs["reference"] = matrix
    if inputs.keys() & {"N_seq", "reference"}:
        inputs["composition"] = _compute_fixed_composition(dataset)
    return inputs


def _compute_fixed_composition(dataset: xr.Dataset) -> xr.DataArray:
    """Compute each amino acid's frequency among the residues in contact; NaN if not fixed."""
    residues = dataset["residues"].sel(aa_i=list(AMINO_ACIDS))
    if POOLED_PREFIX + "length" in residues.dims:  # weight each length by its number of contacts
        contact_mask = (dataset["contacts"] >= 0) & ~dataset.get("is_copy", xr.DataArray(False))
        weights = contact_mask.sum(
            {"contact", "end", POOLED_PREFIX + "conformation"} & set(contact_mask.dims)
        )
        residues = (residues / residues.sum("aa_i") * weights).sum(
            POOLED_PREFIX + "length", skipna=False
        )
    residues = residues.max(select_pooled_dims(residues.dims))
    return residues / residues.sum("aa_i", skipna=False)


def _describe_unmet_assumptions(estimators: list[Estimator], dataset: xr.Dataset) -> xr.DataArray:
    """List the violated assumptions of each estimator in each cell, as text.

    The assumptions are joined with " and ", the separator that reporting/scripts/curves.js expects.
    """
    violation_masks = {
        Assumption.FREE_COMPOSITION: ~has_free_composition(dataset),
        Assumption.FIXED_COMPOSITION: has_free_composition(dataset),
        **find_assumption_violations(dataset),
        Assumption.FINITE_TEMPERATURE: dataset["T_evol"] == np.inf,
        Assumption.ONE_TEMPERATURE: dataset.sizes.get(POOLED_PREFIX + "T_evol", 1) > 1,
    }

    def describe_violations(estimator_index: int, *violation_flags: bool) -> str:
        violated_assumptions = [
            assumption
            for assumption, is_violated in zip(violation_masks, violation_flags, strict=True)
            if is_violated
        ]
        assumptions = estimators[estimator_index].assumptions
        return " and ".join(
            assumption for assumption in assumptions if assumption in violated_assumptions
        )

    descriptions: xr.DataArray = xr.apply_ufunc(
        describe_violations,
        xr.DataArray(np.arange(len(estimators)), dims="estimator"),
        *violation_masks.values(),
        vectorize=True,
        dask="parallelized",
        output_dtypes=[object],
    )
    return descriptions
