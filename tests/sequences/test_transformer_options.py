"""Rotary positions, grouped heads, sliding windows, normalizations and gating, against NumPy."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import expit, softmax

import cntk as C
from cntk_layers.compiler.passes.attention import ATTENTION
from cntk_layers.compiler.program import Program
from cntk_layers.runtime.compile_options import get_compile_options
from tests.formats.onnx_runtime import ONNX, create_session, run_session
from tests.support import (
    BACKENDS,
    assert_parameter_gradients_match_differences,
    assert_sequences_close,
    compute_values_and_gradients,
    mark_slow_except,
    ragged,
    use_backend,
)

L, S = C.layers, C.sequence
SIZE, HEAD_COUNT, EPSILON = 16, 4, 0.1
BLOCK_OPTIONS = {
    "decoder": dict(causal=True, window=3, num_kv_heads=2, rotary=True, normalization="rms", gated=True),
    "encoder": dict(window=4, num_kv_heads=1, rotary=True, rotary_base=50, norm_first=False, epsilon_in_variance=True),
}


def attend_in_numpy(queries, keys, values, causal=False, window=None):
    if not len(queries):
        return queries
    keys, values = (x.repeat(queries.shape[1] // x.shape[1], 1) for x in (keys, values))
    distances = np.subtract.outer(*[np.arange(len(keys))] * 2)
    is_visible = (abs(distances) < (window or np.inf)) & ((distances >= 0) | (not causal))
    weights = softmax(np.where(is_visible, np.einsum("qhd,khd->hqk", queries, keys), -np.inf), -1)
    return np.einsum("hqk,khd->qhd", weights, values)


def rotate_in_numpy(heads, base):
    first, second = np.split(heads, 2, -1)
    frequencies = base ** -np.linspace(0, 1, first.shape[-1], endpoint=False)
    rotated = (first + 1j * second) * np.exp(1j * np.arange(len(heads))[:, None, None] * frequencies)
    return np.concatenate([rotated.real, rotated.imag], -1)


def compute_block_in_numpy(block, options, x):
    weights = {".".join(path.split("/")[1:]): p.value for path, p in block.named_parameters().items()}

    def project(name, x):
        return x @ weights[f"{name}.W"] + weights[f"{name}.b"]

    def normalize(name, x):
        x = x if options.get("normalization") == "rms" else x - x.mean(-1, keepdims=True)
        scaled = x / np.sqrt((x**2).mean(-1, keepdims=True) + EPSILON) * weights[f"{name}.scale"]
        return scaled + weights.get(f"{name}.bias", 0)

    def attend(x):
        names, head_size = ("query", "key", "value"), SIZE // HEAD_COUNT
        queries, keys, values = (project(f"self_attention.{n}", x).reshape(len(x), -1, head_size) for n in names)
        assert keys.shape[1] == options["num_kv_heads"]
        queries, keys = (rotate_in_numpy(heads, options.get("rotary_base", 10000)) for heads in (queries, keys))
        means = attend_in_numpy(queries / head_size**0.5, keys, values, options.get("causal"), options["window"])
        return project("self_attention.merge", means.reshape(x.shape))

    def feed_forward(x):
        hidden = project("gate" if options.get("gated") else "widen", x)
        return project("narrow", hidden * expit(hidden) * (project("widen", x) if options.get("gated") else 1))

    for name, sublayer in ("self_attention_norm", attend), ("feed_forward_norm", feed_forward):
        x = x + sublayer(normalize(name, x)) if options.get("norm_first", True) else normalize(name, x + sublayer(x))
    return x


def create_block(kind):
    block = L.TransformerBlock(SIZE, HEAD_COUNT, 8, activation=C.silu, epsilon=EPSILON, **BLOCK_OPTIONS[kind])
    block, rng = block(S.input_variable(SIZE)), np.random.default_rng(0)
    for parameter in block.parameters:
        parameter.value = rng.uniform(-0.7, 0.7, parameter.shape)
    return block


def list_fused_attentions(model):
    instructions = Program(model.outputs, False, get_compile_options()).instructions
    return [instruction for instruction in instructions if getattr(instruction, "op", None) is ATTENTION]


@pytest.mark.parametrize("kind", mark_slow_except(BLOCK_OPTIONS, "decoder"))
def test_a_saved_and_loaded_block_matches_numpy(kind, backend, tmp_path):
    block, data, options = create_block(kind), ragged([40, 1, 7], SIZE), BLOCK_OPTIONS[kind]
    block.save(tmp_path / "block.model")
    loaded = C.load_model(tmp_path / "block.model")
    for model in block, loaded:
        (fused,) = list_fused_attentions(model)
        assert (fused.attributes["window"], fused.inputs[1].shape[0]) == (options["window"], options["num_kv_heads"])
    with use_backend(backend):
        assert_sequences_close(loaded.eval(data), [compute_block_in_numpy(block, options, x) for x in data], 1e-4)


@pytest.mark.parametrize("kind", BLOCK_OPTIONS)
def test_an_exported_block_matches_numpy_in_onnx_runtime(kind, tmp_path):
    block, data = create_block(kind), ragged([9, 1, 7], SIZE)
    block.save(tmp_path / "block.onnx", ONNX)
    (actual,), _ = run_session(block, create_session(tmp_path / "block.onnx"), {block.arguments[0]: data})
    assert_sequences_close(actual, [compute_block_in_numpy(block, BLOCK_OPTIONS[kind], x) for x in data], 1e-4)


@pytest.mark.slow
def test_gradients_match_finite_differences():
    with C.default_options(dtype=np.float64):
        model = C.sin(create_block("decoder"))
    assert_parameter_gradients_match_differences(model, ragged([40, 1, 7], SIZE, dtype=np.float64))


@pytest.mark.slow
def test_training_reduces_the_loss(backend):
    block, data = create_block("decoder"), ragged([40, 1, 7], SIZE)
    with use_backend(backend):
        trainer = C.Trainer(block, C.reduce_mean(C.square(block)), C.sgd(block.parameters, 0.1))
        losses = [trainer.train_minibatch(data) and trainer.previous_minibatch_loss_average for _ in range(20)]
    assert losses[-1] < 0.6 * losses[0]


@pytest.mark.slow
@pytest.mark.parametrize(("causal", "window"), [(True, 1), (True, 37), (False, 21), (False, 150)])
def test_windows_match_numpy_on_xla_and_in_the_kernel(causal, window):
    lengths, shapes = [170, 0, 5, 48, 49, 1], [(6, 5), (2, 5), (2, 5)]
    feeds = {S.input_variable(s, needs_gradient=True): ragged(lengths, s, seed) for seed, s in enumerate(shapes)}
    model = C.sin(S.attention(*feeds, causal, window=window))
    expected = [np.sin(attend_in_numpy(*arrays, causal, window)) for arrays in zip(*feeds.values(), strict=True)]
    expected = np.concatenate(expected, axis=None)
    by_xla, by_kernel = (compute_values_and_gradients(model, feeds, BACKENDS[name]) for name in ("xla", "cpu"))
    assert_allclose(by_xla[: len(expected)], expected, atol=1e-4)
    assert_allclose(by_kernel, by_xla, atol=1e-4, rtol=1e-4, equal_nan=False)


@pytest.fixture(scope="module")
def windowed_attention(backend):
    x = S.input_variable((1, 2))
    model = S.attention(x, x, x, window=3)

    def evaluate(data):
        with use_backend(backend):
            return model.eval(data)

    evaluate(ragged([40, 39, 40, 40], (1, 2)))
    return evaluate


@pytest.mark.slow
@given(st.lists(st.integers(0, 40), min_size=1, max_size=3))
def test_a_window_never_reaches_another_sequence(windowed_attention, lengths):
    data = ragged(lengths, (1, 2))
    actual = windowed_attention([np.full((5, 1, 2), np.nan, np.float32), *data])
    assert_sequences_close(actual[1:], [attend_in_numpy(x, x, x, window=3) for x in data])


@pytest.mark.slow
def test_the_unfused_formula_applies_the_window_and_the_groups():
    """A query that is broadcast against the heads is left to the formula, which is also what files store."""
    query, memory = S.input_variable(3), S.input_variable((2, 3))
    model, queries, memories = S.attention(query, memory, memory, True, window=2), ragged([5], 3), ragged([5], (2, 3))
    assert not list_fused_attentions(model)
    expected = attend_in_numpy(queries[0][:, None].repeat(2, 1), memories[0], memories[0], True, 2)
    assert_sequences_close(model.eval({query: queries, memory: memories}), [expected])


def test_the_arithmetic_of_a_window_is_linear_in_the_length():
    x = S.input_variable((1, 8))
    parameters, apply = S.attention(x * C.parameter(8, init=1), x, x, causal=True, window=16).to_jax()
    lowered = [jax.jit(apply).lower(parameters, apply.pack(ragged([length], (1, 8)))) for length in (1000, 8000)]
    short_flops, long_flops = (each.cost_analysis()["flops"] for each in lowered)
    assert 7 < long_flops / short_flops < 9


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: L.MultiHeadAttention(8, 4, num_kv_heads=3), "num_kv_heads must divide"),
        (lambda: L.MultiHeadAttention(8, 4, window=0), "positive integer"),
        (lambda: L.MultiHeadAttention(6, 2, rotary=True), "even size"),
        (lambda: L.MultiHeadAttention(8, 2, rotary=True, rotary_base=0), "rotary_base"),
        (lambda: L.MultiHeadAttention(8, 2, cross=True, window=2), "cross=True"),
        (lambda: L.TransformerBlock(8, 2, normalization="batch"), "'layer' or 'rms'"),
        (lambda: S.attention(S.input_variable((3, 2)), *[S.input_variable((2, 2))] * 2), "must divide the 3 heads"),
    ],
)
def test_invalid_options_are_refused(create, message):
    with pytest.raises(ValueError, match=message):
        create()
