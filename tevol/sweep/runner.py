"""Run a sweep, or resume it."""

import os
import uuid
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import xarray as xr
from distributed import Client
from rich.console import Console

from tevol.errors import InputError, SweepError
from tevol.execution.client import ClientSource, format_version
from tevol.execution.local_pool import LocalPool
from tevol.progress import get_stderr_console, report_progress, track_stage
from tevol.sampling.base import BLOCK_SIZE
from tevol.storage import reader
from tevol.storage.location import Location, StorePath
from tevol.storage.root import RootMetadata
from tevol.storage.writer import initialize_store
from tevol.sweep import tasks
from tevol.sweep.driver import Driver, iter_tile_jobs
from tevol.sweep.grid import Grid
from tevol.sweep.planning import Plan, choose_layout
from tevol.sweep.publisher import DashboardConnection, RunPublisher
from tevol.sweep.reuse import ReusableCells
from tevol.sweep.slow_cells import SlowCellMonitor
from tevol.sweep.spec import Spec
from tevol.sweep.status import RunTracker, SweepStatus, describe_unequilibrated_cells
from tevol.sweep.verification import verify_store

# `tevol run` omits its recovery table if it would have more rows than this.
MAX_RECOVERY_ROW_COUNT = 200
# With more sequences to fit than this, the table has only the fast estimators.
MAX_FITTED_SEQUENCE_COUNT = 500_000


@report_progress
def run(
    spec: Spec | str | os.PathLike[str],
    store: StorePath,
    *,
    client: Client | str | None = None,
    workers: int | None = None,
    cluster: str | os.PathLike[str] | None = None,
    reuse: StorePath | Sequence[StorePath] | None = None,
    progress: bool = True,
) -> xr.Dataset:
    """Run a sweep: sample sequences for every cell of a grid, and store them.

    Only the cells that are missing from the store are sampled, so the same call resumes an
    interrupted sweep. The sequences are bit-identical wherever the work runs.

    Pass at most one of `client`, `workers` and `cluster`. By default, the run starts on threads,
    and a longer run continues with one process per core.

    Parameters
    ----------
    spec
        The grid and its seed: a `Spec`, or the path of its TOML file.
    store
        The output directory, such as "sweep.zarr", or URL, such as "s3://bucket/sweep.zarr". It
        must be new or empty, or contain a sweep of the same spec.
    client
        A Dask client to run on, or the address of its scheduler.
    workers
        The number of worker processes to start on this machine.
    cluster
        The path of a TOML file that describes a cluster, such as a Slurm cluster. The cluster is
        started before the run, and stopped after it.
    reuse
        An existing store, or a list of them. Their cells that match cells of this sweep are copied
        instead of being sampled again.
    progress
        Whether to print messages, progress and the dashboard's URL to stderr. Cells that are not
        equilibrated are always listed there.

    Returns
    -------
    xarray.Dataset
        The finished store as a lazy dataset, as returned by `open`. A cell has the dimensions
        matrix, T_evol, composition, length, conformation and replica, and also selection and
        phylogeny if the spec sets them. Each cell has `sequences` (sequence, site), their `energy`
        (sequence) in the units of T_evol, the contact `counts` (N_seq, aa_i, aa_j), and the
        diagnostics `exact`, `equilibrated`, `rhat` and `ess`. The true matrices are in
        `epsilon_true` (matrix, aa_i, aa_j).

    Raises
    ------
    InputError
        If the spec or one of its files is invalid, or `store` contains other data.
    SweepError
        If some cells failed. The other cells are stored, and another run retries the failed ones.

    See Also
    --------
    plan : Estimate the cost before running.
    status : Report the progress of a sweep.
    analyze : Recover the matrices from the result.

    Examples
    --------
    >>> spec = tevol.Spec(grid={"matrix": "MJ2", "T_evol": [50, 80], "length": 27, "N_seq": 100})
    >>> ds = tevol.run(spec, "two.zarr", progress=False)
    >>> ds.energy.sel(T_evol=50).squeeze().shape
    (100,)
    >>> bool(ds.equilibrated.all())
    True
    """
    spec = spec if isinstance(spec, Spec) else Spec.from_toml(spec)
    client_source = ClientSource.from_options(workers, client, cluster)
    reuse_stores = [reuse] if isinstance(reuse, str | os.PathLike) else list(reuse or [])
    [dataset] = run_multiple_sweeps(
        {store: spec}, client_source, reuse=reuse_stores, progress=progress
    )
    return dataset


