"""Define the potential of contact energies and one-body fields, and its CSV file (format 1).

The file has a `# key: value` line for each of HEADER_KEYS and for any metadata, then the labelled
matrix of contact energies, then a row of fields for each class, if the potential has fields.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tevol.alphabet import ALPHABET_SIZE, AMINO_ACIDS, Floats
from tevol.errors import InputError
from tevol.io.atomic import write_text_files
from tevol.io.dataframes import format_csv, unescape_comment
from tevol.io.delimited import Row, iter_candidate_tables, parse_finite_number
from tevol.io.matrix import get_estimate_paths
from tevol.potentials.potential import FORMAT_VERSION_KEY, Potential, validate_format_version
from tevol.potentials.terms.forms import ContactForm, FieldForm
from tevol.potentials.terms.term import Term
from tevol.structures.contacts import ContactRule
from tevol.structures.residue_classes import (
    ClassSchemes,
    build_class_labels,
    build_flavor_labels,
    format_class_schemes,
    parse_class_schemes,
)

HEADER_KEYS = (FORMAT_VERSION_KEY, "atoms", "cutoff", "separation", "classes", "fields")
CSV_FORMAT_VERSION = 1
FIELD_ROW_PREFIX = "field."
MAX_POTENTIAL_FILE_BYTES = 5_000_000
_STDERR_METADATA = {"kind": "standard errors"}
_HEADER_LINE_PATTERN = re.compile(r'^[ \t,;"]*#([\w ]+):(.*)', re.MULTILINE)
_FLAVOR_LABEL_PATTERN = re.compile(
    r"\b(field|[A-Y])\.(all|helix|sheet|loop|alpha|I|V)\b[^\n]{100}", re.IGNORECASE
)


@dataclass(frozen=True, eq=False, repr=False)
class ContactPotential(Potential):
    """A `Potential` that consists of a matrix of contact energies and optional one-body fields.

    The energy of a structure is the sum of `epsilon` over its contacts, plus the sum of any
    `fields` over its residues. A *flavor* is an amino acid in an environment class, such as
    "L.helix". Energies that tevol derived are in kT, and a published matrix keeps its own units.

    Attributes
    ----------
    name
        The label of the potential in result tables.
    rule
        The `ContactRule`, which defines when two residues are in contact.
    classes
        The classification schemes, such as ("torsion", "burial"). It may be empty.
    epsilon
        The contact energies, as a symmetric DataFrame by flavor. In a potential with `fields`, only
        the fields depend on the class, and `epsilon` is 20 x 20.
    fields
        The one-body energies, as a DataFrame by class and amino acid; or None.
    stderr, fields_stderr, counts
        The standard errors of `epsilon` and `fields`, and the observed contact counts, in the same
        layouts. They are None unless the potential was derived rather than loaded.
    about
        A dict of metadata that records how the potential was made.

    See Also
    --------
    ContactPotential.pairs : List the energies in a long-format table.
    ContactPotential.to_csv : Write the potential to a file.

    Examples
    --------
    >>> potential = tevol.load_potential("CA60")
    >>> potential.classes
    ('secondary',)
    >>> print(round(potential.epsilon.loc["L.helix", "L.helix"], 2))
    -0.67
    """

    rule: ContactRule
    classes: ClassSchemes
    epsilon: pd.DataFrame
    fields: pd.DataFrame | None = None
    stderr: pd.DataFrame | None = None
    fields_stderr: pd.DataFrame | None = None
    counts: pd.DataFrame | None = None
    has_site_fields: ClassVar[bool] = False  # whether `fields` is by alignment column, not by class

    @property
    def description(self) -> str:
        """A one-line summary of the contact rule and any classification schemes."""
        suffix = f"; classes by {format_class_schemes(self.classes)}" if self.classes else ""
        return f"{self.rule}{suffix}"

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write the files of `tevol derive`, overwriting any existing ones.

        Parameters
        ----------
        path
            The path of the matrix file, such as mine.csv, which `load_potential` reads. A potential
            that was derived rather than loaded also writes mine.stderr.csv and mine.pairs.csv in
            the same directory.

        Examples
        --------
        >>> tevol.load_potential("MJ96", atoms="CB").to_csv("mine.csv")
        >>> tevol.load_potential("mine.csv")
        <Potential mine.csv: CB atoms within 8 Å, 2 or more apart>
        """
        matrix_path = Path(path).expanduser()
        text_by_path = self.format_files(matrix_path)
        stale_paths = [
            sibling_path
            for sibling_path in get_estimate_paths(matrix_path)
            if sibling_path.exists() and sibling_path not in text_by_path
        ]
        if stale_paths:
            raise InputError(
                f"Cannot write {matrix_path}: {stale_paths[0]} belongs to another potential, and "
                "would not match the new matrix. Delete that file, or choose another output path."
            )
        write_text_files(text_by_path)

    def format_files(self, path: Path) -> dict[Path, str]:
        """Return the text of each file that `to_csv` writes for the matrix file `path`.

        A potential with `counts` also has a file of standard errors and a file of pairs.
        """
        if self.counts is None:
            return {path: self.format_text()}
        stderr = self.epsilon * np.nan if self.stderr is None else self.stderr
        stderr_potential = replace(
            self, epsilon=stderr, fields=self.fields_stderr, about=_STDERR_METADATA
        )
        texts = (
            self.format_text(),
            stderr_potential.format_text(),
            format_csv(self.pairs().round(5), index=True),
        )
        return dict(zip(get_estimate_paths(path), texts, strict=True))

    def pairs(self) -> pd.DataFrame:
        """List the contact energies, with a row for each unordered pair of flavors.

        Returns
        -------
        pandas.DataFrame
            The columns `epsilon`, `stderr` and `counts`, indexed by `flavor_i` and `flavor_j`. The
            last two columns are NaN if the potential does not have them.

        Examples
        --------
        >>> tevol.load_potential("MJ96").pairs().epsilon.idxmin()
        ('L', 'L')
        """
        flavors = self.epsilon.index
        i, j = np.triu_indices(len(flavors))
        tables = {"epsilon": self.epsilon, "stderr": self.stderr, "counts": self.counts}
        columns = {
            column_name: np.nan if table is None else table.to_numpy()[i, j]
            for column_name, table in tables.items()
        }
        index = pd.MultiIndex.from_arrays([flavors[i], flavors[j]], names=["flavor_i", "flavor_j"])
        return pd.DataFrame(columns, index)

    def format_text(self) -> str:
        """Return the text of the matrix file: the header, `epsilon` and any `fields`."""
        fields_flag = "no" if self.fields is None else "yes"
        header_values = (
            CSV_FORMAT_VERSION,
            *astuple(self.rule),
            format_class_schemes(self.classes),
            fields_flag,
        )
        header = dict(zip(HEADER_KEYS, header_values, strict=True)) | self.about
        tables = [self.epsilon]
        if self.fields is not None:
            tables.append(self.fields.add_prefix(FIELD_ROW_PREFIX, axis=0))
        comments = [f"{key}: {value}" for key, value in header.items()]
        return format_csv(pd.concat(tables), index=True, comments=comments, float_format="%.5g")

    @cached_property
    def terms(self) -> Mapping[str, Term]:
        """The term "contacts" and, if the potential has fields, the term "fields"."""
        class_count = len(self.epsilon) // ALPHABET_SIZE
        energies = self.epsilon.fillna(0).to_numpy()  # A published matrix may omit an amino acid.
        shape = (class_count, ALPHABET_SIZE, class_count, ALPHABET_SIZE)
        blocks = energies.reshape(shape).swapaxes(1, 2)  # (class, class, amino acid, amino acid)
        form = ContactForm(self.rule, self.classes if class_count > 1 else ())
        terms = {"contacts": Term(form, blocks.reshape(-1, ALPHABET_SIZE, ALPHABET_SIZE))}
        if self.fields is not None:
            terms["fields"] = Term(
                FieldForm(self.rule, self.classes), self.fields.to_numpy(copy=True)
            )
        return terms


