import numpy as np
import pytest
from scipy import special

import cntk_layers as C
from tests.ops.checks import assert_gradients, assert_values, normal, weighted_total
from tests.support import assert_parameter_gradients_match_differences

UNARY = {
    C.negate: np.negative,
    C.abs: np.abs,
    C.floor: np.floor,
    C.ceil: np.ceil,
    C.square: np.square,
    C.exp: np.exp,
    C.reciprocal: np.reciprocal,
    C.sin: np.sin,
    C.cos: np.cos,
    C.tan: np.tan,
    C.asin: np.arcsin,
    C.acos: np.arccos,
    C.atan: np.arctan,
    C.sinh: np.sinh,
    C.cosh: np.cosh,
    C.tanh: np.tanh,
    C.asinh: np.arcsinh,
    C.atanh: np.arctanh,
    C.sigmoid: special.expit,
    C.softplus: lambda x: np.log1p(np.exp(x)),
    C.softsign: lambda x: x / (1 + np.abs(x)),
    C.relu: lambda x: np.maximum(x, 0),
    C.leaky_relu: lambda x: np.maximum(x, 0.01 * x),
    C.elu: lambda x: np.where(x < 0, np.expm1(x), x),
    C.selu: lambda x: 1.0507009873554805 * np.where(x < 0, 1.6732632423543772 * np.expm1(x), x),
    C.element_not: lambda x: x <= 0,
    lambda x: C.log(x + 1): np.log1p,
    lambda x: C.sqrt(x + 1): lambda x: np.sqrt(x + 1),
    lambda x: C.softplus(x, 3): lambda x: np.log1p(np.exp(3 * x)) / 3,
    lambda x: C.elu(x, 2): lambda x: np.where(x < 0, 2 * np.expm1(x), x),
    lambda x: C.hard_sigmoid(x, 2, 0.5): lambda x: np.clip(2 * x + 0.5, 0, 1),
    lambda x: C.clip(x, -0.3, 0.4): lambda x: np.clip(x, -0.3, 0.4),
}
BINARY = {
    C.plus: np.add,
    C.minus: np.subtract,
    C.element_times: np.multiply,
    C.element_divide: np.divide,
    C.element_max: np.maximum,
    C.element_min: np.minimum,
    C.log_add_exp: np.logaddexp,
    C.less: np.less,
    C.greater_equal: np.greater_equal,
    C.element_and: lambda a, b: (a > 0) & (b > 0),
    C.element_or: lambda a, b: (a > 0) | (b > 0),
    C.element_xor: lambda a, b: (a > 0) ^ (b > 0),
    C.param_relu: lambda a, b: np.where(b < 0, a * b, b),
    lambda a, b: C.pow(a + 1, b): lambda a, b: (a + 1) ** b,
    lambda a, b: C.mean(a, b, 1): lambda a, b: (a + b + 1) / 3,
    lambda a, b: C.element_times(a, b, a, 2): lambda a, b: 2 * a * a * b,
    lambda a, b: C.element_select(C.relu(a), a, b): lambda a, b: np.where(a > 0, a, b),
}
LEFT, RIGHT = np.tanh(normal(4, 2, 1)) * 0.9, np.tanh(normal(3, seed=1)) * 0.9


def test_values_match_numpy():
    x, y = C.input_variable((2, 1), np.float64), C.constant(RIGHT)
    cases = [(op(x), expected(LEFT)) for op, expected in UNARY.items()]
    cases += [(op(x, y), expected(LEFT, RIGHT)) for op, expected in BINARY.items()]
    assert_values(cases, {x: LEFT}, rtol=1e-12)


def test_gradients_match_differences():
    outputs = [op(C.parameter(init=LEFT)) for op in UNARY]
    outputs += [op(C.parameter(init=LEFT), C.parameter(init=RIGHT)) for op in BINARY]
    assert_parameter_gradients_match_differences(weighted_total(outputs), {})


