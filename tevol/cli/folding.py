"""Commands that test whether lattice sequences fold."""

from pathlib import Path
from typing import Annotated, Any

import typer

import tevol
from tevol.cli import options, printing, results
from tevol.cli.options import Force, Json, create_flag
from tevol.errors import InputError

_MATRIX_HELP = "gaussian:SEED, MJ, MJ2, MJ96, an AAindex3 accession or a file."
_STANDARDIZED_MESSAGE = (
    "The matrix is shifted and scaled to mean 0 and sd 30; --no-standardize keeps its units."
)
Standardize = Annotated[bool, typer.Option(help="Scale the matrix to mean 0 and sd 30.")]
T_Fold = Annotated[
    float | None,
    typer.Option(
        "--T-fold",
        help="The temperature of P_nat.",
        show_default="the matrix's sd, unless a sweep sets it",
    ),
]
CompetitorSampleSize = Annotated[
    int | None,
    typer.Option(
        metavar="N",
        help="Sample N competing folds.",
        show_default="all up to 27 residues, or 36 in a plane; otherwise 10000",
    ),
]
Competitors = Annotated[
    str | None,
    typer.Option(
        metavar="FILE", help="The competing folds, with one line of moves or coordinates for each."
    ),
]


def enumerate_(
    box: Annotated[
        str, typer.Argument(help="The side lengths, such as 3x3x3, or 6x6 for the plane.")
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="Write one line of moves for each fold."
        ),
    ] = None,
    sample: Annotated[
        int | None,
        typer.Option(metavar="N", help="Sample N folds instead, from a box of any size."),
    ] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Count the compact folds of a box, up to symmetry, and write them out."""
    from tevol.io import output_files

    output_files.validate_output_path(output, force=force)
    folds = tevol.enumerate_folds(box, sample=sample)
    if output is not None:
        output_files.write_text(
            "".join(f"{moves}\n" for moves in folds["moves"].to_numpy()), output
        )
    summary = {
        "folds": folds.sizes["fold"],
        "exact": sample is None,
        **folds.attrs,
        "residues": folds.sizes["site"],
        "contacts": folds.sizes["contact"],
    }
    if as_json:
        printing.print_json(summary)
        return
    label = "Draws, which may repeat" if sample else f"Folds, up to {folds.symmetries} symmetries"
    print(label + ": {folds:,}, of {residues} residues and {contacts} contacts".format(**summary))


def threshold(
    matrix: Annotated[str, typer.Argument(help=_MATRIX_HELP)],
    length: Annotated[int, typer.Option(help="The chain length.")],
    composition: Annotated[str, typer.Option(help="free, uniform, natural or a file.")] = "free",
    planar: Annotated[bool, create_flag("--planar", "Use the square lattice.")] = False,
    standardize: Standardize = True,
    as_json: Json = False,
) -> None:
    """Estimate E_c, the energy below which no competing fold is expected by chance."""
    result = tevol.threshold(matrix, length, composition, planar=planar, standardize=standardize)
    if result.attrs["standardized"]:
        printing.print_messages(_STANDARDIZED_MESSAGE)
    if as_json:
        printing.print_json({"E_c": result.E_c, **result._asdict(), **result.attrs})
    else:
        print(
            f"E_c = {result.E_c:g}: {result.z_c:.3g} times an sd of {result.sd:.4g}, below a mean "
            f"of {result.mean:.4g}"
        )


def thread(
    fasta: Annotated[str, typer.Argument(help="Sequences, in any format that infer reads.")],
    conformation: Annotated[
        str,
        typer.Option(metavar="FILE", help="The native fold: a file, or a number with --length."),
    ],
    matrix: Annotated[str, typer.Option(metavar="NAME", help=_MATRIX_HELP)],
    length: Annotated[
        int | None, typer.Option(help="The chain length of a numbered conformation.")
    ] = None,
    T_fold: T_Fold = None,
    sample: CompetitorSampleSize = None,
    competitors: Competitors = None,
    standardize: Standardize = True,
    csv: options.Csv = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Compute each sequence's native rank, gap, z and P_nat among the compact folds."""
    from tevol.io import output_files

    output_files.validate_output_is_not_input(
        csv, fasta, conformation, matrix, str(competitors or "")
    )
    output_files.validate_output_path(csv, force=force)
    is_fold_number = conformation.isdecimal() and not Path(conformation).exists()
    native = int(conformation) if is_fold_number else conformation
    table = tevol.thread_fasta(
        fasta,
        native,
        matrix,
        length=length,
        standardize=standardize,
        T_fold=T_fold,
        sample=sample,
        competitors=competitors,
    )
    output_files.write_table(table, csv)
    printing.print_table(table, use_json=as_json, decimals=3)
    fold_type = "compact folds in the plane" if table.attrs["planar"] else "compact folds"
    competitor_count = table.attrs["competitors"]
    if competitors:
        competitors_text = f"the {competitor_count:,} other folds of {competitors}, and no more"
    elif table.attrs["exact"]:
        competitors_text = f"all {competitor_count:,} other {fold_type}"
    else:
        competitors_text = (
            f"only {competitor_count:,} of the {fold_type}, so rank and gap refer to that sample, "
            "and P_nat is reported only with --sample; `folds` allows for the unsampled folds"
        )
    if table.attrs["standardized"]:
        printing.print_messages(_STANDARDIZED_MESSAGE)
    printing.print_messages(
        f"T_fold is {table.attrs['T_fold']:.4g}. The competitors are {competitors_text}.",
        f"{table['folds'].sum():,} of {table['folds'].count():,} sequences fold.",
    )


