"""The share of a training step that protects the model from failures, signals and other threads.

Each model alternates between normal steps and steps with that protection patched out.
"""

import contextlib
import statistics
import time
from unittest import mock

import numpy as np
from cntk_layers.learners import compiled

import cntk as C
from cntk_layers.train import step

ROUND_COUNT, ROUND_SECONDS = 200, 0.01


def run_unprotected_update(learners, compute_arrays, commit_result, **_):
    arrays, result = compute_arrays([learner.read_arrays() for learner in learners])
    compiled._store_arrays(learners, arrays)
    commit_result(result)
    return result


@contextlib.contextmanager
def remove_failure_recovery():
    with (
        mock.patch.object(step, "compute_signature", lambda batch: None),
        mock.patch.object(step.CallHistory, "can_run_out_of_memory", lambda history, signature: False),
    ):
        yield


@contextlib.contextmanager
def remove_protection():
    with (
        remove_failure_recovery(),
        mock.patch.object(step, "run_update", run_unprotected_update),
        mock.patch.object(
            step, "BorrowedArrays", lambda variables: contextlib.nullcontext([v._data for v in variables])
        ),
    ):
        yield


def create_workload(layer, is_sequence, shape):
    x = (C.sequence.input_variable if is_sequence else C.input_variable)(shape[-1])
    model = C.layers.Sequential([layer, C.layers.Dense(shape[-1])])(x)
    trainer = C.Trainer(model, C.squared_error(model, x), C.adam(model.parameters, 0.001, 0.9))
    return trainer, {x: np.random.default_rng(0).random(shape, np.float32)}


def measure_step_seconds(trainer, feeds, step_count):
    start = time.perf_counter()
    for _ in range(step_count):
        trainer.train_minibatch(feeds)
    assert np.isfinite(trainer.previous_minibatch_loss_average)
    return (time.perf_counter() - start) / step_count


def main():
    workloads = {
        "tiny MLP": (C.layers.Dense(16, C.relu), False, (8, 8)),
        "MLP": (C.layers.Dense(512, C.relu), False, (128, 256)),
        "LSTM": (C.layers.Recurrence(C.layers.LSTM(128)), True, (16, 20, 64)),
    }
    print(f"{'model':10}{'step':>14}{'failure recovery':>18}{'all protection':>16}")
    for name, arguments in workloads.items():
        trainer, feeds = create_workload(*arguments)
        measure_step_seconds(trainer, feeds, 2)
        step_count = max(int(ROUND_SECONDS / measure_step_seconds(trainer, feeds, 10)), 5)
        durations = {contextlib.nullcontext: [], remove_failure_recovery: [], remove_protection: []}
        for _ in range(ROUND_COUNT):
            for make_scope, samples in durations.items():
                with make_scope():
                    samples.append(measure_step_seconds(trainer, feeds, step_count))
        normal, *reduced = map(np.array, durations.values())
        recovery, total = (statistics.median(normal / each) - 1 for each in reduced)
        print(f"{name:10}{statistics.median(normal) * 1e3:11.3f} ms{recovery:18.1%}{total:16.1%}")


if __name__ == "__main__":
    main()
