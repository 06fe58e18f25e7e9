"""Runs atis_program.py on cntk_layers, with an empty and a warm cache, and on the original CNTK."""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

PROGRAM = Path(__file__).resolve().with_name("atis_program.py")


def run_program(python: str, arguments: list[str], **environment: str) -> tuple[Any, str]:
    command = [python, str(PROGRAM), *arguments]
    process = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **environment})
    if process.returncode:
        raise SystemExit(process.stderr)
    return json.loads(process.stdout.splitlines()[-1]), process.stderr


def print_row(title: str, python: str, directory: str, **environment: str) -> None:
    start = time.time()
    result, log = run_program(python, [directory], JAX_LOG_COMPILES="1", **environment)
    whole, first = time.time() - start, result["first_step"] - start
    # The names of jitted functions that train contain "step".
    durations = re.findall(r"Finished (?:tracing|jaxpr to MLIR|XLA compilation)[^\n]*?step\S* .*?in ([\d.]+) sec", log)
    count = len(re.findall(r"Compiling jit\(\w*step\w*\)", log))
    compilations = f"{count}, {sum(map(float, durations)):.1f} s" if count else "-"
    print(f"| {title} | {whole:.1f} | {first:.1f} | {result['rate']:,.0f} | {result['error']:.2%} | {compilations} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", help="holds atis.train.ctf and atis.test.ctf")
    parser.add_argument("--original", default=os.environ.get("CNTK27_PYTHON"), help="a Python that has CNTK 2.7")
    options = parser.parse_args()
    print("| | whole program, s | first step, s | samples/s after sweep 1 | test error | step compilations |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as cache:
        for title in ("ours, empty cache", "ours, warm cache"):
            print_row(title, sys.executable, options.directory, CNTK_LAYERS_CACHE=cache)
    if options.original:
        print_row("original", options.original, options.directory, PYTHONPATH="")
        ours, _ = run_program(sys.executable, [options.directory, "--losses"])
        theirs, _ = run_program(options.original, [options.directory, "--losses"], PYTHONPATH="")
        gap = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
        print(f"\nLargest difference in 100 losses from equal weights: {gap:.1e}")


if __name__ == "__main__":
    main()
