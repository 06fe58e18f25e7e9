"""The ops that only imported ONNX models contain, so that such a model can be exported again."""

from __future__ import annotations

import string
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np

from cntk_layers.formats.onnx.exporting.builder import Builder
from cntk_layers.formats.onnx.exporting.instructions import converts
from cntk_layers.formats.onnx.exporting.tensors import Tensor
from cntk_layers.graph.types import Shape

# Other functions have the name of their ONNX op.
_FORMULAS: dict[str, Callable[..., str]] = {
    "Cast": lambda builder, x: x,
    "Expm1": lambda builder, x: builder.Sub(builder.Exp(x), 1.0),
    "Fmod": lambda builder, x, y: builder.Mod(x, y, fmod=1),
    "LeftShift": lambda builder, x, y: builder.BitShift(x, y, direction="LEFT"),
    "Log1p": lambda builder, x: builder.Log(builder.Add(x, 1.0)),
    "RightShift": lambda builder, x, y: builder.BitShift(x, y, direction="RIGHT"),
}
_HALF_PRECISION_TYPES = ("float16", "bfloat16")


@converts("OnnxElementwise")
def _convert_elementwise(
    builder: Builder, *operands: Tensor, function: str, operand_types: tuple[str, ...], result_type: str
) -> str:
    dtypes = [np.dtype("float32" if name in _HALF_PRECISION_TYPES else name) for name in operand_types]
    names = list(map(builder.cast, builder.align_ranks(*operands), dtypes))
    if function in ("Div", "Mod", "Fmod") and dtypes[1].kind in "iu":
        # Padding may hold a zero divisor, which the runtime does not survive.
        is_zero = builder.Equal(names[1], np.zeros((), dtypes[1]))
        names[1] = builder.Add(names[1], builder.cast(is_zero, dtypes[1]))
    if function == "Mod" and dtypes[0].kind == "f":
        # For floats, ONNX has only the remainder with the sign of the dividend.
        function, names[0] = "Fmod", builder.Add(builder.Mod(*names, fmod=1), names[1])
    result = _FORMULAS[function](builder, *names) if function in _FORMULAS else getattr(builder, function)(*names)
    if function == "Cast" or result_type not in _HALF_PRECISION_TYPES:
        result = builder.cast(result, jnp.dtype(result_type))
    return builder.cast(result)


converts("OnnxRequireExact", "OnnxRequireOwnItem")(lambda builder, x: x)


@converts("OnnxItemIndex")
def _convert_item_index(builder: Builder, x: Tensor) -> Tensor:
    indices = builder.make_step_indices(builder.get_batch_size(x.variable))
    return builder.make_output(builder.cast(builder.Squeeze(indices, [0])))


@converts("OnnxEinsum")
def _convert_einsum(builder: Builder, *operands: Tensor, equation: str) -> str:
    unused_labels = "".join(label for label in string.ascii_letters if label not in equation)
    prefixes = [unused_labels[: x.dynamic_rank] for x in operands]
    terms, result = equation.split("->")
    prefixed = [prefix + term for prefix, term in zip(prefixes, terms.split(","), strict=True)]
    return builder.Einsum(*operands, equation=f"{','.join(prefixed)}->{max(prefixes)}{result}")


@converts("OnnxAccumulate")
def _convert_accumulate(builder: Builder, x: Tensor, *, is_product: bool, axis: int, reverse: bool) -> str:
    if is_product:
        raise ValueError("the opset that is written has no CumProd")
    return builder.CumSum(x, x.get_axis(axis), reverse=int(reverse))


@converts("OnnxReshape")
def _convert_reshape(builder: Builder, x: Tensor, *vectors: Tensor, new_shape: Shape) -> Tensor:
    lengths = (builder.Shape(vector, start=-1) for vector in vectors)
    sizes = [[size] if size >= 0 else next(lengths) for size in new_shape]
    shape = builder.concat_sizes(builder.Shape(x, end=x.dynamic_rank), *sizes)
    return x._replace(name=builder.Reshape(x, shape, allowzero=1))


def _prepare_indexing(builder: Builder, operands: Sequence[Tensor], axis: int) -> list[Tensor]:
    """(x, indices, ...) on the same dynamic axes. The indices are clipped, since those of padding may be anything."""
    x, indices, *others = (builder.broadcast(x, max(x.dynamic_rank for x in operands)) for x in operands)
    last = builder.Sub(builder.Gather(builder.Shape(x), x.get_axis(axis)), 1)
    return [x, indices._replace(name=builder.Min(builder.Max(builder.cast(indices, np.int64), 0), last)), *others]


@converts("OnnxGatherElements")
def _convert_gather_elements(builder: Builder, *operands: Tensor, axis: int) -> str:
    x, indices = _prepare_indexing(builder, operands, axis)
    is_other_axis = np.arange(x.rank) != x.get_axis(axis)
    shape = builder.Where(is_other_axis, builder.Max(builder.Shape(x), builder.Shape(indices)), 1)
    return builder.GatherElements(builder.Expand(x, shape), builder.Expand(indices, shape), axis=x.get_axis(axis))


@converts("OnnxScatterElements")
def _convert_scatter_elements(builder: Builder, *operands: Tensor, axis: int, reduction: str) -> str:
    x, indices, updates = _prepare_indexing(builder, operands, axis)
    targets = builder.Expand(indices, builder.Shape(updates))
    return builder.ScatterElements(x, targets, builder.cast(updates), axis=x.get_axis(axis), reduction=reduction)
