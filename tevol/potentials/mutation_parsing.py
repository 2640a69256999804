"""Parse mutations, and find the sites that they name in a structure.

A mutation may be in one-letter, three-letter, HGVS or FoldX notation. It is normalized to a label
such as B:A63G+B:K65E, in which + joins the substitutions of one mutant. A file of mutations may be
a list, a table, or the input file of FoldX, DDGun or Rosetta.
"""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tevol.alphabet import ALPHABET_SIZE, AMINO_ACIDS, RESIDUE_CODE_BY_NAME, THREE_LETTER_CODES
from tevol.errors import InputError, emit_warning
from tevol.io.delimited import (
    SEPARATORS,
    Row,
    iter_rows,
    parse_finite_number,
    read_text,
    split_lines,
)
from tevol.structures.protein import RESIDUE_SYMBOLS, Protein

SYNTAX_HINT = "Write A63G or Ala63Gly; in chain B, B:A63G; with the insertion code C, A63CG."
_SUBSTITUTION_PATTERN = re.compile(
    r"((?P<chain>[\w-]+):)?(p\.)?(?P<parenthesis>\()?(?P<wild>[a-z]{3}|[a-z])(?P<number>-?\d{1,9})"
    r"(?P<insertion>[a-z]??)(?P<mutant>[a-z]{3}|[a-z])(?(parenthesis)\))",
    re.IGNORECASE | re.ASCII,
)
_MUTANT_SEPARATOR_PATTERN = re.compile(r"[\s,;]+")
_SUBSTITUTION_SEPARATOR_PATTERN = re.compile(r" ?[+/] ?")
# A colon after a substitution joins it to the next, as in A63G:V68A.
_COLON_SEPARATOR_PATTERN = re.compile(r"\b([a-z]-?\d+[a-z]):", re.IGNORECASE)
# An accession such as NP_000537.3: or P04637: may precede "p.". It is longer than a chain ID.
_HGVS_ACCESSION_PATTERN = re.compile(r"(?<![\w.])[\w.-]{5,40}(?:\([\w-]+\))?:(?=p\.)")
# An allele may have several substitutions: p.[a;b], p.(a;b), p.[(a;b)] or p.[(a);(b)].
_HGVS_ALLELE_PATTERN = re.compile(r"\b((?:[\w-]{1,4}:)?p\.)(\[[\w;() ]+\]|\(\w+(?:; ?\w+)+\))")
# In FoldX notation, VA47A is V47A in chain A, and a comma joins the substitutions of one mutant.
_FOLDX_SUBSTITUTION_REGEX = r"\b([A-Z])([A-Za-z])(-?\d{1,9}[a-z]?[A-Z])\b"
_FOLDX_MUTANT_PATTERN = re.compile(
    rf"(?<![:.(]){_FOLDX_SUBSTITUTION_REGEX}(?:,{_FOLDX_SUBSTITUTION_REGEX})*"
)
_MAX_ERROR_COUNT = 10

MAX_MUTATION_FILE_BYTES = 20_000_000
_MAX_HEADER_INDEX = 100
# A file with only one normalized label on each line, such as A63G or B:A63G+B:K65E.
_NORMALIZED_LIST_PATTERN = re.compile(
    r"\n*+(?:(?:[A-Z]:)?[A-Z]-?[0-9]{1,9}[A-Z](?:\+(?=[A-Z])|\n++|\Z))++"
)
_DDGUN_SUFFIX = ".muts"
_MUTATION_HEADINGS = (
    *("mutation", "mutations", "variant", "substitution", "substitutions", "mutant"),
    *("aa_substitutions", "hgvs_pro"),
)
_CHAIN_HEADINGS = ("chain", "chain_id", "chainid")
_WILD_TYPE_HEADINGS = ("wild_type", "wildtype", "wt", "wt_aa")
_NUMBER_HEADINGS = ("number", "position", "pos")
_MUTANT_HEADINGS = ("mutant", "mut", "mt", "mut_aa", "mutation")
_TABLE_HINT = (
    "A table needs a header that names the column mutation, or the columns wild_type, position and "
    "mutant."
)
# This matches the start of a mutation, even of a malformed one.
_RESIDUE_PREFIX_PATTERN = re.compile(r"([\w.()-]+:)?(p\..|[a-z]{1,3}-?\d)", re.IGNORECASE)
_ROSETTA_TOTAL_PATTERN = re.compile(r"total (\d{1,9})", re.IGNORECASE)
_ROSETTA_COUNT_PATTERN = re.compile(r"[1-9]\d{0,8}")
_ROSETTA_SUBSTITUTION_PATTERN = re.compile(r"([A-Z]) ([1-9]\d{0,8}) ([A-Z])", re.IGNORECASE)


