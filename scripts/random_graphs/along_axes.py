"""Recipes for sequences, loops and the batch axis."""

from typing import Any

import numpy as np

from .builder import Graph, recipe
from .on_samples import REDUCTIONS

for _name in ["first", "last", "reduce_sum", "reduce_max", "softmax"]:
    recipe("sequence." + _name)(lambda g, x, name=_name: getattr(g.C.sequence, name)(g.sequence(x)))
for _name in ["is_first", "is_last"]:
    recipe("sequence." + _name)(
        lambda g, x, name=_name: getattr(g.C.sequence, name)(g.sequence(x)) + g.reduce_free_axes(x)
    )


def _initial_state(g: Graph, shape: tuple) -> Any:
    return g.draw_choice(
        [
            lambda: None if g.dtype == np.float32 else g.constant(()),
            lambda: g.constant(()),
            lambda: g.parameter(shape),
            lambda: g.input(shape, 1),
        ]
    )()


def _shifted(g: Graph, x: Any, name: str) -> Any:
    x = g.sequence(x)
    steps = g.draw_int(-2, 2) if name == "delay" else g.draw_int(1, 2)
    return getattr(g.C.sequence, name)(x, _initial_state(g, x.shape), steps)


for _name in ["past_value", "future_value", "delay"]:
    recipe("sequence." + _name)(lambda g, x, name=_name: _shifted(g, x, name))


@recipe("sequence.slice")
def sequence_slice(g: Graph, x: Any) -> Any:
    return g.C.sequence.slice(
        g.move_to_fed_sequence(x), *g.draw_choice([(1, 0), (0, -1), (0, 2), (-2, 0), (1, 2), (1, 4), (-1, 0)])
    )


def _condition(g: Graph, most: int) -> Any:
    def draw(shape: tuple) -> np.ndarray:
        counts = g.rng.randint(most + 1, size=shape)
        counts[g.rng.randint(shape[0])] = 1
        return counts

    return g.input((), 2, draw)


@recipe("sequence.gather")
def sequence_gather(g: Graph, x: Any) -> Any:
    return g.C.sequence.gather(g.move_to_fed_sequence(x), _condition(g, g.draw_int(1, 2)))


@recipe("sequence.scatter")
def sequence_scatter(g: Graph, x: Any) -> Any:
    condition = _condition(g, 1)
    return g.C.sequence.scatter(g.C.sin(g.C.sequence.gather(g.move_to_fed_sequence(x), condition)), condition)


@recipe("sequence.where")
def sequence_where(g: Graph, x: Any) -> Any:
    return g.reduce_to_batch(x) * g.C.sequence.where(_condition(g, 2))


@recipe("sequence.broadcast_as")
def broadcast_as(g: Graph, x: Any) -> Any:
    return g.C.sequence.broadcast_as(g.reduce_to_batch(x), g.input((2,), 2, g.normal, own_axis=g.draw_bool(0.5)))


@recipe()
def reconcile_dynamic_axes(g: Graph, x: Any) -> Any:
    x = g.move_to_fed_sequence(x)
    later, earlier = g.C.sequence.slice(x, 1, 0), g.C.sequence.gather(x, 1 - g.C.sequence.is_last(x))
    return later * g.C.reconcile_dynamic_axes(earlier, later)


@recipe("sequence.unpack", mixes_items=True)
def unpack(g: Graph, x: Any) -> Any:
    values, mask = g.C.sequence.unpack(g.sequence(x), g.draw_choice([0, 1.5])).outputs
    return values + g.C.reduce_mean(g.C.stop_gradient(mask))


@recipe()
def to_sequence(g: Graph, x: Any) -> Any:
    """One sequence has every step, since CNTK 2.7 can otherwise return the unused ones."""
    x = g.reduce_free_axes(g.reduce_to_batch(x), 2)

    def lengths(shape: tuple) -> np.ndarray:
        return np.append(g.rng.randint(1, x.shape[0] + 1, size=shape)[:-1], x.shape[0])

    return g.C.to_sequence(x, g.input((), 1, lengths) if g.draw_bool(0.5) else None)


@recipe()
def to_sequence_like(g: Graph, x: Any) -> Any:
    x = g.sequence(g.reduce_free_axes(x, 1))
    return g.C.to_sequence_like(g.C.sin(g.C.sequence.unpack(x, 0, no_mask_output=True)), x)


