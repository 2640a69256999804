"""Validate a dataset before analysis, match matrices to its cells, and apply `--select`."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from tevol.alphabet import AMINO_ACIDS
from tevol.errors import InputError, format_suggestion
from tevol.io.delimited import parse_finite_number
from tevol.model.matrices import MatrixLike, resolve_matrix
from tevol.storage.axes import AXES
from tevol.storage.concatenation import restore_store_schema
from tevol.storage.schema import (
    OPTIONAL_CELL_DIMS,
    PAIR_DIMS,
    POOLED_PREFIX,
    REQUIRED_CELL_DIMS,
    select_pooled_dims,
)


def prepare_dataset(dataset: xr.Dataset, *required_names: str) -> xr.Dataset:
    """Validate `dataset` as the input of an analysis function, and return a normalized copy.

    It must be a selection of cells or a pool, and have the variables `required_names`. The copy has
    only the sequences that are among the first max(N_seq) of their stream.
    """
    if not isinstance(dataset, xr.Dataset):
        raise InputError(
            "dataset must be a Dataset from tevol.open or tevol.sample, got a "
            f"{type(dataset).__name__}."
        )
    missing_names = [
        name for name in (*required_names, "equilibrated") if name not in dataset.variables
    ]
    if missing_names:
        if "matrix" not in dataset.coords and missing_names[0] in ("epsilon_true", "energy"):
            raise InputError(
                f"The dataset is missing the variable {missing_names[0]!r}, because the dataset "
                "has no true matrix. Pass a `matrix` to tevol.from_sequences."
            )
        raise InputError(
            f"The dataset is missing the required variable {missing_names[0]!r}. Select cells from "
            "the complete dataset, without dropping variables or coordinates."
        )
    dataset = _drop_chunk_encoding(restore_store_schema(dataset))
    missing_dims = [dim for dim in REQUIRED_CELL_DIMS if not _has_axis_labels(dataset, dim)]
    if missing_dims and dataset["equilibrated"].dtype != bool:
        raise InputError(
            f"The dataset was summed or averaged over {missing_dims[0]}, which invalidates the "
            f"variables 'gamma' and 'equilibrated'; use tevol.pool(ds, over={missing_dims[0]!r})."
        )
    for dim in OPTIONAL_CELL_DIMS:
        if dim in get_spec_dict(dataset).get("grid", ()) and not _has_axis_labels(dataset, dim):
            raise InputError(
                f"The dataset has no {dim} coordinate. Select without drop=True, and combine cells "
                "with tevol.pool."
            )
    _validate_complete_chains(dataset)
    for dim in select_pooled_dims(dataset.coords):
        labels = dataset[dim]
        if not labels.size == len(np.unique(labels)) == labels.attrs.get("stored", labels.size):
            raise InputError(
                f"The pooled dataset was selected along {dim} ({labels.size:,} labels; expected "
                f"each of the {labels.attrs.get('stored', labels.size)} pooled labels once), but "
                "'counts' still includes every pooled cell. Select the cells before calling "
                "`tevol.pool`."
            )
    if "draw" in dataset.coords and dataset["draw"].dims != ("sequence",):
        raise InputError(
            f"The dataset's draw coordinate has the dimensions {dataset['draw'].dims}, expected "
            "('sequence',). Select sequences with one list, slice or mask, as in "
            ".isel(sequence=[3])."
        )
    if "sequence" in dataset["equilibrated"].dims:
        raise InputError(
            "The dataset was masked along sequence with .where, which adds that dimension to every "
            "variable; use .isel(sequence=mask)."
        )
    if "sequence" not in dataset.dims or "N_seq" not in dataset.coords:
        return dataset
    prefix_indexer = get_prefix_indexer(get_draw_indices(dataset), int(dataset["N_seq"].max()))
    return dataset.isel(sequence=prefix_indexer)


def _has_axis_labels(dataset: xr.Dataset, dim: str) -> bool:
    """Test whether `dataset` has the coordinate `dim`, pooled or not."""
    return bool({dim, POOLED_PREFIX + dim} & set(dataset.coords))


def _drop_chunk_encoding(dataset: xr.Dataset) -> xr.Dataset:
    """Return a copy without the store's chunk shapes, which `to_zarr` would impose on results."""
    dataset = dataset.copy(deep=False)
    for variable in dataset.variables.values():
        for key in ("chunks", "preferred_chunks"):
            variable.encoding.pop(key, None)
    return dataset


