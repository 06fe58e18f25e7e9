"""Runs convolutions along sequences of vectors, and the maximum over time that follows one, in CPU kernels."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.compiler.ir.graph import FlatGraph, Instruction
from cntk_layers.graph.op import OPS, Op
from cntk_layers.graph.variable import Variable
from cntk_layers.kernels.cpu import step_maximum
from cntk_layers.kernels.cpu.codegen.target import CpuTarget
from cntk_layers.kernels.cpu.step_convolution import convolve_steps
from cntk_layers.ops.activations import RELU, SIGMOID, TANH
from cntk_layers.ops.arithmetic import PLUS
from cntk_layers.ops.flow import NO_OP
from cntk_layers.ops.nn.filters import CONVOLUTION
from cntk_layers.ops.nn.sequential import SEQUENTIAL_CONVOLUTION, find_window_steps
from cntk_layers.ops.nn.windows import Window, make_windows
from cntk_layers.ops.sequence.delays import FUTURE_VALUE, PAST_VALUE, get_shift
from cntk_layers.ops.sequence.reductions import SEQUENCE_MAX
from cntk_layers.ops.sequence.selection import SEQUENCE_SLICE
from cntk_layers.ops.shaping import RESHAPE, SQUEEZE
from cntk_layers.ops.slicing import SPLICE
from cntk_layers.ragged import Context, Rows, SequenceLayout, where_rows

#: The number of weights below which the kernels would not repay the time to generate them.
MIN_WEIGHT_COUNT = 8192
_MIN_FILTER_COUNT = 8
#: The maximum commutes with these.
_MONOTONIC_ACTIVATIONS = (RELU, TANH, SIGMOID)


def _find_sources(layout: SequenceLayout, x: Rows, kernel: Rows, options: dict[str, Any]) -> jax.Array:
    steps, is_valid, starts = find_window_steps(layout, x.layout, make_windows(kernel.shape[2:], **options)[0])
    return jnp.where(is_valid, starts + steps, -1).astype(np.int32)


def _arrange_operands(kernel: Rows, x: Rows) -> tuple[jax.Array, jax.Array]:
    """`x` and `filters`, as the kernels take them."""
    return x.data.reshape(len(x.data), -1), kernel.data.swapaxes(1, 2)


def _lower_convolution(context: Context, kernel: Rows, x: Rows, *, target: CpuTarget, **options: Any) -> Rows:
    if context.carried is not None:
        return SEQUENTIAL_CONVOLUTION.lower(context, kernel, x, **options)
    layout = context.layout
    sources = _find_sources(layout, x, kernel, options)
    data = convolve_steps(target, (layout.count, x.layout.count), sources, *_arrange_operands(kernel, x))
    return Rows(data.reshape(len(data), -1, *x.shape[1:]), layout)


def _lower_maximum(
    context: Context,
    convolved: Rows,
    kernel: Rows,
    x: Rows,
    bias: Rows | None = None,
    *,
    target: CpuTarget,
    activation: str,
    trimmed_steps: tuple[int, int],
    shape: tuple[int, ...],
    **options: Any,
) -> Rows:
    layout, filter_count = convolved.layout, len(kernel.data)
    lengths = context.layout.mask_padding(jnp.maximum(layout.lengths - sum(trimmed_steps), 0))
    windows = step_maximum.Windows(
        jax.lax.stop_gradient(convolved.data).reshape(-1, filter_count),
        _find_sources(layout, x, kernel, options),
        layout.starts + trimmed_steps[0],
        lengths,
    )
    bias_vector = bias.data.ravel() if bias else jnp.zeros(filter_count, np.float32)
    maximum = step_maximum.compute_maximum(target, windows, *_arrange_operands(kernel, x), bias_vector)
    data = where_rows(lengths > 0, OPS[activation].lower(maximum), -math.inf)
    return Rows(context.layout.refill_padding(data).reshape(-1, *shape), context.layout)


_CONVOLUTION_OP = dataclasses.replace(SEQUENTIAL_CONVOLUTION, lower=_lower_convolution)
#: A centered convolution that keeps its sequence axis.
_CENTERED_CONVOLUTION_OP = dataclasses.replace(
    _CONVOLUTION_OP, name="CenteredConvolution", plan=None, new_layout=False, carry=None, whole_sequence_operands=(1,)
)
_MAXIMUM_OP = dataclasses.replace(SEQUENCE_MAX, name="MaxOfConvolution", lower=_lower_maximum)


def _get_step_offset(graph: FlatGraph, variable: Variable) -> tuple[Variable, int]:
    """(source, offset), if `variable` is a source that is shifted and padded with zeros; else (variable, 0)."""
    delay = graph.producer.get(variable)
    if delay and delay.op in (PAST_VALUE, FUTURE_VALUE) and getattr(delay.inputs[1], "_literal", None) == 0:
        return delay.inputs[0], -get_shift(delay.op, delay.attributes)
    return variable, 0


def _match_centered_convolution(graph: FlatGraph, instruction: Instruction) -> Instruction | None:
    """Recognize `Convolution(sequential=True)`, which splices delays. A causal one keeps them, for their state."""
    (kernel, windows), options = instruction.inputs, instruction.attributes
    splice = graph.producer.get(windows)
    if not splice or splice.op is not SPLICE or options["transpose"] or windows.shape != kernel.shape[1:]:
        return None
    if instruction.outputs[0].shape != (kernel.shape[0], 1) or len(splice.inputs) != kernel.shape[2]:
        return None
    window = make_windows(kernel.shape[2:], **options)[0]
    if window.dilation > 1 or window.compute_lower_padding(window.size):
        return None
    sources, offsets = zip(*(_get_step_offset(graph, part) for part in splice.inputs), strict=True)
    if len(set(sources)) > 1 or sources[0].shape != (kernel.shape[1], 1) or offsets[-1] <= max(offsets[0], 0):
        return None
    time = Window(len(offsets), dilation=max(offsets[1] - offsets[0], 1), auto_padding=True)
    if offsets != tuple(range(-time.compute_lower_padding(1), offsets[-1] + 1, time.dilation)):
        return None
    attributes = {"strides": (1,), "dilation": (time.dilation,), "auto_padding": (True,)}
    return dataclasses.replace(
        instruction, op=_CENTERED_CONVOLUTION_OP, inputs=[kernel, sources[0]], attributes=attributes
    )


def _is_worthwhile(instruction: Instruction) -> bool:
    kernel, x = instruction.inputs
    return (
        all(variable.dtype == np.float32 for variable in instruction.inputs)
        and x.has_sequence_axis()
        and not kernel.dynamic_axes
        and len(kernel.shape) == 3
        and instruction.attributes.get("groups", 1) == 1
        and kernel.shape[0] >= _MIN_FILTER_COUNT
        and math.prod(kernel.shape) >= MIN_WEIGHT_COUNT
    )


def find_convolutions(graph: FlatGraph) -> list[Instruction]:
    """Return a replacement for each convolution that the kernels take. It lacks the attribute `target`."""
    if not any(each.op in (CONVOLUTION, SEQUENTIAL_CONVOLUTION) for each in graph.producer.values()):
        return []
    replacements = []
    for instruction in graph.list_outside_loops():
        if instruction.op is SEQUENTIAL_CONVOLUTION and _is_worthwhile(instruction):
            replacements.append(dataclasses.replace(instruction, op=_CONVOLUTION_OP))
        elif instruction.op is CONVOLUTION and _is_worthwhile(instruction):
            replacements.extend(filter(None, [_match_centered_convolution(graph, instruction)]))
    return replacements


def _match_maximum(graph: FlatGraph, maximum: Instruction) -> Instruction | None:
    """Recognize the maximum of activation(convolution + bias), where the convolution may be sliced."""
    variable = maximum.inputs[0]

    def match_producer(ops: Collection[Op]) -> Instruction | None:
        """Move `variable` up to the first operand of its producer, if that has one of `ops`."""
        nonlocal variable
        while (source := graph.producer.get(variable)) and source.op in (NO_OP, RESHAPE, SQUEEZE):
            variable = source.inputs[0]
        if source is None or source.op not in ops:
            return None
        variable = source.inputs[0]
        return source

    activation, addition, trim = map(match_producer, (_MONOTONIC_ACTIVATIONS, [PLUS], [SEQUENCE_SLICE]))
    convolution = match_producer((_CONVOLUTION_OP, _CENTERED_CONVOLUTION_OP))
    begin, end = (trim.attributes["begin_index"], trim.attributes["end_index"]) if trim else (0, 0)
    if convolution is None or begin < 0 or end > 0:
        return None
    biases, shape = addition.inputs[1:] if addition else [], maximum.outputs[0].shape
    sizes = {math.prod(each.shape) for each in (*biases, *convolution.outputs, *maximum.outputs)}
    if len(sizes) > 1 or any(bias.dynamic_axes or bias.dtype != np.float32 for bias in biases):
        return None
    options = {"activation": activation.op.name if activation else NO_OP.name, "trimmed_steps": (begin, -end)}
    return dataclasses.replace(
        maximum,
        op=_MAXIMUM_OP,
        inputs=[*convolution.outputs, *convolution.inputs, *biases],
        attributes=convolution.attributes | options | {"shape": shape},
    )


def use_kernels(graph: FlatGraph, convolutions: list[Instruction], target: CpuTarget) -> None:
    """Put the results of `find_convolutions` in the graph, and fuse each maximum over time with its convolution."""
    for convolution in convolutions:
        graph.add(dataclasses.replace(convolution, attributes=convolution.attributes | {"target": target}))
    for maximum in [each for each in graph.producer.values() if each.op is SEQUENCE_MAX]:
        graph.add(_match_maximum(graph, maximum) or maximum)
