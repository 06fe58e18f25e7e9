"""The sizes, inputs and weights of the inference benchmark. Each toolkit draws equal weights, in the same order."""

import math
from collections.abc import Callable

import numpy as np

MODELS = ["mlp", "lstm", "transformer", "resnet18"]
MLP_SIZES = 4, 64, 64, 2
WORD_COUNT, EMBEDDING_SIZE, STATE_SIZE, TAG_COUNT = 943, 150, 300, 129
BLOCK_COUNT, MODEL_SIZE, HEAD_COUNT, HIDDEN_SIZE = 4, 256, 4, 1024
#: The number of filters and the stride of each residual block.
RESNET_BLOCKS = (64, 1), (64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), (512, 1)
CLASS_COUNT = 1000

#: Computes a model's output for one NumPy input.
type Predictor = Callable[[np.ndarray], np.ndarray]


def make_input(model: str) -> np.ndarray:
    """Return a batch of one sample, sentence or image."""
    generator = np.random.default_rng(1)
    if length := {"lstm": 12, "transformer": 32}.get(model):
        return generator.integers(WORD_COUNT, size=(1, length))
    return generator.standard_normal((1, MLP_SIZES[0]) if model == "mlp" else (1, 3, 224, 224), np.float32)


class Weights:
    def __init__(self) -> None:
        self._generator = np.random.default_rng(0)

    def draw_array(self, *shape: int) -> np.ndarray:
        """Return weights of shape (outputs, *inputs), scaled to keep the variance of activations."""
        return self._generator.standard_normal(shape, np.float32) / math.sqrt(math.prod(shape[1:]))

    def draw_dense(self, input_size: int, output_size: int) -> tuple[np.ndarray, np.ndarray]:
        return self.draw_array(output_size, input_size), self.draw_array(output_size) / 10

    def draw_normalization(self, size: int) -> list[np.ndarray]:
        """Return a scale, a bias, a running mean and a running variance."""
        return [center + self.draw_array(size) / 10 for center in (1, 0, 0, 1)]
