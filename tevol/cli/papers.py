"""Subcommands of `tevol reproduce`, which reproduce the results of published papers."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from tevol.cli import options, printing
from tevol.cli.options import Force, Output
from tevol.cli.sweeps import handle_interrupt

StoresDirectory = Annotated[
    Path,
    typer.Option(metavar="DIRECTORY", help="The directory in which sweeps are stored and resumed."),
]


def lattice(
    output: Output = Path("lattice.html"),
    stores: StoresDirectory = Path("lattice-sweeps"),
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    cluster: options.Cluster = None,
    force: Force = False,
) -> None:
    """Reproduce Tiana, Colombo, Provasi and Broglia (2004)."""
    from tevol.papers.lattice.sections import build_lattice_page

    _write_paper_page(
        partial(build_lattice_page, stores), output, (workers, scheduler, cluster), force=force
    )


def evolution(
    output: Output = Path("evolution.html"),
    stores: StoresDirectory = Path("evolution-sweeps"),
    jacquin: Annotated[
        Path | None,
        typer.Option(
            metavar="DIRECTORY",
            help="A directory with coord10000.dat.gz and S_A_alignment.fasta.gz.",
        ),
    ] = None,
    families: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Show this result of infer --families instead of the built-in one."
        ),
    ] = None,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    cluster: options.Cluster = None,
    force: Force = False,
) -> None:
    """Show how selection for folding and common descent change the recovered energies."""
    from tevol.papers.evolution.sections import build_evolution_page

    build_page = partial(build_evolution_page, stores, jacquin, families)
    _write_paper_page(build_page, output, (workers, scheduler, cluster), force=force)


def _write_paper_page(
    build_page: Callable[..., Any],
    output_path: Path,
    client_options: tuple[Any, ...],
    *,
    force: bool,
) -> None:
    """Run the sweeps of `build_page`, and write its HTML page to `output_path`.

    `client_options` is (workers, scheduler, cluster), which selects where the sweeps run.
    """
    from tevol.execution.client import ClientSource
    from tevol.reporting.page import validate_page_path

    validate_page_path(output_path, force=force)
    with handle_interrupt():
        client_source = ClientSource.from_options(*client_options)
        page = build_page(client_source.open_client, printing.print_messages)
        page.write_html(output_path)
    printing.print_messages(f"Wrote {output_path}.")


def proteins(
    corpus: options.Corpus,
    output: Output = Path("proteins.html"),
    table4: Annotated[
        str | None,
        typer.Option(
            metavar="DIRECTORY", help="The structures of Table IV, in files such as 7rsa.pdb."
        ),
    ] = None,
    decoys: Annotated[
        list[str] | None,
        typer.Option(
            metavar="DIRECTORY", help="A decoy set for Table VI, as in rank; may be repeated."
        ),
    ] = None,
    force: Force = False,
) -> None:
    """Reproduce Jha, Vishveshwara and Banavar (2010)."""
    from tevol.papers.proteins.sections import build_proteins_page
    from tevol.reporting.page import validate_page_path

    validate_page_path(output, force=force)
    build_proteins_page(corpus, table4, decoys or [], printing.print_messages).write_html(output)
    printing.print_messages(f"Wrote {output}.")
