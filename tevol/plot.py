"""Plots of results. Each function draws on `ax`, or on a new figure, and returns the axes."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib import pyplot, ticker
from matplotlib.axes import Axes
from scipy.cluster import hierarchy

from tevol.alphabet import ALPHABET_SIZE, AMINO_ACIDS, DISTINCT_PAIRS
from tevol.analysis.comparison import get_site_fields_mask
from tevol.analysis.validation import match_matrices_to_cells, prepare_dataset, sort_by_alphabet
from tevol.errors import InputError
from tevol.estimators.metrics import remove_one_body
from tevol.plotting import palette, style
from tevol.plotting.energies import HYDROPHOBICITY_ORDER as HYDROPHOBICITY_ORDER
from tevol.plotting.energies import mutations, term
from tevol.plotting.repeat_summary import RepeatSummary, SpreadType, summarize_repeats
from tevol.plotting.style import add_legend, escape_label, format_axis_label, get_or_create_axes
from tevol.plotting.trends import assign_x_positions, draw_summary, split_by_lattice, trend
from tevol.potentials.census import Clusters
from tevol.potentials.contact_potential import ContactPotential
from tevol.potentials.loading import PotentialSource, load_potential
from tevol.storage.axes import REPEAT_DIMS
from tevol.storage.schema import PAIR_DIMS, REQUIRED_CELL_DIMS

__all__ = [
    "by_class",
    "composition",
    "conformation",
    "dendrogram",
    "diagnostics",
    "folding",
    "matrix",
    "mutations",
    "potential",
    "recovery",
    "term",
    "trend",
]

_COMPOSITION_PLOT_SAMPLE_SIZE = 10_000
_WIDE_FIGURE_SIZE = (6.4, 3.2)
_SQUARE_FIGURE_SIZE = (4.8, 4.0)


def recovery(fit: xr.Dataset, truth: xr.DataArray, ax: Axes | None = None) -> Axes:
    """Draw one cell's estimated contact energies against the true ones.

    Each point is one of the 210 pairs of amino acids, and each estimator has a colour and a marker.
    An estimate is determined only up to a constant, so it is shifted to the mean of the truth. If
    `fit` has `stderr`, error bars show ± one standard error. If any estimator has site fields, all
    matrices are double-centred, so that one x axis applies to every estimator.

    Parameters
    ----------
    fit
        A result of `tevol.invert` or `tevol.analyze`, with one cell and one N_seq selected.
    truth
        The true matrices, such as the dataset's `epsilon_true`. The cell's matrix is selected from
        them.
    ax
        The axes to draw on. By default, a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes of the plot. Call `figure.savefig` on them to write a file.

    Examples
    --------
    >>> cell = tevol.sample("MJ2", length=27, T_evol=50, N_seq=1000)
    >>> fit = tevol.invert(cell, ["boltzmann", "loops"])
    >>> tevol.plot.recovery(fit, cell.epsilon_true).figure.savefig("recovery.pdf")
    """
    if not isinstance(fit, xr.Dataset):
        raise InputError(
            "plot.recovery: `fit` must be the Dataset from `tevol.invert`, with one cell selected; "
            f"got {type(fit).__name__}."
        )
    is_centred = bool(get_site_fields_mask(fit).any())
    # Compute only if `fit` has one cell. Otherwise `_squeeze_to_dims` raises an error below.
    if fit["epsilon"].size == fit.sizes.get("estimator", 1) * ALPHABET_SIZE**2:
        fit = fit[[variable for variable in ("epsilon", "stderr") if variable in fit]].compute()
    estimates = _squeeze_to_dims(sort_by_alphabet(fit["epsilon"]), "estimator", *PAIR_DIMS)
    true_matrix = _squeeze_to_dims(match_matrices_to_cells(fit, truth), *PAIR_DIMS).to_numpy()
    owns_figure = ax is None
    ax = get_or_create_axes(ax)
    ax.axline((0, 0), slope=1, color="0.3", linestyle="--", linewidth=0.9, zorder=3)
    stderr = _squeeze_to_dims(
        sort_by_alphabet(fit.get("stderr", fit["epsilon"] * np.nan)), "estimator", *PAIR_DIMS
    )
    style_by_estimator = palette.get_estimator_styles(estimates["estimator"].to_numpy().tolist())
    estimators_with_stderr = []
    for estimate, stderr_matrix in zip(estimates, stderr.to_numpy(), strict=True):
        matrices = np.array([true_matrix, estimate])
        estimator_name = estimate["estimator"].item()
        if is_centred:
            # Adding 0 * sum propagates NaN, so both matrices are centred over the same pairs.
            matrices = remove_one_body(matrices + 0 * matrices.sum(axis=0))
        true_energies, estimated_energies = matrices[:, *DISTINCT_PAIRS]
        is_estimated = np.isfinite(estimated_energies)
        if is_estimated.any():  # an estimate is determined only up to a constant
            estimated_energies = (
                estimated_energies
                + (true_energies[is_estimated] - estimated_energies[is_estimated]).mean()
            )
        pair_stderr = stderr_matrix[DISTINCT_PAIRS]
        colour, marker = style_by_estimator[estimator_name]
        if np.isfinite(estimated_energies + pair_stderr).any():
            ax.vlines(
                true_energies,
                estimated_energies - pair_stderr,
                estimated_energies + pair_stderr,
                colour,
                linewidth=0.6,
                alpha=0.6,
            )
            estimators_with_stderr.append(escape_label(estimator_name))
        label = escape_label(
            estimator_name if is_estimated.any() else f"{estimator_name}: no estimate"
        )
        ax.plot(
            true_energies,
            estimated_energies,
            color=colour,
            marker=marker,
            ls="",
            ms=3,
            mew=0.4,
            alpha=0.8,
            label=label,
        )
    gauge_suffix = ", double-centred" if is_centred else ""
    ax.set(xlabel=f"true contact energy ε{gauge_suffix}", ylabel=f"estimated ε{gauge_suffix}")
    caption = "Dashed: estimate = truth."
    if estimators_with_stderr:
        estimator_suffix = (
            f", for {' and '.join(estimators_with_stderr)}"
            if len(estimators_with_stderr) < len(estimates)
            else ""
        )
        stderr_gauge_suffix = ", as fitted" if is_centred else ""
        caption += f" Bars: ±1 standard error{estimator_suffix}{stderr_gauge_suffix}."
    add_legend([ax], caption, owns_figure=owns_figure)
    if legend := ax.get_legend():
        for handle in legend.get_lines():
            handle.set(markersize=5, alpha=1)
    return ax


def folding(
    results: xr.Dataset, ax: Axes | None = None, *, spread: SpreadType | None = "range"
) -> Axes:
    """Draw the fraction of one system's sequences that fold, against T_evol.

    The plot also shows their mean P_nat, and the fraction with a native energy under E_c. Planar
    and 3D folds get separate lines.

    Parameters
    ----------
    results
        A result of `tevol.folding`, with one matrix, composition and length selected.
    ax
        The axes to draw on. By default, a new figure is created.
    spread
        How to summarize conformations and replicas, as in `trend`.

    Returns
    -------
    matplotlib.axes.Axes
        The axes of the plot. Call `figure.savefig` on them to write a file.

    Examples
    --------
    >>> ds = tevol.open("sweep.zarr").sel(matrix="MJ2", length=27, conformation=0)
    >>> fractions = tevol.folding(ds.isel(sequence=slice(20)))
    >>> tevol.plot.folding(fractions).figure.savefig("folding.pdf")
    """
    if (
        not isinstance(results, xr.Dataset)
        or "T_evol" not in results.get("folders", xr.DataArray()).dims
    ):
        raise InputError(
            "plot.folding: `results` must be the Dataset from tevol.folding, with a T_evol "
            f"dimension in the variable 'folders'; got {_describe_type_and_dims(results)}."
        )
    line_specs = {  # variable name: (label, colour, line style)
        "folders": ("fold", palette.INDIGO, "-"),
        "P_nat": ("mean P_nat", palette.TEAL, ":"),
        "under_E_c": ("under E_c", palette.ROSE, "--"),
    }
    fractions = results[list(line_specs)].to_dataarray("metric").sortby("T_evol")
    fractions = split_by_lattice(_squeeze_to_dims(fractions, "metric", "T_evol", *REPEAT_DIMS))
    summary = summarize_repeats(fractions, REPEAT_DIMS, spread)
    indexer_by_suffix: dict[str, dict[str, str]] = {"": {}}
    if "folds" in fractions.dims:
        indexer_by_suffix = {
            f", {lattice}": {"folds": lattice} for lattice in fractions["folds"].to_numpy()
        }
    owns_figure = ax is None
    ax = get_or_create_axes(ax)
    for marker, (suffix, indexer) in zip("os", indexer_by_suffix.items(), strict=False):
        for metric_name, (label, colour, line_style) in line_specs.items():
            centre, low, high = (
                array.sel(indexer | {"metric": metric_name}) for array in summary[:3]
            )
            if centre.notnull().any():
                line_options = {"color": colour, "linestyle": line_style, "marker": marker}
                line_summary = RepeatSummary(centre, low, high, summary.caption)
                draw_summary(
                    ax, line_summary, "T_evol", spread, label=label + suffix, **line_options
                )
    ax.set(
        xlabel=format_axis_label(fractions["T_evol"]),
        ylabel="share of the sequences",
        ylim=(-0.02, 1.02),
    )
    add_legend([ax], summary.caption, owns_figure=owns_figure)
    return ax


def matrix(values: xr.DataArray, ax: Axes | None = None, *, limit: float | None = None) -> Axes:
    """Draw one 20 x 20 matrix as a heat map.

    If `values` has negative entries, negative is blue and positive is red. Otherwise the colour
    scale starts at zero. A pair with no value is grey.

    Parameters
    ----------
    values
        An array with the dimensions `aa_i` and `aa_j`, such as one cell's `epsilon`,
        `epsilon_true` or `counts`. Its name labels the colour bar.
    ax
        The axes to draw on. By default, a new figure is created.
    limit
        Fixes the colour scale from `-limit` to `limit`, so that several heat maps are comparable.
        By default, the scale ends at the largest magnitude in `values`.

    Returns
    -------
    matplotlib.axes.Axes
        The axes of the plot. Call `figure.savefig` on them to write a file.

    Examples
    --------
    >>> cell = tevol.sample("MJ2", length=27, T_evol=50, N_seq=1000)
    >>> tevol.plot.matrix(cell.epsilon_true).figure.savefig("MJ2.pdf")
    """
    image = _squeeze_to_dims(sort_by_alphabet(values), *PAIR_DIMS).to_numpy()
    finite_values = image[np.isfinite(image)]
    is_signed = limit is not None or (finite_values < 0).any()
    limit = limit or np.abs(finite_values).max(initial=0) or 1
    colormap_name, min_value = ("RdBu_r", -limit) if is_signed else ("viridis", 0)
    return _draw_heat_map(
        ax, image, AMINO_ACIDS, colormap_name, format_axis_label(values), vmin=min_value, vmax=limit
    )


def composition(cells: xr.Dataset, ax: Axes | None = None) -> Axes:
    """Draw the frequency of each amino acid in the first 10,000 sequences, at each T_evol.

    The bars of each amino acid are in order of increasing T_evol, from left to right.

    Parameters
    ----------
    cells
        Cells from `tevol.open` or `tevol.sample`, with one value selected on every axis but T_evol.
    ax
        The axes to draw on. By default, a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes of the plot. Call `figure.savefig` on them to write a file.

    Examples
    --------
    >>> cells = tevol.open("sweep.zarr").sel(matrix="MJ2", length=27, conformation=0)
    >>> tevol.plot.composition(cells).figure.savefig("composition.pdf")
    """
    prepare_dataset(cells, "sequences")
    sequences = _squeeze_to_dims(
        cells["sequences"].isel(sequence=slice(_COMPOSITION_PLOT_SAMPLE_SIZE)),
        "T_evol",
        "sequence",
        "site",
    )
    is_equilibrated = _squeeze_to_dims(cells["equilibrated"], "T_evol").to_numpy()
    owns_figure = ax is None
    ax = get_or_create_axes(ax, _WIDE_FIGURE_SIZE)
    bar_width = 0.8 / len(sequences)
    colours = palette.get_sequential_colours(len(sequences))
    for temperature_rank, temperature_index in enumerate(
        np.argsort(sequences["T_evol"].to_numpy())
    ):
        residue_codes = sequences[temperature_index].to_numpy().ravel()
        amino_acid_counts = np.bincount(residue_codes, minlength=ALPHABET_SIZE)[:ALPHABET_SIZE]
        label = style.format_value_label("T_evol", sequences["T_evol"].item(temperature_index))
        if not is_equilibrated[temperature_index]:
            label += " (not equilibrated)"
        left_edges = np.arange(ALPHABET_SIZE) - 0.4 + temperature_rank * bar_width
        frequencies = amino_acid_counts / max(int(amino_acid_counts.sum()), 1)
        ax.bar(
            left_edges,
            frequencies,
            bar_width,
            align="edge",
            color=colours[temperature_rank],
            label=label,
        )
    ax.set_xticks(range(ALPHABET_SIZE), AMINO_ACIDS)
    ax.set(xlabel="amino acid", ylabel="share of residues")
    add_legend([ax], owns_figure=owns_figure)
    return ax


def conformation(cell: xr.Dataset, ax: Any = None) -> Any:
    """Draw a chain in 3D, coloured from dark at its first residue to light at its last.

    Contacts are drawn as dotted lines.

    Parameters
    ----------
    cell
        Cells from `tevol.open` or `tevol.sample`, with one length and one conformation selected.
    ax
        Axes created with `projection="3d"`. By default, a new figure is created.

    Returns
    -------
    mpl_toolkits.mplot3d.axes3d.Axes3D
        The axes of the plot. Call `figure.savefig` on them to write a file.

    Examples
    --------
    >>> cell = tevol.sample("MJ2", length=27, T_evol=50, N_seq=100)
    >>> tevol.plot.conformation(cell).figure.savefig("fold.pdf")
    """
    xyz = _squeeze_to_dims(cell["xyz"], "site", "axis").dropna("site").to_numpy()
    contacts = _squeeze_to_dims(cell["contacts"], "contact", "end").to_numpy()
    if not len(xyz):
        raise InputError(
            "plot.conformation: cell.xyz has no coordinates, because the grid has no such "
            "conformation at the selected length; select a cell with exists=True."
        )
    ax = get_or_create_axes(ax, projection="3d")
    for site_pair in contacts[contacts[:, 0] >= 0]:  # negative sites are padding
        ax.plot(*xyz[site_pair].T, ":", color=palette.ROSE, linewidth=0.9)
    for site, colour in enumerate(palette.get_sequential_colours(len(xyz) - 1)):
        ax.plot(*xyz[site : site + 2].T, "o-", color=colour, linewidth=2.5, markersize=4)
    ax.set_box_aspect(np.ptp(xyz, axis=0) + 0.1, zoom=1.15)
    ax.view_init(elev=16, azim=-68)
    ax.set_axis_off()
    return ax


def diagnostics(cells: xr.Dataset, name: str = "rhat", ax: Axes | None = None) -> Axes:
    """Draw one of the sampler's diagnostics against T_evol, with a point for each finished cell.

    A cell that did not reach equilibrium is drawn as a cross.

    Parameters
    ----------
    cells
        A dataset from `tevol.open`, or a selection from it.
    name
        "rhat" (split R-hat, near 1 at equilibrium), "ess" (the effective sample size), "thinning"
        (sweeps between sequences) or "rungs" (the number of temperatures in replica exchange).
    ax
        The axes to draw on. By default, a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes of the plot. Call `figure.savefig` on them to write a file.

    Examples
    --------
    >>> tevol.plot.diagnostics(tevol.open("sweep.zarr"), "ess").figure.savefig("ess.pdf")
    """
    prepare_dataset(cells, name, "done")
    variables = cells[[name, "done", "equilibrated"]].compute()
    table = variables.expand_dims(
        [dim for dim in REQUIRED_CELL_DIMS if dim not in variables.dims]
    ).to_dataframe()
    table = table[table["done"]].reset_index()
    owns_figure = ax is None
    ax = get_or_create_axes(ax)
    temperatures = sorted(table["T_evol"].unique())
    x_positions = table["T_evol"].map(
        dict(zip(temperatures, assign_x_positions(ax, temperatures), strict=True))
    )
    series_specs = (
        (True, ".", palette.INDIGO, "equilibrated"),
        (False, "x", palette.ROSE, "not equilibrated"),
    )
    for is_equilibrated, marker, colour, label in series_specs:
        row_mask = table["equilibrated"] == is_equilibrated
        if row_mask.any():
            diagnostic_values = table.loc[row_mask, name]
            ax.plot(
                x_positions[row_mask],
                diagnostic_values,
                marker,
                color=colour,
                alpha=0.7,
                label=label,
                rasterized=True,
            )
    ax.set(xlabel=format_axis_label(variables["T_evol"]), ylabel=format_axis_label(variables[name]))
    if name == "thinning":  # symlog, because thinning is 0 in an exactly sampled cell
        ax.set_yscale("symlog", base=2, linthresh=1, linscale=0.5)
        ax.yaxis.set_major_formatter(ticker.ScalarFormatter())
    elif name != "rhat":
        ax.set_ylim(bottom=0)
    add_legend([ax], owns_figure=owns_figure)
    return ax


def potential(given: PotentialSource, ax: Axes | None = None) -> Axes:
    """Draw a contact potential as a heat map, with attractive energies in blue.

    Amino acids are ordered from hydrophobic to polar, and the flavors (environment classes, such
    as helix and sheet) of each amino acid are adjacent.

    Parameters
    ----------
    given
        A potential, or a name or path that `tevol.load_potential` accepts. Use `term` to draw a
        potential that depends on distances or orientations.
    ax
        The axes to draw on. By default, a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes of the plot. Call `figure.savefig` on them to write a file.

    Examples
    --------
    >>> tevol.plot.potential("MJ96").figure.savefig("MJ96.pdf")
    """
    loaded_potential = load_potential(given)
    if not isinstance(loaded_potential, ContactPotential):
        raise InputError(
            f"{loaded_potential.name} is not a contact potential: it has "
            f"{loaded_potential.description}. Draw each term with plot.term."
        )
    epsilon = loaded_potential.epsilon
    flavors = sorted(epsilon.index, key=lambda flavor: HYDROPHOBICITY_ORDER.index(flavor[0]))
    image = epsilon.loc[flavors, flavors].to_numpy()
    limit = np.nanmax(np.abs(image))
    imshow_options = {"vmin": -limit, "vmax": limit, "interpolation": "nearest"}
    return _draw_heat_map(
        ax, image, HYDROPHOBICITY_ORDER, "RdBu_r", "contact energy", **imshow_options
    )


def by_class(values: xr.DataArray, ax: Axes | None = None) -> Axes:
    """Draw a bar for each amino acid in each class, such as buried and exposed.

    The bars of each amino acid are in the same order as the legend.

    Parameters
    ----------
    values
        An array with the dimension `aa` and one more: `residues` or one class's `contacts` from
        `tevol.census`, or `F` or `H` from `tevol.hydrophobicity`.
    ax
        The axes to draw on. By default, a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes of the plot. Call `figure.savefig` on them to write a file.

    Examples
    --------
    >>> census = tevol.census("corpus.zarr", "degree")
    >>> tevol.plot.by_class(census.residues).figure.savefig("burial.pdf")
    """
    if not isinstance(values, xr.DataArray) or values.ndim != 2 or "aa" not in values.dims:
        raise InputError(
            "plot.by_class: `values` must be one variable (a DataArray) with exactly 2 dimensions, "
            f"one of which is 'aa'; got {_describe_type_and_dims(values)}."
        )
    table = pd.DataFrame(values.transpose("aa", ...).sel(aa=list(HYDROPHOBICITY_ORDER)).to_pandas())
    owns_figure = ax is None
    colours: list[Any] = palette.get_sequential_colours(table.shape[1])
    table = table.rename(columns=lambda class_name: escape_label(str(class_name)))
    ax = table.plot.bar(
        ax=get_or_create_axes(ax, _WIDE_FIGURE_SIZE), rot=0, width=0.8, color=colours, legend=False
    )
    ax.set(xlabel="amino acid", ylabel=format_axis_label(values))
    add_legend([ax], owns_figure=owns_figure)
    return ax


def dendrogram(clusters: Clusters, ax: Axes | None = None) -> Axes:
    """Draw the tree that clusters a potential's amino acids, or flavors, by their energies.

    The dashed line is the height at which the tree is cut into groups.

    Parameters
    ----------
    clusters
        A result of `tevol.cluster`.
    ax
        The axes to draw on. By default, a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes of the plot. Call `figure.savefig` on them to write a file.

    Examples
    --------
    >>> tevol.plot.dendrogram(tevol.cluster("MJ96", 4)).figure.savefig("groups.pdf")
    """
    # Column 2 of a SciPy linkage matrix is the merge height. The padding at both ends allows a
    # cut below the first merge or above the last.
    merge_heights = np.r_[0, clusters.linkage[:, 2], 1.1 * clusters.linkage[-1, 2]]
    merge_count = len(clusters.groups) - clusters.groups.nunique()
    cut_height = merge_heights[merge_count : merge_count + 2].mean()
    ax = get_or_create_axes(ax, (7.5, 3.6))
    first_collection_index = len(ax.collections)
    hierarchy.dendrogram(
        clusters.linkage,
        labels=[escape_label(str(leaf_label)) for leaf_label in clusters.groups.index],
        color_threshold=cut_height,
        above_threshold_color="0.5",
        leaf_rotation=90,
        leaf_font_size=7,
        ax=ax,
    )
    # SciPy draws the links of each colour as one collection, and those above the cut last.
    for links, colour in zip(
        ax.collections[first_collection_index:-1], palette.PALETTE, strict=False
    ):
        links.set_color(colour)
    ax.axhline(cut_height, color="0.5", linestyle="--", linewidth=1)
    ax.set(ylabel="distance")
    return ax


def _describe_type_and_dims(value: object) -> str:
    """Return the type name of `value`, and any xarray dimensions, for an error message."""
    if isinstance(value, xr.Dataset | xr.DataArray):
        return f"a {type(value).__name__} with the dimensions {tuple(value.dims)}"
    return type(value).__name__


def _draw_heat_map(
    ax: Axes | None,
    image: Any,
    amino_acids: str,
    colormap_name: str,
    colorbar_label: str,
    **imshow_options: Any,
) -> Axes:
    """Draw the square array `image` with a colour bar, and with NaN in grey.

    Each of the 20 `amino_acids` labels an equal number of consecutive rows and columns.
    """
    ax = get_or_create_axes(ax, _SQUARE_FIGURE_SIZE)
    heat_map = ax.imshow(
        image, cmap=pyplot.get_cmap(colormap_name).with_extremes(bad="0.6"), **imshow_options
    )
    tick_positions = (np.arange(ALPHABET_SIZE) + 0.5) * (len(image) // ALPHABET_SIZE) - 0.5
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_ticks(tick_positions, amino_acids, fontsize=7)
    ax.tick_params(length=0)
    ax.figure.colorbar(heat_map, ax=ax, shrink=0.8, label=colorbar_label)
    return ax


def _squeeze_to_dims(values: xr.DataArray, *dims: Hashable) -> xr.DataArray:
    """Compute `values`, and return it with exactly the dimensions `dims`, in that order.

    A missing dimension is added with size 1. Raise InputError if a dimension that is not in `dims`
    has a size above 1.
    """
    extra_dims: Iterable[Hashable] = [dim for dim in values.dims if dim not in dims]
    if varying_dims := [str(dim) for dim in extra_dims if values.sizes[dim] > 1]:
        size_text = " and ".join(
            f"{values.sizes[dim]:,} labels along {dim}" for dim in varying_dims
        )
        raise InputError(
            f"{values.name or 'The input'} has {size_text}. "
            f"Select one {' and one '.join(varying_dims)} to plot, with .sel."
        )
    values = values.squeeze(extra_dims).compute()
    return values.expand_dims([dim for dim in dims if dim not in values.dims]).transpose(*dims)
