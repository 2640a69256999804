"""The `Estimator` class, its requirements and assumptions, and the gauge of all estimates."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import ALPHABET_SIZE, DISTINCT_PAIRS, Floats
from tevol.errors import InputError
from tevol.estimators.data import ContactData, EstimatorError
from tevol.estimators.estimate import Estimate
from tevol.estimators.metrics import sum_rows

MIN_RELIABLE_PAIR_COUNT = 10


class Requirement(enum.StrEnum):
    """An input that an estimator needs besides the counts and Γ. A missing one is an error."""

    COMPOSITION = "the composition"
    SEQUENCES = "the sequences"
    MODEL = "an ensemble that it can simulate"
    REFERENCE = "a reference matrix for its chemical potentials"  # ε/T, as the keyword `reference`
    ALIGNMENTS = "many sequences on each structure"
    THREADINGS = "threadings on other real structures"


class Assumption(enum.StrEnum):
    """A property of the data that an estimator assumes. A violation is reported in the result.

    The values are joined with " and " and split again by the report, so none may contain that.
    """

    FREE_COMPOSITION = "a free composition"
    FIXED_COMPOSITION = "a fixed composition"
    NO_THRESHOLD = "no threshold E_c"
    NO_SELECTION = "no selection on P_nat"
    UNRELATED = "unrelated sequences"
    FINITE_TEMPERATURE = "a finite T_evol"
    ONE_TEMPERATURE = "one temperature"


@dataclass(frozen=True, eq=False)
class Estimator:
    """A function from `ContactData` to ε/T, with its requirements and capabilities."""

    name: str
    function: Callable[..., Any]  # (data, **options) -> ε/T, or an Estimate
    requirements: tuple[Requirement, ...] = ()
    assumptions: tuple[Assumption, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    is_vectorized: bool = False  # `function` also accepts arrays with a leading axis of cells
    relative_cost: float = 1.0  # for one cell, compared with the default estimator
    has_stderr: bool = False
    has_site_fields: bool = False  # if so, the estimated matrix is double-centred
    has_optional_fields: bool = False  # `infer` can fit it both with and without site fields
    fits_terms: bool = False  # `derive` can fit a potential of several terms with it
    # The prefix of its saved fits' file names, which must never change. If empty, none are saved.
    cache_key: str = ""
    max_flavor_count: float = ALPHABET_SIZE  # the limit when fitting real structures
    is_absolute: bool = False  # on real structures, the additive constant is not removed
    warning: str = ""  # emitted for each potential that is derived with this estimator
    get_code_digest: Callable[[], bytes] | None = None  # set only for a user-defined estimator

    @property
    def is_per_cell(self) -> bool:
        """Whether a sweep calls it for each cell separately, because it may read the sequences."""
        return not self.is_vectorized or Requirement.COMPOSITION in self.requirements

    @property
    def is_iterative(self) -> bool:
        """Whether it fits the model of the sequences, rather than evaluating a formula."""
        return bool({Requirement.SEQUENCES, Requirement.MODEL} & {*self.requirements})

    def validate_requirements(self, missing_reasons: Mapping[Requirement, str]) -> None:
        """Raise `InputError` if one of `self.requirements` is a key of `missing_reasons`."""
        for requirement in self.requirements:
            if requirement in missing_reasons:
                raise InputError(
                    f"The estimator {self.name} needs {requirement}, and "
                    f"{missing_reasons[requirement]}."
                )

    def replace_options(self, **options: Any) -> Self:
        """Return a copy with these `options`, ignoring those that the estimator does not have."""
        new_options = {key: options.get(key, value) for key, value in self.options.items()}
        return replace(self, options=new_options)

    def __call__(self, data: ContactData, **kwargs: Any) -> Estimate:
        """Run the estimator on `data`.

        The result is `converged` only if it has a finite value for every observed pair.
        """
        try:
            with np.errstate(divide="ignore", invalid="ignore"):  # ln 0, for an unobserved pair
                estimate = self.function(data, **self.options, **kwargs)
        except EstimatorError as error:
            message = f"The estimator {self.name} failed on {data.origin}: {error}"
            raise type(error)(message) from error.__cause__
        if not isinstance(estimate, Estimate):
            estimate = Estimate(estimate)
        epsilon = np.where(np.isfinite(estimate.epsilon), estimate.epsilon, np.nan)
        epsilon = (epsilon + epsilon.swapaxes(-2, -1)) / 2  # removes asymmetry from rounding
        is_complete: Any = True
        if epsilon.shape == data.counts.shape:  # a matrix by flavor is larger than the counts
            is_complete = ~(np.isnan(epsilon) & (data.counts > 0)).any(axis=(-2, -1))
        return replace(estimate, epsilon=epsilon, converged=estimate.converged & is_complete)


def compute_gauge_mask(counts: Floats) -> NDArray[np.bool_]:
    """Return the mask (..., pair) of the distinct pairs over which every estimate has mean zero.

    Energies are determined only up to a constant. The mask selects the pairs with `counts`
    (..., a, b) of at least `MIN_RELIABLE_PAIR_COUNT`, or all observed pairs if that leaves fewer
    than three. A pair observed once or twice usually exceeds its expected count, and its bias would
    shift all the others.
    """
    pair_counts = counts[..., *DISTINCT_PAIRS]
    reliable_mask = pair_counts >= MIN_RELIABLE_PAIR_COUNT
    return np.where(reliable_mask.sum(axis=-1, keepdims=True) >= 3, reliable_mask, pair_counts > 0)


def apply_gauge(epsilon: Floats, counts: Floats) -> Floats:
    """Shift `epsilon` (..., a, b) to mean zero over the pairs of `compute_gauge_mask(counts)`."""
    gauge_mask = compute_gauge_mask(counts)
    pair_energies = np.where(gauge_mask, epsilon[..., *DISTINCT_PAIRS], 0)
    mean_energy = sum_rows(pair_energies) / gauge_mask.sum(axis=-1)
    return np.asarray(epsilon - mean_energy[..., None, None])


def double_centre_matrices(epsilon: Floats) -> Floats:
    """Subtract the one-body part x(a) + x(b) from `epsilon` (..., a, b), so rows have mean zero."""
    row_centred = epsilon - epsilon.mean(axis=-1, keepdims=True)
    return np.asarray(row_centred - row_centred.mean(axis=-2, keepdims=True))


def mask_unobserved_pairs(values: Floats, counts: Floats, converged: Any) -> Floats:
    """Set `values` (..., a, b) to NaN where `counts` is 0, and wherever `converged` is False.

    `values` holds energies or standard errors, `counts` (..., a, b) the contact counts, and
    `converged` (...) one flag per matrix. Masking ensures that all estimators are compared on the
    same pairs.
    """
    return np.where((counts > 0) & np.asarray(converged)[..., None, None], values, np.nan)
