"""These kernels interpolate energies from tables, and accumulate gradients for the tables.

An item, such as a pair of residues, has a weight on each of a few knots of a table. `knot_indices`
and `knot_weights` have the dimensions (corner, item). `site_pairs` (item, 2) holds the site whose
amino acid is the table's first index, and then its partner. Unknown amino acids have no energy.
"""

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import ALPHABET_SIZE, Floats, ResidueCodes
from tevol.kernels.jit import inline_kernel, kernel
from tevol.kernels.row_simd import broadcast_row, load_row, store_row

Int32Array = NDArray[np.int32]


@kernel
def compute_interpolation_weights(
    coordinates: Floats,
    item_indices: NDArray[np.intp],
    coordinate_indices: NDArray[np.intp],
    axis_starts: Floats,
    inverse_spacings: Floats,
    knot_counts: NDArray[np.intp],
    is_periodic: NDArray[np.bool_],
    knot_indices: Int32Array,
    knot_weights: Floats,
) -> None:
    """Fill `knot_indices` and `knot_weights` for linear interpolation in each item's simplex.

    An item is an object with an energy, such as a residue pair, and a knot is a grid point of the
    energy table. Both outputs have the dimensions (simplex corner, item). `coordinates` has the
    dimensions (coordinate, item), and `item_indices` selects its columns.

    For each table axis, `coordinate_indices` holds its row of `coordinates`, `axis_starts` its
    first knot's coordinate, `inverse_spacings` 1 / its knot spacing, `knot_counts` its size, and
    `is_periodic` whether it wraps around. A coordinate outside its axis is clipped to the axis.

    In d dimensions, a simplex has d + 1 corners, whereas a grid box has 2^d. The corners are
    reached from the box's lowest corner by one step along each axis, in descending order of the
    item's fractional position along those axes.
    """
    axis_count = len(coordinate_indices)
    lowest_corners = knot_indices[0]
    stride = 1
    lowest_corners[:] = 0
    knot_weights[0, :] = 1.0
    for axis in range(axis_count - 1, -1, -1):
        axis_coordinates = coordinates[coordinate_indices[axis]]
        index_steps = knot_indices[axis + 1]
        fractions = knot_weights[axis + 1]
        axis_start = axis_starts[axis]
        inverse_spacing = inverse_spacings[axis]
        knot_count = knot_counts[axis]
        interval_count = knot_count - 1 + is_periodic[axis]
        for k in range(len(item_indices)):
            fractions[k] = axis_coordinates[np.uintp(item_indices[k])]
        for k in range(len(item_indices)):
            x = min(max((fractions[k] - axis_start) * inverse_spacing, 0.0), interval_count)
            knot = min(np.int32(x), interval_count - 1)
            fractions[k] = x - knot
            index_steps[k] = stride if knot + 1 < knot_count else -knot * stride
            lowest_corners[k] += knot * stride
        stride *= knot_count
    # A bubble sort that operates on entire rows has no branches, so it vectorizes.
    for last_row in range(axis_count, 1, -1):
        for row in range(1, last_row):
            _compare_and_swap_rows(
                knot_weights[row], knot_weights[row + 1], knot_indices[row], knot_indices[row + 1]
            )
    for corner in range(axis_count):
        indices, next_indices = knot_indices[corner], knot_indices[corner + 1]
        weights, next_weights = knot_weights[corner], knot_weights[corner + 1]
        for k in range(len(item_indices)):
            next_indices[k] += indices[k]
            weights[k] -= next_weights[k]


@inline_kernel
def _compare_and_swap_rows(
    fractions: Floats, next_fractions: Floats, steps: Int32Array, next_steps: Int32Array
) -> None:
    """Swap the fractions and the steps of each item where `fractions` < `next_fractions`.

    The arrays have one entry per item, for two table axes. A fraction is the position between two
    knots, and a step is the flat index offset from the lower knot to the upper one.
    """
    for k in range(len(fractions)):
        fraction_a, fraction_b = fractions[k], next_fractions[k]
        step_a, step_b = steps[k], next_steps[k]
        fractions[k], next_fractions[k] = (
            (fraction_a, fraction_b) if fraction_a >= fraction_b else (fraction_b, fraction_a)
        )
        steps[k], next_steps[k] = (step_a, step_b) if fraction_a >= fraction_b else (step_b, step_a)


