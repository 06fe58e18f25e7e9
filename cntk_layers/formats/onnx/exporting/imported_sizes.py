"""The ops with which an imported ONNX model computes on the sizes of its axes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from cntk_layers.formats.onnx.exporting.builder import Builder
from cntk_layers.formats.onnx.exporting.instructions import converts
from cntk_layers.formats.onnx.exporting.sequences import convert_to_sequence_like, convert_unpack
from cntk_layers.formats.onnx.exporting.tensors import Tensor
from cntk_layers.ops.onnx.dynamic_sizes import SOURCE_SEQUENCE_AXIS
from cntk_layers.ops.onnx.size_expressions import evaluate_expression


def _define_operator(op_type: str, is_reflected: bool = False) -> Callable[[_Size, _Size | int], _Size]:
    def apply_operator(self: _Size, other: _Size | int) -> _Size:
        return _apply(self.builder, op_type, *((other, self) if is_reflected else (self, other)))

    return apply_operator


class _Size:
    """An int64 tensor with Python's integer operators."""

    def __init__(self, builder: Builder, name: str) -> None:
        self.builder, self.name = builder, name

    __add__ = __radd__ = _define_operator("Add")
    __mul__ = __rmul__ = _define_operator("Mul")
    __sub__, __rsub__ = _define_operator("Sub"), _define_operator("Sub", is_reflected=True)
    __floordiv__, __rfloordiv__ = _define_operator("FloorDiv"), _define_operator("FloorDiv", is_reflected=True)


def _get_operand(size: _Size | int) -> str | int:
    return size.name if isinstance(size, _Size) else size


def _apply(builder: Builder, op_type: str, *sizes: _Size | int) -> _Size:
    left, right = map(_get_operand, sizes)
    if op_type == "FloorDiv":
        # Div truncates, but Mod has the sign of the divisor.
        return _Size(builder, builder.Div(builder.Sub(left, builder.Mod(left, right)), right))
    return _Size(builder, getattr(builder, op_type)(left, right))


def _measure_axis(builder: Builder, x: Tensor, axis: int) -> str:
    if axis == SOURCE_SEQUENCE_AXIS:
        return builder.get_layout(x.variable).lengths
    return builder.get_batch_size(x.variable) if axis < 0 else builder.Gather(builder.Shape(x), [x.get_axis(axis)])


def _evaluate_size(
    builder: Builder,
    sources: Sequence[Tensor],
    *,
    expression: str,
    symbols: Sequence[str],
    source_axes: Sequence[int],
    **_: object,
) -> str:
    """[batch] if a symbol is a sequence length, else [1]."""
    sizes = [_Size(builder, _measure_axis(builder, x, axis)) for x, axis in zip(sources, source_axes, strict=True)]
    minimum, maximum = (functools.partial(_apply, builder, op_type) for op_type in ("Min", "Max"))
    size = evaluate_expression(expression, dict(zip(symbols, sizes, strict=True)), minimum, maximum)
    return builder.get_name(_get_operand(size))


@converts("OnnxSize")
def _convert_size(builder: Builder, *sources: Tensor, **attributes: Any) -> Tensor:
    size = builder.cast(_evaluate_size(builder, sources, **attributes))
    return builder.make_output(size if builder.output.dynamic_axes else builder.Squeeze(size))


@converts("OnnxRange")
def _convert_range(builder: Builder, *sources: Tensor, **attributes: Any) -> Tensor:
    size = builder.Squeeze(_evaluate_size(builder, sources, **attributes))
    return builder.make_output(builder.cast(builder.Range(0, size, 1)))


@converts("OnnxSequenceRange")
def _convert_sequence_range(builder: Builder, *sources: Tensor, **attributes: Any) -> Tensor:
    layout = builder.define_layout(builder.output, _evaluate_size(builder, sources, **attributes))
    indices = builder.cast(builder.make_step_indices(layout.width))
    return builder.make_output(builder.Expand(indices, builder.Shape(layout.mask)))


converts("OnnxPadSequence")(functools.partial(convert_unpack, no_mask_output=True))
converts("OnnxUnpadSequence")(convert_to_sequence_like)
converts("OnnxToBatchLike")(lambda builder, x, reference: builder.make_output(x.name))
