"""Compute a digest of one stream of sequences for each sampling method.

As a script, this module prints the digests as JSON, so that tests can run it for other CPU targets.
The expected digests are in tests/sampling/test_reproducibility.py.
"""

import contextlib
import hashlib
import json
import math

import tevol
from helpers.support import force_mcmc_sampler

EXACT_CASES = {
    "exact": {"matrix": "MJ2", "T_evol": 50},
    "exact, split": {"matrix": "gaussian:3", "T_evol": 35, "length": 80},
    "exact, wide": {"matrix": "gaussian:2", "T_evol": 30, "length": 150},
    "exact, under E_c": {"matrix": "gaussian:3", "T_evol": 80, "E_c": -700},
}
MCMC_CASES = {
    "plain": {"matrix": "MJ2", "T_evol": 50},
    "jumps": {"matrix": "gaussian:3", "T_evol": 28},
    "split exponents": {"matrix": "MJ96", "T_evol": 3},
    "replica exchange": {"matrix": "gaussian:6", "T_evol": 10},
    "swaps": {"matrix": "gaussian:3", "T_evol": 40, "composition": "natural"},
    "under E_c": {"matrix": "MJ", "T_evol": 80, "composition": "uniform", "E_c": "estimated"},
}
EVOLUTION_CASES = {
    "selected": {"matrix": "MJ", "T_evol": math.inf, "length": 14, "selection": 300},
    "selected, swaps": {
        "matrix": "MJ",
        "T_evol": 90,
        "length": 20,
        "selection": 5,
        "composition": "uniform",
    },
    "selected, on a tree": {
        "matrix": "MJ",
        "T_evol": 90,
        "length": 12,
        "selection": 5,
        "phylogeny": "star:9:0.1",
    },
    "on a tree": {"matrix": "MJ2", "T_evol": 50, "phylogeny": "binary:64:0.1"},
}


def _compute_digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def compute_stream_digests():
    """Return the digest of each case by name, and a digest of the last case's threading results."""
    digests = {}
    for case_name, parameters in (EVOLUTION_CASES | EXACT_CASES | MCMC_CASES).items():
        sequence_count = 700 if "selection" in parameters else 11_000
        with force_mcmc_sampler() if case_name in MCMC_CASES else contextlib.nullcontext():
            dataset = tevol.sample(**{"length": 27} | parameters, N_seq=sequence_count, seed=5)
        assert dataset.exact == (case_name in EXACT_CASES)
        stream_bytes = b"".join(
            dataset[name].values.tobytes() for name in ("sequences", "energy", "rhat", "ess")
        )
        digests[case_name] = _compute_digest(stream_bytes)
    threading_results = tevol.thread(dataset.head(sequence=100))[["rank", "gap", "z", "P_nat"]]
    threading_bytes = threading_results.to_dataarray().values.round(2).tobytes()
    return digests | {"threading": _compute_digest(threading_bytes)}


if __name__ == "__main__":
    print(json.dumps(compute_stream_digests()))
