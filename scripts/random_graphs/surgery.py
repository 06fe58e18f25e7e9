"""Recipes that edit a graph, leave its dimensions to inference, or feed it `Value`s.

A clone has inputs and parameters of its own, so these graphs identify their leaves by name.
"""

from typing import Any, Callable

import numpy as np

from .builder import RECIPES, Graph, Recipe

EDITS: dict = {}
INFERRED_LAYERS: dict = {}
_CLONE_METHODS = ["share", "share", "clone", "freeze"]
#: `assign` changes state. For a frozen batch normalisation and a crop's shared operand, see docs/differences.md.
_EXCLUDED_RECIPES = ("assign", "batch_normalization", "crop")


def _register(table: dict) -> Callable[..., Any]:
    def register(grow: Callable[..., Any]) -> Callable[..., Any]:
        table[grow.__name__] = Recipe(grow, False)
        return grow

    return register


class SurgeryGraph(Graph):
    """A few small steps, with at least one edit of the graph among them."""

    def get_recipe(self, name: str) -> Recipe:
        return EDITS.get(name) or INFERRED_LAYERS.get(name) or RECIPES[name]

    def choose_recipes(self, seed: int) -> list:
        ordinary = sorted(name for name in RECIPES if not name.startswith(_EXCLUDED_RECIPES))
        edits, layers = sorted(EDITS), sorted(INFERRED_LAYERS)
        names = [
            self.draw_choice(layers),
            self.draw_choice(self.draw_choice([ordinary, layers])),
            edits[seed % len(edits)],
        ]
        return names + [self.draw_choice(self.draw_choice([edits, layers]))] * self.draw_bool(0.4)

    def create_feeds(self) -> dict:
        """The data of each argument in a random form. The shapes of `Value`s are added to the trace."""
        data_by_name = {variable.name: data for variable, data in self.feeds.items()}
        feeds = {}
        for name in sorted({argument.name for argument in self.root.arguments}):
            arguments = [argument for argument in self.root.arguments if argument.name == name]
            data = self._convert_feed(arguments[0], data_by_name[name])
            if isinstance(data, self.C.Value):
                self.trace.append(["Value of " + name, list(data.shape), data.is_sparse])
            feeds.update(dict.fromkeys(arguments, data))
        return feeds

    def _convert_feed(self, variable: Any, data: Any) -> Any:
        create, flags = self.C.Value.create, [True] * len(self.lengths)
        forms = [lambda: data, lambda: create(variable, data)]
        if isinstance(data, list):
            forms += [lambda: create(variable, data, flags)]
            if len(self.root.arguments) == 1:
                forms.append(lambda: (data, flags))
            if len(data) == 1:
                forms.append(lambda: create(variable, data[0]))
        elif isinstance(data, np.ndarray) and variable.shape:
            forms += [lambda: create(variable, list(data)), lambda: self.C.Value(data), lambda: list(data)]
        return self.draw_choice(forms)()


def _as_variable(node: Any) -> Any:
    return getattr(node, "output", node)


def _list_variables(g: Graph, x: Any) -> list:
    """The earlier results and the named leaves that `x` depends on, oldest first."""
    reached = set()
    for function in g.C.logging.depth_first_search(x, lambda item: hasattr(item, "outputs")):
        # The two libraries differ in where they keep a `combine` that has no effect.
        if function.op_name != "Combine":
            reached.update(variable.uid for variable in function.inputs)
    candidates = [_as_variable(node) for node in g.nodes + g.leaves]
    return [v for v in candidates if v.uid in reached and not v.is_sparse and min(v.shape, default=1) > 0]


def _pick_differentiable(g: Graph, x: Any) -> Any:
    """Inputs without a gradient hold labels, indices or lengths, which cannot take arbitrary values."""
    return g.draw_choice([v for v in _list_variables(g, x) if v.is_output or v.needs_gradient])


