"""Programs for the workers of a test's job: `jobs.py DIRECTORY NAME [ARGUMENT...]`. Each saves a dict of arrays."""

import os
import signal
import sys
from pathlib import Path

import numpy as np

import cntk as C

RANK, WORKERS = C.Communicator.rank(), C.Communicator.num_workers()
RNG = np.random.default_rng(0)
WORDS = [RNG.integers(30, size=RNG.integers(1, 10)) for _ in range(40)]


def read_weights(model):
    return np.concatenate([parameter.value.ravel() for parameter in model.parameters])


def create_tagger(wrap, writers=None):
    """Its workers start from different weights."""
    words, tags = (C.sequence.input_variable(size, is_sparse=True) for size in (30, 3))
    z = (C.layers.Embedding(4) >> C.layers.Recurrence(C.layers.GRU(5)) >> C.layers.Dense(3))(words)
    for index, parameter in enumerate(z.parameters):
        parameter.value = np.random.default_rng([index, RANK]).normal(0, 0.5, parameter.shape)
    criterion = C.cross_entropy_with_softmax(z, tags), C.classification_error(z, tags)
    return C.Trainer(z, criterion, wrap(C.momentum_sgd(z.parameters, [0.5, 0.2], 0.8)), writers), words, tags


def create_tagged_source(words, tags):
    data = {"words": C.Value.one_hot(WORDS, 30), "tags": C.Value.one_hot([each % 3 for each in WORDS], 3)}
    source = C.io.MinibatchSourceFromData(data)
    return source, {words: source.streams.words, tags: source.streams.tags}


def run_session(directory, max_samples=600):
    """Some minibatches have fewer sequences than there are workers."""
    history, scores = C.logging.History(), []
    trainer, *inputs = create_tagger(C.data_parallel_distributed_learner, history)
    source, streams = create_tagged_source(*inputs)
    C.training_session(
        trainer,
        source,
        C.minibatch_size_schedule([40, 12, 40], 100),
        streams,
        max_samples=int(max_samples),
        checkpoint_config=C.CheckpointConfig(directory / "model", 100),
        cv_config=C.CrossValidationConfig(
            create_tagged_source(*inputs)[0], 300, 50, lambda *score: scores.append(score)
        ),
    ).train()
    return {"weights": read_weights(trainer.model), "loss": history.loss, "metric": history.metric, "scores": scores}


def create_mean_trainer(wrap, shape=()):
    """Its gradient is `w - x` for each sample."""
    x, w = C.input_variable(shape), C.parameter(shape, init=RANK)
    return C.Trainer(w, C.square(w - x) / 2, wrap(C.sgd([w], 0.5))), w


def create_samples(step, shape=(), rank=RANK):
    return np.random.default_rng([step, rank]).normal(1, 1, (rank + 1, *shape)).astype(np.float32)


def run_formulas(directory):
    """Each worker has `rank + 1` samples in a step."""
    # The backend starts before the workers have connected.
    early = C.parameter(2, init=3)
    assert (early * 2).eval().tolist() == [6, 6]
    wrappers = {
        "async": lambda learner: C.data_parallel_distributed_learner(learner, 0, 32, True),
        "block": lambda learner: C.block_momentum_distributed_learner(learner, 2 * WORKERS),
        "warm": lambda learner: C.data_parallel_distributed_learner(learner, distributed_after=2),
        **{
            f"{bits}": lambda learner, bits=bits: C.data_parallel_distributed_learner(learner, 0, bits)
            for bits in (1, 2, 4, 8)
        },
    }
    results = {}
    for name, wrap in wrappers.items():
        trainer, w = create_mean_trainer(wrap, (3, 5))
        for step in range(4):
            trainer.train_minibatch(create_samples(step, (3, 5)))
        C.Communicator.barrier()
        results[name], results[f"{name} samples"] = w.value, trainer.total_number_of_samples_seen
    trainer, results["early"] = create_mean_trainer(C.data_parallel_distributed_learner)[0], (early * 2).eval()
    results["mask"] = C.random.uniform(20, seed=1).eval()
    results["listening"] = list_listening_addresses()
    results["ranks"] = [worker.global_rank for worker in C.mpi_communicator().workers()]
    # The last worker continues after the others have run out of data and left.
    for step in range(5 if RANK == WORKERS - 1 else 1):
        trainer.train_minibatch(create_samples(step))
    C.Communicator.finalize()
    return results | {"uneven": trainer.model.eval(), "uneven samples": trainer.total_number_of_samples_seen}


