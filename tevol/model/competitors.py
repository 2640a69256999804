"""Build the folds that compete with a native conformation, and pack them for the threading kernel.

A fold is represented by its contact map, so walks with the same contacts count as one fold.
"""

import functools
import hashlib
import math
import numbers
import os
import threading
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from tevol.alphabet import Floats
from tevol.errors import InputError, emit_warning
from tevol.kernels.threading import PAIRS_PER_BAND, PackedFolds, count_contact_codes, pack_folds
from tevol.model.compact import (
    MAX_SAMPLED_RESIDUES,
    LatticeShape,
    build_compact_walk,
    compute_compact_contact_codes,
    is_enumerable,
)
from tevol.model.conformation import (
    MIN_COMPACT_LENGTH,
    compute_contact_codes,
    find_lattice_neighbors,
    is_lattice_walk,
    is_planar,
    parse_moves,
)
from tevol.model.random_energy import compute_compact_fold_statistics

DEFAULT_SAMPLE_SIZE = 10_000
MIN_SAMPLE_SIZE = 100
_MAX_SMALL_SET_LENGTH = 125  # up to this length, a default set of competitors takes under 16 MB
_MOMENT_BATCH_SIZE = 2**11  # folds
_NEAREST_FOLD_COUNTS = (256, 4096)  # cumulative, by group of `nearest_fold_groups`

# (fold, contact): j * length + i for residues i < j in contact, left-padded with 0
ContactCodes = NDArray[np.int32]


@functools.cache
def _get_build_lock(length: int) -> threading.Lock:
    """Return a lock that keeps threads from each building the shared data of `length` residues."""
    return threading.Lock()


class ContactMoments(NamedTuple):
    """The moments, over a set of folds, of the indicators that pairs of sites are in contact."""

    pairs: NDArray[np.intp]  # (pair, 2): the sites of each contact that occurs
    frequencies: Floats  # (pair)
    covariance: Floats  # (pair, pair)


@dataclass(frozen=True, eq=False)
class CompactFolds:
    """The enumerated or sampled folds of the most compact shape, which all its natives share."""

    length: int
    contact_maps: ContactCodes  # sorted and distinct

    @property
    def contact_moments(self) -> ContactMoments:
        """The moments from which any sequence's mean and variance of energy follow."""
        with _get_build_lock(self.length):
            return self._contact_moments

    @functools.cached_property
    def _contact_moments(self) -> ContactMoments:
        used_codes, pair_by_code = _index_contact_codes(self.contact_maps, self.length)
        fold_count = len(self.contact_maps)
        joint_counts = np.zeros((len(used_codes), len(used_codes)))
        for start in range(0, fold_count, _MOMENT_BATCH_SIZE):
            pair_indices = pair_by_code.take(self.contact_maps[start : start + _MOMENT_BATCH_SIZE])
            indicators = np.zeros((len(pair_indices), len(used_codes)), np.float32)
            indicators.put(pair_indices + len(used_codes) * np.arange(len(indicators))[:, None], 1)
            joint_counts += indicators.T @ indicators  # small integers are exact in float32
        frequencies = joint_counts.diagonal() / fold_count
        return ContactMoments(
            np.column_stack(np.divmod(used_codes, self.length)),
            frequencies,
            joint_counts / fold_count - np.outer(frequencies, frequencies),
        )


