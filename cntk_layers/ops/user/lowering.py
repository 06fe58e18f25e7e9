"""Puts a `UserFunction` into a compiled program: padding is stripped on the way out and restored on the way in."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from cntk_layers.graph.op import Op, RowClass
from cntk_layers.graph.types import Type
from cntk_layers.graph.variable import Revision, Variable
from cntk_layers.ops.user.callbacks import call_host, get_current_run, load_state, save_state
from cntk_layers.ops.user.passes import describe_function, run_backward, run_forward
from cntk_layers.ragged import Context, HostRows, Plan, Rows, SequenceLayout
from cntk_layers.values import Value

_HANDLE = jax.ShapeDtypeStruct((), np.int32)


class RowMask(NamedTuple):
    """Which rows of a padded array are valid, and how they form sequences."""

    rows: Any
    lengths: Any = None
    #: The mask of `lengths`.
    sequences: RowMask | None = None


def get_row_mask(layout: Any) -> RowMask | None:
    if isinstance(layout, SequenceLayout):
        return RowMask(layout.valid, layout.lengths, get_row_mask(layout.batch))
    return layout and RowMask(layout.valid)


def get_slot_mask(active_mask: jax.Array, variable: Variable) -> RowMask | None:
    """In a loop, each active batch slot holds one step of a sequence."""
    mask = RowMask(active_mask) if variable.dynamic_axes else None
    for _ in variable.dynamic_axes[1:]:
        mask = RowMask(active_mask, jnp.ones(len(active_mask), np.int32), mask)
    return mask


def strip_padding(data: np.ndarray, mask: RowMask | None) -> Value:
    if mask is None:
        return Value.from_rows(data[None])
    if mask.sequences is None:
        return Value.from_rows(data[mask.rows])
    lengths = strip_padding(mask.lengths, mask.sequences)
    return Value.from_rows(data[mask.rows], lengths.dense_rows(), outer_lengths=lengths.lengths_by_axis)


class _LengthError(ValueError):
    """A result has other lengths, or another batch size, than the program has rows for."""


class _UndeclaredLengthsError(ValueError):
    """`forward` changed the lengths. Its function now declares that, so the call succeeds if it is repeated."""


def retry_if_lengths_change[Call: Callable[..., Any]](call: Call) -> Call:
    """Repeat a call that builds and runs a program, if a user function turns out to change lengths."""

    @functools.wraps(call)
    def call_with_retries(*args: object, **kwargs: object) -> object:
        while True:
            try:
                return call(*args, **kwargs)
            except _UndeclaredLengthsError:
                continue

    return cast(Call, call_with_retries)


def _add_padding(user: Any, variable: Variable, value: Value | None, like: Any, mask: RowMask | None) -> np.ndarray:
    padded = np.zeros(like.shape, like.dtype)
    if value is None:
        return padded
    template = strip_padding(padded, mask)
    if value.rows.shape != template.rows.shape or not np.array_equal(value.mask > 0, template.mask > 0):
        actual, expected = (
            (v.shape if v.lengths is None else f"lengths {v.lengths.tolist()}") for v in (value, template)
        )
        raise _LengthError(f"{describe_function(user)} gave {actual} for {variable}, where {expected} was expected")
    padded[... if mask is None else mask.rows] = value.dense_rows()[0 if mask is None else ...]
    return padded


class _CallSite(NamedTuple):
    """One call of a user function in a program."""

    user: Any
    #: The padded arrays' shapes and types.
    operands: list[Any]
    outputs: list[Any]
    #: Whether `_plan` has run the forward pass already.
    is_planned: bool = False
    is_in_loop: bool = False

    def forward(self, arrays: Sequence[Any], masks: Any, retain: bool) -> Any:
        """(outputs, state handle). `masks` holds the `RowMask` of each operand and of each output."""
        user = self.user

        def run_on_host(arrays: Any, masks: Any) -> Any:
            run = get_current_run()
            if self.is_planned:
                state, values = user._cache["planned"]
            else:
                operands = list(map(strip_padding, arrays, masks[0]))
                # Each program assigns sequences to batch slots in its own way.
                key = user, run.program if self.is_in_loop else None
                state, values = run.call_once(key, lambda: run_forward(user, operands, retain or run.training))
            try:
                padded = list(map(functools.partial(_add_padding, user), user.outputs, values, self.outputs, masks[1]))
            except _LengthError as error:
                if self.is_in_loop or user.changes_lengths:
                    raise
                user.changes_lengths = True
                Revision.current += 1
                raise _UndeclaredLengthsError(f"{error}; set changes_lengths = True in its class") from None
            return padded, save_state(state if retain else None)

        return call_host(run_on_host, (self.outputs, _HANDLE), list(arrays), masks)

    def backward(self, handle: Any, gradients: Sequence[Any], masks: Any) -> list[jax.Array]:
        user = self.user

        def run_on_host(handle: Any, gradients: Any, masks: Any) -> Any:
            values = run_backward(user, load_state(handle), list(map(strip_padding, gradients, masks[1])))
            return list(map(functools.partial(_add_padding, user), user.inputs, values, self.operands, masks[0]))

        return call_host(run_on_host, self.operands, handle, list(gradients), masks)


def _get_struct(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def _get_output_layout(output: Variable, context: Context, operands: Sequence[Rows], user: Any) -> Any:
    if output.dynamic_axes == user.outputs[0].dynamic_axes:
        return context.layout
    for variable, (_, layout) in zip([user.outputs[0], *user.inputs], [(None, context.layout), *operands], strict=True):
        if output.dynamic_axes and variable.dynamic_axes[: len(output.dynamic_axes)] == output.dynamic_axes:
            while layout.dynamic_rank > len(output.dynamic_axes):
                layout = layout.batch
            return layout
    if output.dynamic_axes:
        raise ValueError(
            f"{describe_function(user)}: {output} lies on an axis that neither its first output nor any input has"
        )
    return None


def lower(context: Context, *operands: Rows, user: Any, count: int) -> list[Rows]:
    layouts = [_get_output_layout(output, context, operands, user) for output in user.outputs]
    shapes = context.static or [output.shape for output in user.outputs]
    outputs = [
        jax.ShapeDtypeStruct((layout.capacity, *shape) if layout else shape, output.dtype)
        for output, shape, layout in zip(user.outputs, shapes, layouts, strict=True)
    ]
    arrays = [operand.data for operand in operands]
    site = _CallSite(user, list(map(_get_struct, arrays)), outputs, is_planned=context.static is not None)
    retain = context.training

    @jax.custom_vjp
    def run(arrays: Any, masks: Any) -> Any:
        return site.forward(arrays, masks, retain)[0]

    def run_and_save(arrays: Any, masks: Any) -> Any:
        results, handle = site.forward(arrays, masks, True)
        return results, (handle, masks)

    run.defvjp(run_and_save, lambda residuals, gradients: (site.backward(residuals[0], gradients, residuals[1]), None))
    masks = [get_row_mask(operand.layout) for operand in operands], list(map(get_row_mask, layouts))
    results = run(arrays if any(user._differentiable) else jax.lax.stop_gradient(arrays), masks)
    results = [
        x if is_differentiable else jax.lax.stop_gradient(x)
        for x, is_differentiable in zip(results, user._differentiable, strict=True)
    ]
    return [Rows(layout.refill_padding(x) if layout else x, layout) for x, layout in zip(results, layouts, strict=True)]


def _create_loop_site(
    user: Any, active_mask: jax.Array, operands: Sequence[Rows]
) -> tuple[_CallSite, list[jax.Array], Any]:
    arrays = [
        jnp.broadcast_to(data, (len(active_mask), *data.shape)) if variable.dynamic_axes and not layout else data
        for variable, (data, layout) in zip(user.inputs, operands, strict=True)
    ]
    outputs = [jax.ShapeDtypeStruct((len(active_mask), *output.shape), output.dtype) for output in user.outputs]
    masks = tuple([get_slot_mask(active_mask, variable) for variable in group] for group in (user.inputs, user.outputs))
    return _CallSite(user, list(map(_get_struct, arrays)), outputs, is_in_loop=True), arrays, masks


def _run_forward_iteration(
    active_mask: jax.Array, operands: Sequence[Rows], requires_gradient: bool, user: Any, count: int
) -> Any:
    site, arrays, masks = _create_loop_site(user, active_mask, operands)
    return site.forward(arrays, masks, requires_gradient)


def _run_backward_iteration(
    active_mask: jax.Array, handle: Any, operands: Sequence[Rows], gradients: Any, user: Any, count: int
) -> Any:
    if not any(user._differentiable):
        return [None] * len(operands)
    site, _, masks = _create_loop_site(user, active_mask, operands)
    cotangents = [
        gradient * is_differentiable
        for gradient, is_differentiable in zip(gradients, user._differentiable, strict=True)
    ]
    operand_gradients = site.backward(handle, cotangents, masks)
    return [
        x.sum(0) if x.ndim > operand.data.ndim else x for x, operand in zip(operand_gradients, operands, strict=True)
    ]


def _plan(*operands: HostRows, user: Any, count: int) -> Plan:
    """Only the user's code knows the sizes of its outputs, so it runs ahead of the step, once."""
    if any(variable._type.is_nested for variable in (*user.inputs, *user.outputs)):
        raise ValueError("with nested sequences, its outputs must have fixed shapes and the lengths of its inputs")
    memo = operands[0].memo
    if user not in memo:
        values = [Value.from_rows(operand.fetch(), operand.lengths) for operand in operands]
        memo[user] = run_forward(user, values, operands[0].training)
    _, outputs = user._cache["planned"] = memo[user]
    lengths = np.ones(len(outputs[0].rows)) if outputs[0].lengths is None else outputs[0].lengths
    return Plan(lengths, static=tuple(output.rows.shape[1:] for output in outputs))


