"""These kernels run Monte Carlo moves under selection on P_nat, with one chain in each SIMD lane.

Each fold's energy is a quantized integer, so incremental updates accumulate no rounding error. A
site has the same set of neighbors in many folds, and a move processes those folds together. All
logarithms have base 2. P_nat is the probability of the native fold among its competitors.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import ALPHABET_SIZE
from tevol.kernels.alphabet_simd import (
    broadcast_to_alphabet,
    broadcast_to_rows,
    load_amino_acid_vectors,
    lookup_rows,
    sample_amino_acid,
    store_amino_acid_vectors,
    transpose_rows,
)
from tevol.kernels.gibbs import Float32Table
from tevol.kernels.jit import inline_kernel, kernel
from tevol.kernels.portable_math import LN2
from tevol.kernels.rng import draw_uniform
from tevol.kernels.simd import (
    FLOAT32_FRACTION_MASK,
    broadcast_word,
    from_bits,
    gather_floats,
    is_less_equal,
    load_vector,
    select_by_mask,
    store_vector,
    to_bits,
    to_float,
    vector_log2,
)
from tevol.kernels.threading import (
    compute_boltzmann_factor,
    compute_negative_exp2,
    compute_signed_minimum,
)

UInt32Array = NDArray[np.uint32]

# Every contact of this extra residue code has the midrange energy of the matrix.
PLACEHOLDER_CODE = ALPHABET_SIZE
# The heat bath's products fit in float32 if, at T_fold, log2 of every contact's Boltzmann factor is
# within this distance of the placeholder's.
MAX_LOG2_FACTOR = 8
_UNDERFLOW_EXPONENT_OFFSET = 5 * MAX_LOG2_FACTOR  # scales those products to prevent underflow


class CompetitorIndex(NamedTuple):
    """This index groups the folds by each site's set of neighbors in the fold.

    Fold 0 is the native, and the other folds are competitors. Each `*_offsets` field holds CSR
    offsets. A site's first neighbor set belongs to the native alone.
    """

    partner_offsets: UInt32Array  # (site + 1), into `partners`
    partners: UInt32Array  # the sites that are in contact with the site in any fold
    set_offsets: UInt32Array  # (site + 1), into the neighbor sets
    member_offsets: UInt32Array  # (neighbor set + 1), into `members`
    members: UInt32Array  # the sites in each neighbor set
    fold_offsets: UInt32Array  # (neighbor set + 1), into `folds`
    folds: UInt32Array  # the folds that have each neighbor set
    placeholder_energy: UInt32Array  # (fold): the energy when every site holds PLACEHOLDER_CODE


class WeightParameters(NamedTuple):
    """A sequence's log weight is `selection` x log P_nat - `beta_evol` x its native energy."""

    quantized_matrix: NDArray[np.float32]  # (21, 21): int32 contact energies, viewed as float32
    beta_fold: float  # -log of the Boltzmann factor of one quantized energy unit, at T_fold
    beta_evol: float  # the corresponding value at T_evol
    selection: float


class WalkWorkspace(NamedTuple):
    """The workspace holds the state of one vector of chains during a walk."""

    residue_codes: UInt32Array  # (2, site, lane): current and proposed
    energies: UInt32Array  # (2, fold, lane): current and proposed
    energy_changes: UInt32Array  # (site, lane): of each site's contact with the mutated site
    # (site + 2, amino acid, lane): the Boltzmann factor of a contact with each site. The heat bath
    # uses the last two rows for intermediate results.
    factors: UInt32Array


