"""Build the page on matrix recovery under selection, under common descent, and under both.

It also reproduces the ensemble of Jacquin et al. (2016), and compares a matrix that was inferred
from real protein families with its control and with other matrices. The prose of the page is in
commentary.toml.
"""

import gzip
import json
import math
import tempfile
import warnings
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from Bio.SeqIO.FastaIO import SimpleFastaParser

import tevol
from tevol import plot
from tevol.io.output_files import write_text
from tevol.papers.sweeps import ClientFactory, run_sweeps
from tevol.plotting import palette, style
from tevol.reporting.datasets import get_equilibration_warnings
from tevol.reporting.formatting import format_table_values
from tevol.reporting.page import Page, read_commentary

COMPETITOR_COUNT = 10_000
LEAF_COUNT = 2048
STAR_LEAF_COUNT = 32
BRANCH_LENGTHS = [0.01, 0.03, 0.1, 0.3, 1]
BINARY_TREES = [f"binary:{LEAF_COUNT}:{length}" for length in BRANCH_LENGTHS]
STAR_TREES = [f"star:{STAR_LEAF_COUNT}:{length}" for length in BRANCH_LENGTHS]
MATRICES = ["gaussian:0", "MJ"]

# Jacquin, Gilson, Shakhnovich, Cocco and Monasson, PLoS Comput Biol 12, e1004889 (2016)
S_A_MOVES = "RRDDFUFDLBLFURULBDBDRUFURF"
PUBLISHED_P_NAT = 0.99491
PUBLISHED_FOLDS_FILE = "coord10000.dat.gz"
PUBLISHED_SEQUENCES_FILE = "S_A_alignment.fasta.gz"
JACQUIN_SETTINGS: dict[str, Any] = {"standardize": False, "T_fold": 1}

GRIDS: dict[str, dict[str, Any]] = {
    "selection": {
        "matrix": MATRICES,
        "T_evol": [60, math.inf],
        "length": 27,
        "selection": [0, 1, 3, 10, 30, 100, 1000],
        "N_seq": 5120,
    },
    "descent": {
        "matrix": [f"gaussian:{seed}" for seed in range(5)],
        "T_evol": 60,
        "length": 27,
        "phylogeny": ["none", *BINARY_TREES, *STAR_TREES],
        "N_seq": [LEAF_COUNT >> shift for shift in range(8, -1, -1)],
    },
    "both": {
        "matrix": MATRICES,
        "T_evol": math.inf,
        "length": 27,
        "selection": 30,
        "phylogeny": ["none", *BINARY_TREES],
        "N_seq": [LEAF_COUNT >> shift for shift in range(8, -1, -1)],
    },
    "S_A": {
        "matrix": "MJ96",
        "T_evol": math.inf,
        "conformation": "S_A.txt",
        "selection": 1000,
        "N_seq": 20_480,
    },
}

COMPARED_ESTIMATORS = ["boltzmann", "neighbors", "loops", "pseudolikelihood", "likelihood"]
TABLE_ESTIMATOR = "pseudolikelihood"
COMPARISON_POTENTIALS = ["MJ", "MJ96", "CA20", "heavy20", "design", "fold"]
_BRANCH_LENGTH_DIM = "branch length"
_REPEAT_DIMS = ["matrix", "conformation", "replica"]
_SIGNIFICANCE_Z = 3
_TOP_PAIR_COUNT = 12


def build_evolution_page(
    store_directory: Path,
    jacquin_directory: Path | None,
    families_path: Path | None,
    open_client: ClientFactory,
    print_message: Callable[[str], None],
) -> Page:
    """Run or resume the sweeps in `store_directory`, and build the page from them.

    `jacquin_directory` holds the published folds and sequences of Jacquin et al. `families_path`
    is an output of `tevol infer --families`, which is shown instead of the built-in one.
    """
    family_results = FamilyResults(families_path)
    published_cell = (
        None if jacquin_directory is None else _load_published_sequences(jacquin_directory)
    )
    sweeps = run_evolution_sweeps(store_directory, jacquin_directory, open_client)
    print_message("Fitting and drawing.")
    page = Page("Sequences that evolved")
    page.add_paragraphs(*read_commentary(str(__package__), "Introduction"))
    for dataset in sweeps.values():
        page.add_warnings(*get_equilibration_warnings(dataset))
    fit_directory = store_directory / "fits"
    section_builders: dict[str, Callable[[], None]] = {
        "Selection": lambda: _add_selection_section(page, sweeps["selection"], fit_directory),
        "Common descent": lambda: _add_phylogeny_section(page, sweeps["descent"], fit_directory),
        "Both": lambda: _add_combined_section(page, sweeps["both"], fit_directory),
        "Jacquin et al.": lambda: _add_jacquin_section(
            page, sweeps["S_A"], published_cell, fit_directory
        ),
        "Real families": lambda: add_families_section(page, family_results),
    }
    # Suppress the warnings about unmet assumptions, which the commentary already states.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        for title, add_section in section_builders.items():
            page.add_heading(title)
            page.add_paragraphs(*read_commentary(str(__package__), title))
            add_section()
    return page


