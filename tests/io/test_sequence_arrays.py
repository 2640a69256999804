"""Test the validation of in-memory residue codes."""

import numpy as np
import pytest

from tevol.errors import InputError
from tevol.io.sequence_arrays import validate_residue_codes


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("code", [-1, 20, np.uint8(255), 0.5, np.nan, np.inf])
def test_error_names_the_first_invalid_residue_code(code, order):
    sequences = np.array([[0, 19, 1], [2, 3, 4], [5, 6, 7]], np.asarray(code).dtype, order=order)
    validate_residue_codes(sequences, 20, "")
    sequences[1, 2] = sequences[2, 0] = code
    with pytest.raises(InputError, match=rf"sequences\[1, 2\] is {code}"):
        validate_residue_codes(sequences, 20, "")
