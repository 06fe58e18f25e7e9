"""Times one call of a trained model beside PyTorch and ONNX Runtime, from NumPy input to NumPy output.

Each toolkit has its own process, and they take turns. The first call includes compilation, but not export to ONNX.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import time
from typing import Any

import numpy as np
from inference_models import MODELS, make_input

CNTK_MODES = ["built", "loaded", "synchronous"]
ROUND_COUNT = 8
# The idle threads of a toolkit spin for a while, which must not slow the next one.
PAUSE_SECONDS = 0.05


def serve_requests(model: str, mode: str) -> None:
    """Report the first call. Then, for each line of input, time calls for that many seconds."""
    toolkit = importlib.import_module("inference_with_cntk" if mode in CNTK_MODES else "inference_with_torch")
    predict, x = toolkit.create_predictor(model, mode), make_input(model)
    start = time.perf_counter()
    predict(x)
    first_seconds = time.perf_counter() - start
    for _ in range(10):
        output = predict(x)
    print(json.dumps({"first_seconds": first_seconds, "output": np.ravel(output).tolist()}), flush=True)
    for line in sys.stdin:
        times, end = [], time.perf_counter() + float(line)
        while (start := time.perf_counter()) < end:
            predict(x)
            times.append(time.perf_counter() - start)
        print(statistics.median(times), flush=True)


class Worker:
    def __init__(self, python: str, model: str, mode: str) -> None:
        command, self._name = [python, "-W", "ignore", __file__, model, "--worker", mode], f"{model} ({mode})"
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.first_call = self._read_reply()
        self.round_seconds: list[float] = []

    def _read_reply(self) -> Any:
        return json.loads(self.process.stdout.readline() or sys.exit(f"the worker for {self._name} failed"))

    def time_round(self, seconds: float) -> None:
        time.sleep(PAUSE_SECONDS)
        print(seconds, file=self.process.stdin, flush=True)
        self.round_seconds.append(self._read_reply())


def measure_model(model: str, options: argparse.Namespace) -> list[str]:
    """Return the cells of the model's row."""
    torch_modes = ["eager"] + ["compiled"] * options.compile
    workers = {
        mode: Worker(sys.executable if mode in CNTK_MODES else options.torch_python, model, mode)
        for mode in [*CNTK_MODES, *torch_modes, "onnx"]
    }
    for worker in [*workers.values()] * ROUND_COUNT:
        worker.time_round(options.seconds / ROUND_COUNT)
    expected = workers["eager"].first_call["output"]
    for mode, worker in workers.items():
        worker.process.communicate()
        tolerance = 1e-4 * np.abs(expected).max()
        np.testing.assert_allclose(worker.first_call["output"], expected, atol=tolerance, err_msg=f"{model} ({mode})")
    milliseconds = {mode: 1000 * statistics.median(worker.round_seconds) for mode, worker in workers.items()}
    peers = min(torch_modes, key=milliseconds.__getitem__), "onnx"
    return [
        model,
        *(f"{milliseconds[mode]:.3g}" for mode in CNTK_MODES),
        *(f"{milliseconds[mode] / milliseconds['built']:.2f}× ({milliseconds[mode]:.3g}, {mode})" for mode in peers),
        " / ".join(f"{1000 * workers[mode].first_call['first_seconds']:.0f}" for mode in ("built", *peers)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", choices=MODELS, help="default: all")
    parser.add_argument("--torch-python", default=sys.executable, help="a Python with PyTorch, onnx and onnxruntime")
    parser.add_argument("--seconds", type=float, default=0.6, help="how long to time each")
    parser.add_argument("--no-compile", dest="compile", action="store_false", help="skip torch.compile, which is slow")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return serve_requests(options.models[0], options.worker)
    # With no disk cache, the first call includes all compilation.
    os.environ.update(JAX_PLATFORMS="cpu", CNTK_LAYERS_CACHE="")
    print("Milliseconds a call, and how many times as long each peer takes.\n")
    header = ["model", "ours", "from a file", "synchronous", "PyTorch", "ONNX Runtime", "first call, ours / peers"]
    print("|", " | ".join(header), "|\n|" + "---|" * len(header), flush=True)
    for model in options.models or MODELS:
        print("|", " | ".join(measure_model(model, options)), "|", flush=True)


if __name__ == "__main__":
    main()
