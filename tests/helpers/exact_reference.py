"""Compute exact sums over all sequences, and test a sampler's contact counts against them.

The sums use variable elimination, implemented independently of tevol's. A factor is a tuple of
(values, scope), where `scope` lists the site of each axis of `values`.
"""

import numpy as np

from tevol.sampling.base import BLOCK_SIZE
from tevol.sampling.mcmc import CHAIN_COUNT

# The probability that any of 210 pairs has |z| > 5 is about 1e-4, or 1e-3 if the standard errors
# are estimated from 64 chains.
MAX_Z_SCORE = 5
MIN_EXPECTED_COUNT = 200  # pairs with a lower expected count are pooled into one category


def iter_elimination_order(contacts):
    """Yield the sites of `contacts` in min-fill order: the next site adds the fewest new edges."""
    neighbors_by_site = {int(site): set() for site in np.ravel(contacts)}
    for i, j in np.asarray(contacts).tolist():
        neighbors_by_site[i].add(j)
        neighbors_by_site[j].add(i)

    def compute_fill_and_degree(site):
        """Return twice the number of edges that eliminating `site` adds, and the site's degree."""
        neighbors = neighbors_by_site[site]
        fill = sum(len(neighbors - neighbors_by_site[neighbor]) - 1 for neighbor in neighbors)
        return fill, len(neighbors)

    while neighbors_by_site:
        site = min(neighbors_by_site, key=compute_fill_and_degree)
        clique = neighbors_by_site.pop(site)
        assert len(clique) <= 5, (
            f"cannot eliminate site {site} with {len(clique)} neighbors; the maximum is 5"
        )
        for neighbor in clique:
            neighbors_by_site[neighbor] = (neighbors_by_site[neighbor] | clique) - {neighbor, site}
        yield site


def _multiply_factors(factors, sites):
    """Return the product of `factors`, as an array with one axis for each of `sites`."""
    product = np.ones(())
    for values, scope in sorted(factors, key=lambda factor: factor[0].size):
        transposed = values.transpose(np.argsort([sites.index(site) for site in scope]))
        shape = [len(values) if site in scope else 1 for site in sites]
        product = product * transposed.reshape(shape)
    return product


def _eliminate_sites(epsilon, T_evol, contacts):
    """Sum out the sites of `contacts`, one at a time.

    Returns all the factors (one per contact, then one message per step), the indices of the factors
    that no step consumed, the steps, and ln Z over those sites. A step is a tuple of (indices of
    the consumed factors, their sites with the eliminated site last, index of the message).
    """
    contact_weights = np.exp((epsilon.min() - epsilon) / T_evol)
    factors = [(contact_weights, [int(i), int(j)]) for i, j in contacts]
    active_indices = set(range(len(factors)))
    steps = []
    log_Z = -len(contacts) * epsilon.min() / T_evol
    for site in iter_elimination_order(contacts):
        bucket_indices = [k for k in sorted(active_indices) if site in factors[k][1]]
        message_scope = sorted({i for k in bucket_indices for i in factors[k][1]} - {site})
        bucket_sites = [*message_scope, site]
        message = _multiply_factors([factors[k] for k in bucket_indices], bucket_sites).sum(axis=-1)
        active_indices = active_indices - set(bucket_indices) | {len(factors)}
        steps.append((bucket_indices, bucket_sites, len(factors)))
        factors.append((message / message.max(), message_scope))
        log_Z += np.log(message.max())
    return factors, active_indices, steps, log_Z


def compute_exact_log_Z(epsilon, T_evol, contacts, length):
    """Compute ln Z over all sequences of `length` residues, including sites with no contact."""
    isolated_site_count = length - len(np.unique(contacts))
    return _eliminate_sites(epsilon, T_evol, contacts)[-1] + isolated_site_count * np.log(20)


def compute_expected_counts(epsilon, T_evol, contacts):
    """Compute the mean contact counts of one sequence, as a symmetric (20, 20) array.

    A backward pass over the elimination steps gives the exact marginal of each factor's scope.
    """
    factors, root_indices, steps, _ = _eliminate_sites(epsilon, T_evol, contacts)
    marginals = {k: np.ones(()) for k in root_indices}
    for bucket_indices, sites, message_index in reversed(steps):
        joint = _multiply_factors([factors[k] for k in bucket_indices], sites)
        joint *= (marginals.pop(message_index) / np.maximum(joint.sum(axis=-1), 1e-300))[..., None]
        for k in bucket_indices:
            axes = [sites.index(site) for site in factors[k][1]]
            marginals[k] = np.einsum(joint, range(len(sites)), axes)
    ordered_counts = sum(marginals[k] for k in range(len(contacts)))
    return ordered_counts + ordered_counts.T - np.diag(ordered_counts.diagonal())


def compute_max_z_score(sequences, contacts, expected):
    """Return the largest |z| of any pair's contact count in `sequences` (sequence, site).

    `expected` holds the (20, 20) mean counts of one sequence. Standard errors come from the
    variance between Markov chains, so `sequences` must be in stream order.
    """
    positions = np.arange(len(sequences))
    chain_indices = positions // BLOCK_SIZE * CHAIN_COUNT + positions % CHAIN_COUNT
    chain_count = chain_indices.max() + 1
    flat_counts = np.zeros(chain_count * 400)
    for i, j in contacts:
        a, b = sequences[:, i].astype(int), sequences[:, j].astype(int)
        pair_indices = 20 * np.minimum(a, b) + np.maximum(a, b)
        flat_counts += np.bincount(400 * chain_indices + pair_indices, minlength=len(flat_counts))
    expected_by_chain = np.bincount(chain_indices)[:, None] * np.triu(expected).ravel()
    is_common = expected_by_chain.sum(axis=0) >= MIN_EXPECTED_COUNT

    def pool_rare_pairs(counts):
        """Merge the rare pairs' columns of `counts` (chain, pair) into one final column."""
        return np.column_stack([counts[:, is_common], counts[:, ~is_common].sum(axis=1)])

    expected_counts = pool_rare_pairs(expected_by_chain)
    residuals = pool_rare_pairs(flat_counts.reshape(chain_count, 400)) - expected_counts
    empirical_variance = chain_count * residuals.var(axis=0, ddof=1)
    # A count below its expectation also underestimates its variance. For a rare pair, the Poisson
    # variance is a lower bound.
    expected_totals = expected_counts.sum(axis=0)
    poisson_variance = np.where(expected_totals < len(sequences) / 10, expected_totals, 0)
    variance = np.maximum(empirical_variance, poisson_variance)
    return np.max(np.abs(residuals.sum(axis=0)) / np.sqrt(variance + 1))


def compute_cell_z_score(cell, sequences):
    """Return `compute_max_z_score` of `sequences`, against `cell`'s exact Boltzmann counts."""
    expected_counts = compute_expected_counts(cell.epsilon, cell.T_evol, cell.graph.contacts)
    return compute_max_z_score(sequences, cell.graph.contacts, expected_counts)


def group_families_by_chain(sequences):
    """Reorder related `sequences` so that `compute_max_z_score` assigns each family to one chain.

    The input is split into CHAIN_COUNT consecutive groups, which are then interleaved.
    """
    length = sequences.shape[1]
    return sequences.reshape(CHAIN_COUNT, -1, length).swapaxes(0, 1).reshape(-1, length)
