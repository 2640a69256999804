"""Build the page that reproduces the tables and figures of Tiana et al. (2004), in their order.

Each section estimates the matrices of a sweep, and compares the metrics with published.py.
The prose of the page is in commentary.toml.
"""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import tevol
from tevol import plot
from tevol.papers.lattice import published
from tevol.papers.sweeps import ClientFactory, run_sweeps
from tevol.plotting import palette, style
from tevol.reporting import folding, folding_figures
from tevol.reporting.datasets import get_equilibration_warnings
from tevol.reporting.formatting import format_system_name
from tevol.reporting.page import Page, read_commentary

CLOSED_FORM_ESTIMATORS = ["boltzmann", "neighbors", "loops"]  # Eqs. 1, 4 and 5
GAUSSIAN_MATRICES = [f"gaussian:{seed}" for seed in range(10)]
TEMPERATURES = [15, 20, 30, 50, 80]
_FOLDING_GRID: dict[str, Any] = {
    "matrix": ["MJ", "MJ2", GAUSSIAN_MATRICES[0]],
    # 22.5 and 37.5 are the limits of the tolerance around the published folding onset of 30.
    "T_evol": [15, 22.5, 26, 30, 34, 37.5, 50, 80],
    "N_seq": [10, 100, 1000, 10_000],
}

GRIDS: dict[str, dict[str, Any]] = {
    "gaussian": {
        "matrix": GAUSSIAN_MATRICES,
        "T_evol": TEMPERATURES,
        "conformation": range(3),
        "N_seq": [1, 3, 10, 30, 100, 333, 1000, 3000, 10_000],
    },
    "MJ2": {"matrix": "MJ2", "T_evol": TEMPERATURES, "conformation": range(10), "N_seq": 10_000},
    "uniform": {
        "matrix": "MJ2",
        "composition": "uniform",
        "conformation": range(10),
        "N_seq": 10_000,
    },
    "cold": {
        "matrix": GAUSSIAN_MATRICES,
        "T_evol": [2, 3, 5, 7, 10, 15, 20, 25, 30, 35, 40, 45, 50, 60, 80],
        "N_seq": 10_000,
    },
    "folds": {"matrix": GAUSSIAN_MATRICES, "conformation": range(10), "N_seq": 10},
    "lengths": {"matrix": GAUSSIAN_MATRICES, "length": [27, 36, 48, 80], "N_seq": 25},
    "folding": _FOLDING_GRID
    | {"composition": ["free", "uniform"], "length": 27, "conformation": range(3)},
    "folding-long": _FOLDING_GRID
    | {"composition": "uniform", "length": 36, "conformation": range(3)},
}
# The paper's random matrix is not available, so the Gaussian matrices are treated as repeats.
GAUSSIAN_REPEAT_DIMS = ("matrix", "conformation", "replica")

# A row label, the computed samples of a metric, and its published value as printed.
ComparisonEntry = tuple[str, xr.DataArray, str]
_DECIMALS_BY_METRIC = {"rmsd": 1, "T_eff": 1, "slope": 2, "r": 3, "unseen": 0}
_METRIC_LABELS = {"rmsd": "RMSD", "unseen": "pairs never seen"}
_FAST_ESTIMATORS = [*CLOSED_FORM_ESTIMATORS, "pseudolikelihood"]
_ALL_ESTIMATORS = [*_FAST_ESTIMATORS, "likelihood"]
_THREADED_SEQUENCE_COUNT = 2000
_OVERLAP_TEMPERATURES = [5, 15, 30]
_SCATTER_CAPTION = "The first matrix and fold. The dashed line is perfect recovery."


def run_lattice_sweeps(store_directory: Path, open_client: ClientFactory) -> dict[str, xr.Dataset]:
    """Run or resume a sweep for each of GRIDS, by default with 80-mers at T_evol = 30."""
    grids = {sweep_name: {"T_evol": 30, "length": 80} | grid for sweep_name, grid in GRIDS.items()}
    specs = {sweep_name: tevol.Spec(seed=1, grid=grid) for sweep_name, grid in grids.items()}
    return run_sweeps(specs, store_directory, open_client)


