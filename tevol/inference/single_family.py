"""Infer a contact matrix from the aligned sequences of one family."""

import math
import numbers
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from tevol.alphabet import AMINO_ACIDS, GAP, Floats
from tevol.errors import InputError, emit_warning
from tevol.estimators.base import (
    Assumption,
    Estimator,
    Requirement,
    apply_gauge,
    mask_unobserved_pairs,
)
from tevol.estimators.covariance import describe_undetermined
from tevol.estimators.estimate import Estimate
from tevol.estimators.registry import DEFAULT_ESTIMATOR, SITE_FIELDS_ESTIMATOR, resolve_estimator
from tevol.inference.family import Family, load_family
from tevol.inference.reweighting import (
    FamilyModel,
    WeightedSequences,
    compute_shuffle_order,
    select_family_model,
)
from tevol.inference.similarity import DEFAULT_IDENTITY_THRESHOLD, count_similar_sequences
from tevol.io.alignment import UNKNOWN_RESIDUE
from tevol.model.composition import detect_fixed_composition, validate_composition_mode
from tevol.model.matrices import fill_unobserved_pairs
from tevol.progress import report_progress
from tevol.storage.schema import PAIR_DIMS
from tevol.structures.contacts import ContactRule
from tevol.structures.warning_counts import emit_structure_warning

# Whether to fit site fields, for each value of the `fields` argument. None lets the data decide.
_FIELD_MODES = {"auto": None, "site": True, "none": False}
# The assumption that is violated if the record titles of an exported file contain each tag.
_ASSUMPTION_BY_HEADER_TAG = {"E_c": Assumption.NO_THRESHOLD, "selection": Assumption.NO_SELECTION}


