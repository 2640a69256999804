"""Score candidate potentials on held-out structures, and choose the best ones."""

import functools
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from distributed import Client

from tevol.errors import InputError, emit_warning
from tevol.estimators.base import Estimator
from tevol.estimators.corpus_data import StructureData
from tevol.estimators.corpus_fit import fit_structures
from tevol.estimators.registry import resolve_estimators
from tevol.execution.client import ClientSource
from tevol.execution.task_queue import map_in_order
from tevol.io.delimited import parse_finite_number
from tevol.potentials.corpus import CorpusLike, iter_proteins, resolve_corpus
from tevol.potentials.derivation import (
    build_contact_potential,
    derive,
    describe_flavor_limit_error,
    filter_proteins_for_terms,
    iter_usable_proteins,
    resolve_structure_estimator,
    select_structures,
)
from tevol.potentials.energy import EnergyFunction, compute_z_score
from tevol.potentials.homology import (
    FamilyLabels,
    compute_family_labels,
    get_main_chain_sequences,
    split_folds_by_family,
)
from tevol.potentials.potential import Potential, SumOfTerms
from tevol.potentials.term_derivation import TermSpecs, TrainingTask
from tevol.potentials.terms.catalog import ORIENTED_TERM_NAMES, build_term_specs, parse_term_names
from tevol.potentials.terms.forms import FieldForm
from tevol.potentials.terms.gapless_threading import iter_gapless_threadings
from tevol.potentials.terms.view import ProteinView
from tevol.progress import get_stderr_console, report_progress, track_count
from tevol.structures.contacts import ContactRule
from tevol.structures.environment import compute_environment
from tevol.structures.protein import Protein
from tevol.structures.residue_classes import (
    ClassSchemes,
    build_class_labels,
    format_class_schemes,
    parse_class_schemes,
)

DEFAULT_CANDIDATE_RULES = (
    "CA:6.5",
    "CA:8",
    "built-CB:6.5",
    "built-CB:7.5",
    "built-CB:8.5",
    "built-CB:10",
)
DEFAULT_CANDIDATE_CLASSES = ("none", "secondary+degree", "secondary+burial", "torsion+burial")
DEFAULT_CANDIDATE_ESTIMATORS = ("quasichemical", "pseudolikelihood", "threading")
VALIDATION_SHUFFLE_COUNT = 200
# The column of the candidate table that each potential of a Choice maximizes.
SELECTION_CRITERIA = {"design": "z_shuffles", "fold": "z_threading"}
_SETTING_COLUMNS = ("atoms", "cutoff", "separation", "classes", "terms")
_METRIC_COLUMNS = [
    f"{criterion}{suffix}"
    for suffix in ("", "_stderr")
    for criterion in SELECTION_CRITERIA.values()
]
_CANDIDATE_COLUMNS = (*_SETTING_COLUMNS, "estimator", *_METRIC_COLUMNS, "shows_sequence")
CandidateRow = dict[str, Any]
ZScorePairs = list[tuple[float, float]]  # (z_shuffles, z_threading) for each structure


class Choice(NamedTuple):
    """The result of `choose`: a named tuple of the candidates' scores and the two best potentials.

    Attributes
    ----------
    candidates
        A DataFrame with a row for each candidate. Its settings are `atoms`, `cutoff`, `separation`,
        `classes`, `estimator` and any `terms`. `z_shuffles` and `z_threading` are its mean z on
        held-out structures, each with a `_stderr`. `shows_sequence` marks a candidate that depends
        on the native side chains. Such a candidate has z scores of NaN, and is never chosen.
    design
        The `Potential` with the largest `z_shuffles`, for ranking sequences on a structure.
    fold
        The `Potential` with the largest `z_threading`, for ranking structures for a sequence.

    Examples
    --------
    >>> grid = {"rules": "CA:8", "classes": "none", "estimators": "quasichemical"}
    >>> candidates, design, fold = tevol.choose("corpus.zarr", **grid, folds=2, progress=False)
    >>> design
    <Potential design: CA atoms within 8 Å, 2 or more apart>
    """

    candidates: pd.DataFrame
    design: Potential
    fold: Potential


