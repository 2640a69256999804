"""Derive a contact potential, or a sum of terms, from a corpus of structures."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

import tevol
from tevol.alphabet import ALPHABET_SIZE, Floats
from tevol.errors import InputError, emit_warning
from tevol.estimators.base import Estimator, Requirement
from tevol.estimators.corpus_data import StructureData, symmetrize_counts
from tevol.estimators.corpus_fit import fit_structures
from tevol.estimators.estimate import Estimate
from tevol.estimators.metrics import compute_metrics
from tevol.estimators.registry import resolve_estimator
from tevol.model.matrices import MATRIX_ALIASES, load_matrix
from tevol.potentials.contact_potential import ContactPotential, label_by_class, label_by_flavor
from tevol.potentials.corpus import CorpusLike, iter_proteins, resolve_corpus
from tevol.potentials.homology import (
    FamilyLabels,
    compute_family_labels,
    get_main_chain_sequences,
    split_folds_by_family,
)
from tevol.potentials.potential import Potential, SumOfTerms
from tevol.potentials.terms.catalog import TermSpec, build_term_specs, parse_term_names
from tevol.potentials.terms.forms import FieldForm, compute_form_features
from tevol.potentials.terms.gapless_threading import iter_gapless_threadings
from tevol.potentials.terms.geometry import Geometry
from tevol.potentials.terms.view import ProteinView
from tevol.progress import report_progress
from tevol.structures.contacts import ContactRule
from tevol.structures.environment import compute_environment
from tevol.structures.formats import MissingPackageError
from tevol.structures.protein import Protein
from tevol.structures.residue_classes import (
    SCHEMES_BY_FLAVOR_COUNT,
    ClassSchemes,
    build_class_labels,
    format_class_schemes,
    parse_class_schemes,
)

if TYPE_CHECKING:
    from distributed import Client

MIN_RESAMPLING_FAMILY_COUNT = 10
DEFAULT_FOLD_COUNT = 3
ClassesLike = str | Sequence[str]


@report_progress
def derive(
    corpus: CorpusLike,
    *,
    flavors: int | None = None,
    classes: ClassesLike | None = None,
    estimator: Any = None,
    atoms: str | None = None,
    cutoff: float | None = None,
    separation: int | None = None,
    terms: str | Sequence[str] | None = None,
    smoothing: float | Sequence[float] | None = None,
    weights: Mapping[str, float] | None = None,
    folds: int | None = None,
    client: "Client | str | None" = None,
    workers: int | None = None,
    cluster: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Potential:
    """Derive a potential from a corpus of real structures, in units of kT.

    By default it is a matrix of contact energies, with standard errors. With `terms`, it is a sum
    of smooth tables that may depend on distance and orientation.

    Parameters
    ----------
    corpus
        The path of a corpus that `survey` wrote, or its dataset, optionally indexed along
        `structure`.
    flavors
        20, 60, 100 or 300, as in the paper cited in the notes. A flavor is an amino acid in an
        environment class, and these numbers select the classes "none", "secondary", "degree" and
        "secondary+degree". The default is 20.
    classes
        Instead of `flavors`, any of these classification schemes joined by "+", as in
        "torsion+burial": "secondary" structure, "degree" (the number of contacts), "surface",
        "burial" and "torsion".
    estimator
        "quasichemical", the default, fits an energy for each pair of flavors. "pseudolikelihood"
        and "threading" fit a 20 x 20 matrix, and a field for each flavor. With no classes it may
        also be "boltzmann", "neighbors", "loops", "composition", "composition-neighbors", or a
        user-defined estimator, as in `invert`. Terms are always fitted by pseudolikelihood.
        "threading" accepts only "CA" or "built-CB" atoms, and no "surface" classes.
    atoms, cutoff, separation
        The contact rule: the atoms ("CA", "CB", "built-CB" or "heavy"), their maximum distance in
        Å, and the minimum sequence separation in residues. The default is "CA", 6.5 and 2;
        `ContactRule` has the defaults for the other atoms.
    terms
        Any of these joined by "+": "contacts", "fields", "torsion", "burial", "distance",
        "separation", "direction", "orientation", "local", "atoms", "packing", "ramachandran" and
        "unfolded". "oriented" selects all but the first two, as in the built-in potential. The
        rule and the classes then apply only to "contacts" and "fields".
    smoothing
        For terms: one or more factors, from 0.1 to 10, on the length scales over which the tables
        are smoothed. Cross-validation selects one. The default is 0.5, 1 and 2.
    weights
        For terms: a dict from a term's name to its weight in the sum, 0 or more, which overrides
        its default weight.
    folds
        For terms: the number of cross-validation folds, 3 by default.
    client, workers, cluster
        For terms: where the tasks run; give at most one. They are a Dask client or a scheduler's
        address, a number of local processes, and a cluster's TOML file.
    progress
        For terms: show the progress on stderr.

    Returns
    -------
    Potential
        Without `terms` it is a `ContactPotential`, with the tables `epsilon`, `stderr` and
        `counts`. The standard errors treat families of close homologues as the independent units,
        and need ten families. A sum of terms has no standard errors.

    See Also
    --------
    choose : Select the rule, the classes and the estimator by cross-validation.
    score, rank, mutate : Use the potential.

    Notes
    -----
    "quasichemical" is Eqs. 4 to 7 of Jha, Vishveshwara and Banavar, *Protein Science* 19, 603
    (2010). For amino acids A and B in classes x and y::

        epsilon(Ax, By) = -ln[n(Ax, By) / (g E(x, y) f(A) f(B))]

    n counts their contacts, E counts all contacts between the two classes, f is the composition,
    and g is 2 for different amino acids in one class and otherwise 1. The paper does not specify
    how to treat rare pairs; tevol adds a pseudocount of 1 to the observed and the expected count.

    Examples
    --------
    >>> potential = tevol.derive("corpus.zarr", flavors=60)
    >>> potential
    <Potential derived: CA atoms within 6.5 Å, 2 or more apart; classes by secondary>
    >>> potential.epsilon.shape
    (60, 60)
    """
    rule = ContactRule.of(atoms, cutoff, separation)
    schemes = resolve_class_schemes(flavors, classes)
    if terms is None:
        # Each key is the option's name in the error message, which the command line also shows.
        term_options = {
            "smoothing": smoothing,
            "weights": weights,
            "folds": folds,
            "a scheduler": client,
            "workers": workers,
            "a cluster": cluster,
        }
        if invalid_options := [
            option_name for option_name, value in term_options.items() if value is not None
        ]:
            raise InputError(
                f"Only a sum of terms accepts {invalid_options[0]}, but `terms` is not set. "
                f"Set `terms`, or omit {invalid_options[0]}."
            )
        return _derive_contact_potential(
            corpus, rule, schemes, "quasichemical" if estimator is None else estimator
        )

    # Dask's scheduler is slow to import, and a contact potential does not need it.
    from tevol.execution.client import ClientSource
    from tevol.potentials import term_derivation
    from tevol.progress import get_stderr_console

    term_names = parse_term_names(terms)
    if estimator is not None and not resolve_estimator(estimator).fits_terms:
        raise InputError(
            f"Terms are fitted by pseudolikelihood, got estimator={estimator!r} with "
            f"terms={terms!r}; omit `estimator`."
        )
    if schemes and "fields" not in term_names:
        raise InputError(
            f"classes={format_class_schemes(schemes)!r} applies only to the term fields, which "
            f"is not in terms={terms!r}; add that term, or omit `classes` and `flavors`."
        )
    has_rule_term = bool({"contacts", "fields"} & set(term_names))
    if ContactRule.from_options(atoms, cutoff, separation) and not has_rule_term:
        raise InputError(
            "A contact rule applies only to the terms contacts and fields, which are not in "
            f"terms={terms!r}; add either term, or omit `atoms`, `cutoff` and `separation`."
        )
    term_specs = term_derivation.apply_term_weights(
        build_term_specs(term_names, rule, schemes), weights
    )
    smoothing_factors = term_derivation.normalize_smoothing_factors(smoothing)
    client_source = ClientSource.from_options(workers, client, cluster)
    corpus = resolve_corpus(corpus)
    proteins = list(filter_proteins_for_terms(iter_proteins(corpus), term_specs.values()))
    family_labels = compute_family_labels(
        [get_main_chain_sequences(protein) for protein in proteins]
    )
    indices_by_fold = split_folds_by_family(
        family_labels, DEFAULT_FOLD_COUNT if folds is None else folds
    )
    names_by_fold = [
        frozenset(proteins[index].name for index in indices) for indices in indices_by_fold
    ]
    metadata = _build_potential_metadata(
        "pseudolikelihood", corpus, sum(map(len, proteins)), family_labels
    )
    fit_result = term_derivation.fit_term_tables(
        select_structures(corpus, proteins),
        term_specs,
        names_by_fold,
        smoothing_factors,
        client_source,
        get_stderr_console(quiet=not progress),
    )
    return SumOfTerms("derived", fit_result.terms, about=metadata | fit_result.metadata)


def _derive_contact_potential(
    corpus: CorpusLike, rule: ContactRule, schemes: ClassSchemes, estimator_spec: Any
) -> Potential:
    """Fit contact energies to `corpus` with the estimator that `estimator_spec` resolves to."""
    estimator = resolve_structure_estimator(estimator_spec)
    if error_message := describe_flavor_limit_error(estimator, schemes):
        raise InputError(error_message)
    needs_threadings = Requirement.THREADINGS in estimator.requirements
    if needs_threadings and FieldForm(rule, schemes).depends_on_side_chains:
        raise InputError(
            f"estimator={estimator.name!r} cannot use atoms={rule.atoms!r} with "
            f"classes={format_class_schemes(schemes)!r}: a threaded sequence would be scored on "
            "another protein's side chains. Use atoms='CA' or 'built-CB' without surface classes, "
            "or estimator='quasichemical'."
        )
    views = []
    environments = []
    sequences_by_structure = []
    corpus = resolve_corpus(corpus)
    for protein, environment in iter_usable_proteins(
        iter_proteins(corpus), lambda protein: compute_environment(protein, rule, schemes)
    ):
        environments.append(environment)
        sequences_by_structure.append(get_main_chain_sequences(protein))
        if needs_threadings:
            views.append(ProteinView(protein))
    family_labels = compute_family_labels(sequences_by_structure)
    family_count = int(family_labels.max()) + 1

    structure_data = StructureData(
        environments,
        len(build_class_labels(schemes)),
        needs_stderr=family_count >= MIN_RESAMPLING_FAMILY_COUNT,
        explicit_family_labels=family_labels,
        iter_threadings=lambda: (
            [view.get_environment(rule, schemes) for view in threadings]
            for threadings in iter_gapless_threadings(views)
        ),
    )
    contact_count = sum(len(environment.contacts) for environment in environments)
    if not contact_count:
        raise InputError(f"The corpus has no contacts between {rule}; increase the cutoff.")
    metadata = _build_potential_metadata(
        estimator.name,
        corpus,
        int(structure_data.residue_counts.sum()),
        family_labels,
        contacts=contact_count,
    )
    estimate = fit_structures(structure_data, estimator)
    pair_counts = structure_data.count_contacts(by_class=len(estimate.epsilon) > ALPHABET_SIZE).sum(
        axis=0
    )
    for message in _iter_derivation_warnings(estimator, estimate, family_count):
        emit_warning(message)
    return build_contact_potential(
        estimate, rule, schemes, metadata, symmetrize_counts(pair_counts)
    )


def _build_potential_metadata(
    estimator_name: str,
    corpus: xr.Dataset,
    residue_count: int,
    family_labels: FamilyLabels,
    **extra_counts: int,
) -> dict[str, str]:
    """Build the `about` dict of a derived potential. Its keys are stored in potential files."""
    metadata = {
        "estimator": estimator_name,
        "structures": len(family_labels),
        "residues": residue_count,
    }
    family_count = int(family_labels.max()) + 1
    if family_count < len(family_labels):
        metadata["families"] = family_count
    if "homologues" in corpus.attrs:
        metadata["homologues left out"] = corpus.attrs["homologues"]
    metadata |= extra_counts | {"derived with": f"tevol {tevol.__version__}"}
    return {key: str(value) for key, value in metadata.items()}


def resolve_structure_estimator(estimator_spec: Any) -> Estimator:
    """Return the Estimator for `estimator_spec`, a name or a user-defined estimator.

    Raise InputError if the estimator requires data that a corpus of structures does not contain.
    """
    estimator = resolve_estimator(estimator_spec)
    # Each reason completes the sentence "ESTIMATOR needs REQUIREMENT, and ...".
    estimator.validate_requirements(
        {
            Requirement.MODEL: "a corpus of real structures has none; use pseudolikelihood",
            Requirement.ALIGNMENTS: (
                "a corpus has only one per structure; `tevol infer --families` takes alignments"
            ),
            Requirement.REFERENCE: "real structures have no true matrix; try composition",
        }
    )
    return estimator


def describe_flavor_limit_error(estimator: Estimator, schemes: ClassSchemes) -> str | None:
    """Return an error message if `schemes` exceeds `estimator.max_flavor_count`, or None."""
    flavor_count = ALPHABET_SIZE * len(build_class_labels(schemes))
    if flavor_count <= estimator.max_flavor_count:
        return None
    if estimator.max_flavor_count == ALPHABET_SIZE:
        return (
            f"estimator={estimator.name!r} supports no classes, got "
            f"classes={format_class_schemes(schemes)!r}; use quasichemical or pseudolikelihood, or "
            "20 flavors."
        )
    return (
        f"classes={format_class_schemes(schemes)!r} gives {flavor_count} flavors, and "
        f"estimator={estimator.name!r} supports at most {estimator.max_flavor_count}, because the "
        "pair counts become too sparse; use pseudolikelihood."
    )


def _iter_derivation_warnings(
    estimator: Estimator, estimate: Estimate, family_count: int
) -> Iterator[str]:
    """Yield warning messages: why `estimate` has no standard errors, and `estimator.warning`."""
    if family_count < MIN_RESAMPLING_FAMILY_COUNT:
        yield (
            f"There are no error bars: resampling needs {MIN_RESAMPLING_FAMILY_COUNT} structures "
            f"that are not close homologues, and the corpus has {family_count}."
        )
    elif estimate.stderr is None:
        yield (
            f"There are no error bars: the estimator {estimator.name} reads the sequences, so "
            "resampling would be too slow. To provide standard errors, make the estimator return "
            "a `tevol.Estimate` with `stderr` set."
        )
    if estimator.warning:
        yield f"The estimator {estimator.name} {estimator.warning}."


def resolve_class_schemes(flavors: int | None, classes: ClassesLike | None) -> ClassSchemes:
    """Return the classification schemes that either `flavors` or `classes` selects."""
    if classes is not None:
        if flavors is not None:
            raise InputError(
                f"Give flavors or classes, not both; got flavors={flavors!r} and "
                f"classes={classes!r}."
            )
        return parse_class_schemes(classes)
    if flavors not in (None, *SCHEMES_BY_FLAVOR_COUNT):
        raise InputError(
            f"flavors must be 20, 60, 100 or 300, got {flavors!r}. For other residue "
            "classifications, set `classes`."
        )
    return SCHEMES_BY_FLAVOR_COUNT[flavors or 20]


def select_structures(corpus: xr.Dataset, proteins: Iterable[Protein]) -> xr.Dataset:
    """Select the structures of `corpus` that have the names of `proteins`."""
    is_selected = corpus["structure"].isin([protein.name for protein in proteins]).to_numpy()
    return corpus.isel(structure=is_selected)


def filter_proteins_for_terms(
    proteins: Iterable[Protein], term_specs: Iterable[TermSpec]
) -> Iterator[Protein]:
    """Iterate over the `proteins` that have the atoms that all `term_specs` require.

    A warning lists the skipped proteins.
    """
    forms = [spec.form for spec in term_specs]
    usable_proteins = iter_usable_proteins(
        proteins, lambda protein: compute_form_features(forms, Geometry(ProteinView(protein)))
    )
    return (protein for protein, _ in usable_proteins)


def iter_usable_proteins[Result](
    proteins: Iterable[Protein], compute_features: Callable[[Protein], Result]
) -> Iterator[tuple[Protein, Result]]:
    """Yield each protein with `compute_features(protein)`, skipping any that raises InputError.

    That error means that the protein is missing required atoms. After the last protein, a warning
    lists the skipped ones. If all were skipped, the first error is raised instead.
    """
    error_messages = []
    usable_count = 0
    for protein in proteins:
        try:
            features = compute_features(protein)
        except MissingPackageError:
            raise
        except InputError as error:
            error_messages.append(str(error))
        else:
            usable_count += 1
            yield protein, features
    if not usable_count:
        raise InputError(error_messages[0])
    if error_messages:
        lines = [
            f"{len(error_messages):,} of the structures in the corpus are missing required atoms, "
            "and were skipped:",
            *error_messages[:10],
        ]
        emit_warning("\n".join(lines))


def build_contact_potential(
    estimate: Estimate,
    rule: ContactRule,
    schemes: ClassSchemes,
    metadata: dict[str, str] | None = None,
    counts: Floats | None = None,
) -> Potential:
    """Build a ContactPotential from `estimate` and the observed `counts` (flavor, flavor)."""
    pair_arrays = {
        "stderr": estimate.stderr,
        "counts": None if counts is None else counts.astype(np.int64),
    }
    field_arrays = {"fields": estimate.fields, "fields_stderr": estimate.fields_stderr}
    return ContactPotential(
        "derived",
        rule,
        schemes,
        label_by_flavor(estimate.epsilon, schemes),
        about=metadata or {},
        **{
            attribute_name: label_by_flavor(array, schemes)
            for attribute_name, array in pair_arrays.items()
            if array is not None
        },
        **{
            attribute_name: label_by_class(array, schemes)
            for attribute_name, array in field_arrays.items()
            if array is not None
        },
    )


def compute_MJ_correlations(potential: Potential) -> pd.Series:
    """Compute the Pearson correlation of `potential` with each Miyazawa-Jernigan matrix.

    The result is indexed by matrix name, and is computed over the 210 amino acid pairs.
    MJ2 and MJ96 include the desolvation energy, and MJ does not.
    """
    epsilon = potential.epsilon.to_numpy()
    return pd.Series(
        {
            matrix_name: float(compute_metrics(epsilon, load_matrix(matrix_name))["r"])
            for matrix_name in MATRIX_ALIASES
        }
    )
