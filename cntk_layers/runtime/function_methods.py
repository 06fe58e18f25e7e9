"""`Function.eval`, `grad`, `forward` and `backward`."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from cntk_layers.compiler.backend import CompileOptions
from cntk_layers.compiler.batching.packing import Batch
from cntk_layers.compiler.ir.graph import list_instructions
from cntk_layers.compiler.lowering.autodiff import ProgramVjp, compute_vjp
from cntk_layers.compiler.lowering.interpreter import Effects, Interpreter
from cntk_layers.compiler.lowering.parts import run_parts
from cntk_layers.compiler.program import Program
from cntk_layers.graph.device import DeviceDescriptor
from cntk_layers.graph.function import Function, as_composite, attach_method
from cntk_layers.graph.operand import Operand
from cntk_layers.graph.type_aliases import FeedData, FeedMap, Feeds
from cntk_layers.graph.variable import Variable, as_variable
from cntk_layers.ops.flow import ASSIGN
from cntk_layers.ops.user.lowering import retry_if_lengths_change
from cntk_layers.ragged import RowData, dense
from cntk_layers.runtime.compile_options import get_compile_options
from cntk_layers.runtime.devices import use_device
from cntk_layers.runtime.executable_cache import compile_function
from cntk_layers.runtime.runner import PackedInputs, Runner
from cntk_layers.values import Value
from cntk_layers.values.feeds import bind_feeds, infer_input_shapes
from cntk_layers.values.results import present
from cntk_layers.values.value import to_value

#: One variable or function, or several.
type Operands = Operand | Iterable[Operand]


def get_runner(function: Function, outputs: Sequence[Variable], training: bool, arguments: Any) -> Runner:
    """Return the function's runner for these outputs on the default device. It lives as long as the function."""
    options = get_compile_options()
    cache, key = function._cache, (*outputs, training, options)
    runner = cache.get(key)
    if runner is None or runner.is_stale:
        infer_input_shapes(function, arguments)
        carries = cache.setdefault("carries", {})
        runner = cache[key] = Runner(
            outputs, training, options, carries=carries, shares_executables=True, is_inference_only=not training
        )
    return runner


def as_list(items: Any) -> list[Any]:
    return [items] if isinstance(items, Operand) else list(items)


def _to_variables(keys: Sequence[Any]) -> list[Variable]:
    for key in keys:
        if not isinstance(key, Operand):
            raise TypeError(f"expected variables or functions, got {key!r}; look a name up with find_by_name")
    return [as_variable(key) for key in keys]


def _resolve_outputs(function: Function, outputs: Any) -> tuple[list[Any], list[Variable]]:
    """The keys of the results, and their variables."""
    if outputs is None:
        return function._root.outputs, function._root.outputs
    has_several = isinstance(outputs, Function) and len(outputs.outputs) > 1
    keys = list(outputs.outputs) if has_several else as_list(outputs)
    return keys, _to_variables(keys)


def _unwrap_single(results: dict[Any, Any]) -> Any:
    return next(iter(results.values())) if len(results) == 1 else results


def _present_outputs(
    runner: Runner, inputs: PackedInputs, keys: Sequence[Any], arrays: Sequence[Any], as_numpy: bool
) -> dict[Any, Any]:
    """Results by key, for the program's first outputs."""
    triples = zip(keys, runner.program.outputs, arrays, strict=False)
    return {key: present(runner.unpack_value(inputs, v, data), as_variable(key), as_numpy) for key, v, data in triples}


@retry_if_lengths_change
def _start_evaluation(
    function: Function, arguments: Any, variables: Sequence[Variable], should_wait: bool
) -> tuple[Runner, PackedInputs, list[RowData]]:
    runner = get_runner(function, variables, False, arguments)
    inputs = runner.pack_inputs(bind_feeds(arguments, runner.program.inputs), may_partition=True)
    should_wait = should_wait or runner.program.calls_back
    return runner, inputs, runner.execute(runner.compute_outputs, inputs, should_wait=should_wait)


def _evaluate(function: Function, arguments: Any, outputs: Any, device: Any, as_numpy: bool) -> dict[Any, Any]:
    keys, variables = _resolve_outputs(function, outputs)
    with use_device(device):
        runner, inputs, arrays = _start_evaluation(function, arguments, variables, True)
    return _present_outputs(runner, inputs, keys, arrays, as_numpy)


