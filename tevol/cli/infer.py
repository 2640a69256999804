"""The `infer` command, which fits a contact matrix to one alignment or to many families."""

from pathlib import Path
from typing import Annotated, Any

import typer

import tevol
from tevol.cli import options, printing
from tevol.cli.options import USER_ESTIMATOR_HELP, Force, Json, Output, create_flag
from tevol.errors import InputError

# The default of --estimator repeats `registry.DEFAULT_ESTIMATOR`, because importing the registry
# would load NumPy for `--help`.
_ESTIMATOR_OPTION_DEFAULT = "pseudolikelihood"


def infer(
    output: Output,
    alignment: Annotated[
        str | None,
        typer.Argument(
            help="FASTA, A2M, A3M, Stockholm, Clustal or one sequence on each line; may be gzipped."
        ),
    ] = None,
    conformation: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="A structure, lattice coordinates or moves, or a fold's number."
        ),
    ] = None,
    families: Annotated[
        str | None,
        typer.Option(
            metavar="TABLE",
            help="Fit many families, from a table with the columns alignment and conformation.",
        ),
    ] = None,
    fields: Annotated[
        str, typer.Option(help="Whether to fit site fields: auto, site or none.")
    ] = "auto",
    estimator: Annotated[
        str, typer.Option(metavar="NAME", help=f"As in analyze, or {USER_ESTIMATOR_HELP}.")
    ] = _ESTIMATOR_OPTION_DEFAULT,
    T_evol: Annotated[
        float | None,
        typer.Option("--T-evol", "--T", "-T", help="The temperature, which sets the units."),
    ] = None,
    reweight: Annotated[
        bool | None,
        typer.Option(
            help="Let near-duplicates share one weight.", show_default="if it reduces the error"
        ),
    ] = None,
    identity: Annotated[
        float | None,
        typer.Option(
            help="The identity threshold of near-duplicates; implies --reweight.",
            show_default="0.8",
        ),
    ] = None,
    independent: Annotated[
        bool, create_flag("--independent", "Declare that the sequences have no common ancestor.")
    ] = False,
    composition: Annotated[
        str, typer.Option(help="The composition model: auto, free or fixed.")
    ] = "auto",
    atoms: options.Atoms = None,
    cutoff: options.Cutoff = None,
    separation: options.Separation = None,
    no_align: Annotated[
        bool, create_flag("--no-align", "Map the columns to the structure's residues in order.")
    ] = False,
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    cluster: options.Cluster = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Fit a contact matrix, with error bars, to one alignment or to many families."""
    from tevol.estimators.registry import DEFAULT_ESTIMATOR
    from tevol.io import output_files
    from tevol.reporting import inference

    if reweight is False and identity is not None:
        raise InputError(
            f"--identity {identity:g} implies --reweight; pass --identity or --no-reweight, not "
            "both."
        )
    fit_options: dict[str, Any] = {
        "atoms": atoms,
        "cutoff": cutoff,
        "separation": separation,
        "align": not no_align,
        "reweight": reweight if identity is None else identity,
        "T_evol": 1.0 if T_evol is None else T_evol,
        "independent": independent,
    }
    client_options: dict[str, Any] = {"workers": workers, "client": scheduler, "cluster": cluster}
    units = "in units of T_evol" if T_evol is None else f"for T_evol = {T_evol:g}"
    if families is not None:
        if alignment is not None or conformation is not None:
            raise InputError(
                f"--families {families} is mutually exclusive with the alignment argument and "
                f"--conformation; got alignment={alignment} and conformation={conformation}."
            )
        if (
            fields not in ("auto", "site")
            or estimator != DEFAULT_ESTIMATOR
            or composition != "auto"
        ):
            raise InputError(
                "--families fits the pseudolikelihood with site fields, and requires the default "
                f"--fields, --estimator and --composition; got fields={fields!r}, "
                f"estimator={estimator!r} and composition={composition!r}."
            )
        output_files.validate_matrix_output_paths(
            inference.get_joint_fit_paths(output), families, force=force
        )
        return _report_family_fit(
            tevol.infer_families(families, **fit_options, **client_options), output, units, as_json
        )

    if alignment is None or conformation is None:
        raise InputError(
            "Expected an alignment file with --conformation, or --families with a table file; "
            f"{'the alignment' if alignment is None else '--conformation'} is missing."
        )
    if any(value is not None for value in client_options.values()):
        raise InputError(
            "--workers, --scheduler and --cluster require --families; got the single alignment "
            f"{alignment}, which is fitted in the current process. Omit these options."
        )
    output_files.validate_matrix_output_paths(
        inference.get_single_fit_paths(output), alignment, conformation, force=force
    )
    result = tevol.infer(
        alignment,
        conformation,
        estimator=estimator,
        fields=fields,
        composition=composition,
        **fit_options,
    )
    if not result["converged"]:
        printing.print_messages(f"{output} was not written, because the fit has not converged.")
        raise typer.Exit(1)
    written_paths = inference.write_single_fit(result, output)
    summary = inference.summarize_single_fit(result)
    if as_json:
        printing.print_json(summary)
    else:
        print(*inference.format_single_fit_summary(summary, units), sep="\n")
    printing.print_messages(*result.attrs["notes"].splitlines())
    if summary["unseen"]:
        printing.print_messages(
            f"{output} fills the unobserved pairs from the prior, and {written_paths[1]} leaves "
            "them empty."
        )
    return printing.print_messages(f"Wrote {', '.join(map(str, written_paths))}.")


def _report_family_fit(fit: tevol.FamilyFit, output_path: Path, units: str, as_json: bool) -> None:
    """Write the files of `fit` and print its summary. Exit with 1 if any family was skipped."""
    from tevol.reporting import inference

    written_paths = inference.write_joint_fit(fit, output_path)
    summary = inference.summarize_joint_fit(fit)
    if as_json:
        printing.print_json(summary)
    else:
        print(*inference.format_joint_fit_summary(summary, units), sep="\n")
    printing.print_messages(
        inference.JOINT_FIT_DESCRIPTION, f"Wrote {', '.join(map(str, written_paths))}."
    )
    if summary["skipped"]:
        raise typer.Exit(1)
