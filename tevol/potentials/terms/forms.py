"""Define the forms of terms. A form maps a protein to weights on the cells of a term's table."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import Floats
from tevol.kernels.energy_tables import compute_interpolation_weights
from tevol.potentials.terms.geometry import (
    COORDINATE_NAMES,
    MIN_FAR_SEPARATION,
    PERIODIC_COORDINATES,
    Geometry,
    GeometryItems,
)
from tevol.potentials.terms.view import FRAME_ATOM_NAMES, ProteinView
from tevol.structures.contacts import ATOM_SELECTIONS, ContactRule
from tevol.structures.residue_classes import ClassSchemes, build_class_labels, format_class_schemes

# The sequence separations that each value of `GridForm.separation_range` selects, as text.
SEPARATION_RANGES = {
    "near": f"1 to {MIN_FAR_SEPARATION - 1}",
    "far": f"{MIN_FAR_SEPARATION} or more",
    "any": "",
}


class Features(NamedTuple):
    """The table cells that each item of a protein contributes to, and its weight in each cell.

    An item is a residue, a residue pair or an atom, and a cell is one bin or knot of the table.
    An interpolated item contributes to the corners of the simplex that contains it. Any other item
    has one corner, of weight 1.
    """

    site_pairs: NDArray[np.int32]  # (item, 2): the indices of the site and of its partner
    cell_indices: NDArray[np.int32]  # (corner, item)
    weights: Floats  # (corner, item)


class TermForm(ABC):
    """The functional form of a term: the dimensions of its table, and how to compute features.

    The energy is Σ weight * table[cell, site's amino acid, partner's amino acid], summed over the
    items and corners of the features.
    """

    amino_acid_dim_count: int  # 2 for the site and its partner, 1 for the site only, or 0
    is_symmetric = False  # each pair is counted once, and its two residues are interchangeable
    needs_frames = False  # the features require `ResidueFrames`, and hence backbone atoms
    depends_on_side_chains = False  # the features depend on the structure's side-chain atoms

    @property
    @abstractmethod
    def labels(self) -> dict[str, Sequence[Any]]:
        """The labels along each dimension of the table, except the amino acid dimensions."""

    @property
    @abstractmethod
    def attrs(self) -> dict[str, Any]:
        """The attributes that a stored table needs, in addition to `labels`, to define the form."""

    @abstractmethod
    def compute_features(self, geometry: Geometry) -> Features:
        """Compute the features of the protein that `geometry` describes."""

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.labels.values()))

    @property
    def cell_count(self) -> int:
        return math.prod(self.shape)


def compute_form_features(forms: Iterable[TermForm], geometry: Geometry) -> list[Features]:
    """Return the features of `geometry` for each of `forms`.

    Forms that have identical features reuse one computed `Features` object.
    """
    features_by_key = {}
    form_features = []
    for form in forms:
        # Tables on the same knots have the same features, regardless of amino acid dimensions.
        key = (
            (form.item_type, form.separation_range, form.axes, form.is_symmetric)
            if isinstance(form, GridForm)
            else form
        )
        if key not in features_by_key:
            features_by_key[key] = form.compute_features(geometry)
        form_features.append(features_by_key[key])
    return form_features


def _create_unit_weight_features(
    site_pairs: NDArray[np.integer], cell_indices: NDArray[np.integer]
) -> Features:
    """Create features in which each item contributes to one cell, with weight 1."""
    return Features(
        site_pairs.astype(np.int32),
        cell_indices.astype(np.int32)[None],
        np.ones((1, len(site_pairs))),
    )


def _create_self_pairs(view: ProteinView) -> NDArray[np.intp]:
    """Return the pair (i, i) for each site i of `view`, for the items of a one-body term."""
    return np.arange(len(view)).repeat(2).reshape(-1, 2)


@dataclass(frozen=True)
class ContactRuleForm(TermForm):
    """The base class of the forms that are defined by a contact rule and residue class schemes."""

    rule: ContactRule
    schemes: ClassSchemes

    @property
    def depends_on_side_chains(self) -> bool:  # type: ignore[override]
        return ATOM_SELECTIONS[self.rule.atoms].depends_on_side_chains or "surface" in self.schemes

    @property
    def attrs(self) -> dict[str, Any]:
        item_type = "contacts" if self.amino_acid_dim_count == 2 else "classes"
        return {"over": item_type, **vars(self.rule), "classes": format_class_schemes(self.schemes)}


class ContactForm(ContactRuleForm):
    """A sum over contacts, with one cell for each pair of residue classes."""

    amino_acid_dim_count = 2
    is_symmetric = True

    @property
    def labels(self) -> dict[str, Sequence[Any]]:
        class_labels = build_class_labels(self.schemes)
        return {"class": class_labels, "partner_class": class_labels} if self.schemes else {}

    def compute_features(self, geometry: Geometry) -> Features:
        """Return one item for each contact, in the table cell of its two residues' classes."""
        _, contacts, classes = geometry.view.get_environment(self.rule, self.schemes)
        if not self.schemes:
            return _create_unit_weight_features(contacts, np.zeros(len(contacts), int))
        return _create_unit_weight_features(
            # The flat table index is class * class count + partner's class.
            contacts,
            classes[contacts] @ np.array([self.shape[1], 1]),
        )


