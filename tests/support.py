"""Helpers that tests in several directories share."""

import contextlib

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from cntk_layers.backends.cpu.backend import CpuBackend
from cntk_layers.backends.gpu.backend import GpuBackend
from cntk_layers.backends.xla.backend import XlaBackend
from cntk_layers.runtime.compile_options import override_settings

BACKENDS = {"xla": XlaBackend(), "cpu": CpuBackend(), "gpu": GpuBackend()}


@contextlib.contextmanager
def use_backend(backend):
    """The CPU back end runs on the CPU. The others run on the default device, whichever that is."""
    device = jax.default_device("cpu") if isinstance(backend, CpuBackend) else contextlib.nullcontext()
    with device, override_settings(backend):
        yield


def compute_values_and_gradients(model, feeds, backend):
    """A model's output, and the gradients of its inputs and parameters, as one vector."""
    leaves = [variable for variable in model.inputs if variable.needs_gradient]
    with use_backend(backend):
        gradients, values = model.grad(feeds, leaves, [model.output])
    gradients = [gradients[leaf] for leaf in leaves] if len(leaves) > 1 else gradients
    return np.concatenate(jax.tree.leaves([values, gradients]), axis=None)


def mark_slow_except(names, *quick_names):
    return [name if name in quick_names else pytest.param(name, marks=pytest.mark.slow) for name in names]


def ragged(lengths, shape, seed=0, dtype=np.float32):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal((n, *np.atleast_1d(shape))).astype(dtype) for n in lengths]


def assert_sequences_close(got, expected, atol=1e-5):
    assert [len(s) for s in got] == [len(s) for s in expected]
    assert_allclose(np.concatenate(got), np.concatenate(expected), atol=atol, rtol=1e-4)


def assert_parameter_gradients_match_differences(output, feeds, step=1e-6, rtol=1e-5):
    """Checks the gradient of a float64 output's sum along one random direction for each parameter."""
    rng = np.random.default_rng(0)
    parameters = output.parameters
    gradients = output.grad(feeds, parameters)
    gradients = gradients if len(parameters) > 1 else {parameters[0]: gradients}

    def total():
        result = output.eval(feeds)
        return sum(part.sum() for part in result) if isinstance(result, list) else result.sum()

    for parameter in parameters:
        start, direction = parameter.value, rng.standard_normal(parameter.shape)
        parameter.value = start + step * direction
        above = total()
        parameter.value = start - step * direction
        below = total()
        parameter.value = start
        expected = (above - below) / (2 * step)
        assert_allclose(
            (gradients[parameter] * direction).sum(), expected, rtol=rtol, atol=1e-7, err_msg=str(parameter)
        )


@contextlib.contextmanager
def record_compilations():
    """Yield a list that receives the name of each function that XLA compiles in the block."""
    names = []

    def record_event(event, _seconds, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
