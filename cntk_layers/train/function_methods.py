"""`Function.train` and `Function.test`: a whole session in one call."""

from __future__ import annotations

from collections.abc import Sequence

from cntk_layers.graph.function import Function, attach_method
from cntk_layers.graph.record import Record
from cntk_layers.learners.schedules import ScheduleLike
from cntk_layers.logging import ProgressWriter
from cntk_layers.logging.writer import mean, mean_between
from cntk_layers.readers import StreamInformation
from cntk_layers.train.configs import (
    CheckpointConfig,
    CrossValidationConfig,
    Frequency,
    TestConfig,
    minibatch_size_schedule,
    parse_frequency,
)
from cntk_layers.train.distributed.workers import get_local_group
from cntk_layers.train.evaluator import Evaluator, ProgressWriters, run_test_pass, to_list
from cntk_layers.train.session import TrainingSession
from cntk_layers.train.sources import BoundSource, DataLike, InputMap, bind_source
from cntk_layers.train.trainer import LearnersLike, Trainer

type Callback = ProgressWriter | CheckpointConfig | CrossValidationConfig | TestConfig
type Streams = StreamInformation | Sequence[StreamInformation] | None
#: A cumulative sum at the previous update and at this one.
type _Interval = tuple[float, float]


class _ProgressRecorder(ProgressWriter):
    """Records what a progress printer would print."""

    def __init__(self, frequency: int | None) -> None:
        super().__init__(frequency)
        self.updates: list[Record] = []
        self.summaries: list[Record] = []

    def on_write_training_update(
        self, samples: _Interval, updates: _Interval, aggregate_loss: _Interval, aggregate_metric: _Interval
    ) -> None:
        loss, metric = mean_between(aggregate_loss, samples), mean_between(aggregate_metric, samples)
        self.updates.append(Record(loss=loss, metric=metric, samples=samples[1] - samples[0]))

    def on_write_training_summary(
        self,
        samples: int,
        updates: int,
        summaries: int,
        aggregate_loss: float,
        aggregate_metric: float,
        elapsed_milliseconds: int,
    ) -> None:
        loss, metric = mean(aggregate_loss, samples), mean(aggregate_metric, samples)
        self.summaries.append(Record(loss=loss, metric=metric, samples=samples))


def _bind_streams(criterion: Function, data: DataLike, streams: Streams, input_map: InputMap | None) -> BoundSource:
    if streams is not None:
        if input_map:
            raise ValueError("give streams or model_inputs_to_streams, not both")
        input_map = criterion.argument_map(*to_list(streams))
    return bind_source(data, criterion.arguments, input_map)


def _check_callbacks(callbacks: Sequence[Callback | None]) -> None:
    for callback in callbacks:
        if callback is not None and not isinstance(
            callback, (ProgressWriter, CheckpointConfig, CrossValidationConfig, TestConfig)
        ):
            raise ValueError(
                "callbacks holds progress writers and at most one each of CheckpointConfig, CrossValidationConfig, "
                f"TestConfig; got {callback!r}"
            )


def _find_config[Config](callbacks: Sequence[object], config_type: type[Config]) -> Config | None:
    configs = [callback for callback in callbacks if isinstance(callback, config_type)]
    if len(configs) > 1:
        raise ValueError(f"callbacks may hold one {config_type.__name__}, got {len(configs)}")
    return configs[0] if configs else None


