"""Commands that list potentials, and use them to score structures, decoys and mutations."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import tevol
from tevol.cli import options, printing
from tevol.cli.options import Atoms, Cutoff, Force, Json, Separation
from tevol.errors import InputError

if TYPE_CHECKING:
    import pandas as pd


def _create_potential_option(default_name: str) -> Any:
    """Create the repeatable --potential option, with `default_name` shown as its default."""
    return typer.Option(
        "--potential",
        "-p",
        metavar="NAME",
        help="A file, one of `tevol potentials`, MJ96 or an AAindex3 accession; may be repeated.",
        show_default=default_name,
    )


def score(
    structures: options.Structures,
    potential: Annotated[list[str] | None, _create_potential_option("design")] = None,
    shuffles: Annotated[
        int, typer.Option(metavar="N", help="Compare with N shuffles of the sequence.")
    ] = 0,
    seed: Annotated[int, typer.Option(help="The random seed of the shuffles.")] = 0,
    atoms: Atoms = None,
    cutoff: Cutoff = None,
    separation: Separation = None,
    csv: options.Csv = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Compute each structure's energy, and its z-score against shuffles. For decoys, see rank."""
    from tevol.io import output_files
    from tevol.structures.warning_counts import READ_WARNING_DESCRIPTIONS

    loaded_potentials = _load_and_describe_potentials(
        potential or ["design"], atoms=atoms, cutoff=cutoff, separation=separation
    )
    output_files.validate_output_path(csv, force=force)
    table = tevol.score(structures, loaded_potentials, shuffles=shuffles, seed=seed)
    output_files.write_table(table, csv)
    printed_table = (
        table if as_json else table.drop(columns=list(READ_WARNING_DESCRIPTIONS), errors="ignore")
    )
    printing.print_table(printed_table, use_json=as_json)
    _exit_if_structure_skipped(table)


def rank(
    models: Annotated[
        list[str],
        typer.Argument(
            help="Directories, each with a native and its models; with --native, any models."
        ),
    ],
    potential: Annotated[list[str] | None, _create_potential_option("oriented")] = None,
    native: Annotated[
        str | None, typer.Option(metavar="FILE", help="The native structure.")
    ] = None,
    quality: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="A table of each file's quality, such as its GDT-TS."),
    ] = None,
    atoms: Atoms = None,
    cutoff: Cutoff = None,
    separation: Separation = None,
    csv: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a row for every model.")
    ] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Rank a native structure among its decoys, beside a baseline that only counts contacts."""
    from tevol.io import output_files

    loaded_potentials = _load_and_describe_potentials(
        potential or ["oriented"], atoms=atoms, cutoff=cutoff, separation=separation
    )
    output_files.validate_output_path(csv, force=force)
    ranking = tevol.rank(models, loaded_potentials, native=native, quality=quality)
    target_table, model_table = ranking
    output_files.write_table(model_table, csv)
    printing.print_table(target_table, use_json=as_json)
    if not as_json and target_table["target"].nunique() > 1:
        print()
        printing.print_table(ranking.over_targets)
    _exit_if_structure_skipped(model_table)


def mutate(
    structure: Annotated[str, typer.Argument(help="A PDB or mmCIF file, or FILE:CHAIN.")],
    mutations: Annotated[
        list[str] | None,
        typer.Argument(
            help="Such as A63G, B:A63G in chain B, or A63G+K65E together.",
            show_default="every substitution",
        ),
    ] = None,
    mutation_list_path: Annotated[
        Path | None,
        typer.Option("--list", metavar="FILE", help="Read the mutations from a list or a table."),
    ] = None,
    potential: Annotated[
        str,
        typer.Option(
            "--potential",
            "-p",
            metavar="NAME",
            help="One of `tevol potentials`, MJ96, an AAindex3 accession, or a file. The matrix "
            "of `tevol infer` is used with its site fields.",
        ),
    ] = "oriented",
    atoms: Atoms = None,
    cutoff: Cutoff = None,
    separation: Separation = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw a heat map: .png, .pdf or .svg.")
    ] = None,
    csv: options.Csv = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Compute the change in energy for mutations of a structure. Positive is destabilizing."""
    from tevol.io import output_files

    if mutations and mutation_list_path:
        raise InputError(
            f"Pass the mutations as arguments or with --list, not both; got {len(mutations)} "
            f"argument(s) and --list {mutation_list_path}."
        )
    if plot and plot.suffix.casefold() not in (".png", ".pdf", ".svg"):
        raise InputError(f"--plot must end with .png, .pdf or .svg, got {plot}.")
    [loaded_potential] = _load_and_describe_potentials(
        [potential], atoms=atoms, cutoff=cutoff, separation=separation
    )
    for output_path in (csv, plot):
        output_files.validate_output_is_not_input(
            output_path, str(mutation_list_path or ""), structure, potential
        )
        output_files.validate_output_path(output_path, force=force)
    table = tevol.mutate(
        structure, " ".join(mutations) if mutations else mutation_list_path, loaded_potential
    )
    output_files.write_table(table, csv)
    if plot:
        import matplotlib

        matplotlib.use("agg")
        title = f"{structure}, under {loaded_potential.name}"
        output_files.write_figure(tevol.plot.mutations(table, title=title).figure, plot)
    if as_json or mutations or mutation_list_path or not (csv or plot):
        printing.print_table(table if as_json else table[["mutation", "delta_E"]], use_json=as_json)
    else:
        paths_text = " and ".join(str(path) for path in (csv, plot) if path)
        site_count = table["site"].nunique()
        print(f"Scanned {len(table):,} substitutions at {site_count:,} sites: {paths_text}")


def _load_and_describe_potentials(names: list[str], **rule_options: Any) -> list[Any]:
    """Load each distinct potential in `names`, and print its description and source to stderr."""
    loaded_potentials = [
        tevol.load_potential(name, **rule_options) for name in dict.fromkeys(names)
    ]
    for potential in loaded_potentials:
        source = f" {potential.about['source']}." if "source" in potential.about else ""
        printing.print_messages(f"{potential.name}: {potential.description}.{source}")
    return loaded_potentials


def _exit_if_structure_skipped(table: "pd.DataFrame") -> None:
    """Exit with status 1 if the attrs of `table` record a skipped structure."""
    if table.attrs["skipped"]:
        raise typer.Exit(1)


def potentials(
    name: Annotated[
        str | None, typer.Argument(help="The potential to print: a built-in name, or FILE.nc.")
    ] = None,
    as_json: Json = False,
) -> None:
    """List the built-in potentials, or print one."""
    from tevol.potentials.loading import (
        list_built_in_potentials,
        read_built_in_text,
        resolve_built_in_name,
    )

    if name is None:
        printing.print_table(list_built_in_potentials(), use_json=as_json, decimals=1)
    elif name.casefold().endswith(".nc"):
        printing.print_terms(tevol.load_potential(name), use_json=as_json)
    else:
        potential = tevol.load_potential(resolve_built_in_name(name))
        if isinstance(potential, tevol.ContactPotential):
            print(read_built_in_text(potential.name), end="")
        else:
            printing.print_terms(potential, use_json=as_json)
