"""Commands that build a corpus of protein structures, and derive potentials from it."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import tevol
from tevol.cli import options, printing
from tevol.cli.options import Atoms, Corpus, Cutoff, Force, Json, Separation, create_flag
from tevol.cli.sweeps import handle_interrupt
from tevol.errors import InputError

if TYPE_CHECKING:
    import xarray as xr

_CLASS_SCHEMES_HELP = "secondary, degree, surface, torsion or burial, or several joined by +"
_TERMS_HELP = (
    "oriented, or any of contacts, fields, torsion, burial, distance, separation, direction, "
    "orientation, local, atoms, packing, ramachandran and unfolded, joined by +"
)
_RESTART_MESSAGE = "Stopped. Run the same command to start again."
Homologues = Annotated[
    list[str] | None,
    typer.Option(
        "--without-homologues-of",
        metavar="STRUCTURE",
        help="Exclude the homologues of this file or directory; may be repeated.",
    ),
]


def survey(
    structures: options.Structures,
    output: Annotated[
        str,
        typer.Option(
            "--output", "-o", metavar="CORPUS", help="A new directory, or a URL such as s3://."
        ),
    ],
    pisces: Annotated[
        str | None,
        typer.Option(
            "--pisces", "--list", metavar="FILE", help="Read only the chains in this list."
        ),
    ] = None,
    exclude: Annotated[
        str | None, typer.Option(metavar="FILE", help="PDB ids, chains or files to exclude.")
    ] = None,
    min_length: Annotated[
        int | None, typer.Option(help="The minimum chain length; Jha et al. use 80.")
    ] = None,
    max_resolution: Annotated[
        float | None, typer.Option(help="The maximum resolution in Å; Jha et al. use 1.8.")
    ] = None,
    max_r_factor: Annotated[
        float | None, typer.Option(help="The maximum R-factor; Jha et al. use 0.3.")
    ] = None,
    surface: Annotated[
        bool, create_flag("--surface", "Also measure accessible surface areas.")
    ] = False,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    cluster: options.Cluster = None,
    as_json: Json = False,
) -> None:
    """Read protein structures into a corpus."""
    from tevol.reporting.summaries import format_corpus_summary, summarize_corpus

    with handle_interrupt(_RESTART_MESSAGE):
        warnings.simplefilter("ignore", tevol.StructureRemark)  # the summary reports them
        corpus = tevol.survey(
            structures,
            output,
            pisces=pisces,
            exclude=exclude,
            min_length=min_length,
            max_resolution=max_resolution,
            max_r_factor=max_r_factor,
            surface=surface,
            workers=workers,
            client=scheduler,
            cluster=cluster,
        )
    summary = summarize_corpus(corpus)
    if as_json:
        printing.print_json(summary)
    else:
        print(*format_corpus_summary(summary), sep="\n")
    if any(skip_record["kind"] == "unreadable" for skip_record in summary["skipped"]):
        raise typer.Exit(1)


def _open_filtered_corpus(corpus_path: str, query_structures: list[str] | None) -> "xr.Dataset":
    """Open `corpus_path`, drop the homologues of `query_structures`, and print their names."""
    corpus = tevol.open_corpus(corpus_path)
    if not query_structures:
        return corpus
    filtered_corpus = tevol.without_homologues(corpus, query_structures)
    excluded_names = corpus.indexes["structure"].difference(filtered_corpus.indexes["structure"])
    printing.print_messages(f"Homologues excluded: {', '.join(excluded_names) or 'none'}.")
    return filtered_corpus


def derive(
    corpus: Corpus,
    output: options.Output,
    flavors: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="The number of flavors: 20, 60, 100 or 300.", show_default="20"
        ),
    ] = None,
    classes: Annotated[
        str | None,
        typer.Option(metavar="SCHEMES", help=f"Instead of --flavors: {_CLASS_SCHEMES_HELP}."),
    ] = None,
    estimator: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="quasichemical, pseudolikelihood or threading; or, with no classes, boltzmann, "
            "neighbors, loops, composition, composition-neighbors, or your own as FILE.py:NAME or "
            "MODULE:NAME.",
            show_default="quasichemical",
        ),
    ] = None,
    atoms: Atoms = None,
    cutoff: Cutoff = None,
    separation: Separation = None,
    terms: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAMES", help=f"Fit a sum of smooth terms, written to FILE.nc: {_TERMS_HELP}."
        ),
    ] = None,
    smoothing: Annotated[
        list[float] | None,
        typer.Option(
            help="With --terms: a smoothing multiplier to try; may be repeated.",
            show_default="0.5, 1 and 2",
        ),
    ] = None,
    weight: Annotated[
        list[str] | None,
        typer.Option(metavar="TERM=WEIGHT", help="The weight of a term; may be repeated."),
    ] = None,
    folds: Annotated[
        int | None,
        typer.Option(help="With --terms: the number of cross-validation folds.", show_default="3"),
    ] = None,
    homologues: Homologues = None,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    cluster: options.Cluster = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Derive a potential from a corpus: a contact matrix with error bars, or a sum of terms."""
    from tevol.io import output_files
    from tevol.io.atomic import write_text_files
    from tevol.io.matrix import get_estimate_paths
    from tevol.reporting import summaries

    if (output.suffix.casefold() == ".nc") != bool(terms):
        if terms:
            raise InputError(f"--output must end with .nc if --terms is passed, got {output}.")
        raise InputError(f"--output must end with .csv unless --terms is passed, got {output}.")
    if terms:
        output_files.validate_output_path(output, force=force)
    else:
        output_files.validate_matrix_output_paths(get_estimate_paths(output), force=force)
    weights = _parse_term_weights(weight) if weight else None
    with handle_interrupt(_RESTART_MESSAGE):
        potential = tevol.derive(
            _open_filtered_corpus(corpus, homologues),
            flavors=flavors,
            classes=classes,
            estimator=estimator,
            atoms=atoms,
            cutoff=cutoff,
            separation=separation,
            terms=terms or None,
            smoothing=smoothing or None,
            weights=weights,
            folds=folds,
            workers=workers,
            client=scheduler,
            cluster=cluster,
        )
    if terms:
        potential.to_netcdf(output)
        printing.print_terms(potential, use_json=as_json)
        return printing.print_messages(f"Wrote {output}.")
    write_text_files(potential.format_files(output))
    summary = summaries.summarize_potential(potential)
    if as_json:
        printing.print_json(summary)
    else:
        print(*summaries.format_potential_summary(potential, summary), sep="\n")
    return printing.print_messages(f"Wrote {', '.join(map(str, get_estimate_paths(output)))}.")


