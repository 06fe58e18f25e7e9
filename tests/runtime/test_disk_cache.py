import os
import subprocess
import sys

import pytest

from cntk_layers.runtime.disk_cache import _ChecksummedCache
from tests.scripts import run_script

PROGRAM = """
import cntk as C, numpy as np
x = C.sequence.input_variable(2)
print(C.layers.Recurrence(C.layers.LSTM(3))(x).eval([np.ones((2, 2), "f")])[0].shape)
"""
CACHED_PROGRAM = """
x = C.input_variable(300)
model = layers.Sequential([layers.Dense(300, C.tanh), layers.Dense(300)])(x)
trainer = C.Trainer(model, C.squared_error(model, x), [C.momentum_sgd(model.parameters, 0.001, 0.9)])
trainer.train_minibatch({x: np.ones((64, 300), np.float32)})
print(trainer.previous_minibatch_loss_average, model.parameters[0].value.sum())
"""


@pytest.mark.parametrize("length", [0, 20, 40, None])
def test_a_truncated_or_changed_entry_is_a_miss_and_is_replaced(tmp_path, length):
    cache, value = _ChecksummedCache(str(tmp_path), max_size=1000), bytes(range(100))
    cache.put("key", value)
    (entry,) = tmp_path.glob("*-cache")
    entry.write_bytes(entry.read_bytes()[:-1] + b"x" if length is None else entry.read_bytes()[:length])
    assert cache.get("key") is None
    cache.put("key", value)
    assert cache.get("key") == value


@pytest.mark.slow
def test_corrupt_cache_entry_is_recompiled(tmp_path):
    expected = run_script(CACHED_PROGRAM, tmp_path).stdout
    entry = max(tmp_path.glob("*-cache"), key=lambda path: path.stat().st_size)
    original = entry.read_bytes()
    for sixteenths in range(6, 14):
        corrupt = bytearray(original)
        corrupt[len(corrupt) * sixteenths // 16] ^= 0x10
        entry.write_bytes(corrupt)
        result = run_script(CACHED_PROGRAM, tmp_path)
        assert (result.returncode, result.stdout) == (0, expected)


@pytest.mark.slow
def test_cache_entry_truncated_by_full_disk_is_replaced(tmp_path):
    run_script("resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))" + CACHED_PROGRAM, tmp_path)
    run_script(CACHED_PROGRAM, tmp_path)
    assert "Error reading persistent compilation cache" not in run_script(CACHED_PROGRAM, tmp_path).stderr


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "getuid"), reason="needs POSIX permissions")
@pytest.mark.parametrize(("mode", "is_used"), [(0o700, True), (0o777, False)])
def test_the_disk_cache_is_used_only_if_it_is_private(tmp_path, mode, is_used):
    tmp_path.chmod(mode)
    environment = {**os.environ, "CNTK_LAYERS_CACHE": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("(2, 3)\n", "")
    assert any(tmp_path.iterdir()) == is_used
