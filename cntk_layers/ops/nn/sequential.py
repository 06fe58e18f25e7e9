"""Convolution along the sequence axis."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.graph.axis import Axis
from cntk_layers.graph.op import cross_op
from cntk_layers.graph.types import FreeDimension, Shape, Type
from cntk_layers.ops.nn.filters import convolve, infer_convolution_shape, resolve_channels
from cntk_layers.ops.nn.windows import Window, make_windows
from cntk_layers.ops.rules import infer_sequence_axes
from cntk_layers.ops.sequence.delays import take_last_steps
from cntk_layers.ops.sequence.lengths import require_sequence_starts
from cntk_layers.ragged import Context, HostRows, Plan, Rows, SequenceLayout, take, where_rows


def _insert_step_axis(x: Shape) -> Shape:
    """A step's shape, as if the whole sequence were one image."""
    if not x:
        raise ValueError("the steps have no channel axis; pass reduction_rank=0")
    return (x[0], FreeDimension, *x[1:])


def _infer_shape(kernel: Shape, x: Shape, **options: Any) -> Shape:
    filters, _, *sizes = infer_convolution_shape(kernel, _insert_step_axis(x), **options)
    if len(kernel) != len(x) + 2 or filters != kernel[0]:
        raise ValueError(f"steps of shape {x} need a kernel (filters, {x[0]}, steps, ...) of rank {len(x) + 2}")
    return (filters, *sizes)


def _resolve_shapes(kernel: Shape, x: Shape, **options: Any) -> list[Shape]:
    return [resolve_channels(kernel, _insert_step_axis(x), **options)[0], x]


def _infer_axes(kernel: Type, x: Type, *, new_axis: Axis, **_: Any) -> tuple[Axis, ...] | None:
    if kernel.axes:
        raise ValueError("the kernel of a sequential convolution cannot have dynamic axes")
    axes = infer_sequence_axes(x)
    return axes and (*axes[:-1], new_axis)


def _is_causal(window: Window) -> bool:
    """Whether no output depends on where its sequence ends, so that a continued sequence gives the same outputs."""
    if window.auto_padding:
        return window.span == window.stride == 1
    return window.upper == 0 and not window.ceil


def _plan(kernel: HostRows, x: HostRows, **options: Any) -> Plan:
    time, lengths = make_windows(kernel.shape[2:], **options)[0], x.lengths
    if not _is_causal(time):
        require_sequence_starts(x.continues)
    elif x.continues is not None and x.carried is not None:
        first_steps = np.asarray(x.carried[1], np.int64).take(x.continues, mode="clip")
        lengths = np.where(x.continues >= 0, lengths - first_steps - time.compute_lower_padding(lengths), lengths)
    return Plan(lengths=np.maximum(time.count(lengths), 0))


def _get_first_steps(layout: SequenceLayout, x: SequenceLayout, time: Window, carried: Any) -> jax.Array:
    """For each sequence, the step at which its first window starts. A negative one is padding, or was carried."""
    first_steps = jnp.broadcast_to(-time.compute_lower_padding(x.lengths), x.lengths.shape)
    if carried is None:
        return first_steps
    return jnp.where(layout.continues >= 0, carried[1].astype(np.int32), first_steps)


def find_window_steps(
    layout: SequenceLayout, x: SequenceLayout, time: Window, carried: Any = None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For each row of `layout`: the steps of `x` in its window, which of them exist, and the row of their step 0."""
    lengths, starts, first_steps = take(
        (x.lengths, x.starts, _get_first_steps(layout, x, time, carried)), layout.sequence_of_row
    )
    steps = (first_steps + layout.step_of_row * time.stride)[:, None] + time.dilation * jnp.arange(time.size)
    return steps, (steps >= 0) & (steps < lengths[:, None]), starts[:, None]


def _compute_carry(context: Context, kernel: Rows, x: Rows, **options: Any) -> list[jax.Array] | None:
    """Each sequence's last steps, and the first step of its next window, counted from the end of this minibatch."""
    time = make_windows(kernel.shape[2:], **options)[0]
    if not _is_causal(time):
        return None
    input_context = dataclasses.replace(context, layout=x.layout, carried=context.carried and context.carried[0])
    last_steps = take_last_steps(input_context, x, Rows(jnp.zeros((), x.data.dtype), None), max(time.span - 1, 1))
    first_steps = _get_first_steps(context.layout, x.layout, time, context.carried)
    return [last_steps, first_steps + context.layout.lengths * time.stride - x.layout.lengths]


@cross_op(
    "SequentialConvolution",
    shape=_infer_shape,
    resolve=_resolve_shapes,
    axes=_infer_axes,
    plan=_plan,
    new_layout=True,
    carry=_compute_carry,
)
def SEQUENTIAL_CONVOLUTION(context: Context, kernel: Rows, x: Rows, *, groups: int = 1, **options: Any) -> Rows:
    time, *windows = make_windows(kernel.shape[2:], **options)
    layout, sequences = context.layout, context.layout.sequence_of_row
    steps, is_valid, starts = find_window_steps(layout, x.layout, time, context.carried)
    stacked = where_rows(is_valid, take(x.data, jnp.where(is_valid, starts + steps, 0)), 0)
    if context.carried is not None:
        is_carried = (steps < 0) & (layout.continues[sequences, None] >= 0)
        stacked = where_rows(is_carried, context.carried[0][sequences[:, None], jnp.minimum(steps, -1)], stacked)
    return Rows(convolve(stacked.swapaxes(1, 2), kernel.data, (Window(time.size), *windows), groups)[:, :, 0], layout)
