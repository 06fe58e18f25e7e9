"""An item's results and gradients depend neither on its companions' values, nor on their order, nor on padding rows."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import cntk_layers as C
from scripts.random_graphs import RECIPES, Graph
from tests.support import ragged

ITEMWISE = sorted(
    name for name, recipe in RECIPES.items() if not recipe.mixes_items and name not in ("assign", "dropout")
)


def _run(graph, items):
    """For these items: the results and input gradients of each, and the parameters' gradients."""
    root = graph.root
    feeds = {variable: [data[n] for n in items] for variable, data in graph.feeds.items() if variable in root.arguments}
    feeds = {v: data if v.has_sequence_axis() else _stacked(data) for v, data in feeds.items()}
    targets = [leaf for leaf in graph.leaves if leaf.needs_gradient and leaf in root.inputs]
    gradients, value = root.grad(feeds, targets, [root.output])
    gradients = gradients if len(targets) > 1 else {targets[0]: gradients}
    per_item = [value, *(gradients[leaf] for leaf in targets if leaf.is_input)]
    return list(zip(*per_item, strict=True)), [gradients[leaf] for leaf in targets if leaf.is_parameter]


def _stacked(rows):
    return scipy.sparse.vstack(rows, "csr") if scipy.sparse.issparse(rows[0]) else np.stack(rows)


def _assert_close(actual, expected):
    for ours, reference in zip(actual, expected, strict=True):
        assert np.isfinite(ours).all()
        assert_allclose(ours, reference, atol=2e-4 * max(np.abs(reference).max(), 1), strict=True)


def _assert_items_are_independent(seed, names):
    graph = Graph(C, seed, names, items=3)
    together, summed = _run(graph, [0, 1, 2])
    reordered, summed_reordered = _run(graph, [2, 0, 1])
    # These run in the capacity of the whole minibatch, so most rows are padding.
    alone = [_run(graph, [item]) for item in range(3)]
    (exact,), _ = _run(Graph(C, seed, names, items=3), [1])
    for item in range(3):
        _assert_close(reordered[(item + 1) % 3], together[item])
        _assert_close(alone[item][0][0], together[item])
    _assert_close(exact, together[1])
    _assert_close(summed_reordered, summed)
    for variable in (leaf for leaf in graph.feeds if leaf.needs_gradient):
        graph.feeds[variable][0] = graph.feeds[variable][0] * np.nan
    for actual, expected in zip(_run(graph, [0, 1, 2])[0][1:], together[1:], strict=True):
        _assert_close(actual, expected)
    _assert_close([sum(parts) for parts in zip(*(gradients for _, gradients in alone), strict=True)], summed)


@settings(max_examples=6)
@given(seed=st.integers(0, 10**6), names=st.lists(st.sampled_from(ITEMWISE), min_size=2, max_size=3))
def test_random_graphs(seed, names):
    _assert_items_are_independent(seed, ["sequence.past_value", *names])


@pytest.mark.slow
@pytest.mark.parametrize("group", range(len(ITEMWISE) // 3))
def test_every_recipe(group):
    _assert_items_are_independent(group, ITEMWISE[group :: len(ITEMWISE) // 3])


def _singular_at_zero(x):
    """Each term, or its gradient, would be infinite or NaN on a row of zeros."""
    weights = C.parameter(3, init=1)
    h = C.square(x * weights)
    state = C.layers.Recurrence(lambda s, v: C.sqrt(s + v))(h)
    pooled = C.sequence.reduce_sum(C.pow(C.log(h), 2) + C.log(state) + C.atanh(1 - C.tanh(h) / 2))
    return C.sqrt(C.reduce_mean(C.sqrt(pooled * pooled), C.Axis.all_axes())), weights


X = C.sequence.input_variable(3)
SINGULAR, WEIGHTS = _singular_at_zero(X)


@given(lengths=st.lists(st.integers(1, 6), min_size=1, max_size=4))
def test_padding_rows_never_give_nan(lengths):
    SINGULAR.grad({X: ragged([7] * 5, 3)}, [WEIGHTS], [SINGULAR.output])
    gradient, value = SINGULAR.grad({X: ragged(lengths, 3)}, [WEIGHTS], [SINGULAR.output])
    assert np.isfinite(gradient).all() and np.isfinite(value)
