"""Read PISCES lists and exclusion lists, and match their PDB entries to structure files."""

import math
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple

from tevol.errors import InputError, emit_warning
from tevol.io.delimited import Row, iter_candidate_tables, parse_finite_number, read_text
from tevol.structures.reader import read_structure
from tevol.structures.sources import StructureSource, is_structure_name

MAX_ENTRY_LIST_BYTES = 50_000_000
# pdb_00001abc is 1abc, but pdb_10021abc is another entry.
_PDB_ID_PATTERN = re.compile(
    r"(?:pdb_0000|pdb[_-]?)?(?P<pdb_id>[1-9][a-z0-9]{3})(?P<suffix>.*)", re.IGNORECASE | re.ASCII
)
_EXTENDED_PDB_ID_PATTERN = re.compile(
    r"(?P<pdb_id>pdb_(?!0000)[0-9][a-z0-9]{7})(?P<suffix>.*)", re.IGNORECASE | re.ASCII
)
# The suffixes that the wwPDB, PDBe and PDB-REDO add to the file name of a complete entry.
_ARCHIVE_TAG_PATTERN = re.compile(
    r"([_.-](final|besttls|0cyc|tot|updated|xyz|v\d+(-\d+)?|assembly[_-]?\d*|noatom))+",
    re.IGNORECASE,
)
# A chain ID of several characters is upper case, which distinguishes AAA from a word such as min.
# Two digits after the chain ID are the number of a CATH domain.
_CHAIN_AND_TAG_PATTERN = re.compile(
    r"(?:[_.-]?(?P<chain>[A-Za-z0-9]|[A-Z][A-Za-z0-9]|[0-9][A-Z]|[A-Z]{3,4}))?"
    r"(?P<tag>[^A-Za-z0-9].*|(?<=[A-Za-z])\d\d)?"
)
_EXPLICIT_CHAIN_PATTERN = re.compile(r"[_.:-]?([A-Za-z0-9]{1,4})")
# A comma ends a token, except between the chains of FILE:A,B.
_TOKEN_PATTERN = re.compile(r"""[^\s,;|"']+:\w(?:,\w\b)+|[^\s,;|"']+""")
_COMMENT_PATTERN = re.compile(r"(?<!\w)#|#(?!\d+\b)")  # The # of FILE#2 starts no comment.
_POSSIBLE_CHAIN_PATTERN = re.compile(r"\w|[A-Z]\w|([A-Z])\1\1")


class PDBEntry(NamedTuple):
    """The PDB ID, chain and tag parsed from a name such as 1bgf_A or 1bgf_final."""

    pdb_id: str  # in lower case; the four-character ID, if the entry has one
    chain: str = ""
    tag: str = ""  # the remainder of the name, such as _final or _model2

    @property
    def has_custom_tag(self) -> bool:
        """Whether the tag is user-defined, so that the name denotes one file and not the entry."""
        return bool(self.tag) and not _ARCHIVE_TAG_PATTERN.fullmatch(self.tag)


def parse_pdb_entry(text: str, *, has_chain_suffix: bool = False) -> PDBEntry | None:
    """Parse a name such as 1BGFA, 1bgf_A, pdb1bgf, pdb_00001bgf_xyz_v1-2 or 1bgf_final.

    Return None if `text` does not name a PDB entry. With `has_chain_suffix`, any suffix of up to
    four alphanumeric characters is a chain ID, unless it is an archive's tag.
    """
    id_match = _EXTENDED_PDB_ID_PATTERN.fullmatch(text) or _PDB_ID_PATTERN.fullmatch(text)
    if id_match is None:
        return None
    pdb_id = id_match["pdb_id"].lower()
    suffix = id_match["suffix"]
    if _ARCHIVE_TAG_PATTERN.fullmatch(suffix):
        return PDBEntry(pdb_id, tag=suffix)
    if pdb_id.isdigit() and not re.fullmatch(r"([_.:-]?[A-Za-z])?", suffix):
        return None  # This is a numbered model, such as 10001 or 1000_2.
    expects_chain = has_chain_suffix or suffix.startswith(":")
    if expects_chain and (chain_match := _EXPLICIT_CHAIN_PATTERN.fullmatch(suffix)):
        return PDBEntry(pdb_id, chain_match[1])
    if suffix_match := _CHAIN_AND_TAG_PATTERN.fullmatch(suffix):
        return PDBEntry(pdb_id, suffix_match["chain"] or "", suffix_match["tag"] or "")
    return None


