"""Times a tagger's training step with the GPU loop kernel, with XLA's loops, and in PyTorch. All multiply in TF32.

Sequences have one length, which suits PyTorch's cuDNN call and CUDA graphs. "normlstm" is a user's cell.
"""

from __future__ import annotations

import argparse
import functools
import importlib
import importlib.util
import itertools
import json
import logging
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from logging.handlers import BufferingHandler
from unittest import mock

import numpy as np
import workloads

#: For each worker process: the module that builds the model, and its modes.
WORKERS = {
    "kernel": ("with_cntk", {"kernel": "float32"}),
    "xla": ("with_cntk", {"XLA": "float32"}),
    "torch": ("with_torch", {"torch eager": "padded", "torch graphs": "graphed"}),
}
MODELS = {"lstm": "tagger", "gru": "gru", "normlstm": "normlstm"}
WORD_COUNT, EMBEDDING_SIZE, TAG_COUNT, MINIBATCH_COUNT = 943, 150, 129, 4


def list_modes(worker: str, options: argparse.Namespace) -> dict[str, str]:
    modes = WORKERS[worker][1]
    return {column: mode for column, mode in modes.items() if mode != "graphed" or options.platform == "cuda"}


def prepare_sweep(module: str, mode: str, length: int, options: argparse.Namespace) -> Callable[[], float]:
    rng, shape = np.random.default_rng(0), (options.sequences, length)
    minibatches = [[list(rng.integers(n, size=shape)) for n in (WORD_COUNT, TAG_COUNT)] for _ in range(MINIBATCH_COUNT)]
    sizes = WORD_COUNT, EMBEDDING_SIZE, options.sizes[0], TAG_COUNT
    workload = workloads.Workload(MODELS[options.cells[0]], math.prod(shape), sizes)
    # The loss is a sum, so training diverges unless the rate falls with the number of samples.
    with mock.patch.multiple(workloads, minibatches=lambda _: minibatches, RATE=0.01 / workload.samples):
        run_steps = importlib.import_module(module).prepare(workload, mode, options.platform == "cuda")
    return functools.partial(run_steps, MINIBATCH_COUNT)


def measure_milliseconds(sweep: Callable[[], float], seconds: float) -> float:
    durations: list[float] = []
    while sum(durations) < seconds or len(durations) < 3:
        start = time.perf_counter()
        if not math.isfinite(sweep()):
            raise SystemExit("the loss is not finite")
        durations.append(time.perf_counter() - start)
    return 1000 * statistics.median(durations) / MINIBATCH_COUNT


def run_worker(options: argparse.Namespace) -> None:
    """Compile, wait for a line of input, then print [column, length, milliseconds] for each sweep."""
    module, modes = WORKERS[options.worker][0], list_modes(options.worker, options)
    logger, fallbacks = logging.getLogger("cntk_layers.backends.fallback"), BufferingHandler(sys.maxsize)
    logger.setLevel(logging.INFO)
    logger.addHandler(fallbacks)
    sweeps = {}
    for (column, mode), length in itertools.product(modes.items(), options.lengths):
        sweeps[column, length] = sweep = prepare_sweep(module, mode, length, options)
        sweep()
    reasons = [message for record in fallbacks.buffer if "pass of a loop" in (message := record.getMessage())]
    if options.worker == "kernel" and reasons:
        raise SystemExit(reasons[0])
    print("ready", flush=True)
    sys.stdin.readline()
    print(json.dumps([[*key, measure_milliseconds(sweep, options.seconds)] for key, sweep in sweeps.items()]))


def start_worker(name: str, cell: str, size: int, options: argparse.Namespace) -> subprocess.Popen[str]:
    environment = os.environ | {
        "CNTK_LAYERS_GPU_KERNELS": str(int(name == "kernel")),
        "JAX_PLATFORMS": "cuda,cpu" if options.platform == "cuda" else "cpu",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    python = options.torch_python if name == "torch" else sys.executable
    command = [python, __file__, *sys.argv[1:], "--worker", name, "--cells", cell, "--sizes", str(size)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)


def measure_cell(cell: str, names: list[str], options: argparse.Namespace) -> dict[tuple[int, int, str], float]:
    """Return milliseconds by (size, length, column). All workers compile at once, and are timed one at a time."""
    workers = {(size, name): start_worker(name, cell, size, options) for size in options.sizes for name in names}
    for worker in workers.values():
        assert worker.stdout
        any(line == "ready\n" for line in worker.stdout)
    results = {}
    for (size, _), worker in workers.items():
        output = worker.communicate("\n")[0]
        if not worker.returncode:
            results.update({(size, length, column): ms for column, length, ms in json.loads(output.splitlines()[-1])})
    return results


def format_time(milliseconds: float | None, kernel_milliseconds: float | None) -> str:
    if milliseconds is None:
        return "failed"
    return f"{milliseconds:.3g}" + (f" ({milliseconds / kernel_milliseconds:.2f}×)" if kernel_milliseconds else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--sizes", nargs="+", type=int, default=[128, 300, 512], help="hidden sizes")
    parser.add_argument("--lengths", nargs="+", type=int, default=[16, 504], help="PyTorch's graphs pad these to 8")
    parser.add_argument("--sequences", type=int, default=64, help="in a minibatch")
    parser.add_argument("--seconds", type=float, default=0.3, help="how long to time each")
    parser.add_argument("--platform", choices=["cuda", "cpu"], default="cuda", help="cpu only checks this script")
    parser.add_argument("--torch-python", default=importlib.util.find_spec("torch") and sys.executable)
    parser.add_argument("--worker", choices=list(WORKERS), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return run_worker(options)
    names = [name for name in WORKERS if name != "torch" or options.torch_python]
    columns = [column for name in names for column in list_modes(name, options)]
    print(f"Milliseconds a training step of {options.sequences} sequences, and the ratio to the kernel's.\n")
    print("| cell | hidden size | length |", " | ".join(columns), "|\n|" + "---|" * (len(columns) + 3), flush=True)
    has_failed = False
    for cell in options.cells:
        results = measure_cell(cell, names, options)
        for size, length in itertools.product(options.sizes, options.lengths):
            times = [results.get((size, length, column)) for column in columns]
            has_failed |= None in times
            print(f"| {cell} | {size} | {length} |", *(f"{format_time(ms, times[0])} |" for ms in times), flush=True)
    raise SystemExit(has_failed)


if __name__ == "__main__":
    main()
