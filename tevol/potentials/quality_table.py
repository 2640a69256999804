"""Read a table of model quality metrics, such as GDT_TS, and match its rows to model files."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import pandas as pd

from tevol.errors import InputError, emit_warning
from tevol.io.delimited import read_text
from tevol.io.model_table import FILE_COLUMN, ModelTable, parse_model_table
from tevol.io.numbers import ColumnCells, describe_non_numeric_column, parse_numeric_columns
from tevol.structures.formats import STRUCTURE_SUFFIX_PATTERN

MAX_QUALITY_FILE_BYTES = 50_000_000
_TARGET_COLUMN = "target"
# The column names that `rank` itself uses.
_RANKING_COLUMNS = {
    *("native", "model", "potential"),
    *("energy", "gap", "rmsd", "coverage", "extra_residues"),
}
_MODEL_NUMBER_PATTERN = re.compile(r"(.+)#([0-9]{1,9})")
PathParts = tuple[str, ...]


class MatchScore(NamedTuple):
    """A match score measures how closely a row's path matches a file. Greater is closer."""

    name_similarity: int
    directory_depth: int


class ModelFileIndex:
    """An index for looking up the model files that a path in a quality table may refer to."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._working_directory = Path.cwd()
        self._files_by_real_path: dict[str, Path] = {}
        # The key includes the parent directory's name, because many targets may use the same few
        # stems. The parent "" matches any directory.
        self._files_by_stem_and_parent: dict[tuple[str, str], list[Path]] = defaultdict(list)
        for file in dict.fromkeys(Path(os.path.abspath(file)) for file in files):
            self._files_by_real_path.setdefault(os.path.realpath(file), file)
            for parent_name in {"", file.parent.name.casefold()}:
                self._files_by_stem_and_parent[_normalize_stem(file.name), parent_name].append(file)

    def find_matches(self, path_text: str, target: str) -> dict[Path, MatchScore]:
        """Return the files that best match a row's `path_text` and `target`, with their score.

        More than one file means that the row is ambiguous.
        """
        row_path = PureWindowsPath(path_text)  # This class accepts both / and \ as separators.
        is_absolute = bool(row_path.root) or path_text.startswith("~")
        row_directories = _split_parent_path(path_text)
        stem = _normalize_stem(row_path.name)
        local_path = os.path.expanduser(path_text) if is_absolute else None
        if local_path is not None and os.path.isfile(local_path):
            if exact_file := self._files_by_real_path.get(os.path.realpath(local_path)):
                similarity = _compute_name_similarity(row_path.name, row_path.name)
                return {exact_file: MatchScore(similarity, len(exact_file.parts))}
            # The path exists on this machine and is not a model, so it can only match a file of
            # another format in the same directory.
            is_absolute = False
            row_directories = _split_parent_path(os.path.abspath(local_path))

        target_directories = _split_path(target)
        parent_names = {("", *(row_directories or target_directories))[-1]}
        if is_absolute:
            parent_names.add(self._working_directory.name.casefold())
        candidate_files = (
            file
            for parent_name in parent_names
            for file in self._files_by_stem_and_parent.get((stem, parent_name), [])
        )
        scores = {}
        for file in candidate_files:
            file_directories = _split_parent_path(file)
            if is_absolute:
                relative_path = os.path.relpath(file, self._working_directory)
                matches_path = _has_path_suffix(row_directories, _split_parent_path(relative_path))
            else:
                matches_path = _has_path_suffix(file_directories, row_directories)
            # The target is the file's directory, or an ancestor that is at most as many levels
            # above it as the row's path has directories.
            ancestors = (
                file_directories[: len(file_directories) - level]
                for level in range(len(row_directories) + 1)
            )
            if matches_path and any(
                _has_path_suffix(ancestor, target_directories) for ancestor in ancestors
            ):
                depth = (
                    _count_common_suffix_parts(file_directories, row_directories)
                    if is_absolute
                    else len(file.parts)
                )
                scores[file] = MatchScore(_compute_name_similarity(row_path.name, file.name), depth)
        best_score = max(scores.values(), default=None)
        return {file: score for file, score in scores.items() if score == best_score}


def _split_path(path: str | Path) -> PathParts:
    """Split `path` into lower-case components, without its anchor, ".." and "~"."""
    pure_path = PureWindowsPath(path)
    return tuple(
        component.casefold()
        for component in pure_path.parts
        if component not in (pure_path.anchor, "..", "~")
    )


def _split_parent_path(path: str | Path) -> PathParts:
    """Split the parent directory of `path` into lower-case components."""
    return _split_path(str(PureWindowsPath(path).parent))


def _normalize_stem(file_name: str) -> str:
    """Return `file_name` in lower case, without .gz and without a structure format's suffix."""
    return STRUCTURE_SUFFIX_PATTERN.sub("", file_name.casefold().removesuffix(".gz"))


