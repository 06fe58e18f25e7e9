"""Runs a program on JAX values. Everything here is pure, and is called under `jax.jit`."""

from __future__ import annotations

import copy
import logging
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.compiler.batching.layouts import decode_layout
from cntk_layers.compiler.batching.packing import Batch
from cntk_layers.compiler.batching.sparse_feeds import SparseEntries
from cntk_layers.compiler.ir.graph import Instruction, Loop
from cntk_layers.compiler.ir.layout_groups import LayoutGroup
from cntk_layers.compiler.lowering.instructions import Environment, lower_per_row
from cntk_layers.compiler.lowering.loops import lower_loop
from cntk_layers.compiler.passes.attention import ATTENTION
from cntk_layers.compiler.program import Program
from cntk_layers.graph.op import RowClass
from cntk_layers.graph.variable import StoredVariable, Variable
from cntk_layers.ops.linear import TIMES
from cntk_layers.ragged import Context, Layout, RowData, Rows, SequenceLayout, Sparse, dense

_logger = logging.getLogger(__name__)


class Effects(NamedTuple):
    """What a call produces besides its outputs."""

    #: New values, by index in `Program.stored_variables`.
    updates: dict[int, jax.Array]
    #: For each of `Program.stateful_delays`, the last time steps of each sequence.
    carried_rows: Sequence[RowData | None]
    #: For each of `Program.device_checks`, whether it failed.
    failures: list[jax.Array]


