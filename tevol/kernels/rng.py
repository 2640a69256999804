"""These kernels implement two pseudorandom number generators.

SplitMix64 (Steele, Lea and Flood, 2014) is counter-based, so its outputs can be computed in any
order. xoshiro128++ (Blackman and Vigna, 2021) runs one independent stream in each SIMD lane.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tevol.kernels.jit import inline_kernel
from tevol.kernels.simd import load_vector, store_vector, to_float


@inline_kernel
def generate_splitmix64(seed: np.uint64, counter: np.uint64) -> np.uint64:
    """Return the 64-bit output at position `counter` of the SplitMix64 stream `seed`."""
    bits = seed + counter * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)


@inline_kernel
def draw_uniform(rng_state: NDArray[np.uint32]) -> Any:
    """Advance the xoshiro128++ `rng_state` (4, lane), and return a float32 in (0, 1] per lane."""
    s0 = load_vector(rng_state, 0)
    s1 = load_vector(rng_state, 1)
    s2 = load_vector(rng_state, 2)
    s3 = load_vector(rng_state, 3)
    state_sum = s0 + s3
    random_bits = ((state_sum << 7) | (state_sum >> 25)) + s0
    s2 = s2 ^ s0
    s3 = s3 ^ s1
    store_vector(rng_state, 0, s0 ^ s3)
    store_vector(rng_state, 1, s1 ^ s2)
    store_vector(rng_state, 2, s2 ^ (s1 << 9))
    store_vector(rng_state, 3, (s3 << 11) | (s3 >> 21))
    # Zero is excluded, because it would select the first amino acid regardless of its weight.
    # The upper 31 bits form a positive int32, which is scaled to the unit interval.
    return to_float((random_bits >> 1) | 1) * 2.0**-31