def run_multiple_sweeps(
    specs: Mapping[StorePath, Spec],
    client_source: ClientSource,
    *,
    reuse: Sequence[StorePath] = (),
    progress: bool = True,
) -> list[xr.Dataset]:
    """Run each of `specs`, keyed by its store, and return the finished datasets in order.

    All sweeps share one client from `client_source`. Matching cells are copied from the stores in
    `reuse`. If `progress`, messages and a progress bar are printed to stderr.
    """
    sweeps = [_SweepRun(spec, Location.from_path(store), reuse) for store, spec in specs.items()]
    console = get_stderr_console(quiet=not progress)
    for message in dict.fromkeys(message for sweep in sweeps for message in sweep.iter_messages()):
        console.print(message)
    unsampled_cell_count = sum(sweep.unsampled_cell_count for sweep in sweeps)
    total_cell_count = sum(sweep.plan.cells for sweep in sweeps)
    console.print(f"Cells to sample: {unsampled_cell_count:,} of {total_cell_count:,}.")

    def print_dashboard_url(url: str) -> None:
        """Print the dashboard's `url`, and SSH tunnel instructions if it requires a tunnel."""
        console.print(f"Dashboard: {url}")
        if tunnel_instructions := client_source.describe_ssh_tunnel(url):
            console.print(tunnel_instructions)

    if any(sweep.pending_work.cell_mask.any() for sweep in sweeps):
        task_count = sum(sweep.remaining_task_count for sweep in sweeps)
        with client_source.open_client(task_count) as executor:
            if isinstance(executor, Client) and not executor.nthreads():
                console.print("Waiting for the cluster to have a worker.")
            dashboard = DashboardConnection(executor, print_dashboard_url)
            for sweep in sweeps:
                sweep.run_pending_work(executor, dashboard, console)
    datasets = [reader.open(sweep.location) for sweep in sweeps]
    for warning in filter(None, map(describe_unequilibrated_cells, datasets)):
        get_stderr_console().print(warning)
    return datasets


def has_short_table(dataset: xr.Dataset) -> bool:
    """Return whether `dataset` has at most `MAX_RECOVERY_ROW_COUNT` (cell, N_seq) pairs.

    `tevol run` then prints its table of matrix recovery metrics, with one row per pair.
    """
    return dataset["done"].size * dataset.sizes["N_seq"] <= MAX_RECOVERY_ROW_COUNT


def is_quick_to_fit(dataset: xr.Dataset) -> bool:
    """Return whether `dataset` has at most `MAX_FITTED_SEQUENCE_COUNT` sequences to fit.

    The count is summed over all cells and all values of N_seq.
    """
    return dataset["done"].size * int(dataset["N_seq"].sum()) <= MAX_FITTED_SEQUENCE_COUNT


