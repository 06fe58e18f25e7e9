"""Version 1 files load with the names and values that CNTK 2.7 gives."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import cntk as C
from tests.formats import catalogue
from tests.formats.test_exchange import save_and_load
from tests.formats.test_onnx_export import run_exported
from tests.formats.v1 import legacy_models, networks
from tests.formats.v1.writer import NetworkWriter, pack

QUICK_NAMES = {"image_classifier_float32_10", "recurrence_float64_2", "losses_float32_14", "statistics_float32_10"}


def mark_slow_files(names):
    return [name if name in QUICK_NAMES else pytest.param(name, marks=pytest.mark.slow) for name in names]


def assert_recorded_values(model, expected):
    actual = legacy_models.evaluate_outputs(model)
    assert actual.keys() == expected.keys()
    catalogue.assert_equal_outputs([actual[name] for name in expected], list(expected.values()))


def test_names_shapes_and_orders_are_cntks_in_every_version(recorded_results):
    for name, data in networks.FILES.items():
        assert catalogue.names(C.load_model(data)) == recorded_results[name]["names"], name


@pytest.mark.parametrize("name", mark_slow_files([*networks.FILES, *legacy_models.MODELS]))
def test_values_are_cntks(name, v1_files, recorded_results):
    assert_recorded_values(C.load_model(v1_files[name]), recorded_results[name]["values"])


@pytest.mark.parametrize("name", mark_slow_files(networks.RESAVED_NAMES))
def test_version_2_copies_by_cntk_and_by_us_are_equivalent(name, recorded_archive, recorded_results):
    for model in (
        C.load_model(recorded_archive.read(f"{name}.model")),
        save_and_load(C.load_model(networks.FILES[name])),
    ):
        assert catalogue.names(model) == recorded_results[name]["names"]
        assert_recorded_values(model, recorded_results[name]["values"])


@pytest.mark.parametrize("name", mark_slow_files(["image_classifier_float32_10", "recurrence_float32_31"]))
def test_onnx_runtime_computes_the_recorded_values(name, recorded_results, tmp_path):
    model, path = C.load_model(networks.FILES[name]), tmp_path / "model.onnx"
    model.save(path)
    expected = [recorded_results[name]["values"][output.name] for output in model.outputs]
    catalogue.assert_equal_outputs(run_exported(model, path), expected)


def test_converted_nodes_keep_their_version_2_uids(v1_files):
    model = C.load_model(v1_files["perceptron"])
    uids = [model.arguments[0].uid, model.parameters[0].uid, model.find_by_name("output00").uid]
    assert [uid.rstrip("0123456789") for uid in uids] == ["Input", "Parameter", "Negate"]
    assert all(f"__v2libuid__{uid}__".encode("utf-16-le") in v1_files["perceptron"] for uid in uids)


def test_restore_takes_a_version_1_file(tmp_path):
    path = tmp_path / "model.dnn"
    path.write_bytes(networks.FILES["image_classifier_float32_10"])
    model = C.load_model(path, format=C.ModelFormat.CNTKv2)
    expected = model.W.value
    model.W.value = np.zeros_like(expected)
    model.restore(path)
    assert_array_equal(model.W.value, expected)


def test_flattened_weights_shared_by_consumers_stay_one_parameter():
    writer = NetworkWriter()
    x, weights = writer.add_input("x", [3, 2], "__noSequenceAxis"), writer.add_parameter("W", [4, 6])
    writer.add_times("first", weights, x)
    writer.add_times("second", weights, x)
    assert [parameter.shape for parameter in C.load_model(writer.serialize()).parameters] == [(2, 3, 4)]

    writer.add_times("third", weights, writer.add_input("y", [6], "__noSequenceAxis"))
    model, data = C.load_model(writer.serialize()), np.arange(6, dtype=np.float32)
    (parameter,) = model.parameters
    for value in model.eval({argument: data.reshape(1, *argument.shape) for argument in model.arguments}).values():
        assert_allclose(value[0], data @ parameter.value, rtol=1e-5)


def test_the_stored_shape_of_a_delay_starts_shape_inference_in_a_loop():
    writer = NetworkWriter()
    mixed = writer.add_times("mixed", writer.add_parameter("H", [3, 6]), writer.add_delay("previous", "state", [3, 2]))
    writer.groups["OutputNodes"] = [writer.add_node("Plus", "state", mixed, writer.add_input("x", [1, 2]))]
    model, sequence = C.load_model(writer.serialize()), np.float32([[[1], [2]], [[3], [4]]])
    state = np.full((2, 3), 0.25)
    for actual, x in zip(model.eval([sequence])[0], sequence, strict=True):
        state = np.tensordot(state, model.H.value) + x
        assert_allclose(actual, state, rtol=1e-5)


def test_input_flags_and_axes():
    writer = NetworkWriter()
    writer.add_node("Negate", "a", writer.add_input("default", [2], "*", multiplier=1))
    writer.add_node("Negate", "b", writer.add_input("named", [2], "words", "SparseInputValue"))
    default, named = C.load_model(writer.serialize()).arguments
    assert (default.needs_gradient, default.is_sparse, default.dynamic_axes[1].name) == (
        True,
        False,
        "defaultDynamicAxis",
    )
    assert (named.needs_gradient, named.is_sparse, named.dynamic_axes[1].name) == (False, True, "words")


@pytest.mark.parametrize("seed_layout", ["I", "Q"])
def test_version_16_seeds_have_either_width(seed_layout):
    writer = NetworkWriter(16)
    inner = writer.add_node("Dropout", "a", writer.add_input("x", [2]), payload=pack(seed_layout + "Q", 11, 0))
    writer.add_node("Dropout", "z", inner, payload=pack(seed_layout + "Q", 12, 0))
    model = C.load_model(writer.serialize())
    assert [model.find_by_name(name).attributes["rngSeed"] for name in "az"] == [11, 12]


@given(st.integers(1, 5), st.integers(1, 5), st.sampled_from([0, 0.3, 1]), st.sampled_from(["csc", "csr"]))
def test_sparse_matrices_become_dense(row_count, column_count, density, layout):
    matrix = scipy.sparse.random_array((row_count, column_count), density=density, format=layout, dtype="f", rng=0)
    body = pack("QQQ", matrix.nnz, column_count, row_count)
    if matrix.nnz:
        body += matrix.data.tobytes() + np.concatenate([matrix.indices, matrix.indptr]).astype("<i4").tobytes()
    writer = NetworkWriter()
    packed = writer.pack_matrix(body, b"s", {"csc": 6, "csr": 7}[layout])
    writer.add_node("Negate", "z", writer.add_parameter("W", matrix.shape, matrix=packed))
    assert_array_equal(C.load_model(writer.serialize()).W.value, matrix.toarray().T)


def test_attributes_of_ops_without_recorded_values(recorded_archive):
    loaded = C.load_model(recorded_archive.read("attribute_ops.dnn"))
    for expected in legacy_models.create_attribute_ops():
        actual = loaded.find_by_name(expected.name)
        assert (actual.attributes, actual.shape) == (expected.root_function.attributes, expected.shape)