def run_evolution_sweeps(
    store_directory: Path, jacquin_directory: Path | None, open_client: ClientFactory
) -> dict[str, xr.Dataset]:
    """Run or resume a sweep for each of GRIDS, and write its spec next to its store.

    The competitors are COMPETITOR_COUNT random compact folds. If `jacquin_directory` is given, the
    sweep "S_A" uses the published competitors in that directory instead.
    """
    store_directory.mkdir(parents=True, exist_ok=True)
    fold_moves = tevol.enumerate_folds("3x3x3")["moves"].to_numpy()
    competitor_indices = np.random.RandomState(0).permutation(len(fold_moves))[:COMPETITOR_COUNT]
    write_text(
        "\n".join(fold_moves[np.sort(competitor_indices)]), store_directory / "competitors.txt"
    )
    write_text(S_A_MOVES, store_directory / "S_A.txt")
    specs = {}
    for sweep_name, grid in GRIDS.items():
        settings: dict[str, Any] = {"seed": 1, "competitors": "competitors.txt"}
        spec_path = store_directory / f"{sweep_name}.toml"
        if sweep_name == "S_A":
            settings |= JACQUIN_SETTINGS
            if jacquin_directory:
                settings["competitors"] = str(jacquin_directory.absolute() / PUBLISHED_FOLDS_FILE)
                spec_path = store_directory / f"{sweep_name}-published.toml"
        write_text(f"{_format_toml_table(settings)}\n[grid]\n{_format_toml_table(grid)}", spec_path)
        specs[spec_path.stem] = tevol.Spec.from_toml(spec_path)
    return dict(zip(GRIDS, run_sweeps(specs, store_directory, open_client).values(), strict=True))


def _format_toml_table(table: dict[str, Any]) -> str:
    """Format a flat `table` of scalars and lists as TOML "key = value" lines."""

    def format_value(value: Any) -> str:
        if isinstance(value, list):
            return f"[{', '.join(map(format_value, value))}]"
        return "inf" if value == math.inf else json.dumps(value, ensure_ascii=False)

    return "".join(f"{key} = {format_value(value)}\n" for key, value in table.items())


def _compute_recovery_metrics(
    cells: xr.Dataset, fit_directory: Path, estimators: list[str] = COMPARED_ESTIMATORS
) -> xr.Dataset:
    """Fit `estimators` to `cells`, cached in `fit_directory`; return `tevol.compare` metrics."""
    fit = tevol.invert(cells, estimators, save=fit_directory).compute()
    return tevol.compare(fit, cells["epsilon_true"].compute())


def _add_selection_section(page: Page, cells: xr.Dataset, fit_directory: Path) -> None:
    """Add plots and a table of recovery against the strength of selection."""
    metrics = _compute_recovery_metrics(cells, fit_directory).squeeze(
        ["composition", "length", "conformation", "replica", "N_seq"]
    )
    metrics["P_nat"] = tevol.folding(cells)["P_nat"].compute().squeeze(drop=True)
    for T_evol in metrics["T_evol"].to_numpy():
        for matrix_name in metrics["matrix"].to_numpy():
            figure_metrics = metrics.sel(matrix=matrix_name, T_evol=T_evol)
            caption = f"{matrix_name}, T_evol = {T_evol:g}."
            if not np.isfinite(T_evol):
                # At selection=0 and T_evol=inf, the sequences do not depend on the matrix.
                figure_metrics = figure_metrics.drop_sel(selection=0)
            with page.add_panels(["r", "r of the pair part", "Slope"], caption) as axes:
                for ax, metric_name in zip(axes, ["r", "pair_r", "slope"], strict=True):
                    plot.trend(figure_metrics[metric_name], "selection", ax)
    table_metrics = metrics.sel(estimator=TABLE_ESTIMATOR)[
        ["P_nat", "r", "pair_r", "slope", "error", "coverage"]
    ]
    page.add_paragraphs(f"The same for {TABLE_ESTIMATOR}:")
    table = (
        table_metrics.reset_coords(drop=True)
        .to_dataframe(["matrix", "T_evol", "selection"])
        .reset_index()
    )
    table[["T_evol", "selection"]] = table[["T_evol", "selection"]].map("{:g}".format)
    page.add_table(format_table_values(table))


