"""The conformance cases of the `onnx` package: each is right, or is refused by the name of a node's op type.

A case is loaded with its inputs as declared. If that is refused, it is loaded again with all inputs but the first as
initializers, as exporters write weights, axes and shapes.
"""

import collections
import itertools
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import cntk as C

MIN_RIGHT_COUNTS = {"plain": 1050, "expanded": 500}
# Their results depend on a random generator, or on training mode, which `eval` does not have.
NONDETERMINISTIC = re.compile(r"training_dropout(?!_zero)|bernoulli|random")


def convert_to_array(value):
    """The value as a numeric ndarray, or None if it is a string tensor, a sequence or an optional."""
    if isinstance(value, onnx.TensorProto):
        value = numpy_helper.to_array(value)
    if not isinstance(value, (np.ndarray, np.generic)) or value.dtype.kind in "OSU":
        return None
    return np.asarray(value)


def freeze_inputs(model, arrays):
    """A copy of `model` in which all inputs but the first are initializers."""
    frozen = onnx.ModelProto()
    frozen.CopyFrom(model)
    for value in frozen.graph.input[1:]:
        frozen.graph.initializer.append(numpy_helper.from_array(arrays[value.name], value.name))
    del frozen.graph.input[1:]
    return frozen


def build_feeds(function, arrays, is_time_major):
    feeds = {}
    for argument in function.arguments:
        array = arrays[argument.name].astype(argument.dtype)
        if len(argument.dynamic_axes) == 2:
            array = list(array.swapaxes(0, 1) if is_time_major else array)
        feeds[argument] = array
    return feeds


def outputs_match(actual, expected, dynamic_axis_count, case):
    """Whether `actual` equals `expected` after some choice of `dynamic_axis_count` axes is moved to the front."""
    is_narrow = expected.dtype.itemsize <= 2 and expected.dtype.kind not in "iub"
    rtol, atol = (2e-2, 1e-3) if is_narrow else (case.rtol, max(case.atol, 1e-5))
    actual, expected = np.asarray(actual).astype(np.float64), expected.astype(np.float64)
    if actual.size != expected.size:
        return False
    count = min(dynamic_axis_count, expected.ndim)
    for axes in itertools.permutations(range(expected.ndim), count):
        moved = np.moveaxis(expected, axes, range(count))
        if moved.squeeze().shape == actual.squeeze().shape and np.allclose(
            actual.squeeze(), moved.squeeze(), rtol, atol, equal_nan=True
        ):
            return True
    return False


def run_model(case, model, arrays, expected, path):
    """(outcome, detail) for one variant of a case."""
    onnx.save(model, path)
    try:
        function = C.Function.load(str(path), format=C.ModelFormat.ONNX)
    except Exception as error:
        is_named = isinstance(error, ValueError) and any(
            f"its {n.op_type} node" in str(error) for n in model.graph.node
        )
        return "refused" if is_named else "crashed", f"load: {type(error).__name__}: {str(error).split(': ', 1)[-1]}"
    has_sequences = any(len(argument.dynamic_axes) == 2 for argument in function.arguments)
    for is_time_major in (False, True)[: 1 + has_sequences]:
        try:
            feeds = build_feeds(function, arrays, is_time_major)
            results = function.eval(feeds, function.outputs)
        except Exception as error:
            result = "crashed", f"eval: {type(error).__name__}: {error}"
            continue
        results = results if isinstance(results, dict) else {function.outputs[0]: results}
        for output, reference in zip(function.outputs, expected, strict=True):
            if not outputs_match(results[output], reference, len(output.dynamic_axes), case):
                actual = np.asarray(results[output])
                detail = f"{output.name}: {actual.shape} {actual.ravel()[:6]}, expected {reference.shape}"
                result = "wrong", f"{detail} {reference.ravel()[:6]}"
                break
        else:
            return "right", ""
    return result


def run_case(case, path):
    inputs, expected = ([convert_to_array(value) for value in values] for values in case.data_sets[0])
    if any(array is None for array in (*inputs, *expected)) or NONDETERMINISTIC.search(case.name):
        return "skipped", ""
    arrays = dict(zip((value.name for value in case.model.graph.input), inputs, strict=False))
    outcome, detail = run_model(case, case.model, arrays, expected, path)
    if detail.startswith("load") and len(arrays) > 1:
        return run_model(case, freeze_inputs(case.model, arrays), arrays, expected, path)
    return outcome, detail


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return collect_testcases(None)


@pytest.mark.slow
@pytest.mark.parametrize("kind", MIN_RIGHT_COUNTS)
def test_no_case_is_wrong_or_crashes(kind, cases, tmp_path):
    """An expanded case has the function body of its op inlined."""
    details = collections.defaultdict(dict)
    for case in cases:
        if ("_expanded" in case.name) == (kind == "expanded"):
            outcome, detail = run_case(case, tmp_path / "case.onnx")
            details[outcome][case.name] = detail
    assert details["wrong"] == details["crashed"] == {}
    assert len(details["right"]) >= MIN_RIGHT_COUNTS[kind]
