"""Times each node of a model."""

from __future__ import annotations

import dataclasses
import weakref

from cntk_layers.compiler.ir.graph import Loop, list_instructions
from cntk_layers.graph.function import Function, attach_method, combine
from cntk_layers.graph.node import Node, deep_nodes
from cntk_layers.graph.operand import method_of
from cntk_layers.runtime.inspection import time_instructions
from cntk_layers.runtime.runner import PackedInputs, Runner, set_observer
from cntk_layers.train import Evaluator


@dataclasses.dataclass
class _Total:
    label: str
    calls: int = 0
    forward: float = 0.0
    backward: float = 0.0


_totals: weakref.WeakKeyDictionary[Node, _Total] = weakref.WeakKeyDictionary()


def set_node_timing(enable: bool) -> None:
    """Time each node, compiled alone, on every minibatch. `Function.print_node_timing` shows the result."""
    set_observer("node timing", _record_timings if enable else None)


def _record_timings(runner: Runner, inputs: PackedInputs) -> None:
    for entry, forward, backward in time_instructions(runner, inputs):
        instruction = next(
            (instruction for instruction in reversed(list_instructions([entry])) if instruction.node), None
        )
        if instruction and instruction.node:
            label = f"the loop through {instruction.label}" if isinstance(entry, Loop) else instruction.label
            total = _totals.setdefault(instruction.node, _Total(label))
            total.calls += 1
            total.forward += forward
            total.backward += backward


@attach_method
def print_node_timing(self: Function | Evaluator) -> None:
    """Print the mean time of each node since the last call, slowest first. It needs `set_node_timing(True)`."""
    if isinstance(self, Evaluator):
        criteria = getattr(self, "loss_function", None), self.evaluation_function
        self = combine([criterion for criterion in criteria if criterion is not None])
    totals = [_totals.pop(node) for node in deep_nodes(self._root) if node in _totals]
    if totals:
        print("forward ms  backward ms  node")
    for total in sorted(totals, key=lambda total: -(total.forward + total.backward) / total.calls):
        print(f"{1000 * total.forward / total.calls:10.3f}  {1000 * total.backward / total.calls:11.3f}  {total.label}")


method_of(Evaluator)(print_node_timing)
