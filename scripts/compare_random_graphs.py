# ruff: noqa: B905, UP032
"""Compares shapes, values and gradients of seeded random graphs between CNTK 2.7 and cntk_layers.

    python scripts/compare_random_graphs.py --original PYTHON_WITH_CNTK_2_7 --graphs 2000 [--surgery]

The original runs this same file in a second process, under Python 3.6, and reports one JSON line a graph.
Graphs that it refuses, or on which it crashes, are counted and replaced by further ones.
"""

import argparse
import collections
import inspect
import itertools
import json
import os
import subprocess
import sys
import warnings
from typing import Any, Iterator

import numpy as np
from random_graphs import Graph, SurgeryGraph

#: Of the largest element of an array. The original keeps some constants in single precision even in float64 graphs.
TOLERANCE = {"float32": 1e-3, "float64": 1e-5}
QUICK_COMPILATION = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}
NOT_RUN_ON_CPU = {
    "optimized_rnnstack": "needs a GPU",
    "custom_proxy_op": "cannot be evaluated",
    "lattice_sequence_with_softmax": "needs speech lattices",
}
NOT_OPS = {"as_block", "as_composite", "associative_multi_arg", "combine", "input", "output_variable", "sequence.input"}


def _serialize_arrays(result: Any) -> list:
    parts = result if isinstance(result, list) else [result]
    return [[list(np.shape(part)), np.ravel(part).tolist()] for part in parts]


def _describe_leaves(graph: Graph) -> list:
    """The root's leaves by name and shape, each with whether it is one of those that the recipes created."""
    created = {leaf.uid for leaf in graph.leaves}
    parameters = [[leaf.name, list(leaf.shape), leaf.uid in created] for leaf in graph.root.parameters]
    return ["leaves", sorted(leaf.name for leaf in graph.root.arguments), sorted(parameters)]


def measure(cntk: Any, seed: int, surgery: bool) -> dict:
    """Everything that is compared of one graph. The gradients of leaves of one name and shape are summed."""
    graph = (SurgeryGraph if surgery else Graph)(cntk, seed)
    root, feeds = graph.root, graph.create_feeds()
    targets = [leaf for leaf in root.arguments + root.parameters if leaf.needs_gradient]
    if graph.forward_only or not targets:
        results = {"value": root.eval(feeds)}
    else:
        gradients, value = root.grad(feeds, targets, [root.output])
        results = {"value": value}
        for leaf in targets:
            name = "gradient of {} {}".format(leaf.name, leaf.shape)
            gradient = gradients[leaf] if len(targets) > 1 else gradients
            parts = gradient if isinstance(gradient, list) else [gradient]
            results[name] = list(map(np.add, results[name], parts)) if name in results else parts
    return {
        "trace": graph.trace + [_describe_leaves(graph)],
        "used": sorted(graph.used),
        "dtype": np.dtype(graph.precision).name,
        "arrays": {name: _serialize_arrays(results[name]) for name in sorted(results)},
    }


def _list_op_names(cntk: Any) -> list:
    modules = [
        ("", cntk.ops),
        ("", cntk.losses),
        ("", cntk.metrics),
        ("random.", cntk.random),
        ("sequence.", cntk.sequence),
    ]
    return [
        prefix + name
        for prefix, module in modules
        for name, item in vars(module).items()
        if inspect.isfunction(item) and item.__module__ == module.__name__ and not name.startswith("_")
    ]


def record(first_seed: int, surgery: bool) -> None:
    """The original's side: its list of ops, then graph after graph until the pipe is closed."""
    import cntk

    if "cntk_layers" in sys.modules:
        sys.exit("--original must be a Python that has CNTK 2.7")
    # With its buffers shared, it overwrites values that the gradients of `pow` and others still need.
    cntk.cntk_py.disable_forward_values_sharing()
    cntk.cntk_py.disable_gradient_accumulation_optimization()
    # The original prints to standard output too.
    channel = os.fdopen(os.dup(1), "w", 1)
    os.dup2(2, 1)
    print(json.dumps(_list_op_names(cntk)), file=channel)
    for seed in itertools.count(first_seed):
        try:
            report = measure(cntk, seed, surgery)
        except Exception as error:
            report = {"refused": str(error).strip().partition("\n")[0]}
        print(json.dumps(report), file=channel)


