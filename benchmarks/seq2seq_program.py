"""An attention model that learns to reverse sequences, as CNTK 2 programs write one. It also runs on the original.

python seq2seq_program.py     prints JSON: losses from seeded weights, speed, and a few greedy decodings
"""

import json
import time
from typing import Any

import numpy as np

import cntk as C
from cntk.layers import LSTM, AttentionModel, Dense, Embedding, Recurrence, RecurrenceFrom, Stabilizer, UnfoldFrom

START, END, TOKENS, HIDDEN, PAIRS, MINIBATCH, EPOCHS = 0, 1, 40, 128, 3200, 32, 3

embed_source, embed_target = Embedding(64), Embedding(64)
encode = Stabilizer() >> Recurrence(LSTM(HIDDEN), return_full_state=True)
attend, cell, project = AttentionModel(64), LSTM(HIDDEN), Stabilizer() >> Dense(TOKENS)


@C.Function
def decode(history: Any, source: Any) -> Any:
    encoded = encode(embed_source(source))

    @C.Function
    def step(dh: Any, dc: Any, x: Any) -> Any:
        return cell(dh, dc, C.splice(x, attend(encoded.outputs[0], dh)))

    h, c = [C.sequence.last(state) for state in encoded.outputs]
    return project(RecurrenceFrom(step)(h, c, embed_target(history)))


@C.Function
def translate(start: Any, source: Any) -> Any:
    unfold = UnfoldFrom(lambda history: decode(history, source) >> C.hardmax, lambda word: word[..., END], 1.5)
    return unfold(initial_state=start, dynamic_axes_like=source)


source = C.sequence.input_variable(TOKENS, sequence_axis=C.Axis("source"))
target, start = C.sequence.input_variable(TOKENS, sequence_axis=C.Axis("target")), C.input_variable(TOKENS)
labels = C.sequence.slice(target, 1, 0)
logits = decode(C.sequence.slice(target, 0, -1), source)
rng, one_hot = np.random.RandomState(0), np.eye(TOKENS, dtype=np.float32)
for parameter in logits.parameters:
    if parameter.shape:
        parameter.value = rng.uniform(-0.1, 0.1, parameter.shape).astype(np.float32)
learner = C.adam(logits.parameters, 0.01, 0.9, minibatch_size=C.learners.IGNORE, variance_momentum=0.99)
trainer = C.Trainer(logits, (C.cross_entropy_with_softmax(logits, labels), None), [learner])

words = [rng.randint(2, TOKENS, rng.randint(2, 5 + rng.randint(25))) for _ in range(PAIRS)]
minibatches = [
    {source: [one_hot[w] for w in part], target: [one_hot[np.r_[START, w[::-1], END]] for w in part]}
    for part in (words[n : n + MINIBATCH] for n in range(0, PAIRS, MINIBATCH))
]
losses, seconds = [], []
for _ in range(EPOCHS):
    began = time.time()
    for minibatch in minibatches:
        trainer.train_minibatch(minibatch)
        losses.append(trainer.previous_minibatch_loss_average)
    seconds.append(time.time() - began)
decoded = translate(start, source).eval({start: one_hot[[START] * 3], source: minibatches[0][source][:3]})
pairs = [[word.tolist(), steps.argmax(1).tolist()] for word, steps in zip(words[:3], decoded)]  # noqa: B905
print(json.dumps({"losses": losses[:30:5] + losses[-1:], "seconds": seconds, "decoded": pairs}))
