"""Reads from the launcher's environment variables this process's rank and the coordinator's address."""

from __future__ import annotations

import dataclasses
import os
import re
import socket
import struct
import zlib
from collections.abc import Callable

from cntk_layers.extras import require

LOOPBACK = "127.0.0.1"
# Below the ephemeral port ranges of Linux and macOS.
_PORTS = range(15000, 32000)


@dataclasses.dataclass(frozen=True)
class LaunchConfig:
    """This process's position in its job."""

    rank: int = 0
    size: int = 1
    #: The rank among the workers on this host, which selects the GPU.
    local_rank: int = 0
    #: Returns worker 0's host:port. It may communicate with the other workers.
    get_coordinator: Callable[[], str] = str
    #: The number of workers on this host, if the launcher reports it.
    local_size: int | None = None


def read_launch_config() -> LaunchConfig:
    """A process that no launcher started is the only worker."""
    config = (
        _read_explicit_config()
        or _read_open_mpi_config()
        or _read_mpich_config()
        or _read_slurm_config()
        or _read_pmi_config()
        or LaunchConfig()
    )
    if not 0 <= config.rank < config.size:
        raise ValueError(f"the environment makes this worker {config.rank} of {config.size}; ranks count from 0")
    address = os.environ.get("CNTK_LAYERS_COORDINATOR")
    if address and not re.fullmatch(r".+:\d+", address):
        raise ValueError(f"CNTK_LAYERS_COORDINATOR is worker 0's host:port, such as {LOOPBACK}:23456, got {address!r}")
    return dataclasses.replace(config, get_coordinator=lambda: address) if address else config


def read_integer_variable(name: str, default: int | None = None) -> int:
    """Read an environment variable that holds a non-negative integer."""
    text = os.environ.get(name, str(default))
    if not text.strip().isdigit():
        raise ValueError(f"the environment variable {name} must be a whole number, got {os.environ.get(name)!r}")
    return int(text)


def _read_explicit_config() -> LaunchConfig | None:
    if "CNTK_LAYERS_WORKERS" not in os.environ:
        return None

    def raise_missing_coordinator() -> str:
        raise ValueError("CNTK_LAYERS_WORKERS is set, so CNTK_LAYERS_COORDINATOR must give worker 0's host:port")

    rank = read_integer_variable("CNTK_LAYERS_RANK")
    return LaunchConfig(
        rank,
        read_integer_variable("CNTK_LAYERS_WORKERS"),
        read_integer_variable("CNTK_LAYERS_LOCAL_RANK", rank),
        raise_missing_coordinator,
    )


def _read_open_mpi_config() -> LaunchConfig | None:
    if "OMPI_COMM_WORLD_SIZE" not in os.environ:
        return None
    rank, size = read_integer_variable("OMPI_COMM_WORLD_RANK"), read_integer_variable("OMPI_COMM_WORLD_SIZE")
    job_id = os.environ.get("PMIX_NAMESPACE") or os.environ.get("OMPI_MCA_ess_base_jobid") or os.getppid()
    local_size = read_integer_variable("OMPI_COMM_WORLD_LOCAL_SIZE", size)
    get_coordinator = (lambda: _make_address(LOOPBACK, job_id)) if local_size == size else _broadcast_address
    return LaunchConfig(
        rank, size, read_integer_variable("OMPI_COMM_WORLD_LOCAL_RANK", rank), get_coordinator, local_size
    )


def _read_mpich_config() -> LaunchConfig | None:
    if "MPI_LOCALNRANKS" not in os.environ or "PMI_SIZE" not in os.environ:
        return None
    size, local_size = read_integer_variable("PMI_SIZE"), read_integer_variable("MPI_LOCALNRANKS")
    get_coordinator = (
        (lambda: _make_address(LOOPBACK, _get_launcher_pid())) if local_size == size else _broadcast_address
    )
    return LaunchConfig(
        read_integer_variable("PMI_RANK"), size, read_integer_variable("MPI_LOCALRANKID"), get_coordinator, local_size
    )


def _read_pmi_config() -> LaunchConfig | None:
    """For launchers that set only the rank and the size, such as MS-MPI's. They do not report the hosts."""
    if "PMI_RANK" not in os.environ or "PMI_SIZE" not in os.environ:
        return None
    rank, size = read_integer_variable("PMI_RANK"), read_integer_variable("PMI_SIZE")

    def get_coordinator() -> str:
        return _broadcast_address() if _get_mpi_size() == size else _make_address(LOOPBACK, _get_launcher_pid())

    return LaunchConfig(rank, size, read_integer_variable("CNTK_LAYERS_LOCAL_RANK", rank), get_coordinator)


def _get_mpi_size() -> int:
    """Return 1 if mpi4py or its MPI library is missing. A library of another launcher also reports 1."""
    try:
        return require("mpi4py.MPI", "mpi").COMM_WORLD.size
    except (ImportError, RuntimeError):
        return 1


def _get_launcher_pid() -> int:
    """PMI has no job id, so the launcher's process id serves. Behind a wrapper script, it is not the parent's."""
    try:
        with socket.fromfd(read_integer_variable("PMI_FD"), socket.AF_UNIX, socket.SOCK_STREAM) as pmi_socket:
            return struct.unpack("3i", pmi_socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
    except (AttributeError, OSError, ValueError):
        return os.getppid()


def _read_slurm_config() -> LaunchConfig | None:
    # Only `srun` sets this. A batch script's own commands run once, however many tasks the job has.
    nodes = os.environ.get("SLURM_STEP_NODELIST")
    if not nodes:
        return None
    size = read_integer_variable("SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in os.environ else "SLURM_NTASKS")
    host = parse_first_host(nodes) if re.search(r",|\[.*-", nodes) else LOOPBACK
    job_id = os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_STEP_ID")
    return LaunchConfig(
        read_integer_variable("SLURM_PROCID"),
        size,
        read_integer_variable("SLURM_LOCALID", 0),
        lambda: _make_address(host, job_id),
    )


def parse_first_host(nodes: str) -> str:
    """Return the first host of a Slurm node list, such as `gpu[03-05,09],big1`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def _make_address(host: str, job_id: object) -> str:
    """Derive the port from `job_id`, so that the workers agree without communication."""
    return f"{host}:{_PORTS[zlib.crc32(str(job_id).encode()) % len(_PORTS)]}"


def _broadcast_address() -> str:
    return require("mpi4py.MPI", "mpi").COMM_WORLD.bcast(_make_address(socket.gethostname(), os.getpid()))
