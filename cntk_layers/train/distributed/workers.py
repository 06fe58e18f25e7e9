"""The workers of a job, and the protocol by which they agree on the next collective.

Every exchange of tensors follows a rendezvous, to which each worker contributes a collective tag and a few numbers.
A worker with another tag first joins the training steps that other workers request, with an empty minibatch. So a
worker can exhaust its data and proceed to a barrier, a checkpoint or its exit without a deadlock.
"""

from __future__ import annotations

import atexit
import concurrent.futures
import enum
import functools
import io
import itertools
import os
import socket
import sys
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from cntk_layers.compiler.batching.packing import RandomStream
from cntk_layers.formats.dictionary import dump_dictionary, read_dictionary
from cntk_layers.graph.device import DeviceKind
from cntk_layers.runtime.devices import get_jax_device, use_default_device
from cntk_layers.train.distributed.launch import LaunchConfig, read_launch_config
from cntk_layers.train.distributed.runtime import list_worker_devices, start_runtime

WORKER_AXIS = "workers"
_GATHER_ROW_SIZE = 8
#: Learners have the tags below this.
_FIRST_RESERVED_TAG = 2**40


class CollectiveTag(enum.IntEnum):
    """The purpose of a rendezvous, other than a learner's step. The lowest tag is served first."""

    barrier = _FIRST_RESERVED_TAG
    test = enum.auto()
    checkpoint = enum.auto()
    restore = enum.auto()
    exit = enum.auto()


class Participant(Protocol):
    """A distributed learner's interface to the rendezvous."""

    def join_collective(self, payloads: np.ndarray) -> None:
        """Join a collective that other workers have requested with these payloads, one row for each rank."""

    def flush_updates(self) -> None:
        """Apply all outstanding updates. All workers call this together."""


