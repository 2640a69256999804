"""Score structures with their native sequences, and against shuffles of those sequences.

The shuffles, on the native backbone, are the null distribution of the native energy. A shuffle must
not be scored on geometry that the native side chains determine. The native sequence would fit that
geometry by construction, and get a positive z under a potential with no information.
"""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from tevol.alphabet import ALPHABET_SIZE, AMINO_ACIDS, Floats
from tevol.cancellation import raise_if_cancelled
from tevol.errors import InputError, emit_warning
from tevol.potentials.corpus import CorpusLike, iter_proteins, resolve_corpus
from tevol.potentials.energy import (
    EnergyFunction,
    EnvironmentView,
    compute_z_score,
    generate_shuffles,
)
from tevol.potentials.loading import PotentialSource, load_potentials
from tevol.potentials.potential import Potential, SumOfTerms
from tevol.potentials.result_table import build_result_table, record_input_errors
from tevol.potentials.terms.forms import ContactForm, ContactRuleForm, Features, TermForm
from tevol.potentials.terms.geometry import Geometry
from tevol.potentials.terms.term import Term
from tevol.potentials.terms.view import ProteinView
from tevol.progress import report_progress
from tevol.storage import root
from tevol.structures.contacts import ATOM_SELECTIONS, ContactRule, find_contacts
from tevol.structures.dssp import attach_secondary_structure
from tevol.structures.environment import Environment, compute_environment
from tevol.structures.protein import Protein
from tevol.structures.reader import read_structure
from tevol.structures.sources import StructurePaths, find_sources
from tevol.structures.warning_counts import READ_WARNING_DESCRIPTIONS, emit_structure_warning

MAX_SHUFFLE_COUNT = 10**7
_ALANINE_CODE = AMINO_ACIDS.index("A")
_GLYCINE_CODE = AMINO_ACIDS.index("G")


@report_progress
def score(
    structures: StructurePaths | CorpusLike,
    potential: PotentialSource | Sequence[PotentialSource] = "design",
    *,
    shuffles: int = 0,
    seed: int = 0,
    atoms: str | None = None,
    cutoff: float | None = None,
    separation: int | None = None,
) -> pd.DataFrame:
    """Compute the energies of real structures, and compare them with those of shuffled sequences.

    Parameters
    ----------
    structures
        A PDB, mmCIF or BinaryCIF file, "FILE:CHAIN", a directory or a corpus; or a list of paths.
    potential
        The name of a built-in, such as "design" or "oriented"; a published matrix, such as "MJ96";
        a file; a `Potential`; or anything else that `load_potential` accepts. Give a list to use
        several.
    shuffles
        The number of shuffled sequences to compare each native with: 0 for none, or from 2 to 10^7.
        Each chain is shuffled separately, on the native backbone.
    seed
        The random seed of the shuffles, a non-negative integer.
    atoms, cutoff, separation
        The contact rule for a plain matrix such as MJ96, which has none: the atoms ("CA", "CB",
        "built-CB" or "heavy"), their maximum distance in Å, and the minimum sequence separation
        in residues. The default is "CA", 6.5 and 2; see `ContactRule`. For a potential that has a
        rule, a different rule is an error.

    Returns
    -------
    pandas.DataFrame
        A row for each `file` and `potential`, with these columns:

        - `residues`, `contacts`: their numbers in the structure. For a sum of terms with no contact
          rule, `contacts` counts the residue pairs within interaction range.
        - `energy`: in the potential's units.
        - `z`, `best_shuffled`: with `shuffles`, the number of sd by which the native energy is
          below their mean, and the lowest energy among them. Both are NaN for a potential that
          reads side chains.
        - Counts of the file's content that was ignored or repaired.

    Warns
    -----
    StructureRemark
        With the totals of those counts.
    UserWarning
        For each structure that cannot be scored, which `attrs["skipped"]` also lists; and for each
        potential under which shuffles cannot be scored.

    See Also
    --------
    rank : Compare structures for one sequence.

    Notes
    -----
    z is Eq. 3 of Jha, Vishveshwara and Banavar, *Protein Science* 19, 603 (2010). With "CB" atoms,
    each shuffle has its own contacts, in which its glycines are represented by CA. "heavy" atoms
    and "surface" classes need side-chain coordinates, which a shuffle does not have, so they give
    no z.

    Examples
    --------
    >>> scores = tevol.score("7rsa.pdb", ["design", "MJ96"], shuffles=100)
    >>> scores.set_index("potential")[["energy", "z"]]
                energy   z
    potential
    design ...
    MJ96 ...
    """
    if shuffles not in range(MAX_SHUFFLE_COUNT + 1) or shuffles == 1:
        raise InputError(
            f"shuffles must be 0, or an integer from 2 to {MAX_SHUFFLE_COUNT:,}, got {shuffles!r}."
        )
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise InputError(f"seed must be a non-negative integer, got {seed!r}.")
    potentials = load_potentials(potential, atoms=atoms, cutoff=cutoff, separation=separation)
    if shuffles:
        for message in filter(None, map(describe_shuffle_error, potentials)):
            emit_warning(message)
    rows: list[dict[str, Any]] = []
    skip_messages: list[str] = []
    for protein, warning_counts in _read_proteins(structures, skip_messages):
        view = ProteinView(protein)
        for loaded_potential in potentials:
            with record_input_errors(skip_messages, loaded_potential):
                scores = _compute_scores(loaded_potential, protein, view, int(shuffles), seed)
                row = {
                    "file": protein.name,
                    "potential": loaded_potential.name,
                    "residues": len(protein),
                }
                rows.append(row | scores | warning_counts)
    table = build_result_table(rows, skip_messages)
    emit_structure_warning(table.drop_duplicates("file").sum(numeric_only=True).to_dict())
    return table


