"""Generate decoys by threading a sequence, without gaps, onto segments of longer structures.

Each segment is evaluated in isolation from the remainder of its structure.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from tevol.potentials.terms.view import ProteinView

THREADINGS_PER_SEQUENCE = 20
_MIN_TEMPLATE_COUNT = 3


def iter_gapless_threadings(natives: Sequence[ProteinView]) -> Iterator[list[ProteinView]]:
    """Yield, for each of `natives`, its sequence threaded onto random segments of longer natives.

    The list is empty if fewer than _MIN_TEMPLATE_COUNT natives are longer.
    """
    # A ring is linearized at a canonical residue, both as a sequence and as a template.
    natives = [
        ProteinView(view.protein.rotate_rings()) if view.protein.rings else view for view in natives
    ]
    lengths = np.array(list(map(len, natives)))
    rng = np.random.RandomState(0)
    for native in natives:
        threadings = []
        template_indices = np.flatnonzero(lengths > len(native))
        if len(template_indices) >= _MIN_TEMPLATE_COUNT:
            for index in rng.choice(template_indices, THREADINGS_PER_SEQUENCE):
                start = rng.randint(lengths[index] - len(native) + 1)
                threadings.append(natives[index].thread_sequence(native.residue_codes, start))
        yield threadings
