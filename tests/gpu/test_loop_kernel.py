"""The loop kernel matches the XLA back end: on a Hopper GPU, or else in Pallas's interpreter with race detection."""

import dataclasses
import functools
from unittest import mock

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import cntk_layers as C
from cntk_layers.backends.gpu.backend import GpuBackend
from cntk_layers.kernels.gpu.elementwise import ELEMENTWISE_RULES
from cntk_layers.kernels.gpu.grouping import group_sequences
from cntk_layers.kernels.gpu.target import SLOT_COUNT
from cntk_layers.kernels.rows.translation import UnsupportedError
from cntk_layers.layers import Recurrence
from cntk_layers.runtime.compile_options import get_compile_options
from tests.gpu.cells import INPUT_SIZE, KERNEL_BACKEND, LARGE_MODELS, MODELS, TARGET, build_recurrence
from tests.gpu.worker import (
    Worker,
    make_bounds,
    map_function,
    observe_call,
    record_fallbacks,
    run_model,
    run_without_cluster_barrier,
    sum_through_matmul,
)
from tests.kernels.test_loop import BINARY, FUNCTIONS, SPECIAL_VALUES, UNARY
from tests.support import BACKENDS, compute_values_and_gradients, mark_slow_except, ragged


@pytest.fixture(scope="module")
def worker():
    worker = Worker()
    yield worker
    worker.close()


def get_kernel_result(observation):
    assert observation.kernel_count and not observation.fallbacks and not observation.has_race
    return observation.result


def test_an_elementwise_cell_matches_xla():
    """Its thread blocks have no barrier, so it needs no worker."""
    assert_allclose(*get_kernel_result(observe_call(run_model, "elementwise")), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS if TARGET.is_interpreted else MODELS | LARGE_MODELS)
def test_values_and_gradients_match_xla(name, worker):
    actual, expected = get_kernel_result(worker.call(run_model, name))
    # On a GPU, the sequences are longer and the gradients are sums of many more terms.
    assert_allclose(actual, expected, rtol=1e-4, atol=1e-4 if TARGET.is_interpreted else 3e-5 * np.abs(expected).max())


@pytest.mark.slow
def test_default_precision_rounds_matmuls_to_tf32(worker):
    actual, expected = get_kernel_result(worker.call(run_model, "lstm_projected", "default"))
    assert 2e-5 < np.abs(actual - expected).max() < 2e-3 * np.abs(expected).max()


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_of_a_row_matches_jax(name, worker):
    for actual, expected in zip(*get_kernel_result(worker.call(map_function, name)), strict=True):
        assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("references", [UNARY, BINARY], ids=["unary", "binary"])
def test_elementwise_rules_are_accurate_and_propagate_infinity_and_nan(references):
    numbers = np.float32([*SPECIAL_VALUES, *np.linspace(-30, 30, 601), *np.geomspace(1e-8, 80, 100)])
    operands = [numbers] if references is UNARY else np.meshgrid(*[np.float32(SPECIAL_VALUES)] * 2)
    results = jax.jit(lambda *x: {name: ELEMENTWISE_RULES[name](*x) for name in references})(*operands)
    for name, reference in references.items():
        with np.errstate(all="ignore"):
            expected = reference(*np.float64(operands)).astype(np.float32)
        assert_allclose(results[name], expected, rtol=2e-5 if name == "pow" else 1e-6, atol=2e-38, err_msg=name)


@pytest.mark.parametrize("is_reversed", [False, True])
def test_each_sequence_runs_in_order_in_one_slot_with_little_padding(is_reversed):
    lengths = [200, 0, *np.random.default_rng(0).integers(0, 9, 40), 0]
    capacity = sum(lengths) + 5
    bounds = make_bounds(lengths, capacity)
    step_ranges, rows, positions = map(np.asarray, jax.jit(lambda: group_sequences(bounds, is_reversed))())
    assert rows.size <= capacity + SLOT_COUNT * 200 and (positions[-5:] >= rows.size).all()
    for start, length in zip(bounds.starts.tolist(), lengths, strict=True):
        if length:
            expected = np.arange(start, start + length)[:: -1 if is_reversed else 1]
            first_step, slot = divmod(positions[expected[0]], SLOT_COUNT)
            assert (rows[first_step : first_step + length, slot] == expected).all()
            assert any(first == first_step and count >= length for first, count in step_ranges)


