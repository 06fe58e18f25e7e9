import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import cntk as C
from cntk_layers.compiler.passes.attention import ATTENTION
from cntk_layers.compiler.program import Program
from cntk_layers.runtime.compile_options import get_compile_options
from tests.support import assert_parameter_gradients_match_differences, assert_sequences_close, ragged

L, S = C.layers, C.sequence
SOURCE = C.Axis("source")


def fused_count(model):
    return sum(
        getattr(item, "op", None) is ATTENTION
        for item in Program(model.outputs, False, options=get_compile_options()).instructions
    )


def expected_attention(q, k, v, causal=False):
    if not len(k):
        return np.zeros((len(q), *v.shape[1:]))
    weights = np.exp(np.einsum("qhd,khd->hqk", q, k)) * (np.tri(len(q), len(k)) if causal else 1)
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)


@pytest.fixture(scope="module")
def attentions():
    x, memory = S.input_variable((2, 3)), S.input_variable((2, 3), sequence_axis=SOURCE)
    model = C.combine(S.attention(x, x * 0.5, x + 1, causal=True), S.attention(x, memory, -memory))
    assert fused_count(model) == 2

    def check(lengths):
        xs, memories = (ragged(own, (2, 3), seed) for seed, own in enumerate(zip(*lengths, strict=True)))
        causal, cross = map(model.eval({x: xs, memory: memories}).get, model.outputs)
        assert_sequences_close(causal, [expected_attention(q, q * 0.5, q + 1, True) for q in xs])
        assert_sequences_close(cross, [expected_attention(q, k, -k) for q, k in zip(xs, memories, strict=True)])

    check([(8, 7)] + [(6, 6)] * 4)
    return check


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), min_size=1, max_size=5))
def test_attention_never_depends_on_other_sequences(attentions, lengths):
    attentions(lengths)


@pytest.mark.slow
def test_one_long_sequence_among_many_short_ones(attentions):
    attentions([(n % 3, 1 + n % 2) for n in range(40)] + [(40, 30)] + [(2, n % 3) for n in range(30)])


@pytest.mark.slow
def test_attention_inside_a_loop_equals_the_fused_one():
    x, memory = S.input_variable(4), S.input_variable(3, sequence_axis=SOURCE)
    attend = L.MultiHeadAttention(4, 2, cross=True)
    looped = C.Function(lambda x, memory: L.Recurrence(lambda h, x: attend(h + x, memory))(x))(x, memory)
    assert fused_count(looped) == 0
    again = attend(S.past_value(looped) + x, memory)
    values = C.combine(looped, again).eval({x: ragged([3, 1], 4), memory: ragged([2, 4], 3)})
    assert_sequences_close(values[looped.output], values[again.output])


@pytest.mark.slow
def test_block_gradients():
    with C.default_options(dtype=np.float64):
        x, memory = S.input_variable(4), S.input_variable(3, sequence_axis=SOURCE)
        block = L.TransformerBlock(4, 2, causal=True, cross=True, activation=C.tanh)
        model = C.sin(block(L.PositionalEmbedding(4, 5)(x), memory))
    feeds = {x: ragged([3, 1, 5], 4, dtype=np.float64), memory: ragged([2, 4, 0], 3, dtype=np.float64)}
    assert_parameter_gradients_match_differences(model, feeds)


def copy_to_torch(torch, block, peer, cross):
    def assign(target, *cells):
        target.data = torch.from_numpy(np.concatenate([cell.value.T for cell in cells]))

    def find(name):
        return block.find_by_name(name, depth=1)

    for ours, theirs in [("self_attention", "self_attn")] + [("cross_attention", "multihead_attn")] * cross:
        ours, theirs = find(ours), getattr(peer, theirs)
        assign(theirs.in_proj_weight, ours.query.W, ours.key.W, ours.value.W)
        assign(theirs.in_proj_bias, ours.query.b, ours.key.b, ours.value.b)
        assign(theirs.out_proj.weight, ours.merge.W)
        assign(theirs.out_proj.bias, ours.merge.b)
    for ours, theirs in (("widen", peer.linear1), ("narrow", peer.linear2)):
        assign(theirs.weight, find(ours).W)
        assign(theirs.bias, find(ours).b)
    for number, part in enumerate(["self_attention", *["cross_attention"] * cross, "feed_forward"], 1):
        assign(getattr(peer, f"norm{number}").weight, find(f"{part}_norm").scale)
        assign(getattr(peer, f"norm{number}").bias, find(f"{part}_norm").bias)


