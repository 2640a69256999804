"""Run graph-tool's Potts heat-bath sampler for throughput.py, in graph-tool's environment.

Usage: graph_tool_peer.py SYSTEM.npz RESULT.npz SWEEPS_TO_RECORD
"""

import sys
import time

import graph_tool
import graph_tool.dynamics
import numpy as np

TIMED_SWEEP_COUNT = 100_000
BURN_IN_SWEEP_COUNT = 5000


def main(system_path: str, result_path: str, recorded_sweep_count: int) -> None:
    """Save the sweeps per CPU second, and one sequence for each recorded sweep."""
    system = np.load(system_path)
    length = int(system["length"])
    graph_tool.seed_rng(1)
    graph_tool.openmp_set_num_threads(1)
    graph = graph_tool.Graph(length, directed=False)
    graph.add_edge_list(system["contacts"])
    state = graph_tool.dynamics.PottsGlauberState(graph, -system["epsilon"] / system["T_evol"])
    state.iterate_async(niter=BURN_IN_SWEEP_COUNT * length)

    # Timing a single call excludes the overhead of Python and of recording sequences.
    start_time = time.process_time()
    state.iterate_async(niter=TIMED_SWEEP_COUNT * length)
    sweeps_per_second = TIMED_SWEEP_COUNT / (time.process_time() - start_time)

    sequences = np.empty((recorded_sweep_count, length), np.uint8)
    residue_codes = state.get_state().a  # a view, which each iteration updates in place
    for sequence in sequences:
        state.iterate_async(niter=length)
        sequence[:] = residue_codes
    version = graph_tool.__version__.split()[0]
    np.savez(result_path, sweeps_per_second=sweeps_per_second, sequences=sequences, version=version)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