@dataclass(frozen=True, eq=False)
class Competitors:
    """The contact maps of a native conformation and of the folds that compete with it."""

    length: int
    native_contacts: NDArray[np.int32]  # (end, contact)
    # One array per group of folds. An optional second group has the unsampled near-native folds.
    contact_codes: tuple[ContactCodes, ...]
    is_complete: bool  # whether the folds were enumerated
    is_planar: bool
    is_user_defined: bool = False  # whether the user listed the folds, so that no others compete
    # If set, the first group of `contact_codes` consists of these folds, except for the native.
    compact_folds: CompactFolds | None = None

    @property
    def max_contact_count(self) -> int:
        """The largest number of contacts in a fold."""
        return int(self.contact_codes[0].shape[1])

    @functools.cached_property
    def fold_groups(self) -> list[PackedFolds]:
        """The groups of `contact_codes`, packed for the threading kernel."""
        return [_pack_folds(codes, self.length) for codes in self.contact_codes]

    @functools.cached_property
    def digest(self) -> str:
        """The SHA-256 hash of `contact_codes`, in hexadecimal."""
        return hashlib.sha256(np.vstack(self.contact_codes).astype("<i4").tobytes()).hexdigest()

    def select_folds(self, fold_indices: NDArray[np.intp]) -> "Competitors":
        """Return a copy with only the folds at `fold_indices`, counted across all groups."""
        selected_codes = np.vstack(self.contact_codes)[np.sort(fold_indices)]
        return replace(self, contact_codes=(selected_codes,), is_complete=False, compact_folds=None)

    @functools.cached_property
    def near_native_competitors(self) -> "Competitors | None":
        """A copy with only the unsampled near-native folds, or None if there are none."""
        sample_size = len(self.contact_codes[0])
        near_indices = np.arange(sample_size, len(self))
        return self.select_folds(near_indices) if len(near_indices) else None

    @functools.cached_property
    def nearest_fold_groups(self) -> list[PackedFolds]:
        """Small, disjoint groups of the folds that share the most contacts with the native.

        The groups are in order of decreasing overlap. There are none if the folds are few.
        """
        if not self.is_complete:  # a sample has hardly any near-native fold in its first group
            return self.fold_groups[1:]
        codes = self.contact_codes[0]
        is_native = np.zeros(self.length**2, np.int8)
        is_native[self.native_contacts[0] * self.length + self.native_contacts[1]] = 1
        overlaps = is_native.take(codes).sum(axis=1, dtype=np.int16)
        groups = np.split(np.argsort(-overlaps, kind="stable"), _NEAREST_FOLD_COUNTS)
        return [
            _pack_folds(codes[np.sort(fold_indices)], self.length)
            for fold_indices, fold_count in zip(groups, _NEAREST_FOLD_COUNTS, strict=False)
            if 4 * fold_count <= len(codes)
        ]

    @functools.cached_property
    def incidence(self) -> tuple[sparse.csr_array, NDArray[np.intp]]:
        """The matrix (fold, pair) that is 1 where a fold has a contact, and each pair's code."""
        codes = np.vstack(self.contact_codes)
        used_codes, pair_by_code = _index_contact_codes(codes, self.length)
        column_indices = pair_by_code[codes].ravel()
        row_offsets = np.arange(len(codes) + 1) * self.max_contact_count
        entries = (codes > 0).ravel().astype(np.int32)
        return sparse.csr_array((entries, column_indices, row_offsets)), used_codes

    def __len__(self) -> int:
        return sum(map(len, self.contact_codes))

    @property
    def min_z_score(self) -> float:
        """The z-score above which a native is expected to lie below all unsampled folds."""
        if self.is_complete or self.is_user_defined:
            return -np.inf
        return compute_compact_fold_statistics(self.length, self.is_planar).z_c


def validate_competitor_options(
    sample_size: Any, length: int, competitors_path: Any = None
) -> None:
    """Raise `InputError` unless `sample_size` and `competitors_path` suit `length` residues.

    At most one may be set. Messages use their public names, `sample` and `competitors`.
    """
    if competitors_path is not None and not isinstance(competitors_path, str | os.PathLike):
        raise InputError(
            f"competitors must be the path of a file, got {type(competitors_path).__name__}."
        )
    if sample_size is not None and competitors_path is not None:
        raise InputError(
            f"Give competitors or sample, but not both; got competitors={competitors_path} and "
            f"sample={sample_size}."
        )
    max_sample_size = MAX_SAMPLED_RESIDUES // length
    if sample_size is not None and not (
        isinstance(sample_size, numbers.Integral)
        and MIN_SAMPLE_SIZE <= int(sample_size) <= max_sample_size
    ):
        raise InputError(
            f"sample must be an integer from {MIN_SAMPLE_SIZE} to {max_sample_size:,} at a length "
            f"of {length}, got {sample_size}."
        )


def describe_unsupported_native(
    xyz: NDArray[Any], conformation_name: str, *, is_user_defined: bool = False
) -> str | None:
    """Return the reason why the native `xyz` (site, xyz) cannot have competitors, or None.

    The reason starts with `conformation_name`. `is_user_defined` is whether the user lists the
    competitors, in which case there is no minimum length.
    """
    if not is_lattice_walk(xyz):
        return (
            f"{conformation_name} is not on the lattice; `tevol rank` ranks a real structure among "
            "decoys."
        )
    if len(xyz) < MIN_COMPACT_LENGTH and not is_user_defined:
        return (
            f"{conformation_name} has {len(xyz)} residues; compact folds have at least "
            f"{MIN_COMPACT_LENGTH}."
        )
    return None