@recipe()
def attention(g: Graph, x: Any) -> Any:
    query = g.project(g.move_to_fed_axes(x), (3,))
    keys, mask = g.C.sequence.unpack(g.input((3,), 2, own_axis=True), 0).outputs
    if len(query.dynamic_axes) == 2:
        keys, mask = g.C.sequence.broadcast_as(keys, query), g.C.sequence.broadcast_as(mask, query)
    scores = g.C.times(g.C.tanh(keys + query), g.parameter((3, 1)))
    masked = g.C.element_select(g.C.reshape(g.C.stop_gradient(mask), (1,), 1, 1), scores, -1e30)
    return g.C.reduce_sum(g.C.softmax(masked, axis=0) * keys, axis=0)


@recipe(mixes_items=True)
def unpack_batch(g: Graph, x: Any) -> Any:
    return g.C.to_batch(g.C.softmax(g.C.unpack_batch(g.reduce_free_axes(g.reduce_to_batch(x), 1)), axis=0))


@recipe(mixes_items=True)
def eye_like(g: Graph, x: Any) -> Any:
    x = g.project(g.reduce_to_batch(x), (3,))
    return x + g.C.eye_like(x, sparse_output=False)


@recipe(mixes_items=True)
def reduce_all_axes(g: Graph, x: Any) -> Any:
    return getattr(g.C, g.draw_choice(REDUCTIONS))(g.C.tanh(g.break_ties(g.reduce_free_axes(x))), g.C.Axis.all_axes())


@recipe(mixes_items=True)
def reduce_batch_axis(g: Graph, x: Any) -> Any:
    x, batch = g.C.tanh(g.break_ties(g.reduce_free_axes(g.reduce_to_batch(x), 1))), g.C.Axis.default_batch_axis()
    return getattr(g.C, g.draw_choice(REDUCTIONS))(x, g.draw_choice([batch, [g.axis(x), batch]]))


@recipe()
def times_over_the_sequence(g: Graph, x: Any) -> Any:
    x = g.project(g.move_to_fed_sequence(x), (2,))
    return g.C.times(x, g.create_input_like(x, (2, 3)), 1, g.C.TIMES_REDUCE_SEQUENCE_AXIS_WITHOUT_INFERRED_INPUT_RANK)


def _step(g: Graph, state: Any, x: Any) -> Any:
    """A random formula that keeps the shape of a vector."""
    C, size = g.C, x.shape[0]
    formulas = [
        lambda h: C.times(h, g.parameter((size, size))) + x,
        lambda h: C.times_transpose(h * x, g.parameter((size, size))),
        lambda h: C.element_max(g.break_ties(h), x),
        lambda h: C.softmax(h + x) + h,
        lambda h: C.times(C.splice(h, x), g.parameter((2 * size, size))),
        lambda h: h * C.sigmoid(x) + C.reduce_mean(h),
        lambda h: C.element_select(C.greater(g.break_ties(x), 0), h, C.sin(h) + x),
        lambda h: C.splice(h[1:], h[:1] + x[0]),
        lambda h: C.log(C.square(h) + 0.5) / C.sqrt(C.square(x) + 0.5),
        lambda h: C.log_softmax(h) + C.ones_like(h) * C.sequence.broadcast_as(g.input((size,), 1), x),
    ]
    for _ in range(g.draw_int(1, 3)):
        state = g.draw_choice(formulas)(state)
    return C.tanh(state + x)


def _loop_by_hand(g: Graph, x: Any) -> Any:
    x = g.project(g.sequence(x), (g.draw_int(2, 4),))
    delay = g.draw_choice([g.C.sequence.past_value, g.C.sequence.future_value])
    state = g.C.placeholder(x.shape, x.dynamic_axes)
    earlier = delay(state, _initial_state(g, x.shape), g.draw_choice([1, 1, 2]))
    result = _step(g, earlier + delay(state, g.constant(()), 2) if g.draw_bool(0.2) else earlier, x)
    return result.replace_placeholders({state: result.output})


def _recurrent_layer(g: Graph, x: Any) -> Any:
    layers, x = g.C.layers, g.project(g.sequence(x), (3,))
    cell = g.draw_choice([layers.LSTM, layers.GRU, layers.RNNStep])(g.draw_int(1, 3))
    result = g.draw_choice([layers.Recurrence, layers.Fold])(cell, go_backwards=g.draw_bool(0.5))(x)
    for parameter in cell.parameters:
        parameter.value = g.normal(parameter.shape)
        g.leaves.append(parameter)
    return result


for _copy in range(4):
    recipe("loop by hand " + str(_copy))(_loop_by_hand)
    recipe("recurrent layer " + str(_copy))(_recurrent_layer)