@report_progress
def choose(
    corpus: CorpusLike,
    *,
    rules: str | Sequence[str] = DEFAULT_CANDIDATE_RULES,
    classes: str | Sequence[str] = DEFAULT_CANDIDATE_CLASSES,
    estimators: Any = DEFAULT_CANDIDATE_ESTIMATORS,
    terms: str | Sequence[str] = (),
    folds: int = 5,
    client: Client | str | None = None,
    workers: int | None = None,
    cluster: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Choice:
    """Find the best settings for a potential by cross-validation, and derive it with them.

    Every combination of a rule, a set of classes and an estimator is a candidate. Each is tested on
    held-out structures, against shuffles of their sequences and against threadings of their
    sequences on other structures. Close homologues are held out together.

    Parameters
    ----------
    corpus
        The path of a corpus that `survey` wrote, or its dataset, optionally indexed along
        `structure`.
    rules
        One or more contact rules, each as "ATOMS:CUTOFF:SEPARATION" or a prefix of that, such as
        "CA:8". See `ContactRule`.
    classes
        One or more sets of classes as in `derive`, such as "none" or "torsion+burial".
    estimators
        One or more of the estimators that `derive` accepts.
    terms
        Additional candidates, each a sum of `derive`'s terms such as "distance+orientation", or
        "oriented". They are fitted with a smoothing of 1.
    folds
        The number of cross-validation folds: 2 or more, with at least five structures per fold.
    client, workers, cluster
        Where the tasks run; give at most one. They are a Dask client or a scheduler's address, a
        number of local processes, and a cluster's TOML file. The default is this machine.
    progress
        Show the progress on stderr.

    Returns
    -------
    Choice
        The table of `candidates`, and the best two, derived from the full corpus: `design` has the
        largest mean z against shuffles, and `fold` against threadings. A candidate that depends on
        the native side chains is never chosen.

    See Also
    --------
    derive : Derive a potential with explicit settings.

    Examples
    --------
    >>> grid = {"rules": ["CA:6.5", "CA:8"], "classes": "none", "estimators": "quasichemical"}
    >>> choice = tevol.choose("corpus.zarr", **grid, folds=2, progress=False)
    >>> choice.candidates[["atoms", "cutoff", "estimator"]]
      atoms  cutoff      estimator
    0    CA     6.5  quasichemical
    1    CA     8.0  quasichemical
    """
    contact_rules = list(dict.fromkeys(map(_parse_contact_rule, _wrap_string_in_list(rules))))
    scheme_sets = list(dict.fromkeys(map(parse_class_schemes, _wrap_string_in_list(classes))))
    estimators_by_name = {
        estimator.name: resolve_structure_estimator(estimator)
        for estimator in resolve_estimators(estimators)
    }
    term_candidates = list(
        _iter_term_candidates(_wrap_string_in_list(terms), contact_rules, scheme_sets)
    )
    has_eligible_contact_candidate = any(
        not describe_flavor_limit_error(estimator, schemes)
        and not FieldForm(rule, schemes).depends_on_side_chains
        for estimator, schemes, rule in itertools.product(
            estimators_by_name.values(), scheme_sets, contact_rules
        )
    )
    if not has_eligible_contact_candidate and all(
        candidate["shows_sequence"] for candidate, _ in term_candidates
    ):
        raise InputError(
            f"No candidate could be chosen with rules={rules!r} and classes={classes!r}. A "
            "candidate needs CA or built-CB atoms and no surface classes, so that it is "
            "independent of the native side chains, and an estimator that supports its classes."
        )
    client_source = ClientSource.from_options(workers, client, cluster)
    console = get_stderr_console(quiet=not progress)
    usable_corpus, family_labels = select_usable_structures(
        resolve_corpus(corpus), contact_rules, scheme_sets, term_candidates
    )
    indices_by_fold = split_folds_by_family(family_labels, folds)
    contact_tasks = [
        CrossValidationTask(
            usable_corpus, rule, scheme_sets, [*estimators_by_name.values()], indices_by_fold
        )
        for rule in contact_rules
    ]
    names_by_fold = [
        frozenset(usable_corpus["structure"].to_numpy()[indices].tolist())
        for indices in indices_by_fold
    ]
    term_tasks = [
        TrainingTask(usable_corpus, term_specs, held_out_names=held_out_names)
        for candidate, term_specs in term_candidates
        if not candidate["shows_sequence"]
        for held_out_names in names_by_fold
    ]
    task_count = len(contact_tasks) + len(term_tasks)
    rows: list[CandidateRow] = []
    with (
        client_source.open_client(task_count) as active_client,
        track_count(console, task_count, 0, "tasks") as advance_progress,
    ):
        for scored_candidates in map_in_order(
            active_client, "cross-validate", score_contact_candidates, contact_tasks
        ):
            rows += [
                candidate
                | _summarize_z_scores(z_scores, family_labels[np.concatenate(indices_by_fold)])
                for candidate, z_scores in scored_candidates
            ]
            advance_progress(1)
        term_results = map_in_order(
            active_client, "cross-validate", _score_term_candidate, term_tasks
        )
        for candidate, _ in term_candidates:
            if candidate["shows_sequence"]:
                rows.append(candidate | dict.fromkeys(_METRIC_COLUMNS, math.nan))
                continue
            z_scores = [
                z_pair
                for fold_scores in itertools.islice(term_results, len(indices_by_fold))
                for z_pair in fold_scores
            ]
            # A TrainingTask scores the structures of its fold in storage order.
            structure_indices = np.concatenate([*map(sorted, indices_by_fold)])
            rows.append(candidate | _summarize_z_scores(z_scores, family_labels[structure_indices]))
            advance_progress(len(indices_by_fold))
    table = pd.DataFrame(rows)
    table = table[[column for column in _CANDIDATE_COLUMNS if column in table]]
    if unscored_count := table["shows_sequence"].sum():
        emit_warning(
            f"Candidates whose z are NaN: {unscored_count:,} of {len(table):,}. Their threading "
            "z-scores are undefined because they use 'CB' or 'heavy' atoms or surface classes, "
            "which need side-chain coordinates that a threaded sequence does not have. Use "
            "'built-CB' atoms in `rules`, and 'burial' in `classes`."
        )
    console.print("Deriving the design and fold potentials from the full corpus.")

    @functools.cache  # One candidate may be the best by both criteria.
    def derive_candidate(row_index: Any) -> Potential:
        """Derive the candidate `rows[row_index]` from all usable structures."""
        row = rows[row_index]
        settings = {key: row[key] for key in _SETTING_COLUMNS if key in row}
        if "terms" not in settings:
            return derive(usable_corpus, estimator=estimators_by_name[row["estimator"]], **settings)
        return derive(
            usable_corpus,
            **settings,
            client=client,
            workers=workers,
            cluster=cluster,
            smoothing=TrainingTask.smoothing,
            progress=progress,
        )

    best_potentials = {}
    for potential_name, criterion in SELECTION_CRITERIA.items():
        eligible_scores = table.loc[~table["shows_sequence"], criterion].dropna()
        if eligible_scores.empty:
            raise InputError(
                f"Cannot choose the {potential_name!r} potential: {criterion!r} is NaN for every "
                "candidate. Threading needs structures of several lengths in each fold "
                f"(folds={folds}); survey more structures."
            )
        potential = derive_candidate(eligible_scores.idxmax())
        score_metadata = {f"held out {criterion}": f"{eligible_scores.max():.2f}"}
        best_potentials[potential_name] = replace(
            potential, name=potential_name, about=potential.about | score_metadata
        )
    return Choice(table, **best_potentials)


def _iter_term_candidates(
    term_expressions: Sequence[str],
    rules: Sequence[ContactRule],
    scheme_sets: Sequence[ClassSchemes],
) -> Iterator[tuple[CandidateRow, TermSpecs]]:
    """Yield the table row and the term specs of each candidate that is a sum of terms.

    A sum with "contacts" or "fields" gives a candidate for each of `rules`. A sum with "fields"
    also gives one for each of `scheme_sets`.
    """
    for term_names in dict.fromkeys(map(parse_term_names, term_expressions)):
        has_rule = bool({"contacts", "fields"} & set(term_names))
        for rule in rules if has_rule else rules[:1]:
            for schemes in scheme_sets if "fields" in term_names else [()]:
                term_specs = build_term_specs(term_names, rule, schemes)
                candidate: CandidateRow = (
                    vars(rule) | {"classes": format_class_schemes(schemes)} if has_rule else {}
                )
                candidate["terms"] = (
                    "oriented" if term_names == ORIENTED_TERM_NAMES else "+".join(term_names)
                )
                candidate["estimator"] = "pseudolikelihood"
                candidate["shows_sequence"] = any(
                    spec.form.depends_on_side_chains for spec in term_specs.values()
                )
                yield candidate, term_specs


def _wrap_string_in_list(string_or_strings: str | Sequence[str]) -> Sequence[str]:
    """Wrap a single string in a list, and return any other sequence unchanged."""
    return [string_or_strings] if isinstance(string_or_strings, str) else string_or_strings


def _parse_contact_rule(text: str) -> ContactRule:
    """Parse "ATOMS:CUTOFF:SEPARATION", in which the trailing numbers are optional."""
    atoms, *number_texts = str(text).split(":")
    numbers: list[Any] = [parse_finite_number(number_text.strip()) for number_text in number_texts]
    if len(numbers) > 2 or None in numbers:
        raise InputError(
            "Each contact rule in `rules` must be ATOMS:CUTOFF:SEPARATION, such as CA:6.5:2 or "
            f"CA:8, got {text!r}."
        )
    return ContactRule.of(atoms.strip(), *numbers)


@dataclass(frozen=True)
class CrossValidationTask:
    """The input of one Dask task, which scores all candidates of one contact rule.

    Those candidates reuse the same contacts and threadings.
    """

    corpus: xr.Dataset  # only the structures that every candidate can use
    rule: ContactRule
    scheme_sets: Sequence[ClassSchemes]
    estimators: Sequence[Estimator]
    folds: Sequence[Sequence[int]]  # the structure indices of each fold


def select_usable_structures(
    corpus: xr.Dataset,
    rules: Sequence[ContactRule],
    scheme_sets: Sequence[ClassSchemes],
    term_candidates: Sequence[tuple[CandidateRow, TermSpecs]],
) -> tuple[xr.Dataset, FamilyLabels]:
    """Return the structures that every candidate can use, in storage order, and their families."""
    proteins: Iterator[Protein] = iter_proteins(corpus)
    unchecked_schemes = tuple({scheme for schemes in scheme_sets for scheme in schemes})
    for rule in {rule.atoms: rule for rule in rules}.values():
        compute_features = functools.partial(
            compute_environment, rule=rule, schemes=unchecked_schemes
        )
        proteins = (protein for protein, _ in iter_usable_proteins(proteins, compute_features))
        unchecked_schemes = ()  # The schemes are checked only once, with the first rule.
    if term_candidates:
        proteins = filter_proteins_for_terms(
            proteins, [spec for _, term_specs in term_candidates for spec in term_specs.values()]
        )
    usable_proteins = list(proteins)
    usable_corpus = select_structures(corpus, usable_proteins).sortby("first_residue")
    family_labels = compute_family_labels(list(map(get_main_chain_sequences, usable_proteins)))
    return usable_corpus, family_labels


def _compute_z_scores(
    potential: Potential, native: ProteinView, threadings: Iterable[ProteinView]
) -> tuple[float, float]:
    """Return (z_shuffles, z_threading) of the structure `native` under `potential`.

    The decoys are shuffles of the native sequence, and `threadings` of it on other structures.
    """
    energy_function = EnergyFunction(potential, native)
    native_energy = energy_function.native_energy
    threading_energies = np.array(
        [EnergyFunction(potential, view).native_energy for view in threadings]
    )
    shuffle_energies = energy_function.compute_shuffle_energies(VALIDATION_SHUFFLE_COUNT, seed=0)
    return (
        compute_z_score(native_energy, shuffle_energies),
        compute_z_score(native_energy, threading_energies),
    )


def _score_term_candidate(task: TrainingTask) -> ZScorePairs:
    """Fit a sum of terms to the training set of `task`, and score each held-out structure."""
    training_views, test_views = task.split_views()
    potential = SumOfTerms("candidate", task.fit_terms(training_views))
    return [
        _compute_z_scores(potential, native, threadings)
        for native, threadings in zip(test_views, iter_gapless_threadings(test_views), strict=True)
    ]


def score_contact_candidates(task: CrossValidationTask) -> list[tuple[CandidateRow, ZScorePairs]]:
    """Return the table row of each candidate of `task`, and its held-out z scores in fold order.

    A structure is held out with its family, and is threaded only on structures of its own fold.
    """
    views = list(map(ProteinView, iter_proteins(task.corpus)))
    natives_by_fold = [[views[index] for index in indices] for indices in task.folds]
    folds = [
        list(zip(natives, iter_gapless_threadings(natives), strict=True))
        for natives in natives_by_fold
    ]
    scored_candidates = []
    for schemes in task.scheme_sets:
        for estimator in task.estimators:
            if describe_flavor_limit_error(estimator, schemes):
                continue
            candidate = vars(task.rule) | {
                "classes": format_class_schemes(schemes),
                "estimator": estimator.name,
            }
            candidate["shows_sequence"] = FieldForm(task.rule, schemes).depends_on_side_chains
            if candidate["shows_sequence"]:
                z_scores = [(math.nan, math.nan)] * sum(map(len, folds))
            else:
                z_scores = list(_iter_held_out_scores(folds, task.rule, schemes, estimator))
            scored_candidates.append((candidate, z_scores))
    return scored_candidates


def _summarize_z_scores(z_scores: ZScorePairs, family_labels: FamilyLabels) -> dict[Any, float]:
    """Return the means of `z_scores` and their standard errors, keyed by candidate table column.

    The standard errors treat the families in `family_labels` as the independent units.
    """
    z = pd.DataFrame(z_scores, columns=list(SELECTION_CRITERIA.values()))
    residual_sums = (z - z.mean()).groupby(family_labels).sum(min_count=1)
    stderr = residual_sums.sem() * residual_sums.count() / z.count()
    return z.mean().to_dict() | stderr.add_suffix("_stderr").to_dict()


def _iter_held_out_scores(
    folds: list[list[tuple[ProteinView, list[ProteinView]]]],
    rule: ContactRule,
    schemes: ClassSchemes,
    estimator: Estimator,
) -> Iterator[tuple[float, float]]:
    """Yield the z scores of each structure under a potential fitted to the other folds.

    Each fold is a list of (native, threadings). Each fit starts from the previous fold's estimate.
    """
    estimate = None
    for test_fold in folds:
        training_set = [example for fold in folds if fold is not test_fold for example in fold]
        threading_environments = [
            [view.get_environment(rule, schemes) for view in threadings]
            for _, threadings in training_set
        ]
        training_data = StructureData(
            [native.get_environment(rule, schemes) for native, _ in training_set],
            len(build_class_labels(schemes)),
            iter_threadings=threading_environments.__iter__,
            initial_estimate=estimate,
        )
        estimate = fit_structures(training_data, estimator)
        potential = build_contact_potential(estimate, rule, schemes)
        for native, threadings in test_fold:
            yield _compute_z_scores(potential, native, threadings)
