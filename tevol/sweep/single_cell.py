"""Create the dataset of one cell in memory, by sampling or from the user's sequences."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from tevol.alphabet import ALPHABET_SIZE, AMINO_ACIDS, is_nucleotide_sequence
from tevol.errors import InputError, emit_warning
from tevol.io.sequence_arrays import (
    to_strings_or_residue_codes,
    validate_available_memory,
    validate_residue_codes,
    validate_sequence_length,
)
from tevol.model.composition import FIXED_COMPOSITION, FREE_COMPOSITION, resolve_fixed_composition
from tevol.model.conformation import MAX_LENGTH, MIN_COMPACT_LENGTH
from tevol.model.matrices import UNNAMED_MATRIX_LABEL, MatrixLike, resolve_matrix
from tevol.progress import report_progress
from tevol.sampling.diagnostics import MAX_RHAT, compute_sequence_energies
from tevol.sampling.stream import compute_prefix_counts, sample_ensemble
from tevol.storage.axes import get_cell_dims
from tevol.storage.concatenation import assign_position_coords
from tevol.storage.provenance import Provenance
from tevol.storage.schema import (
    CELL_DIMS,
    COORDINATE_VARIABLES,
    REQUIRED_CELL_DIMS,
    SUMMARY_VARIABLES,
    build_schema,
)
from tevol.sweep.grid import Grid
from tevol.sweep.spec import Spec

_GAP_HINT = "Remove the sequences that have gaps, or use tevol.infer, which allows them."
_ENCODING_TABLE = bytes.maketrans(AMINO_ACIDS.encode(), bytes(range(ALPHABET_SIZE)))


@report_progress
def sample(
    matrix: MatrixLike,
    conformation: int | str | os.PathLike[str] = 0,
    *,
    T_evol: float,
    N_seq: int | Sequence[int],
    length: int | None = None,
    composition: str | os.PathLike[str] = FREE_COMPOSITION,
    seed: int = 0,
    replica: int = 0,
    standardize: bool = True,
    E_c: float | str | None = None,
    selection: float | None = None,
    phylogeny: str | os.PathLike[str] | None = None,
    T_fold: float | None = None,
    competitors: str | os.PathLike[str] | None = None,
) -> xr.Dataset:
    """Sample the sequences of one cell, in memory, with no store and no cluster.

    A sequence is drawn with a probability proportional to exp(-E/T_evol), where E is the sum of its
    contact energies on the conformation. The sequences are identical to that cell's in any sweep.

    Parameters
    ----------
    matrix
        The true contact energies: "MJ", "MJ2", "MJ96", "gaussian:SEED", an AAindex3 accession or a
        file path; a DataFrame or DataArray labelled by amino acid; one estimate from `invert`,
        `analyze` or `infer`; or a potential with no classes and no fields.
    conformation
        The native fold. An integer identifies a compact lattice fold, and requires `length`. A
        file contains lattice coordinates, moves, or a real structure, as in "7rsa.pdb:A".
    T_evol
        The evolutionary temperature, in the units of the matrix after any scaling. It is positive,
        and may be infinite.
    N_seq
        The number of sequences to draw. With several values, the contacts of each prefix are
        counted.
    length
        The number of residues of a numbered conformation, from 8 to 1,000.
    composition
        "free" allows any amino acid at each site. "uniform", "natural" or a file of frequencies
        fixes the count of each amino acid in every sequence.
    seed, replica
        Non-negative integers. Changing either gives an independent sample.
    standardize
        Whether to shift and scale `matrix`, in any of its forms, to mean 0 and sd 30.
    E_c
        An energy threshold: only sequences below it are drawn. "estimated" uses the result of
        `threshold`. It cannot be combined with `selection`.
    selection
        An exponent from 0 to 100,000: each sequence's weight is multiplied by P_nat to this power.
        P_nat is the native fold's fraction of the sequence's total Boltzmann weight.
    phylogeny
        The tree along which the sequences evolve: "star:N:d" or "binary:N:d", with N leaves and
        branches of d substitutions per site, or a Newick file. By default they are unrelated.
    T_fold, competitors
        The temperature of P_nat, and a file of the folds that compete with the native fold. The
        defaults are the sd of the matrix and the compact folds.

    Returns
    -------
    xarray.Dataset
        The variables that `open` describes, with the cell's labels as scalar coordinates. The main
        variables are `sequences` (sequence, site), which index ACDEFGHIKLMNPQRSTVWY; `energy`
        (sequence); `counts` (N_seq, aa_i, aa_j); and `epsilon_true` (aa_i, aa_j).

    Warns
    -----
    RuntimeWarning
        If the ensemble is not equilibrated.

    See Also
    --------
    run : Sample a grid of cells into a store.
    analyze : Recover the matrix from the sequences.

    Examples
    --------
    >>> cell = tevol.sample("MJ", length=27, T_evol=30, N_seq=100)
    >>> cell.sequences.shape
    (100, 27)
    >>> "".join(cell.aa_i.values[cell.sequences[0]])
    'CKCSICQCCACHCCDKCCRCDCECCKG'
    """
    axes = {"conformation": conformation, "length": length, "T_evol": T_evol, "N_seq": N_seq}
    axes |= {"composition": composition, "replica": replica}
    axes |= {"selection": selection, "phylogeny": phylogeny}
    settings = {"seed": seed, "standardize": standardize, "E_c": E_c, "T_fold": T_fold}
    grid = _create_single_cell_grid(matrix, axes, competitors=competitors, **settings)
    sequence_bytes = grid.labels["length"][0] + 8  # one byte per residue, and a float64 energy
    validate_available_memory(max(grid.labels["N_seq"]) * sequence_bytes)
    results = sample_ensemble(grid.create_cell((0,) * len(grid.shape)), grid.labels["N_seq"])
    if not results["equilibrated"]:
        emit_warning(
            f"The ensemble is not equilibrated (rhat {results['rhat']:.3f}, ess "
            f"{results['ess']:,.0f}; equilibration requires a converged sampler and rhat < "
            f"{MAX_RHAT}), so its contact counts may be biased.",
            RuntimeWarning,
        )
    return _build_cell_dataset(grid.get_inputs() | results, grid.provenance)


@report_progress
def from_sequences(
    sequences: Any,
    conformation: int | str | os.PathLike[str],
    *,
    T_evol: float,
    matrix: MatrixLike | None = None,
    composition: str = "auto",
    N_seq: int | Sequence[int] | None = None,
    length: int | None = None,
    standardize: bool = True,
) -> xr.Dataset:
    """Create a dataset like that of `sample` from your own sequences, and count their contacts.

    Use it to run the estimators on the output of another sampler. The sequences must have no gaps.

    Parameters
    ----------
    sequences
        A list of strings, or an array (sequence, site) of indices into ACDEFGHIKLMNPQRSTVWY. A
        DataArray may be lazy, and may be padded as in a store; it is loaded into memory.
    conformation
        The native fold: a file, as in `sample`, or the number of a compact lattice fold, whose
        length is that of the sequences.
    T_evol
        The temperature at which the sequences were drawn. It sets the units of every estimate.
    matrix
        The true matrix, if available, in any form that `sample` accepts.
    composition
        "free", "fixed" or "auto". "auto" means fixed if all sequences have the same composition
        and are not merely copies of a few sequences.
    N_seq
        The sizes of the prefixes to count. Sequences beyond the largest are dropped. The default
        is the number of sequences.
    length
        The length of a numbered conformation, against which the sequences are validated.
    standardize
        Whether to shift and scale `matrix` to mean 0 and sd 30.

    Returns
    -------
    xarray.Dataset
        The variables of `sample`, with `epsilon_true` and `energy` only if `matrix` is given.
        `done` and `equilibrated` are True; `ess`, `rhat` and the sampler's settings are NaN.

    See Also
    --------
    infer : Fit a matrix to an alignment with gaps and related sequences.

    Examples
    --------
    >>> cell = tevol.from_sequences(["ACDEFGHI", "KLMNPQRS"], 0, T_evol=30)
    >>> cell.counts.sel(aa_i="A").sum().item()
    2
    """
    residue_codes = _to_residue_codes(sequences)
    sequence_count, site_count = residue_codes.shape
    if length is None and not isinstance(conformation, str | os.PathLike):
        length = site_count
        shape_description = (
            f"`sequences` was parsed as {sequence_count:,} chains of {site_count:,} residues"
        )
        if site_count not in range(MIN_COMPACT_LENGTH, MAX_LENGTH + 1):
            raise InputError(
                f"{shape_description}, but a numbered conformation has {MIN_COMPACT_LENGTH} to "
                f"{MAX_LENGTH:,} residues. If the array is (site, sequence), transpose it."
            )
        is_unlabelled_array = isinstance(sequences, np.ndarray) and sequences.ndim == 2
        if is_unlabelled_array and MIN_COMPACT_LENGTH <= sequence_count < site_count:
            advice = (
                "Expected dimensions (sequence, site), but there are fewer rows than columns. If "
                "the array is (site, sequence), transpose it; otherwise pass `length`."
            )
            emit_warning(f"{shape_description}. {advice}")
    N_seq = sequence_count if N_seq is None else N_seq
    axes = {"conformation": conformation, "length": length, "T_evol": T_evol, "N_seq": N_seq}
    if matrix is None:
        # A cell requires a matrix. The variables that depend on the placeholder are deleted below.
        placeholder_matrix = pd.DataFrame(0.0, list(AMINO_ACIDS), list(AMINO_ACIDS))
        grid = _create_single_cell_grid(placeholder_matrix, axes, standardize=False)
    else:
        grid = _create_single_cell_grid(matrix, axes, standardize=standardize)
    cell = grid.create_cell((0,) * len(grid.shape))
    prefix_sizes = grid.labels["N_seq"]
    validate_sequence_length(residue_codes, cell.graph.length)
    validate_residue_codes(residue_codes, ALPHABET_SIZE, _GAP_HINT)
    if max(prefix_sizes) > sequence_count:
        raise InputError(
            f"N_seq is {max(prefix_sizes):,}, but `sequences` has only {sequence_count:,} "
            "sequence(s); N_seq must not exceed that count."
        )
    residue_codes = np.array(residue_codes[: max(prefix_sizes)], np.uint8, order="C")

    # `values` maps each variable name of the dataset to its array or scalar.
    values = grid.get_inputs() | {
        variable_name: variable.fill_value for variable_name, variable in SUMMARY_VARIABLES.items()
    }
    values |= {
        "sequences": residue_codes,
        "energy": compute_sequence_energies(cell, residue_codes),
        "equilibrated": True,
    }
    values["counts"] = compute_prefix_counts(cell, residue_codes, prefix_sizes)
    spec: dict[str, Any] = grid.provenance.spec | {"standardize": bool(standardize)}
    residue_counts = resolve_fixed_composition(residue_codes, composition)
    if residue_counts is not None:
        values |= {"residues": residue_counts, "composition": FIXED_COMPOSITION}
        spec["grid"]["composition"] = [FIXED_COMPOSITION]
    if matrix is None:
        del values["matrix"], values["epsilon_true"], values["energy"], values["T_fold"]
        del spec["grid"]["matrix"]
    return _build_cell_dataset(values, replace(grid.provenance, spec=spec, fingerprints={}))


def _create_single_cell_grid(matrix: MatrixLike, axes: dict[str, Any], **settings: Any) -> Grid:
    """Create a one-cell grid from `matrix`, the `axes` that are not None, and spec `settings`."""
    in_memory_matrices = {}
    if not isinstance(matrix, str | os.PathLike | list | tuple):  # a spec accepts only these types
        # The grid applies `standardize`, as it does to a matrix that it loads by name.
        matrix_values = resolve_matrix(matrix, standardize=False).to_numpy()
        in_memory_matrices[UNNAMED_MATRIX_LABEL] = matrix_values
        matrix = UNNAMED_MATRIX_LABEL
    axes = {axis_name: value for axis_name, value in axes.items() if value is not None}
    grid = Grid(Spec(grid={"matrix": matrix, **axes}, **settings), in_memory_matrices)
    if grid.cell_mask.size > 1:
        axis_descriptions = [
            f"{size:,} values of {dim}" for dim, size in grid.sizes.items() if size > 1
        ]
        raise InputError(
            "A single cell requires one value of each axis except N_seq, but got "
            f"{', '.join(axis_descriptions)}; use tevol.run to sample a grid."
        )
    return grid


def _build_cell_dataset(values_by_variable: dict[str, Any], provenance: Provenance) -> xr.Dataset:
    """Build the dataset of one finished cell, in the form of a cell selected from a store.

    Entries of `values_by_variable` that are not in the schema are ignored. `provenance` becomes the
    attributes.
    """
    values_by_variable = values_by_variable | {"done": True}
    variables = {}
    schema = build_schema(get_cell_dims([*REQUIRED_CELL_DIMS, *values_by_variable]), is_split=False)
    for variable_name, variable in schema.items():
        if variable_name not in values_by_variable:
            continue
        array = np.asarray(
            values_by_variable[variable_name], object if variable.is_long_text else variable.dtype
        )
        if variable.is_masked and (array == variable.fill_value).any():
            array = np.where(array == variable.fill_value, np.nan, array)
        dims = [dim for dim in variable.dims if dim not in CELL_DIMS]
        array = array.reshape(array.shape[array.ndim - len(dims) :])  # drops the cell dimensions
        variables[variable_name] = xr.Variable(dims, array, {"long_name": variable.description})
    dataset = xr.Dataset(variables, attrs=provenance.to_attrs())
    return assign_position_coords(dataset.set_coords(COORDINATE_VARIABLES.keys() & variables))


def _to_residue_codes(sequences: Any) -> NDArray[Any]:
    """Convert the `sequences` argument of `from_sequences` to an array (sequence, site)."""
    if isinstance(sequences, str | os.PathLike):
        raise InputError(
            "sequences must be a list of strings or an array, got a single "
            f"{type(sequences).__name__}. Use tevol.infer to read a file."
        )
    strings_or_codes = to_strings_or_residue_codes(sequences)
    if isinstance(strings_or_codes, list):
        return _encode_strings(strings_or_codes)
    return strings_or_codes


def _encode_strings(sequences: list[str]) -> NDArray[np.uint8]:
    """Encode ungapped protein `sequences` of equal length as residue codes (sequence, site)."""
    invalid_character_pattern = re.compile(f"[^{AMINO_ACIDS}{AMINO_ACIDS.lower()}]")
    for sequence_number, sequence in enumerate(sequences, start=1):
        if match := invalid_character_pattern.search(sequence):
            cause = f"a gap. {_GAP_HINT}" if match[0] in "-.~" else f"not one of {AMINO_ACIDS}."
            raise InputError(
                f"Sequence {sequence_number} has {match[0]!r} at position {match.end()}: {cause}"
            )
        if len(sequence) != len(sequences[0]):
            raise InputError(
                f"Sequence {sequence_number} has {len(sequence):,} residues, but the preceding "
                f"sequences have {len(sequences[0]):,}; all items of `sequences` must have the "
                "same length."
            )
    # Only the first 200 sequences are inspected.
    if is_nucleotide_sequence("".join(sequences[:200])):
        raise InputError(
            "sequences must be protein sequences, but appear to be DNA: at least 95% of the "
            "inspected residues are A, C, G, T or N."
        )
    characters = "".join(sequences).encode().upper()
    residue_codes = characters.translate(_ENCODING_TABLE)
    return np.frombuffer(residue_codes, np.uint8).reshape(len(sequences), -1)