class Experiment:
    """The estimates from one dataset, and their metrics over all and over attractive pairs."""

    def __init__(
        self, dataset: xr.Dataset, estimators: Any = CLOSED_FORM_ESTIMATORS, **invert_options: Any
    ) -> None:
        self.truth = dataset["epsilon_true"].compute()
        self.fit = tevol.invert(dataset, estimators, **invert_options).compute()
        self.metrics = tevol.compare(self.fit, self.truth)
        self.attractive_metrics = tevol.compare(self.fit, self.truth, attractive=True)

    def plot_recovery(self, ax: Any, **labels: Any) -> None:
        """Plot the estimate at `labels` against the truth, for the first matrix and fold."""
        first_fit = self.fit.isel(matrix=0, conformation=0, missing_dims="ignore")
        tevol.plot.recovery(first_fit.sel(labels), self.truth, ax)


def add_comparison_table(
    page: Page, entries: Iterable[ComparisonEntry], repeats: Sequence[str]
) -> list[bool]:
    """Add a table that compares each published value with the computed samples.

    Each entry is (row label, computed samples, published value as text). The samples may vary only
    along the dimensions `repeats`. Return, for each entry, whether the published value is outside
    the range of the samples by more than its rounding error.
    """
    rows = []
    out_of_range_flags = []
    for label, computed_values, published_text in entries:
        validate_repeat_dims(computed_values, repeats)
        metric_name = str(computed_values.name)
        samples = pd.Series(computed_values.to_numpy().ravel())
        decimals = _DECIMALS_BY_METRIC[metric_name]
        minimum, median, maximum = samples.quantile([0, 0.5, 1])
        rounding_error = 0.5 * 10.0 ** -len(published_text.partition(".")[2])
        is_in_range = minimum - rounding_error <= float(published_text) <= maximum + rounding_error
        out_of_range_flags.append(not is_in_range)
        rows.append(
            {
                "": label,
                "measure": _METRIC_LABELS.get(metric_name, metric_name),
                "published": published_text,
                "our median": f"{median:.{decimals}f}",
                "our range": f"{minimum:.{decimals}f} to {maximum:.{decimals}f}",
                "samples": f"{samples.count()} of {len(samples)}",
                "published is": "within" if is_in_range else "outside",
            }
        )
    page.add_table(pd.DataFrame(rows), highlight_mask=out_of_range_flags)
    return out_of_range_flags


def validate_repeat_dims(values: xr.DataArray, repeats: Sequence[str], *group_dims: str) -> None:
    """Raise InputError if `values` varies along a dimension not in `repeats` or `group_dims`.

    A median within the groups would then mix cells that are not repeats of each other.
    """
    for dim, size in values.sizes.items():
        if size > 1 and dim not in (*repeats, *group_dims):
            raise tevol.InputError(
                f"The variable {values.name!r} varies along {dim} ({size:,} labels), but may vary "
                f"only along {(*repeats, *group_dims)}; select one {dim} label."
            )


