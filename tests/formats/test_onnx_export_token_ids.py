"""One-hot inputs as int64 token ids."""

import numpy as np
import onnx
import pytest

import cntk as C
from tests.formats import catalogue
from tests.formats.catalogue import L, S, static, steps, weights
from tests.formats.onnx_runtime import (
    ONNX,
    assert_export_matches_eval,
    create_session,
    list_op_types,
    randomize_parameters,
)

VOCABULARY_SIZE = 23


def make_words(name="words", **options):
    return steps(VOCABULARY_SIZE, name, is_sparse=True, **options)


def has_one_hot_vectors(path):
    """Whether a tensor with a dynamic axis is as wide as the vocabulary."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(path), data_prop=True).graph
    shapes = [[size.dim_value for size in value.type.tensor_type.shape.dim] for value in graph.value_info]
    return any(0 in shape and VOCABULARY_SIZE in shape for shape in shapes)


def test_embedding_is_a_gather_of_int64_ids(tmp_path):
    table = np.random.default_rng(0).normal(size=(30_000, 4)).astype(np.float32)
    model, path = L.Embedding(weights=table)(steps(30_000, "words", is_sparse=True)), tmp_path / "model.onnx"
    model.save(path, ONNX, token_ids=True)
    session = create_session(path)
    declared = [(value.name, value.type, len(value.shape)) for value in session.get_inputs()]
    assert declared == [("words", "tensor(int64)", 2), ("words_lengths", "tensor(int64)", 1)]
    assert "Gather" in list_op_types(path) and "MatMul" not in list_op_types(path)
    (actual,) = session.run(None, {"words": np.array([[29_999, 0], [7, -1]]), "words_lengths": np.array([2, 1])})
    np.testing.assert_array_equal(actual, [table[[29_999, 0]], [table[7], np.zeros(4)]])
    assert catalogue.names(C.load_model(path, format=ONNX)) == catalogue.names(model)


def build_context_window():
    words = make_words()
    return L.Dense(3)(C.splice(S.past_value(words), words, steps(2), S.future_value(words, time_step=2)))


def build_decoder_history():
    start = C.constant(np.eye(VOCABULARY_SIZE, dtype=np.float32)[1])
    return L.Embedding(3)(S.past_value(S.slice(C.alias(make_words()), 1, 0), start))


LOOKUPS = {
    "context_window": build_context_window,
    "decoder_history": build_decoder_history,
    "lstm_without_embedding": lambda: L.Recurrence(L.LSTM(2))(make_words()),
    "selected_steps": lambda: L.Embedding(3)(S.last(S.gather(make_words(), steps(1, "flag")))),
    "matrix_rows": lambda: L.Dense((2, 3))(make_words()),
    "tied_table": lambda: C.times_transpose(make_words(), weights(3, VOCABULARY_SIZE)),
    "no_sequence_axis": lambda: L.Dense(3)(static(VOCABULARY_SIZE, is_sparse=True)),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_lookups_build_no_one_hot_vectors(name, tmp_path):
    model, path = randomize_parameters(LOOKUPS[name]()), tmp_path / "model.onnx"
    feeds = {argument: catalogue.feed(argument) for argument in model.arguments}
    assert_export_matches_eval(model, feeds, path, token_ids=True)
    assert not has_one_hot_vectors(path)


def test_other_ops_read_one_hot_vectors(tmp_path):
    words, label, path = make_words(), steps((2, 5), "label"), tmp_path / "model.onnx"
    loss = C.cross_entropy_with_softmax(L.Dense((2, 5))(S.past_value(words, 0.5)), label, axis=1)
    model = randomize_parameters(C.combine(loss, S.reduce_sum(words)))
    feeds = {argument: catalogue.feed(argument) for argument in model.arguments}
    assert_export_matches_eval(model, feeds, path, token_ids=[words, "label"])
    assert has_one_hot_vectors(path)


def test_one_hot_op_is_a_lookup_without_the_option(tmp_path):
    indices, path = steps((), "indices"), tmp_path / "model.onnx"
    model = L.Embedding(3)(C.one_hot(indices, VOCABULARY_SIZE, sparse_output=True))
    feeds = {indices: [np.float32([22, 0, 3.7]), np.float32([-1, -0.5, 23, 5])]}
    assert_export_matches_eval(model, feeds, path)
    assert not has_one_hot_vectors(path)


@pytest.mark.parametrize("token_id", [-1, VOCABULARY_SIZE])
@pytest.mark.parametrize("layer", [L.Embedding(3), S.reduce_sum], ids=["lookup", "one_hot"])
def test_an_id_outside_the_vocabulary_fails_in_the_runtime(layer, token_id, tmp_path):
    layer(make_words()).save(tmp_path / "model.onnx", ONNX, token_ids="words")
    session = create_session(tmp_path / "model.onnx")
    with pytest.raises(Exception, match="out of data bounds"):
        session.run(None, {"words": np.array([[1, token_id]]), "words_lengths": np.array([2])})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"token_ids": True}, ValueError, "selects the sparse inputs"),
        ({"token_ids": ["wrods"]}, ValueError, "names 'wrods', but the model's inputs are .*'x'"),
        ({"token_ids": static(3)}, ValueError, "but the model's inputs are"),
        ({"token_ids": "scalar"}, ValueError, "vocabulary size"),
        ({"token_ids": 3}, TypeError, "token_ids takes"),
        ({"streaming": True}, ValueError, "selects the sequence inputs"),
        ({"streaming": "x"}, ValueError, "no sequence axis"),
        ({"streaming": True, "format": C.ModelFormat.CNTKv2}, ValueError, "only to format=ModelFormat.ONNX"),
    ],
)
def test_invalid_input_selections_are_refused(options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        (static(3) * static((), "scalar")).save(tmp_path / "model.onnx", **{"format": ONNX, **options})
    assert not list(tmp_path.iterdir())
