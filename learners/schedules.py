"""Hyperparameters as functions of the sample or sweep count."""

from __future__ import annotations

import bisect
import dataclasses
import enum
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np

#: As a `minibatch_size`: the value applies to a minibatch of any size.
IGNORE = 0

NUMBER_TYPES = (int, float, np.integer, np.floating)


class UnitType(enum.Enum):
    """The unit of a rate: one sample, or one minibatch of any size."""

    sample = "sample"
    minibatch = "minibatch"


@dataclasses.dataclass
class Schedule:
    """Values over time. Index it by the samples seen so far or, if it has no `epoch_size`, by the sweeps."""

    full_data_sweep: ClassVar[int] = 0
    ignored_minibatch_size: ClassVar[int] = IGNORE

    values: tuple[float, ...]
    #: The exclusive end count of each value. The last value has no end.
    ends: tuple[int, ...] = (0,)
    epoch_size: int = 0
    #: The reference minibatch size of the values.
    minibatch_size: int = IGNORE
    is_minibatch_size_explicitly_specified: bool = False

    def __iter__(self) -> Iterator[float]:
        """The value at each count from 0, without end."""
        return map(self.__getitem__, itertools.count())

    def __getitem__(self, count: int) -> float:
        return self.values[self.find_index(count)]

    def find_index(self, count: int) -> int:
        """Return the index in `values` for `count`."""
        return min(bisect.bisect_right(self.ends, count), len(self.values) - 1)

    def is_sweep_based(self) -> bool:
        """Whether it counts sweeps rather than samples."""
        return self.epoch_size == 0

    def shift_start(self, count: int) -> Schedule:
        """Return a copy that starts at `count`."""
        return dataclasses.replace(self, ends=tuple(end + count for end in self.ends))

    def serialize(self) -> dict[str, Any]:
        """Return the schedule as checkpoints store it."""
        return {
            "type": "TrainingParameterSchedule",
            "version": 2,
            "epoch_size": self.epoch_size,
            "ref_mb_size": self.minibatch_size,
            "schedule": {str(end): float(value) for end, value in zip(self.ends, self.values, strict=True)},
        }

    @staticmethod
    def deserialize(saved: Mapping[str, Any]) -> Schedule:
        """The inverse of `serialize`."""
        ends, values = zip(*sorted((int(end), float(value)) for end, value in saved["schedule"].items()), strict=True)
        # Before version 2, `unit` was 0 for a rate per sample and 1 for a rate per minibatch.
        size = saved["ref_mb_size"] if "ref_mb_size" in saved else 1 - saved["unit"]
        return Schedule(values, ends, int(saved["epoch_size"]), int(size), True)


#: A number, or a list of numbers and `(count, number)` pairs.
type ScheduleLike = Schedule | float | np.ndarray | Sequence[float | tuple[int, float]]


class _Entry(NamedTuple):
    #: In epochs or sweeps.
    duration: int
    value: float


def _parse_size(name: str, size: object) -> int:
    if size is not None and not (isinstance(size, NUMBER_TYPES) and size >= 0):
        raise ValueError(f"{name} is a number of samples, got {size!r}")
    return int(size or 0)


def _parse_entry(entry: object) -> _Entry:
    duration, value = entry if isinstance(entry, (tuple, list)) and len(entry) == 2 else (1, entry)
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    if not (isinstance(value, NUMBER_TYPES) and isinstance(duration, NUMBER_TYPES) and duration >= 0):
        raise ValueError(f"a schedule is a number, or a list of numbers and (count, number) pairs, got {entry!r}")
    return _Entry(int(duration), float(value))


def learning_parameter_schedule(
    schedule: ScheduleLike, minibatch_size: int | None = None, epoch_size: int | None = None
) -> Schedule:
    """A schedule of rates or other hyperparameters, for a reference minibatch size.

    Args:
        schedule: A number, or a list in which a number lasts one epoch and `(k, number)` lasts k. A `Schedule` is
            returned unchanged.
        minibatch_size: The number of samples that the values apply to; `IGNORE` is a minibatch of any size. By default,
            the learner's `minibatch_size`, or else any size.
        epoch_size: The duration of an epoch, in samples. By default, one sweep.

    Returns:
        A schedule to pass to a learner. Index it by the samples seen or, without `epoch_size`, by the sweeps.

    Example:
        >>> rates = C.learning_parameter_schedule([(2, 0.1), 0.01], epoch_size=100)
        >>> rates[0], rates[199], rates[200], rates[5000]
        (0.1, 0.1, 0.01, 0.01)
    """
    if isinstance(schedule, Schedule):
        return schedule
    reference_size, has_reference_size = _parse_size("minibatch_size", minibatch_size), minibatch_size is not None
    if isinstance(schedule, tuple):
        raise ValueError(f"a schedule is a number or a list, got the tuple {schedule}; put it in square brackets")
    if not isinstance(schedule, list) and np.ndim(schedule) == 0:
        return Schedule((_parse_entry(schedule).value,), (0,), 0, reference_size, has_reference_size)
    entries = [_parse_entry(entry) for entry in cast(Iterable[object], schedule)]
    if not entries:
        raise ValueError("a schedule needs at least one value")
    # The last value has no end, whatever its duration.
    entries = [
        *(entry for entry in entries[:-1] if entry.duration),
        _Entry(entries[-1].duration or 1, entries[-1].value),
    ]
    epoch_size = _parse_size("epoch_size", epoch_size)
    ends = tuple(itertools.accumulate(entry.duration * (epoch_size or 1) for entry in entries))
    return Schedule(tuple(entry.value for entry in entries), ends, epoch_size, reference_size, has_reference_size)


