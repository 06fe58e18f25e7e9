"""Times a training step of cntk_layers beside PyTorch, Flax and the original CNTK, each in its own process."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import itertools
import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from subprocess import PIPE, STDOUT
from typing import Any, NamedTuple

import everyday_workloads as everyday
import numpy as np
import workloads
from workloads import Workload

HERE = Path(__file__).resolve().parent
MODULES = {"ours": "with_cntk", "original": "with_cntk", "torch": "with_torch", "flax": "with_flax"}
EVERYDAY_MODULES = {"ours": "everyday_with_cntk", "torch": "everyday_with_torch"}
ROUNDS = 6
PEAK_RATE = """
import time, jax
a = jax.numpy.ones(({0}, {0})); square = jax.jit(lambda a: a @ a); best = 1e9
for _ in range(40):
    start = time.perf_counter(); square(a).block_until_ready(); best = min(best, time.perf_counter() - start)
print(2 * {0}**3 / best)
"""


class Job(NamedTuple):
    toolkit: str
    workload: Workload
    mode: str


def list_torch_modes(model: str, options: argparse.Namespace) -> list[str]:
    """PyTorch runs in each of its modes that can suit a model. Padding would change a backward layer's answer."""
    built_in = {"tagger": ["packed", "padded"], "gru": ["packed", "padded"], "language": ["padded"]}
    fixed = {
        "bitagger": ["packed"],
        "embedding": ["eager"],
        "textconv": ["eager"],
        "transformer": ["padded", "unpadded"],
    }
    fixed |= dict.fromkeys(("adamtagger", "classifier", "ctc"), ["packed", "padded"])
    modes = {**built_in, **fixed}.get(model) or ["eager"] + ["compiled"] * options.compile
    return modes + ["graphed"] * (options.gpu and not options.everyday and model not in fixed)


def list_jobs(workload: Workload, peers: list[str], options: argparse.Namespace) -> list[Job]:
    precision = "bfloat16" if options.bfloat16 else "float32"
    modes = {"torch": [f"{mode} {precision}" for mode in list_torch_modes(workload.model, options)]}
    return [Job(toolkit, workload, mode) for toolkit in ["ours", *peers] for mode in modes.get(toolkit, [precision])]


def start_worker(job: Job, options: argparse.Namespace) -> subprocess.Popen[str]:
    toolkit, workload, mode = job
    python = {"original": options.original, "torch": options.torch_python}.get(toolkit) or sys.executable
    # Equal minibatches need no variety, and large ones would make a sweep take too long on a CPU.
    is_ragged = workload.model in workloads.SEQUENCE_MODELS and workload.model != "language"
    is_ragged |= workload.model in everyday.TEXT_MODELS
    count = workloads.MINIBATCHES if is_ragged or options.gpu or count_matmul_flops(workload) < 2e9 else 2
    module = (EVERYDAY_MODULES if options.everyday else MODULES)[toolkit]
    request = {"module": module, "workload": workload, "mode": mode, "minibatches": count}
    # Ours starts with overallocated capacities, and compiles exact ones within a few hundred steps if that pays.
    request.update(gpu=options.gpu, warm_up=options.warm_up if is_ragged and toolkit == "ours" else 1)
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH" or toolkit != "original"}
    command = [python, HERE / "worker.py", json.dumps(request)]
    return subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=STDOUT, text=True, env=environment)


def measure_jobs(jobs: Sequence[Job], options: argparse.Namespace) -> dict[Job, dict[str, Any]]:
    """Workers are timed alternately, round after round, so that a slow period of the machine hits all alike."""
    workers: dict[Job, Any] = {}
    logs = dict.fromkeys(jobs, "")

    def wait_for(job: Job) -> None:
        logs[job] += "".join(itertools.takewhile("ready\n".__ne__, workers[job].stdout))

    for group in itertools.batched(jobs, options.jobs):
        workers.update({job: start_worker(job, options) for job in group})
        for job in group:
            wait_for(job)
    for job in list(jobs) * ROUNDS:
        with contextlib.suppress(BrokenPipeError):
            os.write(workers[job].stdin.fileno(), f"{options.seconds / ROUNDS}\n".encode())
        wait_for(job)
    results = {}
    for job, worker in workers.items():
        logs[job] += worker.communicate()[0]
        if worker.returncode:
            print(f"{job.workload.name} failed in {job.toolkit} ({job.mode}):\n{logs[job][-1500:]}", file=sys.stderr)
        else:
            results[job] = json.loads(logs[job][logs[job].rindex('{"ms"') :].splitlines()[0])
    return results


def count_matmul_flops(workload: Workload) -> float:
    """The arithmetic in a step's matmuls and direct convolutions, on valid samples alone."""
    if workload in everyday.WORKLOADS:
        return everyday.count_matmul_flops(workload)
    model, samples, sizes = workload
    if model in workloads.SEQUENCE_MODELS:
        samples = int(np.mean([sum(map(len, labels)) for _, labels in workloads.minibatches(workload)]))
        layers = sum((a + b) * b * (3 if model == "gru" else 4) for a, b in zip(sizes[1:], sizes[2:-1], strict=False))
        weights = (layers + sizes[-2] * sizes[-1]) * (2 if model == "bitagger" else 1)
        return 6.0 * samples * (weights + (layers + 5 * sizes[2] ** 2 if model == "seq2seq" else 0))
    if model == "convnet":
        a, b, _ = sizes
        return 6.0 * samples * 9 * (1024 * (2 * a + a * a) + 256 * (a * b + b * b) + 64 * 3 * b * b)
    if model == "resnet20":
        return 6.0 * samples * 9 * 1024 * sizes[0] ** 2 * 17
    weight_sizes = [a * b for a, b in zip(sizes, sizes[1:], strict=False)]
    return samples * (6.0 * sum(weight_sizes[1:]) + (0 if model == "embedding" else 4.0 * weight_sizes[0]))