def read_reports(python: str, seed: int, surgery: bool, op_names: set) -> Iterator[tuple]:
    """(seed, the original's report), starting it again wherever it crashes."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    while True:
        command = [os.path.expanduser(python), __file__, "--record", "--first", str(seed)] + ["--surgery"] * surgery
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment) as process:
            try:
                op_names.update(json.loads(process.stdout.readline() or sys.exit(python + " cannot run CNTK 2.7")))
                for line in process.stdout:
                    yield seed, json.loads(line)
                    seed += 1
            finally:
                process.kill()
        yield seed, {"refused": "crashed"}
        seed += 1


def find_difference(expected: dict, actual: dict) -> str:
    """The first way in which two reports differ, or nothing."""
    for theirs, ours in zip(expected["trace"], actual["trace"]):
        if theirs != ours:
            return "type: expected {}, got {}".format(theirs, ours)
    if list(expected["arrays"]) != list(actual["arrays"]):
        return "results: expected {}, got {}".format(list(expected["arrays"]), list(actual["arrays"]))
    for name, parts in expected["arrays"].items():
        (shapes, values), (our_shapes, our_values) = zip(*parts), zip(*actual["arrays"][name])
        if shapes != our_shapes:
            return "{}: expected shapes {}, got {}".format(name, shapes, our_shapes)
        theirs, ours = np.concatenate(values), np.concatenate(our_values)
        allowed = TOLERANCE[expected["dtype"]] * max(np.abs(theirs[np.isfinite(theirs)]).max(initial=0), 0.1)
        differs = ~np.isclose(ours, theirs, 0, allowed, equal_nan=True)
        if differs.any():
            return "{}: {} of {} differ; expected {}, got {}".format(
                name, differs.sum(), differs.size, theirs[differs][:3], ours[differs][:3]
            )
    return ""


def check_graph(expected: dict, seed: int, surgery: bool, optimized: bool) -> str:
    import cntk_layers
    from cntk_layers.runtime.compile_options import add_xla_options, override_settings

    try:
        with override_settings():
            add_xla_options(**({} if optimized else QUICK_COMPILATION))
            return find_difference(expected, measure(cntk_layers, seed, surgery))
    except Exception as error:
        return "{}: {}".format(type(error).__name__, str(error).partition("\n")[0])


def compare(python: str, first_seed: int, graphs: int, surgery: bool) -> bool:
    os.environ["CNTK_LAYERS_CACHE"] = ""
    op_names, covered, counts = set(), set(), collections.Counter()
    for seed, expected in read_reports(python, first_seed, surgery, op_names):
        if "refused" in expected:
            counts["refused by the original"] += 1
            continue
        # Unoptimised code compiles faster, but may round one value in two ways, which upsets `x == max(x)`.
        problem = check_graph(expected, seed, surgery, False) and check_graph(expected, seed, surgery, True)
        if problem:
            print("seed {} {}: {}".format(seed, [step[0] for step in expected["trace"]], problem), flush=True)
        else:
            covered.update(expected["used"])
        counts["different" if problem else "equal"] += 1
        compared_count = counts["equal"] + counts["different"]
        if compared_count % 100 == 0:
            print("{} of {} graphs".format(compared_count, graphs), file=sys.stderr)
        if compared_count == graphs:
            break
    print(", ".join("{} {}".format(count, kind) for kind, count in sorted(counts.items())))
    if not surgery:
        expected_ops = op_names - NOT_OPS - set(NOT_RUN_ON_CPU)
        summary = "{} of {} ops are in equal graphs; the others: {}"
        print(summary.format(len(expected_ops & covered), len(expected_ops), sorted(expected_ops - covered)))
        print("left out: " + "; ".join(" ".join(pair) for pair in NOT_RUN_ON_CPU.items()))
    return not counts["different"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--original", default="~/.cache/cntk27/python", help="a Python that has CNTK 2.7")
    parser.add_argument("--graphs", type=int, default=2000, help="how many graphs to compare")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--surgery", action="store_true", help="edit the graphs, infer dimensions and feed Values")
    parser.add_argument("--record", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.record:
        record(options.first, options.surgery)
    sys.exit(not compare(options.original, options.first, options.graphs, options.surgery))


if __name__ == "__main__":
    main()
