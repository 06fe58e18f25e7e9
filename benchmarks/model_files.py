"""Time and extra memory of saving and loading a model (Linux).

python benchmarks/model_files.py [GIGABYTES] [TENSORS]
"""

import re
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import cntk as C


def memory(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def measure(title: str, size: int, action: Callable[[], Any]) -> Any:
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    before, start = memory("VmRSS"), time.perf_counter()
    result = action()
    seconds, extra = time.perf_counter() - start, memory("VmHWM") - before
    print(f"{title}: {seconds:.1f} s, extra memory {extra / size:.2f} times the model")
    return result


def main(gigabytes: float = 2.5, tensors: float = 10) -> None:
    width = int((gigabytes * 1e9 / 4 / tensors) ** 0.5)
    model = C.input_variable(width)
    for index in range(int(tensors)):
        model = C.times(model, C.parameter(init=np.full((width, width), index, np.float32)))
    size = int(tensors) * width * width * 4
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "large.model"
        measure("save", size, lambda: model.save(path))
        loaded = measure("load", size, lambda: C.load_model(path))
    assert [p.value[-1, -1] for p in loaded.parameters] == list(range(int(tensors)))[::-1]


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