def warn_if_not_compact(xyz: NDArray[Any], conformation_name: str) -> None:
    """Warn if the native `xyz` (site, xyz) has fewer contacts than a compact fold of its length."""
    # The contact count is the number of adjacent site pairs minus the len(xyz) - 1 chain bonds.
    walks = np.asarray(xyz, np.int64), build_compact_walk(len(xyz), is_planar(xyz))
    native_contact_count, compact_contact_count = (
        (find_lattice_neighbors(walk) >= 0).sum() // 2 - len(xyz) + 1 for walk in walks
    )
    if native_contact_count < compact_contact_count:
        emit_warning(
            f"{conformation_name} has {native_contact_count} contacts, fewer than the "
            f"{compact_contact_count} of its compact competitors. Foldability therefore depends on "
            "the mean of the contact matrix, which standardization sets to 0 and which cannot be "
            "estimated from sequences."
        )


def create_competitors(
    xyz: NDArray[Any], sample_size: int | None = None, competitor_moves: str = ""
) -> Competitors:
    """Collect the non-native folds of the most compact shape and of the native's shape.

    A shape is a set of lattice sites, and each of its folds visits every site once.

    Parameters
    ----------
    xyz
        The native's coordinates (site, xyz). If the native is planar, so are its competitors.
    sample_size
        The number of walks to sample from each shape. By default, they are enumerated if the chain
        is short enough, and `DEFAULT_SAMPLE_SIZE` are sampled otherwise.
    competitor_moves
        Move strings, one per line. If not empty, these folds are the only competitors.

    Returns
    -------
    Competitors
    """
    walk = np.asarray(xyz, np.int64)
    if competitor_moves:
        return _build_user_competitors(walk.tobytes(), competitor_moves)
    if is_planar(walk):
        # Sampling depends on the order of the axes, so move the constant axis to z.
        walk = walk[:, np.argsort(np.ptp(walk, axis=0) == 0, kind="stable")]
    is_small = sample_size is None and len(walk) <= _MAX_SMALL_SET_LENGTH
    return (_get_small_competitors if is_small else _get_large_competitors)(
        walk.tobytes(), sample_size
    )


def _build_lattice_competitors(native_bytes: bytes, sample_size: int | None) -> Competitors:
    """Enumerate or sample the competitors of the native with int64 coordinates `native_bytes`.

    See `create_competitors` for `sample_size`.
    """
    native_shape = _decode_shape(native_bytes)
    length = len(native_shape)
    planar = is_planar(native_shape.sites)
    sample_size = sample_size or (None if is_enumerable(length, planar) else DEFAULT_SAMPLE_SIZE)
    native_codes = native_shape.compute_contact_codes(np.arange(length, dtype=np.int16)[None])

    with _get_build_lock(length):
        compact_folds = _collect_compact_folds(length, planar, sample_size)
    fold_maps = compact_folds.contact_maps
    contact_count = fold_maps.shape[1]
    native_map = _pad_contact_codes(native_codes, contact_count)
    has_compact_shape = native_shape == LatticeShape(build_compact_walk(length, planar))
    if not has_compact_shape:
        shape_maps = _pad_contact_codes(
            native_shape.collect_contact_codes(sample_size), contact_count
        )
        fold_maps = _sort_distinct_maps(np.vstack([fold_maps, shape_maps]))
    fold_groups = [_remove_maps(fold_maps, native_map)]
    if sample_size is not None:
        near_native_maps = _pad_contact_codes(
            _collect_near_native_maps(native_bytes), contact_count
        )
        fold_groups.append(_remove_maps(_remove_maps(near_native_maps, native_map), fold_maps))
    return Competitors(
        length,
        np.array(np.divmod(native_codes[0], length)),
        tuple(group for group in fold_groups if len(group)),
        is_complete=sample_size is None,
        is_planar=planar,
        compact_folds=compact_folds if has_compact_shape else None,
    )


# Consecutive cells of a sweep cycle through its natives, so the cache should hold all of them.
_get_small_competitors = functools.lru_cache(maxsize=16)(_build_lattice_competitors)
_get_large_competitors = functools.lru_cache(maxsize=4)(_build_lattice_competitors)


