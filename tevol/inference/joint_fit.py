"""Fit one contact matrix to the alignments of many families, on Dask workers.

Each family has its own site fields. The same fit to distant residue pairs is the control.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from distributed import Client
from numpy.typing import NDArray
from scipy.spatial.distance import cdist

import tevol
from tevol.alphabet import PAIR_COUNT, PAIR_INDEX, Floats
from tevol.errors import InputError, emit_warning
from tevol.estimators.covariance import MIN_FAMILY_COUNT, compute_student_factor
from tevol.estimators.estimate import Estimate
from tevol.estimators.newton import Derivatives
from tevol.estimators.registry import SITE_FIELDS_ESTIMATOR
from tevol.estimators.site_fields import (
    DOUBLE_CENTRING_MATRIX,
    SiteFieldModel,
    build_double_centred_estimate,
    solve_with_adaptive_prior,
)
from tevol.execution.client import ClientSource
from tevol.execution.task_queue import map_in_order
from tevol.inference.family import Family, load_family
from tevol.inference.reweighting import (
    WeightedSequences,
    compute_shuffle_order,
    select_family_model,
)
from tevol.inference.similarity import count_similar_sequences
from tevol.inference.single_family import (
    create_unweighted_sequences,
    describe_fixed_composition_conflict,
    resolve_identity_threshold,
    validate_finite_T_evol,
)
from tevol.io.dataframes import to_numpy_dtypes
from tevol.io.family_table import FamilyEntry, read_family_table
from tevol.model.contact_graph import ContactGraph
from tevol.potentials.derivation import build_contact_potential
from tevol.potentials.homology import compute_family_labels
from tevol.potentials.potential import Potential
from tevol.progress import report_progress
from tevol.structures.contacts import ContactRule
from tevol.structures.formats import MissingPackageError, require_gemmi
from tevol.structures.sources import StructureSource, is_structure_name
from tevol.structures.warning_counts import format_warning_counts

MapFunction = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]
_SPLIT_HALF_COUNT = 20  # the number of random splits that `JointFit.split_half_r` averages over
_MAX_REPORTED_FAMILY_COUNT = 10


class JointFitMember(NamedTuple):
    """The contribution of one family to a joint fit."""

    weighted_sequences: WeightedSequences
    dispersion: float  # the family's gradient and Hessian are divided by this
    initial_total_fields: Floats | None = None  # the starting point of its `SiteFieldModel`
    weakening: float = 0.0  # the relative attenuation of its energies due to a common ancestor
    weakening_variance_ratio: float = 1.0  # the factor by which `weakening` multiplies the variance


class JointFit(NamedTuple):
    """The result of `fit_joint_matrix`."""

    estimate: Estimate
    split_half_r: float  # the correlation between the matrices from two halves of the families
    weakening: float  # the relative attenuation of each energy, added to its stderr in quadrature


def compute_family_derivatives(task: tuple[JointFitMember, Floats]) -> tuple[Derivatives, Floats]:
    """Return one family's (gradient, Hessian) at θ, and its fitted site fields.

    `task` is (member, θ), where θ is the vector of pair energies in units of T_evol. Both
    derivatives are divided by `member.dispersion`.
    """
    member, theta = task
    model = SiteFieldModel(
        member.weighted_sequences.to_alignment(), member.initial_total_fields, coarse_hessian=True
    )
    gradient, hessian = model.compute_derivatives(theta)
    return (gradient / member.dispersion, hessian / member.dispersion), model.total_fields


def _weight_members(members: Sequence[JointFitMember]) -> tuple[list[JointFitMember], float]:
    """Return `members` weighted by effective sequence count, and their mean attenuation.

    A member's attenuation, `weakening`, is the relative bias of its energies toward zero that
    common descent causes. The weights are applied by scaling `dispersion`.
    The total weight is unchanged, since the prior must be balanced against sampling error alone.
    """
    sample_sizes = np.array(
        [member.weighted_sequences.counts.sum() / member.dispersion for member in members]
    )
    variance_ratios = np.array([member.weakening_variance_ratio for member in members])
    variance_ratios *= (sample_sizes / variance_ratios).sum() / sample_sizes.sum()
    mean_attenuation = np.average(
        [member.weakening for member in members], weights=sample_sizes / variance_ratios
    )
    weighted_members = [
        member._replace(dispersion=member.dispersion * variance_ratio)
        for member, variance_ratio in zip(members, variance_ratios, strict=True)
    ]
    # Round to the 3 decimals of a saved potential's header, so that the jackknife error can be
    # recovered from the saved stderr.
    return weighted_members, round(float(mean_attenuation), 3)


def fit_joint_matrix(
    members: Sequence[JointFitMember], family_labels: NDArray[np.int64], map_function: MapFunction
) -> JointFit:
    """Fit one matrix to all `members`, with jackknife standard errors.

    `family_labels` assigns each member to a family, numbered from 0, which is the unit of
    resampling. With fewer than MIN_FAMILY_COUNT families, the stderr is None. `map_function` has
    the interface of `map`, and runs on the workers.
    """
    members, attenuation = _weight_members(members)
    family_count = int(family_labels.max()) + 1
    # These hold the derivatives by family at `last_theta`, which the jackknife reuses.
    gradients = np.zeros((family_count, PAIR_COUNT))
    hessians = np.zeros((family_count, PAIR_COUNT, PAIR_COUNT))
    last_theta = np.zeros(PAIR_COUNT)

    def compute_derivatives(theta: Floats) -> Derivatives:
        """Return the gradient and Hessian at `theta`, summed over all members."""
        gradients[:] = 0
        hessians[:] = 0
        last_theta[:] = theta
        results = map_function(compute_family_derivatives, [(member, theta) for member in members])
        for index, ((gradient, hessian), total_fields) in enumerate(results):
            gradients[family_labels[index]] += gradient
            hessians[family_labels[index]] += hessian
            members[index] = members[index]._replace(initial_total_fields=total_fields)
        return gradients.sum(axis=0), hessians.sum(axis=0)

    counts = np.sum([member.weighted_sequences.counts for member in members], axis=0)
    solution, prior_sd = solve_with_adaptive_prior(
        compute_derivatives, np.zeros(PAIR_COUNT), counts
    )
    # With zero score covariance, this stderr is only the uncertainty of the energies that the prior
    # determines, which resampling cannot measure.
    estimate = build_double_centred_estimate(
        solution, prior_sd, [np.zeros((PAIR_COUNT, PAIR_COUNT))]
    )
    if family_count < MIN_FAMILY_COUNT:
        return JointFit(replace(estimate, stderr=None), np.nan, attenuation)

    precision = np.eye(PAIR_COUNT) / prior_sd**2
    total_gradient = gradients.sum(axis=0) + precision @ last_theta
    total_hessian = hessians.sum(axis=0) + precision

    def refit_without(omitted_gradient: Floats, omitted_hessian: Floats) -> Floats:
        """Return θ without the families that have these derivatives, by one Newton step."""
        step = np.linalg.solve(total_hessian - omitted_hessian, total_gradient - omitted_gradient)
        return np.asarray(DOUBLE_CENTRING_MATRIX @ (last_theta - step))

    jackknife_thetas = np.array([*map(refit_without, gradients, hessians, strict=True)])
    variance = (
        (family_count - 1)
        * jackknife_thetas.var(axis=0)
        * compute_student_factor(family_count - 1) ** 2
    )
    stderr = np.sqrt(variance[PAIR_INDEX] + estimate.stderr**2)
    # The jackknife measures the pair-specific part of the attenuation, but not the shared part.
    stderr = np.hypot(stderr, attenuation * estimate.epsilon)
    rng = np.random.default_rng(0)
    half_masks = np.array([rng.permutation(family_count) % 2 for _ in range(_SPLIT_HALF_COUNT)])
    first_thetas, second_thetas = (
        map(refit_without, masks @ gradients, np.tensordot(masks, hessians, 1), strict=True)
        for masks in (half_masks, 1 - half_masks)
    )
    split_half_r = np.mean(
        [np.corrcoef(*pair)[0, 1] for pair in zip(first_thetas, second_thetas, strict=True)]
    )
    return JointFit(replace(estimate, stderr=stderr), float(split_half_r), attenuation)


def sample_distant_pairs(family: Family) -> ContactGraph:
    """Sample the site pairs of the control fit, at most one for each mapped contact of `family`.

    Each pair is more than twice the median contact distance apart. The number of pairs of a site
    approximates its number of contacts.
    """
    xyz = family.conformation.coordinates
    has_column = np.zeros(family.conformation.length, bool)
    has_column[family.column_map.index] = True
    contacts = family.conformation.contacts[has_column[family.conformation.contacts].all(axis=1)]
    degrees = np.bincount(contacts.ravel(), minlength=len(xyz))
    distances = cdist(xyz, xyz)
    is_distant = distances > 2 * np.median(distances[*contacts.T])
    pair_weights = np.triu(np.outer(degrees, degrees) * is_distant)
    pairs = np.argwhere(pair_weights)
    if len(pairs) > len(contacts):
        probabilities = pair_weights[*pairs.T] / pair_weights.sum()
        pairs = np.random.default_rng(0).choice(
            pairs, len(contacts), replace=False, p=probabilities
        )
    return ContactGraph(len(xyz), pairs.astype(np.uint32))


@dataclass(frozen=True, eq=False)
class FamilyFit:
    """The result of `infer_families`: the shared matrix, its control, and tables by family.

    Attributes
    ----------
    potential
        A `ContactPotential` with the matrix as `epsilon`, in the units of T_evol, and with its
        `stderr` and contact rule. The matrix is double-centred: every row has mean zero.
    control
        The same fit to an equal number of distant residue pairs. It measures the signal that the
        families share for reasons other than contact.
    families
        A DataFrame with one row for each family. It has the numbers of `sequences`,
        `effective_sequences`, `columns` and `contacts`, any warnings in `notes`, and the reason for
        skipping the family, if any, in `skipped`.
    columns
        A DataFrame of the residue that each `column` of each `alignment` was mapped to.

    Examples
    --------
    >>> cell = tevol.sample("MJ", 0, length=27, T_evol=50, N_seq=300)
    >>> files = tevol.export(cell, "a.fasta")
    >>> table = pd.DataFrame({"alignment": ["a.fasta"], "conformation": [0]})
    >>> table.to_csv("families.csv", index=False)
    >>> fit = tevol.infer_families("families.csv")
    >>> bool(fit.control.epsilon.values.std() < fit.potential.epsilon.values.std())
    True
    """

    potential: Potential
    control: Potential
    families: pd.DataFrame
    columns: pd.DataFrame


class _FamilyOptions(NamedTuple):
    """The arguments of `infer_families` that `_prepare_family` needs."""

    base_directory: Path
    rule: ContactRule | None
    align: bool
    reweight: float | bool | None
    independent: bool


class _PreparedFamily(NamedTuple):
    """One family's input to the joint fit and to the control, and its rows of the result."""

    summary_row: dict[str, Any]  # for `FamilyFit.families`
    member: JointFitMember
    control_member: JointFitMember
    counts: Floats  # of contacts, unweighted
    control_counts: Floats  # of distant pairs, unweighted
    native_sequence: str
    column_table: pd.DataFrame  # for `FamilyFit.columns`


