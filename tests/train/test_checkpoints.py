import errno
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cntk as C
from tests.train import checkpoint_case, resumable

FIXTURES = Path(__file__).with_name("fixtures")


def test_checkpoints_of_the_original_and_of_earlier_versions_resume():
    trainer, models = checkpoint_case.make_trainer(), sorted(FIXTURES.glob("*.model"))
    assert len(models) >= 2
    for model in models:
        assert trainer.restore_from_checkpoint(model) == {"epoch": 7, "notes": {"rates": [0.5, "fast"]}}
        assert trainer.total_number_of_samples_seen == 12
        assert_allclose(checkpoint_case.train(trainer, range(3, 6)), np.load(model.with_suffix(".npy")), atol=1e-5)


def create_counting_trainer(make_learner=lambda p: C.momentum_sgd(p, 1, 0.0)):
    """Its weight counts its steps."""
    w = C.parameter(1, name="w")
    return C.Trainer(None, -w + C.input_variable(1), make_learner([w]))


def train_step(trainer):
    trainer.train_minibatch([[0]])
    return trainer


def read_position(trainer):
    return trainer.loss_function.w.value.item(), trainer.total_number_of_samples_seen


class SimulatedKill(BaseException):
    pass


@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_failed_or_killed_save_leaves_a_matching_pair(tmp_path, monkeypatch, call):
    path, trainer, real = tmp_path / "live" / "model", create_counting_trainer(), getattr(os, call)
    train_step(trainer).save_checkpoint(path)
    for survivors in range({"fsync": 2, "replace": 3}[call]):
        calls, frozen = iter(range(9)), tmp_path / f"killed{survivors}"

        def failing(*arguments, calls=calls, survivors=survivors, frozen=frozen):
            if next(calls) == survivors:
                shutil.copytree(path.parent, frozen)
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(*arguments)

        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            patch.setattr(os, call, failing)
            train_step(trainer).save_checkpoint(path)
        for directory in (path.parent, frozen):
            reader = create_counting_trainer()
            reader.restore_from_checkpoint(directory / "model")
            assert read_position(reader) == ((4, 4) if survivors == 2 else (1, 1))
        reader.save_checkpoint(frozen / "model")
        assert sorted(os.listdir(frozen)) == sorted(os.listdir(path.parent)) == ["model", "model.ckp"]


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    trainer = train_step(create_counting_trainer())
    for name in ("cut", "mixed", "other", "lone"):
        trainer.save_checkpoint(tmp_path / name)
    create_counting_trainer(lambda p: C.adam(p, 1, 0.9)).save_checkpoint(tmp_path / "adam")
    (tmp_path / "cut.ckp").write_bytes((tmp_path / "cut.ckp").read_bytes()[:-9])
    (tmp_path / "other.ckp").replace(tmp_path / "mixed.ckp")
    (tmp_path / "lone.ckp").unlink()
    train_step(trainer)
    causes = {"cut": "cut.ckp", "mixed": "not saved together", "lone": "lone.ckp", "adam": "adam.ckp.*does not fit"}
    for name, cause in causes.items():
        with pytest.raises(ValueError, match=cause):
            trainer.restore_from_checkpoint(tmp_path / name)
    with pytest.raises(TypeError, match="cannot store"):
        trainer.save_checkpoint(tmp_path / "adam", {"callback": print})
    assert read_position(trainer) == (2, 2)


def test_plain_and_distributed_learners_read_each_others_checkpoints(tmp_path):
    trainers = [
        create_counting_trainer(lambda p: C.sgd(p, 1)),
        create_counting_trainer(lambda p: C.data_parallel_distributed_learner(C.sgd(p, 1))),
        create_counting_trainer(lambda p: C.block_momentum_distributed_learner(C.sgd(p, 1), 5)),
    ]
    for writer, reader in zip(trainers, trainers[1:] + trainers[:1], strict=True):
        train_step(writer).save_checkpoint(tmp_path / "model")
        reader.restore_from_checkpoint(tmp_path / "model")
    assert read_position(trainers[0]) == (3, 3)


class StepCountingLearner(C.UserLearner):
    speed = 0

    def update(self, gradient_values, training_sample_count, sweep_end):
        self.speed += 1
        self.parameters()[0].value += self.speed
        return True

    def create_checkpoint(self):
        return {"speed": self.speed}

    def restore_from_checkpoint(self, checkpoint):
        self.speed = checkpoint["speed"]


def test_a_user_learner_keeps_state_of_its_own(tmp_path):
    first, second = (create_counting_trainer(lambda p: StepCountingLearner(p, 1)) for _ in range(2))
    train_step(train_step(first)).save_checkpoint(tmp_path / "model")
    second.restore_from_checkpoint(tmp_path / "model")
    assert read_position(train_step(second)) == (1 + 2 + 3, 3)


class InterruptingWriter(C.logging.ProgressWriter):
    def on_training_update_end(self):
        if self.total_training_updates() == 7:
            raise SimulatedKill


def create_data_directories(root):
    directories = root / "uninterrupted", root / "interrupted"
    for directory in directories:
        directory.mkdir()
        resumable.write_data(directory)
    return directories


def test_a_session_resumes_in_the_middle_of_truncated_sequences(tmp_path):
    uninterrupted, interrupted = create_data_directories(tmp_path)
    with pytest.raises(SimulatedKill):
        resumable.run_session(interrupted, 400, [InterruptingWriter()], truncation_length=3)
    assert_array_equal(
        *(resumable.run_session(directory, 400, truncation_length=3) for directory in (uninterrupted, interrupted))
    )


@pytest.mark.slow
def test_a_session_killed_twenty_times_ends_bit_for_bit_like_an_uninterrupted_one(tmp_path, monkeypatch):
    uninterrupted, interrupted = create_data_directories(tmp_path)
    monkeypatch.setenv("CNTK_LAYERS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(FIXTURES.parents[2]))
    # The server has imported JAX but never started it, so its children start quickly and safely.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([resumable.__name__])

    def run_script(*arguments):
        process = context.Process(target=resumable.main, args=arguments, daemon=True)
        process.start()
        process.join(600)
        return process.exitcode

    assert run_script(uninterrupted) == 0
    assert [run_script(interrupted, seed) for seed in range(20)] == [-signal.SIGKILL] * 20
    assert (interrupted / "model").exists() and run_script(interrupted) == 0
    assert_array_equal(np.load(uninterrupted / "weights.npy"), np.load(interrupted / "weights.npy"))