@report_progress
def infer(
    alignment: Any,
    conformation: str | os.PathLike[str] | int,
    *,
    estimator: Any = DEFAULT_ESTIMATOR,
    T_evol: float = 1.0,
    fields: str = "auto",
    reweight: float | bool | None = None,
    independent: bool = False,
    composition: str = "auto",
    atoms: str | None = None,
    cutoff: float | None = None,
    separation: int | None = None,
    align: bool = True,
) -> xr.Dataset:
    """Fit one contact matrix to aligned sequences that share a conformation.

    The columns are mapped to the structure, and site fields are fitted if the data require them.
    The error bars allow for common descent.

    Parameters
    ----------
    alignment
        A file in FASTA, A2M, A3M, Stockholm or Clustal format; a list of strings; or an array
        (sequence, column) of indices into ACDEFGHIKLMNPQRSTVWY, where 20 is a gap.
    conformation
        A structure, as in "1abc.pdb:A"; a file of lattice coordinates or moves; or the number of a
        compact lattice fold.
    estimator
        One estimator, in any form that `invert` accepts. Only pseudolikelihood can fit site fields.
    T_evol
        The evolutionary temperature, which only sets the units. By default energies are ε/T.
    fields
        "site" to fit a field at each site, which absorbs that site's amino acid preferences;
        "none"; or "auto" to decide from the data.
    reweight
        Whether sequences that are at least 80% identical share one weight, or a different identity
        threshold as a fraction. By default they do if they are related and it reduces the error.
    independent
        Declare that the sequences have no common ancestor, as when each was sampled or designed
        separately. The error bars then omit the allowance for ancestral residues in the site
        fields.
    composition
        "free", "fixed", or "auto" to detect it from the sequences. Site fields cannot be fitted at
        a fixed composition.
    atoms, cutoff, separation
        The contact rule: the atoms to compare ("CA", "CB", "built-CB" or "heavy"), their maximum
        distance in Å, and the minimum separation along the chain. The defaults are "CA", 6.5 and 2;
        `ContactRule` lists the defaults for the other atoms.
    align
        Align the structure's sequence to the columns. If False, the columns are mapped to its
        residues in order.

    Returns
    -------
    xarray.Dataset
        Energies are in the units of T_evol. The attribute `notes` contains the warnings, and
        describes how the sequences were modelled.

        - `epsilon`, `stderr`, `counts` (aa_i, aa_j): the matrix, its standard error, and the
          observed contact counts. The first two are NaN for an unobserved pair.
        - `epsilon_filled` (aa_i, aa_j): the matrix, with unobserved pairs filled from the prior.
        - `site_fields`: whether fields were fitted. If so, they are in `fields` (column, aa_i), and
          the matrix is double-centred: every row has mean zero.
        - `sequences`, `effective_sequences`: the number of sequences, and the number of independent
          sequences that would give the same error bars.
        - `chain`, `residue_number`, `amino_acid` (column): the residue that each column was mapped
          to, as coordinates.

    Warns
    -----
    RuntimeWarning
        If the fit has not converged, so that there is no estimate.
    UserWarning
        If pairs are unobserved, if contacts are dropped because of gaps, or if there are no error
        bars.

    See Also
    --------
    infer_families : Fit one matrix to many alignments.
    compare : Measure the result against a reference matrix.

    Examples
    --------
    >>> cell = tevol.sample("MJ2", 0, length=27, T_evol=80, N_seq=1000)
    >>> result = tevol.infer(cell.sequences, 0, T_evol=80)
    >>> bool(result.site_fields), float(result.effective_sequences)
    (False, 1000.0)
    >>> round(tevol.compare(result, cell.epsilon_true).r.item(), 2)
    0.94
    """
    validate_finite_T_evol(T_evol)
    estimator, use_fields = _resolve_field_mode(resolve_estimator(estimator), fields)
    validate_composition_mode(composition)
    identity_threshold = resolve_identity_threshold(reweight)
    rule = ContactRule.from_options(atoms, cutoff, separation)
    family = load_family(alignment, conformation, rule, align=align)
    emit_structure_warning(family.structure_warnings, f"{family.conformation.name}: ")
    shuffle_order = compute_shuffle_order(family.sequences)
    unweighted, is_composition_consistent = create_unweighted_sequences(
        family, shuffle_order, composition
    )
    total_contact_count = len(shuffle_order) * len(family.conformation.contacts)
    dropped_contact_count = total_contact_count - int(np.triu(unweighted.counts).sum())
    estimator.validate_requirements(
        _find_missing_family_requirements(
            family, dropped_contact_count, is_composition_consistent=is_composition_consistent
        )
    )
    if unweighted.composition is not None:
        if use_fields:
            raise InputError(describe_fixed_composition_conflict(family))
        use_fields = False

    similar_counts = count_similar_sequences(unweighted.sequences, identity_threshold)
    model = select_family_model(
        unweighted, similar_counts, fields=use_fields, reweight=reweight, independent=independent
    )
    estimate = _run_family_estimator(estimator, model, shuffle_order)
    if not estimate.converged:
        emit_warning(
            f"The {estimator.name} fit to {family.name} has not converged, so there is no "
            "estimate.",
            RuntimeWarning,
        )
    no_stderr_reason = "" if estimate.stderr is None else model.describe_unreliable_stderr()
    if no_stderr_reason:
        estimate = replace(estimate, stderr=None)
    mapped_sequences = family.sequences[:, family.column_map.index]
    summary = {
        "converged": bool(estimate.converged),
        "site_fields": model.has_fields,
        "sequences": len(mapped_sequences),
        "reweighted": model.weighted_sequences is not unweighted,
        "weight": model.weighted_sequences.weights.sum(),
        "effective_sequences": model.effective_sequence_count,
        "near_duplicate_share": np.mean(similar_counts > 1),
        "columns": family.column_count,
        "columns_mapped": len(family.column_map),
        "gaps": np.count_nonzero(mapped_sequences == GAP),
        "unknown_letters": np.count_nonzero(mapped_sequences == UNKNOWN_RESIDUE),
        "contacts_dropped": dropped_contact_count,
        "unseen": np.count_nonzero(np.triu(unweighted.counts == 0)),
        "fixed_composition": unweighted.composition is not None,
        "undetermined": estimate.undetermined,
        "undetermined_one_body": estimate.undetermined_one_body,
    }
    result = _build_inference_dataset(
        estimate, family, unweighted.counts, model.weighted_sequences.counts, T_evol
    ).assign(summary)
    warning_messages = [
        *_iter_inference_warnings(summary, family, model, estimator, no_stderr_reason)
    ]
    for message in warning_messages:
        emit_warning(message)
    model_descriptions = _iter_model_descriptions(
        summary, model, identity_threshold, estimate.stderr is not None
    )
    notes = "\n".join([*warning_messages, *model_descriptions])
    result = result.assign_coords(T_evol=T_evol, estimator=estimator.name)
    return result.assign_attrs(notes=notes, contact_rule=str(rule or ""))


