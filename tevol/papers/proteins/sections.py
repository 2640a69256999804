"""Build the page that reproduces the tables and figures of Jha et al. (2010) from a corpus.

The published values are in published.py, and the prose of the page is in commentary.toml.
"""

import contextlib
import functools
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import tevol
from tevol import plot
from tevol.papers.proteins import published
from tevol.reporting.formatting import format_table_values
from tevol.reporting.page import Page, read_commentary

_FLAVOR_COUNTS = (20, 60, 100, 300)
_SECONDARY_CLASSES = ["helix", "sheet", "loop"]
_BURIAL_CLASSES = ["I", "II", "III", "IV", "V"]
_LATTICE_ESTIMATORS = ("boltzmann", "neighbors", "loops", "composition", "composition-neighbors")
_STRUCTURE_SUFFIX_PATTERN = re.compile(r"\.(pdb\d*|ent|(mm|b)?cif)(\.gz)?$", re.IGNORECASE)
_SHUFFLE_COUNT = 10_000
_TABLE_1_STRUCTURE_COUNT = 200
_TABLE_1_SHUFFLE_COUNT = 200


@dataclass
class ProteinReproduction:
    """The state that all sections share: the corpus, its potentials and the page."""

    corpus: xr.Dataset
    page: Page = field(default_factory=lambda: Page("The protein paper, reproduced"))

    @functools.cached_property
    def potentials(self) -> dict[str, Any]:
        """The paper's eight potentials, which are derived from the corpus on first access."""
        return derive_paper_potentials(self.corpus)

    def add_section(self, title: str) -> None:
        """Add a heading, and the commentary whose key is `title` up to its colon."""
        self.page.add_heading(title)
        self.page.add_paragraphs(*read_commentary(str(__package__), title.partition(":")[0]))

    def add_table(self, table: pd.DataFrame, decimals: int = 2) -> None:
        """Add `table` to the page, with floats formatted to `decimals` decimal places."""
        self.page.add_table(format_table_values(table, decimals))


def build_proteins_page(
    corpus_path: str,
    table_4_directory: str | None,
    decoy_directories: Sequence[str],
    print_message: Callable[[str], None],
) -> Page:
    """Build the page from the corpus at `corpus_path`, and log each step with `print_message`.

    `table_4_directory` holds the structures of Tables IV and V. Each of `decoy_directories` is a
    decoy set for Table VI.
    """
    reproduction = ProteinReproduction(tevol.open_corpus(corpus_path))
    structure_by_code = find_table_4_proteins(table_4_directory)
    for directory in decoy_directories:
        find_structure_files(directory)  # raises for a wrong path before the slow steps start
    corpus_sizes = {
        "structures": reproduction.corpus.sizes["structure"],
        "chains": published.CHAIN_COUNT,
    }
    corpus_sizes["residues"] = int(reproduction.corpus["n_residues"].sum())
    reproduction.page.add_paragraphs(
        *(text.format(**corpus_sizes) for text in read_commentary(str(__package__), "Introduction"))
    )

    steps: dict[str, Callable[[ProteinReproduction], None]] = {
        "Composition": add_composition_section,
        "The eight matrices": add_heat_map_section,
        "Hydrophobicity and surface areas": add_hydrophobicity_section,
        "Shuffles": lambda reproduction: add_shuffle_section(reproduction, structure_by_code),
        "Decoys": lambda reproduction: add_decoy_section(reproduction, decoy_directories),
        "Clusters": add_cluster_section,
        "Other matrices": add_matrix_comparison_section,
        "The lattice estimators": add_lattice_estimator_section,
        "Beyond the paper": add_candidate_section,
    }
    for step_number, (step_name, run_step) in enumerate(steps.items(), start=1):
        print_message(f"{step_number} of {len(steps)}: {step_name}.")
        with reproduction.page.capture_warnings():
            run_step(reproduction)
    return reproduction.page


def derive_paper_potentials(corpus: xr.Dataset) -> dict[str, Any]:
    """Derive a potential for each contact rule and flavor count, keyed by a name such as "CA60".

    A flavor is an amino acid in one environment class, such as helix; 20 flavors means no classes.
    """
    return {
        f"{atoms}{flavor_count}": tevol.derive(corpus, flavors=flavor_count, atoms=atoms).named(
            f"{atoms}{flavor_count}"
        )
        for atoms in ("CA", "heavy")
        for flavor_count in _FLAVOR_COUNTS
    }


