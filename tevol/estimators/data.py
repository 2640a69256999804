"""The input of an estimator, which is built from a cell, a pool, an alignment or a corpus."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import ALPHABET_SIZE, GAP, PAIR_COUNT, PAIR_INDEX, Floats
from tevol.cancellation import raise_if_cancelled
from tevol.errors import InputError
from tevol.estimators.corpus_data import StructureData
from tevol.kernels.observables import add_pair_counts
from tevol.model.composition import count_amino_acids_by_site
from tevol.model.contact_graph import ContactGraph

_MIN_SEGMENT_COUNT = 256
_SITES_PER_KERNEL_CALL = 10**6
GroupLabels = NDArray[np.int64]  # the group of each sequence, numbered from 0


class SequenceBatch(NamedTuple):
    """A batch of sequences with the same contacts, as yielded by `ContactData.batches`.

    Attributes
    ----------
    sequences
        An array (sequence, site) of indices into ACDEFGHIKLMNPQRSTVWY, with no padding. In an
        alignment or a real structure, 20 is a gap or an unknown residue.
    contacts
        An array (contact, 2) of the pairs of sites in contact, numbered from 0.
    weights
        The weight of each sequence. It is 1, unless `infer` reweights related sequences.

    Examples
    --------
    >>> def recount_contacts(data):
    ...     n = np.zeros((21, 21))  # the last row and column are for gaps
    ...     for batch in data.batches():
    ...         i, j = batch.contacts.T
    ...         pairs = batch.sequences[:, i], batch.sequences[:, j]
    ...         np.add.at(n, pairs, batch.weights[:, None])
    ...     return -np.log(n + n.T)[:20, :20]
    >>> cell = tevol.sample("MJ2", length=27, T_evol=80, N_seq=100)
    >>> recounted, built_in = tevol.invert(cell, [recount_contacts, "boltzmann"]).epsilon
    >>> np.allclose(recounted, built_in, equal_nan=True)
    True
    """

    sequences: NDArray[np.uint8]  # (sequence, site); 20 and above are gaps and unknown residues
    contacts: NDArray[Any]  # (contact, end)
    weights: Floats
    # Alternative partitions of the sequences, each into groups that are nearly independent.
    groupings: tuple[GroupLabels, ...] = ()

    @classmethod
    def from_stream(
        cls, sequences: NDArray[np.uint8], graph: ContactGraph, group_labels: GroupLabels
    ) -> Self:
        """Create a batch of unit weights on `graph`, with one of `group_labels` per sequence."""
        residue_codes = np.require(sequences, np.uint8, ["C", "W"])
        return cls(residue_codes, graph.contacts, np.ones(len(residue_codes)), (group_labels,))

    def iter_subsample(self, max_sequence_count: int | None) -> Iterator[Self]:
        """Yield one batch of at most `max_sequence_count` sequences, as a `batch_reader` does.

        The subsample is evenly spaced, because adjacent sequences may be related.
        """
        stride = math.ceil(len(self.weights) / max_sequence_count) if max_sequence_count else 1
        yield self.select_rows(slice(None, None, stride))

    def select_rows(self, rows: slice) -> Self:
        """Return a batch of the sequences in `rows`, with their weights and group labels."""
        return self._replace(
            sequences=np.ascontiguousarray(self.sequences[rows]),
            weights=np.ascontiguousarray(self.weights[rows]),
            groupings=tuple(np.ascontiguousarray(groups[rows]) for groups in self.groupings),
        )

    def iter_slices(self) -> Iterator[slice]:
        """Yield row slices short enough that a kernel call on one does not delay Ctrl-C."""
        row_count = max(_SITES_PER_KERNEL_CALL // self.sequences.shape[1], 1)
        return (slice(start, start + row_count) for start in range(0, len(self.weights), row_count))

    def count_pairs_by_group(self, groups: GroupLabels) -> Floats:
        """Return the weighted contact counts (group, pair); `groups` labels each sequence."""
        counts = np.zeros((groups.max() + 1, PAIR_COUNT))
        add_pair_counts(self.sequences, self.weights, groups, self.contacts, PAIR_INDEX, counts)
        return counts

    def count_pairs(self) -> Floats:
        """Return the weighted contact count of each distinct pair."""
        return np.asarray(self.count_pairs_by_group(np.zeros(len(self.weights), np.int64))[0])


def create_segment_labels(
    sequence_count: int, segment_count: int = _MIN_SEGMENT_COUNT
) -> GroupLabels:
    """Label `segment_count` groups of consecutive sequences, of nearly equal size.

    There are at least `_MIN_SEGMENT_COUNT` groups, but never more than `sequence_count`.
    """
    group_count = min(max(segment_count, _MIN_SEGMENT_COUNT), sequence_count)
    return np.arange(sequence_count) * group_count // sequence_count


class Dispersion(NamedTuple):
    """The variance of sums over an alignment, relative to that for independent sequences."""

    sites: float = 1.0  # for the amino acid counts at a site
    contacts: float = 1.0  # for the pair counts at a contact, given the counts at its two sites


UNIT_DISPERSION = Dispersion()


@dataclass(frozen=True)
class Alignment:
    """Sequences on one contact graph, such as those of one cell."""

    graph: ContactGraph
    composition: NDArray[np.int64] | None  # the count of each amino acid, or None if it is free
    total_weight: float  # the sum of the sequences' weights
    # batch_reader(max_sequence_count) yields that many sequences at most, or all for None. The
    # field is None if only the counts are available.
    batch_reader: Callable[[int | None], Iterator[SequenceBatch]] | None
    tau: float = 1.0  # the autocorrelation time in sequences, used if groups are too few to show it
    beta_ratio: float = 1.0  # the pool's T_evol divided by this alignment's T_evol
    family_count: int | None = None  # None if the sequences are unrelated
    dispersion: Dispersion = UNIT_DISPERSION  # applies only if the groups are assigned at random
    # Whether these are the first draws of a cell's stream, in order, so that the first rows are a
    # fair sample. Selected or user-supplied sequences may be sorted, repeated or biased.
    is_stream_prefix: bool = False

    def iter_batches(self, max_sequence_count: int | None = None) -> Iterator[SequenceBatch]:
        """Yield up to `max_sequence_count` sequences in batches; none if only counts exist."""
        return iter(()) if self.batch_reader is None else self.batch_reader(max_sequence_count)

    def compute_profile(self) -> Floats:
        """Return the weighted count (site, amino acid) of each amino acid at each site."""
        batch_profiles = (
            count_amino_acids_by_site(batch.sequences, batch.weights)
            for batch in self.iter_batches()
        )
        return sum(batch_profiles, np.zeros((self.graph.length, ALPHABET_SIZE)))

    def count_pairs(self) -> Floats:
        """Return the weighted contact count of each distinct pair."""
        return sum((batch.count_pairs() for batch in self.iter_batches()), np.zeros(PAIR_COUNT))


type StatisticCounter = Callable[[list[Alignment]], Any]


class CountedPrefix(NamedTuple):
    """The statistics of the same cell or pool at a smaller N_seq."""

    statistics: dict[StatisticCounter, Any]
    load_remainder: Callable[[], list[Alignment]]  # returns the sequences after the prefix


class EstimatorError(InputError):
    """An estimator raised an exception, or returned something other than a matrix.

    It is an `InputError`. Its message names the estimator and the data that it failed on.
    """


class NoSequencesError(EstimatorError):
    """An estimator requested the sequences of data that has only contact counts."""


@dataclass(frozen=True, eq=False)
class ContactData:
    """The contact statistics that are passed to an estimator.

    A user-defined estimator is a function that takes a `ContactData`, and returns ε/T as a
    symmetric 20 x 20 matrix or an `Estimate`. It is called once for each cell or pool and each
    N_seq, and receives neither the true matrix nor the temperature. Amino acids are in the order
    ACDEFGHIKLMNPQRSTVWY.

    Attributes
    ----------
    counts
        The number of contacts of each pair, 20 x 20. It is symmetric: an A-C contact is one count
        in [A, C], and the same count in [C, A].
    gamma
        The coordination number Γ = Σd²/Σd, where d is a residue's number of contacts.

    See Also
    --------
    ContactData.frequencies : The counts as probabilities.
    ContactData.composition : The frequency of each amino acid.
    ContactData.batches : Iterate over the sequences.

    Examples
    --------
    >>> def log_odds(data):
    ...     f = data.frequencies.sum(axis=1)
    ...     return -np.log(data.frequencies / np.outer(f, f))
    >>> cell = tevol.sample("gaussian:1", length=27, T_evol=80, N_seq=1000)
    >>> round(tevol.analyze(cell, log_odds, bound=False).r.item(), 2)
    0.9
    """

    counts: Floats
    gamma: float | Floats
    known_composition: Floats | None = field(default=None, repr=False)  # None or NaN if unknown
    alignment_loader: Callable[[], list[Alignment]] = field(default=list, repr=False)
    structures: StructureData | None = field(default=None, repr=False)
    origin: object = field(default="these data", repr=False)  # its str() names the data in errors
    prefix: CountedPrefix | None = field(default=None, repr=False)
    statistics: dict[StatisticCounter, Any] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def frequencies(self) -> Floats:
        """The probability of each ordered pair in a contact, 20 x 20. It sums to 1."""
        ordered_counts = self.counts * (1 + np.eye(ALPHABET_SIZE))
        return np.asarray(ordered_counts / ordered_counts.sum(axis=(-2, -1), keepdims=True))

    @cached_property
    def composition(self) -> Floats:
        """The frequency of each of the 20 amino acids among the residues.

        If the composition is not fixed, the first access reads the sequences.
        """
        if self.known_composition is not None and not np.isnan(self.known_composition).any():
            return self.known_composition
        residue_counts = np.zeros(ALPHABET_SIZE)
        for batch in self.batches():
            is_weighted = (batch.weights != 1).any()  # unweighted counting is several times faster
            weights = np.repeat(batch.weights, batch.sequences.shape[1]) if is_weighted else None
            batch_counts = np.bincount(batch.sequences.ravel(), weights, ALPHABET_SIZE)
            residue_counts += batch_counts[:ALPHABET_SIZE]
        return np.asarray(residue_counts / residue_counts.sum())

    def batches(self) -> Iterator[SequenceBatch]:
        """Read the sequences, a few megabytes at a time. Each call starts from the first sequence.

        Yields
        ------
        SequenceBatch
            `sequences` (sequence, site) holds indices of the 20 amino acids, with no padding; in
            real proteins, 20 is a gap or an unknown residue. All have the same `contacts`
            (contact, 2), whose sites are numbered from 0. `weights` has one value per sequence.

        Examples
        --------
        >>> def print_shapes(data):
        ...     print([batch.sequences.shape for batch in data.batches()])
        ...     return -np.log(data.frequencies)
        >>> cell = tevol.sample("MJ2", length=27, T_evol=80, N_seq=100)
        >>> fit = tevol.invert(cell, print_shapes).compute()
        [(100, 27)]
        """
        if self.structures is not None:
            batches = (
                SequenceBatch(native.residue_codes[None], native.contacts, np.ones(1))
                for native in self.structures.natives
            )
        elif self.has_sequences:
            batches = (batch for alignment in self.alignments for batch in alignment.iter_batches())
        else:
            raise NoSequencesError(
                "ContactData.batches() needs the sequences, but the data have only contact counts."
            )
        for sequences, contacts, weights, _ in batches:
            raise_if_cancelled()
            # The stored uint8 could overflow in a user's arithmetic.
            residue_codes: Any = np.minimum(sequences, GAP, dtype=np.int32)
            yield SequenceBatch(residue_codes, contacts.astype(int), weights.copy())

    @cached_property
    def alignments(self) -> list[Alignment]:
        """The alignments, which `alignment_loader` reads on first access."""
        return self.alignment_loader()

    @property
    def has_sequences(self) -> bool:
        """Whether there are alignments and all have sequences, rather than only counts."""
        return bool(self.alignments) and all(
            alignment.batch_reader is not None for alignment in self.alignments
        )

    @property
    def tau(self) -> float:
        """The largest autocorrelation time of the alignments, in sequences; 1 if there are none."""
        return max((alignment.tau for alignment in self.alignments), default=1.0)


def count_statistic(data: ContactData, count: StatisticCounter) -> Any:
    """Return `count(data.alignments)`, which must be an array that is additive over sequences.

    The result is cached by `count`, and must not be modified. If it is known for `data.prefix`,
    only the later sequences are read.
    """
    if count not in data.statistics:
        if data.prefix is not None and count in data.prefix.statistics:
            total = data.prefix.statistics[count] + count(data.prefix.load_remainder())
        else:
            total = count(data.alignments)
        data.statistics[count] = total
    return data.statistics[count]
