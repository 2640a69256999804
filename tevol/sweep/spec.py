"""Define and validate a spec: the grid of cells that a sweep samples, and its settings.

A validator's `ValueError` is a predicate such as "has -5; ...". `_describe_validation_error`
prefixes it with the key.
"""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, Self

import pydantic
from pydantic import BeforeValidator

from tevol.errors import InputError, format_suggestion
from tevol.io.toml import read_toml
from tevol.storage.axes import (
    AXES,
    MAX_CELL_COUNT,
    Axis,
    create_integer_validator,
    create_validation_error,
    get_cell_dims,
    is_number,
    validate_name_or_path,
    validate_temperature,
)

ESTIMATED_THRESHOLD = "estimated"  # this value of E_c requests the random energy model's estimate


def _validate_threshold(value: Any) -> float | str | None:
    """Return the canonical form of E_c: a finite float, `ESTIMATED_THRESHOLD` or None."""
    if isinstance(value, str) and value.strip().casefold() in (ESTIMATED_THRESHOLD, "rem"):
        return ESTIMATED_THRESHOLD
    if value is not None and not (is_number(value) and abs(value) < 1e300):
        raise create_validation_error(
            value, f'expected one finite number, or "{ESTIMATED_THRESHOLD}"'
        )
    return None if value is None else float(value) + 0.0  # normalizes -0.0 to 0.0