def label_by_flavor(flavor_matrix: NDArray[Any], schemes: ClassSchemes) -> pd.DataFrame:
    """Return `flavor_matrix` as a DataFrame labelled by flavor (amino acid and class) on both axes.

    A 20 x 20 matrix is labelled by amino acid only.
    """
    labels = build_flavor_labels(schemes if len(flavor_matrix) > ALPHABET_SIZE else ())
    return pd.DataFrame(flavor_matrix, labels, labels)


def label_by_class(class_fields: Floats, schemes: ClassSchemes) -> pd.DataFrame:
    """Label `class_fields` (class, amino acid) with the classes of `schemes`, as a DataFrame."""
    return pd.DataFrame(class_fields, build_class_labels(schemes), list(AMINO_ACIDS))


def _parse_header_lines(text: str) -> dict[str, str]:
    """Parse the `# key: value` lines of `text` into a dict with lower-case keys."""
    # A spreadsheet may quote the line, and pad it with empty fields. The padding is stripped here,
    # because a pattern that matched it would backtrack for hours on one long line.
    return {
        key.strip().casefold(): unescape_comment(value).lstrip(" ").rstrip(' \t,;|"')
        for key, value in _HEADER_LINE_PATTERN.findall(text)
    }


def is_potential_text(text: str) -> bool:
    """Return whether `text` is a potential file, as opposed to a plain matrix.

    A potential file is recognized even if some of its header lines are missing.
    """
    # The first three keys are the format version, "atoms" and "cutoff".
    return bool(
        _parse_header_lines(text).keys() & {*HEADER_KEYS[:3]} or _FLAVOR_LABEL_PATTERN.search(text)
    )


