"""A model survives failed steps, signal handlers, other threads, divergence and forks."""

import contextlib
import os
import random
import signal
import sys
import threading
import warnings

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cntk as C
from cntk import layers
from tests.scripts import run_script

requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="limits the address space, or forks")


def create_autoencoder():
    x = C.input_variable(300)
    model = layers.Sequential([layers.Dense(300, C.tanh), layers.Dense(300)])(x)
    trainer = C.Trainer(model, C.squared_error(model, x), [C.momentum_sgd(model.parameters, 0.001, 0.9)])
    feed = {x: np.ones((64, 300), np.float32)}
    trainer.train_minibatch(feed)
    return model, trainer, feed


class Descent(C.UserLearner):
    def update(self, gradient_values, training_sample_count, sweep_end):
        for parameter, gradient in gradient_values.items():
            parameter.value -= gradient / training_sample_count


def create_counting_trainer(kind):
    """After n steps, every element of both parameters is -n."""
    x, parameters = C.input_variable(()), [C.parameter(1000), C.parameter(1000)]
    loss = x * C.reduce_sum(parameters[0] + parameters[1])
    learners = [C.sgd(parameters[:1], 1), (Descent if kind == "split" else C.sgd)(parameters[1:], 1)]
    return C.Trainer(None, loss, learners), parameters


@contextlib.contextmanager
def handle_signal(number, handler):
    previous_handler = signal.signal(number, handler)
    try:
        yield
        assert signal.getsignal(number) is handler
    finally:
        signal.signal(number, previous_handler)


@pytest.mark.slow
@requires_linux
def test_out_of_memory_in_training_preserves_parameters():
    result = run_script("""
        x = C.input_variable(8)
        model = layers.Sequential([layers.Dense(20000, C.tanh), layers.Dense(8)])(x)
        trainer = C.Trainer(model, C.squared_error(model, x), [C.sgd(model.parameters, 0.001)])
        trainer.train_minibatch({x: np.ones((4, 8), np.float32)})
        expected = model.parameters[0].value
        limit_address_space(1024)
        try:
            trainer.train_minibatch({x: np.ones((50000, 8), np.float32)})
            trainer.previous_minibatch_loss_average
        except (MemoryError, RuntimeError):
            pass
        assert np.array_equal(model.parameters[0].value, expected)
    """)
    assert result.returncode == 0, result.stderr[-300:]


@pytest.mark.slow
@requires_linux
def test_out_of_memory_calls_raise_and_change_nothing():
    result = run_script("""
        import pytest

        class Descent(C.UserLearner):
            def update(self, gradient_values, sample_count, sweep_end):
                for parameter, gradient in gradient_values.items():
                    parameter.value -= 1e-5 * gradient

        def train(make_learner, has_failures):
            x = C.input_variable(8)
            hidden = C.dropout(layers.Dense(20000, C.tanh, init=C.normal(0.1, seed=1))(x), 0.5, seed=3)
            model = layers.Dense(8, init=C.normal(0.01, seed=2))(hidden)
            loss, history = C.squared_error(model, x), C.logging.History()
            trainer = C.Trainer(model, (loss, loss), make_learner(model.parameters), history)
            oversized = np.ones((100000, 8), np.float32)
            calls = [hidden.eval, trainer.test_minibatch, lambda data: loss.grad(data, model.parameters)]
            for step in range(20):
                for call in [trainer.train_minibatch, *calls * (step == 1)] * has_failures:
                    with pytest.raises((RuntimeError, MemoryError)):
                        call(oversized)
                trainer.train_minibatch(np.full((4, 8), step / 20, np.float32))
            return [p.value.tolist() for p in model.parameters], history.loss.tolist()

        layers.Dense(2)(C.input_variable(2)).eval([[1, 2]])
        limit_address_space(2048)
        for make_learner in (lambda p: C.adam(p, 0.001, 0.9), lambda p: Descent(p, 1)):
            assert train(make_learner, True) == train(make_learner, False)
    """)
    assert result.returncode == 0, result.stderr[-1000:]


