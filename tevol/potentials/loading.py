"""Load a potential from a built-in name, a published matrix, a file or an in-memory object."""

import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from aaindex import aaindex3

from tevol.alphabet import AMINO_ACIDS
from tevol.errors import InputError, emit_warning, format_suggestion
from tevol.io.delimited import read_text
from tevol.model.matrices import (
    MATRIX_ALIASES,
    UNNAMED_MATRIX_LABEL,
    describe_published_matrix,
    load_matrix,
    load_published_matrix,
    resolve_matrix,
)
from tevol.potentials.contact_potential import (
    MAX_POTENTIAL_FILE_BYTES,
    ContactPotential,
    is_potential_text,
    label_by_flavor,
    parse_potential,
)
from tevol.potentials.inferred import load_inference_result, load_matrix_file
from tevol.potentials.potential import (
    NETCDF_SUFFIX,
    Potential,
    build_potential_from_tables,
    read_netcdf_potential,
)
from tevol.progress import report_progress
from tevol.structures.contacts import ContactRule
from tevol.structures.residue_classes import SCHEMES_BY_FLAVOR_COUNT, format_class_schemes

# The rule and the schemes of the eight potentials of Jha, Vishveshwara and Banavar (2010), by name.
PAPER_POTENTIAL_SETTINGS = {
    f"{atoms}{flavor_count}": (ContactRule.of(atoms), schemes)
    for atoms in ("CA", "heavy")
    for flavor_count, schemes in SCHEMES_BY_FLAVOR_COUNT.items()
}
ORIENTED_POTENTIAL_NAME = "oriented"
BUILT_IN_POTENTIAL_NAMES = (ORIENTED_POTENTIAL_NAME, "design", "fold", *PAPER_POTENTIAL_SETTINGS)
PotentialSource = (
    str | os.PathLike[str] | Potential | pd.DataFrame | xr.Dataset | Mapping[str, xr.DataArray]
)


def resolve_built_in_name(potential_name: str) -> str:
    """Return the canonical spelling of the case-insensitive built-in `potential_name`."""
    for canonical_name in BUILT_IN_POTENTIAL_NAMES:
        if canonical_name.casefold() == potential_name.casefold():
            return canonical_name
    raise InputError(
        f"There is no built-in potential {potential_name}; expected one of "
        f"{', '.join(BUILT_IN_POTENTIAL_NAMES)}."
        + format_suggestion(potential_name, BUILT_IN_POTENTIAL_NAMES)
    )


def read_built_in_text(potential_name: str) -> str:
    """Read the CSV file of the built-in contact potential with the canonical `potential_name`."""
    return (
        resources.files(__package__)
        .joinpath("builtin", f"{potential_name}.csv")
        .read_text(encoding="utf-8")
    )


@functools.cache
def _load_oriented_potential() -> Potential:
    """Read the built-in potential "oriented" from the package's NetCDF file."""
    with resources.as_file(
        resources.files(__package__) / "builtin" / f"{ORIENTED_POTENTIAL_NAME}{NETCDF_SUFFIX}"
    ) as path:
        return read_netcdf_potential(path, ORIENTED_POTENTIAL_NAME)


def list_built_in_potentials() -> pd.DataFrame:
    """List each built-in potential with its estimator, and any contact rule and classes."""
    rows = []
    for potential in map(load_potential, BUILT_IN_POTENTIAL_NAMES):
        settings = (
            vars(potential.rule) | {"classes": format_class_schemes(potential.classes)}
            if isinstance(potential, ContactPotential)
            else {}
        )
        rows.append({"name": potential.name, **settings, "estimator": potential.about["estimator"]})
    # The last row is a contact potential, so it has every column in the right order.
    return pd.DataFrame(rows, columns=list(rows[-1])).astype({"separation": "Int64"})