@inline_kernel
def _update_proposed_energies(
    site: int, competitors: CompetitorIndex, quantized_matrix: Any, workspace: WalkWorkspace
) -> None:
    """Add the energy change of the contacts of `site` to each fold's proposed energy.

    Index 0 of `workspace.residue_codes` and `workspace.energies` is the current state, and index 1
    is the proposed state. `quantized_matrix` (21, 21) holds int32 contact energies, viewed as
    float32.
    """
    current_codes, proposed_codes = workspace.residue_codes[0], workspace.residue_codes[1]
    proposed_energies = workspace.energies[1]
    current_row_offset = load_vector(current_codes, site) * (PLACEHOLDER_CODE + 1)
    proposed_row_offset = load_vector(proposed_codes, site) * (PLACEHOLDER_CODE + 1)
    for k in range(competitors.partner_offsets[site], competitors.partner_offsets[site + 1]):
        partner = competitors.partners[k]
        proposed_energy = to_bits(
            gather_floats(
                quantized_matrix, proposed_row_offset + load_vector(proposed_codes, partner)
            )
        )
        current_energy = to_bits(
            gather_floats(
                quantized_matrix, current_row_offset + load_vector(current_codes, partner)
            )
        )
        store_vector(workspace.energy_changes, partner, proposed_energy - current_energy)
    for set_index in range(competitors.set_offsets[site], competitors.set_offsets[site + 1]):
        energy_change = broadcast_word(0)
        for k in range(
            competitors.member_offsets[set_index], competitors.member_offsets[set_index + 1]
        ):
            energy_change = energy_change + load_vector(
                workspace.energy_changes, competitors.members[k]
            )
        for k in range(
            competitors.fold_offsets[set_index], competitors.fold_offsets[set_index + 1]
        ):
            store_vector(
                proposed_energies,
                competitors.folds[k],
                load_vector(proposed_energies, competitors.folds[k]) + energy_change,
            )


@inline_kernel
def _set_residue(
    site: int,
    amino_acid: Any,
    competitors: CompetitorIndex,
    quantized_matrix: Any,
    workspace: WalkWorkspace,
) -> None:
    """Set `site` to `amino_acid` in both sequences of `workspace`, and update `energies[1]`.

    The two sequences are the current (index 0) and the proposed (index 1) one. `energies[1]` holds
    the proposed energy of each fold in `competitors`, under `quantized_matrix`.
    """
    store_vector(workspace.residue_codes[1], site, amino_acid)
    _update_proposed_energies(site, competitors, quantized_matrix, workspace)
    store_vector(workspace.residue_codes[0], site, amino_acid)


@inline_kernel
def _find_min_competitor_energy(energies: UInt32Array) -> Any:
    """Return the minimum of `energies` (fold, lane) over all folds except the native."""
    min_energy = load_vector(energies, 1)
    for fold in range(2, len(energies)):
        min_energy = compute_signed_minimum(min_energy, load_vector(energies, fold))
    return min_energy


@inline_kernel
def _convert_log_odds_to_log_P_nat(log_odds: Any) -> Any:
    """Compute log P_nat = -log(1 + 2^`log_odds`), without losing precision as P_nat nears 1.

    `log_odds` is log2((1 - P_nat) / P_nat), and the result also has base 2.
    """
    # The mask clears the float32 sign bit.
    abs_log_odds = from_bits(to_bits(log_odds) & 0x7FFFFFFF)
    min_odds = compute_negative_exp2(abs_log_odds)
    min_odds_plus_1 = min_odds + 1.0
    rounding_correction = (min_odds - (min_odds_plus_1 - 1.0)) / min_odds_plus_1 * (1 / LN2)
    return (log_odds + abs_log_odds) * -0.5 - (vector_log2(min_odds_plus_1) + rounding_correction)


@inline_kernel
def _compute_log_P_nat(energies: UInt32Array, beta_fold: float) -> Any:
    """Compute log P_nat from the quantized `energies` (fold, lane), where fold 0 is the native."""
    min_energy = _find_min_competitor_energy(energies)
    boltzmann_sum = to_float(broadcast_word(0))
    for fold in range(1, len(energies)):
        boltzmann_sum = boltzmann_sum + compute_boltzmann_factor(
            load_vector(energies, fold) - min_energy, beta_fold
        )
    return _convert_log_odds_to_log_P_nat(
        vector_log2(boltzmann_sum) + to_float(load_vector(energies, 0) - min_energy) * beta_fold
    )


@inline_kernel
def _initialize_workspace(
    chains: UInt32Array,
    competitors: CompetitorIndex,
    parameters: WeightParameters,
    workspace: WalkWorkspace,
) -> Any:
    """Load `chains` into `workspace` by replacing placeholders one site at a time.

    Returns log2 P_nat of each lane's sequence against `competitors`.
    """
    for site in range(len(chains)):
        store_vector(workspace.residue_codes[0], site, broadcast_word(PLACEHOLDER_CODE))
        store_vector(workspace.residue_codes[1], site, broadcast_word(PLACEHOLDER_CODE))
    for fold, energy in enumerate(competitors.placeholder_energy):
        store_vector(workspace.energies[1], fold, broadcast_word(energy))
    for site in range(len(chains)):
        _set_residue(
            site, load_vector(chains, site), competitors, parameters.quantized_matrix, workspace
        )
    return _compute_log_P_nat(workspace.energies[1], parameters.beta_fold)


