"""Read and filter structure files on Dask, and write them to a corpus."""

import contextlib
import hashlib
import json
import math
import numbers
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import xarray as xr
from distributed import Client

from tevol.errors import InputError, emit_warning
from tevol.execution.client import ClientSource
from tevol.execution.task_queue import map_in_order
from tevol.io.atomic import validate_writable
from tevol.potentials.corpus import build_corpus_variables
from tevol.potentials.entry_lists import ExclusionList, select_pisces_sources
from tevol.progress import get_stderr_console, report_progress, track_count
from tevol.storage.corpus import CorpusWriter, open_corpus, validate_corpus_destination
from tevol.storage.location import Location, StorePath
from tevol.structures.dssp import attach_secondary_structure
from tevol.structures.formats import MissingPackageError
from tevol.structures.protein import BACKBONE_ATOMS
from tevol.structures.reader import LoadedStructure, read_structure
from tevol.structures.residue_classes import compute_surface_areas
from tevol.structures.sources import StructurePaths, StructureSource, find_sources
from tevol.structures.warning_counts import WARNING_DESCRIPTIONS, emit_structure_warning

MAX_STRUCTURE_COUNT = 10**6
_SURVEY_BATCH_SIZE = 40
_MAX_REPORTED_SKIP_COUNT = 20
FilePath = str | os.PathLike[str]


@dataclass(frozen=True)
class StructureFilters:
    """The thresholds by which `survey` filters chains and entries. None disables a threshold."""

    min_length: int | None = None  # per chain, counting only the residues in the file
    max_resolution: float | None = None  # in Å
    max_r_factor: float | None = None

    def __post_init__(self) -> None:
        for option_name, limit in vars(self).items():
            is_positive = isinstance(limit, numbers.Real) and 0 < float(limit) < math.inf
            if limit is not None and not is_positive:
                raise InputError(f"{option_name} must be a positive number, got {limit!r}.")
        if (self.max_r_factor or 0) > 1:
            raise InputError(
                f"max_r_factor must be a fraction such as 0.3, got {self.max_r_factor!r}; the "
                "maximum is 1."
            )

    def describe_rejection(self, resolution: float, r_factor: float) -> str | None:
        """Return the skip reason for an entry with these values, or None if it passes.

        NaN means that the entry states no value, and fails any limit.
        """
        for quantity, value, limit in (
            ("resolution", resolution, self.max_resolution),
            ("R factor", r_factor, self.max_r_factor),
        ):
            if limit is not None and not value <= limit:
                problem = "not stated" if math.isnan(value) else f"over {limit:g}"
                return f"its {quantity} is {problem}"
        return None


class SkippedStructure(NamedTuple):
    """A record of why a structure is not in the corpus.

    The corpus stores it as JSON, and records are grouped by their text. So the field names, the
    kinds and the reasons must not change.
    """

    name: str
    kind: str  # "unreadable", "absent", "filtered" or "duplicate"
    reason: str


@dataclass(frozen=True)
class SurveyBatch:
    """The input of one Dask task: the sources to read, and the options of `survey`."""

    # Each source is paired with its excluded chains, in lower case.
    sources: list[tuple[StructureSource, set[str]]]
    filters: StructureFilters
    include_surface: bool


def read_survey_batch(batch: SurveyBatch) -> list[LoadedStructure | SkippedStructure]:
    """Read and filter each source of `batch`, in order."""
    return [
        _read_filtered_structure(source, excluded_chains, batch)
        for source, excluded_chains in batch.sources
    ]


def _read_filtered_structure(
    source: StructureSource, excluded_chains: set[str], batch: SurveyBatch
) -> LoadedStructure | SkippedStructure:
    """Read `source` without its short and excluded chains, or return why it is skipped."""
    try:
        protein, warning_counts, resolution, r_factor = read_structure(source)
    except MissingPackageError:  # A remote worker may be missing a package that the driver has.
        raise
    except InputError as error:
        return SkippedStructure(
            source.name, "unreadable", str(error).removeprefix(f"{source.name}: ")
        )
    # The values from a PISCES list override those in the file.
    resolution = resolution if math.isnan(source.resolution) else source.resolution
    r_factor = r_factor if math.isnan(source.r_factor) else source.r_factor
    if rejection_reason := batch.filters.describe_rejection(resolution, r_factor):
        return SkippedStructure(source.name, "filtered", rejection_reason)

    chain_names, chain_lengths = np.unique(protein.chain, return_counts=True)
    long_chains = list(chain_names[chain_lengths >= (batch.filters.min_length or 0)])
    if not long_chains:
        return SkippedStructure(
            source.name, "filtered", f"it has no chain of {batch.filters.min_length} residues"
        )
    retained_chains = [chain for chain in long_chains if chain.casefold() not in excluded_chains]
    if not retained_chains:
        return SkippedStructure(source.name, "filtered", "it is excluded")
    warning_counts["filtered_chains"] = len(chain_names) - len(retained_chains)
    if warning_counts["filtered_chains"]:
        protein = protein.select_residues(np.isin(protein.chain, retained_chains))
    protein = attach_secondary_structure(protein)
    if batch.include_surface:
        # This fails without side chains, which the warning counts already report.
        with contextlib.suppress(InputError):
            protein = replace(protein, surface=compute_surface_areas(protein))
    return LoadedStructure(protein, warning_counts, resolution, r_factor)