@pytest.mark.slow
@requires_linux
def test_a_size_that_ran_before_may_run_out_of_memory_later():
    result = run_script("""
        import ctypes, pytest
        x = C.input_variable(8)
        model = layers.Sequential([layers.Dense(20000, C.tanh), layers.Dense(8)])(x)
        trainer = C.Trainer(model, C.squared_error(model, x), [C.sgd(model.parameters, 0.001)])
        data = np.ones((1500, 8), np.float32)
        trainer.train_minibatch(data)
        expected = model.parameters[0].value
        limit_address_space(64)
        blocks = []
        with pytest.raises(MemoryError):
            while True:
                blocks.append(np.empty(2**24, np.uint8))
        del blocks[-2:]
        with pytest.raises((RuntimeError, MemoryError)):
            trainer.train_minibatch(data)
        del blocks
        assert np.array_equal(model.parameters[0].value, expected) and trainer.total_number_of_samples_seen == 1500
    """)
    assert result.returncode == 0, result.stderr[-1000:]


def test_a_failure_after_donation_restores_the_weights_and_the_learner_state(monkeypatch):
    def raise_after_call(*arguments, **options):
        call_jitted(*arguments, **options)
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")

    model, trainer, _ = create_autoencoder()
    expected_model, expected_trainer, feed = create_autoencoder()
    for parameter, expected in zip(model.parameters, expected_model.parameters, strict=True):
        parameter.value = expected.value
    trainer.parameter_learners[0].restore_from_checkpoint(expected_trainer.parameter_learners[0].create_checkpoint())
    call_jitted = trainer._last_step._call_jitted
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="RESOURCE_EXHAUSTED"):
        patch.setattr(trainer._last_step, "_call_jitted", raise_after_call)
        trainer.train_minibatch(np.ones((500, 300), np.float32))
    for each in (trainer, expected_trainer):
        each.train_minibatch(*feed.values())
    assert trainer.total_number_of_samples_seen == 128
    for parameter, expected in zip(model.parameters, expected_model.parameters, strict=True):
        assert_array_equal(parameter.value, expected.value)


def test_sigterm_handler_can_save_a_checkpoint(tmp_path):
    _, trainer, feed = create_autoencoder()
    outcomes = []

    def save_checkpoint(*_):
        try:
            trainer.save_checkpoint(tmp_path / "model")
            outcomes.append(None)
        except RuntimeError as error:
            outcomes.append(str(error))

    with handle_signal(signal.SIGTERM, save_checkpoint):
        for signal_count in range(20):
            threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGTERM)).start()
            while len(outcomes) <= signal_count:
                trainer.train_minibatch(feed)
    assert not any(outcomes)


@pytest.mark.parametrize("kind", ["fused", "split"])
def test_randomly_timed_signals_see_whole_steps_and_lose_none(tmp_path, kind):
    trainer, parameters = create_counting_trainer(kind)
    errors, generator, step_count = [], random.Random(0), 0

    def save_checkpoint(*_):
        trainer.save_checkpoint(tmp_path / "model")
        values = [parameter.value for parameter in C.load_model(tmp_path / "model").parameters]
        errors.append(np.abs(np.add(values, trainer.total_number_of_samples_seen)).max())

    with handle_signal(signal.SIGALRM, save_checkpoint):
        for signal_count in range(200 if kind == "fused" else 50):
            signal.setitimer(signal.ITIMER_REAL, generator.uniform(1e-5, 2e-3))
            while len(errors) <= signal_count:
                trainer.train_minibatch(np.ones(1, np.float32))
                step_count += 1
    assert not any(errors)
    assert all((parameter.value == -step_count).all() for parameter in parameters)


