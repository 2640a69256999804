"""This module runs a cell's Markov chains on the SIMD kernels."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import ALPHABET_SIZE, DISTINCT_PAIRS, Floats
from tevol.cancellation import raise_if_cancelled
from tevol.kernels import portable_math
from tevol.kernels.alphabet_simd import build_lookup_table
from tevol.kernels.gibbs import Float32Table
from tevol.kernels.mcmc import TemperatureLadder, run_chains
from tevol.kernels.phase_jump import JUMP_SCRATCH_ROW_COUNT
from tevol.kernels.simd import LANE_COUNT, copy_aligned
from tevol.model.cell import Cell
from tevol.sampling.phases import ComponentPhases, build_jump_proposal

ChainState = NDArray[np.uint8]  # residue codes, (chain, temperature, site)

CHAIN_COUNT = 64
DRAWS_PER_BLOCK = 160
BURN_IN_DRAW_COUNT = 16
# float32 reaches 2^±126. The remaining range is reserved for jump fields and the uniform variate.
_MAX_FLOAT32_PRODUCT_EXPONENT = 70


class ChainResult(NamedTuple):
    """This result holds the draws at T_evol and the final state of a run of Markov chains."""

    sequences: NDArray[np.uint8]  # (draw, chain, site)
    final_state: ChainState
    # (chain, temperature, component): whether the replica has accepted a phase jump or visited the
    # highest temperature
    has_regenerated: NDArray[np.bool_]


class MarkovChains:
    """The chains sample `cell` by sweeps, jumps between `phases`, and replica exchange.

    `beta_ratio` holds T_evol / T for each temperature, decreasing from 1. A single temperature
    disables replica exchange, and `phases=None` disables jumps.
    """

    def __init__(
        self,
        cell: Cell,
        phases: list[ComponentPhases] | None = None,
        beta_ratio: tuple[float, ...] = (1.0,),
    ) -> None:
        self.cell = cell
        self.phases = phases
        self.beta_ratio = beta_ratio
        midrange_energy = (cell.epsilon.min() + cell.epsilon.max()) / 2
        log_factors = (midrange_energy - cell.epsilon) / (cell.T_evol * portable_math.LN2)
        move_tables = _build_move_tables(cell, log_factors, beta_ratio)
        jump_proposal = None if phases is None else build_jump_proposal(cell.graph, phases)
        ladder = None
        if len(beta_ratio) > 1:
            ladder = TemperatureLadder(np.array(beta_ratio), log_factors, cell.graph.contacts)
        self._move_arguments = cell.graph.sweep_order, *move_tables, jump_proposal, ladder

    def sample_block(
        self,
        initial_state: ChainState,
        thinning: int,
        stream_name: str,
        draw_count: int = DRAWS_PER_BLOCK,
    ) -> ChainResult:
        """Sample at least the first `draw_count` draws of a block, after the standard burn-in."""
        return self.sample_draws(
            initial_state, thinning, stream_name, BURN_IN_DRAW_COUNT, draw_count
        )

    def sample_draws(
        self,
        initial_state: ChainState,
        thinning: int,
        stream_name: str,
        burn_in_count: int = 0,
        draw_count: int = 1,
        has_regenerated: NDArray[np.bool_] | None = None,
    ) -> ChainResult:
        """Discard `burn_in_count` draws and then record `draw_count`, all `thinning` moves apart.

        `stream_name` selects the cell's random stream. `has_regenerated` continues the flags from
        an earlier `ChainResult`. `initial_state` is not modified.
        """
        chain_count, temperature_count, length = initial_state.shape
        if has_regenerated is None:
            has_regenerated = np.zeros(
                (chain_count, temperature_count, len(self.cell.graph.components)), bool
            )
        padded_chain_count = chain_count + -chain_count % LANE_COUNT
        # Row 0 initializes the move counter, and each other row is the 4-word RNG state of one
        # chain.
        random_words = self.cell.generate_random_words(stream_name, (padded_chain_count + 1, 4))
        move_counter = int(random_words[0, 0] >> 8)
        seeds = random_words[1:]
        chains = to_simd_layout(initial_state)
        regeneration_flags = to_simd_layout(has_regenerated)
        rng_states = to_simd_layout(seeds)
        proposed_chains = copy_aligned(chains[0, 0])
        scratch = copy_aligned(np.zeros((JUMP_SCRATCH_ROW_COUNT, LANE_COUNT), np.uint32))
        sequences = np.empty((draw_count, len(seeds), length), np.uint8)
        for vector_index, vector_state in enumerate(
            zip(chains, regeneration_flags, rng_states, strict=True)
        ):
            raise_if_cancelled()
            arguments: list[Any] = [
                *vector_state,
                proposed_chains,
                scratch,
                *self._move_arguments,
                move_counter,
                thinning,
                burn_in_count,
                vector_index * LANE_COUNT,
                sequences,
            ]
            run_chains(*arguments)
        final_state = from_simd_layout(chains)[:chain_count].astype(np.uint8)
        has_regenerated = from_simd_layout(regeneration_flags)[:chain_count] != 0
        return ChainResult(sequences[:, :chain_count], final_state, has_regenerated)


def _build_move_tables(
    cell: Cell, log_factors: Floats, beta_ratio: tuple[float, ...]
) -> tuple[Float32Table | None, Float32Table | None, NDArray[np.float32] | None]:
    """Build the three move tables that `run_chains` takes, with None for each unused table.

    The tables are `boltzmann_factors`, `factor_exponents` and `swap_log_ratios`. `log_factors` (20,
    20) is log2 of each contact's Boltzmann factor at T_evol, and `beta_ratio` holds T_evol / T for
    each temperature.

    A fixed composition needs only `swap_log_ratios`, the change in `log_factors` when one amino
    acid of a contact is replaced. A free composition needs `boltzmann_factors`, and also
    `factor_exponents` if a site's product could overflow float32.
    """
    if cell.ensemble.composition is not None:
        return None, None, (log_factors[None] - log_factors[:, None]).astype(np.float32)
    tempered_log_factors = np.multiply.outer(beta_ratio, log_factors)
    if tempered_log_factors.max() * int(cell.graph.degree.max()) <= _MAX_FLOAT32_PRODUCT_EXPONENT:
        return build_lookup_table(portable_math.exp2(tempered_log_factors)), None, None
    mantissas, exponents = portable_math.decompose_exp2(tempered_log_factors)
    return build_lookup_table(mantissas), build_lookup_table(exponents), None


def to_simd_layout(chain_array: NDArray[np.generic]) -> NDArray[np.uint32]:
    """Convert `chain_array` (chain, ...) to (vector, ..., lane), repeating chains as padding."""
    vector_count = math.ceil(len(chain_array) / LANE_COUNT)
    vectors = np.resize(chain_array, (vector_count, LANE_COUNT, *chain_array.shape[1:]))
    return copy_aligned(np.moveaxis(vectors, 1, -1).astype(np.uint32))


def from_simd_layout(vectors: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """Convert `vectors` (vector, ..., lane) to (chain, ...), including any unused lanes."""
    return np.moveaxis(vectors, -1, 1).reshape(-1, *vectors.shape[1:-1])


def create_dispersed_state(cell: Cell, chain_count: int = CHAIN_COUNT) -> ChainState:
    """Create `chain_count` overdispersed initial sequences, with the shape (chain, 1, site).

    A fixed composition has no ordered phase, so its sequences are random permutations. A free
    composition has random sequences, except for 32 that assign the lowest-energy amino acid pairs
    to the two sublattices, in both orders. Without those 32, all chains could miss an ordered phase
    and still appear converged.
    """
    random_words = cell.generate_random_words("start", (chain_count, cell.graph.length))
    if (composition := cell.ensemble.composition) is not None:
        residue_codes = np.repeat(np.arange(ALPHABET_SIZE, dtype=np.uint8), composition)
        return residue_codes[np.argsort(random_words, kind="stable")][:, None]
    sequences = (random_words % ALPHABET_SIZE).astype(np.uint8)
    pair_indices = np.argsort(cell.epsilon[DISTINCT_PAIRS], kind="stable")[: CHAIN_COUNT // 4]
    pairs = np.transpose(DISTINCT_PAIRS)[pair_indices]
    sequences[: CHAIN_COUNT // 2] = np.concatenate([pairs, pairs[:, ::-1]])[
        :, cell.graph.sublattice
    ]
    return sequences[:, None]
