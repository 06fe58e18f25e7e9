"""Ops that read or write elements at indices."""

from __future__ import annotations

import numpy as np

from cntk_layers import ops
from cntk_layers.formats.onnx.importing.alignment import align
from cntk_layers.formats.onnx.importing.converters.elementwise import cast_value, compute, compute_formula
from cntk_layers.formats.onnx.importing.converters.shapes import (
    create_indices,
    insert_axis,
    orient_vector,
    remove_axis,
    reshape,
)
from cntk_layers.formats.onnx.importing.nodes import Node, converts
from cntk_layers.formats.onnx.importing.padding import remove_batch_factor
from cntk_layers.formats.onnx.importing.sizes import (
    DynamicAxisError,
    Size,
    is_ragged,
    is_symbolic,
    multiply_sizes,
    substitute_declared_sizes,
)
from cntk_layers.formats.onnx.importing.tensors import (
    FLOAT32,
    INT64,
    DynamicFactor,
    HostTensor,
    Tensor,
    Value,
    as_tensor,
    cast_variable,
    create_host_tensor,
    create_tensor,
    is_foldable,
    replace_size,
    require_small,
)
from cntk_layers.graph.function import apply
from cntk_layers.graph.node import nodes
from cntk_layers.graph.operand import Operand
from cntk_layers.graph.variable import Variable
from cntk_layers.ops.lookup import GATHER
from cntk_layers.ops.onnx.dynamic_sizes import ITEM_INDEX, MAX_AXIS_SIZE, REQUIRE_OWN_ITEM, SOURCE_SEQUENCE_AXIS
from cntk_layers.ops.onnx.tensors import GATHER_ELEMENTS, SCATTER_ELEMENTS, SCATTER_REDUCTIONS
from cntk_layers.ops.sequence.selection import GATHER_PACKED, PACKED_INDEX

# The ops raise an error for this index.
_INVALID_INDEX = 2.0**30
_INDEXED_AXIS = "indexed"


def replace_steps(x: Tensor, axis: int, variable: Operand, lengths: tuple[Size, ...]) -> Tensor:
    """`x` with another length along its sequence axis, or without that axis."""
    batch = x.batch and x.batch._replace(axis=x.batch.axis - (x.batch.axis > axis and not lengths))
    sequence = DynamicFactor(axis, lengths[0]) if lengths else None
    return create_tensor(variable, replace_size(x.shape, axis, *lengths), x.dtype, batch, sequence)


def _take_steps(x: Tensor, indices: Value, axis: int) -> Tensor | None:
    """`take` along the sequence axis without padding it, if that is possible."""
    if isinstance(indices, HostTensor) and indices.rank == 0 and indices.array.item() in (0, x.shape[axis] - 1):
        pick_step = ops.sequence.first if indices.array.item() == 0 else ops.sequence.last
        return replace_steps(x, axis, pick_step(x.variable), ())
    if isinstance(indices, Tensor) and indices.rank == 1 and indices.is_sequence_axis(0):
        steps = apply(PACKED_INDEX, x.variable, cast_variable(indices.variable, x.variable.dtype))
        return replace_steps(x, axis, apply(GATHER_PACKED, x.variable, steps), indices.shape)
    return None


def take(x: Value, indices: Value, axis: int) -> Value:
    """`np.take` with indices that are not negative."""
    if isinstance(x, HostTensor) and isinstance(indices, HostTensor) and is_foldable(x) and not indices.is_symbolic:
        require_small(replace_size(x.shape, axis, *indices.shape))
        return create_host_tensor(np.take(x.array, indices.array.astype(np.int64), axis), x.dtype)
    if isinstance(x, Tensor) and x.is_sequence_axis(axis) and (steps := _take_steps(x, indices, axis)):
        return steps
    if (
        isinstance(indices, HostTensor)
        and indices.rank == 0
        and not (indices.is_symbolic or is_symbolic(x.shape[axis]))
    ):
        return remove_axis(slice_static_axis(x, axis, range(int(indices.array), int(indices.array) + 1)), axis)
    return _gather(x, indices, axis)


def slice_static_axis(x: Value, axis: int, indices: range) -> Tensor:
    alignment = align([x], along=[axis], keeps_storage=True)
    lowest, highest = sorted((indices[0], indices[-1]))
    variable = ops.slice(alignment.variables[0], alignment.get_static_axis(axis), lowest, highest + 1, indices.step)
    return alignment.create_result(variable, x.dtype, new_sizes={axis: len(indices)})


def _gather(x: Value, indices: Value, axis: int) -> Tensor:
    index_labels = [(_INDEXED_AXIS, n) for n in range(indices.rank)]
    labels = [range(x.rank), index_labels]
    alignment = align([x, indices], labels, along=[axis], neutral_value=0, padding_value=0, keeps_storage=True)
    variable = apply(GATHER, *alignment.variables, axis=alignment.get_static_axis(axis, labels[0]))
    return alignment.create_result(variable, x.dtype, [*range(axis), *index_labels, *range(axis + 1, x.rank)])


