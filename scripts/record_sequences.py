"""Records what CNTK 2.7 gives for tests/sequences/cases.py. Run it with the original's Python."""

import json
import os
import sys

DIRECTORY = os.path.join(os.path.dirname(os.path.abspath(__file__)), "..", "tests", "sequences")
sys.path.insert(0, DIRECTORY)

import cases  # noqa: E402


def rounded(value):
    return [float(format(number, ".6g")) for number in cases.flat(value)]


def record(case):
    # The original cannot return sparse gradients, so it gets dense copies of the sparse data.
    inputs = cases.Inputs(sparse=False)
    graph = cases.build(case, inputs)
    feeds = {argument: inputs.feeds[argument] for argument in graph.arguments}
    _, values = graph.forward(feeds, graph.outputs)
    found = {"graph": cases.describe(graph), "values": [rounded(values[output]) for output in graph.outputs]}
    total = cases.objective(graph)
    found["gradients"] = [rounded(total.grad(feeds, [parameter])) for parameter in graph.parameters]
    return found


def main():
    lines = []
    for group, members in sorted(cases.GROUPS.items()):
        for name, case in sorted(members.items()):
            lines.append(json.dumps(group + "/" + name) + ":" + json.dumps(record(case), separators=(",", ":")))
    with open(os.path.join(DIRECTORY, "recorded.json"), "w") as file:
        file.write("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
