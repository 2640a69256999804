"""Count amino acids by environment class, compute their hydrophobicity, and cluster them."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy.cluster import hierarchy
from scipy.spatial import distance

from tevol.alphabet import ALPHABET_SIZE, AMINO_ACIDS, Floats
from tevol.errors import InputError
from tevol.estimators.corpus_data import StructureData, symmetrize_counts
from tevol.io.amino_acid_table import ScaleLike, load_scale
from tevol.potentials.corpus import CorpusLike, iter_proteins, resolve_corpus
from tevol.potentials.derivation import ClassesLike, iter_usable_proteins
from tevol.potentials.loading import PotentialSource, load_potential
from tevol.progress import report_progress
from tevol.structures.contacts import ContactRule
from tevol.structures.environment import compute_environment
from tevol.structures.residue_classes import (
    build_class_labels,
    format_class_schemes,
    parse_class_schemes,
)


@report_progress
def census(
    corpus: CorpusLike,
    classes: ClassesLike = "secondary",
    *,
    atoms: str | None = None,
    cutoff: float | None = None,
    separation: int | None = None,
) -> xr.Dataset:
    """Count the residues and the contacts of each amino acid in each environment class.

    Parameters
    ----------
    corpus
        The path of a corpus that `survey` wrote, or its dataset, optionally indexed along
        `structure`.
    classes
        Any of these classification schemes, joined by "+": "secondary" structure, "degree" (the
        number of contacts), "surface", "burial" and "torsion".
    atoms, cutoff, separation
        The contact rule: the atoms ("CA", "CB", "built-CB" or "heavy"), their maximum distance in
        Å, and the minimum sequence separation in residues. The default is "CA", 6.5 and 2;
        `ContactRule` has the defaults for the other atoms.

    Returns
    -------
    xarray.Dataset
        It has these counts:

        - `residues` (aa, environment): the residues of each amino acid in each class.
        - `contacts` (aa, environment, partner): their contacts, by the class of the other residue.
          A contact is counted once for each of its two residues.

    See Also
    --------
    hydrophobicity : Convert the counts to preferences.

    Notes
    -----
    These are Tables VIII and IX and Figure 2 of Jha, Vishveshwara and Banavar, *Protein Science*
    19, 603 (2010).

    Examples
    --------
    >>> counts = tevol.census("corpus.zarr", "secondary")
    >>> counts.environment.values.tolist()
    ['helix', 'sheet', 'loop']
    >>> int(counts.residues.sum())
    1635
    """
    rule = ContactRule.of(atoms, cutoff, separation)
    schemes = parse_class_schemes(classes)
    class_labels = build_class_labels(schemes)
    class_count = len(class_labels)
    usable_proteins = iter_usable_proteins(
        iter_proteins(resolve_corpus(corpus)),
        lambda protein: compute_environment(protein, rule, schemes),
    )
    environments = [environment for _, environment in usable_proteins]
    # The extra column receives the residues of unknown type.
    residue_counts = np.zeros((class_count, ALPHABET_SIZE + 1), np.int64)
    for environment in environments:
        np.add.at(residue_counts, (environment.classes, environment.residue_codes), 1)
    pair_counts = symmetrize_counts(
        StructureData(environments, class_count).count_contacts(by_class=True).sum(axis=0)
    )
    # A contact between two residues of one flavor counts twice for that flavor.
    endpoint_counts = pair_counts + np.diag(pair_counts.diagonal())
    # Sum (class, amino acid, partner class, partner amino acid) over the last axis.
    contact_counts = endpoint_counts.reshape(2 * [class_count, ALPHABET_SIZE]).sum(axis=3)
    return xr.Dataset(
        {
            "residues": (("aa", "environment"), residue_counts[:, :ALPHABET_SIZE].T),
            "contacts": (
                ("aa", "environment", "partner"),
                contact_counts.swapaxes(0, 1).astype(np.int64),
            ),
        },
        {"aa": list(AMINO_ACIDS), "environment": class_labels, "partner": class_labels},
        {
            "rule": str(rule),
            "classes": format_class_schemes(schemes),
            "structures": len(environments),
        },
    )


@report_progress
def hydrophobicity(counted: xr.Dataset, scale: ScaleLike = "JOND750101") -> xr.Dataset:
    """Compute each amino acid's preference for each environment, and its hydrophobicity there.

    Parameters
    ----------
    counted
        The result of `census`.
    scale
        The hydrophobicity h of each amino acid: an AAindex1 accession, a file with an amino acid
        and a number on each row, or values labelled by amino acid.

    Returns
    -------
    xarray.Dataset
        It has these variables:

        - `F` (aa, environment): the preference, which is positive where the amino acid is more
          frequent than expected by chance.
        - `h` (aa): the scale.
        - `H` (aa, environment): the hydrophobicity in each environment, in the units of the scale.

    See Also
    --------
    plot.by_class : Plot `F` or `H`.

    Notes
    -----
    These are Eqs. 1 and 2 of Jha, Vishveshwara and Banavar, *Protein Science* 19, 603 (2010), where
    n counts the residues of amino acid A in environment x::

        F(A, x) = n(A, x) / n(A) - n(x) / n
        H(A, x) = h(A) (1 + F(A, x))

    Examples
    --------
    >>> result = tevol.hydrophobicity(tevol.census("corpus.zarr", "degree"))
    >>> dict(result.H.sizes)
    {'aa': 20, 'environment': 5}
    """
    n = counted["residues"]
    F = n / n.sum("environment").where(lambda total: total > 0) - n.sum("aa") / n.sum()
    h = xr.DataArray(load_scale(scale), {"aa": list(AMINO_ACIDS)})
    return xr.Dataset({"F": F, "h": h, "H": (1 + F) * h}, attrs=counted.attrs)


def build_census_table(
    corpus: CorpusLike, classes: ClassesLike, scale: ScaleLike | None = None, **rule_options: Any
) -> pd.DataFrame:
    """Build a table with a row for each amino acid and a column for each environment class.

    The values are residue counts or, if `scale` is given, hydrophobicities on that scale.
    `rule_options` are the `atoms`, `cutoff` and `separation` of `census`.
    """
    if scale is None:
        table = census(corpus, classes, **rule_options)["residues"].to_series().unstack(sort=False)
        row_totals = table.sum(axis=1)
        percentages = 100 * row_totals / row_totals.sum()
        return table.assign(all=row_totals, percent=percentages).reset_index()
    load_scale(scale)  # Validate the scale before the slow read of the corpus.
    result = hydrophobicity(census(corpus, classes, **rule_options), scale)
    table = result["H"].to_series().unstack(sort=False)
    return table.assign(h=result["h"].to_series()).reset_index()


class Clusters(NamedTuple):
    """The result of `cluster`: a named tuple of the groups and their tree.

    Attributes
    ----------
    groups
        A Series of each flavor's group, numbered from 1.
    linkage
        The complete tree, as the linkage matrix of `scipy.cluster.hierarchy`.

    Examples
    --------
    >>> groups, linkage = tevol.cluster("MJ96", 4)
    >>> len(groups), linkage.shape
    (20, (19, 4))
    """

    groups: pd.Series
    linkage: Floats


@report_progress
def cluster(potential: PotentialSource, groups: int = 16) -> Clusters:
    """Group the amino acids, or flavors, that have similar contact energies in a potential.

    Parameters
    ----------
    potential
        A contact potential or a plain matrix: a name such as "CA60" or "MJ96", a file, or anything
        else that `load_potential` accepts, except a sum of terms.
    groups
        The maximum number of groups to cut the tree into, from 1 to the number of flavors.

    Returns
    -------
    Clusters
        Each flavor's group number in `groups`, and the tree in `linkage`.

    See Also
    --------
    plot.dendrogram : Draw the tree.

    Notes
    -----
    The distance between two flavors is Eq. 8 of Jha, Vishveshwara and Banavar, *Protein Science*
    19, 603 (2010): the Euclidean distance between their rows of the matrix, after the matrix is
    standardized to mean 0 and sd 1. The tree is built by average linkage (UPGMA).

    Examples
    --------
    >>> groups = tevol.cluster("MJ96", 2).groups
    >>> ["".join(members.index) for _, members in groups.groupby(groups)]
    ['ADEGHKNPQRST', 'CFILMVWY']
    """
    epsilon = load_potential(potential).epsilon
    if groups not in range(1, len(epsilon) + 1):
        raise InputError(
            f"`groups` must be an integer from 1 to {len(epsilon)} (the number of flavors), got "
            f"{groups!r}."
        )
    energies = epsilon.to_numpy()
    upper_triangle = energies[np.triu_indices(len(energies))]
    if not upper_triangle.std() > 0:
        raise InputError(
            "Cannot cluster the flavors: potential has missing or constant contact energies "
            f"(sd={upper_triangle.std():g}); the sd must be positive."
        )
    standardized_energies = (energies - upper_triangle.mean()) / upper_triangle.std()
    linkage = hierarchy.average(distance.pdist(standardized_energies))
    group_numbers = hierarchy.fcluster(linkage, groups, "maxclust")
    return Clusters(pd.Series(group_numbers, epsilon.index, name="group"), linkage)
