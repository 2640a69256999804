"""Derive the tables of a sum of terms on Dask, with smoothing and weights by cross-validation."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import xarray as xr
from rich.console import Console

from tevol.errors import InputError, format_suggestion
from tevol.execution.client import ClientSource
from tevol.execution.task_queue import map_in_order
from tevol.potentials.corpus import iter_proteins
from tevol.potentials.table_fitting import (
    HeldOutResult,
    compute_background_frequencies,
    compute_log_odds_terms,
    fit_tables,
    fit_term_weights,
)
from tevol.potentials.terms.catalog import TermSpec
from tevol.potentials.terms.term import Term
from tevol.potentials.terms.view import ProteinView
from tevol.progress import track_count

DEFAULT_SMOOTHING_FACTORS = (0.5, 1.0, 2.0)  # multipliers of each term's length scales
TRIAL_PASS_COUNT = 5  # the passes over the corpus in a cross-validation fit
FINAL_PASS_COUNT = 12
_MIN_SMOOTHING = 0.1
_MAX_SMOOTHING = 10
# Energies are rounded to this, in kT. It is far below their error, and halves the file size.
_ENERGY_RESOLUTION = 2.0**-8

TermSpecs = Mapping[str, TermSpec]


@dataclass(frozen=True)
class TrainingTask:
    """A training task fits `term_specs` to the structures of `corpus` that are not held out."""

    corpus: xr.Dataset
    term_specs: TermSpecs
    smoothing: float = 1.0
    pass_count: int = TRIAL_PASS_COUNT
    held_out_names: frozenset[str] = frozenset()  # the names of the test structures

    def split_views(self) -> tuple[list[ProteinView], list[ProteinView]]:
        """Read the corpus, and return its training views and its test views, in storage order."""
        training_views = []
        test_views = []
        for protein in iter_proteins(self.corpus):
            if protein.name in self.held_out_names:
                test_views.append(ProteinView(protein))
            else:
                training_views.append(ProteinView(protein))
        return training_views, test_views

    def fit_terms(self, views: Sequence[ProteinView]) -> dict[str, Term]:
        """Fit `term_specs` to the structures `views`, and return the weighted terms by name."""
        likelihood_specs, log_odds_specs = _partition_term_specs(self.term_specs)
        terms = compute_log_odds_terms(log_odds_specs, views)
        if likelihood_specs:
            terms |= fit_tables(likelihood_specs, views, self.smoothing, self.pass_count)
        return {
            term_name: replace(terms[term_name], weight=spec.weight)
            for term_name, spec in self.term_specs.items()
        }


def _partition_term_specs(term_specs: TermSpecs) -> tuple[TermSpecs, TermSpecs]:
    """Split `term_specs` into the terms fitted by pseudolikelihood, and the log-odds terms."""
    likelihood_specs = {term_name: spec for term_name, spec in term_specs.items() if spec.prior_sd}
    log_odds_specs = {
        term_name: spec
        for term_name, spec in term_specs.items()
        if term_name not in likelihood_specs
    }
    return likelihood_specs, log_odds_specs


def _evaluate_held_out_fold(task: TrainingTask) -> HeldOutResult:
    """Fit the tables to the training set of `task`, and the terms' weights to its test set."""
    training_views, test_views = task.split_views()
    return fit_term_weights(
        list(task.fit_terms(training_views).values()),
        test_views,
        compute_background_frequencies(training_views),
    )


def _fit_terms_to_full_corpus(task: TrainingTask) -> dict[str, Term]:
    """Fit the terms of `task`, which holds out no structure, and return them by name."""
    training_views, _ = task.split_views()
    return task.fit_terms(training_views)


class TermFitResult(NamedTuple):
    """The fitted terms, and the entries that they add to `Potential.about`."""

    terms: dict[str, Term]
    metadata: dict[str, str]