def select_pisces_sources(
    list_path: str | os.PathLike[str], available_sources: list[StructureSource]
) -> tuple[list[StructureSource], list[str]]:
    """Match the chains of the PISCES list at `list_path` to `available_sources`.

    Return a source for each chain that has a file, and the names of the chains that have none.
    """
    files_by_id: dict[str, list[tuple[PDBEntry, StructureSource]]] = defaultdict(list)
    for source in available_sources:
        # A suffix may be either a tag or a chain ID, so the file is indexed both ways.
        if entry := parse_pdb_entry(source.stem):
            files_by_id[entry.pdb_id].append((entry, source))
        chain_entry = parse_pdb_entry(source.stem, has_chain_suffix=True)
        if chain_entry and chain_entry != entry:
            files_by_id[chain_entry.pdb_id].append((chain_entry, source))
    selected_sources = []
    missing_chains = []
    for (pdb_id, chain, _), resolution, r_factor in _read_pisces_rows(list_path):
        chain_source = _find_chain_source(chain, files_by_id[pdb_id], list_path)
        if chain_source is None:
            missing_chains.append((pdb_id, chain))
            continue
        source_name = f"{chain_source.name}:{chain}" if chain else chain_source.name
        selected_sources.append(
            replace(
                chain_source,
                name=source_name,
                chain=chain or None,
                resolution=resolution,
                r_factor=r_factor,
            )
        )
    missing_names = [pdb_id.upper() + chain for pdb_id, chain in missing_chains]
    if not selected_sources:
        raise InputError(
            f"{list_path}: none of the {len(missing_chains):,} chains in this PISCES list has a "
            f"file in `structures`. For {missing_names[0]}, expected a file name such as "
            f"{missing_chains[0][0]}.cif.gz or {missing_names[0]}.pdb."
        )
    return selected_sources, missing_names


def _find_chain_source(
    chain: str,
    entry_files: list[tuple[PDBEntry, StructureSource]],
    list_path: str | os.PathLike[str],
) -> StructureSource | None:
    """Return the source in `entry_files` to read `chain` from, or None if no file name matches.

    File names are preferred in this order: no tag, an archive tag such as _final, a custom tag.
    Raise InputError, naming `list_path`, if two different tagged names tie.
    """
    sources_by_rank: dict[tuple[bool, ...], list[StructureSource]] = defaultdict(list)
    for entry, source in entry_files:
        if entry.chain.upper() in ("", chain.upper()):
            rank = entry.has_custom_tag, bool(entry.tag), entry.chain != chain, bool(entry.chain)
            sources_by_rank[rank].append(source)
    if not sources_by_rank:
        return None
    best_rank = min(sources_by_rank)
    best_source, *tied_sources = sources_by_rank[best_rank]
    is_tagged = best_rank[1]
    conflicting_sources = [source for source in tied_sources if source.stem != best_source.stem]
    if is_tagged and conflicting_sources:
        raise InputError(
            f"{list_path}: {best_source.name} and {conflicting_sources[0].name} are both files of "
            "an entry in this PISCES list. Include only one of the two files in `structures`."
        )
    return best_source


def _read_pisces_rows(list_path: str | os.PathLike[str]) -> Iterator[tuple[PDBEntry, float, float]]:
    """Yield the entry, the resolution in Å and the R factor of each row of a PISCES list.

    Both PISCES formats have the columns: chain, length, method, resolution, R factor, free R.
    """
    file_name = os.fspath(list_path)
    text = read_text(Path(file_name).expanduser(), file_name, MAX_ENTRY_LIST_BYTES)
    rows = max(
        iter_candidate_tables(text),
        key=lambda candidate_rows: sum(bool(_parse_pisces_row(row)) for row in candidate_rows),
    )
    first_data_line = next((row.line_number for row in rows if _parse_pisces_row(row)), None)
    if first_data_line is None:
        raise InputError(
            f"{file_name} is not a PISCES list: expected lines such as "
            "'5D8VA 83 XRAY 0.48 0.072 0.078'."
        )
    for row in rows:
        row_fields = _strip_leading_empty_fields(row)
        # Field 1 of a data row is the chain length, an integer.
        number_count = sum(parse_finite_number(field_text) is not None for field_text in row_fields)
        if record := _parse_pisces_row(row):
            yield record
        elif (row.line_number > first_data_line and number_count > 1) or (
            number_count > 2 and row_fields[1].isdigit()
        ):
            # The row resembles data, so it is malformed and is not a title or a comment.
            raise InputError(
                f"{file_name}, line {row.line_number}: expected a chain such as 5D8VA, its length, "
                f"method, resolution and R factor, but found {' '.join(row_fields)[:60]!r}."
            )


