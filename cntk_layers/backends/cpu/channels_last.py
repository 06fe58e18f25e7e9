"""Runs convolutional nets through the CPU's generated kernels.

From a convolution on, each image has a channels-last value, and ops that can compute on those do so.
The image itself becomes a transpose of that value, which runs only if something else reads it.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from typing import Any

import numpy as np

from cntk_layers.backends.cpu.image_ops import CONVOLVE, FOLD_BIAS, FOLD_FILTERS, NORMALIZE, POOL, TO_FIRST, TO_LAST
from cntk_layers.compiler.ir.graph import FlatGraph, Instruction
from cntk_layers.graph.op import Op, RowClass
from cntk_layers.graph.types import broadcast_shapes
from cntk_layers.graph.variable import Variable, make_variable
from cntk_layers.kernels.cpu.codegen.target import CpuTarget
from cntk_layers.ops.activations import RELU
from cntk_layers.ops.arithmetic import PLUS
from cntk_layers.ops.nn.batch_norm import BATCH_NORMALIZATION
from cntk_layers.ops.nn.filters import CONVOLUTION, spans_channels
from cntk_layers.ops.nn.pools import POOLING
from cntk_layers.ops.nn.windows import make_windows
from cntk_layers.ops.slicing import SPLICE
from cntk_layers.ops.stochastic import DROPOUT

#: Multiply-adds for one sample, below which a kernel would not repay the time to compile it.
MIN_MULTIPLY_ADDS = 30_000
_TYPICAL_FREE_SIZE = 32


def has_kernel_convolution(graph: FlatGraph) -> bool:
    convolutions = (instruction for instruction in graph.producer.values() if instruction.op is CONVOLUTION)
    return any(map(_is_kernel_convolution, convolutions))


def convert_to_channels_last(graph: FlatGraph, target: CpuTarget, is_inference_only: bool) -> None:
    rewriter = _Rewriter(graph, target, is_inference_only)
    for instruction in filter(_has_image_output, graph.list_outside_loops()):
        if converted := rewriter.fuse_instruction(instruction) or rewriter.convert_instruction(instruction):
            rewriter.replace_instruction(instruction, converted)


def _has_image_output(instruction: Instruction) -> bool:
    (result, *others), is_float32 = (
        instruction.outputs,
        all(v.dtype == np.float32 for v in (*instruction.inputs, *instruction.outputs)),
    )
    return (
        is_float32
        and not others
        and len(result.shape) in (2, 3, 4)
        and result.shape[0] > 0
        and bool(result.dynamic_axes)
    )


def _is_kernel_convolution(instruction: Instruction) -> bool:
    if instruction.op is not CONVOLUTION or not _has_image_output(instruction):
        return False
    (kernel, x), options = instruction.inputs, instruction.attributes
    if kernel.dynamic_axes or len(kernel.shape) != len(x.shape) + 1:
        return False
    if len(x.shape) == 4 and (options.get("transpose") or options.get("groups", 1) > 1):
        return False
    windows = make_windows(kernel.shape[2:], **options)
    positions = [
        n if n > 0 else _TYPICAL_FREE_SIZE
        for n in (x if options.get("transpose") else instruction.outputs[0]).shape[1:]
    ]
    is_worthwhile = positions[-1] > 1 and math.prod(positions) * math.prod(kernel.shape) >= MIN_MULTIPLY_ADDS
    is_strided_and_dilated = any(window.stride > 1 and window.dilation > 1 for window in windows)
    return is_worthwhile and not is_strided_and_dilated and spans_channels(kernel.shape, x.shape, **options)


def _make_channels_last_variable(image: Variable, rank: int) -> Variable:
    channels, *sizes = (1,) * (rank - len(image.shape)) + image.shape
    return make_variable("Output", image._type._replace(shape=(*sizes, channels), sparse=False))


class _Rewriter:
    def __init__(self, graph: FlatGraph, target: CpuTarget, is_inference_only: bool) -> None:
        self._graph, self._target, self._is_inference_only = graph, target, is_inference_only
        self._channels_last: dict[Variable, Instruction] = {}
        operands = (variable for instruction in graph.list_upstream(graph.outputs) for variable in instruction.inputs)
        self._use_counts = collections.Counter([*operands, *graph.outputs])

    def replace_instruction(self, instruction: Instruction, converted: Instruction) -> None:
        (image,) = instruction.outputs
        converted.outputs = [_make_channels_last_variable(image, len(image.shape))]
        self._channels_last[image] = converted
        self._graph.add(converted)
        self._graph.add(Instruction(TO_FIRST, converted.outputs, [image], {}, instruction.label))

    def _get_channels_last(self, variable: Variable, instruction: Instruction) -> Variable:
        """Return an operand of an instruction, with its channel axis last."""
        rank = len(instruction.outputs[0].shape)
        if variable in self._channels_last and len(variable.shape) == rank:
            return self._channels_last[variable].outputs[0]
        if not variable.shape:
            return variable
        converted = _make_channels_last_variable(variable, rank)
        self._graph.add(Instruction(TO_LAST, [variable], [converted], {"rank": rank}, instruction.label))
        return converted

    def convert_instruction(self, instruction: Instruction) -> Instruction | None:
        """Return the same instruction on channels-last values, if that is possible and faster."""
        op, inputs, options = instruction.op, instruction.inputs, instruction.attributes
        kernel_fields: dict[str, Any] = {"attributes": options | {"target": self._target}}
        if _is_kernel_convolution(instruction):
            return dataclasses.replace(
                instruction,
                op=CONVOLVE,
                inputs=[inputs[0], self._get_channels_last(inputs[1], instruction)],
                attributes=kernel_fields["attributes"] | {"is_inference_only": self._is_inference_only},
            )
        rank = len(instruction.outputs[0].shape)
        if not any(variable in self._channels_last and len(variable.shape) == rank for variable in inputs):
            return None
        if op is POOLING:
            return dataclasses.replace(
                instruction, op=POOL, inputs=[self._get_channels_last(inputs[0], instruction)], **kernel_fields
            )
        if op is BATCH_NORMALIZATION and options["spatial"] and not options["blend_time_constant"]:
            operands = [self._get_channels_last(inputs[0], instruction), *inputs[1:]]
            return dataclasses.replace(instruction, op=NORMALIZE, inputs=operands, **kernel_fields)
        if op is SPLICE and options["axis"] in (0, -rank) and all(len(v.shape) == rank for v in inputs):
            options = options | {"axis": -1}
        elif op is not DROPOUT and (op.rows is not RowClass.PER_ROW or op.shape is not broadcast_shapes):
            return None
        return dataclasses.replace(
            instruction, inputs=[self._get_channels_last(v, instruction) for v in inputs], attributes=options
        )

    def fuse_instruction(self, instruction: Instruction) -> Instruction | None:
        """Return an operand's producer, extended by this instruction's addition, ReLU or batch normalisation."""
        is_foldable = instruction.op is BATCH_NORMALIZATION and instruction.attributes["spatial"]
        is_fusible = instruction.op in (PLUS, RELU) or (is_foldable and self._is_inference_only)
        for index, image in enumerate(instruction.inputs if is_fusible else ()):
            source = self._channels_last.get(image)
            if not source or source.op not in (CONVOLVE, NORMALIZE) or self._use_counts[image] > 1:
                continue
            if source.attributes.get("has_relu") or source.attributes.get("transpose"):
                continue
            if instruction.op is RELU:
                return dataclasses.replace(source, attributes=source.attributes | {"has_relu": True})
            if is_foldable:
                return self._fold_normalization(source, instruction) if source.op is CONVOLVE else None
            term, shape = instruction.inputs[1 - index], image.shape
            is_bias = not term.dynamic_axes and term.shape == (shape[0], *(1,) * len(shape[1:]))
            if source.op is CONVOLVE and len(source.inputs) == 2 and is_bias:
                return dataclasses.replace(source, inputs=[*source.inputs, term])
            if source.op is NORMALIZE and len(source.inputs) == 6 and term._type == image._type and min(shape) > 0:
                return dataclasses.replace(source, inputs=[*source.inputs, self._get_channels_last(term, instruction)])
        return None

    def _fold_normalization(self, convolution: Instruction, normalization: Instruction) -> Instruction:
        (filters, x, *own_bias), (_, scale, bias, mean, variance, _) = convolution.inputs, normalization.inputs

        def apply_op(op: Op, *operands: Variable) -> Variable:
            result, options = (
                make_variable("Output", operands[0]._type),
                {"epsilon": normalization.attributes["epsilon"]},
            )
            self._graph.add(Instruction(op, list(operands), [result], options, normalization.label))
            return result

        folded_bias = apply_op(FOLD_BIAS, scale, bias, mean, variance, *own_bias)
        return dataclasses.replace(
            convolution, inputs=[apply_op(FOLD_FILTERS, filters, scale, variance), x, folded_bias]
        )
