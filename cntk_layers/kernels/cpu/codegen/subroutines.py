"""Functions that are compiled once and shared by all kernels, because they take their sizes at run time."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Concatenate

import jax

from cntk_layers.kernels.cpu.codegen.symbols import make_symbol
from cntk_layers.kernels.cpu.codegen.target import CpuTarget

if TYPE_CHECKING:
    from cntk_layers.kernels.cpu.codegen.builder import FunctionBuilder

type _Emitter[**P] = Callable[Concatenate[FunctionBuilder, CpuTarget, P], None]


def subroutine[**P](emit_body: _Emitter[P]) -> _Emitter[P]:
    """Make `emit_body(builder, target, ...)` emit a call of its code, which is compiled on first use.

    Positional arguments are pytrees of pointers and integers, and are passed at run time: the body receives each
    int as a `Value`. Keyword arguments are static, and each combination of them is compiled separately.
    """

    @functools.wraps(emit_body)
    def emit_call(builder: FunctionBuilder, target: CpuTarget, /, *arguments: P.args, **options: P.kwargs) -> None:
        from llvmlite import ir

        from cntk_layers.kernels.cpu.codegen.builder import POINTER, VOID, FunctionBuilder, Pointer
        from cntk_layers.kernels.cpu.codegen.jit import define_function

        leaves, tree = jax.tree.flatten(arguments)
        operands = [(leaf if isinstance(leaf, Pointer) else builder.make_index(leaf)).ir for leaf in leaves]
        signature = ir.FunctionType(VOID, [operand.type for operand in operands])
        description = (
            emit_body.__module__,
            dataclasses.replace(target, core_count=1),
            str(tree),
            str(signature),
            options,
        )
        symbol = make_symbol(emit_body.__name__.lstrip("_"), *description)

        def emit_module(module: ir.Module) -> None:
            body = FunctionBuilder(ir.Function(module, signature, symbol), target.vector_width)
            parameters = [Pointer(body, x) if x.type == POINTER else body.wrap_value(x) for x in body.function.args]
            emit_body(body, target, *jax.tree.unflatten(tree, parameters), **options)
            body.llvm.ret_void()

        define_function(symbol, emit_module)
        builder.call_symbol(symbol, VOID, *operands)

    return emit_call
