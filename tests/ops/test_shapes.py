import numpy as np
import pytest

import cntk_layers as C
from tests.ops.checks import assert_values, normal, weighted_total
from tests.support import assert_parameter_gradients_match_differences

DATA = normal(2, 2, 3, 4)
FREE = C.FreeDimension
LEADING = C.Axis.new_leading_axis()

#: An op on a sample of shape (2, 3, 4), and the same in NumPy.
REARRANGEMENTS = [
    (lambda x: C.reshape(x, (-1, 2), 1), lambda a: a.reshape(2, 6, 2)),
    (lambda x: C.reshape(x, 6, None, -1), lambda a: a.reshape(6, 4)),
    (lambda x: C.reshape(x, 1, 0, 0), lambda a: a[None]),
    (lambda x: C.flatten(x), lambda a: a.reshape(1, 24)),
    (lambda x: C.flatten(x, -2), lambda a: a.reshape(6, 4)),
    (lambda x: C.expand_dims(x, 0), lambda a: a[:, None]),
    (lambda x: C.expand_dims(x, -1), lambda a: a[..., None]),
    (lambda x: C.expand_dims(x, -4), lambda a: a[None]),
    (lambda x: C.squeeze(x[1, :, 2]), lambda a: a[1, :, 2]),
    (lambda x: C.squeeze(x[1, :, 2], -1), lambda a: a[1:, :, 2]),
    (lambda x: C.transpose(x, (2, 0, 1)), lambda a: a.transpose(2, 0, 1)),
    (lambda x: C.transpose(x, (1, 0)), lambda a: a.swapaxes(1, 2)),
    (lambda x: C.swapaxes(x, 0, -1), lambda a: a.T),
    (lambda x: C.swapaxes(x, -4, -1), lambda a: a[None].swapaxes(0, 3)),
    (lambda x: C.slice(x, [1, 2], [1, -3], [0, -1]), lambda a: a[:, 1:, -3:-1]),
    (lambda x: C.slice(x, -1, 0, 4, -2), lambda a: a[..., ::-2]),
    (lambda x: C.splice(x, x[0], 7, axis=0), lambda a: np.concatenate([a, a[:1], np.full((1, 3, 4), 7)])),
    (lambda x: C.splice(x, -x, axis=LEADING), lambda a: np.stack([a, -a])),
    (lambda x: C.splice(x, -x, axis=-5), lambda a: np.stack([a, -a])[:, None]),
    (lambda x: C.pad(x, [(0, 1), (2, 0), (1, 1)], constant_value=3), lambda a: padded(a, constant_values=3)),
    (lambda x: C.pad(x, [(0, 1), (2, 0), (1, 1)], C.REFLECT_PAD), lambda a: padded(a, mode="reflect")),
    (lambda x: C.pad(x, [(0, 1), (2, 0), (1, 1)], C.SYMMETRIC_PAD), lambda a: padded(a, mode="symmetric")),
    (lambda x: C.gather(x, [2, 0, 2], axis=-1), lambda a: a[..., [2, 0, 2]]),
    (lambda x: C.gather(x, [[2, 0], [1, 1]], axis=1), lambda a: a.swapaxes(0, 1)[[[2, 0], [1, 1]]].swapaxes(0, 1)),
    (lambda x: C.gather(x, [1.9, -1]), lambda a: np.stack([a[1], 0 * a[1]])),
    (lambda x: C.alias(C.top_k(x, 2, axis=1)[0]), lambda a: -np.sort(-a, 1)[:, :2]),
    (lambda x: C.alias(C.top_k(x, 3)[1]), lambda a: np.argsort(-a)[..., :3]),
    (lambda x: C.times(x, normal(3, 4, 5, 2), 2), lambda a: np.tensordot(a, normal(3, 4, 5, 2))),
    (lambda x: C.times(x, normal(2)), lambda a: a[..., None] * normal(2)),
    (lambda x: C.times_transpose(x, normal(5, 4)), lambda a: a @ normal(5, 4).T),
    (lambda x: C.times_transpose(x, normal(4)), lambda a: a @ normal(4)[:, None]),
]


def padded(array, **options):
    return np.pad(array, [(0, 1), (2, 0), (1, 1)], **options)


def test_values_and_declared_shapes_match_numpy():
    x = C.input_variable((2, 3, 4), np.float64)
    cases = [(op(x), np.stack([expected(sample) for sample in DATA])) for op, expected in REARRANGEMENTS]
    assert [function.shape for function, _ in cases] == [expected.shape[1:] for _, expected in cases]
    assert_values(cases, {x: DATA})


def test_gradients_match_differences():
    outputs = [op(C.parameter(init=DATA[0])) for op, _ in REARRANGEMENTS]
    assert_parameter_gradients_match_differences(weighted_total(outputs), {})


