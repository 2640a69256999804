"""Load the fit of one family, from the result of `infer` or from the files of `tevol infer`."""

import math
import re
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from tevol.alphabet import AMINO_ACIDS, Floats
from tevol.errors import InputError
from tevol.io.delimited import parse_finite_number, read_named_columns
from tevol.io.matrix import get_sibling_path
from tevol.model.matrices import is_double_centred, resolve_matrix
from tevol.potentials.contact_potential import (
    MAX_POTENTIAL_FILE_BYTES,
    ContactPotential,
    label_by_flavor,
)
from tevol.potentials.family_potential import ColumnMap, FamilyPotential
from tevol.potentials.potential import Potential
from tevol.structures.contacts import ContactRule

RESIDUE_COLUMNS = ["column", "chain", "residue_number", "amino_acid"]
INFERRED_POTENTIAL_NAME = "inferred"
_CHECKSUM_PATTERN = re.compile(r"with site fields \(checksum (-?\d+\.\d+)\)")
_CHECKSUM_TOLERANCE = 1e-3  # allows for the digits that a spreadsheet drops
_ENERGY_TOLERANCE = 0.01  # relative to the sd of the matrix
# Potential files store this text, and is_missing_fields compares with it, so it must not change.
_DOUBLE_CENTRED_WARNING = (
    "it is double-centred, and is used without site fields, as none are beside it"
)
_RESIDUE_LABEL_PATTERN = re.compile(r"-?\d{1,9}\S? [A-Y](?<![BJOU])")


def get_residues(result: xr.Dataset) -> pd.DataFrame:
    """Return the RESIDUE_COLUMNS of a result of `infer`, with a row for each alignment column."""
    return pd.DataFrame(
        {variable_name: result[variable_name].to_numpy() for variable_name in RESIDUE_COLUMNS}
    )


def format_corner_cell(result: xr.Dataset) -> str | None:
    """Format the matrix file's top-left field: the contact rule and any site fields' checksum.

    Return None if `result` has neither. `load_matrix_file` parses this text.
    """
    rule = _get_contact_rule(result)
    clauses = [str(rule)] if rule else []
    if "fields" in result:
        checksum = _compute_fields_checksum(_get_site_fields(result), get_residues(result))
        clauses.append(f"with site fields (checksum {checksum:.5f})")
    return " ".join(clauses) or None


def is_missing_fields(potential: Potential) -> bool:
    """Return whether `potential` is the matrix of a fit with site fields, without those fields."""
    # Imported here, because `score` and `rank` would load every estimator at start-up.
    from tevol.estimators.registry import SITE_FIELDS_ESTIMATOR

    metadata = potential.about
    return (
        metadata.get("estimator") == SITE_FIELDS_ESTIMATOR
        or metadata.get("caveat") == _DOUBLE_CENTRED_WARNING
    )


def load_inference_result(result: xr.Dataset, default_rule: ContactRule) -> ContactPotential:
    """Load the result of `infer`. `default_rule` applies only to a fit on the lattice."""
    required_names = ["converged", "site_fields", *RESIDUE_COLUMNS]
    if result.get("converged", True) and result.get("site_fields", False):
        required_names.append("fields")
    missing_names = [
        variable_name for variable_name in required_names if variable_name not in result.variables
    ]
    if "contact_rule" not in result.attrs:
        missing_names.append("attribute contact_rule")
    if missing_names:
        raise InputError(
            f"Cannot load the potential: the dataset is missing {missing_names[0]!r}. Pass the "
            "unmodified result of `tevol.infer`."
        )
    if not result["converged"]:
        raise InputError(
            "Cannot load the result of `tevol.infer` as a potential: a fit with converged=False "
            "has no energies."
        )
    epsilon = resolve_matrix(result["epsilon_filled"], standardize=False).to_numpy()
    rule = _get_contact_rule(result) or default_rule
    if not result["site_fields"]:
        return ContactPotential(INFERRED_POTENTIAL_NAME, rule, (), label_by_flavor(epsilon, ()))
    residues = get_residues(result).astype(str)
    return _create_family_potential(
        INFERRED_POTENTIAL_NAME, rule, epsilon, _get_site_fields(result), residues
    )


