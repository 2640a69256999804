"""Define a potential for real proteins as a sum of terms, and its NetCDF file (format 2).

The file's root attributes are FORMAT_VERSION_KEY and the metadata. Each term is a group, whose
variable ENERGY_VARIABLE is the term's table.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import xarray as xr

from tevol.errors import InputError, StorageError
from tevol.io.atomic import append_zeros, atomic_write
from tevol.io.delimited import parse_finite_number
from tevol.potentials.terms.forms import ContactRuleForm
from tevol.potentials.terms.serialization import convert_table_to_term, convert_term_to_table
from tevol.potentials.terms.term import Term

FORMAT_VERSION_KEY = "tevol potential"
NETCDF_FORMAT_VERSION = 2
ENERGY_VARIABLE = "energy"
NETCDF_SUFFIX = ".nc"
# The attributes of ContactPotential for which a sum of terms raises an explanatory error.
_CONTACT_ONLY_ATTRIBUTES = (
    "epsilon",
    "fields",
    "stderr",
    "counts",
    "rule",
    "classes",
    "pairs",
    "to_csv",
)


@dataclass(frozen=True, eq=False, repr=False)
class Potential(ABC):
    """An energy function for real proteins: a weighted sum of terms, each a table of energies.

    `derive`, `choose` and `load_potential` create one, and `score`, `rank` and `mutate` use it. One
    that is only a matrix of contact energies, with optional fields, is a `ContactPotential`.

    Attributes
    ----------
    name
        The label of the potential in result tables.
    about
        A dict of metadata that records how the potential was made.

    See Also
    --------
    Potential.tables : Get the energies.
    Potential.to_netcdf : Write the potential to a file.
    Potential.named : Rename the potential.

    Examples
    --------
    >>> oriented = tevol.load_potential("oriented")
    >>> oriented.tables["distance"].dims
    ('distance', 'letter', 'partner')
    """

    name: str
    about: dict[str, str] = field(default_factory=dict, kw_only=True)

    @property
    @abstractmethod
    def terms(self) -> Mapping[str, Term]:
        """The terms of the sum, by name."""

    def __repr__(self) -> str:
        return f"<Potential {self.name}: {self.description}>"

    def __getattr__(self, attribute_name: str) -> Any:
        if attribute_name not in _CONTACT_ONLY_ATTRIBUTES:
            raise AttributeError(
                f"{type(self).__name__!r} object has no attribute {attribute_name!r}."
            )
        raise InputError(
            f"`.{attribute_name}` is unavailable: the potential {self.name} is not one matrix of "
            f"contact energies, but {self.description}. Use .tables to get the energies, or "
            ".to_netcdf to write a file."
        )

    @property
    def description(self) -> str:
        """A one-line summary of the terms, or of a contact potential's rule and classes."""
        return f"the terms {', '.join(self.terms)}"

    def named(self, name: str) -> Self:
        """Copy the potential under another name, to distinguish it in a result table.

        Parameters
        ----------
        name
            The new name.

        Returns
        -------
        Potential
            The copy, with the same energies.

        Examples
        --------
        >>> tevol.load_potential("MJ96", cutoff=8).named("MJ96 at 8 Å")
        <Potential MJ96 at 8 Å: CA atoms within 8 Å, 2 or more apart>
        """
        return replace(self, name=name)

    @property
    def tables(self) -> dict[str, xr.DataArray]:
        """A dict from each term's name to a copy of its energies, as a labelled DataArray.

        `load_potential` accepts such a dict, so you can change, add or drop terms.
        """
        return {
            term_name: convert_term_to_table(term, term_name)
            for term_name, term in self.terms.items()
        }

    @property
    def needs_frames(self) -> bool:
        """Whether any term needs the residues' local frames, and so the atoms N, CA and C."""
        return any(term.form.needs_frames for term in self.terms.values())

    @property
    def class_schemes(self) -> set[str]:
        """The classification schemes that any term uses, such as "secondary"."""
        forms = (term.form for term in self.terms.values())
        return {
            scheme for form in forms if isinstance(form, ContactRuleForm) for scheme in form.schemes
        }

    def to_netcdf(self, path: str | os.PathLike[str]) -> None:
        """Write every term to a NetCDF file, overwriting any existing file.

        Parameters
        ----------
        path
            The path of the file. It must end in .nc, by which `load_potential` detects the format.

        Examples
        --------
        >>> tevol.load_potential("design").to_netcdf("mine.nc")
        >>> tevol.load_potential("mine.nc")
        <Potential mine.nc: the terms contacts, fields>
        """
        output_path = Path(path).expanduser()
        if output_path.suffix.casefold() != NETCDF_SUFFIX:
            raise InputError(f"path must end with {NETCDF_SUFFIX}, got {output_path}.")
        groups = {"/": xr.Dataset(attrs={FORMAT_VERSION_KEY: NETCDF_FORMAT_VERSION} | self.about)}
        for term_name, table in self.tables.items():
            is_exact_in_float32 = np.array_equal(table, table.astype(np.float32))
            groups[term_name] = table.to_dataset(name=ENERGY_VARIABLE)
            groups[term_name][ENERGY_VARIABLE].encoding = {
                "zlib": True,
                "dtype": "f4" if is_exact_in_float32 else "f8",
            }
        tree = xr.DataTree.from_dict(groups)
        with atomic_write(output_path) as temporary_path:
            try:
                tree.to_netcdf(temporary_path, engine="netcdf4")
            except (OSError, RuntimeError) as error:
                # NetCDF does not report a full disk. If that is the cause, this write raises it.
                append_zeros(temporary_path, tree.nbytes)
                raise StorageError(
                    f"{output_path}: cannot write the potential as NetCDF: {error}."
                ) from None


