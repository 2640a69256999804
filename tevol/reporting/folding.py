"""Tables and descriptions of the foldable fractions and of the folding onset.

A system is a combination of matrix, composition, length and any selection or phylogeny. Its
folding onset is the T_evol at which, on cooling, half of its sequences first fold.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from tevol.analysis.validation import get_spec_dict
from tevol.io.dataframes import to_numpy_dtypes
from tevol.model.competitors import DEFAULT_SAMPLE_SIZE
from tevol.reporting.formatting import format_system_name, format_table_values
from tevol.reporting.page import Page
from tevol.storage.schema import CELL_DIMS, OPTIONAL_CELL_DIMS

PUBLISHED_ONSET_TEMPERATURE = 30
ONSET_RELATIVE_TOLERANCE = 0.25
_AGREEMENT_COLUMN = f"supports {PUBLISHED_ONSET_TEMPERATURE}"
_MAX_LISTED_SYSTEM_COUNT = 6
SYSTEM_DIMS = ["matrix", "composition", "length"]
FOLDING_METRIC_NAMES = ["folders", "folders_stderr", "tested", "P_nat", "z", "E_c", "under_E_c"]
FOLDING_CRITERION_TEXT = (
    "A sequence folds if its native is lower than every other compact fold; a planar native "
    "competes in its plane. By default all of those are tried up to 27 residues, or 36 in a plane. "
    "Otherwise it is an estimate: the native must beat the folds near it and a sample of others "
    f"({DEFAULT_SAMPLE_SIZE:,} by default), with a z so large that the random energy model expects "
    "no lower one among the rest. E_c is that model's estimate."
)
REFOLDING_DESCRIPTION = (
    "Of new sequences that fold under the true matrix, the fraction that do under the estimate. "
    "A pair never seen is given the highest estimate of any."
)


def describe_folding_criterion(
    dataset: xr.Dataset, competitors_file: str | None = None, sample_size: int | None = None
) -> str:
    """Return a paragraph that defines when a sequence of `dataset` counts as folding.

    If neither `competitors_file` nor `sample_size` is given, the competitors file of the dataset's
    spec applies, if it has one.
    """
    if not competitors_file and sample_size is None:
        competitors_file = get_spec_dict(dataset).get("competitors")
    if not competitors_file:
        return FOLDING_CRITERION_TEXT
    return (
        f"A sequence folds if its native is lower than every other fold of {competitors_file}. No "
        "others are tried, so against all the compact folds far fewer may fold, and P_nat be far "
        "lower."
    )


class FoldingOnset(NamedTuple):
    """The T_evol at which a fraction, such as of sequences that fold, reaches 0.5 on cooling.

    The bounds are the two sampled temperatures that bracket that crossing.
    """

    temperature: float  # linearly interpolated between the bounds; NaN if either was not sampled
    lower_bound: float  # 0 if the fraction never reaches 0.5
    upper_bound: float  # inf if the fraction is at least 0.5 at the highest temperature

    @classmethod
    def from_fractions(cls, fractions: pd.Series) -> FoldingOnset:
        """Find the onset in `fractions`, which is indexed by T_evol and may contain NaN."""
        if fractions.get(np.inf, 0) >= 0.5:
            return cls(np.nan, np.inf, np.inf)
        fractions = fractions.dropna().sort_index().drop(np.inf, errors="ignore")
        temperatures = fractions.index.to_numpy(float)
        majority_indices = np.flatnonzero(fractions >= 0.5)
        if not len(majority_indices):
            return cls(np.nan, 0, temperatures.min(initial=np.inf))
        lower_index = majority_indices[-1]
        if lower_index == len(temperatures) - 1:
            return cls(np.nan, temperatures[lower_index], np.inf)
        upper_index = lower_index + 1
        bracket = [upper_index, lower_index]  # np.interp requires increasing fractions
        temperature = np.interp(0.5, fractions.iloc[bracket], temperatures[bracket])
        return cls(temperature, temperatures[lower_index], temperatures[upper_index])

    def __str__(self) -> str:
        if self.lower_bound == np.inf:
            return "even at inf"
        if self.upper_bound == np.inf:
            return f"above {self.lower_bound:g}" if self.lower_bound else "-"
        if not self.lower_bound:
            return f"none, down to {self.upper_bound:g}"
        return f"{self.temperature:.3g} (between {self.lower_bound:g} and {self.upper_bound:g})"

    @property
    def agreement_with_paper(self) -> str:
        """Whether the onset is within ONSET_RELATIVE_TOLERANCE of the published temperature.

        The value is "yes", "no" or "needs more temperatures". It depends only on `lower_bound` and
        `upper_bound`, not on the interpolated `temperature`.
        """
        min_temperature = PUBLISHED_ONSET_TEMPERATURE * (1 - ONSET_RELATIVE_TOLERANCE)
        max_temperature = PUBLISHED_ONSET_TEMPERATURE * (1 + ONSET_RELATIVE_TOLERANCE)
        if self.lower_bound >= max_temperature or self.upper_bound <= min_temperature:
            return "no"
        if min_temperature <= self.lower_bound and self.upper_bound <= max_temperature:
            return "yes"
        return "needs more temperatures"


def build_folding_table(results: xr.Dataset, dataset: xr.Dataset) -> pd.DataFrame:
    """Convert the folding `results` of `dataset` to a table with one row for each existing cell.

    If `results` has the dimensions N_seq and estimator, each cell has a row for each combination.
    """
    results = results.assign(dataset[["done", "equilibrated", "exists", "threshold"]]).compute()
    dim_order = [dim for dim in (*CELL_DIMS, "N_seq", "estimator") if dim in results.dims]
    table = results.to_dataframe(dim_order).reset_index()
    return table[table.pop("exists")]


def compute_folding_medians(folding_table: pd.DataFrame, metric_names: list[str]) -> pd.DataFrame:
    """Compute medians over conformations and replicas, separately for planar and 3D folds.

    Parameters
    ----------
    folding_table
        A table from `build_folding_table`.
    metric_names
        The columns to summarize.

    Returns
    -------
    pandas.DataFrame
        The medians, and the columns `exact` and `cells`. `cells` is the number of cells with a
        result over the total number, as in "2/3".
    """
    key_columns = [
        key
        for key in (*_get_system_and_lattice_keys(folding_table), "T_evol", "N_seq", "estimator")
        if key in folding_table
    ]
    groups = folding_table.groupby(key_columns, sort=False)
    cell_counts = groups[metric_names[0]].count().astype(str) + "/" + groups.size().astype(str)
    medians = groups[metric_names].median().round({"tested": 0}).astype({"tested": "Int64"})
    return to_numpy_dtypes(
        medians.assign(exact=groups["exact"].any(), cells=cell_counts).reset_index()
    )


def get_system_keys(table: pd.DataFrame) -> list[str]:
    """Return the columns of `table` that identify a system: matrix, composition, length, etc."""
    return [key for key in (*SYSTEM_DIMS, *OPTIONAL_CELL_DIMS) if key in table]


def _get_system_and_lattice_keys(table: pd.DataFrame) -> list[str]:
    """Return `get_system_keys(table)`, followed by "planar" if any row has a planar fold."""
    system_keys = get_system_keys(table)
    return [*system_keys, "planar"] if table["planar"].any() else system_keys


def build_onset_table(folding_table: pd.DataFrame, dataset: xr.Dataset) -> pd.DataFrame:
    """Build a table of each system's folding onset, from the `folding_table` of `dataset`.

    The onset is compared with the published one only under the paper's conditions: standardized
    matrices, no threshold and no selection.
    """
    is_comparable_with_paper = (
        get_spec_dict(dataset).get("standardize")
        and folding_table["threshold"].isna().all()
        and not np.any(folding_table.get("selection", 0))
    )
    key_columns = _get_system_and_lattice_keys(folding_table)
    medians = compute_folding_medians(folding_table, FOLDING_METRIC_NAMES)
    rows = []
    for labels, group in medians.groupby(key_columns, sort=False):
        system_medians = group.set_index("T_evol")
        # The column "folders" is the fraction of the sequences that fold.
        onset = FoldingOnset.from_fractions(system_medians["folders"])
        row: dict[str, Any] = dict(zip(key_columns, labels, strict=True))
        row["most that fold"] = system_medians["folders"].max()
        row["half fold at T_evol"] = str(onset)
        row["half are under E_c at"] = str(FoldingOnset.from_fractions(system_medians["under_E_c"]))
        if is_comparable_with_paper:
            row[_AGREEMENT_COLUMN] = onset.agreement_with_paper
        rows.append(row)
    return pd.DataFrame(rows)


def describe_onset_agreement(onset_table: pd.DataFrame) -> Iterator[str]:
    """Yield paragraphs that compare a table from `build_onset_table` with the published onset."""
    if _AGREEMENT_COLUMN not in onset_table:
        yield (
            f"The paper's T_evol ≈ {PUBLISHED_ONSET_TEMPERATURE} is for no threshold or selection, "
            "and a matrix with an sd of 30, so this sweep does not test it."
        )
        return
    agreement = onset_table[_AGREEMENT_COLUMN]
    agreement_counts = agreement.value_counts()
    yes_count, no_count = agreement_counts.get("yes", 0), agreement_counts.get("no", 0)
    undecided_suffix = ""
    if yes_count + no_count < len(onset_table):
        undecided_suffix = " The rest need more temperatures around it."
    yield (
        f"The paper has good folders below T_evol ≈ {PUBLISHED_ONSET_TEMPERATURE}. A system "
        "supports that if half of its sequences come to fold within "
        f"{ONSET_RELATIVE_TOLERANCE:.0%} of it. Here that holds for {yes_count:,} of "
        f"{len(onset_table):,}, and fails for {no_count:,}.{undecided_suffix}"
    )
    if 0 < yes_count < len(onset_table) and yes_count <= _MAX_LISTED_SYSTEM_COUNT:
        agreeing_systems = onset_table[agreement == "yes"].to_dict("records")
        yield f"It holds for {'; '.join(map(format_system_and_lattice, agreeing_systems))}."
    if (onset_table.loc[agreement == "no", "composition"] == "free").any():
        yield (
            "At a free composition, cooling makes sequences of few amino acids, on which "
            "many folds tie. They can be far under E_c and not fold."
        )


def format_system_and_lattice(labels: Mapping[Any, Any]) -> str:
    """Format a system's name from its axis `labels`, and append "planar" if that label is true."""
    return (
        f"{format_system_name(labels)}, planar"
        if labels.get("planar")
        else format_system_name(labels)
    )


def add_onset_table(page: Page, folding_table: pd.DataFrame, dataset: xr.Dataset) -> None:
    """Add the table of folding onsets to `page`, followed by the comparison with the paper."""
    onset_table = build_onset_table(folding_table, dataset)
    page.add_table(format_table_values(onset_table))
    page.add_paragraphs(*describe_onset_agreement(onset_table))
