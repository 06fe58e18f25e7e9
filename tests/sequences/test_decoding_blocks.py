"""Decoding with modern blocks, against evaluating the whole prefix again for every token."""

import dataclasses
import logging
import re

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import log_softmax, softmax

import cntk as C
from cntk_layers.backends.cpu.backend import CpuBackend
from cntk_layers.decoding import Decoder
from cntk_layers.decoding.selection import find_largest
from tests.kernels.support import AVX2
from tests.support import BACKENDS, ragged, use_backend

L, S = C.layers, C.sequence
VOCABULARY_SIZE, SIZE, END, MAX_LENGTH = 70, 64, 1, 6
PROMPTS = [np.random.default_rng(length).integers(2, VOCABULARY_SIZE, length).tolist() for length in (1, 40, 2, 7)]


def create_transformer():
    options = dict(causal=True, rotary=True, normalization="rms", gated=True, activation=C.silu)
    return [L.TransformerBlock(SIZE, 4, 70, num_kv_heads=2, window=window, **options) for window in (3, None)]


def create_convolutions():
    return [
        L.SequentialConvolution(3, SIZE, C.gelu, pad="causal", dilation=2),
        L.MaxPooling(3, pad="causal", sequential=True),
        L.GroupNormalization(4),
        L.Dropout(0.5, per_sequence=True),
        L.BatchNormalization(epsilon=1),
    ]


def create_recurrences():
    return [L.Recurrence(L.MinGRU(SIZE)), L.MambaBlock(SIZE, 4), lambda x: x + 0.1 * S.cumsum(x)]


class LanguageModel:
    def __init__(self, create_layers, max_length=MAX_LENGTH, end=END):
        self.history = S.input_variable(VOCABULARY_SIZE, is_sparse=True)
        embed = L.Embedding(SIZE)
        layers = [embed, *create_layers(), L.RMSNormalization(), L.Unembedding(embed, bias=True)]
        self.logits, rng = L.Sequential(layers)(self.history), np.random.default_rng(0)
        for parameter in self.logits.parameters:
            parameter.value = rng.uniform(-0.3, 0.3, parameter.shape) + (parameter.name == "scale")
        self.max_length, self.end = max_length, end
        self.decoder = Decoder(self.logits, self.history, end=end, max_length=max_length)

    def evaluate_prefixes(self, prefixes):
        """The log-probabilities of the next token at each step of each prefix."""
        with use_backend(BACKENDS["xla"]):
            return [log_softmax(steps, -1) for steps in self.logits.eval(C.Value.one_hot(prefixes, VOCABULARY_SIZE))]

    def search_in_python(self, prompt, width):
        beams = [([], 0.0)]
        for _ in range(self.max_length):
            tables = self.evaluate_prefixes([prompt + tokens for tokens, _ in beams])
            candidates = [beam for beam in beams if self.end in beam[0]]
            for (tokens, score), table in zip(beams, tables, strict=True):
                if self.end not in tokens:
                    candidates += [([*tokens, token], score + gain) for token, gain in enumerate(table[-1])]
            beams = sorted(candidates, key=lambda beam: -beam[1])[:width]
        return beams

    def assert_matches_python(self, results, prompts, width):
        for hypotheses, prompt in zip(results, prompts, strict=True):
            expected_tokens, expected_scores = zip(*self.search_in_python(prompt, width), strict=True)
            assert [each.tokens + [self.end] * each.ended for each in hypotheses] == list(expected_tokens)
            assert_allclose([each.score for each in hypotheses], expected_scores, atol=2e-3)


@pytest.fixture(scope="module", params=[create_transformer, create_convolutions, create_recurrences])
def model(request):
    """Its end token is one that it soon generates after the first prompt, so items finish at different times."""
    model = LanguageModel(request.param, end=None)
    model.evaluate_prefixes([[0] * length for length in (50, 50, 50, 49)])
    model.end = model.search_in_python(PROMPTS[0], 1)[0][0][1]
    model.decoder = Decoder(model.logits, model.history, end=model.end, max_length=MAX_LENGTH)
    return model


@pytest.mark.slow
def test_beam_search_matches_evaluation_of_each_prefix(model, backend):
    with use_backend(backend):
        results = model.decoder.beam_search(prompts=PROMPTS, width=3)
    model.assert_matches_python(results, PROMPTS, 3)
    assert len({len(each.tokens) for hypotheses in results for each in hypotheses}) > 1


@pytest.mark.slow
def test_greedy_and_sampled_tokens_match_evaluation_of_each_prefix(model):
    greedy = model.decoder.greedy(prompts=PROMPTS)
    assert greedy == [[t for t in model.search_in_python(prompt, 1)[0][0] if t != model.end] for prompt in PROMPTS]
    samples = model.decoder.sample(prompts=PROMPTS, temperature=5, top_k=3, seed=0)
    tables = model.evaluate_prefixes([prompt + tokens for prompt, tokens in zip(PROMPTS, samples, strict=True)])
    ranks = [
        (row > row[token]).sum()
        for prompt, tokens, table in zip(PROMPTS, samples, tables, strict=True)
        for token, row in zip(tokens, table[len(prompt) - 1 :], strict=False)
    ]
    assert set(ranks) == {0, 1, 2}


