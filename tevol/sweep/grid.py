"""Load the matrices, compositions and conformations of a spec, and create its cells.

A cell's *stream* is its deterministic series of sampled sequences. A *hole* is a grid position
with no cell, which occurs where one length has fewer conformation files than another.
A *tile* is a rectangular range of cells that are stored in the same chunks.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from tevol.alphabet import ALPHABET_SIZE, AMINO_ACIDS
from tevol.errors import InputError
from tevol.model.cell import MAX_SPAN_OVER_T, Cell
from tevol.model.compact import create_compact_conformation
from tevol.model.competitors import describe_unsupported_native
from tevol.model.composition import FREE_COMPOSITION, load_frequencies, round_to_residue_counts
from tevol.model.conformation import Conformation, is_lattice_walk, is_planar
from tevol.model.conformation_files import read_competitors
from tevol.model.contact_graph import ContactGraph
from tevol.model.ensembles import create_ensemble
from tevol.model.matrices import STANDARD_SD, Matrix, load_matrix, prepare_matrix
from tevol.model.phylogeny import build_tree, load_tree_text
from tevol.model.random_energy import estimate_energy_spectrum
from tevol.model.threading import compute_default_T_fold
from tevol.sampling import SAMPLER_VERSION
from tevol.sampling.rejection import find_proposal_temperature
from tevol.storage.axes import AXES, get_cell_dims
from tevol.storage.layout import Index, Tile, iter_cell_indices, to_tile_index
from tevol.storage.provenance import Provenance
from tevol.storage.schema import CELL_DIMS, FOLD_DIMS, INPUT_VARIABLES, LABEL_VARIABLES
from tevol.storage.writer import get_unpadded_slices
from tevol.structures.conformation import load_conformation
from tevol.sweep.spec import ESTIMATED_THRESHOLD, Spec

MAX_MATRIX_COUNT = 10**5
MAX_FAMILY_RESIDUE_COUNT = 5 * 10**7  # limits leaf count x maximum length
MAX_GRID_RESIDUE_COUNT = 10**7  # limits conformation count x maximum length
# A system is a combination of these axes, which determine whether E_c is attainable.
_SYSTEM_DIMS = ("matrix", "composition", "length", "conformation")
_MAX_VALIDATED_SYSTEM_COUNT = 100

ArraysByName = Mapping[str, NDArray[Any]]

SELECTION_INPUT_NAMES = "T_fold", "competitors", "xyz"  # affect a stream only under selection
# These variables and the seed determine a cell's stream. Each name maps to its cell dimensions.
STREAM_INPUT_DIMS = {
    name: get_cell_dims((LABEL_VARIABLES | INPUT_VARIABLES)[name].dims)
    for name in [
        *(AXES[dim].content_variable or dim for dim in CELL_DIMS),
        "threshold",
        *SELECTION_INPUT_NAMES,
    ]
}
_EVOLUTION_INPUT_NAMES = (*SELECTION_INPUT_NAMES, "selection", "tree")


@dataclass(frozen=True)
class TileInputs:
    """This holds the stream inputs of one tile, which serialize far smaller than its cells."""

    seed: int
    dims: tuple[str, ...]
    tile: Tile
    arrays: ArraysByName

    @classmethod
    def from_grid_inputs(cls, grid_inputs: ArraysByName, seed: int, tile: Tile) -> Self:
        """Slice `grid_inputs`, the input arrays of the entire grid, to `tile`."""
        dims = get_cell_dims(grid_inputs)
        slices_by_dim = dict(zip(dims, tile, strict=True))
        return cls(seed, dims, tile, _select_stream_inputs(grid_inputs, slices_by_dim))

    def iter_cells(self) -> Iterator[tuple[Index, Cell]]:
        """Yield (grid index, cell) for each cell of the tile, skipping holes."""
        graphs: dict[tuple[int, int], ContactGraph] = {}
        for index in iter_cell_indices(self.tile):
            index_by_dim = dict(zip(self.dims, to_tile_index(self.tile, index), strict=True))
            cell_inputs = _select_stream_inputs(self.arrays, index_by_dim)
            fold_index = (index_by_dim["length"], index_by_dim["conformation"])
            if cell_inputs["contacts"][0, 0] < 0:  # the contacts of a hole are all padding
                continue
            if fold_index not in graphs:
                graphs[fold_index] = ContactGraph.from_padded(
                    int(cell_inputs["length"]), cell_inputs["contacts"]
                )
            evolution_inputs = {
                variable_name: cell_inputs[variable_name]
                for variable_name in _EVOLUTION_INPUT_NAMES
                if variable_name in cell_inputs
            }
            ensemble = create_ensemble(
                cell_inputs["residues"], cell_inputs["threshold"], **evolution_inputs
            )
            epsilon = cell_inputs["epsilon_true"]
            T_evol = float(cell_inputs["T_evol"])
            replica = int(cell_inputs["replica"])
            yield index, Cell(epsilon, T_evol, graphs[fold_index], ensemble, self.seed, replica)


def _select_stream_inputs(arrays: ArraysByName, indexers: Mapping[str, Any]) -> dict[str, Any]:
    """Index the stream inputs in `arrays`. `indexers` has an integer or slice per dimension."""
    return {
        variable_name: arrays[variable_name][tuple(indexers[dim] for dim in dims)]
        for variable_name, dims in STREAM_INPUT_DIMS.items()
        if variable_name in arrays
        and (variable_name not in SELECTION_INPUT_NAMES or "selection" in arrays)
    }


class Grid:
    """A grid holds the labels and loaded inputs of all cells of `spec`.

    Expensive inputs are computed on first use, so that the grid's size can be validated first.
    `in_memory_matrices` has the values, by label, of matrices that are not loaded by name.
    """

    def __init__(self, spec: Spec, in_memory_matrices: Mapping[str, Matrix] | None = None) -> None:
        self.spec = spec
        self.labels = spec.axes
        self._in_memory_matrices = in_memory_matrices or {}
        # Conformations from files are grouped by length, and numbered within each length.
        self._file_conformations: dict[int, list[Conformation]] = defaultdict(list)
        for label in self.labels["conformation"]:
            if isinstance(label, str):
                conformation = load_conformation(label, spec.folder)
                self._file_conformations[conformation.length].append(conformation)

        if self._file_conformations:
            self.labels["length"] = sorted(self._file_conformations)
            self.labels["conformation"] = list(
                range(max(map(len, self._file_conformations.values())))
            )
        self.sizes = {dim: len(self.labels[dim]) for dim in get_cell_dims(self.labels)}
        self.shape = tuple(self.sizes.values())
        self._validate_grid_size()
        self.conformation_mask = np.ones(self._get_shape(*FOLD_DIMS), bool)
        for length_index, length in enumerate(sorted(self._file_conformations)):
            self.conformation_mask[length_index, len(self._file_conformations[length]) :] = False

    def _get_shape(self, *dims: str) -> Index:
        """Return the number of labels along each of the cell dimensions `dims`."""
        return tuple(self.sizes[dim] for dim in dims)

    def _validate_grid_size(self) -> None:
        """Raise `InputError` if the grid has too many matrices or residues to load."""
        matrix_count, length_count, conformations_per_length = self._get_shape("matrix", *FOLD_DIMS)
        if matrix_count > MAX_MATRIX_COUNT:
            raise InputError(
                f"grid.matrix has {matrix_count:,} matrices; the limit is {MAX_MATRIX_COUNT:,}."
            )
        conformation_count = length_count * conformations_per_length
        max_length = max(self.labels["length"])
        if conformation_count * max_length > MAX_GRID_RESIDUE_COUNT:
            raise InputError(
                f"grid has {conformation_count:,} conformations of up to {max_length} residues; "
                f"the limit is {MAX_GRID_RESIDUE_COUNT:,} residues in total, so split the sweep."
            )

    @property
    def cell_mask(self) -> NDArray[np.bool_]:
        """A mask with the grid's shape, which is False at holes."""
        return broadcast_to_grid(self.conformation_mask, FOLD_DIMS, self.sizes)

    @cached_property
    def matrices(self) -> NDArray[np.float64]:
        """The contact energies after any standardization, with shape (matrix, aa_i, aa_j)."""
        spec = self.spec
        lowest_T_evol = min(self.labels["T_evol"])
        matrices = []
        for matrix_name in self.labels["matrix"]:
            matrices.append(
                prepare_matrix(
                    self._in_memory_matrices[matrix_name], matrix_name, standardize=spec.standardize
                )
                if matrix_name in self._in_memory_matrices
                else load_matrix(matrix_name, spec.folder, standardize=spec.standardize)
            )
            min_allowed_T_evol = np.ptp(matrices[-1]) / MAX_SPAN_OVER_T
            if lowest_T_evol < min_allowed_T_evol:
                raise InputError(
                    f"grid.T_evol has {lowest_T_evol:g}; with {matrix_name} the minimum is "
                    f"{min_allowed_T_evol:.3g} (the energy range of the matrix divided by "
                    f"{MAX_SPAN_OVER_T:,.0f})."
                )
        return np.array(matrices)

    @cached_property
    def residue_counts(self) -> NDArray[np.int64]:
        """The residue counts per chain (composition, length, amino acid), or -1 if not fixed."""
        counts = np.full((*self._get_shape("composition", "length"), ALPHABET_SIZE), -1)
        for counts_by_length, composition_name in zip(
            counts, self.labels["composition"], strict=True
        ):
            if composition_name != FREE_COMPOSITION:
                frequencies = load_frequencies(composition_name, self.spec.folder)
                counts_by_length[:] = [
                    round_to_residue_counts(frequencies, length, composition_name)
                    for length in self.labels["length"]
                ]
        return counts

    @cached_property
    def conformations(self) -> dict[tuple[int, int], Conformation]:
        """The conformations, keyed by their indices along `length` and `conformation`."""
        lengths = self.labels["length"]
        conformation_numbers = self.labels["conformation"]
        return {
            (length_index, conformation_index): self._file_conformations[lengths[length_index]][
                conformation_index
            ]
            if self._file_conformations
            else create_compact_conformation(
                lengths[length_index], conformation_numbers[conformation_index]
            )
            for length_index, conformation_index in np.argwhere(self.conformation_mask).tolist()
        }

    @cached_property
    def thresholds(self) -> NDArray[np.float64]:
        """The threshold E_c (matrix, composition, length), which is NaN if the spec has none."""
        shape = self._get_shape(*INPUT_VARIABLES["threshold"].dims)
        E_c = self.spec.E_c
        if E_c != ESTIMATED_THRESHOLD:
            return np.full(shape, np.nan if E_c is None else E_c)
        lengths = self.labels["length"]
        is_planar_by_length = [
            _are_conformations_planar(self._file_conformations.get(length, []))
            for length in lengths
        ]
        thresholds = np.empty(shape)
        for matrix_index, composition_index, length_index in np.ndindex(shape):
            counts = self.residue_counts[composition_index, length_index]
            fixed_counts = counts if counts.min() >= 0 else None
            spectrum = estimate_energy_spectrum(
                self.matrices[matrix_index],
                lengths[length_index],
                fixed_counts,
                is_planar_by_length[length_index],
            )
            thresholds[matrix_index, composition_index, length_index] = spectrum.E_c
        return thresholds

    @cached_property
    def competitors(self) -> list[str]:
        """The moves of the folds in the spec's `competitors` file, as one string per length.

        The strings are empty if there is no such file. Reading this property also validates that
        the native conformations support selection or competitors, if the spec sets either.
        """
        path = self.spec.competitors
        has_selection = any(self.labels.get("selection", []))
        if path or has_selection:
            for conformation in self.conformations.values():
                reason = describe_unsupported_native(
                    conformation.coordinates, conformation.name, is_user_defined=bool(path)
                )
                if reason:
                    raise InputError(
                        f"The setting {'competitors' if path else 'grid.selection'} cannot apply "
                        f"to the native conformation: {reason}"
                    )
        return [
            read_competitors(path, length, self.spec.folder) if path else ""
            for length in self.labels["length"]
        ]

    @cached_property
    def trees(self) -> list[str]:
        """The Newick text or built-in name of each tree along `phylogeny`."""
        tree_names = self.labels.get("phylogeny", [])
        tree_texts = [load_tree_text(tree_name, self.spec.folder) for tree_name in tree_names]
        max_length = max(self.labels["length"])
        max_leaf_count = MAX_FAMILY_RESIDUE_COUNT // max_length
        for tree_name, tree_text in zip(tree_names, tree_texts, strict=True):
            leaf_count = len(build_tree(tree_text).leaf_indices)
            if leaf_count > max_leaf_count:
                raise InputError(
                    f"grid.phylogeny has {tree_name}, with {leaf_count:,} leaves; at a length of "
                    f"{max_length}, the limit is {max_leaf_count:,} leaves."
                )
        return tree_texts

    def validate_thresholds(self) -> None:
        """Raise `InputError` if E_c is unattainable in a random sample of the grid's systems.

        A system is one combination of matrix, composition, length and conformation. A cell of a
        system outside the sample fails later, when a worker samples it.
        """
        if self.spec.E_c is None:
            return
        # Select all labels of the system dimensions, and the first label of the others.
        system_slices = tuple(slice(None if dim in _SYSTEM_DIMS else 1) for dim in self.sizes)
        system_indices = np.argwhere(self.cell_mask[system_slices])
        shuffled_indices = np.random.default_rng(0).permutation(system_indices)
        for index in shuffled_indices[:_MAX_VALIDATED_SYSTEM_COUNT].tolist():
            index_by_dim = dict(zip(self.sizes, index, strict=True))
            try:
                find_proposal_temperature(
                    self.create_cell(index),
                    _select_stream_inputs(self._inputs, index_by_dim)["threshold"],
                )
            except InputError as error:
                labels = (f"{dim} {self.labels[dim][index_by_dim[dim]]}" for dim in _SYSTEM_DIMS)
                raise InputError(
                    f"Cannot sample the cells with {', '.join(labels)}: {error}"
                ) from None

    def get_tile_inputs(self, tile: Tile) -> TileInputs:
        """Return the input arrays from which a worker creates the cells of `tile`."""
        return TileInputs.from_grid_inputs(self._inputs, self.spec.seed, tile)

    def create_cell(self, index: Index) -> Cell:
        """Create the cell at the grid position `index`, which must not be a hole."""
        [(_, cell)] = self.get_tile_inputs(tuple(slice(i, i + 1) for i in index)).iter_cells()
        return cell

    @cached_property
    def provenance(self) -> Provenance:
        """The spec, input digests and sampler version that identify this sweep in its store."""
        spec = self.spec.model_dump(mode="json") | {"grid": self.spec.axes}
        fingerprints = {
            fingerprint_name: digest
            for _, fingerprint_name, digest in iter_fingerprints(self._inputs)
            if digest
        }
        return Provenance(spec, fingerprints, SAMPLER_VERSION)

    def iter_messages(self) -> Iterator[str]:
        """Yield messages that tell the user how the spec was interpreted."""
        if self.spec.standardize:
            yield (
                f"Each matrix is shifted and scaled to mean 0 and sd {STANDARD_SD:g}, and T_evol "
                "is in those units (standardize = false keeps your own)."
            )
        indivisible_lengths = [length for length in self.labels["length"] if length % ALPHABET_SIZE]
        if "uniform" in self.labels["composition"] and indivisible_lengths:
            yield (
                f"A uniform composition cannot be exact at length {indivisible_lengths[0]}: the "
                f"first {indivisible_lengths[0] % ALPHABET_SIZE} amino acids get one extra "
                "residue. The variable `residues` has the counts."
            )
        if self.spec.E_c == ESTIMATED_THRESHOLD:
            min_E_c, max_E_c = self.thresholds.min(), self.thresholds.max()
            range_text = f"{min_E_c:g} to {max_E_c:g}" if max_E_c > min_E_c else f"{min_E_c:g}"
            message = f"E_c is estimated as {range_text}; the variable `threshold` has the values."
            if FREE_COMPOSITION in self.labels["composition"]:
                message += (
                    " For a free composition the estimate treats all amino acids as equally "
                    "likely, so a sequence with a biased composition can be below E_c and not fold."
                )
            yield message
        if math.inf in self.labels["T_evol"]:
            yield "Where T_evol is inf, an estimate is ε/T times T_fold."
        if any(self.labels.get("selection", [])):
            yield from self._iter_selection_messages()
        N_seq = max(self.labels["N_seq"])
        for tree_name, leaf_count in zip(
            self.labels.get("phylogeny", []), self._inputs.get("leaves", []), strict=True
        ):
            if leaf_count > 1 and leaf_count > N_seq:
                yield (
                    f"{tree_name} has {leaf_count:,} leaves, of which N_seq takes "
                    f"{N_seq:,} at random."
                )
        yield from self.provenance.iter_duplicate_warnings()

    def _iter_selection_messages(self) -> Iterator[str]:
        """Yield a message with the temperature and the competitors that define P_nat."""
        # There is one T_fold per matrix. List the distinct values of the first 5 matrices.
        T_fold_text = ", ".join(dict.fromkeys(f"{T:.4g}" for T in self._inputs["T_fold"][:5]))
        competitors_text = (
            "all the compact folds up to 27 residues, or 36 in a plane, and a sample beyond"
        )
        if self.spec.competitors:
            competitor_count = len(self.competitors[0].split())
            competitors_text = f"the {competitor_count:,} folds of {self.spec.competitors}"
        yield f"Selection is on P_nat at T_fold = {T_fold_text}, among {competitors_text}."

    def get_inputs(self) -> dict[str, NDArray[Any]]:
        """Return, by name, the dataset's coordinates and its input (not sampled) variables."""
        return dict(self._inputs)

    @cached_property
    def _inputs(self) -> ArraysByName:
        """The coordinates and input variables by name, padded to the shapes of the store."""
        labels = {
            **self.labels,
            "aa_i": list(AMINO_ACIDS),
            "aa_j": list(AMINO_ACIDS),
            "axis": list("xyz"),
        }
        inputs = {
            variable_name: np.array(coordinate_labels)
            for variable_name, coordinate_labels in labels.items()
        }
        inputs |= {
            "epsilon_true": self.matrices,
            "residues": self.residue_counts,
            "exists": self.conformation_mask,
        }
        T_fold = [self.spec.T_fold or compute_default_T_fold(matrix) for matrix in self.matrices]
        inputs |= {"threshold": self.thresholds, "T_fold": np.array(T_fold)}
        inputs["competitors"] = np.array(self.competitors, object)
        if self.trees:
            inputs["tree"] = np.array(self.trees, object)
            inputs["leaves"] = np.array([len(build_tree(tree).leaf_indices) for tree in self.trees])

        # Pad each per-conformation variable to its largest shape over all conformations.
        values_by_fold = {
            fold_index: _get_fold_variables(conformation)
            for fold_index, conformation in self.conformations.items()
        }
        for variable_name in values_by_fold[0, 0]:
            variable = INPUT_VARIABLES[variable_name]
            shapes = [
                np.shape(fold_values[variable_name]) for fold_values in values_by_fold.values()
            ]
            padded_shape = np.max(shapes, axis=0).astype(int)
            dtype = object if variable.dtype is str else variable.dtype
            inputs[variable_name] = np.full(
                (*self.conformation_mask.shape, *padded_shape), variable.fill_value, dtype
            )
            for fold_index, fold_values in values_by_fold.items():
                region = fold_index + get_unpadded_slices(fold_values[variable_name])
                inputs[variable_name][region] = fold_values[variable_name]
        return inputs