@report_progress
def survey(
    structures: StructurePaths,
    corpus: StorePath,
    *,
    pisces: FilePath | None = None,
    exclude: FilePath | None = None,
    min_length: int | None = None,
    max_resolution: float | None = None,
    max_r_factor: float | None = None,
    surface: bool = False,
    client: Client | str | None = None,
    workers: int | None = None,
    cluster: FilePath | None = None,
    progress: bool = True,
) -> xr.Dataset:
    """Read real structures once into a corpus, from which any potential can be derived.

    No filter is enabled by default, and duplicate structures are stored once.

    Parameters
    ----------
    structures
        A file, a directory of files, or a list of these. A file is PDB, mmCIF or BinaryCIF,
        optionally gzipped. "FILE" selects all the protein chains of its first model, "FILE:A"
        selects chain A, and "FILE#2" selects its second model.
    corpus
        The path or URL to write to. A finished corpus is never overwritten.
    pisces
        The file of a PISCES list. Only its chains are read.
    exclude
        A file of structures to exclude, with a PDB ID, an ID and a chain, or a file on each line.
    min_length
        Include only the chains that have at least this number of residues in their file.
    max_resolution
        Include only the entries that state a resolution of at most this value, in Å.
    max_r_factor
        Include only the entries that state an R factor of at most this fraction, such as 0.3.
    surface
        Whether to compute each residue's solvent-accessible surface area and store it in the
        corpus. If False, the areas are recomputed whenever a function such as `derive` is called
        with `classes="surface"`.
    client, workers, cluster
        Where the tasks run; give at most one. They are a Dask client or a scheduler's address, a
        number of local processes, and a cluster's TOML file. The default is this machine.
    progress
        Show the progress on stderr.

    Returns
    -------
    xarray.Dataset
        The corpus, as `open_corpus` returns it. Its attribute `skipped` lists, as JSON, each
        skipped structure and the reason.

    Warns
    -----
    StructureRemark
        If any content of the files was ignored, such as waters, or was repaired.
    UserWarning
        For files that cannot be read, which are skipped.

    See Also
    --------
    derive : Derive a potential from the corpus.

    Examples
    --------
    >>> corpus = tevol.survey("structures", "corpus.zarr", min_length=50, progress=False)
    >>> corpus.sizes["structure"]
    20
    """
    filters = StructureFilters(min_length, max_resolution, max_r_factor)
    client_source = ClientSource.from_options(workers, client, cluster)
    location = Location.from_path(corpus)
    validate_corpus_destination(location)
    if location.local_directory is not None:
        existing_directory = next(
            filter(os.path.isdir, [location.local_directory, *location.local_directory.parents])
        )
        validate_writable(existing_directory / location.local_directory.name)
    console = get_stderr_console(quiet=not progress)
    builder = _CorpusBuilder(location)
    sources = _select_sources(find_sources(structures), pisces, exclude, builder.skipped)
    if len(sources) > MAX_STRUCTURE_COUNT:
        raise InputError(
            f"The `structures` argument selects {len(sources):,} structures; the limit is "
            f"{MAX_STRUCTURE_COUNT:,} per corpus."
        )

    batch_starts = range(0, len(sources), _SURVEY_BATCH_SIZE)
    batches = (
        SurveyBatch(sources[start : start + _SURVEY_BATCH_SIZE], filters, surface)
        for start in batch_starts
    )
    if sources:
        with (
            client_source.open_client(len(batch_starts)) as active_client,
            track_count(console, len(sources), 0, "structures") as advance_progress,
        ):
            for results in map_in_order(
                active_client, "read-structures", read_survey_batch, batches
            ):
                builder.add_results(results)
                advance_progress(len(results))
    builder.finalize_corpus(vars(filters) | {"surface": surface})
    unreadable_records = [record for record in builder.skipped if record.kind == "unreadable"]
    for line in _format_skipped_lines(unreadable_records):
        emit_warning(f"Skipped {line}")
    emit_structure_warning(builder.warning_counts)
    return open_corpus(location)


