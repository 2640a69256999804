"""Summaries of a corpus and of a derived potential, as JSON-ready dictionaries and as text.

`tevol survey` and `tevol derive` print them.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from tevol.alphabet import ALPHABET_SIZE
from tevol.estimators.base import MIN_RELIABLE_PAIR_COUNT
from tevol.potentials.derivation import compute_MJ_correlations
from tevol.potentials.potential import Potential
from tevol.potentials.terms.forms import SEPARATION_RANGES
from tevol.structures.warning_counts import WARNING_DESCRIPTIONS, format_warning_counts


def summarize_corpus(corpus: xr.Dataset) -> dict[str, Any]:
    """Count the structures, residues and warnings of `corpus`, and list its skipped structures."""
    corpus_totals = corpus[["n_residues", *WARNING_DESCRIPTIONS]].sum().compute(scheduler="threads")
    corpus_sizes = {
        "structures": corpus.sizes["structure"],
        "residues": int(corpus_totals["n_residues"]),
    }
    warning_counts = {
        warning_name: int(corpus_totals[warning_name]) for warning_name in WARNING_DESCRIPTIONS
    }
    return corpus_sizes | warning_counts | {"skipped": json.loads(corpus.attrs["skipped"])}


def format_corpus_summary(summary: Mapping[str, Any]) -> Iterator[str]:
    """Yield the lines of text for a `summary` from `summarize_corpus`."""
    yield f"Structures: {summary['structures']:,}, with {summary['residues']:,} residues"
    yield from format_warning_counts(summary)
    cause_by_skip_type = {"duplicate": "it is a duplicate", "unreadable": "it is unreadable"}
    names_by_cause = defaultdict(list)
    for record in summary["skipped"]:
        cause = cause_by_skip_type.get(record["kind"], record["reason"])
        names_by_cause[cause].append(record["name"])
    for cause, skipped_names in names_by_cause.items():
        ellipsis = ", ..." if len(skipped_names) > 1 else ""
        yield f"Skipped because {cause}: {len(skipped_names):,} ({skipped_names[0]}{ellipsis})"


def build_term_table(potential: Potential) -> pd.DataFrame:
    """Build a table with one row for each energy term of `potential`."""
    rows = [
        {
            "term": term_name,
            "weight": energy_table.attrs["weight"],
            "over": energy_table.attrs["over"],
            "apart": SEPARATION_RANGES[energy_table.attrs.get("apart", "any")],
            "dimensions": ", ".join(map(str, energy_table.dims)),
        }
        for term_name, energy_table in potential.tables.items()
    ]
    return pd.DataFrame(rows)


def summarize_potential(potential: Potential) -> dict[str, Any]:
    """Collect the settings, data sizes and pair statistics of a derived contact potential.

    For a 20 x 20 matrix, "r" holds its correlations with the Miyazawa-Jernigan matrices.
    """
    pair_table = potential.pairs()
    summary: dict[str, Any] = {"estimator": potential.about["estimator"], **vars(potential.rule)}
    summary["classes"] = list(potential.classes)
    summary |= {
        size_key: int(potential.about[size_key])
        for size_key in ("structures", "residues", "contacts")
    }
    summary["pairs"] = len(pair_table)
    summary["unseen"] = int((pair_table["counts"] == 0).sum())
    summary["sparse"] = int((pair_table["counts"] < MIN_RELIABLE_PAIR_COUNT).sum())
    summary["median_stderr"] = np.nan if potential.stderr is None else pair_table["stderr"].median()
    if len(potential.epsilon) == ALPHABET_SIZE:
        summary["r"] = compute_MJ_correlations(potential).to_dict()
    return summary


def format_potential_summary(potential: Potential, summary: dict[str, Any]) -> Iterator[str]:
    """Yield the lines of text for `potential` and its `summary` from `summarize_potential`."""
    yield f"{summary['estimator']}; {potential.description}"
    yield (
        f"Structures: {summary['structures']:,}, with {summary['residues']:,} residues and "
        f"{summary['contacts']:,} contacts"
    )
    yield (
        f"Pairs: {summary['pairs']:,}, of which {summary['sparse']:,} are sparse and "
        f"{summary['unseen']:,} never seen"
    )
    if potential.stderr is not None:
        yield f"Median standard error: {summary['median_stderr']:.3g} kT"
    if "r" in summary:
        correlations = ", ".join(
            f"{matrix_name}: {r:.2f}" for matrix_name, r in summary["r"].items()
        )
        yield f"Correlation with {correlations}"
