"""A model as a pure JAX function, for `jax.jit`, `jax.grad`, `jax.vmap` and optax."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.compiler.batching.packing import Batch, Packer
from cntk_layers.compiler.batching.planning import get_outer_lengths
from cntk_layers.compiler.ir.graph import Instruction
from cntk_layers.compiler.lowering.interpreter import Interpreter
from cntk_layers.compiler.program import Program
from cntk_layers.graph.function import Function, as_composite, attach_method
from cntk_layers.graph.paths import get_variable_paths
from cntk_layers.graph.variable import StoredVariable, Variable
from cntk_layers.ragged import Layout, SequenceLayout, Sparse, dense, where_rows
from cntk_layers.runtime.compile_options import get_compile_options
from cntk_layers.runtime.runner import PackedInputs, Runner
from cntk_layers.values import Value
from cntk_layers.values.value import split_rows, to_value

Arrays = Mapping[str, jax.Array]


class Padded(NamedTuple):
    """An output for a packed batch: a row for each sample, sequence after sequence, then padding rows."""

    rows: jax.Array
    #: Which rows are valid.
    valid: jax.Array
    #: The steps in each sequence, then zeros; None without a sequence axis.
    lengths: jax.Array | None
    #: The number of items in the minibatch.
    items: jax.Array
    #: For nested sequences, the lengths along the other sequence axes, outermost first. Each is followed by zeros.
    outer_lengths: tuple[jax.Array, ...] = ()

    def sum(self) -> jax.Array:
        """The sum of all elements of the valid rows."""
        return where_rows(self.valid, self.rows, 0).sum()

    def mean(self) -> jax.Array:
        """`sum` for each valid row, as a trainer reports a loss."""
        return self.sum() / self.valid.sum()

    def unpack(self) -> Any:
        """The result as `eval` gives it. Use it outside `jax.jit`."""
        rows = np.asarray(self.rows)[np.asarray(self.valid)]
        if self.lengths is None:
            return rows
        return split_rows(rows, *map(np.asarray, (*self.outer_lengths, self.lengths)))[: int(self.items)]


class _KeyedInterpreter(Interpreter):
    """Draws from the caller's key, instead of from the random streams of the nodes."""

    key: jax.Array

    def make_key(self, instruction: Instruction) -> jax.Array:
        bits = jax.random.bits(jax.random.fold_in(self.key, instruction.state["rng_seed"] % 2**32), (2,), np.uint32)
        return jax.random.wrap_key_data(bits, impl="threefry2x32")


def _compute_pure(
    program: Program, stored_arrays: list[jax.Array], batch: Batch, key: Any
) -> tuple[list[Any], dict[int, jax.Array]]:
    interpreter = _KeyedInterpreter(program, stored_arrays, batch)
    interpreter.key = key
    effects = interpreter.run(program.instructions).collect_effects()
    outputs: list[Any] = []
    for variable in program.outputs:
        data, layout = interpreter.get_rows(variable)
        # A pure function cannot raise, so a failed check, such as of an index, makes every output NaN.
        rows = jnp.where(jnp.stack(effects.failures).any(), jnp.nan, dense(data)) if effects.failures else dense(data)
        outputs.append(_make_padded(rows, layout) if layout else rows)
    return outputs, effects.updates


def _make_padded(rows: jax.Array, layout: Layout) -> Padded:
    lengths, outer = [], layout
    while isinstance(outer, SequenceLayout):
        lengths.append(outer.batch.mask_padding(outer.lengths))
        outer = outer.batch
    return Padded(rows, layout.valid, lengths[0] if lengths else None, outer.count, tuple(lengths[:0:-1]))


