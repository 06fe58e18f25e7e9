"""Helpers that the tests of several kernels share."""

import os
import subprocess
import sys
import textwrap

import jax
import numpy as np
from numpy.testing import assert_allclose

from cntk_layers.kernels.cpu.codegen.target import CpuTarget

# LLVM splits vectors that are wider than the host's, so any host can check the AVX-512 tiling.
AVX2 = CpuTarget(vector_width=8, register_count=16, core_count=2)
AVX512 = CpuTarget(vector_width=16, register_count=32, core_count=5)


def run_script(source, cache_directory=""):
    environment = os.environ | {"CNTK_LAYERS_CACHE": str(cache_directory), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", textwrap.dedent(source)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600, check=False)
    assert result.returncode == 0, result.stderr[-1000:]
    return result.stdout


def draw_normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def assert_trees_close(actual_tree, expected_tree):
    for actual, expected in zip(jax.tree.leaves(actual_tree), jax.tree.leaves(expected_tree), strict=True):
        assert_allclose(actual, expected, atol=2e-5 * max(np.abs(expected).max(), 1), rtol=0, strict=True)
