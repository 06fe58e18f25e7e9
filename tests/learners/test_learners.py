import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import cntk as C
from cntk.learners import IGNORE, rules

GRADIENTS = np.random.default_rng(0).standard_normal((6, 2, 3)).astype(np.float32)


def compute_updated_weights(make_learner, gradients=GRADIENTS, count=1, dtype=np.float32):
    w = C.parameter(np.shape(gradients[0]), init=1, dtype=dtype)
    learner = make_learner([w])
    for gradient in gradients:
        learner.update({w: gradient}, count)
    return w.value


@given(st.lists(st.tuples(st.integers(1, 4), st.floats(0, 1)), min_size=1, max_size=4), st.integers(1, 5))
def test_a_schedule_is_its_entries_written_out(entries, epoch_size):
    written = [value for units, value in entries for _ in range(units * epoch_size)] + [entries[-1][1]] * 9
    schedule = C.learning_parameter_schedule(entries, epoch_size=epoch_size)
    for copy in (schedule, type(schedule).deserialize(schedule.serialize())):
        assert [copy[count] for count in range(len(written))] == written


def test_a_new_rate_starts_now_and_keeps_the_old_size_unless_it_names_one():
    w, given_rates = C.parameter(1), C.learning_parameter_schedule(0.5)
    learner = C.sgd([w], given_rates, minibatch_size=4)
    learner.update({w: [1]}, 25)
    assert given_rates.minibatch_size == IGNORE
    learner.reset_learning_rate(C.learning_parameter_schedule([0.2, 0.1], epoch_size=10))
    assert (learner.learning_rate(), learner._learning_rate_schedule.minibatch_size) == (0.2, 4)
    learner.update({w: [1]}, 10)
    assert learner.learning_rate() == 0.1
    learner.reset_learning_rate(C.learning_parameter_schedule_per_sample(0.3))
    assert learner._learning_rate_schedule.minibatch_size == 1
    assert learner.total_number_of_samples_seen() == learner.total_number_of_samples_seen == 35


def test_a_zero_rate_moves_nothing_and_ends_the_training_only_if_it_is_the_last():
    w = C.parameter(1)
    learner = C.momentum_sgd([w], [0, 1, 0], 0.5, epoch_size=1)
    steps = [(learner.update({w: [1]}, 1), w.value.item()) for _ in range(3)]
    assert steps == [(True, 0), (True, -0.5), (False, -0.5)]


def test_the_default_unit_gain_can_be_changed():
    C.set_default_unit_gain_value(False)
    try:
        assert compute_updated_weights(lambda p: C.momentum_sgd(p, 1, 0.5), [[1]]) == 0
    finally:
        C.set_default_unit_gain_value(True)


def test_noise_is_fresh_at_each_step_and_unscaled():
    noisy = compute_updated_weights(
        lambda p: C.sgd(p, 0.01, gaussian_noise_injection_std_dev=0.5), np.zeros((4, 5000)), 7
    )
    assert_allclose([noisy.mean(), noisy.std()], [1, 1], atol=0.05)


@pytest.mark.parametrize("make", [lambda p: C.sgd(p, 1e-4), lambda p: C.optax_learner(p, optax.sgd(1e-4))])
def test_float16_weights_accumulate_steps_too_small_for_them(make):
    w = C.parameter(1, init=1, dtype=np.float16)
    learner = make([w])
    for start in (1, 2):
        w.value = [start]
        for _ in range(100):
            learner.update({w: [1]}, 1)
        assert w.value.dtype == np.float16
        assert_allclose(w.value, start - 0.01, atol=1e-3)


@pytest.mark.parametrize(
    ("rule", "make"),
    [
        (rules.sgd(lambda step: 0.1 / (1 + step)), lambda p: C.sgd(p, list(0.1 / np.arange(1, 7)), epoch_size=1)),
        (rules.nesterov(0.1, 0.9), lambda p: C.nesterov(p, 0.1, 0.9)),
        (rules.adagrad(0.1), lambda p: C.adagrad(p, 0.1)),
        (rules.adadelta(epsilon=0.01), lambda p: C.adadelta(p, epsilon=0.01)),
        (rules.fsadagrad(0.1, 0.9, 0.99), lambda p: C.fsadagrad(p, 0.1, 0.9, True, 0.99)),
        (rules.adam(0.1), lambda p: C.adam(p, 0.1, 0.9, True, 0.999)),
        (rules.adam(0.1, 0.0, adamax=True), lambda p: C.adam(p, 0.1, 0.0, True, 0.999, adamax=True)),
        (rules.rmsprop(0.1, 0.9, 1.2, 0.7, 10, 0.01), lambda p: C.rmsprop(p, 0.1, 0.9, 1.2, 0.7, 10, 0.01)),
    ],
)
def test_each_rule_works_alone_on_a_tree(rule, make):
    @jax.jit
    def run_rule(tree):
        def step(carried, gradient):
            changes, state = rule.update({"w": (gradient,)}, carried[1])
            return (optax.apply_updates(carried[0], changes), state), None

        return jax.lax.scan(step, (tree, rule.init(tree)), GRADIENTS)[0][0]["w"][0]

    assert_allclose(run_rule({"w": (np.ones((2, 3), np.float32),)}), compute_updated_weights(make), atol=1e-5)