def learning_parameter_schedule_per_sample(schedule: ScheduleLike, epoch_size: int | None = None) -> Schedule:
    """A schedule of rates for one sample's gradient, so that a larger minibatch takes a longer step.

    Args:
        schedule: A number, or a list of numbers and `(count, number)` pairs. A `Schedule` is returned unchanged.
        epoch_size: The duration of one count of a list, in samples. By default, one sweep.

    Returns:
        A schedule to pass to a learner. Its last value applies indefinitely.
    """
    return learning_parameter_schedule(schedule, 1, epoch_size)


def training_parameter_schedule(
    schedule: ScheduleLike, unit: UnitType | str = UnitType.minibatch, epoch_size: int | None = None
) -> Schedule:
    """A schedule of values for one sample or for one minibatch, as `unit` says.

    Args:
        schedule: A number, or a list of numbers and `(count, number)` pairs. A `Schedule` is returned unchanged.
        unit: `UnitType.sample` or `UnitType.minibatch`, or its name.
        epoch_size: The duration of one count of a list, in samples. By default, one sweep.

    Returns:
        A schedule to pass to a learner. Its last value applies indefinitely.
    """
    return learning_parameter_schedule(schedule, 1 if UnitType(unit) is UnitType.sample else IGNORE, epoch_size)


def learning_rate_schedule(lr: ScheduleLike, unit: UnitType | str, epoch_size: int | None = None) -> Schedule:
    """A schedule of rates for one sample or for one minibatch, as `unit` says.

    Args:
        lr: A number, or a list of numbers and `(count, number)` pairs. A `Schedule` is returned unchanged.
        unit: `UnitType.sample` or `UnitType.minibatch`, or its name.
        epoch_size: The duration of one count of a list, in samples. By default, one sweep.

    Returns:
        A schedule to pass to a learner. Its last value applies indefinitely.
    """
    return training_parameter_schedule(lr, unit, epoch_size)


def momentum_schedule(
    momentum: ScheduleLike, epoch_size: int | None = None, minibatch_size: int | None = None
) -> Schedule:
    """A schedule of the decay factor for `minibatch_size` samples, or for each minibatch.

    Args:
        momentum: A factor from 0 to 1, or a list of factors and `(count, factor)` pairs.
        epoch_size: The duration of one count of a list, in samples. By default, one sweep.
        minibatch_size: The number of samples over which the velocity decays by that factor. By default, the learner's
            `minibatch_size`, or else a minibatch of any size.

    Returns:
        A schedule to pass to a learner. Its last value applies indefinitely.
    """
    return learning_parameter_schedule(momentum, minibatch_size, epoch_size)


def momentum_schedule_per_sample(momentum: ScheduleLike, epoch_size: int | None = None) -> Schedule:
    """A schedule of the decay factor for each sample.

    Args:
        momentum: A factor from 0 to 1, or a list of factors and `(count, factor)` pairs.
        epoch_size: The duration of one count of a list, in samples. By default, one sweep.

    Returns:
        A schedule to pass to a learner. Its last value applies indefinitely.
    """
    return momentum_schedule(momentum, epoch_size, 1)


def momentum_as_time_constant_schedule(momentum: ScheduleLike, epoch_size: int | None = None) -> Schedule:
    """A momentum schedule given as the number of samples after which a gradient's weight has decayed to 1/e.

    Args:
        momentum: A time constant in samples, or a list of them and `(count, time_constant)` pairs. 0 disables momentum.
            A `Schedule` is returned unchanged.
        epoch_size: The duration of one count of a list, in samples. By default, one sweep.

    Returns:
        A schedule of the decay factor for each sample, exp(-1 / time_constant).
    """
    if isinstance(momentum, Schedule):
        return momentum
    time_constants = momentum_schedule_per_sample(momentum, epoch_size)
    return dataclasses.replace(
        time_constants, values=tuple(math.exp(-1 / each) if each else 0.0 for each in time_constants.values)
    )


def _infer_learning_parameter_schedule(
    number_or_schedule: ScheduleLike,
    ref_minibatch_size: int | None,
    epoch_size: int | None,
    use_mean_gradient: bool | None = None,
) -> Schedule:
    """Return a learner's copy of a schedule. One that specifies no minibatch size takes the learner's."""
    schedule = dataclasses.replace(learning_parameter_schedule(number_or_schedule, ref_minibatch_size, epoch_size))
    if not schedule.is_minibatch_size_explicitly_specified and ref_minibatch_size is not None:
        schedule.minibatch_size = _parse_size("minibatch_size", ref_minibatch_size)
    elif use_mean_gradient and schedule.minibatch_size == 1 and isinstance(number_or_schedule, Schedule):
        schedule.minibatch_size = IGNORE
    return schedule


def _infer_learning_rate_schedule_and_ref_minibatch_size(
    use_mean_gradient: bool | None, ref_minibatch_size: int | None, schedule: ScheduleLike, epoch_size: int | None
) -> tuple[Schedule, int | None]:
    """A learner's rate schedule and its own `minibatch_size`."""
    if use_mean_gradient and ref_minibatch_size is None:
        ref_minibatch_size = IGNORE
    rates = _infer_learning_parameter_schedule(schedule, ref_minibatch_size, epoch_size, use_mean_gradient)
    return rates, ref_minibatch_size


def _verify_momentum_type(momentum: object) -> None:
    if not isinstance(momentum, Schedule):
        raise ValueError(f"momentum must be a schedule, such as momentum_schedule(0.9), got {momentum!r}")
