"""Newton's method with a Gaussian prior, shared by all pseudolikelihood fits."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tevol.alphabet import Floats
from tevol.cancellation import raise_if_cancelled
from tevol.estimators.cholesky import create_symmetric_solver

Derivatives = tuple[Floats, Floats]  # a gradient and a Hessian

MAX_NEWTON_STEPS = 100
MAX_NEWTON_STEP_SIZE = 3.0
# A fit has converged when the squared length of a step, in standard errors, is below its tolerance.
COARSE_NEWTON_TOLERANCE = 30.0
NEWTON_TOLERANCE = 0.1


class NewtonSolution(NamedTuple):
    """The result of `solve_newton`. `curvature` is the last Hessian, without the prior."""

    theta: Floats
    curvature: Floats
    converged: bool


def solve_newton(
    compute_derivatives: Callable[[Floats], Derivatives],
    theta: Floats,
    prior_precision: Floats,
    tolerance: float,
) -> NewtonSolution:
    """Solve gradient(θ) + `prior_precision` @ θ = 0, starting from `theta`.

    `compute_derivatives(theta)` returns the gradient and the Hessian, both without the prior. The
    fit has converged when the squared length of a step, in standard errors, is below `tolerance`. A
    backtracking line search halves any step that substantially overshoots the root. If the
    Hessian is the same object as at the previous step, its factorization is reused.
    """
    gradient, hessian = compute_derivatives(theta)
    solve_system = create_symmetric_solver(hessian + prior_precision)
    for _ in range(MAX_NEWTON_STEPS):
        gradient = gradient + prior_precision @ theta
        step = -solve_system(gradient)
        if -gradient @ step < tolerance:
            return NewtonSolution(theta + step, hessian, converged=True)
        step /= max(np.abs(step).max() / MAX_NEWTON_STEP_SIZE, 1)
        for halving_count in range(20):
            raise_if_cancelled()
            trial_theta = theta + step / 2**halving_count
            trial_gradient, trial_hessian = compute_derivatives(trial_theta)
            if (trial_gradient + prior_precision @ trial_theta) @ step <= -gradient @ step / 2:
                if trial_hessian is not hessian:
                    solve_system = create_symmetric_solver(trial_hessian + prior_precision)
                theta = trial_theta
                gradient, hessian = trial_gradient, trial_hessian
                break
        else:  # the line search failed
            break
    return NewtonSolution(theta, hessian, converged=False)
