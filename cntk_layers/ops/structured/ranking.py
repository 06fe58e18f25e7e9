"""Losses and metrics that compare the samples of a minibatch with each other."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.graph.axis import Axis
from cntk_layers.graph.function import Function, apply
from cntk_layers.graph.op import cross_op
from cntk_layers.graph.type_aliases import OperandLike
from cntk_layers.graph.types import Shape, Type, join_axes
from cntk_layers.ops.rules import sizes_differ
from cntk_layers.ops.structured.tables import as_sequences, round_up_table_width
from cntk_layers.ragged import Context, HostRows, Plan, Rows


def _infer_shared_axes(*operands: Type, **_: Any) -> tuple[Axis, ...] | None:
    axes = join_axes(operands)
    if axes == () or any(operand.axes not in (None, axes) for operand in operands if axes):
        raise ValueError("its operands must all have the same dynamic axes")
    return axes


def _infer_total_axes(*operands: Type) -> tuple[()]:
    _infer_shared_axes(*operands)
    return ()


def _infer_ranking_shape(*shapes: Shape) -> Shape:
    if any(size != 1 for shape in shapes for size in shape):
        raise ValueError(f"score, gain and group must each be one number for a sample, got shapes {shapes}")
    return ()


def _plan_groups(score: HostRows, gain: HostRows, group: HostRows) -> Plan:
    ids = group.fetch().ravel()
    edges = np.concatenate([[0], np.flatnonzero(ids[1:] != ids[:-1]) + 1, [len(ids)]])
    return Plan(static=round_up_table_width(np.diff(edges).max()))


class _Groups(NamedTuple):
    """Runs of rows with one group id. `peers` and `is_peer` are [rows, width]: the rows of each row's group."""

    peers: jax.Array
    is_peer: jax.Array
    number: jax.Array

    @staticmethod
    def from_ids(group: Rows, width: int) -> _Groups:
        ids, valid, rows = group.data.ravel(), group.layout.valid, jnp.arange(group.layout.capacity)
        is_start = (rows == 0) | (ids != jnp.roll(ids, 1))
        starts = jax.lax.cummax(jnp.where(is_start, rows, 0))
        candidates = starts[:, None] + jnp.arange(width)
        peers = jnp.minimum(candidates, len(rows) - 1)
        is_peer = (candidates < group.layout.count) & (starts[peers] == starts[:, None]) & valid[:, None]
        return _Groups(peers, is_peer, (is_start & valid).sum())

    def sum_by_group(self, values: jax.Array) -> jax.Array:
        return jnp.where(self.is_peer, values[self.peers], 0).sum(1)

    def compute_ranks(self, *keys: jax.Array) -> jax.Array:
        """Each row's rank in its group, largest first. Later keys, and then the rows' order, break ties."""
        is_ahead = self.peers < jnp.arange(len(self.peers))[:, None]
        for key in reversed(keys):
            is_ahead = (key[self.peers] > key[:, None]) | ((key[self.peers] == key[:, None]) & is_ahead)
        return (is_ahead & self.is_peer).sum(1)


def _compute_mean_ndcg(groups: _Groups, scores: jax.Array, gains: jax.Array, discount: Any) -> tuple[Any, Any, Any]:
    """The mean over the groups; each row's discount; and the inverse of its group's best possible gain."""
    # Tied scores are ranked in the worst order, so that a constant model earns nothing by luck.
    discounts, ideal_discounts = (discount(groups.compute_ranks(*keys)) for keys in ((scores, -gains), (gains,)))
    ideal = groups.sum_by_group(gains * ideal_discounts)
    scale = jnp.where(ideal != 0, 1 / ideal, 0)
    return (gains * discounts * scale).sum() / jnp.maximum(groups.number, 1), discounts, scale


_RANKS = {
    "shape": _infer_ranking_shape,
    "axes": _infer_total_axes,
    "plan": _plan_groups,
    "whole_sequence_operands": (0,),
}


@cross_op("NDCG", differentiable=False, **_RANKS)
def NDCG(context: Context, score: Rows, gain: Rows, group: Rows) -> Rows:
    groups = _Groups.from_ids(group, context.static)
    mean, _, _ = _compute_mean_ndcg(groups, score.data.ravel(), gain.data.ravel(), lambda ranks: ranks == 0)
    return Rows((100 * mean * score.layout.count).astype(score.data.dtype), None)


@cross_op("LambdaRank", **_RANKS)
def LAMBDA_RANK(context: Context, score: Rows, gain: Rows, group: Rows) -> Rows:
    groups = _Groups.from_ids(group, context.static)
    scores, gains = jax.lax.stop_gradient((score.data.ravel(), gain.data.ravel()))
    mean, discounts, scale = _compute_mean_ndcg(groups, scores, gains, lambda ranks: 1 / jnp.log(ranks + 2.0))
    # Each pair is pushed towards the right order, as hard as swapping the two would change the NDCG.
    margins = gains[:, None] - gains[groups.peers]
    swaps = margins * jnp.abs(discounts[:, None] - discounts[groups.peers]) * scale[:, None]
    pushes = swaps * jax.nn.sigmoid(jnp.sign(margins) * (scores[groups.peers] - scores[:, None]))
    lambdas = -jnp.where(groups.is_peer, pushes, 0).sum(1)
    value = 100 * (1 - mean) * score.layout.count + (lambdas * (score.data.ravel() - scores)).sum()
    return Rows(value.astype(score.data.dtype), None)