class Substitution(NamedTuple):
    """The replacement of the residue at index `site` by the amino acid `residue_code`."""

    site: int
    residue_code: int


Mutant = list[Substitution]


def parse_mutations(mutations: str | Iterable[str]) -> list[str]:
    """Normalize a string of several mutants, or an iterable with one mutant in each element."""
    if isinstance(mutations, str) or not isinstance(mutations, Iterable):
        labels = split_mutants(str(mutations))
    else:
        labels = [normalize_mutant(str(mutation)) for mutation in mutations]
    if not any(labels):
        raise InputError(
            "The list of mutations is empty. Give at least one mutation, such as A63G, or omit "
            "`mutations` to scan every substitution."
        )
    return labels


def split_mutants(text: str) -> list[str]:
    """Split `text` at commas, semicolons and spaces, after translating HGVS and FoldX notation."""
    text = " ".join(text.split())
    if "p." in text:
        text = _HGVS_ALLELE_PATTERN.sub(
            _translate_hgvs_allele, _HGVS_ACCESSION_PATTERN.sub("", text)
        )
    text = _FOLDX_MUTANT_PATTERN.sub(_translate_foldx_mutant, text)
    text = _SUBSTITUTION_SEPARATOR_PATTERN.sub("+", text)
    return [token for token in _MUTANT_SEPARATOR_PATTERN.split(text) if token]


def normalize_mutant(text: str) -> str:
    """Join all the substitutions in `text`, which describes one mutant, with +."""
    if text.isalnum() and text[1:2].isdigit():  # The common form A63G needs no translation.
        return text
    return "+".join(split_mutants(text))


def split_substitutions(mutation: str) -> list[str]:
    """Split the label of one mutant at each +, and at each colon that follows a substitution."""
    if ":" in mutation:
        mutation = _COLON_SEPARATOR_PATTERN.sub(r"\1+", mutation)
    return mutation.split("+")


def is_mutation(text: str) -> bool:
    """Return whether `text` has the syntax of one or more joined substitutions."""
    return all(map(_SUBSTITUTION_PATTERN.fullmatch, split_substitutions(text)))


def _translate_hgvs_allele(match: re.Match[str]) -> str:
    """Translate a match of the HGVS allele p.[a;b] to p.a+p.b."""
    prefix, allele = match.groups()
    if "(;)" in allele:  # The phase is unknown, so this is not one mutant.
        return match[0]
    return "+".join(prefix + substitution.strip("[]() ") for substitution in allele.split(";"))


def _translate_foldx_mutant(match: re.Match[str]) -> str:
    """Translate a match of the FoldX mutant VA47A,FA46L to A:V47A+A:F46L."""
    return re.sub(_FOLDX_SUBSTITUTION_REGEX, r"\2:\1\3", match[0]).replace(",", "+")


