"""Switches that hold for the whole process: repeatable runs, the search for NaN, and traces of values."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Mapping

import numpy as np

from cntk_layers.compiler.ir.graph import Instruction, list_instructions
from cntk_layers.graph.op import RowClass
from cntk_layers.graph.seeds import set_fixed_random_seed
from cntk_layers.graph.variable import Variable
from cntk_layers.runtime.compile_options import add_xla_options
from cntk_layers.runtime.inspection import compute_all_values, list_model_instructions
from cntk_layers.runtime.runner import PackedInputs, Runner, set_observer
from cntk_layers.values import SparseRows, Value
from cntk_layers.values.nesting import format_sequence_index

_SUMS_LEVEL, _VALUES_LEVEL = 1000, 1000000
_traced_runners: weakref.WeakSet[Runner] = weakref.WeakSet()


def force_deterministic_algorithms() -> None:
    """From now on, avoid GPU kernels whose results vary. On a CPU, none do."""
    add_xla_options(xla_gpu_deterministic_ops=True)


def force_deterministic(seed: int) -> None:
    """Make runs repeat exactly: fix the seeds of initializers and random ops, and use deterministic kernels."""
    set_fixed_random_seed(seed)
    force_deterministic_algorithms()


def set_checked_mode(enable: bool) -> None:
    """Look for NaN before each evaluation or training step, and raise at the first node that gives one."""
    set_observer("checked mode", _raise_at_first_nan if enable else None)


def _find_nan_rows(value: Value) -> np.ndarray:
    if isinstance(value.rows, SparseRows):
        return np.bincount(value.rows.row_of_entry, np.isnan(value.rows.values), len(value.rows)) > 0
    return np.isnan(value.rows).any(axis=tuple(range(1, value.rows.ndim)))


def _find_new_nan_rows(instruction: Instruction, output: Variable, values: Mapping[Variable, Value]) -> np.ndarray:
    """The rows where an instruction computes NaN from numbers. In a loop, the others only propagate it."""
    rows = _find_nan_rows(values[output])
    for operand in instruction.reads if instruction.op.rows is RowClass.PER_ROW or instruction.op.in_loop else ():
        if operand in values and len(operand.dynamic_axes) == len(output.dynamic_axes) > 1:
            rows &= ~_find_nan_rows(values[operand])
    return rows


def _describe_location(variable: Variable, value: Value, rows: np.ndarray) -> str:
    row = int(rows.argmax())
    if value.lengths is None:
        return f" in item {row}" if variable.dynamic_axes else ""
    sequence = int(np.searchsorted(value.lengths.cumsum(), row, side="right"))
    step = row - value.lengths[:sequence].sum()
    return f" at step {step} of sequence {format_sequence_index(sequence, value.outer_lengths)}"


def _raise_at_first_nan(runner: Runner, inputs: PackedInputs) -> None:
    program, values = runner.program, compute_all_values(runner, inputs)
    for leaf in (*program.fed_inputs, *program.stored_variables):
        if (rows := _find_nan_rows(values[leaf])).any():
            cause = "; the last update or its gradient made it" if leaf.is_parameter else ""
            raise RuntimeError(f"checked mode: {leaf} holds NaN{_describe_location(leaf, values[leaf], rows)}{cause}")
    for instruction in list_instructions(list_model_instructions(program)):
        for output in instruction.outputs if instruction.op.rows is not RowClass.DELAY else ():
            if (rows := _find_new_nan_rows(instruction, output, values)).any():
                ranges = "".join(
                    f"\n  operand {v}: {_describe_range(values[v])}" for v in instruction.reads if v in values
                )
                location = _describe_location(output, values[output], rows)
                raise RuntimeError(f"checked mode: {instruction.label} gives NaN{location}{ranges}")


def _describe_range(value: Value) -> str:
    numbers = value.rows.values if isinstance(value.rows, SparseRows) else value.rows
    numbers = numbers[~np.isnan(numbers)]
    return f"from {float(numbers.min()):g} to {float(numbers.max()):g}" if numbers.size else "no numbers"


def set_computation_network_trace_level(level: int) -> None:
    """What to print on standard error about each node.

    0: nothing. 1: its type, once. 1000: also the sum of its absolute values, at every call. 1000000: its values too.
    """
    set_observer("trace", functools.partial(_print_trace, level) if level > 0 else None)


def _print_trace(level: int, runner: Runner, inputs: PackedInputs) -> None:
    if level < _SUMS_LEVEL and runner in _traced_runners:
        return
    _traced_runners.add(runner)
    values = compute_all_values(runner, inputs) if level >= _SUMS_LEVEL else {}
    for instruction in list_instructions(list_model_instructions(runner.program)):
        for output in instruction.outputs:
            line = f"{instruction.label}: {output.type}"
            if values:
                rows = values[output].dense_rows()
                line += f", sum of absolute values {np.abs(rows).sum(dtype=float):g}"
                line += f"\n{np.array2string(rows, threshold=sys.maxsize)}" if level >= _VALUES_LEVEL else ""
            print(line, file=sys.stderr)
