"""The processor that kernels are generated for. Importing this module does not load LLVM."""

from __future__ import annotations

import dataclasses
import functools
import logging
import os
import sys

from cntk_layers.kernels.cpu.codegen import xla_api
from cntk_layers.kernels.cpu.codegen.sizes import find_largest_divisor

_logger = logging.getLogger(__name__)

# The least number of registers that hold a register tile's operands rather than its accumulators.
_MIN_OPERAND_REGISTER_COUNT = 4


@dataclasses.dataclass(frozen=True)
class CpuTarget:
    """The number of floats in a vector register, of vector registers, and of cores that the process may use."""

    vector_width: int
    register_count: int
    core_count: int
    #: The number of vectors in each row of a matmul's register tile.
    vectors_per_block: int = 2

    @property
    def block_width(self) -> int:
        """The number of columns in a matmul's register tile. Kernels compute whole blocks of columns."""
        return self.vectors_per_block * self.vector_width

    @property
    def max_tile_height(self) -> int:
        """The number of rows of accumulators that fit in registers."""
        operand_register_count = max(self.vectors_per_block + 1, _MIN_OPERAND_REGISTER_COUNT)
        return (self.register_count - operand_register_count) // self.vectors_per_block

    def fit_vector_width(self, channel_count: int) -> CpuTarget:
        """This target with a vector width that divides `channel_count`. LLVM legalizes vectors of any width."""
        if channel_count % self.vector_width == 0:
            return self
        return dataclasses.replace(self, vector_width=find_largest_divisor(channel_count, 2 * self.vector_width))


@functools.cache
def get_host_target() -> CpuTarget | None:
    """The target of this machine, or None if it cannot run generated kernels. The reason is logged at INFO."""
    try:
        return _detect_host_target()
    except (ImportError, OSError, RuntimeError) as error:
        _logger.info("CPU kernels are unavailable, so XLA's code is used: %s", error)
        return None


def _detect_host_target() -> CpuTarget:
    if sys.platform != "linux":
        raise RuntimeError(f"they require Linux, and the platform is {sys.platform}")
    xla_api.check_compatibility()
    from llvmlite import binding

    binding.check_jit_execution()
    features, core_count = binding.get_host_cpu_features(), len(os.sched_getaffinity(0))
    if features.get("avx512f"):
        return CpuTarget(vector_width=16, register_count=32, core_count=core_count)
    if features.get("avx2") and features.get("fma"):
        return CpuTarget(vector_width=8, register_count=16, core_count=core_count)
    raise RuntimeError("the processor has neither AVX-512 nor AVX2 with FMA")
