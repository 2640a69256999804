"""Enumerate folds, estimate E_c, and thread a file of sequences, all without a sweep."""

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from tevol.errors import InputError, emit_warning
from tevol.foldability.native_ranks import mask_sampled_P_nat
from tevol.io.alignment import read_alignment
from tevol.io.dataframes import to_numpy_dtypes
from tevol.io.sequence_arrays import validate_sequence_length
from tevol.model.compact import (
    LatticeShape,
    build_serpentine_box,
    create_compact_conformation,
    is_enumerable,
    validate_enumerable,
)
from tevol.model.competitors import (
    create_competitors,
    describe_unsupported_native,
    validate_competitor_options,
    warn_if_not_compact,
)
from tevol.model.composition import (
    BUILT_IN_COMPOSITIONS,
    FREE_COMPOSITION,
    load_frequencies,
    round_to_residue_counts,
)
from tevol.model.conformation import MAX_LENGTH, Conformation, format_moves, is_planar
from tevol.model.conformation_files import read_competitors
from tevol.model.matrices import MatrixLike, resolve_matrix
from tevol.model.random_energy import (
    EnergySpectrum,
    estimate_energy_spectrum,
    validate_compact_length,
)
from tevol.model.threading import compute_default_T_fold, compute_fold_scores, validate_T_fold
from tevol.progress import report_progress
from tevol.structures.conformation import load_conformation
from tevol.terminal import escape_control_characters

_THREADING_BATCH_SIZE = 2**16  # sequences


class Threshold(EnergySpectrum):
    """The result of `threshold`: the distribution of a random sequence's energies over the folds.

    It is a named tuple of the first three attributes. The threshold itself is the property `E_c`.

    Attributes
    ----------
    mean, sd
        The mean and the sd of the energies on the compact folds, in the units of the matrix.
    z_c
        The expected distance of the lowest energy below `mean`, in units of `sd`.
    attrs
        A dict that states whether the matrix was `standardized`, whether the folds are `planar`,
        and whether their number is `exact`.

    Examples
    --------
    >>> result = tevol.threshold("MJ", 16, planar=True)
    >>> result.attrs
    {'standardized': True, 'planar': True, 'exact': True}
    """

    attrs: dict[str, bool]


@report_progress
def enumerate_folds(box: str | Sequence[int], *, sample: int | None = None) -> xr.Dataset:
    """List every lattice fold that fills a box, up to rotation and reflection.

    A walk and its reverse count as two folds.

    Parameters
    ----------
    box
        The side lengths, as a string or as integers: three, such as "3x3x3", or two for the plane,
        such as (6, 6).
    sample
        Draw this number of folds instead, reproducibly and with replacement. It is required for a
        box of more than 27 sites, or 36 in a plane.

    Returns
    -------
    xarray.Dataset
        The variables are:

        - `moves` (fold): each fold as a string such as "RULF". A file with one of these is a
          conformation, and a file with one on each line can be passed as `competitors`.
        - `xyz` (fold, site, axis): the lattice coordinates.
        - `contacts` (fold, contact, end): pairs of 0-based site indices.

    Examples
    --------
    >>> folds = tevol.enumerate_folds("4x4")
    >>> folds.sizes["fold"], folds.moves[0].item()
    (69, 'RRRUUULLLDRRDLL')
    """
    box_text = box if isinstance(box, str) else "x".join(map(str, np.ravel(box)))
    sides = re.split(r"\s*[x\N{MULTIPLICATION SIGN},*]\s*|\s+", box_text.strip().casefold())
    if len(sides) not in (2, 3) or not all(
        re.fullmatch(r"0*[1-9][0-9]{0,8}", side) for side in sides
    ):
        raise InputError(
            f"box must be two or three positive integers, such as 3x3x3, got {box_text!r}."
        )
    length = math.prod(map(int, sides))
    if not 2 <= length <= MAX_LENGTH:
        raise InputError(
            f"box must have 2 to {MAX_LENGTH:,} sites, got {box_text!r} with {length:,} sites."
        )
    sites = np.array(build_serpentine_box(*map(int, [*sides, "1"][:3])))
    if sample is None:
        validate_enumerable(length, is_planar(sites), f"A box of {box_text}")
    shape = LatticeShape(sites)
    walks = shape.enumerate_walks() if sample is None else shape.sample_walks(sample)
    xyz = shape.sites.astype(np.int16)[walks]
    j, i = np.divmod(shape.compute_contact_codes(walks), length)  # site indices, with i < j
    variables = {
        "moves": ("fold", format_moves(xyz)),
        "xyz": (("fold", "site", "axis"), xyz),
        "contacts": (("fold", "contact", "end"), np.stack([i, j], axis=-1)),
    }
    return xr.Dataset(variables, {"axis": list("xyz")}, {"symmetries": len(shape.symmetries)})


