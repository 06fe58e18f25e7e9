"""A session with dropout, shuffling and a callback that changes the rate, which can kill itself at random."""

import os
import random
import signal
import threading

import numpy as np

import cntk as C
from cntk_layers.graph.seeds import set_fixed_random_seed


def write_data(directory):
    rng = np.random.default_rng(0)
    words = [rng.integers(20, size=rng.integers(1, 9)) for _ in range(60)]
    lines = (f"{number} |w {word}:1 |t {word % 3}:1\n" for number, each in enumerate(words) for word in each)
    (directory / "data.ctf").write_text("".join(lines))


def run_session(directory, max_samples, writers=(), **source_options):
    """Returns the final weights."""
    set_fixed_random_seed(1)
    words, tags = (C.sequence.input_variable(size, is_sparse=True) for size in (20, 3))
    layers = C.layers
    z = layers.Sequential(
        [layers.Embedding(4), layers.Dropout(0.3), layers.Recurrence(layers.RNNStep(4)), layers.Dense(3)]
    )(words)
    learner = C.adam(z.parameters, [0.3, 0.2], 0.9, gaussian_noise_injection_std_dev=1e-3)
    trainer = C.Trainer(z, C.cross_entropy_with_softmax(z, tags), learner, list(writers))
    streams = C.io.StreamDefs(w=C.io.StreamDef("w", 20, is_sparse=True), t=C.io.StreamDef("t", 3, is_sparse=True))
    source = C.io.MinibatchSource(C.io.CTFDeserializer(directory / "data.ctf", streams), **source_options)

    def delay_call(index, *score):
        learner.reset_learning_rate(learner.learning_rate() * 0.98)
        return True

    C.training_session(
        trainer,
        source,
        30,
        {words: source.streams.w, tags: source.streams.t},
        max_samples=max_samples,
        checkpoint_config=C.CheckpointConfig(directory / "model", 60),
        cv_config=C.CrossValidationConfig(callback=delay_call, frequency=120),
    ).train()
    return np.concatenate([parameter.value.ravel() for parameter in z.parameters])


class KillTimer(C.logging.ProgressWriter):
    def __init__(self, seed):
        super().__init__()
        self._random = random.Random(seed)
        self._step = self._random.randint(4, 6)

    def on_training_update_end(self):
        steps_late = self.total_training_updates() - self._step
        # The timer strikes anywhere, mostly within a checkpoint. The count bounds it on a busy machine.
        if steps_late in (0, 3):
            timer = threading.Timer(self._random.uniform(0, 0.04), os.kill, (os.getpid(), signal.SIGKILL))
            timer.run() if steps_late else timer.start()


def main(directory, *seeds):
    np.save(directory / "weights.npy", run_session(directory, 5500, map(KillTimer, seeds)))