class FieldForm(ContactRuleForm):
    """A sum over residues, with one cell for each residue class."""

    amino_acid_dim_count = 1

    @property
    def labels(self) -> dict[str, Sequence[Any]]:
        return {"class": build_class_labels(self.schemes)}

    def compute_features(self, geometry: Geometry) -> Features:
        """Return one item for each residue, in the table cell of its residue class."""
        classes = geometry.view.get_environment(self.rule, self.schemes).classes
        return _create_unit_weight_features(_create_self_pairs(geometry.view), classes)


@dataclass(frozen=True)
class CompositionForm(TermForm):
    """A sum over residues with a single cell, so that it is independent of the structure."""

    amino_acid_dim_count = 1

    @property
    def labels(self) -> dict[str, Sequence[Any]]:
        return {}

    @property
    def attrs(self) -> dict[str, Any]:
        return {"over": "sequence"}

    def compute_features(self, geometry: Geometry) -> Features:
        """Return one item for each residue, all in the table's only cell."""
        return _create_unit_weight_features(
            _create_self_pairs(geometry.view), np.zeros(len(geometry.view), int)
        )


@dataclass(frozen=True)
class KnotAxis:
    """Evenly spaced knots along the coordinate `name`.

    On a periodic axis, `stop` is equivalent to `start` and is not a knot.
    """

    name: str
    start: float
    stop: float
    knot_count: int

    @property
    def is_periodic(self) -> bool:
        return self.name in PERIODIC_COORDINATES

    @property
    def knots(self) -> Floats:
        return np.linspace(self.start, self.stop, self.knot_count, endpoint=not self.is_periodic)


@dataclass(frozen=True)
class GridForm(TermForm):
    """A sum over residues, pairs or atoms, interpolated between the knots of `axes`."""

    item_type: str  # a key of COORDINATE_NAMES
    amino_acid_dim_count: int
    axes: tuple[KnotAxis, ...]
    separation_range: str = "any"  # a key of SEPARATION_RANGES
    needs_frames = True

    @property
    def is_symmetric(self) -> bool:  # type: ignore[override]
        return (
            self.item_type == "pairs"
            and self.amino_acid_dim_count != 1
            and list(self.labels) == ["distance"]
        )

    @cached_property
    def labels(self) -> dict[str, Sequence[Any]]:
        return {
            axis.name: FRAME_ATOM_NAMES if axis.name == "atom" else axis.knots.tolist()
            for axis in self.axes
        }

    @property
    def attrs(self) -> dict[str, Any]:
        return {"over": self.item_type, "apart": self.separation_range}

    def compute_features(self, geometry: Geometry) -> Features:
        """Interpolate the items of `geometry` that are of `item_type` between the knots."""
        return self.interpolate_features(getattr(geometry, self.item_type))

    def interpolate_features(self, items: GeometryItems) -> Features:
        """Compute the interpolation weights of the `items` that contribute to the term."""
        item_indices = np.flatnonzero(self._compute_item_mask(items))
        shape = len(self.axes) + 1, len(item_indices)
        cell_indices = np.empty(shape, np.int32)
        weights = np.empty(shape)
        compute_interpolation_weights(
            items.coordinates, item_indices, *self._kernel_axes, cell_indices, weights
        )
        return Features(items.site_pairs.take(item_indices, axis=0), cell_indices, weights)

    def _compute_item_mask(self, items: GeometryItems) -> NDArray[np.bool_]:
        """Return a mask of the `items` within the form's separation and distance ranges.

        For a term over residues, the mask selects the items whose coordinates are all finite.
        """
        if self.item_type == "residues":  # a terminal residue has a NaN torsion angle
            # `_kernel_axes[0]` has the row of `items.coordinates` for each axis.
            return np.asarray(np.isfinite(items.coordinates[self._kernel_axes[0]]).all(axis=0))
        coordinates = dict(zip(COORDINATE_NAMES[self.item_type], items.coordinates, strict=True))
        # A symmetric form counts each pair once, in the order with a positive separation.
        mask = coordinates["separation"] > (0 if self.is_symmetric else -np.inf)
        if self.separation_range != "any":
            is_far = np.abs(coordinates["separation"]) >= MIN_FAR_SEPARATION
            mask &= is_far == (self.separation_range == "far")
        for axis in self.axes:
            if axis.name == "separation":
                mask &= coordinates["separation"] >= axis.start
            elif axis.name == "distance":
                mask &= coordinates["distance"] < axis.stop
        return np.asarray(mask)

    @cached_property
    def _kernel_axes(self) -> tuple[Any, Any, Any, Any, Any]:
        """The axes as the arguments of `compute_interpolation_weights`.

        These are arrays, by axis, of the coordinate index, the first knot, the inverse knot
        spacing, the knot count and the periodicity.
        """
        return (
            np.array(
                [COORDINATE_NAMES[self.item_type].index(axis.name) for axis in self.axes], np.intp
            ),
            np.array([axis.start for axis in self.axes], float),
            np.array([1 / (axis.knots[1] - axis.knots[0]) for axis in self.axes]),
            np.array(self.shape, np.intp),
            np.array([axis.is_periodic for axis in self.axes]),
        )
