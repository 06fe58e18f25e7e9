"""When a training step compiles, and when it waits for the device."""

import logging

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import cntk as C
from tests.support import ragged, use_backend

DATA = np.float32([[1, 2], [3, -1], [0, 1]])


def train_linear_model(make_learner):
    x, weight = C.input_variable(2), C.parameter(2, init=1)
    trainer = C.Trainer(None, C.square(x * weight - 7), make_learner([weight]))
    for _ in range(2):
        trainer.train_minibatch(DATA)
    return weight.value


def test_trainers_of_one_structure_compile_once(caplog):
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        for index in range(10):
            x = C.sequence.input_variable(3)
            model = C.layers.Sequential([C.layers.Recurrence(C.layers.RNNStep(3)), C.layers.Dropout(0.125)])(x)
            trainer = C.Trainer(model, C.squared_error(model, x), C.adam(model.parameters, 0.1 / (index + 1), 0.9))
            trainer.train_minibatch(ragged([3, 2], 3))
    assert caplog.text.count("Finished XLA compilation of jit(_compute_step)") == 1


@pytest.mark.parametrize(
    "option",
    [
        {"unit_gain": False},
        {"epsilon": 1.0},
        {"adamax": True},
        {"l1_regularization_weight": 0.5},
        {"l2_regularization_weight": 0.5},
        {"gradient_clipping_threshold_per_sample": 0.5},
    ],
    ids=str,
)
def test_a_shared_step_respects_each_learners_options(option):
    default_weights = train_linear_model(lambda parameters: C.adam(parameters, 1, 0.9))
    weight = C.parameter(2, init=1)
    learner = C.adam([weight], 1, 0.9, **option)
    for _ in range(2):
        learner.update({weight: (2 * (DATA * weight.value - 7) * DATA).sum(0)}, len(DATA))
    assert not np.allclose(weight.value, default_weights, rtol=1e-4)
    assert_allclose(train_linear_model(lambda parameters: C.adam(parameters, 1, 0.9, **option)), weight.value, 1e-5)


def test_a_shared_step_updates_each_trainers_own_parameters():
    for index in range(2):
        x, parameters = C.input_variable(()), [C.parameter(()), C.parameter(())]
        C.Trainer(None, x * (parameters[0] + 2 * parameters[1]), C.sgd([parameters[index]], 1)).train_minibatch([1])
        assert [float(parameter.value) for parameter in parameters] == [[-1, 0], [0, -2]][index]


@pytest.mark.parametrize("wrap", [lambda learner: learner, C.data_parallel_distributed_learner], ids=["plain", "job"])
def test_a_session_reads_nothing_from_the_device_between_reports(monkeypatch, backend, wrap):
    class ReadRecorder(C.logging.ProgressWriter):
        def on_training_update_end(self):
            read_counts.append(len(reads))

    def record_calls(owner, name):
        function = getattr(owner, name)

        def call(*arguments, **options):
            reads.extend(name for each in jax.tree.leaves(arguments) if isinstance(each, jax.Array))
            return function(*arguments, **options)

        monkeypatch.setattr(owner, name, call)

    reads, read_counts = [], []
    x = C.sequence.input_variable(3)
    model = C.layers.Sequential([C.layers.Recurrence(C.layers.RNNStep(3)), C.layers.Dropout(0.25)])(x)
    writers = [C.logging.ProgressPrinter(freq=100), ReadRecorder()]
    for name in ("block_until_ready", "__bool__", "__float__", "__int__", "__array__", "item", "tolist"):
        record_calls(type(jax.numpy.zeros(())), name)
    for owner, name in [(np, "array"), (np, "asarray"), (jax, "block_until_ready"), (jax, "device_get")]:
        record_calls(owner, name)
    with use_backend(backend):
        learner = wrap(C.adam(model.parameters, 0.01, 0.9))
        C.squared_error(model, x).train((ragged([4] * 20, 3),), 8, parameter_learners=[learner], callbacks=writers)
    # The first step of a size waits, and so does the summary.
    assert len(read_counts) == 10 and 0 < read_counts[0] == read_counts[-1] < len(reads)