@report_progress
def infer_families(
    table: str | os.PathLike[str],
    *,
    T_evol: float = 1.0,
    reweight: float | bool | None = None,
    independent: bool = False,
    atoms: str | None = None,
    cutoff: float | None = None,
    separation: int | None = None,
    align: bool = True,
    workers: int | None = None,
    client: Client | str | None = None,
    cluster: str | os.PathLike[str] | None = None,
) -> FamilyFit:
    """Fit one contact matrix to the alignments of many families, each with its own site fields.

    Parameters
    ----------
    table
        The path of a table with one row for each family, and the columns `alignment` and
        `conformation`. The values are arguments of `infer`, such as "DHFR.a2m" and "1RX4.pdb:A".
        Relative paths are resolved against the table's directory.
    T_evol
        The evolutionary temperature, which only sets the units. By default energies are ε/T.
    reweight
        Whether sequences that are at least 80% identical share one weight, or a different identity
        threshold as a fraction. By default they do if they are related and it reduces the error.
    independent
        Declare that no family's sequences have a common ancestor, as when each was sampled or
        designed separately. The error bars then omit the allowance for ancestral residues in the
        site fields.
    atoms, cutoff, separation
        The contact rule: the atoms to compare ("CA", "CB", "built-CB" or "heavy"), their maximum
        distance in Å, and the minimum separation along the chain. The defaults are "CA", 6.5 and 2;
        `ContactRule` lists the defaults for the other atoms.
    align
        Align each structure's sequence to the columns. If False, the columns are mapped to its
        residues in order.
    workers, client, cluster
        Where to run; pass at most one. They are a number of local processes, a Dask client or a
        scheduler's address, and the path of a cluster's TOML file. The default is this machine. The
        workers must be able to read the input files.

    Returns
    -------
    FamilyFit
        The `potential`, a `control` fitted to distant pairs, and tables of the `families` and their
        `columns`. The error bars come from resampling the families, and require at least ten. They
        include the `weakening` by common descent, a fraction that is in `potential.about`.

    Warns
    -----
    UserWarning
        For each family that is skipped because it cannot be read or mapped, and if there are no
        error bars.

    See Also
    --------
    infer : Fit one family.

    Examples
    --------
    Two simulated families, on the numbered lattice folds 0 and 1:

    >>> for fold, name in enumerate(["a.fasta", "b.fasta"]):
    ...     files = tevol.export(tevol.sample("MJ", fold, length=27, T_evol=50, N_seq=300), name)
    >>> table = pd.DataFrame({"alignment": ["a.fasta", "b.fasta"], "conformation": [0, 1]})
    >>> table.to_csv("families.csv", index=False)
    >>> fit = tevol.infer_families("families.csv", T_evol=50)
    >>> fit.families[["alignment", "sequences", "contacts"]]
      alignment  sequences  contacts
    0   a.fasta        300        28
    1   b.fasta        300        28
    """
    validate_finite_T_evol(T_evol)
    resolve_identity_threshold(reweight)  # raises for an invalid value before workers start
    rule = ContactRule.from_options(atoms, cutoff, separation)
    table_path = Path(table).expanduser().absolute()
    entries = read_family_table(table_path, os.fspath(table))
    _validate_family_files(entries, table_path.parent)
    prepare_entry = partial(
        _prepare_family, _FamilyOptions(table_path.parent, rule, align, reweight, independent)
    )
    client_source = ClientSource.from_options(workers, client, cluster)
    with client_source.open_client(len(entries)) as active_client:
        results = list(map_in_order(active_client, "family", prepare_entry, entries))
        skip_messages = [
            f"{entry.source_location} was skipped. {result}"
            for entry, result in zip(entries, results, strict=True)
            if isinstance(result, str)
        ]
        families = [result for result in results if not isinstance(result, str)]
        if not families:
            raise InputError(
                "\n".join(
                    [
                        f"No family can be used: all {len(entries):,} row(s) of "
                        f"{os.fspath(table)} were skipped.",
                        *skip_messages[:_MAX_REPORTED_FAMILY_COUNT],
                    ]
                )
            )
        for message in skip_messages:
            emit_warning(message)
        if not any(family.control_counts.any() for family in families):
            raise InputError(
                f"The conformations in {os.fspath(table)} are too small to have distant pairs, "
                "which the control fit requires: no sampled pair of residues is more than twice "
                "the median contact distance apart."
            )
        family_labels = _compute_alignment_family_labels(
            [family.native_sequence for family in families]
        )
        map_on_workers = partial(map_in_order, active_client, "fit")
        fit = fit_joint_matrix(
            [family.member for family in families], family_labels, map_on_workers
        )
        control_fit = fit_joint_matrix(
            [family.control_member for family in families], family_labels, map_on_workers
        )
    if not (fit.estimate.converged and control_fit.estimate.converged):
        raise InputError(
            f"The joint fit of the families in {os.fspath(table)} has not converged, so there is "
            f"no estimate (contact fit converged={fit.estimate.converged}, control fit "
            f"converged={control_fit.estimate.converged})."
        )
    if fit.estimate.stderr is None:
        emit_warning(
            f"There are no error bars: resampling needs {MIN_FAMILY_COUNT} families, but "
            f"{os.fspath(table)} has {family_labels.max() + 1}. Alignments with closely related "
            "structures count as one family."
        )
    if undetermined_count := fit.estimate.undetermined:
        emit_warning(
            f"The alignments in {os.fspath(table)} do not determine {undetermined_count} linear "
            "combination(s) of the energies of rare pairs, so those energies depend on the prior."
        )

    entry_table = pd.DataFrame(entries).drop(columns="source_location")
    summary_table = pd.DataFrame(
        {"skipped": result} if isinstance(result, str) else result.summary_row for result in results
    )
    family_table = to_numpy_dtypes(
        entry_table.join(summary_table.convert_dtypes()).fillna({"skipped": "", "notes": ""})
    )
    metadata = {
        "estimator": SITE_FIELDS_ESTIMATOR,
        "alignments": len(families),
        "families": family_labels.max() + 1,
        "sequences": family_table["sequences"].sum(),
        "T_evol": f"{T_evol:g}",
    }
    build_potential = partial(_build_joint_potential, rule or ContactRule(), T_evol)
    return FamilyFit(
        build_potential(fit, [family.counts for family in families], metadata),
        build_potential(
            control_fit,
            [family.control_counts for family in families],
            metadata | {"control": "distant pairs"},
        ),
        family_table,
        pd.concat([family.column_table for family in families], ignore_index=True),
    )


