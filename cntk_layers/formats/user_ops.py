"""Ops that users wrote. A file holds their names and state; the program that loads it supplies the code."""

from __future__ import annotations

import secrets
import sys
import types
from typing import Any

import jax

from cntk_layers.formats.fields import get_entry
from cntk_layers.graph.function import Function
from cntk_layers.graph.inference import infer_node
from cntk_layers.graph.node import Node, OpenOp
from cntk_layers.graph.op import COMBINE, RowClass
from cntk_layers.graph.variable import Variable, placeholder
from cntk_layers.ops.user.function import (
    USER_FUNCTION,
    UserFunction,
    deserialize_user_function,
    has_deserialize_callback,
    serialize_user_function,
)
from cntk_layers.ops.user.jax_ops import JAX_FUNCTION, JaxOp
from cntk_layers.ops.user.native import NATIVE_USER_FUNCTION, native_user_function

USER_OPS = (USER_FUNCTION, JAX_FUNCTION, NATIVE_USER_FUNCTION)
MAX_OUTPUTS = 1000

_INSTANCE_KEY = "instance"
_retained_ops: dict[str, JaxOp | UserFunction] = {}


def _get_module_globals(module: str) -> dict[str, Any]:
    """The globals of `module` if it is already imported; otherwise an empty dict."""
    # A plain attribute access would make a lazily loaded module run.
    loaded = sys.modules.get(module)
    return object.__getattribute__(loaded, "__dict__") if isinstance(loaded, types.ModuleType) else {}


def _find_global(op: JaxOp) -> tuple[str, str] | None:
    """The module and the name under which a later process can find `op`."""
    name = getattr(op, "__name__", "")
    if (op.function, op.outputs, op.shape) == (getattr(jax.nn, name, None), 1, None):
        return jax.nn.__name__, name
    # `op.__module__` is that of the wrapped function, which may be a library's.
    for module in (op.__module__, "__main__", *list(sys.modules)):
        names = [key for key, value in list(_get_module_globals(module).items()) if value is op]
        if names:
            return module, min(names, key=lambda key: key.startswith("_"))
    return None


def _load_global(module: str, name: str) -> JaxOp | None:
    """A file may name only ops that the program has made, and JAX's activations, but no other function."""
    value = _get_module_globals(module).get(name)
    is_activation = not name.startswith("_") and value is vars(jax.nn).get(name)
    if is_activation and callable(value):
        return JaxOp(value, 1, None)
    return value if isinstance(value, JaxOp) else None


def _encode_jax_op(op: JaxOp) -> dict[str, Any]:
    own_names = (name for name, value in _get_module_globals(op.__module__).items() if value is op)
    own_name = next(own_names, getattr(op, "__qualname__", "function"))
    module, name = _find_global(op) or (op.__module__, own_name)
    return {"module": module, "class": name, "op_name": f"{op.__module__}.{own_name}", "version": 1}


def encode_user_op(node: Node) -> dict[str, Any]:
    if node.op is USER_FUNCTION:
        state = serialize_user_function(node.attributes["user"])
    elif node.op is JAX_FUNCTION:
        state = _encode_jax_op(node.attributes["op"])
    else:
        state = {"op_name": node.attributes["op_id"]}
    if node.op is not USER_FUNCTION:
        state["state"] = dict(node.attributes["options"])
    return {"native": node.op is NATIVE_USER_FUNCTION, "user_defined_state": state}


def retain_unloadable_op(node: Node, stored: dict[str, Any]) -> str | None:
    """If no name finds the op of `node`, keep it for this process, and return what other processes need.

    `stored` is the node's "user_defined_state", which gets the key of the retained op.
    """
    if node.op is NATIVE_USER_FUNCTION or has_deserialize_callback(stored["op_name"]):
        return None
    if node.op is JAX_FUNCTION:
        op, remedy = node.attributes["op"], "assign the jax_op to a module-level name before saving"
        if _find_global(op):
            return None
    else:
        user = node.attributes["user"]
        if type(user).deserialize is not UserFunction.deserialize:
            return None
        # A copy on placeholders does not keep the model in memory.
        op = UserFunction.clone(user, [placeholder() for _ in node.inputs])
        remedy = "give its class a static deserialize(inputs, name, state)"
    stored[_INSTANCE_KEY] = secrets.token_hex(8)
    _retained_ops[stored[_INSTANCE_KEY]] = op
    return f"{remedy}, or call Function.register_udf_deserialize_callback({stored['op_name']!r}, ...) before loading"


def _to_tuples(value: Any) -> Any:
    return tuple(map(_to_tuples, value)) if isinstance(value, list) else value


def _deserialize_function(inputs: list[Variable], name: str, stored: dict[str, Any]) -> Function:
    if stored["native"] and "op_name" not in stored:
        raise ValueError("it uses an op that was compiled for CNTK, which cannot run here")
    op_name, state = get_entry(stored, "op_name", str), get_entry(stored, "state", dict)
    if stored["native"]:
        return native_user_function(op_name, inputs, state, name)
    if has_deserialize_callback(op_name):
        return deserialize_user_function(inputs, name, stored)
    op = _retained_ops.get(str(stored.get(_INSTANCE_KEY)))
    if isinstance(op, UserFunction):
        return op.clone(inputs)
    if op := op or _load_global(get_entry(stored, "module", str), get_entry(stored, "class", str)):
        return op(*inputs, name=name, **{key: _to_tuples(value) for key, value in state.items()})
    return deserialize_user_function(inputs, name, stored)


def _resolve_pending_node(node: Node, inference_level: int) -> list[Variable]:
    resolved = _deserialize_function(node.inputs, node.name, node.attributes["stored"])._root
    if resolved.op is COMBINE or len(resolved.outputs) < len(node.outputs):
        raise ValueError(f"deserializing {resolved.label} did not give one op with all the outputs that the model uses")
    node.op, node.inputs, node.attributes, node.body = resolved.op, resolved.inputs, resolved.attributes, resolved.body
    if node.op is USER_FUNCTION:
        node.attributes["user"]._root = node
    ensure_output_count(node, len(resolved.outputs))
    infer_node(node, inference_level)
    return node.outputs


def ensure_output_count(node: Node, count: int) -> None:
    """A file does not say how many outputs a user's op has, so they are added as they are referenced."""
    node._outputs.extend(node._new_output(i, node.name) for i in range(len(node._outputs), min(count, MAX_OUTPUTS)))


#: A user's `deserialize` may look at the types of its inputs, so it is called only when inference reaches its node.
PENDING_USER_OP = OpenOp(
    "UserFunction", _resolve_pending_node, RowClass.ACROSS, _resolve_pending_node, describe=_resolve_pending_node
)
