"""Old, converted, damaged and foreign files."""

import contextlib
import pickle
import random
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax

import cntk as C
from cntk_layers.formats.dictionary import NDShape
from cntk_layers.formats.errors import FileFormatError
from cntk_layers.formats.models import encode_model
from cntk_layers.formats.primitives import CODES
from tests.formats import catalogue
from tests.formats.catalogue import L, static, steps
from tests.formats.mutations import damage_bytes, damage_structure, encode_dictionary


def find_functions(stored, op):
    return [function for function in stored["primitive_functions"] if function.get("op") == CODES[op]]


def test_an_older_version_loads():
    x = static((2, 4, 4))
    layers = [L.Convolution2D(3, 2, pad=True), L.BatchNormalization(map_rank=1), L.MaxPooling((2, 2))]
    model = C.dropout(C.reduce_sum(L.Sequential(layers)(x)[:, 1:], 0), 0.5)
    stored = encode_model(model)
    later = "sliceStrides dilation groups ceilOutDim includePad sequential outputShape reductionKeepDimensions rngSeed"
    for function in stored["primitive_functions"]:
        function["version"] = 3
        function["attributes"] = {key: value for key, value in function["attributes"].items() if key not in later}
    find_functions(stored, "BatchNormalization")[0]["inputs"].pop()
    stored.update(version=2, state={stored["root"]: {"rng_seed": 7, "rng_offset": 9}})
    loaded = C.load_model(encode_dictionary(stored))
    assert loaded.root_function.attributes == {"dropoutRate": 0.5, "rngSeed": 7, "rngOffset": 9}
    catalogue.assert_equal_outputs(catalogue.evaluate(loaded), catalogue.evaluate(model))


def test_the_bare_primitives_of_converted_models_load():
    x, label = static(3), static(3, "label")
    ops = ["Sigmoid", "Pass", "LogSoftmax", "SumAll", "SquaredError", "CrossEntropyWithSoftmax", "ClassificationError"]
    stored = encode_model(C.combine([-x if index < 4 else x + label for index in range(len(ops))]))
    for function, op in zip(stored["primitive_functions"], ops, strict=False):
        function["op"] = CODES[op]
    z, y = catalogue.feed(x), catalogue.feed(label)
    totals = [z.sum(), ((z - y) ** 2).sum(), -(y * log_softmax(z, 1)).sum(), (z.argmax(1) != y.argmax(1)).sum()]
    results = catalogue.evaluate(C.load_model(encode_dictionary(stored)))
    for actual, expected in zip(results, [1 / (1 + np.exp(-z)), z, log_softmax(z, 1), *totals], strict=True):
        assert_allclose(actual, expected, rtol=1e-5, strict=False)
        assert np.shape(actual) == np.shape(expected)


def edit_attributes(model, op, **attributes):
    stored = encode_model(model)
    find_functions(stored, op)[0]["attributes"].update(attributes)
    return stored


def create_inferred_stride_case():
    """A stride of -1 leaves one window, which automatic padding centres."""
    kernel, x = C.parameter((2, 3, 3, 3), C.normal(1)), static((3, 5, 5))
    model = C.convolution(kernel, x, auto_padding=[False, True, True])
    return edit_attributes(model, "Convolution", strides=NDShape([1, -1, -1])), model[:, 2]


def create_zero_delay_case():
    x = steps(2)
    return edit_attributes(C.sequence.past_value(x), "PastValue", offset=0), C.alias(x)


def create_sequence_sum_case():
    x, sequence_axis = steps(2), C.Axis.default_dynamic_axis()
    stored = edit_attributes(C.argmax(x, 0), "ReduceElements", reductionOpName="Plus", axis=sequence_axis)
    return stored, C.sequence.reduce_sum(x)


def create_top_n_case():
    x, label = static(4), static(4, "label")
    stored = encode_model(C.clip(x, label, C.constant(2, (1, 1), name="topN")))
    find_functions(stored, "Clip")[0]["op"] = CODES["ClassificationError"]
    return stored, C.classification_error(x, label, topN=2)


def create_declared_shape_case():
    model = L.Dense(2, init_bias=1)(static(3))
    stored = encode_model(model)
    for variable in stored["inputs"]:
        if variable.get("name") == "W":
            variable["shape"] = NDShape([2, -1])
        elif variable.get("name") == "b":
            variable["value"] = variable["value"][None]
    return stored | {"version": 4}, model


@pytest.mark.parametrize(
    "create_case",
    [
        create_inferred_stride_case,
        create_zero_delay_case,
        create_sequence_sum_case,
        create_top_n_case,
        create_declared_shape_case,
    ],
)
def test_unusual_values_that_cntk_runs_load(create_case):
    stored, equivalent = create_case()
    catalogue.assert_equal_outputs(
        catalogue.evaluate(C.load_model(encode_dictionary(stored))), catalogue.evaluate(equivalent)
    )


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "empty"),
        ("BCN\0BVersion".encode("utf-16-le"), "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\n<!DOCTYPE html>", "web page"),
        (pickle.dumps({}), "pickle"),
        (b"PK\x03\x04....", "ZIP"),
        (encode_dictionary({"Learners": []}), "without '.ckp'"),
        (encode_dictionary({"type": "CompositeFunction", "version": 4}), "newer"),
        (encode_dictionary({"a": 1}), "no model"),
    ],
)
def test_a_foreign_file_is_named_with_the_likely_cause(contents, cause, tmp_path):
    (tmp_path / "my.model").write_bytes(contents)
    with pytest.raises(FileFormatError, match=f"my.model'.*{cause}"):
        C.load_model(tmp_path / "my.model")


def test_a_missing_file_is_named():
    for kind in (FileNotFoundError, ValueError):
        with pytest.raises(kind, match="absent.model"):
            C.load_model("absent.model")


def test_a_cut_file_changes_nothing(saved_by_cntk):
    model, data = catalogue.MODELS["shared_layer"](), saved_by_cntk["shared_layer.model"]
    before = [p.value for p in model.parameters]
    for length in range(len(data)):
        with pytest.raises(FileFormatError):
            model.restore(data[:length])
    np.testing.assert_equal([p.value for p in model.parameters], before)


def test_loading_imports_nothing(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    stored = encode_model(catalogue.build("user_function"))
    user = next(function for function in stored["primitive_functions"] if "op" not in function)
    user["user_defined_state"].update({"module": "planted", "class": "Other", "op_name": "planted.Other"})
    with pytest.raises(FileFormatError, match="'Other' of module 'planted'; import"):
        C.load_model(encode_dictionary(stored))
    assert "planted" not in sys.modules


def test_cycles_are_refused():
    stored = encode_model(C.relu(static(2)))
    stored["primitive_functions"][0]["inputs"] = [stored["root"] + "_Output_0"]
    with pytest.raises(FileFormatError, match="depends on its own output"):
        C.load_model(encode_dictionary(stored))
    stored = encode_model(L.Dense(2)(static(2)))
    find_functions(stored, "Block")[0]["block_function_composite"]["root"] = stored["root"]
    with pytest.raises(FileFormatError, match="blocks"):
        C.load_model(encode_dictionary(stored))


def test_damage_gives_a_model_or_a_clean_error(saved_by_cntk):
    rng, refused = random.Random(0), 0
    for name in catalogue.MODELS:
        for damage in (damage_bytes, damage_structure) * 3:
            refused += 1
            with contextlib.suppress(FileFormatError):
                C.load_model(damage(saved_by_cntk[f"{name}.model"], rng))
                refused -= 1
    assert refused > len(catalogue.MODELS)