@functools.lru_cache(maxsize=4)
def _build_user_competitors(native_bytes: bytes, competitor_moves: str) -> Competitors:
    """Build competitors from move strings, for the native with int64 coordinates `native_bytes`."""
    native_walk = np.frombuffer(native_bytes, np.int64).reshape(1, -1, 3)
    length = native_walk.shape[1]
    codes = compute_contact_codes(
        np.concatenate([native_walk, parse_moves(competitor_moves.split())])
    )
    # Row 0 of `codes` is the native, and the other rows are the competitors.
    competitor_maps = _remove_maps(_sort_distinct_maps(codes[1:]), codes[:1])
    if not len(competitor_maps):
        raise InputError(
            f"The {len(codes) - 1:,} folds in `competitors` all have the native's contact map; "
            "expected at least one fold with different contacts."
        )
    native_contacts = np.array(np.divmod(codes[0][codes[0] > 0], length))
    return Competitors(
        length,
        native_contacts,
        (competitor_maps,),
        is_complete=False,
        is_planar=is_planar(native_walk[0]),
        is_user_defined=True,
    )


@functools.lru_cache(maxsize=4)
def _collect_compact_folds(length: int, planar: bool, sample_size: int | None) -> CompactFolds:
    """Collect the folds of `sample_size` walks on the most compact shape, or of all if None."""
    codes = compute_compact_contact_codes(length, planar, sample_size)
    return CompactFolds(length, _sort_distinct_maps(codes))


@functools.lru_cache(maxsize=64)
def _collect_near_native_maps(native_bytes: bytes) -> ContactCodes:
    """Return the sorted, distinct contact maps near the native with coordinates `native_bytes`."""
    shape = _decode_shape(native_bytes)
    return _sort_distinct_maps(shape.compute_contact_codes(shape.enumerate_near_native_walks()))


def _decode_shape(coordinate_bytes: bytes) -> LatticeShape:
    return LatticeShape(np.frombuffer(coordinate_bytes, np.int64).reshape(-1, 3))


def _pad_contact_codes(codes: ContactCodes, contact_count: int) -> ContactCodes:
    """Left-pad each row to `contact_count` codes with 0, which pairs residue 0 with itself."""
    return np.pad(codes, [(0, 0), (contact_count - codes.shape[1], 0)])


def _encode_contact_maps(codes: ContactCodes) -> NDArray[np.void]:
    """Encode each row of `codes` as one big-endian byte string; these sort in numerical order."""
    return codes.astype(">i4", order="C").view(f"V{4 * codes.shape[1]}").ravel()


def _sort_distinct_maps(codes: ContactCodes) -> ContactCodes:
    """Sort the distinct rows of `codes`, so that adjacent folds share the longest prefixes."""
    _, row_indices = np.unique(_encode_contact_maps(codes), return_index=True)
    return codes[row_indices].astype(np.int32, copy=False)


def _remove_maps(sorted_maps: ContactCodes, removed_maps: ContactCodes) -> ContactCodes:
    """Return the rows of `sorted_maps`, which are distinct, that are not in `removed_maps`."""
    if not len(sorted_maps):
        return sorted_maps
    row_indices = _encode_contact_maps(sorted_maps).searchsorted(_encode_contact_maps(removed_maps))
    row_indices = row_indices.clip(max=len(sorted_maps) - 1)
    is_match = (sorted_maps[row_indices] == removed_maps).all(axis=1)
    return np.delete(sorted_maps, row_indices[is_match], axis=0)


def _pack_folds(codes: ContactCodes, length: int) -> PackedFolds:
    """Pack sorted contact maps into the prefix-compressed layout of the threading kernel.

    `codes` (fold, contact) holds the contact codes of chains of `length` residues.
    The residue pairs that occur are split into bands of `PAIRS_PER_BAND`. In each band, a fold
    stores only the contacts after the prefix that it shares with the previous fold.
    """
    used_codes, pair_by_code = _index_contact_codes(codes, length)
    pairs = np.column_stack(np.divmod(used_codes, length))
    pairs[pairs[:, 0] == pairs[:, 1]] = length  # padding maps to an extra site with zero energy
    count_shape = math.ceil(len(pairs) / PAIRS_PER_BAND), len(codes)
    folds = PackedFolds(
        pairs.astype(np.uint32),
        np.empty(codes.size, np.uint16),
        np.empty(count_shape, np.uint32),
        np.empty(count_shape, np.uint32),
    )
    unshared_count = pack_folds(codes, pair_by_code, np.zeros(len(codes), np.int32), folds)
    return folds._replace(unshared_contacts=folds.unshared_contacts[:unshared_count])


def _index_contact_codes(
    codes: ContactCodes, length: int
) -> tuple[NDArray[np.intp], NDArray[np.int32]]:
    """Return the sorted distinct values of `codes`, and a table of each code's index among them."""
    code_counts = np.zeros(length**2, np.int32)
    count_contact_codes(codes, code_counts)
    return np.flatnonzero(code_counts), np.cumsum(code_counts > 0, dtype=np.int32) - 1