class LatticeReproduction:
    """A builder for the sections that reproduce the paper's tables and figures."""

    def __init__(self, sweeps: dict[str, xr.Dataset]) -> None:
        self.sweeps = sweeps
        self.page = Page("The lattice paper, reproduced")
        self.out_of_range_flags: list[bool] = []  # one for each published value that was compared
        self.gaussian = Experiment(sweeps["gaussian"].sel(N_seq=[10_000]))
        self.mj2 = Experiment(sweeps["MJ2"])

    def add_section(self, title: str, entries: Iterable[ComparisonEntry] = ()) -> None:
        """Add a heading, a table of any `entries`, and the commentary for the section.

        The commentary's key is `title` up to its colon.
        """
        self.page.add_heading(title)
        if entries := list(entries):
            self.out_of_range_flags += add_comparison_table(
                self.page, entries, GAUSSIAN_REPEAT_DIMS
            )
        self.page.add_paragraphs(*read_commentary(str(__package__), title.partition(":")[0]))

    def add_table_1(self) -> None:
        """Compare the RMSDs of the closed-form estimators on the Gaussian matrices."""
        rmsd = self.gaussian.metrics["rmsd"]
        entries = [
            (
                f"T = {T}, {estimator}",
                rmsd.sel(T_evol=T, estimator=estimator),
                published_row[column_index],
            )
            for column_index, estimator in enumerate(CLOSED_FORM_ESTIMATORS)
            for T, published_row in published.TABLE_1.items()
        ]
        self.add_section("Table 1: Gaussian matrices", entries)
        caption = "Bands span the matrices and folds. Crosses are published."
        with self.page.add_panels([""], caption) as [ax]:
            plot.trend(rmsd, "T_evol", ax, repeats=GAUSSIAN_REPEAT_DIMS).set_ylim(bottom=0)
            colours = palette.get_estimator_colours(CLOSED_FORM_ESTIMATORS)
            published_columns = np.array(list(published.TABLE_1.values()), float).T
            for estimator, published_rmsds in zip(
                CLOSED_FORM_ESTIMATORS, published_columns, strict=True
            ):
                ax.plot(list(published.TABLE_1), published_rmsds, "x", color=colours[estimator])

    def add_table_2(self) -> None:
        """Compare the slope and the RMSDs of boltzmann and neighbors on the MJ2 matrix."""
        metrics, attractive_metrics = self.mj2.metrics, self.mj2.attractive_metrics
        column_specs = [  # (estimator, label suffix, metric), in the order of published.TABLE_2
            ("boltzmann", "", metrics["slope"]),
            ("boltzmann", "", metrics["rmsd"]),
            ("boltzmann", ", ε < 0", attractive_metrics["rmsd"]),
            ("neighbors", "", metrics["rmsd"]),
            ("neighbors", ", ε < 0", attractive_metrics["rmsd"]),
        ]
        entries = [
            (
                f"T = {T}, {estimator}{suffix}",
                metric.sel(T_evol=T, estimator=estimator),
                published_row[column_index],
            )
            for column_index, (estimator, suffix, metric) in enumerate(column_specs)
            for T, published_row in published.TABLE_2.items()
        ]
        self.add_section("Table 2: the MJ2 matrix", entries)

    def add_temperature_comparison(
        self, title: str, estimator: str, published_values: dict[int, Any]
    ) -> None:
        """Add Figure 1 or 3, for which `published_values` maps T_evol to (r, slope)."""
        metrics = self.gaussian.metrics.sel(estimator=estimator)
        entries = [
            (f"T = {T}", metrics[metric_name].sel(T_evol=T), published_row[column_index])
            for column_index, metric_name in enumerate(["r", "slope"])
            for T, published_row in published_values.items()
        ]
        self.add_section(title, entries)
        with self.page.add_panels([f"T = {T}" for T in published_values], _SCATTER_CAPTION) as axes:
            for ax, T in zip(axes, published_values, strict=True):
                self.gaussian.plot_recovery(ax, T_evol=T, estimator=estimator)

    def add_figure_2(self) -> None:
        """Plot the correlation length against T_evol, and the correlation G against distance."""
        self.add_section("Figure 2: the correlation length")
        correlations = tevol.correlations(self.sweeps["gaussian"]).compute()
        caption = "Left: the band spans the matrices and folds. Right: means over all of them."
        with self.page.add_panels(["λ", "G against distance"], caption) as (left_ax, right_ax):
            plot.trend(
                correlations["correlation_length"], "T_evol", left_ax, repeats=GAUSSIAN_REPEAT_DIMS
            )
            left_ax.set_ylim(bottom=0)
            temperatures = np.sort(correlations["T_evol"])
            styles = palette.get_series_styles(len(temperatures), is_ordered=True)
            for T, (colour, marker) in zip(temperatures, styles, strict=True):
                G, distances = map(
                    np.ravel,
                    xr.broadcast(correlations["G"].sel(T_evol=T), correlations["distance"]),
                )
                # Average G at each distance, up to a distance of 3.
                mean_G = pd.Series(G).groupby(distances).mean().loc[:3]
                line_options = {"color": colour, "marker": marker, "markersize": 3}
                right_ax.semilogy(mean_G.where(mean_G > 0), label=f"T = {T:g}", **line_options)
            right_ax.set(xlabel="distance", ylabel="G")
            style.add_legend([right_ax], owns_figure=False)

    def add_figure_4(self) -> None:
        """Compare r on the MJ2 matrix at T_evol = 30, over all pairs and over attractive pairs."""
        metrics_by_suffix = {"": self.mj2.metrics, ", ε < 0": self.mj2.attractive_metrics}
        entries = [
            (
                estimator + suffix,
                metrics["r"].sel(T_evol=30, estimator=estimator),
                published_row[column_index],
            )
            for column_index, (suffix, metrics) in enumerate(metrics_by_suffix.items())
            for estimator, published_row in published.FIGURE_4.items()
        ]
        self.add_section("Figure 4: MJ2 at T = 30", entries)
        with self.page.add_panels(
            ["(a) Eq. 1", "(b) Eq. 4", "(c) Eq. 5"], _SCATTER_CAPTION
        ) as axes:
            for ax, estimator in zip(axes, published.FIGURE_4, strict=True):
                self.mj2.plot_recovery(ax, T_evol=30, estimator=estimator)

    def add_figure_5(self) -> None:
        """Compare the estimators at uniform composition, with both μ and Γμ in Eq. 7."""
        unscaled_experiment = Experiment(self.sweeps["uniform"], list(published.FIGURE_5))
        scaled_experiment = Experiment(self.sweeps["uniform"], "grand-neighbors", scale_mu=True)
        cases = [(estimator, estimator, unscaled_experiment) for estimator in published.FIGURE_5]
        cases.append(("grand-neighbors, μ times Γ", "grand-neighbors", scaled_experiment))
        entries = [
            (label, experiment.metrics[metric_name].sel(estimator=estimator), published_text)
            for label, estimator, experiment in cases
            for metric_name, published_text in zip(
                ["r", "slope", "rmsd"], published.FIGURE_5[estimator], strict=True
            )
        ]
        self.add_section("Figure 5: MJ2 at uniform composition and T = 30", entries)
        with self.page.add_panels(
            ["(a) Eq. 1", "(b) Eq. 6", "(c) Eq. 7"], _SCATTER_CAPTION
        ) as axes:
            for ax, estimator in zip(axes, published.FIGURE_5, strict=True):
                unscaled_experiment.plot_recovery(ax, estimator=estimator)

    def add_figure_6(self) -> None:
        """Compare the RMSD and the number of unobserved pairs as N_seq increases."""
        metrics = Experiment(self.sweeps["gaussian"].sel(T_evol=30), "neighbors").metrics
        entries: list[ComparisonEntry] = [
            (f"N_seq = {N_seq}", metrics["unseen"].sel(N_seq=N_seq), published_text)
            for N_seq, published_text in published.UNOBSERVED_PAIR_COUNTS.items()
        ]
        entries.append(
            ("N_seq = 100", metrics["rmsd"].sel(N_seq=100), published.ONE_FOLD_METRICS["rmsd"])
        )
        self.add_section("Figure 6: the size of the database", entries)
        caption = (
            "Gaussian matrices at T = 30. Bands span the matrices and folds. Crosses are published."
        )
        with self.page.add_panels(["RMSD", "Correlation", "Pairs never seen"], caption) as axes:
            for ax, metric_name in zip(axes, ["rmsd", "r", "unseen"], strict=True):
                plot.trend(metrics[metric_name], "N_seq", ax, repeats=GAUSSIAN_REPEAT_DIMS)
            axes[0].plot(100, float(published.ONE_FOLD_METRICS["rmsd"]), "kx")
            axes[2].plot(
                list(published.UNOBSERVED_PAIR_COUNTS),
                list(map(int, published.UNOBSERVED_PAIR_COUNTS.values())),
                "kx",
            )

    def add_section_5(self) -> None:
        """Compare the estimates from pools of several conformations, lengths or temperatures."""
        temperature_cells = self.sweeps["gaussian"].sel(T_evol=[20, 30, 50], N_seq=333)
        pools = {
            "10 folds, 10 sequences each": tevol.pool(self.sweeps["folds"], "conformation"),
            "lengths 27, 36, 48 and 80, 25 each": tevol.pool(self.sweeps["lengths"], "length"),
            "T = 20, 30 and 50, 333 each": tevol.pool(temperature_cells, "T_evol"),
        }
        published_rows = (
            published.TEN_FOLD_METRICS,
            published.FOUR_LENGTH_METRICS,
            published.THREE_TEMPERATURE_METRICS,
        )
        experiments = {label: Experiment(pool, "neighbors") for label, pool in pools.items()}
        entries = [
            (label, experiments[label].metrics[metric_name], published_text)
            for label, published_row in zip(pools, published_rows, strict=True)
            for metric_name, published_text in published_row.items()
        ]
        self.add_section("Section 5: mixed databases", entries)
        with self.page.add_panels(list(pools), _SCATTER_CAPTION) as axes:
            for ax, experiment in zip(axes, experiments.values(), strict=True):
                experiment.plot_recovery(ax)


