"""Commands that plan and run a sweep, and check the progress and integrity of its store."""

import contextlib
import logging
import time
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

import tevol
from tevol.cli import printing
from tevol.cli.options import Cluster, Json, Scheduler, SpecFile, Store, Workers, create_flag
from tevol.errors import InputError

if TYPE_CHECKING:
    from rich.text import Text

    from tevol.sweep.status import SweepStatus

# The character and the Rich style of each `CellState`, indexed by its value.
_STATE_SYMBOLS = [
    (" ", ""),
    ("#", "green"),
    (".", "dim"),
    ("+", "blue"),
    ("?", "yellow"),
    ("X", "red"),
]
_MAX_LISTED_ERROR_COUNT = 20


@contextlib.contextmanager
def handle_interrupt(
    interrupt_message: str = "Stopped. Finished work is stored; run the same command to resume.",
) -> Iterator[None]:
    """Print `interrupt_message` and exit with status 130 on Ctrl-C or a batch system's SIGTERM.

    The block unwinds first, so that no worker jobs are left running.
    """
    logging.disable(logging.ERROR)  # Dask logs tracebacks for errors that tevol reports in one line
    try:
        yield
    except KeyboardInterrupt:
        printing.print_messages(interrupt_message)
        raise typer.Exit(130) from None
    finally:
        logging.disable(logging.NOTSET)


def example(
    name: Annotated[str, typer.Argument(help="quick, table2 or convergence.")] = "quick",
) -> None:
    """Print a commented spec."""
    from tevol.sweep.examples import read_example_spec

    print(read_example_spec(name), end="")


def plan(spec: SpecFile, as_json: Json = False) -> None:
    """Validate a spec, and estimate the cost of its sweep."""
    parsed_spec = tevol.Spec.from_toml(spec)  # rejects an invalid spec before the slow imports
    costs: Any = tevol.plan(parsed_spec).to_dict()
    if as_json:
        printing.print_json(costs)
    else:
        printing.print_plan(costs)


def run(
    spec: SpecFile,
    store: Store,
    workers: Workers = None,
    scheduler: Scheduler = None,
    cluster: Cluster = None,
    reuse: Annotated[
        list[str] | None,
        typer.Option(metavar="OLD", help="Copy finished work from this store; may be repeated."),
    ] = None,
) -> None:
    """Run a sweep, or resume it, and print its recovery table."""
    parsed_spec = tevol.Spec.from_toml(spec)  # rejects an invalid spec before the slow imports
    from tevol.analysis.pipeline import select_default_estimators
    from tevol.estimators.registry import DEFAULT_ESTIMATOR
    from tevol.reporting.recovery import build_recovery_table
    from tevol.sweep.runner import has_short_table, is_quick_to_fit

    with handle_interrupt():
        dataset = tevol.run(
            parsed_spec, store, client=scheduler, workers=workers, cluster=cluster, reuse=reuse
        )
    if not has_short_table(dataset):
        printing.print_messages("Finished. `tevol analyze` prints the recovery table.")
        return
    closed_form_only = not is_quick_to_fit(dataset)
    warnings.filterwarnings("ignore", ".*copies")  # tevol.run already warned of duplicate cells
    estimators = select_default_estimators(dataset, closed_form_only=closed_form_only)
    printing.print_recovery(build_recovery_table(tevol.analyze(dataset, estimators, bound=False)))
    if parsed_spec.E_c is None:
        estimator_text = f"{DEFAULT_ESTIMATOR} and " if closed_form_only else ""
        printing.print_messages(f"`tevol analyze` adds {estimator_text}the bound on the error.")


