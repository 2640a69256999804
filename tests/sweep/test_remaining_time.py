"""Test the remaining time of a run, and the reports of its slow cells."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
from helpers.support import wait_until

import tevol
from tevol import progress
from tevol.sweep import remaining_time, slow_cells, tasks
from tevol.sweep.remaining_time import CostTotals
from tevol.sweep.status import CellState, RateEstimator, SweepStatus

SEQUENCES_PER_CELL = 100


class SimulatedRun:
    """This feeds a `RateEstimator` with a grid of (T_evol, replica) cells, on a fake clock."""

    def __init__(self, monkeypatch, class_count, replica_count):
        self.seconds = 0
        monkeypatch.setattr(remaining_time, "time", SimpleNamespace(monotonic=lambda: self.seconds))
        labels = {"T_evol": list(range(class_count)), "replica": list(range(replica_count))}
        states = np.full((class_count, replica_count), CellState.waiting, np.uint8)
        self.status = SweepStatus(labels, states, {}, states.size * SEQUENCES_PER_CELL, 0)
        self.estimator = RateEstimator()
        self.estimator.describe_rate(self.status)

    def finish_cells(self, seconds, cell_index=np.s_[:0]):
        """Finish the cells at `cell_index` at the time `seconds`, and return the remaining text."""
        self.seconds = seconds
        self.status.states[cell_index] = CellState.done
        self.status.stored_sequence_count = self.status.done_count * SEQUENCES_PER_CELL
        self.estimator.describe_rate(self.status)
        return self.estimator.remaining_text


def test_time_is_extrapolated_only_from_a_representative_sample(monkeypatch):
    run = SimulatedRun(monkeypatch, class_count=2, replica_count=50)
    assert run.finish_cells(20, np.s_[0, :40]) == "60 cells to go"
    assert run.finish_cells(25, np.s_[1, :10]) == "about 0:00:25 to go"
    assert run.finish_cells(50, np.s_[:]) == "all are stored"


def test_time_is_not_extrapolated_before_a_slow_cell_can_be_detected(monkeypatch):
    run = SimulatedRun(monkeypatch, class_count=1, replica_count=100)
    assert run.finish_cells(2, np.s_[0, :10]) == "90 cells to go"
    assert run.finish_cells(10, np.s_[0, :50]) == "about 0:00:10 to go"


def test_stalled_store_shows_its_cell_count_instead_of_a_time(monkeypatch):
    run = SimulatedRun(monkeypatch, class_count=1, replica_count=100)
    run.finish_cells(6, np.s_[0, :99])
    assert run.finish_cells(30) == "1 cell to go"


def test_slow_cell_qualifies_the_time_and_then_replaces_it(monkeypatch):
    run = SimulatedRun(monkeypatch, class_count=1, replica_count=100)
    run.status.slow_cell_seconds = {(0, 99): 9}
    assert run.finish_cells(10, np.s_[0, :10]) == "about 0:01:30 or more to go"
    run.status.slow_cell_seconds = {(0, 98): 6, (0, 99): 79}
    assert run.finish_cells(80, np.s_[0, :80]) == "20 cells to go"
    [message] = run.status.describe_slow_cells()
    assert "2 slow cells" in message
    assert "0:01:19: T_evol=0 replica=99" in message


def test_split_cells_are_weighted_by_the_costs_from_their_pilots(monkeypatch):
    run = SimulatedRun(monkeypatch, class_count=2, replica_count=1)
    costs = CostTotals(run.status.sequence_count)
    costs.add_scheduled_work(SEQUENCES_PER_CELL, cost=1000)
    costs.add_scheduled_work(SEQUENCES_PER_CELL, cost=60_000)
    costs.completed_cost = 1000
    run.seconds = 10
    run.status.stored_sequence_count = SEQUENCES_PER_CELL
    assert "about 0:10:00 to go" in run.estimator.describe_rate(run.status, costs, tuned_mask=True)


@pytest.mark.slow
@pytest.mark.parametrize("N_seq", [10, 10_241], ids=["tile", "split"])
def test_progress_line_names_a_slow_cell_on_threads(N_seq, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TEVOL_PROGRESS", "")
    monkeypatch.setattr(progress, "INITIAL_DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(slow_cells, "SLOW_CELL_SECONDS", 0)
    monkeypatch.setattr("tevol.sweep.planning.CHUNK_BYTES", 1)
    monkeypatch.setattr("tevol.execution.local_pool.MAX_REMAINING_SECONDS", 1000)
    monkeypatch.setattr("tevol.execution.local_pool.MAX_ELAPSED_SECONDS", 1000)
    create_sampler = tasks.create_sampler

    def create_sampler_after_report(cell):
        if cell.T_evol == 80:
            wait_until(
                lambda: (
                    "slow cell has run" in (text := capsys.readouterr().err) and "T_evol=80" in text
                )
            )
        return create_sampler(cell)

    monkeypatch.setattr(tasks, "create_sampler", create_sampler_after_report)
    monkeypatch.setattr("tevol.sampling.stream.create_sampler", create_sampler_after_report)
    spec = tevol.Spec(grid={"matrix": "MJ2", "T_evol": [50, 80], "length": 8, "N_seq": N_seq})
    assert tevol.run(spec, tmp_path / "a.zarr").done.all()


@pytest.mark.very_slow
def test_dashboard_names_a_slow_cell_of_a_worker_process(client, tmp_path):
    release_path = tmp_path / "release"

    def block_sampling():
        import time

        sample_ensemble = tasks.sample_ensemble
        slow_cell_seconds = slow_cells.SLOW_CELL_SECONDS
        slow_cells.SLOW_CELL_SECONDS = 0

        def sample_after_release(*arguments):
            while not release_path.exists():
                time.sleep(0.05)
            return sample_ensemble(*arguments)

        def restore_originals():
            tasks.sample_ensemble = sample_ensemble
            slow_cells.SLOW_CELL_SECONDS = slow_cell_seconds

        sample_after_release.restore_originals = restore_originals
        tasks.sample_ensemble = sample_after_release

    def get_reasons():
        snapshots = getattr(client.cluster.scheduler.plugins.get("tevol"), "snapshots", {})
        summaries = [run.summary for run in snapshots.values() if run.store == str(store)]
        return [reason for summary in summaries for reason in summary.get("reasons", [])]

    store = tmp_path / "a.zarr"
    spec = tevol.Spec(grid={"matrix": "MJ2", "T_evol": 80, "length": 8, "N_seq": 10})
    client.run(block_sampling)
    thread = threading.Thread(target=tevol.run, args=(spec, store), kwargs={"client": client})
    thread.start()
    try:
        [reason] = wait_until(get_reasons)
    finally:
        release_path.touch()
        thread.join()
        client.run(lambda: tasks.sample_ensemble.restore_originals())
    assert "slow cell" in reason
    assert "matrix=MJ2 T_evol=80" in reason
    assert get_reasons() == []
