"""These kernels implement the heat bath (Gibbs sampler) for a free composition.

Each site in turn is resampled from its Boltzmann distribution, conditional on all other sites.
`chains` holds residue codes with the dimensions (site, lane). Every operation acts on all lanes.

A lane is one element of a SIMD vector, and holds one Markov chain.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tevol.kernels.alphabet_simd import (
    apply_exponents,
    broadcast_to_rows,
    lookup_rows,
    max_over_alphabet,
    sample_amino_acid,
    transpose_rows,
)
from tevol.kernels.jit import inline_kernel, kernel
from tevol.kernels.rng import draw_uniform
from tevol.kernels.simd import broadcast_word, load_vector, store_vector

UInt32Array = NDArray[np.uint32]
Float32Table = NDArray[np.float32]


class NeighborList(NamedTuple):
    """Step k visits `sites[k]`, whose neighbors are `neighbors[offsets[k] : offsets[k + 1]]`."""

    sites: UInt32Array
    offsets: UInt32Array
    neighbors: UInt32Array


@inline_kernel
def compute_conditional_weights(
    weights: Any,
    chains: UInt32Array,
    neighbor_list: NeighborList,
    step: int,
    boltzmann_factors: Float32Table,
    factor_exponents: Float32Table | None,
    temperature_index: int,
) -> tuple[Any, Any]:
    """Multiply `weights` by exp(-ε/T) for each neighbor of the site that `step` visits.

    Returns (w, p), which represents w x 2^p. `boltzmann_factors` holds exp(-ε/T), unless the
    product could leave the range of float32, in which case exp(-ε/T) is `boltzmann_factors` x
    2^`factor_exponents`. Both arrays hold one lookup table per `temperature_index`.

    `weights` holds a prior weight per amino acid and lane, in the layout of `lookup_rows`. `chains`
    (site, lane) holds the residue codes, and `step` is an index into `neighbor_list.sites`.
    """
    for k in range(neighbor_list.offsets[step], neighbor_list.offsets[step + 1]):
        weights = weights * lookup_rows(
            boltzmann_factors[temperature_index], load_vector(chains, neighbor_list.neighbors[k])
        )
    if factor_exponents is None:
        return transpose_rows(weights), broadcast_word(0)
    exponent_sums = broadcast_to_rows(0)
    for k in range(neighbor_list.offsets[step], neighbor_list.offsets[step + 1]):
        exponent_sums = exponent_sums + lookup_rows(
            factor_exponents[temperature_index], load_vector(chains, neighbor_list.neighbors[k])
        )
    max_exponent = max_over_alphabet(transpose_rows(exponent_sums))
    return (
        apply_exponents(transpose_rows(weights), transpose_rows(exponent_sums), max_exponent),
        max_exponent,
    )


@kernel
def run_heat_bath_sweep(
    chains: UInt32Array,
    rng_state: UInt32Array,
    neighbor_list: NeighborList,
    boltzmann_factors: Float32Table,
    factor_exponents: Float32Table | None,
    temperature_index: int,
) -> None:
    """Resample every site of `chains` once, in the order of `neighbor_list`.

    `chains` (site, lane) holds residue codes, and `rng_state` (4, lane) is advanced in place. The
    contact weight exp(-ε/T) is `boltzmann_factors[temperature_index]`, multiplied by
    2^`factor_exponents[temperature_index]` unless `factor_exponents` is None.
    """
    for step, site in enumerate(neighbor_list.sites):
        weights = compute_conditional_weights(
            broadcast_to_rows(1),
            chains,
            neighbor_list,
            step,
            boltzmann_factors,
            factor_exponents,
            temperature_index,
        )[0]
        store_vector(chains, site, sample_amino_acid(weights, draw_uniform(rng_state)))
