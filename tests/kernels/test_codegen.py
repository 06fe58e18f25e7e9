"""Host detection, the handler's contract with XLA, and the lifetime of generated code."""

import dataclasses
import logging
import re
import runpy
import shutil
import threading
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cntk_layers as C
from cntk_layers.kernels import cpu
from cntk_layers.kernels.cpu.codegen import symbols, target, xla_api
from cntk_layers.kernels.cpu.lookup import GatherRows
from tests.kernels.support import AVX2, draw_normal, run_script


@pytest.fixture
def compiled_symbols(monkeypatch):
    """The name of each function that is compiled during the test."""
    from cntk_layers.kernels.cpu.codegen import jit

    names, compile_module = [], jit._compile_module

    def record_compilation(module, optimize):
        names.extend(function.name for function in module.functions if function.blocks and not function.linkage)
        return compile_module(module, optimize)

    monkeypatch.setattr(jit, "_compile_module", record_compilation)
    return names


def test_header_with_another_layout_is_refused():
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    xla_api.check_header(header)
    with pytest.raises(RuntimeError, match="XLA_FFI_CallFrame has the fields"):
        xla_api.check_header(header.replace("XLA_FFI_Args args;", "int added; XLA_FFI_Args args;"))
    with pytest.raises(RuntimeError, match="does not include version"):
        xla_api.check_header(header.replace("XLA_FFI_API_MAJOR 0", "XLA_FFI_API_MAJOR 1"))


def test_rejected_ffi_version_falls_back_to_xla(monkeypatch, caplog, request, traced_kernels):
    """The header includes version 0.0, but jaxlib no longer accepts handlers of that version."""
    monkeypatch.setattr(xla_api, "API_VERSION", (0, 0))
    target.get_host_target.cache_clear()
    request.addfinalizer(target.get_host_target.cache_clear)
    weight, data = draw_normal(131, 133), np.eye(131, dtype=np.float32)
    with caplog.at_level(logging.INFO, "cntk_layers"):
        assert_array_equal(C.times(C.input_variable(131), weight).eval(data), weight)
    assert not traced_kernels
    assert "CPU kernels are unavailable" in caplog.text and "API version" in caplog.text


def test_dead_kernel_is_not_compiled_and_equal_kernels_are_compiled_once(compiled_symbols):
    table, indices = draw_normal(9, 3), np.int32([4, 2, 8, 0, 1])

    def gather_repeatedly(table):
        GatherRows(AVX2, table.shape, 4)(table, indices[:4])
        return [GatherRows(AVX2, table.shape, 5)(x, indices)[0] for x in (table, -table)]

    assert_array_equal(jax.jit(gather_repeatedly)(table), [table[indices], -table[indices]])
    assert sum("GatherRows" in symbol for symbol in compiled_symbols) == 1


@pytest.mark.slow
def test_deeper_network_of_the_same_blocks_compiles_no_new_code(compiled_symbols):
    def train_network(block_count):
        x = hidden = C.input_variable((24, 7, 9))
        for _ in range(block_count):
            convolved = C.layers.Convolution2D(3, 24, pad=True, bias=False)(hidden)
            hidden = C.relu(hidden + C.layers.BatchNormalization(map_rank=1)(convolved))
        trainer = C.Trainer(hidden, C.reduce_mean(hidden * hidden), [C.sgd(hidden.parameters, 0.01)])
        trainer.train_minibatch({x: draw_normal(4, *x.shape)})

    train_network(2)
    assert any("BatchNormBackward" in symbol for symbol in compiled_symbols)
    compiled_symbols.clear()
    train_network(5)
    assert not compiled_symbols


def test_xla_compiles_without_waiting_for_a_kernel(monkeypatch):
    has_compiled, emit_task, emitted_kernels = threading.Event(), GatherRows.emit_task, []

    def emit_after_compilation(*arguments):
        assert has_compiled.wait(timeout=60)
        emitted_kernels.append(arguments[0])
        emit_task(*arguments)

    def gather_rows(table):
        return GatherRows(AVX2, table.shape, 2)(table, np.int32([6, 1]))[0]

    monkeypatch.setattr(GatherRows, "emit_task", emit_after_compilation)
    table = draw_normal(11, 3)
    executable = jax.jit(gather_rows).lower(table).compile()
    assert not emitted_kernels
    has_compiled.set()
    assert_array_equal(executable(table), table[[6, 1]])
    assert len(emitted_kernels) == 1


