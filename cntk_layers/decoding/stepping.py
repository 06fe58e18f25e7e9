"""Turns a graph over a whole history into a function of one token and a state.

What does not lie on the history's axis, such as an encoder, runs once. Each `past_value` becomes part of the
state, and so do the keys and values of causal attention. The prompts give the first state in one parallel pass.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.compiler.backend import Backend, PreparedMatmul
from cntk_layers.compiler.ir.graph import Instruction, list_instructions
from cntk_layers.compiler.lowering.instructions import Environment, lower_per_row
from cntk_layers.compiler.lowering.interpreter import Interpreter
from cntk_layers.compiler.passes.attention import ATTENTION
from cntk_layers.decoding.cache import Cache, create_cache, select_sequences
from cntk_layers.graph.op import RowClass
from cntk_layers.graph.variable import Variable
from cntk_layers.ops.linear import TIMES, TRANSPOSE_TIMES
from cntk_layers.ops.sequence import delays
from cntk_layers.ops.structured.tables import as_sequences
from cntk_layers.ragged import Rows, SequenceLayout, Sparse, dense, take


class State(NamedTuple):
    """What the tokens so far have left behind, with a row for each hypothesis."""

    #: For each `past_value`: [row, offset, ...].
    delayed: list[jax.Array]
    #: None if the model has no causal attention.
    cache: Cache | None


class Stepper:
    """A program that is being traced, and can advance any number of hypotheses by one token."""

    def __init__(self, interpreter: Interpreter, history: Variable, step_backend: Backend, has_prompts: bool) -> None:
        """`interpreter` has been fed each item's tokens but the last. Without `has_prompts`, there are none."""
        self._program = program = interpreter.program
        self._history, self._backend, self._has_prompts = history, step_backend, has_prompts
        group = program.layout_group_of[history]
        self._stepped = dict.fromkeys(
            each for each in program.instructions if program.layout_group_of.get(each.outputs[0]) is group
        )
        self._interpreter = interpreter.run(each for each in program.instructions if each not in self._stepped)
        self._instructions = list_instructions(self._stepped)
        layout = self._interpreter.get_layout(history)
        assert isinstance(layout, SequenceLayout)
        self._prompt_layout, self.items = layout, layout.batch
        self._delays = [each for each in self._instructions if each.op is delays.PAST_VALUE]
        self._attentions = [each for each in self._instructions if each.op is ATTENTION and each.attributes["causal"]]
        self._matmuls = {each: matmul for each in self._instructions if (matmul := self._prepare_matmul(each))}
        self.score_dtype = jnp.promote_types(program.outputs[0].dtype, jnp.float32)

    def _prepare_matmul(self, instruction: Instruction) -> PreparedMatmul | None:
        """Let the back end prepare a static weight once, if the instruction multiplies whole samples by it."""
        is_transposed = instruction.op is TRANSPOSE_TIMES
        if not (is_transposed or instruction.op is TIMES) or instruction.requires_full_precision:
            return None
        (x, weight), (output,) = instruction.inputs, instruction.outputs
        if weight.dynamic_axes or weight.is_sparse or min((*x.shape, *output.shape), default=0) < 1:
            return None
        shapes = (output.shape, x.shape) if is_transposed else (x.shape, output.shape)
        if weight.shape != shapes[0] + shapes[1]:
            return None
        matrix = dense(self._interpreter.environment.read_operand(instruction, 1).data)
        return self._backend.prepare_matmul(matrix.reshape(-1, math.prod(shapes[1])), is_transposed=is_transposed)

    def process_prompts(self, items: jax.Array, step_count: int) -> tuple[State, jax.Array]:
        """Return the state of a hypothesis for each of `items`, with room for `step_count` tokens, and the failures.

        No logits are needed, so XLA removes everything after the last attention's keys and values.
        """
        interpreter = self._interpreter.fork()
        if self._has_prompts:
            interpreter.run(self._stepped)
        delayed = [take(self._get_last_steps(interpreter, delay), items) for delay in self._delays]
        prompt_rows = [self._get_prompt_rows(interpreter, each, index) for each in self._attentions for index in (1, 2)]
        cache = (
            create_cache(self._backend, self._prompt_layout, prompt_rows, items, step_count) if prompt_rows else None
        )
        return State(delayed, cache), self._collect_failures(interpreter.environment.values)

    def _get_last_steps(self, interpreter: Interpreter, delay: Instruction) -> jax.Array:
        context, offset = interpreter.make_context(delay), delay.attributes["offset"]
        initial, declared_shape = _read_operand(interpreter, delay, 1), delay.outputs[0].shape
        if self._has_prompts:
            return dense(delays.take_last_steps(context, _read_operand(interpreter, delay, 0), initial, offset))
        shape = declared_shape if min(declared_shape, default=0) >= 0 else initial.shape
        return delays.get_boundary_steps(context, Rows(dense(initial.data), initial.layout), offset, shape)

    def _get_prompt_rows(self, interpreter: Interpreter, attention: Instruction, index: int) -> jax.Array:
        if self._has_prompts:
            return _read_operand(interpreter, attention, index).data
        return jnp.zeros((0, *attention.inputs[index].shape), attention.outputs[0].dtype)

    def advance(
        self,
        state: State,
        parents: jax.Array,
        tokens: jax.Array,
        items: jax.Array,
        row_count: jax.Array,
        time: jax.Array,
    ) -> tuple[jax.Array, State, jax.Array]:
        """Append `tokens[i]` to the hypothesis in row `parents[i]` of `state`, which belongs to item `items[i]`.

        Only the first `row_count` rows are valid. Returns their logits, their state, and which checks failed.
        """
        # An item's hypotheses act as its steps, so that its values are broadcast to them. No op reads more of this.
        layout = SequenceLayout(len(tokens), row_count, self.items, None, None, items, None)
        environment = self._interpreter.environment.copy()
        environment.values[self._history] = Rows(self._encode_tokens(tokens), layout)
        delayed = dict(zip(self._delays, take(state.delayed, parents), strict=True))
        cache = state.cache and state.cache.continue_from(parents)
        for instruction in self._instructions:
            with jax.named_scope(instruction.label):
                if instruction in delayed:
                    results = [Rows(delayed[instruction][:, 0], layout)]
                elif cache and instruction in self._attentions:
                    means, cache = self._attend_to_history(instruction, environment, layout, cache)
                    results = [Rows(means, layout)]
                else:
                    results = self._lower_stateless(instruction, environment, layout, time)
                environment.store_results(instruction, results)
        shifted = [_shift_steps(steps, _read_step(environment, delay, 0, layout)) for delay, steps in delayed.items()]
        logits = dense(environment.values[self._program.outputs[0]].broadcast_to_layout(layout).data)
        cache = cache and cache._replace(used_row_count=cache.used_row_count + row_count)
        return logits.reshape(len(tokens), -1), State(shifted, cache), self._collect_failures(environment.values)

    def _attend_to_history(
        self, attention: Instruction, environment: Environment, layout: SequenceLayout, cache: Cache
    ) -> tuple[jax.Array, Cache]:
        query, key, value = (_read_step(environment, attention, index, layout) for index in range(3))
        first = 2 * self._attentions.index(attention)
        cache = cache.write_rows(first, key).write_rows(first + 1, value)
        keys, values = cache.buffers[first : first + 2]
        selection = cache.select_window(attention.attributes["window"])
        return self._backend.attend_to_cache(Rows(query, layout), keys, values, selection), cache

    def _lower_stateless(
        self, instruction: Instruction, environment: Environment, layout: SequenceLayout, time: jax.Array
    ) -> list[Rows]:
        interpreter = self._interpreter
        if instruction.op is ATTENTION:
            query = Rows(_read_step(environment, instruction, 0, layout), layout)
            key, value = (_read_operand(interpreter, instruction, index) for index in (1, 2))
            selection = select_sequences(as_sequences(key.layout), layout.sequence_of_row)
            return [Rows(self._backend.attend_to_cache(query, key.data, value.data, selection), layout)]
        if instruction in self._matmuls:
            x = environment.read_operand(instruction, 0)
            if x.layout is layout and not isinstance(x.data, Sparse):
                result = self._matmuls[instruction](Rows(x.data.reshape(layout.capacity, -1), layout))
                return [Rows(result.reshape(-1, *instruction.outputs[0].shape), layout)]
        if instruction.op.random:
            random_key = jax.random.fold_in(interpreter.make_key(instruction), time)
            environment.row_keys[instruction] = Rows(jax.random.split(random_key, layout.capacity), layout)
        if instruction.op.rows is RowClass.PER_ROW:
            return lower_per_row(instruction, environment)
        first, *others = environment.read_operands(instruction)
        assert first is not None
        return [
            Rows(
                interpreter.lower_across_rows(instruction, [first.broadcast_to_layout(layout), *others])[0].data, layout
            )
        ]

    def _encode_tokens(self, tokens: jax.Array) -> jax.Array | Sparse:
        shape, dtype = self._history.shape, self._history.dtype
        if holds_token_ids(self._history):
            return tokens.astype(dtype).reshape(-1, *shape)
        return Sparse(tokens[:, None], jnp.ones((len(tokens), 1), dtype), shape[0])

    def _collect_failures(self, values: Mapping[Variable, Rows]) -> jax.Array:
        """Return a flag for each of the program's checks. One that has not run has not failed."""
        unchecked = Rows(np.False_, None)
        flags = (values.get(check.outputs[0], unchecked) for check in self._program.device_checks)
        return jnp.array([(layout.mask_padding(data) if layout else data).any() for data, layout in flags], bool)


def holds_token_ids(history: Variable) -> bool:
    """Whether the steps of `history` are token ids, rather than one-hot vectors."""
    return history.shape in ((), (1,))


def _read_operand(interpreter: Interpreter, instruction: Instruction, index: int) -> Rows:
    """Return an operand on all of its dynamic axes."""
    operand = interpreter.environment.read_operand(instruction, index)
    return operand.broadcast_to_layout(interpreter.get_layout(instruction.inputs[index]))


def _read_step(environment: Environment, instruction: Instruction, index: int, layout: SequenceLayout) -> jax.Array:
    """Return an operand on the history's axis, with a row for each hypothesis."""
    return dense(environment.read_operand(instruction, index).broadcast_to_layout(layout).data)


def _shift_steps(steps: jax.Array, newest: jax.Array) -> jax.Array:
    newest = jax.vmap(lambda sample: jnp.broadcast_to(sample, (1, *steps.shape[2:])))(newest)
    return jnp.concatenate([steps[:, 1:], newest], 1)
