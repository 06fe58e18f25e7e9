"""Loops that run as one CPU kernel, against NumPy and XLA's own code."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import cntk_layers as C
from cntk_layers.backends.cpu import loops as cpu_loops
from cntk_layers.kernels.cpu.loop import LoopArray, SlotSchedule, run_loop
from cntk_layers.kernels.cpu.loop_kernel import Indexing
from cntk_layers.kernels.rows.translation import UnsupportedError
from cntk_layers.layers import GRU, LSTM, AttentionModel, Dense, LayerNormalization, Recurrence
from tests.kernels.support import AVX2, AVX512
from tests.support import BACKENDS, compute_values_and_gradients, ragged


def map_rows(function, arrays, invariants=(), target=AVX2):
    """Apply `function` to each row of `arrays` and to `invariants`, in a loop kernel of one time step."""
    row_count = len(arrays[0])

    def compute_row(rows, invariants):
        return jax.tree.map(lambda result: result[None], function(*(row[0] for row in rows), *invariants))

    def access(data, indexer=Indexing.ROW):
        return LoopArray(data).index_by(indexer)

    def call_kernel(arrays, invariants):
        reads = list(map(access, arrays)), [access(x, Indexing.WHOLE) for x in invariants]
        row_types = jax.eval_shape(compute_row, arrays, invariants)
        writes = jax.tree.map(lambda row: access(row.update(shape=(row_count, *row.shape[1:]))), row_types)
        schedule = SlotSchedule(row_count, False, jnp.int32(1), jnp.int32(row_count), jnp.arange(row_count), [])
        return run_loop(target, schedule, compute_row, reads, writes)

    return jax.jit(call_kernel)(arrays, invariants)


SPECIAL_VALUES = [0, 1, -1, 0.5, 2, 1e-9, -1e-9, 1e-30, 88.7, 88.8, -86, -104, 1e30, -1e30, np.inf, -np.inf, np.nan]
UNARY = {
    **{name: getattr(np, name) for name in "sqrt log sin cos floor ceil abs square sign exp expm1 log1p tanh".split()},
    "neg": np.negative,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "is_finite": np.isfinite,
}
BINARY = {
    **dict(add=np.add, sub=np.subtract, mul=np.multiply, div=np.divide, max=np.maximum, min=np.minimum, pow=np.power),
    **dict(eq=np.equal, ne=np.not_equal, lt=np.less, gt=np.greater, le=np.less_equal, ge=np.greater_equal),
}


@pytest.mark.parametrize("references", [UNARY, BINARY], ids=["unary", "binary"])
def test_elementwise_rules_are_accurate_and_propagate_infinity_and_nan(references):
    numbers = np.float32([*SPECIAL_VALUES, *np.linspace(-30, 30, 3001), *np.geomspace(1e-8, 80, 500)])
    operands = (
        [numbers[None]] if references is UNARY else np.meshgrid(np.float32(SPECIAL_VALUES), np.float32(SPECIAL_VALUES))
    )
    results = map_rows(lambda *x: {name: getattr(jax.lax, name)(*x) for name in references}, operands)
    for name, reference in references.items():
        with np.errstate(all="ignore"):
            expected = reference(*np.float64(operands)).astype(np.float32)
        assert_allclose(results[name], expected, rtol=5e-7, atol=2e-38, err_msg=name)


FUNCTIONS = {
    "reductions": lambda x, w: (x.sum(0), x.max(1), x.min(), jax.nn.softmax(x, 0), jnp.float32((x > 1).any(1))),
    "layout_changes": lambda x, w: (
        jnp.tanh(x).T,
        x[::-1, 1::3] * 2,
        jnp.exp(x.T).reshape(-1, 3)[1:],
        jnp.stack([x[0], x[2]], 1),
    ),
    "concatenation_and_padding": lambda x, w: (
        jnp.concatenate([x * x, x[:, :5]], 1),
        jax.lax.pad(x, 7.0, [(1, 0, 1), (0, 2, 0)]),
    ),
    "powers": lambda x, w: (x**3, x**-2, x**0, jnp.where((x > 0) & ~(x > 1) | (x < -1), x, 0)),
    "long_chain": lambda x, w: (functools.reduce(lambda y, _: jnp.tanh(y - y.mean()) + y[::-1] / 2, range(20), x),),
    "matmuls": lambda x, w: (jnp.tanh(x @ w) @ w.T, w.T @ x[1], x @ x.T, x @ w[:, :2], jnp.einsum("ab,ab->a", x, x)),
}


@pytest.mark.parametrize("target", [AVX2, AVX512], ids=["avx2", "avx512"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_of_a_row_and_its_gradient_match_jax(name, target):
    def compute_vjp(x, w):
        results, vjp_function = jax.vjp(lambda x: FUNCTIONS[name](x, w), x)
        return *results, *vjp_function(jax.tree.map(jnp.cos, results))

    rng = np.random.default_rng(0)
    x, w = rng.uniform(0.3, 2, (7, 3, 21)) * rng.choice([-1, 1], (7, 3, 21)), rng.standard_normal((21, 37)) / 5
    x, w = np.float32(x), np.float32(w)
    expected_results = jax.vmap(compute_vjp, (0, None))(x, w)
    for actual, expected in zip(map_rows(compute_vjp, [x], [w], target), expected_results, strict=True):
        assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "function, reason",
    [
        (jax.lax.cumsum, "the primitive cumsum has no translation rule"),
        (lambda x: jnp.float32(x.argmax()), "argmax, an array of shape .* has dtype int32"),
        (lambda x: x[:0].sum(), "is empty"),
        (lambda x: jnp.outer(x, x) @ jnp.outer(x, -x), "too large to run elementwise"),
        (lambda x: functools.reduce(lambda y, _: jax.lax.neg(y), range(2001), x), "more than 2000 primitives"),
    ],
)
def test_unsupported_function_is_refused_with_a_reason(function, reason):
    with pytest.raises(UnsupportedError, match=reason):
        map_rows(function, [np.ones((2, 9), np.float32)])


def test_literals_keep_the_sign_of_zero():
    for zeros in (0.0, -0.0), (-0.0, 0.0):
        results = map_rows(lambda x, zeros=zeros: [x / zero for zero in zeros], [np.ones((1, 1), np.float32)])
        assert_array_equal(np.ravel(results), np.copysign(np.inf, zeros))


def test_cell_with_nan_literal_compiles_twice():
    """`jnp.var` traces to a program with a NaN literal."""
    normalize = C.jax_op(lambda v: (v - v.mean()) / jnp.sqrt(v.var() + 1e-5))
    x, weight = C.sequence.input_variable(8), C.parameter((8, 8), C.glorot_uniform())
    model = Recurrence(lambda state, step: normalize(step + state @ weight))(x)
    for learning_rate in (0.1, 0.01):
        trainer = C.Trainer(model, C.reduce_sum(C.sin(model)), [C.sgd([weight], learning_rate)])
        trainer.train_minibatch({x: [np.eye(8, dtype=np.float32)]})
        assert np.isfinite(trainer.previous_minibatch_loss_average)


def test_kernel_with_nan_literal_is_lowered_twice():
    rows = np.float32([[1, -1]])
    for _ in range(2):
        assert_array_equal(map_rows(lambda x: jnp.where(x > 0, x, np.nan), [rows]), [[1, np.nan]])


def create_normalized_recurrence(x):
    project_input, project_state, normalize = Dense(45), Dense(45, bias=False), LayerNormalization()
    return Recurrence(lambda h, item: C.relu(normalize(project_input(item) + project_state(h))) - h / 2)(x)


def create_attention_decoder(x):
    encoded, attention, cell = Recurrence(GRU(9))(x), AttentionModel(11), LSTM(10)
    return Recurrence(lambda h, c, item: cell(h, c, C.splice(item, attention(encoded, h))))(x)


def create_two_delay_loop(x):
    state, start = C.placeholder(), C.sequence.last(x)
    recent, older = C.sequence.past_value(state, start), C.sequence.past_value(state, 0.5, time_step=3)
    model = C.tanh(x + recent @ C.parameter((3, 3), init=C.normal(1)) + older * C.sequence.broadcast_as(start, x))
    return model.replace_placeholders({state: model.output})


MODELS = {
    "lstm": lambda x: Recurrence(LSTM(35), initial_state=C.parameter(35, init=C.normal(1)))(x),
    "projected": lambda x: Recurrence(LSTM(12, 20, use_peepholes=True, enable_self_stabilization=True), True)(x),
    "wide_gru": lambda x: Recurrence(GRU(260), go_backwards=True)(x),
    "normalized": create_normalized_recurrence,
    "attention": create_attention_decoder,
    "two_delays": create_two_delay_loop,
}


@pytest.fixture(scope="module", params=MODELS)
def compute_results(request):
    """(data, backend_name) -> a model's values and gradients."""
    x = C.sequence.input_variable(3, needs_gradient=True)
    model = C.sin(MODELS[request.param](x))

    def compute(data, backend_name):
        def run_loop_or_fail(*arguments):
            try:
                return run_loop(*arguments)
            except UnsupportedError as reason:
                pytest.fail(f"the loop fell back to XLA: {reason}")

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(cpu_loops, "run_loop", run_loop_or_fail)
            return compute_values_and_gradients(model, {x: data}, BACKENDS[backend_name])

    for backend_name in ("xla", "cpu"):
        compute(ragged([9] * 6 + [8], 3), backend_name)
    return compute


@settings(max_examples=6)
@given(lengths=st.lists(st.integers(1, 9), min_size=1, max_size=7))
def test_values_and_gradients_match_xla_and_are_reproducible(compute_results, lengths):
    data = ragged(lengths, 3)
    actual, expected = compute_results(data, "cpu"), compute_results(data, "xla")
    assert_allclose(actual, expected, rtol=1e-3, atol=1e-5 * np.abs(expected).max(), equal_nan=False)
    assert_array_equal(compute_results(data, "cpu"), actual)
