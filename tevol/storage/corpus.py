"""Write, open and verify a corpus: a Zarr store of real protein structures.

The residues of all structures are concatenated along `residue`, and their atoms along `atom`. A
corpus is finished once its root has the attribute `sizes`.
"""

import json
import math
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xarray as xr
import zarr
from numpy.typing import NDArray

from tevol.alphabet import AMINO_ACIDS
from tevol.errors import DamagedStoreError, InputError
from tevol.progress import report_progress
from tevol.storage import root
from tevol.storage.integrity import TaggingStore, VerifyingStore
from tevol.storage.location import Location, StorePath
from tevol.storage.provenance import format_package_versions
from tevol.storage.reader import convert_to_fixed_width_strings
from tevol.storage.schema import Variable
from tevol.storage.verification import (
    VerificationResult,
    iter_array_keys,
    read_or_default_on_shape_error,
    verify_files,
)
from tevol.storage.writer import build_group_files, create_array

CORPUS_FORMAT_VERSION = 2
CORPUS_CHUNK_SIZES = {"structure": 2**16, "residue": 2**16, "atom": 2**19}
# For each concatenated dimension, the variables with each structure's offset and row count.
SPAN_VARIABLES = {"residue": ("first_residue", "n_residues"), "atom": ("first_atom", "n_atoms")}

_STORE_ID_ATTRIBUTE = "survey"  # holds the id in the chunk tags; absent in format 1
_STRUCTURE_DIMS = ("structure",)
_RESIDUE_DIMS = ("residue",)
_ATOM_DIMS = ("atom",)

CORPUS_VARIABLES = {
    "structure": Variable(_STRUCTURE_DIMS, str, "", "file, or FILE:CHAIN"),
    "backbone_atom": Variable(("backbone_atom",), str, "", "atom name"),
    "axis": Variable(("axis",), str, "", "axis"),
    "resolution": Variable(_STRUCTURE_DIMS, "float64", math.nan, "in Å"),
    "r_factor": Variable(_STRUCTURE_DIMS, "float64", math.nan, "crystallographic R factor"),
    "first_residue": Variable(_STRUCTURE_DIMS, "int64", -1, "where its residues start"),
    "n_residues": Variable(_STRUCTURE_DIMS, "int64", -1, "residues"),
    "first_atom": Variable(_STRUCTURE_DIMS, "int64", -1, "where its atoms start"),
    "n_atoms": Variable(_STRUCTURE_DIMS, "int64", -1, "heavy atoms"),
    "letters": Variable(_RESIDUE_DIMS, "uint8", 255, "index into ACDEFGHIKLMNPQRSTVWYX"),
    "chain": Variable(_RESIDUE_DIMS, str, "", "chain id"),
    "number": Variable(_RESIDUE_DIMS, "int32", 0, "residue number"),
    "insertion": Variable(_RESIDUE_DIMS, str, "", "insertion code"),
    "position": Variable(
        _RESIDUE_DIMS, "int32", -1, "place along the chain, which skips at a break"
    ),
    "backbone": Variable((*_RESIDUE_DIMS, "backbone_atom", "axis"), "float32", math.nan, "in Å"),
    "secondary": Variable(
        _RESIDUE_DIMS, "uint8", 255, "index into DSSP's -HGIEBTS; 255 if unknown"
    ),
    "surface": Variable(
        _RESIDUE_DIMS, "float32", math.nan, "accessible area in Å²; NaN if not measured"
    ),
    "atom_residue": Variable(_ATOM_DIMS, "int32", -1, "its residue, from 0 in each structure"),
    "atom_xyz": Variable((*_ATOM_DIMS, "axis"), "float32", math.nan, "in Å"),
    "atom_radius": Variable(_ATOM_DIMS, "float32", math.nan, "in Å, for surface areas"),
}


def validate_corpus_destination(location: Location) -> None:
    """Raise `InputError` unless `location` is empty or holds an unfinished corpus."""
    if location.is_empty():
        return
    attrs = _read_corpus_attrs(location)
    if root.CORPUS_FORMAT_ATTRIBUTE not in attrs:
        raise InputError(
            f"{location}: the path exists and is not a corpus; choose a new or empty directory."
        )
    if "sizes" in attrs:
        raise InputError(
            f"{location}: a corpus already exists; choose a new path, or delete it first."
        )