def evaluate_batches(function: Function, batches: Iterable[Feeds]) -> Iterator[dict[Variable, Value]]:
    """Yield the outputs for each batch. The host prepares one batch while the device computes the one before it."""
    outputs = function.outputs
    calls = (_start_evaluation(function, batch, outputs, False) for batch in batches)
    for call, _ in itertools.pairwise(itertools.chain(calls, [None])):
        assert call
        runner, inputs, arrays = call
        yield _present_outputs(runner, inputs, outputs, runner.wait_for_result(arrays, inputs), as_numpy=False)


@attach_method
def eval(
    self: Function,
    arguments: Feeds | None = None,
    outputs: Operands | None = None,
    device: DeviceDescriptor | None = None,
    as_numpy: bool = True,
) -> Any:
    """Compute the outputs in inference mode.

    Args:
        arguments: Data by input or input name, or the data of the only input. An input with a sequence axis takes a
            list with an array `(length, *shape)` for each sequence; another, an array `(batch, *shape)`.
        outputs: The variables to compute; by default the function's outputs.
        device: The device to run on; by default that of `use_default_device`.
        as_numpy: Whether results are NumPy arrays, rather than `Value`s.

    Returns:
        One result, or a dict by variable if there are several. A result with a sequence axis is a list with an array
        `(length, *shape)` for each sequence; one with only the batch axis is an array `(batch, *shape)`.

    Example:
        >>> x = C.sequence.input_variable(1)
        >>> (2 * x).eval({x: [[1, 2], [3]]})
        [array([[2.], [4.]], dtype=float32), array([[6.]], dtype=float32)]
    """
    return _unwrap_single(_evaluate(self, arguments, outputs, device, as_numpy))


def _list_differentiable_leaves(program: Program) -> list[Variable]:
    """The variables that a program can be differentiated with respect to."""
    return [v for v in (*program.fed_inputs, *program.stored_variables) if v.needs_gradient]


def _find_leaf_indices(function: Function, program: Program, targets: Sequence[Variable]) -> dict[Variable, int]:
    """The index of each target among the differentiable leaves. One that the program does not read is left out."""
    index_of = {leaf: index for index, leaf in enumerate(_list_differentiable_leaves(program))}
    unread = [target for target in targets if target not in index_of]
    own_inputs = set(as_composite(function).inputs) if unread else set()
    for target in unread:
        if target not in own_inputs:
            hint = "; clone the function with an input in its place" if target.is_output else ""
            raise ValueError(f"{target} is not an input or a parameter of {function._root.label}{hint}")
        if not target.needs_gradient:
            raise ValueError(f"{target} has no gradient; only parameters and inputs with needs_gradient=True have one")
    return {target: index_of[target] for target in targets if target in index_of}


def _present_gradients(
    runner: Runner,
    inputs: PackedInputs,
    keys: Sequence[Any],
    gradient_of: Mapping[Variable, Any],
    arguments: Any,
    as_numpy: bool,
) -> dict[Any, Any]:
    results = {}
    for key, target in zip(keys, _to_variables(keys), strict=True):
        if target in gradient_of:
            value = runner.unpack_value(inputs, target, gradient_of[target])
        elif target.is_input:
            fed = bind_feeds(arguments, [target])[target]
            value = fed.replace_rows(np.zeros(fed.rows.shape, target.dtype))
        else:
            value = Value.from_rows(np.zeros((1, *target.shape), target.dtype))
        results[key] = present(value, target, as_numpy, sparse=False)
    return results


def _compute_gradients(
    program: Program, leaf_indices: tuple[int, ...], stored_arrays: Sequence[jax.Array], batch: Batch
) -> tuple[tuple[list[RowData], list[RowData]], Effects]:
    """Return the gradients of the last output's sum, and the other outputs."""

    def get_results(interpreter: Interpreter) -> tuple[jax.Array, tuple[list[RowData], Effects]]:
        total = interpreter.compute_total(program.outputs[-1])
        return total, (interpreter.get_outputs()[:-1], interpreter.collect_effects())

    def run_part(part: Batch) -> tuple[list[RowData], Effects]:
        interpreter = Interpreter(program, stored_arrays, part)
        total, vjp_function, auxiliary = compute_vjp(interpreter, wrt, get_results)
        outputs, effects = auxiliary
        return [*_apply_vjp(vjp_function, np.ones((), total.dtype), range(count)), *outputs], effects

    leaves, count = _list_differentiable_leaves(program), len(leaf_indices)
    wrt = [leaves[n] for n in leaf_indices]
    # As in CNTK, a user function's `backward` is called for every leaf that needs a gradient, requested or not.
    wrt += [leaf for leaf in leaves if leaf not in wrt] if program.calls_back else []
    results, effects = run_parts(program, batch, run_part, [*wrt[:count], *program.outputs[:-1]])
    return (results[:count], results[count:]), effects


