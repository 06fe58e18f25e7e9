"""Training on several processes, hosts and devices."""

from cntk_layers.train.distributed.block_momentum import block_momentum_distributed_learner
from cntk_layers.train.distributed.communicator import Communicator, WorkerDescriptor, mpi_communicator
from cntk_layers.train.distributed.data_parallel import data_parallel_distributed_learner
from cntk_layers.train.distributed.devices import use_local_devices
from cntk_layers.train.distributed.gpu_assignment import assign_worker_gpu
from cntk_layers.train.distributed.learner import DistributedLearner

__all__ = [
    "Communicator",
    "DistributedLearner",
    "WorkerDescriptor",
    "block_momentum_distributed_learner",
    "data_parallel_distributed_learner",
    "mpi_communicator",
    "use_local_devices",
]

assign_worker_gpu()
