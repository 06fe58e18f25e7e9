"""`ProgressPrinter`, which writes CNTK's log, and the callback for the end of an epoch."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any

from cntk_layers.logging.screens import Terminal
from cntk_layers.logging.writer import NEVER, ProgressWriter, is_due, mean, mean_between

_HEARTBEAT_SECONDS = 10
_TABLE_HEAD = (
    " average      since    average      since      examples\n"
    "    loss       last     metric       last              \n"
    " ------------------------------------------------------"
)


def _print(line: str) -> None:
    Terminal.erase()
    print(line, flush=True)


class ProgressPrinter(ProgressWriter):
    """Prints the loss and the metric in CNTK's log format.

    Args:
        freq: print every `freq` minibatches. 0 prints a table after 1, 3, 7, 15... minibatches, and no epoch
            summaries. None prints epoch summaries alone.
        first: also print each of an epoch's first minibatches, this many.
        tag: a word for the epoch summaries, such as "Training".
        log_to_file: a path to write to, instead of stdout. An existing file is replaced.
        rank: a worker's rank; its log goes to the path with "rank" and the number added.
        gen_heartbeat: print "PROGRESS: 0.00%" every ten seconds, for schedulers that watch for signs of life.
        num_epochs: how many epochs there will be, to print as "Epoch[1 of 5]".
        test_freq, test_first: as `freq` and `first`, for test minibatches.
        metric_is_pct: print the metric as a percentage.
        distributed_freq, distributed_first: as `freq` and `first`, for the workers' synchronisations.
    """

    def __init__(
        self,
        freq: int | None = None,
        first: int = 0,
        tag: str = "",
        log_to_file: str | os.PathLike[str] | None = None,
        rank: int | None = None,
        gen_heartbeat: bool = False,
        num_epochs: int | None = None,
        test_freq: int | None = None,
        test_first: int = 0,
        metric_is_pct: bool = True,
        distributed_freq: int | None = None,
        distributed_first: int = 0,
    ) -> None:
        super().__init__(freq, first, test_freq, test_first, distributed_freq, distributed_first)
        self.freq, self.first = NEVER if freq is None else freq, first
        self.test_freq = NEVER if test_freq is None else test_freq
        self.tag = f"[{tag}] " if tag else ""
        self.log_to_file, self.gen_heartbeat = log_to_file, gen_heartbeat
        self.num_epochs, self.metric_is_pct = num_epochs, metric_is_pct
        self.loss_since_start = self.metric_since_start = self.loss_since_last = self.metric_since_last = 0.0
        self.samples_since_start = self.samples_since_last = self.updates_since_start = 0
        self.total_updates = self.epochs = 0
        self.epoch_start_time, self._next_heartbeat = time.time(), 0.0
        self.logfilename: str | None = None
        if log_to_file is not None:
            self._start_file(os.fspath(log_to_file) + ("" if rank is None else f"rank{rank}"))
        if freq == 0:
            self.log(_TABLE_HEAD)

    def _start_file(self, path: str) -> None:
        with open(path, "w", encoding="utf-8") as file:
            print(path, file=file)
        _print(f"Redirecting log to file {path}")
        self.logfilename = path
        epochs = 300 if self.num_epochs is None else self.num_epochs
        self.log(f"CNTKCommandTrainInfo: train : {epochs}")
        self.log(f"CNTKCommandTrainInfo: CNTKNoMoreCommands_Total : {epochs}")
        self.log("CNTKCommandTrainBegin: train")

    def log(self, message: Any) -> None:
        """Add a line to the log."""
        if self.logfilename is None:
            _print(message)
        else:
            with open(self.logfilename, "a", encoding="utf-8") as file:
                print(message, file=file)

    def write(self, key: str, value: float) -> None:
        self.log(f"{key}: {value}")

    def end_progress_print(self, msg: str = "") -> None:
        """Mark the end of training. A log file gets `msg` as its last line."""
        self.log("CNTKCommandTrainEnd: train")
        if msg and self.logfilename is not None:
            self.log(msg)

    def _format_scores(self, samples: int, loss: float | None, metric: float | None) -> str:
        scores = [] if loss is None else [f"loss = {loss:0.6f}"]
        if metric is not None:
            scores.append(f"metric = {100 * metric:0.2f}%" if self.metric_is_pct else f"metric = {metric:0.6f}")
        return ", ".join(f"{score} * {samples}" for score in scores)

    def _log_update(self, title: str, frequency: int, samples: Any, updates: Any, loss: Any, metric: Any) -> None:
        if frequency == 0:
            columns = [
                " " * 19 if sums is None else f"{mean(sums[1], samples[1]):8.3g}   {mean_between(sums, samples):8.3g}"
                for sums in (loss, metric)
            ]
            self.log(f" {columns[0]}   {columns[1]}    {samples[1]:10}")
        else:
            means = [None if sums is None else mean_between(sums, samples) for sums in (loss, metric)]
            self.log(
                f" {title}[{updates[0] + 1:4}-{updates[1]:4}]: {self._format_scores(samples[1] - samples[0], *means)};"
            )

    def _log_epoch(self, epoch: int, samples: int, loss: float, metric: float | None, seconds: float) -> None:
        position = f"{epoch} of {self.num_epochs}" if self.num_epochs else epoch
        speed = f"{seconds:0.3f}s ({mean(samples, seconds):5.1f} samples/s)"
        self.log(f"Finished Epoch[{position}]: {self.tag}{self._format_scores(samples, loss, metric)} {speed};")

    def on_training_update_end(self) -> None:
        if self.gen_heartbeat and time.time() >= self._next_heartbeat:
            _print("PROGRESS: 0.00%")
            self._next_heartbeat = time.time() + _HEARTBEAT_SECONDS

    def on_write_training_update(self, samples: Any, updates: Any, aggregate_loss: Any, aggregate_metric: Any) -> None:
        self._log_update("Minibatch", self.freq, samples, updates, aggregate_loss, aggregate_metric)

    def on_write_test_update(self, samples: Any, updates: Any, aggregate_metric: Any) -> None:
        self._log_update("Evaluation Minibatch", self.test_freq, samples, updates, None, aggregate_metric)

    def on_write_distributed_sync_update(self, samples: Any, updates: Any, aggregate_metric: Any) -> None:
        syncs, count = updates[1] - updates[0], samples[1] - samples[0]
        self.log(f"Distributed training: #Syncs elapsed = {syncs}, #Samples elapsed = {count}")

    def on_write_training_summary(
        self,
        samples: int,
        updates: int,
        summaries: int,
        aggregate_loss: float,
        aggregate_metric: float | None,
        elapsed_milliseconds: int,
    ) -> None:
        if self.freq != 0:
            metric = None if aggregate_metric is None else mean(aggregate_metric, samples)
            self._log_epoch(summaries, samples, mean(aggregate_loss, samples), metric, elapsed_milliseconds / 1000)

    def on_write_test_summary(
        self, samples: int, updates: int, summaries: int, aggregate_metric: float, elapsed_milliseconds: int
    ) -> None:
        scores = self._format_scores(samples, None, mean(aggregate_metric, samples))
        self.log(f"Finished Evaluation [{summaries}]: Minibatch[1-{updates}]: {scores};")

    # The older way to use a printer: the program's own loop feeds it.

    def update(self, loss: float, minibatch_size: int, metric: float | None = None) -> None:
        """Count a minibatch with this mean loss and metric, and print if that is due."""
        if self.updates_since_start == 0:
            self.epoch_start_time = time.time()
        self.updates_since_start += 1
        self.total_updates += 1
        self.samples_since_start += minibatch_size
        self.samples_since_last += minibatch_size
        self.loss_since_start += loss * minibatch_size
        self.loss_since_last += loss * minibatch_size
        if metric is not None:
            self.metric_since_start += metric * minibatch_size
            self.metric_since_last += metric * minibatch_size
        self.on_training_update_end()
        now = self.updates_since_start
        if is_due(now, self.freq, self.first):
            samples = self.samples_since_start - self.samples_since_last, self.samples_since_start
            losses = self.loss_since_start - self.loss_since_last, self.loss_since_start
            metrics = self.metric_since_start - self.metric_since_last, self.metric_since_start
            updates = min(now - 1, max(now - self.freq, self.first)), now
            self._log_update("Minibatch", self.freq, samples, updates, losses, None if metric is None else metrics)
            self.reset_last()

    def update_with_trainer(self, trainer: Any, with_metric: bool = False) -> None:
        """`update` with the trainer's last minibatch."""
        if trainer.previous_minibatch_sample_count:
            metric = trainer.previous_minibatch_evaluation_average if with_metric else None
            self.update(trainer.previous_minibatch_loss_average, trainer.previous_minibatch_sample_count, metric)

    def epoch_summary(self, with_metric: bool = False) -> tuple[float, float, int] | None:
        """Print and return the (loss, metric, samples) that `update` counted in this epoch, unless `freq` is 0."""
        self.epochs += 1
        if self.freq == 0:
            return None
        loss, metric, samples = self.reset_start()
        self._log_epoch(
            self.epochs, samples, loss, metric if with_metric else None, time.time() - self.epoch_start_time
        )
        return loss, metric, samples

    def avg_loss_since_start(self) -> float:
        """The mean loss given to `update` in this epoch."""
        return mean(self.loss_since_start, self.samples_since_start)

    def avg_metric_since_start(self) -> float:
        """The mean metric given to `update` in this epoch."""
        return mean(self.metric_since_start, self.samples_since_start)

    def avg_loss_since_last(self) -> float:
        """The mean loss given to `update` since it last printed."""
        return mean(self.loss_since_last, self.samples_since_last)

    def avg_metric_since_last(self) -> float:
        """The mean metric given to `update` since it last printed."""
        return mean(self.metric_since_last, self.samples_since_last)

    def reset_start(self) -> tuple[float, float, int]:
        """Return the (loss, metric, samples) of this epoch, and count afresh."""
        result = self.avg_loss_since_start(), self.avg_metric_since_start(), self.samples_since_start
        self.loss_since_start = self.metric_since_start = self.samples_since_start = self.updates_since_start = 0
        return result

    def reset_last(self) -> tuple[float, float, int]:
        """Return the (loss, metric, samples) since `update` last printed, and count afresh."""
        result = self.avg_loss_since_last(), self.avg_metric_since_last(), self.samples_since_last
        self.loss_since_last = self.metric_since_last = self.samples_since_last = 0
        return result


class TrainingSummaryProgressCallback(ProgressWriter):
    """Calls `callback(epoch_index, loss_sum, metric_sum, samples)` at the end of each epoch, counting from 0.

    As in CNTK, the trainer or the session decides when an epoch ends; `epoch_size` is only kept for the record.
    """

    def __init__(self, epoch_size: int, callback: Callable[[int, float, float, int], Any]) -> None:
        super().__init__()
        self.epoch_size, self._callback = epoch_size, callback

    def on_write_training_summary(
        self,
        samples: int,
        updates: int,
        summaries: int,
        aggregate_loss: float,
        aggregate_metric: float,
        elapsed_milliseconds: int,
    ) -> None:
        Terminal.erase()
        self._callback(summaries - 1, aggregate_loss, aggregate_metric, samples)
