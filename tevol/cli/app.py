"""Register the commands, and run the program with its signal and error handling.

Each command imports its dependencies when it runs, which keeps `--help` fast. Typer derives the
names of commands and options from the names of the functions and their parameters.
"""

import atexit
import contextlib
import copy
import errno
import gc
import os
import signal
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

import tevol
from tevol.cli import corpora, folding, infer, papers, printing, results, scoring, sweeps
from tevol.errors import InputError, StorageError, SweepError
from tevol.terminal import escape_standard_streams

_DISK_WRITE_ERRNOS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS}

_COMMANDS_BY_HEADING: dict[str, list[Callable[..., None]]] = {
    "Run a sweep": [sweeps.example, sweeps.plan, sweeps.run, sweeps.status, sweeps.verify],
    "Use its results": [results.analyze, results.report, results.export],
    "Test folding": [folding.folding, folding.thread, folding.threshold, folding.enumerate_],
    "Get energies from real data": [
        infer.infer,
        corpora.survey,
        corpora.census,
        corpora.derive,
        corpora.choose,
    ],
    "Use a potential": [scoring.score, scoring.rank, scoring.mutate, scoring.potentials],
}


class SectionedGroup(TyperGroup):
    """A command group whose help lists commands by heading, without truncating their summaries."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """Write the command names and summaries to `formatter`, in one section per heading."""
        name_width = max(map(len, self.commands))
        rows_by_heading = defaultdict(list)
        for name, command in self.commands.items():
            heading = getattr(command, "rich_help_panel", None) or "Commands"
            summary = (command.help or "").partition("\n\n")[0]
            rows_by_heading[heading].append((name.ljust(name_width), summary))
        for heading, rows in rows_by_heading.items():
            with formatter.section(heading):
                formatter.write_dl(rows)


app = typer.Typer(
    cls=SectionedGroup,
    help="How well can amino-acid contact energies be recovered from contact statistics?",
    epilog="To start: tevol example > sweep.toml; tevol run sweep.toml sweep.zarr",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class TevolCommand(TyperCommand):
    """A command that reports progress, and rejects conflicting values of a single-valued option.

    By default, Typer would silently use the last value.
    """

    def invoke(self, ctx: Any) -> Any:
        """Run the command with progress reporting, which is silent under --watch."""
        from tevol.progress import track_operation

        with track_operation(ctx.command_path, quiet=ctx.params.get("watch", False)):
            return super().invoke(ctx)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parse `args`, and raise InputError if a single-valued option has conflicting values."""
        values_by_option = self._parse_repeated_options(ctx, list(args))
        remaining_args = super().parse_args(ctx, args)
        for option in self.params:
            if not isinstance(option, TyperOption) or option.multiple:
                continue
            values = list(dict.fromkeys(values_by_option.get(option.name or "", [])))
            if len({option.process_value(ctx, value) for value in values}) < 2:
                continue
            if option.secondary_opts:
                raise InputError(
                    f"{option.opts[0]} and {option.secondary_opts[0]} are mutually exclusive; "
                    "pass only one."
                )
            raise InputError(
                f"{option.opts[0]} takes one value, got {' and '.join(values)}; pass only one."
            )
        return remaining_args

    def _parse_repeated_options(self, ctx: Any, args: list[str]) -> dict[str, Any]:
        """Parse `args` as if every option were repeatable, and return the values by name."""
        lenient_command = copy.copy(self)
        lenient_command.params = [copy.copy(param) for param in self.params]
        for param in lenient_command.params:
            param.multiple = True
        return lenient_command.make_parser(ctx).parse_args(args)[0]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"tevol {tevol.__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Declare the option --version, which Typer handles before any command."""


for _heading, _commands in _COMMANDS_BY_HEADING.items():
    for _command in _commands:
        _command_name = _command.__name__.removesuffix("_")
        app.command(_command_name, cls=TevolCommand, rich_help_panel=_heading)(_command)

_reproduce_app = typer.Typer(
    cls=SectionedGroup,
    help="Reproduce a paper's tables and figures, beside the published values.",
    no_args_is_help=True,
)
_reproduce_app.command(cls=TevolCommand)(papers.lattice)
_reproduce_app.command(cls=TevolCommand)(papers.evolution)
_reproduce_app.command(cls=TevolCommand)(papers.proteins)
app.add_typer(_reproduce_app, name="reproduce", rich_help_panel="Check against the papers")


@contextlib.contextmanager
def _treat_sigterm_as_interrupt() -> Iterator[None]:
    """Raise KeyboardInterrupt on SIGTERM and SIGHUP.

    The command then unwinds, which removes its temporary files, and Typer exits with status 130.
    """
    # SIGHUP is sent when a connection drops. If nohup has set it to be ignored, it stays ignored.
    signal_names = ["SIGTERM", "SIGHUP"] if hasattr(signal, "SIGHUP") else ["SIGTERM"]
    signal_numbers = [signal.Signals[name] for name in signal_names]
    previous_handlers = {number: signal.getsignal(number) for number in signal_numbers}
    for signal_number, handler in previous_handlers.items():
        if signal_number == signal.SIGTERM or handler == signal.SIG_DFL:
            signal.signal(signal_number, signal.default_int_handler)
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


@contextlib.contextmanager
def _translate_disk_errors() -> Iterator[None]:
    """Convert an unhandled disk write error, such as on a redirected stdout, to StorageError.

    A broken pipe exits with status 1 and no message.
    """
    try:
        try:
            yield
        finally:
            print(end="", flush=True)
    except OSError as error:
        if error.errno not in (*_DISK_WRITE_ERRNOS, errno.EPIPE):
            raise
        with contextlib.suppress(OSError):
            sys.stdout.close()  # otherwise Python flushes it again at exit, and prints an error
        if error.errno == errno.EPIPE:  # the reader, such as `head`, has closed the pipe
            sys.exit(1)
        raise StorageError(
            f"Cannot write {error.filename or 'the output'}: {error.strerror}."
        ) from None


@escape_standard_streams()
def main() -> None:
    """Run the command in `sys.argv`, and convert expected errors to messages and exit statuses."""
    # Cells already run in parallel, and their matrices are too small to gain from BLAS threads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    printing.printed_warnings.clear()
    try:
        with (
            _treat_sigterm_as_interrupt(),
            _translate_disk_errors(),
            printing.print_warnings_as_messages(),
        ):
            app(prog_name="tevol")
    except MemoryError:
        printing.print_messages("Out of memory; increase the memory limit, or use less data.")
        sys.exit(1)
    except (InputError, SweepError) as error:
        printing.print_messages(str(error))
        sys.exit(1 if isinstance(error, SweepError) else 2)


def run_program() -> None:
    """Run `main` as the entry point of a process, with optimizations of start-up and exit."""
    # Imports allocate many objects and little garbage, so frequent collections are wasted.
    gc.set_threshold(100_000)
    try:
        main()
    except SystemExit as system_exit:
        if system_exit.code == 130:
            # A normal exit would wait for any thread that is running a kernel or starting workers.
            atexit._run_exitfuncs()
            os._exit(130)
        raise
    finally:
        gc.freeze()  # exclude all objects from the final collection at exit
