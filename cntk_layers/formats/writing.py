"""Turns a graph into a model's dictionary."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cntk_layers.formats import decompositions  # noqa: F401
from cntk_layers.formats.block_attributes import encode_block_attributes
from cntk_layers.formats.dictionary import DATA_TYPE_CODES
from cntk_layers.formats.fields import DYNAMIC_AXES, SHAPE, encode_fields
from cntk_layers.formats.patterns import DECOMPOSITIONS, Argument, Block, Output, PatternNode, make_node
from cntk_layers.formats.primitives import CODES, FIELDS, OWN_MODULE, OWN_OPS, REVERSED_OPERANDS
from cntk_layers.formats.records import (
    CHECKSUM,
    CUSTOM_ATTRIBUTES,
    FUNCTION_VERSION,
    KINDS,
    MAX_BLOCK_DEPTH,
    MODEL_VERSION,
    NAME_SCOPES,
    USER_FUNCTION,
    VARIABLE_VERSION,
    compute_checksum,
)
from cntk_layers.formats.user_ops import USER_OPS, encode_user_op
from cntk_layers.graph.axis import UNKNOWN_AXES
from cntk_layers.graph.function import Function
from cntk_layers.graph.node import NameScope, Node, nodes
from cntk_layers.graph.op import RowClass
from cntk_layers.graph.types import UNKNOWN_SHAPE, Type
from cntk_layers.graph.variable import StoredVariable, Variable, new_uid
from cntk_layers.ops.sequence.axes import RECONCILE

# The deepest decomposition adds a block.
_MAX_OWN_DEPTH = MAX_BLOCK_DEPTH - 1


def decompose_node(node: Node) -> PatternNode | Block:
    """What a file holds for a node that is neither a block nor a user's."""
    arguments = [Argument(index, variable._type) for index, variable in enumerate(node.inputs)]
    try:
        if node.op.name in DECOMPOSITIONS:
            return DECOMPOSITIONS[node.op.name](*arguments, **node.attributes)
        if node.op.name not in CODES and node.op.name not in OWN_OPS:
            raise ValueError("CNTK's format has no such op")
    except ValueError as error:
        raise ValueError(f"cannot save {node.label}: {error}") from None
    return make_node(node.op.name, *arguments, **node.attributes)


def encode_attributes(decomposition: PatternNode | Block) -> dict[str, Any]:
    if isinstance(decomposition, Block):
        return dict(decomposition.attributes)
    ranks = [operand.rank if isinstance(operand, Argument) else None for operand in decomposition.operands]
    rank = None if None in ranks else max(filter(None, ranks), default=0)
    return encode_fields(FIELDS.get(decomposition.op, ()), decomposition.attributes, rank)


