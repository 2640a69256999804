"""Test the estimates of CPU time in `plan`, on simulated costs and clocks."""

import itertools
import math

import numpy as np
import pytest
from helpers.support import write_spec
from hypothesis import given
from hypothesis import strategies as st

import tevol
from tevol.cancellation import CancellationToken, OperationCancelled, use_token
from tevol.sampling.base import BLOCK_SIZE
from tevol.sampling.factory import create_sampler
from tevol.sampling.mcmc import BURN_IN_DRAW_COUNT, DRAWS_PER_BLOCK, MarkovChains
from tevol.sweep import cpu_time
from tevol.sweep.cell_timing import CellTimer
from tevol.sweep.grid import Grid
from tevol.sweep.strata import Cost, Level, Stratum

pytestmark = pytest.mark.filterwarnings("ignore:Each matrix")
FIXED_GRID = {"matrix": "MJ2", "T_evol": 50, "length": 27, "composition": "natural", "N_seq": 100}


def create_first_cell(**axes):
    grid = Grid(tevol.Spec(grid=FIXED_GRID | axes))
    return grid.create_cell((0,) * len(grid.shape))


def estimate_total_cost(cell_seconds, levels, budget_seconds=math.inf):
    """Estimate the sum of `cell_seconds`, where timing a cell costs its own seconds."""
    probed_seconds = []

    def estimate_cell_cost(index):
        probed_seconds.append(cell_seconds[index])
        return Cost(np.array([cell_seconds[index]]))

    stratum = Stratum(np.argwhere(cell_seconds), levels, 1, np.random.default_rng(0))
    while not stratum.is_complete and sum(probed_seconds) < budget_seconds:
        stratum.probe_next_cell(estimate_cell_cost, lambda: sum(probed_seconds))
    cost = stratum.estimate_mean_cost()
    return cost.seconds.item() * np.count_nonzero(cell_seconds), cost.is_lower_bound


@given(st.lists(st.floats(1e-3, 1e3), min_size=12, max_size=12))
def test_total_is_exact_if_every_class_is_timed(class_seconds):
    cell_seconds = np.reshape(class_seconds, (3, 4, 1)).repeat(5, axis=2)
    cell_seconds[0, :, 2:] = 0  # holes
    levels = [Level(0, 6, np.arange(3.0)), Level(1, 6)]
    assert estimate_total_cost(cell_seconds, levels) == (pytest.approx(cell_seconds.sum()), False)


def test_one_costly_class_among_100_000_cells_is_found_within_the_budget():
    cell_seconds = np.full((2, 5, 4, 2500), 0.001)
    cell_seconds[1, 4, 2] = 1
    levels = [Level(0, 6, np.arange(2.0)), Level(1, 6, np.arange(5.0)), Level(2, 6)]
    total_seconds, _ = estimate_total_cost(cell_seconds, levels, budget_seconds=0.5)
    assert total_seconds > cell_seconds.sum() / 2


def test_untimed_labels_are_interpolated_geometrically():
    cell_seconds = 1.2 ** np.arange(50)
    total_seconds, _ = estimate_total_cost(cell_seconds, [Level(0, 4, np.arange(50.0))])
    assert total_seconds == pytest.approx(cell_seconds.sum())


def test_costliest_label_alone_gives_a_lower_bound_unless_cost_is_proportional():
    cell_seconds = np.array([1.0, 2, 4])
    assert estimate_total_cost(cell_seconds, [Level(0, 6, cell_seconds)], 1) == (4, True)
    proportional_level = Level(0, 6, cell_seconds, is_proportional=True)
    assert estimate_total_cost(cell_seconds, [proportional_level], 1) == (7, False)


@pytest.mark.slow
def test_forecast_matches_the_moves_of_the_real_pilot_and_blocks(monkeypatch):
    move_counts = []
    sample_draws = MarkovChains.sample_draws

    def count_moves(chains, state, thinning, stream_name, burn_in_count=0, draw_count=1, **options):
        move_counts.append(thinning * (burn_in_count + draw_count) * len(chains.beta_ratio))
        return sample_draws(
            chains, state, thinning, stream_name, burn_in_count, draw_count, **options
        )

    monkeypatch.setattr(MarkovChains, "sample_draws", count_moves)
    cell = create_first_cell(matrix="gaussian:5", T_evol=25)
    timer = CellTimer(cell, [3 * BLOCK_SIZE], clock=lambda: sum(move_counts))
    timer.time_sampling()
    forecast_move_count = sum(move_counts)
    move_counts.clear()
    thinning = create_sampler(cell).thinning
    real_move_count = sum(move_counts) + 3 * thinning * (BURN_IN_DRAW_COUNT + DRAWS_PER_BLOCK)
    assert real_move_count / 2 < timer.seconds < 2 * real_move_count
    assert forecast_move_count < real_move_count / 10
    assert not timer.is_lower_bound


def test_deadline_gives_a_lower_bound_but_an_interrupt_propagates():
    timer = CellTimer(create_first_cell(), [100], clock=itertools.count().__next__)
    with timer.stop_at(0):
        timer.time_sampling()
    assert timer.is_lower_bound
    token = CancellationToken()
    token.cancel()
    with use_token(token), pytest.raises(OperationCancelled), timer.stop_at(math.inf):
        timer.time_sampling()


@pytest.mark.slow
def test_plan_reports_a_lower_bound_only_after_a_timeout(cli, monkeypatch):
    grid = FIXED_GRID | {"N_seq": [100, 10**6]}
    costs = tevol.plan(tevol.Spec(grid=grid))
    assert costs.times_are_lower_bounds is False
    assert costs.cpu_seconds > 0
    assert costs.analysis_cpu_seconds > 0

    monkeypatch.setattr(cpu_time, "SAMPLING_HARD_LIMIT_SECONDS", 0)
    assert tevol.plan(tevol.Spec(grid=grid)).times_are_lower_bounds is True
    assert "CPU time   at least" in cli("plan", write_spec("spec.toml", **grid)).out