def _validate_complete_chains(dataset: xr.Dataset) -> None:
    """Raise `InputError` if a selection removed sites or contacts, other than padding.

    A partial chain does not belong to any supported ensemble.
    """
    for dim, get_required_size in (("site", get_max_length), ("contact", _get_max_contact_count)):
        if dim in dataset.coords:
            labels = dataset[dim].to_numpy()
            dim_size = dataset[dim].size
            is_complete = np.array_equal(labels, range(dim_size)) and (
                dim_size >= dataset[dim].attrs.get("stored", math.inf)
                or dim_size >= get_required_size(dataset)
            )
        else:
            is_complete = dim not in dataset.dims or (
                dataset.sizes[dim] >= get_required_size(dataset)
            )
        if not is_complete:
            raise InputError(
                f"The dataset was selected along {dim} (size {dataset.sizes.get(dim, 1):,}), but "
                f"the analysis needs complete chains, with every {dim} index in order. Select only "
                "cells, N_seq or sequences, and then select from the result."
            )
    for variable_name, dim, expected_size in (("contacts", "end", 2), ("xyz", "axis", 3)):
        if variable_name in dataset and dataset[variable_name].sizes.get(dim) != expected_size:
            raise InputError(
                f"The dataset was selected along {dim}: {variable_name} has size "
                f"{dataset[variable_name].sizes.get(dim, 1)} along {dim}, expected "
                f"{expected_size}. Pass the complete variable, and select from the result."
            )


def _get_max_contact_count(dataset: xr.Dataset) -> int:
    """Return the largest contact count of a cell, or the stored size of `contact` if unknown."""
    if "n_contacts" not in dataset or select_pooled_dims(dataset.dims):
        return int(dataset["contact"].attrs.get("stored", 0))
    return int(dataset["n_contacts"].max().compute(scheduler="threads"))


def get_draw_indices(dataset: xr.Dataset) -> pd.Index[int]:
    """Return the index of each sequence of `dataset` in its cell's stream."""
    if "draw" in dataset.coords:
        draws = dataset["draw"].variable
        return (draws.compute(scheduler="threads") if draws.chunks else draws).to_index()
    return pd.RangeIndex(dataset.sizes.get("sequence", get_stream_length(dataset)))


def get_prefix_indexer(draw_indices: pd.Index[int], N_seq: int) -> Any:
    """Return a slice or an index array that selects the `draw_indices` below `N_seq`."""
    if draw_indices.is_monotonic_increasing:
        return draw_indices.slice_indexer(None, N_seq - 1)
    return np.flatnonzero(draw_indices < N_seq)


def has_all_counted_sequences(dataset: xr.Dataset) -> bool:
    """Test whether a result of `prepare_dataset` has exactly the sequences in its `counts`."""
    if "sequence" not in dataset.dims or "N_seq" not in dataset.coords:
        return True
    return get_draw_indices(dataset).equals(pd.RangeIndex(int(dataset["N_seq"].max())))


def get_max_length(dataset: xr.Dataset) -> int:
    """Return the largest chain length among the cells of `dataset`, pooled or not."""
    for coordinate_name in ("length", POOLED_PREFIX + "length"):
        if coordinate_name in dataset.coords:
            return int(dataset[coordinate_name].to_numpy().max())
    raise InputError("The dataset has no length coordinate; select without drop=True.")


def get_spec_dict(dataset: xr.Dataset) -> dict[str, Any]:
    """Return the sweep's spec, or an empty dict if `dataset` has no `spec` attribute."""
    return dict(json.loads(dataset.attrs.get("spec", "{}")))


def get_stream_length(dataset: xr.Dataset) -> int:
    """Return the largest N_seq before any selection, which is the length that `ess` refers to."""
    spec = get_spec_dict(dataset)
    return int(max(spec["grid"]["N_seq"] if spec else dataset["N_seq"].to_numpy().ravel()))


