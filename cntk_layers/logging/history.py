"""`History`: the course of a training run, kept for plotting."""

from __future__ import annotations

import os
from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cntk_layers.extras import require
from cntk_layers.logging.writer import EpochAccumulator, ProgressWriter, mean

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PLOTTED_POINTS = 200


class _RecordingAccumulator(EpochAccumulator):
    """A tally that also keeps the sums of each minibatch, as plain numbers."""

    def __init__(self) -> None:
        super().__init__(None, 0)
        self.counts, self.metric_counts, self.losses, self.metrics = (array("d") for _ in range(4))

    def add(self, samples: int, sums: Any, metric_samples: int | None = None) -> bool:
        self.counts.append(samples)
        self.metric_counts.append(samples if metric_samples is None else metric_samples)
        return super().add(samples, sums, metric_samples)

    def _accumulate(self, loss: float, metric: float = 0.0) -> None:
        super()._accumulate(loss, metric)
        self.losses.append(loss)
        self.metrics.append(metric)


class History(ProgressWriter):
    """Records the loss and metric of every minibatch, and the result of every test.

    `Function.train` keeps one for you. In a loop of your own, put one among the trainer's progress writers.
    """

    def __init__(self) -> None:
        super().__init__()
        self._training_accumulator = self._recording = _RecordingAccumulator()
        #: (training samples so far, mean metric) for each pass over test or cross-validation data.
        self.tests: list[tuple[int, float]] = []

    @property
    def samples(self) -> np.ndarray:
        """The number of samples seen after each minibatch."""
        return np.cumsum(self._recording.counts).astype(np.int64)

    @property
    def loss(self) -> np.ndarray:
        """The mean loss of each minibatch."""
        return self._compute_means(self._recording.losses, self._recording.counts)

    @property
    def metric(self) -> np.ndarray:
        """The mean metric of each minibatch; zeros if training had no metric."""
        return self._compute_means(self._recording.metrics, self._recording.metric_counts)

    def _compute_means(self, sums: array[float], counts: array[float], starts: np.ndarray | None = None) -> np.ndarray:
        """The means over the runs of minibatches that begin at `starts`."""
        self._recording.totals()
        starts = np.arange(len(counts)) if starts is None else starts
        return np.add.reduceat(np.array(sums), starts) / np.maximum(np.add.reduceat(np.array(counts), starts), 1)

    def on_write_test_summary(
        self, samples: int, updates: int, summaries: int, aggregate_metric: float, elapsed_milliseconds: int
    ) -> None:
        if samples:
            self.tests.append((self._recording.total_samples, mean(aggregate_metric, samples)))

    def plot(
        self,
        filename: str | os.PathLike[str] | None = None,
        axes: Axes | Sequence[Axes] | np.ndarray | None = None,
        label: str = "training",
    ) -> None:
        """Plot the loss and the metric against the sample count.

        Args:
            filename: Where to save the figure. The default is to show it.
            axes: Existing Matplotlib axes to draw on: one for the loss, or two. To compare runs, give each the same
                axes.
            label: The name of this run in the legend.
        """
        if axes is not None:
            self._draw(np.array(axes, object).ravel(), label)
            return
        pyplot = require("matplotlib.pyplot", "plots")
        panels = 2 if self._recording.has_metric or self.tests else 1
        figure, new_axes = pyplot.subplots(1, panels, figsize=(4.5 * panels, 3), layout="constrained")
        self._draw(np.ravel(new_axes), label)
        if filename is None:
            pyplot.show()
        else:
            figure.savefig(filename)
            pyplot.close(figure)

    def _draw(self, panels: np.ndarray, label: str) -> None:
        recording, count = self._recording, len(self._recording.counts)
        if not count:
            raise ValueError("this History is empty; give it to a Trainer as a progress writer, and train")
        # Single minibatches are noisy, so each point is the mean over a run of them.
        edges = np.linspace(0, count, min(count, _PLOTTED_POINTS) + 1).astype(int)
        starts, seen = edges[:-1], self.samples[edges[1:] - 1]
        panels[0].plot(seen, self._compute_means(recording.losses, recording.counts, starts), label=label)
        if len(panels) > 1 and recording.has_metric:
            panels[1].plot(seen, self._compute_means(recording.metrics, recording.metric_counts, starts), label=label)
        if len(panels) > 1 and self.tests:
            panels[1].plot(
                *zip(*self.tests, strict=True), "o--", label="test" if label == "training" else f"{label}, test"
            )
        for panel, title in zip(panels, ("loss", "metric"), strict=False):
            panel.set(xlabel="samples", ylabel=title)
            panel.xaxis.set_major_formatter(require("matplotlib.ticker", "plots").EngFormatter(sep=""))
            panel.grid(True, alpha=0.3)
            if len(panel.lines) > 1:
                panel.legend()
