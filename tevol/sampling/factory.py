"""Select and tune the sampler for a cell's ensemble."""

from collections.abc import Callable

from tevol.model.cell import Cell
from tevol.model.ensembles import (
    FixedCompositionEnsemble,
    FreeEnsemble,
    PhylogeneticEnsemble,
    SelectionEnsemble,
    ThresholdEnsemble,
)
from tevol.sampling.base import Sampler
from tevol.sampling.phylogenetic import PhylogeneticSampler, create_root_cell
from tevol.sampling.tuning import (
    tune_free_sampler,
    tune_selection_sampler,
    tune_swap_sampler,
    tune_threshold_sampler,
)


def create_sampler(cell: Cell) -> Sampler:
    """Create a tuned sampler for `cell`.

    Parameters
    ----------
    cell
        One point of the parameter grid. The sampling method and its tuned parameters depend only on
        `cell`, and so are independent of N_seq.

    Returns
    -------
    Sampler
        The sampler that generates the cell's stream of sequences.
    """
    match ensemble := cell.ensemble:
        case FreeEnsemble() | FixedCompositionEnsemble():
            return _get_tuning_function(ensemble)(cell)
        case ThresholdEnsemble():
            # Tuning retains `cell.ensemble`, because its key seeds the source sampler's streams.
            return tune_threshold_sampler(cell, ensemble.E_c, _get_tuning_function(ensemble.source))
        case SelectionEnsemble():
            return tune_selection_sampler(cell)
        case PhylogeneticEnsemble():
            root_cell = create_root_cell(cell, ensemble.source)
            return PhylogeneticSampler.calibrate_rate(cell, root_cell, create_sampler(root_cell))
        case _:
            raise TypeError(
                "cell.ensemble must be a FreeEnsemble, FixedCompositionEnsemble, "
                "ThresholdEnsemble, SelectionEnsemble or PhylogeneticEnsemble, "
                f"got {type(ensemble).__name__}."
            )


def _get_tuning_function(
    ensemble: FreeEnsemble | FixedCompositionEnsemble,
) -> Callable[[Cell], Sampler]:
    """Return the function that creates a tuned sampler for a cell with this `ensemble`."""
    return tune_free_sampler if isinstance(ensemble, FreeEnsemble) else tune_swap_sampler
