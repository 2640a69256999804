"""Compute the change in a structure's energy when its residues are substituted."""

import itertools
import os
from collections.abc import Iterable

import numpy as np
import pandas as pd

from tevol.alphabet import ALPHABET_SIZE, AMINO_ACIDS
from tevol.errors import InputError, emit_warning
from tevol.io.dataframes import to_numpy_dtypes
from tevol.potentials.energy import EnergyFunction
from tevol.potentials.family_potential import NO_COLUMN, FamilyPotential
from tevol.potentials.inferred import is_missing_fields
from tevol.potentials.loading import PotentialSource, load_potentials
from tevol.potentials.mutation_parsing import (
    Mutant,
    SiteLookup,
    parse_mutations,
    read_mutations,
)
from tevol.potentials.potential import Potential
from tevol.potentials.terms.view import ProteinView
from tevol.progress import report_progress
from tevol.structures.protein import Protein
from tevol.structures.reader import read_structure
from tevol.structures.sources import find_sources
from tevol.structures.warning_counts import emit_structure_warning

_MUTANT_BATCH_SIZE = 256


@report_progress
def mutate(
    structure: str | os.PathLike[str],
    mutations: str | Iterable[str] | os.PathLike[str] | None = None,
    potential: PotentialSource = "oriented",
    *,
    atoms: str | None = None,
    cutoff: float | None = None,
    separation: int | None = None,
) -> pd.DataFrame:
    """Compute how much substitutions change the energy of a real structure.

    The change is the mutant's energy minus the wild type's, on the same structure: no atom moves,
    and no side chain is rebuilt.

    Parameters
    ----------
    structure
        A PDB, mmCIF or BinaryCIF file, or "FILE:CHAIN" for one isolated chain.
    mutations
        A mutation or a list of them, such as "A63G", "Ala63Gly", "B:A63G" in chain B, or
        "A63G+K65E" for a double mutant; or a `pathlib.Path` to a file of them. Each element of a
        list is one mutant. Residue numbers are as in the structure file. By default, every single
        substitution is scanned.
    potential
        The name of a built-in, such as "design" or "oriented"; a published matrix, such as "MJ96";
        a file; the result of `infer`; a `Potential`; or anything else that `load_potential`
        accepts.
    atoms, cutoff, separation
        The contact rule for a plain matrix such as MJ96, which has none: the atoms ("CA", "CB",
        "built-CB" or "heavy"), their maximum distance in Å, and the minimum sequence separation
        in residues. The default is "CA", 6.5 and 2; see `ContactRule`. For a potential that has a
        rule, a different rule is an error.

    Returns
    -------
    pandas.DataFrame
        A row for each `mutation`, in input order. `delta_E` is positive if it destabilizes. It is
        in the potential's units, which are kT for "oriented", and not kcal/mol. A single
        substitution also has its `site`, which is the residue's index from 0, and its `chain`,
        `number`, `insertion`, `wild_type` and `mutant`.

    Raises
    ------
    InputError
        If a mutation names a missing residue, or the wrong wild type; or if `potential` is from a
        fit with site fields, and has none for that residue.

    See Also
    --------
    plot.mutations : Draw a scan as a heat map.

    Examples
    --------
    >>> tevol.mutate("7rsa.pdb:A", ["V47A", "V47A+F46L"])[["mutation", "delta_E"]]
        mutation   delta_E
    0       V47A ...
    1  V47A+F46L ...
    """
    if isinstance(mutations, pd.DataFrame):
        raise InputError(
            "mutations must be a list, such as the table's column of mutations, got a DataFrame."
        )
    loaded_potential, *extra_potentials = load_potentials(
        potential, atoms=atoms, cutoff=cutoff, separation=separation
    )
    source, *extra_sources = find_sources(structure)
    if extra_potentials or extra_sources:
        raise InputError(
            "`mutate` takes one structure and one potential at a time, got "
            f"{1 + len(extra_sources):,} structure(s) and "
            f"{1 + len(extra_potentials):,} potential(s)."
        )
    if is_missing_fields(loaded_potential):
        raise InputError(
            f"{loaded_potential.name} is double-centred and has no site fields, so it is missing "
            "the one-body energies that a substitution changes. Run `tevol infer` on only this "
            "protein's family, and keep the .fields.csv and .columns.csv output files in the "
            "matrix's directory."
        )
    protein, warning_counts, *_ = read_structure(source)
    site_lookup = SiteLookup(protein)
    view = ProteinView(protein)
    if isinstance(mutations, os.PathLike):
        requested_labels: list[str] | None = read_mutations(mutations, site_lookup)
    else:
        requested_labels = None if mutations is None else parse_mutations(mutations)
    mutants = site_lookup.find_substitutions(requested_labels or [])
    energy_function = EnergyFunction(loaded_potential, view)
    deltas = energy_function.compute_substitution_deltas()  # (site, amino acid)
    if loaded_potential.needs_frames:
        deltas[~view.frames.is_complete] = np.nan
    emit_structure_warning(warning_counts)
    # The row of an unscorable site is all NaN, so testing column 0 is sufficient.
    is_scorable = np.isfinite(deltas[:, 0])
    has_column = _find_fitted_sites(loaded_potential, protein)

    if requested_labels is None:
        for reason, is_excluded in (
            ("no backbone frame or a nonstandard amino acid", ~is_scorable),
            (f"no column in the alignment of {loaded_potential.name}", is_scorable & ~has_column),
        ):
            excluded_labels = [
                site_lookup.format_site(site) for site in np.flatnonzero(is_excluded).tolist()
            ]
            if excluded_labels:
                emit_warning(
                    f"Residues with {reason}, which are not scanned: {len(excluded_labels):,}, "
                    f"such as {excluded_labels[0]}"
                )
        sites, mutant_codes = np.nonzero(
            (is_scorable & has_column)[:, None] & (protein.letters[:, None] != range(ALPHABET_SIZE))
        )
        site_labels = np.array([site_lookup.format_site(site) for site in range(len(protein))])
        if len(set(site_labels)) < len(site_labels):
            emit_warning(
                f"{protein.name} has {len(site_labels):,} residues but only "
                f"{len(set(site_labels)):,} distinct residue labels, so values in the column "
                "`mutation` repeat. Use the column `site` to distinguish the residues."
            )
        scan_labels = np.strings.add(site_labels[sites], np.array(list(AMINO_ACIDS))[mutant_codes])
        return to_numpy_dtypes(
            _create_mutation_table(
                protein, scan_labels, deltas[sites, mutant_codes], sites, mutant_codes
            )
        )

    for label, substitutions in zip(requested_labels, mutants, strict=True):
        if frameless_sites := [site for site, _ in substitutions if not is_scorable[site]]:
            raise InputError(
                f"{label}: {site_lookup.format_site(frameless_sites[0])} of {protein.name} is "
                "missing atom N or C, so the residue has no frame (local coordinate system), "
                f"which the potential {loaded_potential.name} requires."
            )
        if unfitted_sites := [site for site, _ in substitutions if not has_column[site]]:
            raise InputError(
                f"{label}: {site_lookup.format_site(unfitted_sites[0])} of {protein.name} has no "
                f"column in the alignment of {loaded_potential.name}, so the residue has no site "
                "field."
            )
    # Each row is filled from the mutant's first substitution. Multiple mutants are then rescored.
    sites, mutant_codes = np.fromiter((substitutions[0] for substitutions in mutants), (int, 2)).T
    table = _create_mutation_table(
        protein, requested_labels, deltas[sites, mutant_codes], sites, mutant_codes
    )
    multiple_mutant_rows = [
        row for row, substitutions in enumerate(mutants) if len(substitutions) > 1
    ]
    if multiple_mutant_rows:
        energies = [
            _compute_mutant_energies(energy_function, protein, [mutants[row] for row in rows])
            for rows in itertools.batched(multiple_mutant_rows, _MUTANT_BATCH_SIZE, strict=False)
        ]
        delta_E = np.concatenate(energies) - energy_function.native_energy
        table.loc[multiple_mutant_rows, "delta_E"] = delta_E
        table.loc[multiple_mutant_rows, "site":] = None
    return to_numpy_dtypes(table)


