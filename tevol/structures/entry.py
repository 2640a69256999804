"""Represent the contents of a structure file, independently of its format."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Arrays of equal length, by column name. A parser returns a table of atoms with these columns:
#   chain, segment      the chain id and the segment id, as bytes
#   residue, atom       the residue name and the atom name, as bytes
#   number, insertion   the residue number, and its insertion code as a byte value
#   altloc              the alternate location as a byte value; 0 if there is none
#   fragment_index      increases wherever the file ends a chain, as with a TER record
#   in_polymer          whether the file marks the atom as part of a polymer
#   xyz                 (atom, 3), in Å
Table = dict[str, NDArray[Any]]


def select_rows(table: Table, rows: NDArray[Any] | slice) -> Table:
    """Index every column of `table` by `rows`: a mask, an array of indices or a slice."""
    return {column_name: column[rows] for column_name, column in table.items()}


def find_row_changes(table: Table, *column_names: str) -> NDArray[np.bool_]:
    """Return whether each row after the first differs from its predecessor in `column_names`."""
    return np.asarray(
        np.any(
            [table[column_name][1:] != table[column_name][:-1] for column_name in column_names],
            axis=0,
        )
    )


@dataclass(frozen=True)
class AtomBlock:
    """The atoms between one MODEL or END record and the next, or several such blocks joined."""

    model_number: int
    atoms: Table
    box: NDArray[np.float64] | None  # (3, xyz): the box vectors as rows, in Å
    is_unterminated: bool = False  # the file ends in this block, with no END record
    is_chain_unterminated: bool = False  # the last chain also has no TER record
    joined_block_count: int = 0


@dataclass(frozen=True)
class StructureEntry:
    """The atom blocks and the header metadata of one structure file."""

    blocks: list[AtomBlock]
    resolution: float  # Å, or NaN
    r_factor: float
    parent_residues: dict[str, str]  # the standard residue name for each modified one
    declared_sequences: dict[bytes, list[str]]  # the header's residue names, by chain id
    # The number of residues that the header lists as having no atoms; None if it is abridged.
    unobserved_count: int | None
    is_simulation_frame: bool  # whether the box is a periodic box, and not a crystal's unit cell