def sort_by_alphabet(matrices: xr.DataArray) -> xr.DataArray:
    """Sort `matrices` as `AMINO_ACIDS` along `aa_i` and `aa_j`, with one chunk along each.

    Raise `InputError` if an amino acid is missing.
    """
    if any(
        dim not in matrices.indexes or set(matrices.indexes[dim]) != {*AMINO_ACIDS}
        for dim in PAIR_DIMS
    ):
        raise InputError(
            f"{matrices.name or 'The matrix'} must have all 20 amino acids along aa_i and aa_j, "
            f"as labels; got the sizes {dict(matrices.sizes)}. Pass the complete matrix, and "
            "select pairs from the result."
        )
    if any("".join(matrices.indexes[dim]) != AMINO_ACIDS for dim in PAIR_DIMS):
        matrices = matrices.sel({dim: list(AMINO_ACIDS) for dim in PAIR_DIMS})
    return matrices.chunk(dict.fromkeys(PAIR_DIMS, -1)) if matrices.chunks else matrices


def match_matrices_to_cells(cells: xr.Dataset, matrix_source: MatrixLike) -> xr.DataArray:
    """Resolve `matrix_source`, and align it with the `matrix` labels of `cells`.

    Broadcasting alone would combine the cells of one matrix with every matrix.
    """
    matrices = resolve_matrix(
        matrix_source, standardize=get_spec_dict(cells).get("standardize"), for_dataset=True
    )
    if "matrix" in matrices.coords and "matrix" in cells.coords:
        available_labels = set(matrices["matrix"].to_numpy().ravel())
        if missing_labels := set(cells["matrix"].to_numpy().ravel()) - available_labels:
            raise InputError(
                f"The cells have the matrix {min(missing_labels)}, which is not among those given "
                "as the true or reference matrices (labels: "
                f"{', '.join(sorted(map(str, available_labels))):.200}). To use a different "
                "matrix, drop its label with .drop_vars('matrix')."
            )
    if "matrix" not in matrices.dims:
        return sort_by_alphabet(matrices.reset_coords(drop=True))
    if "matrix" not in cells.coords:
        raise InputError(
            f"The cells have no matrix coordinate, so the {matrices.sizes['matrix']} true or "
            "reference matrices cannot be aligned with them; select the one matrix that applies "
            "with .sel(matrix=...)."
        )
    is_aligned = matrices["matrix"].equals(cells["matrix"])
    aligned_matrices = matrices if is_aligned else matrices.sel(matrix=cells["matrix"].to_numpy())
    return sort_by_alphabet(aligned_matrices)


def select_cells(dataset: xr.Dataset, selectors: Sequence[str]) -> xr.Dataset:
    """Select the cells that match `selectors` of the form NAME=VALUE, keeping every dimension."""
    indices_by_dim: dict[str, list[int]] = defaultdict(list)
    axes = [dim for dim in AXES if dim in dataset.dims]
    for selector in selectors:
        axis_name, separator, value_text = (token.strip() for token in selector.partition("="))
        dim = next((dim for dim in axes if dim.casefold() == axis_name.casefold()), None)
        if dim is None or not separator:
            raise InputError(
                f"--select {selector}: invalid selector; write NAME=VALUE, where NAME is one of "
                f"{', '.join(axes)}." + (format_suggestion(axis_name, axes) if separator else "")
            )
        labels = dataset[dim].to_numpy().tolist()
        indices_by_dim[dim].append(_find_label_index(labels, value_text, selector))
    selection = dataset.isel({dim: sorted(set(indices)) for dim, indices in indices_by_dim.items()})
    if not selection["exists"].any():
        raise InputError(
            "--select: the grid has no such conformation at that length; no cell matches "
            f"{' '.join(selectors)}."
        )
    return selection


def _find_label_index(labels: list[Any], value_text: str, selector: str) -> int:
    """Return the index of `value_text` in `labels`, matched exactly, as a number or casefolded.

    Raise `InputError`, quoting the original NAME=VALUE `selector`, if no label matches.
    """
    casefolded_labels = [label.casefold() if isinstance(label, str) else label for label in labels]
    is_infinite = value_text.casefold() in ("inf", "infinity")
    number = math.inf if is_infinite else parse_finite_number(value_text)
    for target, candidates in (
        (value_text, labels),
        (number, labels),
        (value_text.casefold(), casefolded_labels),
    ):
        if target in candidates:
            return candidates.index(target)
    if "," in value_text:
        raise InputError(
            f"--select {selector}: expected one value, got the comma-separated list "
            f"{value_text!r}; for several values, repeat --select for each."
        )
    label_text = ", ".join(str(label).removesuffix(".0") for label in labels[:20])
    if len(labels) > 20:
        label_text += ", ..."
    raise InputError(
        f"--select {selector}: the store has only {label_text} as labels of this dimension; "
        f"{value_text!r} matches no label."
    )