class SiteLookup:
    """A site lookup maps the chain IDs and residue numbers of a structure file to site indices."""

    def __init__(self, protein: Protein) -> None:
        self._protein = protein
        self._chain_by_site: list[str] = protein.chain.tolist()
        self._chain_names = list(dict.fromkeys(self._chain_by_site))
        # A label is a residue number with its insertion code, such as 63 or 63C.
        residue_ids = zip(protein.number.tolist(), protein.insertion.tolist(), strict=True)
        self._label_by_site = [f"{number}{insertion}" for number, insertion in residue_ids]
        self._sites_by_label = defaultdict(list)
        for site, label in enumerate(self._label_by_site):
            self._sites_by_label[label.upper()].append(site)
        self._get_substitution = functools.cache(self._parse_substitution)

    def __len__(self) -> int:
        return len(self._label_by_site)

    def format_site(self, site: int) -> str:
        """Format the residue at `site` as A63, or as B:A63 if the protein has several chains."""
        chain = self._chain_by_site[site]
        prefix = f"{chain}:" if len(self._chain_names) > 1 and chain else ""
        return f"{prefix}{RESIDUE_SYMBOLS[self._protein.letters[site]]}{self._label_by_site[site]}"

    def find_substitutions(self, mutations: list[str]) -> list[Mutant]:
        """Return the substitutions of each mutant. One InputError reports all invalid mutants."""
        mutants = []
        error_messages = []
        get_mutant = functools.cache(self._parse_mutant)
        for mutation in mutations:
            try:
                mutants.append(get_mutant(mutation))
            except InputError as error:
                error_messages.append(str(error))
        if len(error_messages) > _MAX_ERROR_COUNT:
            omitted_count = len(error_messages) - _MAX_ERROR_COUNT
            error_messages[_MAX_ERROR_COUNT:] = [f"And {omitted_count:,} more invalid mutations."]
        if error_messages:
            raise InputError("\n".join(error_messages))
        return mutants

    def _parse_mutant(self, mutation: str) -> Mutant:
        """Parse the label `mutation`, such as A63G+K65E, into substitutions at distinct sites."""
        substitutions = list(map(self._get_substitution, split_substitutions(mutation)))
        if len({site for site, _ in substitutions}) < len(substitutions):
            raise InputError(
                f"The mutation {mutation} changes one residue twice; each substitution of a mutant "
                "must be at a different residue."
            )
        return substitutions

    def _parse_substitution(self, text: str) -> Substitution:
        """Parse one substitution, and check its wild type against the structure."""
        match = _SUBSTITUTION_PATTERN.fullmatch(text)
        if not match:
            file_hint = (
                " Pass a file name with --list or, in Python, in a Path object."
                if "." in text
                else ""
            )
            raise InputError(f"{text!r} is not a substitution. {SYNTAX_HINT}{file_hint}")
        for amino_acid in (match["wild"], match["mutant"]):
            if amino_acid.upper() not in RESIDUE_CODE_BY_NAME:
                raise InputError(f"{text}: {amino_acid} is not one of the twenty amino acids.")
        site = self._find_site(text, match["chain"], f"{int(match['number'])}{match['insertion']}")
        actual_code = int(self._protein.letters[site])
        if actual_code != RESIDUE_CODE_BY_NAME[match["wild"].upper()]:
            mismatch = "not one of the twenty amino acids"
            if actual_code < ALPHABET_SIZE:
                mismatch = (
                    f"{THREE_LETTER_CODES[actual_code].title()} ({AMINO_ACIDS[actual_code]}), "
                    f"not {match['wild']}"
                )
            # The intended residue may have the same number and another insertion code.
            same_number_sites = np.flatnonzero(self._protein.number == self._protein.number[site])
            alternatives = ", ".join(
                self.format_site(other_site)
                for other_site in same_number_sites.tolist()
                if self._label_by_site[other_site] != self._label_by_site[site]
            )
            raise InputError(
                f"{text}: residue {self._label_by_site[site]} of {self._protein.name} is "
                f"{mismatch}. Numbers are those in the file"
                + (f", which also has {alternatives}." if alternatives else ".")
            )
        return Substitution(site, RESIDUE_CODE_BY_NAME[match["mutant"].upper()])

    def _find_site(self, substitution_text: str, chain: str | None, residue_label: str) -> int:
        """Return the only site with `residue_label` in `chain`, or in any chain if that is None.

        `residue_label` is a residue number with any insertion code. `chain` is case-insensitive
        unless it matches exactly. Error messages quote `substitution_text`.
        """
        protein_name = self._protein.name
        candidate_chains = self._chain_names
        if chain is not None:
            matching_chains = [
                chain_name
                for chain_name in self._chain_names
                if chain_name.casefold() == chain.casefold()
            ]
            candidate_chains = [chain] if chain in matching_chains else matching_chains
            if not candidate_chains:
                raise InputError(
                    f"{substitution_text}: {protein_name} has no chain {chain}; it has "
                    f"{_format_chain_names(self._chain_names)}."
                )
        sites = [
            site
            for site in self._sites_by_label.get(residue_label.upper(), [])
            if self._chain_by_site[site] in candidate_chains
        ]
        if not sites:
            residue_numbers = self._protein.number[
                [chain_name in candidate_chains for chain_name in self._chain_by_site]
            ]
            raise InputError(
                f"{substitution_text}: {protein_name} has no residue {residue_label} with "
                f"coordinates. The residue numbers range from {residue_numbers.min()} to "
                f"{residue_numbers.max()}."
            )
        site_chains = list(dict.fromkeys(self._chain_by_site[site] for site in sites))
        if len(site_chains) > 1:
            raise InputError(
                f"{substitution_text}: the chain is ambiguous, as {protein_name} has a residue "
                f"{residue_label} in each of {_format_chain_names(site_chains)}. Write "
                f"CHAIN:{substitution_text.rpartition(':')[2]} to score the mutation with the "
                "other chains present, or give the structure as FILE:CHAIN to score that chain in "
                "isolation."
            )
        if len(sites) > 1:
            raise InputError(
                f"{substitution_text}: the site is ambiguous, because {protein_name} has "
                f"{len(sites)} residues numbered {residue_label} in one chain. Renumber the "
                "residues in the structure file."
            )
        return sites[0]