def format_with_published(
    computed_table: pd.DataFrame, published_table: pd.DataFrame, decimals: int
) -> pd.DataFrame:
    """Format each computed value followed by the published one, as in "1.23 (1.20)"."""
    return (
        format_table_values(computed_table, decimals)
        + " ("
        + format_table_values(published_table.reindex_like(computed_table), decimals)
        + ")"
    )


def add_composition_section(reproduction: ProteinReproduction) -> None:
    """Add Tables VIII and IX and Figure 2: residues and contacts by secondary structure."""
    census = tevol.census(reproduction.corpus, "secondary")
    computed_counts = _tabulate_by_amino_acid(census["residues"])
    published_counts = pd.DataFrame(published.TABLE_9, _SECONDARY_CLASSES).T
    computed_percentages, published_percentages = (
        100 * counts.assign(all=counts.sum(axis=1)) / counts.sum(axis=None)
        for counts in (computed_counts, published_counts)
    )
    overall_r = _compute_correlation(computed_percentages["all"], published_percentages["all"])
    per_class_r = _compute_correlation(
        computed_percentages[_SECONDARY_CLASSES], published_percentages[_SECONDARY_CLASSES]
    )
    reproduction.add_section("Tables VIII and IX: composition")
    reproduction.page.add_paragraphs(
        f"Ours and the paper's correlate with r = {overall_r:.3f} for all residues, and "
        f"{per_class_r:.3f} by secondary structure."
    )
    reproduction.add_table(
        format_with_published(computed_percentages, published_percentages, 2).reset_index(
            names="% of residues"
        )
    )

    reproduction.add_section("Figure 2: contacts by secondary structure")
    contact_counts = census["contacts"]
    rows = []
    for class_name, published_ranking in published.FIGURE_2.items():
        same_class_counts = contact_counts.sel(
            environment=class_name, partner=class_name
        ).to_series()
        percentage = (
            100 * same_class_counts.sum() / int(contact_counts.sel(environment=class_name).sum())
        )
        computed_ranking = "".join(same_class_counts.nlargest(len(published_ranking)).index)
        rows.append((class_name, percentage, computed_ranking, published_ranking))
    column_names = [
        "",
        "% of its contacts that are with its own kind",
        "most of those",
        "published",
    ]
    reproduction.add_table(pd.DataFrame(rows, columns=column_names), 0)
    titles = [f"Residues in a {class_name}" for class_name in _SECONDARY_CLASSES]
    caption = "A bar for the secondary structure of the partner."
    with reproduction.page.add_panels(titles, caption) as axes:
        for ax, class_name in zip(axes, _SECONDARY_CLASSES, strict=True):
            plot.by_class(contact_counts.sel(environment=class_name), ax)


def add_heat_map_section(reproduction: ProteinReproduction) -> None:
    """Add Figure 1: a summary table and a heat map of each of the eight potentials."""
    reproduction.add_section("Figure 1: the matrices")
    rows = []
    for potential_name, potential in reproduction.potentials.items():
        scores = potential.epsilon.to_numpy()
        pair_counts = np.asarray(potential.counts)
        stderr = np.nan if potential.stderr is None else potential.stderr
        published_range = (
            published.SCORE_RANGES.get(len(scores)) if potential.rule.atoms == "CA" else None
        )
        rows.append(
            {
                "": potential_name,
                "contacts": f"{int(potential.about['contacts']):,}",
                "range": f"{scores.min():.2f} to {scores.max():.2f}",
                "published range": (
                    "{:.2f} to {:.2f}".format(*published_range) if published_range else "-"
                ),
                "median stderr": np.median(stderr),
                "pairs never seen": f"{np.triu(pair_counts == 0).sum():,}",
            }
        )
    reproduction.add_table(pd.DataFrame(rows), 3)
    caption = (
        "Blue attracts. Each amino acid's classes are side by side: helix, sheet, loop; I to V."
    )
    with reproduction.page.add_panels(list(reproduction.potentials), caption) as axes:
        for ax, potential in zip(axes, reproduction.potentials.values(), strict=True):
            plot.potential(potential, ax)