@kernel
def add_site_energies(
    site_pairs: Int32Array,
    end_index: int,
    knot_indices: Int32Array,
    knot_weights: Floats,
    residue_codes: ResidueCodes,
    table: Floats,
    energies: Floats,
) -> None:
    """Add each item's energy to `energies` (site, amino acid), at `site_pairs[:, end_index]`.

    An item is a row of `site_pairs` (item, 2). `end_index` is 0 or 1, and the other column holds
    the partner site, whose amino acid is read from `residue_codes` (site). The energy is
    interpolated between knots (grid points) of `table`, with `knot_indices` and `knot_weights`
    (corner, item).

    `table` has the dimensions (knot, partner's amino acid, amino acid). Its second dimension has
    size 1 if the energy does not depend on the partner.
    """
    partner_type_count = table.shape[1]
    for k in range(len(site_pairs)):
        partner_code = residue_codes[site_pairs[k, 1 - end_index]] if partner_type_count > 1 else 0
        if partner_code < ALPHABET_SIZE:
            site_energies = load_row(energies, site_pairs[k, end_index])
            for corner in range(len(knot_indices)):
                row = knot_indices[corner, k] * partner_type_count + partner_code
                weight = broadcast_row(knot_weights[corner, k])
                site_energies = site_energies + weight * load_row(table, row)
            store_row(energies, site_pairs[k, end_index], site_energies)


@kernel
def add_table_gradient(
    site_pairs: Int32Array,
    end_index: int,
    knot_indices: Int32Array,
    knot_weights: Floats,
    residue_codes: ResidueCodes,
    table_gradient: Floats,
    site_gradients: Floats,
) -> None:
    """Backpropagate `site_gradients` through `add_site_energies`, adding to `table_gradient`.

    `site_gradients` (site, amino acid) is the gradient with respect to the site energies, and
    `table_gradient` has the dimensions (knot, partner's amino acid, amino acid). The other
    arguments are those of `add_site_energies`.
    """
    partner_type_count = table_gradient.shape[1]
    for k in range(len(site_pairs)):
        partner_code = residue_codes[site_pairs[k, 1 - end_index]] if partner_type_count > 1 else 0
        if partner_code < ALPHABET_SIZE:
            site_gradient = load_row(site_gradients, site_pairs[k, end_index])
            for corner in range(len(knot_indices)):
                row = knot_indices[corner, k] * partner_type_count + partner_code
                store_row(
                    table_gradient,
                    row,
                    load_row(table_gradient, row)
                    + broadcast_row(knot_weights[corner, k]) * site_gradient,
                )


@kernel
def add_pair_energies(
    site_pairs: Int32Array,
    knot_indices: Int32Array,
    knot_weights: Floats,
    sequences: ResidueCodes,
    table: Floats,
    energies: Floats,
) -> None:
    """Add the energy of each column of `sequences` (site, sequence) to `energies` (sequence).

    For each row of `site_pairs` (item, 2), the energy is interpolated from `table` (knot, amino
    acid, amino acid) with `knot_indices` and `knot_weights` (corner, item). All sequences must have
    their unknown amino acids at the same sites, because only the first sequence is checked.
    """
    for k in range(len(site_pairs)):
        codes_i, codes_j = sequences[site_pairs[k, 0]], sequences[site_pairs[k, 1]]
        if codes_i[0] < ALPHABET_SIZE and codes_j[0] < ALPHABET_SIZE:
            for sequence_index in range(len(energies)):
                a, b = codes_i[sequence_index], codes_j[sequence_index]
                energy = 0.0
                for corner in range(len(knot_indices)):
                    energy += (
                        knot_weights[corner, k] * table[np.uint32(knot_indices[corner, k]), a, b]
                    )
                energies[sequence_index] += energy
