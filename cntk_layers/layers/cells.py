"""Step functions for `Recurrence`.

Each keeps `b + x @ W` as one subexpression, which the compiler computes for all steps ahead of the loop.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from cntk_layers import ops
from cntk_layers.graph import BlockFunction, Function, InferredDimension, Parameter, glorot_uniform
from cntk_layers.graph.type_aliases import InitializerLike, LayerLike, ShapeLike
from cntk_layers.graph.types import as_shape
from cntk_layers.layers.blocks import Stabilizer, apply_activation, identity
from cntk_layers.layers.factory import Default, layer


def _check_sizes(kind: str, shape: ShapeLike, cell_shape: ShapeLike | None) -> tuple[int, int]:
    """The sizes of a cell's output and of its interior."""
    outer, inner = as_shape(shape), as_shape(shape if cell_shape is None else cell_shape)
    if len(outer) != 1 or len(inner) != 1 or min(outer + inner) < 1:
        raise ValueError(f"{kind}: shape and cell_shape are each one positive size, got {shape} and {cell_shape}")
    return outer[0], inner[0]


def _create_projection(
    size: int, cell_shape: ShapeLike | None, init: InitializerLike, stabilized: bool
) -> Callable[[Function], Function]:
    """The map from a cell's interior to its output, which exists where `cell_shape` is given."""
    if cell_shape is None:
        return identity
    P = Parameter((*as_shape(cell_shape), size), init, name="P")
    stabilize = Stabilizer(enable_self_stabilization=stabilized, name="P_stabilizer")
    return lambda interior: ops.times(stabilize(interior), P)


def _split_gates(stacked: Any, count: int, size: int) -> list[Function]:
    return [ops.slice(stacked, -1, n * size, (n + 1) * size) for n in range(count)]


@layer
def LSTM(
    shape: ShapeLike,
    cell_shape: ShapeLike | None = None,
    activation: LayerLike | None = Default(ops.tanh),
    use_peepholes: bool = Default(False),
    init: InitializerLike = Default(glorot_uniform()),
    init_bias: InitializerLike = Default(0),
    enable_self_stabilization: bool = Default(False),
    name: str = "",
) -> Function:
    """A long short-term memory cell.

    `W`, `H` and `b` stack the input gate, the candidate, the forget gate and the output gate, in that order.

    Args:
        shape: The size of the output h.
        cell_shape: The size of c, by default `shape`. If it is given, a matrix `P` projects h to `shape`.
        activation: The function that is applied to the candidate and to c, or None.
        use_peepholes: Whether the gates also read c, through the weights `Ci`, `Cf` and `Co`.
        init: The initial weights: an initializer, a number or an array.
        init_bias: The initial bias `b`: a number, an array or an initializer.
        enable_self_stabilization: Whether the states pass through a `Stabilizer`.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A step function (h, c, x) -> (h, c) for `Recurrence` or `Fold`, where h has `shape`, c has `cell_shape`, and the
        size of x is inferred.

    Example:
        >>> model = C.layers.Recurrence(C.layers.LSTM(4))(C.sequence.input_variable(3))
        >>> [(p.name, p.shape) for p in model.parameters]
        [('b', (16,)), ('W', (3, 16)), ('H', (4, 16))]
    """
    size, cell_size = _check_sizes("LSTM", shape, cell_shape)
    b = Parameter(4 * cell_size, init_bias, name="b")
    W = Parameter((InferredDimension, 4 * cell_size), init, name="W")
    H = Parameter((size, 4 * cell_size), init, name="H")
    Ci, Cf, Co = (
        Parameter(cell_size, init, name=peephole_name) if use_peepholes else None
        for peephole_name in ("Ci", "Cf", "Co")
    )
    project = _create_projection(size, cell_shape, init, enable_self_stabilization)
    stabilize_dh, stabilize_dc, stabilize_c = (
        Stabilizer(enable_self_stabilization=enable_self_stabilization, name=f"{state}_stabilizer")
        for state in ("dh", "dc", "c")
    )

    def gate(logits: Any, peephole: Parameter | None, c: Any) -> Function:
        return ops.sigmoid(logits if peephole is None else logits + peephole * c)

    @BlockFunction("LSTM", name)
    def lstm(dh: Any, dc: Any, x: Any) -> Any:
        write, candidate, forget, read = _split_gates(
            b + ops.times(x, W) + ops.times(stabilize_dh(dh), H), 4, cell_size
        )
        seen = stabilize_dc(dc)
        c = gate(forget, Cf, seen) * dc + gate(write, Ci, seen) * apply_activation(activation, candidate)
        return project(gate(read, Co, stabilize_c(c)) * apply_activation(activation, c)), c

    return lstm


