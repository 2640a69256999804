"""Plots of a potential's energy terms, and of a mutation scan.

In the heat maps, blue is attractive or stabilizing, and red is repulsive or destabilizing.
"""

import itertools
import math
import textwrap
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib import pyplot, ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis

from tevol.errors import InputError, format_suggestion
from tevol.plotting.palette import get_series_styles
from tevol.plotting.style import add_legend, escape_label, get_or_create_axes
from tevol.potentials.loading import PotentialSource, load_potential
from tevol.potentials.terms.geometry import POLAR_COORDINATES
from tevol.potentials.terms.serialization import AMINO_ACID_DIMS

HYDROPHOBICITY_ORDER = "LFIMVWCYHATGPRQSNEDK"  # as in Jha, Vishveshwara and Banavar (2010)
_MAX_TICK_LABEL_COUNT = 80  # on the residue axis of a mutation scan
_ENERGY_COLORMAP = pyplot.get_cmap("RdBu_r").with_extremes(bad="0.8")


def term(potential: PotentialSource, name: str, ax: Axes | None = None, **at: Any) -> Axes:
    """Draw the energies of one term of a potential, not multiplied by the term's weight.

    The dimensions that remain after the selection `at` determine the plot. One dimension is drawn
    as a line. Two are drawn as a heat map, or as one line for each label if `at` lists text labels,
    such as amino acids. If more than two remain, the partner's direction is averaged out first.

    Parameters
    ----------
    potential
        A potential, or a name or path that `tevol.load_potential` accepts.
    name
        The name of the term, which is a key of the potential's `tables`.
    ax
        The axes to draw on. By default, a new figure is created.
    **at
        A value, or a list, for any of the term's dimensions, such as `letter="K", partner="E"` or
        `distance=6`. A number selects the nearest knot (tabulated coordinate value).

    Returns
    -------
    matplotlib.axes.Axes
        The axes of the plot. Call `figure.savefig` on them to write a file.

    Examples
    --------
    >>> ax = tevol.plot.term("oriented", "distance", letter="K", partner=["E", "R"])
    >>> ax.figure.savefig("lysine.pdf")
    """
    tables = load_potential(potential).tables
    if name not in tables:
        raise InputError(
            f"There is no term {name} in `potential`; the valid values of `name` are "
            f"{', '.join(tables)}." + format_suggestion(name, tables)
        )
    table = _select_term_slice(tables[name], at)
    title_parts = [
        f"{dim} {_format_coordinate_value(table[dim])}" for dim in at if dim not in table.dims
    ]
    direction_dims = [dim for dim in ("partner_polar", "partner_azimuth") if dim in table.dims]
    if table.ndim > 2 and direction_dims:
        solid_angle_weights: list[Any] = [
            np.sin(np.radians(table[dim])) + 1e-9
            for dim in direction_dims
            if dim in POLAR_COORDINATES
        ]
        table = (table.weighted(solid_angle_weights[0]) if solid_angle_weights else table).mean(
            direction_dims
        )
        title_parts.append("mean over the partner's directions")
    if table.ndim not in (1, 2):
        remaining_dims = ", ".join(map(str, table.dims)) or "none"
        raise InputError(
            f"The selection must leave one or two dimensions of the term {name!r}, but leaves "
            f"{table.ndim} ({remaining_dims}); select with keyword arguments such as distance=6."
        )
    owns_figure = ax is None
    ax = get_or_create_axes(ax, (5.6, 4))
    series_dims = [dim for dim in table.dims if dim in at and _has_text_labels(table[dim])]
    if table.ndim == 1 or series_dims:
        _draw_term_lines(ax, table, series_dims[-1] if table.ndim == 2 else None)
        add_legend([ax], owns_figure=owns_figure)
    else:
        _draw_term_heat_map(ax, table)
    title = "; ".join([f"The term {name}", *title_parts])
    ax.set_title(textwrap.fill(title, 60), parse_math=False)
    return ax


