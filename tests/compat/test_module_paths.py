"""The modules and star imports that CNTK programs use."""

import builtins
import importlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cntk
import cntk_layers as C
from cntk_layers.compat.paths import ALIASES, EXPORTS


def import_wildcard(module):
    namespace = {}
    exec(f"from {module} import *", namespace)
    del namespace["__builtins__"]
    return namespace


@pytest.mark.parametrize("path", [*ALIASES, *EXPORTS, "contrib.crosstalk.crosstalk_cntk"])
def test_both_names_give_one_module(path):
    assert importlib.import_module(f"cntk.{path}") is importlib.import_module(f"cntk_layers.{path}")
    assert import_wildcard(f"cntk.{path}")


def test_names_that_are_both_a_module_and_something_else():
    from cntk.default_options import default_options
    from cntk.layers.sequence import _santize_step_function
    from cntk.train.training_session import training_session

    assert cntk is C and C.default_options is default_options and C.train.training_session is training_session
    assert C.layers.sequence is C.sequence is C.ops.sequence and callable(_santize_step_function)


def test_wildcard_imports_bring_cntks_names_and_none_of_our_structure():
    top, layers, ops = import_wildcard("cntk"), import_wildcard("cntk.layers"), import_wildcard("cntk.ops")
    assert {"np", "io", "Trainer", "sgd", "cpu", "glorot_uniform", "sequence", "logging", "Value"} <= top.keys()
    assert {"Dense", "Tensor", "default_options", "splice", "placeholder", "Function", "np", "C"} <= layers.keys()
    assert {"input_variable", "combine", "load_model", "relu", "sequence", "Axis"} <= ops.keys()
    for names in (top, layers, ops):
        assert not names.keys() & {"graph", "values", "compiler", "readers", "formats", "linear", "vision", "user"}
    assert top["uniform"] is C.initializer.uniform is not C.random.uniform
    assert top.keys() & vars(builtins).keys() == {"abs", "eval", "input", "pow", "round", "slice", "sum"}


def test_implemented_names_are_reachable_wherever_cntk_exposes_them():
    recorded = json.loads(Path(__file__).with_name("module_names.json").read_text())
    exposed = [
        (importlib.import_module(path), path, name) for path, names in recorded.items() for name in names.split()
    ]
    implemented = {name for module, _, name in exposed if hasattr(module, name)}
    missing = [(path, name) for module, path, name in exposed if name in implemented and not hasattr(module, name)]
    assert missing == [("cntk.internal.utils", "eval")]  # A helper of CNTK's own tests, not the module `cntk.eval`.


def test_wildcard_imports_export_the_modules_that_cntk_exported():
    expected = {
        "cntk.train.training_session": {"sys"},
        "cntk.train": {"sys"},
        "cntk.debugging": {"sys"},
        "cntk.logging": {"os", "sys", "time"},
        "cntk.io": {"np"},
        "cntk.learners": {"np"},
        "cntk.losses": {"np"},
    }
    assert {path: names & import_wildcard(path).keys() for path, names in expected.items()} == expected


def test_notebook_device_helper_is_importable(monkeypatch):
    previous_device = C.use_default_device()
    monkeypatch.setenv("TEST_DEVICE", "cpu")
    importlib.import_module("cntk.tests.test_utils")
    C.tests.test_utils.set_device_from_pytest_env()
    device = C.use_default_device()
    C.try_set_default_device(previous_device)
    assert device == C.cpu()
    monkeypatch.setenv("TEST_DEVICE", "tpu")
    with pytest.raises(ValueError, match="TEST_DEVICE"):
        C.tests.test_utils.set_device_from_pytest_env()


def test_typemap_decorator_is_exported_at_the_top_level():
    @C.typemap
    def double_input(x):
        return 2 * x

    assert double_input(C.constant(3.0)).eval() == 6


def test_native_module_is_an_attribute_of_the_package():
    assert C._cntk_py.set_fixed_random_seed is C.cntk_py.set_fixed_random_seed


def test_argument_helpers_give_cntks_results():
    internal, x = C.internal, C.sequence.input_variable(3, name="x")
    assert internal.sanitize_axis_list([0, -1, C.Axis(1)]) == [C.Axis(-1), C.Axis(0), C.Axis(-2)]
    assert internal.sanitize_axis(None) == C.Axis.all_static_axes()
    assert internal.sanitize_dynamic_axes(x.dynamic_axes) == x.dynamic_axes[::-1]
    assert [internal.sanitize_dtype_cntk(d) for d in (np.float32, "double", np.float16, None)] == [1, 2, 4, 0]
    assert internal.sanitize_value((2,), 3, np.float32, None).asarray().tolist() == [3, 3]
    assert internal.sanitize_var_map([x], {"x": [np.ones((2, 3))]})[x].shape == (1, 2, 3)
    assert internal.map_function_arguments([1, 2], {"a": 1, "b": 2}, 5, b=6) == {1: 5, 2: 6}
    assert (internal.sanitize_range(3), internal._pad_to_shape((3, 3), 2, "strides")) == ((3, 3), (2, 2))


def test_old_names_point_to_new_ones():
    with pytest.raises(AttributeError, match="sequence.past_value"):
        _ = C.past_value
    with pytest.raises(AttributeError, match="use save"):
        _ = (C.constant(1) + 1).save_model


def test_a_fresh_import_is_light():
    script = (
        "import sys, _cntk_py, cntk; assert _cntk_py is cntk.cntk_py;"
        "print(*sorted({'scipy', 'numba', 'torch', 'cv2', 'onnx', 'pdb'} & set(sys.modules)))"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=Path(cntk.__file__).parents[1], capture_output=True)
    assert (result.returncode, result.stdout.strip()) == (0, b"")


def test_classes_expose_functions_under_cntks_names():
    assert C.DeviceDescriptor.cpu_device() == C.cpu() and C.DeviceDescriptor.all_devices() == C.all_devices()
    assert C.input_variable(3, name="x").as_string() == "Input('x', [#], [3])"
    assert C.parameter(2, init=3).get_value().asarray().tolist() == [3, 3]


def test_no_path_hides_a_module_that_has_source():
    package_directory = Path(C.__file__).parent
    sources = {path: package_directory.joinpath(*path.split(".")).with_suffix(".py") for path in EXPORTS}
    existing = {path: str(source) for path, source in sources.items() if source.exists()}
    assert {path: getattr(sys.modules[f"cntk_layers.{path}"], "__file__", None) for path in existing} == existing