def add_folding_section(page: Page, sweeps: dict[str, xr.Dataset], fit_directory: Path) -> None:
    """Add each system's folding onset, and the refolding of 27-mers under the estimates."""
    cells_by_system = {}
    for dataset in (sweeps["folding"], sweeps["folding-long"]):
        for labels in pd.MultiIndex.from_product(
            [dataset.indexes[dim] for dim in folding.SYSTEM_DIMS]
        ):
            system_labels = dict(zip(folding.SYSTEM_DIMS, labels, strict=True))
            cells_by_system[format_system_name(system_labels)] = dataset.sel(
                {dim: [label] for dim, label in system_labels.items()}
            )
    folding_results = {
        system_name: tevol.folding(cells, sequences=_THREADED_SEQUENCE_COUNT).compute()
        for system_name, cells in cells_by_system.items()
    }
    page.add_paragraphs(folding.FOLDING_CRITERION_TEXT)
    folding_figures.draw_foldable_fractions(page, folding_results)
    folding_table = pd.concat(
        map(
            folding.build_folding_table,
            folding_results.values(),
            cells_by_system.values(),
            strict=True,
        )
    )
    folding.add_onset_table(page, folding_table, sweeps["folding"])

    page.add_heading("Refolding under the recovered matrices")
    fit = tevol.invert(sweeps["folding"], _FAST_ESTIMATORS, save=fit_directory)
    short_chain_results = {
        system_name: result
        for system_name, result in folding_results.items()
        if system_name.endswith(" 27-mer")
    }
    folding_figures.draw_refolding(page, short_chain_results, cells_by_system, fit)


