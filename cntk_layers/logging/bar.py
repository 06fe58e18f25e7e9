"""`ProgressBar`: how far training has come, how fast it goes and how long it has left."""

from __future__ import annotations

import functools
import time
import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, Self

import jax

from cntk_layers.logging.printer import ProgressPrinter
from cntk_layers.logging.screens import Log, Terminal, choose_screen
from cntk_layers.logging.writer import ProgressWriter, Totals, mean

_COMPILE_EVENTS = "/jax/core/compile/"
_LAST_COMPILE_EVENT = _COMPILE_EVENTS + "backend_compile_duration"
_open_bars: weakref.WeakSet[ProgressBar] = weakref.WeakSet()


@functools.cache
def _listen_to_compiler() -> None:
    """JAX reports a scalar when a stage of compilation starts, and a duration when it ends."""

    def on_compile_start(event: str, *_: Any, **__: Any) -> None:
        if event.startswith(_COMPILE_EVENTS):
            for bar in list(_open_bars):
                bar._start_compiling()

    def on_compile_end(event: str, *_: Any, **__: Any) -> None:
        if event == _LAST_COMPILE_EVENT:
            for bar in list(_open_bars):
                bar._stop_compiling()

    jax.monitoring.register_scalar_listener(on_compile_start)
    jax.monitoring.register_event_duration_secs_listener(on_compile_end)


class ProgressBar(ProgressWriter):
    """Shows the rate, the loss and the time left, and says when a model is being compiled.

    It draws in place in a notebook or a terminal. When piped, it writes a plain line to stderr every ten seconds.
    `Function.train` and training sessions tell it how much lies ahead. In a loop of your own, give `total_samples`
    or `total_minibatches`; it closes when it gets there, or at the end of a `with` block.
    """

    #: The label of the trainer's metric. An empty one hides the metric.
    metric_name = "metric"

    def __init__(self, total_samples: int | None = None, total_minibatches: int | None = None) -> None:
        self._limits = total_samples, total_minibatches
        _listen_to_compiler()
        self._open(total_samples, None)

    def _open(self, total_samples: int | None, total_epochs: int | None) -> None:
        super().__init__()
        self._total_samples, self._total_epochs = total_samples, total_epochs
        self._screen = choose_screen()
        self._in_session = False
        self._started: float | None = None
        self._compiling_since: float | None = None
        self._compile_seconds = self._next_draw = 0.0
        # The first minibatch pays for start-up, so speed is measured from its end: (time, samples, fraction) then.
        self._origin: tuple[float, int, float] | None = None
        self._displayed_totals, self._scores, self._test_score = Totals(), "", ""
        _open_bars.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def close(self) -> None:
        """Draw the bar for the last time."""
        if self in _open_bars:
            _open_bars.discard(self)
            if self._started is not None:
                self._read_scores()
                self._draw(f"took {self._format_duration(time.perf_counter() - self._started)}")
                self._screen.close()

    def on_session_start(self, total_samples: int | None, total_epochs: int | None) -> None:
        self._open(total_samples or self._limits[0], total_epochs)
        self._in_session = True

    def on_session_end(self) -> None:
        self.close()

    def on_training_update_end(self) -> None:
        if self not in _open_bars:
            return
        self._stop_compiling()
        now = time.perf_counter()
        self._started = self._started or now
        if self._origin is None:
            self._origin, self._compile_seconds = (
                (now, self._training_accumulator.total_samples, self._get_fraction_done() or 0),
                0,
            )
        if not self._in_session and self._get_fraction_done() == 1:
            self.close()
        elif now >= self._next_draw:
            self._read_scores()
            self._draw(self._format_time_left())
            self._next_draw = time.perf_counter() + self._screen.interval

    def write_training_summary(self) -> None:
        totals = self._training_accumulator.totals()
        self._displayed_totals = Totals()
        self._set_scores(totals)
        super().write_training_summary()
        # Callbacks and users' loops print at the end of an epoch.
        Terminal.erase()

    def on_write_test_summary(
        self, samples: int, updates: int, summaries: int, aggregate_metric: float, elapsed_milliseconds: int
    ) -> None:
        self._test_score = f"test {mean(aggregate_metric, samples):.4g}"
        Terminal.erase()

    def _start_compiling(self) -> None:
        if self._compiling_since is None:
            self._compiling_since = time.perf_counter()
            if self._started is None or type(self._screen) is not Log:
                self._started = self._started or self._compiling_since
                self._draw("compiling...")

    def _stop_compiling(self) -> None:
        if self._compiling_since is not None:
            self._compile_seconds += time.perf_counter() - self._compiling_since
            self._compiling_since = None
            if type(self._screen) is not Log:
                self._draw(self._format_time_left())

    def _read_scores(self) -> None:
        totals = self._training_accumulator.totals()
        self._set_scores(totals.since(self._displayed_totals))
        self._displayed_totals = totals

    def _set_scores(self, totals: Totals) -> None:
        if totals.samples:
            self._scores = f"loss {totals.loss / totals.samples:.4g}"
            if self._training_accumulator.has_metric and self.metric_name:
                self._scores += f", {self.metric_name} {mean(totals.metric, totals.metric_samples):.4g}"

    def _get_fraction_done(self) -> float | None:
        accumulator = self._training_accumulator
        goals = [(accumulator.total_samples, self._total_samples), (accumulator.total_updates, self._limits[1])]
        if self._total_epochs:
            first_epochs = accumulator.total_samples - accumulator.samples
            epochs = accumulator.summaries + min(1, mean(accumulator.samples * accumulator.summaries, first_epochs))
            goals.append((epochs, self._total_epochs))  # type: ignore[arg-type]
        return max((min(1.0, done / total) for done, total in goals if total), default=None)

    def _measure_speeds(self) -> tuple[float, float]:
        """Samples, and the fraction of the whole, done in a second that is not spent compiling."""
        if self._origin is None:
            return 0, 0
        start, samples, fraction = self._origin
        seconds = (self._compiling_since or time.perf_counter()) - start - self._compile_seconds
        done = self._training_accumulator.total_samples - samples, (self._get_fraction_done() or 0) - fraction
        return mean(done[0], seconds), mean(done[1], seconds)

    def _format_time_left(self) -> str:
        speed = self._measure_speeds()[1]
        return f"{self._format_duration((1 - (self._get_fraction_done() or 0)) / speed)} left" if speed > 0 else ""

    @staticmethod
    def _format_duration(seconds: float) -> str:
        return str(timedelta(seconds=round(seconds))).removeprefix("0:")

    def _draw(self, status: str) -> None:
        accumulator, fraction = self._training_accumulator, self._get_fraction_done()
        parts = []
        if self._total_epochs:
            parts.append(f"epoch {min(accumulator.summaries + 1, self._total_epochs)}/{self._total_epochs}")
        elif fraction is None:
            parts.append(f"{accumulator.total_samples:,} samples")
        rate = self._measure_speeds()[0]
        parts += [status, f"{rate:,.0f} samples/s" if rate > 0 else "", self._scores, self._test_score]
        self._screen.show(fraction, ", ".join(filter(None, parts)))


def default_writers(writers: Sequence[ProgressWriter]) -> list[ProgressWriter]:
    """What a training session adds to `writers`: a bar, if someone is watching and nothing else reports to them."""
    reports = any(
        isinstance(writer, ProgressBar) or (isinstance(writer, ProgressPrinter) and writer.log_to_file is None)
        for writer in writers
    )
    return [] if reports or type(choose_screen()) is Log else [ProgressBar()]
