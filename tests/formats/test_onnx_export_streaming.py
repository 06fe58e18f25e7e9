"""Recurrent state as inputs and outputs: a sequence that is fed in chunks gives the results of the whole."""

import numpy as np
import pytest

import cntk as C
from tests.formats import catalogue
from tests.formats.catalogue import L, S, static, steps
from tests.formats.onnx_runtime import (
    ONNX,
    assert_outputs_close,
    create_session,
    evaluate_outputs,
    randomize_parameters,
    run_session,
)

# For each call, the end of each sequence's chunk. Chunks may be shorter than a delay, or all empty.
CHUNK_ENDS = [(2, 0, 1), (2, 1, 3), (2, 1, 3), (5, 3, 4)]


def run_in_chunks(model, session, feeds, streamed):
    """The first output. The states of the first call are NaN, since the start flags must override them."""
    inputs = [value for value in session.get_inputs() if "_state_" in value.name]
    states = {value.name: np.full((3, *value.shape[1:]), np.nan, np.float32) for value in inputs}
    chunks, begins = [], (0, 0, 0)
    for ends in CHUNK_ENDS:
        chunk = [sequence[begin:end] for sequence, begin, end in zip(feeds[streamed], begins, ends, strict=True)]
        start_flags = {f"{streamed.name}_starts": np.full(3, not chunks)}
        (output, *_), results = run_session(model, session, feeds | {streamed: chunk}, **states, **start_flags)
        states = {name: results[name.replace("_state_", "_next_state_")] for name in states}
        chunks.append(output)
        begins = ends
    return [np.concatenate(parts) for parts in zip(*chunks, strict=True)]


def build_stack(x):
    cells = [L.LSTM(3), L.GRU(2), L.RNNStep(2), L.LSTM(2, cell_shape=3)]
    return L.Sequential([L.Recurrence(cell, initial_state=0.4) for cell in cells])(x)


def build_long_delays(x):
    state = L.ForwardDeclaration()
    output = C.tanh(S.past_value(state, static(2, "start"), 2) + S.past_value(x, -1, 3)) + S.positions(x)
    state.resolve_to(output)
    return output + S.is_first(x)


def build_decoder(x):
    encoded = L.Bidirectional(L.GRU(1))(steps(2, "source", sequence_axis=C.Axis("other")))
    decoded = L.RecurrenceFrom(L.GRU(2))(S.last(encoded), x)
    return L.AttentionModel(2)(encoded, decoded) + L.MultiHeadAttention(2, 2, cross=True)(decoded, encoded)


@pytest.mark.parametrize("build", [build_stack, build_long_delays, pytest.param(build_decoder, marks=pytest.mark.slow)])
def test_chunks_give_the_results_of_whole_sequences(build, tmp_path):
    x, path = steps(2), tmp_path / "model.onnx"
    model = randomize_parameters(build(x))
    model.save(path, ONNX, streaming=x)
    feeds = {argument: catalogue.feed(argument) for argument in model.arguments}
    assert_outputs_close([run_in_chunks(model, create_session(path), feeds, x)], evaluate_outputs(model, feeds))
    assert catalogue.names(C.load_model(path, format=ONNX)) == catalogue.names(model)


def test_token_ids_stream(tmp_path):
    words, path = steps(9, "words", is_sparse=True), tmp_path / "model.onnx"
    model = randomize_parameters(L.Recurrence(L.LSTM(3))(L.Embedding(2)(S.past_value(words))))
    model.save(path, ONNX, token_ids=True, streaming=True)
    session, feeds = create_session(path), {words: catalogue.feed(words)}
    assert [(value.name, value.shape[1:]) for value in session.get_inputs()[1:]] == [
        ("words_lengths", []),
        ("words_starts", []),
        ("words_state_0", [2]),
        ("words_state_1", [3]),
        ("words_state_2", [3]),
    ]
    assert_outputs_close([run_in_chunks(model, session, feeds, words)], evaluate_outputs(model, feeds))


def test_start_flag_resets_only_its_sequence(tmp_path):
    L.Fold(C.plus, initial_state=100)(steps(1)).save(tmp_path / "model.onnx", ONNX, streaming=True)
    inputs = {"x": np.float32([[[1], [2]], [[3], [4]]]), "x_lengths": np.array([2, 1])}
    inputs |= {"x_starts": np.array([False, True]), "x_state_0": np.float32([[10], [20]])}
    total, next_state = create_session(tmp_path / "model.onnx").run(None, inputs)
    assert total.tolist() == next_state.tolist() == [[13], [103]]


def test_batch_normalization_streams(tmp_path):
    x, path = steps(2), tmp_path / "model.onnx"
    model, feeds = randomize_parameters(S.past_value(L.BatchNormalization()(x))), {x: catalogue.feed(x)}
    model.save(path, ONNX, streaming=True)
    assert_outputs_close([run_in_chunks(model, create_session(path), feeds, x)], evaluate_outputs(model, feeds))


def test_a_scan_over_no_steps_keeps_its_state(tmp_path):
    L.Recurrence(C.plus)(steps(1)).save(tmp_path / "model.onnx", ONNX, streaming=True)
    inputs = {"x": np.zeros((1, 0, 1), np.float32), "x_lengths": [0], "x_starts": [False], "x_state_0": [[7]]}
    totals, next_state = create_session(tmp_path / "model.onnx").run(None, inputs)
    assert totals.shape == (1, 0, 1) and next_state.tolist() == [[7]]


@pytest.mark.parametrize(
    ("layer", "label"),
    [(L.Bidirectional(L.GRU(2)), "FutureValue"), (S.reduce_sum, "ReduceSum"), (S.first, "First"), (S.where, "Where")],
)
def test_an_op_that_needs_whole_sequences_is_refused(layer, label, tmp_path):
    with pytest.raises(ValueError, match=f"cannot export .*{label}.* whole sequences, but 'x' is in streaming"):
        layer(steps(1)).save(tmp_path / "model.onnx", ONNX, streaming=True)
