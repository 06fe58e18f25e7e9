"""Whatever `save` accepts, `load_model` opens."""

import contextlib
import functools
import subprocess
import sys

import jax
import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cntk as C
from cntk import layers
from cntk_layers.formats.dictionary import read_dictionary
from cntk_layers.formats.errors import FileFormatError
from tests.formats.catalogue import static
from tests.formats.mutations import encode_dictionary

clip_to_unit = C.jax_op(functools.partial(jax.numpy.clip, min=0, max=1))


def test_saved_jax_op_loads_in_the_same_process_or_is_refused_on_save(tmp_path):
    model = layers.Dense(2, C.jax_op(jax.nn.gelu))(C.input_variable(2))
    path = tmp_path / "classifier.model"
    with contextlib.suppress(ValueError):
        model.save(path)
    if path.exists():
        data = np.ones((1, 2), np.float32)
        np.testing.assert_allclose(C.load_model(path).eval(data), model.eval(data))


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_activations_and_module_level_ops_load_in_another_process(tmp_path):
    clip_to_unit(C.jax_op(jax.nn.relu6)(static(2)) - 5.5).save(tmp_path / "model")
    program = f"import sys, cntk, {__name__}; print(cntk.load_model(sys.argv[1]).eval([[1, 9]]).tolist())"
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path / "model"], text=True) == "[[0.0, 0.5]]\n"


def test_anonymous_ops_load_in_this_process_and_warn_about_others(tmp_path):
    def create_op(factor):
        return C.jax_op(lambda x, *, padding: jax.numpy.pad(x * factor, padding))

    model = create_op(2)(create_op(3)(static(1), padding=((1, 0),)), padding=((0, 1),))
    with pytest.warns(UserWarning, match="only this process can load .* module-level name"):
        model.save(tmp_path / "model")
    assert C.load_model(tmp_path / "model").eval([[1]]).tolist() == [[0, 6, 0]]


def test_a_user_function_without_deserialize_loads_in_this_process(tmp_path):
    class Offset(C.UserFunction):
        def __init__(self, x, offset):
            super().__init__([x], name="shift")
            self.offset = offset

        def infer_outputs(self):
            return [C.output_variable(self.inputs[0].shape, np.float32, self.inputs[0].dynamic_axes)]

        def forward(self, x, device=None, outputs_to_retain=None):
            return None, x + self.offset

    with pytest.warns(UserWarning, match="'shift'.*static deserialize"):
        C.user_function(Offset(static(2), 5)).save(tmp_path / "model")
    loaded = C.load_model(tmp_path / "model")
    assert (loaded.name, loaded.eval([[1, 2]]).tolist()) == ("shift", [[6, 7]])


def test_a_file_cannot_name_a_function_that_the_program_has_not_made_an_op(tmp_path):
    C.jax_op(jax.nn.relu6)(static(2)).save(tmp_path / "model")
    stored = read_dictionary(tmp_path / "model")
    stored["primitive_functions"][0]["user_defined_state"].update({"module": "jax.numpy", "class": "cumsum"})
    with pytest.raises(FileFormatError, match="'cumsum' of module 'jax.numpy'"):
        C.load_model(encode_dictionary(stored))


def test_a_negative_seed_is_stored(tmp_path):
    C.dropout(static(2), 0.5, seed=-1).save(tmp_path / "model")
    assert C.load_model(tmp_path / "model").root_function.attributes["rngSeed"] == -1


def test_a_graph_beyond_the_loaders_limits_is_refused_on_save(tmp_path):
    with pytest.raises(ValueError, match="cannot save .*model'.*more than 32 axes"):
        C.relu(static((1,) * 33)).save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_onnx_suffix_selects_the_onnx_format(tmp_path):
    model, path = layers.Dense(1)(C.input_variable(2)), tmp_path / "classifier.onnx"
    model.save(path)
    onnx.checker.check_model(path)
    assert C.load_model(path).shape == (1,)


@pytest.mark.parametrize(("file_name", "format"), [("a.onnx", C.ModelFormat.CNTKv2), ("a.model", C.ModelFormat.ONNX)])
def test_an_explicit_format_overrides_the_suffix_and_loading_goes_by_the_contents(file_name, format, tmp_path):
    model, path = layers.Dense(1)(C.input_variable(2)), tmp_path / file_name
    expected = model.W.value
    model.save(path, format)
    for source in (path, path.read_bytes()):
        assert_array_equal(C.load_model(source).W.value, expected)
    model.W.value = expected + 1
    model.restore(path)
    assert_allclose(model.W.value, expected)
    with pytest.raises(FileFormatError, match="ONNX"):
        C.load_model(path, format=C.ModelFormat(1 - format.value))
