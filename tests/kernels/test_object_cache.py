"""The disk cache of generated machine code."""

import os

import jax
import pytest

from cntk_layers.kernels.cpu.codegen import object_cache
from cntk_layers.kernels.cpu.codegen.object_cache import ObjectFile, read_entry, write_entry
from tests.kernels.support import run_script

ENTRY = ObjectFile(b"\x7fELF\n\x00code", ("first", "second"))


@pytest.fixture
def cache_directory(tmp_path):
    previous_root = jax.config.values["jax_compilation_cache_dir"]
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    yield tmp_path / "cpu_kernels"
    jax.config.update("jax_compilation_cache_dir", previous_root)


def test_corrupt_truncated_or_renamed_entry_is_a_miss(cache_directory):
    write_entry("key", ENTRY)
    assert read_entry("key") == ENTRY
    path = cache_directory / "key"
    content = path.read_bytes()
    for offset in range(len(content)):
        for corrupt in content[:offset], content[:offset] + bytes([content[offset] ^ 0x10]) + content[offset + 1 :]:
            path.write_bytes(corrupt)
            assert read_entry("key") is None
    (cache_directory / "other").write_bytes(content)
    assert read_entry("other") is None


def test_directory_that_cannot_be_created_disables_the_cache(cache_directory):
    cache_directory.touch()
    write_entry("key", ENTRY)
    assert read_entry("key") is None


def test_least_recently_used_entries_are_evicted(cache_directory, monkeypatch):
    for timestamp, key in enumerate("abc"):
        write_entry(key, ENTRY)
        os.utime(cache_directory / key, (timestamp, timestamp))
    read_entry("a")
    monkeypatch.setattr(object_cache, "_MAX_BYTES", 2 * (cache_directory / "a").stat().st_size)
    object_cache._evict_entries.cache_clear()
    write_entry("d", ENTRY)
    assert sorted(os.listdir(cache_directory)) == ["a", "c", "d"]


@pytest.mark.slow
def test_later_process_compiles_only_what_the_cache_lacks(tmp_path):
    source = """
        import numpy as np
        import cntk as C
        from cntk_layers.kernels.cpu.codegen import jit

        modules, compile_module = [], jit._compile_module
        jit._compile_module = lambda module, optimize: modules.append(module) or compile_module(module, optimize)
        weight = np.arange(128 * 128, dtype=np.float32).reshape(128, 128)
        assert np.array_equal(C.times(C.input_variable(128), weight).eval(np.eye(128, dtype=np.float32)), weight)
        print(len(modules))
    """
    assert int(run_script(source, tmp_path)) > 2
    assert int(run_script(source, tmp_path)) == 0
    (subroutine_entry,) = tmp_path.glob("cpu_kernels/*multiply_panel*")
    subroutine_entry.unlink()
    # The subroutine, and the kernel that calls it.
    assert int(run_script(source, tmp_path)) == 2
