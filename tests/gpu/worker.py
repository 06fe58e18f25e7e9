"""Runs kernels in a worker process, with a timeout.

In Pallas's interpreter, each thread block that waits at a barrier occupies a thread of XLA's pool. So a cluster needs
more threads than a small machine has cores, and their number is fixed when JAX starts.
"""

import contextlib
import logging
import multiprocessing
import os
from logging.handlers import BufferingHandler
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
from jax.experimental.pallas import mosaic_gpu as plgpu

from cntk_layers.kernels.gpu.grouping import SequenceBounds
from cntk_layers.kernels.gpu.loop_kernel import LoopKernel
from cntk_layers.kernels.gpu.scan import scan_sequences
from cntk_layers.kernels.gpu.target import GpuTarget
from tests.gpu.cells import KERNEL_BACKEND, LARGE_MODELS, MODELS, TARGET
from tests.kernels.test_loop import FUNCTIONS
from tests.support import BACKENDS, compute_values_and_gradients

TIMEOUT_SECONDS = 400


class Worker:
    def __init__(self):
        self._pool = None

    def call(self, function, *arguments):
        """Return the `Observation` of a function of this module. After an error, the next call has a new process."""
        if self._pool is None:
            with mock.patch.dict(os.environ, PJRT_NPROC="16"):
                self._pool = multiprocessing.get_context("spawn").Pool(1)
        try:
            return self._pool.apply_async(observe_call, (function, *arguments)).get(TIMEOUT_SECONDS)
        except BaseException:
            self.close()
            raise

    def close(self):
        if self._pool is not None:
            self._pool.terminate()
            self._pool = None


class Observation(NamedTuple):
    result: Any
    kernel_count: int
    fallbacks: list[str]
    has_race: bool


@contextlib.contextmanager
def record_fallbacks():
    """Yields a list that receives the logged reasons for which kernels were not used."""
    logger, handler, messages = logging.getLogger("cntk_layers.backends.fallback"), BufferingHandler(10**6), []
    level = logger.level
    logger.setLevel(logging.INFO)
    with mock.patch.object(logger, "handlers", [handler]):
        try:
            yield messages
        finally:
            logger.setLevel(level)
    messages += [message for record in handler.buffer if "associative scan" not in (message := record.getMessage())]


def observe_call(function, *arguments):
    with (
        record_fallbacks() as fallbacks,
        mock.patch.object(LoopKernel, "__call__", autospec=True, side_effect=LoopKernel.__call__) as call_kernel,
    ):
        result = jax.tree.map(np.asarray, function(*arguments))
    return Observation(result, call_kernel.call_count, fallbacks, has_found_race())


def has_found_race():
    """JAX 0.11 only prints a race, whereas JAX 0.12 raises an error instead."""
    return gpu_callbacks._races is not None and gpu_callbacks.get_races().races_found


def run_model(name, precision="highest"):
    """Return the values and gradients from the kernels, and those from the XLA back end."""
    model, feeds = (MODELS | LARGE_MODELS)[name]()
    with jax.default_matmul_precision(precision):
        actual = compute_values_and_gradients(model, feeds, KERNEL_BACKEND)
    return actual, compute_values_and_gradients(model, feeds, BACKENDS["xla"])


def make_bounds(lengths, capacity):
    lengths = np.int32(lengths)
    sequence_of_row = np.pad(np.arange(len(lengths)).repeat(lengths), (0, capacity - lengths.sum()))
    arrays = map(jax.numpy.int32, (lengths.cumsum() - lengths, lengths, sequence_of_row))
    return SequenceBounds(*arrays, step_capacity=int(lengths.max()))


def scan_rows(step_function, carry_size, rows, lengths, target=TARGET):
    bounds, spec = make_bounds(lengths, len(rows)), jax.ShapeDtypeStruct((carry_size,), np.float32)
    return jax.jit(lambda rows: scan_sequences(target, bounds, step_function, [spec], rows, False))(rows)


def map_function(name):
    """Return the results of one of `FUNCTIONS` from a kernel, and those from JAX."""
    rng = np.random.default_rng(0)
    x, w = np.float32(rng.uniform(0.3, 2, (3, 3, 21))), jax.numpy.float32(rng.standard_normal((21, 37)) / 5)

    def compute_row(carries, row):
        return carries, tuple(result[None] for result in FUNCTIONS[name](row[0], w))

    return scan_rows(compute_row, 63, x, [1, 1, 1]), jax.vmap(FUNCTIONS[name], (0, None))(x, w)


def sum_through_matmul(rows, lengths, target=TARGET):
    """Return each sequence's running sums."""
    weight = jax.numpy.eye(rows.shape[1])

    def run_step(carries, row):
        state = carries[0] @ weight + row
        return [state], state

    return scan_rows(run_step, rows.shape[1], rows, lengths, target)


def run_without_cluster_barrier():
    """Return whether the interpreter raises an error for a race."""

    def skip_cluster_barrier(function):
        return lambda barrier: None if "cluster" in str(barrier.dtype).lower() else function(barrier)

    replacements = {name: skip_cluster_barrier(getattr(plgpu, name)) for name in ("barrier_arrive", "barrier_wait")}
    with jax.default_device("cpu"), mock.patch.multiple(plgpu, **replacements):
        try:
            np.asarray(sum_through_matmul(np.ones((2, 70), np.float32), [2], GpuTarget(is_interpreted=True)))
        except jax.errors.JaxRuntimeError as error:
            return "RACE DETECTED" in str(error)
    return False
