import pytest

from cntk_layers.kernels.cpu.codegen.kernel import Kernel
from cntk_layers.kernels.cpu.codegen.target import get_host_target


@pytest.fixture(autouse=True, scope="module")
def require_kernels(cpu_device):
    if not get_host_target():
        pytest.skip("this machine cannot run generated kernels")


@pytest.fixture
def traced_kernels(monkeypatch):
    """The class name of each kernel that is called during the test."""
    names, call = [], Kernel.__call__

    def record_call(kernel, *operands):
        names.append(type(kernel).__name__)
        return call(kernel, *operands)

    monkeypatch.setattr(Kernel, "__call__", record_call)
    return names