def parse_potential(text: str, source_name: str) -> ContactPotential:
    """Parse the `text` of a potential file into a ContactPotential.

    `source_name` becomes the name of the potential, and prefixes any error message.
    """
    header = _parse_header_lines(text)
    if missing_keys := [key for key in HEADER_KEYS if key not in header]:
        raise InputError(
            f"{source_name}: the line '# {missing_keys[0]}: ...' is missing. A potential needs the "
            "header lines that `tevol derive` writes, which give its contact rule and classes."
        )
    # The entries that remain in `header` are the metadata.
    version, atoms, cutoff, separation, classes, fields_flag = map(header.pop, HEADER_KEYS)
    validate_format_version(version, CSV_FORMAT_VERSION, source_name)
    if "kind" in header:
        raise InputError(
            f"{source_name} contains {header['kind']}, not energies; pass the energy matrix file "
            "of the same potential."
        )
    try:
        # Text that is not a number is passed on, so that ContactRule.of reports it.
        rule_values = [parse_finite_number(value) or value for value in (cutoff, separation)]
        rule = ContactRule.of(atoms, *rule_values)  # type: ignore[arg-type]
        schemes = parse_class_schemes(classes)
    except InputError as error:
        raise InputError(f"{source_name}: {error}") from None

    has_fields = fields_flag.casefold() == "yes"
    flavors = build_flavor_labels(() if has_fields else schemes)
    field_labels = (
        [FIELD_ROW_PREFIX + label for label in build_class_labels(schemes)] if has_fields else []
    )
    epsilon, fields = np.split(
        _parse_matrix_values(text, flavors, flavors + field_labels, source_name), [len(flavors)]
    )
    asymmetric_indices = np.argwhere(~np.isclose(epsilon, epsilon.T, equal_nan=True))
    if len(asymmetric_indices):
        i, j = asymmetric_indices[0]
        flavor_i, flavor_j = flavors[i], flavors[j]
        raise InputError(
            f"{source_name}: the matrix is not symmetric: {flavor_i}-{flavor_j} is "
            f"{epsilon[i, j]:g}, but {flavor_j}-{flavor_i} is {epsilon[j, i]:g}."
        )
    labelled_fields = label_by_class(fields, schemes) if has_fields else None
    return ContactPotential(
        source_name, rule, schemes, label_by_flavor(epsilon, schemes), labelled_fields, about=header
    )


def _parse_matrix_values(
    text: str, column_labels: list[str], row_labels: list[str], source_name: str
) -> Floats:
    """Parse the table in `text` into an array ordered by `row_labels` and `column_labels`.

    `source_name` is the file name for error messages.
    """
    header, body = _find_header_row(text, column_labels, source_name)
    column_indices = [header.cells.index(label.casefold()) for label in column_labels]
    corner_index = min(column_indices) - 1  # -1 if the header has no row-label column
    values_by_label: dict[str, list[float]] = {}
    for row in body:
        # A data row has at least 10 numbers among its first 30 fields.
        number_count = sum(
            parse_finite_number(field_text) is not None for field_text in row.cells[:30]
        )
        if number_count < len(AMINO_ACIDS) // 2:
            continue  # The row is free text, not data.
        label = row.cells[max(corner_index, 0)]
        key = label.casefold()
        if key in values_by_label or key not in map(str.casefold, row_labels):
            raise InputError(
                f"{source_name}, line {row.line_number}: the row {label} is repeated, or is not "
                "among the classes in the file's header; expected one row for each of the "
                f"{len(row_labels)} labels {row_labels[0]} to {row_labels[-1]}."
            )
        row_fields = row.cells[1:] if corner_index < 0 else row.cells
        if any(row_fields[len(header.cells) :]):
            raise InputError(
                f"{source_name}, line {row.line_number}: the row {label} has {len(row_fields)} "
                f"cells, but the header row has only {len(header.cells)} columns."
            )
        # The slice gives an empty string if the row is too short.
        values_by_label[key] = [
            _parse_matrix_entry("".join(row_fields[index : index + 1]), row, source_name)
            for index in column_indices
        ]
    if missing_labels := [label for label in row_labels if label.casefold() not in values_by_label]:
        raise InputError(
            f"{source_name}: the matrix has no complete row for {missing_labels[0]}; expected that "
            f"label followed by {len(column_labels)} numbers."
        )
    return np.array([values_by_label[label.casefold()] for label in row_labels])


def _find_header_row(
    text: str, column_labels: list[str], source_name: str
) -> tuple[Row, list[Row]]:
    """Return the first row that has all `column_labels`, in lower case, and the rows below it.

    Only the first 100 rows of `text` are searched. `source_name` prefixes the error message.
    """
    for rows in iter_candidate_tables(text):
        for index, row in enumerate(rows[:100]):
            row_fields = [field_text.casefold() for field_text in row.cells]
            if {label.casefold() for label in column_labels} <= set(row_fields):
                return Row(row.line_number, row_fields), rows[index + 1 :]
    raise InputError(
        f"{source_name}: the matrix has no header row with the {len(column_labels)} column labels "
        f"{column_labels[0]} to {column_labels[-1]}, which the classes in the file's header "
        "require."
    )


def _parse_matrix_entry(field_text: str, row: Row, source_name: str) -> float:
    """Parse `field_text` as a finite energy. An error names `source_name` and the line of `row`."""
    if (value := parse_finite_number(field_text)) is None:
        raise InputError(
            f"{source_name}, line {row.line_number}: the matrix entry {field_text[:40]!r} is not a "
            "number."
        )
    return value