def test_special_values_are_cntks():
    cases = [
        (C.log([0, -1, 1e-38]), [-85.1] * 3),
        (C.sqrt([-1, 0, np.nan]), [0, 0, 0]),
        (C.element_divide([1, 0], 0), [0, 0]),
        (C.pow([0, 0, -2, -2], [-1, 0, 2, 0.5]), [0, 1, 4, np.nan]),
        (C.round([2.5, -1.5, -0.5]), [3, -1, 0]),
        (C.element_max([np.nan], 0), [0]),
        (C.softplus([-1000, 1000]), [0, 1000]),
        (C.straight_through_impl([-2, 0, 2]), [-1, -1, 1]),
        (C.equal([1, 2], 2), [0, 1]),
    ]
    assert_values(cases)


def test_gradients_at_kinks_are_cntks():
    assert_gradients(
        [
            (C.abs, [0], [0]),
            (C.relu, [0], [0]),
            (C.leaky_relu, [0], [1]),
            (C.elu, [0, 1000], [1, 1]),
            (C.reciprocal, [0], [0]),
            (C.log, [0], [np.exp(85.1)]),
            (C.sqrt, [0, 4], [np.inf, 0.25]),
            (C.straight_through_impl, [-2, -1, 0.5], [0, 1, 1]),
            (lambda x: C.pow(x, 0.5), [0], [0]),
            (lambda x: C.pow([-2, 0], x), [2, 2], [0, 0]),
            (lambda x: C.clip(x, -1, 1), [-2, -1, 1, 2], [0, 1, 1, 0]),
            (lambda x: C.clip([5], -1, x), [1], [0]),
            (lambda x: C.element_max(x, 1), [1], [0]),
            (lambda x: C.element_min(1, x), [1], [1]),
        ]
    )


def test_half_precision_keeps_its_type_and_the_special_values():
    x = C.input_variable(2, np.float16)
    result = (C.log(x) + C.sqrt(x) + C.softplus(x) / x).eval(np.array([[0, 1]], np.float16))
    assert result.dtype == np.float16
    np.testing.assert_allclose(result, [[-85.1, 1 + np.log1p(np.e)]], rtol=2e-3)


def test_float64_arrays_in_a_one_operand_op_combine_with_float32_variables():
    x = C.input_variable(2)
    for fixed in (C.reshape(np.arange(2.0), 2), C.splice(np.ones(1), np.ones(1)), C.element_select(np.ones(2), 1, 2)):
        assert (x + fixed).dtype == np.float32


def test_numbers_in_a_function_take_the_precision_of_its_argument():
    third = C.Function(lambda x: x / 3)(C.input_variable((), np.float64))
    assert third.eval(np.ones(1)) == 1 / 3


def test_a_name_may_follow_any_number_of_operands():
    x = C.input_variable(2)
    assert [f.name for f in (C.plus(x, x, "a"), C.plus(x, x, x, "b"), C.element_max(x, x, x, name="c"))] == list("abc")


def test_op_names_are_cntks():
    x = C.input_variable(2)
    names = {
        "StableSigmoid": C.sigmoid(x),
        "ElementDivide": x / x,
        "LeakyReLU": C.leaky_relu(x),
        "NoOp": C.alias(x),
        "ReduceElements": C.reduce_sum(x, C.Axis.all_axes()),
        "OneHotOp": C.one_hot(x, 3),
        "ConstantOp": C.zeros_like(x),
        "CosDistance": C.cosine_distance(x, x),
    }
    assert [f.root_function.op_name for f in names.values()] == list(names)


def test_an_inferred_size_comes_from_the_other_operand():
    weights = C.parameter((C.InferredDimension,))
    C.input_variable((2, 5)) * weights
    assert weights.shape == (5,)


def test_softsign_says_that_steepness_has_no_effect():
    with pytest.warns(UserWarning, match="no effect"):
        C.softsign(C.input_variable(1), steepness=2)