def _make_optional_validator(validator: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Wrap `validator` so that it also accepts None."""
    return lambda value: None if value is None else validator(value)


def _create_axis_field(axis: Axis) -> Any:
    """Create the pydantic field of `axis`, which accepts one value or several distinct values."""

    def validate_values(raw_values: Any) -> tuple[Any, ...]:
        """Return `raw_values` as a tuple of distinct, canonical values of `axis`.

        `Spec` prefixes each error message with the key of the axis, such as "grid.T_evol".
        """
        raw_values = raw_values.tolist() if hasattr(raw_values, "tolist") else raw_values
        if isinstance(raw_values, str | dict) or not isinstance(raw_values, Iterable):
            raw_values = [raw_values]
        # A range stays lazy, so that a huge one is rejected without being allocated.
        raw_values = raw_values if isinstance(raw_values, range) else list(raw_values)
        if len(raw_values) > axis.max_value_count:
            raise ValueError(
                f"has {len(raw_values):,} values; the limit is {axis.max_value_count:,}"
            )
        values = tuple(map(axis.validator, raw_values))
        if not values:
            raise ValueError("is empty; expected at least one value")
        most_common_value, occurrence_count = Counter(values).most_common(1)[0]
        if occurrence_count > 1:
            raise ValueError(f"has {most_common_value} more than once; use `replica` for repeats")
        return values

    field_type = Annotated[tuple[Any, ...], BeforeValidator(validate_values)]
    # pydantic takes (type, default), where the default `...` marks a required field.
    return field_type, ... if axis.default_values is None else axis.default_values


class _AxesBase(pydantic.BaseModel):
    """This base class of `Axes` holds the logic that involves more than one axis."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True)

    @pydantic.model_validator(mode="after")
    def _validate_axis_combination(self) -> Self:
        """Check that `conformation` and `length` are compatible, and limit the cell count.

        `Spec` prefixes each error message with the key "grid".
        """
        labels = dict(self)
        paths = [value for value in labels["conformation"] if isinstance(value, str)]
        if paths and len(paths) < len(labels["conformation"]):
            raise ValueError(
                f"has both numbers and file paths (such as {paths[0]}) in `conformation`; use "
                "only numbers or only file paths"
            )
        if paths and labels["length"]:
            raise ValueError(
                f"sets `length`, but the conformation file {paths[0]} determines the chain "
                "length; remove `length`"
            )
        if not paths and not labels["length"]:
            raise ValueError(
                "has no `length`, which numbered conformations require; set `length`, or set "
                "`conformation` to file paths"
            )
        cell_count = math.prod(len(labels[dim]) or 1 for dim in get_cell_dims(labels))
        if cell_count > MAX_CELL_COUNT:
            raise ValueError(
                f"has {cell_count:,} cells; the limit is {MAX_CELL_COUNT:,}, so split the sweep"
            )
        return self

    @pydantic.model_serializer
    def _serialize_axes(self) -> dict[str, Any]:
        """Serialize the axes, omitting each optional axis that was not set explicitly."""
        explicit_dims = self.model_fields_set
        return {
            dim: values for dim, values in self if dim in explicit_dims or not AXES[dim].is_optional
        }


_AXIS_FIELDS = {dim: _create_axis_field(axis) for dim, axis in AXES.items()}
Axes: Any = pydantic.create_model("Axes", __base__=_AxesBase, __module__=__name__, **_AXIS_FIELDS)


class Spec(pydantic.BaseModel):
    """A spec describes a sweep: which cells to sample, and with which settings.

    Every combination of the values in `grid` is sampled. A spec has the same keys as its TOML file,
    is validated on construction, and is immutable.

    Parameters
    ----------
    seed
        A non-negative integer, 0 by default. The seed and a cell's axis values determine that
        cell's sequences.
    standardize
        Whether to shift and scale each matrix to mean 0 and sd 30 over its 210 distinct entries;
        True by default. Energies and temperatures are in the units of the matrix after any scaling.
    E_c
        An energy threshold: only sequences whose native energy is below it are sampled.
        "estimated" uses the result of `threshold`. By default there is no threshold. It cannot be
        combined with `selection`.
    T_fold
        The temperature at which P_nat is evaluated, where P_nat is the native fold's fraction of a
        sequence's total Boltzmann weight. The default is the sd of each matrix.
    competitors
        A file of the folds that compete with the native fold in P_nat, with the moves or
        coordinates of one fold per line. The default is all compact folds, or a sample of them for
        a long chain.
    grid
        A dict that maps each axis to one value or a list of values. The axes are:

        `matrix` (required)
            "MJ", "MJ2" or "MJ96" of Miyazawa and Jernigan; "gaussian:SEED" for independent normal
            entries; an AAindex3 accession; or a file with a table labelled by amino acid.
        `T_evol` (required)
            Evolutionary temperatures. They are positive, and may be infinite.
        `N_seq` (required)
            Numbers of sequences, up to 10^9. They are prefixes of one ensemble, so the largest
            determines the sampling time.
        `length`
            Chain lengths, from 8 to 1,000. It is required for numbered conformations, and is not
            allowed with conformation files.
        `conformation`
            Integers, each of which identifies one compact lattice fold of each length; 0 by
            default. Alternatively, files of lattice coordinates, of moves, or of a real structure,
            as in "7rsa.pdb:A".
        `composition`
            "free", the default, allows any amino acid at each site. "uniform", "natural" or a file
            of frequencies fixes the count of each amino acid in every sequence.
        `replica`
            Labels of independent repeats; 0 by default. [0, 1, 2] gives three, and 3 gives one.
        `selection`
            Exponents of P_nat, from 0 to 100,000. A sequence has the weight
            exp(-E/T_evol) P_nat^selection.
        `phylogeny`
            Trees that relate the sequences: "none"; "star:N:d" or "binary:N:d", with N leaves and
            branches of d substitutions per site; or a Newick file.

        `selection` and `phylogeny` are dimensions of the dataset only if `grid` sets them.

    Raises
    ------
    InputError
        If a key is unknown or missing, or a value is invalid. Files are not read until `plan` or
        `run`.

    See Also
    --------
    Spec.from_toml : Read a spec from its file.
    plan : Estimate the cost of the sweep.
    run : Sample the sweep.

    Examples
    --------
    >>> grid = {"matrix": ["MJ2", "gaussian:1"], "T_evol": [30, 50], "length": 27, "N_seq": 1000}
    >>> spec = tevol.Spec(seed=1, grid=grid)
    >>> spec.axes["T_evol"]
    [30.0, 50.0]
    """

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True)

    seed: Annotated[int, BeforeValidator(create_integer_validator("the seed"))] = 0
    standardize: pydantic.StrictBool = True
    E_c: Annotated[float | str | None, BeforeValidator(_validate_threshold)] = None
    T_fold: Annotated[
        float | None, BeforeValidator(_make_optional_validator(validate_temperature))
    ] = None
    competitors: Annotated[
        str | None, BeforeValidator(_make_optional_validator(validate_name_or_path))
    ] = None
    grid: Axes
    _base_directory: Path = pydantic.PrivateAttr(default_factory=Path.cwd)

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except pydantic.ValidationError as error:
            raise InputError(_describe_validation_error(error)) from None
        if self.E_c is not None and any(self.grid.selection):
            raise InputError(
                "E_c and selection are mutually exclusive ways to require that sequences fold; got "
                f"E_c={self.E_c!r} and selection={max(self.grid.selection):g}. Set only one."
            )

    @classmethod
    def from_toml(cls, path: str | os.PathLike[str]) -> Self:
        """Read a spec from a TOML file, such as the one that `tevol example` prints.

        Parameters
        ----------
        path
            The path of the file. Relative paths in the file are resolved against its directory.

        Returns
        -------
        Spec
            The validated spec.

        Examples
        --------
        >>> tevol.Spec.from_toml("sweep.toml").axes["matrix"]
        ['gaussian:1', 'MJ2']
        """
        expanded_path = Path(path).expanduser()
        fields = read_toml(expanded_path, str(path), hint=" `tevol example` prints a valid spec.")
        try:
            spec = cls(**fields)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        spec._base_directory = expanded_path.absolute().parent
        return spec

    @property
    def axes(self) -> dict[str, list[Any]]:
        """A dict that maps each axis of the sweep to the list of its values, including defaults."""
        return {dim: list(values) for dim, values in self.grid.model_dump().items()}

    @property
    def folder(self) -> Path:
        """The base directory of the spec's relative paths.

        It is the directory of the TOML file, or else the working directory at construction.
        """
        return self._base_directory