def list_open_sockets():
    links = (os.path.realpath(path) for path in Path("/proc/self/fd").iterdir())
    return {link.partition("socket:[")[2].rstrip("]") for link in links if "socket:[" in link}


def list_listening_addresses():
    rows = [
        line.split()
        for name in ("tcp", "tcp6")
        if (table := Path("/proc/net", name)).exists()
        for line in table.read_text().splitlines()
    ]
    return sorted({row[1].partition(":")[0] for row in rows if row[3] == "0A" and row[9] in list_open_sockets()})


def run_alone(directory):
    before = list_open_sockets()
    results = run_session(directory)
    C.Communicator.barrier()
    C.Communicator.finalize()
    return results | {"sockets": len(list_open_sockets() - before)}


def run_failing(directory, signal_name):
    """Worker 1 fails in the middle of a session."""
    # A job that a shell starts in the background inherits an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    class FailureInjector(C.logging.ProgressWriter):
        def on_training_update_end(self):
            if RANK == 1 and self.total_training_updates() == 5:
                os.kill(os.getpid(), getattr(signal, signal_name))

    trainer, _ = create_mean_trainer(C.data_parallel_distributed_learner)
    trainer.add_progress_writers(FailureInjector() if signal_name != "none" else None)
    source = C.io.MinibatchSourceFromData({"x": np.arange(40.0)})
    streams, checkpoint_config = (
        {trainer.loss_function.arguments[0]: source.streams.x},
        C.CheckpointConfig(directory / "model", 8),
    )
    history = C.training_session(
        trainer, source, 4, streams, max_samples=40, checkpoint_config=checkpoint_config
    ).train()
    return {"weight": trainer.model.eval(), "steps": len(history.loss)}


def run_on_devices(directory):
    """The same steps on one device, then on all."""
    results = {}
    for name in ("one", "all"):
        trainer, words, tags = create_tagger(lambda learner: learner)
        for start, stop, continues in [(0, 9, False), (9, 18, True), (18, 20, False), (20, 33, False)]:
            part = WORDS[start:stop]
            feeds = {words: C.Value.one_hot(part, 30), tags: C.Value.one_hot([each % 3 for each in part], 3)}
            trainer.train_minibatch((feeds, [not continues] * len(part)))
        results[f"{name} tagger"] = [
            *read_weights(trainer.model),
            trainer.previous_minibatch_loss_average,
            trainer.test_minibatch(feeds),
        ]
        x = C.input_variable(3)
        z = C.layers.BatchNormalization()(C.dropout(C.layers.Dense(4, init=C.normal(1, seed=1))(x), 0.3, seed=2))
        trainer = C.Trainer(z, C.square(z - 1), C.momentum_sgd(z.parameters, 0.1, 0.9))
        for size in (13, 16, 3):
            trainer.train_minibatch(np.random.default_rng(size).normal(size=(size, 3)))
        results[f"{name} normalized"] = [*read_weights(z), *z.eval(np.ones(3)).ravel()]
        characters = C.sequence.input_variable(30, is_sparse=True, nested=True)
        z = C.layers.Fold(C.layers.RNNStep(2, init=C.normal(1, seed=1)))(characters)
        trainer = C.Trainer(z, C.square(C.layers.Recurrence(C.plus)(z)), C.sgd(z.parameters, 0.1))
        trainer.train_minibatch([[*WORDS[start : start + start % 3], []] for start in range(9)])
        results[f"{name} nested"] = [*read_weights(z), trainer.previous_minibatch_loss_average]
        results["devices"] = C.use_local_devices()
    return results | {"holders": len(z.parameters[0]._data.devices())}


def run_fit(directory):
    """The last batch of an epoch has one sequence, so a worker joins that step without data."""
    model, tags = create_tagger(lambda learner: learner)[0].model, [each % 3 for each in WORDS]
    history = model.fit(
        WORDS[:25],
        tags[:25],
        loss=C.cross_entropy_with_softmax,
        optimizer=C.sgd(model.parameters, 0.5),
        metrics=["accuracy", "f1"],
        batch_size=8,
        epochs=2,
        gradient_accumulation_steps=2,
        validation_data=(WORDS[25:34], tags[25:34]),
        callbacks=[C.callbacks.BackupAndRestore(directory)],
    )
    return history.history | {"weights": read_weights(model)}


if __name__ == "__main__":
    directory, name, *arguments = sys.argv[1:]
    np.savez(Path(directory, f"{name}{RANK}"), **globals()[f"run_{name}"](Path(directory), *arguments))
