"""The models of the inference benchmark in cntk_layers."""

import tempfile

import inference_models as sizes
import jax
import numpy as np
from inference_models import Predictor, Weights

import cntk as C


def apply_dense(weights: Weights, x: C.Function, size: int) -> C.Function:
    matrix, bias = weights.draw_dense(x.shape[0], size)
    return C.layers.Dense(size, init=matrix.T, init_bias=bias)(x)


def embed_words(weights: Weights, size: int) -> C.Function:
    words = C.sequence.input_variable(sizes.WORD_COUNT, is_sparse=True)
    return C.layers.Embedding(size, init=weights.draw_array(sizes.WORD_COUNT, size))(words)


def build_mlp(weights: Weights) -> C.Function:
    x = C.input_variable(sizes.MLP_SIZES[0])
    for size in sizes.MLP_SIZES[1:-1]:
        x = C.relu(apply_dense(weights, x, size))
    return apply_dense(weights, x, sizes.MLP_SIZES[-1])


def build_lstm(weights: Weights) -> C.Function:
    cell, size = C.layers.LSTM(sizes.STATE_SIZE), sizes.STATE_SIZE
    states = C.layers.Recurrence(cell)(embed_words(weights, sizes.EMBEDDING_SIZE))
    cell_weights = *weights.draw_dense(sizes.EMBEDDING_SIZE, 4 * size), weights.draw_array(4 * size, size)
    # The weights have PyTorch's order of gates.
    order = np.arange(4 * size).reshape(4, size)[[0, 2, 1, 3]].ravel()
    states.W.value, states.b.value, states.H.value = (array[order].T for array in cell_weights)
    return apply_dense(weights, states, sizes.TAG_COUNT)


def build_transformer(weights: Weights) -> C.Function:
    x, size = embed_words(weights, sizes.MODEL_SIZE), sizes.MODEL_SIZE
    for _ in range(sizes.BLOCK_COUNT):
        block = C.layers.TransformerBlock(size, sizes.HEAD_COUNT, sizes.HIDDEN_SIZE, epsilon_in_variance=True)
        x = block(x)
        for name in "query", "key", "value", "merge", "widen", "narrow":
            dense = block.find_by_name(name, depth=-1)
            matrix, dense.b.value = weights.draw_dense(*dense.W.shape)
            dense.W.value = matrix.T
    return apply_dense(weights, x, sizes.TAG_COUNT)


def build_resnet18(weights: Weights) -> C.Function:
    def convolve(x: C.Function, filter_count: int, window: int, stride: int) -> C.Function:
        filters = C.parameter(init=weights.draw_array(filter_count, x.shape[0], window, window))
        x = C.convolution(filters, x, strides=(x.shape[0], stride, stride), auto_padding=[False, True, True])
        scale, bias, mean, variance = weights.draw_normalization(filter_count)
        parameters = C.parameter(init=scale), C.parameter(init=bias), C.constant(mean), C.constant(variance)
        return C.batch_normalization(x, *parameters, spatial=True)

    x = C.relu(convolve(C.input_variable((3, 224, 224)), 64, 7, 2))
    x = C.layers.MaxPooling((3, 3), strides=2, pad=True)(x)
    for filter_count, stride in sizes.RESNET_BLOCKS:
        y = convolve(C.relu(convolve(x, filter_count, 3, stride)), filter_count, 3, 1)
        x = C.relu(y + (convolve(x, filter_count, 1, stride) if stride > 1 else x))
    return apply_dense(weights, C.reshape(C.layers.GlobalAveragePooling()(x), -1), sizes.CLASS_COUNT)


BUILDERS = {"mlp": build_mlp, "lstm": build_lstm, "transformer": build_transformer, "resnet18": build_resnet18}


def create_predictor(model: str, mode: str) -> Predictor:
    """`mode` is "built", "loaded" for a model from a file, or "synchronous" for JAX without its dispatch thread."""
    jax.config.update("jax_cpu_enable_async_dispatch", mode != "synchronous")
    function = BUILDERS[model](Weights())
    if mode == "loaded":
        with tempfile.TemporaryDirectory() as directory:
            function.save(f"{directory}/model")
            function = C.load_model(f"{directory}/model")
    if function.arguments[0].is_sparse:
        return lambda ids: function.eval(C.Value.one_hot(ids.tolist(), sizes.WORD_COUNT))
    return function.eval