def _describe_validation_error(error: pydantic.ValidationError) -> str:
    """Describe the most relevant failure in `error`, starting with its dotted key."""
    # A misspelled key also causes a missing key, so an unknown key takes precedence.
    error_detail = min(error.errors(), key=lambda candidate: candidate["type"] != "extra_forbidden")
    dotted_key = ".".join(map(str, error_detail["loc"]))
    match error_detail["type"]:
        case "extra_forbidden":
            return f"{dotted_key} is not a known key.{_suggest_key(error_detail['loc'])}"
        case "missing":
            return f"{dotted_key} is missing. `tevol example` prints a full spec."
        case "value_error":
            return f"{dotted_key} {error_detail['ctx']['error']}."
        case "bool_type":
            return f"{dotted_key} has {error_detail['input']!r}; it must be true or false."
        case _:
            return (
                f"{dotted_key} has {error_detail['input']!r}; it must be a table with the "
                "header [grid]."
            )


def _suggest_key(key_path: tuple[int | str, ...]) -> str:
    """Return advice, with a leading space, on how to correct the unknown key at `key_path`."""
    key = str(key_path[-1])
    is_in_grid = len(key_path) > 1
    current_model, other_model = (Axes, Spec) if is_in_grid else (Spec, Axes)
    if key in other_model.model_fields:
        return f" Move it {'above' if is_in_grid else 'under'} the line [grid]."
    if key.casefold() in {"t", "temp", "temperature", "temperatures"}:
        intended_key = "T_evol"
    elif key.casefold() in {"ec", "e_c", "threshold"} and not is_in_grid:
        intended_key = "E_c"
    elif key.casefold() in {"tree", "trees"} and is_in_grid:
        intended_key = "phylogeny"
    else:
        intended_key = key
    return (
        format_suggestion(intended_key, current_model.model_fields)
        or f" The keys are {', '.join(current_model.model_fields)}."
    )
