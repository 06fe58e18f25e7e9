"""The base class of kernels, and the JAX primitive that calls one. LLVM is loaded when the first call is lowered."""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple, NoReturn

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.typing import ArrayLike

from cntk_layers.kernels.cpu.codegen.queues import find_phase_start, get_phase_offsets, select_task
from cntk_layers.kernels.cpu.codegen.sizes import CACHE_LINE, round_up
from cntk_layers.kernels.cpu.codegen.symbols import make_symbol
from cntk_layers.kernels.cpu.codegen.target import CpuTarget

if TYPE_CHECKING:
    from cntk_layers.kernels.cpu.codegen.builder import FunctionBuilder, Index, Pointer, Value

type Shape = tuple[int, ...]

# Waking another thread takes about as long as this many multiply-adds.
_THREAD_COST = 1_000_000


@dataclasses.dataclass(frozen=True)
class Kernel(abc.ABC):
    """Machine code for one set of sizes, run from one task queue for each worker thread.

    The fields of a subclass must determine its code, and their `repr` must be the same in every process.
    """

    target: CpuTarget
    #: False where subroutines do all the arithmetic, so that optimizing would only add compile time.
    optimize: ClassVar[bool] = True

    @property
    @abc.abstractmethod
    def result_shapes(self) -> list[Shape]:
        """The shapes of the float32 arrays that the kernel returns."""

    @property
    @abc.abstractmethod
    def worker_count(self) -> int:
        """The number of threads, and of queues."""

    @property
    def scratch_size(self) -> int:
        """The number of floats of private, uninitialized memory that each worker needs."""
        return 0

    @property
    def scratch_stride(self) -> int:
        # Whole cache lines, to avoid false sharing.
        return round_up(self.scratch_size + 1, CACHE_LINE)

    @property
    def input_output_aliases(self) -> dict[int, int]:
        """Maps the index of each operand that is updated in place to the index of its result."""
        return {}

    @abc.abstractmethod
    def emit_queue_length(self, buffers: Sequence[Pointer]) -> Index:
        """The number of entries in each queue. `buffers` are the operands, then the results."""

    @abc.abstractmethod
    def emit_phase_start(self, builder: FunctionBuilder, index: Value) -> Value:
        """Entry `index` of a queue starts only when, in all queues, the entries before the returned index are done."""

    @abc.abstractmethod
    def emit_queue_entry(
        self, builder: FunctionBuilder, queue: Value, index: Value, scratch: Pointer, buffers: Sequence[Pointer]
    ) -> None:
        """Emit the code of entry `index` of queue `queue`."""

    def __call__(self, *operands: ArrayLike) -> list[jax.Array]:
        *results, _scratch = kernel_p.bind(*operands, kernel=self)
        return results


class Phase(NamedTuple):
    """Independent tasks, which write to disjoint memory."""

    task_count: int
    #: (builder, task, scratch, buffers) -> None, like `ParallelKernel.emit_task`.
    emit_task: Callable[[FunctionBuilder, Value, Pointer, Sequence[Pointer]], None]


@dataclasses.dataclass(frozen=True)
class PhasedKernel(Kernel):
    """A kernel whose phases run one after another."""

    @property
    @abc.abstractmethod
    def phases(self) -> Sequence[Phase]: ...

    @property
    @abc.abstractmethod
    def cost(self) -> int:
        """The approximate run time of all tasks, in multiply-adds."""

    @property
    def worker_count(self) -> int:
        max_task_count = max(phase.task_count for phase in self.phases)
        return max(1, min(self.target.core_count, max_task_count, self.cost // _THREAD_COST))

    @property
    def _phase_offsets(self) -> list[int]:
        return get_phase_offsets([phase.task_count for phase in self.phases], self.worker_count)

    def emit_queue_length(self, buffers: Sequence[Pointer]) -> int:
        return self._phase_offsets[-1]

    def emit_phase_start(self, builder: FunctionBuilder, index: Value) -> Value:
        return find_phase_start(builder, self._phase_offsets, index)

    def emit_queue_entry(
        self, builder: FunctionBuilder, queue: Value, index: Value, scratch: Pointer, buffers: Sequence[Pointer]
    ) -> None:
        for phase, offset in zip(self.phases, self._phase_offsets, strict=False):
            with select_task(builder, phase.task_count, self.worker_count, queue, index - offset) as task:
                phase.emit_task(builder, task, scratch, buffers)


@dataclasses.dataclass(frozen=True)
class ParallelKernel(PhasedKernel):
    """A kernel of one phase."""

    @property
    @abc.abstractmethod
    def task_count(self) -> int: ...

    @abc.abstractmethod
    def emit_task(self, builder: FunctionBuilder, task: Value, scratch: Pointer, buffers: Sequence[Pointer]) -> None:
        """Emit the code of task number `task`. `buffers` are the operands, then the results."""

    @property
    def phases(self) -> Sequence[Phase]:
        return [Phase(self.task_count, self.emit_task)]


# Unlike `jax.ffi.ffi_call`, a primitive can generate code when it is lowered, after JAX has removed dead calls.
kernel_p = Primitive("cpu_kernel")
kernel_p.multiple_results = True
kernel_p.def_impl(functools.partial(xla.apply_primitive, kernel_p))


@kernel_p.def_abstract_eval
def _infer_result_types(*_operands: jax.core.ShapedArray, kernel: Kernel) -> list[jax.core.ShapedArray]:
    shapes = *kernel.result_shapes, (kernel.worker_count, kernel.scratch_stride)
    return [jax.core.ShapedArray(shape, np.dtype(np.float32)) for shape in shapes]


def _lower_kernel(
    context: mlir.LoweringRuleContext, *operands: mlir.ir.Value, kernel: Kernel
) -> Sequence[mlir.ir.Value | Sequence[mlir.ir.Value]]:
    from cntk_layers.kernels.cpu.codegen.ffi import register_kernel

    symbol = make_symbol(type(kernel).__name__, kernel, len(operands))
    register_kernel(symbol, kernel, len(operands) + len(context.avals_out))
    return jax.ffi.ffi_lowering(symbol, operand_output_aliases=kernel.input_output_aliases)(context, *operands)


def _batch_kernel(
    operands: Sequence[jax.Array], batch_axes: Sequence[int | None], *, kernel: Kernel
) -> tuple[list[jax.Array], list[int]]:
    """Call the kernel once for each index of the mapped axis."""

    def call_kernel(slices: dict[int, jax.Array]) -> list[jax.Array]:
        return kernel_p.bind(*(slices.get(index, operand) for index, operand in enumerate(operands)), kernel=kernel)

    mapped_operands = {
        index: jax.numpy.moveaxis(operands[index], axis, 0) for index, axis in enumerate(batch_axes) if axis is not None
    }
    results = jax.lax.map(call_kernel, mapped_operands)
    return results, [0] * len(results)


def _refuse_differentiation(_primals: object, _tangents: object, *, kernel: Kernel) -> NoReturn:
    raise ValueError(
        f"the CPU kernel {type(kernel).__name__} supports only first derivatives in reverse mode; "
        "set the environment variable CNTK_LAYERS_KERNELS=0 to use XLA's code instead"
    )


mlir.register_lowering(kernel_p, _lower_kernel, platform="cpu")
batching.primitive_batchers[kernel_p] = _batch_kernel
ad.primitive_jvps[kernel_p] = _refuse_differentiation
