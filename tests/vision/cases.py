"""Graphs that both CNTK 2.7 and cntk_layers run. This file must stay valid Python 3.6."""

import numpy as np

import cntk as C
from cntk import layers as L


def image(*shape):
    return C.input_variable(shape, needs_gradient=True)


def steps(*shape):
    return C.sequence.input_variable(shape, needs_gradient=True)


def kernel(*shape):
    return C.parameter(shape)


def pool(kind, window, strides, pad, **options):
    return C.pooling(image(2, 7, 6), kind, window, strides, [pad], **options)


def unpooled(window, strides, pad):
    x = C.stop_gradient(image(2, 7, 6))
    return L.MaxUnpooling(window, strides, pad)(L.MaxPooling(window, strides, pad)(x) * 2, x)


def cropped(*stages):
    x = image(1, 21, 22)
    return C.crop_automatic(x, L.Sequential(list(stages))(x))


def cropped_by_ancestors():
    x, labels = image(1, 8, 8), image(1, 8, 8)
    enlarged = L.ConvolutionTranspose2D(4, 2, strides=2)(L.MaxPooling((2, 2), 2)(x))
    return C.crop_automatic_with_ancestors(enlarged, labels, x, labels)


def regions():
    x = image(3, 9, 9)
    corners = np.float32([[1, 1, 7, 9], [0, 3, 13, 16], [8, 8, 30, 30], [4, 4, 4, 5]])
    return C.roipooling(x, C.reconcile_dynamic_axes(C.constant(corners), x), C.MAX_POOLING, (2, 3), 0.5)