def _infer_negatives_shape(x: Shape, y: Shape, *, num_negative_samples: int, **_: Any) -> Shape:
    if len(x) != len(y) or sizes_differ(x, y):
        raise ValueError(f"x and y must have one shape, got {x} and {y}")
    return (num_negative_samples + 1,)


def _normalize_rows(x: jax.Array) -> jax.Array:
    x = x.reshape(len(x), -1)
    squares = (x * x).sum(1, keepdims=True)
    return x * jax.lax.rsqrt(jnp.where(squares > 0, squares, 1))


@cross_op("CosDistanceWithNegativeSamples", shape=_infer_negatives_shape, axes=_infer_shared_axes, couples_items=True)
def COSINE_WITH_NEGATIVE_SAMPLES(context: Context, x: Rows, y: Rows, *, shift: int, num_negative_samples: int) -> Rows:
    layout = as_sequences(context.layout)
    # Samples are numbered step by step across the sequences, so that negatives come from other sequences.
    order = jnp.argsort(layout.mask_padding(layout.step_of_row, layout.capacity), stable=True)
    offsets = np.array([0, *range(shift, shift + num_negative_samples)], np.int32)
    partners = order[(jnp.argsort(order)[:, None] + offsets) % jnp.maximum(layout.count, 1)]
    cosines = jnp.einsum("rd,rnd->rn", _normalize_rows(x.data), _normalize_rows(y.data)[partners])
    return Rows(layout.refill_padding(cosines), context.layout)


def ndcg_at_1(output: OperandLike, gain: OperandLike, group: OperandLike, name: str = "") -> Function:
    """The gain of each group's top-scored sample over its best gain: the mean in percent, times the sample count.

    Args:
        output: One score for each sample; higher scores rank first.
        gain: The true relevance of each sample, as one number.
        group: The query id of each sample. Consecutive samples with one id form a group.
        name: The name of the new node.

    Returns:
        A scalar without dynamic axes. A trainer divides it by the sample count.

    Example:
        >>> score, gain, group = (C.input_variable(()) for _ in range(3))
        >>> C.ndcg_at_1(score, gain, group).eval({score: [0, 1], gain: [4, 1], group: [7, 7]})
        array(50., dtype=float32)
    """
    return apply(NDCG, output, gain, group, name=name)


def lambda_rank(output: OperandLike, gain: OperandLike, group: OperandLike, name: str = "") -> Function:
    """1 minus the groups' mean NDCG, in percent, times the sample count. Its gradient is LambdaRank's.

    Args:
        output: One score for each sample; higher scores rank first.
        gain: The true relevance of each sample, as one number.
        group: The query id of each sample. Consecutive samples with one id form a group.
        name: The name of the new node.

    Returns:
        A scalar without dynamic axes. A trainer divides it by the sample count.

    Example:
        >>> score, gain, group = (C.input_variable(()) for _ in range(3))
        >>> C.lambda_rank(score, gain, group).eval({score: [1, 0], gain: [4, 0], group: [7, 7]}).round(3)
        np.float32(0.0)
    """
    return apply(LAMBDA_RANK, output, gain, group, name=name)


def cosine_distance_with_negative_samples(
    x: OperandLike, y: OperandLike, shift: int, num_negative_samples: int, name: str = ""
) -> Function:
    """The cosine of each `x` with its own `y`, and then with the `y` that lie `shift`, `shift` + 1, ... further on.

    Args:
        x: The queries, each read as a flat vector. They need a batch axis.
        y: The matching documents, with the shape and dynamic axes of `x`.
        shift: The offset of the first negative in the minibatch, in samples. Offsets wrap around.
        num_negative_samples: The number of negatives for each sample, at consecutive offsets.
        name: The name of the new node.

    Returns:
        A tensor of shape `(1 + num_negative_samples,)`, the matching pair first, with the dynamic axes of `x`.

    Example:
        >>> x, y = C.input_variable(2), C.input_variable(2)
        >>> C.cosine_distance_with_negative_samples(x, y, 1, 1).eval({x: np.eye(2), y: np.eye(2)})
        array([[1., 0.],
               [1., 0.]], dtype=float32)
    """
    if shift < 0 or num_negative_samples < 0:
        raise ValueError(f"shift and num_negative_samples cannot be negative, got {shift} and {num_negative_samples}")
    counts = {"shift": int(shift), "num_negative_samples": int(num_negative_samples)}
    return apply(COSINE_WITH_NEGATIVE_SAMPLES, x, y, name=name, **counts)
