"""Estimate the energy tables of terms from native structures.

A term with a prior is a smooth table. All such tables are fitted jointly, by the pseudolikelihood
of the native sequences: given the structure and the other residues, a site has amino acid a with
probability ∝ f(a) exp(-E(a)), where f is the background frequency. Each table has a Gaussian prior,
whose covariance is a product over its axes: a Matérn kernel along each coordinate, and BLOSUM62
between amino acids. Estimates are therefore pooled over similar amino acids and nearby cells.

The remaining terms cannot be identified by pseudolikelihood. They are log odds of counts instead.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from Bio.Align import substitution_matrices
from numpy.typing import NDArray

from tevol.alphabet import ALPHABET_SIZE, AMINO_ACIDS, Floats, ResidueCodes
from tevol.cancellation import raise_if_cancelled
from tevol.estimators.newton import NEWTON_TOLERANCE, solve_newton
from tevol.potentials.terms.catalog import TermSpec
from tevol.potentials.terms.forms import GridForm, KnotAxis, compute_form_features
from tevol.potentials.terms.geometry import (
    COORDINATE_NAMES,
    PERIODIC_COORDINATES,
    POLAR_COORDINATES,
    Geometry,
    GeometryItems,
)
from tevol.potentials.terms.term import Term, TermGradient
from tevol.potentials.terms.view import ProteinView

Float32Array = NDArray[np.float32]

BATCHES_PER_EPOCH = 40  # An epoch is one pass over the corpus.
_LEARNING_RATE = 0.08
_MOMENTUM = 0.9
_WARMUP_STEPS = 10
_FISHER_AVERAGING_STEPS = 30
_MIN_RELATIVE_VARIANCE = 1e-3  # A mode below this fraction of the largest variance is dropped.
_TAPER_START_DISTANCE = 5.0  # in Å. The prior sd decreases from there to 0 at the last knot.
# The sd of the prior on each term's weight, whose mean is 1. It matters only for a term whose
# fitted table is near zero.
_WEIGHT_SD = 1.0

MAX_EXPOSED_NEIGHBOR_COUNT = 8  # About one residue in twenty has this many neighbours or fewer.
_BIN_PSEUDOCOUNT = 2  # per table cell
_PRIOR_RESIDUE_COUNT = 100  # the pseudocount of exposed residues, with the background frequencies


def compute_background_frequencies(views: Iterable[ProteinView]) -> Floats:
    """Compute the frequency of each amino acid in `views`, with a pseudocount of 1."""
    counts = np.bincount(
        np.concatenate([view.residue_codes for view in views]), minlength=ALPHABET_SIZE
    )
    return np.asarray((counts[:ALPHABET_SIZE] + 1) / (counts[:ALPHABET_SIZE] + 1).sum())


def _compute_covariance_modes(covariance: Floats) -> Floats:
    """Return a matrix M (knot, mode) with M Mᵀ ≈ `covariance`, without the negligible modes.

    M times a vector of standard normal variables has that covariance.
    """
    variances, eigenvectors = np.linalg.eigh(covariance)
    is_retained = variances > _MIN_RELATIVE_VARIANCE * variances.max()
    return np.asarray(eigenvectors[:, is_retained] * np.sqrt(variances[is_retained]))


def _compute_distance_taper(axis: KnotAxis) -> Floats:
    """Return a factor per knot that falls to 0, so that energies are continuous at the cutoff."""
    # The taper spans at least the last 3 Å of the axis.
    taper_start = min(_TAPER_START_DISTANCE, axis.stop - 3)
    return np.asarray(np.minimum((axis.stop - axis.knots) / (axis.stop - taper_start), 1))


def _compute_axis_modes(axis: KnotAxis, length_scale: float) -> Floats:
    """Return the modes (knot, mode) of a Matérn 3/2 kernel. `length_scale` is in axis units."""
    knot_distances = np.abs(axis.knots[:, None] - axis.knots)
    if axis.is_periodic:
        knot_distances = 2 * np.degrees(np.sin(np.radians(knot_distances / 2)))  # chord length
    r = np.sqrt(3) * knot_distances / length_scale
    taper = _compute_distance_taper(axis) if axis.name == "distance" else np.ones(axis.knot_count)
    return _compute_covariance_modes((1 + r) * np.exp(-r) * np.outer(taper, taper))


def _compute_amino_acid_modes(frequencies: Floats, amino_acid_dim_count: int) -> Floats:
    """Return the modes (amino acid, mode) of BLOSUM62, each with mean 0 under `frequencies`.

    A table with two amino acid axes also gets a constant mode, so that its energy can depend on
    either amino acid alone.
    """
    blosum = substitution_matrices.load("BLOSUM62")
    centring_matrix = np.eye(ALPHABET_SIZE) - frequencies
    similarities = np.array([[blosum[a][b] for b in AMINO_ACIDS] for a in AMINO_ACIDS])
    covariance = centring_matrix @ similarities @ centring_matrix.T
    modes = _compute_covariance_modes(covariance / (frequencies @ covariance.diagonal()))
    return np.column_stack([modes, np.ones(ALPHABET_SIZE)]) if amino_acid_dim_count == 2 else modes


def _apply_kronecker_product(
    matrices: Sequence[Float32Array], tensor: Float32Array
) -> Float32Array:
    """Multiply the flattened `tensor` by the Kronecker product of `matrices`, without forming it.

    `matrices` has one matrix (output length, input length) per tensor axis. The result is flat.
    """
    for matrix in matrices:  # Each matrix transforms the first axis, and moves it to the end.
        tensor = tensor.reshape(matrix.shape[1], -1).T @ matrix.T
    return tensor.ravel()


class _TableOptimizer:
    """An optimizer fits one table by preconditioned stochastic gradient descent with momentum.

    The parameters θ are the coefficients of the prior's modes, so each has a standard normal prior.
    They are too many for Newton's method. Each step is divided by that parameter's curvature: 1
    from the prior, plus its Fisher information, which is the variance of its gradient over batches.
    """

    def __init__(self, spec: TermSpec, smoothing: float, frequencies: Floats) -> None:
        self.form = form = spec.form
        modes_by_axis = [np.eye(axis_length) for axis_length in form.shape]
        if isinstance(form, GridForm):
            modes_by_axis = [
                _compute_axis_modes(axis, smoothing * spec.length_scales[axis.name])
                for axis in form.axes
            ]
        amino_acid_modes = _compute_amino_acid_modes(frequencies, form.amino_acid_dim_count)
        modes_by_axis += [amino_acid_modes] * form.amino_acid_dim_count
        # Scaling the modes of any one axis scales the whole Kronecker product.
        modes_by_axis[0] = modes_by_axis[0] * (spec.prior_sd or 0)
        self._modes = [modes.astype(np.float32) for modes in modes_by_axis]
        parameter_count = np.prod([modes.shape[1] for modes in modes_by_axis])
        self._theta, self._velocity, self._fisher_information = np.zeros(
            (3, parameter_count), np.float32
        )

    def to_term(self) -> Term:
        """Build the term whose table the current parameters define."""
        energies = _apply_kronecker_product(self._modes, self._theta).astype(float)
        energies = energies.reshape(-1, *[ALPHABET_SIZE] * self.form.amino_acid_dim_count)
        return Term(self.form, self._symmetrize_values(energies))

    def apply_gradient(
        self, table_gradient: Floats, batch_count: int, learning_rate: float, step_index: int
    ) -> None:
        """Update θ from one batch's gradient of the loss with respect to the table's values.

        `batch_count` scales that gradient to the full corpus. `step_index` counts from 0.
        """
        transposed_modes = [modes.T for modes in self._modes]
        gradient = _apply_kronecker_product(
            transposed_modes, self._symmetrize_values(table_gradient).astype(np.float32)
        )
        averaging_weight = max(1 / (step_index + 1), 1 / _FISHER_AVERAGING_STEPS)
        self._fisher_information += averaging_weight * (
            batch_count * gradient**2 - self._fisher_information
        )
        self._velocity += (1 - _MOMENTUM) * (batch_count * gradient + self._theta - self._velocity)
        self._theta -= learning_rate * self._velocity / (1 + self._fisher_information)

    def _symmetrize_values(self, table: Floats) -> Floats:
        """Average `table` with its transpose in the amino acid axes, if the form is symmetric."""
        return (table + table.swapaxes(1, 2)) / 2 if self.form.is_symmetric else table


def _compute_site_probabilities(energies: Floats, frequencies: Floats) -> Floats:
    """Compute P(site, amino acid) ∝ `frequencies` x exp(-`energies`), normalized at each site.

    `energies` (site, amino acid) is in kT. `frequencies` (amino acid,) is the background.
    """
    weights = frequencies * np.exp(energies.min(axis=-1, keepdims=True) - energies)
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


def _compute_site_residuals(probabilities: Floats, residue_codes: ResidueCodes) -> Floats:
    """Compute the gradient of -ln P(native amino acid) with respect to each site's energies.

    `probabilities` and the result are (site, amino acid), and `residue_codes` is the native
    sequence. The result is 0 at a residue of unknown type.
    """
    is_native = residue_codes[:, None] == np.arange(ALPHABET_SIZE)
    return np.asarray((is_native - probabilities) * (residue_codes < ALPHABET_SIZE)[:, None])


def fit_tables(
    term_specs: Mapping[str, TermSpec],
    views: Sequence[ProteinView],
    smoothing: float,
    pass_count: int,
) -> dict[str, Term]:
    """Fit the tables of `term_specs` jointly to `views`, by stochastic gradient descent.

    `smoothing` multiplies the priors' length scales. Features are recomputed on each of the
    `pass_count` passes, to limit the memory use.
    """
    frequencies = compute_background_frequencies(views)
    rng = np.random.RandomState(0)
    optimizers = [_TableOptimizer(spec, smoothing, frequencies) for spec in term_specs.values()]
    forms = [optimizer.form for optimizer in optimizers]
    batch_count = min(BATCHES_PER_EPOCH, len(views))
    step_count = pass_count * BATCHES_PER_EPOCH
    pending_batches: list[NDArray[np.int64]] = []
    for step_index in range(step_count):
        if not pending_batches:
            pending_batches = np.array_split(rng.permutation(len(views)), batch_count)
        terms = [optimizer.to_term() for optimizer in optimizers]
        gradients = [TermGradient(form) for form in forms]
        for view in (views[index] for index in pending_batches.pop()):
            raise_if_cancelled()
            features_by_term = compute_form_features(forms, Geometry(view))
            energies_by_term = [
                term.compute_site_energies(features, view.residue_codes)
                for term, features in zip(terms, features_by_term, strict=True)
            ]
            probabilities = _compute_site_probabilities(
                np.add.reduce(energies_by_term), frequencies
            )
            residuals = _compute_site_residuals(probabilities, view.residue_codes)
            for gradient, features in zip(gradients, features_by_term, strict=True):
                gradient.add_site_gradients(features, view.residue_codes, residuals)
        # The rate rises linearly during the warm-up, and falls linearly over the second half.
        learning_rate = _LEARNING_RATE * min(
            (step_index + 1) / _WARMUP_STEPS, 1, 2 * (1 - step_index / step_count)
        )
        for optimizer, gradient in zip(optimizers, gradients, strict=True):
            optimizer.apply_gradient(gradient.values, batch_count, learning_rate, step_index)
    return {
        term_name: optimizer.to_term()
        for term_name, optimizer in zip(term_specs, optimizers, strict=True)
    }


class HeldOutResult(NamedTuple):
    """The optimal term weights on held-out structures, with the loss and sequence recovery."""

    weights: Floats  # (term,)
    loss: float  # the sum of -ln P(native amino acid) over the sites
    recovered_count: int  # the sites at which the native amino acid is the most probable
    site_count: int


def fit_term_weights(
    terms: Sequence[Term], views: Sequence[ProteinView], frequencies: Floats
) -> HeldOutResult:
    """Fit the weights under which `terms` best predict the sequences of the held-out `views`.

    `frequencies` are the background frequencies of the training set.
    """
    # For each view: the energies (site, amino acid, term) and the native residue codes (site,).
    examples = []
    for view in views:
        raise_if_cancelled()
        features_by_term = compute_form_features([term.form for term in terms], Geometry(view))
        is_standard_residue = view.residue_codes < ALPHABET_SIZE
        energies_by_term = [
            term.compute_site_energies(features, view.residue_codes)
            for term, features in zip(terms, features_by_term, strict=True)
        ]
        examples.append(
            (
                np.stack(energies_by_term, axis=2, dtype=np.float32)[is_standard_residue],
                view.residue_codes[is_standard_residue],
            )
        )

    def compute_derivatives(weight_offsets: Floats) -> tuple[Floats, Floats]:
        """Return the gradient and the Hessian of the loss at the weights 1 + `weight_offsets`."""
        gradient = np.zeros(len(terms))
        hessian = np.zeros((len(terms),) * 2)
        for energies, residue_codes in examples:
            p = _compute_site_probabilities(energies @ (1 + weight_offsets), frequencies)
            gradient += np.tensordot(_compute_site_residuals(p, residue_codes), energies, 2)
            weighted_deviations = (energies - p[:, None] @ energies) * np.sqrt(p)[..., None]
            hessian += np.tensordot(weighted_deviations, weighted_deviations, ((0, 1), (0, 1)))
        return gradient, hessian

    prior_precision = np.eye(len(terms)) / _WEIGHT_SD**2
    solution = solve_newton(
        compute_derivatives, np.zeros(len(terms)), prior_precision, NEWTON_TOLERANCE
    )
    weights = 1 + solution.theta
    probabilities = np.concatenate(
        [_compute_site_probabilities(energies @ weights, frequencies) for energies, _ in examples]
    )
    native_codes = np.concatenate([residue_codes for _, residue_codes in examples])
    site_count = len(probabilities)
    loss = -np.log(probabilities[np.arange(site_count), native_codes]).sum()
    recovered_count = int((probabilities.argmax(axis=1) == native_codes).sum())
    return HeldOutResult(weights, float(loss), recovered_count, site_count)


def compute_log_odds_terms(
    term_specs: Mapping[str, TermSpec], views: Sequence[ProteinView]
) -> dict[str, Term]:
    """Compute a log-odds Term for each of `term_specs` from counts in the structures `views`.

    Pseudolikelihood cannot identify these terms, because their energy is independent of the
    sequence or is that of the unfolded chain.
    """
    terms = {}
    for term_name, spec in term_specs.items():
        form = spec.form
        energies = (
            _compute_angular_log_odds(form, views)
            if isinstance(form, GridForm)
            else _compute_unfolded_reference(views)
        )
        terms[term_name] = Term(form, energies)
    return terms


def _compute_angular_log_odds(form: GridForm, views: Sequence[ProteinView]) -> Floats:
    """Compute -ln(observed / expected) for each cell of `form`, as a flat array.

    The expected counts are those of the same items with random angles.
    """
    observed_counts, expected_counts = np.full((2, form.cell_count), float(_BIN_PSEUDOCOUNT))
    rng = np.random.RandomState(0)
    for view in views:
        raise_if_cancelled()
        observed_items = getattr(Geometry(view), form.item_type)
        randomized_items = _randomize_angles(observed_items, form.item_type, rng)
        for counts, items in (
            (observed_counts, observed_items),
            (expected_counts, randomized_items),
        ):
            _, cell_indices, weights = form.interpolate_features(items)
            np.add.at(counts, cell_indices.ravel(), weights.ravel())
    energies = -np.log(observed_counts / expected_counts).reshape(form.shape)
    if "distance" in form.labels:  # The last knot is 0, so energies are continuous at the cutoff.
        energies.swapaxes(0, list(form.labels).index("distance"))[-1] = 0
    return np.asarray(energies.ravel())


def _randomize_angles(
    items: GeometryItems, item_type: str, rng: np.random.RandomState
) -> GeometryItems:
    """Return a copy of `items` in which each finite angle is drawn isotropically, in degrees."""
    coordinates = items.coordinates.copy()
    for coordinate_name, coordinate_values in zip(
        COORDINATE_NAMES[item_type], coordinates, strict=True
    ):
        if coordinate_name in POLAR_COORDINATES + PERIODIC_COORDINATES:
            variates = rng.uniform(-1, 1, len(coordinate_values))
            angles = (
                np.degrees(np.arccos(variates))
                if coordinate_name in POLAR_COORDINATES
                else 180 * variates
            )
            np.copyto(coordinate_values, angles, where=np.isfinite(coordinate_values))
    return GeometryItems(items.site_pairs, coordinates)


def _compute_unfolded_reference(views: Sequence[ProteinView]) -> Floats:
    """Compute minus the energy of each amino acid in the unfolded chain, as (1, amino acid).

    The most exposed residues are the model of the unfolded chain. The other terms measure an amino
    acid against its frequency in the full corpus, in which half of the residues are buried.
    """
    frequencies = compute_background_frequencies(views)
    exposed_counts = _PRIOR_RESIDUE_COUNT * frequencies
    for view in views:
        raise_if_cancelled()
        site_pairs, coordinates = Geometry(view).residues
        neighbor_counts = coordinates[COORDINATE_NAMES["residues"].index("neighbours")]
        is_exposed = neighbor_counts <= MAX_EXPOSED_NEIGHBOR_COUNT
        exposed_codes = view.residue_codes[site_pairs[is_exposed, 0]]
        exposed_counts += np.bincount(exposed_codes, minlength=ALPHABET_SIZE)[:ALPHABET_SIZE]
    odds = exposed_counts / exposed_counts.sum() / frequencies
    # An exposed cysteine is rare because it is reactive, which is unrelated to stability.
    odds[AMINO_ACIDS.index("C")] = odds[AMINO_ACIDS.index("V")]
    return np.asarray(np.log(odds)[None])
