"""A NaN or an infinity stays in its own sample, sequence, convolution group and table row."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cntk_layers as C
from cntk_layers.backends.cpu.geometry import get_geometry
from cntk_layers.kernels.cpu.lookup import gather_rows
from cntk_layers.kernels.cpu.matmul.dense import multiply_rows
from cntk_layers.kernels.cpu.vision.convolution import convolve
from cntk_layers.ops.nn.windows import Window
from tests.kernels.support import AVX2, AVX512, draw_normal
from tests.support import BACKENDS, ragged, use_backend

NON_FINITE_VALUES = np.nan, np.inf


def replace_elements(array, index, value):
    array = array.copy()
    array[index] = value
    return array


def assert_isolated(actual, expected, affected_index):
    """Outside `affected_index`, `actual` equals `expected` exactly. Inside it, some element is not finite."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert np.isfinite(expected).all() and not np.isfinite(actual[affected_index]).all()
    assert_array_equal(replace_elements(actual, affected_index, 0), replace_elements(expected, affected_index, 0))


def compile_vjp(function):
    """(cotangent, *operands) -> (result, *the cotangents of the operands)."""

    @jax.jit
    def compute_vjp(cotangent, *operands):
        result, vjp_function = jax.vjp(function, *operands)
        return result, *vjp_function(cotangent)

    return compute_vjp


@pytest.mark.parametrize(
    ("target", "group_count", "group_shape", "stride"),
    [
        pytest.param(AVX512, 12, (1, 1), 2, id="depthwise"),
        pytest.param(AVX2, 2, (5, 7), 1, id="padded groups"),
        pytest.param(AVX2, 8, (2, 4), 2, id="small groups", marks=pytest.mark.slow),
        pytest.param(AVX2, 1, (16, 16), 1, id="winograd", marks=pytest.mark.slow),
    ],
)
def test_convolution_isolates_images_and_groups(target, group_count, group_shape, stride):
    (group_channels, group_filters), windows = group_shape, [Window(3, stride, auto_padding=True)] * 2
    geometry = get_geometry(7, (group_count * group_channels, 9, 9), group_count * group_filters, windows)
    geometry = geometry._replace(group_count=group_count)
    compute_vjp = compile_vjp(lambda images, filters: convolve(target, geometry, False, images, filters, None))
    cotangent, images, filters = (
        draw_normal(*shape) for shape in (geometry.output_shape, geometry.input_shape, geometry.filter_shape)
    )
    expected = compute_vjp(cotangent, images, filters)
    # The last group of image 1.
    inputs, outputs = np.s_[1, ..., -group_channels:], np.s_[1, ..., -group_filters:]
    for value in NON_FINITE_VALUES:
        actual = compute_vjp(
            replace_elements(cotangent, outputs, value), replace_elements(images, inputs, value), filters
        )
        for arguments in zip(actual, expected, (outputs, inputs, np.s_[-group_filters:]), strict=True):
            assert_isolated(*arguments)


def test_matmul_isolates_rows():
    compute_vjp = compile_vjp(functools.partial(multiply_rows, AVX512, 37))
    cotangent, rows, weight = draw_normal(40, 45), draw_normal(40, 21), draw_normal(21, 45)
    expected = compute_vjp(cotangent, rows, weight)
    for value in NON_FINITE_VALUES:
        actual = compute_vjp(replace_elements(cotangent, 9, value), replace_elements(rows, 9, value), weight)
        assert_isolated(actual[0], expected[0], 9)
        assert_isolated(actual[1], expected[1], 9)


def test_lookup_isolates_table_rows_and_clips_indices():
    table, indices = replace_elements(draw_normal(50, 40), [0, 8], np.nan), np.int32([7, 9, 8, 49, 50, 1] * 100)
    assert_array_equal(gather_rows(AVX2, table, indices), table[np.minimum(indices, 49)])


@pytest.mark.parametrize(
    ("layer", "kernel_name"),
    [
        (lambda x: C.layers.Recurrence(C.layers.LSTM(9))(x), "LoopKernel"),
        (lambda x: C.layers.MultiHeadAttention(12, 2)(x), "AttentionBackward"),
    ],
    ids=["recurrence", "attention"],
)
def test_kernel_isolates_sequences(layer, kernel_name, traced_kernels):
    x = C.sequence.input_variable(12, needs_gradient=True)
    model, sequences = C.sin(layer(x)), ragged([3, 60, 1, 7, 2], 12)
    with use_backend(BACKENDS["cpu"]):
        expected = model.grad({x: sequences}, [x], [model.output])
        assert kernel_name in traced_kernels
        for index in range(len(sequences)):
            corrupted = replace_elements(sequences, index, sequences[index] * NON_FINITE_VALUES[index % 2])
            for actual_sequences, expected_sequences in zip(
                model.grad({x: corrupted}, [x], [model.output]), expected, strict=True
            ):
                affected_rows = np.repeat(np.arange(len(sequences)) == index, list(map(len, sequences)))
                assert_isolated(np.concatenate(actual_sequences), np.concatenate(expected_sequences), affected_rows)