def _create_like(g: Graph, variable: Any) -> Any:
    """A new leaf that can stand in for `variable`, or else `variable` itself."""
    if not variable.dynamic_axes:
        return g.parameter(variable.shape)
    is_feedable = len(variable.dynamic_axes) == 1 or g.is_fed_sequence(variable)
    return g.input(variable.shape, len(variable.dynamic_axes)) if is_feedable else variable


def _clone(g: Graph, x: Any, substitutions: dict) -> Any:
    return x.clone(g.draw_choice(_CLONE_METHODS), {old: _as_variable(new) for old, new in substitutions.items()})


@_register(EDITS)
def clone_whole(g: Graph, x: Any) -> Any:
    return _clone(g, x, {}) + x if g.draw_bool(0.3) else _clone(g, x, {})


@_register(EDITS)
def substitute_new_leaves(g: Graph, x: Any) -> Any:
    keys = [_pick_differentiable(g, x) for _ in range(g.draw_int(1, 2))]
    return _clone(g, x, {key: _create_like(g, key) for key in keys})


@_register(EDITS)
def insert_layer(g: Graph, x: Any) -> Any:
    key = _pick_differentiable(g, x)
    return _clone(g, x, {key: g.C.sin(key * g.parameter(key.shape))})


@_register(EDITS)
def bypass_layer(g: Graph, x: Any) -> Any:
    """The replacement reads the layer's input, and so may the rest of the graph."""
    x = g.reduce_free_axes(x)
    bypassed = g.C.tanh(x * g.parameter(x.shape))
    top = g.C.sin(bypassed) + g.draw_choice([x, _create_like(g, x), g.parameter(x.shape)])
    substitutions = {bypassed.output: g.draw_choice([x, x * g.parameter(x.shape)])}
    if g.draw_bool(0.4):
        key = _pick_differentiable(g, x)
        substitutions[key] = _create_like(g, key)
    return _clone(g, top, substitutions)


@_register(EDITS)
def share_leaf(g: Graph, x: Any) -> Any:
    """A leaf is replaced by a variable that the graph reads elsewhere, or by a function of one."""
    x = g.reduce_free_axes(x)
    shared = _pick_differentiable(g, x)
    key = _create_like(g, shared)
    top = x + g.C.reduce_mean(g.C.sin(key)) if key.dynamic_axes in ((), x.dynamic_axes) else x
    return _clone(g, top, {key: g.draw_choice([shared, g.C.tanh(shared), shared - _create_like(g, shared)])})


@_register(EDITS)
def close_teacher_forcing(g: Graph, x: Any) -> Any:
    x = g.project(g.move_to_fed_sequence(x), (2,))
    history = g.C.alias(g.input((2,), 2))
    delay = g.draw_choice([g.C.sequence.past_value, g.C.sequence.future_value])
    delayed = delay(history, g.constant(()))
    hidden = g.C.tanh(x + (g.project(delayed, (2,)) if g.draw_bool(0.5) else _apply_inferred(g, delayed, _dense(g, 2))))
    top = g.draw_choice([hidden, g.C.sin(hidden) + x])
    return _clone(g, top, {history.output: g.draw_choice([hidden, top, g.C.softmax(top), top * g.parameter((2,))])})


@_register(EDITS)
def cut_and_rebind(g: Graph, x: Any) -> Any:
    key = _pick_differentiable(g, x)
    placeholder = g.draw_choice([lambda: g.C.placeholder(), lambda: g.C.placeholder(key.shape, key.dynamic_axes)])()
    upper = _clone(g, x, {key: placeholder})
    operand = _as_variable(g.draw_choice([_create_like(g, key), g.C.tanh(key)]))
    if g.draw_bool(0.5):
        return upper.replace_placeholders({placeholder: operand})
    return _clone(g, upper, {placeholder: operand})