GROUPS = {
    "convolution": lambda: [
        L.Convolution((3, 2), 4, pad=True, strides=2, activation=C.relu)(image(3, 6, 7)),
        L.Convolution((1, 4), 2, pad=(True, True), strides=(3, 4))(image(2, 6, 8)),
        L.Convolution((3, 3), 2, pad=(False, True), bias=False)(image(2, 5, 4)),
        L.Convolution((3, 2))(image(2, 5, 4)),
        L.Convolution((3, 2), 3, reduction_rank=0)(image(5, 4)),
        L.Convolution1D(4, 3, pad=True, strides=3)(image(2, 12)),
        L.Convolution2D(4, 3)(image(2, 4, 4)),
        L.Convolution3D(2, 3, pad=True, strides=(1, 2, 1))(image(2, 3, 4, 3)),
    ],
    "convolution_op": lambda: [
        C.convolution(kernel(4, 3, 2, 2), image(3, 4, 5), strides=(3, 2, 1)),
        C.convolution(kernel(4, 3, 2, 2), image(3, 4, 5), strides=(2,), auto_padding=[False]),
        C.convolution(kernel(3, 2, 2), image(3, 4, 4), auto_padding=[False]),
        C.convolution(kernel(4, 2, 2), image(4, 5), auto_padding=[False], reduction_rank=0),
        C.convolution(kernel(2, 2), image(4, 5), auto_padding=[False], reduction_rank=0),
        C.convolution(kernel(6, 2, 3, 3), image(4, 5, 5), auto_padding=[False, True, True], groups=2),
    ],
    "transposed": lambda: [
        L.ConvolutionTranspose2D((3, 2), 2, strides=2)(image(3, 3, 4)),
        L.ConvolutionTranspose2D((3, 4), 2, strides=2, pad=True)(image(3, 3, 4)),
        L.ConvolutionTranspose2D((5, 4), 2, strides=(3, 4), pad=True, output_shape=(9, 16))(image(1, 3, 4)),
        L.ConvolutionTranspose2D(3, 2, strides=2, output_shape=(8, 9))(image(2, 3, 4)),
        L.ConvolutionTranspose1D(3, 2, strides=2, reduction_rank=0)(image(4)),
        L.ConvolutionTranspose3D(2, 2)(image(2, 2, 3, 2)),
        C.convolution_transpose(kernel(3, 2, 2, 2), image(3, 3, 3)),
        C.convolution_transpose(kernel(2, 2, 2), image(3, 3), auto_padding=[False], reduction_rank=0),
    ],
    "sequential": lambda: [
        L.Convolution((3, 2), 4, sequential=True, pad=True, strides=(1, 2))(steps(2, 5)),
        L.Convolution(4, 3, sequential=True, pad=True)(steps(2)),
        L.Convolution(2, 3, sequential=True)(steps(2)),
        L.Convolution((3, 2), sequential=True, reduction_rank=0)(steps(4)),
        L.SequentialConvolution((3, 2), 4, strides=(2, 1))(steps(3, 4)),
        L.SequentialConvolution(4, 3, pad=True, strides=2)(steps(2)),
        L.SequentialConvolution((2, 2), reduction_rank=0, pad=True)(steps(3)),
    ],
    "pooling": lambda: [
        pool(C.MAX_POOLING, (2, 2), (2, 2), False),
        pool(C.MAX_POOLING, (3, 3), (2,), True),
        pool(C.MAX_POOLING, (2, 3), (2, 2), False, ceil_out_dim=True),
        pool(C.MAX_POOLING, (3, 4), (4, 2), True, ceil_out_dim=True),
        pool(C.AVG_POOLING, (3, 2), (1, 3), True),
        pool(C.AVG_POOLING, (3, 3), (2, 2), True, include_pad=True),
        pool(C.AVG_POOLING, (2, 3), (2, 2), False, ceil_out_dim=True),
        pool(C.AVG_POOLING, (2, 3), (2, 2), False, ceil_out_dim=True, include_pad=True),
        L.MaxPooling((2, 2, 2), 2)(image(2, 4, 4, 5)),
        L.AveragePooling((3,), 2, True)(image(2, 7)),
        L.GlobalMaxPooling()(image(2, 3, 4)),
        L.GlobalAveragePooling()(image(2, 3, 4)),
        unpooled((2, 2), 2, False),
        unpooled((3, 3), 2, True),
    ],
    "normalization": lambda: [
        L.BatchNormalization(map_rank=1)(image(3, 4, 2)),
        L.BatchNormalization(epsilon=0.1)(image(3, 2)),
        L.LayerNormalization(epsilon=0.1)(image(3, 4)),
        C.local_response_normalization(image(5, 2, 2), 1, 2.0, 0.7, 0.75),
        C.mean_variance_normalization(image(2, 3, 2), 0.1),
        C.mean_variance_normalization(image(2, 3, 2), use_stats_across_channels=True, do_variance_scaling=False),
        C.image_scaler(image(2, 2, 3), 2.0, [1.0, -3.0]),
    ],
    "regions": lambda: [
        regions(),
        C.depth_to_space(image(8, 2, 3), 2),
        C.space_to_depth(image(2, 6, 3), 3),
        C.crop_manual(image(2, 5, 6), image(1, 2, 3), 1, 2),
        cropped(L.Convolution2D(4, 1), C.relu, L.AveragePooling((5, 3))),
        cropped(L.Convolution2D(7, 1), L.MaxPooling((3, 3), 3, True), L.ConvolutionTranspose2D(4, 1, strides=3)),
        cropped_by_ancestors(),
    ],
}


def run(group):
    """The values of a group's graphs in training mode, and the gradients of their sum, by name."""
    rng, graphs, feeds, named = np.random.RandomState(0), GROUPS[group](), {}, {}

    def draw(*shape):
        return rng.standard_normal(shape).astype(np.float32)

    terms = []
    for index, graph in enumerate(graphs):
        for position, parameter in enumerate(graph.parameters):
            parameter.value = draw(*parameter.shape)
            named[f"{index} parameter {position}"] = parameter
        for position, x in enumerate(graph.arguments):
            feeds[x] = [draw(n, *x.shape) for n in (6, 4, 5)] if len(x.dynamic_axes) > 1 else draw(3, *x.shape)
            named[f"{index} input {position}"] = x
        term = C.reduce_sum(graph * draw(*graph.shape))
        terms.append(C.sequence.reduce_sum(term) if len(graph.dynamic_axes) > 1 else term)
    outputs = [graph.output for graph in graphs]
    total = C.plus(*terms)
    both = C.combine([total.output] + outputs)
    state, values = both.forward(feeds, both.outputs, {total.output})
    gradients = both.backward(state, {total.output: np.ones(3, np.float32)}, set(named.values()))
    found = {name: gradients[variable] for name, variable in named.items()}
    found.update((f"{index} output", values[output]) for index, output in enumerate(outputs))
    return {
        f"{group} {name}": np.concatenate(value) if isinstance(value, list) else value for name, value in found.items()
    }
