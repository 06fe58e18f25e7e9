"""Runs a minibatch once more, to see what each instruction of a program computes and how long it takes."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.compiler.batching.packing import Batch
from cntk_layers.compiler.ir.graph import Instruction, Loop, list_instructions
from cntk_layers.compiler.lowering.interpreter import Interpreter
from cntk_layers.compiler.program import Program
from cntk_layers.graph.types import FreeDimension
from cntk_layers.graph.variable import Variable
from cntk_layers.ragged import RowData, Rows, dense
from cntk_layers.runtime.runner import PackedInputs, Runner
from cntk_layers.values import Value


class InstructionTiming(NamedTuple):
    instruction: Instruction | Loop
    forward_seconds: float
    backward_seconds: float


class _InstructionInputs(NamedTuple):
    batch: Batch
    #: The results of earlier instructions, by index in the instruction's `reads`.
    arrays: dict[int, RowData]


def list_model_instructions(program: Program) -> list[Instruction | Loop]:
    """Return what the program runs, without the checks that the compiler added."""
    return [instruction for instruction in program.instructions if instruction not in program.device_checks]


def _list_variables(program: Program) -> list[Variable]:
    instructions = list_instructions(list_model_instructions(program))
    return [*program.fed_inputs, *program.stored_variables, *(v for each in instructions for v in each.outputs)]


def _compute_all_rows(program: Program, stored_arrays: Sequence[jax.Array], batch: Batch) -> list[RowData]:
    interpreter = Interpreter(program, stored_arrays, batch)
    interpreter.live_variables.update(_list_variables(program))
    interpreter.run(list_model_instructions(program))
    return [interpreter.get_rows(variable).data for variable in _list_variables(program)]


def compute_all_values(runner: Runner, inputs: PackedInputs) -> dict[Variable, Value]:
    """Return the value of every variable, including those inside blocks and loops."""
    program, values = runner.program, {}
    with program.enter_scope(inputs.memo), runner.borrow_stored_arrays() as stored_arrays:
        arrays = runner.compile(_compute_all_rows)(stored_arrays, inputs.batch)
    for variable, data in zip(_list_variables(program), arrays, strict=True):
        if group := program.padded_variables.get(variable):
            max_length = inputs.layout_sizes[group].required_capacity.max_length
            axis = variable.shape.index(FreeDimension) - len(variable.shape)
            data = jax.tree.map(lambda array, n=max_length, axis=axis: np.take(array, range(n), axis), data)
        values[variable] = runner.unpack_value(inputs, variable, data)
    return values


def _run_instruction(
    program: Program, index: int, stored_arrays: Sequence[jax.Array], inputs: _InstructionInputs
) -> tuple[dict[int, RowData], Callable[..., object] | None]:
    """Return one instruction's results by index and, in training, its VJP function."""
    instruction, interpreter = program.instructions[index], Interpreter(program, stored_arrays, inputs.batch)
    reads, values = instruction.reads, interpreter.environment.values
    values.update({reads[n]: Rows(data, interpreter.get_layout(reads[n])) for n, data in inputs.arrays.items()})

    def compute_results(primals: dict[int, jax.Array]) -> dict[int, RowData]:
        forked = interpreter.fork()
        forked.environment.values.update({reads[n]: values[reads[n]]._replace(data=x) for n, x in primals.items()})
        computed = forked.run([instruction]).environment.values
        return {n: forked.get_rows(v).data for n, v in enumerate(instruction.outputs) if v in computed}

    primals = {n: dense(values[v].data) for n, v in enumerate(reads) if v.needs_gradient}
    if not program.training or not primals:
        return compute_results({}), None
    return compute_results({}), jax.vjp(lambda xs: [dense(x) for x in compute_results(xs).values()], primals)[1]


def _run_instruction_forward(
    program: Program, index: int, stored_arrays: Sequence[jax.Array], inputs: _InstructionInputs
) -> dict[int, RowData]:
    return _run_instruction(program, index, stored_arrays, inputs)[0]


def _measure_seconds(function: Callable[..., object], *arguments: object) -> float:
    """The first call compiles, so the second is timed."""
    jax.block_until_ready(function(*arguments))
    start = time.perf_counter()
    jax.block_until_ready(function(*arguments))
    return time.perf_counter() - start


_apply_vjp = jax.jit(lambda vjp_function, cotangents: vjp_function(cotangents))


def time_instructions(runner: Runner, inputs: PackedInputs) -> Iterator[InstructionTiming]:
    """Compile each instruction or loop separately, and time its forward and its backward pass."""
    program, stored_arrays = runner.program, runner.read_stored_arrays()
    computed: dict[Variable, RowData] = {}
    for index, instruction in enumerate(list_model_instructions(program)):
        arrays = {n: computed[v] for n, v in enumerate(instruction.reads) if v in computed}
        arguments = stored_arrays, _InstructionInputs(jax.device_put(inputs.batch), arrays)
        with program.enter_scope():
            results, vjp_function = runner.compile(_run_instruction, index)(*arguments)  # type: ignore[arg-type]
            forward_seconds = _measure_seconds(runner.compile(_run_instruction_forward, index), *arguments)
            cotangents = [jnp.ones(result.shape, result.dtype) for result in results.values()]
            backward_seconds = _measure_seconds(_apply_vjp, vjp_function, cotangents) if vjp_function else 0.0
        computed.update({instruction.outputs[n]: result for n, result in results.items()})
        yield InstructionTiming(instruction, forward_seconds, backward_seconds)