class Interpreter:
    """One pass over a program."""

    def __init__(self, program: Program, stored_arrays: Sequence[jax.Array], batch: Batch) -> None:
        _logger.info("compiling %d instructions for %s", len(program.instructions), batch.sizes.capacities)
        self.program, self.backend = program, program.options.backend
        self.environment = Environment(program.training, program.padded_variables)
        self.sparse_entries: dict[Variable, SparseEntries] = {}
        #: The variables that a loop must store for later instructions.
        self.live_variables = {*program.outputs, *(v for each in program.instructions for v in each.reads)}
        self._updates: dict[int, jax.Array] = {}
        self._stored_indices = {variable: index for index, variable in enumerate(program.stored_variables)}
        self._carried_rows = dict(zip(program.stateful_delays, batch.carried_rows, strict=True))
        self._decode_metadata(batch)
        values = self.environment.values
        values.update((v, Rows(array, None)) for v, array in zip(program.stored_variables, stored_arrays, strict=True))
        for variable, data in zip(program.fed_inputs, batch.data, strict=True):
            layout = self.get_layout(variable)
            if layout and isinstance(data, SparseEntries):
                self.sparse_entries[variable], data = data, data.to_pairs(layout)
            values[variable] = Rows(data if layout else data[0], layout)  # type: ignore[index]
        for group in program.padded_variables.values():
            layout = self._layouts[group]
            assert isinstance(layout, SequenceLayout)
            self.environment.position_masks[group] = Rows(jnp.arange(layout.width) < layout.lengths.max(), None)

    def _decode_metadata(self, batch: Batch) -> None:
        program, sizes, metadata, offset = self.program, batch.sizes, jnp.asarray(batch.metadata), 1

        def read_integers(count: int) -> jax.Array:
            nonlocal offset
            offset += count
            return jax.lax.slice_in_dim(metadata, offset - count, offset)

        self._layouts: dict[LayoutGroup | None, Layout] = {}
        for group, capacity, is_continued in zip(
            program.layout_groups, sizes.capacities, sizes.is_continued, strict=True
        ):
            self._layouts[group] = decode_layout(read_integers, capacity, self._layouts.get(group.batch), is_continued)
        self._plans = {}
        for instruction, (static, has_rows) in zip(program.planned_instructions, sizes.plans, strict=True):
            layout = self.get_layout(instruction.outputs[0])
            self._plans[instruction] = static, read_integers(layout.capacity) if layout and has_rows else None
        self._seeds = {
            instruction: _read_seed(metadata, offset + 2 * index)
            for index, instruction in enumerate(program.random_instructions)
        }

    def fork(self) -> Self:
        """Return a copy whose later values do not leak into this one, for use under a JAX transformation."""
        forked = copy.copy(self)
        forked.environment, forked._updates = self.environment.copy(), dict(self._updates)
        return forked

    def run(self, instructions: Iterable[Instruction | Loop]) -> Self:
        for instruction in instructions:
            if isinstance(instruction, Loop):
                requested = [v for v in instruction.outputs if v in self.live_variables]
                unroll_factor = self.program.unroll_factors[instruction]
                self.environment.values.update(lower_loop(self, instruction, requested, unroll_factor))
                continue
            with jax.named_scope(instruction.label):
                self.environment.store_results(instruction, self._lower_instruction(instruction))
        return self

    def get_layout(self, variable: Variable) -> Layout | None:
        return self._layouts.get(self.program.layout_group_of.get(variable))

    def get_rows(self, variable: Variable) -> Rows:
        """Return a variable's value, broadcast to all of its dynamic axes."""
        return self.environment.values[variable].broadcast_to_layout(self.get_layout(variable))

    def get_outputs(self) -> list[RowData]:
        return [self.get_rows(variable).data for variable in self.program.outputs]

    def compute_total(self, variable: Variable) -> jax.Array:
        """Sum a variable over its valid rows and its static axes."""
        data, layout = self.get_rows(variable)
        data = dense(data).astype(jnp.promote_types(data.dtype, np.float32))
        return (layout.mask_padding(data) if layout else data).sum()

    def collect_effects(self) -> Effects:
        carried_rows = []
        for delay in self.program.stateful_delays:
            assert delay.op.carry
            operands = self._read_broadcast_operands(delay)
            carried_rows.append(delay.op.carry(self.make_context(delay), *operands, **delay.attributes))
        flags = [self.get_rows(check.outputs[0]) for check in self.program.device_checks]
        failures = [(layout.mask_padding(data) if layout else data).any() for data, layout in flags]
        return Effects(self._updates, jax.lax.stop_gradient(carried_rows), failures)

    def make_key(self, instruction: Instruction) -> jax.Array:
        return jax.random.wrap_key_data(self._seeds[instruction], impl="threefry2x32")

    def make_row_keys(self, instruction: Instruction) -> Rows:
        """Return a random key for each row of an instruction's output."""
        layout, key = self.get_layout(instruction.outputs[0]), self.make_key(instruction)
        if layout is None:
            return Rows(key, None)
        if instruction.attributes.get("per_sequence") and isinstance(layout, SequenceLayout):
            layout = layout.batch
        rows = layout.mask_padding(jnp.arange(layout.capacity, dtype=np.uint32))
        return Rows(jax.vmap(jax.random.fold_in, (None, 0))(key, rows), layout)

    def make_context(self, instruction: Instruction) -> Context:
        static, planned_rows = self._plans.get(instruction, (None, None))
        return Context(
            training=self.program.training,
            layout=self.get_layout(instruction.outputs[0]),
            static=static,
            planned=planned_rows,
            operands=instruction.inputs,
            update=self._record_update,
            latest=self._get_update,
            has_static_loops=self.backend.cost_model.has_static_loops,
            carried=self._carried_rows.get(instruction),
        )

    def _get_update(self, variable: StoredVariable) -> jax.Array | None:
        return self._updates.get(self._stored_indices[variable])

    def _record_update(self, variable: StoredVariable, value: jax.Array) -> None:
        value = jax.lax.stop_gradient(value).astype(variable.dtype).reshape(variable.shape)
        self._updates[self._stored_indices[variable]] = value

    def is_lookup(self, instruction: Instruction | Loop) -> bool:
        """Whether an instruction only selects rows of a static table, by a sparse value that is already computed."""
        if isinstance(instruction, Loop) or instruction.op is not TIMES:
            return False
        selector, table = self.environment.values.get(instruction.inputs[0]), instruction.inputs[1]
        is_table = not table.dynamic_axes and len(table.shape) == instruction.attributes["output_rank"] + 1
        return is_table and selector is not None and isinstance(selector.data, Sparse)

    def _lower_instruction(self, instruction: Instruction) -> Sequence[Rows]:
        op = instruction.op
        if op is TIMES and instruction.inputs[0] in self.sparse_entries and self.is_lookup(instruction):
            return [self._lower_entry_lookup(instruction)]
        if op is TIMES and (result := self._lower_dense_matmul(instruction)):
            return [result]
        if op.rows is RowClass.PER_ROW:
            if op.random:
                self.environment.row_keys[instruction] = self.make_row_keys(instruction)
            return lower_per_row(instruction, self.environment)
        return self.lower_across_rows(instruction, self._read_broadcast_operands(instruction))

    def lower_across_rows(self, instruction: Instruction, operands: Sequence[Rows | None]) -> Sequence[Rows]:
        """Lower an instruction that sees all rows of its operands."""
        op = instruction.op
        if op is ATTENTION:
            query, key, value = filter(None, operands)
            if query.layout.dynamic_rank < key.layout.dynamic_rank:
                # There is one query for each sequence of keys, even if the queries are the steps of outer sequences.
                query = Rows(query.data, Layout(query.layout.capacity, query.layout.count))
            is_causal, window = instruction.attributes["causal"], instruction.attributes["window"]
            data = self.backend.compute_attention(query, key, value, is_causal=is_causal, window=window)
            return [Rows(data, self.get_layout(instruction.outputs[0]))]
        random_key = {"key": self.make_key(instruction)} if op.random else {}
        lowered = op.lower(self.make_context(instruction), *operands, **instruction.attributes, **random_key)
        results = [lowered] if isinstance(lowered, Rows) else lowered
        return results if op.differentiable else [Rows(jax.lax.stop_gradient(data), layout) for data, layout in results]

    def _lower_entry_lookup(self, instruction: Instruction) -> Rows:
        """Multiply each non-zero of a sparse feed by the table, then sum the terms of each vector."""
        selector, environment = instruction.inputs[0], self.environment.copy()
        entries, layout = self.sparse_entries[selector], environment.values[selector].layout
        environment.values[selector] = Rows(entries.sparse, Layout(len(entries.vector_indices), None))
        (terms,) = lower_per_row(instruction, environment)
        return Rows(entries.sum_by_vector(terms.data, layout), layout)

    def _lower_dense_matmul(self, instruction: Instruction) -> Rows | None:
        """Call the back end, if the instruction multiplies each whole dense sample by a static matrix."""
        values, padded = self.environment.values, self.program.padded_variables
        if instruction.attributes["output_rank"] != 1 or instruction.requires_full_precision:
            return None
        if any(variable not in values or variable in padded for variable in instruction.inputs):
            return None
        x, weight = (values[variable] for variable in instruction.inputs)
        if isinstance(x.data, Sparse) or isinstance(weight.data, Sparse) or x.data.dtype != weight.data.dtype:
            return None
        if not x.layout or weight.layout or x.shape != weight.shape[:-1]:
            return None
        depth = math.prod(x.shape)
        rows = Rows(x.data.reshape(len(x.data), depth), x.layout)
        return Rows(self.backend.compute_matmul(rows, weight.data.reshape(depth, weight.shape[-1])), x.layout)

    def _read_broadcast_operands(self, instruction: Instruction) -> list[Rows | None]:
        pairs = zip(instruction.inputs, self.environment.read_operands(instruction), strict=True)
        return [operand and operand.broadcast_to_layout(self.get_layout(variable)) for variable, operand in pairs]


def _read_seed(metadata: jax.Array, offset: int) -> jax.Array:
    """The barrier hides `offset`. Otherwise XLA would compile the same code again for each random instruction."""
    start = jax.lax.optimization_barrier(np.uint32(offset))
    return jax.lax.dynamic_slice_in_dim(metadata, start, 2).view(np.uint32)
