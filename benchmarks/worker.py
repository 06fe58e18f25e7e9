"""Times one workload in one toolkit, and prints the result as JSON. It also runs under Python 3.6.

Each line of input asks for a round of so many seconds.
"""

import importlib
import json
import math
import resource
import statistics
import sys
import time

import workloads


def main() -> None:
    request = json.loads(sys.argv[1])
    model, samples, sizes = request["workload"]
    toolkit = importlib.import_module(request["module"])
    workloads.MINIBATCHES = request["minibatches"]
    run_steps = toolkit.prepare(workloads.Workload(model, samples, tuple(sizes)), request["mode"], request["gpu"])
    start = time.perf_counter()
    run_steps(1)
    first_seconds = time.perf_counter() - start
    for _ in range(request["warm_up"]):
        run_steps(workloads.MINIBATCHES)
    print("ready", flush=True)
    times = []  # type: list
    for seconds in iter(sys.stdin.readline, ""):
        end = time.perf_counter() + float(seconds)
        while time.perf_counter() < end:
            start = time.perf_counter()
            loss = run_steps(workloads.MINIBATCHES)
            times.append(time.perf_counter() - start)
        print("ready", flush=True)
    if not math.isfinite(loss):
        raise SystemExit("the loss is not finite")
    steps = sorted(1000 * seconds / workloads.MINIBATCHES for seconds in times)
    quartile = len(steps) // 4
    median, megabytes = statistics.median(steps), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    spread = (steps[-1 - quartile] - steps[quartile]) / median
    print(json.dumps({"ms": median, "spread": spread, "mb": megabytes, "first_seconds": first_seconds}))


if __name__ == "__main__":
    main()
