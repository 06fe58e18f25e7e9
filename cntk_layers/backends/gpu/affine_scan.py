"""Runs an elementwise affine recurrence `h[t] = A[t] h[t - 1] + b[t]` as a segmented associative scan.

`h` and `b` have one array for each state, and `A` one for each pair of states. The depth is logarithmic in the number
of rows, and nothing synchronizes with the host.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.compiler.ir.loop_body import InputLevel, LoopBody, LoopOperands, LoopSchedule
from cntk_layers.ragged import take, where_rows

type _Vector = list[jax.Array]
type _Matrix = list[list[jax.Array]]


class _AffineMap(NamedTuple):
    """For each row, the map from the preceding row's states to its own."""

    matrix: _Matrix
    offset: _Vector
    #: Whether the map ignores its argument. A zero matrix would let NaN from another sequence through.
    is_reset: jax.Array


def run_affine_loop(body: LoopBody, schedule: LoopSchedule, operands: LoopOperands) -> list[jax.Array]:
    """Return the buffers of a loop for which `find_scan_obstacle` returns None."""
    pairs = zip(operands.inputs, body.input_levels, strict=True)
    inputs = [take(x, schedule.sequence_of_row) if level is InputLevel.SEQUENCE else x for x, level in pairs]
    rows, sources = jnp.arange(schedule.capacity, dtype=np.int32), schedule.source_rows[0]
    is_reset = (sources == rows) | (rows >= schedule.row_count)

    def compute_states(previous: _Vector) -> _Vector:
        buffers = body.compute_without_residual_ops(inputs, previous)
        return [buffers[index] for index in body.state_buffers]

    spec = body.buffer_specs[body.state_buffers[0]]
    zero = jnp.zeros((schedule.capacity, *spec.shape), spec.dtype)
    state_count = len(body.state_buffers)
    offset, apply_jacobian = jax.linearize(compute_states, [zero] * state_count)
    columns = [apply_jacobian([zero + float(i == j) for i in range(state_count)]) for j in range(state_count)]
    states = _solve_recurrence(_AffineMap(_transpose(columns), offset, is_reset), sources, body.is_reversed)
    buffers = body.compute_without_residual_ops(inputs, take(states, sources))
    solved = dict(zip(body.state_buffers, states, strict=True))
    return [solved.get(index, buffer) for index, buffer in enumerate(buffers)]


def _solve_recurrence(step: _AffineMap, sources: jax.Array, is_reversed: bool) -> _Vector:
    """Solve the bidiagonal system that the recurrence forms. Its gradient is then one scan in the other direction."""

    def apply_system(states: _Vector) -> _Vector:
        terms = _apply_matrix(step.matrix, take(states, sources), operator.mul)
        return [state - where_rows(~step.is_reset, term, 0) for state, term in zip(states, terms, strict=True)]

    def solve_system(_: object, offset: _Vector) -> _Vector:
        return _scan_maps(step._replace(offset=offset), is_reversed)

    def solve_transposed(_: object, cotangents: _Vector) -> _Vector:
        # A row receives cotangents through the matrix of the row that reads it. The roll wraps a reset around.
        shift = functools.partial(jnp.roll, shift=1 if is_reversed else -1, axis=0)
        matrix, is_reset = jax.tree.map(shift, (_transpose(step.matrix), step.is_reset))
        return _scan_maps(_AffineMap(matrix, cotangents, is_reset), not is_reversed)

    return jax.lax.custom_linear_solve(apply_system, step.offset, solve_system, solve_transposed)


def _scan_maps(maps: _AffineMap, is_reversed: bool) -> _Vector:
    return jax.lax.associative_scan(_compose_maps, maps, reverse=is_reversed).offset


def _compose_maps(first: _AffineMap, second: _AffineMap) -> _AffineMap:
    columns = [_apply_matrix(second.matrix, column, _multiply_coefficients) for column in _transpose(first.matrix)]
    terms = _apply_matrix(second.matrix, first.offset, _scale_state)
    offset = [where_rows(second.is_reset, b, term + b) for term, b in zip(terms, second.offset, strict=True)]
    return _AffineMap(_transpose(columns), offset, first.is_reset | second.is_reset)


# A product of many coefficients may overflow where the states do not, so zero times infinity must be zero.
def _scale_state(coefficient: jax.Array, state: jax.Array) -> jax.Array:
    return jnp.where(state == 0, 0, coefficient * state)


def _multiply_coefficients(first: jax.Array, second: jax.Array) -> jax.Array:
    return jnp.where((first == 0) | (second == 0), 0, first * second)


def _apply_matrix(matrix: _Matrix, vector: _Vector, multiply: Callable[[jax.Array, jax.Array], jax.Array]) -> _Vector:
    return [functools.reduce(operator.add, map(multiply, row, vector)) for row in matrix]


def _transpose(matrix: Iterable[_Vector]) -> _Matrix:
    return [list(column) for column in zip(*matrix, strict=True)]
