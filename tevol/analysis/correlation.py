"""Correlations between the energies of residues (Eq. 2 of the lattice paper), and their range."""

import math

import dask.array as da
import numpy as np
import xarray as xr
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar

from tevol.alphabet import Floats
from tevol.analysis.assumptions import warn_if_phylogenetic
from tevol.analysis.validation import match_matrices_to_cells, prepare_dataset
from tevol.cancellation import raise_if_cancelled
from tevol.progress import TrackedTask, report_progress
from tevol.storage.schema import PAIR_DIMS

SITE_PAIR_DIMS = ("site_i", "site_j")
_CORRELATION_LENGTH_GRID = np.geomspace(0.05, 50, 61)  # candidates for λ, in lattice units or Å


@report_progress
def correlations(dataset: xr.Dataset, *, allow_unequilibrated: bool = False) -> xr.Dataset:
    """Compute the covariance of residue energies over each ensemble, and its correlation length.

    The sequences of each cell's largest N_seq are read one chunk at a time.

    Parameters
    ----------
    dataset
        Cells from `open` or `sample`, or from `from_sequences` with a matrix.
    allow_unequilibrated
        Return values for cells that are not equilibrated. By default they are NaN.

    Returns
    -------
    xarray.Dataset
        The result is lazy if `dataset` is.

        - `G` (cell, site_i, site_j): the covariance, in the units of the matrix squared.
        - `distance` (length, conformation, site_i, site_j): in lattice units, or Å for a real
          chain.
        - `correlation_length` (cell): λ, in the units of `distance`.

    Notes
    -----
    G(i, j) = ⟨E_i E_j⟩ - ⟨E_i⟩⟨E_j⟩ is Eq. 2 of the lattice paper, where E_i is the sum of the
    energies of residue i's contacts. λ is from the least-squares fit of A exp(-r/λ) to G over all
    pairs i ≠ j. The search range is 0.05 to 50, and λ is NaN if the best fit is at either limit or
    G is not positive.

    Examples
    --------
    >>> cell = tevol.sample("MJ2", length=27, T_evol=50, N_seq=1000)
    >>> result = tevol.correlations(cell)
    >>> result.G.shape, round(result.correlation_length.item(), 1)
    ((27, 27), 0.2)
    """
    dataset = prepare_dataset(dataset, "sequences", "contacts", "xyz", "epsilon_true", "N_seq")
    warn_if_phylogenetic(dataset)
    sequences = dataset["sequences"]
    is_lazy = bool(sequences.chunks)
    moments = (
        xr.apply_ufunc(
            _sum_energy_products,
            sequences if is_lazy else sequences.chunk(sequence=50_000),
            dataset["contacts"],
            match_matrices_to_cells(dataset, dataset["epsilon_true"]),
            input_core_dims=[["sequence", "site"], ["contact", "end"], PAIR_DIMS],
            output_core_dims=[SITE_PAIR_DIMS],
            dask="allowed",
        )
        / sequences.sizes["sequence"]
    )
    # The last row and column are products with a constant 1, and so hold the means.
    mean_i, mean_j = moments[..., :-1, -1], moments[..., -1, :-1]
    xyz = dataset["xyz"]
    displacement = xyz.rename(site="site_i") - xyz.rename(site="site_j")
    distance = (displacement**2).sum("axis", skipna=False) ** 0.5
    G = (moments[..., :-1, :-1] - mean_i * mean_j).where(distance.notnull())
    G = G if allow_unequilibrated else G.where(dataset["equilibrated"] == 1)
    correlation_length = xr.apply_ufunc(
        fit_correlation_length,
        G,
        distance,
        input_core_dims=[SITE_PAIR_DIMS, SITE_PAIR_DIMS],
        vectorize=True,
        dask="parallelized",
        output_dtypes=[float],
    )
    result = xr.Dataset({"G": G, "distance": distance, "correlation_length": correlation_length})
    result["G"].attrs = {"long_name": "covariance of the energies of two residues"}
    result["distance"].attrs = {"long_name": "distance between two residues"}
    result["correlation_length"].attrs = {"long_name": "correlation length"}
    return result if is_lazy else result.compute(scheduler="threads")


