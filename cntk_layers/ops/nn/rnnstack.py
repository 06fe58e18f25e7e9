"""A stack of recurrent layers with all weights in one tensor, in cuDNN's layout."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from cntk_layers.graph.function import Function, apply
from cntk_layers.graph.op import cross_op
from cntk_layers.graph.type_aliases import OperandLike
from cntk_layers.graph.types import InferredDimension, Shape
from cntk_layers.graph.variable import Variable, placeholder
from cntk_layers.ops import shaping, slicing
from cntk_layers.ops.activations import relu, sigmoid, tanh
from cntk_layers.ops.linear import times
from cntk_layers.ops.rules import infer_sequence_axes
from cntk_layers.ops.sequence.delays import future_value, past_value

GATES = {"lstm": 4, "gru": 3, "rnnTanh": 1, "rnnReLU": 1}


class CellWeights(NamedTuple):
    """The weights of one direction of one layer. Matrices are (inputs, gates * hidden), ready for `times`."""

    W: Any
    H: Any
    input_bias: Any
    state_bias: Any


def _list_tensor_shapes(
    width: int, *, hidden_size: int, num_layers: int, bidirectional: bool, recurrent_op: str
) -> list[Shape]:
    """The tensors that the weights hold, in order: two matrices for each cell, then two biases for each."""
    rows, directions = GATES[recurrent_op] * hidden_size, 1 + bidirectional
    widths = [directions * hidden_size if depth else width for depth in range(num_layers) for _ in range(directions)]
    return [(rows, columns) for own in widths for columns in (own, hidden_size)] + [(rows,)] * (2 * len(widths))


def unpack_weights(read_tensor: Callable[[int, Shape], Any], width: int, **options: Any) -> list[list[CellWeights]]:
    """The weights by layer and direction. `read_tensor(start, shape)` cuts one from the flat weights, transposed."""
    pieces, start = [], 0
    for shape in _list_tensor_shapes(width, **options):
        pieces.append(read_tensor(start, shape))
        start += math.prod(shape)
    half, directions = len(pieces) // 2, 1 + options["bidirectional"]
    cells = [CellWeights(*pieces[n : n + 2], *pieces[half + n : half + n + 2]) for n in range(0, half, 2)]
    return [cells[n : n + directions] for n in range(0, len(cells), directions)]


def _split_gates(joined: Any, count: int, size: int) -> list[Function]:
    return [slicing.slice(joined, -1, n * size, (n + 1) * size) for n in range(count)]


def build_gru_step(weights: CellWeights, h: Any, x: Any) -> Function:
    """cuDNN's GRU. Unlike the `GRU` layer, it applies the reset gate after the product with the state."""
    size = weights.H.shape[0]
    from_input = _split_gates(times(x, weights.W) + weights.input_bias, 3, size)
    from_state = _split_gates(times(h, weights.H) + weights.state_bias, 3, size)
    reset, keep = sigmoid(from_input[0] + from_state[0]), sigmoid(from_input[1] + from_state[1])
    candidate = tanh(from_input[2] + reset * from_state[2])
    return candidate + keep * (h - candidate)


def _build_step(kind: str, weights: CellWeights, states: list[Variable], x: Any) -> list[Function]:
    if kind == "gru":
        return [build_gru_step(weights, states[0], x)]
    total = times(x, weights.W) + (weights.input_bias + weights.state_bias) + times(states[0], weights.H)
    if kind != "lstm":
        return [tanh(total) if kind == "rnnTanh" else relu(total)]
    enter, keep, candidate, leave = _split_gates(total, 4, weights.H.shape[0])
    memory = sigmoid(keep) * states[1] + sigmoid(enter) * tanh(candidate)
    return [sigmoid(leave) * tanh(memory), memory]


def _build_loop(kind: str, weights: CellWeights, x: Any, backwards: bool) -> Function:
    states = [placeholder(weights.H.shape[0], x.dynamic_axes) for _ in range(1 + (kind == "lstm"))]
    results = _build_step(kind, weights, states, x)
    delay = future_value if backwards else past_value
    results[0].replace_placeholders({state: delay(new).output for state, new in zip(states, results, strict=True)})
    return results[0]