def add_hydrophobicity_section(reproduction: ProteinReproduction) -> None:
    """Add Tables II and III and Figures 3 and 4: hydrophobicity by burial class.

    As in the paper, H = h (1 + F), where h is the base scale and F the modification factor.
    """
    published_H = pd.DataFrame(published.TABLE_2, [*_BURIAL_CLASSES, "h"]).T
    h = published_H.pop("h")
    degree_result = tevol.hydrophobicity(tevol.census(reproduction.corpus, "degree"), h)
    reproduction.add_section("Table II: hydrophobicity by degree")
    computed_H = _tabulate_by_amino_acid(degree_result["H"])
    # Smaller values of h are printed with too few digits to recover F.
    published_F = (published_H.div(h, axis=0) - 1)[h > 0.5]
    # Methionine is excluded because its published row probably has a misprint.
    r = _compute_correlation(
        _tabulate_by_amino_acid(degree_result["F"]).loc[published_F.index].drop("M"),
        published_F.drop("M"),
    )
    reproduction.page.add_paragraphs(
        f"Our F and that of the paper's table, H / h - 1, correlate with r = {r:.2f}."
    )
    reproduction.add_table(
        format_with_published(computed_H, published_H, 3)
        .assign(h=h.map("{:.2f}".format))
        .reset_index(names="")
    )

    surface_census = tevol.census(reproduction.corpus, "surface")
    reproduction.add_section("Table III: surface classes")
    residue_counts = {
        "ours, %": surface_census["residues"].sum("aa").to_numpy(),
        "published, %": published.TABLE_3,
    }
    table = pd.DataFrame(residue_counts, _BURIAL_CLASSES)
    area_ranges = ["over 50", "30 to 50", "14 to 30", "2.5 to 14", "up to 2.5"]
    reproduction.add_table(
        (100 * table / table.sum()).assign(**{"Å²": area_ranges}).reset_index(names=""), 1
    )

    surface_result = tevol.hydrophobicity(surface_census, h)
    reproduction.add_section("Figures 3 and 4: the modification factor")
    rows = [
        (
            f"F of {amino_acid} in V",
            degree_result["F"].sel(aa=amino_acid, environment="V").item(),
            published_value,
        )
        for amino_acid, published_value in published.FIGURE_3.items()
    ]
    degree_surface_r = _compute_correlation(
        _tabulate_by_amino_acid(degree_result["F"]), _tabulate_by_amino_acid(surface_result["F"])
    )
    rows.append(
        ("r of F by degree and by surface", degree_surface_r, published.SURFACE_AND_DEGREE_R)
    )
    reproduction.add_table(pd.DataFrame(rows, columns=["", "ours", "published"]), 4)
    titles = ["By degree", "By surface area"]
    with reproduction.page.add_panels(titles, "I is exposed, and V is buried.") as axes:
        for ax, result in zip(axes, (degree_result, surface_result), strict=True):
            plot.by_class(result["F"], ax)


def find_structure_files(directory: str) -> list[Path]:
    """Find the structure files in `directory`, recursively; raise InputError if there are none."""
    root_path = Path(directory).expanduser()
    candidate_paths = [root_path, *sorted(root_path.rglob("[!.]*"))]
    structure_paths = [
        path for path in candidate_paths if _STRUCTURE_SUFFIX_PATTERN.search(path.name)
    ]
    if not structure_paths:
        raise tevol.InputError(
            f"No structure file found in {directory}; expected a file name that ends in .pdb, "
            ".ent, .cif or .bcif, optionally followed by .gz."
        )
    return structure_paths