def _validate_family_files(entries: list[FamilyEntry], base_directory: Path) -> None:
    """Raise InputError if one of `entries` names a missing file or duplicates an earlier entry."""
    locations_by_key: dict[tuple[object, ...], str] = {}
    for source_location, alignment, conformation in entries:
        if is_structure_name(conformation):
            require_gemmi()
        alignment_path = base_directory / Path(alignment).expanduser()
        structure = StructureSource.from_name(conformation, base_directory)
        required_paths = [alignment_path]
        if not conformation.isdecimal():
            required_paths.append(structure.path)
        for path in required_paths:
            if not os.path.isfile(path):
                raise InputError(
                    f"{source_location}: there is no file {path}. Paths are relative to the "
                    "table's directory."
                )
        key = alignment_path.resolve(), structure.path.resolve(), structure.chain, structure.model
        first_location = locations_by_key.setdefault(key, source_location)
        if first_location != source_location:
            raise InputError(
                f"{source_location} repeats {first_location} (alignment={alignment!r}, "
                f"conformation={conformation!r}); each family must be listed only once."
            )


def _prepare_family(options: _FamilyOptions, entry: FamilyEntry) -> _PreparedFamily | str:
    """Load and fit the family of the table row `entry`, or return the reason for skipping it."""
    base_directory, rule, align, reweight, independent = options
    try:
        family = load_family(
            entry.alignment, entry.conformation, rule, align=align, base_directory=base_directory
        )
        unweighted, _ = create_unweighted_sequences(family, compute_shuffle_order(family.sequences))
        control_graph = sample_distant_pairs(family)
    except MissingPackageError:  # a remote worker may be missing a package of the driver
        raise
    except InputError as error:
        return str(error)
    if unweighted.composition is not None:
        return describe_fixed_composition_conflict(family)
    similar_counts = count_similar_sequences(
        unweighted.sequences, resolve_identity_threshold(reweight)
    )
    model = select_family_model(
        unweighted, similar_counts, fields=True, reweight=reweight, independent=independent
    )
    # This access can run the final fit, which updates `model`, so it must precede `summary_row`.
    weakening_variance_ratio = model.weakening_variance_ratio
    summary_row = {
        "sequences": len(unweighted.sequences),
        "reweighted": model.weighted_sequences is not unweighted,
        "effective_sequences": round(model.effective_sequence_count, 1),
        "columns": family.column_count,
        "columns_mapped": len(family.column_map),
        "contacts": len(family.conformation.contacts),
        "notes": " ".join(
            [
                *filter(None, [family.mapping_warning]),
                *format_warning_counts(family.structure_warnings),
            ]
        ),
        "skipped": "",
    }
    member = JointFitMember(
        model.weighted_sequences,
        model.dispersion.contacts,
        model.field_model.total_fields,
        model.weakening,
        weakening_variance_ratio,
    )
    control_member = member._replace(
        weighted_sequences=replace(model.weighted_sequences, graph=control_graph), weakening=0.0
    )
    column_table = family.column_map.assign(alignment=entry.alignment)[
        ["alignment", *family.column_map]
    ]
    return _PreparedFamily(
        summary_row,
        member,
        control_member,
        unweighted.counts,
        replace(unweighted, graph=control_graph).counts,
        family.native_sequence,
        column_table,
    )


