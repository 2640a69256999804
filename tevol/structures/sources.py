"""Resolve structure arguments: files, directories, FILE:CHAIN and FILE#MODEL."""

import math
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from tevol.errors import InputError, emit_warning
from tevol.structures.formats import STRUCTURE_SUFFIX_PATTERN, is_structure_file, require_gemmi

StructurePaths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
_SOURCE_NAME_PATTERN = re.compile(
    r"(?P<file>.+?)(#(?P<model>\d{1,9}))?(:(?P<chain>[\w-]+(,[\w-]+)*))?"
)


@dataclass(frozen=True)
class StructureSource:
    """A structure file, with an optional selection of chains and of a model."""

    name: str  # as the user wrote it
    path: Path  # absolute, so that it does not depend on a worker's working directory
    chain: str | None = None  # one chain name, or several joined by commas
    model: int | None = None  # 1-based
    # Values from an entry list, which take precedence over the file's header:
    resolution: float = math.nan
    r_factor: float = math.nan

    @classmethod
    def from_name(cls, source_name: str | os.PathLike[str], base_directory: Path = Path()) -> Self:
        """Parse FILE[#MODEL][:CHAIN], unless `source_name` is itself an existing path."""
        name_text = os.fspath(source_name)
        literal_path = base_directory / Path(name_text).expanduser()
        match = _SOURCE_NAME_PATTERN.fullmatch(name_text)
        if os.path.exists(literal_path) or not match:
            return cls(name_text, literal_path.absolute())
        path = (base_directory / Path(match["file"]).expanduser()).absolute()
        return cls(name_text, path, match["chain"], int(match["model"]) if match["model"] else None)

    def select_model(self, model: int) -> Self:
        """Return the source of the 1-based `model` of this file, with #MODEL added to its name."""
        chain_suffix = "" if self.chain is None else f":{self.chain}"
        model_source_name = f"{self.name.removesuffix(chain_suffix)}#{model}{chain_suffix}"
        return replace(self, name=model_source_name, model=model)

    @property
    def stem(self) -> str:
        """The file name without its format and compression suffixes."""
        return STRUCTURE_SUFFIX_PATTERN.sub("", self.path.name).removesuffix(".gz")


def is_structure_name(source_name: str) -> bool:
    """Return whether `source_name`, without any #MODEL or :CHAIN, has a structure file's suffix."""
    match = _SOURCE_NAME_PATTERN.fullmatch(source_name)
    return bool(match and STRUCTURE_SUFFIX_PATTERN.search(match["file"]))


def find_sources(paths: StructurePaths) -> list[StructureSource]:
    """Expand the files and directories in `paths` to sources; raise if gemmi is not installed."""
    require_gemmi()
    return list_sources(paths)


def list_sources(paths: StructurePaths) -> list[StructureSource]:
    """Return a source for each path. A directory expands recursively, in order of file name."""
    source_names = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not source_names:
        raise InputError(
            "The list of structure paths is empty; expected at least one file or directory."
        )
    sources = []
    for source in map(StructureSource.from_name, source_names):
        if os.path.isdir(source.path):
            sources += _expand_directory(source)
        else:
            sources.append(source)
    return sources


def _expand_directory(source: StructureSource) -> list[StructureSource]:
    """Return the structure files under the directory `source`, and warn about the other files."""
    structure_paths: list[Path] = []
    ignored_paths: list[Path] = []
    for path in sorted(source.path.rglob("*")):
        if path.is_dir():
            continue
        relative_path = path.relative_to(source.path)
        is_hidden = any(component.startswith(".") for component in relative_path.parts)
        if not is_hidden and is_structure_file(path):
            structure_paths.append(relative_path)
        else:
            ignored_paths.append(relative_path)
    if ignored_paths:
        # A name such as a.pdb.bak is the most likely to be a structure.
        example_path = max(
            ignored_paths, key=lambda path: bool(STRUCTURE_SUFFIX_PATTERN.search(path.stem))
        )
        emit_warning(
            f"{source.name}: ignoring {len(ignored_paths):,} hidden or unrecognized file(s), such "
            f"as {example_path}. To read such a file as a structure, pass its path explicitly."
        )
    if not structure_paths:
        raise InputError(
            f"{source.name}: the directory has no file that ends in .pdb, .ent, .cif or .bcif, "
            "with or without .gz. To read a file with another name, pass its path explicitly."
        )
    chain_suffix = "" if source.chain is None else f":{source.chain}"
    directory = Path(source.name.removesuffix(chain_suffix))
    return [
        StructureSource(f"{directory / path}{chain_suffix}", source.path / path, source.chain)
        for path in structure_paths
    ]
