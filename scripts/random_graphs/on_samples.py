"""Recipes for the ops that see one sample at a time."""

from typing import Any, Callable

import numpy as np

from .builder import Graph, recipe


def _positive(g: Graph, x: Any) -> Any:
    return g.C.square(x) + 0.5


def _inside_unit(g: Graph, x: Any) -> Any:
    return g.C.tanh(x) * 0.9


def _unchanged(g: Graph, x: Any) -> Any:
    return x


def _unary(names: str, domain: Callable[..., Any], options: Callable[..., tuple] = lambda g: ()) -> None:
    for name in names.split():
        recipe(name)(lambda g, x, name=name: getattr(g.C, name)(domain(g, x), *options(g)))


def _flat(names: str) -> None:
    """Ops without a gradient get `x` added, so that what lies upstream is still checked."""
    for name in names.split():
        recipe(name)(lambda g, x, name=name: getattr(g.C, name)(g.break_ties(x)) + x)


def _binary(
    names: str, left: Callable[..., Any] = _unchanged, right: Callable[..., Any] = _unchanged, mixed: bool = False
) -> None:
    def grow(g: Graph, x: Any, name: str) -> Any:
        first, second = (x, g.broadcast_operand(x, mixed))[:: g.draw_choice([1, -1])]
        return getattr(g.C, name)(left(g, first), right(g, second))

    for name in names.split():
        recipe(name)(lambda g, x, name=name: grow(g, x, name))


def _round_to_integers(g: Graph, x: Any) -> Any:
    """Small whole numbers, which often tie."""
    return g.C.floor(g.break_ties(g.C.tanh(x)))


def _comparison(names: str) -> None:
    for name in names.split():
        recipe(name)(
            lambda g, x, name=name: (
                getattr(g.C, name)(_round_to_integers(g, x), _round_to_integers(g, g.broadcast_operand(x))) + x
            )
        )


_unary("alias negate sigmoid tanh sin cos atan asinh square softsign", _unchanged)
_unary("abs relu selu straight_through_impl", Graph.break_ties)
_unary("asin acos atanh exp sinh cosh", _inside_unit)
_unary("log sqrt reciprocal", _positive)
_unary("elu leaky_relu", Graph.break_ties, lambda g: g.draw_choice([(), (0.3,), (2.0,)]))
_unary("softplus", _unchanged, lambda g: g.draw_choice([(), (3,)]))
_unary("hard_sigmoid", Graph.break_ties, lambda g: (0.4, 0.5))
_flat("floor ceil round element_not zeros_like ones_like stop_gradient")
_binary("plus minus element_times log_add_exp", mixed=True)
_binary("sum mean squared_error")
_binary("element_max element_min param_relu", Graph.break_ties, Graph.break_ties)
_binary("element_divide", right=_positive)
_binary("pow", _positive, _inside_unit, mixed=True)
_comparison("equal not_equal less less_equal greater greater_equal element_and element_or element_xor")


@recipe()
def tan(g: Graph, x: Any) -> Any:
    """Only the value is compared: CNTK 2.7 takes the slope at tan(x) instead of at x."""
    return g.C.tan(g.C.stop_gradient(_inside_unit(g, x))) + x


@recipe()
def operators(g: Graph, x: Any) -> Any:
    y = g.operand(x, x.shape)
    return (2 - abs(g.break_ties(x))) * -y + 3 / _positive(g, y) - x / 4


@recipe()
def several_operands(g: Graph, x: Any) -> Any:
    x = g.move_to_fed_axes(x)
    op = getattr(
        g.C, g.draw_choice(["plus", "element_times", "element_max", "element_min", "log_add_exp", "sum", "mean"])
    )
    return op(*[g.break_ties(v) for v in (x, g.operand(x, x.shape), g.operand(x, ()), g.operand(x, x.shape))])


@recipe()
def exact_ties(g: Graph, x: Any) -> Any:
    x = g.reduce_free_axes(x, 1)
    frozen = g.C.stop_gradient(x)
    tied = _round_to_integers(g, frozen) + (x - frozen)
    ops = [g.C.relu, g.C.abs, g.C.leaky_relu, g.C.reciprocal, g.C.hardmax, g.C.argmax, g.C.argmin, g.C.reduce_max]
    ops += [
        g.C.reduce_min,
        lambda v: g.C.element_max(v, 0),
        lambda v: g.C.element_min(0, v),
        lambda v: g.C.clip(v, -1, 0),
    ]
    return g.draw_choice(ops)(tied) + x


@recipe()
def element_select(g: Graph, x: Any) -> Any:
    x = g.move_to_fed_axes(x)
    return g.C.element_select(
        _round_to_integers(g, g.operand(x, x.shape[g.draw_int(0, 1) :])), x, g.broadcast_operand(x)
    )


@recipe()
def clip(g: Graph, x: Any) -> Any:
    return g.C.clip(
        g.break_ties(x), -_positive(g, g.constant(g.known_sizes(x))), g.draw_choice([0.4, _positive(g, g.constant(()))])
    )