def find_table_4_proteins(directory: str | None) -> dict[str, str]:
    """Map the PDB codes of Table IV to the structures in `directory` whose names start with them.

    The paper uses only chain A of some proteins, so "PATH:A" is returned instead of "PATH" if chain
    A's residue count is closer to the published count. Raise InputError if the count differs by
    over 10%, or if no file in `directory` matches any code.
    """
    paths = [] if directory is None else find_structure_files(directory)
    structure_by_code = {}
    for pdb_code, published_length in published.PROTEIN_LENGTHS.items():
        matching_paths = [
            path for path in paths if path.name.upper().removeprefix("PDB").startswith(pdb_code)
        ]
        if not matching_paths:
            continue
        path = matching_paths[0]
        length_by_structure = {str(path): _count_residues(str(path))}
        with contextlib.suppress(tevol.InputError):  # the structure may have no chain A
            length_by_structure[f"{path}:A"] = _count_residues(f"{path}:A")
        structure = min(
            length_by_structure,
            key=lambda candidate_structure: abs(
                length_by_structure[candidate_structure] - published_length
            ),
        )
        if abs(length_by_structure[structure] - published_length) > published_length / 10:
            raise tevol.InputError(
                f"{path} has {length_by_structure[structure]:,} residues, but the paper's "
                f"{pdb_code} has {published_length}, and the two must agree within 10%; the file "
                "may contain another protein."
            )
        structure_by_code[pdb_code] = structure
    if paths and not structure_by_code:
        raise tevol.InputError(
            f"--table4 {directory}: none of the {len(paths):,} structure files has a name that "
            "starts with a PDB code of Table IV: "
            f"{', '.join(published.PROTEIN_LENGTHS)}."
        )
    return structure_by_code


def _count_residues(structure: str) -> int:
    """Count the residues that `tevol.score` reads from `structure`, a PATH or "PATH:CHAIN"."""
    return int(_score_structures(structure, "MJ96")["residues"].item())


def _score_structures(structures: Any, potentials: Any, shuffle_count: int = 0) -> pd.DataFrame:
    """Call `tevol.score` with its warnings about the structure files suppressed."""
    with warnings.catch_warnings(action="ignore", category=tevol.StructureRemark):
        return tevol.score(structures, potentials, shuffles=shuffle_count)


def add_shuffle_section(reproduction: ProteinReproduction, proteins: dict[str, str]) -> None:
    """Add Tables IV and V, which compare the scores of native and shuffled sequences.

    `proteins` maps PDB codes to structure paths, as returned by `find_table_4_proteins`.
    """
    reproduction.add_section("Tables IV and V: native sequences against shuffles")
    if missing_codes := [code for code in published.PROTEIN_LENGTHS if code not in proteins]:
        reproduction.page.add_warnings(
            f"No file was given, with --table4, for {', '.join(missing_codes)}."
        )
    if not proteins:
        return
    potentials = [
        tevol.load_potential("MJ96"),
        *(reproduction.potentials[f"CA{flavor_count}"] for flavor_count in _FLAVOR_COUNTS),
    ]
    potential_names = [potential.name for potential in potentials]
    scores = pd.concat(
        {
            code: _score_structures(structure, potentials, _SHUFFLE_COUNT)
            for code, structure in proteins.items()
        }
    )
    scores = scores.droplevel(1).set_index("potential", append=True)
    for title, column, published_values in (
        ("native score", "energy", published.TABLE_4_NATIVE),
        ("best shuffle", "best_shuffled", published.TABLE_4_SHUFFLED),
        ("z", "z", published.TABLE_5),
    ):
        computed_table = (
            scores[column].unstack().reindex(index=list(proteins), columns=potential_names)
        )
        published_table = pd.DataFrame(published_values, potential_names).T
        reproduction.add_table(
            format_with_published(computed_table, published_table, 2).reset_index(names=title)
        )


def add_decoy_section(reproduction: ProteinReproduction, decoy_directories: Sequence[str]) -> None:
    """Add Table VI, with potentials that are derived without the targets' homologues."""
    reproduction.add_section("Table VI: natives among decoys")
    published_table = pd.DataFrame(published.TABLE_6).T.add_prefix("CA")
    reproduction.add_table(published_table.reset_index(names="published mean z"))
    if not decoy_directories:
        reproduction.page.add_warnings("No decoy set was given, with --decoys.")
        return
    training_corpus = tevol.without_homologues(reproduction.corpus, decoy_directories)
    homologue_count = reproduction.corpus.sizes["structure"] - training_corpus.sizes["structure"]
    reproduction.page.add_paragraphs(
        "The eight matrices are derived anew, without the targets' homologues: "
        f"{homologue_count:,}."
    )
    potentials = [
        *derive_paper_potentials(training_corpus).values(),
        *map(tevol.load_potential, ("MJ96", "design", "fold")),
    ]
    for directory in decoy_directories:
        table = tevol.rank(directory, potentials).over_targets
        reproduction.add_table(table.rename(columns={"potential": Path(directory).absolute().name}))


