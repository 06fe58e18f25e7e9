import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cntk as C
from tests.support import ragged

X = np.float32([[1, 2], [3, -1], [0, 1]])


def create_linear_model(dtype=np.float32):
    """Its loss has the gradient `X.sum(0)`, which is [4, 2]."""
    x, w = C.input_variable(2, dtype), C.parameter(2, init=1, dtype=dtype)
    return x, w, x * w


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_step_reports_the_state_before_it(dtype):
    x, w, z = create_linear_model(dtype)
    trainer = C.Trainer(z, (z, C.reduce_max(z)), C.sgd([w], 0.75))
    should_continue, outputs = trainer.train_minibatch({x: X}, [z.output], is_sweep_end=True)
    assert should_continue and w.value.dtype == dtype
    assert_array_equal(outputs[z.output], X)
    assert_allclose(w.value, [0, 0.5], atol=1e-7)
    assert (trainer.previous_minibatch_loss_average, trainer.previous_minibatch_evaluation_average) == (2, 2)
    assert [trainer.total_number_of_units_seen(unit) for unit in C.DataUnit] == [1, 3, 1]
    assert trainer.test_minibatch(X[:1]) == pytest.approx(1)
    assert trainer.train_minibatch({}) is False and trainer.previous_minibatch_sample_count == 0


def test_loss_and_metric_each_count_their_own_samples():
    x, w = C.sequence.input_variable(1), C.parameter(1, init=1)
    trainer = C.Trainer(None, (x * w, C.sequence.last(x)), C.sgd([w], 0.1))
    trainer.train_minibatch([np.float32([[1], [2], [3]]), np.float32([[6]])])
    assert trainer.previous_minibatch_sample_count == 4
    assert (trainer.previous_minibatch_loss_average, trainer.previous_minibatch_evaluation_average) == (3, 4.5)


def test_a_loss_without_dynamic_axes_counts_as_summed():
    _, w, z = create_linear_model()
    trainer = C.Trainer(z, C.reduce_sum(z, axis=C.Axis.all_axes()), C.sgd([w], 0.75))
    trainer.train_minibatch(X)
    assert (trainer.previous_minibatch_sample_count, trainer.previous_minibatch_loss_average) == (3, 2)
    assert_allclose(w.value, [0, 0.5], atol=1e-7)


class Descent(C.UserLearner):
    def update(self, gradient_values, training_sample_count, sweep_end):
        for parameter, gradient in gradient_values.items():
            gradient = gradient if self.as_numpy else gradient.asarray()
            parameter.value -= self.learning_rate() / training_sample_count * gradient
        return True


LEARNERS = {
    "built in": lambda p: C.sgd(p, 0.75),
    "optax": lambda p: C.optax_learner(p, optax.sgd(0.75)),
    "user": lambda p: Descent(p, 0.75),
    "user, views": lambda p: Descent(p, C.learning_parameter_schedule(0.75), as_numpy=False),
    "universal": lambda p: C.universal(lambda ws, gs: C.assign(ws[0], ws[0] - gs[0] / 4), p),
    "data parallel": lambda p: C.data_parallel_distributed_learner(C.sgd(p, 0.75), num_quantization_bits=1),
}


@pytest.mark.parametrize("kind", LEARNERS)
def test_any_learner_works_on_a_sparse_table_beside_another_learner(kind):
    words, table, bias = C.input_variable(4, is_sparse=True), C.parameter((4, 1)), C.parameter(1)
    learners = [LEARNERS[kind]([table]), C.sgd([bias], 1)]
    trainer = C.Trainer(None, C.times(words, table) + bias, learners)
    for _ in range(2):
        assert trainer.train_minibatch(C.Value.one_hot([3, 0, 3], 4))
    assert_allclose([*table.value.ravel(), *bias.value], [-0.5, 0, 0, -1, -2], atol=1e-6)
    assert trainer.total_number_of_samples_seen == 6


@pytest.mark.parametrize("make", [lambda p: C.adam(p, 0.1, 0.9), lambda p: C.momentum_sgd(p, 0.1, 0.9, True, 0, 0.1)])
def test_sparse_input_follows_the_dense_rule_where_the_learner_has_no_row_rule(make):
    tables = []
    for is_sparse in (True, False):
        words, table = C.input_variable(5, is_sparse=is_sparse), C.parameter((5, 2), init=1)
        trainer = C.Trainer(None, C.square(C.times(words, table)), make([table]))
        for ids in ([0, 0], [1, 4], [2, 0]):
            trainer.train_minibatch(C.Value.one_hot(ids, 5))
        tables.append(table.value)
    assert_allclose(*tables, atol=1e-6)


