"""Compiled code and retained memory on the CPU grow no faster than the model and the data."""

import platform
import subprocess
import sys

import jax
import numpy as np
import pytest

from cntk_layers.backends.cpu.backend import CpuBackend

FREED_ARRAY_PROGRAM = """
import resource, numpy as np, cntk as C

def get_resident_megabytes():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize() / 2**20

model, data = C.layers.Dense(3)(C.input_variable(3)), np.ones((1, 3), np.float32)
model.eval(data)
baseline = get_resident_megabytes()
dataset, labels = np.ones(5 * 2**26, np.float32), np.ones(2**24, np.float32)
model.eval(data)
del dataset
print(get_resident_megabytes() - baseline)
"""


@pytest.mark.usefixtures("cpu_device")
def test_the_update_barrier_is_linear_in_the_number_of_parameters():
    def update_parameters(parameters):
        gradients = CpuBackend().compute_parameter_gradients(
            lambda _: dict(enumerate(map(jax.numpy.sin, parameters))), None, allow_factored=False
        )
        return [parameter - gradients[index] for index, parameter in enumerate(parameters)]

    small, large = (
        jax.jit(update_parameters).lower([np.ones(8, np.float32)] * count).compile().as_text().count("\n")
        for count in (8, 32)
    )
    assert large < 5 * small


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver() < ("glibc", "2.35"), reason="older allocators reject the mmap threshold")
def test_a_deleted_large_array_is_returned_to_the_system():
    assert float(subprocess.check_output([sys.executable, "-c", FREED_ARRAY_PROGRAM])) < 256
