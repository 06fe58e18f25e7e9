"""On a GPU machine, within 10 minutes: trains a tagger, prints the speed table, tests and times the GPU kernels, which
are off by default, and runs the quick tests.

Each part writes its output to a file as it goes, so a run that is cut short keeps its results.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TABLE_WORKLOADS = ["tagger", "language-4096", "gru-256", "normlstm-256", "seq2seq-256", "convnet-256", "resnet20-64"]
#: The share of the time limit that each part may use. Time that a part leaves goes to the later ones.
TIME_SHARES = {"tagger": 0.08, "speed": 0.25, "kernel-tests": 0.15, "kernel-speed": 0.22, "tests": 0.3}


def list_commands(atis_directory: Path | None) -> dict[str, list[str]]:
    job_count = os.cpu_count() or 1
    workers = ["-n", str(job_count)] if importlib.util.find_spec("xdist") else []
    return {
        "tagger": ["benchmarks/atis.py", str(atis_directory)] if atis_directory else ["tutorials/train_tagger.py"],
        "speed": ["benchmarks/run.py", *TABLE_WORKLOADS, *f"--gpu --no-compile --seconds 1 --jobs {job_count}".split()]
        + ["--peers", *["torch"] * bool(importlib.util.find_spec("torch"))],
        "tests": ["-m", "pytest", "-q", "--tb=short", "--continue-on-collection-errors", *workers],
        # The second -m selects the slow tests too.
        "kernel-tests": ["-m", "pytest", "-v", "--tb=short", "-m", "not h100", "tests/gpu", *workers],
        "kernel-speed": ["benchmarks/gpu_kernels.py"],
    }


def run_part(arguments: list[str], log_path: Path, timeout: float) -> str:
    """Run Python with these arguments, and return its status. At the timeout, it and its children are stopped."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]), "PYTHONUNBUFFERED": "1"}
    with log_path.open("w") as log:
        process = subprocess.Popen(
            [sys.executable, *arguments], cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
        )
        try:
            return "failed" if process.wait(timeout) else "passed"
        except subprocess.TimeoutExpired:
            # On SIGINT, pytest still reports the tests that have run.
            process.send_signal(signal.SIGINT)
            time.sleep(5)
            return "timed out"
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--atis", type=Path, help="a directory with the ATIS files, to use for the tagger")
    parser.add_argument("--parts", nargs="+", choices=list(TIME_SHARES), default=list(TIME_SHARES))
    parser.add_argument("--seconds", type=float, default=570, help="the time limit")
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    # JAX fails unless it finds each of these. Tests and host callbacks need the CPU too.
    os.environ["JAX_PLATFORMS"] = "cuda,cpu"
    probe = subprocess.run([sys.executable, "-c", "import jax; print(jax.devices()[0].device_kind, jax.__version__)"])
    if probe.returncode:
        raise SystemExit("JAX finds no GPU; install the cuda extra on a machine that has one")
    options.output_directory.mkdir(parents=True, exist_ok=True)
    commands, statuses = list_commands(options.atis and options.atis.resolve()), []
    for index, part in enumerate(options.parts):
        start, log_path = time.monotonic(), options.output_directory / f"{part}.txt"
        share = TIME_SHARES[part] / sum(TIME_SHARES[later] for later in options.parts[index:])
        statuses.append(run_part(commands[part], log_path, (deadline - start) * share))
        last_lines = log_path.read_text(errors="replace").splitlines()[-25:]
        print(f"\n{part}: {statuses[-1]} after {time.monotonic() - start:.0f} s", *last_lines, sep="\n", flush=True)
    raise SystemExit(any(status != "passed" for status in statuses))


if __name__ == "__main__":
    main()