def test_an_optax_line_search_gets_the_loss():
    x, w, z = create_linear_model()
    trainer = C.Trainer(z, C.square(z - 2 * x), optax.lbfgs())
    for _ in range(6):
        trainer.train_minibatch(X)
    assert_allclose(w.value, [2, 2], atol=1e-3)


@pytest.mark.parametrize("kind", ["built in", "user"])
def test_an_assigned_parameter_learns_from_its_assigned_value(kind):
    _, w, z = create_linear_model()
    trainer = C.Trainer(None, (z, C.reduce_sum(C.assign(w, w * 10))), LEARNERS[kind]([w]))
    trainer.train_minibatch(X)
    assert_allclose(w.value, [9, 9.5])


def test_trainers_share_parameters_and_see_changes_from_outside():
    x, w, z = create_linear_model()
    copy = C.parameter(2)
    first, second = C.Trainer(z, z, C.sgd([w], 0.75)), C.Trainer(z, z + x * copy, C.sgd([w, copy], 1.5))
    first.train_minibatch(X)
    snapshot = w.value
    C.assign(copy, w).eval()
    second.train_minibatch(X)
    w.value = w.value + 1
    first.train_minibatch(X)
    assert_allclose([snapshot, copy.value, w.value], [[0, 0.5], [-2, -0.5], [-2, 0]], atol=1e-6)


@pytest.mark.parametrize("kind", ["built in", "user"])
def test_a_bad_minibatch_changes_nothing(kind):
    index, table = C.input_variable(()), C.parameter((3, 2), init=1)
    trainer = C.Trainer(None, C.gather(table, index), LEARNERS[kind]([table]))
    with pytest.raises(RuntimeError, match="Gather"):
        trainer.train_minibatch(np.float32([0, 7]))
    with pytest.raises(ValueError, match="cannot feed"):
        trainer.train_minibatch(np.ones((2, 3, 4, 5)))
    assert trainer.total_number_of_samples_seen == 0 and (table.value == 1).all()
    trainer.train_minibatch(np.float32([0, 0]))
    assert_allclose(table.value[:, 0], [0.25, 1, 1])


def test_batch_normalization_can_be_excluded_from_l2():
    x = C.input_variable(2)
    exempt, plain = (C.layers.BatchNormalization(disable_regularization=flag)(x) for flag in (True, False))
    loss = 0 * (exempt + plain)
    C.Trainer(None, loss, C.sgd(loss.parameters, 0.5, l2_regularization_weight=1)).train_minibatch(X)
    assert_allclose([exempt.scale.value, plain.scale.value], [[1, 1], [0.5, 0.5]])


def test_a_schedule_never_compiles_the_step_again():
    x = C.sequence.input_variable(2)
    z = C.layers.Recurrence(C.layers.RNNStep(2))(x)
    trainer = C.Trainer(z, z, C.adam(z.parameters, [0.3, 0.2, 0.1], [0.9, 0.5], epoch_size=5))
    for _ in range(4):
        trainer.train_minibatch(ragged([3, 2], 2))
    assert trainer._last_step._executables.jitted["_compute_step"]._cache_size() == 1


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda w, z: C.Trainer(z, z, []), "at least one learner"),
        (lambda w, z: C.Trainer(z, z, [C.sgd([w], 1), C.sgd([w], 1)]), "2 learners"),
        (lambda w, z: C.Trainer(z, z, C.sgd([C.parameter(1)], 1)), "neither the model nor"),
        (lambda w, z: C.Trainer(z, (z, z, z), C.sgd([w], 1)), "a loss or a pair"),
        (lambda w, z: C.Trainer(z, z, C.sgd([w], 1)).test_minibatch(X), "no metric"),
        (lambda w, z: C.Trainer(z, z, C.sgd([w], 1)).previous_minibatch_loss_average, "no minibatch"),
    ],
)
def test_invalid_arguments_are_reported(invalid_call, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        invalid_call(*create_linear_model()[1:])


def test_trainer_splits_a_criterion_into_loss_and_metric():
    x = C.input_variable(1)
    loss, metric = C.Trainer._get_loss_metric(C.combine([2 * x, 3 * x]))
    assert (loss.eval(np.float32([[1]])).item(), metric.eval(np.float32([[1]])).item()) == (2, 3)
    assert C.Trainer._get_loss_metric(2 * x)[1] is None
