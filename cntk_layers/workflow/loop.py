"""`FitLoop`: epochs, validation, callbacks, progress and backups."""

from __future__ import annotations

import dataclasses
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cntk_layers.formats.models import attribute_errors_to_file
from cntk_layers.graph.function import Function
from cntk_layers.logging import ProgressWriter
from cntk_layers.logging.screens import Terminal
from cntk_layers.train.checkpoints import get_state_path, has_checkpoint
from cntk_layers.train.distributed.workers import CollectiveTag, get_job_group, get_local_group
from cntk_layers.workflow.batch_stream import BatchStream
from cntk_layers.workflow.batching import select_shard
from cntk_layers.workflow.callbacks import BackupAndRestore, Callback, Logs
from cntk_layers.workflow.fields import Examples
from cntk_layers.workflow.history import VALIDATION_PREFIX, FitHistory
from cntk_layers.workflow.scoring import Scorer
from cntk_layers.workflow.stepping import ScoringTrainer


class EpochPlan(NamedTuple):
    #: The indices of the epochs to run.
    epochs: range
    steps_per_epoch: int | None
    validation_freq: int
    prints_scores: bool


@dataclasses.dataclass
class FitLoop:
    model: Function
    stepper: ScoringTrainer
    stream: BatchStream
    validator: Scorer | None
    callbacks: Sequence[Callback]
    writers: Sequence[ProgressWriter]
    plan: EpochPlan

    def __post_init__(self) -> None:
        backups = [callback for callback in self.callbacks if isinstance(callback, BackupAndRestore)]
        if len(backups) > 1:
            raise ValueError(f"callbacks may hold one BackupAndRestore, got {len(backups)}")
        self._backup = backups[0] if backups else None
        self._group, self._history = get_job_group(), FitHistory()
        self._epoch, self._step = self.plan.epochs.start, 0
        self._logs: Logs = {}
        # Reading the logs of a batch waits for the device, so it is only done for callbacks that use them.
        self._batch_end_callbacks = [
            each for each in self.callbacks if type(each).on_train_batch_end is not Callback.on_train_batch_end
        ]

    def run(self) -> FitHistory:
        self._begin_training()
        batches = iter(self.stream)
        try:
            for writer in self.writers:
                writer.on_session_start(None, max(self.plan.epochs.stop - self._epoch, 0))
            while self._epoch < self.plan.epochs.stop and not self._should_stop():
                self._run_epoch(batches)
        finally:
            for writer in self.writers:
                writer.on_session_end()
        for callback in self.callbacks:
            callback.on_train_end(self._logs)
        self._delete_backup()
        return self._history

    def _begin_training(self) -> None:
        self.model.stop_training = False
        validation_names = [VALIDATION_PREFIX + name for name in self.validator.score_names] if self.validator else []
        for callback in self.callbacks:
            callback.model, callback.learners = self.model, self.stepper.trainer.parameter_learners
            callback.score_names = [*self.stepper.score_names, *validation_names]
            callback.on_train_begin({})
        self._restore_backup()

    def _should_stop(self) -> bool:
        """Whether a callback on any worker has requested it."""
        return bool(self._group.rendezvous(CollectiveTag.barrier, [self.model.stop_training]).any())

    def _run_epoch(self, batches: Iterator[tuple[Examples, bool]]) -> None:
        epoch, start_time = self._epoch, time.perf_counter()
        for callback in self.callbacks if not self._step else ():
            callback.on_epoch_begin(epoch, {})
        self._train_batches(batches)
        logs = self._logs = self._compute_epoch_scores()
        if self.plan.prints_scores:
            Terminal.erase()
            scores = ", ".join(f"{name} {score:.4g}" for name, score in logs.items())
            seconds = time.perf_counter() - start_time
            print(f"Epoch {epoch + 1}/{self.plan.epochs.stop}: {scores} ({seconds:.1f} s)", flush=True)
        for callback in self.callbacks:
            callback.on_epoch_end(epoch, logs)
        self._history.add_epoch(epoch, logs)
        self._epoch, self._step = epoch + 1, 0
        self._save_backup()

    def _train_batches(self, batches: Iterator[tuple[Examples, bool]]) -> None:
        step_count, backup_interval = self.plan.steps_per_epoch, self._backup and self._backup.batch_interval
        for examples, is_sweep_end in batches:
            is_epoch_end = self._step + 1 == step_count if step_count else is_sweep_end
            for callback in self.callbacks:
                callback.on_train_batch_begin(self._step, {})
            self.stepper.train_batch(select_shard(examples, self._group), is_epoch_end)
            if self._batch_end_callbacks:
                logs = self.stepper.read_accumulator().compute_scores(get_local_group())
                for callback in self._batch_end_callbacks:
                    callback.on_train_batch_end(self._step, logs)
            self._step += 1
            if is_epoch_end or (self._batch_end_callbacks and self._should_stop()):
                return
            if backup_interval and not self._step % backup_interval:
                self._save_backup()

    def _compute_epoch_scores(self) -> Logs:
        accumulator = self.stepper.read_accumulator()
        logs = accumulator.compute_scores(self._group)
        accumulator.statistics = {}
        self.stepper.trainer.summarize_training_progress()
        if self.validator and not (self._epoch + 1) % self.plan.validation_freq:
            for name, score in self.validator.compute_scores(self._group).items():
                logs[VALIDATION_PREFIX + name] = score
                for writer in self.writers:
                    writer.write(VALIDATION_PREFIX + name, score)
        return logs

    def _save_backup(self) -> None:
        if not self._backup:
            return
        state = {
            "epoch": self._epoch,
            "step": self._step,
            "worker_count": self._group.size,
            "stop_training": bool(self.model.stop_training),
            "logs": self._logs,
            "stream": self.stream.get_state(),
            "statistics": self.stepper.read_accumulator().statistics,
            "history": dataclasses.asdict(self._history),
            "callbacks": [callback.get_state() for callback in self.callbacks],
            "update_scales": [[bool(p.trainable), float(p.learning_rate_scale)] for p in self.model.parameters],
        }
        self.stepper.trainer.save_checkpoint(self._backup.path, {"fit": state})

    def _restore_backup(self) -> None:
        if not self._backup:
            return
        path = self._backup.path
        found_flags = self._group.rendezvous(CollectiveTag.restore, [has_checkpoint(path)])[:, 0]
        if not found_flags.any():
            return
        if not found_flags.all():
            raise RuntimeError(f"only some workers find the backup '{path}'; use a directory that all can read")
        prepared = self.stepper.trainer._prepare_restore(path)
        with attribute_errors_to_file(path):
            state = prepared.external_state["fit"]
            self._check_backup(state)
            self.stream.restore_state(state["stream"])
        prepared.restore_trainer()
        self._epoch, self._step, self._logs = state["epoch"], state["step"], state["logs"]
        self.model.stop_training, self._history = state["stop_training"], FitHistory(**state["history"])
        self.stepper.read_accumulator().statistics = state["statistics"]
        for callback, callback_state in zip(self.callbacks, state["callbacks"], strict=True):
            callback.restore_state(callback_state)
        for parameter, scales in zip(self.model.parameters, state["update_scales"], strict=True):
            parameter.trainable, parameter.learning_rate_scale = scales
        if self.plan.prints_scores:
            print(f"Resuming from '{path}' at epoch {self._epoch + 1}, batch {self._step + 1}", file=sys.stderr)

    def _check_backup(self, state: dict[str, Any]) -> None:
        if len(state["callbacks"]) != len(self.callbacks):
            raise ValueError(f"it was saved with {len(state['callbacks'])} callbacks, not {len(self.callbacks)}")
        if state["step"] and state["worker_count"] != self._group.size:
            raise ValueError(f"it was saved within an epoch, so it needs its {state['worker_count']} workers")

    def _delete_backup(self) -> None:
        if self._backup and self._backup.delete_checkpoint:
            if not self._group.rank:
                self._backup.path.unlink(missing_ok=True)
                get_state_path(self._backup.path).unlink(missing_ok=True)
            self._group.rendezvous(CollectiveTag.barrier)
