"""Callbacks for `Function.fit`, with the names and arguments of Keras."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from cntk_layers.graph.function import Function, as_composite
from cntk_layers.graph.variable import StoredVariable
from cntk_layers.learners import Learner
from cntk_layers.readers.base import check_integer
from cntk_layers.train.distributed.workers import get_job_group

__all__ = ["BackupAndRestore", "Callback", "EarlyStopping", "ModelCheckpoint", "ReduceLROnPlateau"]

type Logs = dict[str, float]
type Mode = Literal["auto", "min", "max"]

_MINIMIZED_NAMES = re.compile("loss|error|entropy|perplexity|distance|mae|mse")
_MAXIMIZED_NAMES = re.compile("acc|precision|recall|f1|auc")


class Callback:
    """The base class. Override the `on_...` methods, and set `self.model.stop_training = True` to stop.

    `logs` has the loss and the metrics by name, and after an epoch also the validation scores, as `val_loss` and so on.
    """

    #: `fit` sets these before `on_train_begin`.
    model: Function
    learners: Sequence[Learner]
    score_names: Sequence[str]

    def on_train_begin(self, logs: Logs) -> None:
        """Called before the first epoch, and before a backup is restored.

        Args:
            logs: An empty dict.
        """

    def on_train_end(self, logs: Logs) -> None:
        """Called after the last epoch, unless training has raised an exception.

        Args:
            logs: The scores of the last epoch.
        """

    def on_epoch_begin(self, epoch: int, logs: Logs) -> None:
        """Called before each epoch.

        Args:
            epoch: The index of the epoch, from 0.
            logs: An empty dict.
        """

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        """Called after each epoch and its validation.

        Args:
            epoch: The index of the epoch, from 0.
            logs: The scores of the epoch. Entries that the callback adds appear in the history.
        """

    def on_train_batch_begin(self, batch: int, logs: Logs) -> None:
        """Called before each training batch.

        Args:
            batch: The index of the batch in its epoch, from 0.
            logs: An empty dict.
        """

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        """Called after each training batch. Overriding it makes each step wait for the device.

        Args:
            batch: The index of the batch in its epoch, from 0.
            logs: This worker's scores for the epoch so far.
        """

    def get_state(self) -> dict[str, Any]:
        """Return what a backup should store: a dict of numbers, strings, arrays, lists and dicts."""
        return {}

    def restore_state(self, state: Mapping[str, Any]) -> None:
        """Restore the callback from a backup. The default sets an attribute for each entry.

        Args:
            state: A result of `get_state`.
        """
        vars(self).update(state)


class _MonitoringCallback(Callback):
    """Tracks the best value of one score."""

    def __init__(self, monitor: str, mode: Mode, min_delta: float, verbose: int) -> None:
        if mode not in ("auto", "min", "max"):
            raise ValueError(f"mode is 'auto', 'min' or 'max', got {mode!r}")
        if mode == "auto" and not (_MINIMIZED_NAMES.search(monitor) or _MAXIMIZED_NAMES.search(monitor)):
            raise ValueError(f"it is unknown whether a higher '{monitor}' is better; pass mode='min' or mode='max'")
        self.monitor, self.min_delta, self.verbose = monitor, abs(min_delta), verbose
        self._sign = 1 if mode == "min" or (mode == "auto" and _MINIMIZED_NAMES.search(monitor)) else -1
        self.best = self._sign * math.inf

    def _read_score(self, logs: Logs) -> float | None:
        """Return None after an epoch without validation."""
        if self.monitor not in logs and self.monitor not in self.score_names:
            hint = "; pass validation_data or validation_split" if "val_loss" not in self.score_names else ""
            raise ValueError(f"{type(self).__name__} monitors '{self.monitor}', but the scores are {list(logs)}{hint}")
        return logs.get(self.monitor)

    def _is_better(self, score: float, reference: float) -> bool:
        return self._sign * score < self._sign * reference - self.min_delta

    def _report(self, epoch: int, message: str) -> None:
        if self.verbose and not get_job_group().rank:
            print(f"Epoch {epoch + 1}: {message}")


class EarlyStopping(_MonitoringCallback):
    """Stops training when a score has stopped improving.

    Args:
        monitor: The name of the score.
        min_delta: The smallest change that counts as an improvement.
        patience: The number of epochs without improvement after which training stops.
        verbose: With 1, it prints when it stops.
        mode: Whether to minimize or maximize the score. "auto" infers that from its name.
        baseline: Only a score that is better than this resets the count of epochs.
        restore_best_weights: Whether training ends with the best epoch's parameters and normalization statistics.
        start_from_epoch: The number of initial epochs to ignore.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        min_delta: float = 0.0,
        patience: int = 0,
        verbose: int = 0,
        mode: Mode = "auto",
        baseline: float | None = None,
        restore_best_weights: bool = False,
        start_from_epoch: int = 0,
    ) -> None:
        super().__init__(monitor, mode, min_delta, verbose)
        self.patience, self.baseline = check_integer("patience", patience, 0), baseline
        self.restore_best_weights, self.start_from_epoch = restore_best_weights, start_from_epoch

    def on_train_begin(self, logs: Logs) -> None:
        self.best, self.wait, self.best_epoch, self.stopped_epoch = self._sign * math.inf, 0, 0, 0
        self.best_weights: list[np.ndarray] = []

    def _list_weights(self) -> list[StoredVariable]:
        model = as_composite(self.model)
        return [*model.parameters, *(each for each in model.constants if each._literal is None)]

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        score = self._read_score(logs)
        if score is None or epoch < self.start_from_epoch:
            return
        self.wait += 1
        if self._is_better(score, self.best):
            self.best, self.best_epoch = score, epoch
            self.best_weights = [each.value for each in self._list_weights()] if self.restore_best_weights else []
            if self.baseline is None or self._is_better(score, self.baseline):
                self.wait = 0
        elif self.wait >= self.patience and epoch > 0:
            self.model.stop_training, self.stopped_epoch = True, epoch
            self._report(epoch, f"early stopping; the best {self.monitor} was in epoch {self.best_epoch + 1}")

    def on_train_end(self, logs: Logs) -> None:
        for variable, value in zip(self._list_weights(), self.best_weights, strict=bool(self.best_weights)):
            variable.value = value

    def get_state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("best", "wait", "best_epoch", "stopped_epoch", "best_weights")}


