"""Matrix products. One with token ids is a `Gather`."""

from __future__ import annotations

import math

from cntk_layers.formats.onnx.exporting.builder import Builder
from cntk_layers.formats.onnx.exporting.instructions import converts
from cntk_layers.formats.onnx.exporting.tensors import Tensor


def _multiply_by_table(builder: Builder, x: Tensor, table: str) -> str:
    ids = builder.token_ids.get(x.variable)
    return builder.Gather(table, ids) if ids else builder.MatMul(x, table)


def _add_einsum(builder: Builder, left: Tensor, right: Tensor, right_labels: str, contracted_labels: str) -> str:
    """Contract the last axes of `left` with those of `right` that have `contracted_labels`."""
    left_axes, right_axes = ("yz"[: x.dynamic_rank] for x in (left, right))
    left_labels = "stuvwx"[: len(left.shape) - len(contracted_labels)]
    output_labels = "".join(label for label in right_labels if label not in contracted_labels)
    operands = f"{left_axes}{left_labels}{contracted_labels},{right_axes}{right_labels}"
    return builder.Einsum(left, right, equation=f"{operands}->{max(left_axes, right_axes)}{left_labels}{output_labels}")


@converts("Times")
def _convert_times(builder: Builder, left: Tensor, right: Tensor, *, output_rank: int, **_: object) -> str:
    contracted_rank = len(right.shape) - output_rank
    if right.dynamic_rank == 0 and contracted_rank == 1 and (output_rank == 1 or left.variable in builder.token_ids):
        return _multiply_by_table(builder, left, right.name)
    if right.dynamic_rank or min(left.shape + right.shape) < 0:
        labels = "abcdefghijklmnopqr"[: len(right.shape)]
        return _add_einsum(builder, left, right, labels, labels[:contracted_rank])
    size, leading_count = math.prod(right.shape[:contracted_rank]), left.rank - contracted_rank
    flat = builder.MatMul(builder.reshape_trailing(left, leading_count, [size]), builder.Reshape(right, [size, -1]))
    return flat if output_rank == 1 else builder.reshape_trailing(flat, leading_count, right.shape[contracted_rank:])


@converts("TransposeTimes")
def _convert_times_transpose(builder: Builder, left: Tensor, right: Tensor) -> str:
    matrix = builder.insert_axes(right, right.dynamic_rank, 2 - len(right.shape))
    if right.dynamic_rank == 0:
        return _multiply_by_table(builder, left, builder.Transpose(matrix, perm=[1, 0]))
    return _add_einsum(builder, left, right._replace(name=matrix), "ab", "b")
