"""Standard cells export as ONNX's LSTM, GRU and RNN nodes, and all others as Scan."""

import numpy as np
import onnx
import pytest

import cntk as C
from tests.formats import catalogue
from tests.formats.catalogue import L, S, static, steps, weights
from tests.formats.onnx_runtime import ONNX, assert_export_matches_eval, list_op_types, randomize_parameters

LOOP_OP_TYPES = ("LSTM", "GRU", "RNN", "Scan")


def list_loop_nodes(path):
    return sorted(op_type for op_type in list_op_types(path) if op_type in LOOP_OP_TYPES)


def assert_exports_as(function, expected_op_types, path, **options):
    feeds = {argument: catalogue.feed(argument) for argument in function.arguments}
    assert_export_matches_eval(randomize_parameters(function), feeds, path, **options)
    assert list_loop_nodes(path) == expected_op_types


def build_stack(recurrent_op):
    return C.optimized_rnnstack(steps(2), C.parameter((-1, 3), C.uniform(0.5)), 3, 1, True, recurrent_op)


def build_lstm_with_separate_gates():
    def step(h, c, x):
        def project():
            return C.times(C.splice(x, h), weights(5, 3)) + weights(3)

        memory = C.tanh(project()) * C.sigmoid(project()) + c * C.sigmoid(project() + 1)
        return C.tanh(memory) * C.sigmoid(project()), memory

    return L.Recurrence(step, initial_state=C.constant(0.2, 3))(steps(2))


def build_encoder_decoder():
    state = L.Fold(L.LSTM(3), go_backwards=True, return_full_state=True)(steps(2))
    return L.RecurrenceFrom(L.LSTM(3))(*state.outputs, steps(4, "y", sequence_axis=C.Axis("other")))


def build_rnn_with_context():
    x, context, state = steps(2), static(4, "context"), L.ForwardDeclaration()
    terms = C.times(S.past_value(state), weights(3, 3)) + C.times(context, weights(4, 3))
    output = C.relu(terms + L.Recurrence(L.GRU(3))(x) * weights(3))
    state.resolve_to(output)
    return output


def build_gru_with_visible_state():
    state = L.ForwardDeclaration()
    previous = S.past_value(state)
    state.resolve_to(L.GRU(3)(previous, steps(2)))
    return previous


def recur(cell, **options):
    return L.Recurrence(cell, **options)(steps(2))


MODELS = {
    "lstm": (lambda: recur(L.LSTM(3)), ["LSTM"]),
    "bidirectional_gru": (lambda: L.Bidirectional(L.GRU(3), initial_state=0.3)(steps(2)), ["GRU", "GRU"]),
    "bidirectional_rnn": (lambda: L.Bidirectional(L.RNNStep(3), initial_state=weights(3))(steps(2)), ["RNN", "RNN"]),
    "peepholes_and_stabilizers": (
        lambda: recur(L.LSTM(3, use_peepholes=True, enable_self_stabilization=True), go_backwards=True),
        ["LSTM"],
    ),
    "encoder_decoder": (build_encoder_decoder, ["LSTM", "LSTM"]),
    "all_memory_steps": (lambda: recur(L.LSTM(3), return_full_state=True), ["Scan"]),
    "relu_lstm": (lambda: recur(L.LSTM(3, activation=C.relu)), ["LSTM"]),
    "relu_gru": (lambda: recur(L.GRU(3, activation=C.relu)), ["GRU"]),
    "one_unit": (lambda: recur(L.LSTM(1, use_peepholes=True)), ["LSTM"]),
    "folded_rnn": (lambda: L.Fold(L.RNNStep(3, activation=C.tanh), go_backwards=True)(steps(2)), ["RNN"]),
    "first_of_forward_lstm": (lambda: S.first(recur(L.LSTM(3))), ["LSTM"]),
    "lstm_stack": (lambda: build_stack("lstm"), ["LSTM", "LSTM"]),
    "gru_stack": (lambda: build_stack("gru"), ["GRU", "GRU"]),
    "relu_stack": (lambda: build_stack("rnnReLU"), ["RNN", "RNN"]),
    "separate_gates": (build_lstm_with_separate_gates, ["LSTM"]),
    "context": (build_rnn_with_context, ["GRU", "RNN"]),
    "projection": (lambda: recur(L.LSTM(3, cell_shape=3)), ["Scan"]),
    "stabilized_gru": (lambda: recur(L.GRU(3, enable_self_stabilization=True)), ["Scan"]),
    "other_activation": (lambda: recur(L.LSTM(3, activation=C.softsign)), ["Scan"]),
    "visible_state": (build_gru_with_visible_state, ["Scan"]),
    "no_state_matrix": (lambda: recur(lambda h, x: C.tanh(h + x)), ["Scan"]),
}
QUICK = list(MODELS)[:6]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in MODELS]
)
def test_cell_exports_as_its_node(name, tmp_path):
    build, expected_op_types = MODELS[name]
    assert_exports_as(build(), expected_op_types, tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("name", "expected_op_types"),
    [("tagger", ["LSTM"]), ("bidirectional_gru", ["GRU", "GRU"]), ("stacked_rnn", ["RNN", "RNN"])],
)
def test_cells_saved_by_cntk_are_recognized(name, expected_op_types, saved_by_cntk, tmp_path):
    assert_exports_as(C.load_model(saved_by_cntk[f"{name}.model"]), expected_op_types, tmp_path / "model.onnx")


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "op_type", "tolerance"), [(np.float16, "LSTM", 1e-2), (np.float64, "Scan", 1e-9)])
def test_element_type_selects_a_node_that_onnx_runtime_implements(dtype, op_type, tolerance, tmp_path):
    with C.default_options(dtype=dtype):
        assert_exports_as(recur(L.LSTM(3)), [op_type], tmp_path / "model.onnx", tolerance=tolerance)


def test_weights_are_stored_once_under_their_keys(tmp_path):
    model = recur(L.LSTM(30))
    model.save(tmp_path / "model.onnx", ONNX)
    initializers = onnx.load(tmp_path / "model.onnx").graph.initializer
    assert {tensor.name for tensor in initializers if np.prod(tensor.dims) >= 30} == set(model.named_weights())