@pytest.mark.slow
@pytest.mark.parametrize(("cross", "norm_first"), [(False, True), (True, False)])
def test_block_matches_pytorch(cross, norm_first):
    torch = pytest.importorskip("torch")
    inputs = [S.input_variable(8), S.input_variable(8, sequence_axis=SOURCE)][: 1 + cross]
    block = L.TransformerBlock(8, 2, 16, causal=cross, cross=cross, norm_first=norm_first)(*inputs)
    rng = np.random.default_rng(0)
    for parameter in block.parameters:
        parameter.value = rng.uniform(-0.5, 0.5, parameter.shape)
    kind = torch.nn.TransformerDecoderLayer if cross else torch.nn.TransformerEncoderLayer
    peer = kind(8, 2, 16, dropout=0, norm_first=norm_first)
    copy_to_torch(torch, block, peer, cross)

    data = [ragged([3, 6, 1], 8), ragged([4, 2, 5], 8, seed=1)][: 1 + cross]
    expected = []
    for arrays in zip(*data, strict=True):
        masks = {"tgt_mask": torch.nn.Transformer.generate_square_subsequent_mask(len(arrays[0]))} if cross else {}
        expected.append(peer(*map(torch.from_numpy, arrays), **masks).detach().numpy())
    assert_sequences_close(block.eval(dict(zip(inputs, data, strict=True))), expected, atol=2e-5)


def test_a_saved_block_loads_with_the_same_values_and_speed(tmp_path):
    x = S.input_variable(4)
    model = (L.PositionalEncoding(4) >> L.TransformerBlock(4, 2, causal=True))(x)
    model.save(tmp_path / "block.model")
    loaded = C.load_model(tmp_path / "block.model")
    assert fused_count(loaded) == fused_count(model) == 1
    data = ragged([3, 2], 4)
    assert_sequences_close(loaded.eval(data), model.eval(data))


def test_attention_is_fused_in_half_precision():
    with C.default_options(dtype=np.float16):
        assert fused_count(L.MultiHeadAttention(4, 2, causal=True)(S.input_variable(4))) == 1


def test_positional_encodings():
    x = S.input_variable(6)
    learned = L.PositionalEmbedding(6, max_length=4)
    model = C.combine(L.PositionalEncoding(6, base=100)(x), learned(x))
    data = ragged([4, 2], 6)
    waves, rows = map(model.eval(data).get, model.outputs)
    angles = np.arange(4)[:, None] / 100 ** (np.arange(3) / 3)
    table = np.stack([np.sin(angles), np.cos(angles)], -1).reshape(4, 6)
    assert_sequences_close(waves, [own + table[: len(own)] for own in data])
    assert_sequences_close(rows, [own + learned.E.value[: len(own)] for own in data])
    with pytest.raises(RuntimeError, match="max_length=4"):
        model.eval(ragged([5, 1], 6))


def test_layer_normalization_can_add_epsilon_to_the_variance():
    model = L.LayerNormalization(epsilon=5, epsilon_in_variance=True)(C.input_variable(2))
    assert_allclose(model.eval([[1, 5]]), [[-2 / 3, 2 / 3]], rtol=1e-6)


def test_bidirectional():
    x = S.input_variable(1)
    assert_allclose(L.Bidirectional(C.plus)(x).eval([[[1], [2], [4]]])[0], [[1, 7], [3, 6], [7, 4]])
    assert len(L.Bidirectional(L.LSTM(2))(x).parameters) == 6


@pytest.mark.parametrize(
    "options", [{"num_heads": 3}, {"num_heads": 0}, {"num_heads": 2, "causal": True, "cross": True}]
)
def test_impossible_attention_is_refused(options):
    with pytest.raises(ValueError, match="num_heads|causal"):
        L.MultiHeadAttention(8, **options)
