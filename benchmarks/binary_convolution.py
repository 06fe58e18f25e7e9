"""Times a convolution on packed bits beside the same one in floats, on our kernels and on XLA's."""

import functools
import os
import statistics
import timeit

import numpy as np

import cntk as C
from cntk.contrib.netopt import quantization


def milliseconds(model: C.Function, images: np.ndarray, kernels: bool) -> float:
    os.environ["CNTK_LAYERS_KERNELS"] = str(int(kernels))
    run = functools.partial(model.clone("share").eval, images)
    run()
    return 1000 * statistics.median(timeit.repeat(run, number=1, repeat=15))


def main() -> None:
    model = C.layers.Convolution2D(3, 256, pad=True, bias=False)(C.input_variable((256, 28, 28)))
    packed = quantization.convert_to_native_binary_convolution(quantization.convert_to_binary_convolution(model))
    print("| Images | Bits | Floats, our kernels | Floats, XLA |\n|---|---|---|---|")
    for count in (1, 8):
        images = np.random.default_rng(0).standard_normal((count, 256, 28, 28), np.float32)
        bits, *others = (
            milliseconds(f, images, kernels) for f, kernels in ((packed, True), (model, True), (model, False))
        )
        print(f"| {count} | {bits:.3g} |", *(f"{time:.3g} ({time / bits:.1f}×) |" for time in others))


if __name__ == "__main__":
    main()
