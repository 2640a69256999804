"""Compare `mutate` with published predictors on the stabilities of Tsuboyama et al. (2023).

Usage: python benchmarks/mutations.py DATA

docs/developing.md describes the directory DATA. This is a held-out test set: do not use it to fit
parameters or to select models.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import tevol
from tevol.potentials.homology import MAX_HOMOLOGUE_E_VALUE
from tevol.structures.alignment import compute_e_value, compute_local_alignment_score
from tevol.structures.reader import read_structure
from tevol.structures.sources import find_sources

POTENTIALS = ["oriented", "fold", "design"]
PUBLISHED_PREDICTORS = ["ProteinMPNN-ddG", "ESMif", "ProteinMPNN", "RaSP", "DDGun3D"]
RESAMPLE_COUNT = 10_000


def compute_predictions(directory: Path) -> pd.DataFrame:
    """Read the measurements in `directory`, and add a column of `delta_E` for each potential."""
    table = pd.read_csv(directory / "mutations.tsv.gz", sep="\t")
    for name in POTENTIALS:
        potential = tevol.load_potential(name)
        for structure, rows in table.groupby("structure"):
            path = directory / "structures" / f"{structure}.pdb.gz"
            result = tevol.mutate(path, rows["mutation"], potential)
            table.loc[rows.index, name] = result["delta_E"].to_numpy()
    return table


def compute_correlations(table: pd.DataFrame, method: str) -> pd.DataFrame:
    """Correlate each predictor with `ddg` within each protein, as (structure, predictor).

    The published predictors differ in sign convention, so each one's sign is chosen to make its
    mean correlation positive. The signs of tevol's potentials are not changed.
    """
    groups = table.groupby("structure")[["ddg", *POTENTIALS, *PUBLISHED_PREDICTORS]]
    correlations = groups.apply(lambda rows: rows.corr(method)["ddg"]).drop(columns="ddg")
    correlations[PUBLISHED_PREDICTORS] *= np.sign(correlations[PUBLISHED_PREDICTORS].mean())
    return correlations


def format_mean(values: pd.Series) -> str:
    """Format the mean of `values`, one for each protein, with its 95% bootstrap interval."""
    samples = np.random.default_rng(0).choice(values, (RESAMPLE_COUNT, len(values)))
    low, high = np.percentile(samples.mean(axis=1), [2.5, 97.5])
    return f"{values.mean():.3f} ({low:.3f} to {high:.3f})"


def read_sequences(directory: Path) -> dict[str, str]:
    """Read the amino acid sequence of each structure in `directory`, by file stem."""
    return {
        source.stem: read_structure(source).protein.sequence for source in find_sources(directory)
    }


def find_homologues(queries: dict[str, str], corpus: dict[str, str]) -> dict[str, list[str]]:
    """List each query's homologues in `corpus`, by the criterion of `tevol.without_homologues`."""
    residue_count = sum(map(len, corpus.values()))
    return {
        query_name: [
            name
            for name, sequence in corpus.items()
            if compute_e_value(
                compute_local_alignment_score(query, sequence),
                len(query),
                residue_count,
                len(corpus),
            )
            <= MAX_HOMOLOGUE_E_VALUE
        ]
        for query_name, query in queries.items()
    }


def main(data_directory: Path) -> None:
    directory = data_directory / "mutations/tsuboyama"
    table = compute_predictions(directory)
    print(f"{len(table):,} substitutions in {table['structure'].nunique()} proteins")
    print("Missing values:", table.isna().sum().loc[lambda counts: counts > 0].to_dict())
    spearman = compute_correlations(table, "spearman")
    pearson = compute_correlations(table, "pearson")
    print("Method | mean Spearman | mean Pearson | Spearman, minus that of oriented")
    for name in spearman.mean().sort_values(ascending=False).index:
        columns = spearman[name], pearson[name], spearman[name] - spearman["oriented"]
        print(name, *map(format_mean, columns), sep=" | ")
    print(f"oriented, pooled: Pearson {table['ddg'].corr(table['oriented']):.3f}")
    print(f"Slope: {np.polyfit(table['oriented'], table['ddg'], 1)[0]:.3f} kcal/mol per kT")

    homologues = find_homologues(
        read_sequences(directory / "structures"), read_sequences(data_directory / "corpus")
    )
    nonempty_homologues = {name: chains for name, chains in homologues.items() if chains}
    print("Homologues in the corpus:", nonempty_homologues)
    homologue_mask = spearman.index.isin(nonempty_homologues)
    for has_homologue, values in spearman["oriented"].groupby(homologue_mask):
        print(f"{has_homologue=}: {len(values)} proteins, Spearman {format_mean(values)}")


if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    main(Path(sys.argv[1]))
