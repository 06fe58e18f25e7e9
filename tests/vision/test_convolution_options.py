"""Options of the convolution ops that CNTK programs depend on."""

import numpy as np
import pytest

import cntk_layers as C


@pytest.mark.parametrize("input_shape", [(2, 5), (3, 4, 4)], ids=["1d", "2d"])
def test_convolution_with_one_filter_and_inferred_channels_has_one_output_channel(input_shape):
    """CNTK 2.7 gives shapes (1, 5) and (1, 4, 4)."""
    channel_count, *spatial_shape = input_shape
    kernel = C.parameter((1, C.InferredDimension, *[3] * len(spatial_shape)), init=1)
    model = C.convolution(kernel, C.input_variable(input_shape))
    assert model.shape == (1, *spatial_shape)
    assert model.eval(np.ones((1, *input_shape), np.float32)).max() == channel_count * 3 ** len(spatial_shape)


def test_auto_padding_attribute_has_same_axis_order_as_argument():
    kernel = C.parameter((5, 2, 3, 3), init=1)
    model = C.convolution(kernel, C.input_variable((2, 8, 9)), auto_padding=[False, True, True])
    assert model.root_function.attributes["autoPadding"] == [False, True, True]


def test_dilated_transposed_convolution_with_output_shape():
    generator = np.random.default_rng(0)
    kernel, images = generator.random((2, 3, 2, 2), np.float32), generator.random((1, 2, 4, 4), np.float32)
    model = C.convolution_transpose(
        C.constant(kernel),
        C.input_variable((2, 4, 4)),
        auto_padding=[False],
        dilation=(1, 2, 2),
        output_shape=(3, 6, 6),
    )
    expected = np.zeros((1, 3, 6, 6))
    for row, column in np.ndindex(2, 2):
        contribution = np.einsum("nchw,cf->nfhw", images, kernel[..., row, column])
        expected[..., 2 * row : 2 * row + 4, 2 * column : 2 * column + 4] += contribution
    np.testing.assert_allclose(model.eval(images), expected, atol=1e-5)
