"""Arguments and options that are common to several commands."""

from pathlib import Path
from typing import Annotated

import typer


def create_flag(name: str, help_text: str) -> typer.models.OptionInfo:
    """Create the boolean option `name`, such as "--json", with no negated form."""
    option: typer.models.OptionInfo = typer.Option(name, help=help_text)
    return option


SpecFile = Annotated[str, typer.Argument(metavar="SPEC", help="A TOML spec; see `tevol example`.")]
Store = Annotated[
    str,
    typer.Argument(metavar="STORE", help="The sweep's directory, or an s3://, gs:// or az:// URL."),
]
Json = Annotated[bool, create_flag("--json", "Print JSON.")]
Force = Annotated[bool, create_flag("--force", "Overwrite existing output files.")]
Partial = Annotated[
    bool, create_flag("--partial", "Use the finished cells of an unfinished sweep.")
]
AllowUnequilibrated = Annotated[
    bool, create_flag("--allow-unequilibrated", "Include cells that are not equilibrated.")
]
Select = Annotated[
    list[str] | None,
    typer.Option(
        "--select",
        "-s",
        metavar="NAME=VALUE",
        help="Select cells, as in T_evol=30; may be repeated.",
    ),
]
USER_ESTIMATOR_HELP = "your own as FILE.py:NAME or MODULE:NAME"
Estimators = Annotated[
    list[str] | None,
    typer.Option(
        "--estimator",
        metavar="NAME",
        help="boltzmann, neighbors, loops, pseudolikelihood, likelihood, pseudolikelihood-fields, "
        "grand-boltzmann, grand-neighbors, quasichemical, composition, composition-neighbors, or "
        f"{USER_ESTIMATOR_HELP}; may be repeated.",
        show_default="the first four, and quasichemical at a fixed composition",
    ),
]
Metrics = Annotated[
    list[str] | None,
    typer.Option(
        "--metric",
        metavar="FILE.py:NAME",
        help="Add your own metric, a function f(estimate, truth); may be repeated.",
    ),
]
Gamma = Annotated[
    float | None, typer.Option(help="Coordination number.", show_default="that of each fold")
]
ScaleMu = Annotated[bool, create_flag("--scale-mu", "Multiply μ by Γ in grand-neighbors.")]
SaveDirectory = Annotated[
    Path | None,
    typer.Option(metavar="DIRECTORY", help="Cache the fits here, and reuse cached fits."),
]
Bound = Annotated[
    bool | None,
    typer.Option(
        "--bound/--no-bound", help="Show the Cramér-Rao bound.", show_default="with a likelihood"
    ),
]
Output = Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The output file.")]
Csv = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Also write all rows to this CSV file.")
]
Workers = Annotated[
    int | None,
    typer.Option(
        help="The number of local worker processes.",
        show_default="one for each core, unless the run is short",
    ),
]
AnalysisWorkers = Annotated[
    int | None, typer.Option(help="The number of local worker processes.", show_default="threads")
]
Scheduler = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Use this Dask scheduler instead.")
]
Cluster = Annotated[
    str | None, typer.Option(metavar="FILE", help="Start the cluster that this file describes.")
]
Structures = Annotated[
    list[str], typer.Argument(help="PDB, mmCIF or BinaryCIF files, FILE:CHAIN, or directories.")
]
Corpus = Annotated[str, typer.Argument(metavar="CORPUS", help="A corpus from `tevol survey`.")]
Atoms = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="The atoms that define a contact: CA, CB, built-CB or heavy.",
        show_default="CA",
    ),
]
Cutoff = Annotated[
    float | None,
    typer.Option(
        help="The maximum distance of a contact, in Å.",
        show_default="6.5 for CA, 8 for CB, 4.5 for heavy",
    ),
]
Separation = Annotated[
    int | None,
    typer.Option(
        help="The minimum sequence separation of a contact.", show_default="2, or 3 for heavy"
    ),
]