@report_progress
def threshold(
    matrix: MatrixLike,
    length: int,
    composition: str | os.PathLike[str] = FREE_COMPOSITION,
    *,
    planar: bool = False,
    standardize: bool = True,
) -> Threshold:
    """Estimate E_c, the energy below which no competing fold is expected by chance.

    Parameters
    ----------
    matrix
        The contact energies: a name such as "MJ", a file, or any other form that `sample` accepts.
    length
        The number of residues, from 8 to 1,000.
    composition
        "free", which treats all amino acids as equally likely; "uniform"; "natural"; or a file of
        frequencies.
    planar
        Use the compact folds of the square lattice instead of the cubic lattice.
    standardize
        Shift and scale the matrix to mean 0 and sd 30, as `sample` does.

    Returns
    -------
    Threshold
        The threshold `E_c`, and the `mean` and `sd` that it derives from, in the units of the
        matrix.

    See Also
    --------
    folding : Compute the fraction of sampled sequences that fold.

    Notes
    -----
    The random energy model treats a random sequence's energies on the M compact folds as
    independent normal variates. The lowest is then expected at E_c = mean - z_c sd, where
    M Φ(-z_c) = 1 and Φ is the normal distribution function. The mean and the sd are measured on the
    compact folds. A selected sequence also has low energies on folds that are similar to its
    native, so not all sequences below E_c fold.

    Examples
    --------
    >>> round(tevol.threshold("MJ", 27, "uniform").E_c)
    -570
    """
    length = validate_compact_length(length)
    composition_name = os.fspath(composition)
    if composition_name.casefold() in (FREE_COMPOSITION, *BUILT_IN_COMPOSITIONS):
        composition_name = composition_name.casefold()
    residue_counts = (
        None
        if composition_name == FREE_COMPOSITION
        else round_to_residue_counts(load_frequencies(composition_name), length, composition_name)
    )
    epsilon = resolve_matrix(matrix, standardize=standardize).to_numpy()
    result = Threshold(*estimate_energy_spectrum(epsilon, length, residue_counts, planar))
    result.attrs = {
        "standardized": bool(standardize),
        "planar": bool(planar),
        "exact": is_enumerable(length, planar),
    }
    return result