def fit_term_tables(
    corpus: xr.Dataset,
    term_specs: TermSpecs,
    names_by_fold: Sequence[frozenset[str]],
    smoothing_factors: Sequence[float],
    client_source: ClientSource,
    console: Console,
) -> TermFitResult:
    """Fit `term_specs` to `corpus` with the smoothing factor that has the lowest held-out loss.

    `names_by_fold` has the structure names of each fold. Each table that is fitted by
    pseudolikelihood is then scaled by its mean held-out weight at that smoothing.
    """
    likelihood_specs, log_odds_specs = _partition_term_specs(term_specs)
    trial_tasks = [
        TrainingTask(corpus, likelihood_specs, smoothing, held_out_names=held_out_names)
        for smoothing in smoothing_factors
        for held_out_names in names_by_fold
    ]
    trials_by_smoothing: dict[float, list[HeldOutResult]] = {
        smoothing: [] for smoothing in smoothing_factors
    }
    with client_source.open_client(len(trial_tasks)) as client:
        with track_count(console, len(trial_tasks), 0, "held-out fits") as advance_progress:
            results = map_in_order(client, "cross-validate", _evaluate_held_out_fold, trial_tasks)
            for task, trial in zip(trial_tasks, results, strict=True):
                trials_by_smoothing[task.smoothing].append(trial)
                advance_progress(1)
        site_count = sum(trial.site_count for trial in trials_by_smoothing[smoothing_factors[0]])
        loss_by_smoothing = {
            smoothing: sum(trial.loss for trial in trials) / site_count
            for smoothing, trials in trials_by_smoothing.items()
        }
        best_smoothing = min(loss_by_smoothing, key=loss_by_smoothing.__getitem__)
        console.print(f"Fitting the full corpus, with a smoothing of {best_smoothing:g}.")
        final_tasks = (
            TrainingTask(corpus, likelihood_specs, best_smoothing, FINAL_PASS_COUNT),
            TrainingTask(corpus, log_odds_specs),
        )
        terms, log_odds_terms = map_in_order(
            client, "tabulate", _fit_terms_to_full_corpus, final_tasks
        )
    best_trials = trials_by_smoothing[best_smoothing]
    scale_by_term = dict(
        zip(likelihood_specs, np.mean([trial.weights for trial in best_trials], 0), strict=True)
    )
    terms |= log_odds_terms
    for term_name, term in terms.items():
        scaled_values = scale_by_term.get(term_name, 1) * term.values
        rounded_values = np.round(scaled_values / _ENERGY_RESOLUTION) * _ENERGY_RESOLUTION
        terms[term_name] = replace(
            term, values=rounded_values + 0.0
        )  # Adding 0.0 turns -0.0 into 0.0.
    recovered_count = sum(trial.recovered_count for trial in best_trials)
    metadata = {
        "folds": str(len(names_by_fold)),
        "smoothing": f"{best_smoothing:g}",
        "held-out perplexity": ", ".join(
            f"{np.exp(loss):.3f} at {smoothing:g}" for smoothing, loss in loss_by_smoothing.items()
        ),
        "held-out recovery": f"{recovered_count / site_count:.1%}",
        "held-out scales": ", ".join(
            f"{term_name} {scale:.2f}" for term_name, scale in scale_by_term.items()
        ),
    }
    return TermFitResult({term_name: terms[term_name] for term_name in term_specs}, metadata)


def normalize_smoothing_factors(smoothing: float | Iterable[float] | None) -> list[float]:
    """Validate the `smoothing` argument of `derive`, and return its distinct factors in order."""
    smoothing_factors = (
        DEFAULT_SMOOTHING_FACTORS
        if smoothing is None
        else np.ravel(np.array(smoothing, object)).tolist()
    )
    if not smoothing_factors or not all(
        isinstance(factor, numbers.Real) and _MIN_SMOOTHING <= float(factor) <= _MAX_SMOOTHING
        for factor in smoothing_factors
    ):
        raise InputError(
            f"smoothing must be one or more numbers from {_MIN_SMOOTHING} to {_MAX_SMOOTHING}, got "
            f"{smoothing!r}."
        )
    return list(dict.fromkeys(map(float, smoothing_factors)))


def apply_term_weights(
    term_specs: TermSpecs, weights: Mapping[str, float] | None
) -> dict[str, TermSpec]:
    """Return a copy of `term_specs` with `weights` applied, by case-insensitive term name."""
    weighted_specs = dict(term_specs)
    for key, weight in (weights or {}).items():
        term_name = str(key).casefold()
        if term_name not in term_specs:
            raise InputError(
                f"`weights` has an entry for {key!r}, but the terms are {', '.join(term_specs)}."
                + format_suggestion(term_name, term_specs)
            )
        if not (isinstance(weight, numbers.Real) and 0 <= weight < np.inf):
            raise InputError(
                f"The weight of {term_name} must be a finite number, 0 or more, got {weight!r}."
            )
        weighted_specs[term_name] = replace(term_specs[term_name], weight=float(weight))
    return weighted_specs
