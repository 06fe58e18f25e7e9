"""Values and gradients against those of CNTK 2.7, as scripts/record_vision.py stored them."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.vision import cases


@pytest.mark.parametrize("group", cases.GROUPS)
def test_values_and_gradients_match_the_original(group):
    recorded = np.load(Path(__file__).with_name("recorded.npz"))
    actual = cases.run(group)
    assert set(actual) == {name for name in recorded if name.split()[0] == group}
    for name, value in actual.items():
        assert_allclose(value, recorded[name], rtol=1e-4, atol=1e-4, err_msg=name, strict=True)
