"""optimized_rnnstack against NumPy, and the conversion of graphs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import cntk as C
from tests.support import assert_parameter_gradients_match_differences, assert_sequences_close, ragged

GATES = {"lstm": 4, "gru": 3, "rnnTanh": 1, "rnnReLU": 1}


def cudnn_cell(kind, sequence, W, R, input_bias, state_bias):
    h = c = np.zeros(R.shape[1])
    for x in sequence:
        a, b = np.split(W @ x + input_bias, GATES[kind]), np.split(R @ h + state_bias, GATES[kind])
        if kind == "lstm":
            c = expit(a[1] + b[1]) * c + expit(a[0] + b[0]) * np.tanh(a[2] + b[2])
            h = expit(a[3] + b[3]) * np.tanh(c)
        elif kind == "gru":
            z = expit(a[1] + b[1])
            h = (1 - z) * np.tanh(a[2] + expit(a[0] + b[0]) * b[2]) + z * h
        else:
            h = np.tanh(a[0] + b[0]) if kind == "rnnTanh" else np.maximum(a[0] + b[0], 0)
        yield h


def cudnn_stack(kind, sequence, weights, size, depth, directions):
    rows, values = GATES[kind] * size, iter(weights.ravel())

    def read(*shape):
        return np.fromiter(values, float, np.prod(shape)).reshape(shape)

    widths = [sequence.shape[1]] + [size * directions] * (depth - 1)
    matrices = [[(read(rows, width), read(rows, size)) for _ in range(directions)] for width in widths]
    for pairs in matrices:
        passes = [
            np.array(list(cudnn_cell(kind, sequence[::way], *pair, read(rows), read(rows))))[::way]
            for way, pair in zip((1, -1), pairs, strict=False)
        ]
        sequence = np.hstack(passes)
    return sequence


@pytest.mark.parametrize(
    ("kind", "depth", "directions"), [("lstm", 2, 2), ("gru", 1, 2), ("rnnTanh", 2, 1), ("rnnReLU", 1, 1)]
)
def test_stack_and_its_conversion_follow_cudnn(kind, depth, directions):
    x, weights = C.sequence.input_variable(5), C.parameter((-1, 1), C.uniform(0.6, seed=1))
    stack = C.BlockFunction("Wrapped", "")(lambda v: C.optimized_rnnstack(v, weights, 3, depth, directions == 2, kind))(
        x
    )
    converted, data = C.misc.convert_optimized_rnnstack(stack), ragged([4, 1, 3], 5)
    assert weights.shape[1] == 3 and weights not in converted.parameters
    expected = [cudnn_stack(kind, sequence, weights.value, 3, depth, directions) for sequence in data]
    for actual in C.combine([stack, converted]).eval({x: data}).values():
        assert_sequences_close(actual, expected)


def test_stack_gradient():
    x, weights = C.sequence.input_variable(2, np.float64), C.parameter((-1, 3), C.uniform(0.6), np.float64)
    stack = C.optimized_rnnstack(x, weights, 3, 1, recurrent_op="gru")
    assert_parameter_gradients_match_differences(stack, {x: ragged([3, 2], 2, dtype=np.float64)})


def test_stacks_that_share_weights_still_do_when_converted():
    x, weights = C.sequence.input_variable(3), C.parameter((-1, 3))
    twice = C.optimized_rnnstack(C.optimized_rnnstack(x, weights, 3, 1), weights, 3, 1, name="outer")
    converted = C.misc.convert_optimized_rnnstack(twice)
    assert len(converted.parameters) == 3 and converted.name == "outer"


def test_weights_of_the_wrong_size_are_named():
    with pytest.raises(ValueError, match="this stack has 120 weights"):
        C.optimized_rnnstack(C.sequence.input_variable(5), C.parameter((10, 3)), 3, 1)


def test_convert_reaches_into_blocks_and_loops_and_leaves_the_model_alone():
    x = C.sequence.input_variable(1)
    model = C.layers.Recurrence(lambda h, v: C.relu(h + v))(C.layers.Dense(1, C.relu, init=2)(x))
    converted = C.misc.convert(model, lambda f: f.op_name == "ReLU", lambda f: C.abs(f.inputs[0]) + 1)
    assert converted.parameters == model.parameters
    data = {x: [np.float32([[1], [-2]])]}
    assert_allclose(converted.eval(data)[0], [[4], [10]])
    assert_allclose(model.eval(data)[0], [[2], [2]])


def test_a_converter_may_wrap_the_function_that_it_replaces():
    model = C.abs(C.abs(C.input_variable(1)) - 5)
    assert C.misc.convert(model, lambda f: f.op_name == "Abs", lambda f: f.output * 2).eval([[1]]) == 6
