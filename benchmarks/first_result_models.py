"""The models and loops of `first_result.py`."""

import functools
from collections.abc import Callable

import numpy as np
import optax

import cntk as C
from cntk.layers import (
    LSTM,
    BatchNormalization,
    Convolution2D,
    Dense,
    Embedding,
    GlobalAveragePooling,
    MaxPooling,
    PositionalEncoding,
    Recurrence,
    Sequential,
    TransformerBlock,
)

#: The scores, the label variable and one minibatch.
type Problem = tuple[C.Function, C.Variable, dict[C.Variable, object]]

_random = np.random.default_rng(0)


def build_token_problem(layers: list[C.Function], word_count: int, tag_count: int, lengths: list[int]) -> Problem:
    words, tags = (C.sequence.input_variable(count, is_sparse=True) for count in (word_count, tag_count))
    feeds = {v: [_random.integers(v.shape[0], size=length).tolist() for length in lengths] for v in (words, tags)}
    return Sequential([*layers, Dense(tag_count)])(words), tags, feeds


def build_tagger() -> Problem:
    return build_token_problem([Embedding(150), Recurrence(LSTM(300))], 943, 129, [12, 9, 14, 11, 13, 10])


def build_transformer(block_count: int) -> Problem:
    blocks = [TransformerBlock(128, 4, 512, causal=True, dropout_rate=0.1) for _ in range(block_count)]
    return build_token_problem([Embedding(128), PositionalEncoding(128), *blocks], 1000, 1000, list(range(16, 48, 4)))


def build_classifier(compute_features: Callable, shape: tuple[int, ...], sample_count: int) -> Problem:
    x, label = C.input_variable(shape), C.input_variable(10)
    labels = np.eye(10, dtype=np.float32)[_random.integers(10, size=sample_count)]
    return Dense(10)(compute_features(x)), label, {x: _random.random((sample_count, *shape), np.float32), label: labels}


def build_residual_dense(block_count: int) -> Problem:
    def compute_features(x: C.Variable) -> C.Function:
        for _ in range(block_count):
            x = x + 0.1 * Dense(128, C.relu)(x)
        return x

    return build_classifier(compute_features, (128,), 64)


def convolve(x: C.Function, channels: int, size: int = 3, stride: int = 1) -> C.Function:
    y = Convolution2D((size, size), channels, pad=True, strides=stride, bias=False)(x)
    return BatchNormalization(map_rank=1)(y)


def build_resnet56() -> Problem:
    def compute_features(x: C.Variable) -> C.Function:
        x = C.relu(convolve(x, 16))
        for stage, channels in enumerate((16, 32, 64)):
            for block in range(9):
                stride = 2 if stage and not block else 1
                shortcut = convolve(x, channels, 1, 2) if stride == 2 else x
                x = C.relu(shortcut + convolve(C.relu(convolve(x, channels, 3, stride)), channels))
        return GlobalAveragePooling()(x)

    return build_classifier(compute_features, (3, 32, 32), 16)


def build_resnet50() -> Problem:
    def compute_features(x: C.Variable) -> C.Function:
        x = MaxPooling((3, 3), strides=2, pad=True)(C.relu(convolve(x, 64, 7, 2)))
        for stage, block_count in enumerate((3, 4, 6, 3)):
            for block in range(block_count):
                channels, stride = 64 * 2**stage, 2 if stage and not block else 1
                shortcut = x if block else convolve(x, 4 * channels, 1, stride)
                x = C.relu(convolve(C.relu(convolve(x, channels, 1)), channels, 3, stride))
                x = C.relu(shortcut + convolve(x, 4 * channels, 1))
        return GlobalAveragePooling()(x)

    return build_classifier(compute_features, (3, 224, 224), 2)


MODELS: dict[str, Callable[[], Problem]] = {
    "tagger": build_tagger,
    "transformer6": functools.partial(build_transformer, 6),
    "dense50": functools.partial(build_residual_dense, 50),
    "resnet56": build_resnet56,
    "dense500": functools.partial(build_residual_dense, 500),
    "transformer12": functools.partial(build_transformer, 12),
    "resnet50": build_resnet50,
}


def create_adam(parameters: list[C.Parameter], rate: float = 0.001) -> C.Learner:
    return C.adam(parameters, rate, 0.9)


def create_trainer(problem: Problem, create_learner: Callable = create_adam) -> C.Trainer:
    scores, label, _ = problem
    criteria = C.cross_entropy_with_softmax(scores, label), C.classification_error(scores, label)
    return C.Trainer(scores, criteria, create_learner(scores.parameters))


def run_step(trainer: C.Trainer, problem: Problem) -> None:
    trainer.train_minibatch(problem[2])
    assert np.isfinite(trainer.previous_minibatch_loss_average)


def search_rates(create_learner: Callable) -> None:
    for rate in np.geomspace(1e-4, 1e-2, 10).tolist():
        problem = build_residual_dense(2)
        run_step(create_trainer(problem, functools.partial(create_learner, rate=rate)), problem)


def vary_temperature() -> None:
    scores, _, feeds = build_residual_dense(2)
    for temperature in np.linspace(0.2, 2, 10).tolist():
        C.softmax(scores / temperature).eval(feeds[scores.arguments[0]])


def grow_prefix() -> None:
    scores, _, _ = build_tagger()
    for length in range(1, 61):
        scores.eval([list(range(length))])


LOOPS: dict[str, Callable[[], None]] = {
    "trainers": functools.partial(search_rates, create_adam),
    "optax": functools.partial(search_rates, lambda parameters, rate: C.optax_learner(parameters, optax.adam(rate))),
    "temperature": vary_temperature,
    "prefix": grow_prefix,
}
