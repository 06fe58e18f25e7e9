"""Compiles LLVM modules and links their machine code into this process."""

from __future__ import annotations

import functools
import hashlib
import threading
from collections.abc import Callable

import llvmlite
from llvmlite import binding, ir

from cntk_layers.kernels.cpu.codegen import object_cache

# Reentrant, because generating a module defines the subroutines that it calls.
_lock = threading.RLock()
_addresses: dict[str, int] = {}


def _create_target_machine(optimize: bool) -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.Target.from_default_triple().create_target_machine(
        cpu=binding.get_host_cpu_name(),
        features=binding.get_host_cpu_features().flatten(),
        opt=2 if optimize else 0,
        jit=True,
    )


# A target machine takes over a megabyte, so all modules share one for each optimization level.
_get_target_machine = functools.cache(_create_target_machine)


@functools.cache
def _get_linker() -> binding.ExecutionEngine:
    """The engine that holds all machine code. It is never freed, since XLA cannot unregister a handler."""
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _create_target_machine(optimize=False))


def _compile_module(module: ir.Module, optimize: bool) -> bytes:
    """Compile `module` to an object file. Its own LLVM context lets the IR and its constants be freed."""
    target_machine = _get_target_machine(optimize)
    module.triple, module.data_layout = target_machine.triple, str(target_machine.target_data)
    with binding.create_context() as context, binding.parse_assembly(str(module), context) as parsed_module:
        parsed_module.verify()
        return target_machine.emit_object(parsed_module)


@functools.cache
def _hash_compiler() -> str:
    """Identifies what determines an object file, other than its symbol."""
    description = llvmlite.__version__, binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    return hashlib.sha256(repr(description).encode()).hexdigest()[:16]


def _get_cache_key(symbol: str) -> str:
    return f"{symbol}-{_hash_compiler()}"


def _link_object(symbol: str, code: bytes) -> None:
    linker = _get_linker()
    linker.add_object_file(binding.ObjectFileRef.from_data(code))
    linker.finalize_object()
    _addresses[symbol] = linker.get_function_address(symbol)


def _link_from_cache(symbol: str) -> bool:
    """Link `symbol` and the functions that it calls, if the disk cache has them all. Return whether it is linked."""
    if symbol not in _addresses:
        entry = object_cache.read_entry(_get_cache_key(symbol))
        if entry and all(map(_link_from_cache, entry.dependencies)):
            _link_object(symbol, entry.code)
    return symbol in _addresses


def define_function(symbol: str, emit_module: Callable[[ir.Module], None], *, optimize: bool = True) -> int:
    """Return the address of the function `symbol`, which later modules can also call by name.

    Unless the function is cached, `emit_module` adds it to an empty module. Other functions must have internal linkage.
    """
    with _lock:
        if not _link_from_cache(symbol):
            module = ir.Module()
            emit_module(module)
            dependencies = tuple(name for name in module.globals if name in _addresses)
            entry = object_cache.ObjectFile(_compile_module(module, optimize), dependencies)
            object_cache.write_entry(_get_cache_key(symbol), entry)
            _link_object(symbol, entry.code)
        return _addresses[symbol]
