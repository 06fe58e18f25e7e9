"""Runs compiled programs: devices, compile options, executable caches, and the methods that `Function` gains."""

from cntk_layers.backends.cpu import allocator
from cntk_layers.runtime import devices, forking, function_methods, to_jax

# XLA starts its threads at the first use of a device, which may come before the first compilation.
allocator.share_one_arena()
devices.enable_cpu_platform()
