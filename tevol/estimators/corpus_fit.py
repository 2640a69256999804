"""Run an estimator on real structures, with standard errors from a bootstrap over families."""

from dataclasses import replace

import numpy as np

from tevol.alphabet import AMINO_ACIDS, Floats
from tevol.errors import InputError
from tevol.estimators.base import Estimator, apply_gauge, mask_unobserved_pairs
from tevol.estimators.corpus_data import StructureData, symmetrize_counts
from tevol.estimators.data import ContactData, NoSequencesError
from tevol.estimators.estimate import Estimate


def pool_structures(structures: StructureData, weights: Floats) -> ContactData:
    """Sum the statistics of `structures` with `weights` (..., structure).

    Γ is Σd²/Σd over all residues, where d is a residue's number of contacts.
    """
    counts, squared_degree_sum, degree_sum = (
        weights @ statistic for statistic in structures.contact_statistics
    )
    residue_counts = weights @ structures.residue_counts
    composition = residue_counts / residue_counts.sum(axis=-1, keepdims=True)
    return ContactData(
        symmetrize_counts(counts), squared_degree_sum / degree_sum, composition, origin="the corpus"
    )


def fit_structures(structures: StructureData, estimator: Estimator) -> Estimate:
    """Run `estimator` on all `structures`. Raise `InputError` unless every pair gets an energy."""
    data = replace(
        pool_structures(structures, np.ones(len(structures.natives))), structures=structures
    )
    estimate = estimator(data)
    if not estimate.converged:
        raise InputError(
            f"The estimator {estimator.name} did not converge on these structures (structure "
            f"count: {len(structures.natives)}). Survey more structures, or use another estimator."
        )
    missing_pairs = np.argwhere(np.triu(np.isnan(estimate.epsilon)))
    if len(missing_pairs):
        example_pair = "-".join(AMINO_ACIDS[a] for a in missing_pairs[0])
        raise InputError(
            f"{len(missing_pairs)} amino acid pairs, such as {example_pair}, are never in contact "
            f"in the {len(structures.natives):,} structures, and the estimator {estimator.name!r} "
            "has no estimate for those pairs. Survey more structures, or use the estimator "
            "'quasichemical' or 'pseudolikelihood'."
        )
    if estimator.is_absolute or estimate.fields is not None:
        return estimate
    estimate = replace(estimate, epsilon=apply_gauge(estimate.epsilon, data.counts))
    if structures.needs_stderr and estimate.stderr is None:
        return replace(estimate, stderr=_compute_bootstrap_stderr(structures, estimator))
    return estimate


def _compute_bootstrap_stderr(structures: StructureData, estimator: Estimator) -> Floats | None:
    """Compute the standard deviation (a, b) of the estimate over bootstrap samples of families.

    Return None if `estimator` reads the sequences, as refitting each sample would be too slow.
    """

    def estimate_energies(data: ContactData) -> Floats:
        estimate = estimator(data)
        epsilon = mask_unobserved_pairs(estimate.epsilon, data.counts, estimate.converged)
        return apply_gauge(epsilon, data.counts)

    # The dimensions are (sample, structure); row 0 is the original corpus.
    weights = np.array([np.ones(len(structures.natives)), *structures.iter_bootstrap_weights()])
    try:
        if estimator.is_vectorized:
            epsilon_samples = estimate_energies(pool_structures(structures, weights))
        else:
            epsilon_samples = np.array(
                [
                    estimate_energies(pool_structures(structures, sample_weights))
                    for sample_weights in weights
                ]
            )
    except NoSequencesError:
        return None
    return np.asarray(np.ma.masked_invalid(epsilon_samples).std(axis=0).filled(np.nan))