def _select_term_slice(table: xr.DataArray, selection: dict[str, Any]) -> xr.DataArray:
    """Sort the amino acids of `table` by hydrophobicity, and select the labels in `selection`.

    A numeric label selects the nearest knot (tabulated coordinate value). Raise InputError for an
    unknown dimension or text label, or for a number more than one knot spacing from every knot.
    """
    amino_acid_order = {
        dim: list(HYDROPHOBICITY_ORDER) for dim in AMINO_ACID_DIMS if dim in table.dims
    }
    full_table = table = table.sel(amino_acid_order)
    for dim, value in selection.items():
        if dim not in full_table.dims:
            raise InputError(
                f"The term {full_table.name} has no dimension {dim} (got {dim}={value!r:.60}); its "
                f"dimensions are {', '.join(map(str, full_table.dims))}."
            )
        knots = full_table[dim].to_numpy()
        spacing = None if _has_text_labels(full_table[dim]) else knots[1] - knots[0]
        try:
            table = table.sel(
                {dim: value}, method="nearest" if spacing else None, tolerance=spacing
            )
        except KeyError, TypeError, ValueError:
            valid_values = f"{knots[0]:g} to {knots[-1]:g}" if spacing else ", ".join(knots)
            raise InputError(
                f"{dim}={value!r} is not in the term {full_table.name}; the valid values of "
                f"{dim!r} are {valid_values}."
            ) from None
    return table


def _has_text_labels(coordinate: xr.DataArray) -> bool:
    """Return whether the labels of `coordinate` are non-numeric, such as amino acid codes."""
    return coordinate.dtype.kind not in "iuf"


def _format_coordinate_value(coordinate: xr.DataArray) -> str:
    """Format the value of a scalar `coordinate`, with its units if it is a number."""
    if _has_text_labels(coordinate):
        return str(coordinate.item())
    return f"{coordinate.item():.3g} {coordinate.attrs.get('units', '')}".strip()


def _format_coordinate_label(coordinate: xr.DataArray) -> str:
    """Format the name and any units of `coordinate` as an axis label."""
    if "units" in coordinate.attrs:
        return f"{coordinate.name} ({coordinate.attrs['units']})"
    return str(coordinate.name)


def _set_tick_spacing(axis: Axis, coordinate: xr.DataArray) -> None:
    """Put a tick at each sequence separation, or every 45 degrees; keep other axes unchanged."""
    if coordinate.name == "separation":
        axis.set_major_locator(ticker.MultipleLocator(1))
    elif coordinate.attrs.get("units") == "degrees":
        axis.set_major_locator(ticker.MultipleLocator(45))


def _draw_term_lines(ax: Axes, table: xr.DataArray, series_dim: Any) -> None:
    """Draw the energy `table` as a line for each label of `series_dim`, or one line if None."""
    [x_coordinate] = (table[dim] for dim in table.dims if dim != series_dim)
    ax.axhline(0, color="0.6", linewidth=1)
    energy_series = list(table.transpose(series_dim, ...)) if series_dim else [table]
    line_style = "" if _has_text_labels(x_coordinate) else "-"
    for energies, (colour, marker) in zip(
        energy_series, get_series_styles(len(energy_series)), strict=True
    ):
        label = (
            escape_label(f"{series_dim} {_format_coordinate_value(energies[series_dim])}")
            if series_dim
            else None
        )
        ax.plot(
            x_coordinate,
            energies,
            color=colour,
            marker=marker,
            ms=4,
            linestyle=line_style,
            label=label,
        )
    ax.set(xlabel=_format_coordinate_label(x_coordinate), ylabel="energy (kT)")
    _set_tick_spacing(ax.xaxis, x_coordinate)


def _draw_term_heat_map(ax: Axes, table: xr.DataArray) -> None:
    """Draw a two-dimensional `table` on a symmetric colour scale, with any azimuth along x."""
    colour_limit = float(abs(table).max()) or 1
    x_coordinate, y_coordinate = (table[dim] for dim in table.dims)
    if y_coordinate.name == "azimuth":
        x_coordinate, y_coordinate = y_coordinate, x_coordinate
        table = table.T
    mesh = ax.pcolormesh(
        x_coordinate,
        y_coordinate,
        table.T,
        shading="nearest",
        cmap=_ENERGY_COLORMAP,
        vmin=-colour_limit,
        vmax=colour_limit,
    )
    ax.set(
        xlabel=_format_coordinate_label(x_coordinate), ylabel=_format_coordinate_label(y_coordinate)
    )
    _set_tick_spacing(ax.xaxis, x_coordinate)
    _set_tick_spacing(ax.yaxis, y_coordinate)
    ax.figure.colorbar(mesh, ax=ax, label="energy (kT)")


