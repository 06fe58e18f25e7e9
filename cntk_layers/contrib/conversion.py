"""Copies of models in which some functions are replaced by others."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cntk_layers import layers, ops
from cntk_layers.graph import BlockFunction, CloneMethod, Function, Parameter, combine, default_options, placeholder
from cntk_layers.graph.function import composite
from cntk_layers.graph.inference import infer
from cntk_layers.graph.node import Node, consumers_in, leaves, nodes
from cntk_layers.graph.op import COMBINE
from cntk_layers.graph.variable import StoredVariable
from cntk_layers.ops.nn.rnnstack import OPTIMIZED_RNN_STACK, CellWeights, build_gru_step, unpack_weights

__all__ = ["convert", "convert_optimized_rnnstack"]

#: (a node, the block that it is directly in or None) -> what to compute instead, or None.
Rule = Callable[[Node, Node | None], Any]


def rewrite_model(model: Function, method: CloneMethod, rule: Rule) -> Function:
    """A clone of a model on the same inputs, with a rule applied to each node, inside blocks too."""
    root = model.clone(method, {argument: argument for argument in composite(model._root).arguments})._root
    root = _rewrite(root, None, rule)
    infer(nodes(root))
    return composite(root)


def _rewrite(root: Node, block: Node | None, rule: Rule) -> Node:
    graph = nodes(root)
    consumers, known = consumers_in(graph), set(graph)
    for node in graph:
        if node.body:
            arguments = [actual for _, actual in node.bindings]
            node.body.root = _rewrite(node.body.root, node, rule)
            node.inputs = [leaf for leaf in leaves(node.body.root) if isinstance(leaf, StoredVariable)] + arguments
        replacement = None if node.op is COMBINE else rule(node, block)
        if replacement is None:
            continue
        substitute = replacement if isinstance(replacement, Function) else combine(replacement)
        if len(substitute.outputs) != len(node.outputs):
            raise ValueError(
                f"{node.label} has {len(node.outputs)} outputs, but its substitute has {len(substitute.outputs)}"
            )
        for old, new in zip(node.outputs, substitute.outputs, strict=True):
            for consumer in consumers.pop(old, ()):
                consumer.inputs = [new if variable is old else variable for variable in consumer.inputs]
        root = substitute._root if node is root else root
        # In a loop, the new nodes may read an output that is replaced later.
        pending = [substitute._root]
        while pending:
            if (new_node := pending.pop()) not in known:
                known.add(new_node)
                new_node.name_scopes = (*node.name_scopes, *new_node.name_scopes)
                for variable in new_node.inputs:
                    consumers.setdefault(variable, []).append(new_node)
                    pending += [variable._node] if variable._node else []
    return root


def convert(root_func: Function, filter: Callable[[Function], Any], converter: Callable[[Function], Any]) -> Function:
    """A copy of a model, sharing its parameters, where `converter(f)` stands in for each f that `filter` accepts.

    Functions inside blocks are offered too. `converter` builds its result on `f.inputs`.

    >>> model = C.relu(C.input_variable(2)) + 1
    >>> C.misc.convert(model, lambda f: f.op_name == "ReLU", lambda f: C.abs(f.inputs[0])).eval([[-2, 3]])
    array([[3., 4.]], dtype=float32)
    """
    return rewrite_model(
        root_func, CloneMethod.share, lambda node, _: converter(node.function) if filter(node.function) else None
    )


def _create_cell(kind: str, weights: CellWeights) -> Function:
    """A step function with its own parameters, which start at these values."""
    size, dtype = len(weights.H), weights.H.dtype
    if kind == "gru":
        parameters = CellWeights(*(Parameter(init=value, name=key) for key, value in weights._asdict().items()))
        return BlockFunction("ResetAfterGRU", "")(lambda h, x: build_gru_step(parameters, h, x))
    with default_options(dtype=dtype, enable_self_stabilization=False, use_peepholes=False):
        activation = ops.relu if kind == "rnnReLU" else ops.tanh
        cell = (layers.LSTM if kind == "lstm" else layers.RNNStep)(size, activation=activation)
    # cuDNN's gates are (input, forget, candidate, output); the layer has the middle two the other way round.
    order = np.arange(weights.H.shape[1]).reshape(-1, size)[[0, 2, 1, 3] if kind == "lstm" else [0]].ravel()
    values = {"W": weights.W, "H": weights.H, "b": weights.input_bias + weights.state_bias}
    arguments = [placeholder(size) for _ in cell.arguments[:-1]] + [placeholder(len(weights.W))]
    cell(*arguments)
    for name, value in values.items():
        getattr(cell, name).value = value[..., order]
    return cell


def convert_optimized_rnnstack(cudnn_model: Function) -> Function:
    """A copy of a model with ordinary recurrent layers, of equal weights, in place of each `optimized_rnnstack`.

    CNTK 2.7 can run the result on a CPU.

    >>> weights = C.parameter((C.InferredDimension, 4), init=C.glorot_uniform())
    >>> model = C.misc.convert_optimized_rnnstack(C.optimized_rnnstack(C.sequence.input_variable(3), weights, 4, 1))
    >>> [parameter.shape for parameter in model.parameters]
    [(16,), (3, 16), (4, 16)]
    """
    cell_stacks: dict[Any, list[list[Function]]] = {}

    def convert_to_layers(node: Node, block: Node | None) -> Function | None:
        if node.op is not OPTIMIZED_RNN_STACK:
            return None
        (x, weights), options = node.inputs, node.attributes
        if not isinstance(weights, StoredVariable):
            raise ValueError(f"the weights of {node.label} must be a parameter or a constant to be converted")
        key, flat = (weights, *options.items()), weights.value.ravel()
        if key not in cell_stacks:
            stack = unpack_weights(
                lambda offset, shape: flat[offset : offset + math.prod(shape)].reshape(shape).T, x.shape[0], **options
            )
            cell_stacks[key] = [[_create_cell(options["recurrent_op"], cell) for cell in cells] for cells in stack]
        result: Any = x
        for cells in cell_stacks[key]:
            passes = [layers.Recurrence(cell, bool(n), initial_state=0)(result) for n, cell in enumerate(cells)]
            result = passes[0] if len(passes) == 1 else ops.splice(*passes)
        return ops.alias(result, node.name) if node.name else result

    return rewrite_model(cudnn_model, CloneMethod.share, convert_to_layers)
