"""This module defines the interface of a sampler, which generates one cell's stream of sequences.

A sampler draws from the cell's equilibrium ensemble in memory, either exactly or by Markov chains.
The stream consists of blocks of BLOCK_SIZE sequences.

A cell (`Cell`) is one point of the parameter grid, and determines its stream.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np

from tevol.alphabet import ResidueCodes
from tevol.model.cell import Cell
from tevol.sampling.diagnostics import MixingDiagnostics
from tevol.sampling.mcmc import CHAIN_COUNT, DRAWS_PER_BLOCK
from tevol.sampling.selection import Surrogate

BLOCK_SIZE = CHAIN_COUNT * DRAWS_PER_BLOCK


class Sampler(ABC):
    """A sampler generates the sequences at requested positions of one cell's stream."""

    is_exact: bool  # whether the sequences are exact, independent draws
    has_chains: bool  # whether a complete block is ordered by (draw, chain), as diagnostics require
    is_converged: bool
    surrogate: Surrogate | None = None  # set only under selection

    @property
    @abstractmethod
    def cost_per_sequence(self) -> float:
        """The approximate time to sample one sequence, in units of one sweep."""

    @property
    @abstractmethod
    def settings(self) -> dict[str, int]:
        """The tuned parameters, keyed by their variable names in the dataset."""

    @abstractmethod
    def get_diagnostics(self, sequence_count: int) -> MixingDiagnostics:
        """Return the R-hat and tau predicted for a stream of `sequence_count` sequences."""

    @abstractmethod
    def iter_blocks(self, cell: Cell, positions: range) -> Iterator[ResidueCodes]:
        """Yield the sequences at `positions` of the stream, as blocks of shape (sequence, site).

        The last block may extend beyond `positions`.
        """

    def sample_sequences(self, cell: Cell, positions: range) -> ResidueCodes:
        """Return exactly the sequences at `positions`, as one array of shape (sequence, site)."""
        return np.concatenate(list(self.iter_blocks(cell, positions)))[: len(positions)]

    @abstractmethod
    def sample_trial_block(self, cell: Cell) -> ResidueCodes:
        """Sample a block for tuning, with random numbers that the cell's stream does not use."""
