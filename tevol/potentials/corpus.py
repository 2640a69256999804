"""Convert between Protein objects and the variables of a corpus.

A corpus concatenates the arrays of all its proteins along the dimensions `residue` and `atom`. For
each of those dimensions, SPAN_VARIABLES names the variables with each protein's offset and length.
"""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any

import dask.local
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from tevol.cancellation import raise_if_cancelled
from tevol.errors import InputError
from tevol.storage.corpus import CORPUS_CHUNK_SIZES, CORPUS_VARIABLES, SPAN_VARIABLES, open_corpus
from tevol.structures.protein import Protein
from tevol.structures.rings import find_rings

CorpusLike = xr.Dataset | str | os.PathLike[str]
# The fields of Protein that a corpus stores, concatenated over its proteins.
_RAGGED_VARIABLES = {
    field.name: CORPUS_VARIABLES[field.name]
    for field in fields(Protein)
    if field.name in CORPUS_VARIABLES
}


def resolve_corpus(corpus: CorpusLike) -> xr.Dataset:
    """Open `corpus` if it is a path, or validate it if it is a dataset.

    A dataset may have been indexed only along `structure`. The result always has that dimension.
    """
    if isinstance(corpus, str | os.PathLike):
        return open_corpus(corpus)
    if not (isinstance(corpus, xr.Dataset) and set(CORPUS_VARIABLES) <= set(corpus.variables)):
        raise InputError(
            "corpus must be a path, or a dataset from tevol.open_corpus with all its variables, "
            f"got an object of type {type(corpus).__name__}"
            + (
                f" with missing variables: {sorted(set(CORPUS_VARIABLES) - set(corpus.variables))}."
                if isinstance(corpus, xr.Dataset)
                else "."
            )
        )
    stored_sizes = json.loads(corpus.attrs.get("sizes", "{}"))
    if (
        not stored_sizes
        or any(corpus.sizes.get(dim) != size for dim, size in stored_sizes.items())
        or any(
            corpus[variable_name].dims != variable.dims
            for variable_name, variable in _RAGGED_VARIABLES.items()
        )
    ):
        raise InputError(
            "corpus may be indexed only along `structure`, with .sel or .isel; got the sizes "
            f"{dict(corpus.sizes)}, but corpus.attrs['sizes'] is {stored_sizes}."
        )
    if "structure" not in corpus.dims:  # A scalar index dropped the dimension.
        scalar_names = [
            variable_name for variable_name, data_array in corpus.items() if not data_array.dims
        ]
        expanded_variables = {
            variable_name: corpus[variable_name].expand_dims("structure")
            for variable_name in scalar_names
        }
        return corpus.drop_vars([*scalar_names, "structure"]).assign(expanded_variables)
    if not corpus.sizes["structure"]:
        raise InputError("corpus has size 0 along `structure`; select at least one structure.")
    return corpus


def iter_proteins(corpus: xr.Dataset) -> Iterator[Protein]:
    """Yield the proteins of `corpus` in storage order, reading one chunk of residues at a time."""
    spans = _compute_synchronously(
        corpus[
            [
                variable_name
                for span_names in SPAN_VARIABLES.values()
                for variable_name in span_names
            ]
        ]
    )
    spans = spans.sortby("first_residue")
    chunk_indices = spans["first_residue"].to_numpy() // CORPUS_CHUNK_SIZES["residue"]
    for chunk_index in np.unique(chunk_indices):
        batch = spans.isel(structure=chunk_indices == chunk_index)
        starts = {
            dim: batch[offset_name].to_numpy() for dim, (offset_name, _) in SPAN_VARIABLES.items()
        }
        stops = {
            dim: starts[dim] + batch[length_name].to_numpy()
            for dim, (_, length_name) in SPAN_VARIABLES.items()
        }
        batch_slices = {dim: slice(starts[dim][0], stops[dim][-1]) for dim in SPAN_VARIABLES}
        batch_data = _compute_synchronously(corpus[list(_RAGGED_VARIABLES)].isel(batch_slices))
        batch_arrays = {
            variable_name: batch_data[variable_name].to_numpy()
            for variable_name in _RAGGED_VARIABLES
        }
        for index, protein_name in enumerate(batch["structure"].to_numpy().tolist()):
            raise_if_cancelled()
            protein_slices = {
                dim: slice(starts[dim][index] - starts[dim][0], stops[dim][index] - starts[dim][0])
                for dim in SPAN_VARIABLES
            }
            protein_arrays = {
                variable_name: batch_arrays[variable_name][protein_slices[variable.dims[0]]]
                for variable_name, variable in _RAGGED_VARIABLES.items()
            }
            yield _build_protein(protein_name, protein_arrays)


def _compute_synchronously(dataset: xr.Dataset) -> xr.Dataset:
    """Load `dataset` in the calling thread, even if a Dask client is active."""
    return dataset.compute(scheduler=dask.local.get_sync)


def _build_protein(protein_name: str, arrays_by_field: dict[str, Any]) -> Protein:
    """Build a Protein from its stored arrays, in which fill values mark the absent fields."""
    for string_field in ("chain", "insertion"):
        arrays_by_field[string_field] = np.array(arrays_by_field[string_field].tolist())
    arrays_by_field["rings"] = find_rings(
        arrays_by_field["backbone"], arrays_by_field["chain"], arrays_by_field["position"]
    )
    # An older corpus stores the secondary structure of a ring as that of a linear chain.
    if (
        arrays_by_field["rings"]
        or arrays_by_field["secondary"][0] == _RAGGED_VARIABLES["secondary"].fill_value
    ):
        arrays_by_field["secondary"] = None
    if np.isnan(arrays_by_field["surface"][0]):
        arrays_by_field["surface"] = None
    return Protein(protein_name, **arrays_by_field)


def build_corpus_variables(
    proteins: Sequence[Protein], residue_offset: int, atom_offset: int
) -> dict[str, NDArray[Any]]:
    """Build the arrays that append `proteins` to a corpus, by variable name.

    `residue_offset` and `atom_offset` are the numbers of residues and atoms already in the corpus.
    """
    variables = {"structure": np.array([protein.name for protein in proteins])}
    for (offset_name, length_name), base_offset, field_name in zip(
        SPAN_VARIABLES.values(),
        (residue_offset, atom_offset),
        ("letters", "atom_xyz"),
        strict=True,
    ):
        lengths = np.array([len(getattr(protein, field_name)) for protein in proteins])
        variables[length_name] = lengths
        variables[offset_name] = base_offset + np.cumsum(lengths) - lengths
    for variable_name, variable in _RAGGED_VARIABLES.items():
        arrays = [getattr(protein, variable_name) for protein in proteins]
        for index, protein in enumerate(proteins):
            if arrays[index] is None:
                arrays[index] = np.full(len(protein), variable.fill_value, variable.dtype)
        variables[variable_name] = np.concatenate(arrays)
    return variables