class _SweepRun:
    """This runs the pending work of one spec in one store."""

    def __init__(self, spec: Spec, location: Location, reuse: Sequence[StorePath]) -> None:
        """Validate `spec` and its inputs, and then initialize the store at `location`.

        The cheapest checks run first. `reuse` lists the stores to copy matching cells from.
        """
        self.grid = Grid(spec)
        self.location = location
        layout = choose_layout(self.grid)
        self.plan = Plan.from_grid(self.grid, layout)
        was_reset_by_repair = False
        if location.is_empty():
            self.plan.validate_disk_space(location, self.plan.sequences)
            self.grid.validate_thresholds()
        else:
            is_uninitialized = RootMetadata.from_location(location).arrays is None
            was_reset_by_repair = is_uninitialized and bool(location.list_directory("sequences"))
        reuse_locations = [Location.from_path(store) for store in reuse]
        if location in reuse_locations:
            raise InputError(
                f"--reuse must differ from the output store, but both are {location}; run into a "
                "new store."
            )
        self._reusable_cells = ReusableCells(reuse_locations, self.grid)
        initialize_store(location, self.grid.provenance, layout, self.grid.get_inputs())
        # The earlier repair could not verify the sampled chunks while the root or the inputs were
        # invalid, so repeat it now that they are restored.
        if was_reset_by_repair and verify_store(location, repair=True).errors_by_key:
            initialize_store(location, self.grid.provenance, layout, self.grid.get_inputs())
        self._store_id = RootMetadata.from_location(location).store_id
        self.pending_work = reader.PendingWork.from_store(
            location, reader.open(location, partial=True)
        )
        self.plan.validate_disk_space(location, self.pending_work.sequence_count)

    @property
    def remaining_task_count(self) -> int:
        """An estimate of the number of tasks that remain, which is at least 1."""
        return max(self.plan.tasks * self.pending_work.sequence_count // self.plan.sequences, 1)

    @property
    def unsampled_cell_count(self) -> int:
        """The number of cells that are neither done nor completely reusable."""
        needs_sampling = (
            self._reusable_cells.reused_sequence_counts < self.pending_work.layout.sizes["sequence"]
        )
        return int((self.pending_work.cell_mask & needs_sampling).sum())

    def iter_messages(self) -> Iterator[str]:
        """Yield messages on how the spec was interpreted, and how much work is reused."""
        yield from self.grid.iter_messages()
        if not self._reusable_cells.stores or not self.pending_work.cell_mask.any():
            return
        reused_counts = self._reusable_cells.reused_sequence_counts[self.pending_work.cell_mask]
        remaining_count = min(
            reused_counts.size * self.pending_work.layout.sizes["sequence"] - reused_counts.sum(),
            self.pending_work.sequence_count,
        )
        yield (
            f"Cells with work to reuse: {np.count_nonzero(reused_counts):,}. Sequences left to "
            f"sample: {remaining_count:,}."
        )
        if not reused_counts.any():
            yield (
                "A cell matches only with the same seed, E_c, axis values and file contents, and "
                f"a larger N_seq reuses only complete blocks of {BLOCK_SIZE:,} sequences."
            )

    def run_pending_work(
        self, executor: Client | LocalPool, dashboard: DashboardConnection, console: Console
    ) -> None:
        """Sample the unfinished cells on `executor`, and raise `SweepError` if any cell failed."""
        N_seq = self.grid.spec.grid.N_seq
        destination = tasks.Destination(
            self.location, self._store_id, N_seq, format_version(), uuid.uuid4().hex
        )
        status = SweepStatus.from_store(self.location)
        # A concurrent run may have stored more since `pending_work` was read. This run repeats
        # that work, so its progress starts from the earlier count.
        status.stored_sequence_count = self.plan.sequences - self.pending_work.sequence_count
        publisher = RunPublisher(dashboard, str(self.location), self.grid)
        monitor = SlowCellMonitor(destination.run_id)
        tracker = RunTracker(
            self.location, status, monitor.get_elapsed_seconds, publisher.publish_status
        )
        with monitor, track_stage(console, tracker.describe_progress):
            tracker.publish_status()
            jobs = iter_tile_jobs(self.grid, self.pending_work, destination, self._reusable_cells)
            Driver(executor, jobs, tracker, self.remaining_task_count, monitor).run_jobs()
            tracker.publish_status(force=True)
        dashboard.wait_for_final_poll()
        if tracker.failures:
            raise SweepError(tracker.describe_failures())
