"""The inputs and outputs of an exported graph."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from onnx import ValueInfoProto, helper

from cntk_layers.compiler.ir.graph import Instruction
from cntk_layers.compiler.ir.layout_groups import LayoutGroup
from cntk_layers.compiler.passes.attention import ATTENTION
from cntk_layers.formats.onnx.exporting.builder import Builder
from cntk_layers.formats.onnx.exporting.instructions import make_export_error
from cntk_layers.formats.onnx.exporting.nesting import NestingFlattener, merge_leading_axes, split_leading_axis
from cntk_layers.formats.onnx.exporting.nodes import get_element_type
from cntk_layers.graph.function import Function
from cntk_layers.graph.op import RowClass
from cntk_layers.graph.variable import Variable
from cntk_layers.ops.sequence.delays import PAST_VALUE

# Ops across rows that need only a chunk and the states. Batch normalisation is per row in inference mode.
_STREAMABLE_OPS = ("PastValue", "Sequence::Last", "BatchNormalization")


class _SequenceAxis(NamedTuple):
    """One sequence axis of an argument or a result."""

    #: The symbolic size, named after the axis and those outside it.
    symbol: str
    #: A flat variable on this axis.
    variable: Variable
    group: LayoutGroup


class Interface:
    """The inputs are arguments, lengths, start flags and states. The outputs are results, lengths and states."""

    def __init__(self, builder: Builder, function: Function, flattener: NestingFlattener) -> None:
        self.inputs: list[ValueInfoProto] = []
        self.outputs: list[ValueInfoProto] = []
        self._builder, self._flattener = builder, flattener
        # These names are reserved first, so that no node takes one.
        self._argument_names = {x: builder.reserve_name(x.name or x.uid) for x in function.arguments}
        self._output_names = [builder.reserve_name(x.name or x.uid) for x in function.outputs]
        #: By the symbol of each sequence axis of the arguments: the name of the first one on it, and its group.
        self._declared_axes: dict[str, tuple[str, LayoutGroup]] = {}
        #: The symbolic size of each layout group. A runtime may assume that equal symbols are equal sizes.
        self._symbols: dict[LayoutGroup, str] = {}
        self._state_outputs: list[tuple[str, Instruction]] = []

    def declare_arguments(self, token_inputs: Collection[Variable]) -> None:
        builder, lengths_inputs = self._builder, []
        for argument, name in self._argument_names.items():
            variable = builder.output = self._flattener.flatten_variable(argument)
            axes, is_token_input = self._list_sequence_axes(argument), argument in token_inputs
            symbols = ["batch", *(axis.symbol for axis in axes)][: len(argument.dynamic_axes)]
            sizes: list[int | str] = [*symbols, *argument.shape[: -1 if is_token_input else None]]
            self.inputs.append(_describe(name, np.int64 if is_token_input else argument.dtype, sizes))
            if argument.dynamic_axes:
                outermost = axes[0].variable if axes else argument
                builder.define_batch_size(outermost, name)
                self._symbols[builder.get_batch_group(outermost)] = symbols[0]
            for level, axis in enumerate(axes):
                if axis.symbol not in self._declared_axes:
                    self._declared_axes[axis.symbol] = name, axis.group
                    lengths_name = builder.reserve_name(f"{name}_{'inner_' * level}lengths")
                    lengths_inputs.append(_describe(lengths_name, np.int64, symbols[: level + 1]))
                    self._define_layout(
                        axes[: level + 1], lengths_name, builder.Shape(name, start=level + 1, end=level + 2)
                    )
            value = self._flatten_input(name, len(sizes), axes)
            value = _decode_token_ids(builder, variable, value) if is_token_input else value
            builder.tensors[variable] = builder.make_output(value)
        self.inputs += lengths_inputs

    def _list_sequence_axes(self, variable: Variable) -> list[_SequenceAxis]:
        axes, names = [], [axis.name for axis in variable.dynamic_axes[1:]]
        for level, flat in enumerate(self._flattener.list_axis_variables(variable)):
            symbol = f"{'.'.join(names[: level + 1])}_steps"
            axes.append(_SequenceAxis(symbol, flat, self._builder.layout_group_of[flat]))
        return axes

    def _define_layout(self, axes: Sequence[_SequenceAxis], lengths: str, width: str) -> None:
        """Define the last of `axes` from the input that has its lengths."""
        builder, (*outer_axes, axis) = self._builder, axes
        if outer_axes:
            is_valid = builder.get_layout(outer_axes[-1].variable).mask
            lengths = builder.Where(is_valid, self._flatten_input(lengths, len(axes), outer_axes), 0)
            lengths = merge_leading_axes(builder, lengths)
            builder.define_batch_size(axis.variable, lengths)
        builder.define_layout(axis.variable, lengths, width)
        self._symbols.setdefault(axis.group, axis.symbol)

    def _flatten_input(self, value: str, rank: int, axes: Sequence[_SequenceAxis]) -> str:
        """Merge all but the last of `axes` into the batch axis."""
        for level, axis in enumerate(axes):
            value = merge_leading_axes(self._builder, value) if level else value
            # Reconciled axes have equal lengths, but may be padded differently.
            if self._symbols[axis.group] != axis.symbol:
                value = self._builder.resize_steps(value, rank - level, self._builder.get_layout(axis.variable).width)
        return value

    def declare_states(self, streamed_inputs: Sequence[Variable], instructions: Sequence[Instruction]) -> None:
        """Add the start flags of each streamed axis, and a state for each `past_value` on it."""
        builder = self._builder
        streams: dict[LayoutGroup, tuple[str, str]] = {}
        for variable in streamed_inputs:
            prefix, group = self._declared_axes[self._list_sequence_axes(variable)[0].symbol]
            if group not in streams:
                streams[group] = prefix, builder.reserve_name(f"{prefix}_starts")
                self.inputs.append(_describe(streams[group][1], np.bool_, ["batch"]))
        for instruction in instructions:
            for variable in _list_whole_sequence_operands(instruction):
                if stream := streams.get(builder.layout_group_of[variable]):
                    cause = (
                        f"it needs whole sequences, but '{stream[0]}' is in streaming; only past_value keeps a state"
                    )
                    raise make_export_error(instruction.label, cause)
        for group, (prefix, start_flags) in streams.items():
            delays = [x for x in instructions if x.op is PAST_VALUE and builder.layout_group_of[x.outputs[0]] is group]
            for index, delay in enumerate(delays):
                name = builder.reserve_name(f"{prefix}_state_{index}")
                self.inputs.append(_describe_state(name, delay))
                state = builder.insert_axes(name, 1, delay.attributes["offset"] == 1)
                builder.state_inputs[delay.outputs[0]] = start_flags, state
                self._state_outputs.append((builder.reserve_name(f"{prefix}_next_state_{index}"), delay))

    def declare_outputs(self, results: Sequence[Variable]) -> None:
        builder, lengths_outputs = self._builder, []
        for result, name in zip(results, self._output_names, strict=True):
            builder.output, axes = self._flattener.flatten_variable(result), self._list_sequence_axes(result)
            value, symbols = builder.fill_padding(builder.get_tensor(builder.output)), []
            if result.dynamic_axes:
                batch_group = builder.get_batch_group(axes[0].variable if axes else result)
                symbols.append(self._get_symbol(batch_group, f"{name}_batch"))
            for level, axis in enumerate(axes):
                if self._is_declared(axis):
                    symbols.append(axis.symbol)
                    continue
                description = _describe(builder.reserve_name(f"{name}_{'inner_' * level}lengths"), np.int64, symbols)
                lengths = builder.get_layout(axis.variable).lengths
                if level:
                    lengths = split_leading_axis(builder, lengths, axes[level - 1].variable)
                lengths_outputs.append((description, self._unflatten_output(lengths, level + 1, axes[:level])))
                symbols.append(self._get_symbol(axis.group, f"{name}_{'inner_' * level}steps"))
            sizes: list[int | str] = [*symbols, *result.shape]
            self._add_output(_describe(name, result.dtype, sizes), self._unflatten_output(value, len(sizes), axes))
        for description, lengths in lengths_outputs:
            self._add_output(description, lengths)
        for name, delay in self._state_outputs:
            state = builder.final_states[delay.outputs[0]]
            is_single_step = delay.attributes["offset"] == 1
            self._add_output(_describe_state(name, delay), builder.Squeeze(state, [1]) if is_single_step else state)

    def _is_declared(self, axis: _SequenceAxis) -> bool:
        """Whether an input has the lengths of this axis."""
        return axis.symbol in self._declared_axes and self._declared_axes[axis.symbol][1] is axis.group

    def _unflatten_output(self, value: str, rank: int, axes: Sequence[_SequenceAxis]) -> str:
        """The inverse of `_flatten_input`."""
        builder = self._builder
        for level, axis in reversed(list(enumerate(axes))):
            if self._is_declared(axis) and self._symbols[axis.group] != axis.symbol:
                width = builder.Shape(self._declared_axes[axis.symbol][0], start=level + 1, end=level + 2)
                value = builder.resize_steps(value, rank - level, width)
            value = split_leading_axis(builder, value, axes[level - 1].variable) if level else value
        return value

    def _get_symbol(self, group: LayoutGroup, prefix: str) -> str:
        if group not in self._symbols:
            reserved = {"batch", *self._declared_axes}
            self._symbols[group] = f"output_{prefix}" if prefix in reserved else prefix
        return self._symbols[group]

    def _add_output(self, description: ValueInfoProto, value: str) -> None:
        self._builder.nodes.append(helper.make_node("Identity", [value], [description.name]))
        self.outputs.append(description)


def _list_whole_sequence_operands(instruction: Instruction) -> list[Variable]:
    if instruction.op.rows is RowClass.PER_ROW or instruction.op.name in _STREAMABLE_OPS:
        return []
    # Attention treats each query separately.
    operands = instruction.inputs[1:] if instruction.op is ATTENTION else instruction.inputs
    return [variable for variable in operands if variable.has_sequence_axis()]


def _describe(name: str, dtype: DTypeLike, sizes: Sequence[int | str]) -> ValueInfoProto:
    dynamic_rank = sum(isinstance(size, str) for size in sizes)
    dimensions = [
        f"{name}_size_{index}" if isinstance(size, int) and size < 0 else size
        for index, size in enumerate(sizes, -dynamic_rank)
    ]
    return helper.make_tensor_value_info(name, get_element_type(dtype), dimensions)


def _describe_state(name: str, delay: Instruction) -> ValueInfoProto:
    state, offset = delay.outputs[0], delay.attributes["offset"]
    return _describe(name, state.dtype, ["batch", *[offset] * (offset > 1), *state.shape])


def _decode_token_ids(builder: Builder, variable: Variable, ids: str) -> str:
    """Record the ids for lookups, and return the one-hot vectors, which are pruned unless another op reads them."""
    vocabulary_size, rank = variable.shape[-1], len(variable.shape) - 1
    # Gather fails on an index past the end, but would count a negative one from the end.
    ids = builder.Where(builder.Less(ids, 0), vocabulary_size, ids)
    if variable.has_sequence_axis():
        ids = builder.Where(builder.insert_axes(builder.get_layout(variable).mask, 2, rank), ids, 0)
    builder.token_ids[variable] = ids
    classes = builder.Range(0, vocabulary_size, 1)
    checked_ids = builder.Gather(classes, ids)
    return builder.cast(builder.Equal(builder.Unsqueeze(checked_ids, [-1]), classes))
