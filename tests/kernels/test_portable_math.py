"""Test the CPU-independent implementations of exp2 and log2."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tevol.kernels import portable_math


@given(st.floats(-500, 900))
def test_exp2_matches_numpy_and_log2_inverts_it(x):
    power = portable_math.exp2(np.array([x]))
    np.testing.assert_allclose(power, np.exp2(x), rtol=1e-14)
    np.testing.assert_allclose(portable_math.log2(power), x, atol=1e-12)
