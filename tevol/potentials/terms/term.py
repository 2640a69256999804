"""Evaluate the energy of one term, and accumulate gradients with respect to its table."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tevol.alphabet import ALPHABET_SIZE, Floats, ResidueCodes
from tevol.kernels.energy_tables import add_pair_energies, add_site_energies, add_table_gradient
from tevol.potentials.terms.forms import Features, TermForm


@dataclass(frozen=True, eq=False)
class Term:
    """One term of a potential: a form and its table of energies.

    The term contributes `weight` times its energy to the potential. The methods return unweighted
    energies. A cell is a flat index over the structural dimensions of the table, `form.shape`.
    """

    form: TermForm
    values: Floats  # (cell), (cell, amino acid) or (cell, amino acid, partner's amino acid)
    weight: float = 1.0

    @cached_property
    def _tables_by_endpoint(self) -> list[Floats]:
        """One contiguous table for each endpoint (site, then partner) that `values` depends on.

        The dimensions are (cell, other endpoint's amino acid, this endpoint's amino acid).
        """
        if self.form.amino_acid_dim_count == 1:
            return [np.ascontiguousarray(self.values, float)[:, None, :]]
        return [
            np.ascontiguousarray(table, float)
            for table in (self.values.swapaxes(1, 2), self.values)
        ]

    def compute_constant_energy(self, features: Features) -> float:
        """Compute the energy of a term that has no amino acid dimension."""
        return float(self.values.take(features.cell_indices.ravel()) @ features.weights.ravel())

    def compute_site_energies(self, features: Features, residue_codes: ResidueCodes) -> Floats:
        """Compute the energies (site, amino acid), with all other sites at `residue_codes`."""
        energies = np.zeros((len(residue_codes), ALPHABET_SIZE))
        site_pairs, cell_indices, weights = features
        for endpoint, table in enumerate(self._tables_by_endpoint):
            add_site_energies(
                site_pairs, endpoint, cell_indices, weights, residue_codes, table, energies
            )
        return energies

    def compute_pair_energies(self, features: Features, sequences: ResidueCodes) -> Floats:
        """Compute the energy of each column of `sequences` (site, sequence).

        The term must have two amino acid dimensions.
        """
        energies = np.zeros(sequences.shape[1])
        # Table 1, the partner's, has the layout (cell, site's amino acid, partner's amino acid).
        add_pair_energies(*features, sequences, self._tables_by_endpoint[1], energies)
        return energies


class TermGradient:
    """An accumulator of the gradient with respect to the table of a term, over proteins."""

    def __init__(self, form: TermForm) -> None:
        self._form = form
        self._tables_by_endpoint = np.zeros(
            (
                form.amino_acid_dim_count,
                form.cell_count,
                ALPHABET_SIZE ** (form.amino_acid_dim_count - 1),
                ALPHABET_SIZE,
            )
        )

    def add_site_gradients(
        self, features: Features, residue_codes: ResidueCodes, site_gradients: Floats
    ) -> None:
        """Add one protein's contribution to the table's gradient, by the chain rule.

        `site_gradients` (site, amino acid) is the gradient with respect to the result of
        `Term.compute_site_energies` for `features` and `residue_codes`.
        """
        site_pairs, cell_indices, weights = features
        for endpoint, table in enumerate(self._tables_by_endpoint):
            add_table_gradient(
                site_pairs, endpoint, cell_indices, weights, residue_codes, table, site_gradients
            )

    @property
    def values(self) -> Floats:
        """The accumulated gradient, with the shape of `Term.values`."""
        # The axes are (endpoint, cell, other endpoint's amino acid, this endpoint's amino acid).
        if self._form.amino_acid_dim_count == 1:
            return np.asarray(self._tables_by_endpoint[0, :, 0])
        return np.asarray(self._tables_by_endpoint[0].swapaxes(1, 2) + self._tables_by_endpoint[1])
