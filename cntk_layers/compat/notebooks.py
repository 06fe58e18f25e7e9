"""`cntk.tests.test_utils`, which CNTK's notebooks call to select a device."""

from __future__ import annotations

import os

from cntk_layers.graph import cpu
from cntk_layers.runtime.devices import gpu, try_set_default_device


def set_device_from_pytest_env() -> None:
    """Set the default device from TEST_DEVICE: `cpu` or -1, `gpu`, or a GPU index. Do nothing if it is not set."""
    name = os.environ.get("TEST_DEVICE", "")
    if name in ("cpu", "-1"):
        try_set_default_device(cpu())
    elif name == "gpu" or name.isdecimal():
        try_set_default_device(gpu(0 if name == "gpu" else int(name)))
    elif name:
        raise ValueError(f"TEST_DEVICE must be 'cpu', -1, 'gpu' or a GPU index, got {name!r}")
