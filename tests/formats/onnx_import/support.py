"""Builds small ONNX models from text, and runs them."""

import numpy as np
import onnx
import pytest

import cntk as C


def parse_model(graph_text, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>\n{graph_text}')


def load_graph(graph_text, opset=21, **options):
    return C.load_model(parse_model(graph_text, opset).SerializeToString(), format=C.ModelFormat.ONNX, **options)


def make_ramp(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def run_in_onnxruntime(model, feeds):
    onnxruntime = pytest.importorskip("onnxruntime", reason="it has no build for Python 3.15")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