@layer
def GRU(
    shape: ShapeLike,
    cell_shape: ShapeLike | None = None,
    activation: LayerLike | None = Default(ops.tanh),
    init: InitializerLike = Default(glorot_uniform()),
    init_bias: InitializerLike = Default(0),
    enable_self_stabilization: bool = Default(False),
    name: str = "",
) -> Function:
    """A gated recurrent unit. The reset gate acts on h before its product with `H1`.

    `W` and `b` stack the update gate, the reset gate and the candidate; `H` stacks the two gates.

    Args:
        shape: The size of the output h.
        cell_shape: If it is given, it must equal `shape`, and a matrix `P` projects h.
        activation: The function that is applied to the candidate, such as `tanh`, or None.
        init: The initial weights: an initializer, a number or an array.
        init_bias: The initial bias `b`: a number, an array or an initializer.
        enable_self_stabilization: Whether the states pass through a `Stabilizer`.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A step function (h, x) -> h for `Recurrence` or `Fold`, where h has `shape` and the size of x is inferred.

    Example:
        >>> model = C.layers.Recurrence(C.layers.GRU(4))(C.sequence.input_variable(3))
        >>> [(p.name, p.shape) for p in model.parameters]
        [('b', (12,)), ('W', (3, 12)), ('H', (4, 8)), ('H1', (4, 4))]
    """
    size, cell_size = _check_sizes("GRU", shape, cell_shape)
    if cell_size != size:
        raise ValueError(f"GRU's cell_shape must be {size}, as its shape, got {cell_shape}; the input size is inferred")
    b = Parameter(3 * size, init_bias, name="b")
    W = Parameter((InferredDimension, 3 * size), init, name="W")
    H = Parameter((size, 2 * size), init, name="H")
    H1 = Parameter((size, size), init, name="H1")
    project = _create_projection(size, cell_shape, init, enable_self_stabilization)
    stabilize = Stabilizer(enable_self_stabilization=enable_self_stabilization, name="dh_stabilizer")

    @BlockFunction("GRU", name)
    def gru(dh: Any, x: Any) -> Any:
        h = stabilize(dh)
        update_x, reset_x, candidate_x = _split_gates(b + ops.times(x, W), 3, size)
        update_h, reset_h = _split_gates(ops.times(h, H), 2, size)
        update, reset = ops.sigmoid(update_x + update_h), ops.sigmoid(reset_x + reset_h)
        candidate = apply_activation(activation, candidate_x + ops.times(h * reset, H1))
        return project((1 - update) * candidate + update * h)

    return gru


