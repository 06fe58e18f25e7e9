"""Finds devices, and selects the one that programs run on."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax

from cntk_layers.graph.device import DeviceDescriptor, DeviceKind, cpu, device_lock

__all__ = [
    "all_devices",
    "get_gpu_properties",
    "gpu",
    "set_excluded_devices",
    "try_set_default_device",
    "use_default_device",
]

_excluded_devices: set[DeviceDescriptor] = set()
_acquired_locks: dict[DeviceDescriptor, Any] = {}


class GPUProperties(NamedTuple):
    """What JAX knows of a GPU. Memory is in megabytes, and is what this process may use."""

    device_id: int
    name: str
    version_major: int
    version_minor: int
    total_memory: int


class GpuAssignment(NamedTuple):
    """The only GPU that a worker of a distributed job uses."""

    gpu_index: int
    host_gpu_count: int


_gpu_assignment: GpuAssignment | None = None


def get_gpu_assignment() -> GpuAssignment | None:
    return _gpu_assignment


def set_gpu_assignment(assignment: GpuAssignment) -> None:
    global _gpu_assignment
    _gpu_assignment = assignment


def _get_jax_gpus() -> dict[int, jax.Device]:
    """Return the GPUs that this process may use, by their index on the host."""
    try:
        gpus = jax.local_devices(backend="gpu")
    except RuntimeError:
        return {}
    if _gpu_assignment is None:
        return dict(enumerate(gpus))
    # JAX lists the other GPUs too if it started before the assignment.
    return {_gpu_assignment.gpu_index: gpus[_gpu_assignment.gpu_index % len(gpus)]}


def get_jax_device(device: DeviceDescriptor) -> jax.Device:
    if not isinstance(device, DeviceDescriptor):
        raise TypeError(f"a device is cpu() or gpu(n), got {device!r}")
    return _get_jax_gpus()[device.id()] if device.type() is DeviceKind.GPU else jax.local_devices(backend="cpu")[0]


def get_default_platform() -> str:
    """Return the JAX platform, such as "cpu" or "gpu", that a call without a device runs on."""
    default = jax.default_device.value
    return jax.default_backend() if default is None else default if isinstance(default, str) else default.platform


def enable_cpu_platform() -> None:
    """Append the CPU to a `JAX_PLATFORMS` that omits it: `cpu()` and Python callbacks need it. The default stays."""
    platforms = jax.config.values["jax_platforms"]
    if platforms and "cpu" not in platforms.split(","):
        jax.config.update("jax_platforms", f"{platforms},cpu")


def use_device(device: DeviceDescriptor | None) -> contextlib.AbstractContextManager[Any]:
    """The scope of a call that was given a `device`. Parameters are bound to none, so they follow."""
    return contextlib.nullcontext() if device is None else jax.default_device(get_jax_device(device))


def all_devices() -> tuple[DeviceDescriptor, ...]:
    """Every GPU that JAX can use, then the CPU."""
    return (*(DeviceDescriptor(DeviceKind.GPU, index) for index in _get_jax_gpus()), cpu())


def gpu(device_id: int) -> DeviceDescriptor:
    """The GPU of that number. Raises ValueError if there is none.

    In a job of several workers, every GPU of the host resolves to the one that is assigned to this worker.
    """
    if _gpu_assignment and device_id in range(_gpu_assignment.host_gpu_count):
        device_id = _gpu_assignment.gpu_index
    device = DeviceDescriptor(DeviceKind.GPU, device_id)
    if device not in all_devices():
        count = len(_get_jax_gpus())
        hint = "" if count else "; use cpu(), or install cntk_layers[cuda] on a machine that has one"
        raise ValueError(f"there is no GPU {device_id}: JAX finds {count}{hint}")
    return device


def use_default_device() -> DeviceDescriptor:
    """The device that programs run on: the one that was set, else the first GPU, else the CPU."""
    default, gpus = jax.default_device.value, _get_jax_gpus()
    if get_default_platform() != "gpu":
        return cpu()
    return DeviceDescriptor(DeviceKind.GPU, next((index for index in gpus if gpus[index] == default), min(gpus)))


def try_set_default_device(new_default_device: DeviceDescriptor, acquire_device_lock: bool = False) -> bool:
    """Run on this device from now on. False if it is excluded, or if its lock is asked for and taken."""
    target = get_jax_device(new_default_device)
    if new_default_device in _excluded_devices:
        return False
    if (
        acquire_device_lock
        and new_default_device.type() is DeviceKind.GPU
        and new_default_device not in _acquired_locks
    ):
        lock = device_lock(new_default_device)
        try:
            lock.acquire()
        except TimeoutError:
            return False
        _acquired_locks[new_default_device] = lock
    jax.config.update("jax_default_device", target)
    return True


def set_excluded_devices(excluded_devices: Iterable[DeviceDescriptor]) -> None:
    """Keep these devices from being the default."""
    excluded = set(excluded_devices)
    allowed = [device for device in all_devices() if device not in excluded]
    if not allowed:
        raise ValueError("every device would be excluded; leave at least one")
    _excluded_devices.clear()
    _excluded_devices.update(excluded)
    if use_default_device() in excluded:
        try_set_default_device(allowed[0])


def get_gpu_properties(device: DeviceDescriptor) -> GPUProperties:
    """The name, compute capability and memory of a GPU."""
    if device.type() is not DeviceKind.GPU:
        raise ValueError("the CPU has no GPU properties; pass gpu(n)")
    jax_device = get_jax_device(device)
    major, _, minor = getattr(jax_device, "compute_capability", "").partition(".")
    memory = (jax_device.memory_stats() or {}).get("bytes_limit", 0)
    version = (int(major), int(minor)) if major.isdigit() else (0, 0)
    return GPUProperties(device.id(), jax_device.device_kind, *version, memory // 2**20)
