"""The constructors that programs reach through `cntk.cntk_py`, below CNTK's own Python wrappers."""

from __future__ import annotations

import dataclasses

from cntk_layers.learners.builtin import adam
from cntk_layers.learners.custom import UniversalLearner
from cntk_layers.learners.learner import Learner, ParametersLike
from cntk_layers.learners.rule_learner import AdditionalLearningOptions
from cntk_layers.learners.schedules import Schedule, ScheduleLike

__all__ = [
    "AdditionalLearningOptions",
    "Learner",
    "SizeTWrapper",
    "adam_learner",
    "training_double_parameter_schedule",
    "universal_learner",
]

training_double_parameter_schedule = Schedule
universal_learner = UniversalLearner


@dataclasses.dataclass
class SizeTWrapper:
    """A count in a dictionary of options."""

    value: int


def adam_learner(
    parameters: ParametersLike,
    lr: ScheduleLike,
    momentum: ScheduleLike,
    unit_gain: bool,
    variance_momentum: ScheduleLike,
    epsilon: float = 1e-8,
    adamax: bool = False,
    additional_options: AdditionalLearningOptions | None = None,
) -> Learner:
    """`adam`, with its shared options in one object."""
    options = dict(vars(additional_options or AdditionalLearningOptions()))
    size = options.pop("dict_options").get(Learner._MINIBATCH_SIZE)
    options |= {"epsilon": epsilon, "adamax": adamax, "minibatch_size": getattr(size, "value", size)}
    return adam(parameters, lr, momentum, unit_gain, variance_momentum, **options)
