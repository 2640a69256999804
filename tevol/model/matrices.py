"""Load, validate and standardize contact matrices: random, published or user-defined."""

import math
import os
import re
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pandas as pd
import xarray as xr
from aaindex import aaindex3
from numpy.typing import NDArray

from tevol.alphabet import ALPHABET_SIZE, AMINO_ACIDS, DISTINCT_PAIRS
from tevol.errors import InputError, format_suggestion
from tevol.io.delimited import read_text
from tevol.io.matrix import parse_matrix


class PotentialLike(Protocol):
    """A result of `derive` or `load_potential`."""

    @property
    def epsilon(self) -> pd.DataFrame: ...


Matrix = NDArray[np.float64]
MatrixLike = str | os.PathLike[str] | pd.DataFrame | xr.DataArray | xr.Dataset | PotentialLike

UNNAMED_MATRIX_LABEL = "given"  # the label of a matrix that is passed as a table, not by name
_MATRIX_TEMPLATE = xr.DataArray(
    np.nan, {"aa_i": list(AMINO_ACIDS), "aa_j": list(AMINO_ACIDS)}, ("aa_i", "aa_j")
)
STANDARD_SD = 30.0  # the paper's 0.3, in the units of 0.01 that it uses for T and RMSD
MATRIX_ALIASES = {"MJ": "MIYS850103", "MJ2": "MIYS850102", "MJ96": "MIYS960101"}
MAX_ENERGY = 1e100  # keeps sums of squares finite

_CONTACT_COUNTS_MESSAGE = (
    "it contains numbers of contacts, not energies; {} has the energies derived from them"
)
_DISTANCES_MESSAGE = (
    "it contains distances between side chains in Å, not energies; {} has the energies"
)
# The AAindex3 records that cannot be used as contact energies, each with the reason.
UNUSABLE_ACCESSIONS = {
    "TANS760102": _CONTACT_COUNTS_MESSAGE.format("TANS760101"),
    "MIYS960103": _CONTACT_COUNTS_MESSAGE.format("MIYS960101"),
    "BONM030104": _DISTANCES_MESSAGE.format("BONM030101"),
    "BONM030105": _DISTANCES_MESSAGE.format("BONM030102"),
    "BONM030106": _DISTANCES_MESSAGE.format("BONM030103"),
    "ZHAC000102": (
        "AAindex3 has -49.00 for H in a helix with W in a strand, while all other entries are "
        "between -3.64 and 3.68. That is probably a misprint of -0.49; check it in Zhang and Kim "
        "(2000), and give the matrix as a file"
    ),
}
_NEGATED_ACCESSIONS = {"MOOG990101"}
_ACCESSION_MESSAGES = {
    "MOOG990101": "negated, as the published scores are positive for favourable pairs",
    # This is not a misprint but a normalization: the squares sum to 0.999, and M-W's is 0.970.
    "MICC010101": "as published, with M-W at 0.98 and nearly all other pairs within 0.02 of zero",
}