def validate_finite_T_evol(T_evol: float) -> None:
    """Raise InputError unless `T_evol` is a positive, finite number."""
    if not (isinstance(T_evol, numbers.Real) and 0 < T_evol < math.inf):
        hint = (
            " T_evol only sets the units here, so pass the value of T_fold."
            if T_evol == math.inf
            else ""
        )
        raise InputError(f"T_evol must be positive and finite, got {T_evol}.{hint}")


def resolve_identity_threshold(reweight: float | bool | None) -> float:
    """Return `reweight` as a validated identity threshold, or the default for None or a bool."""
    threshold = (
        DEFAULT_IDENTITY_THRESHOLD if reweight is None or isinstance(reweight, bool) else reweight
    )
    if not (isinstance(threshold, numbers.Real) and 0 < threshold <= 1):
        raise InputError(
            "The identity threshold (--identity, or `reweight`) must be a fraction in (0, 1], "
            f"such as 0.8, got {threshold!r}."
        )
    return float(threshold)


def _resolve_field_mode(estimator: Estimator, fields: str) -> tuple[Estimator, bool | None]:
    """Validate `fields` for `estimator`, and return the estimator and whether to fit site fields.

    The second value is None if the data are to decide.
    """
    if fields not in _FIELD_MODES:
        raise InputError(f"The parameter fields must be auto, site or none, got {fields!r}.")
    if estimator.has_site_fields:
        if fields == "none":
            raise InputError(
                f"fields='none' conflicts with the estimator {SITE_FIELDS_ESTIMATOR}, which always "
                f"has fields; use estimator={DEFAULT_ESTIMATOR!r} instead."
            )
        return estimator, True
    if estimator.has_optional_fields:
        return estimator, _FIELD_MODES[fields]
    if fields == "site":
        raise InputError(
            f"The estimator {estimator.name} cannot fit site fields, but fields='site'; use "
            f"estimator={DEFAULT_ESTIMATOR!r}."
        )
    return estimator, False


def create_unweighted_sequences(
    family: Family, order: NDArray[np.int64], composition: str = "auto"
) -> tuple[WeightedSequences, bool]:
    """Return the sequences of `family` in `order` with unit weights, and a consistency flag.

    `composition` is "auto", "free" or "fixed". The flag is False if the composition is modelled as
    fixed, but differs between the sequences.
    """
    sequences = family.sequences[order]
    length = family.conformation.length
    residue_counts, outlier_mask = detect_fixed_composition(sequences, composition)
    weights = np.ones(len(sequences))
    unweighted = WeightedSequences(sequences, weights, family.graph, residue_counts, family.name)
    if not unweighted.counts.any():
        raise InputError(
            f"In {family.name}, every contact involves a gap or an unknown residue in all "
            f"{len(sequences):,} sequences; at least 1 contact between known amino acids is "
            "required."
        )
    is_composition_consistent = residue_counts is None or (
        not outlier_mask.any() and residue_counts.sum() == length
    )
    return unweighted, is_composition_consistent


