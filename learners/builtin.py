"""CNTK's built-in learners.

`sgd` documents the arguments that they share.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import cntk_layers.learners.rules as rules
import jax
import optax
from cntk_layers.learners.learner import Learner, ParametersLike
from cntk_layers.learners.rule_learner import AdditionalLearningOptions, Hyperparameters, Rule, RuleLearner
from cntk_layers.learners.schedules import (
    ScheduleLike,
    _infer_learning_parameter_schedule,
    _infer_learning_rate_schedule_and_ref_minibatch_size,
    learning_parameter_schedule_per_sample,
    momentum_as_time_constant_schedule,
)

_DEFAULT_VARIANCE_MOMENTUM = momentum_as_time_constant_schedule(720000)
# Every local variable of a factory that its transformations capture. Learners that differ in one share no executable.
_RULE_CONSTANTS = (
    "has_unit_gain",
    "need_ave_multiplier",
    "rho",
    "epsilon",
    "adamax",
    "gamma",
    "inc",
    "dec",
    "max",
    "min",
)
_default_unit_gain = True


def default_unit_gain_value() -> bool:
    """Get the default of `unit_gain`.

    Returns:
        Whether momentum learners scale each new gradient by 1 - momentum, unless they are given `unit_gain`.
    """
    return _default_unit_gain


def set_default_unit_gain_value(value: bool) -> None:
    """Set `unit_gain` for the learners that are created from now on without that argument.

    Args:
        value: Whether momentum learners scale each new gradient by 1 - momentum. It is initially True.
    """
    global _default_unit_gain
    _default_unit_gain = bool(value)


def _resolve_unit_gain(unit_gain: bool | None) -> bool:
    return _default_unit_gain if unit_gain is None else bool(unit_gain)


def _create_learner(rule: Rule, arguments: Mapping[str, Any]) -> Learner:
    """`arguments` are a factory's arguments by name. CNTK's signatures repeat the shared options in each factory."""
    epoch_size = arguments["epoch_size"]
    rate_schedule, size = _infer_learning_rate_schedule_and_ref_minibatch_size(
        arguments["use_mean_gradient"], arguments["minibatch_size"], arguments["lr"], epoch_size
    )
    for name in {"momentum", "variance_momentum"} & arguments.keys():
        schedule = _infer_learning_parameter_schedule(arguments[name], size, epoch_size)
        # Negative momentum, as some GANs use, has no real power for another minibatch size.
        minimum = -1 if name == "momentum" and not schedule.minibatch_size else 0
        if invalid_values := [value for value in schedule.values if not minimum <= value <= 1]:
            hint = "for a number of samples, use momentum_as_time_constant_schedule"
            raise ValueError(f"{rule.name}: {name} lies between {minimum} and 1, got {invalid_values[0]}; {hint}")
        setattr(rule, name, schedule)
    options = {name: arguments[name] for name in vars(AdditionalLearningOptions()) if name in arguments}
    rule.constants = tuple(float(arguments[name]) for name in _RULE_CONSTANTS if name in arguments)
    return RuleLearner(arguments["parameters"], rate_schedule, size, rule, AdditionalLearningOptions(**options))


def sgd(
    parameters: ParametersLike,
    lr: ScheduleLike,
    l1_regularization_weight: float = 0.0,
    l2_regularization_weight: float = 0.0,
    gaussian_noise_injection_std_dev: ScheduleLike = 0.0,
    gradient_clipping_threshold_per_sample: float = math.inf,
    gradient_clipping_with_truncation: bool = True,
    use_mean_gradient: bool | None = None,
    minibatch_size: int | None = None,
    epoch_size: int | None = None,
) -> Learner:
    """Plain gradient descent. Every built-in learner takes these arguments.

    Args:
        parameters: The parameters to update.
        lr: The learning rate: a number, a list or a schedule.
        l1_regularization_weight: The L1 penalty for one sample.
        l2_regularization_weight: The L2 penalty for one sample.
        gaussian_noise_injection_std_dev: The standard deviation of noise that is added to the weights after an update.
        gradient_clipping_threshold_per_sample: The gradient is clipped at this value times the sample count.
        gradient_clipping_with_truncation: Whether to clip each element, rather than the norm of each tensor.
        use_mean_gradient: True is the older form of `minibatch_size=IGNORE`.
        minibatch_size: The reference minibatch size of rates and momenta that specify none. With `IGNORE`, the rule
            gets the mean of the samples' gradients rather than their sum.
        epoch_size: The number of samples for which each entry of a list applies. By default, one sweep.

    Returns:
        A learner for `Trainer`, `train` or `fit`, which updates `parameters` in place.

    Example:
        >>> w = C.parameter(2, init=1)
        >>> C.sgd([w], 0.5).update({w: np.float32([4, 8])}, training_sample_count=4)
        True
        >>> w.value
        array([0.5, 0. ], dtype=float32)
    """

    def make_transformation(hyperparameters: Hyperparameters) -> optax.GradientTransformation:
        return rules.sgd(hyperparameters.rate)

    return _create_learner(Rule("sgd", make_transformation, make_transformation), locals())


def momentum_sgd(
    parameters: ParametersLike,
    lr: ScheduleLike,
    momentum: ScheduleLike,
    unit_gain: bool | None = None,
    l1_regularization_weight: float = 0.0,
    l2_regularization_weight: float = 0.0,
    gaussian_noise_injection_std_dev: ScheduleLike = 0.0,
    gradient_clipping_threshold_per_sample: float = math.inf,
    gradient_clipping_with_truncation: bool = True,
    use_mean_gradient: bool | None = None,
    minibatch_size: int | None = None,
    epoch_size: int | None = None,
) -> Learner:
    """Gradient descent with momentum. In a table with sparse input, only the rows that were used are updated.

    Args:
        parameters: The parameters to update, such as `model.parameters`.
        lr: The learning rate for `minibatch_size` samples: a number, a list or a schedule.
        momentum: The decay factor of the velocity, from 0 to 1: a number, a list or a schedule.
        unit_gain: Whether to scale each new gradient by 1 - momentum. Default: `default_unit_gain_value()`.
        l1_regularization_weight: The L1 penalty for one sample.
        l2_regularization_weight: The L2 penalty for one sample.
        gaussian_noise_injection_std_dev: The standard deviation of noise added to the weights after an update.
        gradient_clipping_threshold_per_sample: The summed gradient is clipped at this times the sample count.
        gradient_clipping_with_truncation: Whether to clip each element, rather than each tensor's norm.
        use_mean_gradient: True is the older form of `minibatch_size=IGNORE`.
        minibatch_size: The reference size, in samples, of schedules that specify none; see `sgd`.
        epoch_size: The duration of each entry of a list, in samples. By default, one sweep.

    Returns:
        A learner for `Trainer`, `train` or `fit`, which updates `parameters` in place.
    """
    has_unit_gain = _resolve_unit_gain(unit_gain)

    def make_dense_transformation(hyperparameters: Hyperparameters) -> optax.GradientTransformation:
        return rules.momentum_sgd(hyperparameters.rate, hyperparameters.momentum, has_unit_gain)

    def make_row_transformation(hyperparameters: Hyperparameters) -> optax.GradientTransformation:
        # A row may be unused for many updates, so its velocity excludes the rate.
        average = rules.momentum_sgd(1.0, hyperparameters.momentum, has_unit_gain)

        def update(
            updates: optax.Updates, state: optax.OptState, params: optax.Params | None = None
        ) -> tuple[optax.Updates, optax.OptState]:
            updates, state = average.update(updates, state)
            return jax.tree.map(lambda update: hyperparameters.rate * update, updates), state

        return optax.GradientTransformation(average.init, update)

    return _create_learner(
        Rule("momentum_sgd", make_dense_transformation, make_row_transformation, reports_momentum=True), locals()
    )


def nesterov(
    parameters: ParametersLike,
    lr: ScheduleLike,
    momentum: ScheduleLike,
    unit_gain: bool | None = None,
    l1_regularization_weight: float = 0.0,
    l2_regularization_weight: float = 0.0,
    gaussian_noise_injection_std_dev: ScheduleLike = 0.0,
    gradient_clipping_threshold_per_sample: float = math.inf,
    gradient_clipping_with_truncation: bool = True,
    use_mean_gradient: bool | None = None,
    minibatch_size: int | None = None,
    epoch_size: int | None = None,
) -> Learner:
    """Gradient descent with Nesterov's momentum.

    Args:
        parameters: The parameters to update, such as `model.parameters`.
        lr: The learning rate for `minibatch_size` samples: a number, a list or a schedule.
        momentum: The decay factor of the velocity, from 0 to 1: a number, a list or a schedule.
        unit_gain: Whether to scale each new gradient by 1 - momentum. Default: `default_unit_gain_value()`.
        l1_regularization_weight: The L1 penalty for one sample.
        l2_regularization_weight: The L2 penalty for one sample.
        gaussian_noise_injection_std_dev: The standard deviation of noise added to the weights after an update.
        gradient_clipping_threshold_per_sample: The summed gradient is clipped at this times the sample count.
        gradient_clipping_with_truncation: Whether to clip each element, rather than each tensor's norm.
        use_mean_gradient: True is the older form of `minibatch_size=IGNORE`.
        minibatch_size: The reference size, in samples, of schedules that specify none; see `sgd`.
        epoch_size: The duration of each entry of a list, in samples. By default, one sweep.

    Returns:
        A learner for `Trainer`, `train` or `fit`, which updates `parameters` in place.
    """
    has_unit_gain = _resolve_unit_gain(unit_gain)
    return _create_learner(
        Rule(
            "nesterov",
            lambda hyperparameters: rules.nesterov(hyperparameters.rate, hyperparameters.momentum, has_unit_gain),
        ),
        locals(),
    )


def adagrad(
    parameters: ParametersLike,
    lr: ScheduleLike,
    need_ave_multiplier: bool = True,
    l1_regularization_weight: float = 0.0,
    l2_regularization_weight: float = 0.0,
    gaussian_noise_injection_std_dev: ScheduleLike = 0.0,
    gradient_clipping_threshold_per_sample: float = math.inf,
    gradient_clipping_with_truncation: bool = True,
    use_mean_gradient: bool | None = None,
    minibatch_size: int | None = None,
    epoch_size: int | None = None,
) -> Learner:
    """Adagrad: divide each gradient element by the root of the sum of its squares over all updates.

    Args:
        parameters: The parameters to update, such as `model.parameters`.
        lr: The learning rate for `minibatch_size` samples: a number, a list or a schedule.
        need_ave_multiplier: Whether to scale each tensor's multipliers to a mean of 1.
        l1_regularization_weight: The L1 penalty for one sample.
        l2_regularization_weight: The L2 penalty for one sample.
        gaussian_noise_injection_std_dev: The standard deviation of noise added to the weights after an update.
        gradient_clipping_threshold_per_sample: The summed gradient is clipped at this times the sample count.
        gradient_clipping_with_truncation: Whether to clip each element, rather than each tensor's norm.
        use_mean_gradient: True is the older form of `minibatch_size=IGNORE`.
        minibatch_size: The reference size, in samples, of schedules that specify none; see `sgd`.
        epoch_size: The duration of each entry of a list, in samples. By default, one sweep.

    Returns:
        A learner for `Trainer`, `train` or `fit`, which updates `parameters` in place.
    """

    def make_transformation(hyperparameters: Hyperparameters) -> optax.GradientTransformation:
        return rules.adagrad(hyperparameters.rate, need_ave_multiplier)

    return _create_learner(Rule("adagrad", make_transformation, make_transformation), locals())


def adadelta(
    parameters: ParametersLike,
    lr: ScheduleLike = learning_parameter_schedule_per_sample(1),
    rho: float = 0.95,
    epsilon: float = 1e-8,
    l1_regularization_weight: float = 0.0,
    l2_regularization_weight: float = 0.0,
    gaussian_noise_injection_std_dev: ScheduleLike = 0.0,
    gradient_clipping_threshold_per_sample: float = math.inf,
    gradient_clipping_with_truncation: bool = True,
    use_mean_gradient: bool | None = None,
    minibatch_size: int | None = None,
    epoch_size: int | None = None,
) -> Learner:
    """Adadelta: scale each gradient element by the root mean square of its steps over that of its gradients.

    Args:
        parameters: The parameters to update, such as `model.parameters`.
        lr: The learning rate for `minibatch_size` samples: a number, a list or a schedule.
        rho: The decay factor of both averages for one minibatch of any size.
        epsilon: Added to both averages before the square root.
        l1_regularization_weight: The L1 penalty for one sample.
        l2_regularization_weight: The L2 penalty for one sample.
        gaussian_noise_injection_std_dev: The standard deviation of noise added to the weights after an update.
        gradient_clipping_threshold_per_sample: The summed gradient is clipped at this times the sample count.
        gradient_clipping_with_truncation: Whether to clip each element, rather than each tensor's norm.
        use_mean_gradient: True is the older form of `minibatch_size=IGNORE`.
        minibatch_size: The reference size, in samples, of schedules that specify none; see `sgd`.
        epoch_size: The duration of each entry of a list, in samples. By default, one sweep.

    Returns:
        A learner for `Trainer`, `train` or `fit`, which updates `parameters` in place.
    """
    return _create_learner(
        Rule("adadelta", lambda hyperparameters: rules.adadelta(hyperparameters.rate, rho, epsilon)), locals()
    )


def fsadagrad(
    parameters: ParametersLike,
    lr: ScheduleLike,
    momentum: ScheduleLike,
    unit_gain: bool | None = None,
    variance_momentum: ScheduleLike = _DEFAULT_VARIANCE_MOMENTUM,
    l1_regularization_weight: float = 0.0,
    l2_regularization_weight: float = 0.0,
    gaussian_noise_injection_std_dev: ScheduleLike = 0.0,
    gradient_clipping_threshold_per_sample: float = math.inf,
    gradient_clipping_with_truncation: bool = True,
    use_mean_gradient: bool | None = None,
    minibatch_size: int | None = None,
    epoch_size: int | None = None,
) -> Learner:
    """Momentum over gradients that are normalised by their root mean square.

    Args:
        parameters: The parameters to update, such as `model.parameters`.
        lr: The learning rate for `minibatch_size` samples: a number, a list or a schedule.
        momentum: The decay factor of the velocity, from 0 to 1: a number, a list or a schedule.
        unit_gain: Whether to scale each new gradient by 1 - momentum. Default: `default_unit_gain_value()`.
        variance_momentum: The decay factor of the squared gradients. Default: a time constant of 720,000 samples.
        l1_regularization_weight: The L1 penalty for one sample.
        l2_regularization_weight: The L2 penalty for one sample.
        gaussian_noise_injection_std_dev: The standard deviation of noise added to the weights after an update.
        gradient_clipping_threshold_per_sample: The summed gradient is clipped at this times the sample count.
        gradient_clipping_with_truncation: Whether to clip each element, rather than each tensor's norm.
        use_mean_gradient: True is the older form of `minibatch_size=IGNORE`.
        minibatch_size: The reference size, in samples, of schedules that specify none; see `sgd`.
        epoch_size: The duration of each entry of a list, in samples. By default, one sweep.

    Returns:
        A learner for `Trainer`, `train` or `fit`, which updates `parameters` in place.
    """
    has_unit_gain = _resolve_unit_gain(unit_gain)

    def make_transformation(hyperparameters: Hyperparameters) -> optax.GradientTransformation:
        return rules.fsadagrad(
            hyperparameters.rate,
            hyperparameters.momentum,
            hyperparameters.variance_momentum,
            has_unit_gain,
            hyperparameters.smoothed_count,
        )

    def advance_count(count: float, sample_count: int, decay: float) -> float:
        return decay * count + (1 - decay) * sample_count

    return _create_learner(Rule("fsadagrad", make_transformation, advance_count=advance_count), locals())


def adam(
    parameters: ParametersLike,
    lr: ScheduleLike,
    momentum: ScheduleLike,
    unit_gain: bool | None = None,
    variance_momentum: ScheduleLike = _DEFAULT_VARIANCE_MOMENTUM,
    l1_regularization_weight: float = 0.0,
    l2_regularization_weight: float = 0.0,
    gaussian_noise_injection_std_dev: ScheduleLike = 0.0,
    gradient_clipping_threshold_per_sample: float = math.inf,
    gradient_clipping_with_truncation: bool = True,
    use_mean_gradient: bool | None = None,
    epsilon: float = 1e-8,
    adamax: bool = False,
    minibatch_size: int | None = None,
    epoch_size: int | None = None,
) -> Learner:
    """Adam, or Adamax.

    By default the rate is divided by the minibatch's size. For the rates of PyTorch, optax and the paper,
    pass `minibatch_size=IGNORE` and `variance_momentum=0.999`.

    Args:
        parameters: The parameters to update, such as `model.parameters`.
        lr: The learning rate for `minibatch_size` samples: a number, a list or a schedule.
        momentum: The decay factor of the velocity, from 0 to 1: a number, a list or a schedule.
        unit_gain: Whether to scale each new gradient by 1 - momentum. Default: `default_unit_gain_value()`.
        variance_momentum: The decay factor of the squared gradients. Default: a time constant of 720,000 samples.
        l1_regularization_weight: The L1 penalty for one sample.
        l2_regularization_weight: The L2 penalty for one sample.
        gaussian_noise_injection_std_dev: The standard deviation of noise added to the weights after an update.
        gradient_clipping_threshold_per_sample: The summed gradient is clipped at this times the sample count.
        gradient_clipping_with_truncation: Whether to clip each element, rather than each tensor's norm.
        use_mean_gradient: True is the older form of `minibatch_size=IGNORE`.
        epsilon: Added to the denominator before the bias correction.
        adamax: Whether to normalise by a decaying maximum of the absolute gradients.
        minibatch_size: The reference size, in samples, of schedules that specify none; see `sgd`.
        epoch_size: The duration of each entry of a list, in samples. By default, one sweep.

    Returns:
        A learner for `Trainer`, `train` or `fit`, which updates `parameters` in place.
    """
    if epsilon < 0:
        raise ValueError(f"adam: epsilon is at least 0, got {epsilon}")
    has_unit_gain = _resolve_unit_gain(unit_gain)

    def make_transformation(hyperparameters: Hyperparameters) -> optax.GradientTransformation:
        return rules.adam(
            hyperparameters.rate,
            hyperparameters.momentum,
            hyperparameters.variance_momentum,
            has_unit_gain,
            epsilon,
            adamax,
            False,
        )

    def compute_correction(momentum: float, variance_momentum: float, count: float) -> float:
        # On the host, since the default variance momentum is too close to 1 for float32.
        return (1 if adamax else math.sqrt(1 - variance_momentum**count)) / (1 - momentum**count or 1)

    return _create_learner(Rule("adam", make_transformation, compute_correction=compute_correction), locals())


def rmsprop(
    parameters: ParametersLike,
    lr: ScheduleLike,
    gamma: float,
    inc: float,
    dec: float,
    max: float,
    min: float,
    need_ave_multiplier: bool = True,
    l1_regularization_weight: float = 0.0,
    l2_regularization_weight: float = 0.0,
    gaussian_noise_injection_std_dev: ScheduleLike = 0.0,
    gradient_clipping_threshold_per_sample: float = math.inf,
    gradient_clipping_with_truncation: bool = True,
    use_mean_gradient: bool | None = None,
    minibatch_size: int | None = None,
    epoch_size: int | None = None,
) -> Learner:
    """RMSProp with an adaptive step size for each element.

    Args:
        parameters: The parameters to update, such as `model.parameters`.
        lr: The learning rate for `minibatch_size` samples: a number, a list or a schedule.
        gamma: The decay factor of the squared gradients for one minibatch of any size.
        inc: Multiplies a step size when its gradient keeps its sign.
        dec: Multiplies a step size otherwise.
        max: The upper bound of the step sizes.
        min: The lower bound of the step sizes.
        need_ave_multiplier: Whether to scale each tensor's multipliers to a mean of 1.
        l1_regularization_weight: The L1 penalty for one sample.
        l2_regularization_weight: The L2 penalty for one sample.
        gaussian_noise_injection_std_dev: The standard deviation of noise added to the weights after an update.
        gradient_clipping_threshold_per_sample: The summed gradient is clipped at this times the sample count.
        gradient_clipping_with_truncation: Whether to clip each element, rather than each tensor's norm.
        use_mean_gradient: True is the older form of `minibatch_size=IGNORE`.
        minibatch_size: The reference size, in samples, of schedules that specify none; see `sgd`.
        epoch_size: The duration of each entry of a list, in samples. By default, one sweep.

    Returns:
        A learner for `Trainer`, `train` or `fit`, which updates `parameters` in place.
    """

    def make_transformation(hyperparameters: Hyperparameters) -> optax.GradientTransformation:
        return rules.rmsprop(hyperparameters.rate, gamma, inc, dec, max, min, need_ave_multiplier)

    return _create_learner(Rule("rmsprop", make_transformation), locals())
