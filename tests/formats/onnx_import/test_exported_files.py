"""Files of ours whose metadata a tool has removed are converted node by node."""

import numpy as np
import onnx
import pytest

import cntk as C
from tests.formats.onnx_import.support import run_in_onnxruntime
from tests.formats.onnx_runtime import randomize_parameters

L = C.layers
LENGTHS = [3, 5]
MODELS = {
    "tagger": lambda: L.Sequential([L.Embedding(3), L.Recurrence(L.LSTM(4)), L.Dense(2)]),
    "classifier": lambda: L.Sequential([L.Embedding(3), L.Fold(L.GRU(4), go_backwards=True)]),
    "scan": lambda: L.Sequential([L.Embedding(3), L.Recurrence(C.element_max), C.sequence.reduce_sum]),
    "window": lambda: L.Sequential([L.Embedding(3), L.Convolution(3, 2, sequential=True, pad=True)]),
}
CASES = [(name, False) for name in MODELS] + [("tagger", True)]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "streaming"), CASES)
def test_outputs_are_onnx_runtimes(name, streaming, tmp_path):
    model = randomize_parameters(MODELS[name]()(C.sequence.input_variable(7, is_sparse=True, name="words")))
    model.save(tmp_path / "model.onnx", token_ids=True, streaming=streaming)
    stripped, generator = onnx.load(tmp_path / "model.onnx"), np.random.default_rng(0)
    stripped.ClearField("metadata_props")
    feeds = {"words": generator.integers(7, size=(2, max(LENGTHS))), "words_lengths": np.array(LENGTHS)}
    for value in stripped.graph.input[2:]:
        shape = [dim.dim_value or len(LENGTHS) for dim in value.type.tensor_type.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        feeds[value.name] = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    imported = C.load_model(stripped.SerializeToString())
    results = imported.eval(feeds)
    results = [results[output] for output in imported.outputs] if len(imported.outputs) > 1 else [results]
    for actual, expected in zip(results, run_in_onnxruntime(stripped, feeds), strict=True):
        np.testing.assert_allclose(np.asarray(actual), expected, atol=1e-5, strict=True)