class CorpusWriter:
    """This writer appends structures to a corpus, and buffers about one chunk per variable.

    The corpus cannot be opened until `finalize_corpus` is called. `count_descriptions` maps the
    name of each additional per-structure count to its description.
    """

    def __init__(self, location: Location, count_descriptions: Mapping[str, str]) -> None:
        self._location = location
        self._arrays: dict[str, Any] = {}
        self._variables = CORPUS_VARIABLES | {
            variable_name: Variable(_STRUCTURE_DIMS, "int64", -1, description)
            for variable_name, description in count_descriptions.items()
        }
        self._buffers: dict[str, list[NDArray[Any]]] = {
            variable_name: [] for variable_name in self._variables
        }
        self._ownership_attrs: dict[str, Any] = {
            root.CORPUS_FORMAT_ATTRIBUTE: CORPUS_FORMAT_VERSION,
            _STORE_ID_ATTRIBUTE: uuid.uuid4().hex,
        }
        self._buffered_counts = dict.fromkeys(self._variables, 0)

    def append_rows(self, rows_by_variable: Mapping[str, NDArray[Any]]) -> None:
        """Buffer the rows of each variable, and write any complete chunks."""
        for variable_name, rows in rows_by_variable.items():
            self._buffers[variable_name].append(rows)
            self._buffered_counts[variable_name] += len(rows)
            buffered_count = self._buffered_counts[variable_name]
            chunk_size = CORPUS_CHUNK_SIZES.get(self._variables[variable_name].dims[0], math.inf)
            if buffered_count >= chunk_size:
                self._flush_variable(
                    variable_name, buffered_count - buffered_count % int(chunk_size)
                )

    def finalize_corpus(self, attrs: dict[str, Any]) -> None:
        """Write the remaining rows, and then the root metadata, which includes `attrs`."""
        for variable_name in self._variables:
            self._flush_variable(variable_name, self._buffered_counts[variable_name])
        sizes = {
            dim: self._arrays[variable_name].shape[0]
            for dim, variable_name in (("residue", "letters"), ("atom", "atom_xyz"))
        }
        format_attrs: dict[str, Any] = {
            **self._ownership_attrs,
            "sizes": json.dumps(sizes),
            "versions": format_package_versions("gemmi"),
        }
        # The root marks the corpus as finished, so it is built in memory and written atomically.
        array_specs = {
            variable_name: (self._variables[variable_name], array.shape, array.chunks)
            for variable_name, array in self._arrays.items()
        }
        files = build_group_files(format_attrs | attrs, array_specs, {})
        self._location.write_key(root.METADATA_KEY, files[root.METADATA_KEY])

    def _flush_variable(self, variable_name: str, row_count: int) -> None:
        """Write the first `row_count` buffered rows of `variable_name`."""
        variable = self._variables[variable_name]
        rows = np.concatenate(self._buffers[variable_name])
        if not self._arrays:  # the first write claims the location
            validate_corpus_destination(self._location)
            self._location.write_key(
                root.METADATA_KEY, root.encode_group_metadata(self._ownership_attrs)
            )
        if _read_corpus_attrs(self._location) != self._ownership_attrs:
            raise InputError(
                f"{self._location}: cannot write the variable {variable_name!r}, because "
                "another survey is overwriting this corpus. Use a separate output path for each "
                "survey."
            )
        with self._location.translate_errors():
            if variable_name not in self._arrays:
                store = TaggingStore(self._location, self._ownership_attrs[_STORE_ID_ATTRIBUTE])
                group = zarr.open_group(store, mode="r+", zarr_format=3)
                chunk_shape = (
                    min(CORPUS_CHUNK_SIZES.get(variable.dims[0], row_count), row_count),
                    *rows.shape[1:],
                )
                self._arrays[variable_name] = create_array(
                    group, variable_name, variable, (0, *chunk_shape[1:]), chunk_shape
                )
            if row_count:
                self._arrays[variable_name].append(rows[:row_count])
        self._buffers[variable_name] = [rows[row_count:].copy()]
        self._buffered_counts[variable_name] = len(rows) - row_count


