"""`past_value` and `future_value` outside loops, and the initial states of all delays."""

from __future__ import annotations

import numpy as np

from cntk_layers.compiler.ir.graph import Instruction
from cntk_layers.formats.onnx.exporting.builder import Builder
from cntk_layers.formats.onnx.exporting.instructions import converts
from cntk_layers.formats.onnx.exporting.tensors import Tensor
from cntk_layers.ops.sequence.delays import get_shift


def _build_margin(builder: Builder, initial: Tensor, shift: int) -> str:
    """[batch, |shift|, *shape]: the steps that `builder.output` reads before each sequence, or after it."""
    state, count = builder.output, abs(shift)
    if initial.dynamic_rank == 2:
        lengths = builder.Unsqueeze(builder.get_layout(initial.variable).lengths, [1])
        if shift > 0:
            indices = builder.Add(lengths, np.arange(-count, 0))
        else:
            indices = builder.Min(builder.Sub(lengths, 1), np.arange(count))
        initial = initial._replace(name=builder.take_steps(initial, indices))
    shape = builder.concat_sizes(builder.get_batch_size(state), [count, *(max(size, 1) for size in state.shape)])
    margin = builder.Expand(builder.set_ranks(initial, 2, len(state.shape)), shape)
    if state not in builder.state_inputs:
        return margin
    start_flags, previous_state = builder.state_inputs[state]
    return builder.Where(builder.insert_axes(start_flags, 1, 1 + len(state.shape)), margin, previous_state)


def build_initial_state(builder: Builder, delay: Instruction) -> str:
    """The state of a loop's delay before its first step, [batch, offset, *shape]."""
    builder.output = delay.outputs[0]
    initial = builder.get_tensor(delay.inputs[1], builder.dtype)
    return _build_margin(builder, initial, get_shift(delay.op, delay.attributes))


def _build_operands(builder: Builder, x: Tensor, initial: Tensor, shift: int) -> tuple[str, str]:
    """The steps and the margin, broadcast to the same static shape."""
    shape = builder.output.shape
    steps, margin = builder.set_ranks(builder.broadcast(x), 2, len(shape)), _build_margin(builder, initial, shift)
    if x.shape != shape or min(shape, default=0) < 0:
        sizes = builder.concat_sizes([1, 1], builder.Max(*(builder.Shape(part, start=2) for part in (steps, margin))))
        steps, margin = builder.Expand(steps, sizes), builder.Expand(margin, sizes)
    return steps, margin


@converts("PastValue")
def _convert_past_value(builder: Builder, x: Tensor, initial: Tensor, *, offset: int) -> Tensor:
    layout = builder.get_layout(builder.output)
    steps, margin = _build_operands(builder, x, initial, offset)
    extended = builder.Concat(margin, steps, axis=1)
    last_indices = builder.Add(builder.Unsqueeze(layout.lengths, [1]), np.arange(offset))
    builder.final_states[builder.output] = builder.take_steps(extended, last_indices)
    return builder.make_output(builder.Slice(extended, [0], layout.width, [1]))


@converts("FutureValue")
def _convert_future_value(builder: Builder, x: Tensor, initial: Tensor, *, offset: int) -> Tensor:
    layout = builder.get_layout(builder.output)
    extended = builder.Concat(*_build_operands(builder, x, initial, -offset), axis=1)
    lengths = builder.Unsqueeze(layout.lengths, [1])
    indices = builder.Add(builder.make_step_indices(layout.width), offset)
    margin_indices = builder.Add(builder.Sub(indices, lengths), layout.width)
    indices = builder.Where(builder.Less(indices, lengths), indices, margin_indices)
    return builder.make_output(builder.take_steps(extended, indices))
