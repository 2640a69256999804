"""Compute the inputs of a contact potential: a protein's contacts and its residue classes."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tevol.structures.contacts import ContactRule, Pairs, find_contacts, select_segment_pairs
from tevol.structures.protein import Protein
from tevol.structures.residue_classes import CLASSIFIERS, ClassIndices, ClassSchemes

# The class that a residue tends to when the atoms around it are removed. The other schemes count
# pairs.
_ISOLATED_CLASS = {"secondary": "loop", "torsion": "end", "surface": "I"}


class Environment(NamedTuple):
    """The sequence, the contacts and the residue classes of one structure."""

    residue_codes: NDArray[np.uint8]
    contacts: Pairs
    classes: NDArray[np.uint8]


class ResidueClassifier:
    """Classifies the residues of one protein under one contact rule.

    Each scheme is measured once, and reused for every combination of schemes and every segment.
    """

    def __init__(self, protein: Protein, rule: ContactRule) -> None:
        self._protein = protein
        self._contacts = find_contacts(protein, rule)
        self._measurement_cache: dict[str, ClassIndices | Pairs] = {}

    def select_contacts(self, span: slice) -> Pairs:
        """Return the contacts inside `span`, with indices relative to its start."""
        return select_segment_pairs(self._contacts, span)

    def classify_segment(self, schemes: ClassSchemes, span: slice) -> NDArray[np.uint8]:
        """Return the combined class under `schemes` of each residue of `span`, in isolation.

        The segment keeps the secondary structure and surface areas of the complete protein.
        """
        classes = np.zeros(span.stop - span.start, np.int64)
        for scheme in schemes:
            labels, _, classify = CLASSIFIERS[scheme]
            classes = classes * len(labels) + classify(self.get_measurement(scheme), span)
        return classes.astype(np.uint8)

    def classify_residues(self, scheme: str) -> NDArray[np.uint8]:
        """Return the class of every residue under `scheme`."""
        return self.classify_segment((scheme,), slice(0, len(self._protein)))

    def get_measurement(self, scheme: str) -> ClassIndices | Pairs:
        """Return the classes under `scheme`, or the pairs that it counts to assign them."""
        if scheme not in self._measurement_cache:
            self._measurement_cache[scheme] = CLASSIFIERS[scheme].measure(
                self._protein, self._contacts
            )
        return self._measurement_cache[scheme]


def infer_model_classes(
    scheme: str,
    reference: ResidueClassifier,
    native: ResidueClassifier,
    model: ResidueClassifier,
    indices: NDArray[np.int64],
) -> tuple[NDArray[np.uint8], float]:
    """Classify the residues of a partial model, taking its missing atoms from the native.

    Parameters
    ----------
    scheme
        The classification scheme.
    reference, native, model
        The complete native, and the native and the model reduced to the same atoms.
    indices
        The index in `reference` of each residue of `native` and `model`.

    Returns
    -------
    classes
        The class of each residue of `model`.
    retained_fraction
        For a scheme that counts pairs, the fraction of the pair counts of these residues in
        `reference` that `native` retains. Otherwise, the fraction of these residues whose class
        is the same in both, excluding those whose reference class is `_ISOLATED_CLASS[scheme]`.
    """
    reference_classes = reference.classify_residues(scheme)
    if scheme in _ISOLATED_CLASS:
        expected_classes = reference_classes[indices]
        is_retained = native.classify_residues(scheme) == expected_classes
        classes = np.where(is_retained, model.classify_residues(scheme), expected_classes)
        is_informative = expected_classes != CLASSIFIERS[scheme].labels.index(
            _ISOLATED_CLASS[scheme]
        )
        retained_count = (is_informative & is_retained).sum()
        total_count = is_informative.sum()
    else:
        pair_matrix_shape = (len(reference_classes),) * 2
        reference_pairs = reference.get_measurement(scheme)
        reference_keys, native_keys, model_keys = (
            np.ravel_multi_index(tuple(np.sort(pairs, axis=1).T), pair_matrix_shape)
            for pairs in (
                reference_pairs,
                indices[native.get_measurement(scheme)],
                indices[model.get_measurement(scheme)],
            )
        )
        lost_keys = np.setdiff1d(native_keys, model_keys, assume_unique=True)
        gained_keys = np.setdiff1d(model_keys, native_keys, assume_unique=True)
        merged_keys = np.union1d(
            np.setdiff1d(reference_keys, lost_keys, assume_unique=True), gained_keys
        )
        pairs = np.column_stack(np.unravel_index(merged_keys, pair_matrix_shape))
        classes = (
            CLASSIFIERS[scheme]
            .classify(pairs, slice(0, pair_matrix_shape[0]))[indices]
            .astype(np.uint8)
        )
        retained_count = 2 * len(native_keys)
        total_count = np.isin(reference_pairs, indices).sum()
    return classes, float(max(retained_count, 1) / max(total_count, 1))


def compute_environment(protein: Protein, rule: ContactRule, schemes: ClassSchemes) -> Environment:
    """Return the contacts of `protein` under `rule`, and its residue classes under `schemes`."""
    classifier = ResidueClassifier(protein, rule)
    all_residues = slice(0, len(protein))
    return Environment(
        protein.letters,
        classifier.select_contacts(all_residues),
        classifier.classify_segment(schemes, all_residues),
    )
