"""Rank a native structure among models of its sequence."""

import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tevol.alphabet import ALPHABET_SIZE
from tevol.errors import InputError, emit_warning
from tevol.potentials.contact_potential import ContactPotential, label_by_flavor
from tevol.potentials.energy import compute_z_score
from tevol.potentials.energy_gaps import ScoredStructure, estimate_gap
from tevol.potentials.loading import PotentialSource, load_potentials
from tevol.potentials.potential import Potential
from tevol.potentials.quality_table import QualityTable
from tevol.potentials.result_table import build_result_table, record_input_errors
from tevol.progress import report_progress
from tevol.structures.alignment import (
    Pairing,
    compute_superposed_rmsd,
    find_shared_residues,
    intersect_atoms,
)
from tevol.structures.contacts import ContactRule
from tevol.structures.dssp import attach_secondary_structure
from tevol.structures.formats import MissingPackageError
from tevol.structures.protein import Protein
from tevol.structures.reader import LoadedStructure, iter_model_readers, read_structure
from tevol.structures.sources import StructurePaths, StructureSource, find_sources
from tevol.structures.warning_counts import READ_WARNING_DESCRIPTIONS, emit_structure_warning

BASELINE_POTENTIAL = ContactPotential(
    "contact count", ContactRule(), (), label_by_flavor(-np.ones((ALPHABET_SIZE,) * 2), ())
)
MIN_MODEL_COVERAGE = 0.5  # the fraction of the native's residues that a model must have
_MAX_CACHED_NATIVES = 8
_TOPOLOGY_FIELDS = ("chain", "number", "insertion", "position", "rings")
_FRAMED_RESIDUES_DESCRIPTION = "residues with a frame (atoms N, CA and C)"
_NATIVE_NAME_PATTERN = re.compile(
    r"(?<![a-z])(?<!non[-_ ])(?<!near[-_ ])native(?![a-z])", re.IGNORECASE
)


class Ranking(NamedTuple):
    """The result of `rank`: a named tuple of two DataFrames.

    Attributes
    ----------
    targets
        A row for each `target` and `potential`. It has the number of `models`; the native's `rank`
        among them, from 1; its `z`, which is the number of sd by which its energy is below their
        mean; and `r_rmsd`, the correlation of their energies with their RMSD. Each quality metric
        adds another `r_` column.
    models
        A row for each model, named in `file`, and each `potential`. It has the model's energy `gap`
        above the native, and an `energy` that is the complete native's plus the gap, in the
        potential's units; its `rmsd` from the native over CA atoms, in Å; its `coverage`, the
        fraction of the native's residues that it has; its `extra_residues`; and any quality
        metrics.

    See Also
    --------
    Ranking.over_targets : A summary for each potential.

    Examples
    --------
    >>> targets, models = tevol.rank("decoys", "MJ96", native="7rsa.pdb")
    >>> targets[["potential", "models"]]
           potential  models
    0           MJ96       4
    1  contact count       4
    """

    targets: pd.DataFrame
    models: pd.DataFrame

    @property
    def over_targets(self) -> pd.DataFrame:
        """A DataFrame that summarizes the targets, with a row for each potential.

        It has the number of `targets`, the number of natives that were `ranked first`, and the
        means of z and of the correlations.
        """
        targets = self.targets
        groups = targets.assign(first=targets["rank"] == 1).groupby("potential", sort=False)
        metric_columns = [
            column for column in targets if column == "z" or str(column).startswith("r_")
        ]
        means = groups[metric_columns].mean()
        target_counts = pd.DataFrame(
            {"targets": groups.size(), "ranked first": groups["first"].sum()}
        )
        return target_counts.join(means.add_prefix("mean ")).reset_index()


