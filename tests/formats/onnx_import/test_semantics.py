"""Where ONNX's rules differ from CNTK's, an imported model follows ONNX."""

import numpy as np
import onnx
import pytest

from tests.formats.onnx_import.support import load_graph, make_ramp
from tests.formats.test_exchange import save_and_load


def assert_onnx_result(graph_text, x, expected, opset=21, rtol=1e-5):
    """Load a graph in ONNX's text syntax, and compare its first output for the input `x` with `expected`."""
    function = load_graph(graph_text, opset)
    (argument,) = function.arguments
    x = np.asarray(x, argument.dtype)
    actual = np.asarray(function.eval(list(x) if len(argument.dynamic_axes) == 2 else x))
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=rtol)


# Dynamic axes. An RNN node with these weights copies positive inputs, and makes axis 1 the sequence axis.

SEQUENCE_GRAPH = """g (float[batch, steps, 1] x) => (float[batch, ?, 1] y)
<float[1,1,1] w = {{1}}, float[1,1,1] r = {{0}}, int64[1] zero = {{0}}, int64[1] one = {{1}}> {{
    time_major = Transpose<perm = [1, 0, 2]>(x)
    states = RNN<hidden_size = 1, activations = ["Relu"]>(time_major, w, r)
    squeezed = Squeeze(states, one)
    batch_major = Transpose<perm = [1, 0, 2]>(squeezed)
    {end}
    y = Slice(batch_major, zero, end, one)
}}"""


def test_slice_end_computed_from_sequence_length():
    x = make_ramp(2, 8, 1)
    end = "length = Shape<start = 1, end = 2>(x)\n end = Sub(length, one)"
    assert_onnx_result(SEQUENCE_GRAPH.format(end=end), x, x[:, :7])


def test_constant_slice_end_truncates_long_sequences():
    x = make_ramp(2, 150, 1)
    assert_onnx_result(SEQUENCE_GRAPH.format(end="end = Constant<value_ints = [128]>()"), x, x[:, :128])


def test_slice_clamps_end_to_free_dimension():
    x = make_ramp(2, 5)
    graph = """g (float[N, W] x) => (float[N, ?] y) <int64[1] start = {0}, int64[1] end = {128}, int64[1] axis = {1}> {
        y = Slice(x, start, end, axis)
    }"""
    assert_onnx_result(graph, x, x)


# Element types.


def test_integer_div_truncates():
    graph = "g (int64[N, 3] x) => (int64[N, 3] y) <int64 two = {2}> { y = Div(x, two) }"
    assert_onnx_result(graph, [[7, -7, 1]], [[3, -3, 0]])


def test_int64_above_float32_precision():
    graph = "g (int64[N, 2] x) => (bool[N, 2] y) <int64 key = {16777217}> { y = Equal(x, key) }"
    assert_onnx_result(graph, [[16777216, 16777217]], [[0, 1]])


def test_cast_to_bfloat16_keeps_fraction():
    graph = "g (float[N, 3] x) => (float[N, 3] y) { narrow = Cast<to = 16>(x)\n y = Cast<to = 1>(narrow) }"
    assert_onnx_result(graph, [[0.5, 1.5, -2.75]], [[0.5, 1.5, -2.75]])


def test_cast_to_narrower_integer_discards_high_bits():
    graph = "g (int32[N, 3] x) => (uint8[N, 3] y) { y = Cast<to = 2>(x) }"
    assert_onnx_result(graph, [[200, 300, -1]], [[200, 44, 255]])


def test_float16_reduction_does_not_overflow():
    graph = "g (float16[N, 65536] x) => (float16[N, 1] y) <int64[1] axis = {1}> { y = ReduceLogSumExp(x, axis) }"
    assert_onnx_result(graph, np.zeros((1, 65536)), [[np.log(65536)]], rtol=1e-2)


# Attributes and special values.


def test_space_to_depth_crd_mode():
    x = make_ramp(1, 2, 2, 2)
    graph = 'g (float[N, 2, 2, 2] x) => (float[N, 8, 1, 1] y) { y = SpaceToDepth<blocksize = 2, mode = "CRD">(x) }'
    assert_onnx_result(graph, x, x.reshape(1, 8, 1, 1), opset=onnx.defs.onnx_opset_version())


def test_mean_variance_normalization_epsilon():
    graph = "g (float[N, 2] x) => (float[N, 2] y) { y = MeanVarianceNormalization<axes = [1], epsilon = 1.0>(x) }"
    assert_onnx_result(graph, [[-1, 1]], [[-0.5, 0.5]], opset=onnx.defs.onnx_opset_version())