class ModelCheckpoint(_MonitoringCallback):
    """Saves the model after each epoch, for `C.load_model`. To resume training, use `BackupAndRestore`.

    Args:
        filepath: The path, which may have fields such as `{epoch:02d}` (from 1) and `{val_loss:.2f}`.
        monitor: The name of the score for `save_best_only`.
        verbose: With 1, it prints each path.
        save_best_only: Whether to save only when the score is the best so far.
        mode: Whether to minimize or maximize the score. "auto" infers that from its name.
    """

    def __init__(
        self,
        filepath: str | os.PathLike[str],
        monitor: str = "val_loss",
        verbose: int = 0,
        save_best_only: bool = False,
        *,
        mode: Mode = "auto",
    ) -> None:
        super().__init__(monitor, mode, 0.0, verbose)
        self.filepath, self.save_best_only = os.fspath(filepath), save_best_only

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        if self.save_best_only:
            score = self._read_score(logs)
            if score is None or not self._is_better(score, self.best):
                return
            self.best = score
        try:
            path = Path(self.filepath.format(epoch=epoch + 1, **logs))
        except KeyError as error:
            raise ValueError(f"filepath has the field {error}, but the fields are {['epoch', *logs]}") from None
        if not get_job_group().rank:
            path.parent.mkdir(parents=True, exist_ok=True)
            self.model.save(path)
            self._report(epoch, f"saved the model to {path}")

    def get_state(self) -> dict[str, Any]:
        return {"best": self.best}


class ReduceLROnPlateau(_MonitoringCallback):
    """Lowers the learning rate when a score has stopped improving, and logs the rate as `learning_rate`.

    The new rate replaces a learner's schedule. An optax optimizer hides its rate, so there the rate is a factor on its
    updates, which starts at 1.

    Args:
        monitor: The name of the score.
        factor: Multiplies the rate.
        patience: The number of epochs without improvement after which the rate is lowered.
        verbose: With 1, it prints each new rate.
        mode: Whether to minimize or maximize the score. "auto" infers that from its name.
        min_delta: The smallest change that counts as an improvement.
        cooldown: The number of epochs to skip after lowering the rate.
        min_lr: The lower bound of the rate.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        factor: float = 0.1,
        patience: int = 10,
        verbose: int = 0,
        mode: Mode = "auto",
        min_delta: float = 1e-4,
        cooldown: int = 0,
        min_lr: float = 0.0,
    ) -> None:
        super().__init__(monitor, mode, min_delta, verbose)
        if not 0 < factor < 1:
            raise ValueError(f"factor is above 0 and below 1, got {factor}")
        self.factor, self.min_lr = factor, min_lr
        self.patience, self.cooldown = check_integer("patience", patience, 0), check_integer("cooldown", cooldown, 0)

    def on_train_begin(self, logs: Logs) -> None:
        self.best, self.wait, self.cooldown_counter = self._sign * math.inf, 0, 0

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        score = self._read_score(logs)
        logs["learning_rate"] = self.learners[0].learning_rate()
        if score is None:
            return
        self.cooldown_counter = max(self.cooldown_counter - 1, 0)
        if self._is_better(score, self.best):
            self.best, self.wait = score, 0
        elif not self.cooldown_counter:
            self.wait += 1
            if self.wait >= self.patience:
                self._reduce_rates(epoch)

    def _reduce_rates(self, epoch: int) -> None:
        for learner in self.learners:
            if learner.learning_rate() > self.min_lr:
                learner.reset_learning_rate(max(learner.learning_rate() * self.factor, self.min_lr))
                self.wait, self.cooldown_counter = 0, self.cooldown
                self._report(epoch, f"reduced the learning rate to {learner.learning_rate():.4g}")

    def get_state(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("best", "wait", "cooldown_counter")}


class BackupAndRestore(Callback):
    """Saves the whole state of training, so that the same call of `fit` resumes where it was interrupted.

    Args:
        backup_dir: The directory of the backup. Give each run its own, which all its workers can read.
        save_freq: "epoch", or a number of batches after which to save as well.
        delete_checkpoint: Whether to delete the backup when training has finished.
    """

    def __init__(
        self,
        backup_dir: str | os.PathLike[str],
        save_freq: Literal["epoch"] | int = "epoch",
        delete_checkpoint: bool = True,
    ) -> None:
        self.path, self.delete_checkpoint = Path(backup_dir, "backup"), delete_checkpoint
        self.batch_interval = None if save_freq == "epoch" else check_integer("save_freq", save_freq, 1)
