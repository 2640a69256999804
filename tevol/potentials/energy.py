"""Compute the energies of sequences on a structure, and the z score of the native sequence."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import ALPHABET_SIZE, GAP, Floats, ResidueCodes
from tevol.potentials.potential import Potential
from tevol.potentials.terms.forms import ContactForm, Features, compute_form_features
from tevol.potentials.terms.geometry import Geometry
from tevol.potentials.terms.term import Term
from tevol.potentials.terms.view import ProteinView
from tevol.structures.contacts import ContactRule
from tevol.structures.environment import Environment
from tevol.structures.protein import Protein
from tevol.structures.residue_classes import ClassSchemes

_SHUFFLE_BATCH_RESIDUE_COUNT = 2**14  # small enough for a batch to fit in the CPU cache


class EnergyFunction:
    """An energy function maps any sequence to its energy on one structure under one potential.

    The constructor computes the features of the structure once, for all sequences.
    """

    def __init__(self, potential: Potential, view: ProteinView) -> None:
        self._view = view
        self._geometry = Geometry(view)
        self._constant_energy = 0.0
        # (site, residue code): the sum of the terms that depend on one amino acid
        self._site_energies = np.zeros((len(view), GAP + 1))
        self._pair_terms: list[tuple[Term, Features]] = []
        terms = potential.terms.values()
        features_by_term = compute_form_features([term.form for term in terms], self._geometry)
        for term, features in zip(terms, features_by_term, strict=True):
            if term.form.amino_acid_dim_count == 0:
                self._constant_energy += term.weight * term.compute_constant_energy(features)
            elif term.form.amino_acid_dim_count == 1:
                self._site_energies[:, :GAP] += term.weight * term.compute_site_energies(
                    features, view.residue_codes
                )
            else:
                self._pair_terms.append((term, features))
        self._needs_frames = potential.needs_frames

    @property
    def contact_count(self) -> int:
        """The number of contacts or, without a contact rule, of residue pairs within range."""
        for term, features in self._pair_terms:
            if isinstance(term.form, ContactForm):
                return len(features.site_pairs)
        return len(self._geometry.pairs.site_pairs) // 2 if self._needs_frames else 0

    @property
    def native_energy(self) -> float:
        """The energy of the structure with its native sequence, `view.residue_codes`."""
        return float(self.compute_energies(self._view.residue_codes[:, None])[0])

    def compute_energies(self, sequences: ResidueCodes, *, batch_invariant: bool = False) -> Floats:
        """Compute the energy of each column of `sequences` (site, sequence).

        The sequences must have unknown residues at the same sites as the native sequence. With
        `batch_invariant`, each energy is bit-identical to that of its sequence passed alone.
        """
        sequences = np.ascontiguousarray(sequences)
        # Flat index of each row of the (site, residue code) table, which has GAP + 1 columns.
        row_offsets = np.arange(0, self._site_energies.size, GAP + 1)[:, None]
        one_body_energies = self._site_energies.take(row_offsets + sequences)
        if batch_invariant:  # NumPy uses pairwise summation only along a contiguous axis.
            one_body_energies = np.asfortranarray(one_body_energies)
        energies = self._constant_energy + one_body_energies.sum(axis=0)
        for term, features in self._pair_terms:
            energies += term.weight * term.compute_pair_energies(features, sequences)
        return np.asarray(energies)

    def compute_substitution_deltas(self) -> Floats:
        """Compute the energy change of every single substitution, as (site, amino acid).

        A row is NaN if the native residue at that site is of unknown type.
        """
        residue_codes = self._view.residue_codes
        energies = self._site_energies.copy()
        for term, features in self._pair_terms:
            energies[:, :GAP] += term.weight * term.compute_site_energies(features, residue_codes)
        energies[:, GAP] = np.nan
        return np.asarray(
            energies[:, :ALPHABET_SIZE] - np.take_along_axis(energies, residue_codes[:, None], 1)
        )

    def compute_shuffle_energies(self, shuffle_count: int, seed: int) -> Floats:
        """Compute the energies of `shuffle_count` shuffles of the native sequence."""
        batches = generate_shuffles(self._view.residue_codes, self._view.chain, shuffle_count, seed)
        return np.concatenate([self.compute_energies(batch) for batch in batches])


class EnvironmentView(ProteinView):
    """A view of `protein` with the fixed contacts and residue classes of `environment`."""

    def __init__(self, protein: Protein, environment: Environment) -> None:
        super().__init__(protein)
        self._environment = environment

    def get_environment(self, rule: ContactRule, schemes: ClassSchemes) -> Environment:
        """Return the environment passed to the constructor, ignoring `rule` and `schemes`."""
        return self._environment


def compute_term_energy(term: Term, features: Features, residue_codes: ResidueCodes) -> float:
    """Return the weighted energy of one term for the sequence `residue_codes`."""
    if term.form.amino_acid_dim_count == 0:
        energy = term.compute_constant_energy(features)
    elif term.form.amino_acid_dim_count == 1:
        sites = np.flatnonzero(residue_codes < GAP)
        site_energies = term.compute_site_energies(features, residue_codes)
        energy = site_energies[sites, residue_codes[sites]].sum()
    else:
        sequences = np.ascontiguousarray(residue_codes[:, None])
        energy = term.compute_pair_energies(features, sequences)[0]
    return float(term.weight * energy)


def generate_shuffles(
    residue_codes: ResidueCodes, chain_by_site: NDArray[np.str_], shuffle_count: int, seed: int
) -> Iterator[ResidueCodes]:
    """Yield `shuffle_count` shuffles of `residue_codes`, in batches (site, sequence).

    Residues are permuted within each chain. Residues of unknown type are not moved.
    """
    rng = np.random.default_rng(seed)
    sites_by_chain = [
        np.flatnonzero((chain_by_site == chain) & (residue_codes < GAP))
        for chain in dict.fromkeys(chain_by_site.tolist())
    ]
    batch_size = max(_SHUFFLE_BATCH_RESIDUE_COUNT // len(residue_codes), 8)
    for start in range(0, shuffle_count, batch_size):
        batch = np.repeat(residue_codes[:, None], min(batch_size, shuffle_count - start), axis=1)
        for sites in sites_by_chain:
            batch[sites] = rng.permuted(batch[sites], axis=0)
        yield batch


def compute_z_score(native_energy: float, decoy_energies: Floats) -> float:
    """Compute z = (mean of `decoy_energies` - `native_energy`) / sd of `decoy_energies`.

    This is Eq. 3 of Jha, Vishveshwara and Banavar (2010); a larger z is better. It is NaN for fewer
    than two decoys, or if their energies are equal to within rounding error.
    """
    if len(decoy_energies) < 2:
        return math.nan
    sd = decoy_energies.std(ddof=1)
    if sd <= 1e-9 * np.abs(decoy_energies).max():
        return math.nan
    return float((decoy_energies.mean() - native_energy) / sd)
