"""This module samples families of sequences, each evolved along a tree from an equilibrium root.

Substitutions satisfy detailed balance with respect to the cell's distribution, so every leaf is at
equilibrium too.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import Floats, ResidueCodes
from tevol.cancellation import raise_if_cancelled
from tevol.errors import InputError
from tevol.kernels import evolution
from tevol.kernels.evolution import Lineages, MutationModel
from tevol.kernels.portable_math import LN2
from tevol.model.cell import Cell
from tevol.model.contact_graph import to_csr_arrays
from tevol.model.ensembles import Ensemble
from tevol.model.phylogeny import Tree
from tevol.model.threading import FoldThreader
from tevol.sampling.base import BLOCK_SIZE, Sampler
from tevol.sampling.diagnostics import MixingDiagnostics, compute_sequence_energies

MIN_SUBSTITUTION_RATE = 1e-4  # substitutions per mutation
# These sample sizes calibrate the substitution rate to about 1%.
CALIBRATION_SUBSTITUTION_COUNT = 50_000
CALIBRATION_LINEAGE_COUNT = 1024
_MUTATION_BATCH_SIZE = 10**7  # mutations per kernel call; cancellation is checked between calls
_CALIBRATION_STREAM_OFFSET = 2**21 * BLOCK_SIZE  # beyond any position that a cell's stream uses


@dataclass(frozen=True)
class PhylogeneticSampler(Sampler):
    """This sampler generates the leaves of one family after another, in shuffled leaf order.

    A family is the set of leaf sequences that descend from one root sequence along the tree.
    """

    root_cell: Cell  # position k of its stream is the root of family k
    root_sampler: Sampler
    substitution_rate: float  # substitutions per mutation, at equilibrium
    leaf_count: int
    tree_length: float  # the sum of the branch lengths, in substitutions per site
    is_exact = has_chains = False

    @classmethod
    def calibrate_rate(
        cls, cell: Cell, root_cell: Cell, root_sampler: Sampler
    ) -> PhylogeneticSampler:
        """Create a sampler for `cell` by measuring the substitution rate of `root_cell`.

        Raises InputError if that rate is below MIN_SUBSTITUTION_RATE.
        """
        tree = cell.ensemble.tree
        lineage_count = BLOCK_SIZE if root_sampler.is_exact else CALIBRATION_LINEAGE_COUNT
        sequences = root_sampler.sample_sequences(
            root_cell, range(_CALIBRATION_STREAM_OFFSET, _CALIBRATION_STREAM_OFFSET + lineage_count)
        )
        simulator = _LineageSimulator(root_cell, root_sampler)
        elapsed_time = 0.0  # in mutations per lineage
        substitution_count = 0
        # The time limit allows 10^4 substitutions at the minimum rate. After the first 16 mutations
        # per lineage, each iteration doubles the elapsed time.
        while (
            substitution_count < CALIBRATION_SUBSTITUTION_COUNT
            and elapsed_time * lineage_count < 10**4 / MIN_SUBSTITUTION_RATE
        ):
            duration = max(elapsed_time, 16.0)
            rng_counters = _create_rng_counters(cell, f"clock {elapsed_time}", (lineage_count,))
            sequences, lineage_substitution_counts = simulator.evolve_sequences(
                sequences, np.full(lineage_count, duration), rng_counters
            )
            elapsed_time += duration
            substitution_count += int(lineage_substitution_counts.sum())
        substitution_rate = substitution_count / (elapsed_time * lineage_count)
        if substitution_rate < MIN_SUBSTITUTION_RATE:
            raise InputError(
                f"The sequences are frozen at T_evol={cell.T_evol:g} and "
                f"selection={root_cell.ensemble.selection:g}, and cannot evolve along a tree: "
                f"the rate of {substitution_rate:.2g} substitutions per mutation is below the "
                f"minimum of {MIN_SUBSTITUTION_RATE:g}. Raise T_evol, lower selection, or use a "
                "composition with more amino acid types."
            )
        return cls(
            root_cell,
            root_sampler,
            substitution_rate,
            len(tree.leaf_indices),
            math.fsum(tree.branch_lengths),
        )

    @property
    def is_converged(self) -> bool:  # type: ignore[override]
        return self.root_sampler.is_converged

    @property
    def cost_per_sequence(self) -> float:
        """The cost in sweeps. A mutation costs about 10 site updates, or 1000 under selection."""
        mutation_cost = 1000 if self.root_cell.ensemble.selection else 10
        return (
            self.root_sampler.cost_per_sequence
            + mutation_cost * self.tree_length / self.substitution_rate
        ) / self.leaf_count + 1

    @property
    def settings(self) -> dict[str, int]:
        return self.root_sampler.settings

    def get_diagnostics(self, sequence_count: int) -> MixingDiagnostics:
        """Return the roots' R-hat, and the family size as tau: only families are independent."""
        return MixingDiagnostics(
            self.root_sampler.get_diagnostics(sequence_count).rhat,
            min(self.leaf_count, sequence_count),
        )

    def iter_blocks(self, cell: Cell, positions: range) -> Iterator[ResidueCodes]:
        if not positions:
            return
        tree = cell.ensemble.tree
        simulator = _LineageSimulator(self.root_cell, self.root_sampler)
        first_family = positions[0] // self.leaf_count
        last_family = positions[-1] // self.leaf_count
        first_root = first_family - first_family % BLOCK_SIZE  # sampling starts at a block boundary
        roots = self.root_sampler.sample_sequences(
            self.root_cell, range(first_root, last_family + 1)
        )
        buffered_sequences = roots[:0]
        for batch_index, family_labels, leaf_labels in _iter_family_batches(cell, positions):
            raise_if_cancelled()
            batch_roots = roots[family_labels[0] - first_root :][
                : family_labels[-1] - family_labels[0] + 1
            ]
            rng_counters = _create_rng_counters(
                cell,
                f"branches {batch_index}",
                (_get_families_per_batch(tree), len(tree.parent_indices)),
            )
            rng_counters = rng_counters[family_labels[0] % len(rng_counters) :]
            leaf_sequences = self._evolve_leaves(
                simulator,
                tree,
                batch_roots,
                rng_counters,
                family_labels - family_labels[0],
                leaf_labels,
            )
            buffered_sequences = np.concatenate([buffered_sequences, leaf_sequences])
            while len(buffered_sequences) >= BLOCK_SIZE:
                yield buffered_sequences[:BLOCK_SIZE]
                buffered_sequences = buffered_sequences[BLOCK_SIZE:]
        if len(buffered_sequences):
            yield buffered_sequences

    def _evolve_leaves(
        self,
        simulator: _LineageSimulator,
        tree: Tree,
        roots: ResidueCodes,
        rng_counters: NDArray[np.uint64],
        family_indices: NDArray[np.int64],
        leaf_labels: NDArray[np.int64],
    ) -> ResidueCodes:
        """Return the sequence of leaf `leaf_labels[k]` in family `family_indices[k]`, for each k.

        Only these leaves and their ancestors are simulated. `roots` has the dimensions
        (family, site), and `rng_counters` has (family, node).
        """
        is_needed = np.zeros((len(tree.parent_indices), len(roots)), bool)
        leaf_nodes = tree.leaf_indices[leaf_labels]
        is_needed[leaf_nodes, family_indices] = True
        needed_by_level = []
        for level_slice in reversed(tree.level_slices):
            raise_if_cancelled()
            node_offsets, families = np.nonzero(is_needed[level_slice])
            nodes = node_offsets + level_slice.start
            needed_by_level.append((nodes, families))
            is_needed[tree.parent_indices[nodes], families] = True
        node_sequences = np.empty((*is_needed.shape, roots.shape[1]), np.uint8)
        node_sequences[0] = roots
        branch_durations = tree.branch_lengths * roots.shape[1] / self.substitution_rate
        for nodes, families in reversed(needed_by_level):
            parent_sequences = node_sequences[tree.parent_indices[nodes], families]
            node_sequences[nodes, families], _ = simulator.evolve_sequences(
                parent_sequences, branch_durations[nodes], rng_counters[families, nodes]
            )
        return np.asarray(node_sequences[leaf_nodes, family_indices])

    def sample_trial_block(self, cell: Cell) -> ResidueCodes:
        return self.root_sampler.sample_trial_block(self.root_cell)