def resolve_matrix(
    matrix: MatrixLike,
    *,
    standardize: bool | None = True,
    for_dataset: bool = False,
    fill_missing: bool = False,
) -> xr.DataArray:
    """Convert a contact matrix in any accepted form to a labelled array in the caller's units.

    Parameters
    ----------
    matrix
        A name or a file as in a spec; a DataFrame or DataArray labelled by amino acid; a result of
        `invert`, `analyze` or `infer`; or a potential with no classes and no fields.
    standardize
        Whether to shift and scale the matrix to mean 0 and sd 30. With `for_dataset`, pass the
        sweep's setting, or None if the dataset no longer records that setting.
    for_dataset
        Whether the matrix is used with a dataset, and so is in the dataset's units. Only a name or
        a file is then standardized. Any other form retains its values and its NaN, and may be lazy
        and contain many matrices.
    fill_missing
        Whether to assign the maximum energy to unobserved pairs, instead of raising `InputError`.

    Returns
    -------
    xarray.DataArray
        The energies (aa_i, aa_j). With `for_dataset`, other dimensions of `matrix` are retained.
    """
    if isinstance(matrix, str | os.PathLike):
        if standardize is None:
            raise InputError(
                f"Cannot determine whether to standardize {matrix}, because the dataset has no "
                "attribute `spec`. Give a table in the dataset's units, such as ds.epsilon_true."
            )
        return _label_matrix(load_matrix(os.fspath(matrix), standardize=standardize))
    table = _extract_energy_table(matrix)
    if (
        for_dataset
        and isinstance(table, xr.DataArray)
        and {*_MATRIX_TEMPLATE.dims} <= {*table.dims}
    ):
        if table.chunks or table.shape != (ALPHABET_SIZE, ALPHABET_SIZE):
            return table
        scalar_coords = {
            coord_name: coord for coord_name, coord in table.coords.items() if not coord.dims
        }
        labelled_matrix = _label_matrix(_convert_table_to_matrix(table))
        return labelled_matrix.rename(table.name).assign_coords(scalar_coords)
    energies = _convert_table_to_matrix(table)
    if for_dataset:
        return _label_matrix(energies)
    if np.isnan(energies).all():
        raise InputError(
            "The matrix has no values: every entry is NaN. If the matrix is an estimate, its "
            "`status` gives the reason."
        )
    if np.isnan(energies).any() and not fill_missing:
        raise InputError(
            f"The matrix is incomplete: it has no value for {_format_missing_pairs(energies)}. If "
            "those pairs are unobserved, fill them first: `epsilon.fillna(epsilon.max(None))` "
            "assigns them the maximum energy, and a result of `infer` has `epsilon_filled`."
        )
    energies = fill_unobserved_pairs(energies)
    return _label_matrix(
        _standardize_matrix(energies, UNNAMED_MATRIX_LABEL) if standardize else energies
    )


def _label_matrix(energies: Matrix) -> xr.DataArray:
    """Wrap the 20 x 20 `energies` in a DataArray (aa_i, aa_j) labelled by amino acid."""
    # Copying a template is much faster than building the amino acid indexes again.
    return _MATRIX_TEMPLATE.copy(deep=False, data=energies)


def _extract_energy_table(matrix: Any) -> pd.DataFrame | xr.DataArray:
    """Return `matrix` if it is a table, or its `epsilon` if it is a dataset or a potential."""
    if isinstance(matrix, xr.Dataset):
        if "epsilon" not in matrix:
            raise InputError(
                "The dataset passed as `matrix` has no epsilon variable; its variables are "
                f"{list(matrix.data_vars)[:5]}{'...' if len(matrix) > 5 else ''}. Pass a fit, or a "
                "sweep's `epsilon_true`."
            )
        return matrix["epsilon"]
    if isinstance(matrix, pd.DataFrame | xr.DataArray):
        return matrix
    epsilon = getattr(matrix, "epsilon", None)
    if not isinstance(epsilon, pd.DataFrame):
        raise InputError(
            "`matrix` must be a name, a file path, a DataFrame or DataArray labelled by amino "
            "acid, or a result of `tevol.invert`, `tevol.infer` or `tevol.derive`, got an "
            f"unlabelled {type(matrix).__name__}."
        )
    if getattr(matrix, "fields", None) is not None:
        raise InputError(
            f"The potential {matrix.name} has fields (single-residue energies), which a contact "
            "matrix cannot represent. To omit the fields, pass the potential's `epsilon` "
            "attribute."
        )
    if len(epsilon) > ALPHABET_SIZE:
        raise InputError(
            f"The potential {matrix.name} has classes of residues, giving {len(epsilon)} flavors; "
            f"`matrix` must have exactly {ALPHABET_SIZE} rows, one per amino acid."
        )
    return epsilon


