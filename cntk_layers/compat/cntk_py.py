"""`cntk.cntk_py`: the names from CNTK's C++ layer that programs and libraries use."""

from __future__ import annotations

import os
import warnings

from cntk_layers.debugging.modes import (
    force_deterministic_algorithms,
    set_checked_mode,
    set_computation_network_trace_level,
)
from cntk_layers.graph import (
    Axis,
    Constant,
    DeviceDescriptor,
    DeviceKind,
    FreeDimension,
    Function,
    InferredDimension,
    Parameter,
    Variable,
)
from cntk_layers.graph.seeds import SentinelValueForAutoSelectRandomSeed, reset_random_seed, set_fixed_random_seed
from cntk_layers.learners.low_level import *
from cntk_layers.learners.schedules import Schedule as minibatch_size_schedule
from cntk_layers.logging import ProgressWriter, TraceLevel
from cntk_layers.ops import AVG_POOLING as PoolingType_Average
from cntk_layers.ops import MAX_POOLING as PoolingType_Max
from cntk_layers.readers import MinibatchData, StreamInformation
from cntk_layers.values import NDArrayView, Value
from cntk_layers.values.raw import NDShape

DataType_Unknown, DataType_Float, DataType_Double, DataType_Float16 = 0, 1, 2, 4
DeviceKind_CPU, DeviceKind_GPU = DeviceKind
MaskKind_Invalid, MaskKind_Valid, MaskKind_SequenceBegin = range(3)
TraceLevel_Error, TraceLevel_Warning, TraceLevel_Info = (level.value for level in TraceLevel)


def _ignore_memory_hint() -> None:
    """XLA decides how buffers are reused, and results never depend on it, so CNTK's switches have nothing to set."""


disable_forward_values_sharing = enable_forward_values_sharing = _ignore_memory_hint
disable_gradient_accumulation_optimization = enable_gradient_accumulation_optimization = _ignore_memory_hint


def always_allow_setting_default_device() -> None:
    """Let the default device change after its first use, which is always allowed here."""


def enable_synchronous_gpukernel_execution() -> None:
    """Have CUDA wait for each kernel, so that errors appear where they arise. Call it before any use of a GPU."""
    os.environ["CUDA_LAUNCH_BLOCKING"] = "1"


def set_gpumemory_allocation_trace_level(level: int) -> None:
    """Only level 0, no trace, exists here. Any other gives a warning."""
    if level:
        warnings.warn("allocations are not traced; use jax.profiler.save_device_memory_profile", stacklevel=2)


def get_max_num_cputhreads() -> int:
    """The number of cores that XLA may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def set_max_num_cputhreads(count: int) -> None:
    """XLA uses every core that the process may run on, so asking for fewer gives a warning."""
    if count < get_max_num_cputhreads():
        warnings.warn(f"XLA chooses its own threads; to keep to {count} cores, start Python with taskset", stacklevel=2)