def describe_fixed_composition_conflict(family: Family) -> str:
    """Return the error message for a request to fit site fields at a fixed composition."""
    return f"In {family.name} the composition is fixed, but site fields require a free composition."


def _find_missing_family_requirements(
    family: Family, dropped_contact_count: int, *, is_composition_consistent: bool
) -> dict[Requirement, str]:
    """Return the estimator requirements that `family` does not meet, with the reason for each."""
    missing_requirements = dict.fromkeys(
        (Requirement.REFERENCE, Requirement.THREADINGS), "an alignment has none"
    )
    if dropped_contact_count:
        cause = f"{dropped_contact_count:,} contacts involve a gap or an unknown residue"
    elif not is_composition_consistent:
        cause = "the composition is fixed, but not in every sequence"
    else:
        return missing_requirements
    return missing_requirements | {
        Requirement.MODEL: f"in {family.name} {cause}; use {DEFAULT_ESTIMATOR}"
    }


def _run_family_estimator(
    estimator: Estimator, model: FamilyModel, shuffle_order: NDArray[np.int64]
) -> Estimate:
    """Return the estimate of `estimator` for `model`, reusing the model's fit if equivalent.

    `shuffle_order` is the permutation that was applied to the input sequences of `model`.
    """
    if model.has_fields:
        return model.estimate_with_fields
    if estimator.has_optional_fields:
        return model.estimate_without_fields
    weighted_sequences = model.weighted_sequences
    if estimator.get_code_digest is not None:
        # A user-defined estimator receives the sequences in their input order.
        inverse_order = shuffle_order.argsort()
        weighted_sequences = replace(
            weighted_sequences,
            sequences=weighted_sequences.sequences[inverse_order],
            weights=weighted_sequences.weights[inverse_order],
        )
    return estimator(weighted_sequences.to_contact_data(model.dispersion))


def _build_inference_dataset(
    estimate: Estimate, family: Family, counts: Floats, weighted_counts: Floats, T_evol: float
) -> xr.Dataset:
    """Build the matrices, the fields and the column coordinates of the result of `infer`.

    The energies of `estimate` are multiplied by `T_evol`. `counts` and `weighted_counts` (aa_i,
    aa_j) are the contact counts of `family` without and with sequence weights. The former identify
    the unobserved pairs, and the latter fix the gauge of a fit without site fields.
    """
    epsilon = T_evol * estimate.epsilon if estimate.converged else counts * np.nan
    if estimate.converged and estimate.fields is None:
        epsilon = apply_gauge(epsilon, weighted_counts)
    stderr = T_evol * (counts * np.nan if estimate.stderr is None else estimate.stderr)
    matrices = {
        "epsilon": mask_unobserved_pairs(epsilon, counts, estimate.converged),
        "stderr": mask_unobserved_pairs(stderr, counts, estimate.converged),
        # An unobserved pair for which the estimator gives no value gets the highest energy.
        "epsilon_filled": fill_unobserved_pairs(epsilon) if estimate.converged else epsilon,
        "counts": counts.astype(np.int64),
    }
    coords: dict[str, Any] = {dim: list(AMINO_ACIDS) for dim in PAIR_DIMS}
    coords |= {
        str(variable_name): ("column", values.to_numpy())
        for variable_name, values in family.column_map.items()
    }
    result = xr.Dataset(
        {variable_name: (PAIR_DIMS, values) for variable_name, values in matrices.items()}, coords
    )
    if estimate.fields is not None and estimate.converged:
        result["fields"] = ("column", "aa_i"), T_evol * estimate.fields[family.column_map.index]
    return result


