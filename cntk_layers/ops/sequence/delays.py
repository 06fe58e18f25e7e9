"""`past_value` and `future_value`, whose cycles are the loops of a graph."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.graph.axis import Axis
from cntk_layers.graph.function import Function, apply
from cntk_layers.graph.op import Op, RowClass, define
from cntk_layers.graph.type_aliases import OperandLike
from cntk_layers.graph.types import Shape, Type, broadcast_shapes
from cntk_layers.ops import sparsity
from cntk_layers.ops.composing import block
from cntk_layers.ops.flow import alias
from cntk_layers.ops.rules import (
    first_is_sparse,
    infer_sequence_axes,
    keep_padding,
    require_outer_axes,
    resolve_by_broadcast,
)
from cntk_layers.ops.sequence.axes import reconcile_dynamic_axes
from cntk_layers.ops.sequence.lengths import require_sequence_starts
from cntk_layers.ragged import Context, HostRows, Rows, SequenceLayout, Sparse, dense, take, where_rows


def find_source_rows(layout: SequenceLayout, shift: int) -> tuple[jax.Array, jax.Array]:
    """For each row: whether the step `shift` earlier lies in its sequence, and that step's row if so."""
    step = layout.step_of_row - shift
    inside = step >= 0 if shift > 0 else step < layout.length_of_row
    rows = jnp.where(layout.valid, jnp.arange(layout.capacity, dtype=step.dtype), 0)
    return inside, jnp.where(inside, rows - shift, rows)


def _broadcast_rows(data: jax.Array, leading: tuple[int, ...], shape: Shape, leading_rank: int) -> jax.Array:
    """Broadcast an array that has `leading_rank` of the `leading` axes to all of them, and its samples to `shape`."""
    missing = len(leading) + len(shape) - data.ndim
    return jnp.broadcast_to(jnp.expand_dims(data, tuple(range(leading_rank, leading_rank + missing))), leading + shape)


def _supplies_steps(initial: Rows, layout: SequenceLayout) -> bool:
    """Whether an initial state is a sequence for each sequence of `layout`, rather than one value."""
    return initial.layout is not None and initial.layout.dynamic_rank == layout.dynamic_rank


def get_boundary_steps(context: Context, initial: Rows, shift: int, shape: Shape) -> jax.Array:
    """[sequences, |shift|, *shape]: the steps just before (or after) each sequence."""
    layout, count = context.layout, abs(shift)
    leading, initial = (layout.batch.capacity, count), initial.broadcast_to_sequences(layout)
    if _supplies_steps(initial, layout):
        lengths = initial.layout.lengths[:, None]
        steps = jnp.arange(count) + (lengths - count if shift > 0 else 0)
        rows = initial.layout.starts[:, None] + jnp.clip(steps, 0, lengths - 1)
        initial_steps = _broadcast_rows(initial.data[rows], leading, shape, 2)
    else:
        initial_steps = _broadcast_rows(initial.data, leading, shape, 1 if initial.layout else 0)
    return (
        initial_steps
        if context.carried is None
        else where_rows(layout.continues >= 0, dense(context.carried), initial_steps)
    )


def _stays_sparse(context: Context, x: Rows, initial: Rows) -> bool:
    starts_from_zero = getattr(context.operands[1], "_literal", None) == 0
    return isinstance(x.data, Sparse) and starts_from_zero and jnp.broadcast_shapes(x.shape, initial.shape) == x.shape


def _gather_sparse_steps(context: Context, x: Rows, sequences: jax.Array, steps: jax.Array) -> Sparse:
    """These steps of these sequences. Before the start they are what was carried over, or else zero."""
    layout = context.layout
    inside = (steps >= 0) & (steps < layout.lengths[sequences])
    own = take(x.data, jnp.where(inside, layout.starts[sequences] + steps, 0))
    own = Sparse(own.indices, where_rows(inside, own.values, 0), own.dim)
    if context.carried is None:
        return own
    is_carried = (steps < 0) & (layout.continues[sequences] >= 0)
    carried = jax.tree.map(lambda part: jnp.asarray(part)[sequences, jnp.minimum(steps, -1)], context.carried)
    return sparsity.select(is_carried.reshape(steps.shape + (1,) * len(x.shape)), carried, own)


