"""Sample sequences from a specified model with site fields, without using tevol's samplers.

The energy is E = Σ theta[a, b] over `contacts` + Σ fields[site, a], in units of the temperature.
Sequences are residue codes with the dimensions (sequence, site).
"""

import numpy as np


def sample_with_fields(theta, fields, contacts, sequence_count, rng, sweep_count=30):
    """Run `sequence_count` independent heat-bath chains, and return their final sequences."""
    sequences = rng.integers(20, size=(sequence_count, len(fields)))
    directed_contacts = np.r_[contacts, contacts[:, ::-1]]
    for _ in range(sweep_count):
        for site, site_field in enumerate(fields):
            partners = directed_contacts[directed_contacts[:, 0] == site, 1]
            energies = site_field + theta[sequences[:, partners]].sum(axis=1)
            cumulative_weights = np.exp(-energies).cumsum(axis=1)
            thresholds = rng.random((sequence_count, 1)) * cumulative_weights[:, -1:]
            sequences[:, site] = (cumulative_weights < thresholds).sum(axis=1)
    return sequences.astype(np.uint8)


def evolve_sequences(sequences, theta, fields, contacts, branch_length, rng, *, heat_bath=False):
    """Return one descendant of each sequence, after a mean of `branch_length` changes per site.

    The updates are Metropolis moves, or heat-bath moves if `heat_bath` is true. Both preserve the
    distribution of `sample_with_fields`.
    """
    sequence_count, length = sequences.shape
    directed_contacts = np.r_[contacts, contacts[:, ::-1]]
    neighbors = np.full((length, np.bincount(directed_contacts[:, 0]).max()), length)
    for site in range(length):
        partners = directed_contacts[directed_contacts[:, 0] == site, 1]
        neighbors[site, : len(partners)] = partners
    # `neighbors` is padded with an extra site, whose residue code 20 has zero energy.
    padded_sequences = np.c_[sequences, np.full(sequence_count, 20, np.uint8)]
    padded_theta = np.r_[theta, np.zeros((1, 20))]
    rows = np.arange(sequence_count)
    substitution_count = 0
    while substitution_count < branch_length * sequence_count * length:
        sites = rng.integers(length, size=sequence_count)
        neighbor_codes = padded_sequences[rows[:, None], neighbors[sites]]
        current_codes = padded_sequences[rows, sites]
        if heat_bath:
            energies = fields[sites] + padded_theta[neighbor_codes].sum(axis=1)
            new_codes = (rng.gumbel(size=energies.shape) - energies).argmax(axis=1)
        else:
            proposed_codes = rng.integers(20, size=sequence_count)
            energy_change = fields[sites, proposed_codes] - fields[sites, current_codes]
            energy_change += (
                padded_theta[neighbor_codes, proposed_codes[:, None]]
                - padded_theta[neighbor_codes, current_codes[:, None]]
            ).sum(1)
            is_accepted = rng.exponential(size=sequence_count) > energy_change
            new_codes = np.where(is_accepted, proposed_codes, current_codes)
        substitution_count += np.count_nonzero(new_codes != current_codes)
        padded_sequences[rows, sites] = new_codes
    return padded_sequences[:, :length]


def sample_family(theta, fields, contacts, phylogeny, sequence_count, rng, **options):
    """Sample `sequence_count` leaves of `phylogeny`, which is "none", "star:N:d" or "binary:N:d".

    `options` are passed to `evolve_sequences`.
    """
    if phylogeny == "none":
        return sample_with_fields(theta, fields, contacts, sequence_count, rng, sweep_count=12)
    topology, leaf_count, branch_length = phylogeny.split(":")
    sequences = sample_with_fields(
        theta, fields, contacts, sequence_count // int(leaf_count), rng, sweep_count=12
    )
    while len(sequences) < sequence_count:
        parents = sequences.repeat(int(leaf_count) if topology == "star" else 2, axis=0)
        sequences = evolve_sequences(
            parents, theta, fields, contacts, float(branch_length), rng, **options
        )
    return sequences
