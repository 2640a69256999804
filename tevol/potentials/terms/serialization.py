"""Convert between a `Term` and a labelled DataArray whose dimensions and attrs specify its form."""

from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from tevol.alphabet import ALPHABET_SIZE, AMINO_ACIDS
from tevol.errors import InputError, format_suggestion
from tevol.potentials.terms.forms import (
    SEPARATION_RANGES,
    CompositionForm,
    ContactForm,
    FieldForm,
    GridForm,
    KnotAxis,
    TermForm,
)
from tevol.potentials.terms.geometry import (
    COORDINATE_NAMES,
    MAX_DISTANCES,
    MIN_FAR_SEPARATION,
    PERIODIC_COORDINATES,
    POLAR_COORDINATES,
)
from tevol.potentials.terms.term import Term
from tevol.potentials.terms.view import FRAME_ATOM_NAMES
from tevol.structures.contacts import ContactRule
from tevol.structures.residue_classes import parse_class_schemes

AMINO_ACID_DIMS = ("letter", "partner")  # the amino acids of the site and of its partner
COORDINATE_UNITS = {"distance": "Å"} | dict.fromkeys(
    POLAR_COORDINATES + PERIODIC_COORDINATES, "degrees"
)
MAX_TABLE_SIZE = 50_000_000  # values
_TABLE_ATTRIBUTES = {"over", "apart", "weight", "atoms", "cutoff", "separation", "classes"}
_OVER_CHOICES = (*COORDINATE_NAMES, "sequence", "contacts", "classes")


def _get_table_labels(form: TermForm) -> dict[str, Any]:
    """Return the labels of each dimension of the table of `form`, with the amino acids last."""
    return form.labels | dict.fromkeys(AMINO_ACID_DIMS[: form.amino_acid_dim_count], AMINO_ACIDS)


def convert_term_to_table(term: Term, term_name: str) -> xr.DataArray:
    """Copy `term` to a DataArray named `term_name`, with its form and weight in attrs."""
    coords = {
        dim: (
            dim,
            list(labels),
            {"units": COORDINATE_UNITS[dim]} if dim in COORDINATE_UNITS else {},
        )
        for dim, labels in _get_table_labels(term.form).items()
    }
    energies = term.values.reshape(
        term.form.shape + (ALPHABET_SIZE,) * term.form.amino_acid_dim_count
    ).copy()
    return xr.DataArray(
        energies, coords, list(coords), term_name, term.form.attrs | {"weight": term.weight}
    )


def convert_table_to_term(table: xr.DataArray, error_prefix: str) -> Term:
    """Validate `table` and convert it to a `Term`. Error messages start with `error_prefix`."""
    try:
        return _parse_term(table)
    except InputError as error:
        raise InputError(f"{error_prefix}: {error}") from None


def _parse_term(table: xr.DataArray) -> Term:
    """Validate the labels and values of `table`, and return it as a `Term` in canonical order."""
    if not isinstance(table, xr.DataArray):
        raise InputError(
            "a term must be an xarray.DataArray, as in a potential's `tables`, got "
            f"{type(table).__name__}."
        )
    if table.size > MAX_TABLE_SIZE:
        raise InputError(
            f"the term's table has {table.size:,} values; the limit is {MAX_TABLE_SIZE:,}."
        )
    if unlabelled_dims := [dim for dim in table.dims if dim not in table.indexes]:
        raise InputError(
            f"the table's dimension {unlabelled_dims[0]} has no coordinates; add coordinates "
            "with `assign_coords`."
        )
    form = _parse_form(table)
    labels_by_dim = _get_table_labels(form)
    if set(table.dims) != set(labels_by_dim):
        raise InputError(
            f"the table's dimensions must be {', '.join(labels_by_dim)}, got {list(table.dims)}."
        )
    categorical_labels = {
        dim: list(labels) for dim, labels in labels_by_dim.items() if isinstance(labels[0], str)
    }
    for dim, expected_labels in categorical_labels.items():
        if sorted(map(str, table.indexes[dim])) != sorted(expected_labels):
            raise InputError(
                f"the dimension {dim} must have each of the labels {', '.join(expected_labels)} "
                f"exactly once, got {', '.join(map(str, table.indexes[dim]))[:200]}."
            )
    energies = table.sel(categorical_labels).transpose(*labels_by_dim).to_numpy()
    weight = table.attrs.get("weight", 1)
    if not _is_real_and_finite(energies):
        raise InputError(
            "the table's values must all be finite numbers, got NaN, infinite or non-real values "
            f"(dtype {energies.dtype})."
        )
    if not _is_real_and_finite(np.asarray(weight)):
        raise InputError(f'attrs["weight"] must be a finite number, got {weight!r}.')
    if form.is_symmetric and form.amino_acid_dim_count:
        transposed = energies.swapaxes(-2, -1)
        if "class" in labels_by_dim:
            transposed = transposed.swapaxes(0, 1)
        if not np.allclose(energies, transposed):
            raise InputError(
                "the table must be symmetric in the dimensions 'letter' and 'partner', because "
                "each residue pair is counted once; the table differs from its transpose by up to "
                f"{np.abs(energies.astype(float) - transposed).max():g}."
            )
    shape = (form.cell_count,) + (ALPHABET_SIZE,) * form.amino_acid_dim_count
    return Term(form, np.array(energies, float, order="C").reshape(shape), float(weight))