def _compute_alignment_family_labels(native_sequences: list[str]) -> np.ndarray:
    """Return a 0-based label for each alignment, equal for homologous `native_sequences`.

    Alignments with the same label are resampled together. An alignment whose native sequence is
    empty gets a unique label.
    """
    # Unique negative labels remain for the empty sequences; np.unique renumbers all from 0.
    labels = -1 - np.arange(len(native_sequences))
    nonempty_indices = np.flatnonzero([*map(len, native_sequences)])
    if len(nonempty_indices):
        labels[nonempty_indices] = compute_family_labels(
            [[native_sequences[index]] for index in nonempty_indices]
        )
    return np.unique(labels, return_inverse=True)[1]


def _build_joint_potential(
    rule: ContactRule,
    T_evol: float,
    fit: JointFit,
    family_counts: list[Floats],
    metadata: dict[str, Any],
) -> Potential:
    """Convert `fit` to a potential with the contact `rule`, in the units of `T_evol`.

    `family_counts` has the contact counts (amino acid, amino acid) of each family. `metadata` is
    stored in `Potential.about`.
    """
    epsilon, stderr = fit.estimate.epsilon, fit.estimate.stderr
    scaled_estimate = replace(
        fit.estimate, epsilon=T_evol * epsilon, stderr=None if stderr is None else T_evol * stderr
    )
    if stderr is not None:
        metadata = metadata | {
            "r between halves": f"{fit.split_half_r:.2f}",
            "weakening": f"{fit.weakening:g}",
        }
    metadata = metadata | {"derived with": f"tevol {tevol.__version__}"}
    return build_contact_potential(
        scaled_estimate, rule, (), metadata, np.sum(family_counts, axis=0)
    )