def test_lengths_past_their_bound_cannot_take_the_kernel_out_of_its_arrays():
    groups = jax.jit(lambda: group_sequences(make_bounds([50] * 20, 1000)._replace(step_capacity=3), False))()
    assert (groups.step_ranges >= 0).all() and (groups.step_ranges.sum(1) <= len(groups.rows)).all()


@pytest.mark.slow
@pytest.mark.parametrize("size", [130, 512])
def test_a_cluster_keeps_nan_within_its_sequence_and_zeros_in_padding_rows(size, worker):
    rows = np.random.default_rng(0).standard_normal((7, size), np.float32)
    rows[0, 0] = np.nan
    sums = get_kernel_result(worker.call(sum_through_matmul, rows, [2, 3, 0, 1, *[0] * 8]))
    assert np.isnan(sums[1]).all()
    assert_allclose(sums[2:], [*rows[2:5].cumsum(0), rows[5], np.zeros(size)], atol=1e-5)


@pytest.mark.slow
def test_the_interpreter_finds_a_race_without_the_clusters_barrier(worker):
    observation = worker.call(run_without_cluster_barrier)
    # The interpreter's state is invalid after an error.
    worker.close()
    assert observation.result or observation.has_race


@pytest.mark.parametrize(
    "size, shared_memory_bytes, reason",
    [(513, 2**20, "a state has 513 elements, over 512"), (512, 2**16, "remain for the weights"), (512, 2**14, "needs")],
)
def test_a_loop_that_does_not_fit_is_refused(size, shared_memory_bytes, reason):
    target = dataclasses.replace(TARGET, shared_memory_bytes=shared_memory_bytes)
    with pytest.raises(UnsupportedError, match=reason):
        sum_through_matmul(np.ones((1, size), np.float32), [1], target)


def build_long_delay():
    x, state = C.sequence.input_variable(INPUT_SIZE, needs_gradient=True), C.placeholder(INPUT_SIZE)
    result = C.tanh(C.sequence.past_value(state, time_step=2) + x)
    return result.replace_placeholders({state: result.output}), {x: ragged([4, 3], INPUT_SIZE)}


def build_typed_recurrence(dtype):
    x = C.sequence.input_variable(INPUT_SIZE, dtype, needs_gradient=True)
    return Recurrence(lambda h, item: C.tanh(h + item))(x), {x: ragged([4, 3], INPUT_SIZE, dtype=dtype)}


UNSUPPORTED_MODELS = {
    "more than one time step": build_long_delay,
    "float16": functools.partial(build_typed_recurrence, np.float16),
    "float64": functools.partial(build_typed_recurrence, np.float64),
    "atan": lambda: build_recurrence(lambda h, x: C.atan(h + x)),
}


@pytest.mark.parametrize("reason", mark_slow_except(UNSUPPORTED_MODELS, "more than one time step"))
def test_an_unsupported_loop_falls_back_with_its_reason(reason):
    model, feeds = UNSUPPORTED_MODELS[reason]()
    with record_fallbacks() as fallbacks:
        actual = compute_values_and_gradients(model, feeds, KERNEL_BACKEND)
    assert reason in fallbacks[0]
    assert_allclose(actual, compute_values_and_gradients(model, feeds, BACKENDS["xla"]), rtol=1e-2, atol=1e-2)


@pytest.mark.slow
def test_another_device_falls_back_with_its_reason(monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: [mock.Mock(compute_capability="8.0", device_kind="A100")])
    with record_fallbacks() as fallbacks:
        compute_values_and_gradients(*build_typed_recurrence(np.float32), GpuBackend(uses_kernels=True))
    assert "compute capability 9.0, got A100" in fallbacks[0]


def test_kernels_are_off_by_default_and_part_of_the_compile_options(monkeypatch):
    monkeypatch.delenv("CNTK_LAYERS_GPU_KERNELS", raising=False)
    default = get_compile_options("gpu")
    monkeypatch.setenv("CNTK_LAYERS_GPU_KERNELS", "1")
    assert get_compile_options("gpu").backend.uses_kernels and not default.backend.uses_kernels
    assert get_compile_options("gpu") != default
    monkeypatch.setenv("CNTK_LAYERS_KERNELS", "0")
    assert get_compile_options("gpu") == default