@report_progress
def open_corpus(store: StorePath) -> xr.Dataset:
    """Open a corpus of real structures, which `survey` wrote, as a lazy dataset.

    Take subsets only along `structure`. Every function that accepts a corpus also accepts such a
    subset.

    Parameters
    ----------
    store
        The path or URL of the corpus.

    Returns
    -------
    xarray.Dataset
        The residues and atoms of all structures are concatenated. Distances are in Å, and the
        attribute `long_name` describes each variable.

        - By `structure`: `resolution`, `r_factor`, `first_residue`, `n_residues`, `first_atom`,
          `n_atoms`, and counts of the items that were skipped in its file.
        - By `residue`: `letters`, `chain`, `number`, `insertion`, `position` along the chain,
          `backbone` coordinates, `secondary` structure, and `surface` area in Å².
        - By `atom`: `atom_residue`, `atom_xyz` and `atom_radius`, for every heavy atom.

        Its attributes hold the survey's `options` and the structures it `skipped`, as JSON.

    See Also
    --------
    derive : Derive a potential from a corpus.

    Examples
    --------
    >>> corpus = tevol.open_corpus("corpus.zarr")
    >>> long_structures = corpus.isel(structure=(corpus.n_residues >= 60).values)
    >>> corpus.sizes["structure"], long_structures.sizes["structure"]
    (30, 10)
    """
    location = Location.from_path(store)
    verifying_store = VerifyingStore(
        location, _read_finished_corpus_attrs(location).get(_STORE_ID_ATTRIBUTE)
    )
    dataset = convert_to_fixed_width_strings(
        xr.open_zarr(verifying_store, consolidated=True, zarr_format=3),
        {*_STRUCTURE_DIMS, "backbone_atom", "axis"},
    )
    dataset.attrs.pop(_STORE_ID_ATTRIBUTE, None)  # the id identifies the store, not the data
    ordered_names = dict.fromkeys([*CORPUS_VARIABLES, *sorted(map(str, dataset))])
    return dataset[
        [variable_name for variable_name in ordered_names if variable_name in dataset.data_vars]
    ]


def is_corpus(location: Location) -> bool:
    """Return whether `location` holds a corpus, even if its root metadata is not valid JSON."""
    if location.is_empty() or (
        location.local_directory is not None and not location.local_directory.is_dir()
    ):
        return False
    root_bytes = location.read_key(root.METADATA_KEY) or b""
    return f'"{root.CORPUS_FORMAT_ATTRIBUTE}"'.encode() in root_bytes


def verify_corpus(location: Location) -> VerificationResult:
    """Verify every chunk of a corpus. In format 1, which has no tags, cross-check the variables."""
    if not _read_corpus_attrs(location):
        return VerificationResult(1, errors_by_key={root.METADATA_KEY: "damaged"})
    store_id = _read_finished_corpus_attrs(location).get(_STORE_ID_ATTRIBUTE)
    root_document = json.loads(location.read_key(root.METADATA_KEY) or b"")
    metadata_by_array = root_document["consolidated_metadata"]["metadata"]
    keys = (
        key
        for array_name, array_metadata in metadata_by_array.items()
        for key in iter_array_keys(location, array_name, array_metadata)
    )
    result = verify_files(location, store_id, metadata_by_array, keys)
    if store_id is None and not result.errors_by_key:
        inconsistent_names = read_or_default_on_shape_error(
            lambda: list(_iter_inconsistent_variables(open_corpus(location))), [root.METADATA_KEY]
        )
        result.errors_by_key = dict.fromkeys(inconsistent_names, "inconsistent")
    return result


