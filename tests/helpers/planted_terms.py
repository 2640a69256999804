"""Sample sequences from a specified multi-term potential, on the backbones of a corpus.

The sampler is independent of tevol's. Tests check that `derive` recovers this planted potential.
"""

import numpy as np
import xarray as xr

import tevol
from tevol.alphabet import AMINO_ACIDS
from tevol.potentials.corpus import iter_proteins
from tevol.potentials.energy import EnergyFunction
from tevol.potentials.terms.forms import compute_form_features
from tevol.potentials.terms.geometry import Geometry
from tevol.potentials.terms.view import ProteinView

PLANTED_TERMS = "distance+separation+orientation"


def create_pair_table(values, apart):
    """Add the attrs of a residue-pair energy table to the DataArray `values`.

    `apart` is the range of sequence separations that the table covers, such as "near" or "far".
    """
    return values.assign_attrs(over="pairs", apart=apart)


def create_coordinate_array(name, values):
    """Create a DataArray along the dimension `name`, with `values` as both data and labels."""
    return xr.DataArray(list(values), {name: list(values)}, [name])


def build_true_potential(strength):
    """Build a smooth potential with the terms PLANTED_TERMS, and energies scaled by `strength`.

    Its knots differ from those of `derive`, and its amino acid dependence is unrelated to BLOSUM62.
    """
    rng = np.random.default_rng(0)
    pair_labels = {"letter": list(AMINO_ACIDS), "partner": list(AMINO_ACIDS)}
    asymmetric_matrix = xr.DataArray(rng.normal(size=(20, 20)), pair_labels)
    far_matrix = (asymmetric_matrix + asymmetric_matrix.to_numpy().T) / np.sqrt(2)
    near_matrix = xr.DataArray(rng.normal(size=(20, 20)), pair_labels)
    orientation_coefficients = xr.DataArray(rng.normal(size=20), {"letter": list(AMINO_ACIDS)})
    distance = create_coordinate_array("distance", np.linspace(3, 12, 13))
    decay = ((12 - distance) / 9) ** 2
    separation = create_coordinate_array("separation", range(1, 5))
    polar = np.radians(create_coordinate_array("polar", np.linspace(0, 180, 9)))
    azimuth = np.radians(create_coordinate_array("azimuth", np.arange(-180, 180, 30)))
    partner_polar = np.radians(create_coordinate_array("partner_polar", np.linspace(0, 180, 5)))
    angular_factor = np.cos(polar) * np.cos(partner_polar) + np.sin(polar) * np.sin(azimuth)
    tables = {
        "distance": create_pair_table(strength * decay * far_matrix, "far"),
        "separation": create_pair_table(
            strength * np.cos(separation) * decay * near_matrix, "near"
        ),
        "orientation": create_pair_table(
            strength * decay * angular_factor * orientation_coefficients, "far"
        ),
    }
    return tevol.load_potential(tables)


def _sample_sequence(potential, protein, rng, sweep_count=8):
    """Sample residue codes for `protein` by heat-bath sweeps, using dense site-pair couplings."""
    length = len(protein)
    fields = np.zeros((length, 20))
    couplings = np.zeros((length, length, 20, 20), np.float32)
    terms = potential.terms.values()
    features = compute_form_features([term.form for term in terms], Geometry(ProteinView(protein)))
    for term, (site_pairs, cell_indices, weights) in zip(terms, features, strict=True):
        item_energies = np.einsum("ck,ck...->k...", weights, term.values[cell_indices])
        i, j = site_pairs.T
        if term.form.amino_acid_dim_count == 1:
            np.add.at(fields, i, item_energies)
        else:
            couplings[i, j] += item_energies
            couplings[j, i] += item_energies.swapaxes(1, 2)
    residue_codes = rng.integers(20, size=length)
    sites = np.arange(length)
    for gumbel_noise in rng.gumbel(size=(sweep_count, length, 20)):
        for site in sites:
            pair_energies = couplings[site, sites, :, residue_codes].sum(0)
            residue_codes[site] = np.argmax(gumbel_noise[site] - fields[site] - pair_energies)
    return residue_codes


def plant_sequences(potential, corpus, seed=1):
    """Return a copy of `corpus` in which every sequence is sampled from `potential`."""
    rng = np.random.default_rng(seed)
    residue_codes = corpus.letters.to_numpy().copy()
    for protein in iter_proteins(corpus):
        offset = int(corpus.first_residue.sel(structure=protein.name))
        residue_codes[offset : offset + len(protein)] = _sample_sequence(potential, protein, rng)
    return corpus.assign(letters=corpus.letters.copy(data=residue_codes))


def compute_r_and_slope(true_potential, fitted_potential, corpus):
    """Return Pearson's r and the slope of the true against the fitted substitution energies.

    The energies cover every site of `corpus`. The means by site and by amino acid are subtracted.
    """

    def compute_centered_energies(potential):
        """Return the double-centered substitution energies of `corpus` under `potential`."""
        energies_by_protein = [
            EnergyFunction(potential, ProteinView(protein)).compute_substitution_deltas()
            for protein in iter_proteins(corpus)
        ]
        energies = np.vstack(energies_by_protein)
        return (energies - energies.mean(axis=0) - energies.mean(axis=1)[:, None]).ravel()

    true_energies = compute_centered_energies(true_potential)
    fitted_energies = compute_centered_energies(fitted_potential)
    r = np.corrcoef(true_energies, fitted_energies)[0, 1]
    slope = np.polyfit(fitted_energies, true_energies, 1)[0]
    return r, slope
