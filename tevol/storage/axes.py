"""Declare the axes of a sweep's grid, and validate the values that a spec gives for them.

A validator returns the canonical form of one value, or raises `ValueError`. Its message is a
predicate such as "has -5; temperatures must be positive", which `Spec` prefixes with the key.
"""

import math
import numbers
import os
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

from tevol.errors import InputError
from tevol.model.composition import BUILT_IN_COMPOSITIONS, FREE_COMPOSITION
from tevol.model.conformation import MAX_LENGTH, MIN_COMPACT_LENGTH
from tevol.model.phylogeny import NO_TREE, normalize_tree_name

MAX_CELL_COUNT = 10**6
MAX_SELECTION = 10**5
_MAX_INT64 = 2**63 - 1


@dataclass(frozen=True)
class Axis:
    """An axis is a key of a spec's grid, and a dimension of the sweep's dataset."""

    description: str  # stored as the coordinate's `long_name`
    dtype: Any
    validator: Callable[[Any], Any]
    unpoolable_reason: str | None  # None if contact counts may be summed along the axis
    default_values: tuple[Any, ...] | None = None  # None if the axis is required
    content_variable: str | None = None  # the variable that holds what each label refers to
    is_repeat: bool = False  # the labels are repeats, so a median over them is meaningful
    is_optional: bool = False  # the dataset has this dimension only if the spec sets the axis
    max_value_count: int = MAX_CELL_COUNT


def is_number(value: Any) -> bool:
    """Return whether `value` is a real number and not a boolean."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def create_validation_error(value: Any, requirement: str) -> ValueError:
    """Create the error "has VALUE; REQUIREMENT", which `Spec` prefixes with the invalid key."""
    formatted_value = f"the string {value!r}" if isinstance(value, str) else value
    return ValueError(f"has {formatted_value}; {requirement}")


def create_integer_validator(
    description: str, min_value: int = 0, max_value: int = _MAX_INT64
) -> Callable[[Any], int]:
    """Create a validator of integers from `min_value` to `max_value`, inclusive.

    `description` names the value in the error message.
    """

    def validate_integer(value: Any) -> int:
        if not (is_number(value) and min_value <= value <= max_value and value == int(value)):
            formatted_max = "2^63 - 1" if max_value == _MAX_INT64 else f"{max_value:,}"
            raise create_validation_error(
                value, f"{description} must be an integer from {min_value} to {formatted_max}"
            )
        return int(value)

    return validate_integer


def validate_temperature(value: Any) -> float:
    """Return `value` as a float, if it is a positive number below 1e300, the overflow limit."""
    if not (is_number(value) and abs(value) < 1e300):
        raise create_validation_error(value, "temperatures must be finite numbers")
    if value <= 0:
        raise create_validation_error(value, "temperatures must be positive")
    return float(value)


def _validate_T_evol(value: Any) -> float:
    """Return `value` as a float, if it is a positive number below 1e300, or infinity."""
    if is_number(value) and value == math.inf:
        return math.inf
    if not (is_number(value) and abs(value) < 1e300):
        raise create_validation_error(value, "temperatures must be numbers, or inf with no quotes")
    return validate_temperature(value)


def _validate_selection(value: Any) -> float:
    """Return `value` as a float, if it is an exponent of P_nat from 0 to `MAX_SELECTION`."""
    if not (is_number(value) and 0 <= value <= MAX_SELECTION):
        raise create_validation_error(
            value, f"the exponent of P_nat must be a number from 0 to {MAX_SELECTION:,}"
        )
    return float(value) + 0.0  # normalizes -0.0 to 0.0


def _validate_phylogeny(value: Any) -> str:
    """Return the canonical name of a built-in tree, or the path of a Newick file."""
    tree_name = validate_name_or_path(value)
    try:
        return normalize_tree_name(tree_name)
    except InputError as error:
        # `error` starts with the tree name, and `Spec` prefixes the key "grid.phylogeny".
        raise ValueError(f"has {str(error).rstrip('.')}") from None


def validate_name_or_path(value: Any) -> str:
    """Return `value` as a string, if it is a string or path that is not blank."""
    if not (isinstance(value, str | os.PathLike) and os.fspath(value).strip()):
        raise create_validation_error(value, "expected a name or a file path, in quotes")
    return str(os.fspath(value))


def _validate_conformation(value: Any) -> int | str:
    """Return the number of a compact lattice conformation, or the path of a file."""
    if is_number(value):
        return create_integer_validator("a conformation number")(value)
    return validate_name_or_path(value)


def _validate_composition(value: Any) -> str:
    """Return the lowercase name of a built-in composition, or the path of a file."""
    composition_name = validate_name_or_path(value)
    is_built_in = composition_name.casefold() in (FREE_COMPOSITION, *BUILT_IN_COMPOSITIONS)
    return composition_name.casefold() if is_built_in else composition_name


# The order of the keys is the order of a dataset's dimensions.
AXES = {
    "matrix": Axis(
        "contact matrix",
        str,
        validate_name_or_path,
        content_variable="epsilon_true",
        unpoolable_reason="different matrices have no common true matrix to recover",
    ),
    "T_evol": Axis("evolutionary temperature", "float64", _validate_T_evol, unpoolable_reason=None),
    "composition": Axis(
        "constraint on composition",
        str,
        _validate_composition,
        default_values=(FREE_COMPOSITION,),
        content_variable="residues",
        unpoolable_reason="different compositions have no common chemical potential",
    ),
    "length": Axis(
        "chain length",
        "int64",
        create_integer_validator("a length", MIN_COMPACT_LENGTH, MAX_LENGTH),
        default_values=(),
        unpoolable_reason=None,
    ),
    "conformation": Axis(
        "conformation number",
        "int64",
        _validate_conformation,
        default_values=(0,),
        content_variable="contacts",
        unpoolable_reason=None,
        is_repeat=True,
    ),
    "replica": Axis(
        "independent repeat",
        "int64",
        create_integer_validator("a replica"),
        default_values=(0,),
        unpoolable_reason=None,
        is_repeat=True,
    ),
    "selection": Axis(
        "power of P_nat in a sequence's weight",
        "float64",
        _validate_selection,
        default_values=(0.0,),
        unpoolable_reason=None,
        is_optional=True,
    ),
    "phylogeny": Axis(
        "tree that relates the sequences of a family",
        str,
        _validate_phylogeny,
        default_values=(NO_TREE,),
        content_variable="tree",
        unpoolable_reason=None,
        is_optional=True,
        max_value_count=1000,
    ),
    "N_seq": Axis(
        "number of sequences",
        "int64",
        create_integer_validator("N_seq", 1, 10**9),
        unpoolable_reason="its values are prefixes of one ensemble",
        max_value_count=100,
    ),
}


def get_cell_dims(dim_names: Container[Any]) -> tuple[str, ...]:
    """Return the axes in `dim_names` that index cells (all but N_seq), in dimension order."""
    return tuple(dim for dim in AXES if dim in dim_names and dim != "N_seq")


UNPOOLABLE_REASONS = {
    dim: axis.unpoolable_reason for dim, axis in AXES.items() if axis.unpoolable_reason
}
POOLABLE_DIMS = tuple(dim for dim in AXES if dim not in UNPOOLABLE_REASONS)
REPEAT_DIMS = tuple(dim for dim, axis in AXES.items() if axis.is_repeat)
