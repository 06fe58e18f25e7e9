"""Recipes for losses and metrics. Labels sum to 1 and need no gradient, as CNTK 2.7's cross entropy assumes."""

from typing import Any

import numpy as np

from .builder import Graph, recipe


def _scores_and_labels(g: Graph, x: Any, sparse: bool = False) -> tuple:
    scores = g.break_ties(g.project(g.move_to_fed_axes(x), (g.draw_int(3, 5),)))
    return scores, g.create_input_like(scores, scores.shape, g.one_hots, sparse)


def _bits(g: Graph, x: Any) -> Any:
    return g.create_input_like(x, x.shape, lambda shape: g.rng.randint(2, size=shape))


@recipe()
def cross_entropy_with_softmax(g: Graph, x: Any) -> Any:
    return g.C.cross_entropy_with_softmax(*_scores_and_labels(g, x, g.draw_bool(0.5)))


@recipe()
def classification_error(g: Graph, x: Any) -> Any:
    scores, labels = _scores_and_labels(g, x, g.draw_bool(0.5))
    return g.C.classification_error(scores, labels) + scores


@recipe()
def classes_along_an_axis(g: Graph, x: Any) -> Any:
    x = g.break_ties(g.move_to_fed_axes(g.reduce_free_axes(x, 2)))
    axis = g.draw_int(0, len(x.shape) - 1)
    labels = g.create_input_like(
        x, x.shape, lambda shape: g.one_hots(np.empty(shape).swapaxes(axis + 1, -1).shape).swapaxes(axis + 1, -1)
    )
    return g.C.cross_entropy_with_softmax(x, labels, axis) + g.C.classification_error(x, labels, axis)


@recipe(mixes_items=True)
def top_n_error(g: Graph, x: Any) -> Any:
    scores, labels = _scores_and_labels(g, x)
    g.forward_only = True
    return g.C.classification_error(scores, labels, topN=2) + scores


@recipe()
def binary_cross_entropy(g: Graph, x: Any) -> Any:
    x = g.move_to_fed_axes(x)
    return g.C.binary_cross_entropy(
        g.C.sigmoid(g.C.tanh(x)), g.draw_choice([_bits(g, x), g.C.sigmoid(g.create_input_like(x, x.shape))])
    )


@recipe(mixes_items=True)
def weighted_binary_cross_entropy(g: Graph, x: Any) -> Any:
    """Without sequences, since CNTK 2.7 counts their padding in the mean of the weights."""
    x = g.project(g.reduce_to_batch(x), (1,))
    weights = g.create_input_like(x, (1,), lambda shape: g.rng.rand(*shape) + 0.5)
    return g.C.weighted_binary_cross_entropy(g.C.sigmoid(g.C.tanh(x)), _bits(g, x), weights)


@recipe()
def cosine_distance(g: Graph, x: Any) -> Any:
    x = g.break_ties(g.move_to_fed_axes(g.reduce_free_axes(x, 1)))
    return g.C.cosine_distance(x, g.create_input_like(x, x.shape))


@recipe()
def fmeasure(g: Graph, x: Any) -> Any:
    x = g.move_to_fed_axes(g.reduce_free_axes(x, 1))
    return g.C.fmeasure(g.C.sigmoid(g.C.tanh(x)), _bits(g, x), g.draw_choice([1, 2]))


@recipe(mixes_items=True)
def cosine_distance_with_negative_samples(g: Graph, x: Any) -> Any:
    x = g.break_ties(g.project(g.reduce_to_batch(x), (3,)))
    return g.C.cosine_distance_with_negative_samples(
        x, g.create_input_like(x, (3,)), g.draw_int(1, 2), g.draw_int(1, 2)
    )


def _ranking(g: Graph, x: Any) -> tuple:
    """Scores, gains that fall within a group, and groups."""
    scores = g.project(g.reduce_to_batch(x), (1,)) + g.input((1,), 1)
    gains = g.input((1,), 1, lambda shape: np.arange(shape[0], 0, -1).reshape(shape))
    return scores, gains, g.input((1,), 1, lambda shape: (np.arange(shape[0]) // g.draw_int(2, 4)).reshape(shape))


@recipe(mixes_items=True)
def lambda_rank(g: Graph, x: Any) -> Any:
    """It ends the graph, since CNTK 2.7 ignores the gradient that arrives from above."""
    g.is_finished = True
    return g.C.lambda_rank(*_ranking(g, x))


@recipe(mixes_items=True)
def ndcg_at_1(g: Graph, x: Any) -> Any:
    scores, gains, groups = _ranking(g, x)
    g.forward_only = True
    return g.C.ndcg_at_1(scores, gains, groups) * 0.01 + scores


@recipe(mixes_items=True)
def edit_distance_error(g: Graph, x: Any) -> Any:
    scores, labels = _scores_and_labels(g, g.move_to_fed_sequence(x))
    penalties = [g.draw_int(1, 2) for _ in range(3)]
    g.forward_only = True
    return g.C.edit_distance_error(scores, labels, *penalties, g.draw_bool(0.5), g.draw_choice([[], [0]])) + scores


@recipe(mixes_items=True)
def forward_backward(g: Graph, x: Any) -> Any:
    def frames(shape: tuple) -> np.ndarray:
        """A new label every third step, marked by 2 instead of 1. The last class is the blank."""
        steps = np.arange(shape[0])
        return np.eye(4)[g.rng.randint(3, size=shape[0])[steps // 3]] * (1 + (steps % 3 == 0))[:, None]

    scores = g.project(g.move_to_fed_sequence(x), (4,))
    return g.C.forward_backward(g.C.labels_to_graph(g.create_input_like(scores, (4,), frames)), scores, 3)


@recipe()
def nce_loss(g: Graph, x: Any) -> Any:
    """All noise falls on one class, which leaves nothing to chance."""
    x = g.project(g.move_to_fed_axes(x), (3,))
    labels = g.create_input_like(x, (4,), g.one_hots)
    noise = g.C.constant(np.array([1e-9, 1e-9, 1, 1e-9]), dtype=g.dtype)
    return g.C.nce_loss(g.parameter((4, 3)) * 1, g.parameter((4, 1)) * 1, x, labels, noise, 2)


@recipe()
def hierarchical_softmax_layer(g: Graph, x: Any) -> Any:
    x = g.project(g.move_to_fed_axes(x), (3,))
    labels = g.create_input_like(x, (1,), lambda shape: g.rng.randint(6, size=shape))
    # In CNTK 2.7 its weights are always float32.
    g.precision = np.float32
    with g.C.default_options(dtype=np.float32):
        outputs = g.C.hierarchical_softmax_layer(g.C.cast(x, np.float32), g.C.cast(labels, np.float32), 6, 2)
    result = g.C.cast(outputs[0] + outputs[1], g.dtype)
    for parameter in sorted(set(result.parameters) - set(x.parameters), key=lambda p: (p.shape, p.name)):
        parameter.value = g.normal(parameter.shape).astype(np.float32)
        g.leaves.append(parameter)
    return result
