"""CNTK's profiler calls, on JAX's profiler."""

from __future__ import annotations

import atexit
import os

import jax

_directory: str | None = None
_is_recording = False


def start_profiler(dir: str | os.PathLike[str] = "profiler", sync_gpu: bool = True, reserve_mem: int = 2**25) -> None:
    """Get ready to write traces into a directory. Nothing is recorded until `enable_profiler`.

    JAX's profiler reads the device's own clock and grows its buffers, so it needs neither of the other options.
    """
    global _directory
    stop_profiler()
    os.makedirs(dir, exist_ok=True)
    _directory = os.path.abspath(dir)


def enable_profiler() -> None:
    """Begin to record, if `start_profiler` has been called."""
    global _is_recording
    if _directory and not _is_recording:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        jax.profiler.start_trace(_directory, profiler_options=options)
        _is_recording = True


def disable_profiler() -> None:
    """Stop recording, and write the trace. `enable_profiler` begins another."""
    global _is_recording
    if _is_recording:
        _is_recording = False
        jax.profiler.stop_trace()


@atexit.register
def stop_profiler() -> None:
    """Write what has been recorded, and end profiling."""
    global _directory
    disable_profiler()
    _directory = None