def get_initial_rows(context: Context, initial: Rows, shift: int, shape: Shape) -> Rows:
    """What a row takes where its source lies outside its sequence."""
    if context.carried is None and not _supplies_steps(initial, context.layout):
        return initial
    layout = context.layout
    index = layout.step_of_row if shift > 0 else layout.step_of_row - shift - layout.length_of_row
    steps_outside = get_boundary_steps(context, initial, shift, shape)
    return Rows(steps_outside[layout.sequence_of_row, jnp.clip(index, 0, abs(shift) - 1)], layout)


def select_delayed(inside: jax.Array, delayed: jax.Array, initial: jax.Array, initial_has_rows: bool) -> jax.Array:
    rows, leading_rank = delayed.shape[:1], int(initial_has_rows)
    shape = jnp.broadcast_shapes(delayed.shape[1:], initial.shape[leading_rank:])
    return where_rows(
        inside, _broadcast_rows(delayed, rows, shape, 1), _broadcast_rows(initial, rows, shape, leading_rank)
    )


def take_last_steps(context: Context, x: Rows, initial: Rows, shift: int) -> Any:
    """[sequences, shift, *shape]: each sequence's last steps, in case the next minibatch continues it."""
    layout = context.layout
    steps = layout.lengths[:, None] - shift + jnp.arange(shift)
    if _stays_sparse(context, x, initial):
        return _gather_sparse_steps(context, x, jnp.arange(len(steps))[:, None], steps)
    shape = jnp.broadcast_shapes(x.shape, initial.shape)
    own = _broadcast_rows(
        dense(take(x.data, jnp.where(steps >= 0, layout.starts[:, None] + steps, 0))), steps.shape, shape, 2
    )
    steps_outside = get_boundary_steps(context, initial, shift, shape)
    if shift > 1:
        steps_outside = steps_outside[jnp.arange(len(steps))[:, None], jnp.minimum(steps + shift, shift - 1)]
    return where_rows(steps >= 0, own, steps_outside)


def _lower(sign: int, context: Context, x: Rows, initial: Rows, *, offset: int) -> Rows:
    if _stays_sparse(context, x, initial):
        layout = x.layout
        return Rows(
            _gather_sparse_steps(context, x, layout.sequence_of_row, layout.step_of_row - sign * offset), layout
        )
    inside, source = find_source_rows(x.layout, sign * offset)
    delayed, shape = take(x.data, source), jnp.broadcast_shapes(x.shape, initial.shape)
    start = get_initial_rows(context, initial, sign * offset, shape)
    start = start.broadcast_to_layout(x.layout) if start.layout else start
    return Rows(select_delayed(inside, dense(delayed), start.data, start.layout is not None), x.layout)


def _infer_shape(x: Shape, initial: Shape, **_: Any) -> Shape:
    try:
        return broadcast_shapes(x, initial)
    except RuntimeError:
        raise RuntimeError(f"the initial state has shape {initial}, which does not fit steps of shape {x}") from None


def _infer_axes(x: Type, initial: Type, **_: Any) -> tuple[Axis, ...] | None:
    axes = infer_sequence_axes(x)
    require_outer_axes(initial, x, "the initial state")
    return axes


def _check_prefix(x: HostRows, initial: HostRows, *, offset: int) -> None:
    if initial.dynamic_rank < x.dynamic_rank:
        return
    if x.continues is not None and initial.continues is not None:
        require_sequence_starts(np.minimum(x.continues, initial.continues))
    if (is_short := (initial.lengths != 1) & (initial.lengths < offset)).any():
        index = np.argmax(is_short)
        raise ValueError(f"initial state {index} has {initial.lengths[index]} steps, but needs 1 or at least {offset}")


def _guess_shape(inference_level: int, x: Shape | None, initial: Shape | None, **_: Any) -> Shape | None:
    is_informative = initial is not None and (inference_level > 2 or any(size > 1 for size in initial))
    return initial if x is None and is_informative else x


def _define_delay(name: str, sign: int, **rules: Any) -> Op:
    rules |= {
        "axes": _infer_axes,
        "sparse": first_is_sparse,
        "resolve": resolve_by_broadcast,
        "padded": keep_padding,
    }
    register = define(
        name, RowClass.DELAY, shape=_infer_shape, guess=_guess_shape, plan=_check_prefix, takes_sparse=(0,), **rules
    )
    return register(functools.partial(_lower, sign))


PAST_VALUE = _define_delay(
    "PastValue", 1, carry=lambda context, x, initial, offset: take_last_steps(context, x, initial, offset)
)
FUTURE_VALUE = _define_delay("FutureValue", -1, whole_sequence_operands=(0,))


def get_shift(op: Op, attributes: dict[str, Any]) -> int:
    """How many steps back a delay node reads; negative if it reads ahead."""
    return attributes["offset"] * (1 if op is PAST_VALUE else -1)