def add_cluster_section(reproduction: ProteinReproduction) -> None:
    """Add Table VII: the clusters of the 60 flavors, and their overlap with the published ones.

    A flavor is an amino acid in one of the three secondary structure classes.
    """
    clusters = tevol.cluster(reproduction.potentials["CA60"], len(published.TABLE_7))
    abbreviations = {  # for example, "L.helix": "Lh"
        f"{amino_acid}.{class_name}": amino_acid + class_name[0]
        for amino_acid in plot.HYDROPHOBICITY_ORDER
        for class_name in _SECONDARY_CLASSES
    }
    computed_groups = clusters.groups[list(abbreviations)].rename(abbreviations)
    published_groups = pd.Series(
        {
            flavor: group_index
            for group_index, flavor_list in enumerate(published.TABLE_7)
            for flavor in flavor_list.split()
        }
    )
    reproduction.add_section("Table VII: clusters of the 60 flavors")
    first_flavor_indices, second_flavor_indices = np.triu_indices(len(computed_groups), 1)
    class_codes = np.array([flavor[1] for flavor in computed_groups.index])
    # These masks select the pairs of flavors that are in the same group.
    computed_mask, published_mask = (
        groups[first_flavor_indices] == groups[second_flavor_indices]
        for groups in (
            computed_groups.to_numpy(),
            published_groups[computed_groups.index].to_numpy(),
        )
    )
    is_same_class = class_codes[first_flavor_indices] == class_codes[second_flavor_indices]
    reproduction.page.add_paragraphs(
        f"Of the pairs of flavors in one group, {is_same_class[computed_mask].mean():.0%} share a "
        f"secondary structure, and in the paper {is_same_class[published_mask].mean():.0%}. Of the "
        f"paper's pairs, {computed_mask[published_mask].mean():.0%} are together here too, where "
        f"chance would give {computed_mask.mean():.0%}."
    )
    flavor_lists = pd.Series(
        [" ".join(group.index) for _, group in computed_groups.groupby(computed_groups)]
    )
    reproduction.add_table(
        pd.DataFrame({"ours": flavor_lists, "published": pd.Series(published.TABLE_7)})
    )
    caption = "The dashed line cuts the tree into 16."
    with reproduction.page.add_panels([""], caption, full_width=True) as [ax]:
        plot.dendrogram(clusters, ax)


def add_matrix_comparison_section(reproduction: ProteinReproduction) -> None:
    """Add Table I: each published matrix's correlation with CA20, and its z against shuffles."""
    reproduction.add_section("Table I: other matrices")
    derived_potential = reproduction.potentials["CA20"]
    matrix_sources = {"ours": derived_potential.epsilon, **published.TABLE_1}
    table = pd.DataFrame(
        {"name": [derived_potential.name, *published.TABLE_1.values()]}, list(matrix_sources)
    )
    table["r with ours"] = [
        _compute_pair_correlation(tevol.load_potential(source).epsilon, derived_potential.epsilon)
        for source in matrix_sources.values()
    ]
    structure_count = reproduction.corpus.sizes["structure"]
    corpus_sample = reproduction.corpus.isel(
        structure=np.unique(
            np.linspace(0, structure_count - 1, _TABLE_1_STRUCTURE_COUNT).astype(int)
        )
    )
    for atoms in ("CA", "built-CB"):
        potentials = [
            tevol.load_potential(source, atoms=atoms).named(label)
            for label, source in matrix_sources.items()
        ]
        mean_z = (
            _score_structures(corpus_sample, potentials, _TABLE_1_SHUFFLE_COUNT)
            .groupby("potential")["z"]
            .mean()
        )
        table[f"mean z, {atoms} {potentials[0].rule.cutoff:g} Å"] = mean_z
    reproduction.add_table(table.reset_index(names=""))


