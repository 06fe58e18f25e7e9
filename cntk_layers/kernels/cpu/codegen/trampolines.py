"""FFI handlers whose code is generated on a background thread, while XLA compiles the program that calls them.

XLA needs a handler's address before it compiles, so it gets a trampoline: a function that calls through a pointer.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import ctypes
import functools
import itertools
from collections.abc import Callable

from llvmlite import ir

from cntk_layers.kernels.cpu.codegen import xla_api
from cntk_layers.kernels.cpu.codegen.builder import POINTER
from cntk_layers.kernels.cpu.codegen.jit import define_function
from cntk_layers.kernels.cpu.codegen.scheduler import HANDLER, WordBuilder
from cntk_layers.kernels.cpu.codegen.symbols import make_symbol

_TRAMPOLINES_PER_MODULE = 32


class _Trampoline(ctypes.Structure):
    """The function at `address` calls the handler at `target`."""

    _fields_ = (("target", ctypes.c_void_p), ("address", ctypes.c_void_p))


def _emit_trampolines(symbol: str, module: ir.Module) -> None:
    """Emit an array of `_Trampoline`, and the function `symbol`, which returns the array's address."""
    table = ir.GlobalVariable(module, ir.ArrayType(POINTER, 2 * _TRAMPOLINES_PER_MODULE), "table")
    words = []
    for index in range(_TRAMPOLINES_PER_MODULE):
        builder = WordBuilder(module, f"trampoline_{index}", HANDLER)
        target = builder.llvm.inttoptr(builder.load_atomic(table, 2 * index).ir, HANDLER.as_pointer())
        builder.llvm.ret(builder.llvm.call(target, builder.function.args))
        words += [POINTER(None), builder.function]
    table.linkage, table.initializer = "internal", table.value_type(words)
    builder = WordBuilder(module, symbol, ir.FunctionType(POINTER, []))
    builder.export_function()
    builder.llvm.ret(table)


@functools.cache
def _load_trampolines(module_index: int) -> ctypes.Array[_Trampoline]:
    symbol = make_symbol("trampolines", module_index)
    address = define_function(symbol, functools.partial(_emit_trampolines, symbol), optimize=False)
    return (_Trampoline * _TRAMPOLINES_PER_MODULE).from_address(ctypes.CFUNCTYPE(ctypes.c_void_p)(address)())


class _LazyHandler:
    """Serves a trampoline's calls until the generated handler replaces it."""

    def __init__(self, trampoline: _Trampoline, define_handler: Callable[[], int]) -> None:
        self.trampoline, self._define_handler = trampoline, define_handler
        self._callback = xla_api.Handler(self._serve_call)
        trampoline.target = ctypes.cast(self._callback, ctypes.c_void_p).value

    def link_handler(self) -> int:
        """Generate the handler, or wait for the thread that does, and return its address."""
        self.trampoline.target = address = self._define_handler()
        return address

    def _serve_call(self, frame: int) -> int | None:
        if xla_api.answer_metadata_request(frame):
            return None
        try:
            return xla_api.Handler(self.link_handler())(frame)
        except BaseException as error:
            # ctypes would discard the exception, and XLA would continue with uninitialized results.
            return xla_api.create_error(frame, f"a CPU kernel cannot be generated: {error!r}")


_trampoline_indices = itertools.count()
_handlers: dict[str, _LazyHandler] = {}


@functools.cache
def _get_executor() -> concurrent.futures.Executor:
    return concurrent.futures.ThreadPoolExecutor(1, "cntk_layers_codegen")


def register_lazy_handler(name: str, define_handler: Callable[[], int]) -> None:
    """Register the custom call `name`. `define_handler` returns the handler's address, and must be idempotent."""
    if name not in _handlers:
        module_index, index = divmod(next(_trampoline_indices), _TRAMPOLINES_PER_MODULE)
        _handlers.setdefault(name, _LazyHandler(_load_trampolines(module_index)[index], define_handler))
    handler = _handlers[name]
    xla_api.register_handler(name, handler.trampoline.address)
    # If no thread can start, as at exit, or if generation fails there, the first call generates the handler.
    with contextlib.suppress(RuntimeError):
        _get_executor().submit(handler.link_handler)
