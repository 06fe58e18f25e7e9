"""Runs XLA's GPU compiler for an H100 on a machine without a GPU. Nothing is executed."""

import functools
import re
from typing import NamedTuple
from unittest import mock

import jax
import pytest
from jax.experimental import topologies

from cntk_layers.runtime import executable_cache
from tests.support import BACKENDS, use_backend

TARGET_CONFIG = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048 core_count: 132 fpus_per_core: 128
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 clock_rate_ghz: 1.98 device_memory_size: 84978434048
  cuda_compute_capability { major: 9 }
}
platform_name: "CUDA" dnn_version_info { major: 9 minor: 12 } device_description_str: "NVIDIA H100 80GB HBM3"
"""
LAUNCH_PATTERN = re.compile(r" (fusion|custom-call|copy|sort)\(")


class LaunchCounts(NamedTuple):
    outside_loops: int
    #: For one iteration of each while loop.
    per_iteration: list[int]


@functools.cache
def get_sharding():
    topology = topologies.get_topology_desc("h100", "cuda", target_config=TARGET_CONFIG, topology="1x1x1")
    return jax.sharding.make_single_device_sharding(topology.devices[0])


class _Compiled(BaseException):
    """Leaves a call once its program is compiled."""


def compile_for_h100(call, backend=BACKENDS["gpu"]):
    """Return the optimized HLO text of the first program that `call()` would run on a GPU back end."""
    jit = jax.jit

    def get_spec(x):
        if not hasattr(x, "dtype"):
            return x
        return jax.ShapeDtypeStruct(x.shape, jax.dtypes.canonicalize_dtype(x.dtype), sharding=get_sharding())

    def intercept_jit(function, **options):
        def compile_only(*arguments):
            raise _Compiled(jit(function, **options).lower(*jax.tree.map(get_spec, arguments)).compile().as_text())

        # Only `compile_function` passes compiler options.
        return compile_only if "compiler_options" in options else jit(function, **options)

    with (
        use_backend(backend),
        jax.default_matmul_precision("default"),
        mock.patch("jax.jit", intercept_jit),
        mock.patch.dict(executable_cache._cache, clear=True),
        pytest.raises(_Compiled) as compiled,
    ):
        call()
    return compiled.value.args[0]


def count_dynamic_loops(hlo_text):
    """Count the loops whose condition the host must read from the device in every iteration."""
    return sum("known_trip_count" not in line for line in re.findall(r" while\(.*", hlo_text))


def count_launches(hlo_text):
    computations = dict(re.findall(r"(?ms)^(?:ENTRY )?(%\S+) \(.*?\{\n(.*?)^\}", hlo_text))

    def count_in_computation(name):
        callees = re.findall(r" call\(.*?to_apply=(%[\w.\-]+)", computations[name])
        return len(LAUNCH_PATTERN.findall(computations[name])) + sum(map(count_in_computation, callees))

    bodies = re.findall(r"body=(%[\w.\-]+)", hlo_text)
    entry = re.search(r"(?m)^ENTRY (%\S+)", hlo_text)[1]
    return LaunchCounts(count_in_computation(entry), list(map(count_in_computation, bodies)))