def _strip_leading_empty_fields(row: Row) -> list[str]:
    """Return the fields of `row` from the first non-empty one, including later empty fields."""
    return list(dropwhile(lambda field_text: not field_text, row.cells))


def _parse_pisces_row(row: Row) -> tuple[PDBEntry, float, float] | None:
    """Return (entry, resolution, R factor), with NaN for no value; or None if `row` is not data."""
    row_fields = _strip_leading_empty_fields(row)
    # The fields are 0: chain, 1: length, 2: method, 3: resolution, 4: R factor.
    if (
        len(row_fields) < 5
        or not row_fields[1].isdigit()
        or parse_finite_number(row_fields[2]) is not None
    ):
        return None
    resolution, r_factor = map(parse_finite_number, row_fields[3:5])
    if re.search(r"\d", row_fields[3]) and not resolution:
        return None
    # In a comma-separated file, a decimal comma shifts the resolution's decimals to the R factor.
    if re.search(r"\d", row_fields[4]) and (r_factor is None or r_factor >= 1):
        return None
    entry = parse_pdb_entry(row_fields[0], has_chain_suffix=True)
    return (entry, resolution or math.nan, r_factor or math.nan) if entry else None


class _ExclusionItem(NamedTuple):
    """An item is one token of an exclusion list, restricted to one of the chains that it names."""

    text: str
    model: int | None
    chain: str  # in lower case; empty for all chains
    is_comment: bool  # The token follows a name on its line, and so excludes nothing.


class ExclusionList:
    """An exclusion list names the structures and chains to omit from a corpus.

    Each line of the file has one or more names: a PDB ID, an ID with a chain, or a file.
    """

    def __init__(self, list_path: str | os.PathLike[str]) -> None:
        self.name = os.fspath(list_path)
        text = read_text(Path(self.name).expanduser(), self.name, MAX_ENTRY_LIST_BYTES)
        # A key is a PDB ID, a file stem or a path, in lower case.
        self._items_by_key: dict[str, list[_ExclusionItem]] = defaultdict(list)
        # The lines whose comment may be intended as a chain ID, by their first name.
        self._ambiguous_lines: dict[str, str] = {}
        self._matched_items: set[_ExclusionItem] = set()
        # The files that match an item's name, but have not yet been checked for its chain.
        self._candidate_sources: dict[_ExclusionItem, list[StructureSource]] = defaultdict(list)
        for line in text.splitlines():
            names, comment_tokens = _split_exclusion_line(_COMMENT_PATTERN.split(line)[0])
            if comment_tokens and _POSSIBLE_CHAIN_PATTERN.fullmatch(comment_tokens[0]):
                self._ambiguous_lines[names[0]] = f"{names[0]} {comment_tokens[0]}"
            for index, token in enumerate(names + comment_tokens):
                self._add_exclusion_items(token, is_comment=index >= len(names))

    def _add_exclusion_items(self, token: str, *, is_comment: bool) -> None:
        """Index `token` by its path, its stem or its PDB ID, with an item for each chain."""
        source = StructureSource.from_name(token.replace("\\", "/"))
        entry = parse_pdb_entry(source.stem)
        entry_chain = ""
        if "/" in source.name:
            keys = [f"{Path(source.name).parent}/{source.path.name}", os.path.realpath(source.path)]
        elif entry is None or entry.has_custom_tag:
            keys = [source.stem]
        else:
            keys = [entry.pdb_id]
            entry_chain = entry.chain
        chains = (source.chain or entry_chain).casefold().split(",")
        for key in keys:
            self._items_by_key[key.casefold()] += [
                _ExclusionItem(token, source.model, chain, is_comment) for chain in chains
            ]

    def find_excluded_chains(self, source: StructureSource) -> set[str]:
        """Return the chains of `source` to exclude, in lower case. An empty string means all.

        The matching items are recorded for `warn_about_unused_items`.
        """
        entry = parse_pdb_entry(source.stem) or PDBEntry("")
        selected_chain = (source.chain or "").casefold()
        file_name_chain = entry.chain.casefold()
        sole_chain = "" if "," in selected_chain else selected_chain or file_name_chain
        # In a file name, only a single letter is certainly a chain ID; compare 1abc_2 or 1ABC_MIN.
        is_chain_certain = bool(sole_chain) and (
            bool(selected_chain) or (len(sole_chain) == 1 and sole_chain.isalpha())
        )
        keys = {entry.pdb_id, source.stem, *_iter_path_suffixes(source)}
        excluded_chains = set()
        for item in (item for key in keys for item in self._items_by_key.get(key.casefold(), [])):
            covers_source = item.chain in ("", sole_chain)
            is_other_model = item.model not in (None, source.model or 1)
            if is_other_model or (is_chain_certain and not covers_source):
                continue
            if covers_source:
                self._matched_items.add(item)
            else:
                self._candidate_sources[item].append(source)
            if not item.is_comment:
                excluded_chains.add("" if covers_source else item.chain)
        return excluded_chains

    def warn_about_unused_items(self) -> None:
        """Warn about names that match nothing, and about comments that may be intended as names.

        Call this after `find_excluded_chains` has been called for every structure.
        """
        unmatched_names = {
            item.text
            for items in self._items_by_key.values()
            for item in items
            if not item.is_comment and not self._has_matching_source(item)
        }
        matched_items = {*self._matched_items, *self._candidate_sources}
        excluded_names = {item.text for item in matched_items if not item.is_comment}
        self._warn_about_names(
            unmatched_names,
            f"{len(unmatched_names):,} of its names match no structure or chain in `structures`, "
            "and exclude nothing",
        )
        self._warn_about_names(
            {item.text for item in matched_items} - excluded_names,
            "the text after the first name on a line is a comment, so these names are not excluded",
            " Write each name on a separate line.",
        )
        self._warn_about_names(
            {
                self._ambiguous_lines[item.text]
                for item in matched_items
                if item.text in self._ambiguous_lines and not item.chain
            },
            "the second word on these lines is read as a comment, not as a chain ID, so every "
            "chain of these is excluded",
            " Write one chain as 1abc:B.",
        )

    def _warn_about_names(self, names: set[str], problem: str, hint: str = "") -> None:
        """If `names` is not empty, emit a warning with `problem`, up to five names and `hint`."""
        if names:
            examples = ", ".join(sorted(names)[:5]) + (" and more" if len(names) > 5 else "")
            emit_warning(f"{self.name}: {problem}: {examples}.{hint}")

    def _has_matching_source(self, item: _ExclusionItem) -> bool:
        """Return whether `item` matches a source. Files may be read to check `item.chain`."""
        sources = self._candidate_sources.get(item, [])
        return item in self._matched_items or any(
            _may_contain_chain(source, item.chain) for source in sources
        )