def test_kernel_that_cannot_be_generated_fails_the_call_and_is_generated_later(monkeypatch):
    def raise_memory_error(*_):
        raise MemoryError("no room for code")

    table, kernel = draw_normal(13, 3), GatherRows(AVX2, (13, 3), 1)
    with monkeypatch.context() as patch, pytest.raises(jax.errors.JaxRuntimeError, match="no room for code"):
        patch.setattr(GatherRows, "emit_task", raise_memory_error)
        jax.block_until_ready(kernel(table, np.int32([5])))
    assert_array_equal(kernel(table, np.int32([5]))[0], table[[5]])


@pytest.mark.slow
def test_kernel_is_generated_in_an_exit_handler_where_no_thread_can_start():
    output = run_script("""
        import atexit
        import numpy as np
        from cntk_layers.kernels.cpu.codegen.target import CpuTarget
        from cntk_layers.kernels.cpu.lookup import gather_rows

        atexit.register(lambda: print(*gather_rows(CpuTarget(8, 16, 1), np.float32([3, 4]), np.int32([1]))))
    """)
    assert output.split() == ["4.0"]


def test_differentiating_a_kernel_names_the_setting_that_disables_kernels():
    table = draw_normal(4, 2)
    with pytest.raises(ValueError, match="CNTK_LAYERS_KERNELS=0"):
        jax.jvp(lambda x: GatherRows(AVX2, x.shape, 1)(x, np.int32([0])), [table], [table])


@pytest.mark.parametrize("file_name", ["cpu/vision/direct.py", "rows/translation.py"])
def test_symbols_change_with_the_source_of_any_kernel(tmp_path, file_name):
    directory = shutil.copytree(Path(cpu.__file__).parents[1], tmp_path / "kernels")

    def make_symbol():
        return runpy.run_path(str(directory / "cpu/codegen/symbols.py"))["make_symbol"]("label", AVX2)

    assert make_symbol() == symbols.make_symbol("label", AVX2)
    assert make_symbol() != symbols.make_symbol("label", dataclasses.replace(AVX2, core_count=3))
    with open(directory / file_name, "a") as file:
        file.write("_BAND_SIZE = 1\n")
    assert make_symbol() != symbols.make_symbol("label", AVX2)


def test_kernel_runs_on_one_thread_when_its_job_cannot_be_allocated():
    output = run_script("""
        import ctypes, sys
        import numpy as np
        import cntk
        from cntk_layers.kernels.cpu.codegen.target import CpuTarget
        from cntk_layers.kernels.cpu.lookup import gather_rows

        assert not any(name.startswith("llvmlite") for name in sys.modules), "importing cntk loaded LLVM"
        from llvmlite import binding

        requests = []
        fail_allocation = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(requests.append)
        binding.add_symbol("malloc", ctypes.cast(fail_allocation, ctypes.c_void_p).value)
        table, indices = np.arange(12, dtype=np.float32).reshape(4, 3), np.arange(2000, dtype=np.int32) % 4
        print(np.array_equal(gather_rows(CpuTarget(8, 16, 3), table, indices), table[indices]), len(requests))
    """)
    assert output.split() == ["True", "1"]


@pytest.mark.slow
def test_deleted_models_release_their_memory():
    output = run_script("""
        import ctypes, gc, resource
        import numpy as np
        import cntk as C
        from cntk import layers

        usage = []
        for hidden_size in range(200, 209):
            x = C.input_variable(100)
            model = layers.Sequential([layers.Dense(hidden_size, C.relu), layers.Dense(100)])(x)
            trainer = C.Trainer(model, C.squared_error(model, x), [C.sgd(model.parameters, 0.01)])
            trainer.train_minibatch({x: np.ones((64, 100), np.float32)})
            trainer.previous_minibatch_loss_average
            del model, trainer
            gc.collect()
            ctypes.CDLL(None).malloc_trim(0)
            usage.append(int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize() >> 20)
        print((usage[-1] - usage[3]) / 5)
    """)
    megabytes_per_model = float(output)
    assert megabytes_per_model < 2


def test_the_matmul_microkernel_spills_no_vector():
    assembly = run_script(
        """
        import numpy as np
        from llvmlite import binding

        from cntk_layers.kernels.cpu.codegen import target
        from cntk_layers.kernels.cpu.matmul import dense

        emit_object = binding.TargetMachine.emit_object

        def print_microkernel(machine, module):
            if any("multiply_panel" in each.name and not each.is_declaration for each in module.functions):
                print(machine.emit_assembly(module.clone()))
            return emit_object(machine, module)

        binding.TargetMachine.emit_object = print_microkernel
        dense.multiply_rows(target.get_host_target(), 8, *np.ones((2, 8, 8), np.float32))
        """
    )
    assert "vfmadd" in assembly
    assert re.findall(r"%[yz]mm\d+, -?\d*\(%rsp\)", assembly) == []