def _index_by_branch_length(metrics: xr.Dataset, trees: list[str]) -> xr.Dataset:
    """Select `trees`, one for each of BRANCH_LENGTHS, and relabel `phylogeny` by branch length."""
    return (
        metrics.sel(phylogeny=trees)
        .assign_coords(phylogeny=BRANCH_LENGTHS)
        .rename(phylogeny=_BRANCH_LENGTH_DIM)
    )


def _compute_redundancy_factor(
    errors: xr.DataArray, independent_errors: xr.DataArray
) -> xr.DataArray:
    """Compute the number of related sequences that is equivalent to one independent sequence.

    `errors` are from LEAF_COUNT related sequences, and `independent_errors` are indexed by N_seq.
    The factor is LEAF_COUNT divided by the interpolated N_seq at which the two errors are equal.
    It is NaN where the error exceeds that of the smallest N_seq. It is approximate below an N_seq
    of a few hundred, where the set of observed pairs also changes.
    """
    log_N_seq = np.log(independent_errors["N_seq"].to_numpy().astype(float))

    def compute_cell_factor(error: float, error_curve: np.ndarray) -> float:
        # np.interp requires a monotonic curve, so take a running maximum from the largest N_seq.
        log_errors = np.log(np.maximum.accumulate(np.nan_to_num(error_curve[::-1])))
        log_equivalent_N_seq = np.interp(np.log(error), log_errors, log_N_seq[::-1], right=np.nan)
        return float(LEAF_COUNT / np.exp(log_equivalent_N_seq))

    redundancy_factors: xr.DataArray = xr.apply_ufunc(
        compute_cell_factor,
        errors,
        independent_errors,
        input_core_dims=[[], ["N_seq"]],
        vectorize=True,
    )
    return redundancy_factors


def _draw_branch_length_trends(
    page: Page, metric_by_title: dict[str, xr.DataArray], caption: str, **trend_options: Any
) -> None:
    """Add a panel for each array in `metric_by_title`, against branch length on a log scale."""
    with page.add_panels(list(metric_by_title), caption) as axes:
        for ax, metric_values in zip(axes, metric_by_title.values(), strict=True):
            plot.trend(metric_values, _BRANCH_LENGTH_DIM, ax, **trend_options).set_xscale("log")