def _raise_unused(*_: Any, **__: Any) -> None:
    raise AssertionError("a user function describes its own outputs")


# Having a `dtype` rule keeps the compiler from casting the operands to one type.
RULES: dict[str, Any] = {"shape": _raise_unused, "dtype": _raise_unused, "calls_back": True}
_FIXED = Op("UserFunction", lower, RowClass.ACROSS, in_loop=(_run_forward_iteration, _run_backward_iteration), **RULES)
_FREE = Op("UserFunction", lower, RowClass.ACROSS, plan=_plan, **RULES)
_RESIZING = Op("UserFunction", lower, RowClass.ACROSS, plan=_plan, new_layout=True, **RULES)


def specialize(*operands: Type, user: Any, count: int) -> tuple[Op, dict[str, Any]]:
    """The cheapest way to run a user function, given which of its sizes are known in advance."""
    first, attributes = user.outputs[0], {"user": user, "count": count}
    known_axes = {axis for operand in operands for axis in operand.axes or ()}
    # Libraries such as Keras move elements between a sample and the batch by reshaping a raw value.
    sizes = {math.prod(variable.shape) for variable in (first, *user.inputs)}
    may_rebatch = not user.as_numpy and len(operands) == count == len(first.dynamic_axes) == 1 and len(sizes) > 1
    if first.dynamic_axes and (user.changes_lengths or may_rebatch or first.dynamic_axes[-1] not in known_axes):
        return _RESIZING, attributes
    return _FREE if any(min(output.shape, default=0) < 0 for output in user.outputs) else _FIXED, attributes
