"""Infers the types of outputs, and the inferred dimensions of parameters, loops included."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from cntk_layers.graph.node import Node, OpenOp, components, consumers_in, nodes
from cntk_layers.graph.op import COMBINE, RowClass
from cntk_layers.graph.types import InferredDimension, Shape, Type, join_axes
from cntk_layers.graph.variable import StoredVariable, Variable

_MAX_INFERENCE_LEVEL = 3
_MAX_LOOP_PASSES = 50


def infer(graph: Sequence[Node], inference_level: int = 0) -> None:
    """Infer the output types of these nodes from their inputs."""
    unsized = _get_unsized_types(graph)
    loops = _infer_in_order(graph, inference_level)
    if not (unsized and loops):
        return
    # A state can gain leading axes of size 1 from its own loop, as it does under `attention_span`. CNTK has sized the
    # parameters that read it by then, so a Dense layer maps over those axes instead of contracting them.
    initial_shapes = {state: shape for loop in loops for state, shape in _find_initial_shapes(loop).items()}
    if initial_shapes:
        _set_types(unsized)
        _set_types({state: state._type._replace(shape=shape) for state, shape in initial_shapes.items()})
        with contextlib.suppress(ValueError, RuntimeError, IndexError):
            _infer_in_order(
                [node for node in graph if initial_shapes.keys().isdisjoint(node._outputs)], inference_level
            )
        _infer_in_order(graph, inference_level)


def _infer_in_order(graph: Sequence[Node], inference_level: int) -> list[list[Node]]:
    """Infer each node or loop after its operands, and return the loops."""
    members, loops = set(graph), []
    for group in components(graph, lambda node: [v._node for v in node.inputs if v._node in members]):
        if len(group) == 1 and not any(v._node is group[0] for v in group[0].inputs):
            infer_node(group[0], inference_level)
        else:
            _infer_loop(group, inference_level)
            loops.append(group)
    return loops


def _get_unsized_types(graph: Iterable[Node]) -> dict[Variable, Type]:
    """The types of the parameters and constants that still have inferred dimensions."""
    stored_variables = (v for node in graph for v in node.inputs if isinstance(v, StoredVariable))
    return {v: v._type for v in stored_variables if InferredDimension in v.shape}


def _set_types(types: Mapping[Variable, Type]) -> None:
    for variable, type_ in types.items():
        variable._type = type_


def _find_initial_shapes(loop: list[Node]) -> dict[Variable, Shape]:
    """The first shapes that inference gives an inferred loop's states, if they lack only leading axes of size 1."""
    final_types = {output: output._type for node in loop for output in node._outputs}
    delayed = (node.inputs[0] for node in loop if node.op.rows is RowClass.DELAY)
    states = [v for v in delayed if v in final_types and len(v.shape) > 1 and v.shape[0] == 1]
    if not states:
        return {}
    shapes: dict[Variable, Shape] = {}
    types = {output: type_._replace(shape=None) for output, type_ in final_types.items()}
    _set_types(types)
    # In each pass, every node sees the types of the previous pass, so the guess nearest to a state arrives first.
    for _ in loop:
        previous_types = dict(types)
        for node in loop:
            with contextlib.suppress(ValueError, RuntimeError):
                infer_node(node, inference_level=1)
            for output in node._outputs:
                types[output], output._type = output._type, previous_types[output]
        _set_types(types)
        shapes = {state: state.shape for state in states if state._type.shape is not None} | shapes
        if shapes.keys() >= set(states):
            break
    _set_types(final_types)
    is_extended = all(
        len(shape) < len(state.shape) and (1,) * (len(state.shape) - len(shape)) + shape == state.shape
        for state, shape in shapes.items()
    )
    if not is_extended:
        _infer_loop(loop, 0)  # The passes above left guesses inside blocks.
    return shapes if is_extended else {}


def _infer_loop(loop: list[Node], inference_level: int) -> None:
    """A loop's state has no type until its body has one, so raise the inference level until the types converge."""
    members = set(loop)
    outputs = [output for node in loop for output in node.outputs]
    is_bound = all(v._type.shape is not None for node in loop for v in node.inputs if v._node not in members)
    unsized = _get_unsized_types(loop)
    for level in range(inference_level, (_MAX_INFERENCE_LEVEL if is_bound else inference_level) + 1):
        for _ in range(_MAX_LOOP_PASSES + len(loop)):
            before = [(output._type, output._needs_gradient) for output in outputs]
            # An early guess may be wrong, so sizes and errors that follow from it count only at the fixed point.
            _set_types(unsized)
            errors = []
            for node in loop:
                try:
                    infer_node(node, level)
                except (ValueError, RuntimeError) as error:
                    errors.append(error)
            if before == [(output._type, output._needs_gradient) for output in outputs]:
                if errors:
                    raise errors[0]
                break
        else:
            raise ValueError(f"the state of the loop through {loop[0].label} changes its shape at every step")
        if all(output._type.is_known for output in outputs):
            return
    outer = [v._type for node in loop for v in node.inputs if v._node not in members]
    if all(type_.axes is not None and type_.sequence_axis is None for type_ in outer):
        if any(output._type.axes is None for output in outputs):
            raise RuntimeError("a recurrence needs a sequence; declare its input with sequence.input_variable")