@report_progress
def rank(
    models: StructurePaths,
    potential: PotentialSource | Sequence[PotentialSource] = "oriented",
    *,
    native: str | os.PathLike[str] | None = None,
    quality: str | os.PathLike[str] | None = None,
    atoms: str | None = None,
    cutoff: float | None = None,
    separation: int | None = None,
) -> Ranking:
    """Rank a native structure among models of its sequence, to test a potential.

    A baseline that only counts contacts is always added. A potential that does not outperform it
    detects only that native structures are compact.

    Parameters
    ----------
    models
        A structure file, a directory of them, or a list of these. Every model of a file is ranked,
        as FILE#1, FILE#2 and so on.
    potential
        The name of a built-in, such as "design" or "oriented"; a published matrix, such as "MJ96";
        a file; a `Potential`; or anything else that `load_potential` accepts. Give a list to use
        several.
    native
        The file of the native structure. Without it, each directory is a separate target, and must
        have exactly one file with the word "native" in its name.
    quality
        A file with a table of quality metrics of the models, such as GDT_TS, to correlate the
        energies with. The column that names the models is headed file, path, model, decoy or name.
    atoms, cutoff, separation
        The contact rule for a plain matrix such as MJ96, which has none: the atoms ("CA", "CB",
        "built-CB" or "heavy"), their maximum distance in Å, and the minimum sequence separation
        in residues. The default is "CA", 6.5 and 2; see `ContactRule`. For a potential that has a
        rule, a different rule is an error.

    Returns
    -------
    Ranking
        Two DataFrames. `targets` has the native's `rank` and `z` under each potential, and the
        correlation of the models' energies with their RMSD and quality. `models` has each model's
        `energy`, its `gap` above the native, and its `rmsd` in Å.

    Warns
    -----
    StructureRemark
        If any content of the files was ignored or repaired.
    UserWarning
        If models are skipped, or do not have the same residues as their native.

    See Also
    --------
    score : Compare sequences on one structure.

    Notes
    -----
    A model and its native are both reduced to the residues and atoms common to both. Each term's
    gap is then divided by the fraction of the native's interactions in that term that remain. A
    model needs half of the native's residues; under a potential that reads frames, only residues
    with N, CA and C count. A model that ties with the native ranks before it, and an exact copy of
    the native is skipped.

    Examples
    --------
    >>> ranking = tevol.rank("decoys", native="7rsa.pdb")
    >>> ranking.targets.columns.tolist()
    ['target', 'native', 'potential', 'models', 'rank', 'z', 'r_rmsd']
    >>> ranking.over_targets[["potential", "targets"]]
           potential  targets
    0       oriented        1
    1  contact count        1
    """
    potentials = load_potentials(potential, atoms=atoms, cutoff=cutoff, separation=separation)
    sources = find_sources(models)
    quality_table = QualityTable(
        quality, [source.path for source in sources], reserved_columns=READ_WARNING_DESCRIPTIONS
    )
    rows: list[dict[str, Any]] = []
    skip_messages: list[str] = []
    native_warning_counts = Counter[str]()
    # The list validates every target before any is scored.
    for target_name, native_source, model_sources in list(_iter_targets(sources, native)):
        try:
            native_protein, warning_counts, *_ = read_structure(native_source)
            target = _RankingTarget(
                native_protein, [*potentials, BASELINE_POTENTIAL], skip_messages
            )
        except MissingPackageError:
            raise
        except InputError as error:
            skip_messages.append(str(error))
            continue
        native_warning_counts.update(warning_counts)
        target_labels = {"target": target_name, "native": native_source.path.name}
        native_path = native_source.path.resolve()
        for source, read_model in _iter_source_models(model_sources, skip_messages):
            if source.model == native_source.model and source.path.resolve() == native_path:
                continue
            with record_input_errors(skip_messages):
                model, model_warning_counts, *_ = read_model()
                quality_metrics = quality_table.get_metrics(source.path, source.model)
                rows += [
                    target_labels | row | quality_metrics | model_warning_counts
                    for row in target.compare_model(model)
                ]
    if not rows and not skip_messages:
        skip_messages = ["Cannot rank: models contains no structure other than the native."]
    table = build_result_table(rows, skip_messages)
    quality_table.validate_coverage(table)
    emit_structure_warning(native_warning_counts, "In the natives. ")
    _warn_about_models(table.drop_duplicates("file"))
    key_columns = ["target", "native", "potential"]
    metric_columns = [
        "rmsd",
        *(column for column in quality_table.columns if column not in READ_WARNING_DESCRIPTIONS),
    ]
    summaries = [
        dict(zip(key_columns, key, strict=True)) | _summarize_target(group, metric_columns)
        for key, group in table.groupby(key_columns, sort=False)
    ]
    return Ranking(pd.DataFrame(summaries), table)


def _iter_source_models(
    sources: list[StructureSource], skip_messages: list[str]
) -> Iterator[tuple[StructureSource, Callable[[], LoadedStructure]]]:
    """Yield the source and the reader of each model. Add unreadable files to `skip_messages`."""
    for source in sources:
        with record_input_errors(skip_messages):
            yield from iter_model_readers(source)


