"""Factorisation and binary convolution."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cntk as C
from cntk import layers as L
from cntk.contrib.netopt import custom_convolution_ops as quantizers
from cntk.contrib.netopt import factorization, quantization

VALUES = np.float32([[-2, -1, -0.5, 0, 0.3, 1, 1.5, 4]])


def draw(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def test_factoring_at_full_rank_keeps_the_function_and_the_activations():
    x = C.input_variable((2, 3))
    model = L.Sequential([L.Dense(5, C.relu, init_bias=0.2, name="first"), L.Dense((2, 2), C.tanh)])(x)
    factored = factorization.factor_dense(model, lambda W: min(W.shape))
    assert factored.first.op_name == "DenseFactored" and factored.first.W1.shape == (2, 3, 5)
    assert_allclose(factored.eval({x: draw(4, 2, 3)}), model.eval({x: draw(4, 2, 3)}), atol=1e-5)


def test_factoring_takes_a_filter_and_keeps_a_shared_layer_shared():
    x, shared = C.input_variable(6), L.Dense(6, name="shared")
    model = L.Dense(3)(shared(shared(x)))
    factored = factorization.factor_dense(model, lambda W: 2, lambda layer: layer.W.shape == (6, 6))
    shapes = {parameter.name: parameter.shape for parameter in factored.parameters if parameter.name != "b"}
    assert shapes == {"W": (6, 3), "W1": (6, 2), "W2": (2, 6)} and len(factored.parameters) == 5
    assert set(factored.parameters).isdisjoint(model.parameters)


def test_svd_leaves_only_the_smallest_singular_values_as_error():
    matrix = draw(7, 5)
    error = np.linalg.norm(matrix - np.dot(*factorization.svd_subprojection(matrix, 3)))
    assert_allclose(error, np.linalg.norm(np.linalg.svd(matrix)[1][3:]), rtol=1e-5)


def test_dense_factored():
    first, second, x = draw(4, 2), draw(2, 3), C.input_variable(4)
    model = factorization.dense_factored((2, 3), C.relu, {"W1": first, "W2": second}, init_bias=1)(x)
    assert_allclose(model.eval(draw(5, 4)), np.maximum(draw(5, 4) @ first @ second + 1, 0), atol=1e-5)


# Recorded from CNTK 2.7.
@pytest.mark.parametrize(
    ("bits", "expected", "passed"),
    [
        (None, [-1, -1, -1, -1, 1, 1, 1, 1], [0, 1, 1, 1, 1, 1, 0, 0]),
        (3, [-1.632, -0.943, -0.943, 0.1867, -0.1867, 0.943, 1.632, 2.7617], [1, 1, 1, 1, 1, 1, 1, 0]),
        ([0, 1, 1, 3, 2, 2, 2, 2], [0, -1.1857, -1.1857, 0, 0.1086, 0.1086, 2.2629, 2.2629], [0, 1, 1, 1, 1, 1, 1, 0]),
    ],
)
def test_quantizers(bits, expected, passed):
    x = C.input_variable(8, needs_gradient=True)
    graph = quantizers.CustomMultibit(x, bits) if bits else quantizers.CustomSign(x)
    user = C.user_function(quantizers.Multibit(x, bits) if bits else quantizers.pySign(x))
    for function in (graph, user):
        gradient, value = function.grad({x: VALUES}, [x], [function.output])
        assert_allclose(value, [expected], atol=1e-4)
        assert_array_equal(gradient, [passed])


def test_kernel_quantizers_scale_each_filter_and_survive_saving(tmp_path):
    kernel = C.parameter(init=VALUES.reshape(2, 1, 4))
    expected = [[[-0.875] * 4], [[1.7] * 4]]
    C.user_function(quantizers.MultibitKernel(kernel, 1)).save(tmp_path / "model")
    assert_allclose(C.load_model(tmp_path / "model").eval(), expected, rtol=1e-6)
    assert_allclose(quantizers.CustomMultibitKernel(kernel, 1).eval(), expected, rtol=1e-6)


def test_mean_bits_is_met():
    x = C.input_variable(100, needs_gradient=True)
    passed = quantizers.CustomMultibit(x, None, mean_bits=1.25).grad({x: np.full((1, 100), 1.5, np.float32)})
    assert passed.sum() == 25


def test_binary_convolution_has_the_values_and_gradients_of_its_quantizers():
    x = C.input_variable((3, 5, 4), needs_gradient=True)
    layer = quantization.binary_convolution((3, 2), 2, 3, C.normal(1), pad=True, strides=(2, 1))(x)
    quantized = quantizers.CustomMultibit(layer.filter, 1), quantizers.CustomMultibit(x, 1)
    plain = C.convolution(*quantized, strides=(2, 1), auto_padding=[False, True, True])
    actual, expected = (C.sin(f).grad({x: draw(2, 3, 5, 4)}, [x, layer.filter]) for f in (layer, plain))
    for variable in expected:
        assert_allclose(actual[variable], expected[variable], atol=1e-4)


@pytest.mark.parametrize("kernels", ["1", pytest.param("0", marks=pytest.mark.slow)])
def test_packed_inference_equals_the_simulation_exactly(kernels, monkeypatch, tmp_path):
    monkeypatch.setenv("CNTK_LAYERS_KERNELS", kernels)
    x, data = C.input_variable((3, 9, 8)), draw(3, 3, 9, 8)
    model = L.Sequential(
        [
            L.Convolution2D(1, 64, name="float"),
            L.Convolution2D(3, 40, C.tanh, pad=True, strides=(2, 1), init_bias=0.1, name=f"wide {kernels}"),
            L.Convolution2D((2, 3), 5, pad=(False, True), dilation=2),
        ]
    )(x)
    trained = []
    native = quantization.binarize_convolution(model, trained.append, lambda layer: layer.name != "float")
    native.save(tmp_path / "model")
    expected = trained[0].eval(data)
    assert_array_equal(native.eval(data), expected)
    assert_array_equal(C.load_model(tmp_path / "model").eval(data), expected)
    wide = [f.find_by_name(f"wide {kernels}") for f in (model, trained[0], native)]
    assert_array_equal(wide[0].W.value, wide[1].W.value)
    assert wide[0].W.value.nbytes == 32 * wide[2].bits.value.nbytes


def test_a_binary_layer_learns():
    x, data = C.input_variable((8, 3, 3)), draw(64, 8, 3, 3)
    student = quantization.binary_convolution(3, 1, 8, C.uniform(0.5, seed=1))(x)
    teacher = quantization.binary_convolution(3, 1, 8, C.uniform(0.5, seed=2))(x)
    trainer = C.Trainer(student, (C.squared_error(student, teacher), None), [C.sgd(student.parameters, 0.01)])
    losses = [trainer.train_minibatch({x: data}) and trainer.previous_minibatch_loss_average for _ in range(60)]
    assert min(losses[-10:]) < losses[0] / 4