def _read_proteins(
    structures: StructurePaths | CorpusLike, skip_messages: list[str]
) -> Iterator[tuple[Protein, dict[Any, Any]]]:
    """Yield each protein of `structures` with its warning counts, corpora first and then files.

    The error of each unreadable file is appended to `skip_messages`.
    """
    if isinstance(structures, xr.Dataset):
        sources = []
        corpora: list[CorpusLike] = [structures]
    else:
        paths: list[Any] = (
            [structures] if isinstance(structures, str | os.PathLike) else list(structures)
        )
        corpora = [
            path
            for path in paths
            if "://" in str(path) or Path(path, root.METADATA_KEY).expanduser().exists()
        ]
        file_paths = [path for path in paths if path not in corpora]
        sources = find_sources(file_paths) if file_paths or not corpora else []
    for corpus in map(resolve_corpus, corpora):
        # A corpus of format 1 has only some of the warning counts.
        count_variables = corpus[
            [
                variable_name
                for variable_name in READ_WARNING_DESCRIPTIONS
                if variable_name in corpus
            ]
        ]
        counts_by_structure = (
            count_variables.compute(scheduler="threads").to_dataframe().to_dict("index")
        )
        for protein in iter_proteins(corpus):
            yield protein, counts_by_structure[protein.name]
    for source in sources:
        with record_input_errors(skip_messages):
            structure = read_structure(source)
            yield structure.protein, structure.warning_counts


def _compute_scores(
    potential: Potential, protein: Protein, view: ProteinView, shuffle_count: int, seed: int
) -> dict[str, Any]:
    """Compute the columns `contacts` and `energy` and, with shuffles, `z` and `best_shuffled`."""
    energy_function = EnergyFunction(potential, view)
    row = {"contacts": energy_function.contact_count, "energy": energy_function.native_energy}
    if not shuffle_count:
        return row
    if describe_shuffle_error(potential):
        return row | {"z": math.nan, "best_shuffled": math.nan}
    shuffle_energies = score_shuffles(potential, protein, energy_function, shuffle_count, seed)
    return row | {
        "z": compute_z_score(row["energy"], shuffle_energies),
        "best_shuffled": float(shuffle_energies.min()),
    }


def _depends_on_contacts(form: TermForm, atoms: str) -> bool:
    """Return whether `form` uses contacts under the atom selection `atoms`, such as "CB"."""
    if not isinstance(form, ContactRuleForm) or form.rule.atoms != atoms:
        return False
    return isinstance(form, ContactForm) or "degree" in form.schemes


def describe_shuffle_error(potential: Potential) -> str | None:
    """Return a warning message if `potential` cannot score shuffled sequences, or else None."""
    if any(_depends_on_contacts(term.form, "heavy") for term in potential.terms.values()):
        feature_description = "contacts between heavy atoms"
    elif "surface" in potential.class_schemes:
        feature_description = "surface classes"
    else:
        return None
    return (
        f"{potential.name}: z and best_shuffled are NaN, because {feature_description} are "
        "measured on side chains, and a shuffled sequence has no side-chain coordinates. Use a "
        "potential with atoms='CA', 'CB' or 'built-CB' and without surface classes."
    )


