"""Layers that run a step function along a sequence."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cntk_layers import ops
from cntk_layers.graph import CloneMethod, Function, Variable, combine, placeholder
from cntk_layers.graph.operand import Operand
from cntk_layers.graph.type_aliases import LayerLike
from cntk_layers.layers.blocks import InitialState, _get_initial_state_or_default, _inject_name
from cntk_layers.layers.factory import Default, layer, trace_variadic
from cntk_layers.ops import sequence

_STATE_NAMES = ("h", "c", "a", "b")


def _sanitize_function(f: Any) -> Function:
    """A Python function of variables as a `Function`."""
    if not callable(f):
        raise TypeError(f"expected a layer or a function of variables, got {f!r}")
    return f if isinstance(f, Function) else Function(f)


def _santize_step_function(f: Any) -> Function:
    """A step function as a `Function`, checked to map its states and an input to new states."""
    step = _sanitize_function(f)
    argument_count, output_count = len(step.signature), len(step.outputs)
    if argument_count != output_count + 1:
        raise TypeError(
            "a step function takes its states and then one input, and gives the new states; this one takes "
            f"{argument_count} arguments and gives {output_count} outputs. "
            "Use a cell such as LSTM(n), or lambda h, x: ..."
        )
    return step


def _build_loop(step: Function, initial_states: Any, x: Any, go_backwards: bool, return_full_state: bool) -> Function:
    """The step function applied to its own delayed outputs."""
    delay = sequence.future_value if go_backwards else sequence.past_value
    declared = [placeholder(name=state.name) for state in step.signature[:-1]]
    states = step(*(delay(state, initial) for state, initial in zip(declared, initial_states, strict=True)), x)
    states.replace_placeholders(dict(zip(declared, states.outputs, strict=True)))
    return combine(states.outputs if return_full_state else states.outputs[0])


@layer
def RecurrenceFrom(
    step_function: LayerLike, go_backwards: bool = Default(False), return_full_state: bool = False, name: str = ""
) -> Function:
    """A `Recurrence` whose initial states are arguments.

    Args:
        step_function: A function (*states, x) -> states, such as `LSTM(n)` or `plus`.
        go_backwards: Whether to run from the last step to the first.
        return_full_state: Whether every state is an output, rather than only the first.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A function (*states, x) from a value of each state for each sequence, and the sequences x, to the first state at
        every step, on the dynamic axes of x.

    Example:
        >>> start, x = C.input_variable(1), C.sequence.input_variable(1)
        >>> C.layers.RecurrenceFrom(C.plus)(start, x).eval({start: [[10]], x: [[[1], [2]]]})[0].ravel()
        array([11., 13.], dtype=float32)
    """
    step = _santize_step_function(step_function)
    states = [_STATE_NAMES[n] if n < len(_STATE_NAMES) else f"state{n}" for n in range(len(step.outputs))]

    def recurrence(*arguments: Any) -> Function:
        return _build_loop(step, arguments[:-1], arguments[-1], go_backwards, return_full_state)

    return _inject_name(trace_variadic([*states, "x"], recurrence), name)


@layer
def Recurrence(
    step_function: LayerLike,
    go_backwards: bool = Default(False),
    initial_state: InitialState = Default(0),
    return_full_state: bool = False,
    name: str = "",
) -> Function:
    """Runs a step function along each sequence. To start from data, use `RecurrenceFrom`.

    Args:
        step_function: A function (*states, x) -> states, such as `LSTM(n)` or `plus`.
        go_backwards: Whether to run from the last step to the first.
        initial_state: The state before the first step: a number, a constant or a parameter, or a tuple with one for
            each state.
        return_full_state: Whether every state is an output, rather than only the first.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A function from a sequence to the first state at every step, on the same dynamic axes.

    Example:
        >>> C.layers.Recurrence(C.plus)(C.sequence.input_variable(1)).eval([[[1], [2], [3]]])[0].ravel()
        array([1., 3., 6.], dtype=float32)
    """
    step = _santize_step_function(step_function)
    count = len(step.outputs)
    if isinstance(initial_state, Function) and len(initial_state.outputs) > 1:
        initial_state = initial_state.outputs
    initial_states = initial_state if isinstance(initial_state, tuple) else (initial_state,)
    states = [_get_initial_state_or_default(state) for state in initial_states]
    if len(states) not in (1, count):
        raise TypeError(f"the step function has {count} states, but initial_state has {len(states)}")

    @Function
    def recurrence(x: Any) -> Function:
        return _build_loop(step, states * (count // len(states)), x, go_backwards, return_full_state)

    return _inject_name(recurrence, name)


@layer
def Fold(
    folder_function: LayerLike,
    go_backwards: bool = Default(False),
    initial_state: InitialState = Default(0),
    return_full_state: bool = False,
    name: str = "",
) -> Function:
    """A `Recurrence` that gives only the state after the whole sequence.

    Args:
        folder_function: A function (*states, x) -> states, such as `LSTM(n)` or `plus`.
        go_backwards: Whether to run from the last step to the first.
        initial_state: The state before the first step: a number, a constant or a parameter, or a tuple with one for
            each state.
        return_full_state: Whether every state is an output, rather than only the first.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A function from a sequence to the final value of the first state, which has only the batch axis. A nested
        sequence gives one for each step of its outer axis; where an inner sequence is empty, that is `initial_state`.

    Example:
        >>> C.layers.Fold(C.plus)(C.sequence.input_variable(1)).eval([[[1], [2], [3]]])
        array([[6.]], dtype=float32)
    """
    recurrence = Recurrence(folder_function, go_backwards, initial_state, return_full_state)
    final = sequence.first if go_backwards else sequence.last

    @Function
    def fold(x: Any) -> Function:
        states = [final(state) for state in recurrence(x).outputs]
        return combine(states) if len(states) > 1 else states[0]

    return _inject_name(fold, name)


@layer
def Bidirectional(
    forward: LayerLike,
    backward: LayerLike | None = None,
    initial_state: InitialState = Default(0),
    merge: LayerLike = ops.splice,
    name: str = "",
) -> Function:
    """One `Recurrence` from each end of a sequence, with their outputs joined by `merge`.

    Args:
        forward: The step function that runs from the first step to the last.
        backward: The step function for the other direction; by default a copy of `forward` with its own parameters.
        initial_state: The state before the first step: a number, a constant or a parameter, or a tuple with one for
            each state.
        merge: A function of both directions' outputs, such as `splice` or `plus`.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A function from a sequence to a sequence with the same dynamic axes. With `splice`, its last axis is as long as
        those of both directions together.

    Example:
        >>> C.layers.Bidirectional(C.layers.LSTM(4))(C.sequence.input_variable(3)).shape
        (8,)
    """
    if backward is None:
        backward = _sanitize_function(forward)._copy(CloneMethod.clone, {})

    def create_direction(step_function: Any, go_backwards: bool, direction: str) -> Function:
        recurrence = Recurrence(step_function, go_backwards, initial_state)
        # Parameter paths have the directions only below a name that the user gave.
        return _inject_name(recurrence, direction) if name else ops.alias(recurrence, name=direction)

    forwards, backwards = create_direction(forward, False, "forwards"), create_direction(backward, True, "backwards")
    return _inject_name(Function(lambda x: merge(forwards(x), backwards(x))), name)


def UnfoldFrom(
    generator_function: LayerLike,
    until_predicate: Callable[[Variable], Operand] | None = None,
    length_increase: float = 1,
    name: str = "",
) -> Function:
    """Generates a sequence by feeding a function its own output.

    Args:
        generator_function: A function from a state to the next state, or to (output, next state).
        until_predicate: A function of an output. The sequence ends with the first output for which it is 1.
        length_increase: The maximum length, as a multiple of the length of `dynamic_axes_like`.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A function (initial_state, dynamic_axes_like) -> the sequence of outputs. It has the dynamic axes of
        `dynamic_axes_like`, or a new sequence axis if `until_predicate` or `length_increase` is given.

    Example:
        >>> like = C.sequence.input_variable(1)
        >>> powers = C.layers.UnfoldFrom(lambda n: 2 * n, until_predicate=lambda n: C.greater(n, 5))
        >>> powers(C.constant([1]), like).eval([np.zeros((9, 1))])[0].ravel()
        array([2., 4., 8.], dtype=float32)
    """
    generator = _sanitize_function(generator_function)
    if len(generator.signature) != 1 or len(generator.outputs) > 2:
        raise TypeError("a generator function takes one state, and gives the next state or (output, next state)")
    if length_increase <= 0:
        raise ValueError(f"length_increase must be positive, got {length_increase}")

    @Function
    def unfold_from(initial_state: Any, dynamic_axes_like: Any) -> Any:
        steps = dynamic_axes_like
        if length_increase != 1:
            steps = sequence.where(sequence.broadcast_as(length_increase, steps))
        declared = placeholder(name="unfold_state")
        generated = generator(sequence.past_value(declared, initial_state, name="unfold_prev_state")).outputs
        state = ops.reconcile_dynamic_axes(generated[-1], steps)
        combine(generated[0], state).replace_placeholders({declared: state})
        if until_predicate is None:
            return combine([generated[0]], name="unfold_output")
        ended = sequence.past_value(until_predicate(generated[0]))
        running = Recurrence(ops.element_times, False, 1, name="valid_frames")(1 - ended)
        return sequence.gather(generated[0], running, name="valid_output")

    return _inject_name(unfold_from, name)
