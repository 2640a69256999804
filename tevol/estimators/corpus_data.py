"""Real structures as the input of an estimator, and bootstrap resampling of their families."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from tevol.alphabet import ALPHABET_SIZE, Floats
from tevol.cancellation import raise_if_cancelled
from tevol.estimators.estimate import Estimate
from tevol.structures.environment import Environment

BOOTSTRAP_SAMPLE_COUNT = 200


@dataclass(frozen=True)
class StructureData:
    """The native structures of a corpus, each with one sequence, and the options of their fit."""

    natives: Sequence[Environment]
    class_count: int
    needs_stderr: bool = False
    # Yields, for each native in order, its sequence threaded on segments of other structures.
    iter_threadings: Callable[[], Iterator[Sequence[Environment]]] = lambda: iter(())
    initial_estimate: Estimate | None = None  # from a similar fit; it only speeds up convergence
    # The family of each native, numbered from 0. By default, each native is a separate family.
    explicit_family_labels: NDArray[np.int64] | None = None

    @cached_property
    def family_labels(self) -> NDArray[np.int64]:
        """The family of each native, numbered from 0."""
        if self.explicit_family_labels is None:
            return np.arange(len(self.natives))
        return self.explicit_family_labels

    @cached_property
    def residue_counts(self) -> Floats:
        """The number of residues (structure, amino acid), without unknown residues."""
        counts = [
            np.bincount(native.residue_codes, minlength=ALPHABET_SIZE + 1)
            for native in self.natives
        ]
        return np.array(counts, float)[:, :ALPHABET_SIZE]

    @cached_property
    def background_frequencies(self) -> Floats:
        """The composition of all natives, with a pseudocount. It is the baseline of the fields."""
        smoothed_counts = self.residue_counts.sum(axis=0) + 1
        return np.asarray(smoothed_counts / smoothed_counts.sum())

    def count_contacts(self, *, by_class: bool) -> sparse.csr_array:
        """Count contacts as (structure, flavor i x flavor j), with each in one orientation only.

        A flavor is an amino acid in a class if `by_class`, and otherwise just an amino acid.
        """
        flavor_count = ALPHABET_SIZE * self.class_count if by_class else ALPHABET_SIZE
        pair_indices = []
        for residue_codes, contacts, classes in self.natives:
            flavors = (
                classes.astype(np.int64) * ALPHABET_SIZE + residue_codes
                if by_class
                else residue_codes
            )
            valid_contacts = contacts[(residue_codes[contacts] < ALPHABET_SIZE).all(axis=1)]
            pair_indices.append(flavors[valid_contacts] @ np.array([flavor_count, 1]))
        row_offsets = np.cumsum([0, *map(len, pair_indices)])
        return sparse.csr_array(
            (np.ones(row_offsets[-1]), np.concatenate(pair_indices), row_offsets),
            (len(pair_indices), flavor_count**2),
        )

    def iter_bootstrap_weights(self) -> Iterator[Floats]:
        """Yield each structure's multiplicity in each bootstrap sample, resampling by family."""
        structure_count = len(self.natives)
        rng = np.random.RandomState(0)
        backup_rng = np.random.RandomState(1)
        representative_indices = np.unique(self.family_labels, return_index=True)[1]
        family_count = len(representative_indices)
        for _ in range(BOOTSTRAP_SAMPLE_COUNT):
            raise_if_cancelled()
            # Draw structure indices, accept those that are the first member of a family, and pad
            # to `family_count` from `backup_rng`. Merging two families then changes few draws.
            draws = rng.randint(structure_count, size=structure_count)
            backup_draws = backup_rng.choice(representative_indices, family_count)
            draws = np.r_[draws[np.isin(draws, representative_indices)], backup_draws]
            draw_counts = np.bincount(draws[:family_count], minlength=structure_count)
            yield draw_counts[representative_indices[self.family_labels]].astype(float)

    @cached_property
    def contact_statistics(self) -> tuple[sparse.csr_array, Floats, Floats]:
        """The contact counts, Σd² and Σd of each structure, where d is a residue's degree."""
        degrees = [np.bincount(native.contacts.ravel()) for native in self.natives]
        squared_degree_sums, degree_sums = np.array([(d @ d, d.sum()) for d in degrees], float).T
        return self.count_contacts(by_class=False), squared_degree_sums, degree_sums


def symmetrize_counts(ordered_counts: Floats) -> Floats:
    """Convert `ordered_counts` (..., i x j) to symmetric matrices (..., i, j).

    A contact between two different flavors then counts in both [i, j] and [j, i].
    """
    flavor_count = round(ordered_counts.shape[-1] ** 0.5)
    counts = ordered_counts.reshape(*ordered_counts.shape[:-1], flavor_count, flavor_count)
    return np.asarray(counts + counts.swapaxes(-2, -1) * (1 - np.eye(flavor_count)))