@pytest.mark.slow
@pytest.mark.parametrize("backend", [BACKENDS["xla"], CpuBackend(target=AVX2)], ids=["xla", "avx2"])
def test_the_scores_of_long_hypotheses_match_evaluation(backend):
    """The cache and the tokens span several chunks, and the heads are no multiple of the vector width."""
    model = LanguageModel(lambda: [L.MultiHeadAttention(30, 3, causal=True), L.Dense(SIZE)], 300, None)
    with use_backend(backend):
        hypotheses = model.decoder.beam_search(prompts=PROMPTS[1:2], width=3)[0]
    tables = model.evaluate_prefixes([PROMPTS[1] + each.tokens for each in hypotheses])
    expected = [table[np.arange(39, 339), each.tokens].sum() for table, each in zip(tables, hypotheses, strict=True)]
    assert_allclose([each.score for each in hypotheses], expected, rtol=1e-4)


@pytest.mark.slow
def test_shards_compile_once_and_change_no_result(caplog):
    history, source = S.input_variable(5, is_sparse=True), S.input_variable(2, sequence_axis=C.Axis("source"))
    logits = L.Dense(5)(L.TransformerBlock(4, 2, causal=True, cross=True)(L.Embedding(4)(history), source))
    decoder, results = Decoder(logits, history, start=0, end=1, max_length=8), []
    sources, prompts = ragged(np.arange(50) % 4, 2), [[2] * (index % 3) for index in range(50)]
    for core_count in 1, 3:
        caplog.clear()
        backend = CpuBackend(target=dataclasses.replace(AVX2, core_count=core_count))
        with use_backend(backend), caplog.at_level(logging.INFO, "cntk_layers.compiler.lowering.interpreter"):
            results.append(decoder.sample(sources, prompts, seed=1))
        (message,) = [message for message in caplog.messages if message.startswith("compiling")]
        assert f"row_count={-(-50 // core_count)}," in message
    with use_backend(BACKENDS["xla"]):
        assert results == [decoder.sample(sources, prompts, seed=1)] * 2


@pytest.mark.slow
def test_a_step_computes_only_active_beams_and_the_keys_so_far():
    sizes = []

    class RecordingBackend(type(BACKENDS["xla"])):
        def attend_to_cache(self, query, keys, values, selection):
            counts = query.layout.count, (selection.stop - selection.starts).max()
            jax.debug.callback(lambda *counts: sizes.append(tuple(map(int, counts))), *counts, ordered=True)
            return super().attend_to_cache(query, keys, values, selection)

    history = S.input_variable(6)
    counting = C.times(history, 99 * np.eye(6, k=1)) + L.MultiHeadAttention(6, 1, causal=True)(history)
    with use_backend(RecordingBackend()):
        results = Decoder(counting, history, end=5, max_length=1000).greedy(prompts=[[0] * 8 + [4], [1], [0, 3]])
    assert results == [[], [2, 3, 4], [4]]
    assert sizes == [(3, 9), (2, 3), (1, 3), (1, 4)]


@pytest.mark.slow
def test_the_cache_is_neither_initialized_nor_copied_on_the_cpu(monkeypatch):
    history = S.input_variable(4)
    with use_backend(CpuBackend(target=AVX2)):
        decoder = Decoder(L.MultiHeadAttention(4, 2, causal=True)(history), history, max_length=1000)
        search, programs = decoder._search, []
        monkeypatch.setattr(decoder, "_search", lambda *args: programs.append(search.lower(*args)) or search(*args))
        decoder.beam_search(prompts=[[0, 1]], width=3)
    opcodes = re.findall(r"= f32\[3001,2,2\]\S* ([\w-]+)\(", programs[0].compile().as_text())
    assert "dynamic-update-slice" in opcodes and not {"copy", "broadcast", "pad"} & set(opcodes)


@pytest.mark.slow
@pytest.mark.parametrize("top_p", [None, 0.6, 1])
def test_sampling_from_a_vocabulary_of_several_blocks(top_p):
    logits = np.full(100, -np.inf)
    logits[[3, 40, 41, 99]] = np.log([0.1, 0.4, 0.2, 0.3])
    history = S.input_variable(())
    decoder = Decoder(0 * history + logits.tolist(), history, start=0, max_length=400)
    expected = softmax(logits) * (softmax(logits) > (0.25 if top_p == 0.6 else 0))
    frequencies = np.bincount(np.ravel(decoder.sample(prompts=[[]] * 15, top_p=top_p, seed=0)), minlength=100) / 6000
    assert_array_equal(frequencies > 0, expected > 0)
    assert_allclose(frequencies, expected / expected.sum(), atol=0.025)


find_largest_compiled = jax.jit(find_largest, static_argnums=1)


@given(st.integers(0, 2**32 - 1), st.sampled_from([2, 50, 10**6]), st.sampled_from([1, 5]))
def test_the_largest_elements_match_a_stable_sort(seed, value_count, count):
    values = np.random.default_rng(seed).integers(value_count, size=(3, 1001)).astype(np.float32)
    values[0, 2:] = -np.inf
    assert_array_equal(find_largest_compiled(values, count), np.argsort(-values, kind="stable")[:, :count])


def test_a_nested_history_is_refused():
    history = C.input_variable(3, dynamic_axes=[C.Axis.default_batch_axis(), C.Axis("outer"), C.Axis("inner")])
    with pytest.raises(ValueError, match="nested"):
        Decoder(history + 1, history, start=0)


def test_items_that_depend_on_each_other_are_decoded_together():
    history, context = C.sequence.input_variable(2), C.input_variable(2)
    centred = context - C.reduce_mean(context, C.Axis.default_batch_axis())
    decoder = C.decoding.Decoder(0 * history + C.sequence.broadcast_as(centred, history), history, 0, max_length=1)
    contexts = np.arange(64, dtype=np.float32)[:, None] * np.float32([0, 1])
    assert decoder.greedy({context: contexts}) == [[0]] * 32 + [[1]] * 32
