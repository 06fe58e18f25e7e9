"""Blocks on sequences of `SIZE` features, each with a NumPy reference for one sequence."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import erf, expit

import cntk as C
from cntk import layers
from cntk import sequence as S

SIZE = 4


class Case(NamedTuple):
    create_layer: Callable
    #: (the steps of one sequence, the parameters' values by path) -> the expected output.
    compute_expected: Callable
    #: Whether it continues a sequence from the previous minibatch, and whether it also keeps the sequence axis.
    can_stream: bool = True
    can_decode: bool = True


def list_windows(x, size, stride=1, dilation=1, pad=False):
    """For each window, the (index in the window, step) pairs that lie inside the sequence."""
    span, length = (size - 1) * dilation + 1, len(x)
    if pad == "causal":
        starts = range(1 - span, length + 1 - span, stride)
    elif pad:
        starts = [center - (span - 1) // 2 for center in range((length - 1) % stride // 2, length, stride)]
    else:
        starts = range(0, length - span + 1, stride)
    steps = (enumerate(range(start, start + span, dilation)) for start in starts)
    return [[(index, step) for index, step in window if 0 <= step < length] for window in steps]


def pool(reduce, x, *window, **options):
    rows = [reduce([x[step] for _, step in each], axis=0) for each in list_windows(x, *window, **options)]
    return np.reshape(rows, (-1, *x.shape[1:]))


def convolve(x, kernel, bias, **options):
    filter_count, depth, size = kernel.shape
    group_of_filter = np.arange(filter_count) * (x.shape[1] // depth) // filter_count
    rows = [
        sum(((kernel[:, :, index] * x[step].reshape(-1, depth)[group_of_filter]).sum(1) for index, step in window), 0.0)
        + bias.ravel()
        for window in list_windows(x, size, **options)
    ]
    return np.reshape(rows, (-1, filter_count))


def normalize_rms(x, scale, epsilon):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * scale


def normalize_groups(samples, group_count, scale, bias):
    groups = samples.reshape(len(samples), group_count, np.prod(samples.shape[1:]) // group_count)
    normalized = (groups - groups.mean(-1, keepdims=True)) / np.sqrt(groups.var(-1, keepdims=True) + 1e-5)
    return (normalized.reshape(samples.shape).swapaxes(1, -1) * scale + bias).swapaxes(1, -1)


def scan_affine(decays, updates):
    states = np.array(updates)
    for step in range(1, len(states)):
        states[step] += decays[step] * states[step - 1]
    return states


def run_min_gru(x, weights):
    logits, candidates = np.split(x @ weights["W"] + weights["b"], 2, axis=-1)
    return scan_affine(1 - expit(logits), expit(logits) * candidates)


def run_mamba(x, weights):
    inner, gate = np.split(normalize_rms(x, weights["norm.scale"], 1e-5) @ weights["widen.W"], 2, axis=-1)
    inner = convolve(inner, weights["convolution.W"].T[:, None], weights["convolution.b"], pad="causal")
    inner *= expit(inner)
    step_inputs, B, readout = np.split(inner @ weights["scan.selection.W"], [1, 4], axis=-1)
    delta = np.logaddexp(0, step_inputs @ weights["scan.step.W"] + weights["scan.step.b"])[:, None]
    states = scan_affine(np.exp(-delta * np.exp(weights["scan.A_log"])), delta * B[..., None] * inner[:, None])
    outputs = np.einsum("tnd,tn->td", states, readout) + weights["scan.D"] * inner
    return x + (outputs * gate * expit(gate)) @ weights["narrow.W"]


def make_convolution_case(create_layer, can_decode=True, **options):
    return Case(create_layer, lambda x, weights: convolve(x, weights["W"], weights["b"], **options), True, can_decode)


def make_pooling_case(layer_type, size, stride, pad):
    reduce = np.max if layer_type is layers.MaxPooling else np.mean
    return Case(
        lambda: layer_type(size, stride, pad, sequential=True),
        lambda x, _: pool(reduce, x, size, stride, pad=pad),
        can_stream=pad is not True,
        can_decode=(stride, pad) == (1, "causal"),
    )


def create_recurrent_dropout():
    return layers.Recurrence(lambda h, x: C.tanh(S.dropout(h, 0.5) + x))


def run_tanh_recurrence(x, _):
    states = np.tanh(x)
    for step in range(1, len(x)):
        states[step] = np.tanh(states[step - 1] + x[step])
    return states


def create_tied_layers():
    embed = layers.Embedding(3)
    return layers.Sequential([embed, C.tanh, layers.Unembedding(embed, bias=True)])


CASES = {
    "erf": Case(lambda: C.erf, lambda x, _: erf(x)),
    "gelu": Case(lambda: C.gelu, lambda x, _: x * (1 + erf(x / np.sqrt(2))) / 2),
    "tanh gelu": Case(
        lambda: lambda x: C.gelu(x, approximate=True),
        lambda x, _: x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2,
    ),
    "silu": Case(lambda: C.silu, lambda x, _: x * expit(x)),
    "rms normalization": Case(layers.RMSNormalization, lambda x, weights: normalize_rms(x, weights["scale"], 1e-6)),
    "group normalization": Case(
        lambda: layers.GroupNormalization(2), lambda x, weights: normalize_groups(x, 2, **weights)
    ),
    "length": Case(lambda: S.length, lambda x, _: len(x), False, False),
    "mean": Case(lambda: S.reduce_mean, lambda x, _: x.sum(0) / max(len(x), 1), False, False),
    "cumsum": Case(lambda: S.cumsum, lambda x, _: x.cumsum(0)),
    "reverse": Case(lambda: lambda x: S.reverse(x) - 2 * x, lambda x, _: x[::-1] - 2 * x, False, False),
    "max pooling": make_pooling_case(layers.MaxPooling, 3, 2, False),
    "padded max pooling": make_pooling_case(layers.MaxPooling, 4, 3, True),
    "causal max pooling": make_pooling_case(layers.MaxPooling, 6, 1, "causal"),
    "average pooling": make_pooling_case(layers.AveragePooling, 2, 2, False),
    "padded average pooling": make_pooling_case(layers.AveragePooling, 5, 1, True),
    "causal average pooling": make_pooling_case(layers.AveragePooling, 3, 3, "causal"),
    "causal convolution": make_convolution_case(
        lambda: layers.SequentialConvolution(3, 5, pad="causal", dilation=2), pad="causal", dilation=2
    ),
    "causal depthwise convolution": make_convolution_case(
        lambda: layers.Convolution(2, SIZE, sequential=True, pad="causal", groups=SIZE), pad="causal"
    ),
    "causal strided convolution": make_convolution_case(
        lambda: layers.SequentialConvolution(3, 2, pad="causal", strides=2, groups=2), False, pad="causal", stride=2
    ),
    "dropout": Case(lambda: layers.Dropout(0.5, per_sequence=True), lambda x, _: x),
    "recurrent dropout": Case(create_recurrent_dropout, run_tanh_recurrence),
    "tied embeddings": Case(
        create_tied_layers, lambda x, weights: np.tanh(x @ weights["E"]) @ weights["E"].T + weights["b"]
    ),
    "min gru": Case(lambda: layers.Recurrence(layers.MinGRU(3)), run_min_gru),
    "mamba": Case(lambda: layers.MambaBlock(SIZE, state_size=3), run_mamba),
}