def _compute_name_similarity(file_name: str, other_file_name: str) -> int:
    """Return the similarity of `file_name` and `other_file_name`, which have the same stem.

    The score is 3 if the names are equal, 2 if equal except for case, 1 if equal except for case
    and .gz, and otherwise 0.
    """
    folded_name, other_folded_name = file_name.casefold(), other_file_name.casefold()
    is_equal_without_gz = folded_name.removesuffix(".gz") == other_folded_name.removesuffix(".gz")
    return sum(
        [file_name == other_file_name, folded_name == other_folded_name, is_equal_without_gz]
    )


def _count_common_suffix_parts(path: PathParts, other_path: PathParts) -> int:
    """Count the trailing components that `path` and `other_path` have in common."""
    is_equal = [
        left == right for left, right in zip(reversed(path), reversed(other_path), strict=False)
    ]
    return [*is_equal, False].index(False)


def _has_path_suffix(path: PathParts, suffix: PathParts) -> bool:
    return _count_common_suffix_parts(path, suffix) == len(suffix)


class QualityTable:
    """A quality table holds the metrics in the file at `path` for the models in `files`.

    The file's header names a column `file`, optionally a column `target`, and the metrics. A metric
    whose name is a column of the ranking, or is in `reserved_columns`, gets the prefix `given_`. If
    `path` is None, the table has no columns.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None,
        files: Iterable[Path],
        *,
        reserved_columns: Iterable[str] = (),
    ) -> None:
        self.columns: list[str] = []
        self._values_by_column: dict[str, dict[int, float]] = {}  # by column, then by line number
        self._line_by_model: dict[tuple[Path, int | None], int] = {}  # by (file, model number)
        if path is None:
            return
        self._file_name = os.fspath(path)
        text = read_text(
            Path(self._file_name).expanduser(), self._file_name, MAX_QUALITY_FILE_BYTES
        )
        table = parse_model_table(text, self._file_name)
        metrics = self._parse_metrics(table)
        used_headings = {*_RANKING_COLUMNS, *reserved_columns}
        for heading, value_by_line in metrics.items():
            while heading in used_headings:
                heading = f"given_{heading}"
            used_headings.add(heading)
            self._values_by_column[heading] = value_by_line
        self.columns = list(self._values_by_column)
        self._match_rows_to_files(table, ModelFileIndex(files))

    def get_metrics(self, path: Path, model_number: int | None = None) -> dict[str, float]:
        """Return the metrics of one model of the file `path`, with NaN for a missing value.

        `model_number` counts from 1, and is None for a file with a single model.
        """
        file = Path(os.path.abspath(path))
        line_numbers = [
            self._line_by_model.get((file, number))
            for number in ((None, 1) if model_number is None else (model_number,))
        ]
        line_number = self._resolve_duplicate_lines(list(filter(None, line_numbers)), file)
        return {
            column: value_by_line.get(line_number, math.nan)
            for column, value_by_line in self._values_by_column.items()
        }

    def validate_coverage(self, models: pd.DataFrame) -> None:
        """Raise InputError if all quality metrics in `models` are NaN, and warn if only some are.

        `models` has a row for each model, with the column `file` and the metric columns.
        """
        if not self.columns:
            return
        incomplete_files = models.loc[models[self.columns].isna().any(axis=1), "file"].unique()
        if models[self.columns].isna().all(axis=None):
            raise InputError(
                f"{self._file_name}: no row matches any of the models, such as "
                f"{incomplete_files[0]}. The column `file` must contain a suffix of the model's "
                "path, with #N for model N of a multi-model file. The optional column `target` "
                "must contain the name of the model's directory."
            )
        if len(incomplete_files):
            emit_warning(
                f"{self._file_name} is missing a value for {len(incomplete_files):,} of the "
                f"models, such as {incomplete_files[0]}; the correlations omit these models."
            )

    def _parse_metrics(self, table: ModelTable) -> dict[str, dict[int, float]]:
        """Return the values of the numeric columns of `table`, by heading and then line number.

        Warn about non-numeric columns, and raise InputError if no column is numeric.
        """
        fields_by_heading: dict[str, ColumnCells] = defaultdict(dict)
        for line_number, record in table.records.items():
            for heading, field_text in record.items():
                fields_by_heading[heading][line_number] = field_text
        skip_reasons = {
            heading: describe_non_numeric_column(column_fields)
            for heading, column_fields in fields_by_heading.items()
            if heading not in (FILE_COLUMN, _TARGET_COLUMN)
        }
        numeric_columns = {
            heading: fields_by_heading[heading]
            for heading, reason in skip_reasons.items()
            if not reason
        }
        skip_messages = [
            f"The column {heading} is ignored: {reason}."
            for heading, reason in skip_reasons.items()
            if reason
        ]
        if not numeric_columns:
            summary = (
                f"{self._file_name}: no column other than the file names has numbers; expected "
                "at least one numeric score column."
            )
            raise InputError(" ".join([summary, *skip_messages]))
        metrics = parse_numeric_columns(numeric_columns, self._file_name, table.separator)
        if skip_messages:
            emit_warning(" ".join([f"{self._file_name}:", *skip_messages]))
        return metrics

    def _match_rows_to_files(self, table: ModelTable, file_index: ModelFileIndex) -> None:
        """Record, for each model, the line of `table` that matches its file most closely."""
        scores_by_model: dict[tuple[Path, int | None], dict[int, MatchScore]] = defaultdict(dict)
        has_suffix_by_line = {}
        for line_number, record in table.records.items():
            if number_match := _MODEL_NUMBER_PATTERN.fullmatch(record[FILE_COLUMN]):
                path_text = number_match[1]
                model_number: int | None = int(number_match[2])
            else:
                path_text = record[FILE_COLUMN]
                model_number = None
            has_suffix_by_line[line_number] = bool(STRUCTURE_SUFFIX_PATTERN.search(path_text))
            matches = file_index.find_matches(path_text, record.get(_TARGET_COLUMN, ""))
            if len(matches) > 1:
                first_path, second_path, *_ = map(os.path.relpath, matches)
                raise InputError(
                    f"{self._file_name}, line {line_number}: {path_text} matches both {first_path} "
                    f"and {second_path}. Use a longer path, or add a column `target` with the "
                    "name of the model's directory."
                )
            for file, score in matches.items():
                scores_by_model[file, model_number][line_number] = score
        for (file, model_number), score_by_line in scores_by_model.items():
            best_score = max(score_by_line.values())
            # A row with a lower score may refer to the same stem in another format, and is ignored.
            # That cannot apply to a row without a format suffix.
            competing_lines = [
                line_number
                for line_number, score in score_by_line.items()
                if score == best_score
                or (
                    not has_suffix_by_line[line_number]
                    and score.directory_depth >= best_score.directory_depth
                )
            ]
            self._line_by_model[file, model_number] = self._resolve_duplicate_lines(
                competing_lines, file
            )

    def _resolve_duplicate_lines(self, line_numbers: list[int], file: Path) -> int:
        """Return the first of the `line_numbers` that match one model, or 0 if there are none.

        Raise InputError unless all those lines have the same values.
        """
        for line_number in line_numbers[1:]:
            if any(
                value_by_line.get(line_number) != value_by_line.get(line_numbers[0])
                for value_by_line in self._values_by_column.values()
            ):
                raise InputError(
                    f"{self._file_name}: lines {line_numbers[0]} and {line_number} are two "
                    f"different rows for {os.path.relpath(file)}. For rows of two targets, add a "
                    "column `target` with the directory names. For rows of two models in one file, "
                    "append #1 and #2 to the file names."
                )
        return line_numbers[0] if line_numbers else 0