@report_progress
def thread_fasta(
    fasta: str | os.PathLike[str],
    conformation: int | str | os.PathLike[str],
    matrix: MatrixLike,
    *,
    length: int | None = None,
    T_fold: float | None = None,
    sample: int | None = None,
    competitors: str | os.PathLike[str] | None = None,
    standardize: bool = True,
) -> pd.DataFrame:
    """Rank a native lattice fold among the compact folds, for each sequence of a file.

    Parameters
    ----------
    fasta
        The path of an alignment, such as FASTA or A2M, with one column for each residue.
    conformation
        The native fold: a file of lattice coordinates or moves, or the number of a compact fold.
    matrix
        The contact energies: a name such as "MJ", a file, or any other form that `sample` accepts.
        A pair that is unobserved in an estimate gets the highest energy of any pair.
    length
        The number of residues. It is required if `conformation` is a number, and must be None if
        `conformation` is a file.
    T_fold
        The temperature of `P_nat`, in the units of the matrix. The default is the sd of the matrix.
    sample
        The number of competing folds to draw, at least 100. By default all compact folds compete up
        to 27 residues, or 36 in a plane, and 10,000 are drawn for a longer chain.
    competitors
        Instead of `sample`, the path of a file with the moves or the coordinates of one competing
        fold on each line.
    standardize
        Shift and scale the matrix to mean 0 and sd 30.

    Returns
    -------
    pandas.DataFrame
        One row for each record, with its `name`, and the `energy`, `rank`, `gap`, `z`, `P_nat` and
        `folds` that `thread` describes. These are missing for a sequence with a gap or an unknown
        residue. `attrs` has `T_fold`, the number of `competitors`, whether they are `exact` and
        `planar`, and whether the matrix was `standardized`.

    See Also
    --------
    thread : Compute the same scores for the sequences of a dataset.

    Examples
    --------
    >>> cell = tevol.sample("MJ", 0, length=18, T_evol=20, N_seq=3)
    >>> files = tevol.export(cell, "designs.fasta")
    >>> tevol.thread_fasta("designs.fasta", 0, "MJ", length=18)[["rank", "folds"]]
       rank  folds
    0     1   True
    1  2110  False
    2     3  False
    """
    native = _resolve_native_conformation(conformation, length)
    epsilon = resolve_matrix(matrix, standardize=standardize, fill_missing=True).to_numpy()
    if reason := describe_unsupported_native(
        native.coordinates, native.name, is_user_defined=bool(competitors)
    ):
        raise InputError(reason)
    if not isinstance(fasta, str | os.PathLike):
        raise InputError(f"fasta must be the path of a FASTA file, got {type(fasta).__name__}.")
    validate_T_fold(T_fold)
    validate_competitor_options(sample, native.length, competitors)
    competitor_moves = (
        read_competitors(os.fspath(competitors), native.length) if competitors else ""
    )
    if not competitor_moves:
        warn_if_not_compact(native.coordinates, native.name)
    fasta_path = Path(fasta).expanduser()
    sequences, _, titles, _ = read_alignment(fasta_path, native.length, keep_titles=True)
    validate_sequence_length(sequences, native.length)
    competitor_folds = create_competitors(native.coordinates, sample, competitor_moves)
    T_fold = T_fold or compute_default_T_fold(epsilon)
    batches = np.array_split(sequences, math.ceil(len(sequences) / _THREADING_BATCH_SIZE))
    batch_scores = (
        compute_fold_scores(batch, epsilon, competitor_folds, T_fold) for batch in batches
    )
    batch_columns = (
        mask_sampled_P_nat(scores, competitor_folds, sample)._asdict() for scores in batch_scores
    )
    table = pd.concat(map(pd.DataFrame, batch_columns), ignore_index=True)
    table = to_numpy_dtypes(table.astype({"rank": "Int64", "folds": "boolean"}))
    table.insert(0, "name", [escape_control_characters(title) for title in titles])
    unscored_names = table["name"][table["energy"].isna()]
    if len(unscored_names):
        emit_warning(
            f"{len(unscored_names):,} of the {len(table):,} sequences in {fasta} were not scored: "
            f"those sequences, such as {unscored_names.iloc[0][:40]!r}, contain a gap or an "
            "unknown residue."
        )
    table.attrs = {
        "competitors": len(competitor_folds),
        "exact": competitor_folds.is_complete,
        "planar": competitor_folds.is_planar,
        "T_fold": T_fold,
        "standardized": bool(standardize),
    }
    return table


def _resolve_native_conformation(
    conformation: int | str | os.PathLike[str], length: int | None
) -> Conformation:
    """Load the file `conformation`, or create the compact fold of that number and `length`."""
    if isinstance(conformation, str | os.PathLike):
        if length is not None:
            raise InputError(
                f"The conformation file {conformation} defines its own length, so `length` must be "
                f"omitted; got length={length!r}."
            )
        return load_conformation(os.fspath(conformation))
    if length is None or not (isinstance(conformation, int | np.integer) and conformation >= 0):
        raise InputError(
            "conformation must be a file, or a non-negative integer together with length, got "
            f"conformation={conformation!r} and length={length}."
        )
    return create_compact_conformation(validate_compact_length(length), int(conformation))
