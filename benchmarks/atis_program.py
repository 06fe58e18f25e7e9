"""A whole CNTK program: the ATIS slot tagger, reader included. It runs on cntk_layers and on the original.

    python atis_program.py DIRECTORY     where DIRECTORY has atis.train.ctf and atis.test.ctf

It prints JSON. With --losses it trains 100 unshuffled steps from seeded weights, and prints their losses.
"""

import json
import os
import sys
import time
from typing import Any

import numpy as np

import cntk as C
from cntk.layers import LSTM, Dense, Embedding, Recurrence, Sequential

WORDS, SLOTS, MINIBATCH, SWEEPS = 943, 129, 70, 3


def reader(name: str, **options: Any) -> Any:
    streams = C.io.StreamDefs(
        words=C.io.StreamDef(field="S0", shape=WORDS, is_sparse=True),
        slots=C.io.StreamDef(field="S2", shape=SLOTS, is_sparse=True),
    )
    return C.io.MinibatchSource(C.io.CTFDeserializer(os.path.join(sys.argv[1], name), streams), **options)


words, slots = C.sequence.input_variable(WORDS, is_sparse=True), C.sequence.input_variable(SLOTS, is_sparse=True)
model = Sequential([Embedding(150), Recurrence(LSTM(300)), Dense(SLOTS)])(words)
learner = C.momentum_sgd(model.parameters, C.learning_parameter_schedule_per_sample(0.03), C.momentum_schedule(0.9))
criterion = C.cross_entropy_with_softmax(model, slots), C.classification_error(model, slots)
trainer = C.Trainer(model, criterion, [learner])


def next_minibatch(source: Any, size: int) -> Any:
    return source.next_minibatch(size, input_map={words: source.streams.words, slots: source.streams.slots})


def tracked_losses() -> Any:
    rng = np.random.RandomState(0)
    for parameter in model.parameters:
        parameter.value = rng.uniform(-0.05, 0.05, parameter.shape).astype(np.float32)
    source, losses = reader("atis.train.ctf", randomize=False), []
    for _ in range(100):
        trainer.train_minibatch(next_minibatch(source, MINIBATCH))
        losses.append(trainer.previous_minibatch_loss_average)
    return losses


def timed_training() -> Any:
    source, ends, first_step = reader("atis.train.ctf"), [], None
    while len(ends) < SWEEPS:
        minibatch = next_minibatch(source, MINIBATCH)
        trainer.train_minibatch(minibatch)
        if first_step is None:
            _, first_step = trainer.previous_minibatch_loss_average, time.time()
        if minibatch[words].end_of_sweep:
            _ = trainer.previous_minibatch_loss_average
            ends.append((time.time(), trainer.total_number_of_samples_seen))
    source, errors, count = reader("atis.test.ctf", randomize=False, max_sweeps=1), 0.0, 0
    for minibatch in iter(lambda: next_minibatch(source, 1000), {}):
        errors += trainer.test_minibatch(minibatch) * minibatch[slots].num_samples
        count += minibatch[slots].num_samples
    rate = (ends[-1][1] - ends[0][1]) / (ends[-1][0] - ends[0][0])
    return {"first_step": first_step, "rate": rate, "error": errors / count}


print(json.dumps(tracked_losses() if "--losses" in sys.argv else timed_training()))
