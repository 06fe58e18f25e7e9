"""Problems that CNTK users reported in public, each stated as the behaviour they should get.

Expected values come from NumPy. CNTK 2.7 on CPU is not the reference here: it gets these wrong.
"""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cntk_layers as C


def floats(values):
    return np.array(values, dtype=np.float32)


def test_adam_trains_an_embedding_fed_with_sparse_input():
    table = np.linspace(-1, 1, 12, dtype=np.float32).reshape(6, 2)
    sentences = [[0, 3, 3], [5]]
    words = C.sequence.input_variable(6, is_sparse=True)
    model = C.layers.Embedding(2, init=table)(words)
    loss = C.reduce_sum(C.square(model))
    learner = C.adam(model.parameters, 0.05, 0.9, minibatch_size=C.learners.IGNORE)

    C.Trainer(model, (loss, loss), [learner]).train_minibatch({words: C.Value.one_hot(sentences, 6)})

    # Adam's first step moves each entry by the learning rate, against its gradient.
    gradient = 2 * table * np.bincount(np.concatenate(sentences), minlength=6)[:, None]
    assert_allclose(model.E.value, table - 0.05 * np.sign(gradient), atol=1e-4)


def test_delay_accepts_a_sparse_sequence():
    table = np.arange(10, dtype=np.float32).reshape(5, 2)
    start, sentences = 4, [[1, 2, 0], [3]]
    words = C.sequence.input_variable(5, is_sparse=True)
    previous = C.layers.Delay(initial_state=C.constant(np.eye(5, dtype=np.float32)[start]))(words)
    model = C.layers.Embedding(weights=table)(previous)

    result = model.eval({words: C.Value.one_hot(sentences, 5)})

    assert len(result) == len(sentences)
    for got, sentence in zip(result, sentences, strict=True):
        assert_allclose(got, table[[start] + sentence[:-1]])


def test_layer_normalization_has_a_finite_gradient_on_a_constant_sample():
    data = floats([[2, 2, 2, 2], [1, -2, 4, 0]])
    weights = floats([1, -1, 3, 0.5])
    x = C.input_variable(4, needs_gradient=True)
    normalized = C.layers.LayerNormalization()(x)

    output = normalized.eval({x: data})
    gradient = C.reduce_sum(normalized * weights).grad({x: data}, wrt=[x])

    unit = (data[1] - data[1].mean()) / data[1].std()
    assert_allclose(output, [np.zeros(4), unit], atol=1e-4)
    expected = (weights - weights.mean() - unit * (weights * unit).mean()) / data[1].std()
    assert_allclose(gradient[1], expected, atol=1e-4)
    assert np.isfinite(gradient[0]).all()


def test_batch_normalization_statistics_count_real_steps_only():
    sequences = [floats([[1, 5], [2, 7], [3, 6]]), floats([[10, 9]])]
    x = C.sequence.input_variable(2)
    model = C.layers.BatchNormalization()(x)
    loss = C.reduce_sum(model)
    trainer = C.Trainer(model, (loss, loss), [C.sgd(model.parameters, 0.0)])

    _, outputs = trainer.train_minibatch({x: sequences}, outputs=[model.output])

    steps = np.concatenate(sequences)
    assert_allclose(
        np.concatenate(list(outputs[model.output])), (steps - steps.mean(axis=0)) / steps.std(axis=0), atol=1e-4
    )
    (running_mean,) = [c for c in model.constants if c.name == "aggregate_mean"]
    assert_allclose(running_mean.value, steps.mean(axis=0), atol=1e-4)


def test_gather_rejects_an_index_past_the_end():
    table = np.arange(1, 9, dtype=np.float32).reshape(4, 2)
    index = C.input_variable(1)
    rows = C.gather(C.constant(table), index)

    assert_array_equal(rows.eval({index: floats([[3], [0]])}), table[np.array([[3], [0]])])
    with pytest.raises((IndexError, ValueError, RuntimeError), match="(?i)ind(ex|ices)|range|bound"):
        rows.eval({index: floats([[1], [7]])})


def test_training_one_head_leaves_the_other_head_alone():
    features, targets = floats([[1, 2], [-1, 0.5], [0, 3]]), floats([[1], [0], [1]])
    initial = floats([[0.2], [-0.1]])
    x, y = C.input_variable(2), C.input_variable(1)
    used, unused = C.parameter(init=initial), C.parameter(init=floats([[1, 2], [3, 4]]))
    probability = C.sigmoid(C.times(x, used))
    model = C.combine([probability, C.times(x, unused)])
    loss = C.binary_cross_entropy(probability, y)
    learner = C.sgd(model.parameters, C.learning_parameter_schedule_per_sample(0.1))

    C.Trainer(model, (loss, None), [learner]).train_minibatch({x: features, y: targets})

    gradient = features.T @ (1 / (1 + np.exp(-features @ initial)) - targets)
    assert_allclose(used.value, initial - 0.1 * gradient, atol=1e-5)
    assert_array_equal(unused.value, [[1, 2], [3, 4]])


def test_in_memory_source_delivers_a_sequence_longer_than_the_minibatch():
    sequences = [np.arange(14, dtype=np.float32).reshape(7, 2), floats([[20, 21], [22, 23]])]
    kind = C.layers.Sequence[C.layers.Tensor[2]]
    source = C.io.MinibatchSourceFromData({"x": (sequences, kind)}, max_samples=9)
    x = C.sequence.input_variable(2)

    for expected in sequences:
        batch = source.next_minibatch(4)[source.streams["x"]]
        assert (batch.num_sequences, batch.num_samples) == (1, len(expected))
        assert_array_equal(batch.as_sequences(x)[0], expected)


@pytest.mark.parametrize(
    "duplicate", [lambda m: pickle.loads(pickle.dumps(m)), copy.deepcopy], ids=["pickle", "deepcopy"]
)
def test_a_model_can_be_duplicated_the_python_way(duplicate):
    weights = floats([[0.5, -1], [0.25, 2], [-0.75, 0.1]])
    sequences = [floats([[1, 0, 2], [0, 1, -1]]), floats([[2, 1, 0]])]
    layers = C.layers.Sequential([C.layers.Dense(2, activation=C.tanh, bias=False), C.layers.Fold(C.plus)])
    model = layers(C.sequence.input_variable(3))
    model.parameters[0].value = weights

    replica = duplicate(model)
    model.parameters[0].value = np.zeros_like(weights)

    assert_allclose(
        replica.eval({replica.arguments[0]: sequences}),
        [np.tanh(s @ weights).sum(axis=0) for s in sequences],
        atol=1e-5,
    )
