"""A loop as back ends see it: a JAX function of one time step, a schedule of rows, and operands.

State is stored in flat buffers, like any other value. A time step gathers one row for each batch slot, computes, and
scatters its results, so the number of time steps is never an array size. The backward pass recomputes each
time step from the saved results of its residual ops.
"""

from __future__ import annotations

import abc
import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.graph.op import Rule
from cntk_layers.ragged import Layout, RowData, Rows, take

#: The shape and dtype of one row.
RowSpec = jax.ShapeDtypeStruct


class InputLevel(enum.Enum):
    """What the leading axis of a loop's input counts."""

    ROW = enum.auto()
    SEQUENCE = enum.auto()
    #: There is no such axis: every time step reads the whole array.
    STATIC = enum.auto()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OpResiduals[Leaf]:
    """What the forward pass saves for one residual op."""

    results: list[Leaf]
    auxiliary: Leaf | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DeferredRows[Leaf]:
    """What the backward pass saves for one residual op, to compute the gradients of its invariants after the loop."""

    operands: list[Leaf]
    result_cotangents: list[Leaf]


class ResidualOp(abc.ABC):
    """An op whose results are saved for the backward pass, because recomputing them is expensive or incorrect.

    Its invariants are arrays from outside the loop, such as a weight.
    """

    residual_spec: OpResiduals[RowSpec]

    def prepare_forward(self, invariants: Sequence[jax.Array]) -> Sequence[jax.Array]:
        """Convert the invariants, once before the loop, to the form that `run_forward` takes."""
        return invariants

    def prepare_backward(self, invariants: Sequence[jax.Array]) -> Sequence[jax.Array]:
        return invariants

    @abc.abstractmethod
    def run_forward(
        self,
        invariants: Sequence[jax.Array],
        rows: jax.Array,
        active_mask: jax.Array,
        operands: Sequence[jax.Array],
        save_residuals: bool,
    ) -> OpResiduals[jax.Array]:
        """Compute one time step, in which the batch slots hold `rows`."""

    @abc.abstractmethod
    def run_backward(
        self, context: ReplayContext, operands: Sequence[jax.Array], cotangents: Sequence[jax.Array]
    ) -> Sequence[jax.Array | None]:
        """Return the cotangents of one time step's operands."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ReplayContext:
    """What a residual op's backward rule needs besides its operands."""

    invariants: Sequence[jax.Array]
    active_mask: jax.Array | None = None
    auxiliary: jax.Array | None = None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def replay_op(
    op: ResidualOp, operands: list[jax.Array], results: list[jax.Array], context: ReplayContext
) -> list[jax.Array]:
    """Return the saved `results` as if `op` computed them from `operands`. Both receive cotangents."""
    return results


replay_op.defvjp(
    lambda op, operands, results, context: (results, (context, operands)),
    lambda op, residuals, cotangents: (list(op.run_backward(*residuals, cotangents)), cotangents, None),
)


class LoopMatmul(ResidualOp):
    """A bilinear function of a time step's rows and a weight. Its invariants are the weight, then any rows to add.

    The weight's gradient is one matmul over all rows, instead of a small one accumulated at every time step.
    """

    def __init__(self, function: Callable[[jax.Array, jax.Array], jax.Array], operand: RowSpec, result: RowSpec):
        self.function, self.operand_spec, self.result_spec = function, operand, result
        self.residual_spec = OpResiduals([result])
        self.deferred_spec = DeferredRows([operand], [result])

    def multiply_prepared(self, operand: jax.Array, weight: jax.Array) -> jax.Array:
        return self.function(operand, weight)

    def run_forward(
        self,
        invariants: Sequence[jax.Array],
        rows: jax.Array,
        active_mask: jax.Array,
        operands: Sequence[jax.Array],
        save_residuals: bool,
    ) -> OpResiduals[jax.Array]:
        weight, *addends = invariants
        return OpResiduals([sum(take(addends, rows), self.multiply_prepared(operands[0], weight))])

    def run_backward(
        self, context: ReplayContext, operands: Sequence[jax.Array], cotangents: Sequence[jax.Array]
    ) -> Sequence[jax.Array]:
        return jax.linear_transpose(lambda x: self.function(x, context.invariants[0]), operands[0])(cotangents[0])

    def compute_weight_gradient(
        self, weight: jax.Array, row_count: jax.Array, operand: jax.Array, cotangent: jax.Array
    ) -> jax.Array:
        """`operand` and `cotangent` hold all rows, with zeros from `row_count` on."""
        return jax.linear_transpose(lambda w: self.function(operand, w), weight)(cotangent)[0]