def _normalize_indices(indices: Value, size: Size) -> Value:
    """Indices that count from the start. One that is out of range raises an error when it is used."""
    if isinstance(indices, HostTensor) and not indices.is_symbolic and not is_symbolic(size):
        if indices.array.size and not -size <= indices.array.min() <= indices.array.max() < size:
            raise ValueError(f"an index is out of range for an axis of size {size}")
        return create_host_tensor(indices.array.astype(np.int64) % max(size, 1), INT64)

    def normalize(index: Variable, count: Variable) -> Operand:
        from_start = index + ops.less(index, 0) * count
        return ops.element_select(ops.greater_equal(from_start, 0) * ops.less(index, count), from_start, _INVALID_INDEX)

    dtype = FLOAT32 if is_symbolic(size) or size < MAX_AXIS_SIZE else INT64
    return compute_formula(normalize, cast_value(indices, dtype), create_host_tensor(size, dtype))


def _index_within_items(x: Value, indices: Value, axis: int) -> tuple[Value, Value] | None:
    """(one item of `x`, indices into it), if the indices count along the batch axis, as in `x[arange(batch), last]`."""
    if not (isinstance(x, Tensor) and x.batch and (x.batch.axis, x.batch.outer_size) == (axis, 1)):
        return None
    owner = indices.variable._node if isinstance(indices, Tensor) and indices.batch else None
    if not (owner and any(upstream.op is ITEM_INDEX for upstream in nodes(owner))):
        return None
    item = remove_batch_factor(x)

    def subtract_offset(index: Variable, item_index: Variable, count: Variable) -> Operand:
        own_index = index - item_index * count
        return apply(REQUIRE_OWN_ITEM, ops.element_select(ops.less(own_index, count), own_index, -1))

    item_indices = remove_axis(remove_batch_factor(as_tensor(create_indices(x.batch.size))), 0)
    count = create_host_tensor(item.shape[axis], INT64)
    return item, compute_formula(subtract_offset, cast_value(indices, INT64), item_indices, count)


@converts("Gather")
def _convert_gather(node: Node) -> Value:
    x, indices = node.get_inputs()
    axis = node.get_axis(x.rank)
    if operands := _index_within_items(x, indices, axis):
        return _gather(*operands, axis)
    size = x.shape[axis]
    if not is_ragged(size):
        return take(x, _normalize_indices(indices, size), axis)
    if isinstance(indices, HostTensor) and indices.rank == 0:
        index = indices.array.item()
        if index == 0 or index in (-1, size - 1, substitute_declared_sizes(size) - 1):
            return take(x, create_host_tensor(0 if index == 0 else size - 1, FLOAT32), axis)
    return _gather(x, _normalize_indices(indices, size), axis)


def _gather_elements(x: Value, indices: Value, axis: int) -> Tensor:
    """`np.take_along_axis` with indices that are not negative."""
    x, indices = _index_within_items(x, indices, axis) or (x, indices)
    labels = [replace_size(tuple(range(x.rank)), axis, _INDEXED_AXIS), range(x.rank)]
    alignment = align([x, indices], labels, along=[_INDEXED_AXIS], neutral_value=0, padding_value=0, keeps_storage=True)
    (variable, index_variable), static_axis = alignment.variables, alignment.get_static_axis(_INDEXED_AXIS, labels[0])
    if axis not in alignment.dynamic_labels:
        return alignment.create_result(apply(GATHER_ELEMENTS, variable, index_variable, axis=static_axis), x.dtype)
    index_variable = ops.reshape(index_variable, 1, static_axis, static_axis).output
    elements = apply(GATHER_ELEMENTS, variable, index_variable, axis=static_axis)
    return alignment.create_result(ops.squeeze(elements, static_axis), x.dtype)


def _crop_to_indices(x: Value, indices: Value, axis: int) -> Value:
    """Along the other axes, `indices` may be shorter than `x`."""
    for other_axis, size in enumerate(indices.shape):
        own_size = x.shape[other_axis]
        if other_axis != axis and size != own_size and not (is_symbolic(size) and is_symbolic(own_size)):
            x = take(x, _normalize_indices(create_indices(size), own_size), other_axis)
    return x


@converts("GatherElements")
def _convert_gather_elements(node: Node) -> Value:
    x, indices = node.get_inputs()
    axis = node.get_axis(x.rank)
    return _gather_elements(_crop_to_indices(x, indices, axis), _normalize_indices(indices, x.shape[axis]), axis)