def infer_node(node: Node, inference_level: int = 0) -> None:
    if node.op is COMBINE:
        return
    if isinstance(node.op, OpenOp):
        for output, like in zip(node.outputs, node.op.describe(node, inference_level), strict=True):
            output._type, output._name = like._type, like.name or node.name
            output._needs_gradient = like._needs_gradient and any(v._needs_gradient for v in node.inputs)
        await_unknown_inputs(node)
        return
    try:
        types = _infer_block_types(node, inference_level) if node.body else _infer_op_types(node, inference_level)
    except (ValueError, RuntimeError, TypeError, IndexError) as error:
        if node.body:
            raise type(error)(f"in {node.label}: {error}") from None
        operands = ", ".join(map(repr, node.inputs))
        raise type(error)(f"{node.label}: {error}\n  operands: {operands}") from None
    needs_gradient = node.op.differentiable and any(v._needs_gradient for v in node.inputs)
    adapts = bool(node.inputs) and not node.op.dtype and all(v._adapts for v in node.inputs)
    for index, (output, type_) in enumerate(zip(node.outputs, types, strict=True)):
        output._type, output._needs_gradient = type_, needs_gradient
        output._adapts = node.body.root.outputs[index]._adapts if node.body else adapts
    await_unknown_inputs(node)


def await_unknown_inputs(node: Node) -> None:
    """Have the node inferred again when a loop that is still open gives its inputs their types."""
    for variable in node.inputs:
        if not variable._type.is_known and variable.is_output and node not in variable._waiting:
            variable._waiting.append(node)


def _infer_block_types(node: Node, inference_level: int) -> list[Type]:
    assert node.body
    for formal, actual in node.bindings:
        formal._type, formal._needs_gradient, formal._adapts = actual._type, actual._needs_gradient, actual._adapts
    infer(nodes(node.body.root), inference_level)
    for formal, actual in node.bindings:
        if isinstance(actual, StoredVariable):
            actual._type = formal._type
    return [output._type for output in node.body.root.outputs]


def _infer_op_types(node: Node, inference_level: int) -> list[Type]:
    op, attributes = node.op, node.attributes
    types = [variable._type for variable in node.inputs]
    axes = op.axes(*types, **attributes) if op.axes else join_axes(types)
    dtype = op.dtype(*types, **attributes) if op.dtype else common_dtype(node.inputs)
    sparse = bool(op.sparse and op.sparse(*types, **attributes))
    shapes: list[Any] = [type_.shape for type_ in types]
    result = None
    if None not in shapes:
        if op.resolve and any(InferredDimension in shape for shape in shapes):
            shapes = list(op.resolve(*shapes, **attributes))
            for variable, shape in zip(node.inputs, shapes, strict=True):
                if not variable.is_output:
                    variable._type = variable._type._replace(shape=shape)
        result = op.shape(*shapes, **attributes)
    elif inference_level and op.guess:
        result = op.guess(inference_level, *shapes, **attributes)
    results = result if isinstance(result, list) else [result] * len(node.outputs)
    return [Type(shape, dtype, axes, sparse) for shape in results]


def common_dtype(operands: Sequence[Variable]) -> Any:
    """What is constant adapts to the other operands, which must agree. Half precision may use float32 weights."""
    deciding = [v for v in operands if not v._adapts] or operands
    dtypes = {v.dtype for v in deciding} - {None}
    if dtypes == {np.float16, np.float32} and all(v.is_parameter for v in deciding if v.dtype == np.float32):
        return np.float16
    if len(dtypes) > 1 and deciding is not operands:
        names = " and ".join(sorted(dtype.__name__ for dtype in dtypes))
        raise ValueError(f"operands mix {names}; use cast, or build layers under default_options(dtype=...)")
    return max(dtypes, key=lambda dtype: np.dtype(dtype).itemsize, default=None)


def infer_downstream(changed: Sequence[Node], graph: Sequence[Node]) -> None:
    """Infer again after an in-place edit: the changed nodes, and all in or beyond `graph` that use them."""
    consumers = consumers_in(graph)
    affected = dict.fromkeys(changed)
    pending = list(changed)
    while pending:
        for output in pending.pop().outputs:
            for consumer in (*consumers.get(output, ()), *output._waiting):
                if consumer not in affected:
                    affected[consumer] = None
                    pending.append(consumer)
    infer(list(affected))