def add_glassy_phase_section(page: Page, cells: xr.Dataset, fit_directory: Path) -> None:
    """Add the thermodynamics, sequence overlaps and recovery of the low-temperature `cells`.

    The overlap of two sequences is the fraction of sites with the same amino acid. Fits are cached
    in `fit_directory`.
    """
    singleton_dims = ["composition", "length", "conformation", "replica"]
    thermodynamics = tevol.thermodynamics(cells).compute().squeeze(singleton_dims)
    sequences = (
        cells["sequences"].squeeze(singleton_dims).sel(T_evol=_OVERLAP_TEMPERATURES).compute()
    )
    even_sequences, odd_sequences = (
        sequences.isel(sequence=slice(start, None, 2)).to_numpy() for start in (0, 1)
    )
    # The fraction of identical sites, with the dimensions (T_evol, matrix, pair of sequences).
    overlaps = (even_sequences == odd_sequences).mean(axis=-1).swapaxes(0, 1)
    caption = "80-mers. Bands span the ten Gaussian matrices, and the overlaps are of them all."
    titles = ["Heat capacity", "Entropy; dashed is ln 2", "Overlap of two sequences"]
    with page.add_panels(titles, caption) as axes:
        for ax, quantity_name in zip(axes, ["heat_capacity", "entropy"], strict=False):
            plot.trend(thermodynamics[quantity_name], "T_evol", ax, repeats=GAUSSIAN_REPEAT_DIMS)
        axes[1].axhline(np.log(2), color="k", linestyle="--", linewidth=1).axes.set_yscale("log")
        colours = palette.get_sequential_colours(len(overlaps))
        for temperature_index, (T, overlap_samples) in enumerate(
            zip(_OVERLAP_TEMPERATURES, overlaps, strict=True)
        ):
            # Each bin spans two consecutive counts of identical sites, out of 80 sites.
            bin_edges = (np.arange(0, 83, 2) - 0.5) / 80
            line_options = {
                "color": colours[temperature_index],
                "linestyle": style.LINE_STYLES[temperature_index],
                "label": f"T = {T}",
            }
            axes[2].hist(
                overlap_samples.ravel(), bin_edges, density=True, histtype="step", **line_options
            )
        axes[2].set(xlabel="share of sites with the same letter", ylabel="density")
        style.add_legend([axes[2]], owns_figure=False)

    cold_cells = cells.sel(T_evol=cells["T_evol"] <= 20).squeeze(
        ["composition", "conformation", "replica"]
    )
    max_pair_count = cold_cells["counts"].max(["aa_i", "aa_j"]).compute()
    metrics = Experiment(cold_cells, "pseudolikelihood", save=fit_directory).metrics
    columns = {
        "entropy": thermodynamics["entropy"].sel(T_evol=cold_cells["T_evol"]),
        # The pair counts are summed over N_seq = 10,000 sequences.
        "% of contacts in one pair": 100 * max_pair_count / (10_000 * cold_cells["n_contacts"]),
        "pairs never seen": metrics["unseen"],
        "error over the rest": metrics["error"],
    }
    table = pd.DataFrame(
        {
            quantity_name: quantity.to_series().groupby("T_evol").median()
            for quantity_name, quantity in columns.items()
        }
    )
    table = table.map("{:.1f}".format, na_action="ignore").fillna("-")
    page.add_table(table.rename(index="{:g}".format).rename_axis("medians at T").reset_index())


