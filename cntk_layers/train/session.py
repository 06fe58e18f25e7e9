"""`TrainingSession`: the training loop, with progress, checkpoints, cross-validation and a final test."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from cntk_layers.formats.models import attribute_errors_to_file, encode_model
from cntk_layers.graph.device import DeviceDescriptor
from cntk_layers.learners.schedules import ScheduleLike
from cntk_layers.logging import History
from cntk_layers.logging.bar import default_writers
from cntk_layers.readers import MinibatchSource
from cntk_layers.readers.base import Minibatch
from cntk_layers.train.checkpoints import find_last_numbered_checkpoint, has_checkpoint
from cntk_layers.train.configs import (
    CheckpointConfig,
    CrossValidationConfig,
    DataUnit,
    Frequency,
    Period,
    TestConfig,
    minibatch_size_schedule,
    parse_frequency,
)
from cntk_layers.train.distributed.workers import CollectiveTag
from cntk_layers.train.divergence import FinitenessCheck
from cntk_layers.train.evaluator import Evaluator, TestResult, run_test_pass
from cntk_layers.train.slicing import truncate_minibatch
from cntk_layers.train.sources import BoundSource, DataLike, InputMap, bind_source
from cntk_layers.train.trainer import Trainer

__all__ = [
    "CheckpointConfig",
    "CrossValidationConfig",
    "DataUnit",
    "TestConfig",
    "TrainingSession",
    "minibatch_size_schedule",
    "training_session",
]

# Keys in a checkpoint's external state.
_SOURCE_KEY = "TrainingMinibatchSource"
_PENDING_VALIDATION_KEY = "CrossValidationDue"
_CONTINUATIONS_KEY = "TruncatedSequences"


@dataclasses.dataclass
class _Trigger:
    """Determines when a periodic action is due."""

    period: Period
    trainer: Trainer

    def __post_init__(self) -> None:
        self._last_count = self.trainer.total_number_of_units_seen(self.period.unit)

    def poll_index(self, is_end: bool) -> int | None:
        """Return the index of the period that has just ended, if any. With `is_end`, a partial period counts too."""
        length, count = self.period.length, self.trainer.total_number_of_units_seen(self.period.unit)
        if not length or (count == self._last_count if is_end else count // length == self._last_count // length):
            return None
        index, self._last_count = self._last_count // length, count
        return index


class _SavedCheckpoint(NamedTuple):
    sample_count: int
    path: Path | None


class TrainingSession:
    """Runs a trainer over a data set, with progress reports, checkpoints and tests.

    Args:
        trainer: The trainer whose steps it runs.
        mb_source: A minibatch source, or a tuple of arrays in the order of the criterion's arguments.
        mb_size: The number of samples in a minibatch, or a `minibatch_size_schedule`.
        model_inputs_to_streams: The stream of `mb_source` that feeds each input. None for arrays.
        max_samples: The trainer's sample count at which training ends. By default, it ends with the data.
        progress_frequency: The interval between epoch summaries: a number of samples, or (number, `DataUnit`).
        checkpoint_config: When and where to save checkpoints.
        cv_config: When and on which data to cross-validate.
        test_config: The data for a final test.
    """

    def __init__(
        self,
        trainer: Trainer,
        mb_source: DataLike | BoundSource,
        mb_size: ScheduleLike,
        model_inputs_to_streams: InputMap | None,
        max_samples: int | None = None,
        progress_frequency: Frequency = None,
        checkpoint_config: CheckpointConfig | None = None,
        cv_config: CrossValidationConfig | None = None,
        test_config: TestConfig | None = None,
    ) -> None:
        if not isinstance(trainer, Trainer):
            raise ValueError(f"a training session needs a Trainer, got {trainer!r}")
        if max_samples is not None and max_samples < 1:
            raise ValueError(f"max_samples is at least 1, or None for no limit, got {max_samples}")
        if not isinstance(mb_source, BoundSource):
            mb_source = bind_source(mb_source, trainer._arguments, model_inputs_to_streams)
        self._trainer, self._group, self._bound_source = trainer, trainer._group, mb_source
        self._size_schedule = minibatch_size_schedule(mb_size)
        max_samples = max_samples or mb_source.count_sweep_samples(trainer.loss_function.output)
        self._max_samples = int(min(max_samples or sys.maxsize, sys.maxsize))
        self._progress_period = parse_frequency(progress_frequency)
        self._checkpoint_config = checkpoint_config or CheckpointConfig(None)
        self._cv_config = cv_config or CrossValidationConfig()
        self._run_validation_pass = self._make_test_function(self._cv_config.test_config, self._cv_config.max_samples)
        self._run_final_test = self._make_test_function(test_config or TestConfig(), None)
        #: The result of the final test, once it has run.
        self.test_score: TestResult | None = None

    def _make_test_function(
        self, config: TestConfig, max_samples: int | None
    ) -> Callable[[DeviceDescriptor | None], TestResult] | None:
        """Bind the test data now, so that an invalid configuration raises before training starts."""
        if config.source is None:
            return None
        trainer, criterion = self._trainer, config.criterion
        arguments = trainer._arguments if criterion is None else criterion.arguments
        metric = (trainer.evaluation_function or trainer.loss_function) if criterion is None else criterion.outputs[-1]
        source = bind_source(config.source, arguments, config.input_map, self._bound_source.input_map)
        evaluator = Evaluator(metric)
        evaluator._writers = trainer._writers
        return lambda device: run_test_pass(evaluator, source, config.size_schedule, self._group, max_samples, device)

    def on_cross_validation_end(self, index: int, average_error: float, num_samples: int, num_minibatches: int) -> bool:
        """Called after each cross-validation. A subclass may override it.

        Args:
            index: The index of the validation, from 0.
            average_error: The metric's mean.
            num_samples: The number of samples that were tested.
            num_minibatches: The number of minibatches that were tested.

        Returns:
            Whether to continue training. By default, the result of the configuration's callback.
        """
        callback = self._cv_config.callback
        return callback(index, average_error, num_samples, num_minibatches) if callback else True

    def train(self, device: DeviceDescriptor | None = None) -> History:
        """Run the session.

        Args:
            device: The device to run on. The default is `use_default_device()`.

        Returns:
            The loss and the metric of each minibatch. Its `plot()` draws them.
        """
        trainer, config, history = self._trainer, self._checkpoint_config, History()
        self._last_finite_path = config.path if config.path and has_checkpoint(config.path) else None
        restored_state = self._restore_checkpoint(config.path) if config.restore and config.path else {}
        if config.period.length:
            # Raises now, rather than at the first checkpoint, if the graph cannot be saved.
            encode_model(trainer._checkpoint_function)
            self._finiteness_check = FinitenessCheck(trainer._checkpoint_function)
        session_writers = [history, *([] if self._group.rank else default_writers(trainer._writers))]
        trainer._writers += session_writers
        try:
            for writer in trainer._writers:
                writer.on_session_start(self._count_remaining_samples(), self._count_remaining_epochs())
            self._run_loop(restored_state.get(_PENDING_VALIDATION_KEY), device)
            self.test_score = self._run_final_test(device) if self._run_final_test else None
        finally:
            for writer in trainer._writers:
                writer.on_session_end()
            trainer._writers[:] = [writer for writer in trainer._writers if writer not in session_writers]
        return history

    def _count_remaining_samples(self) -> int | None:
        if self._max_samples == sys.maxsize:
            return None
        return max(self._max_samples - self._trainer.total_number_of_samples_seen, 0)

    def _count_remaining_epochs(self) -> int | None:
        length, unit = self._progress_period
        if self._max_samples == sys.maxsize or not length or unit is not DataUnit.sample:
            return None
        return max(-(-self._max_samples // length) - self._trainer.total_number_of_samples_seen // length, 0)

    def _run_loop(self, pending_validation_index: int | None, device: DeviceDescriptor | None) -> None:
        trainer, config = self._trainer, self._checkpoint_config
        periods = config.period, self._progress_period, self._cv_config.period
        self._triggers = [_Trigger(period, trainer) for period in periods]
        self._last_checkpoint = _SavedCheckpoint(trainer.total_number_of_samples_seen, config.path)
        should_continue = pending_validation_index is None or self._cross_validate(pending_validation_index, device)
        # A worker that has finished contributes empty minibatches until all have.
        while trainer.train_minibatch(self._read_minibatch(device) if should_continue else {}, device=device):
            should_continue &= self._run_due_actions(False, device)
        self._run_due_actions(True, device)
        if config.period.length and self._last_checkpoint != (trainer.total_number_of_samples_seen, config.path):
            self._save_checkpoint(None)

    def _read_minibatch(self, device: DeviceDescriptor | None) -> Minibatch:
        sample_count, learners = self._trainer.total_number_of_samples_seen, self._trainer._distributed_learners
        if sample_count >= self._max_samples:
            return {}
        size, worker_count, rank = int(self._size_schedule[sample_count]), 1, 0
        if learners and all(learner.is_parallel for learner in learners):
            size, worker_count, rank = size * learners[0].minibatch_scale, self._group.size, self._group.rank
        remaining_count = self._max_samples - sample_count
        if remaining_count >= size or not self._loss_counts_sequences():
            return self._bound_source.read_minibatch(min(size, remaining_count), worker_count, rank, device)
        # Requesting `remaining_count` time steps would end training with ever smaller minibatches and noisy updates.
        minibatch = self._bound_source.read_minibatch(size, worker_count, rank, device)
        return truncate_minibatch(minibatch, len(range(rank, remaining_count, worker_count)))

    def _loss_counts_sequences(self) -> bool:
        """Whether the loss has a sample for each sequence, while the source counts time steps."""
        trainer, streams = self._trainer, self._bound_source.source.stream_infos()
        has_sequences = any(argument.has_sequence_axis() for argument in trainer._arguments)
        counts_time_steps = has_sequences and not any(stream.defines_mb_size for stream in streams)
        return counts_time_steps and len(trainer._criteria[0].dynamic_axes) == 1

    def _run_due_actions(self, is_end: bool, device: DeviceDescriptor | None) -> bool:
        """Save, summarize and cross-validate where due. Return whether training should continue."""
        checkpoint_index, summary_index, validation_index = (each.poll_index(is_end) for each in self._triggers)
        is_overridden = type(self).on_cross_validation_end is not TrainingSession.on_cross_validation_end
        calls_back = validation_index is not None and (self._cv_config.callback or is_overridden)
        # As in CNTK, the checkpoint precedes the callback. Since that may change the rate, a second one follows it.
        if checkpoint_index is not None:
            self._save_checkpoint(checkpoint_index, validation_index if calls_back else None)
        if summary_index is not None:
            self._trainer.summarize_training_progress()
        should_continue = validation_index is None or self._cross_validate(validation_index, device)
        if checkpoint_index is not None and calls_back:
            self._save_checkpoint(checkpoint_index)
        return should_continue

    def _cross_validate(self, index: int, device: DeviceDescriptor | None) -> bool:
        result = self._run_validation_pass(device) if self._run_validation_pass else TestResult(0.0, 0, 0)
        should_continue = self.on_cross_validation_end(index, *result)
        return should_continue is None or bool(should_continue)

    def _save_checkpoint(self, index: int | None, pending_validation_index: int | None = None) -> None:
        config, source = self._checkpoint_config, self._bound_source.source
        path = Path(f"{config.path}{index if config.preserve_all and index is not None else ''}")
        # This applies the outstanding updates of distributed learners.
        self._group.rendezvous(CollectiveTag.checkpoint)
        self._finiteness_check.raise_if_diverged(self._last_finite_path)
        state: dict[str, object] = {_SOURCE_KEY: source.get_checkpoint_state()}
        if pending_validation_index is not None:
            state[_PENDING_VALIDATION_KEY] = pending_validation_index
        if isinstance(source, MinibatchSource) and (continuations := source._continuations()):
            state[_CONTINUATIONS_KEY] = {"workers": self._group.size, "previous": continuations}
        self._trainer.save_checkpoint(path, state)
        self._last_finite_path = path
        self._last_checkpoint = _SavedCheckpoint(self._trainer.total_number_of_samples_seen, path)

    def _restore_checkpoint(self, path: Path) -> Mapping[str, Any]:
        """Restore the latest checkpoint, if there is one, and return its external state."""
        numbered_path = find_last_numbered_checkpoint(path) if self._checkpoint_config.preserve_all else None
        paths = [each for each in (path, numbered_path) if each and has_checkpoint(each)]
        latest = max(map(self._trainer._prepare_restore, paths), key=lambda each: each.sample_count, default=None)
        sample_counts = self._group.rendezvous(CollectiveTag.restore, [latest.sample_count if latest else 0])[:, 0]
        if len(set(sample_counts)) > 1:
            raise RuntimeError(f"the workers find different checkpoints at '{path}'; use a directory that all can read")
        if latest is None:
            return {}
        print(f"Restoring training session from the checkpoint '{latest.path}'", file=sys.stderr)
        source, state = self._bound_source.source, latest.external_state
        with attribute_errors_to_file(latest.path):
            if _SOURCE_KEY in state:
                source.restore_from_checkpoint(state[_SOURCE_KEY])
            # With another worker count, truncated sequences restart: their carried state is on another worker.
            continuations = state.get(_CONTINUATIONS_KEY, {})
            if isinstance(source, MinibatchSource) and continuations.get("workers") == self._group.size:
                source._continue_from(continuations["previous"])
        latest.restore_trainer()
        self._last_finite_path = latest.path
        return state


def training_session(
    trainer: Trainer,
    mb_source: DataLike,
    mb_size: ScheduleLike,
    model_inputs_to_streams: InputMap | None,
    progress_frequency: Frequency = None,
    max_samples: int | None = None,
    checkpoint_config: CheckpointConfig | None = None,
    cv_config: CrossValidationConfig | None = None,
    test_config: TestConfig | None = None,
) -> TrainingSession:
    """Create a session, which runs a trainer over a data set with progress reports, checkpoints and tests.

    Args:
        trainer: The trainer whose steps it runs.
        mb_source: A minibatch source, or a tuple of arrays in the order of the criterion's arguments.
        mb_size: The number of samples in a minibatch, or a `minibatch_size_schedule`.
        model_inputs_to_streams: The stream of `mb_source` that feeds each input. None for arrays.
        max_samples: The trainer's sample count at which training ends. By default, it ends with the data.
        progress_frequency: The interval between epoch summaries: a number of samples, or (number, `DataUnit`).
        checkpoint_config: When and where to save checkpoints.
        cv_config: When and on which data to cross-validate.
        test_config: The data for a final test.

    Returns:
        The session. Call its `train()` to run it.
    """
    configs = checkpoint_config, cv_config, test_config
    return TrainingSession(
        trainer, mb_source, mb_size, model_inputs_to_streams, max_samples, progress_frequency, *configs
    )