@_register(EDITS)
def edit_around_block(g: Graph, x: Any) -> Any:
    """Substitutes a parameter that a block captures, or the block's operand."""
    x = g.reduce_free_axes(x)
    weight, formal = g.parameter(x.shape), g.C.placeholder()
    if g.draw_bool(0.5):
        block = g.C.as_block(g.C.tanh(formal * weight), [(formal, _as_variable(x))], "Scale")
    else:
        block = g.C.BlockFunction("Scale", "")(lambda operand: g.C.tanh(operand * weight))(x)
    top = block + g.draw_choice([x, weight, g.constant(x.shape)])
    key = g.draw_choice([weight, _as_variable(x), block.output])
    return _clone(g, top, {key: g.draw_choice([_create_like(g, key), g.C.sin(key)])})


@_register(EDITS)
def call_with_new_arguments(g: Graph, x: Any) -> Any:
    x = g.reduce_free_axes(x)
    weight = g.parameter(x.shape)
    function = g.C.Function(lambda a, b: g.C.tanh(b * weight) - a)
    first = function(x, _create_like(g, x))
    return function(b=first, a=x) if g.draw_bool(0.5) else _clone(g, function, {})(first, x)


def _dense(g: Graph, size: int) -> Any:
    return g.C.layers.Dense(size, init=0)


def _apply_inferred(g: Graph, x: Any, layer: Any) -> Any:
    """Applies `layer` directly or through a placeholder, then gives its parameters random values."""
    placeholder = g.C.placeholder()
    binders = [
        lambda: layer(x),
        lambda: layer(placeholder).replace_placeholders({placeholder: _as_variable(x)}),
        lambda: layer(placeholder).clone("share", {placeholder: _as_variable(x)}),
    ]
    earlier = {parameter.uid for parameter in g.C.combine([x]).parameters}
    result = g.draw_choice(binders)()
    for parameter in sorted(result.parameters, key=lambda parameter: (parameter.name, parameter.shape)):
        if parameter.uid not in earlier:
            g.trace.append(["inferred " + parameter.name, list(parameter.shape)])
            parameter.value = np.array(0.7 * g.normal(parameter.shape), g.dtype)
    return result


@_register(INFERRED_LAYERS)
def dense_layer(g: Graph, x: Any) -> Any:
    x = g.reduce_free_axes(x, 1)
    ranks = g.draw_choice([{}, {"input_rank": 1}, {"map_rank": len(x.shape) - 1}])
    shape = g.draw_choice([2, 3, (2, 2)])
    return _apply_inferred(g, x, g.C.layers.Dense(shape, g.C.tanh, init=0, **ranks))


@_register(INFERRED_LAYERS)
def embedding_layer(g: Graph, x: Any) -> Any:
    return _apply_inferred(g, g.reduce_free_axes(x, 1), g.C.layers.Embedding(2, init=0))


@_register(INFERRED_LAYERS)
def inferred_elementwise(g: Graph, x: Any) -> Any:
    x = g.reduce_free_axes(x, 1)
    shape = tuple(g.draw_choice([size, -1]) for size in x.shape[-g.draw_int(1, len(x.shape)) :])
    weight, op = g.C.parameter(shape, 0, g.dtype, name="scale"), g.draw_choice([g.C.plus, g.C.element_times])
    return _apply_inferred(g, x, lambda operand: g.C.sin(op(operand, weight)))


@_register(INFERRED_LAYERS)
def inferred_times(g: Graph, x: Any) -> Any:
    x = g.reduce_free_axes(x, 1)
    weight, kept_rank = g.C.parameter((-1, 2), 0, g.dtype, name="matrix"), g.draw_int(-1, len(x.shape) - 1)
    return _apply_inferred(g, x, lambda operand: g.C.tanh(g.C.times(operand, weight, 1, kept_rank)))


@_register(INFERRED_LAYERS)
def inferred_convolution(g: Graph, x: Any) -> Any:
    x = g.project(x, (g.draw_int(1, 2), 4) + (3,) * g.draw_int(0, 1))
    kernel = g.C.parameter((g.draw_int(1, 2), -1) + (2,) * (len(x.shape) - 1), 0, g.dtype, name="kernel")
    options = g.draw_choice([{}, {"auto_padding": [False]}, {"strides": 2}])
    return _apply_inferred(g, x, lambda operand: g.C.tanh(g.C.convolution(kernel, operand, **options)))
