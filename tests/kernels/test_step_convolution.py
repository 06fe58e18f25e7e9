"""Convolution along sequences, and its maximum over time, against XLA's code."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import cntk as C
from cntk import layers
from cntk import sequence as S
from cntk_layers.backends.cpu import sequential_convolution
from cntk_layers.backends.cpu.backend import CpuBackend
from tests.formats.onnx_runtime import randomize_parameters
from tests.kernels.support import AVX2, AVX512
from tests.support import BACKENDS, assert_sequences_close, compute_values_and_gradients, ragged, use_backend

CHANNEL_COUNT, FILTER_COUNT = 19, 21


@pytest.fixture(autouse=True, scope="module")
def take_small_convolutions():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sequential_convolution, "MIN_WEIGHT_COUNT", 0)
        yield


def create_input(**options):
    return S.input_variable(CHANNEL_COUNT, needs_gradient=True, **options)


def create_convolution(size, keeps_axis, **options):
    if keeps_axis:
        return layers.Convolution(size, FILTER_COUNT, sequential=True, **options)
    return layers.SequentialConvolution(size, FILTER_COUNT, **options)


def assert_matches_xla(model, sequences, target=None):
    # The sine gives each element another cotangent. The maximum of an empty sequence is -inf.
    loss = C.sin(C.element_max(randomize_parameters(model), -99))
    actual = compute_values_and_gradients(loss, sequences, CpuBackend(target=target))
    assert_allclose(actual, compute_values_and_gradients(loss, sequences, BACKENDS["xla"]), rtol=1e-3, atol=2e-4)


@pytest.mark.slow
@settings(max_examples=10)
@given(
    size=st.integers(2, 4),
    strides=st.integers(1, 3),
    dilation=st.integers(1, 2),
    pad=st.booleans(),
    keeps_axis=st.booleans(),
    activation=st.sampled_from([None, C.relu, C.tanh, C.square]),
    bias=st.booleans(),
    reduce=st.sampled_from([S.reduce_max, S.reduce_max, C.alias]),
    target=st.sampled_from([AVX2, AVX512]),
)
def test_random_windows(size, keeps_axis, reduce, target, **options):
    model = reduce(create_convolution(size, keeps_axis, **options)(create_input()))
    assert_matches_xla(model, ragged([7, 0, 1, 12, 3], CHANNEL_COUNT), target)


@pytest.mark.slow
def test_many_bands_of_rows(traced_kernels):
    model = create_convolution(3, False, pad=True)(create_input())
    assert_matches_xla(model, ragged([500, 330], CHANNEL_COUNT), AVX2)
    assert {"StepConvolution", "StepFilterGradient"} <= set(traced_kernels)


@pytest.mark.parametrize("keeps_axis", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_every_tied_window_gets_the_gradient_of_the_maximum(keeps_axis, traced_kernels):
    model = S.reduce_max(create_convolution(3, keeps_axis, activation=C.relu)(create_input()))
    repeated, short = ragged([4, 2], CHANNEL_COUNT)
    assert_matches_xla(model, [np.tile(repeated, (3, 1)), short, repeated])
    assert "MaximumGradient" in traced_kernels and "StepFilterGradient" not in traced_kernels


@pytest.mark.slow
def test_a_convolution_may_feed_a_maximum_and_other_ops_on_nested_sequences():
    convolved = create_convolution(3, True, pad=True)(create_input(nested=True))
    model = S.reduce_sum(S.reduce_max(convolved) + S.reduce_mean(convolved))
    assert_matches_xla(model, [ragged([3, 0, 5], CHANNEL_COUNT), ragged([1], CHANNEL_COUNT, seed=1)])


@pytest.mark.slow
def test_sequences_continue_or_refuse_as_with_xla():
    x, sequences = create_input(), ragged([9], CHANNEL_COUNT)
    model = create_convolution(3, False, strides=2)(x)
    with use_backend(BACKENDS["cpu"]):
        first, state = model.eval_chunk([sequences[0][:4]])
        second, _ = model.eval_chunk([sequences[0][4:]], state)
        assert_sequences_close([np.concatenate([*first, *second])], model.eval(sequences))
        with pytest.raises(RuntimeError, match="Convolution.*sequence 0 continues"):
            create_convolution(3, True, pad=True)(x).eval((sequences, [False]))
