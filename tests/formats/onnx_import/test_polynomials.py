"""Symbolic arithmetic gives the results of integer arithmetic, and proves the equalities that importing relies on."""

import operator
import random

import pytest

from cntk_layers.formats.onnx.importing.polynomials import create_symbol, divide_exactly, maximum, minimum
from cntk_layers.ops.onnx.size_expressions import evaluate_expression

STEPS, BATCH = create_symbol("steps", None), create_symbol("batch", None)
OPERATIONS = [(operation, operation) for operation in (operator.add, operator.sub, operator.mul)]
OPERATIONS += [(operator.floordiv, operator.floordiv), (operator.mod, operator.mod), (minimum, min), (maximum, max)]
POINTS = [{"steps": steps, "batch": batch} for steps in (1, 2, 3, 4, 7, 300) for batch in (1, 2, 5)]


def draw_expression(generator, depth):
    """(a symbolic size, its value at each of `POINTS`)."""
    if depth == 0:
        leaf = generator.choice([STEPS, STEPS, BATCH, generator.randint(-4, 6)])
        return leaf, [point.get(str(leaf), leaf) for point in POINTS]
    left, left_values = draw_expression(generator, depth - 1)
    right, right_values = draw_expression(generator, generator.randrange(depth))
    symbolic_operation, operation = generator.choice(OPERATIONS)
    if operation in (operator.floordiv, operator.mod) and 0 in right_values:
        return left, left_values
    return symbolic_operation(left, right), list(map(operation, left_values, right_values))


@pytest.mark.parametrize("seed", range(4))
def test_simplification_keeps_the_value(seed):
    generator = random.Random(seed)
    for _ in range(150):
        size, expected = draw_expression(generator, depth=4)
        assert [evaluate_expression(str(size), point) for point in POINTS] == expected, size


def test_equal_sizes_have_one_form():
    assert STEPS - maximum(STEPS - 1, 0) == 1
    assert minimum(STEPS // 2, STEPS) == (STEPS - 2) // 2 + 1
    assert minimum(minimum(STEPS, 512), STEPS) == minimum(512, STEPS)
    assert divide_exactly((STEPS + 2) * BATCH * 8, BATCH * (2 * STEPS + 4)) == 4
    assert divide_exactly(STEPS * 8, BATCH) is None


def test_the_size_after_many_strided_convolutions_stays_short():
    size = STEPS
    for _ in range(20):
        size = maximum((size - 3) // 2 + 1, 0)
    assert evaluate_expression(str(size), {"steps": 2**22 - 1}) == 3
    assert len(str(size)) < 1000