@attach_method
def train(
    self: Function,
    minibatch_source: DataLike,
    minibatch_size: ScheduleLike = 32,
    streams: Streams = None,
    model_inputs_to_streams: InputMap | None = None,
    parameter_learners: LearnersLike = (),
    callbacks: Callback | Sequence[Callback] | None = (),
    progress_frequency: Frequency = None,
    max_epochs: int | None = None,
    epoch_size: int | None = None,
    max_samples: int | None = None,
) -> Record:
    """Minimize this criterion, whose outputs are a loss or (loss, metric). Unlike `fit`, it does not shuffle arrays.

    Args:
        minibatch_source: A minibatch source, or a tuple of arrays in the order of the arguments.
        minibatch_size: The number of samples in a minibatch, or a `minibatch_size_schedule`.
        streams: The source's streams, in the order of the arguments.
        model_inputs_to_streams: Instead of `streams`, the stream that feeds each input.
        parameter_learners: One or more learners, or an optax optimizer.
        callbacks: Progress writers, and at most one each of `CheckpointConfig`, `CrossValidationConfig` and
            `TestConfig`.
        progress_frequency: The interval between summaries: a number of samples, or (number, `DataUnit`). The default is
            an epoch.
        max_epochs: The number of epochs. The default is 1.
        epoch_size: The number of samples in an epoch. For arrays, the default is all of them.
        max_samples: Instead of `max_epochs`, the number of samples to train on.

    Returns:
        A record with `epoch_summaries` and `updates`, each a list of records with `loss`, `metric` and `samples`;
        `test_summary`, if there was a test; and `history` and its `plot`.

    Example:
        >>> x, w = C.input_variable(1), C.parameter(1)
        >>> result = C.square(w - x).train(np.ones((8, 1)), 4, parameter_learners=[C.sgd([w], 0.5)], max_epochs=2)
        >>> [epoch.loss for epoch in result.epoch_summaries]
        [0.5, 0.0]
    """
    bound_source = _bind_streams(self, minibatch_source, streams, model_inputs_to_streams)
    epoch_size = epoch_size or bound_source.count_sweep_samples(self.outputs[0])
    if max_samples is not None and max_epochs is not None:
        raise ValueError("give max_epochs or max_samples, not both")
    if max_samples is None and epoch_size is not None:
        max_samples = int(epoch_size * (1 if max_epochs is None else max_epochs))
    elif max_samples is None and (max_epochs is not None or bound_source.source.is_infinite()):
        raise ValueError("with a minibatch source, give the samples of an epoch as epoch_size, or give max_samples")
    size_schedule, period = minibatch_size_schedule(minibatch_size), parse_frequency(progress_frequency or epoch_size)
    callback_list: list[Callback] = to_list(callbacks)
    _check_callbacks(callback_list)
    writers = [callback for callback in callback_list if isinstance(callback, ProgressWriter)]
    recorder = _ProgressRecorder(
        getattr(writers[0], "freq", None) if writers else period.length // int(size_schedule[0])
    )
    trainer = Trainer(None, self, parameter_learners, [*writers, recorder])
    session = TrainingSession(
        trainer,
        bound_source,
        size_schedule,
        None,
        max_samples,
        period,
        _find_config(callback_list, CheckpointConfig),
        _find_config(callback_list, CrossValidationConfig),
        _find_config(callback_list, TestConfig),
    )
    history = session.train()
    result = Record(updates=recorder.updates, epoch_summaries=recorder.summaries, history=history, plot=history.plot)
    score = session.test_score
    return result.updated_with(test_summary=Record(metric=score.average, samples=score.samples)) if score else result


@attach_method
def test(
    self: Function,
    minibatch_source: DataLike,
    minibatch_size: ScheduleLike = 32,
    streams: Streams = None,
    model_inputs_to_streams: InputMap | None = None,
    callbacks: ProgressWriters = None,
) -> Record:
    """Average this criterion's last output over a data set.

    Args:
        minibatch_source: A minibatch source, or a tuple of arrays in the order of the arguments.
        minibatch_size: The number of samples in a minibatch, or a `minibatch_size_schedule`.
        streams: The source's streams, in the order of the arguments.
        model_inputs_to_streams: Instead of `streams`, the stream that feeds each input.
        callbacks: Progress writers.

    Returns:
        A record with the mean as `metric`, and the sample count as `samples`.

    Example:
        >>> C.square(C.input_variable(1)).test(np.float32([[1], [3]])).metric
        5.0
    """
    bound_source = _bind_streams(self, minibatch_source, streams, model_inputs_to_streams)
    evaluator = Evaluator(self.outputs[-1], callbacks)
    score = run_test_pass(evaluator, bound_source, minibatch_size_schedule(minibatch_size), get_local_group())
    return Record(metric=score.average, samples=score.samples)