def _add_phylogeny_section(page: Page, cells: xr.Dataset, fit_directory: Path) -> None:
    """Add plots and a table of the error against branch length, for binary and star trees."""
    metrics = _compute_recovery_metrics(cells.sel(N_seq=LEAF_COUNT), fit_directory)
    independent_errors = _compute_recovery_metrics(
        cells.sel(phylogeny="none"), fit_directory, [TABLE_ESTIMATOR]
    )["error"].squeeze("estimator")
    trees_by_topology = {
        "one binary tree": BINARY_TREES,
        f"{LEAF_COUNT // STAR_LEAF_COUNT} stars": STAR_TREES,
    }
    errors_by_topology = {
        topology: _index_by_branch_length(metrics, trees)["error"]
        for topology, trees in trees_by_topology.items()
    }
    metric_by_title = {
        f"Error, {topology}": errors for topology, errors in errors_by_topology.items()
    }
    # Coverage requires standard errors, which only the last two (likelihood) estimators have.
    metric_by_title["Coverage, stars"] = _index_by_branch_length(metrics, STAR_TREES)[
        "coverage"
    ].sel(estimator=COMPARED_ESTIMATORS[-2:])
    caption = f"{LEAF_COUNT:,} sequences. Bands span {cells.sizes['matrix']} Gaussian matrices."
    _draw_branch_length_trends(page, metric_by_title, caption, repeats=_REPEAT_DIMS)

    baseline_errors = (
        metrics["error"].sel(phylogeny="none").expand_dims({_BRANCH_LENGTH_DIM: [np.nan]})
    )
    topology_tables = []
    for topology, errors in ({"independent": baseline_errors} | errors_by_topology).items():
        redundancy = _compute_redundancy_factor(
            errors.sel(estimator=TABLE_ESTIMATOR, drop=True).drop_vars("N_seq"),
            independent_errors.drop_vars("phylogeny"),
        )
        reduced_dims = [dim for dim in errors.dims if dim not in (_BRANCH_LENGTH_DIM, "estimator")]
        median_errors: Any = (
            errors.median(reduced_dims).transpose(_BRANCH_LENGTH_DIM, "estimator").to_pandas()
        )
        median_errors["related for one independent"] = (
            redundancy.fillna(np.inf).median(reduced_dims).to_numpy()
        )
        topology_tables.append(median_errors.reset_index().assign(sequences=topology))
    table = pd.concat(topology_tables).set_index("sequences").reset_index()
    page.add_paragraphs("Median errors:")
    page.add_table(
        format_table_values(table).replace("inf", f"over {LEAF_COUNT // int(cells['N_seq'].min())}")
    )


def _add_combined_section(page: Page, cells: xr.Dataset, fit_directory: Path) -> None:
    """Add plots and a table of matrix recovery under both selection and common descent."""
    metrics = _compute_recovery_metrics(cells.sel(N_seq=LEAF_COUNT), fit_directory).squeeze(
        drop=True
    )
    tree_metrics = _index_by_branch_length(metrics, BINARY_TREES)
    metric_by_title = {
        f"r, {matrix_name}": tree_metrics["r"].sel(matrix=matrix_name) for matrix_name in MATRICES
    }
    metric_by_title[f"r of the pair part, {MATRICES[-1]}"] = tree_metrics["pair_r"].isel(matrix=-1)
    _draw_branch_length_trends(
        page, metric_by_title, f"{LEAF_COUNT:,} leaves of one binary tree, at a selection of 30."
    )
    table_metrics = (
        metrics[["r", "pair_r", "slope"]].sel(estimator=TABLE_ESTIMATOR).reset_coords(drop=True)
    )
    page.add_paragraphs(f"The same for {TABLE_ESTIMATOR}:")
    page.add_table(
        format_table_values(table_metrics.to_dataframe(["matrix", "phylogeny"]).reset_index())
    )


