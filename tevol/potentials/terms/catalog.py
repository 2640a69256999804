"""The catalog of terms that `derive` can fit. To add a term, add an entry to TERM_SPECS."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tevol.errors import InputError, format_suggestion
from tevol.potentials.terms.forms import (
    CompositionForm,
    ContactForm,
    FieldForm,
    GridForm,
    KnotAxis,
    TermForm,
)
from tevol.potentials.terms.geometry import MAX_DISTANCES, MIN_FAR_SEPARATION
from tevol.potentials.terms.view import FRAME_ATOM_NAMES
from tevol.structures.contacts import ContactRule
from tevol.structures.residue_classes import ClassSchemes


@dataclass(frozen=True)
class TermSpec:
    """The specification from which a term is derived: its form, its prior and its weight."""

    form: TermForm
    # The sd of the prior of a fitted table, in kT. If None, the table is derived from counts.
    prior_sd: float | None = None
    # The length over which the prior is smooth along each axis, in the units of that axis.
    length_scales: Mapping[str, float] = field(default_factory=dict)
    # A corpus cannot determine the weights, so they were selected on decoys and mutations.
    weight: float = 1.0


def _create_distance_axis(knot_count: int, start: float = 3, item_type: str = "pairs") -> KnotAxis:
    """Create `knot_count` distance knots, from `start` Å to the maximum for `item_type`."""
    return KnotAxis("distance", start, MAX_DISTANCES[item_type], knot_count)


def _create_direction_axes(
    polar_knot_count: int, azimuth_knot_count: int, prefix: str = ""
) -> tuple[KnotAxis, KnotAxis]:
    """Create the polar and azimuth axes in degrees, with `prefix` prepended to their names."""
    return (
        KnotAxis(f"{prefix}polar", 0, 180, polar_knot_count),
        KnotAxis(f"{prefix}azimuth", -180, 180, azimuth_knot_count),
    )


def _create_length_scales(distance: float, polar: float, azimuth: float) -> dict[str, float]:
    """Return the length scales by axis name, in Å for `distance` and in degrees for the angles."""
    partner_scales = {"partner_polar": 40, "partner_azimuth": 50}
    return {"distance": distance, "polar": polar, "azimuth": azimuth} | partner_scales


_TORSION_AXES = KnotAxis("phi", -180, 180, 24), KnotAxis("psi", -180, 180, 24)
_BURIAL_AXES = KnotAxis("neighbours", 0, 36, 10), KnotAxis("ahead", 0, 12, 9)
_FAR_PAIR_AXES = (
    _create_distance_axis(10),
    *_create_direction_axes(7, 10),
    *_create_direction_axes(6, 8, "partner_"),
)
_NEAR_PAIR_AXES = (
    _create_distance_axis(5),
    *_create_direction_axes(5, 6),
    *_create_direction_axes(5, 6, "partner_"),
)
_ATOM_AXES = (
    KnotAxis("atom", 0, len(FRAME_ATOM_NAMES) - 1, len(FRAME_ATOM_NAMES)),
    _create_distance_axis(9, 2, "atoms"),
)
# Local terms are down-weighted, because an unfolded chain and an incorrect model both retain part
# of a residue's local preferences.
_LOCAL_TERM_WEIGHT = 0.5

COMPOSITION_SPEC = TermSpec(CompositionForm(), 1.0)  # included in every fit
TERM_SPECS = {
    "torsion": TermSpec(
        GridForm("residues", 1, _TORSION_AXES), 1.6, {"phi": 30, "psi": 30}, _LOCAL_TERM_WEIGHT
    ),
    "burial": TermSpec(GridForm("residues", 1, _BURIAL_AXES), 1.0, {"neighbours": 12, "ahead": 4}),
    "distance": TermSpec(
        GridForm("pairs", 2, (_create_distance_axis(19),), "far"), 0.3, {"distance": 1.5}
    ),
    "separation": TermSpec(
        GridForm(
            "pairs",
            2,
            (
                KnotAxis("separation", 1, MIN_FAR_SEPARATION - 1, MIN_FAR_SEPARATION - 1),
                _create_distance_axis(7),
            ),
            "near",
        ),
        0.3,
        {"separation": 0.75, "distance": 2},
    ),
    "direction": TermSpec(
        GridForm("pairs", 2, (_create_distance_axis(10), *_create_direction_axes(7, 8)), "far"),
        0.2,
        _create_length_scales(1.5, 35, 45),
    ),
    "orientation": TermSpec(
        GridForm("pairs", 1, _FAR_PAIR_AXES, "far"), 0.45, _create_length_scales(1.5, 30, 40)
    ),
    "local": TermSpec(
        GridForm(
            "pairs",
            1,
            (
                KnotAxis(
                    "separation",
                    1 - MIN_FAR_SEPARATION,
                    MIN_FAR_SEPARATION - 1,
                    2 * MIN_FAR_SEPARATION - 1,
                ),
                *_NEAR_PAIR_AXES,
            ),
            "near",
        ),
        1.0,
        {"separation": 0.75} | _create_length_scales(2, 40, 50),
        _LOCAL_TERM_WEIGHT,
    ),
    "atoms": TermSpec(
        GridForm("atoms", 1, (*_ATOM_AXES, *_create_direction_axes(10, 16)), "far"),
        0.8,
        {"atom": 0.5} | _create_length_scales(1, 20, 25),
    ),
    "packing": TermSpec(GridForm("pairs", 0, _FAR_PAIR_AXES, "far"), weight=0.05),
    "ramachandran": TermSpec(GridForm("residues", 0, _TORSION_AXES), weight=0.1),
    "unfolded": TermSpec(CompositionForm()),
}
ORIENTED_TERM_NAMES = tuple(TERM_SPECS)
TERM_NAMES = ("contacts", "fields", *TERM_SPECS)


def parse_term_names(terms: str | Sequence[str]) -> tuple[str, ...]:
    """Parse `terms`, such as "distance+direction", into names in the order of TERM_NAMES.

    The alias "oriented" expands to ORIENTED_TERM_NAMES.
    """
    text = terms if isinstance(terms, str) else " ".join(map(str, terms))
    requested_names = set(re.split(r"[\s,+]+", text.casefold())) - {""}
    if unknown_names := sorted(requested_names - {*TERM_NAMES, "oriented"}):
        raise InputError(
            f"`terms` has the unknown name {unknown_names[0][:40]!r}; the terms are "
            f"{', '.join(TERM_NAMES)}. The alias 'oriented' selects all terms except 'contacts' "
            "and 'fields'." + format_suggestion(unknown_names[0], [*TERM_NAMES, "oriented"])
        )
    if "oriented" in requested_names:
        requested_names |= set(ORIENTED_TERM_NAMES)
    if not requested_names:
        raise InputError(f"terms must name at least one term, got {terms!r}.")
    return tuple(term_name for term_name in TERM_NAMES if term_name in requested_names)


def build_term_specs(
    term_names: Sequence[str], rule: ContactRule, schemes: ClassSchemes
) -> dict[str, TermSpec]:
    """Return the spec of each term in `term_names`, followed by the composition term's spec.

    `rule` applies only to the terms "contacts" and "fields", and `schemes` only to "fields".
    """
    rule_specs = {
        "contacts": TermSpec(ContactForm(rule, ()), 0.5),
        "fields": TermSpec(FieldForm(rule, schemes), 1.0),
    }
    available_specs = rule_specs | TERM_SPECS
    return {term_name: available_specs[term_name] for term_name in term_names} | {
        "composition": COMPOSITION_SPEC
    }
