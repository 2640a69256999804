"""Estimators that compute the energies from the contact counts by a formula.

Eqs. 1 to 8 are those of the lattice paper: Tiana, Colombo, Provasi and Broglia (2004). p(a, b) is
the probability of an ordered pair, W = exp(-βε), and S holds the row sums of W. Each estimator
returns βε up to a constant. The arrays may have a leading axis of cells.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import ALPHABET_SIZE, Floats
from tevol.cancellation import raise_if_cancelled
from tevol.estimators.corpus_data import BOOTSTRAP_SAMPLE_COUNT, symmetrize_counts
from tevol.estimators.data import ContactData
from tevol.estimators.estimate import Estimate

FIXED_POINT_TOLERANCE = 1e-10
MAX_FIXED_POINT_STEPS = 5000
PSEUDOCOUNT = 1.0
ZERO_MU_WARNING = (
    "departs from the lattice paper: it divides by f(a) f(b) and takes μ = 0, as Eq. 8 for μ needs "
    "the true energies"
)


def estimate_boltzmann(data: ContactData) -> Floats:
    """Apply Eq. 1, for independent contacts: βε(a, b) = -ln p(a, b)."""
    return -np.log(data.frequencies)


def estimate_neighbors(data: ContactData) -> Estimate:
    """Solve Eq. 4, for a contact and its neighbours: βε(a, b) = -ln p(a, b) + (Γ - 1) ln S(a) S(b).

    Only the 20 sums S are unknown, so fixed-point iteration on them replaces the paper's steepest
    descent. The map is a contraction, and has a unique solution.
    """
    return _solve_neighbor_equation(data, np.ones(data.counts.shape[:-1]))


def estimate_loops(data: ContactData) -> Estimate:
    """Solve Eq. 5, for a contact in a square loop: βε(a, b) = -ln p(a, b) + ln S(a) S(b) W³(a, b).

    All terms are added: the paper's minus sign before the last is a misprint. Γ is not used.
    """

    def update_factors(W: Floats, p: Floats) -> Floats:
        """Return the next Boltzmann factors W (cell, a, b), for the pair probabilities `p`."""
        return _divide_or_default(p, _compute_outer_product(W.sum(axis=-1)) * (W @ W @ W))

    W, converged = _solve_fixed_point(
        update_factors, data.frequencies, data.frequencies, damping=1 / 4
    )
    return Estimate(-np.log(W), converged=converged)


def estimate_grand_boltzmann(data: ContactData, reference: Floats) -> Floats:
    """Apply Eq. 6, for a fixed composition: βε(a, b) = -ln p(a, b) + ln z(a) z(b)."""
    z = _compute_activity(data, reference)
    return -np.log(_divide_or_default(data.frequencies, _compute_outer_product(z)))


def estimate_grand_neighbors(data: ContactData, reference: Floats, scale_mu: bool) -> Estimate:
    """Solve Eq. 7, which adds (Γ - 1) ln S(a) S(b) to Eq. 6, with S(a) = Σ_c W(a, c) z(c).

    If `scale_mu`, the chemical potentials μ are multiplied by Γ.
    """
    if scale_mu:
        reference = reference * np.asarray(data.gamma)[..., None, None]
    return _solve_neighbor_equation(data, _compute_activity(data, reference))


def _compute_activity(data: ContactData, reference: Floats) -> Floats:
    """Compute z = f exp(βμ), where by Eq. 8 μ(a) is the mean energy of a with the chain's residues.

    μ depends on the energies. They are read from `reference` (ε/T), because iterating Eq. 6 on its
    own estimate has no fixed point. The paper assumes a uniform composition f. A free
    composition (NaN in `data.known_composition`) is unconstrained, so its z is 1.
    """
    f: Floats = np.asarray(data.known_composition)
    mu = (reference * f[..., None, :]).sum(axis=-1)
    return np.where(np.isnan(f), 1.0, f * np.exp(mu - mu.mean(axis=-1, keepdims=True)))


def estimate_composition_boltzmann(data: ContactData) -> Floats:
    """Apply Eq. 6 with μ = 0: βε(a, b) = -ln p(a, b) + ln f(a) f(b), for the composition f."""
    return -np.log(_divide_or_default(data.frequencies, _compute_outer_product(data.composition)))


def estimate_composition_neighbors(data: ContactData) -> Estimate:
    """Solve Eq. 7 (`estimate_grand_neighbors`) with μ = 0, so that z is `data.composition`."""
    return _solve_neighbor_equation(data, data.composition)


def estimate_quasichemical(data: ContactData) -> Estimate:
    """Estimate βε as -ln(observed / expected contacts), with expectations from the composition.

    These are Eqs. 4 to 7 of the protein paper: Jha, Vishveshwara and Banavar (2010).
    """
    if (structures := data.structures) is None:
        return Estimate(_compute_contact_log_odds(data.counts, data.composition))
    counts_by_structure = structures.count_contacts(by_class=True)

    def compute_scores_and_counts(weights: Floats) -> tuple[Floats, Floats]:
        """Return the log-odds scores and the contact counts, with one weight per structure."""
        counts = symmetrize_counts(weights @ counts_by_structure)
        residue_counts = weights @ structures.residue_counts
        return _compute_contact_log_odds(counts, residue_counts / residue_counts.sum()), counts

    scores, contact_counts = compute_scores_and_counts(np.ones(len(structures.natives)))
    if not structures.needs_stderr:
        return Estimate(scores)
    squared_deviations = (
        (compute_scores_and_counts(weights)[0] - scores) ** 2
        for weights in structures.iter_bootstrap_weights()
    )
    variance = sum(squared_deviations) / BOOTSTRAP_SAMPLE_COUNT
    # No bootstrap sample contains an unobserved pair, so add the variance of the pseudocount.
    return Estimate(scores, np.sqrt(variance + PSEUDOCOUNT / (contact_counts + PSEUDOCOUNT) ** 2))


def _compute_contact_log_odds(n: Floats, f: Floats) -> Floats:
    """Compute S = -ln[ n(Ax, By) / (g E(x, y) f(A) f(B)) ], for the amino acid A in the class x.

    `n` (flavor, flavor) holds the contact counts, and `f` the composition. E(x, y) counts all
    contacts between two classes, and g is 2 for two different amino acids in one class. The paper
    does not treat sparse pairs. Here the observed and the expected count each get a pseudocount of
    1, so a pair that is neither observed nor expected has S = 0.
    """
    multiplicity = 1 + np.eye(len(n))
    # The dimensions are (class x, amino acid A, class y, amino acid B).
    class_blocks = (n * multiplicity).reshape(2 * [len(n) // ALPHABET_SIZE, ALPHABET_SIZE])
    expected_counts = np.kron(class_blocks.sum(axis=(1, 3)), np.outer(f, f)) / multiplicity
    return np.asarray(np.log((expected_counts + PSEUDOCOUNT) / (n + PSEUDOCOUNT)))


def _solve_neighbor_equation(data: ContactData, z: Floats) -> Estimate:
    """Solve p(a, b) = W(a, b) z(a) z(b) [S(a) S(b)]^(Γ - 1), with S(a) = Σ_c W(a, c) z(c).

    `z` (..., a) is the activity of each amino acid, and `data` supplies p and Γ. The estimate is βε
    = -ln W.
    """

    def update_sums(S: Floats, p: Floats, gamma: Floats, z: Floats) -> Floats:
        """Return the next row sums S (cell, a), where `p` is already divided by z(a) z(b)."""
        S_to_gamma: Floats = (p * _divide_or_default(z, S ** (gamma - 1))[:, None, :]).sum(axis=-1)
        return S_to_gamma ** (1 / gamma)

    p = _divide_or_default(data.frequencies, _compute_outer_product(z))
    gamma = np.asarray(data.gamma)[..., None]
    S, converged = _solve_fixed_point(update_sums, p.sum(axis=-1), p, gamma, z, damping=2 / 3)
    W = _divide_or_default(p, _compute_outer_product(S ** (gamma - 1)))
    return Estimate(-np.log(W), converged=converged)


def _solve_fixed_point(
    function: Callable[..., Floats], initial_x: Floats, p: Floats, *args: Floats, damping: float
) -> tuple[Floats, NDArray[np.bool_]]:
    """Solve x = function(x, p, *args) by damped iteration on ln x, to `FIXED_POINT_TOLERANCE`.

    `p` (..., a, b) holds the pair probabilities of each cell; `initial_x` and `args` have the same
    leading dimensions. Each iteration applies the fraction `damping` of the step in ln x, and zeros
    in x stay zero.

    Return x, and a mask (...) of the cells that converged. Each cell stops iterating when it
    converges, so its result does not depend on the other cells.
    """
    x = initial_x.copy()
    active_mask = np.ones(p.shape[:-2], bool)
    for _ in range(MAX_FIXED_POINT_STEPS):
        raise_if_cancelled()
        current_x = x[active_mask]
        next_x = function(current_x, *(array[active_mask] for array in (p, *args)))
        log_step = np.log(_divide_or_default(next_x, current_x, default=1))
        x[active_mask] = current_x * np.exp(damping * log_step)
        core_axes = tuple(range(1, log_step.ndim))
        converged_mask = (np.abs(log_step) < FIXED_POINT_TOLERANCE).all(axis=core_axes)
        active_mask[active_mask.copy()] = ~converged_mask
        if not active_mask.any():
            break
    return x, ~active_mask


def _divide_or_default(numerator: Floats, denominator: Floats, default: float = 0) -> Floats:
    """Divide, with `default` where `denominator` is 0, as for an unobserved amino acid or pair."""
    return np.divide(
        numerator, denominator, out=np.full_like(numerator, default), where=denominator != 0
    )


def _compute_outer_product(vectors: Floats) -> Floats:
    """Return the outer product (..., a, b) of each of `vectors` (..., a) with itself."""
    return vectors[..., :, None] * vectors[..., None, :]
