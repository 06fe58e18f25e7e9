"""Activation functions and dropout."""

from __future__ import annotations

import functools
from collections.abc import Callable

from cntk_layers import ops
from cntk_layers.formats.onnx.importing.converters.elementwise import compute, compute_formula
from cntk_layers.formats.onnx.importing.converters.shapes import expand
from cntk_layers.formats.onnx.importing.nodes import Node, converts
from cntk_layers.formats.onnx.importing.tensors import BOOL, Value, create_host_tensor
from cntk_layers.graph.operand import Operand

#: The formula of each op, and the attributes that it takes after its operand.
ACTIVATIONS: dict[str, tuple[Callable[..., Operand], tuple[str, ...]]] = {
    "Elu": (ops.elu, ("alpha",)),
    "HardSigmoid": (ops.hard_sigmoid, ("alpha", "beta")),
    "LeakyRelu": (ops.leaky_relu, ("alpha",)),
    "Relu": (ops.relu, ()),
    "Selu": (ops.selu, ("gamma", "alpha")),
    "Sigmoid": (ops.sigmoid, ()),
    "Softplus": (ops.softplus, ()),
    "Softsign": (ops.softsign, ()),
}


@converts(*ACTIVATIONS)
def _convert_activation(node: Node) -> Value:
    formula, attribute_names = ACTIVATIONS[node.op_type]
    return compute_formula(lambda x: formula(x, *map(node.get_attribute, attribute_names)), node.get_input())


@converts("PRelu", first_version=7)
def _convert_prelu(node: Node) -> Value:
    x, slope = node.get_inputs()
    return compute("Where", compute("Less", x, 0), compute("Mul", x, slope), x)


@converts("Gelu")
def _convert_gelu(node: Node) -> Value:
    approximate = node.get_choice("approximate", {"none": False, "tanh": True})
    return compute_formula(functools.partial(ops.gelu, approximate=approximate), node.get_input())


@converts("Dropout", first_version=7)
def _convert_dropout(node: Node) -> list[Value]:
    """The result drops elements while it is trained, unless the node has a mask output."""
    x, (rate,) = node.get_input(), node.get_constants("ratio", 1, [0.5])
    seed = node.get_attribute("seed", ops.auto_select)
    if node.get_constants("training_mode", 2, [False])[0] and rate:
        raise ValueError("its training_mode is true; export the model in evaluation mode")
    if node.has_output(1):
        return [x, expand(create_host_tensor(1, BOOL if node.version >= 10 else x.dtype), x.shape)]
    return [compute_formula(functools.partial(ops.dropout, dropout_rate=rate, seed=seed), x)]