@attach_method
@retry_if_lengths_change
def grad(
    self: Function,
    at: Feeds | None,
    wrt: Operands | None = None,
    outputs: Operands | None = None,
    device: DeviceDescriptor | None = None,
    as_numpy: bool = True,
    grad_root: Operand | None = None,
) -> Any:
    """Compute the gradient of the output's sum, in training mode.

    Args:
        at: The data, as for `eval`.
        wrt: The parameters and inputs to differentiate by; by default the arguments that need a gradient.
        outputs: Variables whose values are returned too.
        device: The device to run on; by default that of `use_default_device`.
        as_numpy: Whether results are NumPy arrays, rather than `Value`s.
        grad_root: The output to differentiate, if there are several.

    Returns:
        One gradient, or a dict if `wrt` lists several, each with the shape and dynamic axes of its variable. With
        `outputs`, the pair (gradients, outputs).

    Example:
        >>> x = C.input_variable(2, needs_gradient=True)
        >>> (x * x).grad({x: [[1, 3]]})
        array([[2., 6.]], dtype=float32)
    """
    root = self.output if grad_root is None else as_variable(grad_root)
    targets = as_list(wrt) if wrt is not None else [v for v in as_composite(self).arguments if v.needs_gradient]
    if not targets:
        raise ValueError("no argument needs a gradient; declare one with needs_gradient=True, or pass wrt")
    keys, requested = _resolve_outputs(self, () if outputs is None else outputs)
    with use_device(device):
        runner = get_runner(self, [*requested, root], True, at)
        leaf_indices = _find_leaf_indices(self, runner.program, _to_variables(targets))
        inputs = runner.pack_inputs(bind_feeds(at, runner.program.inputs), may_partition=True)
        gradients, arrays = runner.execute(runner.compile(_compute_gradients, tuple(leaf_indices.values())), inputs)
    gradient_of = dict(zip(leaf_indices, gradients, strict=True))
    results = _unwrap_single(_present_gradients(runner, inputs, targets, gradient_of, at, as_numpy))
    return (results, _unwrap_single(_present_outputs(runner, inputs, keys, arrays, as_numpy))) if keys else results


@dataclasses.dataclass(eq=False)
class BackPropState:
    """What `forward` keeps for `backward`."""

    runner: Runner
    inputs: PackedInputs
    arguments: Any
    #: The outputs that gradients may start from, each with its padded rows.
    roots: dict[Variable, jax.Array]
    vjp_function: ProgramVjp
    device: DeviceDescriptor | None
    #: The values of `assign`, by index in `Program.stored_variables`. As in CNTK, `backward` stores them.
    assignments: dict[int, jax.Array]


def _compute_vjp(
    program: Program, root_count: int, stored_arrays: Sequence[jax.Array], batch: Batch
) -> tuple[tuple[list[jax.Array], ProgramVjp, list[RowData], dict[int, jax.Array]], Effects]:
    """Return the last `root_count` outputs, their VJP function for every leaf, the other outputs, and assignments."""

    def get_results(interpreter: Interpreter) -> tuple[list[jax.Array], tuple[list[RowData], Effects]]:
        arrays = interpreter.get_outputs()
        return [dense(data) for data in arrays[-root_count:]], (arrays[:-root_count], interpreter.collect_effects())

    leaves, interpreter = _list_differentiable_leaves(program), Interpreter(program, stored_arrays, batch)
    roots, vjp_function, auxiliary = compute_vjp(interpreter, leaves, get_results)
    outputs, effects = auxiliary
    assigned = {each.inputs[0] for each in list_instructions(program.instructions) if each.op is ASSIGN}
    assignments = {n: effects.updates.pop(n) for n, v in enumerate(program.stored_variables) if v in assigned}
    return (roots, vjp_function, outputs, assignments), effects