@recipe()
def cast(g: Graph, x: Any) -> Any:
    return g.C.cast(g.C.sin(g.C.cast(x, np.float64)), g.dtype)


@recipe()
def per_dim_mean_variance_normalize(g: Graph, x: Any) -> Any:
    x = g.reduce_free_axes(x, 1)
    return g.C.per_dim_mean_variance_normalize(x, g.normal(x.shape), g.normal(x.shape))


def _reduction(g: Graph, x: Any, name: str) -> Any:
    x = g.break_ties(g.ensure_rank(x))
    x = g.C.tanh(x) if name == "reduce_prod" else x
    several = sorted({g.axis(x) % len(x.shape) for _ in range(2)})
    axis = g.draw_choice([None, g.C.Axis.all_static_axes(), g.axis(x), g.axis(x), several])
    return getattr(g.C, name)(x, axis, keepdims=not isinstance(axis, (int, list)) or g.draw_bool(0.6))


REDUCTIONS = ["reduce_" + kind for kind in "sum mean max min prod log_sum_exp l1 l2 sum_square".split()]
for _name in REDUCTIONS:
    recipe(_name)(lambda g, x, name=_name: _reduction(g, x, name))


def _along_an_axis(g: Graph, x: Any, name: str) -> Any:
    x = g.break_ties(g.ensure_rank(x))
    result = getattr(g.C, name)(x, g.draw_choice([None, g.axis(x), g.axis(x)]))
    return result + x if name.startswith("arg") else result


for _name in ["softmax", "log_softmax", "argmax", "argmin"]:
    recipe(_name)(lambda g, x, name=_name: _along_an_axis(g, x, name))


@recipe()
def hardmax(g: Graph, x: Any) -> Any:
    return g.C.hardmax(g.break_ties(g.reduce_free_axes(x))) + g.reduce_free_axes(x)


@recipe()
def top_k(g: Graph, x: Any) -> Any:
    x = g.break_ties(g.reduce_free_axes(x, 1))
    axis = g.axis(x)
    values, indices = g.C.top_k(x, g.draw_int(1, x.shape[axis]), axis).outputs
    return values + g.C.stop_gradient(indices)


@recipe()
def reshape(g: Graph, x: Any) -> Any:
    begin, end = sorted(g.draw_int(0, len(x.shape)) for _ in range(2))
    sizes = [int(size) for size in g.rng.permutation(list(x.shape[begin:end]) + [1])]
    if min(sizes) < 0 or g.draw_bool(0.3):
        sizes = [-1] + [size for size in sizes[1:] if size > 0]
    return g.C.reshape(x, tuple(sizes), begin, end)


@recipe()
def flatten(g: Graph, x: Any) -> Any:
    x = g.ensure_rank(x)
    return g.C.flatten(x, g.draw_choice([None, g.axis(x)]))


@recipe()
def expand_dims(g: Graph, x: Any) -> Any:
    return g.C.expand_dims(x, g.draw_int(-len(x.shape) - 1, len(x.shape) - 1))


@recipe()
def squeeze(g: Graph, x: Any) -> Any:
    x = g.reduce_free_axes(x, 1)
    axis = g.axis(x)
    return g.C.squeeze(g.C.reduce_sum(x, axis), g.draw_choice([None, axis, [axis]]))


@recipe()
def transpose(g: Graph, x: Any) -> Any:
    x = g.ensure_rank(x)
    return g.C.transpose(x, [int(axis) for axis in g.rng.permutation(len(x.shape))])


@recipe()
def swapaxes(g: Graph, x: Any) -> Any:
    x = g.ensure_rank(x)
    return g.C.swapaxes(x, g.axis(x), g.axis(x))


def _range(g: Graph, size: int) -> tuple:
    size = size if size > 0 else 2
    begin = g.draw_int(0, size - 1)
    return begin, g.draw_int(begin + 1, size)


@recipe("slice")
def slice_(g: Graph, x: Any) -> Any:
    x = g.reduce_free_axes(x, 1)
    axes = sorted({g.axis(x) % len(x.shape) for _ in range(2)})
    ranges = [[bound - g.draw_choice([0, x.shape[axis]]) for bound in _range(g, x.shape[axis])] for axis in axes]
    strides = [g.draw_choice([1, 1, 2, -1, -2]) for _ in axes]
    return g.C.slice(x, axes, [begin for begin, _ in ranges], [end for _, end in ranges], strides)


@recipe()
def indexing(g: Graph, x: Any) -> Any:
    x = g.ensure_rank(x)
    first, last = _range(g, x.shape[0]), _range(g, x.shape[-1])
    return x[g.draw_choice([first[0], slice(*first), (Ellipsis, slice(last[0], None)), (Ellipsis, -1), [first[0], 0]])]


@recipe()
def splice(g: Graph, x: Any) -> Any:
    x = g.move_to_fed_axes(g.ensure_rank(x))
    if g.draw_bool(0.2):
        return g.C.splice(
            x, g.create_input_like(x, x.shape), axis=g.draw_choice([g.C.Axis.new_leading_axis(), -len(x.shape) - 1])
        )
    axis, shape = g.axis(x), list(x.shape)
    shape[axis] = g.draw_int(1, 3)
    # Among sequences, CNTK 2.7 adds the gradient of their padding to a spliced parameter.
    shared = (g.constant if len(x.dynamic_axes) == 2 else g.parameter)(
        tuple(g.draw_choice([1, max(n, 1)]) for n in shape)
    )
    return g.C.splice(g.create_input_like(x, tuple(shape)), x, shared, axis=axis)