def _iter_inference_warnings(
    summary: dict[str, Any],
    family: Family,
    model: FamilyModel,
    estimator: Estimator,
    no_stderr_reason: str,
) -> Iterator[str]:
    """Yield the warning messages of `infer`, whose result has the scalar variables `summary`.

    `no_stderr_reason` explains why the error bars were omitted, or is "" if they were not.
    """
    if family.mapping_warning:
        yield family.mapping_warning
    if summary["contacts_dropped"] and not model.has_fields:
        unmapped_count = family.conformation.length - summary["columns_mapped"]
        unmapped_text = f"{unmapped_count:,} residues with no column, " if unmapped_count else ""
        yield (
            f"{unmapped_text}{summary['gaps']:,} gaps and {summary['unknown_letters']:,} unknown "
            f"residues dropped {summary['contacts_dropped']:,} contacts."
        )
    if not model.has_fields and model.needs_fields:
        if summary["fixed_composition"]:
            advice = "Site fields cannot be fitted at a fixed composition."
        else:
            advice = f"Use {DEFAULT_ESTIMATOR}, with --fields site (fields='site')."
        yield (
            f"The sequences in {family.name} have site-specific preferences, which the matrix "
            f"absorbs if no site fields are fitted. {advice}"
        )
    if no_stderr_reason:
        yield f"There are no error bars: {no_stderr_reason}."
    if summary["undetermined"] > 0 and not model.has_fields:
        yield describe_undetermined(summary["undetermined"], summary["undetermined_one_body"])
    if summary["unseen"]:
        yield f"{summary['unseen']} of the 210 pairs were never observed, and have no estimate."
    violated_assumptions = [
        Assumption.FREE_COMPOSITION
        if summary["fixed_composition"]
        else Assumption.FIXED_COMPOSITION
    ]
    violated_assumptions += [
        assumption
        for tag, assumption in _ASSUMPTION_BY_HEADER_TAG.items()
        if tag in family.header_tags
    ]
    for assumption in estimator.assumptions:
        if assumption in violated_assumptions:
            yield f"{estimator.name} assumes {assumption}, which is not true for {family.name}."
    if model.is_related and estimator.get_code_digest is not None and estimator.has_stderr:
        yield (
            f"The sequences in {family.name} are related; the standard errors from the estimator "
            f"{estimator.name} are reported with no correction for relatedness."
        )
    if family.header_tags.get("equilibrated") == "no":
        yield (
            f"The record headers of {family.name} state that the sequences are from a cell that is "
            "not equilibrated, so the matrix and its error bars may be biased."
        )


def _iter_model_descriptions(
    summary: dict[str, Any], model: FamilyModel, identity_threshold: float, has_stderr: bool
) -> Iterator[str]:
    """Yield messages that describe how `model` treats the sequences.

    `summary` holds the scalar variables of the result of `infer`. `identity_threshold` is the
    sequence identity used for reweighting, and `has_stderr` is whether standard errors are
    reported. The messages are not emitted as warnings, because they only restate the result.
    """
    if model.has_fields:
        yield (
            "Site fields were fitted. They leave the one-body part x(a) + x(b) of the matrix "
            "undetermined, so it is double-centred: every row has mean zero."
        )
        if summary["undetermined"]:
            yield f"Combinations of rare pairs that depend on the prior: {summary['undetermined']}."
    if model.is_related and has_stderr:
        yield (
            "The sequences are overdispersed: they are related, or their contacts do not all "
            "follow one matrix. Error bars treat them as "
            f"{summary['effective_sequences']:,.0f} independent ones."
        )
    # `weakening` is the relative attenuation of the energies that common descent can cause.
    if has_stderr and model.weakening:
        yield (
            "If the site preferences are partly ancestral, the energies are biased toward zero. "
            f"Error bars allow {model.weakening:.0%} of each energy for that. If the sequences "
            "have no common ancestor, pass --independent (independent=True)."
        )
    if summary["reweighted"]:
        yield f"Sequences that are {identity_threshold:.0%} identical share one weight."
    if summary["fixed_composition"]:
        yield "The composition was modelled as fixed; --composition free overrides that."
