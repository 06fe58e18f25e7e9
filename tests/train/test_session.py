"""The expected orders of events were observed on CNTK 2.7."""

import os

import numpy as np
import pytest
from numpy.testing import assert_allclose

import cntk as C
from tests.support import ragged

X = np.linspace(0, 1, 25, dtype=np.float32)[:, None]


class EventRecorder(C.logging.ProgressWriter):
    def __init__(self):
        super().__init__(1)
        self.events = []

    def on_write_training_update(self, samples, *sums):
        self.events.append(samples[1])

    def on_write_training_summary(self, samples, *sums):
        self.events.append(f"epoch {samples}")

    def on_write_test_summary(self, samples, *sums):
        self.events.append(f"test {samples}")


def create_source(**limit):
    return C.io.MinibatchSourceFromData({"x": X}, **limit)


def run_session(size=10, lr=0.1, data=None, recorder=None, **options):
    x, w, recorder, data = C.input_variable(1), C.parameter(1), recorder or EventRecorder(), data or create_source()
    trainer = C.Trainer(None, (C.square(w - x), 2 * x), C.sgd([w], lr), recorder)
    C.training_session(trainer, data, size, {x: data.streams.x}, **options).train()
    assert trainer.progress_writers() == (recorder,)
    return recorder.events


@pytest.mark.parametrize(
    ("options", "events"),
    [
        ({"max_samples": 42}, [10, 20, 25, 35, 42, "epoch 42"]),
        ({"max_samples": 42, "progress_frequency": 20}, [10, 20, "epoch 20", 5, 15, 22, "epoch 22"]),
        ({"max_samples": 35, "progress_frequency": (1, C.DataUnit.sweep)}, [10, 20, 25, "epoch 25", 10]),
        (
            {"max_samples": 45, "progress_frequency": (4, C.DataUnit.minibatch)},
            [10, 20, 25, 35, "epoch 35", 10, "epoch 10"],
        ),
        ({"data": create_source(max_samples=33)}, [10, 20, 25, 33, "epoch 33"]),
        ({"size": C.minibatch_size_schedule([4, 8], 8), "max_samples": 24}, [4, 8, 16, 24, "epoch 24"]),
        ({"lr": [0.1, 0.0]}, [10, 20, 25, 35, "epoch 35"]),
    ],
)
def test_progress(options, events):
    assert run_session(**options) == events


def test_cross_validation_rewinds_its_data_and_can_stop_the_training():
    recorder = EventRecorder()

    def callback(*result):
        recorder.events.append(result)
        return result[0] < 1

    validation = C.CrossValidationConfig(create_source(), 10, 16, callback)
    events = run_session(recorder=recorder, cv_config=validation, test_config=C.TestConfig(X[:7]))
    one = pytest.approx(1)
    assert events == [10, "test 25", (0, one, 25, 2), 20, "test 25", (1, one, 25, 2), "epoch 20", "test 7"]


def test_every_checkpoint_can_be_kept_and_the_latest_is_resumed(tmp_path):
    config = C.CheckpointConfig(tmp_path / "new" / "model", 20, preserve_all=True)
    run_session(max_samples=42, checkpoint_config=config)
    names = [f"model{index}{end}" for index in ("", 0, 1) for end in ("", ".ckp")]
    assert sorted(os.listdir(tmp_path / "new")) == names
    assert run_session(max_samples=62, checkpoint_config=config) == [8, 18, 20, "epoch 20"]
    assert run_session(max_samples=62, checkpoint_config=config) == []
    for name in ("model", "model3"):
        (tmp_path / "new" / name).unlink()
    assert run_session(max_samples=62, checkpoint_config=config) == [2, "epoch 2"]


def test_a_callback_that_was_interrupted_runs_after_the_restart(tmp_path):
    calls = []

    def callback(index, *score):
        calls.append(index)
        if calls == [0, 1]:
            raise KeyboardInterrupt
        return True

    options = {
        "max_samples": 25,
        "checkpoint_config": C.CheckpointConfig(tmp_path / "model", 10),
        "cv_config": C.CrossValidationConfig(callback=callback, frequency=10),
    }
    with pytest.raises(KeyboardInterrupt):
        run_session(**options)
    run_session(**options)
    run_session(**options)
    assert calls == [0, 1, 1, 2]


def test_a_criterion_trains_and_tests_itself_on_arrays():
    x, y, w = C.input_variable(1, name="x"), C.input_variable(1, name="y"), C.parameter(1)
    criterion, data = C.combine(C.square(w * x - y), C.abs(w * x - y)), (X, 3 * X)
    callbacks = [C.logging.ProgressPrinter(2), C.TestConfig(data, criterion=criterion)]
    result = criterion.train(data, 5, parameter_learners=[C.sgd([w], 0.5)], callbacks=callbacks, max_epochs=8)
    assert [epoch.samples for epoch in result.epoch_summaries] == [25] * 8
    assert [update.samples for update in result.updates] == [10] * 16 and len(result.history.loss) == 40
    assert_allclose(w.value, 3, atol=1e-3)
    assert result.test_summary.metric == pytest.approx(abs(w.value.item() - 3) / 2, abs=1e-6)
    w.value = [1]
    named = C.io.MinibatchSourceFromData({"x": X, "y": 3 * X})
    for arguments in ((data,), (named,), (named, 4, (named.streams.x, named.streams.y))):
        assert criterion.test(*arguments) == {"metric": pytest.approx(1), "samples": 25}


@pytest.mark.parametrize(("reduce", "samples"), [(lambda steps: steps, 12), (C.sequence.last, 3)])
def test_an_epoch_of_sequences_is_one_pass(reduce, samples):
    x, w = C.sequence.input_variable(1), C.parameter(1)
    result = reduce(x * w).train((ragged([5, 3, 4], 1),), 9, parameter_learners=C.sgd([w], 0.1), max_epochs=2)
    assert [epoch.samples for epoch in result.epoch_summaries] == [samples] * 2


def test_minibatches_of_classified_sequences_keep_their_size_to_the_end():
    x, w = C.sequence.input_variable(1), C.parameter(1)
    loss = C.sequence.last(x * w)
    result = loss.train((ragged([5] * 40, 1),), 50, parameter_learners=C.sgd([w], 0.1), max_samples=33)
    assert result.history.samples.tolist() == [10, 20, 30, 33]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"minibatch_source": (X, X)}, "an array for each"),
        ({"minibatch_source": create_source()}, "epoch_size"),
        ({"minibatch_source": X, "max_epochs": 1, "max_samples": 5}, "not both"),
        ({"minibatch_source": X, "callbacks": [print]}, "callbacks holds"),
        ({"minibatch_source": X, "minibatch_size": 0}, "from 1 up"),
        (
            {"minibatch_source": X, "callbacks": C.TestConfig(C.io.MinibatchSourceFromData({"u": X}))},
            "which of the streams",
        ),
    ],
)
def test_invalid_arguments_are_reported_before_any_training(options, message):
    w = C.parameter(1)
    with pytest.raises(ValueError, match=message):
        (C.input_variable(1, name="x") * w).train(parameter_learners=[C.sgd([w], 1)], **options)
    assert w.value == 0