@layer
def MinGRU(
    shape: ShapeLike,
    activation: LayerLike | None = Default(identity),
    init: InitializerLike = Default(glorot_uniform()),
    init_bias: InitializerLike = Default(0),
    name: str = "",
) -> Function:
    """A minimal gated recurrent unit (Feng et al., 2024): h = (1 - update) * h + update * candidate.

    The update gate and the candidate read only x, so no matmul is in the loop, and a GPU runs it as a parallel scan.
    `W` and `b` stack the two in that order.

    Args:
        shape: The size of the output h.
        activation: The function that is applied to the candidate, or None.
        init: The initial weights: an initializer, a number or an array.
        init_bias: The initial bias `b`: a number, an array or an initializer.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A step function (h, x) -> h for `Recurrence` or `Fold`, where h has `shape` and the size of x is inferred.

    Example:
        >>> model = C.layers.Recurrence(C.layers.MinGRU(4))(C.sequence.input_variable(3))
        >>> [(p.name, p.shape) for p in model.parameters]
        [('b', (8,)), ('W', (3, 8))]
    """
    size, _ = _check_sizes("MinGRU", shape, None)
    b = Parameter(2 * size, init_bias, name="b")
    W = Parameter((InferredDimension, 2 * size), init, name="W")

    @BlockFunction("MinGRU", name)
    def min_gru(dh: Any, x: Any) -> Any:
        logits, candidate = _split_gates(b + ops.times(x, W), 2, size)
        update = ops.sigmoid(logits)
        return (1 - update) * dh + update * apply_activation(activation, candidate)

    return min_gru


@layer
def RNNStep(
    shape: ShapeLike,
    cell_shape: ShapeLike | None = None,
    activation: LayerLike | None = Default(ops.sigmoid),
    init: InitializerLike = Default(glorot_uniform()),
    init_bias: InitializerLike = Default(0),
    enable_self_stabilization: bool = Default(False),
    name: str = "",
) -> Function:
    """A plain recurrent cell, `activation(x @ W + h @ H + b)`.

    Args:
        shape: The size of the output h.
        cell_shape: The size before a projection `P` to `shape`. With None, there is no projection.
        activation: The function that is applied to the sum, or None. The default is the sigmoid.
        init: The initial weights: an initializer, a number or an array.
        init_bias: The initial bias `b`: a number, an array or an initializer.
        enable_self_stabilization: Whether the states pass through a `Stabilizer`.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A step function (h, x) -> h for `Recurrence` or `Fold`, where h has `shape` and the size of x is inferred.

    Example:
        >>> C.layers.Recurrence(C.layers.RNNStep(4, activation=C.relu))(C.sequence.input_variable(3)).shape
        (4,)
    """
    size, cell_size = _check_sizes("RNNStep", shape, cell_shape)
    b = Parameter(cell_size, init_bias, name="b")
    W = Parameter((InferredDimension, cell_size), init, name="W")
    H = Parameter((size, cell_size), init, name="H")
    project = _create_projection(size, cell_shape, init, enable_self_stabilization)
    stabilize = Stabilizer(enable_self_stabilization=enable_self_stabilization, name="dh_stabilizer")

    @BlockFunction("RNNStep", name)
    def step(dh: Any, x: Any) -> Any:
        # Programs rely on `parameters` listing W, H, b, so here the bias is added inside the loop.
        return project(apply_activation(activation, ops.times(x, W) + ops.times(stabilize(dh), H) + b))

    return step


def RNNUnit(
    shape: ShapeLike,
    cell_shape: ShapeLike | None = None,
    activation: LayerLike | None = Default(ops.sigmoid),
    init: InitializerLike = Default(glorot_uniform()),
    init_bias: InitializerLike = Default(0),
    enable_self_stabilization: bool = Default(False),
    name: str = "",
) -> Function:
    """The former name of `RNNStep`.

    Args:
        shape: The size of the output h.
        cell_shape: The size before a projection `P` to `shape`. With None, there is no projection.
        activation: The function that is applied to the sum, or None. The default is the sigmoid.
        init: The initial weights: an initializer, a number or an array.
        init_bias: The initial bias `b`: a number, an array or an initializer.
        enable_self_stabilization: Whether the states pass through a `Stabilizer`.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A step function (h, x) -> h for `Recurrence` or `Fold`, where h has `shape` and the size of x is inferred.
    """
    warnings.warn("RNNUnit is now called RNNStep", DeprecationWarning, stacklevel=2)
    return RNNStep(shape, cell_shape, activation, init, init_bias, enable_self_stabilization, name)
