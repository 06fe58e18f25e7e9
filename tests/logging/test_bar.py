import io
import sys
import types

import jax
import pytest

import cntk as C
from cntk_layers.logging import bar as bar_module
from cntk_layers.logging.bar import default_writers


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=100.0)
    monkeypatch.setattr(bar_module, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


def use_terminal(monkeypatch, columns=120):
    monkeypatch.setattr(sys, "stderr", FakeTerminal())
    monkeypatch.setenv("COLUMNS", str(columns))
    return sys.stderr


def run(bar, clock, minibatches):
    for _ in range(minibatches):
        clock.now += 1
        bar.update_training(50, [25.0, 5.0])


def test_rate_and_time_left_leave_out_compilation(monkeypatch, clock):
    terminal = use_terminal(monkeypatch)

    def slow_to_compile(x):
        clock.now += 60
        return x

    with C.logging.ProgressBar(total_samples=1000) as bar:
        jax.jit(slow_to_compile)(1.0)
        assert "compiling" in terminal.getvalue()
        run(bar, clock, 5)
        line = terminal.getvalue().split("\r")[-1]
    assert line.startswith(" 25% [=") and "00:15 left, 50 samples/s, loss 0.5, metric 0.1" in line
    assert terminal.getvalue().endswith("\n")


def test_a_narrow_terminal_never_wraps(monkeypatch, clock):
    terminal = use_terminal(monkeypatch, columns=30)
    run(C.logging.ProgressBar(total_minibatches=4), clock, 4)
    lines = terminal.getvalue().rstrip("\n").split("\r")
    assert max(map(len, lines)) < 30 and lines[-1].startswith("100%")


def test_piped_output_is_a_few_plain_lines(capsys, clock):
    run(C.logging.ProgressBar(total_minibatches=30), clock, 40)
    output = capsys.readouterr()
    lines = output.err.split("\n")[:-1]
    assert not output.out and len(lines) == 4 and all(line.isprintable() for line in lines)
    assert lines[-1].startswith("100% took")


def test_epochs_of_unknown_size_are_measured_by_the_first(monkeypatch, clock):
    terminal, bar = use_terminal(monkeypatch), C.logging.ProgressBar()
    bar.on_session_start(None, 4)
    run(bar, clock, 10)
    bar.write_training_summary()
    run(bar, clock, 6)
    line = terminal.getvalue().split("\r")[-1]
    bar.on_session_end()
    assert line.startswith(" 40%") and "epoch 2/4" in line


def test_a_bar_is_added_only_for_a_watcher_who_has_nothing_else(monkeypatch, tmp_path):
    assert default_writers([]) == []
    use_terminal(monkeypatch)
    assert default_writers([C.logging.ProgressPrinter()]) == []
    (bar,) = default_writers([C.logging.ProgressPrinter(log_to_file=tmp_path / "log")])
    bar.close()
    assert default_writers([bar]) == []