def score_shuffles(
    potential: Potential,
    protein: Protein,
    energy_function: EnergyFunction,
    shuffle_count: int,
    seed: int,
) -> Floats:
    """Return the energies of `shuffle_count` shuffles of the sequence of `protein`.

    `energy_function` is that of `potential` on `protein`. The rule "CB" represents glycine by its
    CA atom, so under that rule each shuffle gets its own contacts.
    """
    remaining_terms = dict(potential.terms)
    cb_forms = {
        term_name: term.form
        for term_name, term in remaining_terms.items()
        if isinstance(term.form, ContactRuleForm) and _depends_on_contacts(term.form, "CB")
    }
    if not cb_forms:
        return energy_function.compute_shuffle_energies(shuffle_count, seed)
    # Degree classes are not a sum over pairs, so those terms are evaluated sequence by sequence.
    degree_terms = {
        term_name: remaining_terms.pop(term_name)
        for term_name, form in cb_forms.items()
        if "degree" in form.schemes
    }
    degree_potential = SumOfTerms(potential.name, degree_terms)
    if "secondary" in degree_potential.class_schemes:
        protein = attach_secondary_structure(protein)
    pair_terms = [
        _expand_glycine_contacts(remaining_terms.pop(term_name), form, protein)
        for term_name, form in cb_forms.items()
        if term_name in remaining_terms
    ]
    backbone_energy_function = EnergyFunction(
        SumOfTerms(potential.name, remaining_terms), ProteinView(protein)
    )
    batch_energies = []
    for batch in generate_shuffles(protein.letters, protein.chain, shuffle_count, seed):
        raise_if_cancelled()
        energies = backbone_energy_function.compute_energies(batch)
        for term, features in pair_terms:
            energies += term.weight * term.compute_pair_energies(features, batch)
        if degree_terms:
            views = (ProteinView(replace(protein, letters=sequence.copy())) for sequence in batch.T)
            energies += [EnergyFunction(degree_potential, view).native_energy for view in views]
        batch_energies.append(energies)
    return np.concatenate(batch_energies)


def _expand_glycine_contacts(
    term: Term, form: ContactRuleForm, protein: Protein
) -> tuple[Term, Features]:
    """Rewrite a contact term under the rule "CB" with features that hold for every sequence.

    Glycine is represented by CA, so each residue pair has a 2 x 2 boolean contact pattern, indexed
    by whether each residue is glycine. The returned term has one copy of `term.values` for each
    pattern, with 0 for the amino acid pairs that are not in contact.
    """
    polyalanine = replace(protein, letters=np.full_like(protein.letters, _ALANINE_CODE))
    # (site, atom, axis), where atom 0 is CB and atom 1 is CA
    coordinates = np.stack(
        [ATOM_SELECTIONS["CB"].get_sites(polyalanine)[0], protein.get_coordinates("CA")], axis=1
    )
    # Widening the CA cutoff by twice the longest CA-CB distance includes every possible contact.
    margin = 2 * np.linalg.norm(coordinates[:, 0] - coordinates[:, 1], axis=1).max()
    rule = form.rule
    candidate_pairs = find_contacts(
        protein, ContactRule("CA", rule.cutoff + margin, rule.separation)
    )
    classes = compute_environment(protein, rule, form.schemes).classes
    view = EnvironmentView(protein, Environment(protein.letters, candidate_pairs, classes))
    site_pairs, cell_indices, weights = form.compute_features(Geometry(view))

    # (pair, site's atom, partner's atom)
    distances = np.linalg.norm(
        coordinates[site_pairs[:, 0], :, None] - coordinates[site_pairs[:, 1], None], axis=3
    )
    is_contact = distances <= rule.cutoff
    pair_indices = np.flatnonzero(is_contact.any(axis=(1, 2)))
    patterns, pattern_indices = np.unique(is_contact[pair_indices], axis=0, return_inverse=True)
    is_glycine = (np.arange(ALPHABET_SIZE) == _GLYCINE_CODE).astype(int)
    # (pattern, amino acid, partner's amino acid)
    masks = patterns[:, is_glycine[:, None], is_glycine]
    expanded_values = (masks[:, None] * term.values).reshape(-1, ALPHABET_SIZE, ALPHABET_SIZE)
    expanded_cell_indices = (
        cell_indices.take(pair_indices, axis=1) + form.cell_count * pattern_indices
    ).astype(np.int32)
    features = Features(
        site_pairs[pair_indices], expanded_cell_indices, weights.take(pair_indices, axis=1)
    )
    return replace(term, values=expanded_values), features