def _sum_energy_products(sequences: da.Array, contacts: da.Array, epsilon: da.Array) -> da.Array:
    """Sum E_i E_j lazily over `sequences` (..., sequence, site), into (..., site + 1, site + 1).

    E_i is the total energy of the contacts of site i, from `contacts` (..., contact, 2) and the
    matrix `epsilon` (..., a, b). The extra last site has an energy of 1.
    """
    cell_axes = tuple(map(str, range(sequences.ndim - 2)))
    contacts, epsilon = (
        da.broadcast_to(da.asarray(array), sequences.shape[:-2] + array.shape[-2:]).rechunk(
            (*sequences.chunks[:-2], -1, -1)
        )
        for array in (contacts, epsilon)
    )
    matrix_size = sequences.shape[-1] + 1
    chunk_sums = da.blockwise(
        TrackedTask(_sum_chunk_energy_products),
        (*cell_axes, "sequence", *SITE_PAIR_DIMS),
        *(sequences, (*cell_axes, "sequence", "site")),
        *(contacts, (*cell_axes, "contact", "end")),
        *(epsilon, (*cell_axes, *PAIR_DIMS)),
        new_axes=dict.fromkeys(SITE_PAIR_DIMS, matrix_size),
        adjust_chunks={"sequence": 1},
        concatenate=True,
        meta=np.empty((0,) * (len(cell_axes) + 3)),
    )
    product_sums: da.Array = chunk_sums.sum(axis=-3)
    return product_sums


def _sum_chunk_energy_products(
    sequences: NDArray[np.uint8], contacts: NDArray[np.int32], epsilon: Floats
) -> Floats:
    """Sum E_i E_j over one chunk of `sequences`, with an extra last site whose energy is 1.

    `sequences` is (..., sequence, site), `contacts` is (..., contact, 2) with negative padding, and
    `epsilon` is (..., a, b). The result is (..., 1, site + 1, site + 1).
    """
    site_count = sequences.shape[-1]
    product_sums = np.full((*sequences.shape[:-2], 1, site_count + 1, site_count + 1), np.nan)
    for cell_index in np.ndindex(sequences.shape[:-2]):
        raise_if_cancelled()
        residue_codes = sequences[cell_index].T
        valid_contacts = contacts[cell_index][contacts[cell_index][:, 0] >= 0]
        # A nonexistent or unfinished cell has fill values, and stays NaN.
        if (residue_codes[0] < len(epsilon[cell_index])).all():
            site_energies = np.zeros((site_count + 1, residue_codes.shape[1]))
            site_energies[-1] = 1
            for i, j in valid_contacts:
                site_energies[[i, j]] += epsilon[cell_index][residue_codes[i], residue_codes[j]]
            product_sums[cell_index] = site_energies @ site_energies.T
    return product_sums


def fit_correlation_length(G: Floats, distance: Floats) -> float:
    """Return λ of the least-squares fit of A exp(-r/λ), with A > 0, to `G` over all pairs i ≠ j.

    `G` (site, site) is the covariance of the residue energies, and `distance` (site, site) is r.
    The result is NaN if there are fewer than two distinct distances, or if the best λ is at a limit
    of the search range or has A <= 0. A fit to ln G would have to drop the distant pairs, half of
    which are negative from noise.
    """
    pair_mask = np.isfinite(G) & (distance > 0)
    radii, shell_indices = np.unique(distance[pair_mask], return_inverse=True)
    shell_sums = np.bincount(shell_indices, G[pair_mask])
    shell_sizes = np.bincount(shell_indices)

    def compute_loss(correlation_length: float) -> float:
        """Return the negated projection of G on the normalized decay curve, to be minimized."""
        decay = np.exp(-(radii - 1) / correlation_length)
        return float(-(shell_sums @ decay) / np.sqrt(shell_sizes @ decay**2))

    if len(radii) < 2:
        return math.nan
    best_index = int(np.argmin([compute_loss(length) for length in _CORRELATION_LENGTH_GRID]))
    is_at_limit = best_index in (0, len(_CORRELATION_LENGTH_GRID) - 1)
    if compute_loss(_CORRELATION_LENGTH_GRID[best_index]) >= 0 or is_at_limit:
        return math.nan
    bounds = _CORRELATION_LENGTH_GRID[best_index - 1], _CORRELATION_LENGTH_GRID[best_index + 1]
    return float(minimize_scalar(compute_loss, bounds=bounds).x)
