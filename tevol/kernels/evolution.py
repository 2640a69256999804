"""These kernels evolve sequences along the branches of a phylogenetic tree.

Mutations arrive as a Poisson process with a rate of one per unit of time, and the Metropolis
criterion decides which of them are fixed.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import ALPHABET_SIZE, Floats, ResidueCodes
from tevol.kernels import portable_math
from tevol.kernels.jit import inline_kernel, kernel
from tevol.kernels.rng import generate_splitmix64


class MutationModel(NamedTuple):
    """A mutation model defines how mutations are proposed and accepted."""

    neighbor_offsets: NDArray[np.uint32]  # (site + 1): CSR offsets into `neighbors`
    neighbors: NDArray[np.uint32]
    epsilon: Floats  # (amino acid, amino acid): contact energies
    beta_evol: float  # 1 / (T_evol ln 2)
    E_c: float  # the exclusive upper bound on the energy
    uses_swaps: bool  # whether a mutation swaps two residues, instead of replacing one


class Lineages(NamedTuple):
    """Each array has one entry per lineage, which is a sequence that evolves along a branch."""

    sequences: ResidueCodes  # (lineage, site)
    energy: Floats
    remaining_time: Floats
    rng_counters: NDArray[np.uint64]  # SplitMix64 counters
    substitution_counts: NDArray[np.int64]


@inline_kernel
def _draw_lineage_uniform(lineages: Lineages, lineage_index: int) -> float:
    """Advance the random stream of one lineage, and return a uniform variate in (0, 1)."""
    lineages.rng_counters[lineage_index] += np.uint64(1)
    random_bits = generate_splitmix64(np.uint64(0), lineages.rng_counters[lineage_index])
    # The upper 52 bits are used, and the offset of 0.5 excludes both 0 and 1.
    return (float(random_bits >> np.uint64(12)) + 0.5) * 2.0**-52


@inline_kernel
def _substitute_residue(
    sequence: ResidueCodes, site: int, amino_acid: int, model: MutationModel
) -> float:
    """Set `sequence[site]` to `amino_acid`, and return the change in energy."""
    old_energies, new_energies = model.epsilon[sequence[site]], model.epsilon[amino_acid]
    energy_change = 0.0
    for neighbor in model.neighbors[
        model.neighbor_offsets[site] : model.neighbor_offsets[site + 1]
    ]:
        energy_change += new_energies[sequence[neighbor]] - old_energies[sequence[neighbor]]
    sequence[site] = amino_acid
    return energy_change


@kernel
def evolve_lineages(
    lineages: Lineages,
    model: MutationModel,
    max_selection_gains: Floats,
    margins: Floats,
    max_mutation_count: int,
) -> None:
    """Evolve each lineage until `remaining_time` <= 0, or for `max_mutation_count` mutations.

    A mutation's margin is log2 of its Boltzmann factor divided by a uniform variate. Without
    selection, `max_selection_gains` is empty, and a mutation is fixed if its margin is positive.

    Under selection, `max_selection_gains` (lineage) bounds what a change in P_nat can add to the
    margin. A lineage stops after the first mutation whose margin plus that bound is positive, so
    that the caller can accept or revert it. `margins` (lineage) receives that margin, or else NaN.
    """
    length = lineages.sequences.shape[1]
    for k, sequence in enumerate(lineages.sequences):
        margins[k] = np.nan
        for _ in range(max_mutation_count):
            if lineages.remaining_time[k] > 0:
                # Adding ln(uniform) subtracts an exponentially distributed waiting time.
                lineages.remaining_time[k] += portable_math.LN2 * portable_math.log2(
                    _draw_lineage_uniform(lineages, k)
                )
            if lineages.remaining_time[k] <= 0:
                break
            i = j = int(_draw_lineage_uniform(lineages, k) * length)
            old_code = sequence[i]
            if model.uses_swaps:
                j = int(_draw_lineage_uniform(lineages, k) * length)
                new_code = int(sequence[j])
            else:
                new_code = (
                    old_code + 1 + int(_draw_lineage_uniform(lineages, k) * (ALPHABET_SIZE - 1))
                ) % ALPHABET_SIZE
            if old_code == new_code:
                continue
            energy_change = _substitute_residue(sequence, i, new_code, model)
            if model.uses_swaps:
                energy_change += _substitute_residue(sequence, j, old_code, model)
            margin = -energy_change * model.beta_evol - portable_math.log2(
                _draw_lineage_uniform(lineages, k)
            )
            is_below_threshold = lineages.energy[k] + energy_change < model.E_c
            if (
                not is_below_threshold
                or margin + (max_selection_gains[k] if len(max_selection_gains) else 0) <= 0
            ):
                # Revert the mutation. Site i is written last, because a point mutation has j == i.
                sequence[j] = new_code
                sequence[i] = old_code
                continue
            lineages.energy[k] += energy_change
            lineages.substitution_counts[k] += 1 + model.uses_swaps  # a swap changes two sites
            if len(max_selection_gains):
                margins[k] = margin
                break
