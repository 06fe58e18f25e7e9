"""Layers that multiply by a learned matrix."""

from __future__ import annotations

from typing import Any

from cntk_layers.graph import (
    BlockFunction,
    Constant,
    Function,
    InferredDimension,
    Parameter,
    get_default_override,
    glorot_uniform,
    is_default_override,
)
from cntk_layers.graph.type_aliases import InitializerLike, LayerLike, ShapeLike, TensorLike
from cntk_layers.graph.types import as_shape
from cntk_layers.layers.blocks import _INFERRED, _initializer_for, apply_activation, identity
from cntk_layers.layers.factory import Default, layer, reject_input_size
from cntk_layers.ops import TIMES_NO_INFERRED_INPUT_RANK, times, times_transpose


def _check_output_shape(layer_name: str, shape: ShapeLike) -> tuple[int, ...]:
    dims = as_shape(shape)
    if 0 in dims:
        raise ValueError(f"{layer_name} needs at least one output, got shape {shape}")
    return dims


def _require_outputs(layer_name: str, weights: Parameter, outputs: tuple[int, ...]) -> None:
    """An array that is given as `init` brings its own shape."""
    if InferredDimension not in outputs and weights.shape[len(weights.shape) - len(outputs) :] != outputs:
        raise ValueError(f"{layer_name} has outputs of shape {outputs}, but its init has shape {weights.shape}")


@layer
def Dense(
    shape: ShapeLike,
    activation: LayerLike | None = Default(identity),
    init: InitializerLike = Default(glorot_uniform()),
    input_rank: int | None = None,
    map_rank: int | None = None,
    bias: bool = Default(True),
    init_bias: InitializerLike = Default(0),
    name: str = "",
) -> Function:
    """A fully connected layer, `activation(x @ W + b)`, whose input size is set by its first use.

    Args:
        shape: The number of outputs, or their shape.
        activation: The function that is applied to the result, such as `relu`. With `activation=identity` or None, the
            layer is affine.
        init: The initial weights: an initializer, a number or an array.
        input_rank: The number of trailing static axes that are inputs. The others are mapped over.
        map_rank: The number of leading static axes that are mapped over. Give this or `input_rank`, not both.
        bias: Whether to add a learned bias `b`.
        init_bias: The initial bias `b`: a number, an array or an initializer.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A function from `[*mapped, *inputs]` to `[*mapped, *shape]` with the same dynamic axes. `W` has shape `(*inputs,
        *shape)` and `b` has `shape`. By default all static axes are inputs.

    Example:
        >>> model = C.layers.Dense(4, activation=C.relu)(C.input_variable((2, 3)))
        >>> model.shape, model.W.shape, model.b.shape
        ((4,), (2, 3, 4), (4,))
    """
    if input_rank is not None and map_rank is not None:
        raise ValueError("Dense takes input_rank or map_rank, not both")
    outputs = _check_output_shape("Dense", shape)
    inputs = _INFERRED * (1 if input_rank is None else input_rank)
    mapped = (map_rank or 0) if input_rank is None else TIMES_NO_INFERRED_INPUT_RANK
    W = Parameter(inputs + outputs, _initializer_for(init, {"output_rank": len(outputs)}), name="W")
    _require_outputs("Dense", W, outputs)
    b = Parameter(outputs, init_bias, name="b") if bias else None

    @BlockFunction("Dense", name)
    def dense(x: Any) -> Any:
        projected = times(x, W, len(outputs), mapped)
        return apply_activation(activation, projected if b is None else projected + b)

    return dense


@reject_input_size
def Embedding(
    shape: ShapeLike | None = None,
    init: InitializerLike = Default(glorot_uniform()),
    weights: TensorLike | None = None,
    name: str = "",
) -> Function:
    """Gives the row of a table `E` for each one-hot vector. The table is learned, or fixed to `weights`.

    Args:
        shape: The size of an embedding vector. The vocabulary size is inferred.
        init: The initial table: an initializer, a number or an array.
        weights: A constant table with a row for each token, instead of `shape` and `init`.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A function from `[vocabulary_size]`, usually sparse, to `shape` with the same dynamic axes. `E` has shape
        `(vocabulary_size, *shape)`.

    Example:
        >>> embed = C.layers.Embedding(weights=[[1, 2], [3, 4], [5, 6]])
        >>> embed(C.input_variable(3, is_sparse=True)).eval(C.Value.one_hot([2, 0], 3))
        array([[5., 6.],
               [1., 2.]], dtype=float32)
    """
    E: Parameter | Constant
    if weights is None:
        if shape is None:
            raise ValueError("Embedding needs the shape of its vectors, or weights")
        init = get_default_override(Embedding, init=init)
        E = Parameter(_INFERRED + _check_output_shape("Embedding", shape), init, name="E")
    elif shape is not None or not is_default_override(init):
        raise ValueError("weights fix an Embedding's shape and values; to learn from them, pass shape and init instead")
    else:
        E = Constant(weights, name="E")

    @BlockFunction("Embedding", name)
    def embed(x: Any) -> Any:
        return times(x, E)

    return embed


def Unembedding(embedding: Function, bias: bool = False, name: str = "") -> Function:
    """An output layer that is tied to an `Embedding`: each token's logit is the dot product with its row of `E`.

    Args:
        embedding: The `Embedding` layer whose table is shared. Both layers train it, and files hold it once.
        bias: Whether to add a learned bias `b`, with one element for each token.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A function from `[..., size]`, the size of an embedding vector, to `[..., vocabulary_size]` with the same
        dynamic axes.

    Example:
        >>> embed = C.layers.Embedding(8)
        >>> model = C.layers.Sequential([embed, C.layers.Unembedding(embed)])(C.sequence.input_variable(100))
        >>> model.shape, len(model.parameters)
        ((100,), 1)
    """
    if not isinstance(embedding, Function) or embedding.root_function.op_name != "Embedding":
        raise TypeError(f"Unembedding takes the Embedding layer whose table it shares, got {embedding!r}")
    E = embedding.root_function.inputs[0]
    b = Parameter(_INFERRED, 0, name="b") if bias else None

    @BlockFunction("Unembedding", name)
    def unembed(x: Any) -> Any:
        logits = times_transpose(x, E)
        return logits if b is None else logits + b

    return unembed