@pytest.mark.parametrize(
    ("optimizer", "make"),
    [
        (optax.sgd(0.1), lambda p: C.sgd(p, 0.1)),
        (optax.sgd(0.1, 0.9), lambda p: C.momentum_sgd(p, 0.1, 0.9, unit_gain=False)),
        (optax.adam(0.1), lambda p: C.adam(p, 0.1, 0.9, variance_momentum=0.999, minibatch_size=IGNORE)),
    ],
)
def test_the_documented_settings_match_optax(optimizer, make):
    expected = compute_updated_weights(lambda p: C.optax_learner(p, optimizer), 8 * GRADIENTS, 8)
    assert_allclose(compute_updated_weights(make, 8 * GRADIENTS, 8), expected, atol=2e-5)


def create_accumulating_learner(parameters, gradients):
    total = C.constant(0, parameters[0].shape)
    return C.assign(parameters[0], parameters[0] - 0.1 * C.assign(total, total + gradients[0]))


@pytest.mark.parametrize(
    "make",
    [
        lambda p: C.rmsprop(p, [0.1, 0.2], 0.9, 1.2, 0.7, 10, 0.01, gaussian_noise_injection_std_dev=0.1, epoch_size=4),
        lambda p: C.optax_learner(p, optax.chain(optax.add_noise(0.1, 0.5, jax.random.key(0)), optax.adam(0.1))),
        lambda p: C.universal(create_accumulating_learner, p),
    ],
)
def test_a_new_learner_resumes_from_a_checkpoint(make):
    w = C.parameter((2, 3))
    first, second = make([w]), make([w])
    for gradient in GRADIENTS[:3]:
        first.update({w: gradient}, 1)
    start, results = w.value, []
    second.restore_from_checkpoint(first.create_checkpoint())
    for learner in (first, second):
        w.value = start
        for gradient in GRADIENTS[3:]:
            learner.update({w: gradient}, 1)
        results.append(w.value)
    assert_array_equal(*results)
    assert (results[0] != start).all()


def test_adam_can_be_built_from_the_low_level_options():
    options = C.learners.low_level.AdditionalLearningOptions()
    options.l2_regularization_weight = 0.3
    options.dict_options[C.Learner._MINIBATCH_SIZE] = C.learners.low_level.SizeTWrapper(IGNORE)
    built = compute_updated_weights(
        lambda p: C.learners.low_level.adam_learner(p, 0.1, 0.9, True, 0.99, 0.1, False, options), count=3
    )
    expected = compute_updated_weights(
        lambda p: C.adam(p, 0.1, 0.9, True, 0.99, 0, 0.3, epsilon=0.1, minibatch_size=0), count=3
    )
    assert_array_equal(built, expected)


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda w: C.sgd([], 0.1), "at least one parameter"),
        (lambda w: C.sgd([w, w], 0.1), "twice"),
        (lambda w: C.sgd(w + 1, 0.1), r"pass its \.parameters"),
        (lambda w: C.sgd([w], "fast"), "a schedule is a number"),
        (lambda w: C.sgd([w], []), "at least one value"),
        (lambda w: C.momentum_sgd([w], 0.1, 700), "momentum_as_time_constant_schedule"),
        (lambda w: C.sgd([w], 0.1).update({}, 1), "no gradient"),
        (lambda w: C.sgd([w], 0.1).update({w: [1, 2, 3]}, 1), r"shape \(3,\)"),
        (lambda w: C.sgd([w], 0.1).update({w: [1, 2]}, 0), "at least one sample"),
    ],
)
def test_invalid_arguments_are_reported(invalid_call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        invalid_call(C.parameter(2))