@kernel
def run_heat_bath_walk(
    chains: UInt32Array,
    rng_state: UInt32Array,
    moves: UInt32Array,
    competitors: CompetitorIndex,
    parameters: WeightParameters,
    workspace: WalkWorkspace,
    log_P_nat: UInt32Array,
    boltzmann_factors: Float32Table,
    reduced_energies: Float32Table,
) -> None:
    """Resample each site in `moves[:, 0]` of `chains` (site, lane), conditional on the other sites.

    `log_P_nat` (2, lane) receives the float32 bits of log P_nat against `competitors`, before and
    after the walk. `reduced_energies` is the matrix minus its midrange, divided by T_fold ln 2, and
    `boltzmann_factors` is 2^-`reduced_energies`.

    `rng_state` (4, lane) is advanced in place, `parameters` defines the log weight of a sequence,
    and `workspace` is overwritten.
    """
    store_vector(
        log_P_nat, 0, to_bits(_initialize_workspace(chains, competitors, parameters, workspace))
    )
    for site in range(len(chains)):
        store_amino_acid_vectors(
            workspace.factors,
            site,
            transpose_rows(lookup_rows(boltzmann_factors, load_vector(chains, site))),
        )
    energies = workspace.energies[1]
    # For each amino acid, this holds the competitors' Boltzmann sum, then log of the conditional
    # weight, and finally that weight.
    amino_acid_values = workspace.factors[-1]
    native_site_energies = workspace.factors[-2]
    for site, _ in moves:
        _set_residue(
            site,
            broadcast_word(PLACEHOLDER_CODE),
            competitors,
            parameters.quantized_matrix,
            workspace,
        )
        min_energy = _find_min_competitor_energy(energies)
        native_set = competitors.set_offsets[site]
        store_amino_acid_vectors(amino_acid_values, 0, broadcast_to_alphabet(0.0))
        for set_index in range(native_set + 1, competitors.set_offsets[site + 1]):
            boltzmann_sum = to_float(broadcast_word(0))
            for k in range(
                competitors.fold_offsets[set_index], competitors.fold_offsets[set_index + 1]
            ):
                relative_energy = load_vector(energies, competitors.folds[k]) - min_energy
                boltzmann_sum = boltzmann_sum + compute_boltzmann_factor(
                    relative_energy, parameters.beta_fold
                )
            set_weights = broadcast_to_alphabet(boltzmann_sum * 2.0**_UNDERFLOW_EXPONENT_OFFSET)
            for k in range(
                competitors.member_offsets[set_index], competitors.member_offsets[set_index + 1]
            ):
                set_weights = set_weights * load_amino_acid_vectors(
                    workspace.factors, competitors.members[k]
                )
            store_amino_acid_vectors(
                amino_acid_values, 0, load_amino_acid_vectors(amino_acid_values, 0) + set_weights
            )
        contact_energy_sums = broadcast_to_rows(0)
        for k in range(
            competitors.member_offsets[native_set], competitors.member_offsets[native_set + 1]
        ):
            contact_energy_sums = contact_energy_sums + lookup_rows(
                reduced_energies, load_vector(chains, competitors.members[k])
            )
        store_amino_acid_vectors(native_site_energies, 0, transpose_rows(contact_energy_sums))

        native_base_energy = to_float(load_vector(energies, 0) - min_energy) * parameters.beta_fold
        max_log_weight = to_float(broadcast_word(0)) - 1e30
        for a in range(ALPHABET_SIZE):
            site_energy = from_bits(load_vector(native_site_energies, a))
            log_odds = (
                vector_log2(
                    from_bits(load_vector(amino_acid_values, a)) * 2.0**-_UNDERFLOW_EXPONENT_OFFSET
                )
                + site_energy
                + native_base_energy
            )
            log_weight = _convert_log_odds_to_log_P_nat(log_odds) * parameters.selection
            log_weight = log_weight - site_energy * (parameters.beta_evol / parameters.beta_fold)
            store_vector(amino_acid_values, a, to_bits(log_weight))
            max_log_weight = from_bits(
                select_by_mask(
                    is_less_equal(max_log_weight, log_weight),
                    to_bits(log_weight),
                    to_bits(max_log_weight),
                )
            )
        for a in range(ALPHABET_SIZE):
            weight = compute_negative_exp2(
                max_log_weight - from_bits(load_vector(amino_acid_values, a))
            )
            store_vector(amino_acid_values, a, to_bits(weight))
        amino_acid = sample_amino_acid(
            load_amino_acid_vectors(amino_acid_values, 0), draw_uniform(rng_state)
        )
        _set_residue(site, amino_acid, competitors, parameters.quantized_matrix, workspace)
        store_vector(chains, site, amino_acid)
        store_amino_acid_vectors(
            workspace.factors, site, transpose_rows(lookup_rows(boltzmann_factors, amino_acid))
        )
    store_vector(log_P_nat, 1, to_bits(_compute_log_P_nat(energies, parameters.beta_fold)))


