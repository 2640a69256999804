"""Define the ensemble types: the distributions of sequences that a cell can have."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import ALPHABET_SIZE, Floats
from tevol.model.competitors import Competitors, create_competitors
from tevol.model.conformation import strip_coordinate_padding
from tevol.model.phylogeny import NO_TREE, Tree, build_tree
from tevol.model.threading import FoldThreader


class Ensemble(ABC):
    """A distribution of sequences, for any matrix, temperature and fold."""

    # Defaults for the subclasses that do not define these parameters.
    selection: float = 0.0
    E_c: float = math.inf
    tree: Tree = build_tree(NO_TREE)

    @property
    @abstractmethod
    def is_boltzmann(self) -> bool:
        """Whether sequences are independent, with weight exp(-E/T_evol) if `composition` allows."""

    @property
    @abstractmethod
    def seed_key(self) -> tuple[object, ...]:
        """The values, unique to this ensemble, that are hashed into a cell's random seed."""

    @property
    @abstractmethod
    def base_ensemble(self) -> FreeEnsemble | FixedCompositionEnsemble:
        """The Boltzmann ensemble that supplies the moves of this ensemble's Markov chains."""

    @property
    def composition(self) -> NDArray[np.int64] | None:
        """The count of each amino acid, or None if the composition is free."""
        return getattr(self.base_ensemble, "residues", None)

    def create_threading(
        self, epsilon: Floats, competitors: Competitors | None = None
    ) -> FoldThreader:
        """Create the `FoldThreader` that computes P_nat. Only `SelectionEnsemble` implements this.

        P_nat is the Boltzmann probability of the native fold among `competitors`, which default to
        the ensemble's competing folds.
        """
        raise NotImplementedError

    @abstractmethod
    def is_consistent_with(self, sequences: NDArray[np.uint8], energy: Floats) -> bool:
        """Return whether all `sequences` have nonzero probability in this ensemble.

        `sequences` (sequence, site) holds residue codes, and `energy` has one value per sequence.
        """


class _BoltzmannEnsemble(Ensemble):
    """An ensemble in which every sequence with an allowed composition has weight exp(-E/T_evol)."""

    is_boltzmann = True

    @property
    def base_ensemble(self: Any) -> Any:
        return self


@final
class FreeEnsemble(_BoltzmannEnsemble):
    """The ensemble with any amino acid at any site. A sweep makes a heat-bath move at each site."""

    seed_key = ()

    def is_consistent_with(self, sequences: NDArray[np.uint8], energy: Floats) -> bool:
        return True


@final
@dataclass(frozen=True, eq=False)
class FixedCompositionEnsemble(_BoltzmannEnsemble):
    """The ensemble of permutations of a fixed set of residues. A sweep swaps pairs of residues."""

    residues: NDArray[np.int64]  # the count of each amino acid

    @property
    def seed_key(self) -> tuple[object, ...]:
        return tuple(self.residues.tolist())

    def is_consistent_with(self, sequences: NDArray[np.uint8], energy: Floats) -> bool:
        total_counts = np.bincount(sequences.ravel(), minlength=ALPHABET_SIZE)
        return np.array_equal(total_counts, len(sequences) * self.residues)


@final
@dataclass(frozen=True)
class ThresholdEnsemble(Ensemble):
    """The ensemble `source`, restricted by rejection sampling to energies below `E_c`."""

    source: FreeEnsemble | FixedCompositionEnsemble
    E_c: float = field()
    is_boltzmann = False

    @property
    def seed_key(self) -> tuple[object, ...]:
        return (*self.source.seed_key, "under", float(self.E_c).hex())

    @property
    def base_ensemble(self) -> FreeEnsemble | FixedCompositionEnsemble:
        return self.source

    def is_consistent_with(self, sequences: NDArray[np.uint8], energy: Floats) -> bool:
        return bool((energy < self.E_c).all()) and self.source.is_consistent_with(sequences, energy)


@final
@dataclass(frozen=True, eq=False)
class SelectionEnsemble(Ensemble):
    """The ensemble `source`, with each sequence's weight multiplied by P_nat^`selection`."""

    source: FreeEnsemble | FixedCompositionEnsemble
    selection: float = field()
    T_fold: float
    xyz: NDArray[Any]  # the native's coordinates (site, xyz)
    competitor_moves: str = ""  # the move strings of user-defined competitors, one per line
    is_boltzmann = False

    @property
    def competitors(self) -> Competitors:
        return create_competitors(self.xyz, competitor_moves=self.competitor_moves)

    def create_threading(
        self, epsilon: Floats, competitors: Competitors | None = None
    ) -> FoldThreader:
        return FoldThreader(epsilon, competitors or self.competitors, self.T_fold)

    @property
    def seed_key(self) -> tuple[object, ...]:
        hex_parameters = (float(value).hex() for value in (self.selection, self.T_fold))
        return (*self.source.seed_key, "selected", *hex_parameters, self.competitors.digest)

    @property
    def base_ensemble(self) -> FreeEnsemble | FixedCompositionEnsemble:
        return self.source

    def is_consistent_with(self, sequences: NDArray[np.uint8], energy: Floats) -> bool:
        return self.source.is_consistent_with(sequences, energy)


@final
@dataclass(frozen=True, eq=False)
class PhylogeneticEnsemble(Ensemble):
    """Families of sequences related by `tree`. Each leaf has the distribution of `source`."""

    source: Ensemble
    tree: Tree = field()
    is_boltzmann = False

    @property
    def seed_key(self) -> tuple[object, ...]:
        return (*self.source.seed_key, "tree", self.tree.digest)

    @property
    def base_ensemble(self) -> FreeEnsemble | FixedCompositionEnsemble:
        return self.source.base_ensemble

    def is_consistent_with(self, sequences: NDArray[np.uint8], energy: Floats) -> bool:
        return self.source.is_consistent_with(sequences, energy)


def create_ensemble(
    residues: NDArray[Any] | None,
    threshold: float = math.nan,
    *,
    selection: float = 0.0,
    T_fold: float = math.nan,
    xyz: Floats | None = None,
    competitors: str = "",
    tree: str = NO_TREE,
) -> Ensemble:
    """Create a cell's ensemble from the dataset variables that have these parameters' names.

    Parameters
    ----------
    residues
        The count of each amino acid. None, NaN or -1 (its value on disk) is a free composition.
    threshold
        The upper limit E_c on the energy. NaN or +inf leaves the energy unrestricted.
    selection
        The exponent of P_nat in a sequence's weight. It applies only if `xyz` is set.
    T_fold
        The temperature at which P_nat is computed.
    xyz
        The native's coordinates (site, xyz), which may be padded with NaN.
    competitors
        The move strings of user-defined competing folds, one per line.
    tree
        The text of the phylogeny, as accepted by `build_tree`.

    Returns
    -------
    Ensemble
    """
    base_ensemble: FreeEnsemble | FixedCompositionEnsemble = FreeEnsemble()
    if residues is not None and (residues >= 0).all():
        base_ensemble = FixedCompositionEnsemble(residues.astype(np.int64))
    ensemble: Ensemble = base_ensemble
    if threshold < math.inf:
        ensemble = ThresholdEnsemble(base_ensemble, float(threshold))
    if selection and xyz is not None:
        native_xyz = strip_coordinate_padding(xyz)
        ensemble = SelectionEnsemble(
            base_ensemble, float(selection), float(T_fold), native_xyz, str(competitors)
        )
    return ensemble if tree == NO_TREE else PhylogeneticEnsemble(ensemble, build_tree(str(tree)))