class PureFunction:
    """The `apply` that `Function.to_jax` gives."""

    def __init__(self, function: Function, training: bool) -> None:
        self._arguments = as_composite(function).arguments
        options = get_compile_options()
        options = dataclasses.replace(options, backend=options.backend.make_transformable())
        self._padding_runner = Runner(function.outputs, training, options)
        self._exact_runner = Runner(function.outputs, training, options, graph=self._padding_runner.program.graph)
        self._program = program = self._padding_runner.program
        if program.calls_back:
            raise ValueError("a UserFunction runs Python with side effects, so it is not pure; write it with jax_op")
        self._paths = get_variable_paths(function._root)
        self._compute_pure = jax.jit(functools.partial(_compute_pure, program))
        #: The constants by path, among them the running statistics of batch normalisation.
        self.state = self.read(parameters=False)
        self._unnamed = {
            variable: variable.value for variable in program.stored_variables if variable not in self._paths
        }

    def read(self, parameters: bool = True) -> dict[str, jax.Array]:
        """Copies of the model's present parameters, or of its constants."""
        with self._program.enter_scope():
            return {path: jnp.array(v.value) for v, path in self._paths.items() if v.is_parameter == parameters}

    def store(self, params: Arrays, state: Arrays | None = None) -> None:
        """Write arrays back into the model, for `eval`, `save` or a `Trainer`."""
        arrays = {**params, **(state or {})}
        variables = {path: variable for variable, path in self._paths.items()}
        for path in arrays.keys() - variables.keys():
            raise ValueError(f"the model has nothing at '{path}'; its paths are {list(variables)}")
        for path in arrays:
            _get_checked_array(arrays, path, variables[path])
        for path, array in arrays.items():
            variables[path].value = array

    def pack(self, *data: Any) -> Batch:
        """Pad data for the model's arguments to one of a few sizes, so that a jitted function rarely compiles again.

        Call it outside `jax.jit`. It takes all that `eval` takes.
        """
        return self._pack_inputs(self._padding_runner, self._parse_feeds(data), ()).batch

    def __call__(self, params: Arrays, *data: Any, key: jax.Array | None = None) -> Any:
        """The output, or a tuple of them, for one packed batch or for data for each argument.

        Data gives arrays, or lists of arrays for sequences. A packed batch gives `Padded` rows.
        """
        return self.with_state(params, self.state, *data, key=key)[0]

    def with_state(self, params: Arrays, state: Arrays, *data: Any, key: jax.Array | None = None) -> tuple[Any, Arrays]:
        """Like a call, but it takes the constants too, and gives (outputs, their new values)."""
        program, arrays = self._program, {**state, **params}
        if key is None and any(
            program.training or not instruction.op.uses_training_flag for instruction in program.random_instructions
        ):
            raise ValueError(f"{program.random_instructions[0].label} draws random numbers; pass key=jax.random.key(n)")
        stored_arrays = [
            self._unnamed[v] if v in self._unnamed else _get_checked_array(arrays, self._paths[v], v)
            for v in program.stored_variables
        ]
        key = jax.random.key(0) if key is None else key
        with program.enter_scope():
            if len(data) == 1 and isinstance(data[0], Batch):
                outputs, updates = self._compute_pure(stored_arrays, data[0], key)
            else:
                inputs = self._pack_traced(data)
                padded, updates = self._compute_pure(stored_arrays, inputs.batch, key)
                outputs = [self._strip_padding(inputs, *pair) for pair in zip(program.outputs, padded, strict=True)]
        changed = {self._paths.get(program.stored_variables[index]): array for index, array in updates.items()}
        new_state = {path: changed.get(path, array) for path, array in state.items()}
        return outputs[0] if len(outputs) == 1 else tuple(outputs), new_state

    def _parse_feeds(self, data: tuple[Any, ...]) -> dict[Variable, Value]:
        if len(data) != len(self._arguments):
            raise TypeError(f"expected data for each of {list(self._arguments)}, got {len(data)} arguments")
        return {variable: to_value(variable, item) for variable, item in zip(self._arguments, data, strict=True)}

    def _pack_traced(self, data: tuple[Any, ...]) -> PackedInputs:
        """Pack zeros in place of traced arrays, whose shapes are all that a layout needs, then swap those in."""

        def replace_tracer(leaf: Any) -> Any:
            return np.zeros(leaf.shape, leaf.dtype) if _is_traced(leaf) else leaf

        feeds = self._parse_feeds(jax.tree.map(replace_tracer, data))
        leaves = dict(zip(self._arguments, map(jax.tree.leaves, data), strict=True))
        traced = {variable: parts for variable, parts in leaves.items() if any(map(_is_traced, parts))}
        self._exact_runner.packer = Packer(self._exact_runner.program)
        inputs = self._pack_inputs(self._exact_runner, feeds, traced)
        for index, variable in enumerate(self._program.fed_inputs):
            if variable in traced:
                capacity = inputs.batch.data[index].shape[0]
                inputs.batch.data[index] = _pad_traced_rows(variable, traced[variable], feeds[variable], capacity)
        return inputs

    def _pack_inputs(
        self, runner: Runner, feeds: Mapping[Variable, Value], traced: Collection[Variable]
    ) -> PackedInputs:
        try:
            with jax.ensure_compile_time_eval():
                inputs = runner.pack_inputs(feeds)
        except (ValueError, RuntimeError) as error:
            if traced and runner.program.planned_instructions:
                error.add_note(
                    f"{list(traced)} are traced, so they were checked as zeros; "
                    "if the error is about their values, use apply.pack outside jit"
                )
            raise
        # The memo holds the variables whose values, as in `sequence.where`, decide lengths.
        length_sources = [variable for variable in inputs.memo if isinstance(variable, Variable)]
        instructions = runner.program.graph.list_upstream(length_sources)
        for variable in (*length_sources, *(v for instruction in instructions for v in instruction.reads)):
            if variable in traced:
                raise ValueError(
                    f"lengths in this model depend on the values of {variable}; use apply.pack outside jit"
                )
            if variable.is_parameter or any(instruction.op.random for instruction in instructions):
                raise ValueError("lengths in this model depend on parameters or random numbers, which JAX cannot trace")
        return inputs

    def _strip_padding(self, inputs: PackedInputs, variable: Variable, output: Any) -> Any:
        if not isinstance(output, Padded):
            return output
        group = self._exact_runner.program.layout_group_of[variable]
        size = inputs.layout_sizes[group]
        rows = output.rows[: size.row_count]
        if size.lengths is None:
            return rows
        sequences = jax.lax.split(rows, size.lengths.tolist()) if len(size.lengths) else []
        return split_rows(list(sequences), *get_outer_lengths(inputs.layout_sizes, group))


