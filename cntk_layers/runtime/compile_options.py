"""The process-wide compile settings, and the `CompileOptions` that they give for a device."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator

from cntk_layers.backends.cpu.backend import CpuBackend
from cntk_layers.backends.gpu.backend import GpuBackend
from cntk_layers.backends.xla.backend import XlaBackend
from cntk_layers.compiler.backend import Backend, CompileOptions, XlaOptions
from cntk_layers.graph.storage import check_not_forked
from cntk_layers.runtime.devices import get_default_platform


@dataclasses.dataclass(frozen=True)
class _Settings:
    #: Replaces the device's own back end.
    backend: Backend | None = None
    mixed_precision: bool = False
    xla_options: XlaOptions = ()


_settings = _Settings()


def get_compile_options(platform: str | None = None) -> CompileOptions:
    """Return the options for a call on a JAX platform; by default, that of the current default device."""
    check_not_forked()
    uses_kernels = os.environ.get("CNTK_LAYERS_KERNELS") != "0"
    uses_gpu_kernels = uses_kernels and os.environ.get("CNTK_LAYERS_GPU_KERNELS") == "1"
    return _build_options(platform or get_default_platform(), uses_kernels, uses_gpu_kernels, _settings)


@functools.cache
def _build_options(platform: str, uses_kernels: bool, uses_gpu_kernels: bool, settings: _Settings) -> CompileOptions:
    backends: dict[str, Backend] = {
        "cpu": CpuBackend(uses_kernels=uses_kernels),
        "gpu": GpuBackend(uses_kernels=uses_gpu_kernels, mixed_precision=settings.mixed_precision),
    }
    backend = settings.backend or backends.get(platform, XlaBackend())
    return CompileOptions(backend, settings.mixed_precision, settings.xla_options)


def set_mixed_precision(enable: bool) -> None:
    """From now on, multiply dense float32 operands of matmuls and convolutions in bfloat16, or stop doing so.

    Weights, learner states, losses and every other op stay float32. It is faster on GPUs and on CPUs with
    bfloat16 instructions, and slower elsewhere.
    """
    global _settings
    _settings = dataclasses.replace(_settings, mixed_precision=bool(enable))


def add_xla_options(**options: bool | int | str) -> None:
    """Pass these options to XLA in every later call."""
    global _settings
    _settings = dataclasses.replace(_settings, xla_options=tuple((dict(_settings.xla_options) | options).items()))


@contextlib.contextmanager
def override_settings(backend: Backend | None = None) -> Iterator[None]:
    """Use `backend` on every device, if one is given. All settings are restored on exit."""
    global _settings
    previous, _settings = _settings, dataclasses.replace(_settings, backend=backend or _settings.backend)
    try:
        yield
    finally:
        _settings = previous
