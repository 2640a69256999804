"""Estimate the energy gap between a complete model and its native from their common atoms.

Both structures are reduced to the same atoms. Each term's gap is then divided by the fraction of
the native's interactions in that term that remain, which is a ratio estimator of the complete gap.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tevol.potentials.energy import EnvironmentView, compute_term_energy
from tevol.potentials.potential import Potential
from tevol.potentials.terms.forms import ContactRuleForm, GridForm, TermForm, compute_form_features
from tevol.potentials.terms.geometry import Geometry
from tevol.potentials.terms.term import Term
from tevol.potentials.terms.view import ProteinView, ResidueFrames
from tevol.structures.contacts import ContactRule
from tevol.structures.environment import Environment, ResidueClassifier, infer_model_classes
from tevol.structures.protein import Protein
from tevol.structures.residue_classes import SCHEME_LABELS

# The coordinates of a residue that are computed from the residue pairs around it.
_NEIGHBOR_COORDINATES = {"neighbours", "ahead"}


class _TermSum(NamedTuple):
    """The weighted energy of one term, and the number of interactions that it sums over."""

    energy: float
    interaction_count: int


class _SubsetView(ProteinView):
    """A view of a residue subset that retains the sequence separations of the complete native.

    `indices` has the index in `reference`, the complete native, of each residue of `protein`.
    """

    def __init__(
        self, protein: Protein, reference: ProteinView, indices: NDArray[np.int64]
    ) -> None:
        super().__init__(protein)
        self._reference = reference
        self._indices = indices

    @property
    def frames(self) -> ResidueFrames:
        reference_frames = self._reference.frames
        return super().frames._replace(
            position=reference_frames.position[self._indices], rings=reference_frames.rings
        )


class ScoredStructure:
    """A structure with a cache of its term energies and residue classifiers.

    Parameters
    ----------
    protein
        The structure.
    reference, indices
        For a reduced structure: the complete native, and the index in it of each residue.
    """

    def __init__(
        self,
        protein: Protein,
        reference: Self | None = None,
        indices: NDArray[np.int64] | None = None,
    ) -> None:
        self.protein = protein
        self.indices = np.arange(len(protein)) if indices is None else indices
        self.view: ProteinView = (
            ProteinView(protein)
            if reference is None
            else _SubsetView(protein, reference.view, self.indices)
        )
        self.get_classifier: Callable[[ContactRule], ResidueClassifier] = functools.cache(
            functools.partial(ResidueClassifier, protein)
        )
        self._term_sum_cache: dict[Potential, list[_TermSum]] = {}

    def sum_terms(self, potential: Potential) -> list[_TermSum]:
        """Return the weighted energy and the interaction count of each term of `potential`."""
        if potential not in self._term_sum_cache:
            geometry = Geometry(self.view)
            terms = potential.terms.values()
            features_by_term = compute_form_features([term.form for term in terms], geometry)
            self._term_sum_cache[potential] = [
                _TermSum(
                    compute_term_energy(term, features, self.protein.letters),
                    len(
                        geometry.pairs.site_pairs
                        if _is_neighbor_dependent(term.form)
                        else features.site_pairs
                    ),
                )
                for term, features in zip(terms, features_by_term, strict=True)
            ]
        return self._term_sum_cache[potential]

    def compute_energy(self, potential: Potential) -> float:
        """Return the total energy under `potential`."""
        return sum(term_sum.energy for term_sum in self.sum_terms(potential))


def _is_neighbor_dependent(form: TermForm) -> bool:
    """Return whether `form` has a per-residue coordinate that is computed from residue pairs."""
    return isinstance(form, GridForm) and not _NEIGHBOR_COORDINATES.isdisjoint(form.labels)


def estimate_gap(
    potential: Potential,
    reference: ScoredStructure,
    native: ScoredStructure,
    model: ScoredStructure,
) -> float:
    """Estimate the energy of the complete model minus that of the complete native, `reference`.

    `native` and `model` have the same residues and atoms. If `native` is `reference`, the result is
    the exact difference.
    """
    # The model is scored first, so that an error about missing atoms names its file.
    structures = (model, native, reference)
    term_sums = [structure.sum_terms(potential) for structure in structures]
    gap = 0.0
    for term, model_sum, native_sum, reference_sum in zip(
        potential.terms.values(), *term_sums, strict=True
    ):
        if native is not reference and isinstance(term.form, ContactRuleForm) and term.form.schemes:
            term_gap = _estimate_classified_gap(term, term.form, reference, native, model)
        else:
            term_gap = model_sum.energy - native_sum.energy
        scale = max(reference_sum.interaction_count, 1) / max(native_sum.interaction_count, 1)
        gap += scale * term_gap
    return gap


def _estimate_classified_gap(
    term: Term,
    form: ContactRuleForm,
    reference: ScoredStructure,
    native: ScoredStructure,
    model: ScoredStructure,
) -> float:
    """Return the energy of `model` minus that of `native` for a term with residue classes.

    Missing atoms change the classes, so both structures start from the classes of the complete
    native, `reference`. The classes of `model` are then substituted one scheme at a time, and each
    change in energy is divided by the retained fraction that `infer_model_classes` returns.
    """
    reference_classifier = reference.get_classifier(form.rule)
    native_classifier = native.get_classifier(form.rule)
    model_classifier = model.get_classifier(form.rule)
    classes_by_scheme = [
        reference_classifier.classify_residues(scheme)[native.indices] for scheme in form.schemes
    ]
    class_counts = [len(SCHEME_LABELS[scheme]) for scheme in form.schemes]

    def compute_energy(classifier: ResidueClassifier) -> float:
        """Return the energy of `term` on `classifier`'s contacts, with `classes_by_scheme`."""
        residue_codes = native.protein.letters
        contacts = classifier.select_contacts(slice(0, len(residue_codes)))
        combined_classes = np.ravel_multi_index(classes_by_scheme, class_counts).astype(np.uint8)
        view = EnvironmentView(
            native.protein, Environment(residue_codes, contacts, combined_classes)
        )
        return compute_term_energy(term, form.compute_features(Geometry(view)), residue_codes)

    model_energy = compute_energy(model_classifier)
    gap = model_energy - compute_energy(native_classifier)
    for index, scheme in enumerate(form.schemes):
        classes_by_scheme[index], retained_fraction = infer_model_classes(
            scheme, reference_classifier, native_classifier, model_classifier, native.indices
        )
        previous_energy = model_energy
        model_energy = compute_energy(model_classifier)
        gap += (model_energy - previous_energy) / retained_fraction
    return gap