def _load_published_sequences(jacquin_directory: Path) -> xr.Dataset:
    """Load the S_A sequences of Jacquin et al. as a cell, with the P_nat that tevol computes."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        native_path = Path(temporary_directory, "S_A.txt")
        native_path.write_text(S_A_MOVES)
        fasta_path = jacquin_directory / PUBLISHED_SEQUENCES_FILE
        competitors_path = jacquin_directory / PUBLISHED_FOLDS_FILE
        P_nat = tevol.thread_fasta(
            fasta_path, native_path, "MJ96", competitors=competitors_path, **JACQUIN_SETTINGS
        )["P_nat"]
        with gzip.open(fasta_path, "rt") as file:
            sequences = [sequence for _, sequence in SimpleFastaParser(file)]
        cell = tevol.from_sequences(
            sequences, native_path, T_evol=1, matrix="MJ96", standardize=False
        )
    return cell.assign(P_nat=("sequence", P_nat.to_numpy()))


def _add_jacquin_section(
    page: Page, cells: xr.Dataset, published_cell: xr.Dataset | None, fit_directory: Path
) -> None:
    """Compare the sampled S_A sequences with `published_cell`, or with the published mean P_nat."""
    sampled_cell = cells.squeeze(cells["done"].dims).compute()
    cell_by_ensemble = {"ours": sampled_cell.assign(P_nat=tevol.thread(sampled_cell)["P_nat"])}
    if published_cell is not None:
        cell_by_ensemble["published"] = published_cell
    table_columns = {}
    site_frequencies = {}
    for ensemble_name, cell in cell_by_ensemble.items():
        metrics = _compute_recovery_metrics(cell, fit_directory).squeeze("N_seq")
        table_column = {
            "sequences": f"{cell.sizes['sequence']:,}",
            "mean P_nat": f"{cell['P_nat'].mean():.5f}",
        }
        for estimator in COMPARED_ESTIMATORS:
            estimator_metrics = metrics.sel(estimator=estimator)
            table_column[f"{estimator}: r, and r of the pair part"] = (
                f"{estimator_metrics['r']:.2f}, {estimator_metrics['pair_r']:.2f}"
            )
        table_columns[ensemble_name] = table_column
        # The dimensions are (sequence, site, amino acid).
        one_hot = cell["sequences"].to_numpy()[..., None] == np.arange(20)
        site_frequencies[ensemble_name] = one_hot.mean(axis=0)
    table_columns.setdefault("published", {"mean P_nat": f"{PUBLISHED_P_NAT}"})
    page.add_table(pd.DataFrame(table_columns).fillna("-").reset_index(names=""))
    if published_cell is None:
        page.add_paragraphs(
            "Our competitors are as many as theirs, but not the same. --jacquin DIRECTORY takes "
            "theirs, and adds their sequences to this section."
        )
        return
    published_frequencies, sampled_frequencies = (
        site_frequencies["published"].ravel(),
        site_frequencies["ours"].ravel(),
    )
    caption = (
        "Each point is an amino acid at a site. "
        f"r = {np.corrcoef(published_frequencies, sampled_frequencies)[0, 1]:.4f}."
    )
    with page.add_panels(["Site frequencies", "P_nat"], caption) as axes:
        axes[0].plot(published_frequencies, sampled_frequencies, ".", color=palette.INDIGO)
        axes[0].axline((0, 0), slope=1, color="k", linestyle="--", linewidth=1)
        axes[0].set(xlabel="published", ylabel="ours")
        for ensemble_index, (ensemble_name, cell) in enumerate(cell_by_ensemble.items()):
            bin_edges = np.linspace(0.98, 1, 61)
            line_options = {
                "color": palette.PALETTE[ensemble_index],
                "linestyle": style.LINE_STYLES[ensemble_index],
                "label": ensemble_name,
            }
            axes[1].hist(cell["P_nat"], bin_edges, density=True, histtype="step", **line_options)
        axes[1].set(xlabel="P_nat", ylabel="density")
        axes[1].locator_params("x", nbins=5)
        style.add_legend([axes[1]], owns_figure=False)


class FamilyResults:
    """The files that `tevol infer --families` wrote to `path`, or the built-in ones if it is None.

    `potentials` and `pair_tables` have the keys "contacts", for the fitted matrix, and "control",
    for the same fit to distant pairs of residues.
    """

    def __init__(self, path: Path | None) -> None:
        self.is_built_in = path is None
        path = path or Path(str(resources.files(__package__) / "families.csv"))
        matrix_paths = {"contacts": path, "control": path.with_suffix(".control.csv")}
        table_paths = {
            fit_name: matrix_path.with_suffix(".pairs.csv")
            for fit_name, matrix_path in matrix_paths.items()
        }
        for required_path in [*matrix_paths.values(), *table_paths.values()]:
            if not required_path.is_file():
                raise tevol.InputError(
                    f"Cannot load the family matrix {path}: there is no file {required_path}. Pass "
                    "the output of `tevol infer --families`, with its .control.csv and .pairs.csv "
                    "files in the same directory."
                )
        self.potentials = {
            fit_name: tevol.load_potential(matrix_path)
            for fit_name, matrix_path in matrix_paths.items()
        }
        try:
            self.pair_tables = {
                fit_name: pd.read_csv(table_path, index_col=[0, 1])[["epsilon", "stderr"]].astype(
                    float
                )
                for fit_name, table_path in table_paths.items()
            }
        except KeyError, IndexError, ValueError:
            raise tevol.InputError(
                f"Cannot parse {table_paths['contacts']} or {table_paths['control']}: each must "
                "have two index columns, and the numeric columns epsilon and stderr."
            ) from None


def add_families_section(page: Page, families: FamilyResults) -> None:
    """Compare the matrix from real families with its control and with COMPARISON_POTENTIALS."""
    family_potential = families.potentials["contacts"]
    metadata = family_potential.about
    page.add_paragraphs(
        f"This matrix is from {metadata.get('alignments', 'some')} alignments of "
        f"{metadata.get('families', 'some')} families, with contacts between "
        f"{family_potential.rule}."
    )
    if families.is_built_in:
        page.add_paragraphs(*read_commentary(str(__package__), "Our families"))
    matrices = {
        matrix_name: potential.epsilon for matrix_name, potential in families.potentials.items()
    }
    matrices |= {
        matrix_name: _double_centre_matrix(tevol.load_potential(matrix_name).epsilon)
        for matrix_name in COMPARISON_POTENTIALS
    }
    matrix_name_by_title = {
        "Families": "contacts",
        "Their control": "control",
        "MJ96": "MJ96",
        "CA20": "CA20",
    }
    caption = "All are double-centred, and on one scale. Blue attracts."
    with page.add_panels(list(matrix_name_by_title), caption, column_count=4) as axes:
        for ax, matrix_name in zip(axes, matrix_name_by_title.values(), strict=True):
            labelled_matrix = xr.DataArray(matrices[matrix_name], dims=("aa_i", "aa_j"))
            plot.matrix(labelled_matrix, ax, limit=4 * matrices["contacts"].to_numpy().std())

    pair_energies = pd.DataFrame(
        {
            matrix_name: matrix.to_numpy()[np.triu_indices(20)]
            for matrix_name, matrix in matrices.items()
        }
    )
    correlations = pair_energies.corr()[["contacts", "control"]].add_prefix("r with the ")
    split_half_r = {
        matrix_name: float(potential.about.get("r between halves", "nan"))
        for matrix_name, potential in families.potentials.items()
    }
    table = pd.concat(
        [
            pair_energies.std().rename("sd"),
            correlations,
            pd.Series(split_half_r, name="r between halves"),
        ],
        axis=1,
    )
    page.add_table(format_table_values(table.reset_index(names="matrix")))
    # "weakening" is the relative attenuation of all energies by common descent.
    relative_scale_error = float(metadata.get("weakening", 0))
    _add_control_comparison(
        page,
        families.pair_tables["contacts"],
        families.pair_tables["control"],
        relative_scale_error,
    )


def _double_centre_matrix(matrix: pd.DataFrame) -> pd.DataFrame:
    """Subtract the column means from `matrix`, and then the row means."""
    column_centred = matrix - matrix.mean()
    return column_centred.sub(column_centred.mean(axis=1), axis=0)


def _add_control_comparison(
    page: Page,
    contact_pairs: pd.DataFrame,
    control_pairs: pd.DataFrame,
    relative_scale_error: float,
) -> None:
    """Test each pair's energy against the control, and add a table of the strongest pairs.

    `contact_pairs` has the `epsilon` and `stderr` of each amino acid pair, and `control_pairs` has
    the same columns from a fit to distant residues. The `stderr` of `contact_pairs` includes
    `relative_scale_error` times epsilon, for the attenuation by common descent.
    """
    # Attenuation only rescales an energy, so it is excluded from the test against the control.
    contact_variance = (
        contact_pairs["stderr"] ** 2 - (relative_scale_error * contact_pairs["epsilon"]) ** 2
    ).clip(0)
    z_scores = (contact_pairs["epsilon"] - control_pairs["epsilon"]) / np.sqrt(
        contact_variance + control_pairs["stderr"] ** 2
    )
    variance_ratio = control_pairs["epsilon"].var() / contact_pairs["epsilon"].var()
    paragraph = f"The control has {variance_ratio:.0%} of the matrix's variance."
    if z_scores.notna().any():
        paragraph += (
            f" {(z_scores.abs() > _SIGNIFICANCE_Z).sum()} of the 210 pairs differ from it by over "
            f"{_SIGNIFICANCE_Z} standard errors of resampling. An energy under "
            f"{2 * control_pairs['epsilon'].std():.2f}, "
            "which is twice the control's sd, need not come from contact, whatever its error bar."
        )
    page.add_paragraphs(paragraph + " The strongest pairs:")
    table = contact_pairs.assign(
        control=control_pairs["epsilon"], **{"z against the control": z_scores}
    )
    table = table.loc[table["epsilon"].abs().nlargest(_TOP_PAIR_COUNT).index]
    page.add_table(
        format_table_values(table.set_axis([*map("-".join, table.index)]).reset_index(names="pair"))
    )
