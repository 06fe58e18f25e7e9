"""Algebraic rewrites of a flat graph that preserve its values and make it faster."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import jax

from cntk_layers import ops
from cntk_layers.compiler.ir.graph import FlatGraph, Instruction, Loop
from cntk_layers.graph.function import Function, apply
from cntk_layers.graph.op import Op, RowClass
from cntk_layers.graph.variable import Variable, constant
from cntk_layers.ops.linear import TIMES
from cntk_layers.ops.rules import keep_shape
from cntk_layers.ops.slicing import SLICE, SPLICE, get_slice_range

_SPLIT = Op("Split", lambda x, sizes, axis: jax.lax.split(x, sizes, axis), RowClass.PER_ROW, keep_shape)


def distribute_matmuls(graph: FlatGraph) -> None:
    """Distribute a matmul with a weight over the parts of its operand, where they are cheaper separately."""
    loop_of = {v: loop for loop in graph.schedule(graph.outputs) if isinstance(loop, Loop) for v in loop.outputs}
    replacements: dict[Instruction, Function] = {}
    for matmul in graph.list_upstream(graph.outputs):
        if matmul.op is not TIMES or matmul.attributes["output_rank"] != 1:
            continue
        (x, weight), source = matmul.inputs, graph.producer.get(matmul.inputs[0])
        if not source or weight.dynamic_axes or len(weight.shape) != 2 or min((*x.shape, *weight.shape)) < 0:
            continue
        if source.op is SPLICE and len(x.shape) == 1 and all(len(part.shape) == 1 for part in source.inputs):
            is_in_loop = [x in loop_of and loop_of.get(part) is loop_of[x] for part in source.inputs]
            is_mixed = len(set(is_in_loop)) > 1 or len({part.is_sparse for part in source.inputs}) > 1
            if is_mixed and x.dtype == weight.dtype and sum(part.shape[0] for part in source.inputs) == x.shape[0]:
                replacements[matmul] = _multiply_parts(source.inputs, is_in_loop, weight)
        elif source.op.rows is RowClass.DELAY and x.is_sparse and x not in loop_of:
            if source.inputs[1].shape == x.shape and getattr(source.inputs[1], "_literal", None) != 0:
                replacements[matmul] = _multiply_delay(source, weight)
    graph.replace(replacements)


def _multiply_parts(parts: Sequence[Variable], is_in_loop: Sequence[bool], weight: Variable) -> Function:
    """[h, x] @ W as x @ W2 + h @ W1: the first term leaves the loop, and a sparse part stays sparse."""
    bounds = itertools.pairwise(itertools.accumulate((part.shape[0] for part in parts), initial=0))
    terms = [
        ops.times(part if part.dtype == weight.dtype else ops.cast(part, weight.dtype), ops.slice(weight, 0, *bound))
        for part, bound in zip(parts, bounds, strict=True)
    ]
    return functools.reduce(ops.plus, [terms[n] for n in sorted(range(len(terms)), key=is_in_loop.__getitem__)])


def _multiply_delay(delay: Instruction, weight: Variable) -> Function:
    """A delayed sparse sequence stays sparse only if it starts from zero, so its initial state is a separate term."""
    x, initial_state = delay.inputs
    zeros = ops.reconcile_dynamic_axes(constant(0, weight.shape[1:], weight.dtype), x)
    initial_term = apply(delay.op, zeros, ops.times(initial_state, weight), **delay.attributes)
    return ops.times(apply(delay.op, x, 0, **delay.attributes), weight) + initial_term


def merge_slices(graph: FlatGraph) -> None:
    """Replace slices that tile an axis, like a cell's gates, by one split: its gradient is a concatenation."""
    siblings: dict[tuple[Variable, int], list[tuple[range, Instruction]]] = {}
    for instruction in dict.fromkeys(graph.producer.values()):
        attributes = instruction.attributes
        if instruction.op is SLICE and attributes["strides"] == (1,) and min(instruction.inputs[0].shape) >= 0:
            (x,), (axis,) = instruction.inputs, attributes["axes"]
            indices = get_slice_range(x.shape[axis], attributes["begins"][0], attributes["ends"][0], 1)
            siblings.setdefault((x, axis % len(x.shape)), []).append((indices, instruction))
    for (x, axis), slices in siblings.items():
        slices.sort(key=lambda pair: pair[0].start)
        sizes = [len(indices) for indices, _ in slices]
        bounds = [*(indices.start for indices, _ in slices), x.shape[axis]]
        if len(slices) > 1 and bounds == [0, *itertools.accumulate(sizes)]:
            outputs = [instruction.outputs[0] for _, instruction in slices]
            graph.add(Instruction(_SPLIT, [x], outputs, {"sizes": sizes, "axis": axis}, slices[0][1].label))