def add_statistical_limit_section(
    page: Page, sweeps: dict[str, xr.Dataset], fit_directory: Path
) -> None:
    """Compare each estimator's error with the Cramér-Rao bound, on the first conformation."""
    gaussian_cells = sweeps["gaussian"].isel(conformation=[0])
    full_size_cells = gaussian_cells.sel(N_seq=[10_000])
    uniform_cells = sweeps["uniform"].isel(conformation=[0])
    cases = {
        "ten Gaussian matrices": (full_size_cells, _FAST_ESTIMATORS),
        "the first two": (full_size_cells.isel(matrix=slice(2)), _ALL_ESTIMATORS),
        "MJ2, uniform composition": (uniform_cells, _ALL_ESTIMATORS),
    }
    experiments = {}
    bounds = {}
    median_tables = {}
    for label, (dataset, estimators) in cases.items():
        experiments[label] = Experiment(dataset, estimators, save=fit_directory)
        bounds[label] = tevol.bound(dataset, save=fit_directory)["bound"].compute()
        errors = experiments[label].metrics["error"]
        validate_repeat_dims(errors, GAUSSIAN_REPEAT_DIMS, "T_evol", "estimator")
        error_groups = errors.to_series().groupby(["T_evol", "estimator"], sort=False)
        median_bound = bounds[label].to_series().groupby("T_evol").median()
        median_tables[label] = error_groups.median().unstack(sort=False).assign(bound=median_bound)
    table = pd.concat(median_tables)[[*_ALL_ESTIMATORS, "bound"]].map(
        "{:.2f}".format, na_action="ignore"
    )
    table = (
        table.fillna("-").rename_axis(["median error", "T"]).rename(index="{:g}".format, level=1)
    )
    page.add_table(table.reset_index())

    cells_by_N_seq = gaussian_cells.sel(T_evol=30, N_seq=gaussian_cells["N_seq"] >= 100)
    titles = ["10,000 sequences", "T = 30", "MJ2, uniform composition"]
    with page.add_panels(
        titles, "Bands span the ten Gaussian matrices, on the first fold."
    ) as axes:
        plot.trend(
            experiments["ten Gaussian matrices"].metrics["error"],
            "T_evol",
            axes[0],
            bound=bounds["ten Gaussian matrices"],
            repeats=GAUSSIAN_REPEAT_DIMS,
        )
        plot.trend(
            Experiment(cells_by_N_seq, _FAST_ESTIMATORS, save=fit_directory).metrics["error"],
            "N_seq",
            axes[1],
            bound=tevol.bound(cells_by_N_seq, save=fit_directory)["bound"],
            repeats=GAUSSIAN_REPEAT_DIMS,
        )
        experiments["MJ2, uniform composition"].plot_recovery(
            axes[2], estimator=["boltzmann", "likelihood"]
        )