def create_root_cell(cell: Cell, root_ensemble: Ensemble) -> Cell:
    """Create the cell that supplies the root sequence of each family of `cell`.

    The root cell's seed is derived from `cell`, so that different trees have independent roots.
    """
    seed = int(cell.generate_random_words("roots", (2,)).view("<u8")[0])
    return replace(cell, ensemble=root_ensemble, seed=seed)


def compute_family_and_leaf_labels(cell: Cell, positions: range) -> dict[str, NDArray[np.int32]]:
    """Compute the dataset variables `family` and `leaf` at `positions` of the cell's stream."""
    if len(cell.ensemble.tree.leaf_indices) == 1:
        family_labels = np.arange(positions.start, positions.stop, dtype=np.int32)
        return {"family": family_labels, "leaf": np.zeros(len(positions), np.int32)}
    _, family_batches, leaf_batches = zip(*_iter_family_batches(cell, positions), strict=True)
    return {
        "family": np.concatenate(family_batches, dtype=np.int32),
        "leaf": np.concatenate(leaf_batches, dtype=np.int32),
    }


def _get_families_per_batch(tree: Tree) -> int:
    """Return the number of complete families that fit in one block, but at least 1."""
    return max(BLOCK_SIZE // len(tree.leaf_indices), 1)


def _iter_family_batches(
    cell: Cell, positions: range
) -> Iterator[tuple[int, NDArray[np.int64], NDArray[np.int64]]]:
    """Yield each batch's index, and the family and leaf labels of its sequences in `positions`.

    A batch is a run of `_get_families_per_batch` consecutive families in the stream of `cell`. The
    leaves of each family are in random order.
    """
    family_count = _get_families_per_batch(cell.ensemble.tree)
    leaf_count = len(cell.ensemble.tree.leaf_indices)
    batch_size = family_count * leaf_count
    for batch_index in range(positions[0] // batch_size, positions[-1] // batch_size + 1):
        leaf_permutations = cell.generate_random_words(
            f"leaves {batch_index}", (family_count, leaf_count)
        ).argsort(kind="stable")
        batch_positions = np.arange(
            max(batch_index * batch_size, positions.start),
            min((batch_index + 1) * batch_size, positions.stop),
        )
        yield (
            batch_index,
            batch_positions // leaf_count,
            leaf_permutations.ravel()[batch_positions % batch_size],
        )


def _create_rng_counters(
    cell: Cell, stream_name: str, shape: tuple[int, ...]
) -> NDArray[np.uint64]:
    """Create an array of random initial SplitMix64 counters from the stream `stream_name`."""
    return cell.generate_random_words(stream_name, (*shape, 2)).view("<u8")[..., 0]


class _LineageSimulator:
    """This simulator evolves independent lineages under the distribution of `cell`."""

    def __init__(self, cell: Cell, sampler: Sampler) -> None:
        self._cell = cell
        ensemble = cell.ensemble
        neighbor_offsets, neighbors = to_csr_arrays(cell.graph.neighbors)
        self._mutation_model = MutationModel(
            neighbor_offsets,
            neighbors,
            np.array(cell.epsilon),
            beta_evol=1 / (cell.T_evol * LN2),
            E_c=float(ensemble.E_c),
            uses_swaps=ensemble.composition is not None,
        )
        self._threaders: list[FoldThreader] = []
        if sampler.surrogate is not None:
            # The surrogate's subset of competitors gives an upper bound on P_nat, which rejects
            # most mutations before they are threaded on all competitors.
            surrogate_competitors = sampler.surrogate.competitors
            self._threaders = [
                ensemble.create_threading(cell.epsilon, surrogate_competitors),
                ensemble.create_threading(cell.epsilon),
            ]

    def evolve_sequences(
        self, sequences: ResidueCodes, durations: Floats, rng_counters: NDArray[np.uint64]
    ) -> tuple[ResidueCodes, NDArray[np.int64]]:
        """Evolve copies of `sequences` (lineage, site) for `durations`, in expected mutations.

        `rng_counters` (lineage) holds the initial SplitMix64 counters. Returns the final sequences
        and the number of substitutions in each lineage.
        """
        state_arrays: list[Any] = [
            sequences.copy(),
            compute_sequence_energies(self._cell, sequences),
            durations.copy(),
            rng_counters.copy(),
            np.zeros(len(durations), np.int64),
        ]
        lineages = Lineages._make(state_arrays)
        selection = self._cell.ensemble.selection
        # The penalty -selection x log2 P_nat bounds what a mutation can gain by raising P_nat.
        penalties = np.empty(0)
        if self._threaders:
            penalties = -selection * self._threaders[-1].compute_log2_P_nat(sequences)
        while len(active_indices := np.flatnonzero(lineages.remaining_time > 0)):
            raise_if_cancelled()
            candidates = Lineages._make(state_array[active_indices] for state_array in state_arrays)
            # The kernel stores log2 of each candidate's Boltzmann factor divided by a uniform
            # variate, or NaN if no mutation awaits the selection test.
            margins = np.empty(len(active_indices))
            max_mutation_count = max(_MUTATION_BATCH_SIZE // len(active_indices), 1)
            evolution.evolve_lineages(
                candidates,
                self._mutation_model,
                penalties[active_indices] if selection else penalties,
                margins,
                max_mutation_count,
            )
            # The time and the random stream advance even if the candidate is rejected.
            lineages.remaining_time[active_indices] = candidates.remaining_time
            lineages.rng_counters[active_indices] = candidates.rng_counters
            accepted_indices = (
                np.flatnonzero(~np.isnan(margins)) if selection else np.arange(len(active_indices))
            )
            for threader in self._threaders:
                new_penalties = -selection * threader.compute_log2_P_nat(
                    candidates.sequences[accepted_indices]
                )
                is_accepted = (
                    margins[accepted_indices] + penalties[active_indices[accepted_indices]]
                    > new_penalties
                )
                accepted_indices = accepted_indices[is_accepted]
                new_penalties = new_penalties[is_accepted]
            if selection:
                penalties[active_indices[accepted_indices]] = new_penalties
            for state_array, candidate_array in zip(
                state_arrays, list[Any](candidates), strict=True
            ):
                state_array[active_indices[accepted_indices]] = candidate_array[accepted_indices]
        return lineages.sequences, lineages.substitution_counts