def _warn_about_models(models: pd.DataFrame) -> None:
    """Warn about ignored or repaired file content, and about residues that differ from the native.

    `models` has one row of `Ranking.models` for each model.
    """
    emit_structure_warning(models.sum(numeric_only=True).to_dict())
    for model_count, mismatch in (
        ((models["coverage"] < 1).sum(), "are missing residues of their native"),
        ((models["extra_residues"] > 0).sum(), "have residues that are not in their native"),
    ):
        if model_count:
            emit_warning(
                f"Models that {mismatch}, and are compared on the shared residues: {model_count:,}"
            )


def _iter_targets(
    sources: list[StructureSource], native: str | os.PathLike[str] | None
) -> Iterator[tuple[str, StructureSource, list[StructureSource]]]:
    """Yield the name, the native and the models of each target.

    If `native` is given, all `sources` are one target. Otherwise each directory is a target.
    """
    unique_sources = {
        (source.path.resolve(), source.chain, source.model): source for source in sources
    }
    sources_by_directory: dict[Path, list[StructureSource]] = defaultdict(list)
    for source in unique_sources.values():
        sources_by_directory[Path(source.name).parent if native is None else Path()].append(source)
    directory_name_counts = Counter(directory.name for directory in sources_by_directory)
    for directory, target_sources in sources_by_directory.items():
        if native is None:
            native_sources = [
                source for source in target_sources if _NATIVE_NAME_PATTERN.search(source.stem)
            ]
        else:
            native_sources = [StructureSource.from_name(native)]
        if len(native_sources) != 1:
            raise InputError(
                f"{directory}: expected exactly one file with the word 'native' in its name, found "
                f"{len(native_sources)}. Rename the files, or specify the native with --native (in "
                "Python, native=)."
            )
        # If the native is FILE#N, the other models of that file are decoys.
        native_source = native_sources[0]
        native_path = native_source.path.resolve()
        model_sources = [
            source
            for source in target_sources
            if native_source.model or source.path.resolve() != native_path
        ]
        if not model_sources:
            raise InputError(
                f"Cannot rank the native {native_source.name}: `models` contains no other "
                "structure file for this target; at least one model is required."
            )
        has_unique_name = directory_name_counts[directory.name] == 1
        directory_label = directory.name if has_unique_name else str(directory)
        yield directory_label or native_source.stem, native_source, model_sources


