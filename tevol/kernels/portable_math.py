"""These functions compute 2^x and log2(x) with results that are bit-identical on every CPU.

They use only addition, subtraction, multiplication and division, which every CPU rounds
identically, whereas `np.exp` depends on the CPU. Each function takes an array from Python, or a
scalar from a kernel.
"""

import math
from typing import Any

import numpy as np
from numba.extending import register_jitable

LN2 = 0.6931471805599453
_SQRT_2 = math.sqrt(2)
_ATANH_SERIES = tuple(1 / order for order in range(17, 0, -2))
_FLOAT64_EXPONENT_BIAS = 1023
_FLOAT64_FRACTION_BITS = 52

_jitable = register_jitable(forceinline=True, error_model="numpy")


@_jitable
def decompose_exp2(x: Any) -> tuple[Any, Any]:
    """Return a mantissa from 1 to 2 and an integer exponent, with 2^x = mantissa x 2^exponent."""
    exponent = np.floor(x)
    r = (x - exponent - 0.5) * LN2
    # This Padé approximant to exp(r) is accurate except for the last one or two bits.
    r_squared = r * r
    even_terms = 30240 + r_squared * (3360 + r_squared * 30)
    odd_terms = r * (15120 + r_squared * (420 + r_squared))
    return _SQRT_2 * (even_terms + odd_terms) / (even_terms - odd_terms), np.int32(exponent)


@_jitable
def exp2(x: Any) -> Any:
    """Compute 2^max(x, -500). The limit prevents a product of two results from underflowing."""
    mantissa, exponent = decompose_exp2(np.maximum(x, -500.0))
    return mantissa * _compute_power_of_two(exponent)


@_jitable
def log2(x: Any) -> Any:
    """Compute the base-2 logarithm of a positive `x`, from the Taylor series of atanh."""
    exponent = (
        np.float64(x * _SQRT_2).view(np.int64) >> _FLOAT64_FRACTION_BITS
    ) - _FLOAT64_EXPONENT_BIAS
    mantissa = x * _compute_power_of_two(-exponent)
    z = (mantissa - 1) / (mantissa + 1)
    series = 0.0
    for coefficient in _ATANH_SERIES:
        series = series * (z * z) + coefficient
    return exponent + 2 / LN2 * z * series


@_jitable
def _compute_power_of_two(exponent: Any) -> Any:
    """Construct 2^`exponent` from the bits of a float64, for an integer `exponent`."""
    return np.int64((np.int64(exponent) + _FLOAT64_EXPONENT_BIAS) << _FLOAT64_FRACTION_BITS).view(
        np.float64
    )