def _are_conformations_planar(conformations: list[Conformation]) -> bool:
    """Return whether `conformations`, which have one length, are on the square lattice.

    One estimate of E_c applies to all `conformations`, so raise `InputError` unless they are all
    on the same lattice.
    """
    for conformation in conformations:
        if not is_lattice_walk(conformation.coordinates):
            raise InputError(
                f'E_c="estimated" requires lattice conformations, but {conformation.name} is not '
                "on the lattice; set E_c to a number."
            )
    planar_folds = [
        conformation for conformation in conformations if is_planar(conformation.coordinates)
    ]
    nonplanar_folds = [
        conformation for conformation in conformations if not is_planar(conformation.coordinates)
    ]
    if planar_folds and nonplanar_folds:
        raise InputError(
            f"{planar_folds[0].name} is planar and {nonplanar_folds[0].name} is not, so their "
            f"estimated E_c differ, but a sweep has one E_c for length {planar_folds[0].length}. "
            "Put planar and non-planar conformations in separate sweeps, or set E_c to a number."
        )
    return bool(planar_folds)


def _get_fold_variables(conformation: Conformation) -> dict[str, Any]:
    """Return the values of the input variables that describe `conformation`, without padding."""
    return {
        "conformation_name": conformation.name,
        "xyz": conformation.coordinates,
        "contacts": conformation.contacts,
        "n_contacts": len(conformation.contacts),
        "gamma": conformation.gamma,
    }


