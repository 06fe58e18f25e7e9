"""Which axes of a file become dynamic, and what their sizes are when data is fed."""

import numpy as np
import pytest

import cntk as C
from tests.formats.onnx_import.support import load_graph, make_ramp
from tests.formats.test_exchange import save_and_load

CENTERING = """g (float[batch, 2, frames] x) => (float[batch, 2, frames] y) {
    axis = Constant<value_ints = [2]>()
    mean = ReduceMean(x, axis)
    y = Sub(x, mean)
}"""
# A GRU of zero weights halves its state at each step.
RECURRENCE = """g (float[{steps}, 3, 1] x, float[3, 3, 1] h) => (float[{steps}, 1, 3, 1] y)
<float[1, 3, 1] w = {{0, 0, 0}}, int64[1] start = {{1}}, int64[1] end = {{2}}> {{
    h1 = Slice(h, start, end)
    y = GRU<hidden_size = 1>(x, w, w, , , h1)
}}"""


def test_the_batch_size_is_that_of_the_minibatch():
    model = load_graph("""g (float[batch, 2] x) => (float[batch, 2] y) {
        count = Shape<end = 1>(x)
        factor = Cast<to = 1>(count)
        y = Mul(x, factor)
    }""")
    for batch_size in (3, 2):
        np.testing.assert_array_equal(model.eval(make_ramp(batch_size, 2)), make_ramp(batch_size, 2) * batch_size)


def test_a_graph_that_combines_items_keeps_its_batch_axis():
    model = load_graph("g (float[batch, 2] x) => (float[batch, 2] y) <int64 axis = {0}> { y = CumSum(x, axis) }")
    assert model.arguments[0].dynamic_axes == model.output.dynamic_axes == (C.Axis.default_batch_axis(),)
    np.testing.assert_array_equal(save_and_load(model).eval(make_ramp(3, 2)), make_ramp(3, 2).cumsum(0))


def test_other_open_sizes_are_free_dimensions():
    assert load_graph(CENTERING).arguments[0].shape == (2, C.FreeDimension)


@pytest.mark.parametrize("sequence_axis", ["frames", 2, -1])
def test_sequence_axis_names_the_sequence_axis(sequence_axis):
    sequences = [make_ramp(3, 2), make_ramp(5, 2) ** 2]
    results = load_graph(CENTERING, sequence_axis=sequence_axis).eval(sequences)
    for result, sequence in zip(results, sequences, strict=True):
        np.testing.assert_allclose(result, sequence - sequence.mean(0), atol=1e-5)


def test_sizes_fixes_a_size_that_a_node_needs():
    graph = """g (float[batch, width] x) => (float[batch, ?] y, int64[batch, ?] i) {
        k = Shape<start = 1>(x)
        y, i = TopK(x, k)
    }"""
    with pytest.raises(ValueError, match=r"its TopK node .* is width; .*sequence_axis=.*'width'.* sizes="):
        load_graph(graph)
    model = load_graph(graph, sizes={"width": 3})
    assert model.eval([[1, 3, 2]])[model.outputs[0]].tolist() == [[3, 2, 1]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": {"time": 3}}, r"sizes names 'time', but .* \['batch', 'frames'\]"),
        ({"sizes": {"frames": 0}}, "must be a positive integer, got 0"),
        ({"sequence_axis": "time"}, "sequence_axis names 'time'"),
        ({"sequence_axis": 3}, "an axis of the input 'x', got 3"),
    ],
)
def test_invalid_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        load_graph(CENTERING, **options)


def test_the_options_are_refused_for_cntks_format(tmp_path):
    C.relu(C.input_variable(2)).save(tmp_path / "relu.model")
    with pytest.raises(ValueError, match="only to ONNX files"):
        C.load_model(tmp_path / "relu.model", sequence_axis=1)


@pytest.mark.parametrize("steps", ["5", "time"])
def test_an_initial_state_input_with_a_fixed_batch_size_is_fed_batch_first(steps):
    model, state = load_graph(RECURRENCE.format(steps=steps)), make_ramp(2, 3, 1)
    first, second = model.eval({"x": [np.zeros((2, 1), np.float32), np.zeros((1, 1), np.float32)], "h": state})
    assert (first.ravel().tolist(), second.ravel().tolist()) == ([0.5, 0.25], [2])


def test_sequence_lens_stops_each_direction_at_the_given_length():
    model = load_graph("""g (float[steps, batch, 1] x, int32[batch] lengths) => (float[steps, 2, batch, 1] y)
    <float[2, 1, 1] w = {1, 1}> {
        y = RNN<hidden_size = 1, direction = "bidirectional", activations = ["Relu", "Relu"]>(x, w, w, , lengths)
    }""")
    (result,) = model.eval({"x": [np.float32([[1], [2], [4]])], "lengths": np.array([2])})
    assert result[..., 0].tolist() == [[1, 3], [3, 2], [0, 0]]


def test_a_sequence_longer_than_a_table_of_positions_raises():
    model = load_graph(
        """g (float[batch, steps] x) => (float[batch, steps] y) <float[3] table = {1, 2, 3}, int64[1] zero = {0}> {
            length = Shape<start = 1>(x)
            positions = Slice(table, zero, length)
            y = Add(x, positions)
        }""",
        sequence_axis="steps",
    )
    assert [result.tolist() for result in model.eval([[0, 0], [0, 0, 0]])] == [[1, 2], [1, 2, 3]]
    with pytest.raises(ValueError, match="sequence 1 has 4 steps .* but 3"):
        model.eval([[0, 0], [0, 0, 0, 0]])


@pytest.mark.parametrize("shift", [0, 1])
def test_indices_along_the_batch_axis_select_each_items_own_steps(shift):
    model = load_graph(
        f"""g (float[batch, steps] x) => (float[batch] y)
        <int64 zero = {{0}}, int64 one = {{1}}, int64 shift = {{{shift}}}, int64[1] flat = {{-1}}> {{
            shape = Shape(x)
            count = Gather(shape, zero)
            length = Gather(shape, one)
            items = Range(zero, count, one)
            starts = Mul(items, length)
            indices = Sub(starts, shift)
            elements = Reshape(x, flat)
            y = Gather(elements, indices)
        }}""",
        sequence_axis="steps",
    )
    if shift:
        with pytest.raises(RuntimeError, match="another item of the minibatch"):
            model.eval([[1, 2], [3, 4, 5]])
    else:
        assert model.eval([[1, 2], [3, 4, 5]]).tolist() == [1, 3]


def test_a_scan_body_may_attend_to_a_whole_sequence():
    model = load_graph("""g (float[batch, steps] x) => (float[batch, steps] y) <int64[1] axis = {1}> {
        zeros = ReduceMin<keepdims = 0>(x, axis)
        last, y = Scan<num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1], body = b (state, step) => (
            total, output
        ) {
            column = Unsqueeze(step, axis)
            products = Mul(column, x)
            mean = ReduceMean<keepdims = 0>(products, axis)
            total = Add(state, mean)
            output = Identity(total)
        }>(zeros, x)
    }""")
    sequences = [np.float32([0, 1, 5]), np.float32([4, 0])]
    for result, sequence in zip(model.eval(sequences), sequences, strict=True):
        np.testing.assert_allclose(result, sequence.cumsum() * sequence.mean(), rtol=1e-6)
