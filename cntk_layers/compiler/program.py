"""The analysis of a graph that is done once, before any data arrives."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Sequence

import jax
import numpy as np

from cntk_layers.compiler.backend import CompileOptions
from cntk_layers.compiler.ir.graph import FlatGraph, Instruction, Loop, is_literal, list_instructions
from cntk_layers.compiler.ir.layout_groups import assign_layout_groups, estimate_row_flops
from cntk_layers.compiler.passes.attention import ATTENTION, fuse_attention
from cntk_layers.compiler.passes.checks import can_check_on_host, make_check_instruction
from cntk_layers.compiler.passes.continuation import find_whole_sequence_groups
from cntk_layers.compiler.passes.empty_sequences import fill_empty_sequences
from cntk_layers.compiler.passes.mixed_precision import cast_matmuls_to_bfloat16
from cntk_layers.compiler.passes.padded_axes import find_padded_variables
from cntk_layers.compiler.passes.rewrites import distribute_matmuls, merge_slices
from cntk_layers.compiler.passes.stable_logs import stabilize_logs
from cntk_layers.graph.variable import StoredVariable, Variable
from cntk_layers.ops.user.callbacks import Run, enter_callback_scope


def build_flat_graph(outputs: Sequence[Variable], options: CompileOptions) -> FlatGraph:
    """Flatten the graph of `outputs`, and run every pass on it."""
    graph = FlatGraph(outputs)
    if all(variable._type.is_known for variable in graph.producer):
        fill_empty_sequences(graph)
        stabilize_logs(graph)
        fuse_attention(graph)
        distribute_matmuls(graph)
        merge_slices(graph)
        if options.mixed_precision:
            cast_matmuls_to_bfloat16(graph)
        options.backend.rewrite_graph(graph)
    return graph


class Program:
    """The instructions that compute some outputs, in training or inference mode."""

    def __init__(
        self,
        outputs: Sequence[Variable],
        training: bool,
        options: CompileOptions,
        graph: FlatGraph | None = None,
        checks_on_host: bool = False,
    ) -> None:
        """With `checks_on_host`, operands that the host has are checked there, so no flag is read from the device."""
        self.training, self.options, self.checks_on_host = training, options, checks_on_host
        self.graph = graph or build_flat_graph(outputs, options)
        self.outputs = [self.graph.resolve(output) for output in outputs]
        upstream = self.graph.list_upstream(self.outputs)
        used = dict.fromkeys([*(v for instruction in upstream for v in instruction.inputs), *self.outputs])
        _require_bound([v for v in used if v not in self.graph.producer], upstream)
        #: The inputs that must be fed, if only for their lengths.
        self.inputs = [v for v in used if v.is_input]
        self.planned_instructions = [instruction for instruction in upstream if instruction.op.plan]

        self.instructions = self.graph.schedule(self.outputs)
        checked = [instruction for instruction in list_instructions(self.instructions) if instruction.op.check]
        self.host_checks = list(filter(can_check_on_host, checked)) if checks_on_host else []
        self.device_checks = [make_check_instruction(each) for each in checked if each not in self.host_checks]
        self.instructions += self.device_checks
        executed = list_instructions(self.instructions)
        read = dict.fromkeys([*(v for instruction in executed for v in instruction.reads), *self.outputs])
        #: The inputs whose rows are transferred to the device.
        self.fed_inputs = [v for v in self.inputs if v in read]
        #: The parameters and constants that are arguments of the executable.
        self.stored_variables = [
            v for v in read if isinstance(v, StoredVariable) and (not is_literal(v) or v in self.outputs)
        ]
        self.random_instructions = [instruction for instruction in executed if instruction.op.random]
        #: The delays and sequential convolutions whose last time steps are kept for continued sequences.
        self.stateful_delays = [instruction for instruction in executed if _is_stateful(instruction)]
        self.calls_back = any(instruction.op.calls_back for instruction in executed)
        self.traces_user_code = any(instruction.op.traces_user_code for instruction in executed)
        self.is_double = any(v.dtype == np.float64 for v in used if not v.is_constant or v in self.outputs)

        self.layout_group_of = assign_layout_groups(self.inputs, upstream + self.device_checks)
        groups = (each for group in self.layout_group_of.values() for each in group.chain)
        self.layout_groups = list(dict.fromkeys(groups))
        self.whole_sequence_groups = find_whole_sequence_groups(upstream, self.layout_group_of, self.outputs)
        self.padded_variables = find_padded_variables(executed, self.layout_group_of, set(self.outputs))
        self.unroll_factors = {
            loop: options.backend.choose_unroll_factor(loop) if loop.can_unroll else 1
            for loop in self.instructions
            if isinstance(loop, Loop)
        }
        self._annotate_layout_groups()

    def _annotate_layout_groups(self) -> None:
        for padded_group in self.padded_variables.values():
            padded_group.has_width = True
        has_static_loops = self.options.backend.cost_model.has_static_loops
        for each in list_instructions(self.instructions):
            if each.op is ATTENTION or (each.op.iterates_over_steps and has_static_loops):
                for operand in filter(Variable.has_sequence_axis, each.inputs):
                    self.layout_group_of[operand].has_width = True
        pass_count = 3 if self.training else 1
        for instruction in self.instructions:
            group = self.layout_group_of.get(instruction.outputs[0])
            if group is None:
                continue
            flops = pass_count * sum(map(estimate_row_flops, list_instructions([instruction])))
            if isinstance(instruction, Loop):
                group.unroll_factor = max(group.unroll_factor, self.unroll_factors[instruction])
                group.loop_row_flops += flops
                continue
            group.row_flops += flops

    def enter_scope(self, memo: dict[Hashable, object] | None = None) -> contextlib.AbstractContextManager[object]:
        """Return the scope for transfers and calls. JAX's 64-bit mode is never enabled for the whole process.

        Runs that share a minibatch's `memo` share the results of its user functions.
        """
        scope = jax.enable_x64(True) if self.is_double else contextlib.nullcontext()
        if not self.calls_back:
            return scope
        return enter_callback_scope(scope, Run(self, self.training, {} if memo is None else memo))


def _is_stateful(instruction: Instruction) -> bool:
    """Only an outermost sequence can continue in the next minibatch."""
    return bool(instruction.op.carry) and not instruction.outputs[0]._type.is_nested


def _require_bound(leaves: Sequence[Variable], instructions: Sequence[Instruction]) -> None:
    for leaf in leaves:
        if leaf.is_placeholder:
            raise ValueError(f"{leaf} is not bound; apply the function to an input_variable before you feed it data")
    for instruction in instructions:
        if not all(output._type.is_known for output in instruction.outputs):
            raise ValueError(f"the type of {instruction.label} cannot be inferred; give its loop's placeholder a shape")