def format_row(workload: Workload, results: Mapping[Job, Any], columns: list[str], peak: float) -> list[str]:
    def find_fastest(column: str) -> tuple[dict[str, Any] | None, str]:
        toolkit, _, is_eager = column.partition(" ")
        modes = {job.mode.split()[0]: result for job, result in results.items() if job.toolkit == toolkit}
        allowed = [mode for mode in modes if not is_eager or mode not in ("compiled", "graphed")]
        best = min(allowed, key=lambda mode: modes[mode]["ms"], default="")
        return modes.get(best), f", {best}" if toolkit == "torch" else ""

    ours, torch = find_fastest("ours")[0], find_fastest("torch")[0]
    if ours is None:
        raise SystemExit(1)
    cells = [workload.name, f"{ours['ms']:.3g} ± {ours['spread'] / 2:.0%}"]
    for best, note in map(find_fastest, columns):
        cells.append(f"{best['ms'] / ours['ms']:.2f}× ({best['ms']:.3g}{note})" if best else "failed")
    share = count_matmul_flops(workload) / (ours["ms"] / 1000) / peak
    first_seconds, megabytes = (
        " / ".join(format(result[key], spec) for result in (ours, torch) if result)
        for key, spec in [("first_seconds", ".1f"), ("mb", ".0f")]
    )
    return [*cells, f"{share:.0%}", first_seconds, megabytes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the workloads whose names start with one of these")
    parser.add_argument("--peers", nargs="*", choices=["torch", "flax", "original"], help="default: all installed")
    parser.add_argument("--original", default=os.environ.get("CNTK27_PYTHON"), help="a Python that has CNTK 2.7")
    parser.add_argument("--torch-python", help="a Python that has PyTorch, if this one does not")
    parser.add_argument("--everyday", action="store_true", help="other models, with Adam, beside PyTorch only")
    parser.add_argument("--text", default="", help="the file that their sentences come from")
    parser.add_argument("--warm-up", type=int, default=25, help="our sweeps over ragged minibatches before timing")
    parser.add_argument("--gpu", action="store_true", help="the GPU sizes, on a CUDA device")
    parser.add_argument("--untuned", action="store_true", help="other sizes than the standard ones")
    parser.add_argument("--no-compile", dest="compile", action="store_false", help="skip torch.compile, which is slow")
    parser.add_argument("--seconds", type=float, default=2.0, help="how long to time each")
    parser.add_argument("--bfloat16", action="store_true", help="mixed precision, beside PyTorch's autocast")
    parser.add_argument("--jobs", type=int, default=1, help="how many workers may compile at once")
    options = parser.parse_args()
    os.environ.update(JAX_PLATFORMS="cuda,cpu" if options.gpu else "cpu", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    # With no disk cache, the first step includes all compilation.
    os.environ.update({"CNTK_LAYERS_CACHE": "", everyday.TEXT_VARIABLE: options.text})
    usual = Path.home() / ".cache/cntk27/python"
    options.original = options.original or (str(usual) if usual.exists() and not options.gpu else None)
    installed = ["torch"] * bool(options.torch_python or importlib.util.find_spec("torch"))
    installed += ["flax"] * bool(importlib.util.find_spec("flax"))
    peers = installed + ["original"] * bool(options.original) if options.peers is None else options.peers
    peers = [peer for peer in peers if peer == "torch" or not (options.bfloat16 or options.everyday)]
    peak = float(subprocess.check_output([sys.executable, "-c", PEAK_RATE.format(8192 if options.gpu else 2048)]))
    print(f"Milliseconds a step, and how many times as long each peer takes. Best matmul: {peak / 1e9:.0f} GFLOP/s.\n")
    columns = ["torch eager"] * (options.gpu and "torch" in peers) + peers
    header = ["workload", "ours", *columns, "share of best rate", "first step s, ours / torch", "peak MB"]
    print("|", " | ".join(header), "|\n|" + "---|" * len(header), flush=True)
    listed = workloads.UNTUNED if options.untuned else workloads.standard(options.gpu)
    listed = everyday.WORKLOADS if options.everyday else listed
    chosen = [workload for workload in listed if workload.name.startswith(tuple(options.names) or "")]
    # A workload has about four workers.
    for group in itertools.batched(chosen, max(options.jobs // 4, 1)):
        results = measure_jobs([job for workload in group for job in list_jobs(workload, peers, options)], options)
        for workload in group:
            own = {job: result for job, result in results.items() if job.workload == workload}
            print("|", " | ".join(format_row(workload, own, columns, peak)), "|", flush=True)


if __name__ == "__main__":
    main()