@recipe()
def pad(g: Graph, x: Any) -> Any:
    x, mode = g.reduce_free_axes(x, 1), g.draw_int(0, 2)
    pattern = [tuple(g.draw_int(0, min(size - (mode == 1), 2)) for _ in range(2)) for size in x.shape]
    return g.C.pad(x, pattern, mode, g.draw_choice([0, 1.5]))


@recipe()
def times(g: Graph, x: Any) -> Any:
    x = g.ensure_rank(x)
    x = x if x.shape[-1] > 0 else g.reduce_free_axes(x)
    contracted = x.shape[-g.draw_int(1, len(x.shape)) if min(x.shape) > 0 else -1 :]
    produced = g.shape(1)[:2]
    # CNTK 2.7 multiplies the operands' sums when the right one is a single column with dynamic axes.
    right = g.operand(x, contracted + produced, mixed=True) if max(produced) > 1 else g.parameter(contracted + produced)
    return g.C.times(x, right, len(produced))


@recipe()
def times_from_the_left(g: Graph, x: Any) -> Any:
    x = g.reduce_free_axes(x, 2)
    return g.operand(x, g.shape()[:1] + x.shape[:-1]) @ x


@recipe()
def times_transpose(g: Graph, x: Any) -> Any:
    x = g.reduce_free_axes(x, 1)
    return g.C.times_transpose(x, g.operand(x, g.shape()[:1] + x.shape[-1:]))


@recipe()
def sparse_times(g: Graph, x: Any) -> Any:
    x = g.move_to_fed_axes(g.reduce_free_axes(x, 1))
    draw = g.draw_choice([g.one_hots, lambda shape: g.normal(shape) * (g.rng.rand(*shape) < 0.4) + g.one_hots(shape)])
    # The product with 1 makes the table's gradient dense, which is the only kind that CNTK 2.7 can return.
    return x * g.C.times(g.create_input_like(x, (7,), draw, sparse=True), g.parameter((7, x.shape[-1])) * 1)


def _indices(g: Graph, x: Any, count: int) -> Any:
    return g.create_input_like(x, g.shape()[:2], lambda shape: g.rng.randint(count, size=shape))


@recipe()
def one_hot(g: Graph, x: Any) -> Any:
    x = g.move_to_fed_axes(x)
    indices = _indices(g, x, 4)
    if not indices.shape:
        return g.project(x, (2,)) * g.C.times(g.C.one_hot(indices, 4, True), g.parameter((4, 2)) * 1)
    return g.project(x, ()) * g.C.one_hot(indices, 3, axis=g.draw_int(-1, len(indices.shape)))


@recipe()
def gather(g: Graph, x: Any) -> Any:
    x, table = g.move_to_fed_axes(x), g.parameter(g.shape(1))
    axis = g.draw_choice([None, g.axis(table)])
    return g.project(x, ()) * g.C.gather(table, _indices(g, x, table.shape[axis or 0]), axis)


@recipe()
def assign(g: Graph, x: Any) -> Any:
    target = g.constant(g.known_sizes(x))
    return x * target + g.C.assign(target, target * 2)


@recipe()
def dropout(g: Graph, x: Any) -> Any:
    """Random streams differ, so this and the draws below are compared only where they leave nothing to chance."""
    g.forward_only = g.forward_only or g.draw_bool(0.3)
    return g.C.dropout(x, 0.5 if g.forward_only else 0.0)


def _draw(g: Graph, x: Any, kind: str, options: dict) -> Any:
    x = g.reduce_free_axes(x)
    like, project = getattr(g.C.random, kind + "_like"), getattr(g.C.random, kind)
    return x * g.C.floor(like(g.C.stop_gradient(x), **options)) + g.C.floor(
        project(x.shape or (1,), g.dtype, **options)
    )


for _name, _options in [
    ("uniform", {"low": 2.1, "high": 2.9}),
    ("normal", {"mean": 2.5, "scale": 0.01}),
    ("gumbel", {"loc": 2.5, "scale": 0.001}),
    ("bernoulli", {"mean": 1.0}),
]:
    recipe(_name)(lambda g, x, kind=_name, options=_options: _draw(g, x, kind, options))


@recipe()
def random_sample(g: Graph, x: Any) -> Any:
    weights = g.C.constant(g.one_hots((3,)), dtype=g.dtype)
    return g.project(x, (2,)) + g.C.times(g.C.random_sample(weights, 2, True), g.constant((3, 2)))


@recipe()
def random_sample_inclusion_frequency(g: Graph, x: Any) -> Any:
    weights = g.C.constant(g.rng.rand(3), dtype=g.dtype)
    return g.project(x, (3,)) * g.C.random_sample_inclusion_frequency(weights, 2, True)