def mutations(table: pd.DataFrame, ax: Axes | None = None, *, title: str = "") -> Axes:
    """Draw a mutation scan as a heat map of ΔE, by residue and mutant amino acid.

    Red is destabilizing, a dot marks the wild type, and a substitution not in `table` is grey.

    Parameters
    ----------
    table
        A result of `tevol.mutate`, or a subset of its rows. Multiple mutants are omitted.
    ax
        The axes to draw on. By default, a new figure is created, with a width that suits the scan.
    title
        The title above the heat map.

    Returns
    -------
    matplotlib.axes.Axes
        The axes of the plot. Call `figure.savefig` on them to write a file.

    Examples
    --------
    >>> scan = tevol.mutate("1ctf.pdb:A")
    >>> tevol.plot.mutations(scan, title="1CTF").figure.savefig("scan.pdf")
    """
    site_columns = ["site", "chain", "number", "insertion", "wild_type"]
    required_columns = {*site_columns, "mutant", "delta_E"}
    if not isinstance(table, pd.DataFrame) or not required_columns <= set(table):
        actual_description = type(table).__name__
        if isinstance(table, pd.DataFrame):
            actual_description += f" without {', '.join(sorted(required_columns - set(table)))}"
        raise InputError(
            "plot.mutations: table must be the DataFrame from tevol.mutate, with the columns "
            f"{', '.join(sorted(required_columns))}; got {actual_description}."
        )
    substitutions = table.dropna(subset="mutant").fillna({"chain": "", "insertion": ""})
    if substitutions.empty:
        raise InputError(
            "plot.mutations: `table` has no single substitution to draw; none of its "
            f"{len(table):,} rows has a value in the column 'mutant'."
        )
    energy_table = substitutions.groupby([*site_columns, "mutant"])["delta_E"].first().unstack()
    energy_table = energy_table.reindex(columns=list(HYDROPHOBICITY_ORDER))
    sites = list(energy_table.index)  # each is a tuple of the `site_columns`
    delta_E = energy_table.to_numpy(float, copy=True)
    wild_type_indices = [HYDROPHOBICITY_ORDER.index(wild_type) for *_, wild_type in sites]
    delta_E[range(len(sites)), wild_type_indices] = 0
    if ax is None:
        figure_size = float(np.clip(2 + len(sites) / 7, 4, 16)), 4.0
        ax = pyplot.figure(figsize=figure_size, layout="constrained").add_subplot()
    # Clip the colour scale, which a few substitutions by proline would otherwise dominate.
    colour_limit = np.nanquantile(np.abs(substitutions["delta_E"]), 0.98) or 1
    heat_map = ax.imshow(
        delta_E.T,
        _ENERGY_COLORMAP,
        vmin=-colour_limit,
        vmax=colour_limit,
        aspect="auto",
        interpolation="none",
    )
    ax.plot(wild_type_indices, ".", color="black", markersize=2)
    has_multiple_chains = substitutions["chain"].nunique() > 1
    tick_labels = []
    for _, chain, residue_number, insertion_code, wild_type in sites:
        chain_prefix = f"{chain}:" if has_multiple_chains else ""
        tick_labels.append(
            escape_label(f"{chain_prefix}{wild_type}{int(residue_number)}{insertion_code}")
        )
    # Draw a thick vertical line between chains, and a thin one at a gap in the residue numbers.
    for site_index, (site, next_site) in enumerate(itertools.pairwise(sites)):
        chain, residue_number = site[1:3]
        next_chain, next_residue_number = next_site[1:3]
        if chain != next_chain or next_residue_number - residue_number > 1:
            ax.axvline(
                site_index + 0.5, color="black", linewidth=1.5 if chain != next_chain else 0.5
            )
    tick_step = math.ceil(len(sites) / _MAX_TICK_LABEL_COUNT)
    ax.set_xticks(
        range(0, len(sites), tick_step), tick_labels[::tick_step], rotation=90, fontsize=7
    )
    ax.set_yticks(range(len(HYDROPHOBICITY_ORDER)), HYDROPHOBICITY_ORDER, fontsize=7)
    ax.set(xlabel="residue (dot: wild type; line: gap)", ylabel="mutant")
    ax.set_title(title, parse_math=False)
    ax.figure.colorbar(heat_map, ax=ax, label="ΔE; positive destabilizes", extend="both", pad=0.01)
    return ax
