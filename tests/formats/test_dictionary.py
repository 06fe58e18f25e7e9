import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import cntk as C
from cntk_layers.formats import dictionary
from cntk_layers.formats.dictionary import MAX_NESTING, NDShape, read_dictionary, write_dictionary
from cntk_layers.formats.errors import FileFormatError
from tests.formats.mutations import encode_dictionary

TENSORS = arrays(st.sampled_from(["f4", "f8", "f2", "i1", "i2"]), array_shapes(min_dims=0, min_side=0))
SCALARS = st.none() | st.booleans() | st.integers(-(2**31), 2**64 - 1) | st.floats() | st.text()
VALUES = st.recursive(SCALARS | TENSORS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner))


@given(st.dictionaries(st.text(), VALUES, min_size=1), st.booleans())
def test_values_survive(values, in_container):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dictionary, "MAX_MESSAGE_BYTES", 0 if in_container else 2**31)
        data = encode_dictionary(values)
    assert data.startswith(b"ktnc") == in_container
    np.testing.assert_equal(read_dictionary(data), values)


def test_shapes_axes_and_element_types_survive():
    values = {"shape": NDShape((3, -1)), "axes": [C.Axis(-2), C.Axis("words"), C.Axis.all_axes()]}
    loaded = read_dictionary(encode_dictionary({**values, "half": np.ones(5000, np.float16), "whole": np.arange(3)}))
    assert (loaded.pop("half").dtype, loaded.pop("whole").tolist()) == (np.float16, [0, 1, 2])
    assert loaded == values and isinstance(loaded["shape"], NDShape)


def nested(depth):
    return 1 if depth == 0 else {"a": nested(depth - 1)}


def test_the_limit_on_nesting_holds_both_ways(monkeypatch):
    assert read_dictionary(encode_dictionary(nested(MAX_NESTING))) == nested(MAX_NESTING)
    with pytest.raises(ValueError, match="nests more than"):
        encode_dictionary(nested(MAX_NESTING + 1))
    for depth in (MAX_NESTING + 1, 200):
        with monkeypatch.context() as patch:
            patch.setattr(dictionary, "MAX_NESTING", depth)
            data = encode_dictionary(nested(depth))
        with pytest.raises(FileFormatError):
            read_dictionary(data)


@pytest.mark.parametrize("value", [object(), {1: 2}, 2**64, np.array([2**60]), np.array(["a"])])
def test_a_value_that_cannot_be_stored_leaves_the_file_alone(value, tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    with pytest.raises((TypeError, ValueError), match=r"cannot store \['state'\]"):
        write_dictionary(tmp_path / "file", {"state": value})
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_tensor_cannot_claim_more_than_the_file_holds(monkeypatch):
    message = dictionary.get_message_class("Dictionary").FromString(encode_dictionary({"w": np.ones(2, np.float32)}))
    message.entries[0].value.tensor.shape.dims[0] = 2**50
    plain = message.SerializeToString()
    for data in (plain, b"ktnc" + struct.pack("<I", len(plain)) + plain + bytes(8)):
        with pytest.raises(FileFormatError, match="tensor of shape"):
            read_dictionary(data)
