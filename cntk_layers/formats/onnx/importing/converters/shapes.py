"""Ops that read, create and change shapes. Moving or merging a dynamic axis changes only a tensor's description."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from cntk_layers import ops
from cntk_layers.formats.onnx.importing.alignment import align, reconcile_axes
from cntk_layers.formats.onnx.importing.converters.elementwise import cast_value, compute
from cntk_layers.formats.onnx.importing.converters.reshape_targets import locate_factor, resolve_target
from cntk_layers.formats.onnx.importing.nodes import Node, converts, decode_element_type, read_tensor
from cntk_layers.formats.onnx.importing.padding import reshape_variable
from cntk_layers.formats.onnx.importing.polynomials import divide_exactly, maximum
from cntk_layers.formats.onnx.importing.sizes import (
    DynamicAxisError,
    Size,
    Sizes,
    apply_size_op,
    find_batch_size,
    get_sequence_of_length,
    get_symbol_table,
    is_ragged,
    is_symbolic,
    multiply_sizes,
    require_fixed,
    substitute_declared_sizes,
)
from cntk_layers.formats.onnx.importing.tensors import (
    FLOAT32,
    FLOAT64,
    INT64,
    DynamicFactor,
    HostTensor,
    Tensor,
    Value,
    as_tensor,
    cast_variable,
    create_host_tensor,
    create_tensor,
    is_float,
    is_foldable,
    normalize_axis,
    replace_size,
    require_small,
    require_supported_type,
)
from cntk_layers.graph.function import apply
from cntk_layers.graph.types import as_shape
from cntk_layers.graph.variable import Constant, Variable, as_variable
from cntk_layers.ops.onnx.dynamic_sizes import ITEM_INDEX, MAX_AXIS_SIZE, RANGE, SEQUENCE_RANGE


def _list_padded_axes(x: Tensor) -> list[tuple[Size, Size]]:
    return [(multiply_sizes(x.sample_shape[:axis]), x.sample_shape[axis]) for axis in x.padded_axes]


def reshape(value: Value, sizes: Sequence[Size]) -> Value:
    shape = tuple(sizes)
    if shape == value.shape:
        return value
    if isinstance(value, HostTensor) and is_foldable(value) and not any(map(is_symbolic, shape)):
        return HostTensor(value.array.reshape(shape), value.dtype)
    x = as_tensor(value)
    batch, sequence = (factor and locate_factor(factor, x.shape, shape) for factor in (x.batch, x.sequence))
    result = Tensor(x.variable, shape, x.dtype, batch, sequence)
    has_batch_size = any(find_batch_size(size) is not None for size in result.sample_shape)
    if has_batch_size or _list_padded_axes(x) != _list_padded_axes(result):
        raise DynamicAxisError(f"it reshapes {list(x.shape)} to {list(shape)}, which splits or merges a dynamic axis")
    variable = reshape_variable(x.variable, x.static_shape, result.static_shape)
    return create_tensor(variable, shape, x.dtype, batch, sequence)


def insert_axis(x: Value, axis: int) -> Value:
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def remove_axis(x: Value, axis: int) -> Value:
    return reshape(x, replace_size(x.shape, axis))


def orient_vector(vector: Value, axis: int, rank: int) -> Value:
    """`vector` such that it broadcasts along `axis` of a tensor of this rank."""
    return reshape(vector, (*vector.shape, *[1] * (rank - 1 - axis)))


def transpose(value: Value, permutation: Sequence[int]) -> Value:
    if sorted(permutation) != list(range(value.rank)):
        raise ValueError(f"{list(permutation)} is no permutation of {value.rank} axes")
    if isinstance(value, HostTensor) and is_foldable(value):
        return HostTensor(value.array.transpose(permutation), value.dtype)
    x = as_tensor(value)
    order = [x.static_axes.index(axis) for axis in permutation if axis in x.static_axes]
    variable = x.variable if order == sorted(order) else ops.transpose(x.variable, order)
    batch, sequence = (f and f._replace(axis=permutation.index(f.axis)) for f in (x.batch, x.sequence))
    return create_tensor(variable, [x.shape[axis] for axis in permutation], x.dtype, batch, sequence)


def move_tensor_axis(x: Value, source: int, destination: int) -> Value:
    permutation = list(range(x.rank))
    permutation.insert(normalize_axis(destination, x.rank), permutation.pop(normalize_axis(source, x.rank)))
    return transpose(x, permutation)


def create_indices(size: Size) -> Value:
    """0, 1, ... as float32, in which the converters compute indices."""
    if not is_symbolic(size):
        if size > MAX_AXIS_SIZE:
            raise ValueError(f"it indexes an axis of more than {MAX_AXIS_SIZE} elements")
        return create_host_tensor(np.arange(size), FLOAT32)
    if (batch_size := find_batch_size(size)) is not None:
        symbols = get_symbol_table(size)
        # Without sequences, nothing is lost by unpacking the batch, which allows any use of these indices.
        if size != batch_size or not symbols.sequences:
            raise DynamicAxisError("it computes with the positions along the batch axis")
        return Tensor(apply(ITEM_INDEX, symbols.batch_source).output, (size,), FLOAT32, batch=DynamicFactor(0, size))
    if not is_ragged(size):
        return Tensor(apply_size_op(RANGE, size), (size,), FLOAT32)
    steps = reconcile_axes(apply_size_op(SEQUENCE_RANGE, size), get_sequence_of_length(size))
    return Tensor(steps, (size,), FLOAT32, sequence=DynamicFactor(0, size))


def _create_zeros(size: Size) -> Value:
    if not is_symbolic(size):
        require_small([size])
        return create_host_tensor(np.zeros(size), FLOAT32)
    if (batch_size := find_batch_size(size)) is not None:
        multiple = divide_exactly(size, batch_size)
        if multiple is None or is_symbolic(multiple):
            raise DynamicAxisError(f"it creates an axis of size {size}, which depends on the batch size")
        zeros: Variable = Constant(0, () if multiple == 1 else as_shape(multiple), np.float32)
        return Tensor(zeros, (size,), FLOAT32, batch=DynamicFactor(0, batch_size))
    if is_ragged(size):
        zeros = reconcile_axes(as_variable(0.0), get_sequence_of_length(size))
        return Tensor(zeros, (size,), FLOAT32, sequence=DynamicFactor(0, size))
    return compute("Mul", create_indices(size), 0)


def expand(x: Value, shape: Sequence[Size]) -> Value:
    """`x` broadcast against `shape`."""
    if isinstance(x, HostTensor) and is_foldable(x) and not any(map(is_symbolic, shape)):
        require_small(full_shape := np.broadcast_shapes(x.shape, tuple(shape)))
        return HostTensor(np.broadcast_to(x.array, full_shape), x.dtype)
    x = reshape(x, (*[1] * (len(shape) - x.rank), *x.shape))
    for axis, size in enumerate(shape, x.rank - len(shape)):
        if size not in (1, x.shape[axis]):
            alignment = align([x, orient_vector(_create_zeros(size), axis, x.rank)], keeps_storage=True)
            variable, zeros = alignment.variables
            x = alignment.create_result(variable + cast_variable(zeros, variable.dtype), x.dtype)
    return x


def freeze_zeros(x: Value) -> Value:
    """Exporters store the zeros that a recurrence starts from as an initializer, which is no weight."""
    return HostTensor(x.array, x.dtype) if isinstance(x, HostTensor) and x.is_weight and not x.array.any() else x


@converts("Constant")
def _convert_constant(node: Node) -> Value:
    if (tensor := node.get_attribute("value")) is not None:
        array = read_tensor(tensor)
        return HostTensor(array, require_supported_type(array.dtype))
    for name in ("value_int", "value_ints", "value_float", "value_floats"):
        if (numbers := node.get_attribute(name)) is not None:
            return create_host_tensor(numbers, INT64 if "int" in name else FLOAT32)
    raise ValueError("only dense numeric values are supported")


@converts("Identity")
def _convert_identity(node: Node) -> Value:
    x = node.get_input()
    # Exporters store equal weights, such as untrained biases, only once.
    return dataclasses.replace(x, name=node.output_names[0]) if isinstance(x, HostTensor) else x


@converts("Shape")
def _convert_shape(node: Node) -> Value:
    sizes = node.get_input().shape[node.get_attribute("start") : node.get_attribute("end")]
    return create_host_tensor(np.array(sizes, object), INT64)


@converts("Size")
def _convert_size(node: Node) -> Value:
    return create_host_tensor(multiply_sizes(node.get_input().shape), INT64)


@converts("ConstantOfShape")
def _convert_constant_of_shape(node: Node) -> Value:
    tensor = node.get_attribute("value")
    fill = np.float32(0) if tensor is None else read_tensor(tensor).reshape(())
    return expand(create_host_tensor(fill, require_supported_type(fill.dtype)), node.get_required_sizes("input", 0))


@converts("Expand")
def _convert_expand(node: Node) -> Value:
    x, shape = node.get_input(), node.get_required_sizes("shape", 1)
    batch_size = node.scope.symbols.batch_size
    if isinstance(x, HostTensor) and x.is_weight and batch_size is not None:
        # A file of fixed sizes repeats a class token or an initial state by a constant that equals its batch size.
        declared_size, own_shape = substitute_declared_sizes(batch_size), (*[1] * len(shape), *x.shape)[-len(shape) :]
        axes = [axis for axis, size in enumerate(shape) if size == declared_size != own_shape[axis]]
        if axes and batch_size not in shape:
            shape[axes[0]] = batch_size
        elif _substitute_shape(shape) == x.shape:
            x = freeze_zeros(x)
    return expand(x, shape)


def _substitute_shape(shape: Sequence[Size]) -> Sizes:
    return tuple(map(substitute_declared_sizes, shape))


@converts("Range")
def _convert_range(node: Node) -> Value:
    # The range is computed in float64.
    node.skip_attributes("stash_type")
    (start,), (limit,) = node.get_required_sizes("start", 0), node.get_required_sizes("limit", 1)
    (delta,), dtype = node.get_constants("delta", 2), node.get_input().dtype
    if not is_float(dtype):
        count = -((start - limit) // delta) if delta > 0 else -((limit - start) // -delta)
    elif is_symbolic(limit) and not is_symbolic(start) and start % 1 == 0 and delta == 1:
        count = limit - int(start)
    else:
        count = math.ceil((require_fixed(limit, "limit") - require_fixed(start, "start")) / delta)
    indices = cast_value(create_indices(maximum(count, 0)), FLOAT64 if is_float(dtype) else INT64)
    return cast_value(compute("Add", compute("Mul", indices, delta), start), dtype)


def compute_diagonal_offsets(shape: Sizes) -> Value:
    """Column index minus row index, for the last two axes."""
    rows, columns = shape[-2:]
    return compute("Sub", create_indices(columns), orient_vector(create_indices(rows), 0, 2))


@converts("EyeLike")
def _convert_eye_like(node: Node) -> Value:
    x, code = node.get_input(), node.get_attribute("dtype")
    is_on_diagonal = compute("Equal", compute_diagonal_offsets(x.shape), node.get_attribute("k"))
    return cast_value(is_on_diagonal, x.dtype if code is None else decode_element_type(code))


@converts("Trilu")
def _convert_trilu(node: Node) -> Value:
    x = node.get_input()
    offset = cast_value(reshape(node.get_input(1), ()), FLOAT32) if node.has_input(1) else 0
    comparison = "GreaterOrEqual" if node.get_attribute("upper") else "LessOrEqual"
    return compute("Where", compute(comparison, compute_diagonal_offsets(x.shape), offset), x, 0)


@converts("Reshape")
def _convert_reshape(node: Node) -> Value:
    x, sizes = node.get_input(), node.get_required_sizes("shape", 1)
    if not node.get_attribute("allowzero"):
        sizes = [x.shape[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    return reshape(x, resolve_target(x, sizes))


@converts("Flatten")
def _convert_flatten(node: Node) -> Value:
    x, axis = node.get_input(), node.get_attribute("axis")
    return reshape(x, [multiply_sizes(x.shape[:axis]), multiply_sizes(x.shape[axis:])])


@converts("Squeeze")
def _convert_squeeze(node: Node) -> Value:
    x = node.get_input()
    if not (axes := node.get_axes(1, x.rank)):
        # An open axis stays. So does a dynamic one of declared size 1, if no node depends on the rank of the result.
        shape = x.shape if node.scope.is_final_value(node.output_names[0]) else _substitute_shape(x.shape)
        axes = [axis for axis, size in enumerate(shape) if size == 1]
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


@converts("Unsqueeze")
def _convert_unsqueeze(node: Node) -> Value:
    x, axes = node.get_input(), node.get_constants("axes", 1)
    shape = list(x.shape)
    for axis in sorted(normalize_axis(axis, x.rank + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return reshape(x, shape)


@converts("Transpose")
def _convert_transpose(node: Node) -> Value:
    x = node.get_input()
    return transpose(x, node.get_attribute("perm", list(reversed(range(x.rank)))))


@converts("DepthToSpace")
def _convert_depth_to_space(node: Node) -> Value:
    x, block = node.get_input(), node.get_required_attribute("blocksize")
    count, channels, height, width = x.shape
    depth = channels // block**2
    if node.get_choice("mode", {"DCR": False, "CRD": True}, "DCR"):
        blocks = transpose(reshape(x, [count, depth, block, block, height, width]), [0, 1, 4, 2, 5, 3])
    else:
        blocks = transpose(reshape(x, [count, block, block, depth, height, width]), [0, 3, 4, 1, 5, 2])
    return reshape(blocks, [count, depth, height * block, width * block])


@converts("SpaceToDepth")
def _convert_space_to_depth(node: Node) -> Value:
    x, block = node.get_input(), node.get_required_attribute("blocksize")
    count, channels, height, width = x.shape
    blocks = reshape(x, [count, channels, height // block, block, width // block, block])
    permutation = node.get_choice("mode", {"DCR": [0, 3, 5, 1, 2, 4], "CRD": [0, 1, 3, 5, 2, 4]}, "DCR")
    return reshape(transpose(blocks, permutation), [count, channels * block**2, height // block, width // block])