def test_ops_work_on_placeholders_that_are_bound_later():
    x = C.input_variable((2, 3, 4), np.float64)
    for op, expected in REARRANGEMENTS:
        assert op(C.placeholder())(x).shape == expected(DATA[0]).shape


def test_free_dimensions_take_the_size_of_the_data():
    x, data = C.input_variable((FREE, 1, 4), np.float64), normal(2, 1, 1, 4)
    cases = [
        (C.squeeze(x), data[:, :, 0]),
        (C.reshape(x, (-1, 2)), data.reshape(2, 2, 2)),
        (C.splice(x, x, axis=0), np.concatenate([data, data], 1)),
        (C.ones_like(x), np.ones_like(data)),
        (x[-1], data),
    ]
    assert [function.shape for function, _ in cases] == [(FREE, 4), (FREE, 2)] + [(FREE, 1, 4)] * 3
    assert_values(cases, {x: data})
    with pytest.raises(RuntimeError, match="range 1:3 does not fit"):
        x[1:3].eval(data)


def test_one_hot_truncates_and_gives_zeros_out_of_range():
    indices, expected = [2.7, 0, -0.5, 3], [[0, 0, 1], [1, 0, 0], [0, 0, 0], [0, 0, 0]]
    assert_values([(C.one_hot(indices, 3), expected), (C.one_hot(indices, 3, axis=0), np.transpose(expected))])


def test_gather_past_the_end_names_the_node():
    index = C.input_variable(())
    with pytest.raises(RuntimeError, match="'lookup'.*past the end"):
        C.gather(C.constant([5, 6]), index, name="lookup").eval(np.array([1, 2], np.float32))


def test_gather_keeps_large_indices_exact_for_a_half_precision_table():
    table = C.constant((np.arange(5000) % 7).astype(np.float16))
    assert C.gather(table, C.input_variable(())).eval(np.array([4099], np.float32)) == 4099 % 7


def test_times_can_sum_over_the_sequence():
    a, b = C.sequence.input_variable(1), C.sequence.input_variable((1, 2))
    total = C.times(a, b, 1, C.TIMES_REDUCE_SEQUENCE_AXIS_WITHOUT_INFERRED_INPUT_RANK)
    assert total.eval({a: [[[2], [3]]], b: [[[[1, 0]], [[1, 10]]]]}).tolist() == [[5, 30]]


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda x: x + C.constant(0, 4), RuntimeError, "do not broadcast"),
        (lambda x: C.reshape(x, 4), ValueError, "do not fill"),
        (lambda x: C.reshape(x, (-1, -1)), ValueError, "only one size"),
        (lambda x: C.reshape(x, 1, 2, 1), ValueError, "no range of axes"),
        (lambda x: C.squeeze(x, 0), RuntimeError, "size 1"),
        (lambda x: C.transpose(x, (0, 0)), ValueError, "each axis once"),
        (lambda x: C.swapaxes(x, 0, 2), ValueError, "no axis 2"),
        (lambda x: C.slice(x, 1, 1, 9), RuntimeError, "does not fit"),
        (lambda x: C.slice(x, C.Axis.default_batch_axis(), 0, 1), RuntimeError, "sequence.slice"),
        (lambda x: C.splice(x, C.constant(0, (3, 3))), ValueError, "differ along"),
        (lambda x: C.splice([x, x]), TypeError, "one by one"),
        (lambda x: C.splice(x, x, axes=0), TypeError, "axis and name"),
        (lambda x: C.pad(x, [(1, 1)]), RuntimeError, "a pair for each axis"),
        (lambda x: C.pad(x, [(2, 0), (0, 0)], C.REFLECT_PAD), RuntimeError, "too short"),
        (lambda x: C.times(x, C.constant(0, (4, 2))), ValueError, r"ends in \(4,\)"),
        (lambda x: C.times(x, C.constant(0, (1, 2, 3, 2))), RuntimeError, "ends in"),
        (lambda x: C.times_transpose(x, C.constant(0, (1, 2, 3))), RuntimeError, "vector or a matrix"),
        (lambda x: C.top_k(x, 4), ValueError, "fewer elements"),
        (lambda x: C.softmax(x, 2), ValueError, "no axis 2"),
        (lambda x: C.softmax(x, C.Axis.default_batch_axis()), RuntimeError, "static axis"),
        (lambda x: C.eye_like(x), ValueError, "must be a matrix"),
        (lambda x: C.cross_entropy_with_softmax(x, C.input_variable(1)), ValueError, "one entry a class"),
    ],
)
def test_mistakes_are_explained_when_the_graph_is_built(build, error, message):
    with pytest.raises(error, match=message):
        build(C.input_variable((2, 3)))