def _expand_to_loops(operands: list[Variable], producer: Any, **options: Any) -> Function:
    x, flat = operands[0], shaping.reshape(operands[1], (InferredDimension,))

    def read_tensor(start: int, shape: Shape) -> Function:
        piece = slicing.slice(flat, 0, start, start + math.prod(shape))
        return piece if len(shape) == 1 else shaping.swapaxes(shaping.reshape(piece, shape))

    result: Any = x
    for cells in unpack_weights(read_tensor, x.shape[0], **options):
        passes = [_build_loop(options["recurrent_op"], cell, result, bool(n)) for n, cell in enumerate(cells)]
        result = passes[0] if len(passes) == 1 else slicing.splice(*passes)
    return result


def _count_weights(x: Shape, **options: Any) -> int:
    if len(x) != 1:
        raise ValueError(f"each step must be a vector, got shape {x}; flatten it with reshape")
    # All layers after the first are equal. Listing each would let a corrupt `num_layers` exhaust memory.
    shallow_stacks: list[dict[str, Any]] = [options | {"num_layers": count} for count in (1, 2)]
    one, two = (sum(math.prod(shape) for shape in _list_tensor_shapes(x[0], **stack)) for stack in shallow_stacks)
    return one + (options["num_layers"] - 1) * (two - one)


def _resolve_shapes(x: Shape, weights: Shape, **options: Any) -> list[Shape]:
    count, size = _count_weights(x, **options), options["hidden_size"]
    return [x, weights if x[0] < 0 else (count,) if len(weights) == 1 else (count // size, size)]


def _infer_shape(x: Shape, weights: Shape, **options: Any) -> Shape:
    count = _count_weights(x, **options)
    if min(x + weights) >= 0 and math.prod(weights) != count:
        raise ValueError(
            f"this stack has {count} weights, but they have shape {weights}; "
            "make them with parameter((InferredDimension, hidden_size), init=...)"
        )
    return ((1 + options["bidirectional"]) * options["hidden_size"],)


@cross_op(
    "OptimizedRNNStack", shape=_infer_shape, resolve=_resolve_shapes, axes=infer_sequence_axes, expand=_expand_to_loops
)
def OPTIMIZED_RNN_STACK(*_: Any, **__: Any) -> None:
    raise AssertionError("the compiler runs the loops that this op expands to")


def optimized_rnnstack(
    operand: OperandLike,
    weights: OperandLike,
    hidden_size: int,
    num_layers: int,
    bidirectional: bool = False,
    recurrent_op: str = "lstm",
    name: str = "",
) -> Function:
    """A stack of recurrent layers whose states start at 0, on any device.

    Args:
        operand: A sequence of vectors.
        weights: All weights and biases in cuDNN's layout. Use a parameter of shape `(InferredDimension, hidden_size)`.
        hidden_size: The size of the state of one layer in one direction.
        num_layers: The depth of the stack; each layer reads the output of the previous one.
        bidirectional: Whether each layer also runs backwards, and concatenates the two outputs.
        recurrent_op: The cell: 'lstm', 'gru', 'rnnTanh' or 'rnnReLU'.
        name: The name of the new node.

    Returns:
        The last layer's output, of shape `(hidden_size,)` or, if `bidirectional`, `(2 * hidden_size,)`, with the
        dynamic axes of `operand`.

    Example:
        >>> weights = C.parameter((C.InferredDimension, 8), init=C.glorot_uniform())
        >>> C.optimized_rnnstack(C.sequence.input_variable(5), weights, 8, 2, bidirectional=True).shape
        (16,)
    """
    if recurrent_op not in GATES:
        raise ValueError(f"recurrent_op is one of {', '.join(GATES)}; got {recurrent_op!r}")
    if min(hidden_size, num_layers) < 1:
        raise ValueError(f"hidden_size and num_layers must be positive, got {hidden_size} and {num_layers}")
    sizes = {"hidden_size": int(hidden_size), "num_layers": int(num_layers), "bidirectional": bool(bidirectional)}
    return apply(OPTIMIZED_RNN_STACK, operand, weights, name=name, recurrent_op=recurrent_op, **sizes)
