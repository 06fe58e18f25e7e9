"""Follows dynamic axes through a reshape."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from cntk_layers.formats.onnx.importing.polynomials import divide_exactly
from cntk_layers.formats.onnx.importing.sizes import (
    DynamicAxisError,
    Size,
    Sizes,
    find_symbols,
    is_symbolic,
    multiply_sizes,
    substitute_declared_sizes,
)
from cntk_layers.formats.onnx.importing.tensors import DynamicFactor, Tensor, Value


def _find_locations(factor: DynamicFactor, old_shape: Sizes, new_shape: Sizes) -> Iterator[DynamicFactor]:
    """A factor survives in an axis that it divides, with as many elements ahead of it as before."""
    elements_ahead = multiply_sizes(old_shape[: factor.axis]) * factor.outer_size
    for axis, size in enumerate(new_shape):
        outer_size = divide_exactly(elements_ahead, multiply_sizes(new_shape[:axis]))
        if outer_size is not None and divide_exactly(size, outer_size * factor.size) is not None:
            yield DynamicFactor(axis, factor.size, outer_size)


def locate_factor(factor: DynamicFactor, old_shape: Sizes, new_shape: Sizes) -> DynamicFactor:
    for location in _find_locations(factor, old_shape, new_shape):
        return location
    raise DynamicAxisError(f"it reshapes {list(old_shape)} to {list(new_shape)}, which splits the axis {factor.size}")


def _infer_open_size(sizes: Sequence[Size], element_count: Size) -> Sizes:
    if sizes.count(-1) > 1 or any(not is_symbolic(size) and size < -1 for size in sizes):
        raise ValueError(f"its shape {list(sizes)} is invalid")
    return tuple(element_count // -multiply_sizes(sizes) if size == -1 else size for size in sizes)


def _list_factors(x: Tensor) -> list[DynamicFactor]:
    padded_axes = [
        DynamicFactor(axis, x.shape[axis]) for axis in x.padded_axes if x.shape[axis] == x.sample_shape[axis]
    ]
    return [factor for factor in (x.batch, x.sequence, *padded_axes) if factor]


def _infer_traced_sizes(x: Tensor, sizes: Sequence[Size]) -> dict[Size, int]:
    """The only value of a symbol for which the target shape is valid: a tracing exporter stored it as a constant."""
    traced_sizes = {}
    for factor in _list_factors(x) if -1 not in sizes else ():
        value = divide_exactly(multiply_sizes(sizes), multiply_sizes(x.shape) // factor.size)
        if isinstance(value, int) and value > 0 and str(factor.size) in find_symbols(factor.size):
            traced_sizes[factor.size] = value
    return traced_sizes


def resolve_target(x: Value, sizes: Sequence[Size]) -> Sizes:
    """The target shape of a `Reshape`, without -1, and with symbols for constants that stand for dynamic axes.

    Such a constant makes the file valid at one size only. At that size, the result is unchanged.
    """
    target = list(sizes)
    if isinstance(x, Tensor):
        traced_sizes = _infer_traced_sizes(x, sizes)

        def substitute(shape: Sequence[Size]) -> Sizes:
            return tuple(substitute_declared_sizes(size, traced_sizes) for size in shape)

        old_shape = substitute(x.shape)
        new_shape = _infer_open_size(substitute(sizes), multiply_sizes(old_shape))
        for factor in _list_factors(x):
            declared = DynamicFactor(factor.axis, *substitute([factor.size, factor.outer_size]))
            if is_symbolic(declared.size):
                continue
            # A factor of size 1 fits several axes.
            axes = [location.axis for location in _find_locations(declared, old_shape, new_shape)]
            if any(divide_exactly(sizes[axis], factor.size) is not None for axis in axes):
                continue
            axes.sort(key=lambda axis: (target[axis] not in (declared.size, -1), axis != factor.axis))
            if axes and target[axes[0]] != -1:
                target[axes[0]] = target[axes[0]] // declared.size * factor.size
    return _infer_open_size(target, multiply_sizes(x.shape))
