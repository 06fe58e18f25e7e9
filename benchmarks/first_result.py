"""Times the first training step with Adam, and counts the compilations of loops that users write.

Each figure comes from a fresh process. The unit is the time of `import jax` and one trivial jit in such a process.
A first step includes building the model and its Trainer, but not `import cntk`, which has its own column.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

#: In units, with an empty cache. With a warm cache the target is half of it.
STEP_TARGETS = {"tagger": 1.3, "transformer6": 5, "dense50": 2.5, "resnet56": 6}
DEEP_MODELS = ["dense500", "transformer12", "resnet50"]
#: An optax optimiser also compiles its `init`.
COMPILATION_TARGETS = {"trainers": 1, "optax": 2, "temperature": 2, "prefix": 3}


def measure_row(name: str) -> dict[str, float]:
    start = time.perf_counter()
    import jax

    jax.jit(lambda x: x + 1)(1.0).block_until_ready()
    jax_end = time.perf_counter()
    import first_result_models as models

    import_end = time.perf_counter()
    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
    if name in models.LOOPS:
        models.LOOPS[name]()
    else:
        problem = models.MODELS[name]()
        models.run_step(models.create_trainer(problem), problem)
    return {
        "unit": jax_end - start,
        "import": import_end - jax_end,
        "seconds": time.perf_counter() - import_end,
        "compilations": events.count("/jax/core/compile/backend_compile_duration"),
    }


def measure_in_process(name: str, cache_directory: str) -> dict[str, float]:
    environment = os.environ | {"CNTK_LAYERS_CACHE": cache_directory}
    # An installed package has its bytecode.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    return json.loads(subprocess.check_output([sys.executable, __file__, "--worker", name], env=environment))


def measure_cold_and_warm(name: str) -> list[dict[str, float]]:
    with tempfile.TemporaryDirectory() as directory:
        return [measure_in_process(name, directory) for _ in range(2)]


def report_first_step(name: str, repeat_count: int) -> None:
    cold, warm = zip(*(measure_cold_and_warm(name) for _ in range(repeat_count)), strict=True)
    unit, import_seconds = (statistics.median(run[key] for run in cold + warm) for key in ("unit", "import"))
    line = f"{name:14} unit {unit:.2f} s, import {import_seconds:.2f} s"
    for title, runs, share in ("empty cache", cold, 1), ("warm cache", warm, 0.5):
        seconds = statistics.median(run["seconds"] for run in runs)
        target = f" (target {share * STEP_TARGETS[name]:g})" if name in STEP_TARGETS else ""
        line += f" | {title} {seconds:5.2f} s = {seconds / unit:5.2f} units{target:14}"
    print(line, flush=True)


def main() -> None:
    rows = [*STEP_TARGETS, *DEEP_MODELS, *COMPILATION_TARGETS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", choices=rows, help="by default, all")
    parser.add_argument("--repeat", type=int, default=1, help="report the median of this many runs")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        print(json.dumps(measure_row(options.worker)))
        return
    for name in options.rows or rows:
        if name in COMPILATION_TARGETS:
            count = measure_in_process(name, "")["compilations"]
            print(f"{name:14} {count} compilations (target {COMPILATION_TARGETS[name]})", flush=True)
        else:
            report_first_step(name, options.repeat)


if __name__ == "__main__":
    main()
