"""A minibatch with a few wide items runs in parts. Expected values come from the same minibatch in one part."""

import math

import jax
import numpy as np
import optax
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import cntk as C
from cntk.layers import GRU, AttentionModel, BatchNormalization, Dense, Embedding, Fold, Recurrence
from cntk_layers.compiler.batching import partitioning
from cntk_layers.compiler.batching.independence import has_independent_items
from cntk_layers.compiler.program import Program
from cntk_layers.runtime.compile_options import get_compile_options
from cntk_layers.runtime.runner import Runner
from cntk_layers.values.feeds import bind_feeds
from tests.support import compute_values_and_gradients, ragged

SOURCE_LENGTHS, TARGET_LENGTHS = [2, 1, 60, 3, 2, 1, 2, 2], [3, 4, 2, 0, 3, 2, 4, 3]


def create_attention_model():
    source = C.sequence.input_variable(7, is_sparse=True, sequence_axis=C.Axis("source"), name="source")
    target = C.sequence.input_variable(2, needs_gradient=True, name="target")
    encoded = Recurrence(GRU(3, init=C.normal(1, seed=1)))(Embedding(3, init=C.normal(1, seed=2))(source))
    attention, project = AttentionModel(4, init=C.normal(1, seed=3)), Dense(3, C.tanh, init=C.normal(1, seed=4))
    return Recurrence(lambda h, x: project(C.splice(x, attention(encoded, h), h)))(target)


def create_attention_feeds(source_lengths=SOURCE_LENGTHS, target_lengths=TARGET_LENGTHS):
    rng = np.random.default_rng(0)
    return {"source": [rng.integers(7, size=n).tolist() for n in source_lengths], "target": ragged(target_lengths, 2)}


def create_sparse_rows(counts, width):
    indices = np.concatenate([np.arange(count) for count in counts])
    values = np.random.default_rng(0).normal(size=len(indices)).astype(np.float32)
    return scipy.sparse.csr_matrix((values, indices, np.cumsum([0, *counts])), (len(counts), width))


def pack_parts(model, *minibatches):
    """The parts of the last minibatch."""
    runner = Runner(model.outputs, False, get_compile_options())
    for feeds in minibatches:
        batch = runner.pack_inputs(bind_feeds(feeds, runner.program.inputs), may_partition=True).batch
    return getattr(batch, "parts", [batch])


@pytest.fixture
def assert_parts_change_nothing(monkeypatch):
    def compare_results(compute_results):
        expected, joined = compute_results(), []
        join_parts = partitioning.Partitioner.join_parts
        monkeypatch.setattr(partitioning, "_MIN_SAVED_SIZE", 0)
        monkeypatch.setattr(partitioning.Partitioner, "join_parts", lambda *x: joined.append(x) or join_parts(*x))
        for actual, each in zip(jax.tree.leaves(compute_results()), jax.tree.leaves(expected), strict=True):
            assert_allclose(actual, each, atol=2e-5, rtol=1e-4)
        assert joined

    return compare_results


def test_a_long_source_does_not_pad_the_short_ones():
    lengths = [10] * 100 + [3000] + [10] * 99
    parts = pack_parts(create_attention_model(), create_attention_feeds(lengths, lengths[:99] + [10] * 101))
    sizes = [part.sizes.capacities for part in parts]
    padded_size = sum(max(c.width for c in each) * min(c.row_count for c in each) for each in sizes)
    assert padded_size < 3 * sum(lengths)


def test_a_full_sparse_row_does_not_pad_the_others():
    model, counts = Dense(16)(C.input_variable(100_000, is_sparse=True) * 0.5), [5] * 200 + [5000] + [5] * 299
    parts = pack_parts(model, create_sparse_rows([5] * 500, 100_000), create_sparse_rows(counts, 100_000))
    assert sum(math.prod(part.data[0].shape) for part in parts) < 3 * sum(counts)


def test_natural_lengths_stay_in_one_part():
    lengths = np.random.default_rng(0).lognormal(3, 0.5, 2000).astype(int) + 1
    assert len(pack_parts(create_attention_model(), create_attention_feeds(lengths, lengths))) == 1


@pytest.mark.slow
def test_values_and_gradients(assert_parts_change_nothing, backend):
    model = create_attention_model()
    assert_parts_change_nothing(lambda: compute_values_and_gradients(model, create_attention_feeds(), backend))


@pytest.mark.slow
def test_training_and_testing(assert_parts_change_nothing):
    def train_model():
        model, feeds = create_attention_model(), create_attention_feeds()
        loss = C.reduce_sum(model * model)
        trainer = C.Trainer(model, (loss, loss), optax.sgd(0.1))
        _, outputs = trainer.train_minibatch(feeds, [model.output])
        totals = trainer.previous_minibatch_loss_average, trainer.test_minibatch(feeds)
        return outputs[model.output], totals, [parameter.value for parameter in model.parameters]

    assert_parts_change_nothing(train_model)


@pytest.mark.slow
def test_sequences_continue_across_partitioned_minibatches(assert_parts_change_nothing):
    x = C.sequence.input_variable(64, is_sparse=True)
    model = Recurrence(C.plus)(Dense(2, init=C.normal(1, seed=1))(C.sequence.past_value(x * 2)))
    first, second = (
        [create_sparse_rows([1, n], 64) for n in counts] for counts in ([1, 60] + [1] * 9, [1] * 10 + [50])
    )
    flags = [False] * 10 + [True]
    assert_parts_change_nothing(lambda: [model.eval(first), model.eval((second, flags)), model.eval((first, flags))])


def test_sparse_rows_train_the_same_table(assert_parts_change_nothing):
    def train_model():
        model = Embedding(3, init=C.normal(1, seed=1))(C.input_variable(64, is_sparse=True) * 0.5)
        trainer = C.Trainer(model, C.reduce_sum(model * model), C.sgd(model.parameters, 0.1))
        trainer.train_minibatch(create_sparse_rows([2, 1, 50, 0, 2, 1, 2, 2], 64))
        return model.parameters[0].value

    assert_parts_change_nothing(train_model)


@pytest.mark.slow
def test_nested_items_keep_their_order(assert_parts_change_nothing):
    x = C.sequence.input_variable(2, nested=True)
    model = C.combine(C.reduce_max(C.sequence.unpack(x, -9, no_mask_output=True), axis=0), Fold(C.plus)(x) * x)
    feeds = [ragged(lengths, 2) for lengths in ([1, 2], [2, 1, 1], [], [60], [1, 1, 2, 1])]
    assert_parts_change_nothing(lambda: list(model.eval(feeds).values()))


@pytest.mark.parametrize(
    ("build_output", "expected"),
    [
        (lambda x: Fold(GRU(2))(x), True),
        (lambda x: C.dropout(x, 0.5), True),
        (lambda x: BatchNormalization()(x), False),
        (lambda x: x - C.reduce_mean(x, C.Axis.all_axes()), False),
        (lambda x: x * C.random.normal(2), False),
        (lambda x: C.cosine_distance_with_negative_samples(x, x, 1, 1), False),
        (lambda x: C.reduce_mean(C.sequence.unpack(x, 0, no_mask_output=True), axis=0), False),
    ],
)
def test_ops_that_couple_items_are_recognized(build_output, expected):
    program = Program(build_output(C.sequence.input_variable(2)).outputs, True, get_compile_options())
    assert has_independent_items(program) is expected
