import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from cntk import layers
from cntk import sequence as S
from tests.formats.test_exchange import save_and_load
from tests.support import use_backend

ONES = [np.ones((length, 400), np.float32) for length in (3, 1, 4)]


def run_training_forward(model, data=ONES):
    _, outputs = model.forward(data, keep_for_backward=model.outputs)
    return outputs[model.output]


def assert_one_mask_per_sequence(masks):
    for mask in masks:
        assert_array_equal(mask, np.broadcast_to(mask[0], mask.shape))
        assert_allclose(np.unique(mask), [0, 1.25], atol=1e-5)
        assert abs((mask == 0).mean() - 0.2) < 0.08
    assert len({mask[0].tobytes() for mask in masks}) == len(masks)


def test_each_sequence_and_each_call_gets_its_own_mask_also_after_loading():
    model = layers.Dropout(0.2, per_sequence=True)(S.input_variable(400, needs_gradient=True))
    masks = run_training_forward(model)
    assert_one_mask_per_sequence([*masks, *run_training_forward(save_and_load(model))])


@pytest.mark.slow
def test_the_state_keeps_its_mask_at_every_step(backend):
    model = layers.Recurrence(lambda h, x: S.dropout(h, 0.2) * x, initial_state=1)
    with use_backend(backend):
        states = run_training_forward(model(S.input_variable(400, needs_gradient=True)))
    # Step t holds the mask to the power t + 1.
    assert_one_mask_per_sequence([(x ** (1 / np.arange(1, len(x) + 1)[:, None])).round(4) for x in states])


@pytest.mark.slow
def test_each_inner_sequence_gets_its_own_mask():
    model = S.dropout(S.input_variable(400, needs_gradient=True, nested=True), 0.2)
    first, second = run_training_forward(model, [ONES, ONES[:2]])
    assert_one_mask_per_sequence([*first, *second])
