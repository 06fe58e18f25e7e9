"""Emits the vectorized loop nest of a fusion."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from cntk_layers.kernels.cpu.codegen.elementwise import ELEMENTWISE_RULES
from cntk_layers.kernels.cpu.codegen.sizes import ceil_divide
from cntk_layers.kernels.cpu.codegen.stages import Fusion
from cntk_layers.kernels.rows.statements import (
    REDUCTION_IDENTITIES,
    Constant,
    Elementwise,
    Node,
    View,
    collect_dependencies,
)

if TYPE_CHECKING:
    from cntk_layers.kernels.cpu.codegen.builder import FunctionBuilder, Index, Pointer, Value


def emit_fusion(
    builder: FunctionBuilder, nodes: Sequence[Node], fusion: Fusion, buffers: Mapping[int, Pointer]
) -> None:
    """`buffers` maps each buffer that `fusion` accesses to its address."""
    *outer_sizes, length = fusion[0].shape
    builder = builder.with_vector_width(min(builder.vector_width, 1 << (length.bit_length() - 1)))
    with contextlib.ExitStack() as loops:
        outer_indices = [loops.enter_context(builder.for_range(size)) for size in outer_sizes]

        def get_address(view: View, inner_index: Index) -> Pointer:
            terms = zip((*outer_indices, inner_index), view.strides, strict=True)
            offset = sum((index * stride for index, stride in terms if stride), view.offset)
            return builder.rebind_pointer(buffers[view.buffer]) + offset

        _emit_inner_loop(builder, nodes, fusion, get_address)


def _emit_inner_loop(
    builder: FunctionBuilder, nodes: Sequence[Node], fusion: Fusion, get_address: Callable[[View, Index], Pointer]
) -> None:
    """The last vector overlaps the previous one, so that no load or store needs a mask."""
    length = fusion[0].shape[-1]
    vector_count, overlap = ceil_divide(length, builder.vector_width), -length % builder.vector_width
    live_nodes = {index: nodes[index] for index in collect_dependencies(nodes, [x.node for x in fusion])}
    # Assignments that reduce the inner axis accumulate in registers.
    reductions = [(x, x.reducer) for x in fusion if x.reducer and length > 1 and not x.destination.strides[-1]]
    accumulators = [builder.make_constant(REDUCTION_IDENTITIES[reducer]) for _, reducer in reductions]

    with builder.for_range(vector_count, accumulators) as vector_index:
        start = vector_index * builder.vector_width
        if overlap:
            is_last = vector_index.equals(vector_count - 1)
            shift = builder.select(is_last, builder.make_index(overlap), builder.make_index(0))
            start, is_repeated = start - shift, builder.make_prefix_mask(shift)
        values = _evaluate_nodes(builder, live_nodes, lambda view: get_address(view, start))
        accumulator_indices = iter(range(len(accumulators)))
        for assignment in fusion:
            value, destination, reducer = values[assignment.node], assignment.destination, assignment.reducer
            if overlap and reducer == "add":
                value = builder.select(is_repeated, builder.zero, value)
            if reducer and (assignment, reducer) in reductions:
                index = next(accumulator_indices)
                accumulators[index] = ELEMENTWISE_RULES[reducer](builder, accumulators[index], value)
                continue
            address, stride = get_address(destination, start), destination.strides[-1]
            if reducer:
                value = ELEMENTWISE_RULES[reducer](builder, _load_vector(address, stride), value)
            elif overlap and destination in live_nodes.values():
                # An in-place update must not be applied twice.
                value = builder.select(is_repeated, _load_vector(address, stride), value)
            _store_vector(address, stride, value)

    for (assignment, reducer), accumulator in zip(reductions, accumulators, strict=True):
        combine = functools.partial(ELEMENTWISE_RULES[reducer], builder)
        address = builder.with_vector_width(1).rebind_pointer(get_address(assignment.destination, 0))
        address[0] = combine(address[0], builder.reduce_vector(accumulator, combine))


def _evaluate_nodes(
    builder: FunctionBuilder, nodes: Mapping[int, Node], get_address: Callable[[View], Pointer]
) -> dict[int, Value]:
    values: dict[int, Value] = {}
    for index, node in nodes.items():
        match node:
            case Constant():
                values[index] = builder.make_constant(node.value)
            case View():
                values[index] = _load_vector(get_address(node), node.strides[-1])
            case Elementwise(primitive, operands):
                values[index] = ELEMENTWISE_RULES[primitive](builder, *(values[operand] for operand in operands))
    return values


def _load_vector(address: Pointer, stride: int) -> Value:
    if stride == 0:
        return address.load_broadcast(0)
    return address[0] if stride == 1 else address.load_strided(stride)


def _store_vector(address: Pointer, stride: int, vector: Value) -> None:
    if stride == 1:
        address[0] = vector
    else:
        address.store_strided(stride, vector)
