"""Solve and invert symmetric systems by Cholesky factorization, at half the cost of LU or less.

A Hessian plus a prior's precision is positive definite, unless rounding made it slightly
indefinite, as a sum in float32 can. The functions here then use LU factorization.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.linalg import lapack

from tevol.alphabet import Floats


def compute_cholesky_factor(matrix: Floats) -> Floats | None:
    """Return the lower factor of the symmetric `matrix`, or None if it is not positive definite."""
    factor, error_code = lapack.dpotrf(matrix.T, lower=True)  # LAPACK is column-major
    return None if error_code else np.asarray(factor)


def create_symmetric_solver(matrix: Floats) -> Callable[[Floats], Floats]:
    """Factorize the symmetric `matrix`, and return a function of b that solves `matrix` @ x = b."""
    factor = compute_cholesky_factor(matrix)
    if factor is None:
        return partial(np.linalg.solve, matrix)
    return lambda right_side: lapack.dpotrs(factor, right_side, lower=True)[0]


def invert_symmetric(matrix: Floats) -> Floats:
    """Return the inverse of the symmetric `matrix`."""
    factor = compute_cholesky_factor(matrix)
    if factor is None:
        return np.linalg.inv(matrix).astype(float)
    lower_triangle, _ = lapack.dpotri(factor, lower=True, overwrite_c=True)
    inverse = np.add(lower_triangle, lower_triangle.T, order="C")
    np.fill_diagonal(inverse, lower_triangle.diagonal())
    return np.asarray(inverse)
