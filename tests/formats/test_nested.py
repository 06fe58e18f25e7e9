"""Nested models in CNTK's file format, and in ONNX Runtime."""

import pickle

import numpy as np
import onnx
import pytest

import cntk as C
from cntk import layers
from cntk import sequence as S
from cntk.layers import Sequence, SequenceOver, Tensor
from tests.formats.onnx_runtime import ONNX, PADDING_ID, create_session, list_op_types, randomize_parameters
from tests.sequences.nested_cases import (
    LENGTHS,
    MODELS,
    SIZE,
    assert_nested_close,
    build_nested_model,
    make_nested_data,
    make_outer_data,
)
from tests.support import mark_slow_except


def export_model(model, path, **options):
    model.save(path / "model.onnx", ONNX, **options)
    onnx.checker.check_model(path / "model.onnx", full_check=True)
    return create_session(path / "model.onnx")


def run_named(session, **inputs):
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def pad_input(data, variable, extra_padding=1):
    """Return the data with NaN as padding, and the lengths along each sequence axis with 99 as padding."""
    value = C.Value.create(variable, data)
    rank = len(variable.dynamic_axes)
    padded = np.where((value.mask > 0).reshape(*value.mask.shape, *[1] * len(variable.shape)), value.asarray(), np.nan)
    widths = [(0, 0), *[(0, extra_padding)] * (rank - 1)]
    lengths = []
    for level, level_lengths in enumerate(value.lengths_by_axis):
        outer = value.lengths_by_axis[:level]
        table = C.Value.from_rows(level_lengths - 99.0, *outer[-1:], outer_lengths=outer[:-1])
        lengths.append(np.pad(table.asarray(), widths[: level + 1]).astype(np.int64) + 99)
    return np.pad(padded, widths + [(0, 0)] * len(variable.shape), constant_values=np.nan), lengths