def broadcast_to_grid(
    values: NDArray[Any], dims: tuple[str, ...], sizes: Mapping[str, int]
) -> NDArray[Any]:
    """Broadcast `values`, which have the dimensions `dims`, to the shape of a grid.

    `sizes` maps each dimension of the grid to its size. `dims` must be in the same order.
    """
    shape = [size if dim in dims else 1 for dim, size in sizes.items()]
    return np.broadcast_to(values.reshape(shape), tuple(sizes.values()))


def read_stored_inputs(dataset: xr.Dataset) -> dict[str, NDArray[Any]]:
    """Read the axis labels and input variables of `dataset`, in the form of `Grid.get_inputs`."""
    input_names = [variable_name for variable_name in INPUT_VARIABLES if variable_name in dataset]
    inputs = dataset[input_names].compute(scheduler="threads")
    inputs["residues"] = inputs["residues"].fillna(-1).astype(int)
    labels = {dim: dataset[dim].to_numpy() for dim in AXES if dim in dataset.dims}
    return labels | {
        str(variable_name): data_array.to_numpy() for variable_name, data_array in inputs.items()
    }


def iter_fingerprints(inputs: ArraysByName) -> Iterator[tuple[str, str, str | None]]:
    """Yield (variable name, fingerprint name, digest) for each loaded or computed input.

    The digest is None for an input that the spec does not set. Fingerprint names are written to
    the store, so they must not change.
    """
    for dim in get_cell_dims(inputs):
        if dim == "conformation":
            for length_index, conformation_index in np.argwhere(inputs["exists"]):
                conformation_name = inputs["conformation_name"][length_index, conformation_index]
                contacts = inputs["contacts"][length_index, conformation_index]
                digest = _compute_digest(inputs["length"][length_index], contacts[contacts >= 0])
                yield "contacts", f"conformation {conformation_name}", digest
        elif variable_name := AXES[dim].content_variable:
            for label, content in zip(inputs[dim], inputs[variable_name], strict=True):
                yield variable_name, f"{dim} {label}", _compute_digest(content)
    E_c = inputs["threshold"]
    yield "threshold", "the threshold E_c", None if np.isnan(E_c).all() else _compute_digest(E_c)
    moves_text = "".join(inputs.get("competitors", ""))
    yield "competitors", "set of competitors", _compute_digest(moves_text) if moves_text else None
    if "selection" in inputs:  # the default competitors depend on the native coordinates
        for length_index, conformation_index in np.argwhere(inputs["exists"]):
            conformation_name = inputs["conformation_name"][length_index, conformation_index]
            xyz = inputs["xyz"][length_index, conformation_index]
            yield (
                "xyz",
                f"set of coordinates of {conformation_name}",
                _compute_digest(xyz[~np.isnan(xyz)]),
            )


def _compute_digest(*arrays_or_strings: Any) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of the joined `arrays_or_strings`."""
    return hashlib.sha256(b"".join(map(to_canonical_bytes, arrays_or_strings))).hexdigest()[:16]


def to_canonical_bytes(content: Any) -> bytes:
    """Encode `content` as UTF-8 if it is a string, and otherwise as little-endian float64."""
    return content.encode() if isinstance(content, str) else np.asarray(content, "<f8").tobytes()