def add_lattice_estimator_section(reproduction: ProteinReproduction) -> None:
    """Apply the lattice paper's estimators to the corpus, and compare them with the MJ matrices."""
    reproduction.add_section("The lattice paper's estimators: on real proteins")
    MJ_matrices = {
        matrix_name: tevol.load_potential(matrix_name).epsilon.to_numpy()
        for matrix_name in ("MJ", "MJ2", "MJ96")
    }
    rows = []
    estimates = {}
    for estimator in (*_LATTICE_ESTIMATORS, "pseudolikelihood"):
        try:
            potential = tevol.derive(reproduction.corpus, estimator=estimator)
        except tevol.InputError as error:
            reproduction.page.add_warnings(f"{estimator}: {error}")
            continue
        estimates[estimator] = potential.epsilon.to_numpy()
        correlations = {
            f"r with {matrix_name}": _compute_pair_correlation(
                estimates[estimator], MJ_matrices[matrix_name]
            )
            for matrix_name in MJ_matrices
        }
        pair_r = _compute_pair_correlation(
            _remove_one_body_part(estimates[estimator]), _remove_one_body_part(MJ_matrices["MJ96"])
        )
        rows.append({"": estimator, **correlations, "pair part, with MJ96's": pair_r})
    reproduction.add_table(pd.DataFrame(rows))
    plotted_estimators = [
        estimator
        for estimator in ("neighbors", "composition", "pseudolikelihood")
        if estimator in estimates
    ]
    caption = "Each point is one of the 210 pairs."
    with reproduction.page.add_panels(plotted_estimators, caption) as axes:
        for ax, estimator in zip(axes, plotted_estimators, strict=True):
            ax.plot(
                _get_upper_triangle(MJ_matrices["MJ96"]),
                _get_upper_triangle(estimates[estimator]),
                ".",
                markersize=4,
            )
            ax.set(xlabel="MJ96", ylabel="estimate, kT")


def _remove_one_body_part(matrix: Any) -> Any:
    """Subtract the best fit of the form x(a) + x(b) from `matrix`, up to an additive constant."""
    return matrix - matrix.mean(axis=0) - matrix.mean(axis=1)[:, None]


def add_candidate_section(reproduction: ProteinReproduction) -> None:
    """Describe the built-in potentials "design" and "fold", and tabulate candidates.csv."""
    reproduction.add_section("Beyond the paper: design and fold")
    for potential_name in ("design", "fold"):
        potential = tevol.load_potential(potential_name)
        reproduction.page.add_paragraphs(
            f"{potential_name}: {potential.about['estimator']}; {potential.description}."
        )
    candidates_path = resources.files(tevol).joinpath("potentials/builtin/candidates.csv")
    with candidates_path.open(encoding="utf-8") as file:
        table = pd.read_csv(file).drop(columns=["separation", "shows_sequence"])
    table = table.drop(columns=table.filter(like="stderr").columns)
    reproduction.add_table(table.sort_values("z_shuffles", ascending=False))


def _tabulate_by_amino_acid(values: xr.DataArray) -> pd.DataFrame:
    """Convert `values` to a table with a row for each amino acid, from hydrophobic to polar."""
    return pd.DataFrame(values.to_pandas()).loc[list(plot.HYDROPHOBICITY_ORDER)]


def _get_upper_triangle(matrix: Any) -> Any:
    """Return the upper triangle of `matrix` with its diagonal: 210 values for a 20 x 20 matrix."""
    return np.asarray(matrix)[np.triu_indices(len(matrix))]


def _compute_pair_correlation(matrix_a: Any, matrix_b: Any) -> float:
    """Compute Pearson's r between two symmetric matrices, over their distinct pairs."""
    return _compute_correlation(_get_upper_triangle(matrix_a), _get_upper_triangle(matrix_b))


def _compute_correlation(x: Any, y: Any) -> float:
    """Compute Pearson's r between the flattened arrays `x` and `y`, ignoring NaN."""
    return float(pd.Series(np.ravel(x)).corr(pd.Series(np.ravel(y))))
