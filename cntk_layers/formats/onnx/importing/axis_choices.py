"""ONNX does not say which axes are the batch and the sequence. This lists the likely choices, best first."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx

from cntk_layers.formats.onnx.importing.graph_analysis import find_state_inputs, has_attention, has_recurrence

#: A fixed size, or the name of an open one.
type Dimension = int | str
type InputShapes = Mapping[str, Sequence[Dimension]]


class InputAxes(NamedTuple):
    """Which axes of one input are dynamic."""

    batch: int | None = None
    sequence: int | None = None


class AxisChoice(NamedTuple):
    """The axes of each input by name, starting with the input that the others follow."""

    inputs: dict[str, InputAxes]
    #: Whether the nodes see the whole minibatch as a static axis, so that they may combine its items.
    unpacks_batch: bool = False


def read_input_shapes(inputs: Sequence[onnx.ValueInfoProto], sizes: Mapping[str, int]) -> InputShapes:
    """An open size that the file does not name is called `INPUT_dim_AXIS`."""
    shapes = {
        value.name: [
            dim.dim_value if dim.dim_value > 0 else dim.dim_param or f"{value.name}_dim_{axis}"
            for axis, dim in enumerate(value.type.tensor_type.shape.dim)
        ]
        for value in inputs
    }
    for name, size in sizes.items():
        _require_open_size(name, shapes, "sizes")
        if not isinstance(size, numbers.Integral) or size < 1:
            raise ValueError(f"sizes[{name!r}] must be a positive integer, got {size!r}")
    fixed_sizes: dict[Dimension, int] = {name: int(size) for name, size in sizes.items()}
    return {name: [fixed_sizes.get(size, size) for size in shape] for name, shape in shapes.items()}


def list_open_sizes(shapes: InputShapes) -> list[str]:
    return list(dict.fromkeys(size for shape in shapes.values() for size in shape if isinstance(size, str)))


def _require_open_size(name: str, shapes: InputShapes, argument: str) -> None:
    if name not in list_open_sizes(shapes):
        raise ValueError(f"{argument} names {name!r}, but the open sizes of its inputs are {list_open_sizes(shapes)}")


def _is_named_sequence(shape: Sequence[Dimension]) -> bool:
    """CNTK's files call the first axis of a sequence input 'Sequence'."""
    return len(shape) > 1 and "seq" in str(shape[0]).lower()


def _follow_primary(
    shape: Sequence[Dimension], primary_shape: Sequence[Dimension], axes: InputAxes, guesses_sequences: bool
) -> InputAxes:
    """The axes of another input, by the names, sizes and positions of the primary input's."""
    batch, sequence = (None if axis is None else primary_shape[axis] for axis in axes)

    def is_like(axis: int | None, size: Dimension | None) -> bool:
        if axis is None or axis >= len(shape):
            return False
        is_unrelated_name = isinstance(shape[axis], str) and shape[axis] not in primary_shape
        return shape[axis] == size or (is_unrelated_name and isinstance(size, str))

    if guesses_sequences and is_like(axes.batch, batch) and is_like(axes.sequence, sequence):
        return axes
    if isinstance(batch, str) and batch in shape:
        batch_axis: int | None = shape.index(batch)
    else:
        batch_axis = 0 if batch is not None and is_like(0, batch) else None
    has_sequence = isinstance(sequence, str) and sequence in shape and (batch_axis is not None or batch is None)
    return InputAxes(batch_axis, shape.index(sequence) if has_sequence else None)


def _list_primary_axes(graph: onnx.GraphProto, shape: Sequence[Dimension]) -> Iterator[InputAxes]:
    if _is_named_sequence(shape):
        yield InputAxes(1, 0)
    is_recurrent = has_recurrence(graph)
    leading_axes = (
        [InputAxes(0, 1), InputAxes(1, 0)] if len(shape) > 1 and (is_recurrent or has_attention(graph)) else []
    )
    for axes in leading_axes:
        if is_recurrent or (len(shape) <= 3 and isinstance(shape[axes.sequence or 0], str)):
            yield axes
    if shape:
        yield InputAxes(0)
    if leading_axes and isinstance(shape[1], str):
        yield InputAxes(1)


def _find_sequence_axis(sequence_axis: str | int, shapes: InputShapes, default_input: str) -> tuple[str, int]:
    if isinstance(sequence_axis, str):
        _require_open_size(sequence_axis, shapes, "sequence_axis")
        return next((name, shape.index(sequence_axis)) for name, shape in shapes.items() if sequence_axis in shape)
    rank = len(shapes.get(default_input, ()))
    if not isinstance(sequence_axis, numbers.Integral) or not -rank <= sequence_axis < rank:
        raise ValueError(
            f"sequence_axis must be a name, or an axis of the input '{default_input}', got {sequence_axis!r}"
        )
    return default_input, int(sequence_axis) % rank


def _is_batch_shared(choice: AxisChoice, shapes: InputShapes) -> bool:
    """A fixed size is taken for the batch size only if every input that has axes has it."""
    (primary, axes), *others = choice.inputs.items()
    is_open = isinstance(shapes[primary][axes.batch or 0], str)
    return is_open or all(own.batch is not None or not shapes[name] for name, own in others)


def list_axis_choices(graph: onnx.GraphProto, shapes: InputShapes, sequence_axis: str | int | None) -> list[AxisChoice]:
    """Unless the user names `sequence_axis`, the last choice has no dynamic axes, and suits every graph."""
    state_axes = find_state_inputs(graph)
    primary = min(
        shapes,
        key=lambda name: (name in state_axes, not _is_named_sequence(shapes[name]), len(shapes[name]) < 2),
        default="",
    )
    if sequence_axis is None:
        candidates = list(_list_primary_axes(graph, shapes.get(primary, ())))
    else:
        primary, axis = _find_sequence_axis(sequence_axis, shapes, primary)
        batch_axes = [n for n in range(len(shapes[primary])) if n != axis][:1]
        candidates = [InputAxes(batch_axis, axis) for batch_axis in (*batch_axes, None)]

    def choose_axes(axes: InputAxes, guesses_sequences: bool = False) -> dict[str, InputAxes]:
        others = {
            name: InputAxes(state_axes[name])
            if name in state_axes and len(shape) == 3 and axes.batch is not None
            else _follow_primary(shape, shapes[primary], axes, guesses_sequences)
            for name, shape in shapes.items()
            if name != primary
        }
        return {primary: axes, **others}

    choices = [AxisChoice(choose_axes(axes, guesses)) for axes in candidates for guesses in (True, False)]
    if sequence_axis is None:
        choices = [choice for choice in choices if _is_batch_shared(choice, shapes)]
        if candidates and isinstance(shapes[primary][0], str) and not _is_named_sequence(shapes[primary]):
            choices.append(AxisChoice(choose_axes(InputAxes(0)), unpacks_batch=True))
        choices.append(AxisChoice(dict.fromkeys(shapes, InputAxes())))
    return [choice for index, choice in enumerate(choices) if choice not in choices[:index]]
