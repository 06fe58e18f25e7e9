"""Training and prediction with nested sequences."""

import logging

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import cntk as C
from cntk import layers
from cntk import sequence as S
from cntk.layers import Sequence, SparseTensor
from tests.sequences.nested_cases import assert_nested_close


def make_sentences(count, seed=0):
    """Return sentences of words of character ids, and each word's tag: the parity of its first character."""
    rng = np.random.default_rng(seed)
    sentences = [
        [rng.integers(6, size=rng.integers(1, 6)).tolist() for _ in range(rng.integers(1, 7))] for _ in range(count)
    ]
    return sentences, [[word[0] % 2 for word in sentence] for sentence in sentences]


def create_tagger():
    characters = S.input_variable(6, is_sparse=True, nested=True)
    encode = layers.Embedding(4) >> layers.Fold(layers.RNNStep(8, activation=C.tanh), go_backwards=True)
    return layers.Dense(2)(encode(characters))


@pytest.mark.slow
def test_a_trainer_averages_over_words_and_rarely_compiles(caplog):
    model, tags = create_tagger(), S.input_variable(2, is_sparse=True)
    loss = C.cross_entropy_with_softmax(model, tags)
    trainer = C.Trainer(model, (loss, C.classification_error(model, tags)), C.momentum_sgd(model.parameters, 0.5, 0.9))
    with caplog.at_level(logging.INFO, "cntk_layers.compiler.lowering.interpreter"):
        for seed in range(150):
            trainer.train_minibatch(dict(zip(loss.arguments, make_sentences(16, seed), strict=True)))
    assert 1 <= caplog.text.count("compiling") <= 4
    assert trainer.previous_minibatch_evaluation_average == 0
    feeds = dict(zip(loss.arguments, make_sentences(16), strict=True))
    losses = np.concatenate(loss.eval(feeds))
    trainer.train_minibatch(feeds)
    assert trainer.previous_minibatch_sample_count == len(losses)
    assert_allclose(trainer.previous_minibatch_loss_average, losses.mean(), rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("batching", [{"batch_size": 16}, {"batch_tokens": 150}])
def test_fit_learns_a_tagger(batching):
    model, (sentences, tags) = create_tagger(), make_sentences(200)
    model.fit(
        sentences, tags, loss=C.cross_entropy_with_softmax, optimizer=optax.adam(0.03), epochs=6, verbose=0, **batching
    )
    assert [logits.argmax(1).tolist() for logits in model.predict(sentences, **batching)] == tags


@pytest.mark.parametrize("as_value", [False, True])
def test_predict_and_evaluate_on_the_inner_axis(as_value):
    x, (sentences, tags) = S.input_variable(6, is_sparse=True, nested=True), make_sentences(9)
    sentences[0][0], table = [], np.random.default_rng(0).normal(size=(6, 2))
    model, labels = C.times(x, table), jax.tree.map(lambda token: token % 2, sentences)
    data = C.Value.create(x, sentences) if as_value else sentences
    assert_nested_close(model.predict(data, batch_tokens=30), [[table[word] for word in each] for each in sentences])
    scores = model.evaluate(
        data, labels, loss=C.cross_entropy_with_softmax, sample_weight=tags, batch_size=5, verbose=0
    )
    losses = np.logaddexp(*table.T) - table[np.arange(6), np.arange(6) % 2]
    words = [word for sentence in sentences for word in sentence]
    weighted = [losses[word] * tag for word, tag in zip(words, np.concatenate(tags), strict=True)]
    assert_allclose(scores["loss"], np.concatenate(weighted).mean(), rtol=1e-5)


def test_workers_get_whole_items_of_a_source():
    sentences, _ = make_sentences(5)
    streams = {"characters": (sentences, Sequence[Sequence[SparseTensor[6]]])}
    limit = len(jax.tree.leaves(sentences[:4]))
    for rank in range(2):
        (data,) = C.io.MinibatchSourceFromData(streams).next_minibatch(limit, 2, rank).values()
        assert [[word.indices.tolist() for word in each] for each in data.as_sequences()] == sentences[rank:4:2]
        assert (data.num_sequences, data.num_samples) == (2, len(jax.tree.leaves(sentences[rank:4:2])))


@pytest.mark.slow
def test_train_counts_the_words_of_a_sweep():
    model, tags = create_tagger(), S.input_variable(2, is_sparse=True)
    sentences, labels = make_sentences(12)
    loss = C.cross_entropy_with_softmax(model, tags)
    result = loss.train((sentences, labels), minibatch_size=40, parameter_learners=[C.sgd(model.parameters, 0.1)])
    assert [epoch.samples for epoch in result.epoch_summaries] == [sum(map(len, labels))]
