"""The registry of built-in estimators, and the resolution of the `estimator` argument."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from tevol.errors import InputError, format_suggestion
from tevol.estimators import closed_form
from tevol.estimators.base import Assumption, Estimator, Requirement
from tevol.estimators.likelihood import fit_likelihood
from tevol.estimators.pseudolikelihood import fit_pseudolikelihood
from tevol.estimators.site_fields import fit_pseudolikelihood_with_fields
from tevol.estimators.user_defined import create_user_estimator
from tevol.estimators.z_score import fit_threading

DEFAULT_ESTIMATOR = "pseudolikelihood"
SITE_FIELDS_ESTIMATOR = "pseudolikelihood-fields"
_BOLTZMANN_ASSUMPTIONS = (
    Assumption.NO_THRESHOLD,
    Assumption.NO_SELECTION,
    Assumption.UNRELATED,
    Assumption.FINITE_TEMPERATURE,
)
_SINGLE_ENSEMBLE_ASSUMPTIONS = (*_BOLTZMANN_ASSUMPTIONS, Assumption.ONE_TEMPERATURE)
_create_free_composition_estimator = partial(
    Estimator,
    is_vectorized=True,
    assumptions=(Assumption.FREE_COMPOSITION, *_SINGLE_ENSEMBLE_ASSUMPTIONS),
)
_create_fixed_composition_estimator = partial(
    Estimator,
    requirements=(Requirement.COMPOSITION,),
    relative_cost=0.05,
    assumptions=(Assumption.FIXED_COMPOSITION, *_SINGLE_ENSEMBLE_ASSUMPTIONS),
)
_create_zero_mu_estimator = partial(
    _create_fixed_composition_estimator, is_vectorized=True, warning=closed_form.ZERO_MU_WARNING
)
_create_grand_canonical_estimator = partial(
    Estimator,
    is_vectorized=True,
    requirements=(Requirement.REFERENCE,),
    assumptions=_SINGLE_ENSEMBLE_ASSUMPTIONS,
)
_create_fitted_estimator = partial(Estimator, has_stderr=True, max_flavor_count=math.inf)

# An estimator's index determines its colour in plots, so append new ones.
_BUILT_IN_ESTIMATORS = [
    _create_free_composition_estimator("boltzmann", closed_form.estimate_boltzmann),
    _create_free_composition_estimator("neighbors", closed_form.estimate_neighbors),
    _create_free_composition_estimator("loops", closed_form.estimate_loops),
    _create_fitted_estimator(
        "pseudolikelihood",
        fit_pseudolikelihood,
        requirements=(Requirement.SEQUENCES,),
        assumptions=_BOLTZMANN_ASSUMPTIONS,
        has_optional_fields=True,
        fits_terms=True,
        cache_key="pseudolikelihood",
    ),
    _create_fitted_estimator(
        "likelihood",
        fit_likelihood,
        requirements=(Requirement.MODEL,),
        assumptions=_BOLTZMANN_ASSUMPTIONS,
        relative_cost=30,
        cache_key="likelihood",
    ),
    _create_grand_canonical_estimator("grand-boltzmann", closed_form.estimate_grand_boltzmann),
    _create_grand_canonical_estimator(
        "grand-neighbors", closed_form.estimate_grand_neighbors, options={"scale_mu": False}
    ),
    _create_fixed_composition_estimator(
        "quasichemical", closed_form.estimate_quasichemical, max_flavor_count=300, is_absolute=True
    ),
    _create_zero_mu_estimator("composition", closed_form.estimate_composition_boltzmann),
    _create_zero_mu_estimator("composition-neighbors", closed_form.estimate_composition_neighbors),
    _create_fitted_estimator(
        "threading", fit_threading, requirements=(Requirement.THREADINGS,), is_absolute=True
    ),
    _create_fitted_estimator(
        SITE_FIELDS_ESTIMATOR,
        fit_pseudolikelihood_with_fields,
        requirements=(Requirement.SEQUENCES, Requirement.ALIGNMENTS),
        assumptions=(Assumption.FREE_COMPOSITION, *_BOLTZMANN_ASSUMPTIONS),
        relative_cost=10,
        has_site_fields=True,
        cache_key="pseudolikelihood_with_fields",
    ),
]
ESTIMATORS = {estimator.name: estimator for estimator in _BUILT_IN_ESTIMATORS}


def resolve_estimator(source: Any) -> Estimator:
    """Convert a built-in name, a user's callable, FILE.py:NAME or MODULE:NAME to an `Estimator`."""
    if isinstance(source, Estimator):
        return source
    if not isinstance(source, str) or ":" in source:
        return create_user_estimator(source)
    estimator_name = source.casefold()
    if estimator_name not in ESTIMATORS:
        raise InputError(
            f"Unknown estimator {source!r}; expected one of {', '.join(ESTIMATORS)}, or "
            f"FILE.py:NAME.{format_suggestion(estimator_name, ESTIMATORS)}"
        )
    return ESTIMATORS[estimator_name]


def resolve_estimators(sources: Any) -> list[Estimator]:
    """Resolve one estimator, an iterable of estimators, or a mapping from labels to estimators.

    Repeated items of an iterable are dropped. Different estimators must have different names.
    """
    if isinstance(sources, Mapping):
        estimators = [
            replace(resolve_estimator(source), name=str(label)) for label, source in sources.items()
        ]
    else:
        is_collection = isinstance(sources, Iterable) and not (
            isinstance(sources, str) or callable(sources)
        )
        source_items = sources if is_collection else [sources]
        unique_sources = {
            item if isinstance(item, str) else id(item): item for item in source_items
        }
        estimators = list(dict.fromkeys(map(resolve_estimator, unique_sources.values())))
    if not estimators:
        raise InputError(f"estimator must name at least one estimator, got {sources!r}.")
    estimator_names = [estimator.name for estimator in estimators]
    if duplicate_names := [name for name in estimator_names if estimator_names.count(name) > 1]:
        raise InputError(
            f"Two estimators have the name {duplicate_names[0]!r}. Rename one or, in Python, label "
            "them: estimator={'first': f, 'second': g}."
        )
    return estimators
