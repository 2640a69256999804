"""Estimate the total cost of a grid by timing a stratified sample of its cells.

A few cells can cost a thousand times as much as the others, so a simple random sample misses them.
The cells are divided recursively along the axes that determine their cost. Each stratum divides its
CPU time equally among its children, so the cheap ones are covered before a costly one is refined.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import Floats
from tevol.storage.layout import Index

_MIN_SECONDS = 1e-9  # keeps logarithms finite


class Cost(NamedTuple):
    """The estimated CPU time of one cell, or the mean over a stratum."""

    seconds: Floats  # one element for each component of the cost
    is_lower_bound: bool = False


@dataclass(frozen=True)
class Level:
    """A level divides a stratum along the grid's `axis`, and times up to `max_count` labels.

    If `scales` is set, it has a number for each label that increases with the cost. The extreme
    labels are then timed first, and the others are interpolated. Otherwise the labels are a random
    sample, whose mean applies to the others.
    """

    axis: int
    max_count: int
    scales: Floats | None = None
    is_proportional: bool = False  # whether to extrapolate in proportion to `scales`


class Stratum:
    """The cells `cell_indices` (cell, dimension), which `levels` divide further.

    About `min_probe_count` cells are timed at least, if the stratum has that many.
    """

    def __init__(
        self,
        cell_indices: NDArray[np.intp],
        levels: Sequence[Level],
        min_probe_count: int,
        rng: np.random.Generator,
    ) -> None:
        self._cell_indices = cell_indices
        self._levels = levels
        self._rng = rng
        self._costs: list[Cost] = []  # only a leaf has any
        self._children: dict[int, Stratum] = {}  # by position in `_labels`
        self._spent_seconds = 0.0
        if not levels:
            probe_count = min(min_probe_count, len(cell_indices))
            self._pending = rng.choice(len(cell_indices), probe_count, replace=False).tolist()
            return
        level = levels[0]
        labels, counts = np.unique(cell_indices[:, level.axis], return_counts=True)
        if level.scales is None:
            order = rng.permutation(len(labels))
            self._pending = list(range(len(labels)))[: level.max_count]
        else:
            order = np.argsort(level.scales[labels])
            self._pending = _select_spaced_positions(len(labels), level.max_count)
        self._labels = labels[order]
        self._cell_counts = counts[order]
        self._child_probe_count = math.ceil(min_probe_count / len(self._pending))

    @property
    def is_complete(self) -> bool:
        """Whether all cells of the sample have been timed."""
        return not self._pending and all(child.is_complete for child in self._children.values())

    def probe_next_cell(
        self, estimate_cell_cost: Callable[[Index], Cost], clock: Callable[[], float]
    ) -> None:
        """Call `estimate_cell_cost` on the next cell of the sample. `clock` returns CPU seconds."""
        start_time = clock()
        if self._levels:
            self._select_child().probe_next_cell(estimate_cell_cost, clock)
        else:
            index = tuple(self._cell_indices[self._pending.pop()].tolist())
            self._costs.append(estimate_cell_cost(index))
        self._spent_seconds += clock() - start_time

    def _select_child(self) -> Stratum:
        """Return a new child, or else the incomplete child that has used the least time."""
        if not self._pending:
            children = (child for child in self._children.values() if not child.is_complete)
            return min(children, key=lambda child: child._spent_seconds)
        position = self._pending.pop(0)
        mask = self._cell_indices[:, self._levels[0].axis] == self._labels[position]
        self._children[position] = Stratum(
            self._cell_indices[mask], self._levels[1:], self._child_probe_count, self._rng
        )
        return self._children[position]

    def estimate_mean_cost(self) -> Cost:
        """Return the mean cost of a cell. At least one cell must have been timed."""
        positions = sorted(self._children)
        costs = self._costs or [self._children[k].estimate_mean_cost() for k in positions]
        seconds = np.array([cost.seconds for cost in costs])
        is_lower_bound = any(cost.is_lower_bound for cost in costs)
        if not self._levels or (level := self._levels[0]).scales is None:
            return Cost(seconds.mean(axis=0), is_lower_bound)
        all_positions = np.arange(len(self._labels))
        scales = level.scales[self._labels] if level.is_proportional else np.ones(len(self._labels))
        log_rates = np.log(seconds.T.clip(_MIN_SECONDS) / scales[positions])
        rates = np.exp([np.interp(all_positions, positions, row) for row in log_rates])
        if positions[0] > 0 and not level.is_proportional:  # only the costliest label was timed
            rates[:, : positions[0]] = 0
            is_lower_bound = True
        return Cost(np.average(rates * scales, axis=1, weights=self._cell_counts), is_lower_bound)


def _select_spaced_positions(size: int, max_count: int) -> list[int]:
    """Return up to `max_count` positions below `size`: the last, the first, and then bisections."""
    fractions = [1, 0, 1 / 2, 3 / 4, 1 / 4, 7 / 8, 3 / 8, 5 / 8, 1 / 8]
    return [*dict.fromkeys(round(fraction * (size - 1)) for fraction in fractions)][:max_count]
