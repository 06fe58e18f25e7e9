"""The workloads as CNTK programs. The same file runs on cntk_layers and, under Python 3.6, on the original."""

from typing import Any, Callable, List, Tuple

import numpy as np
import workloads

import cntk as C
from cntk.layers import (
    GRU,
    LSTM,
    AttentionModel,
    BatchNormalization,
    Convolution2D,
    Dense,
    Embedding,
    GlobalAveragePooling,
    LayerNormalization,
    MaxPooling,
    Recurrence,
    Sequential,
)


def normalised_lstm(size: int) -> Any:
    from_input, from_state, normalise = Dense(4 * size), Dense(4 * size, bias=False), LayerNormalization()

    def step(h: Any, c: Any, x: Any) -> Any:
        gates = normalise(from_input(x) + from_state(h))
        write, candidate, forget, read = (gates[n * size : (n + 1) * size] for n in range(4))
        c = C.sigmoid(forget) * c + C.sigmoid(write) * C.tanh(candidate)
        return C.sigmoid(read) * C.tanh(c), c

    return step


def convnet(x: Any, narrow: int, wide: int, classes: int) -> Any:
    def convolutions(channels: int, count: int) -> List[Any]:
        return [Convolution2D((3, 3), channels, activation=C.relu, pad=True) for _ in range(count)]

    pool = MaxPooling((2, 2), strides=2)
    layers = convolutions(narrow, 2) + [pool] + convolutions(wide, 2) + [pool] + convolutions(wide, 3)
    return Sequential(layers + [pool, Dense(classes)])(x)


def resnet20(x: Any, *sizes: int) -> Any:
    def convolve(x: Any, channels: int, size: int = 3, stride: int = 1) -> Any:
        y = Convolution2D((size, size), channels, pad=True, strides=stride, bias=False)(x)
        return BatchNormalization(map_rank=1, use_cntk_engine=True)(y)

    x = C.relu(convolve(x, sizes[0]))
    for stage, channels in enumerate(sizes[:-1]):
        for block in range(3):
            stride = 2 if stage and not block else 1
            shortcut = convolve(x, channels, 1, 2) if stride == 2 else x
            x = C.relu(shortcut + convolve(C.relu(convolve(x, channels, 3, stride)), channels))
    return Dense(sizes[-1])(GlobalAveragePooling()(x))


def seq2seq(x: Any, y: Any, embedding: int, hidden: int, classes: int) -> Any:
    encode, embed = Sequential([Embedding(embedding), Recurrence(LSTM(hidden))]), Embedding(embedding)
    attention, cell = AttentionModel(hidden // 2, enable_self_stabilization=False), LSTM(hidden)

    # The original lets a step read the encoder only inside a Function, and takes annotations there for types.
    @C.Function
    def decode(history, source):
        encoded = encode(source)

        @C.Function
        def step(h, c, previous):
            return cell(h, c, C.splice(previous, attention(encoded, h)))

        return Recurrence(step)(history)

    return Dense(classes)(decode(C.sequence.past_value(embed(y)), x))


def build(model: str, sizes: Tuple[int, ...]) -> Tuple[Any, Any, Any]:
    """(input, label, scores)"""
    if model in workloads.SEQUENCE_MODELS:
        x = C.sequence.input_variable(sizes[0], is_sparse=True)
        axis = C.Axis("target") if model == "seq2seq" else C.Axis.default_dynamic_axis()
        y = C.sequence.input_variable(sizes[-1], is_sparse=True, sequence_axis=axis)
        if model == "seq2seq":
            return x, y, seq2seq(x, y, *sizes[1:])
        h = Embedding(sizes[1])(x)
        for size in sizes[2:-1]:
            cell = {"gru": GRU, "normlstm": normalised_lstm}.get(model, LSTM)
            forwards = Recurrence(cell(size))(h)
            h = C.splice(forwards, Recurrence(cell(size), go_backwards=True)(h)) if model == "bitagger" else forwards
        return x, y, Dense(sizes[-1])(h)
    y = C.input_variable(sizes[-1], is_sparse=True)
    if model in workloads.IMAGE_MODELS:
        x = C.input_variable((3, 32, 32))
        return x, y, (convnet if model == "convnet" else resnet20)(x, *sizes)  # type: ignore[operator]
    x = C.input_variable(sizes[0], is_sparse=model == "embedding")
    activation = C.sigmoid if model == "wide" else C.relu
    hidden = [Embedding(size) if model == "embedding" else Dense(size, activation) for size in sizes[1:-1]]
    return x, y, Sequential(hidden + [Dense(sizes[-1])])(x)


def make_trainer(workload: workloads.Workload) -> Tuple[Any, List[Any]]:
    """The Trainer, and the feeds of each minibatch."""
    x, y, scores = build(workload.model, workload.sizes)
    learner = C.sgd(scores.parameters, C.learning_parameter_schedule_per_sample(workloads.RATE))
    trainer = C.Trainer(scores, (C.cross_entropy_with_softmax(scores, y), None), [learner])

    def feed(variable: Any, data: Any) -> Any:
        if not variable.is_sparse:
            return data
        return C.Value.one_hot([np.atleast_1d(ids).tolist() for ids in data], variable.shape[0])

    feeds = [{x: feed(x, inputs), y: feed(y, labels)} for inputs, labels in workloads.minibatches(workload)]
    return trainer, feeds


def prepare(workload: workloads.Workload, mode: str, gpu: bool) -> Callable[[int], float]:
    """A function that trains on the first minibatches, and waits for the last loss."""
    if mode == "bfloat16":
        C.set_mixed_precision(True)
    trainer, feeds = make_trainer(workload)

    def run_steps(count: int) -> float:
        for minibatch in feeds[:count]:
            trainer.train_minibatch(minibatch)
        return trainer.previous_minibatch_loss_average

    return run_steps
