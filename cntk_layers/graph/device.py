"""The names of devices. `runtime.devices` finds and selects them."""

from __future__ import annotations

import dataclasses
import enum
from pathlib import Path
from typing import Any


class DeviceKind(enum.IntEnum):
    """What `DeviceDescriptor.type` gives."""

    CPU = 0
    GPU = 1


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class DeviceDescriptor:
    """A device that computes: the CPU, or one GPU."""

    _kind: DeviceKind
    _index: int = 0

    def id(self) -> int:
        """Its number among the devices of its kind."""
        return self._index

    def type(self) -> DeviceKind:
        """Whether it is the CPU or a GPU."""
        return self._kind

    def is_locked(self) -> bool:
        """Whether a process has claimed it with `try_set_default_device(..., acquire_device_lock=True)`."""
        return self._kind is DeviceKind.GPU and _is_claimed(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DeviceDescriptor) and (self._kind, self._index) == (other._kind, other._index)

    def __hash__(self) -> int:
        return hash((self._kind, self._index))

    def __repr__(self) -> str:
        return "CPU" if self._kind is DeviceKind.CPU else f"GPU[{self._index}]"


def cpu() -> DeviceDescriptor:
    """The CPU."""
    return DeviceDescriptor(DeviceKind.CPU)


def device_lock(device: DeviceDescriptor) -> Any:
    """The file lock by which this user's processes claim a GPU."""
    import filelock

    directory = Path.home() / ".cache" / "cntk_layers"
    return filelock.FileLock(directory / f"gpu{device.id()}.lock", blocking=False)


def _is_claimed(device: DeviceDescriptor) -> bool:
    try:
        with device_lock(device):
            return False
    except TimeoutError:
        return True
