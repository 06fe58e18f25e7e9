"""Checks that run many small cases in one compiled graph."""

import numpy as np
from numpy.testing import assert_allclose

import cntk_layers as C


def normal(*shape, seed=0, dtype=np.float64):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def evaluate(functions, feeds=None):
    """A dict of functions as a dict of their values."""
    results = C.combine(list(functions.values())).eval(feeds)
    return {key: results[function.output] for key, function in functions.items()}


def assert_values(cases, feeds=None, rtol=1e-6):
    """`cases` are pairs of a function and its expected value, whose shape must match too."""
    results = evaluate({index: function for index, (function, _) in enumerate(cases)}, feeds)
    for index, (function, expected) in enumerate(cases):
        label = f"case {index}: {function}"
        assert np.shape(results[index]) == np.shape(expected), label
        assert_allclose(results[index], expected, rtol=rtol, atol=rtol, err_msg=label)


def assert_gradients(cases):
    """`cases` are (op, point, the gradient of the op's sum there)."""
    points = [C.parameter(init=np.array(point, np.float32)) for _, point, _ in cases]
    total = C.sum([C.reduce_sum(op(point)) for (op, _, _), point in zip(cases, points, strict=True)])
    gradients = total.grad({}, points)
    for index, (point, (_, _, expected)) in enumerate(zip(points, cases, strict=True)):
        assert_allclose(gradients[point], expected, rtol=1e-5, err_msg=f"case {index}")


def weighted_total(functions):
    """A sum that weighs every element differently, so that a misplaced gradient shows."""
    return C.sum([C.reduce_sum(f * normal(*f.shape, seed=seed)) for seed, f in enumerate(functions)])
