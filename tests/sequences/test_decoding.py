import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax, softmax

import cntk as C
from cntk_layers.decoding import Decoder
from tests.support import ragged

L, S = C.layers, C.sequence
TOKENS, START, END, LONGEST = 3, 0, 2, 4
SOURCES = ragged([3, 1, 5], 2)


def recurrent(history, source):
    cell, attend = L.LSTM(4), L.AttentionModel(3)
    embedded = L.Embedding(3)(history)
    features = C.splice(embedded, S.past_value(embedded, 0.5, 2), S.is_first(history))

    @C.Function
    def decode(x, memory):
        return L.Recurrence(lambda h, c, x: cell(h, c, C.splice(x, attend(memory, h))))(x)

    return decode(features, L.Recurrence(L.GRU(3), go_backwards=True)(source))


def transformer(history, source):
    embedded = L.Sequential([L.Embedding(4), L.PositionalEncoding(4), L.Dropout(0.5)])(history)
    return L.TransformerBlock(4, 2, causal=True, cross=True)(embedded, source)


class Model:
    def __init__(self, body):
        self.history = S.input_variable(TOKENS, is_sparse=True)
        self.source = S.input_variable(2, sequence_axis=C.Axis("source"))
        self.logits = L.Dense(TOKENS)(body(self.history, self.source))
        rng = np.random.default_rng(3)
        for parameter in self.logits.parameters:
            parameter.value = rng.uniform(-1, 1, parameter.shape)
        self.logits.b.value = [0, 0.3, -0.7]
        self.decoder = Decoder(self.logits, self.history, START, END, LONGEST)

    def log_probabilities(self, histories, source):
        feeds = {self.history: C.Value.one_hot(histories, TOKENS), self.source: [source] * len(histories)}
        return [log_softmax(steps, -1) for steps in self.logits.eval(feeds)]

    def every_result(self, source, prompt):
        """The log-probability of each possible result, from the model run on whole histories."""
        stems = (stem for n in range(LONGEST + 1) for stem in itertools.product(range(END), repeat=n))
        results = [(*stem, END)[:LONGEST] for stem in stems]
        tables = self.log_probabilities([[START, *prompt, *result[:-1]] for result in results], source)
        return {r: table[len(prompt) + np.arange(len(r)), r].sum() for r, table in zip(results, tables, strict=True)}


@pytest.fixture(scope="module", params=[recurrent, pytest.param(transformer, marks=pytest.mark.slow)])
def model(request):
    return Model(request.param)


@pytest.mark.slow
@pytest.mark.parametrize("penalty", [0, 1])
def test_a_wide_beam_is_exhaustive(model, penalty):
    prompts = [[], [1, 0, 1], [2]]
    found = model.decoder.beam_search(SOURCES, prompts, width=40, length_penalty=penalty)
    for hypotheses, source, prompt in zip(found, SOURCES, prompts, strict=True):
        scores = model.every_result(source, prompt)
        ranked = sorted(scores, key=lambda result: -scores[result] / len(result) ** penalty)
        assert [(*h.tokens, *[END] * h.ended) for h in hypotheses] == ranked
        assert_allclose([h.score for h in hypotheses], [scores[result] for result in ranked], atol=1e-4)


def test_a_beam_of_one_is_greedy(model):
    expected = []
    for source in SOURCES:
        tokens = []
        while len(tokens) < LONGEST and END not in tokens:
            tokens.append(int(model.log_probabilities([[START, *tokens]], source)[0][-1].argmax()))
        expected.append([token for token in tokens if token != END])
    assert any(expected)
    assert model.decoder.greedy(SOURCES) == expected
    assert [found[0].tokens for found in model.decoder.beam_search(SOURCES, width=1)] == expected


def bigram(table, **options):
    history = S.input_variable(())
    return Decoder(C.gather(table, history), history, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "kept"), [({"temperature": 2}, [1, 1, 1, 1]), ({"top_k": 3, "top_p": 0.7}, [0, 1, 0, 1])]
)
def test_sampling_follows_the_model(options, kept):
    logits = np.log([0.1, 0.4, 0.2, 0.3])
    decoder, prompts = bigram(np.tile(logits, (4, 1)), start=0, max_length=50), [[]] * 100
    drawn = decoder.sample(prompts=prompts, seed=1, **options)
    expected = softmax(logits / options.get("temperature", 1)) * kept
    assert_allclose(np.bincount(np.ravel(drawn)) / 5000, expected / expected.sum(), atol=0.025)
    assert decoder.sample(prompts=prompts, seed=1, **options) == drawn
    assert decoder.sample(prompts=prompts, **options) != decoder.sample(prompts=prompts, **options)


def test_it_reads_current_parameters_and_takes_probabilities():
    history, table = S.input_variable(2), C.parameter(init=np.log([[0.9, 0.1], [0.2, 0.8]], dtype=np.float32))
    decoder = Decoder(C.softmax(C.times(history, table)), history, start=0, max_length=2)
    assert decoder.beam_search(width=1) == [[([0, 0], pytest.approx(np.log(0.81), abs=1e-5), False)]]
    table.value = table.value[::-1]
    assert decoder.greedy() == [[1, 0]]
    table.value = np.full((2, 2), np.nan)
    with pytest.raises(RuntimeError, match="not finite"):
        decoder.greedy()


def test_generating_past_the_learned_positions_is_an_error():
    history = S.input_variable(3)
    with pytest.raises(RuntimeError, match="max_length=4"):
        Decoder(L.PositionalEmbedding(3, max_length=4)(history), history, start=0, max_length=5).greedy()


@pytest.mark.parametrize(
    "body",
    [
        L.Recurrence(C.plus, go_backwards=True),
        L.MultiHeadAttention(3, 1),
        lambda x: x + S.reduce_sum(x),
        lambda x: S.slice(x, 1, 0),
    ],
)
def test_a_model_that_looks_ahead_is_refused(body):
    history = S.input_variable(3)
    with pytest.raises(ValueError, match="needs the whole history"):
        Decoder(body(history), history, start=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda decoder: decoder.greedy(), "no token to begin from"),
        (lambda decoder: decoder.greedy(prompts=[[3]]), "no token 3"),
        (lambda decoder: decoder.greedy(prompts=[1, 2]), "for each item"),
        (lambda decoder: decoder.greedy([[1, 2]]), "pass tokens as prompts="),
        (lambda decoder: decoder.beam_search(width=0), "width"),
        (lambda decoder: decoder.sample(temperature=0), "temperature"),
    ],
)
def test_bad_requests_name_their_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call(bigram(np.eye(3)))
