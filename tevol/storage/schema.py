"""Declare every variable of a sweep's dataset.

The names and descriptions are written to each store, so they are part of the store format.
"""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from tevol.alphabet import PADDING
from tevol.storage.axes import AXES, get_cell_dims

FORMAT_VERSION = 2

CELL_DIMS = get_cell_dims(AXES)
OPTIONAL_CELL_DIMS = tuple(dim for dim in CELL_DIMS if AXES[dim].is_optional)
REQUIRED_CELL_DIMS = tuple(dim for dim in CELL_DIMS if dim not in OPTIONAL_CELL_DIMS)
FOLD_DIMS = ("length", "conformation")
PAIR_DIMS = ("aa_i", "aa_j")
POOLED_PREFIX = "pooled_"  # prefixes the name of a dimension that pooling has summed over


@dataclass(frozen=True)
class Variable:
    """A variable declares the dimensions, dtype and attributes of one stored array."""

    dims: tuple[str, ...]
    dtype: Any
    fill_value: Any  # the value of padding and of unwritten elements
    description: str  # stored as the attribute `long_name`
    is_masked: bool = False  # xarray decodes `fill_value` as NaN
    required_axis: str | None = None  # the variable exists only if the sweep has this optional axis
    is_long_text: bool = False  # loaded with the object dtype, not as fixed-width strings

    @property
    def attrs(self) -> dict[str, Any]:
        """The array's Zarr attributes: `long_name`, and `_FillValue` if the variable is masked."""
        return {"long_name": self.description} | (
            {"_FillValue": self.fill_value} if self.is_masked else {}
        )


_LABEL_FILL_VALUES = {str: "", "int64": -1, "float64": math.nan}
LABEL_VARIABLES = {
    dim: Variable((dim,), axis.dtype, _LABEL_FILL_VALUES[axis.dtype], axis.description)
    for dim, axis in AXES.items()
}

COORDINATE_VARIABLES = {
    **{dim: LABEL_VARIABLES[dim] for dim in (*CELL_DIMS, "N_seq")},
    "aa_i": Variable(("aa_i",), str, "", "amino acid"),
    "aa_j": Variable(("aa_j",), str, "", "amino acid"),
    "axis": Variable(("axis",), str, "", "axis"),
}

# These variables do not depend on sampling, and are written when the store is initialized.
INPUT_VARIABLES = {
    "epsilon_true": Variable(
        ("matrix", *PAIR_DIMS), "float64", math.nan, "contact energy as sampled"
    ),
    "residues": Variable(
        ("composition", "length", "aa_i"),
        "int32",
        -1,
        "of each amino acid, if fixed",
        is_masked=True,
    ),
    "threshold": Variable(
        ("matrix", "composition", "length"),
        "float64",
        math.nan,
        "E_c, if sampling was held under it",
    ),
    "T_fold": Variable(("matrix",), "float64", math.nan, "folding temperature, for P_nat"),
    "competitors": Variable(
        ("length",), str, "", "the moves of each of the user's, a line for each"
    ),
    "tree": Variable(
        ("phylogeny",),
        str,
        "",
        "Newick, or a built-in's name",
        required_axis="phylogeny",
        is_long_text=True,
    ),
    "leaves": Variable(
        ("phylogeny",), "int32", 0, "sequences in a family", required_axis="phylogeny"
    ),
    "exists": Variable(FOLD_DIMS, "bool", False, "the grid has this conformation"),
    "conformation_name": Variable(FOLD_DIMS, str, "", "file, or compact:LENGTH:NUMBER"),
    "xyz": Variable((*FOLD_DIMS, "site", "axis"), "float64", math.nan, "position of a residue"),
    "contacts": Variable((*FOLD_DIMS, "contact", "end"), "int32", -1, "site pairs from 0, then -1"),
    "n_contacts": Variable(FOLD_DIMS, "int32", 0, "contacts in the conformation"),
    "gamma": Variable(FOLD_DIMS, "float64", math.nan, "coordination number, sum(d^2) / sum(d)"),
}

