"""The parts of distributed training that one process can check. Real jobs are in test_workers.py."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import cntk as C
from cntk_layers.train.distributed import launch
from cntk_layers.train.sharded_step import partition_sequences

SLURM = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_PROCID": "3",
    "SLURM_LOCALID": "1",
}


def read_config(monkeypatch, environment):
    with monkeypatch.context() as patch:
        patch.setattr(launch.os, "environ", environment)
        return launch.read_launch_config()


@pytest.mark.parametrize(
    ("nodes", "host"),
    [("gpu[03-05,09],big1", "gpu03"), ("r[1-2]n[7,9]", "r1n7"), ("a,b[1-2]", "a"), ("gpu-7", "127.0.0.1")],
)
def test_slurm_workers_rendezvous_at_the_first_host_or_on_loopback(monkeypatch, nodes, host):
    config = read_config(monkeypatch, SLURM | {"SLURM_STEP_NODELIST": nodes})
    assert (config.rank, config.size, config.local_rank, config.get_coordinator().partition(":")[0]) == (3, 4, 1, host)


def test_a_launcher_may_set_only_the_pmi_rank_and_size(monkeypatch):
    monkeypatch.setattr(launch, "_get_mpi_size", lambda: 1)
    configs = [read_config(monkeypatch, {"PMI_RANK": str(rank), "PMI_SIZE": "2"}) for rank in range(2)]
    assert [(config.rank, config.size, config.local_rank) for config in configs] == [(0, 2, 0), (1, 2, 1)]
    (address,) = {config.get_coordinator() for config in configs}
    assert address.startswith("127.0.0.1:")


def test_a_batch_script_without_srun_is_one_worker(monkeypatch):
    assert read_config(monkeypatch, {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"}).size == 1


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({"CNTK_LAYERS_WORKERS": "2"}, "CNTK_LAYERS_RANK must be a whole number"),
        ({"CNTK_LAYERS_WORKERS": "2", "CNTK_LAYERS_RANK": "2"}, "worker 2 of 2"),
        ({"CNTK_LAYERS_WORKERS": "2", "CNTK_LAYERS_RANK": "1"}, "CNTK_LAYERS_COORDINATOR must give"),
        ({"CNTK_LAYERS_COORDINATOR": "localhost"}, "host:port"),
    ],
)
def test_an_invalid_environment_is_reported(monkeypatch, environment, message):
    with pytest.raises(ValueError, match=message):
        read_config(monkeypatch, environment).get_coordinator()


@given(st.lists(st.integers(0, 50), min_size=4, max_size=12), st.integers(2, 4))
def test_every_device_gets_some_sequences(lengths, count):
    bounds = partition_sequences(np.array(lengths), count)
    assert (bounds[0], bounds[-1], len(bounds)) == (0, len(lengths), count + 1) and (np.diff(bounds) > 0).all()


def test_block_momentum_filters_one_workers_blocks_and_the_rest_at_the_end():
    x, w = C.input_variable(()), C.parameter(())
    learner = C.block_momentum_distributed_learner(C.sgd([w], 1), 4, 8, False, block_learning_rate=2)
    trainer = C.Trainer(None, w * x, learner)
    for _ in range(3):
        assert trainer.train_minibatch(np.float32([1, 1]))
    assert not trainer.train_minibatch({})
    full, half = math.exp(-4 / 8), math.exp(-2 / 8)
    first = (1 - full) * 2 * 2
    assert w.value == pytest.approx(-first - (half * first + (1 - half) * 2 * 1))
    assert learner.total_number_of_samples_seen == 6 and learner.communicator().is_main()


def test_a_distributed_learner_delegates_to_the_one_that_it_wraps():
    w = C.parameter(1)
    learner = C.data_parallel_distributed_learner(C.sgd([w], 1), distributed_after=1)
    learner.reset_learning_rate(0.5)
    learner.minibatch_size = C.learners.IGNORE
    assert learner.update({w: [4]}, 2) and learner.update({w: [4]}, 2) and w.value == -2
    assert learner.parameters == (w,) and learner.is_compatible_mode() and learner.learning_rate() == 0.5
    with pytest.raises(ValueError, match="1, 2, 4 or 8"):
        C.data_parallel_distributed_learner(C.sgd([w], 1), num_quantization_bits=3)
