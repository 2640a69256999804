"""Format table values and axis labels as text."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from tevol.io.dataframes import restore_integers
from tevol.model.phylogeny import NO_TREE


def format_table_values(table: pd.DataFrame, decimals: int = 2) -> pd.DataFrame:
    """Convert each value of `table` to a string: a float to `decimals` places, and NaN to "-"."""

    def format_value(value: object) -> str:
        if isinstance(value, float):
            return "-" if pd.isna(value) else f"{value:z.{decimals}f}"
        return "-" if value is pd.NA else str(value)

    return restore_integers(table).astype(object).map(format_value)


def format_system_name(labels: Mapping[Any, Any]) -> str:
    """Format a system's axis `labels` as a name such as "MJ2, uniform, 27-mer, selection 10".

    A free composition, zero selection and an absent phylogeny are omitted.
    """
    name_parts = [truncate_label(labels["matrix"])]
    if labels["composition"] != "free":
        name_parts.append(truncate_label(labels["composition"]))
    name_parts.append(f"{labels['length']}-mer")
    if labels.get("selection"):
        name_parts.append(f"selection {labels['selection']:g}")
    if labels.get("phylogeny", NO_TREE) != NO_TREE:
        name_parts.append(truncate_label(labels["phylogeny"]))
    return ", ".join(name_parts)


def truncate_label(label: str) -> str:
    """Limit `label` to 24 characters, by replacing its start with an ellipsis."""
    return label if len(label) <= 24 else f"…{label[-23:]}"