def _find_fitted_sites(potential: Potential, protein: Protein) -> np.ndarray:
    """Return a boolean mask of the residues of `protein` that `potential` can score.

    For a FamilyPotential, these are the residues with an alignment column, and a warning reports
    fitted residues that `protein` is missing. Any other potential scores all residues.
    """
    if not isinstance(potential, FamilyPotential):
        return np.ones(len(protein), bool)
    has_column = potential.column_map.find_rows(protein) != NO_COLUMN
    if missing_count := len(potential.column_map.residues) - has_column.sum():
        emit_warning(
            f"{protein.name} is missing {missing_count:,} of the residues that {potential.name} "
            "was fitted on, so delta_E omits their contacts."
        )
    return np.asarray(has_column)


def _compute_mutant_energies(
    energy_function: EnergyFunction, protein: Protein, mutants: list[Mutant]
) -> np.ndarray:
    """Compute the energy of the sequence of `protein` with each of `mutants` applied."""
    sequences = np.repeat(protein.letters[:, None], len(mutants), axis=1)
    for column, substitutions in enumerate(mutants):
        for site, residue_code in substitutions:
            sequences[site, column] = residue_code
    return energy_function.compute_energies(sequences, batch_invariant=True)


def _create_mutation_table(
    protein: Protein,
    labels: Iterable[str],
    delta_E: np.ndarray,
    sites: np.ndarray,
    mutant_codes: np.ndarray,
) -> pd.DataFrame:
    """Create the result of `mutate`, with a row for each single substitution.

    `labels` has the mutation labels, `delta_E` the energy changes, `sites` the residue indices in
    `protein`, and `mutant_codes` the new amino acids. Each has one element per row.
    """
    amino_acids = np.array(list(AMINO_ACIDS))
    return pd.DataFrame(
        {
            "mutation": labels,
            "delta_E": delta_E,
            "site": pd.array(sites, "Int64"),
            "chain": protein.chain[sites],
            "number": pd.array(protein.number[sites], "Int64"),
            "insertion": protein.insertion[sites],
            "wild_type": amino_acids[protein.letters[sites]],
            "mutant": amino_acids[mutant_codes],
        }
    )
