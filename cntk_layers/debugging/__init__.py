"""Tools that show what a model computes, where it goes wrong, and where its time goes."""

from cntk_layers.debugging.dumps import dump_function, dump_signature
from cntk_layers.debugging.modes import force_deterministic, set_checked_mode, set_computation_network_trace_level
from cntk_layers.debugging.profiling import disable_profiler, enable_profiler, start_profiler, stop_profiler
from cntk_layers.debugging.stepping import debug_model
from cntk_layers.debugging.timing import set_node_timing

__all__ = [
    "debug_model",
    "disable_profiler",
    "dump_function",
    "dump_signature",
    "enable_profiler",
    "force_deterministic",
    "set_checked_mode",
    "set_computation_network_trace_level",
    "set_node_timing",
    "start_profiler",
    "stop_profiler",
]