def _iter_inconsistent_variables(corpus: xr.Dataset) -> Iterator[str]:
    """Yield the name of each variable of `corpus` that contradicts the other variables.

    The structures must be contiguous, each residue's CA must be one of its atoms, and the number
    of glycines with a CB must not exceed the larger of 3 and 10% of all glycines.
    """
    for dim, (offset_name, count_name) in SPAN_VARIABLES.items():
        expected_offsets = np.cumsum([0, *corpus[count_name].to_numpy()])
        stored_offsets = [*corpus[offset_name].to_numpy(), corpus.sizes[dim]]
        if not np.array_equal(stored_offsets, expected_offsets):
            yield offset_name
            return
    for data_array in corpus.data_vars.values():  # raises if a chunk has the wrong shape
        data_array.isel({data_array.dims[0]: [0, -1]}).compute(scheduler="threads")

    residue_offsets, atom_offsets = (corpus[name].to_numpy() for name, _ in SPAN_VARIABLES.values())
    matched_residue_count = 0
    for atom_start in range(0, corpus.sizes["atom"], CORPUS_CHUNK_SIZES["atom"]):
        atoms = corpus[["atom_residue", "atom_xyz"]].isel(
            atom=slice(atom_start, atom_start + CORPUS_CHUNK_SIZES["atom"])
        )
        atom_indices = atom_start + np.arange(atoms.sizes["atom"])
        structure_indices = atom_offsets.searchsorted(atom_indices, "right") - 1
        residue_indices = residue_offsets[structure_indices] + atoms["atom_residue"].to_numpy()
        residue_indices = residue_indices.clip(0, corpus.sizes["residue"] - 1)
        min_residue_index, max_residue_index = residue_indices.min(), residue_indices.max()
        CA_xyz = (
            corpus["backbone"]
            .sel(backbone_atom="CA")[min_residue_index : max_residue_index + 1]
            .to_numpy()
        )
        is_CA = (CA_xyz[residue_indices - min_residue_index] == atoms["atom_xyz"].to_numpy()).all(
            axis=1
        )
        matched_residue_count += len(np.unique(residue_indices[is_CA]))
    if matched_residue_count < corpus.sizes["residue"]:
        yield "backbone"

    is_glycine = corpus["letters"].to_numpy() == AMINO_ACIDS.index("G")
    has_CB = corpus["backbone"].sel(backbone_atom="CB", axis="x").notnull().to_numpy()
    # The tolerance allows for the few modified glycines that have a CB atom.
    if (is_glycine & has_CB).sum() > max(is_glycine.sum() / 10, 3):
        yield "letters"


def repair_corpus(location: Location) -> None:
    """Mark a corpus as unfinished, so that a survey may rebuild it from the structure files."""
    location.write_key(
        root.METADATA_KEY,
        root.encode_group_metadata({root.CORPUS_FORMAT_ATTRIBUTE: CORPUS_FORMAT_VERSION}),
    )


def _read_finished_corpus_attrs(location: Location) -> dict[str, Any]:
    """Read the root attributes; raise `InputError` unless the corpus is finished and supported."""
    if location.is_empty():
        raise InputError(
            f"{location}: there is no such corpus (the path is missing or empty); create a corpus "
            "with `tevol survey`."
        )
    attrs = _read_corpus_attrs(location)
    if not attrs and is_corpus(location):
        raise DamagedStoreError(
            f"{location}: {root.METADATA_KEY} is damaged. Run `tevol verify --repair`, and then "
            "run `tevol survey` again to restore the corpus."
        )
    if root.CORPUS_FORMAT_ATTRIBUTE not in attrs:
        raise InputError(
            f"{location}: this is not a corpus (no root attribute "
            f"{root.CORPUS_FORMAT_ATTRIBUTE!r}); `tevol survey` creates one from structure files."
        )
    if attrs[root.CORPUS_FORMAT_ATTRIBUTE] not in range(1, CORPUS_FORMAT_VERSION + 1):
        raise InputError(
            f"{location}: the corpus has format {attrs[root.CORPUS_FORMAT_ATTRIBUTE]!r}, but the "
            f"installed tevol supports format versions 1 to {CORPUS_FORMAT_VERSION}; upgrade tevol."
        )
    if "sizes" not in attrs:
        raise InputError(
            f"{location}: the corpus is incomplete, because the survey that writes it did not "
            "finish. Run `tevol survey` again with this output path."
        )
    return attrs


def _read_corpus_attrs(location: Location) -> dict[str, Any]:
    """Read the root attributes. The result is empty if `location` has no readable Zarr group."""
    is_file = location.local_directory is not None and not location.local_directory.is_dir()
    return {} if is_file else root.read_group_attrs(location)
