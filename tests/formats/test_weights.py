import json
import struct

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from cntk_layers import Function
from cntk_layers.formats.errors import FileFormatError
from tests.formats import catalogue
from tests.formats.catalogue import L, static


def values(model):
    return {key: cell.value for key, cell in model.named_weights().items()}


def test_weights_move_between_models(tmp_path):
    source, target = catalogue.build("convolutional"), catalogue.MODELS["convolutional"]()
    source.save_weights(tmp_path / "weights")
    np.testing.assert_equal(safetensors.numpy.load_file(tmp_path / "weights"), values(source))
    assert {"conv.W", "norm.aggregate_variance", "Dense.b"} < set(values(source))
    target.load_weights(tmp_path / "weights")
    np.testing.assert_equal(values(target), values(source))


@pytest.mark.parametrize("name", catalogue.MODELS)
def test_every_parameter_has_one_key(name):
    model = catalogue.build(name)
    assert sum(cell.is_parameter for cell in model.named_weights().values()) == len(model.parameters)


def test_keys_pick_from_another_programs_file(tmp_path):
    model = L.Dense(2, name="out")(static(3))
    tensors = {"fc.weight": np.full((3, 2), 1.5, ml_dtypes.bfloat16), "fc.bias": np.ones(3), "unused": np.ones(1)}
    safetensors.numpy.save_file(tensors, tmp_path / "theirs")
    before = values(model)
    with pytest.raises(FileFormatError, match="theirs.*lacks 2 tensors, such as 'out.W'"):
        model.load_weights(tmp_path / "theirs")
    with pytest.raises(FileFormatError, match=r"'fc.bias' has shape \(3,\), but 'out.b' has \(2,\)"):
        model.load_weights(tmp_path / "theirs", {"out.W": "fc.weight", "out.b": "fc.bias"})
    np.testing.assert_equal(values(model), before)
    model.load_weights(tmp_path / "theirs", {"out.W": "fc.weight"})
    assert model.W.value.dtype == np.float32 and (model.W.value == 1.5).all()


def test_a_cut_file_is_named(tmp_path):
    model = L.Dense(2)(static(3))
    model.save_weights(tmp_path / "cut")
    (tmp_path / "cut").write_bytes((tmp_path / "cut").read_bytes()[:-3])
    with pytest.raises(FileFormatError, match="cut'.*cut short"):
        model.load_weights(tmp_path / "cut")


def write_tensor(path, dtype_name, data):
    header = json.dumps({"Dense.W": {"dtype": dtype_name, "shape": [2, 1], "data_offsets": [0, len(data)]}}).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + data)
    return path


@pytest.mark.parametrize(
    ("dtype_name", "data"), [("F8_E4M3", b"\x3c\xc0"), ("F8_E5M2", b"\x3e\xc0"), ("BF16", b"\xc0\x3f\x00\xc0")]
)
def test_narrow_floats_are_cast(tmp_path, dtype_name, data):
    model = L.Dense(1, bias=False)(static(2))
    model.load_weights(write_tensor(tmp_path / "model.safetensors", dtype_name, data))
    assert model.W.value.tolist() == [[1.5], [-2]]


def test_an_unsupported_element_type_is_named(tmp_path):
    with pytest.raises(FileFormatError, match="'Dense.W' has the unsupported element type F4"):
        L.Dense(1, bias=False)(static(2)).load_weights(write_tensor(tmp_path / "model.safetensors", "F4", b"\0"))


def test_a_changed_tensor_in_a_model_file_is_detected(tmp_path):
    L.Dense(1, init=1.5)(static(2)).save(tmp_path / "model")
    corrupt = (tmp_path / "model").read_bytes().replace(np.float32(1.5).tobytes(), np.float32(1.25).tobytes(), 1)
    with pytest.raises(FileFormatError, match="does not match its checksum"):
        Function.load(corrupt)
