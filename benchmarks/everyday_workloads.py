"""Models as users train them: Adam, dropout, clipping, and tokens from real text."""

import collections
import functools
import os
import re
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import workloads
from workloads import Workload

LEARNING_RATE, DROPOUT_RATE, MAX_GRADIENT_NORM = 1e-3, 0.2, 1.0
FILTER_SIZES, HEAD_COUNT, BLOCK_COUNT, FRAMES_PER_LABEL = (3, 4, 5), 4, 4, 6
#: The environment variable that passes `--text` to the workers.
TEXT_VARIABLE = "BENCHMARK_TEXT"

#: `samples` counts sentences, utterances or images.
WORKLOADS = [
    Workload("adamtagger", 64, (20_000, 150, 300, 129)),
    Workload("classifier", 32, (20_000, 128, 128, 4)),
    Workload("textconv", 64, (20_000, 128, 100, 4)),
    Workload("transformer", 32, (20_000, 256, 129)),
    Workload("ctc", 16, (40, 128, 30)),
    Workload("separable", 32, (32, 64, 128, 128, 256, 10)),
    Workload("transposed", 32, (128, 64, 32, 3)),
]
TEXT_MODELS = ("adamtagger", "classifier", "textconv", "transformer")
TAGGERS = ("adamtagger", "transformer")


@functools.cache
def read_sentences(vocabulary_size: int) -> list[np.ndarray]:
    """The text's sentences as word ids by frequency. The default text is Python's language reference."""
    path = os.environ.get(TEXT_VARIABLE)
    text = Path(path).read_text("utf-8") if path else " ".join(topics.values())
    sentences = [re.findall(r"\w+|[^\w\s]", each)[:100] for each in re.split(r"(?<=[.?!])\s", text)]
    counts = collections.Counter(word for sentence in sentences for word in sentence)
    id_of = {word: index for index, (word, _) in enumerate(counts.most_common(vocabulary_size - 1), 1)}
    return [np.array([id_of.get(word, 0) for word in sentence]) for sentence in sentences if sentence]


def draw_minibatch(workload: Workload, seed: int) -> tuple:
    """Inputs and labels. Sequences are lists of arrays."""
    (model, count, sizes), rng = workload, np.random.default_rng(seed)
    if model in TEXT_MODELS:
        corpus = read_sentences(sizes[0])
        sentences = [corpus[index] for index in rng.integers(len(corpus), size=count)]
        return sentences, [x % sizes[-1] for x in sentences] if model in TAGGERS else rng.integers(
            sizes[-1], size=count
        )
    if model == "ctc":
        lengths = rng.integers(200, 400, count, endpoint=True)
        labels = [rng.integers(1, sizes[-1], length // FRAMES_PER_LABEL) for length in lengths]
        return [rng.standard_normal((length, sizes[0]), np.float32) for length in lengths], labels
    images = rng.standard_normal((count, 3, 32, 32), np.float32)
    if model == "transposed":
        return rng.standard_normal((count, sizes[0], 4, 4), np.float32), images
    return images, rng.integers(sizes[-1], size=count)


def draw_minibatches(workload: Workload) -> list[tuple]:
    return [draw_minibatch(workload, seed) for seed in range(workloads.MINIBATCHES)]


def count_matmul_flops(workload: Workload) -> float:
    """The arithmetic in a step's matmuls and direct convolutions, on valid samples alone."""
    model, count, sizes = workload
    if model == "separable":
        pixel_counts = [1024 // 4 ** (1 + index // 2) for index in range(len(sizes) - 2)]
        blocks = sum(n * (9 + b) * a for n, a, b in zip(pixel_counts, sizes, sizes[1:], strict=False))
        return count * (6.0 * blocks + 4.0 * 1024 * 27 * sizes[0])
    if model == "transposed":
        layers = [16 * 4**index * 16 * a * b for index, (a, b) in enumerate(zip(sizes, sizes[1:], strict=False))]
        return count * (6.0 * sum(layers) - 2.0 * layers[0])
    row_count = np.mean([sum(map(len, inputs)) for inputs, _ in draw_minibatches(workload)])
    *_, width, hidden, classes = sizes
    if model == "transformer":
        return 6.0 * row_count * hidden * (12 * BLOCK_COUNT * hidden + classes)
    if model == "textconv":
        return 6.0 * row_count * sum(FILTER_SIZES) * width * hidden
    weight_size = 4 * (width + hidden) * hidden + hidden * classes * (model != "classifier")
    return 6.0 * row_count * weight_size * (2 if model == "ctc" else 1)
