import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import cntk_layers as C
from tests.ops.checks import assert_gradients, assert_values, normal, weighted_total
from tests.support import assert_parameter_gradients_match_differences, ragged

REDUCTIONS = {
    C.reduce_sum: np.sum,
    C.reduce_mean: np.mean,
    C.reduce_prod: np.prod,
    C.reduce_max: np.max,
    C.reduce_min: np.min,
    C.reduce_log_sum_exp: special.logsumexp,
    C.reduce_l1: lambda x, *args, **options: np.abs(x).sum(*args, **options),
    C.reduce_l2: lambda x, *args, **options: np.sqrt(np.square(x).sum(*args, **options)),
    C.reduce_sum_square: lambda x, *args, **options: np.square(x).sum(*args, **options),
}
BATCH, EVERYTHING = C.Axis.default_batch_axis(), C.Axis.all_axes()


def test_static_axes():
    x, data = C.input_variable((2, 3, 4), np.float64), normal(3, 2, 3, 4)
    cases = [
        (C.argmax(x), data.reshape(3, -1).argmax(1)),
        (C.argmin(x, 1), data.argmin(2, keepdims=True)),
        (C.softmax(x), special.softmax(data, (1, 2, 3))),
        (C.softmax(x * 1000, 0), special.softmax(data * 1000, 1)),
        (C.softmax(C.constant(data)), special.softmax(data, -1)),
        (C.hardmax(C.constant(data)), data == data.max(-1, keepdims=True)),
        (C.log_softmax(x), special.log_softmax(data, -1)),
        (C.hardmax(x), data == data.max((1, 2, 3), keepdims=True)),
    ]
    for op, expected in REDUCTIONS.items():
        cases += [(op(x), expected(data, (1, 2, 3))), (op(x, -2), expected(data, 2, keepdims=True))]
        cases += [(op(x, [0, 2], keepdims=False), expected(data, (1, 3)))]
    assert_values(cases, {x: data})


def test_dynamic_axes_count_real_rows_only():
    items, steps = C.input_variable((2, 3), np.float64), C.sequence.input_variable(2, np.float64)
    outputs = [[op(items, BATCH), op(items, [1, BATCH]), op(steps, EVERYTHING)] for op in REDUCTIONS]
    model = C.combine(outputs)
    # The second minibatch leaves padding rows in the capacity of the first.
    for lengths in ([4, 3, 5, 2], [1, 3]):
        data, sequences = normal(len(lengths), 2, 3), ragged(lengths, 2, dtype=np.float64)
        results = model.eval({items: data, steps: sequences})
        for (over_batch, with_static, over_all), expected in zip(outputs, REDUCTIONS.values(), strict=True):
            assert_allclose(results[over_batch.output], expected(data, 0), strict=True)
            assert_allclose(results[with_static.output], expected(data, (0, 2))[:, None], strict=True)
            assert_allclose(results[over_all.output], expected(np.concatenate(sequences)))


def test_gradients_match_differences():
    x = C.input_variable((2, 3), np.float64)
    operands = [(op, axis, x * C.parameter(init=normal(2, 3))) for op in REDUCTIONS for axis in (1, BATCH)]
    outputs = [op(operand, axis) for op, axis, operand in operands]
    outputs += [op(x * C.parameter(init=normal(2, 3)), 0) for op in (C.softmax, C.log_softmax)]
    total = weighted_total(outputs)
    total.grad({x: normal(5, 2, 3)}, total.parameters)
    assert_parameter_gradients_match_differences(total, {x: normal(3, 2, 3, seed=1)})


def test_gradients_at_ties_and_zeros():
    assert_gradients(
        [
            (C.reduce_max, [3, 1, 3], [1, 0, 1]),
            (C.reduce_min, [1, 1, 3], [1, 1, 0]),
            (C.reduce_prod, [2, 0, 3], [0, 6, 0]),
            (C.reduce_l2, [0, 0], [0, 0]),
            (lambda x: C.cosine_distance(x, [1, 2]), [0, 0], [0, 0]),
        ]
    )


@pytest.mark.parametrize(
    ("operand", "axis", "error"),
    [
        (C.sequence.input_variable(2), BATCH, RuntimeError),
        (C.sequence.input_variable(2), C.Axis.default_dynamic_axis(), ValueError),
        (C.parameter(2), BATCH, RuntimeError),
        (C.input_variable(2), 1, ValueError),
        (C.input_variable(2), [], RuntimeError),
    ],
)
def test_impossible_axes_raise(operand, axis, error):
    with pytest.raises(error):
        C.reduce_sum(operand, axis)
