"""This module finds the ordered phases that trap a cell's chains, for use in phase jumps.

A phase is a fixed point of belief propagation, initialized from a trapped chain. Its Bethe free
energy determines how often it is proposed. These approximations affect only the proposal
distribution, and so do not bias the samples.
"""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from tevol.alphabet import ALPHABET_SIZE, Floats
from tevol.cancellation import raise_if_cancelled
from tevol.kernels import portable_math
from tevol.kernels.alphabet_simd import build_lookup_table, pad_table_rows
from tevol.kernels.belief_propagation import MIN_MESSAGE_VALUE, propagate_beliefs
from tevol.kernels.phase_jump import JumpProposal
from tevol.model.cell import Cell
from tevol.model.contact_graph import ContactGraph, compute_csr_offsets

MAX_PHASE_COUNT = ALPHABET_SIZE  # the kernel indexes phases with its amino acid lookup tables
MAX_BELIEF_ITERATIONS = 60
BELIEF_TOLERANCE = 1e-4
FIXED_POINT_TOLERANCE = 1e-3  # fixed points are merged if no message differs by more
PHASE_TOLERANCE = 0.1  # phases are merged if no amino acid frequency at any site differs by more
MIN_PHASE_PRIOR = 1e-3  # lets a chain jump out of a phase that has negligible weight
MIN_PROPOSAL_FIELD = 2.0**-20
PROBES_PER_PHASE_PAIR = 16


@dataclass(frozen=True)
class ComponentPhases:
    """The arrays describe the phases of one connected component, with sites in sampling order."""

    prior: Floats  # (phase): the probability of proposing each phase
    beliefs: Floats  # (phase, site, amino acid): marginal probabilities
    fields: Floats  # (phase, site, amino acid): the effect of the neighbors that are sampled later


def find_phases(cell: Cell, sequences: NDArray[np.uint8]) -> list[ComponentPhases]:
    """Find the phases that `sequences` (chain, site) occupy, for each connected component."""
    boltzmann_factors = portable_math.exp2(
        (cell.epsilon.min() - cell.epsilon) / (cell.T_evol * portable_math.LN2)
    )
    component_phases = []
    for component in cell.graph.components:
        sites = list(component)
        solver = _BetheSolver(cell.graph, sites, boltzmann_factors + MIN_MESSAGE_VALUE)
        fixed_points: list[Floats] = []
        for messages in map(solver.find_fixed_point, sequences[:, sites]):
            raise_if_cancelled()
            if all(
                np.abs(messages - fixed_point).max() > FIXED_POINT_TOLERANCE
                for fixed_point in fixed_points
            ):
                fixed_points.append(messages)
        solutions = [solver.compute_solution(messages) for messages in fixed_points]
        solutions.sort(key=lambda solution: -solution.log_weight)
        max_log_weight = solutions[0].log_weight

        phases: list[_BetheSolution] = []
        for solution in solutions:
            if all(
                np.abs(solution.beliefs - phase.beliefs).max() > PHASE_TOLERANCE for phase in phases
            ):
                phases.append(solution)
        # A chain in a dropped phase cannot jump, which the pilot run detects.
        del phases[MAX_PHASE_COUNT:]
        prior = (
            portable_math.exp2(np.array([phase.log_weight for phase in phases]) - max_log_weight)
            + MIN_PHASE_PRIOR
        )
        beliefs = [phase.beliefs for phase in phases]
        fields = [phase.fields for phase in phases]
        component_phases.append(
            ComponentPhases(prior / prior.sum(), np.array(beliefs), np.array(fields))
        )
    return component_phases


@dataclass(frozen=True)
class _BetheSolution:
    """A solution holds the quantities derived from one fixed point of belief propagation."""

    log_weight: float  # log2 of the Bethe partition function
    beliefs: Floats  # (site, amino acid)
    fields: Floats  # (site, amino acid)