def status(
    store: Store,
    watch: Annotated[bool, create_flag("--watch", "Draw the grid, until the sweep ends.")] = False,
    as_json: Json = False,
) -> None:
    """Show the progress of a sweep."""
    from tevol.sweep.status import format_cell_list, format_unequilibrated_warning

    if watch and as_json:
        raise InputError("--watch and --json are mutually exclusive; pass only one.")
    if watch:
        return _watch_status(store)
    summary = tevol.status(store)
    if as_json:
        return printing.print_json(summary.to_dict())
    print(f"Cells done: {summary.done:,} of {summary.cells:,}")
    print(f"Sequences stored: {summary.sequences_stored:,} of {summary.sequences:,}")
    if summary.failed:
        print(
            "Failed in the latest run:",
            *format_cell_list(summary.failed, len(summary.failed)),
            sep="\n  ",
        )
    if summary.done:
        print(
            format_unequilibrated_warning(summary.unequilibrated)
            or "Every finished cell is equilibrated."
        )
    return None


def _watch_status(store: str) -> None:
    """Poll `store` and display the grid of cell states, until every cell is done or has failed."""
    from rich.live import Live

    from tevol.progress import EscapingConsole
    from tevol.sweep.status import CellState, RateEstimator, SweepStatus

    console = EscapingConsole()
    rate_estimator = RateEstimator()
    previous_stored_count = None
    poll_seconds = 0.0
    with Live(console=console, auto_refresh=False, transient=not console.is_terminal) as live:
        while True:
            start_time = time.monotonic()
            sweep_status = SweepStatus.from_store(store)
            status_text = _render_status(
                sweep_status,
                rate_estimator.describe_rate(sweep_status),
                console.width,
                console.height,
            )
            is_finished = (
                sweep_status.done_count + sweep_status.count_cells(CellState.failed)
                == sweep_status.cell_count
            )
            if console.is_terminal:
                live.update(status_text, refresh=True)
            elif sweep_status.stored_sequence_count != previous_stored_count or is_finished:
                console.print(status_text, soft_wrap=True)
            if is_finished:
                return
            previous_stored_count = sweep_status.stored_sequence_count
            # Scale the interval with the duration of a poll, to limit the load on a shared file
            # system. Use the shorter of the last two, because one slow poll may be an outage.
            previous_poll_seconds = poll_seconds
            poll_seconds = time.monotonic() - start_time
            time.sleep(max(2, 5 * min(previous_poll_seconds, poll_seconds)))


def _render_status(sweep_status: "SweepStatus", rate_text: str, width: int, height: int) -> "Text":
    """Render `sweep_status` as a legend and a grid, for a terminal of `width` by `height`."""
    from rich.text import Text

    from tevol.sweep.status import CellState

    text = Text(
        f"{sweep_status.stored_sequence_count:,} of {sweep_status.sequence_count:,} sequences; "
        f"{rate_text}.\n"
    )
    for state in list(CellState)[1:]:
        text.append(*_STATE_SYMBOLS[state])
        text.append(f" {sweep_status.count_cells(state):,} {state.name}  ")
    # The first two dimensions, matrix and T_evol, index the rows.
    column_dims = [dim for dim, labels in list(sweep_status.labels.items())[2:] if len(labels) > 1]
    if column_dims:
        text.append(f"\nAcross: {', then '.join(column_dims)}")
    state_grid, row_labels = sweep_status.downsample_states(
        max(height - 13, 5), max(width - 28, 10)
    )
    for row_label, row_states in zip(row_labels, state_grid, strict=True):
        text.append(f"\n{row_label[-26:]:>26} ")
        for state in row_states:
            text.append(*_STATE_SYMBOLS[state])
    for state in (CellState.failed, CellState.unequilibrated):
        for cell_label in sweep_status.format_cells(state)[:4]:
            text.append(f"\n{state.name}: {cell_label}")
    return text


def verify(
    store: Annotated[str, typer.Argument(metavar="STORE", help="A sweep or a corpus.")],
    repair: Annotated[
        bool, create_flag("--repair", "Mark lost work, so that the next run recomputes it.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Read all finished work, and find the chunks that are missing, damaged or foreign."""
    result = tevol.verify(store, repair=repair)
    if as_json:
        printing.print_json(result.to_dict())
    else:
        print(f"Files checked: {result.checked:,}. Faults: {len(result.faults):,}.")
        for chunk_key, error_type in list(result.faults.items())[:_MAX_LISTED_ERROR_COUNT]:
            print(f"  {error_type}: {chunk_key}")
    if result.faults and not repair:
        raise typer.Exit(1)