def _select_sources(
    sources: list[StructureSource],
    pisces: FilePath | None,
    exclude: FilePath | None,
    skip_records: list[SkippedStructure],
) -> list[tuple[StructureSource, set[str]]]:
    """Apply the lists `pisces` and `exclude`, and return each source with its excluded chains.

    PISCES chains without a file, and completely excluded sources, are appended to `skip_records`.
    """
    if pisces is not None:
        sources, missing_names = select_pisces_sources(pisces, sources)
        skip_records += [
            SkippedStructure(chain_name, "absent", "it is listed, but has no file")
            for chain_name in missing_names
        ]
    if exclude is None:
        return [(source, set()) for source in sources]
    exclusion_list = ExclusionList(exclude)
    selected_sources = []
    for source in sources:
        excluded_chains = exclusion_list.find_excluded_chains(source)
        if "" in excluded_chains:  # The empty string means all chains.
            skip_records.append(SkippedStructure(source.name, "filtered", "it is excluded"))
        else:
            selected_sources.append((source, excluded_chains))
    exclusion_list.warn_about_unused_items()
    return selected_sources


class _CorpusBuilder:
    """A builder appends structures to the corpus at `location`, and records the skipped ones."""

    def __init__(self, location: Location) -> None:
        self.skipped: list[SkippedStructure] = []
        self.warning_counts = Counter[str]()
        self._writer = CorpusWriter(location, WARNING_DESCRIPTIONS)
        self._name_by_digest: dict[bytes, str] = {}
        self._residue_count = 0
        self._atom_count = 0

    def add_results(self, results: Iterable[LoadedStructure | SkippedStructure]) -> None:
        """Append the loaded structures among `results`, except duplicates of earlier ones."""
        new_structures = []
        for result in results:
            if isinstance(result, SkippedStructure):
                self.skipped.append(result)
                continue
            protein = result.protein
            # The sequence and the CA coordinates of an entry are the same in every file format.
            content = protein.letters.tobytes() + protein.get_coordinates("CA").tobytes()
            digest = hashlib.sha256(content).digest()[:16]
            if digest in self._name_by_digest:
                reason = f"it repeats {self._name_by_digest[digest]}"
                self.skipped.append(SkippedStructure(protein.name, "duplicate", reason))
            else:
                self._name_by_digest[digest] = protein.name
                new_structures.append(result)
                self.warning_counts.update(result.warning_counts)
        if not new_structures:
            return
        variables = build_corpus_variables(
            [structure.protein for structure in new_structures],
            self._residue_count,
            self._atom_count,
        )
        variables |= {
            variable_name: np.array(
                [structure.warning_counts[variable_name] for structure in new_structures]
            )
            for variable_name in WARNING_DESCRIPTIONS
        }
        for variable_name in ("resolution", "r_factor"):
            variables[variable_name] = np.array(
                [getattr(structure, variable_name) for structure in new_structures]
            )
        self._writer.append_rows(variables)
        self._residue_count += len(variables["letters"])
        self._atom_count += len(variables["atom_xyz"])

    def finalize_corpus(self, options: dict[str, object]) -> None:
        """Write the coordinates, `options` and the skip records. An empty corpus is an error."""
        if not self._name_by_digest:
            file_records = [record for record in self.skipped if record.kind != "absent"]
            summary = f"Cannot write the corpus: all {len(self.skipped):,} structures were skipped."
            raise InputError("\n".join([summary, *_format_skipped_lines(file_records)]))
        self._writer.append_rows(
            {"backbone_atom": np.array(BACKBONE_ATOMS), "axis": np.array([*"xyz"])}
        )
        skip_records = [record._asdict() for record in self.skipped]
        self._writer.finalize_corpus(
            {"options": json.dumps(options), "skipped": json.dumps(skip_records)}
        )


def _format_skipped_lines(skip_records: list[SkippedStructure]) -> list[str]:
    """Format a line for each record up to _MAX_REPORTED_SKIP_COUNT, and count the remainder."""
    lines = [
        f"{record.name}: {record.reason.rstrip('.')}."
        for record in skip_records[:_MAX_REPORTED_SKIP_COUNT]
    ]
    if len(skip_records) > _MAX_REPORTED_SKIP_COUNT:
        lines.append(f"{len(skip_records) - _MAX_REPORTED_SKIP_COUNT:,} more structures.")
    return lines
