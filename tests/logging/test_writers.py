import runpy
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import cntk as C
from cntk_layers.logging.writer import MAX_UNREAD_COUNT

HERE = Path(__file__).parent


class OnDevice:
    """Stands for sums that a device holds, and notes when they are read."""

    def __init__(self, *sums):
        self.sums, self.was_read = sums, False

    def __len__(self):
        return len(self.sums)

    def __array__(self, dtype=None, copy=None):
        self.was_read = True
        return np.array(self.sums)


def test_logs_and_callbacks_match_the_original(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    transcript = runpy.run_path(HERE.parents[1] / "scripts" / "record_progress_logs.py")["transcript"]
    assert transcript().splitlines() == (HERE / "progress_logs.txt").read_text().splitlines()


@pytest.mark.parametrize("make", [C.logging.ProgressPrinter, C.logging.History])
def test_recent_sums_stay_on_the_device_and_old_ones_are_let_go(make):
    writer, sums = make(), [OnDevice(1.0, 0.5) for _ in range(5 * MAX_UNREAD_COUNT)]
    for each in sums:
        writer.update_training(2, each)
    assert all(each.was_read for each in sums[:-MAX_UNREAD_COUNT])
    assert not any(each.was_read for each in sums[-MAX_UNREAD_COUNT // 2 :])


def test_a_metric_is_averaged_over_its_own_samples(capsys):
    printer = C.logging.ProgressPrinter(1)
    printer.update_training(10, [5.0, 1.0], metric_samples=2)
    printer.update_training(30, [15.0, 0.0], metric_samples=2)
    printer.write_training_summary()
    first, second, summary = capsys.readouterr().out.splitlines()
    assert "50.00%" in first and "= 0.00%" in second and "loss = 0.500000 * 40, metric = 25.00%" in summary


def test_update_with_trainer(capsys):
    x, weight = C.input_variable(1), C.parameter(1, init=3)
    trainer = C.Trainer(None, (x * weight, x * 0.5), C.sgd([weight], 0.1))
    printer = C.logging.ProgressPrinter(freq=5, first=1)
    printer.update_with_trainer(trainer)
    trainer.train_minibatch({x: np.ones((4, 1), np.float32)})
    printer.update_with_trainer(trainer, with_metric=True)
    assert capsys.readouterr().out == " Minibatch[   1-   1]: loss = 3.000000 * 4, metric = 50.00% * 4;\n"


def test_a_negative_frequency_is_refused():
    with pytest.raises(ValueError, match="count minibatches"):
        C.logging.ProgressPrinter(freq=-1)


@given(st.lists(st.tuples(st.integers(1, 50), st.floats(0, 9), st.booleans()), min_size=1, max_size=600))
def test_history_keeps_every_minibatch(minibatches):
    history = C.logging.History()
    for samples, loss, ends_epoch in minibatches:
        history.update_training(samples, np.array([samples * loss, samples / 4]))
        if ends_epoch:
            history.write_training_summary()
    assert_allclose(history.loss, [loss for _, loss, _ in minibatches], atol=1e-12)
    assert_allclose(history.metric, 0.25)
    assert history.samples[-1] == sum(samples for samples, _, _ in minibatches)


def test_history_plots_smoothed_curves_and_tests(tmp_path):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    history = C.logging.History()
    with pytest.raises(ValueError, match="empty"):
        history.plot(tmp_path / "empty.png")
    for index in range(400):
        history.update_training(2, [2.0 * index, 1.0])
    history.update_test(4, 1.0)
    history.write_test_summary()
    figure, axes = pyplot.subplots(1, 2)
    history.plot(axes=axes)
    assert_allclose(axes[0].lines[0].get_xydata()[:2], [[4, 0.5], [8, 2.5]])
    assert_allclose(axes[1].lines[1].get_xydata(), [[800, 0.25]])
    pyplot.close(figure)
    history.plot(tmp_path / "curves.png")
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_trace_levels_round_trip():
    assert C.logging.get_trace_level() == C.logging.TraceLevel.Warning.value
    for level in (C.logging.TraceLevel.Error, C.logging.TraceLevel.Info, C.logging.TraceLevel.Warning):
        C.logging.set_trace_level(level)
        assert C.logging.get_trace_level() == level.value
