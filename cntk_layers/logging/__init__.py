"""Progress reports, and ways to search and look at a model."""

from cntk_layers.graph.search import depth_first_search, find_all_with_name, find_by_name
from cntk_layers.logging.bar import ProgressBar, default_writers
from cntk_layers.logging.drawing import plot
from cntk_layers.logging.history import History
from cntk_layers.logging.printer import ProgressPrinter, TrainingSummaryProgressCallback
from cntk_layers.logging.search import find_by_uid, get_node_outputs
from cntk_layers.logging.table import log_number_of_parameters, summary
from cntk_layers.logging.tensorboard import TensorBoardProgressWriter
from cntk_layers.logging.trace_level import TraceLevel, get_trace_level, set_trace_level
from cntk_layers.logging.writer import ProgressWriter

__all__ = [
    "History",
    "ProgressBar",
    "ProgressPrinter",
    "ProgressWriter",
    "TensorBoardProgressWriter",
    "TraceLevel",
    "TrainingSummaryProgressCallback",
    "depth_first_search",
    "find_all_with_name",
    "find_by_name",
    "find_by_uid",
    "get_node_outputs",
    "get_trace_level",
    "log_number_of_parameters",
    "plot",
    "set_trace_level",
    "summary",
]
