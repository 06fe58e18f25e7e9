"""Runs exported models in ONNX Runtime, on the feeds that `eval` takes."""

import numpy as np
import onnx
import pytest
import scipy.sparse

import cntk as C

ONNX = C.ModelFormat.ONNX
# Padding may hold anything. As a token id, this one is out of range.
PADDING_ID = -(10**9)


def create_session(path):
    onnxruntime = pytest.importorskip("onnxruntime", reason="it has no build for Python 3.15")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(path, options)


def list_op_types(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def pad_sequences(sequences, extra_padding):
    width, sample = max(map(len, sequences)) + extra_padding, sequences[0]
    padding_value = PADDING_ID if sample.dtype == np.int64 else np.nan
    padded = np.full((len(sequences), width, *sample.shape[1:]), padding_value, sample.dtype)
    for row, sequence in zip(padded, sequences, strict=True):
        row[: len(sequence)] = sequence
    return padded


def convert_feeds(function, session, feeds, extra_padding):
    """Each further sequence axis gets one more step of padding."""
    inputs, axes = {}, []

    def convert(data, declared):
        dense = data.toarray() if scipy.sparse.issparse(data) else np.asarray(data)
        return dense.argmax(-1) if declared.type == "tensor(int64)" else dense

    for argument, declared in zip(function.arguments, session.get_inputs(), strict=False):
        if not argument.has_sequence_axis():
            inputs[declared.name] = convert(feeds[argument], declared)
            continue
        sequences, axis = [convert(sequence, declared) for sequence in feeds[argument]], argument.dynamic_axes[1]
        if axis not in axes:
            axes.append(axis)
            inputs[f"{declared.name}_lengths"] = np.array([len(sequence) for sequence in sequences])
        inputs[declared.name] = pad_sequences(sequences, extra_padding + axes.index(axis))
    return inputs


def run_session(function, session, feeds, extra_padding=1, **other_inputs):
    """The function's outputs without their padding, which must be zero, and all of the file's outputs by name."""
    inputs = convert_feeds(function, session, feeds, extra_padding)
    names = [output.name for output in session.get_outputs()]
    results = dict(zip(names, session.run(None, inputs | other_inputs), strict=True))
    sequence_inputs = [argument for argument in function.arguments if argument.has_sequence_axis()]
    sequences_by_axis = {argument.dynamic_axes[1]: feeds[argument] for argument in sequence_inputs}
    outputs = []
    for output, name in zip(function.outputs, names, strict=False):
        if not output.has_sequence_axis():
            outputs.append(results[name])
            continue
        lengths = results.get(f"{name}_lengths")
        if lengths is None:
            lengths = [sequence.shape[0] for sequence in sequences_by_axis[output.dynamic_axes[1]]]
        rows = list(zip(results[name], lengths, strict=True))
        assert not any(row[length:].any() for row, length in rows)
        outputs.append([row[:length] for row, length in rows])
    return outputs, results


def evaluate_outputs(function, feeds):
    results = function.eval({argument: feeds[argument] for argument in function.arguments})
    return [results[output] for output in function.outputs] if len(function.outputs) > 1 else [results]


def assert_outputs_close(actual, expected, tolerance=1e-4):
    for actual_output, expected_output in zip(actual, expected, strict=True):
        is_sequence = isinstance(actual_output, list)
        pairs = zip(actual_output, expected_output, strict=True) if is_sequence else [(actual_output, expected_output)]
        for actual_array, expected_array in pairs:
            assert np.shape(actual_array) == np.shape(expected_array)
            np.testing.assert_allclose(actual_array, expected_array, rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_export_matches_eval(function, feeds, path, extra_padding=1, tolerance=1e-4, **options):
    function.save(path, ONNX, **options)
    onnx.checker.check_model(path, full_check=True)
    actual, _ = run_session(function, create_session(path), feeds, extra_padding)
    assert_outputs_close(actual, evaluate_outputs(function, feeds), tolerance)


def randomize_parameters(function, seed=0):
    """No parameter keeps a value, such as a zero bias, that would hide a mistake."""
    generator = np.random.default_rng(seed)
    for parameter in function.parameters:
        parameter.value = np.asarray(generator.uniform(-0.6, 0.6, parameter.shape), parameter.dtype)
    return function
