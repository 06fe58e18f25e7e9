"""Ops from compiled libraries, through XLA's foreign function interface."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from cntk_layers.graph.function import Function, apply
from cntk_layers.graph.op import cross_op
from cntk_layers.graph.type_aliases import OperandLike, ShapeLike, TensorLike
from cntk_layers.graph.types import Shape, as_shape
from cntk_layers.ragged import Context, Layout, Rows

Options = tuple[tuple[str, Any], ...]


class _Registration(NamedTuple):
    #: (library, symbol, platform)
    source: tuple[str, str, str]
    shape: Callable[..., Any] | None
    has_backward: bool


_registered: dict[str, _Registration] = {}


def register_native_user_function(
    op_id: str,
    module_name: str | os.PathLike[str],
    factory_method_name: str,
    shape: Callable[..., ShapeLike] | None = None,
    platform: str = "cpu",
) -> None:
    """Load a shared library, and make its XLA FFI handler `factory_method_name` available as `op_id`.

    Args:
        op_id: The identifier to pass to `native_user_function`. It cannot be reused for another handler.
        module_name: The path of the library; the extension may be omitted.
        factory_method_name: The exported symbol of the handler. One of that name plus `_backward`, if there is one,
            computes gradients.
        shape: `shape(*operand_shapes, **attributes)` gives the shape of an output sample. By default, it is that of the
            first operand.
        platform: The XLA platform that the handler runs on, such as 'cpu' or 'CUDA'.
    """
    source = os.fspath(module_name), factory_method_name, platform
    if op_id in _registered:
        if _registered[op_id].source != source:
            raise ValueError(f"'{op_id}' is registered already, from {_registered[op_id].source[0]}; pick another id")
        _registered[op_id] = _registered[op_id]._replace(shape=shape)
        return
    library = _load_library(source[0])
    if not hasattr(library, factory_method_name):
        raise RuntimeError(f"{source[0]} exports no '{factory_method_name}'; use XLA_FFI_DEFINE_HANDLER_SYMBOL")
    has_backward = hasattr(library, factory_method_name + "_backward")
    for suffix in ("", "_backward")[: 1 + has_backward]:
        handler = jax.ffi.pycapsule(getattr(library, factory_method_name + suffix))
        jax.ffi.register_ffi_target(_get_target_name(op_id, suffix), handler, platform)
    _registered[op_id] = _Registration(source, shape, has_backward)


def _load_library(name: str) -> ctypes.CDLL:
    """CNTK programs name a library without its extension."""
    candidates = (name + extension for extension in ("", ".so", ".dylib", ".dll"))
    path = next((os.path.abspath(candidate) for candidate in candidates if os.path.isfile(candidate)), name)
    try:
        return ctypes.CDLL(path)
    except OSError as error:
        raise RuntimeError(f"cannot load the library '{name}': {error}") from None


def _get_target_name(op_id: str, suffix: str = "") -> str:
    return f"cntk_layers{suffix}.{op_id}"


def _get_registration(op_id: str) -> _Registration:
    if op_id not in _registered:
        raise ValueError(f"the native op {op_id!r} is not registered; call register_native_user_function first")
    return _registered[op_id]


def _infer_shape(*shapes: Shape, op_id: str, options: Options) -> Shape:
    rule = _get_registration(op_id).shape
    return as_shape(rule(*shapes, **dict(options))) if rule else shapes[0]


def _call_handler(target: str, results: Any, arrays: Sequence[jax.Array], options: Options) -> Any:
    typed = {key: np.asarray(value) if isinstance(value, tuple) else value for key, value in options}
    return jax.ffi.ffi_call(target, results, vmap_method="sequential")(*arrays, **typed)


def _describe_result(
    layout: Layout | None, operands: Sequence[Rows], op_id: str, options: Options
) -> jax.ShapeDtypeStruct:
    shape = _infer_shape(*(operand.shape for operand in operands), op_id=op_id, options=options)
    return jax.ShapeDtypeStruct((layout.capacity, *shape) if layout else shape, operands[0].data.dtype)


def _call_backward(arrays: Sequence[jax.Array], gradient: jax.Array, op_id: str, options: Options) -> list[jax.Array]:
    if not _registered[op_id].has_backward:
        raise RuntimeError(f"'{op_id}' has no gradient: its library lacks '{_registered[op_id].source[1]}_backward'")
    results = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]
    return list(_call_handler(_get_target_name(op_id, "_backward"), results, [*arrays, gradient], options))


def _run_forward_iteration(
    active_mask: jax.Array, operands: Sequence[Rows], _: bool, op_id: str, options: Options
) -> Any:
    result = _describe_result(Layout(len(active_mask), None), operands, op_id, options)
    return [_call_handler(_get_target_name(op_id), result, [operand.data for operand in operands], options)], np.int32(
        0
    )


def _run_backward_iteration(
    active_mask: Any, ticket: Any, operands: Sequence[Rows], gradients: Any, **attributes: Any
) -> Any:
    return _call_backward([operand.data for operand in operands], gradients[0], **attributes)


@cross_op("NativeUserFunction", shape=_infer_shape, in_loop=(_run_forward_iteration, _run_backward_iteration))
def NATIVE_USER_FUNCTION(context: Context, *operands: Rows, op_id: str, options: Options) -> Rows:
    result = _describe_result(context.layout, operands, op_id, options)

    @jax.custom_vjp
    def run(arrays: list[jax.Array]) -> jax.Array:
        return _call_handler(_get_target_name(op_id), result, arrays, options)

    run.defvjp(lambda xs: (run(xs), xs), lambda xs, gradient: (_call_backward(xs, gradient, op_id, options),))
    arrays = [(operand.broadcast_to_layout(context.layout) if operand.layout else operand).data for operand in operands]
    return Rows(run(arrays), context.layout)


def native_user_function(
    op_id: str,
    operands: Sequence[OperandLike],
    attributes: Mapping[str, str | TensorLike] | None = None,
    user_function_instance_name: str = "",
) -> Function:
    """Apply a native op from a shared library.

    Args:
        op_id: The identifier that was given to `register_native_user_function`.
        operands: The inputs, in the order of the handler's buffers.
        attributes: Passed to the handler by name: numbers, booleans, strings or lists of numbers.
        user_function_instance_name: The name of the new node.

    Returns:
        A tensor of the registered shape, with the element type of the first operand and the dynamic axes of the
        operands.
    """
    _get_registration(op_id)
    sorted_attributes: list[tuple[str, Any]] = sorted((attributes or {}).items())
    options = tuple((key, tuple(value) if np.ndim(value) else value) for key, value in sorted_attributes)
    return apply(NATIVE_USER_FUNCTION, *operands, name=user_function_instance_name, op_id=op_id, options=options)
