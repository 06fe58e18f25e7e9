"""Each worker's GPU, with the CUDA driver and JAX's device list mocked."""

import ctypes
import os
import types

import jax
import numpy as np
import pytest

import cntk as C
from cntk_layers.runtime import devices
from cntk_layers.train.distributed import gpu_assignment, runtime
from cntk_layers.train.distributed.launch import read_launch_config
from cntk_layers.train.distributed.workers import choose_exchange_platform


@pytest.fixture
def start_worker(monkeypatch):
    """Returns a function that simulates the import of the package in a worker, and returns JAX's options."""

    def start(local_rank, worker_count, gpu_count):
        def get_device_count(pointer):
            pointer.contents.value = gpu_count
            return 0

        options, driver = {}, types.SimpleNamespace(cuInit=lambda flags: 0, cuDeviceGetCount=get_device_count)
        environment = {
            "CNTK_LAYERS_WORKERS": str(worker_count),
            "CNTK_LAYERS_RANK": str(local_rank),
            "CNTK_LAYERS_COORDINATOR": "127.0.0.1:23456",
        }
        monkeypatch.setattr(os, "environ", environment)
        monkeypatch.setattr(ctypes, "CDLL", lambda name: driver)
        monkeypatch.setattr(jax.config, "update", options.__setitem__)
        monkeypatch.setattr(devices, "_gpu_assignment", None)
        gpu_assignment.assign_worker_gpu()
        return options

    return start


@pytest.mark.parametrize(
    ("local_rank", "worker_count", "expected"), [(0, 2, "0"), (1, 2, "1"), (2, 4, "0"), (3, 4, "1")]
)
def test_local_ranks_wrap_around_the_gpus(start_worker, local_rank, worker_count, expected):
    assert start_worker(local_rank, worker_count, gpu_count=2) == {"jax_cuda_visible_devices": expected}
    assert os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") == ("false" if worker_count > 2 else None)


@pytest.mark.parametrize(("worker_count", "gpu_count"), [(1, 4), (2, 0)])
def test_a_single_worker_or_a_host_without_gpus_has_no_assignment(start_worker, worker_count, gpu_count):
    assert start_worker(0, worker_count, gpu_count) == {} and devices.get_gpu_assignment() is None


@pytest.mark.parametrize("jax_gpus", [["own"], ["other", "own", "other"]], ids=["restricted", "started_earlier"])
def test_every_gpu_index_resolves_to_the_workers_gpu(start_worker, monkeypatch, jax_gpus):
    options = start_worker(4, 6, gpu_count=3)
    monkeypatch.setattr(jax, "local_devices", lambda backend: jax_gpus)
    monkeypatch.setattr(devices, "get_default_platform", lambda: "gpu")
    assert [C.gpu(index).id() for index in range(3)] == [1, 1, 1] and C.use_default_device().id() == 1
    assert C.try_set_default_device(C.gpu(0)) and options["jax_default_device"] == "own"
    with pytest.raises(ValueError, match="no GPU 3"):
        C.gpu(3)


@pytest.mark.parametrize("default_platform", ["cpu", "gpu"])
def test_the_runtime_starts_on_the_workers_gpu_and_keeps_a_cpu_default(start_worker, monkeypatch, default_platform):
    options, arguments = start_worker(3, 4, gpu_count=2), {}
    monkeypatch.setattr(runtime, "_get_configured_platform", lambda: default_platform)
    monkeypatch.setattr(runtime, "_find_local_address", lambda host, port: "127.0.0.1")
    for name in ("_move_variables_to_host", "_set_gloo_address", "clear_backends"):
        monkeypatch.setattr(runtime, name, lambda *_: None)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **keywords: arguments.update(keywords))
    runtime.start_runtime(read_launch_config())
    assert arguments["local_device_ids"] == [1]
    assert options["jax_default_device"] == (jax.devices("cpu")[0] if default_platform == "cpu" else None)


@pytest.mark.parametrize(
    ("locations", "expected"),
    [([(7, 0), (7, 1), (8, 0)], "gpu"), ([(7, 0), (7, 1), (7, 0)], "cpu"), ([(7, 0), (7, -1)], "cpu")],
)
def test_workers_exchange_on_gpus_only_if_each_has_its_own(locations, expected):
    assert choose_exchange_platform(np.array(locations)) == expected
