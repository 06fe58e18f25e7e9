"""The other names under which CNTK's classes expose what is implemented here."""

from __future__ import annotations

from cntk_layers import ops
from cntk_layers.graph import Axis, DeviceDescriptor, Function, Variable, cpu
from cntk_layers.graph.variable import StoredVariable
from cntk_layers.readers import MinibatchData
from cntk_layers.runtime import devices
from cntk_layers.values import NDArrayView, Value

_STATIC_METHODS: dict[type, dict[str, object]] = {
    Axis: {"end_static_axis": Axis.new_leading_axis},
    DeviceDescriptor: {"cpu_device": cpu, "gpu_device": devices.gpu}
    | {name: getattr(devices, name) for name in devices.__all__ if name != "gpu"},
    Function: {name: getattr(ops, name) for name in ("native_user_function", "register_native_user_function")},
}


def _describe(self: object) -> str:
    """The same text as `repr`."""
    return repr(self)


def _get_value(self: StoredVariable) -> NDArrayView:
    """A copy of the value."""
    return NDArrayView.of(self.value)


def install_members() -> None:
    """Add the members to their classes."""
    for owner, functions in _STATIC_METHODS.items():
        for name, function in functions.items():
            setattr(owner, name, staticmethod(function))  # type: ignore[arg-type]
    for owner in (Axis, DeviceDescriptor, Function, MinibatchData, NDArrayView, Value, Variable):
        owner.as_string = _describe  # type: ignore[union-attr]
    StoredVariable.get_value = _get_value  # type: ignore[attr-defined]
