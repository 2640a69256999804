"""The result that an estimator returns."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np

from tevol.alphabet import ALPHABET_SIZE, PAIR_COUNT, PAIR_INDEX, Floats


@dataclass(frozen=True)
class Estimate:
    """A matrix with standard errors, which a user-defined estimator may return instead of an array.

    Parameters
    ----------
    epsilon
        ε/T, 20 x 20 and symmetric, in the order ACDEFGHIKLMNPQRSTVWY or labelled by amino acid. Its
        additive constant and its values for unobserved pairs are ignored.
    stderr
        The standard error of each entry, in the same layout. `compare` computes `coverage` from it.
    converged
        If False, there is no estimate for these data.
    fields, fields_stderr
        The one-body energies (class or site, amino acid) of a built-in fit, and their standard
        errors. Omit them in a user-defined estimator.
    undetermined, undetermined_one_body
        The number of combinations of pairs that the prior determines in a built-in fit, and how
        many of those have the form x(a) + x(b). Omit them in a user-defined estimator.

    See Also
    --------
    ContactData : The input of an estimator.

    Examples
    --------
    >>> def poisson(data):
    ...     return tevol.Estimate(-np.log(data.frequencies), stderr=data.counts**-0.5)
    >>> cell = tevol.sample("gaussian:1", length=27, T_evol=80, N_seq=1000)
    >>> round(tevol.analyze(cell, poisson, bound=False).coverage.item(), 2)  # ideally 0.95
    0.66
    """

    epsilon: Any
    stderr: Any = None
    converged: Any = True
    _: KW_ONLY
    fields: Floats | None = None  # (class or site, amino acid)
    fields_stderr: Floats | None = None
    undetermined: float = np.nan
    undetermined_one_body: float = np.nan

    @classmethod
    def from_parameters(cls, theta: Floats, stderr: Floats | None, **kwargs: Any) -> Self:
        """Create an estimate from the parameter vector `theta` and its `stderr`.

        Both hold the 210 distinct pairs, followed by 20 amino acids for each class with a field.
        """

        def split_parameters(parameters: Floats | None) -> tuple[Floats | None, Floats | None]:
            """Split `parameters` into a matrix (a, b) and fields (class, amino acid), if any."""
            if parameters is None:
                return None, None
            fields = parameters[PAIR_COUNT:].reshape(-1, ALPHABET_SIZE)
            return parameters[PAIR_INDEX], fields if len(fields) else None

        epsilon, fields = split_parameters(theta)
        epsilon_stderr, fields_stderr = split_parameters(stderr)
        return cls(epsilon, epsilon_stderr, fields=fields, fields_stderr=fields_stderr, **kwargs)
