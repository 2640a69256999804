"""Write the output files of `tevol infer`, and summarize its fits.

A single fit uses one alignment. A joint fit (`--families`) shares one matrix among several.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from tevol.alphabet import DISTINCT_PAIRS
from tevol.io.atomic import write_text_files
from tevol.io.dataframes import format_csv
from tevol.io.matrix import get_estimate_paths, get_sibling_path
from tevol.potentials.inferred import format_corner_cell, get_residues

if TYPE_CHECKING:
    from tevol.inference.joint_fit import FamilyFit

JOINT_FIT_DESCRIPTION = (
    "Site fields leave the one-body part x(a) + x(b) undetermined, so the matrix is "
    "double-centred. The errors include the weakening of all energies by common descent, but "
    "not the covariation that the control shows."
)


def _get_sibling_paths(path: Path, *infixes: str) -> list[Path]:
    """Return a path beside `path` for each of `infixes`, as in m.fields.csv for m.csv."""
    return [get_sibling_path(path, infix) for infix in infixes]


def get_single_fit_paths(path: Path) -> list[Path]:
    """Return every path that `write_single_fit` may write when the matrix goes to `path`."""
    return get_estimate_paths(path) + _get_sibling_paths(path, "columns", "fields")


def get_joint_fit_paths(path: Path) -> list[Path]:
    """Return every path that `write_joint_fit` writes when the matrix goes to `path`."""
    control_path, *table_paths = _get_sibling_paths(path, "control", "families", "columns")
    return get_estimate_paths(path) + get_estimate_paths(control_path) + table_paths


def write_single_fit(result: xr.Dataset, path: Path) -> list[Path]:
    """Write the matrix of `result` to `path` and its other tables beside it; return the paths.

    The matrix has a value for every pair, so that a spec can read it. The other files show which
    pairs were unobserved.
    """
    pair_table = result[["epsilon", "stderr", "counts"]].reset_coords(drop=True).to_dataframe()
    # These are in the order of `get_single_fit_paths`.
    tables = [
        result["epsilon_filled"].to_pandas().rename_axis(index=format_corner_cell(result)),
        result["stderr"].to_pandas().rename_axis(index=result.attrs["contact_rule"] or None),
        pair_table.query("aa_i <= aa_j"),
        get_residues(result).set_index("column"),
    ]
    if "fields" in result:
        tables.append(result["fields"].to_pandas())
    csv_texts = [format_csv(pd.DataFrame(table), index=True) for table in tables]
    output_paths = get_single_fit_paths(path)
    write_text_files(dict(zip(output_paths, csv_texts, strict=False)))
    # Delete a stale fields file, left by an earlier fit that --force overwrote.
    for stale_path in output_paths[len(csv_texts) :]:
        stale_path.unlink(missing_ok=True)
    return output_paths[: len(csv_texts)]


def summarize_single_fit(result: xr.Dataset) -> dict[str, Any]:
    """Collect the scalars of `result`, its residue range in each chain and its median stderr."""
    summary = {
        str(variable_name): variable.item()
        for variable_name, variable in result.items()
        if not variable.dims
    }
    summary["T_evol"] = result["T_evol"].item()
    residue_numbers = result["residue_number"].to_series()
    summary["residues"] = ", ".join(
        f"{chain} {chain_residue_numbers.iloc[0]} to {chain_residue_numbers.iloc[-1]}".strip()
        for chain, chain_residue_numbers in residue_numbers.groupby(
            result["chain"].to_numpy(), sort=False
        )
    )
    return summary | {"median_stderr": result["stderr"].to_series().dropna().median()}


def format_single_fit_summary(summary: dict[str, Any], units: str) -> Iterator[str]:
    """Yield the lines for a `summary` from `summarize_single_fit`, with energies in `units`."""
    weight_suffix = f", with a weight of {summary['weight']:,.0f}" if summary["reweighted"] else ""
    yield f"Sequences: {summary['sequences']:,}{weight_suffix}"
    yield f"Effective sequences: {summary['effective_sequences']:,.0f}"
    yield f"Columns on the conformation: {summary['columns_mapped']:,} of {summary['columns']:,}"
    yield f"Their residues: {summary['residues']}"
    yield f"Site fields: {'yes' if summary['site_fields'] else 'no'}"
    if not np.isnan(summary["median_stderr"]):
        yield f"Median standard error: {summary['median_stderr']:.3g}, {units}"


def write_joint_fit(fit: FamilyFit, path: Path) -> list[Path]:
    """Write the matrix of `fit` to `path`, and its other files beside it; return the paths."""
    control_path, families_path, columns_path = _get_sibling_paths(
        path, "control", "families", "columns"
    )
    matrix_texts = fit.potential.format_files(path) | fit.control.format_files(control_path)
    table_texts = {families_path: format_csv(fit.families), columns_path: format_csv(fit.columns)}
    write_text_files(matrix_texts | table_texts)
    return get_joint_fit_paths(path)


def summarize_joint_fit(fit: FamilyFit) -> dict[str, Any]:
    """Collect the family and sequence counts of `fit`, and statistics of its matrix and control.

    The control is the same fit applied to distant residue pairs instead of contacts.
    """
    energies, control_energies = (
        potential.epsilon.to_numpy()[DISTINCT_PAIRS] for potential in (fit.potential, fit.control)
    )
    is_used = fit.families["skipped"] == ""
    return {
        "families": int(is_used.sum()),
        "skipped": fit.families[~is_used][["alignment", "skipped"]].to_dict("records"),
        "sequences": int(fit.families["sequences"].sum()),
        "effective_sequences": float(fit.families["effective_sequences"].sum()),
        "site_fields": True,
        "sd": energies.std(),
        "median_stderr": fit.potential.pairs()["stderr"].dropna().median(),
        "r_between_halves": float(fit.potential.about.get("r between halves", "nan")),
        "control_sd": control_energies.std(),
        "r_with_control": (
            np.corrcoef(energies, control_energies)[0, 1] if control_energies.any() else np.nan
        ),
    }


def format_joint_fit_summary(summary: dict[str, Any], units: str) -> Iterator[str]:
    """Yield the lines for a `summary` from `summarize_joint_fit`, with energies in `units`."""
    yield f"Families: {summary['families']:,}, and {len(summary['skipped']):,} skipped"
    yield f"Sequences: {summary['sequences']:,}"
    yield f"Effective sequences: {summary['effective_sequences']:,.0f}"
    yield f"Spread of the energies (sd): {summary['sd']:.3g}, {units}"
    if not np.isnan(summary["median_stderr"]):
        yield f"Median standard error: {summary['median_stderr']:.3g}"
        yield f"Two halves of the families agree with r = {summary['r_between_halves']:.2f}"
    yield (
        f"Control, of distant pairs: sd {summary['control_sd']:.3g}, and "
        f"r = {summary['r_with_control']:.2f} with the contacts"
    )
