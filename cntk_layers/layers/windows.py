"""Layers that look at other steps of a sequence without a loop."""

from __future__ import annotations

from typing import Any

from cntk_layers import ops
from cntk_layers.graph import BlockFunction, Function
from cntk_layers.graph.type_aliases import OperandLike
from cntk_layers.layers.blocks import _get_initial_state_or_default
from cntk_layers.layers.factory import Default, layer
from cntk_layers.ops import sequence


@layer
def Delay(T: int = 1, initial_state: OperandLike | None = Default(0), name: str = "") -> Function:
    """Shifts a sequence so that each step holds the one `T` steps earlier.

    Args:
        T: The number of steps. A negative number reads later steps.
        initial_state: The value of the steps outside the sequence.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A function whose output has the shape and dynamic axes of its input.

    Example:
        >>> C.layers.Delay(-1)(C.sequence.input_variable(1)).eval([[[1], [2], [3]]])[0].ravel()
        array([2., 3., 0.], dtype=float32)
    """

    @BlockFunction("Delay", name)
    def delay(x: Any) -> Any:
        return sequence.delay(x, _get_initial_state_or_default(initial_state), T)

    return delay


@layer
def PastValueWindow(window_size: int, axis: int, go_backwards: bool = Default(False), name: str = "") -> Function:
    """The last steps of each sequence, newest first, along a static axis.

    Args:
        window_size: The number of steps.
        axis: The static axis along which the steps are spliced, such as -2 for a new axis before a vector.
        go_backwards: Whether to take the first steps, in order.
        name: The layer's name, for `find_by_name`, parameter paths and summaries.

    Returns:
        A function from a sequence to (value, valid), which have only the batch axis, and `window_size` steps along
        `axis`. Both are 0 at the steps that a short sequence lacks; `valid` is 1 at the others.

    Example:
        >>> value, valid = C.layers.PastValueWindow(3, axis=-2)(C.sequence.input_variable(1))([[[1], [2]]])
        >>> value.ravel(), valid.ravel()
        (array([2., 1., 0.], dtype=float32), array([1., 1., 0.], dtype=float32))
    """
    if window_size < 1:
        raise ValueError(f"window_size must be at least 1, got {window_size}")
    newest, direction = (sequence.first, -1) if go_backwards else (sequence.last, 1)

    def window(x: Any) -> Function:
        return ops.splice(*(newest(Delay(direction * age, 0)(x)) for age in range(window_size)), axis=axis)

    @BlockFunction("PastValueWindow", name)
    def past_value_window(x: Any) -> Any:
        return window(x), window(sequence.broadcast_as(1, x))

    return past_value_window