class ModelEncoder:
    """Builds a model's dictionary, at first without tensor values. Functions follow their operands, except in loops."""

    def __init__(self, function: Function) -> None:
        self.stored_variables: dict[str, StoredVariable] = {}
        self.nodes: dict[str, Node] = {}
        self._variables: dict[str, dict[str, Any]] = {}
        self._functions: dict[str, dict[str, Any]] = {}
        self._uids: dict[Node | Variable, str] = {}
        self._reserved_uids: set[str] = set()
        self._scope_numbers: dict[NameScope, int] = {}
        self._write_scope(function._root, 0)
        self.dictionary = {
            **self._encode_composite(self._get_uid(function._root), function.name),
            "inputs": list(self._variables.values()),
            "primitive_functions": list(self._functions.values()),
        }

    def with_values(self, add_checksums: bool = False) -> dict[str, Any]:
        for uid, variable in self.stored_variables.items():
            stored = self._variables[uid]
            if "value" not in stored:
                stored["value"] = np.asarray(variable._contents(), variable.dtype)
            if add_checksums:
                stored[CHECKSUM] = compute_checksum(stored["value"])
        return self.dictionary

    def _reserve_uid(self, uid: str) -> str:
        """Graphs that were loaded bring their own uids, which may repeat."""
        while uid in self._reserved_uids:
            uid = new_uid(uid.rstrip("0123456789"))
        self._reserved_uids.add(uid)
        return uid

    def _get_uid(self, item: Node | Variable) -> str:
        if item not in self._uids:
            self._uids[item] = self._reserve_uid(item.uid)
        return self._uids[item]

    def _encode_composite(self, root: str, name: str = "") -> dict[str, Any]:
        uid = self._reserve_uid(f"CompositeFunction_{root}")
        return {"type": "CompositeFunction", "version": MODEL_VERSION, "uid": uid, "root": root, **_encode_name(name)}

    def _declare_variable(self, uid: str, kind: str, type_: Type, name: str = "", needs_gradient: bool = False) -> str:
        self._variables[uid] = {
            "type": "Variable",
            "version": VARIABLE_VERSION,
            "uid": uid,
            "kind": KINDS.index(kind),
            "data_type": DATA_TYPE_CODES.get(type_.dtype, 0),
            "shape": SHAPE.encode(UNKNOWN_SHAPE if type_.shape is None else type_.shape, None),
            "dynamic_axis": DYNAMIC_AXES.encode((UNKNOWN_AXES,) if type_.axes is None else type_.axes, None),
            "is_sparse": type_.sparse,
            "needs_gradient": needs_gradient,
            **_encode_name(name),
        }
        return uid

    def _write_scalar(self, uid: str, value: float, dtype: Any) -> str:
        self._declare_variable(uid, "Constant", Type((), dtype, ()))
        self._variables[uid]["value"] = np.array(value, dtype)
        return uid

    def _write_variable(self, variable: Variable) -> str:
        if node := variable._node:
            uid = f"{self._get_uid(node)}_Output_{node._outputs.index(variable)}"
            if self._get_uid(node) not in self._functions:
                self._declare_variable(uid, "Placeholder", variable._type, variable.name)
            return uid
        uid = self._get_uid(variable)
        if uid not in self._variables:
            needs_gradient = variable.needs_gradient and not variable.is_placeholder
            self._declare_variable(uid, variable._kind, variable._type, variable.name, needs_gradient)
            if isinstance(variable, StoredVariable):
                self.stored_variables[uid] = variable
        return uid

    def _write_scope(self, root: Node, depth: int) -> None:
        if depth > _MAX_OWN_DEPTH:
            raise ValueError(f"cannot save {root.label}: its blocks nest more than {_MAX_OWN_DEPTH} deep")
        for node in nodes(root):
            if self._get_uid(node) in self._functions:
                continue
            operands = list(map(self._write_variable, node.inputs))
            uid, self.nodes[self._get_uid(node)] = self._get_uid(node), node
            if node.body:
                self._write_scope(node.body.root, depth + 1)
                formals = list(map(self._write_variable, node.body.formals))
                attributes, root_uid = encode_block_attributes(node.attributes), self._get_uid(node.body.root)
                self._write_block(uid, node.op_name, attributes, operands, formals, root_uid)
            elif node.op in USER_OPS:
                self._write_user_function(uid, operands, **encode_user_op(node))
            else:
                self._write_decomposition(node, operands)
            self._functions[uid].update(_encode_name(node.name))
            for scope in node.name_scopes:
                number = self._scope_numbers.setdefault(scope, len(self._scope_numbers))
                self._functions[uid].setdefault(NAME_SCOPES, []).append(f"{number}:{scope.name}")
            if node.custom_attributes:
                self._functions[uid].setdefault("attributes", {})[CUSTOM_ATTRIBUTES] = node.custom_attributes

    def _write_decomposition(self, node: Node, operands: list[str]) -> None:
        decomposition, uid = decompose_node(node), self._get_uid(node)
        dtype = next((output.dtype for output in node._outputs if output.dtype), np.float32)
        for variable, operand in zip(node.inputs, operands, strict=True):
            # A Python number has the precision of the op that uses it.
            if isinstance(variable, StoredVariable) and variable._literal is not None and dtype == np.float64:
                self._write_scalar(operand, variable._literal, dtype)
        if isinstance(decomposition, PatternNode):
            self._write_pattern_node(decomposition, uid, self._reconcile_operands(node, operands), dtype, {}, [])
            return
        formals = [
            self._declare_variable(self._reserve_uid(new_uid("Placeholder")), "Placeholder", v._type)
            for v in node.inputs
        ]
        constants: list[str] = []
        root = self._write_pattern_node(
            decomposition.body,
            self._reserve_uid(f"{uid}_Body"),
            self._reconcile_operands(node, formals),
            dtype,
            {},
            constants,
        )
        self._write_block(
            uid, decomposition.op_name, encode_attributes(decomposition), constants + operands, formals, root
        )

    def _reconcile_operands(self, node: Node, operands: list[str]) -> list[str]:
        """CNTK repeats a sequence's one value for each of its steps only where a node says so."""
        counts = [len(variable._type.axes or ()) for variable in node.inputs]
        if node.op.rows is not RowClass.PER_ROW or node.op is RECONCILE or 2 not in counts:
            return operands
        aligned = list(operands)
        for index in (index for index, count in enumerate(counts) if count == 1):
            uid = self._reserve_uid(new_uid(RECONCILE.name))
            self._write_primitive(uid, RECONCILE.name, {}, [operands[index], operands[counts.index(2)]])
            aligned[index] = f"{uid}_Output_0"
        return aligned

    def _write_pattern_node(
        self,
        decomposition: PatternNode,
        uid: str,
        arguments: list[str],
        dtype: Any,
        written: dict[PatternNode, str],
        constants: list[str],
    ) -> str:
        def write_operand(operand: Any) -> str:
            if isinstance(operand, Argument):
                return arguments[operand.operand_index]
            if isinstance(operand, float):
                constants.append(self._write_scalar(self._reserve_uid(new_uid("Constant")), operand, dtype))
                return constants[-1]
            inner, index = operand if isinstance(operand, Output) else (operand, 0)
            if inner not in written:
                inner_uid = self._reserve_uid(new_uid(inner.op))
                written[inner] = self._write_pattern_node(inner, inner_uid, arguments, dtype, written, constants)
            return f"{written[inner]}_Output_{index}"

        operands = decomposition.operands[::-1] if decomposition.op in REVERSED_OPERANDS else decomposition.operands
        self._write_primitive(
            uid, decomposition.op, encode_attributes(decomposition), list(map(write_operand, operands))
        )
        return uid

    def _write_user_function(self, uid: str, operands: list[str], **stored: Any) -> None:
        self._functions[uid] = {"type": USER_FUNCTION, "version": 0, "uid": uid, "inputs": operands, **stored}

    def _write_primitive(self, uid: str, op: str, attributes: dict[str, Any], operands: list[str]) -> None:
        if op in OWN_OPS:
            state = {"module": OWN_MODULE, "class": op, "op_name": f"{OWN_MODULE}.{op}", "version": 1}
            self._write_user_function(uid, operands, native=False, user_defined_state={**state, "state": attributes})
            return
        header = {"type": "PrimitiveFunction", "version": FUNCTION_VERSION, "uid": uid}
        self._functions[uid] = {**header, "op": CODES[op], "attributes": attributes, "inputs": operands}

    def _write_block(
        self, uid: str, op_name: str, attributes: dict[str, Any], operands: list[str], formals: Sequence[str], root: str
    ) -> None:
        self._write_primitive(uid, "Block", attributes, operands)
        self._functions[uid].update(
            block_function_op_name=op_name,
            block_function_composite=self._encode_composite(root),
            block_function_composite_arguments_map_keys=formals,
            block_function_composite_arguments_map_values=operands[len(operands) - len(formals) :],
        )


def _encode_name(name: str) -> dict[str, str]:
    return {"name": name} if name else {}
