"""Compiles a kernel's task code into a handler, and registers it with XLA's foreign function interface."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Protocol

from llvmlite import ir

from cntk_layers.kernels.cpu.codegen import scheduler
from cntk_layers.kernels.cpu.codegen.builder import FunctionBuilder, Index, Pointer, Value
from cntk_layers.kernels.cpu.codegen.jit import define_function
from cntk_layers.kernels.cpu.codegen.scheduler import WordBuilder
from cntk_layers.kernels.cpu.codegen.target import CpuTarget
from cntk_layers.kernels.cpu.codegen.trampolines import register_lazy_handler


class TaskQueues(Protocol):
    """The part of `Kernel` that a handler is generated from."""

    @property
    def target(self) -> CpuTarget: ...

    @property
    def optimize(self) -> bool: ...

    @property
    def worker_count(self) -> int: ...

    @property
    def scratch_stride(self) -> int: ...

    def emit_queue_length(self, buffers: Sequence[Pointer]) -> Index: ...

    def emit_phase_start(self, builder: FunctionBuilder, index: Value) -> Value: ...

    def emit_queue_entry(
        self, builder: FunctionBuilder, queue: Value, index: Value, scratch: Pointer, buffers: Sequence[Pointer]
    ) -> None: ...


def register_kernel(symbol: str, kernel: TaskQueues, buffer_count: int) -> None:
    """Register `kernel` as the custom call `symbol`. Its `buffer_count` operands and results end with the scratch."""
    emit_module = functools.partial(_emit_handler, symbol, kernel, buffer_count)
    register_lazy_handler(symbol, functools.partial(define_function, symbol, emit_module, optimize=kernel.optimize))


def _load_buffers(builder: WordBuilder, count: int) -> list[Pointer]:
    return [Pointer(builder, builder.load_pointer(builder.function.args[0], index)) for index in range(count)]


def _emit_run_task(module: ir.Module, kernel: TaskQueues, buffer_count: int) -> ir.Function:
    builder = WordBuilder(module, "run_task", scheduler.RUN_TASK, kernel.target.vector_width)
    worker, queue, index = map(builder.wrap_value, builder.function.args[1:])
    *buffers, scratch = _load_buffers(builder, buffer_count)
    kernel.emit_queue_entry(builder, queue, index, scratch + worker * kernel.scratch_stride, buffers)
    builder.llvm.ret_void()
    return builder.function


def _emit_get_queue_length(module: ir.Module, kernel: TaskQueues, buffer_count: int) -> ir.Function:
    builder = WordBuilder(module, "get_queue_length", scheduler.GET_QUEUE_LENGTH)
    builder.llvm.ret(builder.make_index(kernel.emit_queue_length(_load_buffers(builder, buffer_count - 1))).ir)
    return builder.function


def _emit_get_phase_start(module: ir.Module, kernel: TaskQueues) -> ir.Function:
    builder = WordBuilder(module, "get_phase_start", scheduler.GET_PHASE_START)
    (index,) = map(builder.wrap_value, builder.function.args)
    builder.llvm.ret(kernel.emit_phase_start(builder, index).ir)
    return builder.function


def _emit_handler(symbol: str, kernel: TaskQueues, buffer_count: int, module: ir.Module) -> None:
    run_task = _emit_run_task(module, kernel, buffer_count)
    get_queue_length = _emit_get_queue_length(module, kernel, buffer_count)
    get_phase_start = _emit_get_phase_start(module, kernel)
    builder = WordBuilder(module, symbol, scheduler.HANDLER)
    builder.export_function()
    (frame,) = builder.function.args
    builder.llvm.ret(
        scheduler.emit_dispatch(builder, frame, kernel.worker_count, run_task, get_queue_length, get_phase_start)
    )
