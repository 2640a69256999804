"""Recognize and read PDB, mmCIF and BinaryCIF files, gzipped or not.

Parsing requires gemmi, which is installed with tevol only on the Python versions that it supports.
"""

import codecs
import gzip
import importlib.util
import io
import re
import zlib
from pathlib import Path

from tevol.errors import InputError
from tevol.structures.entry import StructureEntry

MAX_STRUCTURE_FILE_BYTES = 500_000_000  # after decompression
STRUCTURE_SUFFIX_PATTERN = re.compile(r"\.(pdb\d*|ent|cif|mmcif|bcif)(\.gz)?$", re.IGNORECASE)
_HEAD_BYTES = 2**16
_CASP_RECORD_PATTERN = re.compile(rb"[\r\n]PFRMAT +TS\b")
_STRUCTURE_RECORD_PATTERN = re.compile(
    rb"[\r\n](PFRMAT +TS\b|HEADER {4}|(ATOM  |HETATM)[ \d]{4}\d|_atom_site\.|_entry\.id\s)"
)


class MissingPackageError(InputError):
    """A required package is not installed. Callers must abort, and not skip the structure."""


def require_gemmi() -> None:
    """Raise MissingPackageError if gemmi is not installed."""
    if importlib.util.find_spec("gemmi") is None:
        raise MissingPackageError(
            "Reading structure files requires the package gemmi, which has no wheel for Python "
            "3.15: run tevol and its workers on Python 3.14, with `pip install gemmi`."
        )


def is_structure_file(path: Path) -> bool:
    """Return whether a file that was found in a directory is to be read as a structure.

    A file with no extension, or a CASP prediction under any name, is recognized by its content.
    Other files with atom records are backups or other formats, such as a.pdb.bak or a.pqr.
    """
    if STRUCTURE_SUFFIX_PATTERN.search(path.name):
        return True
    uncompressed_path = Path(path.name.casefold().removesuffix(".gz"))
    if (
        STRUCTURE_SUFFIX_PATTERN.search(uncompressed_path.stem)
        or uncompressed_path.name.endswith("~")
        or not path.is_file()
    ):
        return False
    try:
        with _open_binary_file(path) as file:
            head = file.read(_HEAD_BYTES).removeprefix(codecs.BOM_UTF8)
    except OSError, EOFError, zlib.error:
        return False
    has_extension = uncompressed_path.suffix[1:].isalpha()
    pattern = _CASP_RECORD_PATTERN if has_extension else _STRUCTURE_RECORD_PATTERN
    return bool(pattern.search(b"\n" + head))


def _open_binary_file(path: Path) -> io.BufferedIOBase:
    """Open `path` for binary reading, with decompression if its suffix is .gz."""
    return gzip.open(path) if path.suffix.casefold() == ".gz" else path.open("rb")


def _is_binary_cif(path: Path) -> bool:
    return path.name.casefold().removesuffix(".gz").endswith(".bcif")


def read_structure_entry(path: Path, source_name: str) -> StructureEntry:
    """Parse the structure file at `path`. `source_name` identifies it in error messages."""
    require_gemmi()
    from tevol.structures import parsers  # imports gemmi, which may be absent

    try:
        content = _read_file_bytes(path).removeprefix(codecs.BOM_UTF8)
        if _is_binary_cif(path):
            entry = parsers.parse_binary_cif(content)
        elif b"\0" in content:
            raise ValueError(
                "the content has NUL bytes, but PDB and mmCIF are text formats; the name of a "
                "gzipped file must end with .gz"
            )
        elif re.search(rb"(?i)[\r\n]data_", b"\n" + content[:10_000]):
            entry = parsers.parse_mmcif(content)  # identified by its data_ block header
        else:
            entry = parsers.parse_pdb(content)
    except (OSError, EOFError, zlib.error, RuntimeError, ValueError, LookupError) as error:
        cause = " ".join(str(getattr(error, "strerror", None) or error).split())
        raise InputError(
            f"{source_name}: cannot read it as a structure file: {cause[:200].rstrip('.')}."
        ) from None
    if not entry.blocks:
        raise InputError(
            f"{source_name}: the file contains no protein; expected PDB or mmCIF atom records, "
            "found none."
        )
    return entry


def _read_file_bytes(path: Path) -> bytes:
    """Read and decompress `path` in chunks, so that an oversized file is rejected early."""
    content = io.BytesIO()
    with _open_binary_file(path) as file:
        while content.write(file.read(2**20)):
            if max(content.tell(), path.stat().st_size) > MAX_STRUCTURE_FILE_BYTES:
                raise ValueError(
                    "the file's size, after any decompression, exceeds the limit of "
                    f"{MAX_STRUCTURE_FILE_BYTES // 10**6} MB"
                )
    return content.getvalue()