def _iter_path_suffixes(source: StructureSource) -> Iterator[str]:
    """Yield the real path of `source`, and each trailing subpath with and without the extension."""
    yield os.path.realpath(source.path)
    directories = Path(os.path.abspath(source.path)).parent.parts
    for start in range(len(directories)):
        for file_name in (source.path.name, source.stem):
            yield "/".join([*directories[start:], file_name])


def _split_exclusion_line(line: str) -> tuple[list[str], list[str]]:
    """Split a line of an exclusion list into its names and its comment tokens.

    All tokens after the first are a comment, unless every token is a file name or a PDB ID.
    """
    tokens = _TOKEN_PATTERN.findall(line)
    if all(
        is_structure_name(token)
        or (parse_pdb_entry(StructureSource.from_name(token).stem) and not token.isdigit())
        for token in tokens
    ):
        return tokens, []
    first_field = re.split(r"[\t,;|]", line.strip())[0].strip(" \"'")
    if " " in first_field and is_structure_name(first_field) and not is_structure_name(tokens[0]):
        return [first_field], []  # The file name contains a space.
    entry_name, *trailing_tokens = tokens
    entry = parse_pdb_entry(StructureSource.from_name(entry_name).stem)
    has_chain = StructureSource.from_name(entry_name).chain or (entry and entry.chain)
    if (
        trailing_tokens
        and not has_chain
        and all(len(token) == 1 and token.isalpha() for token in trailing_tokens)
    ):
        return [f"{entry_name}:{','.join(trailing_tokens)}"], []  # "5TIM B" means 5TIM:B.
    return [entry_name], trailing_tokens


def _may_contain_chain(source: StructureSource, chain: str) -> bool:
    """Return whether `source` contains `chain` (in lower case), or cannot be read."""
    try:
        # `survey` also reads the file, and reports its warnings.
        with warnings.catch_warnings(action="ignore"):
            chain_by_site = read_structure(source).protein.chain
    except InputError:
        return True
    return chain in {chain_id.casefold() for chain_id in chain_by_site.tolist()}