def folding(
    store: options.Store,
    select: options.Select = None,
    refold: Annotated[
        bool, create_flag("--refold", "Test the estimates instead; --estimator implies it.")
    ] = False,
    estimator: options.Estimators = None,
    sequences: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="The maximum number of sequences to test in each cell.",
            show_default="10000; 1000 to refold",
        ),
    ] = None,
    T_fold: T_Fold = None,
    sample: CompetitorSampleSize = None,
    competitors: Competitors = None,
    save: options.SaveDirectory = None,
    csv: options.Csv = None,
    force: Force = False,
    partial: options.Partial = False,
    allow_unequilibrated: options.AllowUnequilibrated = False,
    workers: options.AnalysisWorkers = None,
    scheduler: options.Scheduler = None,
    cluster: options.Cluster = None,
    as_json: Json = False,
) -> None:
    """Compute the fraction of a sweep's sequences that fold, and the onset of folding."""
    from tevol.io import output_files
    from tevol.reporting import datasets
    from tevol.reporting import folding as folding_tables

    refold = refold or bool(estimator)
    if refold and T_fold is not None:
        raise InputError(
            f"--T-fold {T_fold:g} applies only to P_nat, which refolding does not compute; "
            "omit --T-fold."
        )
    dataset = datasets.open_selection(store, select, partial)
    output_files.validate_output_path(csv, force=force)
    folding_options: dict[str, Any] = {
        "sample": sample,
        "allow_unequilibrated": allow_unequilibrated,
        "competitors": competitors,
    }
    if sequences is not None:
        folding_options["sequences"] = sequences
    if refold:
        result = tevol.refolding(dataset, estimator=estimator, save=save, **folding_options)
    else:
        result = tevol.folding(dataset, T_fold=T_fold, **folding_options)
    with results.use_requested_cluster(
        workers, scheduler, cluster, task_count=dataset["done"].size
    ):
        cell_table = folding_tables.build_folding_table(result, dataset)
    if not cell_table["done"].any():
        raise InputError(
            f"None of the {dataset['done'].size:,} selected cells of the store is finished; resume "
            "the sweep with `tevol run`, or change --select."
        )
    output_files.write_table(cell_table, csv)

    metric_names = (
        ["refolded", "refolded_stderr", "tested"] if refold else folding_tables.FOLDING_METRIC_NAMES
    )
    median_table = folding_tables.compute_folding_medians(cell_table, metric_names)
    median_table["T_evol"] = median_table["T_evol"].map("{:g}".format)
    printing.print_table(cell_table if as_json else median_table, use_json=as_json, decimals=3)
    if not as_json:
        printing.print_messages("Each row is the median over its conformations and replicas.")
    if refold:
        printing.print_messages(folding_tables.REFOLDING_DESCRIPTION)
    elif not as_json:
        onset_table = folding_tables.build_onset_table(cell_table, dataset)
        print()
        printing.print_table(onset_table)
        printing.print_messages(
            folding_tables.describe_folding_criterion(dataset, competitors, sample),
            *folding_tables.describe_onset_agreement(onset_table),
        )
    printing.print_messages(*datasets.get_dataset_warnings(dataset))
