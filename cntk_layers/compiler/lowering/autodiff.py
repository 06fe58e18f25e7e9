"""Reverse-mode differentiation of a program. Gradients of embedding tables cover only the rows that were used."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.compiler.ir.graph import Instruction, Loop, list_instructions
from cntk_layers.compiler.lowering.interpreter import Interpreter
from cntk_layers.graph.variable import Variable, make_variable
from cntk_layers.ragged import FactoredGradient, Gradient, RowGradient, Rows, Sparse, dense

#: Extracts (the differentiated result, auxiliary data) from an interpreter that has run the whole program.
type ResultFunction[Result, Auxiliary] = Callable[[Interpreter], tuple[Result, Auxiliary]]
type Schedule = list[Instruction | Loop]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ProgramVjp:
    """A VJP function that can be returned from a jitted function."""

    function: Callable[..., tuple[dict[int, jax.Array]]]

    def __call__(self, cotangent: object) -> dict[int, jax.Array]:
        """Return the gradient of each variable that the program reads, by its index in `wrt`."""
        return self.function(cotangent)[0]


def compute_vjp[Result, Auxiliary](
    interpreter: Interpreter, wrt: Sequence[Variable], get_results: ResultFunction[Result, Auxiliary]
) -> tuple[Result, ProgramVjp, Auxiliary]:
    """Run a new interpreter's program like `jax.vjp` with `has_aux`."""
    dependent, primals = _run_independent_instructions(interpreter, wrt)
    return _differentiate(interpreter, dependent, wrt, primals, get_results)


def compute_training_gradients[Auxiliary](
    interpreter: Interpreter,
    parameters: Sequence[Variable],
    get_results: ResultFunction[jax.Array, Auxiliary],
    allow_factored: bool,
    densified_tables: Collection[Variable] = (),
) -> tuple[list[Gradient | None], Auxiliary]:
    """Return the gradient of a scalar loss for each parameter, or None for one that the program does not read.

    A table that only sparse values look up gets a `RowGradient`, unless it is one of `densified_tables`. With
    `allow_factored`, the back end may return a `FactoredGradient`.
    """
    backend = interpreter.backend
    program = interpreter.program
    # As in CNTK, a user function's `backward` is called for an input that needs a gradient, though no learner reads it.
    wrt = [*parameters, *(v for v in program.fed_inputs if program.calls_back and v.needs_gradient)]
    dependent, primals = _run_independent_instructions(interpreter, wrt)
    used_rows, tables = {}, dict(primals)
    for index in primals:
        if lookups := _find_lookups(interpreter, wrt[index], dependent):
            used_rows[index], replacements = _compact_lookups(interpreter, lookups)
            primals[index] = backend.gather_rows(primals[index], used_rows[index])
            dependent = [replacements.get(instruction, instruction) for instruction in dependent]
    loss, vjp_function, auxiliary = _differentiate(interpreter, dependent, wrt, primals, get_results)
    densified_rows = {index: used_rows.pop(index) for index in list(used_rows) if wrt[index] in densified_tables}

    def compute_gradients(cotangent: jax.Array) -> dict[int, jax.Array]:
        arrays = vjp_function(cotangent)
        return arrays | {n: RowGradient(rows, arrays[n]).dense(tables[n]) for n, rows in densified_rows.items()}

    cotangent = jnp.ones((), loss.dtype)
    gradients = backend.compute_parameter_gradients(compute_gradients, cotangent, allow_factored=allow_factored)
    row_gradients = {index: RowGradient(rows, _get_array(gradients[index])) for index, rows in used_rows.items()}
    return [row_gradients.get(index, gradients.get(index)) for index in range(len(parameters))], auxiliary


def _get_array(gradient: jax.Array | FactoredGradient) -> jax.Array:
    return gradient.to_dense() if isinstance(gradient, FactoredGradient) else gradient


