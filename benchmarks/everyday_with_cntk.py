"""The everyday workloads in cntk_layers."""

from collections.abc import Callable

import everyday_workloads as everyday
import optax
from workloads import Workload

import cntk as C
from cntk import layers


def build_text_model(model: str, sizes: tuple[int, ...]) -> C.Function:
    vocabulary_size, width, hidden_size, class_count = *sizes[:2], *sizes[-2:]
    x = layers.Embedding(width)(C.sequence.input_variable(vocabulary_size, is_sparse=True))
    dropout = layers.Dropout(everyday.DROPOUT_RATE)
    if model == "adamtagger":
        x = dropout(layers.Recurrence(layers.LSTM(hidden_size))(dropout(x)))
    elif model == "classifier":
        x = dropout(layers.Fold(layers.LSTM(hidden_size))(x))
    elif model == "textconv":
        filters = [layers.SequentialConvolution(n, hidden_size, C.relu, pad=True) for n in everyday.FILTER_SIZES]
        x = dropout(C.splice(*(C.sequence.reduce_max(convolve(x)) for convolve in filters)))
    else:
        x = layers.PositionalEmbedding(width, 100)(x)
        for _ in range(everyday.BLOCK_COUNT):
            x = layers.TransformerBlock(width, everyday.HEAD_COUNT, dropout_rate=everyday.DROPOUT_RATE)(x)
    return layers.Dense(class_count)(x)


def build_separable_model(sizes: tuple[int, ...]) -> C.Function:
    def convolve(x: C.Function | C.Variable, size: int, width: int, stride: int = 1, groups: int = 1) -> C.Function:
        convolution = layers.Convolution2D(size, width, pad=True, strides=stride, bias=False, groups=groups)
        return C.relu(layers.BatchNormalization(map_rank=1)(convolution(x)))

    x = convolve(C.input_variable((3, 32, 32)), 3, sizes[0])
    for index, (width, next_width) in enumerate(zip(sizes, sizes[1:-1], strict=False)):
        x = convolve(convolve(x, 3, width, 2 - index % 2, width), 1, next_width)
    return layers.Dense(sizes[-1])(layers.GlobalAveragePooling()(x))


def build_loss(model: str, sizes: tuple[int, ...]) -> tuple[C.Function, C.Variable, C.Function]:
    """The output, the labels' input and the loss."""
    if model == "ctc":
        frames, labels = C.sequence.input_variable(sizes[0]), C.sequence.input_variable((), sequence_axis=C.Axis("y"))
        logits = layers.Dense(sizes[-1])(layers.Bidirectional(layers.LSTM(sizes[1]))(frames))
        return logits, labels, C.ctc_loss(logits, labels)
    if model == "transposed":
        x, targets = C.input_variable((sizes[0], 4, 4)), C.input_variable((3, 32, 32))
        for width in sizes[1:]:
            activation, shape = C.tanh if width == sizes[-1] else C.relu, (2 * x.shape[-1],) * 2
            x = layers.ConvolutionTranspose2D(4, width, activation, pad=True, strides=2, output_shape=shape)(x)
        return x, targets, C.squared_error(x, targets)
    logits = build_separable_model(sizes) if model == "separable" else build_text_model(model, sizes)
    labels = C.input_variable(sizes[-1], is_sparse=True, dynamic_axes=logits.dynamic_axes)
    return logits, labels, C.cross_entropy_with_softmax(logits, labels)


def prepare(workload: Workload, mode: str, gpu: bool) -> Callable[[int], float]:
    """A function that trains on the first minibatches, and waits for the last loss."""
    C.set_mixed_precision(mode == "bfloat16")
    output, labels, loss = build_loss(workload.model, workload.sizes)
    optimizer = optax.adam(everyday.LEARNING_RATE)
    if workload.model in ("adamtagger", "ctc"):
        optimizer = optax.chain(optax.clip_by_global_norm(everyday.MAX_GRADIENT_NORM), optimizer)
    trainer = C.Trainer(output, (loss, None), optimizer)
    feeds = [{output.arguments[0]: x, labels: y} for x, y in everyday.draw_minibatches(workload)]

    def run_steps(count: int) -> float:
        for minibatch in feeds[:count]:
            trainer.train_minibatch(minibatch)
        return trainer.previous_minibatch_loss_average

    return run_steps