def _format_chain_names(chains: list[str]) -> str:
    return ", ".join(chain or "an unnamed chain" for chain in chains)


class _MutationTable(NamedTuple):
    """A mutation table is one candidate interpretation of a delimited file."""

    header: Row
    column_indices: list[int]  # the columns whose concatenated fields form a mutation
    body: list[Row]

    def get_mutation(self, row: Row) -> str:
        """Return the normalized label in `row`. A position such as 47.0 is read as 47."""
        padded_fields = row.cells + [""] * len(self.header.cells)
        return normalize_mutant(
            "".join(padded_fields[index].removesuffix(".0") for index in self.column_indices)
        )

    def iter_valid_flags(self) -> Iterator[bool]:
        """Yield whether each row of `body` has a syntactically valid mutation."""
        return map(is_mutation, map(self.get_mutation, self.body))


def read_mutations(path: str | os.PathLike[str], site_lookup: SiteLookup) -> list[str]:
    """Read one label for each mutant in the file at `path`.

    `site_lookup` translates the pose numbers of a Rosetta mutfile.
    """
    file_name = os.fspath(path)
    text = read_text(Path(file_name).expanduser(), file_name, MAX_MUTATION_FILE_BYTES)
    if _NORMALIZED_LIST_PATTERN.fullmatch(text):
        return text.split()
    tokenized_lines = enumerate(
        (line.partition("#")[0].split() for line in split_lines(text)), start=1
    )
    nonempty_lines = (
        (line_number, " ".join(tokens)) for line_number, tokens in tokenized_lines if tokens
    )
    _, first_line = next(nonempty_lines, (0, ""))
    if total_match := _ROSETTA_TOTAL_PATTERN.fullmatch(first_line):
        return _parse_rosetta_mutfile(nonempty_lines, int(total_match[1]), site_lookup, file_name)
    if table := _find_mutation_table(text):
        chain_index = _find_column_index(table.header, _CHAIN_HEADINGS)
        return [_parse_mutation_row(table, row, chain_index, file_name) for row in table.body]
    return _parse_mutation_list(text, file_name)


def _parse_rosetta_mutfile(
    lines: Iterator[tuple[int, str]], declared_total: int, site_lookup: SiteLookup, file_name: str
) -> list[str]:
    """Parse the blocks of a Rosetta mutfile from the (line number, text) after its `total N` line.

    Each block is one mutant: a count, then that many lines such as `V 47 A`.
    """
    mutants = []
    for count_line_number, count_text in lines:
        is_count = _ROSETTA_COUNT_PATTERN.fullmatch(count_text)
        block = list(islice(lines, int(count_text))) if is_count else []
        if not block or len(block) < int(count_text):
            raise InputError(
                f"{file_name}, line {count_line_number}: expected a Rosetta mutfile's count of "
                f"substitutions, and then that many lines, got {count_text[:40]!r}."
            )
        mutants.append(
            [
                _translate_rosetta_substitution(
                    text, site_lookup, f"{file_name}, line {line_number}"
                )
                for line_number, text in block
            ]
        )
    # In real files, the total counts either the substitutions or the mutants.
    substitution_count = sum(map(len, mutants))
    if not mutants or declared_total not in (substitution_count, len(mutants)):
        raise InputError(
            f"{file_name}: the Rosetta mutfile states total {declared_total}, but has "
            f"{substitution_count:,} substitutions in {len(mutants):,} mutants; the total must be "
            "positive and equal one of these counts."
        )
    return ["+".join(substitutions) for substitutions in mutants]