class _BetheSolver:
    """This solver runs belief propagation on the `sites` of one connected component.

    Message k goes from `sender[k]` to `receiver[k]`, which are indices into `sites`.
    `boltzmann_factors` (20, 20) is proportional to exp(-ε/T) for each pair of amino acids.
    """

    def __init__(self, graph: ContactGraph, sites: list[int], boltzmann_factors: Floats) -> None:
        site_indices = {site: k for k, site in enumerate(sites)}
        edges = [(site_indices[i], site_indices[j]) for i in sites for j in graph.neighbors[i]]
        edge_indices = {edge: k for k, edge in enumerate(edges)}
        self.receiver, self.sender = np.array(edges).T
        self.reverse_edges = np.array([edge_indices[j, i] for i, j in edges])
        self.edge_offsets = np.searchsorted(self.receiver, np.arange(len(sites) + 1))
        self.factors = boltzmann_factors

    def find_fixed_point(self, residue_codes: NDArray[np.uint8]) -> Floats:
        """Return the messages (edge, amino acid) after belief propagation from `residue_codes`."""
        messages: Floats = self.factors[residue_codes[self.sender]]
        messages /= messages.sum(axis=1, keepdims=True)
        scratch_rows = np.empty((2, ALPHABET_SIZE))
        propagate_beliefs(
            messages,
            self.edge_offsets,
            self.reverse_edges,
            self.factors,
            scratch_rows,
            MAX_BELIEF_ITERATIONS,
            BELIEF_TOLERANCE,
        )
        return messages

    def compute_solution(self, messages: Floats) -> _BetheSolution:
        """Compute the Bethe partition function, beliefs and proposal fields from `messages`.

        `messages` (edge, amino acid) is a fixed point of belief propagation.
        """
        log_messages = portable_math.log2(messages)
        log_beliefs = np.add.reduceat(log_messages, self.edge_offsets[:-1])
        beliefs, log_site_norms = _normalize_log2_rows(log_beliefs)
        # A contact's partition function needs only one of its two messages. It is the receiver's
        # cavity distribution times the sender's unnormalized message.
        cavity_distributions, log_cavity_norms = _normalize_log2_rows(
            log_beliefs[self.receiver] - log_messages
        )
        is_from_later_site = self.sender > self.receiver
        log_message_norms = portable_math.log2(
            (cavity_distributions[self.reverse_edges] * self.factors.sum(axis=1)).sum(axis=1)
        )
        log_contact_norms = log_site_norms[self.receiver] - log_cavity_norms + log_message_norms
        log_weight = (
            log_site_norms.sum()
            + log_message_norms.sum()
            - log_contact_norms[is_from_later_site].sum()
        )

        fields, _ = _normalize_log2_rows(
            np.add.reduceat(log_messages * is_from_later_site[:, None], self.edge_offsets[:-1])
        )
        return _BetheSolution(float(log_weight), beliefs, np.maximum(fields, MIN_PROPOSAL_FIELD))


def _normalize_log2_rows(log_weights: Floats) -> tuple[Floats, Floats]:
    """Return the rows of 2^`log_weights` normalized to sum to 1, and log2 of each normalizer."""
    row_maxima = log_weights.max(axis=1)
    weights = portable_math.exp2(log_weights - row_maxima[:, None])
    row_sums = weights.sum(axis=1)
    return weights / row_sums[:, None], row_maxima + portable_math.log2(row_sums)


def build_jump_proposal(
    graph: ContactGraph, component_phases: list[ComponentPhases]
) -> JumpProposal:
    """Convert `component_phases` to the jump kernel's tables, whose layout depends on the CPU."""
    priors = []
    fields = []
    inverse_fields = []
    probe_sites = []
    phase_scores = []
    for sites, phases in zip(graph.components, component_phases, strict=True):
        phase_padding = (0, MAX_PHASE_COUNT - len(phases.prior))
        priors.append(np.tile(np.pad(phases.prior, phase_padding), (ALPHABET_SIZE, 1)))
        field = np.pad(
            phases.fields.swapaxes(0, 1), [(0, 0), phase_padding, (0, 0)], constant_values=1
        )
        inverse_field = 1 / field
        inverse_field[0, : len(phases.prior)] /= phases.prior[:, None]
        fields.append(field)
        inverse_fields.append(inverse_field)

        probe_indices = _find_discriminating_sites(phases.beliefs)
        probe_sites.append(np.array(list(sites))[probe_indices].tolist())
        # Up to a constant, the score is minus half the squared distance between the beliefs and the
        # one-hot vector of an amino acid.
        beliefs = phases.beliefs[:, probe_indices]
        scores = beliefs - (beliefs * beliefs).sum(axis=-1, keepdims=True) / 2
        scores = scores.transpose(1, 2, 0)
        phase_scores.append(np.pad(scores, [(0, 0), (0, 0), phase_padding], constant_values=-1))
    return JumpProposal(
        neighbor_list=graph.growth_order,
        step_offsets=compute_csr_offsets(graph.components),
        priors=build_lookup_table(np.array(priors)),
        fields=build_lookup_table(np.concatenate(fields)),
        inverse_fields=pad_table_rows(np.concatenate(inverse_fields)),
        probe_offsets=compute_csr_offsets(probe_sites),
        probe_sites=np.array([site for group in probe_sites for site in group], np.uint32),
        phase_scores=build_lookup_table(np.concatenate(phase_scores)),
    )


def _find_discriminating_sites(beliefs: Floats) -> list[int]:
    """Return the sorted indices of the sites that best distinguish the phases.

    Each pair of phases contributes the PROBES_PER_PHASE_PAIR sites where `beliefs` (phase, site,
    amino acid) differ most.
    """
    site_indices: set[int] = set()
    for beliefs_a, beliefs_b in combinations(beliefs, 2):
        similarity = -np.abs(beliefs_a - beliefs_b).sum(axis=-1)
        site_indices.update(np.argsort(similarity, kind="stable")[:PROBES_PER_PHASE_PAIR].tolist())
    return sorted(site_indices)