# These have one element per sequence.
SAMPLE_VARIABLES = {
    "sequences": Variable(
        (*CELL_DIMS, "sequence", "site"), "uint8", PADDING, "index into aa_i, then 255"
    ),
    "energy": Variable((*CELL_DIMS, "sequence"), "float64", math.nan, "native energy"),
    "family": Variable((*CELL_DIMS, "sequence"), "int32", -1, "from 0", required_axis="phylogeny"),
    "leaf": Variable(
        (*CELL_DIMS, "sequence"), "int32", -1, "of the tree, from 0", required_axis="phylogeny"
    ),
}

# These summarize all sequences of a cell.
SUMMARY_VARIABLES = {
    "counts": Variable(
        (*CELL_DIMS, "N_seq", *PAIR_DIMS), "int64", -1, "contact count", is_masked=True
    ),
    "exact": Variable(CELL_DIMS, "bool", False, "independent draws from the exact distribution"),
    "equilibrated": Variable(CELL_DIMS, "bool", False, "the ensemble passed its diagnostics"),
    "rhat": Variable(CELL_DIMS, "float64", math.nan, "split R-hat of the worst observable"),
    "ess": Variable(
        CELL_DIMS, "float64", math.nan, "effective sample size of the worst observable"
    ),
    "burn_in": Variable(CELL_DIMS, "int32", -1, "sweeps discarded by each block", is_masked=True),
    "thinning": Variable(CELL_DIMS, "int32", -1, "sweeps between sequences", is_masked=True),
    "phases": Variable(
        CELL_DIMS, "int32", -1, "phases jumped between; 0 if no jumps", is_masked=True
    ),
    "rungs": Variable(
        CELL_DIMS, "int32", -1, "temperatures in replica exchange, or 1", is_masked=True
    ),
}

# Stores of sampler version 1 do not have these variables. `open` adds them with their fill values.
ADDED_AFTER_FIRST_RELEASE = ("exact", "T_fold", "competitors")

DONE_VARIABLE = Variable(CELL_DIMS, "bool", False, "all of the cell's data is stored")

DATA_VARIABLES = {**INPUT_VARIABLES, **SAMPLE_VARIABLES, **SUMMARY_VARIABLES, "done": DONE_VARIABLE}

# These are the partial summaries of each part (chunk along `sequence`) of a split cell.
# `parts/moments` is written last, so it marks the part as complete.
PART_SUMMARY_VARIABLES = {
    "parts/counts": Variable(
        (*CELL_DIMS, "part", "N_seq", *PAIR_DIMS), "int64", -1, "contact count"
    ),
    "parts/moments": Variable(
        (*CELL_DIMS, "part", "block", "moment", "observable"), "float64", math.nan, "chain moments"
    ),
}


def build_schema(cell_dims: tuple[str, ...], *, is_split: bool) -> dict[str, Variable]:
    """Return, by name, the variables of a store whose cells have the dimensions `cell_dims`.

    If `is_split`, each cell has several chunks along `sequence`, and so has partial summaries.
    """
    absent_dims = {dim for dim in OPTIONAL_CELL_DIMS if dim not in cell_dims}
    variables = COORDINATE_VARIABLES | DATA_VARIABLES | (PART_SUMMARY_VARIABLES if is_split else {})
    return {
        variable_name: replace(
            variable, dims=tuple(dim for dim in variable.dims if dim not in absent_dims)
        )
        for variable_name, variable in variables.items()
        if variable_name not in absent_dims and variable.required_axis not in absent_dims
    }


def select_pooled_dims(dim_names: Iterable[Hashable]) -> list[str]:
    """Return the `dim_names` that start with `POOLED_PREFIX`, which marks a summed dimension."""
    return [str(dim_name) for dim_name in dim_names if str(dim_name).startswith(POOLED_PREFIX)]