def _is_real_and_finite(values: NDArray[Any]) -> bool:
    return values.dtype.kind in "iuf" and bool(np.isfinite(values).all())


def _parse_form(table: xr.DataArray) -> TermForm:
    """Build the `TermForm` (functional form) that the attrs and dimensions of `table` specify."""
    attrs = table.attrs
    item_type = attrs.get("over")
    if item_type not in _OVER_CHOICES:
        raise InputError(
            'attrs["over"] specifies what the term sums over, and must be one of '
            f"{', '.join(_OVER_CHOICES)}, got {item_type!r}."
        )
    # User-defined attributes, such as units, are allowed unless they look like misspellings.
    for key in attrs.keys() - _TABLE_ATTRIBUTES:
        if suggestion := format_suggestion(str(key), _TABLE_ATTRIBUTES):
            raise InputError(f"the table's attrs have the unknown key {key!r}.{suggestion}")
    if item_type == "sequence":
        return CompositionForm()
    if item_type in ("contacts", "classes"):
        rule = ContactRule.of(*map(attrs.get, ("atoms", "cutoff", "separation")))
        form_class = ContactForm if item_type == "contacts" else FieldForm
        return form_class(rule, parse_class_schemes(attrs.get("classes", "")))
    separation_range = attrs.get("apart", "any")
    if separation_range not in SEPARATION_RANGES:
        raise InputError(
            f'attrs["apart"] must be one of {", ".join(SEPARATION_RANGES)}, got '
            f"{separation_range!r}."
        )
    axes = tuple(
        _parse_axis(table, str(dim), item_type) for dim in table.dims if dim not in AMINO_ACID_DIMS
    )
    if not axes:
        raise InputError(
            f"a term with over={item_type!r} needs at least one of the dimensions "
            f"{', '.join(COORDINATE_NAMES[item_type])}, got {list(table.dims)}."
        )
    if "separation" in table.dims and separation_range != "near":
        raise InputError(
            'a term with the dimension "separation" needs attrs["apart"] = "near", got '
            f"{separation_range!r}."
        )
    if item_type == "atoms" and separation_range != "far":
        raise InputError(
            f'a term with over="atoms" needs attrs["apart"] = "far", got {separation_range!r}.'
        )
    amino_acid_dim_count = 2 if "partner" in table.dims else int("letter" in table.dims)
    if item_type == "residues" and amino_acid_dim_count == 2:
        raise InputError(
            "a term with over='residues' cannot have the dimension 'partner', got "
            f"{list(table.dims)}."
        )
    return GridForm(item_type, amino_acid_dim_count, axes, separation_range)


def _parse_axis(table: xr.DataArray, dim: str, item_type: str) -> KnotAxis:
    """Return the `KnotAxis` of the dimension `dim` of `table`, validated for `item_type`."""
    coordinate_names = COORDINATE_NAMES[item_type]
    if dim not in coordinate_names:
        raise InputError(
            f"the dimension {dim!r} is invalid for a term with over={item_type!r}; expected one of "
            f"{', '.join(coordinate_names)}."
            + format_suggestion(dim, [*coordinate_names, *AMINO_ACID_DIMS])
        )
    if dim == "atom":
        return KnotAxis(dim, 0, len(FRAME_ATOM_NAMES) - 1, len(FRAME_ATOM_NAMES))
    knots = table[dim].to_numpy()
    if len(knots) < 2 or knots.dtype.kind not in "iuf":
        raise InputError(
            f"the dimension {dim!r} needs at least two numeric knots, got {len(knots)} of dtype "
            f"{knots.dtype}."
        )
    start, stop = (
        (-180, 180) if dim in PERIODIC_COORDINATES else (float(knots[0]), float(knots[-1]))
    )
    axis = KnotAxis(dim, start, stop, len(knots))
    if not (axis.stop > axis.start and np.allclose(axis.knots, knots, atol=1e-4)):
        periodic_range = ", from -180 to 180 exclusive" if axis.is_periodic else ""
        raise InputError(
            f"the knots of {dim} must increase in equal steps{periodic_range}, got "
            f"{np.array2string(knots, threshold=12, max_line_width=1000)}."
        )
    if dim in POLAR_COORDINATES and (axis.start, axis.stop) != (0, 180):
        raise InputError(
            f"the knots of {dim!r} must range from 0 to 180 degrees, got {start:g} to {stop:g}."
        )
    if dim == "distance" and axis.stop > MAX_DISTANCES[item_type]:
        raise InputError(
            f"the knots of 'distance' must not exceed {MAX_DISTANCES[item_type]:g} Å for a term "
            f"with over={item_type!r}, got {stop:g}."
        )
    if dim == "separation" and axis.stop != MIN_FAR_SEPARATION - 1:
        raise InputError(
            f"the knots of 'separation' must end at {MIN_FAR_SEPARATION - 1}, got {stop:g}."
        )
    return axis
