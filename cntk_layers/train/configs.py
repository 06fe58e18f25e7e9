"""The configuration of a training session's checkpoints, cross-validation and final test."""

from __future__ import annotations

import dataclasses
import enum
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from cntk_layers.graph.function import Function
from cntk_layers.learners.schedules import NUMBER_TYPES, Schedule, ScheduleLike, learning_parameter_schedule
from cntk_layers.train.sources import DataLike, InputMap


class DataUnit(enum.IntEnum):
    """What a frequency counts."""

    sweep = 0
    sample = 1
    minibatch = 2


class Period(NamedTuple):
    """The interval between two occurrences of an action. A length of 0 disables it."""

    length: int
    unit: DataUnit


#: A number of samples, or (number, unit).
type Frequency = float | tuple[float, DataUnit] | None


def parse_frequency(frequency: Frequency) -> Period:
    """None means once, at the end of the session."""
    length, unit = frequency if isinstance(frequency, tuple) and len(frequency) == 2 else (frequency, DataUnit.sample)
    length = sys.maxsize if length is None else length
    if not isinstance(length, NUMBER_TYPES) or not (length == 0 or length >= 1):
        raise ValueError(f"a frequency is a number of samples or a pair (number, DataUnit), got {frequency!r}")
    return Period(sys.maxsize if length >= sys.maxsize else int(length), DataUnit(unit))


def minibatch_size_schedule(schedule: ScheduleLike, epoch_size: int = 1) -> Schedule:
    """Create a minibatch size that changes during training.

    Args:
        schedule: A size, or a list in which a size lasts `epoch_size` samples, and `(k, size)` k times as many.
        epoch_size: The number of samples that a list element lasts.

    Returns:
        A schedule, which is indexed by the sample count.

    Example:
        >>> sizes = C.minibatch_size_schedule([(2, 16), 64], 100)
        >>> sizes[199], sizes[200]
        (16, 64)
    """
    if epoch_size != 1 and isinstance(schedule, NUMBER_TYPES):
        raise ValueError(
            f"the minibatch size {schedule} never changes, so it takes no epoch_size; give a list of sizes"
        )
    sizes = learning_parameter_schedule(schedule, epoch_size=epoch_size or 1)
    if not all(size >= 1 and float(size).is_integer() for size in sizes.values):
        raise ValueError(f"a minibatch size is a whole number from 1 up, got {schedule!r}")
    return dataclasses.replace(sizes, values=tuple(map(int, sizes.values)))


class CheckpointConfig:
    """Makes a session save checkpoints, periodically and at its end.

    Args:
        filename: The path of the checkpoint. None disables checkpoints.
        frequency: The interval between checkpoints: a number of samples, or (number, `DataUnit`).
        restore: Whether a session resumes from the latest checkpoint.
        preserve_all: Whether to keep each checkpoint, as `filename` plus a number.
    """

    def __init__(
        self,
        filename: str | os.PathLike[str] | None,
        frequency: Frequency = None,
        restore: bool = True,
        preserve_all: bool = False,
    ) -> None:
        if not filename and frequency:
            raise ValueError("CheckpointConfig has a frequency, but no filename to save to")
        self.path = Path(filename) if filename else None
        self.period, self.restore, self.preserve_all = (
            parse_frequency(frequency if filename else 0),
            restore,
            preserve_all,
        )


class TestConfig:
    """Makes a session test the model at its end.

    Args:
        minibatch_source: A minibatch source, or a tuple of arrays.
        minibatch_size: The number of samples in a minibatch.
        model_inputs_to_streams: The stream that feeds each input. The default is the session's mapping.
        criterion: A function whose last output is the metric. Arrays feed its arguments, in order. The default is the
            trainer's criterion.
        source: A deprecated name of `minibatch_source`.
        mb_size: A deprecated name of `minibatch_size`.
    """

    __test__ = False  # For pytest, in users' test modules.

    def __init__(
        self,
        minibatch_source: DataLike | None = None,
        minibatch_size: ScheduleLike = 32,
        model_inputs_to_streams: InputMap | None = None,
        criterion: Function | None = None,
        source: DataLike | None = None,
        mb_size: ScheduleLike | None = None,
    ) -> None:
        if source is not None or mb_size is not None:
            message = "source and mb_size are now called minibatch_source and minibatch_size"
            warnings.warn(message, DeprecationWarning, stacklevel=2)
        self.source = minibatch_source if source is None else source
        self.size_schedule = minibatch_size_schedule(minibatch_size if mb_size is None else mb_size)
        self.input_map, self.criterion = model_inputs_to_streams, criterion


class CrossValidationConfig:
    """Makes a session validate the model, periodically and at its end.

    Args:
        minibatch_source: A minibatch source, or a tuple of arrays. Without it, only `callback` runs.
        frequency: The interval between validations: a number of samples, or (number, `DataUnit`).
        callback: `callback(index, average_error, sample_count, minibatch_count)` runs after each validation, and
            returns False to stop training.
        max_samples: The largest number of samples in a validation.
        minibatch_size: The number of samples in a minibatch.
        model_inputs_to_streams: The stream that feeds each input. The default is the session's mapping.
        criterion: A function whose last output is the metric. Arrays feed its arguments, in order. The default is the
            trainer's criterion.
        source: A deprecated name of `minibatch_source`.
        mb_size: A deprecated name of `minibatch_size`.
    """

    def __init__(
        self,
        minibatch_source: DataLike | None = None,
        frequency: Frequency = None,
        minibatch_size: ScheduleLike = 32,
        callback: Callable[[int, float, int, int], bool] | None = None,
        max_samples: int | None = None,
        model_inputs_to_streams: InputMap | None = None,
        criterion: Function | None = None,
        source: DataLike | None = None,
        mb_size: ScheduleLike | None = None,
    ) -> None:
        self.test_config = TestConfig(
            minibatch_source, minibatch_size, model_inputs_to_streams, criterion, source, mb_size
        )
        is_enabled = self.test_config.source is not None or callback is not None
        if frequency and not is_enabled:
            raise ValueError("CrossValidationConfig has a frequency, but neither a minibatch_source nor a callback")
        self.period, self.callback, self.max_samples = (
            parse_frequency(frequency if is_enabled else 0),
            callback,
            max_samples,
        )
