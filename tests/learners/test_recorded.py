"""Every learner against the weights that CNTK 2.7 reached (scripts/record_learners.py)."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.learners import cases

RECORDED = dict(np.load(Path(__file__).with_name("recorded.npz")))


@pytest.mark.parametrize("name", [*cases.DENSE, *cases.SPARSE])
def test_fifty_steps_track_the_original(name):
    assert_allclose(cases.run(name), RECORDED[name], atol=1e-5, rtol=0)


def test_float64_is_kept_throughout():
    track = cases.run_dense(cases.DENSE["nesterov mean"], np.float64)
    assert track.dtype == np.float64 and (track != track.astype(np.float32)).any()
    assert_allclose(track, RECORDED["nesterov mean"], atol=1e-5)
