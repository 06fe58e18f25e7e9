"""Exported models have the right dynamic axes: with shared Functions, reconciled axes and any amount of padding."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cntk as C
from scripts.random_graphs import RECIPES, Graph
from tests.formats.catalogue import L, S, weights
from tests.formats.onnx_runtime import (
    ONNX,
    assert_export_matches_eval,
    create_session,
    pad_sequences,
    randomize_parameters,
    run_session,
)
from tests.support import ragged


def make_source_and_target():
    return [S.input_variable(2, sequence_axis=C.Axis(name), name=name) for name in ("source", "target")]


def run_in_onnxruntime(model, feeds, path, extra_padding=0):
    model.save(path, ONNX)
    return run_session(model, create_session(path), feeds, extra_padding)[0][0]


def add_step_index(x):
    indices = S.where(S.broadcast_as(1, x))
    return x + C.reconcile_dynamic_axes(indices, x)


def test_onnx_export_of_a_gather_function_applied_to_two_sequence_axes(tmp_path):
    @C.Function
    def keep_positive_steps(x):
        return S.gather(x, C.greater(x[0], 0))

    source, target = make_source_and_target()
    model = S.reduce_sum(keep_positive_steps(source)) + S.reduce_sum(keep_positive_steps(target))
    source_steps = np.array([[1, 2], [-1, 4], [-1, 8]], np.float32)
    target_steps = np.array([[1, 16], [1, 32], [1, 64]], np.float32)
    feed = {source: [source_steps], target: [target_steps]}
    expected = [source_steps[0] + target_steps.sum(axis=0)]
    np.testing.assert_allclose(model.eval(feed), expected)
    np.testing.assert_allclose(run_in_onnxruntime(model, feed, tmp_path / "model.onnx"), expected)


def test_onnx_export_of_reconciled_axes_accepts_padding_past_the_longest_sequence(tmp_path):
    x = S.input_variable(2, name="x")
    model = S.reduce_sum(add_step_index(x))
    sequences = ragged([2, 4], 2)
    expected = [steps.sum(axis=0) + sum(range(len(steps))) for steps in sequences]
    actual = run_in_onnxruntime(model, {x: sequences}, tmp_path / "model.onnx", extra_padding=2)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_onnx_export_of_a_recurrence_whose_initial_state_is_a_sequence(tmp_path):
    source, target = make_source_and_target()
    model = S.last(L.RecurrenceFrom(C.plus)(source, target))
    feed = {source: ragged([3, 1], 2), target: ragged([2, 4], 2)}
    expected = [initial[-1] + steps.sum(axis=0) for initial, steps in zip(feed[source], feed[target], strict=True)]
    np.testing.assert_allclose(model.eval(feed), expected, atol=1e-5)
    np.testing.assert_allclose(run_in_onnxruntime(model, feed, tmp_path / "model.onnx"), expected, atol=1e-5)


@pytest.mark.parametrize("delay", [S.past_value, S.future_value])
def test_a_long_delay_starts_from_several_steps_of_a_sequence(delay, tmp_path):
    (source, target), state = make_source_and_target(), L.ForwardDeclaration()
    model = delay(state, source, 3) * 2 + delay(target, source, 2)
    state.resolve_to(model)
    feeds = {source: ragged([3, 1, 5], 2), target: ragged([2, 7, 4], 2, seed=1)}
    assert_export_matches_eval(model, feeds, tmp_path / "model.onnx")


def test_reconciled_inputs_keep_their_own_padding(tmp_path):
    source, target = make_source_and_target()
    model = C.combine(source + C.reconcile_dynamic_axes(target, source), target * 2)
    model.save(tmp_path / "model.onnx", ONNX)
    sequences, lengths = ragged([3, 1], 2), np.array([3, 1])
    inputs = {"source": pad_sequences(sequences, 4), "target": pad_sequences(sequences, 1)}
    outputs = create_session(tmp_path / "model.onnx").run(
        None, inputs | {"source_lengths": lengths, "target_lengths": lengths}
    )
    for actual, padded in zip(outputs, inputs.values(), strict=True):
        np.testing.assert_array_equal(actual, 2 * np.nan_to_num(padded))


def test_a_new_batch_axis_has_its_own_size(tmp_path):
    x = C.input_variable(2, name="x")
    sequences = C.to_sequence(C.to_batch(C.parameter(init=np.arange(30, dtype=np.float32).reshape(5, 3, 2))))
    model = C.combine(x * 2, L.Recurrence(C.plus)(sequences))
    assert_export_matches_eval(model, {x: np.ones((2, 2), np.float32)}, tmp_path / "model.onnx")


def test_a_state_with_a_free_dimension(tmp_path):
    source, target = make_source_and_target()
    model = L.RecurrenceFrom(lambda state, x: C.tanh(state + x))(S.unpack(source, 0, no_mask_output=True), target)
    feeds = {source: ragged([3, 1], 2), target: ragged([2, 4], 2, seed=1)}
    assert_export_matches_eval(model, feeds, tmp_path / "model.onnx")


def test_fractional_and_negative_conditions(tmp_path):
    condition = S.input_variable((), name="condition")
    feeds = {condition: [np.float32([2, -3, 1, 0.5, 2.5]), np.float32([0, -1]), np.float32([0.5, 0.5, 0.5])]}
    assert_export_matches_eval(S.where(condition), feeds, tmp_path / "model.onnx")


@pytest.mark.slow
def test_scatter_in_float16(tmp_path):
    x = S.input_variable(2, np.float16, name="x")
    model = S.scatter(S.gather(x, is_selected(x)), is_selected(x))
    assert_export_matches_eval(model, {x: ragged([5, 3], 2, dtype=np.float16)}, tmp_path / "model.onnx")


def is_selected(x):
    """Selects the first step of each sequence, and others by their data."""
    return C.element_or(C.greater(x[0], 0.123), S.is_first(x))


def add_shifted_differences(x):
    """Two new axes with equal lengths."""
    repeated = S.gather(x, S.is_first(x) + 1)
    later = S.slice(repeated, 1, 0)
    return later + 2 * C.reconcile_dynamic_axes(x, later)


# Each makes a map of one nonempty sequence of 2-vectors to another.
UNARY_LAYERS = {
    "gather": lambda: lambda x: S.gather(x, is_selected(x)),
    "repeat": lambda: lambda x: S.gather(x, 1 + is_selected(x)),
    "scatter": lambda: lambda x: x + S.scatter(C.sin(S.gather(x, is_selected(x))), is_selected(x)),
    "step_index": lambda: lambda x: add_step_index(x) / 8,
    "prefix": lambda: lambda x: S.slice(x, 0, 3),
    "suffix": lambda: lambda x: S.slice(x, -2, 0),
    "reconcile": lambda: add_shifted_differences,
    "delays": lambda: lambda x: S.past_value(x, S.last(x), 2) - S.future_value(x, 0.5),
    "softmax": lambda: lambda x: S.softmax(x) + S.reduce_max(x),
    "repack": lambda: lambda x: C.to_sequence(S.unpack(x, 0, True), S.reduce_sum(C.ones_like(x[0]))),
    "convolution": lambda: L.SequentialConvolution(3, 2, strides=2, pad=True),
    "lstm": lambda: L.Recurrence(L.LSTM(2), go_backwards=True),
    "gru": lambda: L.Recurrence(L.GRU(2)),
    "scan": lambda: L.Recurrence(lambda h, x: C.sin(C.times(h, weights(2, 2)) / 2 + x), go_backwards=True),
}
# Each makes a map of (context, sequence) to a sequence on the second one's axis.
BINARY_LAYERS = {
    "lstm_from_sequence": lambda: lambda context, x: L.RecurrenceFrom(L.LSTM(2))(context, S.first(context), x),
    "scan_from_sequence": lambda: L.RecurrenceFrom(C.element_max, go_backwards=True),
    "summary": lambda: lambda context, x: x + S.broadcast_as(L.Fold(L.RNNStep(2))(context), x),
    "attention": lambda: L.AttentionModel(3),
}


def assert_shared_layers_export(path, layer_names, joining_name, lengths, extra_padding, is_block, seed):
    """One Function is applied to both inputs, and then to a combination of the two results."""
    layers = [UNARY_LAYERS[name]() for name in layer_names]

    def apply_layers(x):
        for layer in layers:
            x = layer(x)
        return x

    shared = (C.BlockFunction("Shared", "") if is_block else C.Function)(apply_layers)
    source, target = make_source_and_target()
    encoded = shared(source)
    model = C.combine(encoded, shared(BINARY_LAYERS[joining_name]()(encoded, shared(target))))
    source_lengths, target_lengths = zip(*lengths, strict=True)
    feeds = {source: ragged(source_lengths, 2, seed), target: ragged(target_lengths, 2, seed + 1)}
    assert_export_matches_eval(randomize_parameters(model, seed), feeds, path, extra_padding)


@pytest.mark.parametrize("example_count", [2, pytest.param(25, marks=pytest.mark.slow)])
def test_random_models_with_shared_functions(example_count, tmp_path):
    length = st.integers(1, 9) | st.integers(1, 300)

    @settings(max_examples=example_count)
    @given(
        layer_names=st.lists(st.sampled_from(list(UNARY_LAYERS)), min_size=1, max_size=3),
        joining_name=st.sampled_from(list(BINARY_LAYERS)),
        lengths=st.lists(st.tuples(length, length), min_size=1, max_size=3),
        extra_padding=st.integers(0, 3),
        is_block=st.booleans(),
        seed=st.integers(0, 1000),
    )
    def check_example(**example):
        assert_shared_layers_export(tmp_path / "model.onnx", **example)

    check_example()


@pytest.mark.slow
@pytest.mark.parametrize("index", range(len(UNARY_LAYERS)), ids=list(UNARY_LAYERS))
def test_every_layer_can_be_shared(index, tmp_path):
    layer_names, joining_name = [list(UNARY_LAYERS)[index]], list(BINARY_LAYERS)[index % len(BINARY_LAYERS)]
    lengths = [(5, 2), (1, 9), (4, 4)]
    assert_shared_layers_export(tmp_path / "model.onnx", layer_names, joining_name, lengths, 2, index % 2, index)


# The ops that docs/onnx.md lists as refused.
REFUSAL = re.compile(r"(Assign|Function|ForwardBackward|LabelsToGraph|EditDistance|NDCG|LambdaRank|Sample).*no such op")


@pytest.mark.slow
@pytest.mark.parametrize("first_seed", range(4))
def test_random_graphs(first_seed, tmp_path):
    """The seeds go through all recipes. ONNX Runtime lacks many ops for float64."""
    for seed in range(first_seed, len(RECIPES), 4):
        graph = Graph(C, seed)
        if graph.dtype == np.float32:
            try:
                assert_export_matches_eval(graph.root, graph.feeds, tmp_path / "model.onnx", seed % 3, 2e-3)
            except ValueError as error:
                assert REFUSAL.search(str(error)), f"seed {seed}: {error}"