def _run_independent_instructions(
    interpreter: Interpreter, wrt: Sequence[Variable]
) -> tuple[Schedule, dict[int, jax.Array]]:
    """Run what does not depend on `wrt`. Return the other instructions, and the arrays of `wrt` by index."""
    dependent_variables = set(wrt)
    independent: Schedule = []
    dependent: Schedule = []
    for instruction in interpreter.program.instructions:
        if dependent_variables.isdisjoint(instruction.reads):
            independent.append(instruction)
        else:
            dependent.append(instruction)
            dependent_variables.update(instruction.outputs)
    values = interpreter.run(independent).environment.values
    return dependent, {index: dense(values[v].data) for index, v in enumerate(wrt) if v in values}


def _differentiate[Result, Auxiliary](
    interpreter: Interpreter,
    instructions: Schedule,
    wrt: Sequence[Variable],
    primals: dict[int, jax.Array],
    get_results: ResultFunction[Result, Auxiliary],
) -> tuple[Result, ProgramVjp, Auxiliary]:
    def run_instructions(arrays: dict[int, jax.Array]) -> tuple[Result, Auxiliary]:
        forked = interpreter.fork()
        values = forked.environment.values
        values.update({wrt[index]: Rows(array, values[wrt[index]].layout) for index, array in arrays.items()})
        return get_results(forked.run(instructions))

    result, vjp_function, auxiliary = jax.vjp(run_instructions, primals, has_aux=True)
    return result, ProgramVjp(vjp_function), auxiliary


def _find_lookups(interpreter: Interpreter, table: Variable, instructions: Schedule) -> list[Instruction]:
    """Return the instructions that read `table`, if each only selects rows by a variable that is declared sparse."""
    if not table.is_parameter or table in interpreter.program.outputs:
        return []
    readers = [instruction for instruction in instructions if table in instruction.reads]
    lookups = list_instructions(readers)
    is_sparse = all(map(interpreter.is_lookup, readers)) and all(lookup.inputs[0].is_sparse for lookup in lookups)
    return lookups if is_sparse else []


def _find_representatives(keys: jax.Array, limit: int) -> jax.Array:
    """For each key below `limit`, return an index at which it occurs. Equal keys get the same index."""

    def match_by_table(keys: jax.Array, limit: int) -> jax.Array:
        # Of the indices that are written to one entry, any may win.
        return jnp.zeros(limit, np.int32).at[keys].set(jnp.arange(len(keys), dtype=np.int32))[keys]

    # Clearing a table for a large vocabulary would outlast the step, so keys are matched in two digits.
    radix = math.isqrt(len(keys) * limit)
    if 8 * radix > limit:
        return match_by_table(keys, limit)
    high_limit = limit // radix + 1
    return match_by_table(match_by_table(keys % radix, radix) * high_limit + keys // radix, len(keys) * high_limit)


def _compact_lookups(
    interpreter: Interpreter, lookups: Sequence[Instruction]
) -> tuple[jax.Array, dict[Instruction | Loop, Instruction]]:
    """Return the distinct rows that the lookups use, and replacements that read a table of only those rows."""
    values, entries = interpreter.environment.values, interpreter.sparse_entries
    sources = [lookup.inputs[0] for lookup in lookups]
    selectors = [entries[source].sparse if source in entries else values[source].data for source in sources]
    table_size = selectors[0].dim
    rows = jnp.concatenate([jnp.where(each.values != 0, each.indices, table_size).ravel() for each in selectors])
    representatives = _find_representatives(rows, table_size + 1)
    replacements: dict[Instruction | Loop, Instruction] = {}
    offset = 0
    for lookup, source, sparse in zip(lookups, sources, selectors, strict=True):
        indices = representatives[offset : offset + sparse.indices.size].reshape(sparse.indices.shape)
        offset += indices.size
        selector, renumbered = make_variable("Output", source._type), Sparse(indices, sparse.values, len(rows))
        values[selector] = Rows(renumbered, values[source].layout)
        if source in entries:
            entries[selector] = dataclasses.replace(entries[source], sparse=renumbered)
        replacements[lookup] = dataclasses.replace(lookup, inputs=[selector, lookup.inputs[1]])
    return jnp.where(representatives == jnp.arange(len(rows), dtype=np.int32), rows, table_size), replacements