def _translate_rosetta_substitution(text: str, site_lookup: SiteLookup, location: str) -> str:
    """Translate a Rosetta substitution such as `V 47 A` to the structure file's numbering.

    Rosetta numbers the residues from 1 across all chains, regardless of the structure file.
    """
    match = _ROSETTA_SUBSTITUTION_PATTERN.fullmatch(text.upper())
    if not match:
        raise InputError(
            f"{location}: expected a Rosetta substitution such as 'V 47 A', got {text[:40]!r}."
        )
    wild_type, pose_number, mutant = match.groups()
    site = int(pose_number) - 1
    site_label = site_lookup.format_site(site) if site < len(site_lookup) else "absent"
    if not site_label.rpartition(":")[2].startswith(wild_type):
        raise InputError(
            f"{location}: a Rosetta mutfile counts the residues from 1, and residue {pose_number} "
            f"of {len(site_lookup):,} is {site_label}, not {wild_type}."
        )
    return site_label + mutant


def _find_mutation_table(text: str) -> _MutationTable | None:
    """Parse `text` with the separator, header and columns that yield the most valid mutations.

    Columns with recognized headings take precedence. Return None if `text` is not a table.
    """
    tables_by_heading: list[_MutationTable] = []
    unrecognized_headers: list[tuple[str, int]] = []  # (separator, row index)
    lines = split_lines(text)

    @functools.cache
    def read_all_rows(separator: str) -> list[Row]:
        return list(iter_rows(lines, separator))

    for separator in SEPARATORS:
        rows = list(islice(iter_rows(lines, separator), _MAX_HEADER_INDEX + 1))
        # The last row cannot be the header, which needs at least one data row below it.
        candidate_headers = list(
            takewhile(lambda row: not _find_mutation_field_indices(row), rows[:-1])
        )
        for index, header in reversed(list(enumerate(candidate_headers))):
            is_aligned = len(rows[index + 1].cells) == len(header.cells)
            # Without this test, a title such as "Mutations of my protein" is read as a header.
            if separator != " " or is_aligned:
                tables_by_heading += [
                    _MutationTable(header, column_indices, read_all_rows(separator)[index + 1 :])
                    for column_indices in _iter_mutation_columns(header)
                ]
            if separator != " " and is_aligned and header is candidate_headers[-1]:
                unrecognized_headers.append((separator, index))
    return _select_best_table(tables_by_heading) or _select_best_table(
        [
            table
            for separator, index in unrecognized_headers
            for table in _find_tables_by_content(read_all_rows(separator)[index:])
        ]
    )


def _select_best_table(tables: list[_MutationTable]) -> _MutationTable | None:
    """Return the table with the most mutations, and then columns, or None if none has any."""
    tables = [table for table in tables if any(table.iter_valid_flags())]
    if len(tables) == 1:
        return tables[0]
    return max(
        tables,
        key=lambda table: (sum(table.iter_valid_flags()), len(table.header.cells)),
        default=None,
    )


def _find_mutation_field_indices(row: Row) -> list[int]:
    """Return the indices of the fields of `row` that are mutations."""
    return [
        index
        for index, field_text in enumerate(row.cells)
        if is_mutation(normalize_mutant(field_text))
    ]


def _find_tables_by_content(rows: list[Row]) -> list[_MutationTable]:
    """Find the mutation column of `rows` from its content, regardless of the header, `rows[0]`.

    Return a list of one table if exactly one column has mutations. Return an empty list otherwise,
    or if the header has fewer than two headings or resembles a data row.
    """
    header, *body = rows
    is_data_row = any(
        parse_finite_number(heading) is not None or _RESIDUE_PREFIX_PATTERN.match(heading)
        for heading in header.cells
    )
    if is_data_row or sum(map(bool, header.cells)) < 2:
        return []
    column_indices = {index for row in body for index in _find_mutation_field_indices(row)}
    return [_MutationTable(header, list(column_indices), body)] if len(column_indices) == 1 else []


