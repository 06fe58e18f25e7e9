"""`Communicator`: a script's interface to its distributed job."""

from __future__ import annotations

import dataclasses
import socket

from cntk_layers.train.distributed.workers import CollectiveTag, get_job_group

_host_names: list[str] = []


@dataclasses.dataclass(frozen=True)
class WorkerDescriptor:
    """One process of a job."""

    global_rank: int = 0
    host_id: str = ""


class Communicator:
    """The workers that `mpiexec` or `srun` started. A script that was started alone is the only worker.

    >>> C.Communicator.rank(), C.Communicator.num_workers()
    (0, 1)
    """

    def __init__(self) -> None:
        _connect_to_job()

    @staticmethod
    def num_workers() -> int:
        """How many workers there are."""
        return get_job_group().size

    @staticmethod
    def rank() -> int:
        """This worker's index, from 0."""
        return get_job_group().rank

    @staticmethod
    def is_main() -> bool:
        """Whether this is worker 0, which writes the checkpoints."""
        return get_job_group().rank == 0

    @staticmethod
    def current_worker() -> WorkerDescriptor:
        """This worker."""
        return WorkerDescriptor(get_job_group().rank, socket.gethostname())

    @staticmethod
    def workers() -> tuple[WorkerDescriptor, ...]:
        """All workers, by rank."""
        _connect_to_job()
        return tuple(WorkerDescriptor(rank, host) for rank, host in enumerate(_host_names))

    @staticmethod
    def barrier() -> None:
        """Wait until every worker has called this."""
        _connect_to_job()
        get_job_group().rendezvous(CollectiveTag.barrier)

    @staticmethod
    def finalize() -> None:
        """Wait until every worker has finished, and close the connections. Exiting does the same."""
        get_job_group().finalize()


def _connect_to_job() -> None:
    """Connect to the other workers, and gather their host names while all are synchronized."""
    group, host_name = get_job_group(), socket.gethostname()
    if not _host_names:
        group.connect()
        entries = group.gather_dictionaries({"host": host_name}) if group.size > 1 else [{"host": host_name}]
        _host_names.extend(entry["host"] for entry in entries)


def mpi_communicator() -> Communicator:
    """The communicator of all workers."""
    return Communicator()
