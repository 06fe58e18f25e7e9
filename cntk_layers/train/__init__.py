"""Training and testing."""

from cntk_layers.train import distributed, function_methods
from cntk_layers.train.configs import (
    CheckpointConfig,
    CrossValidationConfig,
    DataUnit,
    TestConfig,
    minibatch_size_schedule,
)
from cntk_layers.train.distributed import *
from cntk_layers.train.evaluator import Evaluator
from cntk_layers.train.session import TrainingSession, training_session
from cntk_layers.train.trainer import Trainer

__all__ = [
    "CheckpointConfig",
    "CrossValidationConfig",
    "DataUnit",
    "Evaluator",
    "TestConfig",
    "Trainer",
    "TrainingSession",
    "minibatch_size_schedule",
    "training_session",
]
__all__ += distributed.__all__