def _find_column_index(header: Row, headings: tuple[str, ...]) -> int | None:
    """Return the column index of the first of `headings` that `header` has, or None."""
    normalized_headings = [
        re.sub(r"[ -]", "_", field_text.casefold()) for field_text in header.cells
    ]
    return next(
        (
            normalized_headings.index(heading)
            for heading in headings
            if heading in normalized_headings
        ),
        None,
    )


def _iter_mutation_columns(header: Row) -> Iterator[list[int]]:
    """Yield each list of column indices whose concatenated fields could form a mutation."""
    wild_type_index = _find_column_index(header, _WILD_TYPE_HEADINGS)
    position_index = _find_column_index(header, _NUMBER_HEADINGS)
    insertion_index = _find_column_index(header, ("insertion",))
    mutant_index = _find_column_index(header, _MUTANT_HEADINGS)
    for column_indices in (
        [_find_column_index(header, _MUTATION_HEADINGS)],
        [wild_type_index, position_index, insertion_index, mutant_index],
        [wild_type_index, position_index, mutant_index],
    ):
        if None not in column_indices:
            yield [index for index in column_indices if index is not None]


def _parse_mutation_row(
    table: _MutationTable, row: Row, chain_index: int | None, file_name: str
) -> str:
    """Return the label of the mutant in `row`, with the chain from any column at `chain_index`."""
    location = f"{file_name}, line {row.line_number}"
    mutation = table.get_mutation(row)
    if any(row.cells[len(table.header.cells) :]):
        raise InputError(
            f"{location}: the row has {len(row.cells)} cells, but the header has only "
            f"{len(table.header.cells)} columns."
        )
    if not is_mutation(mutation):
        raise InputError(f"{location}: {mutation[:80]!r} is not a mutation. {SYNTAX_HINT}")
    if chain_index is None:
        return mutation
    row_chain = "".join(row.cells[chain_index : chain_index + 1])  # empty if the row is too short
    if not row_chain:
        return mutation
    partitions = [text.rpartition(":") for text in split_substitutions(mutation)]
    if any(chain_prefix not in ("", row_chain) for chain_prefix, _, _ in partitions):
        raise InputError(f"{location}: {mutation} is not in the row's chain, {row_chain}.")
    return "+".join(f"{row_chain}:{substitution}" for _, _, substitution in partitions)


def _parse_mutation_list(text: str, file_name: str) -> list[str]:
    """Parse a list without a header. Numeric tokens are measurements, and are ignored.

    The mutations on one line are one mutant in a DDGun file, and separate mutants otherwise.
    """
    is_ddgun = _DDGUN_SUFFIX in Path(file_name.casefold()).suffixes
    mutations: list[str] = []
    multi_mutant_rows = []
    for row in iter_rows(split_lines(text), "\t"):
        content = " ".join(row.cells).partition("#")[0].replace('"', " ")
        tokens = split_mutants(content)
        labels = [token for token in tokens if parse_finite_number(token) is None]
        if not tokens:
            continue
        if not mutations and not any(
            is_mutation(label) or _RESIDUE_PREFIX_PATTERN.match(label) for label in labels
        ):
            if re.search(r"\d", content):  # A line without a digit cannot name a residue.
                emit_warning(
                    f"{file_name}, line {row.line_number}: {content[:40]!r} was skipped as a title "
                    "line, because the line contains no mutation such as A63G."
                )
            continue
        if invalid_tokens := [token for token in labels or tokens if not is_mutation(token)]:
            raise InputError(
                f"{file_name}, line {row.line_number}: {invalid_tokens[0][:80]!r} is not a "
                f"mutation. {SYNTAX_HINT} Start a comment with #. {_TABLE_HINT}"
            )
        if is_ddgun:
            labels = ["+".join(labels)]
        elif len(labels) > 1:
            multi_mutant_rows.append(row)
        mutations += labels
    if not mutations:
        raise InputError(f"{file_name} has no mutation such as A63G. {_TABLE_HINT}")
    if multi_mutant_rows:
        emit_warning(
            f"{file_name}: lines with several mutations, which were read as separate mutants: "
            f"{len(multi_mutant_rows):,}, such as line {multi_mutant_rows[0].line_number}. Join "
            "the substitutions of one mutant with '+', as in A63G+K65E."
        )
    return mutations