def _parse_term_weights(assignments: list[str]) -> dict[str, float]:
    """Parse the TERM=WEIGHT `assignments` of --weight. A repeated term must have equal weights."""
    from tevol.io.delimited import parse_finite_number

    weights: dict[str, float] = {}
    for assignment in assignments:
        term_name, _, weight_text = map(str.strip, assignment.casefold().partition("="))
        weight = parse_finite_number(weight_text)
        if weight is None or weights.get(term_name, weight) != weight:
            raise InputError(
                "--weight must assign one number to each term: expected TERM=NUMBER, with a finite "
                f"number and no conflicting value for the same term, got {assignment!r}."
            )
        weights.setdefault(term_name, weight)
    return weights


def choose(
    corpus: Corpus,
    output: Annotated[
        Path,
        typer.Option(
            "--output",
            "-o",
            metavar="DIRECTORY",
            help="The output directory, for the table and the two potentials.",
        ),
    ],
    rule: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ATOMS:CUTOFF",
            help="A contact rule to try; may be repeated.",
            show_default="six rules",
        ),
    ] = None,
    classes: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SCHEMES",
            help=f"Classes to try: none, {_CLASS_SCHEMES_HELP}; may be repeated.",
            show_default="four combinations",
        ),
    ] = None,
    estimator: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="An estimator to try, as in derive, including FILE.py:NAME and MODULE:NAME; "
            "may be repeated.",
            show_default="three estimators",
        ),
    ] = None,
    terms: Annotated[
        list[str] | None,
        typer.Option(metavar="NAMES", help="Also try this sum, as in derive; may be repeated."),
    ] = None,
    folds: Annotated[int, typer.Option(help="The number of cross-validation folds.")] = 5,
    homologues: Homologues = None,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    cluster: options.Cluster = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Cross-validate many potentials, and choose one for sequences and one for structures."""
    from tevol.io import output_files
    from tevol.io.atomic import write_text_files
    from tevol.potentials import cross_validation

    table_path = output / "candidates.csv"
    csv_paths = [output / "design.csv", output / "fold.csv"]
    netcdf_paths = [path.with_suffix(".nc") for path in csv_paths]
    filtered_corpus = _open_filtered_corpus(corpus, homologues)
    output_files.create_directory(output)
    for path in [table_path, *csv_paths, *(netcdf_paths if terms else [])]:
        output_files.validate_output_path(path, force=force)
    with handle_interrupt(_RESTART_MESSAGE):
        table, *best_potentials = tevol.choose(
            filtered_corpus,
            rules=rule or cross_validation.DEFAULT_CANDIDATE_RULES,
            classes=classes or cross_validation.DEFAULT_CANDIDATE_CLASSES,
            estimators=estimator or cross_validation.DEFAULT_CANDIDATE_ESTIMATORS,
            terms=terms or (),
            folds=folds,
            workers=workers,
            client=scheduler,
            cluster=cluster,
        )
    written_paths = [table_path]
    for potential, csv_path, netcdf_path in zip(
        best_potentials, csv_paths, netcdf_paths, strict=True
    ):
        if isinstance(potential, tevol.ContactPotential):
            write_text_files({csv_path: potential.format_text()})
            written_paths.append(csv_path)
            stale_path = netcdf_path
        else:
            potential.to_netcdf(netcdf_path)
            written_paths.append(netcdf_path)
            stale_path = csv_path
        if terms:  # --force must also replace an earlier result in the other format
            stale_path.unlink(missing_ok=True)
    output_files.write_table(table.round(3), table_path)
    printing.print_table(table, use_json=as_json)
    printing.print_messages(
        *(
            f"{potential.name}: {potential.about['estimator']}; {potential.description}."
            for potential in best_potentials
        ),
        f"Wrote {', '.join(map(str, written_paths))}.",
    )


def census(
    corpus: Corpus,
    classes: Annotated[
        str, typer.Option(metavar="SCHEMES", help=f"The residue classes: {_CLASS_SCHEMES_HELP}.")
    ] = "secondary",
    scale: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Print the hydrophobicity of each class instead, on this scale: a file, or an "
            "AAindex1 accession such as JOND750101.",
        ),
    ] = None,
    atoms: Atoms = None,
    cutoff: Cutoff = None,
    separation: Separation = None,
    csv: options.Csv = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Count the amino acids in each environment class, or compute each class's hydrophobicity."""
    from tevol.io import output_files
    from tevol.potentials.census import build_census_table

    output_files.validate_output_path(csv, force=force)
    table = build_census_table(
        corpus, classes, scale, atoms=atoms, cutoff=cutoff, separation=separation
    )
    output_files.write_table(table, csv)
    printing.print_table(table, use_json=as_json, decimals=2 if scale is None else 3)
