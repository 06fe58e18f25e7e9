"""Rewrites nested sequences as flat ones, so that no other converter sees more than two dynamic axes.

A tensor [batch, words, characters, ...] becomes [batch * words, characters, ...]. Padding words have length 0.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping, Sequence

from cntk_layers.compiler.ir.graph import FlatGraph, Instruction
from cntk_layers.compiler.ir.layout_groups import LayoutGroup
from cntk_layers.formats.onnx.exporting.builder import Builder
from cntk_layers.formats.onnx.exporting.instructions import converts
from cntk_layers.formats.onnx.exporting.nodes import Operand
from cntk_layers.formats.onnx.exporting.tensors import Tensor
from cntk_layers.graph.axis import BATCH_AXIS, SEQUENCE_AXIS
from cntk_layers.graph.op import Op, RowClass
from cntk_layers.graph.variable import Variable, make_variable
from cntk_layers.ops.rules import keep_shape

# The attribute `axis_variable` of each is a variable on the sequence axis that is merged or split off.
_STEPS_TO_BATCH = Op("StepsToBatch", lambda x, **_: x, RowClass.PER_ROW, keep_shape)
_BATCH_TO_STEPS = Op("BatchToSteps", lambda x, **_: x, RowClass.PER_ROW, keep_shape)


class NestingFlattener:
    """Replaces each nested variable by a flat one, whose batch axis counts the padded steps of the outer axes."""

    def __init__(self, layout_group_of: Mapping[Variable, LayoutGroup]) -> None:
        #: It gains the new variables.
        self.layout_group_of = dict(layout_group_of)
        self._flat_variables: dict[Variable, Variable] = {}
        self._flat_groups: dict[LayoutGroup, LayoutGroup] = {}
        #: For each group of outer sequences, the group that has their steps as its batch axis.
        self._step_groups: dict[LayoutGroup, LayoutGroup] = collections.defaultdict(LayoutGroup)

    def flatten_variable(self, variable: Variable) -> Variable:
        if variable._type.is_nested and variable not in self._flat_variables:
            self._flat_variables[variable] = self.list_axis_variables(variable)[-1]
        return self._flat_variables.get(variable, variable)

    def list_axis_variables(self, variable: Variable) -> list[Variable]:
        """Return a new flat variable on each sequence axis of `variable`, outermost first."""
        groups = self.layout_group_of[variable].chain[1:] if variable.dynamic_axes else []
        return [self._create_variable(variable, self._flatten_group(group)) for group in groups]

    def flatten_instructions(self, graph: FlatGraph, instructions: Sequence[Instruction]) -> None:
        """Add to `graph` the instructions that compute `flatten_variable` of each output."""
        for instruction in instructions:
            deepest = max((*instruction.inputs, *instruction.outputs), key=lambda each: len(each.dynamic_axes))
            if deepest._type.is_nested:
                inputs = [self._flatten_operand(graph, each, deepest) for each in instruction.inputs]
                outputs = [self._flatten_result(graph, each, deepest) for each in instruction.outputs]
                graph.add(dataclasses.replace(instruction, inputs=inputs, outputs=outputs))

    def _flatten_operand(self, graph: FlatGraph, operand: Variable, deepest: Variable) -> Variable:
        """An operand on outer axes gets one item for each innermost sequence of `deepest`."""
        flat, rank = self.flatten_variable(operand), len(operand.dynamic_axes)
        outer_groups = self.layout_group_of[deepest].chain[max(rank - 1, 1) : -1] if rank else []
        for group in outer_groups:
            source, flat = flat, self._create_variable(operand, self._step_groups[group])
            self._add_conversion(graph, _STEPS_TO_BATCH, source, flat, group)
        return flat

    def _flatten_result(self, graph: FlatGraph, result: Variable, deepest: Variable) -> Variable:
        """A result for each innermost sequence of `deepest` is moved to the steps of the next outer axis."""
        if len(result.dynamic_axes) != len(deepest.dynamic_axes) - 1:
            return self.flatten_variable(result)
        group = self.layout_group_of[result]
        items = self._create_variable(result, self._step_groups[group])
        self._add_conversion(graph, _BATCH_TO_STEPS, items, self.flatten_variable(result), group)
        return items

    def _add_conversion(self, graph: FlatGraph, op: Op, source: Variable, target: Variable, group: LayoutGroup) -> None:
        attributes = {"axis_variable": self._create_variable(source, self._flatten_group(group))}
        graph.add(Instruction(op, [source], [target], attributes, op.name))

    def _flatten_group(self, group: LayoutGroup) -> LayoutGroup:
        if not (group.batch and group.batch.batch):
            return group
        return self._flat_groups.setdefault(group, LayoutGroup(self._step_groups[group.batch]))

    def _create_variable(self, like: Variable, group: LayoutGroup) -> Variable:
        axes = (BATCH_AXIS, SEQUENCE_AXIS) if group.batch else (BATCH_AXIS,)
        variable = make_variable("Output", like._type._replace(axes=axes), like.name)
        self.layout_group_of[variable] = group
        return variable


def merge_leading_axes(builder: Builder, x: Operand) -> str:
    """[batch, steps, ...] as [batch * steps, ...]."""
    sizes = builder.concat_sizes(builder.ReduceProd(builder.Shape(x, end=2)), builder.Shape(x, start=2))
    return builder.Reshape(x, sizes, allowzero=1)


def split_leading_axis(builder: Builder, x: Operand, axis_variable: Variable) -> str:
    """[batch * steps, ...] as [batch, steps, ...], with the sizes of `axis_variable`."""
    sizes = builder.concat_sizes(builder.Shape(builder.get_layout(axis_variable).mask), builder.Shape(x, start=1))
    return builder.Reshape(x, sizes, allowzero=1)


@converts(_STEPS_TO_BATCH.name)
def _convert_steps_to_batch(builder: Builder, x: Tensor, *, axis_variable: Variable) -> Tensor:
    return builder.make_output(merge_leading_axes(builder, builder.broadcast(x._replace(variable=axis_variable))))


@converts(_BATCH_TO_STEPS.name)
def _convert_batch_to_steps(builder: Builder, x: Tensor, *, axis_variable: Variable) -> Tensor:
    return builder.make_output(split_leading_axis(builder, builder.broadcast(x), axis_variable))
