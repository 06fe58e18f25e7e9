"""A learner's update rule as machine code, and the kernel that applies it to a stored gradient in one pass."""

from __future__ import annotations

import dataclasses
import logging
import math
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.kernels.cpu.codegen.elementwise import ELEMENTWISE_RULES
from cntk_layers.kernels.cpu.codegen.fusion import emit_fusion
from cntk_layers.kernels.cpu.codegen.kernel import ParallelKernel, Shape
from cntk_layers.kernels.cpu.codegen.sizes import split_range
from cntk_layers.kernels.cpu.codegen.stages import Fusion, schedule_stages
from cntk_layers.kernels.cpu.codegen.subroutines import subroutine
from cntk_layers.kernels.cpu.codegen.target import CpuTarget
from cntk_layers.kernels.cpu.matmul.microkernels import Matrix
from cntk_layers.kernels.rows.statements import Node, RowProgram
from cntk_layers.kernels.rows.translation import Translator, UnsupportedError, check_supported_arrays

if TYPE_CHECKING:
    from cntk_layers.kernels.cpu.codegen.builder import FunctionBuilder, Pointer, Value

_logger = logging.getLogger(__name__)

#: (gradient, *tensors) -> the new tensors.
type UpdateRule = Callable[..., Sequence[jax.Array]]

# Rules are traced for rows of this length, and a stored gradient is split into such rows.
_ROW_LENGTH = 64
# The time to update one element, in multiply-adds.
_ELEMENT_COST = 32
_TASKS_PER_CORE = 4


class RowUpdate(NamedTuple):
    """An update rule as fusions, for rows of any length.

    Its buffers are the scalar operands, a row of the gradient, a row of each tensor, and scalar temporaries.
    """

    nodes: tuple[Node, ...]
    #: These compute the temporaries from the scalar operands.
    scalar_fusions: tuple[Fusion, ...]
    row_fusion: Fusion
    scalar_count: int
    temporary_count: int

    @property
    def tensor_count(self) -> int:
        return len(self.row_fusion)


class TranslatedRule(NamedTuple):
    update: RowUpdate
    #: The scalars that the rule closes over, as one vector.
    scalars: jax.Array


# A string is the reason why the rule is unsupported. The exception's traceback would keep the rule alive.
_translations: weakref.WeakKeyDictionary[UpdateRule, TranslatedRule | str] = weakref.WeakKeyDictionary()


def translate_rule(rule: UpdateRule, tensors: Sequence[jax.Array]) -> TranslatedRule:
    """Translate `rule` once for all parameters. Raises `UnsupportedError` unless it is elementwise."""
    check_supported_arrays(*tensors)
    if rule not in _translations:
        try:
            _translations[rule] = _trace_rule(rule, len(tensors))
        except UnsupportedError as error:
            _translations[rule] = str(error)
    if isinstance(translation := _translations[rule], str):
        raise UnsupportedError(translation)
    return translation


def _trace_rule(rule: UpdateRule, tensor_count: int) -> TranslatedRule:
    rows = [jax.ShapeDtypeStruct((_ROW_LENGTH,), np.float32)] * (1 + tensor_count)
    closed_jaxpr = jax.make_jaxpr(rule)(*rows)
    scalars = closed_jaxpr.consts
    check_supported_arrays(*scalars)
    if shapes := [scalar.shape for scalar in scalars if scalar.shape]:
        raise UnsupportedError(f"the update rule closes over arrays of shapes {shapes}; only scalars are supported")

    program = RowProgram()
    operands = [program.add_buffer(array.shape) for array in (*scalars, *rows)]
    new_rows = Translator(program, ELEMENTWISE_RULES).translate_jaxpr(closed_jaxpr.jaxpr, operands)
    stages = schedule_stages(program, range(len(program.buffer_sizes)))
    scalar_fusions = tuple(fusion for stage in stages for fusion in stage.fusions)
    if any(fusion[0].shape != (1,) for fusion in scalar_fusions):
        raise UnsupportedError("the update rule needs more than one pass over the gradient")
    assignments = (program.assign(old, new) for old, new in zip(operands[-tensor_count:], new_rows, strict=True))
    update = RowUpdate(
        nodes=tuple(program.nodes),
        scalar_fusions=scalar_fusions,
        row_fusion=tuple(assignment._replace(shape=()) for assignment in assignments),
        scalar_count=len(scalars),
        temporary_count=len(program.buffer_sizes) - len(operands),
    )
    return TranslatedRule(update, jnp.array(scalars, np.float32))


