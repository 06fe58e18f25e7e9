"""Ops from a library that the test compiles."""

import shutil
import subprocess

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import cntk_layers as C
from tests.support import ragged

# y = factor * (x . w), for each row of x.
SOURCE = """
#include "xla/ffi/api/ffi.h"
using namespace xla::ffi;
using In = Buffer<F32>;
using Out = ResultBuffer<F32>;

Error Forward(In x, In w, Out y, double factor) {
  size_t width = w.element_count();
  std::fill_n(y->typed_data(), y->element_count(), 0.f);
  for (size_t n = 0; n < x.element_count(); n++)
    y->typed_data()[n / width] += factor * x.typed_data()[n] * w.typed_data()[n % width];
  return Error::Success();
}

Error Backward(In x, In w, In dy, Out dx, Out dw, double factor) {
  size_t width = w.element_count();
  std::fill_n(dw->typed_data(), width, 0.f);
  for (size_t n = 0; n < x.element_count(); n++) {
    dx->typed_data()[n] = factor * dy.typed_data()[n / width] * w.typed_data()[n % width];
    dw->typed_data()[n % width] += factor * dy.typed_data()[n / width] * x.typed_data()[n];
  }
  return Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(dot, Forward, Ffi::Bind().Arg<In>().Arg<In>().Ret<In>().Attr<double>("factor"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    dot_backward, Backward, Ffi::Bind().Arg<In>().Arg<In>().Arg<In>().Ret<In>().Ret<In>().Attr<double>("factor"));
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_a_native_op_trains_in_and_out_of_loops_and_is_stored_by_id(tmp_path):
    command = ["c++", "-std=c++17", "-shared", "-fPIC", "-w", "-I", jax.ffi.include_dir(), "-x", "c++", "-"]
    subprocess.run([*command, "-o", tmp_path / "dot.so"], input=SOURCE, text=True, check=True)
    C.register_native_user_function("Dot", tmp_path / "dot", "dot", shape=lambda x, w, factor: 1)
    with pytest.raises(RuntimeError, match="exports no 'missing'"):
        C.register_native_user_function("Other", tmp_path / "dot", "missing")

    x, w = C.sequence.input_variable(2, needs_gradient=True), C.parameter(init=np.float32([0.5, -1]))
    data, results = ragged([3, 1, 4], 2), []

    def native(x):
        return C.native_user_function("Dot", [x, w], {"factor": 0.5})

    for op in (lambda x: 0.5 * C.reduce_sum(x * w, 0), native):
        model = op(x) * C.layers.Recurrence(lambda h, x, op=op: x * op(h + x))(x)
        gradients, values = model.grad(data, [x, w], [model])
        results.append(np.concatenate([*values, *gradients[x], [gradients[w]]]))
    assert_allclose(*results, rtol=1e-4, atol=1e-6)
    model.save(tmp_path / "model")
    assert_allclose(C.load_model(tmp_path / "model").eval(data)[0], values[0], rtol=1e-5)


def test_unknown_ops_and_libraries_are_named():
    with pytest.raises(ValueError, match="register_native_user_function"):
        C.native_user_function("Unknown", [C.input_variable(1)])
    with pytest.raises(RuntimeError, match="no_such_library"):
        C.register_native_user_function("Unknown", "no_such_library", "handler")
