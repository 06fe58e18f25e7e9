import logging

import numpy as np
import pytest
from numpy.testing import assert_allclose

import cntk as C
from cntk_layers.graph.node import Node
from tests.sequences import cases
from tests.support import ragged

L = C.layers


@pytest.mark.slow
def test_deep_stacks_build_in_linear_time(monkeypatch):
    made, original = [], Node.__init__
    monkeypatch.setattr(Node, "__init__", lambda *args, **kwargs: made.append(original(*args, **kwargs)))

    def nodes_made(depth):
        made.clear()
        model = L.For(range(depth), lambda: [L.Dense(2), C.relu])(C.input_variable(2))
        assert len(model.parameters) == 2 * depth
        return len(made)

    assert nodes_made(2000) <= 10.5 * nodes_made(200)


def test_sequential_takes_the_arguments_of_its_first_layer():
    start, x = C.input_variable(1), C.sequence.input_variable(1)
    model = L.Sequential([L.RecurrenceFrom(C.plus), C.sequence.last, C.negate])(start, x)
    assert_allclose(model.eval({start: [[10]], x: [[[1], [2]]]}), [[-13]])


def test_dense_and_embedding_start_from_arrays():
    table = np.arange(6, dtype=np.float32).reshape(3, 2)
    model = L.Embedding(2, init=table) >> L.Dense(3, init=table.T, init_bias=np.array([1, 2, 3], np.float32))
    assert_allclose(model(C.input_variable(3)).eval(np.eye(3)), table @ table.T + [1, 2, 3])


def test_dropout_takes_a_keep_probability():
    x = C.input_variable(4000, needs_gradient=True)
    kept = L.Dropout(keep_prob=0.8)(x).grad({x: np.ones((1, 4000))})
    assert set(np.unique(kept)) == {0, 1.25}
    assert kept.mean() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: L.Dense(2, input_rank=1, map_rank=1), ValueError, "not both"),
        (lambda: L.Dense(2, init=None), ValueError, "initializer"),
        (lambda: L.Dense(2, activation="relu"), TypeError, "C.relu"),
        (lambda: L.Dense(2, init=np.ones((3, 4))), ValueError, "shape"),
        (lambda: L.Embedding(), ValueError, "shape"),
        (lambda: L.Embedding(2, weights=np.eye(2)), ValueError, "pass shape and init"),
        (lambda: L.Dropout(0.5, 0.5), ValueError, "exactly one"),
        (lambda: L.Dropout(keep_prob=1), ValueError, "between 0 and 1"),
        (lambda: L.LSTM((2, 3)), ValueError, "one positive size"),
        (lambda: L.GRU(2, 3), ValueError, "cell_shape must be 2"),
        (lambda: L.Recurrence(L.Dense(2)), TypeError, "step function"),
        (lambda: L.Recurrence(L.LSTM(2), initial_state=(1, 2, 3)), TypeError, "2 states"),
        (lambda: L.Recurrence(L.LSTM(2))(C.input_variable(3)), RuntimeError, "sequence.input_variable"),
        (lambda: L.Sequential([L.Dense, C.relu]), TypeError, r"Dense\(...\)"),
        (lambda: L.Sequential([None]), TypeError, "identity"),
        (lambda: L.Sequential([(C.exp, C.sin), (C.exp,)]), TypeError, "tuple of 1"),
        (lambda: L.For(range(2), L.Dense(2)), ValueError, "lambda"),
        (lambda: L.AttentionModel(4, attention_span=5), ValueError, "both"),
    ],
)
def test_mistakes_name_their_fix(build, error, message):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.slow
def test_an_epoch_of_attention_compiles_a_few_times(caplog):
    history = C.sequence.input_variable(4)
    source = C.sequence.input_variable(3, sequence_axis=C.Axis("source"))
    logits = cases.seq2seq()(history, source)
    trainer = C.Trainer(logits, (C.cross_entropy_with_softmax(logits, history), None), C.sgd(logits.parameters, 1))
    rng, losses = np.random.default_rng(0), []
    with caplog.at_level(logging.INFO, "cntk_layers.compiler.lowering.interpreter"):
        for _ in range(100):
            lengths = rng.integers(1, rng.integers(8, 30), (2, rng.integers(12, 20)))
            words = [np.eye(4)[rng.integers(4, size=length)] for length in lengths[0]]
            trainer.train_minibatch({history: words, source: ragged(lengths[1], 3)})
            losses.append(trainer.previous_minibatch_loss_average)
    assert 1 <= len(caplog.records) <= 8
    assert losses[-1] < losses[0] / 2