def _flatten_indexed_axes(x: Value, indices: Value, first_axis: int) -> tuple[Value, Value]:
    """Index tuples as offsets into one axis of `x`, and of the same rank, as `GatherElements` takes them."""
    end_axis = first_axis + indices.shape[-1]
    batch_shape, indexed_shape, slice_shape = x.shape[:first_axis], x.shape[first_axis:end_axis], x.shape[end_axis:]
    offsets: Value = create_host_tensor(0, INT64)
    for position, size in enumerate(indexed_shape):
        column = _normalize_indices(take(indices, create_host_tensor(position, INT64), indices.rank - 1), size)
        offsets = compute("Add", compute("Mul", offsets, size), cast_value(column, INT64))
    offset_count = multiply_sizes(indices.shape[first_axis:-1])
    return (
        reshape(x, (*batch_shape, multiply_sizes(indexed_shape), *slice_shape)),
        reshape(offsets, (*indices.shape[:first_axis], offset_count, *[1] * len(slice_shape))),
    )


@converts("GatherND")
def _convert_gather_nd(node: Node) -> Value:
    (x, indices), first_axis = node.get_inputs(), node.get_attribute("batch_dims", 0)
    elements = _gather_elements(*_flatten_indexed_axes(x, indices, first_axis), first_axis)
    return reshape(elements, replace_size(elements.shape, first_axis, *indices.shape[first_axis:-1]))


def _scatter_elements(node: Node, x: Value, indices: Value, updates: Value, axis: int) -> Tensor:
    reduction = node.get_choice("reduction", {name: name for name in SCATTER_REDUCTIONS}, "none")
    if reduction in ("add", "mul") and x.dtype.kind in "biu":
        raise ValueError(f"its reduction '{reduction}' is supported only for floats")
    # The updates may be shorter than `x` along any axis, so their static axes have labels of their own.
    update_labels = [n if n != axis and updates.shape[n] == x.shape[n] else (_INDEXED_AXIS, n) for n in range(x.rank)]
    along = [label for n, own in enumerate(update_labels) if own != n for label in (n, own)]
    alignment = align(
        [x, indices, updates], [range(x.rank), update_labels, update_labels], along=along, padding_value=0
    )
    static_axis = alignment.get_static_axis(axis)
    variable = apply(SCATTER_ELEMENTS, *alignment.variables, axis=static_axis, reduction=reduction)
    return alignment.create_result(variable, x.dtype)


@converts("ScatterElements", "Scatter")
def _convert_scatter_elements(node: Node) -> Value:
    x, indices, updates = node.get_inputs()
    axis = node.get_axis(x.rank)
    return _scatter_elements(node, x, _normalize_indices(indices, x.shape[axis]), updates, axis)


@converts("ScatterND")
def _convert_scatter_nd(node: Node) -> Value:
    x, indices, updates = node.get_inputs()
    rows, offsets = _flatten_indexed_axes(x, indices, 0)
    updates = reshape(updates, (offsets.shape[0], *rows.shape[1:]))
    return reshape(_scatter_elements(node, rows, offsets, updates, 0), x.shape)


@converts("Compress")
def _convert_compress(node: Node) -> Value:
    x, condition = node.get_inputs()
    if node.get_attribute("axis") is None:
        x = reshape(x, [multiply_sizes(x.shape)])
    axis = node.get_axis(x.rank, 0)
    if isinstance(condition, HostTensor) and not condition.is_symbolic:
        return take(
            x, _normalize_indices(create_host_tensor(np.flatnonzero(condition.array), INT64), x.shape[axis]), axis
        )
    x, condition = as_tensor(x), as_tensor(condition)
    if not (x.is_sequence_axis(axis) and condition.is_sequence_axis(0)):
        raise DynamicAxisError("its condition depends on data, but does not select the steps of a sequence")
    steps = ops.sequence.gather(x.variable, cast_variable(condition.variable, x.variable.dtype)).output
    length = node.scope.symbols.define_symbol("selected_steps", steps, SOURCE_SEQUENCE_AXIS)
    return replace_steps(x, axis, steps, (length,))


def compare_with_positions(indices: Value, axis: int, size: Size) -> Value:
    """A mask along `axis`, which has size 1 in `indices`, that is true at those indices."""
    return compute("Equal", cast_value(indices, FLOAT32), orient_vector(create_indices(size), axis, indices.rank))


@converts("OneHot")
def _convert_one_hot(node: Node) -> Value:
    indices, values, (depth,) = (
        cast_value(node.get_input(), INT64),
        node.get_input(2),
        node.get_required_sizes("depth", 1),
    )
    depth, axis = depth if is_symbolic(depth) else int(depth), node.get_axis(indices.rank + 1)
    if node.version >= 11:
        indices = compute("Where", compute("Less", indices, 0), compute("Add", indices, depth), indices)
    if isinstance(values, HostTensor):
        values = HostTensor(values.array, values.dtype)
    off_value, on_value = (take(values, create_host_tensor(index, INT64), 0) for index in (0, 1))
    return compute("Where", compare_with_positions(insert_axis(indices, axis), axis, depth), on_value, off_value)