class _RankingTarget:
    """One native structure, compared with its models under each potential that can score it.

    An input error under one potential is appended to `skip_messages`, and is not raised.
    """

    def __init__(
        self, native: Protein, potentials: list[Potential], skip_messages: list[str]
    ) -> None:
        self._native = native
        self._skip_messages = skip_messages
        self._reference = ScoredStructure(_cache_secondary_structure(native, potentials))
        self._native_energies: dict[Potential, float] = {}
        for potential in potentials:
            with record_input_errors(skip_messages, potential):
                self._native_energies[potential] = self._reference.compute_energy(potential)
        self._reduced_natives: dict[bytes, ScoredStructure] = {}  # a FIFO cache, by coordinates

    def compare_model(self, model: Protein) -> Iterator[dict[str, Any]]:
        """Compare `model` with the native, and yield a row of `Ranking.models` per potential."""
        if np.array_equal(model.atom_xyz, self._native.atom_xyz):
            emit_warning(
                f"{model.name} is a copy of the native {self._native.name} (identical atom "
                "coordinates), and is skipped."
            )
            return
        pairing = find_shared_residues(self._native, model)
        self._validate_model_coverage(model, pairing.shape[1], len(self._native), "residues")
        native_has_frame = ~self._native.is_missing_atoms("N", "C")
        # Row 0 of `pairing` has the residue indices in the native, and row 1 those in the model.
        has_frame = native_has_frame[pairing[0]] & ~model.is_missing_atoms("N", "C")[pairing[1]]
        extra_count = len(model) - pairing.shape[1]
        has_all_frames = has_frame.all() and native_has_frame.all()
        # A potential that needs frames is compared only on the residues that have one.
        for drops_residues, group in itertools.groupby(
            self._native_energies, lambda potential: potential.needs_frames and not has_all_frames
        ):
            potentials = list(group)
            scored_pairing = pairing
            native_count = len(self._native)
            if drops_residues:
                scored_pairing = pairing[:, has_frame]
                native_count = int(native_has_frame.sum())
                try:
                    self._validate_model_coverage(
                        model, scored_pairing.shape[1], native_count, _FRAMED_RESIDUES_DESCRIPTION
                    )
                except InputError as error:
                    self._skip_messages += [
                        f"{error} (Potential: {potential.name}.)" for potential in potentials
                    ]
                    continue
            model_metrics = {
                "coverage": scored_pairing.shape[1] / native_count,
                "extra_residues": extra_count,
            }
            yield from self._estimate_gaps(model, scored_pairing, potentials, model_metrics)

    def _validate_model_coverage(
        self, model: Protein, shared_count: int, native_count: int, residue_description: str
    ) -> None:
        """Raise InputError if `shared_count` / `native_count` is below MIN_MODEL_COVERAGE."""
        if shared_count < MIN_MODEL_COVERAGE * native_count:
            raise InputError(
                f"{model.name}: it has only {shared_count:,} of the {native_count:,} "
                f"{residue_description} of the native {self._native.name}; the minimum coverage of "
                f"a model is {MIN_MODEL_COVERAGE:.0%}."
            )

    def _estimate_gaps(
        self,
        model: Protein,
        pairing: Pairing,
        potentials: list[Potential],
        model_metrics: dict[str, Any],
    ) -> Iterator[dict[str, Any]]:
        """Yield a row for each of `potentials`, from the residues in `pairing` (2, pair).

        Each row has the energy, the gap, `model_metrics` and the RMSD.
        """
        native_indices, model_indices = pairing
        native = self._native.select_residues(native_indices)
        # The model takes the native's topology and labels, so that a stretched bond cannot turn
        # two neighbours along the chain into a contact.
        topology = {field_name: getattr(native, field_name) for field_name in _TOPOLOGY_FIELDS}
        model = replace(model.select_residues(model_indices), **topology)
        native, model = intersect_atoms(native, model)
        scored_native = self._get_reduced_native(native, native_indices)
        scored_model = ScoredStructure(
            _cache_secondary_structure(model, potentials), self._reference, native_indices
        )
        rmsd = compute_superposed_rmsd(native.get_coordinates("CA"), model.get_coordinates("CA"))
        for potential in potentials:
            with record_input_errors(self._skip_messages, potential):
                gap = estimate_gap(potential, self._reference, scored_native, scored_model)
                yield {
                    "potential": potential.name,
                    "file": model.name,
                    "energy": self._native_energies[potential] + gap,
                    "gap": gap,
                    **model_metrics,
                    "rmsd": rmsd,
                }

    def _get_reduced_native(self, native: Protein, indices: NDArray[np.int64]) -> ScoredStructure:
        """Return the cached ScoredStructure of `native`, an atom subset of the complete native.

        `indices` has the index in the complete native of each residue of `native`.
        """
        if len(native.atom_xyz) == len(self._native.atom_xyz):
            return self._reference
        key = native.atom_xyz.tobytes()
        if key not in self._reduced_natives:
            if len(self._reduced_natives) == _MAX_CACHED_NATIVES:
                del self._reduced_natives[next(iter(self._reduced_natives))]
            native = _cache_secondary_structure(native, self._native_energies)
            self._reduced_natives[key] = ScoredStructure(native, self._reference, indices)
        return self._reduced_natives[key]


def _cache_secondary_structure(protein: Protein, potentials: Iterable[Potential]) -> Protein:
    """Return `protein` with its secondary structure assigned, if any of `potentials` reads it."""
    if any("secondary" in potential.class_schemes for potential in potentials):
        return attach_secondary_structure(protein)
    return protein


def _summarize_target(models: pd.DataFrame, metric_columns: list[str]) -> dict[str, Any]:
    """Return the native's rank and z, and the correlation of the gap with each metric.

    `models` has the rows of one target and potential. A model that ties with the native ranks
    before it.
    """
    # Rounding to 9 decimals makes floating-point noise a tie with the native, whose gap is 0.
    gaps = models["gap"].round(9)
    native_rank = 1 + int((gaps <= 0).sum())
    z = compute_z_score(0, gaps.to_numpy())
    # The slice drops the correlation of the gap with itself.
    correlations = models[["gap", *metric_columns]].corr(min_periods=3)["gap"][1:]
    return {"models": len(gaps), "rank": native_rank, "z": z, **correlations.add_prefix("r_")}
