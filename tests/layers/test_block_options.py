"""Shapes, options and errors of the blocks in `modern_blocks.py`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import cntk as C
from cntk import layers
from cntk import sequence as S
from tests.formats.onnx_runtime import randomize_parameters
from tests.formats.test_exchange import save_and_load
from tests.layers.modern_blocks import convolve, normalize_groups, normalize_rms, pool
from tests.ops.checks import assert_values, normal
from tests.support import assert_sequences_close, ragged

PADDINGS = st.sampled_from([False, True, "causal"])


def test_normalizations_of_images():
    x, images = C.input_variable((6, 2, 3)), normal(2, 6, 2, 3, dtype=np.float32)
    group, rms = (randomize_parameters(layer(x)) for layer in (layers.GroupNormalization(3), layers.RMSNormalization()))
    free_size = group.clone("share", {x: (free := C.input_variable((6, C.FreeDimension, C.FreeDimension)))})
    expected = normalize_groups(images, 3, group.scale.value, group.bias.value)
    cases = [(group, expected), (free_size, expected), (rms, normalize_rms(images, rms.scale.value, 1e-6))]
    assert_values(cases, {x: images, free: images}, rtol=1e-5)


@pytest.mark.slow
@given(size=st.integers(1, 7), stride=st.integers(1, 5), pad=PADDINGS, is_max=st.booleans())
def test_pooling_windows(size, stride, pad, is_max):
    layer = (layers.MaxPooling if is_max else layers.AveragePooling)(size, stride, pad, sequential=True)
    sequences = ragged(range(10), 2)
    expected = [pool(np.max if is_max else np.mean, steps, size, stride, pad=pad) for steps in sequences]
    assert_sequences_close(layer(S.input_variable(2)).eval(sequences), expected)


@pytest.mark.slow
@settings(max_examples=20)
@given(
    size=st.integers(1, 4),
    stride=st.integers(1, 3),
    dilation=st.integers(1, 3),
    pad=PADDINGS,
    groups=st.sampled_from([1, 2, 4]),
    layer_type=st.sampled_from([layers.SequentialConvolution, layers.Convolution]),
)
def test_convolution_windows(size, stride, dilation, pad, groups, layer_type):
    options = {"sequential": True} if layer_type is layers.Convolution else {}
    layer = layer_type(size, 4, pad=pad, strides=stride, dilation=dilation, groups=groups, **options)
    model, sequences = randomize_parameters(layer(S.input_variable(4))), ragged([0, 1, 5, 12], 4)
    weights = model.W.value, model.b.value
    expected = [convolve(steps, *weights, stride=stride, dilation=dilation, pad=pad) for steps in sequences]
    assert_sequences_close(model.eval(sequences), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer_type", "options"),
    [
        (layers.MaxPooling, {"strides": (3, 2), "pad": True}),
        (layers.AveragePooling, {"strides": (4, 1), "pad": (True, False)}),
    ],
)
def test_sequential_pooling_equals_pooling_a_static_axis(layer_type, options):
    (steps,) = ragged([12], (2, 5))
    expected = layer_type((4, 3), **options)(C.input_variable((2, 12, 5))).eval([steps.swapaxes(0, 1)])
    (actual,) = layer_type((4, 3), **options, sequential=True)(S.input_variable((2, 5))).eval([steps])
    assert_allclose(actual.swapaxes(0, 1), expected[0], atol=1e-6)


def test_max_pooling_propagates_nan():
    model = layers.MaxPooling(2, sequential=True, pad="causal")(S.input_variable(()))
    assert_array_equal(model.eval([[1, np.nan, 3, 2]])[0], [1, np.nan, np.nan, 3])


def test_a_static_axis_can_be_causal():
    model = layers.Convolution1D(3, 2, pad="causal", dilation=2, strides=2)(C.input_variable((4, 7)))
    (steps,), weights = ragged([7], 4), (randomize_parameters(model).W.value, model.b.value)
    assert_allclose(
        model.eval([steps.T])[0].T, convolve(steps, *weights, stride=2, dilation=2, pad="causal"), atol=1e-6
    )


@pytest.mark.parametrize(("pad", "width"), [("causal", 6), (("causal", True), 6), (("causal", False), 4)])
def test_causal_convolution_keeps_the_sequence_axis(pad, width):
    x = S.input_variable((2, 6))
    model = layers.SequentialConvolution((3, 3), 5, pad=pad)(x)
    assert (model.shape, model.dynamic_axes) == ((5, width), x.dynamic_axes)


def test_reverse_and_mean_take_sparse_steps():
    x = S.input_variable(3, is_sparse=True)
    reversed_ids, mean = C.times(S.reverse(x), [[0], [1], [2]]), S.reduce_mean(x)
    results = C.combine(reversed_ids, mean).eval(C.Value.one_hot([[0, 2, 2, 1]], 3))
    assert S.reverse(x).output.is_sparse
    assert_array_equal(results[reversed_ids.output][0].ravel(), [1, 2, 2, 0])
    assert_array_equal(results[mean.output], [[0.25, 0.25, 0.5]])


def test_long_sequences_are_counted_in_float16():
    x = S.input_variable((), np.float16)
    model = C.splice(S.length(x), S.reduce_mean(x), S.first(S.reverse(x)))
    assert_array_equal(model.eval([np.float16([3] * 4094 + [1, 5])]), [[4096, 3, 5]])


def create_tied_model():
    embed = layers.Embedding(2, name="embed")
    return layers.Sequential([embed, layers.Unembedding(embed)])(S.input_variable(3, is_sparse=True))


def test_a_tied_table_gets_the_gradients_of_both_layers():
    model, tokens = create_tied_model(), [2, 2]
    table, loss = model.embed.E.value, C.reduce_sum(model)
    C.Trainer(model, loss, C.sgd(model.parameters, 1)).train_minibatch(C.Value.one_hot([tokens], 3))
    gradient = table[2] + np.outer([0, 0, 1], table.sum(0))
    assert_allclose(model.embed.E.value, table - gradient, atol=1e-6)


def test_files_and_clones_hold_a_tied_table_once(tmp_path):
    model, restored = create_tied_model(), create_tied_model()
    model.save_weights(tmp_path / "weights.safetensors")
    restored.load_weights(tmp_path / "weights.safetensors")
    for copy in (restored, save_and_load(model), model.clone("clone")):
        assert list(copy.named_weights()) == ["embed.E"]
        assert_array_equal(copy.embed.E.value, model.embed.E.value)


@pytest.mark.parametrize(("approximate", "expected"), [("none", 0.8413447), ("tanh", 0.8411920)])
def test_gelu_takes_pytorchs_option_values(approximate, expected):
    assert C.gelu([1], approximate).eval().item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("bias", [False, True])
def test_a_transformer_blocks_bias_option_overrides_the_default(bias):
    with C.default_options(bias=not bias):
        block = layers.TransformerBlock(4, 2, cross=True, gated=True, bias=bias)
    names = [parameter.name for parameter in block.parameters]
    assert (names.count("W"), names.count("b")) == (11, 11 * bias)


def test_the_losses_module_has_ctc_loss():
    assert C.losses.ctc_loss is C.ctc_loss


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: C.gelu([1], "sigmoid"), "approximate must be True, False, 'tanh' or 'none'"),
        (lambda: layers.RMSNormalization(8), r"Write RMSNormalization\(\); as given, 8 would be its epsilon"),
        (lambda: layers.GroupNormalization(2, 8), r"Write GroupNormalization\(2\); as given, 8 would be its epsilon"),
        (lambda: layers.MultiHeadAttention(8, 2, 0.1), "causal must be True or False, got 0.1"),
        (lambda: layers.TransformerBlock(8, 2, 16, 0.1), "causal must be True or False, got 0.1"),
        (lambda: layers.TransformerBlock(8, 2, rotary=500), "rotary must be True or False, got 500"),
        (lambda: layers.GroupNormalization(0), "num_groups must be a positive integer, got 0"),
        (lambda: layers.GroupNormalization(4)(C.input_variable((6, 2))), "GroupNormalization.* 6 elements"),
        (lambda: layers.MambaBlock(4, state_size=0), "state_size must be a positive integer, got 0"),
        (lambda: layers.Unembedding(layers.Dense(2)), "takes the Embedding layer"),
        (lambda: layers.SequentialConvolution(3, 2, pad="same"), "padding is True or False, got 'same'"),
        (lambda: layers.Convolution((3, 3), 2, pad=(True, "causal")), "only the first filter axis"),
        (lambda: layers.ConvolutionTranspose(3, 2, pad="causal"), "got 'causal'"),
        (lambda: layers.MaxPooling(3, pad="causal"), "sequential=True"),
        (lambda: layers.MaxPooling(0, sequential=True), "filter_shape must be"),
        (lambda: C.convolution([[[1]]], [[1]], auto_padding="causal"), "got 'causal'"),
        (lambda: S.dropout(S.input_variable(1), 1), "dropout_rate must be"),
        (lambda: S.reverse(C.input_variable(1)), "no sequence axis"),
        (lambda: S.cumsum(C.input_variable(1)), "CumSum.*needs a sequence"),
        (lambda: S.length(C.input_variable(1)), "no sequence axis"),
    ],
)
def test_bad_options_are_named(build, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        build()
