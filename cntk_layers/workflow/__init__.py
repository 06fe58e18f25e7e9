"""Training, scoring and prediction in one call each: `fit`, `evaluate`, `predict`, and what they take."""

from cntk_layers.workflow import callbacks, fitting, freezing, metrics, prediction
from cntk_layers.workflow.history import FitHistory
from cntk_layers.workflow.streaming import StreamState
from cntk_layers.workflow.vocabulary import Vocabulary

__all__ = ["FitHistory", "StreamState", "Vocabulary"]
