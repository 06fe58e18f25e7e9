"""Imported models export again, and exported models load from their nodes alone."""

import numpy as np
import onnx
import pytest

import cntk as C
from tests.formats import catalogue
from tests.formats.onnx_import.support import load_graph, parse_model, run_in_onnxruntime
from tests.formats.onnx_import.test_random_graphs import draw_graph
from tests.formats.onnx_import.test_recorded_files import NAMES, load_case, mark_slow
from tests.formats.onnx_runtime import (
    ONNX,
    assert_outputs_close,
    create_session,
    evaluate_outputs,
    run_session,
)


def run_exported(function, feeds, path):
    function.save(path, ONNX)
    typed_feeds = {
        argument: [np.asarray(item, argument.dtype) for item in feeds[argument]] for argument in function.arguments
    }
    return run_session(function, create_session(path), typed_feeds)[0]


@pytest.mark.parametrize("name", mark_slow(*NAMES))
def test_imported_files_export_again(name, tmp_path):
    model, feeds, expected = load_case(name)
    assert_outputs_close(list(map(list, run_exported(model, feeds, tmp_path / "model.onnx"))), expected)
    assert catalogue.names(C.load_model(tmp_path / "model.onnx")) == catalogue.names(model)


@pytest.mark.slow
@pytest.mark.parametrize("sequence_axis", ["steps", None])
@pytest.mark.parametrize("seed", range(12))
def test_imported_shape_arithmetic_exports_again(seed, sequence_axis, tmp_path):
    model, cases = draw_graph(seed, [1, 6, 103], batch_size=2)
    function = C.load_model(model.SerializeToString(), sequence_axis=sequence_axis)
    for x, expected in cases:
        (actual,) = run_exported(function, {function.arguments[0]: x}, tmp_path / "model.onnx")
        np.testing.assert_allclose(np.asarray(actual), expected, rtol=1e-3, atol=1e-4, strict=True)


@pytest.mark.parametrize(
    "nodes",
    [
        "i = Cast<to = 7>(x)\n q = Div(i, two)\n r = Mod(i, two)\n s = Add(q, r)\n y = Cast<to = 1>(s)",
        "narrow = Cast<to = 10>(x)\n wide = Cast<to = 1>(narrow)\n y = Mod<fmod = 1>(wide, x)",
        "e = Erf(x)\n y = CumSum<reverse = 1>(e, one)",
        'y = Einsum<equation = "bij,bkj->bik">(x, x)',
        "i = ArgMax<axis = 2>(x)\n y = GatherElements<axis = 2>(x, i)",
        'i = ArgMin<axis = 1>(x)\n u = ReduceMax(x, ones)\n y = ScatterElements<axis = 1, reduction = "add">(x, i, u)',
    ],
)
def test_ops_that_cntk_lacks_export_again(nodes, tmp_path):
    constants = "int64 one = {1}, int64 two = {2}, int64[1] ones = {1}"
    graph_text = f"g (float[N, 2, 3] x) => (float[N, ?, ?] y) <{constants}> {{ {nodes} }}"
    function, x = load_graph(graph_text), np.random.default_rng(0).uniform(-9, 9, (4, 2, 3)).astype(np.float32)
    actual = run_exported(function, {function.arguments[0]: x}, tmp_path / "model.onnx")
    assert_outputs_close(actual, run_in_onnxruntime(parse_model(graph_text), {"x": x}))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tagger", "bidirectional_gru", "handwritten_loop"])
def test_exported_recurrences_load_without_their_metadata(name, tmp_path):
    model, path = catalogue.build(name), tmp_path / "model.onnx"
    model.save(path, ONNX, token_ids=name == "tagger")
    stripped = onnx.load(path)
    del stripped.metadata_props[:]
    loaded = C.load_model(stripped.SerializeToString())
    feeds, inputs = {argument: catalogue.feed(argument) for argument in model.arguments}, {}
    for argument, sequences in feeds.items():
        inputs[argument.name] = [x.indices.astype(np.float64) if argument.is_sparse else x for x in sequences]
        inputs[f"{argument.name}_lengths"] = np.float64([x.shape[0] for x in sequences])
    actual = evaluate_outputs(loaded, {argument: inputs[argument.name] for argument in loaded.arguments})
    assert_outputs_close(actual, evaluate_outputs(model, feeds))