def _apply_delay(op: Op, x: Any, initial_state: Any, time_step: int, name: str) -> Function:
    if time_step < 0:
        raise ValueError(f"time_step cannot be negative, got {time_step}; sequence.delay takes either sign")
    if time_step == 0:
        return alias(x, name=name)
    return apply(op, x, 0 if initial_state is None else initial_state, name=name, offset=int(time_step))


def past_value(
    x: OperandLike, initial_state: OperandLike | None = None, time_step: int = 1, name: str = ""
) -> Function:
    """The sequence `time_step` steps earlier; `initial_state` (default 0) fills the start.

    Args:
        x: A sequence with steps of any shape.
        initial_state: The value where the source step is outside the sequence; by default, 0. It is broadcast against a
            step, and may have a batch axis, or be a sequence that supplies the missing steps.
        time_step: The shift in steps; at least 0.
        name: The name of the new node.

    Returns:
        A sequence with the dynamic axes of `x`, and its shape broadcast against `initial_state`.

    Example:
        >>> x = C.sequence.input_variable(())
        >>> C.sequence.past_value(x, 9).eval([[1, 2, 3]])
        [array([9., 1., 2.], dtype=float32)]
    """
    return _apply_delay(PAST_VALUE, x, initial_state, time_step, name)


def future_value(
    x: OperandLike, initial_state: OperandLike | None = None, time_step: int = 1, name: str = ""
) -> Function:
    """The sequence `time_step` steps later; `initial_state` (default 0) fills the end.

    Args:
        x: A sequence with steps of any shape.
        initial_state: The value where the source step is outside the sequence; by default, 0. It is broadcast against a
            step, and may have a batch axis, or be a sequence that supplies the missing steps.
        time_step: The shift in steps; at least 0.
        name: The name of the new node.

    Returns:
        A sequence with the dynamic axes of `x`, and its shape broadcast against `initial_state`.

    Example:
        >>> x = C.sequence.input_variable(())
        >>> C.sequence.future_value(x, 9).eval([[1, 2, 3]])
        [array([2., 3., 9.], dtype=float32)]
    """
    return _apply_delay(FUTURE_VALUE, x, initial_state, time_step, name)


def delay(x: OperandLike, initial_state: OperandLike | None = None, time_step: int = 1, name: str = "") -> Function:
    """`past_value` for a positive `time_step`, `future_value` for a negative one, and `x` itself for 0.

    Args:
        x: A sequence with steps of any shape.
        initial_state: The value where the source step is outside the sequence; by default, 0. It is broadcast against a
            step, and may have a batch axis, or be a sequence that supplies the missing steps.
        time_step: The shift in steps: step t of the result is step `t - time_step` of `x`.
        name: The name of the new node.

    Returns:
        A sequence with the dynamic axes of `x`, and its shape broadcast against `initial_state`.

    Example:
        >>> x = C.sequence.input_variable(())
        >>> C.sequence.delay(x, 9, -2).eval([[1, 2, 3]])
        [array([3., 9., 9.], dtype=float32)]
    """
    return _apply_delay(PAST_VALUE if time_step > 0 else FUTURE_VALUE, x, initial_state, abs(time_step), name)


def is_first(seq: OperandLike, name: str = "") -> Function:
    """1 at each sequence's first step, else 0. A sequence that continues from the previous minibatch has none.

    Args:
        seq: Supplies the dynamic axes. Its values are not used.
        name: The name of the new node.

    Returns:
        A scalar for each step, with the dynamic axes of `seq`.

    Example:
        >>> C.sequence.is_first(C.sequence.input_variable(())).eval([[4, 5, 6]])
        [array([1., 0., 0.], dtype=float32)]
    """
    return block("Sequence::IsFirst", lambda x: past_value(reconcile_dynamic_axes(0, x), 1), seq, name=name)


def is_last(seq: OperandLike, name: str = "") -> Function:
    """1 at each sequence's last step, else 0.

    Args:
        seq: Supplies the dynamic axes. Its values are not used.
        name: The name of the new node.

    Returns:
        A scalar for each step, with the dynamic axes of `seq`.

    Example:
        >>> C.sequence.is_last(C.sequence.input_variable(())).eval([[4, 5, 6]])
        [array([0., 0., 1.], dtype=float32)]
    """
    return block("Sequence::IsLast", lambda x: future_value(reconcile_dynamic_axes(0, x), 1), seq, name=name)