@report_progress
def load_potential(
    potential: PotentialSource,
    *,
    atoms: str | None = None,
    cutoff: float | None = None,
    separation: int | None = None,
) -> Potential:
    """Load a built-in potential, a published matrix or a file, in its original units.

    Parameters
    ----------
    potential
        One of these:

        - "oriented", which depends on distances and directions, for `rank` and `mutate`.
        - "design" or "fold", the best contact potentials against shuffled sequences and against
          threadings.
        - "CA20", "CA60", "CA100", "CA300", or "heavy20" to "heavy300": the eight potentials of Jha,
          Vishveshwara and Banavar (2010), named by their atoms and their number of flavors.
        - A plain matrix: "MJ", "MJ2", "MJ96", an AAindex3 accession, or a 20 x 20 table labelled by
          amino acid, in a file or a DataFrame.
        - A .csv or .nc file that tevol wrote, a `Potential`, or a dict of terms such as a
          potential's `tables`.
        - The result of `infer`, or the matrix file of `tevol infer`. The potential has the fit's
          contact rule and any site fields. With site fields, it scores only the fitted protein.
    atoms, cutoff, separation
        The contact rule for a plain matrix such as MJ96, which has none: the atoms ("CA", "CB",
        "built-CB" or "heavy"), their maximum distance in Å, and the minimum sequence separation
        in residues. The default is "CA", 6.5 and 2; see `ContactRule`. For a potential that has a
        rule, a different rule is an error.

    Returns
    -------
    Potential
        It is a `ContactPotential` unless it is a sum of terms. The built-ins are in kT, and a plain
        matrix is not scaled.

    See Also
    --------
    derive : Derive a potential from your own structures.

    Examples
    --------
    >>> tevol.load_potential("MJ96", atoms="CB")
    <Potential MJ96: CB atoms within 8 Å, 2 or more apart>
    """
    if isinstance(potential, str | os.PathLike):
        potential = _load_potential_by_name(
            os.fspath(potential), ContactRule.of(atoms, cutoff, separation)
        )
    elif isinstance(potential, xr.Dataset) and "epsilon_filled" in potential:
        potential = load_inference_result(potential, ContactRule.of(atoms, cutoff, separation))
    elif isinstance(potential, Mapping):
        potential = build_potential_from_tables(
            {str(term_name): table for term_name, table in potential.items()},
            UNNAMED_MATRIX_LABEL,
            {},
        )
    elif not isinstance(potential, Potential):
        epsilon = resolve_matrix(potential, standardize=False).to_numpy()
        rule = ContactRule.of(atoms, cutoff, separation)
        potential = ContactPotential(UNNAMED_MATRIX_LABEL, rule, (), label_by_flavor(epsilon, ()))
    if not isinstance(potential, ContactPotential):
        if ContactRule.from_options(atoms, cutoff, separation):
            raise InputError(
                f"{potential.name} is a sum of terms, and takes no contact rule, got "
                f"atoms={atoms!r}, cutoff={cutoff!r}, separation={separation!r}. Omit these "
                "options, or use a contact matrix such as MJ96."
            )
        return potential
    potential_rule = potential.rule
    requested_rule = ContactRule.of(
        atoms or potential_rule.atoms,
        cutoff or potential_rule.cutoff,
        separation or potential_rule.separation,
    )
    if requested_rule != potential_rule:
        raise InputError(
            f"The potential {potential.name} is for {potential_rule}, and cannot be scored under "
            f"another rule ({requested_rule}); omit `atoms`, `cutoff` and `separation`, or derive "
            "a potential for the requested contact rule."
        )
    return potential


def load_potentials(
    sources: PotentialSource | Sequence[PotentialSource], **rule_options: Any
) -> list[Potential]:
    """Load the distinct potentials in `sources`, and emit each `caveat` as a warning.

    `rule_options` are the `atoms`, `cutoff` and `separation` of `load_potential`.
    """
    source_list: list[Any] = list(sources) if isinstance(sources, list | tuple) else [sources]
    if not source_list:
        raise InputError(f"Give at least one potential, got potential={sources!r}.")
    unique_sources = {
        source if isinstance(source, str) else id(source): source for source in source_list
    }
    potentials = [load_potential(source, **rule_options) for source in unique_sources.values()]
    potential_names = [potential.name for potential in potentials]
    if duplicate_names := [
        potential_name
        for potential_name in potential_names
        if potential_names.count(potential_name) > 1
    ]:
        raise InputError(
            f"Two potentials have the name {duplicate_names[0]}; rename one with .named(...)."
        )
    for potential in potentials:
        if "caveat" in potential.about:
            emit_warning(f"{potential.name}: {potential.about['caveat']}.")
    return potentials


def _load_potential_by_name(source_name: str, default_rule: ContactRule) -> Potential:
    """Load `source_name` as a built-in potential, a published matrix or a file, in that order.

    `default_rule` applies to a matrix that has no contact rule.
    """
    if source_name.casefold() == ORIENTED_POTENTIAL_NAME:
        # The metadata is copied, so that a caller cannot modify the cached potential.
        cached_potential = _load_oriented_potential()
        return replace(cached_potential, name=source_name, about=dict(cached_potential.about))
    if source_name.casefold() in map(str.casefold, BUILT_IN_POTENTIAL_NAMES):
        return parse_potential(read_built_in_text(resolve_built_in_name(source_name)), source_name)
    if (epsilon := load_published_matrix(source_name)) is not None:
        metadata = {"source": describe_published_matrix(source_name)}
        caveats = []
        if not np.array_equal(epsilon, epsilon.T, equal_nan=True):
            caveats.append("it is not symmetric, so each pair has the mean of its two values")
        missing_amino_acids = [
            AMINO_ACIDS[code] for code in np.flatnonzero(np.isnan(epsilon.diagonal()))
        ]
        if missing_amino_acids:
            caveats.append(
                f"it has no values for {', '.join(missing_amino_acids)}, whose contacts count as 0"
            )
        if caveats:
            metadata["caveat"] = "; ".join(caveats)
        return ContactPotential(
            source_name,
            default_rule,
            (),
            label_by_flavor((epsilon + epsilon.T) / 2, ()),
            about=metadata,
        )
    path = Path(source_name).expanduser()
    if not path.exists():
        raise InputError(
            f"potential {source_name}: there is no such file, and the name is not one of "
            f"{', '.join(BUILT_IN_POTENTIAL_NAMES)}, MJ, MJ2, MJ96 or an AAindex3 accession."
            + format_suggestion(
                source_name, [*BUILT_IN_POTENTIAL_NAMES, *MATRIX_ALIASES, *aaindex3.record_codes()]
            )
        )
    if path.suffix.casefold() == NETCDF_SUFFIX:
        return read_netcdf_potential(path, source_name)
    text = read_text(path, source_name, MAX_POTENTIAL_FILE_BYTES)
    if is_potential_text(text):
        return parse_potential(text, source_name)
    return load_matrix_file(
        path, source_name, text, load_matrix(source_name, standardize=False), default_rule
    )
