"""The sizes and data that every toolkit gets. The original CNTK reads this file, so it is Python 3.6."""

from typing import Any, List, NamedTuple, Tuple

import numpy as np

MINIBATCHES = 8
RATE = 1e-4


class Workload(NamedTuple):
    model: str
    #: Samples in a minibatch: images or vectors, or steps of all its sequences together.
    samples: int
    #: Layer sizes, from the input to the output.
    sizes: Tuple[int, ...]

    @property
    def name(self) -> str:
        return "{}-{}".format(self.model, self.samples)


def _at(model: str, samples: Tuple[int, ...], *sizes: int) -> List[Workload]:
    return [Workload(model, count, sizes) for count in samples]


def standard(gpu: bool) -> List[Workload]:
    ragged, images = ((256, 8192), (64, 256)) if gpu else ((70, 1024), (32, 128))
    return (
        _at("mlp", (64, 1024), 784, 400, 400, 10)
        + _at("wide", (256, 8192) if gpu else (32, 256), 512, 2048, 2048, 2048, 2048, 10000)
        + _at("convnet", images, 32, 64, 10)
        + _at("resnet20", images, 16, 32, 64, 10)
        + _at("tagger", ragged, 943, 150, 300, 129)
        + _at("bitagger", ragged, 943, 150, 150, 129)
        + _at("language", (1024, 4096) if gpu else (256, 1024), 10000, 256, 256, 256, 10000)
        + _at("gru", ragged, 943, 150, 300, 129)
        + _at("normlstm", ragged, 943, 150, 300, 129)
        + _at("seq2seq", ragged, 70, 64, 256, 70)
        + _at("embedding", (256, 4096), 1000000, 64, 10)
    )


#: Sizes that no tuning has looked at.
UNTUNED = (
    _at("mlp", (150,), 300, 700, 90, 450, 7)
    + _at("tagger", (450,), 7000, 80, 110, 23)
    + _at("gru", (1500,), 60, 40, 200, 33)
    + _at("language", (480,), 4000, 120, 500, 4000)
    + _at("normlstm", (250,), 500, 48, 140, 20)
)

SEQUENCE_MODELS = ("tagger", "bitagger", "language", "gru", "normlstm", "seq2seq")
IMAGE_MODELS = ("convnet", "resnet20")
LANGUAGE_STEPS = 32


def minibatches(workload: Workload) -> List[Tuple[Any, Any]]:
    """Seeded (inputs, label ids). Sequences are lists of id arrays, with lengths spread like spoken queries'."""
    rng = np.random.RandomState(0)
    count, first, classes = workload.samples, workload.sizes[0], workload.sizes[-1]
    made = []  # type: List[Tuple[Any, Any]]
    for _ in range(MINIBATCHES):
        if workload.model in SEQUENCE_MODELS:
            lengths = np.clip(rng.lognormal(2.53, 0.33, count), 3, 48).astype(int)
            if workload.model == "language":
                lengths[:] = LANGUAGE_STEPS
            lengths = lengths[np.cumsum(lengths) <= count]
            targets = np.maximum(lengths - rng.randint(0, 3, len(lengths)), 1)
            targets = targets if workload.model == "seq2seq" else lengths
            made.append(([rng.randint(0, first, n) for n in lengths], [rng.randint(0, classes, n) for n in targets]))
        elif workload.model == "embedding":
            made.append((rng.randint(0, first, count), rng.randint(0, classes, count)))
        else:
            shape = (3, 32, 32) if workload.model in IMAGE_MODELS else (first,)
            made.append((rng.standard_normal((count,) + shape).astype(np.float32), rng.randint(0, classes, count)))
    return made