@dataclass(frozen=True, eq=False, repr=False)
class SumOfTerms(Potential):
    """A potential defined by an explicit mapping from names to terms."""

    terms_by_name: Mapping[str, Term]

    @property
    def terms(self) -> Mapping[str, Term]:
        return self.terms_by_name


def read_netcdf_potential(path: Path, source_name: str) -> Potential:
    """Read the potential that `to_netcdf` wrote to `path`.

    `source_name` becomes the name of the potential, and prefixes any error message.
    """
    try:
        with xr.open_datatree(path, engine="netcdf4") as tree:
            metadata = {str(key): str(value) for key, value in tree.attrs.items()}
            version = metadata.pop(FORMAT_VERSION_KEY, None)
            if version is None:
                raise InputError(
                    f"{source_name} is not a potential: the root attribute {FORMAT_VERSION_KEY!r} "
                    "is missing. Expected a file from `tevol derive --terms` or .to_netcdf."
                )
            validate_format_version(version, NETCDF_FORMAT_VERSION, source_name)
            tables = {}
            for term_name, group in tree.children.items():
                if ENERGY_VARIABLE not in group:
                    raise InputError(
                        f"{source_name}: the term {term_name!r} has no variable "
                        f"{ENERGY_VARIABLE!r}."
                    )
                tables[term_name] = group.dataset[ENERGY_VARIABLE]
            return build_potential_from_tables(tables, source_name, metadata)
    except (OSError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(
            f"{source_name}: cannot read the potential file as NetCDF: {cause}."
        ) from None


def build_potential_from_tables(
    tables: Mapping[str, xr.DataArray], potential_name: str, metadata: dict[str, str]
) -> Potential:
    """Build a sum of terms from `tables`, which has the format of `Potential.tables`."""
    if not tables:
        raise InputError(
            f"{potential_name}: a potential needs at least one term, got 0 term tables."
        )
    if invalid_names := [term_name for term_name in tables if not str(term_name).isidentifier()]:
        raise InputError(
            f"{potential_name}: a term's name must be an identifier (letters, digits and _), got "
            f"{invalid_names[0]!r}."
        )
    terms = {
        term_name: convert_table_to_term(table, f"{potential_name}, term {term_name}")
        for term_name, table in tables.items()
    }
    return SumOfTerms(potential_name, terms, about=metadata)


def validate_format_version(version: str, supported_version: int, source_name: str) -> None:
    """Raise InputError unless `version`, read from `source_name`, equals `supported_version`."""
    if parse_finite_number(version) != supported_version:
        raise InputError(
            f"{source_name} has format version {version}, but this version of tevol reads only "
            f"format {supported_version}; upgrade tevol."
        )