def test_ctrl_c_waits_until_the_donated_weights_are_replaced(monkeypatch):
    trainer, parameters = create_counting_trainer("fused")
    trainer.train_minibatch(np.ones(1, np.float32))
    learner = trainer.parameter_learners[0]
    store_arrays = learner.store_arrays
    monkeypatch.setattr(learner, "store_arrays", lambda new: (signal.raise_signal(signal.SIGINT), store_arrays(new)))
    with handle_signal(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        trainer.train_minibatch(np.ones(1, np.float32))
    assert trainer.total_number_of_samples_seen == 2 and all((parameter.value == -2).all() for parameter in parameters)


@contextlib.contextmanager
def repeat_in_thread(function):
    """Yields the list of the function's errors."""
    errors, finished = [], threading.Event()

    def call_repeatedly():
        while not finished.is_set():
            try:
                function()
            except Exception as error:
                errors.append(repr(error))
                finished.set()

    thread = threading.Thread(target=call_repeatedly)
    thread.start()
    try:
        yield errors
    finally:
        finished.set()
        thread.join()


def test_eval_succeeds_while_another_thread_trains():
    model, trainer, feed = create_autoencoder()
    model.eval(feed)
    with repeat_in_thread(lambda: model.eval(feed)) as errors:
        for _ in range(1000):
            trainer.train_minibatch(feed)
    assert not errors


@pytest.mark.parametrize("kind", ["fused", "split"])
def test_another_thread_reads_and_saves_whole_steps(tmp_path, kind):
    trainer, parameters = create_counting_trainer(kind)
    difference, checks = parameters[0] - parameters[1], []

    def read_model():
        difference.save(tmp_path / "model")
        trainer.save_checkpoint(tmp_path / "checkpoint")
        copies = [difference.clone("clone"), C.load_model(tmp_path / "model"), difference]
        checks.append(any(copy.eval().any() for copy in copies))

    with repeat_in_thread(read_model) as errors:
        while len(checks) < 20 and not errors:
            trainer.train_minibatch(np.ones(1, np.float32))
    assert not errors and not any(checks)


@pytest.mark.slow
@requires_linux
def test_a_forked_child_reads_parameters_and_refuses_to_run_a_model():
    result = run_script("""
        import multiprocessing, pytest
        x = C.input_variable(300)
        model, data = layers.Dense(300)(x), np.ones((64, 300), np.float32)
        trainer = C.Trainer(model, C.squared_error(model, x), C.sgd(model.parameters, 0.001))

        def evaluate_model():
            return model.eval(data).shape

        def use_model():
            for call in (model.eval, trainer.train_minibatch):
                with pytest.raises(RuntimeError, match="spawn"):
                    call(data)
            return model.W.value

        def run_in_child(function):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                return pool.apply_async(function).get(timeout=100)

        assert run_in_child(evaluate_model) == (64, 300)
        for _ in range(5):
            trainer.train_minibatch(data)
        assert np.array_equal(run_in_child(use_model), model.W.value)
    """)
    assert result.returncode == 0, result.stderr[-1000:]


def create_session(path, model, data):
    (x,) = model.arguments
    source = C.io.MinibatchSourceFromData({"x": data})
    trainer = C.Trainer(model, C.squared_error(model, x), [C.sgd(model.parameters, 0.01)])
    config = C.CheckpointConfig(str(path), frequency=16)
    return C.training_session(trainer, source, 8, {x: source.streams.x}, max_samples=64, checkpoint_config=config)


def test_nan_parameters_do_not_overwrite_a_finite_checkpoint(tmp_path):
    data = np.ones((64, 2), np.float32)
    data[40] = np.nan
    session = create_session(tmp_path / "model", layers.Dense(2, name="head")(C.input_variable(2)), data)
    with warnings.catch_warnings(action="ignore"), pytest.raises(RuntimeError, match="head.*last finite.*model'"):
        session.train()
    assert all(np.isfinite(parameter.value).all() for parameter in C.load_model(tmp_path / "model").parameters)


def test_an_initial_infinity_is_not_divergence(tmp_path):
    bias = C.parameter(init=np.float32([0, -np.inf]))
    model = C.element_max(C.input_variable(2), bias)
    create_session(tmp_path / "model", model, np.ones((64, 2), np.float32)).train()
    assert C.load_model(tmp_path / "model").parameters[0].value[1] == -np.inf
