"""Verify a sweep or a corpus, and optionally repair it.

`tevol.storage.verification` checks checksums and chunk tags. A sweep of format 1 has no chunk tags,
so this module also recomputes its values to detect chunks from another store.

A *tile* is a rectangular range of cells that are stored in the same chunks. A *split* cell
spans several chunks along `sequence`, and each of those chunks is a *part*.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tevol.alphabet import ALPHABET_SIZE
from tevol.errors import DamagedStoreError, emit_warning
from tevol.model.cell import Cell
from tevol.model.conformation import create_lattice_conformation, is_lattice_walk
from tevol.progress import report_progress
from tevol.sampling.diagnostics import compute_sequence_energies, compute_temperature_z_score
from tevol.sampling.stream import compute_prefix_counts
from tevol.storage import corpus, reader
from tevol.storage.integrity import format_chunk_key, list_chunk_indices
from tevol.storage.layout import Layout, Tile, get_tile_shape, to_tile_index
from tevol.storage.location import Location, StorePath
from tevol.storage.provenance import Provenance
from tevol.storage.root import METADATA_KEY, RootMetadata
from tevol.storage.schema import COORDINATE_VARIABLES, FOLD_DIMS, INPUT_VARIABLES
from tevol.storage.verification import (
    VerificationResult,
    read_or_default_on_shape_error,
    repair_sweep,
    verify_sweep,
)
from tevol.sweep.grid import ArraysByName, TileInputs, iter_fingerprints, read_stored_inputs
from tevol.sweep.status import SweepStatus

# The limit is in standard errors. It is high because repairing a false positive deletes a cell.
_MAX_TEMPERATURE_Z_SCORE = 6


@report_progress
def verify(store: StorePath, *, repair: bool = False) -> "pd.Series[Any]":
    """Read all finished work of a store, and find any chunk that is missing or invalid.

    Parameters
    ----------
    store
        The path or URL of a sweep or a corpus.
    repair
        Whether to delete a sweep's invalid chunks and mark their work as unfinished, so that the
        next run repeats it. A corpus with any invalid chunk is marked as entirely unfinished.

    Returns
    -------
    pandas.Series
        It has these entries:

        - `checked`: the number of files read.
        - `faults`: a dict that maps each invalid file to "missing", "damaged", "foreign" (it was
          written for another store or key) or "inconsistent" (it contradicts recomputed values).
        - `repaired`: the value of `repair`.

    Warns
    -----
    UserWarning
        If any file is invalid, if the sweep is unfinished, or if the store has format 1, whose
        chunks have no tags that bind them to the store.

    Examples
    --------
    >>> tevol.verify("sweep.zarr").faults
    {}
    """
    location = Location.from_path(store)
    result = verify_store(location, repair=repair)
    for message in _iter_verification_warnings(location, result, repair):
        emit_warning(message)
    return pd.Series(
        {
            "checked": result.checked_file_count,
            "faults": result.errors_by_key,
            "repaired": repair,
        }
    )


def _iter_verification_warnings(
    location: Location, result: VerificationResult, is_repaired: bool
) -> Iterator[str]:
    """Yield advice on the errors in `result`, or the limitations of a result without errors."""
    is_corpus = corpus.is_corpus(location)
    operation_name = "survey" if is_corpus else "sweep"
    has_sampled_errors = any(
        key.rpartition("/")[0] not in INPUT_VARIABLES | COORDINATE_VARIABLES
        for key in result.errors_by_key
    )
    if has_sampled_errors and not (is_corpus or result.has_chunk_tags):
        yield (
            f"{location}: the store has invalid files ({len(result.errors_by_key):,}), and only "
            "tevol 0.1.0 at commit a2f279f can resample its cells. Restore the store from a "
            "backup, or run its spec into a new store. --repair marks the invalid cells as "
            "unfinished, so that tevol 0.1.0 can resample them."
        )
    elif result.errors_by_key and is_repaired:
        yield (
            f"{location}: marked the data in {len(result.errors_by_key):,} invalid file(s) as "
            f"unfinished. Run the {operation_name} again to restore those files."
        )
    elif result.errors_by_key:
        yield (
            f"{location}: {len(result.errors_by_key):,} file(s) failed verification. "
            "If copying the store was interrupted, finish the copy. Otherwise run `tevol verify "
            f"--repair`, and then run the {operation_name} again to restore the invalid files."
        )
    else:
        if not is_corpus:
            status = SweepStatus.from_store(location)
            if status.done_count < status.cell_count:
                yield (
                    f"The sweep in {location} is unfinished: {status.done_count:,} of "
                    f"{status.cell_count:,} cells are done."
                )
        if not result.has_chunk_tags:
            yield (
                f"The {'corpus' if is_corpus else 'store'} {location} has no chunk tags, so chunks "
                "from another store can be detected only in values that can be recomputed."
            )


def verify_store(location: Location, *, repair: bool = False) -> VerificationResult:
    """Verify the sweep or corpus at `location`. If `repair`, mark invalid work as unfinished."""
    if corpus.is_corpus(location):
        result = corpus.verify_corpus(location)
        if repair and result.errors_by_key:
            corpus.repair_corpus(location)
        return result
    result = verify_sweep(location)
    if (
        METADATA_KEY not in result.errors_by_key
        and RootMetadata.from_location(location).store_id is None
    ):
        for key in _iter_inconsistent_chunks(location, set(result.errors_by_key)):
            result.errors_by_key.setdefault(key, "inconsistent")
    if repair:
        repair_sweep(location, result)
    return result


def _iter_inconsistent_chunks(location: Location, invalid_keys: set[str]) -> Iterator[str]:
    """Yield the keys of the chunks of a format-1 sweep that contradict recomputed values.

    `invalid_keys` are the files that have already failed verification. Tiles are checked against
    the input variables, so if an input is invalid, the run that restores it checks the tiles.
    """
    root = RootMetadata.from_location(location)
    arrays = reader.open_arrays(location, root)
    provenance = Provenance.from_attrs(root.attrs)
    input_names = [
        variable_name
        for variable_name in (*COORDINATE_VARIABLES, *INPUT_VARIABLES)
        if variable_name in (root.arrays or {})
    ]
    if any(key.rpartition("/")[0] in input_names for key in invalid_keys):
        return
    invalid_input_names = {
        variable_name
        for variable_name in input_names
        if read_or_default_on_shape_error(arrays[variable_name].get_basic_selection, None) is None
    }
    if not invalid_input_names:
        dataset = reader.open(location, partial=True)
        inputs = read_stored_inputs(dataset)
        invalid_input_names = set(_iter_inconsistent_inputs(inputs, provenance))
    if invalid_input_names:
        for variable_name in sorted(invalid_input_names):
            yield from (
                format_chunk_key(variable_name, chunk_index)
                for chunk_index in sorted(list_chunk_indices(location, variable_name))
            )
        return

    layout = reader.get_layout(dataset)
    cell_dims = root.cell_dims
    # A tile with `counts` is checked in full even without `done`, because analysis reads them.
    complete_tiles = {
        chunk_index[: len(cell_dims)]
        for variable_name in ("done", "counts")
        for chunk_index in list_chunk_indices(location, variable_name)
    }
    stored_parts = reader.list_stored_parts(location, layout)
    for tile in layout.iter_tiles():
        tile_index = tuple(
            dim_slice.start // layout.chunk_sizes[dim]
            for dim, dim_slice in zip(cell_dims, tile, strict=True)
        )
        part_indices = (
            list(range(layout.part_count))
            if tile_index in complete_tiles
            else sorted(stored_parts.get(tile_index, ()))
        )
        if not part_indices:
            continue
        verifier = _TileVerifier(arrays, inputs, provenance, layout, tile)
        if not read_or_default_on_shape_error(partial(verifier.is_consistent, part_indices), False):
            # The zeros index single-chunk dimensions: (N_seq, aa_i, aa_j) of `counts`, and `site`.
            yield format_chunk_key("counts", (*tile_index, 0, 0, 0))
            for part_index in part_indices:
                yield format_chunk_key("sequences", (*tile_index, part_index, 0))
                yield format_chunk_key("energy", (*tile_index, part_index))


def _iter_inconsistent_inputs(inputs: ArraysByName, provenance: Provenance) -> Iterator[str]:
    """Yield the names of the `inputs` that contradict `provenance` or one another."""
    spec_labels = provenance.spec["grid"]
    if isinstance(spec_labels["conformation"][0], str):
        # With conformation files, the stored labels of these dimensions are not in the spec.
        spec_labels = {dim: labels for dim, labels in spec_labels.items() if dim not in FOLD_DIMS}
    yield from (dim for dim, labels in spec_labels.items() if inputs[dim].tolist() != labels)
    for variable_name, fingerprint_name, digest in iter_fingerprints({**inputs, **spec_labels}):
        if digest != provenance.fingerprints.get(fingerprint_name):
            yield variable_name
    for fold_index in map(tuple, np.argwhere(inputs["exists"])):
        fold_values = {
            input_name: inputs[input_name][fold_index]
            for input_name in INPUT_VARIABLES
            if INPUT_VARIABLES[input_name].dims[:2] == FOLD_DIMS
        }
        padded_contacts = fold_values["contacts"]
        padded_xyz = fold_values["xyz"]
        contacts = padded_contacts[padded_contacts[:, 0] >= 0]
        xyz = padded_xyz[~np.isnan(padded_xyz).any(axis=1)]
        # gamma is sum(d^2) / sum(d), where the degree d is the number of contacts of a site.
        degrees = np.bincount(contacts.ravel())
        if not np.isclose(fold_values["gamma"] * degrees.sum(), degrees @ degrees):
            yield "gamma"
        if fold_values["n_contacts"] != len(contacts):
            yield "n_contacts"
        if is_lattice_walk(xyz) and not np.array_equal(
            create_lattice_conformation(fold_values["conformation_name"], xyz.astype(int)).contacts,
            contacts,
        ):
            yield "xyz"


class _TileVerifier:
    """This verifier recomputes a tile's energies and counts, and tests its sequences' temperature.

    The sampler that wrote format 1 is no longer in tevol, so sequences that were drawn with another
    seed cannot be detected.
    """

    def __init__(
        self, arrays: Any, inputs: ArraysByName, provenance: Provenance, layout: Layout, tile: Tile
    ) -> None:
        self._arrays = arrays
        self._layout = layout
        self._tile = tile
        cells = TileInputs.from_grid_inputs(inputs, provenance.spec["seed"], tile).iter_cells()
        self._cells = {to_tile_index(tile, index): cell for index, cell in cells}
        self._N_seq = inputs["N_seq"].tolist()
        self._counts = np.zeros(
            (*get_tile_shape(tile), len(self._N_seq), ALPHABET_SIZE, ALPHABET_SIZE), np.int64
        )

    def is_consistent(self, part_indices: list[int]) -> bool:
        """Verify the parts in `part_indices` and, if all parts were read, the total counts.

        A chunk that raises `DamagedStoreError` is skipped, because it has already been reported.
        """
        verified_part_count = 0
        for part_index in part_indices:
            with contextlib.suppress(DamagedStoreError):
                if not self._verify_part(part_index):
                    return False
                verified_part_count += 1
        with contextlib.suppress(DamagedStoreError):
            return verified_part_count < self._layout.part_count or self._are_summaries_consistent()
        return True

    def _verify_part(self, part_index: int) -> bool:
        """Return whether a part is consistent with the tile's cells, and accumulate its counts."""
        span = self._layout.get_part_range(part_index)
        region = (*self._tile, slice(span.start, span.stop))
        tile_sequences = self._arrays["sequences"][region]
        tile_energies = self._arrays["energy"][region]
        for index, cell in self._cells.items():
            sequences = np.ascontiguousarray(tile_sequences[index][:, : cell.graph.length])
            if not _are_sequences_consistent(cell, sequences, tile_energies[index]):
                return False
            counts = compute_prefix_counts(
                cell, sequences, [max(N_seq - span.start, 0) for N_seq in self._N_seq]
            )
            self._counts[index] += counts
            if self._layout.part_count > 1:
                summary_index = (*(dim_slice.start for dim_slice in self._tile), part_index)
                if not np.array_equal(self._arrays["parts/counts"][summary_index], counts):
                    return False
            if self._arrays["equilibrated"][self._tile][index] and cell.ensemble.is_boltzmann:
                # The z-score assumes independent sequences, so autocorrelation widens its limit.
                autocorrelation_time = max(self._N_seq) / self._arrays["ess"][self._tile][index]
                max_z_score = _MAX_TEMPERATURE_Z_SCORE * max(autocorrelation_time, 1) ** 0.5
                if abs(compute_temperature_z_score(cell, sequences)) > max_z_score:
                    return False
        return True

    def _are_summaries_consistent(self) -> bool:
        """Return whether the stored counts, where they are written, equal the recomputed counts."""
        stored_counts = self._arrays["counts"][self._tile]
        done_mask = self._arrays["done"][self._tile]
        for index in self._cells:
            is_written = done_mask[index] or (stored_counts[index] >= 0).any()
            if is_written and not np.array_equal(stored_counts[index], self._counts[index]):
                return False
        return True


def _are_sequences_consistent(
    cell: Cell, sequences: NDArray[np.uint8], energies: NDArray[np.float64]
) -> bool:
    """Return whether `sequences` satisfy the constraints of `cell` and have these `energies`.

    `sequences` (sequence, site) are residue codes. `energies` (sequence) must equal the recomputed
    native energies, to within 1e-9 times the largest absolute contact energy.
    """
    if sequences.max() >= ALPHABET_SIZE or not cell.ensemble.is_consistent_with(
        sequences, energies
    ):
        return False
    tolerance = 1e-9 * np.abs(cell.epsilon).max()
    return np.allclose(compute_sequence_energies(cell, sequences), energies, rtol=0, atol=tolerance)