def assert_padded_close(actual, expected):
    """`actual` is the padded form of the `Value` `expected`, with zeros wherever it is wider."""
    expected = expected.asarray()
    widths = [(0, size - used) for size, used in zip(actual.shape, expected.shape, strict=True)]
    np.testing.assert_allclose(actual, np.pad(expected, widths), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", mark_slow_except(MODELS, "fold"))
def test_saved_and_exported_models_give_the_same_results(name, tmp_path):
    model, x, context = build_nested_model(name)
    model = randomize_parameters(C.alias(model, name="y"))
    feeds = {"x": make_nested_data(LENGTHS), "context": make_outer_data(LENGTHS)}
    expected = model.eval(feeds, as_numpy=False)

    model.save(tmp_path / "model")
    loaded = C.load_model(tmp_path / "model")
    assert loaded.dynamic_axes == model.dynamic_axes
    assert_nested_close(loaded.eval(feeds), expected.as_sequences())

    padded, (lengths, inner_lengths) = pad_input(feeds["x"], x)
    inputs = {"x": padded, "context": pad_input(feeds["context"], context)[0], "x_inner_lengths": inner_lengths}
    results = run_named(export_model(model, tmp_path), **inputs, **{f"{model.arguments[0].name}_lengths": lengths})
    assert_padded_close(results.pop("y"), expected)
    if model.dynamic_axes not in (x.dynamic_axes, context.dynamic_axes):
        assert_padded_close(results.pop("y_inner_lengths"), S.length(model).eval(feeds, as_numpy=False))
    assert not results


def test_files_and_copies_keep_the_order_of_named_axes(tmp_path):
    type_ = SequenceOver[C.Axis("sentences")][SequenceOver[C.Axis("words")][Sequence[Tensor[2]]]]
    model = S.last(C.input_variable(**type_))
    model.save(tmp_path / "model")
    model.save(tmp_path / "model.onnx", ONNX)
    loaded = C.load_model(tmp_path / "model"), C.load_model(tmp_path / "model.onnx", format=ONNX)
    for copy in (*loaded, model.clone("clone"), pickle.loads(pickle.dumps(model))):
        assert (copy.arguments[0].dynamic_axes, copy.dynamic_axes) == (type_.dynamic_axes, type_.dynamic_axes[:-1])


def test_a_saved_layer_applies_to_a_nested_input(tmp_path):
    layers.Fold(C.plus, initial_state=5).save(tmp_path / "layer")
    model = C.load_model(tmp_path / "layer")(S.input_variable(1, nested=True))
    assert model.eval([[[1, 2], []]])[0].tolist() == [[8], [5]]


def test_a_character_tagger_exports_with_token_ids_and_streams(tmp_path):
    characters = S.input_variable(5, is_sparse=True, nested=True, name="characters")
    spelling = layers.Fold(layers.LSTM(3), go_backwards=True, initial_state=0.3)(layers.Embedding(8)(characters))
    model = randomize_parameters(layers.Recurrence(layers.GRU(2), name="y")(spelling))
    session = export_model(model, tmp_path, token_ids=True, streaming=True)
    assert {"LSTM", "GRU"} <= set(list_op_types(tmp_path / "model.onnx")) - {"Scan"}
    sentence, state, chunks = [[4, 0, 1], [], [2], [3, 3]], np.zeros((1, 2), np.float32), []
    for start in (0, 2):
        words = sentence[start : start + 2]
        results = run_named(
            session,
            characters=np.array([[word + [PADDING_ID] * (4 - len(word)) for word in words]]),
            characters_lengths=np.array([2]),
            characters_inner_lengths=np.array([list(map(len, words))]),
            characters_starts=np.array([start == 0]),
            characters_state_0=state,
        )
        state = results["characters_next_state_0"]
        chunks.append(results["y"][0])
    np.testing.assert_allclose(np.concatenate(chunks), model.eval([sentence])[0], atol=1e-5)


@pytest.mark.slow
def test_three_axes_and_reconciled_axes_export(tmp_path):
    x = C.input_variable(**Sequence[Sequence[Sequence[Tensor[SIZE]]]], name="x")
    other = S.input_variable(SIZE, sequence_axis=C.Axis("other"), nested=True, name="other")
    start = C.input_variable(SIZE, name="start")
    sums = S.reduce_sum(layers.RecurrenceFrom(C.plus)(start, x))
    outputs = [
        C.alias(S.slice(x * S.reduce_max(sums), 1, 0), name="deep"),
        C.alias(C.reconcile_dynamic_axes(sums, other) * other, name="reconciled"),
        C.alias(C.reduce_mean(x, C.Axis.all_axes()) + S.reduce_sum(S.reduce_sum(sums)), name="total"),
    ]
    model = C.combine(outputs)
    feeds = {
        x: [make_nested_data(LENGTHS[:3]), make_nested_data(LENGTHS[3:])],
        other: make_nested_data([[3, 0, 1], [3, 3]]),
        start: np.array([[1, 2], [3, 4]], np.float32),
    }
    inputs = {"start": feeds[start]}
    for variable, extra_padding in ((x, 1), (other, 2)):
        inputs[variable.name], lengths = pad_input(feeds[variable], variable, extra_padding)
        inputs |= {f"{variable.name}_{'inner_' * level}lengths": each for level, each in enumerate(lengths)}
    results, expected = run_named(export_model(model, tmp_path), **inputs), model.eval(feeds, as_numpy=False)
    for output in outputs:
        assert_padded_close(results[output.name], expected[output.output])
    assert results["reconciled"].shape == inputs["other"].shape
    assert_padded_close(results["deep_inner_inner_lengths"], S.length(outputs[0]).eval(feeds, as_numpy=False))


@pytest.mark.slow
def test_structured_outputs_export(tmp_path):
    x, labels = S.input_variable(2, nested=True, name="x"), S.input_variable((), nested=C.Axis("labels"), name="labels")
    path = randomize_parameters(layers.CRF(2, [(0, 1)]))(x)
    outputs = {"path": path, "marginals": layers.crf_marginals(path), "loss": C.ctc_loss(x, labels, zero_infinity=True)}
    feeds = {x: make_nested_data(LENGTHS), labels: [[[1] * (n // 2) for n in counts] for counts in LENGTHS]}
    (frames, (lengths, frame_counts)), (ids, (_, label_counts)) = (pad_input(feeds[v], v) for v in (x, labels))
    session = export_model(C.combine([C.alias(output, name=name) for name, output in outputs.items()]), tmp_path)
    counts = {"x_lengths": lengths, "x_inner_lengths": frame_counts, "labels_inner_lengths": label_counts}
    results = run_named(session, x=frames, labels=ids, **counts)
    for name, output in outputs.items():
        assert_padded_close(results[name], output.eval({v: feeds[v] for v in output.arguments}, as_numpy=False))