def load_matrix_file(
    matrix_path: Path, source_name: str, text: str, epsilon: Floats, default_rule: ContactRule
) -> ContactPotential:
    """Load a plain matrix, with the contact rule and the site fields of any fit that wrote it.

    `text` is the content of the file at `matrix_path`, and `epsilon` is the parsed matrix.
    `source_name` labels the potential. `default_rule` applies if the files store no contact rule.

    The files of tevol 0.1.0 store neither a default rule nor a checksum. There, the columns file
    identifies a fit, and a double-centred matrix identifies one with site fields.
    """
    columns_path = get_sibling_path(matrix_path, "columns")
    stored_rule = ContactRule.from_description(text)
    checksum_match = _CHECKSUM_PATTERN.search(text[:1000])
    is_centred = is_double_centred(epsilon)
    has_siblings = columns_path.exists() or get_sibling_path(matrix_path, "fields").exists()
    if checksum_match or (is_centred and has_siblings):
        fields, residues = _read_site_fields(matrix_path, source_name)
        if checksum_match is None:
            _validate_pairs_file(matrix_path, source_name, epsilon)
        else:
            checksum = _compute_fields_checksum(fields, residues)
            if not math.isclose(
                checksum, float(checksum_match[1]), rel_tol=1e-6, abs_tol=_CHECKSUM_TOLERANCE
            ):
                raise InputError(
                    f"{source_name}: {get_sibling_path(matrix_path, 'fields')} or {columns_path} "
                    f"is from another fit, or was edited: their checksum is {checksum:.5f}, and "
                    f"the matrix states {checksum_match[1]}. Run `tevol infer` again."
                )
        rule = stored_rule or ContactRule()
        return _create_family_potential(source_name, rule, epsilon, fields, residues)

    if stored_rule is None and columns_path.exists():
        is_on_structure = read_named_columns(columns_path, RESIDUE_COLUMNS)["amino_acid"].any()
        stored_rule = ContactRule() if is_on_structure else None
    metadata = {"caveat": _DOUBLE_CENTRED_WARNING} if is_centred else {}
    rule = stored_rule or default_rule
    return ContactPotential(source_name, rule, (), label_by_flavor(epsilon, ()), about=metadata)


def _get_contact_rule(result: xr.Dataset) -> ContactRule | None:
    """Return the contact rule of the fit, or None for a fit on the lattice.

    The attribute `contact_rule` is empty if the fit used the default rule.
    """
    is_on_structure = (result["amino_acid"] != "").any()
    default_rule = ContactRule() if is_on_structure else None
    return ContactRule.from_description(result.attrs["contact_rule"]) or default_rule


def _get_site_fields(result: xr.Dataset) -> Floats:
    """Return the site fields of `result` as (column, amino acid), in the order of AMINO_ACIDS."""
    return result["fields"].transpose("column", "aa_i").sel(aa_i=list(AMINO_ACIDS)).to_numpy()


def _compute_fields_checksum(fields: Floats, residues: pd.DataFrame) -> float:
    """Sum the magnitudes of `fields`, counting the wild-type amino acid of each column twice."""
    is_wild_type = residues["amino_acid"].to_numpy(str)[:, None] == np.array(list(AMINO_ACIDS))
    return float((np.abs(fields) * (1 + is_wild_type)).sum())


def _create_family_potential(
    potential_name: str, rule: ContactRule, epsilon: Floats, fields: Floats, residues: pd.DataFrame
) -> FamilyPotential:
    """Create a FamilyPotential from `epsilon` and the site `fields` (column, amino acid).

    Raise InputError unless each row of `residues` has a residue number and an amino acid.
    """
    if not residues["amino_acid"].any():
        raise InputError(
            f"{potential_name} has site fields for a lattice conformation, so this potential "
            "cannot score a real structure. Run `tevol infer` with a structure file as the "
            "conformation."
        )
    residues = residues.astype({"column": int}).set_index("column")
    for column, label in (residues["residue_number"] + " " + residues["amino_acid"]).items():
        if not _RESIDUE_LABEL_PATTERN.fullmatch(label):
            raise InputError(
                f"{potential_name}: column {column} needs a residue_number and an amino_acid, got "
                f"{label!r}."
            )
    return FamilyPotential(
        potential_name,
        rule,
        (),
        label_by_flavor(epsilon, ()),
        pd.DataFrame(fields, residues.index, list(AMINO_ACIDS)),
        column_map=ColumnMap(residues),
    )


