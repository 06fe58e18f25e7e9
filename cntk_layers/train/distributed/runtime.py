"""Starts JAX's distributed runtime, with one device for each worker."""

from __future__ import annotations

import gc
import ipaddress
import os
import socket
from typing import Any

import jax
import numpy as np
from jax.extend.backend import clear_backends, register_backend_factory

from cntk_layers.graph.device import cpu
from cntk_layers.graph.variable import StoredVariable
from cntk_layers.runtime.devices import get_gpu_assignment, get_jax_device
from cntk_layers.train.distributed.launch import LaunchConfig, read_integer_variable

HEARTBEAT_TIMEOUT_SECONDS = 100
START_TIMEOUT_SECONDS = 300


def list_worker_devices(platform: str, worker_count: int) -> np.ndarray:
    """Return each worker's first device on `platform`, by rank."""
    device_of_rank = {device.process_index: device for device in reversed(jax.devices(platform))}
    if len(device_of_rank) != worker_count:
        raise RuntimeError(f"the launcher started {worker_count} workers, but JAX has {len(device_of_rank)} processes")
    return np.array([device_of_rank[rank] for rank in range(worker_count)])


def start_runtime(config: LaunchConfig) -> None:
    """Restart JAX's backends as part of the job, unless the script has done so. It blocks until all workers have."""
    if jax.distributed.is_initialized():
        return
    address = config.get_coordinator()
    host, _, port = address.rpartition(":")
    local_address = _find_local_address(host.strip("[]"), int(port))
    # Worker 0's host name may resolve locally to a loopback address, which other hosts cannot reach.
    is_single_host = host == "localhost" or (
        host.strip("[]") == local_address and ipaddress.ip_address(local_address).is_loopback
    )
    if os.environ.keys() & {"grpc_proxy", "https_proxy", "http_proxy"}:
        # gRPC would send the workers' traffic to that web proxy.
        os.environ["no_grpc_proxy"] = f"{host},{os.environ.get('no_grpc_proxy') or os.environ.get('no_proxy', host)}"
    _move_variables_to_host()
    uses_cpu = _get_configured_platform() == "cpu"
    clear_backends()
    jax.config.update("jax_default_device", None)
    # That service intercepts SIGTERM, by which launchers stop a job.
    jax.config.update("jax_enable_preemption_service", False)
    assignment = get_gpu_assignment()
    jax.distributed.initialize(
        address,
        config.size,
        config.rank,
        local_device_ids=[assignment.gpu_index if assignment else config.local_rank],
        # Detection would query cloud metadata servers.
        cluster_detection_method="deactivate",
        coordinator_bind_address=address if is_single_host else f"[::]:{port}",
        initialization_timeout=read_integer_variable("CNTK_LAYERS_START_SECONDS", START_TIMEOUT_SECONDS),
        heartbeat_timeout_seconds=read_integer_variable("CNTK_LAYERS_SILENCE_SECONDS", HEARTBEAT_TIMEOUT_SECONDS),
    )
    if is_single_host or not ipaddress.ip_address(local_address).is_loopback:
        _set_gloo_address(local_address)
    if uses_cpu:
        jax.config.update("jax_default_device", get_jax_device(cpu()))


def _get_configured_platform() -> str | None:
    """Return the platform of the default device that the script has set, without starting a backend."""
    device = jax.config.values["jax_default_device"]
    return getattr(device, "platform", device)


def _find_local_address(host: str, port: int) -> str:
    """Return this host's address on the route to `host`. Connecting a datagram socket sends nothing."""
    family, kind, _, _, target = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return probe.getsockname()[0]


def _move_variables_to_host() -> None:
    """The script may have computed something already, on a backend that must now be replaced."""
    for candidate in gc.get_objects():
        if issubclass(type(candidate), StoredVariable) and isinstance(candidate._data, jax.Array):
            candidate._data = np.array(candidate._data)


def _set_gloo_address(address: str) -> None:
    """Gloo would listen on whatever the host's name resolves to. JAX has no public setting for that."""
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax

    def make_client() -> object:
        client: Any = distributed.global_state.client
        return xla_bridge.make_cpu_client(client and _jax.make_gloo_tcp_collectives(client, hostname=address))

    register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)