def _is_traced(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def _get_checked_array(arrays: Arrays, path: str, variable: StoredVariable) -> jax.Array:
    if path not in arrays or np.shape(arrays[path]) != variable.shape:
        got = f"shape {np.shape(arrays[path])}" if path in arrays else "none"
        raise ValueError(f"expected an array of shape {variable.shape} at '{path}', got {got}")
    return arrays[path]


def _pad_traced_rows(variable: Variable, parts: list[Any], feed: Value, capacity: int) -> Any:
    flat, count = jnp.concatenate([jnp.ravel(part) for part in parts]), len(feed.rows)
    source_rows = np.where(np.arange(capacity) < count, np.arange(capacity), 0)
    if flat.size == np.prod(feed.rows.shape):
        rows = flat.astype(variable.dtype).reshape(feed.rows.shape)
        return rows if capacity == count else rows[source_rows]
    ids, (size,) = flat[source_rows, None].astype(np.int32), variable.shape
    return Sparse(ids.clip(0, size - 1), jnp.where((ids >= 0) & (ids < size), 1, jnp.nan).astype(variable.dtype), size)


@attach_method
def to_jax(self: Function, training: bool = False) -> tuple[dict[str, jax.Array], PureFunction]:
    """Convert the model to a pure JAX function.

    Args:
        training: Whether dropout and batch normalization run in training mode.

    Returns:
        `(params, apply)`: copies of the parameters by path, and `apply(params, *data)`, which has no side effects.

    Example:
        >>> import jax
        >>> params, apply = C.layers.Dense(1, init=2, name="line")(C.input_variable(2)).to_jax()
        >>> jax.grad(lambda p: apply(p, np.array([[1.0, 3.0]])).sum())(params)["line/W"].ravel()
        Array([1., 3.], dtype=float32)
    """
    apply = PureFunction(self, training)
    return apply.read(), apply