class LoopCallback(ResidualOp):
    """An op that calls a user's Python code once for each time step: see `Op.in_loop`."""

    def __init__(self, forward: Rule, backward: Rule, layouts: Sequence[Layout | None], results: list[RowSpec]):
        self._forward, self._backward, self._layouts = forward, backward, layouts
        self.residual_spec = OpResiduals(results, RowSpec((), np.int32))

    def run_forward(
        self,
        invariants: Sequence[jax.Array],
        rows: jax.Array,
        active_mask: jax.Array,
        operands: Sequence[jax.Array],
        save_residuals: bool,
    ) -> OpResiduals[jax.Array]:
        outputs, handle = self._forward(active_mask, list(map(Rows, operands, self._layouts)), save_residuals)
        # Inactive slots must remain copies of slot 0.
        slots = jnp.where(active_mask, jnp.arange(len(active_mask)), 0)
        return OpResiduals(take(list(outputs), slots), jnp.full(len(active_mask), handle, np.int32))

    def run_backward(
        self, context: ReplayContext, operands: Sequence[jax.Array], cotangents: Sequence[jax.Array]
    ) -> Sequence[jax.Array | None]:
        assert context.auxiliary is not None
        handle = context.auxiliary[0]
        return self._backward(context.active_mask, handle, list(map(Rows, operands, self._layouts)), cotangents)


#: (index of a residual op, its operands) -> its results
type ResidualCall = Callable[[int, Sequence[jax.Array]], Sequence[jax.Array]]
#: (inputs, delayed states, residual call) -> the time step's rows of each buffer
type StepFunction = Callable[[Sequence[RowData], Sequence[jax.Array], ResidualCall], list[jax.Array]]


@dataclasses.dataclass(frozen=True, eq=False)
class LoopBody:
    """The static part of a loop."""

    step_function: StepFunction
    input_levels: Sequence[InputLevel]
    buffer_specs: Sequence[RowSpec]
    #: For each delayed state, the index of the buffer that it reads.
    state_buffers: Sequence[int]
    residual_ops: Sequence[ResidualOp]
    slot_count: int
    is_reversed: bool
    #: Whether every state comes from the adjacent time step.
    has_unit_delays: bool
    #: The number of time steps between one gather and one scatter.
    unroll_factor: int
    #: If not 0, the loop runs this many time steps, of which those past the schedule's are inactive.
    step_capacity: int

    def compute_without_residual_ops(self, inputs: Sequence[RowData], states: Sequence[jax.Array]) -> list[jax.Array]:
        """Apply the step function of a body that has no residual ops. It accepts any number of rows."""
        assert not self.residual_ops
        return self.step_function(inputs, states, lambda index, operands: ())

    def get_matmul(self, index: int) -> LoopMatmul:
        """Return a residual op that has invariants."""
        op = self.residual_ops[index]
        assert isinstance(op, LoopMatmul)
        return op


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LoopSchedule:
    """Which row each batch slot computes at each time step: see `layouts.compute_row_order`."""

    step_count: jax.Array
    row_count: jax.Array
    row_order: jax.Array
    sequence_of_row: jax.Array
    #: For each delayed state, the row that each row reads. A row that takes the initial state reads itself.
    source_rows: Sequence[jax.Array]
    #: For each sequence, its first row and its length, which is 0 for a padding sequence.
    starts: jax.Array
    lengths: jax.Array

    @property
    def capacity(self) -> int:
        return len(self.row_order)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LoopOperands:
    """The arrays that a loop reads."""

    inputs: Sequence[RowData]
    #: The invariants of each residual op.
    invariants: Sequence[Sequence[jax.Array]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LoopOutputs:
    """The results of a forward pass."""

    buffers: list[jax.Array]
    #: For each residual op, if residuals were requested.
    op_residuals: list[OpResiduals[jax.Array]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LoopResiduals:
    """What a backward pass needs of the forward pass."""

    schedule: LoopSchedule
    operands: LoopOperands
    outputs: LoopOutputs
    #: The indices of the inputs that require a gradient, and of the residual ops whose invariants do.
    differentiated_inputs: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    differentiated_ops: tuple[int, ...] = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LoopCotangents:
    """The results of a backward pass, by the indices in `LoopResiduals`."""

    inputs: dict[int, jax.Array]
    deferred_rows: dict[int, DeferredRows[jax.Array]]
