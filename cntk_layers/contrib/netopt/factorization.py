"""Replaces the matrix of a Dense layer by the product of two thinner ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from cntk_layers.contrib.conversion import rewrite_model
from cntk_layers.graph import BlockFunction, CloneMethod, Function, InferredDimension, Parameter, glorot_uniform
from cntk_layers.graph.node import Node
from cntk_layers.graph.variable import StoredVariable
from cntk_layers.layers.blocks import apply_activation, identity
from cntk_layers.layers.factory import Default, layer
from cntk_layers.ops.linear import TIMES, TIMES_NO_INFERRED_INPUT_RANK, times

__all__ = ["dense_factored", "factor_dense", "svd_subprojection"]

_FACTORED = "DenseFactored"


def svd_subprojection(matrix: Any, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Matrices (rows, k) and (k, columns) whose product is nearest to `matrix`. The first has orthonormal columns.

    >>> from cntk.contrib.netopt.factorization import svd_subprojection
    >>> np.dot(*svd_subprojection(np.diag([3.0, 1.0]), 1))
    array([[3., 0.],
           [0., 0.]])
    """
    if k < 1:
        raise ValueError(f"the rank must be at least 1, got {k}")
    left, strengths, right = np.linalg.svd(matrix, full_matrices=False)
    return np.ascontiguousarray(left[:, : int(k)]), strengths[: int(k), None] * right[: int(k)]


@layer
def dense_factored(
    shapes: Any,
    activation: Any = Default(identity),
    init: Mapping[str, Any] | None = None,
    input_rank: int | None = None,
    map_rank: int | None = None,
    bias: bool = Default(True),
    init_bias: Any = Default(0),
    name: str = "",
) -> Function:
    """The layer `activation(x @ W1 @ W2 + b)`, where `shapes` is (rank, outputs).

    `init` may give values or initializers for 'W1' and 'W2'. The other options are those of `Dense`.
    """
    if input_rank is not None and map_rank is not None:
        raise ValueError("dense_factored takes input_rank or map_rank, not both")
    rank, outputs = shapes
    first, second = (
        glorot_uniform() if (weights := (init or {}).get(key)) is None else weights for key in ("W1", "W2")
    )
    mapped = (map_rank or 0) if input_rank is None else TIMES_NO_INFERRED_INPUT_RANK
    W1 = Parameter((*(InferredDimension,) * (input_rank or 1), rank), first, name="W1")
    W2 = Parameter((rank, outputs), second, name="W2")
    b = Parameter(outputs, init_bias, name="b") if bias else None

    @BlockFunction(_FACTORED, name)
    def dense(x: Any) -> Any:
        product = times(times(x, W1, 1, mapped), W2)
        return apply_activation(activation, product if b is None else product + b)

    return dense


def factor_dense(
    model: Function,
    projection_function: Callable[[np.ndarray], int] | None = None,
    filter_function: Callable[[Function], Any] | None = None,
    factor_function: Callable[[np.ndarray, Any], Any] | None = None,
) -> Function:
    """A copy of a model in which each Dense layer that `filter_function` accepts has factors W1 and W2 for its W.

    `projection_function(W)` chooses the rank, and `factor_function(W, rank)`, by default the SVD, the factors.
    Biases and activations stay.
    """
    if projection_function is None and factor_function is None:
        raise ValueError("factor_dense needs a projection_function, such as lambda W: min(W.shape) // 4, for the rank")
    factors: dict[StoredVariable, list[StoredVariable]] = {}

    def factor_weights(W: StoredVariable, output_rank: int) -> list[StoredVariable]:
        inputs, outputs = W.shape[:-output_rank], W.shape[-output_rank:]
        matrix = W.value.reshape(math.prod(inputs), -1)
        rank: Any = projection_function(matrix) if projection_function else None
        first, second = (factor_function or svd_subprojection)(matrix, rank)
        values = {"W1": np.reshape(first, (*inputs, -1)), "W2": np.reshape(second, (-1, *outputs))}
        return [Parameter(init=value, dtype=W.dtype, name=key)._copy(type(W)) for key, value in values.items()]

    def rule(node: Node, block: Node | None) -> Function | None:
        if node.op is not TIMES or not block or not block.body or block.op_name != "Dense":
            return None
        (x, W), output_rank = node.inputs, node.attributes["output_rank"]
        if not isinstance(W, StoredVariable) or (filter_function and not filter_function(block.function)):
            return None
        W1, W2 = factors[W] = factors.get(W) or factor_weights(W, output_rank)
        block.body.op_name = _FACTORED
        return times(times(x, W1), W2, output_rank)

    return rewrite_model(model, CloneMethod.clone, rule)