@inline_kernel
def _propose_other_amino_acid(amino_acid: Any, rng_state: UInt32Array) -> Any:
    """Sample uniformly from the 19 amino acids that differ from `amino_acid`."""
    # The 23 fraction bits of 1 + uniform are scaled to an integer from 0 to 18.
    offset = (
        (to_bits(draw_uniform(rng_state) + 1.0) & FLOAT32_FRACTION_MASK) * (ALPHABET_SIZE - 1)
    ) >> 23
    # This computes (amino_acid + 1 + offset) % 20: subtract 20, and add it back if negative.
    signed_code = amino_acid + offset - (ALPHABET_SIZE - 1)
    return signed_code + (signed_code >> 31) * ALPHABET_SIZE


@inline_kernel
def _commit_or_revert_row(versions: UInt32Array, row: int, is_accepted: Any) -> None:
    """Copy the proposed `row` over the current row where `is_accepted`, and revert it elsewhere.

    `versions` has the dimensions (2, row, lane), and holds the current and the proposed values.
    """
    selected_row = select_by_mask(
        is_accepted, load_vector(versions[1], row), load_vector(versions[0], row)
    )
    store_vector(versions[0], row, selected_row)
    store_vector(versions[1], row, selected_row)


@kernel
def run_metropolis_walk(
    chains: UInt32Array,
    rng_state: UInt32Array,
    moves: UInt32Array,
    competitors: CompetitorIndex,
    parameters: WeightParameters,
    workspace: WalkWorkspace,
    log_P_nat: UInt32Array,
) -> None:
    """Apply a Metropolis move to `chains` (site, lane) for each pair of sites (i, j) in `moves`.

    The proposal is a swap of the two sites, or a point mutation if i == j. `log_P_nat` (2, lane)
    receives the float32 bits of log P_nat against `competitors`, before and after the walk.

    `rng_state` (4, lane) is advanced in place, `parameters` defines the log weight of a sequence,
    and `workspace` is overwritten.
    """
    current_log_P_nat = _initialize_workspace(chains, competitors, parameters, workspace)
    current_codes, proposed_codes = workspace.residue_codes
    store_vector(log_P_nat, 0, to_bits(current_log_P_nat))
    current_energies, proposed_energies = workspace.energies[0], workspace.energies[1]
    for fold in range(len(current_energies)):
        store_vector(current_energies, fold, load_vector(proposed_energies, fold))
    for i, j in moves:
        store_vector(
            proposed_codes,
            i,
            _propose_other_amino_acid(load_vector(current_codes, i), rng_state)
            if i == j
            else load_vector(current_codes, j),
        )
        if i != j:
            store_vector(proposed_codes, j, load_vector(current_codes, i))
            _update_proposed_energies(j, competitors, parameters.quantized_matrix, workspace)
        _update_proposed_energies(i, competitors, parameters.quantized_matrix, workspace)
        proposed_log_P_nat = _compute_log_P_nat(proposed_energies, parameters.beta_fold)
        log_ratio = (proposed_log_P_nat - current_log_P_nat) * parameters.selection
        log_ratio = (
            log_ratio
            - to_float(load_vector(proposed_energies, 0) - load_vector(current_energies, 0))
            * parameters.beta_evol
        )
        is_accepted = is_less_equal(vector_log2(draw_uniform(rng_state)), log_ratio)
        current_log_P_nat = from_bits(
            select_by_mask(is_accepted, to_bits(proposed_log_P_nat), to_bits(current_log_P_nat))
        )
        for fold in range(len(current_energies)):
            _commit_or_revert_row(workspace.energies, fold, is_accepted)
        _commit_or_revert_row(workspace.residue_codes, i, is_accepted)
        _commit_or_revert_row(workspace.residue_codes, j, is_accepted)
    store_vector(log_P_nat, 1, to_bits(current_log_P_nat))
    for site in range(len(chains)):
        store_vector(chains, site, load_vector(current_codes, site))
