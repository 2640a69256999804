"""Use the fit of one protein family as a potential: a contact matrix and site fields.

The site fields are indexed by alignment column, so the potential maps its columns to the residues
of each structure that it scores.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from tevol.errors import InputError
from tevol.potentials.contact_potential import ContactPotential
from tevol.potentials.terms.forms import ContactForm, Features, TermForm
from tevol.potentials.terms.geometry import Geometry
from tevol.potentials.terms.term import Term
from tevol.structures.alignment import align_with_wildcards, insert_wildcards
from tevol.structures.protein import RESIDUE_SYMBOLS, Protein

Indices = NDArray[np.int64]

NO_COLUMN = -1
# A structure below either limit is not a copy of the fitted one.
MIN_IDENTITY = 0.9  # the fraction of a chain's aligned residues that are identical
MIN_COLUMN_COVERAGE = 0.5  # the fraction of the columns that are matched to a residue
_OPEN_GAP_SCORE = -6


class ColumnMap:
    """A column map matches alignment columns to the residues of any copy of the fitted structure.

    `residues` has a row for each column, with `chain`, `residue_number` and `amino_acid` as text.
    """

    def __init__(self, residues: pd.DataFrame) -> None:
        self.residues = residues
        self._residue_keys = list(
            residues[["chain", "residue_number", "amino_acid"]].itertuples(False)
        )
        self._residue_codes = np.array(
            [RESIDUE_SYMBOLS.index(amino_acid) for amino_acid in residues["amino_acid"]]
        )
        self._residue_numbers = (
            residues["residue_number"].str.extract(r"(-?\d+)")[0].to_numpy(np.int64)
        )

    def find_rows(self, protein: Protein) -> Indices:
        """Return the row of `residues` for each residue of `protein`, or NO_COLUMN.

        Residues are matched by chain, number and amino acid if that finds every column
        unambiguously, and otherwise by sequence alignment.
        """
        residue_numbers = np.strings.add(protein.number.astype(str), protein.insertion).tolist()
        keys = zip(protein.chain.tolist(), residue_numbers, protein.sequence, strict=True)
        site_by_key = {key: site for site, key in enumerate(keys)}
        matched_sites = {key: site_by_key.get(key) for key in self._residue_keys}
        if (
            None in matched_sites.values()
            or len(matched_sites) < len(self._residue_keys)
            or len(site_by_key) < len(protein)
        ):
            return self._align_protein(protein)
        rows = np.full(len(protein), NO_COLUMN)
        rows[np.array(list(matched_sites.values()))] = np.arange(len(matched_sites))
        return rows

    def _align_protein(self, protein: Protein) -> Indices:
        """Align each fitted chain to the chain of `protein` that matches the most residues.

        A tie is broken in favour of the chain with the same name. The result is as in `find_rows`.
        """
        rows = np.full(len(protein), NO_COLUMN)
        chains = list(dict.fromkeys(protein.chain.tolist()))
        rows_by_chain = self.residues.groupby("chain", sort=False).indices
        for fitted_chain, chain_rows in rows_by_chain.items():
            pairings = {}
            for chain in chains:
                sites = np.flatnonzero((protein.chain == chain) & (rows == NO_COLUMN))
                if len(sites):
                    pairings[chain] = self._align_chain(np.asarray(chain_rows), protein, sites)
            if pairings:
                best_chain = max(
                    pairings,
                    key=lambda chain_id: (pairings[chain_id].shape[1], chain_id == fitted_chain),
                )
                aligned_rows, aligned_sites = pairings[best_chain]
                rows[aligned_sites] = aligned_rows
        matched_count = np.count_nonzero(rows != NO_COLUMN)
        if matched_count < MIN_COLUMN_COVERAGE * len(self.residues):
            raise InputError(
                f"{protein.name} is not the protein that the site fields were fitted on: only "
                f"{matched_count:,} of the {len(self.residues):,} fitted residues align at "
                f"{MIN_IDENTITY:.0%} identity or more, and {MIN_COLUMN_COVERAGE:.0%} are required. "
                "To score a homologue, run `tevol infer` with the homologue as the conformation."
            )
        return rows

    def _align_chain(self, rows: Indices, protein: Protein, sites: Indices) -> Indices:
        """Align `rows` of `residues` to `sites` of `protein`, and return the pairs as (2, pair).

        The result has no pairs if the sequence identity is below MIN_IDENTITY.
        """
        (i, j), is_identical = align_with_wildcards(
            insert_wildcards(self._residue_codes[rows], self._residue_numbers[rows]),
            insert_wildcards(protein.letters[sites], protein.position[sites]),
            _OPEN_GAP_SCORE,
        )
        pairs = np.array([rows[i], sites[j]])
        return pairs if is_identical.sum() >= MIN_IDENTITY * len(is_identical) else pairs[:, :0]


@dataclass(frozen=True)
class _ColumnContacts(ContactForm):
    """A contact form restricted to pairs of residues that both have an alignment column.

    The fit absorbed all other contacts into the site fields.
    """

    column_map: ColumnMap

    def compute_features(self, geometry: Geometry) -> Features:
        """Return the features of the contacts whose two residues both have a column."""
        site_pairs, cell_indices, weights = super().compute_features(geometry)
        rows = self.column_map.find_rows(geometry.view.protein)
        # A view of shuffles holds several consecutive copies of the protein.
        has_columns = (rows[site_pairs % len(rows)] != NO_COLUMN).all(axis=1)
        return Features(
            site_pairs[has_columns],
            cell_indices.compress(has_columns, axis=1),
            weights.compress(has_columns, axis=1),
        )


@dataclass(frozen=True)
class _ColumnFields(TermForm):
    """A one-body form whose table has one row of site fields for each alignment column."""

    column_map: ColumnMap
    amino_acid_dim_count = 1

    @property
    def labels(self) -> dict[str, Sequence[Any]]:
        return {"column": self.column_map.residues.index.tolist()}

    @property
    def attrs(self) -> dict[str, Any]:
        return {"over": "columns"}

    def compute_features(self, geometry: Geometry) -> Features:
        """Return a self-pair of weight 1 for each aligned residue, indexed by its column."""
        rows = self.column_map.find_rows(geometry.view.protein).astype(np.int32)
        sites = np.flatnonzero(rows != NO_COLUMN).astype(np.int32)
        return Features(np.c_[sites, sites], rows[sites][None], np.ones((1, len(sites))))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FamilyPotential(ContactPotential):
    """A family potential is a fit of `infer` with site fields.

    `fields` has a row for each alignment column, in the order of `column_map.residues`.
    """

    column_map: ColumnMap
    has_site_fields: ClassVar[bool] = True

    @property
    def description(self) -> str:
        """A one-line summary of the contact rule and the number of site fields."""
        return f"{self.rule}; site fields at {len(self.column_map.residues):,} columns"

    @cached_property
    def terms(self) -> Mapping[str, Term]:
        assert self.fields is not None
        contact_form = _ColumnContacts(self.rule, (), self.column_map)
        return {
            "contacts": Term(contact_form, self.epsilon.to_numpy(copy=True)[None]),
            "fields": Term(_ColumnFields(self.column_map), self.fields.to_numpy(copy=True)),
        }

    @property
    def tables(self) -> dict[str, xr.DataArray]:
        """Raise InputError, because term tables cannot store the map from columns to residues."""
        raise self._create_unsupported_export_error()

    def format_files(self, path: Path) -> dict[Path, str]:
        """Raise InputError, because the CSV format cannot store site fields."""
        raise self._create_unsupported_export_error()

    def _create_unsupported_export_error(self) -> InputError:
        """Create the error for `tables`, `to_csv` and `to_netcdf`, which have no site fields."""
        return InputError(
            f"{self.name} has site fields, which .tables, .to_csv and .to_netcdf cannot store. Use "
            ".epsilon and .fields to get the energies, or the output files of `tevol infer`."
        )