def test_batch_normalization_training_mode_is_refused():
    graph = """g (float[N, 1] x) => (float[N, 1] y)
    <float[1] scale = {1}, float[1] bias = {0}, float[1] mean = {5}, float[1] variance = {4}> {
        y, new_mean, new_variance = BatchNormalization<training_mode = 1>(x, scale, bias, mean, variance)
    }"""
    with pytest.raises(ValueError, match="its BatchNormalization node .* training_mode=1"):
        load_graph(graph)


def test_reduction_over_no_axes_applies_elementwise_step():
    graph = "g (float[N, 2] x) => (float[N, 2] y) { y = ReduceSumSquare<noop_with_empty_axes = 1>(x) }"
    assert_onnx_result(graph, [[-2, 3]], [[4, 9]])


def test_clip_with_min_above_max():
    graph = "g (float[N, 3] x) => (float[N, 3] y) <float low = {2}, float high = {1}> { y = Clip(x, low, high) }"
    assert_onnx_result(graph, [[-2, 0, 6]], [[1, 1, 1]])


@pytest.mark.parametrize(
    ("op_type", "x", "expected"), [("Log", 0, -np.inf), ("Reciprocal", 0, np.inf), ("Sqrt", -1, np.nan)]
)
def test_special_values_follow_ieee_754(op_type, x, expected):
    assert_onnx_result(f"g (float[N, 1] x) => (float[N, 1] y) {{ y = {op_type}(x) }}", [[x]], [[expected]])


def test_opset_10_nearest_downsampling():
    """The expected value is ONNX Runtime's."""
    graph = "g (float[N, 1, 2, 4] x) => (float[N, 1, 1, 2] y) <float[4] s = {1, 1, 0.6, 0.6}> { y = Resize(x, s) }"
    assert_onnx_result(graph, make_ramp(1, 1, 2, 4) + 1, [[[[1, 3]]]], opset=10)


def test_division_by_zero_follows_ieee_754():
    graph = "g (float[N, 3] x) => (float[N, 3] y) <float zero = {0}> { y = Div(x, zero) }"
    assert_onnx_result(graph, [[1, -1, 0]], [[np.inf, -np.inf, np.nan]])


def test_division_by_a_constant_is_correctly_rounded():
    graph = "g (float[N, 2] x) => (float[N, 2] y) <float divisor = {41}> { q = Div(x, divisor)\n y = Floor(q) }"
    assert_onnx_result(graph, [[41, 82]], [[1, 2]])


def test_squeeze_without_axes_removes_a_batch_axis_of_size_1_for_later_nodes():
    graph = "g (float[1, 2, 2] x) => (float[2, 2] y) { matrix = Squeeze(x)\n y = Hardmax<axis = 1>(matrix) }"
    assert_onnx_result(graph, [[[0, 1], [2, 3]]], [[0, 1], [0, 1]])


@pytest.mark.parametrize("batch_size", ["1", "N"])
def test_a_final_squeeze_without_axes_keeps_the_batch_axis(batch_size):
    assert_onnx_result(f"g (float[{batch_size}, 1] x) => (float[?] y) {{ y = Squeeze(x) }}", [[3], [4]], [3, 4])


def test_integer_arithmetic_is_exact_after_saving():
    graph = """g (int64[N, 2] x) => (int64[N, 2] y) <int64 factor = {1000003}, int64 modulus = {-4294967311}> {
        product = Mul(x, factor)
        y = Mod(product, modulus)
    }"""
    x = np.array([[2**31 + 1, -(2**24) - 1]])
    assert save_and_load(load_graph(graph)).eval(x).tolist() == (x * 1000003 % -4294967311).tolist()


def test_integer_sums_wrap_to_their_type():
    assert_onnx_result("g (int32[N, 2] x) => (int32 y) { y = ReduceSum<keepdims = 0>(x) }", [[2**31 - 1, 2]], 1 - 2**31)


@pytest.mark.parametrize("x", [2**53 + 1, 2**27], ids=["input", "result"])
def test_an_integer_that_float64_would_round_raises(x):
    function = load_graph("g (int64[N] x) => (int64[N] y) { y = Mul(x, x) }")
    with pytest.raises(RuntimeError, match=r"2\*\*53"):
        function.eval(np.array([x]))


@pytest.mark.parametrize("index", [3, -4])
def test_an_index_out_of_range_raises(index):
    function = load_graph("g (int64[N] i) => (float[N] y) <float[3] table = {5, 6, 7}> { y = Gather(table, i) }")
    assert function.eval(np.array([-3, 2])).tolist() == [5, 7]
    with pytest.raises(RuntimeError, match="an index is past the end"):
        function.eval(np.array([index]))


def test_a_function_of_the_file_takes_the_attributes_of_its_call():
    graph = """g (float[N, 2] x) => (float[N, 2] y) { y = local.Leak<slope = 0.5>(x) }
    <domain: "local", opset_import: ["": 21]>
    Leak <slope> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"""
    assert_onnx_result(graph, [[-2, 2]], [[-1, 2]])
