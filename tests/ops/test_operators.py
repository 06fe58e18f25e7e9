import numpy as np
import pytest

import cntk_layers as C
from cntk_layers.graph.options import set_global_option
from tests.ops.checks import assert_values, normal

DATA = normal(2, 3, 6)


def test_arithmetic_matches_numpy():
    x, other, matrix = C.input_variable((3, 6), np.float64), normal(6, seed=1), normal(2, 3, seed=2)
    formulas = [
        lambda a: 1 - a / 4 + -a,
        lambda a: other * a - 2 / a,
        lambda a: abs(a) ** 1.5 + 2**a,
        lambda a: np.float64(3) * a,
        lambda a: matrix @ a @ other[:, None],
        lambda a: a < other,
        lambda a: other <= a,
        lambda a: a > 0,
    ]
    assert_values([(formula(x), formula(DATA)) for formula in formulas], {x: DATA})


def test_slices_match_numpy():
    x = C.input_variable((3, 6), np.float64)
    slices = np.s_[::2, ::-1, ::-2, 1::3, 4:1:-1, 3::-1, :2:-1, -2:0:-2, -1:-4:-1, -4:-1, :-2, np.int64(2) :]
    assert_values([(x[:, part], DATA[:, :, part]) for part in slices], {x: DATA})


def test_indices_follow_cntk_where_it_differs_from_numpy():
    x = C.input_variable((3, 6), np.float64)
    cases = [
        (x[1], DATA[:, 1:2]),
        (x[-1, 2], DATA[:, 2:, 2:3]),
        (x[..., [4, 0]], DATA[..., [4, 0]]),
        (x[1:0], DATA[:, 1:]),
        (x[..., 1:4:-1], DATA[..., 3:0:-1]),
    ]
    assert_values(cases, {x: DATA})


def test_the_align_axis_option_makes_indices_count_the_batch_axis():
    x = C.input_variable((4, 5))
    set_global_option("align_axis", 1)
    try:
        assert (x[:, 1:3].shape, x[..., 1:3].shape) == ((2, 5), (4, 2))
    finally:
        set_global_option("align_axis", 0)


@pytest.mark.parametrize("index", [None, 1.0, "a", (..., 0, ...), []])
def test_other_indices_raise(index):
    with pytest.raises(IndexError):
        C.input_variable((3, 6))[index]


def test_a_function_with_several_outputs_is_indexed_and_unpacked_by_output():
    both = C.top_k(C.input_variable(3), 2)
    values, indices = both
    assert (values, indices) == (both[0], both[-1]) == both[:] == both.outputs


@pytest.mark.parametrize("single", [C.placeholder(), C.tanh(C.placeholder())])
def test_a_single_value_cannot_be_unpacked(single):
    with pytest.raises(TypeError):
        list(single)


def test_a_comparison_has_no_truth_value():
    x, y = C.input_variable(1), C.input_variable(1)
    assert C.less(x, y) and x != y
    with pytest.raises(TypeError, match="element_max"):
        max(x, y)