def _convert_table_to_matrix(table: pd.DataFrame | xr.DataArray) -> Matrix:
    """Convert `table` to a symmetric array in alphabet order, with NaN for missing values."""
    if isinstance(table, xr.DataArray):
        table = table.squeeze()
        if table.ndim != 2:
            raise InputError(
                "Expected one matrix with 2 dimensions, but `matrix` has the dimensions "
                f"{dict(table.sizes)}; select one with .sel."
            )
        table = pd.DataFrame(table.to_pandas())
    has_one_letter_labels = all(
        sorted(map(str, labels)) == list(AMINO_ACIDS) for labels in table.axes
    )
    # `parse_matrix` would skip a row that is all NaN, so it is only the fallback.
    if has_one_letter_labels and table.to_numpy().dtype.kind == "f":
        energies = table.sort_index().sort_index(axis=1).to_numpy(float)
    else:
        energies = parse_matrix(table.to_csv(), UNNAMED_MATRIX_LABEL)
    return _symmetrize_matrix(energies, UNNAMED_MATRIX_LABEL)


def is_double_centred(matrix: Matrix) -> bool:
    """Return whether every row has mean zero, to within 1% of the sd, which allows for rounding."""
    return bool(np.abs(matrix.mean(axis=1)).max() < 0.01 * matrix.std())


def fill_unobserved_pairs(estimate: Matrix) -> Matrix:
    """Replace each NaN in `estimate` with the maximum energy of the observed pairs."""
    return np.where(np.isnan(estimate), np.nanmax(estimate), estimate)


def load_matrix(
    matrix_name: str, base_directory: Path = Path(), *, standardize: bool = True
) -> Matrix:
    """Load the symmetric 20 x 20 matrix that a spec refers to as `matrix_name`.

    `matrix_name` is gaussian:SEED, an alias, an AAindex3 accession or a path relative to
    `base_directory`. `standardize` shifts and scales the matrix to mean 0 and sd `STANDARD_SD`.
    """
    return prepare_matrix(
        _load_raw_matrix(matrix_name, base_directory), matrix_name, standardize=standardize
    )


def prepare_matrix(energies: Matrix, matrix_name: str, *, standardize: bool) -> Matrix:
    """Validate that `energies` has every pair, symmetrize it, and optionally standardize it."""
    if missing_pairs := _format_missing_pairs(energies):
        raise InputError(
            f"{matrix_name}: the matrix is incomplete: it has no value for {missing_pairs}."
        )
    matrix = _symmetrize_matrix(energies, matrix_name)
    return _standardize_matrix(matrix, matrix_name) if standardize else matrix


def _load_raw_matrix(matrix_name: str, base_directory: Path) -> Matrix:
    """Load the unscaled values of the matrix `matrix_name`. One triangle may be NaN."""
    if match := re.fullmatch(r"gaussian(?:\s*:\s*(.*))?", matrix_name, re.IGNORECASE):
        seed_text = "0" if match[1] is None else match[1]
        if not re.fullmatch(r"[0-9]{1,9}", seed_text):
            raise InputError(
                f"{matrix_name}: the seed must be a non-negative integer of up to 9 digits, got "
                f"{seed_text[:40]!r}."
            )
        return _create_gaussian_matrix(int(seed_text))
    published_energies = load_published_matrix(matrix_name)
    if published_energies is not None:
        return published_energies
    path = base_directory / Path(matrix_name).expanduser()
    if not path.exists():
        hint = format_suggestion(
            matrix_name, ["gaussian", *MATRIX_ALIASES, *aaindex3.record_codes()]
        )
        raise InputError(
            f"matrix {matrix_name}: there is no file {path}, and it is not gaussian:SEED, MJ, MJ2, "
            f"MJ96 or an AAindex3 accession.{hint}"
        )
    return parse_matrix(read_text(path, matrix_name), matrix_name)


def load_published_matrix(matrix_name: str) -> Matrix | None:
    """Load an AAindex3 record as energies, with NaN for missing values.

    Return None if `matrix_name` is neither an accession nor an alias.
    """
    accession = _resolve_accession(matrix_name)
    if accession not in aaindex3.record_codes():
        return None
    if accession in UNUSABLE_ACCESSIONS:
        raise InputError(f"{matrix_name}: {UNUSABLE_ACCESSIONS[accession]}.")
    record = aaindex3[accession]["matrix"]
    energies = np.array([[record[a].get(b) for b in AMINO_ACIDS] for a in AMINO_ACIDS], dtype=float)
    # Unlike negation, subtraction from 0.0 produces no -0.0.
    return 0.0 - energies if accession in _NEGATED_ACCESSIONS else energies