def _read_site_fields(matrix_path: Path, source_name: str) -> tuple[Floats, pd.DataFrame]:
    """Read the site fields (column, amino acid) and the residues, sorted by alignment column.

    If `matrix_path` is NAME.csv, the inputs are NAME.fields.csv and NAME.columns.csv.
    `source_name` prefixes any error message.
    """
    fields_path = get_sibling_path(matrix_path, "fields")
    columns_path = get_sibling_path(matrix_path, "columns")
    tables = []
    for sibling_path, headings in (
        (fields_path, ["column", *AMINO_ACIDS]),
        (columns_path, RESIDUE_COLUMNS),
    ):
        if not sibling_path.is_file():
            raise InputError(
                f"{source_name} was fitted with site fields, and is incomplete without "
                f"{sibling_path}, which is missing. Move or rename the files of `tevol infer` "
                "together."
            )
        table = read_named_columns(sibling_path, headings, MAX_POTENTIAL_FILE_BYTES)
        table["column"] = _parse_numeric_table(table[["column"]], sibling_path)[:, 0]
        tables.append(table.sort_values("column"))
    fields, residues = tables
    if fields["column"].tolist() != residues["column"].tolist():
        raise InputError(
            f"{source_name}: {fields_path} and {columns_path} list different columns "
            f"({len(fields):,} and {len(residues):,} rows), so one file is incomplete or from "
            "another fit. Run `tevol infer` again."
        )
    residues["residue_number"] = residues["residue_number"].str.removesuffix(".0")
    return _parse_numeric_table(fields[list(AMINO_ACIDS)], fields_path), residues


def _validate_pairs_file(matrix_path: Path, source_name: str, epsilon: Floats) -> None:
    """Raise InputError if `epsilon` disagrees with the pairs file that accompanies `matrix_path`.

    This detects a matrix without a checksum that was copied over the matrix of another fit.
    `source_name` prefixes the error message.
    """
    pairs_path = get_sibling_path(matrix_path, "pairs")
    if not pairs_path.is_file():
        return
    energy_by_pair = label_by_flavor(epsilon, ()).stack()
    pairs = read_named_columns(pairs_path, ["aa_i", "aa_j", "epsilon"])
    for aa_i, aa_j, energy_text in pairs.itertuples(index=False):
        pair_energy = parse_finite_number(energy_text)
        matrix_energy = energy_by_pair.get((aa_i, aa_j))
        if pair_energy is None or matrix_energy is None:
            continue
        if abs(pair_energy - matrix_energy) > _ENERGY_TOLERANCE * epsilon.std():
            raise InputError(
                f"{source_name}: {pairs_path} is from another fit: the energy of {aa_i}-{aa_j} is "
                f"{matrix_energy:g} in the matrix, but {pair_energy:g} in the pairs file. Run "
                "`tevol infer` again."
            )


def _parse_numeric_table(table: pd.DataFrame, path: Path) -> Floats:
    """Parse the strings of `table` as finite floats, and return an array of the same shape.

    `table` is indexed by line number in the file `path`, which the error message names.
    """
    values = np.array(
        [
            [parse_finite_number(field_text) for field_text in row_fields]
            for row_fields in table.to_numpy()
        ],
        float,
    )
    values = values.reshape(table.shape)
    invalid_indices = np.argwhere(np.isnan(values))
    if len(invalid_indices):
        row, column = invalid_indices[0]
        raise InputError(
            f"{path}, line {table.index[row]}: {table.iat[row, column]!r} is not a number (in "
            f"column {table.columns[column]!r})."
        )
    return values
