"""The matmul of a minibatch and a weight, and its two gradients. Padding rows are skipped."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from cntk_layers.kernels.cpu.codegen.target import CpuTarget
from cntk_layers.kernels.cpu.matmul.tiled import Matmul, Padding, Transpose
from cntk_layers.kernels.cpu.matmul.updates import FusedUpdate
from cntk_layers.kernels.cpu.updates import StoredGradient, UpdateRule, apply_rule_with_xla, translate_rule
from cntk_layers.kernels.rows.translation import UnsupportedError


@dataclasses.dataclass(frozen=True)
class MatmulFactors:
    """A weight's gradient as the operands of a matmul that has not been computed."""

    matmul: Matmul
    valid_count: jax.Array
    lhs: jax.Array
    rhs: jax.Array

    def to_dense(self) -> jax.Array:
        return self.matmul(self.valid_count, self.lhs, self.rhs)[0]

    def store(self) -> StoredGradient:
        return StoredGradient(self.matmul.target, self.to_dense(), jnp.array(False))

    def apply_update(self, rule: UpdateRule, tensors: Sequence[jax.Array]) -> Sequence[jax.Array]:
        """The new values of `tensors`: `rule(gradient, *tensors)`."""
        try:
            update, scalars = translate_rule(rule, tensors)
        except UnsupportedError as error:
            return apply_rule_with_xla(rule, self.to_dense(), tensors, error)
        kernel = FusedUpdate(self.matmul.target, self.matmul, update)
        return kernel(self.valid_count, self.lhs, self.rhs, scalars, *tensors)


_recorded_gradients = contextvars.ContextVar[list[tuple[jax.Array, MatmulFactors]]]("recorded_gradients")


@contextlib.contextmanager
def record_factored_gradients() -> Iterator[Callable[[jax.Array], jax.Array | MatmulFactors]]:
    """Yield a function that maps each result of `compute_weight_gradient` within the block to its factors.

    That function returns any other array unchanged.
    """
    records: list[tuple[jax.Array, MatmulFactors]] = []
    token = _recorded_gradients.set(records)
    try:
        yield lambda gradient: next((factors for dense, factors in records if dense is gradient), gradient)
    finally:
        _recorded_gradients.reset(token)


def _flatten_rows(valid_count: ArrayLike, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Flatten `rows` to a matrix, and scale `valid_count` to match. Row 0 counts even in an empty minibatch."""
    matrix = rows.reshape(-1, rows.shape[-1])
    return (jnp.maximum(valid_count, 1) * (len(matrix) // len(rows))).astype(np.int32), matrix


def compute_weight_gradient(
    target: CpuTarget, valid_count: ArrayLike, rows: jax.Array, cotangent: jax.Array
) -> jax.Array:
    """`rows.T @ cotangent` over the first `valid_count` rows of both."""
    valid_count, rows = _flatten_rows(valid_count, rows)
    cotangent = cotangent.reshape(-1, cotangent.shape[-1])
    (lhs,) = Transpose(target, *rows.shape)(valid_count, rows)
    matmul = Matmul(
        target,
        row_count=rows.shape[1],
        depth=len(rows),
        column_count=cotangent.shape[1],
        lhs_stride=lhs.shape[1],
        is_rhs_transposed=False,
        padding=Padding.DEPTH,
    )
    factors = MatmulFactors(matmul, valid_count, lhs, cotangent)
    gradient = factors.to_dense()
    _recorded_gradients.get([]).append((gradient, factors))
    return gradient


def _multiply_valid_rows(
    target: CpuTarget, valid_count: ArrayLike, lhs: jax.Array, rhs: jax.Array, is_rhs_transposed: bool, padding: Padding
) -> jax.Array:
    (row_count, depth), column_count = lhs.shape, rhs.shape[0 if is_rhs_transposed else 1]
    matmul = Matmul(target, row_count, depth, column_count, depth, is_rhs_transposed, padding)
    return matmul(*_flatten_rows(valid_count, lhs), rhs)[0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def multiply_rows(target: CpuTarget, valid_count: ArrayLike, rows: jax.Array, weight: jax.Array) -> jax.Array:
    """`rows @ weight`. Result rows from `valid_count` on are copies of row 0, and their cotangents are ignored."""
    return _multiply_valid_rows(target, valid_count, rows, weight, False, Padding.COPIES_OF_FIRST_ROW)


type _Residuals = tuple[ArrayLike, jax.Array, jax.Array]


def _multiply_rows_fwd(
    target: CpuTarget, valid_count: ArrayLike, rows: jax.Array, weight: jax.Array
) -> tuple[jax.Array, _Residuals]:
    return multiply_rows(target, valid_count, rows, weight), (valid_count, rows, weight)


def _multiply_rows_bwd(
    target: CpuTarget, residuals: _Residuals, cotangent: jax.Array
) -> tuple[None, jax.Array, jax.Array]:
    valid_count, rows, weight = residuals
    rows_cotangent = _multiply_valid_rows(target, valid_count, cotangent, weight, True, Padding.ZERO_ROWS)
    return None, rows_cotangent, compute_weight_gradient(target, valid_count, rows, cotangent)


multiply_rows.defvjp(_multiply_rows_fwd, _multiply_rows_bwd)