def describe_published_matrix(matrix_name: str) -> str:
    """Return an AAindex3 record's description, with any note on how tevol loads its values."""
    accession = _resolve_accession(matrix_name)
    description: str = aaindex3[accession]["description"]
    if accession in _ACCESSION_MESSAGES:
        return f"{description}; {_ACCESSION_MESSAGES[accession]}"
    return description


def _resolve_accession(matrix_name: str) -> str:
    return MATRIX_ALIASES.get(matrix_name.upper(), matrix_name.upper())


def _create_gaussian_matrix(seed: int) -> Matrix:
    """Draw the upper triangle from a normal distribution with sd `STANDARD_SD`; the rest is NaN."""
    # NumPy never changes RandomState's stream. Rounding drops the last bits of the C library's log.
    entries = np.random.RandomState(seed).standard_normal(len(DISTINCT_PAIRS[0])).round(6)
    energies = np.full((ALPHABET_SIZE, ALPHABET_SIZE), np.nan)
    energies[DISTINCT_PAIRS] = STANDARD_SD * entries
    return energies


def _format_missing_pairs(energies: Matrix) -> str:
    """List, for an error message, the pairs that are NaN in both triangles of `energies`."""
    missing_pairs = np.argwhere(np.triu(np.isnan(energies) & np.isnan(energies.T)))
    pair_list = ", ".join(f"{AMINO_ACIDS[a]}-{AMINO_ACIDS[b]}" for a, b in missing_pairs[:5])
    if len(missing_pairs) > 5:
        return f"{pair_list} and {len(missing_pairs) - 5} more pairs"
    return pair_list


def _symmetrize_matrix(energies: Matrix, matrix_name: str) -> Matrix:
    """Fill each NaN in the 20 x 20 `energies` from its transpose.

    Raise `InputError`, naming `matrix_name`, if the triangles differ or exceed `MAX_ENERGY`.
    """
    matrix = np.where(np.isnan(energies), energies.T, energies)
    max_magnitude = np.abs(matrix[~np.isnan(matrix)]).max(initial=0)
    if max_magnitude > MAX_ENERGY:
        raise InputError(
            f"{matrix_name}: the matrix has an energy of magnitude {max_magnitude:g}, over the "
            f"limit of {MAX_ENERGY:g}."
        )
    asymmetric_pairs = np.argwhere(np.abs(matrix - matrix.T) > 1e-12 * max_magnitude)
    if len(asymmetric_pairs):
        a, b = asymmetric_pairs[0]
        message = (
            f"{matrix_name}: the matrix is not symmetric: {AMINO_ACIDS[a]}-{AMINO_ACIDS[b]} is "
            f"{matrix[a, b]:.12g} but {AMINO_ACIDS[b]}-{AMINO_ACIDS[a]} is {matrix[b, a]:.12g}."
        )
        if ((matrix == 0) | (matrix.T == 0))[np.triu_indices(ALPHABET_SIZE, 1)].all():
            message += " If the zeros only pad a triangular matrix, leave those cells empty."
        raise InputError(message)
    return np.asarray((matrix + matrix.T) / 2 + 0.0)  # adding zero converts -0.0 to 0.0


def _standardize_matrix(matrix: Matrix, matrix_name: str) -> Matrix:
    """Shift and scale `matrix` to mean 0 and sd `STANDARD_SD` over its 210 distinct entries."""
    entries = matrix[DISTINCT_PAIRS]
    # `fsum` gives the same bits on every platform.
    mean = math.fsum(entries) / len(entries)
    sd = math.sqrt(math.fsum((entries - mean) * (entries - mean)) / len(entries))
    if sd == 0 or entries.min() == entries.max():
        raise InputError(
            f"{matrix_name}: all entries are equal, so the matrix cannot be scaled to sd 30; set "
            "standardize = false to use it unscaled."
        )
    return (matrix - mean) * (STANDARD_SD / sd)