class WorkerGroup:
    """This worker's view of a set of workers. It connects to them on first use."""

    def __init__(self, config: LaunchConfig) -> None:
        self._config, self.rank, self.size = config, config.rank, config.size
        self._is_connected = self._is_finalized = self._has_failed = False
        self._participants: weakref.WeakValueDictionary[int, Participant] = weakref.WeakValueDictionary()
        self._learner_tags = itertools.count()
        #: The learners that have taken a step since their last `flush_updates`, by tag.
        self.unflushed_learners: dict[int, Participant] = {}
        self._async_exchange: concurrent.futures.Future[Any] | None = None
        self._executor = concurrent.futures.ThreadPoolExecutor(1, "exchange")

    def connect(self) -> None:
        """Connect to the other workers, unless that is done or there are none."""
        if self.size == 1 or self._is_connected:
            return
        start_runtime(self._config)
        self._is_connected, RandomStream.worker = True, self.rank
        atexit.register(self._finalize_at_exit)
        # The rendezvous runs on the CPUs, so that it never waits for a GPU.
        cpu_mesh = Mesh(list_worker_devices("cpu", self.size), WORKER_AXIS)
        self._all_gather = _compile_collective(lambda row: jax.lax.all_gather(row, WORKER_AXIS), cpu_mesh)
        # Gloo's connection timeout is short, so its first collective must run now, while all workers are waiting.
        device = use_default_device()
        gpu_index = device.id() if device.type() is DeviceKind.GPU else -1
        locations = self.gather_numbers([zlib.crc32(socket.gethostname().encode()), gpu_index])[:, :2]
        self._tensor_mesh = Mesh(list_worker_devices(choose_exchange_platform(locations), self.size), WORKER_AXIS)
        self._all_reduce = self.compile_collective(lambda vector: jax.lax.psum(vector, WORKER_AXIS))

    def register_learner(self, learner: Participant) -> int:
        """Return the tag of a new learner. All workers must create their learners in the same order."""
        self.connect()
        tag = next(self._learner_tags)
        self._participants[tag] = learner
        return tag

    def compile_collective[Result](self, function: Callable[..., Result]) -> Callable[..., Result]:
        """Compile a function of this worker's arrays that uses collectives over `WORKER_AXIS`."""
        collective, device = _compile_collective(function, self._tensor_mesh), get_jax_device(use_default_device())
        if device in self._tensor_mesh.local_devices:
            return collective
        return lambda *arrays: jax.device_put(collective(*arrays), device)

    def sum_vectors(self, vector: jax.Array | np.ndarray) -> jax.Array:
        """Return the sum of all workers' vectors. Call it only after a rendezvous."""
        return self._all_reduce(vector) if self.size > 1 else jax.device_put(vector)

    def start_async_exchange[Result](self, exchange: Callable[[], Result]) -> concurrent.futures.Future[Result]:
        """Run `exchange` on another thread. The next rendezvous waits for it."""
        self._async_exchange = self._executor.submit(lambda: jax.block_until_ready(exchange()))
        return self._async_exchange

    def gather_numbers(self, numbers: Sequence[float]) -> np.ndarray:
        """Return each worker's `numbers` as a zero-padded row. Call it only after a rendezvous."""
        row = np.zeros(_GATHER_ROW_SIZE)
        row[: len(numbers)] = numbers
        if self.size == 1:
            return row[None]
        if self._is_finalized:
            raise RuntimeError("the workers have disconnected; Communicator.finalize() must come after all training")
        try:
            if self._async_exchange:
                self._async_exchange.result()
            return np.array(self._all_gather(row.view(np.uint32))).view(np.float64)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            self._has_failed = True
            cause = str(error).strip().partition("\n")[0]
            raise RuntimeError(
                f"worker {self.rank} lost contact with another worker, which has probably died; "
                f"start the job again to resume from its last checkpoint ({cause})"
            ) from None

    def rendezvous(self, tag: int, payload: Sequence[float] = ()) -> np.ndarray:
        """Return each worker's `payload` as a row. For a learner's tag, workers with another tag have a zero row."""
        self.connect()
        while True:
            rows = self.gather_numbers([tag, min(self.unflushed_learners, default=_FIRST_RESERVED_TAG), *payload])
            tags, (served_tag, unflushed_tag) = rows[:, 0], map(int, rows[:, :2].min(axis=0))
            payloads = np.where((tags == served_tag)[:, None], rows[:, 2:], 0)
            if served_tag < _FIRST_RESERVED_TAG:
                if served_tag == tag:
                    return payloads
                self._get_participant(served_tag).join_collective(payloads)
            elif unflushed_tag < _FIRST_RESERVED_TAG:
                self._get_participant(unflushed_tag).flush_updates()
                self.unflushed_learners.pop(unflushed_tag, None)
            elif (tags == tag).all():
                return payloads
            else:
                self._has_failed = True
                calls = ", ".join(f"worker {rank} at {CollectiveTag(int(each)).name}" for rank, each in enumerate(tags))
                raise RuntimeError(f"the workers are in different collectives: {calls}; all must make the same calls")

    def _get_participant(self, tag: int) -> Participant:
        if tag not in self._participants:
            self._has_failed = True
            raise RuntimeError(f"other workers train with a distributed learner that worker {self.rank} does not have")
        return self._participants[tag]

    def gather_dictionaries(self, dictionary: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Return each worker's dictionary of checkpoint values. Call it only after a rendezvous."""
        file = io.BytesIO()
        dump_dictionary({"shared": dictionary}, file)
        offsets = [0, *self.gather_numbers([file.tell()])[:, 0].astype(int).cumsum()]
        # Each buffer size is a compilation, so it is rounded up.
        buffer = np.zeros(offsets[-1] + -offsets[-1] % 2**16, np.uint8)
        buffer[offsets[self.rank] : offsets[self.rank + 1]] = np.frombuffer(file.getbuffer(), np.uint8)
        buffer = np.asarray(self.sum_vectors(buffer.view(np.uint32))).view(np.uint8)
        return [read_dictionary(buffer[start:end].tobytes())["shared"] for start, end in itertools.pairwise(offsets)]

    def finalize(self) -> None:
        """Wait until all workers have finished, and disconnect. Afterwards they can exit independently."""
        if self._is_finalized or (self.size > 1 and not self._is_connected):
            return
        self.rendezvous(CollectiveTag.exit)
        if self.size > 1:
            self._is_finalized = True
            jax.distributed.shutdown()

    def _finalize_at_exit(self) -> None:
        # After an error, JAX's shutdown barrier would deadlock with workers that wait in a collective.
        has_failed = self._has_failed or hasattr(sys, "last_value")
        try:
            if not has_failed:
                self.finalize()
        except RuntimeError as error:
            has_failed = True
            print(f"RuntimeError: {error}", file=sys.stderr)
        if has_failed and not self._is_finalized:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(1)


def choose_exchange_platform(locations: np.ndarray) -> str:
    """`locations` has a row (host id, GPU index or -1) for each worker. NCCL needs a distinct GPU for every rank."""
    has_distinct_gpus = (locations[:, 1] >= 0).all() and len(np.unique(locations, axis=0)) == len(locations)
    return "gpu" if has_distinct_gpus else "cpu"


def _compile_collective[Result](function: Callable[..., Result], mesh: Mesh) -> Callable[..., Result]:
    """Every argument and result has at least one axis, along which the workers' arrays are concatenated."""
    spec = PartitionSpec(WORKER_AXIS)
    executable = jax.jit(jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))

    def make_global_array(local_array: jax.Array | np.ndarray) -> jax.Array:
        shape = (mesh.size * len(local_array), *local_array.shape[1:])
        shard = jax.device_put(local_array, mesh.local_devices[0])
        return jax.make_array_from_single_device_arrays(shape, NamedSharding(mesh, spec), [shard])

    def run_collective(*local_arrays: object) -> Result:
        result = executable(*jax.tree.map(make_global_array, local_arrays))
        return jax.tree.map(lambda global_array: global_array.addressable_data(0), result)

    return run_collective


@functools.cache
def get_job_group() -> WorkerGroup:
    """Return the group of all workers that the launcher started."""
    return WorkerGroup(read_launch_config())


@functools.cache
def get_local_group() -> WorkerGroup:
    """Return a group of this worker alone, for training that is not distributed."""
    return WorkerGroup(LaunchConfig())
