"""A debugger that stops after each node of a model."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TextIO

import numpy as np

from cntk_layers.graph.function import Function, as_composite, combine
from cntk_layers.graph.node import nodes
from cntk_layers.graph.variable import Variable, output_variable
from cntk_layers.ops.user import UserFunction

DEBUG_USAGE = """\
n, n COUNT   run the next node, or that many
u f, u b     run until the forward or the backward pass
u NAME       run until the node of that name
u lambda arg, node: ...
             run until this is true; `arg` is the value or gradient, and `np` is NumPy
c            run to the end
p            print the value (forward) or the gradient (backward)
d            enter pdb
q            quit
"""


class _Session:
    """The dialogue that all stops of one model share."""

    def __init__(self, in_stream: TextIO, out_stream: TextIO, exit_func: Callable[[int], Any]) -> None:
        self._in, self._out, self._exit = in_stream, out_stream, exit_func
        self._direction = ""
        self._skips = 0
        self._until: Callable[[Any, Any], Any] = lambda arg, node: True

    def _write(self, text: str) -> None:
        self._out.write(text)
        self._out.flush()

    def reach(self, direction: str, node: Any, arg: Any) -> None:
        if direction != self._direction:
            self._direction = direction
            self._write(f"\n{f' {direction} ':=^80}\n")
        self._write(f"\n{node} with uid '{node.uid}'\n")
        self._skips -= 1
        if self._skips > 0 or not self._until(arg, node):
            return
        self._until = lambda arg, node: True
        while True:
            self._write(f"[CNTK {direction}] >>> ")
            # Where the input has ended, run on.
            if self._obey((self._in.readline() or "c").strip(), node, arg):
                return

    def _obey(self, line: str, node: Any, arg: Any) -> bool:
        """Carry out a command, and say whether the model runs on."""
        command, _, rest = (part.strip() for part in line.partition(" "))
        if command == "n" and (not rest or rest.isdecimal()):
            self._skips = int(rest or 1)
        elif command == "u" and rest:
            return self._run_until(rest)
        elif line in ("c", "q"):
            self._until = lambda arg, node: False
            if line == "q":
                self._exit(0)
        elif line == "p":
            what = "Input" if self._direction == "forward" else "Root gradients"
            shape = [item.shape for item in arg] if isinstance(arg, list) else arg.shape
            self._write(f"{what} with shape {shape}:\n{arg}\n")
            return False
        elif line == "d":
            import pdb

            pdb.Pdb(stdin=self._in, stdout=self._out, nosigint=True).set_trace()
            return False
        else:
            self._write(DEBUG_USAGE if line else "")
            return False
        return True

    def _run_until(self, condition: str) -> bool:
        if condition in ("f", "b"):
            self._until = lambda arg, node: self._direction.startswith(condition)
        elif condition.startswith("lambda "):
            try:
                self._until = eval(condition, {"np": np})
            except SyntaxError as error:
                self._write(f"{error}\n")
                return False
        else:
            self._until = lambda arg, node: node.name == condition
        return True


class _Stop(UserFunction):
    """Passes a value on, after showing it."""

    def __init__(self, variable: Variable, session: _Session) -> None:
        super().__init__([variable])
        self._session, self._shown = session, variable.owner or variable

    def infer_outputs(self) -> list[Variable]:
        (x,) = self.inputs
        return [output_variable(x.shape, x.dtype, x.dynamic_axes, name=x.name)]

    def forward(self, argument: Any, device: Any = None, outputs_to_retain: Any = None) -> Any:
        self._session.reach("forward", self._shown, argument)
        return None, argument

    def backward(self, state: Any, root_gradients: Any) -> Any:
        self._session.reach("backward", self._shown, root_gradients)
        return root_gradients


def debug_model(
    model: Function,
    in_stream: TextIO | None = None,
    out_stream: TextIO | None = None,
    exit_func: Callable[[int], Any] = sys.exit,
) -> Function:
    """A clone, on the same inputs and parameters, that stops at a prompt after each node when it runs.

    The streams default to standard input and output. Type `help` at the prompt for the commands.

    >>> import io
    >>> shown = io.StringIO()
    >>> C.debugging.debug_model(-C.input_variable(1), io.StringIO("n\\np\\nc"), shown).eval([[2]])
    array([[-2.]], dtype=float32)
    >>> "[[-2.]]" in shown.getvalue()
    True
    """
    session = _Session(in_stream or sys.stdin, out_stream or sys.stdout, exit_func)
    whole = as_composite(model)
    # Constants stay bare, since batch normalisation writes to its own.
    stops = {leaf: _Stop(leaf, session).output for leaf in whole.inputs if not leaf.is_constant}
    outputs = combine(whole.clone("share", stops), name=model.name)
    added = {stop._node for stop in stops.values()}
    graph = [node for node in nodes(outputs._root) if node not in added]
    stops = {output: _Stop(output, session).output for node in graph for output in node._outputs}
    for node in graph:
        node.inputs = [stops.get(variable, variable) for variable in node.inputs]
    return outputs