def build_lattice_page(
    store_directory: Path, open_client: ClientFactory, print_message: Callable[[str], None]
) -> Page:
    """Run or resume the sweeps in `store_directory`, and compare their results with the paper's."""
    sweeps = run_lattice_sweeps(store_directory, open_client)
    fit_directory = store_directory / "fits"
    print_message("Fitting and drawing.")
    reproduction = LatticeReproduction(sweeps)
    reproduction.add_table_1()
    reproduction.add_table_2()
    reproduction.add_temperature_comparison(
        "Figure 1: Boltzmann statistics", "boltzmann", published.FIGURE_1
    )
    reproduction.add_figure_2()
    reproduction.add_temperature_comparison(
        "Figure 3: with the neighbours", "neighbors", published.FIGURE_3
    )
    reproduction.add_figure_4()
    reproduction.add_figure_5()
    reproduction.add_figure_6()
    reproduction.add_section_5()
    reproduction.add_section("The premise: do the sequences fold?")
    add_folding_section(reproduction.page, sweeps, fit_directory)
    reproduction.add_section("Below T = 10: is it a glass?")
    add_glassy_phase_section(reproduction.page, sweeps["cold"], fit_directory)
    reproduction.add_section("Beyond the paper: the statistical limit")
    add_statistical_limit_section(reproduction.page, sweeps, fit_directory)

    # The introduction counts the published values that are in range, so it is built last.
    page = Page(reproduction.page.title)
    value_counts = {
        "within": reproduction.out_of_range_flags.count(False),
        "values": len(reproduction.out_of_range_flags),
    }
    page.add_paragraphs(
        *(text.format(**value_counts) for text in read_commentary(str(__package__), "Introduction"))
    )
    for dataset in sweeps.values():
        page.add_warnings(*get_equilibration_warnings(dataset))
    page.append_page(reproduction.page)
    return page
