"""What CNTK 2.7 cannot run on a CPU or gets wrong, against NumPy; and the errors."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import cntk as C
from cntk import layers as L
from tests.support import assert_parameter_gradients_match_differences, assert_sequences_close, ragged


def draw(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def correlate(kernel, x, stride=1, dilation=1, pad=False):
    """[filters, channels, k] over [channels, n], from the formulas in docs/convolution.md."""
    length, span = x.shape[1], (kernel.shape[2] - 1) * dilation + 1
    count = -(-length // stride) if pad else max((length - span) // stride + 1, 0)
    before = (span - 1) // 2 - (length - 1) % stride // 2 if pad else 0
    result = np.zeros((len(kernel), count))
    for index, tap in np.ndindex(count, kernel.shape[2]):
        if 0 <= (cell := index * stride - before + tap * dilation) < length:
            result[:, index] += kernel[:, :, tap] @ x[:, cell]
    return result


def test_dilation_groups_and_free_sizes():
    x = C.input_variable((4, C.FreeDimension))
    dilated = L.Convolution1D(3, 2, pad=True, strides=3, dilation=2)(x)
    grouped = L.Convolution(2, 6, groups=2)(x)
    assert dilated.shape == (2, C.FreeDimension) and grouped.W.shape == (6, 2, 2)
    for data in (draw(4, 9), draw(4, 2)):
        actual = C.combine([dilated, grouped]).eval({x: data[None]})
        halves = map(correlate, np.split(grouped.W.value, 2), np.split(data, 2))
        assert_allclose(actual[dilated.output][0], correlate(dilated.W.value, data, 3, 2, True), atol=1e-5)
        assert_allclose(actual[grouped.output][0], np.vstack(list(halves)), atol=1e-5)


def test_default_padding_leaves_the_channel_axis_alone():
    assert_allclose(
        C.convolution(draw(2, 3, 2), draw(3, 5)).eval(), correlate(draw(2, 3, 2), draw(3, 5), pad=True), atol=1e-5
    )


def test_a_single_filter_may_slide_along_the_first_axis_too():
    actual = C.convolution(np.ones((2, 3), np.float32), np.arange(8, dtype=np.float32).reshape(2, 4)).eval()
    assert_array_equal(actual, [[10, 18, 24, 18], [9, 15, 18, 13]])


def test_dilated_transpose_is_the_adjoint():
    kernel, x, y = draw(2, 3, 3), draw(3, 10), draw(2, 3)
    spread = C.convolution_transpose(kernel, y, 2, auto_padding=[False], dilation=2, output_shape=(3, 10)).eval()
    assert_allclose((spread * x).sum(), (correlate(kernel, x, 2, 2) * y).sum(), rtol=1e-5)


STEPS = C.sequence.input_variable(2)
OVER_STEPS = [
    (L.SequentialConvolution(4, 3, pad=True, strides=3)(STEPS), (3, 1, True)),
    (L.SequentialConvolution(2, 3, dilation=2)(STEPS), (1, 2, False)),
    (L.Convolution(3, 3, sequential=True, pad=True, dilation=2)(STEPS), (1, 2, True)),
    (L.Convolution(3, 3, sequential=True, strides=2)(STEPS), (2, 1, False)),
    (L.Convolution(3, 3, sequential=True)(STEPS), (1, 1, False)),
]
ALL_OVER_STEPS = C.combine([layer for layer, _ in OVER_STEPS])


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 7), min_size=1, max_size=4))
def test_a_sequence_is_convolved_as_if_it_were_alone(lengths):
    data = ragged(lengths, 2)
    actual = ALL_OVER_STEPS.eval({STEPS: data})
    for layer, options in OVER_STEPS:
        assert_sequences_close(actual[layer.output], [correlate(layer.W.value, steps.T, *options).T for steps in data])


def test_convolution_within_a_recurrence():
    with C.default_options(dtype=np.float64):
        x, mix = C.sequence.input_variable((2, 4)), L.Convolution1D(3, 2, pad=True)
        model = L.Recurrence(lambda h, v: C.tanh(mix(h) + v), initial_state=np.zeros((2, 4)))(x)
    assert_parameter_gradients_match_differences(model, {x: ragged([3, 2], (2, 4), dtype=np.float64)})


def test_gradients_of_unpooling_and_region_pooling():
    image, pooled = (C.parameter(init=draw(*shape).astype(np.float64)) for shape in ((2, 5, 6), (2, 3, 3)))
    unpooled = C.unpooling(pooled, image, C.MAX_UNPOOLING, (3, 3), 2, [True])
    regions = C.roipooling(image, [[0, 1, 4, 4], [-2, -2, 2, 9], [3, 3, 1, 1]], C.MAX_POOLING, (2, 3), 1)
    assert_parameter_gradients_match_differences(
        C.reduce_sum(C.sin(unpooled + image)) + C.reduce_sum(C.sin(regions)), {}
    )


def test_regions_are_clipped_to_the_image():
    actual = C.roipooling(np.arange(1, 10).reshape(1, 3, 3), [[-3, 0, 0, 1], [2, 2, 0, 0]], C.MAX_POOLING, (1, 2), 1)
    assert_array_equal(actual.eval().ravel(), [0, 4, 9, 9])


def test_bilinear_weights_interpolate():
    double = L.ConvolutionTranspose2D(4, 2, init=C.bilinear(4, 4), strides=2, bias=False)(C.input_variable((2, 3, 3)))
    ramp = np.float32([[[0, 4, 8]] * 3, [[1, 1, 1]] * 3])
    assert_allclose(double.eval(ramp[None])[0, :, 3, 2:6], [[1, 3, 5, 7], [1, 1, 1, 1]])


def test_kernels_start_with_the_fans_of_a_convolution():
    with C.default_options(init=C.he_uniform()):
        plain, transposed = (
            make(3, 40)(C.input_variable((20, 5, 5))) for make in (L.Convolution2D, L.ConvolutionTranspose2D)
        )
    assert_allclose([np.abs(f.W.value).max() for f in (plain, transposed)], np.sqrt([6 / 180, 6 / 360]), rtol=0.01)


def test_normalising_a_constant_sample_has_a_finite_gradient():
    x = C.input_variable((2, 2), needs_gradient=True)
    both = (L.LayerNormalization()(x) + C.mean_variance_normalization(x)) * draw(2, 2)
    assert np.isfinite(both.grad({x: np.ones((1, 2, 2), np.float32)}, [x])).all()


def reused(x):
    layer = L.Convolution2D(1, 2, name="stem")
    return layer(layer(x))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (L.Convolution2D(7, 2, pad=True, name="wide"), ValueError, "'wide'.*window of 7 does not fit"),
        (L.Convolution(3, 2), ValueError, "one entry for each axis after the channels"),
        (reused, ValueError, "'stem'.*takes 3 channels, but the input has 2"),
        (L.Convolution2D(1, 4, groups=2), RuntimeError, "groups=2 must divide"),
        (L.ConvolutionTranspose2D(3, 2, strides=2, output_shape=(15, 13)), ValueError, r"\(13, 13\) to \(14, 14\)"),
        (lambda x: C.pooling(x, C.MAX_POOLING, (1, 1), 4, ceil_out_dim=True), ValueError, "wholly outside"),
        (lambda x: L.MaxUnpooling((2, 2), 2)(x, x), ValueError, "use the window, strides and padding of the pooling"),
        (lambda x: L.Convolution2D(3, 2, strides=(1, 2, 3)), ValueError, "strides needs one value"),
        (lambda x: L.MaxPooling((2, 2), 0), ValueError, "strides must be one or more positive"),
        (lambda x: C.crop_manual(x, x, 1, 0), RuntimeError, "does not fit"),
        (lambda x: C.crop_automatic(x, L.MaxPooling((2, 2), 2)(x)).eval(draw(1, 3, 6, 6)), RuntimeError, "resolution"),
        (lambda x: C.depth_to_space(x, 2), RuntimeError, "must divide the 3 channels"),
    ],
)
def test_errors_name_the_cause(build, error, message):
    with pytest.raises(error, match=message):
        build(C.input_variable((3, 6, 6)))


@pytest.mark.parametrize("convolve", [C.convolution, C.convolution_transpose])
def test_only_the_channel_axis_may_be_unshared(convolve):
    kernel, image = draw(2, 2, 3, 3), draw(2, 5, 5)
    assert_array_equal(convolve(kernel, image, sharing=[False, True, True]).eval(), convolve(kernel, image).eval())
    for sharing in ([False], [False, True], [True, False, True]):
        with pytest.raises(NotImplementedError, match="sharing must be True"):
            convolve(kernel, image, sharing=sharing)


def test_a_kernel_without_a_filter_axis_must_be_shared_too():
    with pytest.raises(NotImplementedError, match="sharing must be True"):
        C.convolution(draw(2, 3, 3), draw(2, 5, 5), sharing=[True, False, True])
