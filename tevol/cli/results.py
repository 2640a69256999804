"""Commands that analyze a sweep, and write its results as tables, reports and data files."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import tevol
from tevol.cli import options, printing
from tevol.cli.options import Estimators, Force, Json, Output, Partial, Select, Store, create_flag
from tevol.cli.sweeps import handle_interrupt

Pool = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME", help="Pool over any axis but matrix and composition; may be repeated."
    ),
]


@contextlib.contextmanager
def use_requested_cluster(
    workers: int | None, scheduler: str | None, cluster: str | None, task_count: int
) -> Iterator[None]:
    """Run the block's Dask computations on the requested `workers`, `scheduler` or `cluster`.

    If all three are None, Dask's default scheduler is used. `task_count` is the expected number of
    tasks.
    """
    if workers is None and scheduler is None and cluster is None:
        yield
        return
    import dask

    from tevol.execution.client import ClientSource

    client: Any  # always a Dask client, because one was requested
    client_source = ClientSource.from_options(workers, scheduler, cluster)
    with (
        handle_interrupt(),
        client_source.open_client(task_count) as client,
        dask.config.set(scheduler=client),
    ):
        printing.print_messages(
            f"Dashboard: {client.dashboard_link}",
            client_source.describe_ssh_tunnel(client.dashboard_link),
        )
        yield


def analyze(
    store: Store,
    estimator: Estimators = None,
    metrics: options.Metrics = None,
    select: Select = None,
    pool: Pool = None,
    attractive: Annotated[
        bool, create_flag("--attractive", "Compare only pairs with ε < 0.")
    ] = False,
    seen_at_least: Annotated[
        int, typer.Option(metavar="N", help="Compare only pairs observed at least N times.")
    ] = 1,
    bound: options.Bound = None,
    target_error: Annotated[
        float | None,
        typer.Option(
            metavar="ERROR", help="Estimate the number of sequences needed to reach this error."
        ),
    ] = None,
    gamma: options.Gamma = None,
    scale_mu: options.ScaleMu = False,
    save: options.SaveDirectory = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Also write the complete result, as .zarr or .nc.",
        ),
    ] = None,
    csv: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a row for every cell.")
    ] = None,
    full: Annotated[
        bool, create_flag("--full", "Print every row of a long table, not a summary.")
    ] = False,
    force: Force = False,
    partial: Partial = False,
    allow_unequilibrated: options.AllowUnequilibrated = False,
    workers: options.AnalysisWorkers = None,
    scheduler: options.Scheduler = None,
    cluster: options.Cluster = None,
    as_json: Json = False,
) -> None:
    """Recover each matrix from its counts, and compare it with the truth."""
    from tevol.io import output_files
    from tevol.reporting import datasets, export
    from tevol.reporting.recovery import build_recovery_table

    dataset = datasets.open_selection(store, select, partial)
    output_files.validate_output_path(csv, force=force)
    if output is not None:
        export.validate_result_path(output, force=force)
    result = tevol.analyze(
        dataset,
        estimator,
        metrics=metrics,
        pool=pool,
        attractive=attractive,
        seen_at_least=seen_at_least,
        bound=bound,
        target_error=target_error,
        gamma=gamma,
        scale_mu=scale_mu,
        save=save,
        allow_unequilibrated=allow_unequilibrated,
    )
    with use_requested_cluster(workers, scheduler, cluster, task_count=result["converged"].size):
        table = build_recovery_table(result if output is None else result.load())
    output_files.write_table(table, csv)
    if output is not None:
        with warnings.catch_warnings(action="ignore"):  # the table's footnotes repeat them
            tevol.export(result, output, force=force)
    if as_json:
        printing.print_json(table.to_dict("records"))
    else:
        printing.print_recovery(table, include_T_eff=bool(pool), full=full)
    printing.print_messages(
        *datasets.get_dataset_warnings(dataset), f"Wrote {output}." if output else ""
    )


def report(
    store: Store,
    output: Output = Path("report.html"),
    estimator: Estimators = None,
    metrics: options.Metrics = None,
    select: Select = None,
    bound: options.Bound = None,
    gamma: options.Gamma = None,
    scale_mu: options.ScaleMu = False,
    folding: Annotated[bool, typer.Option(help="Test whether the sequences fold.")] = True,
    save: options.SaveDirectory = None,
    force: Force = False,
    partial: Partial = False,
) -> None:
    """Write one HTML page of a sweep's plots and tables."""
    report_options: dict[str, Any] = {
        "bound": bound,
        "gamma": gamma,
        "scale_mu": scale_mu,
        "save": save,
        "select": select,
        "folding": folding,
        "force": force,
        "partial": partial,
    }
    tevol.write_report(store, output, estimator, metrics=metrics, **report_options)
    printing.print_messages(f"Wrote {output}.")


def export(
    store: Store,
    output: Output,
    variable: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="For CSV or NetCDF: a variable such as counts or epsilon_true, or epsilon or "
            "stderr for the estimate, or a metric such as error; may be repeated.",
        ),
    ] = None,
    estimator: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help=f"As in analyze, or {options.USER_ESTIMATOR_HELP}.",
            show_default="pseudolikelihood",
        ),
    ] = None,
    metrics: options.Metrics = None,
    select: Select = None,
    gamma: options.Gamma = None,
    scale_mu: options.ScaleMu = False,
    save: options.SaveDirectory = None,
    force: Force = False,
    partial: Partial = False,
    allow_unequilibrated: options.AllowUnequilibrated = False,
) -> None:
    """Write a selection as FASTA (.fasta, .fasta.gz), CSV (.csv) or NetCDF (.nc)."""
    export_options: dict[str, Any] = {
        "estimator": estimator,
        "gamma": gamma,
        "scale_mu": scale_mu,
        "select": select,
        "save": save,
        "force": force,
        "partial": partial,
        "allow_unequilibrated": allow_unequilibrated,
    }
    written_paths = tevol.export(store, output, variable, metrics=metrics, **export_options)
    printing.print_messages(f"Wrote {', '.join(map(str, written_paths))}.")