@subroutine
def update_tile(
    builder: FunctionBuilder,
    target: CpuTarget,
    scalars: Pointer,
    tiles: Sequence[Matrix],
    temporaries: Pointer,
    height: Value,
    *,
    update: RowUpdate,
    width: int,
) -> None:
    """`tiles` are [height, width] of the gradient, then of each tensor."""

    def get_buffers(rows: Sequence[Pointer]) -> dict[int, Pointer]:
        scalar_operands = (scalars + index for index in range(update.scalar_count))
        scalar_temporaries = (temporaries + index for index in range(update.temporary_count))
        return dict(enumerate([*scalar_operands, *rows, *scalar_temporaries]))

    for fusion in update.scalar_fusions:
        emit_fusion(builder, update.nodes, fusion, get_buffers([tile.start for tile in tiles]))
    row_fusion = tuple(assignment._replace(shape=(width,)) for assignment in update.row_fusion)
    with builder.for_range(height) as row:
        emit_fusion(builder, update.nodes, row_fusion, get_buffers([tile.get_row(row) for tile in tiles]))


@dataclasses.dataclass(frozen=True)
class ElementwiseUpdate(ParallelKernel):
    """(scalars, gradient, an unread dependency, *tensors) -> the tensors, updated in place."""

    shape: Shape
    update: RowUpdate
    optimize = False

    @property
    def task_count(self) -> int:
        return min(_TASKS_PER_CORE * self.target.core_count, 1 + math.prod(self.shape) // _ROW_LENGTH**2)

    @property
    def cost(self) -> int:
        return math.prod(self.shape) * _ELEMENT_COST

    @property
    def result_shapes(self) -> list[Shape]:
        return [self.shape] * self.update.tensor_count

    @property
    def input_output_aliases(self) -> dict[int, int]:
        return {3 + index: index for index in range(self.update.tensor_count)}

    @property
    def scratch_size(self) -> int:
        return self.update.temporary_count

    def emit_task(self, builder: FunctionBuilder, task: Value, scratch: Pointer, buffers: Sequence[Pointer]) -> None:
        scalars, arrays = buffers[0], [buffers[1], *buffers[-self.update.tensor_count :]]

        def update_rows(offset: Value, height: Value, width: int) -> None:
            tiles = [Matrix(array + offset, width) for array in arrays]
            update_tile(builder, self.target, scalars, tiles, scratch, height, update=self.update, width=width)

        row_count, remainder = divmod(math.prod(self.shape), _ROW_LENGTH)
        first_row, height = split_range(row_count, self.task_count, task)
        update_rows(first_row * _ROW_LENGTH, height, _ROW_LENGTH)
        if remainder:
            with builder.if_then(task.equals(0)):
                update_rows(builder.make_index(row_count * _ROW_LENGTH), builder.make_index(remainder), 1)


def apply_rule_with_xla(
    rule: UpdateRule, gradient: jax.Array, tensors: Sequence[jax.Array], reason: UnsupportedError
) -> Sequence[jax.Array]:
    _logger.info("the update of a weight of shape %s uses XLA's code: %s", gradient.shape, reason)
    return rule(gradient, *tensors)


@dataclasses.dataclass(frozen=True)
class StoredGradient:
    """A float32 gradient whose update is one kernel call. XLA would compile a loop for each tensor and each shape."""

    target: CpuTarget
    array: jax.Array
    #: A false scalar that the update must wait for.
    dependency: jax.Array

    def to_dense(self) -> jax.Array:
        return jnp.where(self.dependency, 0, self.array)

    def store(self) -> StoredGradient:
        return self

    def apply_update(self, rule: UpdateRule, tensors: Sequence[jax.Array]) -> Sequence[jax.Array]:
        """The new values of `tensors`: `rule(gradient, *tensors)`."""
        try:
            update, scalars = translate_rule(rule, tensors)
        except UnsupportedError as error:
            return apply_rule_with_xla(rule, self.to_dense(), tensors, error)
        return ElementwiseUpdate(self.target, self.array.shape, update)(scalars, self.array, self.dependency, *tensors)