@attach_method
@retry_if_lengths_change
def forward(
    self: Function,
    arguments: Feeds | None,
    outputs: Operands | None = None,
    keep_for_backward: Operands | None = None,
    device: DeviceDescriptor | None = None,
    as_numpy: bool = True,
) -> tuple[BackPropState | None, dict[Any, Any]]:
    """Compute the outputs, and optionally keep the state that `backward` needs.

    Args:
        arguments: The data, as for `eval`.
        outputs: The variables to compute; by default the function's outputs.
        keep_for_backward: The outputs that `backward` may start from. With any, it runs in training mode.
        device: The device to run on; by default that of `use_default_device`.
        as_numpy: Whether results are NumPy arrays, rather than `Value`s.

    Returns:
        The state for `backward`, or None without `keep_for_backward`; and a dict of results by variable, as from
        `eval`.

    Example:
        >>> x = C.input_variable(2, needs_gradient=True)
        >>> y = x * x
        >>> state, _ = y.forward({x: [[1, 3]]}, keep_for_backward=[y.output])
        >>> y.backward(state, {y.output: [[1, 10]]}, [x])[x]
        array([[ 2., 60.]], dtype=float32)
    """
    _, roots = _resolve_outputs(self, () if keep_for_backward is None else keep_for_backward)
    if not roots:
        return None, _evaluate(self, arguments, outputs, device, as_numpy)
    roots = list(dict.fromkeys(roots))
    keys, requested = _resolve_outputs(self, outputs)
    with use_device(device):
        runner = get_runner(self, [*requested, *roots], True, arguments)
        inputs = runner.pack_inputs(bind_feeds(arguments, runner.program.inputs))
        rows, vjp_function, arrays, assignments = runner.execute(runner.compile(_compute_vjp, len(roots)), inputs)
    root_rows = dict(zip(roots, rows, strict=True))
    state = BackPropState(runner, inputs, arguments, root_rows, vjp_function, device, assignments)
    return state, _present_outputs(runner, inputs, keys, arrays, as_numpy)


def _apply_vjp(vjp_function: ProgramVjp, cotangents: object, leaf_indices: Sequence[int]) -> list[jax.Array]:
    gradients = vjp_function(cotangents)
    return [gradients[index] for index in leaf_indices]


@functools.cache
def _compile_vjp_application(options: CompileOptions) -> jax.stages.Wrapped:
    return compile_function(_apply_vjp, options, static_argnums=2)


def _pad_cotangent(state: BackPropState, root: Variable, gradient: Any) -> np.ndarray:
    """A root's gradient as padded rows. Padding rows are zero."""
    padded = np.zeros(state.roots[root].shape, state.roots[root].dtype)
    if gradient is not None:
        rows = padded if root.dynamic_axes else padded[None]
        computed = state.runner.unpack_value(state.inputs, state.runner.program.graph.resolve(root), padded)
        value = to_value(root, gradient)
        if value.shape != computed.shape or not np.array_equal(value.mask > 0, computed.mask > 0):
            raise ValueError(f"the gradient of {root} must have the shape and lengths of its value, {computed.shape}")
        rows[: len(value.rows)] = value.dense_rows()
    return padded


@attach_method
def backward(
    self: Function,
    state: BackPropState,
    root_gradients: FeedMap | FeedData | None,
    variables: Operands,
    as_numpy: bool = True,
) -> dict[Any, Any]:
    """Backpropagate from the outputs that `forward` kept.

    Args:
        state: The first result of `forward`.
        root_gradients: The gradient of each kept output, by variable; or that of the only one.
        variables: The parameters and inputs to differentiate by.
        as_numpy: Whether results are NumPy arrays, rather than `Value`s.

    Returns:
        A dict of gradients by variable, each with the shape and dynamic axes of its variable.
    """
    if not isinstance(state, BackPropState):
        raise ValueError("backward needs the state from forward(..., keep_for_backward=[output])")
    if not isinstance(root_gradients, Mapping) and len(state.roots) > 1:
        raise ValueError(f"forward kept {len(state.roots)} outputs; give a dict with the gradient of each")
    given = root_gradients if isinstance(root_gradients, Mapping) else dict.fromkeys(state.roots, root_gradients)
    gradient_by_root = dict(zip(_to_variables(list(given)), given.values(), strict=True))
    for root in gradient_by_root.keys() - state.roots.keys():
        raise ValueError(f"{root} was not kept; list it in forward's keep_for_backward")
    runner, targets = state.runner, as_list(variables)
    leaf_indices = _find_leaf_indices(self, runner.program, _to_variables(targets))
    cotangents = [_pad_cotangent(state, root, gradient_by_root.get(root)) for root in state.roots]
    with use_device(state.device), runner.program.enter_scope():
        gradients = _compile_vjp_application(runner.program.options)(
            state.vjp_function, cotangents, tuple(leaf_indices.values())
        )
    runner.store_updates(state.assignments)
    state.assignments = {}
    gradient_of = dict(zip(leaf_indices, gradients, strict=True))
    return _present_gradients(runner, state.inputs, targets, gradient_of, state.arguments, as_numpy)
