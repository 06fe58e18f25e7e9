"""Fine-tunes CNTK's version 1 ResNet-20 for CIFAR-10, and the same network built from layers.

python benchmarks/v1_resnet.py ResNet20_CIFAR10_DataAug.dnn [STEP_COUNT]
"""

import statistics
import sys
import time
from collections import Counter

import numpy as np

import cntk as C
from cntk_layers.compiler.program import Program
from cntk_layers.runtime.compile_options import get_compile_options

IMAGE_SHAPE = (3, 32, 32)
MINIBATCH_SIZE = 64


def apply_convolution(x: C.Function, filter_count: int, size: int = 3, stride: int = 1) -> C.Function:
    maps = C.layers.Convolution2D(size, filter_count, pad=True, strides=stride, bias=False)(x)
    normalization = C.layers.BatchNormalization(map_rank=1, normalization_time_constant=4096)
    normalized = normalization(maps)
    # Frozen layers use the running variance, and its initial 0 would overflow the activations.
    normalization.aggregate_variance.value = np.ones(filter_count)
    return normalized


def create_resnet() -> C.Function:
    x = C.relu(apply_convolution(C.constant(1 / 256, 1) * C.input_variable(IMAGE_SHAPE, name="features"), 16))
    for filter_count in (16, 16, 16, 32, 32, 32, 64, 64, 64):
        stride = filter_count // x.shape[0]
        residual = apply_convolution(C.relu(apply_convolution(x, filter_count, stride=stride)), filter_count)
        x = C.relu(residual + (x if stride == 1 else apply_convolution(x, filter_count, 1, stride)))
    return C.layers.AveragePooling((8, 8), name="z.x")(x)


def replace_classifier(base: C.Function, clone_method: str, images: C.Variable) -> C.Function:
    features, pooled = (C.logging.find_by_name(base, name) for name in ("features", "z.x"))
    return C.layers.Dense(2)(C.combine([pooled]).clone(clone_method, {features: images}))


def count_instructions(model: C.Function) -> Counter[tuple[str, tuple[int, ...], bool]]:
    """An op's name tells whether a kernel runs it, and "rectify" whether that kernel includes a ReLU."""
    instructions = Program(model.outputs, training=True, options=get_compile_options()).instructions
    return Counter((item.op.name, item.outputs[0].shape, "rectify" in item.attributes) for item in instructions)


def compare_fine_tuning(bases: dict[str, C.Function], clone_method: str, step_count: int) -> None:
    images, labels = C.input_variable(IMAGE_SHAPE), C.input_variable(2)
    label_data = np.eye(2, dtype=np.float32)[np.arange(MINIBATCH_SIZE) % 2]
    noise = np.random.default_rng(0).random((MINIBATCH_SIZE, *IMAGE_SHAPE), np.float32)
    feeds = {images: 127 * (noise + label_data[:, :1, None, None]), labels: label_data}
    models = {title: replace_classifier(base, clone_method, images) for title, base in bases.items()}
    first, second = map(count_instructions, models.values())
    print(f"{clone_method}: {first.total()} instructions, {'the same' if first == second else 'different'} in both")
    trainers = {
        title: C.Trainer(model, C.cross_entropy_with_softmax(model, labels), C.adam(model.parameters, 0.01, 0.9))
        for title, model in models.items()
    }
    history: dict[str, list[tuple[float, float]]] = {title: [] for title in trainers}
    for _ in range(step_count):
        for title, trainer in trainers.items():
            start = time.perf_counter()
            trainer.train_minibatch(feeds)
            history[title].append((trainer.previous_minibatch_loss_average, time.perf_counter() - start))
    for title, steps in history.items():
        losses, seconds = zip(*steps, strict=True)
        print(f"  {title}: {1000 * statistics.median(seconds):.1f} ms a step, loss {losses[0]:.3f} to {losses[-1]:.3f}")


def main(path: str, step_count: str = "30") -> None:
    bases = {"loaded": C.load_model(path), "built": create_resnet()}
    for clone_method in ("freeze", "clone"):
        compare_fine_tuning(bases, clone_method, int(step_count))


if __name__ == "__main__":
    main(*sys.argv[1:])
